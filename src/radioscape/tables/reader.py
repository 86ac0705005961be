"""Parsing of delimited text, workbooks and DataFrames into a `Table`."""

import csv
import io
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import chain, repeat, zip_longest
from pathlib import Path
from typing import Any, TypeAlias, TypedDict

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from radioscape._core.arrays import IndexArray
from radioscape.errors import InputError, make_type_error
from radioscape.tables.header import MAX_COLUMNS, MAX_TITLE_ROWS, RowSample, detect_separator, split_sample
from radioscape.tables.source import TableSource, load_sheets, load_source
from radioscape.tables.table import SECONDS, TIME_KEYS, UNIT_NAMES, Table, TableColumn, format_names
from radioscape.tables.values import detect_decimal_separators, parse_numbers

MAX_ROWS = 20_000_000
MAX_CELLS = 250_000_000  # including empty cells

TableInput: TypeAlias = str | Path | TableSource | pd.DataFrame

_SEPARATOR_HINT = re.compile(rb'"?sep=([\t !#-~])"?[ ,;]*(?=\n)')  # Excel's first line
_COMMENT = re.compile(rb'\n(?:# [^\n"]*|```)(?=\n)')  # or the closing code fence of text copied from Markdown
_CHUNK_CELLS = 2**22  # bounds the memory of pandas' tokenizer
_SUMMARY_LABELS = ("total", "totals", "grand total", "sum", "average", "mean")
_QUANTITY_KEYS = ("", "x", "y", "latitude", "longitude", "lat", "lon", *TIME_KEYS)


class TableOptions(TypedDict, total=False):
    """Keywords of every reader of tables, for ambiguous input.

    Attributes
    ----------
    decimal
        `.` or `,`: the decimal separator of numbers such as `1,234`.
    time_format
        A `strptime` pattern, a unit (`s`, `ms`, `us`, `ns`), `excel` for day numbers, or `none` to ignore a survey's.
    """

    decimal: str | None
    time_format: str | None


def read_table(
    source: TableInput,
    expected_keys: Collection[str] = (),
    sheet: str | None = None,
    *,
    has_sheet_option: bool = True,
    decimal: str | None = None,
    time_format: str | None = None,
) -> Table:
    """Read a table. Blank lines are dropped, but rows of empty cells are retained.

    Parameters
    ----------
    source
        A path (`-` is standard input) to delimited text, its gzip or a workbook; its content; or a DataFrame.
    expected_keys
        Values of `TableColumn.key` that identify the header. Those of these columns that have no unit stay text.
    sheet, has_sheet_option
        The workbook's sheet. If the user has no option for it, several candidate sheets are an error.
    decimal, time_format
        See `TableOptions`.
    """
    check_table_input(source, "the table")
    if decimal not in (None, ".", ","):
        raise InputError(f"decimal must be '.' or ',', got {decimal!r}")
    if time_format not in (None, "excel", "none", *SECONDS) and "%" not in (time_format or ""):
        raise InputError(f"--time-format must be s, ms, us, ns, excel, none or a pattern with %, got {time_format!r}")
    source = load_source(source) if isinstance(source, str | Path) else source
    if isinstance(source, pd.DataFrame):
        frame = source.reset_index() if any(source.index.names) and source.index.name not in source else source
        table = build_table("DataFrame", frame, np.arange(len(frame)))
    elif source.is_workbook:
        table = _read_workbook(source, expected_keys, sheet, has_sheet_option)
    else:
        return replace(_read_csv(source, expected_keys, None, decimal), time_format=time_format)
    if decimal:  # for cells of text only: a stored number has no separator
        table = replace(table, decimal_separators="." + decimal, thousands_separator="," * (decimal == "."))
    return replace(table, time_format=time_format)


def check_table_input(value: object, parameter_name: str, *other_types: str) -> None:
    """Raise TypeError unless `value` is a `TableInput`. The message also lists the caller's `other_types`."""
    if not isinstance(value, TableInput):
        raise make_type_error(parameter_name, ", ".join([*other_types, "a DataFrame or a path"]), value)


def build_table(name: str, frame: pd.DataFrame | Mapping[str, Any], row_numbers: IndexArray) -> Table:
    """Make a table from columns by name, such as those of a log that is not a table itself."""
    frame = pd.DataFrame(frame)
    _check_shape(name, *frame.shape)
    columns = tuple(TableColumn.from_name(index, str(label)) for index, label in enumerate(frame.columns))
    return Table(name, columns, tuple(_convert_series(series) for _, series in frame.items()), row_numbers)


def _convert_series(series: "pd.Series[Any]") -> NDArray[Any]:
    if series.dtype.kind == "m":
        series = series.dt.total_seconds()
    if series.dtype.kind not in "iuf":
        is_text = pd.api.types.infer_dtype(series) == "string"
        return (series if is_text else series.astype("string")).to_numpy(object)
    is_integer = series.dtype.kind in "iu" and isinstance(series.dtype, np.dtype)
    values = series.to_numpy() if is_integer else series.to_numpy(np.float64, na_value=np.nan)
    with np.errstate(over="ignore"):  # exact for integer RSSI, so a wide table takes 2 bytes per cell
        float16 = values.astype(np.float16)
    return float16 if ((float16 == values) | np.isnan(values)).all() else values


