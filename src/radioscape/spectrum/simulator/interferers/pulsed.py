"""Swept and pulsed signals.

They comprise chirps (LoRa, FMCW radar, pulsed radar, jammers), short pulses (aircraft transponders, distance-measuring
equipment, switching noise), and the leakage of microwave ovens.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from radioscape.spectrum.simulator.interferers.baseband import (
    frequency_modulate,
    generate_bandlimited_noise,
    generate_complex_sinusoid,
)
from radioscape.spectrum.simulator.interferers.observation import (
    build_gate_envelope,
    build_regions,
    build_waveform,
    count_samples,
    generate_periodic_spans,
    round_up_sample_rate,
)
from radioscape.spectrum.simulator.interferers.random_signals import (
    MIN_UNAMBIGUOUS_OBSERVATION_S,
    is_ambiguous_flat_spectrum,
)
from radioscape.spectrum.simulator.modulation import Samples, generate_bits
from radioscape.spectrum.simulator.waveform import (
    Region,
    Waveform,
    generate_smooth_noise,
    sample_choice,
    sample_gain,
    sample_log_uniform,
)

_MODE_S_PREAMBLE = (1, 0, 1, 0, 0, 0, 0, 1, 0, 1, 0, 0, 0, 0, 0, 0)  # one value per 0.5 µs


def generate_chirp(rng: np.random.Generator, duration_s: float) -> Waveform:
    """Return LoRa, a frequency sweep or a pulsed radar."""
    return sample_choice(rng, (generate_lora, generate_frequency_sweep, generate_pulsed_radar), (4, 4, 3))(
        rng, duration_s
    )


def generate_lora(rng: np.random.Generator, duration_s: float) -> Waveform:
    """Return packets of eight up-chirps, two sync chirps, 2.25 down-chirps and cyclically shifted data chirps."""
    width_hz = sample_choice(rng, (125e3, 250e3, 500e3, 203.125e3, 406.25e3, 812.5e3, 1625e3), (2, 1, 2, 1, 1, 3, 3))
    spreading_factor = sample_choice(rng, range(5, 13), (2, 2, 3, 3, 2, 1, 1, 1))
    symbol_s = 2**spreading_factor / width_hz
    rate_hz = round_up_sample_rate(1.6 * width_hz)
    sample_count = count_samples(duration_s, rate_hz)
    data_symbol_count = int(rng.integers(16, 120))
    packet_s = (12.25 + data_symbol_count) * symbol_s
    # A chirp that lasts only a few spectrogram columns is indistinguishable from a flat-spectrum burst.
    if symbol_s < 60e-6 and is_ambiguous_flat_spectrum(width_hz):
        return generate_lora(rng, duration_s)
    spans = generate_periodic_spans(rng, duration_s, packet_s, packet_s * rng.uniform(1.1, 3))
    period_s = spans[1][0] - spans[0][0] if len(spans) > 1 else math.inf
    symbol_position = (np.arange(sample_count) / rate_hz - spans[0][0]).clip(0) % period_s / symbol_s
    is_down_chirp = (symbol_position >= 10) & (symbol_position < 12.25)
    symbol_position[symbol_position >= 12.25] += 0.75
    cyclic_shifts = np.concatenate(
        [np.zeros(8), np.array([8, 16]) / 2**spreading_factor, np.zeros(3), rng.random(data_symbol_count)]
    )
    symbol_position += cyclic_shifts.take(symbol_position.astype(int), mode="clip")
    frequency_hz = (symbol_position - np.floor(symbol_position) - 0.5) * np.where(is_down_chirp, -width_hz, width_hz)
    samples = frequency_modulate(frequency_hz, rate_hz) * build_gate_envelope(spans, sample_count, rate_hz, 5e-6)
    return build_waveform(
        samples,
        rate_hz,
        f"LoRa SF{spreading_factor} {width_hz / 1e3:.0f} kHz",
        width_hz,
        build_regions(spans, width_hz),
    )


def generate_frequency_sweep(rng: np.random.Generator, duration_s: float) -> Waveform:
    """Return an FMCW radar or a swept jammer. Sweeps that are slow enough to resolve may have idle gaps."""
    width_hz = sample_log_uniform(rng, 0.5e6, 50e6)
    period_s = sample_log_uniform(rng, 4e-6, 8e-3)
    if period_s < 60e-6 and duration_s < MIN_UNAMBIGUOUS_OBSERVATION_S and is_ambiguous_flat_spectrum(width_hz):
        return generate_frequency_sweep(rng, duration_s)
    rate_hz = round_up_sample_rate(1.15 * width_hz + 4 / period_s)
    sample_count = count_samples(duration_s, rate_hz)
    period_samples = count_samples(period_s, rate_hz)
    duty_cycle = rng.uniform(0.3, 0.95) if period_s > 150e-6 and rng.random() < 0.3 else 1.0
    start_sample = int(rng.integers(period_samples))
    sweep_fraction = ((start_sample + np.arange(min(sample_count, period_samples))) % period_samples).astype(
        np.float32
    ) / np.float32(period_samples * duty_cycle)
    sweep_shape = sample_choice(rng, ("sawtooth", "triangle", "sine", "stepped"), (4, 3, 1, 1))
    if sweep_shape == "triangle":
        sweep_fraction = 1 - np.abs(2 * sweep_fraction - 1)
    elif sweep_shape == "sine":
        sweep_fraction = np.sin(np.pi * sweep_fraction) ** 2
    elif sweep_shape == "stepped":
        step_count = int(rng.integers(5, 60))
        sweep_fraction = np.floor(sweep_fraction * step_count) / (step_count - 1)
    sweep_fraction += rng.uniform(-0.3, 0.3) * sweep_fraction * (1 - sweep_fraction)  # oscillator tuning nonlinearity
    samples = frequency_modulate(
        np.resize((sweep_fraction - 0.5) * (sample_choice(rng, (1, -1)) * width_hz), sample_count), rate_hz
    )
    spans = [(0.0, duration_s)]
    if duty_cycle < 1:
        spans = [
            (first_sample / rate_hz, (first_sample + duty_cycle * period_samples) / rate_hz)
            for first_sample in range(-start_sample, sample_count, period_samples)
        ]
        samples *= build_gate_envelope(spans, sample_count, rate_hz, 2e-6)
    detail = f"{sweep_shape} sweep of {width_hz / 1e6:.1f} MHz every {period_s * 1e6:.0f} µs"
    return build_waveform(samples, rate_hz, detail, width_hz, build_regions(spans, width_hz))


def generate_pulsed_radar(rng: np.random.Generator, duration_s: float) -> Waveform:
    """Return a train of unmodulated or chirped pulses, whose amplitude varies as the beam scans."""
    is_chirped = rng.random() < 0.6
    pulse_s = sample_log_uniform(rng, 5e-6, 200e-6) if is_chirped else sample_log_uniform(rng, 0.3e-6, 20e-6)
    sweep_hz = sample_log_uniform(rng, 0.5e6, 30e6) if is_chirped else 0.0
    if 15e-6 < pulse_s < 60e-6 and is_ambiguous_flat_spectrum(sweep_hz):
        return generate_pulsed_radar(rng, duration_s)
    width_hz = sweep_hz + 2 / pulse_s
    rate_hz = round_up_sample_rate(1.2 * sweep_hz + 10 / pulse_s)
    sample_count = count_samples(duration_s, rate_hz)
    pulse_samples = count_samples(pulse_s, rate_hz)
    pulse = frequency_modulate(np.linspace(-0.5, 0.5, pulse_samples) * sample_choice(rng, (1, -1)) * sweep_hz, rate_hz)
    pulse *= build_gate_envelope([(0, pulse_s)], pulse_samples, rate_hz, pulse_s * rng.uniform(0.01, 0.2))
    spans = generate_periodic_spans(rng, duration_s, pulse_s, sample_log_uniform(rng, max(100e-6, 4 * pulse_s), 3e-3))
    padded_samples = np.zeros(sample_count + 2 * pulse_samples + 1, np.complex64)
    for (start_s, _), amplitude in zip(spans, np.exp(0.3 * generate_smooth_noise(rng, len(spans), 8)), strict=True):
        padded_samples[max(pulse_samples + round(start_s * rate_hz), 0) :][:pulse_samples] = amplitude * pulse
    detail = f"radar, {pulse_s * 1e6:.1f} µs {'chirped' if is_chirped else 'plain'} pulses"
    return build_waveform(
        padded_samples[pulse_samples : pulse_samples + sample_count],
        rate_hz,
        detail,
        width_hz,
        build_regions(spans, width_hz),
    )


def generate_pulses(rng: np.random.Generator, duration_s: float) -> Waveform:
    """Return transponder replies, DME pulse pairs or switching noise."""
    return sample_choice(rng, (generate_transponder_replies, generate_dme, generate_switching_noise), (3, 2, 4))(
        rng, duration_s
    )


def generate_transponder_replies(rng: np.random.Generator, duration_s: float) -> Waveform:
    """Return Mode S and ADS-B replies of 64 or 120 µs and Mode A/C replies of 21 µs, with random amplitudes."""
    rate_hz = 12e6

    def generate_reply() -> Samples:
        if rng.random() < 0.6:
            bits = generate_bits(rng, sample_choice(rng, (56, 112)))
            envelope = np.repeat(np.concatenate([_MODE_S_PREAMBLE, np.stack([bits, 1 - bits], 1).ravel()]), 6)
        else:
            bits = generate_bits(rng, 15)
            bits[[0, 7, 14]] = 1, 0, 1  # framing pulses, and the empty middle position
            envelope = np.outer(bits, np.arange(17) < 5).ravel()
        smoothed_envelope = np.convolve(envelope, (0.25, 0.5, 0.25)).astype(np.float32)
        return (
            smoothed_envelope
            * generate_complex_sinusoid(rng.normal(0, 150e3), len(smoothed_envelope), rate_hz)
            * np.float32(sample_gain(rng, -20, 0))
        )

    starts_s = rng.uniform(0, duration_s, 1 + rng.poisson(sample_log_uniform(rng, 100, 3000) * duration_s))
    return _superpose_bursts(generate_reply, starts_s, duration_s, rate_hz, "Mode S and A/C replies", 4e6)


def generate_dme(rng: np.random.Generator, duration_s: float) -> Waveform:
    """Return distance-measuring equipment's pairs of 3.5 µs Gaussian pulses, at random times."""
    rate_hz = 2e6
    spacing_us = sample_choice(rng, (12, 30, 36))
    time_us = np.arange(-5, spacing_us + 5, 1e6 / rate_hz)
    pulse_pair = (0.5 ** ((time_us / 1.75) ** 2) + 0.5 ** (((time_us - spacing_us) / 1.75) ** 2)).astype(np.complex64)
    starts_s = rng.uniform(0, duration_s, 1 + rng.poisson(sample_log_uniform(rng, 150, 3600) * duration_s))
    return _superpose_bursts(
        lambda: pulse_pair, starts_s, duration_s, rate_hz, f"DME pairs {spacing_us} µs apart", 0.5e6
    )


