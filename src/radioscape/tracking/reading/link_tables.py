"""Parsers for three layouts of link measurements.

A long table has one row per packet, and a wide table has one column per link. Each of Patwari's text lines has one
RSSI value per channel, sender and receiver, followed by the time in milliseconds.
"""

import io
import re
from collections.abc import Callable
from dataclasses import replace
from itertools import permutations

import numpy as np

from radioscape._core.arrays import Float32Array, Float64Array, IndexArray
from radioscape.errors import InputError
from radioscape.tables import TIME_KEYS, Table, TableColumn, format_names, parse_times_s
from radioscape.tables.table import factorize_keys, group_by
from radioscape.tracking.links import MAX_LINKS, Frames, Link
from radioscape.tracking.reading.assembler import MAX_CHANNELS, Assembler, find_consecutive_packets, segment_rounds
from radioscape.tracking.reading.clocks import MIN_CLOCK_TOLERANCE_S
from radioscape.tracking.reading.packets import (
    NodeNames,
    Packet,
    Tally,
    concatenate_frames,
    normalize_channel_name,
    parse_rssi_dbm,
    read_rssi_dbm,
)

SENDER_KEYS = ("sender", "senderid", "tx", "txid", "txnode", "transmitter", "from", "source", "src")
RECEIVER_KEYS = ("receiver", "receiverid", "rx", "rxid", "rxnode", "to", "destination", "dst", "dest")
RSSI_KEYS = ("rssi", "rss", "level", "signal", "strength", "signalstrength", "power", "dbm")
_CHANNEL_KEYS = ("channel", "ch", "chan")
_FILE_REORDER_DELAY_S = 2.0  # longer than for a live source, because latency is irrelevant
_LINK_COLUMN_PATTERN = re.compile(
    r"(?P<sender>[^>@]+?)(?:[-=]?>|→)(?P<receiver>[^>@]+?)(?:@(?P<channel>[^>@]*?))?(?:[ _]dbm|\s*[(\[]dbm?[)\]])?",
    re.IGNORECASE,
)
_NUMERIC_BYTES = b"-+0123456789.eE \t"
_MIN_LINE_VALUES = 7  # the six links of three nodes, and the time
_MAX_LINE_CHANNELS = 16  # the channel count of IEEE 802.15.4 at 2.4 GHz
_MAX_TIME_MS = 1e19  # above the range of a signed 64-bit clock


def is_long_table(table: Table) -> bool:
    return bool(table.find_column(*SENDER_KEYS) or table.find_column(*RECEIVER_KEYS))


def read_long_table(table: Table, names: NodeNames, tally: Tally) -> Frames:
    """Assemble frames from `table`, which has one row per packet."""
    senders, sender_codes = _factorize_names(table, table.require_column(*SENDER_KEYS), names.resolve_name)
    receivers, receiver_codes = _factorize_names(table, table.require_column(*RECEIVER_KEYS), names.resolve_name)
    column = table.find_column(*_CHANNEL_KEYS)
    channels, channel_codes = (
        _factorize_names(table, column, normalize_channel_name) if column else ([""], np.zeros_like(sender_codes))
    )
    time_s = parse_times_s(table, table.require_column("time_s", *TIME_KEYS))
    rssi_dbm = read_rssi_dbm(table, [table.require_column("rssi_dbm", *RSSI_KEYS)])[:, 0]

    first_rows, raw_link_codes = group_by(sender_codes, receiver_codes, channel_codes)
    code_triples = zip(
        sender_codes[first_rows].tolist(),
        receiver_codes[first_rows].tolist(),
        channel_codes[first_rows].tolist(),
        strict=True,
    )
    links, link_index_by_code = factorize_keys(
        Link(senders[codes[0]], receivers[codes[1]], channels[codes[2]]) for codes in code_triples
    )
    if len(links) > MAX_LINKS:
        raise table.make_error(f"a network may have at most {MAX_LINKS:,} links")
    frames = (
        _assemble_frames(links, link_index_by_code.take(raw_link_codes), time_s, rssi_dbm, tally)
        if links
        else concatenate_frames([])
    )
    return replace(frames, simulated=table.is_simulated())


