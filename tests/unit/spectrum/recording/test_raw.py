import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from radioscape.errors import InputError
from radioscape.spectrum.recording import from_samples, open_recording, read_samples

CF32_OPTIONS = {"datatype": "cf32", "sample_rate_hz": 2e6}


@pytest.fixture
def write_stdin(monkeypatch):
    """Replace standard input with a pipe, and yield a function that writes to it in chunks that split samples."""
    read_fd, write_fd = os.pipe()

    def write_chunks(data):
        with os.fdopen(write_fd, "wb", buffering=0) as file:
            for start in range(0, len(data), 4093):
                file.write(data[start : start + 4093])

    with ThreadPoolExecutor(1) as pool, os.fdopen(read_fd) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        yield lambda data: pool.submit(write_chunks, data)


@pytest.mark.parametrize(
    ("option", "datatype"), [("gnuradio", "cf32_le"), ("sc16", "ci16_le"), ("HackRF", "ci8"), ("rtlsdr", "cu8")]
)
def test_tool_aliases_select_sample_type(tmp_path, encode_samples, samples, option, datatype):
    (tmp_path / "take.bin").write_bytes(encode_samples(samples, datatype))
    recording = open_recording(tmp_path / "take.bin", datatype=option, sample_rate_hz=2e6)
    assert recording.center_hz is None
    np.testing.assert_allclose(read_samples(recording), samples, atol=2**-7)


@pytest.mark.parametrize(
    ("name", "datatype", "rate_hz", "center_hz"),
    [
        ("gqrx_20240301_101500_2437000000_8000000_fc.raw", "cf32_le", 8e6, 2.437e9),
        ("g001_433.92M_250k.cu8", "cu8", 250e3, 433.92e6),
    ],
)
def test_format_is_parsed_from_recorder_file_name(
    tmp_path, encode_samples, samples, name, datatype, rate_hz, center_hz
):
    (tmp_path / name).write_bytes(encode_samples(samples, datatype))
    recording = open_recording(tmp_path / name)
    assert (recording.sample_rate_hz, recording.center_hz, recording.sample_count) == (rate_hz, center_hz, 4000)


@pytest.mark.parametrize(
    ("name", "options", "expected_options"),
    [
        ("take.bin", {}, ["--datatype", "--rate"]),
        ("take.bin", {"sample_rate_hz": 2e6}, ["--datatype"]),
        ("take.cf32", {}, ["--rate"]),
        ("take.cf32", {"sample_rate_hz": float("nan")}, ["--rate"]),
        ("take.cf32", {"sample_rate_hz": 2e6, "center_hz": -1}, ["--center"]),
    ],
)
def test_error_names_missing_or_invalid_options(tmp_path, expect_error, samples, name, options, expected_options):
    samples.tofile(tmp_path / name)
    reason = expect_error(tmp_path / name, **options)
    assert [option for option in ("--datatype", "--rate", "--center") if option in reason] == expected_options


def test_missing_path_and_directory_are_rejected(tmp_path, expect_error):
    assert "no such file" in expect_error(tmp_path / "absent.cf32")
    assert "directory" in expect_error(tmp_path)


def test_standard_input_is_read_once(write_stdin, samples):
    long_samples = np.tile(samples, 300)
    write_stdin(long_samples.tobytes())
    recording = open_recording("-", **CF32_OPTIONS, center_hz=2.44e9)
    assert (recording.sample_count, recording.center_hz) == (None, 2.44e9)
    np.testing.assert_array_equal(read_samples(recording), long_samples)
    with pytest.raises(InputError, match="only once"):
        read_samples(recording)


@pytest.mark.parametrize(
    ("size_bytes", "options", "expected"),
    [
        (0, CF32_OPTIONS, "empty"),
        (31_999, CF32_OPTIONS, "truncated"),
        (32_000, CF32_OPTIONS | {"datatype": "cf64"}, "implausible"),
        (0, {}, "--rate"),
    ],
)
def test_invalid_standard_input_is_rejected(write_stdin, expect_error, samples, size_bytes, options, expected):
    write_stdin(samples.tobytes()[:size_bytes])
    assert expected in expect_error("-", **options)


def test_array_is_read_without_copy(samples):
    recording = from_samples(samples, 2e6)
    assert np.shares_memory(next(recording.blocks()).pairs, samples)
    np.testing.assert_array_equal(read_samples(recording, 5, 10), samples[5:15])


@pytest.mark.parametrize(
    ("array", "expected"), [([], "empty"), (np.ones(8), "real-valued"), (np.ones((8, 3)), r"shape \(8, 3\)")]
)
def test_invalid_array_is_rejected(array, expected):
    with pytest.raises(InputError, match=expected):
        from_samples(array, 2e6)
