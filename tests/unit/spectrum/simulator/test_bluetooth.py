"""Tests of the Bluetooth generators against demodulators written from the Core Specification, and its sample data."""

import numpy as np
import pytest
from scipy import signal

from radioscape.spectrum.simulator.bluetooth import (
    CLASSIC_PACKET_TYPES,
    generate_classic_packet,
    generate_le_packet,
    modulate_classic_packet,
    modulate_le_packet,
)
from radioscape.spectrum.simulator.modulation import design_rrc_pulse

PAYLOAD = np.random.default_rng(0).bytes(1021)
# The exponents of each generator polynomial, without the highest.
WHITENING_TAPS = (0, 4)
LE_CRC_TAPS = (0, 1, 3, 4, 6, 9, 10)
HEC_TAPS = (0, 1, 2, 5, 7)
CCITT_TAPS = (0, 5, 12)
HAMMING_TAPS = (0, 2, 4)
# By bits per symbol: the bits of each phase step, in multiples of pi / 4.
DPSK_BITS = {
    2: {1: "00", 3: "01", 5: "11", 7: "10"},
    3: dict(enumerate(["000", "001", "011", "010", "110", "111", "101", "100"])),
}


def format_bits(bits):
    return "".join(map(str, bits))


def bits_to_int(bits):
    return int(format_bits(bits)[::-1], 2)


def bits_to_bytes(bits):
    return np.packbits(np.array(bits, np.uint8), bitorder="little").tobytes()


def int_to_bits(value, bit_count):
    return [value >> position & 1 for position in range(bit_count)]


def clock_register(register, taps, bit=0):
    feedback = register[-1] ^ bit
    return [value ^ feedback * (position in taps) for position, value in enumerate([0, *register[:-1]])]


def compute_parity_bits(bits, taps, register):
    for bit in bits:
        register = clock_register(register, taps, bit)
    return register[::-1]


def dewhiten(bits, register):
    dewhitened_bits = []
    for bit in bits:
        dewhitened_bits.append(bit ^ register[-1])
        register = clock_register(register, WHITENING_TAPS)
    return dewhitened_bits


def measure_symbol_frequencies(samples):
    """Return the instantaneous frequency at the center of each symbol, in symbol rates."""
    return np.angle(samples[4::8] * samples[2::8].conj()) / (2 * np.pi) * 4


def demodulate_gfsk(samples):
    return (measure_symbol_frequencies(samples) > 0).astype(int).tolist()


def measure_channel_power_db(samples, offset_mhz):
    frequencies, power = signal.welch(samples, 8, nperseg=512, detrend=False, return_onesided=False)
    return 10 * np.log10(power[np.abs(frequencies - offset_mhz) < 0.5].sum() / power.sum())


@pytest.mark.parametrize(("rate_mbps", "channel", "address"), [(1, 37, 0x8E89BED6), (2, 9, 0xAF9A8C69)])
def test_le_packet_demodulates_to_pdu(rate_mbps, channel, address):
    pdu = bytes([2, 251]) + PAYLOAD[:251]
    samples = modulate_le_packet(pdu, channel, address, rate_mbps=rate_mbps, crc_initial=0xC4C181, tone_us=16)
    assert len(samples) / 8 / rate_mbps == {1: 2088, 2: 1048}[rate_mbps] + 16
    bits = demodulate_gfsk(samples)
    assert bits_to_bytes(bits[: 8 * rate_mbps]) == (b"\x55" if address & 1 else b"\xaa") * rate_mbps
    assert bits_to_int(bits[8 * rate_mbps :][:32]) == address
    body = dewhiten(bits[8 * rate_mbps + 32 : -16 * rate_mbps], [1, *int_to_bits(channel, 6)[::-1]])
    assert bits_to_bytes(body[:-24]) == pdu
    assert body[-24:] == compute_parity_bits(body[:-24], LE_CRC_TAPS, int_to_bits(0xC4C181, 24))
    assert all(bits[-16 * rate_mbps :])


