"""Work queues on Redis streams, and a consumer that tolerates crashed peers, poison messages and Redis restarts.

An entry is deleted atomically with the execution of its handler's commands, and only by the first consumer that
acknowledges it. So delivery is at least once, the commands run exactly once, and the backlog is the stream length.
"""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import redis

from radioscape.errors import UnavailableError
from radioscape.v1 import platform_pb2
from radioscape_services.runtime.result_streams import ResultStream
from radioscape_services.runtime.store import (
    Command,
    Redis,
    flatten_commands,
    get_redis_time_ms,
    is_outage,
    load_script,
    parse_entry_id,
)
from radioscape_services.runtime.telemetry import DEAD_LETTERS, RECLAIMED, SHED, WORK_SECONDS, log

CONSUMER_GROUP = "workers"
MAX_DELIVERIES = 4
_MAX_DEAD_LETTERS = 20
_PRIORITY_POLL_COUNT = 32  # polls of only the highest-priority queue after each read from another queue
_BLOCK_MS = 500
_RETRY_DELAY_S = 0.2
_IDLE_CONSUMER_TTL_MS = 600_000

_thread_state = threading.local()


@dataclass(frozen=True)
class QueueEntry:
    queue: "WorkQueue"
    id: bytes
    payload: bytes
    sender: bytes


class WorkQueue:
    """A bounded queue. Above `max_bytes`, producers should wait.

    With `may_shed`, the queue instead sheds the oldest unread entries of the sender with the most bytes.
    """

    def __init__(self, store: Redis, name: str, output: ResultStream, max_bytes: int, may_shed: bool) -> None:
        self.store = store
        self.name = name
        self.max_bytes = max_bytes
        self.may_shed = may_shed
        self.key = output.prefix + name
        self._counts_key = f"{self.key}:counts"
        self._dead_letters_key = f"{self.key}:dead"
        self._sender_keys = f"{self.key}:senders", f"{self.key}:index"
        self._output = output
        self._script = load_script(store, "queues.lua")
        self._shed_counter = SHED.labels(name)
        self._dead_letter_counter = DEAD_LETTERS.labels(name)

    def put(
        self,
        payload: bytes,
        gap_payload: bytes,
        guard: tuple[str, bytes],
        commands: Iterable[Command],
        sender: str = "",
    ) -> int | None:
        """Enqueue `payload`, execute `commands`, and return the queue size in bytes.

        `guard` is a key and its expected value: if the key has another value, nothing is written and None is returned.
        `gap_payload` is appended to the output stream if the entry is shed or dead-lettered.
        """
        guard_key, expected_value = guard
        shed_arguments = (self.max_bytes, sender) if self.may_shed else (0, "")
        size_bytes, shed_count = self._run_script(
            "put", payload, gap_payload, expected_value, *shed_arguments, *flatten_commands(commands), guard=guard_key
        )
        self._shed_counter.inc(shed_count)
        return None if size_bytes < 0 else int(size_bytes)

    def put_in_transaction(self, transaction: Redis, payload: bytes) -> None:
        """Enqueue `payload`, with no gap payload, as part of `transaction`."""
        self._run_script("put", payload, b"", b"", 0, "", guard=f"{self.key}:unguarded", transaction=transaction)

    def parse_entry(self, entry_id: bytes, fields: dict[bytes, bytes]) -> QueueEntry:
        return QueueEntry(self, entry_id, fields.get(b"payload", b""), fields.get(b"sender", b""))

    def acknowledge(self, entry: QueueEntry, commands: Iterable[Command]) -> bool:
        """Delete `entry` and execute `commands`. Return False, and do neither, if it was already acknowledged."""
        arguments = entry.id, len(entry.payload), entry.sender, *flatten_commands(commands)
        return bool(self._run_script("acknowledge", *arguments))

    def dead_letter(self, entry_id: bytes, reason: str) -> None:
        self._dead_letter_counter.inc(self._run_script("dead_letter", entry_id, reason[:500], _MAX_DEAD_LETTERS))

    def create_group(self) -> None:
        with suppress(redis.ResponseError):  # the group exists; the next read reports any other error
            self.store.xgroup_create(self.key, CONSUMER_GROUP, "0", mkstream=True)

    def get_size_bytes(self) -> int:
        size_bytes, length = self.store.pipeline(False).hget(self._counts_key, "bytes").xlen(self.key).execute()
        return int(size_bytes or 0) if length else 0

    def get_status(self) -> platform_pb2.Queue:
        pipeline = self.store.pipeline().hgetall(self._counts_key).xlen(self.key).xpending(self.key, CONSUMER_GROUP)
        counts, length, pending, oldest_entries = pipeline.xrange(self.key, count=1).execute(raise_on_error=False)
        pending_count = 0 if isinstance(pending, redis.ResponseError) else min(pending["pending"], length)
        return platform_pb2.Queue(
            name=self.name,
            unread=length - pending_count,
            pending=pending_count,
            size_bytes=int(counts.get(b"bytes", 0)) if length else 0,
            oldest_s=max(get_redis_time_ms(self.store) - parse_entry_id(oldest_entries[0][0]), 0) / 1000
            if oldest_entries
            else 0,
            shed=int(counts.get(b"shed", 0)),
            dead_letters=int(counts.get(b"dead", 0)),
        )

    def read_dead_letters(self) -> Iterator[platform_pb2.ListDeadLettersResponse]:
        for entry_id, fields in self.store.xrange(self._dead_letters_key):
            dead_letter = platform_pb2.ListDeadLettersResponse(queue=self.name, payload=fields[b"payload"])
            dead_letter.cause = fields[b"cause"].decode()
            dead_letter.time.FromMilliseconds(parse_entry_id(entry_id))
            yield dead_letter

    def _run_script(self, action: str, *arguments: object, guard: str | None = None, transaction: Redis = None) -> Any:
        keys = [
            self.key,
            self._counts_key,
            *self._sender_keys,
            self._dead_letters_key,
            self._output.key,
            guard or self.key,
        ]
        return self._script(keys, [action, CONSUMER_GROUP, self._output.max_entries, *arguments], transaction)


