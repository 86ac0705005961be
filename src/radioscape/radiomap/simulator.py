"""Simulated surveys, for tests, benchmarks and demonstrations."""

from dataclasses import dataclass

import numpy as np

from radioscape._core.arrays import Float64Array
from radioscape.radiomap.survey import Points, Scans, Survey, Zone

_SENSITIVITY_DBM = -92.0  # weaker readings are not detected
_FLOOR_LOSS_DB = 14.0  # per floor
_WAVE_COUNT = 24  # plane waves in each transmitter's shadowing


@dataclass(frozen=True)
class SimulatedSite:
    """A site with log-distance path loss, a loss per floor, and shadowing that is correlated over a few meters."""

    size_m: tuple[float, float]
    transmitters: Points
    wave_per_m: Float64Array  # (transmitters, waves, 2): shadowing is a sum of plane waves
    wave_phase: Float64Array  # (transmitters, waves)

    @property
    def names(self) -> tuple[str, ...]:
        """The transmitters' names."""
        return tuple(f"ap{index + 1}" for index in range(len(self.transmitters)))

    def compute_mean_dbm(self, points: Points) -> Float64Array:
        """Return the true mean RSSI, of shape (points, transmitters)."""
        distance_m = np.linalg.norm(points.xy_m[:, None] - self.transmitters.xy_m, axis=2)
        floor_difference = np.abs(points.zone[:, None] - self.transmitters.zone)
        mean_dbm: Float64Array = -35 - 30 * np.log10(np.hypot(distance_m, 1.5)) - _FLOOR_LOSS_DB * floor_difference
        point_index, transmitter_index = np.nonzero(mean_dbm > _SENSITIVITY_DBM - 15)
        angle = (
            np.einsum("pd,pwd->pw", points.xy_m[point_index], self.wave_per_m[transmitter_index])
            + self.wave_phase[transmitter_index]
        )
        mean_dbm[point_index, transmitter_index] += 4 * np.sqrt(2 / _WAVE_COUNT) * np.cos(angle).sum(1)
        return mean_dbm

    def sample_points(self, count: int, rng: np.random.Generator) -> Points:
        """Return `count` points, uniformly distributed over all floors."""
        zones = self.transmitters.zones
        return Points((rng.random((count, 2)) * self.size_m).round(2), rng.integers(len(zones), size=count), zones)

    def simulate_survey(self, position_count: int, rng: np.random.Generator, scans_per_position: int = 10) -> Survey:
        """Return a survey at `position_count` random positions."""
        return self.simulate_scans(self.sample_points(position_count, rng), rng, scans_per_position)

    def simulate_scans(self, points: Points, rng: np.random.Generator, scans_per_position: int = 1) -> Survey:
        """Return scans at `points`. Fading is constant per position; noise and dropouts are independent per scan."""
        rssi_dbm = self.compute_mean_dbm(points)
        rssi_dbm = np.repeat(rssi_dbm + rng.normal(0, 1.5, rssi_dbm.shape), scans_per_position, 0)
        rssi_dbm = (rssi_dbm + rng.normal(0, 2.5, rssi_dbm.shape)).round()
        rssi_dbm[(rssi_dbm < _SENSITIVITY_DBM) | (rng.random(rssi_dbm.shape) < 0.03)] = np.nan
        rows = np.repeat(np.arange(len(points)), scans_per_position)
        return Survey(points[rows], Scans.from_dense(self.names, rssi_dbm), simulated=True)


def simulate_site(
    rng: np.random.Generator,
    size_m: tuple[float, float] = (17.4, 10.75),
    transmitter_count: int = 3,
    floor_count: int = 1,
) -> SimulatedSite:
    """Return a random site. The default is one room with three transmitters.

    It resembles that of "Three-Way Deep Neural Network for Radio Frequency Map Generation and Source Localization".
    """
    zones = tuple(Zone(floor=str(floor)) for floor in range(floor_count)) if floor_count > 1 else (Zone(),)
    candidates_m = rng.random((transmitter_count, 8, 2)) * size_m
    xy_m = candidates_m[:, 0].copy()
    for index in range(1, transmitter_count):  # best-candidate sampling spreads them out, as an installer would
        min_distance_m = np.linalg.norm(candidates_m[index, :, None] - xy_m[:index], axis=2).min(1)
        xy_m[index] = candidates_m[index, min_distance_m.argmax()]
    shape = (transmitter_count, _WAVE_COUNT)
    transmitters = Points(xy_m, np.arange(transmitter_count) % floor_count, zones)
    return SimulatedSite(size_m, transmitters, rng.normal(0, 1 / 4, (*shape, 2)), rng.uniform(0, 2 * np.pi, shape))
