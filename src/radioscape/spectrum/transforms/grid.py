"""The `TimeFrequency` result, its time and frequency grids, and the input validation that all transforms share.

Sizes are validated before any sample is read or any memory is allocated.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from radioscape.errors import InputError
from radioscape.spectrum.recording.arrays import check_tuning

Samples = NDArray[np.complexfloating[Any, Any]]

DEFAULT_ROWS = 256
MAX_SAMPLES = 1 << 24
MAX_ROWS = 1 << 16
MAX_VALUES = 1 << 26
MAX_PRODUCTS = 1 << 29  # bounds the run time of a transform that computes many more values than it returns
_MAX_SAMPLE_MAGNITUDE = 1e15  # so that sums of squares fit in single precision
_BLOCK_VALUES = 1 << 16  # fits in a core's cache


@dataclass(frozen=True, eq=False)
class TimeFrequency:
    """The result of a time-frequency transform.

    Attributes
    ----------
    values : ndarray, shape (rows, columns)
        Complex amplitudes for the linear transforms. Real powers, which can be negative, for the quadratic ones.
    times_s : ndarray, shape (columns,)
        The time of each column in seconds from the first sample, increasing in equal steps.
    frequencies_hz : ndarray, shape (rows,)
        The frequency of each row in hertz, increasing in equal steps. These are offsets from the center frequency if
        that is unknown.
    """

    values: NDArray[np.inexact[Any]]
    times_s: NDArray[np.float64]
    frequencies_hz: NDArray[np.float64]

    @property
    def power(self) -> NDArray[np.floating[Any]]:
        """The power, of shape (rows, columns): `|values|^2` for a linear transform, `values` for a quadratic one."""
        if not np.iscomplexobj(self.values):
            return self.values.real
        magnitude: NDArray[np.floating[Any]] = np.abs(self.values)
        magnitude *= magnitude
        return magnitude


def compute_row_frequencies_hz(rows: int, sample_rate_hz: float, center_hz: float | None) -> NDArray[np.float64]:
    """Return `rows` frequencies that span the sampled band, with row `rows // 2` at the center frequency."""
    return (center_hz or 0.0) + (np.arange(rows, dtype=np.float64) - rows // 2) * (sample_rate_hz / rows)


def compute_column_times_s(
    column_count: int, hop_samples: int, sample_rate_hz: float, first_sample: float = 0
) -> NDArray[np.float64]:
    """Return the times of `column_count` columns, `hop_samples` apart, starting at `first_sample`."""
    return (first_sample + np.arange(column_count, dtype=np.float64) * hop_samples) / sample_rate_hz


def split_column_blocks(column_count: int, values_per_column: int, min_block_columns: int = 1) -> Iterator[slice]:
    """Return slices of consecutive columns that are small enough to process in the cache."""
    block_columns = max(min_block_columns, _BLOCK_VALUES // values_per_column)
    return (slice(start, min(start + block_columns, column_count)) for start in range(0, column_count, block_columns))


def validate_samples(samples: ArrayLike, sample_rate_hz: float, center_hz: float | None) -> Samples:
    """Return `samples` as a finite complex vector: complex64 if it was in single precision, otherwise complex128."""
    check_tuning(sample_rate_hz, center_hz)
    values = np.asarray(samples)
    if values.size == 0:
        raise InputError("there are no samples to transform")
    if values.ndim != 1 or values.dtype.kind != "c":
        raise InputError(f"samples must be a complex vector, got {values.dtype} with shape {values.shape}")
    check_size(values.size, MAX_SAMPLES, "samples")
    values = np.ascontiguousarray(values, np.complex64 if values.itemsize == 8 else np.complex128)
    components = values.view(values.real.dtype)
    if not -_MAX_SAMPLE_MAGNITUDE <= components.min() <= components.max() <= _MAX_SAMPLE_MAGNITUDE:
        raise InputError(f"samples contains NaN, infinity or values beyond ±{_MAX_SAMPLE_MAGNITUDE:g}")
    return values


def check_grid(rows: int, hop_samples: int) -> None:
    """Raise `InputError` unless `rows` and `hop_samples` are integers within their limits."""
    if not isinstance(rows, int | np.integer) or not 2 <= rows <= MAX_ROWS:
        raise InputError(f"rows must be an integer from 2 to {MAX_ROWS:,}, got {rows}")
    if not isinstance(hop_samples, int | np.integer) or not 1 <= hop_samples <= MAX_SAMPLES:
        raise InputError(f"hop_samples must be an integer from 1 to {MAX_SAMPLES:,}, got {hop_samples}")


def check_output_size(rows: int, column_count: int) -> None:
    """Raise `InputError` if a result of `rows` by `column_count` values would exceed `MAX_VALUES`."""
    check_size(rows * column_count, MAX_VALUES, "values in the result", "use fewer samples or a longer hop")


def check_size(count: float, limit: int, quantity_name: str, hint: str = "transform a shorter interval") -> None:
    """Raise `InputError`, prefix_errors `quantity_name` and `remedy`, if `count` exceeds `limit`."""
    if not count <= limit:
        raise InputError(f"too large: {count:,.0f} {quantity_name}, and the limit is {limit:,}; {hint}")


def check_positive(**parameters: float | None) -> None:
    """Raise `InputError` unless each of the named `parameters` is None, or positive and finite."""
    for name, value in parameters.items():
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"{name} must be positive and finite, got {value:g}")
