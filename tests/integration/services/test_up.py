"""`radioscape up` and its client commands, run as subprocesses."""

import json
import os
import re
import shutil
import signal
import socket
import stat
import subprocess
import tempfile
from itertools import islice
from pathlib import Path

import psutil
import pytest
import redis
import urllib3

from radioscape.client import Client
from radioscape.client.connection import ServerError
from radioscape_services.runtime.settings import Settings
from radioscape_services.runtime.store import connect_redis, update_idempotently
from radioscape_services.server.private_redis import get_log_directory, start_private_redis
from tools.testing.processes import RADIOSCAPE, UpProcess, build_environment, find_free_port, wait_until
from tools.testing.streams import build_busy_recording, collect_sightings, simulate_iq_samples

RAW_IQ_OPTIONS = ("--datatype", "sc16", "--rate", "20M", "--center", "2437M")
SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL]


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    directory = tmp_path_factory.mktemp("up")
    (directory / "my data" / "redis").mkdir(0o755, parents=True)  # as a restored backup might be
    with UpProcess(directory, directory / "my data") as up_process:
        yield up_process.wait_until_ready()


@pytest.fixture
def recording(tmp_path):
    simulate_iq_samples().tofile(tmp_path / "roof top.iq")
    return tmp_path / "roof top.iq"


def run_command(*arguments, **settings):
    command = [RADIOSCAPE, *arguments]
    result = subprocess.run(command, env=build_environment(**settings), capture_output=True, text=True, timeout=90)
    assert result.returncode == 0, result.stderr
    return result.stdout


