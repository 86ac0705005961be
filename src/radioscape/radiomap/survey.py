"""The data model of radio maps: zones, points, scans and surveys."""

import re
import unicodedata
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array, csr_array

from radioscape._core.arrays import Float64Array, IndexArray
from radioscape.errors import InputError

RowSelector = IndexArray | NDArray[np.bool_] | slice
RssiMatrix = csr_array
"""RSSI in dBm, as float32 of shape (scans, transmitters). It is sparse, as a scan of a large site detects few."""

_ZONE_SEPARATION_M = 1e9  # offset between zones in a k-d tree, so that neighbors are always in the same zone
_WGS84_SEMI_MAJOR_AXIS_M = 6_378_137
_WGS84_ECCENTRICITY_SQUARED = 0.00669437999014
_DIGITS = re.compile(r"\d+")
_MAC = re.compile(r"(?:[0-9a-f]{2}[-:. _]?){5}[0-9a-f]{2}")
_UNPADDED_MAC = re.compile(r"[0-9a-f]{1,2}([-:. _])(?:[0-9a-f]{1,2}\1){4}[0-9a-f]{1,2}")  # as ether_ntoa writes it


def make_transmitter_key(name: str) -> str:
    """Return a key that ignores letter case, and a MAC address's separators and its octets' leading zeros."""
    key = unicodedata.normalize("NFKC", name).strip().casefold()
    address, at_sign, band = key.partition("@")
    if _MAC.fullmatch(address):
        return address.encode().translate(None, b"-:. _").decode() + at_sign + band
    if unpadded_match := _UNPADDED_MAC.fullmatch(address):
        return "".join(octet.zfill(2) for octet in address.split(unpadded_match[1])) + at_sign + band
    return key


@lru_cache(4)
def rank_transmitters(names: tuple[str, ...]) -> IndexArray:
    """Return each name's index in natural sort order, which makes results independent of the column order."""
    keys = [_DIGITS.sub(lambda digits: digits[0].zfill(20), make_transmitter_key(name)) for name in names]
    return np.argsort(sorted(range(len(names)), key=lambda index: (keys[index], names[index])))


def as_rssi_matrix(matrix: csr_array) -> RssiMatrix:
    """Return a copy of `matrix` with sorted indices, and the dtypes for which the kernels are compiled."""
    rssi_matrix = copy(matrix)
    rssi_matrix.data = matrix.data.astype(np.float32)
    rssi_matrix.indices = matrix.indices.astype(np.int32)
    rssi_matrix.indptr = matrix.indptr.astype(np.int32)
    rssi_matrix.sort_indices()
    return rssi_matrix


def _find_column_changes(keys: Float64Array) -> NDArray[np.bool_]:
    """Return a mask of the columns of `keys` that differ from the previous column."""
    is_changed = np.ones(keys.shape[1], np.bool_)
    is_changed[1:] = (keys[:, 1:] != keys[:, :-1]).any(0)
    return is_changed


@dataclass(frozen=True, order=True)
class Zone:
    """A building, floor and room with its own plane. A name may be empty. Only rooms lack coordinates."""

    building: str = ""
    floor: str = ""
    room: str = ""

    def to_dict(self) -> dict[str, str]:
        """Return the names under their stored keys, which are also their column names."""
        return {"building": self.building, "floor": self.floor, "room": self.room}


@dataclass(frozen=True)
class Origin:
    """The WGS 84 position of x = y = 0. x is east and y is north, in an equirectangular projection at the origin."""

    latitude_deg: float
    longitude_deg: float

    def to_meters(self, latitude_deg: Float64Array, longitude_deg: Float64Array) -> Float64Array:
        """Return x and y in meters, of shape (points, 2)."""
        east_deg = (longitude_deg - self.longitude_deg + 180) % 360 - 180
        return np.column_stack([east_deg, latitude_deg - self.latitude_deg]) * self._compute_meters_per_deg()

    def to_degrees(self, xy_m: Float64Array) -> tuple[Float64Array, Float64Array]:
        """Return the latitudes and longitudes of `xy_m`, which has shape (points, 2)."""
        east_deg, north_deg = (xy_m / self._compute_meters_per_deg()).T
        return self.latitude_deg + north_deg, (self.longitude_deg + east_deg + 180) % 360 - 180

    def _compute_meters_per_deg(self) -> Float64Array:
        latitude = np.radians(self.latitude_deg)
        curvature_term = 1 - _WGS84_ECCENTRICITY_SQUARED * np.sin(latitude) ** 2
        prime_vertical_radius_m = _WGS84_SEMI_MAJOR_AXIS_M / np.sqrt(curvature_term)
        meridional_radius_m = prime_vertical_radius_m * (1 - _WGS84_ECCENTRICITY_SQUARED) / curvature_term
        return np.radians([prime_vertical_radius_m * np.cos(latitude), meridional_radius_m])