def _check_shape(name: str, row_count: int, column_count: int) -> None:
    for noun, count, limit in (
        ("rows", row_count, MAX_ROWS),
        ("columns", column_count, MAX_COLUMNS),
        ("cells", row_count * column_count, MAX_CELLS),
    ):
        if count > limit:
            raise InputError(f"{name}: a table may have at most {limit:,} {noun}; split it into several")


def _read_workbook(source: TableSource, keys: Collection[str], sheet: str | None, has_sheet_option: bool) -> Table:
    """Read the first sheet with an expected header, or else the largest, so that a cover sheet is skipped."""
    texts = load_sheets(source, sheet)
    contents = {name: text.encode() for name, text in texts.items() if text is not None}
    if not contents:
        raise InputError(f"{source.name}: there is no sheet {sheet or 'to read'!r}; it has {format_names([*texts])}")
    samples = {name: split_sample(content, ",", keys) for name, content in contents.items()}
    if candidates := [name for name, sample in samples.items() if sample.key_count and sample.is_split()]:
        selected_sheet = candidates[0]
    else:
        candidates = [name for name in samples if any(sum(map(bool, row)) > 2 for row in samples[name].rows)]
        selected_sheet = max(contents, key=lambda name: len(contents[name].translate(None, b",\r\n")))
    if len(candidates) > 1 and not has_sheet_option:
        names = format_names(candidates)
        raise InputError(f"{source.name}: any of the sheets {names} may be meant; save one separately")
    table = _read_csv(TableSource(f"{source.name}, sheet {selected_sheet!r}", contents[selected_sheet]), keys, ",", ".")
    if sheet is None and (other_sheets := [name for name in texts if name != selected_sheet]):
        hint = "--sheet chooses another" if has_sheet_option else "to read another, save it as a separate file"
        table.warn(f"only this sheet was read, not {format_names(other_sheets)}; {hint}")
    return replace(table, thousands_separator="")


def _read_csv(source: TableSource, keys: Collection[str], separator: str | None, decimal: str | None) -> Table:
    """Parse delimited text. A `separator` or `decimal` of None is detected."""
    name = source.name
    content = source.get_utf8_lines()
    if hint := _SEPARATOR_HINT.match(content):
        separator = hint[1].decode()
        content = content[hint.end() :]
    sample = split_sample(content, separator, keys) if separator else detect_separator(content, keys)
    if (header_index := sample.header_index) is None:
        reason = f"there is no header row above the numbers, in the first {MAX_TITLE_ROWS} rows"
        raise InputError(f"{name}: {reason}" if content.strip(b' \t\n,;"') else f"{name}: it is empty")
    header, *rows = sample.rows[header_index:]
    width = max(sample.get_widths()) + 1  # a spare column reveals surplus cells
    _check_shape(name, content.count(b"\n") - header_index - 1, max(len(header), width - 2))
    units = _parse_unit_row(rows[0][: len(header)]) if rows else []
    labels = zip_longest(header, units, fillvalue="")
    columns = tuple(TableColumn.from_name(index, label, unit) for index, (label, unit) in enumerate(labels))
    data_index = header_index + 1 + bool(units)

    body = _build_body(content, sample, header_index, data_index, width)
    decimals, thousands = _select_number_separators(rows, sample.separator, decimal)
    text_indices = [column.index for column in columns if column.key in keys and not column.unit]
    arrays = _parse_body(name, body, data_index, width, text_indices, sample.separator, decimals[-1])
    row_numbers = np.arange(len(arrays[0]), dtype=np.int32) + data_index + 1
    table = Table(name, columns, tuple(arrays[: len(header)]), row_numbers, decimals, thousands)
    extra_column_table = replace(table, arrays=tuple(arrays[len(header) :]))
    table.reject(~extra_column_table.find_empty_rows(), f"it has more cells than the header's {len(header)}")
    return _drop_summary_row(_drop_blank_lines(table, body, sample.separator))


def _parse_unit_row(row: list[str]) -> list[str]:
    """Return the unit of each cell, or an empty list unless the row holds only units."""
    units = [cell.strip(" ()[]-").casefold() for cell in row]
    return units if any(units) and UNIT_NAMES.issuperset(filter(None, units)) else []


def _select_number_separators(rows: list[list[str]], separator: str, decimal: str | None) -> tuple[str, str]:
    """Return `Table.decimal_separators` and `Table.thousands_separator`."""
    if decimal:
        return decimal, "," if decimal == "." else "."
    detected_separators = "".join(sorted(detect_decimal_separators(chain.from_iterable(rows))))
    if separator == ";":  # a room number such as 2.01 is too weak evidence that a comma separates thousands
        return detected_separators or ",", ""
    return detected_separators or ".", "," if detected_separators == "." else ""


