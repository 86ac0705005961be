"""Signals with random modulation parameters, which represent everything that no other interferer family models.

The `is_ambiguous_*` functions identify spectra that, in bursts, are indistinguishable from Wi-Fi, Bluetooth or ZigBee.
Labeling such bursts "other" would contradict the labels of those classes. All families therefore generate these spectra
only as continuous signals, and only in observation windows that are longer than any such packet.
"""

from dataclasses import dataclass

import numpy as np
import scipy.fft

from radioscape.spectrum.simulator.interferers.baseband import (
    apply_low_pass,
    generate_bandlimited_noise,
    generate_fsk_samples,
    generate_single_carrier,
    modulate_ofdm,
)
from radioscape.spectrum.simulator.interferers.observation import (
    build_gate_envelope,
    build_regions,
    build_waveform,
    count_samples,
    generate_burst_spans,
    generate_periodic_spans,
    round_up_sample_rate,
)
from radioscape.spectrum.simulator.modulation import (
    Samples,
    build_psk_constellation,
    build_qam_constellation,
    generate_bits,
    map_antipodal,
    normalize_power,
)
from radioscape.spectrum.simulator.waveform import (
    Waveform,
    generate_qpsk,
    generate_smooth_noise,
    sample_choice,
    sample_gain,
    sample_log_uniform,
)

MIN_UNAMBIGUOUS_OBSERVATION_S = 4.5e-3  # ZigBee's longest packet lasts 4.26 ms


def is_ambiguous_fsk(symbol_rate_hz: float, modulation_index: float, order: int = 2) -> bool:
    """Return whether this FSK has the single spectral lobe of Bluetooth at 1 or 2 Msym/s, or of ZigBee."""
    has_single_lobe = modulation_index * (order - 1) < (0.95 if order == 2 else 1.6)
    return has_single_lobe and (0.8e6 <= symbol_rate_hz <= 1.25e6 or 1.6e6 <= symbol_rate_hz <= 2.5e6)


def is_ambiguous_flat_spectrum(width_hz: float) -> bool:
    """Return whether a flat spectrum of `width_hz` resembles Bluetooth EDR, or 20 or 40 MHz Wi-Fi."""
    return 0.8e6 <= width_hz <= 1.25e6 or 14.5e6 <= width_hz <= 20e6 or 33e6 <= width_hz <= 40e6


def is_ambiguous_symbol_rate(symbol_rate_hz: float) -> bool:
    """Return whether PSK or QAM at `symbol_rate_hz` has an ambiguous flat spectrum, or 802.11b's 11 Mchip/s lobe."""
    return is_ambiguous_flat_spectrum(symbol_rate_hz) or 9e6 <= symbol_rate_hz <= 13e6


@dataclass(frozen=True)
class _ContinuousSignal:
    """A modulated signal that spans the whole observation window."""

    samples: Samples
    sample_rate_hz: float
    width_hz: float
    detail: str
    is_ambiguous: bool


def generate_random_signal(rng: np.random.Generator, duration_s: float) -> Waveform:
    """Return a random modulation from 20 kHz to 60 MHz wide: continuous, in bursts, or frequency-hopping."""
    width_hz = sample_log_uniform(rng, 20e3, 500e3) if rng.random() < 0.15 else sample_log_uniform(rng, 500e3, 60e6)
    generators = (
        _generate_linear_modulation,
        _generate_ofdm,
        _generate_noise,
        _generate_spread_spectrum,
        _generate_constant_envelope,
    )
    continuous_signal = sample_choice(rng, generators, (5, 5, 2, 2, 1))(rng, duration_s, width_hz)
    if continuous_signal.is_ambiguous and duration_s < MIN_UNAMBIGUOUS_OBSERVATION_S:
        return generate_random_signal(rng, duration_s)
    samples = continuous_signal.samples
    spans = [(0.0, duration_s)]
    timing = "continuous"
    if not continuous_signal.is_ambiguous and rng.random() < 0.65:
        burst_s = max(sample_log_uniform(rng, 30e-6, 10e-3), 30 / width_hz)
        if width_hz < 5e6 and rng.random() < 0.3:
            return _apply_frequency_hopping(rng, continuous_signal, duration_s, burst_s)
        spans = generate_burst_spans(rng, duration_s, burst_s, sample_log_uniform(rng, 20e-6, 8e-3))
        timing = "in bursts"
        samples = samples * build_gate_envelope(
            spans, len(samples), continuous_signal.sample_rate_hz, burst_s * sample_log_uniform(rng, 0.001, 0.05)
        )
    return build_waveform(
        samples,
        continuous_signal.sample_rate_hz,
        f"{continuous_signal.detail}, {timing}",
        continuous_signal.width_hz,
        build_regions(spans, continuous_signal.width_hz),
    )


