"""Association of the bursts that different sensors report into transmissions.

A buffer retains each sensor's recent observation windows. Clock offsets are estimated from the bursts that sensors have
in common, and bursts are then matched by technology, duration, frequency and start time.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.special import pdtrc

from radioscape._core.arrays import Float64Array, IndexArray
from radioscape.radiomap.sensing.sensors import MIN_SENSORS

BURST_DTYPE = np.dtype(
    [
        ("technology", "S16"),
        ("start_s", "f8"),  # on the sensor's clock
        ("duration_s", "f8"),
        ("center_hz", "f8"),
        ("width_hz", "f8"),
        ("power_dbfs", "f8"),
    ]
)
Bursts = NDArray[np.void]

_DURATION_TOLERANCE_S = 50e-6  # a spectrogram column is 20 µs
_DURATION_TOLERANCE_FRACTION = 0.03  # of the duration, added to the absolute tolerance
_CENTER_TOLERANCE_HZ = 400e3  # a spectrogram row is 195 kHz
_CENTER_TOLERANCE_FRACTION = 0.1  # of the bandwidth, added to the absolute tolerance

MAX_CLOCK_OFFSET_S = 0.1
TIME_TOLERANCE_S = 250e-6  # between the start times of one burst, after clock correction
_MAX_SAMPLED_BURSTS = 128  # per clock offset estimate
_MIN_VOTES = 3
_MAX_FALSE_ALARM_PROBABILITY = 1e-3
_TIE_RATIO = 0.8  # an offset with this fraction of the maximum vote count is tied with the best

REPORT_WAIT_S = 1.0  # for other sensors' reports of a burst
RETENTION_S = 10.0  # of the bursts from which clock offsets are estimated
_MAX_BURSTS = 8192  # per sensor
_MAX_WINDOWS = 1024  # per sensor
_MAX_TRANSMISSIONS = 128  # per poll and group of sensors


@dataclass(frozen=True)
class ObservationWindow:
    """A time interval and band that one sensor observed, with all the bursts that it detected."""

    sensor: int  # index into the site's sensors
    start_s: float
    end_s: float
    low_hz: float
    high_hz: float
    bursts: Bursts
    simulated: bool = False


def sample_indices(count: int, max_count: int) -> IndexArray:
    """Return up to `max_count` sorted random indices below `count`. A fixed stride could select one emitter only."""
    return np.sort(np.random.default_rng(count).permutation(count)[:max_count])


def find_pairs_within(
    times_s: Float64Array, sorted_times_s: Float64Array, tolerance_s: float
) -> tuple[IndexArray, IndexArray]:
    """Return the indices into `times_s` and `sorted_times_s` of all pairs within `tolerance_s`."""
    starts = sorted_times_s.searchsorted(times_s - tolerance_s)
    ends = sorted_times_s.searchsorted(times_s + tolerance_s)
    counts = ends - starts
    indices = np.repeat(np.arange(len(times_s)), counts)
    sorted_indices = np.arange(counts.sum()) + np.repeat(ends - counts.cumsum(), counts)
    return indices, sorted_indices


def find_similar_pairs(bursts: Bursts, reference: Bursts, tolerance_s: float) -> tuple[IndexArray, IndexArray]:
    """Return index pairs that match in technology, duration, frequency and start. `reference` is sorted by start."""
    indices, reference_indices = find_pairs_within(bursts["start_s"], reference["start_s"], tolerance_s)
    first = bursts[indices]
    second = reference[reference_indices]
    is_similar = first["technology"] == second["technology"]
    is_similar &= (
        abs(first["duration_s"] - second["duration_s"])
        <= _DURATION_TOLERANCE_S + _DURATION_TOLERANCE_FRACTION * first["duration_s"]
    )
    is_similar &= is_same_channel(first, second)
    return indices[is_similar], reference_indices[is_similar]


def is_same_channel(first: Bursts | np.void, second: Bursts | np.void) -> NDArray[np.bool_]:
    """Return whether the bursts' center frequencies are equal within the tolerance."""
    width_hz = np.maximum(first["width_hz"], second["width_hz"])
    return np.asarray(
        abs(first["center_hz"] - second["center_hz"]) <= _CENTER_TOLERANCE_HZ + _CENTER_TOLERANCE_FRACTION * width_hz
    )


