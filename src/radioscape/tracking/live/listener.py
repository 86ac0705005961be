"""Reader threads for serial ports and pipes, which split a byte stream into messages and queue them for decoding."""

import errno
import os
import re
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import serial

from radioscape.errors import InputError
from radioscape.tracking.reading import Tally
from radioscape.tracking.reading.spin import SpinDecoder, detect_spin_node_count

MAX_MESSAGES = 20_000
MAX_BYTES = 16 * 2**20
MAX_LINE_BYTES = 2**20
_LINE_LENGTH_ERROR = f"a line has more than {MAX_LINE_BYTES:,} bytes"
_DIAGNOSIS_BYTES = 512  # unrecognized bytes that are buffered, so that their format can be diagnosed
_PRINTABLE_BYTES = bytes([9, *range(32, 127)])
_LINE_PATTERN = rb"(?<![\t -~])[\t -~]{5,}+[\r\n]"  # a multi-Spin packet never has 5 consecutive printable bytes
_READ_TIMEOUT_S = 0.05
_RECONNECT_INTERVAL_S = 0.5
_BLOCK_BYTES = 2**16


class ReceivedMessage(NamedTuple):
    unix_s: float
    content: bytes


class ReceiveQueue:
    """A bounded, thread-safe message queue. `put` never blocks: on overflow, the oldest message is dropped."""

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._messages: deque[ReceivedMessage] = deque()
        self._size_bytes = 0
        self._not_empty = threading.Condition()
        self.pending_warnings: deque[str] = deque(maxlen=100)
        self.is_closed = False
        self.error: Exception | None = None

    def put(self, content: bytes) -> None:
        with self._not_empty:
            self._messages.append(ReceivedMessage(time.time(), content))
            self._size_bytes += len(content)
            while len(self._messages) > MAX_MESSAGES or self._size_bytes > MAX_BYTES:
                self._size_bytes -= len(self._messages.popleft().content)
                self._tally.overflowed += 1
            self._not_empty.notify()

    def get(self, timeout_s: float) -> ReceivedMessage | None:
        with self._not_empty:
            if not self._not_empty.wait_for(lambda: self._messages, timeout_s):
                return None
            self._size_bytes -= len(self._messages[0].content)
            return self._messages.popleft()

    def close(self, error: Exception | None = None) -> None:
        """Mark the end of the stream, and store the first `error`. Queued messages remain available."""
        self.error = self.error or error
        self.is_closed = True


class MessageSplitter:
    """Splits bytes into multi-Spin packets and ASCII lines. Each run of other bytes counts as one error."""

    def __init__(self, spin_decoder: SpinDecoder, tally: Tally) -> None:
        self._pattern = re.compile(spin_decoder.pattern.pattern + b"|" + _LINE_PATTERN)
        self._packet_bytes = spin_decoder.packet_bytes
        self._tally = tally
        self._buffer = bytearray()
        self._is_skipping_bytes = False
        self._is_in_long_line = False

    def add(self, content: bytes) -> list[bytes]:
        """Append `content` to the stream, and return the messages that it completes."""
        # A port delivers a long line in small reads, so this avoids rescanning the buffer for each.
        if not content.translate(None, _PRINTABLE_BYTES) and len(self._buffer) + len(content) <= MAX_LINE_BYTES:
            self._buffer += content
            return []
        content = bytes(self._buffer) + content
        messages = []
        start = 0
        for match in self._pattern.finditer(content):
            self._skip_bytes(content[start : match.start()])
            if len(match[0]) > MAX_LINE_BYTES:
                self._tally.record_error(_LINE_LENGTH_ERROR)
            elif not (self._is_in_long_line and match.start() == 0):
                messages.append(match[0])
            start = match.end()
            self._is_skipping_bytes = False
            self._is_in_long_line = False
        remainder = content[start:]
        line_bytes = len(remainder) - len(remainder.rstrip(_PRINTABLE_BYTES))
        retained_bytes = max(self._packet_bytes, line_bytes)
        if line_bytes > MAX_LINE_BYTES:
            self._tally.record_error(_LINE_LENGTH_ERROR)
            remainder = remainder[-self._packet_bytes :]
            self._is_in_long_line = True
        elif len(remainder) > retained_bytes + _DIAGNOSIS_BYTES:
            self._skip_bytes(remainder[:-retained_bytes])
            remainder = remainder[-retained_bytes:]
            self._is_in_long_line = False
        self._buffer = bytearray(remainder)
        return messages

    def reset(self) -> None:
        """Discard the incomplete message after a discontinuity in the stream."""
        self._skip_bytes(bytes(self._buffer))
        self._buffer = bytearray()
        self._is_skipping_bytes = False
        self._is_in_long_line = False

    def _skip_bytes(self, content: bytes) -> None:
        if content.strip() and not self._is_skipping_bytes:
            self._is_skipping_bytes = True
            if len(content) > 4 * self._packet_bytes and (node_count := detect_spin_node_count(content)):
                self._tally.record_error(
                    f"packets that do not match the nodes, but seem to be from {node_count} multi-Spin nodes"
                )
            else:
                self._tally.record_error("bytes that are neither text nor multi-Spin; if all are, check the baud rate")


