"""NumPy, MATLAB, SDRangel, PortaPack and URH files, and the containers that are rejected by name."""

import base64
import bz2
import gzip
import io
import itertools
import lzma
import pickle
import struct
import sys
import tarfile
import zlib
from datetime import UTC, datetime

import h5py
import numpy as np
import pytest
from scipy.io import savemat

from radioscape.spectrum.recording import Geolocation, array_files, open_recording, read_samples, write_annotations

CENTER_HZ = 2.424e9
RATE_HZ = 10e6
ARRAY_LAYOUTS = {
    "complex64": lambda samples: samples,
    "complex128": lambda samples: samples.astype(complex),
    "row": lambda samples: samples[np.newaxis],
    "column": lambda samples: samples[:, np.newaxis],
    "two columns": lambda samples: np.stack([samples.real, samples.imag], axis=1),
    "two rows": lambda samples: np.stack([samples.real, samples.imag]),
    "Fortran order": lambda samples: np.stack([samples.real, samples.imag]).T,
    "int16": lambda samples: np.rint(samples.view("f4") * 32768).astype("i2").reshape(-1, 2),
}


def save_mat_v73(path, variables):
    """Write HDF5 as MATLAB does: after a 512-byte header, transposed, with complex numbers as records."""
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in variables.items():
            array = np.ascontiguousarray(np.atleast_2d(value).T)
            is_complex = array.dtype.kind == "c"
            file[name] = array.view([("real", array.real.dtype), ("imag", array.real.dtype)]) if is_complex else array
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")


WRITERS = {
    "take.npz": lambda path, variables: np.savez(path, **variables),
    "compressed.npz": lambda path, variables: np.savez_compressed(path, **variables),
    "v4.mat": lambda path, variables: savemat(path, variables, format="4"),
    "v7.mat": lambda path, variables: savemat(path, variables, do_compression=True),
    "v73.mat": save_mat_v73,
}


@pytest.mark.parametrize("layout", [*ARRAY_LAYOUTS, "big-endian", "records"])
def test_npy_header_gives_sample_type(tmp_path, samples, layout):
    converters = ARRAY_LAYOUTS | {
        "big-endian": lambda values: values.astype(">c8"),
        "records": lambda values: values.view("f4,f4"),
    }
    np.save(tmp_path / "take.npy", converters[layout](samples))
    recording = open_recording(tmp_path / "take.npy", sample_rate_hz=RATE_HZ)
    np.testing.assert_allclose(read_samples(recording), samples, atol=1e-4)


def test_npy_header_takes_precedence_over_datatype_and_can_be_annotated(tmp_path, samples):
    with (tmp_path / "take.bin").open("wb") as file:
        np.save(file, samples)
    recording = open_recording(tmp_path / "take.bin", datatype="sc16", sample_rate_hz=RATE_HZ)
    assert recording.notices == ("--datatype is ignored: the file's header states cf32_le",)
    np.testing.assert_array_equal(read_samples(open_recording(write_annotations(recording, []))), samples)


def test_real_npy_vector_is_interleaved_only_with_datatype(tmp_path, expect_error, samples):
    np.save(tmp_path / "take.npy", samples.view("f4"))
    assert "real-valued" in expect_error(tmp_path / "take.npy", sample_rate_hz=RATE_HZ)
    recording = open_recording(tmp_path / "take.npy", datatype="cf32", sample_rate_hz=RATE_HZ)
    np.testing.assert_array_equal(read_samples(recording), samples)


def test_pickled_npy_is_not_loaded(tmp_path, expect_error):
    np.save(tmp_path / "take.npy", np.array([{}] * 20))
    assert "not numeric" in expect_error(tmp_path / "take.npy", sample_rate_hz=RATE_HZ)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        *itertools.product(["take.npz", "v73.mat"], [*ARRAY_LAYOUTS, "I and Q"]),
        ("v4.mat", "column"),
        ("v7.mat", "complex128"),
        ("v7.mat", "int16"),
    ],
)
def test_variables_provide_samples_rate_and_center(tmp_path, samples, name, layout):
    arrays = {"I": samples.real, "Q": samples.imag} if layout == "I and Q" else {"x": ARRAY_LAYOUTS[layout](samples)}
    WRITERS[name](tmp_path / name, arrays | {"Fs": RATE_HZ, "center_freq": CENTER_HZ})
    recording = open_recording(tmp_path / name)
    assert (recording.sample_rate_hz, recording.center_hz) == (RATE_HZ, CENTER_HZ)
    np.testing.assert_allclose(read_samples(recording), samples, atol=1e-4)
    np.testing.assert_allclose(read_samples(recording, len(samples) - 1), samples[-1:], atol=1e-4)


def test_matlab_struct_fields_are_variables(tmp_path, samples):
    savemat(tmp_path / "take.mat", {"capture": {"waveform": samples, "Fs": RATE_HZ, "note": "roof"}})
    np.testing.assert_array_equal(read_samples(open_recording(tmp_path / "take.mat")), samples)


