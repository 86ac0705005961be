import io
import tracemalloc
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist
from sklearn.neighbors import KNeighborsRegressor

from radioscape._core.archive import pack_archive, unpack_archive
from radioscape.errors import InputError
from radioscape.radiomap.building import build_map
from radioscape.radiomap.emitters import find_emitters
from radioscape.radiomap.folds import assign_folds
from radioscape.radiomap.localization.likelihood import LikelihoodModel, build_candidates
from radioscape.radiomap.localization.neighbors import INVERSE_TEMPERATURES, FingerprintIndex
from radioscape.radiomap.localization.smoothing import smooth_fixes
from radioscape.radiomap.maps import RadioMap, open_map
from radioscape.radiomap.simulator import simulate_site
from radioscape.radiomap.suggestions import suggest_positions
from radioscape.radiomap.survey import Points, Scans, Survey, Zone

SITE = simulate_site(np.random.default_rng(0), (50, 25), transmitter_count=20, floor_count=2)
SURVEY = SITE.simulate_survey(120, np.random.default_rng(1), scans_per_position=3)
TEST_SET = SITE.simulate_survey(400, np.random.default_rng(2), scans_per_position=1)


@pytest.fixture(scope="module")
def radio_map():
    return build_map(SURVEY)


def compute_errors_m(fixes, true_points=TEST_SET.points):
    return np.hypot(*(fixes.points.xy_m - true_points.xy_m).T)


def make_scans(rssi_dbm, names=SITE.names):
    return Scans.from_dense(names, rssi_dbm)


def test_map_outperforms_best_knn_and_finds_floor(radio_map):
    fixes = radio_map.locate(TEST_SET.scans)
    training_dbm, queries = (np.nan_to_num(survey.scans.to_dense(), nan=-100) for survey in (SURVEY, TEST_SET))
    baselines = (
        KNeighborsRegressor(k, weights="distance").fit(training_dbm, SURVEY.points.xy_m) for k in (1, 3, 6, 12)
    )
    assert compute_errors_m(fixes).mean() < 0.9 * min(
        np.hypot(*(baseline.predict(queries) - TEST_SET.points.xy_m).T).mean() for baseline in baselines
    )
    assert (fixes.points.zone == TEST_SET.points.zone).mean() > 0.98


def test_radius_and_accuracy_are_calibrated(radio_map):
    """The test scans have a random offset per transmitter and per device, as on another day."""
    rng = np.random.default_rng(0)
    fixes = radio_map.locate(
        make_scans(TEST_SET.scans.to_dense() + rng.normal(0, 2.5, 20) + rng.normal(0, 2.5, (400, 1)))
    )
    assert 0.87 < (compute_errors_m(fixes) <= fixes.radius_m).mean() < 0.99
    assert 1 < radio_map.accuracy.mean_m / compute_errors_m(fixes).mean() < 1.5


@pytest.mark.parametrize("change", ["stronger", "weaker", "removed"])
def test_locate_tolerates_device_offset_and_removed_transmitters(radio_map, change):
    rssi_dbm = TEST_SET.scans.to_dense() + {"stronger": 10, "weaker": -8}.get(change, 0)
    if change == "removed":
        rssi_dbm[:, :4] = np.nan
    limit = 1.45 if change == "removed" else 1.2
    assert (
        compute_errors_m(radio_map.locate(make_scans(rssi_dbm))).mean()
        < limit * compute_errors_m(radio_map.locate(TEST_SET.scans)).mean()
    )


@settings(max_examples=15, deadline=None)
@given(st.permutations(range(20)), st.lists(st.integers(0, 399), min_size=1, max_size=5))
def test_fix_is_independent_of_column_order_unknown_transmitters_and_batch(radio_map, columns, rows):
    rssi_dbm = np.column_stack([TEST_SET.scans.to_dense()[rows][:, columns], np.full(len(rows), -30)])
    fixes = radio_map.locate(make_scans(rssi_dbm, [*(SITE.names[column].upper() for column in columns), "new"]))
    np.testing.assert_allclose(fixes.points.xy_m, radio_map.locate(TEST_SET.scans).points.xy_m[rows], atol=1e-9)