def read_first_wifi_line(*arguments):
    """Return the first output line that contains "wifi", then stop the command with SIGINT."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([RADIOSCAPE, *arguments], env=build_environment(), text=True, **pipes) as process:
        try:
            line = next(line for line in islice(process.stdout, 30) if "wifi" in line)
            process.send_signal(signal.SIGINT)
            assert "Traceback" not in process.communicate(timeout=90)[1]
        finally:
            process.kill()
    return line


def test_up_prints_listening_addresses(up):
    addresses = [
        connection.laddr
        for connection in psutil.Process(up.process.pid).net_connections()
        if connection.status == "LISTEN"
    ]
    assert {address.ip.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}
    (http_port,) = {address.port for address in addresses} - {int(up.address.removeprefix("127.0.0.1:"))}
    assert up.printed_fields["Metrics"] == f"http://127.0.0.1:{http_port}/metrics"
    assert up.printed_fields["Data"] == str(up.data_directory)


def test_stream_watch_and_status(up, recording):
    run_command("stream", recording, *RAW_IQ_OPTIONS, "--server", up.address)
    watch_arguments = ("watch", "--server", up.address, "--sensor", "roof-top", "--resume", "0", "--classes", "wifi")
    with Client(up.address) as client:
        collect_sightings(client, "roof-top", len(simulate_iq_samples()))
    assert re.match(r"[\d:.]+  roof-top  wifi +ch \d+ +24\d\d\.\d MHz", read_first_wifi_line(*watch_arguments))
    sightings = json.loads(read_first_wifi_line(*watch_arguments, "--json"))["sightings"]
    assert {burst["technology"] for window in sightings for burst in window["bursts"]} == {"wifi"}

    table = run_command("status", server=up.address)
    assert re.search(r"ingest, classifier, mapper, tracker, scheduler, console .* serving", table)
    assert re.search(r"roof-top +recording +20 +2437 +0\.1 ", table)
    assert re.search(r"images-recorded +0 +0 ", table)
    (replica,) = json.loads(run_command("status", "--json", server=up.address))["replicas"]
    assert replica["services"] == ["ingest", "classifier", "mapper", "tracker", "scheduler", "console"]
    assert run_command("status", "--dead-letters", server=up.address) == ""


def test_remote_classify_matches_local_json(up, recording):
    local_output = run_command("classify", recording, *RAW_IQ_OPTIONS, "--json")
    assert json.loads(local_output)["bursts"]
    assert run_command("classify", recording, *RAW_IQ_OPTIONS, "--json", "--server", up.address) == local_output


def test_models_activate_list_and_roll_back(up):
    band = ("--band", "2.4G", "2.5G")
    default_line = "Active by default: ism\n"
    activation_output = run_command("models", "--server", up.address, "activate", "ism", *band)
    assert activation_output == "Active in 2400 to 2500 MHz: ism\n" + default_line
    listing = run_command("models", "list", "--server", up.address)
    assert re.match(r"ism: .*wifi", listing)
    assert listing.endswith(activation_output)
    assert run_command("models", "roll-back", *band, "--server", up.address) == default_line


def test_private_redis_is_accessible_only_to_owner(up):
    path = Path(up.printed_fields["Redis"].removeprefix("unix://"))
    assert up.find_redis_process().net_connections("inet") == []
    assert stat.S_ISSOCK(path.stat().st_mode)
    files = [path, path.parent, up.data_directory / "redis", *(up.data_directory / "redis").rglob("*.aof")]
    assert len(files) > 3
    assert {(file_path.stat().st_uid, file_path.stat().st_mode & 0o077) for file_path in files} == {(os.getuid(), 0)}


def test_only_generated_token_is_accepted(up):
    token_path = Path(up.printed_fields["Token"])
    token = token_path.read_text().strip()
    assert (token_path.stat().st_uid, stat.S_IMODE(token_path.stat().st_mode)) == (os.getuid(), 0o600)
    console_url, _, fragment = up.printed_fields["Console"].partition("#")
    assert fragment == f"token={token}"
    assert up.log_path.read_text().count(token) == 1
    for candidate, expected_status in (("", 401), ("x" * len(token), 401), (token, 200)):
        headers = {"X-Radioscape": "1", "Authorization": f"Bearer {candidate}"}
        assert urllib3.request("GET", f"{console_url}api/system/status", headers=headers).status == expected_status
    with Client(up.address, token="") as client, pytest.raises(ServerError, match="token is missing"):
        client.status()
    with Client(up.address.replace("127.0.0.1", "localhost")) as client:
        assert client.status().may_write


def test_client_finds_new_token_after_restart(tmp_path):
    port = find_free_port()
    tokens = set()
    with Client(f"127.0.0.1:{port}") as client:
        for signal_number in (signal.SIGKILL, signal.SIGTERM):
            with UpProcess(tmp_path, port=port) as up:
                token_path = Path(up.wait_until_ready().printed_fields["Token"])
                tokens.add(token_path.read_text())
                assert client.status().may_write
                up.process.send_signal(signal_number)
                up.assert_cleaned_up()
    assert len(tokens) == 2
    assert not token_path.exists()


def test_configured_token_disables_generated_token(tmp_path):
    token = "a-configured-read-token"
    with UpProcess(tmp_path, RADIOSCAPE_READ_TOKEN=token) as up:
        assert "Token" not in up.wait_until_ready().printed_fields
        assert re.fullmatch(r"http://127\.0\.0\.1:\d+", up.printed_fields["Console"])
        with Client(up.address, token=token) as client:
            assert not client.status().may_write
        with Client(up.address) as client, pytest.raises(ServerError, match="token is missing"):
            client.status()


def test_private_redis_restarts_after_sigkill(up):
    with Client(up.address) as client:
        initial_windows = collect_sightings(client, "before", client.stream(build_busy_recording(), "before"))
        killed_process = up.find_redis_process()
        killed_process.kill()
        assert collect_sightings(client, "after", client.stream(build_busy_recording(), "after"))
        assert collect_sightings(client, "before", len(simulate_iq_samples())) == initial_windows
    assert up.find_redis_process().pid != killed_process.pid


def test_second_instance_reports_directory_or_port_conflict(up, tmp_path):
    port = up.address.rpartition(":")[2]
    http_port = re.search(r":(\d+)/", up.printed_fields["Metrics"])[1]
    with UpProcess(tmp_path, up.data_directory) as same_data, UpProcess(tmp_path, port=port) as same_port:
        assert "another `radioscape up` is using it" in same_data.expect_error()
        assert f"cannot listen on {up.address}" in same_port.expect_error()
    with UpProcess(tmp_path, http_port=http_port) as same_http_port:
        assert f"metrics on port {http_port}" in same_http_port.expect_error()
    with Client(up.address) as client:
        assert len(client.status().replicas) == 1


def test_stop_signals_preserve_sightings_and_leak_no_resources(tmp_path):
    stored_windows = None
    for signal_number in (signal.SIGINT, signal.SIGKILL, signal.SIGHUP, signal.SIGTERM):
        with UpProcess(tmp_path) as up:
            with Client(up.wait_until_ready().address) as client:
                stored_windows = stored_windows or collect_sightings(
                    client, "kept", client.stream(build_busy_recording(), "kept")
                )
                assert collect_sightings(client, "kept", len(simulate_iq_samples())) == stored_windows
            assert up.find_redis_process()
            os.killpg(up.process.pid, signal_number)  # as a terminal does
            up.assert_cleaned_up()
            assert up.process.returncode == (-signal_number if signal_number == signal.SIGKILL else 0)
    assert any(window.bursts for window in stored_windows)


@pytest.mark.parametrize("signal_number", SIGNALS, ids=lambda signal_number: signal_number.name)
@pytest.mark.parametrize("path_pattern", ["*", "*/redis.sock"], ids=["directory", "socket"])
def test_signal_during_startup_leaks_no_resources(tmp_path, signal_number, path_pattern):
    with UpProcess(tmp_path) as up:
        # Busy-wait, since a sleep would miss the startup phase.
        while not any(path.is_dir() or path.is_socket() for path in up.temporary_directory.glob(path_pattern)):
            assert up.process.poll() is None
        os.killpg(up.process.pid, signal_number)
        up.assert_cleaned_up()


@pytest.mark.parametrize("disruption", ["cleaned", "terminated"])
def test_private_redis_exits_after_directory_removal_or_sigterm(tmp_path, disruption):
    """Operating systems delete old temporary files, and signal every process at shutdown."""
    with start_private_redis(tmp_path) as url:
        directory = Path(url.removeprefix("unix://")).parent
        (supervisor,) = [child for child in psutil.Process().children() if str(directory) in child.cmdline()]
        descendants = supervisor.children(recursive=True)
        if disruption == "cleaned":
            shutil.rmtree(directory)
        else:
            os.killpg(supervisor.pid, signal.SIGTERM)
    assert descendants
    wait_until(lambda: all(map(has_exited, descendants)), 30)
    assert not directory.exists()


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_socket_path_avoids_long_temporary_directory(tmp_path, monkeypatch):
    long_directory = tmp_path / ("x" * 120)
    long_directory.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(long_directory))
    with start_private_redis(tmp_path) as url, redis.Redis.from_url(url, protocol=2) as store:
        assert store.ping()
    assert not Path(url.removeprefix("unix://")).parent.exists()


def test_missing_redis_executable_reports_error(tmp_path):
    with UpProcess(tmp_path, PATH=str(tmp_path)) as up:
        assert "neither redis-server nor valkey-server is on PATH" in up.expect_error()


def test_irreparable_log_error_names_file(tmp_path):
    (tmp_path / "data/redis/appendonlydir").mkdir(parents=True)
    (tmp_path / "data/redis/appendonlydir/appendonly.aof.2.base.rdb").write_text("damaged\n")
    with UpProcess(tmp_path) as up:
        assert "appendonly.aof.2.base.rdb is damaged" in up.expect_error()


def test_unreachable_server_reports_single_line_error(recording):
    with socket.socket() as reserved_socket:  # bound, so that no other process can listen on the port
        reserved_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved_socket.getsockname()[1]}"
        commands = (["status"], ["watch"], ["models", "list"])
        commands += (["stream", recording, *RAW_IQ_OPTIONS], ["classify", recording, *RAW_IQ_OPTIONS])
        options = {"env": build_environment(server=address), "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        processes = [subprocess.Popen([RADIOSCAPE, *command], text=True, **options) for command in commands]
        try:
            outputs = [process.communicate(timeout=90)[0] for process in processes]
        finally:
            for process in processes:
                process.kill()
    assert [process.returncode for process in processes] == [1] * len(commands)
    for output in outputs:
        assert re.fullmatch(rf"radioscape: {address} is unavailable: .*refused.*`radioscape up`.*\n", output)


def test_update_is_flushed_before_acknowledgement(tmp_path, monkeypatch):
    flushed_contents = []
    monkeypatch.setattr(os, "fsync", lambda file: flushed_contents.append(os.pread(file, 10_000, 0)))
    with start_private_redis(tmp_path) as url:
        store = connect_redis(Settings(redis_url=url, redis_log_dir=get_log_directory(tmp_path)))
        update_idempotently(store, "key", "", lambda _, transaction: transaction.set("key", "a survey") and b"")
    assert b"a survey" in b"".join(flushed_contents)
