"""Types and parsers that the readers share: packets, skip counters, RSSI values, names and coordinates."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from radioscape._core.arrays import Float32Array, Float64Array
from radioscape.errors import InputError
from radioscape.tables import (
    DBM,
    METERS,
    Table,
    TableColumn,
    TableInput,
    TableOptions,
    format_names,
    parse_number_matrix,
    parse_numbers,
    read_table,
)
from radioscape.tables.reader import MAX_CELLS
from radioscape.tables.table import NULL_VALUES, make_name_key
from radioscape.tables.values import MAX_COORDINATE_M, RSSI_SENTINELS, THERMAL_FLOOR_DBM
from radioscape.tracking.links import Frames, Link, Nodes

COUNTER_RANGE = 2**16
_LOSS_SENTINELS = np.array([*RSSI_SENTINELS, 128, -127, -128])
_MAX_RSSI_DBM = 20
_INVALID_RSSI_MESSAGE = "is not an RSSI in dBm; RSSI values are negative, and a lost packet is empty or 127"
_INTEGER_PATTERN = re.compile("[0-9]{1,100}")
_CHANNEL_PREFIX = re.compile(r"^ch(?:annel)? ?(?=[0-9])")
_X_KEYS = ("x", "xcoord", "xcoordinate", "posx", "xpos")
_Y_KEYS = ("y", "ycoord", "ycoordinate", "posy", "ypos")


class Packet(NamedTuple):
    """One measurement of one link, for `Assembler.add`.

    Attributes
    ----------
    link
        The sender, receiver and channel.
    time_s
        The timestamp in seconds, from any clock.
    rssi_dbm
        The RSSI in dBm, or NaN if the packet is known to be lost.
    counter
        An optional sequence number, which may wrap around or restart.
    """

    link: Link
    time_s: float
    rssi_dbm: float
    counter: int | None = None


@dataclass
class Tally:
    """Counters of the input that a source has skipped. `str` summarizes the nonzero ones.

    Attributes
    ----------
    unreadable
        Invalid lines, messages and runs of bytes.
    last_error
        The error message of the most recent of those.
    repeated
        Duplicates.
    late
        Packets that arrived too late to be ordered.
    retained
        Retained MQTT messages, which predate the subscription.
    overflowed
        Messages that were dropped because the receive queue was full.
    """

    unreadable: int = 0
    last_error: str = ""
    repeated: int = 0
    late: int = 0
    retained: int = 0
    overflowed: int = 0

    def record_error(self, error: object) -> None:
        """Count one unreadable input, and store the message of `error`."""
        self.unreadable += 1
        self.last_error = str(error)

    def __str__(self) -> str:
        counts = {
            f"unreadable (the last: {self.last_error})": self.unreadable,
            "repeated": self.repeated,
            "late": self.late,
            "retained": self.retained,
            "under overload": self.overflowed,
        }
        return ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)


def check_matrix_size(frame_count: int, link_count: int) -> None:
    """Raise InputError above `MAX_CELLS` values, which few packets can reach if only one of many links repeats."""
    if frame_count * link_count > MAX_CELLS:
        raise InputError(
            f"{frame_count:,} frames of {link_count:,} links are more than the {MAX_CELLS:,} cells allowed"
        )


def concatenate_frames(batches: Sequence[Frames]) -> Frames:
    """Concatenate `batches` in time, over the union of their links."""
    links = tuple(
        dict.fromkeys(link for batch_links in dict.fromkeys(batch.links for batch in batches) for link in batch_links)
    )
    check_matrix_size(sum(map(len, batches)), len(links))
    return Frames(
        links,
        np.concatenate([np.empty(0), *(batch.time_s for batch in batches)]),
        np.concatenate(
            [np.empty((0, len(links)), np.float32), *(batch.select_links(links).rssi_dbm for batch in batches)]
        ),
        any(batch.simulated for batch in batches),
    )


def parse_rssi_dbm(values: ArrayLike) -> Float32Array:
    """Return `values` with NaN for each loss sentinel. Raise InputError for any other value above the maximum RSSI."""
    rssi_dbm = _mask_sentinels(values)
    if (rssi_dbm > _MAX_RSSI_DBM).any():
        raise InputError(f"{np.nanmax(rssi_dbm):g} {_INVALID_RSSI_MESSAGE}")
    return rssi_dbm


def read_rssi_dbm(table: Table, columns: Sequence[TableColumn]) -> Float32Array:
    """Return the (rows, columns) RSSI. Cells are validated independently, so no row depends on a later one."""
    # The end of a node's name, as in `1 > N`, can look like a unit.
    columns = [column if column.name.endswith((")", "]")) else replace(column, unit="") for column in columns]
    rssi_dbm = np.empty((len(table), len(columns)), np.float32)
    for index, column in enumerate(columns):
        rssi_dbm[:, index] = _mask_sentinels(parse_numbers(table, column, DBM))
    if (is_invalid := rssi_dbm > _MAX_RSSI_DBM).any():
        row, column_index = np.argwhere(is_invalid)[0].tolist()
        raise table.make_error(f"{{cell}} {_INVALID_RSSI_MESSAGE}", row, columns[column_index])
    return rssi_dbm


def _mask_sentinels(values: ArrayLike) -> Float32Array:
    raw_values = np.asarray(values, np.float64)
    rssi_dbm = np.minimum(raw_values, 1e30)
    is_candidate = (raw_values >= 0) | (raw_values <= -127)  # a prefilter, because np.isin is slow
    if is_candidate.any():
        candidates = raw_values[is_candidate]
        rssi_dbm[is_candidate] = np.where(
            np.isin(candidates, _LOSS_SENTINELS) | (candidates < THERMAL_FLOOR_DBM), np.nan, rssi_dbm[is_candidate]
        )
    return rssi_dbm.astype(np.float32)


def normalize_channel_name(text: str) -> str:
    """Return the canonical form of a channel name, without a "ch" or "channel" prefix. A null value becomes empty."""
    return "" if (key := make_name_key(text)) in NULL_VALUES else make_name_key(_CHANNEL_PREFIX.sub("", key))


class NodeNames:
    """Resolves spelling variants of node names."""

    def __init__(self, nodes: Nodes) -> None:
        self._name_by_key = {make_name_key(name): name for name in nodes.names}

    def resolve_name(self, text: str) -> str:
        """Return the name in the nodes table that matches `text`. Raise InputError if there is none."""
        if (name := self._name_by_key.get(text) or self._name_by_key.get(make_name_key(text))) is None:
            raise InputError(
                f"node {format_names([text])} is unknown; the nodes are {format_names([*self._name_by_key.values()])}"
            )
        return name

    def get_transmission_order(self) -> list[str]:
        """Return the node order of formats without names: numeric if all names are integers, otherwise as listed."""
        keys = list(self._name_by_key)
        if all(map(_INTEGER_PATTERN.fullmatch, keys)):
            keys.sort(key=int)
        return [self._name_by_key[key] for key in keys]


def read_position_table(path: TableInput, other_keys: tuple[str, ...], options: TableOptions) -> Table:
    return read_table(path, (*other_keys, *_X_KEYS, *_Y_KEYS), has_sheet_option=False, **options).drop_empty_rows()


def read_xy_m(table: Table, required: bool) -> Float64Array:
    """Return the (rows, 2) coordinates of `table` in meters. A row must have both or, unless `required`, neither."""
    columns = table.require_column("x_m", *_X_KEYS), table.require_column("y_m", *_Y_KEYS)
    xy_m = parse_number_matrix(table, columns, METERS, required)
    if (is_out_of_range := (xy_m > MAX_COORDINATE_M) | (xy_m < -MAX_COORDINATE_M)).any():
        row, axis = np.argwhere(is_out_of_range)[0].tolist()
        raise table.make_error("{cell} is too large for a coordinate", row, columns[axis])
    is_x_missing, is_y_missing = np.isnan(xy_m).T
    if (is_incomplete := is_x_missing != is_y_missing).any():
        row = int(is_incomplete.argmax())
        raise table.make_error(
            "give both coordinates, or neither if nobody is there", row, columns[int(is_y_missing[row])]
        )
    return xy_m
