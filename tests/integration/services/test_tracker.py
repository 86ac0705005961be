"""Integration tests of frame ingestion, calibration, tracking and failover, with real processes."""

import hashlib
import math
import shutil
import signal
import threading
import time
from dataclasses import replace
from functools import cache

import grpc
import numpy as np
import pandas as pd
import pytest
from threadpoolctl import threadpool_limits

from radioscape.client import ServerError
from radioscape.client.connection import open_channel
from radioscape.errors import InputError, UnavailableError
from radioscape.rpc.tracking import decode_moment, encode_links, encode_nodes
from radioscape.tracking.calibration import calibrate
from radioscape.tracking.links import Link
from radioscape.tracking.simulator import convert_paths_to_positions, simulate_site
from radioscape.tracking.zones import ZoneWatcher
from radioscape.v1 import tracker_pb2 as api
from radioscape.v1.ingest_pb2 import StreamLinksRequest
from radioscape_services.tracker.calibration import check_request, extract_recordings
from tools.testing.calls import call_method
from tools.testing.processes import Platform, wait_until
from tools.testing.streams import BackgroundCall

Code = grpc.StatusCode
RNG = np.random.default_rng(0)
SITE = simulate_site(RNG)
NODES = SITE.nodes
EMPTY = SITE.record(*SITE.empty(), RNG)
WALK_TRAJECTORY = SITE.generate_calibration_walk(start_s=100)
WALK = SITE.record(*WALK_TRAJECTORY, RNG)
POSITIONS = convert_paths_to_positions(*WALK_TRAJECTORY)
FRAMES = SITE.record(*next(SITE.wander(RNG, frames=400, start_s=1000)), RNG)
ZONES = {"west": [(0, 0), (2.5, 0), (2.5, 3), (0, 3)], "east": [(2.5, 0), (5, 0), (5, 3), (2.5, 3)]}
SETTINGS = {"reclaim_s": 1, "max_lag_s": 60, "links_backlog_mb": 0.02, "history_mb": 2, "max_sites": 8}


@cache
def calibrate_locally(has_walk=True):
    return calibrate(NODES, EMPTY, *((WALK, POSITIONS) if has_walk else ()))


@pytest.fixture(scope="module")
def shared_platform(tmp_path_factory):
    """Yield a platform with one replica, a client and a tracker for the site `hall`. No test injects faults in it."""
    # The service uses one BLAS thread, and the rounding of a tracker's tables depends on the thread count.
    with threadpool_limits(1), Platform(tmp_path_factory.mktemp("tracker")) as platform:
        platform.service = platform.launch("ingest", "tracker", **SETTINGS)
        calibrate_locally()
        platform.tracking = platform.client(platform.service.wait_until_ready()).tracking
        platform.tracking.upload("hall", calibrate_locally())
        yield platform


def watch_batches(tracking, site, end_frame, **options):
    batches = []
    for response in tracking.watch([site], resume_token="0", **options):
        assert not response.missed
        batches += response.batches
        assert not any(batch.problem for batch in batches)
        if any(batch.start_frame + len(batch.moments) >= end_frame for batch in response.batches):
            return batches
    raise AssertionError


def assert_matches_local_tracker(batches, frames, zones=ZONES, tracker=None):
    expected = list((tracker or calibrate_locally()).start().feed(frames))
    watcher = ZoneWatcher(zones)
    moments = [decode_moment(moment, batch.grid) for batch in batches for moment in batch.moments]
    assert [(moment.time_s, moment.people, moment.dead_nodes) for moment in moments] == [
        (moment.time_s, moment.people, moment.dead_nodes) for moment in expected
    ]
    events = [(event.time_s, event.zone, event.track, event.entered) for batch in batches for event in batch.events]
    assert events == [event for moment in expected for event in watcher.feed(moment)]
    return moments, expected, events


def get_activity(tracking, site):
    return tracking.sites(site)[0].activity


def compute_sha256(tracker):
    return hashlib.sha256(tracker.to_bytes()).hexdigest()


