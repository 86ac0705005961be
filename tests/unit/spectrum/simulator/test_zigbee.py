"""Tests of the 802.15.4 generator against a demodulator written from the standard."""

import numpy as np
import pytest
from scipy import signal

from radioscape.spectrum.simulator.zigbee import generate_zigbee_packet, modulate_zigbee_packet

CHIP_TABLE = """
11011001110000110101001000101110 11101101100111000011010100100010 00101110110110011100001101010010
00100010111011011001110000110101 01010010001011101101100111000011 00110101001000101110110110011100
11000011010100100010111011011001 10011100001101010010001011101101 10001100100101100000011101111011
10111000110010010110000001110111 01111011100011001001011000000111 01110111101110001100100101100000
00000111011110111000110010010110 01100000011101111011100011001001 10010110000001110111101110001100
11001001011000000111011110111000
"""
# The constellation point at each chip's peak: even chips are on I and odd chips on Q.
CHIP_POINTS = np.array([[2 * int(chip) - 1 for chip in row] for row in CHIP_TABLE.split()]) * np.tile([1, 1j], 16)


def symbols_to_bytes(symbols):
    return bytes((symbols[::2] + 16 * symbols[1::2]).tolist())


def demodulate_with_discriminator(samples):
    """Return the bytes decoded from the phase steps between chips. `samples` starts at the first chip's peak."""
    phase_steps = np.angle(samples[8::8] * samples[:-8:8].conj())
    phase_steps = np.pad(phase_steps, (0, -len(phase_steps) % 32)).reshape(-1, 32)[:, :31]
    return symbols_to_bytes((phase_steps @ np.angle(CHIP_POINTS[:, 1:] / CHIP_POINTS[:, :-1]).T).argmax(axis=1))


def compute_crc_remainder(data):
    register = 0
    for byte in data:
        register ^= byte
        for _ in range(8):
            register = register >> 1 ^ 0x8408 * (register & 1)
    return register


def test_chips_match_standard_table():
    frame = bytes.fromhex("1032547698badcfe")
    points = modulate_zigbee_packet(frame)[8::8].reshape(-1, 32)
    symbols = (points @ CHIP_POINTS.conj().T).real.argmax(axis=1)
    np.testing.assert_allclose(points, CHIP_POINTS[symbols], atol=1e-6)
    assert symbols_to_bytes(symbols)[:-2] == bytes(4) + b"\xa7\x0a" + frame


def test_check_sequence_matches_standard_example():
    assert demodulate_with_discriminator(modulate_zigbee_packet(b"\x02\x00\x6a")[8:])[-2:] == b"\xe4\x79"


def test_max_length_packet_has_msk_duration_envelope_and_spectrum():
    samples = modulate_zigbee_packet(np.random.default_rng(0).bytes(125))
    assert len(samples) / 16 == 4256.5
    np.testing.assert_allclose(np.abs(samples[8:-8]), 1, atol=1e-6)
    frequencies, power = signal.welch(samples, 16, nperseg=160, detrend=False, return_onesided=False)
    offsets_mhz = np.abs(frequencies)
    power_db = 10 * np.log10(power / power.max())
    assert power_db[np.isclose(offsets_mhz, 1.5)].max() < -28  # the first null
    assert -27 < power_db[offsets_mhz > 1.6].max() < -20  # the first sidelobe
    assert power_db[offsets_mhz > 3.5].max() < -30  # the mask allows -20


def test_random_packets_decode_with_consistent_metadata():
    rng = np.random.default_rng(1)
    frames = []
    for _ in range(200):
        waveform = generate_zigbee_packet(rng)
        (region,) = waveform.regions
        assert (waveform.label, waveform.bandwidth_hz, waveform.samples.dtype) == ("zigbee", 2e6, np.complex64)
        packet = waveform.samples[round(region.start_s * 16e6) : round(region.end_s * 16e6)]
        np.testing.assert_allclose(np.abs(packet), 1, atol=1e-5)
        received = demodulate_with_discriminator(packet)
        assert received[:6] == bytes(4) + bytes([0xA7, len(received) - 6])
        assert compute_crc_remainder(received[6:]) == 0
        frames.append(received[6:])
    assert (min(map(len, frames)), max(map(len, frames))) == (5, 127)
    assert any(bytes(16) in frame for frame in frames)
    assert any(bytes(range(16)) in frame for frame in frames)
    np.testing.assert_array_equal(*(generate_zigbee_packet(np.random.default_rng(2)).samples for _ in range(2)))


def test_oversized_frame_raises_value_error():
    with pytest.raises(ValueError, match=r"at most 125 bytes .* got 126"):
        modulate_zigbee_packet(bytes(126))
