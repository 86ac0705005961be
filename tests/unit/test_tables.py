import gzip
import io
import sys
import tempfile
from datetime import UTC, datetime

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from radioscape._core.csv_output import OutputColumn, iter_csv_chunks
from radioscape.errors import InputError, InputWarning
from radioscape.radiomap.reading import read_scans, read_survey
from radioscape.scheduling.replay import read_sightings
from radioscape.tables import (
    DBM,
    METERS,
    TableSource,
    parse_number_matrix,
    parse_numbers,
    parse_times_s,
    read_table,
    reader,
)
from radioscape.tracking.reading import read_links, read_nodes, read_positions

pytestmark = pytest.mark.filterwarnings("error")
CANONICAL = "x,y\n1.5,-2\n1200,\n"
UNIX_TIME_S = datetime(2024, 3, 25, 14, 30, tzinfo=UTC).timestamp()
DAY_S = 86_400


def make_source(text):
    return TableSource("t.csv", text.encode())


def parse_text(text, expected_keys=("x", "y"), **options):
    return read_table(make_source(text), expected_keys, **options).drop_empty_rows()


def assert_canonical(table):
    xy_m = parse_number_matrix(table, [table.require_column("x_m"), table.require_column("y_m")], METERS)
    np.testing.assert_allclose(xy_m, [[1.5, -2], [1200, np.nan]])


def parse_times(cells, name="time", **options):
    table = parse_text(f"{name};a\n" + "".join(f"{cell};1\n" for cell in cells), ("time", "a"), **options)
    return parse_times_s(table, table.columns[0]).tolist()


def write_workbook(path, **sheets):
    workbook = openpyxl.Workbook(write_only=True)
    for name, text in sheets.items():
        sheet = workbook.create_sheet(name)
        for line in text.splitlines():
            sheet.append(line.split(","))
    workbook.save(path)
    return path


@pytest.mark.parametrize("expected_keys", [("x", "y"), ()], ids=["text", "numeric"])
@pytest.mark.parametrize(
    "text",
    [
        CANONICAL,
        "\ufeff X , Y \r\n1.5, -2\r\n1200,N/A",
        "x,y\r1.5,-2\r1200,\r",
        "x;y\n1,5;\u22122\n1.200,0;\n",
        "x;y\n1.5;-2\n1200;\n",
        "sep=;\nx;y\n1,5;-2\n1 200;\n",
        "x\ty\n1,5\t-2\n1200\t\n",
        "x|y\n1.5|-2\n1.2e3|nan\n",
        "x     y\n  1.5  -2 \n1200  -\n",
        '"x","y"\n"1.5","-2"\n"1,200",""\n',
        'x,y\n"1,5",-2\n1200,\n',
        "Survey of the east wing\nFloor 2\n\nx,y\n\n1.5,-2\n,\n  \n1200,\n\n",
        "x (cm),y_mm\n150,-2000\n1.2 km,\n",
        "x\uff08cm\uff09,y\n150,-2\n120000,\n",
        "x,y\ncm,[m]\n150,-2\n120000,\n",
        "x,y\n-,-\n1.5,-2\nNaN,NaN\n1200,\n\u00a0,\n",
        "x,y\n1.5,-2\n# second day, east wing, dry\n\ufeffx,y\n1200,\n",
        "x,y\n1.5,-2,\n1200,,\n",
        f"```csv\n{CANONICAL}```\n",
    ],
)
def test_equivalent_formats_give_equal_values(text, expected_keys):
    assert_canonical(parse_text(text, expected_keys))