def test_tracks_zones_and_maps_match_library(shared_platform):
    tracking = shared_platform.tracking
    tail = FRAMES[250:]
    tracking.set_zones("hall", ZONES)
    remaining_links = tuple(link for link in reversed(FRAMES.links) if NODES.names[0] not in link)  # one node fails
    assert tracking.send_links(
        "hall", NODES, [FRAMES[:250], FRAMES[:0], tail.select_links(remaining_links)], live=False
    ) == len(FRAMES)
    sent_frames = replace(
        FRAMES,
        rssi_dbm=np.vstack(
            [FRAMES[:250].rssi_dbm, tail.select_links(remaining_links).select_links(FRAMES.links).rssi_dbm]
        ),
    )
    batches = watch_batches(tracking, "hall", len(FRAMES), maps=True)
    moments, expected, events = assert_matches_local_tracker(batches, sent_frames)
    assert events
    assert all(batch.simulated and batch.version == 1 for batch in batches)
    for moment, expected_moment in zip(moments, expected, strict=True):
        np.testing.assert_allclose(
            moment.probability, expected_moment.probability, atol=expected_moment.probability.max() / 500 + 1e-30
        )
    assert not watch_batches(tracking, "hall", 1)[0].moments[0].HasField("probability")
    for moment, expected_moment in zip(tracking.run("hall", sent_frames), expected, strict=True):
        assert moment.people == expected_moment.people
        np.testing.assert_array_equal(moment.probability, expected_moment.probability)

    (details,) = tracking.sites("hall")
    assert (details.activity.frame_count, details.activity.last_frame_time_s) == (len(FRAMES), FRAMES.time_s[-1])
    assert details.activity.latest.moments[0].dead_nodes == [NODES.names[0]]
    assert (details.tracker.sha256, details.layout.grid.rows) == (
        compute_sha256(calibrate_locally()),
        calibrate_locally().grid.rows,
    )
    last_dbm = tail.select_links(remaining_links).rssi_dbm[-20:]
    np.testing.assert_allclose(
        [link_health.heard_share for link_health in details.links], np.isfinite(last_dbm).mean(0), 1e-6
    )
    assert shared_platform.service.read_metric("radioscape_dead_nodes") == 1


def test_calibrate_accepts_dataframe_and_rejects_unsupported_types(shared_platform):
    tracking = shared_platform.tracking
    nodes = pd.DataFrame({"node": NODES.names, "x_m": NODES.xy_m[:, 0], "y_m": NODES.xy_m[:, 1]})
    with pytest.raises(TypeError, match=r"^empty must be Frames, a DataFrame or a path, got NoneType$"):
        tracking.calibrate("table", nodes, None)
    with pytest.raises(TypeError, match=r"^frames must be Frames from read_links, got str$"):
        tracking.run("table", "links.csv")
    tracking.calibrate("table", nodes, EMPTY)
    assert tracking.download("table").nodes.names == NODES.names
    tracking.delete("table")


def test_calibration_matches_library_and_failure_preserves_versions(shared_platform):
    tracking = shared_platform.tracking
    calibration_call = BackgroundCall(tracking.calibrate, "sent", NODES, EMPTY, WALK, POSITIONS)
    tracking.send_links("lab", NODES, [EMPTY, WALK], live=False)
    assert tracking.calibrate_recorded("lab", (0, 99), POSITIONS).sha256 == compute_sha256(calibrate_locally())
    assert (
        calibration_call.result().sha256
        == compute_sha256(tracking.download("sent"))
        == compute_sha256(calibrate_locally())
    )
    with pytest.raises(InputError, match="no frame lies in the empty interval"):
        tracking.calibrate_recorded("lab", (5000, 6000))
    assert [(version_info.version, version_info.active) for version_info in tracking.versions("lab")] == [(1, True)]

    start = len(EMPTY) + len(WALK)
    assert tracking.upload("lab", calibrate_locally(False)).version == 2
    tracking.send_links("lab", None, [FRAMES[:50]], live=False)
    assert tracking.roll_back("lab").version == 1
    tracking.send_links("lab", None, [FRAMES[:50]], live=True)
    batches = watch_batches(tracking, "lab", start + 100)
    for version, tracker in ((2, calibrate_locally(False)), (1, calibrate_locally())):
        assert_matches_local_tracker([batch for batch in batches if batch.version == version], FRAMES[:50], {}, tracker)
    for site in ("lab", "sent"):
        tracking.delete(site)
        assert not [
            key
            for key in shared_platform.redis.client.keys(f"*:site:{site}*")
            if shared_platform.redis.client.ttl(key) < 0
        ]


