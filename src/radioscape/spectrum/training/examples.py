"""Training examples: quantized spectrograms with ground-truth boxes, their per-cell targets, and their simulation."""

import multiprocessing
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from radioscape._core.jit import jit_compile
from radioscape.spectrum.detection.features import CELL_COLUMNS, CELL_ROWS, EFFECTIVE_SAMPLES_PER_PIXEL
from radioscape.spectrum.imaging.geometry import Geometry, Transform, select_geometry
from radioscape.spectrum.imaging.kernel import Spectrogram, power_image
from radioscape.spectrum.imaging.windows import QuantizedPower, quantize_power
from radioscape.spectrum.results import OTHER
from radioscape.spectrum.simulator.impairments import BurstBox
from radioscape.spectrum.simulator.scenes import IQ_IMAGE_LABEL, Scene, generate_random_scene
from radioscape.spectrum.simulator.traffic import PACKET_GENERATORS

# Target values of a cell or an image. UNKNOWN is excluded from the loss.
ABSENT = 0
PRESENT = 1
UNKNOWN = 2

ANY_CLASS = -1  # the class index of a box in which no prediction is penalized
SIMULATED_CLASSES = (*PACKET_GENERATORS, OTHER)
_MIN_VISIBLE_Z_SCORE = 5.0  # a burst with a lower z-score is undetectable, so its target is UNKNOWN
_MIN_PARALLEL_EXAMPLES = 1000  # fewer examples do not amortize the start of worker processes


@dataclass(frozen=True)
class Example:
    """A quantized spectrogram and its ground truth."""

    quantized_power: QuantizedPower
    boxes: NDArray[np.float32]  # one row per box: class, start and end row, start and end column, linear SNR
    labels: tuple[int, ...] | None = None  # image-level class indices, if the boxes do not determine them


def make_example(image: Spectrogram, geometry: Geometry, boxes: Sequence[BurstBox], classes: Sequence[str]) -> Example:
    """Quantize `image` and convert `boxes` to pixel coordinates. A label outside `classes` becomes `ANY_CLASS`."""
    box_table = np.empty((len(boxes), 6), np.float32)
    for row, box in zip(box_table, boxes, strict=True):
        row[0] = classes.index(box.label) if box.label in classes else ANY_CLASS
        row[1:3] = (np.array([box.low_hz, box.high_hz]) - geometry.min_offset_hz) / geometry.row_hz
        row[3:5] = geometry.time_to_column(box.start_s), geometry.time_to_column(box.end_s)
        row[5] = 10 ** (min(box.snr_db, 90) / 10)
    return Example(quantize_power(image)[0], box_table)


