"""Readers for SigMF archives (tar, compressed tar or zip) and URH archives, without extraction to disk."""

import io
import lzma
import posixpath
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, cast

from radioscape.errors import InputError
from radioscape.spectrum.recording.assembly import RecordingFormat, assemble_recording
from radioscape.spectrum.recording.metadata import (
    DATA_SUFFIX,
    META_SUFFIX,
    check_metadata_size,
    parse_metadata,
)
from radioscape.spectrum.recording.plausibility import MAX_COMPRESSED_PROBE_BYTES
from radioscape.spectrum.recording.sigmf import fold_file_name, get_dataset_name
from radioscape.spectrum.recording.storage import ByteArray, Dataset, ReadBytes, create_file_dataset, read_exactly
from radioscape.spectrum.recording.types import Recording

MAX_MEMBERS = 10_000
MAX_ZIP_DIRECTORY_BYTES = 4 << 20
MAX_TAR_HEADER_BYTES = 16 << 10
# The limit on the uncompressed size is the larger of this and the archive's size times the maximum expansion.
MIN_UNPACK_LIMIT_BYTES = 512 << 20
# Zeros compress about 1,030-fold with deflate and 6,900-fold with xz, and a squelched capture approaches that.
MAX_EXPANSION = 1000
MAX_XZ_EXPANSION = 6000
_UNREADABLE_MESSAGE = "the archive is encrypted, or compressed by a method that cannot be read; unpack it first"
# tarfile and zipfile also raise built-in exceptions for corrupt headers.
_CORRUPTION_ERRORS = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, ValueError)


@dataclass(frozen=True)
class _Member:
    size_bytes: int
    open: Callable[[], IO[bytes]]
    start_byte: int | None = None  # the offset in the archive, if the member is stored uncompressed


_Members = Iterator[tuple[str, _Member]]


def open_archive(name: str, path: Path, overrides: RecordingFormat) -> Recording:
    """Open the first recording, by name, in the SigMF archive at `path`."""
    members: dict[str, _Member] = {}
    metadata_keys: list[str] = []
    first_metadata_key = ""
    metadata_bytes = b""
    leading_bytes_by_key: dict[
        str, ByteArray
    ] = {}  # of the first data file, so that validation needs no second decompression
    with _open_members(path) as member_iterator:
        for key, member in member_iterator:
            members[key] = member
            if "/._" in f"/{key}":  # an AppleDouble file, which macOS adds for each member
                continue
            if key.lower().endswith(META_SUFFIX):
                metadata_keys.append(key)
                if (
                    not first_metadata_key or key <= first_metadata_key
                ):  # read now: seeking backward in a compressed tar restarts decompression
                    check_metadata_size(member.size_bytes)
                    with member.open() as file:
                        first_metadata_key = key
                        metadata_bytes = read_exactly(file, member.size_bytes).tobytes()
            elif member.start_byte is None and key.lower().endswith(DATA_SUFFIX) and not leading_bytes_by_key:
                with member.open() as file:
                    leading_bytes_by_key[key] = read_exactly(file, min(member.size_bytes, MAX_COMPRESSED_PROBE_BYTES))
    if not metadata_keys:
        raise InputError(f"the archive holds no {META_SUFFIX} file: it is truncated, or is not SigMF")
    metadata, warnings = parse_metadata(metadata_bytes)

    stem = first_metadata_key[: -len(META_SUFFIX)]
    dataset_key = posixpath.join(posixpath.dirname(stem), get_dataset_name(metadata["global"]))
    keys = (
        [dataset_key]
        if dataset_key in members
        else [key for key in members if fold_file_name(key) == fold_file_name(dataset_key)]
    )
    keys += [key for key in members if key.startswith(stem) and key[len(stem) :].lower() == DATA_SUFFIX]
    if not keys:
        raise InputError(f"the archive holds no data file for {first_metadata_key!r:.80}")
    data_member = members[keys[0]]
    if data_member.start_byte is None:
        dataset = Dataset(
            data_member.size_bytes, partial(_open_compressed, path.absolute(), keys[0], leading_bytes_by_key)
        )
    else:
        dataset = create_file_dataset(path, data_member.start_byte, data_member.size_bytes)
    if metadata_keys[1:]:
        warnings += (f"only {first_metadata_key!r:.80}, the first of its {len(metadata_keys)} recordings, is read",)
    recording = assemble_recording(name, dataset, metadata, overrides, warnings)
    leading_bytes_by_key.clear()  # training keeps thousands of recordings open
    return recording


def open_urh_archive(name: str, path: Path, raw_format: RecordingFormat) -> Recording:
    """Open a .coco file, whose first member holds raw samples."""
    with _open_members(path) as member_iterator:
        key, member = next(((key, member) for key, member in member_iterator if key != "."), ("", None))
    if member is None:
        raise InputError("the URH archive holds no file")
    dataset = Dataset(member.size_bytes, partial(_open_compressed, path.absolute(), key, {}))
    return assemble_recording(name, dataset, {"global": {}, "captures": [], "annotations": []}, raw_format)