@pytest.mark.parametrize("name", ["take.npz", "v73.mat"])
def test_ambiguous_variables_name_the_option(tmp_path, expect_error, samples, name):
    path = tmp_path / name
    WRITERS[name](path, {"rx": samples, "tx": -samples, "fs": 10.0})
    assert "(rx, tx); select the samples with --variable" in expect_error(path)
    assert "not among its arrays" in expect_error(path, variable="iq")
    assert "--rate" in expect_error(path, variable="tx")
    np.testing.assert_array_equal(read_samples(open_recording(path, variable="tx", sample_rate_hz=RATE_HZ)), -samples)


@pytest.mark.parametrize("name", [*WRITERS, "take.npy"])
def test_truncated_array_file_is_rejected(tmp_path, expect_error, samples, name):
    path = tmp_path / name
    WRITERS.get(name, lambda path, _: np.save(path, samples))(path, {"x": samples})
    path.write_bytes(path.read_bytes()[:9000])
    assert "truncated" in expect_error(path, sample_rate_hz=RATE_HZ)


def test_npz_above_memory_limit_is_rejected(tmp_path, monkeypatch, expect_error):
    monkeypatch.setattr(array_files, "MAX_LOADED_BYTES", 1 << 20)
    np.savez_compressed(tmp_path / "take.npz", x=np.zeros(1 << 18, complex))
    assert "limit of 1 MiB" in expect_error(tmp_path / "take.npz")


@pytest.mark.parametrize(
    ("offset", "value", "expected"),
    [(164, 2**30, "limit of 512 MiB"), (176, 0, "damaged")],
    ids=["column count", "type code that crashes SciPy"],
)
def test_mat_with_damaged_header_is_rejected(tmp_path, expect_error, samples, offset, value, expected):
    savemat(path := tmp_path / "take.mat", {"x": samples})
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(struct.pack("<I", value))
    assert expected in expect_error(path)


@pytest.mark.parametrize(
    ("sample_bits", "dtype", "timestamp"), [(16, "<i2", 1_700_000_000), (24, "<i4", 1_700_000_000_000)]
)
def test_sdrangel_header_gives_format_and_start_time(tmp_path, expect_error, samples, sample_bits, dtype, timestamp):
    header = struct.pack("<IQQII", int(RATE_HZ), 5_955_000_000, timestamp, sample_bits, 0)
    data = np.rint(samples.view("f4") * 2 ** (sample_bits - 1)).astype(dtype).tobytes()
    path = tmp_path / "take.sdriq"
    path.write_bytes(header + struct.pack("<I", zlib.crc32(header)) + data)
    for recording in (open_recording(path), open_recording(write_annotations(open_recording(path), []))):
        assert (recording.sample_rate_hz, recording.center_hz) == (RATE_HZ, 5955e6)
        assert recording.start_time == datetime(2023, 11, 14, 22, 13, 20, tzinfo=UTC)
        np.testing.assert_allclose(read_samples(recording), samples, atol=1e-4)
    path.write_bytes(header + bytes(4) + data)
    assert "SDRangel header is damaged" in expect_error(path)


@pytest.mark.parametrize(("name", "datatype"), [("BBD_0001.C16", "ci16_le"), ("BBD_0001.C8", "ci8")])
def test_portapack_metadata_file_gives_rate_center_and_position(
    tmp_path, encode_samples, expect_error, samples, name, datatype
):
    (tmp_path / name).write_bytes(encode_samples(samples, datatype))
    assert "--rate" in expect_error(tmp_path / name)
    lines = b"center_frequency=2424000000\r\nsample_rate=10000000\r\nlatitude=51.5\r\nlongitude=-0.12\r\n"
    (tmp_path / "BBD_0001.TXT").write_bytes(lines)
    recording = open_recording(tmp_path / name)
    assert (recording.sample_rate_hz, recording.center_hz) == (RATE_HZ, CENTER_HZ)
    assert recording.geolocation == Geolocation(51.5, -0.12)
    np.testing.assert_allclose(read_samples(recording), samples, atol=0.01)


@pytest.mark.parametrize(
    ("extension", "datatype"),
    [
        ("complex", "cf32_le"),
        ("complex16s", "ci8"),
        ("complex16u", "cu8"),
        ("complex32s", "ci16_le"),
        ("complex32u", "cu16_le"),
        ("coco", "cf32_le"),
    ],
)
def test_urh_name_gives_type_rate_and_center(tmp_path, encode_samples, samples, extension, datatype):
    path = tmp_path / f"HackRF-20240101_120000-2_424GHz-10MSps-8MHz.{extension}"
    data = encode_samples(samples, datatype)
    path.write_bytes(create_tar(data, "w:bz2") if extension == "coco" else data)
    recording = open_recording(path)
    assert (recording.sample_rate_hz, recording.center_hz) == (RATE_HZ, CENTER_HZ)
    np.testing.assert_allclose(read_samples(recording), samples, atol=0.01)


