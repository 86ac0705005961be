"""The spectrogram kernel, the classifier and the classifier's gRPC methods."""

import math
import threading
from collections import deque
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from uuid import uuid4

import numpy as np
import onnx
import pandas as pd
import pytest
from scipy.signal import spectrogram

from radioscape.spectrum.classifier import classify
from radioscape.spectrum.imaging.geometry import select_geometry
from radioscape.spectrum.imaging.kernel import Cpu, get_host_cpu, power_image
from radioscape.spectrum.imaging.windows import WINDOW_COLUMNS, generate_windows
from radioscape.spectrum.models import METADATA_KEY, load_bundled_model
from radioscape.spectrum.occupancy import aggregate_by_channel
from radioscape.spectrum.recording import Block, Recording, from_samples
from radioscape.spectrum.simulator.impairments import Emission, generate_link, generate_receiver
from radioscape.spectrum.simulator.scenes import render_scene
from radioscape.spectrum.simulator.traffic import generate_packet, get_duration_s
from tools.benchmarks.signals import (
    CENTER_HZ,
    RATE_HZ,
    RAW_OPTIONS,
    classify_with_torch,
    compute_torch_spectrograms,
    generate_iq_samples,
    simulate_busy_band,
)
from tools.benchmarks.timing import cpu_timer, feature, measure_cpu_times_s, target
from tools.testing.measurement import run_command

# Each stream is watched before its sensor exists.
pytestmark = pytest.mark.filterwarnings("ignore::radioscape.errors.InputWarning")

STREAM_RPCS = "IngestService/StreamSpectrum ClassifierService/Watch"
KERNEL_CHUNK_SAMPLES = 512 * 1024 + 128
MIN_STFT_SPEEDUP_BY_LANES = {16: 5, 8: 2.5}  # over torch.stft, with AVX-512 and AVX2


def classify_samples(iq_samples, sample_rate_hz=RATE_HZ, center_hz=CENTER_HZ):
    return classify(from_samples(iq_samples, sample_rate_hz, center_hz), [load_bundled_model()])


def stream_and_wait(client, recording, sensor, **options):
    """Send `recording`, and return when the sightings of all its samples have arrived."""
    with closing(client.watch([sensor], include_quiet=True)) as responses:
        next(responses)  # confirms the subscription
        remaining_samples = client.stream(recording, sensor, **options)
        while remaining_samples > 0:
            remaining_samples -= sum(item.end_sample - item.start_sample for item in next(responses).sightings)


@pytest.fixture
def iq_samples(rng, size):
    return generate_iq_samples(rng, size)


@pytest.fixture
def recording(iq_samples):
    return from_samples(iq_samples, RATE_HZ, CENTER_HZ)


@pytest.fixture
def iq_path(iq_samples, tmp_path):
    iq_samples.tofile(tmp_path / "band.iq")
    return tmp_path / "band.iq"


@feature("ms", 10, 200, rpcs="ClassifierService/Classify")
def test_classify(compare, server, iq_samples, recording, iq_path):
    compare(
        library=lambda: classify_samples(iq_samples),
        command=["classify", "--json", *RAW_OPTIONS, iq_path],
        grpc=lambda: server.client.classify(recording),
        baseline=lambda: classify_with_torch(iq_samples),
    )


