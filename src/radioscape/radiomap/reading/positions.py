"""Parsing of row positions, their conversion to common zones and one origin, and detection of outliers.

One position outlier, from a GPS glitch or a typing error, would degrade every fix.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Self

import numpy as np
from numpy.typing import NDArray

from radioscape._core.arrays import Float64Array, IndexArray
from radioscape.errors import InputError
from radioscape.radiomap.reading.columns import ColumnLayout
from radioscape.radiomap.reading.names import make_zone_key, make_zone_sort_key, read_names
from radioscape.radiomap.survey import Origin, Points, Survey, Zone
from radioscape.tables import DEGREES, METERS, Table, TableColumn, format_names, parse_number_matrix, parse_numbers
from radioscape.tables.table import group_by, group_keys, make_name_key
from radioscape.tables.values import MAX_COORDINATE_M

_MAX_DEVIATION_DEG = 5  # from the median latitude and longitude
_MAX_OUTLIER_FRACTION = 0.1  # of rows; more rows beyond that deviation are an error
_RADIUS_QUANTILE = 0.9  # of the distances from a building's median position; defines the building's radius
_OUTLIER_RADII = 10
_MIN_OUTLIER_DISTANCE_M = 100.0
_REQUIRED_COMMON_FEATURES: dict[str, Callable[["RowPositions"], bool]] = {
    "coordinates": lambda positions: not np.isnan(positions.coordinates).all(),
    "latitude and longitude": lambda positions: positions.in_degrees,
    "floors": lambda positions: any(zone.floor for zone in positions.zones),
    "buildings": lambda positions: any(zone.building for zone in positions.zones),
}


@dataclass(frozen=True)
class RowPositions:
    """The position of each row of a table."""

    coordinates: Float64Array  # (rows, 2): x and y in meters, or latitude and longitude; NaN if missing
    in_degrees: bool
    zone: IndexArray
    zones: list[Zone]
    is_valid: NDArray[np.bool_]

    def __getitem__(self, rows: IndexArray | NDArray[np.bool_]) -> Self:
        if rows.dtype == np.bool_:
            return self if rows.all() else self[rows.nonzero()[0]]
        coordinates = self.coordinates.take(rows, 0)
        return replace(self, coordinates=coordinates, zone=self.zone[rows], is_valid=self.is_valid[rows])


def read_row_positions(table: Table, layout: ColumnLayout, rooms_only: bool = False) -> RowPositions:
    """Parse each row's coordinates and zone, or its room if there are no coordinates or `rooms_only` is set."""
    pair = None if rooms_only else _find_coordinate_columns(table, layout)
    if pair is None and layout.room is None:
        header = table.format_header()
        expected = "a room column" if rooms_only else "x_m and y_m, latitude and longitude, or room"
        raise table.make_error(f"there are no positions: it needs {expected}, but the columns are {header}")
    name_columns = [
        read_names(table, column) for column in (layout.building, layout.floor, None if pair else layout.room)
    ]
    first_rows, zone = group_by(*(codes for _, codes in name_columns))
    zones = [Zone(*(names[codes[row]] for names, codes in name_columns)) for row in first_rows]
    if pair is None:
        has_room = np.array([bool(candidate.room) for candidate in zones], np.bool_)
        return RowPositions(np.full((len(table), 2), np.nan), False, zone, zones, has_room[zone])

    coordinates, in_degrees = _parse_coordinates(table, pair, is_geographic=pair[0] != layout.x)
    is_valid = ~np.isnan(coordinates[:, 0])
    buildings_with_floors = {candidate.building for candidate in zones if candidate.floor}
    lacks_floor = np.array(
        [not candidate.floor and candidate.building in buildings_with_floors for candidate in zones], np.bool_
    )
    if (is_floor_missing := lacks_floor[zone] & is_valid).any():
        raise table.make_error(
            "a floor is needed here, as in the other rows", int(is_floor_missing.argmax()), layout.floor
        )
    return RowPositions(coordinates, in_degrees, zone, zones, is_valid)


