"""Splitting of a sample stream into overlapping, independently classified windows, and their 8-bit quantization."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import cast

import numpy as np
from numpy.typing import NDArray

from radioscape._core.jit import fast_log2, jit_compile, jit_vectorize
from radioscape.spectrum.imaging.geometry import Geometry
from radioscape.spectrum.imaging.kernel import Spectrogram, allocate_spectrogram, power_image
from radioscape.spectrum.recording.types import Block, IqSamples

QuantizedPower = NDArray[np.uint8]
"""Power in steps of `STEP_DB` below the spectrogram's peak, which is 255. The value 0 encodes zero power."""

WINDOW_COLUMNS = 512  # about 10 ms
MARGIN_COLUMNS = 16  # context at each end, so that no burst is classified from a few columns
STEP_DB = 0.4  # a quarter of the standard deviation of a noise pixel
DEQUANTIZATION_TABLE = np.append(0, 10 ** (STEP_DB / 10 * np.arange(-254, 1))).astype(np.float32)
_MAX_BUFFERED_BLOCKS = 4096  # more are concatenated, since a tiny block's overhead far exceeds its samples


@jit_vectorize
def quantize_power(spectrogram: Spectrogram) -> tuple[QuantizedPower, float]:
    """Return the quantized spectrogram and its peak power. The peak is non-finite if any pixel is."""
    peak_bits = np.zeros(1, np.uint32)  # non-negative floats sort like their bit patterns, with NaN last
    for row in range(spectrogram.shape[0]):
        bits = np.ascontiguousarray(spectrogram[row]).view(np.uint32)
        max_bits = peak_bits[0]
        for column in range(len(bits)):
            max_bits = max(max_bits, bits[column])
        peak_bits[0] = max_bits
    peak = peak_bits.view(np.float32)[0]
    steps_per_octave = np.float32(10 * np.log10(2) / STEP_DB)
    log_peak = fast_log2(peak)
    quantized_power = np.empty(spectrogram.shape, np.uint8)
    for row in range(spectrogram.shape[0]):
        power = np.ascontiguousarray(spectrogram[row])
        quantized_row = quantized_power[row]
        for column in range(len(power)):
            steps = np.int32((fast_log2(power[column]) - log_peak) * steps_per_octave + np.float32(255.5))
            quantized_row[column] = max(steps, np.int32(1)) if power[column] > 0 else 0
    return quantized_power, float(peak)


def dequantize_power(quantized_power: QuantizedPower, peak: float) -> Spectrogram:
    """Invert `quantize_power`."""
    spectrogram = allocate_spectrogram(*quantized_power.shape)
    _fill_dequantized(quantized_power, peak, spectrogram)
    return spectrogram


@jit_compile
def _fill_dequantized(quantized_power: QuantizedPower, peak: float, spectrogram: Spectrogram) -> None:
    lookup_table = DEQUANTIZATION_TABLE * np.float32(peak)
    for row in range(quantized_power.shape[0]):
        power = np.ascontiguousarray(spectrogram[row])
        quantized_row = quantized_power[row]
        for column in range(len(quantized_row)):
            power[column] = lookup_table[quantized_row[column]]


@dataclass(frozen=True)
class Window:
    """A spectrogram window. Columns outside `valid_start_column` to `valid_end_column` only provide context."""

    spectrogram: Spectrogram
    geometry: Geometry
    start_sample: int
    sample_count: int
    center_hz: float | None
    valid_start_column: int = 0
    valid_end_column: int | None = None  # None in the last window before a retune, a gap or the end

    @property
    def non_finite_error_message(self) -> str:
        start_s = self.start_sample / self.geometry.sample_rate_hz
        return f"the samples near {start_s:.3f} s contain NaN, infinity or values too large for a signal"

    def get_column_time_s(self, column: int) -> float:
        """Return the start time of `column`. Adjacent windows return exactly the same time for their boundary."""
        return self.geometry.get_column_time_s(self.start_sample, column)

    @property
    def extent(self) -> "WindowExtent":
        return WindowExtent(
            self.geometry,
            self.start_sample,
            self.sample_count,
            self.center_hz,
            self.valid_start_column,
            self.valid_end_column,
        )


@dataclass(slots=True)
class WindowExtent:
    """The position of a window in its stream. The fields are those of `Window`, without the spectrogram."""

    geometry: Geometry
    start_sample: int
    sample_count: int
    center_hz: float | None
    valid_start_column: int = 0
    valid_end_column: int | None = None

    def attach_spectrogram(self, spectrogram: Spectrogram) -> Window:
        return Window(
            spectrogram,
            self.geometry,
            self.start_sample,
            self.sample_count,
            self.center_hz,
            self.valid_start_column,
            self.valid_end_column,
        )


@dataclass(slots=True)
class SampleWindow:
    """A window before its spectrogram is computed. `chunks` are consecutive views of the stream's blocks."""

    chunks: list[IqSamples]
    extent: WindowExtent

    def compute_window(self) -> Window:
        return self.extent.attach_spectrogram(power_image(_concatenate_chunks(self.chunks), self.extent.geometry))


