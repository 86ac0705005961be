"""Bluetooth packets: Low Energy (Core Specification, volume 6) and Classic BR/EDR (volume 2)."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from radioscape.spectrum.simulator.modulation import (
    Bits,
    Samples,
    build_cosine_ramp,
    build_keyed_packet_waveform,
    build_psk_constellation,
    bytes_to_bits,
    compute_crc_bits,
    compute_lfsr_period,
    design_rrc_pulse,
    int_to_bits,
    map_antipodal,
    modulate_cpfsk,
    normalize_power,
    shape_pulses,
    tile_bits,
)
from radioscape.spectrum.simulator.waveform import Waveform, sample_log_uniform, sample_weighted

SAMPLES_PER_SYMBOL = 8
ADVERTISING_ACCESS_ADDRESS = 0x8E89BED6
TEST_ACCESS_ADDRESS = 0x71764129
GENERAL_INQUIRY_LAP = 0x9E8B33
_BANDWIDTH_TIME = 0.5
_FIXED_CRC_INITIAL = 0x555555
_SYNC_WORD_OVERLAY = 0x83848D96BBCC54FC
_SYNC_WORD_GENERATOR = 0o260534236651
_EDR_GUARD_SYMBOLS = 5
_EDR_SYNC_PHASE_STEPS = (3, -3, 3, -3, 3, -3, -3, 3, 3, 3)  # in multiples of pi / 4
# By bits per symbol: the phase step, in multiples of pi / 4, for each group of bits (first bit most significant).
_EDR_PHASE_STEPS = {2: np.array([1, 3, -1, -3]), 3: np.array([0, 1, 3, 2, -1, -2, 4, -3])}
_EDR_PULSE_SPAN_SYMBOLS = 9
_EDR_PULSE = design_rrc_pulse(0.4, SAMPLES_PER_SYMBOL, _EDR_PULSE_SPAN_SYMBOLS)


@dataclass(frozen=True)
class ClassicPacketType:
    """The parameters of one packet type in the Core Specification's table of Classic packet types."""

    code: int
    max_payload_bytes: int = 0
    payload_header_bytes: int = 0
    bits_per_symbol: int = 1
    has_crc: bool = True
    has_fec: bool = False  # the rate 2/3 code


CLASSIC_PACKET_TYPES = {
    "NULL": ClassicPacketType(0, has_crc=False),
    "POLL": ClassicPacketType(1, has_crc=False),
    "FHS": ClassicPacketType(2, 18, has_fec=True),
    "HV3": ClassicPacketType(7, 30, has_crc=False),
    "EV3": ClassicPacketType(7, 30),
    "2-EV3": ClassicPacketType(6, 60, bits_per_symbol=2),
    "DM1": ClassicPacketType(3, 17, 1, has_fec=True),
    "DM3": ClassicPacketType(10, 121, 2, has_fec=True),
    "DM5": ClassicPacketType(14, 224, 2, has_fec=True),
    "DH1": ClassicPacketType(4, 27, 1),
    "DH3": ClassicPacketType(11, 183, 2),
    "DH5": ClassicPacketType(15, 339, 2),
    "2-DH1": ClassicPacketType(4, 54, 2, 2),
    "2-DH3": ClassicPacketType(10, 367, 2, 2),
    "2-DH5": ClassicPacketType(14, 679, 2, 2),
    "3-DH1": ClassicPacketType(8, 83, 2, 3),
    "3-DH3": ClassicPacketType(11, 552, 2, 3),
    "3-DH5": ClassicPacketType(15, 1021, 2, 3),
}
_COMMON_TYPE_WEIGHTS = {"ID": 10, "NULL": 10, "POLL": 8, "DM1": 5, "DH1": 6, "2-DH1": 6, "2-DH3": 6, "2-DH5": 8}
_CLASSIC_TYPE_WEIGHTS = dict.fromkeys(CLASSIC_PACKET_TYPES, 3) | _COMMON_TYPE_WEIGHTS


@cache
def _compute_whitening_period(register: int) -> Bits:
    """Return one period of the x^7 + x^4 + 1 LFSR, whose position i is initialized with bit i of `register`."""
    bits = []
    for _ in range(127):
        bits.append(register >> 6)
        register = register << 1 ^ 0b10010001 * bits[-1]
    return np.array(bits, np.uint8)


