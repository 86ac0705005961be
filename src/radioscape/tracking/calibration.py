"""Calibration of a tracker from an empty recording and an optional labeled walk."""

import warnings
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from threadpoolctl import threadpool_limits

from radioscape._core.arrays import Float64Array
from radioscape.errors import InputError, InputWarning
from radioscape.tracking import calibration_checks
from radioscape.tracking.calibration_checks import estimate_clock_offset_s, format_time_offset, group_by_position
from radioscape.tracking.conversion import convert_to_frames, convert_to_nodes, convert_to_positions
from radioscape.tracking.filter.session import FilterSession
from radioscape.tracking.links import MAX_RSSI_VALUES, Frames, Nodes, Positions
from radioscape.tracking.measurement.site import SiteModel, fit_attenuation_model, fit_empty_site, fit_position_models
from radioscape.tracking.reference import ReferenceSvm, fit_reference
from radioscape.tracking.report import (
    FeedFunction,
    compute_blind_map,
    cross_validate_error_m,
    find_weak_links,
    simulate_error_m,
)
from radioscape.tracking.results import Report
from radioscape.tracking.tracker import Tracker

if TYPE_CHECKING:
    from radioscape.tables import TableInput


METHODS = ("auto", "reference")
_MIN_DISTINCT_POSITIONS = 12  # that a walk must visit for cross-validation to be meaningful


def calibrate(
    nodes: "Nodes | TableInput",
    empty: "Frames | TableInput",
    walk: "Frames | TableInput | None" = None,
    positions: "Positions | TableInput | None" = None,
    method: str = "auto",
) -> Tracker:
    """Calibrate a device-free tracker deterministically.

    Parameters
    ----------
    nodes
        `Nodes`, or a DataFrame or path with the columns `node`, `x_m` and `y_m`.
    empty
        Link RSSI in dBm while the site is empty: `Frames`, or a DataFrame or path that `read_links` accepts.
    walk
        Link RSSI while a person walks through the site, in the same forms. It requires `positions`.
    positions
        The ground truth of `walk`: `Positions`, or a DataFrame or path with `time_s`, `x_m` and `y_m`.
    method
        "auto", or "reference" for the SVM probability map of Viani et al., which requires a walk.

    Returns
    -------
    Tracker

    Raises
    ------
    TypeError
        If an argument has another type.
    InputError
        If the data are invalid or insufficient.
    """
    if method not in METHODS:
        raise InputError(f"unknown method {method!r}; choose from {', '.join(METHODS)}")
    if (walk is None) != (positions is None):
        raise InputError("walk and positions must be given together")
    nodes = convert_to_nodes(nodes)
    empty = convert_to_frames(empty, nodes, "empty")
    walk = None if walk is None else convert_to_frames(walk, nodes, "walk")
    positions = None if positions is None else convert_to_positions(positions)
    max_frames = max(MAX_RSSI_VALUES // max(len(empty.links), 1), 1)
    empty = empty[-max_frames:]  # the most recent baselines are the most relevant
    calibration_checks.check_recording(nodes, empty, "the empty recording")
    empty = empty.mask_sentinels()
    calibration_checks.check_empty_recording(empty)
    calibration_checks.check_nodes(nodes)
    model: SiteModel | ReferenceSvm
    with threadpool_limits(1):  # so that rounding does not depend on the core count
        if walk is not None and positions is not None:
            calibration_checks.check_recording(nodes, walk, "the walk")
            site_model, model, validation_error_m = _fit_with_walk(
                nodes, empty, walk.mask_sentinels(), positions, method
            )
        elif method == "reference":
            raise InputError("the reference method needs a walk")
        else:
            site_model = fit_empty_site(nodes, empty, np.empty((0, 2)))
            model = site_model
            validation_error_m = None
        error_m = simulate_error_m(site_model) if validation_error_m is None else validation_error_m
    report = Report(
        error_m, validation_error_m is not None, find_weak_links(empty), compute_blind_map(site_model, model.grid)
    )
    return Tracker(nodes, model, report, empty.simulated or (walk is not None and walk.simulated))


def _fit_with_walk(
    nodes: Nodes, empty: Frames, walk: Frames, positions: Positions, method: str
) -> tuple[SiteModel, SiteModel | ReferenceSvm, float | None]:
    """Return the site model, the model of `method`, and its cross-validated error, or None if it has none."""
    if not set(walk.links) & set(empty.links):
        raise InputError("the walk has none of the empty recording's links; record both on the same channels")
    single_person_walk, xy_m = calibration_checks.select_single_person_frames(
        nodes, walk, positions, is_required=method != "reference"
    )
    if not len(
        single_person_walk
    ):  # the reference method can be fitted to two people, but the error is defined for one
        return fit_empty_site(nodes, empty, xy_m), fit_reference(nodes, empty, walk, positions), np.nan
    if offset_s := estimate_clock_offset_s(nodes, single_person_walk.select_links(empty.links), xy_m):
        message = f"the walk's positions are taken to be {format_time_offset(offset_s)}, which matches its RSSI"
        warnings.warn(message, InputWarning, stacklevel=3)
        positions = replace(positions, time_s=positions.time_s + offset_s)
        single_person_walk, xy_m = calibration_checks.select_single_person_frames(nodes, walk, positions)
    single_person_walk = single_person_walk.select_links(empty.links)
    site_model = fit_attenuation_model(fit_empty_site(nodes, empty, xy_m), single_person_walk.rssi_dbm, xy_m)

    def fit_fold(training_frames: Frames, training_xy_m: Float64Array) -> FeedFunction:
        if method == "reference":
            return (
                fit_reference(nodes, empty, training_frames, Positions(training_frames.time_s, training_xy_m))
                .start()
                .feed
            )
        return FilterSession(fit_position_models(site_model, training_frames.rssi_dbm, training_xy_m)).feed

    model = (
        fit_reference(nodes, empty, walk, positions)
        if method == "reference"
        else fit_position_models(site_model, single_person_walk.rssi_dbm, xy_m)
    )
    if method == "auto" and group_by_position(xy_m).max() + 1 < _MIN_DISTINCT_POSITIONS:
        return site_model, model, None  # the test folds would repeat the training folds' positions
    return site_model, model, cross_validate_error_m(single_person_walk, xy_m, model.grid, fit_fold)
