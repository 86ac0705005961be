"""Result types of tracking and calibration."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from radioscape._core.arrays import Float32Array, Float64Array, IndexArray
from radioscape._core.csv_output import build_dataframe
from radioscape.tracking.conversion import build_track_columns
from radioscape.tracking.links import Nodes

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


class Person(NamedTuple):
    """One person's estimated position in one frame.

    Attributes
    ----------
    track
        The track ID. IDs start at 1, persist across frames, and are never reused.
    x_m, y_m
        The position in meters.
    """

    track: int
    x_m: float
    y_m: float


@dataclass(frozen=True)
class Moment:
    """The tracker's output for one frame.

    Attributes
    ----------
    time_s
        The frame's timestamp.
    people
        Each person's `track`, `x_m` and `y_m`.
    probability
        The occupancy probability of each cell of `Tracker.grid`, of shape (rows, columns).
    dead_nodes
        The names of the nodes that have stopped reporting.
    """

    time_s: float
    people: tuple[Person, ...]
    probability: Float32Array
    dead_nodes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"<Moment at {self.time_s:.3f} s: {len(self.people)} people>"


@dataclass(frozen=True)
class Tracks:
    """Estimated positions, with one row per person per frame, from `Tracker.run`.

    Attributes
    ----------
    time_s
        Timestamps of shape (rows,).
    track
        Track numbers of shape (rows,). They start at 1 and are never reused.
    xy_m
        Positions in meters, of shape (rows, 2).
    nodes
        The sensor network, if it is known.
    simulated
        Whether the frames or the calibration are known to be from a simulator.
    """

    time_s: Float64Array
    track: IndexArray
    xy_m: Float64Array
    nodes: Nodes | None = field(default=None, compare=False, kw_only=True)
    simulated: bool = field(default=False, kw_only=True)

    @classmethod
    def from_moments(cls, moments: Iterable[Moment]) -> Self:
        """Concatenate the people of `moments`, such as the results of `Session.feed`."""
        rows = np.array([(moment.time_s, *person) for moment in moments for person in moment.people]).reshape(-1, 4)
        return cls(rows[:, 0], rows[:, 1].astype(int), rows[:, 2:])

    def __repr__(self) -> str:
        track_count = len(np.unique(self.track))
        counts = f"{track_count:,} track{'s' * (track_count != 1)}, {len(self.track):,} rows"
        return f"<Tracks: {counts}{', simulated' * self.simulated}>"

    def to_dataframe(self) -> "pd.DataFrame":
        """Return one row per person per frame, with the columns of `radioscape track run`, unrounded.

        Returns
        -------
        pandas.DataFrame
            `time_s`, `track`, `x_m` and `y_m`.
        """
        return build_dataframe(build_track_columns(self))

    def plot(self) -> "Figure":
        """Plot each track's positions among the nodes.

        Returns
        -------
        matplotlib.figure.Figure
        """
        from radioscape.tracking.plotting.tracks import draw_track_positions

        return draw_track_positions(self)


@dataclass(frozen=True)
class Report:
    """Calibration diagnostics, from `Tracker.report`.

    Attributes
    ----------
    expected_error_m
        The mean position error for one person, in meters.
    is_tested
        Whether that error is cross-validated on a walk. Otherwise it is simulated from the network's layout.
    weak_links
        (link, reason) for each link with high loss, low RSSI or high noise.
    blind
        A map on `Tracker.grid`, from 0 where a person is clearly detectable to 1 where no link detects one.
    """

    expected_error_m: float
    is_tested: bool
    weak_links: tuple[tuple[str, str], ...]
    blind: Float32Array

    def __repr__(self) -> str:
        error = f"expected error {self.expected_error_m:.2f} m ({'cross-validated' if self.is_tested else 'simulated'})"
        return f"<Report: {error}, {len(self.weak_links):,} weak links>"
