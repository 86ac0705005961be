"""The reference method: an occupancy probability map from one support vector machine over links and cells.

Viani, Rocca, Benedetti, Oliveri and Massa, "Electromagnetic passive localization and tracking of moving targets in a
WSN-infrastructured environment", University of Trento, DISI-11-100 (2011). With H the decision value for a frame's
differential link strengths and a cell, a person is in that cell with probability 1 / (1 + exp(p H + q)) (equation 5).
The position estimate is the map's centroid (equation 10).
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.distance import cdist, pdist
from scipy.special import expit

from radioscape._core import archive
from radioscape._core.archive import validate_array
from radioscape._core.arrays import Float64Array
from radioscape.errors import InputError, make_type_error
from radioscape.tracking.evaluation import associate_positions, interpolate_paths
from radioscape.tracking.links import Frames, Grid, Link, Nodes, Positions, compute_nanmean, warn_if_uncalibrated
from radioscape.tracking.results import Moment, Person

_MAX_EXAMPLES = 500  # T in Viani et al.
_TARGET_CELL_COUNT = 60  # C in Viani et al.
PENALTY = 100.0  # lambda in Viani et al.
_CELL_WIDTH_M = 1.0  # of the RBF kernel; Viani et al. give no kernel widths
_MIN_LINK_WIDTH_DB = 1e-3
_K_MEANS_ITERATIONS = 10
_SOLVER_TOLERANCE = 1e-3  # of decision values; the default of `SVC`
_MAX_PRECOMPUTED_PAIRS = 5000  # a kernel matrix of 200 MB; for more pairs, `SVC` evaluates the kernel on demand
_PRUNING_THRESHOLD = -1.3  # a negative pair with a lower decision value leaves the working set; the margin is at -1
_PRUNING_ITERATIONS = 8  # afterwards the working set only grows, which guarantees termination
_KERNEL_CACHE_MB = 64


@dataclass(frozen=True)
class TrainingExamples:
    """Frames of a walk. Each frame gives the SVM one training sample per cell."""

    grid: Grid
    empty_dbm: Float64Array  # (links,)
    change_db: Float64Array  # (examples, links)
    is_occupied: NDArray[np.bool_]  # (examples, cells)
    link_width_db: float  # the median distance between examples
    person_count: int

    def build_features(self, change_db: Float64Array) -> Float64Array:
        """Return explicit SVM inputs of shape (frames * cells, links + 2), each divided by its kernel width."""
        cell_features = self.grid.compute_centers_m() / _CELL_WIDTH_M
        return np.hstack(
            [
                np.repeat(change_db / self.link_width_db, len(cell_features), 0),
                np.tile(cell_features, (len(change_db), 1)),
            ]
        )


@dataclass(frozen=True)
class ReferenceSvm:
    """The fitted reference model. It does not estimate a count: every frame has `person_count` people, 1 or 2."""

    links: tuple[Link, ...]
    grid: Grid
    empty_dbm: Float64Array  # (links,)
    support_db: Float64Array  # (examples, links)
    link_width_db: float
    weights: Float64Array  # (examples, cells): the dual coefficients times the kernel between cells
    bias: float
    platt_coefficients: Float64Array  # p and q
    person_count: int

    def compute_decision_values(self, change_db: Float64Array) -> Float64Array:
        """Return the decision values for `change_db`, of shape (frames, cells). `weights` includes the cell kernel."""
        return _compute_rbf_kernel(change_db, self.support_db, self.link_width_db) @ self.weights + self.bias

    def start(self, state: archive.NamedArrays | None = None) -> "ReferenceSession":
        return ReferenceSession(self, np.full((self.person_count, 2), np.nan) if state is None else state["xy_m"])

    def to_arrays(self) -> archive.NamedArrays:
        return {
            "empty_dbm": self.empty_dbm,
            "support_db": self.support_db,
            "link_width_db": np.asarray(self.link_width_db),
            "weights": self.weights,
            "bias": np.asarray(self.bias),
            "platt": self.platt_coefficients,
            "people": np.asarray(self.person_count),
        }

    @classmethod
    def from_arrays(cls, arrays: archive.NamedArrays, links: tuple[Link, ...], grid: Grid) -> Self:
        """Load a model. Raise ValueError, TypeError or LookupError if `arrays` are inconsistent."""
        example_count = len(arrays["support_db"])
        validate_float64 = partial(validate_array, dtype=np.float64)
        return cls(
            links,
            grid,
            validate_float64(arrays["empty_dbm"], len(links), allow_nan=True),
            validate_float64(arrays["support_db"], example_count, len(links)),
            float(validate_float64(arrays["link_width_db"], value_range=(_MIN_LINK_WIDTH_DB, 1e6))),
            validate_float64(arrays["weights"], example_count, grid.rows * grid.columns, value_range=(-1e9, 1e9)),
            float(validate_float64(arrays["bias"])),
            validate_float64(arrays["platt"], 2),
            int(validate_array(arrays["people"], value_range=(1, 2), dtype=int)),
        )


@dataclass
class ReferenceSession:
    """The reference method's `Session`. Frames are independent; the previous `xy_m` only associates two people."""

    svm: ReferenceSvm
    xy_m: Float64Array
    has_warned: bool = False

    def feed(self, frames: Frames) -> Iterator[Moment]:
        if not isinstance(frames, Frames):
            raise make_type_error("frames", "Frames from read_links", frames)
        svm = self.svm
        centers_m = svm.grid.compute_centers_m()
        self.has_warned = self.has_warned or warn_if_uncalibrated(frames.links, svm.links)
        frames = frames.select_links(svm.links).mask_sentinels()
        for time_s, rssi_dbm in zip(frames.time_s.tolist(), frames.rssi_dbm, strict=True):
            decision = svm.compute_decision_values(_compute_change_db(rssi_dbm[None], svm.empty_dbm))[0]
            probability = expit(-(svm.platt_coefficients[0] * decision + svm.platt_coefficients[1]))
            centroids_m = compute_centroids_m(probability, centers_m, svm.person_count)
            self.xy_m = (
                centroids_m[associate_positions(self.xy_m, centroids_m).argsort()]
                if svm.person_count > 1
                else centroids_m
            )
            people = tuple(Person(index + 1, *xy_m) for index, xy_m in enumerate(self.xy_m.tolist()))
            yield Moment(time_s, people, probability.astype(np.float32).reshape(svm.grid.shape))

    def to_arrays(self) -> archive.NamedArrays:
        return {"xy_m": self.xy_m}


