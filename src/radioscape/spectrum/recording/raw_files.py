"""Readers for raw samples in files and pipes.

The format is taken from the user's options, the file name, PortaPack's metadata file or SDRangel's header.
"""

import io
import re
import select
import struct
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from radioscape.errors import InputError
from radioscape.spectrum.recording.assembly import (
    SAMPLE_BITS_KEY,
    RecordingFormat,
    assemble_recording,
    assemble_with_header,
)
from radioscape.spectrum.recording.containers import HEAD_BYTES, reject_container
from radioscape.spectrum.recording.metadata import Fields, coerce_number, get_number_field
from radioscape.spectrum.recording.plausibility import PROBE_SAMPLES, check_leading_samples
from radioscape.spectrum.recording.sigmf import find_sibling_file
from radioscape.spectrum.recording.storage import (
    BLOCK_SAMPLES,
    ByteArray,
    Datatype,
    create_file_dataset,
    decode_stored_values,
    find_datatype,
    prefix_block_errors,
    to_iq_samples,
)
from radioscape.spectrum.recording.types import Block, Recording

_GQRX_NAME = re.compile(r"gqrx_(\d{8}_\d{6})_(\d+)_(\d+)_fc\b", re.IGNORECASE)
_RTL_433_NAME = re.compile(r"_(\d+(?:\.\d+)?)M_(\d+(?:\.\d+)?)k\.", re.IGNORECASE)
_URH_NAME = re.compile(r"-(\d+(?:[_.,]\d+)?)([kMG]?)Hz-(\d+(?:[_.,]\d+)?)([kMG]?)Sps(?=[-_. ])", re.IGNORECASE)
_FREQUENCY_IN_NAME = re.compile(r"(?<=_)(\d+(?:\.\d+)?)([kM]?)Hz(?=[_.])", re.IGNORECASE)
_SI_PREFIX_EXPONENTS = {"": 0, "k": 3, "m": 6, "g": 9}
_MIN_CENTER_HZ = 130e6  # a lower frequency in a file name may be a sample rate or a bandwidth
_WAV_RECORDER_PREFIXES = ("sdrsharp_", "sdruno_", "hdsdr_", "sdrconnect_", "baseband_")

# Universal Radio Hacker (URH) counts the bits of I and Q together, so these extensions are easy to misread.
_URH_INTEGER_TYPES = {".complex16s": "ci8", ".complex16u": "cu8", ".complex32s": "ci16", ".complex32u": "cu16"}
PORTAPACK_TYPES = {".c8": "ci8", ".c16": "ci16"}
_EXTENSION_TYPES = _URH_INTEGER_TYPES | PORTAPACK_TYPES | {".complex": "cf32", ".coco": "cf32"}
_PACKED_EXTENSION = re.compile(r"\.(?:c[siu]|[su]c)(4|12|24)", re.IGNORECASE)

_MAX_PORTAPACK_METADATA_BYTES = 4096  # it has at most five short lines
# Sample rate, center frequency, start time, bits per component, filler and CRC: SDRangel's FileRecord::Header.
_SDRANGEL_HEADER = struct.Struct("<IQQIII")
_MIN_MILLISECOND_TIMESTAMP = 10**11  # early SDRangel versions wrote seconds; this is 1973 in milliseconds
_MAX_TIMESTAMP_S = 2**33  # the year 2242

_PIPE_BLOCK_BYTES = 1 << 23
_MAX_PIPE_LATENCY_S = 0.05
_MIN_IDENTIFIED_BYTES = 64  # fewer bytes of samples could all be printable by chance


def parse_raw_name(path: Path) -> RecordingFormat:
    """Return the type from the extension, and the rate and frequency from a Gqrx, rtl_433 or URH name."""
    datatype = find_datatype(_EXTENSION_TYPES.get(path.suffix.lower(), path.suffix[1:]))
    if match := _GQRX_NAME.search(path.name):
        return RecordingFormat(datatype or Datatype("f", 32), float(match[3]) or None, float(match[2]))
    if match := _RTL_433_NAME.search(path.name):
        return RecordingFormat(datatype, _parse_hertz(match[2], "k") or None, _parse_hertz(match[1], "M"))
    if match := _URH_NAME.search(path.name):
        return RecordingFormat(datatype, _parse_hertz(match[3], match[4]) or None, _parse_hertz(match[1], match[2]))
    return RecordingFormat(datatype)


def parse_name_start_time(path: Path) -> datetime | None:
    """Return the time in a Gqrx name, which is UTC. Other recorders' names have a local time with no zone."""
    with suppress(ValueError):
        if match := _GQRX_NAME.search(path.name):
            return datetime.strptime(match[1], "%Y%m%d_%H%M%S").replace(tzinfo=UTC)
    return None


