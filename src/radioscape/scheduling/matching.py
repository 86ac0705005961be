"""Bipartite matching of signals to receivers. A set of receivers is a bit mask, with the lowest power at bit 0."""

import heapq
import math
from collections import defaultdict, deque
from collections.abc import Sequence
from functools import lru_cache
from itertools import count
from typing import NamedTuple

import numpy as np

from radioscape.scheduling.fleet import Fleet
from radioscape.scheduling.orders import Signal
from radioscape.scheduling.presence import MAX_SIGNALS

Assignment = dict[int, Signal]
"""The signal assigned to each index into `Matcher.receivers`."""


class _QueueEntry(NamedTuple):
    """A signal in the priority queue, ordered by priority and then by arrival."""

    rank: float  # the negated priority
    arrival_index: int
    signal: Signal
    eligible_mask: int  # the receivers that can tune to the signal


class Matcher:
    """A fleet's receivers in order of preference, with cached lookups of signal priority and eligibility."""

    def __init__(self, fleet: Fleet) -> None:
        self.fleet = fleet
        # At equal power, prefer the narrower tuning range, which keeps wideband receivers available.
        self.receivers = sorted(
            fleet.receivers,
            key=lambda receiver: (
                receiver.active_w - receiver.standby_w,
                sum(high_hz - low_hz for low_hz, high_hz in receiver.bands_hz) or np.inf,
                receiver.wake_s,
            ),
        )
        bands = [
            (receiver_index, *band)
            for receiver_index, receiver in enumerate(self.receivers)
            for band in receiver.bands_hz or [(0, np.inf)]
        ]
        self._band_receiver_indices, self._low_hz, self._high_hz = map(np.array, zip(*bands, strict=True))
        self.get_priority = lru_cache(2 * MAX_SIGNALS)(fleet.get_priority)
        self._get_cached_mask = lru_cache(2 * MAX_SIGNALS)(self._compute_eligible_mask)

    def _compute_eligible_mask(self, center_hz: float | None) -> int:
        if center_hz is None:
            return (1 << len(self.receivers)) - 1
        is_eligible = np.zeros(len(self.receivers), bool)
        is_eligible[self._band_receiver_indices[(self._low_hz <= center_hz) & (center_hz <= self._high_hz)]] = True
        return int.from_bytes(np.packbits(is_eligible, bitorder="little").tobytes(), "little")

    def get_eligible_mask(self, signal: Signal) -> int:
        center_hz = (signal.low_hz + signal.high_hz) / 2
        return self._get_cached_mask(None if math.isnan(center_hz) else center_hz)

    def match(self, signals: Sequence[Signal], previous_assignment: Assignment, usable_mask: int) -> Assignment:
        """Assign `signals`, oldest first, starting from the entries of `previous_assignment` that are still valid."""
        matching = Matching(self, usable_mask)
        previous_receivers = {signal.name: receiver_index for receiver_index, signal in previous_assignment.items()}
        for signal in signals:
            matching.add(signal, previous_receivers.get(signal.name))
        return {receiver_index: signal for receiver_index, signal in matching.update_assignment().items() if signal}


