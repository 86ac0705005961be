"""Interpolators on a regular grid: a discrete cosine (DCT) basis, and imputation by chained equations (MICE).

The grid follows "Three-Way Deep Neural Network for Radio Frequency Map Generation and Source Localization".
"""

import warnings
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from radioscape._core.arrays import Float64Array, IndexArray
from radioscape.errors import InputError
from radioscape.radiomap.interpolation.spatial import average_by_group, group_by_detection_mask

_BASE_GRID_SHAPE = np.array([30, 10])  # cells along the longer and the shorter side
_MAX_SUBDIVISIONS = 3  # per side of a cell

BASIS_SIZE = 150
RIDGE_PENALTY = 0.03
_POINT_BATCH_SIZE = 1024
# Any other pair of orders has at least BASIS_SIZE pairs of lower frequency.
_CANDIDATE_ORDERS = np.argwhere(np.outer(range(1, BASIS_SIZE + 1), range(1, BASIS_SIZE + 1)) <= BASIS_SIZE)

MICE_ITERATIONS = 2
MAX_MICE_TRANSMITTERS = 600  # the run time is at least quadratic in the transmitter count
MICE_RSSI_SCALE_DB = 300.0  # large, so that position dominates: in an empty cell, the other RSSIs are also imputed


@dataclass(frozen=True)
class InterpolationGrid:
    """A rectangular grid over one zone."""

    corner_m: Float64Array  # (2,), the minimum x and y
    size_m: Float64Array  # (2,)
    shape: tuple[int, int]

    @classmethod
    def from_positions(cls, xy_m: Float64Array) -> Self:
        """Return a 30 by 10 grid that covers `xy_m`, subdivided if there are more positions than cells."""
        extent_m = np.ptp(xy_m, axis=0)
        size_m = np.maximum(extent_m, extent_m.max() / 30 or 1.0)  # a line or a point still needs an area
        subdivisions = min(int(np.ceil(np.sqrt(len(xy_m) / _BASE_GRID_SHAPE.prod()))), _MAX_SUBDIVISIONS)
        x_count, y_count = subdivisions * (_BASE_GRID_SHAPE if size_m[0] >= size_m[1] else _BASE_GRID_SHAPE[::-1])
        return cls(xy_m.min(0) - (size_m - extent_m) / 2, size_m, (int(x_count), int(y_count)))

    @property
    def centers_m(self) -> Float64Array:
        """The cell centers, of shape (cells, 2), with y varying fastest."""
        return self.corner_m + (np.indices(self.shape).reshape(2, -1).T + 0.5) / self.shape * self.size_m

    def normalize_positions(self, xy_m: Float64Array) -> Float64Array:
        """Return `xy_m` as fractions of the grid's sides, clipped to [0, 1]."""
        return np.clip((xy_m - self.corner_m) / self.size_m, 0, 1)

    def find_cells(self, xy_m: Float64Array) -> IndexArray:
        """Return the flat index of the cell that contains each position."""
        x_index, y_index = (self.normalize_positions(xy_m) * self.shape).astype(int).T
        return np.asarray(np.ravel_multi_index((x_index, y_index), self.shape, mode="clip"))

    def interpolate_bilinear(self, values: Float64Array, xy_m: Float64Array) -> Float64Array:
        """Interpolate `values` of shape (cells, columns) from the cell centers to `xy_m`."""
        from scipy.interpolate import interpn

        index = np.clip(self.normalize_positions(xy_m) * self.shape - 0.5, 0, np.subtract(self.shape, 1))
        axes = [np.arange(count, dtype=float) for count in self.shape]
        return np.asarray(interpn(axes, values.reshape(*self.shape, -1), index), np.float64)


def interpolate_dct(xy_m: Float64Array, rssi_dbm: Float64Array, query_m: Float64Array) -> Float64Array:
    """Interpolate by ridge regression on the cosine basis B: minimize |rssi - mean - B c|² + RIDGE_PENALTY |c|²."""
    grid = InterpolationGrid.from_positions(xy_m)
    basis = compute_cosine_basis(grid, xy_m)
    mean_dbm = np.nanmean(rssi_dbm, axis=0)
    coefficients_db = np.empty((BASIS_SIZE, rssi_dbm.shape[1]))
    for is_detected, columns in group_by_detection_mask(rssi_dbm):
        design_matrix = basis[is_detected]
        centered_db = rssi_dbm[:, columns][is_detected] - mean_dbm[columns]
        normal_matrix = design_matrix.T @ design_matrix + RIDGE_PENALTY * np.eye(BASIS_SIZE)
        coefficients_db[:, columns] = np.linalg.solve(normal_matrix, design_matrix.T @ centered_db)
    batches_m = np.array_split(query_m, len(query_m) // _POINT_BATCH_SIZE + 1)
    return np.asarray(
        mean_dbm + np.vstack([compute_cosine_basis(grid, batch_m) @ coefficients_db for batch_m in batches_m])
    )


def compute_cosine_basis(grid: InterpolationGrid, xy_m: Float64Array) -> Float64Array:
    """Return the lowest-frequency functions cos(π k u) cos(π l v) / (1 + f²)^¾, of shape (points, BASIS_SIZE).

    u and v are the normalized positions, and f is the frequency in half periods per length of the longer side. The
    denominator makes a ridge penalty suppress high frequencies.
    """
    frequency = np.linalg.norm(_CANDIDATE_ORDERS * grid.size_m.max() / grid.size_m, axis=1)
    lowest_indices = np.argsort(frequency, kind="stable")[:BASIS_SIZE]
    x_cosines, y_cosines = (
        np.cos(np.pi * np.outer(np.arange(orders.max() + 1), fraction))[orders]
        for orders, fraction in zip(_CANDIDATE_ORDERS[lowest_indices].T, grid.normalize_positions(xy_m).T, strict=True)
    )
    return np.asarray((x_cosines * y_cosines).T / (1 + frequency[lowest_indices] ** 2) ** 0.75)


def interpolate_mice(xy_m: Float64Array, rssi_dbm: Float64Array, query_m: Float64Array) -> Float64Array:
    """Impute empty cells by regressing each transmitter on the others and on the cosine basis, then interpolate.

    Using x and y as features instead of the basis would fit only a plane.
    """
    count = rssi_dbm.shape[1]
    if count > MAX_MICE_TRANSMITTERS:
        raise InputError(f"mice takes at most {MAX_MICE_TRANSMITTERS} transmitters on a floor, got {count:,}")
    import sklearn
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.experimental import enable_iterative_imputer  # noqa: F401
    from sklearn.impute import IterativeImputer
    from sklearn.linear_model import Ridge

    grid = InterpolationGrid.from_positions(xy_m)
    basis = compute_cosine_basis(grid, grid.centers_m)
    cells_dbm = average_by_group(csr_array(np.nan_to_num(rssi_dbm)), grid.find_cells(xy_m), len(basis))
    imputer = IterativeImputer(Ridge(RIDGE_PENALTY), max_iter=MICE_ITERATIONS, tol=0, skip_complete=True)
    with warnings.catch_warnings(), sklearn.config_context(skip_parameter_validation=True):
        warnings.simplefilter("ignore", ConvergenceWarning)  # the iteration count is fixed to bound the run time
        imputed_matrix = imputer.fit_transform(np.hstack([basis, cells_dbm / MICE_RSSI_SCALE_DB]))
    return grid.interpolate_bilinear(imputed_matrix[:, basis.shape[1] :] * MICE_RSSI_SCALE_DB, query_m)
