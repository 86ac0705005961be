"""Two single-frame position estimators, whose maps the Bayes filter uses as auxiliary weights.

One is a least-squares SVM with the product kernel over links and cells of Viani et al. (2011), fitted in closed form.
The other is radio tomographic imaging (Wilson and Patwari, 2010), a regularized inverse for the attenuation per cell.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.linalg import solve
from scipy.spatial.distance import cdist

from radioscape._core.arrays import Float32Array, Float64Array, IndexArray
from radioscape._core.jit import jit_vectorize
from radioscape.tracking.links import Grid

MAX_EXAMPLES = 500
_LABEL_STD_M = 0.4  # of the Gaussian soft label around the true position
_CELL_KERNEL_STD_M = 0.3
_SVM_RIDGE = 0.3
_ELLIPSE_DECAY_M = 0.05  # excess path length over which a cell's weight in a link falls by 1/e
_SMOOTHING_STD_M = 0.4
_TOMOGRAPHY_RIDGE = 0.5  # relative to the Gram matrix's trace per link


@dataclass(frozen=True)
class LeastSquaresSvm:
    """A least-squares SVM without a bias term, so its map decays to 0 for a frame that is far from all examples."""

    examples: Float32Array  # (examples, links): RSSI changes divided by `scale_db`
    scale_db: Float32Array  # (links,); makes the median distance between examples 1
    weights: Float32Array  # (examples, cells): the dual coefficients times the kernel between cells

    @classmethod
    def fit(cls, change_db: Float32Array, std_db: Float32Array, xy_m: Float64Array, grid: Grid) -> Self:
        """Fit to `change_db` (examples, links) at the positions `xy_m`. `std_db` standardizes each link.

        The system (K_links ⊗ K_rows ⊗ K_columns + ridge I) a = labels is solved in each factor's eigenbasis.
        """
        examples = change_db / std_db
        squared_norms = np.sum(examples.astype(float) ** 2, 1)
        squared_distances = (squared_norms[:, None] + squared_norms - 2 * examples @ examples.T).clip(0)
        median_squared_distance = np.median(squared_distances) + 1e-6
        link_eigenvalues, link_eigenvectors = np.linalg.eigh(np.exp(-squared_distances / median_squared_distance))
        x_m, y_m = grid.compute_axes_m()
        kernel_std_m = max(_CELL_KERNEL_STD_M, grid.cell_m)
        row_eigenvalues, row_eigenvectors = np.linalg.eigh(compute_gaussian_kernel(y_m, y_m, kernel_std_m))
        column_eigenvalues, column_eigenvectors = np.linalg.eigh(compute_gaussian_kernel(x_m, x_m, kernel_std_m))
        # A soft label is a Gaussian around the person, so it is also separable.
        label_std_m = max(_LABEL_STD_M, grid.cell_m)
        row_labels = compute_gaussian_kernel(xy_m[:, 1], y_m, label_std_m) @ row_eigenvectors
        column_labels = compute_gaussian_kernel(xy_m[:, 0], x_m, label_std_m) @ column_eigenvectors
        labels = (row_labels[:, :, None] * column_labels[:, None]).reshape(len(xy_m), -1)
        cell_eigenvalues = np.outer(row_eigenvalues, column_eigenvalues).ravel().clip(0)
        system_eigenvalues = np.outer(link_eigenvalues.clip(0), cell_eigenvalues) + _SVM_RIDGE
        coefficients = (link_eigenvectors.T @ labels) * cell_eigenvalues / system_eigenvalues
        weights = row_eigenvectors @ (link_eigenvectors @ coefficients).reshape(-1, *grid.shape) @ column_eigenvectors.T
        scale_db = (std_db * np.sqrt(median_squared_distance)).astype(np.float32)
        return cls(
            (change_db / scale_db).astype(np.float32),
            scale_db,
            weights.reshape(len(xy_m), -1).round(4).astype(np.float32),
        )

    def compute_decision_values(self, link_indices: IndexArray, change_db: Float32Array) -> Float32Array:
        """Return about 1 for occupied cells and 0 for others, given `change_db` of the received `link_indices`."""
        squared_distances = _compute_squared_distances(self.examples, self.scale_db, link_indices, change_db)
        return np.exp(-np.minimum(squared_distances, 20)) @ self.weights


def compute_gaussian_kernel(first_m: Float64Array, second_m: Float64Array, std_m: float) -> Float64Array:
    """Return the Gaussian kernel matrix between two 1-D coordinate arrays, with distances clipped at 10 `std_m`."""
    squared_distances = cdist(first_m[:, None], second_m[:, None], "sqeuclidean").clip(max=100 * std_m**2)
    return np.asarray(np.exp(-0.5 * squared_distances / std_m**2))


@jit_vectorize
def _compute_squared_distances(
    examples: Float32Array, scale_db: Float32Array, link_indices: IndexArray, change_db: Float32Array
) -> Float32Array:
    """Return the squared distance to each example, rescaled for missing links. Uncalibrated links are ignored."""
    query = np.zeros_like(scale_db)
    is_received = np.zeros_like(scale_db)
    for index, link in enumerate(link_indices):
        if link < len(scale_db):
            query[link] = change_db[index] / scale_db[link]
            is_received[link] = 1
    squared_distances = np.empty(len(examples), np.float32)
    received_count = is_received.sum()
    for example in range(len(examples)):
        total = np.float32(0)
        for link in range(len(query)):
            total += is_received[link] * (examples[example, link] - query[link]) ** 2
        squared_distances[example] = total * len(query) / received_count if received_count else np.inf
    return squared_distances


def compute_imaging_matrix(
    excess_m: Float32Array, lengths_m: Float32Array, std_db: Float32Array, grid: Grid
) -> Float32Array:
    """Return the (links, cells) matrix that maps RSSI changes in dB to an image in which attenuation is positive."""
    scale = np.sqrt(lengths_m.clip(1e-3)) * std_db  # two nodes may have the same position
    column_kernel, row_kernel = (
        compute_gaussian_kernel(axis_m, axis_m, _SMOOTHING_STD_M).round(5).astype(np.float32)
        for axis_m in grid.compute_axes_m()
    )

    def smooth_images(images: Float32Array) -> Float32Array:
        return (row_kernel @ images.reshape(-1, *grid.shape) @ column_kernel).reshape(len(images), -1)

    # With the prior covariance factored in two, the system's size is the smaller of the link and cell counts.
    design = smooth_images(np.exp(-np.minimum(excess_m / _ELLIPSE_DECAY_M, 15)) / scale[:, None])
    is_wide = len(design) <= design.shape[1]
    gram = design @ design.T if is_wide else design.T @ design
    gram.flat[:: len(gram) + 1] += _TOMOGRAPHY_RIDGE * np.trace(gram) / len(design) + 1e-9
    inverse = solve(gram, design, assume_a="pos") if is_wide else solve(gram, design.T, assume_a="pos").T
    del gram, design
    return np.ascontiguousarray(smooth_images(inverse) / -std_db[:, None], np.float32)
