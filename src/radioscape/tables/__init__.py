"""The table reader: header detection, units and validation on top of pandas."""

from radioscape.tables.reader import TableInput, TableOptions, build_table, check_table_input, read_table
from radioscape.tables.source import TableSource, load_source
from radioscape.tables.table import DBM, DEGREES, HERTZ, METERS, TIME_KEYS, Table, TableColumn, format_names
from radioscape.tables.times import parse_times_s
from radioscape.tables.values import parse_number_matrix, parse_numbers

__all__ = [
    "DBM",
    "DEGREES",
    "HERTZ",
    "METERS",
    "TIME_KEYS",
    "Table",
    "TableColumn",
    "TableInput",
    "TableOptions",
    "TableSource",
    "build_table",
    "check_table_input",
    "format_names",
    "load_source",
    "parse_number_matrix",
    "parse_numbers",
    "parse_times_s",
    "read_table",
]
