"""The decorators that register limit cases, and the checks of their errors."""

import re
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field

import grpc
import pytest

from radioscape.client.connection import open_channel
from radioscape.errors import InputError

MIB = 2**20
COMMAND_CASES = []
SERVER_CASES = []


@dataclass(frozen=True)
class LimitCase:
    """An input beyond one limit.

    Attributes
    ----------
    prepare : callable
        Builds the input. See `command_case` and `server_case`.
    limit : float, str or None
        The number, in the message's unit, or the setting that the error message must name. None if it has neither.
    error : type or grpc.StatusCode
        The expected exception class or gRPC status.
    is_slow : bool
        Whether the case takes too much time or memory for `make test`.
    needs_dedicated_server : bool
        Whether the case exhausts a resource that later cases need.
    server_settings : dict
        The dedicated server's settings, where they differ from the defaults.
    """

    prepare: Callable
    limit: float | str | None
    error: type[Exception] | grpc.StatusCode = InputError
    is_slow: bool = False
    needs_dedicated_server: bool = False
    server_settings: dict = field(default_factory=dict)

    def __str__(self):
        return f"{self.prepare.__module__.rpartition('.')[2]}-{self.prepare.__name__.removeprefix('violate_')}"

    def check_message(self, message):
        """Assert that `message` names the limit, with or without thousands separators."""
        if isinstance(self.limit, str):
            assert self.limit in message, f"expected {self.limit} in {message[:500]!r}"
        elif self.limit is not None:
            numbers = [float(text.replace(",", "")) for text in re.findall(r"\d+(?:,\d{3})*(?:\.\d+)?", message)]
            assert self.limit in numbers, f"expected {self.limit} in {message[:500]!r}"

    def expect_error(self, send_request):
        """Assert that `send_request` raises the expected error, and that its message names the limit."""
        is_status = isinstance(self.error, grpc.StatusCode)
        with pytest.raises((grpc.RpcError, OSError) if is_status else self.error) as error_info:
            send_request()
        is_stub_error = isinstance(error_info.value, grpc.RpcError)
        if is_status:
            status = error_info.value.code() if is_stub_error else error_info.value.code
            assert status == self.error, f"expected {self.error}, got {status}: {error_info.value}"
        self.check_message(error_info.value.details() if is_stub_error else str(error_info.value))


def command_case(limit, **options):
    """Register a function that takes an empty directory and returns the arguments of a `radioscape` command."""
    return _register_in(COMMAND_CASES, limit, options)


def server_case(limit, error=InputError, **options):
    """Register a function that takes a `Server` and returns a function that sends the request."""
    return _register_in(SERVER_CASES, limit, options | {"error": error})


def _register_in(cases, limit, options):
    def register(prepare):
        cases.append(LimitCase(prepare, limit, **options))
        return prepare

    return register


def write_file(path, content=b"", size_bytes=None):
    """Write `content`, extended with a sparse hole to `size_bytes`, and return `path`."""
    with path.open("wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
        file.truncate(size_bytes)
    return path


def write_zip_member(archive, name, size_bytes, header=b"", fill=b" "):
    """Add a compressible member of `header` and more than `size_bytes` of `fill`."""
    with archive.open(name, "w") as member:
        member.writelines([header, *[fill * MIB] * (size_bytes // MIB + 1)])


def open_zip(file, mode="w"):
    return zipfile.ZipFile(file, mode, zipfile.ZIP_DEFLATED, compresslevel=1)


def open_raw_channel(server):
    """Return a channel without the client's validation and retries. It closes with the server."""
    return server.platform.enter_context(open_channel(server.service.address, False))
