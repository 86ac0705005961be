"""The map commands for live data: `send`, `watch`, `sensors` and `simulate-emitters`."""

import math
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import TYPE_CHECKING

import click

from radioscape.errors import InputError
from radioscape_cli.map.options import reading_options, rssi_format_option
from radioscape_cli.messages import format_count, print_message, stop_on_signal
from radioscape_cli.options import (
    SECONDS,
    create_client,
    derive_name_from_path,
    get_table_options,
    json_option,
    resume_option,
    seed_option,
    server_option,
    sheet_option,
)

if TYPE_CHECKING:
    from radioscape._core.csv_output import OutputTable
    from radioscape.client.maps import MapsClient
    from radioscape.v1.mapper_pb2 import MapperServiceWatchResponse
    from radioscape.v1.radiomap_pb2 import SiteFixes
    from radioscape_cli.simulated_site.emitters import EvaluatedFix


@click.command("send")
@click.argument("site")
@click.argument("scans_file", metavar="SCANS")
@click.option(
    "--device", metavar="NAME", help="The scanning device.  [default: the table's device column, or the file's stem]"
)
@reading_options
@rssi_format_option
@server_option
def send_command(
    site: str,
    scans_file: str,
    device: str | None,
    missing_dbm: float | None,
    sheet: str | None,
    rssi_format: str,
    server: str | None,
) -> None:
    """Send scans to a platform, as a live device would."""
    import numpy as np

    from radioscape_cli.map.source import open_site_locator

    maps = create_client(server).maps
    scans = open_site_locator(maps, site).read_scans(scans_file, missing_dbm, sheet, rssi_format)
    if device or scans.device is None:
        scans = replace(scans, device=np.full(len(scans), device or derive_name_from_path(scans_file)))
    maps.send_scans(site, scans)
    print_message(f"sent {format_count(len(scans), 'scan')} to the site {site}")


@click.command("watch")
@click.argument("sites", metavar="[SITE]...", nargs=-1)
@click.option("--device", "devices", metavar="NAME", multiple=True, help="Only this device; may be repeated.")
@resume_option
@json_option("Print each response as a line of JSON.")
@server_option
def watch_command(
    sites: tuple[str, ...], devices: tuple[str, ...], resume_token: str, as_json: bool, server: str | None
) -> None:
    """Print the fixes of live scans and emitters, until Ctrl-C."""
    from radioscape_cli.output import format_json_line, print_table_chunks

    maps = create_client(server).maps
    responses = maps.watch(sites, devices, resume_token=resume_token)
    with suppress(KeyboardInterrupt):
        if as_json:
            for response in responses:
                click.echo(format_json_line(response))
        else:
            print_table_chunks(map(_build_fix_table, _iter_fix_batches(responses, maps)))


def _iter_fix_batches(responses: "Iterable[MapperServiceWatchResponse]", maps: "MapsClient") -> "Iterator[SiteFixes]":
    """Yield the batches that contain fixes, and print gaps, errors and simulation warnings to standard error."""
    checked_versions: set[tuple[str, int]] = set()
    simulated_sites: set[str] = set()
    for response in responses:
        if response.missed:
            print_message("some fixes before these are no longer kept")
        for batch in response.batches:
            if batch.problem:
                print_message(f"{batch.site}: {batch.problem}")
            if batch.simulated and batch.site not in simulated_sites:
                simulated_sites.add(batch.site)
                print_message(f"{batch.site}: its emitters' fixes are simulated")
            if batch.fixes and batch.version and (key := (batch.site, batch.version)) not in checked_versions:
                checked_versions.add(key)
                if any(
                    map_version.simulated
                    for map_version in maps.versions()
                    if (map_version.site, map_version.version) == key
                ):
                    print_message(f"{batch.site}@{batch.version}: its survey is simulated")
            if batch.fixes:
                yield batch


def _build_fix_table(batch: "SiteFixes") -> "OutputTable":
    """Return the fixes with every column, because later batches may come from sites that use other columns."""
    from radioscape._core.csv_output import OutputColumn
    from radioscape.radiomap.export import DEGREE_DECIMALS

    fixes = batch.fixes
    return [
        OutputColumn("site", [batch.site] * len(fixes)),
        OutputColumn("device", [fix.device for fix in fixes]),
        OutputColumn("time_s", [fix.time_s if fix.HasField("time_s") else math.nan for fix in fixes], 3),
        OutputColumn("x_m", [fix.x_m if fix.HasField("x_m") else math.nan for fix in fixes], 3),
        OutputColumn("y_m", [fix.y_m if fix.HasField("y_m") else math.nan for fix in fixes], 3),
        OutputColumn("floor", [fix.zone.floor for fix in fixes]),
        OutputColumn("building", [fix.zone.building for fix in fixes]),
        OutputColumn("room", [fix.zone.room for fix in fixes]),
        OutputColumn("radius_m", [fix.radius_m if fix.HasField("radius_m") else math.nan for fix in fixes], 3),
        OutputColumn(
            "probability", [fix.zone_probability if fix.HasField("zone_probability") else math.nan for fix in fixes], 3
        ),
        OutputColumn(
            "latitude",
            [fix.degrees.latitude_deg if fix.HasField("degrees") else math.nan for fix in fixes],
            DEGREE_DECIMALS,
        ),
        OutputColumn(
            "longitude",
            [fix.degrees.longitude_deg if fix.HasField("degrees") else math.nan for fix in fixes],
            DEGREE_DECIMALS,
        ),
    ]


