"""Selection among decodings of the same bytes by minimum description length.

Samples that are decoded correctly are narrower and more predictable than samples whose bytes are regrouped. This
detects strong and constant-envelope signals, whose histograms say little about their type.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from radioscape._core.arrays import Float64Array

EIGHT_BIT = "8-bit integers"
PACKED = "packed 12-bit or 24-bit integers, which must be converted first"

_BLOCK_SAMPLE_COUNT = 128  # divides a probe, and is short enough for the power to be constant
_MAX_BLOCK_COUNT = 24  # limits the check to a few milliseconds
_MIN_BLOCK_COUNT = 4
_MIN_CHANGED_FRACTION = 0.4  # of a block's values that differ from the previous sample's
_MAX_CLIPPED_FRACTION = 0.1
_MIN_SAVING_BITS = 1.0  # of each 16; correctly typed real recordings reach 0.4
_MAX_IMBALANCE_OCTAVES = 0.7  # between the powers of I and Q in a block
_MAX_DC_OFFSET = 16  # of 128
_GAUSSIAN_ENTROPY_BITS = 2.05  # at unit variance: log2(2 pi e) / 2
_QUANTIZATION_VARIANCE = 1 / 12


def find_shorter_encoding(values: NDArray[Any]) -> str:
    """Return the encoding in which these (count, 2) 16-bit integers are much more predictable, or an empty string."""
    blocks = values[: len(values) - len(values) % _BLOCK_SAMPLE_COUNT].reshape(-1, _BLOCK_SAMPLE_COUNT, 2)
    # Silence, clean keying and clipping have few levels in every encoding, so they are no evidence.
    changed_fractions = (blocks[:, 1:] != blocks[:, :-1]).mean(axis=(1, 2))
    clipped_fractions = ((blocks == values.min()) | (blocks == values.max())).mean(axis=(1, 2))
    blocks = blocks[(changed_fractions > _MIN_CHANGED_FRACTION) & (clipped_fractions < _MAX_CLIPPED_FRACTION)]
    if len(blocks) < _MIN_BLOCK_COUNT:
        return ""
    blocks = np.ascontiguousarray(blocks[:: -(-len(blocks) // _MAX_BLOCK_COUNT)])
    # Samples that were rescaled from fewer bits carry no information below their step.
    step = min(_estimate_step(component) for component in values.T)
    declared_bits = _estimate_bits(blocks / np.float32(step), 16 - np.log2(step)).mean()
    best_encoding = ""
    best_bits = declared_bits - _MIN_SAVING_BITS
    for encoding, component_bits, decodings in _decode_alternatives(blocks):
        # The worse of I and Q counts, since they have equal power and the bytes of one integer do not.
        block_bits = [_estimate_bits(decoded_values, component_bits).max(axis=1) for decoded_values in decodings]
        bits = np.min(block_bits, axis=0).mean() * 16 / component_bits
        if bits < best_bits:
            best_encoding = encoding
            best_bits = bits
    return best_encoding


def _estimate_step(component: NDArray[Any]) -> float:
    """Return the typical difference between adjacent levels of these integers, which is 1 unless they are sparse."""
    gaps = np.diff(np.sort(component).astype(np.int32))
    gaps = np.sort(gaps[gaps > 0])
    return float(gaps[len(gaps) // 4]) if len(gaps) else 1.0


def _decode_alternatives(blocks: NDArray[Any]) -> Iterator[tuple[str, int, list[NDArray[Any]]]]:
    """Yield each encoding, its bits per component, and the blocks decoded in each of its variants."""
    data = blocks.view(np.uint8).reshape(len(blocks), -1)
    for signed_bytes in (data, data ^ np.uint8(0x80)):
        decoded_values = signed_bytes.view(np.int8).reshape(len(blocks), -1, 2)
        if _has_balanced_components(decoded_values):
            yield EIGHT_BIT, 8, [decoded_values]
    decodings = []
    packed_bytes = (data.shape[1] - 2) // 3 * 3
    for offset in range(3):  # a block starts anywhere in a packed sample
        triples = data[:, offset : offset + packed_bytes].reshape(len(blocks), -1, 3).astype(np.int16)
        first, middle, last = np.moveaxis(triples, 2, 0)
        # Each component is moved to the top of an int16, so that the shift back extends its sign.
        decodings.append(np.stack([middle << 12 | first << 4, last << 8 | middle], axis=2) >> 4)  # little-endian
        decodings.append(np.stack([first << 8 | middle, middle << 12 | last << 4], axis=2) >> 4)  # big-endian
    yield PACKED, 12, decodings


def _has_balanced_components(blocks: NDArray[np.int8]) -> bool:
    """Test for equal power and a small offset, which 8-bit samples lack once scaled to 16 bits and DC-filtered."""
    components = np.moveaxis(blocks, 2, 0).astype(np.float32, order="C")
    block_variances = components.var(axis=2) + _QUANTIZATION_VARIANCE
    imbalance = np.median(np.abs(np.log2(block_variances[0] / block_variances[1])))
    return bool(imbalance < _MAX_IMBALANCE_OCTAVES and np.abs(components.mean(axis=(1, 2))).max() < _MAX_DC_OFFSET)


def _estimate_bits(blocks: NDArray[Any], max_bits: float) -> Float64Array:
    """Return the entropy of I and of Q in each block, after a second-order lattice (Burg) predictor."""
    samples = blocks.astype(np.float32).view(np.complex64)[..., 0]
    forward = backward = samples - samples.mean(axis=1, keepdims=True)
    for _ in range(2):
        forward, backward = forward[:, 1:], backward[:, :-1]
        energy = (np.vecdot(forward, forward) + np.vecdot(backward, backward)).real / 2
        reflection = (np.vecdot(backward, forward) / (energy + 1e-6))[:, np.newaxis]
        forward, backward = forward - reflection * backward, backward - reflection.conj() * forward
    variances = (
        np.stack([np.vecdot(component, component) for component in (forward.real, forward.imag)], axis=1)
        / forward.shape[1]
    )
    bits: Float64Array = np.minimum(np.log2(variances + _QUANTIZATION_VARIANCE) / 2 + _GAUSSIAN_ENTROPY_BITS, max_bits)
    return bits
