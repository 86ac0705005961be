"""The classifier's batcher and TorchServe's handler, without their servers."""

import hashlib
import io
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import REGISTRY

from radioscape.errors import InputError
from radioscape.spectrum import backend as backend_module
from radioscape.spectrum.backend import CpuBackend, DeviceMemoryError, run_within_memory
from radioscape.spectrum.cuda import backend as cuda_backend
from radioscape.spectrum.detection.detector import BurstDetector
from radioscape.spectrum.imaging.geometry import select_geometry
from radioscape.spectrum.imaging.windows import QuantizedWindow, generate_windows, quantize_power
from radioscape.spectrum.models import parse_model
from radioscape.spectrum.recording import from_samples
from radioscape.spectrum.simulator.band import Band, simulate
from radioscape_services.classifier.batching import Batcher
from radioscape_services.classifier.torchserve.handler import (
    MALFORMED_STATUS,
    REQUEST_HEADER,
    UNKNOWN_MODEL_STATUS,
    Handler,
)
from tools.testing.networks import build_tiny_model

LONG_DELAY_S = 600  # a batch that waits for it fails the test by timeout


@pytest.fixture(scope="module")
def jobs():
    """Four windows whose powers differ, so that a result returned to the wrong request is detected."""
    samples = np.concatenate([chunk for chunk, _ in simulate(Band(("bluetooth", "zigbee"), 4e-3, 8e6, 2425e6))])
    window = next(generate_windows(from_samples(samples, 8e6, 2425e6).blocks(), select_geometry(8e6)))
    quantized_power, peak_power = quantize_power(window.spectrogram)
    model = parse_model(build_tiny_model())
    detector = BurstDetector(model, model.card.classes)
    return [(QuantizedWindow(quantized_power, peak_power / 4**index, window.extent), detector) for index in range(4)]


def get_counter(name, **labels):
    return REGISTRY.get_sample_value(f"radioscape_gpu_{name}", labels)


def submit_concurrently(batcher, requests):
    executor = ThreadPoolExecutor(len(requests))
    futures = [executor.submit(batcher.detect_quantized, request) for request in requests]
    executor.shutdown(wait=False)
    return futures


def assert_matches_cpu(future, request):
    for window_detections, expected in zip(future.result(120), CpuBackend().detect_quantized(request), strict=True):
        assert len(expected.fragments)
        np.testing.assert_allclose(window_detections.fragments["power"], expected.fragments["power"], rtol=0.02)


def run_and_compare(batcher, requests):
    for future, request in zip(submit_concurrently(batcher, requests), requests, strict=True):
        assert_matches_cpu(future, request)


@given(st.integers(0, 70), st.integers(0, 70))
def test_run_within_memory_returns_each_result_once_in_order(job_count, capacity):
    def run_on_device(batch):
        if len(batch) > capacity:
            raise DeviceMemoryError
        return [("gpu", job) for job in batch]

    on_out_of_memory = Mock()
    results = run_within_memory(
        range(job_count), run_on_device, lambda batch: [("cpu", job) for job in batch], on_out_of_memory
    )
    assert results == [("gpu" if capacity else "cpu", job) for job in range(job_count)]
    assert on_out_of_memory.call_count <= job_count.bit_length()


@pytest.mark.parametrize(("max_windows", "max_requests", "expected_sizes"), [(64, 4, [4]), (2, 16, [2, 2])])
def test_concurrent_requests_share_full_batches(backend, jobs, max_windows, max_requests, expected_sizes):
    spy = Mock(wraps=backend)
    run_and_compare(Batcher(spy, max_windows, LONG_DELAY_S, max_requests), [[job] for job in jobs])
    assert [len(call.args[0]) for call in spy.detect_quantized.call_args_list] == expected_sizes


def test_partial_batches_run_after_max_delay_within_max_windows(backend, jobs):
    spy = Mock(wraps=backend)
    run_and_compare(Batcher(spy, 3, 0.2, 16), [jobs[:2], jobs[2:]])
    assert [len(call.args[0]) for call in spy.detect_quantized.call_args_list] == [2, 2]


