"""Extraction of readings from tables, and grouping of the rows of a long table into scans."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array, csr_array

from radioscape._core.arrays import Float32Array, Float64Array, IndexArray
from radioscape.errors import InputError
from radioscape.radiomap.reading.columns import ColumnLayout
from radioscape.radiomap.reading.layers import SignalId, merge_signals, read_frequencies_hz
from radioscape.radiomap.reading.names import read_names
from radioscape.radiomap.reading.rssi import compute_offsets, read_rssi_cells
from radioscape.radiomap.survey import RssiMatrix, Scans
from radioscape.tables import DBM, DEGREES, METERS, Table, TableColumn, parse_numbers, parse_times_s
from radioscape.tables.table import NULL_VALUES, group_by

_MAX_SCAN_DURATION_S = 1.0  # for grouping readings that have individual timestamps
_SCAN_NUMBER_KEYS = ("scan", "fingerprint")  # `point` or `id` may instead span several scans
_MAX_REPEAT_FRACTION = 0.2  # of rows that repeat a transmitter within a scan
_SCIENTIFIC_NOTATION = re.compile(r"\d(?:[.,]\d+)?E\+\d+")
_UNIT_SUFFIX = re.compile(r"(?<=\S)(?: ?[(\[]dbm?[)\]]| dbm)$", re.IGNORECASE)
_MAX_DEVICE_NAME_LENGTH = 200  # characters


def group_rows(
    table: Table, layout: ColumnLayout, row_signal: IndexArray, time_s: Float64Array | None
) -> tuple[IndexArray, IndexArray]:
    """Return each scan's first row, in order, and each row's scan. A scan has each `row_signal` value only once."""
    pair = (layout.x, layout.y) if layout.x else (layout.latitude, layout.longitude)
    axes = [
        group_by(parse_numbers(table, axis, METERS if layout.x else DEGREES, strict=False))[1] for axis in pair if axis
    ]
    columns = (layout.floor, layout.building, None if pair[0] else layout.room, layout.device)
    group = group_by(np.zeros_like(row_signal), *axes, *(read_names(table, column)[1] for column in columns if column))[
        1
    ]

    # An `id` column that identifies rows or transmitters does not delimit scans.
    names, scan_codes = read_names(table, layout.scan)
    if layout.scan and (layout.scan.key != "id" or _count_pairs(scan_codes, row_signal) > len(names)):
        group = group_by(group, scan_codes)[1]

    def has_few_repeats(scan: IndexArray) -> bool:
        return _count_pairs(scan, row_signal) >= (1 - _MAX_REPEAT_FRACTION) * len(table)

    has_scan_numbers = layout.scan is not None and layout.scan.key.startswith(_SCAN_NUMBER_KEYS)
    if has_scan_numbers and has_few_repeats(group):
        return group_by(group)
    if layout.time:
        if time_s is None:  # unparsed times still distinguish scans
            time_group = group_by(group, read_names(table, layout.time)[1], read_names(table, layout.date)[1])[1]
        else:
            time_group = group_by(group, group_by(time_s)[1])[1]
        is_time_shared = len(table) >= 1.5 * (time_group.max(initial=-1) + 1)
        if has_scan_numbers:  # numbers that restart in each session are disambiguated by time
            return group_by(time_group if is_time_shared and has_few_repeats(time_group) else group)
        if time_s is None or is_time_shared:
            group = time_group
            time_s = None
    is_delimited = time_s is None and bool(layout.scan or layout.time)
    if has_scan_numbers or (is_delimited and (layout.is_keyed_by_ssid or has_few_repeats(group))):
        return group_by(group)
    first_row, scan = group_by(group, _split_at_repeats(group, row_signal, time_s))
    if layout.is_keyed_by_ssid and time_s is None and len(first_row) > len(np.unique(group)):
        table.warn(
            "an SSID repeats at one position, and each repeat is read as another scan;"
            " if access points share the SSID, add a bssid or scan column",
            column=layout.transmitter,
        )
    return first_row, scan


def merge_repeats(
    table: Table, layout: ColumnLayout, scan: IndexArray, signal: IndexArray, rssi_dbm: Float32Array
) -> Float32Array:
    """Warn if scans repeat transmitters, and give each repeated SSID its strongest RSSI. Arrays are per reading."""
    is_by_ssid = layout.is_keyed_by_ssid
    if not (is_by_ssid or layout.scan):
        return rssi_dbm
    repeat_count = len(scan) - _count_pairs(scan, signal)
    if is_by_ssid and repeat_count:
        table.warn(
            f"{repeat_count} readings repeat an SSID within a scan, so several access points share it; only the"
            " strongest is used. A bssid column distinguishes them and gives more accurate fixes",
            column=layout.transmitter,
        )
        pair = group_by(scan, signal)[1]
        max_dbm = np.full(len(pair), -np.inf, np.float32)
        np.maximum.at(max_dbm, pair, rssi_dbm)
        return max_dbm[pair]
    if repeat_count > _MAX_REPEAT_FRACTION * len(scan):
        table.warn(
            f"{repeat_count} readings repeat a transmitter within a scan, and are averaged;"
            " if access points share a name, identify them by BSSID",
            column=layout.transmitter,
        )
    return rssi_dbm


def _count_pairs(first: IndexArray, second: IndexArray) -> int:
    keys = np.sort(first.astype(np.int64) * (second.max(initial=0) + 1) + second)
    return int(np.count_nonzero(keys[1:] != keys[:-1])) + bool(len(keys))


def _split_at_repeats(group: IndexArray, row_signal: IndexArray, time_s: Float64Array | None) -> IndexArray:
    order = np.lexsort((group,) if time_s is None else (time_s, group))
    pair = group_by(group, row_signal)[1][order]
    pair_order = np.argsort(pair, kind="stable")
    is_repeat = pair[pair_order][1:] == pair[pair_order][:-1]
    scan = np.empty(len(order), np.int64)

    if time_s is None and np.count_nonzero(pair[1:] == pair[:-1]) > is_repeat.sum() / 2:
        # Sorted by transmitter: the nth reading of each belongs to the nth scan.
        scan[order[pair_order]] = np.arange(len(order)) - np.searchsorted(pair[pair_order], pair[pair_order])
        return scan

    previous = np.full(len(order), -1)
    previous[pair_order[1:][is_repeat]] = pair_order[:-1][is_repeat]
    groups = group[order].tolist()
    times = [0.0] * len(order) if time_s is None else time_s[order].tolist()
    start = 0
    starts = []
    for index, previous_index in enumerate(previous.tolist()):
        if (
            previous_index >= start
            or groups[index] != groups[start]
            or times[index] - times[start] >= _MAX_SCAN_DURATION_S
        ):
            start = index
        starts.append(start)
    scan[order] = starts
    return scan


@dataclass(frozen=True)
class TableReadings:
    """The readings of one table, in row order."""

    signals: list[SignalId]
    scan: IndexArray  # (rows,)
    reading_counts: IndexArray  # (rows,)
    signal: IndexArray  # (readings,), indices into `signals`
    rssi_dbm: Float32Array  # (readings,)
    first_row: IndexArray  # (scans,), like the next two
    time_s: Float64Array | None
    device: NDArray[np.str_] | None


def read_readings(table: Table, layout: ColumnLayout, missing_dbm: float | None, rssi_format: str) -> TableReadings:
    """Read the RSSI values of a wide or long table, and assign each to a signal and a scan."""
    columns, cells = read_rssi_cells(table, layout, missing_dbm, rssi_format)
    rssi_dbm = cells.value
    time_s = _parse_scan_times_s(table, layout)
    frequency_hz = read_frequencies_hz(table, layout)
    first_row: IndexArray = np.arange(len(table))
    scan = first_row
    counts = cells.counts
    signal: IndexArray = cells.column
    signals = [SignalId(_UNIT_SUFFIX.sub("", column.name) if column.unit in DBM else column.name) for column in columns]

    if layout.rssi or frequency_hz is not None:
        row_signals, row_signal = _factorize_signals(table, layout, frequency_hz)
        reading_signal = row_signal.repeat(counts)
        if layout.rssi:
            is_named = np.array(
                [
                    bool(signal_id.name) or (not layout.transmitter and signal_id.frequency_hz > 0)
                    for signal_id in row_signals
                ],
                np.bool_,
            )
            signal = reading_signal
            if not is_named.all() and not (is_reading_named := is_named[signal]).all():
                row = cells.find_row(int(is_reading_named.argmin()))
                message = "a value is required here, because the row has an RSSI"
                raise table.make_error(message, row, layout.transmitter or layout.frequency)
            signals = [signal_id for signal_id, has_name in zip(row_signals, is_named, strict=True) if has_name]
            signal = (np.cumsum(is_named, dtype=np.int32) - 1).take(signal)
        else:
            first_indices, signal = group_by(cells.column, reading_signal)
            band_signals = [
                SignalId(signals[cells.column[index]].name, row_signals[reading_signal[index]].frequency_hz)
                for index in first_indices
            ]
            signals, signal = signals + band_signals, signal + len(signals)
        if layout.rssi or len(row_signals) > 1:
            layer = merge_signals(row_signals)[2] if layout.rssi else np.arange(len(row_signals))
            first_row, scan = group_rows(table, layout, layer.take(row_signal), time_s)
            if layout.transmitter:
                rssi_dbm = merge_repeats(table, layout, scan.repeat(counts), layer.take(reading_signal), rssi_dbm)

    devices, device = read_names(table, layout.device)
    if max(map(len, devices), default=0) > _MAX_DEVICE_NAME_LENGTH:  # the array pads every name to the maximum length
        raise table.make_error(
            f"a device's name may have at most {_MAX_DEVICE_NAME_LENGTH} characters", column=layout.device
        )
    return TableReadings(
        *(signals, scan, counts, signal, rssi_dbm, first_row),
        time_s=None if time_s is None else time_s[first_row],
        device=np.array(devices, np.str_)[device[first_row]] if layout.device else None,
    )


def concatenate_readings(
    tables: Sequence[TableReadings], existing_names: Collection[str] = ()
) -> tuple[Scans, Float64Array | None]:
    """Return the scans of all `tables`, and each layer's frequency, or None if all frequencies are unknown."""
    names, frequency_hz, layer = merge_signals([signal for table in tables for signal in table.signals], existing_names)
    scan = _concatenate_indices([table.scan for table in tables], [len(table.first_row) for table in tables])
    signal = _concatenate_indices([table.signal for table in tables], [len(table.signals) for table in tables])
    rssi_dbm = np.concatenate([table.rssi_dbm for table in tables]) if len(tables) > 1 else tables[0].rssi_dbm
    shape = (sum(len(table.first_row) for table in tables), len(names))
    counts = np.concatenate([table.reading_counts for table in tables])
    rssi_matrix = _build_rssi_matrix(
        scan, counts, signal if len(names) == len(layer) else layer[signal], rssi_dbm, shape
    )

    times = [table.time_s for table in tables if table.time_s is not None]
    devices = [np.full(len(table.first_row), "") if table.device is None else table.device for table in tables]
    time_s = np.concatenate(times) if len(times) == len(tables) else None
    device = np.concatenate(devices) if any(table.device is not None for table in tables) else None
    return Scans(names, rssi_matrix, time_s, device), None if np.isnan(frequency_hz).all() else frequency_hz


