"""Tests of the TorchServe back end against a real TorchServe."""

import hashlib
import io
import json
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import onnx
import psutil
import pytest
import urllib3
from click.testing import CliRunner

from radioscape.errors import InputError, UnavailableError
from radioscape.spectrum.classifier import classify
from radioscape.spectrum.models import MAX_MODEL_BYTES, load_bundled_model, parse_model
from radioscape.spectrum.recording import from_samples
from radioscape.spectrum.simulator.band import Band, simulate
from radioscape_cli.spectrum.models import models_command
from radioscape_services.classifier.torchserve.backend import TorchServeBackend
from radioscape_services.classifier.torchserve.handler import (
    BATCH_HEADER,
    MALFORMED_STATUS,
    MAX_CACHED_MODELS,
    REQUEST_HEADER,
    UNKNOWN_MODEL_STATUS,
)
from tools.testing.torchserve import find_free_ports, start_torchserve

BATCH_SIZE = 4


@pytest.fixture(scope="module")
def server():
    with start_torchserve(batch_size=BATCH_SIZE, batch_delay_ms=20) as address:
        yield address


@pytest.fixture
def backend(server):
    with closing(TorchServeBackend(server[0], key_file=server[1])) as backend:
        yield backend


def generate_features(seed=0, rows=32, columns=16):
    return np.random.default_rng(seed).standard_normal((4, rows, columns), np.float32)


