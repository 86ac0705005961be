"""A record of sent and delivered items, which detects loss, duplication and reordering."""

import threading
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from time import monotonic

Span = tuple[float, float]


@dataclass
class _Item:
    index: int
    created_s: float
    is_acknowledged: bool = False
    delivered_spans: list[Span] = field(default_factory=list)
    delivered_s: float | None = None


class DeliveryLog:
    """A thread-safe log of one item type. An item has `size` units, such as samples, and may arrive in chunks."""

    def __init__(self, name: str, size: int = 1, is_ordered: bool = False) -> None:
        self.name = name
        self._size = size
        self._is_ordered = is_ordered
        self._items: dict[Hashable, _Item] = {}
        self._pending: dict[Hashable, _Item] = {}
        self._error_counts = Counter[str]()
        self._last_index = -1
        self._newest_s = 0.0
        self._lock = threading.Lock()

    def record_creation(self, key: Hashable, created_s: float) -> None:
        """Record a new item. `created_s` is its scheduled time, so that a blocked sender does not hide a delay."""
        with self._lock:
            self._items[key] = self._pending[key] = _Item(len(self._items), created_s)
            self._newest_s = created_s

    def record_acknowledgments(self, keys: Iterable[Hashable]) -> None:
        with self._lock:
            for key in keys:
                self._items[key].is_acknowledged = True

    def remove_item(self, key: Hashable) -> None:
        with self._lock:
            del self._items[key], self._pending[key]

    def record_delivery(self, key: Hashable, start: int = 0, end: int = 1) -> None:
        with self._lock:
            if (item := self._items.get(key)) is None or not 0 <= start < end <= self._size:
                self._error_counts["never sent"] += 1
            elif any(start < other_end and other_start < end for other_start, other_end in item.delivered_spans):
                self._error_counts["duplicated"] += 1
            else:
                item.delivered_spans.append((start, end))
                if sum(span_end - span_start for span_start, span_end in item.delivered_spans) == self._size:
                    self._pending.pop(key).delivered_s = monotonic()
                if self._is_ordered and item.index < self._last_index:
                    self._error_counts["out of order"] += 1
                self._last_index = item.index

    def record_error(self, error_name: str) -> None:
        with self._lock:
            self._error_counts[error_name] += 1

    def is_pending(self, key: Hashable | None = None) -> bool:
        """Return whether item `key`, or any item if `key` is None, is undelivered."""
        return bool(self._pending) if key is None else key in self._pending

    def is_delivered_through(self, time_s: float) -> bool:
        """Return whether all items created up to `time_s` are delivered and a later item exists."""
        with self._lock:
            return self._newest_s > time_s and all(item.created_s > time_s for item in self._pending.values())

    def get_counts(self) -> tuple[int, int, Counter[str]]:
        """Return the acknowledged item count, the delivered item count, and the count of each error."""
        with self._lock:
            items = self._items.values()
            acknowledged_count = sum(item.is_acknowledged for item in items)
            lost_count = sum(item.is_acknowledged for item in self._pending.values())
            final_errors = {
                "lost": lost_count,
                "never acknowledged": len(items) - acknowledged_count,
                "nothing was sent": not items,
            }
            return acknowledged_count, len(items) - len(self._pending), self._error_counts + Counter(final_errors)

    def compute_max_delay_s(self, since_s: float, outages: Sequence[Span]) -> float:
        """Return the maximum delay of items that are pending or were delivered after `since_s`, excluding `outages`."""
        with self._lock:
            now_s = monotonic()
            spans = [(item.created_s, item.delivered_s or now_s) for item in self._items.values()]
        delays_s = (
            delivered_s
            - created_s
            - sum(max(min(delivered_s, end_s) - max(created_s, start_s), 0) for start_s, end_s in outages)
            for created_s, delivered_s in spans
            if delivered_s >= since_s
        )
        return max(delays_s, default=0.0)
