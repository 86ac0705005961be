"""The mapping from samples to spectrogram pixels."""

import math
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from radioscape.errors import InputError

Transform = Literal["stft", "cwt"]

MIN_SAMPLE_RATE_HZ = 2e6
MAX_SAMPLE_RATE_HZ = 125e6
NOMINAL_ROW_HZ = 50e6 / 256
FRAMES_PER_COLUMN = 8  # with 50% overlap
_ROW_TOLERANCE = 0.025  # relative deviation from `NOMINAL_ROW_HZ` within which the cheapest FFT size is chosen
_COST_PER_FACTOR = {2: 1.0, 3: 2.0, 5: 3.0, 7: 3.9, 11: 5.6, 13: 6.4, 17: 8.0, 19: 9.0}


@dataclass(frozen=True)
class Geometry:
    """Spectrogram resolution: a row is about 195 kHz and a column about 20 µs. Row `rows // 2` is centered on 0 Hz."""

    sample_rate_hz: float
    rows: int
    transform: Transform = "stft"

    @property
    def row_hz(self) -> float:
        return self.sample_rate_hz / self.rows

    @property
    def column_samples(self) -> int:
        return FRAMES_PER_COLUMN * self.rows // 2

    @property
    def column_s(self) -> float:
        return self.column_samples / self.sample_rate_hz

    @cached_property
    def span_samples(self) -> int:
        """The number of samples that one column reads. Its last frame overlaps the next column."""
        return (FRAMES_PER_COLUMN - 1) * self.rows // 2 + build_analysis_window(self.rows, self.transform).size

    @property
    def min_offset_hz(self) -> float:
        """The offset of row 0's lower edge from the center frequency."""
        return -(self.rows // 2 + 0.5) * self.row_hz

    @cached_property
    def first_column_offset_s(self) -> float:
        """The start time of column 0 relative to the first sample: half of the overlap between columns."""
        return (self.span_samples - self.column_samples) / 2 / self.sample_rate_hz

    def get_column_time_s(self, start_sample: int, column: int) -> float:
        """Return the start time of a column of the window that begins at `start_sample`."""
        return (start_sample + column * self.column_samples) / self.sample_rate_hz + self.first_column_offset_s

    def time_to_column(self, time_s: float) -> float:
        return (time_s - self.first_column_offset_s) / self.column_s


@lru_cache(256)
def select_geometry(sample_rate_hz: float, transform: Transform = "stft") -> Geometry:
    """Return the geometry with the cheapest FFT among those whose row width is close to `NOMINAL_ROW_HZ`."""
    if not MIN_SAMPLE_RATE_HZ <= sample_rate_hz <= MAX_SAMPLE_RATE_HZ:
        raise InputError(
            f"the sample rate, {sample_rate_hz / 1e6:g} MS/s, is outside the {MIN_SAMPLE_RATE_HZ / 1e6:g} to "
            f"{MAX_SAMPLE_RATE_HZ / 1e6:g} MS/s that can be classified"
        )
    return Geometry(sample_rate_hz, _select_fft_size(sample_rate_hz / NOMINAL_ROW_HZ), transform)


@cache
def build_analysis_window(rows: int, transform: Transform) -> NDArray[np.float32]:
    """Return the analysis window, scaled so that a column's rows sum to the signal's mean power.

    At the radio frequency, Morlet wavelets across a narrow band all have the same Gaussian envelope, so the CWT is
    an STFT with that window. Its width is chosen to match the Hann window's noise bandwidth of 1.5 rows.
    """
    if transform == "stft":
        weights = np.sin(np.pi * np.arange(rows) / rows) ** 2
    else:
        length = 3 * rows // 2
        sigma_samples = rows / (3 * math.sqrt(math.pi))
        weights = np.exp(-0.5 * ((np.arange(length) - length / 2) / sigma_samples) ** 2)
    return np.asarray(weights / math.sqrt(FRAMES_PER_COLUMN * rows * np.sum(weights**2)), np.float32)


@cache
def compute_prime_factors(number: int) -> tuple[int, ...]:
    """Return the prime factors of `number` in ascending order, with multiplicity."""
    smallest_factor = next((factor for factor in range(2, number + 1) if number % factor == 0), None)
    return (smallest_factor, *compute_prime_factors(number // smallest_factor)) if smallest_factor else ()


def _select_fft_size(ideal_size: float) -> int:
    def compute_sort_key(size: int) -> tuple[float, float]:
        cost = sum(_COST_PER_FACTOR[factor] for factor in compute_prime_factors(size))
        relative_error = abs(size / ideal_size - 1)
        return max(relative_error, _ROW_TOLERANCE), cost * (1 + 2 * relative_error)

    sizes = range(int(0.9 * ideal_size), int(1.1 * ideal_size) + 2)
    return min((size for size in sizes if compute_prime_factors(size)[-1] in _COST_PER_FACTOR), key=compute_sort_key)
