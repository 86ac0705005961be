"""Start-up, status, backups and end-to-end streaming. The client, the services and Redis share the host's cores."""

import math
import os
import signal
import subprocess
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection

import numpy as np
import orjson
import psutil
import pytest
import redis

from radioscape.client import Client
from radioscape.spectrum.imaging.geometry import select_geometry
from radioscape.spectrum.imaging.windows import MARGIN_COLUMNS, WINDOW_COLUMNS
from radioscape.spectrum.recording import Block, Recording, from_samples
from radioscape_services.backup.archive import MODEL_KEYS, SENSOR_PREFIXES, BackupReader, BackupScope
from radioscape_services.backup.restore import restore_backup
from radioscape_services.backup.snapshot import save_backup
from radioscape_services.runtime.settings import Settings
from radioscape_services.runtime.store import connect_redis
from radioscape_services.server.private_redis import start_private_redis
from radioscape_services.storage.spectrum import PREFIX, SpectrumStore
from tools.benchmarks.signals import CENTER_HZ, classify_with_torch, simulate_busy_band
from tools.benchmarks.timing import CpuMeter, feature, measure_time_s, target
from tools.testing.commands import list_commands
from tools.testing.measurement import run_command
from tools.testing.processes import (
    LIVE_RESULT_WAITERS,
    RADIOSCAPE,
    DemoProcess,
    Platform,
    build_environment,
    wait_until,
)

RADIO_RATE_HZ = 56e6
WINDOW_SAMPLES = (WINDOW_COLUMNS - 2 * MARGIN_COLUMNS) * select_geometry(RADIO_RATE_HZ).column_samples
POLL_INTERVALS_S = {"detail": 0.04, "overview": 0.25}  # as in the console's spectrum page


def build_radio_recording(duration_s):
    iq_samples = simulate_busy_band(sample_rate_hz=RADIO_RATE_HZ)
    starts = range(0, round(duration_s * RADIO_RATE_HZ), len(iq_samples))
    blocks = [Block(iq_samples, start, CENTER_HZ) for start in starts]
    return Recording("radio", RADIO_RATE_HZ, len(blocks) * len(iq_samples), blocks.__iter__)


def wait_for_empty_queues(client):
    wait_until(lambda: not any(queue.size_bytes for queue in client.status().queues))


@contextmanager
def start_up_command(data_directory):
    """Run `radioscape up`, and yield a client and the process."""
    command = [RADIOSCAPE, "up", "--port", "0", "--http-port", "0", "--data-dir", data_directory]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=build_environment()) as process:
        try:
            with Client(process.stdout.readline().split()[1]) as client:
                yield client, process
        finally:
            process.terminate()
            process.communicate()


@pytest.fixture
def up_command(tmp_path):
    """Return a client of a warmed-up `radioscape up`, and the PIDs by name."""
    with start_up_command(tmp_path) as (client, process):
        children = psutil.Process(process.pid).children(recursive=True)
        redis_pid = next(child.pid for child in children if "-server" in child.name())
        client.stream(build_radio_recording(0.2), "warm-up")
        wait_for_empty_queues(client)
        yield client, {"client": os.getpid(), "services": process.pid, "redis": redis_pid}


@pytest.fixture
def two_classifiers(tmp_path):
    """Return a client of two classifier processes, one of which also runs ingest, and the PIDs by name."""
    with Platform(tmp_path, "--rdbcompression", "no") as platform:
        combined_service = platform.serve("ingest", "classifier")
        classifier = platform.serve("classifier")
        pids = {"combined": combined_service.process.pid, "classifier": classifier.process.pid}
        yield platform.client(combined_service), {"client": os.getpid(), "redis": platform.redis.process.pid, **pids}


@feature("sensors", 1, 25, rpcs="PlatformService/GetStatus")
def test_get_status(compare, server, rng, size):
    client = server.client
    noise = rng.integers(-100, 100, (2000, 2), "int16")
    for index in range(len(client.status().sensors), size):
        client.stream(from_samples(noise, 20e6, 2437e6), f"sensor-{index}")
    wait_for_empty_queues(client)
    compare(grpc=client.status, command=["status", "--server", server.service.address])


