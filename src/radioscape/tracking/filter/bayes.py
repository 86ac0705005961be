"""A grid-based Bayes filter that tracks several people.

Each track has a belief p(x) over the grid's cells, and the log odds L that it exists. For each frame z::

    predict:    p(x) <- sum over x' of p(x | x') p(x')
    update:     p(x) <- p(x) p(z | x)^beta, normalized
    existence:  L <- L + log(sum over x of p(x) p(z | x)^beta) - log(p(z | no person)^beta)

p(z | x) is a product over the links of Student's t densities, centered on the change that a person in cell x causes.
The other tracks' expected effects are subtracted from z first. The exponent beta < 1 compensates for correlated
errors. The existence increment is biased, weighted and clipped: see `GridBayesFilter._update_existence`.

One tentative track is always present. It is initiated when L exceeds a threshold, and a confirmed track is deleted
when L falls to 0. LLR stands for log-likelihood ratio.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from radioscape._core.arrays import Float32Array, Float64Array, IndexArray
from radioscape._core.jit import fast_log2, jit_vectorize
from radioscape.tracking.filter.baselines import BaselineFilter
from radioscape.tracking.links import Grid
from radioscape.tracking.measurement.physics import (
    DEGREES_OF_FREEDOM,
    compute_negative_log_likelihood,
    compute_normalized_residual,
)
from radioscape.tracking.measurement.site import SiteModel

MAX_TRACKS = 4

# Motion model. Each standard deviation is that of the displacement in one second.
_STATIONARY_STD_M = 0.1
_CONSTANT_VELOCITY_STD_M = 0.3
_MANEUVER_STD_M = 0.8
_STATIONARY_PROBABILITY = 0.3  # over one second
_CONSTANT_VELOCITY_PROBABILITY = 0.6  # given that the person moves
_MAX_SPEED_M_S = 1.5
_RELOCATION_RATE_PER_S = 0.0005  # probability mass that is spread uniformly, so that a wrong belief can recover
_POSITION_UNCERTAINTY_M = 1.0
_EXCLUSION_RADIUS_M = 1.0  # around each track; other tracks may enter it only from within their gate

# Measurement update.
_BELIEF_SAMPLE_COUNT = 16  # cells over which a track's expected effect is averaged
_ERROR_CORRELATION_TIME_S = 0.4  # frames that are closer than this have correlated errors
_BASELINE_RESET_GAP_S = 30.0
_MAX_LIKELIHOOD_EXPONENT = 0.7
_LINK_COUNT_EXPONENT = 0.4  # the likelihood exponent falls with this power of the link count
_SVM_WEIGHT = 5.0
_TOMOGRAPHY_WEIGHT = 0.6
_DRIFT_VARIANCES = np.array([0, 0.1, 0.25, 0.6, 1.5, 4, 10, 30, 100], np.float32)[:, None]  # dB², one per hypothesis

# Adaptation of the attenuation scale. Bounds are the minimum and the maximum of (mean scale, variance scale).
_SCALE_LEARNING_RATE = 0.1
_SCALE_BOUNDS_WITH_WALK = (0.8, 0.6), (1.25, 3)
_SCALE_BOUNDS_WITHOUT_WALK = (0.5, 0.1), (3, 4)

# Track existence.
MIN_LOG_ODDS = -6.0
MAX_LOG_ODDS = 12.0
_INITIATION_THRESHOLD = 2.0  # log odds that initiate a track; also the LLR that counts as a detection
_FIRST_TRACK_LLR_BIAS = 0.5  # added to the LLR against the empty-site hypothesis
_FIRST_TRACK_DRIFT_LLR_BIAS = 5.0  # added to the LLR against the baseline-drift hypothesis
_MOTION_LLR_WEIGHT = 0.3
_EXTRA_TRACK_LLR_PENALTY = 1.0
_GHOST_LLR_FRACTION = 0.02  # fraction of the strongest track's LLR that model errors may give to a false track
_SMALL_NETWORK_LINK_COUNT = 40  # with this few links, one mismodeled link resembles another person
_MAX_COASTING_S = 30.0  # a person who is undetected for longer is assumed to have left through a blind area


@jit_vectorize
def compute_cell_log_likelihoods(
    change_db: Float32Array,
    variance: Float32Array,
    table_rows: IndexArray,
    residual_db: Float32Array,
    noise_variance: Float32Array,
    attenuation_scale: Float64Array,
) -> Float32Array:
    """Return the log-likelihood of `residual_db` given one more person in each cell, of shape (cells,).

    It is minus the sum of `compute_negative_log_likelihood` over the links. `table_rows` selects each link's row of
    `change_db` and `variance`, and `attenuation_scale` scales those two tables. Factors are multiplied in groups of
    four, to reduce the number of logarithms.
    """
    cell_count = change_db.shape[1]
    mean_scale = np.float32(attenuation_scale[0])
    variance_scale = np.float32(attenuation_scale[1])
    numerator_power = np.float32(DEGREES_OF_FREEDOM / 2)
    denominator_power = np.float32(DEGREES_OF_FREEDOM / 2 + 0.5)
    log2_likelihood = np.zeros(cell_count, np.float32)
    numerator = np.ones(cell_count, np.float32)
    denominator = np.ones(cell_count, np.float32)
    for link in range(len(table_rows)):
        cell_changes_db = change_db[table_rows[link]]
        cell_variances = variance[table_rows[link]]
        link_residual_db = residual_db[link]
        link_noise_variance = noise_variance[link]
        for cell in range(cell_count):
            total_variance = link_noise_variance + variance_scale * cell_variances[cell]
            innovation_db = link_residual_db - mean_scale * cell_changes_db[cell]
            numerator[cell] *= total_variance
            denominator[cell] *= total_variance + innovation_db * innovation_db * np.float32(1 / DEGREES_OF_FREEDOM)
        if link % 4 == 3 or link == len(table_rows) - 1:
            for cell in range(cell_count):
                log2_likelihood[cell] += numerator_power * (fast_log2(numerator[cell]) - np.float32(127))
                log2_likelihood[cell] -= denominator_power * (fast_log2(denominator[cell]) - np.float32(127))
                numerator[cell] = 1
                denominator[cell] = 1
    return log2_likelihood * np.float32(np.log(2))


@jit_vectorize
def compute_expected_effect(
    change_db: Float32Array,
    variance: Float32Array,
    table_rows: IndexArray,
    belief: Float64Array,
    attenuation_scale: Float64Array,
) -> tuple[Float32Array, Float32Array]:
    """Return the mean and the variance of a person's effect on each link, by systematic sampling of `belief`."""
    sampled_cells = np.empty(_BELIEF_SAMPLE_COUNT, np.uint32)
    cell = 0
    cumulative_probability = belief[0]
    for sample in range(_BELIEF_SAMPLE_COUNT):
        while cumulative_probability < (sample + 0.5) / _BELIEF_SAMPLE_COUNT and cell < len(belief) - 1:
            cell += 1
            cumulative_probability += belief[cell]
        sampled_cells[sample] = cell
    mean_db = np.empty(len(table_rows), np.float32)
    total_variance = np.empty(len(table_rows), np.float32)
    for link, row in enumerate(table_rows):
        sum_db = 0.0
        sum_of_squares = 0.0
        for sampled_cell in sampled_cells:
            effect_db = attenuation_scale[0] * change_db[row, sampled_cell]
            sum_db += effect_db
            sum_of_squares += effect_db**2 + attenuation_scale[1] * variance[row, sampled_cell]
        mean_db[link] = sum_db / _BELIEF_SAMPLE_COUNT
        total_variance[link] = max(sum_of_squares / _BELIEF_SAMPLE_COUNT - (sum_db / _BELIEF_SAMPLE_COUNT) ** 2, 0)
    return mean_db, total_variance