def fit_reference(nodes: Nodes, empty: Frames, walk: Frames, positions: Positions) -> ReferenceSvm:
    """Fit a class-balanced SVM to `walk`, and Platt's sigmoid to its decision values."""
    examples = select_examples(nodes, empty, walk, positions)
    centers_m = examples.grid.compute_centers_m()
    change_db = examples.change_db
    width_db = examples.link_width_db
    example_kernel = _compute_rbf_kernel(change_db, change_db, width_db)
    cell_kernel = _compute_rbf_kernel(centers_m, centers_m, _CELL_WIDTH_M)
    dual, bias = solve_dual(change_db / width_db, centers_m / _CELL_WIDTH_M, examples.is_occupied, PENALTY)
    weights = dual @ cell_kernel
    platt = _fit_platt((example_kernel @ weights + bias).ravel(), examples.is_occupied.ravel())
    return ReferenceSvm(
        empty.links, examples.grid, examples.empty_dbm, change_db, width_db, weights, bias, platt, examples.person_count
    )


def select_examples(nodes: Nodes, empty: Frames, walk: Frames, positions: Positions) -> TrainingExamples:
    """Return training examples that are evenly spaced over the frames of `walk` with known `positions`."""
    paths, is_labeled = interpolate_paths(positions, walk.time_s)
    rows = np.flatnonzero(is_labeled)
    rows = rows[np.linspace(0, len(rows) - 1, min(len(rows), _MAX_EXAMPLES)).round().astype(int)]
    example_indices, person_indices = np.nonzero(np.isfinite(paths[rows, :, 0]))
    if len(set(example_indices)) < 2:
        raise InputError("the reference method needs at least 2 frames of the walk with a person at a known position")
    grid = _select_grid(nodes)
    is_occupied = np.zeros((len(rows), math.prod(grid.shape)), bool)
    is_occupied[
        example_indices, cdist(paths[rows[example_indices], person_indices], grid.compute_centers_m()).argmin(1)
    ] = True
    empty_dbm = compute_nanmean(empty.rssi_dbm).astype(float)
    change_db = _compute_change_db(walk[rows].select_links(empty.links).rssi_dbm, empty_dbm)
    link_width_db = float(np.median(pdist(change_db)))
    if link_width_db < _MIN_LINK_WIDTH_DB:
        raise InputError("the RSSI values do not change during the walk")
    person_count = min(int(np.bincount(example_indices).max()), 2)
    return TrainingExamples(grid, empty_dbm, change_db, is_occupied, link_width_db, person_count)


