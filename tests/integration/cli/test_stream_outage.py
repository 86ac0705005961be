"""Live sources resume after a platform outage that exceeds the client's default retry timeout."""

import signal
import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import pytest

from tools.testing.link_senders import NODES_CSV, Broker, PseudoTerminal, build_text_line
from tools.testing.processes import Platform, build_environment, wait_until

# The command, with a default retry timeout of 0 s in place of 60 s: a finite timeout expires at the first failure.
LAUNCHER = """
from radioscape.client import Client
from radioscape_cli.main import main

Client.__init__.__kwdefaults__["patience_s"] = 0
main()
"""


@pytest.fixture
def platform(tmp_path):
    with Platform(tmp_path) as running_platform:
        yield running_platform


def test_every_live_source_resumes_after_outage(platform, tmp_path):
    ingest, redis = platform.serve("ingest"), platform.redis.client
    broker = platform.enter_context(Broker(tmp_path))
    terminal = PseudoTerminal(tmp_path / "port")
    platform.callback(terminal.unplug)
    (nodes_path := tmp_path / "nodes.csv").write_text(NODES_CSV)
    iq_options = ["--datatype", "sc16", "--rate", "2M", "--center", "915M", "--pace", "max", "-"]
    arguments_by_name = {
        "serial-links": ["--nodes", nodes_path, terminal.path, "--site"],
        "mqtt-links": ["--nodes", nodes_path, broker.url, "--site"],
        "piped-links": ["--nodes", nodes_path, "--live", "-", "--site"],
        "piped-iq": [*iq_options, "--sensor"],
    }
    processes = {}
    for name, arguments in arguments_by_name.items():
        command = [sys.executable, "-c", LAUNCHER, "stream", "--server", ingest.address, *arguments, name]
        processes[name] = subprocess.Popen(
            command, env=build_environment(), stdin=subprocess.PIPE, stderr=subprocess.PIPE
        )
        platform.callback(processes[name].communicate)
        platform.callback(processes[name].kill)
    noise = np.random.default_rng(0).normal(0, 300, 2**20).astype(np.int16).tobytes()

    def send_and_check_stored():
        assert [process.stderr.read() for process in processes.values() if process.poll() is not None] == []
        line = build_text_line(time.time() * 1000)
        terminal.write(line)
        broker.publish(line)
        for name, content in {"piped-links": line, "piped-iq": noise}.items():
            with suppress(BrokenPipeError):  # the next call reports why the process ended
                processes[name].stdin.write(content)
                processes[name].stdin.flush()
        has_links = all(
            any(redis.type(key) == b"stream" for key in redis.keys(f"*{name}*"))
            for name in processes
            if "links" in name
        )
        return has_links and redis.keys("*stream:piped-iq:*")

    wait_until(send_and_check_stored, 60)
    ingest.kill()
    redis.flushall()
    ingest.start()
    wait_until(send_and_check_stored, 60)
    for name in ("serial-links", "mqtt-links"):
        processes[name].send_signal(signal.SIGINT)
    for process in processes.values():
        process.stdin.close()
        process.stdin = None
        assert process.wait(60) == 0, process.stderr.read()
