"""Manifest parsing, existence checks and flushing for the append-only log of a local Redis."""

import json
import os
import re
import weakref
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

MANIFEST_NAME = "appendonly.aof.manifest"
_SYNC_RECORD_NAME = "synced"
_SYNC_RECORD_BYTES = 512  # one disk sector, so that the record is overwritten in place and never torn


class SyncRecord(NamedTuple):
    """The flushed log size at the last acknowledged change. A shorter log has lost data."""

    file_name: str
    size_bytes: int
    key: str
    time: str


def get_sequence_number(file_name: str) -> int:
    """Return N from `appendonly.aof.N.incr.aof` or `appendonly.aof.N.base.rdb`."""
    return int(file_name.split(".")[-3])


def read_sync_record(log_directory: Path) -> SyncRecord | None:
    """Return the sync record of `log_directory`, or None if it is missing or damaged."""
    with suppress(FileNotFoundError, ValueError, TypeError, IndexError, AttributeError):
        record = SyncRecord(*json.loads(log_directory.with_name(_SYNC_RECORD_NAME).read_bytes()))
        if ".incr." in record.file_name and get_sequence_number(record.file_name) > 0 and record.size_bytes > 0:
            return record
    return None


def reset_sync_record(log_directory: Path) -> None:
    """Allocate an empty record, so that later updates need no free space."""
    path = log_directory.with_name(_SYNC_RECORD_NAME)
    path.touch(0o600)
    with path.open("r+b") as file:
        file.write(b" " * _SYNC_RECORD_BYTES)
        os.fsync(file.fileno())


def flush_log(log_directory: Path, sizes: dict[str, int], key: str) -> None:
    """Flush the log to disk, then record the `sizes` that its files had before, and the `key` that last changed."""
    for path in log_directory.glob("*.incr.aof"):
        with suppress(FileNotFoundError), path.open("rb") as file:  # a rewrite flushes before it deletes one
            os.fsync(file.fileno())
    file_name, size_bytes = list(sizes.items())[-1]
    record = SyncRecord(file_name, size_bytes, key, datetime.now(UTC).isoformat(timespec="seconds"))
    # The record is optional: it exists only under `up`, and a stale one merely understates a loss.
    with suppress(OSError), log_directory.with_name(_SYNC_RECORD_NAME).open("r+b") as file:
        file.write(json.dumps(record, ensure_ascii=False).encode().ljust(_SYNC_RECORD_BYTES))


class AppendLog:
    """The log directory of a running Redis. Redis writes to deleted files without error, so the files are checked."""

    def __init__(self, directory: Path, get_run_id: Callable[[], str]) -> None:
        self.directory = directory
        self._get_run_id = get_run_id
        self._pinned: tuple[str, os.stat_result] | None = None

    def measure_files(self) -> dict[str, int]:
        """Return the size of each file that the manifest lists, in load order. Raise OSError if any is gone."""
        self._verify_directory()
        # Its name follows Redis's `appendfilename`, and a rewrite briefly adds a `temp-` copy.
        manifest_paths = (path for path in self.directory.glob("*.manifest") if not path.name.startswith("temp-"))
        manifest_path = next(manifest_paths, self.directory / MANIFEST_NAME)
        while True:
            manifest = manifest_path.read_text(errors="replace")
            names = re.findall(r"^file (\S+) .*type [bi]\b", manifest, re.MULTILINE)
            if not names:
                raise FileNotFoundError("the manifest lists no files")
            try:
                return {name: (self.directory / name).stat().st_size for name in names}
            except FileNotFoundError:
                if manifest_path.read_text(errors="replace") == manifest:  # otherwise a rewrite has just finished
                    raise

    def _verify_directory(self) -> None:
        """Raise FileNotFoundError if a copy or a second `up` replaced the directory during one Redis run."""
        if self._pinned and os.path.samestat(self._pinned[1], self.directory.stat()):
            return
        run_id = self._get_run_id()
        if self._pinned and self._pinned[0] == run_id and not os.path.samestat(self._pinned[1], self.directory.stat()):
            raise FileNotFoundError("the directory was replaced")
        descriptor = os.open(self.directory, os.O_RDONLY)  # held open, so that the inode number is not reused
        weakref.finalize(self, os.close, descriptor)
        self._pinned = run_id, os.fstat(descriptor)
