"""Validation and repair of the private Redis's append-only log before startup. A repair first copies the log."""

import mmap
import os
import re
import shutil
import subprocess
import tempfile
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from radioscape._core.filesystem import replace_atomically
from radioscape.errors import InputError
from radioscape_services.runtime.append_log import (
    MANIFEST_NAME,
    SyncRecord,
    flush_log,
    get_sequence_number,
    read_sync_record,
    reset_sync_record,
)

_FILE_NAME_PATTERN = r"appendonly\.aof\.\d+\.(?:base\.rdb|base\.aof|incr\.aof)"
_MANIFEST_LINE_PATTERN = rf"file ({_FILE_NAME_PATTERN}) seq \d+ type ([bih])(?: \w+ \d+)*\n"  # Redis 8 appends offsets
_SITE_KEY_PATTERN = r"\}:site:([^\s:\0]{1,256})"
_MAX_LISTED_SITES = 20


def repair_log(log_directory: Path, server_program: str) -> str:
    """Truncate a damaged log to its longest valid prefix, and rebuild a missing or damaged manifest.

    Parameters
    ----------
    log_directory
        The `appendonlydir` of a Redis that is not running. It need not exist.
    server_program
        The path of `redis-server` or `valkey-server`.

    Returns
    -------
    str
        What was damaged, what was lost and where the copy is; empty if the log is intact.

    Raises
    ------
    InputError
        If the base snapshot is missing or damaged. The log is left unchanged.
    """
    sizes = {
        path.name: path.stat().st_size
        for path in log_directory.glob("*")
        if re.fullmatch(_FILE_NAME_PATTERN, path.name)
    }
    manifest_path = log_directory / MANIFEST_NAME
    damage_notes = []
    file_names = _read_manifest(manifest_path, sizes)
    if file_names is None:
        file_names = _infer_file_names(sizes)
        if sizes or manifest_path.exists():
            damage_notes.append(f"the manifest was {'invalid' if manifest_path.exists() else 'missing'}")
    valid_sizes = _measure_valid_prefix(log_directory, file_names, sizes, server_program)
    damage_notes += [f"{name} was missing, with all changes in it" for name in file_names if name not in sizes]
    damage_notes += [
        _describe_discarded_bytes(log_directory / name, valid_sizes.get(name, 0))
        for name in file_names
        if sizes.get(name, 0) > valid_sizes.get(name, 0)
    ]
    record = read_sync_record(log_directory)
    lost_bytes = _count_lost_bytes(record, valid_sizes) if record else 0
    if not damage_notes and not lost_bytes:
        if record is None:
            with suppress(OSError):  # a full disk must not prevent a backup
                _initialize_sync_record(log_directory, valid_sizes)
        return ""

    if record and lost_bytes:
        damage_notes.append(
            f"acknowledged data was lost: at least {lost_bytes:,} bytes, up to {_describe_record(record)}"
        )
    elif record:
        damage_notes.append(f"everything is intact up to {_describe_record(record)}")
    report = f"Redis's log was damaged: {'; '.join(damage_notes)}."
    if log_directory.is_dir():
        copy_directory = _copy_log(log_directory, report)
        _truncate_log(log_directory, file_names, valid_sizes)
        report += f" It is repaired, and the original is in {copy_directory}"
    _initialize_sync_record(log_directory, valid_sizes)
    return report


def _initialize_sync_record(log_directory: Path, sizes: dict[str, int]) -> None:
    reset_sync_record(log_directory)
    if sizes:
        flush_log(log_directory, sizes, key="")


def _read_manifest(path: Path, sizes: dict[str, int]) -> list[str] | None:
    """Return the files to load, in order, or None if the manifest is missing, malformed or incomplete."""
    text = path.read_text(errors="replace") if path.exists() else ""
    if not re.fullmatch(f"(?:{_MANIFEST_LINE_PATTERN})+", text):
        return None
    file_names = [name for name, file_type in re.findall(_MANIFEST_LINE_PATTERN, text) if file_type != "h"]
    last_number = max((get_sequence_number(name) for name in file_names if ".incr." in name), default=0)
    # Redis creates a file before it lists it, so only an unlisted file with contents shows a truncated manifest.
    if any(".incr." in name and size and get_sequence_number(name) > last_number for name, size in sizes.items()):
        return None
    return file_names


def _infer_file_names(sizes: dict[str, int]) -> list[str]:
    """Return the files that a lost manifest listed."""
    names = sorted(sizes, key=get_sequence_number)
    bases = [name for name in names if ".base." in name]
    increments = [name for name in names if ".incr." in name]
    # A rewrite deletes the old base last. While two exist, the newer contains all increments but the last.
    return bases[-1:] + (increments[-1:] if len(bases) > 1 else increments)


