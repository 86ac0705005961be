import subprocess
import sys

import numpy as np
import pytest

from radioscape.errors import InputError, InputWarning
from radioscape.spectrum import backend
from radioscape.spectrum.backend import MIN_CUDA_SAMPLE_COUNT, CpuBackend, select_backend
from radioscape.spectrum.classifier import classify
from radioscape.spectrum.recording import from_samples


@pytest.fixture(autouse=True)
def clear_device_selection(monkeypatch):
    monkeypatch.delenv("RADIOSCAPE_DEVICE", raising=False)
    backend._load_cuda_backend.cache_clear()


def test_default_device_is_cpu_even_with_gpu(monkeypatch):
    monkeypatch.setattr(backend, "get_driver_error", lambda: None)
    monkeypatch.setattr(backend, "find_spec", pytest.fail)
    assert select_backend().description == "cpu"


def test_auto_selects_cuda_only_for_long_or_unbounded_jobs(monkeypatch):
    cuda_backend = CpuBackend()
    monkeypatch.setattr(backend, "get_driver_error", lambda: None)
    monkeypatch.setattr(backend, "_load_cuda_backend", lambda: cuda_backend)
    sample_counts = (0, MIN_CUDA_SAMPLE_COUNT - 1, MIN_CUDA_SAMPLE_COUNT, None)
    assert [select_backend("auto", count) is cuda_backend for count in sample_counts] == [False, False, True, True]
    assert select_backend("cuda", 1) is cuda_backend
    assert select_backend("cpu") is not cuda_backend


@pytest.mark.filterwarnings("error")
def test_missing_driver_is_error_for_cuda_and_silent_for_auto(monkeypatch):
    monkeypatch.setattr(backend, "get_driver_error", lambda: "no driver")
    assert select_backend("auto").description == "cpu"
    with pytest.raises(InputError, match="device cuda is not usable: no driver"):
        select_backend("cuda")


def test_auto_warns_when_gpu_is_present_without_extra(monkeypatch):
    monkeypatch.setattr(backend, "get_driver_error", lambda: None)
    monkeypatch.setattr(backend, "find_spec", lambda name: name != "triton")
    with pytest.warns(InputWarning, match=r"using the CPU.*triton.*radioscape\[gpu\]"):
        assert select_backend("auto").description == "cpu"


def test_device_keyword_overrides_environment_variable(monkeypatch):
    recording = from_samples(np.ones(1000, np.complex64), 10e6)
    monkeypatch.setenv("RADIOSCAPE_DEVICE", "tpu")
    assert classify(recording, device="cpu").device == "cpu"
    with pytest.raises(InputError, match="RADIOSCAPE_DEVICE must be one of auto, cpu, cuda, got 'tpu'"):
        classify(recording)


def test_cpu_back_end_does_not_import_pytorch():
    script = """
import sys
from radioscape.spectrum import backend, classifier
backend.select_backend("auto", 10**6)
print({"torch", "triton", "onnx"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
