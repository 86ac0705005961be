"""Signal presence tracking with an adaptive idle timeout, the hold time.

A signal's idle time advances only while its frequency is observed. Its hold time is a multiple of the length-weighted
mean gap between sightings, Σg² / Σg. Unlike the arithmetic mean, this ignores the short gaps within a cluster of
packets. It is twice the mean gap for Poisson traffic, and slightly more than the period for a beacon.
"""

import math
from typing import Any

import numpy as np

from radioscape._core.arrays import Float64Array
from radioscape._core.jit import jit_compile
from radioscape.scheduling.orders import Signal

# The exponentially decayed sums of gaps and of squared gaps, and the time active so far. All start at zero.
INTERARRIVAL_STATS_SIZE = 3
MIN_HOLD_S = 2.0
HOLD_TO_WAKE_RATIO = 4
MAX_SIGNALS = 20_000
SIGNAL_TTL_S = 900.0  # a signal expires this long after its last sighting, whether or not its frequency was observed
_HOLD_TO_GAP_RATIO = 4.0  # 8 mean gaps of Poisson traffic, or 4 consecutive missed beacons
_NEW_SIGNAL_HOLD_S = 40.0  # long enough for a slow beacon to repeat
_MAX_HOLD_S = 300.0
_STATS_RESET_GAP_S = 120.0  # the minimum gap that starts a new activity interval

# Columns of `PresenceTracker._table`.
_LOW_HZ, _HIGH_HZ, _LAST_SIGHTING_S, _OBSERVED_UNTIL_S, _IDLE_S, _HOLD_S, _STATS = range(7)


@jit_compile
def compute_hold_time_s(interarrival_stats: Float64Array, min_hold_s: float) -> float:
    """Return a signal's hold time. It is longer for a new signal, and for an estimate from few gaps."""
    gap_sum_s, squared_gap_sum_s2, active_s = interarrival_stats
    weighted_gap_s = squared_gap_sum_s2 / (gap_sum_s + 1e-12)
    uncertainty_factor = 1 + 2 * weighted_gap_s / (gap_sum_s + 1e-12)
    hold_s = max(_HOLD_TO_GAP_RATIO * weighted_gap_s * uncertainty_factor, _NEW_SIGNAL_HOLD_S - active_s)
    return float(min(hold_s, _MAX_HOLD_S) + min_hold_s)


@jit_compile
def update_interarrival_stats(interarrival_stats: Float64Array, gap_s: float, min_hold_s: float) -> None:
    hold_s = compute_hold_time_s(interarrival_stats, min_hold_s)
    if gap_s > max(_STATS_RESET_GAP_S, 2 * hold_s):
        interarrival_stats[:] = 0
        return
    gap_s = min(gap_s, 2 * hold_s)  # a longer gap may have been a short period of inactivity
    decay = np.exp(-gap_s / (30 + 10 * hold_s))
    interarrival_stats[0] = decay * interarrival_stats[0] + gap_s
    interarrival_stats[1] = decay * interarrival_stats[1] + gap_s**2
    interarrival_stats[2] += gap_s


@jit_compile
def compute_hold_times_s(time_s: Float64Array, min_hold_s: float) -> Float64Array:
    """Return the hold time after each of one signal's sightings at `time_s`, under continuous observation."""
    interarrival_stats = np.zeros(INTERARRIVAL_STATS_SIZE)
    hold_times_s = np.empty_like(time_s)
    for index in range(len(time_s)):
        update_interarrival_stats(interarrival_stats, time_s[index] - time_s[max(index - 1, 0)], min_hold_s)
        hold_times_s[index] = compute_hold_time_s(interarrival_stats, min_hold_s)
    return hold_times_s


