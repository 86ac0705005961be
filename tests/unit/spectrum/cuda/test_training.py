"""Training of the classifier and the GANs on the test device."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from radioscape._core.devices import describe_device, select_training_device
from radioscape.errors import InputError
from radioscape.radiomap.building import build_map
from radioscape.radiomap.reference import fit_reference, gan, training
from radioscape.radiomap.simulator import simulate_site
from radioscape.spectrum.training.examples import generate_simulated_examples
from radioscape.spectrum.training.networks import ARCHITECTURES
from radioscape.spectrum.training.optimization import fit
from radioscape.spectrum.training.schedules import build_paper_schedule, build_tuned_schedule
from radioscape.spectrum.training.trainer import Plan, train
from radioscape_cli.main import radioscape


@pytest.fixture(scope="module")
def survey():
    rng = np.random.default_rng(0)
    return simulate_site(rng, transmitter_count=6).simulate_survey(30, rng, 2)


@pytest.mark.parametrize(
    "schedule",
    [build_tuned_schedule(2, images_per_step=3), replace(build_paper_schedule(3), images_per_step=3)],
    ids=["tuned", "paper"],
)
def test_prefetched_training_matches_threaded_cpu_training(device, schedule):
    examples = list(generate_simulated_examples(6, 0, "stft"))

    def run_training(**options):
        torch.manual_seed(0)
        network = ARCHITECTURES["detector"](4)
        losses = []
        fit(network, examples, 4, schedule, thread_count=2, progress=lambda _, loss: losses.append(loss), **options)
        return losses, torch.cat([parameter.ravel() for parameter in network.parameters()])

    expected_losses, expected_weights = run_training()
    losses, weights = run_training(device=device, prefetch=True)
    assert weights.device.type == "cpu"
    np.testing.assert_allclose(losses, expected_losses, rtol=0.2, atol=0.01)  # a GPU rounds to bfloat16
    assert device.type == "cuda" or torch.equal(weights, expected_weights)


def test_train_command_reports_its_device(device, tmp_path):
    arguments = ["--output", str(tmp_path / "trial.onnx"), "--scenes", "2", "--epochs", "1", "--device", device.type]
    result = CliRunner().invoke(radioscape, ["train", *arguments], catch_exceptions=False)
    assert f"trained on {describe_device(device)}\n" in result.stderr
    assert "of 2 new simulated scenes" in result.stdout


@pytest.fixture
def short_training(monkeypatch):
    for module in (gan, training):
        for name in vars(module):
            if name.endswith("STEPS"):
                monkeypatch.setattr(module, name, 5)


def test_map_build_command_reports_gan_device(device, tmp_path, short_training):
    survey_path = str(tmp_path / "survey.csv")
    CliRunner().invoke(radioscape, ["map", "simulate", survey_path], catch_exceptions=False)
    arguments = ["map", "build", survey_path, "--output", str(tmp_path / "site.map"), "--device", device.type]
    assert "--device applies only to --method gan" in CliRunner().invoke(radioscape, arguments).stderr
    result = CliRunner().invoke(radioscape, [*arguments, "--method", "gan"], catch_exceptions=False)
    assert f"trained on {describe_device(device)}\n" in result.stderr


@pytest.mark.parametrize("method", ["gan", "paper-gan"])
def test_gan_trains_on_selected_device(device, survey, method, monkeypatch, short_training):
    observed_devices = set()
    step = torch.optim.Adam.step

    def record_devices(optimizer):
        observed_devices.update(parameter.device.type for parameter in optimizer.param_groups[0]["params"])
        return step(optimizer)

    monkeypatch.setattr(torch.optim.Adam, "step", record_devices)
    perceptron = fit_reference(survey, method, np.random.default_rng(0), device.type)
    assert observed_devices == {device.type}
    assert np.isfinite(perceptron.locate(survey.scans.rssi_matrix).xy_m).all()
    assert torch.zeros(1).device.type == "cpu"


def test_unusable_gpu_is_error_for_cuda_and_cpu_for_auto(survey, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: None)
    assert select_training_device("auto", "cpu").type == "cpu"
    with pytest.raises(InputError, match=r"device cuda is not usable: \w"):
        build_map(survey, "gan", device="cuda")
    monkeypatch.setenv("RADIOSCAPE_DEVICE", "cuda")
    with pytest.raises(InputError, match=r"device cuda is not usable: \w"):
        train(Plan("trial", scenes=2, epochs=1))
