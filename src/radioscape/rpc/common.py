"""Definitions that all APIs share: addresses, size limits, names, packed arrays and timestamps."""

import ipaddress
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from google.protobuf.timestamp_pb2 import Timestamp
from numpy.typing import NDArray

from radioscape.errors import InputError

MAX_MESSAGE_BYTES = 4 * 2**20  # gRPC's default, so that clients in other languages need no configuration
CHUNK_BYTES = 2**20
DEFAULT_PORT = 7650
_FILE_CHUNK_BYTES = 2**20


def encode_array(array: NDArray[Any], dtype: str) -> bytes:
    return np.asarray(array, dtype).tobytes()


def decode_array(data: bytes, dtype: str) -> NDArray[Any]:
    """Return `data` as a writable array, since numba compiles a separate specialization for read-only arrays."""
    item_bytes = np.dtype(dtype).itemsize
    if len(data) % item_bytes:
        raise InputError(f"the size of a packed array must be a multiple of {item_bytes} bytes, got {len(data)}")
    return np.frombuffer(data, dtype).copy()


def encode_timestamp(unix_ns: int) -> Timestamp:
    return Timestamp(seconds=unix_ns // 10**9, nanos=unix_ns % 10**9)


def decode_timestamp(timestamp: Timestamp) -> int:
    """Return `timestamp` as Unix time in nanoseconds."""
    if not (0 <= timestamp.seconds < 2**33 and 0 <= timestamp.nanos < 10**9):
        raise InputError(
            f"a timestamp must be in the years 1970 to 2240, got {timestamp.seconds} s and {timestamp.nanos} ns"
        )
    return timestamp.seconds * 10**9 + timestamp.nanos


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def split_file(content: bytes) -> Iterator[bytes]:
    """Split `content` into chunks that each fit in a message."""
    return (content[start : start + _FILE_CHUNK_BYTES] for start in range(0, len(content), _FILE_CHUNK_BYTES))


def check_name(field: str, name: str) -> str:
    if not re.fullmatch(r"[\w.-]{1,64}", name):
        raise InputError(f"{field} must be 1 to 64 letters, digits, dots, dashes and underscores, not {name[:70]!r}")
    return name