@feature("messages", 1, 2, rpcs="PlatformService/ListDeadLetters")
def test_list_dead_letters(compare, server, size):
    client = server.client
    queue = SpectrumStore(server.platform.redis.client, Settings()).recorded_queue
    for _ in range(len(client.dead_letters()), size):
        queue.put_in_transaction(queue.store, b"\xff" * 100_000)
    wait_until(lambda: len(client.dead_letters()) == size)
    compare(grpc=client.dead_letters, command=["status", "--dead-letters", "--server", server.service.address])


@feature("mb_stored", 1, 10)
def test_start_call_and_stop(compare, tmp_path, rng, size):
    with start_private_redis(tmp_path) as url, redis.Redis.from_url(url, protocol=2) as store:
        for index in range(size):
            store.set(f"file:{index}", rng.bytes(10**6))

    def start_call_and_stop():
        with start_up_command(tmp_path) as (client, _):
            client.status()

    compare(library=start_call_and_stop)


@pytest.fixture
def contents(tmp_path, rng, size):
    """Return a Redis in `tmp_path` with `size` minutes of occupancy, and 3 kB of models per minute."""
    with start_private_redis(tmp_path) as url, connect_redis(Settings(redis_url=url)) as store:
        pipeline = store.pipeline(transaction=False).set(MODEL_KEYS[0], "{}")
        for index in range(10):
            pipeline.hset(MODEL_KEYS[1], f"model@{index}", rng.bytes(300 * size))
        fields = ["observed", *(f"{kind}:{channel}:wifi" for kind in ("bursts", "busy") for channel in (1, 6, 11))]
        for minute, values in enumerate(rng.integers(10**6, size=(size, len(fields))).tolist()):
            key = f"{SENSOR_PREFIXES[1]}roof:{minute}"
            pipeline.hset(key, mapping=dict(zip(fields, values, strict=True))).expire(key, 86_400)
        pipeline.execute()
        yield BackupScope(store, Settings(redis_url=url))


def write_backup(contents, path):
    with path.open("wb") as file:
        save_backup(contents, file)


@feature("minutes", 10, 1440)
def test_backup(compare, tmp_path, contents):
    path = tmp_path / "backup.zip"
    compare(library=lambda: write_backup(contents, path), command=["backup", path, "--data-dir", tmp_path])


@feature("minutes", 10, 1440)
def test_restore(compare, tmp_path, contents):
    path = tmp_path / "backup.zip"
    write_backup(contents, path)

    def restore_from_file():
        with path.open("rb") as file:
            restore_backup(contents, BackupReader(file), may_replace=True)

    compare(library=restore_from_file, command=["restore", path, "--replace", "--data-dir", tmp_path])


@target
def test_help_time(record, dry_run):
    paths = [tuple(name.split()) for name, _ in list_commands()][: 2 if dry_run else None]
    times_s = {path: min(run_command([*path, "--help"]).wall_s for _ in range(2)) for path in paths}
    slowest = max(times_s, key=times_s.get)
    record("_".join(["radioscape", *slowest, "help_s"]), times_s[slowest], maximum=0.3)


@target
def test_up_startup_time(record, tmp_path, dry_run):
    for index in range(1 if dry_run else 3):  # the first start may include JIT compilation
        start_time = time.monotonic()
        with start_up_command(tmp_path / str(index)):
            startup_s = time.monotonic() - start_time
    record("startup_s", startup_s, maximum=5)


