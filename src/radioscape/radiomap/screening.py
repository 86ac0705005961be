"""Detection of survey data that does not depend on position: stale scans and carried transmitters."""

import warnings
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from radioscape.errors import InputWarning
from radioscape.radiomap.field import sum_by_group
from radioscape.radiomap.rssi import validate_scans
from radioscape.radiomap.survey import Survey, as_rssi_matrix

_MAX_STALE_OFFSET_M = 1.0  # a repeat this close to the original scan is still correctly labeled
_MIN_UNIQUE_READINGS = 5  # integer RSSIs of fewer transmitters repeat by chance
_MIN_THROTTLED_READINGS = 3
_MIN_THROTTLED_FRACTION = 0.3  # of position changes; chance repeats of 3 readings are far rarer

_MIN_POSITION_COUNT = 8
_MIN_ROOM_COUNT = 5
_ROOMS_EXTENT_M = 15.0  # assumed for that many rooms, which have no coordinates
_MIN_DETECTED_FRACTION = 0.3  # of positions, so that a device carried on one of three walks is found
_MAX_CARRIED_STD_DB = 5.0  # fading and body shadowing at a constant distance
_UBIQUITOUS_FRACTION = 0.8  # below this, a fixed transmitter can look uniform, so the next two limits also apply
_MAX_PARTIAL_STD_DB = 3.5
_MIN_PARTIAL_DBM = -50.0
_MAX_STD_RATIO = 0.5  # to the median standard deviation of the strongest other transmitters
_REFERENCE_COUNT = 7
_RSSI_AT_1_M_DBM = -20.0  # 20 dBm EIRP less the free-space loss at 2.4 GHz
_PATH_LOSS_EXPONENT = 3.0  # indoors (ITU-R P.1238)
_MIN_CARRIED_DBM = -60.0  # a distant transmitter is also uniform, but weaker
_MIN_CARRIED_HZ = 2.4e9  # broadcast and cellular transmitters below this are strong at a distance


def screen_survey(survey: Survey) -> Survey:
    """Return the survey that a map is built from, with an `InputWarning` for each kind of data that is excluded.

    Transmitter aliases are merged, stale scans are removed, and `carried_transmitters` is set.

    Raises
    ------
    InputError
        If a reading is positive and implausible as dBm.
    """
    scans = validate_scans(survey.scans)
    survey = replace(
        survey, scans=replace(scans, rssi_matrix=as_rssi_matrix(scans.rssi_matrix))
    ).merge_transmitter_aliases()
    survey = _remove_stale_scans(survey)
    survey = replace(survey, carried_transmitters=find_carried_transmitters(survey))
    _warn_carried_transmitters(survey)
    return survey


def _remove_stale_scans(survey: Survey) -> Survey:
    """Return the survey without the scans of `find_stale_scans`, with an `InputWarning` if there are any."""
    if not (is_stale := find_stale_scans(survey)).any():
        return survey
    message = (
        f"{is_stale.sum():,} of {len(survey):,} scans repeat the previous scan exactly at another position, as"
        f" throttled or cached scans do, and are left out; the first is scan {is_stale.argmax() + 1:,}"
    )
    warnings.warn(message, InputWarning, stacklevel=2)
    return survey[~is_stale]


def _warn_carried_transmitters(survey: Survey) -> None:
    """Issue an `InputWarning` for each of `survey.carried_transmitters`."""
    for name in survey.carried_transmitters:
        message = (
            f"transmitter {name!r} is equally strong everywhere, so it was carried with the surveyor;"
            " it is left out of fixes, coverage and best servers"
        )
        warnings.warn(message, InputWarning, stacklevel=2)


