"""Two replica processes per service, on the Redis that `radioscape up` runs."""

import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import redis

from radioscape.client import Client
from radioscape.client.invoker import SERVICES_BY_API
from radioscape_services.runtime.settings import Settings
from radioscape_services.runtime.store import connect_redis
from radioscape_services.server.private_redis import start_private_redis
from tools.testing.processes import Service

SERVICES = tuple(dict.fromkeys(SERVICES_BY_API.values()))
# The only non-default settings: about a minute of retention, so that stored data is stable when memory is measured.
RETENTION = {
    "kept_sightings": 1000,
    "kept_fixes": 300,
    "kept_tracks": 240,
    "kept_orders": 60,
    "history_mb": 0.1,
    "kept_maps": 2,
    "loaded_maps_mb": 0.2,
}
# A replica is killed when this process exits for any reason, and does not receive the terminal's SIGINT.
_DETACH_PREFIX = ("setpriv", "--pdeathsig", "KILL", "setsid")


class Cluster(ExitStack):
    """A context manager that owns Redis and all replicas, and kills them on exit.

    Persistent replicas are never terminated, so that memory leaks accumulate in them. Restartable replicas are.
    """

    def __init__(self, directory: Path) -> None:
        super().__init__()
        self._directory = directory
        self._start_count = 0
        self.persistent_replicas: dict[str, Service] = {}
        self.restartable_replicas: dict[str, Service] = {}

    def start(self) -> None:
        url = self.enter_context(start_private_redis(self._directory))
        self.store = connect_redis(Settings(redis_url=url))
        for replicas in (self.persistent_replicas, self.restartable_replicas):
            for name in SERVICES:
                replicas[name] = Service([name], self._directory / f"{name}.log", redis_url=url, **RETENTION)
                replicas[name].command[:0] = _DETACH_PREFIX
        for replica in self.persistent_replicas.values():
            self.callback(replica.launch().kill)
        for replica in self.persistent_replicas.values():
            replica.wait_until_ready()

    def start_restartable_replica(self, name: str) -> None:
        """Start the restartable replica of service `name` on its previous ports, with a new log file."""
        replica = self.restartable_replicas[name]
        self._start_count += 1
        replica.log_path = self._directory / f"{name}-{self._start_count}.log"
        self.callback(replica.launch().kill)
        replica.wait_until_ready()

    def create_client(self, name: str) -> Client:
        """Return a client with default settings for both replicas of service `name`."""
        return self.enter_context(
            Client(f"{self.persistent_replicas[name].address},{self.restartable_replicas[name].address}")
        )

    def get_redis_process(self) -> psutil.Process:
        return psutil.Process(self.store.info("server")["process_id"])

    def ping_redis(self) -> bool:
        with suppress(redis.RedisError):
            return bool(self.store.ping())
        return False

    def find_crashes(self) -> list[str]:
        """Return a message for each replica that exited unexpectedly and each log that contains an error."""
        replicas = [*self.persistent_replicas.items(), *self.restartable_replicas.items()]
        exit_failures = [
            f"a {name} exited" for name, replica in replicas if replica.process and replica.process.poll() is not None
        ]
        return exit_failures + [
            f"{path.name} has an error"
            for path in sorted(self._directory.glob("*.log"))
            if any(error_marker in path.read_text() for error_marker in ('"level": "error"', "Traceback"))
        ]


@contextmanager
def pause_process(process: psutil.Process) -> Iterator[None]:
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)
