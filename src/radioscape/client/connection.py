"""gRPC channel creation, TLS configuration and the retry policy."""

import logging
import random
import re
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

import grpc

from radioscape.errors import InputError, UnavailableError
from radioscape.rpc.common import DEFAULT_PORT, is_loopback

_INITIAL_CONNECT_TIMEOUT_S = 3.0  # a server that has never responded is more likely a wrong address than a restart
_RECOVERY_THRESHOLD_S = 25.0  # exceeds the failure detection time, so an attempt of this duration was connected
_TRANSIENT_CODES = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.ABORTED, grpc.StatusCode.CANCELLED)
_INPUT_ERROR_CODES = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.NOT_FOUND, grpc.StatusCode.FAILED_PRECONDITION)
_WARNING_DELAY_S = 3.0  # shorter outages, such as a replica's restart, are not logged
# gRPC gives transport failures the codes of a server's own errors, so only its details distinguish them.
_TRANSPORT_CODES = (grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN)
_STREAM_RESET_PATTERN = re.compile(r"Stream removed|Received RST_STREAM")
_HTTP_STATUS_PATTERN = re.compile(r"Received http2 header with status: (\d+)")
_RETRYABLE_HTTP_STATUSES = (408, 499, 500, 502, 503, 504)  # nginx and Traefik: a timeout, or no working upstream
_DNS_FAILURE_PATTERN = re.compile(r"errors resolving|DNS resolution failed|address lookup failed")
_logger = logging.getLogger("radioscape.client")
_ADDRESS_PATTERN = re.compile(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+)(?::(\d{1,5}))?")
_CHANNEL_OPTIONS = {
    "grpc.lb_policy_name": "round_robin",
    "grpc.service_config_disable_resolution": 1,
    "grpc.enable_http_proxy": 0,
    "grpc.enable_retries": 0,  # built-in retries would buffer every sent message
    "grpc.keepalive_time_ms": 10_000,
    "grpc.keepalive_timeout_ms": 10_000,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    "grpc.dns_min_time_between_resolutions_ms": 2000,
}
# These detect a frozen replica within 10 s. A ping queues behind data, so they can abort a transfer on a slow link.
_FAILOVER_OPTIONS = {
    "grpc.keepalive_time_ms": 5000,
    "grpc.keepalive_timeout_ms": 5000,
    "grpc.http2.ping_timeout_ms": 5000,  # also applies to keepalive pings; the default is 60 s
    "grpc.keepalive_permit_without_calls": 1,  # otherwise detection would start only with the next call
}
_Result = TypeVar("_Result")


class ServerError(OSError):
    """The server rejected a call or failed during it. `code` is the gRPC status code."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code


@dataclass(frozen=True)
class Tls:
    """The PEM files of a TLS connection.

    Attributes
    ----------
    ca
        The trusted certificate authorities. The default is gRPC's root certificates.
    cert, key
        The client's certificate and private key, for mutual TLS.
    """

    ca: Path | None = None
    cert: Path | None = None
    key: Path | None = None


def open_channel(server: str, tls: Tls | bool | None, has_replicas: bool = False) -> grpc.Channel:
    """Open a round-robin channel to `server`, which is HOST[:PORT] or a comma-separated list of IPv4 addresses.

    If `tls` is None, TLS is enabled except on loopback, so that no token crosses a network in plaintext.
    Keepalive timeouts are shorter if failover is possible: for a list of addresses, or with `has_replicas`.
    """
    matches = [match for address in server.split(",") if (match := _ADDRESS_PATTERN.fullmatch(address.strip()))]
    if len(matches) <= server.count(",") or any(int(match[2] or 1) > 65535 for match in matches):
        raise InputError(f"server must be HOST[:PORT], such as localhost:{DEFAULT_PORT}, got {server!r}")
    if len(matches) > 1 and not all(re.fullmatch(r"[\d.]+", match[1]) for match in matches):
        raise InputError(f"a list of servers must contain only IPv4 addresses, got {server!r}")
    addresses = ",".join(f"{match[1]}:{match[2] or DEFAULT_PORT}" for match in matches)
    target = ("ipv4:" if len(matches) > 1 else "dns:///") + addresses
    options = list(
        (_CHANNEL_OPTIONS | _FAILOVER_OPTIONS if has_replicas or len(matches) > 1 else _CHANNEL_OPTIONS).items()
    )
    if tls is False or (tls is None and all(is_loopback(match[1]) for match in matches)):
        return grpc.insecure_channel(target, options)
    tls_files = tls if isinstance(tls, Tls) else Tls()
    if bool(tls_files.cert) != bool(tls_files.key):
        raise InputError("a TLS client certificate and its key must be set together")
    ca, key, cert = (
        Path(path).read_bytes() if path else None for path in (tls_files.ca, tls_files.key, tls_files.cert)
    )
    if len(matches) > 1:
        options.append(("grpc.default_authority", matches[0][1]))
    return grpc.secure_channel(target, grpc.ssl_channel_credentials(ca, key, cert), options)


class _Failure(NamedTuple):
    """The classification of a failed attempt."""

    reason: str
    is_retryable: bool
    has_retry_hint: bool = False  # the server itself asked for a retry, so it is reachable
    is_from_proxy: bool = False


def _classify_failure(error: grpc.RpcError, has_responded: bool) -> _Failure:
    """Distinguish a server's own statuses from those that gRPC derives from a transport or proxy failure."""
    code = error.code()
    detail = (error.details() or "").partition("\n")[0]
    if any(entry.key == "retry-after-ms" for entry in error.trailing_metadata() or ()):
        return _Failure(detail, is_retryable=True, has_retry_hint=True)
    if detail.startswith("Concurrent RPC limit"):  # gRPC itself rejects these, with no metadata
        return _Failure(detail, is_retryable=True, has_retry_hint=True)
    if match := _HTTP_STATUS_PATTERN.match(detail):
        status = int(match[1])
        # Traefik removes a route, and so responds with 404, while its service has no endpoints.
        is_retryable = (
            code in _TRANSIENT_CODES or status in _RETRYABLE_HTTP_STATUSES or (status == 404 and has_responded)
        )
        hint = "; remove its limit on the request body size" if status == 413 else ""
        return _Failure(f"a proxy responded with HTTP status {status}{hint}", is_retryable, is_from_proxy=True)
    if code in _TRANSPORT_CODES and _STREAM_RESET_PATTERN.match(detail):
        reason = "the stream was reset; behind a proxy, check its upstream, its timeouts and its body size limit"
        return _Failure(reason, is_retryable=True, is_from_proxy=True)
    if code == grpc.StatusCode.UNAVAILABLE and _DNS_FAILURE_PATTERN.match(detail):
        detail = f"its name does not resolve (on Kubernetes, also when no pod is ready): {detail}"
    elif code in _TRANSIENT_CODES and not has_responded and "Connection refused" in detail:
        detail = "connection refused; `radioscape up` starts a platform"
    return _Failure(detail, is_retryable=code in _TRANSIENT_CODES)


