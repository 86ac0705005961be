"""Generate src/radioscape/v1 from protos/: python -m tools.api."""

import sys
from importlib.resources import files
from pathlib import Path

from grpc_tools import protoc

ROOT = Path(__file__).parents[1]


def generate_api(output_directory: Path) -> None:
    """Write the message modules, gRPC stubs and type stubs of all protos under `output_directory`."""
    scripts_directory = Path(sys.executable).parent
    arguments = [f"-I{ROOT / 'protos'}", f"-I{files('grpc_tools') / '_proto'}"]
    arguments += [f"--plugin={scripts_directory / name}" for name in ("protoc-gen-mypy", "protoc-gen-mypy_grpc")]
    arguments += [f"--python_out={output_directory}", f"--grpc_python_out={output_directory}"]
    arguments += [f"--mypy_out=quiet:{output_directory}", f"--mypy_grpc_out=quiet,only_sync:{output_directory}"]
    if protoc.main(["protoc", *arguments, *map(str, sorted((ROOT / "protos").rglob("*.proto")))]):
        raise RuntimeError("protoc failed")
    for proto_path in (ROOT / "protos").rglob("*.proto"):
        if "\nservice " not in proto_path.read_text():
            for unused_path in (output_directory / "radioscape" / "v1").glob(f"{proto_path.stem}_pb2_grpc.*"):
                unused_path.unlink()


if __name__ == "__main__":
    generate_api(ROOT / "src")