@settings(deadline=None, derandomize=True, max_examples=60)
@given(
    st.lists(st.tuples(*[st.integers(-(10**7), 10**7)] * 2), min_size=1, max_size=6),
    st.sampled_from([",.", ";,", ";.", "\t,", "\t.", "|.", ",,"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.integers(1, 3),
    st.booleans(),
)
def test_written_numbers_round_trip_or_request_decimal_option(rows, dialect, newline, digit_count, has_units):
    frame = pd.DataFrame(rows, columns=["x_m", "y_m"] if has_units else ["x", "y"]) / 10**digit_count
    text = frame.to_csv(index=False, sep=dialect[0], decimal=dialect[1], lineterminator=newline)
    table = parse_text("Title" + newline + text, decimal=dialect[1])
    np.testing.assert_array_equal(parse_number_matrix(table, table.columns, METERS), frame)
    try:
        table = parse_text(text)
        values = parse_number_matrix(table, table.columns, METERS)
    except InputError as error:
        assert "--decimal" in str(error)  # noqa: PT017
    else:
        np.testing.assert_array_equal(values, frame)


def test_chunks_of_different_types_are_concatenated(monkeypatch):
    monkeypatch.setattr(reader, "_CHUNK_CELLS", 4)
    table = parse_text("x_m;y_m\n" + "1,234;1\n" * 5 + "NA;1\n\n2 km;1\n3;1\n")
    np.testing.assert_array_equal(parse_numbers(table, table.columns[0], METERS), [1.234] * 5 + [np.nan, 2000, 3])
    assert table.row_numbers.tolist() == [2, 3, 4, 5, 6, 7, 9, 10]


def test_header_is_found_below_metadata_rows():
    assert_canonical(parse_text("Survey, ground floor, east wing\nFloor,2\n\n" + CANONICAL))
    table = parse_text("Link log\n\ntime_s,1>2,2>1\n0.1,-50,\n", ())
    assert [column.name for column in table.columns] == ["time_s", "1>2", "2>1"]


def test_gzip_is_read_from_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(CANONICAL.encode()))))
    assert_canonical(read_table("-"))