class Matching:
    """An incremental maximum matching by priority. An assigned signal is moved only to improve the matching.

    The cost of an update is independent of the number of unaffected signals and receivers.
    """

    def __init__(self, matcher: Matcher, usable_mask: int) -> None:
        self._matcher = matcher
        self._usable_mask = usable_mask
        self._free_mask = usable_mask
        self._arrival_counter = count()
        self._entries_by_name: dict[str, _QueueEntry] = {}  # all present signals
        self._receiver_by_name: dict[str, int] = {}  # assigned signals only
        self._entry_by_receiver: dict[int, _QueueEntry] = {}
        self._busy_mask_by_rank = defaultdict[float, int](int)  # keyed by the assigned signal's rank
        self._busy_mask_by_eligibility = defaultdict[int, int](int)  # keyed by the assigned signal's eligible mask
        self._pending_heaps = defaultdict[int, list[_QueueEntry]](list)  # unassigned signals, keyed by eligible mask
        self._changes: dict[int, Signal | None] = {}

    def add(self, signal: Signal, previous_receiver: int | None = None) -> None:
        """Add `signal`, and assign it to `previous_receiver` if that is still eligible and free."""
        eligible_mask = self._matcher.get_eligible_mask(signal) & self._usable_mask
        entry = _QueueEntry(
            -self._matcher.get_priority(signal.name), next(self._arrival_counter), signal, eligible_mask
        )
        self._entries_by_name[signal.name] = entry
        if previous_receiver is not None and (eligible_mask & self._free_mask) >> previous_receiver & 1:
            self._assign_receiver(previous_receiver, entry)
        else:
            heapq.heappush(self._pending_heaps[eligible_mask], entry)

    def remove(self, signal: Signal) -> None:
        del self._entries_by_name[signal.name]
        if (receiver_index := self._receiver_by_name.get(signal.name)) is not None:
            self._release_receiver(receiver_index)

    def update_assignment(self) -> dict[int, Signal | None]:
        """Assign pending signals, and return the current signal of each receiver modified since the last call.

        If the head of a pending heap has no augmenting path, neither has any other signal in that heap.
        """
        queue = sorted(
            head for eligible_mask in list(self._pending_heaps) if (head := self._peek_pending(eligible_mask))
        )
        dead_end_masks = defaultdict[float | None, int](int)
        while queue:
            entry = heapq.heappop(queue)
            if entry is not self._peek_pending(entry.eligible_mask) or not (
                path := self._find_best_path(entry, dead_end_masks)
            ):
                continue
            heapq.heappop(self._pending_heaps[entry.eligible_mask])
            if displaced_entry := self._augment_path(entry, path):
                heapq.heappush(self._pending_heaps[displaced_entry.eligible_mask], displaced_entry)
                heapq.heappush(queue, displaced_entry)
            if next_entry := self._peek_pending(entry.eligible_mask):
                heapq.heappush(queue, next_entry)
        changes = self._changes
        self._changes = {}
        return changes

    def _peek_pending(self, eligible_mask: int) -> _QueueEntry | None:
        """Return the head of the pending heap for `eligible_mask`. Removed signals are deleted lazily here."""
        heap = self._pending_heaps[eligible_mask]
        while heap:
            if self._entries_by_name.get(heap[0].signal.name) is heap[0]:
                return heap[0]
            heapq.heappop(heap)
        del self._pending_heaps[eligible_mask]
        return None

    def _find_best_path(self, entry: _QueueEntry, dead_end_masks: dict[float | None, int]) -> list[int]:
        """Return the shortest augmenting path to a free receiver, or else to the lowest priority below `entry`'s."""
        for rank in (None, *sorted((rank for rank in self._busy_mask_by_rank if rank > entry.rank), reverse=True)):
            if target_mask := self._free_mask if rank is None else self._busy_mask_by_rank[rank]:
                path, dead_end_masks[rank] = self._find_shortest_path(
                    entry.eligible_mask, target_mask, dead_end_masks[rank]
                )
                if path:
                    return path
        return []

    def _find_shortest_path(self, eligible_mask: int, target_mask: int, dead_end_mask: int) -> tuple[list[int], int]:
        """Return a breadth-first path of receivers to `target_mask`, and the mask of receivers that cannot reach it."""
        if reached_mask := eligible_mask & ~dead_end_mask & target_mask:
            return [_find_lowest_set_bit(reached_mask)], dead_end_mask
        queue = deque[tuple[int, list[int]]]([(eligible_mask & ~dead_end_mask, [])])
        visited_mask = dead_end_mask | eligible_mask
        while queue:
            frontier_mask, path = queue.popleft()
            frontier_mask &= ~self._free_mask
            while frontier_mask:
                receiver_index = _find_lowest_set_bit(frontier_mask)
                eligible_mask = self._entry_by_receiver[receiver_index].eligible_mask
                frontier_mask &= ~self._busy_mask_by_eligibility[eligible_mask]  # these have the same neighbors
                if reached_mask := eligible_mask & ~visited_mask:
                    if reached_mask & target_mask:
                        return [*path, receiver_index, _find_lowest_set_bit(reached_mask & target_mask)], dead_end_mask
                    visited_mask |= reached_mask
                    queue.append((reached_mask, [*path, receiver_index]))
        return [], visited_mask

    def _augment_path(self, entry: _QueueEntry, path: list[int]) -> _QueueEntry | None:
        """Assign `entry` and shift each signal along `path`. Return the entry that loses its receiver, if any."""
        for receiver_index in path:
            displaced_entry = (
                self._release_receiver(receiver_index) if receiver_index in self._entry_by_receiver else None
            )
            self._assign_receiver(receiver_index, entry)
            if displaced_entry is None:
                return None
            entry = displaced_entry
        return entry

    def _assign_receiver(self, receiver_index: int, entry: _QueueEntry) -> None:
        self._entry_by_receiver[receiver_index] = entry
        self._receiver_by_name[entry.signal.name] = receiver_index
        self._changes[receiver_index] = entry.signal
        self._toggle_masks(receiver_index, entry)

    def _release_receiver(self, receiver_index: int) -> _QueueEntry:
        entry = self._entry_by_receiver.pop(receiver_index)
        self._changes[receiver_index] = None
        del self._receiver_by_name[entry.signal.name]
        self._toggle_masks(receiver_index, entry)
        return entry

    def _toggle_masks(self, receiver_index: int, entry: _QueueEntry) -> None:
        self._busy_mask_by_rank[entry.rank] ^= 1 << receiver_index
        self._busy_mask_by_eligibility[entry.eligible_mask] ^= 1 << receiver_index
        self._free_mask ^= 1 << receiver_index


def _find_lowest_set_bit(mask: int) -> int:
    return (mask & -mask).bit_length() - 1