def estimate_clock_offset_s(bursts: Bursts, reference: Bursts) -> float | None:
    """Return how far the clock of `bursts` is ahead of `reference`, or None if no offset is significant.

    Both must be sorted by start time. Each similar pair votes for its time difference: true pairs form a peak, and
    false pairs a Poisson background.
    """
    sampled_bursts = bursts[sample_indices(len(bursts), _MAX_SAMPLED_BURSTS)]
    indices, reference_indices = find_similar_pairs(sampled_bursts, reference, MAX_CLOCK_OFFSET_S)
    lags_s = np.sort(sampled_bursts["start_s"][indices] - reference["start_s"][reference_indices])
    votes = lags_s.searchsorted(lags_s + TIME_TOLERANCE_S) - np.arange(len(lags_s))
    max_votes = votes.max(initial=0)
    bin_count = 2 * MAX_CLOCK_OFFSET_S / TIME_TOLERANCE_S
    if (
        max_votes < _MIN_VOTES
        or len(lags_s) * pdtrc(max_votes - 2, len(lags_s) / bin_count) > _MAX_FALSE_ALARM_PROBABILITY
    ):
        return None
    # A periodic beacon matches equally well one period later, so ties go to the smallest absolute offset.
    tied_indices = np.flatnonzero(votes >= _TIE_RATIO * max_votes)
    best_index = tied_indices[abs(lags_s[tied_indices]).argmin()]
    return float(np.median(lags_s[best_index : best_index + votes[best_index]]))


@dataclass(frozen=True)
class BurstMatches:
    """The transmissions of a group of sensors whose relative clock offsets are known."""

    bursts: Bursts  # one per transmission, sorted by start on the clock of the sensor with the most bursts
    rows: IndexArray  # (transmissions, sensors), indices into each sensor's bursts; -1 for none
    offset_s: Float64Array  # (sensors,), positive for a clock that is ahead; NaN for a sensor outside the group


def match_bursts(bursts_by_sensor: Sequence[Bursts]) -> Iterator[BurstMatches]:
    """Yield the matches of each group of sensors with common emitters. Each sensor's bursts are sorted by start."""
    pending = sorted(
        (sensor for sensor, bursts in enumerate(bursts_by_sensor) if len(bursts)),
        key=lambda sensor: -len(bursts_by_sensor[sensor]),
    )
    while pending:
        empty = BurstMatches(
            bursts_by_sensor[0][:0], np.empty((0, len(bursts_by_sensor)), int), np.full(len(bursts_by_sensor), np.nan)
        )
        first_sensor = pending.pop(0)
        matches = _merge_sensor(empty, first_sensor, bursts_by_sensor[first_sensor], 0.0)
        previous_count = -1
        while previous_count != len(pending):  # merging one sensor may make another matchable
            previous_count = len(pending)
            for sensor in pending.copy():
                if (offset_s := estimate_clock_offset_s(bursts_by_sensor[sensor], matches.bursts)) is not None:
                    matches = _merge_sensor(matches, sensor, bursts_by_sensor[sensor], offset_s)
                    pending.remove(sensor)
        yield matches


def _merge_sensor(matches: BurstMatches, sensor: int, bursts: Bursts, offset_s: float) -> BurstMatches:
    """Return `matches` with `sensor` added. A burst with two candidates stays unmatched; they may be two emitters."""
    bursts = bursts.copy()
    bursts["start_s"] -= offset_s
    indices, reference_indices = find_similar_pairs(bursts, matches.bursts, TIME_TOLERANCE_S)
    is_unambiguous = (np.bincount(indices)[indices] == 1) & (np.bincount(reference_indices)[reference_indices] == 1)
    unmatched_indices = np.setdiff1d(np.arange(len(bursts)), indices)
    rows = np.vstack([matches.rows, np.full((len(unmatched_indices), len(matches.offset_s)), -1)])
    rows[reference_indices[is_unambiguous], sensor] = indices[is_unambiguous]
    rows[len(matches.rows) :, sensor] = unmatched_indices
    merged_bursts = np.concatenate([matches.bursts, bursts[unmatched_indices]])
    offsets_s = matches.offset_s.copy()
    order = merged_bursts["start_s"].argsort()
    offsets_s[sensor] = offset_s
    return BurstMatches(merged_bursts[order], rows[order], offsets_s)


@dataclass(frozen=True)
class Transmission:
    """One burst, with the power that each sensor measured."""

    burst: np.void  # of BURST_DTYPE
    power_dbfs: Float64Array  # (sensors,), NaN for no measurement
    is_missed: NDArray[np.bool_]  # (sensors,), whether the sensor observed that time and band but detected nothing


