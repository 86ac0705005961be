"""Sample types, the byte layout of a recording's samples, and block-wise reading."""

import mmap
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from radioscape.errors import InputError
from radioscape.spectrum.recording.types import Block, IqSamples

ByteArray = NDArray[np.uint8]
ReadBytes = Callable[[int, int], ByteArray]
"""Returns exactly `size` bytes, given (offset, size)."""

BLOCK_SAMPLES = 1 << 22
_MAX_BLOCK_BYTES = 1 << 25
_MIN_MAPPED_BYTES = 1 << 20  # a mapping holds a file descriptor, so smaller reads are copied
SHORT_READ_MESSAGE = "truncated: the samples ended early while being read"

_SIGMF_NAME = re.compile(r"c(f32|f64|[iu](?:8|16|32))(?:_(le|be))?")
_REAL_NAME = re.compile(r"r?[fius](8|16|32|64)(_le|_be)?")
_DATATYPE_ALIASES = {
    **dict.fromkeys(["fc64", "complex128"], "cf64"),
    **dict.fromkeys(["fc32", "cfile", "complex64", "gr_complex", "gnuradio", "gqrx"], "cf32"),
    **dict.fromkeys(["sc32", "cs32"], "ci32"),
    **dict.fromkeys(["sc16", "cs16"], "ci16"),
    **dict.fromkeys(["sc8", "cs8", "hackrf"], "ci8"),
    **dict.fromkeys(["uc8", "rtlsdr", "rtl-sdr", "rtl_sdr"], "cu8"),
}


@dataclass(frozen=True)
class Datatype:
    """The storage type of each of the I and Q components."""

    kind: str  # "f", "i" or "u"
    bits: int
    big_endian: bool = False

    @property
    def name(self) -> str:
        """The SigMF name."""
        return f"c{self.kind}{self.bits}" + ("" if self.bits == 8 else "_be" if self.big_endian else "_le")

    @property
    def sample_bytes(self) -> int:
        """The size of one complex sample."""
        return self.bits // 4

    @property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy dtype of one component."""
        return np.dtype(f"{'>' if self.big_endian else '<'}{self.kind}{self.bits // 8}")


def find_datatype(text: str) -> Datatype | None:
    """Return the complex type for a SigMF name or a tool's alias, or None. The default byte order is little-endian."""
    text = text.strip().lower()
    match = _SIGMF_NAME.fullmatch(_DATATYPE_ALIASES.get(text, text))
    if not match:
        return None
    bits = int(match[1][1:])
    return Datatype(match[1][0], bits, match[2] == "be" and bits > 8)


def is_real_datatype(text: str) -> bool:
    """Test whether `text` names a real-valued sample type."""
    return bool(_REAL_NAME.fullmatch(text.strip().lower()))


def parse_datatype(text: str) -> Datatype:
    """Return the complex type named `text`. Raise InputError if it is unknown or real-valued."""
    if datatype := find_datatype(text):
        return datatype
    if is_real_datatype(text):
        raise InputError(f"the samples are real-valued ({text.strip()}); complex I/Q samples are needed")
    raise InputError(f"unknown sample type {text[:40]!r}; give --datatype, such as cf32_le, ci16_le, ci8 or cu8")


