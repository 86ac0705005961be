"""Narrowband signals.

They comprise multichannel bands (broadcast FM, AM and FM voice, trunked radio, satellite phones), FSK and OOK links
(sensors, remote controls, telemetry, cordless phones), and unmodulated carriers (steady, drifting, keyed or in combs).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import scipy.fft

from radioscape.spectrum.results import OTHER
from radioscape.spectrum.simulator.interferers.baseband import (
    NarrowbandChannel,
    combine_channels,
    compute_padded_duration_s,
    frequency_modulate,
    generate_bandlimited_noise,
    generate_complex_sinusoid,
    generate_fsk_samples,
    generate_single_carrier,
)
from radioscape.spectrum.simulator.interferers.observation import (
    MIN_NOISE_BANDWIDTH_HZ,
    build_gate_envelope,
    build_regions,
    build_waveform,
    count_samples,
    find_runs,
    generate_burst_spans,
    generate_periodic_spans,
    round_up_sample_rate,
)
from radioscape.spectrum.simulator.interferers.random_signals import MIN_UNAMBIGUOUS_OBSERVATION_S, is_ambiguous_fsk
from radioscape.spectrum.simulator.modulation import (
    Samples,
    build_keyed_packet_waveform,
    build_psk_constellation,
    compute_phasor,
    generate_bits,
    modulate_cpfsk,
)
from radioscape.spectrum.simulator.waveform import (
    Waveform,
    generate_smooth_noise,
    sample_choice,
    sample_gain,
    sample_log_uniform,
)

_DECT_SLOT_S = 10e-3 / 24
_DECT_RASTER_HZ = 1.728e6
_LINE_WIDTH_HZ = 20e3  # the bandwidth assigned to an unmodulated carrier


@dataclass(frozen=True)
class _RadioService:
    name: str
    raster_hz: float
    width_hz: float
    sample_rate_hz: float
    modulator: Callable[[np.random.Generator, int, float], Samples]
    slot_s: float | None = None  # set for TDMA services


def _generate_broadcast_fm(rng: np.random.Generator, sample_count: int, rate_hz: float) -> Samples:
    """Return an FM stereo multiplex with its 19 kHz pilot, sometimes with the digital sidebands of HD Radio."""
    pilot = generate_complex_sinusoid(19e3, sample_count, rate_hz)
    program_audio = generate_smooth_noise(rng, sample_count, rate_hz / sample_log_uniform(rng, 1e3, 12e3))
    program_audio += 0.4 * generate_smooth_noise(rng, sample_count, rate_hz / 8e3) * (pilot * pilot).imag
    samples = frequency_modulate(68e3 * np.tanh(sample_gain(rng, -18, 0) * program_audio) + 7e3 * pilot.imag, rate_hz)
    if rng.random() < 0.2:
        for sideband_hz in (-164e3, 164e3):
            sideband = 0.1 * generate_bandlimited_noise(rng, sample_count, 70e3 / rate_hz)
            samples += sideband * generate_complex_sinusoid(sideband_hz, sample_count, rate_hz)
    return samples


def _generate_am_voice(rng: np.random.Generator, sample_count: int, rate_hz: float) -> Samples:
    return np.asarray(
        1 + 0.9 * np.tanh(sample_gain(rng, -20, 0) * generate_smooth_noise(rng, sample_count, rate_hz / 3e3)),
        np.complex64,
    )


def _generate_fm_voice(rng: np.random.Generator, sample_count: int, rate_hz: float) -> Samples:
    return frequency_modulate(
        4e3 * np.tanh(sample_gain(rng, -15, 3) * generate_smooth_noise(rng, sample_count, rate_hz / 3e3)), rate_hz
    )


def _generate_c4fm(rng: np.random.Generator, sample_count: int, rate_hz: float) -> Samples:
    return generate_fsk_samples(rng, sample_count, round(rate_hz / 4800), 0.25, 0.6, order=4)


def _generate_shaped_psk(rng: np.random.Generator, sample_count: int, rate_hz: float) -> Samples:
    return generate_single_carrier(rng, sample_count, 4, build_psk_constellation(8), 0.35)


_SERVICES = (
    _RadioService("broadcast FM", 200e3, 200e3, 500e3, _generate_broadcast_fm),
    _RadioService("AM voice", 25e3, 8e3, 40e3, _generate_am_voice),
    _RadioService("FM voice", 25e3, 14e3, 40e3, _generate_fm_voice),
    _RadioService("P25", 12.5e3, 9e3, 48e3, _generate_c4fm),
    _RadioService("TETRA", 25e3, 22e3, 72e3, _generate_shaped_psk, 14.167e-3),
    _RadioService("Iridium", 41.667e3, 32e3, 100e3, _generate_shaped_psk, 8.28e-3),
)


def generate_narrowband_channels(rng: np.random.Generator, duration_s: float) -> Waveform:
    """Return up to 12 channels of one or two services, with powers up to 30 dB apart."""
    services = [sample_choice(rng, _SERVICES, (5, 1, 1, 1, 1, 1))]
    if rng.random() < 0.3:
        services.append(sample_choice(rng, _SERVICES))
    channel_count = round(sample_log_uniform(rng, 1, 12))
    padded_s = compute_padded_duration_s(duration_s)
    raster_hz = max(service.raster_hz for service in services)
    raster_size = 1 if channel_count == 1 else round(sample_log_uniform(rng, 2 * channel_count, 16e6 / raster_hz))
    channels = []
    for raster_index in rng.choice(raster_size, channel_count, replace=False).tolist():
        service = sample_choice(rng, services)
        sample_count = count_samples(padded_s, service.sample_rate_hz)
        samples = service.modulator(rng, sample_count, service.sample_rate_hz) * np.float32(sample_gain(rng, -30, 0))
        spans = [(0.0, duration_s)]
        if service.slot_s and rng.random() < 0.7:
            spans = generate_periodic_spans(rng, padded_s, service.slot_s, 4 * service.slot_s)
            samples *= build_gate_envelope(spans, sample_count, service.sample_rate_hz, 100e-6)
        channels.append(
            NarrowbandChannel(samples, (raster_index - (raster_size - 1) / 2) * raster_hz, service.width_hz, spans)
        )
    service_names = " and ".join(sorted({service.name for service in services}))
    return combine_channels(channels, duration_s, f"{service_names} on {channel_count} of {raster_size} channels")


def generate_keyed_signal(rng: np.random.Generator, duration_s: float) -> Waveform:
    """Return one FSK, OOK or DECT link."""
    return sample_choice(rng, (generate_fsk, generate_ook, generate_dect), (7, 2, 1))(rng, duration_s)


def generate_fsk(rng: np.random.Generator, duration_s: float) -> Waveform:
    """Return two- or four-level FSK, GFSK or MSK, either continuous or in packets with a preamble."""
    requested_rate_hz = (
        sample_log_uniform(rng, 1e3, 100e3) if rng.random() < 0.3 else sample_log_uniform(rng, 100e3, 4e6)
    )
    order = sample_choice(rng, (2, 4), (4, 1))
    bandwidth_time = sample_choice(rng, (None, 0.3, 0.5, 1.0), (3, 1, 3, 1))
    max_modulation_index = max(2.5, min(40.0, 300e3 / requested_rate_hz))
    modulation_index = sample_choice(
        rng, (0.5, rng.uniform(0.3, 1), sample_log_uniform(rng, 1, max_modulation_index)), (1, 1, 2)
    ) / math.sqrt(order - 1)
    bandwidth_per_symbol_rate = 1 + modulation_index * (order - 1)
    rate_hz = round_up_sample_rate(3 * requested_rate_hz * bandwidth_per_symbol_rate)
    samples_per_symbol = round(rate_hz / requested_rate_hz)
    symbol_rate_hz = rate_hz / samples_per_symbol
    sample_count = count_samples(duration_s, rate_hz)
    is_ambiguous = is_ambiguous_fsk(symbol_rate_hz, modulation_index, order)
    if is_ambiguous and duration_s < MIN_UNAMBIGUOUS_OBSERVATION_S:
        return generate_fsk(rng, duration_s)

    symbols = 2 * rng.integers(order, size=sample_count // samples_per_symbol + 1).astype(np.float32) - (order - 1)
    spans = [(0.0, duration_s)]
    is_bursty = not is_ambiguous and rng.random() < 0.75
    if is_bursty:
        packet_s = max(sample_log_uniform(rng, 100, 3000) / symbol_rate_hz, 60e-6)
        spans = generate_burst_spans(rng, duration_s, packet_s, sample_log_uniform(rng, 0.1e-3, 8e-3))
        unmodulated_symbols = int(sample_log_uniform(rng, 0.5, 40))
        preamble_symbols = sample_choice(rng, (8, 16, 32, 64))
        packet_prefix = np.concatenate(
            [np.zeros(unmodulated_symbols), np.resize([1 - order, order - 1], preamble_symbols)]
        )
        for start_s, _ in spans:
            first_symbol = round(start_s * symbol_rate_hz)
            clipped_prefix = packet_prefix[max(-first_symbol, 0) : max(len(symbols) - first_symbol, 0)]
            symbols[max(first_symbol, 0) :][: len(clipped_prefix)] = clipped_prefix
    samples = modulate_cpfsk(symbols, samples_per_symbol, modulation_index, bandwidth_time)[:sample_count]
    if is_bursty:
        samples *= build_gate_envelope(spans, sample_count, rate_hz, sample_log_uniform(rng, 1e-6, 20e-6))
    width_hz = symbol_rate_hz * (bandwidth_per_symbol_rate - 0.3)
    detail = (
        f"{order}-{'GFSK' if bandwidth_time else 'FSK'} {symbol_rate_hz / 1e3:.1f} ksym/s, index {modulation_index:.2f}"
    )
    return build_waveform(samples, rate_hz, detail, width_hz, build_regions(spans, width_hz))


def generate_ook(rng: np.random.Generator, duration_s: float) -> Waveform:
    """Return uncoded, Manchester-coded or pulse-width-coded OOK."""
    requested_rate_hz = sample_log_uniform(rng, 1e3, 2e6)
    rate_hz = round_up_sample_rate(max(8 * requested_rate_hz, 1e6))
    samples_per_chip = round(rate_hz / requested_rate_hz)
    sample_count = count_samples(duration_s, rate_hz)
    chip_rate_hz = rate_hz / samples_per_chip
    codewords = np.array(sample_choice(rng, ([[0], [1]], [[0, 1], [1, 0]], [[1, 0, 0], [1, 1, 0]])), np.float32)
    chips = codewords[generate_bits(rng, sample_count // samples_per_chip + 3)].ravel()
    envelope = np.repeat(chips[: sample_count // samples_per_chip + 3], samples_per_chip)[
        rng.integers(samples_per_chip) :
    ]
    edge_samples = min(samples_per_chip // 2, int(rng.integers(2, 12)))
    envelope = np.convolve(envelope[: sample_count + edge_samples - 1], np.ones(edge_samples, np.float32), "valid")
    spans = [(0.0, duration_s)]
    if rng.random() < 0.7:
        spans = generate_burst_spans(
            rng, duration_s, sample_log_uniform(rng, 100, 2000) / chip_rate_hz, sample_log_uniform(rng, 2e-4, 8e-3)
        )
        envelope *= build_gate_envelope(spans, sample_count, rate_hz)
    if chip_rate_hz < 20e3:  # slow enough that each pulse is a separate burst
        spans = [(first_sample / rate_hz, end_sample / rate_hz) for first_sample, end_sample in find_runs(envelope > 0)]
    width_hz = max(2 * chip_rate_hz, 20e3)
    detail = f"OOK {chip_rate_hz / 1e3:.1f} kchip/s"
    return build_waveform(envelope.astype(np.complex64), rate_hz, detail, width_hz, build_regions(spans, width_hz))


def generate_dect(rng: np.random.Generator, duration_s: float) -> Waveform:
    """Return GFSK at 1.152 Mb/s in 10 ms frames of 24 slots: a short beacon, and calls with slot pairs 5 ms apart."""
    bit_rate_hz = 1.152e6
    samples_per_bit = 4
    rate_hz = bit_rate_hz * samples_per_bit
    padded_s = compute_padded_duration_s(duration_s)
    sample_count = count_samples(padded_s, rate_hz)
    frame_start_s = -rng.uniform(0, 10e-3)
    slots = rng.permutation(12)[: sample_choice(rng, (1, 2, 3, 4), (2, 3, 2, 1))].tolist()
    channels = []
    for bearer_index, slot in enumerate(slots):
        bit_count, bearer_slots = (424, (slot, slot + 12)) if bearer_index else (96, (slot,))
        starts_s = np.add.outer(np.arange(frame_start_s, padded_s, 10e-3), np.array(bearer_slots) * _DECT_SLOT_S)
        spans = [(start_s, start_s + bit_count / bit_rate_hz) for start_s in starts_s.ravel().tolist()]
        envelope = build_gate_envelope(spans, sample_count, rate_hz, 3e-6) * np.float32(sample_gain(rng, -12, 0))
        center_hz = _DECT_RASTER_HZ * int(rng.integers(-2, 3))
        channels.append(
            NarrowbandChannel(
                generate_fsk_samples(rng, sample_count, samples_per_bit, 0.5, 0.5) * envelope, center_hz, 1.4e6, spans
            )
        )
    # The bearers are time-multiplexed, so the noise bandwidth is that of one channel.
    return replace(combine_channels(channels, duration_s, f"DECT, {len(slots) - 1} calls"), bandwidth_hz=1.4e6)


def generate_tone(rng: np.random.Generator, duration_s: float) -> Waveform:
    """Return a single unmodulated carrier or a frequency comb."""
    return sample_choice(rng, (generate_single_tone, generate_frequency_comb), (3, 1))(rng, duration_s)


def generate_single_tone(rng: np.random.Generator, duration_s: float) -> Waveform:
    """Return a carrier whose phase noise is between a crystal oscillator's and a free-running oscillator's."""
    tone_type = sample_choice(rng, ("steady", "drifting", "keyed"), (2, 1, 2))
    drift_hz = sample_log_uniform(rng, 10e3, 700e3) if tone_type == "drifting" else sample_log_uniform(rng, 10, 3e3)
    rate_hz = round_up_sample_rate(max(8 * drift_hz, 2e6))
    sample_count = count_samples(duration_s, rate_hz)
    frequency_hz = drift_hz * generate_smooth_noise(rng, sample_count, rate_hz * sample_log_uniform(rng, 0.2e-3, 10e-3))
    samples = frequency_modulate(frequency_hz, rate_hz)
    samples *= compute_phasor(
        sample_log_uniform(rng, 0.002, 0.1)
        * generate_smooth_noise(rng, sample_count, rate_hz / sample_log_uniform(rng, 30e3, 500e3))
    )
    spans = [(0.0, duration_s)]
    if tone_type == "keyed":
        spans = generate_burst_spans(
            rng, duration_s, sample_log_uniform(rng, 40e-6, 8e-3), sample_log_uniform(rng, 40e-6, 8e-3)
        )
        samples *= build_gate_envelope(spans, sample_count, rate_hz, sample_log_uniform(rng, 0.5e-6, 15e-6))
    low_hz = float(frequency_hz.min())
    high_hz = float(frequency_hz.max())
    regions = build_regions(spans, high_hz - low_hz + _LINE_WIDTH_HZ, (low_hz + high_hz) / 2)
    return build_waveform(samples, rate_hz, f"{tone_type} carrier", _LINE_WIDTH_HZ, regions)


def generate_carrier_burst(rng: np.random.Generator) -> Waveform:
    """Return a packet radio's test carrier: an unmodulated burst with the ramps and drift of a packet."""
    rate_hz = 8e6
    samples = np.ones(count_samples(sample_log_uniform(rng, 100e-6, 4e-3), rate_hz), np.complex64)
    return build_keyed_packet_waveform(rng, samples, rate_hz, OTHER, "carrier burst", MIN_NOISE_BANDWIDTH_HZ)


