"""`radioscape map plot` and `map export`."""

from pathlib import Path

import click

from radioscape._core.filesystem import check_output_path, check_replaceable
from radioscape.errors import InputError
from radioscape_cli.map import options
from radioscape_cli.messages import format_count, print_message
from radioscape_cli.options import (
    COORDINATE_M,
    FILE,
    FiniteFloatRange,
    output_option,
    prefix_errors_with_paths,
    server_option,
)

_TARGET_CELL_COUNT = 20_000  # determines the exported cell size when --cell is not given


@click.command("plot")
@options.map_argument
@output_option("A PNG, PDF or SVG file to write.")
@click.option(
    "--show",
    "layer",
    type=click.Choice(["strongest", "level", "server", "uncertainty"]),
    help="The strongest RSSI, each transmitter's RSSI, the best server, or the RSSI's uncertainty."
    "  [default: level with --transmitter, otherwise strongest]",
)
@options.transmitter_option
@options.zone_options
@click.option("--plan", "floor_plan_path", type=FILE, metavar="IMAGE", help="A floor plan to draw with the map.")
@click.option(
    "--plan-extent",
    "corners_m",
    type=COORDINATE_M,
    nargs=4,
    metavar="X0 Y0 X1 Y1",
    help="The coordinates of the plan's bottom left and top right corners, in metres.",
)
@click.option("--emitters", "show_emitters", is_flag=True, help="Mark each transmitter's estimated position.")
@click.option(
    "--suggest", "suggestion_count", type=options.SUGGESTION_COUNT, metavar="COUNT", help="Mark where to survey next."
)
@click.option("--no-positions", is_flag=True, help="Omit the surveyed positions.")
@options.reach_option
@options.interpolator_option
@server_option
def plot_command(
    map_name: str,
    output: Path,
    layer: str | None,
    transmitters: tuple[str, ...],
    floor: str | None,
    building: str | None,
    floor_plan_path: Path | None,
    corners_m: tuple[float, float, float, float] | None,
    show_emitters: bool,
    suggestion_count: int | None,
    no_positions: bool,
    reach_m: float | None,
    interpolator: str | None,
    server: str | None,
) -> None:
    """Plot heat maps, with one panel per floor."""
    if (floor_plan_path is None) != (corners_m is None):
        raise click.UsageError("--plan and --plan-extent must be given together")
    if interpolator and layer == "uncertainty":
        raise click.UsageError("--interpolator predicts only RSSI, so it cannot be used with --show uncertainty")

    from dataclasses import replace

    from radioscape._core.plot_style import check_plot_path, save_figure
    from radioscape.radiomap.grid import select_transmitters, select_zones
    from radioscape.radiomap.plotting.heatmap import draw_map
    from radioscape.radiomap.plotting.layout import read_floor_plan
    from radioscape.radiomap.plotting.overlays import Overlays
    from radioscape_cli.map.source import open_map_source

    check_plot_path(output, [map_name, floor_plan_path])
    overlays = Overlays(
        read_floor_plan(floor_plan_path, corners_m) if floor_plan_path and corners_m else None,
        show_positions=not no_positions,
    )
    source = open_map_source(map_name, server, interpolator=interpolator)
    survey = source.radio_map.survey
    with prefix_errors_with_paths([map_name]):
        zones = select_zones(survey, floor, building)
        transmitters = transmitters and select_transmitters(survey, transmitters)
        if show_emitters:
            from radioscape.radiomap.emitters import find_emitters

            emitters = find_emitters(source.radio_map)
            overlays = replace(overlays, emitters=emitters.points, emitter_radius_m=emitters.radius_m)
        if suggestion_count:
            from radioscape.radiomap.suggestions import suggest_positions

            overlays = replace(overlays, suggestions=suggest_positions(source.radio_map, suggestion_count))
        figure = draw_map(
            survey,
            source.predict_detected,
            layer or ("level" if transmitters else "strongest"),
            zones,
            transmitters,
            name=source.name,
            title_suffix=f"by {interpolator}" if interpolator else "",
            overlays=overlays,
            max_distance_m=reach_m,
        )
    save_figure(figure, output)
    print_message(f"wrote {output}")


@click.command("export")
@options.map_argument
@output_option("A .csv or .geojson file to write.")
@click.option("--overwrite", is_flag=True, help="Replace an existing output even if it is not an export.")
@click.option(
    "--cell", "cell_m", type=options.LENGTH_M, metavar="METRES", help="The cell size.  [default: by the site's area]"
)
@click.option(
    "--origin",
    "origin_deg",
    type=(FiniteFloatRange(-89, 89), FiniteFloatRange(-180, 180)),
    metavar="LAT LON",
    help="The WGS 84 position of x = y = 0, for a map in metres. x must point east and y north.",
)
@click.option("--emitters", "emitters_only", is_flag=True, help="Write the transmitters' positions instead of a grid.")
@options.transmitter_option
@options.zone_options
@options.reach_option
@options.interpolator_option
@server_option
def export_command(
    map_name: str,
    output: Path,
    overwrite: bool,
    cell_m: float | None,
    origin_deg: tuple[float, float] | None,
    emitters_only: bool,
    transmitters: tuple[str, ...],
    floor: str | None,
    building: str | None,
    reach_m: float | None,
    interpolator: str | None,
    server: str | None,
) -> None:
    """Write the predicted RSSI on a grid, as CSV or GeoJSON."""
    if emitters_only and (cell_m or transmitters or floor or building or reach_m or interpolator):
        raise click.UsageError("--emitters writes every transmitter, and takes none of the grid's options")
    check_output_path(output, [map_name], (".csv", ".geojson", ".json"))
    is_csv = output.suffix.lower() == ".csv"

    from radioscape._core.csv_output import write_csv
    from radioscape.radiomap.export import (
        build_degree_columns,
        build_emitter_columns,
        build_grid_table,
        build_simulated_columns,
        is_export_file,
        write_geojson,
    )
    from radioscape.radiomap.grid import build_grid, select_transmitters, select_zones
    from radioscape.radiomap.survey import Origin
    from radioscape_cli.map.source import open_map_source

    check_replaceable(output, is_export_file, "an exported map", overwrite)
    source = open_map_source(map_name, server, interpolator=interpolator)
    survey = source.radio_map.survey
    origin = Origin(*origin_deg) if origin_deg else survey.origin
    with prefix_errors_with_paths([map_name]):
        if origin_deg and survey.origin:
            raise InputError("it was surveyed in latitude and longitude, so it takes no --origin")
        if not (is_csv or origin):
            raise InputError("the map is in metres and GeoJSON is in degrees; locate x = y = 0 with --origin LAT LON")
        if emitters_only:
            from radioscape.radiomap.emitters import find_emitters

            emitters = find_emitters(source.radio_map)
            points = emitters.points
            summary = format_count(len(points), "transmitter")
            table = build_emitter_columns(survey, points, emitters.radius_m)
        else:
            grid = build_grid(survey, select_zones(survey, floor, building), _TARGET_CELL_COUNT, cell_m, reach_m)
            points = grid.centers
            cell_m = grid.cell_m
            summary = f"{format_count(len(points), 'cell')} of {cell_m:g} m"
            names = select_transmitters(survey, transmitters) if transmitters else survey.fixed_transmitters
            table = build_grid_table(source.predict_detected, grid, names)
    table += build_simulated_columns(survey, len(points))
    if origin and not is_csv:
        write_geojson(output, table, points.xy_m, origin, cell_m)
    else:
        write_csv(build_degree_columns(points, origin) + table, output)
    print_message(f"wrote {output}: {summary}")
