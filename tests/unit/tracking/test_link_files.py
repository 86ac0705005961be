import gzip
import re
import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from radioscape.errors import InputError, InputWarning
from radioscape.tracking.links import Link, Nodes
from radioscape.tracking.reading import read_links, read_nodes, read_positions, read_waypoints
from tools.testing.link_senders import (
    NODES,
    PAIRS,
    assert_rssi_matches_links,
    build_spin_packets,
    build_text_line,
    get_expected_rssi_dbm,
)

NAN = np.nan
pytestmark = pytest.mark.filterwarnings("ignore:.*has no clock")


@pytest.fixture(scope="module")
def write_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("links") / "input"

    def write_content(content):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_content


def test_read_nodes_accepts_spreadsheet_format(write_file):
    nodes = read_nodes(write_file("Lab\n\nNode ID;X (ft);Y (ft)\nDoor;0;0\n02;2,5;0\n3;0;10\n"))
    assert nodes.names == ("Door", "02", "3")
    assert nodes.xy_m == pytest.approx(np.array([[0, 0], [0.762, 0], [0, 3.048]]))
    frames = read_links(write_file("time_s,DOOR>2,2.0 -> 03 @ ch11 (dBm),3>3\n0,-50,-60,-1\n"), nodes)
    assert frames.links == (Link("Door", "02"), Link("02", "3", "11"))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("1,0,0\n2,1,0\n01,2,2", "row 4, column 'node': node '01' is also in row 2"),
        ("1,0,0\n2,1,0\n3,1.0,0", "row 4, column 'node': node '3' has the same position as node '2'"),
        ("1,0,0\n2,1,0", "at least 3 nodes, and it lists 2"),
        ("1,0,0\n2,1,\n3,2,2", "row 3, column 'y_m': a number is needed"),
        ("1,0,0\n2,1e30,1\n3,2,2", "row 3, column 'x_m': '1e.30' is too large"),
        ("1,0,0\n,1,1\n3,2,2", "row 3, column 'node': a node name is required"),
        ("1,0,0\na>b,1,1\n3,2,2", "'a>b' cannot be a node's name"),
    ],
)
def test_read_nodes_rejects_invalid_rows(write_file, rows, message):
    with pytest.raises(InputError, match=message):
        read_nodes(write_file("node,x_m,y_m\n" + rows))


def test_wide_table_rows_are_preserved_and_independent(write_file):
    times_s = [1799000000.1234567, 0.1 + 0.2, 0.1 + 0.2, 5.0, 1e-7, 6.0]
    cells = ["-50,-100", ",", "127,0", "-200,100", "-128,-61.5", "-100,-100"]
    rows = ["time_s,1>2,2>1", *(f"{time_s!r},{row_cells}" for time_s, row_cells in zip(times_s, cells, strict=True))]
    expected = [[-50, -100], [NAN, NAN], [NAN, NAN], [NAN, NAN], [NAN, -61.5], [-100, -100]]
    for count in range(1, 7):
        frames = read_links(write_file(gzip.compress("\n".join(rows[: count + 1]).encode())), NODES)
        assert (frames.time_s.tolist(), frames.simulated) == (times_s[:count], False)
        np.testing.assert_array_equal(frames.rssi_dbm, np.float32(expected[:count]), strict=True)


@pytest.mark.parametrize("table", ["1>2\n1,0,-50", "tx,rx,rss\nTRUE,0,1,2,-50"])
def test_read_links_preserves_simulated_flag(write_file, table):
    assert read_links(write_file("simulated,time_s," + table), NODES).simulated


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("time_s,1>2,1>9\n0,-50,-50", "column '1>9': node '9' is unknown; the nodes are '1', '2'"),
        ("time_s,1>2,01>2\n0,-50,-50", "columns 2 and 3 are both the link 1>2"),
        ("time_s,1>2\n0,-50\n1,55", "row 3, column '1>2': '55' is not an RSSI in dBm"),
        ("time_s,1>2\n0,-50\n,-50", "row 3, column 'time_s': a time is needed"),
        ("time_s,1>2\n", "no measurements"),
        ("time_s,sender,receiver,rssi\n", "no measurements"),
        ("time_s,sender,receiver,rssi\n0,1,2,-50\n0,1,x,-50", "row 3, column 'receiver': node 'x' is unknown"),
        ("time_s,sender,rssi\n0,1,-50", "no receiver column"),
        ("time_s,x_m,y_m\n0,1,2", "a column for each link"),
        ("-50 " * 20 + "7\n", "row 1: a line has 20 RSSI values, but 4 nodes give 12"),
        ("-50 " * 12 + "1e308\n", "row 1: this is not a line of RSSI values"),
        (b"\0\0\1\x7f\xc0\xc0\x0b\xef\xbe" * 9, "from 3 multi-Spin nodes, but 4 are listed"),
        ("", "empty"),
    ],
)
def test_read_links_rejects_invalid_content(write_file, content, message):
    with pytest.raises(InputError, match="input.*" + re.escape(message)):
        read_links(write_file(content), NODES)


@pytest.mark.parametrize(
    "reorder_rows",
    [
        lambda rows: rows,
        lambda rows: rows[::-1],
        lambda rows: rows.sample(frac=1, random_state=0),
        lambda rows: rows.sort_values(["sender", "receiver"]),
        lambda rows: rows.sort_values("channel", kind="stable"),
    ],
)
def test_long_table_accepts_any_row_order(write_file, reorder_rows):
    rows = [
        (index / 2, *pair, get_expected_rssi_dbm(*pair, channel), channel)
        for index in range(20)
        for channel in (11, 12)
        for pair in PAIRS
    ]
    rows = pd.DataFrame(rows, columns=["time_s", "sender", "receiver", "rssi_dbm", "channel"])
    frames = read_links(write_file(reorder_rows(rows).to_csv(index=False)), NODES)
    assert (frames.time_s.tolist(), len(frames.links)) == ([index / 2 for index in range(20)], 24)
    assert_rssi_matches_links(frames)


