"""One interface to every source of frames: files, serial ports, pipes and MQTT brokers."""

import math
import re
import sys
import threading
import time
import warnings
from collections.abc import Generator
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import numpy as np

from radioscape.errors import InputWarning
from radioscape.tables import TableOptions
from radioscape.tracking.links import Frames, Nodes
from radioscape.tracking.reading import Tally, read_links
from radioscape.tracking.reading.spin import BAUD

if TYPE_CHECKING:
    from radioscape.tracking.live.decoder import MessageDecoder
    from radioscape.tracking.live.listener import ReceiveQueue

_URL_PATTERN = re.compile(r"[a-z]{2,}://", re.IGNORECASE)
_WINDOWS_PORT_PATTERN = re.compile(r"COM[0-9]+", re.IGNORECASE)
_MAX_REPLAY_PAUSE_S = 10
_POLL_INTERVAL_S = 0.1
_NO_DATA_WARNING_S = 10.0


def is_live(source: str) -> bool:
    """Return whether `source` is a URL or a serial port, as opposed to a file."""
    with suppress(OSError):
        return (
            bool(_URL_PATTERN.match(source) or _WINDOWS_PORT_PATTERN.fullmatch(source)) or Path(source).is_char_device()
        )
    return False


def open_source(
    source: str,
    nodes: Nodes,
    *,
    paced: bool = False,
    piped: bool = False,
    baud: int = BAUD,
    tally: Tally | None = None,
    stop: threading.Event | None = None,
    **options: Unpack[TableOptions],
) -> Generator[Frames, None, None]:
    """Yield frames from a file, a serial port or an MQTT broker. The source is opened on the first iteration.

    Parameters
    ----------
    source
        A file path, a serial device, or an mqtt:// or mqtts:// URL.
    nodes
        The network, from `read_nodes`.
    paced
        Whether to replay a file one frame at a time, at its recorded rate.
    piped
        Whether to read "-" as a live stream from standard input.
    baud
        The serial port's baud rate.
    tally
        Counts the messages that a live source skips.
    stop
        Ends a live or paced source when it is set. Closing the generator also does.
    **options
        `decimal` and `time_format`: see `radioscape.tables.TableOptions`.

    Yields
    ------
    Frames
        One frame at a time, in Unix time, from a live source. A file is yielded complete, unless `paced`.

    Warns
    -----
    InputWarning
        If a live source disconnects, reconnects or delivers no data.
    """
    tally = tally or Tally()
    stop = stop or threading.Event()
    if is_live(source) or (piped and source == "-"):
        yield from _open_live_source(source, nodes, baud, tally, stop)
    elif paced:
        yield from _replay_frames(read_links(source, nodes, **options), stop)
    else:
        yield read_links(source, nodes, **options)


def _replay_frames(frames: Frames, stop: threading.Event) -> Generator[Frames, None, None]:
    pauses_s = np.diff(frames.time_s, prepend=frames.time_s[0]).clip(0, _MAX_REPLAY_PAUSE_S)
    for row, deadline_s in enumerate(time.monotonic() + pauses_s.cumsum()):
        if stop.wait(deadline_s - time.monotonic()):
            return
        yield frames[row : row + 1]


def _open_live_source(
    source: str, nodes: Nodes, baud: int, tally: Tally, stop: threading.Event
) -> Generator[Frames, None, None]:
    # Imported here, because reading a file does not need the MQTT client, pydantic or pyserial.
    from radioscape.tracking.live import mqtt
    from radioscape.tracking.live.decoder import MessageDecoder
    from radioscape.tracking.live.listener import MessageSplitter, ReceiveQueue, listen_to_pipe, listen_to_port

    queue = ReceiveQueue(tally)
    decoder = MessageDecoder(nodes, tally)
    if _URL_PATTERN.match(source):
        listener = mqtt.listen_to_topic(source, queue, tally)
    elif source == "-":
        listener = listen_to_pipe(sys.stdin.fileno(), MessageSplitter(decoder.spin_decoder, tally), queue)
    else:
        listener = listen_to_port(source, baud, MessageSplitter(decoder.spin_decoder, tally), queue)
    return stream_frames("standard input" if source == "-" else source, listener, queue, decoder, tally, stop)


def stream_frames(
    name: str,
    listener: AbstractContextManager[None],
    queue: "ReceiveQueue",
    decoder: "MessageDecoder",
    tally: Tally,
    stop: threading.Event,
) -> Generator[Frames, None, None]:
    """Enter `listener`, which fills `queue`, and yield decoded frames until `stop` is set or `queue` is closed."""
    start_time_s = time.time()
    warned_activity_s = math.nan
    with listener:
        while not stop.is_set() and not queue.is_closed:
            if message := queue.get(_POLL_INTERVAL_S):
                yield from decoder.add(message)
            now_s = message.unix_s if message else time.time()
            if now_s - decoder.last_arrival_s > decoder.idle_timeout_s:
                yield from decoder.flush()
            last_activity_s = max(decoder.last_arrival_s, start_time_s)
            if (
                now_s - last_activity_s > _NO_DATA_WARNING_S + decoder.idle_timeout_s
                and warned_activity_s != last_activity_s
            ):
                warned_activity_s = last_activity_s
                skip_summary = f"; skipped {tally}" * bool(str(tally))
                queue.pending_warnings.append(
                    f"no measurements were received for {now_s - last_activity_s:.0f} s{skip_summary}"
                )
            while queue.pending_warnings:
                warnings.warn(f"{name}: {queue.pending_warnings.popleft()}", InputWarning, stacklevel=2)
    while message := queue.get(0):
        yield from decoder.add(message)
    yield from decoder.flush()
    if queue.error:
        raise queue.error
