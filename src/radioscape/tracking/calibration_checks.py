"""Validation of calibration input: the nodes, the empty recording, and the alignment of a walk with its positions.

A link's RSSI drops when a person crosses it, so the drops correlate with the shadowing that the positions predict.
Rejecting a valid walk is far worse than accepting an invalid one. An alternative clock offset or coordinate system must
therefore correlate much better, and on many node pairs or at many positions. More channels, or more frames at one
position, only repeat the same multipath.
"""

from collections.abc import Iterator

import numpy as np
from scipy.fft import irfft, rfft
from scipy.ndimage import uniform_filter1d
from scipy.sparse import csr_array

from radioscape._core.arrays import Float32Array, Float64Array, IndexArray
from radioscape.errors import InputError
from radioscape.tracking.evaluation import compute_median_step_s, interpolate_paths
from radioscape.tracking.links import (
    MAX_ABS_COORDINATE_M,
    MAX_RSSI_VALUES,
    Frames,
    Nodes,
    Positions,
    check_network_size,
    compute_nanmean,
)
from radioscape.tracking.measurement.physics import compute_excess_path_m
from radioscape.tracking.measurement.site import split_into_intervals

# A value outside these ranges is probably in another unit.
SITE_SIZE_RANGE_M = 0.5, 250.0
FRAME_PERIOD_RANGE_S = 0.001, 60.0
_MIN_FRAMES = 10
_MIN_LINKS = 3
_MOTION_VARIANCE_THRESHOLD = 1.2  # dB²
_MOTION_VARIANCE_MARGIN = 7.0  # dB², for sampling error; divided by the square root of the link count
_SHADOW_DECAY_M = 0.1
_POSITION_BIN_M = 0.5
_MAX_CLOCK_OFFSET_S = 3.0  # the plausible error of manual timing
# What an alternative alignment must reach: a correlation, a z-score, and a multiple of the input's correlation.
_MIN_CORRELATION = 0.1
_MIN_Z_SCORE = 4.0
_MIN_CLOCK_CORRELATION_RATIO = 2.0
_MIN_AXES_CORRELATION_RATIO = 1.5
_METERS_PER_UNIT = {"feet": 0.3048, "inches": 0.0254, "centimetres": 0.01}


def check_nodes(nodes: Nodes) -> None:
    """Raise InputError unless the coordinates of `nodes` are plausible in meters."""
    if not (abs(nodes.xy_m) < MAX_ABS_COORDINATE_M).all():
        raise InputError(f"each node's coordinates must be within {MAX_ABS_COORDINATE_M:g} m of 0")
    min_size_m, max_size_m = SITE_SIZE_RANGE_M
    size_m = np.ptp(nodes.xy_m, axis=0).max()
    if not min_size_m <= size_m <= max_size_m:
        raise InputError(
            f"the nodes span {size_m:g} m, but a site must span {min_size_m:g} to {max_size_m:g} m;"
            " give their coordinates in metres"
        )


def check_recording(nodes: Nodes, frames: Frames, name: str) -> None:
    """Raise InputError if `frames` exceed a size limit, or have an invalid link or a non-finite time."""
    check_network_size(len(nodes.names), len(frames.links))
    nodes.get_endpoints(frames.links)
    if frames.rssi_dbm.size > MAX_RSSI_VALUES:
        raise InputError(
            f"{name} has {frames.rssi_dbm.size:,} RSSI values, and the limit is {MAX_RSSI_VALUES:,}; shorten it"
        )
    if not np.isfinite(frames.time_s).all():
        raise InputError(f"each frame of {name} needs a finite time")


def check_empty_recording(empty: Frames) -> None:
    """Raise InputError if `empty` has too few frames or links, an implausible frame period, or motion."""
    frame_count = len(np.unique(empty.time_s[np.isfinite(empty.rssi_dbm).any(1)]))
    if frame_count < _MIN_FRAMES:
        raise InputError(
            f"the empty recording has {frame_count} frames; it needs at least {_MIN_FRAMES}, and 60 s are recommended"
        )
    if np.isfinite(empty.rssi_dbm).any(0).sum() < _MIN_LINKS:
        raise InputError(f"fewer than {_MIN_LINKS} links have measurements in the empty recording")
    min_period_s, max_period_s = FRAME_PERIOD_RANGE_S
    frame_s = compute_median_step_s(empty.time_s)
    if not min_period_s <= round(frame_s, 6) <= max_period_s:
        raise InputError(
            f"the empty recording's frames are {frame_s:g} s apart, but the frame period must be {min_period_s:g} to"
            f" {max_period_s:g} s; give their times in seconds"
        )
    threshold = _MOTION_VARIANCE_THRESHOLD + _MOTION_VARIANCE_MARGIN / len(empty.links) ** 0.5
    motion_times_s = empty.time_s[compute_motion_variance(empty) > threshold]
    if len(motion_times_s):
        raise InputError(
            f"someone seems to be moving in the empty recording, between {motion_times_s[0]:.1f} and"
            f" {motion_times_s[-1]:.1f} s; remove that interval, or record the empty site again"
        )


