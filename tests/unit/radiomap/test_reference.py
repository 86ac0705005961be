import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from radioscape._core import archive
from radioscape.errors import InputError, MissingExtraError
from radioscape.radiomap.interpolation.spatial import interpolate_knn
from radioscape.radiomap.reference import REFERENCE_METHODS, Perceptron, fit_reference, gan, training
from radioscape.radiomap.reference.gan import limit_to_one_thread
from radioscape.radiomap.reference.methods import impute_survey
from radioscape.radiomap.reference.perceptron import FeatureScaler
from radioscape.radiomap.reference.smooth_map import SlotPredictions, SmoothMap
from radioscape.radiomap.simulator import simulate_site
from radioscape.radiomap.survey import Points, Scans, Survey, Zone

RNG = np.random.default_rng(0)
SITE = simulate_site(RNG, transmitter_count=6, floor_count=2)
SURVEY = SITE.simulate_survey(40, RNG, 4)
TEST_SET = SITE.simulate_survey(200, RNG, 1)


@pytest.fixture
def set_step_count(monkeypatch):
    def set_count(step_count):
        for module, name in ((training, "STEPS"), (gan, "TABULAR_GAN_STEPS"), (gan, "RESIDUAL_GAN_STEPS")):
            monkeypatch.setattr(module, name, step_count)

    return set_count


def fit_method(method, survey=SURVEY, seed=0):
    return fit_reference(survey, method, np.random.default_rng(seed))


def serialize_perceptron(perceptron):
    return archive.pack_archive("test", 1, {}, perceptron.to_arrays())


@pytest.mark.parametrize("method", REFERENCE_METHODS)
def test_method_estimates_position_and_floor(method, set_step_count):
    set_step_count(600 if method == "paper-gan" else 150)
    estimates = fit_method(method).locate(TEST_SET.scans.rssi_matrix)
    baseline_error_m = np.linalg.norm(TEST_SET.points.xy_m - SURVEY.points.xy_m.mean(0), axis=1).mean()
    assert np.linalg.norm(estimates.xy_m - TEST_SET.points.xy_m, axis=1).mean() < 0.7 * baseline_error_m
    assert np.mean(estimates.zone == TEST_SET.points.zone) > 0.9
    assert ((estimates.zone_probability >= 0.5) & (estimates.zone_probability <= 1)).all()


@pytest.mark.parametrize("method", ["paper-gan", "gan"])
def test_training_depends_only_on_seed(method, set_step_count):
    set_step_count(3)
    survey = SURVEY[:24]
    state = torch.get_rng_state()
    assert (
        serialize_perceptron(fit_method(method, survey))
        == serialize_perceptron(fit_method(method, survey))
        != serialize_perceptron(fit_method(method, survey, 1))
    )
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("method", REFERENCE_METHODS)
def test_unsurveyed_floor_is_never_predicted(method, set_step_count):
    set_step_count(3)
    points = Points(np.array([[0.0, 0], [1, 0], [2, 0]]), np.array([1, 1, 1]), SURVEY.points.zones)
    survey = Survey(points, Scans.from_dense("ab", [[-50, np.nan], [-60, np.nan], [np.nan, np.nan]]))
    estimates = fit_method(method, survey).locate(survey.scans.rssi_matrix)
    assert np.isfinite(estimates.xy_m).all()
    assert estimates.zone.tolist() == [1, 1, 1]


def test_residual_gan_learns_device_offsets_and_dropouts():
    rng = np.random.default_rng(0)
    shape = (2000, 6)
    predictions = SlotPredictions(np.indices(shape)[1], *(np.full(shape, value, np.float32) for value in (-60, 2, 0.9)))
    real_db = np.where(rng.random(shape) < 0.3, np.nan, rng.normal(0, 5, (2000, 1)) + rng.normal(0, 2, shape))
    smooth_map = SmoothMap(SITE.names, SURVEY.points, predictions, predictions, real_db)
    with limit_to_one_thread():
        generated_db = gan.train_residual_gan(smooth_map, FeatureScaler.from_survey(SURVEY), rng)(predictions)
    pairs_db = generated_db[np.isfinite(generated_db[:, :2]).all(1), :2]
    assert np.isnan(generated_db).mean() == pytest.approx(0.3, abs=0.07)
    assert np.nanstd(generated_db) == pytest.approx(np.hypot(5, 2), rel=0.2)
    assert np.corrcoef(pairs_db.T)[0, 1] == pytest.approx(25 / 29, abs=0.15)


