"""The track commands for a platform's sites: tracker versions, zones and live tracks."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from radioscape._core.filesystem import check_archive_output
from radioscape_cli.messages import format_count, print_message
from radioscape_cli.options import (
    create_client,
    derive_name_from_path,
    get_table_options,
    json_option,
    output_option,
    prefix_errors_with_paths,
    resume_option,
    server_option,
    table_options,
)
from radioscape_cli.versions import parse_site_reference, print_active_version

if TYPE_CHECKING:
    from radioscape._core.arrays import Float64Array
    from radioscape._core.csv_output import OutputTable
    from radioscape.v1.tracker_pb2 import TrackerServiceWatchResponse
    from radioscape.v1.tracking_pb2 import SiteTracks


@click.command("list")
@click.argument("site", required=False)
@json_option("Print each site's full status as a line of JSON.")
@server_option
def list_command(site: str | None, as_json: bool, server: str | None) -> None:
    """List a platform's sensor networks, or one of them."""
    from radioscape._core.csv_output import OutputColumn
    from radioscape_cli.output import format_json_line, print_table

    site_statuses = create_client(server).tracking.sites(site)
    if as_json:
        for status in site_statuses:
            click.echo(format_json_line(status))
        return
    trackers = [status.tracker for status in site_statuses]
    states = [status.activity for status in site_statuses]
    last_moments = [state.latest.moments[-1] if state.latest.moments else None for state in states]
    print_table(
        [
            OutputColumn("site", [status.site.name for status in site_statuses]),
            OutputColumn("nodes", [len(status.site.nodes) for status in site_statuses], 0),
            OutputColumn("version", [tracker.version or math.nan for tracker in trackers], 0),
            OutputColumn(
                "mean_m", [tracker.expected_error_m if tracker.version else math.nan for tracker in trackers], 2
            ),
            OutputColumn("frames", [state.frame_count for state in states], 0),
            OutputColumn(
                "last_frame_time_s",
                [state.last_frame_time_s if state.HasField("last_frame_time_s") else math.nan for state in states],
                1,
            ),
            OutputColumn(
                "silent_s", [state.silent_s if state.HasField("silent_s") else math.nan for state in states], 1
            ),
            OutputColumn("people", [len(moment.people) if moment else math.nan for moment in last_moments], 0),
            OutputColumn("dead_nodes", [" ".join(moment.dead_nodes) if moment else "" for moment in last_moments]),
            OutputColumn(
                "simulated",
                ["yes" if status.tracker.simulated or status.activity.simulated else "no" for status in site_statuses],
            ),
        ]
    )
    for state in states:
        if state.latest.problem:
            print_message(f"{state.site}: {state.latest.problem}")


@click.command("upload")
@click.argument("file", metavar="TRACKER")
@click.option("--site", metavar="NAME", help="[default: the file's stem]")
@server_option
def upload_command(file: str, site: str | None, server: str | None) -> None:
    """Upload a tracker file to a platform, and activate it."""
    from radioscape.tracking.tracker import open_tracker

    print_active_version(create_client(server).tracking.upload(site or derive_name_from_path(file), open_tracker(file)))


@click.command("download")
@click.argument("name", metavar="SITE[@VERSION]")
@output_option("The file to write.", metavar="TRACKER")
@click.option("--overwrite", is_flag=True, help="Replace an existing output even if it is not a tracker.")
@server_option
def download_command(name: str, output: Path, overwrite: bool, server: str | None) -> None:
    """Download a site's tracker from a platform to a file."""
    site, version = parse_site_reference(name)
    check_archive_output(output, "tracker", overwrite)

    from radioscape_cli.track.source import write_tracker

    write_tracker(create_client(server).tracking.download(site, version), output)


@click.command("roll-back")
@click.argument("site")
@server_option
def roll_back_command(site: str, server: str | None) -> None:
    """Reactivate a site's previous tracker."""
    print_active_version(create_client(server).tracking.roll_back(site))


@click.command("delete")
@click.argument("site")
@server_option
def delete_command(site: str, server: str | None) -> None:
    """Delete a site's frames, trackers and zones from a platform."""
    create_client(server).tracking.delete(site)
    print_message(f"deleted the site {site}")


COMMANDS = (list_command, upload_command, download_command, roll_back_command, delete_command)