def compute_motion_variance(frames: Frames) -> Float64Array:
    """Return a motion statistic in dB² for each frame.

    Unlike noise, a person causes residuals that are correlated between consecutive frames, or whose power varies.
    """
    intervals = split_into_intervals(frames)
    residuals_db = np.vstack(
        [interval - np.nanmedian(np.where(np.isnan(interval).all(0), 0, interval), 0) for interval in intervals]
    )
    window_frames = max(round(4 / compute_median_step_s(frames.time_s)), 8)
    autocovariance, power = (
        uniform_filter1d(np.nan_to_num(compute_nanmean(product.clip(-25, 25), 1)).astype(float), window_frames)
        for product in (residuals_db * np.roll(residuals_db, 1, 0), residuals_db**2)
    )
    return np.asarray(np.maximum(autocovariance, power - 2.5 * np.quantile(power, 0.2)))


def select_single_person_frames(
    nodes: Nodes, walk: Frames, positions: Positions, is_required: bool = True
) -> tuple[Frames, Float64Array]:
    """Return the frames of `walk` with exactly one person at a known position, and those positions.

    With too few such frames, raise InputError if `is_required`, and otherwise return no frames.
    """
    if len(walk) < _MIN_FRAMES:
        raise InputError(f"the walk has {len(walk)} frames; it needs at least {_MIN_FRAMES}")
    paths, is_labeled = interpolate_paths(positions, walk.time_s)
    if is_labeled.sum() < _MIN_FRAMES:
        walk_span, positions_span = (
            f"{time_s.min():.12g} to {time_s.max():.12g} s" if len(time_s) else "nowhere"
            for time_s in (walk.time_s, positions.time_s)
        )
        raise InputError(
            f"only {is_labeled.sum()} of the walk's {len(walk)} frames have a position: they run from {walk_span}, and"
            f" the positions from {positions_span}; both must be timed by one clock"
        )
    is_present = np.isfinite(paths[..., 0])
    is_selected = is_labeled & (is_present.sum(1) == 1) & np.isfinite(walk.rssi_dbm).any(1)
    if is_selected.sum() < _MIN_FRAMES:
        if is_required:
            raise InputError(f"the walk needs at least {_MIN_FRAMES} frames with exactly one person in the area")
        is_selected[:] = False
    xy_m = paths[is_present]
    min_xy_m = nodes.xy_m.min(0)
    max_xy_m = nodes.xy_m.max(0)
    outside_m = np.hypot(*(xy_m - xy_m.clip(min_xy_m, max_xy_m)).T)
    if outside_m.max(initial=0) > np.hypot(*(max_xy_m - min_xy_m)):
        x_m, y_m = xy_m[outside_m.argmax()]
        raise InputError(
            f"the walk's position ({x_m:g}, {y_m:g}) is far from the nodes; both need the same axes, in metres"
        )
    return walk[is_selected], paths[is_selected][is_present[is_selected]]


def group_by_position(xy_m: Float64Array) -> IndexArray:
    """Return the index, from 0, of the square bin that contains each of `xy_m`."""
    return np.unique(np.round(xy_m / _POSITION_BIN_M) @ (1, 1j), return_inverse=True)[1]


