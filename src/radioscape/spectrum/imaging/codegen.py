"""LLVM code generation for the spectrogram kernel: conversion, window, FFT, power and averaging in a single pass.

Each vector lane computes one spectrogram column. The FFT therefore needs no shuffles, supports any size and vector
width, and performs the same arithmetic on every CPU. Samples are transposed into lanes once, while still packed.
"""

import cmath
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from radioscape.spectrum.imaging.geometry import (
    FRAMES_PER_COLUMN,
    Geometry,
    build_analysis_window,
    compute_prime_factors,
)
from radioscape.spectrum.recording.types import ZERO_AND_FULL_SCALE

_FMA_FLAGS = ("contract",)  # allows fused multiply-add instructions
_INDEX = ir.IntType(64)
_WORD = ir.IntType(32)
_FLOAT = ir.FloatType()
_POINTER = ir.PointerType()
_MAX_RADIX = 10  # larger butterflies do not fit in registers
_CACHE_LINE_BYTES = 64


@dataclass(frozen=True)
class FloatVector:
    """An LLVM vector of floats whose operators emit instructions."""

    builder: ir.IRBuilder
    value: ir.Value

    def __add__(self, other: "FloatVector") -> "FloatVector":
        return FloatVector(self.builder, self.builder.fadd(self.value, other.value, flags=_FMA_FLAGS))

    def __sub__(self, other: "FloatVector") -> "FloatVector":
        return FloatVector(self.builder, self.builder.fsub(self.value, other.value, flags=_FMA_FLAGS))

    def __neg__(self) -> "FloatVector":
        return FloatVector(self.builder, self.builder.fneg(self.value, flags=_FMA_FLAGS))

    def __mul__(self, other: "FloatVector | float") -> "FloatVector":
        value = other.value if isinstance(other, FloatVector) else self.value.type(other)
        return FloatVector(self.builder, self.builder.fmul(self.value, value, flags=_FMA_FLAGS))


@dataclass(frozen=True)
class ComplexVector:
    """A pair of `FloatVector` whose operators emit complex arithmetic."""

    real: FloatVector
    imag: FloatVector

    def __add__(self, other: "ComplexVector") -> "ComplexVector":
        return ComplexVector(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: "ComplexVector") -> "ComplexVector":
        return ComplexVector(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: "ComplexVector | complex") -> "ComplexVector":
        return ComplexVector(
            self.real * other.real - self.imag * other.imag, self.real * other.imag + self.imag * other.real
        )

    def scale(self, factor: FloatVector | float) -> "ComplexVector":
        return ComplexVector(self.real * factor, self.imag * factor)

    def apply_twiddle(self, steps: int, period: int) -> "ComplexVector":
        """Multiply by exp(-2 pi j steps / period). Multiples of a quarter cycle emit no multiplication."""
        quarter_cycles, remainder = divmod(4 * (steps % period), period)
        if remainder == 0:
            return ComplexVector(self.imag, -self.real).apply_twiddle(quarter_cycles - 1, 4) if quarter_cycles else self
        return self * cmath.exp(-2j * math.pi * steps / period)


