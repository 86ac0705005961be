"""Format detection and reading of link measurement files."""

import codecs
import re
import warnings
from collections.abc import Iterator
from itertools import chain, repeat
from pathlib import Path
from typing import Unpack

import numpy as np

from radioscape.errors import InputError, InputWarning, make_type_error
from radioscape.tables import TIME_KEYS, TableInput, TableOptions, TableSource, load_source, read_table
from radioscape.tracking.links import Frames, Nodes
from radioscape.tracking.reading import link_tables
from radioscape.tracking.reading.assembler import Assembler
from radioscape.tracking.reading.link_tables import TextLineParser, is_text_line
from radioscape.tracking.reading.packets import NodeNames, Tally, concatenate_frames
from radioscape.tracking.reading.spin import SpinDecoder, detect_spin_node_count

_SAMPLE_BYTES = 2**16  # read for format detection
_BLOCK_BYTES = 2**21
_HEADER_PATTERN = re.compile(rb"(?i)\A\W*time|\w>\w++\W++\w++>\w")


def read_links(path: TableInput, nodes: Nodes, **options: Unpack[TableOptions]) -> Frames:
    """Read link measurements. The format is detected from the content.

    Parameters
    ----------
    path
        A wide table (`time_s` and one `sender>receiver` column of RSSI in dBm per link), a long table (`time_s`,
        `sender`, `receiver`, `rssi_dbm`), a DataFrame of either, Patwari's text lines, or a multi-Spin capture.
    nodes
        The network, from `read_nodes`.
    **options
        `decimal` and `time_format`: see `radioscape.tables.TableOptions`.

    Returns
    -------
    Frames
    """
    if not isinstance(nodes, Nodes):
        raise make_type_error("nodes", "Nodes from read_nodes", nodes)
    names = NodeNames(nodes)
    tally = Tally()
    table_input = load_source(path) if isinstance(path, str | Path) else path
    source = table_input if isinstance(table_input, TableSource) else TableSource("DataFrame", b"")
    sample = b"" if source.is_workbook else source.content[:_SAMPLE_BYTES]
    if (node_count := detect_spin_node_count(sample)) and not _is_text(sample):
        if node_count != len(nodes.names):
            raise InputError(
                f"{source.name}: it is from {node_count} multi-Spin nodes, but {len(nodes.names)} are listed"
            )
        frames = _read_spin(source, names, tally)
    elif _has_text_lines(sample):
        frames = _read_lines(source, names, tally)
    else:
        frames = _read_table(table_input, names, tally, options)
    if not len(frames):
        raise InputError(f"{source.name}: it contains no measurements")
    if tally.unreadable or tally.late:
        warnings.warn(f"{source.name}: skipped {tally}", InputWarning, stacklevel=2)
    return frames


def _is_text(sample: bytes) -> bool:
    return not re.search("[\ufffd\x00-\x08]", sample.decode(errors="replace")[:-1])


def _has_text_lines(sample: bytes) -> bool:
    """Return whether `sample` has a line of numbers before any table header."""
    for line in (match[0] for match in re.finditer(rb"[^\r\n]+", sample.removeprefix(codecs.BOM_UTF8))):
        if is_text_line(line) or _HEADER_PATTERN.search(line):
            return is_text_line(line)
    return False


def _read_table(source: TableInput, names: NodeNames, tally: Tally, options: TableOptions) -> Frames:
    expected_keys = (*TIME_KEYS, *link_tables.SENDER_KEYS, *link_tables.RECEIVER_KEYS, *link_tables.RSSI_KEYS)
    table = read_table(source, expected_keys, has_sheet_option=False, **options).drop_empty_rows()
    if link_tables.is_wide_table(table):
        return link_tables.read_wide_table(table, names)
    if link_tables.is_long_table(table):
        return link_tables.read_long_table(table, names, tally)
    raise table.make_error(
        "it needs a column for each link, such as 1>2, or the columns sender, receiver and rssi_dbm; "
        f"the columns are {table.format_header()}"
    )


def _read_lines(source: TableSource, names: NodeNames, tally: Tally) -> Frames:
    parser = TextLineParser(names, tally)
    frames = []
    error_messages = []
    row = 1
    for block in _split_into_blocks(source.get_lines()):
        if block.find(b"\n") < len(block) - 1 and (block_frames := parser.parse_uniform_block(block)):
            frames.append(block_frames)
            row += int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
            continue
        for line in block.splitlines():
            try:
                if line.strip():
                    frames += parser.add(line)
            except InputError as error:
                tally.record_error(f"row {row}: {error}")
                error_messages += [tally.last_error] * is_text_line(line)
            row += 1
    result = concatenate_frames(frames + parser.flush())
    if len(error_messages) > max(
        len(result), 2 * bool(len(result))
    ):  # more errors than truncation at both ends explains
        raise InputError(f"{source.name}, {error_messages[0]}")
    return result


def _split_into_blocks(text: bytes) -> Iterator[bytes]:
    """Yield blocks of complete lines. The first three lines and the last, which may be truncated, are separate."""
    start = 0
    last_line_start = text.rfind(b"\n", 0, -1) + 1
    for size in chain([0] * 3, repeat(_BLOCK_BYTES)):
        if start == last_line_start:
            break
        end = text.find(b"\n", start + size, last_line_start) + 1 or last_line_start
        yield text[start:end]
        start = end
    yield text[last_line_start:]


def _read_spin(source: TableSource, names: NodeNames, tally: Tally) -> Frames:
    decoder = SpinDecoder(names, tally)
    assembler = Assembler(decoder.reorder_delay_s, tally)
    for invalid_bytes in filter(None, decoder.pattern.split(source.content)):
        tally.record_error(f"{len(invalid_bytes)} bytes are not a multi-Spin packet")
    packets = (packet for message in decoder.pattern.findall(source.content) for packet in decoder.add(message))
    warning = f"multi-Spin has no clock, so each node's time slot is assumed to be {decoder.slot_s * 1000:.0f} ms"
    warnings.warn(f"{source.name}: {warning}", InputWarning, stacklevel=3)
    return concatenate_frames([*assembler.add(packets), *assembler.flush()])
