import signal
import subprocess
import time

import pytest

from tools.testing.link_senders import NODES_CSV, Broker, PseudoTerminal, build_text_line
from tools.testing.processes import RADIOSCAPE, Platform, build_environment, wait_until


@pytest.fixture(scope="module")
def ingest(tmp_path_factory):
    with Platform(tmp_path_factory.mktemp("platform")) as platform:
        service = platform.serve("ingest")
        service.has_links_of = lambda site: any(
            platform.redis.client.type(key) == b"stream" for key in platform.redis.client.keys(f"*{site}*")
        )
        yield service


@pytest.fixture
def nodes_path(tmp_path):
    (tmp_path / "hall.csv").write_text(NODES_CSV)
    return tmp_path / "hall.csv"


@pytest.fixture
def start_stream(ingest, nodes_path):
    processes = []

    def start_process(site, *arguments):
        command = [RADIOSCAPE, "stream", "--site", site, "--nodes", nodes_path, "--server", ingest.address, *arguments]
        processes.append(
            subprocess.Popen(command, env=build_environment(), stdin=subprocess.PIPE, stderr=subprocess.PIPE)
        )
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()
        process.communicate()


def wait_for_stderr(process, content=b""):
    stderr = process.communicate(content, timeout=60)[1].decode()
    assert process.returncode == 0, stderr
    return stderr


def test_file_streams_unpaced_and_in_real_time(cli, ingest, nodes_path, tmp_path):
    (tmp_path / "links").write_bytes(build_text_line(0) + build_text_line(250) + build_text_line(500))
    command = ["stream", "--nodes", nodes_path, "--server", ingest.address, "links"]
    assert "sent 3 frames to the site hall" in cli(*command).err
    start_time_s = time.monotonic()
    assert "sent 3 frames to the site paced" in cli(*command, "--site", "paced", "--pace", "real").err
    assert time.monotonic() - start_time_s >= 0.5


def test_pipe_streams_frames_and_skips_invalid_lines(start_stream):
    stderr = wait_for_stderr(
        start_stream("piped", "--live", "-"), build_text_line(0) + b"booting\n" + build_text_line(1)
    )
    assert "sent 2 frames to the site piped; skipped 1 unreadable" in stderr


def test_serial_port_streams_until_sigint(ingest, start_stream, tmp_path):
    terminal = PseudoTerminal(tmp_path / "port")
    process = start_stream("wired", terminal.path)
    wait_until(
        lambda: terminal.write(b"\xff" + build_text_line(time.time() * 1000)) or ingest.has_links_of("wired"), 60
    )
    process.send_signal(signal.SIGINT)
    assert "to the site wired; skipped" in wait_for_stderr(process)
    terminal.unplug()


def test_mqtt_streams_until_sigterm(ingest, start_stream, tmp_path):
    with Broker(tmp_path) as broker:
        process = start_stream("brokered", broker.url)
        broker.wait_for_log("SUBACK")
        broker.publish("{", build_text_line(0), build_text_line(1))
        wait_until(lambda: ingest.has_links_of("brokered"), 60)
        process.terminate()
        assert "sent 2 frames to the site brokered; skipped 1 unreadable" in wait_for_stderr(process)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["links", "--site", "hall"], "--site is for links, which also need --nodes"),
        (["links", "--nodes", "hall.csv", "--raw"], "--raw is for recordings"),
        (["links", "--nodes", "hall.csv"], "links: No such file"),
        (["/dev/null", "--nodes", "hall.csv"], "cannot be opened as a serial port"),
    ],
)
def test_invalid_arguments_are_rejected(cli, ingest, nodes_path, arguments, expected_message):
    assert expected_message in cli("stream", "--server", ingest.address, *arguments, status=2).err
