"""Synchronization of packet timestamps from many clocks, any of which may jump, to one timeline."""

import math
from collections import deque
from dataclasses import dataclass
from statistics import median_low

from radioscape.tracking.links import Link
from radioscape.tracking.reading.packets import Packet, Tally

# A packet is unsynchronized if its distance from the current time exceeds both tolerances.
MIN_CLOCK_TOLERANCE_S = 1.0
_TOLERANCE_ROUNDS = 2.5
_STEP_WINDOW_SIZE = 63  # packet intervals from which the round duration is estimated

TimedPacket = tuple[float, Packet]  # (time on the timeline, packet)


@dataclass(slots=True)
class _Clock:
    offset_s: float = 0.0
    last_s: float = math.nan  # on the timeline


class ClockSynchronizer:
    """Buffers an unsynchronized packet for one round, to determine whether the stream or only its clock has jumped.

    Each link has a separate clock, so either senders or receivers may timestamp the packets.
    """

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._clocks: dict[Link, _Clock] = {}
        self._now_s = math.nan
        self._tolerance_s = MIN_CLOCK_TOLERANCE_S
        self._steps_s: deque[float] = deque(maxlen=_STEP_WINDOW_SIZE)
        # Each packet, with the values of `_now_s` and `_accepted_count` at its arrival.
        self._unsynchronized: dict[Link, tuple[Packet, float, int]] = {}
        self._accepted_count = 0
        self.restart_packet: Packet | None = None  # the first packet after the timeline's last backward jump

    @property
    def round_s(self) -> float:
        """The median interval between one link's packets, or 0 until it is known."""
        return median_low(self._steps_s) if self._steps_s else 0.0

    @property
    def now_s(self) -> float:
        return self._now_s

    def synchronize_packet(self, packet: Packet) -> list[TimedPacket]:
        """Return the packets whose timeline times `packet` resolves, which is normally `packet` alone."""
        clock = self._clocks.get(packet.link) or self._clocks.setdefault(packet.link, _Clock())
        if clock.offset_s and abs(packet.time_s - self._now_s) <= self._tolerance_s:
            clock.offset_s = 0.0  # the clock has been corrected
        time_s = packet.time_s + clock.offset_s
        if not abs(time_s - self._now_s) > self._tolerance_s:
            if self._unsynchronized.pop(packet.link, None):  # the buffered packet was an isolated outlier
                self._tally.late += 1
            return [self._accept_packet(packet, clock, time_s)]
        if pending := self._unsynchronized.get(packet.link):
            resolved_packets = self._resolve_unsynchronized(packet.link, packet.time_s - pending[0].time_s)
            return resolved_packets + self.synchronize_packet(packet)
        self._unsynchronized[packet.link] = packet, self._now_s, self._accepted_count
        return []

    def flush(self) -> list[TimedPacket]:
        """Resolve and return all buffered packets."""
        timed_packets = []
        while self._unsynchronized:
            timed_packets += self._resolve_unsynchronized(next(iter(self._unsynchronized)), 0.0)
        return timed_packets

    def _accept_packet(self, packet: Packet, clock: _Clock, time_s: float) -> TimedPacket:
        if time_s > clock.last_s:
            self._steps_s.append(time_s - clock.last_s)
        if not time_s <= self._now_s:
            self._now_s = time_s
        clock.last_s = time_s
        self._accepted_count += 1
        if not self._accepted_count % _STEP_WINDOW_SIZE and self._steps_s:
            self._tolerance_s = max(MIN_CLOCK_TOLERANCE_S, _TOLERANCE_ROUNDS * self.round_s)
        return time_s, packet

    def _resolve_unsynchronized(self, link: Link, step_s: float) -> list[TimedPacket]:
        """Move the timeline if most recent packets have jumped, and otherwise adjust the clocks that have.

        `step_s` is the interval from the buffered packet of `link` to its next packet.
        """
        start_count = self._unsynchronized[link][2]
        recent = [(packet, count) for packet, _, count in self._unsynchronized.values() if count >= start_count]
        times_s = [packet.time_s + self._clocks[packet.link].offset_s for packet, _ in recent]
        median_s = median_low(times_s)
        inlier_count = sum(abs(time_s - median_s) <= self._tolerance_s for time_s in times_s)
        has_timeline_stalled = recent[len(recent) // 2][1] == self._accepted_count
        if has_timeline_stalled or inlier_count > 2 * (self._accepted_count - start_count):
            if len(self._steps_s) < _STEP_WINDOW_SIZE:  # the cause may be a long round instead of a jump
                self._tolerance_s = max(self._tolerance_s, _TOLERANCE_ROUNDS * step_s)
            return self._move_timeline([packet for packet, _ in recent], median_s)
        return self._adjust_clock_offsets()

    def _move_timeline(self, packets: list[Packet], target_s: float) -> list[TimedPacket]:
        is_backward = target_s < self._now_s
        self._now_s = target_s
        self._tally.late += len(self._unsynchronized) - len(packets)
        self._unsynchronized.clear()
        timed_packets = [timed_packet for packet in packets for timed_packet in self.synchronize_packet(packet)]
        if is_backward:
            self.restart_packet = timed_packets[0][1]
        return timed_packets

    def _adjust_clock_offsets(self) -> list[TimedPacket]:
        """Offset the clock of each buffered packet so that the packet's time is its arrival time on the timeline."""
        timed_packets = []
        round_s = self.round_s
        for packet, arrival_s, _ in self._unsynchronized.values():
            clock = self._clocks[packet.link]
            if round_s and not math.isnan(clock.last_s):  # preserve the link's phase within the round
                arrival_s = clock.last_s + round_s * max(1, round((arrival_s - clock.last_s) / round_s))
            clock.offset_s = arrival_s - packet.time_s
            timed_packets.append(self._accept_packet(packet, clock, min(arrival_s, self._now_s)))
        self._unsynchronized.clear()
        return timed_packets
