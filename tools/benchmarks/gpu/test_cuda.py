"""The CUDA back end's targets against baselines on the same machine, on simulated signals: `make gpu-bench`."""

import multiprocessing
import statistics
import timeit
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import cache, partial

import numpy as np
import pytest
import torch

from radioscape.spectrum.backend import select_backend
from radioscape.spectrum.classifier import classify
from radioscape.spectrum.cuda.spectrogram import compute_spectrograms
from radioscape.spectrum.detection.detector import BurstDetector
from radioscape.spectrum.imaging.geometry import select_geometry
from radioscape.spectrum.imaging.windows import split_segment
from radioscape.spectrum.models import load_bundled_model
from radioscape.spectrum.recording import Block, from_samples, open_recording
from radioscape.spectrum.simulator.band import Band, simulate
from radioscape.spectrum.simulator.scenes import generate_random_scene
from radioscape.spectrum.training.networks import IMAGE_PIXELS, ReferenceNetwork

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU"),
    pytest.mark.filterwarnings("error::radioscape.errors.InputWarning"),  # a fallback to the CPU invalidates a result
]

RATE_HZ = 50e6
CENTER_HZ = 2440e6
RECORDING_BYTES = 8 * 10**9
SCENE_COUNT = 2000
COLUMN_S = 20.48e-6
ROW_HZ = 195e3


@pytest.fixture(scope="module")
def backend():
    return select_backend("cuda")


@cache
def simulate_busy_band(dtype):
    """Return 0.2 s of samples, with about 1,500 bursts a second."""
    band = Band(("wifi", "wifi", "bluetooth", "zigbee"), 0.2, RATE_HZ, CENTER_HZ, snr_db=15)
    samples = np.concatenate([chunk for chunk, _ in simulate(band)])
    return (samples.view(np.float32) * np.iinfo(dtype).max).round().astype(dtype).reshape(-1, 2)


def build_batch(backend, dtype):
    """Return a full batch and its samples in pinned memory."""
    pairs = simulate_busy_band(dtype)
    blocks = [Block(pairs, index * len(pairs), CENTER_HZ) for index in range(20)]
    detectors = (BurstDetector(load_bundled_model(), load_bundled_model().card.classes),)
    batch = next(
        backend.build_batches((window, detectors) for window in split_segment(blocks, select_geometry(RATE_HZ)))
    )
    return batch, backend.stage_samples(batch)


def repeat_on_gpu(function, count=20):
    for _ in range(count):
        function()
    torch.cuda.synchronize()


def compare_speed(benchmark, function, baseline, sample_count, rounds=7):
    """Benchmark `function`, and return its median speed as a multiple of the baseline's."""
    benchmark.pedantic(function, rounds=rounds, warmup_rounds=1)
    baseline_s = statistics.median(timeit.repeat(baseline, number=1, repeat=rounds + 1)[1:])
    median_s = benchmark.stats["median"]
    report_figures(
        benchmark,
        megasamples_per_s=sample_count / median_s / 1e6,
        baseline_megasamples_per_s=sample_count / baseline_s / 1e6,
        ratio=baseline_s / median_s,
    )
    return baseline_s / median_s


def report_figures(benchmark, **figures):
    benchmark.extra_info.update(figures, gpu=torch.cuda.get_device_name())
    print(f"\n{benchmark.name}: {benchmark.extra_info}")


@pytest.mark.parametrize("dtype", ["int16", "int8"])
def test_device_samples_to_logits(benchmark, backend, dtype):
    batch, pinned = build_batch(backend, dtype)
    samples = pinned.cuda()
    bounds = torch.tensor(batch.bounds).cuda()
    network = ReferenceNetwork(3).eval().half().cuda().to(memory_format=torch.channels_last)
    hann_window = torch.hann_window(256).cuda()
    image_count = (len(samples) - 128) // (IMAGE_PIXELS * 1024)

    def run_backend():
        power = compute_spectrograms(samples, bounds, batch.geometry, batch.column_count)
        backend.compute_logits(power, [load_bundled_model()])

    def run_baseline():
        signal = torch.view_as_complex(samples[: image_count * IMAGE_PIXELS * 1024 + 128].float())
        frames = torch.stft(signal, 256, 128, window=hann_window, center=False, return_complex=True)
        squares = torch.view_as_real(frames.T).square_().reshape(-1, 8, 512).sum(1)
        images = (squares[:, 32:480:2] + squares[:, 33:480:2]).log10_().half()
        network.head(network.body(images.reshape(-1, 1, IMAGE_PIXELS, IMAGE_PIXELS)))

    with torch.inference_mode(), torch.backends.cudnn.flags(enabled=True, benchmark=True):
        runs = [partial(repeat_on_gpu, function) for function in (run_backend, run_baseline)]
        assert compare_speed(benchmark, *runs, 20 * len(samples)) >= 2