def _find_coordinate_columns(table: Table, layout: ColumnLayout) -> tuple[TableColumn, TableColumn] | None:
    """Return the two coordinate columns, or None if they are absent, or are empty and there is a room column."""
    pairs = [
        (first, second)
        for first, second in ((layout.x, layout.y), (layout.latitude, layout.longitude))
        if first and second
    ]
    if nonempty_pair := next(
        (pair for pair in pairs if (parse_numbers(table, pair[0], {}, strict=False) > -np.inf).any()), None
    ):
        return nonempty_pair
    counterparts = (
        (layout.x, "y_m"),
        (layout.y, "x_m"),
        (layout.latitude, "longitude"),
        (layout.longitude, "latitude"),
    )
    for column, missing_name in counterparts if not pairs else ():
        if column:
            raise table.make_error(f"there is no {missing_name} column to go with this one", column=column)
    return None if layout.room or not pairs else pairs[0]


def _parse_coordinates(
    table: Table, pair: tuple[TableColumn, TableColumn], is_geographic: bool
) -> tuple[Float64Array, bool]:
    in_degrees = is_geographic and not any(column.unit in METERS for column in pair)
    values = parse_number_matrix(table, pair, DEGREES if in_degrees else METERS)

    def reject_cells(is_invalid: NDArray[np.bool_], error_message: str) -> None:
        if is_invalid.any():
            row, axis = np.argwhere(is_invalid)[0].tolist()
            raise table.make_error(error_message, row, pair[axis])

    if (is_empty := np.isnan(values)).any():
        reject_cells(is_empty & ~is_empty[:, ::-1], "a coordinate is needed here")
    reject_cells((values > MAX_COORDINATE_M) | (values < -MAX_COORDINATE_M), "{cell} is too large for a coordinate")
    if in_degrees:
        valid_values = values[~np.isnan(values[:, 0]) & values.any(axis=1)]
        if len(valid_values) and (np.abs(valid_values) > 360).any(axis=1).mean() > 0.5:
            table.warn("latitude and longitude are too large for degrees, and are read as meters north and east")
            return values[:, ::-1], False
        reject_cells(
            np.abs(values) > [90, 360], "{cell} is out of range for degrees; name columns in meters x_m and y_m"
        )
        values[~values.any(axis=1)] = np.nan  # GPS receivers write 0, 0 until they have a fix
        if len(valid_values):
            deviation_deg = np.abs((values - np.quantile(valid_values, 0.5, axis=0, method="lower") + 180) % 360 - 180)
            is_distant = deviation_deg > _MAX_DEVIATION_DEG
            outlier_rows = np.flatnonzero(is_distant.any(1))
            if len(outlier_rows) > _MAX_OUTLIER_FRACTION * len(valid_values):
                reject_cells(
                    is_distant, "{cell} is too far from the other rows for one map; name columns in meters x_m and y_m"
                )
            elif len(outlier_rows):
                table.warn(
                    f"a position over {_MAX_DEVIATION_DEG}° from the others is treated as a faulty fix",
                    int(outlier_rows[0]),
                )
                values[outlier_rows] = np.nan
        return values, True
    return (values[:, ::-1] if is_geographic else values), False


def concatenate_positions(names: Sequence[str], tables: Sequence[RowPositions]) -> tuple[Points, Origin | None]:
    """Return the positions of `tables` with common zones and one origin. `names` are their file names, for errors."""
    for feature, has_feature in _REQUIRED_COMMON_FEATURES.items() if len(tables) > 1 else ():
        feature_flags = [has_feature(positions) for positions in tables]
        if any(feature_flags) and not all(feature_flags):
            other_name = names[feature_flags.index(True)]
            file_name = names[feature_flags.index(False)]
            raise InputError(f"{file_name}: it cannot be joined to {other_name}, since only that has {feature}")

    all_zones = [zone for positions in tables for zone in positions.zones]
    zone_offsets = [0, *accumulate(len(positions.zones) for positions in tables)]
    first_indices, merged_codes = group_keys(map(make_zone_key, all_zones))
    zone = merged_codes[
        np.concatenate([positions.zone + zone_offsets[index] for index, positions in enumerate(tables)])
    ]
    used_zones = sorted(
        np.bincount(zone).nonzero()[0].tolist(), key=lambda index: make_zone_sort_key(all_zones[first_indices[index]])
    )
    rank = np.zeros(len(first_indices), np.int32)
    rank[used_zones] = np.arange(len(used_zones))

    coordinates = np.concatenate([positions.coordinates for positions in tables])
    origin = None
    if tables[0].in_degrees:
        origin = Origin(*np.quantile(coordinates, 0.5, axis=0, method="lower").round(6).tolist())
        coordinates = origin.to_meters(*coordinates.T)
    return Points(coordinates, rank[zone], tuple(all_zones[first_indices[index]] for index in used_zones)), origin


