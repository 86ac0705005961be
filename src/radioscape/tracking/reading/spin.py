"""Decoding of the packets of a multi-Spin listen node.

A packet has a 16-bit counter, the sending node's ID, one RSSI byte per node, the channel, and the terminator EF BE.
"""

import re
from collections import Counter, deque
from dataclasses import dataclass, field

import numpy as np

from radioscape.tracking.links import Link
from radioscape.tracking.reading.packets import COUNTER_RANGE, NodeNames, Packet, Tally, parse_rssi_dbm

BAUD = 38_400
PACKET_TERMINATOR = b"\xef\xbe"
_OVERHEAD_BYTES = 6  # all but the RSSI values
_MIN_SLOT_S = 0.008  # as in Patwari's network of ten nodes
_MAX_REORDER_SLOTS = 3


def detect_spin_node_count(content: bytes) -> int | None:
    """Return the node count implied by the most common terminator spacing, or None if `content` is not multi-Spin."""
    size_counts = Counter(len(chunk) + len(PACKET_TERMINATOR) for chunk in content.split(PACKET_TERMINATOR)[:-1])
    packet_bytes, packet_count = size_counts.most_common(1)[0] if size_counts else (0, 0)
    is_spin = _OVERHEAD_BYTES < packet_bytes < 256 and 4 * packet_bytes * packet_count > len(content)
    return packet_bytes - _OVERHEAD_BYTES if is_spin else None


@dataclass
class _Round:
    """One time slot per node, all on one channel."""

    number: int
    channel: int
    previous_channel: int | None
    reported_slots: set[int] = field(default_factory=set)


class SpinDecoder:
    """Converts multi-Spin packets to `Packet`s. The stream has no timestamps, so time is counted in slots."""

    def __init__(self, names: NodeNames, tally: Tally) -> None:
        self._nodes = names.get_transmission_order()
        self._tally = tally
        node_count = len(self._nodes)
        self.packet_bytes = node_count + _OVERHEAD_BYTES
        self.slot_s = max(_MIN_SLOT_S, 10 * self.packet_bytes / BAUD)
        # A node reports a measurement up to one round after making it.
        self.reorder_delay_s = (node_count + _MAX_REORDER_SLOTS) * self.slot_s
        # The length is fixed, because EF BE is also a valid counter or pair of RSSI values.
        self.pattern = re.compile(
            rb"(?s)..[\x01-\x%02x][\x00\x7f-\xff]{%d}.%b" % (min(node_count, 255), node_count, PACKET_TERMINATOR)
        )
        self._recent_messages: deque[bytes] = deque(maxlen=8 * node_count)
        self._rounds: deque[_Round] = deque(maxlen=2)
        self._previous_channels: dict[int, int] = {}
        self._counter = 0
        self._slot = 0

    def add(self, message: bytes) -> list[Packet]:
        """Return the measurements in `message`, which must match `pattern`. A duplicate message has none."""
        if message in self._recent_messages:
            self._tally.repeated += 1
            return []
        self._recent_messages.append(message)
        slot = message[2] - 1
        round_ = self._assign_round(int.from_bytes(message[:2], "little"), slot, message[-3])
        round_.reported_slots.add(slot)
        packets = []
        for sender, rssi_dbm in enumerate(parse_rssi_dbm(np.frombuffer(message[3:-3], np.int8)).tolist()):
            # A sender with a later slot was last measured in the previous round.
            channel = round_.channel if sender < slot else round_.previous_channel
            if sender != slot and channel is not None:
                absolute_slot = (round_.number - (sender > slot)) * len(self._nodes) + sender
                link = Link(self._nodes[sender], self._nodes[slot], str(channel))
                packets.append(Packet(link, absolute_slot * self.slot_s, rssi_dbm))
        return packets

    def _assign_round(self, counter: int, slot: int, channel: int) -> _Round:
        """Return the round of a packet: a recent one if it was reordered, otherwise the current or a new one."""
        current = self._rounds[-1] if self._rounds else None
        if current and (self._counter - counter) % COUNTER_RANGE <= len(self._nodes):  # possibly reordered
            candidate = current if slot < self._slot else self._rounds[0]
            delay_slots = (current.number - candidate.number) * len(self._nodes) + self._slot - slot
            is_missing_report = candidate.channel == channel and slot not in candidate.reported_slots
            if 0 < delay_slots <= _MAX_REORDER_SLOTS and is_missing_report and counter != self._counter:
                return candidate
        is_later_slot = slot > self._slot
        self._counter = counter
        self._slot = slot
        if current and current.channel == channel and is_later_slot:
            return current
        previous_channel = None
        if current:
            # A changed channel order is ambiguous: either a round was lost, or the channel list has changed.
            if self._previous_channels.get(channel, current.channel) == current.channel:
                previous_channel = current.channel
            self._previous_channels[channel] = current.channel
        self._rounds.append(_Round(current.number + 1 if current else 0, channel, previous_channel))
        return self._rounds[-1]
