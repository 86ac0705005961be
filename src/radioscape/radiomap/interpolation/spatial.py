"""Interpolators of scattered data: k-NN, inverse distance weighting, log-distance path loss and a Gaussian process.

Scans are first averaged by position, so that a position's weight does not depend on its scan count.
"""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cho_solve
from scipy.sparse import csr_array
from scipy.spatial import KDTree

from radioscape._core.arrays import Float64Array, IndexArray
from radioscape.radiomap.field import compute_path_gain_db, fit_field, get_stacked_coordinates, sum_by_group
from radioscape.radiomap.survey import Points, RssiMatrix, Survey

_HEIGHT_M = 1.5  # vertical offset between source and receiver, which keeps the path-loss model finite
_MAX_EXPONENT = 6.0
_MAX_EXTRAPOLATION_DB = 10.0  # above the strongest measured RSSI
_MIN_POSITION_COUNT = 4  # to fit a path-loss model
_REFINEMENT_COUNT = 5  # of the grid search for the source
_SEARCH_OFFSETS = np.indices((13, 13)).reshape(2, -1).T / 6 - 1  # a 13 by 13 grid on [-1, 1]²
_POINT_BATCH_SIZE = 1024


def average_by_position(survey: Survey) -> tuple[Float64Array, Float64Array]:
    """Return the unique positions of a single-zone survey and the mean RSSI at each. A room's position is (0, 0)."""
    positions, position_index = survey.points.find_unique()
    return np.nan_to_num(positions.xy_m), average_by_group(survey.scans.rssi_matrix, position_index, len(positions))


def average_by_group(rssi_matrix: RssiMatrix, group: IndexArray, group_count: int) -> Float64Array:
    """Return the mean RSSI of shape (group_count, transmitters), with NaN where a group has no reading."""
    total_dbm, reading_counts = (
        sum_by_group(group, matrix).toarray() for matrix in (rssi_matrix, rssi_matrix.astype(bool))
    )
    mean_dbm = np.full((group_count, rssi_matrix.shape[1]), np.nan)
    mean_dbm[: len(reading_counts)] = total_dbm / np.where(reading_counts > 0, reading_counts, np.nan)
    return mean_dbm


def group_by_detection_mask(rssi_dbm: Float64Array) -> Iterator[tuple[NDArray[np.bool_], list[int]]]:
    """Yield each distinct detection mask over positions, with its columns. Those columns can share computation."""
    columns_by_mask: dict[bytes, list[int]] = {}
    for column, is_detected in enumerate(~np.isnan(rssi_dbm.T)):
        columns_by_mask.setdefault(is_detected.tobytes(), []).append(column)
    return ((np.frombuffer(mask_bytes, bool), mask_columns) for mask_bytes, mask_columns in columns_by_mask.items())


def interpolate_knn(xy_m: Float64Array, rssi_dbm: Float64Array, query_m: Float64Array) -> Float64Array:
    """Return the unweighted mean RSSI of the 5 nearest positions that detected each transmitter."""
    return _average_neighbors(xy_m, rssi_dbm, query_m, 5, np.ones_like)


def interpolate_idw(xy_m: Float64Array, rssi_dbm: Float64Array, query_m: Float64Array) -> Float64Array:
    """Return Shepard's inverse distance weighting of the 8 nearest positions: sum(rssi / d²) / sum(1 / d²)."""
    return _average_neighbors(xy_m, rssi_dbm, query_m, 8, lambda distance_m: 1 / (distance_m**2 + 1e-9))


def _average_neighbors(
    xy_m: Float64Array,
    rssi_dbm: Float64Array,
    query_m: Float64Array,
    neighbor_count: int,
    compute_weight: Callable[[Float64Array], Float64Array],
) -> Float64Array:
    predicted_dbm = np.empty((len(query_m), rssi_dbm.shape[1]))
    for is_detected, columns in group_by_detection_mask(rssi_dbm):
        ranks = range(1, min(neighbor_count, is_detected.sum()) + 1)
        distance_m, neighbor_index = map(np.asarray, KDTree(xy_m[is_detected]).query(query_m, ranks))
        weight = compute_weight(distance_m)
        row_offsets = np.arange(len(query_m) + 1) * len(ranks)
        weight /= weight.sum(1, keepdims=True)
        weight_matrix: csr_array = csr_array(
            (weight.ravel(), neighbor_index.ravel(), row_offsets), (len(query_m), is_detected.sum())
        )
        predicted_dbm[:, columns] = weight_matrix @ rssi_dbm[:, columns][is_detected]
    return predicted_dbm