def check_extension(path: Path, datatype: Datatype | None) -> tuple[str, ...]:
    """Compare the `--datatype` option with the extension. Raise InputError, or return any warning."""
    if match := _PACKED_EXTENSION.fullmatch(path.suffix):
        raise InputError(
            f"the extension {path.suffix} means packed {match[1]}-bit samples, which cannot be read;"
            " convert them to ci16, or rename the file if they are not packed"
        )
    extension_type = parse_raw_name(path).datatype
    if not datatype or not extension_type or datatype.sample_bytes == extension_type.sample_bytes:
        return ()
    if path.suffix.lower() in _URH_INTEGER_TYPES:
        raise InputError(
            f"the URH extension {path.suffix} means {extension_type.name} ({extension_type.bits} bits for each of"
            f" I and Q), not {datatype.name}; omit --datatype, or rename the file"
        )
    return (f"its name means {extension_type.name}, but it is read as {datatype.name} because of --datatype",)


def parse_wav_name_center_hz(path: Path) -> float | None:
    """Return the center frequency in an SDR#, SDRuno, HDSDR or SDR++ file name, or None."""
    matches = _FREQUENCY_IN_NAME.findall(path.name)
    if len(matches) != 1:
        return None
    center_hz = _parse_hertz(*matches[0])
    return center_hz if center_hz >= _MIN_CENTER_HZ or path.name.lower().startswith(_WAV_RECORDER_PREFIXES) else None


def _parse_hertz(number: str, prefix: str) -> float:
    return float(f"{re.sub('[_,]', '.', number)}e{_SI_PREFIX_EXPONENTS[prefix.lower()]}")


def resolve_raw_format(overrides: RecordingFormat, defaults: RecordingFormat) -> tuple[Datatype, float, float | None]:
    """Return the sample type, rate and center frequency, or raise InputError naming the missing options."""
    datatype = overrides.datatype or defaults.datatype
    sample_rate_hz = overrides.sample_rate_hz or defaults.sample_rate_hz
    center_hz = defaults.center_hz if overrides.center_hz is None else overrides.center_hz
    if datatype and sample_rate_hz:
        return datatype, sample_rate_hz, center_hz or None
    missing_options = [] if datatype else ["--datatype (cf32 for GNU Radio, sc16 for UHD, hackrf, rtlsdr, ...)"]
    missing_options += [] if sample_rate_hz else ["--rate (samples per second)"]
    raise InputError(f"raw samples have no metadata; give {' and '.join(missing_options)}")


def open_raw(name: str, path: Path, overrides: RecordingFormat) -> Recording:
    """Open a file of headerless samples."""
    warnings = check_extension(path, overrides.datatype)
    defaults = parse_raw_name(path)
    global_fields: Fields = {}
    if path.suffix.lower() in PORTAPACK_TYPES:
        fields = _read_portapack_metadata(path)
        defaults = replace(
            defaults,
            sample_rate_hz=_get_positive_field(fields, "sample_rate") or defaults.sample_rate_hz,
            center_hz=_get_positive_field(fields, "center_frequency") or defaults.center_hz,
        )
        coordinates = [coerce_number(fields.get(key)) for key in ("longitude", "latitude")]
        if None not in coordinates and any(coordinates):
            global_fields["core:geolocation"] = {"type": "Point", "coordinates": coordinates}
    metadata = {"global": global_fields, "captures": [], "annotations": []}
    recording = assemble_recording(
        name, create_file_dataset(path), metadata, RecordingFormat(*resolve_raw_format(overrides, defaults)), warnings
    )
    return replace(recording, start_time=parse_name_start_time(path))


def _read_portapack_metadata(path: Path) -> Fields:
    metadata_path = find_sibling_file(path, ".TXT")
    if not metadata_path.is_file():
        return {}
    with metadata_path.open(encoding="utf-8-sig", errors="replace") as file:
        lines = file.read(_MAX_PORTAPACK_METADATA_BYTES).splitlines()
    return {key.strip(): value.strip() for key, _, value in (line.partition("=") for line in lines)}


def _get_positive_field(fields: Fields, key: str) -> float | None:
    value = get_number_field(fields, key)
    return value if value and value > 0 else None


