import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.stats import t
from sklearn.kernel_ridge import KernelRidge

from radioscape.tracking.filter.bayes import compute_cell_log_likelihoods
from radioscape.tracking.links import Grid
from radioscape.tracking.measurement import estimators
from radioscape.tracking.measurement.physics import (
    DEGREES_OF_FREEDOM,
    AttenuationModel,
    compute_excess_path_m,
    compute_link_lengths_m,
)
from radioscape.tracking.simulator import simulate_site


def test_cell_log_likelihoods_match_student_t():
    rng = np.random.default_rng(0)
    change_db = rng.normal(0, 3, (9, 40)).astype("f4")
    variance = rng.uniform(0.1, 9, (9, 40)).astype("f4")
    rows = np.array([0, 2, 3, 5, 7, 8])
    residual_db = rng.normal(0, 4, 6).astype("f4")
    noise_variance = np.full(6, 0.5, "f4")
    expected = t.logpdf(
        residual_db[:, None], DEGREES_OF_FREEDOM, 1.2 * change_db[rows], np.sqrt(0.5 + 2 * variance[rows])
    ).sum(0)
    log_likelihoods = compute_cell_log_likelihoods(
        change_db, variance, rows, residual_db, noise_variance, np.array([1.2, 2])
    )
    np.testing.assert_allclose(log_likelihoods, expected - 6 * t.logpdf(0, DEGREES_OF_FREEDOM), atol=0.06)


def test_least_squares_svm_matches_kernel_ridge_with_product_kernel():
    rng = np.random.default_rng(0)
    grid = Grid(0, 0, 0.25, 5, 4)
    change_db = rng.normal(0, 3, (21, 6)).astype("f4")
    xy_m = rng.random((20, 2))
    centers_m = grid.compute_centers_m()
    svm = estimators.LeastSquaresSvm.fit(change_db[:20], np.ones(6, "f4"), xy_m, grid)
    features = np.hstack(
        [
            np.repeat(change_db / svm.scale_db, 20, 0),
            np.tile(centers_m / estimators._CELL_KERNEL_STD_M / 2**0.5, (21, 1)),
        ]
    )
    labels = np.exp(-cdist(xy_m, centers_m, "sqeuclidean") / (2 * estimators._LABEL_STD_M**2)).ravel()
    baseline = KernelRidge(alpha=estimators._SVM_RIDGE, kernel="rbf", gamma=1).fit(features[:400], labels)
    np.testing.assert_allclose(
        svm.compute_decision_values(np.arange(6), change_db[20]), baseline.predict(features[400:]), atol=1e-3
    )


@pytest.mark.parametrize("cell_m", [0.25, 0.6], ids=["more cells than links", "fewer"])
def test_tomographic_image_peaks_at_true_position(cell_m):
    site = simulate_site(np.random.default_rng(0), (5, 5), nodes=16)
    nodes_m = site.nodes.xy_m
    grid = Grid.from_points(nodes_m, cell_m)
    excess_m = compute_excess_path_m(nodes_m, site.endpoints, grid.compute_centers_m())
    matrix = estimators.compute_imaging_matrix(
        excess_m, compute_link_lengths_m(nodes_m, site.endpoints), np.ones(len(site.endpoints), "f4"), grid
    )
    change_db = -5 * np.exp(-compute_excess_path_m(nodes_m, site.endpoints, np.array([[1.7, 3.1]]))[:, 0] / 0.04)
    assert np.hypot(*(grid.compute_centers_m()[np.argmax(change_db @ matrix)] - (1.7, 3.1))) < cell_m


def test_attenuation_model_fit_recovers_true_parameters():
    rng = np.random.default_rng(0)
    truth = AttenuationModel(shadow_db=7, multipath_std_db=1)
    excess_m = rng.exponential(0.5, (500, 60))
    fade_db = rng.normal(0, 5, 60)
    change_db, variance = truth.predict_effect(excess_m, fade_db)
    measured_db = change_db + rng.standard_t(DEGREES_OF_FREEDOM, change_db.shape) * np.sqrt(variance + 0.3)
    fitted_model = AttenuationModel().fit(excess_m, fade_db, measured_db, np.full(60, 0.3))
    assert (fitted_model.shadow_db, fitted_model.multipath_std_db) == pytest.approx((7, 1), rel=0.2)
