"""Tests of the Wi-Fi generators against demodulators written from IEEE 802.11, and its worked examples."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from scipy import signal

from radioscape.spectrum.simulator.wifi_dsss import (
    PULSE_RANGES,
    design_chip_pulse,
    generate_dsss_packet,
    modulate_dsss_packet,
)
from radioscape.spectrum.simulator.wifi_ofdm import OfdmMode, generate_ofdm_packet, modulate_ofdm_packet

PSDU = np.random.default_rng(0).bytes(61)
ANNEX_PSDU = (
    bytes.fromhex("0402002e006008cd37a60020d6013cf1006008ad3baf0000")
    + b"Joy, bright spark of divinity,\nDaughter of Elysium,\nFire-insired we trea"
    + bytes.fromhex("673321b6")
)
# By the RATE field: coded bits per subcarrier, and code rate.
LEGACY_RATES = {
    "1101": (1, "1/2"),
    "1111": (1, "3/4"),
    "0101": (2, "1/2"),
    "0111": (2, "3/4"),
    "1001": (4, "1/2"),
    "1011": (4, "3/4"),
    "0001": (6, "2/3"),
    "0011": (6, "3/4"),
}
HT_RATES = [(1, "1/2"), (2, "1/2"), (2, "3/4"), (4, "1/2"), (4, "3/4"), (6, "2/3"), (6, "3/4"), (6, "5/6")]
UNPUNCTURED_BITS = {"1/2": "A0 B0", "2/3": "A0 B0 A1", "3/4": "A0 B0 A1 B2", "5/6": "A0 B0 A1 B2 A3 B4"}
AXIS_BITS = {1: "0 1", 2: "00 01 11 10", 3: "000 001 011 010 110 111 101 100"}
LEGACY_TONES = np.setdiff1d(np.arange(-26, 27), [-21, -7, 0, 7, 21])
HT20_TONES = np.setdiff1d(np.arange(-28, 29), [-21, -7, 0, 7, 21])
HT40_TONES = np.setdiff1d(np.arange(-58, 59), [-53, -25, -11, -1, 0, 1, 11, 25, 53])
BARKER = np.array([1, -1, 1, 1, -1, 1, 1, 1, -1, -1, -1])


def format_bits(bits):
    return "".join(str(int(bit)) for bit in bits)


def bits_to_int(bits):
    return int(format_bits(bits)[::-1], 2)


def bits_to_bytes(bits):
    return np.packbits(np.array(bits, np.uint8), bitorder="little").tobytes()


def compute_complemented_crc(bits, polynomial, width):
    register = 2**width - 1
    for bit in bits:
        register = (register << 1) % 2**width ^ polynomial * (register >> width - 1 ^ int(bit))
    return f"{register ^ 2**width - 1:0{width}b}"


def measure_spectrum_dbr(samples, sample_rate_hz):
    """Return offsets in MHz and powers relative to the peak, at the 100 kHz resolution of the spectral masks."""
    frequencies, power = signal.welch(
        samples, sample_rate_hz, nperseg=round(sample_rate_hz / 100e3), detrend=False, return_onesided=False
    )
    return np.abs(frequencies) / 1e6, 10 * np.log10(power / power.max())


def decode_viterbi(soft_pairs):
    registers = np.arange(128)  # the newest bit is the highest
    outputs = np.array(
        [[(register & generator).bit_count() % 2 * 2 - 1 for register in range(128)] for generator in (0o133, 0o171)]
    )
    path_metrics = np.where(np.arange(64) == 0, 0.0, -1e9)
    survivors = []
    for branch_metrics in soft_pairs @ outputs:
        candidates = (path_metrics[registers % 64] + branch_metrics).reshape(64, 2)
        survivors.append(candidates.argmax(axis=1))
        path_metrics = candidates.max(axis=1)
    state = path_metrics.argmax()
    bits = []
    for survivor in reversed(survivors):
        bits.append(state >> 5)
        state = (2 * state + survivor[state]) % 64
    return bits[::-1]


def decode_points(points, bits_per_tone=1, code_rate="1/2"):
    """Undo mapping, interleaving, puncturing and coding of (symbol, data tone) points."""
    group_size = max(bits_per_tone // 2, 1)
    axes = points.real[..., None] if bits_per_tone == 1 else np.stack([points.real, points.imag], axis=-1)
    amplitudes = np.arange(1 - 2**group_size, 2**group_size, 2) / np.sqrt({1: 1, 2: 2, 4: 10, 6: 42}[bits_per_tone])
    labels = np.array([[2 * int(bit) - 1 for bit in label] for label in AXIS_BITS[group_size].split()])
    received_bits = labels[np.abs(axes[..., None] - amplitudes).argmin(axis=-1)].reshape(len(points), -1)

    coded_bit_count = received_bits.shape[1]
    columns = {48: 16, 52: 13, 108: 18}[points.shape[1]]
    j = np.arange(coded_bit_count)
    i = group_size * (j // group_size) + (j + columns * j // coded_bit_count) % group_size
    deinterleaved_bits = np.empty_like(received_bits)
    deinterleaved_bits[:, columns * i - (coded_bit_count - 1) * (i // (coded_bit_count // columns))] = received_bits

    unpunctured_bits = UNPUNCTURED_BITS[code_rate].split()
    blocks = deinterleaved_bits.reshape(-1, len(unpunctured_bits))
    soft_bits = np.zeros((len(blocks), Fraction(code_rate).numerator, 2))
    for position, (output, time) in enumerate(unpunctured_bits):
        soft_bits[:, int(time), "AB".index(output)] = blocks[:, position]
    return decode_viterbi(soft_bits.reshape(-1, 2))


def descramble_ofdm(bits, length_bytes):
    sequence = list(bits[:7])  # the service field is zero, so these bits are the scrambler's output
    while len(sequence) < len(bits):
        sequence.append(sequence[-4] ^ sequence[-7])
    return bits_to_bytes(np.bitwise_xor(bits, sequence)[16 : 16 + 8 * length_bytes])


def demodulate_ofdm_symbols(samples, mode, start_us, symbol_count=1, guard_us=0.8):
    """Return an array of shape (symbol, tone), with negative tones at negative indices, scaled for 52 tones."""
    samples_per_us = mode.sample_rate_hz / 1e6
    period = round((3.2 + guard_us) * samples_per_us)
    guard = round(guard_us * samples_per_us)
    bodies = samples[round(start_us * samples_per_us) :][: symbol_count * period].reshape(symbol_count, period)[
        :, guard:
    ]
    return np.fft.fft(bodies, norm="forward") * np.sqrt(52)


def extract_legacy_points(symbols, mode):
    return symbols[:, LEGACY_TONES - 32] * np.sqrt(2) if mode.is_40_mhz else symbols[:, LEGACY_TONES]


def test_ofdm_matches_standard_annex_example():
    mode = OfdmMode("legacy", 5)
    samples = modulate_ofdm_packet(ANNEX_PSDU, mode, 0b1011101)
    annex_samples = samples[::2] * np.sqrt(52) / 64
    assert len(annex_samples) == 880
    short_training = [0.046 + 0.046j, -0.132 + 0.002j, -0.013 - 0.079j, 0.143 - 0.013j]
    np.testing.assert_allclose(annex_samples[:160].reshape(10, 16)[:, :4], [short_training] * 10, atol=1e-3)
    np.testing.assert_allclose(
        annex_samples[160:164], [-0.156, 0.012 - 0.098j, 0.092 - 0.106j, -0.092 - 0.115j], atol=1e-3
    )
    np.testing.assert_allclose(annex_samples[160:256], annex_samples[224:320], atol=1e-6)
    signal_field, first_data = extract_legacy_points(demodulate_ofdm_symbols(samples, mode, 16, 2), mode)
    assert format_bits(signal_field.real > 0) == "100101001101000000010100100000110010010010010100"
    np.testing.assert_allclose(first_data[:5] * np.sqrt(10), [-1 + 1j, -1 + 1j, 1 + 1j, -3 - 3j, 1 + 3j], atol=1e-4)


@pytest.mark.parametrize("packet_format", ["legacy", "duplicate"])
@pytest.mark.parametrize("rate_index", range(8))
def test_legacy_packet_demodulates_to_psdu(packet_format, rate_index):
    mode = OfdmMode(packet_format, rate_index)
    samples = modulate_ofdm_packet(PSDU, mode, 1 + 17 * rate_index)
    header = decode_points(extract_legacy_points(demodulate_ofdm_symbols(samples, mode, 16), mode))
    assert sum(header[:18]) % 2 == 0
    assert format_bits(header[:4]) == list(LEGACY_RATES)[rate_index]
    length_bytes = bits_to_int(header[5:17])
    symbol_count = math.ceil((22 + 8 * length_bytes) / (4 * [6, 9, 12, 18, 24, 36, 48, 54][rate_index]))
    assert len(samples) / mode.sample_rate_hz == pytest.approx((20 + 4 * symbol_count) * 1e-6)
    symbols = demodulate_ofdm_symbols(samples, mode, 20, symbol_count)
    bits = decode_points(extract_legacy_points(symbols, mode), *LEGACY_RATES[format_bits(header[:4])])
    assert descramble_ofdm(bits, length_bytes) == PSDU
    if mode.is_40_mhz:
        np.testing.assert_allclose(symbols[:, 6:59], 1j * symbols[:, -58:-5], atol=1e-5)


@pytest.mark.parametrize("packet_format", ["HT20", "HT40"])
@pytest.mark.parametrize("mcs", range(8))
def test_ht_packet_demodulates_to_psdu(packet_format, mcs):
    mode = OfdmMode(packet_format, mcs, short_guard=mcs % 2 == 1)
    samples = modulate_ofdm_packet(PSDU, mode, 1 + 17 * mcs)
    duration_us = round(len(samples) / mode.sample_rate_hz * 1e6, 3)
    legacy_header = decode_points(extract_legacy_points(demodulate_ofdm_symbols(samples, mode, 16), mode))
    assert format_bits(legacy_header[:4]) == "1101"
    assert bits_to_int(legacy_header[5:17]) == 3 * math.ceil((duration_us - 20) / 4) - 3

    header = decode_points(extract_legacy_points(demodulate_ofdm_symbols(samples, mode, 20, 2), mode) / 1j)
    assert (
        compute_complemented_crc("1111000100100110000000001110000000", 0x07, 8) == "10101000"
    )  # the standard's example
    assert format_bits(header[34:42]) == compute_complemented_crc(header[:34], 0x07, 8)
    assert (bits_to_int(header[:7]), header[7], header[31]) == (mcs, packet_format == "HT40", mode.short_guard)

    tones, active_tone_count = (HT40_TONES, 114) if header[7] else (HT20_TONES, 56)
    scale = np.sqrt(active_tone_count / 52) / np.where((tones > 0) & (header[7] == 1), 1j, 1)
    training = demodulate_ofdm_symbols(samples, mode, 32)
    assert np.sum(np.abs(training) > 0.1) == active_tone_count
    np.testing.assert_allclose(np.abs((training[:, tones] * scale).real), 1, atol=1e-5)

    bits_per_tone, code_rate = HT_RATES[mcs]
    symbol_count = math.ceil((22 + 8 * len(PSDU)) / (len(tones) * bits_per_tone * Fraction(code_rate)))
    guard_us = 0.4 if header[31] else 0.8
    assert duration_us == pytest.approx(36 + symbol_count * (3.2 + guard_us))
    points = demodulate_ofdm_symbols(samples, mode, 36, symbol_count, guard_us)[:, tones] * scale
    assert descramble_ofdm(decode_points(points, bits_per_tone, code_rate), bits_to_int(header[8:24])) == PSDU


def test_pilots_match_polarity_sequence_and_ht_rotation():
    polarity = np.array([1, 1, 1, 1, -1, -1, -1, 1, -1, -1, -1, -1, 1, 1, -1, 1])[:, None]
    legacy = OfdmMode("legacy")
    ht = OfdmMode("HT20")
    pilots = demodulate_ofdm_symbols(modulate_ofdm_packet(PSDU, legacy), legacy, 16, 16)[:, [-21, -7, 7, 21]]
    np.testing.assert_allclose(pilots, polarity * [1, 1, 1, -1], atol=1e-5)
    pilots = demodulate_ofdm_symbols(modulate_ofdm_packet(PSDU, ht), ht, 36, 4)[:, [-21, -7, 7, 21]] * np.sqrt(56 / 52)
    patterns = [[1, 1, 1, -1], [1, 1, -1, 1], [1, -1, 1, 1], [-1, 1, 1, 1]]
    np.testing.assert_allclose(pilots, polarity[3:7] * patterns, atol=1e-5)


@pytest.mark.parametrize(
    ("packet_format", "corners_mhz"),
    [("legacy", [9, 11, 20]), ("HT20", [9, 11, 20]), ("HT40", [19, 21, 40]), ("duplicate", [19, 21, 40])],
)
def test_windowed_ofdm_meets_spectral_mask_and_preserves_symbols(packet_format, corners_mhz):
    mode = OfdmMode(packet_format, 1)
    psdu = np.random.default_rng(1).bytes(3000)
    samples = modulate_ofdm_packet(psdu, mode, transition_s=100e-9)
    offsets_mhz, power_dbr = measure_spectrum_dbr(samples, mode.sample_rate_hz)
    assert np.all(power_dbr <= np.interp(offsets_mhz, corners_mhz, [0, -20, -28]))
    unwindowed_samples = modulate_ofdm_packet(psdu, mode)
    np.testing.assert_allclose(
        demodulate_ofdm_symbols(samples, mode, 0, 50),
        demodulate_ofdm_symbols(unwindowed_samples, mode, 0, 50),
        atol=1e-5,
    )


def demodulate_differential(symbols, reference, bits_per_symbol):
    quadrants = np.rint(np.angle(symbols / np.append(reference, symbols[:-1])) / (np.pi / 2)).astype(int) % 4
    return "".join(
        (["0", "?", "1", "?"] if bits_per_symbol == 1 else ["00", "01", "11", "10"])[quadrant] for quadrant in quadrants
    )


def demodulate_cck(chips, reference, rate_mbps):
    if rate_mbps == 11:
        phases = {f"{n:06b}": np.pi / 2 * np.array([n >> 4, n >> 2 & 3, n & 3]) for n in range(64)}
    else:
        phases = {f"{a}{b}": (a * np.pi + np.pi / 2, 0, b * np.pi) for a, b in itertools.product((0, 1), repeat=2)}
    words = np.exp(1j * np.array([[a + b + c, b + c, a + c, c, a + b, b, a, 0] for a, b, c in phases.values()]))
    matches = chips.reshape(-1, 8) @ (words * [1, 1, 1, -1, 1, 1, -1, 1]).conj().T
    best_codewords = np.abs(matches).argmax(axis=1)
    index = np.arange(len(best_codewords))
    # Every odd symbol has an extra phase shift of pi.
    leading_dibits = demodulate_differential(
        matches[index, best_codewords] * (-1.0) ** ((index + 1) // 2), reference, 2
    )
    return "".join(leading_dibits[2 * n : 2 * n + 2] + list(phases)[word] for n, word in enumerate(best_codewords))


def descramble_dsss(bits):
    return "???????" + format_bits(int(bits[n]) ^ int(bits[n - 4]) ^ int(bits[n - 7]) for n in range(7, len(bits)))


@pytest.mark.parametrize(("rate_mbps", "short_preamble"), [(1, False), *itertools.product((2, 5.5, 11), (False, True))])
def test_dsss_packet_demodulates_to_psdu(rate_mbps, short_preamble):
    pulse = design_chip_pulse("root raised cosine", 0.5)
    chips = np.correlate(modulate_dsss_packet(PSDU, rate_mbps, pulse, short_preamble), pulse)[::4]
    sync_bit_count, preamble_and_header_us = (56, 96) if short_preamble else (128, 192)
    assert len(chips) / 11 == pytest.approx(preamble_and_header_us + 8 * len(PSDU) / rate_mbps)

    words = chips[: len(chips) // 11 * 11].reshape(-1, 11) @ BARKER
    bits = demodulate_differential(words[: sync_bit_count + 16], 1, 1)
    bits += demodulate_differential(
        words[sync_bit_count + 16 : preamble_and_header_us], words[sync_bit_count + 15], 1 + short_preamble
    )
    if rate_mbps > 2:
        bits += demodulate_cck(chips[11 * preamble_and_header_us :], words[preamble_and_header_us - 1], rate_mbps)
    else:
        bits += demodulate_differential(words[preamble_and_header_us:], words[preamble_and_header_us - 1], rate_mbps)
    descrambled_bits = descramble_dsss(bits)

    assert set(descrambled_bits[7:sync_bit_count]) == {"0" if short_preamble else "1"}
    assert bits_to_int(descrambled_bits[sync_bit_count : sync_bit_count + 16]) == (0x05CF if short_preamble else 0xF3A0)
    header = descrambled_bits[sync_bit_count + 16 : sync_bit_count + 64]
    assert bits_to_int(header[:8]) == 10 * rate_mbps
    assert int(bits_to_int(header[16:32]) * rate_mbps / 8) - int(header[15]) == len(PSDU)
    assert (
        compute_complemented_crc("01010000000000000000001100000000", 0x1021, 16) == "0101101101010111"
    )  # the standard's
    assert header[32:] == compute_complemented_crc(header[:32], 0x1021, 16)
    assert bits_to_bytes(list(descrambled_bits[sync_bit_count + 64 :])) == PSDU


@pytest.mark.parametrize(("family", "parameter"), [(f, end) for f, ends in PULSE_RANGES.items() for end in ends])
@pytest.mark.parametrize("rate_mbps", [1, 11])
def test_chip_pulses_meet_spectral_mask(family, parameter, rate_mbps):
    samples = modulate_dsss_packet(
        np.random.default_rng(2).bytes(200 * rate_mbps), rate_mbps, design_chip_pulse(family, parameter)
    )
    offsets_mhz, power_dbr = measure_spectrum_dbr(samples, 44e6)
    assert power_dbr[offsets_mhz > 11].max() < -30
    assert np.mean(power_dbr[(offsets_mhz > 3.5) & (offsets_mhz < 4.5)]) > -10


@pytest.mark.parametrize(
    ("generate", "expected_details"),
    [
        (generate_ofdm_packet, ["ACK", "beacon", "aggregate", "duplicate", "HT20", "HT40", "short guard", "54 Mb/s"]),
        (generate_dsss_packet, ["ACK", "beacon", "short preamble", " 1 Mb/s", " 2 Mb/s", "5.5 Mb/s", "11 Mb/s"]),
    ],
)
def test_random_packets_cover_all_types_with_consistent_metadata(generate, expected_details):
    rng = np.random.default_rng(3)
    details = ""
    durations_s = []
    for _ in range(250):
        waveform = generate(rng)
        (region,) = waveform.regions
        assert (waveform.label, waveform.samples.dtype) == ("wifi", np.complex64)
        assert region.end_s == len(waveform.samples) / waveform.sample_rate_hz
        assert np.mean(np.abs(waveform.samples) ** 2) == pytest.approx(1, abs=0.1)
        power = np.abs(np.fft.fft(waveform.samples[:8192], 8192)) ** 2
        in_band_mask = np.abs(np.fft.fftfreq(8192, 1 / waveform.sample_rate_hz)) <= region.high_hz
        assert power[in_band_mask].sum() > 0.93 * power.sum()
        details += waveform.detail
        durations_s.append(region.end_s)
    assert [expected_detail for expected_detail in expected_details if expected_detail not in details] == []
    assert np.median(durations_s) < 0.7e-3 < 3e-3 < max(durations_s) < 5e-3
    np.testing.assert_array_equal(*(generate(np.random.default_rng(4)).samples for _ in range(2)))


@pytest.mark.parametrize(
    ("build_packet", "message"),
    [
        (lambda: OfdmMode("legacy", short_guard=True), "short_guard requires an 802.11n"),
        (lambda: OfdmMode("HT20", 8), "rate_index"),
        (lambda: modulate_ofdm_packet(bytes(4096), OfdmMode()), "4096 bytes is out of range"),
        (lambda: modulate_ofdm_packet(bytes(5000), OfdmMode("HT20")), "5000 bytes is out of range"),
        (lambda: modulate_ofdm_packet(PSDU, OfdmMode(), scrambler_state=0), "scrambler_state"),
        (
            lambda: modulate_dsss_packet(PSDU, 1, design_chip_pulse("gaussian", 0.5), short_preamble=True),
            "short preamble",
        ),
    ],
)
def test_invalid_packet_parameters_raise_value_error(build_packet, message):
    with pytest.raises(ValueError, match=message):
        build_packet()
