import socket
import time
from contextlib import ExitStack

import pytest
import urllib3

from tools.testing.processes import Platform

CONSOLE_HEADERS = {"X-Radioscape": "1"}


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    with Platform(tmp_path_factory.mktemp("console")) as platform:
        yield platform.serve("console", "tracker", "mapper").http_port


def send_request(port, path, headers=CONSOLE_HEADERS, **body):
    url = f"http://127.0.0.1:{port}{path}"
    return urllib3.request("POST" if body else "GET", url, headers=headers, retries=False, **body)


def send_upload_headers(stack, port, header="X-Radioscape: 1\r\n"):
    """Send an upload's headers without its body, and return the response status."""
    connection = stack.enter_context(socket.create_connection(("127.0.0.1", port), timeout=10))
    request_head = (
        "POST /api/maps/survey HTTP/1.1\r\nHost: localhost\r\nContent-Length: 100000000\r\nExpect: 100-continue\r\n"
    )
    connection.sendall(f"{request_head}{header}\r\n".encode())
    return int(connection.recv(1000).split()[1])


def test_concurrent_uploads_are_limited_and_require_console_header(port):
    assert send_request(port, "/api/system/status").status == 200
    with ExitStack() as stack:
        assert send_upload_headers(stack, port, header="") == 400
        assert [send_upload_headers(stack, port) for _ in range(5)] == [100, 100, 100, 100, 400]
        assert send_request(port, "/api/system/status").status == 200
    time.sleep(0.5)
    with ExitStack() as stack:
        assert send_upload_headers(stack, port) == 100


def test_unaccepted_token_cannot_start_upload(tmp_path):
    with Platform(tmp_path) as platform, ExitStack() as stack:
        port = platform.serve("console", write_token="w" * 20).http_port
        for token, status, upload_status in (("x" * 20, 401, 400), ("w" * 20, 200, 100)):
            assert (
                send_request(port, "/api/system/status", CONSOLE_HEADERS | {"Authorization": f"Bearer {token}"}).status
                == status
            )
            assert (
                send_upload_headers(stack, port, f"X-Radioscape: 1\r\nAuthorization: Bearer {token}\r\n")
                == upload_status
            )


@pytest.mark.parametrize("path", ["/api/receivers/override", "/api/people/calibrate"])
def test_oversized_json_body_is_rejected(port, path):
    assert send_request(port, "/api/system/status").status == 200
    assert send_request(port, path, body=b" " * 3_000_000).json() == {"error": "the request is too long"}


@pytest.mark.parametrize("path", ["people/site", "maps/layout", "maps/heat"])
@pytest.mark.parametrize("query", ["", "site=", "site=gone", "site=gone&version=99999999999999999999"])
def test_missing_site_returns_bad_request(port, path, query):
    assert send_request(port, f"/api/{path}?{query}").status == 400


@pytest.mark.parametrize("header_overrides", [{"Host": "["}, {"Host": "[1]"}, {"Authorization": "Bearer \xe9"}])
def test_malformed_header_returns_client_error(port, header_overrides):
    assert send_request(port, "/api/system/status", CONSOLE_HEADERS | header_overrides).status in (400, 401, 403)