@contextmanager
def _open_compressed(path: Path, key: str, leading_bytes_by_key: dict[str, ByteArray]) -> Iterator[ReadBytes]:
    with _open_members(path) as member_iterator:
        member = next((member for name, member in member_iterator if name == key), None)
        if member is None:
            raise InputError("the archive changed while being read")
        with member.open() as file:

            def read_bytes(offset: int, size: int) -> ByteArray:
                if offset + size <= len(leading_bytes_by_key.get(key, ())):
                    return leading_bytes_by_key[key][offset : offset + size]
                file.seek(offset)
                return read_exactly(file, size)

            yield read_bytes


@contextmanager
def _open_members(path: Path) -> Iterator[_Members]:
    """Yield a lazy iterator over the archive's members, since advancing in a compressed tar requires decompression."""
    archive_bytes = path.stat().st_size
    with _SizeLimitedReader(path.open("rb", buffering=0)) as file:
        is_zip = file.read(4) == b"PK\3\4"
        file.seek(0)
        try:
            if is_zip:
                with zipfile.ZipFile(file) as zip_file:
                    yield _enforce_archive_limits(_iter_zip_members(zip_file), archive_bytes, MAX_EXPANSION)
            else:
                with tarfile.open(fileobj=file, tarinfo=_SizeLimitedTarInfo) as tar:
                    expansion = MAX_XZ_EXPANSION if isinstance(tar.fileobj, lzma.LZMAFile) else MAX_EXPANSION
                    yield _enforce_archive_limits(
                        _iter_tar_members(tar, is_compressed=tar.fileobj is not file), archive_bytes, expansion
                    )
                    # Reading to the end of the stream verifies its checksum.
                    if tar.fileobj is not file and tar.fileobj.tell() >= tar.offset - tarfile.BLOCKSIZE:
                        tar.fileobj.read(1 << 20)
        except InputError:
            raise
        except _CORRUPTION_ERRORS:
            raise InputError("the archive is truncated or damaged, or is not a tar or zip file") from None
        except RuntimeError:  # zipfile raises it for encryption and for unsupported compression
            raise InputError(_UNREADABLE_MESSAGE) from None


class _SizeLimitedReader(io.BufferedReader):
    """Limit the size of one read, since zipfile loads its entire directory before the entries can be counted."""

    def read(self, size: int | None = -1, /) -> bytes:
        if (size or 0) > MAX_ZIP_DIRECTORY_BYTES:
            raise InputError(f"the archive's directory is larger than the limit of {MAX_ZIP_DIRECTORY_BYTES >> 20} MiB")
        return super().read(size)


class _SizeLimitedTarInfo(tarfile.TarInfo):
    """Limit the size of long names and extended headers, which tarfile loads into memory at their declared size."""

    def _proc_member(self, tar: tarfile.TarFile) -> Any:  # tarfile's hook for subclasses
        if self.size < 0:
            raise tarfile.ReadError
        if self.size > MAX_TAR_HEADER_BYTES and not self.isfile():
            raise InputError(f"a header in the archive is larger than the limit of {MAX_TAR_HEADER_BYTES >> 10} KiB")
        return super()._proc_member(tar)  # type: ignore[misc]


def _enforce_archive_limits(members: _Members, archive_bytes: int, max_expansion: int) -> _Members:
    """Yield `members` with normalized names, checking their count and declared sizes before decompressing any."""
    unpacked_bytes = 0
    max_bytes = max(MIN_UNPACK_LIMIT_BYTES, max_expansion * archive_bytes)
    for member_count, (name, member) in enumerate(members, 1):
        if member_count > MAX_MEMBERS:
            raise InputError(f"the archive has more than the limit of {MAX_MEMBERS:,} members")
        if member.size_bytes < 0:
            raise tarfile.ReadError
        unpacked_bytes += member.size_bytes
        if unpacked_bytes > max_bytes:
            raise InputError(
                f"the archive unpacks to more than the limit of {MIN_UNPACK_LIMIT_BYTES >> 20} MiB or"
                f" {max_expansion:,} times its size; unpack it first"
            )
        yield posixpath.normpath(name.replace("\\", "/")), member  # PowerShell writes backslashes


def _iter_zip_members(zip_file: zipfile.ZipFile) -> _Members:
    for info in zip_file.infolist():
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # others use unbounded memory
            raise InputError(_UNREADABLE_MESSAGE)
        yield info.filename, _Member(info.file_size, partial(zip_file.open, info))


def _iter_tar_members(tar: tarfile.TarFile, is_compressed: bool) -> _Members:
    """Yield the members of `tar`. Directories and links have an empty name, so that they count toward the limits."""
    for info in tar:
        start_byte = None if is_compressed or info.issparse() else info.offset_data
        opener = cast(Callable[[], IO[bytes]], partial(tar.extractfile, info))
        yield info.name if info.isfile() else "", _Member(info.size, opener, start_byte)
