"""Thresholding of detections across windows: online for a stream, and in one pass for a complete recording."""

import math
import threading
from collections import deque
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from radioscape.errors import InputError
from radioscape.spectrum.detection.detector import BurstDetector, WindowDetections
from radioscape.spectrum.detection.postprocessing import (
    assign_channels,
    compute_class_thresholds,
    convert_to_bursts,
    logit_to_probability,
    merge_fragments,
    passes_logit_threshold,
)
from radioscape.spectrum.detection.segmentation import FRAGMENT_DTYPE, BurstFragments
from radioscape.spectrum.detection.wifi_channels import create_channel_votes
from radioscape.spectrum.imaging.windows import Window, WindowExtent
from radioscape.spectrum.results import BURST_DTYPE, Bursts

_MAX_HISTORY_WINDOWS = 1000  # about 10 s
_MAX_HISTORY_BURSTS = 2000
_THRESHOLD_UPDATE_FRACTION = 0.2  # thresholds are recomputed when this fraction of the history is newer than they are


class StreamingDetector:
    """Detects one sensor's bursts, with thresholds from recent history. It is thread-safe; windows may be skipped."""

    def __init__(self, detector: BurstDetector) -> None:
        self.detector = detector
        self._lock = threading.Lock()
        self._history: deque[tuple[int, bytes]] = deque()  # window count and serialized fragments
        self._window_count = self._history_bytes = self._windows_since_update = 0
        # The last row is for the label -1.
        self._thresholds = np.full((len(detector.model.card.classes) + 1, 2), np.inf)
        self._channel_votes = create_channel_votes()

    def detect_bursts(self, windows: Iterable[Window]) -> tuple[Bursts, NDArray[np.bool_]]:
        """Return the bursts in consecutive `windows`, and a mask of those that started before the first window.

        `technology` indexes the model's classes.
        """
        # A generator, so that each spectrogram is still in cache when it is classified.
        return self.add_detections((window.extent, self.detector.detect(window)) for window in windows)

    def add_detections(
        self, detections: Iterable[tuple[WindowExtent, WindowDetections]]
    ) -> tuple[Bursts, NDArray[np.bool_]]:
        """Return the result of `detect_bursts` for windows that a back end has processed with `self.detector`."""
        window_fragments: list[BurstFragments] = []
        boundary_s = -np.inf
        for extent, window_detections in detections:
            if not window_fragments and extent.valid_start_column:
                boundary_s = extent.geometry.get_column_time_s(extent.start_sample, extent.valid_start_column)
            window_fragments.append(window_detections.fragments)
        fragments = merge_fragments(window_fragments)
        rate_hz = extent.geometry.sample_rate_hz
        with self._lock:
            self._channel_votes *= math.exp(-len(window_fragments) / _MAX_HISTORY_WINDOWS)
            assign_channels(fragments, self.detector.model.card.classes, rate_hz, self._channel_votes)
            self._update_history(len(window_fragments), fragments.tobytes())
            thresholds = self._thresholds[fragments["label"]]
        fragments = fragments[(fragments["z_score"] >= thresholds[:, 0]) & (fragments["logit"] >= thresholds[:, 1])]
        return convert_to_bursts(fragments, rate_hz), fragments["start"] <= boundary_s

    def _update_history(self, window_count: int, fragment_bytes: bytes) -> None:
        self._history.append((window_count, fragment_bytes))
        self._window_count = self._window_count + window_count
        self._history_bytes = self._history_bytes + len(fragment_bytes)
        while len(self._history) > 1 and (
            self._window_count > _MAX_HISTORY_WINDOWS
            or self._history_bytes > _MAX_HISTORY_BURSTS * FRAGMENT_DTYPE.itemsize
        ):
            evicted_window_count, evicted_bytes = self._history.popleft()
            self._window_count = self._window_count - evicted_window_count
            self._history_bytes = self._history_bytes - len(evicted_bytes)
        self._windows_since_update += window_count
        if self._windows_since_update > _THRESHOLD_UPDATE_FRACTION * self._window_count:
            history = np.frombuffer(b"".join(data for _, data in self._history), FRAGMENT_DTYPE)
            self._windows_since_update = 0
            for label in self.detector.class_indices:
                is_class = history["label"] == label
                self._thresholds[label] = compute_class_thresholds(
                    history[is_class], history[~is_class], self._window_count
                )


class DetectionAccumulator:
    """Collects the window detections of one recording, from any number of models."""

    def __init__(self, sample_rate_hz: float, max_burst_count: float = math.inf) -> None:
        self.technologies: list[str] = []
        self._sample_rate_hz = sample_rate_hz
        self._max_burst_count = max_burst_count
        self._detection_count = 0
        self._detections: dict[BurstDetector, list[WindowDetections]] = {}
        self._window_counts: dict[BurstDetector, int] = {}

    def add(self, detector: BurstDetector, detections: WindowDetections) -> None:
        if detector not in self._detections:
            self._detections[detector] = []
            self._window_counts[detector] = 0
            names = [detector.model.card.classes[index] for index in detector.class_indices]
            self.technologies += [name for name in names if name not in self.technologies]
        self._window_counts[detector] += 1
        if count := len(detections.fragments) + (detections.logits is not None):
            self._detections[detector].append(detections)
            self._detection_count += count
            if self._detection_count > self._max_burst_count:
                raise InputError(f"the recording has more than {self._max_burst_count:,.0f} bursts; split it")

    def finalize(self) -> tuple[Bursts, dict[str, float]]:
        """Return the accepted bursts, and each technology's maximum burst probability, which is 0 without bursts."""
        tables = [np.empty(0, BURST_DTYPE)]
        probabilities = dict.fromkeys(self.technologies, 0.0)
        for detector, detections in self._detections.items():
            bursts = merge_fragments(detection.fragments for detection in detections)
            window_count = self._window_counts[detector]
            assign_channels(bursts, detector.model.card.classes, self._sample_rate_hz, create_channel_votes())
            for index in detector.class_indices:
                name = detector.model.card.classes[index]
                class_bursts = bursts[bursts["label"] == index]
                min_z_score, min_logit = compute_class_thresholds(
                    class_bursts, bursts[bursts["label"] != index], window_count
                )
                class_bursts = class_bursts[
                    (class_bursts["z_score"] >= min_z_score) & (class_bursts["logit"] >= min_logit)
                ]
                class_bursts["label"] = self.technologies.index(name)
                tables.append(convert_to_bursts(class_bursts, self._sample_rate_hz))
                window_logits = np.array(
                    [detection.logits[index] for detection in detections if detection.logits is not None]
                )
                logits = np.append(
                    class_bursts["logit"], window_logits[passes_logit_threshold(window_logits, window_count)]
                )
                probabilities[name] = max(probabilities[name], logit_to_probability(float(logits.max(initial=-np.inf))))
        table = np.concatenate(tables)
        return table[np.argsort(table["start_s"], kind="stable")], probabilities
