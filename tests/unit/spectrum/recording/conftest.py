import json

import numpy as np
import pytest

from radioscape.errors import InputError
from radioscape.spectrum.recording import open_recording


@pytest.fixture
def samples():
    """Return a tone in noise, well below full scale."""
    noise = np.random.default_rng(0).normal(0, 0.05, 8000).view(complex)
    return (noise + 0.3 * np.exp(0.37j * np.arange(4000))).astype(np.complex64)


@pytest.fixture(scope="session")
def encode_samples():
    """Return a function that encodes samples as the bytes of a SigMF type, independently of the package's writer."""

    def encode_samples(samples, datatype):
        kind = datatype[1]
        bits = int(datatype[2:].partition("_")[0])
        dtype = np.dtype(f"{'>' if datatype.endswith('_be') else '<'}{kind}{bits // 8}")
        values = np.asarray(samples, complex).view(float)
        if kind != "f":
            full_scale = 2 ** (bits - 1)
            zero = 0 if kind == "i" else 127.5 if bits == 8 else full_scale
            values = np.rint(values * full_scale + zero).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
        return values.astype(dtype).tobytes()

    return encode_samples


@pytest.fixture(scope="session")
def write_pair(tmp_path_factory):
    """Return a function that writes a SigMF pair in a new directory. Keywords are global fields; None omits one."""

    def write_pair(data, captures=({"core:sample_start": 0},), annotations=(), **fields):
        fields = {"datatype": "cf32_le", "sample_rate": 20e6, "version": "1.0.0"} | fields
        global_fields = {f"core:{key}": value for key, value in fields.items() if value is not None}
        path = tmp_path_factory.mktemp("pair") / "take.sigmf-meta"
        path.write_text(json.dumps({"global": global_fields, "captures": captures, "annotations": annotations}))
        path.with_suffix(".sigmf-data").write_bytes(bytes(data))
        return path

    return write_pair


@pytest.fixture(scope="session")
def expect_error():
    """Return a function that checks that reading fails with one line that names the file, and returns the reason."""

    def expect_error(path, **options):
        with pytest.raises(InputError) as exception_info:
            list(open_recording(path, **options).blocks())
        name, _, reason = str(exception_info.value).partition(": ")
        assert name == ("standard input" if path == "-" else str(path))
        assert "\n" not in reason
        return reason

    return expect_error
