"""The console and every gRPC method that takes readings apply the library's RSSI validation."""

from dataclasses import replace

import grpc
import numpy as np
import pytest
import urllib3

from radioscape.client.connection import open_channel
from radioscape.errors import InputError
from radioscape.radiomap.building import build_map
from radioscape.radiomap.simulator import simulate_site
from radioscape.radiomap.survey import Scans
from radioscape.v1.mapper_pb2 import LocateRequest
from radioscape.v1.mapper_pb2_grpc import MapperServiceStub
from tools.testing.processes import Platform

SURVEY = simulate_site(np.random.default_rng(0)).simulate_survey(20, np.random.default_rng(1), scans_per_position=1)
PERCENT_SCANS = Scans.from_dense(["ap1", "ap2"], np.array([[78, 60]]), device=np.array(["phone"]))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Yield the address and client of a platform whose site `hall` takes 99 to mean "not detected"."""
    with Platform(tmp_path_factory.mktemp("rssi")) as platform:
        replica = platform.launch("ingest", "mapper")
        maps = platform.client(replica.wait_until_ready()).maps
        maps.upload("hall", build_map(SURVEY, "knn", missing_dbm=99))
        yield replica.address, maps


def test_locate_rejects_positive_rssi(server):
    with open_channel(server[0], False) as channel, pytest.raises(grpc.RpcError) as error:
        MapperServiceStub(channel).Locate(LocateRequest(site="hall", rssi_dbm={"ap1": 78}))
    assert error.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert "'ap1' is +78" in error.value.details()


def test_batch_live_and_survey_methods_reject_positive_rssi(server):
    maps = server[1]
    for method, argument in (
        (maps.locate, PERCENT_SCANS),
        (maps.send_scans, PERCENT_SCANS),
        (maps.add_survey, replace(SURVEY[:1], scans=PERCENT_SCANS)),
    ):
        with pytest.raises(InputError, match="not a received power in dBm"):
            method("hall", argument)


def test_console_needs_rssi_format(tmp_path):
    rows = "".join(f"{10 * index},0,{90 - 5 * index},50,40,30,20\n" for index in range(8))
    fields = {"site": "office", "file": ("office.csv", f"x_m,y_m,a,b,c,d,e\n{rows}".encode())}
    with Platform(tmp_path) as platform:
        url = f"http://127.0.0.1:{platform.serve('console', 'ingest', 'mapper').http_port}/api/maps/survey"
        rejected_response, accepted_response = (
            urllib3.request(
                "POST", url, fields=fields | extra, headers={"X-Radioscape": "1"}, retries=False, timeout=60
            )
            for extra in ({}, {"rssi_format": "percent"})
        )
    assert rejected_response.status == 400
    assert 'set "Positive values" to percent' in rejected_response.json()["error"]
    assert accepted_response.json()["read_count"] == 8


def test_console_errors_name_controls_that_resolve_them(tmp_path):
    rows = "".join(f"0{day}/02/2024;1.{day}00;{day % 3};-5{day};{-60 if day > 1 else 77}\n" for day in range(1, 9))
    fields = {"site": "office", "file": ("office.csv", f"time;x_m;y_m;ap1;ap2\n{rows}".encode())}
    with Platform(tmp_path) as platform:
        url = f"http://127.0.0.1:{platform.serve('console', 'ingest', 'mapper').http_port}/api/maps/survey"

        def upload_survey(**options):
            fields.update(options)
            return urllib3.request(
                "POST", url, fields=fields, headers={"X-Radioscape": "1"}, retries=False, timeout=60
            ).json()

        assert upload_survey(decimal="", time_format="")["error"].endswith('set "Decimal separator" to . or ,')
        assert 'set "Not heard value" to 77' in upload_survey(decimal=".")["error"]
        assert "must be a number" in upload_survey(missing_dbm="nan")["error"]
        error_message = upload_survey(missing_dbm="77")["error"]
        assert 'set "Time format" to %d/%m/%Y or %m/%d/%Y' in error_message
        assert "--" not in error_message
        assert upload_survey(time_format="%d/%m/%Y")["read_count"] == 8


def test_maps_missing_value_is_accepted(server):
    scans = Scans.from_dense(["ap1", "ap2"], np.array([[99, -60]]), device=np.array(["phone"]))
    server[1].send_scans("hall", scans)
    assert server[1].locate("hall", scans).points.zone.tolist() == [0]
