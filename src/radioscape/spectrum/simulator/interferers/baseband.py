"""Baseband modulators, filters and a channel combiner for the interferers, and the frame timing of LTE and 5G NR."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy.fft
from numpy.typing import NDArray

from radioscape.spectrum.simulator.interferers.observation import (
    Span,
    build_regions,
    build_waveform,
    count_samples,
    round_up_sample_rate,
)
from radioscape.spectrum.simulator.modulation import (
    Samples,
    build_cosine_ramp,
    compute_phasor,
    design_rrc_pulse,
    modulate_cpfsk,
    shape_pulses,
)
from radioscape.spectrum.simulator.waveform import Region, Waveform, generate_qpsk

SYMBOLS_PER_SLOT = 14  # in a 5G NR slot or an LTE subframe
SUBCARRIERS_PER_BLOCK = 12  # in a resource block


def frequency_modulate(frequency_hz: NDArray[np.floating], sample_rate_hz: float) -> Samples:
    """Return a unit-amplitude carrier with the instantaneous frequency `frequency_hz`."""
    phase_cycles = np.cumsum(frequency_hz, dtype=np.float64)
    phase_cycles /= sample_rate_hz
    phase_cycles -= np.rint(phase_cycles)
    return compute_phasor(phase_cycles.astype(np.float32) * np.float32(2 * np.pi))


def generate_complex_sinusoid(frequency_hz: float, sample_count: int, sample_rate_hz: float) -> Samples:
    """Return a unit-amplitude sinusoid at `frequency_hz`, computed as the outer product of coarse and fine phasors."""
    block_size = math.isqrt(sample_count) + 1
    phase_rad = 2 * np.pi * frequency_hz / sample_rate_hz * np.arange(block_size)
    return np.outer(
        compute_phasor(phase_rad * block_size % (2 * np.pi)), compute_phasor(phase_rad % (2 * np.pi))
    ).ravel()[:sample_count]


def generate_bandlimited_noise(rng: np.random.Generator, sample_count: int, normalized_bandwidth: float) -> Samples:
    """Return unit-power noise that is flat over `normalized_bandwidth` times the sample rate, and zero outside it."""
    spectrum = np.zeros(scipy.fft.next_fast_len(sample_count, real=True), np.complex64)
    half_bin_count = max(1, int(len(spectrum) * normalized_bandwidth / 2))
    spectrum[:half_bin_count], spectrum[-half_bin_count:] = generate_qpsk(rng, 2, half_bin_count) * np.float32(
        (2 * half_bin_count) ** -0.5
    )
    return np.asarray(scipy.fft.ifft(spectrum, norm="forward", overwrite_x=True)[:sample_count])


def apply_low_pass(samples: Samples, normalized_bandwidth: float, normalized_center: float = 0.0) -> Samples:
    """Filter `samples` with the steep skirts of an analog channel filter. Frequencies are fractions of the rate."""
    spectrum = scipy.fft.fft(samples, scipy.fft.next_fast_len(len(samples), real=True))
    offset = (scipy.fft.fftfreq(len(spectrum)).astype(np.float32) - normalized_center) * np.float32(
        2 / normalized_bandwidth
    )
    for _ in range(4):
        offset *= offset
    spectrum *= 1 / (1 + offset)
    return np.asarray(scipy.fft.ifft(spectrum, overwrite_x=True)[: len(samples)])


def generate_single_carrier(
    rng: np.random.Generator, sample_count: int, samples_per_symbol: int, constellation: Samples, roll_off: float | None
) -> Samples:
    """Return random `constellation` symbols in root-raised-cosine pulses, or rectangular ones if `roll_off` is None."""
    span_symbols = 9 if roll_off is None or roll_off > 0.2 else 17
    symbols = constellation.take(
        rng.integers(len(constellation), size=sample_count // samples_per_symbol + span_symbols + 1, dtype=np.uint8)
    )
    if roll_off is None:
        return np.repeat(symbols, samples_per_symbol)[:sample_count]
    shaped_samples = shape_pulses(
        symbols, design_rrc_pulse(roll_off, samples_per_symbol, span_symbols), samples_per_symbol
    )
    return shaped_samples[span_symbols * samples_per_symbol :][:sample_count]


def generate_fsk_samples(
    rng: np.random.Generator,
    sample_count: int,
    samples_per_symbol: int,
    modulation_index: float,
    bandwidth_time: float | None,
    order: int = 2,
) -> Samples:
    """Return random symbols modulated as continuous-phase FSK with `order` frequencies."""
    symbol_indices = rng.integers(order, size=sample_count // samples_per_symbol + 2, dtype=np.uint8)
    symbols = 2 * symbol_indices.astype(np.float32) - (order - 1)
    return modulate_cpfsk(symbols, samples_per_symbol, modulation_index, bandwidth_time)[:sample_count]


@dataclass(frozen=True)
class NarrowbandChannel:
    """One narrowband signal in a band. `samples` spans the padded duration, at any sample rate."""

    samples: Samples
    center_hz: float
    width_hz: float
    spans: Sequence[Span]


def compute_padded_duration_s(duration_s: float) -> float:
    """Return a duration above `duration_s` that is a multiple of 100 µs by a factor with a fast FFT length."""
    return int(scipy.fft.next_fast_len(math.ceil(duration_s * 1e4) + 1, real=True)) / 1e4


def combine_channels(channels: Sequence[NarrowbandChannel], duration_s: float, detail: str) -> Waveform:
    """Multiplex `channels` in frequency. One inverse FFT resamples, shifts and sums all of them."""
    padded_s = compute_padded_duration_s(duration_s)
    max_offset_hz = max(abs(channel.center_hz) + len(channel.samples) / padded_s / 2 for channel in channels)
    rate_hz = 1e4 * scipy.fft.next_fast_len(round(round_up_sample_rate(2 * max_offset_hz) / 1e4) + 1, real=True)
    spectrum = np.zeros(count_samples(padded_s, rate_hz), np.complex64)
    for channel in channels:
        sample_count = len(channel.samples)
        bins = round(channel.center_hz * padded_s) - sample_count // 2 + np.arange(sample_count)
        spectrum[bins] += scipy.fft.fftshift(scipy.fft.fft(channel.samples, norm="forward"))
    samples = scipy.fft.ifft(spectrum, norm="forward", overwrite_x=True)[: count_samples(duration_s, rate_hz)]
    regions = [
        region for channel in channels for region in build_regions(channel.spans, channel.width_hz, channel.center_hz)
    ]
    width_hz = sum(channel.width_hz for channel in channels)
    return build_waveform(samples, rate_hz, detail, width_hz, regions)


def modulate_ofdm(grid: Samples, fft_size: int, prefix_lengths: NDArray[np.int64], *, skip_dc: bool = False) -> Samples:
    """Modulate the rows of `grid` (lowest subcarrier first) as OFDM symbols with cyclic prefixes of `prefix_lengths`.

    Adjacent symbols are cross-faded at the start of the prefix, as a transmitter requires to meet its spectral mask.
    """
    lower_subcarrier_count = grid.shape[1] // 2
    active_indices = np.flatnonzero(grid.view(np.float32).any(axis=1))
    active_rows = grid if len(active_indices) == len(grid) else grid[active_indices]
    spectra = np.zeros((len(active_indices), fft_size), np.complex64)
    spectra[:, fft_size - lower_subcarrier_count :] = active_rows[:, :lower_subcarrier_count]
    spectra[:, int(skip_dc) : int(skip_dc) + grid.shape[1] - lower_subcarrier_count] = active_rows[
        :, lower_subcarrier_count:
    ]
    bodies = scipy.fft.ifft(spectra, norm="ortho", overwrite_x=True)

    overlap_samples = min(int(prefix_lengths.min()) // 3, fft_size // 50)
    ramp = build_cosine_ramp(overlap_samples)
    symbol_ends = np.cumsum(prefix_lengths + fft_size)
    samples = np.zeros(symbol_ends[-1] + overlap_samples, np.complex64)
    for prefix_length in np.unique(prefix_lengths).tolist():
        prefix_mask = prefix_lengths[active_indices] == prefix_length
        prefix_samples = bodies[prefix_mask, fft_size - prefix_length :]
        prefix_samples[:, :overlap_samples] *= ramp
        samples[symbol_ends[active_indices[prefix_mask], None] - fft_size + np.arange(-prefix_length, 0)] = (
            prefix_samples
        )
    for end, body in zip(symbol_ends[active_indices].tolist(), bodies, strict=True):
        samples[end - fft_size : end] = body
    samples[symbol_ends[active_indices, None] + np.arange(overlap_samples)] += bodies[:, :overlap_samples] * ramp[::-1]
    return samples[: symbol_ends[-1]]


def generate_zadoff_chu(root: int, length: int) -> Samples:
    """Return the constant-amplitude Zadoff-Chu sequence exp(-jπ·root·n(n+1)/length), for an odd `length`."""
    n = np.arange(length)
    return np.asarray(np.exp(-1j * np.pi * (root * n * (n + 1) % (2 * length)) / length), np.complex64)


@dataclass(frozen=True)
class CellularCarrier:
    """The slots of an LTE or 5G NR carrier (normal cyclic prefix) that overlap an observation window."""

    block_count: int
    spacing_hz: float
    fft_size: int  # a multiple of 128, so that cyclic prefixes are an integer number of samples
    duration_s: float
    offset_s: float  # from the start of the first slot to the start of the observation window

    @property
    def subcarrier_count(self) -> int:
        return self.block_count * SUBCARRIERS_PER_BLOCK

    @property
    def width_hz(self) -> float:
        return self.subcarrier_count * self.spacing_hz

    @property
    def sample_rate_hz(self) -> float:
        return self.fft_size * self.spacing_hz

    @property
    def slot_s(self) -> float:
        return 15 / self.spacing_hz

    @property
    def slot_count(self) -> int:
        return math.floor((self.offset_s + self.duration_s + 2 / self.sample_rate_hz) / self.slot_s) + 1

    def create_empty_grid(self) -> Samples:
        """Return a zero resource grid of shape (slots, symbols, subcarriers)."""
        return np.zeros((self.slot_count, SYMBOLS_PER_SLOT, self.subcarrier_count), np.complex64)

    def modulate_grid(self, grid: Samples, *, skip_dc: bool = False) -> Samples:
        """Modulate the resource `grid`, and return the samples inside the observation window."""
        symbol_rows = grid.reshape(-1, self.subcarrier_count)
        start = round(self.offset_s * self.sample_rate_hz)
        ofdm_samples = modulate_ofdm(
            symbol_rows, self.fft_size, self._compute_prefix_lengths(len(symbol_rows)), skip_dc=skip_dc
        )
        return ofdm_samples[start : start + count_samples(self.duration_s, self.sample_rate_hz)]

    def compute_region(self, first_symbol: int, end_symbol: int, first_subcarrier: int, end_subcarrier: int) -> Region:
        """Return the region of a rectangle of the resource grid. Symbol indices count from the first slot's start."""
        symbol_s = self.slot_s / SYMBOLS_PER_SLOT
        return Region(
            first_symbol * symbol_s - self.offset_s,
            end_symbol * symbol_s - self.offset_s,
            first_subcarrier * self.spacing_hz - self.width_hz / 2,
            end_subcarrier * self.spacing_hz - self.width_hz / 2,
        )

    def _compute_prefix_lengths(self, symbol_count: int) -> NDArray[np.int64]:
        # The first prefix of every 0.5 ms is longer, so that the symbols fill that interval exactly.
        symbols_per_half_ms = round(7 * self.spacing_hz / 15e3)
        prefix_lengths = np.full(symbol_count, self.fft_size * 9 // 128)
        prefix_lengths[::symbols_per_half_ms] += self.fft_size * symbols_per_half_ms // (7 * 128)
        return prefix_lengths
