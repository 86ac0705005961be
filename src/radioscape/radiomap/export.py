"""Conversion of points, fixes and map grids to table columns, and GeoJSON (RFC 7946) output."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from radioscape._core.arrays import Float64Array
from radioscape._core.csv_output import OutputColumn, OutputTable, iter_row_batches
from radioscape._core.filesystem import write_atomically
from radioscape.errors import InputError
from radioscape.radiomap.grid import Coverage, MapGrid, PredictFunction, mask_undetected_rssi, predict_in_batches
from radioscape.radiomap.results import Fixes
from radioscape.radiomap.survey import Origin, Points, Survey

METER_DECIMALS = 3
DEGREE_DECIMALS = 8  # about 1 mm
RSSI_DECIMALS = 2
MAX_GRID_VALUES = 30_000_000  # cells times transmitters
_GEOJSON_START = b'{"type":"FeatureCollection","features":['
_EMITTER_COLUMNS = frozenset(b"latitude longitude transmitter x_m y_m floor building radius_m simulated".split())
_MAX_HEADER_BYTES = 4096  # the identifying columns come first
_UNIT_SQUARE_RING = np.array([(-0.5, -0.5), (0.5, -0.5), (0.5, 0.5), (-0.5, 0.5), (-0.5, -0.5)])  # counterclockwise


def build_zone_columns(points: Points) -> list[OutputColumn]:
    """Return the `floor`, `building` and `room` columns, omitting any that is empty in every zone."""
    names = {key: [zone.to_dict()[key] for zone in points.zones] for key in ("floor", "building", "room")}
    return [
        OutputColumn(key, np.array([*values, ""], object)[points.zone]) for key, values in names.items() if any(values)
    ]


def build_point_columns(points: Points) -> list[OutputColumn]:
    """Return the `x_m`, `y_m` and zone columns."""
    x_m, y_m = points.xy_m.T
    return [
        OutputColumn("x_m", x_m, METER_DECIMALS),
        OutputColumn("y_m", y_m, METER_DECIMALS),
        *build_zone_columns(points),
    ]


def build_degree_columns(points: Points, origin: Origin | None) -> list[OutputColumn]:
    """Return the `latitude` and `longitude` columns, or no columns if `origin` is None."""
    if origin is None:
        return []
    latitude_deg, longitude_deg = origin.to_degrees(points.xy_m)
    return [
        OutputColumn("latitude", latitude_deg, DEGREE_DECIMALS),
        OutputColumn("longitude", longitude_deg, DEGREE_DECIMALS),
    ]


def build_rssi_columns(
    transmitters: Sequence[str], values: NDArray[np.floating[Any]], decimals: int = RSSI_DECIMALS
) -> list[OutputColumn]:
    """Return one column per transmitter from `values` of shape (rows, transmitters)."""
    return [OutputColumn(name, column, decimals) for name, column in zip(transmitters, values.T, strict=True)]


def build_fix_columns(fixes: Fixes, survey: Survey | None) -> list[OutputColumn]:
    """Return the columns of `locate`. They depend on the map alone, not on which scans were located."""
    probability_columns = [OutputColumn("probability", fixes.zone_probability, 3)]
    has_rooms = any(zone.room for zone in fixes.points.zones)
    has_coordinates = survey.has_coordinates if survey else not (has_rooms and np.isnan(fixes.points.xy_m).all())
    if not has_coordinates:
        return build_zone_columns(fixes.points) + probability_columns
    return [
        *build_point_columns(fixes.points),
        OutputColumn("radius_m", fixes.radius_m, METER_DECIMALS),
        *build_degree_columns(fixes.points, survey.origin if survey else None),
        *probability_columns * has_rooms,
    ]


def build_emitter_columns(survey: Survey, points: Points, radius_m: Float64Array) -> list[OutputColumn]:
    """Return the name, position and radius columns, with one row per transmitter of `survey`."""
    name_column = OutputColumn("transmitter", survey.scans.transmitters)
    return [name_column, *build_point_columns(points), OutputColumn("radius_m", radius_m, METER_DECIMALS)]


def build_simulated_columns(survey: Survey, row_count: int) -> list[OutputColumn]:
    """Return the `simulated` column if `survey` is simulated, otherwise no columns."""
    return [OutputColumn("simulated", ["true"] * row_count)] * survey.simulated


def build_grid_table(predict: PredictFunction, grid: MapGrid, transmitters: Sequence[str]) -> list[OutputColumn]:
    """Return one row per cell: position, coverage, and the RSSI of each transmitter that is likely to be detected."""
    if len(grid.centers) * len(transmitters) > MAX_GRID_VALUES:
        size_text = (
            f"{len(grid.centers):,} cells of {len(transmitters):,} transmitters exceed {MAX_GRID_VALUES:,} values"
        )
        raise InputError(f"{size_text}; choose a larger --cell, or fewer transmitters or floors")
    coverages = []
    rssi_batches = []
    for levels in predict_in_batches(predict, grid.centers, transmitters):
        coverages.append(Coverage.from_levels(levels))
        rssi_batches.append(mask_undetected_rssi(levels))
    coverage = Coverage.concatenate(coverages)
    columns = [
        *build_point_columns(grid.centers),
        OutputColumn("best_server", np.array([*transmitters, ""], object)[coverage.best_server]),
        OutputColumn("strongest_dbm", coverage.strongest_dbm, RSSI_DECIMALS),
        OutputColumn("uncertainty_db", coverage.uncertainty_db, RSSI_DECIMALS),
    ]
    reserved_names = {column.name for column in columns} | {"latitude", "longitude", "simulated"}
    names = [f"{name} (transmitter)" if name in reserved_names else name for name in transmitters]
    return columns + build_rssi_columns(names, np.concatenate(rssi_batches))


def is_export_file(path: Path) -> bool:
    """Return whether `path` starts like an exported grid or table of transmitters, in CSV or GeoJSON."""
    with path.open("rb") as file:
        header = file.readline(_MAX_HEADER_BYTES)
    names = set(header.strip().split(b","))
    is_grid = {b"best_server", b"strongest_dbm", b"uncertainty_db"} <= names
    is_emitter_table = {b"transmitter", b"radius_m"} <= names <= _EMITTER_COLUMNS
    return is_grid or is_emitter_table or header == _GEOJSON_START + b"\n"


def write_geojson(
    path: Path, table: OutputTable, xy_m: Float64Array, origin: Origin, cell_m: float | None = None
) -> None:
    """Write one feature per row of `table`: a square of side `cell_m` centered on `xy_m`, or else a point.

    Missing values are omitted from the properties, and a row with no position has a null geometry.
    """
    features = zip(_iter_geometries(xy_m, origin, cell_m), _iter_properties(table), strict=True)
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        file.write(_GEOJSON_START)
        for index, (geometry, properties) in enumerate(features):
            feature = {"type": "Feature", "geometry": geometry, "properties": properties}
            file.write((b",\n" if index else b"\n") + orjson.dumps(feature))
        file.write(b"\n]}\n")


def _iter_geometries(xy_m: Float64Array, origin: Origin, cell_m: float | None) -> Iterator[dict[str, Any] | None]:
    offsets_m = _UNIT_SQUARE_RING * cell_m if cell_m else np.zeros((1, 2))
    latitude_deg, longitude_deg = origin.to_degrees((xy_m[:, None] + offsets_m).reshape(-1, 2))
    if (np.abs(latitude_deg) > 90).any():
        raise InputError("with this origin the map extends past a pole")
    corners_deg = np.column_stack([longitude_deg, latitude_deg]).reshape(len(xy_m), len(offsets_m), 2)
    # Clip cells at the antimeridian; otherwise they would be rendered spanning all longitudes.
    center_deg = origin.to_degrees(xy_m)[1][:, None]
    crosses_antimeridian = np.abs(corners_deg[..., 0] - center_deg) > 180
    corners_deg[..., 0] = np.where(crosses_antimeridian, np.copysign(180, center_deg), corners_deg[..., 0])
    for corners, is_missing in zip(corners_deg.round(DEGREE_DECIMALS), np.isnan(xy_m[:, 0]), strict=True):
        geometry_type, coordinates = ("Polygon", [corners.tolist()]) if cell_m else ("Point", corners[0].tolist())
        yield None if is_missing else {"type": geometry_type, "coordinates": coordinates}


def _iter_properties(table: OutputTable) -> Iterator[dict[str, Any]]:
    for batch in iter_row_batches(table):
        rows: list[dict[str, Any]] = [{} for _ in batch[0].values]
        for column in batch:
            values = np.asarray(column.values, object) if column.decimals is None else column.round_values()
            valid_rows = np.flatnonzero(values != "" if column.decimals is None else np.isfinite(values))
            for row, value in zip(valid_rows.tolist(), values[valid_rows].tolist(), strict=True):
                rows[row][column.name] = value
        yield from rows