def interpolate_path_loss(xy_m: Float64Array, rssi_dbm: Float64Array, query_m: Float64Array) -> Float64Array:
    """Fit rssi = rssi_at_1m - 10 n log10(distance) by least squares. With too few positions, return the mean."""
    predicted_dbm = np.tile(np.nanmean(rssi_dbm, axis=0), (len(query_m), 1))
    for column, is_detected in enumerate(~np.isnan(rssi_dbm.T)):
        if is_detected.sum() >= _MIN_POSITION_COUNT:
            measured_dbm = rssi_dbm[is_detected, column]
            source_m, at_1m_dbm, exponent = _fit_log_distance_model(xy_m[is_detected], measured_dbm)
            path_loss_dbm = at_1m_dbm - exponent * _compute_distance_db(source_m[None], query_m)[0]
            predicted_dbm[:, column] = np.minimum(path_loss_dbm, measured_dbm.max() + _MAX_EXTRAPOLATION_DB)
    return predicted_dbm


def _fit_log_distance_model(xy_m: Float64Array, rssi_dbm: Float64Array) -> tuple[Float64Array, float, float]:
    """Return the source position, the RSSI at 1 m and the exponent.

    The error has many local minima, so the source is found by coarse-to-fine grid search. The others are linear.
    """
    source_m = xy_m[rssi_dbm.argmax()]
    extent_m = np.ptp(xy_m, axis=0).max()
    centered_rssi_db = rssi_dbm - rssi_dbm.mean()
    for refinement in range(_REFINEMENT_COUNT):
        candidates_m = source_m + _SEARCH_OFFSETS * extent_m / 3**refinement
        distance_db = _compute_distance_db(candidates_m, xy_m)
        centered_distance_db = distance_db - distance_db.mean(1, keepdims=True)
        exponent = np.clip(
            -centered_distance_db @ centered_rssi_db / ((centered_distance_db**2).sum(1) + 1e-9), 0, _MAX_EXPONENT
        )
        best_index = ((centered_rssi_db + exponent[:, None] * centered_distance_db) ** 2).sum(1).argmin()
        source_m = candidates_m[best_index]
    return source_m, rssi_dbm.mean() + exponent[best_index] * distance_db[best_index].mean(), exponent[best_index]


def _compute_distance_db(source_m: Float64Array, xy_m: Float64Array) -> Float64Array:
    """Return 10 log10 of the distance in meters, of shape (sources, points)."""
    dx_m, dy_m = (source_m[:, axis, None] - xy_m[:, axis] for axis in (0, 1))
    return 5 * np.log10(dx_m**2 + dy_m**2 + _HEIGHT_M**2)


def interpolate_gp(survey: Survey, points: Points, columns: IndexArray) -> NDArray[np.float32]:
    """Return the mean of the map's Gaussian process, omitting the variance, which dominates the prediction time."""
    field = fit_field(survey)
    coordinates, building = get_stacked_coordinates(points)
    rssi_dbm = np.full((len(points), len(columns)), np.nan, np.float32)
    for model in field.transmitter_models:
        readings = model.readings
        if not len(column := np.flatnonzero(columns == readings.transmitter)):
            continue
        residual_db = readings.rssi_dbm - compute_path_gain_db(model.path_loss_samples, readings.coordinates).mean(1)
        power_dbm = residual_db.mean()
        weight = cho_solve(
            (field.covariance.compute_cholesky(readings), True), residual_db - power_dbm, check_finite=False
        )
        building_rows = np.flatnonzero(building == readings.building)
        for start in range(0, len(building_rows), _POINT_BATCH_SIZE):
            rows = building_rows[start : start + _POINT_BATCH_SIZE]
            path_loss_dbm = power_dbm + compute_path_gain_db(model.path_loss_samples, coordinates[rows]).mean(1)
            rssi_dbm.T[column[:, None], rows] = (
                path_loss_dbm + field.covariance.compute_matrix(coordinates[rows], readings.coordinates) @ weight
            )
    return rssi_dbm