def _concatenate_indices(indices: Sequence[IndexArray], counts: Sequence[int]) -> IndexArray:
    if len(indices) == 1:
        return indices[0].astype(np.int32, copy=False)
    shifted_indices = [
        table_indices + offset for table_indices, offset in zip(indices, accumulate(counts, initial=0), strict=False)
    ]
    return np.concatenate(shifted_indices, dtype=np.int32)


def _build_rssi_matrix(
    scan: IndexArray, counts: IndexArray, column: IndexArray, rssi_dbm: Float32Array, shape: tuple[int, int]
) -> RssiMatrix:
    """Return the RSSI matrix, averaging duplicates within a scan. `scan` and `counts` have one entry per row."""
    if not (scan[1:] < scan[:-1]).any():
        row_offsets = compute_offsets(counts).take(scan.searchsorted(np.arange(shape[0] + 1, dtype=np.int32)))
        rssi_matrix = csr_array((rssi_dbm, column, row_offsets), shape)
        if not rssi_matrix.has_canonical_format:
            rssi_matrix = rssi_matrix.copy()
            rssi_matrix.sum_duplicates()
        if rssi_matrix.nnz == len(rssi_dbm):
            return rssi_matrix
    scan = scan.repeat(counts)
    sums = coo_array((rssi_dbm.astype(np.float64), (scan, column)), shape).tocsr()
    sums.data /= coo_array((np.ones(len(scan)), (scan, column)), shape).tocsr().data
    rssi_matrix = sums.astype(np.float32)
    rssi_matrix.eliminate_zeros()
    return rssi_matrix