@dataclass(frozen=True)
class HandlerResult:
    commands: Sequence[Command]
    on_committed: Callable[[], None]  # for metrics: called only if this delivery's commands were executed


def send_heartbeat() -> None:
    """Record progress. A long-running handler calls this every few seconds to retain its entry and pass liveness."""
    _thread_state.record_progress()


class Consumer:
    """A worker that passes the entries of `queues`, listed in priority order, to `handler`.

    `handler` raises UnavailableError for a failure that the message did not cause. `on_dead_letter` is called with the
    payload and the reason just before an entry is dead-lettered.
    """

    def __init__(
        self,
        name: str,
        queues: Sequence[WorkQueue],
        handler: Callable[[bytes], HandlerResult],
        reclaim_s: float,
        stop_event: threading.Event,
        on_dead_letter: Callable[[bytes, str], None] | None = None,
    ) -> None:
        self._name = name
        self._queues = {queue.key.encode(): queue for queue in queues}
        self._handler = handler
        self._store = queues[0].store
        self._reclaim_ms = max(round(1000 * reclaim_s), 1)
        self._stop_event = stop_event
        self._on_dead_letter = on_dead_letter
        self._last_progress_s = time.monotonic()
        self._last_backoff_s = self._last_progress_s
        self._last_error = ""
        self._in_flight: tuple[QueueEntry, int, float] | None = None  # entry, delivery count, attempt start time

    def renew_claim(self, max_stall_s: float) -> None:
        """Reset the in-flight entry's idle time, so that it is not reclaimed. Call this often, from another thread."""
        if (in_flight := self._in_flight) is None:
            return
        entry, delivery_count, start_time_s = in_flight
        now_s = time.monotonic()
        if now_s - start_time_s > 0.5 and now_s - max(start_time_s, self._last_progress_s) < max_stall_s:
            self._claim(entry, delivery_count)

    def _claim(self, entry: QueueEntry, delivery_count: int, idle_ms: int = 0) -> None:
        self._store.xclaim(
            entry.queue.key, CONSUMER_GROUP, self._name, 0, [entry.id], idle_ms, retrycount=delivery_count, justid=True
        )

    def describe_stall(self, stall_timeout_s: float) -> str:
        idle_s = time.monotonic() - self._last_progress_s
        if idle_s > stall_timeout_s:
            return f"a worker has been stalled for {idle_s:.0f} s. {self._last_error}".strip()
        return ""

    def is_stuck(self, stall_timeout_s: float) -> bool:
        """Return whether the consumer has neither progressed nor backed off from an outage for `stall_timeout_s`."""
        return time.monotonic() - max(self._last_progress_s, self._last_backoff_s) > stall_timeout_s

    def run(self) -> None:
        keys = list(self._queues)
        reclaim_due_s = 0.0
        priority_polls_left = 0
        _thread_state.record_progress = self._record_progress
        while not self._stop_event.is_set():
            try:
                if time.monotonic() >= reclaim_due_s:
                    for queue in self._queues.values():
                        self._reclaim(queue)
                    reclaim_due_s = time.monotonic() + min(1, self._reclaim_ms / 2000)
                polled_keys, block_ms = (keys[:1], None) if priority_polls_left else (keys, _BLOCK_MS)
                streams = self._store.xreadgroup(
                    CONSUMER_GROUP, self._name, dict.fromkeys(polled_keys, ">"), 1, block_ms
                )
                for key, entries in streams:
                    for entry_id, fields in entries:
                        self._process_entry(self._queues[key].parse_entry(entry_id, fields), 1)
                if not streams:
                    priority_polls_left = 0
                elif streams[-1][0] != keys[0]:  # a lower-priority queue was served
                    priority_polls_left = _PRIORITY_POLL_COUNT
                else:
                    priority_polls_left = max(priority_polls_left - 1, 0)
                self._record_progress()
            except redis.RedisError as error:
                self._recover(error)

    def _recover(self, error: redis.RedisError) -> None:
        if isinstance(error, redis.ResponseError) and str(error).startswith(("NOGROUP", "UNBLOCKED")):
            try:
                for queue in self._queues.values():
                    queue.create_group()
            except redis.RedisError as retry_error:
                error = retry_error
            else:
                self._stop_event.wait(0.01)
                return
        self._back_off(error)

    def _back_off(self, error: Exception) -> None:
        if self._last_error != str(error):
            log.warning("waiting", consumer=self._name, cause=str(error))
        self._last_error = str(error)
        self._last_backoff_s = time.monotonic()
        self._stop_event.wait(_RETRY_DELAY_S)

    def _record_progress(self) -> None:
        self._last_progress_s = time.monotonic()
        self._last_error = ""

    def _reclaim(self, queue: WorkQueue) -> None:
        """Claim and process the idle entries of `queue`, one at a time, so that a crash counts against only one."""
        for pending_entry in self._store.xpending_range(queue.key, CONSUMER_GROUP, "-", "+", 32, idle=self._reclaim_ms):
            entry_id = pending_entry["message_id"]
            delivery_count = pending_entry["times_delivered"]
            if self._stop_event.is_set():
                return
            for _, fields in self._store.xclaim(queue.key, CONSUMER_GROUP, self._name, self._reclaim_ms, [entry_id]):
                entry = queue.parse_entry(entry_id, fields or {})
                if not fields:  # it was trimmed while pending
                    self._store.xack(queue.key, CONSUMER_GROUP, entry_id)
                elif delivery_count >= MAX_DELIVERIES:
                    self._dead_letter(entry, f"its consumer crashed or hung in each of {delivery_count} deliveries")
                else:
                    RECLAIMED.labels(queue.name).inc()
                    self._process_entry(entry, delivery_count + 1)
        for consumer_info in self._store.xinfo_consumers(queue.key, CONSUMER_GROUP):
            if consumer_info["idle"] > _IDLE_CONSUMER_TTL_MS and not consumer_info["pending"]:
                self._store.xgroup_delconsumer(queue.key, CONSUMER_GROUP, consumer_info["name"])

    def _process_entry(self, entry: QueueEntry, delivery_count: int) -> None:
        result = None
        start_time_s = time.monotonic()
        while True:
            self._in_flight = entry, delivery_count, time.monotonic()
            try:
                result = result or self._handler(entry.payload)
                if entry.queue.acknowledge(entry, result.commands):
                    result.on_committed()
                WORK_SECONDS.labels(entry.queue.name).observe(time.monotonic() - start_time_s)
                return self._record_progress()
            except (UnavailableError, redis.RedisError) as error:
                if isinstance(error, redis.RedisError) and not is_outage(error):
                    raise
                self._back_off(error)  # an outage does not count against the entry
                with suppress(redis.RedisError):
                    if self._stop_event.is_set():
                        self._claim(entry, delivery_count - 1, self._reclaim_ms)
                    else:
                        self._claim(entry, delivery_count)
                if self._stop_event.is_set():
                    return None
            except Exception as error:  # retried immediately, since a waiting entry uses queue capacity
                delivery_count += 1
                if delivery_count > MAX_DELIVERIES:
                    log.exception("work failed", queue=entry.queue.name, entry=entry.id.decode())
                    return self._dead_letter(entry, f"{type(error).__name__}: {error}")
            finally:
                self._in_flight = None

    def _dead_letter(self, entry: QueueEntry, reason: str) -> None:
        log.error("set aside", queue=entry.queue.name, entry=entry.id.decode(), cause=reason)
        if self._on_dead_letter:
            self._on_dead_letter(entry.payload, reason)
        entry.queue.dead_letter(entry.id, reason)
