"""Assembly of packets into frames: deduplication, reordering, and segmentation into measurement rounds."""

import heapq
import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from radioscape._core.arrays import Float32Array, Float64Array, IndexArray
from radioscape.tables.table import group_by
from radioscape.tracking.links import Frames, Link
from radioscape.tracking.reading.clocks import ClockSynchronizer, TimedPacket
from radioscape.tracking.reading.packets import COUNTER_RANGE, Packet, Tally, check_matrix_size

REORDER_DELAY_S = 0.25
MAX_CHANNELS = 128
MAX_BUFFERED_PACKETS = 100_000
_DEDUPLICATION_WINDOW = 8  # packets per link


class RoundSegmenter:
    """Groups time-ordered packets into frames. A round ends when a link repeats, at the preceding pause if any."""

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._column_by_link: dict[Link, int] = {}
        self._links: tuple[Link, ...] = ()
        self._last_times_s: dict[int, float] = {}  # by column
        self._now_s = -math.inf
        self._pending: dict[int, tuple[float, float]] = {}  # (time_s, rssi_dbm) by column, in arrival order

    def add(self, link: Link, time_s: float, rssi_dbm: float) -> list[Frames]:
        """Add one measurement, and return the frames that it completes."""
        column = self._column_by_link.setdefault(link, len(self._column_by_link))
        round_s = time_s - self._last_times_s.get(column, -math.inf)
        if round_s < 0:
            self._tally.late += 1
            return []
        self._last_times_s[column] = time_s
        if time_s > self._now_s:  # an older packet joins the current round
            self._now_s = time_s
        frames = []
        while column in self._pending:
            times_s = np.array([*(time_s for time_s, _ in self._pending.values()), self._now_s])
            frames.append(self._emit_frame(_find_round_length(times_s, round_s)))
        self._pending[column] = self._now_s, rssi_dbm
        return frames

    def flush(self) -> list[Frames]:
        """Return the pending measurements, if any, as one frame."""
        return [self._emit_frame(len(self._pending))] if self._pending else []

    def restart(self) -> list[Frames]:
        """Flush, and reset the timestamps after the timeline has jumped backward."""
        self._last_times_s.clear()
        self._now_s = -math.inf
        return self.flush()

    def _emit_frame(self, packet_count: int) -> Frames:
        columns = list(self._pending)[:packet_count]
        times_s, received_dbm = zip(*map(self._pending.pop, columns), strict=True)
        if max(columns) >= len(self._links):
            self._links = tuple(self._column_by_link)[: max(columns) + 1]
        rssi_dbm = np.full((1, len(self._links)), np.nan, np.float32)
        rssi_dbm[0, columns] = received_dbm
        return Frames(self._links, np.array([times_s[packet_count // 2]], np.float64), rssi_dbm)


def segment_rounds(
    links: Sequence[Link],
    link_indices: IndexArray,
    time_s: Float64Array,
    rssi_dbm: Float32Array,
    earlier_rows: IndexArray,
    later_rows: IndexArray,
) -> Frames:
    """Return the frames that `RoundSegmenter` would produce from a complete, time-ordered packet log.

    `earlier_rows` and `later_rows` are the result of `find_consecutive_packets(link_indices)`.
    """
    packet_count = len(link_indices)
    first_rows, columns = group_by(link_indices)
    column_count = len(first_rows)
    previous_rows = np.zeros(packet_count, np.int32)
    previous_rows[later_rows] = earlier_rows
    next_rows = np.full(packet_count, packet_count, np.int32)
    next_rows[earlier_rows] = later_rows
    first_repeat_rows = np.minimum.accumulate(next_rows[::-1])[::-1]  # for a round that starts at each row
    starts = [0]
    while (end := first_repeat_rows.item(starts[-1])) < packet_count:
        start = starts[-1]
        round_s = time_s.item(end) - time_s.item(previous_rows[end])
        starts.append(start + _find_round_length(time_s[start : end + 1], round_s))
    lengths = np.diff(starts, append=packet_count)
    check_matrix_size(len(starts), column_count)
    flat_rssi_dbm = np.full(len(starts) * column_count, np.nan, np.float32)
    flat_rssi_dbm[np.arange(0, len(flat_rssi_dbm), column_count).repeat(lengths) + columns] = rssi_dbm
    column_links = tuple(map(links.__getitem__, link_indices[first_rows].tolist()))
    return Frames(column_links, time_s[starts + lengths // 2], flat_rssi_dbm.reshape(len(starts), -1))


def find_consecutive_packets(link_indices: IndexArray) -> tuple[IndexArray, IndexArray]:
    """Return the earlier and the later row of each pair of consecutive packets of one link."""
    # For a small integer type, NumPy's stable sort is a radix sort.
    order = link_indices.astype(np.min_scalar_type(link_indices.max())).argsort(kind="stable")
    is_same_link = np.diff(link_indices.take(order)) == 0
    return order[:-1][is_same_link], order[1:][is_same_link]


def _find_round_length(times_s: Float64Array, round_s: float) -> int:
    """Return how many pending packets belong to the first round. The rest are next-round packets of links it lost.

    The last of `times_s` is that of the packet whose link has repeated, `round_s` after its previous packet.
    """
    middle = int(times_s.searchsorted(times_s.item(0) + round_s / 2, "right")) - 1  # earlier pauses are ignored
    if middle >= len(times_s) - 2 or times_s.item(-2) - times_s.item(middle) <= round_s / 4:
        return len(times_s) - 1
    pauses_s = times_s[middle + 1 :] - times_s[middle:-1]
    max_index = int(pauses_s.argmax())
    if pauses_s[max_index] > 0.75 * round_s:
        return middle + int((pauses_s > 0.75 * round_s).argmax()) + 1
    is_boundary = pauses_s[max_index] > max(round_s / 4, 1.5 * pauses_s[-1])
    return middle + max_index + 1 if is_boundary else len(times_s) - 1


@dataclass(slots=True)
class _LinkHistory:
    recent_keys: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=_DEDUPLICATION_WINDOW))
    newest_packet: Packet | None = None


class Assembler:
    """Converts a stream of packets to frames: drops duplicates, synchronizes clocks, reorders, and segments rounds.

    The result does not depend on how the packets are divided between calls.

    Parameters
    ----------
    reorder_delay_s
        How long each packet is buffered, in seconds of stream time, so that delayed packets can be sorted before it.
    tally
        Counts the skipped packets. By default, a new `Tally` is created as the attribute `tally`.
    """

    def __init__(self, reorder_delay_s: float = REORDER_DELAY_S, tally: Tally | None = None) -> None:
        self.tally = tally or Tally()
        self._reorder_delay_s = reorder_delay_s
        self._histories: dict[Link, _LinkHistory] = {}
        self._channels: set[str] = set()
        self._synchronizer = ClockSynchronizer(self.tally)
        self._segmenter = RoundSegmenter(self.tally)
        self._reorder_heap: list[tuple[float, int, Packet]] = []
        self._sequence_number = 0

    @property
    def round_s(self) -> float:
        """The median interval between one link's packets, or 0 until it is known."""
        return self._synchronizer.round_s

    @property
    def now_s(self) -> float:
        """The latest packet's time, on the frames' timeline."""
        return self._synchronizer.now_s

    def add(self, packets: Iterable[Packet]) -> Iterator[Frames]:
        """Add packets, and yield the frames that they complete.

        Parameters
        ----------
        packets
            Measurements in arrival order. They are consumed as the result is iterated.

        Yields
        ------
        Frames
            One frame at a time. A later frame may have more links.
        """
        for packet in packets:
            if self._accept_packet(packet):
                yield from self._buffer_packets(self._synchronizer.synchronize_packet(packet))

    def flush(self) -> Iterator[Frames]:
        """Yield the frames of all buffered packets. Call it when the stream ends or becomes idle."""
        yield from self._buffer_packets(self._synchronizer.flush())
        yield from self._release_packets(math.inf)
        yield from self._segmenter.flush()

    def _accept_packet(self, packet: Packet) -> bool:
        """Record `packet`, and return whether it is neither a duplicate, nor late, nor of an invalid link."""
        link, time_s, rssi_dbm, counter = packet
        if not (history := self._histories.get(link) or self._register_link(link)):
            return False
        key = (time_s if counter is None else counter, rssi_dbm if rssi_dbm == rssi_dbm else 0.0)
        if key in history.recent_keys:
            self.tally.repeated += 1
            return False
        history.recent_keys.append(key)
        if counter is not None:
            newest_packet = history.newest_packet
            counter_lag = (
                (newest_packet.counter - counter) % COUNTER_RANGE
                if newest_packet and newest_packet.counter is not None
                else 0
            )
            # An older counter with a newer time means that the packet was reordered, and timestamped on arrival.
            if newest_packet and 0 < counter_lag < _DEDUPLICATION_WINDOW and time_s >= newest_packet.time_s:
                self.tally.late += 1
                return False
            history.newest_packet = packet
        return True

    def _register_link(self, link: Link) -> _LinkHistory | None:
        if link.sender == link.receiver:
            return None
        if link.channel not in self._channels and len(self._channels) >= MAX_CHANNELS:
            self.tally.record_error(f"there are more than {MAX_CHANNELS} channels")
            return None
        self._channels.add(link.channel)
        return self._histories.setdefault(link, _LinkHistory())

    def _buffer_packets(self, timed_packets: list[TimedPacket]) -> list[Frames]:
        frames = []
        for time_s, packet in timed_packets:
            if packet is self._synchronizer.restart_packet:
                frames += self._release_packets(math.inf) + self._segmenter.restart()
            self._sequence_number += 1
            heapq.heappush(self._reorder_heap, (time_s, self._sequence_number, packet))
            frames += self._release_packets(time_s - self._reorder_delay_s)
        return frames

    def _release_packets(self, watermark_s: float) -> list[Frames]:
        frames = []
        heap = self._reorder_heap
        while heap and (heap[0][0] <= watermark_s or len(heap) > MAX_BUFFERED_PACKETS):
            time_s, _, packet = heapq.heappop(heap)
            frames += self._segmenter.add(packet.link, time_s, packet.rssi_dbm)
        return frames
