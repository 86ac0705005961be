"""Spectrum model files: loading, validation, installation, and selection by band and class.

ONNX Runtime is configured so that a model cannot read other files, and its memory and run time are bounded.
"""

import os
import re
import threading
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, get_args

import numpy as np
import orjson
from numpy.typing import NDArray

from radioscape._core.filesystem import get_home_directory, replace_atomically
from radioscape.errors import InputError, make_type_error
from radioscape.spectrum.imaging.geometry import Transform
from radioscape.spectrum.results import OTHER

FORMAT_VERSION = 1
METADATA_KEY = "radioscape"
MAX_MODEL_BYTES = 64 * 2**20
MAX_CLASSES = 64
MAX_WORKING_BYTES = 2**30  # for all networks of a process
MAX_TRIAL_S = 2.0  # for a small spectrogram, on which the bundled model takes well under a millisecond
BUNDLED_MODEL_PATH = Path(__file__).with_name("shipped") / "ism.onnx"
_MODEL_NAME_PATTERN = re.compile(r"\w[\w.-]{0,63}")
_FATAL_LOG_SEVERITY = 4  # ONNX Runtime's ORT_LOGGING_LEVEL_FATAL

RangeHz = tuple[float, float]


def open_session(content: bytes) -> Any:
    """Return an ONNX Runtime session for the model file `content`. It runs on the calling thread."""
    options = _load_onnx_runtime().SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = _FATAL_LOG_SEVERITY
    options.add_session_config_entry("session.use_env_allocators", "1")
    # Otherwise an initializer could name any file under the working directory as its external data.
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", os.devnull)
    # Constant folding would allocate outside the bounded arena. The fallback prints to standard output.
    return _load_onnx_runtime().InferenceSession(
        content, options, ["CPUExecutionProvider"], disabled_optimizers=["ConstantFolding"], enable_fallback=False
    )


def run_with_limits(session: Any, inputs: dict[str, Any]) -> Any:
    """Return the session's outputs. Raise InputError if it exceeds `MAX_TRIAL_S` or `MAX_WORKING_BYTES`."""
    options = _load_onnx_runtime().RunOptions()
    options.log_severity_level = _FATAL_LOG_SEVERITY
    timer = threading.Timer(MAX_TRIAL_S, setattr, (options, "terminate", True))
    timer.start()
    try:
        return session.run(None, inputs, options)
    except Exception as error:
        if options.terminate:
            raise InputError(f"a model may take at most {MAX_TRIAL_S:g} s for a small spectrogram") from None
        if "Available memory" in str(error):
            raise InputError(f"models may allocate at most {MAX_WORKING_BYTES >> 20} MB of memory") from None
        raise
    finally:
        timer.cancel()


@cache
def _load_onnx_runtime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime as runtime

    memory_info = runtime.OrtMemoryInfo(
        "Cpu", runtime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, runtime.OrtMemType.DEFAULT
    )
    runtime.create_and_register_allocator(memory_info, runtime.OrtArenaCfg({"max_mem": MAX_WORKING_BYTES}))
    return runtime


@dataclass(frozen=True)
class ModelCard:
    """The metadata stored in a model file."""

    name: str
    classes: tuple[str, ...]
    bands_hz: dict[str, tuple[RangeHz, ...]]  # valid frequency ranges by class; an omitted class is unrestricted
    transform: Transform = "stft"
    architecture: str = "detector"
    trained_on: str = ""

    def get_classes_in_band(self, band_hz: RangeHz | None) -> tuple[str, ...]:
        """Return the classes whose frequency ranges overlap `band_hz`, or all classes if it is None."""
        if band_hz is None:
            return self.classes
        return tuple(
            name
            for name in self.classes
            if any(low < band_hz[1] and band_hz[0] < high for low, high in self.bands_hz.get(name, (band_hz,)))
        )

    def to_json(self) -> str:
        return orjson.dumps(
            {
                "format": FORMAT_VERSION,
                "name": self.name,
                "classes": self.classes,
                "bands_hz": self.bands_hz,
                "transform": self.transform,
                "architecture": self.architecture,
                "trained_on": self.trained_on,
            }
        ).decode()


@dataclass(frozen=True, eq=False)
class Model:
    """A trained spectrum network, from `load_model`. It is thread-safe.

    Attributes
    ----------
    card
        The metadata: `name`, `classes`, `bands_hz`, `transform`, `architecture` and `trained_on`.
    content
        The bytes of the ONNX file.
    """

    card: ModelCard
    content: bytes = field(repr=False)
    session: Any = field(repr=False)

    def compute_logits(self, features: NDArray[np.float32]) -> NDArray[np.float32]:
        """Run the network on one window's features.

        Parameters
        ----------
        features
            The network input, shape (planes, rows, column groups).

        Returns
        -------
        numpy.ndarray
            Shape (classes, cell rows, cell columns), or (classes, 1, 1) for a model that classifies whole windows.
        """
        try:
            logits: NDArray[np.float32] = self.session.run(None, {"features": features[np.newaxis]})[0][0]
        except (OSError, ValueError):  # a remote session already distinguishes server errors from request errors
            raise
        except Exception as error:
            raise InputError(f"the model {self.card.name} fails on features of shape {features.shape}") from error
        return logits

    def __repr__(self) -> str:
        return f"<Model {self.card.name!r}: {', '.join(self.card.classes)}>"


def validate_model_name(name: str) -> str:
    if not _MODEL_NAME_PATTERN.fullmatch(name):
        raise InputError(f"invalid model name {name!r}: use up to 64 letters, digits, dots, dashes and underscores")
    return name


