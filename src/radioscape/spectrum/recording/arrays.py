"""Conversion between recordings and in-memory arrays."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from radioscape.errors import InputError, make_type_error
from radioscape.spectrum.recording.plausibility import PROBED_SAMPLE_COUNT, check_scale
from radioscape.spectrum.recording.storage import (
    BLOCK_SAMPLES,
    compute_float32_gain,
    prefix_errors,
    swap_components,
    to_iq_samples,
)
from radioscape.spectrum.recording.types import ZERO_AND_FULL_SCALE, Block, IqSamples, Recording

SWAP_IQ_KEY = "radioscape:swap_iq"  # in global metadata: the data file has Q before I
CACHE_CHUNK_SAMPLES = 1 << 15  # fits the CPU cache, so several passes over a chunk cost little more than one


def check_tuning(sample_rate_hz: float | None, center_hz: float | None) -> None:
    """Raise InputError if `sample_rate_hz` or `center_hz` is out of range. None is always valid."""
    for parameter_name, value in (("sample_rate_hz", sample_rate_hz), ("center_hz", center_hz)):
        if value is not None and not hasattr(value, "__float__"):
            raise make_type_error(parameter_name, "a number", value)
    if sample_rate_hz is not None and not 0 < sample_rate_hz < math.inf:
        raise InputError(f"the sample rate (--rate) must be positive and finite, not {sample_rate_hz:g}")
    if center_hz is not None and not 0 <= center_hz < math.inf:
        raise InputError(f"the centre frequency (--center) must be finite and not negative, not {center_hz:g}")


def from_samples(
    samples: ArrayLike,
    sample_rate_hz: float,
    center_hz: float | None = None,
    name: str = "samples",
    *,
    swap_iq: bool = False,
) -> Recording:
    """Wrap an array as a recording.

    Parameters
    ----------
    samples
        A complex vector, or I and Q in shape (count, 2). Full scale is 1 for floats, and the type's range for integers.
    sample_rate_hz
        Samples per second.
    center_hz
        The receiver's center frequency, if it is known.
    name
        Identifies the recording in results and error messages.
    swap_iq
        Exchange I and Q, to correct a mirrored spectrum.

    Returns
    -------
    Recording
    """
    with prefix_errors(name):
        check_tuning(sample_rate_hz, center_hz)
        values = as_iq_values(np.asarray(samples))
    center_hz = float(center_hz) if center_hz else None
    gain = compute_float32_gain(values) if values.dtype.itemsize == 8 else 1.0

    def iter_blocks(start_sample: int = 0) -> Iterator[Block]:
        for start in range(start_sample, len(values), BLOCK_SAMPLES):
            yield Block(to_iq_samples(values[start : start + BLOCK_SAMPLES], gain), start, center_hz)

    warnings = check_scale(values[:: len(values) // PROBED_SAMPLE_COUNT + 1], gain)
    recording = Recording(
        name,
        float(sample_rate_hz),
        len(values),
        iter_blocks,
        notices=warnings,
        center_hz=center_hz,
        blocks_from=iter_blocks,
    )
    return swap_recording_iq(recording) if swap_iq else recording


def swap_recording_iq(recording: Recording) -> Recording:
    """Return the recording with I and Q exchanged. Annotations written for it record the exchange."""
    blocks_from = recording.blocks_from
    origin = recording.origin

    def swap_blocks(blocks: Iterable[Block]) -> Iterator[Block]:
        return (replace(block, pairs=swap_components(block.pairs)) for block in blocks)

    if origin:
        origin = replace(origin, metadata=origin.metadata | {"global": origin.metadata["global"] | {SWAP_IQ_KEY: True}})
    return replace(
        recording,
        blocks=lambda: swap_blocks(recording.blocks()),
        blocks_from=(lambda start_sample: swap_blocks(blocks_from(start_sample))) if blocks_from else None,
        origin=origin,
    )


def as_iq_values(samples: NDArray[Any]) -> NDArray[Any]:
    """View an array as I and Q in shape (count, 2), or raise InputError if it cannot hold I/Q samples."""
    if samples.size == 0:
        raise InputError("empty: it holds no samples")
    if samples.ndim == 1 and samples.dtype.kind == "c":
        samples = samples[:, np.newaxis].view(samples.real.dtype)
    if samples.ndim == 1 and samples.dtype.kind in "fiu":
        raise InputError("the samples are real-valued; complex I/Q samples are needed")
    if samples.shape[1:] != (2,) or samples.dtype.str[1:] not in ("f4", "f8", "i1", "i2", "i4", "u1", "u2", "u4"):
        raise InputError(
            "the samples must be a complex vector, or floats or integers of up to 32 bits in shape (count, 2),"
            f" not {samples.dtype} in shape {samples.shape}"
        )
    return samples


def to_complex(pairs: IqSamples) -> NDArray[np.complex64]:
    """Convert I/Q samples to complex numbers.

    Parameters
    ----------
    pairs
        I and Q in shape (samples, 2), as int8, uint8, int16 or float32, such as `Block.pairs`.

    Returns
    -------
    numpy.ndarray
        A new complex64 array of shape (samples,), with a full scale of 1.
    """
    samples = np.empty(len(pairs), np.complex64)
    _convert_into(pairs, samples)
    return samples


def _convert_into(iq_samples: IqSamples, samples: NDArray[np.complex64]) -> None:
    zero, full_scale = ZERO_AND_FULL_SCALE[iq_samples.dtype.name]
    components = samples.view(np.float32).reshape(-1, 2)
    for start in range(0, len(iq_samples), CACHE_CHUNK_SAMPLES):
        chunk = components[start : start + CACHE_CHUNK_SAMPLES]
        chunk[:] = iq_samples[start : start + CACHE_CHUNK_SAMPLES]
        if zero:
            chunk -= zero
        if full_scale != 1:
            chunk *= 1 / full_scale


def read_samples(recording: Recording, start_sample: int = 0, sample_count: int | None = None) -> NDArray[np.complex64]:
    """Read samples into memory, across any retunes.

    Parameters
    ----------
    recording
        The source.
    start_sample
        The index of the first sample.
    sample_count
        The maximum number of samples. The default reads to the end.

    Returns
    -------
    numpy.ndarray
        complex64 of shape (samples,), with a full scale of 1.
    """
    if not isinstance(recording, Recording):
        raise make_type_error("recording", "a Recording from open_recording", recording)
    if start_sample < 0 or (sample_count or 0) < 0:
        raise InputError(
            f"{recording.name}: start_sample and sample_count must not be negative,"
            f" got {start_sample} and {sample_count}"
        )
    chunks: Iterable[IqSamples] = _iter_sample_range(recording, start_sample, sample_count)
    if recording.sample_count is None:
        chunks = list(chunks)
        available_count = sum(map(len, chunks))
    else:
        available_count = max(recording.sample_count - start_sample, 0)
    samples = np.empty(available_count if sample_count is None else min(available_count, sample_count), np.complex64)
    filled_count = 0
    for iq_samples in chunks:
        _convert_into(iq_samples, samples[filled_count : filled_count + len(iq_samples)])
        filled_count += len(iq_samples)
    return samples[:filled_count]


def _iter_sample_range(recording: Recording, start_sample: int, sample_count: int | None) -> Iterator[IqSamples]:
    for block in recording.blocks_from(start_sample) if recording.blocks_from else recording.blocks():
        start_index = start_sample - block.start_sample
        end_index = None if sample_count is None else start_index + sample_count
        if start_index < len(block.pairs):  # even an empty slice would keep its block in memory
            yield block.pairs[max(start_index, 0) : end_index]
        if end_index is not None and end_index <= len(block.pairs):
            return
