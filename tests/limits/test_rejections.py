"""An input beyond each limit is rejected with an error that names the limit. `make limits` adds the slow cases."""

import pytest
from click.testing import CliRunner

from radioscape.errors import InputError
from radioscape_cli.main import radioscape
from tools.testing.limits import COMMAND_CASES, SERVER_CASES
from tools.testing.measurement import start_server


def parametrize_cases(cases):
    parameters = [
        pytest.param(
            case, id=str(case), marks=[pytest.mark.slow] if case.is_slow or case.needs_dedicated_server else []
        )
        for case in cases
    ]
    return pytest.mark.parametrize("case", parameters)


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    with start_server(tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.fixture
def dedicated_server(tmp_path, case):
    with start_server(tmp_path, **case.server_settings) as server:
        yield server


@parametrize_cases(COMMAND_CASES)
def test_command_rejects_input_beyond_limit(tmp_path, case):
    result = CliRunner().invoke(radioscape, [*map(str, case.prepare(tmp_path))])

    is_input_error = isinstance(result.exception, InputError)
    assert is_input_error or result.exit_code == 2, result.exception or result.output
    case.check_message((str(result.exception) if is_input_error else result.stderr).replace(str(tmp_path), ""))


@parametrize_cases(SERVER_CASES)
def test_server_rejects_request_beyond_limit(request, case):
    server = request.getfixturevalue("dedicated_server" if case.needs_dedicated_server else "shared_server")

    case.expect_error(case.prepare(server))

    assert server.service.process.poll() is None
