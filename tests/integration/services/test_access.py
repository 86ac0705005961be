"""Authentication, authorization, TLS, request validation and rate limits."""

import math
import threading
import time
from unittest.mock import MagicMock

import grpc
import numpy as np
import pytest
import redis
import trustme
from click.testing import CliRunner
from google.protobuf.timestamp_pb2 import Timestamp
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest
from grpc_reflection.v1alpha.reflection_pb2_grpc import ServerReflectionStub

from radioscape.client import Client, ServerError, Tls
from radioscape.client.connection import open_channel
from radioscape.client.spectrum import generate_spectrogram_messages
from radioscape.errors import InputError, UnavailableError
from radioscape.rpc.common import MAX_MESSAGE_BYTES
from radioscape.v1 import classifier_pb2 as api
from radioscape.v1.ingest_pb2 import StreamLinksRequest, StreamSpectrumRequest
from radioscape.v1.spectrum_pb2 import SAMPLE_TYPE_FLOAT32, SAMPLE_TYPE_INT8, SAMPLE_TYPE_INT16, IqChunk, Source
from radioscape_cli.main import radioscape as cli
from radioscape_services.launcher import SERVICE_NAMES
from radioscape_services.runtime.interceptors import RateLimiter
from radioscape_services.runtime.settings import load_settings
from radioscape_services.runtime.store import FORMAT_VERSION, check_format, connect_redis
from tools.testing.calls import METHODS, TOKENS, build_auth_metadata, call_method
from tools.testing.processes import Platform, find_free_port, wait_until
from tools.testing.streams import (
    RATE_HZ,
    BackgroundCall,
    assert_covered_once,
    build_busy_recording,
    build_repeated_recording,
    collect_sightings,
    simulate_iq_samples,
)

Code = grpc.StatusCode
SECOND_TOKEN = "spare-0123456789abcdef"
SECRET = "hunter2"
MAPPER_READ_METHODS = (
    "Locate",
    "LocateBatch",
    "StreamLocate",
    "Predict",
    "Watch",
    "ListSites",
    "GetMap",
    "DownloadMap",
)
REQUIRED_ROLES = {
    f"{service}Service/{name}": role
    for service, role, names in (
        ("Platform", "read", ["GetStatus"]),
        ("Platform", "admin", ["ListDeadLetters"]),
        ("Ingest", "write", ["StreamSpectrum", "AddSurvey", "SendScans", "StreamLinks"]),
        ("Plan", "read", ["GetPlan"]),
        ("Plan", "write", ["SetPlan", "ReportPlan"]),
        ("Classifier", "read", ["Classify", "Watch", "WatchPictures", "GetOccupancy", "ListModels"]),
        ("Classifier", "admin", ["UploadModel", "ActivateModel", "RollBackModel", "DeleteModel"]),
        ("Mapper", "read", MAPPER_READ_METHODS),
        ("Mapper", "write", ["BuildMap", "SetSensors"]),
        ("Mapper", "admin", ["UploadMap", "ActivateMap", "RollBackMap", "DeleteSite"]),
        ("Tracker", "read", ["RunTracker", "Watch", "ListTrackedSites", "DownloadTracker"]),
        ("Tracker", "write", ["Calibrate", "CalibrateRecorded", "SetZones"]),
        ("Tracker", "admin", ["UploadTracker", "RollBackTracker", "DeleteTrackedSite"]),
        ("Scheduler", "read", ["GetFleet", "GetSchedule", "Watch"]),
        ("Scheduler", "write", ["Acknowledge", "SetOverride"]),
        ("Scheduler", "admin", ["SetFleet"]),
    )
    for name in names
}


@pytest.fixture(scope="module")
def shared_platform(tmp_path_factory):
    with Platform(tmp_path_factory.mktemp("access")) as running_platform:
        yield running_platform


@pytest.fixture(scope="module")
def server(shared_platform):
    tokens = {f"{role}_token": token for role, token in TOKENS.items()}
    return shared_platform.serve(*SERVICE_NAMES, **tokens | {"read_token": f"{TOKENS['read']}, {SECOND_TOKEN}"})