def test_scan_without_known_transmitter_has_no_fix(radio_map):
    fixes = radio_map.locate(make_scans(np.array([[np.nan, -50], [np.nan, np.nan], [-50, np.nan]]), ["ap1", "new"]))
    assert fixes.points.zone.tolist()[:2] == [-1, -1]
    assert np.isnan(fixes.radius_m).tolist() == [True, True, False]
    assert len(radio_map.locate(TEST_SET.scans[:0]).radius_m) == 0


def test_fingerprint_index_matches_direct_computation():
    rng = np.random.default_rng(0)
    fingerprints = (rng.random((50, 8)) * (rng.random((50, 8)) < 0.8)).astype(np.float32)
    points = Points.from_xy(rng.random((50, 2)))
    queries = csr_array(fingerprints[:5] * np.float32(1.3))
    votes = np.zeros((5, len(INVERSE_TEMPERATURES), 1, 4))
    FingerprintIndex.from_fingerprints(build_candidates(points), csr_array(fingerprints)).accumulate_votes(
        queries, queries.data, votes, INVERSE_TEMPERATURES
    )
    weight = (cdist(queries.toarray(), fingerprints, "braycurtis") + 0.01) ** -INVERSE_TEMPERATURES[0]
    np.testing.assert_allclose(votes[:, 0, 0, 1:3], weight @ points.xy_m / weight.sum(1)[:, None], atol=0.01)


@pytest.mark.parametrize("offset_db", [0, 12, -9])
def test_tile_pruning_does_not_change_votes(radio_map, offset_db):
    rng = np.random.default_rng(0)
    ensemble = radio_map.locator
    rssi_dbm = TEST_SET.scans.to_dense() + offset_db + 30 * (rng.random((400, 20)) < 0.03)  # relocated transmitters
    rssi_dbm[rng.random((400, 20)) < rng.random((400, 1))] = np.nan
    rssi_matrix = radio_map.survey.align_readings(make_scans(rssi_dbm).rssi_matrix)
    pruning_model = LikelihoodModel.from_predictions(ensemble.cell_predictions)
    votes = np.zeros((2, 400, 1, len(radio_map.zones), 4))
    for model_votes, model in zip(
        votes,
        (pruning_model, replace(pruning_model, max_empty_scan_scores=pruning_model.max_empty_scan_scores + 1e6)),
        strict=True,
    ):
        model.accumulate_votes(rssi_matrix, -97.0, model_votes, np.array([0.3], np.float32))
    np.testing.assert_allclose(*votes, rtol=1e-4, atol=1e-4)


def test_map_file_is_deterministic_and_round_trips(radio_map, tmp_path):
    radio_map.save(tmp_path / "site.map")
    loaded_map = open_map(tmp_path / "site.map")
    assert loaded_map.to_bytes() == build_map(SURVEY).to_bytes() == (tmp_path / "site.map").read_bytes()
    np.testing.assert_array_equal(loaded_map.locate(TEST_SET.scans).radius_m, radio_map.locate(TEST_SET.scans).radius_m)
    np.testing.assert_allclose(
        loaded_map.predict(TEST_SET.points).rssi_dbm, radio_map.predict(TEST_SET.points).rssi_dbm
    )


@pytest.mark.parametrize(
    "name", ["survey/transmitter", "survey/zone", "locator/expected/tile", "locator/expected/starts"]
)
def test_map_with_out_of_range_index_is_rejected(radio_map, name):
    with unpack_archive(radio_map.to_bytes(), "map", 1, "") as (metadata, arrays):
        arrays[name][1] = 10**6
    with pytest.raises(InputError, match="damaged"):
        RadioMap.from_bytes(pack_archive("map", 1, metadata, arrays))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("field/covariance", lambda value: value[:, None]),
        ("field/covariance", lambda value: value.astype(complex)),
        ("field/laws", lambda value: value[..., :3]),
        ("field/readings", lambda value: value * np.nan),
        ("locator/weights", np.negative),
        ("survey/rssi_dbm", np.float16),
        ("method", lambda _: "\ud800"),
        ("radius", lambda value: value | {"factor": "1"}),
    ],
)
def test_map_with_invalid_field_is_rejected(radio_map, name, change):
    with unpack_archive(radio_map.to_bytes(), "map", 1, "") as (metadata, arrays):
        container = metadata if name in metadata else arrays
    container[name] = change(container[name])
    with pytest.raises(InputError, match="damaged"):
        RadioMap.from_bytes(pack_archive("map", 1, metadata, arrays))