def _assemble_frames(
    links: list[Link], link_indices: IndexArray, time_s: Float64Array, rssi_dbm: Float32Array, tally: Tally
) -> Frames:
    """Segment packets into frames. The slower `Assembler` is used only for duplicates or unsynchronized clocks."""
    earlier_rows, later_rows = find_consecutive_packets(link_indices)
    steps_s = time_s.take(later_rows) - time_s.take(earlier_rows)
    is_arrival_order = _is_in_arrival_order(
        link_indices.take(later_rows), later_rows - earlier_rows, steps_s, len(link_indices)
    )
    max_delay_s = (np.maximum.accumulate(time_s) - time_s).max()
    has_one_clock = not is_arrival_order or (max_delay_s <= MIN_CLOCK_TOLERANCE_S and (steps_s >= 0).all())
    if max_delay_s and has_one_clock:
        order = time_s.argsort(kind="stable")
        link_indices = link_indices[order]
        time_s = time_s[order]
        rssi_dbm = rssi_dbm[order]
        earlier_rows, later_rows = find_consecutive_packets(link_indices)
        steps_s = time_s.take(later_rows) - time_s.take(earlier_rows)
    channel_count = len({channel for _, _, channel in links})
    has_valid_links = channel_count <= MAX_CHANNELS and all(sender != receiver for sender, receiver, _ in links)
    if has_one_clock and has_valid_links and steps_s.all():
        return segment_rounds(links, link_indices, time_s, rssi_dbm, earlier_rows, later_rows)
    packets = map(Packet, map(links.__getitem__, link_indices.tolist()), time_s.tolist(), rssi_dbm.tolist())
    assembler = Assembler(_FILE_REORDER_DELAY_S, tally)
    return concatenate_frames([*assembler.add(packets), *assembler.flush()])


def _factorize_names(
    table: Table, column: TableColumn, resolve_name: Callable[[str], str]
) -> tuple[list[str], IndexArray]:
    texts, codes = table.factorize(column)
    names: list[str] = []
    try:
        for text in texts:
            names.append(resolve_name(text))
    except InputError as error:
        raise table.make_error(str(error), int(np.argmax(codes == len(names))), column) from None
    return names, codes


def _is_in_arrival_order(
    link_indices: IndexArray, row_distances: IndexArray, steps_s: Float64Array, row_count: int
) -> bool:
    """Return whether the rows are in arrival order, as opposed to grouped by node or link, reversed, or shuffled.

    Each array has one entry per pair of consecutive packets of a link.
    """
    spans = np.bincount(link_indices, row_distances, minlength=1)
    return bool(spans.max() > row_count / 2 and 3 * np.count_nonzero(steps_s < 0) <= len(steps_s))


def is_wide_table(table: Table) -> bool:
    return any(_LINK_COLUMN_PATTERN.fullmatch(column.name) for column in table.columns)


def read_wide_table(table: Table, names: NodeNames) -> Frames:
    """Return one frame per row of `table`, which has one column per link. Rows are not reordered."""
    time_column = table.require_column("time_s", *TIME_KEYS)
    columns: dict[Link, TableColumn] = {}
    other_columns = []
    for column in table.columns:
        if not (match := _LINK_COLUMN_PATTERN.fullmatch(column.name)):
            other_columns.append(column)
            continue
        try:
            link = Link(
                names.resolve_name(match["sender"]),
                names.resolve_name(match["receiver"]),
                normalize_channel_name(match["channel"] or ""),
            )
        except InputError as error:
            raise table.make_error(str(error), column=column) from None
        if link.sender != link.receiver and (first_column := columns.setdefault(link, column)) != column:
            raise table.make_error(f"columns {first_column.index + 1} and {column.index + 1} are both the link {link}")
    if not columns:
        raise table.make_error("no column is a link between two nodes")
    ignored_names = [
        column.name for column in other_columns if column.name and column != time_column and column.key != "simulated"
    ]
    if ignored_names:
        table.warn(f"ignored columns that are not links: {format_names(ignored_names)}")
    rssi_dbm = read_rssi_dbm(table, list(columns.values()))
    return Frames(tuple(columns), parse_times_s(table, time_column), rssi_dbm, table.is_simulated())


