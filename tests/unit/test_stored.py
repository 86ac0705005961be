import io
import os
import tracemalloc
import zipfile
from contextlib import nullcontext

import numpy as np
import pytest

from radioscape._core import archive as stored
from radioscape.errors import InputError


def build_archive(content, name="a.npy", compression=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO(stored.pack_archive("map", 1, {}, {}))
    with zipfile.ZipFile(buffer, "a", compression) as zip_file:
        zip_file.writestr(name, content)
    return buffer.getvalue()


def build_npy_header(descr="<f8", shape="(1,)", end="}"):
    header = f"{{'descr': {descr!r}, 'fortran_order': False, 'shape': {shape}{end}".encode()
    return b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header


def unpack_arrays(data):
    with stored.unpack_archive(data, "map", 1, "it") as (_, arrays):
        return arrays


def test_arrays_round_trip():
    arrays = {
        "empty": np.zeros((5, 0)),
        "text": np.array(["", "é"]),
        "scalar": np.array(True),
        "transposed": np.eye(2, 3).T,
    }
    np.testing.assert_equal(unpack_arrays(stored.pack_archive("map", 1, {}, arrays)), arrays)
    assert unpack_arrays(build_archive(build_npy_header() + bytes(8)))["a"] == [0]


@pytest.mark.parametrize(
    "content",
    [
        build_npy_header(end=""),
        build_npy_header(shape="(10000000000,)") + bytes(8),
        build_npy_header(shape="(10000000000, 0)"),
        build_npy_header(shape="(-1, -1)") + bytes(8),
        build_npy_header("<U0", "(1000,)"),
        build_npy_header(">f8") + bytes(8),
        build_npy_header("|O") + bytes(8),
        build_npy_header(",") + bytes(8),
    ],
)
def test_invalid_npy_header_is_rejected(content):
    with pytest.raises(InputError, match="damaged"):
        unpack_arrays(build_archive(content))


def test_bzip2_member_is_rejected():
    with pytest.raises(InputError, match="damaged"):
        unpack_arrays(build_archive(build_npy_header() + bytes(8), compression=zipfile.ZIP_BZIP2))


@pytest.mark.parametrize("limit_name", ["MAX_BYTES", "MAX_METADATA_BYTES"])
def test_archive_above_read_limit_is_not_written(monkeypatch, limit_name):
    monkeypatch.setattr(stored, limit_name, 20)
    with pytest.raises(InputError, match="the limit"):
        stored.pack_archive("map", 1, {}, {})


def test_file_above_size_limit_is_rejected(tmp_path):
    with (tmp_path / "large").open("wb") as file:
        file.truncate(stored.MAX_BYTES + 1)
    with pytest.raises(InputError, match="larger than 1024 MB"):
        stored.read_file(tmp_path / "large")


def test_read_allocation_is_bounded_by_file_size(tmp_path):
    (tmp_path / "small").write_bytes(b"abc")
    tracemalloc.start()
    try:
        assert stored.read_file(tmp_path / "small") == b"abc"
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("max_bytes", [999, 1000])
def test_pipe_is_read_up_to_size_limit(monkeypatch, max_bytes):
    monkeypatch.setattr(stored, "MAX_BYTES", max_bytes)
    read_fd, write_fd = os.pipe()
    os.write(write_fd, bytes(1000))
    os.close(write_fd)
    with os.fdopen(read_fd), pytest.raises(InputError, match="the limit") if max_bytes < 1000 else nullcontext():
        assert stored.read_file(f"/dev/fd/{read_fd}") == bytes(1000)
