"""Limits on recordings, transforms, the simulator and training."""

import gzip
import io
import json
import lzma
import struct
import tarfile

import numpy as np
import scipy.io

from radioscape.spectrum.models import MAX_CLASSES
from radioscape.spectrum.plotting.transform import METHODS
from radioscape.spectrum.recording import Annotation, write_sigmf
from radioscape.spectrum.recording.archives import (
    MAX_EXPANSION,
    MAX_MEMBERS,
    MAX_TAR_HEADER_BYTES,
    MAX_XZ_EXPANSION,
    MAX_ZIP_DIRECTORY_BYTES,
)
from radioscape.spectrum.recording.array_files import MAX_LOADED_BYTES
from radioscape.spectrum.recording.assembly import MAX_CHANNELS
from radioscape.spectrum.recording.metadata import (
    MAX_ANNOTATIONS,
    MAX_CAPTURES,
    MAX_JSON_VALUES,
    MAX_METADATA_BYTES,
    MAX_NESTING,
)
from radioscape.spectrum.recording.wav import MAX_CHUNKS
from radioscape.spectrum.simulator.band import MAX_BURSTS, MAX_DURATION_S, MAX_TRANSMITTERS
from radioscape.spectrum.training.trainer import MAX_SCENES
from radioscape.spectrum.transforms.grid import MAX_PRODUCTS
from tools.testing.limits.registry import MIB, command_case, open_zip, write_file, write_zip_member

GLOBAL_FIELDS = {"core:datatype": "ci8", "core:sample_rate": 2e6}


def build_transform_command(path, *options):
    return ["transform", path, "--output", path.with_name("plot.png"), *options]


def prepare_sigmf_pair(directory, sections):
    write_file(directory / "a.sigmf-data", bytes(200))
    metadata = json.dumps({"global": GLOBAL_FIELDS} | sections)
    return build_transform_command(write_file(directory / "a.sigmf-meta", metadata))


