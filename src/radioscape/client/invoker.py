"""RPC invocation with routing by service, authentication, deadlines, retries and reconnection."""

import difflib
import os
import threading
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Generic, Literal, Protocol, Self, TypeVar

import grpc

from radioscape.client.connection import Retrier, ServerError, Tls, open_channel
from radioscape.errors import InputError, InputWarning
from radioscape.rpc.local_token import find_local_token

_NAME_LOOKUP_TIMEOUT_S = 2.0  # the lookup delays a watch's first response
SERVICE_PLACEHOLDER = "{service}"
SERVICES_BY_API = {
    "IngestService": "ingest",
    "PlanService": "ingest",
    "PlatformService": "ingest",  # every service implements it
    "ClassifierService": "classifier",
    "MapperService": "mapper",
    "TrackerService": "tracker",
    "SchedulerService": "scheduler",
}


def open_routed_channel(server: str, tls: Tls | bool | None) -> grpc.Channel:
    """Open a channel as `open_channel` does, with one channel per service if `server` contains `{service}`."""
    return _RoutedChannel(server, tls) if SERVICE_PLACEHOLDER in server else open_channel(server, tls)


class _RoutedChannel(grpc.Channel):
    """A channel that routes each method to its service's channel. Each connects on first use."""

    def __init__(self, pattern: str, tls: Tls | bool | None) -> None:
        servers = {name: pattern.replace(SERVICE_PLACEHOLDER, name) for name in SERVICES_BY_API.values()}
        self._channels = {name: open_channel(server, tls, has_replicas=True) for name, server in servers.items()}

    def _get_channel(self, method: str) -> grpc.Channel:
        """Return the channel for a method path such as /radioscape.v1.MapperService/Locate."""
        return self._channels[SERVICES_BY_API[method.split("/")[1].rpartition(".")[2]]]

    def unary_unary(self, method: str, *arguments: Any, **options: Any) -> Any:
        return self._get_channel(method).unary_unary(method, *arguments, **options)

    def unary_stream(self, method: str, *arguments: Any, **options: Any) -> Any:
        return self._get_channel(method).unary_stream(method, *arguments, **options)

    def stream_unary(self, method: str, *arguments: Any, **options: Any) -> Any:
        return self._get_channel(method).stream_unary(method, *arguments, **options)

    def stream_stream(self, method: str, *arguments: Any, **options: Any) -> Any:
        return self._get_channel(method).stream_stream(method, *arguments, **options)

    def subscribe(self, callback: Any, try_to_connect: bool = False) -> None:
        raise NotImplementedError("a routed channel has no single connectivity state")

    def unsubscribe(self, callback: Any) -> None:
        raise NotImplementedError("a routed channel has no single connectivity state")

    def close(self) -> None:
        for channel in self._channels.values():
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> Literal[False]:
        self.close()
        return False


class _Resumable(Protocol):
    resume_token: str


_Request = TypeVar("_Request")
_Response = TypeVar("_Response")
_WatchResponse = TypeVar("_WatchResponse", bound=_Resumable)


class _TokenRetrier(Retrier):
    """A retrier that also retries when a local platform published its token while the rejected call connected."""

    def __init__(
        self, server: str, retry_timeout_s: float, responded_event: threading.Event, get_token: Callable[[], str]
    ) -> None:
        super().__init__(server, retry_timeout_s, responded_event)
        self._get_token = get_token
        self._attempt_token = get_token()

    def handle_failure(self, error: grpc.RpcError, may_repeat: bool = True, is_resumable: bool = True) -> None:
        is_rejected = error.code() == grpc.StatusCode.UNAUTHENTICATED
        if not (is_rejected and may_repeat and self._get_token() != self._attempt_token):
            super().handle_failure(error, may_repeat, is_resumable)
        self._attempt_token = self._get_token()


