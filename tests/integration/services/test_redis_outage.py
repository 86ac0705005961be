"""Probes, clients and a standalone console during a Redis outage."""

import grpc
import pytest
import urllib3
from grpc_health.v1 import health_pb2, health_pb2_grpc

from radioscape.client import connection
from radioscape.errors import InputError
from radioscape_services.runtime.settings import ConsoleSettings, Settings, load_settings
from tools.testing.processes import Service, find_free_port, wait_until
from tools.testing.streams import BackgroundCall

TOKEN = "r" * 20


def is_routable(health_port):
    with grpc.insecure_channel(f"127.0.0.1:{health_port}") as channel:
        request = health_pb2.HealthCheckRequest(service="routing")
        response = health_pb2_grpc.HealthStub(channel).Check(request, timeout=60, wait_for_ready=True)
    return response.status == response.SERVING


def request_console(port, path, token=TOKEN, host="localhost"):
    headers = {"Host": host, "X-Radioscape": "1", "Authorization": f"Bearer {token}"}
    return urllib3.request("GET", f"http://127.0.0.1:{port}{path}", headers=headers, retries=False)


def test_replica_stays_routable_and_new_client_logs_reason_and_retries(platform, monkeypatch, caplog):
    monkeypatch.setattr(connection, "_INITIAL_CONNECT_TIMEOUT_S", 0)
    monkeypatch.setattr(connection, "_WARNING_DELAY_S", 0.1)
    health_port = find_free_port()
    service = platform.serve("scheduler", health_port=health_port)
    assert service.read_metric("radioscape_redis_up") == 1
    platform.redis.kill()
    wait_until(lambda: not service.read_metric("radioscape_serving"))
    assert service.read_metric("radioscape_redis_up") == 0
    assert is_routable(health_port)

    status_call = BackgroundCall(platform.client(service).status)
    wait_until(lambda: "Redis does not respond; retrying" in caplog.text or not status_call.is_alive())
    platform.redis.start()
    assert status_call.result().queues
    assert len(caplog.records) == 1
    wait_until(lambda: service.read_metric("radioscape_redis_up"))


def test_replica_that_never_reached_redis_is_not_routable(platform):
    health_port = find_free_port()
    service = platform.launch("scheduler", health_port=health_port, redis_url=f"redis://127.0.0.1:{find_free_port()}")
    wait_until(lambda: any("Redis" in event["cause"] for event in service.read_events("not serving")))
    assert not is_routable(health_port)


def test_standalone_console_requires_no_secret_and_reports_outage(platform, tmp_path):
    console_port = find_free_port()
    health_port = find_free_port()
    backend = platform.launch("scheduler", read_token=TOKEN)
    settings = {"console_server": backend.address, "console_port": console_port, "health_port": health_port}
    console = Service(["console"], tmp_path / "console.log", **settings).launch()
    platform.callback(console.kill)
    backend.wait_until_ready()
    console.wait_until_ready()
    assert request_console(console_port, "/api/system/status").status == 200
    assert request_console(console_port, "/api/system/status", token="wrong").status == 401
    assert request_console(console_port, "/metrics").status == 404
    assert request_console(console.http_port, "/metrics").status == 200
    assert console.read_metric("radioscape_serving", service="console") == 1

    platform.redis.kill()
    response = request_console(console_port, "/api/system/status")
    assert response.status == 503
    assert "Redis" in response.json()["error"]
    assert is_routable(health_port)
    console.process.terminate()
    assert console.process.wait(60) == 0


@pytest.mark.parametrize(
    ("settings_type", "console_server"),
    [(ConsoleSettings, ""), (ConsoleSettings, "localhost:1"), (ConsoleSettings, "[::1]"), (Settings, "platform.test")],
)
def test_settings_that_could_expose_a_platform_require_a_token(settings_type, console_server):
    with pytest.raises(InputError, match="needs a token"):
        load_settings(settings_type, host="0.0.0.0", console_server=console_server)