def solve_dual(
    example_features: Float64Array, cell_features: Float64Array, is_positive: NDArray[np.bool_], penalty: float
) -> tuple[Float64Array, float]:
    """Fit a class-balanced `SVC` with a unit-width RBF kernel to every (example, cell) pair.

    Return the signed dual coefficients, of shape (examples, cells) like `is_positive`, and the bias.

    Few pairs are support vectors, so `SVC` is fitted to a working set, which takes in the pairs that violate the margin
    until none does (Vapnik's chunking). The solution is that of the full problem.
    """
    from sklearn.svm import SVC

    example_kernel = _compute_rbf_kernel(example_features, example_features, 1.0)
    cell_kernel = _compute_rbf_kernel(cell_features, cell_features, 1.0)
    # This rotation preserves distances, and leaves at most one column per example.
    rotated_features = np.linalg.qr(example_features.T).R.T
    labels = is_positive.ravel()
    class_weight = {True: 0.5 / labels.mean(), False: 0.5 / (1 - labels.mean())}
    svc = SVC(C=penalty, gamma=0.5, tol=_SOLVER_TOLERANCE, class_weight=class_weight, cache_size=_KERNEL_CACHE_MB)
    negatives = np.flatnonzero(~labels)
    is_selected = labels.copy()
    is_selected[negatives[np.linspace(0, len(negatives) - 1, labels.sum(), dtype=int)]] = True
    iteration = 0
    while True:
        indices = np.flatnonzero(is_selected)
        example, cell = np.divmod(indices, len(cell_features))
        if len(indices) <= _MAX_PRECOMPUTED_PAIRS:
            svc.set_params(kernel="precomputed")
            inputs = example_kernel[np.ix_(example, example)]
            for row, cell_index in zip(inputs, cell, strict=True):  # row by row, to avoid a second matrix
                row *= cell_kernel[cell_index, cell]
        else:
            svc.set_params(kernel="rbf")
            inputs = np.hstack([rotated_features[example], cell_features[cell]])
        svc.fit(inputs, labels[indices])
        del inputs
        dual = np.zeros(is_positive.shape)
        dual.flat[indices[svc.support_]] = svc.dual_coef_[0]
        bias = float(svc.intercept_[0])
        decision = (example_kernel @ dual @ cell_kernel + bias).ravel()
        violators = np.flatnonzero(~is_selected & (decision > _SOLVER_TOLERANCE - 1))
        if not len(violators):
            return dual, bias
        iteration += 1
        if iteration <= _PRUNING_ITERATIONS:
            is_selected &= labels | (decision > _PRUNING_THRESHOLD)
        is_selected[violators[np.argsort(-decision[violators])[: len(indices)]]] = True


def compute_centroids_m(probability: Float64Array, centers_m: Float64Array, person_count: int) -> Float64Array:
    """Return the centroids of `probability`, of shape (person_count, 2).

    Viani et al. do not specify how to split a map between two people, so weighted 2-means is used. It is initialized
    at the most probable cell, and at the cell with the greatest probability times squared distance from that one.
    """
    mass = probability + 1e-300
    if person_count == 1:
        return np.atleast_2d(mass @ centers_m / mass.sum())
    peak_cell = mass.argmax()
    centroids_m = centers_m[[peak_cell, (mass * ((centers_m - centers_m[peak_cell]) ** 2).sum(1)).argmax()]]
    for _ in range(_K_MEANS_ITERATIONS):
        cluster_masses = mass * (cdist(centroids_m, centers_m).argmin(0) == np.arange(2)[:, None])
        centroids_m = cluster_masses @ centers_m / cluster_masses.sum(1, keepdims=True)
    return centroids_m


def _fit_platt(decision: Float64Array, is_occupied: NDArray[np.bool_]) -> Float64Array:
    """Return the sigmoid's (p, q). Platt's smoothed targets keep the slope finite for separable classes."""
    from scipy.optimize import minimize

    target = np.where(is_occupied, 1 - 1 / (is_occupied.sum() + 2), 1 / ((~is_occupied).sum() + 2))

    def compute_loss(platt: Float64Array) -> tuple[float, Float64Array]:
        negative_logit = platt[0] * decision + platt[1]
        gradient = target - expit(-negative_logit)
        return np.sum(np.logaddexp(0, negative_logit) - (1 - target) * negative_logit), np.array(
            [gradient @ decision, gradient.sum()]
        )

    return np.asarray(minimize(compute_loss, [-1.0, 0.0], jac=True, method="L-BFGS-B").x)


def _compute_change_db(rssi_dbm: NDArray[Any], empty_dbm: Float64Array) -> Float64Array:
    """Return `rssi_dbm` minus `empty_dbm`, with 0 for a lost packet."""
    change_db: Float64Array = np.nan_to_num(rssi_dbm - empty_dbm)
    return change_db


def _compute_rbf_kernel(first: Float64Array, second: Float64Array, width: float) -> Float64Array:
    return np.exp(cdist(first, second, "sqeuclidean") / (-2 * width**2))


def _select_grid(nodes: Nodes) -> Grid:
    """Return the grid whose cell count is nearest to `_TARGET_CELL_COUNT`, among those that fit one side exactly."""
    sides_m = [side_m for side_m in np.ptp(nodes.xy_m, axis=0) if side_m > 0.1] or [1.0]
    grids = [
        Grid.from_points(nodes.xy_m, side_m / count) for side_m in sides_m for count in range(1, _TARGET_CELL_COUNT + 1)
    ]
    return min(grids, key=lambda grid: abs(math.prod(grid.shape) - _TARGET_CELL_COUNT))
