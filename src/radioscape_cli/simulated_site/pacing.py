"""Real-time pacing for simulated sources."""

import threading
import time
from collections.abc import Iterator

_MAX_LAG_S = 1.0


def generate_ticks(period_s: float, stop_event: threading.Event) -> Iterator[int]:
    """Yield each period's index when it ends. Under CPU overload, indices are skipped, as a radio drops samples."""
    start_time_s = time.monotonic()
    tick_index = 0
    while not stop_event.wait(max(start_time_s + (tick_index + 1) * period_s - time.monotonic(), 0)):
        yield tick_index
        elapsed_s = time.monotonic() - start_time_s
        tick_index = (
            int(elapsed_s / period_s) if elapsed_s - (tick_index + 1) * period_s > _MAX_LAG_S else tick_index + 1
        )
