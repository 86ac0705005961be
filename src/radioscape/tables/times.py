"""Parsing of times. One format applies to an entire column, and an ambiguous column is an error."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from radioscape._core.arrays import Float64Array
from radioscape.tables.table import NULL_VALUES, SECONDS, Table, TableColumn
from radioscape.tables.values import is_number, parse_numbers

_HOUR_S = 3600
_DAY_S = 86_400
_MIN_UNIX_S = 946_684_800  # the year 2000
_MAX_UNIX_S = 4_102_444_800  # the year 2100
_MAX_SECONDS = 1e11  # the year 5138
_EXCEL_UNIX_EPOCH_DAY = 25_569
_MAX_DISORDER_S = 60  # between consecutive rows of a log that passes midnight
_TIME_FIELDS = re.compile(
    r"""^(?P<date>.{0,40}?)
    (?: (?:^|,?[T_\ ]+) (?P<clock>\d{1,3}:[0-5]\d(?::[0-5]\d)?(?:[.,]\d{1,18})?)
        \s?(?:(?P<meridiem>[ap])\.?m\.?)?
        \ ?(?:Z|UTC|GMT)? (?:(?P<offset_hours>[-+](?:0?\d|1[0-4])):?(?P<offset_minutes>[0-5]\d)?)?
        (?P<year>\ \d{4})?  # Java and ctime write the year last
    )?$""",
    re.IGNORECASE | re.VERBOSE,
)
_ISO_TIME = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:\.\d+)?(?:Z|[-+]\d\d:\d\d)?"
_COMPACT_TIME = re.compile(r"^((?:19|20)\d{6})[T_ ]?(\d\d)(\d\d)(?:(\d\d)(?:[.,](\d+)|(\d{3}))?)?(?![\d.])")
_COMPACT_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])")
_COMPACT_CLOCK = re.compile(r"([01]\d|2[0-3])([0-5]\d){2}")
_NUMERIC_DATE_ORDERS = ("Ymd", "dmY", "mdY", "dmy", "mdy", "ymd")  # strptime directives
_DATE_ORDERS = (*_NUMERIC_DATE_ORDERS, "dbY", "dBY", "dby", "Ybd", "bdY", "BdY", "abdY", "adbY", "ABdY", "AdBY")


def parse_times_s(table: Table, column: TableColumn, date_column: TableColumn | None = None) -> Float64Array:
    """Return seconds: since 1970 for dates (UTC by default), and since the first midnight for times of day.

    Times of day are added to the dates in `date_column`, if it is given. Every row must have a time.
    """
    if not len(table):
        return np.empty(0)
    time_format = table.time_format or ""
    first_text = table.get_text(0, column)  # selects the format
    if first_text.casefold() in NULL_VALUES:
        raise table.make_error("a time is needed here", 0, column)
    if (fields := _TIME_FIELDS.match(first_text)) and fields["clock"] and not fields["date"]:
        times_s = _parse_clocks_s(table, column, unwrap=date_column is None)
        return times_s + parse_times_s(table, date_column) if date_column else times_s
    if "%" in time_format and np.isfinite(_convert_dates_s(table, pd.Series([first_text]), time_format)[0]):
        texts, codes = table.factorize(column)
        times_s = _convert_dates_s(table, pd.Series(texts), time_format)[codes]
        table.reject(np.isnan(times_s), f"{{cell}} does not match --time-format {time_format}", column)
        has_date = re.search("%[dj]", time_format)
        return times_s % _DAY_S + parse_times_s(table, date_column) if date_column and not has_date else times_s
    if not is_number(first_text, SECONDS):
        return _parse_dates_s(table, column)
    if date_column and not (time_format or column.unit) and _COMPACT_CLOCK.fullmatch(first_text):
        raise table.make_error("{cell} is a time of day or seconds; give --time-format %H%M%S or s", 0, column)
    return _parse_numeric_s(table, column)


def _parse_numeric_s(table: Table, column: TableColumn) -> Float64Array:
    """Parse numbers in the unit of the option or the header, or else infer what they are."""
    has_unit_option = table.time_format in SECONDS and column.unit in ("", "s")
    column = replace(column, unit=table.time_format or "") if has_unit_option else column
    values = parse_numbers(table, column, SECONDS)
    table.reject(np.isnan(values), "a time is needed here", column)
    is_rounded = len(values) > 1 and all(float(f"{value:.6g}") == value > _MIN_UNIX_S for value in values)
    # Excel saves 1711377000123 as 1.71138E+12, whereas a time as round as 1.7e12 was typed.
    if is_rounded and float(f"{values[0]:.3g}") != values[0] and table.time_format not in SECONDS:
        message = "{cell} was rounded by a spreadsheet; use the original file, or give --time-format s, ms, us or ns"
        raise table.make_error(message, 0, column)
    if has_unit_option or SECONDS.get(column.unit, 1) != 1:
        return values

    first_text = table.get_text(0, column)
    is_compact_date = _COMPACT_DATE.fullmatch(first_text)
    if _COMPACT_TIME.match(first_text) or (is_compact_date and column.key.startswith("da")):
        return _parse_dates_s(table, column)
    if is_compact_date:
        raise table.make_error("{cell} is a date or seconds; give --time-format %Y%m%d or s", 0, column)

    excel_s = ((values - _EXCEL_UNIX_EPOCH_DAY) * _DAY_S).round(3)
    is_excel_range = not column.unit and _is_unix_time(excel_s).all()
    if table.time_format == "excel" or (is_excel_range and column.key.startswith("date")):
        return excel_s
    if is_excel_range and np.abs(values - values.round(6)).max() > 1e-8:  # more digits than a logger writes
        raise table.make_error("{cell} is a spreadsheet's date or seconds; give --time-format excel or s", 0, column)

    median = np.median(values)
    divisors = [divisor for divisor in (1, 1e3, 1e6, 1e9) if _is_unix_time(values / divisor).any()]
    if median < _MAX_SECONDS and not (1 in divisors and len(divisors) > 1):
        return values
    if len(divisors) == 1 and _is_unix_time(np.asarray(median / divisors[0])):
        return values / divisors[0]
    message = "the unit of {cell} is ambiguous; use one unit in all rows, and give --time-format s, ms, us or ns"
    raise table.make_error(message, int(values.argmax()), column)


def _is_unix_time(times_s: Float64Array) -> NDArray[np.bool_]:
    return (times_s >= _MIN_UNIX_S) & (times_s < _MAX_UNIX_S)


def _parse_dates_s(table: Table, column: TableColumn) -> Float64Array:
    """Parse dates with optional times of day, in the only order of day, month and year that fits all rows."""
    unique_texts, codes = table.factorize(column)
    texts = pd.Series(unique_texts, dtype=object)
    if texts.str.fullmatch(_ISO_TIME).all() and np.isfinite(times_s := _convert_dates_s(table, texts, "ISO8601")).all():
        return times_s[codes]
    fields = texts.str.replace(_COMPACT_TIME, _expand_compact_time, regex=True).str.extract(_TIME_FIELDS)
    separator = match[0] if (match := re.search("[-/. ]", str(fields["date"][0]))) else ""
    dates = (fields["date"] + fields["year"].fillna("")).str.rstrip(".").replace("[-/., ]+", separator, regex=True)
    formats = _find_date_formats(table, dates[:1], separator)
    days_s = {date_format: _convert_dates_s(table, dates, date_format)[codes] for date_format in formats}
    best_format = max(formats, key=lambda name: np.isfinite(days_s[name]).cumprod().sum())  # fits the longest prefix
    for other_format in formats:
        if np.isfinite(days_s[other_format]).all():
            message = f"{{cell}} is ambiguous; give --time-format {best_format} or {other_format}"
            table.reject(days_s[other_format] != days_s[best_format], message, column)
    clocks_s = np.nan_to_num(_convert_clocks_s(fields))[codes]  # a spreadsheet omits the time at midnight
    message = "{cell} is not a time in the column's format; write 2024-03-25 14:30:00, or give --time-format"
    table.reject(np.isnan(days_s[best_format]) | (clocks_s > _DAY_S), message, column)
    hours, minutes = fields[["offset_hours", "offset_minutes"]].astype(float).fillna(0).to_numpy()[codes].T
    return np.asarray(days_s[best_format] + clocks_s - hours * _HOUR_S - np.copysign(minutes, hours) * 60, float)


def _expand_compact_time(match: re.Match[str]) -> str:
    date, hours, minutes, seconds, fraction, milliseconds = match.groups()
    return f"{date} {hours}:{minutes}:{seconds or '00'}.{fraction or milliseconds or 0}"


def _find_date_formats(table: Table, first_date: "pd.Series[str]", separator: str) -> list[str]:
    """Return the patterns that match `first_date`, narrowed by the option. No locale writes month.day.year."""
    orders = [order for order in _DATE_ORDERS if separator != "." or order[0] != "m"] if separator else ["Ymd"]
    formats = [separator.join(f"%{directive}" for directive in order) for order in orders]
    matches = [pattern for pattern in formats if np.isfinite(_convert_dates_s(table, first_date, pattern)[0])]
    return [table.time_format] if table.time_format in matches else matches or formats[:1]


def _convert_dates_s(table: Table, texts: "pd.Series[str]", time_format: str) -> Float64Array:
    """Return Unix times, with NaN for each text that does not match `time_format`."""
    try:
        dates = pd.to_datetime(texts.mask(texts.isin(["now", "today"])), format=time_format, utc=True, errors="coerce")
    except (ValueError, re.error) as error:
        raise table.make_error(f"--time-format {time_format} is invalid: {error}") from None
    return np.array((dates.dt.tz_localize(None).to_numpy() - np.datetime64(0, "s")) / np.timedelta64(1, "s"), float)


def _convert_clocks_s(fields: pd.DataFrame, is_minutes: bool = False) -> Float64Array:
    """Return seconds since midnight from `_TIME_FIELDS`. `is_minutes` reads `01:30` as minutes and seconds."""
    padding = r"0:\1" if is_minutes else r"\1:00"
    clocks = fields["clock"].fillna("").str.replace(",", ".").str.replace(r"^(\d+:\d\d)(?!:)", padding, regex=True)
    clocks_s = pd.to_timedelta(clocks, errors="coerce").to_numpy() / np.timedelta64(1, "s")
    is_afternoon = fields["meridiem"].isin(["p", "P"]).to_numpy()
    return np.where(fields["meridiem"].notna(), clocks_s % (_DAY_S / 2) + is_afternoon * _DAY_S / 2, clocks_s)


def _parse_clocks_s(table: Table, column: TableColumn, unwrap: bool) -> Float64Array:
    """Parse times of day or stopwatch readings. `unwrap` continues them past midnight or the full hour."""
    texts, codes = table.factorize(column)
    fields = pd.Series(texts, dtype=object).str.extract(_TIME_FIELDS)
    is_invalid = fields["clock"].isna() | (fields["date"] != "") | fields["offset_hours"].notna()
    table.reject(is_invalid.to_numpy()[codes], "{cell} is not a time of day, such as 14:30:00", column)
    has_two_fields = (fields["clock"].str.count(":") == 1).to_numpy()
    has_fraction = fields["clock"][has_two_fields].str.contains("[.,]").any()
    time_format = table.time_format or ""
    has_format = time_format.startswith(("%H", "%I", "%M"))
    is_minutes = time_format.startswith("%M") if has_format else bool(has_fraction)
    times_s = _convert_clocks_s(fields, is_minutes)[codes]
    if not (has_format or is_minutes or fields["meridiem"].notna().any()):
        hours = times_s // _HOUR_S
        is_stopwatch = has_two_fields[codes] & ((hours > 23) | (hours[0] == 0))
        table.reject(is_stopwatch, "{cell} is ambiguous; give --time-format %H:%M or %M:%S", column)
        is_12_hour = (np.diff(hours, prepend=0) == -11) & (hours == 1) & (hours.max() == 12) & (hours.min() > 0)
        table.reject(is_12_hour, "{cell} may be in the afternoon; add PM, or give --time-format %H:%M:%S", column)
    period_s = _HOUR_S if is_minutes and has_two_fields.all() else _DAY_S
    return _unwrap_clocks_s(table, column, times_s, period_s) if unwrap else times_s


def _unwrap_clocks_s(table: Table, column: TableColumn, times_s: Float64Array, period_s: int) -> Float64Array:
    """Add `period_s` at each backward step of over half a period, if that puts the rows in order."""
    steps_s = np.diff(times_s, prepend=times_s[0])
    is_wrap = steps_s < -period_s / 2
    if times_s.max() >= period_s or not is_wrap.any():
        return times_s
    is_delayed = steps_s > period_s - _MAX_DISORDER_S  # a row from before the preceding wrap
    unwrapped_s = times_s + period_s * (is_wrap.cumsum() - is_delayed.cumsum())
    if (np.diff(unwrapped_s) > -_MAX_DISORDER_S).all():
        return np.asarray(unwrapped_s, float)
    if "%" not in (table.time_format or ""):
        pattern = "%H:%M:%S" if period_s == _DAY_S else "%M:%S"
        message = f"{{cell}} is out of order or on the next day; add dates, or give --time-format {pattern} for one day"
        table.reject(is_wrap, message, column)
    return times_s
