"""The time and memory that rejecting an input beyond each limit takes."""

import resource

import pytest

from tools.benchmarks.timing import get_min_time_s
from tools.testing.limits import COMMAND_CASES, SERVER_CASES
from tools.testing.measurement import read_memory_mb, reset_peak_memory, run_command, start_server

pytestmark = [pytest.mark.limit, pytest.mark.benchmark(group="limits")]

MEMORY_LIMIT_BYTES = 2 * 2**30
MAX_REJECTION_S = 5.0


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    with start_server(tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.fixture
def dedicated_server(tmp_path, case):
    with start_server(tmp_path, **case.server_settings) as server:
        yield server


@pytest.mark.parametrize("case", COMMAND_CASES, ids=str)
def test_command_rejection(benchmark, record, tmp_path, case):
    result = benchmark.pedantic(run_command, (case.prepare(tmp_path), 2, MEMORY_LIMIT_BYTES))
    case.check_message(result.stderr.replace(str(tmp_path), ""))
    record("rejection_s", result.wall_s, maximum=MAX_REJECTION_S)
    record("peak_mb", result.peak_mb)


@pytest.mark.parametrize("case", SERVER_CASES, ids=str)
def test_server_rejection(request, benchmark, record, case):
    server = request.getfixturevalue("dedicated_server" if case.needs_dedicated_server else "shared_server")
    send_request = case.prepare(server)
    pid = server.service.process.pid
    resource.prlimit(pid, resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
    reset_peak_memory(pid)
    benchmark.pedantic(case.expect_error, (send_request,))
    record("rejection_s", get_min_time_s(benchmark), maximum=MAX_REJECTION_S)
    record("peak_mb", read_memory_mb("VmHWM", pid))
