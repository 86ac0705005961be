"""A parametric model of a person's effect on a link's RSSI, and per-link corrections fitted to a calibration walk.

The effect depends on the excess path length: the length of the path through the person minus the link's length.
RSSI errors follow Student's t distribution, and every variance in this package is that distribution's squared scale.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist

from radioscape._core.arrays import Float32Array, Float64Array, IndexArray

DEGREES_OF_FREEDOM = 4.0  # of Student's t
MAX_CALIBRATION_POINTS = 800
_FIT_SAMPLE_COUNT = 8000  # measurements that `AttenuationModel.fit` subsamples, at most on average
_MAX_EFFECTIVE_SAMPLE_COUNT = 500  # the total weight of those measurements relative to the prior
_MIN_POINT_SPACING_M = 0.15
_CORRELATION_LENGTH_M = 0.3  # of the multipath pattern
_REPEATABLE_VARIANCE_FRACTION = 0.6  # of a residual, when a person returns to the same position


@dataclass(frozen=True)
class AttenuationModel:
    """A person shadows the links that cross their position, and perturbs the multipath of nearby links.

    A faded link varies more, and its RSSI tends to rise (Wilson and Patwari, 2012). The defaults lie between a
    furnished room and open ground.
    """

    shadow_db: float = 3.5
    shadow_decay_m: float = 0.04
    shadow_std_db: float = 2.5
    multipath_std_db: float = 2.0
    multipath_decay_m: float = 1.5
    fade_multipath_slope: float = 0.06  # increase of log(multipath standard deviation) per dB of fade
    fade_recovery_fraction: float = 0.1  # fraction of a fade that a nearby person cancels

    def predict_effect(self, excess_m: Float32Array, fade_db: Float32Array) -> tuple[Float32Array, Float32Array]:
        """Return the mean RSSI change in dB and the added variance in dB². `fade_db` is positive in a fade."""
        shadow_weight = np.exp(excess_m / -self.shadow_decay_m)
        multipath_weight = 1 / (1 + excess_m / self.multipath_decay_m)
        depth_db = self.shadow_db / (1 + np.exp((fade_db - 6) / 3))  # in a deep fade the direct path is negligible
        change_db = self.fade_recovery_fraction * fade_db * multipath_weight**3 - depth_db * shadow_weight
        multipath_std_db = self.multipath_std_db * np.exp(self.fade_multipath_slope * fade_db) * multipath_weight
        return change_db, self.shadow_std_db**2 * shadow_weight + multipath_std_db**2

    def fit(
        self, excess_m: Float32Array, fade_db: Float32Array, change_db: Float32Array, noise_variance: Float32Array
    ) -> "AttenuationModel":
        """Return the MAP model for `change_db` (frames, links), under a log-normal prior centered on this model."""
        from scipy.optimize import minimize

        # Measurements of shadowed links are rare, so sampling favors a small excess path length.
        is_received = np.isfinite(change_db)
        probabilities = 1 / (0.1 + excess_m[is_received])
        probabilities = np.minimum(probabilities * _FIT_SAMPLE_COUNT / probabilities.sum(), 1)
        is_sampled = np.random.default_rng(0).random(len(probabilities)) < probabilities
        frame_indices, link_indices = np.divmod(np.flatnonzero(is_received)[is_sampled], change_db.shape[1])
        weights = probabilities[is_sampled] ** -0.5
        weights *= min(_MAX_EFFECTIVE_SAMPLE_COUNT, len(change_db)) / weights.sum()
        excess_m = excess_m[frame_indices, link_indices].astype(float)
        change_db = change_db[frame_indices, link_indices].astype(float)
        fade_db = fade_db[link_indices].astype(float)
        noise_variance = noise_variance[link_indices].astype(float)
        prior_mean = np.log(self.to_array())

        def compute_cost(log_parameters: Float64Array) -> float:
            mean_db, variance = AttenuationModel(*np.exp(log_parameters)).predict_effect(excess_m, fade_db)
            data_cost = weights @ compute_negative_log_likelihood(change_db - mean_db, variance + noise_variance)
            return float(data_cost + np.sum((log_parameters - prior_mean) ** 2)) / _MAX_EFFECTIVE_SAMPLE_COUNT

        bounds = [(log_value - 3, log_value + 2) for log_value in prior_mean]
        result = minimize(compute_cost, prior_mean, method="L-BFGS-B", bounds=bounds, options={"ftol": 1e-5})
        return AttenuationModel(*np.exp(result.x).tolist())

    def to_array(self) -> Float64Array:
        """Return the parameters in their stored order, which is the constructor's."""
        return np.array(
            [
                self.shadow_db,
                self.shadow_decay_m,
                self.shadow_std_db,
                self.multipath_std_db,
                self.multipath_decay_m,
                self.fade_multipath_slope,
                self.fade_recovery_fraction,
            ]
        )


