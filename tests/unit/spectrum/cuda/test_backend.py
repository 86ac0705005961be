import weakref
from dataclasses import replace
from functools import cache
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from onnx import helper

from radioscape.errors import InputError, InputWarning
from radioscape.spectrum.backend import CpuBackend, DeviceMemoryError
from radioscape.spectrum.classifier import classify
from radioscape.spectrum.cuda import backend as cuda_backend
from radioscape.spectrum.detection.detector import BurstDetector
from radioscape.spectrum.imaging.geometry import select_geometry
from radioscape.spectrum.imaging.windows import QuantizedWindow, generate_windows, quantize_power, split_segment
from radioscape.spectrum.models import load_bundled_model, parse_model
from radioscape.spectrum.recording import Block, Recording, from_samples
from radioscape.spectrum.simulator.band import Band, simulate
from tools.testing.networks import build_tiny_model

# Otherwise a failure on the device would pass by comparing the CPU with itself.
pytestmark = pytest.mark.filterwarnings("error::radioscape.errors.InputWarning")

RATE_HZ = 8e6
CENTER_HZ = 2425e6


@cache
def simulate_pairs(duration_s, rate_hz=RATE_HZ):
    band = Band(("bluetooth", "zigbee"), duration_s, rate_hz, CENTER_HZ)
    samples = np.concatenate([chunk for chunk, _ in simulate(band)])
    return (samples.view(np.float32) * 32767).astype(np.int16).reshape(-1, 2)


def build_quantized_job(model, duration_s, rate_hz):
    window = next(
        generate_windows([Block(simulate_pairs(duration_s, rate_hz), 0, CENTER_HZ)], select_geometry(rate_hz))
    )
    return QuantizedWindow(*quantize_power(window.spectrogram), window.extent), BurstDetector(model, model.card.classes)


def assert_matches_cpu(recording, backend, model):
    expected = classify(recording, [model], device="cpu")
    result = classify(recording, [model], device=backend)
    assert result.device == backend.description
    assert (result.labels, result.observed_s) == (expected.labels, expected.observed_s)
    np.testing.assert_array_equal(result.bursts["technology"], expected.bursts["technology"])
    np.testing.assert_allclose(result.bursts["start_s"], expected.bursts["start_s"], atol=25e-6)
    np.testing.assert_allclose(result.bursts["power_dbfs"], expected.bursts["power_dbfs"], atol=0.1)
    return result


def raise_out_of_memory(*_):
    raise torch.OutOfMemoryError("CUDA out of memory")


def test_classify_matches_cpu_across_blocks_batches_and_retunes(device):
    pairs = simulate_pairs(45e-3)
    blocks = [
        Block(pairs[:70_001], 0, CENTER_HZ),
        Block(pairs[70_001:190_003], 70_001, CENTER_HZ),
        Block(pairs[190_003:-50], 190_003, CENTER_HZ, segment=1),
        Block(pairs[-50:], len(pairs) - 50, CENTER_HZ + 5e6, segment=2),  # shorter than one column
    ]
    recording = Recording("scan", RATE_HZ, len(pairs), lambda: iter(blocks))
    backend = cuda_backend.TorchBackend(device, max_batch_bytes=1_300_000)
    assert {"bluetooth", "zigbee"} <= set(assert_matches_cpu(recording, backend, load_bundled_model()).labels)


def test_batches_of_hopping_recording_hold_bounded_file_mappings(backend):
    pairs = simulate_pairs(2e-3)
    blocks = [Block(pairs, index * len(pairs), CENTER_HZ, index) for index in range(40)]
    jobs = ((window, ()) for block in blocks for window in split_segment([block], select_geometry(RATE_HZ)))
    assert [len(batch.windows) for batch in backend.build_batches(jobs)] == [16, 16, 8]


def test_classify_with_burst_callback_does_not_read_ahead(backend):
    pairs = simulate_pairs(2e-3)
    events = []

    def generate_blocks():
        for segment in range(3):
            events.append("read")
            yield Block(pairs, segment * len(pairs), CENTER_HZ, segment)

    recording = Recording("radio", RATE_HZ, None, generate_blocks)
    classify(recording, [parse_model(build_tiny_model())], seen=lambda _: events.append("bursts"), device=backend)
    assert events == ["read", "read", "bursts", "read", "bursts", "bursts"]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from the interpreter's NumPy
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
def test_classify_rejects_non_finite_samples(backend, value):
    pairs = simulate_pairs(2e-3).astype(np.float32)
    pairs[5000] = value
    recording = Recording("corrupt", RATE_HZ, len(pairs), lambda: iter([Block(pairs, 0, CENTER_HZ)]))
    with pytest.raises(InputError, match=r"^corrupt: the samples near 0.000 s contain NaN"):
        classify(recording, [parse_model(build_tiny_model())], device=backend)