@click.command("zones")
@click.argument("site")
@click.argument("file", required=False)
@click.option("--clear", is_flag=True, help="Remove all zones.")
@table_options
@server_option
def manage_zones_command(site: str, file: str | None, clear: bool, server: str | None) -> None:
    """Print a site's zones, or replace them with those in FILE.

    FILE is a table of zone,x_m,y_m, with a row for each corner of each zone, in order.
    """
    if file and clear:
        raise click.UsageError("give FILE or --clear, not both")
    if file or clear:
        zones = _read_zones(file) if file else {}
        create_client(server).tracking.set_zones(site, zones)
        print_message(f"the site {site} has {format_count(len(zones), 'zone')}")
        return

    from radioscape._core.csv_output import OutputColumn
    from radioscape_cli.output import print_table

    stored_zones = create_client(server).tracking.sites(site)[0].site.zones
    corner_columns = [
        OutputColumn("x_m", [x_m for zone in stored_zones for x_m in zone.x_m], 3),
        OutputColumn("y_m", [y_m for zone in stored_zones for y_m in zone.y_m], 3),
    ]
    print_table([OutputColumn("zone", [zone.name for zone in stored_zones for _ in zone.x_m]), *corner_columns])


def _read_zones(path: str) -> "dict[str, Float64Array]":
    from radioscape.tracking.reading.packets import read_position_table, read_xy_m
    from radioscape.tracking.zones import validate_zones

    table = read_position_table(path, ("zone",), get_table_options())
    names, codes = table.factorize_names(table.require_column("zone"))
    xy_m = read_xy_m(table, required=True)
    if not len(table):
        raise table.make_error("it has no rows below the header; --clear removes all zones")
    with prefix_errors_with_paths([path]):
        return validate_zones({name: xy_m[codes == index] for index, name in enumerate(names)})


@click.command("watch")
@click.argument("sites", metavar="[SITE]...", nargs=-1)
@click.option("--events", is_flag=True, help="Print zone entry and exit events instead of positions.")
@resume_option
@json_option("Print each response as a line of JSON.")
@click.option("--maps", is_flag=True, help="With --json, include the probability maps.")
@server_option
def watch_command(
    sites: tuple[str, ...], events: bool, resume_token: str, as_json: bool, maps: bool, server: str | None
) -> None:
    """Print a platform's tracks in real time, until Ctrl-C."""
    if maps and not as_json:
        raise click.UsageError("--maps needs --json")

    from radioscape_cli.output import format_json_line, print_table_chunks

    tracking = create_client(server).tracking
    responses = tracking.watch(sites, maps=maps, resume_token=resume_token)
    with suppress(KeyboardInterrupt):
        if as_json:
            for response in responses:
                click.echo(format_json_line(response))
        else:
            print_table_chunks(
                map(_build_event_table if events else _build_track_table, _iter_track_batches(responses))
            )


def _iter_track_batches(responses: "Iterable[TrackerServiceWatchResponse]") -> "Iterator[SiteTracks]":
    """Yield every batch, and print each gap, error and node state change once to standard error."""
    from radioscape_cli.track.source import print_node_changes

    dead_nodes_by_site: dict[str, list[str]] = {}
    last_warning_by_site: dict[str, str] = {}
    for response in responses:
        if response.missed:
            print_message("some tracks before these are no longer kept")
        for batch in response.batches:
            site = batch.site
            warning = batch.problem or "it is simulated" * batch.simulated
            if warning and warning != last_warning_by_site.get(site):
                print_message(f"{site}: {warning}")
            last_warning_by_site[site] = warning
            for moment in batch.moments:
                print_node_changes(dead_nodes_by_site.get(site, ()), moment.dead_nodes, moment.time_s, f"{site}: ")
                dead_nodes_by_site[site] = list(moment.dead_nodes)
            yield batch


def _build_track_table(batch: "SiteTracks") -> "OutputTable":
    from radioscape._core.csv_output import OutputColumn
    from radioscape.rpc.tracking import decode_moment
    from radioscape.tracking.conversion import build_track_columns
    from radioscape.tracking.results import Tracks

    tracks = Tracks.from_moments(decode_moment(moment, batch.grid) for moment in batch.moments)
    return [OutputColumn("site", [batch.site] * len(tracks.time_s)), *build_track_columns(tracks)]


def _build_event_table(batch: "SiteTracks") -> "OutputTable":
    import numpy as np

    from radioscape._core.csv_output import OutputColumn
    from radioscape.tracking.conversion import build_time_column

    return [
        OutputColumn("site", [batch.site] * len(batch.events)),
        build_time_column(np.array([event.time_s for event in batch.events])),
        OutputColumn("track", [event.track for event in batch.events], 0),
        OutputColumn("event", ["enters" if event.entered else "leaves" for event in batch.events]),
        OutputColumn("zone", [event.zone for event in batch.events]),
    ]
