"""Format detection, and dispatch to the reader for a recording's format."""

import io
import stat
import sys
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from radioscape.errors import InputError, make_type_error
from radioscape.spectrum.recording import containers
from radioscape.spectrum.recording.arrays import SWAP_IQ_KEY, check_tuning, from_samples, swap_recording_iq
from radioscape.spectrum.recording.assembly import RecordingFormat
from radioscape.spectrum.recording.metadata import DATA_SUFFIX, META_SUFFIX, is_true
from radioscape.spectrum.recording.raw_files import (
    check_extension,
    open_pipe,
    open_raw,
    open_sdrangel,
    parse_raw_name,
    resolve_raw_format,
)
from radioscape.spectrum.recording.sigmf import find_sibling_file, open_sigmf_pair
from radioscape.spectrum.recording.storage import parse_datatype, prefix_errors
from radioscape.spectrum.recording.types import Recording
from radioscape.spectrum.recording.wav import open_wav

RecordingInput: TypeAlias = Recording | NDArray[Any] | str | Path

ARCHIVE_SUFFIXES = (".sigmf", ".sigmf.gz", ".sigmf.xz", ".sigmf.zip")


def open_recording(
    source: str | Path,
    *,
    datatype: str | None = None,
    sample_rate_hz: float | None = None,
    center_hz: float | None = None,
    swap_iq: bool = False,
    variable: str | None = None,
) -> Recording:
    """Open a SigMF, WAV, NumPy, MATLAB, SDRangel, PortaPack, URH or raw recording.

    Parameters
    ----------
    source
        A path, or "-" for standard input.
    datatype
        The sample type, such as "ci16_le" or "hackrf". A NumPy, MATLAB or SDRangel header takes precedence.
    sample_rate_hz, center_hz
        Override the file's values. A center frequency of 0 means unknown.
    swap_iq
        Exchange I and Q, to correct a mirrored spectrum.
    variable
        The array to read from a .mat or .npz file that holds several.

    Returns
    -------
    Recording

    Raises
    ------
    InputError
        Here or while blocks are read, with one line that names the file and the cause.
    """
    if not isinstance(source, str | PathLike):
        raise make_type_error("source", "a str or a Path", source)
    name = "standard input" if str(source) == "-" else str(source)
    with prefix_errors(name):
        check_tuning(sample_rate_hz, center_hz)
        overrides = RecordingFormat(
            None if datatype is None else parse_datatype(datatype),
            None if sample_rate_hz is None else float(sample_rate_hz),
            None if center_hz is None else float(center_hz),
        )
        if str(source) == "-":
            raw_format = resolve_raw_format(overrides, RecordingFormat())
            recording = open_pipe(name, _open_standard_input(), *raw_format)
        else:
            recording = _open_path(name, _resolve_sigmf_stem(Path(source)), overrides, variable)
    if swap_iq or (recording.origin and is_true(recording.origin.metadata["global"].get(SWAP_IQ_KEY))):
        return swap_recording_iq(recording)
    return recording


def convert_to_recording(
    recording: RecordingInput, sample_rate_hz: float | None = None, center_hz: float | None = None
) -> Recording:
    """Return a `Recording` unchanged, open a path, or wrap an array. Raise TypeError for any other type."""
    if isinstance(recording, Recording):
        if sample_rate_hz is not None or center_hz is not None:
            raise TypeError("sample_rate_hz and center_hz apply to an array or a path; a Recording has its own")
        return recording
    if isinstance(recording, str | PathLike):
        return open_recording(recording, sample_rate_hz=sample_rate_hz, center_hz=center_hz)
    if not isinstance(recording, np.ndarray):
        raise make_type_error("recording", "a Recording, a NumPy array of I/Q samples or a path", recording)
    if sample_rate_hz is None:
        raise TypeError("sample_rate_hz is required when recording is an array")
    return from_samples(recording, sample_rate_hz, center_hz)