def _sample_constellation(rng: np.random.Generator) -> tuple[str, Samples]:
    order = sample_choice(rng, (2, 4, 4, 8, 16, 64, 256))
    if order <= 8:
        return f"{order}-PSK", build_psk_constellation(order)
    if order == 16 and rng.random() < 0.5:
        return "16-APSK", normalize_power(
            np.concatenate([build_psk_constellation(4), 2.85 * build_psk_constellation(12)])
        )
    return f"{order}-QAM", build_qam_constellation(order.bit_length() - 1)


def _generate_linear_modulation(rng: np.random.Generator, duration_s: float, width_hz: float) -> _ContinuousSignal:
    modulation_name, constellation = _sample_constellation(rng)
    roll_off = sample_choice(rng, (rng.uniform(0.05, 0.4), rng.uniform(0.4, 1)), (3, 1))
    is_saturated = width_hz < 15e6 and rng.random() < 0.4
    samples_per_symbol = 4 if is_saturated else 2
    rate_hz = round_up_sample_rate(samples_per_symbol * width_hz / (1 + roll_off))
    samples_per_symbol = max(samples_per_symbol, int(rate_hz * (1 + roll_off) / width_hz))
    symbol_rate_hz = rate_hz / samples_per_symbol
    samples = generate_single_carrier(
        rng, count_samples(duration_s, rate_hz), samples_per_symbol, constellation, roll_off
    )
    if is_saturated:  # amplifier saturation causes spectral regrowth
        samples *= 1 / np.sqrt(1 + sample_log_uniform(rng, 0.05, 2) * np.abs(samples) ** 2)
    detail = f"{modulation_name} {symbol_rate_hz / 1e6:.3f} Msym/s, roll-off {roll_off:.2f}"
    width_hz = symbol_rate_hz * (1 + roll_off / 2)
    return _ContinuousSignal(samples, rate_hz, width_hz, detail, is_ambiguous_symbol_rate(symbol_rate_hz))


def _generate_spread_spectrum(rng: np.random.Generator, duration_s: float, width_hz: float) -> _ContinuousSignal:
    """Return rectangular chips: unspread PSK, or direct-sequence spreading whose short code causes spectral ripple."""
    oversampling = 3 if width_hz > 12e6 else 8
    rate_hz = round_up_sample_rate(oversampling * min(width_hz, 40e6) / 2)
    chip_rate_hz = rate_hz / oversampling
    sample_count = count_samples(duration_s, rate_hz)
    code = np.repeat(map_antipodal(generate_bits(rng, sample_choice(rng, (1, 1, 15, 31, 63, 127)))), oversampling)
    symbols = generate_single_carrier(
        rng, sample_count // len(code) + 1, 1, build_psk_constellation(sample_choice(rng, (2, 4))), None
    )
    samples = np.asarray(np.outer(symbols, code).ravel()[:sample_count], np.complex64)
    if oversampling > 3 and rng.random() < 0.5:
        samples = apply_low_pass(samples, rng.uniform(1.6, 5) / oversampling)
    detail = f"PSK {chip_rate_hz / 1e6:.3f} Mchip/s, spread {len(code) // oversampling} times"
    is_ambiguous = is_ambiguous_symbol_rate(chip_rate_hz) or is_ambiguous_fsk(1.5 * chip_rate_hz, 0.5)
    return _ContinuousSignal(samples, rate_hz, 1.6 * chip_rate_hz, detail, is_ambiguous)


