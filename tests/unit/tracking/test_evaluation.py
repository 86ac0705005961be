import numpy as np
import pytest

from radioscape.errors import InputError
from radioscape.tracking.evaluation import evaluate_tracks, interpolate_paths
from radioscape.tracking.links import Nodes, Positions
from radioscape.tracking.results import Tracks
from radioscape.tracking.simulator import convert_paths_to_positions

NODES = Nodes(("a", "b", "c"), np.array([(0, 0), (8, 0), (8, 6.0)]))
ABSENT = (np.nan, np.nan)


def build_tracks(*rows):
    rows = np.array(rows, float).reshape(-1, 4)
    return Tracks(rows[:, 0], rows[:, 1].astype(int), rows[:, 2:])


def build_positions(*rows):
    return Positions(np.array(rows, float)[:, 0], np.array(rows, float)[:, 1:])


@pytest.mark.parametrize("frame_times_s", [None, np.arange(6.0)])
def test_metrics_match_manual_calculation(frame_times_s):
    positions = build_positions((0, *ABSENT), (1, *ABSENT), (2, 1, 1), (3, 1, 3), (4, 1, 1), (4, 7, 5))
    tracks = build_tracks((1, 1, 5, 5), (2, 1, 1, 2), (4, 2, 7, 5), (4, 1, 1, 1), (5, 1, 0, 0))
    result = evaluate_tracks(tracks, positions, NODES, frame_times_s)
    assert (result.occupied_frames, result.empty_frames) == (3, 2)
    assert (result.mean_m, result.median_m, result.rho) == (1, 0.5, 0.1)  # errors of 1, 3 (missed), 0 and 0
    assert result.percentile_90_m == pytest.approx(2.4)
    assert (result.count_right, result.false_presence, result.identity_switches) == (2 / 3, 0.5, 0)


@pytest.mark.parametrize(("step_s", "offset_s"), [(0.1, 0.03), (0.5, 0.2), (2, 0.7)])
def test_evaluate_interpolates_positions_to_frame_times(step_s, offset_s):
    tracks = build_tracks(*((t, 1, t / 10, 2.25) for t in np.arange(0, 45, 0.5)))
    positions = build_positions(*((t, t / 10, 2) for t in np.arange(offset_s - step_s, 60, step_s)))
    result = evaluate_tracks(tracks, positions, NODES, np.arange(0, 60, 0.5))
    assert result.median_m == pytest.approx(0.25)
    assert result.count_right == pytest.approx(0.75, abs=0.02)
    assert evaluate_tracks(tracks, positions, NODES).median_m == pytest.approx(0.25)


def test_interpolate_paths_does_not_cross_gaps():
    positions = build_positions(*((t, t, 0) for t in (0, 1, 2, 4, 5)))
    paths, is_labeled = interpolate_paths(positions, np.array([-1, -0.1, 1.5, 3, 4, 6]))
    assert is_labeled.tolist() == [False, True, True, False, True, False]
    np.testing.assert_array_equal(paths[:, 0, 0], [np.nan, 0, 1.5, np.nan, 4, np.nan])


@pytest.mark.parametrize(("swap_s", "switches"), [(99, 0), (10, 2)])
def test_identity_switches_exclude_close_crossings(swap_s, switches):
    time_s = np.arange(40.0)
    paths = np.array([[(t / 5, 2), (8 - t / 5, 2.6)] for t in time_s])
    estimates = paths.copy()
    estimates[20] = paths[20, ::-1]
    tracks = build_tracks(*((t, 1 + (i ^ (t >= swap_s)), *estimates[t, i]) for t in range(40) for i in (0, 1)))
    positions = convert_paths_to_positions(paths, time_s)
    order = np.random.default_rng(0).permutation(80)
    shuffled_positions = Positions(positions.time_s[order], positions.xy_m[order])
    assert evaluate_tracks(tracks, shuffled_positions, NODES).identity_switches == switches


def test_evaluate_accepts_empty_site_and_rejects_disjoint_times():
    result = evaluate_tracks(build_tracks(), build_positions((0, *ABSENT)), NODES)
    assert result.false_presence == 0
    assert np.isnan(result.mean_m)
    with pytest.raises(InputError, match="frames run from 0 to 4 s, positions run from 100 to 101 s"):
        evaluate_tracks(build_tracks(), build_positions((100, 1, 1), (101, 1, 1)), NODES, np.arange(5.0))
