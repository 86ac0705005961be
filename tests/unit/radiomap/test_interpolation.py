import subprocess
import sys

import numpy as np
import pytest
from scipy.fft import idctn
from scipy.spatial.distance import cdist

from radioscape.errors import InputError
from radioscape.radiomap.field import fit_field
from radioscape.radiomap.interpolation import INTERPOLATORS, interpolate
from radioscape.radiomap.interpolation.gridded import (
    MICE_ITERATIONS,
    MICE_RSSI_SCALE_DB,
    RIDGE_PENALTY,
    InterpolationGrid,
    compute_cosine_basis,
)
from radioscape.radiomap.simulator import simulate_site
from radioscape.radiomap.survey import Points, Scans, Survey, Zone

RNG = np.random.default_rng(0)
SITE = simulate_site(RNG)
XY_M = RNG.random((40, 2)) * SITE.size_m
QUERY_POINTS = SITE.sample_points(60, RNG)
RSSI_DBM = np.where(RNG.random((40, 3)) < 0.2, np.nan, SITE.compute_mean_dbm(Points.from_xy(XY_M)).round())


def make_survey(xy_m, rssi_dbm):
    return Survey(Points.from_xy(xy_m), Scans.from_dense("abc"[: np.shape(rssi_dbm)[1]], rssi_dbm))


def interpolate_default_survey(name, points=QUERY_POINTS):
    return interpolate(make_survey(XY_M, RSSI_DBM), points, name)


def predict_ridge(features, values, query_features):
    """Return ridge predictions by augmented least squares, independently of the implementation's normal equations."""
    penalty = np.sqrt(RIDGE_PENALTY) * np.eye(features.shape[1])
    return query_features @ np.linalg.lstsq(np.vstack([features, penalty]), np.pad(values, (0, len(penalty))))[0]


@pytest.mark.parametrize(("name", "count", "power"), [("knn", 5, 0), ("idw", 8, 2)])
def test_neighbor_interpolators_match_direct_average(name, count, power):
    for column, is_detected in enumerate(~np.isnan(RSSI_DBM.T)):
        distance_m = cdist(QUERY_POINTS.xy_m, XY_M[is_detected])
        weight = (distance_m <= np.sort(distance_m)[:, [count - 1]]) / distance_m**power
        assert interpolate_default_survey(name)[:, column] == pytest.approx(
            weight @ RSSI_DBM[is_detected, column] / weight.sum(1), abs=1e-3
        )


def test_gp_matches_field_prediction():
    rng = np.random.default_rng(1)
    site = simulate_site(rng, (30, 20), 3, 2)
    survey = site.simulate_survey(40, rng)
    points = site.sample_points(1500, rng)
    names = [survey.scans.transmitters[column] for column in (2, 0, 2)]
    expected_dbm = fit_field(survey).predict(points, np.array([2, 0, 2])).rssi_dbm
    assert interpolate(survey, points, "gp", names) == pytest.approx(expected_dbm, abs=1e-4)


def test_cosine_basis_matches_scipy_dct():
    grid = InterpolationGrid.from_positions(XY_M)
    coefficients = np.zeros(grid.shape)
    coefficients[1, 0] = 1
    expected = idctn(coefficients).ravel()
    basis_function = compute_cosine_basis(grid, grid.centers_m)[:, 1]
    assert grid.shape == (30, 10)
    assert basis_function / basis_function[0] == pytest.approx(expected / expected[0])


def test_dct_matches_direct_least_squares():
    grid = InterpolationGrid.from_positions(XY_M)
    for column, is_detected in enumerate(~np.isnan(RSSI_DBM.T)):
        measured_dbm = RSSI_DBM[is_detected, column]
        centered_db = predict_ridge(
            compute_cosine_basis(grid, XY_M[is_detected]),
            measured_dbm - measured_dbm.mean(),
            compute_cosine_basis(grid, QUERY_POINTS.xy_m),
        )
        assert interpolate_default_survey("dct")[:, column] == pytest.approx(
            measured_dbm.mean() + centered_db, abs=1e-3
        )


