"""The console's Flask application and HTTP server, run inside a replica or standalone against a remote platform."""

import importlib
import logging
import re
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from importlib.metadata import version
from wsgiref.types import StartResponse, WSGIEnvironment

import grpc
from flask import Flask, Response, jsonify
from prometheus_client import make_wsgi_app
from pydantic import ValidationError
from waitress.server import create_server
from werkzeug.exceptions import HTTPException, RequestEntityTooLarge
from werkzeug.middleware.dispatcher import DispatcherMiddleware

from radioscape.client.connection import ServerError
from radioscape.errors import InputError, UnavailableError
from radioscape_services.console import guard
from radioscape_services.console.guard import limit_large_bodies
from radioscape_services.console.platform import ClientCache
from radioscape_services.runtime import telemetry
from radioscape_services.runtime.settings import Settings
from radioscape_services.server.health import serve_probes
from radioscape_services.server.replica import Replica

PAGE_NAMES = ("spectrum", "maps", "people", "receivers", "system")
_HTTP_STATUS_BY_GRPC_CODE = {
    grpc.StatusCode.UNAUTHENTICATED: 401,
    grpc.StatusCode.PERMISSION_DENIED: 403,
    grpc.StatusCode.NOT_FOUND: 404,
    grpc.StatusCode.RESOURCE_EXHAUSTED: 429,
}
_THREAD_COUNT = 16
_MAX_CONNECTIONS = 200
_IDLE_TIMEOUT_S = 30


def create_app(settings: Settings, server: str) -> Flask:
    """Return the console application, which forwards API requests to the gRPC address `server`."""
    app = Flask(__package__)
    app.config["MAX_CONTENT_LENGTH"] = round(settings.console_upload_mb * 1e6)
    app.extensions["clients"] = ClientCache(server)
    guard.register_security_hooks(app, settings.console_hosts)
    app.add_url_rule("/", "index", lambda: app.send_static_file("index.html"))
    for name in PAGE_NAMES:
        page_module = importlib.import_module(f"{__package__}.pages.{name}")
        app.register_blueprint(page_module.blueprint, url_prefix=f"/api/{name}")

    def handle_error(error: Exception) -> tuple[Response, int]:
        if isinstance(error, RequestEntityTooLarge):
            return jsonify(error=f"an upload holds at most {settings.console_upload_mb:g} MB; use the command"), 413
        if isinstance(error, HTTPException):
            return jsonify(error=error.description), error.code or 500
        if isinstance(error, ValidationError):
            return jsonify(error=f"the request is malformed: {error.errors()[0]['msg']}"), 400
        if isinstance(error, ServerError):
            return jsonify(error=str(error).removeprefix(f"{server}: ")), _HTTP_STATUS_BY_GRPC_CODE.get(error.code, 409)
        return jsonify(error=str(error)), 400 if isinstance(error, InputError) else 503

    for error_type in (HTTPException, InputError, ServerError, UnavailableError, ValidationError):
        app.register_error_handler(error_type, handle_error)
    if settings.console_port is None:
        _add_metrics_route(app, settings.console_hosts)
    return app


def _add_metrics_route(app: Flask, public_hosts: str) -> None:
    """Serve /metrics on the console's port, except under `public_hosts`, the names that a proxy publishes."""
    console_app = app.wsgi_app
    shared_app = DispatcherMiddleware(console_app, {"/metrics": make_wsgi_app()})
    public_names = guard.parse_hosts(public_hosts)

    def dispatch_request(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        host = re.sub(r":\d+$", "", environ.get("HTTP_HOST", "")).strip("[]").lower()
        return (console_app if host in public_names else shared_app)(environ, start_response)

    app.wsgi_app = dispatch_request  # type: ignore[method-assign]


def add_to(replica: Replica) -> None:
    """Serve the console from `replica`, whose own gRPC port is the default platform address."""
    settings = replica.settings

    def serve_http(host: str, grpc_port: int) -> int:
        local_host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        local_host = f"[{local_host}]" if ":" in local_host else local_host
        return _start_servers(settings, settings.console_server or f"{local_host}:{grpc_port}")

    replica.serve_http = serve_http


def run_standalone(settings: Settings, stop_event: threading.Event, on_ready: Callable[[int, int], None]) -> None:
    """Serve until `stop_event` is set, with no gRPC API and no Redis connection, and therefore with no secret.

    `on_ready` gets 0 for the gRPC port, and the HTTP port.
    """

    def is_running() -> bool:
        return not stop_event.is_set()

    http_port = _start_servers(settings, settings.console_server)
    telemetry.SERVING.labels("console", version("radioscape")).set(1)
    with ExitStack() as stack:
        if settings.health_port is not None:
            address = settings.format_address(settings.health_port)
            stack.enter_context(serve_probes(address, is_running, is_alive=lambda: True, is_routable=is_running))
        on_ready(0, http_port)
        while not stop_event.wait(1):  # a signal that another thread receives does not interrupt an untimed wait
            pass


def _start_servers(settings: Settings, platform_address: str) -> int:
    """Serve the console and /metrics from background threads, and return the port of /metrics."""
    host = settings.host.strip("[]")
    port = settings.console_port or settings.http_port
    app = create_app(settings, platform_address)
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    try:
        server = create_server(
            app,
            host="127.0.0.1" if host == "localhost" else host,
            port=port,
            threads=_THREAD_COUNT,
            connection_limit=_MAX_CONNECTIONS,
            channel_timeout=_IDLE_TIMEOUT_S,
            max_request_body_size=round(settings.console_upload_mb * 1e6) + 2**20,
            asyncore_use_poll=True,  # select() fails once the process has a thousand files open
        )
    except OSError as error:
        purpose = "the console" if settings.console_port else "the console and metrics"
        raise OSError(f"cannot serve {purpose} on port {port}: {error.strerror}") from None
    limit_large_bodies(server, app.extensions["clients"])
    threading.Thread(target=server.run, daemon=True).start()
    if settings.console_port:
        return telemetry.serve_metrics(host, settings.http_port)
    return int(server.effective_port)  # type: ignore[union-attr]
