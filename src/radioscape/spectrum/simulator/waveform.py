"""The `Waveform` type that every generator returns, and the random sampling functions that generators share.

The output for a seed depends on the order of the random draws, so reordering calls changes every seeded result.
"""

import math
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

Option = TypeVar("Option")

# Row b holds the four QPSK symbols encoded by byte b, so that one random byte yields four symbols.
_QPSK_SYMBOLS_BY_BYTE = np.exp(0.5j * np.pi * (0.5 + (np.arange(256)[:, None] >> np.arange(0, 8, 2)) % 4)).astype(
    np.complex64
)


@dataclass(frozen=True)
class Region:
    """A signal's time-frequency extent, in seconds from its first sample and in hertz from its carrier."""

    start_s: float
    end_s: float
    low_hz: float
    high_hz: float


@dataclass(frozen=True)
class Waveform:
    """An unimpaired complex baseband transmission, centered on 0 Hz, with unit mean power while it is active."""

    samples: NDArray[np.complex64]
    sample_rate_hz: float  # a multiple of 10 kHz, so that 100 µs is an integer number of samples
    label: str  # wifi, bluetooth, zigbee or other
    detail: str  # human-readable description, such as "802.11n HT40 MCS 3"
    bandwidth_hz: float  # the noise bandwidth in which its SNR is defined
    regions: tuple[Region, ...]


def sample_choice(
    rng: np.random.Generator, options: Sequence[Option], weights: Iterable[float] | None = None
) -> Option:
    """Return a random element of `options`, uniformly unless `weights` is set. Its Python type is preserved."""
    if weights is None:
        return options[int(rng.integers(len(options)))]
    cumulative_weights = list(accumulate(weights))
    return options[bisect_right(cumulative_weights, rng.random() * cumulative_weights[-1])]


def sample_weighted(rng: np.random.Generator, weights: Mapping[Option, float]) -> Option:
    """Return a random key of `weights`, with a probability proportional to its value."""
    return sample_choice(rng, list(weights), weights.values())


def sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    """Return a log-uniformly distributed value between `low` and `high`."""
    return float(low * (high / low) ** rng.random())


def sample_gain(rng: np.random.Generator, low_db: float, high_db: float) -> float:
    """Return a linear amplitude gain that is uniformly distributed in decibels between `low_db` and `high_db`."""
    return math.pow(10, rng.uniform(low_db, high_db) / 20)


def generate_qpsk(rng: np.random.Generator, *shape: int) -> NDArray[np.complex64]:
    """Return random unit-power QPSK symbols of the given `shape`, which model any scrambled payload."""
    symbol_count = math.prod(shape)
    random_bytes = np.frombuffer(rng.bytes(symbol_count // 4 + 1), np.uint8)
    return np.asarray(_QPSK_SYMBOLS_BY_BYTE.take(random_bytes, axis=0).ravel()[:symbol_count].reshape(shape))


def generate_smooth_noise(rng: np.random.Generator, sample_count: int, samples_per_knot: float) -> NDArray[np.float32]:
    """Return noise of about unit variance, interpolated smoothly between Gaussian knots `samples_per_knot` apart."""
    knot_spacing = max(1, round(min(samples_per_knot, sample_count)))
    knots = rng.standard_normal(sample_count // knot_spacing + 3, np.float32)
    knot_fraction = np.arange(knot_spacing, dtype=np.float32) / np.float32(max(knot_spacing, samples_per_knot))
    curve = knots[:-1, None] + np.diff(knots)[:, None] * (knot_fraction * knot_fraction * (3 - 2 * knot_fraction))
    return np.asarray(curve.ravel()[:sample_count], np.float32)
