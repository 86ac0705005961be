"""802.11b packets: Barker-spread DBPSK and DQPSK, and CCK (IEEE 802.11, clauses 15 and 16)."""

from functools import cache
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from radioscape.spectrum.simulator.modulation import (
    Bits,
    Samples,
    build_cosine_ramp,
    build_packet_waveform,
    bytes_to_bits,
    compute_crc_bits,
    design_gaussian_pulse,
    design_rrc_pulse,
    int_to_bits,
    shape_pulses,
)
from radioscape.spectrum.simulator.waveform import Waveform, sample_log_uniform, sample_weighted

PulseFamily = Literal["gaussian", "butterworth", "root raised cosine"]

SAMPLE_RATE_HZ = 44e6
SAMPLES_PER_CHIP = 4
RATES_MBPS = (1.0, 2.0, 5.5, 11.0)
# The range of each family's parameter that meets the spectral mask: the 3 dB bandwidth in chip rates, or the roll-off.
PULSE_RANGES: dict[PulseFamily, tuple[float, float]] = {
    "gaussian": (0.38, 0.52),
    "butterworth": (0.55, 0.8),
    "root raised cosine": (0.3, 0.9),
}
_PULSE_SPAN_CHIPS = 8
_OCCUPIED_BANDWIDTH_HZ = 16e6
_BARKER_CODE = (1, -1, 1, 1, -1, 1, 1, 1, -1, -1, -1)
_QUADRANT_PHASORS = np.array([1, 1j, -1, -1j], np.complex64)


@cache
def design_chip_pulse(family: PulseFamily, parameter: float) -> NDArray[np.float32]:
    """Return the pulse shape of one chip, scaled so that uncorrelated chips have unit power."""
    if family == "gaussian":
        pulse = design_gaussian_pulse(parameter, SAMPLES_PER_CHIP, _PULSE_SPAN_CHIPS)
    elif family == "root raised cosine":
        pulse = design_rrc_pulse(parameter, SAMPLES_PER_CHIP, _PULSE_SPAN_CHIPS)
    else:  # a rectangular chip through a fifth-order analog Butterworth filter
        frequencies = np.fft.rfftfreq(256, 1 / SAMPLES_PER_CHIP)
        poles = np.exp(1j * np.pi * np.arange(3, 8) / 5)
        response = np.sinc(frequencies) / np.prod(1j * frequencies[:, None] / parameter - poles, axis=1)
        impulse_response = np.roll(np.fft.irfft(response), 2 * SAMPLES_PER_CHIP)
        pulse = impulse_response[: SAMPLES_PER_CHIP * _PULSE_SPAN_CHIPS].astype(np.float32)
    return pulse * np.float32(np.sqrt(SAMPLES_PER_CHIP / np.sum(pulse**2)))


def _scramble_bits(bits: Bits, seed: tuple[int, ...]) -> Bits:
    """Divide `bits` by G(z) = 1 + z^-4 + z^-7, starting from the register state `seed` (newest bit first)."""
    history = np.array(seed[::-1], np.uint8)
    history[4:] ^= history[:3]  # the input that would have produced this register state
    scrambled_bits = np.concatenate([history, bits])
    # Modulo 2, 1 / G(z) = G(z) G(z^2) G(z^4) ..., which needs no loop over bits.
    stride = 1
    while 4 * stride < len(scrambled_bits):
        previous_pass = scrambled_bits.copy()
        scrambled_bits[4 * stride :] ^= previous_pass[: -4 * stride]
        scrambled_bits[7 * stride :] ^= previous_pass[: -7 * stride]
        stride *= 2
    return scrambled_bits[7:]