@contextmanager
def listen_to_port(device: str, baud: int, splitter: MessageSplitter, queue: ReceiveQueue) -> Iterator[None]:
    """Read `device` into `queue` on a thread. The first open must succeed; later disconnections are retried."""
    try:
        # Exclusive, because two readers would each receive only some of the bytes.
        port = serial.Serial(None, baud, timeout=_READ_TIMEOUT_S, exclusive=True)
        port.port = device
        _open_without_reset(port)
    except (OSError, ValueError, OverflowError) as error:
        code = getattr(error, "errno", None)
        reason = "another program is reading it" if code == errno.EAGAIN else os.strerror(code) if code else error
        raise InputError(f"{device}: it cannot be opened as a serial port: {reason}") from None
    stop_event = threading.Event()
    thread = threading.Thread(target=_read_port, args=(port, splitter, queue, stop_event), name="serial", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
        port.close()


def _open_without_reset(port: serial.Serial) -> None:
    """Open the port without toggling DTR or RTS, which many boards wire to their reset pin."""
    if sys.platform == "win32":
        # Boards with native USB may send nothing until DTR is asserted.
        port.dtr = port.rts = os.environ.get("RADIOSCAPE_SERIAL_ASSERT_DTR") == "1"
        port.open()
    else:
        import termios

        # The kernel asserts both lines on open. pyserial would clear DTR before RTS, and that state resets an ESP32.
        # So they stay asserted, and without HUPCL they also do after close: the next open then causes no edge.
        port.open()
        try:
            attributes = termios.tcgetattr(port.fileno())
            attributes[2] &= ~termios.HUPCL  # c_cflag
            termios.tcsetattr(port.fileno(), termios.TCSANOW, attributes)
        except termios.error as error:  # not an OSError; the device was removed meanwhile
            port.close()
            raise OSError(*error.args) from None


def _read_port(
    port: serial.Serial, splitter: MessageSplitter, queue: ReceiveQueue, stop_event: threading.Event
) -> None:
    try:
        while not stop_event.is_set():
            try:
                if not port.is_open:
                    _open_without_reset(port)
                    queue.pending_warnings.append("the port has reconnected")
                # A larger read would block, and lose its partial data if the port disconnected meanwhile.
                for message in splitter.add(port.read(port.in_waiting or 1)):
                    queue.put(message)
            except OSError:
                if port.is_open:
                    port.close()
                    splitter.reset()
                    queue.pending_warnings.append("the port has disconnected; retrying")
                stop_event.wait(_RECONNECT_INTERVAL_S)
    except Exception as error:  # otherwise the consumer would wait indefinitely
        queue.close(error)


@contextmanager
def listen_to_pipe(descriptor: int, splitter: MessageSplitter, queue: ReceiveQueue) -> Iterator[None]:
    """Read the file `descriptor` into `queue` on a thread, and close `queue` at the end of the file."""

    def read_pipe() -> None:
        try:
            while not queue.is_closed and (content := os.read(descriptor, _BLOCK_BYTES)):
                for message in splitter.add(content):
                    queue.put(message)
            splitter.reset()
        except OSError as error:
            queue.close(error)
        queue.close()

    threading.Thread(target=read_pipe, name="pipe", daemon=True).start()
    try:
        yield
    finally:
        queue.close()
