"""A scalar Kalman filter for each link's baseline, which is its RSSI when the site is empty.

The baseline b is a random walk, and its estimate has the variance P::

    predict:  P <- P + q dt
    update:   K = P / (P + R),  b <- b + K r,  P <- (1 - K) P

q is the drift variance per second, r the residual after the people's expected effect is subtracted, and R the
measurement variance, which grows for outliers and for links near a person.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from radioscape._core.arrays import Float32Array, IndexArray
from radioscape.tracking.measurement.physics import DEGREES_OF_FREEDOM, compute_negative_log_likelihood
from radioscape.tracking.measurement.site import SiteModel

_DRIFT_VARIANCE_PER_S = 0.001  # dB²/s
_CALIBRATED_VARIANCE = 0.1  # dB²; the initial variance of a calibrated baseline
_UNINITIALIZED_VARIANCE = 100.0  # dB²
_MODEL_ERROR_CORRELATION_FRAMES = 10  # the error in a person's predicted effect persists for this many frames
_STEP_CHANGE_VARIANCE_RATIO = 6  # a squared smoothed residual above this many variances indicates a baseline step
_MIN_NODES_FOR_GAIN_ESTIMATE = 20  # with this many nodes, a person leaves most of one node's links unaffected


@dataclass
class BaselineFilter:
    """Filter state with one entry per link: the calibrated links first, then those added by the stream."""

    table_rows: IndexArray  # each link's row in `SiteModel.tables`
    mean_dbm: Float32Array  # NaN until the link's first measurement
    variance: Float32Array  # of `mean_dbm`, in dB²
    noise_variance: Float32Array  # of one measurement, in dB²
    smoothed_residual_db: Float32Array  # exponential moving average over the last few frames
    previous_rssi_dbm: Float32Array

    @classmethod
    def from_model(cls, model: SiteModel) -> Self:
        """Initialize the baselines from the empty-site calibration of `model`."""
        link_count = len(model.links)
        return cls(
            table_rows=np.arange(link_count),
            mean_dbm=model.baselines_dbm[0].copy(),
            variance=np.full(link_count, _CALIBRATED_VARIANCE, np.float32),
            noise_variance=model.noise_variance.copy(),
            smoothed_residual_db=np.zeros(link_count, np.float32),
            previous_rssi_dbm=np.full(link_count, np.nan, np.float32),
        )

    def add_links(self, table_rows: IndexArray) -> None:
        """Append an uninitialized baseline for each of `table_rows`."""

        def extend_array(array: Float32Array, value: float) -> Float32Array:
            return np.append(array, np.full(len(table_rows), value, array.dtype))

        self.table_rows = np.append(self.table_rows, table_rows.astype(self.table_rows.dtype))
        self.mean_dbm = extend_array(self.mean_dbm, np.nan)
        self.variance = extend_array(self.variance, _UNINITIALIZED_VARIANCE)
        self.noise_variance = extend_array(self.noise_variance, 2 * float(np.median(self.noise_variance)))
        self.smoothed_residual_db = extend_array(self.smoothed_residual_db, 0)
        self.previous_rssi_dbm = extend_array(self.previous_rssi_dbm, np.nan)

    def get_state(self) -> dict[str, Float32Array]:
        """Return the mutable arrays, not copies, under their checkpoint keys."""
        return {
            "level_dbm": self.mean_dbm,
            "doubt": self.variance,
            "noise": self.noise_variance,
            "recent_db": self.smoothed_residual_db,
            "last_dbm": self.previous_rssi_dbm,
        }

    def reinitialize(self, model: SiteModel, rssi_dbm: Float32Array) -> None:
        """After a long gap, select the baselines that best fit `rssi_dbm`: the current ones or a calibrated set."""
        link_count = len(model.links)
        candidates_dbm = np.vstack([self.mean_dbm[:link_count], model.baselines_dbm])
        candidates_dbm = np.where(np.isnan(candidates_dbm), candidates_dbm[0], candidates_dbm)
        variance = model.noise_variance + model.tables.median_variance[:link_count] + 1
        costs = np.nansum(compute_negative_log_likelihood(rssi_dbm[:link_count] - candidates_dbm, variance), 1)
        switching_costs = 2 * (np.arange(len(costs)) > 0)
        self.mean_dbm[:link_count] = candidates_dbm[np.argmin(costs + switching_costs)]
        if len(model.nodes.names) >= _MIN_NODES_FOR_GAIN_ESTIMATE:
            self._compensate_node_gains(model.endpoints[self.table_rows], rssi_dbm)

    def _compensate_node_gains(self, endpoints: IndexArray, rssi_dbm: Float32Array) -> None:
        """Shift each node's links by their median residual, because gain drift resembles a person beside the node."""
        for node in np.unique(endpoints):
            is_node_link = (endpoints == node).any(1)
            residual_db = rssi_dbm - self.mean_dbm
            is_valid = is_node_link & np.isfinite(residual_db)
            if len(np.unique(endpoints[is_valid])) >= _MIN_NODES_FOR_GAIN_ESTIMATE:
                self.mean_dbm[is_node_link] += np.median(residual_db[is_valid])

    def predict(self, rssi_dbm: Float32Array, step_s: float, drift_scale: Float32Array) -> None:
        """Add the process noise of `step_s`, and initialize the links whose first measurement is in `rssi_dbm`."""
        is_new = np.isnan(self.mean_dbm) & np.isfinite(rssi_dbm)
        self.mean_dbm[is_new] = rssi_dbm[is_new]
        self.variance[is_new] = _UNINITIALIZED_VARIANCE
        self.variance += _DRIFT_VARIANCE_PER_S * min(step_s, 300) * drift_scale[self.table_rows]

    def update(
        self,
        link_indices: IndexArray,
        residual_db: Float32Array,
        effect_variance: Float32Array,
        min_variance: Float32Array,
        update_weight: float,
    ) -> None:
        """Apply the Kalman update to `link_indices`.

        `residual_db` is the change that the tracks do not explain, and `effect_variance` the variance that they add.
        A link therefore adapts slowly while a person is near it, and a stationary person is not absorbed as drift.
        """
        noise_variance = self.noise_variance[link_indices]
        smoothed_db = self.smoothed_residual_db[link_indices]
        smoothed_db += 0.25 * update_weight * (residual_db - smoothed_db)
        # A persistent residual larger than a person could cause means that the baseline has changed.
        step_variance = smoothed_db**2 - _STEP_CHANGE_VARIANCE_RATIO * (effect_variance + noise_variance)
        variance = np.maximum(np.maximum(self.variance[link_indices], min_variance), step_variance)
        outlier_factor = 1 + residual_db**2 / (variance + noise_variance + effect_variance) / DEGREES_OF_FREEDOM
        measurement_variance = 2 * noise_variance + _MODEL_ERROR_CORRELATION_FRAMES * effect_variance
        gain = variance / (variance + measurement_variance * outlier_factor / update_weight)
        self.mean_dbm[link_indices] += gain * residual_db
        self.smoothed_residual_db[link_indices] = smoothed_db * (1 - gain)
        self.variance[link_indices] = variance * (1 - gain)