class RpcInvoker:
    """The channel, token, deadlines and retry policy that all calls of one client share."""

    def __init__(
        self, server: str, token: str | None, tls: Tls | bool | None, timeout_s: float, retry_timeout_s: float
    ) -> None:
        token = (os.environ.get("RADIOSCAPE_TOKEN", "").strip() or None) if token is None else token.strip()
        if token and not (token.isascii() and token.isprintable()):
            raise InputError("token must contain only printable ASCII characters")
        self._token = token
        self.channel = open_routed_channel(server, _read_tls_from_environment() if tls is None else tls)
        self.server = server
        self.timeout_s = timeout_s
        self.retry_timeout_s = retry_timeout_s
        self.long_timeout_s = 4 * timeout_s  # for a call that transfers or loads a file
        self._responded_event = threading.Event()
        self._is_closed = False

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        """The authorization metadata. Read it for each attempt, since a local platform's token changes on restart."""
        token = self._get_token()
        return (("authorization", f"Bearer {token}"),) if token else ()

    def _get_token(self) -> str:
        return find_local_token(self.server) if self._token is None else self._token

    def close(self) -> None:
        self._is_closed = True
        self.channel.close()

    def call_unary(
        self, method: "grpc.UnaryUnaryMultiCallable[Any, _Response]", request: object, timeout_s: float | None = None
    ) -> _Response:
        return self.run_with_retries(
            lambda: method(request, metadata=self.metadata, timeout=timeout_s or self.timeout_s)
        )

    def call_client_stream(
        self,
        method: "grpc.StreamUnaryMultiCallable[Any, _Response]",
        requests: Sequence[object],
        timeout_s: float | None = None,
    ) -> _Response:
        timeout_s = timeout_s or self.long_timeout_s
        return self.run_with_retries(lambda: method(iter(requests), metadata=self.metadata, timeout=timeout_s))

    def call_server_stream(
        self, method: "grpc.UnaryStreamMultiCallable[Any, _Response]", request: object, timeout_s: float | None = None
    ) -> list[_Response]:
        return self.run_with_retries(
            lambda: list(method(request, metadata=self.metadata, timeout=timeout_s or self.timeout_s))
        )

    def subscribe(
        self, method: "grpc.UnaryStreamMultiCallable[Any, _Response]", request: object
    ) -> Generator[_Response, None, None]:
        """Yield responses until the channel is closed. After an outage, resend `request` with its current fields."""
        retrier = self.create_retrier()
        while not self._is_closed:
            responses = method(request, metadata=self.metadata)
            try:
                for response in responses:
                    retrier.record_success()
                    yield response
            except grpc.RpcError as error:
                if not self._is_closed:
                    retrier.handle_failure(error)
            finally:
                responses.cancel()

    def watch(
        self, method: "grpc.UnaryStreamMultiCallable[Any, _WatchResponse]", request: _Resumable
    ) -> Generator[_WatchResponse, None, None]:
        """Yield responses as `subscribe` does, updating `request.resume_token` so that a retry resumes the stream."""
        with closing(self.subscribe(method, request)) as responses:
            for response in responses:
                request.resume_token = response.resume_token
                yield response

    def warn_of_unknown_names(
        self,
        responses: Generator[_Response, None, None],
        resource_type: str,
        requested: Sequence[str],
        list_names: Callable[..., Iterable[str]],
    ) -> Iterator[_Response]:
        """Yield `responses`, with an `InputWarning` for each requested name that the server lacks when they start.

        `list_names` receives gRPC call options. It is not retried, since its failure must not affect the watch.
        """
        with closing(responses):
            for response in islice(responses, 1):  # the watch has started, so no result is missed during the lookup
                with suppress(grpc.RpcError, ValueError):  # gRPC's ValueError is for a closed channel
                    existing_names = list(list_names(metadata=self.metadata, timeout=_NAME_LOOKUP_TIMEOUT_S))
                    for name in sorted(set(requested).difference(existing_names)):
                        matches = difflib.get_close_matches(name, existing_names, 1)
                        suggestion = f" (did you mean {matches[0]}?)" if matches else ""
                        message = f"the server has no {resource_type} {name}{suggestion}; waiting for it to appear"
                        warnings.warn(message, InputWarning, stacklevel=2)
                yield response
            yield from responses

    def create_raw_call(self, method: str, response_type: Any) -> Callable[..., Any]:
        """Return a callable for the bidirectional streaming `method` that takes serialized requests."""
        call: Any = self.channel.stream_stream(f"/radioscape.v1.{method}", None, response_type.FromString)
        return lambda requests, **options: call(requests, metadata=self.metadata, **options)

    def run_with_retries(self, attempt: Callable[[], _Response], may_repeat: bool = True) -> _Response:
        return self.create_retrier().run(attempt, may_repeat)

    def create_retrier(self) -> Retrier:
        return _TokenRetrier(self.server, self.retry_timeout_s, self._responded_event, self._get_token)


def encode_version(version: int | None) -> int:
    """Return `version` as a request field, in which 0 selects the active version."""
    if version is not None and not 0 < version < 2**63:
        raise InputError(f"version must be from 1 to 2^63 - 1, got {version}")
    return version or 0


def _read_tls_from_environment() -> Tls | bool | None:
    paths = [os.environ.get(f"RADIOSCAPE_{name}") for name in ("TLS_CA", "CLIENT_CERT", "CLIENT_KEY")]
    tls_mode = os.environ.get("RADIOSCAPE_TLS", "").lower()
    if tls_mode not in ("", "on", "off"):
        raise InputError(f"RADIOSCAPE_TLS must be on or off, not {tls_mode!r}")
    if tls_mode != "off" and any(paths):
        return Tls(*(Path(path) if path else None for path in paths))
    return {"on": True, "off": False}.get(tls_mode)


class BidirectionalCall(Generic[_Request, _Response]):
    """A streaming call with one response per request. It reconnects on failure, so requests must be idempotent."""

    def __init__(self, invoker: RpcInvoker, method: "grpc.StreamStreamMultiCallable[_Request, _Response]") -> None:
        self._invoker = invoker
        self._method = method
        self._requests: SimpleQueue[_Request | None] = SimpleQueue()
        self._responses: grpc._CallIterator[_Response] | None = None

    def send_request(self, request: _Request) -> _Response:
        return self._invoker.run_with_retries(lambda: self._send_once(request))

    def close(self) -> None:
        self._requests.put(None)
        if self._responses is not None:
            self._responses.cancel()
        self._requests = SimpleQueue()
        self._responses = None

    def _send_once(self, request: _Request) -> _Response:
        if self._responses is None:
            self._responses = self._method(iter(self._requests.get, None), metadata=self._invoker.metadata)
        self._requests.put(request)
        try:
            return next(self._responses)
        except grpc.RpcError:
            self.close()
            raise
        except StopIteration:
            message = f"{self._invoker.server}: the stream ended without a response"
            raise ServerError(grpc.StatusCode.INTERNAL, message) from None
