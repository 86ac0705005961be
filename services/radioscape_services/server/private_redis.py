"""A persistent Redis that only this user can access, and that exits with this process, even after SIGKILL."""

import fcntl
import os
import secrets
import shutil
import subprocess
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from radioscape.errors import InputError, InputWarning
from radioscape_services.server.log_repair import repair_log

# The supervisor restarts Redis if it exits. It blocks on a pipe from this process, which closes even after SIGKILL.
# It leads a separate process group, so Ctrl-C does not reach Redis until the services have drained.
# It creates the socket directory itself, so that no signal can leak that directory.
# Redis writes its PID before it checks for `stop`, and the supervisor does the reverse, so one always sees the other.
_EXIT_MESSAGE = "radioscape: Redis has ended"
_SUPERVISOR_SCRIPT = f"""
directory=$1; shift
umask 077
trap true TERM HUP
mkdir "$directory" || {{ echo "{_EXIT_MESSAGE}"; exit 1; }}
(
  while true; do
    sh -c 'echo $$ > "$0/pid" && [ ! -e "$0/stop" ] && exec "$@"' "$directory" "$@" </dev/null
    rm -f "$directory/pid"
    echo "{_EXIT_MESSAGE}"
    [ -e "$directory/stop" ] && break
    sleep 0.2
  done
) &
read -r _
true > "$directory/stop"
if read -r pid < "$directory/pid"; then kill "$pid"; else kill 0; fi  # a temporary file cleaner may have deleted it
wait
rm -rf "$directory"
"""
_REDIS_OPTIONS = {
    "port": "0",
    "unixsocketperm": "600",
    "save": "",
    "appendonly": "yes",
    # Redis still writes before it responds, which `everysec` does not guarantee. `update_idempotently` calls fsync.
    "appendfsync": "no",
    "auto-aof-rewrite-min-size": "256mb",
    "rdbcompression": "no",  # spectrograms are incompressible, and a log rewrite would waste a core on them
    "maxmemory": "2gb",
    "maxmemory-policy": "noeviction",
    "loglevel": "warning",
}
NO_CREDENTIALS = {"redis_password": "", "redis_ca": None, "redis_cert": None, "redis_key": None}  # Settings overrides
_LOCK_TIMEOUT_S = 2.0
_START_TIMEOUT_S = 10.0
_MAX_SOCKET_PATH_BYTES = 100  # below the size of sockaddr_un.sun_path


@contextmanager
def start_private_redis(data_dir: Path) -> Iterator[str]:
    """Start Redis in `data_dir`, and yield its URL once loaded. A damaged log is repaired, with an InputWarning."""
    if not (program := shutil.which("redis-server") or shutil.which("valkey-server")):
        raise FileNotFoundError(
            "neither redis-server nor valkey-server is on PATH; `make redis` in a clone installs one"
        )
    data_dir.mkdir(parents=True, exist_ok=True)
    redis_directory = data_dir.resolve() / "redis"
    redis_directory.mkdir(0o700, exist_ok=True)
    redis_directory.chmod(0o700)
    with (redis_directory / "lock").open("w") as lock_file, (redis_directory / "log").open("a") as log_file:
        _acquire_lock(lock_file.fileno(), data_dir)
        log_file.truncate(0)
        if report := repair_log(get_log_directory(data_dir), program):
            warnings.warn(report, InputWarning, stacklevel=1)
        socket_path = _generate_socket_path()
        options = _REDIS_OPTIONS | {"dir": str(redis_directory), "unixsocket": str(socket_path)}
        command = [program, *(argument for name, value in options.items() for argument in (f"--{name}", value))]
        with subprocess.Popen(
            ["sh", "-c", _SUPERVISOR_SCRIPT, "radioscape-redis-keeper", socket_path.parent, *command],
            stdin=subprocess.PIPE,
            stdout=log_file,
            stderr=log_file,
            pass_fds=[lock_file.fileno()],
            start_new_session=True,
        ):
            _wait_until_loaded(socket_path, redis_directory / "log")
            (redis_directory / "socket").write_text(str(socket_path))
            yield f"unix://{socket_path}"


@contextmanager
def attach_or_start_redis(data_dir: Path) -> Iterator[str]:
    """Yield the URL of the Redis that is running in `data_dir`, or start one for the duration of the context."""
    address_file = data_dir / "redis" / "socket"
    if (
        address_file.is_file()
        and (socket_path := Path(address_file.read_text())).is_socket()
        and _is_locked(address_file.with_name("lock"))
    ):
        yield f"unix://{socket_path}"
    else:
        with start_private_redis(data_dir) as url:
            yield url


def get_log_directory(data_dir: Path) -> Path:
    return data_dir.resolve() / "redis" / "appendonlydir"


def _is_locked(path: Path) -> bool:
    with path.open("a") as lock_file:
        try:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _acquire_lock(lock_descriptor: int, data_dir: Path) -> None:
    """Lock `data_dir`, waiting briefly for a Redis that is exiting. Redis inherits the lock, which excludes others."""
    deadline_s = time.monotonic() + _LOCK_TIMEOUT_S
    while time.monotonic() < deadline_s:
        with suppress(BlockingIOError):
            return fcntl.flock(lock_descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.05)
    raise InputError(f"{data_dir}: another `radioscape up` is using it; give a different --data-dir")


def _generate_socket_path() -> Path:
    """Return a random socket path in the temporary directory, since one in the data directory may be too long."""
    relative_path = Path(f"radioscape-{secrets.token_hex(6)}", "redis.sock")
    path = Path(tempfile.gettempdir()).absolute() / relative_path
    return path if len(os.fsencode(path)) <= _MAX_SOCKET_PATH_BYTES else "/tmp" / relative_path


def _wait_until_loaded(socket_path: Path, log_path: Path) -> None:
    deadline_s = time.monotonic() + _START_TIMEOUT_S
    with redis.Redis.from_url(
        f"unix://{socket_path}", protocol=2, socket_timeout=5, retry=Retry(NoBackoff(), 0)
    ) as store:
        while time.monotonic() < deadline_s and _EXIT_MESSAGE not in log_path.read_text(errors="replace"):
            try:
                store.dbsize()  # not PING, which fails while the disk is full
                return
            except redis.BusyLoadingError:
                deadline_s = time.monotonic() + _START_TIMEOUT_S
            except (redis.ConnectionError, redis.TimeoutError):
                pass
            time.sleep(0.01)
    raise OSError(f"Redis did not start; see {log_path}")
