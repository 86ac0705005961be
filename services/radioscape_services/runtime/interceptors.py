"""The gRPC server interceptor: authentication, rate limiting, request parsing, status mapping and metrics."""

import hmac
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, NamedTuple

import grpc
import redis
from google.protobuf.message import DecodeError

from radioscape.errors import InputError, UnavailableError
from radioscape_services.runtime.settings import Settings
from radioscape_services.runtime.store import is_outage
from radioscape_services.runtime.telemetry import CALL_SECONDS, CALLS, OPEN_CALLS, log

Code = grpc.StatusCode

_BURST_S = 2.0  # token bucket capacity, in seconds of the sustained rate
_MAX_RATE_LIMIT_KEYS = 10_000
_FIRST_MESSAGE_TIMEOUT_S = 5.0
_IDLE_TIMEOUT_S = 120.0


class RateLimiter:
    """A token bucket for each key, with a refill rate of `rate_per_s` and a capacity of two seconds of tokens."""

    def __init__(self, rate_per_s: float) -> None:
        self._interval_s = 1 / rate_per_s
        self._lock = threading.Lock()
        self._next_allowed_s: OrderedDict[Hashable, float] = OrderedDict()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._next_allowed_s

    def acquire_tokens(self, key: Hashable = None, token_count: int = 1) -> float:
        """Take `token_count` tokens for `key`. Return 0 on success, otherwise the retry delay in seconds."""
        with self._lock:
            now_s = time.monotonic()
            next_allowed_s = max(self._next_allowed_s.pop(key, now_s), now_s)
            retry_delay_s = max(next_allowed_s - now_s - _BURST_S, 0)
            self._next_allowed_s[key] = (
                next_allowed_s if retry_delay_s else next_allowed_s + token_count * self._interval_s
            )
            if len(self._next_allowed_s) > _MAX_RATE_LIMIT_KEYS:
                self._next_allowed_s.popitem(last=False)
            return retry_delay_s


class RpcMethod(NamedTuple):
    api: str  # the gRPC service's name, with no package
    name: str


_UNAUTHENTICATED_METHOD = RpcMethod("Health", "Check")


class Role(IntEnum):
    """An access level. Each role includes the permissions of the lower ones."""

    READ = 1
    WRITE = 2
    ADMIN = 3


_ROLE_NAMES = {Role.READ: "read", Role.WRITE: "write", Role.ADMIN: "admin"}  # as in RADIOSCAPE_<ROLE>_TOKEN


