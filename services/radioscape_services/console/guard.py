"""Request validation: cross-origin and DNS rebinding protection, and a limit on concurrent uploads.

If no token is configured, these checks are the only protection of a local platform against other web pages.
"""

from typing import Any
from urllib.parse import urlsplit

from flask import Flask, Response, abort, request
from waitress.channel import HTTPChannel
from waitress.parser import HTTPRequestParser, ParsingError

from radioscape.rpc.common import is_loopback
from radioscape_services.console.platform import SMALL_BODY_BYTES, ClientCache, parse_bearer_token

_MAX_CONCURRENT_UPLOADS = 4
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' blob: data:; frame-ancestors 'none'; base-uri 'none'; form-action 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def parse_hosts(hosts: str) -> set[str]:
    """Return the names of a comma-separated list, in lower case."""
    return {name.strip().lower() for name in hosts.split(",")} - {""}


def register_security_hooks(app: Flask, hosts: str) -> None:
    """Register the request checks and security headers. `hosts` lists the allowed host names besides loopback."""
    allowed_hosts = parse_hosts(hosts)

    @app.before_request
    def validate_request() -> None:
        # DNS rebinding: an attacker's host name can resolve to this address, which makes its pages same-origin.
        host = urlsplit(f"//{request.host}").hostname or ""
        if not (is_loopback(host) or host in allowed_hosts):
            abort(403, "the Host header is not allowed; RADIOSCAPE_CONSOLE_HOSTS lists the allowed host names")
        if request.headers.get("Origin", f"//{request.host}").partition("//")[2].lower() != request.host.lower():
            abort(403, "the request comes from another page")
        # Forms, links and images cannot set headers. Cross-origin scripts need a CORS preflight, which always fails.
        if request.path.startswith("/api/") and "X-Radioscape" not in request.headers:
            abort(403, "the request lacks the X-Radioscape header")

    @app.after_request
    def add_security_headers(response: Response) -> Response:
        response.headers.update(_SECURITY_HEADERS)
        if request.path.startswith("/api/"):
            response.headers["Cache-Control"] = "no-store"
        return response


def limit_large_bodies(server: Any, clients: ClientCache) -> None:
    """Bound the disk space of request bodies, which Waitress buffers completely before the application runs."""

    class Parser(HTTPRequestParser):
        def parse_header(self, header_plus: bytes) -> None:
            super().parse_header(header_plus)
            if not _is_large(self):
                return
            if "X_RADIOSCAPE" not in self.headers:
                raise ParsingError("the request lacks the X-Radioscape header")
            # An RPC here would block all connections. Pages poll the status every second, which caches their token.
            if not clients.was_accepted(parse_bearer_token(self.headers.get("AUTHORIZATION", ""))):
                raise ParsingError("sign in before you upload")
            channels = list(server.active_channels.values())
            in_flight = [parser for channel in channels for parser in (channel.request, *channel.requests)]
            if sum(_is_large(parser) for parser in in_flight if parser and not parser.error) > _MAX_CONCURRENT_UPLOADS:
                raise ParsingError("the console is taking other uploads; try again")

    class Channel(HTTPChannel):
        parser_class = Parser

    server.channel_class = Channel


def _is_large(request: HTTPRequestParser) -> bool:
    return request.chunked or request.content_length > SMALL_BODY_BYTES
