"""The ensemble locator, and the fitting of its member weights by stacking on held-out positions."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from radioscape._core.archive import NamedArrays, add_prefix, select_prefix
from radioscape._core.arrays import Float64Array, IndexArray
from radioscape.radiomap.field import RssiField, fit_field
from radioscape.radiomap.folds import ValidationSplit, make_validation_splits
from radioscape.radiomap.localization import likelihood, neighbors
from radioscape.radiomap.localization.likelihood import CellPredictions, LikelihoodModel, build_candidates
from radioscape.radiomap.localization.neighbors import FingerprintIndex, compute_powed_strength
from radioscape.radiomap.localization.votes import Votes, estimate_positions
from radioscape.radiomap.results import Estimates
from radioscape.radiomap.survey import Points, RssiMatrix, Survey

SCAN_KNN_MEMBER, CELL_KNN_MEMBER, LIKELIHOOD_MEMBER = range(3)
"""Member indices: k-NN over the survey's scans, k-NN over the field's cells, and the likelihood model."""
WEIGHTS_SHAPE = 3, 4  # members, variants
_INVERSE_TEMPERATURES = np.stack(
    [neighbors.INVERSE_TEMPERATURES, neighbors.INVERSE_TEMPERATURES, likelihood.INVERSE_TEMPERATURES]
)
_MAX_BATCH_VOTES = 4096  # scans times zones
_OFFSET_DEAD_ZONE_DB = 1.0  # soft threshold on the estimated device offset

_AUTO_WEIGHTS = np.array([[0.15, 0.35, 0.35, 0.15], [0, 0.2, 0.4, 0.4], [0, 0.1, 0.4, 0.5]]) * [[0.27], [0.13], [0.6]]
_SINGLE_MEMBER_WEIGHTS = np.eye(WEIGHTS_SHAPE[0])[:, :, None] * _AUTO_WEIGHTS / _AUTO_WEIGHTS.sum(1, keepdims=True)
PRIOR_WEIGHTS = {
    "auto": _AUTO_WEIGHTS,
    "knn": _SINGLE_MEMBER_WEIGHTS[SCAN_KNN_MEMBER],
    "gp": _SINGLE_MEMBER_WEIGHTS[LIKELIHOOD_MEMBER],
}
"""Prior weights by method. A survey covers one day and few devices, so cross-validation only adjusts them."""
_PRIOR_PENALTY = 3.0  # L2 penalty on the deviation from the prior weights


def estimate_noise_floor_dbm(survey: Survey) -> float:
    """Return a value 5 dB below the 0.1th percentile of the survey's RSSI."""
    return float(np.percentile(survey.scans.rssi_matrix.data, 0.1)) - 5