def stream_and_watch(client, recording, **options):
    """Stream until the last sightings arrive. Return each window's latency from its end, and the gap count."""
    responses = client.watch(include_quiet=True)
    latencies_s = []
    gap_count = 0
    remaining_samples = recording.sample_count
    next(responses)
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(client.stream, recording, "radio", **options)
        while remaining_samples and not (future.done() and future.exception()):
            for sightings in next(responses).sightings:
                sample_count = sightings.end_sample - sightings.start_sample
                age_s = time.time() - sightings.start_time.ToNanoseconds() / 1e9
                window_count = max(round(sample_count / WINDOW_SAMPLES), 1)
                window_s = sample_count / window_count / RADIO_RATE_HZ
                latencies_s += [age_s - (index + 1) * window_s for index in range(window_count)]
                gap_count += bool(sightings.gap)
                remaining_samples -= sample_count
        future.result()
    return latencies_s, gap_count


@target
@pytest.mark.parametrize(
    ("deployment", "payload"),
    [("two_classifiers", "spectrograms"), ("up_command", "spectrograms"), ("up_command", "raw_iq")],
)
def test_stream_throughput(request, record, dry_run, deployment, payload):
    """The fastest of four runs. Spectrograms must reach 400 MS/s, or four times PyTorch on one core if that is less."""
    client, pids = request.getfixturevalue(deployment)
    is_raw = payload == "raw_iq"
    runs = []
    torch_times_s = []
    recording = build_radio_recording(0.2 if dry_run else 10 if is_raw else 20)
    iq_samples = simulate_busy_band()
    for _ in range(1 if dry_run else 4):
        meter = CpuMeter(**pids)
        runs.append((measure_time_s(lambda: stream_and_watch(client, recording, raw=is_raw)), meter.read_cpu_s()))
        torch_times_s += [measure_time_s(partial(classify_with_torch, iq_samples), time.process_time) for _ in range(2)]
    wall_s, cpu_times_s = min(runs, key=lambda run: run[0])
    torch_rate = len(iq_samples) / min(torch_times_s) / 1e6
    min_rate = 150 if is_raw else min(400, round(4 * torch_rate))
    record("megasamples_per_s", recording.sample_count / wall_s / 1e6, minimum=min_rate)
    record("torch_megasamples_per_s", torch_rate)
    for name, cpu_s in cpu_times_s.items():
        record(f"{name}_cpu_s_per_gigasample", 1e9 * cpu_s / recording.sample_count)


@target
def test_classify_rpc_throughput(record, up_command, dry_run):
    client = up_command[0]
    recording = build_radio_recording(0.2 if dry_run else 10)
    record("megasamples_per_s", recording.sample_count / measure_time_s(lambda: client.classify(recording)) / 1e6)


@target
def test_live_radio(record, up_command, dry_run):
    client, pids = up_command
    recording = build_radio_recording(0.4 if dry_run else 30)
    meter = CpuMeter(**pids)
    latencies_s, gap_count = stream_and_watch(client, recording, live=True, paced=True)
    meter.record_cores(record, maximum=0.5)
    record("gap_count", gap_count, maximum=0)
    record("p99_latency_ms", 1e3 * np.percentile(latencies_s, 99), maximum=50)
    record("median_latency_ms", 1e3 * np.median(latencies_s))


@target
def test_classifier_replica_scaling(record, tmp_path, dry_run):
    """The queue is filled while the classifiers are stopped, so that inference is the bottleneck."""
    recording = build_radio_recording(0.2 if dry_run else 20)
    rates_by_replica_count = {1: [], 2: []}
    with Platform(tmp_path, "--appendonly", "no") as platform:  # rewriting the log would take a core
        client = platform.client(platform.serve("ingest", recorded_queue_mb=1000))
        classifiers = [platform.serve("classifier", reclaim_s=600, stall_s=600).process for _ in range(2)]
        for replica_count in (1, 2) * (1 if dry_run else 3):
            for process in classifiers:
                process.send_signal(signal.SIGSTOP)
            time.sleep(0.7)  # blocking reads time out, so that no message is delivered to a stopped process
            client.stream(recording, "radio")
            start_time = time.monotonic()
            meter = CpuMeter(redis=platform.redis.process.pid)
            for process in classifiers[:replica_count]:
                process.send_signal(signal.SIGCONT)
            wait_until(lambda: not platform.redis.client.xlen(PREFIX + "images-recorded"))
            wall_s = time.monotonic() - start_time
            rates_by_replica_count[replica_count].append(recording.sample_count / wall_s / 1e6)
        record("redis_cores", meter.read_cpu_s()["redis"] / wall_s)
    record("one_replica_megasamples_per_s", np.median(rates_by_replica_count[1]))
    record(
        "two_replica_speedup", np.median(rates_by_replica_count[2]) / np.median(rates_by_replica_count[1]), minimum=1.7
    )