@dataclass(frozen=True)
class LinkCorrections:
    """Each link's deviation from the `AttenuationModel` during a calibration walk."""

    mean_gain: Float32Array  # (links,); multiplies the predicted mean change
    variance_scale: Float32Array  # (links,); multiplies the predicted variance
    calibration_points_m: Float64Array  # (points, 2): the binned positions of the walk
    effective_sample_counts: Float64Array  # (points,): independent frames at each point
    residuals: Float32Array  # (points, links), in standard deviations

    @classmethod
    def create_identity(cls, link_count: int) -> Self:
        """Return corrections that leave every prediction unchanged."""
        ones = np.ones(link_count, np.float32)
        return cls(ones, ones, np.empty((0, 2)), np.empty(0), np.empty((0, link_count), np.float32))

    @classmethod
    def fit(
        cls,
        xy_m: Float64Array,
        change_db: Float32Array,
        expected_db: Float32Array,
        variance: Float32Array,
        noise_variance: Float32Array,
    ) -> Self:
        """Fit to the measured `change_db` and the predicted `expected_db` and `variance`, each (frames, links)."""
        spacing_m = _MIN_POINT_SPACING_M
        while True:
            point_indices = np.unique(np.round(xy_m / spacing_m), axis=0, return_inverse=True)[1]
            if point_indices.max() < MAX_CALIBRATION_POINTS:
                break
            spacing_m *= 1.2
        frame_counts = np.bincount(point_indices)
        effective_counts: Float64Array = np.asarray(frame_counts**0.3)  # frames in one pose are strongly correlated
        weights = (effective_counts / frame_counts).astype(np.float32)[point_indices, None] * np.isfinite(change_db)
        change_db = np.where(np.isfinite(change_db), change_db, expected_db)
        gain_weights = 0.15 * weights * expected_db / (variance + noise_variance)
        gain = 1 + np.sum(gain_weights * (change_db - expected_db), 0) / (np.sum(gain_weights * expected_db, 0) + 4)
        residual_db = change_db - gain * expected_db
        normalized_residual = compute_normalized_residual(residual_db, variance + noise_variance)
        variance_scale = (np.sum(weights * normalized_residual, 0) + 10) / (weights.sum(0) + 10)
        residuals = (residual_db / np.sqrt(variance * variance_scale + noise_variance)).clip(-4, 4)
        averaging_matrix = csr_array((1 / frame_counts[point_indices], (point_indices, np.arange(len(point_indices)))))
        return cls(
            gain.astype(np.float32),
            variance_scale.astype(np.float32),
            np.asarray(averaging_matrix @ xy_m),
            effective_counts,
            (averaging_matrix @ residuals).astype(np.float32),
        )

    def apply(
        self, change_db: Float32Array, variance: Float32Array, noise_variance: Float32Array, xy_m: Float64Array
    ) -> None:
        """Correct the (links, positions) predictions `change_db` and `variance` in place.

        The residuals are interpolated to `xy_m` by Gaussian process regression, with one kernel for all links.
        """
        change_db *= self.mean_gain[:, None]
        variance *= self.variance_scale[:, None]
        if not len(self.effective_sample_counts):
            return
        points_m = self.calibration_points_m
        nugget = np.diag((1 - _REPEATABLE_VARIANCE_FRACTION) / self.effective_sample_counts + 0.1).astype(np.float32)
        factor = cholesky(_compute_covariance(points_m, points_m) + nugget, lower=True)
        weights = solve_triangular(factor, _compute_covariance(points_m, xy_m), lower=True)
        whitened_residuals = solve_triangular(factor, self.residuals, lower=True)
        change_db += (whitened_residuals.T @ weights) * np.sqrt(variance + noise_variance[:, None])
        variance *= 1 - np.sum(weights**2, 0)


