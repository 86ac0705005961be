"""Limits on sensor networks, their recordings and their trackers."""

from dataclasses import replace
from functools import partial
from itertools import islice, permutations

import numpy as np
from grpc import StatusCode

from radioscape._core.archive import pack_archive, unpack_archive
from radioscape._core.csv_output import write_csv
from radioscape.rpc.tracking import MAX_POLYGON_ZONES, MAX_UNPACKED_BYTES, MAX_ZONE_VERTICES
from radioscape.tracking.calibration import calibrate
from radioscape.tracking.calibration_checks import FRAME_PERIOD_RANGE_S, SITE_SIZE_RANGE_M
from radioscape.tracking.conversion import build_link_columns, build_node_columns, build_position_columns
from radioscape.tracking.evaluation import MAX_GROUND_TRUTH_PEOPLE
from radioscape.tracking.links import MAX_LINKS, MAX_NODES, MAX_RSSI_VALUES, Frames, Link, Nodes, Positions
from radioscape.tracking.simulator import simulate_site
from radioscape.tracking.tracker import MAX_BYTES as MAX_TRACKER_BYTES
from radioscape.tracking.tracker import MAX_CELLS, MAX_TABLE_ENTRIES
from radioscape_services.storage.networks import TRACKERS
from radioscape_services.tracker.calibration import MAX_STANDS
from tools.testing.limits.registry import MIB, command_case, open_zip, server_case, write_file, write_zip_member

SITE = "hall"


def simulate_network(node_count=6):
    """Return the nodes and the empty-site frames."""
    rng = np.random.default_rng(0)
    site = simulate_site(rng, nodes=node_count)
    return site.nodes, site.record(*site.empty(6), rng)


def generate_links(nodes, link_count):
    links = (Link(*pair, str(channel)) for channel in range(link_count) for pair in permutations(nodes.names, 2))
    return tuple(islice(links, link_count))


def build_constant_frames(links, frame_count):
    return Frames(links, np.arange(frame_count) / 2, np.full((frame_count, len(links)), -50, np.float32))


def prepare_calibration(directory, nodes, empty_frames):
    nodes_path = directory / "nodes.csv"
    empty_path = directory / "empty.csv"
    write_csv(build_node_columns(nodes), nodes_path)
    write_csv(build_link_columns(empty_frames), empty_path)
    return ["track", "calibrate", "--nodes", nodes_path, "--empty", empty_path, "-o", directory / "room.tracker"]


def prepare_tracker_plot(directory, **metadata_overrides):
    with unpack_archive(calibrate(*simulate_network()).to_bytes(), "tracker", 1, "") as (metadata, arrays):
        path = write_file(directory / "room.tracker", pack_archive("tracker", 1, metadata | metadata_overrides, arrays))
    return ["track", "plot", path, "-o", directory / "room.png"]


@command_case(MAX_NODES)
def violate_node_count_limit(directory):
    names = tuple(map(str, range(1, MAX_NODES + 2)))
    nodes = Nodes(names, np.random.default_rng(0).uniform(0, 9, (len(names), 2)))
    return prepare_calibration(directory, nodes, simulate_network()[1])


@command_case(MAX_LINKS, is_slow=True)
def violate_link_count_limit(directory):
    nodes = simulate_network(34)[0]
    return prepare_calibration(directory, nodes, build_constant_frames(generate_links(nodes, MAX_LINKS + 1), 10))


@command_case(SITE_SIZE_RANGE_M[1])
def violate_network_extent_limit(directory):
    nodes, frames = simulate_network()
    return prepare_calibration(directory, replace(nodes, xy_m=nodes.xy_m * 1000), frames)


@command_case(FRAME_PERIOD_RANGE_S[0])
def violate_frame_rate_limit(directory):
    nodes, frames = simulate_network()
    return prepare_calibration(directory, nodes, replace(frames, time_s=frames.time_s / 1e5))


