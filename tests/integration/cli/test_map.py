"""The `radioscape map` commands that need no server."""

import json
import shutil
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from radioscape.errors import InputWarning
from radioscape.radiomap import reading
from radioscape.radiomap.interpolation import INTERPOLATORS
from radioscape.radiomap.maps import open_map

TRANSMITTER_NAMES = [f"ap{number}" for number in range(1, 7)]


def test_build_reports_survey_size_and_accuracy(office):
    assert "Read 180 simulated scans of 6 transmitters at 60 positions on 2 floors" in office.report
    assert f"Expect an error of {open_map(office.map).accuracy.mean_m:.2f} m" in office.report
    assert "the right floor" in office.report


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ([], "--output"),
        (["-o", "survey.csv"], "also an input"),
        (["-o", "link.map"], "also an input"),
        (["-o", "absent/a.map"], "directory does not exist"),
        (["-o", "."], "directory"),
        (["-o", "a" * 300], "too long"),
        (["-o", "a.map", "--method", "magic"], "auto"),
        (["-o", "a.map", "--append"], "--server"),
    ],
)
def test_build_validates_options_before_reading_survey(cli, options, expected_message):
    Path("survey.csv").write_text("not a survey")
    Path("link.map").symlink_to("survey.csv")
    assert expected_message in cli("map", "build", "survey.csv", *options, status=2).err
    assert Path("survey.csv").read_text() == "not a survey"


def test_failed_build_reports_survey_path_and_preserves_output(cli, office):
    shutil.copy(office.map, "a.map")
    Path("one.csv").write_text("x_m,y_m,ap1\n0,0,-50\n")
    assert "one.csv" in cli("map", "build", "one.csv", "-o", "a.map", status=2).err
    assert Path("a.map").read_bytes() == office.map.read_bytes()


def test_input_warning_is_printed_on_one_line(cli, office, monkeypatch):
    def read_points(*arguments, original_read_points=reading.read_points, **options):
        warnings.warn("points.csv: odd\n", InputWarning, stacklevel=1)
        return original_read_points(*arguments, **options)

    monkeypatch.setattr(reading, "read_points", read_points)
    assert "radioscape: points.csv: odd\\n" in cli("map", "predict", office.map, office.truth).err.splitlines()


@pytest.mark.parametrize(("value", "field"), [("level", "rssi_dbm"), ("heard", "heard_probability")])
def test_batched_predict_matches_library(cli, office, monkeypatch, value, field):
    monkeypatch.setattr("radioscape.radiomap.grid._MAX_BATCH_VALUES", 200)
    table, radio_map = cli("map", "predict", office.map, office.truth, "--value", value).table(), open_map(office.map)
    assert list(table) == TRANSMITTER_NAMES
    expected = radio_map.predict(reading.read_points(office.truth, radio_map.survey))
    np.testing.assert_allclose(table, getattr(expected, field), atol=0.006)


def test_predict_accepts_interpolator_and_transmitter_options(cli, office):
    table = cli("map", "predict", office.map, office.survey, "--interpolator", "idw", "--transmitter", "AP2").table()
    measured_dbm = pd.read_csv(office.survey).groupby(["x_m", "y_m", "floor"]).ap2.transform("mean")
    assert list(table) == ["ap2"]
    assert (table.ap2 - measured_dbm).abs().median() < 0.5
    assert "ap2" in cli("map", "predict", office.map, office.truth, "--transmitter", "ap22", status=2).err


def test_help_lists_every_interpolator(cli):
    text = "".join(cli("map", "predict", "--help").out.split())
    assert all(name in text for name in INTERPOLATORS)