def _build_alternating_bits(first_bit: int, bit_count: int) -> Bits:
    return ((np.arange(bit_count) + first_bit) % 2).astype(np.uint8)


def _modulate_gfsk(bits: Bits, modulation_index: float) -> Samples:
    return modulate_cpfsk(map_antipodal(bits), SAMPLES_PER_SYMBOL, modulation_index, _BANDWIDTH_TIME)


def modulate_le_packet(
    pdu: bytes,
    channel: int | None = 37,
    access_address: int = ADVERTISING_ACCESS_ADDRESS,
    *,
    rate_mbps: int = 1,
    crc_initial: int = _FIXED_CRC_INITIAL,
    tone_us: int = 0,
    modulation_index: float = 0.5,
) -> Samples:
    """Return the baseband samples of the Low Energy `pdu` (header and payload), at `SAMPLES_PER_SYMBOL`.

    `channel` initializes the whitening; None disables it, as in direct test mode. `tone_us` is the duration of the
    constant tone extension.
    """
    if rate_mbps not in (1, 2):
        raise ValueError(f"rate_mbps must be 1 or 2 for uncoded Bluetooth LE, got {rate_mbps}")
    if channel is not None and not 0 <= channel < 40:
        raise ValueError(f"channel must be from 0 to 39 for Bluetooth LE, got {channel}")
    body = bytes_to_bits(pdu)
    body = np.concatenate([body, compute_crc_bits(body, 0x100065B, crc_initial)])
    if channel is not None:
        body ^= tile_bits(_compute_whitening_period(int(f"{channel:06b}"[::-1] + "1", 2)), len(body))
    preamble = _build_alternating_bits(access_address & 1, 8 * rate_mbps)
    tone_bits = np.ones(tone_us * rate_mbps, np.uint8)
    return _modulate_gfsk(
        np.concatenate([preamble, int_to_bits(access_address, 32), body, tone_bits]), modulation_index
    )


def _build_access_code(lap: int) -> Bits:
    """Return the preamble and the sync word, a (64, 30) block code of the lower address part `lap`."""
    barker_sequence = 0b010011 if lap >> 23 else 0b101100
    overlay = int_to_bits(_SYNC_WORD_OVERLAY, 64)
    information_bits = int_to_bits(lap | barker_sequence << 24, 30) ^ overlay[34:]
    parity_bits = compute_crc_bits(information_bits[::-1], _SYNC_WORD_GENERATOR)[::-1]
    sync_word = np.concatenate([parity_bits, information_bits]) ^ overlay
    return np.concatenate([_build_alternating_bits(int(sync_word[0]), 4), sync_word])


@cache
def _build_hamming_codewords() -> Bits:
    """Return the (15, 10) shortened Hamming codeword of every 10-bit block."""
    generator_matrix = np.array(
        [np.concatenate([row, compute_crc_bits(row, 0b110101)]) for row in np.eye(10, dtype=np.uint8)]
    )
    return np.asarray((np.arange(1024)[:, None] >> np.arange(9, -1, -1) & 1) @ generator_matrix % 2, np.uint8)


def _pack_bit_groups(bits: Bits, group_size: int) -> NDArray[np.intp]:
    """Return each `group_size` bits as an integer, first bit most significant. The last group is zero-padded."""
    padded_bits = np.concatenate([bits, np.zeros(-len(bits) % group_size, np.uint8)])
    return np.asarray(padded_bits.reshape(-1, group_size) @ (1 << np.arange(group_size)[::-1]), np.intp)


def _encode_classic_payload(packet_type: ClassicPacketType, data: bytes, uap: int) -> Bits:
    llid_and_flow_bits = 0b110
    header = int_to_bits(llid_and_flow_bits | len(data) << 3, 16)[: 8 * packet_type.payload_header_bytes]
    bits = np.concatenate([header, bytes_to_bits(data)])
    return np.concatenate([bits, compute_crc_bits(bits, 0x11021, uap)]) if packet_type.has_crc else bits


