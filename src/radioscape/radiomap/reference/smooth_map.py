"""The smooth map from which scans are generated, and the residuals of real scans from it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.sparse import csr_array, vstack

from radioscape._core.arrays import Float32Array, IndexArray
from radioscape.radiomap.field import RssiField, fit_field
from radioscape.radiomap.folds import assign_folds
from radioscape.radiomap.survey import Points, Scans, Survey

_FOLD_COUNT = 5
_TARGET_POSITION_COUNT = 150  # no further fold is evaluated once this many positions are held out
_MAX_SCANS_PER_FOLD = 4000
_GENERATED_POINT_COUNT = 3000
_SCANS_PER_POINT = 8
_MIN_DETECTION_PROBABILITY = 0.01


@dataclass(frozen=True)
class SlotPredictions:
    """Predictions for the transmitters most likely to be detected at each point. Arrays have shape (points, slots)."""

    column: IndexArray
    rssi_dbm: Float32Array
    sigma_db: Float32Array
    probability: Float32Array  # of detection; 0 in an unused slot

    @classmethod
    def from_field(cls, field: RssiField, points: Points, slot_count: int) -> Self:
        """Predict up to `slot_count` transmitters per point, in descending order of detection probability."""
        positions, position_index = points.find_unique()
        levels = field.predict(positions)
        is_detectable = np.isfinite(levels.rssi_dbm) & (levels.heard_probability >= _MIN_DETECTION_PROBABILITY)
        column = np.argsort(-levels.heard_probability * is_detectable, kind="stable")[:, :slot_count]
        rssi_dbm, sigma_db, probability = (
            np.take_along_axis(np.where(is_detectable, values, 0), column, 1)[position_index]
            for values in (levels.rssi_dbm, levels.sigma_db, levels.heard_probability)
        )
        return cls(column[position_index], rssi_dbm, sigma_db, probability)


ResidualSampler = Callable[[SlotPredictions], Float32Array]
"""Samples one scan per point: each slot's residual in dB, or NaN for not detected."""


@dataclass(frozen=True)
class SmoothMap:
    """Predictions at random points of the surveyed area, and held-out residuals for training a sampler."""

    transmitters: tuple[str, ...]
    points: Points  # surveyed positions with Gaussian jitter
    predictions: SlotPredictions  # at `points`
    held_out_predictions: SlotPredictions  # at real scans, from fields fitted without their positions
    residual_db: Float32Array  # of those scans; NaN for not detected

    @classmethod
    def from_survey(cls, survey: Survey, rng: np.random.Generator) -> Self:
        """Fit a field to `survey`, and compute its predictions and held-out residuals."""
        field = fit_field(survey)
        points, _ = survey.points.find_unique()
        sampled_points = points[rng.integers(len(points), size=_GENERATED_POINT_COUNT)]
        jittered_points = Points(
            sampled_points.xy_m + rng.normal(0, points.compute_spacing_m(), sampled_points.xy_m.shape),
            sampled_points.zone,
            sampled_points.zones,
        )
        slot_count = 2 * int(np.diff(survey.scans.rssi_matrix.indptr).max())  # doubled for intermittent transmitters
        predictions = SlotPredictions.from_field(field, jittered_points, slot_count)
        return cls(
            survey.scans.transmitters,
            jittered_points,
            predictions,
            *_compute_held_out_residuals(survey, field, slot_count, rng),
        )

    @property
    def noise_db(self) -> float:
        """The root mean square of the residuals, but at least 1 dB."""
        finite_residual_db = self.residual_db[np.isfinite(self.residual_db)]
        return max(float(np.linalg.norm(finite_residual_db)) / max(len(finite_residual_db), 1) ** 0.5, 1.0)

    def generate_survey(self, sample_residuals: ResidualSampler) -> Survey:
        """Return scans that are the predictions plus residuals from `sample_residuals`."""
        shape = (len(self.points), len(self.transmitters))
        rssi_matrices = []
        for _ in range(_SCANS_PER_POINT):
            rssi_dbm = self.predictions.rssi_dbm + sample_residuals(self.predictions)
            entries = np.nonzero(np.isfinite(rssi_dbm) & (self.predictions.probability > 0))
            rssi_matrices.append(csr_array((rssi_dbm[entries], (entries[0], self.predictions.column[entries])), shape))
        points = self.points[np.tile(np.arange(len(self.points)), _SCANS_PER_POINT)]
        return Survey(points, Scans(self.transmitters, csr_array(vstack(rssi_matrices))))


def _compute_held_out_residuals(
    survey: Survey, field: RssiField, slot_count: int, rng: np.random.Generator
) -> tuple[SlotPredictions, Float32Array]:
    """Return cross-validated predictions and residuals. Training residuals would be smaller than a device's."""
    fold = assign_folds(survey, _FOLD_COUNT, rng)
    fold_arrays = []
    position_count = 0
    for fold_index in np.unique(fold):
        training_set = survey[fold != fold_index]
        test_set = survey[rng.permutation(np.flatnonzero(fold == fold_index))[:_MAX_SCANS_PER_FOLD]]
        fold_field = fit_field(training_set, field.covariance) if training_set.scans.rssi_matrix.nnz else field
        predictions = SlotPredictions.from_field(fold_field, test_set.points, slot_count)
        residual_db = np.take_along_axis(test_set.scans.to_dense(), predictions.column, 1) - predictions.rssi_dbm
        fold_arrays.append((*vars(predictions).values(), np.where(predictions.probability > 0, residual_db, np.nan)))
        position_count += len(test_set.points.find_unique()[0])
        if position_count >= _TARGET_POSITION_COUNT:
            break
    *prediction_arrays, residual_db = (np.vstack(values) for values in zip(*fold_arrays, strict=True))
    return SlotPredictions(*prediction_arrays), residual_db
