"""Identification and localization of emitters from a site's sensors.

Bursts are not decoded, so an emitter is identified by the differences between its powers at the sensors. Without a
survey, an emitter of unknown power is located by the log-distance model:

    rssi = power - 10 exponent log10(distance) + shadowing

The posterior is evaluated on a grid. The power (flat prior), the exponent (2 to 4) and the shadowing variance (scaled
inverse chi-squared, about 6 dB) are marginalized, so inconsistent sensors widen the radius.
"""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr

from radioscape._core.arrays import Float64Array
from radioscape.radiomap.results import Fixes
from radioscape.radiomap.sensing.association import ObservationBuffer, Transmission, is_same_channel
from radioscape.radiomap.sensing.sensors import MIN_SENSORS, Sensors
from radioscape.radiomap.survey import Points, Scans, make_transmitter_key

if TYPE_CHECKING:
    from radioscape.radiomap.maps import RadioMap

MAX_EMITTERS = 64
_MAX_MATCH_DISTANCE_DB = 4.0  # standard deviation, over sensors, of the change in power
_SMOOTHING_FACTOR = 0.3  # weight of a new burst in the exponential moving average
_EMITTER_TTL_S = 60.0
_MIN_BURST_COUNT = 2
_HOPPING_TECHNOLOGIES = (b"bluetooth",)

_PATH_LOSS_EXPONENTS = np.linspace(2, 4, 5)[:, None]
_PRIOR_SHADOWING_DB = 6.0
_PRIOR_WEIGHT = 4  # of the shadowing prior, as an equivalent number of sensors
_MISS_PROBABILITY = 0.2  # of a burst above the detection threshold, as in a collision
_CELLS_PER_SIDE = 64
_MARGIN_FRACTION = 0.2  # of the longer side of the sensors' bounding box
_HEIGHT_M = 1.5  # vertical offset between emitter and sensors, which keeps the loss finite
_COVERAGE_PROBABILITY = 0.9


@dataclass
class _EmitterState:
    power_dbfs: Float64Array  # a moving average, which tracks a moving emitter
    last_burst: np.void
    last_seen_s: float
    burst_count: int = 0

    def compute_distance_db(self, transmission: Transmission) -> float:
        technology = transmission.burst["technology"]
        if technology != self.last_burst["technology"]:
            return np.inf
        if not (technology in _HOPPING_TECHNOLOGIES or is_same_channel(transmission.burst, self.last_burst)):
            return np.inf
        change_db = transmission.power_dbfs - self.power_dbfs
        change_db = change_db[np.isfinite(change_db)]
        return float(change_db.std(ddof=1)) if len(change_db) >= MIN_SENSORS else np.inf

    def update(self, transmission: Transmission, now_s: float) -> None:
        # The common offset is removed, because an emitter may change its transmit power.
        expected_dbfs = self.power_dbfs + np.nanmean(transmission.power_dbfs - self.power_dbfs)
        smoothed_dbfs = expected_dbfs + _SMOOTHING_FACTOR * (transmission.power_dbfs - expected_dbfs)
        self.power_dbfs = np.where(
            np.isnan(smoothed_dbfs), np.fmax(expected_dbfs, transmission.power_dbfs), smoothed_dbfs
        )
        self.last_burst = transmission.burst
        self.last_seen_s = now_s
        self.burst_count = self.burst_count + 1