def _modulate_edr_payload(payload: Bits, bits_per_symbol: int, gain_db: float) -> Samples:
    """Modulate the guard, sync sequence, `payload` and trailer, starting from a carrier of phase 0 and amplitude 1."""
    trailer = np.zeros(2, np.intp)
    phase_steps = _EDR_PHASE_STEPS[bits_per_symbol][
        np.concatenate([_pack_bit_groups(payload, bits_per_symbol), trailer])
    ]
    # Repeated symbols fill the guard time, and keep the filter transients out of the returned samples.
    padding_steps = np.zeros(_EDR_PULSE_SPAN_SYMBOLS // 2, np.intp)
    guard_and_reference = np.zeros(_EDR_GUARD_SYMBOLS + 1, np.intp)
    phase_indices = np.cumsum(
        np.concatenate([padding_steps, guard_and_reference, _EDR_SYNC_PHASE_STEPS, phase_steps, padding_steps])
    )
    symbols = build_psk_constellation(8)[phase_indices & 7] * np.float32(10 ** (gain_db / 20))
    trim_samples = 2 * len(padding_steps) * SAMPLES_PER_SYMBOL
    samples = shape_pulses(symbols, _EDR_PULSE, SAMPLES_PER_SYMBOL)[trim_samples:-trim_samples]
    ramp = build_cosine_ramp(2 * SAMPLES_PER_SYMBOL)
    samples[: len(ramp)] = samples[: len(ramp)] * ramp + ramp[::-1]
    return samples


def modulate_classic_packet(
    type_name: str,
    data: bytes = b"",
    lap: int = GENERAL_INQUIRY_LAP,
    *,
    uap: int = 0,
    clock: int | None = 0,
    modulation_index: float = 0.32,
    edr_gain_db: float = 0.0,
) -> Samples:
    """Return the baseband samples of a Classic packet, at `SAMPLES_PER_SYMBOL` and 1 Msymbol/s.

    `type_name` is "ID" or a key of `CLASSIC_PACKET_TYPES`. `lap` and `uap` are the central's lower and upper address
    parts. `clock` initializes the whitening; None disables it, as in test mode. `edr_gain_db` is the power of the DPSK
    section relative to the GFSK section.
    """
    max_payload_bytes = 0 if type_name == "ID" else CLASSIC_PACKET_TYPES[type_name].max_payload_bytes
    if len(data) > max_payload_bytes:
        raise ValueError(f"data must have at most {max_payload_bytes} bytes in a {type_name} packet, got {len(data)}")
    access_code = _build_access_code(lap)
    if type_name == "ID":
        return _modulate_gfsk(access_code, modulation_index)

    packet_type = CLASSIC_PACKET_TYPES[type_name]
    lt_addr_and_flow_bits = 0b1_0000_001
    fields = int_to_bits(lt_addr_and_flow_bits | packet_type.code << 3, 10)
    body = np.concatenate(
        [fields, compute_crc_bits(fields, 0x1A7, uap), _encode_classic_payload(packet_type, data, uap)]
    )
    if clock is not None:
        body ^= tile_bits(_compute_whitening_period(0b1000000 | clock >> 1 & 0b111111), len(body))
    header = body[:18]
    payload = body[18:]
    if packet_type.has_fec:
        payload = _build_hamming_codewords()[_pack_bit_groups(payload, 10)].ravel()
    access_code_and_header = np.concatenate(
        [access_code, _build_alternating_bits(1 - int(access_code[-1]), 4), np.repeat(header, 3)]
    )
    if packet_type.bits_per_symbol == 1:
        return _modulate_gfsk(np.concatenate([access_code_and_header, payload]), modulation_index)
    gfsk_samples = _modulate_gfsk(access_code_and_header, modulation_index)
    return np.concatenate(
        [gfsk_samples, gfsk_samples[-1] * _modulate_edr_payload(payload, packet_type.bits_per_symbol, edr_gain_db)]
    )


def _generate_test_payload(rng: np.random.Generator, length_bytes: int) -> tuple[int, bytes]:
    """Return a random test pattern's code in a direct-test-mode header, and `length_bytes` of that pattern."""
    pattern_code = sample_weighted(rng, {0: 6, 1: 2, 2: 2})
    if pattern_code == 0:
        prbs9 = tile_bits(compute_lfsr_period((1,) * 9, (5, 9)), 8 * length_bytes)
        return pattern_code, np.packbits(prbs9, bitorder="little").tobytes()
    return pattern_code, (b"\x0f" if pattern_code == 1 else b"\x55") * length_bytes


def _generate_le_pdu(rng: np.random.Generator, packet_kind: str, tone_us: int) -> bytes:
    if packet_kind == "advertising":
        pdu_type, length_bytes = sample_weighted(rng, {(0, 0): 5, (2, 0): 3, (4, 0): 2, (3, 12): 2, (5, 34): 0.3})
        length_bytes = length_bytes or min(37, int(rng.integers(9, 48)))  # many advertisers use the maximum length
        random_address_flag = 0x40
        return bytes([pdu_type | random_address_flag, length_bytes]) + rng.bytes(length_bytes)
    if packet_kind == "test":
        first_byte, payload = _generate_test_payload(
            rng, sample_weighted(rng, {37: 5, 255: 2, int(rng.integers(1, 256)): 3})
        )
    else:
        length_bytes = (
            0
            if packet_kind == "empty"
            else sample_weighted(rng, {27: 2, 251: 2, round(sample_log_uniform(rng, 2, 251)): 6})
        )
        first_byte = (2 if length_bytes else 1) | int(rng.integers(4)) << 2
        payload = rng.bytes(length_bytes)
    if tone_us:
        return bytes([first_byte | 0x20, len(payload), tone_us // 8]) + payload
    return bytes([first_byte, len(payload)]) + payload


def generate_le_packet(rng: np.random.Generator) -> Waveform:
    """Return a random packet of typical Bluetooth LE traffic, or occasionally a test packet."""
    packet_kind = sample_weighted(rng, {"advertising": 35, "empty": 17, "data": 36, "test": 12})
    rate_mbps = 2 if packet_kind != "advertising" and rng.random() < 0.38 else 1
    has_tone = packet_kind != "advertising" and rng.random() < 0.1
    tone_us = 8 * min(20, int(rng.integers(2, 32))) if has_tone else 0
    channel: int | None
    if packet_kind == "advertising":
        channel = int(rng.integers(37, 40))
        access_address = ADVERTISING_ACCESS_ADDRESS
        crc_initial = _FIXED_CRC_INITIAL
    elif packet_kind == "test":
        channel = None
        access_address = TEST_ACCESS_ADDRESS
        crc_initial = _FIXED_CRC_INITIAL
    else:
        channel, access_address, crc_initial = rng.integers([37, 1 << 32, 1 << 24]).tolist()
    samples = modulate_le_packet(
        _generate_le_pdu(rng, packet_kind, tone_us),
        channel,
        access_address,
        rate_mbps=rate_mbps,
        crc_initial=crc_initial,
        tone_us=tone_us,
        modulation_index=rng.uniform(0.45, 0.55),
    )
    detail = f"BLE {rate_mbps}M {packet_kind}" + " with tone extension" * has_tone
    symbol_rate_hz = rate_mbps * 1e6
    return build_keyed_packet_waveform(
        rng, samples, SAMPLES_PER_SYMBOL * symbol_rate_hz, "bluetooth", detail, symbol_rate_hz
    )


def generate_classic_packet(rng: np.random.Generator) -> Waveform:
    """Return a random packet of typical Bluetooth Classic traffic, or occasionally a test packet."""
    type_name = sample_weighted(rng, _CLASSIC_TYPE_WEIGHTS)
    packet_type = CLASSIC_PACKET_TYPES.get(type_name, CLASSIC_PACKET_TYPES["NULL"])
    length_bytes = packet_type.max_payload_bytes
    if packet_type.payload_header_bytes and rng.random() < 0.6:
        length_bytes = int(rng.integers(length_bytes // 5, length_bytes))
    is_test = type_name.startswith("DH") and rng.random() < 0.1
    lap, uap, clock = rng.integers([1 << 24, 1 << 8, 1 << 7]).tolist()
    samples = modulate_classic_packet(
        type_name,
        _generate_test_payload(rng, length_bytes)[1] if is_test else rng.bytes(length_bytes),
        lap,
        uap=uap,
        clock=None if is_test else clock,
        modulation_index=rng.uniform(0.28, 0.35),
        edr_gain_db=rng.triangular(-4, -0.5, 1),
    )
    detail = f"Bluetooth {'EDR' if packet_type.bits_per_symbol > 1 else 'BR'} {type_name}" + " test" * is_test
    return build_keyed_packet_waveform(
        rng, normalize_power(samples), SAMPLES_PER_SYMBOL * 1e6, "bluetooth", detail, 1e6
    )
