"""Just-in-time compilation and execution of the spectrogram kernel."""

import ctypes
import threading
from dataclasses import dataclass
from functools import cache
from typing import cast

import numpy as np
from llvmlite import binding as llvm
from numpy.typing import NDArray

from radioscape.spectrum.imaging.codegen import count_scratch_floats, emit_kernel
from radioscape.spectrum.imaging.geometry import Geometry, Transform
from radioscape.spectrum.recording.arrays import to_complex
from radioscape.spectrum.recording.types import IqSamples

Spectrogram = NDArray[np.float32]
"""Linear power, shape (rows, columns), lowest frequency first. A column sums to 1 at full scale.

Each row is contiguous, but the array may have padding between rows.
"""

_KERNEL_SIGNATURE = ctypes.CFUNCTYPE(
    None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p
)
_ALIGNMENT_BYTES = 64


@dataclass(frozen=True)
class Cpu:
    """A compilation target: LLVM's CPU name and feature string, and the number of float32 vector lanes."""

    name: str
    features: str
    lanes: int


@cache
def get_host_cpu() -> Cpu:
    """Return the host CPU with its native vector width. Wider vectors would spill registers."""
    features = llvm.get_host_cpu_features()
    lane_count = 16 if features.get("avx512f") else 8 if features.get("avx2") else 4
    return Cpu(llvm.get_host_cpu_name(), features.flatten(), lane_count)


def count_columns(sample_count: int, geometry: Geometry) -> int:
    """Return the number of columns that `power_image` produces for `sample_count` samples."""
    return max(1, -((geometry.span_samples - sample_count) // geometry.column_samples) + 1)


def allocate_spectrogram(rows: int, columns: int) -> Spectrogram:
    """Allocate a spectrogram whose row stride is an odd number of cache lines, which avoids cache conflicts."""
    cache_line_floats = _ALIGNMENT_BYTES // 4
    return _allocate_aligned_floats(rows * ((columns // cache_line_floats + 1) | 1) * cache_line_floats).reshape(
        rows, -1
    )[:, :columns]


def power_image(pairs: IqSamples, geometry: Geometry, cpu: Cpu | None = None) -> Spectrogram:
    """Compute the spectrogram that models classify: the mean power of eight half-overlapping frames per column.

    If the samples do not fill the last column, it ends at the last sample and overlaps the previous column.

    Parameters
    ----------
    pairs
        I/Q samples, shape (samples, 2), as integers or float32.
    geometry
        The resolution and window, from `select_geometry`.
    cpu
        The compilation target. The default is the host CPU.

    Returns
    -------
    numpy.ndarray
        Linear power, shape (rows, columns), lowest frequency first. A column sums to 1 at full scale.
    """
    if len(pairs) < geometry.span_samples:  # needs zero padding, and unsigned bytes have no exact zero
        pairs = to_complex(pairs).view(np.float32).reshape(-1, 2)
    kernel = _compile_kernel(geometry.rows, geometry.transform, pairs.dtype.char, cpu or get_host_cpu())
    pairs = pairs if pairs.flags.c_contiguous else pairs.copy()
    column_count = count_columns(len(pairs), geometry)
    column_samples = geometry.column_samples
    complete_columns = max(0, (len(pairs) - geometry.span_samples) // column_samples + 1)
    spectrogram = allocate_spectrogram(geometry.rows, column_count)
    tiled_columns = complete_columns - complete_columns % kernel.lane_count
    if tiled_columns:
        kernel.run(pairs, spectrogram[:, :tiled_columns])
    if tiled_columns < complete_columns:
        spectrogram[:, tiled_columns:complete_columns] = kernel.run_padded(pairs[tiled_columns * column_samples :])[
            :, : complete_columns - tiled_columns
        ]
    if complete_columns < column_count:
        spectrogram[:, -1] = kernel.run_padded(pairs[-geometry.span_samples :])[:, 0]
    return spectrogram


class _Kernel:
    """Machine code for one size, window and sample type. Compiling takes about 0.1 s and writes nothing to disk."""

    def __init__(self, geometry: Geometry, sample_type: str, cpu: Cpu) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
            cpu=cpu.name, features=cpu.features, opt=2, jit=True
        )
        module = llvm.parse_assembly(str(emit_kernel(geometry, sample_type, cpu.lanes)))
        self.geometry = geometry
        self.lane_count = cpu.lanes
        self._thread_local = threading.local()
        self._engine = llvm.create_mcjit_compiler(module, machine)  # owns the code
        self._engine.finalize_object()
        self._function = _KERNEL_SIGNATURE(self._engine.get_function_address("kernel"))

    def run(self, iq_samples: IqSamples, spectrogram: Spectrogram) -> None:
        """Fill `spectrogram`, whose width must be a multiple of `lane_count`."""
        if not hasattr(self._thread_local, "scratch"):  # the kernel resets it for the next run
            self._thread_local.scratch = _allocate_aligned_floats(count_scratch_floats(self.geometry, self.lane_count))
            self._thread_local.scratch.fill(0)
        tile_count = spectrogram.shape[1] // self.lane_count
        row_stride = spectrogram.strides[0] // spectrogram.itemsize
        self._function(
            iq_samples.ctypes.data,
            tile_count,
            spectrogram.ctypes.data,
            row_stride,
            self._thread_local.scratch.ctypes.data,
        )

    def run_padded(self, iq_samples: IqSamples) -> Spectrogram:
        """Return one tile computed from the first samples of `iq_samples`, padded with zeros."""
        sample_count = (self.lane_count - 1) * self.geometry.column_samples + self.geometry.span_samples
        padded = cast(IqSamples, np.zeros((sample_count, 2), iq_samples.dtype))
        padded[: len(iq_samples)] = iq_samples[:sample_count]
        spectrogram = np.empty((self.geometry.rows, self.lane_count), np.float32)
        self.run(padded, spectrogram)
        return spectrogram


@cache
def _compile_kernel(rows: int, transform: Transform, sample_type: str, cpu: Cpu) -> _Kernel:
    return _Kernel(Geometry(1.0, rows, transform), sample_type, cpu)


def _allocate_aligned_floats(count: int) -> NDArray[np.float32]:
    """Allocate `count` floats aligned to a cache line. A vector that straddles two lines costs twice as much."""
    buffer = np.empty(count + _ALIGNMENT_BYTES // 4, np.float32)
    offset = -buffer.ctypes.data % _ALIGNMENT_BYTES // 4
    return buffer[offset : offset + count]
