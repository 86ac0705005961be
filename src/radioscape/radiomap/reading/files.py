"""The public readers of surveys, scans and points."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Unpack

import numpy as np

from radioscape._core.arrays import IndexArray
from radioscape.errors import InputError, InputWarning, make_type_error
from radioscape.radiomap.reading import logs
from radioscape.radiomap.reading.columns import EXPECTED_COLUMN_KEYS, find_layout, resolve_rssi_column
from radioscape.radiomap.reading.layers import match_survey_names
from radioscape.radiomap.reading.logs import reject_mqtt_messages, reject_url
from radioscape.radiomap.reading.positions import (
    concatenate_positions,
    find_position_outliers,
    read_points_in_survey_frame,
    read_row_positions,
)
from radioscape.radiomap.reading.readings import concatenate_readings, read_readings
from radioscape.radiomap.survey import Points, Scans, Survey
from radioscape.tables import Table, TableInput, TableOptions, load_source, read_table


def read_survey(
    *paths: TableInput,
    missing_dbm: float | None = None,
    sheet: str | None = None,
    is_addition: bool = False,
    rssi_format: str = "dbm",
    **options: Unpack[TableOptions],
) -> Survey:
    """Read one survey from one or more files.

    Parameters
    ----------
    *paths
        Tables, logs or DataFrames. `-` is standard input.
    missing_dbm
        A value that means "not detected", besides the default sentinels.
    sheet
        The worksheet to read from a workbook.
    is_addition
        Whether it extends another survey, and so need not be sufficient for a map.
    rssi_format
        What positive values are: `dbm`, `unsigned-dbm`, `percent` or `percent-nmcli`.
    **options
        `decimal` and `time_format`: see `radioscape.tables.TableOptions`.

    Returns
    -------
    Survey
    """
    if not paths:
        raise InputError("no survey file was given")
    names = []
    positions_by_file = []
    readings_by_file = []
    row_numbers_by_file = []
    simulated = False
    for path in paths:
        table = _load_table(path, sheet, options).drop_empty_rows()
        if not len(table):
            raise table.make_error("there are no measurements below the header")
        layout = resolve_rssi_column(table, find_layout(table))
        row_positions = read_row_positions(table, layout)
        table_readings = read_readings(table, layout, missing_dbm, rssi_format)
        scan_positions = row_positions[table_readings.first_row]
        if not scan_positions.is_valid.any():
            raise table.make_error("no scan has a position")
        if len(unpositioned_rows := table_readings.first_row[~scan_positions.is_valid]):
            table.warn(
                f"scans with no position are left out: {len(unpositioned_rows)}, of which this is the first",
                unpositioned_rows[0],
            )
        simulated |= table.is_simulated()
        names.append(table.name)
        positions_by_file.append(scan_positions)
        readings_by_file.append(table_readings)
        row_numbers_by_file.append(table.row_numbers[table_readings.first_row[scan_positions.is_valid]])

    points, origin = concatenate_positions(names, [positions[positions.is_valid] for positions in positions_by_file])
    scans, frequency_hz = concatenate_readings(readings_by_file)
    is_valid = np.concatenate([positions.is_valid for positions in positions_by_file])
    survey = Survey(points, scans if is_valid.all() else scans[is_valid], frequency_hz, origin, simulated)
    survey = _remove_position_outliers(survey, names, row_numbers_by_file)
    if not is_addition:
        survey.check_sufficient(", ".join(names))
    return survey


def read_scans(
    path: TableInput,
    missing_dbm: float | None = None,
    sheet: str | None = None,
    like: Survey | None = None,
    rssi_format: str = "dbm",
    **options: Unpack[TableOptions],
) -> Scans:
    """Read scans in file order. Every row of a wide table is a scan, even if it has no reading.

    Parameters
    ----------
    path
        A table, log or DataFrame. `-` is standard input.
    missing_dbm, sheet, rssi_format, **options
        As for `read_survey`.
    like
        A survey. Each transmitter gets that survey's name for the band in which it was detected.

    Returns
    -------
    Scans
    """
    if like is not None:
        _check_survey_type(like)
    table = _load_table(path, sheet, options)
    layout = resolve_rssi_column(table, find_layout(table))
    if layout.get_assigned_columns():  # a scan with no readings would still have a time or a position
        table = table.drop_empty_rows()
    elif len(table) and (is_empty := table.find_empty_rows())[-1]:  # a spreadsheet writes these for cleared rows
        first_empty_row = int(np.flatnonzero(~is_empty).max(initial=-1)) + 1
        table.warn("the rows from here on are empty, and are read as scans with no readings", first_empty_row)
    table_readings = read_readings(table, layout, missing_dbm, rssi_format)
    if not len(table):
        table.warn("there are no scans below the header")
    scans, _ = concatenate_readings([table_readings], like.scans.transmitters if like else ())
    return replace(scans, transmitters=match_survey_names(scans.transmitters, like)) if like else scans


def read_points(path: TableInput, like: Survey, sheet: str | None = None, **options: Unpack[TableOptions]) -> Points:
    """Read the positions at which to predict signal strengths, one per row.

    Parameters
    ----------
    path
        A table or DataFrame with `x_m` and `y_m` or latitude and longitude, and the survey's floors and buildings.
    like
        The survey whose zones and origin the points use, such as `RadioMap.survey`.
    sheet, **options
        As for `read_survey`.

    Returns
    -------
    Points
    """
    _check_survey_type(like)
    table = _load_table(path, sheet, options).drop_empty_rows()
    points = read_points_in_survey_frame(table, find_layout(table), like)
    if not len(points):
        table.warn("there are no points below the header")
    return points


def _check_survey_type(like: object) -> None:
    if not isinstance(like, Survey):
        raise make_type_error("like", "a Survey, such as RadioMap.survey", like)


def _remove_position_outliers(
    survey: Survey, names: Sequence[str], row_numbers_by_file: Sequence[IndexArray]
) -> Survey:
    """Return `survey` without position outliers, warning once per file. `row_numbers_by_file` is indexed by scan."""
    if not (is_outlier := find_position_outliers(survey)).any():
        return survey
    for name, row_numbers, outlier_mask in zip(
        names, row_numbers_by_file, np.split(is_outlier, np.cumsum(list(map(len, row_numbers_by_file)))), strict=False
    ):
        if outlier_mask.any():
            reason = "scans that lie far from the rest, yet detect the same transmitters, are left out"
            first_row = row_numbers[outlier_mask][0]
            message = f"{name}, row {first_row}: {reason}: {outlier_mask.sum()}, of which this is the first"
            warnings.warn(message, InputWarning, stacklevel=3)
    return survey[~is_outlier]


def _load_table(path: TableInput, sheet: str | None, options: TableOptions) -> Table:
    if not isinstance(path, str | Path):
        return read_table(path, EXPECTED_COLUMN_KEYS, sheet, **options)
    reject_url(path)
    source = load_source(path)
    if logs.is_find3(source):
        return replace(logs.read_find3(source), time_format=options.get("time_format"))
    if logs.is_ipin(source):
        return replace(logs.read_ipin(source), time_format=options.get("time_format"))
    if logs.is_wigle(source):
        source = logs.clean_wigle(source)
    else:
        reject_mqtt_messages(source)
    return read_table(source, EXPECTED_COLUMN_KEYS, sheet, **options)
