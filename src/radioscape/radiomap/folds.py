"""Cross-validation splits of a survey. They are grouped by position, so that no test position leaks into training."""

from dataclasses import dataclass

import numpy as np

from radioscape._core.arrays import IndexArray
from radioscape.radiomap.field import assign_cells
from radioscape.radiomap.survey import Points, RssiMatrix, Survey, rank_transmitters

BLOCK_SIZE_RATIO = 1.5
"""The side of a held-out block divided by the site's resolution. Closer scans are more correlated than a user's."""
_MIN_BLOCK_COUNT = 12  # with no more blocks than this, folds are assigned by position
_SMALL_SURVEY_POSITION_COUNT = 100  # below this, 10 folds are used instead of 5
_TARGET_POSITION_COUNT = 500  # only enough folds are evaluated to hold out about this many positions


@dataclass(frozen=True)
class ValidationSplit:
    """A training set, and the held-out scans with their true positions."""

    training_set: Survey
    test_rssi_matrix: RssiMatrix  # each row has at least one transmitter that `training_set` detected
    true_points: Points


def assign_folds(survey: Survey, fold_count: int, rng: np.random.Generator, block_m: float = 0) -> IndexArray:
    """Return a fold index in `range(fold_count)` for each scan.

    Positions in one square of side `block_m` share a fold, because those of a walked survey are centimeters apart.
    A room has no positions, so its scans are split into consecutive runs in recording order.
    """
    points, position_index = survey.points.find_unique()
    if not survey.has_coordinates:
        scan_rank = _rank_within_position(position_index, np.arange(len(position_index)))
        return np.array(scan_rank * fold_count // np.bincount(position_index)[position_index], int)
    block = assign_cells(np.column_stack([points.xy_m, points.zone]), block_m) if block_m else np.arange(len(points))
    if block.max() < _MIN_BLOCK_COUNT:
        block = np.arange(len(points))
    return np.array(rng.permutation(int(block.max()) + 1)[block[position_index]] % fold_count, int)


def make_validation_splits(
    survey: Survey, rng: np.random.Generator, block_m: float = 0, drift_db: float = 0, max_scan_count: int = 2500
) -> list[ValidationSplit]:
    """Return up to 5 splits, or 10 for a small survey. Test scans are distributed evenly over the positions.

    Gaussian noise with standard deviation `drift_db` is added to each test scan and to each of its readings.
    """
    points, position_index = survey.points.find_unique()
    fold_count = 10 if len(points) < _SMALL_SURVEY_POSITION_COUNT and survey.has_coordinates else 5
    fold = assign_folds(survey, fold_count, rng, block_m)
    random_order = rng.permutation(len(position_index))
    is_tested = np.zeros(len(position_index), bool)
    used_fold_count = -(-_TARGET_POSITION_COUNT * 5 // len(points)) if survey.has_coordinates else None
    used_folds = np.unique(fold)[:used_fold_count]
    priority_order = np.lexsort(
        [random_order, _rank_within_position(position_index, random_order), ~np.isin(fold, used_folds)]
    )
    is_tested[priority_order[:max_scan_count]] = True
    rank = rank_transmitters(survey.scans.transmitters)
    splits = []
    for fold_index in used_folds:
        training_set = survey[fold != fold_index]
        test_set = survey[(fold == fold_index) & is_tested]
        rssi_matrix = training_set.align_readings(test_set.scans.rssi_matrix)
        row = np.arange(len(test_set)).repeat(np.diff(rssi_matrix.indptr))
        noise_db = np.empty(rssi_matrix.nnz)
        noise_db[np.lexsort([rank[rssi_matrix.indices], row])] = rng.normal(0, drift_db, rssi_matrix.nnz)
        rssi_matrix.data += noise_db + rng.normal(0, drift_db, len(test_set))[row]
        if (has_readings := np.diff(rssi_matrix.indptr) > 0).any():
            splits.append(ValidationSplit(training_set, rssi_matrix[has_readings], test_set.points[has_readings]))
    return splits


def _rank_within_position(position_index: IndexArray, order: IndexArray) -> IndexArray:
    """Return each scan's rank by `order` among the scans at the same position."""
    rows = np.lexsort([order, position_index])
    scan_rank = np.empty_like(rows)
    scan_rank[rows] = np.arange(len(rows)) - np.searchsorted(position_index[rows], position_index[rows])
    return scan_rank