def prepare_tar_bomb(directory, member_name, size_bytes, member_type=tarfile.REGTYPE, compress=gzip.compress):
    """Write a member of `size_bytes` zeros, as concatenated compressed streams."""
    info = tarfile.TarInfo(member_name)
    info.size = size_bytes
    info.type = member_type
    content = compress(info.tobuf(tarfile.GNU_FORMAT)) + compress(bytes(2**24)) * (size_bytes // 2**24 + 1)
    return build_transform_command(write_file(directory / "a.sigmf", content))


@command_case(MAX_METADATA_BYTES // MIB)
def violate_metadata_size_limit(directory):
    return build_transform_command(write_file(directory / "a.sigmf-meta", b"{", 2**33))


@command_case(MAX_METADATA_BYTES // MIB)
def violate_compressed_metadata_size_limit(directory):
    return prepare_tar_bomb(directory, "a.sigmf-meta", MAX_METADATA_BYTES + 1)


@command_case(MAX_JSON_VALUES, is_slow=True)
def violate_metadata_value_count_limit(directory):
    content = b'{"global": {"a": [' + b"{}," * 80_000_000 + b"{}]}}"
    return build_transform_command(write_file(directory / "a.sigmf-meta", content))


@command_case(MAX_NESTING)
def violate_metadata_nesting_limit(directory):
    return build_transform_command(write_file(directory / "a.sigmf-meta", b"[" * 5_000_000 + b"]" * 5_000_000))


@command_case(MAX_CAPTURES)
def violate_capture_count_limit(directory):
    return prepare_sigmf_pair(directory, {"captures": [{"core:sample_start": 0}] * (MAX_CAPTURES + 1)})


@command_case(MAX_ANNOTATIONS, is_slow=True)
def violate_annotation_count_limit(directory):
    annotation = {"core:sample_start": 0, "core:sample_count": 100, "core:label": "wifi"}
    return prepare_sigmf_pair(directory, {"annotations": [annotation] * (MAX_ANNOTATIONS + 1)})


@command_case(MAX_CHANNELS)
def violate_channel_count_limit(directory):
    return prepare_sigmf_pair(directory, {"global": GLOBAL_FIELDS | {"core:num_channels": 2**40}})


@command_case(MAX_EXPANSION, is_slow=True)
def violate_gzip_compression_ratio_limit(directory):
    return prepare_tar_bomb(directory, "a.sigmf-data", 2**36)


@command_case(MAX_XZ_EXPANSION, is_slow=True)
def violate_xz_compression_ratio_limit(directory):
    return prepare_tar_bomb(directory, "a.sigmf-data", 2**36, compress=lzma.compress)


@command_case(MAX_TAR_HEADER_BYTES // 1024)
def violate_tar_header_size_limit(directory):
    return prepare_tar_bomb(directory, "name", 2**32, tarfile.GNUTYPE_LONGNAME)


@command_case(MAX_MEMBERS)
def violate_archive_member_count_limit(directory):
    content = gzip.compress(tarfile.TarInfo("a").tobuf() * 10_000) * 1000
    return build_transform_command(write_file(directory / "a.sigmf.gz", content))


@command_case(MAX_ZIP_DIRECTORY_BYTES // MIB, is_slow=True)
def violate_zip_directory_size_limit(directory):
    with open_zip(directory / "a.sigmf.zip") as archive:
        for index in range(20_000):
            archive.writestr(f"{index:0200}", b"")
    return build_transform_command(directory / "a.sigmf.zip")


@command_case(MAX_CHUNKS)
def violate_wav_chunk_count_limit(directory):
    return build_transform_command(write_file(directory / "a.wav", struct.pack("<4sI4s", b"RIFF", 0, b"WAVE"), 2**33))


@command_case(MAX_LOADED_BYTES // MIB, is_slow=True)
def violate_npz_uncompressed_size_limit(directory):
    header = io.BytesIO()
    shape = ((MAX_LOADED_BYTES + MIB) // np.dtype("<c8").itemsize,)
    np.lib.format.write_array_header_1_0(header, {"descr": "<c8", "fortran_order": False, "shape": shape})
    with open_zip(directory / "a.npz") as archive:
        write_zip_member(archive, "iq.npy", MAX_LOADED_BYTES, header.getvalue(), fill=b"\0")
    return build_transform_command(directory / "a.npz", "--rate", "1M")


@command_case(MAX_LOADED_BYTES // MIB, is_slow=True)
def violate_mat_uncompressed_size_limit(directory):
    scipy.io.savemat(directory / "a.mat", {"iq": np.zeros(MAX_LOADED_BYTES // 8 + 1)}, do_compression=True)
    return build_transform_command(directory / "a.mat", "--rate", "1M")


def prepare_long_transform(directory, method, sample_count=2**32, *options):
    path = write_file(directory / "a.ci8", size_bytes=2**33)
    return build_transform_command(path, "--rate", "1M", "--method", method, "--duration", sample_count / 1e6, *options)


@command_case(METHODS["stft"].max_sample_count)
def violate_stft_sample_count_limit(directory):
    return prepare_long_transform(directory, "stft")


@command_case(METHODS["wigner-ville"].max_sample_count)
def violate_wigner_ville_sample_count_limit(directory):
    return prepare_long_transform(directory, "wigner-ville")


@command_case(METHODS["smoothed"].max_sample_count)
def violate_cohen_sample_count_limit(directory):
    return prepare_long_transform(directory, "smoothed")


@command_case(MAX_PRODUCTS)
def violate_cohen_product_count_limit(directory):
    return prepare_long_transform(directory, "born-jordan", 10**6, "--rows", 4096)


@command_case(MAX_DURATION_S)
def violate_simulated_duration_limit(directory):
    return ["simulate", directory / "a", "--duration", "24h"]


@command_case(MAX_TRANSMITTERS)
def violate_simulated_transmitter_count_limit(directory):
    return ["simulate", directory / "a", "--signals", "lte," * 10_000]


@command_case(MAX_BURSTS, is_slow=True)
def violate_simulated_burst_count_limit(directory):
    return ["simulate", directory / "a", "--signals", "bluetooth," * 20, "--rate", "4M", "--duration", MAX_DURATION_S]


@command_case(MAX_SCENES)
def violate_training_scene_count_limit(directory):
    return ["train", "--scenes", 10**9, "--output", directory / "a.onnx"]


@command_case(MAX_CLASSES)
def violate_training_class_count_limit(directory):
    annotations = [Annotation(f"class {index}", 0, 100) for index in range(10_000)]
    path = write_sigmf(directory / "a", [np.zeros(1000, np.complex64)], 2e6, None, annotations)
    return ["train", path, "--output", directory / "a.onnx"]