@jit_compile
def fill_targets(
    boxes: NDArray[np.float32], image: Spectrogram, targets: NDArray[np.uint8], weights: NDArray[np.float32]
) -> None:
    """Fill `targets` for each class and cell, and `weights` with values that sum to about 1 over each burst."""
    row_count, column_count = image.shape
    targets[:] = ABSENT
    weights[:] = 0
    total_power = np.ones(targets.shape[1:], np.float32)
    for box in boxes:
        top, left, coverage, _ = _compute_coverage(box, row_count, column_count)
        total_power[top : top + coverage.shape[0], left : left + coverage.shape[1]] += coverage * box[5]
    for box in boxes:
        top, left, coverage, max_coverage = _compute_coverage(box, row_count, column_count)
        if max_coverage == 0:
            continue
        # The contrast is the burst's power relative to the noise and the bursts that collide with it.
        interference_power = np.maximum(
            total_power[top : top + coverage.shape[0], left : left + coverage.shape[1]] - coverage * box[5], 1
        )
        contrast = np.minimum(box[5] / np.maximum(interference_power, np.float32(box[5] * 1e-5)), 2)
        is_visible = (
            np.sum(coverage * contrast**2) * CELL_ROWS * CELL_COLUMNS * EFFECTIVE_SAMPLES_PER_PIXEL
            > _MIN_VISIBLE_Z_SCORE**2
        )
        core_cell_count = max(1, int(np.sum(coverage >= 0.5 * max_coverage)))
        for row, column in np.ndindex(coverage.shape):
            if coverage[row, column] < 0.15 * max_coverage:
                continue
            cell_row = top + row
            cell_column = left + column
            label = int(box[0])
            is_positive = is_visible and contrast[row, column] > 0.08 and coverage[row, column] >= 0.5 * max_coverage
            if label == ANY_CLASS or not is_visible:
                for class_index in range(len(targets)):
                    if targets[class_index, cell_row, cell_column] == ABSENT and (
                        class_index == label or label == ANY_CLASS
                    ):
                        targets[class_index, cell_row, cell_column] = UNKNOWN
            elif (
                is_positive
                and image[cell_row * CELL_ROWS, cell_column * CELL_COLUMNS : (cell_column + 1) * CELL_COLUMNS].max() > 0
            ):
                targets[label, cell_row, cell_column] = PRESENT
                weights[label, cell_row, cell_column] = max(weights[label, cell_row, cell_column], 1 / core_cell_count)
            elif targets[label, cell_row, cell_column] == ABSENT:
                targets[label, cell_row, cell_column] = UNKNOWN
    targets[:, -(-row_count // CELL_ROWS) :] = UNKNOWN
    targets[:, :, -(-column_count // CELL_COLUMNS) :] = UNKNOWN


@jit_compile
def _compute_coverage(
    box: NDArray[np.float32], row_count: int, column_count: int
) -> tuple[int, int, NDArray[np.float32], float]:
    """Return the first cell's row and column, the fraction of each cell that `box` covers, and the maximum fraction."""
    top, row_overlaps = _compute_cell_overlaps(max(box[1], 0) / CELL_ROWS, min(box[2], row_count) / CELL_ROWS)
    left, column_overlaps = _compute_cell_overlaps(
        max(box[3], 0) / CELL_COLUMNS, min(box[4], column_count) / CELL_COLUMNS
    )
    coverage = row_overlaps[:, None] * column_overlaps[None, :]
    return top, left, coverage, float(coverage.max()) if coverage.size else 0.0


@jit_compile
def _compute_cell_overlaps(start: float, end: float) -> tuple[int, NDArray[np.float32]]:
    cells = np.arange(int(start), int(np.ceil(end)) if end > start else 0)
    return int(start), (np.minimum(cells + 1, end) - np.maximum(cells, start)).astype(np.float32)


def make_scene_example(scene: Scene, transform: Transform, classes: Sequence[str]) -> Example:
    """Convert `scene` to an example. A technology that is not in `classes` is labeled `other`."""
    geometry = select_geometry(scene.sample_rate_hz, transform)
    image = power_image(scene.samples.view(np.float32).reshape(-1, 2), geometry)
    boxes = [box if box.label in (*classes, IQ_IMAGE_LABEL) else replace(box, label=OTHER) for box in scene.boxes]
    return make_example(image, geometry, boxes, classes)


def generate_simulated_examples(
    example_count: int,
    seed: int,
    transform: Transform,
    classes: Sequence[str] = SIMULATED_CLASSES,
    worker_count: int = 1,
) -> Iterator[Example]:
    """Yield `example_count` simulated examples, which depend on `seed` but not on `worker_count`."""
    generate_example = partial(_generate_example, seed=seed, transform=transform, classes=classes)
    if worker_count == 1 or example_count < _MIN_PARALLEL_EXAMPLES:
        yield from map(generate_example, range(example_count))
        return
    with ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn")) as pool:
        yield from pool.map(generate_example, range(example_count), chunksize=50)


def _generate_example(index: int, seed: int, transform: Transform, classes: Sequence[str]) -> Example:
    return make_scene_example(generate_random_scene(np.random.default_rng([seed, index])), transform, classes)