@pytest.fixture(scope="module")
def channel(server):
    with open_channel(server.address, False) as open_grpc_channel:
        yield open_grpc_channel


def get_health_status(channel):
    return health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=60).status


def test_every_method_has_required_role():
    assert METHODS.keys() == REQUIRED_ROLES.keys()


@pytest.mark.parametrize("name", METHODS)
def test_method_requires_its_role(channel, name):
    roles = list(TOKENS)
    admin_token = TOKENS["admin"]
    for metadata in (
        (),
        *map(build_auth_metadata, ("", "x" * len(admin_token), admin_token[:-1], admin_token + "0")),
        (("authorization", admin_token),),
        (("authorization", f"Basic {admin_token}"),),
    ):
        assert call_method(channel, name, metadata=metadata) == Code.UNAUTHENTICATED
    authorized_codes = (
        Code.OK,
        Code.INVALID_ARGUMENT,
        Code.NOT_FOUND,
        Code.FAILED_PRECONDITION,
    )  # the request is empty
    for role, token in TOKENS.items():
        is_authorized = roles.index(role) >= roles.index(REQUIRED_ROLES[name])
        assert call_method(channel, name, metadata=build_auth_metadata(token)) in (
            authorized_codes if is_authorized else [Code.PERMISSION_DENIED]
        )


def test_role_accepts_multiple_tokens(channel):
    assert call_method(channel, "GetStatus", metadata=build_auth_metadata(SECOND_TOKEN)) == Code.OK
    assert call_method(channel, "ListDeadLetters", metadata=build_auth_metadata(SECOND_TOKEN)) == Code.PERMISSION_DENIED


def test_client_reports_auth_errors_and_log_omits_tokens(shared_platform, server):
    with pytest.raises(ServerError, match="RADIOSCAPE_TOKEN") as invalid_token_error:
        shared_platform.client(server, token="wrong-0123456789abcdef").status()
    with pytest.raises(ServerError, match="needs the write role") as permission_error:
        shared_platform.client(server, token=TOKENS["read"]).stream(build_busy_recording(), "refused")
    assert (invalid_token_error.value.code, permission_error.value.code) == (
        Code.UNAUTHENTICATED,
        Code.PERMISSION_DENIED,
    )
    assert "0123456789abcdef" not in server.log_path.read_text()


def test_health_check_requires_no_token(channel):
    assert get_health_status(channel) == health_pb2.HealthCheckResponse.SERVING


def test_reflection_lists_all_methods_and_requires_read_role(channel):
    with pytest.raises(grpc.RpcError) as error_info:
        list(ServerReflectionStub(channel).ServerReflectionInfo(iter([ServerReflectionRequest(list_services="")])))
    assert error_info.value.code() == Code.UNAUTHENTICATED

    class ReadTokenInterceptor(grpc.StreamStreamClientInterceptor):
        def intercept_stream_stream(self, continuation, details, requests):
            return continuation(details._replace(metadata=build_auth_metadata(TOKENS["read"])), requests)

    database = ProtoReflectionDescriptorDatabase(grpc.intercept_channel(channel, ReadTokenInterceptor()))
    names = [name for name in database.get_services() if name.startswith("radioscape.")]
    files = map(database.FindFileContainingSymbol, names)
    services = [service for file in files for service in file.service]
    assert {f"{service.name}/{method.name}" for service in services for method in service.method} == METHODS.keys()