@pytest.mark.parametrize(("capacity", "failure_count", "fallback_count"), [(2, 1, 0), (0, 3, 4)])
def test_out_of_memory_splits_batch_then_uses_cpu(backend, jobs, monkeypatch, capacity, failure_count, fallback_count):
    compute_features = cuda_backend.compute_features

    def compute_within_capacity(power, dtype):
        if len(power) > capacity:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return compute_features(power, dtype)

    monkeypatch.setattr(cuda_backend, "compute_features", compute_within_capacity)
    initial_failures = get_counter("out_of_memory_total")
    initial_fallbacks = get_counter("fallback_windows_total", reason="memory")
    run_and_compare(Batcher(backend, 4, LONG_DELAY_S, 16), [jobs[:1], jobs[1:]])
    assert get_counter("out_of_memory_total") - initial_failures == failure_count
    assert get_counter("fallback_windows_total", reason="memory") - initial_fallbacks == fallback_count


def test_device_error_falls_back_to_cpu(backend, jobs, monkeypatch):
    monkeypatch.setattr(cuda_backend, "compute_features", Mock(side_effect=RuntimeError("CUDA error: launch failure")))
    initial_fallbacks = get_counter("fallback_windows_total", reason="error")
    run_and_compare(Batcher(backend, 4, LONG_DELAY_S, 16), [jobs[:1], jobs[1:]])
    assert get_counter("fallback_windows_total", reason="error") - initial_fallbacks == 4


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from the interpreter's NumPy
def test_invalid_request_fails_alone(backend, jobs):
    window, detector = jobs[0]
    requests = [[(replace(window, peak_power=np.nan), detector)], jobs[1:2]]
    invalid, valid = submit_concurrently(Batcher(backend, 64, LONG_DELAY_S, 2), requests)
    assert isinstance(invalid.exception(120), InputError)
    assert_matches_cpu(valid, requests[1])


def test_batcher_recovers_from_exhausted_gpu_memory(backend, jobs):
    if backend.device.type != "cuda":
        pytest.skip("needs a GPU")
    backend.detect_quantized(jobs)
    torch.cuda.empty_cache()
    usage = backend.get_memory_usage()
    initial_failures = get_counter("out_of_memory_total")
    torch.cuda.set_per_process_memory_fraction((usage.reserved_bytes + 2**25) / usage.capacity_bytes)
    try:
        run_and_compare(Batcher(backend, 64, 0, 1), [jobs * 500])
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert get_counter("out_of_memory_total") > initial_failures


@pytest.mark.parametrize(
    ("error", "expected_sizes"),
    [(None, [2, 1]), (torch.OutOfMemoryError(), [2, 1, 1]), (RuntimeError("CUDA error"), [2, 1])],
    ids=["no error", "out of memory", "device error"],
)
def test_torchserve_handler_stacks_requests_of_equal_shape(backend, tmp_path, monkeypatch, error, expected_sizes):
    model = parse_model(build_tiny_model())
    (tmp_path / "model.onnx").write_bytes(model.content)
    network = Mock(side_effect=error or backend.get_network(model))
    monkeypatch.setattr(backend, "_load_network", lambda model: network)
    monkeypatch.setattr(backend_module, "_load_cuda_backend", lambda: backend)
    monkeypatch.setenv("RADIOSCAPE_DEVICE", "cuda")
    context = Mock(system_properties={"model_dir": tmp_path}, manifest={"model": {"serializedFile": "model.onnx"}})
    handler = Handler()
    handler.initialize(context)

    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal((1, 4, rows, 16), np.float32) for rows in (32, 64, 32)]
    bodies = [
        REQUEST_HEADER.pack(hashlib.sha256(model.content).digest(), *array.shape) + array.tobytes() for array in inputs
    ]
    responses = handler.handle([{"body": body} for body in (b"short", *bodies, bytes(32) + bodies[0][32:])], context)

    statuses = {call.kwargs["idx"]: call.args[0] for call in context.set_response_status.call_args_list}
    assert statuses == dict(enumerate([MALFORMED_STATUS, 200, 200, 200, UNKNOWN_MODEL_STATUS]))
    assert [len(call.args[0]) for call in network.call_args_list] == expected_sizes
    for response, features in zip(responses[1:4], inputs, strict=True):
        expected = model.compute_logits(features[0])[np.newaxis]
        np.testing.assert_allclose(np.load(io.BytesIO(response)), expected, atol=0.02, strict=True)
