"""Conversion between bursts, center frequencies or sample times and protobuf messages."""

import math
import time
from collections import deque
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from google.protobuf.timestamp_pb2 import Timestamp

from radioscape.errors import InputError
from radioscape.rpc.common import decode_timestamp, encode_timestamp
from radioscape.spectrum.results import BURST_DTYPE, Bursts, Classification
from radioscape.v1 import spectrum_pb2
from radioscape.v1.classifier_pb2 import ClassifyResponse, Tuning

if TYPE_CHECKING:
    from radioscape.spectrum.recording.types import Recording

_SAMPLE_INDEX_LIMIT = 2**53  # exclusive; float64 represents every smaller integer exactly
_MAX_ANCHORS = 100_000


class SampleClock:
    """A mapping from sample indices to timestamps. Anchors may be set ahead of the indices that are queried."""

    def __init__(self, sample_rate_hz: float) -> None:
        self._rate_hz = sample_rate_hz
        self._anchors: deque[tuple[int, int]] = deque()  # sample index and Unix time in ns

    def set_time(self, sample_index: int, timestamp: Timestamp | None) -> None:
        """Anchor `sample_index` at `timestamp`. If that is None, keep the last anchor, or else use the current time."""
        if timestamp is not None or not self._anchors:
            if len(self._anchors) == _MAX_ANCHORS:
                self._anchors.pop()
            self._anchors.append((sample_index, time.time_ns() if timestamp is None else decode_timestamp(timestamp)))

    def get_time(self, sample_index: int) -> Timestamp:
        self.set_time(sample_index, None)
        while len(self._anchors) > 1 and self._anchors[1][0] <= sample_index:
            self._anchors.popleft()
        anchor_sample, anchor_ns = self._anchors[0]
        timestamp = encode_timestamp(anchor_ns + round((sample_index - anchor_sample) / self._rate_hz * 1e9))
        decode_timestamp(timestamp)  # validates the range
        return timestamp


def decode_center_hz(
    message: spectrum_pb2.IqChunk | spectrum_pb2.ImageBatch | spectrum_pb2.Sightings | Tuning,
) -> float | None:
    if not 0 <= message.center_hz < 1e13:
        raise InputError(f"center_hz must be finite and not negative, not {message.center_hz:g}")
    return message.center_hz or None


def check_sample_index(sample_index: int) -> int:
    if not 0 <= sample_index < _SAMPLE_INDEX_LIMIT:
        raise InputError(f"start_sample must be from 0 to 2^53, not {sample_index}")
    return sample_index


def encode_bursts(bursts: Bursts, technologies: Sequence[str]) -> list[spectrum_pb2.Burst]:
    return [
        spectrum_pb2.Burst(
            technology=technologies[technology],
            start_s=start_s,
            duration_s=duration_s,
            low_hz=low_hz,
            high_hz=high_hz,
            tuned_hz=None if math.isnan(tuned_hz) else tuned_hz,
            channel=None if math.isnan(channel) else int(channel),
            power_dbfs=power_dbfs,
            snr_db=None if math.isnan(snr_db) else snr_db,
            probability=probability,
        )
        for technology, start_s, duration_s, low_hz, high_hz, tuned_hz, channel, power_dbfs, snr_db, probability in (
            bursts.tolist()
        )
    ]


def decode_bursts(messages: Iterable[spectrum_pb2.Burst], technologies: Sequence[str]) -> Bursts:
    rows = [
        (
            technologies.index(burst.technology),
            *(burst.start_s, burst.duration_s, burst.low_hz, burst.high_hz),
            burst.tuned_hz if burst.HasField("tuned_hz") else math.nan,
            burst.channel if burst.HasField("channel") else math.nan,
            burst.power_dbfs,
            burst.snr_db if burst.HasField("snr_db") else math.nan,
            burst.probability,
        )
        for burst in messages
    ]
    return np.array(rows, BURST_DTYPE)


def decode_classification(
    summary: ClassifyResponse.Summary, burst_arrays: Sequence[Bursts], recording: "Recording"
) -> Classification:
    """Combine a server's `summary` and the decoded `burst_arrays` with the metadata of `recording`."""
    technologies = tuple(summary.technologies)
    return Classification(
        name=recording.name,
        sample_rate_hz=recording.sample_rate_hz,
        duration_s=summary.duration_s,
        labels=tuple(summary.labels),
        probabilities=dict(zip(technologies, summary.probabilities, strict=True)),
        technologies=technologies,
        bursts=np.concatenate([decode_bursts([], ()), *burst_arrays]),
        models=tuple(summary.models),
        notices=(*recording.notices, *summary.notices),
        simulated=recording.simulated,
        observed_s={decode_center_hz(tuning): tuning.observed_s for tuning in summary.tunings},
        bandwidth_hz=recording.bandwidth_hz,
    )
