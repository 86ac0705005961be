import numpy as np
import pytest
from scipy.spatial.distance import cdist

from radioscape.radiomap.field import (
    POWER_PRIOR_SIGMA_DB,
    RssiPosterior,
    compute_path_gain_db,
    fit_field,
    iter_transmitter_readings,
)
from radioscape.radiomap.interpolation import interpolate
from radioscape.radiomap.simulator import simulate_site
from radioscape.radiomap.survey import Points


@pytest.fixture(scope="module")
def site():
    return simulate_site(np.random.default_rng(1), (40, 25), transmitter_count=6)


@pytest.fixture(scope="module")
def survey(site):
    return site.simulate_survey(60, np.random.default_rng(2), scans_per_position=4)


@pytest.fixture(scope="module")
def field(survey):
    return fit_field(survey)


def compute_shadowing_covariance(covariance, first, second):
    normalized_distance = cdist(first[:, :2], second[:, :2]) / covariance.length_m
    return covariance.shadowing_db**2 * (
        0.4 * np.exp(-(normalized_distance**2) / 16) + 0.6 * np.exp(-normalized_distance)
    )


def predict_by_direct_inversion(model, covariance, coordinates, rows=slice(None)):
    """Return the mean and sigma of textbook Gaussian process regression, averaged over the path-loss samples."""
    readings = model.readings
    training_coordinates = readings.coordinates[rows]
    noise = (covariance.fading_db**2 / readings.position_counts + covariance.scan_noise_db**2 / readings.scan_counts)[
        rows
    ]
    inverse = np.linalg.inv(
        compute_shadowing_covariance(covariance, training_coordinates, training_coordinates)
        + POWER_PRIOR_SIGMA_DB**2
        + np.diag(noise)
    )
    cross_covariance = (
        compute_shadowing_covariance(covariance, coordinates, training_coordinates) + POWER_PRIOR_SIGMA_DB**2
    )
    residual = readings.rssi_dbm[:, None] - compute_path_gain_db(model.path_loss_samples, readings.coordinates)
    means = (
        residual.mean(0)
        + compute_path_gain_db(model.path_loss_samples, coordinates)
        + cross_covariance @ inverse @ (residual - residual.mean(0))[rows]
    )
    variance = (
        covariance.shadowing_db**2 + POWER_PRIOR_SIGMA_DB**2 - np.diag(cross_covariance @ inverse @ cross_covariance.T)
    )
    return means.mean(1), np.sqrt(variance + means.var(1))


def test_prediction_matches_direct_computation(field):
    coordinates = np.column_stack([np.random.default_rng(0).uniform(0, 25, (30, 2)), np.zeros(30)])
    model = field.transmitter_models[0]
    np.testing.assert_allclose(
        RssiPosterior(model, field.covariance).predict(coordinates),
        predict_by_direct_inversion(model, field.covariance, coordinates),
        rtol=1e-6,
    )


def test_approximate_prediction_is_close_to_exact(field):
    coordinates = np.column_stack([np.random.default_rng(0).uniform(0, 25, (3000, 2)), np.zeros(3000)])
    model = field.transmitter_models[0]
    exact = RssiPosterior(model, field.covariance).predict(coordinates)
    approximate = RssiPosterior(model, field.covariance).predict_approximate(coordinates)
    np.testing.assert_allclose(approximate[0], exact[0], atol=0.02)
    assert np.abs(approximate[1] / exact[1] - 1).mean() < 0.1


def test_leave_one_out_residual_matches_refit(field):
    model = field.transmitter_models[1]
    predicted_dbm, _ = predict_by_direct_inversion(
        model, field.covariance, model.readings.coordinates[:1], slice(1, None)
    )
    assert RssiPosterior(model, field.covariance).compute_leave_one_out()[0][0] == pytest.approx(
        model.readings.rssi_dbm[0] - predicted_dbm[0]
    )


def test_field_outperforms_idw_with_calibrated_sigma(site, survey, field):
    points = site.sample_points(300, np.random.default_rng(3))
    levels = field.predict(points)
    true_dbm = site.compute_mean_dbm(points)
    error_db = levels.rssi_dbm - true_dbm
    assert error_db.std() < (interpolate(survey, points, "idw") - true_dbm).std()
    assert 0.6 < (error_db / levels.sigma_db).std() < 1.4


def test_sigma_increases_with_distance_from_survey(survey, field):
    points = Points.from_xy(np.array([survey.points.xy_m[0], (100, 100)]))
    surveyed_sigma_db, distant_sigma_db = field.predict(points).sigma_db
    assert (distant_sigma_db > 1.5 * surveyed_sigma_db).all()


def test_downsample_preserves_counts_and_mean(survey):
    readings = next(iter_transmitter_readings(survey))
    merged_readings = readings.downsample(15)
    assert 5 <= len(merged_readings) <= 15
    assert merged_readings.scan_counts.sum() == readings.scan_counts.sum()
    assert np.average(merged_readings.rssi_dbm, weights=merged_readings.position_counts) == pytest.approx(
        readings.rssi_dbm.mean()
    )


def test_path_gain_matches_direct_computation(field):
    coordinates = np.random.default_rng(0).uniform(0, [[1], [30], [1e4]], (100, 3, 3)).reshape(-1, 3)
    x_m, y_m, floor_index, log_height, log_range, per_decade_db, per_floor_db = field.transmitter_models[
        0
    ].path_loss_samples.T
    floor_difference = np.abs(coordinates[:, 2:] - floor_index)
    squared_m2 = (
        (coordinates[:, :1] - x_m) ** 2
        + (coordinates[:, 1:2] - y_m) ** 2
        + (3.5 * floor_difference) ** 2
        + np.exp(2 * log_height)
    )
    expected_db = (
        per_decade_db / 4 * np.log10(1 + np.exp(4 * log_range) / squared_m2**2) - per_floor_db * floor_difference
    )
    np.testing.assert_allclose(
        compute_path_gain_db(field.transmitter_models[0].path_loss_samples, coordinates), expected_db, atol=1e-4
    )
