from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.svm import SVC

from radioscape.errors import InputError
from radioscape.tracking import reference
from radioscape.tracking.evaluation import evaluate_tracks
from radioscape.tracking.links import Grid, Positions
from radioscape.tracking.reference import solve_dual
from radioscape.tracking.results import Tracks
from radioscape.tracking.simulator import convert_paths_to_positions, simulate_site


@pytest.fixture(scope="module")
def room():
    rng = np.random.default_rng(0)
    site = simulate_site(rng)
    paths, time_s = site.generate_calibration_walk(60, speed_m_s=1.5)
    empty = site.record(*site.empty(), rng)
    positions = convert_paths_to_positions(paths, time_s)
    walk, repeated_walk = (site.record(paths, time_s, rng) for _ in range(2))
    examples = reference.select_examples(site.nodes, empty, walk, positions)
    return SimpleNamespace(svm=reference.fit_reference(site.nodes, empty, walk, positions), **locals())


def test_fit_matches_svc_on_all_pairs_and_logistic_regression(room):
    examples = room.examples
    is_occupied = examples.is_occupied.ravel()
    svc = SVC(C=reference.PENALTY, gamma=0.5, class_weight="balanced")
    svc.fit(examples.build_features(examples.change_db), is_occupied)
    change_db = np.nan_to_num(room.repeated_walk.rssi_dbm[:20] - room.svm.empty_dbm)
    expected = svc.decision_function(examples.build_features(change_db)).reshape(20, 60)
    np.testing.assert_allclose(room.svm.compute_decision_values(change_db), expected, atol=0.01)

    decision = room.svm.compute_decision_values(examples.change_db).reshape(-1, 1)
    target = np.where(is_occupied, 1 - 1 / (is_occupied.sum() + 2), 1 / ((~is_occupied).sum() + 2))
    platt = LogisticRegression(C=1e9, tol=1e-8).fit(
        np.vstack([decision, decision]), np.repeat([0, 1], len(decision)), np.append(target, 1 - target)
    )
    np.testing.assert_allclose(room.svm.platt_coefficients, [platt.coef_.item(), platt.intercept_.item()], atol=0.01)


@pytest.mark.parametrize("max_precomputed_pairs", [0, 5000])
@pytest.mark.parametrize("seed", range(5))
def test_solve_dual_meets_optimality_conditions_with_duplicate_examples(seed, max_precomputed_pairs, monkeypatch):
    monkeypatch.setattr(reference, "_MAX_PRECOMPUTED_PAIRS", max_precomputed_pairs)
    rng = np.random.default_rng(seed)
    # Rank 2, so that examples repeat, with more columns than some seeds have examples.
    example_features = rng.integers(0, 4, (rng.integers(2, 60), 2)) @ rng.normal(0, 0.15, (2, 40))
    cell_features = rng.random((15, 2)) * 4
    is_positive = np.eye(15, dtype=bool)[rng.integers(0, 15, len(example_features))]
    dual, bias = solve_dual(example_features, cell_features, is_positive, 10)
    example_kernel = rbf_kernel(example_features, gamma=0.5)
    cell_kernel = rbf_kernel(cell_features, gamma=0.5)
    margin = np.where(is_positive, 1, -1) * (example_kernel @ dual @ cell_kernel + bias)
    bound_fraction = dual / np.where(
        is_positive, 10 * 15 / 2, -10 * 15 / 28
    )  # relative to each coefficient's box constraint
    assert dual.sum() == pytest.approx(0, abs=1e-6)
    assert 0 <= bound_fraction.min() < bound_fraction.max() <= 1 + 1e-9
    assert (margin[bound_fraction < 1 - 1e-9] > 0.999).all()
    assert (margin[bound_fraction > 0] < 1.001).all()


def test_reference_tracks_repeated_walk_with_calibrated_probabilities(room):
    moments = list(room.svm.start().feed(room.repeated_walk))
    assert evaluate_tracks(Tracks.from_moments(moments), room.positions, room.site.nodes).mean_m < 0.6
    assert np.mean([moment.probability.sum() for moment in room.svm.start().feed(room.walk)]) == pytest.approx(1, 0.05)


def test_restored_model_and_session_give_identical_tracks(room):
    svm = replace(room.svm, person_count=2)
    frames = room.repeated_walk
    expected = Tracks.from_moments(svm.start().feed(frames))
    session = svm.start()
    restored_svm = reference.ReferenceSvm.from_arrays(svm.to_arrays(), svm.links, svm.grid)
    resumed_tracks = Tracks.from_moments(
        [*session.feed(frames[:50]), *restored_svm.start(session.to_arrays()).feed(frames[50:])]
    )
    np.testing.assert_array_equal(resumed_tracks.xy_m, expected.xy_m)
    assert set(expected.track) == {1, 2}
    with pytest.raises(ValueError, match=r"shape \(29,\)"):
        reference.ReferenceSvm.from_arrays(svm.to_arrays(), svm.links[1:], svm.grid)


def test_centroids_separate_bimodal_map():
    centers_m = Grid(0.25, 0.25, 0.5, 10, 6).compute_centers_m()
    people_m = np.array([(1, 1), (4, 2)])
    probability = np.exp(-5 * ((centers_m[:, None] - people_m) ** 2).sum(2)) @ (1, 0.4)
    np.testing.assert_allclose(reference.compute_centroids_m(probability, centers_m, 2), people_m, atol=0.02)
    np.testing.assert_allclose(reference.compute_centroids_m(np.zeros(60), centers_m, 1), [(2.5, 1.5)])


def test_select_examples_limits_example_and_person_counts(room):
    paths, time_s = next(room.site.wander(room.rng, 3, 700))
    walk = room.site.record(paths, time_s, room.rng)
    examples = reference.select_examples(room.site.nodes, room.empty, walk, convert_paths_to_positions(paths, time_s))
    assert (len(examples.change_db), examples.person_count, room.svm.person_count) == (500, 2, 1)
    shifted_positions = Positions(room.positions.time_s + 1e4, room.positions.xy_m)
    with pytest.raises(InputError, match="at a known position"):
        reference.fit_reference(room.site.nodes, room.empty, room.walk, shifted_positions)
