"""Fuzz targets for IQ recordings and their metadata."""

import gzip
import io
import json
import lzma
import math
import os
import struct
import tarfile
import zipfile

import numpy as np
import soundfile

from radioscape.errors import InputError
from radioscape.spectrum.recording import Annotation, from_samples, open_recording, read_samples, write_annotations
from radioscape.spectrum.recording.raw_files import open_pipe, parse_wav_name_center_hz
from radioscape.spectrum.recording.storage import parse_datatype

SAMPLES = (0.3 * np.exp(0.37j * np.arange(64))).astype(np.complex64)
METADATA = json.dumps(
    {
        "global": {
            "core:datatype": "cf32_le",
            "core:sample_rate": "2e6",
            "core:num_channels": 1,
            "core:offset": 2,
            "core:trailing_bytes": 8,
            "core:dataset": "a.sigmf-data",
            "core:geolocation": {"type": "Point", "coordinates": [1, 2.5]},
            "core:extensions": [{"name": "a", "version": "1", "optional": True}],
        },
        "captures": [
            {"core:sample_start": 2, "core:frequency": 2.4e9, "core:length": 20, "core:global_index": 7},
            {"core:header_bytes": 8, "sdrangel:sample_rate": 2e6},
        ],
        "annotations": [
            {"core:sample_start": 4, "core:sample_count": 9.5, "core:label": "a", "core:freq_lower_edge": "1,5"},
            {"core:sample_start": 30, "core:description": "b", "core:freq_upper_edge": 2},
        ],
    },
    separators=(",", ":"),
).encode()
DATATYPES = [
    f"c{kind}_{order}" for kind in ("f32", "f64", "i32", "u32", "i16", "u16", "i8", "u8") for order in ("le", "be")
]
SIGMF_MEMBERS = {"é/a.sigmf-meta": METADATA, "é/a.sigmf-data": SAMPLES.tobytes()}


def check_recording(recording, directory):
    """Read and annotate `recording`. Return the annotation file's path, or None if it has no source file."""
    assert 0 < recording.sample_rate_hz < np.inf
    assert all(annotation.start_sample >= 0 and annotation.sample_count >= 0 for annotation in recording.annotations)
    sample_count = len(read_samples(recording, 0, 2**16))
    assert sample_count == min(recording.sample_count, 2**16) > 0
    if recording.origin is None:
        return None
    path = directory / "notes.sigmf-meta"
    path.unlink(missing_ok=True)
    return write_annotations(recording, [Annotation("wifi", 0, 1)], path)


def generate_array_files_seeds(directory):
    variables = {"x": SAMPLES, "fs": 2e6}
    for save in (
        lambda file: np.save(file, SAMPLES),
        lambda file: np.savez(file, **variables),
        lambda file: np.savez_compressed(file, **variables),
    ):
        save(file := io.BytesIO())
        yield file.getvalue()


def fuzz_array_files(data, directory):
    """Open a NumPy recording. MATLAB files are parsed in a child process, which is not instrumented."""
    path = directory / "a.npz"
    path.write_bytes(data)
    check_recording(open_recording(path, sample_rate_hz=2e6), directory)


def generate_raw_samples_seeds(directory):
    noise = np.random.default_rng(0).normal(0, 0.1, 1100)
    for index, name in enumerate(DATATYPES):
        datatype = parse_datatype(name)
        values = noise if datatype.kind == "f" else (noise + (datatype.kind == "u")) * 2.0 ** (datatype.bits - 1)
        yield bytes([index]) + values.astype(datatype.dtype).tobytes()