def test_window_with_non_finite_logits_is_repeated_on_cpu(backend, monkeypatch):
    model = parse_model(build_tiny_model())
    monkeypatch.setattr(backend.get_network(model), "_graph", lambda features: features[:, :2, ::4, ::2] * torch.nan)
    assert len(assert_matches_cpu(from_samples(simulate_pairs(4e-3), RATE_HZ, CENTER_HZ), backend, model).bursts)


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError("CUDA out of memory"), RuntimeError("invalid argument"), OSError("Triton cache is full")],
    ids=str,
)
def test_classify_falls_back_to_cpu_with_one_warning(device, monkeypatch, error):
    compute_spectrograms = Mock(side_effect=error)
    monkeypatch.setattr(cuda_backend, "compute_spectrograms", compute_spectrograms)
    backend = cuda_backend.TorchBackend(device, max_batch_bytes=1)
    recording = from_samples(simulate_pairs(45e-3), RATE_HZ, CENTER_HZ)
    with pytest.warns(InputWarning, match=f"repeated on the CPU: {error}") as caught_warnings:
        assert len(assert_matches_cpu(recording, backend, load_bundled_model()).bursts)
    assert compute_spectrograms.call_count > len(caught_warnings) == 1
    assert backend.fatal_error_message is None


def test_device_is_not_called_after_fatal_error(device, monkeypatch):
    compute_spectrograms = Mock(side_effect=RuntimeError("CUDA error: illegal memory access"))
    monkeypatch.setattr(cuda_backend, "compute_spectrograms", compute_spectrograms)
    monkeypatch.setattr(cuda_backend, "_synchronize_device", lambda device: "illegal memory access")
    backend = cuda_backend.TorchBackend(device)
    backend.on_fallback = Mock()
    recording = from_samples(simulate_pairs(4e-3), RATE_HZ, CENTER_HZ)
    for _ in range(2):
        assert len(assert_matches_cpu(recording, backend, load_bundled_model()).bursts)
    assert backend.fatal_error_message == "illegal memory access"
    assert (compute_spectrograms.call_count, backend.on_fallback.call_count) == (1, 2)


def test_evicted_weights_are_freed_after_all_streams_finish(device, monkeypatch):
    events = []
    monkeypatch.setattr(cuda_backend, "_MAX_CACHED_NETWORKS", 1)
    monkeypatch.setattr(cuda_backend, "_synchronize_device", lambda device: events.append("synchronized"))
    backend = cuda_backend.TorchBackend(device)
    weakref.finalize(backend.get_network(parse_model(build_tiny_model()))._graph, events.append, "freed")
    backend.get_network(parse_model(build_tiny_model()))
    assert events == ["synchronized", "freed"]


def test_quantized_batch_with_mixed_sensors_and_models_matches_cpu(backend):
    host_model = parse_model(build_tiny_model(helper.make_node("Atan", ["features"], ["planes"])))
    window, detector = build_quantized_job(load_bundled_model(), 4e-3, RATE_HZ)
    jobs = [
        (window, detector),
        build_quantized_job(host_model, 3e-3, 10e6),
        (replace(window, peak_power=window.peak_power / 100), detector),
    ]
    with pytest.warns(InputWarning, match="its network runs on the CPU"):
        detections = backend.detect_quantized(jobs)
    for window_detections, expected in zip(detections, CpuBackend().detect_quantized(jobs), strict=True):
        assert len(expected.fragments)
        np.testing.assert_array_equal(window_detections.fragments["label"], expected.fragments["label"])
        np.testing.assert_allclose(window_detections.fragments["power"], expected.fragments["power"], rtol=0.02)


def test_quantized_batch_can_be_retried_after_out_of_memory(backend, monkeypatch):
    jobs = [build_quantized_job(parse_model(build_tiny_model()), 4e-3, RATE_HZ)]
    with monkeypatch.context() as patch:
        patch.setattr(cuda_backend, "compute_features", raise_out_of_memory)
        for _ in range(5):  # more often than there are streams
            with pytest.raises(DeviceMemoryError):
                backend.detect_quantized(jobs)
    assert len(backend.detect_quantized(jobs)[0].fragments)


def test_exhausted_gpu_memory_raises_device_memory_error(backend):
    if backend.device.type != "cuda":
        pytest.skip("needs a GPU")
    job = build_quantized_job(load_bundled_model(), 4e-3, RATE_HZ)
    torch.cuda.empty_cache()
    total_bytes = torch.cuda.get_device_properties(backend.device).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**25) / total_bytes)
    try:
        with pytest.raises(DeviceMemoryError):
            backend.detect_quantized([job] * 20_000)
        assert len(backend.detect_quantized([job])[0].fragments)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