def _open_standard_input() -> io.RawIOBase:
    if sys.stdin is None or sys.stdin.isatty():
        raise InputError("expected a pipe or a redirected file")
    try:
        return io.FileIO(sys.stdin.fileno(), closefd=False)
    except io.UnsupportedOperation:  # sys.stdin is an in-memory stream, which has the same read interface
        return sys.stdin.buffer  # type: ignore[return-value]


def _resolve_sigmf_stem(path: Path) -> Path:
    """Return the SigMF file for a `path` that lacks its suffix, or else `path` unchanged."""
    if path.name and (path.is_dir() or not path.exists()):
        # Tab completion stops at the common prefix of the two names of a pair.
        stem = path.name.removesuffix(".sigmf-").removesuffix(".")
        for suffix in (META_SUFFIX, *ARCHIVE_SUFFIXES):
            candidate_path = Path(path.parent, stem + suffix)
            if (matching_path := find_sibling_file(candidate_path, candidate_path.suffix)).is_file():
                return matching_path
    return path


def _open_path(name: str, path: Path, overrides: RecordingFormat, variable: str | None) -> Recording:
    file_status = path.stat()
    suffix = path.suffix.lower()
    if stat.S_ISDIR(file_status.st_mode):
        raise InputError("it is a directory; name the recordings in it")
    if suffix == META_SUFFIX:
        return open_sigmf_pair(name, path, overrides)
    if not stat.S_ISREG(file_status.st_mode):
        check_extension(path, overrides.datatype)
        raw_format = resolve_raw_format(overrides, parse_raw_name(path))
        return open_pipe(name, io.FileIO(path), *raw_format)
    if file_status.st_size == 0:
        raise InputError("empty: it holds no samples")
    if suffix == DATA_SUFFIX:
        if (meta_path := find_sibling_file(path, META_SUFFIX)).exists():
            return open_sigmf_pair(name, meta_path, overrides)
        if not (overrides.datatype and overrides.sample_rate_hz):
            raise InputError(f"its metadata {meta_path.name!r} is missing; restore it, or give --datatype and --rate")
    if suffix == ".sigmf-collection":
        raise InputError("it is a SigMF collection; name the recordings in it")
    if path.name.lower().endswith(ARCHIVE_SUFFIXES):
        from radioscape.spectrum.recording.archives import open_archive  # the decompressors slow start-up

        return open_archive(name, path, overrides)
    if suffix == ".coco":
        from radioscape.spectrum.recording.archives import open_urh_archive

        return open_urh_archive(name, path, RecordingFormat(*resolve_raw_format(overrides, parse_raw_name(path))))
    return _open_by_header(name, path, overrides, variable)


def _open_by_header(name: str, path: Path, overrides: RecordingFormat, variable: str | None) -> Recording:
    with path.open("rb") as file:
        head = file.read(containers.HEAD_BYTES)
    format_name, _ = containers.identify_format(head)
    suffix = path.suffix.lower()
    if format_name == containers.WAV:
        return open_wav(name, path, overrides)
    if format_name == containers.SDRANGEL:
        return open_sdrangel(name, path, head, overrides)
    is_npz = format_name == containers.ZIP and suffix == ".npz"
    is_matlab = format_name == containers.MATLAB or (not format_name and suffix == ".mat")  # v4 has no signature
    if format_name == containers.NUMPY or is_npz or is_matlab:
        from radioscape.spectrum.recording.array_files import open_mat, open_npy, open_npz  # zipfile slows start-up

        if format_name == containers.NUMPY:
            return open_npy(name, path, overrides)
        return (open_npz if is_npz else open_mat)(name, path, overrides, variable)
    containers.reject_container(head)
    if suffix == ".wav":
        raise InputError("it has no WAV header (RIFF or RF64)")
    if suffix == ".sdriq" and not (overrides.datatype and overrides.sample_rate_hz):
        raise InputError("the SDRangel header is damaged or has no CRC; give --datatype and --rate to read it as raw")
    return open_raw(name, path, overrides)
