from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from radioscape._core import archive
from radioscape.errors import InputError, InputWarning
from radioscape.tracking import calibration
from radioscape.tracking.calibration import calibrate
from radioscape.tracking.calibration_checks import estimate_clock_offset_s
from radioscape.tracking.evaluation import evaluate_tracks
from radioscape.tracking.links import Link, Nodes, Positions
from radioscape.tracking.simulator import convert_paths_to_positions, simulate_site
from radioscape.tracking.tracker import Tracker, open_tracker
from radioscape_cli.track.source import describe_tracker

RNG = np.random.default_rng(0)
SITE = simulate_site(RNG, (6, 5), nodes=12, channels=2)
EMPTY = SITE.record(*SITE.empty(), RNG)
WALK_PATHS, WALK_S = SITE.generate_calibration_walk(100)
WALK = SITE.record(WALK_PATHS, WALK_S, RNG)
POSITIONS = convert_paths_to_positions(WALK_PATHS, WALK_S)
ABSENT = (np.nan, np.nan)


@pytest.fixture(scope="module")
def tracker():
    return calibrate(SITE.nodes, EMPTY, WALK, POSITIONS)


@pytest.fixture(scope="module")
def empty_only_tracker():
    return calibrate(SITE.nodes, EMPTY)


def simulate_scene(*people, frame_s=0.5, start_s=1000):
    """Return frames and ground truth. Each of `people` is a list of (start, end, frame count) segments."""
    paths = np.stack([np.vstack([np.linspace(*segment) for segment in segments]) for segments in people], 1)
    time_s = start_s + frame_s * np.arange(len(paths))
    return SITE.record(paths, time_s, np.random.default_rng(1)), convert_paths_to_positions(paths, time_s)


def simulate_visit(**options):
    segments = [
        (ABSENT, ABSENT, 30),
        ((1, 1), (5, 2), 20),
        ((5, 2), (2, 4), 20),
        ((2, 4), (1, 1), 20),
        (ABSENT, ABSENT, 60),
    ]
    return simulate_scene(segments, **options)


def evaluate_tracker(tracker, frames, positions):
    return evaluate_tracks(tracker.run(frames), positions, SITE.nodes, frames.time_s)


@pytest.mark.parametrize(("fixture_name", "max_error_m"), [("tracker", 0.2), ("empty_only_tracker", 0.35)])
def test_track_is_initiated_maintained_and_deleted(request, fixture_name, max_error_m):
    result = evaluate_tracker(request.getfixturevalue(fixture_name), *simulate_visit())
    assert result.mean_m < max_error_m
    assert result.count_right > 0.95
    assert result.false_presence < 0.06
    assert result.identity_switches == 0


def test_three_people_keep_their_track_ids(tracker):
    frames, positions = simulate_scene([((1, 1), (5, 1.5), 40)], [((5, 4), (1, 3.5), 40)], [((3, 2.2), (3.2, 2.8), 40)])
    result = evaluate_tracker(tracker, frames, positions)
    assert result.count_right > 0.8  # at most one track is initiated per frame
    assert result.mean_m < 0.3
    assert set(tracker.run(frames).track) == {1, 2, 3}


def test_stationary_person_is_tracked_for_ten_minutes_without_residual_track(tracker):
    frames, positions = simulate_scene(
        [((1, 1), (3, 2), 10), ((3, 2), (3, 2), 1200), ((3, 2), (1, 1), 10), (ABSENT, ABSENT, 100)]
    )
    result = evaluate_tracker(tracker, frames, positions)
    assert result.count_right > 0.99
    assert result.mean_m < 0.3
    assert result.false_presence < 0.1


@pytest.mark.parametrize("fault", ["offsets", "drift", "loss", "dead node"])
def test_accuracy_is_robust_to_network_faults(tracker, fault):
    frames, positions = simulate_visit()
    rng = np.random.default_rng(2)
    baseline = evaluate_tracker(tracker, frames, positions)
    rssi_dbm = frames.rssi_dbm.copy()
    if fault in ("offsets", "drift"):
        rssi_dbm += rng.normal(0, 4, len(frames.links)) * np.linspace(fault == "offsets", 1, len(frames))[:, None]
    elif fault == "loss":
        rssi_dbm[rng.random(rssi_dbm.shape) < 0.3] = np.nan
    else:
        rssi_dbm[:, [SITE.nodes.names[2] in link[:2] for link in frames.links]] = np.nan
    result = evaluate_tracker(tracker, replace(frames, rssi_dbm=rssi_dbm), positions)
    assert result.mean_m < 1.5 * baseline.mean_m + 0.05
    assert result.count_right > 0.9
    assert result.false_presence < 0.1