def _encode_plcp_header(length_bytes: int, rate_mbps: float) -> Bits:
    rate_field = round(10 * rate_mbps)
    duration_us = -(-80 * length_bytes // rate_field)
    locked_clocks_flag = 1 << 2
    length_extension = rate_mbps == 11 and 11 * duration_us - 8 * length_bytes >= 8
    fields = int_to_bits(rate_field | (locked_clocks_flag | length_extension << 7) << 8 | duration_us << 16, 32)
    return np.concatenate([fields, compute_crc_bits(fields, 0x11021, 0xFFFF) ^ np.uint8(1)])


def _map_gray_quadrants(first_bits: Bits, second_bits: Bits) -> Bits:
    return first_bits + first_bits + (first_bits ^ second_bits)


@cache
def _build_cck_codewords() -> Samples:
    """Return the eight chips for each phi1..phi4, which are the base-4 digits of the index in multiples of pi / 2."""
    phi1, phi2, phi3, phi4 = (np.arange(256)[:, None] >> shift & 3 for shift in (6, 4, 2, 0))
    chip_index = np.arange(8)
    quadrants = (
        phi1
        + phi2 * (chip_index & 1 == 0)
        + phi3 * (chip_index & 2 == 0)
        + phi4 * (chip_index & 4 == 0)
        + 2 * np.isin(chip_index, (3, 6))
    )
    return np.asarray(_QUADRANT_PHASORS[quadrants % 4], np.complex64)


def _encode_cck_chips(bits: Bits, rate_mbps: float, previous_quadrant: int) -> Samples:
    symbol_bits = bits.reshape(-1, 8 if rate_mbps == 11 else 4)
    phase_steps = _map_gray_quadrants(symbol_bits[:, 0], symbol_bits[:, 1])
    phase_steps[1::2] += 2
    phi1 = (previous_quadrant + np.cumsum(phase_steps, dtype=np.intp)) & 3
    if rate_mbps == 11:
        other_phases = np.packbits(bits) & 0b111111
    else:
        other_phases = symbol_bits[:, 2] * np.uint8(0b100000) + np.uint8(0b010000) + symbol_bits[:, 3] * np.uint8(0b10)
    return np.asarray(_build_cck_codewords().take(phi1 * 64 + other_phases, axis=0), np.complex64).ravel()


def modulate_dsss_packet(
    psdu: bytes, rate_mbps: float, pulse: NDArray[np.float32], short_preamble: bool = False
) -> Samples:
    """Return the baseband samples of `psdu` at `SAMPLE_RATE_HZ`, shaped with `pulse` and including both tails."""
    if rate_mbps not in RATES_MBPS[short_preamble:]:
        preamble_type = "short" if short_preamble else "long"
        raise ValueError(
            f"rate_mbps must be one of {RATES_MBPS[short_preamble:]} with a {preamble_type} preamble, got {rate_mbps}"
        )
    if not 0 < len(psdu) <= 4095:
        raise ValueError(f"psdu must have 1 to 4095 bytes in 802.11b, got {len(psdu)}")
    if short_preamble:
        preamble = bytes(7) + b"\xcf\x05"
        seed = (0, 0, 1, 1, 0, 1, 1)
    else:
        preamble = b"\xff" * 16 + b"\xa0\xf3"
        seed = (1, 1, 0, 1, 1, 0, 0)
    fields = [bytes_to_bits(preamble), _encode_plcp_header(len(psdu), rate_mbps), bytes_to_bits(psdu)]
    bits = _scramble_bits(np.concatenate(fields), seed)

    header_start = len(fields[0])
    psdu_start = header_start + len(fields[1])
    cck_start = psdu_start if rate_mbps > 2 else len(bits)
    dqpsk_start = header_start if short_preamble else psdu_start if rate_mbps > 1 else len(bits)
    dibits = bits[dqpsk_start:cck_start]
    phase_steps = np.concatenate([bits[:dqpsk_start] * np.uint8(2), _map_gray_quadrants(dibits[::2], dibits[1::2])])
    quadrants = np.cumsum(phase_steps, dtype=np.intp) & 3

    # Shaping complete Barker words takes 11 times fewer operations than shaping their chips.
    barker_pulse = shape_pulses(np.array(_BARKER_CODE, np.float32), pulse, SAMPLES_PER_CHIP)
    word_samples = len(_BARKER_CODE) * SAMPLES_PER_CHIP
    barker_end = len(phase_steps) * word_samples
    tail_samples = len(barker_pulse) - word_samples
    barker_samples = shape_pulses(_QUADRANT_PHASORS[quadrants], barker_pulse, word_samples)[: barker_end + tail_samples]
    if rate_mbps <= 2:
        return barker_samples
    cck_samples = shape_pulses(
        _encode_cck_chips(bits[cck_start:], rate_mbps, int(quadrants[-1])), pulse, SAMPLES_PER_CHIP
    )
    cck_samples[:tail_samples] += barker_samples[barker_end:]
    return np.concatenate([barker_samples[:barker_end], cck_samples])


def _sample_frame_parameters(rng: np.random.Generator) -> tuple[str, float, int]:
    """Return a random frame type, a typical rate for it in Mb/s, and its length in bytes."""
    frame_type = sample_weighted(rng, {"ACK": 18, "CTS": 8, "RTS": 5, "beacon": 25, "probe request": 8, "data": 36})
    if frame_type == "data":
        rate_mbps = sample_weighted(rng, {1.0: 2, 2.0: 2, 5.5: 2, 11.0: 4})
        return frame_type, rate_mbps, round(sample_log_uniform(rng, 28, min(1536, 600 * rate_mbps)))
    if frame_type in ("beacon", "probe request"):
        length_bytes = int(rng.integers(60, 400) if frame_type == "beacon" else rng.integers(42, 160))
        return frame_type, sample_weighted(rng, {1.0: 16, 2.0: 1, 5.5: 1, 11.0: 2}), length_bytes
    return frame_type, sample_weighted(rng, {1.0: 4, 2.0: 2, 5.5: 1, 11.0: 3}), 20 if frame_type == "RTS" else 14


def generate_dsss_packet(rng: np.random.Generator) -> Waveform:
    """Return a random packet of typical 802.11b traffic. Its bytes are random, like any scrambled frame's."""
    frame_type, rate_mbps, length_bytes = _sample_frame_parameters(rng)
    short_preamble = rate_mbps > 1 and rng.random() < 0.45
    family = sample_weighted(rng, dict.fromkeys(PULSE_RANGES, 1.0))
    pulse = design_chip_pulse(family, round(rng.uniform(*PULSE_RANGES[family]), 2))
    samples = modulate_dsss_packet(rng.bytes(length_bytes), rate_mbps, pulse, short_preamble)
    # Adjacent chips overlap, so the power depends slightly on the pulse. Scaling in place avoids a copy.
    samples *= np.float32(np.sqrt(len(samples) / np.vdot(samples, samples).real))
    if rng.random() < 0.3:
        samples += np.complex64(10 ** (rng.uniform(-45, -27) / 20))  # carrier leakage
    ramp = build_cosine_ramp(round(rng.uniform(0.3e-6, 2e-6) * SAMPLE_RATE_HZ))
    samples[: len(ramp)] *= ramp
    detail = f"802.11b {rate_mbps:g} Mb/s" + " short preamble" * short_preamble + f" {frame_type}"
    return build_packet_waveform(samples, SAMPLE_RATE_HZ, "wifi", detail, _OCCUPIED_BANDWIDTH_HZ)
