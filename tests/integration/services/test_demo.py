"""`radioscape demo`: its output, its live results and its cleanup."""

import re
import signal
import socket
from contextlib import ExitStack, suppress

import numpy as np
import pytest
import urllib3

from radioscape.client import Client
from radioscape.client.connection import ServerError
from radioscape.rpc.common import DEFAULT_PORT
from radioscape.tracking.simulator import simulate_site
from radioscape_cli.simulated_site import site
from tools.testing.processes import (
    LIVE_RESULT_WAITERS,
    DemoProcess,
    build_environment,
    find_free_port,
    read_process_stat,
    wait_until,
)


def assert_cleaned_up(demo, process_ids):
    wait_until(lambda: all(read_process_stat(process_id)[:1] in ([], ["Z"]) for process_id in process_ids), 20)
    assert not list(demo.temporary_directory.iterdir())


def test_demo_runs_all_jobs_despite_user_settings_and_occupied_ports(tmp_path):
    token = "a-token-of-another-platform"
    home = tmp_path / "home"
    env = build_environment(
        home=home, server=f"127.0.0.1:{find_free_port()}", token=token, admin_token=token, tls="on", host="localhost"
    )
    with ExitStack() as stack:
        for port in (DEFAULT_PORT, DEFAULT_PORT + 1):
            with suppress(OSError):  # the port is already in use
                stack.enter_context(socket.create_server(("127.0.0.1", port)))
        demo = stack.enter_context(DemoProcess(tmp_path, env))
        with demo.connect() as client:
            assert re.fullmatch(r"http://127\.0\.0\.1:\d+/#token=\w+", demo.address)
            with Client(client.server, token="") as anonymous, pytest.raises(ServerError, match="token is missing"):
                anonymous.status()
            assert urllib3.request("GET", demo.address, timeout=20).status == 200
            assert LIVE_RESULT_WAITERS["people"](client).simulated
            assert LIVE_RESULT_WAITERS["spectrum"](client).source.simulated
            assert {fix.device for fix in LIVE_RESULT_WAITERS["fixes"](client).fixes} == set(site.DEVICES)
            assert client.maps.download(site.OFFICE_SITE).survey.simulated

            def get_assigned_signals():
                return {receiver.order.signal.name for receiver in client.schedule.status().receivers}

            wait_until(lambda: {"wifi-6", "bluetooth", "zigbee-15"} <= get_assigned_signals())
            assert client.schedule.status().ledger.simulated
        process_ids = demo.list_process_ids()
        demo.process.send_signal(signal.SIGINT)
        assert demo.process.wait(30) == 0, demo.log_path.read_text()
        assert not demo.process.stdout.read()
        assert "Traceback" not in demo.log_path.read_text()
        assert_cleaned_up(demo, process_ids)
    assert not home.exists()


@pytest.mark.parametrize("signal_number", [signal.SIGHUP, signal.SIGKILL])
def test_demo_cleans_up_after_sighup_or_sigkill(tmp_path, signal_number):
    with DemoProcess(tmp_path, build_environment(), "--port", "0", "--http-port", "0") as demo:
        demo.connect().close()
        process_ids = demo.list_process_ids()
        assert len(process_ids) > 3
        demo.process.send_signal(signal_number)
        assert demo.process.wait(30) == (0 if signal_number == signal.SIGHUP else -signal_number), (
            demo.log_path.read_text()
        )
        assert_cleaned_up(demo, process_ids)


def test_demo_fails_if_requested_port_is_in_use(tmp_path):
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        DemoProcess(
            tmp_path, build_environment(), "--port", str(listener.getsockname()[1]), "--http-port", "0"
        ) as demo,
    ):
        assert demo.process.wait(60) == 1
        assert "cannot listen" in demo.log_path.read_text()
        assert_cleaned_up(demo, [])


def test_emitters_are_initially_present_then_intermittent():
    assert {emitter.technology for emitter in site.INTERMITTENT_EMITTERS if emitter.is_present(0)} == {
        "wifi",
        "bluetooth",
        "zigbee",
    }
    for emitter in site.INTERMITTENT_EMITTERS:
        is_present = [emitter.is_present(time_s) for time_s in range(120)]
        assert np.count_nonzero(np.diff(is_present)) >= 2


def test_first_person_has_continuous_path():
    rng = np.random.default_rng(0)
    xy_m = site.generate_paths_m(simulate_site(rng, site.SIZE_M, site.NODE_COUNT), rng)
    assert np.linalg.norm(xy_m[:, 0] - np.roll(xy_m[:, 0], 1, axis=0), axis=1).max() < 1
    assert 0.2 < np.isfinite(xy_m[:, 1]).mean() < 0.9
