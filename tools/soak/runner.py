"""One soak run: start the workloads, inject faults sequentially, and check the results."""

import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from tools.soak.cluster import SERVICES, Cluster
from tools.soak.delivery_log import Span
from tools.soak.faults import Fault
from tools.soak.jobs import JOBS
from tools.soak.memory import MemorySampler, is_memory_stable
from tools.testing.processes import wait_until

MAX_RECOVERY_S = 15.0
_SLOW_DELAY_S = 12.0
_STALL_TIMEOUT_S = 60.0
_DUPLICATE_WAIT_S = 8.0  # longer than the reclaim timeout, so that late duplicates are detected


class SoakRunner:
    def __init__(self, cluster: Cluster, seed: int) -> None:
        self._cluster = cluster
        self._rng = np.random.default_rng(seed)
        self._sampler = MemorySampler(cluster)
        self._stop_event = threading.Event()
        self._finished_event = threading.Event()
        self._jobs = [job(cluster, self._stop_event, self._finished_event) for job in JOBS]
        self._outages: list[Span] = []
        self._recoveries_s: list[list[float]] = []  # indexed by fault, then by job
        self._failures: list[str] = []
        self.injected_faults: list[Fault] = []
        cluster.callback(self._finished_event.set)
        cluster.callback(self._stop_event.set)

    def run(self, faults: Iterable[Fault], duration_s: float, rest_s: float) -> list[str]:
        """Run the test, print the report, and return a message for each failed check."""
        for job, rng in zip(self._jobs, self._rng.spawn(len(self._jobs)), strict=True):
            job.prepare(rng)
        senders = [self._start_thread(sender) for job in self._jobs for sender in job.senders]
        for task in (task for job in self._jobs for task in job.tasks):
            self._start_thread(task)
        for name in SERVICES:  # started last, so that the persistent replicas have handled every type of work
            self._cluster.start_restartable_replica(name)
        start_time_s = time.monotonic()
        self._start_thread(lambda: self._sampler.run(start_time_s + duration_s / 2, self._stop_event))
        print(f"{'At':>6}  {'Seconds to recover from':<30}" + "".join(f"{job.name:>10}" for job in self._jobs))
        if self._wait_for_deliveries():
            for fault in faults:
                if self._failures or time.monotonic() - start_time_s >= duration_s:
                    break
                print(f"{time.monotonic() - start_time_s:4.0f} s  {fault.name:<30}", end="", flush=True)
                self._inject_fault(fault, rest_s * self._rng.uniform(0.5, 1.5))
        self._wait_until(lambda: time.monotonic() - start_time_s >= duration_s, duration_s)
        self._stop_event.set()
        delivery_logs = [log for job in self._jobs for log in job.delivery_logs]
        self._wait_until(lambda: not any(thread.is_alive() for thread in senders), 2 * _STALL_TIMEOUT_S)
        self._wait_until(lambda: not any(log.is_pending() for log in delivery_logs), _STALL_TIMEOUT_S)
        time.sleep(_DUPLICATE_WAIT_S)
        return [*self._check_recovery(), *self._check_deliveries(), *self._check_memory(), *self._failures]

    def _inject_fault(self, fault: Fault, rest_s: float) -> None:
        start_s = time.monotonic()
        fault.inject(self._cluster)
        self.injected_faults.append(fault)
        if fault.is_outage:
            self._outages.append((start_s, time.monotonic()))
        wait_until(self._cluster.ping_redis)
        if self._wait_for_deliveries():
            time.sleep(rest_s)
            self._wait_for_deliveries()
        delays_by_log_s = {
            log: log.compute_max_delay_s(start_s, self._outages) for job in self._jobs for log in job.delivery_logs
        }
        job_delays_s = [max(map(delays_by_log_s.get, job.delivery_logs)) for job in self._jobs]
        self._recoveries_s.append(job_delays_s)
        slow_summary = ", ".join(
            f"{log.name} {delay_s:.1f}" for log, delay_s in delays_by_log_s.items() if delay_s > _SLOW_DELAY_S
        )
        print("".join(f"{delay_s:10.1f}" for delay_s in job_delays_s), f"  {slow_summary}".rstrip(), flush=True)

    def _wait_for_deliveries(self) -> bool:
        now_s = time.monotonic()
        delivery_logs = [log for job in self._jobs for log in job.delivery_logs]
        if (
            not self._wait_until(
                lambda: all(log.is_delivered_through(now_s) for log in delivery_logs), _STALL_TIMEOUT_S
            )
            and not self._failures
        ):
            self._failures += [f"{log.name}: stalled" for log in delivery_logs if not log.is_delivered_through(now_s)]
        return not self._failures

    def _wait_until(self, condition: Callable[[], bool], timeout_s: float) -> bool:
        """Poll until `condition` holds, a failure is recorded or `timeout_s` elapses. Return whether it holds."""
        deadline_s = time.monotonic() + timeout_s
        while not (is_met := condition()) and not self._failures and time.monotonic() < deadline_s:
            time.sleep(0.1)
        return is_met

    def _start_thread(self, task: Callable[[], object]) -> threading.Thread:
        def run_task() -> None:
            try:
                task()
            except Exception as error:
                if not self._finished_event.is_set():
                    traceback.print_exc()
                    self._failures.append(f"a client failed: {error!r}")

        thread = threading.Thread(target=run_task, daemon=True)
        thread.start()
        return thread

    def _check_recovery(self) -> Iterator[str]:
        if not self._recoveries_s:
            yield "no fault was injected"
            return
        max_recoveries_s = np.max(self._recoveries_s, axis=0)
        title = f"Maximum of {len(self._recoveries_s)}"
        print(f"{'':8}{title:<30}" + "".join(f"{recovery_s:10.1f}" for recovery_s in max_recoveries_s))
        for job, recovery_s in zip(self._jobs, max_recoveries_s, strict=True):
            if recovery_s > MAX_RECOVERY_S:
                yield f"{job.name}: recovery took {recovery_s:.1f} s"

    def _check_deliveries(self) -> Iterator[str]:
        print(f"\n{'Items':<26}{'Acknowledged':>12}{'Delivered':>10}{'Lost':>6}{'Duplicated':>11}")
        for log in (log for job in self._jobs for log in (*job.delivery_logs, *job.untimed_logs)):
            acknowledged_count, delivered_count, error_counts = log.get_counts()
            totals = f"{log.name:<26}{acknowledged_count:12,}{delivered_count:10,}"
            print(f"{totals}{error_counts['lost']:6}{error_counts['duplicated']:11}")
            yield from (f"{log.name}: {error_name} ({count})" for error_name, count in error_counts.items())
        yield from self._cluster.find_crashes()

    def _check_memory(self) -> Iterator[str]:
        print(f"\n{'MB in the second half':<26}{'At the end':>12}{'Rise':>10}{'Trend':>8}")
        for name, growth in self._sampler.measure_growths().items():
            if growth:
                print(f"{name:<26}{growth.last_mb:12.1f}{growth.rise_mb:10.1f}{growth.trend_mb:8.1f}")
            if not (growth and is_memory_stable(name, growth)):
                yield f"{name}: memory {'grew' if growth else 'was not measured'}"
        if streams := self._sampler.untrimmed_streams:
            yield f"the run is too short to check memory: {streams} had not reached their retention limit"
