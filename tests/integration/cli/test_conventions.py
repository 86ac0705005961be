"""Conventions that all commands share."""

import subprocess
import sys

import click
import pytest

from radioscape_cli.options import SECONDS
from tools.testing.commands import list_commands

HELP_IMPORTS_SCRIPT = """
import sys, click
from radioscape_cli.main import radioscape

def format_all_help(command):
    command.get_help(context := click.Context(command))
    for name in command.list_commands(context) if isinstance(command, click.Group) else ():
        format_all_help(command.get_command(context, name))

format_all_help(radioscape)
print(*{"grpc", "matplotlib", "numba", "numpy", "pandas", "pydantic", "redis", "rich"} & set(sys.modules))
"""


def test_help_imports_no_heavy_library():
    assert subprocess.check_output([sys.executable, "-c", HELP_IMPORTS_SCRIPT], text=True).split() == []


def test_output_option_always_has_short_flag():
    options = [(name, option) for name, command in list_commands() for option in command.params]
    flags_by_command = {name: option.opts for name, option in options if "--output" in option.opts}
    assert len(flags_by_command) > 5
    assert [name for name, flags in flags_by_command.items() if flags != ["-o", "--output"]] == []


@pytest.mark.parametrize("group_name", ["models", "map", "track"])
def test_command_groups_share_management_verbs(group_name):
    assert {f"{group_name} {verb}" for verb in ("list", "roll-back", "delete")} <= dict(list_commands()).keys()


def test_command_summaries_are_not_truncated():
    groups = {name: command for name, command in list_commands() if isinstance(command, click.Group)}
    help_texts = {name: group.get_help(click.Context(group, terminal_width=80)) for name, group in groups.items()}
    lines = [line for text in help_texts.values() for line in text.partition("Commands:")[2].splitlines()]
    assert len(lines) > 40
    assert [line for line in lines if line.endswith("...")] == []


@pytest.mark.parametrize(
    ("text", "expected_s"), [("4", 4), ("5ms", 0.005), ("1e3 s", 1000), ("3 min", 180), ("2h", 7200)]
)
def test_duration_parses_unit_suffix(text, expected_s):
    assert SECONDS.convert(text, None, None) == expected_s