def test_mice_matches_chained_regressions():
    grid = InterpolationGrid.from_positions(XY_M)
    table = np.full((300, 3), np.nan)
    for cell in np.unique(grid.find_cells(XY_M)):
        table[cell] = (
            np.ma.masked_invalid(RSSI_DBM[grid.find_cells(XY_M) == cell]).mean(0).filled(np.nan) / MICE_RSSI_SCALE_DB
        )
    is_observed = ~np.isnan(table)
    table = np.where(is_observed, table, np.nanmean(table, axis=0))
    for column in np.tile(np.argsort(-is_observed.sum(0), kind="stable"), MICE_ITERATIONS):
        observed_rows = is_observed[:, column]
        features = np.hstack([compute_cosine_basis(grid, grid.centers_m), np.delete(table, column, 1)])
        features = features - features[observed_rows].mean(0)
        mean = table[observed_rows, column].mean()
        table[~observed_rows, column] = mean + predict_ridge(
            features[observed_rows], table[observed_rows, column] - mean, features[~observed_rows]
        )
    assert interpolate_default_survey("mice", Points.from_xy(grid.centers_m)) == pytest.approx(
        table * MICE_RSSI_SCALE_DB, abs=0.01
    )


def test_path_loss_recovers_noiseless_model():
    def compute_path_loss_dbm(xy_m):
        return -38 - 27 * np.log10(np.hypot(cdist(xy_m, [[5.3, 7.1], [-3, 2]]), 1.5))

    fitted_dbm = interpolate(make_survey(XY_M, compute_path_loss_dbm(XY_M)), QUERY_POINTS, "path-loss")
    assert fitted_dbm == pytest.approx(compute_path_loss_dbm(QUERY_POINTS.xy_m), abs=0.3)


@pytest.mark.parametrize("name", INTERPOLATORS)
def test_interpolator_outperforms_best_plane(name):
    survey = SITE.simulate_survey(80, np.random.default_rng(1))
    true_dbm = SITE.compute_mean_dbm(QUERY_POINTS)
    plane = np.column_stack([QUERY_POINTS.xy_m, np.ones(len(QUERY_POINTS))])
    best_plane_dbm = plane @ np.linalg.lstsq(plane, true_dbm)[0]
    assert np.mean((interpolate(survey, QUERY_POINTS, name) - true_dbm) ** 2) < np.mean(
        (best_plane_dbm - true_dbm) ** 2
    )


@pytest.mark.parametrize("name", INTERPOLATORS)
@pytest.mark.parametrize("step_m", [(0, 0), (1, 0), (0, 1), (1, 1)])
def test_repeated_and_collinear_positions_give_bounded_rssi(name, step_m):
    steps = np.repeat(np.arange(8.0), 3)[:, None]
    rssi_dbm = interpolate(make_survey(steps * step_m, -50 - 2 * steps), QUERY_POINTS, name)
    assert ((rssi_dbm > -90) & (rssi_dbm < -39)).all()


@pytest.mark.parametrize("name", INTERPOLATORS)
def test_transmitter_subset_does_not_change_rssi(name):
    subset_dbm = interpolate(make_survey(XY_M, RSSI_DBM), QUERY_POINTS, name, ["C", "a", "c"])
    assert subset_dbm.dtype == np.float32
    assert subset_dbm == pytest.approx(interpolate_default_survey(name)[:, [2, 0, 2]], abs=1e-3)


@pytest.mark.parametrize("name", INTERPOLATORS[1:])
@pytest.mark.parametrize("xy_m", [1.0, np.nan])
def test_zones_are_independent_and_missing_data_is_nan(name, xy_m):
    zones = tuple(Zone(floor=floor) for floor in "012")
    scans = Scans.from_dense("ab", [[-40, -70], [-50, np.nan], [-80, np.nan]])
    survey = Survey(Points(np.full((3, 2), xy_m), np.array([0, 0, 1]), zones), scans)
    rssi_dbm = interpolate(survey, Points(np.full((4, 2), xy_m), np.array([0, 1, 2, -1]), zones), name)
    np.testing.assert_allclose(rssi_dbm, [[-45, -70], [-80, np.nan], [np.nan] * 2, [np.nan] * 2], atol=1e-3)


def test_unknown_names_are_rejected():
    with pytest.raises(InputError, match="choose from gp, knn"):
        interpolate_default_survey("spline")
    with pytest.raises(InputError, match="no transmitter 'z'"):
        interpolate(make_survey(XY_M, RSSI_DBM), QUERY_POINTS, "idw", ["z"])


def test_import_does_not_load_scikit_learn():
    script = "import sys, radioscape.radiomap.interpolation; assert 'sklearn' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
