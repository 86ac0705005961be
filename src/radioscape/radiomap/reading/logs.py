"""Readers of machine-written logs, with reporting of damaged rows and of unsupported input.

- FIND3: one JSON scan per line, or one JSON array of scans.
- GetSensorData: the app used in the IPIN competitions.
- WiGLE: CSV whose SSIDs are arbitrary bytes and whose last row may be truncated.
"""

import csv
import re
import warnings
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from radioscape._core.arrays import IndexArray
from radioscape.errors import InputError, InputWarning
from radioscape.tables import Table, TableSource, build_table
from radioscape.tables.table import factorize_keys

_URL = re.compile(r"([a-z][a-z0-9+.-]+):/", re.IGNORECASE)  # Path reduces :// to :/
_MQTT_MESSAGE = re.compile(rb'^[^\n\t,;|{"/]*/[^\n\t,;|{"]* \{ *"', re.MULTILINE)  # as `mosquitto_sub -v` prints it
_SEARCH_BYTES = 4096

_FIND3_SIGNATURE = re.compile(rb'\A(?:\xef\xbb\xbf)?[\s\[]*\{\s*"|[{,]\s*"s"\s*:\s*\{')
_JSON_ARRAY_START = re.compile(rb"\s*\[")
_FIND3_SENSOR_TYPES = re.compile("wi-?fi|bluetooth|ble|beacon", re.IGNORECASE)
_FIND3_SCAN_COLUMNS = ("scan", "time", "device", "room", "latitude", "longitude")

_IPIN_SIGNATURE = re.compile(rb"^(?:WIFI|POSI|ACCE);\d+\.\d+;\d", re.MULTILINE)
_IPIN_FIRST_LINE = re.compile(rb"(?:WIFI|BLE4|BLUE|POSI);.*")
_IPIN_NEXT_LINE = re.compile(b"\n" + _IPIN_FIRST_LINE.pattern)  # much faster to search for than ^
_MAC = re.compile(r"(?:[0-9a-f]{2}:){5}[0-9a-f]{2}", re.IGNORECASE)
_MAC_LENGTH = 17
_BEACON_PREFIX = "ibeacon-"
_MIN_RSSI_LENGTH = 3  # characters, as in -75
_IPIN_SCAN_COLUMNS = ("time_s", "scan", "latitude", "longitude", "floor", "building")
_IPIN_READING_COLUMNS = ("transmitter", "frequency_mhz", "rssi")
_MAX_MAGNITUDE = 1e12  # of a numeric field
_WIFI_SCAN_DURATION_S = 0.1  # each line of a Wi-Fi scan has its own write timestamp
_MAX_SCAN_OFFSET_S = 1.5  # between a Bluetooth reading and the Wi-Fi scan that it is merged into

# The header follows one line of device metadata.
_WIGLE_HEADER = re.compile(rb'^(?:\xef\xbb\xbf)?"?MAC"?,"?SSID"?,"?AuthMode"?,[ -~]*', re.MULTILINE)
_WIGLE_REQUIRED_COLUMNS = ("FirstSeen", "RSSI", "CurrentLatitude", "CurrentLongitude")
_WIGLE_TIMESTAMP = re.compile(
    r"\d{4}-(0?[1-9]|1[0-2])-(0?[1-9]|[12]\d|3[01])[ T]([01]?\d|2[0-3])(:[0-5]?\d){2}(\.\d+)?Z?"
)
_WIGLE_SSID_INDEX = 1


def report_damaged_rows(source: TableSource, format_name: str, row_numbers: Sequence[int], valid_count: int) -> None:
    """Warn once about the skipped `row_numbers`, or raise `InputError` if `valid_count` is 0."""
    if not row_numbers:
        return
    location = f"{source.name}, row {min(row_numbers)}"
    if not valid_count:
        raise InputError(f"{location}: this is not a valid {format_name} row, and the log has no valid reading")
    message = f"{location}: damaged {format_name} rows are skipped: {len(row_numbers)}, of which this is the first"
    warnings.warn(message, InputWarning, stacklevel=2)


def reject_url(path: str | Path) -> None:
    """Raise `InputError` if `path` is a URL, which would otherwise be reported as a missing file."""
    if (url := _URL.match(str(path))) and not Path(url[0]).is_dir():
        raise InputError(
            f"{url[1]}:// URLs are not supported for scans, surveys or points;"
            " give a file, or - to read a table from standard input"
        )


def reject_mqtt_messages(source: TableSource) -> None:
    """Raise `InputError` if `source` holds MQTT topics with JSON payloads, whose commas would pass for CSV."""
    if message := _MQTT_MESSAGE.search(source.content[:_SEARCH_BYTES]):
        row_number = source.content.count(b"\n", 0, message.start()) + 1
        raise InputError(
            f"{source.name}, row {row_number}: MQTT messages with JSON payloads, as ESPresense and OpenMQTTGateway"
            " publish, are not a supported format; convert them to a table with the columns time_s, device,"
            " transmitter and rssi_dbm"
        )


