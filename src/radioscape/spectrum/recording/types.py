"""The types that every reader returns: a recording's metadata and its blocks of samples."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

IqSamples = NDArray[np.int8] | NDArray[np.uint8] | NDArray[np.int16] | NDArray[np.float32]
"""I/Q samples in a radio's format: C-contiguous, shape (count, 2), I then Q, in native byte order."""

ZERO_AND_FULL_SCALE = {"int8": (0.0, 128.0), "uint8": (127.5, 128.0), "int16": (0.0, 32768.0), "float32": (0.0, 1.0)}


@dataclass(frozen=True)
class Block:
    """Consecutive samples of a recording.

    Attributes
    ----------
    pairs
        I and Q in shape (samples, 2), as int8, uint8, int16 or float32. `to_complex` converts them.
    start_sample
        The index of the first sample in the recording.
    center_hz
        The center frequency; None if it is unknown.
    segment
        Blocks with the same value are contiguous in time, with no retune or gap between them.
    start_ns
        The Unix time of the first sample in nanoseconds, for a live radio.
    """

    pairs: IqSamples
    start_sample: int
    center_hz: float | None
    segment: int = 0
    start_ns: int | None = None


@dataclass(frozen=True)
class Annotation:
    """A labeled region in time and frequency.

    Parameters
    ----------
    label
        The class of the signal, such as "wifi".
    start_sample, sample_count
        The index of the first sample, and the length in samples.
    low_hz, high_hz
        The frequency edges: absolute, or offsets from the center frequency if that is unknown.
    comment
        Free text.
    """

    label: str
    start_sample: int
    sample_count: int
    low_hz: float | None = None
    high_hz: float | None = None
    comment: str = ""


@dataclass(frozen=True)
class SigmfSource:
    """A data file that SigMF can reference, and the SigMF metadata that describes it."""

    data_path: Path
    metadata: dict[str, Any] = field(repr=False)


@dataclass(frozen=True)
class Geolocation:
    """The position of a recording's receiver, in WGS 84."""

    latitude_deg: float
    longitude_deg: float
    altitude_m: float | None = None


@dataclass(frozen=True)
class Recording:
    """I/Q samples and their metadata, from `open_recording` or `from_samples`.

    Attributes
    ----------
    name
        The path, or another identifier for results and error messages.
    sample_rate_hz
        Samples per second.
    sample_count
        The length in complex samples; None for a pipe.
    center_hz
        The center frequency at the first sample; None if it is unknown.
    blocks
        Each call iterates over the samples from the start, in bounded memory. A pipe can be read once.
    annotations
        The labeled boxes of the SigMF metadata.
    start_time
        The time of the first sample in UTC, if it is known.
    simulated
        Whether the samples are from a simulator.
    notices
        Warnings from the reader.
    """

    name: str
    sample_rate_hz: float
    sample_count: int | None  # unknown for a pipe
    blocks: Callable[[], Iterator[Block]]
    annotations: tuple[Annotation, ...] = ()
    simulated: bool = False
    notices: tuple[str, ...] = ()
    center_hz: float | None = None  # at the first sample
    blocks_from: Callable[[int], Iterator[Block]] | None = None  # starts at a given sample, where the source can seek
    origin: SigmfSource | None = None
    start_time: datetime | None = None  # of the first sample, in UTC
    geolocation: Geolocation | None = None
    bandwidth_hz: float | None = None  # of a live radio's filter

    def __repr__(self) -> str:
        length = "unknown length" if self.sample_count is None else f"{self.sample_count:,} samples"
        center = f", center {self.center_hz / 1e6:g} MHz" if self.center_hz else ""
        tuning = f"{self.sample_rate_hz / 1e6:g} MS/s{center}"
        return f"<Recording {self.name!r}: {length}, {tuning}{', simulated' * self.simulated}>"
