"""Writers for new SigMF recordings and for annotations of existing ones, with metadata that passes SigMF's schema."""

import hashlib
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from radioscape._core.filesystem import replace_atomically
from radioscape.errors import InputError
from radioscape.spectrum.recording.arrays import CACHE_CHUNK_SAMPLES, check_tuning
from radioscape.spectrum.recording.metadata import (
    DATA_SUFFIX,
    MAX_METADATA_BYTES,
    META_SUFFIX,
    Fields,
    coerce_count,
    coerce_number,
)
from radioscape.spectrum.recording.storage import Datatype, find_datatype, parse_datatype, prefix_errors
from radioscape.spectrum.recording.types import ZERO_AND_FULL_SCALE, Annotation, Recording

_SIGMF_VERSION = "1.2.0"
_EXTENSION = {"name": "radioscape", "version": "1.0.0", "optional": True}
GENERATOR = "radioscape"
_CHECKSUM_KEY = "radioscape:metadata_sha256"
_FORMAT_SUFFIXES = (DATA_SUFFIX, ".sigmf", ".wav", ".raw", ".iq", ".bin", ".dat")


def encode_annotation(annotation: Annotation, sample_count: int | None) -> Fields:
    """Return `annotation` as SigMF fields, clipped to `sample_count` so that the recording does not seem truncated."""
    start = max(int(annotation.start_sample), 0)
    end = int(annotation.start_sample + annotation.sample_count)
    if sample_count is not None:
        start = min(start, sample_count)
        end = min(end, sample_count)
    fields: Fields = {"core:sample_start": start, "core:sample_count": max(end - start, 0)}
    fields["core:label"] = str(annotation.label)
    if annotation.low_hz is not None and annotation.high_hz is not None:
        fields |= {"core:freq_lower_edge": float(annotation.low_hz), "core:freq_upper_edge": float(annotation.high_hz)}
    if annotation.comment:
        fields["core:comment"] = annotation.comment
    return fields


def conform_to_schema(metadata: Fields) -> Fields:
    """Return `metadata` made schema-valid. A core field that cannot be repaired becomes `radioscape:original_FIELD`."""
    global_fields = _repair_fields(metadata["global"] | {"core:version": _SIGMF_VERSION})
    other_extensions = [
        extension for extension in global_fields.get("core:extensions", []) if extension["name"] != _EXTENSION["name"]
    ]
    annotations = sorted(map(_repair_fields, metadata["annotations"]), key=lambda fields: fields["core:sample_start"])
    return {
        "global": global_fields | {"core:extensions": [*other_extensions, _EXTENSION]},
        "captures": [_repair_fields(capture) for capture in metadata["captures"]],
        "annotations": annotations,
    }


def _repair_fields(fields: Fields) -> Fields:
    repaired_fields = {}
    for key, value in fields.items():
        if key not in _FIELD_VALIDATORS:
            repaired_fields[key] = value
        elif (valid_value := _FIELD_VALIDATORS[key](value)) is not None:
            repaired_fields[key] = valid_value
        else:
            repaired_fields[key.replace("core:", "radioscape:original_")] = value
    return repaired_fields


def _make_text_validator(pattern: str = "") -> Callable[[Any], str | None]:
    prefix_pattern = re.compile(pattern)
    return lambda value: value if isinstance(value, str) and prefix_pattern.match(value) else None


def _validate_frequency(value: Any) -> float | None:
    number = coerce_number(value)
    return number if number is not None and abs(number) <= 1e12 else None


def _validate_point(value: Any) -> Any:
    def count_numbers(items: Any) -> int:
        return len(items) if isinstance(items, list) and all(map(_is_finite, items)) else 0

    is_valid = (
        isinstance(value, dict) and value.get("type") == "Point" and count_numbers(value.get("coordinates")) in (2, 3)
    )
    return value if is_valid and ("bbox" not in value or count_numbers(value["bbox"]) >= 4) else None


def _is_finite(value: Any) -> bool:
    return not isinstance(value, str) and coerce_number(value) is not None


def _validate_extensions(value: Any) -> Any:
    expected_types = {"name": str, "version": str, "optional": bool}
    is_valid = isinstance(value, list) and all(
        isinstance(item, dict) and {key: type(field) for key, field in item.items()} == expected_types for item in value
    )
    return value if is_valid else None


_TEXT_KEYS = "author collection comment data_doi description generator hw label license meta_doi recorder uuid"
_COUNT_KEYS = "global_index header_bytes sample_count sample_start trailing_bytes"
_FIELD_VALIDATORS: dict[str, Callable[[Any], Any]] = {
    **{f"core:{key}": _make_text_validator() for key in _TEXT_KEYS.split()},
    **{f"core:{key}": coerce_count for key in _COUNT_KEYS.split()},
    **{f"core:{key}": _validate_frequency for key in ("frequency", "freq_lower_edge", "freq_upper_edge")},
    "core:datetime": _make_text_validator(r"\d{4}-\d\d-\d\d"),
    "core:sha512": _make_text_validator(r"[0-9a-fA-F]{128}$"),
    "core:geolocation": _validate_point,
    "core:extensions": _validate_extensions,
}


