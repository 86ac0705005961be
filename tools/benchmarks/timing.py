"""The benchmarks' markers, and timing of a function side by side with the functions that it is compared to."""

import ctypes
import gc
import math
import time
import timeit

import psutil
import pytest

from tools.testing.measurement import read_memory_mb, reset_peak_memory, run_command

target = pytest.mark.target
cpu_timer = pytest.mark.benchmark(timer=time.process_time)

_MAX_ROUNDS = 15
_TIME_BUDGET_S = 0.5  # for all rounds of one interface
_SINGLE_ROUND_THRESHOLD_S = 2.0  # a slower interface is not repeated


def feature(unit, small, typical, rpcs="", is_batch=False, max_growth=15):
    """Mark a feature's benchmark, which receives `size` and calls the `compare` fixture.

    Parameters
    ----------
    unit : str
        The unit of `size`.
    small, typical : int
        Two values of `size`. The third is ten times `typical`.
    rpcs : str
        The gRPC methods that the benchmark calls, as space-separated `Service/Method` or `Service/First,Second`.
    is_batch : bool
        Whether gRPC's time on the large input is bounded relative to the library's.
    max_growth : float
        The maximum ratio of the large input's time to the typical input's.
    """
    return pytest.mark.feature(
        unit=unit, small=small, typical=typical, rpcs=rpcs, is_batch=is_batch, max_growth=max_growth
    )


def measure_time_s(function, timer=time.perf_counter):
    """Return the duration of one call, with garbage collection enabled as in pytest-benchmark."""
    return timeit.timeit(function, setup=gc.enable, timer=timer, number=1)


def get_min_time_s(benchmark):
    return math.nan if benchmark.disabled else benchmark.stats["min"]


def measure_cpu_times_s(benchmark, function, *baselines, rounds=7):
    """Return the minimum CPU time of `function` and of each baseline. The benchmark needs the `cpu_timer` marker.

    The calls are interleaved, so that background load affects all of them equally.
    """
    samples_s = [[] for _ in baselines]

    def measure_baselines():
        for baseline, times_s in zip(baselines, samples_s, strict=True):
            times_s.append(measure_time_s(baseline, time.process_time))

    benchmark.pedantic(function, setup=measure_baselines, rounds=rounds)
    return get_min_time_s(benchmark), *map(min, samples_s)


def measure_interfaces(benchmark, interfaces, server_pid, warm_up):
    """Return each interface's minimum wall-clock time and peak memory. pytest-benchmark records the first interface.

    Memory is the increase in this process for `library` and `baseline`, and the complete process for the others.
    """
    if benchmark.disabled or warm_up:  # imports and JIT compilation are not measured
        for name, call in interfaces.items():
            _measure_interface(name, call, server_pid)
    if benchmark.disabled:
        benchmark.pedantic(lambda: None)  # pytest-benchmark warns about an unused fixture
        return dict.fromkeys(interfaces, math.nan), dict.fromkeys(interfaces, 0)
    times_s = {}
    peaks_mb = {}
    remaining_rounds = {}
    for name, call in interfaces.items():
        times_s[name], peaks_mb[name] = _measure_interface(name, call, server_pid)
        round_count = max(1, min(_MAX_ROUNDS, int(_TIME_BUDGET_S / times_s[name])))
        remaining_rounds[name] = 0 if times_s[name] > _SINGLE_ROUND_THRESHOLD_S else round_count
    primary, *secondaries = interfaces

    def measure_secondaries():
        for name in secondaries:
            if remaining_rounds[name]:
                remaining_rounds[name] -= 1
                times_s[name] = min(times_s[name], _measure_interface(name, interfaces[name], server_pid)[0])
        _release_free_memory()

    benchmark.pedantic(interfaces[primary], setup=measure_secondaries, rounds=remaining_rounds[primary] or 1)
    times_s[primary] = min(times_s[primary], get_min_time_s(benchmark))
    return times_s, peaks_mb


def _measure_interface(name, call, server_pid):
    if name == "command":
        result = run_command(call)
        return result.wall_s, result.peak_mb
    pid = server_pid if name == "grpc" else "self"
    _release_free_memory()
    reset_peak_memory(pid)
    initial_mb = 0 if name == "grpc" else read_memory_mb("VmRSS")
    return measure_time_s(call), max(read_memory_mb("VmHWM", pid) - initial_mb, 0)


def _release_free_memory():
    gc.collect(1)
    ctypes.CDLL(None).malloc_trim(0)


class CpuMeter:
    """Measures the CPU time that processes use from its creation. The keywords are their names and PIDs."""

    def __init__(self, **pids):
        self._processes = {name: psutil.Process(pid) for name, pid in pids.items()}
        self._initial_s = self._read_totals_s()
        self._start_time = time.monotonic()

    def _read_totals_s(self):
        return {name: sum(process.cpu_times()[:2]) for name, process in self._processes.items()}

    def read_cpu_s(self):
        return {name: total_s - self._initial_s[name] for name, total_s in self._read_totals_s().items()}

    def record_cores(self, record, maximum=math.inf):
        """Record the mean core count of each process, and their sum with its `maximum`."""
        wall_s = time.monotonic() - self._start_time
        cores = {name: cpu_s / wall_s for name, cpu_s in self.read_cpu_s().items()}
        record("total_cores", sum(cores.values()), maximum=maximum)
        for name, value in cores.items():
            record(f"{name}_cores", value)