def test_dead_node_is_reported_until_it_recovers(tracker):
    frames = simulate_visit()[0]
    name = SITE.nodes.names[2]
    frames.rssi_dbm[20:60, [name in link[:2] for link in frames.links]] = np.nan
    dead_nodes = [moment.dead_nodes for moment in tracker.start().feed(frames)]
    assert (dead_nodes[22], dead_nodes[59], dead_nodes[60]) == ((), (name,), ())


def test_tracking_continues_without_false_track_after_channel_change(tracker):
    frames = simulate_visit()[0]
    new_channel_frames = replace(
        frames, links=tuple(link._replace(channel=f"new{link.channel}") for link in frames.links)
    )
    new_channel_frames = replace(
        new_channel_frames,
        rssi_dbm=new_channel_frames.rssi_dbm
        + np.random.default_rng(0).normal(0, 6, len(new_channel_frames.links)).astype("f4"),
    )
    session = tracker.start()
    moments = [*session.feed(frames[:10]), *session.feed(new_channel_frames[10:])]
    assert not any(moment.people for moment in moments[:30])
    assert np.hypot(*(np.array(moments[69].people[0][1:]) - (2, 4))) < 0.7
    with pytest.warns(InputWarning, match="no link, such as .*new"):
        tracker.run(new_channel_frames[:2])


def test_clock_restart_does_not_change_positions(tracker):
    frames = simulate_visit()[0]
    restarted_frames = replace(
        frames, time_s=np.where(np.arange(len(frames)) < 50, frames.time_s, frames.time_s - 1020)
    )
    np.testing.assert_allclose(tracker.run(restarted_frames).xy_m, tracker.run(frames).xy_m)


def test_accuracy_holds_at_tenfold_frame_rate(tracker):
    result = evaluate_tracker(
        tracker, *simulate_scene([(ABSENT, ABSENT, 100), ((1, 1), (5, 3), 200), (ABSENT, ABSENT, 300)], frame_s=0.05)
    )
    assert result.mean_m < 0.2
    assert result.count_right > 0.95
    assert result.false_presence < 0.06


@settings(max_examples=8, deadline=None)
@given(st.integers(0, 70), st.booleans())
def test_session_resumes_identically_from_any_checkpoint(tracker, split_index, has_new_link):
    frames = simulate_visit()[0][20:90]
    if has_new_link:
        frames = replace(frames, links=(frames.links[0]._replace(channel="new"), *frames.links[1:]))
    session = tracker.start()
    first_moments = list(session.feed(frames[:split_index]))
    with archive.unpack_archive(archive.pack_archive("state", 1, {}, session.to_arrays()), "state", 1, "") as (
        _,
        state,
    ):
        resumed_moments = list(tracker.start(state).feed(frames[split_index:]))
    assert [moment.people for moment in first_moments + resumed_moments] == [
        moment.people for moment in tracker.start().feed(frames)
    ]


def test_tracker_file_is_deterministic_and_round_trips(tracker, tmp_path):
    tracker.save(tmp_path / "site.tracker")
    loaded_tracker = open_tracker(tmp_path / "site.tracker")
    frames = simulate_visit()[0]
    assert loaded_tracker.to_bytes() == tracker.to_bytes() == calibrate(SITE.nodes, EMPTY, WALK, POSITIONS).to_bytes()
    np.testing.assert_array_equal(loaded_tracker.run(frames).xy_m, tracker.run(frames).xy_m)


@pytest.mark.parametrize("name", ["model/noise", "model/svm/examples", "model/svm/weights", "model/corrections/gain"])
def test_from_bytes_rejects_mismatched_array_shapes(tracker, name):
    with archive.unpack_archive(tracker.to_bytes(), "tracker", 1, "") as (metadata, arrays):
        arrays[name] = arrays[name][..., 1:]
    with pytest.raises(InputError, match="damaged"):
        Tracker.from_bytes(archive.pack_archive("tracker", 1, metadata, arrays))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("model/baselines_dbm", np.empty((0, len(EMPTY.links))), "damaged"),
        ("model/fade_db", np.full(len(EMPTY.links), np.nan), "damaged"),
        ("model/physics", np.full(7, 1e5), "damaged"),
        ("report", {"expected_error_m": "small", "is_tested": True, "weak_links": []}, "damaged"),
        ("links", [["1", "2", "\ud800"]], "damaged"),
        ("grid", {"x_m": 0, "y_m": 0, "cell_m": 0.1, "columns": 4000, "rows": 1}, "256 along a side"),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_from_bytes_rejects_invalid_values(empty_only_tracker, name, value, message):
    with archive.unpack_archive(empty_only_tracker.to_bytes(), "tracker", 1, "") as (metadata, arrays):
        (arrays if name in arrays else metadata)[name] = value
    with pytest.raises(InputError, match=message):
        Tracker.from_bytes(archive.pack_archive("tracker", 1, metadata, arrays))


