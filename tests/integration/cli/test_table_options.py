"""`--decimal` and `--time-format` reach the reader in each command that reads tables."""

from pathlib import Path

import pytest

SURVEY = "x_m;y_m;time;lobby\n0;0;01/02/2024;-50\n4.125;0;02/02/2024;-60\n0;6;03/02/2024;-70\n"
OPTIONS = ("--decimal", ".", "--time-format", "%d/%m/%Y")


def test_options_resolve_ambiguous_survey_scans_and_points(cli):
    Path("survey.csv").write_text(SURVEY)
    build = ("map", "build", "survey.csv", "--method", "knn", "-o", "a.map")
    assert "give --decimal" in cli(*build, status=2).err
    assert "give --time-format %d/%m/%Y or %m/%d/%Y" in cli(*build, *OPTIONS[:2], status=2).err
    cli(*build, *OPTIONS)
    assert "--time-format" in cli("locate", "a.map", "survey.csv", status=2).err
    assert len(cli("locate", "a.map", "survey.csv", *OPTIONS).out.splitlines()) == 4
    Path("points.csv").write_text("x_m,y_m\n0,0\n4.125,0\n0,6\n")
    expected = cli("map", "predict", "a.map", "points.csv").out
    assert cli("map", "predict", "a.map", "survey.csv", *OPTIONS).out == expected


@pytest.mark.parametrize(
    "arguments",
    [
        ("map", "compare", "table.csv"),
        ("map", "sensors", "hall", "table.csv"),
        ("track", "calibrate", "--nodes", "table.csv", "--empty", "table.csv", "-o", "a.tracker"),
        ("track", "zones", "hall", "table.csv"),
        ("stream", "table.csv", "--nodes", "table.csv"),
    ],
)
def test_time_format_reaches_reader(cli, arguments):
    Path("table.csv").write_text(SURVEY)
    assert "--time-format must be" in cli(*arguments, "--time-format", "invalid", status=2).err


@pytest.mark.parametrize(
    "command", ["map send", "map suggest", "schedule replay", "track run", "track evaluate", "track plot"]
)
def test_help_lists_table_options(cli, command):
    assert {"--decimal", "--time-format"} <= set(cli(*command.split(), "--help").out.split())
