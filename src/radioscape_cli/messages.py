"""Messages and progress bars on standard error, and graceful shutdown on a signal."""

import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click

_PROGRESS_DELAY_S = 1.0  # shorter operations show no progress bar
_REDRAW_INTERVAL_S = 0.1
_BAR_WIDTH = 24  # characters


def escape_unprintable(text: str) -> str:
    """Escape the unprintable characters in `text`, such as newlines and terminal control codes in a file name."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def print_message(message: object) -> None:
    click.echo(f"radioscape: {escape_unprintable(str(message))}", err=True)


@contextmanager
def show_progress(sample_count: int | None, sample_rate_hz: float) -> Iterator[Callable[[int], None] | None]:
    """Yield a callback that takes the processed sample count, or None if standard error is not a terminal."""

    def format_line(elapsed_s: float, processed_count: int) -> str:
        line = f"{processed_count / sample_rate_hz:.1f} s done" if processed_count else ""
        if sample_count and processed_count:
            remaining_s = elapsed_s * (sample_count / processed_count - 1)
            return f"{_format_bar(processed_count / sample_count)}  {line}, {remaining_s:.0f} s to go"
        return line

    with _show_status_line(format_line) as update_progress:
        yield update_progress


@contextmanager
def show_stage_progress() -> Iterator[Callable[[float, str], None]]:
    """Yield a progress callback that takes the completed fraction and the stage name."""
    with _show_status_line(
        lambda _, fraction, stage: f"{_format_bar(fraction)}  {escape_unprintable(stage)[:45]}"
    ) as update_progress:
        yield update_progress or (lambda fraction, stage: None)


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _format_bar(fraction: float) -> str:
    return f"[{'#' * int(_BAR_WIDTH * fraction):-<{_BAR_WIDTH}}] {fraction:4.0%}"


@contextmanager
def _show_status_line(format_line: Callable[..., str]) -> Iterator[Callable[..., None] | None]:
    """Yield a callback that redraws a status line with `format_line(elapsed_s, *arguments)`; None off a terminal."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield None
        return
    start_time_s = time.monotonic()
    next_redraw_s = start_time_s + _PROGRESS_DELAY_S
    width = 0

    def update_progress(*state: object) -> None:
        nonlocal next_redraw_s, width
        now_s = time.monotonic()
        if now_s >= next_redraw_s and (line := format_line(now_s - start_time_s, *state)):
            next_redraw_s = now_s + _REDRAW_INTERVAL_S
            width = max(width, len(line))
            click.echo(f"\r{line:{width}}", err=True, nl=False)

    try:
        yield update_progress
    finally:
        if width:
            click.echo(f"\r{'':{width}}\r", err=True, nl=False)


@contextmanager
def stop_on_signal(stop_event: threading.Event) -> Iterator[None]:
    """Set `stop_event` on the first SIGINT or SIGTERM, so buffered data is flushed; a second has its usual effect."""
    previous_handlers = {
        signal_number: signal.getsignal(signal_number) for signal_number in (signal.SIGINT, signal.SIGTERM)
    }

    def restore_handlers() -> None:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)

    def request_stop(*_: object) -> None:
        restore_handlers()
        stop_event.set()

    for signal_number in previous_handlers:
        signal.signal(signal_number, request_stop)
    try:
        yield
    finally:
        restore_handlers()
