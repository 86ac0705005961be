"""Construction of a radio map from a survey: field fitting, cross-validation and radius calibration."""

from collections.abc import Callable
from dataclasses import replace
from itertools import count
from typing import TYPE_CHECKING

import numpy as np
from threadpoolctl import threadpool_limits

from radioscape.errors import InputError
from radioscape.radiomap.field import RssiField, fit_field
from radioscape.radiomap.folds import BLOCK_SIZE_RATIO, make_validation_splits
from radioscape.radiomap.localization.ensemble import PRIOR_WEIGHTS, estimate_resolution_m, fit_ensemble
from radioscape.radiomap.maps import Locator, RadioMap
from radioscape.radiomap.reference import REFERENCE_METHODS, fit_reference
from radioscape.radiomap.results import Accuracy, Estimates, RadiusCalibration
from radioscape.radiomap.rssi import validate_scans
from radioscape.radiomap.screening import screen_survey
from radioscape.radiomap.survey import Points, Survey

if TYPE_CHECKING:
    from radioscape.tables import TableInput


METHODS = (*PRIOR_WEIGHTS, *REFERENCE_METHODS)
_DRIFT_DB = 2.5  # standard deviation of the noise that simulates another day and device in held-out scans
ProgressCallback = Callable[[float, str], None]
"""Callback that receives the completed fraction and the stage's name."""


def build_map(
    survey: "Survey | TableInput",
    method: str = "auto",
    on_progress: ProgressCallback = lambda fraction, stage: None,
    missing_dbm: float | None = None,
    device: str | None = None,
) -> RadioMap:
    """Build a map deterministically. Stale scans and carried transmitters are excluded, with an `InputWarning`.

    Parameters
    ----------
    survey
        A `Survey`, or a DataFrame or path that `read_survey` accepts: positions in meters or degrees, and RSSI in dBm.
    method
        The locator, one of `METHODS`.
    on_progress
        Called with the completed fraction and the stage's name.
    missing_dbm
        A value that means "not detected" in the survey and in the scans that the map will locate.
    device
        Where a GAN method trains: "cpu", "cuda" or "auto". The default is RADIOSCAPE_DEVICE, or else "cpu".

    Returns
    -------
    RadioMap

    Raises
    ------
    TypeError
        If `survey` has another type.
    InputError
        If the survey is invalid or too small.
    """
    if not isinstance(survey, Survey):
        from radioscape.radiomap.reading import read_survey
        from radioscape.tables import check_table_input

        check_table_input(survey, "survey", "a Survey")
        survey = read_survey(survey, missing_dbm=missing_dbm)
    if method not in METHODS:
        raise InputError(f"method must be one of {', '.join(METHODS)}, got {method!r}")
    survey.check_sufficient("the survey")
    survey = screen_survey(replace(survey, scans=validate_scans(survey.scans, missing_dbm))).drop_scan_metadata()
    survey.check_sufficient("the survey without its stale scans and unmeasured readings")
    # The matrices are small, and one thread makes rounding independent of the core count.
    with threadpool_limits(1):
        on_progress(0, "fitting the field")
        field = fit_field(survey) if survey.has_coordinates else None
        training_set = survey.drop_carried_readings()
        training_field = fit_field(training_set) if field and survey.carried_transmitters else field
        rng = np.random.default_rng(0)
        locator, estimates, true_points = _fit_and_validate(
            training_set, method, training_field, rng, on_progress, device
        )
    error_m = np.hypot(*(estimates.xy_m - true_points.xy_m).T)
    position_count = len(true_points.find_unique()[0])
    error_statistics_m = float(error_m.mean()), float(np.median(error_m)), float(np.quantile(error_m, 0.9))
    accuracy = Accuracy(*error_statistics_m, float(np.mean(estimates.zone == true_points.zone)), position_count)
    radius_calibration = RadiusCalibration.fit(error_m, estimates.spread_m, position_count)
    return RadioMap(survey, method, accuracy, field, locator, radius_calibration, missing_dbm)


def fit_locator(survey: Survey, method: str, rng: np.random.Generator) -> Locator:
    """Fit the locator of `method` to `survey`, without calibrating a radius."""
    if method in REFERENCE_METHODS:
        return fit_reference(survey, method, rng)
    field = fit_field(survey) if survey.has_coordinates and method != "knn" else None
    return _fit_and_validate(survey, method, field, rng, lambda fraction, stage: None)[0]


def _fit_and_validate(
    survey: Survey,
    method: str,
    field: RssiField | None,
    rng: np.random.Generator,
    on_progress: ProgressCallback,
    device: str | None = None,
) -> tuple[Locator, Estimates, Points]:
    """Return the fitted locator, its estimates at held-out positions, and the true positions."""
    if method == "gp" and not survey.has_coordinates:
        raise InputError("method gp needs coordinates, and the survey has only rooms")
    resolution_m = estimate_resolution_m(survey, rng) if survey.has_coordinates else 0
    splits = make_validation_splits(survey, rng, BLOCK_SIZE_RATIO * resolution_m, _DRIFT_DB)
    if not splits:
        requirement = "at two positions" if survey.has_coordinates else "in two scans"
        raise InputError(f"no transmitter was detected {requirement}, so the map cannot be cross-validated; add scans")
    step_counter = count(1)

    def report_step() -> None:
        on_progress(next(step_counter) / (len(splits) + 2), "testing at held-out positions")

    report_step()
    true_points = Points.concatenate([split.true_points for split in splits])
    if method in PRIOR_WEIGHTS:
        return *fit_ensemble(survey, method, field, resolution_m, splits, report_step), true_points
    split_estimates = []
    for split in splits:
        split_estimates.append(fit_reference(split.training_set, method, rng, device).locate(split.test_rssi_matrix))
        report_step()
    return fit_reference(survey, method, rng, device), Estimates.concatenate(split_estimates), true_points
