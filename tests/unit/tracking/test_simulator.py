from dataclasses import replace

import numpy as np
import pytest

from radioscape.tracking.links import Link
from radioscape.tracking.simulator import convert_paths_to_positions, simulate_site


@pytest.fixture
def site():
    return simulate_site(np.random.default_rng(0), nodes=8, channels=2)


def test_recording_is_deterministic_per_seed():
    def record_frames(seed):
        rng = np.random.default_rng(seed)
        site = simulate_site(rng)
        return site.record(*next(site.wander(rng)), rng)

    frames = record_frames(1)
    assert frames.simulated
    assert frames.rssi_dbm.shape == (240, 30)
    np.testing.assert_array_equal(frames.rssi_dbm, record_frames(1).rssi_dbm)
    assert not np.array_equal(frames.rssi_dbm, record_frames(2).rssi_dbm, equal_nan=True)
    assert 0.01 < np.isnan(frames.rssi_dbm).mean() < 0.1
    assert np.nanmax(frames.rssi_dbm % 1) == 0


def test_person_shadows_crossed_links_and_perturbs_others(site):
    midpoints_m = site.nodes.xy_m[site.endpoints].mean(1)
    change_db = site.compute_mean_dbm(midpoints_m[:, None], np.zeros(len(midpoints_m))) - site.empty_dbm
    assert -8 < np.diag(change_db).mean() < -3
    assert np.diag(change_db).std() > 1
    assert 0.3 < np.median(abs(change_db)) < 1.5
    forward_column, reverse_column, other_channel_column = (
        site.links.index(Link(*fields)) for fields in (("1", "5", "11"), ("5", "1", "11"), ("1", "5", "12"))
    )
    np.testing.assert_allclose(change_db[:, forward_column], change_db[:, reverse_column], atol=1e-9)
    assert not np.allclose(change_db[:, forward_column], change_db[:, other_channel_column], atol=0.5)


def test_rssi_drifts_slowly(site):
    drift_db = replace(site, drift_db=2).compute_mean_dbm(*site.empty(20_000, frame_s=10)) - site.empty_dbm
    assert drift_db.std() == pytest.approx(2, rel=0.2)
    assert abs(np.diff(drift_db, axis=0)).max() < 0.3


def test_calibration_walk_covers_area_at_constant_speed(site):
    paths, time_s = site.generate_calibration_walk(start_s=60)
    points_m = np.random.default_rng(0).random((200, 2)) * site.size_m
    assert np.linalg.norm(paths - points_m, axis=2).min(0).max() < 0.45
    assert np.linalg.norm(np.diff(paths, axis=0), axis=2).max() < 0.21
    assert time_s[0] == 60


@pytest.mark.parametrize("people", [0, 3])
def test_wander_is_independent_of_batch_size(site, people):
    paths, time_s = next(site.wander(np.random.default_rng(3), people, 1500))
    chunks = site.wander(np.random.default_rng(3), people, 500)
    for expected, batches in zip((paths, time_s), zip(*(next(chunks) for _ in range(3)), strict=True), strict=True):
        np.testing.assert_array_equal(expected, np.concatenate(batches))
    assert set(np.isfinite(paths[..., 0]).sum(1)) == set(range(people + 1))
    assert not (np.linalg.norm(np.diff(paths, axis=0), axis=2) > 0.41).any()


def test_positions_include_every_person_and_empty_frame():
    absent = [np.nan, np.nan]
    positions = convert_paths_to_positions(
        np.array([[absent, absent], [absent, [1, 2]], [[3, 4], [5, 6]]]), np.arange(3.0)
    )
    assert positions.time_s.tolist() == [0, 1, 2, 2]
    np.testing.assert_array_equal(positions.xy_m, [absent, [1, 2], [3, 4], [5, 6]])