def test_invalid_file_error_includes_file_name(radio_map):
    pickled_archive = io.BytesIO(pack_archive("map", 1, {}, {}))
    with zipfile.ZipFile(pickled_archive, "a") as zip_file, zip_file.open("x.npy", "w") as member:
        np.save(member, np.array([print], object))
    for data, message in (
        (pack_archive("map", 2, {}, {}), "format 2, which needs a newer"),
        (pack_archive("tracker", 1, {}, {}), "a tracker, not a map"),
        (radio_map.to_bytes()[:-100], "damaged"),
        (pickled_archive.getvalue(), "damaged"),
    ):
        with pytest.raises(InputError, match=f"site.map: .*{message}"):
            RadioMap.from_bytes(data, "site.map")


def test_collinear_positions_give_accurate_map():
    rng = np.random.default_rng(0)
    site = simulate_site(rng, (30, 4))
    line_points = Points.from_xy(np.column_stack([np.arange(30), np.full(30, 2)]))
    radio_map = build_map(site.simulate_scans(line_points, rng, 5))
    test_set = site.simulate_scans(line_points, rng)
    assert compute_errors_m(radio_map.locate(test_set.scans), line_points).mean() < 2.5
    offset_points = replace(line_points, xy_m=line_points.xy_m + np.array([0, 1]))
    assert np.abs(radio_map.predict(offset_points).rssi_dbm - site.compute_mean_dbm(offset_points)).mean() < 3


def test_three_positions_with_large_coordinates_are_sufficient():
    points = Points.from_xy(np.array([[0, 0], [10, 0], [0, 10]]) + 5e6)
    scans = make_scans(np.array([[-40, -70, -70], [-70, -40, -75], [-70, -75, -40]]), "abc")
    assert compute_errors_m(build_map(Survey(points, scans)).locate(scans), points).max() < 4


def test_empty_scans_lower_detection_probability():
    xy_m = np.column_stack([np.arange(20), np.zeros(20)])
    scans = make_scans(np.where(xy_m[:, :1] < 10, -50 - 4 * xy_m[:, :1], np.nan), ["ap"])
    levels = build_map(Survey(Points.from_xy(xy_m), scans)).predict(Points.from_xy(xy_m[[2, 17]]))
    assert levels.heard_probability[:, 0] == pytest.approx([1, 0], abs=0.05)


