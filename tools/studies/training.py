"""Training comparisons on simulated scenes: python -m tools.studies.training negative-learning|transforms."""

import sys
from dataclasses import replace

import numpy as np
import torch

from radioscape._core.allocator import retain_freed_memory
from radioscape.spectrum.detection.features import compute_network_input
from radioscape.spectrum.imaging.windows import dequantize_power
from radioscape.spectrum.simulator.scenes import generate_reference_scene
from radioscape.spectrum.training.examples import SIMULATED_CLASSES, Example, make_scene_example
from radioscape.spectrum.training.networks import ReferenceNetwork
from radioscape.spectrum.training.optimization import fit
from radioscape.spectrum.training.schedules import build_paper_schedule
from radioscape.spectrum.training.trainer import Plan, generate_simulated_recordings, train, validate_model

TECHNOLOGIES = SIMULATED_CLASSES[:-1]


def compare_negative_learning() -> None:
    """Train the reference network on 1,280 scenes, with and without its two negative-learning phases."""
    rng = np.random.default_rng(0)
    training_set = [_generate_reference_example(rng) for _ in range(1280)]
    test_set = [_generate_reference_example(rng) for _ in range(500)]
    full_schedule = build_paper_schedule()
    for label_noise_rate in (0.0, 0.3):
        examples = [
            _corrupt_labels(example, rng) if rng.random() < label_noise_rate else example for example in training_set
        ]
        schedules = {
            "positive phase only": replace(full_schedule, phases=full_schedule.phases[1:2]),
            "all phases": full_schedule,
        }
        for name, schedule in schedules.items():
            torch.manual_seed(0)
            network = ReferenceNetwork(len(TECHNOLOGIES))
            fit(network, examples, len(TECHNOLOGIES), schedule, thread_count=2)
            accuracy = np.mean([_predict_labels(network, example) == example.labels for example in test_set])
            print(f"{label_noise_rate:.0%} wrong labels, {name}: {accuracy:.1%}", flush=True)


def compare_transforms() -> None:
    """Train and evaluate the detector on each transform, with the same scenes and epoch count."""
    for transform in ("stft", "cwt"):
        model = train(Plan("study", transform=transform, scenes=5000, epochs=10)).model
        for snr_db in (10, 0, -5):
            results = validate_model(model, generate_simulated_recordings(400, 1, snr_db), TECHNOLOGIES)
            accuracy = np.mean([result.is_correct for result in results])
            print(f"{transform} at {snr_db} dB: {accuracy:.1%}", flush=True)


def _generate_reference_example(rng: np.random.Generator) -> Example:
    scene = generate_reference_scene(rng, rng.uniform(10, 30))
    labels = tuple(sorted({TECHNOLOGIES.index(box.label) for box in scene.boxes}))
    return Example(make_scene_example(scene, "cwt", TECHNOLOGIES).quantized_power, np.empty((0, 6), np.float32), labels)


def _corrupt_labels(example: Example, rng: np.random.Generator) -> Example:
    """Return `example` with its labels replaced by one of the other seven combinations."""
    flip_mask = rng.integers(1, 8)
    return replace(
        example, labels=tuple(index for index in range(3) if (index in example.labels) != bool(flip_mask >> index & 1))
    )


def _predict_labels(network: ReferenceNetwork, example: Example) -> tuple[int, ...]:
    with torch.inference_mode():
        logits = network(
            torch.from_numpy(compute_network_input(dequantize_power(example.quantized_power, 1.0))[0])[None]
        )
    return tuple(np.flatnonzero(logits.numpy() > 0).tolist())


if __name__ == "__main__":
    retain_freed_memory()
    {"negative-learning": compare_negative_learning, "transforms": compare_transforms}[sys.argv[1]]()
