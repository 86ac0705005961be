"""A parsed table: column names and units, text values, and messages that name the row and column."""

import re
import unicodedata
import warnings
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from radioscape._core.arrays import IndexArray
from radioscape.errors import InputError, InputWarning

Codes = NDArray[np.int32]
_Key = TypeVar("_Key", bound=Hashable)
Units = Mapping[str, float]  # lower-case unit name -> factor to the base unit


def _expand_aliases(factors: Units) -> Units:
    return {alias: factor for aliases, factor in factors.items() for alias in aliases.split()}


METERS = _expand_aliases(
    {"m metre metres meter meters": 1, "cm": 0.01, "mm": 0.001, "km": 1000}
    | {"ft foot feet '": 0.3048, "in inch inches": 0.0254, "yd yard yards": 0.9144}
)
DEGREES = _expand_aliases({"deg degree degrees ° wgs84 n e °n °e": 1, "s w °s °w": -1})
DBM = _expand_aliases({"dbm db": 1})
HERTZ = _expand_aliases({"hz": 1, "khz": 1e3, "mhz": 1e6, "ghz g": 1e9})
SECONDS = _expand_aliases(
    {"s sec secs second seconds utc": 1, "ms millis milliseconds": 1e-3, "us μs microseconds": 1e-6}
    | {"ns nanoseconds": 1e-9, "min minutes": 60, "h hours": 3600}
)
UNIT_NAMES = frozenset({*METERS, *DEGREES, *DBM, *HERTZ, *SECONDS})
_ELAPSED_KEYS = ("elapsed", "elapsedtime")
TIME_KEYS = ("time", "timestamp", "t", "datetime", "unixtime", "epoch", *_ELAPSED_KEYS, "ts", "seconds", "date")
NULL_VALUES = frozenset(
    {"", "-", "--", "\u2013", "\u2014", "?", "na", "n/a", "#n/a", "nan", "null", "none", "<na>", "\\n"}
)
_INTEGER = re.compile(r"'?\+?([-\u2212]?)0{0,100}([1-9][0-9]{0,100}|0)(?:[.,]0+)?")
_BRACKETED_UNIT = re.compile(r"(.{1,200}?) ?[(\[]([^()\[\]]{0,200})[)\]]")
_MAX_QUOTED_LENGTH = 40  # characters
# Spreadsheets translate TRUE and FALSE.
_TRUE_VALUES = frozenset({"1", "true", "t", "yes", "y", "wahr", "vrai", "verdadero", "vero", "waar", "verdadeiro"})
_FALSE_VALUES = NULL_VALUES | {"0", "false", "f", "no", "n", "falsch", "faux", "falso", "onwaar"}


@dataclass(frozen=True)
class TableColumn:
    """A column's position and parsed name."""

    index: int
    name: str  # as in the header
    key: str  # lower-case letters and digits without the unit: "x" for both `x_m` and `X (ft)`
    unit: str  # lower case; empty if the header has none

    @classmethod
    def from_name(cls, index: int, name: str, default_unit: str = "") -> Self:
        """Split `name` into its key and unit."""
        name = unicodedata.normalize("NFC", " ".join(name.split()).strip("\ufeff\u200b"))
        stem = unicodedata.normalize("NFKC", name).casefold()
        unit = default_unit
        suffix = re.split("[ _/,]", stem)[-1]
        if match := _BRACKETED_UNIT.fullmatch(stem):
            stem = match[1]
            unit = match[2].strip()
        elif suffix in UNIT_NAMES and (prefix := stem[: -len(suffix)].rstrip(" _/,")):
            stem = prefix.removesuffix(" in")
            unit = suffix
        return cls(index, name, "".join(filter(str.isalnum, stem)), unit)


