"""Labeled user recordings, and the extraction of training examples from them."""

import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from radioscape.errors import InputError
from radioscape.spectrum.detection.detector import BurstDetector
from radioscape.spectrum.imaging.geometry import Transform, select_geometry
from radioscape.spectrum.imaging.windows import Window, generate_windows
from radioscape.spectrum.models import RangeHz, compute_tuned_range_hz, load_bundled_model
from radioscape.spectrum.recording import Annotation, Recording
from radioscape.spectrum.recording.storage import prefix_errors
from radioscape.spectrum.results import OTHER, normalize_class_name
from radioscape.spectrum.simulator.impairments import BurstBox
from radioscape.spectrum.training.examples import Example, make_example

_BACKGROUND_LABELS = ("none", "noise")
_VISIBLE_SNR_DB = 20.0  # assigned to labeled boxes, so that their targets are PRESENT
_IGNORED_SNR_DB = -math.inf  # assigned to boxes whose class is excluded from the loss


@dataclass(frozen=True)
class LabeledRecording:
    """A recording and its ground truth.

    Attributes
    ----------
    recording : Recording
        The samples and their metadata.
    annotations : tuple of Annotation
        The labeled intervals. An annotation without frequency edges labels all energy during its interval.
    """

    recording: Recording
    annotations: tuple[Annotation, ...]

    @property
    def labels(self) -> frozenset[str]:
        """The distinct labels of `annotations`."""
        return frozenset(annotation.label for annotation in self.annotations)


def with_labels(recording: Recording, labels: Collection[str] | None = None) -> LabeledRecording:
    """Attach ground truth to `recording` for training.

    Parameters
    ----------
    recording : Recording
        A recording that can be read more than once, so not a pipe.
    labels : collection of str, optional
        Labels for the whole recording. If None, its annotations are used. `none` and `noise` denote no signal.

    Returns
    -------
    LabeledRecording
        The recording with normalized class names.

    Raises
    ------
    InputError
        If `recording` is a pipe, or if `labels` is None and it has no labeled annotations.
    """
    if recording.sample_count is None:
        raise InputError(f"{recording.name}: training reads a recording more than once; save the pipe to a file")
    if labels is not None:
        annotations = [Annotation(label, 0, recording.sample_count) for label in labels]
    elif not (annotations := [annotation for annotation in recording.annotations if annotation.label.strip()]):
        raise InputError(
            f"{recording.name}: it has no labelled annotations; annotate it, or move it to a directory named after its"
            " class and use --label-by-folder"
        )
    # macOS stores directory names in decomposed form, with accents as separate code points.
    normalized_annotations = (
        replace(annotation, label=normalize_class_name(unicodedata.normalize("NFC", annotation.label)))
        for annotation in annotations
    )
    return LabeledRecording(
        recording,
        tuple(annotation for annotation in normalized_annotations if annotation.label not in _BACKGROUND_LABELS),
    )


def deduplicate_recordings(recordings: Iterable[Recording]) -> list[Recording]:
    """Return one recording per data file, preferring the user's metadata, so no samples both train and validate."""
    recordings_by_data_path: dict[object, Recording] = {}
    for recording in sorted(recordings, key=lambda recording: ".radioscape." in recording.name):
        data_path = Path(recording.origin.data_path if recording.origin else recording.name)
        recordings_by_data_path.setdefault(data_path.resolve(), recording)
    return list(recordings_by_data_path.values())


def parse_directory_labels(path: str | Path) -> list[str]:
    """Return the labels in the name of the parent directory of `path`, such as `drone` or `wifi+zigbee`."""
    return [name for name in re.split(r"[+,]", Path(path).absolute().parent.name) if name.strip()]