def emit_dft(values: Sequence[ComplexVector]) -> list[ComplexVector]:
    """Emit X[k] = sum over n of x[n] exp(-2 pi j k n / N), by Cooley-Tukey recursion down to prime lengths."""
    size = len(values)
    if size == 2:
        return [values[0] + values[1], values[0] - values[1]]
    radix = 4 if size % 4 == 0 and size > 4 else compute_prime_factors(size)[0]
    if radix == size:
        return _emit_odd_prime_dft(values)
    sub_transforms = [emit_dft(values[start::radix]) for start in range(radix)]
    butterflies = [
        emit_dft([sub_transform[k].apply_twiddle(k * n, size) for n, sub_transform in enumerate(sub_transforms)])
        for k in range(size // radix)
    ]
    return [column[k] for k in range(radix) for column in butterflies]


def _emit_odd_prime_dft(values: Sequence[ComplexVector]) -> list[ComplexVector]:
    """Emit a DFT of odd prime length. Pairing x[n] with x[N - n] halves the multiplications."""
    size = len(values)
    half_indices = range(1, size // 2 + 1)
    sums = [values[n] + values[-n] for n in half_indices]
    differences = [values[n] - values[-n] for n in half_indices]
    result = [reduce(add, sums, values[0])] * size
    for k in half_indices:
        angles = [2 * math.pi * k * n / size for n in half_indices]
        even = reduce(add, (x.scale(math.cos(angle)) for x, angle in zip(sums, angles, strict=True)), values[0])
        odd = reduce(add, (x.scale(math.sin(angle)) for x, angle in zip(differences, angles, strict=True)))
        result[k] = even + odd.apply_twiddle(1, 4)
        result[-k] = even - odd.apply_twiddle(1, 4)
    return result


def count_scratch_floats(geometry: Geometry, lane_count: int) -> int:
    """Return the number of floats needed for the spectrum, its accumulated power and the transposed samples."""
    return lane_count * (3 * geometry.rows + 2 * (geometry.span_samples + geometry.rows))


def emit_kernel(geometry: Geometry, sample_type: str, lane_count: int) -> ir.Module:
    """Emit `kernel(samples, tile_count, spectrogram, row_stride_floats, scratch)`. A tile is `lane_count` columns."""
    return _KernelEmitter(geometry, sample_type, lane_count).emit()


def _select_radices(size: int) -> list[int]:
    """Return the shortest list of radices that fit in registers. Stage 0 also converts samples, so it is smallest."""
    leading_radices = [4] if size % 4 == 0 and size > _MAX_RADIX else []
    factors = compute_prime_factors(size // math.prod(leading_radices))[::-1]
    for stage_count in range(1, len(factors)):
        radices = [1] * stage_count
        for factor in factors:
            radices[radices.index(min(radices))] *= factor
        if max(radices) <= max(_MAX_RADIX, factors[0]):
            return leading_radices + sorted(radices)
    return leading_radices + sorted(factors)


class _KernelEmitter:
    def __init__(self, geometry: Geometry, sample_type: str, lane_count: int) -> None:
        self.geometry = geometry
        self.lane_count = lane_count
        self.sample_type = np.dtype(sample_type)
        self.float_vector_type = ir.VectorType(_FLOAT, lane_count)
        self.word_vector_type = ir.VectorType(_WORD, lane_count)
        self.sample_bytes = 2 * self.sample_type.itemsize
        self.radices = _select_radices(geometry.rows)
        self.module = ir.Module()
        signature = ir.FunctionType(ir.VoidType(), [_POINTER, _INDEX, _POINTER, _INDEX, _POINTER])
        self.function = ir.Function(self.module, signature, "kernel")
        self.builder = ir.IRBuilder(self.function.append_basic_block())
        self.prefetch = ir.Function(
            self.module, ir.FunctionType(ir.VoidType(), [_POINTER, _WORD, _WORD, _WORD]), "llvm.prefetch.p0"
        )
        self.spectrum = self.function.args[4]
        self.power = self._compute_address(self.spectrum, self.float_vector_type, 2 * geometry.rows)
        self.transposed = self._compute_address(self.power, self.float_vector_type, geometry.rows)

    def emit(self) -> ir.Module:
        iq_samples, tile_count, spectrogram, row_stride, _ = self.function.args
        row_count = self.geometry.rows
        tile_bytes = self.lane_count * self.geometry.column_samples * self.sample_bytes
        bin_indices = np.arange(row_count).reshape(self.radices[::-1]).T.ravel()  # digit-reversed output order
        row_table = self._add_constant_table((bin_indices + row_count // 2) % row_count, _INDEX)
        with self._emit_loop(tile_count) as tile:
            samples = self._compute_address(iq_samples, ir.IntType(8), 0, (tile, tile_bytes))
            self._emit_transpose(samples)
            with self._emit_loop(FRAMES_PER_COLUMN) as frame:
                next_tile = self._compute_address(
                    samples, ir.IntType(8), tile_bytes, (frame, tile_bytes // FRAMES_PER_COLUMN)
                )
                # Prefetch the cache lines that this tile will write.
                with self._emit_loop(math.ceil(row_count / FRAMES_PER_COLUMN)) as row_group:
                    row = self.builder.add(self.builder.mul(row_group, _INDEX(FRAMES_PER_COLUMN)), frame)
                    self._prefetch(
                        self._compute_address(
                            spectrogram, _FLOAT, 0, (self.builder.mul(row, row_stride), 1), (tile, self.lane_count)
                        )
                    )
                for stage in range(len(self.radices)):
                    self._emit_fft_stage(stage, frame, next_tile)
            with self._emit_loop(row_count) as position:
                power_address = self._compute_address(self.power, self.float_vector_type, 0, (position, 1))
                row = self.builder.load(self._compute_address(row_table, _INDEX, 0, (position, 1)), typ=_INDEX)
                pixels = self._compute_address(
                    spectrogram, _FLOAT, 0, (self.builder.mul(row, row_stride), 1), (tile, self.lane_count)
                )
                self._store(self._load(power_address), pixels)
                self.builder.store(self.float_vector_type(0.0), power_address)
        self.builder.ret_void()
        return self.module

    def _emit_transpose(self, samples: ir.Value) -> None:
        """Transpose the tile's columns into lanes of 32-bit words: a packed integer I/Q sample, or one float."""
        word_type = ir.IntType(min(32, 8 * self.sample_bytes))
        words_per_sample = 8 * self.sample_bytes // word_type.width
        span_words = self.geometry.span_samples * words_per_sample
        lane_count = self.lane_count
        with self._emit_loop(math.ceil(span_words / lane_count)) as chunk:
            start = self.builder.mul(chunk, _INDEX(lane_count))
            max_start = _INDEX(span_words - lane_count)
            # Clamp the last chunk, so that it does not read past the end.
            start = self.builder.select(self.builder.icmp_signed("<", start, max_start), start, max_start)
            vectors = []
            for lane in range(lane_count):
                source = self._compute_address(
                    samples, word_type, lane * self.geometry.column_samples * words_per_sample, (start, 1)
                )
                vectors.append(
                    self.builder.zext(
                        self.builder.load(source, align=1, typ=ir.VectorType(word_type, lane_count)),
                        self.word_vector_type,
                    )
                )
            for _ in range(lane_count.bit_length() - 1):
                vectors = [
                    self.builder.shuffle_vector(
                        low,
                        high,
                        self.word_vector_type([half + i // 2 + i % 2 * lane_count for i in range(lane_count)]),
                    )
                    for low, high in zip(vectors[: lane_count // 2], vectors[lane_count // 2 :], strict=True)
                    for half in (0, lane_count // 2)
                ]
            for index, vector in enumerate(vectors):
                self.builder.store(
                    vector, self._compute_address(self.transposed, self.word_vector_type, index, (start, 1))
                )

    def _emit_fft_stage(self, stage: int, frame: ir.Value, next_tile: ir.Value) -> None:
        """Emit one in-place decimation-in-frequency stage. The first reads samples; the last accumulates power."""
        row_count = self.geometry.rows
        radix = self.radices[stage]
        block_count = math.prod(self.radices[:stage])
        stride = row_count // (block_count * radix)
        twiddle_factors = np.exp(-2j * np.pi * np.outer(np.arange(stride), np.arange(radix)) / (stride * radix))
        with self._emit_loop(block_count) as block, self._emit_loop(stride) as step:
            base_address = self._compute_address(
                self.spectrum, self.float_vector_type, 0, (block, 2 * radix * stride), (step, 2)
            )
            addresses = [
                [
                    self._compute_address(base_address, self.float_vector_type, 2 * k * stride + component)
                    for component in (0, 1)
                ]
                for k in range(radix)
            ]
            if stage == 0:
                values = emit_dft(self._load_windowed_inputs(frame, step, radix, stride))
            else:
                values = emit_dft([ComplexVector(self._load(real), self._load(imag)) for real, imag in addresses])
            if stride == 1:
                self._prefetch_next_tile(next_tile, block, block_count)
                for k, value in enumerate(values):
                    power_address = self._compute_address(self.power, self.float_vector_type, k, (block, radix))
                    self._store(
                        self._load(power_address) + value.real * value.real + value.imag * value.imag, power_address
                    )
                return
            twiddles = self._compute_address(
                self._add_constant_table(twiddle_factors.view(float).ravel(), _FLOAT), _FLOAT, 0, (step, 2 * radix)
            )
            for k, (value, (real, imag)) in enumerate(zip(values, addresses, strict=True)):
                rotated = value
                if k:
                    cosine = self._broadcast_element(twiddles, 2 * k)
                    sine = self._broadcast_element(twiddles, 2 * k + 1)
                    rotated = value * ComplexVector(cosine, sine)
                self._store(rotated.real, real)
                self._store(rotated.imag, imag)

    def _load_windowed_inputs(self, frame: ir.Value, step: ir.Value, radix: int, stride: int) -> list[ComplexVector]:
        """Return the first butterfly's inputs. A window longer than the FFT is time-aliased, so each bin is exact."""
        row_count = self.geometry.rows
        full_scale = 2.0**31 if self.sample_type.kind == "i" else ZERO_AND_FULL_SCALE[self.sample_type.name][1]
        weights = build_analysis_window(row_count, self.geometry.transform) / full_scale
        weights = np.pad(weights, (0, -weights.size % stride))
        table = self._compute_address(self._add_constant_table(weights, _FLOAT), _FLOAT, 0, (step, 1))
        first_sample = self.builder.add(self.builder.lshr(self.builder.mul(frame, _INDEX(row_count)), _INDEX(1)), step)
        values = [
            self._load_sample(first_sample, tap).scale(self._broadcast_element(table, tap))
            for tap in range(0, weights.size, stride)
        ]
        return [sum(values[k + radix :: radix], values[k]) for k in range(radix)]

    def _load_sample(self, first_sample: ir.Value, offset: int) -> ComplexVector:
        if self.sample_type.kind == "f":
            real, imag = (
                self._compute_address(
                    self.transposed, self.float_vector_type, 2 * offset + component, (first_sample, 2)
                )
                for component in (0, 1)
            )
            return ComplexVector(self._load(real), self._load(imag))
        word = self.builder.load(
            self._compute_address(self.transposed, self.word_vector_type, offset, (first_sample, 1)),
            typ=self.word_vector_type,
        )
        bit_count = 8 * self.sample_type.itemsize
        zero = ZERO_AND_FULL_SCALE[self.sample_type.name][0]
        components = []
        for component in (0, 1):
            if self.sample_type.kind == "i":  # stays in the high bits; the window's weights include the scale
                shifted = self.builder.shl(word, self.word_vector_type(32 - (component + 1) * bit_count))
                # For the first component the mask is a no-op, which LLVM removes.
                integer_value = self.builder.and_(shifted, self.word_vector_type(-(1 << 32 - bit_count)))
            else:
                integer_value = self.builder.and_(
                    self.builder.lshr(word, self.word_vector_type(component * bit_count)),
                    self.word_vector_type((1 << bit_count) - 1),
                )
            value = FloatVector(self.builder, self.builder.sitofp(integer_value, self.float_vector_type))
            components.append(value - FloatVector(self.builder, self.float_vector_type(zero)) if zero else value)
        return ComplexVector(*components)

    def _prefetch_next_tile(self, next_tile: ir.Value, block: ir.Value, block_count: int) -> None:
        """Prefetch part of the next tile's samples, overlapping the arithmetic of the current tile."""
        frame_bytes = self.lane_count * self.geometry.column_samples * self.sample_bytes // FRAMES_PER_COLUMN
        for offset in range(0, frame_bytes // block_count, _CACHE_LINE_BYTES):
            self._prefetch(self._compute_address(next_tile, ir.IntType(8), offset, (block, frame_bytes // block_count)))

    def _prefetch(self, address: ir.Value) -> None:
        """Prefetch `address` into the L2 cache. An address past the end of an array is harmless."""
        self.builder.call(self.prefetch, [address, _WORD(0), _WORD(2), _WORD(1)])

    @contextmanager
    def _emit_loop(self, count: int | ir.Value) -> Iterator[ir.Value]:
        """Emit a loop of `count` iterations, at least one, and yield its zero-based index."""
        entry_block = self.builder.block
        body_block = self.function.append_basic_block()
        self.builder.branch(body_block)
        self.builder.position_at_end(body_block)
        index = self.builder.phi(_INDEX)
        index.add_incoming(_INDEX(0), entry_block)
        yield index
        next_index = self.builder.add(index, _INDEX(1))
        exit_block = self.function.append_basic_block()
        index.add_incoming(next_index, self.builder.block)
        limit = _INDEX(count) if isinstance(count, int) else count
        self.builder.cbranch(self.builder.icmp_signed("<", next_index, limit), body_block, exit_block)
        self.builder.position_at_end(exit_block)

    def _compute_address(
        self, base: ir.Value, element_type: ir.Type, offset: int, *terms: tuple[ir.Value, int]
    ) -> ir.Value:
        """Return the address `offset + sum(index * stride)` elements past `base`."""
        for index, stride in terms:
            base = self.builder.gep(base, [self.builder.mul(index, _INDEX(stride))], source_etype=element_type)
        return self.builder.gep(base, [_INDEX(offset)], source_etype=element_type)

    def _add_constant_table(self, values: NDArray[np.generic], element_type: ir.Type) -> ir.Value:
        array = ir.ArrayType(element_type, values.size)
        table = ir.GlobalVariable(self.module, array, self.module.get_unique_name("table"))
        table.initializer = array(values.tolist())
        table.global_constant = True
        table.linkage = "private"
        table.type = _POINTER
        return table

    def _load(self, address: ir.Value) -> FloatVector:
        return FloatVector(self.builder, self.builder.load(address, typ=self.float_vector_type))

    def _store(self, vector: FloatVector, address: ir.Value) -> None:
        self.builder.store(vector.value, address, align=4)

    def _broadcast_element(self, table: ir.Value, index: int) -> FloatVector:
        scalar = self.builder.load(self._compute_address(table, _FLOAT, index), typ=_FLOAT)
        vector = self.builder.insert_element(self.float_vector_type(ir.Undefined), scalar, _WORD(0))
        return FloatVector(self.builder, self.builder.shuffle_vector(vector, vector, self.word_vector_type(0)))
