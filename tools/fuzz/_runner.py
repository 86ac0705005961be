"""Run one target under atheris, which never returns: python -m tools.fuzz._runner TARGET DIRECTORY [FLAG...]."""

import importlib
import re
import sys
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

import atheris

from radioscape.errors import InputError
from tools.fuzz import MODULES_BY_TARGET

_SOURCE_ROOTS = (Path("src"), Path("services"))


def find_numba_modules() -> list[str]:
    """Return the modules that use Numba, which cannot compile instrumented code."""
    return [
        ".".join(path.relative_to(root).with_suffix("").parts)
        for root in _SOURCE_ROOTS
        for path in root.rglob("*.py")
        if re.search(r"^(from|import) (radioscape\._core\.jit|numba)", path.read_text(), re.MULTILINE)
    ]


def main(name: str, output_directory: Path, flags: list[str]) -> None:
    warnings.simplefilter("ignore")
    corpus_directory = output_directory / "corpus"
    corpus_directory.mkdir(parents=True, exist_ok=True)
    temporary_directory = Path(tempfile.mkdtemp(dir=output_directory))
    with atheris.instrument_imports(include=["radioscape", "radioscape_services"], exclude=find_numba_modules()):
        module = importlib.import_module(MODULES_BY_TARGET[name])
        fuzz_target = getattr(module, f"fuzz_{name}")
        generate_seeds = getattr(module, f"generate_{name}_seeds")
        for index, seed in enumerate(generate_seeds(temporary_directory)):
            fuzz_target(seed, temporary_directory)  # validates the seed, and triggers lazy imports and compilation
            (corpus_directory / f"seed-{index}").write_bytes(seed)

    def test_one_input(data: bytes) -> None:
        with suppress(InputError):
            fuzz_target(data, temporary_directory)

    atheris.Setup([name, str(corpus_directory), f"-artifact_prefix={output_directory}/", *flags], test_one_input)
    atheris.Fuzz()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