@pytest.mark.parametrize("arguments", [["serve", "ingest"], ["up"]])
@pytest.mark.parametrize("host", ["0.0.0.0", "::", "[::]", "192.0.2.1", "radio.invalid", "localhost.invalid"])
def test_non_loopback_host_without_token_is_rejected_before_startup(monkeypatch, arguments, host):
    launcher_mock = MagicMock()  # so that nothing listens even if the check is broken
    monkeypatch.setattr("radioscape_services.launcher.serve", launcher_mock.serve)
    monkeypatch.setattr("radioscape_services.launcher.start_private_redis", launcher_mock.redis)
    launcher_mock.redis.return_value.__enter__.return_value = "unix:///unused"
    env = {"RADIOSCAPE_HOST": host, "RADIOSCAPE_WORKERS": "1", "RADIOSCAPE_LOG_LEVEL": "info"}
    error = CliRunner().invoke(cli, arguments, env=env | {"RADIOSCAPE_READ_TOKEN": " , "}).exception
    assert isinstance(error, InputError)
    assert "needs a token" in str(error)
    assert not launcher_mock.mock_calls
    assert CliRunner().invoke(cli, arguments, env=env | {"RADIOSCAPE_READ_TOKEN": SECOND_TOKEN}).exit_code == 0
    launcher_mock.serve.assert_called_once()


@pytest.mark.parametrize(
    ("settings", "expected_pattern"),
    [
        ({"admin_token": SECRET}, "RADIOSCAPE_ADMIN_TOKEN.*at least 16"),
        ({"read_token": f"{SECOND_TOKEN},{SECRET}"}, "RADIOSCAPE_READ_TOKEN.*at least 16"),
        ({"write_token": SECRET * 3 + "é"}, "RADIOSCAPE_WRITE_TOKEN.*ASCII"),
        ({"write_token": f"{SECRET * 2}\n{SECRET}"}, "RADIOSCAPE_WRITE_TOKEN.*printable"),
        ({"port": SECRET}, "RADIOSCAPE_PORT"),
        ({"port": 65536}, "RADIOSCAPE_PORT"),
        ({"max_calls_per_s": "nan"}, "RADIOSCAPE_MAX_CALLS_PER_S"),
        ({"max_sensors": 0}, "RADIOSCAPE_MAX_SENSORS"),
        ({"tls_key": SECRET}, "RADIOSCAPE_TLS_KEY"),
        ({"tls_key": SECRET * 300}, "RADIOSCAPE_TLS_KEY"),  # a key pasted in place of its path
        ({"tls_cert": __file__}, "RADIOSCAPE_TLS_KEY"),
        ({"tls_client_ca": __file__}, "RADIOSCAPE_TLS_CERT"),
        ({"redis_ca": __file__}, "rediss://"),
        ({"redis_key": __file__}, "rediss://"),
        ({"redis_key": __file__, "redis_url": "rediss://127.0.0.1:1"}, "RADIOSCAPE_REDIS_CERT"),
        ({"redis_url": f"http://:{SECRET}@127.0.0.1:1"}, "RADIOSCAPE_REDIS_URL"),
        ({"redis_url": f"redis://:{SECRET}/@127.0.0.1:1"}, "RADIOSCAPE_REDIS_URL"),
        ({"redis_url": f"redis://127.0.0.1:1?pasword={SECRET}"}, "RADIOSCAPE_REDIS_URL"),
    ],
)
def test_invalid_setting_error_names_variable_and_omits_value(monkeypatch, settings, expected_pattern):
    for name, value in settings.items():
        monkeypatch.setenv(f"RADIOSCAPE_{name.upper()}", str(value))
    with pytest.raises(InputError, match=expected_pattern) as error_info:
        connect_redis(load_settings())
    assert SECRET not in str(error_info.value)


@pytest.mark.parametrize(
    ("address", "tls_setting", "kind"),
    [
        *((address, "", "insecure") for address in ("127.0.0.1:1", "localhost", "[::1]:1", "127.0.0.1:1,127.0.0.2:1")),
        *((address, "", "secure") for address in ("192.0.2.1", "[2001:db8::1]:1", "127.0.0.1:1,192.0.2.1:1")),
        *((address, "", "secure") for address in ("radio.invalid", "localhost.invalid", "127.0.0.1.invalid")),
        ("192.0.2.1", "off", "insecure"),
        ("127.0.0.1:1", "on", "secure"),
    ],
)
def test_client_defaults_to_tls_for_non_loopback_address(monkeypatch, address, tls_setting, kind):
    channel_factories = MagicMock()
    monkeypatch.setattr(grpc, "secure_channel", channel_factories.secure)
    monkeypatch.setattr(grpc, "insecure_channel", channel_factories.insecure)
    monkeypatch.setenv("RADIOSCAPE_TLS", tls_setting)
    Client(address, token=SECOND_TOKEN)
    assert [name for name, *_ in channel_factories.method_calls] == [kind]


