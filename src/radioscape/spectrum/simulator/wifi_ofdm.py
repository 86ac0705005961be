"""802.11a/g and single-stream, mixed-format 802.11n packets (IEEE 802.11, clauses 17 and 19)."""

from dataclasses import dataclass
from functools import cache
from typing import Literal

import numpy as np
import scipy.fft
from numpy.typing import NDArray

from radioscape.spectrum.simulator.modulation import (
    Bits,
    Samples,
    build_cosine_ramp,
    build_packet_waveform,
    build_qam_constellation,
    bytes_to_bits,
    compute_crc_bits,
    compute_lfsr_period,
    int_to_bits,
    map_antipodal,
    tile_bits,
)
from radioscape.spectrum.simulator.waveform import Waveform, sample_log_uniform, sample_weighted

PacketFormat = Literal["legacy", "duplicate", "HT20", "HT40"]

LEGACY_RATES_MBPS = (6, 9, 12, 18, 24, 36, 48, 54)
_LEGACY_RATE_FIELDS = (0b1011, 0b1111, 0b1010, 0b1110, 0b1001, 0b1101, 0b1000, 0b1100)
# Coded bits per subcarrier, and k of the code rate k / (k + 1).
_LEGACY_CODINGS = ((1, 1), (1, 3), (2, 1), (2, 3), (4, 1), (4, 3), (6, 2), (6, 3))
_HT_CODINGS = ((1, 1), (2, 1), (2, 3), (4, 1), (4, 3), (6, 2), (6, 3), (6, 5))
_PUNCTURING_PATTERN = (1, 1, 1, 0, 0, 1, 1, 0, 0, 1)  # the first 2k entries apply to the code rate k / (k + 1)
_SERVICE_BITS = 16
_TAIL_BITS = 6
_OCCUPIED_BANDWIDTH_HZ = {"legacy": 16.6e6, "duplicate": 36.6e6, "HT20": 17.8e6, "HT40": 36.6e6}


def _parse_signs(text: str) -> Samples:
    return np.array([{"+": 1, "-": -1, "0": 0}[sign] for sign in text], np.complex64)


_LOWER_TRAINING_SIGNS = "++--++-+-++++++--++-+-++++"
_UPPER_TRAINING_SIGNS = "+--++-+-+-----++--+-+-++++"
_SHORT_TRAINING = _parse_signs("00" + "000".join("+-+--+0--++++") + "00") * np.complex64((1 + 1j) * np.sqrt(13 / 6))
_LONG_TRAINING = _parse_signs(f"{_LOWER_TRAINING_SIGNS}0{_UPPER_TRAINING_SIGNS}")
_HT_LONG_TRAINING = {
    "HT20": _parse_signs(f"++{_LOWER_TRAINING_SIGNS}0{_UPPER_TRAINING_SIGNS}--"),
    "HT40": _parse_signs(
        f"{_LOWER_TRAINING_SIGNS}+{_UPPER_TRAINING_SIGNS}---+000-++-{_LOWER_TRAINING_SIGNS}+{_UPPER_TRAINING_SIGNS}"
    ),
}


@dataclass(frozen=True)
class _SubcarrierLayout:
    first_tone: int
    last_tone: int
    pilot_tones: tuple[int, ...]
    pilot_signs: str
    pilots_rotate: bool
    interleaver_columns: int

    @property
    def data_tone_count(self) -> int:
        return 2 * (self.last_tone - self.first_tone + 1) - len(self.pilot_tones)


_LEGACY_LAYOUT = _SubcarrierLayout(1, 26, (-21, -7, 7, 21), "+++-", False, 16)
_HT_LAYOUTS = {
    "HT20": _SubcarrierLayout(1, 28, (-21, -7, 7, 21), "+++-", True, 13),
    "HT40": _SubcarrierLayout(2, 58, (-53, -25, -11, 11, 25, 53), "+++--+", True, 18),
}


