"""`radioscape status`: the health of a running platform."""

import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import click

from radioscape_cli.messages import escape_unprintable
from radioscape_cli.options import json_option, server_option

if TYPE_CHECKING:
    from radioscape.v1.tracking_pb2 import SiteTracks


@click.command("status")
@json_option("Print the API's messages as JSON.")
@click.option("--dead-letters", is_flag=True, help="Show the dead-lettered messages instead.")
@server_option
def status_command(as_json: bool, dead_letters: bool, server: str | None) -> None:
    """Show a platform's replicas, sensors and backlogs.

    Exits with 1 if a replica is not serving.
    """
    from radioscape.client import Client
    from radioscape_cli.output import format_json_line

    with Client(server, patience_s=3) as client:
        if dead_letters:
            for dead_letter in client.dead_letters():
                timestamp = dead_letter.time.ToJsonString()
                line = f"{timestamp}  {dead_letter.queue}  {len(dead_letter.payload)} bytes  {dead_letter.cause}"
                click.echo(format_json_line(dead_letter) if as_json else escape_unprintable(line))
            return
        status = client.status()
    if as_json:
        click.echo(format_json_line(status))
    else:
        _print_table(
            ("Replica", "Services", "Version", "State"),
            (
                (replica.name, ", ".join(replica.services), replica.version, replica.problem or "serving")
                for replica in status.replicas
            ),
        )
        _print_table(
            ("Sensor", "Stream", "MS/s", "Centre MHz", "Stored s", "Silent s"),
            (
                (
                    sensor.source.sensor,
                    _describe_stream(sensor.source.live, sensor.source.simulated),
                    f"{sensor.source.sample_rate_hz / 1e6:g}",
                    f"{sensor.center_hz / 1e6:g}" if sensor.center_hz else "-",
                    f"{sensor.stored_sample / sensor.source.sample_rate_hz:.1f}",
                    f"{sensor.silent_s:.0f}",
                )
                for sensor in status.sensors
            ),
            "No sensors yet; `radioscape stream RECORDING` is one.",
        )
        _print_table(
            ("Site", "Stream", "Owner", "Frames", "Shed", "Lag s", "Silent s", "Tracking"),
            (
                (
                    site.site,
                    _describe_stream(site.live, site.simulated) if site.frame_count else "-",
                    site.owner or "-",
                    site.frame_count,
                    site.shed_frames,
                    f"{site.lag_s:.1f}",
                    f"{site.silent_s:.0f}" if site.frame_count else "-",
                    _describe_tracking(site.latest),
                )
                for site in status.tracked_sites
            ),
            "No sensor networks yet.",
        )
        _print_table(
            ("Queue", "Unread", "Pending", "MB", "Oldest s", "Shed", "Set aside"),
            (
                (
                    queue.name,
                    queue.unread,
                    queue.pending,
                    f"{queue.size_bytes / 1e6:.1f}",
                    f"{queue.oldest_s:.1f}",
                    queue.shed,
                    queue.dead_letters,
                )
                for queue in status.queues
            ),
        )
    sys.exit(any(replica.problem for replica in status.replicas))


def _describe_stream(is_live: bool, is_simulated: bool) -> str:
    return ("live" if is_live else "recording") + " (simulated)" * is_simulated


def _describe_tracking(latest: "SiteTracks") -> str:
    if not latest.moments:
        return latest.problem or "not yet"
    moment = latest.moments[-1]
    return f"{len(moment.people)} present" + f"; dead: {', '.join(moment.dead_nodes)}" * bool(moment.dead_nodes)


def _print_table(column_names: Sequence[str], rows: Iterable[Sequence[object]], empty_message: str = "") -> None:
    from radioscape._core.csv_output import OutputColumn
    from radioscape_cli.output import format_aligned_table

    cells = list(zip(*rows, strict=True))
    columns = [
        OutputColumn(column_name, list(map(str, values)))
        for column_name, values in zip(column_names, cells, strict=False)
    ]
    click.echo(format_aligned_table(columns) if cells else f"{empty_message}\n")