class PresenceTracker:
    def __init__(self, min_hold_s: float, state: dict[str, Any] | None = None) -> None:
        self._min_hold_s = min_hold_s
        self._signals = list(map(deserialize_signal, state["signals"])) if state else []
        rows = zip(self._signals, state["table"] if state else [], strict=True)
        self._table = np.array([[*signal[1:], *row] for signal, row in rows], float).reshape(
            -1, _STATS + INTERARRIVAL_STATS_SIZE
        )
        self._row_by_name = {signal.name: row for row, signal in enumerate(self._signals)}

    def record_observation(self, start_s: float, end_s: float, low_hz: float, high_hz: float) -> None:
        """Advance the idle time of the observed signals. Overlapping observations from several sensors count once.

        A signal is observed if its center is inside the band, or the band's center is inside the signal's range.
        """
        table = self._table[: len(self._signals)]
        tuned_hz = (low_hz + high_hz) / 2
        centers_hz = (table[:, _LOW_HZ] + table[:, _HIGH_HZ]) / 2
        is_in_band = ~((centers_hz < low_hz) | (centers_hz > high_hz))  # also true for NaN frequencies
        contains_tuning = (table[:, _LOW_HZ] <= tuned_hz) & (tuned_hz <= table[:, _HIGH_HZ])  # such as Bluetooth
        rows = (is_in_band | contains_tuning) & (table[:, _OBSERVED_UNTIL_S] < end_s)
        table[rows, _IDLE_S] += end_s - np.maximum(table[rows, _OBSERVED_UNTIL_S], start_s)
        table[rows, _OBSERVED_UNTIL_S] = end_s

    def record_sighting(self, time_s: float, signal: Signal) -> None:
        """Reset the signal's idle time and update its hold time. It keeps the frequencies of its first sighting."""
        if (row := self._row_by_name.get(signal.name)) is None:
            if (row := len(self._signals)) == MAX_SIGNALS:
                return
            if row == len(self._table):
                self._table = np.pad(self._table, ((0, row + 8), (0, 0)))
            self._signals.append(signal)
            self._row_by_name[signal.name] = row
            self._table[row] = signal.low_hz, signal.high_hz, time_s, time_s, *[0] * (2 + INTERARRIVAL_STATS_SIZE)
        record = self._table[row]
        if time_s >= record[_LAST_SIGHTING_S]:
            # The observation that contains this sighting has already been recorded.
            idle_after_s = min(max(record[_OBSERVED_UNTIL_S] - time_s, 0), record[_IDLE_S])
            update_interarrival_stats(record[_STATS:], record[_IDLE_S] - idle_after_s, self._min_hold_s)
            record[_LAST_SIGHTING_S:_STATS] = (
                time_s,
                max(record[_OBSERVED_UNTIL_S], time_s),
                idle_after_s,
                compute_hold_time_s(record[_STATS:], self._min_hold_s),
            )

    def get_present_signals(self, now_s: float) -> list[Signal]:
        """Drop expired signals, and return those whose idle time is below their hold time, oldest first."""
        table = self._table[: len(self._signals)]
        if not (is_unexpired := table[:, _LAST_SIGHTING_S] > now_s - SIGNAL_TTL_S).all():
            table = self._table = table[is_unexpired]
            self._signals = [self._signals[row] for row in np.flatnonzero(is_unexpired)]
            self._row_by_name = {signal.name: row for row, signal in enumerate(self._signals)}
        return [self._signals[row] for row in np.flatnonzero(table[:, _IDLE_S] < table[:, _HOLD_S]).tolist()]

    def export_state(self) -> dict[str, Any]:
        table = self._table[: len(self._signals), _LAST_SIGHTING_S:]
        return {"signals": list(map(serialize_signal, self._signals)), "table": table.tolist()}


def serialize_signal(signal: Signal) -> list[Any]:
    """Return `signal` as a JSON array, with None for NaN."""
    return [signal.name, *(None if math.isnan(frequency_hz) else frequency_hz for frequency_hz in signal[1:])]


def deserialize_signal(state: list[Any]) -> Signal:
    return Signal(state[0], *(math.nan if frequency_hz is None else frequency_hz for frequency_hz in state[1:]))