@pytest.mark.parametrize("sentinel", [127, -200, 3e38])
def test_out_of_range_rssi_is_treated_as_lost_packet(tracker, sentinel):
    frames = simulate_visit()[0][25:50]
    sentinel_frames = replace(frames, rssi_dbm=np.nan_to_num(frames.rssi_dbm, nan=sentinel))
    np.testing.assert_array_equal(tracker.run(sentinel_frames).xy_m, tracker.run(frames).xy_m)


def test_get_pair_rows_matches_link_endpoints(empty_only_tracker):
    model = empty_only_tracker.model
    np.testing.assert_array_equal(model.endpoints[model.get_pair_rows(SITE.links)], np.sort(SITE.endpoints))


def test_expected_error_is_consistent_with_measured_error(tracker, empty_only_tracker):
    assert (tracker.report.is_tested, empty_only_tracker.report.is_tested) == (True, False)
    assert 0.5 < tracker.report.expected_error_m / evaluate_tracker(tracker, *simulate_visit()).mean_m < 2
    # The simulated estimate is conservative.
    assert (
        evaluate_tracker(empty_only_tracker, *simulate_visit()).mean_m < empty_only_tracker.report.expected_error_m < 1
    )


def test_walk_with_two_positions_is_not_cross_validated():
    frames, positions = simulate_scene([((1, 1), (1, 1), 20), ((4, 3), (4, 3), 20)])
    report = calibrate(SITE.nodes, EMPTY, frames, positions).report
    assert not report.is_tested
    assert report.expected_error_m > 0.1


