import json
import subprocess
import sys
from pathlib import Path

import pytest


def run_schedule(work_directory, *arguments):
    command = [Path(sys.executable).with_name("radioscape"), "schedule", *arguments]
    return subprocess.run(command, cwd=work_directory, capture_output=True, text=True, check=False)


@pytest.fixture(scope="module")
def work_directory(tmp_path_factory):
    work_directory = tmp_path_factory.mktemp("schedule")
    assert run_schedule(work_directory, "simulate", "fleet.toml", "day.csv", "--duration", "3h").returncode == 0
    return work_directory


def test_replay_writes_table_and_plot(work_directory):
    process = run_schedule(work_directory, "replay", "fleet.toml", "day.csv", "--picture", "day.png")
    saving = {line.split(",")[0]: float(line.split(",")[2]) for line in process.stdout.splitlines()[1:]}
    assert saving["always on"] == 0 < saving["this policy"] < saving["optimum with hindsight"]
    assert "simulated" in process.stderr
    assert (work_directory / "day.png").read_bytes().startswith(b"\x89PNG")


def test_saving_matches_reference_value_for_irregular_csv(work_directory):
    rows = [f"{second},5;{name}" for second in range(100, 0, -1) for name in ("WiFi", "wifi", "ble")]
    (work_directory / "two.csv").write_text("\r\n".join(["Tuesday", "Time (s);Signal", "", *rows]))
    result = json.loads(run_schedule(work_directory, "replay", "fleet.toml", "two.csv", "--json").stdout)
    assert result["saving"] == pytest.approx((18.5 * 4 - 0.7) / 208.2)
    assert result["simulated"] is False


def test_invalid_sighting_error_includes_row_number(work_directory):
    (work_directory / "bad.csv").write_text("time_s,signal\n1,a\nsoon,a\n")
    process = run_schedule(work_directory, "replay", "fleet.toml", "bad.csv")
    assert process.returncode == 2
    assert "bad.csv, row 3" in process.stderr
