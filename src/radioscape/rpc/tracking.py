"""Conversion between tracking types and protobuf messages, and the archive in which calibration input is uploaded."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from radioscape._core import archive
from radioscape._core.arrays import Float32Array, Float64Array
from radioscape.errors import InputError
from radioscape.rpc.common import decode_array, encode_array
from radioscape.tracking.links import MAX_LINKS, MAX_NODES, Frames, Grid, Link, Nodes, Positions
from radioscape.tracking.results import Moment, Person
from radioscape.tracking.zones import validate_zones
from radioscape.v1 import tracking_pb2 as messages

MAX_POLYGON_ZONES = 64
MAX_ZONE_VERTICES = 256
MAX_UNPACKED_BYTES = 2**28
_MAX_NAME_LENGTH = 64  # bytes for a node, characters for a zone
_MAX_CHANNEL_NAME_BYTES = 16
_VALUES_PER_BATCH = 2**16
_ARCHIVE_KIND = "set of recordings"
_FORMAT_VERSION = 1


def encode_nodes(nodes: Nodes) -> list[messages.Node]:
    rows = zip(nodes.names, nodes.xy_m.tolist(), strict=True)
    return [messages.Node(name=name, x_m=x_m, y_m=y_m) for name, (x_m, y_m) in rows]


def decode_nodes(node_messages: Sequence[messages.Node]) -> Nodes:
    nodes = Nodes(
        tuple(node.name for node in node_messages), np.array([(node.x_m, node.y_m) for node in node_messages])
    )
    check_nodes(nodes)
    return nodes


def check_nodes(nodes: Nodes) -> None:
    if not 2 <= len(nodes.names) <= MAX_NODES:
        raise InputError(f"a site on a server must have 2 to {MAX_NODES} nodes, got {len(nodes.names)}")
    if not all(1 <= len(name.encode()) <= _MAX_NAME_LENGTH for name in nodes.names):
        raise InputError(f"a node name must be 1 to {_MAX_NAME_LENGTH} bytes")
    if len(set(nodes.names)) < len(nodes.names):
        raise InputError(f"duplicate node name {max(nodes.names, key=nodes.names.count)!r}")
    if not np.isfinite(nodes.xy_m).all():
        raise InputError("x_m and y_m of each node must be finite")


def encode_links(links: Iterable[Link]) -> messages.Links:
    return messages.Links(
        links=[messages.Link(sender=link.sender, receiver=link.receiver, channel=link.channel) for link in links]
    )


def decode_links(message: messages.Links) -> tuple[Link, ...]:
    if len(message.links) > MAX_LINKS:
        raise InputError(f"a frame on a server must have at most {MAX_LINKS:,} links, got {len(message.links):,}")
    links = tuple(Link(link.sender, link.receiver, link.channel) for link in message.links)
    if any(len(link.channel.encode()) > _MAX_CHANNEL_NAME_BYTES for link in links):
        raise InputError(f"a channel name must be at most {_MAX_CHANNEL_NAME_BYTES} bytes")
    if len(set(links)) < len(links):
        raise InputError("links contains a duplicate link")
    return links


def encode_frame_batches(frames: Frames, max_frames: int, start_frame: int = 0) -> Iterator[messages.FrameBatch]:
    batch_size = min(_VALUES_PER_BATCH // (len(frames.links) + 1) + 1, max_frames)
    for start in range(0, len(frames), batch_size):
        yield messages.FrameBatch(
            start_frame=start_frame + start,
            time_s=frames.time_s[start : start + batch_size].tolist(),
            rssi_dbm=encode_array(frames.rssi_dbm[start : start + batch_size], "<f4"),
            simulated=frames.simulated,
        )


def decode_frames(batch: messages.FrameBatch, links: tuple[Link, ...] | None) -> Frames:
    if links is None:
        raise InputError("links must come before frames")
    time_s = np.array(batch.time_s[:], np.float64)
    rssi_dbm = decode_array(batch.rssi_dbm, "<f4")
    if len(rssi_dbm) != len(time_s) * len(links):
        raise InputError(f"rssi_dbm must have {len(time_s)} frames x {len(links)} links values, got {len(rssi_dbm)}")
    if np.isinf(rssi_dbm).any() or not np.isfinite(time_s).all():
        raise InputError("time_s must be finite, and rssi_dbm must be finite or NaN")
    return Frames(links, time_s, rssi_dbm.reshape(len(time_s), len(links)), batch.simulated)


def encode_grid(grid: Grid) -> messages.Grid:
    return messages.Grid(x_m=grid.x_m, y_m=grid.y_m, cell_m=grid.cell_m, columns=grid.columns, rows=grid.rows)


def encode_cell_map(message: messages.CellMap, values: Float32Array, is_exact: bool) -> None:
    """Write `values` to `message`, as float32 if `is_exact`, otherwise quantized to 8 bits of the peak."""
    peak = float(values.max())
    message.peak = peak
    if is_exact:
        message.exact = encode_array(values, "<f4")
    else:
        message.levels = encode_array(values * (255 / max(peak, 1e-30)) + 0.5, "u1")


def decode_cell_map(message: messages.CellMap, grid: messages.Grid) -> Float32Array:
    """Return the cell values, of shape (rows, columns). All are NaN if the map was omitted."""
    exact_bytes = message.exact
    if not (exact_bytes or message.levels):
        return np.full((grid.rows, grid.columns), np.nan, np.float32)
    values = (
        decode_array(exact_bytes, "<f4") if exact_bytes else decode_array(message.levels, "u1") * (message.peak / 255)
    )
    return values.astype(np.float32, copy=False).reshape(grid.rows, grid.columns)


def encode_moment(moment: Moment, is_exact: bool) -> messages.Moment:
    """Encode `moment`, building submessages in place because the constructor would copy them."""
    message = messages.Moment(time_s=moment.time_s, dead_nodes=moment.dead_nodes or None)
    for track, x_m, y_m in moment.people:
        message.people.add(track=track, x_m=x_m, y_m=y_m)
    encode_cell_map(message.probability, moment.probability, is_exact)
    return message


def decode_moment(message: messages.Moment, grid: messages.Grid) -> Moment:
    # Slicing a repeated field is much faster than iterating over it.
    people = tuple([Person(person.track, person.x_m, person.y_m) for person in message.people[:]])
    return Moment(message.time_s, people, decode_cell_map(message.probability, grid), tuple(message.dead_nodes[:]))


def encode_polygons(zones: Mapping[str, ArrayLike]) -> list[messages.PolygonZone]:
    return [
        messages.PolygonZone(name=name, x_m=vertices_m[:, 0].tolist(), y_m=vertices_m[:, 1].tolist())
        for name, vertices_m in validate_zones(zones).items()
    ]


def decode_polygons(zones: Sequence[messages.PolygonZone]) -> dict[str, Float64Array]:
    if len(zones) > MAX_POLYGON_ZONES or len({zone.name for zone in zones}) < len(zones):
        raise InputError(f"a site must have at most {MAX_POLYGON_ZONES} zones, with unique names")
    for zone in zones:
        if not (1 <= len(zone.name) <= _MAX_NAME_LENGTH and zone.name.isprintable()):
            raise InputError(f"a zone name must be 1 to {_MAX_NAME_LENGTH} printable characters")
        if not len(zone.x_m) == len(zone.y_m) <= MAX_ZONE_VERTICES:
            raise InputError(
                f"x_m and y_m of the zone {zone.name!r} must have equal lengths of at most {MAX_ZONE_VERTICES},"
                f" got {len(zone.x_m)} and {len(zone.y_m)}"
            )
    return validate_zones({zone.name: np.column_stack([zone.x_m[:], zone.y_m[:]]) for zone in zones})


class CalibrationInput(NamedTuple):
    nodes: Nodes
    empty: Frames
    walk: Frames | None = None
    positions: Positions | None = None


def encode_calibration_input(calibration_input: CalibrationInput) -> bytes:
    """Serialize the input, preserving dtypes and order so that the decoded input gives the same tracker."""
    metadata: dict[str, Any] = {"nodes": calibration_input.nodes.names}
    arrays: archive.NamedArrays = {"nodes/xy_m": calibration_input.nodes.xy_m}
    for name, frames in (("empty", calibration_input.empty), ("walk", calibration_input.walk)):
        if frames is not None:
            metadata[name] = {"links": frames.links, "simulated": bool(frames.simulated)}
            arrays |= archive.add_prefix(name, {"time_s": frames.time_s, "rssi_dbm": frames.rssi_dbm})
    if calibration_input.positions is not None:
        arrays |= {
            "positions/time_s": calibration_input.positions.time_s,
            "positions/xy_m": calibration_input.positions.xy_m,
        }
    return archive.pack_archive(_ARCHIVE_KIND, _FORMAT_VERSION, metadata, arrays)


def decode_calibration_input(data: bytes) -> CalibrationInput:
    """Validate and decode the untrusted `data`."""
    with archive.unpack_archive(data, _ARCHIVE_KIND, _FORMAT_VERSION, "the upload", MAX_UNPACKED_BYTES) as (
        metadata,
        arrays,
    ):

        def read_array(name: str, dtype: DTypeLike, *shape: int) -> Any:
            if arrays[name].shape != shape:
                raise ValueError(f"{name} must have shape {shape}, got {arrays[name].shape}")
            return arrays[name].astype(dtype, casting="same_kind", copy=False)

        def read_time_series(name: str, array_name: str, dtype: DTypeLike, column_count: int) -> tuple[Any, Any]:
            row_count = len(arrays[f"{name}/time_s"])
            return read_array(f"{name}/time_s", float, row_count), read_array(
                f"{name}/{array_name}", dtype, row_count, column_count
            )

        def read_frames(name: str) -> Frames:
            links = decode_links(encode_links(Link(*link) for link in metadata[name]["links"]))
            return Frames(
                links, *read_time_series(name, "rssi_dbm", np.float32, len(links)), bool(metadata[name]["simulated"])
            )

        nodes = Nodes(tuple(metadata["nodes"]), read_array("nodes/xy_m", float, len(metadata["nodes"]), 2))
        check_nodes(nodes)
        positions = (
            Positions(*read_time_series("positions", "xy_m", float, 2)) if "positions/time_s" in arrays else None
        )
        return CalibrationInput(
            nodes, read_frames("empty"), read_frames("walk") if "walk" in metadata else None, positions
        )
