"""Burst detection and technology classification of a complete recording."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing
from functools import cache
from heapq import merge
from itertools import tee

from radioscape.errors import make_type_error
from radioscape.spectrum.backend import Backend, SampleJob, select_backend
from radioscape.spectrum.detection.detector import BurstDetector
from radioscape.spectrum.detection.postprocessing import convert_to_bursts, select_confident_fragments
from radioscape.spectrum.detection.stream import DetectionAccumulator
from radioscape.spectrum.imaging.geometry import Geometry, select_geometry
from radioscape.spectrum.imaging.windows import SampleWindow, group_segments, split_segment
from radioscape.spectrum.models import Model, RangeHz, choose_models, compute_tuned_range_hz, load_available_models
from radioscape.spectrum.recording import RecordingInput, convert_to_recording
from radioscape.spectrum.recording.storage import prefix_errors
from radioscape.spectrum.recording.types import Block
from radioscape.spectrum.results import Bursts, Classification, resolve_class_names


def classify(
    recording: RecordingInput,
    models: Sequence[Model] | None = None,
    *,
    sample_rate_hz: float | None = None,
    center_hz: float | None = None,
    classes: Collection[str] | None = None,
    progress: Callable[[int], None] | None = None,
    select_models: Callable[[float | None], Sequence[Model]] | None = None,
    max_burst_count: float = math.inf,
    seen: Callable[[Bursts], None] | None = None,
    device: str | Backend | None = None,
) -> Classification:
    """Detect the bursts in I/Q samples and classify their technologies, in bounded memory.

    Parameters
    ----------
    recording
        A `Recording`, a path, or a NumPy array: a complex vector, or I and Q in shape (samples, 2).
    models
        The candidates, from which each tuning's band selects. The default is the installed and bundled models.
    sample_rate_hz
        Samples per second. It is required for an array, and overrides a file's metadata.
    center_hz
        The receiver's center frequency, for an array or a path. Without one, burst frequencies are offsets.
    classes
        The technologies to report. The default is every class that can occur in the band.
    progress
        Called with the number of samples processed so far.
    select_models
        Returns the candidate models for a center frequency in Hz.
    max_burst_count
        The maximum number of bursts. A recording with more raises `InputError`.
    seen
        Called with high-confidence bursts as they are detected. Only their times and frequency edges are final.
    device
        "auto", "cpu", "cuda" or a back end. The default is RADIOSCAPE_DEVICE, or else the CPU.

    Returns
    -------
    Classification

    Raises
    ------
    TypeError
        If `recording` has another type, or is an array without `sample_rate_hz`.
    InputError
        If the samples or their metadata are invalid.

    Examples
    --------
    >>> classify("capture.sigmf-meta").labels
    ('wifi', 'zigbee')
    >>> bursts = classify(iq_array, sample_rate_hz=10e6, center_hz=2425e6).to_dataframe()
    """
    if isinstance(models, int | float | str | Model):  # such as classify(samples, 10e6)
        raise make_type_error("models", "a sequence of Model (sample_rate_hz is keyword-only)", models)
    recording = convert_to_recording(recording, sample_rate_hz, center_hz)
    models = load_available_models() if models is None else models
    classes = resolve_model_classes(models, classes)
    rate_hz = recording.sample_rate_hz
    accumulator = DetectionAccumulator(recording.sample_rate_hz, max_burst_count)
    get_detector = cache(BurstDetector)
    used_model_names: dict[str, None] = {}
    uncovered_bands_hz: list[RangeHz | None] = []
    observed_samples = Counter[float | None]()
    sample_count = 0
    # A radio or a pipe delivers samples no faster than the CPU classifies them, so it cannot repay a GPU's start-up.
    job_sample_count = 0 if seen else recording.sample_count or 0
    backend = device if isinstance(device, Backend) else select_backend(device, job_sample_count)

    def generate_jobs() -> Iterator[SampleJob]:
        nonlocal sample_count
        for center_hz, blocks in group_segments(recording.blocks()):
            band_hz = compute_tuned_range_hz(center_hz, rate_hz)
            selected_models = choose_models(select_models(center_hz) if select_models else models, band_hz, classes)
            if not selected_models:
                uncovered_bands_hz.append(band_hz)
                sample_count = max(block.start_sample + len(block.pairs) for block in blocks)
                continue
            detectors: dict[Geometry, tuple[BurstDetector, ...]] = {}
            for model, model_classes in selected_models:
                used_model_names[model.card.name] = None
                with prefix_errors(recording.name):
                    geometry = select_geometry(rate_hz, model.card.transform)
                detectors[geometry] = (*detectors.get(geometry, ()), get_detector(model, model_classes))
            first_sample = None
            for window in _interleave_windows(blocks, detectors):
                extent = window.extent
                first_sample = extent.start_sample if first_sample is None else first_sample
                sample_count = max(sample_count, extent.start_sample + extent.sample_count)
                yield window, detectors[extent.geometry]
            if first_sample is not None:
                observed_samples[center_hz] += sample_count - first_sample

    completed_samples = 0
    with closing(backend.detect_samples(generate_jobs(), recording.name, low_latency=seen is not None)) as detections:
        for extent, detector, window_detections in detections:
            with prefix_errors(recording.name):
                accumulator.add(detector, window_detections)
            if seen:
                seen(convert_to_bursts(select_confident_fragments(window_detections.fragments), rate_hz))
            if progress:
                completed_samples = max(completed_samples, extent.start_sample + extent.sample_count)
                progress(completed_samples)
    bursts, probabilities = accumulator.finalize()
    return Classification(
        name=recording.name,
        sample_rate_hz=rate_hz,
        duration_s=sample_count / rate_hz,
        labels=tuple(name for name, probability in probabilities.items() if probability),
        probabilities=probabilities,
        technologies=tuple(accumulator.technologies),
        bursts=bursts,
        models=tuple(used_model_names),
        notices=(*recording.notices, *([_format_uncovered_warning(uncovered_bands_hz)] if uncovered_bands_hz else [])),
        simulated=recording.simulated,
        observed_s={center_hz: count / rate_hz for center_hz, count in observed_samples.items()},
        device=backend.description,
        bandwidth_hz=recording.bandwidth_hz,
    )


def resolve_model_classes(models: Sequence[Model], classes: Collection[str] | None) -> tuple[str, ...]:
    """Return the canonical names of `classes`. Raise InputError for a class that none of `models` has."""
    return resolve_class_names(classes or (), dict.fromkeys(name for model in models for name in model.card.classes))


def _interleave_windows(blocks: Iterator[Block], geometries: Collection[Geometry]) -> Iterator[SampleWindow]:
    """Split `blocks` into windows for each geometry, merged in order of start sample."""
    if len(geometries) == 1:  # `tee` releases items only 57 at a time, and blocks are large
        return split_segment(blocks, next(iter(geometries)))
    streams = map(split_segment, tee(blocks, len(geometries)), geometries)
    return iter(merge(*streams, key=lambda window: window.extent.start_sample))


def _format_uncovered_warning(bands_hz: list[RangeHz | None]) -> str:
    distinct_bands_hz = sorted({band_hz for band_hz in bands_hz if band_hz})
    band_labels = [f"{low_hz / 1e6:g} to {high_hz / 1e6:g} MHz" for low_hz, high_hz in distinct_bands_hz[:3]]
    if len(distinct_bands_hz) > 3:
        band_labels.append("others")
    band_text = ", ".join(band_labels) or "this recording"
    return f"no model covers {band_text}, so it was not classified; `radioscape train` trains a model for a new band"