def estimate_clock_offset_s(nodes: Nodes, walk: Frames, xy_m: Float64Array) -> float:
    """Return the offset to add to the times of `xy_m`, which is 0 unless a small offset fits significantly better.

    Raise InputError if a larger offset or another coordinate system fits significantly better.
    """
    endpoints, pair_indices = np.unique(np.sort(nodes.get_endpoints(walk.links)), axis=0, return_inverse=True)
    drop_db = np.nan_to_num(compute_nanmean(walk.rssi_dbm) - walk.rssi_dbm).clip(-10, 10)
    drops = _standardize_values(
        np.divide(_sum_by_group(pair_indices, drop_db.T).T, np.bincount(pair_indices), dtype=np.float32)
    )

    def predict_shadowing(xy_m: Float64Array) -> Float32Array:
        excess_m = compute_excess_path_m(nodes.xy_m, endpoints, xy_m).T
        return _standardize_values(np.exp(-np.minimum(excess_m / _SHADOW_DECAY_M, 20)))

    def compute_correlation(shadowing: Float32Array) -> float:
        return float(np.sum(drops * shadowing))

    def is_significantly_better(alternative: Float32Array, reference: Float32Array, min_ratio: float) -> bool:
        if compute_correlation(alternative) < max(min_ratio * compute_correlation(reference), _MIN_CORRELATION):
            return False
        improvements = _sum_by_group(group_by_position(xy_m), drops * (alternative - reference))
        return bool(improvements.sum() > _MIN_Z_SCORE * np.linalg.norm(improvements))

    predicted_shadowing = predict_shadowing(xy_m)
    frame_count = len(walk)
    cross_correlation = irfft(np.sum(rfft(drops, axis=0) * rfft(predicted_shadowing, axis=0).conj(), 1), frame_count)
    signed_lags = (np.arange(frame_count) + frame_count // 2) % frame_count - frame_count // 2
    lags_s = signed_lags * compute_median_step_s(walk.time_s)
    best_lag = int(cross_correlation.argmax())
    best_small_lag = int(np.where(abs(lags_s) <= _MAX_CLOCK_OFFSET_S, cross_correlation, -np.inf).argmax())
    aligned_shadowing = np.roll(predicted_shadowing, best_small_lag, 0)
    errors = []
    alternative = np.roll(predicted_shadowing, best_lag, 0)
    if is_significantly_better(alternative, aligned_shadowing, _MIN_CLOCK_CORRELATION_RATIO):
        reason = f"those were about {format_time_offset(lags_s[best_lag])}; both must be timed by one clock"
        errors.append((compute_correlation(alternative), reason))
    for alternative_xy_m, description in _generate_alternative_axes(nodes, xy_m):
        alternative = predict_shadowing(alternative_xy_m)
        if is_significantly_better(alternative, aligned_shadowing, _MIN_AXES_CORRELATION_RATIO):
            reason = f"{description}; positions and nodes need the same axes, in metres"
            errors.append((compute_correlation(alternative), reason))
    if errors:
        raise InputError(f"the walk's RSSI does not match its positions, but would if {max(errors)[1]}")
    has_offset = is_significantly_better(aligned_shadowing, predicted_shadowing, _MIN_CLOCK_CORRELATION_RATIO)
    return float(lags_s[best_small_lag]) if has_offset else 0.0


def format_time_offset(offset_s: float) -> str:
    """Format `offset_s` as, for example, "2.5 s earlier"."""
    return f"{abs(offset_s):.1f} s {'later' if offset_s > 0 else 'earlier'}"


def _sum_by_group(group_indices: IndexArray, rows: Float32Array) -> Float32Array:
    row_count = len(group_indices)
    return np.asarray(csr_array((np.ones(row_count, np.float32), (group_indices, np.arange(row_count)))) @ rows)


def _standardize_values(values: Float32Array) -> Float32Array:
    """Center each column of `values`, and scale the matrix to unit Frobenius norm."""
    values = values - values.mean(0)
    return np.asarray(values / (np.linalg.norm(values) + 1e-3))


def _generate_alternative_axes(nodes: Nodes, xy_m: Float64Array) -> Iterator[tuple[Float64Array, str]]:
    """Yield `xy_m` corrected for each common coordinate error, with a description of that error."""
    yield xy_m[:, ::-1], "x and y were swapped"
    mirrored_m = nodes.xy_m.min(0) + nodes.xy_m.max(0) - xy_m
    for is_mirrored, axes in (((True, False), "x"), ((False, True), "y"), ((True, True), "x and y")):
        yield np.where(is_mirrored, mirrored_m, xy_m), f"{axes} ran from the opposite wall"
    yield xy_m * _METERS_PER_UNIT["feet"], "those were in feet"  # smaller units already fail the distance check
    for unit, meters_per_unit in _METERS_PER_UNIT.items():
        yield xy_m / meters_per_unit, f"the nodes' coordinates were in {unit}"