def test_imputation_leaves_distant_transmitter_undetected():
    x_m = np.arange(30.0)
    survey = Survey(Points.from_xy(np.c_[x_m, x_m % 3]), Scans.from_dense("a", np.c_[np.where(x_m < 9, -50, 0)]))
    cells = impute_survey(survey, interpolate_knn, -100)
    assert len(cells) == 300
    assert cells.scans.to_dense()[cells.points.xy_m[:, 0] < 4] == pytest.approx(-50)
    assert np.isnan(cells.scans.to_dense()[cells.points.xy_m[:, 0] > 15]).all()


def test_only_raw_mlp_supports_rooms(set_step_count):
    set_step_count(100)
    points = Points(np.full((len(SURVEY), 2), np.nan), SURVEY.points.zone, (Zone(room="hall"), Zone(room="loft")))
    estimates = fit_method("raw-mlp", replace(SURVEY, points=points)).locate(TEST_SET.scans.rssi_matrix)
    assert np.isnan(estimates.xy_m).all()
    assert np.mean(estimates.zone == TEST_SET.points.zone) > 0.9
    with pytest.raises(InputError, match="needs coordinates"):
        fit_method("gan", replace(SURVEY, points=points))


def test_restored_perceptron_gives_same_estimates(set_step_count):
    set_step_count(3)
    perceptron = fit_method("raw-mlp")
    with archive.unpack_archive(serialize_perceptron(perceptron), "test", 1, "it") as (_, arrays):
        restored_perceptron = Perceptron.from_arrays(arrays, SURVEY)
    np.testing.assert_equal(
        vars(restored_perceptron.locate(TEST_SET.scans.rssi_matrix)),
        vars(perceptron.locate(TEST_SET.scans.rssi_matrix)),
    )
    assert restored_perceptron.locate(TEST_SET[:0].scans.rssi_matrix).xy_m.shape == (0, 2)


def test_batch_size_does_not_change_estimates(set_step_count, monkeypatch):
    set_step_count(20)
    perceptron = fit_method("raw-mlp")
    single_batch = perceptron.locate(TEST_SET.scans.rssi_matrix)
    monkeypatch.setattr("radioscape.radiomap.reference.perceptron._MAX_BATCH_VALUES", 128 * 6)
    np.testing.assert_allclose(perceptron.locate(TEST_SET.scans.rssi_matrix).xy_m, single_batch.xy_m, atol=1e-3)


def test_raw_mlp_distinguishes_many_rooms(set_step_count):
    set_step_count(300)
    rng = np.random.default_rng(0)
    room_count = 150
    zone = np.repeat(np.arange(room_count), 4)
    rssi_dbm = rng.uniform(-90, -40, (room_count, 12))[zone] + rng.normal(0, 2, (len(zone), 12))
    points = Points(np.full((len(zone), 2), np.nan), zone, tuple(Zone(room=str(index)) for index in range(room_count)))
    survey = Survey(points, Scans.from_dense("abcdefghijkl", rssi_dbm))
    estimates = fit_method("raw-mlp", survey).locate(survey.scans.rssi_matrix)
    assert np.mean(estimates.zone == zone) > 0.95
    assert estimates.zone_probability.mean() > 0.8


def test_keyboard_interrupt_inside_scikit_learn_stops_training(monkeypatch):
    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("sklearn.neural_network._multilayer_perceptron.gen_batches", raise_interrupt)
    with pytest.warns(UserWarning, match="interrupted"), pytest.raises(KeyboardInterrupt):
        fit_method("raw-mlp")


def test_import_does_not_load_pytorch():
    script = "import sys, radioscape.radiomap.reference; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_missing_extra_and_unknown_method_raise_errors(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(MissingExtraError, match=r"\[learn\]"):
        fit_method("gan")
    with pytest.raises(InputError, match="choose from raw-mlp"):
        fit_method("vae")
