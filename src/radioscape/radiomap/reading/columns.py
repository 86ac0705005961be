"""Detection of each column's role in a table of RSSI measurements."""

import re
from dataclasses import dataclass, replace

import numpy as np

from radioscape.tables import DBM, Table, TableColumn, format_names, parse_numbers
from radioscape.tables.table import UNIT_NAMES


def _expand_keys(words: str, suffixes: str = "") -> tuple[str, ...]:
    return tuple(word + suffix for word in words.split() for suffix in ["", *suffixes.split()])


def _expand_axis_keys(axis: str, aliases: str) -> tuple[str, ...]:
    patterns = "{} pos{} {}pos position{} {}position {}coord coord{} {}coordinate loc{} location{} real{} true{}"
    return _expand_keys(f"{patterns.replace('{}', axis)} {aliases}")


# Header aliases, in descending order of priority.
_X_KEYS = _expand_axis_keys("x", "ecoord east easting")
_Y_KEYS = _expand_axis_keys("y", "ncoord north northing")
_LATITUDE_KEYS = _expand_keys("latitude lat currentlatitude gpslatitude gpslat")
_LONGITUDE_KEYS = _expand_keys("longitude lon lng long currentlongitude gpslongitude gpslon gpslng")
_FLOOR_KEYS = _expand_keys("floor storey story", "id number no name level")
_BUILDING_KEYS = _expand_keys("building bldg", "id number no name")
_ROOM_KEYS = _expand_keys("room location place zone area space label", "name id number no")
_DATE_KEYS = _expand_keys("date day")
_TIME_KEYS = _expand_keys("time timestamp datetime firstseen unixtime epoch timeutc utc ts t") + _DATE_KEYS
_DEVICE_KEYS = _expand_keys("device phone", "id name model")
_SCAN_KEYS = _expand_keys("scan fingerprint sample measurement point rp", "id number no index") + _expand_keys("id")
_ADDRESS_KEYS = _expand_keys("transmitter bssid mac macaddress address tx ap accesspoint beacon", "id name mac")
_TRANSMITTER_KEYS = _ADDRESS_KEYS + _expand_keys(
    "emitter anchor gateway cell node sender station source tag", "id name"
)
_TRANSMITTER_KEYS += _expand_keys("uuid ssid pci receiver name variable")
_IDENTIFIER_KEYS = (*(key for key in _ADDRESS_KEYS if not key.startswith("address")), "ssid")  # never a point's name
_RSSI_KEYS = _expand_keys(
    "rssi rss rsrp signal signalstrength signallevel rxpower rxlevel strength dbm power level value"
)
_FREQUENCY_KEYS = _expand_keys("frequency freq centerfrequency centrefrequency band")
EXPECTED_COLUMN_KEYS = frozenset(
    _DEVICE_KEYS
    + _SCAN_KEYS
    + _X_KEYS
    + _Y_KEYS
    + _LATITUDE_KEYS
    + _LONGITUDE_KEYS
    + _FLOOR_KEYS
    + _BUILDING_KEYS
    + _ROOM_KEYS
    + _TIME_KEYS
    + _TRANSMITTER_KEYS
    + _RSSI_KEYS
)

_METADATA_PATTERN = re.compile(
    r"(unnamed\d*|index|idx|n|no|nr|num|row|seq|count(er)?|user|scene|site|session|run|step|sampletimes|position"
    r"|relativeposition|[xyz]|pos[xyz]|height|alt(itude)?(meters)?|elevation|(gps|h|v)?acc(uracy)?(meters)?|[hvp]dop"
    r"|radius|error|speed|heading|bearing|direction|orientation|azimuth|angle|yaw|pitch|roll|distance|range"
    r"|(acc|accel|gyro?|mag|magn|magnetic|ori|gravity)[a-z]*[xyz]|temp(erature)?|humidity|pressure|battery"
    r"|noise(floor|level)?|snr|sinr|rsrq|txpower|channel|ssid|type|notes?|comments?|description|remarks?"
    r"|(user|scene|site|session|run|record|row|path|track|space|ref|reference)(id|no|number|name))"
)
_METADATA_SUFFIXES = ("id", "time", "timestamp", "date", "accuracy", "count", "index")
_METADATA_SUFFIX_PATTERN = re.compile(rf"(?!tx_).*[ _-]({'|'.join(_METADATA_SUFFIXES)})", re.IGNORECASE)
_NON_RSSI_KEYS = frozenset(
    _X_KEYS
    + _Y_KEYS
    + _LATITUDE_KEYS
    + _LONGITUDE_KEYS
    + _FLOOR_KEYS
    + _BUILDING_KEYS
    + _ROOM_KEYS
    + _TIME_KEYS
    + _DEVICE_KEYS
    + _SCAN_KEYS
)
_MIN_FLOOR_NUMBER = -15  # a column named `level` with smaller values holds RSSI