@server_case(MAX_RSSI_VALUES, is_slow=True)
def violate_walk_value_count_limit(server):
    nodes, frames = simulate_network(28)
    walk_frames = build_constant_frames(frames.links, MAX_RSSI_VALUES // len(frames.links) + 1)
    positions = Positions(np.zeros(1), np.ones((1, 2)))
    return partial(server.client.tracking.calibrate, SITE, nodes, frames, walk_frames, positions)


@server_case(MAX_UNPACKED_BYTES // MIB, is_slow=True)
def violate_calibration_upload_size_limit(server):
    nodes, frames = simulate_network(28)
    frames = build_constant_frames(frames.links, MAX_UNPACKED_BYTES // 4 // len(frames.links) + 1)
    return partial(server.client.tracking.calibrate, SITE, nodes, frames)


@command_case(MAX_GROUND_TRUTH_PEOPLE)
def violate_simultaneous_person_count_limit(directory):
    time_s = np.append(np.zeros(50_000), np.arange(50_000.0))
    path = directory / "positions.csv"
    write_csv(build_position_columns(Positions(time_s, np.ones((len(time_s), 2)))), path)
    command = prepare_calibration(directory, *simulate_network())
    return [*command, "--walk", directory / "empty.csv", "--positions", path]


@command_case(MAX_TRACKER_BYTES // MIB, is_slow=True)
def violate_tracker_uncompressed_size_limit(directory):
    command = prepare_tracker_plot(directory)
    with open_zip(directory / "room.tracker", "a") as archive:
        write_zip_member(archive, "padding.npy", MAX_TRACKER_BYTES)
    return command


@command_case(MAX_CELLS)
def violate_tracker_cell_count_limit(directory):
    return prepare_tracker_plot(directory, grid={"x_m": 0, "y_m": 0, "cell_m": 0.1, "columns": 10**4, "rows": 10**4})


@command_case(MAX_TABLE_ENTRIES)
def violate_tracker_table_size_limit(directory):
    grid = {"x_m": 0, "y_m": 0, "cell_m": 0.1, "columns": 64, "rows": 64}
    return prepare_tracker_plot(directory, grid=grid, links=generate_links(simulate_network()[0], MAX_LINKS))


@server_case(TRACKERS.max_bytes // MIB, StatusCode.RESOURCE_EXHAUSTED, is_slow=True)
def violate_tracker_upload_size_limit(server):
    tracker = calibrate(*simulate_network())
    noise = np.random.default_rng(0).integers(0, 256, TRACKERS.max_bytes, np.uint8)
    return partial(server.client.tracking.upload, SITE, replace(tracker, report=replace(tracker.report, blind=noise)))


@server_case(MAX_LINKS)
def violate_streamed_link_count_limit(server):
    nodes = simulate_network()[0]
    frames = build_constant_frames(generate_links(nodes, MAX_LINKS + 1), 1)
    return partial(server.client.tracking.send_links, SITE, nodes, [frames])


@server_case(MAX_STANDS)
def violate_calibration_point_count_limit(server):
    return partial(server.client.tracking.calibrate_recorded, SITE, (0, 1), None, [(2, 3, 0, 0)] * 10**4)


@server_case(MAX_POLYGON_ZONES)
def violate_zone_count_limit(server):
    zones = {str(index): np.eye(3, 2) for index in range(MAX_POLYGON_ZONES + 1)}
    return partial(server.client.tracking.set_zones, SITE, zones)


@server_case(MAX_ZONE_VERTICES)
def violate_zone_vertex_count_limit(server):
    vertices = np.random.default_rng(0).random((MAX_ZONE_VERTICES + 1, 2))
    return partial(server.client.tracking.set_zones, SITE, {"desk": vertices})


@command_case(MAX_RSSI_VALUES)
def violate_simulated_value_count_limit(directory):
    return ["track", "simulate", directory / SITE, "--nodes", 64, "--channels", 16, "--duration", "24h"]
