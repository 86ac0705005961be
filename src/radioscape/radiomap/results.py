"""Result types of a radio map, and the calibration of a fix's radius."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from radioscape._core.arrays import Float64Array, IndexArray
from radioscape._core.csv_output import build_dataframe
from radioscape.errors import InputError
from radioscape.radiomap.survey import Points, Survey

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_COVERAGE_PROBABILITY = 0.9  # that the true position is within a fix's radius


@dataclass(frozen=True)
class Fixes:
    """Estimated positions, one per scan, from `RadioMap.locate`.

    A scan that detected no known transmitter has zone -1 and NaN values.

    Attributes
    ----------
    points
        The estimates. `points.xy_m` has shape (scans, 2).
    radius_m
        The radius that contains the true position with 90% probability, of shape (scans,). It is NaN for rooms.
    zone_probability
        The probability that the floor and building, or the room, is correct, of shape (scans,).
    survey
        The map's survey, which supplies the geographic origin. It is None for a result from a server.
    """

    points: Points
    radius_m: Float64Array
    zone_probability: Float64Array
    survey: Survey | None = field(default=None, compare=False, kw_only=True)

    def __repr__(self) -> str:
        return f"<Fixes: {(self.points.zone >= 0).sum():,} of {len(self.points):,} scans located>"

    def to_dataframe(self) -> "pd.DataFrame":
        """Return one row per scan, with the columns of `radioscape locate`, unrounded.

        Returns
        -------
        pandas.DataFrame
            `x_m`, `y_m` and `radius_m`, and where the survey has them `floor`, `building`, `room`, `latitude`
            and `longitude`. A map with rooms adds `probability`.
        """
        from radioscape.radiomap.export import build_fix_columns

        return build_dataframe(build_fix_columns(self, self.survey))

    def plot(self) -> "Figure":
        """Plot the fixes and their radii, with one panel per floor. For a map of rooms, plot the count per room.

        A panel shows the radii of at most 20 fixes, evenly spaced in scan order.

        Returns
        -------
        matplotlib.figure.Figure
        """
        from radioscape.radiomap.plotting.results import draw_fixes

        return draw_fixes(self)


@dataclass(frozen=True)
class Estimates:
    """A locator's output, before its spread is calibrated into a radius."""

    xy_m: Float64Array
    zone: IndexArray
    spread_m: Float64Array  # increases with the expected error; all ones if the locator has no uncertainty estimate
    zone_probability: Float64Array

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        """Concatenate the estimates of consecutive batches of scans."""
        return cls(
            xy_m=np.concatenate([batch.xy_m for batch in batches]),
            zone=np.concatenate([batch.zone for batch in batches]),
            spread_m=np.concatenate([batch.spread_m for batch in batches]),
            zone_probability=np.concatenate([batch.zone_probability for batch in batches]),
        )


@dataclass(frozen=True)
class Levels:
    """Predicted signal strengths, from `RadioMap.predict`. Each array has shape (points, transmitters).

    Attributes
    ----------
    rssi_dbm
        The mean RSSI given detection. It is NaN where the survey has no data on the transmitter.
    sigma_db
        The standard deviation of that mean, with the same NaN entries.
    heard_probability
        The probability of detection.
    transmitters
        The name of each column. It is empty for a result from a server if the request named none.
    points
        The position of each row.
    simulated
        Whether the map's survey is known to be from a simulator.
    """

    rssi_dbm: NDArray[np.float32]
    sigma_db: NDArray[np.float32]
    heard_probability: NDArray[np.float32]
    transmitters: tuple[str, ...] = field(default=(), kw_only=True)
    points: Points | None = field(default=None, compare=False, kw_only=True)
    simulated: bool = field(default=False, kw_only=True)

    def __repr__(self) -> str:
        point_count, transmitter_count = self.rssi_dbm.shape
        return f"<Levels: {point_count:,} points, {transmitter_count:,} transmitters>"

    def get_values(self, value: str = "level") -> NDArray[np.float32]:
        """Return `rssi_dbm` for "level", `sigma_db` for "sigma", or `heard_probability` for "heard"."""
        arrays = {"level": self.rssi_dbm, "sigma": self.sigma_db, "heard": self.heard_probability}
        if value not in arrays:
            raise InputError(f"value must be one of {', '.join(arrays)}, got {value!r}")
        return arrays[value]

    def to_dataframe(self, value: str = "level") -> "pd.DataFrame":
        """Return one row per point and one column per transmitter, as `radioscape map predict` does, unrounded.

        Parameters
        ----------
        value
            "level" for RSSI in dBm, "sigma" for its standard deviation in dB, or "heard" for the detection probability.

        Returns
        -------
        pandas.DataFrame
            Its columns are numbered if `transmitters` is empty.
        """
        import pandas as pd

        return pd.DataFrame(self.get_values(value), columns=list(self.transmitters) or None, copy=True)

    def plot(self, transmitter: str | None = None) -> "Figure":
        """Plot the RSSI at each point, with one panel per floor.

        Parameters
        ----------
        transmitter
            One of `transmitters`. The default is the strongest at each point.

        Returns
        -------
        matplotlib.figure.Figure
        """
        from radioscape.radiomap.plotting.results import draw_levels

        return draw_levels(self, transmitter)


@dataclass(frozen=True)
class Accuracy:
    """A map's cross-validated accuracy at positions that were not surveyed.

    Attributes
    ----------
    mean_m, median_m, percentile_90_m
        Statistics of the horizontal error in meters. They are NaN for a map of rooms.
    zone_hit
        The fraction of fixes with the correct floor and building, or the correct room.
    positions
        The number of test positions.
    """

    mean_m: float
    median_m: float
    percentile_90_m: float
    zone_hit: float
    positions: int


@dataclass(frozen=True)
class RadiusCalibration:
    """Conversion of a locator's spread to a 90% radius, by split conformal prediction."""

    factor: float
    min_spread_m: float  # added in quadrature, because an estimate with zero spread still has an error

    @classmethod
    def fit(cls, error_m: Float64Array, spread_m: Float64Array, position_count: int) -> Self:
        """Calibrate on held-out errors. Each position counts as one sample, so few positions widen the radius."""
        min_spread_m = float(np.median(spread_m)) + 1e-3
        quantile = min(_COVERAGE_PROBABILITY * (position_count + 1) / position_count, 0.97)
        return cls(float(np.quantile(error_m / np.hypot(spread_m, min_spread_m), quantile)), min_spread_m)

    def compute_radius_m(self, spread_m: Float64Array) -> Float64Array:
        """Return the radius for each value of `spread_m`."""
        return self.factor * np.hypot(spread_m, self.min_spread_m)
