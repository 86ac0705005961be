import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from radioscape.errors import InputError
from radioscape.spectrum.detection.features import compute_feature_shape
from radioscape.spectrum.models import ModelCard, load_bundled_model
from radioscape.spectrum.recording import Annotation, from_samples, open_recording, write_annotations
from radioscape.spectrum.simulator.band import Band, write_simulation
from radioscape.spectrum.training.examples import ABSENT, PRESENT, UNKNOWN, fill_targets, generate_simulated_examples
from radioscape.spectrum.training.labelled import (
    LabeledRecording,
    deduplicate_recordings,
    extract_examples,
    parse_directory_labels,
    with_labels,
)
from radioscape.spectrum.training.networks import ARCHITECTURES, export_model, restore_network
from radioscape.spectrum.training.optimization import Batch, compute_negative_loss, fit
from radioscape.spectrum.training.schedules import build_paper_schedule, build_tuned_schedule
from radioscape.spectrum.training.trainer import Plan, split_train_validation, train

FEATURES = torch.randn(1, *compute_feature_shape(100, 300), generator=torch.Generator().manual_seed(0))


def make_recording(name="capture"):
    return from_samples(np.ones(100, np.complex64), 20e6, name=name)


def test_fill_targets_marks_visible_bursts_present_and_weak_bursts_unknown():
    boxes = np.array([[0, 8, 16, 16, 48, 10], [1, 20, 24, 0, 8, 0.01]], np.float32)
    targets = np.empty((2, 8, 8), np.uint8)
    weights = np.empty((2, 8, 8), np.float32)
    fill_targets(boxes, np.ones((28, 64), np.float32), targets, weights)
    expected = np.full_like(targets, ABSENT)
    expected[0, 2:4, 2:6] = PRESENT
    expected[1, 5, 0] = UNKNOWN
    expected[:, 7] = UNKNOWN
    np.testing.assert_array_equal(targets, expected)
    assert weights.sum(axis=(1, 2)) == pytest.approx([1, 0])


def test_negative_loss_uses_complementary_class_set():
    logits = torch.tensor([0.3, -1.2]).view(1, 2, 1, 1)
    labels = torch.tensor([[PRESENT, ABSENT]])
    p, q = torch.sigmoid(logits).ravel().tolist()
    expected = sorted(-math.log(1 - probability) for probability in (p * q, (1 - p) * q, (1 - p) * (1 - q)))
    generator = torch.Generator().manual_seed(0)
    losses = {float(compute_negative_loss(logits, Batch(None, None, None, labels), generator)) for _ in range(50)}
    assert sorted(losses) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_exported_model_matches_network_logits(architecture):
    network = ARCHITECTURES[architecture](2).eval()
    model = export_model(network, ModelCard("test", ("a", "other"), {}, architecture=architecture))
    for candidate in (network, restore_network(model, ("a", "other")).eval()):
        np.testing.assert_allclose(
            model.compute_logits(FEATURES[0].numpy()), candidate(FEATURES)[0].detach(), atol=1e-4
        )


def test_adding_class_preserves_existing_class_logits():
    logits = restore_network(load_bundled_model(), ("zigbee", "drone", "other"))(FEATURES)[0].detach()
    np.testing.assert_allclose(
        logits[[0, 2]], load_bundled_model().compute_logits(FEATURES[0].numpy())[2:], atol=2e-3, rtol=1e-3
    )


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_paper_schedule_reduces_loss(architecture):
    torch.manual_seed(0)
    examples = [
        example for example in generate_simulated_examples(30, 0, "cwt") if example.quantized_power.size < 9000
    ][:3]
    losses = []
    schedule = replace(build_paper_schedule(110), images_per_step=3)
    fit(ARCHITECTURES[architecture](4), examples, 4, schedule, progress=lambda _, loss: losses.append(loss))
    assert len(losses) == 110
    assert np.mean(losses[65:80]) < 0.9 * np.mean(losses[20:35])


def test_trained_weights_are_independent_of_thread_count():
    examples = list(generate_simulated_examples(12, 0, "stft"))
    weights = []
    for thread_count in (1, 2):
        torch.manual_seed(0)
        network = ARCHITECTURES["detector"](4)
        fit(network, examples, 4, build_tuned_schedule(2, images_per_step=6), thread_count=thread_count)
        weights.append(torch.cat([parameter.ravel() for parameter in network.parameters()]))
    assert torch.equal(*weights)


def test_validation_split_retains_every_label_for_training():
    labels = ["a"] * 10 + ["b"] * 2 + ["c"]
    recordings = [with_labels(make_recording(str(index)), [label]) for index, label in enumerate(labels)]
    training_set, validation_set = split_train_validation(recordings, np.random.default_rng(0))
    assert sorted(min(labeled_recording.labels) for labeled_recording in validation_set) == ["a", "a", "b"]
    assert sorted(int(labeled.recording.name) for labeled in training_set + validation_set) == list(range(13))


def test_directory_labels_are_normalized():
    assert with_labels(make_recording(), parse_directory_labels("data/Wi-Fi + BLE/x.wav")).labels == {
        "wifi",
        "bluetooth",
    }
    assert with_labels(make_recording(), parse_directory_labels("data/Noise/x.wav")).labels == set()


def test_with_labels_rejects_unlabeled_recording():
    with pytest.raises(InputError, match=r"capture: .*--label-by-folder"):
        with_labels(make_recording())


def test_deduplicate_recordings_merges_paths_of_same_data_file(tmp_path):
    meta_path = write_simulation(tmp_path / "band", Band(duration_s=1e-3))
    paths = [write_annotations(open_recording(meta_path), []), meta_path, meta_path.with_suffix(".sigmf-data")]
    assert [recording.name for recording in deduplicate_recordings(map(open_recording, paths))] == [str(meta_path)]


def test_extract_examples_accepts_offsets_and_rejects_out_of_band_annotations():
    def extract_boxes(low_hz, high_hz):
        recording = from_samples(np.ones(9000, np.complex64), 20e6, 915e6)
        labeled_recording = LabeledRecording(recording, (Annotation("a", 0, 9000, low_hz, high_hz),))
        return extract_examples(labeled_recording, ["a"], ["a"], "stft", 1, np.random.default_rng(0))[0][0].boxes

    np.testing.assert_array_equal(extract_boxes(-1e6, 2e6), extract_boxes(914e6, 917e6))
    with pytest.raises(InputError, match="outside its band"):
        extract_boxes(2400e6, 2402e6)


def test_train_requires_recordings_for_custom_base_classes():
    base = export_model(ARCHITECTURES["detector"](2), ModelCard("lab", ("drone", "other"), {}))
    with pytest.raises(InputError, match="lab would forget drone"):
        train(Plan("next", base), [with_labels(make_recording(), ["radar"])])
