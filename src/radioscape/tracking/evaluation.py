"""Interpolation of ground-truth positions to frame times, and accuracy metrics of tracks against them."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.distance import cdist

from radioscape._core.arrays import Float64Array, IndexArray
from radioscape.errors import InputError
from radioscape.tracking.links import Nodes, Positions
from radioscape.tracking.results import Tracks

MAX_INTERPOLATION_GAP_S = 3.0  # during a longer gap, a person may have moved anywhere
MAX_GROUND_TRUTH_PEOPLE = 20
_TIME_TOLERANCE_S = 0.25  # between a frame and a position that is used without interpolation
_ABSENT_COST_M = 1e6  # the assignment cost of an absent person
_GATE_M = 1.0  # the maximum distance at which a track is associated with a person


@dataclass(frozen=True)
class Evaluation:
    """Accuracy metrics. A metric without applicable frames is NaN. A missed person is scored at the area's center."""

    occupied_frames: int
    empty_frames: int
    mean_m: float
    median_m: float
    percentile_90_m: float
    rho: float  # `mean_m` divided by the area's diagonal: equation 9 of Viani et al. (2011)
    count_right: float  # the fraction of occupied frames with as many tracks as people
    false_presence: float  # the fraction of empty frames with any track
    identity_switches: int  # how often the track ID of a continuously present person changed


def evaluate_tracks(
    tracks: Tracks, positions: Positions, nodes: Nodes, frame_times_s: Float64Array | None = None
) -> Evaluation:
    """Compare `tracks` with the ground truth `positions`.

    `tracks` has no row for a frame without people, so such frames are inferred unless `frame_times_s` is given.
    """
    if frame_times_s is None:
        time_s = _infer_frame_times_s(tracks, positions)
    else:
        time_s, counts = np.unique(frame_times_s, return_counts=True)
        time_s = time_s[counts == 1]  # after a clock restart, a repeated timestamp is ambiguous
    paths, is_labeled = interpolate_paths(positions, time_s)
    if not is_labeled.any():
        spans = f"frames {_format_time_span(time_s)}, positions {_format_time_span(positions.time_s)}"
        raise InputError(f"no frame has a known position: {spans}")
    time_s = time_s[is_labeled]
    paths = paths[is_labeled]
    order = tracks.time_s.argsort(kind="stable")
    starts, stops = (np.searchsorted(tracks.time_s[order], time_s, side) for side in ("left", "right"))
    center_m = (nodes.xy_m.min(0) + nodes.xy_m.max(0)) / 2
    is_present = np.isfinite(paths[..., 0])
    track_counts = stops - starts

    errors_m: list[float] = []
    assigned_ids = np.zeros(paths.shape[1], int)
    switch_count = 0
    for frame, step_s in enumerate(np.diff(time_s, prepend=time_s[0])):
        assigned_ids[~is_present[frame] | (step_s > MAX_INTERPOLATION_GAP_S)] = 0
        rows = order[starts[frame] : stops[frame]]
        people = np.flatnonzero(is_present[frame])
        missed_m = np.tile(center_m, (max(len(people) - len(rows), 0), 1))
        distances_m = cdist(paths[frame, people], np.vstack([tracks.xy_m[rows], missed_m]))
        errors_m.extend(distances_m[_solve_assignment(distances_m)])
        previous_ids = assigned_ids[people]
        current_ids = _associate_tracks(distances_m[:, : len(rows)], tracks.track[rows], previous_ids)
        switch_count += int(((current_ids != previous_ids) & (previous_ids > 0)).sum())
        assigned_ids[people] = current_ids

    is_occupied = is_present.any(1)
    mean_m = _compute_mean(np.array(errors_m))
    median_m, percentile_90_m = np.percentile(errors_m or [math.nan], [50, 90]).tolist()
    return Evaluation(
        occupied_frames=int(is_occupied.sum()),
        empty_frames=int((~is_occupied).sum()),
        mean_m=mean_m,
        median_m=median_m,
        percentile_90_m=percentile_90_m,
        rho=mean_m / math.hypot(*np.ptp(nodes.xy_m, axis=0)),
        count_right=_compute_mean((track_counts == is_present.sum(1))[is_occupied].astype(float)),
        false_presence=_compute_mean((track_counts > 0)[~is_occupied].astype(float)),
        identity_switches=switch_count,
    )


def interpolate_paths(positions: Positions, time_s: Float64Array) -> tuple[Float64Array, NDArray[np.bool_]]:
    """Return `positions` at `time_s` as (frames, people, 2), and a mask of the frames that have ground truth.

    An absent person's coordinates are NaN. Interpolation is linear, and never crosses a gap in `positions`.
    """
    truth_times_s, paths = _build_paths(positions)
    if not len(truth_times_s):
        return np.empty((len(time_s), 0, 2)), np.zeros(len(time_s), bool)
    before, after = _find_bracketing_indices(truth_times_s, time_s)
    step_s = compute_median_step_s(truth_times_s)
    gap_s = truth_times_s[after] - truth_times_s[before]
    fraction = np.divide(time_s - truth_times_s[before], gap_s, out=np.zeros(len(time_s)), where=gap_s > 0)
    is_stationary = np.isclose(paths[before], paths[after], rtol=0, atol=0.01, equal_nan=True).all((1, 2))
    is_interpolable = (gap_s > 0) & (gap_s < 1.6 * step_s) & ((gap_s <= MAX_INTERPOLATION_GAP_S) | is_stationary)
    nearest_indices = np.where(fraction < 0.5, before, after)
    is_labeled = is_interpolable | (abs(truth_times_s[nearest_indices] - time_s) <= min(step_s / 2, _TIME_TOLERANCE_S))
    interpolated_paths = paths[before] + fraction[:, None, None] * (paths[after] - paths[before])
    paths = np.where(
        is_interpolable[:, None, None] & np.isfinite(interpolated_paths), interpolated_paths, paths[nearest_indices]
    )
    paths[~is_labeled] = np.nan
    return paths, is_labeled