@pytest.fixture(scope="module")
def pem_paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pem")
    ca = trustme.CA()
    other_ca = trustme.CA()
    blobs = {"ca": ca.cert_pem, "other_ca": other_ca.cert_pem}
    for name, issuer, identity in (("server", ca, "127.0.0.1"), ("client", ca, "a.invalid"), ("other", other_ca, "b")):
        leaf = issuer.issue_cert(identity)
        blobs |= {f"{name}_cert": leaf.cert_chain_pems[0], f"{name}_key": leaf.private_key_pem}
    for name, blob in blobs.items():
        blob.write_to_path(directory / name)
    return {name: directory / name for name in blobs}


@pytest.fixture(scope="module")
def secured_platform(tmp_path_factory, pem_paths):
    """Yield a platform whose Redis requires a password, and on `tls_url` also a client certificate."""
    port = find_free_port()
    options = ["--requirepass", SECRET, "--tls-port", port, "--tls-ca-cert-file", pem_paths["ca"]]
    options += ["--tls-cert-file", pem_paths["server_cert"], "--tls-key-file", pem_paths["server_key"]]
    with Platform(tmp_path_factory.mktemp("locked"), *options) as running_platform:
        running_platform.tls_url = f"rediss://127.0.0.1:{port}"
        yield running_platform


def assert_connection_rejected(service, tls):
    with Client(service.address, tls=tls, patience_s=0) as client, pytest.raises(UnavailableError):
        client.status()


def test_tls_with_redis_password(secured_platform, pem_paths, monkeypatch):
    service = secured_platform.serve(
        "ingest", tls_cert=pem_paths["server_cert"], tls_key=pem_paths["server_key"], redis_password=SECRET
    )
    for tls in (False, True, Tls(pem_paths["other_ca"])):
        assert_connection_rejected(service, tls)
    monkeypatch.setenv("RADIOSCAPE_TLS_CA", str(pem_paths["ca"]))
    assert secured_platform.client(service).stream(build_busy_recording(), "tls") == len(simulate_iq_samples())
    assert secured_platform.client(service, service).status().replicas


def build_redis_tls_settings(secured_platform, pem_paths):
    files = {"redis_ca": pem_paths["ca"], "redis_cert": pem_paths["client_cert"], "redis_key": pem_paths["client_key"]}
    return {"redis_url": secured_platform.tls_url, "redis_password": SECRET, **files}


def test_mutual_tls_with_redis_over_tls(secured_platform, pem_paths):
    files = {"tls_cert": pem_paths["server_cert"], "tls_key": pem_paths["server_key"], "tls_client_ca": pem_paths["ca"]}
    service = secured_platform.serve("ingest", **files, **build_redis_tls_settings(secured_platform, pem_paths))
    for tls in (False, Tls(pem_paths["ca"]), Tls(pem_paths["ca"], pem_paths["other_cert"], pem_paths["other_key"])):
        assert_connection_rejected(service, tls)
    client = secured_platform.client(
        service, tls=Tls(pem_paths["ca"], pem_paths["client_cert"], pem_paths["client_key"])
    )
    assert client.stream(build_busy_recording(), "mutual") == len(simulate_iq_samples())


def test_untrusted_redis_certificate_is_rejected(secured_platform, pem_paths):
    valid_settings = build_redis_tls_settings(secured_platform, pem_paths)
    assert connect_redis(load_settings(**valid_settings)).ping()
    for overrides in (
        {"redis_ca": pem_paths["other_ca"]},
        {"redis_url": secured_platform.tls_url.replace("127.0.0.1", "localhost")},
    ):
        with pytest.raises(redis.ConnectionError, match="certificate verify failed"):
            connect_redis(load_settings(**valid_settings | overrides)).ping()