def write_sigmf(
    path: str | Path,
    chunks: Iterable[NDArray[np.complex64]],
    sample_rate_hz: float,
    center_hz: float | None,
    annotations: Iterable[Annotation],
    *,
    datatype: str = "ci16_le",
    description: str = "",
    simulated: bool = False,
    overwrite: bool = False,
) -> Path:
    """Write a SigMF pair.

    Parameters
    ----------
    path
        Either file of the pair, or their name without a suffix.
    chunks
        Consecutive samples at full scale 1. Integer types clip.
    sample_rate_hz, center_hz
        The receiver's settings. The center frequency may be None.
    annotations
        Consumed after the last chunk.
    datatype
        Any complex SigMF type.
    description, simulated
        Stored in the global metadata.
    overwrite
        Replace the files if they exist.

    Returns
    -------
    Path
        The metadata file.

    Raises
    ------
    InputError
        If either file exists and `overwrite` is false. Nothing is then changed.
    """
    meta_path = as_meta_path(Path(path))
    with prefix_errors(meta_path):
        check_tuning(sample_rate_hz, center_hz)
        stored_type = parse_datatype(datatype)
        check_parent_directory(meta_path)
        _check_overwrite(meta_path, overwrite)
        global_fields: Fields = {"core:datatype": stored_type.name, "core:sample_rate": float(sample_rate_hz)}
        global_fields["core:recorder"] = "radioscape"
        if description:
            global_fields["core:description"] = description
        if simulated:
            global_fields["radioscape:simulated"] = True
        capture = {"core:sample_start": 0} | ({"core:frequency": float(center_hz)} if center_hz else {})
        with (
            replace_atomically(meta_path) as temporary_meta_path,
            replace_atomically(meta_path.with_suffix(DATA_SUFFIX)) as temporary_data_path,
        ):
            sample_count = 0
            with temporary_data_path.open("wb") as file:
                for chunk in chunks:
                    for start in range(0, len(chunk), CACHE_CHUNK_SAMPLES):
                        file.write(_encode_samples(chunk[start : start + CACHE_CHUNK_SAMPLES], stored_type).data)
                    sample_count += len(chunk)
            annotation_fields = [encode_annotation(annotation, sample_count) for annotation in annotations]
            write_metadata(
                temporary_meta_path,
                conform_to_schema({"global": global_fields, "captures": [capture], "annotations": annotation_fields}),
            )
            _check_overwrite(meta_path, overwrite)  # another writer may have finished in the meantime
    return meta_path


def _check_overwrite(meta_path: Path, overwrite: bool) -> None:
    for path in (meta_path, meta_path.with_suffix(DATA_SUFFIX)):
        if not overwrite and os.path.lexists(path):
            raise InputError(f"{path.name!r} exists; choose another name, or give --overwrite (overwrite=True)")


def as_meta_path(path: Path) -> Path:
    """Return the metadata path for `path`, which is either file of a SigMF pair or their name without a suffix."""
    if path.name in ("", ".."):  # the suffix alone would make a hidden file
        raise InputError(f"{path}: it is a directory; give the recording a name in it")
    if path.suffix.lower() in (META_SUFFIX, DATA_SUFFIX, ".sigmf"):
        return path.with_suffix(META_SUFFIX)
    return Path(f"{path}{META_SUFFIX}")


def check_parent_directory(path: Path) -> None:
    """Raise InputError if the parent directory of `path` does not exist."""
    if not path.parent.is_dir():
        raise InputError("its directory does not exist")


def write_metadata(path: Path, metadata: Fields) -> None:
    """Write `metadata` to `path` as indented JSON."""
    path.write_bytes(orjson.dumps(metadata, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))


def _encode_samples(samples: NDArray[np.complex64], datatype: Datatype) -> NDArray[Any]:
    values = np.ascontiguousarray(samples, np.complex64).view(np.float32)
    if datatype.kind == "f":
        return values.astype(datatype.dtype, copy=False)
    if np.isnan(values).any():
        raise InputError(f"the samples hold NaN, which {datatype.name} cannot represent")
    full_scale = 2.0 ** (datatype.bits - 1)
    scaled_values = np.multiply(values, full_scale, dtype=np.float64 if datatype.bits == 32 else np.float32)
    if datatype.kind == "u":
        scaled_values += ZERO_AND_FULL_SCALE["uint8"][0] if datatype.bits == 8 else full_scale
    limits = np.iinfo(datatype.dtype)
    encoded_values: NDArray[Any] = np.rint(scaled_values, out=scaled_values).clip(
        limits.min, limits.max, out=scaled_values
    )
    return encoded_values.astype(datatype.dtype)


