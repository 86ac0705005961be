import io
import os
import sys
from types import SimpleNamespace

import pandas as pd
import pytest
from click.testing import CliRunner

from radioscape_cli import main


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Return a function that runs the command in this process, in an empty directory, and checks its exit status."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", {key: value for key, value in os.environ.items() if key != "RADIOSCAPE_SERVER"})
    monkeypatch.setattr(main, "retain_freed_memory", lambda: None)

    def run_command(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["radioscape", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main.main()
        out, err = capsys.readouterr()
        assert (exit_info.value.code or 0) == status, err
        return SimpleNamespace(out=out, err=err, table=lambda: pd.read_csv(io.StringIO(out)))

    return run_command


@pytest.fixture(scope="session")
def office(tmp_path_factory):
    """A simulated site of two floors, and its map."""
    directory = tmp_path_factory.mktemp("office")
    survey, scans, truth, radio_map = (
        directory / name for name in ("survey.csv", "scans.csv", "truth.csv", "office.map")
    )
    size_options = ["--floors", 2, "--transmitters", 6, "--positions", 60, "--scans-each", 3]
    for arguments in (
        ["simulate", survey, "--scans", scans, "--truth", truth, *size_options],
        ["build", survey, "--output", radio_map],
    ):
        result = CliRunner().invoke(main.radioscape, ["map", *map(str, arguments)], catch_exceptions=False)
        assert result.exit_code == 0, result.output
    return SimpleNamespace(survey=survey, scans=scans, truth=truth, map=radio_map, report=result.stdout)


@pytest.fixture(scope="session")
def room(tmp_path_factory):
    """A simulated sensor network, and its tracker."""
    directory = tmp_path_factory.mktemp("room")
    files = {
        name: directory / f"{name}.csv"
        for name in ("nodes", "empty", "walk", "walk_positions", "test", "test_positions")
    }
    room = SimpleNamespace(**files, tracker=directory / "room.tracker")
    room.inputs = [
        "--nodes",
        room.nodes,
        "--empty",
        room.empty,
        "--walk",
        room.walk,
        "--positions",
        room.walk_positions,
    ]
    for arguments in (["simulate", directory, "--people", 1], ["calibrate", *room.inputs, "--output", room.tracker]):
        result = CliRunner().invoke(main.radioscape, ["track", *map(str, arguments)], catch_exceptions=False)
        assert result.exit_code == 0, result.output
    room.report = result.stdout
    return room