def fuzz_raw_samples(data, directory):
    """Read raw samples from an array, a pipe and a file. The first byte selects the datatype."""
    datatype = parse_datatype(DATATYPES[sum(data[:1]) % len(DATATYPES)])
    content = data[1:]
    complete_samples = content[: len(content) // datatype.sample_bytes * datatype.sample_bytes]
    array = read_samples(from_samples(np.frombuffer(complete_samples, datatype.dtype).reshape(-1, 2), 2e6))
    assert len(read_samples(open_pipe("pipe", io.BytesIO(content), datatype, 2e6, None))) == len(array)
    path = directory / "a.iq"
    path.write_bytes(content)
    check_recording(open_recording(path, datatype=datatype.name, sample_rate_hz=2e6), directory)


def generate_recording_names_seeds(directory):
    yield from (b"gqrx_20240101_120000_433920000_2000000_fc.raw", b"SDRSharp_868.3MHz_433.92M_250k.cf32")


def fuzz_recording_names(data, directory):
    """Parse the datatype, sample rate and center frequency from a raw or WAV file name."""
    if not 0 < len(data) < 256 or b"/" in data or b"\0" in data or data.lower() in (b".", b"..", b"notes.sigmf-meta"):
        return
    path = directory / os.fsdecode(data)
    assert math.isfinite(parse_wav_name_center_hz(path) or 0)
    SAMPLES.tofile(path)
    try:
        check_recording(open_recording(path), directory)
    finally:
        path.unlink()


def write_sidecar(directory):
    return write_annotations(open_recording(directory / "a.cf32", sample_rate_hz=2e6), [Annotation("wifi", 1, 2, 3, 4)])


def generate_sidecar_seeds(directory):
    SAMPLES.tofile(directory / "a.cf32")
    yield write_sidecar(directory).read_bytes()


def fuzz_sidecar(data, directory):
    """Overwrite an annotation file, which must succeed only if it is unmodified."""
    (directory / "a.radioscape.sigmf-meta").write_bytes(data)
    assert json.loads(write_sidecar(directory).read_bytes()) == json.loads(data)


def generate_sigmf_archive_seeds(directory):
    for tar_format in (tarfile.PAX_FORMAT, tarfile.GNU_FORMAT):
        with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w", format=tar_format) as tar:
            for name, content in SIGMF_MEMBERS.items():
                tar_info = tarfile.TarInfo(name)
                tar_info.size = len(content)
                tar.addfile(tar_info, io.BytesIO(content))
            tar_bytes = buffer.getvalue()
        yield from (
            b"\1" + tar_bytes,
            b"\2" + tar_bytes,
            b"\0" + gzip.compress(tar_bytes),
            b"\0" + lzma.compress(tar_bytes, preset=0),
        )
    for method in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
            for name, content in SIGMF_MEMBERS.items():
                archive.writestr(name, content)
        yield b"\0" + buffer.getvalue()


def fuzz_sigmf_archive(data, directory):
    """Open a SigMF archive. The first byte selects: 0, unchanged; 1, repair tar checksums; 2, repair and gzip."""
    mode = sum(data[:1]) % 3
    content = bytearray(data[1:])
    for start in range(0, len(content) - 511, 512) if mode else ():
        if content[start + 257 : start + 262] == b"ustar":
            content[start + 148 : start + 156] = b"%06o\0 " % tarfile.calc_chksums(content[start : start + 512])[0]
    path = directory / "a.sigmf"
    path.write_bytes(gzip.compress(content, 1) if mode == 2 else content)
    check_recording(open_recording(path), directory)


def generate_sigmf_pair_seeds(directory):
    SAMPLES.tofile(directory / "a.sigmf-data")
    yield METADATA
    yield b'{"global":{"core:datatype":"cf32","core:sample_rate":1}}'.decode().encode("utf-16")


def fuzz_sigmf_pair(data, directory):
    """Open SigMF metadata. The annotation file written for it must describe the same samples."""
    path = directory / "a.sigmf-meta"
    path.write_bytes(data)
    recording = open_recording(path)
    annotation_path = check_recording(recording, directory)
    try:
        reopened_recording = open_recording(annotation_path)
    except InputError as error:
        raise AssertionError(error) from None
    assert np.array_equal(read_samples(reopened_recording), read_samples(recording), equal_nan=True)


def generate_wav_seeds(directory):
    for container_format, encoding in (("WAV", "FLOAT"), ("RF64", "PCM_16"), ("WAVEX", "PCM_24"), ("WAV", "PCM_U8")):
        soundfile.write(
            file := io.BytesIO(), SAMPLES.view(np.float32).reshape(-1, 2), 48_000, encoding, format=container_format
        )
        yield file.getvalue()
    yield file.getvalue()[:12] + struct.pack("<4sI32xI", b"auxi", 36, 433_920_000) + file.getvalue()[12:]


def fuzz_wav(data, directory):
    """Open a WAV or RF64 recording."""
    path = directory / "a.wav"
    path.write_bytes(data)
    check_recording(open_recording(path), directory)