def find_stale_scans(survey: Survey) -> NDArray[np.bool_]:
    """Return a mask of the scans that repeat their device's previous scan, away from where it was first recorded."""
    scans = survey.scans
    is_stale = np.zeros(len(survey), np.bool_)
    if len(survey) < 2:
        return is_stale
    device = np.zeros(len(survey), np.intp) if scans.device is None else np.unique_inverse(scans.device)[1]
    has_times = scans.time_s is not None and np.isfinite(scans.time_s).all()
    order = np.lexsort([scans.time_s, device] if has_times and scans.time_s is not None else [device])
    # Equal scans have equal random projections, and unequal ones almost surely do not.
    checksum = (scans.rssi_matrix @ np.random.default_rng(0).random(len(scans.transmitters)))[order]
    is_repeat = np.append(False, (np.diff(checksum) == 0) & (np.diff(device[order]) == 0))
    original = np.maximum.accumulate(np.where(is_repeat, 0, np.arange(len(order))))

    points = survey.points[order]
    offset_m = np.hypot(*(points.xy_m - points.xy_m[original]).T)
    is_displaced = (offset_m > _MAX_STALE_OFFSET_M) | (points.zone != points.zone[original])
    reading_count = np.diff(scans.rssi_matrix.indptr)[order]
    has_moved = np.append(False, np.diff(points.find_unique()[1]) != 0) & (reading_count >= _MIN_THROTTLED_READINGS)
    is_throttled = (is_repeat & has_moved).sum() >= max(_MIN_THROTTLED_FRACTION * has_moved.sum(), 3)
    is_stale[order] = is_displaced & (
        reading_count >= (_MIN_THROTTLED_READINGS if is_throttled else _MIN_UNIQUE_READINGS)
    )
    return is_stale


def find_carried_transmitters(survey: Survey) -> tuple[str, ...]:
    """Return the transmitters whose RSSI is too strong and too uniform for a fixed position, while others vary."""
    points, position_index = survey.points.find_unique()
    min_count = _MIN_POSITION_COUNT if survey.has_coordinates else _MIN_ROOM_COUNT
    rssi_matrix = survey.scans.rssi_matrix
    mean_dbm = sum_by_group(position_index, rssi_matrix).tocsc()
    mean_dbm.data /= sum_by_group(position_index, rssi_matrix.astype(bool)).tocsc().data
    position_count = np.diff(mean_dbm.indptr)
    columns = np.flatnonzero(position_count >= (min_count + 1) // 2)
    slices = [slice(*mean_dbm.indptr[column : column + 2]) for column in columns]
    std_db = np.array([mean_dbm.data[rows].std() for rows in slices])
    strongest_first = np.lexsort([std_db, -np.array([mean_dbm.data[rows].max() for rows in slices])])

    names = []
    is_common = position_count[columns] >= max(min_count, _MIN_DETECTED_FRACTION * len(points))
    for index in np.flatnonzero(is_common & (std_db <= _MAX_CARRIED_STD_DB)):
        column = columns[index]
        median_dbm = np.median(mean_dbm.data[slices[index]])
        reference_indices = strongest_first[strongest_first != index][:_REFERENCE_COUNT]
        is_low_band = survey.frequency_hz is not None and survey.frequency_hz[column] < _MIN_CARRIED_HZ
        if median_dbm < _MIN_CARRIED_DBM or is_low_band or not len(reference_indices):
            continue
        is_partial = position_count[column] < _UBIQUITOUS_FRACTION * len(points)
        if is_partial and (std_db[index] > _MAX_PARTIAL_STD_DB or median_dbm < _MIN_PARTIAL_DBM):
            continue
        max_range_m = 10 ** ((_RSSI_AT_1_M_DBM - median_dbm) / (10 * _PATH_LOSS_EXPONENT))
        extent_m = _ROOMS_EXTENT_M
        if survey.has_coordinates:
            xy_m = points.xy_m[mean_dbm.indices[slices[index]]]
            extent_m = float(np.hypot(*np.ptp(np.quantile(xy_m, [0.05, 0.95], axis=0), axis=0)))
        if extent_m > 2 * max_range_m and std_db[index] < _MAX_STD_RATIO * np.median(std_db[reference_indices]):
            names.append(survey.scans.transmitters[column])
    return tuple(names)