@dataclass(frozen=True)
class OfdmMode:
    """The PHY mode of a packet. `rate_index` is the MCS of an HT packet, or else an index into `LEGACY_RATES_MBPS`."""

    packet_format: PacketFormat = "legacy"
    rate_index: int = 0
    short_guard: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.rate_index < 8:
            raise ValueError(f"rate_index must be from 0 to 7, got {self.rate_index}")
        if self.short_guard and not self.is_ht:
            raise ValueError(f"short_guard requires an 802.11n packet_format, got {self.packet_format!r}")

    def __str__(self) -> str:
        if self.is_ht:
            return f"802.11n {self.packet_format} MCS {self.rate_index}" + " short guard" * self.short_guard
        return f"802.11a/g {LEGACY_RATES_MBPS[self.rate_index]} Mb/s" + " duplicate" * self.is_40_mhz

    @property
    def is_ht(self) -> bool:
        return self.packet_format in _HT_LAYOUTS

    @property
    def is_40_mhz(self) -> bool:
        return self.packet_format in ("duplicate", "HT40")

    @property
    def sample_rate_hz(self) -> float:
        """Twice the channel bandwidth, so that the spectral skirts are represented."""
        return 80e6 if self.is_40_mhz else 40e6

    @property
    def data_bits_per_symbol(self) -> int:
        layout, (bits_per_tone, code_numerator) = _get_layout_and_coding(self)
        return layout.data_tone_count * bits_per_tone * code_numerator // (code_numerator + 1)


def _get_layout_and_coding(mode: OfdmMode) -> tuple[_SubcarrierLayout, tuple[int, int]]:
    if mode.is_ht:
        return _HT_LAYOUTS[mode.packet_format], _HT_CODINGS[mode.rate_index]
    return _LEGACY_LAYOUT, _LEGACY_CODINGS[mode.rate_index]


@cache
def _compute_scrambler_period(state: int) -> Bits:
    return np.roll(compute_lfsr_period(tuple(int_to_bits(state, 7).tolist()), (4, 7)), -7)


def _encode_convolutional(bits: Bits) -> tuple[Bits, Bits]:
    """Return the two outputs of the constraint-length-7 encoder with generators 133 and 171 (octal)."""
    padded_bits = np.concatenate([np.zeros(6, np.uint8), bits])
    shared_taps = bits ^ padded_bits[4:-2] ^ padded_bits[3:-3] ^ padded_bits[:-6]
    return shared_taps ^ padded_bits[1:-5], shared_taps ^ padded_bits[5:-1]