@dataclass(frozen=True)
class Ensemble:
    """A locator that pools the weighted votes of its members."""

    survey: Survey
    cell_predictions: CellPredictions | None  # None disables all members except SCAN_KNN_MEMBER
    weights: Float64Array  # shape WEIGHTS_SHAPE; a k-NN member whose weights are all 0 is skipped

    def locate(self, rssi_matrix: RssiMatrix) -> Estimates:
        """Estimate the position of each row of `rssi_matrix`, which has the survey's columns."""
        scan_count = rssi_matrix.shape[0]
        batch_size = _MAX_BATCH_VOTES // len(self.building_by_zone) + 1
        batches = (
            (rssi_matrix[start : start + batch_size] for start in range(0, scan_count, batch_size))
            if scan_count > batch_size
            else [rssi_matrix]
        )
        return Estimates.concatenate(
            [self.combine_votes(self.compute_votes(batch, skip_zero_weights=True)) for batch in batches]
        )

    def combine_votes(self, votes: Votes) -> Estimates:
        """Estimate positions from the weighted sum of the stacked `votes`."""
        return estimate_positions(np.einsum("mv,msvzk->szk", self.weights, votes), self.building_by_zone)

    def compute_votes(self, rssi_matrix: RssiMatrix, skip_zero_weights: bool = False) -> Votes:
        """Return all members' votes, stacked on axis 0. `skip_zero_weights` omits the variants of weight 0."""
        votes = np.zeros((WEIGHTS_SHAPE[0], rssi_matrix.shape[0], WEIGHTS_SHAPE[1], len(self.building_by_zone), 4))
        rssi_dbm = rssi_matrix.data
        inverse_temperatures = np.where(skip_zero_weights & (self.weights == 0), np.inf, _INVERSE_TEMPERATURES)
        if self._likelihood_model:
            offset_db = self._likelihood_model.accumulate_votes(
                rssi_matrix, self._noise_floor_dbm, votes[LIKELIHOOD_MEMBER], inverse_temperatures[LIKELIHOOD_MEMBER]
            )
            offset_db -= offset_db.clip(-_OFFSET_DEAD_ZONE_DB, _OFFSET_DEAD_ZONE_DB)
            rssi_dbm = rssi_dbm - np.repeat(offset_db, np.diff(rssi_matrix.indptr))
        strength = compute_powed_strength(rssi_dbm, self._noise_floor_dbm)
        if self.weights[SCAN_KNN_MEMBER].any():
            self._scan_index.accumulate_votes(
                rssi_matrix, strength, votes[SCAN_KNN_MEMBER], inverse_temperatures[SCAN_KNN_MEMBER]
            )
        if self.weights[CELL_KNN_MEMBER].any() and self._cell_index:
            self._cell_index.accumulate_votes(
                rssi_matrix, strength, votes[CELL_KNN_MEMBER], inverse_temperatures[CELL_KNN_MEMBER]
            )
        return votes

    def to_arrays(self) -> NamedArrays:
        """Return the arrays from which `from_arrays` restores the ensemble, given the survey."""
        predictions = self.cell_predictions.to_arrays() if self.cell_predictions else {}
        return {"weights": self.weights, **add_prefix("expected", predictions)}

    @classmethod
    def from_arrays(cls, arrays: NamedArrays, survey: Survey) -> Self:
        """Restore an ensemble, raising `ValueError` if `arrays` are invalid."""
        stored_arrays = {name: np.ascontiguousarray(array) for name, array in select_prefix("expected", arrays).items()}
        predictions = CellPredictions.from_arrays(stored_arrays) if stored_arrays else None
        if predictions:
            predictions.validate_arrays(len(survey.scans.transmitters), len(survey.points.zones))
        weights = arrays["weights"].astype(float).reshape(WEIGHTS_SHAPE)
        if not (((weights >= 0) & (weights <= 1)).all() and weights.any()):
            raise ValueError(
                f"locator/weights must be in [0, 1] with at least one nonzero value, got {weights.tolist()}"
            )
        return cls(survey, predictions, weights)

    @cached_property
    def building_by_zone(self) -> IndexArray:
        """The building index of each zone."""
        return np.unique([zone.building for zone in self.survey.points.zones], return_inverse=True)[1]

    @cached_property
    def _noise_floor_dbm(self) -> float:
        return estimate_noise_floor_dbm(self.survey)

    @cached_property
    def _likelihood_model(self) -> LikelihoodModel | None:
        return LikelihoodModel.from_predictions(self.cell_predictions) if self.cell_predictions else None

    @cached_property
    def _scan_index(self) -> FingerprintIndex:
        rssi_matrix = self.survey.scans.rssi_matrix
        _, position_index = self.survey.points.find_unique()
        strength = csr_array(
            (compute_powed_strength(rssi_matrix.data, self._noise_floor_dbm), rssi_matrix.indices, rssi_matrix.indptr),
            rssi_matrix.shape,
        )
        # Repeated scans at one position are correlated, so each has a lower prior.
        log_prior = -0.5 * np.log(np.bincount(position_index)[position_index])
        return FingerprintIndex.from_fingerprints(build_candidates(self.survey.points, log_prior), strength)

    @cached_property
    def _cell_index(self) -> FingerprintIndex | None:
        if not (predictions := self.cell_predictions):
            return None
        strength = (
            compute_powed_strength(predictions.rssi_dbm.astype(np.float32), self._noise_floor_dbm)
            * predictions.probability
        )
        strength[predictions.probability < 0.02] = 0
        return FingerprintIndex.from_blocks(
            predictions.candidates, predictions.block_offsets, predictions.block_tiles, strength
        )