@pytest.mark.parametrize("dtype", ["int16", "int8"])
def test_pinned_samples_to_host_results(benchmark, backend, dtype):
    batch, pinned = build_batch(backend, dtype)
    destination = pinned.cuda()
    batch_count = 60

    def run_batch(_):
        backend.run_batch(batch, pinned)

    with ThreadPoolExecutor(backend.worker_count) as executor:
        ratio = compare_speed(
            benchmark,
            lambda: list(executor.map(run_batch, range(batch_count))),
            partial(repeat_on_gpu, partial(destination.copy_, pinned, non_blocking=True), batch_count),
            batch_count * len(pinned),
        )
    assert ratio >= 0.7


@pytest.mark.parametrize(("dtype", "datatype"), [("int16", "ci16_le"), ("int8", "ci8")])
def test_classify_long_recording(benchmark, backend, tmp_path, dtype, datatype):
    pairs = simulate_busy_band(dtype)
    path = tmp_path / "busy.raw"
    with path.open("wb") as file:
        for _ in range(RECORDING_BYTES // pairs.nbytes):
            file.write(pairs)
    try:
        recording = open_recording(path, datatype=datatype, sample_rate_hz=RATE_HZ, center_hz=CENTER_HZ)
        runs = [partial(classify, recording, [load_bundled_model()], device=device) for device in (backend, "cpu")]
        assert compare_speed(benchmark, *runs, recording.sample_count, rounds=1) >= 10
    finally:
        path.unlink()


def classify_scene_on_cpu(seed):
    scene = generate_random_scene(np.random.default_rng(seed))
    pairs = scene.samples.view(np.float32).reshape(-1, 2)
    if seed % 2:
        pairs = (pairs * (32000 / max(np.abs(pairs).max(), 1e-9))).round().astype(np.int16)
    result = classify(from_samples(pairs, scene.sample_rate_hz, None), [load_bundled_model()], device="cpu")
    return pairs, result


def match_power_errors(expected, bursts):
    """Yield the power difference of each expected burst from the closest burst of its technology, or NaN."""
    for burst in expected:
        candidates = bursts[bursts["technology"] == burst["technology"]]
        scales = {"start_s": COLUMN_S, "duration_s": COLUMN_S, "low_hz": ROW_HZ, "high_hz": ROW_HZ}
        distances = sum(abs(candidates[name] - burst[name]) / scale for name, scale in scales.items())
        is_matched = len(candidates) and distances.min() < 16  # pixels, summed over the four edges
        yield abs(candidates[distances.argmin()]["power_dbfs"] - burst["power_dbfs"]) if is_matched else np.nan


def test_agreement_with_cpu(benchmark, backend):
    same_labels = []
    power_errors_db = []

    def compare_scenes():
        # A forked child would inherit an unusable CUDA context and the locks of its threads.
        with ProcessPoolExecutor(backend.worker_count, multiprocessing.get_context("spawn")) as executor:
            for pairs, expected in executor.map(classify_scene_on_cpu, range(SCENE_COUNT)):
                result = classify(
                    from_samples(pairs, expected.sample_rate_hz, None), [load_bundled_model()], device=backend
                )
                same_labels.append(result.labels == expected.labels)
                power_errors_db.extend(match_power_errors(expected.bursts, result.bursts))

    benchmark.pedantic(compare_scenes)
    errors_db = np.array(power_errors_db, np.float64)
    report_figures(
        benchmark,
        same_label_fraction=statistics.fmean(same_labels),
        burst_count=len(errors_db),
        unmatched_count=int(np.isnan(errors_db).sum()),
        over_tenth_db_count=int((errors_db > 0.1).sum()),
        power_error_percentiles_db={rank: float(np.nanpercentile(errors_db, rank)) for rank in (50, 99, 99.9, 100)},
    )
    assert statistics.fmean(same_labels) >= 0.995
    assert np.mean(errors_db <= 0.1) >= 0.995
