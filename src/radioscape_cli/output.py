"""Format results for standard output: aligned tables on a terminal, CSV otherwise, and API messages as JSON."""

import math
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import click

from radioscape._core.csv_output import OutputColumn, OutputTable, iter_csv_chunks
from radioscape_cli.messages import escape_unprintable

if TYPE_CHECKING:
    from google.protobuf.message import Message

_COLUMN_SEPARATOR = "  "
_MISSING_TEXT = "-"


def is_terminal() -> bool:
    return sys.stdout is not None and sys.stdout.isatty()


def print_table(table: OutputTable) -> None:
    if is_terminal():
        click.echo(format_aligned_table(table, shutil.get_terminal_size().columns), nl=False)
    else:
        print_table_chunks([table])


def print_tables(tables: Sequence[OutputTable]) -> None:
    """Print `tables`, separated by blank lines."""
    for index, table in enumerate(tables):
        click.echo(nl=index > 0)
        print_table(table)


def print_table_chunks(chunks: Iterable[OutputTable]) -> None:
    """Print `chunks` as one table with a single header, flushing after each chunk."""
    widths: list[int] = []
    for index, chunk in enumerate(_skip_leading_empty_chunks(chunks) if is_terminal() else chunks):
        if is_terminal():
            columns = [
                _pad_column(column, width) for column, width in zip(chunk, widths or [0] * len(chunk), strict=True)
            ]
            widths = [len(cells[1]) for cells in columns]
            lines: Iterable[str] = [_join_columns([cells[2 * (index > 0) :] for cells in columns])]
        else:
            lines = iter_csv_chunks(chunk, include_header=index == 0)
        for text in lines:
            click.echo(text, nl=False, color=True)  # color=True skips click's search for ANSI codes to strip


def format_aligned_table(table: OutputTable, width: float = math.inf) -> str:
    """Return `table` as aligned text. Columns that exceed `width` continue in another block."""
    return "\n".join(map(_join_columns, _split_into_blocks([_pad_column(column) for column in table], width)))


def _skip_leading_empty_chunks(chunks: Iterable[OutputTable]) -> Iterator[OutputTable]:
    """Yield the chunks from the first that has rows, which set the column widths; the last if none has rows."""
    remaining_chunks = iter(chunks)
    chunk = None
    for chunk in remaining_chunks:
        if len(chunk[0].values):
            break
    if chunk is not None:
        yield chunk
        yield from remaining_chunks


def _split_into_blocks(columns: list[list[str]], width: float) -> Iterator[list[list[str]]]:
    start = 0
    used_width = 0
    for index, cells in enumerate(columns):
        if used_width and used_width + len(cells[1]) > width:
            yield columns[start:index]
            start = index
            used_width = 0
        used_width += len(cells[1]) + len(_COLUMN_SEPARATOR)
    yield columns[start:]


def _join_columns(columns: Sequence[list[str]]) -> str:
    return "".join([_COLUMN_SEPARATOR.join(row).rstrip() + "\n" for row in zip(*columns, strict=True)])


def _pad_column(column: OutputColumn, min_width: int = 0) -> list[str]:
    """Return the column's header, horizontal rule and cells, padded to the same width."""
    from rich.cells import cell_len

    name = escape_unprintable(column.name)
    if column.decimals is None:
        texts = {text: escape_unprintable(text) or _MISSING_TEXT for text in set(column.values)}
        width = max(min_width, cell_len(name), *map(cell_len, texts.values()))
        texts = {text: display_text + " " * (width - cell_len(display_text)) for text, display_text in texts.items()}
        return [name + " " * (width - cell_len(name)), "─" * width, *map(texts.__getitem__, column.values)]
    cells = [
        f"{value:.{column.decimals}f}" if math.isfinite(value) else _MISSING_TEXT
        for value in column.round_values().tolist()
    ]
    width = max(min_width, cell_len(name), *map(len, cells))
    return [" " * (width - cell_len(name)) + name, "─" * width, *(cell.rjust(width) for cell in cells)]


def format_json_line(message: "Message") -> str:
    """Return a protobuf `message` as one line of JSON, including fields that have their default value."""
    from google.protobuf.json_format import MessageToJson  # local commands do not need protobuf

    return MessageToJson(
        message, preserving_proto_field_name=True, indent=None, always_print_fields_with_no_presence=True
    )