def estimate_resolution_m(survey: Survey, rng: np.random.Generator) -> float:
    """Return the site's spatial resolution: the median k-NN error, but at least half the position spacing."""
    errors_m = []
    for split in make_validation_splits(survey, rng, max_scan_count=500):
        estimates = Ensemble(split.training_set, None, PRIOR_WEIGHTS["knn"]).locate(split.test_rssi_matrix)
        errors_m.append(np.hypot(*(estimates.xy_m - split.true_points.xy_m).T))
    median_error_m = float(np.median(np.concatenate([*errors_m, [0]])))
    return max(median_error_m, survey.points.find_unique()[0].compute_spacing_m() / 2)


def fit_ensemble(
    survey: Survey,
    method: str,
    field: RssiField | None,
    resolution_m: float,
    splits: list[ValidationSplit],
    on_step: Callable[[], None],
) -> tuple[Ensemble, Estimates]:
    """Return the fitted ensemble and its estimates for `splits`. `on_step` is called once per split."""
    prior = PRIOR_WEIGHTS[method] if field else PRIOR_WEIGHTS["knn"]

    def build_prior_ensemble(training_set: Survey) -> Ensemble:
        if field is None or method == "knn":
            return Ensemble(training_set, None, prior)
        training_field = field if training_set is survey else fit_field(training_set, field.covariance)
        return Ensemble(
            training_set,
            CellPredictions.from_field(training_field, resolution_m, estimate_noise_floor_dbm(training_set)),
            prior,
        )

    # A survey of rooms needs one member and one moment. Retaining all would take 1 GB for 500 rooms.
    member_count, moment_count = (WEIGHTS_SHAPE[0], 4) if survey.has_coordinates else (1, 1)
    split_votes = []
    for split in splits:
        split_votes.append(
            build_prior_ensemble(split.training_set)
            .compute_votes(split.test_rssi_matrix)[:member_count, ..., :moment_count]
            .copy()
        )
        on_step()
    ensemble = build_prior_ensemble(survey)
    votes = np.concatenate(split_votes, 1)
    votes = np.broadcast_to(votes, (WEIGHTS_SHAPE[0], *votes.shape[1:-1], 4))
    true_points = Points.concatenate([split.true_points for split in splits])
    ensemble = replace(ensemble, weights=_fit_stacking_weights(ensemble, votes, true_points))
    return ensemble, ensemble.combine_votes(votes)


def _fit_stacking_weights(ensemble: Ensemble, votes: Votes, true_points: Points) -> Float64Array:
    """Return the weights that minimize the mean error, or the Brier score for rooms, regularized toward the prior."""
    from scipy.optimize import Bounds, LinearConstraint, minimize

    is_used = np.broadcast_to(ensemble.weights.any(1, keepdims=True), WEIGHTS_SHAPE)
    prior = ensemble.weights[is_used]
    votes_by_variant = votes.transpose(0, 2, 1, 3, 4)
    if ensemble.survey.has_coordinates:
        variant_estimates = [
            estimate_positions(votes_by_variant[member, variant], ensemble.building_by_zone)
            for member, variant in np.argwhere(is_used)
        ]
        residuals = np.array([estimates.xy_m for estimates in variant_estimates]) - true_points.xy_m
        power = 1
    else:
        residuals = votes_by_variant[..., 0][is_used] - np.eye(len(true_points.zones))[true_points.zone]
        power = 2

    def compute_loss(weights: Float64Array) -> float:
        return float(np.mean(np.linalg.norm(np.tensordot(weights, residuals, 1), axis=1) ** power))

    prior_loss = compute_loss(prior) + 1e-9

    def compute_cost(weights: Float64Array) -> float:
        return compute_loss(weights) / prior_loss + _PRIOR_PENALTY * float(np.sum((weights - prior) ** 2))

    result = minimize(
        compute_cost,
        prior,
        method="SLSQP",
        bounds=Bounds(0, 1),
        constraints=LinearConstraint(np.ones(len(prior)), 1, 1),
    )
    weights = np.zeros(WEIGHTS_SHAPE)
    weights[is_used] = result.x.round(4) / result.x.round(4).sum()
    return weights