def generate_switching_noise(rng: np.random.Generator, duration_s: float) -> Waveform:
    """Return impulses that decay within microseconds, as from sparks and switching power converters."""
    width_hz = sample_log_uniform(rng, 2e6, 50e6)
    decay_s = sample_log_uniform(rng, 0.1e-6, 4e-6)
    rate_hz = round_up_sample_rate(1.2 * width_hz)
    impulse_rate_hz = sample_log_uniform(rng, 200, 20e3)
    spread_db = rng.uniform(0, 20)
    pulse_samples = max(8, round(4 * decay_s * rate_hz))
    decay = np.exp(np.arange(pulse_samples, dtype=np.float32) / np.float32(-decay_s * rate_hz))
    impulses = [generate_bandlimited_noise(rng, pulse_samples, width_hz / rate_hz) * decay for _ in range(3)]
    if rng.random() < 0.5:
        starts_s = np.arange(rng.uniform(0, min(1 / impulse_rate_hz, duration_s)), duration_s, 1 / impulse_rate_hz)
    else:
        starts_s = rng.uniform(0, duration_s, 1 + rng.poisson(impulse_rate_hz * duration_s))

    def generate_impulse() -> Samples:
        return np.asarray(sample_choice(rng, impulses) * np.float32(sample_gain(rng, -spread_db, 0)))

    return _superpose_bursts(generate_impulse, starts_s, duration_s, rate_hz, "switching noise", width_hz)


