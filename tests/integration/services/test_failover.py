"""A fail-over between two real Redis servers, behind a TCP proxy that leaves established connections open."""

import socket
import socketserver
import threading
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import pytest
import redis

from radioscape_services.runtime.settings import Settings
from radioscape_services.runtime.store import connect_redis, is_outage, update_idempotently
from tools.testing.processes import Platform, RedisServer, wait_until
from tools.testing.streams import build_busy_recording, collect_sightings


def forward_bytes(source, destination):
    with suppress(OSError):
        while data := source.recv(2**16):
            destination.sendall(data)
    with suppress(OSError):
        destination.shutdown(socket.SHUT_RDWR)


class ForwardingHandler(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(("127.0.0.1", self.server.upstream_port)) as upstream:
            for connection in (self.request, upstream):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=forward_bytes, args=(upstream, self.request), daemon=True).start()
            forward_bytes(self.request, upstream)


@pytest.fixture
def deployment(tmp_path):
    options = ("--repl-diskless-sync-delay", "0")
    with ExitStack() as stack:
        platform = stack.enter_context(Platform(tmp_path, *options))
        primary = platform.redis
        replica = RedisServer(tmp_path / "replica", *options, "--replicaof", "127.0.0.1", primary.port).start()
        stack.callback(replica.kill)
        wait_until(lambda: replica.client.info("replication")["master_link_status"] == "up")
        proxy = stack.enter_context(socketserver.ThreadingTCPServer(("127.0.0.1", 0), ForwardingHandler))
        proxy.daemon_threads = True
        proxy.upstream_port = primary.port
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        stack.callback(proxy.shutdown)

        def fail_over():
            primary.client.execute_command("FAILOVER")
            wait_until(lambda: replica.client.info("replication")["role"] == "master")
            wait_until(lambda: primary.client.info("replication")["master_failover_state"] == "no-failover")
            proxy.upstream_port = replica.port

        url = f"redis://127.0.0.1:{proxy.server_address[1]}"
        yield SimpleNamespace(platform=platform, url=url, fail_over=fail_over, new_primary=replica.client)


WRITES = {
    "command": lambda store: store.set("key", "value"),
    "pipeline": lambda store: store.pipeline(transaction=False).set("key", "value").get("key").execute(),
    "script": lambda store: store.eval("return redis.call('SET', KEYS[1], 'value')", 1, "key"),
    "transaction": lambda store: update_idempotently(
        store, "key", "", lambda _, transaction: transaction.set("key", "value") and b""
    ),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_one_rejected_write_replaces_all_connections(deployment, write):
    with connect_redis(Settings(redis_url=deployment.url)) as store:
        pool = store.connection_pool
        idle_connections = [pool.get_connection() for _ in range(3)]
        active_connection = pool.get_connection()
        for connection in idle_connections:
            pool.release(connection)
        deployment.fail_over()
        with pytest.raises(redis.ResponseError) as error_info:
            write(store)
        assert is_outage(error_info.value)
        pool.release(active_connection)
        write(store)
        assert deployment.new_primary.get("key") == b"value"
        for connection in [pool.get_connection() for _ in range(4)]:
            connection.send_command("ROLE")
            assert connection.read_response()[0] == b"master"


def test_services_continue_on_new_primary(deployment):
    service = deployment.platform.serve("ingest", "classifier", redis_url=deployment.url)
    client = deployment.platform.client(service)
    assert collect_sightings(client, "before", client.stream(build_busy_recording(), "before"))
    deployment.fail_over()
    assert collect_sightings(client, "after", client.stream(build_busy_recording(), "after"))
    wait_until(lambda: [replica.problem for replica in client.status().replicas] == [""])