def test_weak_links_and_blind_areas_are_reported():
    rssi_dbm = EMPTY.rssi_dbm.copy()
    rssi_dbm[:, 0] = np.nan
    rssi_dbm[::2, 1] = np.nan
    extended_nodes = Nodes((*SITE.nodes.names, "far"), np.vstack([SITE.nodes.xy_m, (20, 5)]))
    report = calibrate(extended_nodes, replace(EMPTY, rssi_dbm=rssi_dbm)).report
    assert report.weak_links[0] == (str(EMPTY.links[0]), "never heard")
    assert report.weak_links[1][1].startswith("loses 5")
    assert report.blind[:, -5:].min() > 0.9
    assert report.blind[5:-5, 5:20].max() < 0.1


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"empty": simulate_visit()[0]}, "someone seems to be moving in the empty recording, between 10[123]"),
        ({"empty": EMPTY[:5]}, "has 5 frames"),
        ({"empty": replace(EMPTY, links=(Link("1", "ghost"), *EMPTY.links[1:]))}, "node 'ghost'"),
        ({"positions": Positions(POSITIONS.time_s + 5000, POSITIONS.xy_m)}, "timed by one clock"),
        ({"positions": Positions(POSITIONS.time_s, POSITIONS.xy_m * 100)}, "far from the nodes"),
        ({"positions": replace(POSITIONS, xy_m=POSITIONS.xy_m[:, ::-1])}, "x and y were swapped"),
        ({"positions": replace(POSITIONS, xy_m=POSITIONS.xy_m * (1, -1) + (0, 5))}, "would if y ran from"),
        ({"nodes": replace(SITE.nodes, xy_m=SITE.nodes.xy_m / 0.3048)}, "nodes' coordinates were in feet"),
        ({"nodes": replace(SITE.nodes, xy_m=SITE.nodes.xy_m * 100)}, "the nodes span 600 m"),
        ({"empty": replace(EMPTY, time_s=EMPTY.time_s * 1000)}, "500 s apart"),
        ({"empty": replace(EMPTY, time_s=EMPTY.time_s * 1e-12)}, "5e-13 s apart"),
        ({"positions": replace(POSITIONS, time_s=POSITIONS.time_s // 60 * 60)}, "120 people at"),
        ({"positions": None}, "must be given together"),
    ],
)
def test_calibrate_rejects_invalid_input_with_reason(overrides, message):
    with pytest.raises(InputError, match=message):
        calibrate(**{"nodes": SITE.nodes, "empty": EMPTY, "walk": WALK, "positions": POSITIONS} | overrides)


@pytest.mark.parametrize(("shift_s", "message"), [(20, "20.0 s earlier"), (-12, "12.0 s later")])
def test_calibrate_rejects_and_reports_large_clock_offset(shift_s, message):
    with pytest.raises(InputError, match=message):
        calibrate(SITE.nodes, EMPTY, WALK, replace(POSITIONS, time_s=POSITIONS.time_s + shift_s))


def test_calibrate_corrects_small_clock_offset(tracker):
    with pytest.warns(InputWarning, match="taken to be 2.5 s earlier"):
        offset_tracker = calibrate(SITE.nodes, EMPTY, WALK, replace(POSITIONS, time_s=POSITIONS.time_s + 2.5))
    assert offset_tracker.to_bytes() == tracker.to_bytes()


def test_valid_walks_with_weak_shadowing_are_accepted():
    rng = np.random.default_rng(0)
    for _ in range(300):
        site = simulate_site(rng, (4, 4), int(rng.integers(3, 7)), 4)
        site = replace(site, shadow_db=site.shadow_db * rng.uniform(0, 0.5))
        xy_m = rng.uniform(-0.5, 4.5, (rng.integers(2, 16), 2)).repeat(20, 0)
        walk = site.record(xy_m[:, None], np.arange(len(xy_m)) / 2, rng)
        assert estimate_clock_offset_s(site.nodes, walk, xy_m) == 0


def test_calibrate_uses_only_tail_of_oversized_empty_recording(monkeypatch):
    expected = calibrate(SITE.nodes, EMPTY[-50:]).to_bytes()
    monkeypatch.setattr(calibration, "MAX_RSSI_VALUES", 50 * len(EMPTY.links))
    assert calibrate(SITE.nodes, EMPTY).to_bytes() == expected


def test_tracker_with_implausible_frame_period_still_loads(empty_only_tracker):
    nanosecond_tracker = replace(empty_only_tracker, model=replace(empty_only_tracker.model, frame_s=5e8))
    assert len(Tracker.from_bytes(nanosecond_tracker.to_bytes()).run(WALK[:20]).time_s)


def test_short_walk_error_reports_frame_count():
    with pytest.raises(InputError, match="the walk has 3 frames"):
        calibrate(SITE.nodes, EMPTY, WALK[:3], POSITIONS)


def test_reference_method_fits_walk_with_only_two_person_frames():
    frames, positions = simulate_scene([((1, 1), (5, 1.5), 30)], [((5, 4), (1, 3.5), 30)])
    tracker = Tracker.from_bytes(calibrate(SITE.nodes, EMPTY, frames, positions, "reference").to_bytes())
    assert np.isnan(tracker.report.expected_error_m)
    assert evaluate_tracker(tracker, frames, positions).mean_m < 0.6


def test_person_is_detected_at_twenty_frames_per_second():
    rng = np.random.default_rng(0)
    site = simulate_site(rng, nodes=8)
    tracker = calibrate(site.nodes, site.record(*site.empty(60, 0, 0.05), rng))
    paths, time_s = next(site.wander(rng, 1, 2000, 60, 0.05))
    tracks = tracker.run(site.record(paths, time_s, rng))
    assert evaluate_tracks(tracks, convert_paths_to_positions(paths, time_s), site.nodes, time_s).count_right > 0.9


def test_node_gain_drift_initiates_no_track():
    rng = np.random.default_rng(0)
    site = simulate_site(rng, (20, 15), nodes=32)
    tracker = calibrate(site.nodes, site.record(*site.empty(), rng))
    frames = site.record(*site.empty(10, 60), rng)
    frames.rssi_dbm[:, (site.endpoints == 0).any(1)] -= 3
    assert not len(tracker.run(frames).time_s)


def test_description_reports_collinear_nodes(empty_only_tracker):
    collinear_nodes = Nodes(SITE.nodes.names, np.outer(np.arange(12), (0.4, 0.3)))
    assert "on one line" in describe_tracker(replace(empty_only_tracker, nodes=collinear_nodes))
    assert "on one line" not in describe_tracker(empty_only_tracker)


def test_track_ids_persist_when_one_person_enters_and_another_leaves(tracker):
    frames, _ = simulate_scene(
        [((2.5, 2), (0.5, 1), 20), (ABSENT, ABSENT, 20)],
        [(ABSENT, ABSENT, 8), ((5, 3), (5, 4), 12), ((5, 4), (1, 4), 20)],
    )
    moments = list(tracker.start().feed(frames))
    assert [(person.track, person.x_m < 3) for person in moments[19].people] == [(1, True), (2, False)]
    assert [person.track for person in moments[-1].people] == [2]