def generate_frequency_comb(rng: np.random.Generator, duration_s: float) -> Waveform:
    """Return evenly spaced spectral lines, as from clock harmonics or a multitone test."""
    line_count = round(sample_log_uniform(rng, 2, 40))
    spacing_hz = 10e3 * round(sample_log_uniform(rng, 5, min(500, 4000 / line_count)))
    period_samples = line_count + 2 + line_count // 4
    harmonic_numbers = np.arange(line_count) - line_count // 2
    spectrum = np.zeros(period_samples, np.complex64)
    spectrum[harmonic_numbers] = 10 ** rng.uniform(-rng.random(), 0, line_count) * compute_phasor(
        rng.uniform(0, 2 * np.pi, line_count)
    )
    rate_hz = period_samples * spacing_hz
    sample_count = count_samples(duration_s, rate_hz)
    samples = np.tile(scipy.fft.ifft(spectrum), sample_count // period_samples + 1)[:sample_count]
    regions = [
        region
        for harmonic_number in harmonic_numbers.tolist()
        for region in build_regions([(0, duration_s)], _LINE_WIDTH_HZ, harmonic_number * spacing_hz)
    ]
    detail = f"comb of {line_count} lines {spacing_hz / 1e3:.0f} kHz apart"
    return build_waveform(samples, rate_hz, detail, line_count * min(spacing_hz, 200e3), regions)