def _generate_ofdm(rng: np.random.Generator, duration_s: float, width_hz: float) -> _ContinuousSignal:
    """Return OFDM, optionally with boosted pilots, a notch, or time-varying subcarrier allocations."""
    rate_hz = round_up_sample_rate(width_hz * rng.uniform(1.2, 1.5))
    fft_size = sample_choice(rng, [size for size in (32, 64, 128, 256, 512, 1024, 2048, 4096) if rate_hz / size > 1e3])
    subcarrier_count = max(4, round(fft_size * width_hz / rate_hz))
    prefix_samples = fft_size // sample_choice(rng, (4, 8, 16))
    sample_count = count_samples(duration_s, rate_hz)
    start_sample = int(rng.integers(fft_size))
    symbol_count = (start_sample + sample_count) // (fft_size + prefix_samples) + 1
    grid = generate_qpsk(rng, symbol_count, subcarrier_count)
    if rng.random() < 0.4:
        grid[:, :: int(rng.integers(4, 30))] = sample_gain(rng, 0, 6)
    if rng.random() < 0.15:
        grid[:, subcarrier_count // 3 + rng.integers(subcarrier_count // 3) :][:, : subcarrier_count // 10] = 0
    if rng.random() < 0.25:
        symbols_per_allocation = max(1, round(sample_log_uniform(rng, 1e-4, 2e-3) * rate_hz / fft_size))
        subcarriers_per_allocation = subcarrier_count // 8 + 1
        amplitudes = 10 ** -rng.random((symbol_count // symbols_per_allocation + 1, 8), np.float32)
        grid *= np.repeat(
            np.repeat(amplitudes, subcarriers_per_allocation, axis=1)[:, :subcarrier_count],
            symbols_per_allocation,
            axis=0,
        )[:symbol_count]
    samples = modulate_ofdm(grid, fft_size, np.full(symbol_count, prefix_samples), skip_dc=rng.random() < 0.7)[
        start_sample : start_sample + sample_count
    ]
    width_hz = rate_hz * subcarrier_count / fft_size
    detail = f"OFDM {width_hz / 1e6:.3f} MHz, {subcarrier_count} subcarriers"
    return _ContinuousSignal(samples, rate_hz, width_hz, detail, is_ambiguous_flat_spectrum(width_hz))


def _generate_noise(rng: np.random.Generator, duration_s: float, width_hz: float) -> _ContinuousSignal:
    rate_hz = round_up_sample_rate(1.15 * width_hz)
    sample_count = count_samples(duration_s, rate_hz)
    samples = generate_bandlimited_noise(rng, sample_count, width_hz / rate_hz)
    if rng.random() < 0.3:
        samples *= np.exp(
            rng.uniform(0.1, 0.6)
            * generate_smooth_noise(rng, sample_count, rate_hz * sample_log_uniform(rng, 30e-6, 2e-3))
        )
    return _ContinuousSignal(
        samples, rate_hz, width_hz, f"noise {width_hz / 1e6:.3f} MHz wide", is_ambiguous_flat_spectrum(width_hz)
    )


def _generate_constant_envelope(rng: np.random.Generator, duration_s: float, width_hz: float) -> _ContinuousSignal:
    modulation_index = rng.uniform(0.4, 1.5)
    rate_hz = round_up_sample_rate(4 * min(width_hz, 15e6) / (0.7 + modulation_index))
    symbol_rate_hz = rate_hz / 4
    samples = generate_fsk_samples(
        rng, count_samples(duration_s, rate_hz), 4, modulation_index, sample_choice(rng, (None, 0.3, 0.5))
    )
    detail = f"FSK {symbol_rate_hz / 1e6:.3f} Msym/s, index {modulation_index:.2f}"
    width_hz = symbol_rate_hz * (0.7 + modulation_index)
    return _ContinuousSignal(samples, rate_hz, width_hz, detail, is_ambiguous_fsk(symbol_rate_hz, modulation_index))


def _apply_frequency_hopping(
    rng: np.random.Generator, continuous_signal: _ContinuousSignal, duration_s: float, dwell_s: float
) -> Waveform:
    """Shift each dwell of `continuous_signal` to a random channel."""
    upsampling_factor = max(2, int(sample_log_uniform(rng, 3e6, 30e6) / continuous_signal.sample_rate_hz))
    rate_hz = upsampling_factor * continuous_signal.sample_rate_hz
    raster_hz = continuous_signal.width_hz * rng.uniform(1, 2)
    max_channel_index = int((rate_hz - continuous_signal.sample_rate_hz) / 2 / raster_hz)
    samples = np.zeros(count_samples(duration_s, rate_hz), np.complex64)
    regions = []
    for start_s, end_s in generate_periodic_spans(
        rng, duration_s, dwell_s, dwell_s * sample_choice(rng, (1.05, rng.uniform(1, 4)))
    ):
        first_sample = max(round(start_s * continuous_signal.sample_rate_hz), 0)
        dwell = continuous_signal.samples[first_sample : max(round(end_s * continuous_signal.sample_rate_hz), 0)]
        if not len(dwell):
            continue
        dwell = dwell * build_gate_envelope([(0, len(dwell))], len(dwell), 1, 4)
        fft_size = scipy.fft.next_fast_len(len(dwell), real=True)
        center_hz = raster_hz * rng.integers(-max_channel_index, max_channel_index + 1)
        spectrum = np.zeros(fft_size * upsampling_factor, np.complex64)
        bins = round(center_hz / continuous_signal.sample_rate_hz * fft_size) - fft_size // 2 + np.arange(fft_size)
        spectrum[bins] = scipy.fft.fftshift(scipy.fft.fft(dwell, fft_size))
        output_slice = samples[first_sample * upsampling_factor : (first_sample + len(dwell)) * upsampling_factor]
        output_slice[:] = scipy.fft.ifft(spectrum, overwrite_x=True)[: len(output_slice)]
        regions += build_regions([(start_s, end_s)], continuous_signal.width_hz, center_hz)
    return build_waveform(samples, rate_hz, f"{continuous_signal.detail}, hopping", continuous_signal.width_hz, regions)
