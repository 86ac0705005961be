"""Capped Redis streams of results, which subscribers read independently, and their batching into `Watch` responses."""

import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import grpc

from radioscape.errors import InputError
from radioscape.rpc.common import CHUNK_BYTES
from radioscape_services.runtime.interceptors import raise_if_draining
from radioscape_services.runtime.store import Command, Redis, load_script

HEARTBEAT_S = 2.0
_BLOCK_MS = 1000  # well below the socket timeout
_PAGE_ENTRIES = 64
_START_TOKEN = "0-0"
_MAX_TRIM_CALLS = 64  # each measures 4 MiB of new entries; the bound keeps the health loop responsive

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class ResultPage:
    entries: list[tuple[str, dict[bytes, bytes]]]  # each with the token that resumes after it
    token: str
    has_missed: bool


@dataclass(frozen=True)
class ResultStream:
    store: Redis
    prefix: str  # a hash tag, shared by all the keys that change together with this one
    name: str
    max_entries: int
    max_bytes: int

    @property
    def key(self) -> str:
        return self.prefix + self.name

    def build_append_command(self, payload: bytes) -> Command:
        return "XADD", self.key, "MAXLEN", "~", self.max_entries, "*", "payload", payload

    def trim(self) -> None:
        """Trim to `max_entries` and `max_bytes`, as entry sizes vary 1000-fold. This write also detects a full disk."""
        self.store.xtrim(self.key, self.max_entries)
        for _ in range(_MAX_TRIM_CALLS):
            if not self._trim_script([self.key, f"{self.key}:sizes"], [self.max_bytes, self.max_entries]):
                return

    def tail(self, token: str) -> Iterator[ResultPage]:
        """Yield an empty page, then at least one a second. An empty `token` starts now, and "0" at the oldest entry."""
        if not re.fullmatch(r"(0|[0-9]{1,19}-[0-9]{1,19})?", token):
            raise InputError(f"{token[:50]!r} is not a resume token")
        if not token:
            newest_entries = self.store.xrevrange(self.key, count=1)
            token = newest_entries[0][0].decode() if newest_entries else _START_TOKEN
        token = _START_TOKEN if token == "0" else token
        has_missed = self._is_trimmed(token)
        yield ResultPage([], token, has_missed)
        while True:
            streams = self.store.xread({self.key: token}, _PAGE_ENTRIES, _BLOCK_MS)
            entries = [(entry_id.decode(), fields) for entry_id, fields in streams[0][1]] if streams else []
            has_gap = len(entries) == _PAGE_ENTRIES and not has_missed and self._is_trimmed(token)
            token = entries[-1][0] if entries else token
            has_missed = has_missed and not entries
            yield ResultPage(entries, token, has_gap)

    @cached_property
    def _trim_script(self) -> Any:
        """The script that trims by size. It sums entry sizes itself, since some managed servers forbid MEMORY USAGE."""
        return load_script(self.store, "result_streams.lua")

    def _is_trimmed(self, token: str) -> bool:
        """Return whether the entry with the ID `token`, and possibly later ones, has been trimmed."""
        return token != _START_TOKEN and not self.store.xrange(self.key, token, token)


def generate_watch_responses(
    pages: Iterable[ResultPage],
    select_item: Callable[[dict[bytes, bytes]], _Item | None],
    stop_event: threading.Event,
    context: grpc.ServicerContext,
) -> Iterator[tuple[list[_Item], str, bool]]:
    """Yield (items, resume_token, has_missed) for each response. `select_item` returns None to skip an entry."""
    last_sent_s = -HEARTBEAT_S
    for page in pages:
        items: list[_Item] = []
        size_bytes = 0
        has_missed = page.has_missed
        for token, fields in page.entries:
            if (item := select_item(fields)) is not None:
                items.append(item)
                size_bytes += len(fields[b"payload"])
            if size_bytes > CHUNK_BYTES:
                yield items, token, has_missed
                items = []
                size_bytes = 0
                has_missed = False
        if items or has_missed or time.monotonic() - last_sent_s >= HEARTBEAT_S:
            last_sent_s = time.monotonic()
            yield items, page.token, has_missed
        raise_if_draining(stop_event)
        if not context.is_active():
            return