@pytest.mark.parametrize("channels", [1, 3])
def test_text_lines_use_numeric_node_order(write_file, channels):
    lines = build_text_line(631, channels) + build_text_line(1260.5, channels).replace(b"-26 ", b"127 ")
    frames = read_links(write_file(lines), Nodes(NODES.names[::-1], NODES.xy_m))
    assert (frames.time_s.tolist(), len(frames.links)) == ([0.631, 1.2605], 12 * channels)
    assert np.argwhere(np.isnan(frames.rssi_dbm)).tolist() == [[1, 0]]
    assert_rssi_matches_links(frames, 0.9)


def test_truncated_text_lines_are_skipped(write_file):
    lines = [
        build_text_line(0, 2)[48:],
        build_text_line(1, 2),
        build_text_line(2, 2),
        b"\xff\0reset\n",
        build_text_line(3, 2),
        build_text_line(4)[:30],
    ]
    with pytest.warns(InputWarning, match="skipped 3 unreadable"):
        frames = read_links(write_file(b"".join(lines)), NODES)
    assert frames.time_s.tolist() == [0.001, 0.002, 0.003]
    assert_rssi_matches_links(frames)


@pytest.mark.parametrize("counter", [0, 0xBEEF - 9, 2**16 - 9])
@pytest.mark.parametrize("channels", [[11], [11, 12], [26, 15, 18]])
def test_read_links_decodes_multi_spin(write_file, channels, counter):
    frames = read_links(write_file(b"".join(build_spin_packets(channels * 10, counter))), NODES)
    assert (len(frames), len(frames.links)) == (10, 12 * len(channels))
    assert np.diff(frames.time_s[:-1]) == pytest.approx(0.032 * len(channels))
    assert_rssi_matches_links(frames[:-1])


@pytest.mark.filterwarnings("ignore:.*skipped")
@settings(max_examples=50)
@given(st.integers(0, 2**32))
def test_multi_spin_tolerates_loss_duplicates_reordering_corruption_and_new_channels(write_file, seed):
    rng = np.random.default_rng(seed)
    packets = build_spin_packets([11, 12, 13] * 10 + [11, 12, 14] * 10, 2**16 - 50)
    sent_packets = packets[:16]
    for packet in packets[16:]:
        sent_packets += [[], [packet, packet], [packet[:5]], [rng.bytes(7), packet], [packet]][min(rng.integers(30), 4)]
        if rng.random() < 0.05:
            sent_packets[-2:] = sent_packets[:-3:-1]
    frames = read_links(write_file(b"".join(sent_packets)), NODES)
    assert 19 <= len(frames) <= 22
    assert_rssi_matches_links(frames, 0.5)


def test_read_positions_requires_both_coordinates_or_neither(write_file):
    positions = read_positions(write_file("time_s,x_m,y_m\n0.5,,\n1,2,3\n1,4,5\n"))
    np.testing.assert_equal(vars(positions), {"time_s": [0.5, 1, 1], "xy_m": [[NAN, NAN], [2, 3], [4, 5]]})
    with pytest.raises(InputError, match="row 2, column 'y_m': give both"):
        read_positions(write_file("time_s,x_m,y_m\n0,1,\n"))


def test_read_waypoints_interpolates_positions(write_file):
    positions = read_waypoints(write_file("time_s,x_m,y_m\n1,,\n2,,\n4,0,0\n6,4,2\n8,,\n"), np.arange(10.0))
    assert positions.time_s.tolist() == [1, 2, 4, 5, 6, 8]
    np.testing.assert_equal(positions.xy_m, [[NAN, NAN], [NAN, NAN], [0, 0], [2, 1], [4, 2], [NAN, NAN]])


def test_read_waypoints_separates_people(write_file):
    rows = "time_s,x_m,y_m,person\n0,0,0,a\n4,4,0,a\n0,,,b\n1,,,b\n3,7,7,b\n5,7,7,b\n"
    positions = read_waypoints(write_file(rows), np.arange(6.0))
    assert positions.time_s.tolist() == [0, 1, 3, 3, 4, 4]
    assert positions.xy_m[:, 0].tolist() == [0, 1, 3, 7, 4, 7]
    with pytest.raises(InputError, match=r"row 4.*add a person column"):
        read_waypoints(write_file(rows.replace("person", "note")), np.arange(6.0))
    with pytest.raises(InputError, match="their times are 0 to 5 s, and the links' 100 to 105 s"):
        read_waypoints(write_file(rows), np.arange(100.0, 106))


@pytest.mark.parametrize("invalid_line", [b"", b"reset\n", build_text_line(7)[:20] + b"\n"])
def test_block_parser_reports_row_of_invalid_line(write_file, invalid_line):
    lines = [build_text_line(index) for index in range(3000)]
    with warnings.catch_warnings(record=True, action="always") as caught_warnings:
        frames = read_links(write_file(b"".join([*lines[:900], invalid_line, *lines[900:]])), NODES)
    assert frames.time_s.tolist() == [index / 1000 for index in range(3000)]
    assert ["row 901" in str(warning.message) for warning in caught_warnings] == [True] * bool(invalid_line)
    assert_rssi_matches_links(frames)