def extract_examples(
    labeled_recording: LabeledRecording,
    classes: Sequence[str],
    user_classes: Collection[str],
    transform: Transform,
    max_example_count: int,
    rng: np.random.Generator,
) -> tuple[list[Example], set[RangeHz | None]]:
    """Return up to `max_example_count` randomly sampled windows, and the bands to which the recording was tuned.

    Windows that contain a label are sampled preferentially. The user's labels cover `user_classes`; unlabeled energy
    may belong to any other class.
    """
    recording = labeled_recording.recording
    rate_hz = labeled_recording.recording.sample_rate_hz
    with prefix_errors(recording.name):
        geometry = select_geometry(rate_hz, transform)
    detector = BurstDetector(load_bundled_model(), load_bundled_model().card.classes)
    start_samples = np.array([annotation.start_sample for annotation in labeled_recording.annotations])
    end_samples = start_samples + [annotation.sample_count for annotation in labeled_recording.annotations]
    unlabeled_classes = [name for name in classes if name not in user_classes]
    reservoir: list[tuple[float, Example]] = []
    tuned_bands: set[RangeHz | None] = set()
    any_window_has_signal = False
    for window in generate_windows(recording.blocks(), geometry):
        tuned_bands.add(compute_tuned_range_hz(window.center_hz, rate_hz))
        with prefix_errors(recording.name):
            detected_boxes = _detect_boxes(detector, window)
        overlapping_indices = np.flatnonzero(
            (start_samples < window.start_sample + window.sample_count) & (end_samples > window.start_sample)
        )
        boxes = _build_ground_truth(
            [labeled_recording.annotations[index] for index in overlapping_indices],
            detected_boxes,
            window,
            unlabeled_classes,
        )
        has_signal = any(box.snr_db == _VISIBLE_SNR_DB and max(box.low_hz, -box.high_hz) < rate_hz / 2 for box in boxes)
        any_window_has_signal |= has_signal
        sort_key = rng.random() * (1 if has_signal else 20)  # the lowest keys are retained
        reservoir.append((sort_key, make_example(window.spectrogram, geometry, boxes, classes)))
        if len(reservoir) > 2 * max_example_count:
            reservoir = sorted(reservoir, key=lambda entry: entry[0])[:max_example_count]
    examples = [example for _, example in sorted(reservoir, key=lambda entry: entry[0])[:max_example_count]]
    if not any_window_has_signal and any(annotation.low_hz is not None for annotation in labeled_recording.annotations):
        raise InputError(f"{recording.name}: its annotations lie outside its band; check the center frequency")
    if labeled_recording.labels and not any_window_has_signal:  # no label was localized, so use image-level supervision
        labels = tuple(sorted(map(classes.index, labeled_recording.labels)))
        full_image_boxes = np.array([[label, 0, 1e4, 0, 1e4, 0] for label in labels], np.float32)
        examples = [Example(example.quantized_power, full_image_boxes, labels) for example in examples]
    return examples, tuned_bands


def _detect_boxes(detector: BurstDetector, window: Window) -> list[BurstBox]:
    start_s = window.start_sample / window.geometry.sample_rate_hz
    class_names = detector.model.card.classes
    return [
        BurstBox(
            class_names[fragment["label"]],
            fragment["start"] - start_s,
            fragment["end"] - start_s,
            fragment["low"],
            fragment["high"],
            0,
        )
        for fragment in detector.detect(replace(window, valid_start_column=0, valid_end_column=None)).fragments
    ]


def _build_ground_truth(
    annotations: list[Annotation], detected_boxes: list[BurstBox], window: Window, unlabeled_classes: list[str]
) -> list[BurstBox]:
    """Return the annotated boxes, plus `detected_boxes` relabeled by the annotations that have no frequency edges."""
    annotated_boxes = [_convert_annotation(annotation, window) for annotation in annotations]
    boxes = [box for box in annotated_boxes if math.isfinite(box.high_hz - box.low_hz)]
    for burst in detected_boxes:
        overlapping_boxes = [box for box in annotated_boxes if _has_overlap(box, burst)]
        labels = {box.label for box in overlapping_boxes}
        if any(math.isfinite(box.high_hz - box.low_hz) for box in overlapping_boxes):
            continue
        if burst.label in labels or len(labels) == 1:
            boxes.append(
                replace(burst, label=burst.label if burst.label in labels else min(labels), snr_db=_VISIBLE_SNR_DB)
            )
        elif len(custom_labels := labels - set(load_bundled_model().card.classes)) == 1 and burst.label == OTHER:
            boxes.append(replace(burst, label=min(custom_labels), snr_db=_VISIBLE_SNR_DB))
        else:
            boxes += [
                replace(burst, label=label, snr_db=_IGNORED_SNR_DB) for label in sorted(labels) or unlabeled_classes
            ]
    return boxes


def _convert_annotation(annotation: Annotation, window: Window) -> BurstBox:
    rate_hz = window.geometry.sample_rate_hz
    center_hz = window.center_hz or 0.0
    if max(abs(annotation.low_hz or 0), abs(annotation.high_hz or 0)) < center_hz / 2 - rate_hz:
        center_hz = 0.0  # some tools write offsets from the center frequency
    start_s = (annotation.start_sample - window.start_sample) / rate_hz
    low_hz = -math.inf if annotation.low_hz is None else annotation.low_hz - center_hz
    high_hz = math.inf if annotation.high_hz is None else annotation.high_hz - center_hz
    return BurstBox(
        annotation.label, start_s, start_s + annotation.sample_count / rate_hz, low_hz, high_hz, _VISIBLE_SNR_DB
    )


def _has_overlap(box: BurstBox, other_box: BurstBox) -> bool:
    overlaps_in_time = box.start_s < other_box.end_s and other_box.start_s < box.end_s
    return overlaps_in_time and box.low_hz < other_box.high_hz and other_box.low_hz < box.high_hz