def read_points_in_survey_frame(table: Table, layout: ColumnLayout, like: Survey) -> Points:
    """Return each row's position in the zones and coordinate frame of the survey `like`."""
    zones = like.points.zones
    if like.has_coordinates:
        layout = replace(layout, room=None)
    positions = read_row_positions(table, layout, rooms_only=not like.has_coordinates)
    if not positions.is_valid.all():
        raise table.make_error("a position is needed here", int(positions.is_valid.argmin()))
    if positions.in_degrees and like.origin is None:
        raise table.make_error("the survey has no latitude and longitude; give x_m and y_m")

    # A zone field that the survey lacks is ignored. One that the table lacks must be unambiguous.
    columns = {"building": layout.building, "floor": layout.floor, "room": layout.room}
    survey_fields = [field for field in columns if any(zone.to_dict()[field] for zone in zones)]

    table_fields = [field for field in survey_fields if columns[field]]

    def make_key(zone: Zone) -> tuple[str, ...]:
        return tuple(make_name_key(zone.to_dict()[field]) for field in table_fields)

    zones_by_prefix: dict[tuple[str, ...], list[int]] = {}  # zone indices for each prefix of the key
    for index, survey_zone in enumerate(zones):
        zone_key = make_key(survey_zone)
        for prefix_length in range(len(table_fields) + 1):
            zones_by_prefix.setdefault(zone_key[:prefix_length], []).append(index)

    def list_names(field: str, prefix: tuple[str, ...]) -> list[str]:
        return list(dict.fromkeys(zones[index].to_dict()[field] for index in zones_by_prefix[prefix]))

    def find_zone(requested: Zone, row: int) -> int:
        zone_key = make_key(requested)
        for prefix_length, field in enumerate(table_fields):
            if zone_key[: prefix_length + 1] not in zones_by_prefix:
                valid_names = format_names(list_names(field, zone_key[:prefix_length]))
                raise table.make_error(
                    f"the survey has no {field} {{cell}} there, only {valid_names}", row, columns[field]
                )
        for field in survey_fields:
            if len(matches := list_names(field, zone_key)) > 1:
                raise table.make_error(f"a {field} column is needed, since the survey has {format_names(matches)}")
        return zones_by_prefix[zone_key][0]

    first_rows = group_by(positions.zone)[0].tolist()
    zone = np.array(
        [find_zone(requested, row) for requested, row in zip(positions.zones, first_rows, strict=True)], np.int32
    )
    xy_m = (
        like.origin.to_meters(*positions.coordinates.T)
        if like.origin and positions.in_degrees
        else positions.coordinates
    )
    return Points(np.ascontiguousarray(xy_m), zone[positions.zone], zones)


def find_position_outliers(survey: Survey) -> NDArray[np.bool_]:
    """Return a mask of the scans that are far outside their building, but whose RSSI matches a position inside it."""
    is_distant = _find_distant_scans(survey)
    if not is_distant.any():
        return is_distant
    inliers = survey.scans.rssi_matrix[~is_distant]
    outliers = survey.scans.rssi_matrix[is_distant].tocoo()
    min_dbm = np.full(inliers.shape[1], np.inf)
    np.minimum.at(min_dbm, inliers.indices, inliers.data)
    is_in_range = outliers.data >= min_dbm[outliers.col]
    in_range_counts, reading_counts = (
        np.bincount(rows, minlength=outliers.shape[0]) for rows in (outliers.row[is_in_range], outliers.row)
    )
    is_distant[is_distant.nonzero()] = 2 * in_range_counts > reading_counts
    return is_distant


def _find_distant_scans(survey: Survey) -> NDArray[np.bool_]:
    if not math.hypot(*map(np.ptp, survey.points.xy_m.T)) > _MIN_OUTLIER_DISTANCE_M:  # also true for NaN coordinates
        return np.zeros(len(survey), np.bool_)
    points, position_index = survey.points.find_unique()
    building = np.unique([zone.building for zone in points.zones], return_inverse=True)[1][points.zone]
    is_distant = np.zeros(len(points), np.bool_)
    for building_index in np.unique(building):
        xy_m = points.xy_m[building == building_index]
        distance_m = np.hypot(*(xy_m - np.median(xy_m, 0)).T)
        radius_m = np.quantile(distance_m, _RADIUS_QUANTILE, method="higher")
        is_distant[building == building_index] = distance_m > max(_OUTLIER_RADII * radius_m, _MIN_OUTLIER_DISTANCE_M)
    return is_distant[position_index]
