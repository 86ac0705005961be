"""Fault injectors. Each returns after the fault has been reverted."""

import random
import signal
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import psutil

from tools.soak.cluster import SERVICES, Cluster, pause_process
from tools.testing.processes import Service, wait_until

# Leases and the Redis timeout are 5 s.
_SHORT_PAUSE_S = 2
_OUTAGE_S = 8
_LONG_PAUSE_S = 20  # exceeds the maximum recovery time, so work must move to the other replica


class Fault(NamedTuple):
    name: str
    inject: Callable[[Cluster], None]
    is_outage: bool  # no process can do the work, so recovery time is measured from the end of the fault


def _pause_replicas(duration_s: float, *replicas: Service) -> None:
    with ExitStack() as stack:
        for replica in replicas:
            stack.enter_context(pause_process(psutil.Process(replica.process.pid)))
        time.sleep(duration_s)


def _restart_replica(name: str, signal_number: signal.Signals, cluster: Cluster) -> None:
    process = cluster.restartable_replicas[name].process
    process.send_signal(signal_number)
    if process.wait(60) and signal_number == signal.SIGTERM:
        raise RuntimeError(f"a {name} replica exited with status {process.returncode} after SIGTERM")
    time.sleep(_SHORT_PAUSE_S)
    cluster.start_restartable_replica(name)


def _restart_redis(signal_number: signal.Signals, downtime_s: float, cluster: Cluster) -> None:
    process = cluster.get_redis_process()
    with pause_process(process.parent()):  # the supervisor, which restarts Redis
        process.send_signal(signal_number)
        wait_until(lambda: process.status() == psutil.STATUS_ZOMBIE)
        time.sleep(downtime_s)


def _pause_redis(duration_s: float, cluster: Cluster) -> None:
    with pause_process(cluster.get_redis_process()):
        time.sleep(duration_s)


def _exhaust_redis_memory(cluster: Cluster) -> None:
    store = cluster.store
    max_bytes = store.info("memory")["maxmemory"]
    store.config_resetstat()
    store.config_set("maxmemory", store.info("memory")["used_memory_startup"])
    time.sleep(_LONG_PAUSE_S)
    store.config_set("maxmemory", max_bytes)
    if "errorstat_OOM" not in store.info("errorstats"):
        raise RuntimeError("Redis reported no OOM error while maxmemory was reduced")


def _generate_service_faults(name: str) -> Iterator[Fault]:
    yield Fault(f"{name} killed", partial(_restart_replica, name, signal.SIGKILL), False)
    yield Fault(f"{name} restarted", partial(_restart_replica, name, signal.SIGTERM), False)
    yield Fault(
        f"{name} paused {_SHORT_PAUSE_S} s",
        lambda cluster: _pause_replicas(_SHORT_PAUSE_S, cluster.persistent_replicas[name]),
        False,
    )
    # Both replicas are paused separately, because only one may own the work.
    yield Fault(
        f"persistent {name} paused {_LONG_PAUSE_S} s",
        lambda cluster: _pause_replicas(_LONG_PAUSE_S, cluster.persistent_replicas[name]),
        False,
    )
    yield Fault(
        f"other {name} paused {_LONG_PAUSE_S} s",
        lambda cluster: _pause_replicas(_LONG_PAUSE_S, cluster.restartable_replicas[name]),
        False,
    )
    yield Fault(
        f"every {name} paused {_OUTAGE_S} s",
        lambda cluster: _pause_replicas(
            _OUTAGE_S, cluster.persistent_replicas[name], cluster.restartable_replicas[name]
        ),
        True,
    )


OUT_OF_MEMORY = Fault(f"Redis out of memory {_LONG_PAUSE_S} s", _exhaust_redis_memory, True)
FAULTS = (
    *(fault for name in SERVICES for fault in _generate_service_faults(name)),
    Fault("Redis killed", partial(_restart_redis, signal.SIGKILL, 0), True),
    Fault(f"Redis killed, down {_OUTAGE_S} s", partial(_restart_redis, signal.SIGKILL, _OUTAGE_S), True),
    Fault("Redis restarted", partial(_restart_redis, signal.SIGTERM, 0), True),
    Fault(f"Redis paused {_SHORT_PAUSE_S} s", partial(_pause_redis, _SHORT_PAUSE_S), True),
    Fault(f"Redis paused {_OUTAGE_S} s", partial(_pause_redis, _OUTAGE_S), True),
    Fault(f"Redis paused {_LONG_PAUSE_S} s", partial(_pause_redis, _LONG_PAUSE_S), True),
)


def find_missing_faults(injected_faults: Collection[Fault]) -> list[str]:
    return [fault.name for fault in (*FAULTS, OUT_OF_MEMORY) if fault not in injected_faults]


def generate_fault_sequence(seed: int, name_filters: list[str]) -> Iterator[Fault]:
    """Yield random permutations of the matching faults. `OUT_OF_MEMORY` occurs once, among the first eight."""
    rng = random.Random(seed)
    fault_queue = list(FAULTS)
    rng.shuffle(fault_queue)
    fault_queue.insert(rng.randrange(8), OUT_OF_MEMORY)
    while fault_queue := [
        fault
        for fault in fault_queue
        if not name_filters or any(name_filter in fault.name for name_filter in name_filters)
    ]:
        yield from fault_queue
        fault_queue = rng.sample(FAULTS, len(FAULTS))