def test_le_whitening_and_crc_match_published_values():
    assert bits_to_bytes(demodulate_gfsk(modulate_le_packet(bytes(8), 37))[40:104]).hex() == "8dd257a13da766b0"
    assert (
        bits_to_int(demodulate_gfsk(modulate_le_packet(b"123456789", None))[-24:]) == 0xC25A56
    )  # the CRC-24/BLE check value


@pytest.mark.parametrize("modulation_index", [0.45, 0.5, 0.55])
def test_le_frequency_deviation_meets_specification(modulation_index):
    def measure_deviation(pattern):
        samples = modulate_le_packet(pattern * 37, None, modulation_index=modulation_index)
        np.testing.assert_allclose(np.abs(samples), 1, atol=1e-6)
        return np.abs(measure_symbol_frequencies(samples)[48:-32]).max()

    assert measure_deviation(b"\x0f") == pytest.approx(modulation_index / 2, rel=0.005)
    assert 0.8 < measure_deviation(b"\x55") / measure_deviation(b"\x0f") < 0.95


@pytest.mark.parametrize(
    ("lap", "access_code"),
    [(0x000000, "57e7041e34000000d5"), (0xFFFFFF, "ae758b5227ffffff2a"), (0x9E8B33, "5475c58cc73345e72a")],
)
def test_access_codes_match_specification_sample_data(lap, access_code):
    expected = f"{int(access_code, 16):072b}"
    assert format_bits(demodulate_gfsk(modulate_classic_packet("ID", lap=lap))) == expected[:68]
    assert format_bits(demodulate_gfsk(modulate_classic_packet("NULL", lap=lap))[:72]) == expected


def demodulate_dpsk(samples, bits_per_symbol):
    """Return the payload bits of `samples`, which start after the packet header."""
    filtered_samples = np.convolve(samples, design_rrc_pulse(0.4, 8), "same")
    symbols = filtered_samples[5 * 8 + 4 :: 8]
    phase_steps = np.angle(symbols[1:] / symbols[:-1]) / (np.pi / 4)
    assert np.abs(phase_steps - np.rint(phase_steps))[1:-2].max() < 0.1
    assert np.rint(phase_steps[:10]).tolist() == [3, -3, 3, -3, 3, -3, -3, 3, 3, 3]
    bits = "".join(DPSK_BITS[bits_per_symbol][round(step) % 8] for step in phase_steps[10:])
    assert bits.endswith("00" * bits_per_symbol)
    return [int(bit) for bit in bits]


@pytest.mark.parametrize(
    ("type_name", "type_code", "header_bits", "duration_us"),
    [
        ("DM1", 3, 8, 366),
        ("DH1", 4, 8, 366),
        ("DM3", 10, 16, 1626),
        ("DH3", 11, 16, 1622),
        ("DM5", 14, 16, 2871),
        ("DH5", 15, 16, 2870),
        ("FHS", 2, 0, 366),
        ("2-DH1", 4, 16, 376),
        ("2-DH5", 14, 16, 2876),
        ("3-DH1", 8, 16, 376),
        ("3-DH5", 15, 16, 2878),
    ],
)
def test_classic_packet_demodulates_to_max_length_payload(type_name, type_code, header_bits, duration_us):
    data = PAYLOAD[: CLASSIC_PACKET_TYPES[type_name].max_payload_bytes]
    uap = 0x47
    clock = 0b1011010
    samples = modulate_classic_packet(type_name, data, 0x616CEC, uap=uap, clock=clock)
    assert len(samples) == 8 * duration_us
    bits = demodulate_gfsk(samples)
    assert bits[72:126:3] == bits[73:126:3] == bits[74:126:3]
    payload = demodulate_dpsk(samples[126 * 8 :], int(type_name[0])) if "-" in type_name else bits[126:]
    if type_name.startswith(("DM", "FHS")):
        blocks = np.reshape(payload, (-1, 15)).tolist()
        assert all(block[10:] == compute_parity_bits(block[:10], HAMMING_TAPS, [0] * 5) for block in blocks)
        payload = [bit for block in blocks for bit in block[:10]]

    dewhitened_bits = dewhiten(bits[72:126:3] + payload, [*int_to_bits(clock >> 1, 6), 1])
    header = dewhitened_bits[:18]
    payload = dewhitened_bits[18:]
    assert bits_to_int(header[3:7]) == type_code
    assert header[10:] == compute_parity_bits(header[:10], HEC_TAPS, int_to_bits(uap, 8))
    assert not header_bits or bits_to_int(payload[3:header_bits]) == len(data)
    end = header_bits + 8 * len(data)
    assert bits_to_bytes(payload[header_bits:end]) == data
    assert payload[end : end + 16] == compute_parity_bits(payload[:end], CCITT_TAPS, int_to_bits(uap, 16))