def test_workbook_cover_sheet_is_skipped(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Survey", "of the", "east wing"])
    sheet = workbook.create_sheet("Data")
    for row in ([], [None, "x", "y"], [None, 1.5, -2], [None, "1200"]):
        sheet.append(row)
    workbook.save(path := tmp_path / "t.xlsx")
    with pytest.warns(InputWarning, match="sheet 'Data'.*--sheet"):
        assert_canonical(read_table(path, ("x", "y")))
    assert read_table(path, sheet="data").row_numbers.tolist() == [3, 4]
    with pytest.raises(InputError, match="no sheet 'Other'; it has 'Sheet', 'Data'"):
        read_table(path, sheet="Other")

    sheet["XFD100000"] = 1
    workbook.save(path)
    with pytest.raises(InputError, match="may span at most"):
        read_table(path)


def test_decimal_option_leaves_workbook_numbers_unchanged(tmp_path):
    pd.DataFrame({"x": [1.234, "2,345"], "y": 1}).to_excel(path := tmp_path / "t.xlsx", index=False)
    table = read_table(path, ("x", "y"), decimal=",")
    assert parse_numbers(table, table.columns[0], METERS).tolist() == [1.234, 2.345]


def test_workbook_needs_no_temporary_directory(tmp_path, monkeypatch):
    path = write_workbook(tmp_path / "t.xlsx", monday="time,signal\n1,a\n2,a", tuesday="time,signal\n3,a\n5,a")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    assert read_sightings(path, "tuesday").span_s == (3, 5)


def test_tracking_rejects_several_candidate_sheets(tmp_path):
    path = tmp_path / "t.xlsx"
    nodes_csv = "node,x,y\n1,0,0\n2,4,0\n3,0,4"
    links_csv = "time,1>2,2>3\n1,-50,-60"
    with pytest.warns(InputWarning, match="not 'cover'; to read another, save it"):
        nodes = read_nodes(write_workbook(path, cover="Site,hall", now=nodes_csv))
    with pytest.warns(InputWarning, match="not 'cover'; to read another, save it"):
        assert len(read_links(write_workbook(path, cover="Site,hall", walk=links_csv), nodes)) == 1
    with pytest.raises(InputError, match="any of the sheets 'before', 'now' may be meant"):
        read_nodes(write_workbook(path, before=nodes_csv, now=nodes_csv))
    with pytest.raises(InputError, match="any of the sheets 'empty', 'walk' may be meant"):
        read_links(write_workbook(path, empty=links_csv, walk=links_csv), nodes)


def test_readers_accept_dataframes():
    times = pd.date_range("2024-03-25 15:30", periods=3, freq="s", tz="Europe/Berlin", name="time")
    frame = pd.DataFrame({"x_m": [0, 4.5, 0], "y_m": [0, 0, 6], "floor": 1.0, "simulated": True}, times)
    survey = read_survey(frame.assign(lobby=pd.array([-48, None, -60], "Int64"), hall=["-70", "-55 dBm", None]))
    assert survey.scans.rssi_matrix.toarray().tolist() == [[-48, -70], [0, -55], [-60, 0]]
    assert (survey.points.zones[0].floor, survey.simulated) == ("1", True)
    assert survey.scans.time_s.tolist() == [UNIX_TIME_S, UNIX_TIME_S + 1, UNIX_TIME_S + 2]

    nodes = read_nodes(frame.assign(node=pd.Categorical([1, 2, 3])))
    links = read_links(pd.DataFrame({"time_s": pd.to_timedelta([1, 2], "s"), "1>2": [-50, np.nan]}), nodes)
    assert (nodes.names, links.time_s.tolist()) == (("1", "2", "3"), [1, 2])
    with pytest.raises(InputError, match="DataFrame, row 1, column 'x_m': 'east' is not a number"):
        read_positions(frame.assign(x_m=[0, "east", 1]))


@pytest.mark.parametrize("text", ["x;y\n1;-65.125", "x\ty\n1\t-65,125", "x;y\n1,5;-65.125"])
def test_rssi_has_no_thousands_separator(text):
    table = parse_text(text)
    assert parse_numbers(table, table.require_column("y"), DBM).tolist() == [-65.125]


@pytest.mark.parametrize(
    ("cell", "decimal", "expected"), [("1.234", ".", 1.234), ("1.234", ",", 1234), ("1,234", ".", 1234)]
)
def test_decimal_option_resolves_ambiguous_number(cell, decimal, expected):
    table = parse_text(f"x_m;y_m\n{cell};2\n", decimal=decimal)
    assert parse_numbers(table, table.columns[0], METERS).tolist() == [expected]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title\n\nx,y\n1,2\n\nabout 3,4\n", "t.csv, row 6, column 'x': 'about 3' is not a number"),
        ('x,y,note\n1,2,"a\nb"\n\nabout 3,4,\n', "row 4, column 'x'"),
        ("x,y\n1,inf\n", "row 2, column 'y': 'inf' is not a number"),
        ("x_m,y\nTRUE,2\n", "(?i)'true' is not a number"),
        ("x (km),y\n1e308,2\n", "308' is not a number"),
        ("x,y\n1,2 kg\n", "'2 kg' is not a number in m or cm"),
        ("x (px),y\n1,2\n", "column 'x .px.': the unit is 'px'"),
        ('x,y\n"1,234",2\n', "row 2, column 'x': '1,234' .* --decimal"),
        ("x;y\n1.234;2,5\n", "row 2, column 'x': '1.234' .* --decimal"),
        ("x_m;y_m\n1.234;25\n", "row 2, column 'x_m': '1.234' .* --decimal"),
        ("x;y;room\n1,234;25;2.01\n", "row 2, column 'x': '1,234' .* --decimal"),
        pytest.param("x_m,y\n" + "9" * 400 + ",2\n", "row 2.*is not a number", id="overflow"),
        pytest.param("x_m,y\n" + "9" * 5000 + ",2\n", "row 2.*is not a number", id="long-integer"),
        ("x,y\n2024-03-25 14:30:00,2\n", "'2024-03-25 14:30:00' is not a number"),
        ("x,y\n1,2\n1,5,2,5\n", "row 3: it has more cells"),
        pytest.param("Title\nx,y\n" + "1,2\n" * 300 + "1,5,2,5\n", "row 303: it has more cells", id="late-long-row"),
        ('x,y\n1,2\n"1,2\n3,4\n', "row 3: a quotation mark"),
        ("x,y,X\n1,2,3\n", "columns 1 and 3 are both 'x'"),
        ("a,b\n1,2\n", "no x_m column; the columns are 'a', 'b'"),
        ("1,-2\n3,-4\n", "no header row"),
        ("\n\n", "it is empty"),
    ],
)
def test_errors_name_row_and_column(text, message):
    with pytest.raises(InputError, match=message):
        assert_canonical(parse_text(text))


