"""Every acknowledged sample is classified exactly once, even if processes are killed during a stream."""

import shutil
import signal
import threading
import time
from datetime import UTC, timedelta

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from radioscape.client import connection
from radioscape.spectrum.classifier import classify
from radioscape.v1.spectrum_pb2 import GAP_SET_ASIDE, GAP_SHED, Sightings, Source
from radioscape_services.server.replica import CallThreadPool
from radioscape_services.storage.spectrum import PREFIX
from tools.testing.processes import wait_until
from tools.testing.streams import (
    RATE_HZ,
    BackgroundCall,
    assert_covered_once,
    build_busy_recording,
    build_repeated_recording,
    collect_sightings,
)
from tools.testing.torchserve import start_torchserve


def is_serving(service):
    with grpc.insecure_channel(service.address) as channel:
        response = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=30)
    return response.status == response.SERVING


def get_queue_status(client, name):
    return next(queue for queue in client.status().queues if queue.name == name)


def assert_classified_completely(client, sensor, recording):
    wait_until(lambda: not get_queue_status(client, "images-recorded").size_bytes)
    all_sightings = collect_sightings(client, sensor, recording.sample_count)
    assert_covered_once(all_sightings, recording.sample_count)
    assert not any(sightings.gap for sightings in all_sightings)
    minutes = client.occupancy(sensor, end_time=all_sightings[-1].start_time.ToDatetime(UTC) + timedelta(seconds=1))
    assert sum(minute.observed_s for minute in minutes) == pytest.approx(recording.sample_count / RATE_HZ, abs=1e-3)
    burst_count = sum(row.bursts for minute in minutes for row in minute.channels)
    assert burst_count == sum(not burst.continued for sightings in all_sightings for burst in sightings.bursts) > 0