@cache
def _compute_interleaver_indices(
    layout: _SubcarrierLayout, bits_per_tone: int, code_numerator: int
) -> NDArray[np.intp]:
    """Return (bit, tone) indices that puncture and interleave one symbol's two concatenated encoder outputs."""
    coded_count = layout.data_tone_count * bits_per_tone
    data_count = coded_count * code_numerator // (code_numerator + 1)
    unpunctured_indices = np.flatnonzero(np.resize(_PUNCTURING_PATTERN[: 2 * code_numerator], 2 * data_count))
    column_count = layout.interleaver_columns
    group_size = max(bits_per_tone // 2, 1)
    source_indices = np.arange(coded_count)
    first_permutation = coded_count // column_count * (source_indices % column_count) + source_indices // column_count
    second_permutation = (
        group_size * (first_permutation // group_size)
        + (first_permutation + coded_count - column_count * first_permutation // coded_count) % group_size
    )
    order = np.empty(coded_count, np.intp)
    order[second_permutation] = unpunctured_indices % 2 * data_count + unpunctured_indices // 2
    return order.reshape(-1, bits_per_tone).T.copy()


def _map_bits(bits: Bits, layout: _SubcarrierLayout, bits_per_tone: int = 1, code_numerator: int = 1) -> Samples:
    """Encode an integer number of symbols' `bits` as constellation points of shape (symbol, data tone)."""
    order = _compute_interleaver_indices(layout, bits_per_tone, code_numerator)
    data_count = order.size * code_numerator // (code_numerator + 1)
    coded_bits = np.hstack([output.reshape(-1, data_count) for output in _encode_convolutional(bits)])
    indices = coded_bits.take(order[0], axis=1)
    for positions in order[1:]:
        indices += indices + coded_bits.take(positions, axis=1)
    return np.asarray(build_qam_constellation(bits_per_tone).take(indices), np.complex64)


@cache
def _compute_tone_mapping(layout: _SubcarrierLayout) -> tuple[NDArray[np.intp], Samples]:
    """Return each tone's index into a row of (data, pilots, one zero), and the pilots of successive symbols."""
    tones = range(-layout.last_tone, layout.last_tone + 1)
    data_tones = [tone for tone in tones if abs(tone) >= layout.first_tone and tone not in layout.pilot_tones]
    row = [*data_tones, *layout.pilot_tones]
    shifts = range(len(layout.pilot_tones) if layout.pilots_rotate else 1)
    pilots = np.array(
        [np.append(np.roll(_parse_signs(layout.pilot_signs), -shift), 0) for shift in shifts], np.complex64
    )
    return np.array([row.index(tone) if tone in row else len(row) for tone in tones], np.intp), pilots


def _add_pilots(points: Samples, layout: _SubcarrierLayout, first_symbol_index: int) -> Samples:
    """Insert pilots and null tones into `points`. The result has shape (symbol, tone), lowest tone first."""
    source_indices, pilots = _compute_tone_mapping(layout)
    symbol_indices = np.arange(len(points))
    polarity = -map_antipodal(_compute_scrambler_period(0b1111111)[(symbol_indices + first_symbol_index) % 127])
    return np.hstack([points, pilots[symbol_indices % len(pilots)] * polarity[:, None]]).take(source_indices, axis=1)


def _encode_legacy_signal_field(rate_index: int, length_bytes: int) -> Bits:
    fields = _LEGACY_RATE_FIELDS[rate_index] | length_bytes << 5
    return int_to_bits(fields | fields.bit_count() % 2 << 17, 24)


def _encode_ht_signal_field(mode: OfdmMode, length_bytes: int) -> Bits:
    smoothing_not_sounding_reserved = 0b111
    fields = mode.rate_index | mode.is_40_mhz << 7 | length_bytes << 8 | smoothing_not_sounding_reserved << 24
    bits = int_to_bits(fields | (length_bytes > 4095) << 27 | mode.short_guard << 31, 34)
    return np.concatenate([bits, compute_crc_bits(bits, 0x107, 0xFF) ^ np.uint8(1), np.zeros(_TAIL_BITS, np.uint8)])


def _build_preamble_tones(mode: OfdmMode, length_bytes: int, symbol_count: int) -> Samples:
    """Return a row for each 4 µs of the preamble that uses the legacy tones: all fields except the HT-LTF."""
    if mode.is_ht:
        # The legacy header reports the length that would have the same duration at 6 Mb/s.
        data_periods = -(-symbol_count * 9 // 10) if mode.short_guard else symbol_count
        rate_index = 0
        legacy_length = 3 * (4 + data_periods) - 3
    else:
        rate_index = mode.rate_index
        legacy_length = length_bytes
    if not 0 < length_bytes <= 65535 or legacy_length > 4095:
        raise ValueError(f"a psdu length of {length_bytes} bytes is out of range for {mode}")
    bits = _encode_legacy_signal_field(rate_index, legacy_length)
    if mode.is_ht:
        bits = np.concatenate([bits, _encode_ht_signal_field(mode, length_bytes)])
    points = _map_bits(bits, _LEGACY_LAYOUT)
    points[1:] *= 1j  # HT-SIG is identified by BPSK rotated onto the Q axis
    # Delaying the first long training symbol by a quarter period gives the pair a single double-length guard interval.
    delayed_long_training = _LONG_TRAINING * np.array([1, -1j, -1, 1j], np.complex64)[np.arange(-26, 27) % 4]
    rows = [
        _SHORT_TRAINING,
        _SHORT_TRAINING,
        delayed_long_training,
        _LONG_TRAINING,
        _add_pilots(points, _LEGACY_LAYOUT, 0),
    ]
    return np.vstack([*rows, _SHORT_TRAINING] if mode.is_ht else rows)


def _build_data_tones(psdu: bytes, mode: OfdmMode, scrambler_state: int) -> Samples:
    layout, coding = _get_layout_and_coding(mode)
    tail_start = _SERVICE_BITS + 8 * len(psdu)
    symbol_count = -(-(tail_start + _TAIL_BITS) // mode.data_bits_per_symbol)
    bits = tile_bits(_compute_scrambler_period(scrambler_state), symbol_count * mode.data_bits_per_symbol)
    bits[_SERVICE_BITS:tail_start] ^= bytes_to_bits(psdu)
    bits[tail_start : tail_start + _TAIL_BITS] = 0
    return _add_pilots(_map_bits(bits, layout, *coding), layout, 3 if mode.is_ht else 1)


def _modulate_symbol_bodies(tones: Samples, is_40_mhz: bool) -> Samples:
    """Return each symbol's 3.2 µs body at unit power. In a 40 MHz channel, legacy tones are sent in both halves."""
    edge_tone = tones.shape[1] // 2
    active_count = np.count_nonzero(tones[0]) if edge_tone > _LEGACY_LAYOUT.last_tone else 52
    spectrum = np.zeros((len(tones), 256 if is_40_mhz else 128), np.complex64)
    upper_rotation = 1j if is_40_mhz else 1
    if is_40_mhz and edge_tone == _LEGACY_LAYOUT.last_tone:
        lower_tones = tones
        upper_tones = tones
        inner_bin = 32 - edge_tone
        outer_bin = 32 + edge_tone
        active_count = 2 * active_count
    else:
        lower_tones = tones[:, :edge_tone]
        upper_tones = tones[:, edge_tone + 1 :]
        inner_bin = 1
        outer_bin = edge_tone
    scale = active_count**-0.5
    np.multiply(lower_tones, np.float32(scale), out=spectrum[:, -outer_bin : spectrum.shape[1] - inner_bin + 1])
    np.multiply(upper_tones, np.complex64(scale * upper_rotation), out=spectrum[:, inner_bin : outer_bin + 1])
    return np.asarray(scipy.fft.ifft(spectrum, norm="forward", overwrite_x=True), np.complex64)


def _concatenate_symbols(fields: list[tuple[Samples, int]], overlap_samples: int) -> Samples:
    """Add cyclic prefixes to each (bodies, guard length) field, and cross-fade the symbols over `overlap_samples`."""
    samples = np.zeros(
        sum(bodies.size + len(bodies) * guard_samples for bodies, guard_samples in fields) + overlap_samples,
        np.complex64,
    )
    ramp = build_cosine_ramp(overlap_samples)
    previous_suffix = np.zeros(overlap_samples, np.complex64)
    start = 0
    for bodies, guard_samples in fields:
        symbols = samples[start : start + bodies.size + len(bodies) * guard_samples].reshape(len(bodies), -1)
        symbols[:, :guard_samples] = bodies[:, -guard_samples:]
        symbols[:, guard_samples:] = bodies
        suffixes = np.vstack([previous_suffix, bodies[:, :overlap_samples] * ramp[::-1]])
        symbols[:, :overlap_samples] = symbols[:, :overlap_samples] * ramp + suffixes[:-1]
        previous_suffix = suffixes[-1]
        start += symbols.size
    samples[start:] = previous_suffix
    return samples


def modulate_ofdm_packet(
    psdu: bytes, mode: OfdmMode, scrambler_state: int = 0b1011101, transition_s: float = 0.0
) -> Samples:
    """Return the baseband samples of `psdu`, at `mode.sample_rate_hz` and unit expected power.

    Adjacent symbols are cross-faded over `transition_s`, which lengthens the packet by the same duration.
    """
    if not 0 < scrambler_state < 128:
        raise ValueError(f"scrambler_state must be from 1 to 127, got {scrambler_state}")
    if not 0 <= transition_s <= 0.4e-6:
        raise ValueError(f"transition_s must be from 0 to 0.4 µs, got {transition_s} s")
    guard_samples = round(0.8e-6 * mode.sample_rate_hz)
    data_tones = _build_data_tones(psdu, mode, scrambler_state)
    fields = [
        (
            _modulate_symbol_bodies(_build_preamble_tones(mode, len(psdu), len(data_tones)), mode.is_40_mhz),
            guard_samples,
        )
    ]
    if mode.is_ht:
        fields.append(
            (_modulate_symbol_bodies(_HT_LONG_TRAINING[mode.packet_format][None], mode.is_40_mhz), guard_samples)
        )
    fields.append(
        (_modulate_symbol_bodies(data_tones, mode.is_40_mhz), guard_samples // 2 if mode.short_guard else guard_samples)
    )
    return _concatenate_symbols(fields, round(transition_s * mode.sample_rate_hz))


def _sample_frame_parameters(rng: np.random.Generator) -> tuple[str, OfdmMode, int]:
    """Return a random frame type, a typical PHY mode for it, and its length in bytes."""
    control_lengths = {"ACK": 14, "CTS": 14, "RTS": 20, "block ACK": 32}
    frame_type = sample_weighted(
        rng, {"ACK": 15, "CTS": 5, "RTS": 6, "block ACK": 8, "beacon": 12, "data": 42, "aggregate": 12}
    )
    if frame_type in control_lengths:
        mode = OfdmMode("duplicate" if rng.random() < 0.15 else "legacy", sample_weighted(rng, {0: 3, 2: 2, 4: 5}))
        return frame_type, mode, control_lengths[frame_type]
    if frame_type == "beacon":
        return frame_type, OfdmMode("legacy", sample_weighted(rng, {0: 8, 2: 1, 4: 1})), int(rng.integers(80, 450))

    format_weights: dict[PacketFormat, float] = {"HT20": 45, "HT40": 18}
    if frame_type == "data":
        format_weights |= {"legacy": 45, "duplicate": 1}
    packet_format = sample_weighted(rng, format_weights)
    mode = OfdmMode(packet_format, int(rng.integers(8)), packet_format in _HT_LAYOUTS and rng.random() < 0.4)
    if frame_type == "data":
        return frame_type, mode, 1536 if rng.random() < 0.25 else round(sample_log_uniform(rng, 28, 1536))
    symbol_count = round(sample_log_uniform(rng, 200e-6, 4e-3) / 4e-6)
    return frame_type, mode, min(65535, symbol_count * mode.data_bits_per_symbol // 8)


def generate_ofdm_packet(rng: np.random.Generator) -> Waveform:
    """Return a random packet of typical 802.11a/g/n traffic. Its bytes are random, like any scrambled frame's."""
    frame_type, mode, length_bytes = _sample_frame_parameters(rng)
    # The longer transitions model the transmit filters with which many chipsets steepen their spectral skirts.
    transition_s = sample_weighted(rng, {0.0: 2, 50e-9: 1, 100e-9: 3, 200e-9: 2, 400e-9: 2})
    samples = modulate_ofdm_packet(rng.bytes(length_bytes), mode, int(rng.integers(1, 128)), transition_s)
    if rng.random() < 0.3:
        samples += np.complex64(10 ** (rng.uniform(-40, -20) / 20))  # carrier leakage; the limit is -15 dB
    return build_packet_waveform(
        samples, mode.sample_rate_hz, "wifi", f"{mode} {frame_type}", _OCCUPIED_BANDWIDTH_HZ[mode.packet_format]
    )