@dataclass(frozen=True)
class ColumnLayout:
    """The column of each role. A long table has `rssi`, and `transmitter` or `frequency` or both.

    A wide table, with one column per transmitter, has neither `rssi` nor `transmitter`.
    """

    x: TableColumn | None
    y: TableColumn | None
    latitude: TableColumn | None
    longitude: TableColumn | None
    floor: TableColumn | None
    building: TableColumn | None
    room: TableColumn | None
    date: TableColumn | None
    time: TableColumn | None
    device: TableColumn | None
    scan: TableColumn | None
    frequency: TableColumn | None
    transmitter: TableColumn | None
    rssi: TableColumn | None
    simulated: TableColumn | None

    @property
    def is_keyed_by_ssid(self) -> bool:
        """Whether transmitters are identified by SSID, which several access points may share."""
        return self.transmitter is not None and self.transmitter.key == "ssid"

    def get_assigned_columns(self) -> set[TableColumn]:
        """Return the columns that have a role."""
        return set(filter(None, vars(self).values()))


def find_layout(table: Table) -> ColumnLayout:
    """Assign roles to the columns of `table` by their headers."""
    # `AP E` and `RSSI G` are transmitters' names, although they end in what may be a unit.
    eligible_keys = {column.key for column in table.columns if column.unit in DBM or column.unit not in UNIT_NAMES}

    def find_eligible_column(*keys: str) -> TableColumn | None:
        return table.find_column(*filter(eligible_keys.__contains__, keys))

    frequency = table.find_column(*_FREQUENCY_KEYS)
    floor = find_eligible_column(*_FLOOR_KEYS)
    rssi = find_eligible_column(*_RSSI_KEYS) if sum(column.key in _RSSI_KEYS for column in table.columns) < 4 else None
    transmitter = find_eligible_column(*_TRANSMITTER_KEYS) if rssi else None
    if rssi and not transmitter and not frequency:
        transmitter = find_eligible_column("device", "deviceid", "id", "channel")
    if not transmitter and not frequency:
        rssi = None
    level_column = find_eligible_column("level")
    if (
        level_column
        and level_column != rssi
        and not floor
        and not level_column.unit
        and _is_in_floor_range(table, level_column)
    ):
        floor = level_column
    device_and_scan = (find_eligible_column(*_DEVICE_KEYS), find_eligible_column(*_SCAN_KEYS))
    device, scan = (None if column == transmitter else column for column in device_and_scan)
    return ColumnLayout(
        x=table.find_column(*_X_KEYS),
        y=table.find_column(*_Y_KEYS),
        latitude=table.find_column(*_LATITUDE_KEYS),
        longitude=table.find_column(*_LONGITUDE_KEYS),
        floor=floor,
        building=find_eligible_column(*_BUILDING_KEYS),
        room=find_eligible_column(*_ROOM_KEYS),
        date=table.find_column(*_DATE_KEYS),
        time=table.find_column(*_TIME_KEYS),
        device=device,
        scan=scan,
        frequency=frequency,
        transmitter=transmitter,
        rssi=rssi,
        simulated=table.find_column("simulated"),
    )


def resolve_rssi_column(table: Table, layout: ColumnLayout) -> ColumnLayout:
    """Return the layout of a long table whose RSSI header is unknown but has the unit dBm. Others are unchanged."""
    identifiers = (column for column in table.columns if column.key in _IDENTIFIER_KEYS and not layout.rssi)
    ranked_columns = sorted(identifiers, key=lambda column: _IDENTIFIER_KEYS.index(column.key))
    transmitter = next((column for column in ranked_columns if _is_text_column(table, column)), None)
    if transmitter is None:
        return layout
    assigned_columns = layout.get_assigned_columns()
    unassigned_columns = [
        column
        for column in table.columns
        if column not in assigned_columns and column not in ranked_columns and not is_metadata(column)
    ]
    if transmitter.key == "ssid":  # a wide table may record the network to which the device was connected
        rssi_column_count = sum(not _is_in_floor_range(table, column) for column in unassigned_columns)
        if rssi_column_count > 1 or len(table.factorize_names(transmitter)[0]) == 1:
            return layout
    if len(dbm_columns := [column for column in unassigned_columns if column.unit == "dbm"]) == 1:
        return replace(layout, transmitter=transmitter, rssi=dbm_columns[0])
    candidates = (
        f"; the unrecognized columns are {format_names([column.name for column in unassigned_columns])}"
        if unassigned_columns
        else ""
    )
    raise table.make_error(
        f"no RSSI column was found beside the transmitter column {transmitter.name!r}; name it rssi_dbm{candidates}"
    )


def _is_text_column(table: Table, column: TableColumn) -> bool:
    values = parse_numbers(table, column, DBM, strict=False)
    return bool(np.isinf(values).sum() > np.isfinite(values).sum()) and not all(
        name.endswith("%") for name in table.factorize_names(column)[0] if name
    )


def is_metadata(column: TableColumn) -> bool:
    """Return whether the header of `column` denotes something other than a transmitter."""
    if column.key in _NON_RSSI_KEYS or _METADATA_PATTERN.fullmatch(column.key):
        return True
    return column.key.endswith(_METADATA_SUFFIXES) and bool(_METADATA_SUFFIX_PATTERN.fullmatch(column.name))


def _is_in_floor_range(table: Table, column: TableColumn) -> bool:
    return not (parse_numbers(table, column, DBM, strict=False) < _MIN_FLOOR_NUMBER).any()