def write_annotations(
    recording: Recording, annotations: Iterable[Annotation], path: Path | None = None, *, overwrite: bool = False
) -> Path:
    """Write SigMF metadata that adds annotations to an existing recording, without modifying its files.

    Parameters
    ----------
    recording
        A recording from an uncompressed file. The annotations that the user wrote for it are retained.
    annotations
        The annotations to add.
    path
        The output file. The default is NAME.radioscape.sigmf-meta next to the samples. In another directory, a
        symbolic link to the samples is created.
    overwrite
        Replace any existing file. By default, only unmodified output of this function is replaced.

    Returns
    -------
    Path
        The metadata file.

    Raises
    ------
    InputError
        If SigMF cannot reference the samples, or `path` must not be replaced.
    """
    if recording.origin is None:
        raise InputError(
            f"{recording.name}: annotations need a file of samples that SigMF can reference, which a pipe, an array,"
            " a compressed archive, a .mat or .npz file or a 24-bit WAV is not"
        )
    data_path = recording.origin.data_path
    source_metadata = recording.origin.metadata
    path = _get_default_path(data_path) if path is None else as_meta_path(Path(path))
    global_fields = {
        key: value
        for key, value in source_metadata["global"].items()
        if key not in (_CHECKSUM_KEY, "core:metadata_only")
    }
    global_fields["core:dataset"] = data_path.name
    user_annotations = [
        fields for fields in source_metadata["annotations"] if fields.get("core:generator") != GENERATOR
    ]
    generated_annotations = [
        encode_annotation(annotation, recording.sample_count) | {"core:generator": GENERATOR}
        for annotation in annotations
    ]
    metadata = conform_to_schema(
        {
            "global": global_fields,
            "captures": source_metadata["captures"],
            "annotations": user_annotations + generated_annotations,
        }
    )
    with prefix_errors(path):
        try:
            metadata["global"][_CHECKSUM_KEY] = _compute_checksum(metadata)
        except orjson.JSONEncodeError:
            raise InputError("SigMF cannot hold a number of over 64 bits, or a name that is not Unicode") from None
        check_parent_directory(path)
        if not overwrite:
            _check_replaceable(path, data_path.name)
        _link_samples(path.with_name(data_path.name), data_path)
        with replace_atomically(path) as temporary_path:
            write_metadata(temporary_path, metadata)
    return path


def _get_default_path(data_path: Path) -> Path:
    # Any other suffix, such as ".001", is retained because it may distinguish two recordings.
    is_format_suffix = data_path.suffix.lower() in _FORMAT_SUFFIXES or find_datatype(data_path.suffix[1:])
    return data_path.with_name(f"{data_path.stem if is_format_suffix else data_path.name}.{GENERATOR}{META_SUFFIX}")


def _compute_checksum(metadata: Fields) -> str:
    return hashlib.sha256(orjson.dumps(metadata, option=orjson.OPT_SORT_KEYS)).hexdigest()


def _check_replaceable(path: Path, dataset_name: str) -> None:
    if not path.exists() and not path.is_symlink():
        if (sibling_path := path.with_suffix(DATA_SUFFIX)).exists() and sibling_path.name != dataset_name:
            raise InputError(f"the name conflicts with the data file {sibling_path.name!r}; choose another")
        return
    try:
        is_readable = path.is_file() and path.stat().st_size <= MAX_METADATA_BYTES
        existing_metadata = orjson.loads(path.read_bytes()) if is_readable else {}
        stored_checksum = existing_metadata["global"].pop(_CHECKSUM_KEY)
        is_unchanged = stored_checksum == _compute_checksum(existing_metadata)
    except (orjson.JSONDecodeError, AttributeError, KeyError, TypeError):
        raise InputError(
            "it exists and is not a file of Radioscape's annotations; move it, or give --overwrite"
        ) from None
    if not is_unchanged:
        raise InputError("it has been edited since Radioscape wrote it; move it, or give --overwrite")
    if existing_metadata["global"].get("core:dataset") != dataset_name:
        raise InputError("it holds the annotations of another recording; move it, or give --overwrite")


def _link_samples(link_path: Path, data_path: Path) -> None:
    """Link `link_path` to `data_path`, since SigMF can reference only a file in the metadata's directory."""
    if not link_path.exists():
        link_path.symlink_to(data_path)
    elif not link_path.samefile(data_path):
        raise InputError(f"its directory holds a different {link_path.name!r}; choose another directory")