@pytest.mark.parametrize(("name", "expected"), [("take.complex16s", "means ci8"), ("take.cs12", "packed 12-bit")])
def test_datatype_that_contradicts_extension_is_rejected(
    tmp_path, encode_samples, expect_error, samples, name, expected
):
    (tmp_path / name).write_bytes(encode_samples(samples, "ci8"))
    assert expected in expect_error(tmp_path / name, datatype="cs16", sample_rate_hz=RATE_HZ)


def create_tar(data, mode):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        member = tarfile.TarInfo("samples")
        member.size = len(data)
        archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("expected", "convert"),
    [
        ("a gzip archive", gzip.compress),
        ("a bzip2 archive", bz2.compress),
        ("an xz archive", lzma.compress),
        ("a tar archive", lambda data: create_tar(data, "w")),
        ("a zip archive", lambda data: b"PK\3\4" + data),
        ("a Python pickle", pickle.dumps),
        ("an HDF5 file", lambda data: b"\x89HDF\r\n\x1a\n" + data),
        ("a GNU Radio metadata file", lambda data: b"\x09\x07\x02\x00\x07rx_rate" + data),
        ("a MIDAS BLUE file", lambda data: b"BLUEEEEIEEEI" + data),
        ("text", lambda data: b"i,q\r\n" + b"0.125,-0.0346\r\n" * 500),
        ("text", lambda data: ("125\t-346\r\n78\t90\r\n" * 500).encode("utf-16-le")),
        ("text", lambda data: ("125\t-346\r\n78\t90\r\n" * 500).encode("utf-16-be")),
        ("text", lambda data: ("Запись эфира в большом цехе\n" * 500).encode("cp1251")),
        ("text", lambda data: b"\x1b[32m[INFO]\x1b[0m Setting RX rate\n" * 500),
        ("text", lambda data: data.hex().encode()),
        ("text", base64.b64encode),
        ("text", lambda data: b"0,1\n1,0\n" * 500),
        ("text", lambda data: ",".join(map(str, data)).encode()),
        ("text", lambda data: ("Gerät 1\t0,25\n" * 500).encode("utf-16")),
        ("text", lambda data: ("Messung am Gerät Nummer 1\n" * 500).encode("cp1252")),
    ],
)
def test_container_is_rejected_by_name(tmp_path, monkeypatch, write_pair, expect_error, samples, expected, convert):
    path = tmp_path / "take.dat"
    path.write_bytes(convert(samples.tobytes()))
    options = {"datatype": "sc16", "sample_rate_hz": RATE_HZ}
    with path.open() as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        reasons = [
            expect_error(path),
            expect_error(path, **options),
            expect_error("-", **options),
            expect_error(write_pair(path.read_bytes())),
        ]
    assert all(reason.startswith(f"the data is {expected},") for reason in reasons), reasons


def test_arrays_appended_to_npy_give_warning(tmp_path, samples):
    with (tmp_path / "take.npy").open("wb") as file:
        np.save(file, samples)
        np.save(file, samples)
    (warning,) = open_recording(tmp_path / "take.npy", sample_rate_hz=RATE_HZ).notices
    assert "after its first array are not read" in warning


@pytest.mark.parametrize("names", ["imag,real", "Q,I"])
def test_record_fields_are_ordered_by_name(tmp_path, samples, names):
    np.save(tmp_path / "take.npy", np.rec.fromarrays([samples.imag, samples.real], names=names))
    np.testing.assert_array_equal(read_samples(open_recording(tmp_path / "take.npy", sample_rate_hz=RATE_HZ)), samples)


@pytest.mark.parametrize(("i_name", "q_name"), [("real", "imag"), ("Re", "Im"), ("I", "Q")])
@pytest.mark.parametrize("is_struct", [False, True])
def test_component_variables_are_combined(tmp_path, samples, i_name, q_name, is_struct):
    variables = {q_name: samples.imag, i_name: samples.real, "fs": RATE_HZ}
    savemat(tmp_path / "take.mat", {"capture": variables} if is_struct else variables)
    np.testing.assert_array_equal(read_samples(open_recording(tmp_path / "take.mat")), samples)


@pytest.mark.parametrize("file_name", ["take.npz", "v73.mat"])
def test_time_and_voltage_columns_are_rejected(tmp_path, expect_error, samples, file_name):
    columns = np.stack([np.arange(len(samples)) / RATE_HZ, samples.real], axis=1)
    WRITERS[file_name](tmp_path / file_name, {"trace": columns})
    assert "column 1 rises in every row" in expect_error(tmp_path / file_name, sample_rate_hz=RATE_HZ)


def test_interleaved_vector_error_names_datatype_option(tmp_path, expect_error, samples):
    np.save(tmp_path / "take.npy", samples.view("f4"))
    assert "--datatype" in expect_error(tmp_path / "take.npy", sample_rate_hz=RATE_HZ)