COMMANDS = (send_command, watch_command)


@click.command("sensors")
@click.argument("site")
@click.argument("table", required=False)
@click.option("--clear", is_flag=True, help="Remove all sensors, and stop locating emitters.")
@sheet_option
@server_option
def manage_sensors_command(site: str, table: str | None, clear: bool, sheet: str | None, server: str | None) -> None:
    """Set or list the sensors that locate a site's emitters.

    TABLE has the columns sensor,x_m,y_m and optionally gain_offset_db, which converts dBFS to dBm. Without TABLE, the
    stored sensors are listed.
    """
    from radioscape._core.csv_output import OutputColumn
    from radioscape.radiomap.sensing.sensors import read_sensors
    from radioscape_cli.output import print_table

    if table and clear:
        raise click.UsageError("give TABLE or --clear, not both")
    if table or clear:
        sensors = read_sensors(table, sheet, **get_table_options()) if table else None
        create_client(server).maps.set_sensors(site, sensors)
        return print_message(f"the site {site} has {format_count(len(sensors or ()), 'sensor')}")
    stored_sensors = create_client(server).maps.sites(site)[0].sensors
    numeric_columns = [
        OutputColumn("x_m", [sensor.x_m for sensor in stored_sensors], 3),
        OutputColumn("y_m", [sensor.y_m for sensor in stored_sensors], 3),
        OutputColumn("gain_offset_db", [sensor.gain_offset_db for sensor in stored_sensors], 3),
    ]
    return print_table([OutputColumn("sensor", [sensor.name for sensor in stored_sensors]), *numeric_columns])


@click.command("simulate-emitters")
@click.argument("site", default="simulated-hall")
@click.option("--duration", "duration_s", type=SECONDS, help="How long to run.  [default: until Ctrl-C]")
@seed_option
@server_option
def simulate_emitters_command(site: str, duration_s: float | None, seed: int, server: str | None) -> None:
    """Stream a simulated hall's sensors to a platform.

    Each emitter fix is printed with the true position.
    """
    if duration_s is not None and duration_s <= 0:
        raise click.BadParameter(f"it must be more than 0, got {duration_s:g} s", param_hint="--duration")

    from radioscape_cli.output import print_table_chunks
    from radioscape_cli.simulated_site.emitters import HallStreams

    client = create_client(server)
    stop_event = threading.Event()
    streams = HallStreams(client, site, seed)
    stored_names = tuple(
        sensor.name for stored_site in client.maps.sites() if stored_site.name == site for sensor in stored_site.sensors
    )
    if stored_names not in ((), streams.hall.sensors.names):
        raise InputError(f"the site {site} has sensors of its own; choose another name")
    print_message(f"simulated: {len(streams.hall.sensors)} sensors stream to the site {site}")
    with stop_on_signal(stop_event), streams:
        print_table_chunks(
            map(
                _build_emitter_table,
                takewhile(lambda _: not stop_event.is_set(), streams.watch_fixes(duration_s or math.inf)),
            )
        )


def _build_emitter_table(rows: "list[EvaluatedFix]") -> "OutputTable":
    from radioscape._core.csv_output import OutputColumn

    return [
        OutputColumn("time_s", [row.time_s for row in rows], 1),
        OutputColumn("emitter", [row.fix.device for row in rows]),
        OutputColumn("x_m", [row.fix.x_m for row in rows], 1),
        OutputColumn("y_m", [row.fix.y_m for row in rows], 1),
        OutputColumn("radius_m", [row.fix.radius_m for row in rows], 1),
        OutputColumn("simulated_truth", [row.emitter_name for row in rows]),
        *(
            OutputColumn(f"true_{axis}_m", [row.true_xy_m[axis_index] for row in rows], 1)
            for axis_index, axis in enumerate("xy")
        ),
        OutputColumn("error_m", [row.error_m for row in rows], 1),
    ]