class EmitterRegistry:
    """The recently detected emitters of a site, identified by their power signatures."""

    def __init__(self) -> None:
        self._emitters: dict[str, _EmitterState] = {}

    def __len__(self) -> int:
        return len(self._emitters)

    def group_by_emitter(self, transmissions: Iterable[Transmission], now_s: float) -> dict[str, list[Transmission]]:
        """Group `transmissions` by emitter name. An emitter's first burst is omitted, because it may be a collision."""
        emitters = {name: state for name, state in self._emitters.items() if now_s - state.last_seen_s < _EMITTER_TTL_S}
        self._emitters = emitters
        transmissions_by_name: dict[str, list[Transmission]] = {}
        for transmission in transmissions:
            distance_db, name = min(
                ((state.compute_distance_db(transmission), name) for name, state in emitters.items()),
                default=(np.inf, ""),
            )
            if distance_db > _MAX_MATCH_DISTANCE_DB:
                if len(emitters) >= MAX_EMITTERS:
                    del emitters[
                        min(emitters, key=lambda key: (emitters[key].burst_count > 1, emitters[key].last_seen_s))
                    ]
                technology = transmission.burst["technology"].decode(errors="ignore")
                name = f"{technology}-{zlib.crc32(transmission.burst.tobytes()) >> 8:06x}"
                emitters[name] = _EmitterState(transmission.power_dbfs, transmission.burst, now_s)
            emitters[name].update(transmission, now_s)
            if emitters[name].burst_count >= _MIN_BURST_COUNT:
                transmissions_by_name.setdefault(name, []).append(transmission)
        return transmissions_by_name


class PathLossLocator:
    """A locator that needs only the sensors' positions. The module's docstring gives its model."""

    def __init__(self, sensors: Sensors) -> None:
        low_m = sensors.xy_m.min(0)
        high_m = sensors.xy_m.max(0)
        margin_m = _MARGIN_FRACTION * (high_m - low_m).max()
        axes_m = np.linspace(low_m - margin_m, high_m + margin_m, _CELLS_PER_SIDE)
        self._offset_db = sensors.gain_offset_db
        self._cell_m = float((axes_m[1] - axes_m[0]).max())
        self._grid_m = np.stack(np.meshgrid(*axes_m.T), -1).reshape(-1, 2)
        distance_m = np.linalg.norm(sensors.xy_m[:, None] - self._grid_m, axis=2)
        self._loss_db = 10 * np.log10(np.hypot(distance_m, max(_HEIGHT_M, self._cell_m / 2)))  # for an exponent of 1

    def locate(self, power_dbfs: Float64Array, is_missed: NDArray[np.bool_] | None = None) -> Fixes:
        """Locate each row of `power_dbfs`, of shape (bursts, sensors). Fewer than three finite values give no fix.

        `is_missed`, of the same shape, marks sensors that observed the burst's time and band but detected nothing.
        Their received power was probably below the weakest measured one.
        """
        is_missed = np.zeros(power_dbfs.shape, bool) if is_missed is None else is_missed
        is_located = np.isfinite(power_dbfs).sum(1) >= MIN_SENSORS
        estimates = np.full((len(power_dbfs), 3), np.nan)
        for row in np.flatnonzero(is_located):
            estimates[row] = self._summarize_posterior(self._compute_posterior(power_dbfs[row], is_missed[row]))
        return Fixes(
            Points(estimates[:, :2], np.where(is_located, 0, -1)), estimates[:, 2], np.where(is_located, 1, np.nan)
        )

    def _compute_posterior(self, power_dbfs: Float64Array, is_missed: NDArray[np.bool_]) -> Float64Array:
        is_detected = np.isfinite(power_dbfs)
        rssi_dbm = (power_dbfs + self._offset_db)[is_detected]
        loss_db = self._loss_db[is_detected]
        source_power_dbm = (
            rssi_dbm[:, None, None] + _PATH_LOSS_EXPONENTS * loss_db[:, None]
        )  # (sensors, exponents, cells)
        degrees_of_freedom = _PRIOR_WEIGHT + len(rssi_dbm) - 1
        variance_db2 = (
            _PRIOR_WEIGHT * _PRIOR_SHADOWING_DB**2 + len(rssi_dbm) * source_power_dbm.var(0)
        ) / degrees_of_freedom
        log_likelihood = -degrees_of_freedom / 2 * np.log(variance_db2)
        mean_dbm = source_power_dbm.mean(0)
        sigma_db = np.sqrt(variance_db2 * (1 + 1 / len(rssi_dbm)))
        for sensor in np.flatnonzero(is_missed & ~is_detected):
            expected_dbfs = mean_dbm - _PATH_LOSS_EXPONENTS * self._loss_db[sensor] - self._offset_db[sensor]
            below_threshold_probability = ndtr((power_dbfs[is_detected].min() - expected_dbfs) / sigma_db)
            log_likelihood += np.log(_MISS_PROBABILITY + (1 - _MISS_PROBABILITY) * below_threshold_probability)
        weight: Float64Array = np.exp(log_likelihood - log_likelihood.max()).sum(0)
        return weight / float(weight.sum())

    def _summarize_posterior(self, posterior: Float64Array) -> Float64Array:
        """Return the posterior mean's x and y, and the radius around it that contains 90% of the probability."""
        xy_m = posterior @ self._grid_m
        distance_m = np.linalg.norm(self._grid_m - xy_m, axis=1)
        order = distance_m.argsort()
        radius_m = distance_m[order[posterior[order].cumsum().searchsorted(_COVERAGE_PROBABILITY)]]
        return np.append(xy_m, max(radius_m, self._cell_m))


