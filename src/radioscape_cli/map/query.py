"""The commands that query a map: `radioscape locate`, `map emitters`, `map suggest` and `map predict`."""

from pathlib import Path

import click

from radioscape_cli.map.options import (
    SUGGESTION_COUNT,
    interpolator_option,
    map_argument,
    reading_options,
    rssi_format_option,
    transmitter_option,
)
from radioscape_cli.messages import format_count, print_message
from radioscape_cli.options import FILE, get_table_options, server_option, sheet_option

_DECIMALS_BY_VALUE = {"level": 2, "sigma": 2, "heard": 3}


@click.command("locate")
@map_argument
@click.argument("scans_file", metavar="SCANS")
@click.option(
    "--smooth", "is_smoothed", is_flag=True, help="Treat the scans as a moving device's, and smooth its path."
)
@reading_options
@rssi_format_option
@server_option
def locate_command(
    map_name: str,
    scans_file: str,
    is_smoothed: bool,
    missing_dbm: float | None,
    sheet: str | None,
    rssi_format: str,
    server: str | None,
) -> None:
    """Estimate the position of each scan.

    The true position is within radius_m with 90% probability.
    MAP is a file from `radioscape map build`. With a server it may also be a site name.
    """
    from radioscape.radiomap.export import build_fix_columns
    from radioscape_cli.map.source import open_locator
    from radioscape_cli.output import print_table

    locator = open_locator(map_name, server)
    scans = locator.read_scans(scans_file, missing_dbm, sheet, rssi_format)
    fixes = locator.locate(scans)
    if is_smoothed:
        from radioscape.radiomap.localization.smoothing import smooth_fixes

        fixes = smooth_fixes(fixes, scans.time_s, scans.device)
    print_table(build_fix_columns(fixes, locator.survey_template))
    if unlocated_count := int((fixes.points.zone < 0).sum()):
        scan_count_text = format_count(len(scans), "scan")
        print_message(f"{scans_file}: {unlocated_count:,} of {scan_count_text} heard no transmitter that the map knows")


@click.command("emitters")
@map_argument
@server_option
def list_emitters_command(map_name: str, server: str | None) -> None:
    """Estimate each transmitter's position."""
    from radioscape.radiomap.emitters import find_emitters
    from radioscape.radiomap.export import build_degree_columns, build_emitter_columns
    from radioscape_cli.map.source import open_map_source
    from radioscape_cli.output import print_table

    radio_map = open_map_source(map_name, server).radio_map
    estimates = find_emitters(radio_map)
    survey = radio_map.survey
    print_table(
        build_emitter_columns(survey, estimates.points, estimates.radius_m)
        + build_degree_columns(estimates.points, survey.origin)
    )


@click.command("suggest")
@map_argument
@click.option("--count", type=SUGGESTION_COUNT, default=10, show_default=True, help="The number of positions.")
@click.option("--among", "candidates_path", type=FILE, metavar="POINTS", help="The candidate positions to select from.")
@sheet_option
@server_option
def suggest_command(
    map_name: str, count: int, candidates_path: Path | None, sheet: str | None, server: str | None
) -> None:
    """Suggest positions to survey next, best first."""
    from radioscape.radiomap import suggestions
    from radioscape.radiomap.export import build_degree_columns, build_point_columns
    from radioscape.radiomap.reading import read_points
    from radioscape_cli.map.source import open_map_source
    from radioscape_cli.output import print_table

    radio_map = open_map_source(map_name, server).radio_map
    candidates = (
        read_points(candidates_path, radio_map.survey, sheet=sheet, **get_table_options()) if candidates_path else None
    )
    points = suggestions.suggest_positions(radio_map, count, candidates)
    print_table(build_point_columns(points) + build_degree_columns(points, radio_map.survey.origin))


COMMANDS = (list_emitters_command, suggest_command)


@click.command("predict")
@map_argument
@click.argument("points_file", metavar="POINTS")
@transmitter_option
@click.option(
    "--value",
    type=click.Choice(list(_DECIMALS_BY_VALUE)),
    default="level",
    show_default=True,
    help="The RSSI in dBm when detected, its standard deviation in dB, or the detection probability.",
)
@interpolator_option
@sheet_option
@server_option
def predict_command(
    map_name: str,
    points_file: str,
    transmitters: tuple[str, ...],
    value: str,
    interpolator: str | None,
    sheet: str | None,
    server: str | None,
) -> None:
    """Predict each transmitter's RSSI at each point.

    POINTS is a table with x_m and y_m, and floor and building if the map has them.
    """
    if interpolator and value != "level":
        raise click.UsageError(f"--interpolator predicts only RSSI, so it cannot be used with --value {value}")

    from radioscape.radiomap.export import build_point_columns, build_rssi_columns
    from radioscape.radiomap.grid import predict_in_batches, select_transmitters
    from radioscape.radiomap.reading import read_points
    from radioscape_cli.map.source import open_map_source
    from radioscape_cli.output import is_terminal, print_table, print_table_chunks

    source = open_map_source(map_name, server, interpolator=interpolator)
    names = select_transmitters(source.radio_map.survey, transmitters)
    points = read_points(points_file, source.radio_map.survey, sheet, **get_table_options())
    decimals = _DECIMALS_BY_VALUE[value]
    if is_terminal():
        values = source.predict(points, names).get_values(value)
        print_table(build_point_columns(points) + build_rssi_columns(names, values, decimals))
    else:
        batches = predict_in_batches(source.predict, points, names)
        print_table_chunks(build_rssi_columns(names, prediction.get_values(value), decimals) for prediction in batches)
