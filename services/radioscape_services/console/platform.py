"""Access to the platform with the browser user's token: cached clients, `Watch` subscriptions and uploads.

The console has no token of its own.
"""

import os
import tempfile
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any, Generic, TypeVar

from flask import abort, current_app, request
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message
from werkzeug.exceptions import TooManyRequests

from radioscape.client import Client
from radioscape.errors import InputError

SMALL_BODY_BYTES = 2**21
_MAX_CLIENTS = 32
_RPC_TIMEOUT_S = 30
_RETRY_TIMEOUT_S = 1
_MAX_SUBSCRIPTIONS = 32
_SUBSCRIPTION_IDLE_TIMEOUT_S = 10.0
_MAX_UPLOAD_FILES = 16

_State = TypeVar("_State")


class ClientCache:
    """An LRU cache of one client per token.

    An evicted client is left to the garbage collector instead of being closed, because a call may still be using it.
    """

    def __init__(self, server: str) -> None:
        self._server = server
        self._lock = threading.Lock()
        self._clients = OrderedDict[str, Client]()
        self._accepted_tokens = deque[str](maxlen=_MAX_CLIENTS)

    def record_accepted_token(self, token: str) -> None:
        with self._lock:
            if token not in self._accepted_tokens:
                self._accepted_tokens.append(token)

    def was_accepted(self, token: str) -> bool:
        with self._lock:
            return token in self._accepted_tokens

    def create_client(self, token: str) -> Client:
        return Client(self._server, token=token, timeout_s=_RPC_TIMEOUT_S, patience_s=_RETRY_TIMEOUT_S)

    def get_or_create(self, token: str) -> Client:
        with self._lock:
            if token not in self._clients:
                self._clients[token] = self.create_client(token)
            self._clients.move_to_end(token)
            if len(self._clients) > _MAX_CLIENTS:
                self._clients.popitem(last=False)
            return self._clients[token]


def parse_bearer_token(authorization: str) -> str:
    return authorization.removeprefix("Bearer ").strip()


def get_request_token() -> str:
    return parse_bearer_token(request.headers.get("Authorization", ""))


def get_client_cache() -> ClientCache:
    cache: ClientCache = current_app.extensions["clients"]
    return cache


def get_client() -> Client:
    """Return the cached client for the current request's token."""
    return get_client_cache().get_or_create(get_request_token())


def read_small_body() -> bytes:
    """Return the request body. It is read into memory before authentication, so `SMALL_BODY_BYTES` limits it."""
    body = request.stream.read(SMALL_BODY_BYTES + 1)
    if len(body) > SMALL_BODY_BYTES:
        abort(400, "the request is too long")
    return body


def message_to_dict(message: Message) -> dict[str, Any]:
    """Convert `message` to a dict with the proto field names, 64-bit integers as strings and times in RFC 3339."""
    return MessageToDict(message, preserving_proto_field_name=True, always_print_fields_with_no_presence=True)


@dataclass
class _Subscription(Generic[_State]):
    state: _State
    client: Client
    lock: threading.Lock = field(default_factory=threading.Lock)
    last_read_s: float = field(default_factory=time.monotonic)
    error: Exception | None = None


class SubscriptionPool(Generic[_State]):
    """One `Watch` stream per token and key, closed when no browser tab has polled it for the idle timeout.

    `open_stream(client, key)` yields the responses, and `update_state(state, response)` merges one into the state.
    Browsers poll that bounded state, so a slow browser causes no buffering.
    """

    def __init__(
        self,
        create_state: Callable[[], _State],
        open_stream: Callable[[Client, Any], Iterable[Any]],
        update_state: Callable[[_State, Any], None],
    ) -> None:
        self._create_state = create_state
        self._open_stream = open_stream
        self._update_state = update_state
        self._lock = threading.Lock()
        self._subscriptions: dict[Hashable, _Subscription[_State]] = {}

    @contextmanager
    def lock_state(self, key: Hashable = None) -> Iterator[_State]:
        """Yield the locked state of `key`, subscribing if necessary.

        An error that ended the stream is raised once; the next call subscribes again.
        """
        token = get_request_token()
        subscription_id = token, key
        if subscription_id not in self._subscriptions:
            get_client().status()  # authenticate first, so that an invalid token occupies no subscription slot
        with self._lock:
            subscription = self._subscriptions.get(subscription_id)
            if subscription is None:
                if len(self._subscriptions) >= _MAX_SUBSCRIPTIONS:
                    raise TooManyRequests("the console is showing too many things at once")
                subscription = _Subscription(self._create_state(), get_client_cache().create_client(token))
                self._subscriptions[subscription_id] = subscription
                for target in (self._consume_stream, self._close_when_idle):
                    threading.Thread(target=target, args=(subscription_id, subscription), daemon=True).start()
            subscription.last_read_s = time.monotonic()
            if subscription.error:
                del self._subscriptions[subscription_id]
                raise subscription.error
        with subscription.lock:
            yield subscription.state

    def _consume_stream(self, subscription_id: tuple[str, Hashable], subscription: _Subscription[_State]) -> None:
        try:
            for response in self._open_stream(subscription.client, subscription_id[1]):
                with subscription.lock:
                    self._update_state(subscription.state, response)
        except Exception as error:
            subscription.error = error

    def _close_when_idle(self, subscription_id: Hashable, subscription: _Subscription[_State]) -> None:
        while (remaining_s := subscription.last_read_s + _SUBSCRIPTION_IDLE_TIMEOUT_S - time.monotonic()) > 0:
            time.sleep(remaining_s)
        with self._lock:
            if self._subscriptions.get(subscription_id) is subscription:
                del self._subscriptions[subscription_id]
        subscription.client.close()


@contextmanager
def save_uploads() -> Iterator[list[Path]]:
    """Save the form's `file` fields in a temporary directory and yield their paths.

    The files keep their names, so that error messages match those of the command line.
    """
    get_client().status()  # authenticate before parsing the form
    files = request.files.getlist("file")
    names = [PureWindowsPath(file.filename or "").name for file in files]
    if not 1 <= len(files) <= _MAX_UPLOAD_FILES or len(set(names)) < len(names):
        raise InputError(f"drop 1 to {_MAX_UPLOAD_FILES} files, each with a name of its own")
    if any(name in ("", "..") or not name.isprintable() or len(name.encode()) > 200 for name in names):
        raise InputError("a file's name is empty, too long or not plain text")
    with tempfile.TemporaryDirectory() as directory:
        for file, name in zip(files, names, strict=True):
            file.save(Path(directory, name))
        try:
            yield [Path(directory, name) for name in names]
        except InputError as error:
            raise InputError(str(error).replace(directory + os.sep, "")) from None
