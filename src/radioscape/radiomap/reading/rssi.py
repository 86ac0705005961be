"""Sparse parsing of a table's RSSI cells, and detection of non-RSSI columns and "not detected" sentinels."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csc_array

from radioscape._core.arrays import Float32Array, IndexArray
from radioscape.errors import InputError
from radioscape.radiomap.reading.columns import ColumnLayout, is_metadata
from radioscape.radiomap.rssi import RSSI_FORMATS, UNKNOWN_RSSI_DBM, find_invalid_rssi
from radioscape.radiomap.survey import make_transmitter_key
from radioscape.tables import DBM, Table, TableColumn, format_names, parse_number_matrix, parse_numbers
from radioscape.tables.table import Units
from radioscape.tables.values import RSSI_SENTINELS, THERMAL_FLOOR_DBM

_INT8_SENTINELS = (-127, -128)  # valid RSSI for LoRa or LTE, so they are sentinels only if no other value is near
_MAX_TYPICAL_DBM = -20
_UNSIGNED_RANGE_DB = (5, 150)  # plausible RSSI values without their minus sign
_SENTINEL_GAP_DB = 10  # values within this of the minimum suggest that the minimum is a real reading
_TRANSMITTER_NAME = re.compile(r"(tx|w?ap|mac|rssi?|beacon|bssid)([\W_\d].*)?|[0-9a-f]{12}|.*dbm\W*")
_PERCENT = {"%": 1.0, "percent": 1.0}
_MAX_PERCENT = 100
_FORMAT_HINT = "give --rssi-format percent (Windows), percent-nmcli (NetworkManager) or unsigned-dbm (no minus signs)"
_OTHER_UNITS = frozenset({"%", "percent", "mw", "w", "asu", "dbuv", "dbμv", "dbw"})


@dataclass(frozen=True)
class SparseCells:
    """The nonempty numeric cells of a table, in compressed sparse row form."""

    row_offsets: IndexArray  # (rows + 1,), offsets into `column` and `value`
    column: IndexArray  # indices into the requested columns
    value: Float32Array

    def __getitem__(self, mask: NDArray[np.bool_]) -> Self:
        if mask.all():
            return self
        return type(self)(compute_offsets(mask)[self.row_offsets], self.column[mask], self.value[mask])

    @property
    def counts(self) -> IndexArray:
        """The number of cells in each row."""
        return np.diff(self.row_offsets)

    def find_row(self, cell_index: int) -> int:
        """Return the row that contains the cell at `cell_index`."""
        return int(self.row_offsets.searchsorted(cell_index, "right")) - 1


def parse_sparse_cells(
    table: Table, columns: Sequence[TableColumn], units: Units, sentinels: Collection[float] = ()
) -> SparseCells:
    """Return the cells that are neither empty nor in `sentinels`, with infinity for an invalid one."""
    rows = [np.empty(0, np.int32)]
    values = [np.empty(0, np.float32)]
    with np.errstate(over="ignore"):
        sentinel_values = np.array([*sentinels], np.float32)
        for column in columns:
            numbers = parse_numbers(table, column, units, strict=False).astype(np.float32)
            indices = np.flatnonzero(~np.isnan(numbers)).astype(np.int32)
            rows.append(indices[~np.isin(numbers[indices], sentinel_values)])
            values.append(numbers[rows[-1]])
    offsets = np.cumsum([*map(len, rows)], dtype=np.int32)
    matrix = csc_array((np.concatenate(values), np.concatenate(rows), offsets), (len(table), len(columns))).tocsr()
    return SparseCells(matrix.indptr, matrix.indices, matrix.data)


def compute_offsets(counts: IndexArray | NDArray[np.bool_]) -> IndexArray:
    """Return the cumulative sum of `counts`, preceded by 0."""
    offsets = np.zeros(len(counts) + 1, np.int32)
    counts.cumsum(dtype=np.int32, out=offsets[1:])
    return offsets


def read_rssi_cells(
    table: Table, layout: ColumnLayout, missing_dbm: float | None, rssi_format: str
) -> tuple[list[TableColumn], SparseCells]:
    """Return the RSSI columns, and their readings in dBm."""
    if rssi_format not in RSSI_FORMATS:
        raise InputError(f"rssi_format must be one of {', '.join(RSSI_FORMATS)}, got {rssi_format[:40]!r}")
    is_percent = rssi_format.startswith("percent")
    units = {**DBM, **_PERCENT} if is_percent else DBM
    sentinels: list[float] = [sentinel for sentinel in RSSI_SENTINELS if not (is_percent and sentinel == _MAX_PERCENT)]
    sentinels += [] if missing_dbm is None else [missing_dbm]
    assigned_columns = layout.get_assigned_columns()
    columns = [layout.rssi] if layout.rssi else [column for column in table.columns if column not in assigned_columns]
    cells = parse_sparse_cells(table, columns, units, sentinels)
    if not layout.rssi:
        columns, cells = _select_transmitter_columns(table, columns, cells, is_percent)
    if not columns:
        header = table.format_header()
        hint = f". If the values are positive, {_FORMAT_HINT}" if rssi_format == "dbm" else ""
        raise table.make_error(f"no column holds a transmitter's RSSI in dBm; the columns are {header}{hint}")
    if cells.value.max(initial=-np.inf) == np.inf or any(map(_has_other_unit, columns)):
        try:
            parse_number_matrix(
                table, [column if _has_other_unit(column) else replace(column, unit="") for column in columns], units
            )
        except InputError as error:
            if not is_percent and re.search("%'|'percent'", str(error)):
                raise InputError(f"{error}; {_FORMAT_HINT}") from None
            raise
        cells = parse_sparse_cells(table, columns, units, sentinels)  # an ignored column may have made a cell ambiguous
    has_gaps = len(cells.value) < len(table) * len(columns)
    cells = cells[cells.value > THERMAL_FLOOR_DBM]
    if (is_unknown := cells.value == UNKNOWN_RSSI_DBM).any():
        message = f'{UNKNOWN_RSSI_DBM} is read as "not measured", as airodump-ng writes it: {is_unknown.sum()} readings'
        table.warn(f"{message}, of which this is the first", cells.find_row(int(is_unknown.argmax())))
        cells = cells[~is_unknown]
    if cells.value.max(initial=0) > 0:
        cells = _convert_to_dbm(table, columns, cells, rssi_format)
        if missing_dbm is not None:
            cells = cells[cells.value != missing_dbm]
    if missing_dbm is None and (sentinel_dbm := _infer_sentinel_dbm(cells, has_gaps)):
        table.warn(f'{sentinel_dbm:g} is taken to mean "not detected"; if it is a real RSSI, give --missing 0')
        cells = cells[cells.value != sentinel_dbm]
    return columns, cells


def _has_other_unit(column: TableColumn) -> bool:
    """Return whether the header has a bracketed non-dBm unit. Suffixes as in `AP (kitchen)` or `AP W` are not units."""
    return column.unit in _OTHER_UNITS and column.name.endswith((")", "]"))


def _is_named_as_transmitter(column: TableColumn) -> bool:
    return bool(_TRANSMITTER_NAME.fullmatch(make_transmitter_key(column.name)))


def _select_transmitter_columns(
    table: Table, columns: list[TableColumn], cells: SparseCells, is_percent: bool
) -> tuple[list[TableColumn], SparseCells]:
    """Return the columns of a wide table whose header or values indicate RSSI, and their cells."""
    is_excluded = [
        not column.name or (is_metadata(column) and not _is_named_as_transmitter(column)) for column in columns
    ]
    is_atypical = cells.value >= _MAX_TYPICAL_DBM
    if not is_atypical.any() and not any(is_excluded):
        return columns, cells
    atypical = cells[is_atypical]

    def count_by_column(column: IndexArray) -> list[int]:
        return list(np.bincount(column, minlength=len(columns)).tolist())

    cell_counts, text_counts, positive_counts = map(
        count_by_column, (cells.column, atypical.column[np.isinf(atypical.value)], atypical.column[atypical.value > 0])
    )
    typical_counts = [
        total_count - atypical_count
        for total_count, atypical_count in zip(cell_counts, count_by_column(atypical.column), strict=True)
    ]
    unsigned_counts = count_by_column(
        atypical.column[(atypical.value >= _UNSIGNED_RANGE_DB[0]) & (atypical.value <= _UNSIGNED_RANGE_DB[1])]
    )
    small_positive_counts = count_by_column(
        atypical.column[(atypical.value > 0) & (atypical.value < _UNSIGNED_RANGE_DB[0])]
    )  # typical of a counter column
    is_signed = any(typical_counts[index] for index in range(len(columns)) if not is_excluded[index])

    selected = []
    ignored_names = []
    for index, column in enumerate(columns):
        if (
            is_percent
            and small_positive_counts[index]
            and (np.diff(atypical.value[atypical.column == index]) < 0).any()
        ):
            unsigned_counts[index] += small_positive_counts[index]  # weak percentages; a counter does not decrease
            small_positive_counts[index] = 0
        plausible_count = (
            cell_counts[index]
            - positive_counts[index]
            + (0 if is_signed or small_positive_counts[index] else unsigned_counts[index])
        )
        if is_excluded[index]:
            if 2 * typical_counts[index] > cell_counts[index]:
                ignored_names.append(column.name or f"number {column.index + 1}")
        elif (
            2 * plausible_count > cell_counts[index] - text_counts[index]
            or not cell_counts[index]
            or _is_named_as_transmitter(column)
        ):
            selected.append(index)
        else:
            ignored_names.append(column.name)
    if ignored_names and selected:
        table.warn(f"columns not read as transmitters: {format_names(ignored_names)}")
    new_index = np.full(len(columns), -1, np.int32)
    new_index[selected] = np.arange(len(selected))
    cells = replace(cells, column=new_index[cells.column])
    return [columns[index] for index in selected], cells[cells.column >= 0]


def _convert_to_dbm(table: Table, columns: list[TableColumn], cells: SparseCells, rssi_format: str) -> SparseCells:
    """Convert positive values as `rssi_format` specifies. Negative values are dBm in every format.

    The format is never inferred: percentages and unsigned dBm have the same range but opposite directions.
    """
    if rssi_format == "dbm":
        is_invalid = find_invalid_rssi(cells.value)
        reason = f"is not a level in dBm; {_FORMAT_HINT}"
    else:
        max_value = _UNSIGNED_RANGE_DB[1] if rssi_format == "unsigned-dbm" else _MAX_PERCENT
        is_invalid = cells.value > max_value
        reason = f"is above {max_value}, the maximum for --rssi-format {rssi_format}"
    if is_invalid.any():
        index = int(is_invalid.argmax())
        message = f'{{cell}} {reason}. If it means "not detected", give --missing {cells.value[index]:g}'
        raise table.make_error(message, cells.find_row(index), columns[cells.column[index]])
    scale, offset_dbm = RSSI_FORMATS[rssi_format]
    return replace(cells, value=np.where(cells.value > 0, cells.value * scale + offset_dbm, cells.value))


def _infer_sentinel_dbm(cells: SparseCells, has_gaps: bool) -> float | None:
    """Return the minimum RSSI if it is evidently a "not detected" sentinel, as -100 or -110 often is."""
    min_dbm = float(cells.value.min(initial=0))
    if min_dbm > -100 or not min_dbm.is_integer():
        return None
    min_count = np.count_nonzero(cells.value == min_dbm)
    nearby_count = np.count_nonzero(cells.value <= min_dbm + _SENTINEL_GAP_DB) - min_count
    is_isolated = min_dbm in _INT8_SENTINELS and not nearby_count
    is_frequent = not has_gaps and min_count >= max(3, nearby_count / 2, len(cells.value) / 20)
    return min_dbm if is_isolated or is_frequent else None
