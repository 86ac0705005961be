"""The output of an ensemble member: weighted moments of its candidate positions, per zone."""

import numpy as np
from numpy.typing import NDArray

from radioscape._core.arrays import Float32Array, Float64Array, IndexArray
from radioscape._core.jit import fast_exp, jit_vectorize
from radioscape.radiomap.results import Estimates

Votes = Float64Array
"""Sums over candidates of w, w x, w y and w (x² + y²), of shape (scans, variants, zones, 4). The weights w of each
variant sum to 1. The variants of a member differ in inverse temperature."""

LOG_WEIGHT_CUTOFF = 7.0  # a candidate whose log weight is this far below the maximum is omitted


@jit_vectorize
def add_votes(
    votes: Float64Array,
    score: Float32Array,
    candidate_indices: NDArray[np.uint32],
    candidates: Float64Array,
    inverse_temperatures: Float32Array,
) -> None:
    """Add one scan's candidates to `votes` and normalize it. `score` is at most 0.

    The columns of `candidates` are x, y, zone and log prior. A variant with an infinite inverse temperature is skipped.
    This is fastest if `candidate_indices` is grouped by zone.
    """
    x = np.empty(len(candidate_indices))
    y = np.empty(len(candidate_indices))
    log_prior = np.empty_like(score)
    start = 0
    while start < len(candidate_indices):
        zone = candidates[candidate_indices[start], 2]
        count = 0
        for candidate in candidate_indices[start:]:
            if candidates[candidate, 2] != zone:
                break
            x[count] = candidates[candidate, 0]
            y[count] = candidates[candidate, 1]
            log_prior[count] = candidates[candidate, 3]
            count += 1
        zone_scores = score[start : start + count]
        for variant in range(len(inverse_temperatures)):
            inverse_temperature = inverse_temperatures[variant]
            weight_sum = 0.0
            x_sum = 0.0
            y_sum = 0.0
            square_sum = 0.0
            for index in range(count if inverse_temperature < np.inf else 0):
                log_weight = zone_scores[index] * inverse_temperature
                clamped_log_weight = np.float32(max(log_weight, np.float32(-LOG_WEIGHT_CUTOFF)) + log_prior[index])
                weight = np.float64(
                    fast_exp(clamped_log_weight) if log_weight > np.float32(-LOG_WEIGHT_CUTOFF) else np.float32(0)
                )
                weight_sum += weight
                x_sum += weight * x[index]
                y_sum += weight * y[index]
                square_sum += weight * (x[index] * x[index] + y[index] * y[index])
            for moment, value in enumerate((weight_sum, x_sum, y_sum, square_sum)):
                votes[variant, int(zone), moment] += value
        start += count
    for moments in votes:
        moments *= 1 / (moments[:, 0].sum() + 1e-300)


def estimate_positions(pooled_votes: Float64Array, building_by_zone: IndexArray) -> Estimates:
    """Estimate positions from the votes of one variant, or from a weighted sum of variants.

    The position is the mean over the building of the most probable zone, so that it is never between two buildings.
    """
    zone = pooled_votes[..., 0].argmax(1)
    moments = np.einsum("sz,szm->sm", building_by_zone == building_by_zone[zone, None], pooled_votes)
    weight_sum = np.maximum(moments[:, 0], 1e-300)
    xy_m = moments[:, 1:3] / weight_sum[:, None]
    spread_m = np.sqrt(np.maximum(moments[:, 3] / weight_sum - np.sum(xy_m**2, 1), 0))
    return Estimates(
        xy_m, zone, spread_m, pooled_votes[..., 0].max(1) / np.maximum(pooled_votes[..., 0].sum(1), 1e-300)
    )
