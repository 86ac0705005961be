"""Second- and third-generation cellular signals.

GSM is GMSK in 577 µs slots, on several carriers of a 200 kHz raster. The third-generation signals are WCDMA and the
1.25 MHz carriers of cdma2000 and EV-DO.
"""

import numpy as np
from numpy.typing import NDArray

from radioscape.spectrum.simulator.interferers.baseband import (
    NarrowbandChannel,
    combine_channels,
    compute_padded_duration_s,
    generate_complex_sinusoid,
    generate_fsk_samples,
)
from radioscape.spectrum.simulator.interferers.observation import (
    build_regions,
    build_waveform,
    count_samples,
    find_runs,
)
from radioscape.spectrum.simulator.modulation import build_cosine_ramp, design_rrc_pulse, shape_pulses
from radioscape.spectrum.simulator.waveform import (
    Waveform,
    generate_qpsk,
    generate_smooth_noise,
    sample_choice,
    sample_gain,
    sample_log_uniform,
)

_GSM_SAMPLES_PER_BIT = 4
_GSM_SAMPLE_RATE_HZ = _GSM_SAMPLES_PER_BIT * 13e6 / 48
_GSM_SLOT_SAMPLES = 625  # 156.25 bits
_GSM_BURST_SAMPLES = 148 * _GSM_SAMPLES_PER_BIT
_GSM_RASTER_HZ = 200e3
_MULTIFRAME_SLOTS = 51 * 8
_FREQUENCY_CORRECTION_SLOTS = (0, 80, 160, 240, 320)
_WCDMA_SLOT_CHIPS = 2560
_EVDO_HALF_SLOT_CHIPS = 1024


def generate_gsm(rng: np.random.Generator, duration_s: float) -> Waveform:
    """Return continuous GSM beacon carriers, and traffic carriers that transmit only in busy slots and may hop."""
    carrier_count = round(sample_log_uniform(rng, 0.7, 9))
    raster_size = 1 if carrier_count == 1 else round(sample_log_uniform(rng, 2 * carrier_count, 90))
    centers_hz = (rng.choice(raster_size, carrier_count, replace=False) - (raster_size - 1) / 2) * _GSM_RASTER_HZ
    beacon_probability = sample_choice(rng, (0.0, 0.5, 0.8))
    channels = [
        _generate_gsm_carrier(
            rng, compute_padded_duration_s(duration_s), center_hz, is_beacon=rng.random() < beacon_probability
        )
        for center_hz in centers_hz.tolist()
    ]
    return combine_channels(channels, duration_s, f"GSM on {carrier_count} of {raster_size} channels")


