"""The reader for two-channel WAV and RF64. It parses only the header, so the samples can be memory-mapped."""

import re
import struct
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import IO

from radioscape.errors import InputError
from radioscape.spectrum.recording.assembly import RecordingFormat, assemble_recording
from radioscape.spectrum.recording.raw_files import parse_wav_name_center_hz
from radioscape.spectrum.recording.storage import Datatype, create_file_dataset
from radioscape.spectrum.recording.types import Recording

# WAVE format tags.
_PCM = 1
_FLOAT = 3
_EXTENSIBLE = 0xFFFE
_KIND_BY_ENCODING_AND_BITS = {
    (_PCM, 8): "u",
    (_PCM, 16): "i",
    (_PCM, 24): "i",
    (_PCM, 32): "i",
    (_FLOAT, 32): "f",
    (_FLOAT, 64): "f",
}
_UNFINISHED_SIZES = (0, 0x7FFF_FFFF, 0xFFFF_FFFF)
MAX_CHUNKS = 1000
_RIFF_HEADER_BYTES = 12
_TRAILING_TAG = re.compile(rb"LIST|auxi|id3 |ID3[ \x02-\x04]")
_ID3V1_BYTES = 128
_MAX_PADDING_BYTES = 512  # a disk sector, which also covers an ID3v1 tag


def open_wav(name: str, path: Path, overrides: RecordingFormat) -> Recording:
    """Open a WAV file whose two channels are I and Q."""
    with path.open("rb") as file:
        file.seek(_RIFF_HEADER_BYTES)
        chunks, size_bytes = _read_header_chunks(file)
        start_byte = file.tell()
    datatype, rate_hz = _parse_format(chunks.get(b"fmt ", b""))

    warnings: tuple[str, ...] = ()
    available_bytes = path.stat().st_size - start_byte
    if size_bytes == 0xFFFF_FFFF and b"ds64" in chunks:
        size_bytes = int.from_bytes(chunks[b"ds64"][8:16], "little")
    else:
        size_bytes += max(available_bytes - size_bytes, 0) >> 32 << 32  # the size wraps in a plain WAV of over 4 GB
    if size_bytes in _UNFINISHED_SIZES:
        size_bytes = available_bytes - available_bytes % datatype.sample_bytes
        warnings = ("its WAV header states no length, so it is read to the end",)
    if size_bytes > available_bytes:
        raise InputError(
            f"truncated: its header declares {size_bytes:,} bytes of samples, and {available_bytes:,} follow"
        )
    extra_bytes = available_bytes - size_bytes
    end_byte = start_byte + size_bytes + size_bytes % 2
    if extra_bytes >= datatype.sample_bytes and not _is_metadata(path, end_byte):
        size_bytes = available_bytes - available_bytes % datatype.sample_bytes
        warnings = (
            f"the length in its WAV header is stale, so the {extra_bytes:,} bytes after it are read as samples",
        )
    elif unread_bytes := _count_appended_bytes(path, end_byte):
        warnings += (f"the {unread_bytes:,} bytes after its last chunk are not read; they may be another recording",)

    capture = {}
    if center_hz := _parse_center_hz(chunks.get(b"auxi", b""), parse_wav_name_center_hz(path)):
        capture["core:frequency"] = center_hz
    metadata = {"global": {"core:sample_rate": rate_hz}, "captures": [capture], "annotations": []}
    overrides = replace(overrides, datatype=overrides.datatype or datatype)
    recording = assemble_recording(
        name, create_file_dataset(path, start_byte, size_bytes), metadata, overrides, warnings
    )
    return replace(recording, start_time=_parse_start_time(chunks.get(b"auxi", b"")))


def _is_metadata(path: Path, offset: int) -> bool:
    """Test whether a RIFF chunk or an ID3 tag starts at this offset, as opposed to more samples."""
    remaining_bytes = path.stat().st_size - offset
    with path.open("rb") as file:
        file.seek(offset)
        header = file.read(8)
    if _TRAILING_TAG.match(header) or (header.startswith(b"TAG") and remaining_bytes == _ID3V1_BYTES):
        return True
    has_chunk_id = bool(re.match(rb"[\w ]{4}", header))
    return has_chunk_id and 8 + int.from_bytes(header[4:], "little") <= remaining_bytes


def _count_appended_bytes(path: Path, offset: int) -> int:
    """Return the size of whatever follows the metadata chunks at this offset, such as a second WAV file."""
    file_bytes = path.stat().st_size
    with path.open("rb") as file:
        for _ in range(MAX_CHUNKS):
            if file_bytes - offset <= _MAX_PADDING_BYTES:
                break
            file.seek(offset)
            tag, size = struct.unpack("<4sI", file.read(8))
            if tag.startswith(b"ID3") and tag != b"ID3 ":  # a bare tag, which has its own size format
                break
            if tag in (b"RIFF", b"RF64", b"data") or not _is_metadata(path, offset):
                return file_bytes - offset
            offset += 8 + size + size % 2
    return 0


def _parse_start_time(auxi: bytes) -> datetime | None:
    """Parse the Windows SYSTEMTIME, in UTC, that starts a binary auxi chunk."""
    with suppress(struct.error, ValueError):
        year, month, _, day, hour, minute, second, millisecond = struct.unpack_from("<8H", auxi)
        if year > 1970:
            return datetime(year, month, day, hour, minute, second, 1000 * millisecond, UTC)
    return None


def _read_header_chunks(file: IO[bytes]) -> tuple[dict[bytes, bytes], int]:
    """Read up to the samples. Return the first bytes of each preceding chunk by tag, and the declared data size."""
    chunks: dict[bytes, bytes] = {}
    for _ in range(MAX_CHUNKS):
        header = file.read(8)
        if len(header) < 8:
            raise InputError("truncated or damaged: the WAV file has no data chunk")
        tag, size = struct.unpack("<4sI", header)
        if tag == b"data":
            return chunks, size
        chunks[tag] = file.read(min(size, 64))
        file.seek(size + size % 2 - len(chunks[tag]), 1)
    raise InputError(f"damaged: the WAV file has no data chunk within the limit of {MAX_CHUNKS:,} chunks")


def _parse_format(chunk: bytes) -> tuple[Datatype, int]:
    if len(chunk) < 16:
        raise InputError("the WAV header has no format chunk")
    encoding, channel_count, rate_hz, _, _, bits = struct.unpack_from("<HHIIHH", chunk)
    if encoding == _EXTENSIBLE:
        encoding = int.from_bytes(chunk[24:26], "little")
    if channel_count == 1:
        raise InputError("the samples are real-valued (one channel); two channels, I and Q, are needed")
    if channel_count != 2:
        raise InputError(f"it has {channel_count} channels; two, I and Q, are needed")
    bits = -(-bits // 8) * 8  # 12-bit samples are left-justified in 16 bits
    if (encoding, bits) not in _KIND_BY_ENCODING_AND_BITS:
        raise InputError(f"WAV encoding {encoding} with {bits} bits cannot be read; PCM or float is needed")
    return Datatype(_KIND_BY_ENCODING_AND_BITS[encoding, bits], bits), rate_hz


def _parse_center_hz(auxi: bytes, name_center_hz: float | None) -> float | None:
    """Return the center frequency in a binary `auxi` chunk, or else `name_center_hz` from the file name."""
    # The chunk starts with two 16-byte times. SDR Console writes XML instead, which fails the check of the month.
    if len(auxi) < 36 or int.from_bytes(auxi[2:4], "little") > 12 or (name_center_hz or 0) >= 2**32:
        return name_center_hz
    return float(int.from_bytes(auxi[32:36], "little")) or name_center_hz
