"""Enumeration of the `radioscape` command's subcommands."""

import click

from radioscape_cli.main import radioscape


def list_commands(command=radioscape, name=""):
    yield name, command
    if isinstance(command, click.Group):
        context = click.Context(command)
        for child_name in command.list_commands(context):
            yield from list_commands(command.get_command(context, child_name), f"{name} {child_name}".strip())