def test_basic_rate_20_db_bandwidth_is_at_most_1_mhz():
    samples = modulate_classic_packet("DH5", PAYLOAD[:339], modulation_index=0.32)
    frequencies, power = signal.welch(samples, 8, nperseg=128, detrend=False, return_onesided=False)
    assert 0.8 < np.ptp(frequencies[power > power.max() / 100]) <= 1
    assert np.abs(measure_symbol_frequencies(samples)).max() == pytest.approx(0.16, rel=0.005)


def test_edr_meets_relative_power_and_adjacent_channel_limits():
    samples = modulate_classic_packet("3-DH5", PAYLOAD, edr_gain_db=-3)
    assert 10 * np.log10(np.mean(np.abs(samples[140 * 8 :]) ** 2)) == pytest.approx(-3, abs=0.1)
    assert measure_channel_power_db(samples, 0) > -0.4
    assert measure_channel_power_db(samples, 2) < -40


@pytest.mark.parametrize(
    ("generate", "expected_details"),
    [
        (generate_le_packet, ["1M advertising", "2M data", "empty", "test", "tone"]),
        (generate_classic_packet, ["BR ID", "POLL", *CLASSIC_PACKET_TYPES]),
    ],
)
def test_random_packets_cover_all_types_with_consistent_metadata(generate, expected_details):
    rng = np.random.default_rng(1)
    details = ""
    for _ in range(250):
        waveform = generate(rng)
        (region,) = waveform.regions
        assert (waveform.label, waveform.samples.dtype) == ("bluetooth", np.complex64)
        assert region.high_hz - region.low_hz == waveform.bandwidth_hz == (2e6 if "2M" in waveform.detail else 1e6)
        assert 2e-6 <= region.start_s <= 40e-6
        assert 0 < len(waveform.samples) / waveform.sample_rate_hz - region.end_s < 41e-6
        assert np.abs(waveform.samples[[0, -1]]).max() < 0.1
        packet = waveform.samples[round(region.start_s * waveform.sample_rate_hz) :]
        packet = packet[: round((region.end_s - region.start_s) * waveform.sample_rate_hz)]
        assert np.mean(np.abs(packet) ** 2) == pytest.approx(1, abs=1e-3)
        if "advertising" in waveform.detail:
            assert bits_to_int(demodulate_gfsk(packet)[8:40]) == 0x8E89BED6
        details += waveform.detail
    assert [expected_detail for expected_detail in expected_details if expected_detail not in details] == []
    np.testing.assert_array_equal(*(generate(np.random.default_rng(2)).samples for _ in range(2)))


def test_invalid_packet_parameters_raise_value_error():
    with pytest.raises(ValueError, match="at most 27 bytes in a DH1 packet, got 28"):
        modulate_classic_packet("DH1", bytes(28))
    with pytest.raises(ValueError, match=r"channel must be from 0 to 39 .* got 40"):
        modulate_le_packet(bytes(2), 40)