def test_wrong_redis_password_is_logged_and_replica_is_not_serving(secured_platform):
    service = secured_platform.launch("ingest", redis_password="not-" + SECRET)
    assert "password" in wait_until(lambda: service.read_events("not serving"))[0]["cause"]
    with open_channel(service.address, False) as channel:
        assert get_health_status(channel) == health_pb2.HealthCheckResponse.NOT_SERVING
        assert call_method(channel, "GetStatus") == Code.UNAVAILABLE
    assert SECRET not in service.log_path.read_text()
    service.kill()


def test_newer_storage_format_is_rejected_and_unchanged(platform):
    store = platform.redis.client
    store.set("radioscape:format", FORMAT_VERSION + 1)
    service = platform.launch("ingest")
    assert service.process.wait(90) == 2
    assert "needs a newer Radioscape" in service.log_path.read_text().splitlines()[-1]
    assert store.keys() == [b"radioscape:format"]
    store.set("radioscape:format", "2.1")
    with pytest.raises(InputError, match="newer"):
        check_format(store)


def build_source_request(**fields):
    fields = {"sensor": "bad", "stream_id": "one", "sample_rate_hz": RATE_HZ} | fields
    return StreamSpectrumRequest(source=Source(**fields))


def build_settings_request(**fields):
    return api.ClassifyRequest(settings={"sample_rate_hz": RATE_HZ} | fields)


def build_iq_chunk(**fields):
    return IqChunk(**{"samples": simulate_iq_samples()[:20_000].tobytes(), "sample_type": SAMPLE_TYPE_INT16} | fields)


