"""Options that several of the map commands share."""

import click

from radioscape_cli.options import Command, FiniteFloatRange, sheet_option

LENGTH_M = FiniteFloatRange(0.01, 1e6)
SUGGESTION_COUNT = click.IntRange(1, 1000)

map_argument = click.argument("map_name", metavar="MAP")
transmitter_option = click.option(
    "--transmitter", "transmitters", metavar="NAME", multiple=True, help="Only this transmitter; may be repeated."
)
reach_option = click.option(
    "--reach",
    "reach_m",
    type=LENGTH_M,
    metavar="METRES",
    help="The maximum distance from a surveyed position.  [default: derived from their spacing]",
)
rssi_format_option = click.option(
    "--rssi-format",
    type=click.Choice(["dbm", "unsigned-dbm", "percent", "percent-nmcli"]),
    default="dbm",
    show_default=True,
    help="The unit of positive values: dBm without minus signs, or the percentage of Windows or NetworkManager.",
)
interpolator_option = click.option(
    "--interpolator", metavar="NAME", help="gp, knn, mice, idw, dct or path-loss.  [default: the map's fitted model]"
)


def reading_options(command: Command) -> Command:
    """Add the `missing_dbm` and `sheet` parameters of the survey readers."""
    help_text = 'The RSSI value that means "not detected". A map stores the value that it was built with.'
    return click.option("--missing", "missing_dbm", type=float, metavar="DBM", help=help_text)(sheet_option(command))


def zone_options(command: Command) -> Command:
    """Add the `floor` and `building` parameters."""
    for zone_level in ("building", "floor"):
        command = click.option(f"--{zone_level}", metavar="NAME", help=f"Only this {zone_level}.")(command)
    return command
