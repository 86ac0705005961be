"""Limits on models, on recordings to classify, and on the classifier's gRPC methods."""

import threading
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial

import numpy as np
from grpc import StatusCode

from radioscape.spectrum.imaging.geometry import MAX_SAMPLE_RATE_HZ
from radioscape.spectrum.models import MAX_CLASSES, MAX_MODEL_BYTES, MAX_TRIAL_S, MAX_WORKING_BYTES
from radioscape.spectrum.recording import from_samples
from radioscape.v1.classifier_pb2 import ClassifyRequest, WatchPicturesRequest
from radioscape.v1.classifier_pb2_grpc import ClassifierServiceStub
from radioscape_services.classifier.registry import MAX_BANDS, MAX_MODELS
from radioscape_services.classifier.service import MAX_CLASSIFY_CALLS, MAX_PICTURE_CALLS, MAX_REQUESTED_MODELS
from tools.testing.limits.registry import MIB, command_case, open_raw_channel, server_case, write_file
from tools.testing.networks import CARD, build_memory_intensive_model, build_nonterminating_model, build_tiny_model


@command_case(MAX_MODEL_BYTES // MIB)
def violate_model_file_size_limit(directory):
    return ["models", "add", write_file(directory / "model.onnx", size_bytes=2**36)]


@server_case(MAX_MODEL_BYTES // MIB, StatusCode.RESOURCE_EXHAUSTED)
def violate_model_upload_size_limit(server):
    return partial(server.client.upload_model, bytes(2 * MAX_MODEL_BYTES))


@command_case(MAX_CLASSES, is_slow=True)
def violate_model_class_count_limit(directory):
    model = build_tiny_model(card=replace(CARD, classes=tuple(map(str, range(1_000_000)))))
    return ["models", "add", write_file(directory / "model.onnx", model)]


@server_case(MAX_WORKING_BYTES // MIB)
def violate_inference_memory_limit(server):
    return partial(server.client.upload_model, build_memory_intensive_model(2**40))


@command_case(MAX_TRIAL_S, is_slow=True)
def violate_inference_time_limit(directory):
    return ["models", "add", write_file(directory / "model.onnx", build_nonterminating_model())]


@server_case(MAX_MODELS, needs_dedicated_server=True)
def violate_model_count_limit(server):
    for index in range(MAX_MODELS):
        server.client.upload_model(build_tiny_model(card=replace(CARD, name=f"model{index}")))
    return partial(server.client.upload_model, build_tiny_model())


@server_case(MAX_BANDS)
def violate_band_count_limit(server):
    for index in range(MAX_BANDS):
        server.client.activate_model("ism", (2400e6, 2401e6 + 1e6 * index))
    return partial(server.client.activate_model, "ism", (2400e6, 2500e6))


@server_case(MAX_REQUESTED_MODELS)
def violate_models_per_classify_call_limit(server):
    return partial(server.client.classify, from_samples(np.ones(1000, np.complex64), 20e6), ["ism"] * 100_000)


@command_case(MAX_SAMPLE_RATE_HZ / 1e6)
def violate_sample_rate_limit(directory):
    noise = np.random.default_rng(0).standard_normal(200_000, np.float32)
    return ["classify", write_file(directory / "noise.iq", noise.tobytes()), "--datatype", "cf32", "--rate", "100G"]


@server_case(None)
def violate_occupancy_time_span_limit(server):
    return partial(server.client.occupancy, "roof", datetime.now(UTC) - timedelta(days=10_000))


def open_concurrent_calls(start_call, call_count):
    """Open `call_count` streaming calls, and raise the first error."""
    calls = [start_call() for _ in range(call_count)]
    with ThreadPoolExecutor(call_count) as pool:
        finished_futures, _ = wait([pool.submit(list, call) for call in calls], timeout=60, return_when=FIRST_EXCEPTION)
        for call in calls:
            call.cancel()
    for future in finished_futures:
        future.result()


@server_case(MAX_CLASSIFY_CALLS, StatusCode.RESOURCE_EXHAUSTED, needs_dedicated_server=True)
def violate_concurrent_classify_calls_limit(server):
    stub = ClassifierServiceStub(open_raw_channel(server))
    stop_event = threading.Event()
    server.platform.callback(stop_event.set)

    def generate_requests():
        yield ClassifyRequest(settings={"sample_rate_hz": 20e6})
        stop_event.wait()

    return partial(open_concurrent_calls, lambda: stub.Classify(generate_requests()), MAX_CLASSIFY_CALLS + 1)


@server_case(MAX_PICTURE_CALLS, StatusCode.RESOURCE_EXHAUSTED, is_slow=True)
def violate_concurrent_waterfalls_limit(server):
    stub = ClassifierServiceStub(open_raw_channel(server))
    request = WatchPicturesRequest(sensor="roof")
    return partial(open_concurrent_calls, lambda: stub.WatchPictures(request), MAX_PICTURE_CALLS + 1)
