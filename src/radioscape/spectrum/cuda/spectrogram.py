# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""The fused spectrogram kernel: conversion, window, DFT, power and averaging in one pass over native samples.

A DFT of length N = N1 * N2 is two small matrix products on the tensor cores with a twiddle multiplication between
them (Cooley-Tukey), so it supports every length that `select_geometry` selects. With n = N2 * n1 + n2 and
k = k1 + N1 * k2:

    X[k1, k2] = ((F1[k1, n1] @ x[n1, n2]) * T[k1, n2]) @ F2[n2, k2]
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from radioscape.spectrum.imaging.geometry import FRAMES_PER_COLUMN, Geometry, Transform, build_analysis_window
from radioscape.spectrum.recording.types import ZERO_AND_FULL_SCALE

_MIN_DOT_SIZE = 16  # the smallest dimension that tl.dot accepts
# Three TF32 products per product give float32 accuracy. With one, a strong carrier raises the noise floor.
_DOT_PRECISION = "tf32x3"
_ELEMENTS_PER_PROGRAM = 1024  # of padded frames; each warp transforms one column
_INTERPRETED_COLUMNS_PER_PROGRAM = 128  # the interpreter's cost is per program
# An I/Q pair is loaded as one integer.
_PAIR_DTYPES = {torch.int8: torch.int16, torch.uint8: torch.int16, torch.int16: torch.int32, torch.float32: torch.int64}


@dataclass(frozen=True)
class _DftPlan:
    """The factors of the DFT length, and its zero-padded tables. Complex tables hold the real part first."""

    first_size: int
    second_size: int
    weights: Tensor  # (taper length / N rounded up, N1, N2)
    first_matrix: Tensor
    twiddles: Tensor
    second_matrix: Tensor


