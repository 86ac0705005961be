"""`radioscape locate`, and the shared table output functions."""

import csv
import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from radioscape._core.csv_output import OutputColumn, iter_csv_chunks
from radioscape_cli import output


def test_fixes_are_close_to_true_positions(cli, office):
    result = cli("locate", office.map, office.scans)
    fixes, true_positions = result.table(), pd.read_csv(office.truth)
    assert list(fixes) == ["x_m", "y_m", "floor", "radius_m"]
    assert np.hypot(fixes.x_m - true_positions.x_m, fixes.y_m - true_positions.y_m).mean() < 3.5
    assert (fixes.floor == true_positions.floor).mean() > 0.9
    assert "simulated" in result.err


def test_scan_of_unknown_transmitters_produces_empty_row(cli, office):
    Path("scans.csv").write_text("ap1,stranger\n-50,\n,-40\n-60,\n")
    result = cli("locate", office.map, "scans.csv")
    assert result.table().x_m.isna().tolist() == [False, True, False]
    assert result.out.splitlines()[2] == ",,,"
    assert "1 of 3 scans" in result.err


def test_smoothing_reduces_jitter_of_stationary_device(cli, office):
    mean_rssi_dbm = pd.read_csv(office.survey).filter(like="ap").head(3).mean()
    noisy_rssi_dbm = mean_rssi_dbm.to_numpy() + np.random.default_rng(0).normal(0, 4, (30, len(mean_rssi_dbm)))
    pd.DataFrame(noisy_rssi_dbm, columns=mean_rssi_dbm.index).assign(time_s=range(30)).to_csv("scans.csv", index=False)
    raw_fixes, smoothed_fixes = (cli("locate", office.map, "scans.csv", *flag).table() for flag in ([], ["--smooth"]))
    assert smoothed_fixes.x_m.diff().abs().mean() < raw_fixes.x_m.diff().abs().mean()


def test_room_only_map_returns_probability_and_rejects_plot(cli):
    rng = np.random.default_rng(0)
    survey = pd.DataFrame(rng.normal([[-40, -80], [-80, -40]] * 15, 2).round(), columns=["a", "b"])
    survey.assign(room=["hall", "=kitchen"] * 15).to_csv("rooms.csv", index=False)
    survey.head(2).to_csv("scans.csv", index=False)
    assert "in 2 rooms" in cli("map", "build", "rooms.csv", "-o", "rooms.map").out
    fixes = cli("locate", "rooms.map", "scans.csv").table()
    assert list(fixes) == ["room", "probability"]
    assert fixes.room.tolist() == ["hall", "'=kitchen"]
    assert "no coordinates" in cli("map", "plot", "rooms.map", "-o", "a.png", status=2).err


def test_geographic_survey_returns_latitude_and_longitude(cli, office):
    survey = pd.read_csv(office.survey).query("floor == 0").drop(columns="floor")
    degrees = {"latitude": 52 + survey.pop("y_m") / 111_000, "longitude": 4 + survey.pop("x_m") / 68_000}
    survey.assign(**degrees).to_csv("degrees.csv", index=False)
    cli("map", "build", "degrees.csv", "-o", "degrees.map")
    fixes = cli("locate", "degrees.map", office.scans).table()
    assert list(fixes) == ["x_m", "y_m", "radius_m", "latitude", "longitude"]
    assert np.allclose(fixes[["latitude", "longitude"]], (52, 4), rtol=0, atol=5e-4)
    assert "no --origin" in cli("map", "export", "degrees.map", "-o", "a.geojson", "--origin", 1, 2, status=2).err


@pytest.mark.parametrize("name", ["absent.map", "scans.csv"])
def test_invalid_map_error_includes_path(cli, name):
    Path("scans.csv").write_text("ap1\n-50\n")
    assert name in cli("locate", name, "scans.csv", status=2).err


@pytest.mark.parametrize(
    ("arguments", "blocked_modules"),
    [
        (["locate", "{map}", "{scans}"], {"torch", "sklearn", "matplotlib", "rich", "grpc", "google.protobuf"}),
        (["map", "plot", "-h"], {"numpy", "grpc"}),
    ],
)
def test_command_runs_without_unneeded_libraries(office, arguments, blocked_modules):
    launcher = (
        f"import sys; sys.modules.update({dict.fromkeys(blocked_modules)});"
        " from radioscape_cli.main import main; main()"
    )
    command = [sys.executable, "-c", launcher, *(argument.format(**vars(office)) for argument in arguments)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, timeout=300)


def test_csv_preserves_numbers_and_escapes_formulas():
    texts = ["=1+1", " @sum", "-2+3", "+x", "\tx", "-1", 'a,"b"\nc', ""]
    numbers = [-61.257, -0.001, np.nan, 1e7, 0.5, 1, 2, 3]
    table = [
        OutputColumn("=name", texts),
        OutputColumn("dbm", numbers, 2),
        OutputColumn("count", range(-10, 70, 10), 0),
    ]
    header, *rows = csv.reader(io.StringIO("".join(iter_csv_chunks(table))))
    assert header == ["'=name", "dbm", "count"]
    assert [row[0] for row in rows] == [*(f"'{text}" for text in texts[:5]), *texts[5:]]
    assert [row[1:] for row in rows[:4]] == [["-61.26", "-10"], ["0.0", "0"], ["", "10"], ["10000000.0", "20"]]


def test_csv_preserves_row_with_single_empty_cell():
    assert len(pd.read_csv(io.StringIO("".join(iter_csv_chunks([OutputColumn("a", [1, np.nan, 2], 1)]))))) == 3


def test_aligned_table_wraps_columns_to_terminal_width():
    table = [
        OutputColumn("name", ["会議", "\x1b[2J", ""]),
        OutputColumn("dbm", [-5, -61.25, np.nan], 2),
        OutputColumn("n", [1, 2, 3], 0),
    ]
    first_block, second_block = (block.splitlines() for block in output.format_aligned_table(table, 16).split("\n\n"))
    assert first_block == [
        "name        dbm",
        "───────  ──────",
        "会議      -5.00",
        "\\x1b[2J  -61.25",
        "-             -",
    ]
    assert second_block == ["n", "─", "1", "2", "3"]


@pytest.mark.parametrize(
    ("is_terminal", "expected"), [(True, ["  a", "───", "100", "  2"]), (False, ["a", "100", "2"])]
)
def test_chunked_table_has_one_header(monkeypatch, capsys, is_terminal, expected):
    monkeypatch.setattr(output, "is_terminal", lambda: is_terminal)
    output.print_table_chunks([OutputColumn("a", values, 0)] for values in ([100], [], [2]))
    assert capsys.readouterr().out.splitlines() == expected


@pytest.mark.parametrize(("surveyed_mhz", "scanned_mhz"), [((2412, 5180), (5180,)), ((2412,), (2412, 5180))])
def test_scan_bands_may_differ_from_survey_bands(cli, surveyed_mhz, scanned_mhz):
    for name, bands_mhz in (("survey.csv", surveyed_mhz), ("scans.csv", scanned_mhz)):
        rows = (f"{x_m},0,lobby,{mhz},{-40 - 3 * x_m}\n" for x_m in range(8) for mhz in bands_mhz)
        Path(name).write_text("x_m,y_m,ap,frequency,rssi\n" + "".join(rows))
    cli("map", "build", "survey.csv", "-o", "a.map")
    assert cli("locate", "a.map", "scans.csv").table().x_m.count() == 8