def test_plot_overlays_floor_plan(cli, office):
    Image.new("L", (20, 10), 255).save("plan.png")
    plan_options = ["--plan", "plan.png", "--plan-extent", -1, -1, 18, 11]
    cli("map", "plot", office.map, "-o", "a.png", "--floor", 1, "--emitters", "--suggest", 3, *plan_options)
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")
    assert "also an input" in cli("map", "plot", office.map, "-o", "plan.png", *plan_options, status=2).err


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["plot", "-o", "a.txt"], ".png"),
        (["plot", "-o", "a.png", "--floor", 7], "the map has 0, 1"),
        (["plot", "-o", "a.png", "--plan", "a.jpg"], "must be given together"),
        (["plot", "-o", "a.png", "--plan", "a.jpg", "--plan-extent", 0, 0, 1, 1], "a.jpg: no such file"),
        (["plot", "-o", "a.png", "--reach", "nan"], "finite"),
        (["plot", "-o", "a.png", "--interpolator", "magic"], "idw"),
        (["export", "-o", "a.geojson"], "--origin LAT LON"),
        (["export", "-o", "a.geojson", "--origin", 120, 30], "range"),
        (["export", "-o", "a.csv", "--cell", 0.01], "too small"),
        (["export", "-o", "a.shp"], ".geojson"),
    ],
)
def test_invalid_options_write_no_file(cli, office, arguments, expected_message):
    assert expected_message in cli("map", *arguments, office.map, status=2).err
    assert not list(Path().iterdir())


def test_export_writes_the_same_cells_in_both_formats(cli, office):
    for name in ("a.csv", "a.geojson"):
        cli("map", "export", office.map, "-o", name, "--cell", 2, "--origin", -33.9, 151.2)
    table, features = pd.read_csv("a.csv"), json.loads(Path("a.geojson").read_text())["features"]
    assert table.simulated.all()
    assert set(table.x_m % 2) == {1}
    assert table.latitude.between(-33.901, -33.899).all()
    assert [feature["properties"]["strongest_dbm"] for feature in features] == table.strongest_dbm.tolist()


def test_emitters_are_printed_and_exported(cli, office):
    table = cli("map", "emitters", office.map).table()
    assert list(table) == ["transmitter", "x_m", "y_m", "floor", "radius_m"]
    cli("map", "export", office.map, "--emitters", "-o", "a.geojson", "--origin", 0, 0)
    assert [
        feature["properties"]["transmitter"] for feature in json.loads(Path("a.geojson").read_text())["features"]
    ] == TRANSMITTER_NAMES


def test_suggest_output_is_valid_predict_input(cli, office):
    Path("next.csv").write_text(cli("map", "suggest", office.map, "--count", 4).out)
    assert len(cli("map", "predict", office.map, "next.csv").table()) == 4


def test_compare_ranks_the_methods(cli, office, monkeypatch):
    from radioscape.radiomap import comparison

    errors_m = {"knn": np.array([3.0, 5.0]), "auto": np.array([1.0, 3.0])}
    stub_comparison = comparison.Comparison(
        errors_m, {"knn": 0.5, "auto": 1.0}, {"idw": 5.0, "gp": 4.0}, {"gan": "no PyTorch"}
    )
    monkeypatch.setattr(comparison, "compare", lambda survey, on_progress: stub_comparison)
    result = cli("map", "compare", office.survey, "--picture", "a.svg")
    assert [line.split(",")[:2] for line in result.out.splitlines()] == [
        *(["locator", "mean_m"], ["auto", "2.0"], ["knn", "4.0"]),
        *([""], ["interpolator", "rmse_db"], ["gp", "4.0"], ["idw", "5.0"]),
    ]
    assert "skipped gan: no PyTorch" in result.err
    assert "survey.csv (simulated)" in Path("a.svg").read_text()
    report = json.loads(cli("map", "compare", office.survey, "--json").out)
    assert (report["locators"]["knn"]["zone_hit"], report["simulated"]) == (0.5, True)


def test_simulate_rejects_duplicate_outputs_and_oversized_survey(cli):
    assert "must be different files" in cli("map", "simulate", "a.csv", "--scans", "./a.csv", status=2).err
    assert "too large" in cli("map", "simulate", "a.csv", "--positions", 10**9, status=2).err


def test_sheet_option_selects_worksheet(cli, office):
    with pd.ExcelWriter("points.xlsx") as workbook:
        for row_count in (1, 2):
            pd.read_csv(office.truth).head(row_count).to_excel(workbook, sheet_name=f"s{row_count}", index=False)
    assert len(cli("map", "predict", office.map, "points.xlsx", "--sheet", "s2").table()) == 2
