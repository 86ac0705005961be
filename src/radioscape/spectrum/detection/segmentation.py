"""Segmentation of the network's cell logits into bounding boxes, and measurement of bursts on spectrogram pixels."""

import math

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from radioscape._core.arrays import Float32Array
from radioscape._core.jit import jit_compile, jit_vectorize
from radioscape.spectrum.detection.features import CELL_COLUMNS, CELL_ROWS, EFFECTIVE_SAMPLES_PER_PIXEL
from radioscape.spectrum.imaging.kernel import Spectrogram

TOP, BOTTOM, LEFT, RIGHT, CLASS, LOGIT = range(6)
_CELL_COUNT, _LAST_TOP, _LAST_BOTTOM = range(6, 9)
BoundingBoxes = NDArray[np.float64]
"""One row per box, with the columns above. Edges are in cells; `BOTTOM` and `RIGHT` are exclusive."""

FRAGMENT_DTYPE = np.dtype(
    [
        ("label", "i8"),
        ("start", "f8"),  # in columns here; the detector converts to seconds from the stream's start
        ("end", "f8"),
        ("low", "f8"),  # in rows here; the detector converts to hertz from the center frequency
        ("high", "f8"),
        ("power", "f8"),  # linear, with the noise subtracted where it is known
        ("noise", "f8"),  # in the same bandwidth; NaN if the noise floor is unknown
        ("z_score", "f8"),  # signal power in standard deviations of the noise
        ("logit", "f8"),
        ("tuned_hz", "f8"),
        ("channel", "f8"),
        ("best_fit", "i8"),  # for Wi-Fi, an index into its channel plan; otherwise -1
        ("fit_margin", "f8"),  # relative cost margin of that channel over the second best
    ]
)
BurstFragments = NDArray[np.void]
"""An array of `FRAGMENT_DTYPE` rows: bursts, or their intersections with one window."""

_Profile = NDArray[np.float64]
_EPSILON = 1e-36
# The suffix _NP is a natural logarithm of a power ratio.
_EDGE_DROP_NP = math.log(10)  # a burst's frequency range ends 10 dB below its plateau
_MAX_GAP_THRESHOLD_NP = 0.8  # above the noise floor; a shallower dip may be only the end of a collision
_MIN_CONTRAST_NP = 0.1  # below it the pixels show no edge, and the cell boundary is used


