"""Calibration diagnostics: weak links, blind areas and the expected position error."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from radioscape._core.arrays import Float32Array, Float64Array
from radioscape.tracking.filter.session import FilterSession
from radioscape.tracking.links import Frames, Grid, compute_nanmean
from radioscape.tracking.measurement.physics import DEGREES_OF_FREEDOM, compute_excess_path_m
from radioscape.tracking.measurement.site import ROW_BATCH_SIZE, SiteModel
from radioscape.tracking.results import Moment

BLIND_THRESHOLD = 0.5  # a cell is blind if its value in the blind map is higher
_MIN_BLIND_AREA_M2 = 0.25  # a person does not fit in a smaller area
_MIN_DETECTABLE_CHANGE_DB = 2.5
# A link that violates one of these limits is weak.
_MAX_LOSS_RATE = 0.3
_MIN_RSSI_DBM = -90.0
_MAX_NOISE_STD_DB = 3.0
_FOLD_COUNT = 2
_SEGMENT_COUNT = 8
_MAX_TEST_FRAMES = 200

FeedFunction = Callable[[Frames], Iterable[Moment]]


class BlindArea(NamedTuple):
    """A connected region of blind cells."""

    area_m2: float
    center_m: Float64Array  # the point that is farthest from the region's boundary
    min_xy_m: Float64Array
    max_xy_m: Float64Array


def find_weak_links(empty: Frames) -> tuple[tuple[str, str], ...]:
    """Return (link, reason) for each link of `empty` with high loss, low RSSI or high noise, worst first."""
    loss_rates = np.isnan(empty.rssi_dbm).mean(0)
    mean_dbm = compute_nanmean(empty.rssi_dbm)
    std_db = np.sqrt(compute_nanmean((empty.rssi_dbm - mean_dbm) ** 2))

    def diagnose_link(link: int) -> str:
        if loss_rates[link] > _MAX_LOSS_RATE:
            return "never heard" if loss_rates[link] == 1 else f"loses {loss_rates[link]:.0%} of its packets"
        if mean_dbm[link] < _MIN_RSSI_DBM:
            return f"faint, at {mean_dbm[link]:.0f} dBm"
        return f"noisy, by {std_db[link]:.1f} dB" if std_db[link] > _MAX_NOISE_STD_DB else ""

    order = np.lexsort([mean_dbm, -loss_rates]).tolist()
    return tuple((str(empty.links[link]), diagnose_link(link)) for link in order if diagnose_link(link))


def compute_blind_map(model: SiteModel, grid: Grid) -> Float32Array:
    """Return exp(-n / 2) for each cell of `grid`, where n is a soft count of the links that detect a person there."""
    centers_m = grid.compute_centers_m()
    has_baseline = np.isfinite(model.baselines_dbm).any(0)
    detection_counts = np.zeros(len(centers_m), np.float32)
    for links in np.array_split(np.flatnonzero(has_baseline), len(model.links) // ROW_BATCH_SIZE + 1):
        excess_m = compute_excess_path_m(model.nodes.xy_m, model.endpoints[links], centers_m)
        change_db, variance = model.attenuation_model.predict_effect(excess_m, model.fade_db[links, None])
        threshold = np.maximum(9 * model.noise_variance[links, None], _MIN_DETECTABLE_CHANGE_DB**2)
        contrast = ((change_db**2 + variance) / threshold) ** 3
        detection_counts += np.sum(contrast / (1 + contrast), 0)
    return np.asarray(np.exp(-np.minimum(detection_counts / 2, 20)).reshape(grid.shape))


def find_blind_areas(blind: Float32Array, grid: Grid) -> list[BlindArea]:
    """Return the connected regions of the blind map `blind`, largest first."""
    from scipy import ndimage

    labels, region_count = ndimage.label(blind > BLIND_THRESHOLD)
    boundary_distances = np.asarray(ndimage.distance_transform_edt(np.pad(labels, 1)))[1:-1, 1:-1].ravel()
    centers_m = grid.compute_centers_m()
    half_cell_m = grid.cell_m / 2
    areas = []
    for label in range(1, region_count + 1):
        cells = np.flatnonzero(labels == label)
        xy_m = centers_m[cells]
        center_m = xy_m[boundary_distances[cells].argmax()]
        area_m2 = len(cells) * grid.cell_m**2
        areas.append(BlindArea(area_m2, center_m, xy_m.min(0) - half_cell_m, xy_m.max(0) + half_cell_m))
    return sorted((area for area in areas if area.area_m2 >= _MIN_BLIND_AREA_M2), key=lambda area: -area.area_m2)


def cross_validate_error_m(
    walk: Frames, xy_m: Float64Array, grid: Grid, fit_tracker: Callable[[Frames, Float64Array], FeedFunction]
) -> float:
    """Return the mean position error of `fit_tracker` by cross-validation over alternating segments of `walk`."""
    segment_indices = np.arange(len(walk)) * _SEGMENT_COUNT // len(walk)
    segment_offsets = np.arange(len(walk)) - np.searchsorted(segment_indices, segment_indices)
    is_scored = segment_offsets < _MAX_TEST_FRAMES * 2 // _SEGMENT_COUNT
    errors_m = []
    for fold in range(_FOLD_COUNT):
        is_held_out = segment_indices % _FOLD_COUNT == fold
        feed_frames = fit_tracker(walk[~is_held_out], xy_m[~is_held_out])
        is_test = is_held_out & is_scored
        errors_m.append(_compute_errors_m(feed_frames(walk[is_test]), xy_m[is_test], grid))
    return float(np.concatenate(errors_m).mean())


def simulate_error_m(model: SiteModel) -> float:
    """Return the mean position error on a random walk whose RSSI is sampled from a perturbed `model`."""
    rng = np.random.default_rng(0)
    link_count = len(model.links)
    time_s = np.arange(_MAX_TEST_FRAMES, dtype=np.float64) / 2
    waypoints_m = rng.choice(model.grid.compute_centers_m(), 40)
    path_lengths_m = np.append(0, np.hypot(*np.diff(waypoints_m, axis=0).T).cumsum())
    xy_m = np.column_stack([np.interp(0.6 * time_s, path_lengths_m, axis_m) for axis_m in waypoints_m.T])
    excess_m = compute_excess_path_m(model.nodes.xy_m, model.endpoints[:link_count], xy_m).T
    change_db, variance = model.attenuation_model.predict_effect(excess_m, model.fade_db)
    # Real links deviate from the model. The errors persist for several frames, and are common to a pair's channels.
    pair_indices = np.unique(model.get_pair_rows(model.links), return_inverse=True)[1]
    errors = rng.standard_t(DEGREES_OF_FREEDOM, (len(time_s) // 8, link_count)).repeat(8, 0)[:, pair_indices]
    gains = rng.uniform(0, 1.5, link_count)[pair_indices]
    change_db = change_db * gains + errors * np.sqrt(variance + model.noise_variance)
    frames = Frames(model.links, time_s, (model.baselines_dbm[0] + change_db).astype(np.float32))
    return float(_compute_errors_m(FilterSession(model).feed(frames), xy_m, model.grid).mean())


def _compute_errors_m(moments: Iterable[Moment], xy_m: Float64Array, grid: Grid) -> Float64Array:
    """Return the distance from each of `xy_m` to the nearest track, or to the center of `grid` if there is none."""
    center_m = grid.compute_centers_m().mean(0)
    errors_m = []
    for moment, truth_m in zip(moments, xy_m, strict=True):
        estimates_m = np.array([person[1:] for person in moment.people] or [center_m])
        errors_m.append(np.hypot(*(estimates_m - truth_m).T).min())
    return np.array(errors_m)