class Retrier:
    """Backoff between attempts, for up to `retry_timeout_s`. A client's calls share one `responded_event`."""

    def __init__(self, server: str, retry_timeout_s: float, responded_event: threading.Event) -> None:
        self._server = server
        self._retry_timeout_s = retry_timeout_s
        self.responded_event = responded_event
        self._first_failure_s: float | None = None
        self._last_failure_s = 0.0
        self._logged_reasons: set[str] = set()

    def record_success(self) -> None:
        """Record progress, which restarts the retry timeout."""
        self.responded_event.set()
        self._first_failure_s = None

    def handle_failure(self, error: grpc.RpcError, may_repeat: bool = True, is_resumable: bool = True) -> None:
        """Sleep until the next attempt is due, or raise the error for the caller.

        A call that is not `is_resumable` repeats all of its work, so a proxy's timeout would end every attempt.
        """
        if error.code() in _INPUT_ERROR_CODES:
            raise InputError((error.details() or "").partition("\n")[0]) from None
        has_responded = self.responded_event.is_set()
        failure = _classify_failure(error, has_responded)
        if not failure.is_retryable:
            raise ServerError(error.code(), f"{self._server}: {failure.reason}") from None
        if failure.has_retry_hint:
            self.responded_event.set()

        now_s = time.monotonic()
        has_recovered = has_responded and now_s - self._last_failure_s > _RECOVERY_THRESHOLD_S
        if self._first_failure_s is None or (has_recovered and (is_resumable or not failure.is_from_proxy)):
            self._first_failure_s = now_s
            self._logged_reasons.clear()
        self._last_failure_s = now_s
        outage_s = now_s - self._first_failure_s
        timeout_s = (
            self._retry_timeout_s
            if self.responded_event.is_set()
            else min(self._retry_timeout_s, _INITIAL_CONNECT_TIMEOUT_S)
        )
        message = f"{self._server} is unavailable: {failure.reason}"
        if not may_repeat or outage_s >= timeout_s:
            raise UnavailableError(message) from None
        if outage_s >= _WARNING_DELAY_S and failure.reason not in self._logged_reasons:
            self._logged_reasons.add(failure.reason)
            _logger.warning("%s; retrying", message)
        time.sleep(min(0.05 + outage_s / 2, 1) * random.uniform(0.5, 1))

    def run(self, attempt: Callable[[], _Result], may_repeat: bool = True) -> _Result:
        """Call `attempt` until it returns, or until its error is final."""
        while True:
            try:
                result = attempt()
            except grpc.RpcError as error:
                self.handle_failure(error, may_repeat, is_resumable=False)
            else:
                self.record_success()
                return result