def build_permuted_model(seed, padding_bytes=0):
    """Return the bundled model with its largest weight tensor permuted."""
    graph = onnx.load_from_string(load_bundled_model().content)
    tensor = max(graph.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    weights = onnx.numpy_helper.to_array(tensor)
    tensor.raw_data = np.random.default_rng(seed).permutation(weights.ravel()).tobytes()
    graph.doc_string = "x" * padding_bytes
    return parse_model(graph.SerializeToString())


def read_inference_key(server):
    return json.loads(server[1].read_text())["inference"]


def encode_request(model, features):
    return REQUEST_HEADER.pack(hashlib.sha256(model.content).digest(), 1, *features.shape) + features.tobytes()


def post_request(server, content):
    headers = {
        "Authorization": f"Bearer {read_inference_key(server)['key']}",
        "Content-Type": "application/octet-stream",
    }
    with urllib3.PoolManager(timeout=60, retries=False) as pool:
        return pool.request("POST", f"{server[0]}/predictions/radioscape", body=content, headers=headers)


def post_as_one_batch(server, bodies):
    with ThreadPoolExecutor(len(bodies)) as executor:
        for _ in range(50):  # under load, the requests may be split across batches
            responses = list(executor.map(lambda content: post_request(server, content), bodies))
            if {response.headers.get(BATCH_HEADER) for response in responses} == {str(len(bodies))}:
                return responses
    pytest.fail("the requests never shared a batch")


def find_worker_processes(server):
    return [
        process
        for process in psutil.Process().children(recursive=True)
        if process.status() != psutil.STATUS_ZOMBIE
        and "model_service_worker" in (command_line := " ".join(process.cmdline()))
        and str(server[1].parent) in command_line
    ]


@pytest.mark.parametrize("shape", [(32, 16), (288, 128), (640, 256)])
def test_remote_logits_match_local(backend, shape):
    features = generate_features(0, *shape)
    logits = backend.create_remote_model(load_bundled_model()).compute_logits(features)
    np.testing.assert_array_equal(logits, load_bundled_model().compute_logits(features), strict=True)
    assert logits.flags.writeable  # a read-only array would make Numba compile its kernels again


def test_remote_classification_matches_local(backend):
    band = Band(signals=["wifi", "bluetooth", "zigbee"], sample_rate_hz=20e6, center_hz=2437e6)
    samples = np.concatenate([chunk for chunk, _ in simulate(band)])
    local, remote = (
        classify(from_samples(samples, band.sample_rate_hz, band.center_hz), [model])
        for model in (load_bundled_model(), backend.create_remote_model(load_bundled_model()))
    )
    assert local.labels
    assert remote.bursts.tobytes() == local.bursts.tobytes()  # so that NaN equals NaN
    np.testing.assert_equal(asdict(remote) | {"bursts": None}, asdict(local) | {"bursts": None})


def test_concurrent_requests_upload_model_once(server, backend, monkeypatch):
    model = build_permuted_model(1)
    sizes = []
    send = backend._post
    monkeypatch.setattr(
        backend, "_post", lambda content, *arguments: sizes.append(len(content)) or send(content, *arguments)
    )
    assert post_request(server, encode_request(model, generate_features())).status == UNKNOWN_MODEL_STATUS
    windows = [generate_features(seed) for seed in range(12)]
    with ThreadPoolExecutor(6) as executor:
        outputs = list(executor.map(backend.create_remote_model(model).compute_logits, windows))
    np.testing.assert_array_equal(outputs, [model.compute_logits(features) for features in windows])
    assert not np.array_equal(outputs[0], load_bundled_model().compute_logits(windows[0]))
    assert sum(size > len(model.content) for size in sizes) == 1


def test_maximum_size_model_is_accepted(backend):
    model = build_permuted_model(2, MAX_MODEL_BYTES - len(load_bundled_model().content) - 16)
    features = generate_features(0, 640, 256)
    np.testing.assert_array_equal(
        backend.create_remote_model(model).compute_logits(features), model.compute_logits(features)
    )


def test_evicted_model_is_uploaded_again(server, backend):
    first_model, *other_models = (build_permuted_model(seed) for seed in range(100, 101 + MAX_CACHED_MODELS))
    for model in (first_model, *other_models):
        backend.create_remote_model(model).compute_logits(generate_features())
    assert [
        post_request(server, encode_request(model, generate_features())).status
        for model in (first_model, other_models[0])
    ] == [UNKNOWN_MODEL_STATUS, 200]
    np.testing.assert_array_equal(
        backend.create_remote_model(first_model).compute_logits(generate_features()),
        first_model.compute_logits(generate_features()),
    )


def test_model_with_mismatched_digest_is_rejected(server):
    request = encode_request(build_permuted_model(3), generate_features())
    response = post_request(server, request + load_bundled_model().content)
    assert (response.status, b"SHA-256" in response.data) == (MALFORMED_STATUS, True)
    assert post_request(server, request).status == UNKNOWN_MODEL_STATUS


def test_batch_supports_mixed_models_and_shapes(server, backend):
    models = [load_bundled_model(), build_permuted_model(4)]
    for model in models:
        backend.create_remote_model(model).compute_logits(generate_features())
    items = [(models[index % 2], generate_features(index, 32 + 32 * (index // 2))) for index in range(BATCH_SIZE)]
    for (model, features), response in zip(
        items, post_as_one_batch(server, [encode_request(*item) for item in items]), strict=True
    ):
        np.testing.assert_array_equal(np.load(io.BytesIO(response.data))[0], model.compute_logits(features))


def test_malformed_items_do_not_fail_their_batch(server, backend):
    backend.check_health()
    valid_body = encode_request(load_bundled_model(), generate_features())
    responses = post_as_one_batch(
        server, [b"junk", valid_body[:-1], valid_body, encode_request(load_bundled_model(), generate_features()[:3])]
    )
    assert [response.status for response in responses] == [MALFORMED_STATUS, MALFORMED_STATUS, 200, MALFORMED_STATUS]
    np.testing.assert_array_equal(
        np.load(io.BytesIO(responses[2].data))[0], load_bundled_model().compute_logits(generate_features())
    )


@pytest.mark.parametrize(
    ("shape", "expected_message"),
    [((3, 32, 16), "refused the request"), ((4, 0, 16), "shape"), ((32, 16), "shape"), ((4, 2048, 4096), "at most")],
)
def test_invalid_request_raises_value_error(backend, shape, expected_message):
    with pytest.raises(ValueError, match=expected_message) as error_info:
        backend.create_remote_model(load_bundled_model()).compute_logits(np.zeros(shape, np.float32))
    assert "\n" not in str(error_info.value)


@pytest.mark.parametrize(("token", "expected_message"), [("not-the-key", "refused the token"), (None, "needs a token")])
def test_invalid_token_is_rejected_and_redacted(server, token, expected_message):
    with (
        closing(TorchServeBackend(server[0], token)) as backend,
        pytest.raises(UnavailableError, match=expected_message) as error,
    ):
        backend.check_health()
    assert "not-the-key" not in str(error.value)


def test_token_needs_no_key_file_and_proxy_settings_are_ignored(server, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{find_free_ports(1)[0]}")
    monkeypatch.setenv("no_proxy", "")
    with closing(TorchServeBackend(server[0], read_inference_key(server)["key"])) as backend:
        assert backend.create_remote_model(load_bundled_model()).compute_logits(generate_features()).shape == (4, 8, 8)


def test_key_file_is_reloaded_until_valid(server, tmp_path):
    path = tmp_path / "key_file.json"
    with closing(TorchServeBackend(server[0], key_file=path)) as backend:
        with pytest.raises(UnavailableError, match="cannot read"):
            backend.check_health()
        for text, expected_message in [
            ('{"infer', "no TorchServe inference key"),
            ('{"inference": {"key": "old"}}', "refused"),
        ]:
            path.write_text(text)
            with pytest.raises(UnavailableError, match=expected_message):
                backend.check_health()
        path.write_bytes(server[1].read_bytes())
        assert backend.create_remote_model(load_bundled_model()).compute_logits(generate_features()).shape == (4, 8, 8)


def test_exported_settings_bind_loopback_and_extend_key_expiry(server):
    expiry = datetime.fromisoformat(read_inference_key(server)["expiration time"])
    assert expiry > datetime.now(UTC) + timedelta(days=3650)
    java = find_worker_processes(server)[0].parent()
    hosts = {connection.laddr.ip for connection in java.net_connections() if connection.status == psutil.CONN_LISTEN}
    assert {host.removeprefix("::ffff:") for host in hosts} == {"127.0.0.1"}


def test_remote_model_recovers_after_worker_is_killed(server, backend):
    model = build_permuted_model(5)
    remote = backend.create_remote_model(model)
    remote.compute_logits(generate_features())
    (worker,) = find_worker_processes(server)
    worker.kill()
    for _ in range(600):
        try:
            logits = remote.compute_logits(generate_features())
            break
        except UnavailableError:
            time.sleep(0.1)
    else:
        pytest.fail("TorchServe did not recover")
    np.testing.assert_array_equal(logits, model.compute_logits(generate_features()))


def test_unreachable_server_raises_unavailable_error():
    backend = TorchServeBackend(f"http://127.0.0.1:{find_free_ports(1)[0]}", "secret")
    for call in (
        backend.check_health,
        lambda: backend.create_remote_model(load_bundled_model()).compute_logits(generate_features()),
    ):
        with pytest.raises(UnavailableError, match=r"^TorchServe at http://127.0.0.1:\d+ cannot be reached$"):
            call()


@pytest.mark.parametrize(
    ("statuses", "expected_error"),
    [([500, 200, 507], ValueError), ([500, 500], UnavailableError), ([503], UnavailableError), ([500, 200, 200], None)],
    ids=["request crashes worker", "all requests fail", "overloaded", "unrelated crash"],
)
def test_server_error_is_transient_unless_caused_by_request(statuses, expected_error):
    pending = list(statuses)
    logits = io.BytesIO()
    np.save(logits, np.zeros((1, 4, 8, 8), np.float32))

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response_only(pending.pop(0))
            self.end_headers()
            self.wfile.write(logits.getvalue())

    with HTTPServer(("127.0.0.1", 0), Handler) as mock:
        threading.Thread(target=mock.serve_forever, args=[0.01], daemon=True).start()
        model = TorchServeBackend(f"http://127.0.0.1:{mock.server_port}").create_remote_model(load_bundled_model())
        with pytest.raises(expected_error, match="answered 50") if expected_error else nullcontext():
            assert model.compute_logits(generate_features()).shape == (4, 8, 8)
        mock.shutdown()
    assert not pending


def test_server_without_archive_raises_unavailable_error(server):
    with (
        closing(TorchServeBackend(f"{server[0]}/elsewhere", key_file=server[1])) as backend,
        pytest.raises(UnavailableError, match="answered 404"),
    ):
        backend.create_remote_model(load_bundled_model()).compute_logits(generate_features())


@pytest.mark.parametrize(
    ("url", "token"),
    [
        ("127.0.0.1:8080", None),
        ("http://127.0.0.1:port", None),
        ("http://me:secret@127.0.0.1", None),
        ("http://127.0.0.1", "secret\nline"),
    ],
)
def test_invalid_settings_are_rejected_and_redacted(url, token):
    with pytest.raises(InputError) as error_info:
        TorchServeBackend(url, token)
    assert "secret" not in str(error_info.value)


def test_export_writes_archive_and_preserves_edited_settings(tmp_path):
    (tmp_path / "config.properties").write_text("edited")
    result = CliRunner().invoke(models_command, ["export", "ism", "--output", str(tmp_path), "--batch-size", "3"])
    assert (result.exit_code, result.stdout) == (0, f"{tmp_path / 'radioscape.mar'}\n")
    with zipfile.ZipFile(tmp_path / "radioscape.mar") as archive:
        assert archive.read("model.onnx") == load_bundled_model().content
        assert b"batchSize: 3\n" in archive.read("model-config.yaml")
    assert (tmp_path / "config.properties").read_text() == "edited"
