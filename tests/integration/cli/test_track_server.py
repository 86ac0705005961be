"""The track commands against a real platform."""

import signal
import subprocess
from pathlib import Path

import pandas as pd
import pytest

from tools.testing.processes import RADIOSCAPE, Platform, build_environment


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    with Platform(tmp_path_factory.mktemp("platform")) as platform:
        yield platform.serve("ingest", "tracker").address


@pytest.fixture
def remote_cli(cli, address):
    return lambda *arguments, **options: cli(*arguments, "--server", address, **options)


def test_server_matches_local_results_and_retains_versions(cli, remote_cli, room):
    assert remote_cli("track", "calibrate", *room.inputs, "-o", "hq.tracker").out == room.report
    tracks = cli("track", "run", room.tracker, room.test).out
    assert remote_cli("track", "run", "hq", room.test).out == tracks

    assert "hq@2 is active" in remote_cli("track", "calibrate", *room.inputs[:4], "--site", "hq").err
    assert remote_cli("track", "run", "hq", room.test).out != tracks
    for tracker_name in ("hq.tracker", "hq@1"):
        result = remote_cli("track", "run", tracker_name, room.test)
        assert result.out == tracks
        assert "done here" not in result.err

    assert remote_cli("track", "roll-back", "hq").out == "hq@1 is active\n"
    assert remote_cli("track", "list", "hq").table().iloc[0, :3].tolist() == ["hq", 10, 1]
    remote_cli("track", "download", "hq", "-o", "active.tracker")
    remote_cli("track", "download", "hq@2", "-o", "second.tracker")
    assert Path("active.tracker").read_bytes() == Path("hq.tracker").read_bytes() != Path("second.tracker").read_bytes()
    remote_cli("track", "delete", "hq")
    assert "hq" in remote_cli("track", "run", "hq", room.test, status=2).err
    assert "done here" in remote_cli("track", "run", "hq.tracker", room.test).err


def test_calibration_uses_frames_stored_on_server(remote_cli, room):
    for links in (room.empty, room.walk):
        remote_cli("stream", links, "--nodes", room.nodes, "--site", "lab")
    assert remote_cli("track", "list", "lab").table().version.isna().all()
    assert "lab" in remote_cli("track", "run", "lab", room.test, status=2).err
    calibrate_arguments = ("track", "calibrate", "--site", "lab", "--empty-during", 0, 59.5)
    assert remote_cli(*calibrate_arguments, "--positions", room.walk_positions).out == room.report
    assert "tested on" in remote_cli(*calibrate_arguments, "--waypoints", room.walk_positions).out


def test_watch_prints_tracks_and_zone_events(cli, remote_cli, room, address):
    assert remote_cli("track", "upload", room.tracker).out == "room@1 is active\n"
    Path("zones.csv").write_text("zone,x_m,y_m\nall,-1,-1\nall,20,-1\nall,-1,20\n")
    remote_cli("track", "zones", "room", "zones.csv")
    assert (remote_cli("track", "zones", "room").table() == pd.read_csv("zones.csv")).all(axis=None)
    remote_cli("stream", room.test, "--nodes", room.nodes, "--site", "room")

    def read_watch_lines(line_count, *options):
        command = [RADIOSCAPE, "track", "watch", "room", "--resume", "0", *options]
        with subprocess.Popen(
            command, env=build_environment(server=address), stdout=subprocess.PIPE, text=True
        ) as process:
            try:
                lines = [process.stdout.readline().strip() for _ in range(line_count)]
                process.send_signal(signal.SIGINT)
                assert process.wait(30) == 0
                return lines
            finally:
                process.kill()

    header, *rows = cli("track", "run", room.tracker, room.test).out.splitlines()
    assert read_watch_lines(len(rows) + 1) == [f"site,{header}", *(f"room,{row}" for row in rows)]
    header, event = read_watch_lines(2, "--events")
    assert header == "site,time_s,track,event,zone"
    assert event.endswith(",enters,all")
    remote_cli("track", "zones", "room", "--clear")
    assert remote_cli("track", "zones", "room").out == "zone,x_m,y_m\n"