def _factorize_signals(
    table: Table, layout: ColumnLayout, frequency_hz: Float64Array | None
) -> tuple[list[SignalId], IndexArray]:
    """Return the unique (transmitter, frequency) pairs, and each row's index among them."""
    texts, name_codes = table.factorize_names(layout.transmitter) if layout.transmitter else read_names(table, None)
    if (is_rounded := np.array([bool(_SCIENTIFIC_NOTATION.fullmatch(text)) for text in texts], np.bool_)).any():
        message = "{cell} is an address that a spreadsheet rounded, so transmitters may be merged; import it as text"
        table.warn(message, int(is_rounded[name_codes].argmax()), layout.transmitter)
    names = ["" if text.casefold() in NULL_VALUES else text for text in texts]
    if frequency_hz is None:
        return [SignalId(name) for name in names], name_codes
    first_rows, row_signal = group_by(name_codes, group_by(frequency_hz)[1])
    return [
        *map(SignalId, [names[index] for index in name_codes[first_rows].tolist()], frequency_hz[first_rows].tolist())
    ], row_signal


def _parse_scan_times_s(table: Table, layout: ColumnLayout) -> Float64Array | None:
    """Return None if the times are ignored, or if the column has no digits, as one of weekdays does."""
    if layout.time is None or not len(table) or table.time_format == "none":
        return None
    if not _has_digits(table, layout.time):
        table.warn("it holds no times, and is ignored", column=layout.time)
        return None
    has_dates = layout.date is not None and layout.date != layout.time and _has_digits(table, layout.date)
    try:
        return parse_times_s(table, layout.time, layout.date if has_dates else None)
    except InputError as error:
        raise InputError(f"{error}; --time-format none ignores the times") from None


def _has_digits(table: Table, column: TableColumn) -> bool:
    return any(re.search("[0-9]", table.get_text(row, column)) for row in range(len(table)))