@jit_vectorize
def sum_weighted_rows(matrix: Float32Array, rows: IndexArray, weights: Float32Array) -> Float32Array:
    """Return `weights @ matrix[rows]` without copying the rows."""
    total = np.zeros(matrix.shape[1], np.float32)
    for link in range(len(rows)):
        row = matrix[rows[link]]
        weight = weights[link]
        for cell in range(len(total)):
            total[cell] += weight * row[cell]
    return total


@jit_vectorize
def build_transition_matrix(cell_count: int, mean_cells: float, std_cells: float) -> Float64Array:
    """Return the (to, from) probabilities of a Gaussian step along one axis, truncated at the grid's edges."""
    kernel = np.exp(-0.5 * np.minimum(((np.arange(1 - cell_count, cell_count) - mean_cells) / std_cells) ** 2, 100))
    transitions = np.empty((cell_count, cell_count))
    for source in range(cell_count):
        weights = kernel[cell_count - 1 - source : 2 * cell_count - 1 - source]
        total = weights.sum()
        for destination in range(cell_count):
            transitions[destination, source] = weights[destination] / total
    return transitions


def compute_gate_radius_m(step_s: float) -> float:
    """Return the maximum distance that one person's track can move in `step_s`."""
    return _POSITION_UNCERTAINTY_M + _MAX_SPEED_M_S * step_s


