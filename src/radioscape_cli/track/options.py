"""Options that several of the track commands share."""

from typing import TYPE_CHECKING

import click

from radioscape_cli.options import Command, FiniteFloatRange, get_table_options, table_options

if TYPE_CHECKING:
    from radioscape._core.arrays import Float64Array
    from radioscape.tracking.links import Positions

TIME_S = FiniteFloatRange(-1e15, 1e15)

tracker_argument = click.argument("tracker_name", metavar="TRACKER")


def ground_truth_options(command: Command) -> Command:
    """Add `positions_file` and `waypoints_file`, and `table_options`."""
    for name, help_text in (
        ("waypoints", "Timestamped points of a walk at constant speed, instead of --positions."),
        ("positions", "The true positions of people: a table of time_s,x_m,y_m."),
    ):
        command = click.option(f"--{name}", f"{name}_file", metavar="FILE", help=help_text)(command)
    return table_options(command)


def select_ground_truth_file(positions_file: str | None, waypoints_file: str | None) -> str | None:
    if positions_file and waypoints_file:
        raise click.UsageError("give --positions or --waypoints, not both")
    return positions_file or waypoints_file


def read_ground_truth(path: str, are_waypoints: bool, frame_times_s: "Float64Array") -> "Positions":
    from radioscape.tracking.reading import read_positions, read_waypoints

    return (
        read_waypoints(path, frame_times_s, **get_table_options())
        if are_waypoints
        else read_positions(path, **get_table_options())
    )
