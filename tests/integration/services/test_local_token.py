"""A client sends the token of `up` only to the server that published it."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import pytest

from radioscape.client import Client
from radioscape.rpc import local_token
from radioscape.rpc.local_token import find_local_token, get_token_path, publish_local_token
from radioscape.v1.platform_pb2 import GetStatusResponse
from radioscape.v1.platform_pb2_grpc import PlatformServiceServicer, add_PlatformServiceServicer_to_server
from tools.testing.processes import find_free_port

TOKEN = "the-generated-token"


@pytest.fixture(autouse=True)
def isolate_tokens(tmp_path, monkeypatch):
    monkeypatch.setattr(local_token, "_PARENT_DIRECTORY", tmp_path)
    monkeypatch.delenv("RADIOSCAPE_TOKEN", raising=False)


class RecordingServer(PlatformServiceServicer):
    def __init__(self):
        self.authorizations = []
        self.on_call = lambda context: None

    def GetStatus(self, request, context):
        self.authorizations.append(dict(context.invocation_metadata()).get("authorization"))
        self.on_call(context)
        return GetStatusResponse()


@pytest.fixture
def server():
    servicer = RecordingServer()
    grpc_server = grpc.server(ThreadPoolExecutor(1))
    add_PlatformServiceServicer_to_server(servicer, grpc_server)
    servicer.port = grpc_server.add_insecure_port("127.0.0.1:0")
    servicer.address = f"127.0.0.1:{servicer.port}"
    grpc_server.start()
    yield servicer
    grpc_server.stop(None)


def test_token_is_found_only_for_published_address():
    port = find_free_port()
    with publish_local_token(TOKEN, "127.0.0.1", port):
        assert find_local_token(f"127.0.0.1:{port}") == find_local_token(f"LocalHost:{port}") == TOKEN
        hosts = ["127.0.0.2", "[::1]", "radio.invalid", "localhost.invalid", "{service}", "127.0.0.1:1,127.0.0.1"]
        assert {find_local_token(f"{host}:{port}") for host in hosts} == {""}
        assert find_local_token(f"127.0.0.1:{port + 1}") == ""


def test_token_is_not_sent_to_next_server_on_same_port(server):
    with Client(server.address) as client:
        with publish_local_token(TOKEN, "127.0.0.1", server.port):
            client.status()
        client.status()
        (stale_path := get_token_path("127.0.0.1", server.port)).write_text(TOKEN)  # as after kill -9
        client.status()
    assert server.authorizations == [f"Bearer {TOKEN}", None, None]
    with publish_local_token(TOKEN, "127.0.0.1", find_free_port()):
        assert not stale_path.exists()


def test_explicit_token_takes_precedence(server, monkeypatch):
    with publish_local_token(TOKEN, "127.0.0.1", server.port):
        for variable, argument in (("", ""), ("variable", None), ("variable", "argument")):
            monkeypatch.setenv("RADIOSCAPE_TOKEN", variable)
            with Client(server.address, token=argument) as client:
                client.status()
    assert server.authorizations == [None, "Bearer variable", "Bearer argument"]


def test_call_is_retried_if_token_is_published_while_it_connects(server):
    with ExitStack() as stack, Client(server.address) as client:

        def reject_first_call(context):
            if len(server.authorizations) == 1:
                stack.enter_context(publish_local_token(TOKEN, "127.0.0.1", server.port))
                context.abort(grpc.StatusCode.UNAUTHENTICATED, "the token is missing")

        server.on_call = reject_first_call
        client.status()
    assert server.authorizations == [None, f"Bearer {TOKEN}"]


def test_localhost_gets_token_only_if_no_other_server_can_have_its_ipv6_address():
    try:
        other_server = socket.create_server(("::1", port := find_free_port()), family=socket.AF_INET6)
    except OSError:
        pytest.skip("IPv6 is disabled")
    with other_server, publish_local_token(TOKEN, "127.0.0.1", port):
        assert find_local_token(f"localhost:{port}") == ""
    with publish_local_token(TOKEN, "127.0.0.1", port), pytest.raises(OSError, match="in use"):
        socket.create_server(("::1", port), family=socket.AF_INET6)


def test_directory_that_others_can_access_is_not_used():
    port = find_free_port()
    with publish_local_token(TOKEN, "127.0.0.1", port):
        get_token_path("127.0.0.1", port).parent.chmod(0o777)
        assert find_local_token(f"127.0.0.1:{port}") == ""


@pytest.mark.parametrize("kind", ["shared directory", "file", "symbolic link", "dangling link"])
def test_token_is_published_privately_if_default_directory_name_is_taken(tmp_path, kind):
    port = find_free_port()
    default = get_token_path("127.0.0.1", port).parent
    shared_directory = tmp_path / f"{default.name}.0"  # also sorts before every alternative
    shared_directory.mkdir()
    shared_directory.chmod(0o777)
    if kind == "shared directory":
        default.mkdir()
        default.chmod(0o777)
    elif kind == "file":
        default.touch()
    else:
        default.symlink_to(shared_directory if kind == "symbolic link" else tmp_path / "missing")
    for _ in range(2):
        with publish_local_token(TOKEN, "127.0.0.1", port):
            assert find_local_token(f"127.0.0.1:{port}") == TOKEN
            (directory,) = {path.parent for path in tmp_path.glob("*/*.token")}
            assert directory == get_token_path("127.0.0.1", port).parent
            assert directory.lstat().st_mode & 0o777 == 0o700
    assert len(list(tmp_path.glob(f"{default.name}.*"))) == 2  # the alternative is reused
