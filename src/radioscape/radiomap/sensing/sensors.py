"""Spectrum sensors at known positions, and the reader of their table."""

from collections import Counter
from dataclasses import dataclass
from typing import Unpack

import numpy as np

from radioscape._core.arrays import Float64Array
from radioscape.errors import InputError
from radioscape.tables import DBM, METERS, TableInput, TableOptions, format_names, parse_numbers, read_table
from radioscape.tables.values import MAX_COORDINATE_M

MIN_SENSORS = 3
MAX_SENSORS = 64
_MAX_OFFSET_DB = 200.0
_NAME_KEYS = ("sensor", "name", "node", "transmitter", "id")
_OFFSET_KEYS = ("gainoffset", "offset")


@dataclass(frozen=True)
class Sensors:
    """The spectrum sensors of a site, all in one plane.

    Attributes
    ----------
    names
        Unique names of 3 to 64 sensors.
    xy_m
        Positions in meters, of shape (sensors, 2).
    gain_offset_db
        The offsets that convert dBFS to dBm by addition, of shape (sensors,).
    """

    names: tuple[str, ...]
    xy_m: Float64Array
    gain_offset_db: Float64Array

    def __post_init__(self) -> None:
        if not MIN_SENSORS <= len(self) <= MAX_SENSORS:
            raise InputError(f"a site needs {MIN_SENSORS} to {MAX_SENSORS} sensors, not {len(self)}")
        if duplicate_names := [name for name, count in Counter(self.names).items() if count > 1]:
            raise InputError(f"the sensor {duplicate_names[0][:70]!r} is listed more than once")
        positions_m = self.xy_m.tolist()
        for name, (x_m, y_m), offset_db in zip(self.names, positions_m, self.gain_offset_db.tolist(), strict=True):
            if not (abs(x_m) <= MAX_COORDINATE_M and abs(y_m) <= MAX_COORDINATE_M):
                raise InputError(f"the sensor {name[:70]!r} needs x_m and y_m within ±{MAX_COORDINATE_M:g}")
            if not abs(offset_db) <= _MAX_OFFSET_DB:
                raise InputError(f"the sensor {name[:70]!r} needs a gain offset within ±{_MAX_OFFSET_DB:g} dB")
        if len({(round(x_m, 2), round(y_m, 2)) for x_m, y_m in positions_m}) < MIN_SENSORS:
            raise InputError(f"the sensors must be in at least {MIN_SENSORS} different positions")

    def __len__(self) -> int:
        return len(self.names)


def read_sensors(path: TableInput, sheet: str | None = None, **options: Unpack[TableOptions]) -> Sensors:
    """Read the sensors of a site.

    Parameters
    ----------
    path
        A table or DataFrame with `sensor`, `x_m`, `y_m` and optionally `gain_offset_db`. An empty offset is 0.
    sheet
        The worksheet to read from a workbook.
    **options
        See `radioscape.tables.TableOptions`.

    Returns
    -------
    Sensors

    Raises
    ------
    InputError
        If the table is invalid, or has fewer than 3 different positions.
    """
    table = read_table(path, (*_NAME_KEYS, *_OFFSET_KEYS, "x", "y"), sheet, **options).drop_empty_rows()
    name_column = table.require_column(*_NAME_KEYS)
    axis_columns = (table.require_column("x_m"), table.require_column("y_m"))
    offset_column = table.find_column(*_OFFSET_KEYS)
    if unused_columns := [
        column.name
        for column in table.columns
        if column.name and column not in (name_column, *axis_columns, offset_column)
    ]:
        table.warn(f"ignored {format_names(unused_columns)}; the columns are sensor, x_m, y_m and gain_offset_db")
    names = tuple(table.get_text(row, name_column) for row in range(len(table)))
    if "" in names:
        raise table.make_error("a name is needed here", names.index(""), name_column)
    xy_m = np.column_stack([parse_numbers(table, axis, METERS, required=True) for axis in axis_columns])
    offset_db = np.nan_to_num(parse_numbers(table, offset_column, DBM)) if offset_column else np.zeros(len(table))
    try:
        return Sensors(names, xy_m, offset_db)
    except InputError as error:
        raise table.make_error(str(error)) from None