@dataclass(frozen=True)
class Table:
    """Columns of numbers or text, with the options for parsing the text."""

    name: str  # the file, and the sheet if any
    columns: tuple[TableColumn, ...]
    arrays: tuple[NDArray[Any], ...]  # by column: numeric or object dtype, with NaN for an empty cell
    row_numbers: IndexArray  # as an editor or a spreadsheet shows them
    decimal_separators: str = "."  # these two fields disambiguate `1,234` and `1.234`
    thousands_separator: str = ""
    time_format: str | None = None

    def __len__(self) -> int:
        return len(self.row_numbers)

    def __getitem__(self, mask: NDArray[np.bool_]) -> Self:
        if mask.all():
            return self
        return replace(self, arrays=tuple(array[mask] for array in self.arrays), row_numbers=self.row_numbers[mask])

    def find_empty_rows(self) -> NDArray[np.bool_]:
        """Return a mask of the rows that hold only null values, such as `-` or `NaN`."""
        rows = np.arange(len(self))
        # The cheapest columns go first: numbers, then texts that repeat.
        for array in sorted(self.arrays, key=lambda array: len({*map(id, array[:20])}) if array.dtype == object else 0):
            if array.dtype == object:
                texts, codes = _factorize_texts(array[rows])
                rows = rows[np.array([text.casefold() in NULL_VALUES for text in texts], np.bool_)[codes]]
            else:
                rows = rows[np.isnan(array[rows])]
        return np.bincount(rows, minlength=len(self)) > 0

    def drop_empty_rows(self) -> Self:
        """Return the table without the rows that `find_empty_rows` selects."""
        return self[~self.find_empty_rows()]

    def find_column(self, *keys: str) -> TableColumn | None:
        """Return the column of the first of `keys` that has one."""
        if not (candidates := [column for column in self.columns if column.key in keys]):
            return None
        first, *other_columns = sorted(candidates, key=lambda column: keys.index(column.key))
        if other_columns and (first.key, first.unit) == (other_columns[0].key, other_columns[0].unit):
            raise self.make_error(f"columns {first.index + 1} and {other_columns[0].index + 1} are both {first.key!r}")
        return first

    def require_column(self, name: str, *keys: str) -> TableColumn:
        """Return the column called `name`, or else that of one of `keys`."""
        if column := self.find_column(TableColumn.from_name(0, name).key, *keys):
            return column
        raise self.make_error(f"there is no {name} column; the columns are {self.format_header()}")

    def format_header(self) -> str:
        """Return the quoted column names, for a message."""
        return format_names([column.name for column in self.columns])

    def factorize(self, column: TableColumn) -> tuple[list[str], Codes]:
        """Return the column's texts in order of first occurrence, and each row's index among them."""
        return _factorize_texts(self.arrays[column.index])

    def factorize_names(self, column: TableColumn) -> tuple[list[str], Codes]:
        """Like `factorize`, but merge texts with equal `make_name_key` into the first."""
        texts, codes = self.factorize(column)
        first_indices, groups = group_keys(map(make_name_key, texts))
        return [texts[index] for index in first_indices], groups[codes]

    def get_text(self, row: int, column: TableColumn) -> str:
        """Return the cell at index `row` of `column` as normalized text."""
        return _format_cell(self.arrays[column.index].item(row))

    def is_simulated(self) -> bool:
        """Return whether any row of a `simulated` column is true."""
        if not (column := self.find_column("simulated")):
            return False
        texts, codes = self.factorize(column)
        keys = [*map(make_name_key, texts)]
        self.reject(
            np.isin(keys, [*_TRUE_VALUES, *_FALSE_VALUES], invert=True)[codes],
            "{cell} is neither true nor false",
            column,
        )
        return not _TRUE_VALUES.isdisjoint(keys)

    def reject(self, mask: NDArray[np.bool_], message: str, column: TableColumn | None = None) -> None:
        """Raise an error for the first row in `mask`, if any."""
        if mask.any():
            raise self.make_error(message, int(mask.argmax()), column)

    def make_error(self, message: str, row: int | None = None, column: TableColumn | None = None) -> InputError:
        """Prefix `message` with the location, and replace `{cell}` with the text there. `row` is an index."""
        location = self.name if row is None else f"{self.name}, row {self.row_numbers[row]}"
        if column is not None:
            location += f", column {format_names([column.name]) if column.name else column.index + 1}"
            if row is not None:
                message = message.replace("{cell}", format_names([self.get_text(row, column)]))
        return InputError(f"{location}: {message}")

    def warn(self, message: str, row: int | None = None, column: TableColumn | None = None) -> None:
        """Issue an InputWarning with the message that `make_error` formats."""
        warnings.warn(str(self.make_error(message, row, column)), InputWarning, stacklevel=2)


def format_names(names: Sequence[str], max_count: int = 8) -> str:
    """Quote, truncate and join `names` for a message."""
    quoted_names = (
        repr(name[:_MAX_QUOTED_LENGTH] + "..." * (len(name) > _MAX_QUOTED_LENGTH)) for name in names[:max_count]
    )
    return ", ".join(quoted_names) + (f" and {len(names) - max_count} more" if len(names) > max_count else "")


def _factorize_texts(array: NDArray[Any]) -> tuple[list[str], Codes]:
    codes, unique = pd.factorize(array, use_na_sentinel=False)
    return [*map(_format_cell, unique.tolist())], codes.astype(np.int32)


def _format_cell(value: Any) -> str:
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value.strip())  # macOS stores accents as separate characters
    return "" if pd.isna(value) else str(value).removesuffix(".0")


def normalize_name(text: str) -> str:
    """Collapse white space, and write the integers `1.0` and `01` as `1`."""
    if match := _INTEGER.fullmatch(text):
        return ("-" if match[1] and match[2] != "0" else "") + match[2]
    return " ".join(text.split())


def make_name_key(text: str) -> str:
    """Return a key that also ignores letter case and character width."""
    return normalize_name(unicodedata.normalize("NFKC", text).strip()).casefold()


def factorize_keys(keys: Iterable[_Key]) -> tuple[list[_Key], Codes]:
    """Return the unique keys in order of first occurrence, and each key's index among them."""
    lookup: dict[_Key, int] = {}
    codes = np.array([lookup.setdefault(key, len(lookup)) for key in keys], np.int32)
    return list(lookup), codes


def group_keys(keys: Iterable[Hashable]) -> tuple[list[int], Codes]:
    """Return the index of each unique key's first occurrence, and each key's group."""
    first_indices, codes = group_by(factorize_keys(keys)[1])
    return first_indices.tolist(), codes


def group_by(*arrays: NDArray[Any]) -> tuple[IndexArray, Codes]:
    """Group the rows that are equal in all `arrays`. Return each group's first row, ascending, and each row's group."""
    codes = pd.factorize(arrays[0], use_na_sentinel=False)[0]
    for array in arrays[1:]:
        array_codes, unique = pd.factorize(array, use_na_sentinel=False)
        codes = pd.factorize(codes * len(unique) + array_codes)[0]
    return np.flatnonzero(np.diff(np.maximum.accumulate(codes), prepend=-1)), codes.astype(np.int32)