class ObservationBuffer:
    """Recent windows of all sensors. Delay and expiry use arrival times, so a wrong sensor clock blocks nothing."""

    def __init__(self, sensor_count: int) -> None:
        self._windows_by_sensor = [deque[tuple[float, ObservationWindow]]() for _ in range(sensor_count)]
        self._burst_counts = [0] * sensor_count
        self._watermark_s = -np.inf

    @property
    def simulated(self) -> bool:
        """Whether any retained window is simulated."""
        return any(window.simulated for windows in self._windows_by_sensor for _, window in windows)

    def add(self, window: ObservationWindow, arrival_s: float) -> None:
        """Append `window`, evicting its sensor's oldest windows if a limit is exceeded."""
        sensor = window.sensor
        windows = self._windows_by_sensor[sensor]
        windows.append((arrival_s, replace(window, bursts=window.bursts[:_MAX_BURSTS].copy())))
        self._burst_counts[sensor] += len(windows[-1][1].bursts)
        while len(windows) > _MAX_WINDOWS or self._burst_counts[sensor] > _MAX_BURSTS:
            self._drop_oldest(sensor)

    def poll_transmissions(self, now_s: float) -> list[Transmission]:
        """Return the transmissions with at least `MIN_SENSORS` measurements whose wait ended since the last call.

        If there are too many, a random sample is returned.
        """
        for sensor, windows in enumerate(self._windows_by_sensor):
            while windows and windows[0][0] < now_s - RETENTION_S:
                self._drop_oldest(sensor)
        previous_watermark_s = self._watermark_s
        self._watermark_s = max(self._watermark_s, now_s - REPORT_WAIT_S)
        if sum(map(bool, self._burst_counts)) < MIN_SENSORS:
            return []
        return list(self._iter_transmissions(previous_watermark_s, self._watermark_s))

    def _iter_transmissions(self, after_s: float, until_s: float) -> Iterator[Transmission]:
        snapshots = [_SensorSnapshot(windows) for windows in self._windows_by_sensor]
        for matches in match_bursts([snapshot.bursts for snapshot in snapshots]):
            arrival_s = np.min(
                [snapshot.arrival_s[matches.rows[:, sensor]] for sensor, snapshot in enumerate(snapshots)], 0
            )
            has_min_sensors = (matches.rows >= 0).sum(1) >= MIN_SENSORS
            due_indices = np.flatnonzero(has_min_sensors & (after_s < arrival_s) & (arrival_s <= until_s))
            due_indices = due_indices[sample_indices(len(due_indices), _MAX_TRANSMISSIONS)]
            for burst, rows in zip(matches.bursts[due_indices], matches.rows[due_indices], strict=True):
                power_dbfs = np.array([snapshot.power_dbfs[row] for snapshot, row in zip(snapshots, rows, strict=True)])
                is_missed = [
                    row < 0 and snapshots[sensor].has_missed(burst, matches.offset_s[sensor])
                    for sensor, row in enumerate(rows)
                ]
                yield Transmission(burst, power_dbfs, np.array(is_missed))

    def _drop_oldest(self, sensor: int) -> None:
        self._burst_counts[sensor] -= len(self._windows_by_sensor[sensor].popleft()[1].bursts)


class _SensorSnapshot:
    """One sensor's windows as arrays. `arrival_s` and `power_dbfs` end in a sentinel for index -1."""

    def __init__(self, windows: deque[tuple[float, ObservationWindow]]) -> None:
        bursts = np.frombuffer(b"".join(window.bursts.tobytes() for _, window in windows), BURST_DTYPE)
        order = bursts["start_s"].argsort()
        self.bursts: Bursts = bursts[order]
        arrival_s = np.repeat([time_s for time_s, _ in windows], [len(window.bursts) for _, window in windows])
        self.arrival_s = np.append(arrival_s[order], np.inf)
        self.power_dbfs = np.append(self.bursts["power_dbfs"], np.nan)
        self._window_bounds = np.reshape(
            [(window.start_s, window.end_s, window.low_hz, window.high_hz) for _, window in windows], (-1, 4)
        ).T

    def has_missed(self, burst: np.void, offset_s: float) -> bool:
        """Return whether the sensor observed the burst's time and band but detected nothing.

        If `offset_s` is NaN, this must hold for every possible clock offset.
        """
        margin_s = MAX_CLOCK_OFFSET_S if np.isnan(offset_s) else TIME_TOLERANCE_S
        start_s = burst["start_s"]
        start_s += np.nan_to_num(offset_s) - margin_s
        end_s = start_s + burst["duration_s"] + 2 * margin_s
        window_start_s, window_end_s, low_hz, high_hz = self._window_bounds
        is_tuned = (low_hz < burst["center_hz"]) & (burst["center_hz"] < high_hz)
        observed_s = (window_end_s.clip(start_s, end_s) - window_start_s.clip(start_s, end_s))[is_tuned].sum()
        bursts = self.bursts
        overlaps = (bursts["start_s"] < end_s) & (bursts["start_s"] + bursts["duration_s"] > start_s)
        overlaps &= 2 * abs(bursts["center_hz"] - burst["center_hz"]) < bursts["width_hz"] + burst["width_hz"]
        return bool(observed_s > end_s - start_s - TIME_TOLERANCE_S and not overlaps.any())