def poll_waterfall(port, view, duration_s):
    """Poll as the console's page does. Return the count of new frames and the bytes received, with headers."""
    frame_count = 0
    size_bytes = 0
    version = ""
    deadline = time.monotonic() + duration_s
    with closing(HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        while (start_time := time.monotonic()) < deadline:
            connection.request("GET", f"/api/spectrum/{view}?sensor=radio&after={version}", None, {"X-Radioscape": "1"})
            response = connection.getresponse()
            body = response.read()
            size_bytes += len(body) + len(str(response.headers))
            if response.status == 200:
                frame_count += 1
                version = orjson.loads(zlib.decompress(body).partition(b"\n")[0])["version"]
            time.sleep(max(start_time + POLL_INTERVALS_S[view] - time.monotonic(), 0))
    return frame_count, size_bytes


@target
def test_console_waterfall(record, tmp_path, dry_run):
    warm_up_s = 1 if dry_run else 20  # until the overview reaches its full size
    duration_s = 1 if dry_run else 10
    recording = build_radio_recording(warm_up_s + duration_s + 1)
    with Platform(tmp_path) as platform, ThreadPoolExecutor(3) as pool:
        ingest = platform.serve("ingest")
        classifier = platform.serve("classifier")
        console = platform.serve("console", console_server=classifier.address)
        future = pool.submit(platform.client(ingest).stream, recording, "radio", live=True, paced=True)
        poll_waterfall(console.http_port, "overview", warm_up_s)
        meter = CpuMeter(
            classifier=classifier.process.pid, console=console.process.pid, redis=platform.redis.process.pid
        )
        detail, overview = pool.map(lambda view: poll_waterfall(console.http_port, view, duration_s), POLL_INTERVALS_S)
        meter.record_cores(record)
        future.result()
    record("frames_per_s", detail[0] / duration_s, minimum=20)
    record("mb_per_s", (detail[1] + overview[1]) / duration_s / 1e6, maximum=1)


@target
def test_demo_startup_and_load(record, tmp_path, dry_run):
    """The demo runs with an empty JIT cache, and then with the cache that this filled."""
    variables = dict(os.environ) if dry_run else os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    for cache_state in ("warm",) if dry_run else ("cold", "warm"):
        directory = tmp_path / cache_state
        start_time = time.monotonic()
        directory.mkdir()
        with DemoProcess(directory, variables, "--port", "0", "--http-port", "0") as demo, demo.connect() as client:
            ready_s = time.monotonic() - start_time
            with ThreadPoolExecutor(len(LIVE_RESULT_WAITERS)) as pool:
                waits_s = list(
                    pool.map(measure_time_s, [partial(wait, client) for wait in LIVE_RESULT_WAITERS.values()])
                )
            record(f"{cache_state}_ready_s", ready_s)
            record(f"{cache_state}_first_data_s", ready_s + min(waits_s), maximum=15)
            record(
                f"{cache_state}_all_data_s", ready_s + max(waits_s), maximum=15 if cache_state == "warm" else math.inf
            )
            if cache_state == "warm":
                time.sleep(0 if dry_run else 2)  # start-up work ends
                meter = CpuMeter(**{str(pid): pid for pid in demo.list_process_ids()})
                duration_s = 0.1 if dry_run else 10
                time.sleep(duration_s)
                record("total_cores", sum(meter.read_cpu_s().values()) / duration_s, maximum=1)
            demo.process.terminate()
            demo.process.wait()
