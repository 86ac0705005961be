"""Maps, trackers and checkpoints that a released version wrote still open, and give the same results."""

import numpy as np
import pytest

from radioscape.radiomap.maps import open_map
from radioscape.radiomap.reading import read_scans
from radioscape.tracking.links import Frames
from radioscape.tracking.tracker import open_tracker

MAP_NAMES = ["auto", "knn", "gp", "raw-mlp", "knn-mlp", "mice-mlp", "paper-gan", "gan", "degrees", "rooms"]
CHECKPOINT_FRAME_COUNT = 60  # frames that were tracked before the checkpoints were written
POSITION_TOLERANCE_M = 0.2  # a later release may estimate positions slightly differently


def load_frames(fixture_directory, tracker):
    with np.load(fixture_directory / "trackers" / "frames.npz") as arrays:
        return Frames(tracker.links, arrays["time_s"], arrays["rssi_dbm"])


def assert_people_match(moments, expected_people):
    assert any(expected_people)
    for moment, people in zip(moments, expected_people, strict=True):
        np.testing.assert_allclose([list(person)[:3] for person in moment.people], people, atol=POSITION_TOLERANCE_M)


@pytest.mark.parametrize("name", MAP_NAMES)
@pytest.mark.parametrize("save_count", [0, 1], ids=["as-released", "saved-again"])
def test_released_map_gives_same_fixes(fixture_directory, expected, tmp_path, name, save_count):
    radio_map = open_map(fixture_directory / "maps" / f"{name}.map")
    if save_count:
        radio_map.save(tmp_path / "copy.map")
        radio_map = open_map(tmp_path / "copy.map")
    record = expected["maps"][name]
    fixes = radio_map.locate(read_scans(fixture_directory / "scans.csv", like=radio_map.survey))
    assert (radio_map.method, len(radio_map.survey)) == (record["method"], record["scan_count"])
    np.testing.assert_allclose(radio_map.accuracy.mean_m, np.array(record["mean_m"], float), atol=1e-3)
    np.testing.assert_allclose(fixes.points.xy_m, np.array(record["xy_m"], float), atol=POSITION_TOLERANCE_M)
    np.testing.assert_allclose(fixes.radius_m, np.array(record["radius_m"], float), rtol=0.1)
    assert fixes.points.zone.tolist() == record["zone"]


@pytest.mark.parametrize("name", ["auto", "no-walk", "reference"])
@pytest.mark.parametrize("save_count", [0, 1], ids=["as-released", "saved-again"])
def test_released_tracker_gives_same_tracks(fixture_directory, expected, tmp_path, name, save_count):
    tracker = open_tracker(fixture_directory / "trackers" / f"{name}.tracker")
    if save_count:
        tracker.save(tmp_path / "copy.tracker")
        tracker = open_tracker(tmp_path / "copy.tracker")
    record = expected["trackers"][name]
    moments = list(tracker.start().feed(load_frames(fixture_directory, tracker)))
    assert tracker.method == record["method"]
    assert tracker.report.expected_error_m == pytest.approx(record["expected_error_m"], abs=1e-3)
    assert_people_match(moments[CHECKPOINT_FRAME_COUNT:], record["people"])


@pytest.mark.parametrize("name", ["auto", "reference"])
def test_session_resumes_from_released_checkpoint(fixture_directory, expected, name):
    tracker = open_tracker(fixture_directory / "trackers" / f"{name}.tracker")
    with np.load(fixture_directory / "trackers" / f"{name}.checkpoint") as archive:
        state = {key: archive[key] for key in archive if key != "about.json"}
    session = tracker.start(state)
    saved_state = session.to_arrays()
    for key, array in state.items():
        np.testing.assert_array_equal(saved_state[key], array, err_msg=key)
    frames = load_frames(fixture_directory, tracker)[CHECKPOINT_FRAME_COUNT:]
    assert_people_match(list(session.feed(frames)), expected["trackers"][name]["people"])
