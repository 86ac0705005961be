"""Routing of every gRPC API through one address."""

import re
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from radioscape.client import Client, invoker
from radioscape.client.connection import open_channel
from radioscape.errors import InputError
from tests.integration.chart.rendering import CHART, COMBINATIONS, render_chart, select_by_kind


def test_client_and_gateway_routes_match():
    protos = "".join(path.read_text() for path in (CHART.parents[1] / "protos").rglob("*.proto"))
    assert set(re.findall(r"(?m)^service (\w+)", protos)) == invoker.SERVICES_BY_API.keys()
    rules = select_by_kind(render_chart(*COMBINATIONS["full"]), "GRPCRoute")["grpc"]["spec"]["rules"]
    routes = {match["method"]["service"]: rule["backendRefs"][0]["name"] for rule in rules for match in rule["matches"]}
    assert routes == {f"radioscape.v1.{api}": f"radioscape-{name}" for api, name in invoker.SERVICES_BY_API.items()}


def test_address_pattern_routes_calls_by_service(monkeypatch):
    calls = []
    servers = []

    class Recorder(grpc.GenericRpcHandler):
        def __init__(self, address):
            self.address = address

        def service(self, details):
            calls.append((self.address, details.method.rpartition("/")[2]))
            return grpc.unary_unary_rpc_method_handler(lambda *_: b"")

    def open_mock_channel(address, tls, has_replicas):
        server = grpc.server(ThreadPoolExecutor(1), [Recorder(address)])
        servers.append(server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        return open_channel(f"127.0.0.1:{port}", False)

    monkeypatch.setattr(invoker, "open_channel", open_mock_channel)
    with Client("{service}.test:1") as client:
        client.status()
        client.list_models()
        client.maps.sites()
    for server in servers:
        server.stop(0)
    assert calls == [
        ("ingest.test:1", "GetStatus"),
        ("classifier.test:1", "ListModels"),
        ("mapper.test:1", "ListSites"),
    ]


def test_unknown_address_placeholder_is_rejected():
    with pytest.raises(InputError, match="server must be HOST"):
        Client("{servce}.test")


def test_web_port_value_exposes_console():
    objects = render_chart(*COMBINATIONS["full"])
    assert (
        select_by_kind(objects, "Deployment")["console"]["spec"]["template"]["spec"]["containers"][0]["args"][1]
        == "console"
    )
    assert select_by_kind(objects, "Service")["console-web"]["spec"]["ports"][0]["port"] == 8000
    assert {"port": 8000} in select_by_kind(objects, "NetworkPolicy")["console"]["spec"]["ingress"][0]["ports"]
