"""The commands that manage the map versions stored on a platform."""

from pathlib import Path

import click

from radioscape._core.filesystem import check_archive_output, write_atomically
from radioscape_cli.messages import print_message
from radioscape_cli.options import create_client, derive_name_from_path, json_option, output_option, server_option
from radioscape_cli.versions import parse_site_reference, print_active_version

_discard_pending_option = click.option(
    "--discard-pending", is_flag=True, help="Delete the site's scans that are in no map yet; by default they remain."
)


@click.command("list")
@click.argument("site", required=False)
@json_option("Print each map as a line of JSON.")
@server_option
def list_command(site: str | None, as_json: bool, server: str | None) -> None:
    """List the maps on a platform, or those of one site."""
    maps = create_client(server).maps.versions(site)
    if as_json:
        from radioscape_cli.output import format_json_line

        for stored_version in maps:
            click.echo(format_json_line(stored_version))
        return

    from radioscape._core.csv_output import OutputColumn
    from radioscape_cli.output import print_table

    print_table(
        [
            OutputColumn("site", [stored.site for stored in maps]),
            OutputColumn("version", [stored.version for stored in maps], 0),
            OutputColumn("active", ["yes" if stored.active else "no" for stored in maps]),
            OutputColumn("created", [f"{stored.create_time.ToDatetime():%Y-%m-%dT%H:%MZ}" for stored in maps]),
            OutputColumn("method", [stored.method for stored in maps]),
            OutputColumn("scans", [stored.scan_count for stored in maps], 0),
            OutputColumn("mean_m", [stored.accuracy.mean_m for stored in maps], 2),
            OutputColumn("zone_hit", [stored.accuracy.zone_hit for stored in maps], 3),
            OutputColumn("simulated", ["yes" if stored.simulated else "no" for stored in maps]),
        ]
    )


@click.command("upload")
@click.argument("file", metavar="MAP")
@click.option("--site", metavar="NAME", help="[default: the file's stem]")
@_discard_pending_option
@server_option
def upload_command(file: str, site: str | None, discard_pending: bool, server: str | None) -> None:
    """Upload a map file to a platform, and activate it."""
    from radioscape.radiomap.maps import open_map

    print_active_version(
        create_client(server).maps.upload(
            site or derive_name_from_path(file), open_map(file), discard_pending=discard_pending
        )
    )


@click.command("download")
@click.argument("name", metavar="SITE[@VERSION]")
@output_option("The file to write.", metavar="MAP")
@click.option("--overwrite", is_flag=True, help="Replace an existing output even if it is not a map.")
@server_option
def download_command(name: str, output: Path, overwrite: bool, server: str | None) -> None:
    """Download a site's map from a platform to a file."""
    site, version = parse_site_reference(name)
    check_archive_output(output, "map", overwrite)
    content = create_client(server).maps.download_bytes(site, version)
    with write_atomically(output) as temporary_path:
        temporary_path.write_bytes(content)
    print_message(f"wrote {output}")


@click.command("activate")
@click.argument("site")
@click.argument("version", type=click.IntRange(1))
@_discard_pending_option
@server_option
def activate_command(site: str, version: int, discard_pending: bool, server: str | None) -> None:
    """Activate a version of a site's map, with its survey."""
    print_active_version(create_client(server).maps.activate(site, version, discard_pending=discard_pending))


@click.command("roll-back")
@click.argument("site")
@_discard_pending_option
@server_option
def roll_back_command(site: str, discard_pending: bool, server: str | None) -> None:
    """Reactivate a site's previous map and survey."""
    print_active_version(create_client(server).maps.roll_back(site, discard_pending=discard_pending))


@click.command("delete")
@click.argument("site")
@server_option
def delete_command(site: str, server: str | None) -> None:
    """Delete a site's survey and all its maps."""
    create_client(server).maps.delete(site)
    print_message(f"deleted the site {site}")


COMMANDS = (list_command, upload_command, download_command, activate_command, roll_back_command, delete_command)