@jit_compile
def find_bounding_boxes(
    logits: NDArray[np.float32], row_count: int, column_count: int, class_indices: NDArray[np.int64]
) -> BoundingBoxes:
    """Return boxes made of vertical runs of positive logits, merged across columns while their rows overlap.

    Connected-component labeling would merge consecutive packets on overlapping channels.
    """
    boxes = np.empty((len(class_indices) * (row_count + 1) // 2 * column_count + column_count, 9))
    box_count = 0
    for label in class_indices:
        first_open = box_count
        for column in range(column_count):
            while first_open < box_count and boxes[first_open, RIGHT] < column:
                first_open += 1
            row = 0
            while row < row_count:
                top = row
                logit_sum = 0.0
                while row < row_count and logits[label, row, column] > 0:
                    logit_sum += logits[label, row, column]
                    row += 1
                if row > top:
                    index = _find_continued_box(boxes, first_open, box_count, top, row, column)
                    box = boxes[index]
                    if index == box_count:
                        box[:] = 0
                        box[LEFT] = column
                        box[CLASS] = label
                        box_count += 1
                    box[RIGHT] = column + 1
                    box[_LAST_TOP] = top
                    box[_LAST_BOTTOM] = row
                    box[TOP] += top * (row - top)
                    box[BOTTOM] += row * (row - top)
                    box[LOGIT] += logit_sum
                    box[_CELL_COUNT] += row - top
                row += 1
    for index in range(box_count):
        for field in (TOP, BOTTOM, LOGIT):
            boxes[index, field] /= boxes[index, _CELL_COUNT]
    return _suppress_overlapping_boxes(boxes[:box_count])


@jit_compile
def _find_continued_box(
    boxes: BoundingBoxes, first_open: int, box_count: int, top: int, bottom: int, column: int
) -> int:
    """Return the index of the box that the run from `top` to `bottom` continues, or `box_count` if there is none."""
    for index in range(first_open, box_count):
        last_top = boxes[index, _LAST_TOP]
        last_bottom = boxes[index, _LAST_BOTTOM]
        intersection = min(bottom, last_bottom) - max(top, last_top)
        union = max(bottom, last_bottom) - min(top, last_top)
        if boxes[index, RIGHT] == column and intersection > 0 and intersection + 1.3 >= 0.75 * union:
            return index
    return box_count


@jit_compile
def _suppress_overlapping_boxes(boxes: BoundingBoxes) -> BoundingBoxes:
    """Drop each box that lies mostly inside one with a larger logit sum and the same class or a similar bandwidth."""
    keep_mask = np.ones(len(boxes), np.bool_)
    for index in range(len(boxes)):
        box = boxes[index]
        height = box[BOTTOM] - box[TOP]
        for other in boxes:
            overlap_width = min(box[RIGHT], other[RIGHT]) - max(box[LEFT], other[LEFT])
            overlap_height = min(box[BOTTOM], other[BOTTOM]) - max(box[TOP], other[TOP])
            is_inside = (
                overlap_width > 0
                and overlap_height > 0
                and overlap_width * overlap_height > 0.6 * height * (box[RIGHT] - box[LEFT])
            )
            if is_inside and other[LOGIT] * other[_CELL_COUNT] > box[LOGIT] * box[_CELL_COUNT]:
                is_same_signal = other[BOTTOM] - other[TOP] < 3 * height + 1 and box[LOGIT] < min(other[LOGIT], 1.5)
                keep_mask[index] &= not (other[CLASS] == box[CLASS] or is_same_signal)
    return boxes[keep_mask]


@jit_compile
def measure_fragments(
    boxes: BoundingBoxes, spectrogram: Spectrogram, noise_floor: Float32Array, unsplit_class: int
) -> BurstFragments:
    """Refine each box's edges, split it at significant gaps unless it is of `unsplit_class`, and measure each part."""
    row_count, column_count = spectrogram.shape
    pixels, stride = flatten_spectrogram(spectrogram)
    max_fragment_count = 0
    for box in boxes:
        max_fragment_count += int(box[RIGHT] - box[LEFT] + 2) * CELL_COLUMNS // 2
    fragments = np.empty(max_fragment_count, FRAGMENT_DTYPE)
    fragment_count = 0
    for box in boxes:
        top = min(round(box[TOP] * CELL_ROWS), row_count - 1)
        bottom = min(round(box[BOTTOM] * CELL_ROWS), row_count)
        left = int(box[LEFT]) * CELL_COLUMNS
        right = min(int(box[RIGHT]) * CELL_COLUMNS, column_count)
        first_column = max(left - CELL_COLUMNS, 0)
        end_column = min(right + CELL_COLUMNS, column_count)
        power = _sum_over_rows(pixels, stride, top, bottom, first_column, end_column) / (
            _sum_values(noise_floor[top:bottom]) + _EPSILON
        )
        log_power = np.log(power + 1e-3)
        start, end, threshold = _find_edges(log_power, left - first_column, right - first_column, CELL_COLUMNS, np.inf)
        is_splittable = (
            threshold * math.sqrt((bottom - top) * EFFECTIVE_SAMPLES_PER_PIXEL) > 5 and box[CLASS] != unsplit_class
        )
        threshold = min(threshold, _MAX_GAP_THRESHOLD_NP)
        while start < end:
            stop = start + 1 if is_splittable else end
            while stop < end and log_power[stop] >= threshold:
                stop += 1
            fragment = fragments[fragment_count]
            fragment["label"] = int(box[CLASS])
            fragment["logit"] = box[LOGIT]
            fragment["best_fit"] = -1
            fragment["fit_margin"] = 0
            fragment["start"] = first_column + start
            fragment["end"] = first_column + stop
            if is_splittable and stop - start > 2:  # an edge column's power is proportional to its occupied fraction
                fragment["start"] += max(1 - power[start] / power[start + 1], 0) * (first_column + start > 0)
                fragment["end"] -= max(1 - power[stop - 1] / power[stop - 2], 0) * (first_column + stop < column_count)
            first_row = max(top - CELL_ROWS, 0)
            end_row = min(bottom + CELL_ROWS, row_count)
            spectrum = _average_over_columns(
                pixels, stride, first_row, end_row, first_column + start, first_column + stop
            )
            _measure_spectrum(fragment, spectrum, noise_floor, top, bottom, stop - start, column_count)
            fragment_count += 1
            start = stop
            while start < end and log_power[start] < threshold:
                start += 1
    return fragments[:fragment_count]


@jit_compile
def flatten_spectrogram(spectrogram: Spectrogram) -> tuple[Float32Array, int]:
    """Return a 1-D view and its row stride. Slicing each row of a padded spectrogram costs more than summing it."""
    row_count, column_count = spectrogram.shape
    stride = spectrogram.strides[0] // 4
    return np.ascontiguousarray(as_strided(spectrogram, ((row_count - 1) * stride + column_count,), (4,))), stride


@jit_compile
def _measure_spectrum(
    fragment: np.void, power: _Profile, noise_floor: Float32Array, top: int, bottom: int, length: int, column_count: int
) -> None:
    """Set the frequency edges, power, noise and z-score of `fragment`.

    `power` is the mean over `length` columns of each row of the box, extended by one cell on each side.
    """
    row_count = len(noise_floor)
    first_row = max(top - CELL_ROWS, 0)
    end_row = first_row + len(power)
    noise = noise_floor[first_row:end_row].astype(np.float64) + _EPSILON
    has_noise_estimate = length < max(column_count // 2, column_count - 64) or _sum_values(power) > 1.5 * _sum_values(
        noise
    )
    if not has_noise_estimate:  # a continuous signal raises its rows' noise floor, so use the rows outside it
        outside_floor = np.sort(np.concatenate((noise_floor[:first_row], noise_floor[end_row:])))
        has_noise_estimate = len(outside_floor) > row_count // 4
        # Lower ranks are the filter's roll-off, and higher ranks may be other carriers.
        noise[:] = outside_floor[len(outside_floor) // 3] + _EPSILON if has_noise_estimate else power.min()
        has_noise_estimate &= _sum_values(power) > 1.1 * _sum_values(noise)
    low, high, _ = _find_edges(
        np.log(power / (noise + _EPSILON) + 1e-3), top - first_row, bottom - first_row, CELL_ROWS, _EDGE_DROP_NP
    )
    total_power = _sum_values(power[low:high])
    noise_power = _sum_values(noise[low:high])
    fragment["low"] = first_row + low
    fragment["high"] = first_row + high
    signal_power = max(total_power - noise_power, 0.01 * total_power) if has_noise_estimate else total_power
    fragment["power"] = signal_power * length / (fragment["end"] - fragment["start"])
    fragment["noise"] = noise_power if has_noise_estimate and noise_power > row_count * _EPSILON * 2 else np.nan
    effective_sample_count = (high - low) * length * EFFECTIVE_SAMPLES_PER_PIXEL
    fragment["z_score"] = (
        signal_power / noise_power * math.sqrt(effective_sample_count) if has_noise_estimate else np.inf
    )


@jit_compile
def _find_edges(
    log_power: _Profile, start: int, end: int, search_radius: int, max_drop_np: float
) -> tuple[int, int, float]:
    """Return the start, end and threshold of the interval that maximizes the sum of `log_power` minus the threshold.

    The threshold is midway between background and plateau, and at most `max_drop_np` below the plateau. Each edge is
    within `search_radius` of `start` or `end`.
    """
    mean = _sum_values(log_power[start:end]) / (end - start)
    plateau = 0.0
    plateau_count = 0
    for value in log_power[start:end]:
        if value >= mean - 0.3:
            plateau = plateau + value
            plateau_count = plateau_count + 1
    plateau = plateau / plateau_count
    background = max(log_power.min(), 0.0)
    if plateau - background < _MIN_CONTRAST_NP:
        return start, end, 0.0
    threshold = max((plateau + background) / 2, plateau - max_drop_np)
    cumulative_sums = np.zeros(len(log_power) + 1)
    for index in range(len(log_power)):
        cumulative_sums[index + 1] = cumulative_sums[index] + log_power[index] - threshold
    best_score = -np.inf
    best_start = start
    best_end = end
    for candidate_start in range(max(start - search_radius, 0), min(start + search_radius, end)):
        for candidate_end in range(
            max(end - search_radius, start, candidate_start) + 1, min(end + search_radius, len(log_power)) + 1
        ):
            if cumulative_sums[candidate_end] - cumulative_sums[candidate_start] > best_score:
                best_score = cumulative_sums[candidate_end] - cumulative_sums[candidate_start]
                best_start = candidate_start
                best_end = candidate_end
    return best_start, best_end, threshold


@jit_vectorize
def _sum_over_rows(pixels: Float32Array, stride: int, top: int, bottom: int, left: int, right: int) -> _Profile:
    sums = np.zeros(right - left, np.float32)
    for row in range(top, bottom):
        for column in range(right - left):
            sums[column] += pixels[np.uint64(row * stride + left + column)]
    return sums.astype(np.float64)


@jit_vectorize
def _average_over_columns(pixels: Float32Array, stride: int, top: int, bottom: int, left: int, right: int) -> _Profile:
    means = np.empty(bottom - top)
    for row in range(top, bottom):
        total = np.float32(0)
        for column in range(right - left):
            total += pixels[np.uint64(row * stride + left + column)]
        means[row - top] = total / (right - left)
    return means


@jit_vectorize
def _sum_values(values: Float32Array | _Profile) -> float:
    total = 0.0
    for index in range(len(values)):
        total += values[index]
    return total