def is_text_line(line: bytes) -> bool:
    return not line.translate(None, _NUMERIC_BYTES) and len(line.split(None, _MIN_LINE_VALUES)) >= _MIN_LINE_VALUES


class TextLineParser:
    """Parses Patwari's text lines. A new length must occur twice, because a truncated line resembles fewer channels."""

    def __init__(self, names: NodeNames, tally: Tally) -> None:
        self._nodes = names.get_transmission_order()
        self._tally = tally
        self._pairs = list(permutations(self._nodes, 2))
        self._links: tuple[Link, ...] = ()
        self._unconfirmed_frame: Frames | None = None

    def add(self, line: bytes) -> list[Frames]:
        """Return the frames that `line` confirms. Raise InputError if it is not a valid text line."""
        frame = self._parse_line(line)
        unconfirmed_frame = self._unconfirmed_frame
        self._unconfirmed_frame = None
        if unconfirmed_frame is not None and unconfirmed_frame.links == frame.links:
            self._links = frame.links
            return [unconfirmed_frame, frame]
        if unconfirmed_frame is not None:
            self._skip_frame(unconfirmed_frame)
        if frame.links is self._links:
            return [frame]
        self._unconfirmed_frame = frame
        return []

    def parse_uniform_block(self, lines: bytes) -> Frames | None:
        """Parse many `lines` at once without changing state. Return None unless all have the confirmed length."""
        if (
            self._unconfirmed_frame is not None
            or not self._links
            or not lines.strip()
            or lines.translate(None, _NUMERIC_BYTES + b"\n")
        ):
            return None
        try:
            values = np.loadtxt(io.BytesIO(lines), ndmin=2)
            rssi_dbm = parse_rssi_dbm(values[:, :-1])
        except ValueError:
            return None
        time_ms = values[:, -1]
        is_uniform = values.shape[1] == len(self._links) + 1 and ((time_ms >= 0) & (time_ms < _MAX_TIME_MS)).all()
        return Frames(self._links, time_ms / 1000, rssi_dbm) if is_uniform else None

    def flush(self) -> list[Frames]:
        """Return the unconfirmed frame if no length has been confirmed, and otherwise discard it."""
        unconfirmed_frame = self._unconfirmed_frame
        self._unconfirmed_frame = None
        if unconfirmed_frame is not None and self._links:
            self._skip_frame(unconfirmed_frame)
        return [] if unconfirmed_frame is None or self._links else [unconfirmed_frame]

    def _skip_frame(self, frame: Frames) -> None:
        self._tally.record_error(f"a line has {len(frame.links)} RSSI values, unlike the others")

    def _parse_line(self, line: bytes) -> Frames:
        try:
            values = np.array(line.split(), np.float64)
        except ValueError:
            values = np.empty(0)
        if not len(values) or not abs(values[-1]) < _MAX_TIME_MS:
            raise InputError("this is not a line of RSSI values")
        value_count = len(values) - 1
        channel_count, remainder = divmod(value_count, len(self._pairs))
        if remainder or not 1 <= channel_count <= _MAX_LINE_CHANNELS:
            raise InputError(
                f"a line has {value_count} RSSI values, but {len(self._nodes)} nodes give {len(self._pairs)} "
                f"on each of 1 to {_MAX_LINE_CHANNELS} channels"
            )
        if values[-1] < 0:
            raise InputError("a line ends with an RSSI value, not a time")
        links = self._links
        if len(links) != value_count:
            channel_names = map(str, range(channel_count)) if channel_count > 1 else [""]
            links = tuple(Link(*pair, channel) for channel in channel_names for pair in self._pairs)
        return Frames(links, values[-1:] / 1000, parse_rssi_dbm(values[None, :-1]))