def build_log_table(
    name: str, columns: Mapping[str, tuple[Sequence[str], IndexArray]], row_numbers: IndexArray
) -> Table:
    """Make a table from each column's unique texts and each row's index among them."""
    return build_table(
        name, {key: np.array(texts, object)[codes] for key, (texts, codes) in columns.items()}, row_numbers
    )


def is_find3(source: TableSource) -> bool:
    """Return whether `source` starts like JSON or contains a FIND3 sensor object."""
    prefix = source.content[:_SEARCH_BYTES]
    return b"{" in prefix and bool(_FIND3_SIGNATURE.search(prefix))


def read_find3(source: TableSource) -> Table:
    """Return a FIND3 log as a long table. FIND3 is room-based, so coordinates are used only if all scans have them."""
    scans: list[tuple[Any, ...]] = []
    names: list[str] = []
    rssi_values: list[object] = []
    scan_offsets = [0]
    damaged_rows: list[int] = []
    for row_number, record in _iter_find3_records(source):
        try:
            gps = record.get("gps") or {}
            metadata = (row_number, *map(record.get, "tdl"), gps.get("lat") or None, gps.get("lon") or None)
            sensor_readings = [
                rssi_by_name.items()
                for sensor_type, rssi_by_name in record["s"].items()
                if rssi_by_name and _FIND3_SENSOR_TYPES.search(sensor_type)
            ]
        except (KeyError, TypeError, AttributeError):
            damaged_rows.append(row_number)
            continue
        scans.append(metadata)
        for readings in sensor_readings:
            names += [name for name, _ in readings]
            rssi_values += [rssi for _, rssi in readings]
        if len(names) == scan_offsets[-1]:
            names.append("")
            rssi_values.append(None)
        scan_offsets.append(len(names))
    if damaged_rows and not scans:
        raise _make_find3_error(source, damaged_rows[0])
    report_damaged_rows(source, "FIND3", damaged_rows, len(scans))

    scan = np.arange(len(scans)).repeat(np.diff(scan_offsets))
    scan_columns = _FIND3_SCAN_COLUMNS if all(scan_fields[-1] for scan_fields in scans) else _FIND3_SCAN_COLUMNS[:-2]
    columns = {
        column_name: ([_to_text(scan_fields[index]) for scan_fields in scans], scan)
        for index, column_name in enumerate(scan_columns)
    }
    if not {int, float, str, type(None)}.issuperset(map(type, rssi_values)):
        rssi_values = [*map(_to_text, rssi_values)]
    unique_values, value_codes = factorize_keys(rssi_values)
    reading_columns = {"transmitter": factorize_keys(names), "rssi": ([*map(_to_text, unique_values)], value_codes)}
    return build_log_table(
        source.name, {**columns, **reading_columns}, np.array([scan_fields[0] for scan_fields in scans], int)[scan]
    )


def _iter_find3_records(source: TableSource) -> Iterator[tuple[int, Any]]:
    """Yield each record with its row number or 1-based array index. A line that is not JSON yields None."""
    text = source.get_lines()
    try:
        if _JSON_ARRAY_START.match(text):
            yield from enumerate(orjson.loads(text), 1)
            return
    except orjson.JSONDecodeError as error:
        raise _make_find3_error(source, error.lineno) from None
    for row_number, line in enumerate(text.split(b"\n"), 1):
        if (line := line.strip()) and not line.startswith((b"#", b"//", b"```")):
            try:
                yield row_number, orjson.loads(line)
            except orjson.JSONDecodeError:
                yield row_number, None


def _to_text(value: object) -> str:
    return "" if value is None else str(value)


def _make_find3_error(source: TableSource, row_number: int) -> InputError:
    return InputError(
        f'{source.name}, row {row_number}: this is not a FIND3 scan, in JSON with "s"; convert other JSON, such as'
        " ESPresense's, to a table with the columns time_s, device, transmitter and rssi_dbm"
    )


@dataclass(frozen=True, order=True)
class _Waypoint:
    time_s: float
    latitude_deg: float
    longitude_deg: float
    zone: tuple[str, str]


def is_ipin(source: TableSource) -> bool:
    """Return whether `source` starts like a GetSensorData log."""
    prefix = source.content[:_SEARCH_BYTES]
    return b"GetSensorData" in prefix or (b";" in prefix and bool(_IPIN_SIGNATURE.search(prefix)))


