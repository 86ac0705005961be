"""The reader for a SigMF metadata file and its data file, with case-insensitive file lookup."""

import unicodedata
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from radioscape.errors import InputError
from radioscape.spectrum.recording.assembly import RecordingFormat, assemble_recording, resolve_sample_format
from radioscape.spectrum.recording.metadata import (
    DATA_SUFFIX,
    Fields,
    check_metadata_size,
    is_true,
    parse_metadata,
)
from radioscape.spectrum.recording.storage import create_file_dataset
from radioscape.spectrum.recording.types import Recording


def open_sigmf_pair(name: str, meta_path: Path, overrides: RecordingFormat) -> Recording:
    """Open the SigMF metadata file at `meta_path` and its data file."""
    if meta_path.exists() and not meta_path.is_file():
        raise InputError(f"{meta_path.name} is not a regular file")
    check_metadata_size(meta_path.stat().st_size)
    metadata, warnings = parse_metadata(meta_path.read_bytes())
    resolve_sample_format(metadata["global"], overrides)  # reports an unsupported type before a missing data file
    dataset_name = get_dataset_name(metadata["global"])
    sibling_path = find_sibling_file(meta_path, DATA_SUFFIX)
    data_path = _resolve_case_insensitively(meta_path.parent / dataset_name) if dataset_name else sibling_path
    if not data_path.exists() and sibling_path.exists():  # the pair has been renamed
        data_path = sibling_path
        warnings += (f"core:dataset {dataset_name!r:.80} is missing, so {sibling_path.name} is read",)
    if not data_path.is_file():
        if is_true(metadata["global"].get("core:metadata_only")):
            raise InputError("it is metadata only (core:metadata_only), with no samples")
        state = "not a regular file" if data_path.exists() else "missing"
        raise InputError(f"its data file {data_path.name!r} is {state}")
    return assemble_recording(name, create_file_dataset(data_path), metadata, overrides, warnings)


def get_dataset_name(global_fields: Fields) -> str:
    """Return `core:dataset`, or "" if it is absent. Raise InputError if it is outside the metadata's directory."""
    name = global_fields.get("core:dataset", "")
    if not isinstance(name, str) or "\0" in name:
        raise InputError("core:dataset is not a file name")
    path = PureWindowsPath(name)  # accepts both path separators
    if path.anchor or ".." in path.parts:
        raise InputError(f"core:dataset {name!r:.80} leads outside the metadata's directory")
    return "/".join(path.parts)


def fold_file_name(name: str) -> str:
    """Return a key that is equal for file names that Windows or macOS treats as identical."""
    return unicodedata.normalize("NFC", name).casefold()


def find_sibling_file(path: Path, suffix: str) -> Path:
    """Return `path` with `suffix` in the letter case that exists on disk. The stem is case-sensitive."""
    expected_path = path.with_suffix(suffix)
    matching_path = _resolve_case_insensitively(expected_path)
    return matching_path if matching_path.stem == expected_path.stem else expected_path


def _resolve_case_insensitively(path: Path) -> Path:
    with suppress(OSError):
        if not path.exists():
            name = fold_file_name(path.name)
            if len(matches := [entry for entry in path.parent.iterdir() if fold_file_name(entry.name) == name]) == 1:
                return matches[0]
    return path