@dataclass(frozen=True)
class EmitterObservation:
    """The aggregate of one emitter's most recent bursts."""

    name: str
    technology: str
    center_hz: float  # of the last burst
    time_s: float  # mean start time, on one sensor's clock
    burst_count: int
    power_dbfs: Float64Array  # (sensors,), NaN for no measurement
    is_missed: NDArray[np.bool_]


class SensorSite:
    """A site's sensing state. Add each window to `buffer` on arrival, and call `poll_emitters` at the fix rate."""

    def __init__(self, sensors: Sensors) -> None:
        self.sensors = sensors
        self.buffer = ObservationBuffer(len(sensors))
        self.registry = EmitterRegistry()
        self._locator = PathLossLocator(sensors)

    def poll_emitters(self, now_s: float) -> list[EmitterObservation]:
        """Return the emitters detected since the last call. `now_s` is on the clock of the windows' arrival times."""
        transmissions_by_name = self.registry.group_by_emitter(self.buffer.poll_transmissions(now_s), now_s)
        return [_aggregate_transmissions(name, transmissions) for name, transmissions in transmissions_by_name.items()]

    def is_mapped_by(self, radio_map: "RadioMap") -> bool:
        """Return whether the columns of `radio_map` are these sensors, as in a survey with a moving transmitter."""
        common_names = set(map(make_transmitter_key, self.sensors.names)).intersection(
            map(make_transmitter_key, radio_map.transmitters)
        )
        return len(common_names) >= MIN_SENSORS

    def build_scans(self, emitters: list[EmitterObservation]) -> Scans:
        """Return one scan in dBm per emitter, for `RadioMap.locate`."""
        rssi_dbm = np.array([emitter.power_dbfs for emitter in emitters]) + self.sensors.gain_offset_db
        time_s = np.array([emitter.time_s for emitter in emitters])
        names = np.array([emitter.name for emitter in emitters])
        return Scans.from_dense(self.sensors.names, rssi_dbm, time_s=time_s, device=names)

    def locate(self, emitters: list[EmitterObservation]) -> Fixes:
        """Locate `emitters` with the path-loss model."""
        power_dbfs = np.array([emitter.power_dbfs for emitter in emitters])
        return self._locator.locate(power_dbfs, np.array([emitter.is_missed for emitter in emitters]))


def _aggregate_transmissions(name: str, transmissions: list[Transmission]) -> EmitterObservation:
    power_dbfs = np.array([transmission.power_dbfs for transmission in transmissions])
    last_burst = transmissions[-1].burst
    is_detected = np.isfinite(power_dbfs).any(0)
    median_dbfs = np.full(power_dbfs.shape[1], np.nan)
    median_dbfs[is_detected] = np.nanmedian(power_dbfs[:, is_detected], 0)
    is_missed = np.any([transmission.is_missed for transmission in transmissions], 0) & ~is_detected
    time_s = float(np.mean([transmission.burst["start_s"] for transmission in transmissions]))
    technology = name.rpartition("-")[0]
    return EmitterObservation(
        name, technology, float(last_burst["center_hz"]), time_s, len(transmissions), median_dbfs, is_missed
    )
