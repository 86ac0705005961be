"""Temporal smoothing of the fixes of moving devices."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from radioscape._core.arrays import Float64Array, IndexArray
from radioscape._core.jit import jit_compile
from radioscape.radiomap.results import Fixes

_SIGMAS_IN_RADIUS = 2.15  # 90% radius of a circular normal distribution, in standard deviations
_ZONE_CHANGES_PER_SCAN = (0.01, 0.05, 0.2, 1)


def smooth_fixes(fixes: Fixes, time_s: Float64Array | None = None, device: NDArray[np.str_] | None = None) -> Fixes:
    """Smooth each device's fixes forward and backward, as a random walk whose variance is fitted to them.

    If `time_s` is None, scans are assumed to be sorted and evenly spaced. Radii are unchanged, because the errors of
    consecutive fixes are strongly correlated.
    """
    points = replace(fixes.points, xy_m=fixes.points.xy_m.copy(), zone=fixes.points.zone.copy())
    probability = fixes.zone_probability.copy()
    time_s = np.arange(len(points), dtype=float) if time_s is None else time_s
    device_index = np.zeros(len(points), int) if device is None else np.unique(device, return_inverse=True)[1]
    building = np.unique([zone.building for zone in points.zones], return_inverse=True)[1]
    rows = np.lexsort([time_s, device_index])
    rows = rows[(points.zone[rows] >= 0) & np.isfinite(time_s[rows])]
    for device_rows in np.split(rows, np.flatnonzero(np.diff(device_index[rows])) + 1):
        if len(device_rows) < 3:
            continue
        step_s = np.diff(time_s[device_rows])
        median_step_s = np.median(step_s[step_s > 0]) if step_s.any() else 1.0
        steps = np.append(np.inf, np.maximum(step_s / median_step_s, 0.1))
        if len(points.zones) > 1:
            points.zone[device_rows], probability[device_rows] = _smooth_zones(
                points.zone[device_rows], probability[device_rows], steps, len(points.zones)
            )
        if not np.isnan(points.xy_m[device_rows]).any():
            steps[1:][np.diff(building[points.zone[device_rows]]) != 0] = np.inf
            variance_m2 = (fixes.radius_m[device_rows] / _SIGMAS_IN_RADIUS) ** 2 + 1e-6
            variance_m2[building[fixes.points.zone[device_rows]] != building[points.zone[device_rows]]] *= 1e6
            process_variances_m2 = np.median(variance_m2) * np.geomspace(0.02, 5000, 19)
            results = [
                _run_rts_smoother(points.xy_m[device_rows], variance_m2, process_variance_m2 * steps)
                for process_variance_m2 in process_variances_m2
            ]
            points.xy_m[device_rows] = max(results, key=lambda result: result[1])[0]
    return replace(fixes, points=points, zone_probability=probability)


@jit_compile
def _run_rts_smoother(
    xy_m: Float64Array, variance_m2: Float64Array, process_variance_m2: Float64Array
) -> tuple[Float64Array, float]:
    """Return the Rauch-Tung-Striebel means and the log likelihood. An infinite process variance resets the state."""
    mean_m = xy_m.copy()
    state_variance_m2 = variance_m2.copy()
    log_likelihood = 0.0
    for index in range(1, len(xy_m)):
        predicted_variance_m2 = state_variance_m2[index - 1] + process_variance_m2[index]
        if predicted_variance_m2 < np.inf:
            innovation_m = xy_m[index] - mean_m[index - 1]
            innovation_variance_m2 = predicted_variance_m2 + variance_m2[index]
            log_likelihood -= np.sum(innovation_m**2) / innovation_variance_m2 / 2 + np.log(innovation_variance_m2)
            mean_m[index] = mean_m[index - 1] + innovation_m * predicted_variance_m2 / innovation_variance_m2
            state_variance_m2[index] = predicted_variance_m2 * variance_m2[index] / innovation_variance_m2
    for index in range(len(xy_m) - 2, -1, -1):
        mean_m[index] += (
            (mean_m[index + 1] - mean_m[index])
            * state_variance_m2[index]
            / (state_variance_m2[index] + process_variance_m2[index + 1])
        )
    return mean_m, log_likelihood


def _smooth_zones(
    zone: IndexArray, probability: Float64Array, steps: Float64Array, zone_count: int
) -> tuple[IndexArray, Float64Array]:
    """Return the most probable zones and their probabilities, by forward-backward with a fitted transition rate."""
    confidence = probability.clip(1.5 / (zone_count + 1), 0.99)[:, None]
    emission_probability = np.where(
        zone[:, None] == np.arange(zone_count), confidence, (1 - confidence) / (zone_count - 1)
    )
    persistence_candidates = [np.exp(-change_rate * steps) for change_rate in _ZONE_CHANGES_PER_SCAN]
    persistence = max(
        persistence_candidates, key=lambda persistence: _run_forward_pass(emission_probability, persistence)[1]
    )
    backward = _run_forward_pass(emission_probability[::-1].copy(), np.append(0, persistence[:0:-1]))[0][::-1]
    posterior = _run_forward_pass(emission_probability, persistence)[0] * backward / emission_probability
    return posterior.argmax(1), posterior.max(1) / posterior.sum(1)


@jit_compile
def _run_forward_pass(emission_probability: Float64Array, persistence: Float64Array) -> tuple[Float64Array, float]:
    """Return the filtered zone probabilities of the hidden Markov model, and its log likelihood."""
    posterior = emission_probability.copy()
    log_likelihood = 0.0
    for index in range(1, len(posterior)):
        posterior[index] *= persistence[index] * posterior[index - 1] + (1 - persistence[index]) / posterior.shape[1]
        log_likelihood += np.log(posterior[index].sum())
        posterior[index] /= posterior[index].sum()
    return posterior, log_likelihood