@dataclass
class TrackState:
    """The position belief and the existence log odds of one confirmed or tentative track."""

    belief: Float64Array  # (cells,)
    track_id: int = 0  # 0 while the track is tentative
    log_odds: float = MIN_LOG_ODDS
    xy_m: Float64Array = field(default_factory=lambda: np.full(2, np.nan))
    velocity_m_s: Float64Array = field(default_factory=lambda: np.zeros(2))
    undetected_s: float = 0.0  # time since the last detection

    def predict(self, grid: Grid, step_s: float, is_gap: bool, update_weight: float) -> None:
        """Propagate the belief by `step_s` with a mixture of stationary, constant-velocity and maneuver models.

        The result is mixed with a uniform distribution, which gets half the mass if `is_gap`. `update_weight` is
        below 1 for frames so close in time that each has only that fraction of an independent frame's information.
        """
        belief = self.belief.reshape(grid.shape)
        stationary_probability = _STATIONARY_PROBABILITY**step_s
        moving_probability = 1 - stationary_probability
        if is_gap:
            self.velocity_m_s = np.zeros(2)
        displacement_cells = self.velocity_m_s * min(step_s, 1) / grid.cell_m
        std_scale_per_m = min(step_s, 10) ** 0.75 / grid.cell_m
        predicted = np.zeros(grid.shape)
        for probability, std_m, (x_cells, y_cells) in (
            (stationary_probability, _STATIONARY_STD_M, (0.0, 0.0)),
            (moving_probability * _CONSTANT_VELOCITY_PROBABILITY, _CONSTANT_VELOCITY_STD_M, displacement_cells),
            (moving_probability * (1 - _CONSTANT_VELOCITY_PROBABILITY), _MANEUVER_STD_M, (0.0, 0.0)),
        ):
            std_cells = max(std_m * std_scale_per_m, 0.4)
            row_transitions = build_transition_matrix(grid.rows, y_cells, std_cells)
            column_transitions = build_transition_matrix(grid.columns, x_cells, std_cells)
            predicted += probability * (row_transitions @ belief @ column_transitions.T)
        uniform_weight = 0.5 if is_gap else min(_RELOCATION_RATE_PER_S * step_s, 0.5)
        if not self.track_id:  # a tentative track with low log odds reverts to the uniform prior
            uniform_weight = max(uniform_weight, update_weight / (1 + np.exp(self.log_odds + 3)))
        self.belief = (1 - uniform_weight) * predicted.ravel() + uniform_weight / predicted.size

    def estimate_position(self, centers_m: Float64Array, step_s: float, is_gap: bool) -> None:
        """Set `xy_m` to the belief's approximate geometric median, and update `velocity_m_s`.

        The median, from three Weiszfeld iterations, is robust to a secondary mode of the belief.
        """
        xy_m = self.belief @ centers_m
        for _ in range(3):
            distances_m = np.sqrt((centers_m[:, 0] - xy_m[0]) ** 2 + (centers_m[:, 1] - xy_m[1]) ** 2 + 0.04)
            weights = self.belief / distances_m
            xy_m = weights @ centers_m / weights.sum()
        if not is_gap and np.isfinite(self.xy_m[0]):
            measured_m_s = (xy_m - self.xy_m) / step_s
            smoothed_m_s = self.velocity_m_s + (measured_m_s - self.velocity_m_s) * min(step_s / 0.8, 0.5)
            self.velocity_m_s = smoothed_m_s.clip(-_MAX_SPEED_M_S, _MAX_SPEED_M_S)
        self.xy_m = xy_m


class _Frame(NamedTuple):
    """One frame's measurements, with an entry for each received link."""

    table_rows: IndexArray
    change_db: Float32Array  # RSSI minus baseline
    noise_variance: Float32Array
    drift_scale: Float32Array
    likelihood_exponent: float  # falls with the link count, because the links' errors are correlated


class _Evidence(NamedTuple):
    """The LLRs of a track against the same scene without it."""

    empty_llr: float  # with unchanged baselines
    drift_llr: float  # with all baselines allowed to drift by `drift_variance`
    drift_variance: float  # the maximum-likelihood one, in dB²


