"""The classifier service with the CUDA back end on RADIOSCAPE_TEST_DEVICE, and a real Redis."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from radioscape.spectrum.classifier import classify
from radioscape.spectrum.recording import from_samples
from radioscape.spectrum.simulator.band import Band, simulate
from tools.testing.processes import Platform, Service, find_free_port
from tools.testing.streams import assert_covered_once, collect_sightings

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is published only for Linux")

# Runs the command with the test device as its GPU. The second argument is a directory whose files inject faults.
LAUNCHER = """
import os, sys, torch
from radioscape.spectrum import backend
from radioscape.spectrum.cuda import backend as cuda_backend
from radioscape_cli.main import main

device_name = sys.argv.pop(1)
fault_directory = sys.argv.pop(1)
compute_features = cuda_backend.compute_features

def compute_features_with_faults(*arguments):
    if os.path.exists(f"{fault_directory}/out-of-memory"):
        raise torch.OutOfMemoryError("CUDA out of memory")
    if os.path.exists(f"{fault_directory}/fatal-error"):
        cuda_backend._synchronize_device = lambda device: "CUDA error: illegal memory access"
        raise RuntimeError("CUDA error: illegal memory access")
    return compute_features(*arguments)

cuda_backend.compute_features = compute_features_with_faults
if device_name == "cpu":
    backend._load_cuda_backend = lambda: cuda_backend.TorchBackend(torch.device("cpu"))
main()
"""


@pytest.fixture(scope="module")
def recording():
    samples = np.concatenate([chunk for chunk, _ in simulate(Band(("bluetooth", "zigbee"), 4e-3, 8e6, 2425e6))])
    return from_samples(samples, 8e6, 2425e6)


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    directory = tmp_path_factory.mktemp("gpu")
    health_port = find_free_port()
    with Platform(directory) as platform:
        settings = {"device": "cuda", "gpu_workers": 2, "gpu_batch_delay_s": 1, "redis_url": platform.redis.url}
        service = Service(["ingest", "classifier"], directory / "service.log", health_port=health_port, **settings)
        service.command[:1] = [sys.executable, "-c", LAUNCHER, os.environ["RADIOSCAPE_TEST_DEVICE"], str(directory)]
        platform.callback(service.launch().kill)
        yield SimpleNamespace(
            service=service.wait_until_ready(),
            client=platform.client(service),
            directory=directory,
            health_port=health_port,
        )


def stream_and_compare(deployment, recording, sensors):
    with ThreadPoolExecutor(len(sensors)) as executor:
        sample_counts = list(executor.map(lambda sensor: deployment.client.stream(recording, sensor), sensors))
    expected_starts_s = classify(recording).bursts["start_s"]
    assert len(expected_starts_s)
    for sensor, sample_count in zip(sensors, sample_counts, strict=True):
        messages = collect_sightings(deployment.client, sensor, sample_count)
        assert_covered_once(messages, recording.sample_count)
        assert not any(message.gap for message in messages)
        starts_s = [burst.start_s for message in messages for burst in message.bursts]
        np.testing.assert_allclose(sorted(starts_s), sorted(expected_starts_s), atol=25e-6)


def test_service_reports_selected_device(deployment):
    (event,) = deployment.service.read_events("device selected")
    is_cuda = os.environ["RADIOSCAPE_TEST_DEVICE"] == "cuda"
    assert event["device"].startswith("cuda (" if is_cuda else "cpu (interpreted)")
    assert deployment.service.read_metric("radioscape_classifier_device", device=event["device"]) == 1
    assert (deployment.service.read_metric("radioscape_gpu_reserved_bytes") > 0) == is_cuda


def test_two_sensors_share_one_batch(deployment, recording):
    def get_totals():
        return np.array(
            [deployment.service.read_metric(f"radioscape_gpu_batch_windows_{name}") for name in ("count", "sum")]
        )

    for attempt in range(5):  # on a busy machine, the second message may miss the batch
        initial_totals = get_totals()
        stream_and_compare(deployment, recording, [f"north-{attempt}", f"south-{attempt}"])
        if (increments := (get_totals() - initial_totals).tolist()) == [1, 2]:
            break
    assert increments == [1, 2]


def test_out_of_memory_loses_no_stream_or_call_and_gpu_use_resumes(deployment, recording):
    expected = classify(recording)
    (deployment.directory / "out-of-memory").touch()
    try:
        stream_and_compare(deployment, recording, ["east", "west"])
        assert deployment.client.classify(recording).bursts.tobytes() == expected.bursts.tobytes()
    finally:
        (deployment.directory / "out-of-memory").unlink()
    assert deployment.client.classify(recording).labels == expected.labels
    stream_and_compare(deployment, recording, ["roof", "basement"])
    assert deployment.service.read_metric("radioscape_gpu_fallback_windows_total") == 3
    assert deployment.service.read_metric("radioscape_dead_letters_total") == 0


def test_fatal_error_fails_liveness_while_cpu_serves_streams_and_calls(deployment, recording):
    """This permanently disables the shared service's GPU, so it is the last test to use `deployment`."""
    with grpc.insecure_channel(f"127.0.0.1:{deployment.health_port}") as channel:

        def is_serving(service):
            response = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service), 5)
            return response.status == response.SERVING

        assert is_serving("liveness")
        (deployment.directory / "fatal-error").touch()
        assert deployment.client.classify(recording).bursts.tobytes() == classify(recording).bursts.tobytes()
        stream_and_compare(deployment, recording, ["lobby", "garage"])
        assert deployment.service.read_metric("radioscape_gpu_fallback_windows_total", reason="error") == 3
        assert not is_serving("liveness")
        assert is_serving("")


def test_service_exits_with_reason_when_cuda_is_unusable(platform, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    service = platform.launch("classifier", device="cuda")
    assert service.process.wait(90) == 2
    assert "device cuda is not usable: " in service.log_path.read_text()
