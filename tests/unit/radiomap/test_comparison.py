import sys

import numpy as np
import pytest

from radioscape.errors import InputError
from radioscape.radiomap import comparison
from radioscape.radiomap.building import METHODS
from radioscape.radiomap.comparison import compare
from radioscape.radiomap.interpolation import INTERPOLATORS
from radioscape.radiomap.reference import gan, training
from radioscape.radiomap.results import Estimates
from radioscape.radiomap.simulator import simulate_site
from radioscape.radiomap.survey import Points, Scans, Survey, Zone

RNG = np.random.default_rng(0)
SURVEY = simulate_site(RNG, transmitter_count=4).simulate_survey(24, RNG, 3)


@pytest.fixture(autouse=True)
def _shorten_training(monkeypatch):
    for module, name in ((training, "STEPS"), (gan, "TABULAR_GAN_STEPS"), (gan, "RESIDUAL_GAN_STEPS")):
        monkeypatch.setattr(module, name, 3)


@pytest.fixture
def _use_nearest_neighbor_only(monkeypatch):
    """Make 1-NN the only method. Its error is 0 if a test position leaks into the training set."""

    class NearestNeighborLocator:
        def __init__(self, survey, method, rng):
            self.survey = survey

        def locate(self, rssi_matrix):
            distance_db = abs(rssi_matrix.toarray()[:, None] - self.survey.scans.rssi_matrix.toarray()).sum(2)
            points = self.survey.points[distance_db.argmin(1)]
            return Estimates(points.xy_m, points.zone, *np.ones((2, len(points))))

    monkeypatch.setattr(comparison, "METHODS", ("nearest",))
    monkeypatch.setattr(comparison, "fit_locator", NearestNeighborLocator)


def make_line_survey(rssi_dbm):
    """Return a survey along the x axis, with two identical scans per meter."""
    rows = np.repeat(np.arange(len(rssi_dbm)), 2)
    return Survey(Points.from_xy(np.c_[rows, 0 * rows]), Scans.from_dense("a", np.c_[rssi_dbm][rows]))


def test_all_methods_are_evaluated_on_same_scans(monkeypatch):
    monkeypatch.setattr(comparison, "TARGET_POSITION_COUNT", 12)
    fractions = []
    result = compare(SURVEY, lambda fraction, stage: fractions.append(fraction))
    assert {method: len(errors_m) for method, errors_m in result.errors_m.items()} == dict.fromkeys(METHODS, 39)
    assert result.zone_hit == dict.fromkeys(METHODS, 1.0)
    assert tuple(result.level_rmse_db) == INTERPOLATORS
    assert all(2.5 < rmse_db < 9 for rmse_db in result.level_rmse_db.values())
    assert not result.skipped
    assert fractions == sorted(fractions)
    assert (fractions[0], fractions[-1]) == (0, 1)


@pytest.mark.usefixtures("_use_nearest_neighbor_only")
def test_held_out_positions_are_excluded_from_training():
    result = compare(make_line_survey(-40.0 - np.arange(20)))
    assert len(result.errors_m["nearest"]) == 40
    assert result.errors_m["nearest"].min() == 1
    assert result.level_rmse_db["idw"] > 0.1


@pytest.mark.usefixtures("_use_nearest_neighbor_only")
def test_empty_scans_are_excluded():
    assert len(compare(make_line_survey([-40, -45, np.nan, -55, -60, -65])).errors_m["nearest"]) == 10


def test_only_gan_methods_are_skipped_without_pytorch(monkeypatch):
    monkeypatch.setattr(comparison, "TARGET_POSITION_COUNT", 1)
    monkeypatch.setitem(sys.modules, "torch", None)
    result = compare(SURVEY)
    assert all("PyTorch" in result.skipped[method] for method in ("paper-gan", "gan"))
    assert {"knn", "gp"} <= set(result.errors_m) == set(METHODS) - set(result.skipped)


def test_room_survey_reports_only_zone_hit():
    room = np.repeat([0, 1], 20)
    points = Points(np.full((40, 2), np.nan), room, (Zone(room="hall"), Zone(room="loft")))
    rssi_dbm = np.array([[-40, -80], [-80, -40]])[room] + np.random.default_rng(0).normal(0, 3, (40, 2))
    result = compare(Survey(points, Scans.from_dense("ab", rssi_dbm)))
    assert result.zone_hit["auto"] == 1
    assert not result.errors_m
    assert not result.level_rmse_db
    assert "coordinates" in result.skipped["gan"]


@pytest.mark.parametrize(
    ("rssi_dbm", "message"),
    [([-40, -50, -60], "at least 4 positions"), ([-40, *[np.nan] * 4], "detected in two folds")],
)
def test_insufficient_survey_is_rejected(rssi_dbm, message):
    with pytest.raises(InputError, match=message):
        compare(make_line_survey(rssi_dbm))


@pytest.mark.usefixtures("_use_nearest_neighbor_only")
def test_mice_is_skipped_above_max_transmitters(monkeypatch):
    monkeypatch.setattr(sys.modules["radioscape.radiomap.interpolation.gridded"], "MAX_MICE_TRANSMITTERS", 3)
    result = compare(SURVEY)
    assert "at most 3 transmitters" in result.skipped["mice"]
    assert set(result.level_rmse_db) == set(INTERPOLATORS) - {"mice"}