def test_streams_survive_sigkill_of_each_process(platform):
    """A spectrogram stream, an I/Q stream and a watch all stay open during the faults."""
    ingest, first, second = (platform.launch(name, reclaim_s=1) for name in ("ingest", "classifier", "classifier"))
    sender = platform.client(ingest.wait_until_ready())
    reader = platform.client(first.wait_until_ready(), second.wait_until_ready())
    reached_events = [threading.Event() for _ in range(4)]
    resume_events = [threading.Event() for _ in range(4)]

    def pause_stream(index):  # prevents the streams from ending before the last fault
        if index % 10 == 9:
            reached_events[index // 10].set()
            resume_events[index // 10].wait(120)

    recording = build_repeated_recording(45, pause_stream)
    watcher = BackgroundCall(collect_sightings, reader, "images", recording.sample_count)
    uploads = [BackgroundCall(sender.stream, recording, name, raw=name == "iq") for name in ("images", "iq")]

    def restart_process(process):
        process.kill()
        process.start()

    def kill_with_pending_message():
        def pause_if_message_pending():
            first.process.send_signal(signal.SIGSTOP)
            consumers = platform.redis.client.xinfo_consumers(PREFIX + "images-recorded", "workers")
            has_pending = any(consumer["pending"] and consumer["name"].startswith(name) for consumer in consumers)
            if not has_pending:
                first.process.send_signal(signal.SIGCONT)
            return has_pending

        wait_until(pause_if_message_pending)
        first.kill()

    name = first.read_events("serving")[0]["replica"].encode()
    faults = [kill_with_pending_message, lambda: restart_process(ingest), lambda: restart_process(platform.redis)]
    for stage, inject_fault in enumerate(faults):
        assert reached_events[stage].wait(120)
        ingested_count = ingest.read_metric("radioscape_samples_total", stage="ingested")
        resume_events[stage].set()
        wait_until(
            lambda ingested_count=ingested_count: (
                ingest.read_metric("radioscape_samples_total", stage="ingested") > ingested_count
            )
        )
        inject_fault()
    resume_events[3].set()
    assert [upload.result() for upload in uploads] == [recording.sample_count] * 2
    assert_covered_once(watcher.result(), recording.sample_count)
    assert_classified_completely(reader, "images", recording)
    assert_classified_completely(reader, "iq", recording)
    assert second.read_metric("radioscape_reclaimed_total") >= 1


def test_stream_fails_over_when_replica_drains(platform):
    replicas = [platform.launch("ingest", "classifier") for _ in range(2)]
    client = platform.client(*(replica.wait_until_ready() for replica in replicas))
    resume_event = threading.Event()
    recording = build_repeated_recording(20, lambda index: index == 5 and resume_event.wait(120))
    upload = BackgroundCall(client.stream, recording, "moved", raw=True)
    (draining_replica,) = wait_until(
        lambda: [replica for replica in replicas if replica.read_metric("radioscape_samples_total", stage="ingested")]
    )
    draining_replica.process.terminate()
    wait_until(lambda: draining_replica.read_events("draining"))
    resume_event.set()
    assert upload.result() == recording.sample_count
    assert draining_replica.process.wait(60) == 0
    assert_classified_completely(client, "moved", recording)
    assert len(client.status().replicas) == 1


def test_calls_fail_over_from_frozen_replica(platform, monkeypatch):
    for name, milliseconds in connection._FAILOVER_OPTIONS.items():
        if name.endswith(("time_ms", "timeout_ms")):
            monkeypatch.setitem(connection._FAILOVER_OPTIONS, name, milliseconds // 5)
    replicas = [platform.launch("scheduler") for _ in range(2)]
    client = platform.client(*(replica.wait_until_ready() for replica in replicas))
    wait_until(lambda: client.status() and replicas[0].read_metric("radioscape_calls_total", method="GetStatus"))
    replicas[0].process.send_signal(signal.SIGSTOP)
    assert all(client.status().replicas for _ in replicas)


def test_slow_ping_response_does_not_abort_calls_to_single_server(platform, monkeypatch):
    for name in connection._FAILOVER_OPTIONS:
        monkeypatch.setitem(connection._FAILOVER_OPTIONS, name, 100)
    server = platform.serve("scheduler")
    with connection.open_channel(server.address, False) as channel:
        health_watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        next(health_watch)
        server.process.send_signal(signal.SIGSTOP)
        time.sleep(1)
        server.process.send_signal(signal.SIGCONT)
        assert health_watch.is_active()


def test_streaming_only_client_retries_through_outage(platform, monkeypatch):
    monkeypatch.setattr(connection, "_INITIAL_CONNECT_TIMEOUT_S", 0)
    ingest = platform.serve("ingest")
    client = platform.client(ingest)
    client.stream(build_busy_recording(), "before")
    platform.redis.kill()
    upload = BackgroundCall(client.stream, build_busy_recording(), "during")
    wait_until(lambda: ingest.read_metric("radioscape_calls_total", code="UNAVAILABLE"))
    platform.redis.start()
    assert upload.result() == build_busy_recording().sample_count


def test_services_recover_after_redis_restarts_empty(platform):
    service = platform.serve("ingest", "classifier")
    client = platform.client(service)
    client.stream(build_busy_recording(), "before")
    collect_sightings(client, "before", build_busy_recording().sample_count)
    token = next(client.watch()).resume_token
    platform.redis.kill()
    wait_until(lambda: not is_serving(service))
    shutil.rmtree(platform.redis.directory / "appendonlydir")
    platform.redis.start()
    client.stream(build_busy_recording(), "after")
    assert_classified_completely(client, "after", build_busy_recording())
    assert next(client.watch(resume_token=token)).missed
    wait_until(lambda: is_serving(service))


def test_poison_message_is_dead_lettered_and_reported_as_gap(platform):
    service = platform.serve("ingest", "classifier", reclaim_s=0.1)
    client = platform.client(service)
    gap = Sightings(source=Source(sensor="poisoned", sample_rate_hz=RATE_HZ), end_sample=100)
    platform.redis.client.xadd(PREFIX + "images-live", {"payload": b"\xff", "stand_in": gap.SerializeToString()})
    client.stream(build_busy_recording(), "healthy")
    assert_classified_completely(client, "healthy", build_busy_recording())
    assert [sightings.gap for sightings in collect_sightings(client, "poisoned", 100)] == [GAP_SET_ASIDE]
    (dead_letter,) = client.dead_letters()
    assert (dead_letter.queue, dead_letter.payload) == ("images-live", b"\xff")
    assert "DecodeError" in dead_letter.cause
    assert get_queue_status(client, "images-live").dead_letters == 1
    wait_until(lambda: service.read_metric("radioscape_dead_letters_total") == 1)


def test_overload_sheds_live_stream_and_blocks_recorded_stream(platform):
    ingest = platform.serve("ingest", live_queue_mb=0.5, recorded_queue_mb=0.5)
    sender = platform.client(ingest)
    recording = build_repeated_recording(5)
    stored_counts = []
    assert sender.stream(recording, "radio", live=True) == recording.sample_count
    upload = BackgroundCall(sender.stream, recording, "file", progress=stored_counts.append)
    wait_until(lambda: get_queue_status(sender, "images-recorded").size_bytes >= 0.5e6)
    live_queue = get_queue_status(sender, "images-live")
    assert live_queue.shed > live_queue.unread > live_queue.pending == 0
    assert 0.3e6 < live_queue.size_bytes <= 0.5e6
    assert ingest.read_metric("radioscape_shed_total") == live_queue.shed
    wait_until(lambda: ingest.read_metric("radioscape_backlog_messages", queue="images-live") == live_queue.unread)
    assert ingest.read_metric("radioscape_backlog_age_seconds") > 0

    classifier = platform.launch("classifier")
    assert max(stored_counts) < recording.sample_count
    reader = platform.client(classifier.wait_until_ready())
    assert upload.result() == recording.sample_count
    assert_classified_completely(reader, "file", recording)
    all_sightings = collect_sightings(reader, "radio", recording.sample_count)
    assert_covered_once(all_sightings, recording.sample_count)
    assert [sightings.gap for sightings in all_sightings] == [GAP_SHED] * live_queue.shed + [0] * live_queue.unread


def test_torchserve_matches_local_sightings_and_outage_fails_health_check(platform):
    ingest = platform.launch("ingest")
    with start_torchserve() as (url, key_file):
        remote = platform.serve("classifier", torchserve_url=url, torchserve_key_file=key_file, reclaim_s=0.1)
        sender = platform.client(ingest.wait_until_ready())
        reader = platform.client(remote)
        sender.stream(build_busy_recording(), "remote", live=True)
        remote_sightings = collect_sightings(reader, "remote", build_busy_recording().sample_count)
        assert (
            reader.classify(build_busy_recording()).bursts.tobytes()
            == classify(build_busy_recording()).bursts.tobytes()
        )
    sender.stream(build_busy_recording(), "local", live=True)
    wait_until(lambda: not is_serving(remote))
    remote.kill()
    local_sightings = collect_sightings(
        platform.client(platform.serve("classifier", reclaim_s=0.1)), "local", build_busy_recording().sample_count
    )
    assert [list(sightings.bursts) for sightings in local_sightings] == [
        list(sightings.bursts) for sightings in remote_sightings
    ]
    assert not any(sightings.gap for sightings in local_sightings)


def test_call_is_queued_when_thread_creation_fails(monkeypatch):
    def fail_to_start(_):
        raise RuntimeError("can't start new thread")

    with CallThreadPool(4) as threads:
        resume_event = threading.Event()
        threads.submit(resume_event.wait, 10)
        monkeypatch.setattr(threading.Thread, "start", fail_to_start)
        second = threads.submit(lambda: "completed")
        resume_event.set()
        assert second.result(10) == "completed"