def parse_model(content: bytes, source_name: str = "the model") -> Model:
    """Validate and load an ONNX file with a `ModelCard` in its metadata. No code is run and no other file is read."""
    try:
        session = open_session(content)
        card = _parse_card(orjson.loads(session.get_modelmeta().custom_metadata_map[METADATA_KEY]))
        for cell_count in (8, 16):
            logits = run_with_limits(
                session, {"features": np.zeros((1, 4, 4 * cell_count, 2 * cell_count), np.float32)}
            )[0]
            if logits.dtype != np.float32 or logits.shape not in [
                (1, len(card.classes), n, n) for n in (cell_count, 1)
            ]:
                raise ValueError(
                    f"expected float32 logits for {len(card.classes)} classes, got {logits.dtype} {logits.shape}"
                )
    except InputError as error:
        raise InputError(f"{source_name}: {error}") from error
    except Exception as error:  # ONNX Runtime's errors share no other base class
        raise InputError(f"{source_name}: the file is corrupt or is not a Radioscape model") from error
    return Model(card, content, session)


def _parse_card(fields: dict[str, Any]) -> ModelCard:
    if (version := fields["format"]) > FORMAT_VERSION:
        raise InputError(f"model format {version} needs a newer Radioscape")
    bands_hz = {
        name: tuple((float(low_hz), float(high_hz)) for low_hz, high_hz in bands)
        for name, bands in fields["bands_hz"].items()
    }
    card = ModelCard(
        name=fields["name"],
        classes=tuple(fields["classes"]),
        bands_hz=bands_hz,
        transform=fields.get("transform", "stft"),
        architecture=fields.get("architecture", "detector"),
        trained_on=fields.get("trained_on", ""),
    )
    if not all(isinstance(text, str) for text in (card.name, card.architecture, card.trained_on, *card.classes)):
        raise ValueError("the model card's name, architecture, trained_on and classes must be strings")
    if card.transform not in get_args(Transform) or not 0 < len(set(card.classes)) == len(card.classes):
        raise ValueError(f"unknown transform {card.transform!r}, or empty or duplicate classes {card.classes}")
    if len(card.classes) > MAX_CLASSES:
        raise InputError(f"a model may have at most {MAX_CLASSES} classes, got {len(card.classes)}")
    validate_model_name(card.name)
    return card


def load_model(path_or_name: str | Path) -> Model:
    """Load a spectrum model. No code in the file is run.

    Parameters
    ----------
    path_or_name
        An ONNX model file, the name of an installed model, or "ism" for the bundled model.

    Returns
    -------
    Model

    Raises
    ------
    InputError
        If there is no such model, or the file is invalid.
    """
    if not isinstance(path_or_name, str | Path):
        raise make_type_error("path_or_name", "a str or a Path", path_or_name)
    for path in (Path(path_or_name), get_models_directory() / f"{path_or_name}.onnx"):
        if path.is_file():
            if path.stat().st_size > MAX_MODEL_BYTES:
                raise InputError(f"{path}: a model file may have at most {MAX_MODEL_BYTES >> 20} MB")
            return parse_model(path.read_bytes(), str(path))
    if path_or_name == BUNDLED_MODEL_PATH.stem:
        return load_bundled_model()
    raise InputError(f"{path_or_name}: no such model file or installed model; see `radioscape models list`")


@cache
def load_bundled_model() -> Model:
    return parse_model(BUNDLED_MODEL_PATH.read_bytes(), str(BUNDLED_MODEL_PATH))


def get_models_directory() -> Path:
    return get_home_directory() / "models"


def load_available_models() -> list[Model]:
    """Return the installed models, newest first, followed by the bundled model."""
    paths = sorted(get_models_directory().glob("[!.]*.onnx"), key=lambda path: -path.stat().st_mtime)
    return [*map(load_model, paths), load_bundled_model()]


def install_model(model: Model, replace: bool = False) -> Path:
    path = get_models_directory() / f"{model.card.name}.onnx"
    if model.card.name == BUNDLED_MODEL_PATH.stem:
        raise InputError(f"{model.card.name} is the bundled model's name; train the model with another --name")
    if path.exists() and not replace:
        raise InputError(f"a model named {model.card.name} is installed; pass --replace to overwrite it")
    path.parent.mkdir(parents=True, exist_ok=True)
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(model.content)
    return path


def delete_model(name: str) -> None:
    path = get_models_directory() / f"{validate_model_name(name)}.onnx"
    if not path.is_file():
        raise InputError(f"no model named {name} is installed")
    path.unlink()


def compute_tuned_range_hz(center_hz: float | None, sample_rate_hz: float) -> RangeHz | None:
    return None if center_hz is None else (center_hz - sample_rate_hz / 2, center_hz + sample_rate_hz / 2)


def choose_models(
    models: Sequence[Model], band_hz: RangeHz | None, classes: Collection[str] | None = None
) -> list[tuple[Model, tuple[str, ...]]]:
    """Return models that together cover the requested `classes` in `band_hz`, each with its assigned classes.

    This is a greedy set cover, in which the earlier model wins a tie. If neither `band_hz` nor `classes` is specified,
    only the last model is used, so that a model trained for another band does not label every raw file.
    """
    if band_hz is None and not classes:
        models = models[-1:]
    selections: list[tuple[Model, tuple[str, ...]]] = []

    def get_unassigned_classes(model: Model) -> tuple[str, ...]:
        assigned_classes = {name for _, names in selections for name in names}
        return tuple(
            name
            for name in model.card.get_classes_in_band(band_hz)
            if name not in assigned_classes and name in (classes or [name])
        )

    def count_unassigned_classes(model: Model) -> int:
        return sum(name != OTHER or bool(classes) for name in get_unassigned_classes(model))

    while (best_model := max(models, key=count_unassigned_classes, default=None)) and count_unassigned_classes(
        best_model
    ):
        selections.append((best_model, get_unassigned_classes(best_model)))
    return selections
