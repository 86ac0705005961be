"""Surveys, builds, versions and fixes, through real processes."""

import hashlib
import math
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

import grpc
import numpy as np
import psutil
import pytest

from radioscape._core import archive
from radioscape.client import ServerError, map_batches
from radioscape.client.connection import open_channel
from radioscape.errors import InputError
from radioscape.radiomap.building import METHODS, build_map
from radioscape.radiomap.simulator import simulate_site
from radioscape.radiomap.survey import Origin, Points, Scans, Survey, Zone
from radioscape.rpc import radiomap
from radioscape.rpc.common import MAX_MESSAGE_BYTES
from radioscape.rpc.radiomap import decode_survey_file, encode_survey_file
from radioscape.v1 import mapper_pb2 as api
from radioscape.v1 import radiomap_pb2 as messages
from radioscape.v1.ingest_pb2 import AddSurveyRequest, SendScansRequest
from radioscape.v1.mapper_pb2_grpc import MapperServiceStub
from radioscape_services.mapper.merging import merge_surveys
from radioscape_services.runtime.queues import MAX_DELIVERIES
from tools.testing.calls import call_method
from tools.testing.processes import Platform, wait_until
from tools.testing.streams import BackgroundCall

Code = grpc.StatusCode
FAST_METHOD = "knn" if "knn" in METHODS else "auto"
SITE = simulate_site(np.random.default_rng(0), transmitter_count=6, floor_count=2)
SURVEY = replace(SITE.simulate_survey(30, np.random.default_rng(1), scans_per_position=2), origin=Origin(52.2, 0.1))
SCANS = SITE.simulate_survey(25, np.random.default_rng(2), scans_per_position=1).scans
LIVE_SCANS = replace(SCANS, device=np.array(["cart", "phone"] * 12 + ["cart"]))
MAPPER_SETTINGS = {"reclaim_s": 1.5, "stall_s": 2, "kept_maps": 3, "max_calls_per_s": 1e5}


