"""Burst detection in a single spectrogram window."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
from numpy.typing import NDArray

from radioscape._core.arrays import Float32Array
from radioscape._core.jit import jit_compile
from radioscape.errors import InputError
from radioscape.spectrum.detection.features import CELL_COLUMNS, CELL_ROWS, compute_network_input
from radioscape.spectrum.detection.segmentation import (
    FRAGMENT_DTYPE,
    BurstFragments,
    find_bounding_boxes,
    measure_fragments,
)
from radioscape.spectrum.detection.wifi_channels import fit_channels
from radioscape.spectrum.imaging.windows import Window
from radioscape.spectrum.models import Model, ModelCard, RangeHz
from radioscape.spectrum.results import OTHER, WIFI

_MIN_IMAGE_REJECTION = 10 ** (18 / 10)  # 18 dB: the minimum power ratio of a signal to its I/Q imbalance image

_FloatPair = tuple[float, float]


@dataclass(frozen=True)
class WindowDetections:
    """The output of one model for one window."""

    fragments: BurstFragments  # in s from the stream's start and Hz from the center; labels index the model's classes
    logits: NDArray[np.float32] | None = None  # one per class, from a model that classifies whole windows


class BurstDetector:
    """Runs one model on windows, for a subset of its classes. It is thread-safe."""

    def __init__(self, model: Model, classes: Collection[str]) -> None:
        class_names = model.card.classes
        self.model = model
        self.class_indices = np.array([index for index, name in enumerate(class_names) if name in classes], np.int64)
        self._other_index = class_names.index(OTHER) if OTHER in class_names else -1
        self._find_partial_bands = lru_cache(256)(partial(_find_partial_bands, model.card))
        self._wifi_index = class_names.index(WIFI) if WIFI in class_names else None

    def detect(self, window: Window) -> WindowDetections:
        """Compute the features and logits on the CPU, and return the window's detections."""
        features, noise_floor = compute_network_input(window.spectrogram)
        if np.isnan(noise_floor[0]):
            raise InputError(window.non_finite_error_message)
        return self.postprocess(window, noise_floor, self.model.compute_logits(features))

    def postprocess(self, window: Window, noise_floor: Float32Array, logits: Float32Array) -> WindowDetections:
        """Convert any back end's noise floor and logits into the window's detections."""
        geometry = window.geometry
        row_count, column_count = window.spectrogram.shape
        start_s = window.start_sample / geometry.sample_rate_hz
        if logits[0].size == 1:
            return WindowDetections(np.empty(0, FRAGMENT_DTYPE), logits.ravel())
        cell_shape = -(-row_count // CELL_ROWS), -(-column_count // CELL_COLUMNS)
        if (
            logits.shape[0] != len(self.model.card.classes)
            or logits.shape[1] < cell_shape[0]
            or logits.shape[2] < cell_shape[1]
        ):
            raise InputError(
                f"the model {self.model.card.name} returned logits of shape {logits.shape},"
                f" expected at least {(len(self.model.card.classes), *cell_shape)}"
            )
        boxes = find_bounding_boxes(logits, *cell_shape, self.class_indices)
        fragments = measure_fragments(boxes, window.spectrogram, noise_floor, self._other_index)
        if self._wifi_index is not None and window.center_hz is not None and len(fragments):
            fit_channels(fragments, self._wifi_index, window.spectrogram, noise_floor, geometry, window.center_hz)

        end_s = (window.start_sample + window.sample_count) / geometry.sample_rate_hz
        valid_region_s = (
            window.get_column_time_s(window.valid_start_column) if window.valid_start_column else start_s,
            end_s if window.valid_end_column is None else window.get_column_time_s(window.valid_end_column),
        )
        origin = (window.get_column_time_s(0), geometry.min_offset_hz)
        scale = (geometry.column_s, geometry.row_hz)
        tuned_hz = np.nan if window.center_hz is None else window.center_hz
        fragments = _convert_to_physical_units(fragments, column_count, origin, scale, valid_region_s, tuned_hz)
        if window.center_hz is not None:
            self._relabel_out_of_band(fragments, window.center_hz, geometry.sample_rate_hz)
        return WindowDetections(fragments)

    def _relabel_out_of_band(self, fragments: BurstFragments, center_hz: float, sample_rate_hz: float) -> None:
        """Relabel as "other" the fragments whose center frequency is outside their class's bands."""
        for label, bands_hz in self._find_partial_bands(center_hz, sample_rate_hz):
            burst_center_hz = center_hz + (fragments["low"] + fragments["high"]) / 2
            is_inside = np.any([(low <= burst_center_hz) & (burst_center_hz <= high) for low, high in bands_hz], axis=0)
            fragments["label"][(fragments["label"] == label) & ~is_inside] = self._other_index


def _find_partial_bands(
    card: ModelCard, center_hz: float, sample_rate_hz: float
) -> list[tuple[int, tuple[RangeHz, ...]]]:
    """Return the label and bands of each class whose bands do not contain the whole observed band."""
    return [
        (label, bands_hz)
        for label, name in enumerate(card.classes)
        if (bands_hz := card.bands_hz.get(name))
        and all(min(center_hz - low, high - center_hz) < sample_rate_hz / 2 for low, high in bands_hz)
    ]


@jit_compile
def _convert_to_physical_units(
    fragments: BurstFragments,
    column_count: int,
    origin: _FloatPair,
    scale: _FloatPair,
    valid_region_s: _FloatPair,
    tuned_hz: float,
) -> BurstFragments:
    """Convert pixels to seconds and hertz, clip to `valid_region_s`, and drop I/Q images and contained fragments."""
    for fragment in fragments:
        fragment["start"] = (
            max(origin[0] + fragment["start"] * scale[0], valid_region_s[0])
            if fragment["start"] > 0
            else valid_region_s[0]
        )
        fragment["end"] = (
            min(origin[0] + fragment["end"] * scale[0], valid_region_s[1])
            if fragment["end"] < column_count
            else valid_region_s[1]
        )
        fragment["low"] = origin[1] + fragment["low"] * scale[1]
        fragment["high"] = origin[1] + fragment["high"] * scale[1]
        fragment["tuned_hz"] = tuned_hz
    retained = np.empty_like(fragments)
    retained_count = 0
    for fragment in fragments:
        is_valid = fragment["start"] < fragment["end"]
        for other in fragments:
            if other["power"] > _MIN_IMAGE_REJECTION * fragment["power"]:
                is_valid &= not _is_iq_image(fragment, other, scale[0])
            is_valid &= not _is_contained(fragment, other)
        if is_valid:
            retained[retained_count] = fragment
            retained_count += 1
    return retained[:retained_count].copy()


@jit_compile
def _is_iq_image(fragment: np.void, other: np.void, column_s: float) -> bool:
    """Return whether `fragment` lies within the duration of `other`, at the mirrored frequency."""
    intersection_hz = min(fragment["high"], -other["low"]) - max(fragment["low"], -other["high"])
    union_hz = max(fragment["high"], -other["low"]) - min(fragment["low"], -other["high"])
    tolerance_s = 4 * column_s
    is_simultaneous = fragment["start"] > other["start"] - tolerance_s and fragment["end"] < other["end"] + tolerance_s
    return bool(is_simultaneous and intersection_hz > 0.4 * union_hz)


@jit_compile
def _is_contained(fragment: np.void, other: np.void) -> bool:
    """Return whether `fragment` lies mostly within the larger fragment `other` of the same class."""
    duration_s = fragment["end"] - fragment["start"]
    bandwidth_hz = fragment["high"] - fragment["low"]
    overlap_s = max(min(fragment["end"], other["end"]) - max(fragment["start"], other["start"]), 0)
    overlap_hz = max(min(fragment["high"], other["high"]) - max(fragment["low"], other["low"]), 0)
    is_smaller = duration_s * bandwidth_hz < (other["end"] - other["start"]) * (other["high"] - other["low"])
    return bool(
        fragment["label"] == other["label"] and is_smaller and overlap_s * overlap_hz > 0.6 * duration_s * bandwidth_hz
    )
