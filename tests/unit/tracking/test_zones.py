import json

import numpy as np
import pytest
from matplotlib.path import Path

from radioscape.errors import InputError
from radioscape.tracking.results import Moment, Person
from radioscape.tracking.zones import ZoneWatcher, compute_polygon_distance_m

SQUARE = [(0, 0), (2, 0), (2, 2), (0, 2)]


def build_moments(x_m, time_s=None):
    times = np.arange(len(x_m)) / 2 if time_s is None else time_s
    return [Moment(t, () if x is None else (Person(1, x, 1),), None) for t, x in zip(times, x_m, strict=True)]


def collect_events(watcher, moments):
    return [(event.time_s, event.entered) for moment in moments for event in watcher.feed(moment)]


def test_polygon_containment_matches_matplotlib():
    rng = np.random.default_rng(0)
    vertices_m = rng.random((9, 2))
    xy_m = rng.random((2000, 2))
    np.testing.assert_array_equal(
        compute_polygon_distance_m(vertices_m, xy_m) == 0, Path(vertices_m).contains_points(xy_m)
    )
    np.testing.assert_allclose(
        compute_polygon_distance_m(np.array(SQUARE, float), np.array([(5, 6), (1, -1), (1, 1)])), (5, 1, 0)
    )


def test_jitter_at_boundary_causes_one_entry_and_one_exit():
    x_m = [3, 1, 3, 1, 1, 1, *[1.8, 2.4, 2.4, 2.4] * 10, 9, None, 1, 3, 3, 3, *[1.9, 2.1] * 10]
    assert collect_events(ZoneWatcher({"desk": SQUARE}), build_moments(x_m)) == [(2.5, True), (25.5, False)]


def test_deleted_track_exits_despite_clock_restart():
    moments = build_moments([1, 1, None, None, None], [100, 101, 102, 0, 1])
    assert collect_events(ZoneWatcher({"desk": SQUARE}), moments) == [(101, True), (1, False)]


def test_watcher_resumes_from_state_and_exits_removed_zone():
    watcher = ZoneWatcher({"desk": SQUARE, "all": np.multiply(SQUARE, 9)})
    events = []
    for moment in build_moments([1, 1, 1, 1]):
        state = json.dumps(watcher.state())
        watcher = ZoneWatcher({"desk": SQUARE, "all": np.multiply(SQUARE, 9)})
        watcher.restore(json.loads(state))
        events += watcher.feed(moment)
    assert events == [(1, "all", 1, True), (1, "desk", 1, True)]
    assert watcher.set_zones({"desk": SQUARE}) == [(1.5, "all", 1, False)]


@pytest.mark.parametrize("polygon", [[], SQUARE[:2], [(0, 0), (1, 1), (2, 2)], [*SQUARE, (np.nan, 0)], [(0,), (1, 2)]])
def test_invalid_polygon_error_names_zone(polygon):
    with pytest.raises(InputError, match="the zone 'desk'"):
        ZoneWatcher({"desk": polygon})
