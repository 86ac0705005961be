"""Graceful interruption of a recording that is read from a pipe."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from radioscape_cli.messages import stop_on_signal

if TYPE_CHECKING:
    from radioscape.spectrum.recording.types import Block, Recording


@contextmanager
def make_interruptible(recording: "Recording") -> Iterator["Recording"]:
    """Yield `recording` so that Ctrl-C ends a pipe and preserves the samples read. A file is yielded unchanged."""
    if recording.sample_count is not None:
        yield recording
        return
    stop_event = threading.Event()

    def generate_blocks() -> Iterator["Block"]:
        for block in recording.blocks():
            yield block
            if stop_event.is_set():
                return

    with stop_on_signal(stop_event):
        yield replace(recording, blocks=generate_blocks)