def test_extract_recordings_converts_stands_in_latest_clock_epoch():
    stands = [{"interval": {"start_s": 100, "end_s": end_s}, "x_m": x_m} for end_s, x_m in ((102, 1), (101, 2))]
    request = api.CalibrateRecordedRequest(empty={"start_s": 0, "end_s": 99}, stands=stands)
    previous_epoch = replace(EMPTY, rssi_dbm=EMPTY.rssi_dbm + 9)
    _, empty, walk, positions = extract_recordings(request, NODES, [previous_epoch, EMPTY[:7], EMPTY[7:], WALK])
    np.testing.assert_array_equal(empty.rssi_dbm, EMPTY.rssi_dbm)
    np.testing.assert_array_equal(walk.time_s, WALK.time_s[WALK.time_s <= 102])
    expected = [(t, x_m) for t in walk.time_s for x_m in ((1, 2) if t <= 101 else (1,))]
    assert list(zip(positions.time_s, positions.xy_m[:, 0], strict=True)) == expected


def test_invalid_messages_are_rejected_and_duplicates_dropped(shared_platform):
    def build_source_request(**fields):
        return StreamLinksRequest(source={"site": "raw", "stream_id": "one", "nodes": encode_nodes(NODES)} | fields)

    def build_links_request(*link_list):
        return StreamLinksRequest(links=encode_links(link_list))

    def build_frames_request(start_frame=0, time_s=(0, 1), rssi_dbm=-50):
        rssi_bytes = np.full(2, rssi_dbm, "<f4").tobytes()
        return StreamLinksRequest(frames={"start_frame": start_frame, "time_s": time_s, "rssi_dbm": rssi_bytes})

    link = FRAMES.links[0]
    square = {"name": "a", "x_m": [0, 1, 1], "y_m": [0, 0, 1]}
    preamble = [build_source_request(), build_links_request(link)]
    empty = {"start_s": 0, "end_s": 1}
    streams = [
        [build_frames_request()],
        [build_source_request(), build_source_request()],
        [build_source_request(), build_frames_request()],
        [build_source_request(site="a:b")],
        [build_source_request(stream_id="")],
        *(
            [build_source_request(nodes=[{"name": name} for name in names])]
            for names in ("a", "aa", ("a", ""), map(str, range(129)))
        ),
        [build_source_request(nodes=[{"name": "a"}, {"name": "b", "x_m": math.nan}])],
        [build_source_request(), build_links_request(link, link)],
        [
            build_source_request(),
            build_links_request(*(link._replace(channel=str(channel)) for channel in range(16_385))),
        ],
        *(
            [*preamble, build_frames_request(**overrides)]
            for overrides in ({"start_frame": -1}, {"time_s": [0]}, {"rssi_dbm": math.inf})
        ),
        [*preamble, build_frames_request(time_s=[0, math.nan])],
    ]
    zones = [[square] * 2, [square | {"name": "\n"}], [square | {"y_m": [0, 0]}], [square | {"y_m": [0, 0, 0]}]]
    intervals = [{}, {"empty": {"start_s": 1}}, {"empty": empty, "positions": {"time_s": [1]}}]
    cases = [
        *(("StreamLinks", messages) for messages in streams),
        *(("SetZones", [api.SetZonesRequest(site="hall", zones=value)]) for value in zones),
        *(("CalibrateRecorded", [api.CalibrateRecordedRequest(site="hall", **value)]) for value in intervals),
        ("Calibrate", [api.CalibrateRequest(site="raw")]),
        ("UploadTracker", [api.UploadTrackerRequest(site="raw", content=calibrate_locally().to_bytes()[:-99])]),
        ("RunTracker", [api.RunTrackerRequest(site="hall", frames=build_frames_request().frames)]),
        ("RunTracker", [api.RunTrackerRequest(site="hall"), b"\xff" * 20]),
        ("TrackerService/Watch", [api.TrackerServiceWatchRequest(resume_token="junk")]),
    ]
    with open_channel(shared_platform.service.address, False) as channel:
        assert [
            number for number, case in enumerate(cases) if call_method(channel, *case) != Code.INVALID_ARGUMENT
        ] == []
        assert call_method(channel, "ListTrackedSites", [api.ListTrackedSitesRequest(site="raw")]) == Code.NOT_FOUND
        for _ in range(2):
            assert (
                call_method(
                    channel,
                    "StreamLinks",
                    [
                        *preamble,
                        build_frames_request(0),
                        build_frames_request(0),
                        build_frames_request(1),
                        build_frames_request(10),
                    ],
                )
                == Code.OK
            )
    assert (
        get_activity(shared_platform.tracking, "raw").frame_count,
        get_activity(shared_platform.tracking, "raw").lost_frames,
    ) == (5, 7)
    with pytest.raises(InputError, match="the node 'stranger'"):
        shared_platform.tracking.send_links("raw", NODES, [FRAMES.select_links((Link("stranger", NODES.names[0]),))])
    with pytest.raises(InputError, match="no tracker yet"):
        next(shared_platform.tracking.run("raw", FRAMES))
    shared_platform.tracking.delete("raw")
    assert not shared_platform.service.read_events("call failed")


