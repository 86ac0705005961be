"""The manual refers only to commands, options, Python names and pages that exist."""

import ast
import pkgutil
import re
from pathlib import Path

import click
import pytest

from radioscape_cli.main import radioscape

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "docker" / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def find_unknown_arguments(command_line):
    command = radioscape
    arguments = command_line.split()
    valid_options = {"--help", "--version"}
    while isinstance(command, click.Group) and arguments and re.fullmatch("[a-z][a-z-]*", arguments[0]):
        command_name = arguments.pop(0)
        if not (command := command.get_command(click.Context(command), command_name)):
            return [command_name]
        valid_options |= {name for option in command.params for name in (*option.opts, *option.secondary_opts)}
    return [argument for argument in arguments if re.fullmatch("--[a-z-]+", argument) and argument not in valid_options]


def find_heading_anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def find_python_names(markdown):
    """Return the qualified library names in the inline code and Python examples of `markdown`."""
    names = set(re.findall(r"`(radioscape(?:\.\w+)+)[`(]", markdown))
    for source in re.findall(r"^```python\n(.*?)^```", markdown, re.S | re.M):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ImportFrom):
                names |= {f"{node.module}.{alias.name}" for alias in node.names}
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "radioscape":
                names.add(ast.unparse(node))
    return names - {"radioscape.mar"}  # TorchServe's archive


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [("map versions", ["versions"]), ("map list --jason", ["--jason"]), ("map list --json", [])],
)
def test_find_unknown_arguments_reports_invalid_commands_and_options(command_line, expected):
    assert find_unknown_arguments(command_line) == expected


def test_find_python_names_reads_inline_code_and_examples():
    markdown = "`radioscape.a.b(x)`\n```python\nfrom radioscape.c import d\nradioscape.e().f()\n```\n"
    assert find_python_names(markdown) == {"radioscape.a.b", "radioscape.c.d", "radioscape.e"}


@parametrize_pages
def test_documented_commands_exist(page):
    command_lines = re.findall(r"(?m)(?:^|`|&& |\| |-- )radioscape ([^`|&#\n]*)", page.read_text())
    assert [(line, arguments) for line in command_lines if (arguments := find_unknown_arguments(line))] == []


@parametrize_pages
def test_documented_python_names_exist(page):
    for name in find_python_names(page.read_text()):
        assert pkgutil.resolve_name(name) is not None


@parametrize_pages
def test_link_targets_exist(page):
    for relative_path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / relative_path if relative_path else page
        assert target.exists()
        assert not anchor or anchor in find_heading_anchors(target)