def read_ipin(source: TableSource) -> Table:
    """Return a GetSensorData log as a long table, interpolating positions linearly between `POSI` waypoints."""
    waypoints: list[_Waypoint] = []
    readings: list[tuple[float, int, bool, tuple[str, str, str]]] = []  # the garbage collector untracks such tuples
    damaged_rows: list[int] = []
    text = source.get_lines()
    row_number = 1
    counted_offset = 0
    unterminated_row = 0 if source.content.endswith((b"\n", b"\r")) else text.count(b"\n")
    for line in chain(filter(None, [_IPIN_FIRST_LINE.match(text)]), _IPIN_NEXT_LINE.finditer(text)):
        row_number = row_number + text.count(b"\n", counted_offset, line.start() + 1)
        counted_offset = line.start() + 1
        row_type, *cells = line[0].decode(errors="replace").strip().rstrip(";").split(";")
        try:
            time_s = _parse_number(cells.pop(0))
            if row_type == "POSI":
                waypoint = _parse_waypoint(time_s, cells)
                building = waypoint.zone[1]
                previous_building = waypoints[-1].zone[1] if waypoints else building
                if (
                    row_number == unterminated_row
                    and previous_building != building
                    and previous_building.startswith(building)
                ):
                    raise ValueError("the building ID is truncated")
                waypoints.append(waypoint)
            else:
                reading = _parse_reading(row_type, cells)
                if row_number == unterminated_row and len(reading[2]) < _MIN_RSSI_LENGTH:
                    raise ValueError("the RSSI is truncated")
                readings.append((time_s, row_number, row_type == "WIFI", reading))
        except (ValueError, IndexError):
            damaged_rows.append(row_number)
    report_damaged_rows(source, "GetSensorData", damaged_rows, len(readings))
    if beacon_rows := [row for _, row, _, reading in readings if reading[0].startswith(_BEACON_PREFIX)]:
        message = (
            f"{source.name}, row {beacon_rows[0]}: BLE4 rows with no MAC address are named"
            f" {_BEACON_PREFIX}MAJOR-MINOR: {len(beacon_rows)}, of which this is the first"
        )
        warnings.warn(message, InputWarning, stacklevel=2)
    waypoints.sort()
    readings.sort()

    wifi_times_s: list[float] = []
    for time_s, _, is_wifi, _ in readings:
        if is_wifi and (not wifi_times_s or time_s - wifi_times_s[-1] > _WIFI_SCAN_DURATION_S):
            wifi_times_s.append(time_s)
    scan_time_by_time_s = {
        time_s: _assign_scan_time_s(time_s, wifi_times_s) for time_s in {record[0] for record in readings}
    }
    readings.sort(key=lambda record: (scan_time_by_time_s[record[0]], record[1]))
    times_s, scan = factorize_keys(scan_time_by_time_s[record[0]] for record in readings)
    scans = [[str(time_s), str(time_s), *_interpolate_position(time_s, waypoints)] for time_s in times_s]
    columns = {
        column_name: ([record[index] for record in scans], scan) for index, column_name in enumerate(_IPIN_SCAN_COLUMNS)
    }
    columns |= {
        column_name: factorize_keys(record[3][index] for record in readings)
        for index, column_name in enumerate(_IPIN_READING_COLUMNS)
    }
    return build_log_table(source.name, columns, np.array([record[1] for record in readings], int))


def _parse_number(text: str) -> float:
    if not abs(value := float(text)) < _MAX_MAGNITUDE:
        raise ValueError(text)
    return value


def _parse_waypoint(time_s: float, cells: list[str]) -> _Waypoint:
    """Parse a POSI row. The app writes the position 0, 0 for a reference point with no coordinates."""
    latitude_deg = float(cells[1])
    longitude_deg = float(cells[2])
    if not (abs(latitude_deg) <= 90 and abs(longitude_deg) <= 360 and (latitude_deg or longitude_deg)):
        raise ValueError(f"invalid position {latitude_deg}, {longitude_deg}")
    if not (cells[3] + cells[4]).isprintable():
        raise ValueError("invalid floor or building ID")
    return _Waypoint(time_s, latitude_deg, longitude_deg, (cells[3], cells[4]))


def _parse_reading(row_type: str, cells: list[str]) -> tuple[str, str, str]:
    """Return the transmitter, frequency and RSSI. Names may contain semicolons, and old logs have no frequency."""
    mac_indices = [index for index, cell in enumerate(cells) if len(cell) == _MAC_LENGTH and _MAC.fullmatch(cell)]
    frequency_mhz = ""
    if row_type == "BLE4" and not mac_indices:
        major, minor, rssi_dbm = cells
        transmitter = f"{_BEACON_PREFIX}{int(major)}-{int(minor)}"
    else:
        transmitter, rssi_dbm, *remaining_cells = cells[mac_indices[-1] :]
        if row_type == "WIFI" and remaining_cells:
            frequency_mhz = rssi_dbm
            rssi_dbm = remaining_cells[0]
    if _parse_number(rssi_dbm) > 0 or _parse_number(frequency_mhz or "0") < 0:
        raise ValueError(f"invalid RSSI {rssi_dbm} or frequency {frequency_mhz}")
    return transmitter, frequency_mhz, rssi_dbm


