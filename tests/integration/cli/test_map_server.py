"""The map commands against a real platform."""

import json
import signal
import subprocess
from pathlib import Path

import pytest

from radioscape.client import Client
from radioscape.errors import InputWarning
from tools.testing.processes import RADIOSCAPE, Platform, build_environment


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    with Platform(tmp_path_factory.mktemp("platform")) as platform:
        yield platform.serve("ingest", "mapper", "tracker", "classifier").address


@pytest.fixture
def remote_cli(cli, address):
    return lambda *arguments, **options: cli(*arguments, "--server", address, **options)


def test_server_matches_local_results_and_retains_versions(cli, remote_cli, office):
    assert remote_cli("map", "build", office.survey, "-o", "hq.map").out == office.report
    fixes, predictions = cli("locate", "hq.map", office.scans).out, cli("map", "predict", "hq.map", office.truth).out
    assert remote_cli("locate", "hq", office.scans).out == fixes
    assert remote_cli("map", "predict", "hq", office.truth).out == predictions

    cli("map", "simulate", "more.csv", "--floors", 2, "--transmitters", 6, "--positions", 10, "--scans-each", 1)
    assert "now has 190 scans" in remote_cli("map", "build", "more.csv", "--site", "hq", "--append").err
    assert remote_cli("locate", "hq", office.scans).out != fixes
    for map_name in ("hq.map", "hq@1"):
        result = remote_cli("locate", map_name, office.scans)
        assert result.out == fixes
        assert "done here" not in result.err

    assert remote_cli("map", "roll-back", "hq").out == "hq@1 is active\n"
    assert remote_cli("map", "list", "hq").table().active.tolist() == ["yes", "no"]
    assert [json.loads(line)["active"] for line in remote_cli("map", "list", "hq", "--json").out.splitlines()] == [1, 0]
    remote_cli("map", "download", "hq@1", "-o", "copy.map")
    assert Path("copy.map").read_bytes() == Path("hq.map").read_bytes()
    assert remote_cli("map", "activate", "hq", 2).out == "hq@2 is active\n"
    remote_cli("map", "delete", "hq")
    assert "hq" in remote_cli("locate", "hq", office.scans, status=2).err
    result = remote_cli("locate", "hq.map", office.scans)
    assert result.out == fixes
    assert "done here" in result.err


def test_watch_prints_fixes_of_sent_scans(cli, remote_cli, office, address):
    Path("phone.csv").write_text("ap1,ap2,ap3\n-50,-70,-60\n")
    remote_cli("map", "upload", office.map, "--site", "live")
    remote_cli("map", "send", "live", "phone.csv")
    command = [RADIOSCAPE, "map", "--server", address, "watch", "live", "--resume", "0"]
    with subprocess.Popen(command, env=build_environment(), stdout=subprocess.PIPE, text=True) as process:
        try:
            fix = dict(zip(*(process.stdout.readline().split(",") for _ in range(2)), strict=True))
        finally:
            process.send_signal(signal.SIGINT)
            remote_cli("map", "delete", "live")
    assert process.returncode == 0
    assert (fix["site"], fix["device"]) == ("live", "phone")
    assert float(fix["x_m"]) == cli("locate", office.map, "phone.csv").table().x_m[0]


def test_appended_scans_are_discarded_only_with_replace(remote_cli, office):
    Path("one.csv").write_text("x_m,y_m,floor,ap1\n3,4,0,-50\n")
    build_arguments = ["map", "build", "--site", "annex", "--method", "knn"]
    remote_cli(*build_arguments, office.survey)
    assert "now has 181 scans" in remote_cli(*build_arguments, "one.csv", "--append").err
    assert (
        "now has 182 scans" in remote_cli(*build_arguments, "one.csv", "--append").err
    )  # it may be a device's next reading
    assert "already has that survey, among its 182 scans" in remote_cli(*build_arguments, office.survey, "--append").err
    assert "would be lost" in remote_cli(*build_arguments, office.survey, status=2).err
    assert "180 scans in place of 182" in remote_cli(*build_arguments, office.survey, "--replace").err
    remote_cli("map", "delete", "annex")