def generate_invalid_requests():
    """Yield (method name, case description, messages) for each invalid call."""
    for rate_hz in (0, -20e6, 1e6, 126e6, 1e300, math.inf, math.nan):
        yield "StreamSpectrum", f"rate {rate_hz}", [build_source_request(sample_rate_hz=rate_hz)]
        yield (
            "Classify",
            f"rate {rate_hz}",
            [build_settings_request(sample_rate_hz=rate_hz), api.ClassifyRequest(iq=build_iq_chunk())],
        )
    for name in ("", "x" * 65, "a b", "a:b", "a\n", "a\0", "{a}"):
        yield "StreamSpectrum", f"sensor {name!r}", [build_source_request(sensor=name)]
        yield "StreamSpectrum", f"stream {name!r}", [build_source_request(stream_id=name)]
        yield "GetOccupancy", f"sensor {name!r}", [api.GetOccupancyRequest(sensor=name)]

    def build_float_chunk(value):
        return build_iq_chunk(samples=np.full(40_000, value, "<f4").tobytes(), sample_type=SAMPLE_TYPE_FLOAT32)

    for case, chunks in {
        "no sample type": [build_iq_chunk(sample_type=0)],
        "unknown sample type": [build_iq_chunk(sample_type=99)],
        "two sample types": [build_iq_chunk(), build_iq_chunk(sample_type=SAMPLE_TYPE_INT8, start_sample=20_000)],
        "part of a sample": [build_iq_chunk(samples=bytes(4001))],
        "negative start": [build_iq_chunk(start_sample=-1)],
        "huge start": [build_iq_chunk(start_sample=2**63 - 1)],
        **{f"centre {value}": [build_iq_chunk(center_hz=value)] for value in (-1, math.inf, math.nan)},
        **{f"samples of {value}": [build_float_chunk(value)] for value in (math.nan, math.inf, 3e38)},
    }.items():
        yield (
            "StreamSpectrum",
            case,
            [build_source_request(), *(StreamSpectrumRequest(iq=iq_chunk) for iq_chunk in chunks)],
        )
        yield "Classify", case, [build_settings_request(), *(api.ClassifyRequest(iq=iq_chunk) for iq_chunk in chunks)]

    valid_request = build_valid_images_request()
    image = valid_request.images.images[0]
    for field, values in {
        "levels": (b"", image.levels[:-1], image.levels + b"0"),
        "peak_power": (-1, math.inf, math.nan),
        "start_sample": (-1, 2**63 - 1),
        "sample_count": (0, -1, image.sample_count // 2, 2**63 - 1),
        "own_start_column": (-1, image.own_end_column, 2**31 - 1),
        "own_end_column": (-1, 0, 2**31 - 1),
    }.items():
        for index, value in enumerate(values):
            request = StreamSpectrumRequest(images={"images": [image]})
            setattr(request.images.images[0], field, value)
            yield "StreamSpectrum", f"image's {field} {index}", [build_source_request(), request]
    invalid_time = Timestamp(seconds=2**62)
    for case, messages in {
        "no messages": [],
        "no source": [valid_request],
        "two sources": [build_source_request(), build_source_request()],
        "no content": [build_source_request(), b""],
        "no images": [build_source_request(), StreamSpectrumRequest(images={})],
        "overlapping images": [build_source_request(), StreamSpectrumRequest(images={"images": [image, image]})],
        "images of another rate": [build_source_request(sample_rate_hz=100e6), valid_request],
        "images' centre": [
            build_source_request(),
            StreamSpectrumRequest(images={"images": [image], "center_hz": math.nan}),
        ],
        "images' time": [
            build_source_request(),
            StreamSpectrumRequest(images={"images": [image], "start_time": invalid_time}),
        ],
        "chunk's time": [build_source_request(), StreamSpectrumRequest(iq=build_iq_chunk(start_time=invalid_time))],
        "images after IQ": [build_source_request(), StreamSpectrumRequest(iq=build_iq_chunk()), valid_request],
    }.items():
        yield "StreamSpectrum", case, messages

    iq = api.ClassifyRequest(iq=build_iq_chunk())
    yield "Classify", "no settings", [iq]
    yield "Classify", "two settings", [build_settings_request(), build_settings_request()]
    yield "Classify", "no samples", [build_settings_request()]
    yield "Classify", "unknown class", [build_settings_request(classes=["semaphore"]), iq]
    yield "Classify", "many models", [build_settings_request(models=["ism"] * 17), iq]
    for low_hz, high_hz in ((2, 1), (-1, 1), (math.nan, 1), (1, math.inf)):
        band = api.Band(low_hz=low_hz, high_hz=high_hz)
        yield "ClassifierService/Watch", f"band {low_hz} {high_hz}", [api.WatchRequest(band=band)]
        yield "ActivateModel", f"band {low_hz} {high_hz}", [api.ActivateModelRequest(model="ism", band=band)]
        yield "RollBackModel", f"band {low_hz} {high_hz}", [api.RollBackModelRequest(band=band)]
    for probability in (-1, 2, math.nan):
        yield "ClassifierService/Watch", f"probability {probability}", [api.WatchRequest(min_probability=probability)]
    for token in ("$", "junk", "-1", "9" * 30, "9" * 30 + "-0", "1-1-1-1-1"):
        yield "ClassifierService/Watch", f"token {token}", [api.WatchRequest(resume_token=token)]
    yield "GetOccupancy", "far future", [api.GetOccupancyRequest(sensor="a", end_time=invalid_time)]
    yield "GetOccupancy", "too long", [api.GetOccupancyRequest(sensor="a", start_time=Timestamp(seconds=1))]
    yield "UploadModel", "not a model", [api.UploadModelRequest(content=b"junk" * 100)]
    yield "UploadModel", "no messages", []
    yield "DeleteModel", "long request_id", [api.DeleteModelRequest(version="a", request_id="x" * 65)]


def build_valid_images_request():
    return StreamSpectrumRequest.FromString(
        next(generate_spectrogram_messages(build_busy_recording(), False, None, True)).request
    )


def test_invalid_requests_return_expected_status_without_affecting_other_streams(shared_platform, server, channel):
    client = shared_platform.client(server, token=TOKENS["admin"])
    all_sent_event = threading.Event()
    recording = build_repeated_recording(3, lambda index: index == 2 and all_sent_event.wait(120))
    concurrent_stream = BackgroundCall(client.stream, recording, "bystander")
    try:
        wait_until(lambda: any(sensor.source.sensor == "bystander" for sensor in client.status().sensors))
        cases = [(*case, Code.INVALID_ARGUMENT) for case in generate_invalid_requests()]
        first_messages = {
            "StreamSpectrum": build_source_request(),
            "Classify": build_settings_request(),
            "UploadModel": b"",
        }
        first_messages |= dict.fromkeys(
            ("AddSurvey", "UploadMap", "Calibrate", "UploadTracker"), b"\x0a\x01a"
        )  # a site
        nodes = [{"name": "a"}, {"name": "b"}]
        first_messages["StreamLinks"] = StreamLinksRequest(source={"site": "a", "stream_id": "a", "nodes": nodes})
        client_streaming_methods = {method.name for method in METHODS.values() if method.client_streaming}
        assert client_streaming_methods == {
            *first_messages,
            "StreamLocate",
            "RunTracker",
        }  # which need a map or a tracker
        for case, data, code in (
            ("oversized", bytes(MAX_MESSAGE_BYTES + 1), Code.RESOURCE_EXHAUSTED),
            ("undecodable", b"\xff" * 20, Code.INVALID_ARGUMENT),
            ("truncated", b"\x0a\x20abc", Code.INVALID_ARGUMENT),
        ):
            cases += [(name, case, [data], code) for name in METHODS]
            cases += [(name, f"later {case}", [first, data], code) for name, first in first_messages.items()]
        cases += [
            ("GetOccupancy", "not UTF-8", [b"\x0a\x01\xff"], Code.INVALID_ARGUMENT),
            ("Classify", "unknown model", [build_settings_request(models=["none"])], Code.NOT_FOUND),
            (
                "StreamSpectrum",
                "good images",
                [build_source_request(stream_id="images"), build_valid_images_request()],
                Code.OK,
            ),
            (
                "StreamSpectrum",
                "good IQ",
                [build_source_request(stream_id="iq"), StreamSpectrumRequest(iq=build_iq_chunk())],
                Code.OK,
            ),
            ("Classify", "good IQ", [build_settings_request(), api.ClassifyRequest(iq=build_iq_chunk())], Code.OK),
        ]
        results = [(name, case, code, call_method(channel, name, messages)) for name, case, messages, code in cases]
    finally:
        all_sent_event.set()
    assert [result for result in results if result[2] != result[3]] == []
    assert concurrent_stream.result() == recording.sample_count
    windows = collect_sightings(client, "bystander", recording.sample_count)
    assert_covered_once(windows, recording.sample_count)
    assert not any(window.gap for window in windows)
    assert not server.read_events("call failed")
    assert server.read_metric("radioscape_calls_total", method="Classify", code="OK") == 1
    assert not client.dead_letters()


@pytest.mark.parametrize("abort_reason", ["oversized", "cancelled"])
def test_aborted_stream_is_not_counted_as_ok(server, channel, abort_reason):
    def count_calls(**labels):
        return server.read_metric("radioscape_calls_total", method="StreamSpectrum", **labels)

    def abort_stream():
        first_response_event = threading.Event()
        done_event = threading.Event()

        def generate_messages():
            yield build_source_request(stream_id=abort_reason).SerializeToString()
            first_response_event.wait(90)
            if abort_reason == "oversized":
                yield bytes(MAX_MESSAGE_BYTES + 1)
            done_event.wait(90)

        start_call = channel.stream_stream("/radioscape.v1.IngestService/StreamSpectrum")
        responses = start_call(generate_messages(), metadata=build_auth_metadata(TOKENS["write"]), timeout=60)
        next(responses)
        first_response_event.set()
        if abort_reason == "cancelled":
            responses.cancel()
        assert responses.code() == (Code.CANCELLED if abort_reason == "cancelled" else Code.RESOURCE_EXHAUSTED)
        done_event.set()

    wait_until(lambda: not server.read_metric("radioscape_open_calls", method="StreamSpectrum"))
    ok_count = count_calls(code="OK")
    total_count = count_calls()
    for _ in range(20):  # repeated, since the failure is a race within gRPC
        abort_stream()
    wait_until(lambda: count_calls() >= total_count + 20)
    assert count_calls(code="OK") == ok_count


@pytest.fixture(scope="module")
def rate_limited_server(tmp_path_factory):
    with Platform(tmp_path_factory.mktemp("limited")) as running_platform:
        tokens = {"admin_token": ",".join([*TOKENS.values(), SECOND_TOKEN])}
        yield (
            running_platform,
            running_platform.serve("ingest", max_sensors=2, max_calls_per_s=3, max_calls=4, **tokens),
        )


def test_max_sensors_is_enforced(rate_limited_server):
    platform, service = rate_limited_server
    client = platform.client(service, token=TOKENS["write"])
    for sensor in ("first", "second", "first"):
        assert client.stream(build_busy_recording(), sensor) == len(simulate_iq_samples())
    with pytest.raises(ServerError, match="RADIOSCAPE_MAX_SENSORS") as error_info:
        client.stream(build_busy_recording(), "third")
    assert error_info.value.code == Code.RESOURCE_EXHAUSTED
    assert [listed_sensor.source.sensor for listed_sensor in client.status().sensors] == ["first", "second"]


def test_client_retries_throttled_call_and_rate_limit_is_per_token(rate_limited_server):
    platform, service = rate_limited_server
    client = platform.client(service, token=TOKENS["read"])

    def is_throttled():
        assert client.status().replicas
        return service.read_metric("radioscape_calls_total", method="GetStatus", code="RESOURCE_EXHAUSTED")

    wait_until(is_throttled)
    with open_channel(service.address, False) as channel:
        wait_until(
            lambda: (
                call_method(channel, "GetStatus", metadata=build_auth_metadata(TOKENS["read"]))
                == Code.RESOURCE_EXHAUSTED
            )
        )
        assert call_method(channel, "GetStatus") == Code.OK


def test_invalid_tokens_are_throttled_but_authenticated_client_is_not(rate_limited_server):
    _, service = rate_limited_server
    with open_channel(service.address, False) as channel:
        wait_until(lambda: call_method(channel, "GetStatus") == Code.OK)
        invalid_tokens = (build_auth_metadata(f"wrong-0123456789-{index}") for index in range(10**6))
        wait_until(
            lambda: call_method(channel, "GetStatus", metadata=next(invalid_tokens)) == Code.RESOURCE_EXHAUSTED, 10
        )
        assert call_method(channel, "GetStatus") == Code.OK


def test_client_retries_when_replica_reaches_max_calls(rate_limited_server, monkeypatch):
    platform, service = rate_limited_server
    has_waited = threading.Event()
    clock = MagicMock(monotonic=time.monotonic)
    clock.sleep.side_effect = lambda _: has_waited.set()
    monkeypatch.setattr("radioscape.client.connection.time", clock)

    def generate_blocked_requests():
        has_waited.wait(90)
        yield from ()

    with open_channel(service.address, False) as channel:
        start_call = channel.stream_stream("/radioscape.v1.IngestService/StreamSpectrum")
        calls = []

        def is_full():
            calls[:] = [call for call in calls if not call.done()]
            if len(calls) < 4:
                calls.append(start_call(generate_blocked_requests(), metadata=build_auth_metadata(TOKENS["admin"])))
            return service.read_metric("radioscape_open_calls", method="StreamSpectrum") == 4

        wait_until(is_full)
        assert platform.client(service, token=SECOND_TOKEN).status().replicas
        assert has_waited.is_set()


def test_rate_limiter_allows_burst_and_rejections_consume_no_tokens(monkeypatch):
    clock = MagicMock(**{"monotonic.return_value": 100.0})
    monkeypatch.setattr("radioscape_services.runtime.interceptors.time", clock)
    limiter = RateLimiter(4)
    assert [limiter.acquire_tokens("a") for _ in range(12)] == [0] * 9 + [0.25] * 3
    assert limiter.acquire_tokens("b") == 0
    clock.monotonic.return_value += 0.5
    assert [limiter.acquire_tokens("a") for _ in range(3)] == [0, 0, 0.25]