def test_room_survey_gives_rooms_without_coordinates():
    rng = np.random.default_rng(0)
    site = simulate_site(rng, (30, 5), transmitter_count=5)
    training_set, test_set = (site.simulate_survey(150, rng, scans_per_position=1) for _ in range(2))
    rooms = tuple(Zone(room=name) for name in "abc")
    points = Points(np.full((150, 2), np.nan), (training_set.points.xy_m[:, 0] // 10.01).astype(int), rooms)
    radio_map = RadioMap.from_bytes(build_map(Survey(points, training_set.scans)).to_bytes())
    fixes = radio_map.locate(test_set.scans)
    assert (fixes.points.zone == test_set.points.xy_m[:, 0] // 10.01).mean() > 0.85
    assert np.isnan([*fixes.radius_m, radio_map.accuracy.mean_m]).all()
    with pytest.raises(InputError, match="only rooms"):
        radio_map.predict(points)


def test_survey_that_cannot_be_cross_validated_is_rejected():
    scans = make_scans(np.where(np.eye(3), -50, np.nan), "abc")
    with pytest.raises(InputError, match="no transmitter was detected at two positions"):
        build_map(Survey(Points.from_xy(np.eye(3)[:, :2]), scans))


@given(st.integers(2, 10), st.integers(0, 30), st.integers(0, 99))
def test_each_position_is_in_one_fold(fold_count, block_m, seed):
    fold = assign_folds(SURVEY, fold_count, np.random.default_rng(seed), block_m)
    assert len(set(zip(SURVEY.points.find_unique()[1], fold, strict=True))) == 120
    assert set(fold) == set(range(fold_count))


def test_find_emitters_outperforms_strongest_position(radio_map):
    estimated_points = find_emitters(radio_map).points
    strongest_m = SURVEY.points.xy_m[np.nanargmax(SURVEY.scans.to_dense(), 0)]
    error_m, baseline_error_m = (
        np.hypot(*(xy_m - SITE.transmitters.xy_m).T).mean() for xy_m in (estimated_points.xy_m, strongest_m)
    )
    assert error_m < baseline_error_m
    assert (estimated_points.zone == SITE.transmitters.zone).mean() >= 0.9


def test_suggestions_fill_corridor_gap_and_avoid_courtyard():
    xy_m = np.mgrid[:21:2, :21:2].reshape(2, -1).T
    rng = np.random.default_rng(0)
    xy_m = xy_m[(np.abs(xy_m - 10).max(1) == 10) & (np.hypot(*(xy_m - (10, 0)).T) > 3)]
    suggestions = suggest_positions(
        build_map(simulate_site(rng, (20, 20)).simulate_scans(Points.from_xy(xy_m), rng)), 5
    )
    assert suggestions.xy_m[0].tolist() == [10, 0]
    assert (np.abs(suggestions.xy_m - 10).max(1) > 8.9).all()
    assert suggestions.find_nearest(suggestions, 2)[0][:, 1].min() > 1.5


def test_suggestions_are_inside_site_bounds(radio_map):
    xy_m = suggest_positions(radio_map, 20).xy_m
    assert (np.abs(xy_m - xy_m.clip(0, SITE.size_m)) < 0.5).all()


def test_suggestions_are_unsurveyed_candidates(radio_map):
    reachable = Points.concatenate([SURVEY.points, TEST_SET.points[:3]])
    assert sorted(suggest_positions(radio_map, 10, reachable).xy_m.tolist()) == sorted(
        TEST_SET.points.xy_m[:3].tolist()
    )


def test_smoothing_does_not_degrade_independent_scans(radio_map):
    fixes = radio_map.locate(TEST_SET.scans)
    assert compute_errors_m(smooth_fixes(fixes)).mean() < 1.1 * compute_errors_m(fixes).mean()
    assert (smooth_fixes(fixes).points.zone == fixes.points.zone).mean() > 0.98


def test_smoothing_reduces_error_per_device_and_corrects_floor(radio_map):
    fraction = np.linspace(0, 1, 80)[:, None]
    xy_m = np.stack([(2, 3) + fraction * (45, 18), (48, 3) + fraction * (-45, 18)], 1).reshape(-1, 2)
    trajectories = Points(xy_m, np.tile([0, 1], 80), radio_map.zones)
    fixes = radio_map.locate(SITE.simulate_scans(trajectories, np.random.default_rng(0)).scans)
    fixes.points.zone[40] = 1
    smoothed_fixes = smooth_fixes(fixes, np.arange(160.0), np.tile(["a", "b"], 80))
    assert compute_errors_m(smoothed_fixes, trajectories).mean() < 0.85 * compute_errors_m(fixes, trajectories).mean()
    assert (smoothed_fixes.points.zone == trajectories.zone).all()


def test_detected_only_gives_nan_at_zero_probability(radio_map):
    all_levels, detected_levels = (
        radio_map.predict(TEST_SET.points, detected_only=detected_only) for detected_only in (False, True)
    )
    assert (all_levels.heard_probability == 0).any()
    np.testing.assert_allclose(
        detected_levels.rssi_dbm, np.where(all_levels.heard_probability, all_levels.rssi_dbm, np.nan), atol=1e-3
    )


def test_memory_is_bounded_for_hundreds_of_rooms():
    room = np.arange(1000) // 5
    rssi_dbm = np.random.default_rng(0).uniform(-90, -40, (200, 20))
    points = Points(np.full((1000, 2), np.nan), room, tuple(Zone(room=str(index)) for index in range(200)))
    survey = Survey(points, make_scans(rssi_dbm[room]))
    build_map(survey[:20])  # excludes JIT compilation from the measurement
    tracemalloc.start()
    zone_hit = build_map(survey).accuracy.zone_hit
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert zone_hit > 0.95
    assert peak_bytes < 60e6


def test_partially_missing_coordinates_are_rejected():
    xy_m = np.where(np.arange(len(SURVEY))[:, None], SURVEY.points.xy_m, np.nan)
    with pytest.raises(InputError, match="some do not"):
        build_map(replace(SURVEY, points=replace(SURVEY.points, xy_m=xy_m)))