@feature("ms", 10, 200)
def test_compute_spectrograms(compare, iq_samples, recording):
    geometry = select_geometry(RATE_HZ)
    row_count = geometry.rows
    step = WINDOW_COLUMNS * geometry.column_samples
    options = {"nperseg": row_count, "noverlap": row_count // 2, "detrend": False, "return_onesided": False}

    def compute_with_scipy():
        for start in range(0, len(iq_samples), step):  # chunks are faster than one call
            samples = iq_samples[start : start + step + row_count // 2].astype(np.float32).view(np.complex64)[:, 0]
            frames = spectrogram(samples, RATE_HZ, "hann", **options)[2].T
            frames[: len(frames) // 8 * 8].reshape(-1, 8, row_count).mean(1)

    compare(library=lambda: deque(generate_windows(recording.blocks(), geometry), 0), baseline=compute_with_scipy)


@feature("bursts", 30, 50_000)
def test_occupancy_by_channel(compare, rng, size):
    """Time the occupancy summary. The baseline does not cluster bursts that have no channel."""
    bursts = rng.choice(classify_samples(generate_iq_samples(rng, 40)).bursts, size)
    duration_s = size / 1500
    bursts["start_s"] = np.sort(rng.uniform(0, duration_s, size))
    for field, deviation in {"low_hz": 1e5, "high_hz": 1e5, "power_dbfs": 1, "snr_db": 1}.items():
        bursts[field] += rng.normal(0, deviation, size)
    table = pd.DataFrame(bursts)

    def group_with_pandas():
        keys = [table.technology, table.channel.fillna(-1)]
        low_hz = table.low_hz
        high_hz = table.high_hz
        end_s = (table.start_s + table.duration_s).groupby(keys).cummax()
        busy_fraction = (end_s - np.fmax(table.start_s, end_s.groupby(keys).shift())) / duration_s
        groups = table.assign(center_hz=(low_hz + high_hz) / 2, width_hz=high_hz - low_hz, busy=busy_fraction).groupby(
            keys
        )
        return groups[["center_hz", "width_hz", "power_dbfs", "snr_db"]].median(), groups.size(), groups.busy.sum()

    compare(library=lambda: aggregate_by_channel(bursts, duration_s), baseline=group_with_pandas)


@feature("ms", 10, 200, rpcs=STREAM_RPCS, is_batch=True)
def test_stream_spectrograms(compare, server, iq_samples, recording, iq_path):
    """Time the streaming of spectrograms. The command does not wait for the sightings."""
    compare(
        library=lambda: classify_samples(iq_samples),
        command=["stream", iq_path, *RAW_OPTIONS, "--pace", "max", "--server", server.service.address],
        grpc=partial(stream_and_wait, server.client, recording, uuid4().hex),
    )


@feature("ms", 10, 200, rpcs=STREAM_RPCS)
def test_stream_raw_iq(compare, server, recording):
    compare(grpc=partial(stream_and_wait, server.client, recording, uuid4().hex, raw=True))


@feature("ms", 10, 200, rpcs="ClassifierService/WatchPictures")
def test_stream_with_waterfall(compare, server, recording):
    sensor = uuid4().hex
    frame_received = threading.Event()

    def watch_waterfall():
        for _ in server.client.watch_pictures(sensor):
            frame_received.set()

    threading.Thread(target=watch_waterfall, daemon=True).start()
    while not frame_received.wait(0.2):
        stream_and_wait(server.client, recording, sensor)
    compare(grpc=partial(stream_and_wait, server.client, recording, sensor))


@feature("minutes", 1, 60, rpcs="ClassifierService/GetOccupancy")
def test_get_occupancy(compare, server, rng, size):
    sensor = uuid4().hex
    iq_samples = generate_iq_samples(rng, 10)
    end_time = datetime.now(UTC)
    start_time = end_time - timedelta(minutes=size)
    blocks = [Block(iq_samples, round(60 * RATE_HZ) * minute, CENTER_HZ) for minute in range(size)]
    stream_and_wait(server.client, Recording("band", RATE_HZ, None, blocks.__iter__), sensor, start_time=start_time)
    compare(grpc=lambda: server.client.occupancy(sensor, start_time, end_time))


@feature("models", 1, 2, rpcs="ClassifierService/UploadModel,ListModels,ActivateModel,RollBackModel,DeleteModel")
def test_manage_models(compare, server, size):
    client = server.client
    graph = onnx.load_from_string(load_bundled_model().content)

    def manage_models():
        for _ in range(size):
            card = replace(load_bundled_model().card, name=uuid4().hex)  # a new name bypasses the server's cache
            onnx.helper.set_model_props(graph, {METADATA_KEY: card.to_json()})
            version = client.upload_model(graph.SerializeToString()).version
            client.list_models()
            client.activate_model(version)
            client.roll_back_model()
            client.delete_model(version)

    compare(grpc=manage_models)


@target
@cpu_timer
@pytest.mark.parametrize(("transform", "cpu_name"), [("stft", "host"), ("cwt", "host"), ("stft", "haswell")])
def test_kernel_speed(benchmark, record, transform, cpu_name):
    if cpu_name == "haswell" and get_host_cpu().lanes != 16:
        pytest.skip("the AVX2 kernel is measured separately only on an AVX-512 host")
    cpu = get_host_cpu() if cpu_name == "host" else Cpu(cpu_name, "", 8)
    iq_samples = simulate_busy_band()
    sample_count = len(iq_samples) // KERNEL_CHUNK_SAMPLES * KERNEL_CHUNK_SAMPLES
    chunks = iq_samples[:sample_count].reshape(-1, KERNEL_CHUNK_SAMPLES, 2)
    kernel_s, torch_s = measure_cpu_times_s(
        benchmark,
        lambda: deque((power_image(chunk, select_geometry(RATE_HZ, transform), cpu) for chunk in chunks), 0),
        lambda: deque(compute_torch_spectrograms(iq_samples[: sample_count + 256]), 0),
    )
    min_speedup = MIN_STFT_SPEEDUP_BY_LANES.get(cpu.lanes, -math.inf) if transform == "stft" else -math.inf
    record("megasamples_per_s", sample_count / kernel_s / 1e6)
    record("speedup_over_torch", torch_s / kernel_s, minimum=min_speedup)


@target
def test_kernel_portability(record):
    chunk = simulate_busy_band()[:KERNEL_CHUNK_SAMPLES]
    geometry = select_geometry(RATE_HZ)
    native, generic = (power_image(chunk, geometry, cpu) for cpu in (get_host_cpu(), Cpu("generic", "", 4)))
    record("max_relative_difference", abs(generic / native - 1).max(), maximum=1e-3)


@target
@cpu_timer
def test_classifier_speed(benchmark, record):
    iq_samples = simulate_busy_band()
    calls = partial(classify_samples, iq_samples), partial(classify_with_torch, iq_samples)
    classifier_s, torch_s = measure_cpu_times_s(benchmark, *calls)
    record("megasamples_per_s", len(iq_samples) / classifier_s / 1e6)
    record("speedup_over_torch", torch_s / classifier_s, minimum=4)


@target
@cpu_timer
@pytest.mark.parametrize("sample_rate_hz", [2e6, 10e6, 20e6, 125e6])
def test_classifier_real_time_factor(benchmark, record, sample_rate_hz):
    iq_samples = simulate_busy_band()
    (cpu_s,) = measure_cpu_times_s(benchmark, partial(classify_samples, iq_samples, sample_rate_hz, None), rounds=3)
    record("real_time_factor", len(iq_samples) / sample_rate_hz / cpu_s, minimum=1)


@target
def test_classify_command_startup_and_memory(record, tmp_path, dry_run):
    iq_samples = simulate_busy_band()
    path = tmp_path / "band.iq"
    command = ["classify", "--json", *RAW_OPTIONS, path]
    iq_samples.tofile(path)
    record("short_recording_cpu_s", min(run_command(command).cpu_s for _ in range(1 if dry_run else 3)), maximum=2)
    with path.open("wb") as file:
        file.writelines([iq_samples.data] * (2 if dry_run else round(10e9 / iq_samples.nbytes)))
    result = run_command(command)
    record("10_gb_recording_peak_mb", result.peak_mb * 2**20 / 1e6, maximum=500)
    record("10_gb_recording_cpu_s", result.cpu_s)


@target
def test_false_alarm_rate(record, dry_run):
    """Each receiver has its own filter, tilt and DC offset. No sample is repeated."""
    sample_rate_hz = 20e6
    block_samples = 2**21
    receiver_count, duration_s = (1, 0.1) if dry_run else (12, 10)

    def generate_noise(seed):
        rng = np.random.default_rng(seed)
        receiver = generate_receiver(rng, sample_rate_hz)
        for start in range(0, round(duration_s * sample_rate_hz), block_samples):
            samples = receiver.generate_noise(rng, block_samples) + np.complex64(receiver.dc_offset)
            yield Block(samples.view(np.float32).reshape(-1, 2), start, CENTER_HZ)

    recordings = (Recording("noise", sample_rate_hz, None, partial(generate_noise, i)) for i in range(receiver_count))
    burst_count = sum(len(classify(recording, [load_bundled_model()]).bursts) for recording in recordings)
    record("false_bursts_per_minute", 60 * burst_count / receiver_count / duration_s, maximum=0.99)


@target
@pytest.mark.parametrize(
    ("sample_rate_hz", "offset_range_hz", "max_error_percent"),
    [pytest.param(40e6, (0, 9e6), 0.5, id="in_band"), pytest.param(20e6, (1e6, 12e6), 1.5, id="truncated")],
)
def test_wifi_channel_accuracy(record, dry_run, sample_rate_hz, offset_range_hz, max_error_percent):
    """Each 20 ms recording has its own receiver, multipath and SNR, and Bluetooth and ZigBee interference."""
    rng = np.random.default_rng(0)
    duration_s = 0.02
    channels = []
    mean_gaps_s = {"wifi": 5e-4, "bluetooth": 2e-3, "zigbee": 4e-3}
    packets = {name: [generate_packet(rng, name) for _ in range(100)] for name in mean_gaps_s}
    packets = {name: [packet for packet in packets[name] if packet.bandwidth_hz < 20e6] for name in packets}
    for _ in range(3 if dry_run else 150):
        wifi_offset_hz = rng.choice([-1, 1]) * rng.uniform(*offset_range_hz)
        snr_db = rng.uniform(0, 35)
        emissions = []
        for name, gap_s in mean_gaps_s.items():
            offset_hz = wifi_offset_hz if name == "wifi" else rng.uniform(-0.4, 0.4) * sample_rate_hz
            link = generate_link(rng, offset_hz, snr_db + (name != "wifi") * rng.uniform(-8, 8))
            start_s = 0.0
            while (start_s := start_s + 1e-4 + rng.exponential(gap_s)) < duration_s:
                packet = packets[name][rng.integers(len(packets[name]))]
                emissions.append(Emission(packet, start_s, link))
                start_s += get_duration_s(packet)
        samples = render_scene(rng, emissions, generate_receiver(rng, sample_rate_hz), duration_s).samples
        bursts = classify_samples(samples, sample_rate_hz, 2437e6 - wifi_offset_hz).bursts
        channels.extend(bursts["channel"][bursts["technology"] == 0])
    is_missing = np.isnan(channels)
    record("wrong_channel_percent", 100 * np.mean(~is_missing & np.not_equal(channels, 6)), maximum=max_error_percent)
    record("missing_channel_percent", 100 * is_missing.mean())
    record("burst_count", len(channels))
