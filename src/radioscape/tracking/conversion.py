"""Conversion of table arguments to the tracking types, and of those types to output columns."""

from typing import TYPE_CHECKING

from radioscape._core.arrays import Float64Array
from radioscape._core.csv_output import OutputColumn
from radioscape.tracking.links import Frames, Nodes, Positions

if TYPE_CHECKING:
    from radioscape.tables import TableInput
    from radioscape.tracking.results import Tracks


def convert_to_nodes(nodes: "Nodes | TableInput") -> Nodes:
    """Return `Nodes` unchanged, or read a table. pandas is imported only for a table."""
    if isinstance(nodes, Nodes):
        return nodes
    from radioscape.tables import check_table_input
    from radioscape.tracking.reading import read_nodes

    check_table_input(nodes, "nodes", "Nodes")
    return read_nodes(nodes)


def convert_to_frames(frames: "Frames | TableInput", nodes: Nodes, parameter_name: str) -> Frames:
    """Return `Frames` unchanged, or read a table of the links between `nodes`."""
    if isinstance(frames, Frames):
        return frames
    from radioscape.tables import check_table_input
    from radioscape.tracking.reading import read_links

    check_table_input(frames, parameter_name, "Frames")
    return read_links(frames, nodes)


def convert_to_positions(positions: "Positions | TableInput") -> Positions:
    """Return `Positions` unchanged, or read a table."""
    if isinstance(positions, Positions):
        return positions
    from radioscape.tables import check_table_input
    from radioscape.tracking.reading import read_positions

    check_table_input(positions, "positions", "Positions")
    return read_positions(positions)


def build_time_column(time_s: Float64Array) -> OutputColumn:
    return OutputColumn("time_s", time_s, 6)


def _build_xy_columns(xy_m: Float64Array) -> list[OutputColumn]:
    return [OutputColumn("x_m", xy_m[:, 0], 3), OutputColumn("y_m", xy_m[:, 1], 3)]


def build_node_columns(nodes: Nodes) -> list[OutputColumn]:
    return [OutputColumn("node", nodes.names), *_build_xy_columns(nodes.xy_m)]


def build_link_columns(frames: Frames) -> list[OutputColumn]:
    link_series = zip(frames.links, frames.rssi_dbm.T, strict=True)
    return [build_time_column(frames.time_s), *(OutputColumn(str(link), rssi_dbm, 0) for link, rssi_dbm in link_series)]


def build_position_columns(positions: Positions) -> list[OutputColumn]:
    return [build_time_column(positions.time_s), *_build_xy_columns(positions.xy_m)]


def build_track_columns(tracks: "Tracks") -> list[OutputColumn]:
    return [build_time_column(tracks.time_s), OutputColumn("track", tracks.track, 0), *_build_xy_columns(tracks.xy_m)]
