"""The archive format of maps and trackers: a versioned zip of arrays and JSON metadata. Loading never runs code."""

import io
import json
import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from radioscape._core.filesystem import replace_atomically
from radioscape.errors import InputError, make_type_error

NamedArrays = dict[str, NDArray[Any]]
MAX_BYTES = 2**30  # of a file, and of its uncompressed content
MAX_METADATA_BYTES = 2**24
MAX_MEMBERS = 10_000
_MAX_EMPTY_ARRAY_EXTENT = 2**24  # product of the nonzero dimensions of an empty array, such as (frames, 0)
_METADATA_MEMBER = "about.json"
_DIRECTORY_ENTRY_SIGNATURE = b"PK\x01\x02"  # starts each entry of a zip's central directory
_CORRUPTION_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    tokenize.TokenError,
    ArithmeticError,
    AttributeError,
    EOFError,
    LookupError,
    MemoryError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
)


def pack_archive(kind: str, version: int, metadata: Mapping[str, Any], arrays: NamedArrays) -> bytes:
    """Return a zip of `metadata` as `about.json` and one .npy member per array. The output is deterministic."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        metadata_json = json.dumps({"kind": kind, "format": version, **metadata})
        archive.writestr(zipfile.ZipInfo(_METADATA_MEMBER), metadata_json, zipfile.ZIP_DEFLATED)
        for name, array in arrays.items():
            member = io.BytesIO()
            np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), member.getbuffer(), zipfile.ZIP_DEFLATED, 1)
        _check_size(archive, f"the {kind}", MAX_BYTES)  # `unpack_archive` would reject a larger archive
    return buffer.getvalue()


@contextmanager
def unpack_archive(
    data: bytes, kind: str, version: int, name: str, max_bytes: int = MAX_BYTES
) -> Iterator[tuple[dict[str, Any], NamedArrays]]:
    """Yield the metadata and arrays of the archive in `data`. `name` identifies it in error messages.

    Raise InputError for another `kind` or a format newer than `version`. Parsing and lookup errors in the caller's
    block are also raised as InputError, since they indicate a corrupt archive.
    """
    if (
        data.count(_DIRECTORY_ENTRY_SIGNATURE) > MAX_MEMBERS
    ):  # checked first, since zipfile creates an object per member
        raise InputError(f"{name}: the archive has more than {MAX_MEMBERS:,} members, which is the limit")
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            _check_size(archive, name, max_bytes)
            metadata = json.loads(archive.open(_METADATA_MEMBER).read(MAX_METADATA_BYTES))
            if metadata["kind"] != kind:
                raise InputError(f"{name}: it is a {str(metadata['kind'])[:20]}, not a {kind}")
            if metadata["format"] > version:
                raise InputError(
                    f"{name}: it is a {kind} of format {metadata['format']}, which needs a newer Radioscape"
                )
            members = [member for member in archive.infolist() if member.filename != _METADATA_MEMBER]
            yield metadata, {member.filename.removesuffix(".npy"): _read_array(archive, member) for member in members}
    except InputError:
        raise
    except _CORRUPTION_ERRORS as error:
        raise InputError(f"{name}: it is not a Radioscape {kind}, or it is damaged") from error


def write_file(data: bytes, path: Path | str) -> None:
    """Write `data` to `path` atomically."""
    with replace_atomically(Path(path)) as temporary_path:
        temporary_path.write_bytes(data)


def read_file(path: Path | str) -> bytes:
    """Return the content of the file or pipe at `path`. Raise InputError if it is unreadable or exceeds `MAX_BYTES`."""
    if not isinstance(path, str | PathLike):
        raise make_type_error("path", "a str or a Path", path)
    try:
        with Path(path).open("rb") as file:
            # `read` preallocates the requested size. A pipe reports no size, so it is read in chunks.
            size_bytes = Path(path).stat().st_size
            chunks: list[bytes] = []
            remaining_bytes = MAX_BYTES if size_bytes <= MAX_BYTES else -1
            while remaining_bytes >= 0:
                if not (chunk := file.read(2**20 if chunks else max(size_bytes, 1))):
                    return b"".join(chunks)
                chunks.append(chunk)
                remaining_bytes -= len(chunk)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    raise InputError(f"{path}: the file is larger than {MAX_BYTES >> 20} MB, which is the limit")


def add_prefix(prefix: str, arrays: NamedArrays) -> NamedArrays:
    """Return `arrays` with each name changed to `prefix/name`."""
    return {f"{prefix}/{name}": array for name, array in arrays.items()}


def select_prefix(prefix: str, arrays: NamedArrays) -> NamedArrays:
    """Return the arrays whose names start with `prefix/`, without that prefix. This inverts `add_prefix`."""
    return {name.removeprefix(f"{prefix}/"): array for name, array in arrays.items() if name.startswith(f"{prefix}/")}


def _check_size(archive: zipfile.ZipFile, name: str, max_bytes: int) -> None:
    members = archive.infolist()
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
        raise ValueError("members must be stored or deflated: other methods have no bound on the unpacked size")
    if sum(member.file_size for member in members) > max_bytes:
        raise InputError(f"{name}: the archive unpacks to more than {max_bytes >> 20} MB, which is the limit")
    if archive.getinfo(_METADATA_MEMBER).file_size > MAX_METADATA_BYTES:
        raise InputError(f"{name}: the metadata is larger than {MAX_METADATA_BYTES >> 20} MB, which is the limit")


def _read_array(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> NDArray[Any]:
    """Read an array of native numbers or text. NumPy allocates the size in the header, so that is validated first."""
    with archive.open(member) as file:
        if np.lib.format.read_magic(file) != (1, 0):
            raise ValueError(f"{member.filename} must have .npy format 1.0")
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        if dtype.char not in "?bBhHiIlLqQefdFDU" or not dtype.isnative or not dtype.itemsize:
            raise ValueError(f"{member.filename} must hold native numbers or text, got dtype {dtype}")
        has_matching_size = math.prod(shape) * dtype.itemsize == member.file_size - file.tell()
        if not has_matching_size or math.prod(filter(None, shape)) > max(member.file_size, _MAX_EMPTY_ARRAY_EXTENT):
            raise ValueError(f"{member.filename} has shape {shape}, which does not match its {member.file_size} bytes")
        file.seek(0)
        return np.lib.format.read_array(file, allow_pickle=False)


def validate_array(
    array: NDArray[Any],
    *shape: int,
    value_range: tuple[float, float] = (-1e6, 1e6),
    dtype: DTypeLike = np.float32,
    allow_nan: bool = False,
) -> NDArray[Any]:
    """Return `array` as C-contiguous `dtype`, after checking that it has `shape` and values in `value_range`.

    Compiled code does not check the shapes of loaded arrays, and the tracking filter does not check their values.
    Raise ValueError or TypeError, which `unpack_archive` reports as a corrupt archive.
    """
    values = array[~np.isnan(array)] if allow_nan else array
    min_value, max_value = map(np.float64, value_range)
    if array.shape != shape or not ((values >= min_value) & (values <= max_value)).all():
        raise ValueError(
            f"expected an array of shape {shape} with values in {value_range}, got one of shape {array.shape}"
        )
    return array.astype(dtype, "C", "same_kind", copy=False)