def compute_spectrograms(samples: Tensor, bounds: Tensor, geometry: Geometry, column_count: int) -> Tensor:
    """Compute what `power_image` does, for a batch of windows.

    Parameters
    ----------
    samples
        I/Q pairs of int8, uint8, int16 or float32, shape (count, 2).
    bounds
        The first sample and the sample count of each window, int64, shape (windows, 2).
        Each count is at least `geometry.span_samples`.
    geometry, column_count
        The size of every spectrogram.

    Returns
    -------
    Tensor
        Linear power, float32, shape (windows, rows, column_count).
    """
    sample_type = str(samples.dtype).removeprefix("torch.")
    zero, full_scale = ZERO_AND_FULL_SCALE[sample_type]
    plan = _build_plan(geometry.rows, geometry.transform, full_scale, samples.device)
    power = torch.empty((len(bounds), geometry.rows, column_count), dtype=torch.float32, device=samples.device)
    warp_count = max(_ELEMENTS_PER_PROGRAM // plan.twiddles[0].numel(), 1)
    columns_per_program = warp_count if samples.is_cuda else _INTERPRETED_COLUMNS_PER_PROGRAM
    _spectrogram_kernel[(triton.cdiv(column_count, columns_per_program), len(bounds))](
        samples.view(_PAIR_DTYPES[samples.dtype]),
        bounds,
        plan.weights,
        plan.first_matrix,
        plan.twiddles,
        plan.second_matrix,
        power,
        column_count,
        plan.first_size,
        plan.second_size,
        build_analysis_window(geometry.rows, geometry.transform).size,
        sample_type=sample_type,
        zero=zero,
        first_padded=plan.twiddles.shape[1],
        second_padded=plan.twiddles.shape[2],
        fold_count=len(plan.weights),
        frame_count=FRAMES_PER_COLUMN,
        block_columns=columns_per_program,
        precision=_DOT_PRECISION,
        num_warps=warp_count,
        num_stages=1,
    )
    return power


@cache
def _build_plan(rows: int, transform: Transform, full_scale: float, device: torch.device) -> _DftPlan:
    def pad_size(size: int) -> int:
        return max(int(triton.next_power_of_2(size)), _MIN_DOT_SIZE)

    def build_table(row_count: int, column_count: int, period: int) -> Tensor:
        phases = -2 * np.pi * np.outer(np.arange(row_count), np.arange(column_count)) / period
        return upload_padded(np.stack([np.cos(phases), np.sin(phases)]))

    def upload_padded(table: np.ndarray) -> Tensor:
        padding = [(0, 0), *((0, pad_size(size) - size) for size in table.shape[1:])]
        return torch.from_numpy(np.pad(table, padding).astype(np.float32)).to(device)

    factors = [(size, rows // size) for size in range(1, rows + 1) if rows % size == 0]
    first, second = min(factors, key=lambda pair: (pad_size(pair[0]) + pad_size(pair[1]), -pair[1]))
    weights = build_analysis_window(rows, transform) / full_scale
    return _DftPlan(
        first,
        second,
        upload_padded(np.pad(weights, (0, -len(weights) % rows)).reshape(-1, first, second)),
        build_table(first, first, first),
        build_table(first, second, rows),
        build_table(second, second, second),
    )


@triton.jit
def _unpack_pairs(pairs, sample_type: tl.constexpr):
    if sample_type == "float32":
        real = pairs.to(tl.int32).to(tl.float32, bitcast=True)
        imaginary = (pairs >> 32).to(tl.int32).to(tl.float32, bitcast=True)
    elif sample_type == "int16":
        real = pairs.to(tl.int16).to(tl.float32)
        imaginary = (pairs >> 16).to(tl.float32)
    elif sample_type == "int8":
        real = pairs.to(tl.int8).to(tl.float32)
        imaginary = (pairs >> 8).to(tl.float32)
    else:
        real = (pairs & 0xFF).to(tl.float32)
        imaginary = ((pairs >> 8) & 0xFF).to(tl.float32)
    return real, imaginary


@triton.jit
def _load_table(table, batch_size: tl.constexpr, height: tl.constexpr, width: tl.constexpr):
    offsets = tl.arange(0, height)[None, :, None] * width + tl.arange(0, width)[None, None, :]
    real = tl.broadcast_to(tl.load(table + offsets), (batch_size, height, width))
    return real, tl.broadcast_to(tl.load(table + height * width + offsets), (batch_size, height, width))


@triton.jit
def _multiply_matrices(left_real, left_imaginary, right_real, right_imaginary, precision: tl.constexpr):
    real = tl.dot(left_real, right_real, input_precision=precision)
    imaginary = tl.dot(left_real, right_imaginary, input_precision=precision)
    real -= tl.dot(left_imaginary, right_imaginary, input_precision=precision)
    return real, tl.dot(left_imaginary, right_real, imaginary, input_precision=precision)


# The sizes are not compile-time constants, so that a few compiled kernels serve all sample rates.
@triton.jit(do_not_specialize=["column_count", "first_size", "second_size", "taper_length"])
def _spectrogram_kernel(
    samples,
    bounds,
    weights,
    first_matrix,
    twiddles,
    second_matrix,
    power,
    column_count,
    first_size,
    second_size,
    taper_length,
    sample_type: tl.constexpr,
    zero: tl.constexpr,
    first_padded: tl.constexpr,
    second_padded: tl.constexpr,
    fold_count: tl.constexpr,
    frame_count: tl.constexpr,
    block_columns: tl.constexpr,
    precision: tl.constexpr,
):
    rows = first_size * second_size
    span_samples = (frame_count - 1) * rows // 2 + taper_length
    window = tl.program_id(1).to(tl.int64)
    column = tl.program_id(0) * block_columns + tl.arange(0, block_columns)[:, None, None]
    first = tl.arange(0, first_padded)[None, :, None]
    second = tl.arange(0, second_padded)[None, None, :]
    in_frame = (first < first_size) & (second < second_size)
    frame_offset = first * second_size + second
    # The last column ends at the window's last sample.
    last_start = tl.load(bounds + 2 * window + 1).to(tl.int32) - span_samples
    column_start = tl.minimum(column * (frame_count * rows // 2), last_start)
    samples += tl.load(bounds + 2 * window)

    first_real, first_imaginary = _load_table(first_matrix, block_columns, first_padded, first_padded)
    twiddle_real, twiddle_imaginary = _load_table(twiddles, block_columns, first_padded, second_padded)
    second_real, second_imaginary = _load_table(second_matrix, block_columns, second_padded, second_padded)
    total = tl.zeros((block_columns, first_padded, second_padded), tl.float32)
    for frame in range(frame_count):
        real = tl.zeros_like(total)
        imaginary = tl.zeros_like(total)
        for fold in tl.static_range(fold_count):  # a taper longer than the DFT wraps around
            mask = in_frame & (fold * rows + frame_offset < taper_length)
            pairs = tl.load(samples + (column_start + frame * rows // 2 + fold * rows + frame_offset), mask, other=0)
            weight = tl.load(weights + (fold * first_padded + first) * second_padded + second)
            in_phase, quadrature = _unpack_pairs(pairs, sample_type)
            real += (in_phase - zero) * weight
            imaginary += (quadrature - zero) * weight
        real, imaginary = _multiply_matrices(first_real, first_imaginary, real, imaginary, precision)
        real, imaginary = (
            real * twiddle_real - imaginary * twiddle_imaginary,
            real * twiddle_imaginary + imaginary * twiddle_real,
        )
        real, imaginary = _multiply_matrices(real, imaginary, second_real, second_imaginary, precision)
        total += real * real + imaginary * imaginary
    row = (first + first_size * second + rows // 2) % rows
    power += window * rows * column_count
    tl.store(power + (row * column_count + column), total, in_frame & (column < column_count))