@dataclass(frozen=True)
class Points:
    """Positions on a site.

    Attributes
    ----------
    xy_m
        Coordinates in meters, of shape (points, 2). They are NaN in a room that has no coordinates.
    zone
        Indices into `zones`, of shape (points,).
    zones
        The site's distinct combinations of building, floor and room.
    """

    xy_m: Float64Array
    zone: IndexArray
    zones: tuple[Zone, ...] = (Zone(),)

    @classmethod
    def from_xy(cls, xy_m: Float64Array) -> Self:
        """Create points in one unnamed zone from coordinates in meters, of shape (points, 2)."""
        return cls(np.asarray(xy_m, np.float64), np.zeros(len(xy_m), np.int32))

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        """Concatenate `batches`, which must have the same zones."""
        return cls(
            np.vstack([batch.xy_m for batch in batches]),
            np.concatenate([batch.zone for batch in batches]),
            batches[0].zones,
        )

    def __len__(self) -> int:
        return len(self.zone)

    def __getitem__(self, rows: RowSelector) -> Self:
        return replace(self, xy_m=self.xy_m[rows], zone=self.zone[rows])

    def find_unique(self) -> tuple[Self, IndexArray]:
        """Return the unique positions, sorted by zone, and each point's index among them."""
        keys = np.array([*np.where(np.isnan(self.xy_m), 0, self.xy_m).T[::-1], self.zone])
        # Scans at one position are usually consecutive, so only the first of each run is sorted.
        is_run_start = _find_column_changes(keys)
        runs = is_run_start.nonzero()[0]
        order = runs[np.lexsort(keys.take(runs, 1))]
        is_new = _find_column_changes(keys.take(order, 1))
        position_index = np.empty(len(self), np.intp)
        position_index[order] = is_new.cumsum() - 1
        return self[order[is_new]], position_index[runs][is_run_start.cumsum() - 1]

    def find_nearest(self, queries: "Points", count: int) -> tuple[Float64Array, IndexArray]:
        """Return the distances and indices of the `count` nearest points in each query's zone.

        Both have shape (queries, count). The distance is infinite where the zone has too few points.
        """
        from scipy.spatial import KDTree

        training_xyz, query_xyz = (
            np.column_stack([points.xy_m, points.zone * _ZONE_SEPARATION_M]) for points in (self, queries)
        )
        distance_m, index = KDTree(training_xyz).query(
            query_xyz, range(1, count + 1), distance_upper_bound=_ZONE_SEPARATION_M / 2
        )
        return np.asarray(distance_m), np.asarray(index)

    def compute_spacing_m(self) -> float:
        """Return the median distance from a point to its two nearest neighbors. The points must be unique."""
        distance_m = self.find_nearest(self, 3)[0][:, 1:]
        return float(np.median(distance_m[np.isfinite(distance_m)])) if np.isfinite(distance_m).any() else 1.0

    def __repr__(self) -> str:
        zones = f", {len(self.zones):,} zones" if len(self.zones) > 1 else ""
        return f"<Points: {len(self):,} points{zones}>"


@dataclass(frozen=True)
class Scans:
    """Signal strengths without positions, from `read_scans` or `Scans.from_dense`.

    Attributes
    ----------
    transmitters
        The transmitters' names, in column order.
    rssi_matrix
        RSSI in dBm as a sparse array of shape (scans, transmitters). `to_dense` returns it as a dense array.
    time_s
        Timestamps of shape (scans,), or None.
    device
        Device names of shape (scans,), or None.
    """

    transmitters: tuple[str, ...]
    rssi_matrix: RssiMatrix
    time_s: Float64Array | None = None
    device: NDArray[np.str_] | None = None

    @classmethod
    def from_dense(cls, transmitters: Sequence[str], rssi_dbm: NDArray[np.floating[Any]], **metadata: Any) -> Self:
        """Create scans from RSSI in dBm of shape (scans, transmitters), in which NaN means not detected."""
        return cls(tuple(transmitters), csr_array(np.nan_to_num(np.asarray(rssi_dbm, np.float32))), **metadata)

    def __len__(self) -> int:
        return int(self.rssi_matrix.shape[0])

    def __getitem__(self, rows: RowSelector) -> Self:
        time_s = None if self.time_s is None else self.time_s[rows]
        device = None if self.device is None else self.device[rows]
        return replace(self, rssi_matrix=self.rssi_matrix[rows], time_s=time_s, device=device)

    def to_dense(self) -> NDArray[np.float32]:
        """Return RSSI in dBm of shape (scans, transmitters), in which NaN means not detected."""
        rssi_dbm = self.rssi_matrix.toarray()
        return np.where(rssi_dbm == 0, np.float32(np.nan), rssi_dbm)

    def __repr__(self) -> str:
        return f"<Scans: {len(self):,} scans, {len(self.transmitters):,} transmitters>"


