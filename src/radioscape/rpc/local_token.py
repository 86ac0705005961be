"""Discovery of a local platform's token: `up` and `demo` publish it, and the same user's clients read it.

Each address has a token file, which its server keeps locked. A file that is not locked is stale and is ignored, so
the token never goes to a different process that later listens on the same port.
"""

import os
import re
import secrets
import socket
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from errno import EADDRINUSE
from pathlib import Path
from typing import IO

from radioscape.rpc.common import DEFAULT_PORT, is_loopback

if sys.platform != "win32":
    import fcntl

# Fixed, as tmux's is: RADIOSCAPE_HOME, TMPDIR and XDG_RUNTIME_DIR differ between one user's shells and cron jobs.
_PARENT_DIRECTORY = Path("/tmp")


def get_token_path(host: str, port: int) -> Path:
    """Return the file that holds the token of this user's platform at `host` and `port`, while it runs."""
    return _find_token_directory() / f"{host.strip('[]').lower()}-{port}.token"


def find_local_token(server: str) -> str:
    """Return the token of the platform that this user is running at the address `server`, or "" if there is none."""
    match = re.fullmatch(r"(\[[0-9a-fA-F:.]+\]|[\w.]+)(?::(\d{1,5}))?", server.strip())
    if sys.platform == "win32" or not match or not is_loopback(match[1]):
        return ""
    path = get_token_path(match[1], int(match[2] or DEFAULT_PORT))
    with suppress(OSError):
        if _is_private_directory(path.parent):
            with path.open() as file:
                return file.read().strip() if _is_locked(file) else ""
    return ""


@contextmanager
def publish_local_token(token: str, host: str, port: int) -> Iterator[None]:
    """Publish `token` to this user's clients. The caller must listen on the loopback IP address `host` throughout."""
    directory = _create_token_directory()
    with ExitStack() as stack:
        descriptor = os.open(directory, os.O_RDONLY)
        stack.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX)  # excludes other publishers
        for path in directory.glob("*.token"):
            with suppress(FileNotFoundError), path.open() as file:
                if not _is_locked(file):
                    path.unlink()
        is_localhost = host == "127.0.0.1" and _reserve_ipv6_port(port, stack)
        for name in (host, "localhost") if is_localhost else (host,):
            stack.enter_context(_hold_token_file(directory / get_token_path(name, port).name, token))
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        yield


def _find_token_directory() -> Path:
    """Return the default directory, or this user's alternative if another user has created the default first."""
    default = _PARENT_DIRECTORY / f"radioscape-{os.getuid()}"
    if not os.path.lexists(default) or _is_private_directory(default):
        return default
    return min(filter(_is_private_directory, _PARENT_DIRECTORY.glob(f"{default.name}.*")), default=default)


def _create_token_directory() -> Path:
    """Return a private directory. An alternative has a random name, so that no other user can create it first."""
    with suppress(FileExistsError):
        _find_token_directory().mkdir(0o700)
    while not _is_private_directory(directory := _find_token_directory()):
        alternative = Path(tempfile.mkdtemp(prefix=f"radioscape-{os.getuid()}.", dir=_PARENT_DIRECTORY))
        if not _is_private_directory(alternative):
            alternative.rmdir()
            raise PermissionError(f"{_PARENT_DIRECTORY} cannot hold a private directory; set RADIOSCAPE_ADMIN_TOKEN")
    return directory


@contextmanager
def _hold_token_file(path: Path, token: str) -> Iterator[None]:
    temporary_path = path.with_name(f".{secrets.token_hex(4)}.token")
    temporary_path.touch(0o600, exist_ok=False)
    with temporary_path.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # systemd-tmpfiles also leaves a locked file alone
        print(token, file=file, flush=True)
        temporary_path.replace(path)
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def _reserve_ipv6_port(port: int, stack: ExitStack) -> bool:
    """Ensure that no other process listens on [::1]:`port`, where a client of `localhost` also connects."""
    try:
        stack.enter_context(socket.socket(socket.AF_INET6)).bind(("::1", port))
    except OSError as error:
        return error.errno != EADDRINUSE  # any other error means that IPv6 is disabled
    return True


def _is_private_directory(path: Path) -> bool:
    try:
        status = path.lstat()
    except OSError:
        return False
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o077


def _is_locked(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False
