"""Options, fixtures and the summary of the benchmarks.

With --benchmark-disable, each benchmark runs once on its smallest input and no target is checked.
"""

import gc
import math
import secrets
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from radioscape._core.allocator import retain_freed_memory
from tools.benchmarks.timing import measure_interfaces
from tools.testing.measurement import interrupt_on_sigterm, start_server

MAX_GRPC_TO_LIBRARY_RATIO = 1.5  # for a large batch
_SUMMARY_LINES = pytest.StashKey[list]()


def pytest_addoption(parser):
    parser.addoption("--input-seed", type=int, default=secrets.randbelow(10**6), help="default: random in each run")
    parser.addoption("--survey", type=Path, help="a survey file that replaces the simulated campus")


def pytest_configure(config):
    config.stash[_SUMMARY_LINES] = []
    interrupt_on_sigterm()


def pytest_report_header(config):
    return f"simulated inputs: --input-seed {config.option.input_seed}"


def pytest_generate_tests(metafunc):
    """Run each feature with a small, a typical and a ten times larger `size`."""
    if marker := metafunc.definition.get_closest_marker("feature"):
        small = marker.kwargs["small"]
        typical = marker.kwargs["typical"]
        sizes = {"small": small, "typical": typical, "large": 10 * typical}
        if metafunc.config.option.benchmark_disable:
            sizes = {"small": small}
        unit = marker.kwargs["unit"]
        cases = [pytest.param(name, size, id=f"{name}-{size}_{unit}") for name, size in sizes.items()]
        metafunc.parametrize(("size_class", "size"), cases)


def pytest_terminal_summary(terminalreporter, config):
    if (lines := config.stash[_SUMMARY_LINES]) and not config.option.benchmark_disable:
        terminalreporter.section("measurements")
        for name, group in groupby(lines, lambda line: line[0]):
            terminalreporter.line(f"{name}: {', '.join(text for _, text in group)}")


@pytest.fixture(scope="session")
def dry_run(pytestconfig):
    return pytestconfig.option.benchmark_disable


@pytest.fixture
def rng(pytestconfig):
    return np.random.default_rng(pytestconfig.option.input_seed)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Return a server without a rate limit, with the worker count of `radioscape up` on two cores."""
    with start_server(tmp_path_factory.mktemp("server"), max_calls_per_s=1e6, workers=3) as server:
        yield server


@pytest.fixture
def command_environment(tmp_path_factory, monkeypatch):
    """Configure the allocator and BLAS as the command does, with an empty RADIOSCAPE_HOME."""
    monkeypatch.setenv("RADIOSCAPE_HOME", str(tmp_path_factory.mktemp("home")))
    retain_freed_memory()
    gc.collect()
    with threadpool_limits(1):
        yield


@pytest.fixture
def record(request, subtests, dry_run, command_environment):
    """Return a function that reports a measurement. One outside its bounds fails the benchmark, which continues."""

    def record_measurement(name, value, minimum=-math.inf, maximum=math.inf):
        text = f"{name}={value:.4g}"
        text += f" (min {minimum:g})" if minimum > -math.inf else ""
        text += f" (max {maximum:g})" if maximum < math.inf else ""
        if "benchmark" in request.fixturenames:
            request.getfixturevalue("benchmark").extra_info[name] = float(value)
        if not dry_run and not minimum <= value <= maximum:
            text += " MISSED"
            with subtests.test(name):
                pytest.fail(text, pytrace=False)
        request.config.stash[_SUMMARY_LINES].append((request.node.name, text))

    return record_measurement


@pytest.fixture(scope="session")
def typical_times_s():
    return {}


@pytest.fixture
def compare(request, benchmark, record, size_class, size, typical_times_s):
    """Return a function that benchmarks one feature through its interfaces and checks the targets between them.

    Its keywords are `library`, `grpc` and `baseline` (functions that do the complete work in each call), and
    `command` (the arguments of `radioscape`).
    """
    options = request.node.get_closest_marker("feature").kwargs
    feature_id = request.node.nodeid.replace(f"{size_class}-{size}_", "")
    benchmark.group = request.module.__name__.rpartition("test_")[2]

    def compare_interfaces(library=None, grpc=None, command=None, baseline=None):
        interfaces = {"library": library, "grpc": grpc, "command": command, "baseline": baseline}
        interfaces = {name: call for name, call in interfaces.items() if call}
        primary = next(iter(interfaces))
        if size_class == "typical":  # only the denominator of the growth ratio
            interfaces = {primary: interfaces[primary]}
        server_pid = request.getfixturevalue("server").service.process.pid if grpc else None
        times_s, peaks_mb = measure_interfaces(benchmark, interfaces, server_pid, warm_up=size_class == "small")
        for name in interfaces:
            record(f"{name}_ms", 1e3 * times_s[name])
            record(f"{name}_mb", round(peaks_mb[name]))
        if "baseline" in interfaces:
            record("ratio_to_baseline", times_s[primary] / times_s["baseline"], maximum=1)
        if size_class == "typical":
            typical_times_s[feature_id] = times_s[primary]
        if size_class == "large" and feature_id in typical_times_s:
            record("growth_ratio", times_s[primary] / typical_times_s[feature_id], maximum=options["max_growth"])
        if size_class == "large" and options["is_batch"]:
            record("grpc_to_library_ratio", times_s["grpc"] / times_s["library"], maximum=MAX_GRPC_TO_LIBRARY_RATIO)

    return compare_interfaces
