"""Readers of the tables of nodes, ground-truth positions and waypoints."""

from typing import Unpack

import numpy as np
from numpy.typing import NDArray

from radioscape._core.arrays import Float64Array, IndexArray
from radioscape.tables import TIME_KEYS, Table, TableInput, TableOptions, parse_times_s
from radioscape.tables.table import group_by, make_name_key
from radioscape.tracking.links import Nodes, Positions
from radioscape.tracking.reading.packets import read_position_table, read_xy_m

MAX_WAYPOINT_PEOPLE = 100
_NODE_KEYS = ("node", "nodeid", "nodename", "id", "name", "sensor", "sensorid")
_MIN_NODES = 3


def read_positions(path: TableInput, **options: Unpack[TableOptions]) -> Positions:
    """Read the known positions of people.

    Parameters
    ----------
    path
        A table or DataFrame with the columns `time_s`, `x_m` and `y_m`: one row per person per timestamp.
        Empty coordinates mean that the site is empty.
    **options
        `decimal` and `time_format`: see `radioscape.tables.TableOptions`.

    Returns
    -------
    Positions
    """
    return parse_positions(read_position_table(path, TIME_KEYS, options))


def parse_positions(table: Table) -> Positions:
    positions = Positions(
        parse_times_s(table, table.require_column("time_s", *TIME_KEYS)), read_xy_m(table, required=False)
    )
    if not len(table):
        raise table.make_error("it has no rows below the header")
    return positions


def read_nodes(path: TableInput, **options: Unpack[TableOptions]) -> Nodes:
    """Read the nodes of a sensor network.

    Parameters
    ----------
    path
        A table or DataFrame with the columns `node`, `x_m` and `y_m`, and at least three rows.
    **options
        `decimal` and `time_format`: see `radioscape.tables.TableOptions`.

    Returns
    -------
    Nodes
    """
    table = read_position_table(path, _NODE_KEYS, options)
    column = table.require_column(*_NODE_KEYS)
    names = tuple(table.get_text(row, column) for row in range(len(table)))
    xy_m = read_xy_m(table, required=True)
    row_by_name: dict[str, int] = {}
    row_by_position: dict[tuple[float, ...], int] = {}
    for row, (name, position_m) in enumerate(zip(names, xy_m.round(3).tolist(), strict=True)):
        if not name:
            raise table.make_error("a node name is required", row, column)
        if ">" in name or "@" in name:
            raise table.make_error(
                "{cell} cannot be a node's name, since > and @ are separators in link names", row, column
            )
        if (first_row := row_by_name.setdefault(make_name_key(name), row)) != row:
            raise table.make_error(f"node {{cell}} is also in row {table.row_numbers[first_row]}", row, column)
        if (first_row := row_by_position.setdefault(tuple(position_m), row)) != row:
            raise table.make_error(f"node {{cell}} has the same position as node {names[first_row]!r}", row, column)
    if len(names) < _MIN_NODES:
        raise table.make_error(f"tracking needs at least {_MIN_NODES} nodes, and it lists {len(names)}")
    return Nodes(names, xy_m)


def read_waypoints(path: TableInput, frame_times_s: Float64Array, **options: Unpack[TableOptions]) -> Positions:
    """Read waypoints, and interpolate each person's position linearly at each frame.

    A person is absent between two waypoints with empty coordinates. A frame is omitted if any position is unknown:
    outside that person's waypoints, or between an empty waypoint and a filled one.

    Parameters
    ----------
    path
        A table or DataFrame with the columns `time_s`, `x_m`, `y_m` and optionally `person`.
    frame_times_s
        Timestamps of shape (frames,), such as `Frames.time_s`.
    **options
        `decimal` and `time_format`: see `radioscape.tables.TableOptions`.

    Returns
    -------
    Positions
    """
    table = read_position_table(path, TIME_KEYS, options)
    waypoints = parse_positions(table)
    frame_times_s = np.asarray(frame_times_s, np.float64)
    column = table.find_column("person", "track", "walker")
    person_indices = table.factorize_names(column)[1] if column else np.zeros(len(table), np.int32)
    if person_indices.max() >= MAX_WAYPOINT_PEOPLE:
        raise table.make_error(f"waypoints may be of at most {MAX_WAYPOINT_PEOPLE} people", column=column)
    is_increasing = (frame_times_s[1:] > frame_times_s[:-1]).all()
    times_s = frame_times_s if is_increasing else frame_times_s[group_by(frame_times_s)[0]]

    paths = [
        _interpolate_waypoints(table, waypoints, (person_indices == person_index).nonzero()[0], times_s)
        for person_index in range(person_indices.max() + 1)
    ]
    # (frames, people)
    position_m, is_selected, is_absent = (
        np.stack(arrays, 1) if arrays[1:] else arrays[0][:, None] for arrays in zip(*paths, strict=True)
    )
    is_labeled = (is_selected | is_absent).all(1, keepdims=True)
    is_selected[:, 0] |= is_absent.all(1)
    is_selected &= is_labeled
    if len(times_s) and not is_selected.any():
        qualifier = "every person's " * (len(paths) > 1)
        spans = f"their times are {_format_time_span(waypoints.time_s)}, and the links' {_format_time_span(times_s)}"
        raise table.make_error(f"no frame lies between {qualifier}waypoints: {spans}")
    position_m[is_absent] = complex(np.nan, np.nan)
    selected_times_s = np.broadcast_to(times_s[:, None], is_selected.shape)[is_selected]
    return Positions(selected_times_s, position_m[is_selected].view(np.float64).reshape(-1, 2))


def _interpolate_waypoints(
    table: Table, waypoints: Positions, rows: IndexArray, times_s: Float64Array
) -> tuple[NDArray[np.complex128], NDArray[np.bool_], NDArray[np.bool_]]:
    """Return one person's position as x + iy at each of `times_s`, and masks of known presence and known absence."""
    rows = rows[waypoints.time_s[rows].argsort(kind="stable")]
    waypoint_times_s = waypoints.time_s[rows]
    position_m = waypoints.xy_m.take(rows, 0).view(np.complex128)[:, 0]
    is_empty = np.isnan(position_m)
    position_m[is_empty] = 0
    is_conflict = (waypoint_times_s[1:] == waypoint_times_s[:-1]) & (
        (position_m[1:] != position_m[:-1]) | (is_empty[1:] != is_empty[:-1])
    )
    if is_conflict.any():
        message = "there are two positions at time {cell}; for several people, add a person column"
        raise table.make_error(message, int(rows[is_conflict.argmax() + 1]), table.require_column("time_s", *TIME_KEYS))
    is_in_range = (times_s >= waypoint_times_s[0]) & (times_s <= waypoint_times_s[-1])
    path_m = np.interp(times_s, waypoint_times_s, position_m)
    absent_fraction = np.interp(times_s, waypoint_times_s, is_empty) if is_empty.any() else 0
    return path_m, is_in_range & (absent_fraction == 0), is_in_range & (absent_fraction == 1)


def _format_time_span(times_s: Float64Array) -> str:
    return f"{times_s.min():.12g} to {times_s.max():.12g} s"
