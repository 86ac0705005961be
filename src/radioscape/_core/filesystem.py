"""The data directory, atomic file replacement, and validation of output paths before long computations."""

import csv
import json
import os
import secrets
import stat
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from radioscape.errors import InputError

_OWNER_READ_WRITE = stat.S_IRUSR | stat.S_IWUSR
_ACL_ATTRIBUTE = "system.posix_acl_access"
_MAX_METADATA_BYTES = 2**24  # as in `radioscape._core.archive`, which is not imported because it loads NumPy
_READ_ERRORS = (OSError, ValueError, KeyError, EOFError, RuntimeError, csv.Error, zipfile.BadZipFile, zlib.error)


def get_home_directory() -> Path:
    """Return the directory for installed models and platform data: RADIOSCAPE_HOME, or the user's data directory."""
    from platformdirs import user_data_path

    return Path(os.environ.get("RADIOSCAPE_HOME") or user_data_path("radioscape"))


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, which atomically replaces `path` if the block succeeds.

    If `path` exists, the temporary file has its permissions before the first byte is written. The block may
    restrict them further.
    """
    temporary_path = path.with_name(f".{secrets.token_hex(4)}{path.suffix}")
    try:
        original_mode = _create_with_permissions(temporary_path, path)
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())  # or a power failure could leave neither the old contents nor the new
        if original_mode is not None:
            with suppress(PermissionError):  # FAT and some network filesystems reject chmod
                temporary_path.chmod(temporary_path.stat().st_mode & original_mode)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _create_with_permissions(path: Path, original_path: Path) -> int | None:
    """Create `path` with the owner, group, ACL and mode of `original_path`, if that exists, and return the mode."""
    try:
        original = original_path.stat()
    except FileNotFoundError:
        return None
    mode = original.st_mode & 0o777
    path.touch(_OWNER_READ_WRITE, exist_ok=False)  # a descriptor opened before chmod would keep its access
    if sys.platform != "win32":
        for owner in ((-1, original.st_gid), (original.st_uid, -1)):
            with suppress(OSError):  # needs membership of the group, or root
                os.chown(path, *owner)
    if path.stat().st_gid != original.st_gid:
        mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3  # a different group gets no more than all users had
    elif sys.platform == "linux":
        with suppress(OSError):  # inherited from the directory's default ACL, if present
            os.removexattr(path, _ACL_ATTRIBUTE)
        with suppress(OSError):
            os.setxattr(path, _ACL_ATTRIBUTE, os.getxattr(original_path, _ACL_ATTRIBUTE))
    with suppress(PermissionError):
        path.chmod(mode | _OWNER_READ_WRITE)
    return mode


def check_output_path(path: Path, inputs: Iterable[Path | str | None] = (), suffixes: Sequence[str] = ()) -> None:
    """Raise InputError if `path` is not writable, is one of `inputs`, or has a suffix that is not in `suffixes`."""
    if suffixes and path.suffix.lower() not in suffixes:
        raise InputError(f"{path}: its name must end in one of {', '.join(suffixes)}")
    try:
        if path.is_dir():
            raise InputError(f"{path}: it is a directory")
        if path.exists() and not path.is_file():
            raise InputError(f"{path}: it is not a regular file")
        if not path.parent.is_dir():
            raise InputError(f"{path}: its directory does not exist")
    except OSError as error:
        raise InputError(_format_os_error(path, error)) from None
    if not os.access(path.parent, os.W_OK | os.X_OK):
        raise InputError(f"{path}: its directory is not writable")
    if path.exists() and any(
        input_path and os.access(input_path, os.F_OK) and path.samefile(input_path) for input_path in inputs
    ):
        raise InputError(f"{path}: it is also an input, and would be replaced")


def check_replaceable(path: Path, is_expected: Callable[[Path], bool], description: str, overwrite: bool) -> None:
    """Raise `InputError` if writing `path` would destroy data other than an earlier output of the same kind.

    Parameters
    ----------
    path
        The output file. A missing or empty file is always replaceable.
    is_expected
        Returns whether an existing file is of the kind to be written. A read error counts as False.
    description
        That kind of file, for the error message, such as "a map".
    overwrite
        Whether to allow replacing any file.
    """
    if overwrite or not path.is_file() or not path.stat().st_size:
        return
    with suppress(*_READ_ERRORS):
        if is_expected(path):
            return
    raise InputError(f"{path}: it exists and is not {description}; give another name, or --overwrite to replace it")


def check_archive_output(path: Path, kind: str, overwrite: bool, inputs: Iterable[Path | str | None] = ()) -> None:
    """Apply `check_output_path` and `check_replaceable` to an archive of `kind`, such as "map"."""

    def has_kind(existing_path: Path) -> bool:
        with zipfile.ZipFile(existing_path) as archive, archive.open("about.json") as member:
            metadata = json.loads(member.read(_MAX_METADATA_BYTES))
        return isinstance(metadata, dict) and metadata.get("kind") == kind

    check_output_path(path, inputs)
    check_replaceable(path, has_kind, f"a {kind}", overwrite)


def check_simulation_output(path: Path, overwrite: bool) -> None:
    """Apply `check_output_path` and `check_replaceable` to a simulated CSV table."""
    check_output_path(path, suffixes=[".csv"])
    check_replaceable(path, _is_simulated_table, "a simulated table", overwrite)


def _is_simulated_table(path: Path) -> bool:
    """Return whether every row has `simulated` set to true. A single measured row protects the file."""
    with path.open(encoding="utf-8", newline="") as file:
        rows = csv.reader(file)
        header = next(rows, [])
        index = header.index("simulated")
        return all(len(row) == len(header) and row[index] == "true" for row in rows if row)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Apply `replace_atomically`, and report an OSError with `path` instead of the temporary path."""
    try:
        with replace_atomically(path) as temporary_path:
            yield temporary_path
    except OSError as error:
        raise OSError(_format_os_error(path, error)) from None


def _format_os_error(path: Path, error: OSError) -> str:
    return f"{path}: {(error.strerror or str(error)).lower()}"
