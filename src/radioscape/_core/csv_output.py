"""Result tables and their conversion to CSV and DataFrames."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import orjson
from numpy.typing import NDArray

from radioscape._core.filesystem import write_atomically

if TYPE_CHECKING:
    import pandas as pd


_BATCH_CELL_COUNT = 2**18
_FORMULA_PREFIX = re.compile(r"[\t\r]|\s*[-=+@]")
_NEGATIVE_NUMBER = re.compile(r"-\d+(\.\d+)?")
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')


@dataclass(frozen=True)
class OutputColumn:
    """A column of text, or of numbers if `decimals` is set. A missing value is "" or NaN."""

    name: str
    values: Sequence[Any] | NDArray[Any]
    decimals: int | None = None

    def round_values(self) -> NDArray[np.float64]:
        """Return the values as float64, rounded to `decimals`."""
        values = np.asarray(self.values, np.float64)
        return values.round(self.decimals or 0) + 0.0  # adding 0.0 converts -0.0 to 0.0


OutputTable = Sequence[OutputColumn]


def iter_row_batches(table: OutputTable) -> Iterator[OutputTable]:
    """Yield `table` in batches of rows, which bounds the memory needed to format it."""
    batch_row_count = max(_BATCH_CELL_COUNT // len(table), 1)
    for start in range(0, len(table[0].values), batch_row_count):
        yield [replace(column, values=column.values[start : start + batch_row_count]) for column in table]


def iter_csv_chunks(table: OutputTable, include_header: bool = True) -> Iterator[str]:
    """Yield `table` as CSV in chunks of complete lines, with text escaped against spreadsheet formula injection."""
    if include_header:
        yield ",".join(_escape_cell(column.name) for column in table) + "\n"
    for batch in iter_row_batches(table):
        formatted_groups = [_format_column_group(list(columns)) for _, columns in groupby(batch, _get_format_key)]
        # A row of one empty cell is quoted, since CSV readers skip blank lines.
        yield "".join([(",".join(row) or '""') + "\n" for row in zip(*formatted_groups, strict=True)])


def write_csv(table: OutputTable, path: Path) -> None:
    """Write `table` to `path` atomically, as UTF-8 CSV."""
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="replace", newline="") as file,
    ):
        file.writelines(iter_csv_chunks(table))


def build_dataframe(table: OutputTable) -> "pd.DataFrame":
    """Return the columns of the table's CSV as a DataFrame. Numbers are not rounded, and empty text is missing."""
    import pandas as pd

    values = [
        [text or None for text in column.values] if column.decimals is None else column.values for column in table
    ]
    return pd.DataFrame(dict(enumerate(values))).set_axis([column.name for column in table], axis="columns")


def _get_format_key(column: OutputColumn) -> bool | None:
    """Return None for a text column, False for integers and True for decimals."""
    return None if column.decimals is None else column.decimals > 0


def _format_column_group(columns: OutputTable) -> list[str]:
    """Return the CSV text of each row of `columns`, which are adjacent and have the same format key."""
    if columns[0].decimals is None:
        cells = {text: _escape_cell(text) for column in columns for text in set(column.values)}
        return list(map(",".join, zip(*(map(cells.__getitem__, column.values) for column in columns), strict=True)))
    # orjson serializes a numeric array without creating a Python object per element.
    text = orjson.dumps(
        np.column_stack([column.round_values() for column in columns]), option=orjson.OPT_SERIALIZE_NUMPY
    )
    if columns[0].decimals == 0:
        text = text.replace(b".0,", b",").replace(b".0]", b"]")  # only a suffix: 1.05e16 also contains ".0"
    return text[2:-2].replace(b"null", b"").decode().split("],[")


def _escape_cell(text: str) -> str:
    if _FORMULA_PREFIX.match(text) and not _NEGATIVE_NUMBER.fullmatch(text):
        text = f"'{text}"
    return '"{}"'.format(text.replace('"', '""')) if _NEEDS_QUOTES.search(text) else text