@cache
def build_local_map(scan_count=60):
    return build_map(SURVEY[:scan_count], FAST_METHOD)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Yield a platform with two replicas, a client for each, and a map for the site `hall`."""
    with Platform(tmp_path_factory.mktemp("mapper")) as platform:
        platform.mappers = [
            platform.launch("ingest", "mapper", **MAPPER_SETTINGS),
            platform.launch("mapper", **MAPPER_SETTINGS),
        ]
        build_local_map()
        platform.first, platform.second = (
            platform.client(mapper.wait_until_ready()).maps for mapper in platform.mappers
        )
        platform.first.upload("hall", build_local_map())
        yield platform


def assert_same_fixes(fixes, expected):
    assert fixes.points.zones == expected.points.zones
    np.testing.assert_array_equal(fixes.points.zone, expected.points.zone)
    for actual_array, expected_array in zip(
        *((result.points.xy_m, result.radius_m, result.zone_probability) for result in (fixes, expected)), strict=True
    ):
        np.testing.assert_allclose(
            actual_array, expected_array, 1e-5, 1e-5
        )  # the summation order depends on the batch size


def wait_for_build_process(platform):
    """Wait for a build to start, and return its mapper and child process."""

    def find_build_process():
        live_mappers = [mapper for mapper in platform.mappers if mapper.process.poll() is None]
        candidates = [
            (mapper, child) for mapper in live_mappers for child in psutil.Process(mapper.process.pid).children()
        ]
        with suppress(psutil.NoSuchProcess):
            return next((pair for pair in candidates if "build_process" in " ".join(pair[1].cmdline())), None)

    return wait_until(find_build_process)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_results_match_library_for_any_batch_size(cluster, monkeypatch):
    maps = cluster.second
    local_radio_map = build_local_map()
    padded_scans = Scans.from_dense((*SCANS.transmitters, "new"), np.pad(SCANS.to_dense(), (0, 1), constant_values=-70))
    padded_scans.rssi_matrix.data[-7:-1] = 0  # the last scan detects only a transmitter that is not in the map
    padded_scans.rssi_matrix.eliminate_zeros()
    monkeypatch.setattr(map_batches, "MAX_BATCH_SCANS", 7)
    monkeypatch.setattr(map_batches, "MAX_PREDICT_POINTS", 7)
    assert_same_fixes(maps.locate("hall", padded_scans), local_radio_map.locate(padded_scans))
    assert len(maps.locate("hall", SCANS[:0]).points) == 0
    batches = [SCANS[:1], SCANS[1:], padded_scans[-1:]]
    for fixes, scans in zip(maps.locate_stream("hall", iter(batches)), batches, strict=True):
        assert_same_fixes(fixes, local_radio_map.locate(scans))
    monkeypatch.setattr(radiomap, "MAX_SITE_TRANSMITTERS", 3)
    assert_same_fixes(maps.locate("hall", padded_scans), local_radio_map.locate(padded_scans))

    points = SITE.sample_points(20, np.random.default_rng(3))
    for names in (None, ["ap3", "ap1"]):
        prediction = maps.predict("hall", points, names)
        expected = local_radio_map.predict(points, names)
        for field in ("rssi_dbm", "sigma_db", "heard_probability"):
            np.testing.assert_allclose(getattr(prediction, field), getattr(expected, field), 1e-4, 1e-4)
    details = maps.describe("hall")
    assert (details.transmitters, details.zones, details.origin) == (
        local_radio_map.transmitters,
        local_radio_map.zones,
        SURVEY.origin,
    )


def test_client_rejects_path_with_type_error_naming_parameter(cluster):
    maps = cluster.second
    methods = [
        ("survey", maps.add_survey),
        ("scans", maps.locate),
        ("scans", maps.send_scans),
        ("points", maps.predict),
    ]
    for parameter_name, method in methods:
        with pytest.raises(TypeError, match=f"^{parameter_name} must be .* from read_{parameter_name}, got str$"):
            method("hall", "table.csv")


def test_locate_accepts_rssi_by_transmitter_name(cluster):
    rssi_dbm = {name: dbm for name, dbm in zip(SITE.names, SCANS.to_dense()[0].tolist(), strict=True) if dbm < 0}
    with open_channel(cluster.mappers[0].address, False) as channel:
        fix = MapperServiceStub(channel).Locate(api.LocateRequest(site="hall", rssi_dbm=rssi_dbm)).fix
        unknown_fix = MapperServiceStub(channel).Locate(api.LocateRequest(site="hall", rssi_dbm={"other": -50})).fix
    points = build_local_map().locate(SCANS[:1]).points
    assert (fix.x_m, fix.y_m) == pytest.approx(points.xy_m[0], abs=1e-4)
    assert fix.zone.floor == points.zones[points.zone[0]].floor
    assert fix.degrees.latitude_deg == pytest.approx(SURVEY.origin.to_degrees(points.xy_m)[0][0], abs=1e-8)
    assert unknown_fix == messages.Fix()


def test_watch_delivers_live_fixes_once_with_filters_and_resume_token(cluster):
    resume_token = next(cluster.second.watch()).resume_token
    cluster.first.send_scans("hall", LIVE_SCANS)
    repeated_request = SendScansRequest(
        site="hall", request_id="one", scans=[{"device": "tag", "rssi_dbm": {"ap1": -50}}]
    )
    with open_channel(cluster.mappers[0].address, False) as channel:
        assert [call_method(channel, "SendScans", [repeated_request]) for _ in range(2)] == [Code.OK] * 2
    get_status = cluster.client(cluster.mappers[0]).status
    wait_until(lambda: not next(queue for queue in get_status().queues if queue.name == "scans").size_bytes)

    def watch_fixes(**filters):
        response = next(
            response for response in cluster.second.watch(resume_token=resume_token, **filters) if response.batches
        )
        return [fix for batch in response.batches for fix in batch.fixes]

    assert sorted(fix.device for fix in watch_fixes(sites=["hall"])) == sorted([*LIVE_SCANS.device, "tag"])
    phone_fixes = watch_fixes(devices=["phone"])
    np.testing.assert_allclose(
        [(fix.x_m, fix.y_m) for fix in phone_fixes], build_local_map().locate(SCANS).points.xy_m[1::2], 1e-5
    )
    assert all(fix.time_s > 1e9 for fix in phone_fixes)
    with pytest.raises(InputError, match="device name"):
        cluster.first.send_scans("hall", SCANS)


def test_version_count_is_bounded_and_rollback_applies_to_both_replicas(cluster):
    first = cluster.first
    second = cluster.second
    assert [first.upload("shop", build_local_map(scan_count)).version for scan_count in (60, 50, 40, 50)] == [
        1,
        2,
        3,
        2,
    ]
    for change, scan_count in ((lambda: first.roll_back("shop"), 40), (lambda: second.activate("shop", 1), 60)):
        assert change().sha256 == hashlib.sha256(build_local_map(scan_count).to_bytes()).hexdigest()
        for maps in (first, second):
            assert_same_fixes(maps.locate("shop", SCANS), build_local_map(scan_count).locate(SCANS))
    assert_same_fixes(second.locate("shop", SCANS, 2), build_local_map(50).locate(SCANS))
    first.upload("shop", build_local_map(30))
    assert [(version.version, version.active) for version in second.versions("shop")] == [
        (1, False),
        (3, False),
        (4, True),
    ]
    assert [second.roll_back("shop").version for _ in range(3)] == [1, 3, 1]
    with pytest.raises(InputError, match="no earlier map"):
        first.roll_back("shop")
    first.delete("shop")
    with pytest.raises(InputError, match="no site shop"):
        second.locate("shop", SCANS)
    assert all(b":request:" in key for key in cluster.redis.client.keys("*site:shop*"))


def test_failed_build_leaves_previous_map_active(cluster):
    cluster.first.add_survey("hall", SURVEY[:2], replace=True)
    with pytest.raises(InputError, match="positions"):
        cluster.first.build("hall", FAST_METHOD)
    assert [(version.version, version.active) for version in cluster.second.versions("hall")] == [(1, True)]
    assert_same_fixes(cluster.second.locate("hall", SCANS), build_local_map().locate(SCANS))


def test_add_survey_is_idempotent_and_atomic(cluster):
    point = {"degrees": {"latitude_deg": 52.2, "longitude_deg": 0.1}, "scan": {"rssi_dbm": {"AP1": -50, "b": -60}}}
    request = AddSurveyRequest(site="yard", request_id="one", points=[point])
    cluster.first.add_survey("yard", SURVEY)
    with open_channel(cluster.mappers[0].address, False) as channel:
        assert [call_method(channel, "AddSurvey", [request]) for _ in range(2)] == [Code.OK] * 2
        truncated_request = AddSurveyRequest(site="yard", replace=True, content=encode_survey_file(SURVEY)[:500])
        assert call_method(channel, "AddSurvey", [truncated_request]) == Code.INVALID_ARGUMENT
    with pytest.raises(InputError, match="is in latitude and longitude, and this one in metres"):
        cluster.first.add_survey("yard", replace(SURVEY, origin=None))
    merged_survey = cluster.second.sites("yard")[0].survey
    assert (merged_survey.scan_count, merged_survey.transmitter_count, merged_survey.part_count) == (61, 7, 2)
    assert cluster.first.add_survey("yard", replace(SURVEY[:4], origin=None), replace=True).scan_count == 4


def test_merge_combines_different_origins_transmitters_and_floors():
    latitude_deg = np.array([52.2001, 52.2002])
    longitude_deg = np.array([0.1003, 0.1001])

    def build_survey(origin, floors, names, rssi_dbm, frequency_hz=None):
        zones = tuple(Zone(floor=floor) for floor in floors)
        points = Points(origin.to_meters(latitude_deg, longitude_deg), np.arange(2), zones)
        survey = Survey(points, Scans.from_dense(names, np.array(rssi_dbm)), frequency_hz, origin)
        return decode_survey_file(encode_survey_file(survey))[0]

    nan = math.nan
    mac = "aa:bb:cc:dd:ee:ff"
    first = build_survey(Origin(52.2, 0.1), ["2", "10"], ["a", mac], [[-1, -2], [-3, nan]])
    second = build_survey(
        Origin(52.21, 0.12), ["2", "3"], ["c", "AABBCCDDEEFF"], [[-4, -5], [nan, -6]], np.array([nan, 2e9])
    )
    merged_survey = merge_surveys([first, second])
    assert (merged_survey.origin, merged_survey.scans.transmitters) == (first.origin, ("a", mac, "c"))
    assert [merged_survey.points.zones[zone].floor for zone in merged_survey.points.zone] == ["2", "10", "2", "3"]
    assert [zone.floor for zone in merged_survey.points.zones] == ["2", "3", "10"]
    np.testing.assert_array_equal(merged_survey.points.xy_m, np.tile(first.points.xy_m.round(4), (2, 1)))
    expected_dbm = [[-1, -2, nan], [-3, nan, nan], [nan, -5, -4], [nan, -6, nan]]
    np.testing.assert_array_equal(merged_survey.scans.to_dense(), expected_dbm)
    np.testing.assert_array_equal(merged_survey.frequency_hz, [nan, 2e9, nan])


def test_merge_adds_band_suffix_to_transmitter_in_two_bands():
    def build_survey(**frequency_hz):
        scans = Scans.from_dense(list(frequency_hz), np.full((1, len(frequency_hz)), -50.0))
        return Survey(Points.from_xy(np.zeros((1, 2))), scans, np.array(list(frequency_hz.values())))

    merged_survey = merge_surveys(
        [
            build_survey(a=2.412e9),
            build_survey(a=5.18e9),
            build_survey(**{"a@5GHz": 5.2e9, "a@2.4GHz": 2.412e9, "b@c": 1e9}),
        ]
    )
    assert merged_survey.scans.transmitters == ("a@2.4GHz", "a@5GHz", "b@c")
    assert (merged_survey.scans.rssi_matrix.toarray() < 0).tolist() == [[1, 0, 0], [0, 1, 0], [1, 1, 1]]


def generate_invalid_requests():
    valid = radiomap.encode_packed_scans(SCANS[:2])
    reading_count = len(valid.columns) // 4
    for field, data in (
        ("counts", valid.counts[:-1]),
        ("counts", np.array([reading_count + 1, 2**32 - 1], "<u4").tobytes()),
        ("counts", valid.counts + bytes(4 * radiomap.MAX_BATCH_SCANS)),
        ("columns", bytes(4 * reading_count)),
        ("columns", b"\xff" * 4 + valid.columns[4:]),
        ("columns", np.arange(6, 6 + reading_count, dtype="<u4").tobytes()),
        ("rssi_dbm", np.full(reading_count, math.nan, "<f4").tobytes()),
        ("time_s", bytes(8)),
    ):
        batch = api.LocateBatchRequest(site="hall", scans=valid)
        setattr(batch.scans, field, data)
        yield "LocateBatch", batch
        yield "StreamLocate", api.StreamLocateRequest(batch=batch)
        batch.scans.devices.extend("ab")
        yield "SendScans", SendScansRequest(site="hall", packed=batch.scans)
    yield "Locate", api.LocateRequest(site="hall", rssi_dbm={"ap1": math.inf})
    yield "Locate", api.LocateRequest(site="a:b")
    yield "SendScans", SendScansRequest(site="hall", scans=[{"device": "x" * 65}])
    for fields in ({"y_m": []}, {"y_m": [math.nan]}, {"zone": [2]}, {"zones": [{"floor": "roof"}]}):
        yield "Predict", api.PredictRequest(**{"site": "hall", "x_m": [1], "y_m": [1]} | fields)
    yield "BuildMap", api.BuildMapRequest(site="hall", method="a\0")
    yield "MapperService/Watch", api.MapperServiceWatchRequest(resume_token="junk")
    for content in (b"junk", encode_survey_file(SURVEY), archive.pack_archive("map", 1, {}, {})):
        yield "UploadMap", api.UploadMapRequest(site="bad", content=content)
    for points in ([{}], [{"x_m": 1}], [{"x_m": math.inf, "y_m": 1}], [{"degrees": {"latitude_deg": 91}}]):
        yield "AddSurvey", AddSurveyRequest(site="bad", points=points)
    for survey in (
        SURVEY[:0],
        replace(SURVEY, points=SURVEY.points[:5]),
        replace(SURVEY, points=replace(SURVEY.points, zones=(Zone(),))),
        replace(SURVEY, scans=replace(SURVEY.scans, rssi_matrix=-SURVEY.scans.rssi_matrix)),  # positive, so not dBm
    ):
        yield "AddSurvey", AddSurveyRequest(site="bad", content=encode_survey_file(survey))
    yield "AddSurvey", AddSurveyRequest(site="bad", content=archive.pack_archive("survey", 1, {}, {}))


def test_invalid_requests_return_expected_status(cluster):
    server = cluster.mappers[0]
    valid = api.StreamLocateRequest(batch={"site": "hall"})
    cases = [(name, [request], Code.INVALID_ARGUMENT) for name, request in generate_invalid_requests()]
    cases += [
        ("StreamLocate", [valid, b"\xff" * 20], Code.INVALID_ARGUMENT),
        ("StreamLocate", [valid, bytes(MAX_MESSAGE_BYTES + 1)], Code.RESOURCE_EXHAUSTED),
        ("AddSurvey", [AddSurveyRequest(site="bad", points=[{}] * 100_001)], Code.RESOURCE_EXHAUSTED),
        ("AddSurvey", [AddSurveyRequest(site="bad", content=bytes(2**21))] * 65, Code.RESOURCE_EXHAUSTED),
        ("Locate", [api.LocateRequest(site="hall", version=9)], Code.NOT_FOUND),
        ("BuildMap", [api.BuildMapRequest(site="bad")], Code.NOT_FOUND),
    ]
    with open_channel(server.address, False) as channel:
        results = [
            (index, name, call_method(channel, name, requests), code)
            for index, (name, requests, code) in enumerate(cases)
        ]
    assert [result for result in results if result[2] != result[3]] == []
    assert not server.read_events("call failed")


def test_site_count_and_storage_are_limited(platform):
    size_mb = len(encode_survey_file(SURVEY)) / 1e6
    maps = platform.client(platform.serve("ingest", max_sites=2, sites_mb=2.5 * size_mb)).maps
    for site in ("a", "b"):
        maps.add_survey(site, SURVEY)
    for site, setting in (("c", "MAX_SITES"), ("a", "SITES_MB")):
        with pytest.raises(ServerError, match=setting):
            maps.add_survey(site, SURVEY[::-1])
    assert maps.add_survey("a", SURVEY, replace=True).part_count == 1


def test_site_deletion_terminates_build(cluster):
    cluster.first.add_survey("shed", SURVEY)
    build = BackgroundCall(cluster.first.build, "shed", FAST_METHOD)
    _, child = wait_for_build_process(cluster)
    child.suspend()
    cluster.second.delete("shed")
    with pytest.raises(InputError, match="no site shed"):
        build.result()
    wait_until(lambda: has_ended(child))


def test_build_is_dead_lettered_after_repeated_crashes(cluster):
    cluster.first.add_survey("loft", SURVEY)
    build = BackgroundCall(cluster.first.build, "loft", FAST_METHOD)
    for _ in range(MAX_DELIVERIES):
        _, child = wait_for_build_process(cluster)
        child.kill()
        wait_until(partial(has_ended, child))
    with pytest.raises(ServerError, match="status -9"):
        build.result()
    assert wait_until(cluster.client(cluster.mappers[1]).dead_letters)[0].queue == "builds"


def test_slow_build_blocks_no_calls_and_survives_redis_restart(cluster):
    cluster.first.add_survey("hall", SURVEY[:50], replace=True)
    stages = []
    build = BackgroundCall(cluster.first.build, "hall", FAST_METHOD, lambda fraction, stage: stages.append(stage))
    worker, child = wait_for_build_process(cluster)
    child.suspend()
    get_status = cluster.client(worker).status
    expected = build_local_map().locate(SCANS)
    for _ in range(3):  # heartbeats are 2 s apart, so this exceeds both `stall_s` and `reclaim_s`
        stages.clear()
        wait_until(lambda: assert_same_fixes(cluster.first.locate("hall", SCANS), expected) or stages)
    assert not any(replica.problem for replica in get_status().replicas)
    assert not any(mapper.read_metric("radioscape_reclaimed_total") for mapper in cluster.mappers)
    cluster.redis.kill()
    assert_same_fixes(cluster.first.locate("hall", SCANS), expected)
    cluster.redis.start()
    child.resume()
    assert build.result().sha256 == hashlib.sha256(build_local_map(50).to_bytes()).hexdigest()
    assert [(version.version, version.active) for version in cluster.second.versions("hall")] == [(1, False), (2, True)]


def test_build_survives_sigkill_and_matches_local_map_bytes(cluster):
    maps = cluster.client(*cluster.mappers).maps
    cluster.first.add_survey("depot", SURVEY)
    wait_until(lambda: not any(mapper.read_metric("radioscape_running_builds") for mapper in cluster.mappers))
    build = BackgroundCall(maps.build, "depot", FAST_METHOD)
    worker, child = wait_for_build_process(cluster)
    worker.kill()
    wait_until(lambda: has_ended(child))
    metadata = build.result()
    assert (metadata.version, metadata.active, metadata.accuracy.mean_m) == (1, True, build_local_map().accuracy.mean_m)
    assert metadata.sha256 == hashlib.sha256(build_local_map().to_bytes()).hexdigest()
    assert maps.download("depot").to_bytes() == build_local_map().to_bytes()