def compute_median_step_s(time_s: Float64Array) -> float:
    """Return the median interval between the distinct values of `time_s`, or infinity for fewer than two."""
    steps_s = np.diff(np.unique(time_s))
    return float(np.median(steps_s)) if len(steps_s) else np.inf


def find_nearest_times(sorted_times_s: Float64Array, time_s: Float64Array) -> IndexArray:
    """Return the index of the nearest element of `sorted_times_s` for each of `time_s`."""
    before, after = _find_bracketing_indices(sorted_times_s, time_s)
    return np.where(time_s - sorted_times_s[before] <= sorted_times_s[after] - time_s, before, after)


def associate_positions(previous_m: Float64Array, xy_m: Float64Array) -> IndexArray:
    """Return a distinct row of `previous_m` for each of `xy_m`, minimizing total distance. NaN rows are used last."""
    distances_m = np.nan_to_num(np.linalg.norm(xy_m[:, None] - previous_m, axis=2), nan=_ABSENT_COST_M)
    return _solve_assignment(distances_m)[1]


def _solve_assignment(cost: Float64Array) -> tuple[IndexArray, IndexArray]:
    """Return the row and column indices of the minimum-cost assignment."""
    from scipy.optimize import linear_sum_assignment  # slow to import, and running a tracker does not need it

    rows, columns = linear_sum_assignment(cost)
    return rows, columns


def _find_bracketing_indices(sorted_times_s: Float64Array, time_s: Float64Array) -> tuple[IndexArray, IndexArray]:
    after = np.searchsorted(sorted_times_s, time_s, "right")
    return np.maximum(after - 1, 0), np.minimum(after, len(sorted_times_s) - 1)


def _build_paths(positions: Positions) -> tuple[Float64Array, Float64Array]:
    """Return the distinct times and the (times, people, 2) paths. Rows have no IDs, so distance associates them."""
    times_s, time_indices = np.unique(positions.time_s, return_inverse=True)
    rows = np.flatnonzero(np.isfinite(positions.xy_m).all(1))
    rows = rows[time_indices[rows].argsort(kind="stable")]
    person_counts = np.bincount(time_indices[rows], minlength=len(times_s))
    if person_counts.max(initial=0) > MAX_GROUND_TRUTH_PEOPLE:
        raise InputError(
            f"the positions have {person_counts.max():,} people at {times_s[person_counts.argmax()]:.12g} s,"
            f" and the limit is {MAX_GROUND_TRUTH_PEOPLE}; check whether their times are rounded"
        )
    paths = np.full((len(times_s), person_counts.max(initial=0), 2), np.nan)
    if paths.shape[1] == 1:
        paths[time_indices[rows], 0] = positions.xy_m[rows]
    elif paths.size:
        for index, xy_m in enumerate(np.split(positions.xy_m[rows], person_counts.cumsum()[:-1])):
            paths[index, associate_positions(paths[index - 1], xy_m)] = xy_m
    return times_s, paths


def _associate_tracks(distances_m: Float64Array, track_ids: IndexArray, previous_ids: IndexArray) -> IndexArray:
    """Return each person's track ID. As in CLEAR MOT, it persists while that track is in the gate, or no other is."""
    is_in_gate = distances_m <= _GATE_M
    cost = np.where(is_in_gate, distances_m - 1e3 * (previous_ids[:, None] == track_ids), 1e3)
    people, columns = _solve_assignment(cost)
    is_matched = is_in_gate[people, columns]
    assigned_ids = previous_ids.copy()
    assigned_ids[people[is_matched]] = track_ids[columns[is_matched]]
    return assigned_ids


def _infer_frame_times_s(tracks: Tracks, positions: Positions) -> Float64Array:
    """Return the times of `tracks` and the untracked times of `positions`, decimated to the frame rate."""
    track_times_s = np.unique(tracks.time_s)
    truth_times_s = np.unique(positions.time_s)
    if not len(track_times_s):
        return truth_times_s
    step_s = compute_median_step_s(track_times_s if len(track_times_s) > 1 else truth_times_s)
    nearest_s = track_times_s[find_nearest_times(track_times_s, truth_times_s)]
    untracked_s = truth_times_s[abs(nearest_s - truth_times_s) > 0.75 * step_s]
    stride = max(round(step_s / compute_median_step_s(untracked_s)), 1) if len(untracked_s) > 1 else 1
    return np.union1d(track_times_s, untracked_s[::stride])


def _compute_mean(values: Float64Array) -> float:
    return float(values.mean()) if len(values) else math.nan


def _format_time_span(time_s: Float64Array) -> str:
    return f"run from {time_s.min():.12g} to {time_s.max():.12g} s" if len(time_s) else "have no distinct times"
