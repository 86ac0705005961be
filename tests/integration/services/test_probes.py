"""The health port, and the liveness check."""

import time

import grpc
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc

from radioscape_services.server import health
from tools.testing.processes import find_free_port, wait_until


def test_health_port_is_plaintext_and_liveness_passes_without_redis(platform, tmp_path):
    port = find_free_port()
    pem_path = tmp_path / "tls.pem"
    trustme.CA().issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(pem_path)
    platform.serve("tracker", health_port=port, stall_s=1, tls_cert=pem_path, tls_key=pem_path)
    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:

        def is_serving(service):
            response = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service), 5)
            return response.status == response.SERVING

        assert is_serving("")
        assert is_serving("liveness")
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            is_serving("livenes")
        with pytest.raises(grpc.RpcError, match="UNIMPLEMENTED"):
            channel.unary_unary("/radioscape.v1.PlatformService/GetStatus")(b"", 5)
        platform.redis.kill()
        wait_until(lambda: not is_serving(""))
        time.sleep(2.5)
        assert is_serving("liveness")


def test_liveness_fails_for_stalled_worker_or_loop_but_not_for_outage(monkeypatch):
    clock_s = [0]
    stalled_workers = []
    monkeypatch.setattr(health, "time", type("Clock", (), {"monotonic": lambda: clock_s[0]}))
    liveness = health.LivenessMonitor(stall_timeout_s=30)
    liveness.stall_checks.append(lambda: stalled_workers)

    def is_alive_at(time_s, has_outage=False):
        clock_s[0] = time_s
        liveness.record_tick(has_outage)
        return liveness.is_alive()

    assert is_alive_at(100)
    stalled_workers.append("a worker")
    assert is_alive_at(200, has_outage=True)
    assert is_alive_at(220)
    assert not is_alive_at(231)
    stalled_workers.clear()
    assert is_alive_at(240)
    clock_s[0] = 301
    assert not liveness.is_alive()