def test_site_count_history_size_and_senders_per_site_are_limited(shared_platform):
    tracking = shared_platform.tracking
    names = []
    stop_event = threading.Event()

    def generate_until_stopped():
        while not stop_event.wait(0.05):
            yield EMPTY[:1]

    with pytest.raises(ServerError, match="RADIOSCAPE_MAX_SITES"):  # noqa: PT012
        for number in range(9):
            tracking.send_links(f"extra{number}", NODES, [EMPTY[:1]])
            names.append(f"extra{number}")
    tracking.send_links("extra0", NODES, [FRAMES] * 10)
    log_bytes = shared_platform.redis.client.memory_usage("{radioscape:tracks}:site:extra0:log", 0)
    assert log_bytes < 1.5 * 2e6 / 8  # Redis rounds up
    sender = BackgroundCall(tracking.send_links, "extra1", NODES, generate_until_stopped(), True)
    wait_until(lambda: get_activity(tracking, "extra1").live)
    with pytest.raises(UnavailableError, match="another stream"):
        shared_platform.client(shared_platform.service, patience_s=0).tracking.send_links("extra1", NODES, [EMPTY])
    for name in names:
        tracking.delete(name)
    with pytest.raises(InputError, match="no site extra1"):
        sender.result()
    stop_event.set()


