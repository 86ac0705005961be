"""Estimation of transmitter positions from a radio map."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import cdist

from radioscape._core.arrays import Float64Array
from radioscape.radiomap.field import TransmitterModel, get_stacked_coordinates
from radioscape.radiomap.maps import RadioMap
from radioscape.radiomap.survey import Points

_RSSI_WEIGHT_SCALE_DB = 2.0  # a reading's weight falls by a factor of e for each such step below the maximum
_PATH_LOSS_WEIGHT = 0.25  # total weight of the path-loss samples; the readings have the remainder


@dataclass(frozen=True)
class EmitterEstimates:
    """One estimate per transmitter. An undetected or carried transmitter has zone -1 and NaN values."""

    points: Points
    radius_m: Float64Array  # approximate: unlike the radius of a fix, it cannot be calibrated from a survey


def find_emitters(radio_map: RadioMap) -> EmitterEstimates:
    """Estimate the position of each transmitter of `radio_map`, which must have coordinates."""
    field = radio_map.require_field()
    zones = radio_map.zones
    transmitter_count = len(radio_map.transmitters)
    zone_coordinates, building = get_stacked_coordinates(
        Points(np.zeros((len(zones), 2)), np.arange(len(zones)), zones)
    )
    estimates = EmitterEstimates(
        Points(np.full((transmitter_count, 2), np.nan), np.full(transmitter_count, -1), zones),
        np.full(transmitter_count, np.nan),
    )
    spacing_m = field.detection_model.points.compute_spacing_m()
    # For a transmitter detected in several buildings, the strongest model is last and overwrites the others.
    for model in sorted(field.transmitter_models, key=lambda model: model.readings.rssi_dbm.max()):
        column = model.readings.transmitter
        if radio_map.transmitters[column] in radio_map.survey.carried_transmitters:
            continue
        estimates.points.xy_m[column], floor_index, estimates.radius_m[column] = _estimate_position(model, spacing_m)
        estimates.points.zone[column] = np.argmax(
            (building == model.readings.building) & (zone_coordinates[:, 2] == floor_index)
        )
    return estimates


def _estimate_position(model: TransmitterModel, spacing_m: float) -> tuple[Float64Array, float, float]:
    """Return the position, floor index and radius of the densest cluster of strong readings and sampled sources.

    The path-loss samples have a low weight because walls and corridors bias them. They dominate only if no reading
    is clearly the strongest.
    """
    readings = model.readings
    samples = model.path_loss_samples
    strength = np.exp((readings.rssi_dbm - readings.rssi_dbm.max()) / _RSSI_WEIGHT_SCALE_DB)
    xy_m = np.vstack([readings.coordinates[:, :2], samples[:, :2]])
    weight = np.append(
        (1 - _PATH_LOSS_WEIGHT) * strength / strength.sum(), np.full(len(samples), _PATH_LOSS_WEIGHT / len(samples))
    )
    kernel = np.exp(-cdist(xy_m, xy_m) / max(spacing_m, np.exp(samples[:, 3].mean())))
    center_m = np.average(xy_m, 0, weight * kernel[np.argmax(kernel @ weight)])
    rms_distance_m = np.sqrt(weight @ np.sum((xy_m - center_m) ** 2, 1))
    return center_m, readings.coordinates[strength.argmax(), 2], 2 * float(rms_distance_m)
