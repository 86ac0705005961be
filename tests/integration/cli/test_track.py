import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from tools.testing.processes import RADIOSCAPE, build_environment


def write_modified_table(path, modify):
    table = pd.read_csv(path)
    modify(table).to_csv("changed.csv", index=False)
    return "changed.csv"


def test_calibration_is_deterministic_and_reports_accuracy(cli, room):
    result = cli("track", "calibrate", *room.inputs, "-o", "again.tracker", "--picture", "site.png")
    assert result.out == room.report
    assert "10 simulated nodes with 180 links" in result.out
    assert "tested on held-out parts of the walk" in result.out
    assert Path("again.tracker").read_bytes() == room.tracker.read_bytes()
    assert Image.open("site.png").width > 800


def test_calibration_without_walk_reports_weak_links_and_blind_areas(cli):
    cli("track", "simulate", "hall", "--nodes", 4, "--channels", 1, "--size", 9, 7, "--duration", 1)
    empty = write_modified_table(
        "hall/empty.csv", lambda table: table.assign(**{"1>3": table["1>3"].where(table.index % 5 == 0)})
    )
    report = cli("track", "calibrate", "--nodes", "hall/nodes.csv", "--empty", empty, "-o", "hall.tracker").out
    assert all(fragment in report for fragment in ("untested", "  1>3: ", "m² around ("))


def test_calibration_accepts_waypoints(cli, room):
    corners = write_modified_table(
        room.walk_positions,
        lambda table: table[table[["x_m", "y_m"]].diff().diff(-1).abs().max(axis=1).fillna(1) > 0.01],
    )
    assert len(pd.read_csv(corners)) < 100
    assert "tested on" in cli("track", "calibrate", *room.inputs[:6], "--waypoints", corners, "-o", "w.tracker").out


def test_run_tracks_person_and_evaluate_reports_error(cli, room):
    result = cli("track", "run", room.tracker, room.test)
    tracks = result.table()
    assert list(tracks) == ["time_s", "track", "x_m", "y_m"]
    assert "simulated" in result.err
    merged_table = tracks.merge(pd.read_csv(room.test_positions).dropna(), on="time_s")
    assert np.hypot(merged_table.x_m_x - merged_table.x_m_y, merged_table.y_m_x - merged_table.y_m_y).median() < 0.4

    arguments = ("track", "evaluate", room.tracker, room.test, "--positions", room.test_positions)
    scores = json.loads(cli(*arguments, "--json").out)
    assert scores["simulated"]
    assert scores["count_right"] > 0.8
    assert cli(*arguments).table().mean_m[0] == round(scores["mean_m"], 3) < 0.5


def test_run_prints_microseconds_and_header_for_empty_room(cli, room):
    links = write_modified_table(room.test, lambda table: table.assign(time_s=table.time_s + 1_800_000_000.123456))
    lines = cli("track", "run", room.tracker, links).out.splitlines()[1:]
    assert {line.split(",")[0].split(".")[1] for line in lines} == {"123456", "623456"}
    assert cli("track", "run", room.tracker, room.empty).out == "time_s,track,x_m,y_m\n"


def test_node_failure_and_recovery_are_reported_once(cli, room):
    def drop_node_links(table):
        table.loc[40:120, table.filter(regex="^3>|>3@").columns] = np.nan
        return table

    stderr = cli("track", "run", room.tracker, write_modified_table(room.test, drop_node_links)).err
    assert (stderr.count("node 3 has gone silent"), stderr.count("node 3 is heard again")) == (1, 1)


def test_live_rows_are_flushed_before_end_of_input(room):
    rows = pd.read_csv(room.walk).iloc[:12, :-1].melt("time_s").dropna().sort_values("time_s", kind="stable")
    packets = [
        "{},{},{},{level:.0f},{}\n".format(time_s, *re.split("[>@]", link), level=rssi_dbm)
        for time_s, link, rssi_dbm in rows.values
    ]
    command = [RADIOSCAPE, "track", "run", room.tracker, "-", "--live"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, env=build_environment(), text=True, **pipes) as process:
        try:
            assert process.stdout.readline() == "time_s,track,x_m,y_m\n"
            process.stdin.writelines(["garbage\n", *packets])
            process.stdin.flush()
            assert process.stdout.readline().split(",")[1] == "1"
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 0
            assert "skipped" in process.stderr.read()
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("name", "options"), [("a.png", []), ("a.svg", ["--at", 380]), ("a.gif", ["--during", 380, 384])]
)
def test_plot_writes_png_svg_and_gif(cli, room, name, options):
    cli("track", "plot", room.tracker, room.test, "--positions", room.test_positions, *options, "-o", name)
    assert Path(name).stat().st_size > 10_000
    assert name != "a.gif" or Image.open(name).n_frames == 9


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("calibrate --nodes {nodes} -o t", "give --nodes and --empty"),
        ("calibrate --nodes {nodes} --empty {empty}", "--output"),
        ("calibrate --nodes {nodes} --empty {empty} -o {empty}", "also an input"),
        ("calibrate --nodes {nodes} --empty {empty} --walk {walk} -o t", "--walk together with"),
        ("calibrate --nodes {nodes} --empty {empty} --method best -o t", "auto, reference"),
        ("calibrate --nodes {nodes} --empty {empty} -o t --picture t.gif", "must end in"),
        ("calibrate --nodes {nodes} --empty {empty} --walk {walk} --positions {test_positions} -o t", "time"),
        ("calibrate --site a --empty-during 0 9", "need --server"),
        ("run {nodes} {test}", "not a Radioscape tracker"),
        ("run {tracker} absent.csv", "absent.csv"),
        ("run {tracker} {test} --live", "standard input"),
        ("evaluate {tracker} {test}", "--positions or --waypoints"),
        ("evaluate {tracker} {empty} --positions {test_positions}", "no frame has a known position"),
        ("plot {tracker} -o a.gif", "needs LINKS"),
        ("plot {tracker} {test} --at 5 -o a.png", "its frames run from"),
        ("simulate {nodes}", "not a directory"),
        ("simulate big --nodes 64 --channels 16", "too large"),
    ],
)
def test_invalid_arguments_report_error_and_write_no_file(cli, room, arguments, expected_message):
    assert (
        expected_message
        in cli("track", *(argument.format(**vars(room)) for argument in arguments.split()), status=2).err
    )
    assert not any(Path().iterdir())


def test_links_of_uncalibrated_channels_are_rejected(cli, room):
    links = write_modified_table(room.test, lambda table: table.rename(columns=lambda name: name.replace("@1", "@2")))
    assert "none of its links were calibrated" in cli("track", "run", room.tracker, links, status=2).err


def test_run_on_file_imports_no_optimizer_or_live_source_library(room):
    blocked_modules = dict.fromkeys(("scipy.optimize", "pydantic", "serial", "matplotlib", "grpc"))
    launcher = f"import sys; sys.modules.update({blocked_modules}); from radioscape_cli.main import main; main()"
    command = [sys.executable, "-c", launcher, "track", "run", room.tracker, room.empty]
    assert subprocess.check_output(command, env=build_environment(), text=True, timeout=300) == "time_s,track,x_m,y_m\n"