def _superpose_bursts(
    generate_burst: Callable[[], Samples],
    starts_s: NDArray[np.floating],
    duration_s: float,
    rate_hz: float,
    detail: str,
    width_hz: float,
) -> Waveform:
    samples = np.zeros(count_samples(duration_s, rate_hz), np.complex64)
    spans = []
    for first_sample in np.sort(starts_s * rate_hz).astype(int).tolist():
        burst = generate_burst()[: len(samples) - first_sample]
        samples[first_sample : first_sample + len(burst)] += burst
        spans.append((first_sample / rate_hz, (first_sample + len(burst)) / rate_hz))
    return build_waveform(samples, rate_hz, detail, width_hz, build_regions(spans, width_hz))


def generate_microwave_leakage(rng: np.random.Generator, duration_s: float) -> Waveform:
    """Return the leakage of a magnetron, which oscillates only while its supply voltage is high.

    Its frequency varies with its current (frequency pushing), so the carrier sweeps over megahertz in each mains cycle.
    At turn-on and turn-off it passes through unstable modes, which cause wideband splatter.
    """
    mains_hz = sample_choice(rng, (50, 60))
    is_inverter = rng.random() < 0.3
    period_s = (0.5 if is_inverter else 1) / mains_hz
    burst_s = period_s * (rng.uniform(0.6, 0.85) if is_inverter else rng.uniform(0.35, 0.5))
    frequency_pushing_hz = sample_log_uniform(rng, 1e6, 12e6)
    splatter_hz = sample_log_uniform(rng, 4e6, 25e6)
    edge_s = sample_log_uniform(rng, 0.15e-3, 1.2e-3)
    splatter_gain = sample_gain(rng, -15, 3)
    jitter_hz = sample_log_uniform(rng, 20e3, 600e3)
    jitter_s = sample_log_uniform(rng, 2e-6, 100e-6)
    ripple_hz = sample_log_uniform(rng, 0.2e6, 2e6) if is_inverter else 0.0
    switching_hz = rng.uniform(20e3, 45e3)
    line_width_hz = 0.3e6 + 4 * jitter_hz + 2 * ripple_hz
    rate_hz = round_up_sample_rate(1.15 * max(splatter_hz, 1.3 * frequency_pushing_hz + line_width_hz))
    samples = np.zeros(count_samples(duration_s, rate_hz), np.complex64)
    regions = []
    for start_s, end_s in generate_periodic_spans(rng, duration_s, burst_s, period_s):
        first_sample = max(round(start_s * rate_hz), 0)
        burst = samples[first_sample : max(round(end_s * rate_hz), 0)]
        if not len(burst):
            continue
        elapsed_s = np.arange(len(burst), dtype=np.float32) / rate_hz + (first_sample / rate_hz - start_s)
        current = np.sin(np.pi / burst_s * elapsed_s).clip(0)
        frequency_hz = frequency_pushing_hz * (
            np.sqrt(current) - 0.5 + 0.07 * generate_smooth_noise(rng, len(burst), rate_hz * 1e-3)
        )
        frequency_hz += jitter_hz * generate_smooth_noise(rng, len(burst), rate_hz * jitter_s)
        if is_inverter:
            frequency_hz += ripple_hz * np.sin(2 * np.pi * switching_hz * elapsed_s)
        burst[:] = frequency_modulate(frequency_hz, rate_hz) * (0.3 + 0.7 * current)
        regions.append(Region(start_s, end_s, float(frequency_hz.min()) - 1e5, float(frequency_hz.max()) + 1e5))
        for edge_start_s in (start_s, end_s - edge_s):
            edge_samples = samples[
                max(round(edge_start_s * rate_hz), 0) : max(round((edge_start_s + edge_s) * rate_hz), 0)
            ]
            if len(edge_samples):
                edge_samples += splatter_gain * _generate_splatter(rng, len(edge_samples), splatter_hz, rate_hz)
                regions += build_regions([(edge_start_s, edge_start_s + edge_s)], splatter_hz)
    detail = f"{'inverter ' if is_inverter else ''}microwave oven, {mains_hz} Hz mains"
    return build_waveform(samples, rate_hz, detail, frequency_pushing_hz / 2 + line_width_hz, regions)


def _generate_splatter(rng: np.random.Generator, sample_count: int, width_hz: float, rate_hz: float) -> Samples:
    """Return a carrier with fast random frequency and amplitude changes, whose spectrum is uneven unlike a packet's."""
    fast_noise = generate_smooth_noise(rng, sample_count, rate_hz * 0.3e-6)
    slow_noise = generate_smooth_noise(rng, sample_count, rate_hz * 6e-5)
    frequency_hz = width_hz / 5 * (0.7 * fast_noise + 0.7 * slow_noise)
    return frequency_modulate(frequency_hz, rate_hz) * np.exp(
        0.7 * generate_smooth_noise(rng, sample_count, rate_hz * 20e-6) - 0.5
    )
