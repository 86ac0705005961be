# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Noise floors and network features for a batch of spectrograms, as `detection.features` defines them."""

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from radioscape._core.jit import jit_compile
from radioscape.spectrum.detection.features import (
    BLOCK_COLUMNS,
    DYNAMIC_RANGE,
    GROUP_COLUMNS,
    MAX_NOISE_BLOCK_RATIO,
    compute_feature_shape,
)
from radioscape.spectrum.imaging.kernel import Spectrogram
from radioscape.spectrum.imaging.windows import WINDOW_COLUMNS

_ROWS_PER_PROGRAM = 8
_INTERPRETED_ROWS_PER_PROGRAM = 32  # the interpreter's cost is per program
_PACK_SHIFT = 15  # power has no sign, so 16 bits hold the exponent and 8 mantissa bits: within 0.009 dB


def compute_features(power: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Compute what `compute_network_input` does, for a batch of windows.

    Parameters
    ----------
    power
        Contiguous float32 spectrograms, shape (windows, rows, columns), with at most `WINDOW_COLUMNS` columns.
    dtype
        The type of the features.

    Returns
    -------
    features : Tensor
        Shape (windows, *compute_feature_shape(rows, columns)), in channels-last memory format.
    floors : Tensor
        Shape (windows, rows). NaN marks a row that is not finite.
    packed_power : Tensor
        `power` in 16 bits, for `unpack_power`.
    """
    window_count, rows, columns = power.shape
    plane_count, padded_rows, padded_groups = compute_feature_shape(rows, columns)
    block_rows = _ROWS_PER_PROGRAM if power.is_cuda else _INTERPRETED_ROWS_PER_PROGRAM
    floors, peaks = power.new_empty((2, window_count, rows))
    packed_power = torch.empty_like(power, dtype=torch.int16)
    _noise_floor_kernel[(triton.cdiv(rows, block_rows), window_count)](
        power,
        floors,
        peaks,
        packed_power,
        rows,
        columns,
        block_rows=block_rows,
        max_blocks=WINDOW_COLUMNS // BLOCK_COLUMNS,
        block_columns=BLOCK_COLUMNS,
        noise_block_ratio=MAX_NOISE_BLOCK_RATIO,
        pack_shift=_PACK_SHIFT,
    )
    statistics = power.new_empty((window_count, 2))
    _window_statistics_kernel[(window_count,)](
        floors, peaks, statistics, rows, max_rows=triton.next_power_of_2(rows), dynamic_range=DYNAMIC_RANGE
    )
    features = power.new_empty((window_count, padded_rows, padded_groups, plane_count), dtype=dtype)
    _feature_kernel[(padded_rows // block_rows, window_count)](
        power,
        floors,
        statistics,
        features,
        rows,
        columns,
        padded_groups,
        block_rows=block_rows,
        max_groups=WINDOW_COLUMNS // GROUP_COLUMNS,
    )
    return features.permute(0, 3, 1, 2), floors, packed_power


@jit_compile
def unpack_power(packed_power: NDArray[np.uint16], spectrogram: Spectrogram) -> None:
    """Expand one window of `packed_power` into `spectrogram`, on the host."""
    for row in range(packed_power.shape[0]):
        source = packed_power[row]
        bits = np.ascontiguousarray(spectrogram[row]).view(np.uint32)
        for column in range(len(source)):
            bits[column] = np.uint32(source[column]) << np.uint32(_PACK_SHIFT)


@triton.jit
def _approximate_log2(value):
    """The polynomial of `fast_log2`, on which the models are trained."""
    bits = value.to(tl.int32, bitcast=True)
    mantissa = (bits & 0x7FFFFF).to(tl.float32) * 2.0**-23
    return bits.to(tl.float32) * 2.0**-23 + 0.3466 * mantissa * (1 - mantissa)


@triton.jit
def _is_zero_column(power, column, rows, columns):
    in_window = (column >= 0) & (column < columns)
    lowest_row = tl.load(power + column, in_window, other=1)
    return (lowest_row == 0) & (tl.load(power + rows // 3 * columns + column, in_window, other=1) == 0)


@triton.jit(do_not_specialize=["rows"])
def _noise_floor_kernel(
    power,
    floors,
    peaks,
    packed_power,
    rows,
    columns,
    block_rows: tl.constexpr,
    max_blocks: tl.constexpr,
    block_columns: tl.constexpr,
    noise_block_ratio: tl.constexpr,
    pack_shift: tl.constexpr,
):
    window = tl.program_id(1).to(tl.int64)
    power += window * rows * columns
    packed_power += window * rows * columns
    row = tl.program_id(0) * block_rows + tl.arange(0, block_rows)
    block = tl.arange(0, max_blocks)
    column = block[:, None] * block_columns + tl.arange(0, block_columns)[None, :]
    offsets = row[:, None, None] * columns + column[None, :, :]
    mask = (row < rows)[:, None, None] & (column < columns)[None, :, :]
    values = tl.load(power + offsets, mask, other=0)
    rounded = (values.to(tl.int32, bitcast=True) + (1 << (pack_shift - 1))) >> pack_shift
    tl.store(packed_power + offsets, rounded.to(tl.int16), mask)

    # The last block also takes the remaining columns.
    last_block = tl.maximum(columns // block_columns, 1) - 1
    in_tail = block >= last_block
    sums = tl.sum(values, 2)
    tail_mean = tl.sum(tl.where(in_tail[None, :], sums, 0), 1) / (columns - last_block * block_columns)
    means = tl.where(in_tail[None, :], tail_mean[:, None], sums / block_columns)

    # Blocks next to an all-zero column are excluded. Past the ends, such a column is its own neighbor.
    is_near_zero = _is_zero_column(power, tl.maximum(column - 1, 0), rows, columns)
    is_near_zero |= _is_zero_column(power, column + 1, rows, columns)
    is_near_zero |= (column == columns - 1) & _is_zero_column(power, column, rows, columns)
    is_zero_block = tl.max(is_near_zero.to(tl.int32), 1)
    is_zero_block = tl.where(in_tail, tl.max(tl.where(in_tail, is_zero_block, 0), 0), is_zero_block)
    candidates = tl.where(((is_zero_block == 0) & (block <= last_block))[None, :], means, float("inf"))
    is_noise_block = candidates < noise_block_ratio * tl.min(candidates, 1)[:, None]
    floor = tl.sum(tl.where(is_noise_block, means, 0), 1) / tl.maximum(tl.sum(is_noise_block.to(tl.float32), 1), 1)
    floor = tl.where(tl.sum(sums, 1) < float("inf"), floor, float("nan"))
    tl.store(floors + window * rows + row, floor, row < rows)
    tl.store(peaks + window * rows + row, tl.max(means, 1), row < rows)


@triton.jit(do_not_specialize=["rows"])
def _window_statistics_kernel(floors, peaks, statistics, rows, max_rows: tl.constexpr, dynamic_range: tl.constexpr):
    """Store each window's minimum resolved power and its median noise floor."""
    window = tl.program_id(0)
    row = tl.arange(0, max_rows)
    peak = tl.max(tl.load(peaks + window * rows + row, row < rows, other=0), 0)
    tl.store(statistics + 2 * window, peak * dynamic_range + 1e-37)
    # Non-negative floats are ordered like their bits, so a binary search over the bits finds the median.
    bits = tl.load(floors + window * rows + row, row < rows, other=float("inf")).to(tl.int32, bitcast=True)
    median_bits = tl.zeros((), tl.int32)
    for bit in tl.static_range(30, -1, -1):
        candidate = median_bits | (1 << bit)
        median_bits = tl.where(tl.sum((bits < candidate).to(tl.int32), 0) <= rows // 2, candidate, median_bits)
    tl.store(statistics + 2 * window + 1, median_bits.to(tl.float32, bitcast=True))


@triton.jit(do_not_specialize=["rows", "columns"])
def _feature_kernel(
    power,
    floors,
    statistics,
    features,
    rows,
    columns,
    padded_groups,
    block_rows: tl.constexpr,
    max_groups: tl.constexpr,
):
    window = tl.program_id(1).to(tl.int64)
    row = tl.program_id(0) * block_rows + tl.arange(0, block_rows)[:, None]
    group = tl.arange(0, max_groups)[None, :]
    mask = (row < rows) & (4 * group < columns)
    row_start = power + window * rows * columns + row * columns
    # The last column is repeated to fill its group.
    a = tl.load(row_start + 4 * group, mask, other=1)
    b = tl.load(row_start + tl.minimum(4 * group + 1, columns - 1), mask, other=1)
    c = tl.load(row_start + tl.minimum(4 * group + 2, columns - 1), mask, other=1)
    d = tl.load(row_start + tl.minimum(4 * group + 3, columns - 1), mask, other=1)
    min_power = tl.load(statistics + 2 * window)
    reference = _approximate_log2(tl.load(statistics + 2 * window + 1) + min_power)
    row_floor = _approximate_log2(tl.load(floors + window * rows + row, row < rows, other=1) + min_power)
    log_power = _approximate_log2((a + b + c + d) * 0.25 + min_power)
    row_snr = tl.minimum(tl.maximum(log_power - row_floor, -2), 3) * 1.5
    global_snr = tl.maximum(log_power - reference, -16) * 0.25 + 1
    slope = (c + d - a - b) / (a + b + c + d + min_power) * 1.5
    minimum = tl.minimum(tl.minimum(a, b), tl.minimum(c, d))
    maximum = tl.maximum(tl.maximum(a, b), tl.maximum(c, d))
    fluctuation = 1 - 2 * (minimum + min_power) / (maximum + min_power)
    planes = tl.reshape(tl.join(tl.join(row_snr, slope), tl.join(global_snr, fluctuation)), (block_rows, max_groups, 4))
    pixel = (window * tl.num_programs(0) * block_rows + row) * padded_groups + group
    offsets = 4 * pixel[:, :, None] + tl.arange(0, 4)[None, None, :]
    tl.store(features + offsets, tl.where(mask[:, :, None], planes, 0), (group < padded_groups)[:, :, None])
