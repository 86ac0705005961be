"""Streaming calls through a real nginx."""

import os
import shutil
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import numpy as np
import pytest

from radioscape.client import Client, ServerError, connection
from radioscape.errors import UnavailableError
from radioscape.tracking import simulator
from tools.testing.processes import Process, find_free_port, wait_until
from tools.testing.streams import BackgroundCall, assert_covered_once, build_repeated_recording, collect_sightings

NGINX_CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log access.log;
    client_body_temp_path body;
    fastcgi_temp_path fastcgi;
    proxy_temp_path proxy;
    scgi_temp_path scgi;
    uwsgi_temp_path uwsgi;
    server {{
        listen 127.0.0.1:{port} http2;
        client_max_body_size 0;
        location / {{ grpc_pass {upstream}; {directives} }}
    }}
}}
"""
SHORT_TIMEOUTS = "grpc_read_timeout 300ms; client_body_timeout 300ms;"


class Nginx(Process):
    def __init__(self, directory, upstream, directives):
        self.port = find_free_port()
        self.address = f"127.0.0.1:{self.port}"
        self._access_log = directory / "access.log"
        config = NGINX_CONFIG.format(port=self.port, upstream=upstream, directives=directives)
        (directory / "nginx.conf").write_text(config)
        program = shutil.which("nginx", path=os.environ["PATH"] + ":/usr/sbin")
        assert program, "nginx is missing; `make nginx` installs it"
        super().__init__([program, "-p", directory, "-c", "nginx.conf", "-e", "stderr"], directory / "nginx.log")

    def is_listening(self):
        assert self.process.poll() is None, self.log_path.read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def count_finished_calls(self, method):
        return self._access_log.read_text().count(f"/{method} ")


@pytest.fixture
def start_nginx(tmp_path):
    with ExitStack() as stack:

        def start_nginx(upstream, directives=""):
            nginx = Nginx(tmp_path, upstream, directives).launch()
            stack.callback(nginx.kill)
            wait_until(nginx.is_listening)
            return nginx

        yield start_nginx


@pytest.fixture
def start_mock_server():
    """Yield a function that serves `handler` for every method, and returns the address."""
    with ExitStack() as stack:

        def start_mock_server(handler):
            class Dispatcher(grpc.GenericRpcHandler):
                def service(self, _):
                    return grpc.stream_stream_rpc_method_handler(handler)

            server = grpc.server(ThreadPoolExecutor(8), [Dispatcher()])
            port = server.add_insecure_port("127.0.0.1:0")
            server.start()
            stack.callback(server.stop, 0)
            return f"127.0.0.1:{port}"

        yield start_mock_server


def simulate_links():
    rng = np.random.default_rng(0)
    site = simulator.simulate_site(rng)
    return site.nodes, site.record(*site.empty(), rng)[:20]


def test_streams_and_watch_resume_after_server_restart(platform, start_nginx):
    service = platform.serve("ingest", "classifier", reclaim_s=1)
    client = platform.client(start_nginx(service.address))
    has_restarted = threading.Event()
    recording = build_repeated_recording(6, lambda index: index == 3 and has_restarted.wait(120))
    nodes, frames = simulate_links()

    def generate_frames():
        yield frames[:10]
        has_restarted.wait(120)
        yield frames[10:]

    watcher = BackgroundCall(collect_sightings, client, "radio", recording.sample_count)
    radio = BackgroundCall(client.stream, recording, "radio")
    network = BackgroundCall(client.tracking.send_links, "room", nodes, generate_frames())
    wait_until(lambda: service.read_metric("radioscape_samples_total", stage="classified"))
    wait_until(lambda: service.read_metric("radioscape_frames_total", stage="ingested"))
    wait_until(lambda: service.read_metric("radioscape_open_calls", method="Watch"))
    service.kill()
    service.start()
    has_restarted.set()

    assert radio.result() == recording.sample_count
    assert network.result() == client.status().tracked_sites[0].frame_count == len(frames)
    assert_covered_once(watcher.result(), recording.sample_count)


def test_idle_stream_and_watch_resume_after_proxy_timeouts(platform, start_nginx):
    service = platform.serve("ingest", "classifier")
    nginx = start_nginx(service.address, SHORT_TIMEOUTS)
    client = platform.client(nginx)

    def wait_for_timeouts(index):
        if index == 2:
            wait_until(lambda: min(map(nginx.count_finished_calls, ("StreamSpectrum", "Watch"))) >= 2)

    recording = build_repeated_recording(4, wait_for_timeouts)
    watch = client.watch(["radio"], include_quiet=True, resume_token="0")

    def read_all_sightings():
        sightings = []
        while sum(item.end_sample - item.start_sample for item in sightings) < recording.sample_count:
            sightings += next(watch).sightings
        return sorted(sightings, key=lambda item: item.start_sample)

    watcher = BackgroundCall(read_all_sightings)
    assert client.stream(recording, "radio") == recording.sample_count
    assert_covered_once(watcher.result(), recording.sample_count)


def test_idle_stream_continues_beyond_retry_timeout(start_mock_server, start_nginx):
    def acknowledge_nothing(requests, _):
        yield b""
        list(requests)

    nginx = start_nginx(start_mock_server(acknowledge_nothing), SHORT_TIMEOUTS)

    def generate_no_frames():
        wait_until(lambda: nginx.count_finished_calls("StreamLinks") >= 4)
        yield from ()

    with Client(nginx.address, patience_s=0.3) as client:
        assert client.tracking.send_links("room", None, generate_no_frames()) == 0


@pytest.mark.parametrize("code", [grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN])
def test_server_error_ends_call_without_retry(start_mock_server, start_nginx, code):
    calls = []

    def fail_after_first_response(requests, context):
        calls.append(list(requests))
        yield b""
        context.abort(code, "a defect")

    with Client(start_nginx(start_mock_server(fail_after_first_response)).address) as client:
        with pytest.raises(ServerError, match="a defect") as error:
            list(client.watch())
        assert error.value.code == code
    assert len(calls) == 1


def test_call_longer_than_proxy_timeout_has_bounded_retries(start_mock_server, start_nginx, monkeypatch):
    monkeypatch.setattr(connection, "_RECOVERY_THRESHOLD_S", 0.1)

    def respond_once(_, context):
        while calls and context.is_active():
            time.sleep(0.02)
        calls.append(context)
        yield b""

    calls = []
    with Client(start_nginx(start_mock_server(respond_once), SHORT_TIMEOUTS).address, patience_s=0.5) as client:
        client.status()
        with pytest.raises(UnavailableError, match="proxy"):
            BackgroundCall(client.status).result()


@pytest.mark.parametrize(("status", "message"), [(404, "HTTP status 404"), (413, "limit on the request body size")])
def test_proxy_rejection_names_its_status(start_nginx, status, message):
    nginx = start_nginx(f"127.0.0.1:{find_free_port()}", f"default_type application/grpc; return {status} '';")
    with Client(nginx.address) as client, pytest.raises(ServerError, match=message):
        client.status()
