"""Loading of a file's or a workbook's content, with decompression and size limits."""

import codecs
import gzip
import io
import json
import subprocess
import sys
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from radioscape.errors import InputError
from radioscape.tables import workbook_worker

MAX_BYTES = 2**30  # of a file, and of what it unpacks to; a day of links from 28 nodes is two thirds of it
MAX_LINE_BYTES = 16 * 2**20
MAX_SHEET_CELLS = 30_000_000  # including empty cells, since a sheet is loaded as a rectangle
MAX_SHEET_MEMORY_BYTES = 1536 * 2**20
MAX_SHEET_S = 120
MAX_SHEETS = 20  # searched for a header

_ZIP_MAGIC = b"PK\x03\x04"
_XLS_MAGIC = b"\xd0\xcf\x11\xe0"


@dataclass(frozen=True)
class TableSource:
    """A file's decompressed content, with its name for messages."""

    name: str
    content: bytes

    @property
    def is_workbook(self) -> bool:
        return self.content.startswith((_ZIP_MAGIC, _XLS_MAGIC))

    def get_lines(self) -> bytes:
        """Return the content without a byte-order mark, and with a line feed after every line."""
        text = self.content.removeprefix(codecs.BOM_UTF8)
        start = 0
        if b"\r" in text:
            text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        while len(text) - start > MAX_LINE_BYTES:
            if not (start := text.rfind(b"\n", start, start + MAX_LINE_BYTES + 1) + 1):
                raise InputError(f"{self.name}: a line may hold at most {MAX_LINE_BYTES // 2**20} MiB")
        return text if text.endswith(b"\n") else text + b"\n"

    def get_utf8_lines(self) -> bytes:
        """Return `get_lines()`, validated as UTF-8 without NUL."""
        text = self.get_lines()
        try:
            if not text.isascii():  # avoids a copy
                text.decode()
            invalid_offset = text.find(b"\0")
        except UnicodeDecodeError as error:
            invalid_offset = error.start
        if invalid_offset >= 0:
            row = text.count(b"\n", 0, invalid_offset) + 1
            raise InputError(f"{self.name}, row {row}: this is not UTF-8 text; save it as CSV UTF-8 or .xlsx")
        return text


def load_source(path: str | Path) -> TableSource:
    """Read a file, or standard input for `-`. gzip and UTF-16 are detected by their first bytes."""
    name = "standard input" if str(path) == "-" else str(path)
    try:
        if str(path) == "-":
            content = _read_limited(sys.stdin.buffer, name)
        else:
            _check_size(name, Path(path).stat().st_size)
            with Path(path).open("rb") as file:
                content = _read_limited(file, name)
        if content.startswith(b"\x1f\x8b"):
            content = _read_limited(gzip.GzipFile(fileobj=io.BytesIO(content)), name)
        if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # as PowerShell and Excel write it
            content = content.decode("utf-16").encode()
    except UnicodeDecodeError:
        raise InputError(f"{name}: the UTF-16 text is damaged or truncated") from None
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise InputError(f"{name}: the gzip file is damaged or truncated") from None
    except OSError as error:
        raise InputError(f"{name}: {error.strerror or error}") from None
    return TableSource(name, content)


def load_sheets(source: TableSource, sheet: str | None) -> dict[str, str | None]:
    """Return the CSV text of `sheet`, or of all visible sheets, by name. A sheet that was not read has None.

    A child process parses them under a memory limit: a workbook of a few kilobytes can make the parser abort.
    """
    if source.content.startswith(_ZIP_MAGIC):
        try:
            members = zipfile.ZipFile(io.BytesIO(source.content)).infolist()
        except (zipfile.BadZipFile, RuntimeError, ValueError) as error:
            raise InputError(f"{source.name}: this is not a workbook that can be read ({error})") from None
        _check_size(source.name, sum(member.file_size for member in members))
    request = [sys.path, sheet, MAX_SHEETS, MAX_SHEET_CELLS, MAX_SHEET_MEMORY_BYTES, MAX_SHEET_S]
    command = [sys.executable, "-I", "-S", workbook_worker.__file__, json.dumps(request, default=str)]
    child = subprocess.run(command, input=source.content, capture_output=True, check=False)
    if not child.returncode:
        return dict(json.loads(child.stdout))
    reason = child.stderr.decode(errors="replace").strip().rpartition("\n")[2][:200]
    if child.returncode > 0 and not reason.startswith("MemoryError") and "limit exceeded" not in reason:
        raise InputError(f"{source.name}: this is not a workbook that can be read ({reason.split(': ', 1)[-1]})")
    raise InputError(
        f"{source.name}: a sheet may span at most {MAX_SHEET_CELLS:,} cells, empty ones included, and take "
        f"{MAX_SHEET_MEMORY_BYTES // 2**20:,} MiB and {MAX_SHEET_S} s to read; save it as CSV"
    )


def _check_size(name: str, size_bytes: int) -> None:
    if size_bytes > MAX_BYTES:
        raise InputError(f"{name}: a table may hold at most {MAX_BYTES // 2**20} MiB, once unpacked")


def _read_limited(file: IO[bytes] | gzip.GzipFile, name: str) -> bytes:
    content = io.BytesIO()
    while block := file.read(2**20):
        content.write(block)
        _check_size(name, content.tell())
    return content.getvalue()