def _assign_scan_time_s(time_s: float, wifi_times_s: list[float]) -> float:
    next_index = bisect_left(wifi_times_s, time_s)
    nearest_s = min(
        wifi_times_s[max(next_index - 1, 0) : next_index + 1],
        key=lambda scan_time_s: abs(scan_time_s - time_s),
        default=None,
    )
    return nearest_s if nearest_s is not None and abs(nearest_s - time_s) <= _MAX_SCAN_OFFSET_S else time_s // 1 + 0.5


def _interpolate_position(time_s: float, waypoints: list[_Waypoint]) -> list[str]:
    """Return latitude, longitude, floor and building; all are empty outside the waypoints or between zones."""
    index = bisect_right(waypoints, time_s, key=lambda waypoint: waypoint.time_s)
    if index and waypoints[index - 1].time_s == time_s:
        before = waypoints[index - 1]
        after = waypoints[index - 1]
        fraction = 0.0
    elif 0 < index < len(waypoints) and waypoints[index - 1].zone == waypoints[index].zone:
        before = waypoints[index - 1]
        after = waypoints[index]
        fraction = (time_s - before.time_s) / (after.time_s - before.time_s)
    else:
        return [""] * 4
    latitude_deg = before.latitude_deg + fraction * (after.latitude_deg - before.latitude_deg)
    longitude_deg = before.longitude_deg + fraction * (after.longitude_deg - before.longitude_deg)
    return [f"{latitude_deg:.10f}", f"{longitude_deg:.10f}", *before.zone]


def is_wigle(source: TableSource) -> bool:
    """Return whether `source` starts with WiGLE's comma-separated header."""
    header = _WIGLE_HEADER.search(source.content[:_SEARCH_BYTES])
    return header is not None and all(name.encode() in header[0] for name in _WIGLE_REQUIRED_COLUMNS)


def clean_wigle(source: TableSource) -> TableSource:
    """Return the log without SSIDs, and with a blank line for each damaged row so that row numbers are preserved."""
    lines = source.get_lines().split(b"\n")[:-1]
    header_index = next((index for index, line in enumerate(lines) if _WIGLE_HEADER.match(line)), None)
    header = [] if header_index is None else _split_row(lines[header_index])
    if header_index is None or not set(header).issuperset(_WIGLE_REQUIRED_COLUMNS):
        return source
    time_index, *number_indices = map(header.index, _WIGLE_REQUIRED_COLUMNS)

    output = [""] * len(lines)
    output[header_index] = ",".join(header)
    damaged_indices: list[int] = []
    invalid_time_indices: list[int] = []
    valid_count = 0
    for index, line in enumerate(lines[header_index + 1 :], header_index + 1):
        if not line.strip(b" ,") or line.startswith((b"WigleWifi", b"#")) or _WIGLE_HEADER.match(line):
            continue
        cells = _split_row(line)
        if len(cells) != len(header) or not cells[0] or not _is_valid_reading(*(cells[i] for i in number_indices)):
            damaged_indices.append(index)
            continue
        valid_count += 1
        if not _WIGLE_TIMESTAMP.fullmatch(cells[time_index]):
            invalid_time_indices.append(index)
        cells[_WIGLE_SSID_INDEX] = ""
        output[index] = ",".join(map(_quote_cell, cells) if b'"' in line else cells)

    if 2 * len(invalid_time_indices) < valid_count:  # otherwise a spreadsheet has reformatted the whole column
        damaged_indices += invalid_time_indices
        for index in invalid_time_indices:
            output[index] = ""
    report_damaged_rows(source, "WiGLE", [index + 1 for index in damaged_indices], valid_count)
    return TableSource(source.name, "\n".join([*output, ""]).encode())


def _split_row(line: bytes) -> list[str]:
    """Return one line's cells, or none if it is not text. An unbalanced quote cannot affect the next line."""
    try:
        text = line.decode()
        if "\0" in text:
            return []
        return next(csv.reader([text])) if '"' in text else text.split(",")
    except (UnicodeDecodeError, csv.Error):
        return []


def _quote_cell(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"' if '"' in cell or "," in cell else cell


def _is_valid_reading(rssi_dbm: str, latitude_deg: str, longitude_deg: str) -> bool:
    try:
        return -1000 < float(rssi_dbm) <= 0 and abs(float(latitude_deg)) <= 90 and abs(float(longitude_deg)) <= 180
    except ValueError:
        return False