def compute_negative_log_likelihood(residual_db: Float32Array, variance: Float32Array) -> Float32Array:
    """Return (n + 1) / 2 log(1 + r² / (n v)) + log(v) / 2: Student's t with n degrees of freedom, up to a constant."""
    log_term = np.log1p(residual_db**2 / (DEGREES_OF_FREEDOM * variance))
    return np.asarray((DEGREES_OF_FREEDOM + 1) / 2 * log_term + np.log(variance) / 2)


def compute_normalized_residual(residual_db: Float32Array, variance: Float32Array) -> Float32Array:
    """Return `residual_db`² / `variance`, with outliers downweighted so that its mean is 1 under Student's t."""
    ratio = residual_db**2 / variance
    return np.asarray((DEGREES_OF_FREEDOM + 1) * ratio / (DEGREES_OF_FREEDOM + ratio))


def compute_excess_path_m(nodes_m: Float64Array, endpoints: IndexArray, xy_m: Float64Array) -> Float32Array:
    """Return the (links, positions) excess path lengths. `endpoints` has each link's two indices into `nodes_m`."""
    distances_m = cdist(nodes_m, xy_m).astype(np.float32)
    lengths_m = compute_link_lengths_m(nodes_m, endpoints)
    excess_m: Float32Array = distances_m[endpoints[:, 0]] + distances_m[endpoints[:, 1]] - lengths_m[:, None]
    return excess_m.clip(0)


def compute_link_lengths_m(nodes_m: Float64Array, endpoints: IndexArray) -> Float32Array:
    """Return the distance between each link's two `endpoints`."""
    return np.asarray(np.hypot(*(nodes_m[endpoints[:, 0]] - nodes_m[endpoints[:, 1]]).T), np.float32)


def estimate_fades_db(nodes_m: Float64Array, endpoints: IndexArray, rssi_dbm: Float32Array) -> Float32Array:
    """Return each link's loss relative to a log-distance model with per-node gains, or 0 where `rssi_dbm` is NaN."""
    is_valid = np.isfinite(rssi_dbm)
    one_hot = np.eye(len(nodes_m))
    log_lengths = np.log10(compute_link_lengths_m(nodes_m, endpoints) + 0.1)
    design = np.column_stack(
        [np.ones(len(endpoints)), log_lengths - log_lengths.mean(), one_hot[endpoints[:, 0]], one_hot[endpoints[:, 1]]]
    )
    # Priors: a loss of 20 ± 10 dB per decade and gains of ± 2 dB, relative to fades of ± 6 dB.
    prior_precision = np.array([1e-6, 0.36, *[9] * 2 * len(nodes_m)])
    compensated_dbm = rssi_dbm + 20 * log_lengths
    valid_design = design[is_valid]
    coefficients = np.linalg.solve(
        valid_design.T @ valid_design + np.diag(prior_precision), valid_design.T @ compensated_dbm[is_valid]
    )
    return np.asarray(np.nan_to_num(design @ coefficients - compensated_dbm).clip(-15, 20).astype(np.float32))


def _compute_covariance(first_m: Float64Array, second_m: Float64Array) -> Float32Array:
    """Return the residuals' covariance between two sets of positions, truncated to avoid slow subnormal numbers."""
    exponent = (cdist(first_m, second_m).astype(np.float32) / _CORRELATION_LENGTH_M) ** 1.5
    return np.asarray(_REPEATABLE_VARIANCE_FRACTION * np.exp(-exponent) * (exponent < 12), np.float32)
