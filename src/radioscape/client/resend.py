"""At-least-once delivery of a client stream. Only a live stream drops unacknowledged messages, on overflow."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import grpc

from radioscape.client.connection import Retrier

# Ingest acknowledges I/Q samples only after a batch of spectrograms, which can span this many bytes of samples.
_MAX_BUFFER_BYTES = 128 * 2**20

RawCall = Callable[[Iterator[bytes]], "grpc._CallIterator[Any]"]
# Maps a response to the stored position, and the position before which no message needs to be resent.
AcknowledgementParser = Callable[[Any], tuple[int, int]]


class PendingMessage(NamedTuple):
    """A serialized request that is not acknowledged yet."""

    request: bytes
    end_position: int  # in samples or frames
    header: bytes = b""  # a request that must precede this one in the call; it applies until the next header


def _interrupt_stream(call: RawCall, first_request: bytes) -> None:
    """Reopen a completed stream and cancel the call, so that ingest reports the sensor as lost and not as stopped."""
    cancel_event = threading.Event()

    def generate_requests() -> Iterator[bytes]:
        yield first_request
        cancel_event.wait()

    responses = call(generate_requests())
    try:
        with suppress(grpc.RpcError):
            next(responses, None)
    finally:
        responses.cancel()
        cancel_event.set()


class ResendBuffer:
    """A buffer of unacknowledged messages. A separate thread fills it, so that a radio is read during an outage."""

    def __init__(
        self, messages: Iterable[PendingMessage], is_live: bool, parse_acknowledgement: AcknowledgementParser
    ) -> None:
        self._messages = messages
        self._is_live = is_live
        self._parse_acknowledgement = parse_acknowledgement
        self._pending: deque[PendingMessage] = deque()
        self._size_bytes = 0
        self._dropped_count = 0  # the stream index of the first pending message
        self._attempt_index = 0
        self._is_input_exhausted = False
        self._is_closed = False
        self._error: Exception | None = None
        self._condition = threading.Condition()

    def send(self, call: RawCall, first_request: bytes, retrier: Retrier, progress: Callable[[int], None]) -> int:
        """Send all messages and return the stored position. An input error is raised after earlier data is stored."""
        reader_thread = threading.Thread(target=self._read_messages, daemon=True)
        stored_position = 0
        try:
            while True:
                responses = call(self._generate_requests(first_request, self._attempt_index))
                try:
                    for response_index, response in enumerate(responses):
                        if reader_thread.ident is None:
                            reader_thread.start()
                        # The first response proves reachability only, so it does not reset the retry timeout.
                        retrier.responded_event.set()
                        acknowledged_position, resume_position = self._parse_acknowledgement(response)
                        if (
                            response_index
                            or acknowledged_position > stored_position
                            or self._is_idle(acknowledged_position)
                        ):
                            retrier.record_success()
                        self._drop_acknowledged(resume_position)
                        stored_position = acknowledged_position
                        progress(stored_position)
                except grpc.RpcError as error:
                    retrier.handle_failure(error)
                else:
                    if self._error:
                        _interrupt_stream(call, first_request)
                        raise self._error
                    return stored_position
                finally:
                    responses.cancel()
                    with self._condition:
                        self._attempt_index += 1
                        self._condition.notify_all()
        finally:
            with self._condition:
                self._is_closed = True
                self._condition.notify_all()

    def _read_messages(self) -> None:
        try:
            for message in self._messages:
                with self._condition:
                    self._condition.wait_for(
                        lambda: self._is_live or self._is_closed or self._size_bytes < _MAX_BUFFER_BYTES
                    )
                    if self._is_closed:
                        return
                    while self._size_bytes >= _MAX_BUFFER_BYTES:  # ingest reports dropped messages as a gap
                        self._drop_oldest()
                    self._pending.append(message)
                    self._size_bytes += len(message.request)
                    self._condition.notify_all()
        except Exception as error:
            self._error = error
        finally:
            with self._condition:
                self._is_input_exhausted = True
                self._condition.notify_all()

    def _generate_requests(self, first_request: bytes, attempt_index: int) -> Iterator[bytes]:
        yield first_request
        message_index = 0
        header = b""
        while True:
            with self._condition:
                while (
                    self._attempt_index == attempt_index
                    and max(message_index - self._dropped_count, 0) == len(self._pending)
                    and not self._is_input_exhausted
                ):
                    self._condition.wait()
                message_index = max(message_index, self._dropped_count)
                if self._attempt_index != attempt_index or message_index - self._dropped_count == len(self._pending):
                    return
                message = self._pending[message_index - self._dropped_count]
            if message.header != header:
                header = message.header
                yield header
            yield message.request
            message_index += 1

    def _is_idle(self, stored_position: int) -> bool:
        """Return whether all queued messages end at or before `stored_position`, so that no progress is possible."""
        with self._condition:
            return not self._pending or self._pending[-1].end_position <= stored_position

    def _drop_acknowledged(self, resume_position: int) -> None:
        with self._condition:
            was_full = self._size_bytes >= _MAX_BUFFER_BYTES
            while self._pending and self._pending[0].end_position <= resume_position:
                self._drop_oldest()
            if was_full:
                self._condition.notify_all()

    def _drop_oldest(self) -> None:
        self._size_bytes -= len(self._pending.popleft().request)
        self._dropped_count += 1
