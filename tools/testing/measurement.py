"""Time and memory measurement of processes on Linux, and a server to measure."""

import json
import signal
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from radioscape.client import Client
from tools.testing.processes import RADIOSCAPE, Platform, Service, build_environment

_SERVICE_NAMES = ("ingest", "classifier", "mapper", "tracker", "scheduler", "console")

# A child inherits its parent's peak memory, so a minimal process spawns the command.
_LAUNCHER_SOURCE = """
import json, os, resource, sys, time
memory_limit_bytes, command, start_time = int(sys.argv[1]), sys.argv[2:], time.perf_counter()
if memory_limit_bytes:
    resource.setrlimit(resource.RLIMIT_DATA, (memory_limit_bytes, memory_limit_bytes))
discard_stdout = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
_, status, usage = os.wait4(os.posix_spawn(command[0], command, os.environ, file_actions=discard_stdout), 0)
wall_s, cpu_s = time.perf_counter() - start_time, usage.ru_utime + usage.ru_stime
print(json.dumps([wall_s, cpu_s, usage.ru_maxrss / 1024]))
sys.exit(os.waitstatus_to_exitcode(status))
"""


@dataclass(frozen=True)
class CommandResult:
    wall_s: float
    cpu_s: float
    peak_mb: float
    stderr: str


@dataclass(frozen=True)
class Server:
    platform: Platform
    service: Service
    client: Client


def run_command(arguments, expected_status=0, memory_limit_bytes=0):
    """Run `radioscape` with `arguments` and stdout discarded. Raise unless it exits with `expected_status`."""
    command = [*map(str, [sys.executable, "-S", "-c", _LAUNCHER_SOURCE, memory_limit_bytes, RADIOSCAPE, *arguments])]
    process = subprocess.run(command, env=build_environment(), stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if process.returncode != expected_status:
        raise RuntimeError(f"expected exit status {expected_status}, got {process.returncode}: {process.stderr}")
    return CommandResult(*json.loads(process.stdout), process.stderr)


@contextmanager
def start_server(directory, **settings):
    """Run all services in one process on a new Redis."""
    with Platform(directory) as platform:
        service = platform.serve(*_SERVICE_NAMES, **settings)
        yield Server(platform, service, platform.client(service))


def read_memory_mb(field, pid="self"):
    """Return a field of /proc/PID/status, such as VmRSS (resident size) or VmHWM (its peak)."""
    return int(Path(f"/proc/{pid}/status").read_text().partition(f"{field}:")[2].split()[0]) / 1024


def reset_peak_memory(pid="self"):
    """Reset VmHWM to the current resident size."""
    Path(f"/proc/{pid}/clear_refs").write_text("5")


def interrupt_on_sigterm():
    """Raise KeyboardInterrupt on SIGTERM and SIGHUP, so that context managers stop their child processes."""
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, signal.default_int_handler)