def test_map_stores_missing_value_and_bands(cli, remote_cli):
    rows = (
        f"{x_m},0,{name},{frequency_hz},{rssi_dbm}"
        for x_m in range(8)
        for name, frequency_hz, rssi_dbm in build_readings(x_m)
    )
    Path("walk.csv").write_text("\n".join(["x_m,y_m,bssid,frequency_hz,rssi_dbm", *rows]))
    Path("marked.csv").write_text("a,b\n-50,-95\n")
    Path("banded.csv").write_text("a@2.4GHz,b\n-50,\n")
    Path("plain.csv").write_text("a,b\n-50,\n")
    remote_cli("map", "build", "walk.csv", "--missing", -95, "--method", "knn", "-o", "marks.map")
    cli("map", "build", "walk.csv", "--missing", -95, "--method", "knn", "-o", "here.map")
    assert Path("here.map").read_bytes() == Path("marks.map").read_bytes()
    fixes = cli("locate", "here.map", "plain.csv").out
    for scans in ("marked.csv", "banded.csv"):
        assert cli("locate", "here.map", scans).out == remote_cli("locate", "marks", scans).out == fixes
    remote_cli("map", "build", "walk.csv", "--missing", 77, "--method", "knn", "-o", "marks.map")
    Path("odd.csv").write_text("a,b\n-50,77\n")
    assert remote_cli("locate", "marks", "odd.csv").out == cli("locate", "marks.map", "plain.csv").out
    remote_cli("map", "delete", "marks")


def build_readings(x_m):
    return ("a", 2412e6, -40 - 5 * x_m), ("b", 2437e6, -95 if x_m < 3 else -90 + 5 * x_m)


def test_append_uses_active_maps_survey_after_upload_failure_and_roll_back(cli, remote_cli, office):
    cli("map", "simulate", "other.csv", "--floors", 2, "--transmitters", 6, "--positions", 10, "--scans-each", 1)
    Path("one.csv").write_text("x_m,y_m,floor,ap1\n3,4,0,-50\n")
    build_arguments = ["map", "build", "--site", "depot", "--method", "knn"]
    remote_cli("map", "upload", office.map, "--site", "depot")
    assert "10 scans in place of 180" in remote_cli(*build_arguments, "other.csv").err
    remote_cli("map", "roll-back", "depot")
    Path("rooms.csv").write_text("room,ap1\nhall,-50\nhall,-51\nshop,-70\nshop,-71\n")
    assert "was not kept" in remote_cli("map", "build", "rooms.csv", "--site", "depot", "--method", "gp", status=2).err
    assert "now has 181 scans" in remote_cli(*build_arguments, "one.csv", "--append").err
    remote_cli("map", "delete", "depot")


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["map", "watch", "lobyy"], "no site lobyy (did you mean lobby?)"),
        (["track", "watch", "lobyy"], "no site lobyy;"),
        (["watch", "--sensor", "rof"], "no sensor rof;"),
    ],
)
def test_watch_warns_of_unknown_name(remote_cli, office, address, arguments, expected_message):
    remote_cli("map", "upload", office.map, "--site", "lobby")
    with subprocess.Popen(
        [RADIOSCAPE, *arguments], env=build_environment(server=address), stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            assert expected_message in process.stderr.readline()
        finally:
            process.kill()
            remote_cli("map", "delete", "lobby")


def test_client_watch_warns_only_of_unknown_names(remote_cli, office, address):
    remote_cli("map", "upload", office.map, "--site", "foyer")
    with Client(address) as client, pytest.warns(InputWarning) as caught_warnings:  # noqa: PT031
        next(client.maps.watch(["foyer", "foyr"]))
        next(client.maps.watch(["unchecked"], check_names=False))
        next(client.tracking.watch(["lab"]))
        next(client.watch(["rof"]))
    remote_cli("map", "delete", "foyer")
    assert [str(warning.message).partition(";")[0] for warning in caught_warnings] == [
        "the server has no site foyr (did you mean foyer?)",
        "the server has no site lab",
        "the server has no sensor rof",
    ]
