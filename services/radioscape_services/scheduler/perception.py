"""Conversion of live sensors' `Sightings` messages to observations on the server's clock."""

import math
from collections import Counter
from dataclasses import dataclass

from radioscape.perception.tuner import get_usable_width_hz
from radioscape.rpc.scheduling import get_burst_signal
from radioscape.scheduling.policy import Signal
from radioscape.v1.spectrum_pb2 import Burst, Sightings

_DECAY_TIME_S = 30.0
_MIN_COUNT_RATIO = 2.0  # a signal is retained unless the overlapping Wi-Fi channel has this many times more bursts
_MIN_BURST_COUNT = 0.01  # decayed counts below this are dropped
_MAX_LAG_S = 0.5
_MAX_STREAMS = 4096


class EdgeBurstFilter:
    """Drops band-edge bursts that are probably part of a Wi-Fi signal, using decayed burst counts from all sensors.

    At the edge of the observed band, a narrow part of a Wi-Fi burst can resemble ZigBee, and a multipath notch can
    resemble the edge of the adjacent channel. One tuning cannot distinguish them, but a hopping radio also observes
    that Wi-Fi channel from other tunings.
    """

    def __init__(self) -> None:
        self._burst_counts: dict[str, float] = {}
        self._wifi_signals: dict[str, Signal] = {}
        self._last_decay_s = -math.inf

    def filter_bursts(self, sightings: Sightings, now_s: float) -> list[tuple[Burst, Signal]]:
        """Return each burst with its signal, except band-edge bursts that overlap a much busier Wi-Fi channel."""
        candidates = [(burst, signal) for burst in sightings.bursts if (signal := get_burst_signal(burst))]
        self._decay_counts(now_s)
        for name, count in Counter(signal.name for _, signal in candidates).items():
            self._burst_counts[name] = self._burst_counts.get(name, 0) + count
        self._wifi_signals |= {signal.name: signal for burst, signal in candidates if burst.technology == "wifi"}
        half_bandwidth_hz = get_usable_width_hz(sightings.source.sample_rate_hz, sightings.source.bandwidth_hz) / 2

        def is_edge_artifact(burst: Burst, signal: Signal) -> bool:
            extent = signal if burst.technology == "wifi" else burst
            if (
                sightings.center_hz - half_bandwidth_hz <= extent.low_hz
                and extent.high_hz <= sightings.center_hz + half_bandwidth_hz
            ):
                return False
            return any(
                wifi_signal.low_hz < burst.high_hz
                and burst.low_hz < wifi_signal.high_hz
                and self._burst_counts[wifi_signal.name] > _MIN_COUNT_RATIO * self._burst_counts[signal.name]
                for wifi_signal in self._wifi_signals.values()
            )

        return [pair for pair in candidates if not is_edge_artifact(*pair)]

    def _decay_counts(self, now_s: float) -> None:
        if now_s - self._last_decay_s >= 1:
            decay = math.exp((self._last_decay_s - now_s) / _DECAY_TIME_S)
            self._last_decay_s = now_s
            self._burst_counts = {
                name: count * decay for name, count in self._burst_counts.items() if count * decay > _MIN_BURST_COUNT
            }
            self._wifi_signals = {
                name: signal for name, signal in self._wifi_signals.items() if name in self._burst_counts
            }


@dataclass(frozen=True)
class Observation:
    start_s: float
    end_s: float
    band_hz: tuple[float, float]
    sightings: list[tuple[float, Signal]]  # the last sighting of each, in order
    is_simulated: bool


class ObservationBuilder:
    """Maps sample counts to the server's clock. Sensors' timestamps are never used.

    A stream's time origin is set by its lowest-latency message, so that consecutive observations stay contiguous
    under network jitter. A stream that runs faster than real time gets no more observation time than has elapsed.
    """

    def __init__(self) -> None:
        self._origins_s: dict[tuple[str, str], float] = {}  # by sensor and stream ID, least recently used first
        self._edge_filter = EdgeBurstFilter()

    def build_observation(self, sightings: Sightings, arrival_s: float) -> Observation | None:
        """Return the observation of `sightings`, or None for a recording, a gap or an unknown center frequency."""
        source = sightings.source
        if not source.live or sightings.gap or not sightings.center_hz:
            return None
        start_s, end_s = (sample / source.sample_rate_hz for sample in (sightings.start_sample, sightings.end_sample))
        latest_origin_s = arrival_s - end_s
        previous_origin_s = self._origins_s.pop((source.sensor, source.stream_id), latest_origin_s)
        origin_s = min(max(previous_origin_s, latest_origin_s - _MAX_LAG_S), latest_origin_s)
        self._origins_s[source.sensor, source.stream_id] = origin_s
        if len(self._origins_s) > _MAX_STREAMS:
            del self._origins_s[next(iter(self._origins_s))]
        start_s = min(max(previous_origin_s, origin_s) + start_s, origin_s + end_s)
        end_s = origin_s + end_s
        last_sightings = {
            signal.name: (min(max(origin_s + burst.start_s, start_s), end_s), signal)
            for burst, signal in self._edge_filter.filter_bursts(sightings, arrival_s)
        }
        half_bandwidth_hz = source.sample_rate_hz / 2
        sorted_sightings = sorted(last_sightings.values(), key=lambda pair: pair[0])
        return Observation(
            start_s,
            end_s,
            (sightings.center_hz - half_bandwidth_hz, sightings.center_hz + half_bandwidth_hz),
            sorted_sightings,
            source.simulated,
        )
