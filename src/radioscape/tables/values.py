"""Parsing of numbers with units, decimal commas and thousands separators."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from radioscape._core.arrays import Float64Array
from radioscape.tables.table import NULL_VALUES, Table, TableColumn, Units

MAX_COORDINATE_M = 1e8  # beyond any projection of the Earth
THERMAL_FLOOR_DBM = -175  # noise in 1 Hz: no weaker value is a measurement
RSSI_SENTINELS = (0, 100, 127, 255, 999, 9999, 32767, 65535, 2**31 - 1)  # written by loggers for "not detected"

_MAX_MAGNITUDE = 1e100  # so that no unit conversion overflows
_DASHES = str.maketrans(dict.fromkeys("\u2212\u2010\u2012\u2013\u2014", "-"))
_NUMBER = re.compile(
    r"'?(?P<sign>[-+]?) ?(?=[.,]?\d)"  # a spreadsheet's apostrophe marks a number stored as text
    r"(?P<integer>\d{0,100}|[1-9]\d{0,2}(?P<thousands>[ '\u2019.,])\d{3}(?:(?P=thousands)\d{3}){0,9})"
    r"(?:(?!(?P=thousands))(?P<decimal>[.,])(?P<fraction>\d{0,100}))?(?P<exponent>e[-+]?\d+)?"
    r" ?(?P<unit>(?:[^\W\d_]|[°%'/ ]){0,20})"
)
_AMBIGUOUS = re.compile(r"\D*[1-9]\d{0,2}[.,]\d{3}(?![\de.,])")


def parse_numbers(
    table: Table, column: TableColumn, units: Units, required: bool = False, strict: bool = True
) -> Float64Array:
    """Return the column in the base unit of `units`, with NaN for an empty cell unless `required`.

    If not `strict`, an invalid cell gives infinity in place of an error, and the header's unit is ignored.
    """
    if strict and column.unit and column.unit not in units:
        raise table.make_error(f"the unit is {column.unit!r}, but must be {_format_units(units)}", column=column)
    array = table.arrays[column.index]
    factor = units.get(column.unit, 1) if strict else 1
    if array.dtype == object:
        values = _parse_texts(array, table, units, factor)
    else:
        values = _scale_values(array.astype(float), factor)
    if strict and (is_invalid := np.isinf(values)).any():
        table.reject(is_invalid, _explain_invalid(table.get_text(int(is_invalid.argmax()), column), units), column)
    if required:
        table.reject(np.isnan(values), "a number is needed here", column)
    return values


def parse_number_matrix(
    table: Table, columns: Sequence[TableColumn], units: Units, required: bool = False
) -> Float64Array:
    """Return `parse_numbers` of each column, with the shape (rows, columns)."""
    return np.column_stack([parse_numbers(table, column, units, required) for column in columns])


def detect_decimal_separators(cells: Iterable[str]) -> set[str]:
    """Return the characters that some cell uses unambiguously as its decimal separator."""
    matches = (_match_number(cell) for cell in set(cells) if "." in cell or "," in cell)
    return {match["decimal"] for match in matches if match and match["fraction"] and not _AMBIGUOUS.match(match[0])}


def is_number(text: str, units: Units) -> bool:
    """Return whether `text` is a number, without a unit or with one of `units`."""
    match = _match_number(text)
    return match is not None and match["unit"] in ("", *units)


def _scale_values(values: Float64Array, factor: float) -> Float64Array:
    return np.where(np.abs(values) >= _MAX_MAGNITUDE, np.inf, values.clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE) * factor)


def _parse_texts(array: NDArray[Any], table: Table, units: Units, factor: float) -> Float64Array:
    """Convert the unique cells with pandas, and those that it rejects with `_parse_cell`."""
    codes, cells = pd.factorize(array, use_na_sentinel=False)
    values = np.full(len(cells), np.nan)
    if "." in table.decimal_separators:
        values = _scale_values(np.array(pd.to_numeric(cells, errors="coerce"), float), factor)
    is_rejected = np.isnan(values)
    values[is_rejected] = [_parse_cell(cell, table, units, factor) for cell in cells[is_rejected]]
    return values[codes]


def _match_number(text: str) -> re.Match[str] | None:
    return _NUMBER.fullmatch(unicodedata.normalize("NFKC", text).translate(_DASHES).casefold().strip())


def _parse_cell(cell: Any, table: Table, units: Units, default_factor: float) -> float:
    """Return NaN for a null value and infinity for an invalid one."""
    if pd.isna(cell) or str(cell).strip().casefold() in NULL_VALUES:
        return math.nan
    if not (match := _match_number(str(cell))) or (match["unit"] and match["unit"] not in units):
        return math.inf
    point = "."
    if isinstance(cell, str) and "dbm" not in units and _AMBIGUOUS.match(match[0]):  # no RSSI is in the thousands
        if match["decimal"] == table.thousands_separator:
            point = ""
        elif match["decimal"] not in table.decimal_separators:
            return math.inf
    integer = re.sub(r"\D", "", match["integer"])
    value = float(match["sign"] + integer + point + (match["fraction"] or "") + (match["exponent"] or ""))
    return value * units.get(match["unit"], default_factor) if abs(value) < _MAX_MAGNITUDE else math.inf


def _explain_invalid(text: str, units: Units) -> str:
    match = _match_number(text)
    if match and match["unit"] and match["unit"] not in units:
        return "{cell} is not a number in " + _format_units(units)
    if match and _AMBIGUOUS.match(match[0]):
        return "{cell} has either a decimal or a thousands separator; give --decimal . or --decimal ,"
    return "{cell} is not a number"


def _format_units(units: Units) -> str:
    names = {factor: name for name, factor in reversed([*units.items()]) if factor > 0}.values()
    return " or ".join(name for name in units if name in names).replace("dbm", "dBm") or "no unit"
