"""`radioscape track calibrate` and `track simulate`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from radioscape._core.filesystem import check_archive_output, check_output_path, check_simulation_output
from radioscape.errors import InputError
from radioscape_cli.messages import print_message
from radioscape_cli.options import (
    COORDINATE_M,
    FILE,
    FiniteFloatRange,
    check_choice,
    create_client,
    derive_name_from_path,
    duration_option,
    get_table_options,
    output_option,
    prefix_errors_with_paths,
    seed_option,
    server_option,
)
from radioscape_cli.track.options import TIME_S, ground_truth_options, read_ground_truth, select_ground_truth_file

if TYPE_CHECKING:
    from radioscape.tracking.links import Frames, Nodes, Positions

_WAYPOINT_STEP_S = 0.1
_MAX_WALK_DURATION_S = 4 * 3600
_SIMULATED_TABLE_NAMES = ("nodes", "empty", "walk", "walk_positions", "test", "test_positions")


@click.command("calibrate")
@click.option("--nodes", "nodes_file", metavar="FILE", help="A table of node,x_m,y_m.")
@click.option("--empty", "empty_file", metavar="LINKS", help="A recording of the unoccupied site.")
@click.option("--walk", "walk_file", metavar="LINKS", help="A recording of one person walking over the entire area.")
@ground_truth_options
@click.option(
    "--method", default="auto", show_default=True, metavar="NAME", help="auto, or reference for the baseline SVM."
)
@output_option("The file to write. Optional with a server.", required=False, metavar="TRACKER")
@click.option("--overwrite", is_flag=True, help="Replace an existing output even if it is not a tracker.")
@click.option("--picture", "plot_path", type=FILE, help="Plot links and blind areas in a PNG, PDF or SVG file.")
@click.option("--site", metavar="NAME", help="The site on the server.  [default: the output's or the nodes' stem]")
@click.option(
    "--empty-during",
    "empty_s",
    type=(TIME_S, TIME_S),
    metavar="START END",
    help="Use the server's stored frames of --site instead of files. The site was unoccupied between these times.",
)
@click.option(
    "--stand",
    "calibration_points",
    type=(TIME_S, TIME_S, COORDINATE_M, COORDINATE_M),
    multiple=True,
    metavar="START END X Y",
    help="With --empty-during: a person stood at this position during this interval. May be repeated.",
)
@server_option
def calibrate_command(
    nodes_file: str | None,
    empty_file: str | None,
    walk_file: str | None,
    positions_file: str | None,
    waypoints_file: str | None,
    method: str,
    output: Path | None,
    overwrite: bool,
    plot_path: Path | None,
    site: str | None,
    empty_s: tuple[float, float] | None,
    calibration_points: tuple[tuple[float, float, float, float], ...],
    server: str | None,
) -> None:
    """Calibrate a tracker for a site.

    A recording of the unoccupied site is sufficient. A walk with its positions improves accuracy. The command prints
    the expected error, weak links and blind areas.
    """
    ground_truth_path = select_ground_truth_file(positions_file, waypoints_file)
    are_waypoints = bool(waypoints_file)
    for is_invalid, error_message in (
        (not server and (site or empty_s), "--site and --empty-during need --server"),
        (empty_s and not site, "--empty-during needs --site"),
        (empty_s and (nodes_file or empty_file or walk_file), "--empty-during replaces --nodes, --empty and --walk"),
        (not empty_s and calibration_points, "--stand needs --empty-during"),
        (not empty_s and not (nodes_file and empty_file), "give --nodes and --empty"),
        (
            not empty_s and bool(walk_file) != bool(ground_truth_path),
            "give --walk together with --positions or --waypoints",
        ),
        (not (server or output), "give the file to write with --output"),
        (
            output and plot_path and output.resolve() == plot_path.resolve(),
            "--output and --picture must be different files",
        ),
    ):
        if is_invalid:
            raise click.UsageError(error_message)
    inputs = (nodes_file, empty_file, walk_file, ground_truth_path)
    if output:
        check_archive_output(output, "tracker", overwrite, inputs)
    if plot_path:
        from radioscape._core.plot_style import check_plot_path, save_figure
        from radioscape.tracking.plotting.site import PlotContext, draw_site

        check_plot_path(plot_path, inputs)

    from radioscape.tracking.calibration import METHODS, calibrate
    from radioscape_cli.track.source import describe_tracker, write_tracker

    check_choice(method, METHODS, "--method")
    site = site or derive_name_from_path(output or str(nodes_file))
    recordings = (
        _read_recordings(nodes_file, empty_file, walk_file, ground_truth_path, are_waypoints)
        if nodes_file and empty_file
        else None
    )
    if recordings and not server:
        with prefix_errors_with_paths([path for path in inputs if path]):
            tracker = calibrate(*recordings, method)
    else:
        tracking = create_client(server).tracking
        if recordings:
            stored_version = tracking.calibrate(site, *recordings, method)
        elif empty_s:
            positions = _read_recorded_ground_truth(ground_truth_path, are_waypoints) if ground_truth_path else None
            stored_version = tracking.calibrate_recorded(site, empty_s, positions, calibration_points, method)
        print_message(f"{site}@{stored_version.version} is active")
        tracker = tracking.download(site, stored_version.version)
    if output:
        write_tracker(tracker, output)
    click.echo(describe_tracker(tracker))
    if plot_path:
        save_figure(draw_site(PlotContext(tracker, output.name if output else site, tracker.simulated)), plot_path)
        print_message(f"wrote {plot_path}")


def _read_recordings(
    nodes_file: str, empty_file: str, walk_file: str | None, ground_truth_path: str | None, are_waypoints: bool
) -> "tuple[Nodes, Frames, Frames | None, Positions | None]":
    from radioscape.tracking.reading import read_links, read_nodes

    nodes = read_nodes(nodes_file, **get_table_options())
    empty = read_links(empty_file, nodes, **get_table_options())
    if not (walk_file and ground_truth_path):
        return nodes, empty, None, None
    walk = read_links(walk_file, nodes, **get_table_options())
    return nodes, empty, walk, read_ground_truth(ground_truth_path, are_waypoints, walk.time_s)


def _read_recorded_ground_truth(path: str, are_waypoints: bool) -> "Positions":
    """Read positions from `path`. Waypoints are interpolated densely, because only the server has the frame times."""
    import numpy as np

    from radioscape.tracking.reading import read_positions, read_waypoints

    points = read_positions(path, **get_table_options())
    if not are_waypoints:
        return points
    if np.ptp(points.time_s) > _MAX_WALK_DURATION_S:
        raise InputError(f"{path}: its waypoints span more than {_MAX_WALK_DURATION_S // 3600} hours")
    return read_waypoints(
        path, np.arange(points.time_s.min(), points.time_s.max(), _WAYPOINT_STEP_S), **get_table_options()
    )


@click.command("simulate", context_settings={"show_default": True})
@click.argument("output_directory", metavar="DIRECTORY", type=FILE)
@click.option(
    "--size", "size_m", type=FiniteFloatRange(1, 50), nargs=2, default=(5, 3), metavar="X Y", help="In metres."
)
@click.option("--nodes", "node_count", type=click.IntRange(3, 64), default=10)
@click.option("--channels", "channel_count", type=click.IntRange(1, 16), default=2)
@click.option(
    "--people",
    "person_count",
    type=click.IntRange(0, 10),
    default=2,
    help="People who enter and leave during the test.",
)
@duration_option("--duration", "100s", "1s", "24h", "The duration of the test recording.")
@click.option("--overwrite", is_flag=True, help="Replace existing files even if they are not simulated.")
@seed_option
def simulate_command(
    output_directory: Path,
    size_m: tuple[float, float],
    node_count: int,
    channel_count: int,
    person_count: int,
    duration_s: float,
    overwrite: bool,
    seed: int,
) -> None:
    """Write a simulated site's recordings into DIRECTORY.

    The files are nodes.csv, empty.csv, and walk.csv and test.csv with their positions.
    """
    import numpy as np

    from radioscape._core.csv_output import OutputColumn, write_csv
    from radioscape.tracking.conversion import build_link_columns, build_node_columns, build_position_columns
    from radioscape.tracking.links import MAX_RSSI_VALUES
    from radioscape.tracking.simulator import FRAME_S, convert_paths_to_positions, simulate_site

    rng = np.random.default_rng(seed)
    site = simulate_site(rng, size_m, node_count, channel_count)
    empty = site.empty()
    walk = site.generate_calibration_walk(empty[1][-1] + FRAME_S)
    test = next(site.wander(rng, person_count, round(duration_s / FRAME_S), walk[1][-1] + FRAME_S))
    if sum(len(time_s) for _, time_s in (empty, walk, test)) * len(site.links) > MAX_RSSI_VALUES:
        raise InputError(
            f"the site is too large to simulate: it exceeds {MAX_RSSI_VALUES:,} RSSI values;"
            " reduce --nodes, --channels, --size or --duration"
        )
    if not output_directory.is_dir():
        check_output_path(output_directory)
        if output_directory.exists():
            raise InputError(f"{output_directory}: it is a file, not a directory")
        output_directory.mkdir()
    for name in _SIMULATED_TABLE_NAMES:
        check_simulation_output(output_directory / f"{name}.csv", overwrite)

    tables = {"nodes": build_node_columns(site.nodes)}
    for name, (paths, time_s) in (("empty", empty), ("walk", walk), ("test", test)):
        tables[name] = build_link_columns(site.record(paths, time_s, rng))
        tables[f"{name}_positions"] = build_position_columns(convert_paths_to_positions(paths, time_s))
    for name in _SIMULATED_TABLE_NAMES:
        simulated_column = OutputColumn("simulated", ["true"] * len(tables[name][0].values))
        write_csv([*tables[name], simulated_column], output_directory / f"{name}.csv")
    file_names = ", ".join(f"{name}.csv" for name in _SIMULATED_TABLE_NAMES)
    print_message(f"wrote a simulated site in {output_directory}: {file_names}")
