"""Subprocess fixtures on loopback: Redis, `radioscape serve`, `radioscape up` and `radioscape demo`."""

import itertools
import json
import os
import random
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import redis
from prometheus_client.parser import text_string_to_metric_families

from radioscape.client import Client

RADIOSCAPE = Path(sys.executable).with_name("radioscape")
_PORTS = itertools.cycle(random.Random().sample(range(12_000, 32_000), 20_000))


def find_free_port():
    """Return a new unused port. It is below the ephemeral range, so that no outgoing connection takes it."""
    while True:
        with socket.socket() as probe, suppress(OSError):
            port = next(_PORTS)
            probe.bind(("127.0.0.1", port))
            return port


def wait_until(condition, timeout_s=90):
    """Poll `condition` and return its first truthy value. `timeout_s` only prevents a failing test from hanging."""
    deadline_s = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline_s, f"the condition was still false after timeout_s={timeout_s}"
        time.sleep(0.02)
    return value


def build_environment(**settings):
    """Return `os.environ` with all RADIOSCAPE_* variables except RADIOSCAPE_HOME replaced by `settings`."""
    inherited_environment = {
        name: value for name, value in os.environ.items() if not name.startswith("RADIOSCAPE_") or "HOME" in name
    }
    return inherited_environment | {f"RADIOSCAPE_{name.upper()}": str(value) for name, value in settings.items()}


class Process:
    """A subprocess whose standard output and standard error are written to `log_path`."""

    def __init__(self, command, log_path, env=None):
        self.command = [*map(str, command)]
        self.log_path = log_path
        self.env = env
        self.process = None

    def launch(self):
        with self.log_path.open("w") as log:
            self.process = subprocess.Popen(self.command, env=self.env, stdout=log, stderr=log)
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()


class RedisServer(Process):
    def __init__(self, directory, *options):
        directory.mkdir()
        self.directory = directory
        self.port = find_free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis("127.0.0.1", self.port, protocol=2)
        persistence_options = [
            "--save",
            "",
            "--appendonly",
            "yes",
            "--appendfsync",
            "no",
            "--auto-aof-rewrite-min-size",
            "256mb",
        ]
        program = shutil.which("redis-server") or "valkey-server"
        super().__init__(
            [program, "--bind", "127.0.0.1", "--port", self.port, "--dir", directory, *persistence_options, *options],
            directory / "log",
        )

    def start(self):
        self.launch()
        wait_until(lambda: "Ready to accept" in self.log_path.read_text())
        return self