class StatusError(Exception):
    """An error that aborts a call with the gRPC status `code`. Clients retry after `retry_s`, if it is set."""

    def __init__(self, code: grpc.StatusCode, message: str, retry_s: float | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.retry_s = retry_s


def build_precondition_error(message: str) -> StatusError:
    return StatusError(Code.FAILED_PRECONDITION, message)


def concatenate_chunks(chunks: Iterable[bytes], max_bytes: int, description: str) -> bytes:
    """Return the concatenated `chunks` of an upload. Raise `StatusError` as soon as they exceed `max_bytes`."""
    content = bytearray()
    for chunk in chunks:
        content += chunk
        if len(content) > max_bytes:
            raise StatusError(Code.RESOURCE_EXHAUSTED, f"{description} may hold at most {max_bytes >> 20} MB")
    return bytes(content)


class ConcurrencyLimiter:
    """A context that limits concurrent expensive calls to `max_calls`. Excess calls get a retryable error."""

    def __init__(self, max_calls: int, error_message: str) -> None:
        self._semaphore = threading.BoundedSemaphore(max_calls)
        self._error_message = error_message

    def __enter__(self) -> None:
        if not self._semaphore.acquire(timeout=1):
            raise StatusError(Code.RESOURCE_EXHAUSTED, self._error_message, 1)

    def __exit__(self, *_: object) -> None:
        self._semaphore.release()


def raise_if_draining(stop_event: threading.Event) -> None:
    if stop_event.is_set():
        raise StatusError(Code.UNAVAILABLE, "this replica is shutting down")


def raise_if_cancelled(stop_event: threading.Event, context: grpc.ServicerContext) -> None:
    """Raise `StatusError` if the replica is draining or the client has cancelled. Long-running calls poll this."""
    raise_if_draining(stop_event)
    if not context.is_active():
        raise StatusError(Code.CANCELLED, "the client cancelled the call or disconnected")


class AuthInterceptor(grpc.ServerInterceptor):
    """Authorizes and instruments every call. A method missing from `roles` needs admin; `Health.Check` needs none."""

    def __init__(self, settings: Settings, check_storage: Callable[[], None]) -> None:
        self._check_storage = check_storage
        self.roles = {
            RpcMethod("ServerReflection", "ServerReflectionInfo"): Role.READ,
            RpcMethod("Health", "Watch"): Role.READ,
        }
        self._message_deadlines_s: dict[grpc.ServicerContext, float] = {}  # of calls that are waiting for a message
        self.parsers: dict[RpcMethod, Callable[[bytes], object]] = {}  # override the generated deserializers
        self._tokens = [(token.encode(), role) for role in Role for token in settings.get_tokens(_ROLE_NAMES[role])]
        self._calls_per_s = settings.max_calls_per_s
        self._messages_per_s = settings.max_messages_per_s
        self._call_limiter = RateLimiter(self._calls_per_s)

    def intercept_service(self, continuation: Callable[[Any], Any], handler_call_details: Any) -> Any:
        """Return a handler that reads every request as a stream, so that authorization precedes the first read."""
        if (handler := continuation(handler_call_details)) is None:
            return None
        method = RpcMethod(*handler_call_details.method.rpartition(".")[2].split("/"))
        unary_request_handler = handler.unary_unary or handler.unary_stream
        # Deserialized here, since gRPC would report a malformed message as an internal error.
        parse_request = self.parsers.get(method, handler.request_deserializer)

        def invoke_handler(messages: Iterator[bytes], context: grpc.ServicerContext) -> Any:
            if method != _UNAUTHENTICATED_METHOD:
                self._authorize(method, context)
            requests = map(parse_request, self._throttle_messages(messages, context))
            if unary_request_handler is None:
                return (handler.stream_unary or handler.stream_stream)(requests, context)
            if (request := next(requests, None)) is None:
                raise InputError("the call contains no request message")
            return unary_request_handler(request, context)

        def handle_unary_response(messages: Iterator[bytes], context: grpc.ServicerContext) -> Any:
            with self._instrument_call(method, context):
                return self._acknowledge(method, invoke_handler(messages, context))

        def handle_stream_response(messages: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[Any]:
            with self._instrument_call(method, context):
                for response in invoke_handler(messages, context):
                    yield self._acknowledge(method, response)

        if handler.response_streaming:
            return grpc.stream_stream_rpc_method_handler(handle_stream_response, None, handler.response_serializer)
        return grpc.stream_unary_rpc_method_handler(handle_unary_response, None, handler.response_serializer)

    def _acknowledge(self, method: RpcMethod, response: object) -> object:
        """Return `response`. That of a write method is an acknowledgement, so its data must be in Redis's log."""
        if self.roles.get(method) == Role.WRITE:
            self._check_storage()
        return response

    def cancel_idle_calls(self) -> None:
        """Cancel the calls whose message deadline has passed, since each open call occupies a thread."""
        for context, deadline_s in self._message_deadlines_s.copy().items():
            if time.monotonic() > deadline_s:
                context.cancel()

    @contextmanager
    def _instrument_call(self, method: RpcMethod, context: grpc.ServicerContext) -> Iterator[None]:
        start_time_s = time.monotonic()
        code = Code.CANCELLED
        try:
            with OPEN_CALLS.labels(*method).track_inprogress():
                yield
            code = Code.OK
        except grpc.RpcError:  # the client has disconnected, or gRPC has already rejected an oversized message
            raise
        except Exception as error:
            status = _convert_to_status(method, error)
            code = status.code
            if status.retry_s is not None:
                context.set_trailing_metadata((("retry-after-ms", f"{1000 * status.retry_s:.0f}"),))
            context.abort(code, str(status)[:1000])
        finally:
            CALLS.labels(*method, code.name).inc()
            CALL_SECONDS.labels(*method).observe(time.monotonic() - start_time_s)

    def identify_caller(self, context: grpc.ServicerContext) -> tuple[bytes, Role | None]:
        """Return the client's token and its role, or None as the role. With no tokens configured, the role is admin."""
        if not self._tokens:
            return b"", Role.ADMIN
        scheme, _, credentials = str(dict(context.invocation_metadata()).get("authorization", "")).partition(" ")
        client_token = credentials.strip().encode() if scheme.lower() == "bearer" else b""
        return client_token, max(
            (role for token, role in self._tokens if hmac.compare_digest(token, client_token)), default=None
        )

    def _authorize(self, method: RpcMethod, context: grpc.ServicerContext) -> None:
        address = context.peer().rpartition(":")[0]
        client_token, role = self.identify_caller(context)
        if self._tokens:
            # A valid token's first call shares the rate limit of invalid ones, or the status would distinguish them.
            if role is None or (address, client_token) not in self._call_limiter:
                self._enforce_call_rate(address)
            if role is None:
                raise StatusError(Code.UNAUTHENTICATED, "the token is missing or wrong; set RADIOSCAPE_TOKEN")
            required_role = self.roles.get(method, Role.ADMIN)
            if role < required_role:
                raise StatusError(Code.PERMISSION_DENIED, f"{method.name} needs the {_ROLE_NAMES[required_role]} role")
        self._enforce_call_rate((address, client_token))

    def _enforce_call_rate(self, client_key: Hashable) -> None:
        if retry_delay_s := self._call_limiter.acquire_tokens(client_key):
            message = f"too many calls a second; RADIOSCAPE_MAX_CALLS_PER_S allows {self._calls_per_s:g}"
            raise StatusError(Code.RESOURCE_EXHAUSTED, message, retry_delay_s)

    def _throttle_messages(self, messages: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        limiter = RateLimiter(self._messages_per_s)
        timeout_s = _FIRST_MESSAGE_TIMEOUT_S
        while True:
            self._message_deadlines_s[context] = time.monotonic() + timeout_s
            try:
                message = next(messages, None)
            finally:
                del self._message_deadlines_s[context]
            if message is None:
                break
            while retry_delay_s := limiter.acquire_tokens():
                time.sleep(retry_delay_s)
            yield message
            timeout_s = _IDLE_TIMEOUT_S
        # gRPC may report an aborted call as a normal end of stream. A second read waits for the status, and raises.
        next(messages, None)


def _convert_to_status(method: RpcMethod, error: Exception) -> StatusError:
    if isinstance(error, StatusError):
        return error
    if isinstance(error, InputError):
        return StatusError(Code.INVALID_ARGUMENT, str(error))
    if isinstance(error, DecodeError):
        return StatusError(Code.INVALID_ARGUMENT, f"the message is not a valid request for {method.name}")
    if isinstance(error, redis.OutOfMemoryError):
        return StatusError(Code.RESOURCE_EXHAUSTED, "Redis is out of memory", 1)
    if isinstance(error, redis.ConnectionError | redis.TimeoutError):
        return StatusError(Code.UNAVAILABLE, "Redis does not respond", retry_s=1)  # so that a new client also retries
    if is_outage(error):
        reason = "cannot write to its disk, which may be full" if "MISCONF" in str(error) else "does not respond"
        return StatusError(Code.UNAVAILABLE, f"Redis {reason}")
    if isinstance(error, UnavailableError):
        return StatusError(Code.UNAVAILABLE, str(error))
    log.error("call failed", api=method.api, method=method.name, exc_info=error)
    return StatusError(Code.INTERNAL, "an internal error; the server's log has the details")