def _measure_valid_prefix(
    log_directory: Path, file_names: list[str], sizes: dict[str, int], server_program: str
) -> dict[str, int]:
    """Return the size to retain of each file. Nothing after the first damage is retained, since it depends on it."""
    if file_names and ".incr." in file_names[0] and get_sequence_number(file_names[0]) > 1:
        raise _build_snapshot_error(log_directory, "the base snapshot is missing")
    valid_sizes: dict[str, int] = {}
    for name in file_names:
        valid_bytes = _check_file(log_directory / name, server_program) if name in sizes else 0
        # A snapshot has a checksum and a valid prefix only if it is complete, so any bytes after it hold no data.
        is_intact = valid_bytes == sizes.get(name) or (name.endswith(".rdb") and valid_bytes > 0)
        if ".base." in name and not (is_intact and valid_bytes):
            if get_sequence_number(name) == 1:  # the first snapshot is of an empty Redis
                continue
            raise _build_snapshot_error(log_directory, f"{name} is {'damaged' if name in sizes else 'missing'}")
        valid_sizes[name] = valid_bytes
        if not is_intact:
            break
    return valid_sizes


def _build_snapshot_error(log_directory: Path, reason: str) -> InputError:
    return InputError(
        f"{log_directory}: {reason}, so Redis's log cannot be repaired, and is unchanged. Move that directory"
        " elsewhere, then start empty or run `radioscape restore` with a backup"
    )


def _check_file(path: Path, server_program: str) -> int:
    """Return the size of the valid prefix of one file: complete commands and transactions, or a complete snapshot."""
    size_bytes = path.stat().st_size
    if not size_bytes:
        return 0
    # Given a bare file, the checker of Redis 7.0 mistakes it for a manifest if any value has a line `file...`.
    with tempfile.TemporaryDirectory(prefix="radioscape-check-") as directory:
        Path(directory, path.name).symlink_to(path)
        manifest_path = Path(directory, MANIFEST_NAME)
        manifest_path.write_text(_format_manifest([path.name]))
        # The server runs as the checker under this name, so the two always have the same version.
        result = subprocess.run(
            ["redis-check-aof", manifest_path], executable=server_program, capture_output=True, check=False
        )
    if result.returncode == 0:
        return size_bytes
    if match := re.search(rb"ok_up_to=(\d+)", result.stdout):
        return int(match[1])
    if ".base." in path.name:
        return 0
    output = (result.stdout + result.stderr).decode(errors="replace").strip()
    raise OSError(f"{path}: redis-check-aof exited with status {result.returncode}: {output[-200:]}")


def _describe_discarded_bytes(path: Path, offset: int) -> str:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        description = f"{len(content) - offset:,} bytes of {path.name}, from offset {offset:,}, were discarded"
        if not re.compile(rb"[^\0]").search(content, offset):
            return f"{description} (all zeros)"
        sites = {
            name.decode(errors="replace") for name in re.compile(_SITE_KEY_PATTERN.encode()).findall(content, offset)
        }
    site_list = ", ".join(sorted(sites)[:_MAX_LISTED_SITES])
    return f"{description} (with changes to site {site_list})" if sites else description


def _count_lost_bytes(record: SyncRecord, valid_sizes: dict[str, int]) -> int:
    """Return the bytes missing compared with `record`, which also reveals a truncation between two commands."""
    sequence_numbers = [get_sequence_number(name) for name in valid_sizes if ".incr." in name]
    is_rewritten = bool(sequence_numbers) and min(sequence_numbers) > get_sequence_number(record.file_name)
    return 0 if is_rewritten else max(record.size_bytes - valid_sizes.get(record.file_name, 0), 0)


def _describe_record(record: SyncRecord) -> str:
    if not record.key:
        return record.time
    resource = f"site {match[1]}" if (match := re.search(_SITE_KEY_PATTERN, record.key)) else record.key
    return f"the last stored change, to {resource} at {record.time}"


def _copy_log(log_directory: Path, report: str) -> Path:
    prefix = f"damaged-{datetime.now(UTC):%Y%m%dT%H%M%SZ}-"
    copy_directory = None
    try:
        copy_directory = Path(tempfile.mkdtemp(prefix=prefix, dir=log_directory.parent))
        for path in filter(Path.is_file, log_directory.iterdir()):
            with replace_atomically(copy_directory / path.name) as temporary_path:
                shutil.copy(path, temporary_path)
        (copy_directory / "report.txt").write_text(report + "\n")
    except OSError as error:
        if copy_directory:
            shutil.rmtree(copy_directory, ignore_errors=True)
        raise OSError(
            f"{log_directory}: Redis's log is damaged, and the copy that precedes its repair failed: {error.strerror}"
        ) from None
    return copy_directory


def _truncate_log(log_directory: Path, file_names: list[str], valid_sizes: dict[str, int]) -> None:
    """Delete the last file first, so that an interrupted repair never leaves a valid log with a gap."""
    for name in reversed(file_names):
        if name not in valid_sizes:
            (log_directory / name).unlink(missing_ok=True)
    for name, size_bytes in valid_sizes.items():
        (log_directory / name).touch(0o600)
        os.truncate(log_directory / name, size_bytes)
    if valid_sizes:
        with replace_atomically(log_directory / MANIFEST_NAME) as temporary_path:
            temporary_path.write_text(_format_manifest(list(valid_sizes)))
    else:
        (log_directory / MANIFEST_NAME).unlink(missing_ok=True)


def _format_manifest(file_names: list[str]) -> str:
    return "".join(
        f"file {name} seq {get_sequence_number(name)} type {'b' if '.base.' in name else 'i'}\n" for name in file_names
    )
