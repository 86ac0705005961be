"""Interpolation of each transmitter's RSSI between the surveyed positions."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from radioscape._core.arrays import Float64Array, IndexArray
from radioscape.errors import InputError
from radioscape.radiomap.interpolation.gridded import interpolate_dct, interpolate_mice
from radioscape.radiomap.interpolation.spatial import (
    average_by_position,
    interpolate_gp,
    interpolate_idw,
    interpolate_knn,
    interpolate_path_loss,
)
from radioscape.radiomap.survey import Points, Survey, make_transmitter_key

PlanarInterpolator = Callable[[Float64Array, Float64Array, Float64Array], Float64Array]
"""Maps unique positions (positions, 2), their RSSI (positions, transmitters) and query points (points, 2) to RSSI
(points, transmitters). NaN means not detected, and every input column has at least one value."""

_PLANAR_INTERPOLATORS: dict[str, PlanarInterpolator] = {
    "knn": interpolate_knn,
    "mice": interpolate_mice,
    "idw": interpolate_idw,
    "dct": interpolate_dct,
    "path-loss": interpolate_path_loss,
}
INTERPOLATORS = ("gp", *_PLANAR_INTERPOLATORS)


def interpolate(
    survey: Survey, points: Points, name: str, transmitters: Sequence[str] | None = None
) -> NDArray[np.float32]:
    """Interpolate the mean RSSI, given detection, at `points`.

    Parameters
    ----------
    survey
        The measurements.
    points
        The query positions, which must have the survey's zones.
    name
        One of `INTERPOLATORS`: "gp" (Gaussian process), "knn" (mean of the 5 nearest positions), "mice" (chained
        equations), "idw" (inverse distance weighting), "dct" (cosine basis) or "path-loss" (log-distance model).
    transmitters
        The transmitters' names. The default is all, in the survey's order.

    Returns
    -------
    numpy.ndarray
        RSSI in dBm of shape (points, transmitters). It is NaN where the survey has no data on the transmitter.

    Raises
    ------
    InputError
        If `name` or a transmitter is unknown.
    """
    if name not in INTERPOLATORS:
        raise InputError(f"there is no interpolator {name!r}; choose from {', '.join(INTERPOLATORS)}")
    columns = _find_columns(survey, transmitters)
    if name == "gp":
        return interpolate_gp(survey, points, columns)
    rssi_dbm = np.full((len(points), len(columns)), np.nan, np.float32)
    for zone in np.intersect1d(points.zone, survey.points.zone):
        xy_m, mean_dbm = average_by_position(survey[survey.points.zone == zone])
        is_detected = np.isfinite(mean_dbm).sum(0) > 0
        rows = np.flatnonzero(points.zone == zone)
        output_columns = np.flatnonzero(is_detected[columns])
        if len(output_columns):
            # MICE regresses each transmitter on the others, so it also needs those that were not requested.
            input_columns = np.flatnonzero(is_detected) if name == "mice" else np.unique(columns[output_columns])
            predicted_dbm = _PLANAR_INTERPOLATORS[name](
                xy_m, mean_dbm[:, input_columns], np.nan_to_num(points.xy_m[rows])
            )
            rssi_dbm[np.ix_(rows, output_columns)] = predicted_dbm[
                :, np.searchsorted(input_columns, columns[output_columns])
            ]
    return rssi_dbm


def _find_columns(survey: Survey, transmitters: Sequence[str] | None) -> IndexArray:
    if transmitters is None:
        return np.arange(len(survey.scans.transmitters))
    column_by_key = {make_transmitter_key(name): index for index, name in enumerate(survey.scans.transmitters)}
    for name in transmitters:
        if make_transmitter_key(name) not in column_by_key:
            raise InputError(f"the survey has no transmitter {name!r}")
    return np.array([column_by_key[make_transmitter_key(name)] for name in transmitters], np.intp)
