"""Replay of a sighting log: the energy saving and coverage of the scheduling policy and of its baselines."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Unpack

import numpy as np

from radioscape._core.arrays import Float64Array
from radioscape._core.jit import jit_compile
from radioscape.errors import InputError
from radioscape.scheduling.fleet import Fleet
from radioscape.scheduling.matching import Matcher, Matching
from radioscape.scheduling.orders import Ledger, Signal
from radioscape.scheduling.policy import compute_min_hold_s
from radioscape.scheduling.presence import compute_hold_times_s
from radioscape.tables import HERTZ, TIME_KEYS, TableInput, TableOptions, parse_numbers, parse_times_s, read_table

DEFAULT_TIMEOUT_S = 30.0
MAX_SPAN_YEARS = 10  # one outlier, such as 0 among Unix times, would dominate every result
_YEAR_S = 365.25 * 86_400
_SIGNAL_KEYS = ("signal", "signalname", "emitter", "name", "technology")
_FREQUENCY_KEYS = ("frequency", "freq", "center", "centre")
_MIN_FREQUENCY_HZ = 1e4  # a lower frequency was probably written in MHz

SignalIntervals = dict[Signal, Float64Array]
"""For each signal, sorted disjoint start and end times in seconds, shape (intervals, 2)."""
AwakeInterval = tuple[float, float, Signal]
"""A start and end time in seconds, and the assigned signal."""


@dataclass(frozen=True)
class SightingLog:
    times_s: dict[Signal, Float64Array]  # each array is sorted
    simulated: bool = False

    @property
    def span_s(self) -> tuple[float, float]:
        first_times_s, last_times_s = zip(*((time_s[0], time_s[-1]) for time_s in self.times_s.values()), strict=True)
        return float(min(first_times_s)), float(max(last_times_s))


def read_sightings(path: TableInput, sheet: str | None = None, **options: Unpack[TableOptions]) -> SightingLog:
    """Read a table of `time_s,signal[,frequency_hz]` in any row order. Signal names are case-insensitive."""
    table = read_table(path, (*TIME_KEYS, *_SIGNAL_KEYS), sheet, **options).drop_empty_rows()
    signal_column = table.require_column("signal", *_SIGNAL_KEYS)
    time_s = parse_times_s(table, table.require_column("time_s", *TIME_KEYS))
    names, name_indices = table.factorize_names(signal_column)
    if "" in names:
        raise table.make_error("the signal has no name", int(np.argmax(name_indices == names.index(""))), signal_column)
    if not len(table) or time_s.min() == time_s.max():
        raise table.make_error("the table needs sightings at two or more times")
    frequency_column = table.find_column(*_FREQUENCY_KEYS)
    frequency_hz = parse_numbers(table, frequency_column, HERTZ) if frequency_column else None
    if frequency_hz is not None and (is_low := frequency_hz < _MIN_FREQUENCY_HZ).any():
        raise table.make_error(
            "{cell} is too low for hertz; name the column frequency_mhz", int(is_low.argmax()), frequency_column
        )
    simulated = table.is_simulated()
    del table  # frees its memory for the arrays below
    order = name_indices.astype(np.min_scalar_type(len(names))).argsort(kind="stable")  # small types use radix sort
    start_indices = [0, *np.bincount(name_indices).cumsum().tolist()]
    times_by_signal = {}
    for name, (start, end) in zip(names, pairwise(start_indices), strict=True):
        rows = order[start:end]
        signal_hz = np.empty(0) if frequency_hz is None else frequency_hz[rows]
        valid_hz = signal_hz[~np.isnan(signal_hz)]
        band_hz = [float(np.median(valid_hz))] * 2 if len(valid_hz) else []
        times_by_signal[Signal(name, *band_hz)] = np.sort(time_s.take(rows), kind="stable")
    return SightingLog(times_by_signal, simulated)


@dataclass(frozen=True)
class PolicyEvaluation:
    joules: float
    saving: float  # fraction of the always-on energy, net of the perception radio
    coverage: float  # fraction of the signals' active time with an assigned receiver that had finished waking
    wake_count: int
    awake_intervals: dict[str, list[AwakeInterval]]  # by receiver name


@dataclass(frozen=True)
class ReplayResult:
    span_s: tuple[float, float]
    activity_intervals: SignalIntervals
    policy: PolicyEvaluation
    always_on: PolicyEvaluation
    timeout: PolicyEvaluation
    optimum: PolicyEvaluation


def replay_sightings(
    fleet: Fleet,
    log: SightingLog,
    timeout_s: float = DEFAULT_TIMEOUT_S,
    activity_intervals: SignalIntervals | None = None,
) -> ReplayResult:
    """Evaluate the policy and its baselines on `log`, assuming continuous observation of all frequencies.

    Without the true `activity_intervals`, an interval ends at the last sighting before a gap of twice the hold time.
    """
    first_s, last_s = log.span_s
    if not last_s - first_s <= MAX_SPAN_YEARS * _YEAR_S:
        raise InputError(
            f"the times run from {first_s:g} to {last_s:g} s, and a replay spans at most {MAX_SPAN_YEARS} years;"
            " check their unit, and look for an outlier"
        )
    min_hold_s = compute_min_hold_s(fleet)
    hold_intervals = SignalIntervals()
    estimated_intervals = SignalIntervals()
    for signal, time_s in log.times_s.items():
        hold_times_s = compute_hold_times_s(time_s, min_hold_s)
        hold_intervals[signal] = merge_sightings(time_s, hold_times_s, 1)
        if activity_intervals is None:
            estimated_intervals[signal] = merge_sightings(time_s, 2 * hold_times_s, 0)
    activity_intervals = estimated_intervals if activity_intervals is None else activity_intervals
    boundaries_s = np.concatenate(
        [[first_s, last_s], *(intervals_s.ravel() for intervals_s in activity_intervals.values())]
    )
    span_s = float(boundaries_s.min()), float(boundaries_s.max())
    optimum = evaluate_schedule(fleet, activity_intervals, activity_intervals, span_s, ignore_wake_time=True)
    always_on = PolicyEvaluation(fleet.always_on_w * (span_s[1] - span_s[0]), 0, optimum.coverage, 0, {})
    timeout_evaluation = evaluate_schedule(fleet, compute_timeout_intervals(log, timeout_s), activity_intervals, span_s)
    policy_evaluation = evaluate_schedule(fleet, hold_intervals, activity_intervals, span_s)
    return ReplayResult(span_s, activity_intervals, policy_evaluation, always_on, timeout_evaluation, optimum)


def compute_timeout_intervals(log: SightingLog, timeout_s: float) -> SignalIntervals:
    return {
        signal: merge_sightings(time_s, np.full(len(time_s), timeout_s, float), 1)
        for signal, time_s in log.times_s.items()
    }


def evaluate_schedule(
    fleet: Fleet,
    requested_intervals: SignalIntervals,
    activity_intervals: SignalIntervals,
    span_s: tuple[float, float],
    ignore_wake_time: bool = False,
) -> PolicyEvaluation:
    """Return the energy and coverage of assigning each signal a receiver during its `requested_intervals`."""
    matcher = Matcher(fleet)
    duration_s = span_s[1] - span_s[0]
    requested_intervals = {
        signal: intervals_s
        for signal, intervals_s in requested_intervals.items()
        if matcher.get_priority(signal.name) >= 0
    }
    awake_intervals = _compute_awake_intervals(matcher, requested_intervals, span_s)
    ready_intervals = defaultdict[Signal, list[tuple[float, float]]](list)
    ledger = Ledger(fleet.perception_w * duration_s, fleet.always_on_w * duration_s)
    wake_count = 0
    for receiver in fleet.receivers:
        awake_s = 0.0
        ready_s = 0.0
        last_end_s = -math.inf
        for start_s, end_s, signal in awake_intervals[receiver.name]:
            if start_s > last_end_s:
                wake_count = wake_count + 1
                ready_s = start_s + receiver.wake_s * (not ignore_wake_time)
            ready_intervals[signal].append((min(max(start_s, ready_s), end_s), end_s))
            awake_s = awake_s + end_s - start_s
            last_end_s = end_s
        ledger.joules += receiver.active_w * awake_s + receiver.standby_w * (duration_s - awake_s)
    covered_s = sum(
        float(np.diff(compute_cumulative_duration_s(activity_intervals[signal], np.array(intervals_s))).sum())
        for signal, intervals_s in ready_intervals.items()
    )
    active_s = sum(
        float(np.diff(intervals_s).sum())
        for signal, intervals_s in activity_intervals.items()
        if matcher.get_priority(signal.name) >= 0
    )
    return PolicyEvaluation(
        ledger.joules, ledger.saving, min(covered_s / active_s, 1.0) if active_s else 1.0, wake_count, awake_intervals
    )


def compute_cumulative_duration_s(intervals_s: Float64Array, until_s: Float64Array) -> Float64Array:
    """Return the total duration of `intervals_s` before each time in `until_s`."""
    if not len(intervals_s):
        return np.zeros_like(until_s)
    increments_s = np.zeros(intervals_s.size)
    increments_s[1::2] = intervals_s[:, 1] - intervals_s[:, 0]
    return np.asarray(np.interp(until_s, intervals_s.ravel(), increments_s.cumsum()))


def _compute_awake_intervals(
    matcher: Matcher, requested_intervals: SignalIntervals, span_s: tuple[float, float]
) -> dict[str, list[AwakeInterval]]:
    matching = Matching(matcher, (1 << len(matcher.receivers)) - 1)
    open_intervals = dict[int, tuple[float, Signal]]()
    awake_intervals: dict[str, list[AwakeInterval]] = {receiver.name: [] for receiver in matcher.fleet.receivers}
    for time_s, is_start, signal, is_last in _generate_events(requested_intervals, span_s):
        if is_start:
            matching.add(signal)
        else:
            matching.remove(signal)
        for index, next_signal in matching.update_assignment().items() if is_last else ():
            if index in open_intervals:
                start_s, previous_signal = open_intervals.pop(index)
                awake_intervals[matcher.receivers[index].name].append((start_s, time_s, previous_signal))
            if next_signal:
                open_intervals[index] = time_s, next_signal
    return awake_intervals


def _generate_events(
    requested_intervals: SignalIntervals, span_s: tuple[float, float]
) -> Iterator[tuple[float, bool, Signal, bool]]:
    """Return (time, is a start, signal, is the last event at that time) in time order, with ends before starts."""
    signals = list(requested_intervals)
    intervals_s = np.concatenate([np.empty((0, 2)), *requested_intervals.values()]).clip(*span_s)
    is_nonempty = intervals_s[:, 0] < intervals_s[:, 1]
    signal_indices = np.repeat(
        np.arange(len(signals)), [len(intervals_s) for intervals_s in requested_intervals.values()]
    )[is_nonempty]
    time_s = intervals_s[is_nonempty, ::-1].T.ravel()
    order = time_s.argsort(kind="stable")
    return zip(
        time_s[order].tolist(),
        (order >= len(signal_indices)).tolist(),
        map(signals.__getitem__, np.tile(signal_indices, 2)[order].tolist()),
        (np.diff(time_s[order], append=np.inf) > 0).tolist(),
        strict=True,
    )


@jit_compile
def merge_sightings(time_s: Float64Array, hold_times_s: Float64Array, tail_factor: float) -> Float64Array:
    """Merge sightings into intervals. One ends `tail_factor` hold times after a sighting whose hold time expires."""
    edges_s = [time_s[0]]
    for index in range(len(time_s) - 1):
        if time_s[index + 1] - time_s[index] > hold_times_s[index]:
            edges_s.append(min(time_s[index] + tail_factor * hold_times_s[index], time_s[index + 1]))
            edges_s.append(time_s[index + 1])
    edges_s.append(time_s[-1] + tail_factor * hold_times_s[-1])
    return np.array(edges_s).reshape(-1, 2)
