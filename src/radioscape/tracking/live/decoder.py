"""Decoding of live messages (JSON, CSV rows, text lines and multi-Spin packets) to frames in Unix time."""

import csv
import math
from collections import deque
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from pydantic import BaseModel, FiniteFloat, ValidationError

from radioscape.errors import InputError
from radioscape.tracking.links import Frames, Link, Nodes
from radioscape.tracking.live.listener import ReceivedMessage
from radioscape.tracking.reading import Assembler, Packet, Tally
from radioscape.tracking.reading.assembler import REORDER_DELAY_S
from radioscape.tracking.reading.link_tables import TextLineParser, is_text_line
from radioscape.tracking.reading.packets import NodeNames, normalize_channel_name, parse_rssi_dbm
from radioscape.tracking.reading.spin import SpinDecoder

_CSV_FIELDS = ("time_s", "sender", "receiver", "rssi_dbm", "channel")
_MAX_CHANNEL_NAME_LENGTH = 32
_MAX_TIME_S = 1e11  # the year 5138; a greater value must be in a smaller unit
_MIN_IDLE_TIMEOUT_S = 1.0
_IDLE_TIMEOUT_ROUNDS = 1.5
_MIN_STEP_S = 0.001  # between the timestamps of consecutive frames


class ReceiverReport(BaseModel, coerce_numbers_to_str=True):
    """One receiver's measurements, from a JSON object or a CSV row."""

    receiver: str
    rssi_dbm: dict[str, FiniteFloat | None] | FiniteFloat | None  # by sender, or from `sender`
    sender: str | None = None
    channel: str | None = None
    time_s: FiniteFloat | None = None
    counter: int | None = None
    simulated: bool = False

    def to_packets(self, names: NodeNames, arrival_s: float, tally: Tally) -> list[Packet]:
        """Return one packet per sender. An unknown sender is counted in `tally`, and does not affect the others."""
        if not isinstance(self.rssi_dbm, dict) and self.sender is None:
            raise InputError("a single rssi_dbm needs a sender")
        rssi_by_sender = self.rssi_dbm if isinstance(self.rssi_dbm, dict) else {self.sender or "": self.rssi_dbm}
        receiver = names.resolve_name(self.receiver)
        channel = normalize_channel_name(self.channel or "")
        if len(channel) > _MAX_CHANNEL_NAME_LENGTH:
            raise InputError(f"a channel name may have at most {_MAX_CHANNEL_NAME_LENGTH} characters")
        time_s = arrival_s if self.time_s is None else self.time_s
        if abs(time_s) > _MAX_TIME_S:
            raise InputError("time_s is too large to be in seconds")
        values_dbm = parse_rssi_dbm([math.nan if value is None else value for value in rssi_by_sender.values()])
        packets = []
        for sender, rssi_dbm in zip(rssi_by_sender, values_dbm.tolist(), strict=True):
            try:
                packets.append(
                    Packet(Link(names.resolve_name(sender), receiver, channel), time_s, rssi_dbm, self.counter)
                )
            except InputError as error:
                tally.record_error(error)
        return packets


def is_json(message: bytes) -> bool:
    return message.lstrip().startswith(b"{")


def parse_report(message: bytes) -> ReceiverReport:
    """Parse `message` as a JSON object or a CSV row. Raise InputError if it is neither."""
    try:
        if is_json(message):
            return ReceiverReport.model_validate_json(message)
        cells = next(csv.reader([message.decode()], skipinitialspace=True))
        if not len(_CSV_FIELDS) - 1 <= len(cells) <= len(_CSV_FIELDS):
            raise InputError(
                "a message is not JSON, a line of RSSI values, or time_s,sender,receiver,rssi_dbm[,channel]"
            )
        return ReceiverReport.model_validate(
            {key: cell.strip() or None for key, cell in zip(_CSV_FIELDS, cells, strict=False)}
        )
    except ValidationError as error:
        detail = error.errors()[-1]
        raise InputError(": ".join([*map(str, detail["loc"][:1]), detail["msg"]])) from None
    except (UnicodeDecodeError, csv.Error):
        raise InputError("a message is not text") from None


class MessageDecoder:
    """Converts messages to frames. A frame's time is the local arrival time minus its age by the nodes' clocks."""

    def __init__(self, nodes: Nodes, tally: Tally) -> None:
        self._names = NodeNames(nodes)
        self._tally = tally
        self.spin_decoder = SpinDecoder(self._names, tally)
        self._line_parser = TextLineParser(self._names, tally)
        self._recent_lines: deque[bytes] = deque(maxlen=8)
        self._assembler = Assembler(max(REORDER_DELAY_S, self.spin_decoder.reorder_delay_s), tally)
        self._simulated = False
        self._arrival_s = -math.inf
        self._min_next_time_s = -math.inf

    @property
    def idle_timeout_s(self) -> float:
        """The time without a valid message after which the pending frame should be flushed."""
        return max(_MIN_IDLE_TIMEOUT_S, _IDLE_TIMEOUT_ROUNDS * self._assembler.round_s)

    @property
    def last_arrival_s(self) -> float:
        """The Unix time at which the last valid message arrived."""
        return self._arrival_s

    def add(self, received: ReceivedMessage) -> list[Frames]:
        """Decode one message, and return the frames that it completes."""
        unix_s, content = received
        if self.spin_decoder.pattern.fullmatch(content):
            self._record_arrival(unix_s)
            return self._timestamp_assembled_frames(self._assembler.add(self.spin_decoder.add(content)))
        frames = []
        for message in [content] if is_json(content) and b"\n{" not in content else content.splitlines():
            try:
                frames += self._add_text(message, unix_s) if message.strip() else []
            except InputError as error:
                self._tally.record_error(error)
        return frames

    def flush(self) -> list[Frames]:
        """Return all pending frames."""
        return self._timestamp_line_frames(self._line_parser.flush()) + self._timestamp_assembled_frames(
            self._assembler.flush()
        )

    def _add_text(self, message: bytes, unix_s: float) -> list[Frames]:
        if not is_text_line(message):
            report = parse_report(message)
            if packets := report.to_packets(self._names, unix_s, self._tally):
                self._record_arrival(unix_s)
                self._simulated |= report.simulated
            return self._timestamp_assembled_frames(self._assembler.add(packets))
        if message in self._recent_lines:
            self._tally.repeated += 1
            return []
        frames = self._line_parser.add(message)
        self._recent_lines.append(message)
        self._record_arrival(unix_s)
        return self._timestamp_line_frames(frames)

    def _record_arrival(self, unix_s: float) -> None:
        has_clock_jumped_back = unix_s < self._arrival_s - _MIN_IDLE_TIMEOUT_S
        if self._min_next_time_s == -math.inf or has_clock_jumped_back:
            self._min_next_time_s = unix_s
        self._arrival_s = unix_s

    def _timestamp_assembled_frames(self, frames: Iterable[Frames]) -> list[Frames]:
        return [self._timestamp_frame(frame, self._assembler.now_s) for frame in frames]

    def _timestamp_line_frames(self, frames: list[Frames]) -> list[Frames]:
        return [self._timestamp_frame(frame, frames[-1].time_s[0]) for frame in frames]

    def _timestamp_frame(self, frame: Frames, now_s: float) -> Frames:
        unix_s = max(self._arrival_s - max(now_s - frame.time_s[0], 0), self._min_next_time_s)
        self._min_next_time_s = unix_s + _MIN_STEP_S
        return replace(frame, time_s=np.array([unix_s]), simulated=self._simulated)
