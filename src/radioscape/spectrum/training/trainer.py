"""End-to-end training: the split of the recordings, example generation, optimization, export and validation."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from radioscape._core.channels import BANDS_HZ
from radioscape._core.devices import describe_device, select_training_device
from radioscape.errors import InputError
from radioscape.spectrum.classifier import classify
from radioscape.spectrum.imaging.geometry import Transform
from radioscape.spectrum.models import MAX_CLASSES, Model, ModelCard, RangeHz, validate_model_name
from radioscape.spectrum.recording import from_samples
from radioscape.spectrum.results import OTHER
from radioscape.spectrum.simulator.scenes import generate_reference_scene
from radioscape.spectrum.training.examples import SIMULATED_CLASSES, Example, generate_simulated_examples
from radioscape.spectrum.training.labelled import LabeledRecording, extract_examples, with_labels
from radioscape.spectrum.training.schedules import build_paper_schedule, build_tuned_schedule

MAX_SCENES = 1_000_000  # all scenes are held in memory
_MAX_USER_WINDOWS = 8000  # in total over the user's recordings: about 1 GB
_VALIDATION_FRACTION = 0.2

ReportCallback = Callable[[str, float], None]
"""Receives the name of a stage and its completed fraction."""


@dataclass(frozen=True)
class ValidationResult:
    """The outcome of classifying one validation recording.

    Attributes
    ----------
    name : str
        The recording's name.
    true_labels, predicted_labels : frozenset of str
        Its ground-truth and predicted labels, restricted to the evaluated classes.
    """

    name: str
    true_labels: frozenset[str]
    predicted_labels: frozenset[str]

    @property
    def is_correct(self) -> bool:
        """Whether the predicted labels equal the true labels."""
        return self.true_labels == self.predicted_labels


def split_train_validation(
    recordings: Sequence[LabeledRecording], rng: np.random.Generator
) -> tuple[list[LabeledRecording], list[LabeledRecording]]:
    """Split `recordings` into training and validation sets, with about a fifth of each label set for validation.

    A label set's only recording is used for training.
    """
    recordings_by_labels = defaultdict(list)
    for labeled_recording in recordings:
        recordings_by_labels[labeled_recording.labels].append(labeled_recording)
    training_set = []
    validation_set = []
    for group in recordings_by_labels.values():
        shuffled_group = [group[index] for index in rng.permutation(len(group))]
        validation_count = min(max(round(_VALIDATION_FRACTION * len(group)), 1), len(group) - 1)
        validation_set += shuffled_group[:validation_count]
        training_set += shuffled_group[validation_count:]
    return training_set, validation_set


def validate_model(
    model: Model, recordings: Iterable[LabeledRecording], classes: Collection[str]
) -> list[ValidationResult]:
    """Classify each recording with `model`, and return its true and predicted labels among `classes`."""
    evaluated_classes = frozenset(classes)
    results = []
    for labeled_recording in recordings:
        predicted_labels = evaluated_classes & set(classify(labeled_recording.recording, [model], device="cpu").labels)
        results.append(
            ValidationResult(
                labeled_recording.recording.name, labeled_recording.labels & evaluated_classes, predicted_labels
            )
        )
    return results


def generate_simulated_recordings(scene_count: int, seed: int, snr_db: float) -> Iterator[LabeledRecording]:
    """Yield `scene_count` labeled reference scenes at `snr_db`."""
    for index in range(scene_count):
        scene = generate_reference_scene(np.random.default_rng([seed, index, 1]), snr_db)
        recording = from_samples(scene.samples, scene.sample_rate_hz, name=f"simulated scene {index}")
        yield with_labels(recording, {box.label for box in scene.boxes})


@dataclass(frozen=True)
class Plan:
    """The parameters of a training run. A parameter that is None gets a default that depends on the others.

    Parameters
    ----------
    name : str
        The new model's name.
    base : Model, optional
        A model to fine-tune. The new model retains its classes, transform and architecture.
    architecture : {"detector", "reference"}
        The network to train if there is no `base`.
    transform : {"stft", "cwt"}, optional
        The input transform if there is no `base`. Defaults to "cwt" for the reference, and otherwise to "stft".
    schedule : {"tuned", "paper"}, optional
        "paper" is negative, positive, then negative learning, and is the default for the reference.
    scenes : int, optional
        Number of simulated scenes, at most `MAX_SCENES`.
    epochs : float, optional
        Number of passes over the examples.
    bands_hz : tuple of (float, float)
        The frequency ranges in which the user's classes can occur. Defaults to those in which they were recorded.
    seed : int
        Seed of the simulation, the validation split and the initial weights.
    device : {"auto", "cpu", "cuda"}, optional
        Defaults to `RADIOSCAPE_DEVICE`, or to "auto" if that is unset.
    """

    name: str
    base: Model | None = None
    architecture: str = "detector"
    transform: Transform | None = None
    schedule: str | None = None
    scenes: int | None = None
    epochs: float | None = None
    bands_hz: tuple[RangeHz, ...] = ()
    seed: int = 0
    device: str | None = None


@dataclass(frozen=True)
class TrainingResult:
    """A trained model and its validation.

    Attributes
    ----------
    model : Model
        The exported model.
    validation_results : list of ValidationResult
        One for each held-out recording, or for each new simulated scene if training used no recordings.
    device : str
        The device that trained the model, including a GPU's name.
    """

    model: Model
    validation_results: list[ValidationResult]
    device: str = "cpu"


def train(
    plan: Plan, recordings: Sequence[LabeledRecording] = (), report: ReportCallback = lambda stage, fraction: None
) -> TrainingResult:
    """Train a model on simulated scenes and `recordings`, and validate it.

    Simulated scenes are mixed with the recordings, so that the model retains its existing classes and has negative
    examples for its new ones.

    Parameters
    ----------
    plan : Plan
        The training parameters.
    recordings : sequence of LabeledRecording
        Results of `with_labels`. About a fifth are held out, as whole recordings, for validation.
    report : callable
        Called with the name of the current stage and its completed fraction.

    Returns
    -------
    TrainingResult
        The model and its validation results.

    Raises
    ------
    InputError
        If there is no training data, a limit is exceeded, or a custom class of `plan.base` has no recordings.
    """
    rng = np.random.default_rng(plan.seed)
    base_card = plan.base.card if plan.base else None
    if base_card:
        architecture = base_card.architecture
        transform = base_card.transform
        base_classes = base_card.classes
    else:
        architecture = plan.architecture
        transform = plan.transform or ("cwt" if architecture == "reference" else "stft")
        base_classes = () if recordings else SIMULATED_CLASSES
    user_classes = sorted({label for labeled_recording in recordings for label in labeled_recording.labels})
    classes = (*(name for name in dict.fromkeys([*base_classes, *user_classes]) if name != OTHER), OTHER)
    _validate_plan(plan, recordings, classes, user_classes)

    import torch  # after validation, because the import takes seconds

    from radioscape.spectrum.training.networks import ARCHITECTURES, export_model, restore_network
    from radioscape.spectrum.training.optimization import fit

    device = select_training_device(plan.device, default="auto")
    training_set, validation_set = split_train_validation(recordings, rng)
    user_examples: list[Example] = []
    tuned_bands_by_class: dict[str, set[RangeHz | None]] = {name: set() for name in user_classes}
    # Validation recordings are read too: their bands count, and an invalid one must fail before training starts.
    for index, labeled_recording in enumerate(training_set + validation_set):
        recording_examples, tuned_bands = extract_examples(
            labeled_recording, classes, user_classes, transform, _MAX_USER_WINDOWS // len(training_set) + 1, rng
        )
        user_examples += recording_examples if index < len(training_set) else []
        for name in labeled_recording.labels:
            tuned_bands_by_class[name] |= tuned_bands
        report("Reading recordings", (index + 1) / len(recordings))

    worker_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    scene_count, epochs = _select_scenes_and_epochs(plan, architecture, bool(recordings))
    examples = user_examples
    if user_examples and scene_count:  # oversample to at least half the number of simulated scenes
        examples = user_examples * math.ceil(scene_count / 2 / len(user_examples))
    simulated_examples = generate_simulated_examples(scene_count, plan.seed, transform, classes, worker_count)
    for index, example in enumerate(simulated_examples):
        examples.append(example)
        report("Simulating scenes", (index + 1) / scene_count)

    torch.manual_seed(plan.seed)
    network = restore_network(plan.base, classes) if plan.base else ARCHITECTURES[architecture](len(classes))
    schedule_name = plan.schedule or ("paper" if architecture == "reference" else "tuned")
    if schedule_name == "paper":
        schedule = build_paper_schedule(epochs)
    else:
        schedule = build_tuned_schedule(epochs, is_fine_tuning=bool(base_card))
    fit(
        network,
        examples,
        len(classes),
        schedule,
        plan.seed,
        worker_count,
        lambda fraction, _: report("Training", fraction),
        device,
    )

    provenance = (
        f"{scene_count} simulated scenes and {len(training_set)} recordings, {epochs:g} epochs, seed {plan.seed}"
    )
    provenance += f", from {base_card.name}" if base_card else ""
    bands_hz = _compute_class_bands(plan, classes, tuned_bands_by_class)
    model = export_model(network, ModelCard(plan.name, classes, bands_hz, transform, architecture, provenance))
    if recordings:
        validation_results = validate_model(model, validation_set, user_classes)
    else:
        simulated_recordings = generate_simulated_recordings(min(scene_count, 400), plan.seed, snr_db=10)
        validation_results = validate_model(model, simulated_recordings, SIMULATED_CLASSES[:-1])
    return TrainingResult(model, validation_results, describe_device(device))


def _validate_plan(
    plan: Plan, recordings: Sequence[LabeledRecording], classes: Sequence[str], user_classes: Sequence[str]
) -> None:
    validate_model_name(plan.name)
    if (plan.scenes or 0) > MAX_SCENES:
        raise InputError(f"{plan.scenes:,} scenes are more than the limit of {MAX_SCENES:,}")
    if recordings and not user_classes:
        raise InputError("every recording is labelled as noise; training requires at least one signal class")
    if not recordings and plan.scenes == 0:
        raise InputError("there is no training data: pass recordings, or set scenes above 0")
    if plan.base:
        trained_classes = (*SIMULATED_CLASSES, *user_classes)
        if missing_classes := [name for name in plan.base.card.classes if name not in trained_classes]:
            raise InputError(
                f"{plan.base.card.name} would forget {', '.join(missing_classes)}; add recordings of those classes"
            )
    if len(classes) > MAX_CLASSES:
        raise InputError(f"the labels name {len(classes)} classes, and a model holds at most {MAX_CLASSES}")


def _select_scenes_and_epochs(plan: Plan, architecture: str, has_recordings: bool) -> tuple[int, float]:
    """Return the number of simulated scenes and of epochs: the values of `plan`, or the defaults for its kind."""
    if architecture == "reference":
        scene_count = 2000
        epochs = 55.0
    elif plan.base:
        scene_count = 2000
        epochs = 8.0
    elif has_recordings:
        scene_count = 6000
        epochs = 15.0
    else:
        scene_count = 60_000
        epochs = 20.0
    return scene_count if plan.scenes is None else plan.scenes, plan.epochs or epochs


def _compute_class_bands(
    plan: Plan, classes: Sequence[str], tuned_bands_by_class: dict[str, set[RangeHz | None]]
) -> dict[str, tuple[RangeHz, ...]]:
    """Return each class's frequency ranges. A class without an entry can occur in any band."""
    base_bands_hz = plan.base.card.bands_hz if plan.base else BANDS_HZ
    base_classes = plan.base.card.classes if plan.base else ()
    bands_hz = {name: base_bands_hz[name] for name in classes if name in base_bands_hz}
    for name, tuned_bands in tuned_bands_by_class.items():
        is_unrestricted = name == OTHER or (name in base_classes and name not in base_bands_hz)
        if not is_unrestricted and (plan.bands_hz or None not in tuned_bands or name in base_bands_hz):
            added_bands_hz = plan.bands_hz or filter(None, tuned_bands)
            bands_hz[name] = tuple(sorted({*base_bands_hz.get(name, ()), *added_bands_hz}))
    return bands_hz
