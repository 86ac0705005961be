"""Reading each kind of table. The pandas baselines only parse; the readers also validate."""

from functools import partial
from itertools import permutations

import numpy as np
import orjson
import pandas as pd
import pytest

from radioscape.radiomap.reading import read_points, read_scans, read_survey
from radioscape.radiomap.sensing.sensors import read_sensors
from radioscape.scheduling.replay import read_sightings
from radioscape.tracking.links import Nodes
from radioscape.tracking.reading import read_links, read_nodes, read_positions, read_waypoints
from radioscape.tracking.reading.spin import PACKET_TERMINATOR
from tools.benchmarks.timing import feature

EPOCH_S = 1_800_000_000
NODES = Nodes(tuple(map(str, range(1, 13))), np.column_stack([np.arange(12.0), np.arange(12) % 2]))
NODE_PAIRS = list(permutations(NODES.names, 2))
LINK_NAMES = [*map(">".join, NODE_PAIRS)]


def generate_positions(rng, row_count, rows_per_position=1):
    xy_m = rng.uniform(0, [120, 60], (row_count // rows_per_position + 1, 2)).round(2)
    x_m, y_m = xy_m.repeat(rows_per_position, 0)[:row_count].T
    return pd.DataFrame({"x_m": x_m, "y_m": y_m, "floor": np.arange(row_count) * 3 // row_count})


def generate_bssids(rng, count):
    return [rng.bytes(6).hex(":") for _ in range(count)]


def generate_rssi(rng, row_count, columns, density, missing=None, decimals=0):
    """Return RSSI values as strings, because pandas is slow to format numbers."""
    shape = (row_count, len(columns))
    steps_per_db = 10**decimals
    values = [missing, *(f"{-30 - step / steps_per_db:.{decimals}f}" for step in range(65 * steps_per_db))]
    indices = rng.integers(1, len(values), shape) * (rng.random(shape) < density)
    return pd.DataFrame(np.array(values, object)[indices], columns=columns, dtype=object)


def generate_wide_survey(rng, scan_count, transmitter_count, density, **options):
    rssi = generate_rssi(rng, scan_count, generate_bssids(rng, transmitter_count), density, **options)
    return generate_positions(rng, scan_count, 5).join(rssi)


def generate_times_s(row_count):
    return (EPOCH_S + 0.4 * np.arange(row_count)).round(3)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "table.csv"


@pytest.fixture
def compare_with_read_csv(compare, path):
    """Return a function that writes `table`, and compares `read` with pandas.read_csv on it."""

    def write_and_compare(read, table, **read_csv_options):
        table.to_csv(path, index=False)
        compare(library=lambda: read(path), baseline=lambda: pd.read_csv(path, **read_csv_options))

    return write_and_compare


@pytest.fixture
def readings(rng, size):
    """Return a long table of scans 2 s apart, each with 20 of 200 transmitters."""
    scan = np.arange(size) // 20
    transmitter = (rng.integers(0, 200, scan[-1] + 1)[scan] + np.arange(size) % 20) % 200
    return generate_positions(rng, size, 100).assign(
        time_s=EPOCH_S + 2 * scan,
        bssid=np.array(generate_bssids(rng, 200), object)[transmitter],
        frequency_mhz=np.where(transmitter % 2, 2437, 5180),
        rssi_dbm=rng.integers(-95, -30, size),
    )


@pytest.fixture
def trajectory(rng, size):
    return generate_positions(rng, size).assign(time_s=generate_times_s(size))[["time_s", "x_m", "y_m"]]


@pytest.fixture
def sightings(rng, size):
    time_s = rng.exponential(0.5, size).cumsum().round(3)
    return pd.DataFrame({"time_s": time_s, "signal": rng.choice(["wifi", "bluetooth", "zigbee"], size)})


@feature("scans", 100, 2000)
def test_read_sparse_survey(compare_with_read_csv, rng, size):
    compare_with_read_csv(read_survey, generate_wide_survey(rng, size, 300, 0.07))


@feature("scans", 100, 2000)
def test_read_gzip_survey_with_sentinel(compare, tmp_path, rng, size):
    path = tmp_path / "table.csv.gz"
    table = generate_wide_survey(rng, size, 300, 0.07, missing="100")
    table.to_csv(path, index=False, compression={"method": "gzip", "compresslevel": 6})
    compare(library=lambda: read_survey(path), baseline=lambda: pd.read_csv(path))


@feature("scans", 100, 5000)
def test_read_dense_survey(compare_with_read_csv, rng, size):
    compare_with_read_csv(read_survey, generate_wide_survey(rng, size, 40, 1, decimals=1))


@feature("scans", 100, 5000)
def test_read_quoted_scans_with_decimal_commas(compare, path, rng, size):
    table = generate_rssi(rng, size, generate_bssids(rng, 40), 0.7, decimals=1)
    path.write_text(table.to_csv(index=False, sep=";", quoting=1, lineterminator="\r\n").replace(".", ","))
    compare(library=lambda: read_scans(path), baseline=lambda: pd.read_csv(path, sep=";", decimal=","))


@feature("rows", 1000, 50_000)
def test_read_long_survey(compare, path, readings):
    readings.to_csv(path, index=False)
    index = ["time_s", "x_m", "y_m", "floor"]
    compare(
        library=lambda: read_survey(path),
        baseline=lambda: pd.read_csv(path).pivot(index=index, columns="bssid", values="rssi_dbm"),
    )


@feature("scans", 100, 1000)
def test_read_workbook_survey(compare, tmp_path, rng, size):
    path = tmp_path / "table.xlsx"
    generate_wide_survey(rng, size, 30, 0.7).astype(float).to_excel(path, index=False)
    compare(library=lambda: read_survey(path), baseline=lambda: pd.read_excel(path, engine="calamine"))


@feature("readings", 1000, 50_000)
def test_read_find3_survey(compare, tmp_path, readings):
    path = tmp_path / "scans.jsons"
    lines = []
    bssids, rssi_dbm = (readings[column].to_numpy().reshape(-1, 20).tolist() for column in ("bssid", "rssi_dbm"))
    for index, scan in enumerate(zip(bssids, rssi_dbm, strict=True)):
        sensors = {"wifi": dict(zip(*scan, strict=True))}
        lines.append(orjson.dumps({"t": EPOCH_S + 2 * index, "d": "phone", "l": f"room {index % 12}", "s": sensors}))
    path.write_bytes(b"\n".join(lines))
    compare(
        library=lambda: read_survey(path),
        baseline=lambda: pd.DataFrame([sensors["wifi"] for sensors in pd.read_json(path, lines=True).s]),
    )


@feature("readings", 1000, 10_000)
def test_read_ipin_survey(compare, tmp_path, readings, size):
    path = tmp_path / "log.txt"
    lines = ["% GetSensorData\n"]
    inertial_lines = "ACCE;12.345;9012.345;0.12345;-0.54321;9.80665;3\n" * 10
    for index, row in enumerate(readings.itertuples()):
        time_s = row.time_s - EPOCH_S
        lines.append(f"{inertial_lines}WIFI;{time_s}.0;9.0;net;{row.bssid};{row.frequency_mhz};{row.rssi_dbm}\n")
        if index % 100 == 0 or index == size - 1:
            lines.append(f"POSI;{time_s}.0;{index};{48 + row.y_m / 1e5};{11 + row.x_m / 1e5};0;0\n")
    path.write_text("".join(lines))
    compare(library=lambda: read_survey(path))


@feature("points", 100, 20_000)
def test_read_points(compare_with_read_csv, path, rng, size):
    generate_positions(rng, 9).assign(lobby=-50).to_csv(path, index=False)
    compare_with_read_csv(partial(read_points, like=read_survey(path)), generate_positions(rng, size))


@feature("nodes", 4, 12)
def test_read_nodes(compare_with_read_csv, rng, size):
    compare_with_read_csv(read_nodes, generate_positions(rng, size).assign(node=range(size))[["node", "x_m", "y_m"]])


@feature("sensors", 4, 6)
def test_read_sensors(compare_with_read_csv, rng, size):
    table = generate_positions(rng, size).assign(sensor=[f"roof-{index}" for index in range(size)])
    compare_with_read_csv(read_sensors, table[["sensor", "x_m", "y_m"]])


@feature("frames", 100, 3000)
def test_read_wide_links(compare_with_read_csv, rng, size):
    table = generate_rssi(rng, size, LINK_NAMES, 0.95)
    table.insert(0, "time_s", generate_times_s(size))
    compare_with_read_csv(partial(read_links, nodes=NODES), table)


@feature("packets", 1000, 50_000)
def test_read_long_links(compare, path, rng, size):
    """Senders transmit in round-robin order with a pause after each round. Packet loss is 5%."""
    round_index, pair_index = np.divmod(np.flatnonzero(rng.random(2 * size) < 0.95)[:size], len(NODE_PAIRS))
    sender, receiver = np.array(NODE_PAIRS, int)[pair_index].T
    table = pd.DataFrame({"time_s": (0.4 * round_index + 0.02 * sender).round(3)})
    table.assign(sender=sender, receiver=receiver, rssi_dbm=rng.integers(-95, -30, size)).to_csv(path, index=False)

    def pivot_with_pandas():
        table = pd.read_csv(path)
        table["round"] = table.time_s // 0.4
        return table.pivot(index="round", columns=["sender", "receiver"], values="rssi_dbm")

    compare(library=lambda: read_links(path, NODES), baseline=pivot_with_pandas)


@feature("frames", 100, 3000)
def test_read_link_text_lines(compare, path, rng, size):
    table = generate_rssi(rng, size, LINK_NAMES, 0.95, missing="127")
    table.join(pd.Series(400 * np.arange(size), name="time_ms")).to_csv(path, index=False, sep=" ", header=False)
    compare(library=lambda: read_links(path, NODES), baseline=lambda: pd.read_csv(path, sep=" ", header=None))


@feature("packets", 120, 2400)
@pytest.mark.filterwarnings("ignore::radioscape.errors.InputWarning")
def test_read_multi_spin_links(compare, tmp_path, rng, size):
    path = tmp_path / "capture"
    node_count = len(NODES.names)
    with path.open("wb") as file:
        for index, rssi_dbm in enumerate(rng.integers(-95, -30, (size, node_count), np.int8)):
            sender = index % node_count + 1
            channel = 11 + index // node_count % 4
            file.write(
                (index % 2**16).to_bytes(2, "little")
                + bytes([sender, *rssi_dbm.tobytes(), channel])
                + PACKET_TERMINATOR
            )
    compare(library=lambda: read_links(path, NODES))


@feature("rows", 100, 10_000)
def test_read_positions(compare_with_read_csv, trajectory):
    compare_with_read_csv(read_positions, trajectory)


@feature("rows", 10, 200)
def test_read_waypoints(compare, path, trajectory, size):
    trajectory.to_csv(path, index=False)
    frame_times_s = EPOCH_S + 0.04 * np.arange(10 * size)

    def interpolate_with_numpy():
        table = pd.read_csv(path)
        return [np.interp(frame_times_s, table.time_s, table[axis]) for axis in ("x_m", "y_m")]

    compare(library=lambda: read_waypoints(path, frame_times_s), baseline=interpolate_with_numpy)


@feature("rows", 100, 50_000)
def test_read_sightings(compare_with_read_csv, sightings):
    compare_with_read_csv(read_sightings, sightings)


@feature("rows", 100, 20_000)
def test_read_sightings_with_dates(compare_with_read_csv, sightings):
    sightings["time_s"] = pd.to_datetime((1000 * (EPOCH_S + sightings.time_s)).round(), unit="ms")
    compare_with_read_csv(read_sightings, sightings, parse_dates=["time_s"])