def _generate_gsm_carrier(
    rng: np.random.Generator, duration_s: float, center_hz: float, *, is_beacon: bool
) -> NarrowbandChannel:
    sample_count = count_samples(duration_s, _GSM_SAMPLE_RATE_HZ)
    offset_samples = int(rng.integers(_GSM_SLOT_SAMPLES))
    slot_numbers = (
        rng.integers(_MULTIFRAME_SLOTS) + np.arange((offset_samples + sample_count) // _GSM_SLOT_SAMPLES + 1)
    ) % _MULTIFRAME_SLOTS
    bursts = generate_fsk_samples(rng, len(slot_numbers) * _GSM_SLOT_SAMPLES, _GSM_SAMPLES_PER_BIT, 0.5, 0.3).reshape(
        -1, _GSM_SLOT_SAMPLES
    )
    if is_beacon:
        # All-zero bits produce a pure tone at a quarter of the bit rate above the carrier.
        bursts[np.isin(slot_numbers, _FREQUENCY_CORRECTION_SLOTS)] = generate_complex_sinusoid(
            13e6 / 48 / 4, _GSM_SLOT_SAMPLES, _GSM_SAMPLE_RATE_HZ
        )
        amplitudes = np.ones(len(slot_numbers))
    else:
        is_busy = rng.random(8) < rng.uniform(0, 0.7)
        is_busy[slot_numbers[rng.integers(len(slot_numbers))] % 8] = True
        amplitudes = (is_busy * 10 ** rng.uniform(-0.6, 0, 8))[slot_numbers % 8]
        if rng.random() < 0.4:  # a frequency-hopping call uses this carrier in only some frames
            amplitudes *= (rng.random(51) < 0.6)[slot_numbers // 8]
    guard_amplitude = sample_choice(rng, (1.0, sample_gain(rng, -20, -3))) if is_beacon else 0.0
    envelope = np.full(_GSM_SLOT_SAMPLES, guard_amplitude, np.float32)
    ramp = guard_amplitude + (1 - guard_amplitude) * build_cosine_ramp(12)
    envelope[: _GSM_BURST_SAMPLES + 24] = np.concatenate([ramp, np.ones(_GSM_BURST_SAMPLES), ramp[::-1]])
    bursts *= envelope * (amplitudes * sample_gain(rng, -20, 0)).astype(np.float32)[:, None]
    spans = [
        (
            (first_slot * _GSM_SLOT_SAMPLES - offset_samples) / _GSM_SAMPLE_RATE_HZ,
            (end_slot * _GSM_SLOT_SAMPLES - offset_samples) / _GSM_SAMPLE_RATE_HZ,
        )
        for first_slot, end_slot in find_runs(amplitudes > 0)
    ]
    return NarrowbandChannel(
        bursts.ravel()[offset_samples : offset_samples + sample_count], center_hz, 1.2 * _GSM_RASTER_HZ, spans
    )


def generate_umts(rng: np.random.Generator, duration_s: float) -> Waveform:
    """Return one WCDMA, EV-DO or cdma2000 carrier, modeled as noise-like chips whose power changes between slots."""
    is_wideband = rng.random() < 0.65
    chip_rate_hz, roll_off = (3.84e6, 0.22) if is_wideband else (1.23e6, 0.08)
    samples_per_chip = 2
    span_symbols = 17
    rate_hz = samples_per_chip * chip_rate_hz
    sample_count = count_samples(duration_s, rate_hz)
    chip_count = sample_count // samples_per_chip + span_symbols + 1
    if is_wideband:
        detail = "WCDMA"
        amplitudes = _generate_wcdma_envelope(rng, chip_count)
    elif rng.random() < 0.5:
        detail = "EV-DO"
        amplitudes = _generate_evdo_envelope(rng, chip_count)
    else:
        detail = "cdma2000 1x"
        amplitudes = 1 + 0.05 * generate_smooth_noise(rng, chip_count, 1536)
    chips = (generate_qpsk(rng, chip_count) + 0.7 * generate_qpsk(rng, chip_count)) * amplitudes
    shaped_samples = shape_pulses(chips, design_rrc_pulse(roll_off, samples_per_chip, span_symbols), samples_per_chip)
    width_hz = chip_rate_hz * (1 + roll_off / 2)
    return build_waveform(
        shaped_samples[span_symbols * samples_per_chip :][:sample_count],
        rate_hz,
        detail,
        width_hz,
        build_regions([(0, duration_s)], width_hz),
    )


def _generate_wcdma_envelope(rng: np.random.Generator, chip_count: int) -> NDArray[np.float32]:
    """Return chip amplitudes with power control per slot, three-slot data intervals and 256 sync chips per slot."""
    slot_count = chip_count // _WCDMA_SLOT_CHIPS + 4
    has_data = np.repeat(rng.random(slot_count // 3 + 1) < rng.random(), 3)[:slot_count]
    amplitudes = np.empty((slot_count, _WCDMA_SLOT_CHIPS), np.float32)
    amplitudes[:] = (1 + rng.normal(0, 0.05, slot_count) + has_data * rng.uniform(0, 1.5))[:, None]
    amplitudes[:, :256] += rng.uniform(0, 0.2)
    return amplitudes.ravel()[rng.integers(3 * _WCDMA_SLOT_CHIPS) :][:chip_count]


def _generate_evdo_envelope(rng: np.random.Generator, chip_count: int) -> NDArray[np.float32]:
    """Return chip amplitudes in which an idle slot has only the pilot and control chips at the center of each half."""
    slot_count = chip_count // (2 * _EVDO_HALF_SLOT_CHIPS) + 2
    amplitudes = np.ones((slot_count, 2, _EVDO_HALF_SLOT_CHIPS), np.float32)
    is_idle = rng.random(slot_count) < rng.random()
    idle_amplitude = sample_gain(rng, -25, -8)
    amplitudes[is_idle, :, :400] = idle_amplitude
    amplitudes[is_idle, :, -400:] = idle_amplitude
    return amplitudes.ravel()[rng.integers(2 * _EVDO_HALF_SLOT_CHIPS) :][:chip_count]
