"""Cross-validated comparison of all locators and interpolators on one survey."""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np
from threadpoolctl import threadpool_limits

from radioscape._core.arrays import Float64Array
from radioscape.errors import InputError, MissingExtraError
from radioscape.radiomap.building import METHODS, ProgressCallback, fit_locator
from radioscape.radiomap.folds import BLOCK_SIZE_RATIO, assign_folds
from radioscape.radiomap.interpolation import INTERPOLATORS, interpolate
from radioscape.radiomap.localization.ensemble import estimate_resolution_m
from radioscape.radiomap.screening import screen_survey
from radioscape.radiomap.survey import Scans, Survey

FOLD_COUNT = 4
TARGET_POSITION_COUNT = 200  # no further fold is evaluated once this many positions are held out
_MIN_POSITION_COUNT = 4


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`. All methods are evaluated on the same scans, all interpolators on the same readings.

    Attributes
    ----------
    errors_m
        For each method, the horizontal error of each test scan in meters. It is empty for a survey of rooms.
    zone_hit
        For each method, the fraction of test scans with the correct floor and building, or the correct room.
    level_rmse_db
        For each interpolator, the root mean square error of the RSSI in dB. It is empty for a survey of rooms.
    skipped
        For each method or interpolator that could not run, the error message.
    """

    errors_m: dict[str, Float64Array]
    zone_hit: dict[str, float]
    level_rmse_db: dict[str, float]
    skipped: dict[str, str]


def compare(survey: Survey, on_progress: ProgressCallback = lambda fraction, stage: None) -> Comparison:
    """Evaluate every locator and interpolator at held-out positions. The result is deterministic.

    Parameters
    ----------
    survey
        A survey with at least 4 positions, or at least 2 rooms.
    on_progress
        Called with the completed fraction and the stage's name.

    Returns
    -------
    Comparison

    Raises
    ------
    InputError
        If the survey is too small to cross-validate.
    """
    with threadpool_limits(1):
        return _evaluate_methods(screen_survey(survey).drop_carried_readings(), on_progress)


def _evaluate_methods(survey: Survey, on_progress: ProgressCallback) -> Comparison:
    splits = _make_splits(survey)
    errors_m = defaultdict(list)
    zone_matches = defaultdict(list)
    residuals_db = defaultdict(list)
    skip_reasons: dict[str, str] = {}
    skipped_interpolators: dict[str, str] = {}  # separate, because some interpolators have the same name as a locator
    for fold_index, (training_set, test_set) in enumerate(splits):
        for method_index, method in enumerate(METHODS):
            if method in skip_reasons:
                continue
            on_progress((fold_index + method_index / (len(METHODS) + 1)) / len(splits), method)
            try:
                estimates = fit_locator(training_set, method, np.random.default_rng(fold_index)).locate(
                    test_set.scans.rssi_matrix
                )
            except (InputError, MissingExtraError) as error:
                skip_reasons[method] = str(error)
                continue
            errors_m[method].append(np.linalg.norm(estimates.xy_m - test_set.points.xy_m, axis=1))
            zone_matches[method].append(estimates.zone == test_set.points.zone)
        if survey.has_coordinates:
            on_progress((fold_index + len(METHODS) / (len(METHODS) + 1)) / len(splits), "levels")
            for name in INTERPOLATORS:
                try:
                    residuals_db[name].append(_compute_residuals_db(training_set, test_set, name))
                except InputError as error:
                    skipped_interpolators[name] = str(error)
    on_progress(1.0, "done")
    completed_methods = [method for method in METHODS if method not in skip_reasons]
    return Comparison(
        {method: np.concatenate(errors_m[method]) for method in completed_methods if survey.has_coordinates},
        {method: float(np.concatenate(zone_matches[method]).mean()) for method in completed_methods},
        _compute_rmse_db(
            {name: np.concatenate(values) for name, values in residuals_db.items() if name not in skipped_interpolators}
        ),
        skip_reasons | skipped_interpolators,
    )


def _make_splits(survey: Survey) -> list[tuple[Survey, Survey]]:
    """Return (training set, test set) pairs. A large survey needs only some of its folds for a stable estimate."""
    if survey.has_coordinates and len(survey.points.find_unique()[0]) < _MIN_POSITION_COUNT:
        raise InputError(f"a comparison needs at least {_MIN_POSITION_COUNT} positions")
    survey.check_sufficient("the survey")
    rng = np.random.default_rng(0)
    block_m = BLOCK_SIZE_RATIO * estimate_resolution_m(survey, rng) if survey.has_coordinates else 0
    fold = assign_folds(survey, FOLD_COUNT, rng, block_m)
    splits = []
    position_count = 0
    for fold_index in np.unique(fold):
        training_set = survey[fold != fold_index]
        test_set = survey[fold == fold_index]
        test_set = replace(
            test_set, scans=Scans(test_set.scans.transmitters, training_set.align_readings(test_set.scans.rssi_matrix))
        )
        test_set = test_set[np.diff(test_set.scans.rssi_matrix.indptr) > 0]  # an empty scan has no fix
        if len(test_set) and position_count < TARGET_POSITION_COUNT:
            splits.append((training_set, test_set))
            position_count += len(test_set.points.find_unique()[0])
    if not splits:
        raise InputError("no transmitter was detected in two folds of the survey, so it cannot be cross-validated")
    return splits


def _compute_residuals_db(training_set: Survey, test_set: Survey, name: str) -> Float64Array:
    """Return predicted minus measured RSSI for each test reading, or NaN where interpolator `name` has no value."""
    points, position_index = test_set.points.find_unique()
    readings = test_set.scans.rssi_matrix.tocoo()
    return np.asarray(
        interpolate(training_set, points, name)[position_index[readings.row], readings.col] - readings.data, np.float64
    )


def _compute_rmse_db(residuals_db: dict[str, Float64Array]) -> dict[str, float]:
    """Return each interpolator's RMSE over the readings that all interpolators predict."""
    if not residuals_db:
        return {}
    is_predicted_by_all = np.isfinite(list(residuals_db.values())).all(0)
    if not is_predicted_by_all.any():
        return {}
    return {name: float(np.sqrt(np.mean(values[is_predicted_by_all] ** 2))) for name, values in residuals_db.items()}
