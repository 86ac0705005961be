"""Commands replace their own earlier output, but other files only with --overwrite."""

import socket
from pathlib import Path

import pytest

MEASUREMENTS = "x_m,y_m,lobby\n0,0,-50\n"
TRACK_SIMULATE = ("track", "simulate", ".", "--nodes", 3, "--duration", "1s")


@pytest.fixture
def closed_address():
    """Yield a reserved loopback address that refuses connections."""
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved_socket.getsockname()[1]}"


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("mine.csv", ("map", "simulate", "mine.csv")),
        ("mine.csv", ("map", "simulate", "other.csv", "--scans", "mine.csv")),
        ("mine.csv", ("map", "simulate", "other.csv", "--truth", "mine.csv")),
        ("empty.csv", TRACK_SIMULATE),
        ("mine.csv", ("map", "export", "{map}", "--cell", 5, "-o", "mine.csv")),
        ("mine.csv", ("map", "export", "{map}", "--emitters", "-o", "mine.csv")),
        ("mine.json", ("map", "export", "{map}", "--emitters", "--origin", 48, 11, "-o", "mine.json")),
        ("mine.csv", ("map", "build", "{survey}", "--method", "knn", "-o", "mine.csv")),
    ],
)
def test_measurements_are_replaced_only_with_overwrite(cli, office, name, arguments):
    arguments = [str(argument).format(**vars(office)) for argument in arguments]
    Path(name).write_text(MEASUREMENTS)
    assert "--overwrite" in cli(*arguments, status=2).err
    assert [path.read_text() for path in Path().iterdir()] == [MEASUREMENTS]
    cli(*arguments, "--overwrite")
    assert Path(name).read_bytes() != MEASUREMENTS.encode()
    cli(*arguments)


@pytest.mark.parametrize(
    "arguments",
    [
        ("track", "calibrate", "--nodes", "nodes.csv", "--empty", "empty.csv", "-o"),
        ("track", "download", "hall", "--server", "{address}", "-o"),
        ("map", "download", "hall", "--server", "{address}", "-o"),
        ("backup", "--data-dir", "data"),
    ],
)
def test_archive_does_not_replace_measurements(cli, closed_address, arguments):
    arguments = [argument.format(address=closed_address) for argument in arguments]
    Path("mine.csv").write_text(MEASUREMENTS)
    assert "--overwrite" in cli(*arguments, "mine.csv", status=2).err
    assert Path("mine.csv").read_text() == MEASUREMENTS


def test_tracker_does_not_replace_a_map(cli, office, closed_address):
    Path("office.map").write_bytes(office.map.read_bytes())
    assert (
        "is not a tracker"
        in cli("track", "download", "hall", "--server", closed_address, "-o", "office.map", status=2).err
    )


@pytest.mark.parametrize("row", [b"1,1,-50,-60,-70,false\n", b"1,1,-50,-60,-70\n", b"\xff\xfe\0"])
def test_one_measured_row_protects_a_simulated_table(cli, row):
    cli("map", "simulate", "mine.csv")
    with Path("mine.csv").open("ab") as file:
        file.write(row)
    assert "is not a simulated table" in cli("map", "simulate", "mine.csv", status=2).err
