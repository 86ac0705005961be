"""Grids, coverage and GeoJSON."""

import json

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from radioscape._core.csv_output import OutputColumn
from radioscape.errors import InputError
from radioscape.radiomap import export
from radioscape.radiomap.grid import Coverage, build_grid
from radioscape.radiomap.results import Levels
from radioscape.radiomap.survey import Origin, Points, Scans, Survey


def make_survey(*xy_m):
    return Survey(Points.from_xy(np.array(xy_m)), Scans.from_dense(["a"], np.full((len(xy_m), 1), -50.0)))


def export_features(tmp_path, *arguments):
    export.write_geojson(tmp_path / "a.geojson", *arguments)
    collection = json.loads((tmp_path / "a.geojson").read_text())
    assert set(collection) == {"type", "features"}  # RFC 7946 has no "crs"
    return collection["features"]


def test_grid_cells_are_within_max_distance():
    survey = make_survey((0, 0), (20, 0), (0, 20))
    centers_m = build_grid(survey, [0], 0, cell_m=0.1, max_distance_m=2).centers.xy_m
    assert cdist(centers_m, survey.points.xy_m).min(1).max() <= 2
    assert len(centers_m) * 0.1**2 == pytest.approx(3 * np.pi * 2**2, rel=0.02)


@pytest.mark.parametrize("xy_m", [[(5, 5)], [(0, 0), (1, 0), (2, 0), (3, 0)], [(0, 0), (1, 1), (2, 0), (5e6, 4e6)]])
def test_grid_is_bounded_and_contains_all_positions(xy_m):
    grid = build_grid(make_survey(*xy_m), [0], 1000)
    assert len(grid.centers) < 1200
    assert cdist(xy_m, grid.centers.xy_m, "chebyshev").min(1).max() <= grid.cell_m / 2 + 1e-9


def test_rasterize_maps_y_to_rows():
    grid = build_grid(make_survey((0.5, 0.5), (3.5, 1.5)), [0], 0, cell_m=1, max_distance_m=0.1)
    image, extent = grid.rasterize(grid.centers.xy_m[:, 0], 0)
    np.testing.assert_equal(image, [[0.5, np.nan, np.nan, np.nan], [np.nan, np.nan, np.nan, 3.5]])
    assert extent == (0, 4, 0, 2)


def test_best_server_is_strongest_reliably_detected_transmitter():
    rssi_dbm = np.array([[-40, -60, -50], [-40, -60, np.nan], [-40, -60, -50]])
    detection_probability = np.array([[0.1, 1, 0.9], [0.01, 0.3, 0], [0.01, 0.02, 0]])
    coverage = Coverage.from_levels(Levels(rssi_dbm, np.full((3, 3), 2.0), detection_probability))
    assert coverage.best_server.tolist() == [2, 1, -1]
    np.testing.assert_allclose([coverage.strongest_dbm, coverage.uncertainty_db], [[-50, -60, np.nan], [2, 2, np.nan]])


def test_grid_table_has_unique_column_names_and_size_limit(monkeypatch):
    def predict(points, names):
        return Levels(*(np.tile(row, (len(points), 1)) for row in ([-50.0, -90.0], [1.0, 1.0], [1.0, 0.01])))

    grid = build_grid(make_survey((0, 0)), [0], 10)
    row = {column.name: column.values[0] for column in export.build_grid_table(predict, grid, ["best_server", "far"])}
    assert (row["best_server"], row["best_server (transmitter)"]) == ("best_server", -50)
    assert np.isnan(row["far"])
    monkeypatch.setattr(export, "MAX_GRID_VALUES", 3)
    with pytest.raises(InputError, match="--cell"):
        export.build_grid_table(predict, grid, ["a", "b"])


@pytest.mark.parametrize("longitude_deg", [10, 179.99999, -180])
def test_geojson_cell_is_closed_counterclockwise_ring(tmp_path, longitude_deg):
    [feature] = export_features(tmp_path, [OutputColumn("a", [1], 1)], np.zeros((1, 2)), Origin(60, longitude_deg), 10)
    [ring] = feature["geometry"]["coordinates"]
    east, north = (np.array(ring) - (longitude_deg, 60)).T
    assert ring[0] == ring[-1]
    assert east[:-1] @ north[1:] > east[1:] @ north[:-1]
    assert np.ptp(north) == pytest.approx(10 / 111_412, rel=1e-3)  # a degree of latitude at 60°
    assert np.abs(east).max() == pytest.approx(5 / 55_800, rel=1e-3)
    assert np.abs(ring).max() <= 180


def test_geojson_omits_missing_values(tmp_path):
    table = [OutputColumn("name", ["=a", ""]), OutputColumn("dbm", np.array([-50.123, np.nan], np.float32), 2)]
    located_feature, unlocated_feature = export_features(
        tmp_path, table, np.array([[0, 0], [np.nan, np.nan]]), Origin(1, 2)
    )
    assert located_feature["geometry"] == {"type": "Point", "coordinates": [2, 1]}
    assert located_feature["properties"] == {"name": "=a", "dbm": -50.12}
    assert unlocated_feature == {"type": "Feature", "geometry": None, "properties": {}}