class Service(Process):
    def __init__(self, names, log_path, **settings):
        self.port = find_free_port()
        self.http_port = find_free_port()
        self.address = f"127.0.0.1:{self.port}"
        env = build_environment(port=self.port, http_port=self.http_port, **settings)
        super().__init__([RADIOSCAPE, "serve", *names], log_path, env)

    def wait_until_ready(self):
        wait_until(lambda: self.process.poll() is not None or self.read_events("ready"))
        assert self.process.poll() is None, self.log_path.read_text()
        return self

    def start(self):
        return self.launch().wait_until_ready()

    def read_events(self, name):
        events = []
        for line in self.log_path.read_text().splitlines():
            with suppress(ValueError):
                events.append(json.loads(line))
        return [event for event in events if event["event"] == name]

    def read_metric(self, name, **labels):
        """Return the sum of the samples of the metric `name` that match `labels`."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{self.http_port}/metrics") as response:
            families = list(text_string_to_metric_families(response.read().decode()))
        samples = (sample for family in families for sample in family.samples if sample.name == name)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


class Platform(ExitStack):
    """A Redis server and the services that use it. On exit, all are killed and the Redis directory is removed."""

    def __init__(self, directory, *redis_options):
        super().__init__()
        self.directory = directory
        self._service_count = 0
        self.redis = RedisServer(directory / "redis", *redis_options).start()
        self.callback(shutil.rmtree, self.redis.directory)
        self.callback(self.redis.kill)

    def launch(self, *names, **settings):
        self._service_count += 1
        service = Service(
            names, self.directory / f"{self._service_count}.log", **{"redis_url": self.redis.url} | settings
        ).launch()
        self.callback(service.kill)
        return service

    def serve(self, *names, **settings):
        return self.launch(*names, **settings).wait_until_ready()

    def client(self, *services, **options):
        return self.enter_context(Client(",".join(service.address for service in services), **options))


class UpProcess(Process):
    """A `radioscape up` process with a private TMPDIR, which reveals leaked files and identifies its subprocesses."""

    def __init__(self, directory, data_directory=None, port=0, http_port=0, **env):
        self.data_directory = data_directory or directory / "data"
        self.temporary_directory = Path(tempfile.mkdtemp())
        command = [RADIOSCAPE, "up", "--port", port, "--http-port", http_port, "--data-dir", self.data_directory]
        env = build_environment(home=directory / "home") | {"TMPDIR": str(self.temporary_directory)} | env
        super().__init__(command, directory / f"{self.temporary_directory.name}.log", env)

    def __enter__(self):
        return self.launch()

    def __exit__(self, *_):
        self.kill()
        for process in self.list_processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        shutil.rmtree(self.temporary_directory, ignore_errors=True)

    def launch(self):
        with self.log_path.open("w") as log:
            self.process = subprocess.Popen(self.command, env=self.env, stdout=log, stderr=log, process_group=0)
        return self

    def wait_until_ready(self):
        wait_until(lambda: self.process.poll() is not None or "Ready" in self.log_path.read_text())
        assert self.process.poll() is None, self.log_path.read_text()
        self.printed_fields = dict(re.findall(r"^(\w+)  +(.*)$", self.log_path.read_text(), re.MULTILINE))
        self.address = self.printed_fields["gRPC"]
        return self

    def list_processes(self):
        marker = str(self.temporary_directory)
        return [
            process
            for process in psutil.process_iter(["cmdline"])
            if any(marker in argument for argument in process.info["cmdline"] or ())
        ]

    def find_redis_process(self):
        return next((process for process in self.list_processes() if re.match("redis|valkey", process.name())), None)

    def assert_cleaned_up(self):
        self.process.wait(90)
        wait_until(lambda: not self.list_processes() and not any(self.temporary_directory.iterdir()), 30)
        assert "Traceback" not in self.log_path.read_text()

    def expect_error(self):
        assert self.process.wait(90) in (1, 2)
        self.assert_cleaned_up()
        (line,) = self.log_path.read_text().splitlines()
        assert line.startswith("radioscape: ")
        return line


class DemoProcess:
    """A `radioscape demo` process whose TMPDIR is `directory / "tmp"`."""

    def __init__(self, directory, env, *options):
        self.temporary_directory = directory / "tmp"
        self.log_path = directory / "log"
        self.temporary_directory.mkdir()
        command = [RADIOSCAPE, "demo", *options]
        self.start_time_s = time.monotonic()
        with self.log_path.open("w") as log:
            env = env | {"TMPDIR": str(self.temporary_directory)}
            self.process = subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=log, text=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()

    def connect(self):
        self.address = self.process.stdout.readline().strip()
        while not (match := re.search(r"--server (\S+:\d+)\.", self.log_path.read_text())):
            assert self.process.poll() is None, self.log_path.read_text()
            time.sleep(0.01)
        return Client(match[1], token=self.address.partition("#token=")[2], tls=False)

    def list_process_ids(self):
        """Return the IDs of the process and of all its descendants."""
        process_ids = [self.process.pid]
        for process_id in process_ids:
            process_ids += [
                int(child_id)
                for path in Path(f"/proc/{process_id}/task").glob("*/children")
                for child_id in _read_proc_file(path).split()
            ]
        return process_ids


def read_process_stat(process_id):
    """Return the fields of /proc/PID/stat after the command name, or an empty list if the process has exited."""
    return _read_proc_file(Path(f"/proc/{process_id}/stat")).rpartition(")")[2].split()


def _read_proc_file(path):
    try:
        return path.read_text()
    except (FileNotFoundError, ProcessLookupError):
        return ""


def wait_for_match(responses, field, predicate, timeout_s=120):
    """Return the first item of `field` that satisfies `predicate`. Heartbeat responses keep the timeout effective."""
    deadline_s = time.monotonic() + timeout_s
    for response in responses:
        if matches := [item for item in getattr(response, field) if predicate(item)]:
            return matches[0]
        assert time.monotonic() < deadline_s, f"no item of {field} matched within timeout_s={timeout_s}"
    raise AssertionError(f"the response stream ended before an item of {field} matched")


LIVE_RESULT_WAITERS = {
    "people": lambda client: wait_for_match(
        client.tracking.watch(), "batches", lambda batch: any(moment.people for moment in batch.moments)
    ),
    "spectrum": lambda client: wait_for_match(client.watch(), "sightings", lambda sightings: sightings.bursts),
    "fixes": lambda client: wait_for_match(client.maps.watch(), "batches", lambda batch: batch.fixes),
}
