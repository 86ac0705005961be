"""Fuzz targets for tables, survey and link logs, and the fleet file."""

import io
import json
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import openpyxl

from radioscape.errors import InputError
from radioscape.radiomap.reading import read_points, read_scans, read_survey
from radioscape.radiomap.sensing.sensors import read_sensors
from radioscape.radiomap.survey import Origin, Points, Scans, Survey, Zone
from radioscape.scheduling.fleet import read_fleet
from radioscape.scheduling.policy import Policy, Signal
from radioscape.scheduling.replay import SightingLog, read_sightings, replay_sightings
from radioscape.tables import METERS, TableSource, parse_numbers, parse_times_s, read_table
from radioscape.tracking.links import Nodes
from radioscape.tracking.reading import read_links, read_nodes, read_positions, read_waypoints
from tools.fuzz._archives import build_archive, flatten_archive

NODES = Nodes(("1", "2", "3"), np.array([[0.0, 0], [4, 0], [0, 4]]))
POINTS = Points(np.eye(2), np.arange(2), (Zone(floor="1"), Zone(floor="2")))
SURVEY = Survey(POINTS, Scans.from_dense(["a"], np.full((2, 1), -50.0)), origin=Origin(48, 11))
READERS = (read_nodes, read_positions, read_sensors, read_sightings, partial(read_points, like=SURVEY))
SIGHTING_LOG = SightingLog(
    {Signal("zigbee-15", 2424e6, 2426e6): np.array([0.0, 1, 200]), Signal("wifi"): np.array([5.0, 6])}
)
RECEIVER_TOML = '[[receiver]]\nname = "a"\nactive_w = 30\nstandby_w = 10\nwake_s = 0.5\n'


def write_table(data: bytes, directory: Path) -> Path:
    path = directory / "table"
    path.write_bytes(data)
    return path


def check_survey(data: bytes, directory: Path) -> None:
    path = write_table(data, directory)
    assert np.isfinite(read_scans(path).rssi_matrix.data).all()
    survey = read_survey(path)
    assert len(survey.points) == len(survey.scans)
    assert survey.scans.rssi_matrix.shape[1] == len(survey.scans.transmitters)


def check_links(data: bytes, directory: Path) -> None:
    frames = read_links(write_table(data, directory), NODES)
    assert frames.rssi_dbm.shape == (len(frames), len(frames.links))
    assert np.isfinite(frames.time_s).all()
    NODES.get_endpoints(frames.links)


def generate_links_lines_seeds(directory):
    yield b"-52 -53 9\n" + b"".join(b"-50 -51 127 -53 -54 -55 %d00\n" % index for index in range(1, 8))


def fuzz_links_lines(data, directory):
    """Read links from Patwari's text format."""
    check_links(data, directory)


def generate_links_long_seeds(directory):
    rows = [b"%d,%d,%d,-5%d,11\n" % (index, tx, 3 - tx, index) for index in range(5) for tx in (1, 2)]
    yield b"time_s,sender,receiver,rssi_dbm,channel\n" + b"".join(rows)
    yield b"time,tx,rx,rss,ch\n" + b"".join([*rows[:4], rows[3], b"900,3,1,-40,11\n", *rows[4:], b"0.5,1,1,-1,\n"])


def fuzz_links_long(data, directory):
    """Read links from a table with one row per packet."""
    check_links(data, directory)


