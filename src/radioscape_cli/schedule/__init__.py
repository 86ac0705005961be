"""The `radioscape schedule` command group. Heavy dependencies are imported inside the commands."""

import click

from radioscape_cli.options import propagate_server_option, server_option
from radioscape_cli.schedule import live, replay


@click.group("schedule", commands=[*replay.COMMANDS, *live.COMMANDS])
@server_option
def schedule_command(server: str | None) -> None:
    """Put idle receivers on standby: estimate the saving from logged sightings, or run a fleet on a platform."""
    propagate_server_option(server)