@dataclass(slots=True)
class QuantizedWindow:
    """A window as sensors send it: the result of `quantize_power`, shape (rows, columns)."""

    quantized_power: QuantizedPower
    peak_power: float
    extent: WindowExtent

    def compute_window(self) -> Window:
        return self.extent.attach_spectrogram(dequantize_power(self.quantized_power, self.peak_power))


def group_segments(blocks: Iterable[Block]) -> Iterator[tuple[float | None, Iterator[Block]]]:
    """Group `blocks` into segments without a retune or gap, and yield each with its center frequency."""
    sample_count = 0

    def compute_segment_key(block: Block) -> tuple[float | None, int, int]:
        nonlocal sample_count
        lost_sample_count = block.start_sample - sample_count
        sample_count = sample_count + len(block.pairs)
        return block.center_hz, block.segment, lost_sample_count

    return ((center_hz, segment_blocks) for (center_hz, _, _), segment_blocks in groupby(blocks, compute_segment_key))


def generate_windows(
    blocks: Iterable[Block],
    geometry: Geometry,
    resume_sample: int = 0,
    wait_for_sample: Callable[[int], None] | None = None,
) -> Iterator[Window]:
    """Yield windows such that each sample from `resume_sample` on is in exactly one valid region.

    Earlier samples only provide context. `wait_for_sample` is called with each window's end sample before its
    spectrogram is computed, and may block to pace the stream.
    """
    for _, segment in group_segments(blocks):
        yield from generate_segment_windows(segment, geometry, resume_sample, wait_for_sample)


def generate_segment_windows(
    blocks: Iterable[Block],
    geometry: Geometry,
    resume_sample: int = 0,
    wait_for_sample: Callable[[int], None] | None = None,
) -> Iterator[Window]:
    """Yield the windows of `generate_windows` for the contiguous `blocks` of one segment."""
    for window in split_segment(blocks, geometry, resume_sample):
        if wait_for_sample:
            wait_for_sample(window.extent.start_sample + window.extent.sample_count)
        yield window.compute_window()


def split_segment(blocks: Iterable[Block], geometry: Geometry, resume_sample: int = 0) -> Iterator[SampleWindow]:
    """Split consecutive blocks into overlapping windows, without copying or transforming their samples."""
    column_samples = geometry.column_samples
    window_samples = (WINDOW_COLUMNS - 1) * column_samples + geometry.span_samples
    buffered_blocks: deque[Block] = deque()

    def build_window(
        start_sample: int, sample_count: int, valid_start_sample: int, valid_end_column: int | None
    ) -> SampleWindow:
        extent = WindowExtent(
            geometry,
            start_sample,
            sample_count,
            buffered_blocks[0].center_hz,
            (valid_start_sample - start_sample) // column_samples,
            valid_end_column,
        )
        return SampleWindow(_slice_blocks(buffered_blocks, start_sample, sample_count), extent)

    for block in blocks:
        if not buffered_blocks:
            first_sample = start_sample = block.start_sample
            valid_start_sample = max(start_sample, resume_sample)
        buffered_blocks.append(block)
        end_sample = block.start_sample + len(block.pairs)
        if len(buffered_blocks) > _MAX_BUFFERED_BLOCKS:
            merged_block = replace(
                buffered_blocks[0],
                pairs=_concatenate_chunks([buffered_block.pairs for buffered_block in buffered_blocks]),
            )
            buffered_blocks.clear()
            buffered_blocks.append(merged_block)
        while start_sample + window_samples < end_sample:
            yield build_window(start_sample, window_samples, valid_start_sample, WINDOW_COLUMNS - MARGIN_COLUMNS)
            while buffered_blocks[0].start_sample + len(buffered_blocks[0].pairs) <= start_sample:
                buffered_blocks.popleft()
            valid_start_sample = start_sample + (WINDOW_COLUMNS - MARGIN_COLUMNS) * column_samples
            start_sample = valid_start_sample - MARGIN_COLUMNS * column_samples
    if buffered_blocks and end_sample > valid_start_sample:
        # Extend the last window backwards to the full length, for context.
        missing_columns = (start_sample + window_samples - end_sample) // column_samples
        start_sample = max(first_sample, start_sample - missing_columns * column_samples)
        yield build_window(start_sample, end_sample - start_sample, valid_start_sample, None)


def _slice_blocks(blocks: Iterable[Block], start_sample: int, sample_count: int) -> list[IqSamples]:
    return [
        block.pairs[max(start_sample - block.start_sample, 0) : start_sample + sample_count - block.start_sample]
        for block in blocks
        if start_sample - len(block.pairs) < block.start_sample < start_sample + sample_count
    ]


def _concatenate_chunks(chunks: list[IqSamples]) -> IqSamples:
    return chunks[0] if len(chunks) == 1 else cast(IqSamples, np.concatenate(chunks))