def decode_stored_values(data: ByteArray, datatype: Datatype, channel_count: int = 1) -> NDArray[Any]:
    """Return the first channel of `data` in shape (count, 2). 24-bit values are left-justified in int32."""
    if datatype.bits == 24:
        padded_bytes = np.zeros((len(data) // 3, 4), np.uint8)
        padded_bytes[:, 1:] = data.reshape(-1, 3)
        values = padded_bytes.view("<i4")
    else:
        values = data.view(datatype.dtype)
    return values.reshape(-1, 2 * channel_count)[:, :2]


def to_iq_samples(values: NDArray[Any], gain: float = 1.0) -> IqSamples:
    """Convert stored values to a block type, copying only if needed. `gain` applies to float64 and 32-bit integers."""
    kind = values.dtype.kind
    itemsize = values.dtype.itemsize
    if (kind, itemsize) == ("u", 2):
        values = (values ^ np.uint16(0x8000)).view(np.int16)
    elif kind in "iu" and itemsize == 4:
        # int16 would lose data, since SDRangel stores 24-bit samples right-justified.
        signed_values = values if kind == "i" else (values ^ np.uint32(0x8000_0000)).view(np.int32)
        values = np.multiply(signed_values, gain * 2.0**-31, dtype=np.float32)
    elif (kind, itemsize) == ("f", 8):
        with np.errstate(all="ignore"):
            values = np.multiply(values, gain, out=np.empty(values.shape, np.float32))
    iq_samples: IqSamples = np.require(values, values.dtype.newbyteorder("="), ["C_CONTIGUOUS", "ALIGNED"])
    return iq_samples


def compute_float32_gain(values: NDArray[Any]) -> float:
    """Return a power of two that scales `values` near full scale if float32 cannot represent their power, else 1."""
    peak = float(np.abs(values[np.isfinite(values)]).max(initial=0.0))
    return 1.0 if peak == 0 or 1e-12 < peak < 1e12 else 2.0 ** -max(int(np.frexp(peak)[1]), -1000)


def swap_components(iq_samples: IqSamples) -> IqSamples:
    """Return a copy with I and Q exchanged, which mirrors the spectrum about the center frequency."""
    swapped_samples = np.empty_like(iq_samples)
    swapped_samples[:, 0] = iq_samples[:, 1]
    swapped_samples[:, 1] = iq_samples[:, 0]
    return swapped_samples


@dataclass(frozen=True)
class Dataset:
    """The bytes of a recording. `path` is None if they are in memory or compressed, which makes seeking slow."""

    size_bytes: int
    open: Callable[[], AbstractContextManager[ReadBytes]]
    path: Path | None = None
    start_byte: int = 0  # within `path`


@dataclass(frozen=True)
class SampleSpan:
    """Samples that are contiguous in a dataset and have the same center frequency."""

    start_byte: int
    start_sample: int
    sample_count: int
    center_hz: float | None
    segment: int


@dataclass(frozen=True)
class SampleLayout:
    """A dataset with the sample type, channel count and spans that are needed to read it."""

    dataset: Dataset
    datatype: Datatype
    channel_count: int
    spans: tuple[SampleSpan, ...]

    @property
    def frame_bytes(self) -> int:
        """The size of one sample of all channels."""
        return self.datatype.sample_bytes * self.channel_count

    @property
    def sample_count(self) -> int:
        """The number of samples per channel."""
        return self.spans[-1].start_sample + self.spans[-1].sample_count

    def read_values(
        self, read_bytes: ReadBytes, span: SampleSpan, start_sample: int, sample_count: int
    ) -> NDArray[Any]:
        """Read `sample_count` samples of `span` from `start_sample`, in their stored dtype and shape (count, 2)."""
        offset = span.start_byte + (start_sample - span.start_sample) * self.frame_bytes
        return decode_stored_values(
            read_bytes(offset, sample_count * self.frame_bytes), self.datatype, self.channel_count
        )

    def iter_block_ranges(self, start_sample: int = 0) -> Iterator[tuple[SampleSpan, int, int]]:
        """Yield the span, first sample and sample count of each block from `start_sample`."""
        # A block that needs conversion is in memory twice, so its size is halved.
        is_zero_copy = self.channel_count == 1 and self.datatype.name in ("ci8", "cu8", "ci16_le", "cf32_le")
        max_block_bytes = _MAX_BLOCK_BYTES if is_zero_copy and self.dataset.path else _MAX_BLOCK_BYTES // 2
        block_sample_count = min(BLOCK_SAMPLES, max_block_bytes // self.frame_bytes)
        for span in self.spans:
            end = span.start_sample + span.sample_count
            for start in range(max(span.start_sample, start_sample), end, block_sample_count):
                yield span, start, min(block_sample_count, end - start)

    def iter_blocks(self, start_sample: int = 0, gain: float = 1.0) -> Iterator[Block]:
        """Yield the blocks from `start_sample`, with `gain` applied as in `to_iq_samples`."""
        with self.dataset.open() as read_bytes:
            for span, start, sample_count in self.iter_block_ranges(start_sample):
                iq_samples = to_iq_samples(self.read_values(read_bytes, span, start, sample_count), gain)
                yield Block(iq_samples, start, span.center_hz, span.segment)


def create_file_dataset(path: Path, start_byte: int = 0, size_bytes: int | None = None) -> Dataset:
    """Return a byte range of the file at `path`. Each block is memory-mapped, which avoids copies and bounds memory."""
    path = path.absolute()

    @contextmanager
    def open_file() -> Iterator[ReadBytes]:
        with path.open("rb") as file:

            def read_bytes(offset: int, size: int) -> ByteArray:
                offset += start_byte
                if size < _MIN_MAPPED_BYTES:
                    file.seek(offset)
                    return read_exactly(file, size)
                alignment_bytes = offset % mmap.ALLOCATIONGRANULARITY
                try:
                    # Copy-on-write: blocks are writable like any other array, and the file is never changed.
                    memory_map = mmap.mmap(
                        file.fileno(), alignment_bytes + size, access=mmap.ACCESS_COPY, offset=offset - alignment_bytes
                    )
                except (OSError, ValueError):  # the file system does not support mmap, or the file was truncated
                    file.seek(offset)
                    return read_exactly(file, size)
                return np.frombuffer(memory_map, np.uint8, offset=alignment_bytes)

            yield read_bytes

    return Dataset(path.stat().st_size if size_bytes is None else size_bytes, open_file, path, start_byte)


def read_exactly(file: Any, size: int) -> ByteArray:
    """Read exactly `size` bytes from `file`, or raise InputError."""
    data = np.empty(size, np.uint8)
    for start in range(0, size, 1 << 20):  # decompressors buffer a copy of each request
        chunk = data[start : start + (1 << 20)]
        if file.readinto(chunk.data) != len(chunk):
            raise InputError(SHORT_READ_MESSAGE)
    return data


@contextmanager
def prefix_errors(name: str | Path) -> Iterator[None]:
    """Raise an InputError or OSError from the block as an InputError whose one-line message starts with `name`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    except OSError as error:
        failed_file_name = Path(error.filename).name if isinstance(error.filename, str) else Path(name).name
        reason = (error.strerror or str(error)).lower()
        raise InputError(
            f"{name}: {reason}" + ("" if failed_file_name == Path(name).name else f" ({failed_file_name})")
        ) from None


def prefix_block_errors(name: str, blocks: Iterable[Block]) -> Iterator[Block]:
    """Yield `blocks`, applying `prefix_errors` to errors during iteration."""
    with prefix_errors(name):
        yield from blocks
