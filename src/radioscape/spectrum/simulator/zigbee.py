"""IEEE 802.15.4 packets at 2.4 GHz, as used by ZigBee and Thread: spread-spectrum O-QPSK with half-sine chips."""

import numpy as np

from radioscape.spectrum.simulator.modulation import (
    Samples,
    build_keyed_packet_waveform,
    bytes_to_bits,
    compute_crc_bits,
    map_antipodal,
    modulate_cpfsk,
)
from radioscape.spectrum.simulator.waveform import Waveform, sample_weighted

SAMPLE_RATE_HZ = 16e6
SAMPLES_PER_CHIP = 8
MAX_FRAME_BYTES = 125  # 127 with the frame check sequence
_OCCUPIED_BANDWIDTH_HZ = 2e6
_PREAMBLE_AND_DELIMITER = bytes(4) + b"\xa7"
_SYMBOL_0_CHIPS = map_antipodal(np.array(list("11011001110000110101001000101110"), np.uint8))
# Symbols 1 to 7 are rotations of symbol 0, and 8 to 15 are those with every Q chip inverted.
_CHIPS_BY_SYMBOL = np.array(
    [np.roll(_SYMBOL_0_CHIPS, 4 * shift) * np.tile([1, sign], 16) for sign in (1, -1) for shift in range(8)], np.float32
)
_HALF_SINE_PULSE = np.sin(np.pi * np.arange(2 * SAMPLES_PER_CHIP) / (2 * SAMPLES_PER_CHIP)).astype(np.float32)
_TEXT_PAYLOADS = (
    b"Hello, world! ",
    b"temperature=21.5;humidity=40;",
    b"0123456789",
    b"abcdefghijklmnopqrstuvwxyz",
    b"test ",
)


def modulate_zigbee_packet(frame: bytes) -> Samples:
    """Return the baseband samples of the MAC `frame` and its check sequence, at `SAMPLE_RATE_HZ`.

    Q lags I by one chip, which lengthens the packet by one chip. The envelope is 1 except in the first and last chips.
    """
    if len(frame) > MAX_FRAME_BYTES:
        raise ValueError(f"frame must have at most {MAX_FRAME_BYTES} bytes in 802.15.4, got {len(frame)}")
    check_sequence = np.packbits(compute_crc_bits(bytes_to_bits(frame), 0x11021), bitorder="little").tobytes()
    octets = np.frombuffer(_PREAMBLE_AND_DELIMITER + bytes([len(frame) + 2]) + frame + check_sequence, np.uint8)
    chips = _CHIPS_BY_SYMBOL[np.column_stack([octets & 15, octets >> 4])].reshape(-1, 1)
    samples = np.zeros((len(chips) + 1) * SAMPLES_PER_CHIP, np.complex64)
    samples.real[:-SAMPLES_PER_CHIP] = (chips[::2] * _HALF_SINE_PULSE).ravel()
    samples.imag[SAMPLES_PER_CHIP:] = (chips[1::2] * _HALF_SINE_PULSE).ravel()
    return samples


def _generate_payload(rng: np.random.Generator, length_bytes: int) -> bytes:
    """Return a random or repetitive payload. 802.15.4 has no whitening, so a repetitive one causes spectral lines."""
    payload_type = sample_weighted(rng, {"encrypted": 50, "sparse": 17, "counter": 11, "text": 11, "constant": 11})
    if payload_type == "encrypted":
        return rng.bytes(length_bytes)
    if payload_type == "sparse":
        nonzero_mask = np.repeat(rng.random(length_bytes) < 0.4, rng.integers(1, 12, length_bytes))[:length_bytes]
        return (np.frombuffer(rng.bytes(length_bytes), np.uint8) * nonzero_mask).tobytes()
    if payload_type == "counter":
        first_value = sample_weighted(rng, {0: 1, int(rng.integers(256)): 1})
        return (first_value + np.arange(length_bytes)).astype(np.uint8).tobytes()
    if payload_type == "text":
        pattern = _TEXT_PAYLOADS[rng.integers(len(_TEXT_PAYLOADS))]
    else:
        pattern = sample_weighted(rng, {b"\0": 3, b"\xff": 1, rng.bytes(1): 2})
    return (pattern * length_bytes)[:length_bytes]


def _generate_frame(rng: np.random.Generator) -> tuple[str, bytes]:
    """Return a random frame type and the frame's bytes: frame control, sequence number, addresses and payload."""
    frame_type = sample_weighted(rng, {"ACK": 18, "data request": 7, "beacon request": 3, "beacon": 4, "data": 68})
    sequence_number = rng.bytes(1)
    pan_id = rng.bytes(2)
    source_address = rng.bytes(2)
    if frame_type == "ACK":
        return frame_type, b"\x02\x00" + sequence_number
    if frame_type == "data request":
        return frame_type, b"\x63\x88" + sequence_number + pan_id + bytes(2) + source_address + b"\x04"
    if frame_type == "beacon request":
        return frame_type, b"\x03\x08" + sequence_number + b"\xff\xff\xff\xff\x07"
    if frame_type == "beacon":
        beacon_payload = b"\xff\xcf\x00\x00\x00\x22\x84" + rng.bytes(8) + b"\xff\xff\xff\x00"
        return frame_type, b"\x00\x80" + sequence_number + pan_id + source_address + beacon_payload
    frame_control, destination = (b"\x41\x88", b"\xff\xff") if rng.random() < 0.4 else (b"\x61\x88", bytes(2))
    header = frame_control + sequence_number + pan_id + destination + source_address
    max_payload_bytes = MAX_FRAME_BYTES - len(header)
    length_bytes = sample_weighted(
        rng, {max_payload_bytes: 1, int(rng.integers(1, max_payload_bytes)): 4, int(rng.integers(1, 50)): 4}
    )
    return frame_type, header + _generate_payload(rng, length_bytes)


def generate_zigbee_packet(rng: np.random.Generator) -> Waveform:
    """Return a random packet of typical 802.15.4 traffic."""
    frame_type, frame = _generate_frame(rng)
    # The carrier is already on, so drop the half chips in which the envelope would rise and fall.
    samples = modulate_zigbee_packet(frame)[SAMPLES_PER_CHIP : 1 - SAMPLES_PER_CHIP]
    if rng.random() < 0.35:
        # Many radios produce the same phase trajectory with a filtered FSK modulator, which lowers the sidelobes.
        chip_samples = samples[::SAMPLES_PER_CHIP]
        phase_step_signs = np.sign((chip_samples[1:] * chip_samples[:-1].conj()).imag)
        samples = modulate_cpfsk(phase_step_signs, SAMPLES_PER_CHIP, 0.5, rng.uniform(0.5, 1.5))
    return build_keyed_packet_waveform(
        rng, samples, SAMPLE_RATE_HZ, "zigbee", f"802.15.4 {frame_type}", _OCCUPIED_BANDWIDTH_HZ
    )