@dataclass(frozen=True)
class Survey:
    """Scans with known positions, from `read_survey`. A position may repeat, and a scan may be empty.

    Attributes
    ----------
    points
        The position of each scan.
    scans
        The signal strengths.
    frequency_hz
        Carrier frequencies of shape (transmitters,), with NaN for unknown; or None.
    origin
        The WGS 84 position of x = y = 0, if the survey was in latitude and longitude.
    simulated
        Whether the survey is from a simulator.
    carried_transmitters
        The transmitters that moved with the surveyor. The locator ignores them.
    """

    points: Points
    scans: Scans
    frequency_hz: Float64Array | None = None
    origin: Origin | None = None
    simulated: bool = False
    carried_transmitters: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, rows: RowSelector) -> Self:
        return replace(self, points=self.points[rows], scans=self.scans[rows])

    @property
    def has_coordinates(self) -> bool:
        """Whether the positions have coordinates, and are not only rooms."""
        return not np.isnan(self.points.xy_m).all()

    @property
    def fixed_transmitters(self) -> tuple[str, ...]:
        """The names of the transmitters that are not in `carried_transmitters`."""
        return tuple(name for name in self.scans.transmitters if name not in self.carried_transmitters)

    def drop_carried_readings(self) -> Self:
        """Return the survey with the same columns, but no readings of `carried_transmitters`."""
        if not self.carried_transmitters:
            return self
        is_carried = np.isin(self.scans.transmitters, self.carried_transmitters)
        rssi_matrix = self.align_readings(self.scans.rssi_matrix, np.where(is_carried, -1, np.arange(len(is_carried))))
        return replace(self, scans=replace(self.scans, rssi_matrix=rssi_matrix))

    def check_sufficient(self, name: str) -> None:
        """Raise `InputError` if the survey is insufficient for a map. `name` identifies it in the message."""
        if not self.scans.rssi_matrix.nnz:
            raise InputError(f"{name}: no transmitter was detected at any position")
        if self.has_coordinates and not np.isfinite(self.points.xy_m).all():
            raise InputError(f"{name}: some points have coordinates and some do not")
        min_count, kind = (3, "positions") if self.has_coordinates else (2, "rooms")
        sample = self.points[:: len(self) // 8 + 1]  # almost always sufficient, and faster
        if len(sample.find_unique()[0]) < min_count and (count := len(self.points.find_unique()[0])) < min_count:
            raise InputError(f"{name}: a survey needs at least {min_count} different {kind}, and this has {count}")

    def merge_transmitter_aliases(self) -> Self:
        """Return the survey with one column per transmitter key, under its first name. Duplicates are averaged."""
        keys = [make_transmitter_key(name) for name in self.scans.transmitters]
        index_by_key = {key: index for index, key in enumerate(dict.fromkeys(keys))}
        if len(index_by_key) == len(keys):
            return self
        column = np.array([index_by_key[key] for key in keys], np.int32)
        first_columns = np.unique(column, return_index=True)[1]
        readings = self.scans.rssi_matrix.tocoo()
        indices = (readings.row, column[readings.col])
        shape = (len(self), len(first_columns))
        rssi_matrix = coo_array((readings.data, indices), shape).tocsr()
        rssi_matrix.data /= coo_array((np.ones_like(readings.data), indices), shape).tocsr().data
        names = tuple(self.scans.transmitters[index] for index in first_columns)
        frequency_hz = None
        if self.frequency_hz is not None:
            frequency_hz = np.full(len(names), np.nan)
            np.fmax.at(frequency_hz, column, self.frequency_hz)
        return replace(
            self,
            scans=replace(self.scans, transmitters=names, rssi_matrix=as_rssi_matrix(rssi_matrix)),
            frequency_hz=frequency_hz,
        )

    def drop_scan_metadata(self) -> Self:
        """Return the survey without timestamps and device names, which a map does not store."""
        return replace(self, scans=Scans(self.scans.transmitters, as_rssi_matrix(self.scans.rssi_matrix)))

    def align_readings(self, rssi_matrix: RssiMatrix, columns: IndexArray | None = None) -> RssiMatrix:
        """Return the readings of the transmitters that this survey detected, in the survey's columns.

        `columns` maps each column of `rssi_matrix` to a survey column, or to -1. None means that they are identical.
        """
        column = rssi_matrix.indices if columns is None else columns[rssi_matrix.indices]
        is_retained = self._is_detected[column] & np.isfinite(rssi_matrix.data) & (rssi_matrix.data != 0)
        row_offsets = np.append(0, is_retained.cumsum())[rssi_matrix.indptr]
        shape = rssi_matrix.shape[0], len(self.scans.transmitters)
        return as_rssi_matrix(csr_array((rssi_matrix.data[is_retained], column[is_retained], row_offsets), shape))

    @cached_property
    def _is_detected(self) -> NDArray[np.bool_]:
        """Whether each transmitter has a reading, followed by False for column -1."""
        return np.bincount(self.scans.rssi_matrix.indices, minlength=len(self.scans.transmitters) + 1) > 0

    def __repr__(self) -> str:
        counts = f"{len(self):,} scans, {len(self.scans.transmitters):,} transmitters"
        if len(self.points.zones) > 1:
            counts += f", {len(self.points.zones):,} zones"
        return f"<Survey: {counts}{', simulated' * self.simulated}>"
