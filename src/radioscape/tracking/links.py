"""Core types of device-free tracking: nodes, links, RSSI frames, ground-truth positions and the grid."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from radioscape._core.arrays import Float32Array, Float64Array, IndexArray
from radioscape.errors import InputError, InputWarning

MAX_NODES = 128
MAX_LINKS = 16_384
MAX_RSSI_VALUES = 20_000_000  # per calibration recording
MAX_ABS_COORDINATE_M = 1e9
RSSI_RANGE_DBM = -175.0, 20.0  # the thermal noise in 1 Hz, and a node's maximum transmit power

RowSelector = IndexArray | NDArray[np.bool_] | slice


@dataclass(frozen=True)
class Nodes:
    """The radios of a sensor network, from `read_nodes`.

    Attributes
    ----------
    names
        The nodes' names.
    xy_m
        Their positions in meters, of shape (nodes, 2).
    """

    names: tuple[str, ...]
    xy_m: Float64Array  # (nodes, 2)

    def get_endpoints(self, links: Sequence["Link"]) -> IndexArray:
        """Return the node indices of the sender and the receiver of each of `links`, of shape (links, 2)."""
        index_by_name = {name: node_index for node_index, name in enumerate(self.names)}
        for link in links:
            if unknown_names := [name for name in link[:2] if name not in index_by_name]:
                raise InputError(
                    f"link {str(link)[:80]} has node {unknown_names[0][:40]!r}, which is not among the nodes"
                )
            if link.sender == link.receiver:
                raise InputError(f"link {str(link)[:80]} goes from a node to itself")
        return np.array([(index_by_name[link.sender], index_by_name[link.receiver]) for link in links], int).reshape(
            -1, 2
        )

    def __repr__(self) -> str:
        return f"<Nodes: {len(self.names):,} nodes>"


class Link(NamedTuple):
    """A directed radio link between two named nodes. `channel` is empty if the network has a single channel."""

    sender: str
    receiver: str
    channel: str = ""

    def __str__(self) -> str:
        return f"{self.sender}>{self.receiver}" + f"@{self.channel}" * bool(self.channel)


def check_network_size(node_count: int, link_count: int) -> None:
    """Raise InputError if `node_count` exceeds `MAX_NODES` or `link_count` exceeds `MAX_LINKS`."""
    if node_count > MAX_NODES or link_count > MAX_LINKS:
        raise InputError(
            f"a tracker supports at most {MAX_NODES} nodes and {MAX_LINKS:,} links,"
            f" not {node_count:,} and {link_count:,}"
        )


@dataclass(frozen=True)
class Frames:
    """Link measurements, from `read_links`. A frame is one round of measurements over all links.

    Attributes
    ----------
    links
        The sender, receiver and channel of each column.
    time_s
        Timestamps of shape (frames,). They may be uneven, and may decrease when a clock restarts.
    rssi_dbm
        RSSI of shape (frames, links). NaN is a lost packet.
    simulated
        Whether the measurements are from a simulator.
    """

    links: tuple[Link, ...]
    time_s: Float64Array  # (frames,)
    rssi_dbm: Float32Array  # (frames, links); NaN is a lost packet
    simulated: bool = False

    def __len__(self) -> int:
        return len(self.time_s)

    def __getitem__(self, rows: RowSelector) -> Self:
        return replace(self, time_s=self.time_s[rows], rssi_dbm=self.rssi_dbm[rows])

    def mask_sentinels(self) -> Self:
        """Return frames with NaN for each value outside `RSSI_RANGE_DBM`, such as 127, which denotes a lost packet."""
        is_sentinel = (self.rssi_dbm < RSSI_RANGE_DBM[0]) | (self.rssi_dbm > RSSI_RANGE_DBM[1])
        return (
            replace(self, rssi_dbm=np.where(is_sentinel, np.float32(np.nan), self.rssi_dbm))
            if is_sentinel.any()
            else self
        )

    def select_links(self, links: tuple[Link, ...]) -> Self:
        """Return frames whose columns are `links`. The column of an absent link is all NaN."""
        if links == self.links:
            return self
        column_by_link = {link: index for index, link in enumerate(self.links)}
        padded_dbm = np.column_stack([self.rssi_dbm, np.full(len(self), np.nan, np.float32)])
        return replace(self, links=links, rssi_dbm=padded_dbm.take([column_by_link.get(link, -1) for link in links], 1))

    def __repr__(self) -> str:
        return f"<Frames: {len(self):,} frames, {len(self.links):,} links{', simulated' * self.simulated}>"


def compute_nanmean(values: Float32Array, axis: int = 0) -> Float32Array:
    """Return the mean of `values` along `axis`, ignoring NaN. An all-NaN slice gives NaN, without a warning."""
    count = np.isfinite(values).sum(axis)
    return np.asarray(np.nansum(values, axis) / np.where(count, count, np.nan), np.float32)


def warn_if_uncalibrated(links: tuple[Link, ...], calibrated_links: tuple[Link, ...]) -> bool:
    """Warn, and return True, if none of `links` is calibrated. Such a stream can be mistaken for an empty site."""
    if not links or links[0] in calibrated_links or not set(links).isdisjoint(calibrated_links):
        return False
    message = f"no link, such as {links[0]}, is among the calibrated links, such as {calibrated_links[0]}"
    warnings.warn(f"{message}; tracking will be less accurate", InputWarning, stacklevel=3)
    return True


@dataclass(frozen=True)
class Positions:
    """Ground truth, with one row per person per timestamp, from `read_positions` or `read_waypoints`.

    Attributes
    ----------
    time_s
        Timestamps of shape (rows,). At any other time the positions are unknown.
    xy_m
        Positions in meters, of shape (rows, 2). NaN means that the site is empty.
    """

    time_s: Float64Array  # (rows,)
    xy_m: Float64Array  # (rows, 2)

    def __repr__(self) -> str:
        return f"<Positions: {len(self.time_s):,} rows>"


@dataclass(frozen=True)
class Grid:
    """Square cells over the monitored area. A map has the shape (rows, columns), with row 0 at the minimum y.

    Attributes
    ----------
    x_m, y_m
        The center of the first cell, in meters.
    cell_m
        The side length of a cell, in meters.
    columns, rows
        The number of cells along x and along y.
    """

    x_m: float
    y_m: float
    cell_m: float
    columns: int
    rows: int

    @classmethod
    def from_points(cls, xy_m: Float64Array, cell_m: float) -> Self:
        """Return a grid of `cell_m` cells that is centered on the bounding box of `xy_m` and covers it."""
        min_xy_m = xy_m.min(0)
        max_xy_m = xy_m.max(0)
        counts = np.maximum(np.ceil((max_xy_m - min_xy_m) / cell_m - 1e-9), 1)
        x_m, y_m = (min_xy_m + max_xy_m - (counts - 1) * cell_m) / 2
        return cls(float(x_m), float(y_m), float(cell_m), int(counts[0]), int(counts[1]))

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.columns

    def compute_centers_m(self) -> Float64Array:
        """Return the cell centers in row-major order, of shape (cells, 2)."""
        return np.column_stack([coordinates.ravel() for coordinates in np.meshgrid(*self.compute_axes_m())])

    def compute_axes_m(self) -> tuple[Float64Array, Float64Array]:
        """Return the x coordinates of the columns and the y coordinates of the rows."""
        return self.x_m + np.arange(self.columns) * self.cell_m, self.y_m + np.arange(self.rows) * self.cell_m
