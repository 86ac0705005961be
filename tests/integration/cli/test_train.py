"""`radioscape train` in a subprocess, including fine-tuning for a new class in a new band."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from radioscape.spectrum.recording import Annotation, write_sigmf
from radioscape.spectrum.simulator.band import Band, write_simulation
from radioscape.spectrum.simulator.impairments import generate_white_noise

RATE_HZ = 8e6
CENTER_HZ = 915e6


def run_radioscape(*arguments, status=0):
    command = [Path(sys.executable).with_name("radioscape"), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == status, result.stderr
    return result


def classify_labels(*arguments):
    return [
        set(json.loads(line)["labels"]) for line in run_radioscape("classify", "--json", *arguments).stdout.splitlines()
    ]


def write_beacon(path, seed, burst_count=6, is_annotated=True):
    """Write a recording of 3 MHz, 0.8 ms chirps, which are not a class of the bundled model."""
    rng = np.random.default_rng(seed)
    samples = generate_white_noise(rng, 160_000)
    annotations = []
    time_s = np.arange(6400) / RATE_HZ
    for index in range(burst_count):
        start = index * 25_000 + int(rng.integers(15_000))
        low_hz = rng.uniform(-3e6, 0)
        samples[start : start + 6400] += 3 * np.exp(2j * np.pi * (low_hz + 1.5e6 * time_s / 0.8e-3) * time_s)
        annotations.append(Annotation("Beacon", start, 6400, CENTER_HZ + low_hz, CENTER_HZ + low_hz + 3e6))
    path.parent.mkdir(exist_ok=True)
    return write_sigmf(path, [samples / 50], RATE_HZ, CENTER_HZ, annotations * is_annotated)


def test_fine_tuning_adds_class_in_new_band_and_retains_existing_classes(tmp_path):
    files = [write_beacon(tmp_path / str(seed), seed) for seed in range(5)]
    beacon_path, noise_path = write_beacon(tmp_path / "new", 9), write_beacon(tmp_path / "quiet", 10, burst_count=0)
    assert "no model covers 911 to 919 MHz" in run_radioscape("classify", beacon_path).stderr
    result = run_radioscape("train", *files, "--output", tmp_path / "lab.onnx", "--scenes", 300, "--epochs", 12)
    assert "right labels in 1 of 1 held-out recordings" in result.stdout
    run_radioscape("models", "add", tmp_path / "lab.onnx")
    assert "911 to 919 MHz" in run_radioscape("models", "list").stdout
    predicted_labels = classify_labels(beacon_path, noise_path, write_simulation(tmp_path / "ism", Band(seed=1)))
    assert [labels - {"other"} for labels in predicted_labels] == [{"beacon"}, set(), {"wifi", "bluetooth", "zigbee"}]


def test_training_from_scratch_with_directory_labels(tmp_path):
    files = [write_beacon(tmp_path / "beacon" / str(seed), seed, is_annotated=False) for seed in range(4)]
    files += [write_beacon(tmp_path / "none" / str(seed), seed, burst_count=0) for seed in range(4, 7)]
    options = ["--label-by-folder", "--from", "scratch", "--scenes", 0, "--epochs", 1200]
    result = run_radioscape("train", *files, "--output", tmp_path / "lab.onnx", *options)
    assert "right labels in 2 of 2 held-out recordings" in result.stdout


def test_reference_architecture_trains_on_simulator_and_classifies(tmp_path):
    run_radioscape(
        "train", "--architecture", "reference", "--output", tmp_path / "paper.onnx", "--scenes", 20, "--epochs", 5
    )
    band = write_simulation(tmp_path / "ism", Band())
    line = json.loads(run_radioscape("classify", "--json", "--model", tmp_path / "paper.onnx", band).stdout)
    assert (line["models"], line["bursts"]) == (["paper"], [])


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [([], "--label-by-folder"), (["--label-by-folder", "--from", "absent"], "no such model")],
)
def test_invalid_input_prints_one_line_and_writes_no_model(tmp_path, options, expected_message):
    file = write_beacon(tmp_path / "bare", 0, is_annotated=False)
    result = run_radioscape("train", file, "--output", tmp_path / "lab.onnx", *options, status=2)
    assert expected_message in result.stderr
    assert len(result.stderr.splitlines()) == 1
    assert not (tmp_path / "lab.onnx").exists()
