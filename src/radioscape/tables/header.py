"""Detection of the separator and the header row, from the first rows of delimited text."""

import csv
import io
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from radioscape.tables.table import TableColumn

MAX_COLUMNS = 100_000
MAX_TITLE_ROWS = 100

_SAMPLE_ROWS = 2 * MAX_TITLE_ROWS
_SAMPLE_BYTES = 2**20
_NUMBER_CELL = re.compile(r"(?P<minus>[-\u2212])?\d[\d.,]*(?: ?dbm?)?", re.IGNORECASE)


@dataclass(frozen=True)
class RowSample:
    """The first rows of a file, split with one separator."""

    separator: str
    rows: list[list[str]]
    offsets: list[int]  # in bytes, of each row and of the end
    header_index: int | None
    key_count: int  # of the expected keys in the header

    def get_widths(self) -> list[int]:
        """Return the cell counts of the header and of the non-blank rows below it."""
        return [0] if self.header_index is None else [len(row) for row in self.rows[self.header_index :] if row]

    def is_split(self) -> bool:
        """Return whether the separator splits both the header and the data."""
        header_width, *widths = self.get_widths()
        return header_width > 1 and (header_width in widths if self.separator == " " else max(widths, default=2) > 1)


def detect_separator(content: bytes, expected_keys: Collection[str]) -> RowSample:
    """Return the sample with the most expected keys, then with the most rows as wide as the header."""
    for separators in ("\t;|,", " "):  # in order of preference: commas and spaces also occur within cells
        samples = [split_sample(content, separator, expected_keys) for separator in separators]
        if samples := [sample for sample in samples if sample.is_split()]:
            return max(samples, key=lambda sample: (sample.key_count, (widths := sample.get_widths()).count(widths[0])))
    return split_sample(content, ",", expected_keys)  # a single column


def split_sample(content: bytes, separator: str, expected_keys: Collection[str]) -> RowSample:
    """Split the first rows of `content` with `separator`, and find the header among them."""
    stream = io.BytesIO(content)
    lines = (line.decode().replace("\t", " ").strip() if separator == " " else line.decode() for line in stream)
    rows = []
    offsets = [0]
    with suppress(csv.Error):  # with the wrong separator, a long line is one oversized cell
        for row in islice(csv.reader(lines, delimiter=separator, skipinitialspace=True), _SAMPLE_ROWS):
            rows.append(row)
            offsets.append(stream.tell())
            if len(row) > MAX_COLUMNS or offsets[-1] > _SAMPLE_BYTES:
                break
    return RowSample(separator, rows, offsets, *_find_header(rows, expected_keys))


def _find_header(rows: Sequence[Sequence[str]], expected_keys: Collection[str]) -> tuple[int | None, int]:
    """Return the index and key count of the row above the data with the most expected keys, then the most cells."""
    header_index = None
    header_key_count = 0
    header_width = 0
    for index, row in enumerate(rows[: MAX_TITLE_ROWS + 1]):
        cells = [text for cell in row[:MAX_COLUMNS] if (text := cell.strip())]
        keys = {TableColumn.from_name(0, cell).key for cell in cells if cell[0] not in "-0123456789"}
        key_count = len(keys.intersection(expected_keys))
        if key_count < 2:  # a title such as `Floor,2` has one key and one number
            key_count = 0
            numbers = [match for cell in cells if (match := _NUMBER_CELL.fullmatch(cell))]
            if any(number["minus"] for number in numbers) or (len(numbers) > 1 and header_width > 1):
                break  # the first row of data
        if (key_count, len(cells)) > (header_key_count, header_width):
            header_index = index
            header_key_count = key_count
            header_width = len(cells)
    return header_index, header_key_count
