"""The `radioscape track` command group. Heavy dependencies are imported inside the commands."""

import click

from radioscape_cli.options import propagate_server_option, server_option
from radioscape_cli.track import calibrate, run, sites

_COMMANDS = (
    calibrate.calibrate_command,
    calibrate.simulate_command,
    run.run_command,
    run.evaluate_command,
    run.plot_command,
    sites.watch_command,
    sites.manage_zones_command,
    *sites.COMMANDS,
)


@click.group("track", commands=_COMMANDS)
@server_option
def track_command(server: str | None) -> None:
    """Count and track people who carry no device, from the link RSSI of a sensor network.

    TRACKER is a tracker file. With a server it may also be a site name, or SITE@VERSION.
    """
    propagate_server_option(server)