def open_sdrangel(name: str, path: Path, head: bytes, overrides: RecordingFormat) -> Recording:
    """Open an .sdriq file whose header, at the start of `head`, has a valid CRC."""
    sample_rate_hz, center_hz, timestamp, sample_bits, _, _ = _SDRANGEL_HEADER.unpack_from(head)
    if sample_bits not in (16, 24):
        raise InputError(f"the SDRangel header states {sample_bits} bits per sample; 16 or 24 are needed")
    header = RecordingFormat(Datatype("i", 16 if sample_bits == 16 else 32), float(sample_rate_hz), float(center_hz))
    timestamp_s = timestamp / 1e3 if timestamp >= _MIN_MILLISECOND_TIMESTAMP else timestamp
    capture = {}
    if timestamp_s < _MAX_TIMESTAMP_S:
        capture["core:datetime"] = datetime.fromtimestamp(timestamp_s, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    dataset = create_file_dataset(path, _SDRANGEL_HEADER.size, path.stat().st_size - _SDRANGEL_HEADER.size)
    return assemble_with_header(name, dataset, header, overrides, {SAMPLE_BITS_KEY: sample_bits}, capture)


def open_pipe(
    name: str, pipe: io.RawIOBase, datatype: Datatype, sample_rate_hz: float, center_hz: float | None
) -> Recording:
    """Open raw samples from `pipe`, blocking until the first few thousand are validated. `pipe` is closed at EOF."""
    _enlarge_pipe_buffer(pipe)
    chunks = _read_aligned_chunks(pipe, datatype.sample_bytes)
    leading_chunks: list[ByteArray] = []
    for chunk in chunks:
        leading_chunks.append(chunk.copy())
        if (
            len(leading_chunks) == 1 and len(chunk) >= _MIN_IDENTIFIED_BYTES
        ):  # before a short input is reported as truncated
            reject_container(chunk[:HEAD_BYTES].tobytes())
        if sum(map(len, leading_chunks)) >= PROBE_SAMPLES * datatype.sample_bytes:
            break
    if not leading_chunks:
        raise InputError("empty: it holds no samples")
    gain, warnings = check_leading_samples(decode_stored_values(np.concatenate(leading_chunks), datatype), datatype)

    def iter_blocks() -> Iterator[Block]:
        if not leading_chunks:
            raise InputError("a pipe can be read only once")
        data: ByteArray | None = np.concatenate(leading_chunks)
        leading_chunks.clear()
        start_sample = 0
        while data is not None:
            iq_samples = to_iq_samples(decode_stored_values(data, datatype), gain)
            yield Block(iq_samples, start_sample, center_hz)
            start_sample += len(iq_samples)
            data = next(chunks, None)

    return Recording(
        name,
        sample_rate_hz,
        None,
        lambda: prefix_block_errors(name, iter_blocks()),
        notices=warnings,
        center_hz=center_hz,
    )


def _read_aligned_chunks(pipe: io.RawIOBase, sample_bytes: int) -> Iterator[ByteArray]:
    """Yield chunks of complete samples when a block is full or its first bytes are `_MAX_PIPE_LATENCY_S` old."""
    remainder = np.empty(0, np.uint8)
    is_eof = False
    with pipe:
        while not is_eof:
            buffer = np.empty(min(_PIPE_BLOCK_BYTES, BLOCK_SAMPLES * sample_bytes), np.uint8)
            filled_bytes = len(remainder)
            buffer[:filled_bytes] = remainder
            deadline_s = None
            while filled_bytes < len(buffer) and not is_eof:
                read_bytes = pipe.readinto(buffer[filled_bytes:].data)
                is_eof = read_bytes == 0
                filled_bytes += read_bytes or 0
                deadline_s = deadline_s or time.monotonic() + _MAX_PIPE_LATENCY_S
                if not _wait_until_readable(pipe, deadline_s - time.monotonic()):
                    break
            aligned_bytes = filled_bytes - filled_bytes % sample_bytes
            remainder = buffer[aligned_bytes:filled_bytes].copy()
            if aligned_bytes:
                yield buffer[:aligned_bytes]
    if len(remainder):
        raise InputError(f"truncated: it ends {len(remainder)} bytes into a sample of {sample_bytes}")


def _wait_until_readable(pipe: io.RawIOBase, timeout_s: float) -> bool:
    try:
        return timeout_s > 0 and bool(select.select([pipe], [], [], timeout_s)[0])
    except (OSError, ValueError):  # Windows cannot select on a pipe, so the next read blocks instead
        return True


def _enlarge_pipe_buffer(pipe: io.RawIOBase) -> None:
    """Request a 1 MiB pipe buffer. Linux's default of 64 kB holds under a millisecond of a fast radio's samples."""
    with suppress(ImportError, AttributeError, OSError):
        import fcntl

        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 1 << 20)