def generate_links_spin_seeds(directory):
    yield b"".join(
        bytes([index, 0, index % 3 + 1, 0xC0, 0xC1, 0xC2, 11 + index // 3 % 2, 0xEF, 0xBE]) for index in range(15)
    )


def fuzz_links_spin(data, directory):
    """Read links from a multi-Spin capture."""
    check_links(data, directory)


def generate_links_wide_seeds(directory):
    yield b"time_s,1>2,2 -> 1 @ ch11 (dBm),3>3,simulated\n0.5,-50,127,,1\n1,,-61.5,-1,1\n"


def fuzz_links_wide(data, directory):
    """Read links from a table with one column per link."""
    check_links(data, directory)


def generate_survey_find3_seeds(directory):
    first_scan = b'{"t":1600000000000,"d":"p","l":"lab","s":{"wifi":{"A":-50},"bluetooth":{"B":-60.5}},"gps":{}}'
    second_scan = b'{"t":1600000002000,"l":"hall","s":{"temperature":{"in":21}},"gps":{"lat":48.1,"lon":11.5}}'
    yield first_scan + b"\n" + second_scan
    yield b"[%b,%b]" % (first_scan, second_scan)


def fuzz_survey_find3(data, directory):
    """Read a survey from FIND3 scans."""
    check_survey(data, directory)


def generate_survey_ipin_seeds(directory):
    wifi_lines = b"".join(b"WIFI;1%d.0;9.0;net;00:00:00:00:00:01;2437;-5%d\n" % (index, index) for index in (0, 2, 5))
    position_lines = b"POSI;10.0;1;48.0;11.0;-2;7\nPOSI;20.0;2;48.001;11.0;-2;7\n"
    yield (
        b"% GetSensorData\nACCE;0.1;9.0;1;2;3;3\n"
        + wifi_lines
        + b"BLE4;12.4;iBeacon;00:00:00:00:00:02;-80;0\n"
        + position_lines
    )


def fuzz_survey_ipin(data, directory):
    """Read a survey from a GetSensorData log."""
    check_survey(data, directory)


def generate_survey_long_seeds(directory):
    yield b"scan,x,y,mac,freq,rssi\n1,0,0,A,2412,-49\n1,0,0,A,5180,-51\n2,1,0,B,,-55\n3,0,2,,,\n"
    yield b"time,x,y,frequency_hz,power_dbm\n0.1,0,0,98.5e6,-50\n0.2,0,0,2e9,-60\n3,1,0,2e9,-55\n4,0,2,2e9,-70\n"
    yield b"id,room,bssid,authmode,type,channel,level\n1,a,A,x,WIFI,6,-50\n2,a,A,x,WIFI,6,-51\n3,b,B,x,GSM,3,-60\n"


def fuzz_survey_long(data, directory):
    """Read a survey with one row per reading."""
    check_survey(data, directory)


def generate_survey_wide_seeds(directory):
    yield b"x_m,y_m,floor,building,A,aa:bb:cc:00:11:22,note\n0,0,B1,N,-50,100,a\n1,0,G,N,-55,-110,\n0,2,1,S,,-70,b\n"
    header = b"lat;lon;date;time;phone;RSSI A\n"
    yield header + b"48;11;1.2.2024;9:00;p;-50\n48,001;11;1.2.2024;9:01;p;-60\n48;11,01;1.2.2024;9:02;q;-70\n"
    yield b"room,frequency,simulated,98.5MHz,B\nlab,2412,1,-50,-128\nhall,5180,0,-60,-70\n"


def fuzz_survey_wide(data, directory):
    """Read a survey with one column per transmitter."""
    check_survey(data, directory)


def generate_table_cells_seeds(directory):
    yield b'Title\n\nx;y (cm);time\r\n1,5;"2";2024-03-25T14:30:00.5Z\r\n1.200,0;-;2024-03-25 14:30:01\r\nTotal;2;\r\n'
    yield b'x,y,time\nm,ft,s\n"1,200",0.30000000000000004,25/03/2024 2:30 PM\n# note\n"a ""b""",1e3,23:59:59\n'
    yield b"x  y time\n 1.234\t-2 45356.4166666667\n"


def fuzz_table_cells(data, directory):
    """Parse delimited text. Each column must yield a finite number or time per row, or raise `InputError`."""
    table = read_table(TableSource("table", data), ("x", "y", "time")).drop_empty_rows()
    for column in table.columns[:4]:
        with suppress(InputError):
            assert np.isfinite(parse_numbers(table, column, METERS, required=True)).sum() == len(table)
        with suppress(InputError):
            assert np.isfinite(parse_times_s(table, column)).sum() == len(table)


def generate_table_positions_seeds(directory):
    yield b"node,sensor,time_s,x_m,y_m,floor,person\n1,a,0,0,0,1,p\n2,b,1,4.5,0,2,p\n3,c,3,0,4,1,q\n"
    yield b"time,signal,frequency_mhz,simulated,lat,lon,floor\n0,wifi,2437,1,48,11,1\n1.5,ble,,0,48.001,11,2\n"


def fuzz_table_positions(data, directory):
    """Read a table as nodes, positions, sensors, sightings, points and waypoints."""
    path = write_table(data, directory)
    for reader in (*READERS, partial(read_waypoints, frame_times_s=np.arange(4.0))):
        with suppress(InputError):
            reader(path)


def generate_table_workbook_seeds(directory):
    workbook = openpyxl.Workbook()
    for row in (["x", "y", "A"], [0, 0, -50.5], [1, 0, "-60 dBm"], [0, 2, None]):
        workbook.active.append(row)
    workbook.save(buffer := io.BytesIO())
    yield flatten_archive(buffer.getvalue())


def fuzz_table_workbook(data, directory):
    """Read a survey from a workbook."""
    read_survey(write_table(build_archive(data), directory))


def generate_fleet_seeds(directory):
    priority_toml = '[priority]\n"z[a-i]g*" = 2\n'
    yield f"[perception]\npower_w = 0.7\n{RECEIVER_TOML}bands_hz = [[2.4e9, 2.5e9]]\n{priority_toml}".encode()
    hand_edited_toml = "[Receiver]\nname = “café”\nactive_w = 3,5\nstandby_w = '1'\nwake_s = 0\n"
    yield f"\ufeff[Perception]\r\npower_w = 1\r\nsilence_s = 9\r\n{hand_edited_toml}{RECEIVER_TOML}".encode()


def fuzz_fleet(data, directory):
    """Read a fleet file, and run a replay and a live decision with it."""
    path = directory / "fleet.toml"
    path.write_bytes(data)
    fleet = read_fleet(path)
    result = replay_sightings(fleet, SIGHTING_LOG)
    policy = Policy(fleet)
    for signal in SIGHTING_LOG.times_s:
        policy.saw(0, signal)
    policy.decide(1)
    json.dumps([result.policy.saving, result.policy.coverage, policy.state()], allow_nan=False)