def test_tracks_are_complete_across_replica_and_redis_failures(shared_platform, tmp_path):
    """Pause and resume a replica, kill Redis, kill a replica, and finally delete Redis's data."""
    with Platform(tmp_path) as platform:
        settings = SETTINGS | {"links_backlog_mb": 1}
        ingest, *owners = (platform.launch(*names, **settings) for names in (["ingest"], ["tracker"], ["tracker"]))
        ingest_client = platform.client(ingest.wait_until_ready()).tracking
        tracking = platform.client(*map(type(ingest).wait_until_ready, owners)).tracking
        sites = "ab"
        frame_limit = [0]
        for site in sites:
            tracking.upload(site, calibrate_locally())
            tracking.set_zones(site, ZONES)

        def generate_frames():
            for start in range(0, len(FRAMES), 5):
                wait_until(lambda start=start: start < frame_limit[0])
                yield FRAMES[start : start + 5]

        def track_up_to(frame, owner_count):
            def is_done():
                activities = get_status().tracked_sites
                is_distributed = len({site_activity.owner for site_activity in activities} - {""}) == owner_count
                return is_distributed and all(
                    site_activity.latest.start_frame == frame - 1 for site_activity in activities
                )

            frame_limit[0] = frame
            wait_until(is_done, 30)

        get_status = platform.client(ingest).status
        senders = [BackgroundCall(ingest_client.send_links, site, NODES, generate_frames(), True) for site in sites]
        track_up_to(60, 2)
        owners[0].process.send_signal(signal.SIGSTOP)  # usually during a read, so it resumes with stale frames
        track_up_to(120, 1)
        assert owners[1].read_metric("radioscape_takeovers_total") >= 1
        owners[0].process.send_signal(signal.SIGCONT)
        track_up_to(180, 2)
        platform.redis.kill()
        frame_limit[0] = 200
        platform.redis.start()
        track_up_to(240, 2)
        frame_limit[0] = 300
        killed_s = time.monotonic()
        owners[1].kill()
        track_up_to(300, 1)
        assert time.monotonic() - killed_s < 10
        track_up_to(len(FRAMES), 1)
        for site, sender in zip(sites, senders, strict=True):
            assert sender.result() == len(FRAMES)
            assert_matches_local_tracker(watch_batches(tracking, site, len(FRAMES)), FRAMES)
        assert not any(
            owner.read_events("site failed") or owner.read_events("tracking starts afresh") for owner in owners
        )

        platform.redis.kill()
        shutil.rmtree(platform.redis.directory / "appendonlydir")
        platform.redis.start()
        tracking.upload("a", calibrate_locally())
        ingest_client.send_links("a", NODES, [FRAMES[:40]])
        assert_matches_local_tracker(watch_batches(tracking, "a", 40), FRAMES[:40], {})


def test_unowned_site_blocks_recording_and_sheds_live_stream(shared_platform, tmp_path):
    with Platform(tmp_path) as platform:
        settings = SETTINGS | {"max_lag_s": 0.5}
        ingest = platform.launch("ingest", **settings)
        owner = platform.serve("tracker", **settings)
        client = platform.client(ingest.wait_until_ready())
        tracking = platform.client(owner).tracking
        for site in ("live", "recorded"):
            tracking.upload(site, calibrate_locally())
        owner.process.send_signal(signal.SIGSTOP)
        recording = BackgroundCall(client.tracking.send_links, "recorded", NODES, [FRAMES])
        assert client.tracking.send_links("live", NODES, [FRAMES], live=True) == len(FRAMES)
        live, recorded = wait_until(
            lambda: (activities := client.status().tracked_sites)[0].silent_s > 0.5 and activities
        )
        assert live.lag_s >= 0.5
        assert 0 < live.shed_frames < len(FRAMES)
        assert recorded.frame_count < len(FRAMES)
        owner.process.send_signal(signal.SIGCONT)
        assert recording.result() == len(FRAMES)
        assert_matches_local_tracker(watch_batches(tracking, "recorded", len(FRAMES)), FRAMES, {})
        wait_until(lambda: get_activity(tracking, "live").shed_frames == len(FRAMES))
        owner.process.terminate()
        assert owner.process.wait() == 0
        assert [
            (site_activity.owner, site_activity.backlog_frames) for site_activity in client.status().tracked_sites
        ] == [("", 0)] * 2


def test_check_request_rejects_stand_in_empty_interval():
    stands = [{"interval": {"start_s": 50, "end_s": 110}}]
    with pytest.raises(InputError, match="stand 1 overlaps"):
        check_request(api.CalibrateRecordedRequest(empty={"start_s": 0, "end_s": 99}, stands=stands))