@dataclass
class GridBayesFilter:
    """The tracks of one stream. Each is updated after the other tracks' expected effects are subtracted."""

    model: SiteModel
    baselines: BaselineFilter
    tracks: list[TrackState] = field(init=False)  # the confirmed tracks, followed by the tentative one
    # Factors for the mean and the variance of a person's effect.
    attenuation_scale: Float64Array = field(default_factory=lambda: np.ones(2))

    def __post_init__(self) -> None:
        self._centers_m = np.asfortranarray(self.model.grid.compute_centers_m())
        self.tracks = [self._create_tentative_track()]

    def step(self, rssi_dbm: Float32Array, step_s: float, is_gap: bool) -> TrackState | None:
        """Run one predict-update cycle. Return the newly initiated track, if any; the caller assigns its ID."""
        update_weight = min(step_s / _ERROR_CORRELATION_TIME_S, 1)
        self._predict(rssi_dbm, step_s, is_gap, update_weight)
        link_indices = np.flatnonzero(np.isfinite(rssi_dbm))
        if not len(link_indices):
            return None
        frame = self._build_frame(rssi_dbm, link_indices, update_weight)
        motion_llr, motion_variance = self._detect_motion(frame, link_indices, rssi_dbm, is_gap)
        evidence, total_effect = self._update_beliefs(frame, update_weight)
        self._update_existence(evidence, motion_llr, update_weight**0.5, 0 if is_gap else step_s)
        for track in self.tracks:
            if track.log_odds > MIN_LOG_ODDS:
                track.estimate_position(self._centers_m, step_s, is_gap)

        expected_db, effect_variance = total_effect
        residual_db = frame.change_db - expected_db
        min_variance = np.zeros_like(frame.noise_variance)
        if self.tracks[-1].log_odds > MIN_LOG_ODDS / 2:  # a person may be entering, so the baselines adapt slowly
            median_variance = self.model.tables.median_variance[frame.table_rows]
            effect_variance = effect_variance + np.maximum(motion_variance, median_variance)
            update_weight /= 10
        elif len(self.tracks) > 1:
            self._adapt_attenuation_scale(
                expected_db, residual_db, frame.noise_variance, effect_variance, update_weight
            )
        else:
            drift_variance = evidence[0].drift_variance
            effect_variance = motion_variance
            min_variance = frame.drift_scale * np.float32(drift_variance if drift_variance > 0.3 else 0)
        self.baselines.update(link_indices, residual_db, effect_variance, min_variance, update_weight)
        return self._initiate_or_delete_track()

    def _predict(self, rssi_dbm: Float32Array, step_s: float, is_gap: bool, update_weight: float) -> None:
        """Run the prediction step of the baselines and of every track."""
        if step_s > _BASELINE_RESET_GAP_S:
            self.baselines.reinitialize(self.model, rssi_dbm)
        self.baselines.predict(rssi_dbm, step_s, self.model.tables.drift_scale)
        for track in self.tracks:
            track.predict(self.model.grid, step_s, is_gap, update_weight)
        if not is_gap:
            self._gate_beliefs(step_s)

    def _gate_beliefs(self, step_s: float) -> None:
        """Zero each belief near other tracks outside its gate, so that it cannot jump to another person."""
        confirmed_tracks = self.tracks[:-1]
        if len(confirmed_tracks) > 1:
            distances_m = cdist([track.xy_m for track in confirmed_tracks], self._centers_m)
            is_occupied = (distances_m < _EXCLUSION_RADIUS_M).any(0)
            for track, track_distances_m in zip(confirmed_tracks, distances_m, strict=True):
                track.belief[is_occupied & (track_distances_m > compute_gate_radius_m(step_s))] = 0

    def _build_frame(self, rssi_dbm: Float32Array, link_indices: IndexArray, update_weight: float) -> _Frame:
        """Return the measurements of `link_indices` relative to their predicted baselines."""
        baselines = self.baselines
        table_rows = baselines.table_rows[link_indices]
        link_count_factor = min(30 / len(link_indices), 1) ** _LINK_COUNT_EXPONENT
        return _Frame(
            table_rows=table_rows,
            change_db=(rssi_dbm - baselines.mean_dbm)[link_indices],
            noise_variance=(baselines.noise_variance + baselines.variance)[link_indices],
            drift_scale=self.model.tables.drift_scale[table_rows],
            likelihood_exponent=_MAX_LIKELIHOOD_EXPONENT * link_count_factor * update_weight**0.5,
        )

    def _detect_motion(
        self, frame: _Frame, link_indices: IndexArray, rssi_dbm: Float32Array, is_gap: bool
    ) -> tuple[float, Float32Array]:
        """Return the LLR of motion and the variance that it adds to each link, and store `rssi_dbm`.

        Both come from the difference between consecutive frames, which baseline drift does not affect.
        """
        difference_db = (rssi_dbm - self.baselines.previous_rssi_dbm)[link_indices] * np.float32(0.5**0.5)
        is_valid = np.isfinite(difference_db)
        self.baselines.previous_rssi_dbm = rssi_dbm
        if is_gap or not is_valid.any():
            return 0.0, self.model.tables.median_variance[frame.table_rows]
        noise_variance = self.baselines.noise_variance[link_indices]
        variances = noise_variance[is_valid] + _DRIFT_VARIANCES * frame.drift_scale[is_valid]
        costs = compute_negative_log_likelihood(difference_db[is_valid], variances).sum(1)
        motion_llr = frame.likelihood_exponent * float(costs[0] - costs.min())
        return motion_llr, _DRIFT_VARIANCES[costs.argmin()] * frame.drift_scale

    def _update_beliefs(self, frame: _Frame, update_weight: float) -> tuple[list[_Evidence], Float32Array]:
        """Update the tracks in sequence. Return their evidence, and their total (mean, variance) effect per link."""
        confirmed_count = len(self.tracks) - 1
        priors = [track.belief for track in self.tracks]
        effects = np.zeros((len(priors), 2, len(frame.table_rows)), np.float32)
        for index in range(1, confirmed_count):
            effects[index] = self._compute_effect(self.tracks[index], frame.table_rows)
        update_order = list(range(confirmed_count))
        if confirmed_count > 1:  # the first track is updated again, given the posteriors of the others
            update_order.append(0)
        evidence = {}
        for index in (*update_order, confirmed_count):
            track = self.tracks[index]
            effects[index] = 0
            evidence[index] = self._update_belief(track, priors[index], frame, effects.sum(0), update_weight)
            if index < confirmed_count:
                effects[index] = self._compute_effect(track, frame.table_rows)
        return [evidence[index] for index in range(len(priors))], effects.sum(0)

    def _compute_effect(self, track: TrackState, table_rows: IndexArray) -> tuple[Float32Array, Float32Array]:
        """Return the mean and the variance of the effect of `track` on the links in `table_rows`."""
        tables = self.model.tables
        return compute_expected_effect(
            tables.change_db, tables.variance, table_rows, track.belief, self.attenuation_scale
        )

    def _update_belief(
        self, track: TrackState, prior: Float64Array, frame: _Frame, other_effects: Float32Array, update_weight: float
    ) -> _Evidence:
        """Set the belief of `track` to `prior` times the likelihood of `frame`, and return the track's evidence."""
        tables = self.model.tables
        residual_db = frame.change_db - other_effects[0]
        noise_variance = frame.noise_variance + other_effects[1]
        log_likelihoods = frame.likelihood_exponent * compute_cell_log_likelihoods(
            tables.change_db, tables.variance, frame.table_rows, residual_db, noise_variance, self.attenuation_scale
        )
        max_log_likelihood = float(log_likelihoods.max())
        posterior = prior * np.exp(np.maximum(log_likelihoods - max_log_likelihood, -60))
        marginal_log_likelihood = np.log(posterior.sum()) + max_log_likelihood
        null_variances = noise_variance + _DRIFT_VARIANCES * frame.drift_scale
        null_costs = compute_negative_log_likelihood(residual_db, null_variances).sum(1)
        null_log_likelihoods = -frame.likelihood_exponent * null_costs
        evidence = _Evidence(
            empty_llr=marginal_log_likelihood - null_log_likelihoods[0],
            drift_llr=marginal_log_likelihood - null_log_likelihoods.max(),
            drift_variance=float(_DRIFT_VARIANCES[null_log_likelihoods.argmax(), 0]),
        )
        if track.track_id or evidence.empty_llr > 0:
            posterior *= np.exp(update_weight**0.5 * self._compute_auxiliary_log_weights(frame.table_rows, residual_db))
        track.belief = posterior / posterior.sum()
        return evidence

    def _compute_auxiliary_log_weights(self, table_rows: IndexArray, change_db: Float32Array) -> Float32Array:
        """Return a log weight per cell: from the SVM where the walk supports it, otherwise from tomography.

        Neither estimator can recognize an empty site, so the weights affect positions but not existence.
        """
        svm = self.model.svm
        image = sum_weighted_rows(self.model.imaging_matrix, table_rows, change_db)
        decision = svm.compute_decision_values(table_rows, change_db).clip(0, 1) if svm else np.zeros_like(image)
        image = image * (_TOMOGRAPHY_WEIGHT / (image.std() + 1e-12))
        return np.asarray(_SVM_WEIGHT * decision + (1 - decision.max()) * image, np.float32)

    def _update_existence(self, evidence: list[_Evidence], motion_llr: float, llr_weight: float, step_s: float) -> None:
        """Add each track's weighted and clipped LLR to its log odds.

        A single track gets a positive bias, because a person may stand where few links are affected. With several
        tracks, each gets a penalty, so that it must exceed the model errors of the others.
        """
        confirmed_count = len(self.tracks) - 1
        penalty = _EXTRA_TRACK_LLR_PENALTY + _SMALL_NETWORK_LINK_COUNT / len(self.model.links)
        max_drift_llr = max(0.0, *(track_evidence.drift_llr for track_evidence in evidence))
        for index, (track, (empty_llr, drift_llr, _)) in enumerate(zip(self.tracks, evidence, strict=True)):
            track.undetected_s = 0 if empty_llr > _INITIATION_THRESHOLD else track.undetected_s + step_s
            if index == 0 and confirmed_count <= 1:
                bias = _FIRST_TRACK_LLR_BIAS if track.undetected_s < _MAX_COASTING_S else -_FIRST_TRACK_LLR_BIAS
                biased_drift_llr = drift_llr + _FIRST_TRACK_DRIFT_LLR_BIAS + _MOTION_LLR_WEIGHT * motion_llr
                llr = min(empty_llr + llr_weight * bias, biased_drift_llr, 9)
            else:
                llr = min(drift_llr - penalty - _GHOST_LLR_FRACTION * max_drift_llr, 4)
            track.log_odds = min(max(track.log_odds + llr_weight * max(llr, -3), MIN_LOG_ODDS), MAX_LOG_ODDS)

    def _adapt_attenuation_scale(
        self,
        expected_db: Float32Array,
        residual_db: Float32Array,
        noise_variance: Float32Array,
        effect_variance: Float32Array,
        update_weight: float,
    ) -> None:
        """Take one likelihood ascent step on `attenuation_scale`. Its bounds are tighter after a calibration walk."""
        total_variance = noise_variance + effect_variance
        effect_fraction = effect_variance / total_variance
        normalized_residual = compute_normalized_residual(residual_db, total_variance)
        weights = expected_db * (DEGREES_OF_FREEDOM + 1 - normalized_residual) / DEGREES_OF_FREEDOM / total_variance
        mean_step = weights @ residual_db / (weights @ expected_db + 4)
        variance_step = (normalized_residual - 1) @ effect_fraction / (effect_fraction @ effect_fraction + 2)
        factors = np.exp(_SCALE_LEARNING_RATE * update_weight * np.clip((mean_step, variance_step), -2, 2))
        bounds = _SCALE_BOUNDS_WITH_WALK if self.model.svm else _SCALE_BOUNDS_WITHOUT_WALK
        self.attenuation_scale = (self.attenuation_scale * factors).clip(*bounds)

    def _initiate_or_delete_track(self) -> TrackState | None:
        """Delete the least likely track or initiate the tentative one. Return the initiated track, if any.

        At most one track changes per frame, because each track's evidence is conditional on the others.
        """
        *confirmed_tracks, tentative_track = self.tracks
        log_odds = [track.log_odds for track in confirmed_tracks]
        if log_odds and min(log_odds) <= 0:
            del self.tracks[len(log_odds) - 1 - log_odds[::-1].index(min(log_odds))]  # the newest, in a tie
        elif tentative_track.log_odds > _INITIATION_THRESHOLD and len(confirmed_tracks) < MAX_TRACKS:
            self.tracks.append(self._create_tentative_track())
            return tentative_track
        return None

    def _create_tentative_track(self) -> TrackState:
        return TrackState(np.full(len(self._centers_m), 1 / len(self._centers_m)))
