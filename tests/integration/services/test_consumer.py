"""Work queues, consumers and result streams, on a real Redis."""

import threading
from contextlib import contextmanager
from dataclasses import replace

import pytest

from radioscape.errors import UnavailableError
from radioscape_services.runtime.queues import CONSUMER_GROUP, MAX_DELIVERIES, Consumer, HandlerResult, WorkQueue
from radioscape_services.runtime.result_streams import ResultStream
from tools.testing.processes import wait_until


@pytest.fixture
def queue(platform):
    return WorkQueue(
        platform.redis.client, "work", ResultStream(platform.redis.client, "{test}:", "results", 100, 10**6), 25, True
    )


def put_entry(queue, payload, sender=""):
    return queue.put(payload, b"gap", ("{test}:guard", b""), [], sender)


def read_entry(queue, consumer="gone"):
    ((_, ((entry_id, fields),)),) = queue.store.xreadgroup(CONSUMER_GROUP, consumer, {queue.key: ">"}, 1)
    return queue.parse_entry(entry_id, fields)


def record_payload(payload):
    return HandlerResult([("RPUSH", "{test}:done", payload)], lambda: None)


def get_processed_payloads(queue):
    return queue.store.lrange("{test}:done", 0, -1)


@contextmanager
def run_consumer(queue, handler=record_payload):
    stop_event = threading.Event()
    consumer = Consumer("worker", [queue], handler, 0.05, stop_event)
    thread = threading.Thread(target=consumer.run)
    thread.start()
    try:
        yield consumer
    finally:
        stop_event.set()
        thread.join()


def test_duplicate_acknowledgement_executes_commands_once(queue):
    put_entry(queue, b"a")
    entry = read_entry(queue)
    assert [queue.acknowledge(entry, record_payload(b"a").commands) for _ in range(2)] == [True, False]
    assert (get_processed_payloads(queue), queue.get_size_bytes()) == ([b"a"], 0)


def test_put_is_rejected_if_guard_value_changed(queue):
    queue.store.set("{test}:guard", "moved on")
    assert put_entry(queue, b"a") is None
    assert queue.get_status().unread == 0


def test_consumer_reclaims_pending_entry_and_drops_trimmed_entry(queue):
    for payload in (b"trimmed", b"held"):
        put_entry(queue, payload)
        read_entry(queue)
    queue.store.xtrim(queue.key, 1, approximate=False)
    with run_consumer(queue):
        wait_until(
            lambda: get_processed_payloads(queue) and not queue.store.xpending(queue.key, CONSUMER_GROUP)["pending"]
        )
    assert (get_processed_payloads(queue), queue.get_status().size_bytes) == ([b"held"], 0)


def test_consumer_dead_letters_message_after_max_deliveries(queue):
    put_entry(queue, b"poison")
    entry = read_entry(queue)
    for index in range(MAX_DELIVERIES - 1):
        queue.store.xclaim(queue.key, CONSUMER_GROUP, f"gone-{index}", 0, [entry.id])
    with run_consumer(queue):
        (dead_letter,) = wait_until(lambda: list(queue.read_dead_letters()))
    assert (dead_letter.payload, get_processed_payloads(queue)) == (b"poison", [])


def test_backend_outage_reports_stall_without_dead_lettering(queue):
    attempts = []
    recovery_event = threading.Event()

    def handler(payload):
        attempts.append(payload)
        if not recovery_event.is_set():
            raise UnavailableError("the back end is down")
        return record_payload(payload)

    put_entry(queue, b"a")
    with run_consumer(queue, handler) as consumer:
        wait_until(lambda: len(attempts) > MAX_DELIVERIES + 1)
        assert "the back end is down" in consumer.describe_stall(stall_timeout_s=0.5)
        recovery_event.set()
        wait_until(lambda: get_processed_payloads(queue) == [b"a"] and not consumer.describe_stall(stall_timeout_s=0.5))
    assert queue.get_status().dead_letters == 0


def test_shedding_skips_in_flight_entries_and_backlog_counts_unread(queue):
    put_entry(queue, b"in hand...")
    entry = read_entry(queue)
    for index in range(5):
        put_entry(queue, b"number %d.." % index)
    status = queue.get_status()
    assert (status.pending, status.unread, status.shed, status.size_bytes) == (1, 1, 4, 20)
    assert queue.acknowledge(entry, [])
    assert read_entry(queue).payload == b"number 4.."


def test_shedding_drops_only_entries_of_largest_sender(queue):
    put_entry(queue, b"quiet", "quiet")
    for index in range(20):
        put_entry(queue, b"loud%d" % (index % 10), "loud")
    entries = [read_entry(queue) for _ in range(5)]
    assert [entry.payload for entry in entries] == [b"quiet", b"loud6", b"loud7", b"loud8", b"loud9"]
    assert all(queue.acknowledge(entry, []) for entry in entries[:2])
    assert queue.store.zrange(f"{queue.key}:senders", 0, -1, withscores=True) == [(b"loud", 15)]
    assert queue.store.zcard(f"{queue.key}:index") == 3


def test_shedding_finds_largest_sender_behind_many_small_entries(queue):
    queue.max_bytes = 1000
    for index in range(400):
        put_entry(queue, b"q", f"loud-{index % 8}")
    for _ in range(10):
        put_entry(queue, bytes(100), "loud")
    assert (queue.get_status().shed, queue.get_status().unread) == (4, 406)


def test_shedding_continues_after_external_trim(queue):
    for index in range(5):
        put_entry(queue, b"old %d" % index, "radio")
    queue.store.xtrim(queue.key, 2, approximate=False)
    put_entry(queue, b"new 0", "radio")
    assert [read_entry(queue).payload for _ in range(2)] == [b"old 4", b"new 0"]


def test_redis_out_of_memory_does_not_dead_letter_message(queue):
    attempts = []

    def handler(payload):
        attempts.append(payload)
        queue.store.set("{test}:result", payload)
        return record_payload(payload)

    put_entry(queue, b"a")
    queue.store.config_set("maxmemory", 1)
    with run_consumer(queue, handler):
        wait_until(lambda: len(attempts) > MAX_DELIVERIES or not queue.store.xlen(queue.key))
        queue.store.config_set("maxmemory", 0)
        wait_until(lambda: not queue.store.xlen(queue.key))
    assert get_processed_payloads(queue) == [b"a"]


def test_tail_reports_missed_entries_after_trim(platform):
    result_stream = ResultStream(platform.redis.client, "{test}:", "results", 100, 10**6)
    pages = result_stream.tail("")
    assert not next(pages).has_missed
    result_stream.store.execute_command(*result_stream.build_append_command(b"first"))
    assert not next(pages).has_missed
    for _ in range(400):
        result_stream.store.execute_command(*result_stream.build_append_command(b"more"))
    assert [next(pages).has_missed for _ in range(2)] == [True, False]


def test_result_stream_is_trimmed_to_max_bytes(platform):
    result_stream = ResultStream(platform.redis.client, "{test}:", "results", 1000, 5_000_000)
    for _ in range(100):
        result_stream.store.execute_command(*result_stream.build_append_command(bytes(10_000)))
    result_stream.trim()
    assert result_stream.store.xlen(result_stream.key) == 100
    replace(result_stream, max_bytes=300_000).trim()
    assert 15 < result_stream.store.xlen(result_stream.key) <= 31
