"""The `radioscape map` command group. Heavy dependencies are imported inside the commands."""

import click

from radioscape_cli.map import build, live, plot, query, versions
from radioscape_cli.options import propagate_server_option, server_option

_COMMANDS = (
    build.build_command,
    build.compare_command,
    build.simulate_command,
    plot.plot_command,
    plot.export_command,
    query.predict_command,
    live.manage_sensors_command,
    live.simulate_emitters_command,
    *query.COMMANDS,
    *versions.COMMANDS,
    *live.COMMANDS,
)


@click.group("map", commands=_COMMANDS)
@server_option
def map_command(server: str | None) -> None:
    """Build radio maps from surveys; plot, export and manage them.

    MAP is a map file. With a server it may also be a site name, or SITE@VERSION.
    """
    propagate_server_option(server)
