"""Building blocks of the waveform generators: bit sequences, CRCs, constellations, pulse shapes and modulators."""

from functools import cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy.special import erf

from radioscape.spectrum.simulator.waveform import Region, Waveform, sample_log_uniform

Bits = NDArray[np.uint8]
Samples = NDArray[np.complex64]


def bytes_to_bits(data: bytes) -> Bits:
    """Return the bits of `data` in transmission order: each byte's least significant bit first."""
    return np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little")


def int_to_bits(value: int, bit_count: int) -> Bits:
    """Return the `bit_count` bits of `value`, least significant first."""
    return bytes_to_bits(value.to_bytes((bit_count + 7) // 8, "little"))[:bit_count]


def generate_bits(rng: np.random.Generator, bit_count: int) -> Bits:
    """Return `bit_count` independent, uniformly distributed bits."""
    return bytes_to_bits(rng.bytes((bit_count + 7) // 8))[:bit_count]


def map_antipodal(bits: Bits) -> NDArray[np.float32]:
    """Map 0 to -1 and 1 to +1."""
    return bits.astype(np.float32) * np.float32(2) - np.float32(1)


def tile_bits(pattern: Bits, bit_count: int) -> Bits:
    """Return the first `bit_count` bits of the periodic extension of `pattern`."""
    return np.tile(pattern, -(-bit_count // len(pattern)))[:bit_count]


@cache
def compute_lfsr_period(initial_bits: tuple[int, ...], delays: tuple[int, ...]) -> Bits:
    """Return one period of the maximal-length sequence b[n] = XOR of b[n - delay] that starts with `initial_bits`."""
    bits = list(initial_bits)
    while len(bits) < 2 ** len(initial_bits) - 1:
        bits.append(sum(bits[-delay] for delay in delays) % 2)
    return np.array(bits, np.uint8)


@cache
def _compute_monomial_remainders(polynomial: int, remainder_count: int) -> NDArray[np.int64]:
    """Return x^n modulo `polynomial` over GF(2), for each n below `remainder_count`."""
    degree = polynomial.bit_length() - 1
    remainders = [1]
    while len(remainders) < remainder_count:
        shifted_remainder = remainders[-1] << 1
        remainders.append(shifted_remainder ^ polynomial if shifted_remainder >> degree else shifted_remainder)
    return np.array(remainders, np.int64)


def compute_crc_bits(bits: Bits, polynomial: int, initial_state: int = 0) -> Bits:
    """Return the CRC of `bits`, highest-order coefficient first. `polynomial` includes its leading term."""
    degree = polynomial.bit_length() - 1
    # A CRC is linear over GF(2), so it is the XOR of the remainders of the set bits.
    dividend = np.concatenate([np.zeros(degree, np.uint8), bits[::-1]])
    dividend[-degree:] ^= int_to_bits(initial_state, degree)
    remainders = _compute_monomial_remainders(polynomial, 1 << len(dividend).bit_length())
    return int_to_bits(int(np.bitwise_xor.reduce(remainders[: len(dividend)] * dividend)), degree)[::-1]


@cache
def build_qam_constellation(bits_per_symbol: int) -> Samples:
    """Return Gray-coded BPSK or square QAM with unit mean power. The high bits of an index select I, the low bits Q."""
    if bits_per_symbol == 1:
        return np.array([-1, 1], np.complex64)
    if bits_per_symbol < 1 or bits_per_symbol % 2:
        raise ValueError(f"bits_per_symbol must be 1 or a positive even number, got {bits_per_symbol}")
    amplitude_indices = np.arange(1 << bits_per_symbol // 2)
    amplitudes = np.empty(len(amplitude_indices))
    amplitudes[amplitude_indices ^ (amplitude_indices >> 1)] = 2 * amplitude_indices - amplitude_indices[-1]
    return normalize_power((amplitudes[:, None] + 1j * amplitudes).ravel())


@cache
def build_psk_constellation(order: int) -> Samples:
    """Return `order` equally spaced points on the unit circle, counterclockwise from 1."""
    return compute_phasor(2 * np.pi * np.arange(order) / order)


def compute_phasor(phase_rad: NDArray[np.floating[Any]]) -> Samples:
    """Return exp(j phase_rad) from single-precision sines, which are many times faster than a complex exponential."""
    phase = phase_rad.astype(np.float32, copy=False)
    samples = np.empty(phase.shape, np.complex64)
    samples.real = np.cos(phase)
    samples.imag = np.sin(phase)
    return samples


def normalize_power(samples: NDArray[np.complexfloating[Any, Any]]) -> Samples:
    """Return `samples` as complex64, scaled to a mean power of 1."""
    single_precision = samples.astype(np.complex64, copy=False)
    return single_precision * np.float32(
        np.sqrt(single_precision.size / np.vdot(single_precision, single_precision).real)
    )


def _compute_pulse_times(samples_per_symbol: int, span_symbols: int) -> NDArray[np.float64]:
    tap_count = samples_per_symbol * span_symbols
    return (np.arange(tap_count) - (tap_count - 1) / 2) / samples_per_symbol


def design_gaussian_pulse(bandwidth_time: float, samples_per_symbol: int, span_symbols: int = 5) -> NDArray[np.float32]:
    """Return a unit rectangular symbol filtered by a Gaussian whose 3 dB bandwidth is `bandwidth_time` / T."""
    times = _compute_pulse_times(samples_per_symbol, span_symbols)
    scale = np.pi * bandwidth_time * np.sqrt(2 / np.log(2))
    return np.asarray((erf(scale * (times + 0.5)) - erf(scale * (times - 0.5))) / 2, np.float32)


def design_rrc_pulse(roll_off: float, samples_per_symbol: int, span_symbols: int = 9) -> NDArray[np.float32]:
    """Return the root-raised-cosine pulse, scaled to preserve the power of uncorrelated symbols."""
    times = _compute_pulse_times(samples_per_symbol, span_symbols)
    # Unlike the textbook formula, this form has no removable singularities.
    pulse = (1 - roll_off) * np.sinc((1 - roll_off) * times) + roll_off * (
        np.sinc(roll_off * times + 0.25) * np.cos(np.pi * (times + 0.25))
        + np.sinc(roll_off * times - 0.25) * np.cos(np.pi * (times - 0.25))
    )
    return np.asarray(pulse * np.sqrt(samples_per_symbol / np.sum(pulse**2)), np.float32)


def shape_pulses(symbols: NDArray[Any], pulse: NDArray[np.float32], samples_per_symbol: int) -> NDArray[Any]:
    """Upsample `symbols` and filter them with `pulse`, retaining both filter tails.

    A pulse that spans S symbols gives (len(symbols) + S - 1) * samples_per_symbol samples: float32 for real symbols,
    complex64 for complex ones.
    """
    span_symbols = -(-len(pulse) // samples_per_symbol)
    dtype = np.complex64 if np.iscomplexobj(symbols) else np.float32
    taps = np.zeros(span_symbols * samples_per_symbol, dtype)
    taps[: len(pulse)] = pulse
    padded_symbols = np.zeros(len(symbols) + 2 * (span_symbols - 1), dtype)
    padded_symbols[span_symbols - 1 : span_symbols - 1 + len(symbols)] = symbols
    delayed_symbols = sliding_window_view(padded_symbols, len(symbols) + span_symbols - 1)[::-1].copy()
    return np.asarray(delayed_symbols.T @ taps.reshape(span_symbols, samples_per_symbol)).ravel()


def modulate_cpfsk(
    symbols: NDArray[np.floating[Any]],
    samples_per_symbol: int,
    modulation_index: float,
    bandwidth_time: float | None = None,
) -> Samples:
    """Modulate `symbols` as continuous-phase FSK, with Gaussian filtering if `bandwidth_time` is set.

    A symbol of value v advances the phase by pi * modulation_index * v. The result has `samples_per_symbol` samples
    for each symbol, with no filter delay.
    """
    if bandwidth_time is None:
        frequency = np.repeat(symbols, samples_per_symbol)
    else:
        pulse = design_gaussian_pulse(bandwidth_time, samples_per_symbol, span_symbols=5)
        frequency = shape_pulses(symbols, pulse, samples_per_symbol)[2 * samples_per_symbol : -2 * samples_per_symbol]
    phase_cycles = np.cumsum(frequency, dtype=np.float64) * (modulation_index / 2 / samples_per_symbol)
    return compute_phasor(2 * np.pi * (phase_cycles - np.rint(phase_cycles)))


def build_packet_waveform(
    samples: Samples, sample_rate_hz: float, label: str, detail: str, width_hz: float
) -> Waveform:
    """Return a `Waveform` with one region that spans all of `samples` and `width_hz` around the carrier."""
    region = Region(0.0, len(samples) / sample_rate_hz, -width_hz / 2, width_hz / 2)
    return Waveform(samples, sample_rate_hz, label, detail, width_hz, (region,))


def build_keyed_packet_waveform(
    rng: np.random.Generator, samples: Samples, sample_rate_hz: float, label: str, detail: str, width_hz: float
) -> Waveform:
    """Return a `Waveform` with a low-cost narrowband transmitter's unmodulated lead and tail, power ramps and drift.

    The region covers only the modulated samples.
    """
    samples_per_us = sample_rate_hz / 1e6
    lead_samples = round(sample_log_uniform(rng, 2, 40) * samples_per_us)
    tail_samples = round(sample_log_uniform(rng, 1, 40 if rng.random() < 0.4 else 6) * samples_per_us)
    keyed_samples = np.concatenate(
        [np.full(lead_samples, samples[0] / abs(samples[0])), samples, np.full(tail_samples, samples[-1])]
    )

    # Enabling the power amplifier pulls the synthesizer's frequency, and heating then causes a slow drift.
    time_us = np.arange(len(keyed_samples), dtype=np.float32) / np.float32(samples_per_us)
    duration_us = float(time_us[-1])
    drift_hz = rng.normal(0, 8e3) * min(1.0, duration_us / 400)
    pull_hz = rng.normal(0, 15e3)
    settling_us = sample_log_uniform(rng, 2, 30)
    phase_microcycles = drift_hz / duration_us / 2 * time_us * (time_us - duration_us)
    phase_microcycles -= pull_hz * settling_us * np.exp(np.maximum(time_us / -settling_us, -20))
    keyed_samples *= compute_phasor(2e-6 * np.pi * phase_microcycles)

    rise_samples = min(lead_samples, round(sample_log_uniform(rng, 0.5, 10) * samples_per_us))
    fall_samples = min(tail_samples, round(sample_log_uniform(rng, 0.5, 6) * samples_per_us))
    keyed_samples[:rise_samples] *= build_cosine_ramp(rise_samples)
    keyed_samples[len(keyed_samples) - fall_samples :] *= build_cosine_ramp(fall_samples)[::-1]
    region = Region(
        lead_samples / sample_rate_hz, (lead_samples + len(samples)) / sample_rate_hz, -width_hz / 2, width_hz / 2
    )
    return Waveform(keyed_samples, sample_rate_hz, label, detail, width_hz, (region,))


@cache
def build_cosine_ramp(sample_count: int) -> NDArray[np.float32]:
    """Return a raised-cosine ramp from 0 to 1 over `sample_count` samples. The ramp and its reverse sum to 1."""
    return np.asarray(np.sin(np.pi / 2 * (np.arange(sample_count) + 0.5) / max(sample_count, 1)) ** 2, np.float32)