def test_required_number_rejects_empty_cell():
    table = parse_text(CANONICAL)
    with pytest.raises(InputError, match="row 3, column 'y': a number is needed"):
        parse_numbers(table, table.require_column("y"), METERS, required=True)


def test_short_row_warns():
    with pytest.warns(InputWarning, match="row 3: it has fewer cells"):
        assert_canonical(parse_text("x,y\n1.5,-2\n1200"))


@pytest.mark.parametrize(
    "text",
    [
        ",x,y,\n0,1.5,-2,\n1,1200,,\nTotal,1201.5,-2,\n",
        CANONICAL + "Mean,-2\n",
        "name,x,y\na,1.5,-2\nb,1200,\nTotal,1201.5,-2\n",
    ],
)
def test_summary_row_is_skipped_with_warning(text):
    with pytest.warns(InputWarning, match="row 4.*is a summary"):
        assert_canonical(parse_text(text))


@pytest.mark.parametrize("room", ["Mean", "Total", "Sum", "average"])
def test_last_room_named_like_summary_is_retained(room):
    with pytest.warns(InputWarning, match="is read as a name"):
        survey = read_survey(make_source(f"room,lobby\n101,-50\n102,-60\n{room},-55\n"))
    assert [zone.room for zone in survey.points.zones] == ["101", "102", room]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x,y\n1,é\n".encode("latin-1"), "row 2: this is not UTF-8"),
        (CANONICAL.encode("utf-16-le"), "not UTF-8"),
        (gzip.compress(CANONICAL.encode(), mtime=0)[:-9], "truncated"),
        (b"PK\x03\x04 and no more", "not a workbook"),
        (b"\xd0\xcf\x11\xe0 and no more", "not a workbook"),
        (gzip.compress(b"1,2\n" * 2**19, mtime=0), "at most 1 MiB"),
        (b"x,y\n" + b"1,2\n" * 11, "10 rows"),
        (b"x,y\n" + b"1" * 2**11, "a line may hold"),
        (None, "No such file"),
    ],
    ids=range(9),
)
def test_unreadable_file_is_rejected(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr("radioscape.tables.source.MAX_BYTES", 2**20)
    monkeypatch.setattr("radioscape.tables.source.MAX_LINE_BYTES", 2**10)
    monkeypatch.setattr(reader, "MAX_ROWS", 10)
    if content:
        (tmp_path / "t").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_table(tmp_path / "t")


@pytest.mark.parametrize("name", ["time", "time_s"])
@pytest.mark.parametrize(
    "text",
    [
        "2024-03-25T14:30:00Z",
        "2024-03-25 16:30:00+02:00",
        "2024-03-25 14:30:00,000",
        "2024-3-25 14:30:00 UTC",
        "2024/03/25 14:30",
        "25/03/2024 14:30:00",
        "3/25/24 2:30 PM",
        "25.03.2024 14:30",
        "25. 3. 2024 14:30",
        "25 Mar 2024 14:30",
        "Mon Mar 25 16:30:00 GMT+02:00 2024",
        "20240325T143000",
        "20240325_143000",
        "20240325143000",
        "202403251430",
        "1711377000",
        "1711377000000",
        "1711377000000000000",
    ],
)
def test_equivalent_time_formats_parse_to_same_time(text, name):
    assert parse_times([text], name) == [pytest.approx(UNIX_TIME_S, abs=1e-3)]


def test_iso_times_are_exact():
    dates = [datetime.fromtimestamp(value, UTC) for value in np.random.default_rng(0).uniform(0, 7e9, 500).tolist()]
    assert parse_times(f"{date:%Y-%m-%dT%H:%M:%S.%fZ}" for date in dates) == [date.timestamp() for date in dates]


@pytest.mark.parametrize(
    ("cells", "steps_s"),
    [
        (["23:59:59,5", "00:00:01"], [1.5]),
        (["23:59:59", "00:00:01", "23:59:58", "00:00:02"], [2, -3, 4]),
        (["02:00:01", "21:00:00"], [19 * 3600 - 1]),
        (["01:30", "01:30.5"], [0.5]),
        (["59:59.5", "00:00.5"], [1]),
        (["11:59 AM", "12:01 PM"], [120]),
        (["14:30", "14:30:20"], [20]),
        (["01/02/2024", "13/02/2024"], [12 * DAY_S]),
        (["2024-03-25 14:30:00", "2024-03-25T16:30:00.5+02:00", "2024-03-25 14:30:01"], [0.5, 0.5]),
        (["20240325143059", "20240325143100.5"], [1.5]),
        (["20240325143059123", "20240325143100623"], [1.5]),
        (["45356.123", "45356.623"], [0.5]),
    ],
)
def test_one_format_applies_to_entire_column(cells, steps_s):
    assert np.diff(parse_times(cells)).tolist() == pytest.approx(steps_s, abs=1e-4)


def test_header_unit_scales_times():
    assert parse_times(["1500", "2 s"], "time_ms") == [1.5, 2]


@pytest.mark.parametrize(
    ("cells", "time_format", "step_s"),
    [
        (["24-03-25", "24-03-26"], "%y-%m-%d", DAY_S),
        (["24/03/25 10:00", "24/03/26 10:00:30"], "%y/%m/%d", DAY_S + 30),
        (["01/01/2024", "01/02/2024"], "%m/%d/%Y", DAY_S),
        (["01/01/2024", "01/02/2024"], "%d/%m/%Y", 31 * DAY_S),
        (["00:30", "01:15"], "%M:%S", 45),
        (["00:30", "01:15"], "%H:%M", 45 * 60),
        (["21:00:00", "02:00:00", "20:00:00", "09:00:00"], "%H:%M:%S", -19 * 3600),
        (["20240331", "20240401"], "%Y%m%d", DAY_S),
        (["45356.4166666667", "45356.4167476852"], "excel", 7),
        (["123000000000000", "123002000000000"], "ns", 2),
    ],
)
def test_ambiguous_times_name_option_that_resolves_them(cells, time_format, step_s):
    with pytest.raises(InputError, match=f"row .*--time-format .*{time_format}"):
        parse_times(cells)
    assert np.diff(parse_times(cells, time_format=time_format))[0] == pytest.approx(step_s)


@pytest.mark.parametrize(
    ("cells", "options", "message"),
    [
        (["13/01/2024", "01/14/2024"], {}, "row 3.*not a time"),
        (["2024-01-01", "soon"], {}, "row 3.*'soon' is not a time"),
        (["2024-01-01", "now"], {}, "row 3.*'now' is not a time"),
        (["2024-02-29 00:00:00", "2023-02-29 00:00:00"], {}, "row 3.*not a time"),
        (["2024-01-13 00:00:00", "2024-13-01 00:00:00"], {}, "row 3.*not a time"),
        (["1711377000", "1711377001000"], {}, "row 3.*one unit in all rows"),
        (["14:30:00", "5"], {}, "row 3.*not a time of day"),
        (["1", ""], {}, "row 3.*a time is needed"),
        (["", "2024-03-25 14:30:00"], {}, "row 2.*a time is needed"),
        (["25 03 2024", "26 03"], {"time_format": "%d %m %Y"}, "row 3.*does not match"),
        (["25 03 2024"], {"time_format": "%Q"}, "--time-format %Q is invalid"),
        (["1"], {"time_format": "soon"}, "--time-format must be"),
        (["1"], {"decimal": ";"}, "decimal must be"),
    ],
)
def test_invalid_times_are_rejected(cells, options, message):
    with pytest.raises(InputError, match=message):
        parse_times(cells, **options)


def test_scans_never_lose_times_silently():
    source = make_source("time,lobby\n2024-03-25 14:30:00,-50\nlater,-60\n")
    with pytest.raises(InputError, match=r"row 3.*'later'.*--time-format none"):
        read_scans(source)
    assert read_scans(source, time_format="none").time_s is None


def test_times_of_day_are_added_to_date_column():
    source = make_source("date,time,lobby\n03/04/2024,23:00:00,-50\n03/04/2024,01:00:00,-60\n04/04/2024,01:00:00,-60\n")
    assert np.diff(read_scans(source, time_format="%d/%m/%Y").time_s).tolist() == [-22 * 3600, DAY_S]


def test_long_cell_is_read():
    table = parse_text("x,y\n1,a\n2," + "a" * 200_000)
    assert parse_numbers(table, table.require_column("x"), METERS).tolist() == [1, 2]


def test_equivalent_names_are_merged():
    table = parse_text("x,y\nCafé,1\n CAFE\u0301 ,1\n\uff23afé,1\n01,1\n1.0,1\nCafe,1\n")
    names, codes = table.factorize_names(table.require_column("x"))
    assert (names, codes.tolist()) == (["Café", "01", "Cafe"], [0, 0, 0, 1, 1, 2])


def test_numeric_looking_names_stay_text():
    assert read_nodes(make_source("node,x,y\n007,0,0\n1.10,4,0\n1e3,0,4")).names == ("007", "1.10", "1e3")


@settings(deadline=None, derandomize=True, max_examples=100)
@given(st.lists(st.floats(-1e30, 1e30), min_size=1, max_size=4))
def test_integer_columns_round_trip_through_csv(values):
    values = [1.05e16, *values]
    rows = "".join(iter_csv_chunks([OutputColumn("a", values, 0), OutputColumn("b", values, 0)], False)).split()
    assert [row.split(",")[0] for row in rows if ".0," in row or row.endswith(".0")] == []
    assert [[float(cell) for cell in row.split(",")] for row in rows] == [[round(value, 0)] * 2 for value in values]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_with_byte_order_mark_is_decoded(tmp_path, encoding):
    content = ("\ufeff" + CANONICAL.replace(",", "\t")).encode(encoding)
    (path := tmp_path / "t.txt").write_bytes(content)
    assert_canonical(read_table(path))
    path.write_bytes(content[:-1])
    with pytest.raises(InputError, match="UTF-16 text is damaged"):
        read_table(path)


def test_unmatched_quotation_marks_do_not_merge_rows():
    with pytest.raises(InputError, match="row 3: a quotation mark is not closed"):
        parse_text('x,note,y\n0,a,0\n1,"5 shelf,1\n2,b,2\n3,near 6",3\n')
    assert len(parse_text('x,note,y\n0,"one,\ntwo",0\n1,b,1\n')) == 2


@pytest.mark.parametrize(
    "text",
    [
        "Monday, March 25, 2024 2:30:00\u202fPM",
        "Mon, 25 Mar 2024 14:30:00 GMT",
        "2024-Mar-25 14:30",
        "2024. 03. 25. 14:30",
        "2024-03-25T14:00-00:30",
        "20240325T200000+0530",
    ],
)
def test_named_months_and_utc_offsets_are_parsed(text):
    assert parse_times([text]) == [UNIX_TIME_S]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["2024-03-25 14-30-00", "2024-03-25 14-30-01"], "row 2.*not a time"),  # not the UTC offsets -00 and -01
        (["2024-03-25 14:30:00", "2024-03"], "row 3.*not a time"),
        (["25 Mar 2024 14:30", "Mar 2024"], "row 3.*not a time"),
        (["1.71138E+12", "1.71138E+12"], "rounded by a spreadsheet"),
        (["12:59:59", "01:00:00"], "row 3.*add PM"),
    ],
)
def test_incomplete_times_are_rejected(cells, message):
    with pytest.raises(InputError, match=message):
        parse_times(cells)


def test_compact_time_of_day_is_added_to_date_column():
    source = make_source("date,time,lobby\n2024-03-25,235959,-50\n2024-03-26,000001,-60\n")
    with pytest.raises(InputError, match="--time-format %H%M%S or s"):
        read_scans(source)
    assert np.diff(read_scans(source, time_format="%H%M%S").time_s).tolist() == [2]


def test_integer_rssi_takes_two_bytes_per_cell_without_rounding_other_columns():
    table = parse_text("x_m,count,a,b\n0.1,2049,-50,100\n70000,4097,,-127\n")
    assert [array.itemsize for array in table.arrays[2:]] == [2, 2]
    values = parse_number_matrix(table, table.columns, METERS)
    np.testing.assert_array_equal(values, [[0.1, 2049, -50, 100], [70000, 4097, np.nan, -127]])


def test_transmitter_name_in_scientific_notation_warns():
    with pytest.warns(InputWarning, match=r"row 3.*'1.12233E\+11'.*spreadsheet"):
        read_scans(make_source("scan,bssid,rssi\n1,0a1122334455,-50\n1,1.12233E+11,-60\n"))
