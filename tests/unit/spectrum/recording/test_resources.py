import mmap
import os
import subprocess
import sys

import numpy as np
import pytest

from radioscape.errors import InputError
from radioscape.spectrum.recording import open_recording, read_samples
from radioscape.spectrum.recording.storage import BLOCK_SAMPLES

READ_ALL_PAGES_SCRIPT = """
import re, sys
from radioscape.spectrum.recording import open_recording
for block in open_recording(sys.argv[1], sample_rate_hz=2e7).blocks():
    block.pairs[::512].sum()
print(block.start_sample + len(block.pairs), re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def run_python(*arguments):
    return subprocess.run([sys.executable, "-c", *arguments], capture_output=True, text=True, check=True).stdout.split()


def test_import_loads_no_slow_dependencies():
    modules = run_python("import sys, radioscape.spectrum.recording; print(*sys.modules)")
    assert not {"scipy", "numba", "torch", "onnxruntime", "matplotlib", "sigmf", "tarfile"} & set(modules)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize("suffix", [".cf32", ".cf64"])
def test_memory_is_independent_of_file_size(tmp_path, suffix):
    path = tmp_path / f"long{suffix}"
    with path.open("wb") as file:
        file.truncate(512 << 20)
    sample_count, peak_kb = map(int, run_python(READ_ALL_PAGES_SCRIPT, path))
    path.unlink()
    assert sample_count == (512 << 20) // (8 if suffix == ".cf32" else 16)
    assert peak_kb < 200_000


def test_blocks_are_mapped_copy_on_write(write_pair, samples):
    long_samples = np.tile(samples, 40)
    recording = open_recording(write_pair(long_samples))
    owner = iq_samples = next(recording.blocks()).pairs
    while isinstance(owner, np.ndarray):
        owner = owner.base
    assert isinstance(owner.obj, mmap.mmap)
    iq_samples[:] = 0
    np.testing.assert_array_equal(read_samples(recording), long_samples)


def test_read_spans_blocks_after_unaligned_header(write_pair, encode_samples, samples):
    long_samples = np.resize(np.frombuffer(encode_samples(samples, "ci8"), np.int8), (BLOCK_SAMPLES + 1000, 2))
    recording = open_recording(write_pair(b"abc" + long_samples.tobytes(), [{"core:header_bytes": 3}], datatype="ci8"))
    assert [block.start_sample for block in recording.blocks()] == [0, BLOCK_SAMPLES]
    np.testing.assert_array_equal(
        read_samples(recording, 0).view(np.float32)[-4000:] * 128, long_samples[-2000:].ravel()
    )


def test_truncation_after_opening_is_reported(write_pair, samples):
    path = write_pair(np.tile(samples, 40))
    recording = open_recording(path)
    os.truncate(path.with_suffix(".sigmf-data"), 8000)
    with pytest.raises(InputError, match=r"take\.sigmf-meta: truncated"):
        read_samples(recording)