def _build_body(content: bytes, sample: RowSample, header_index: int, data_index: int, width: int) -> bytes:
    """Return the rows from `data_index`, below a numeric header and an empty row that set pandas' column count.

    Comments, and the repeated header of concatenated files, become blank lines so that row numbers are preserved.
    """
    separator = sample.separator.encode()
    prefix = separator.join(b"%d" % index for index in range(width)) + b"\n" + separator.strip(b" ")
    body = b"".join([prefix, memoryview(content)[sample.offsets[data_index] - 1 :]])
    header_line = content[sample.offsets[header_index] : sample.offsets[header_index + 1] - 1]
    body = re.sub(b"\n(?:\xef\xbb\xbf)?" + re.escape(header_line) + b"(?=\n)", b"\n", body)
    separator_count = len(sample.rows[header_index]) - 1  # a line with this many is a row that starts with `# `
    body = _COMMENT.sub(lambda line: line[0] if 0 < line[0].count(separator) == separator_count else b"\n", body)
    return body.replace(b"\t", b" ") if separator == b" " else body


def _parse_body(
    name: str, body: bytes, skipped_rows: int, width: int, text_indices: list[int], separator: str, decimal: str
) -> list[NDArray[Any]]:
    """Return an array for each of `width` columns, with an element for each row after the two of the prefix."""
    try:
        with pd.read_csv(
            io.BytesIO(body),
            sep=separator,
            decimal=decimal,
            dtype=dict.fromkeys(map(str, text_indices), object),
            keep_default_na=False,
            na_values=[""],
            skipinitialspace=True,
            skip_blank_lines=False,
            low_memory=False,
            chunksize=_CHUNK_CELLS // width + 1,
        ) as reader:
            chunks = [[_convert_series(series) for _, series in chunk.items()] for chunk in reader]
    except pd.errors.ParserError as error:
        if match := re.search(r"fields in line (\d+)|string starting at row (\d+)", str(error)):
            row = skipped_rows + (int(match[1]) - 2 if match[1] else int(match[2]) - 1)
            reason = "it has more cells than the header" if match[1] else "a quotation mark is not closed"
            raise InputError(f"{name}, row {row}: {reason}") from None
        raise InputError(f"{name}: {str(error).strip()}") from None
    return [np.concatenate([chunk.pop(0) for chunk in chunks])[1:] for _ in range(width)]


def _count_cells(table: Table, body: bytes, separator: str) -> NDArray[np.int32]:
    """Return each row's cell count, which pandas does not report."""
    widths = np.fromiter(map(bytes.count, io.BytesIO(body), repeat(separator.encode())), np.int32)[2:] + 1
    if len(widths) == len(table) and separator != " ":  # no cell has a line break, and separators do not repeat
        return widths
    if separator != " " and len(table.columns) > 2:
        # Every line of a cell with a line break looks like a full row only if a stray quotation mark joined rows.
        indices = np.flatnonzero([line.count(b'"') % 2 for line in io.BytesIO(body)][2:])
        if len(indices) > 1 and (widths[indices[0] : indices[1] + 1] == len(table.columns)).all():
            raise table.make_error("a quotation mark is not closed until a later row", min(indices[0], len(table) - 1))
    rows = csv.reader(map(bytes.decode, io.BytesIO(body)), delimiter=separator, skipinitialspace=True)
    try:
        return np.fromiter(map(len, rows), np.int32)[2:]
    except csv.Error:
        raise table.make_error("a quotation mark is not closed") from None


def _drop_blank_lines(table: Table, body: bytes, separator: str) -> Table:
    """Drop blank lines, and warn of short rows, which pandas pads silently."""
    widths = _count_cells(table, body, separator)
    is_empty = table.find_empty_rows()
    named_count = max(column.index + 1 for column in table.columns if column.name or not column.index)
    if (is_short := (widths < named_count) & ~is_empty).any():
        message = f"it has fewer cells than the header's {named_count}; the last count as empty"
        table.warn(message, int(is_short.argmax()))
    if len(table.columns) == 1:  # a blank line is an empty cell, except at the end
        return table[np.arange(len(table)) < len(body.rstrip().splitlines()) - 2]
    return table[~is_empty | (widths > 1)]


def _drop_summary_row(table: Table) -> Table:
    """Drop a last row labelled as a summary, unless the label may be a name, such as that of a room."""
    if not len(rows := np.flatnonzero(~table.find_empty_rows())):
        return table
    row = int(rows[-1])
    column = next(column for column in table.columns if table.get_text(row, column))
    if (label := table.get_text(row, column).casefold()) not in _SUMMARY_LABELS:
        return table
    numbers = (parse_numbers(table, other, {}, strict=False) for other in table.columns)
    has_sum = any(
        0 < abs(column_values[row]) < np.inf and np.isclose(np.nansum(column_values[:row]), column_values[row])
        for column_values in numbers
    )
    if column.unit or column.key in _QUANTITY_KEYS or (has_sum and label not in ("average", "mean") and row > 1):
        table.warn("the row labelled {cell} is a summary, and is skipped", row, column)
        return table[np.arange(len(table)) != row]
    table.warn("{cell} is read as a name; delete the row if it is a summary", row, column)
    return table
