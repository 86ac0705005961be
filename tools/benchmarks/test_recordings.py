"""Reading and writing recordings, time-frequency transforms, plots, the simulator and training."""

import os
import tarfile
import threading
import zipfile
from functools import partial

import numpy as np
import pytest
import pywt
import scipy.io.wavfile
import scipy.signal
import sigmf
import soundfile
from matplotlib.figure import Figure

from radioscape._core.plot_style import DOTS_PER_INCH, save_figure
from radioscape.spectrum.classifier import classify
from radioscape.spectrum.models import load_bundled_model
from radioscape.spectrum.plotting.bursts import draw_bursts
from radioscape.spectrum.plotting.transform import draw_transform
from radioscape.spectrum.recording import (
    Annotation,
    from_samples,
    open_recording,
    read_samples,
    write_annotations,
    write_sigmf,
)
from radioscape.spectrum.simulator.band import Band, simulate, write_simulation
from radioscape.spectrum.simulator.interferers import GENERATORS
from radioscape.spectrum.training.labelled import with_labels
from radioscape.spectrum.training.trainer import Plan, train
from radioscape.spectrum.transforms import COHEN_KERNELS, cohen, cwt, stft, wigner_ville
from tools.benchmarks.timing import feature

RATE_HZ = 20e6
CENTER_HZ = 2437e6
SMALL_SAMPLE_COUNT = 100_000
TYPICAL_SAMPLE_COUNT = 1_000_000
sample_feature = feature("samples", SMALL_SAMPLE_COUNT, TYPICAL_SAMPLE_COUNT)


def simulate_samples(seed, sample_count):
    """Return up to 20 ms of a busy band, repeated to `sample_count`."""
    band = Band(duration_s=np.clip(sample_count / RATE_HZ, 1e-3, 20e-3), sample_rate_hz=RATE_HZ, seed=seed)
    return np.resize(next(simulate(band))[0], sample_count)


def write_recording(directory, samples, annotations=(), **options):
    return write_sigmf(directory / "band", [samples], RATE_HZ, CENTER_HZ, annotations, overwrite=True, **options)


def load_samples(path, **options):
    return read_samples(open_recording(path, **options))


def convert_int16(values):
    return np.multiply(values, 1 / 32768, dtype=np.float32).view(np.complex64)


def load_with_numpy(path, datatype):
    if datatype == "cf32":
        return np.fromfile(path, np.complex64)
    if datatype == "ci16":
        return convert_int16(np.fromfile(path, np.int16))
    values = np.subtract(np.fromfile(path, np.uint8), 127.5, dtype=np.float32)
    values *= 1 / 128
    return values.view(np.complex64)


@pytest.fixture
def seed(rng):
    return int(rng.integers(2**32))


@pytest.fixture
def samples(seed, size):
    return simulate_samples(seed, size)


@pytest.fixture
def meta_path(tmp_path, samples):
    return write_recording(tmp_path, samples, datatype="ci16_le", simulated=True)


@pytest.fixture
def data_path(meta_path):
    return meta_path.with_suffix(".sigmf-data")


@pytest.fixture
def annotations(rng, size):
    starts = np.sort(rng.integers(SMALL_SAMPLE_COUNT - 500, size=size)).tolist()
    return [Annotation("wifi", start, 500, 2428e6, 2446e6, "channel 6, SNR 20.0 dB") for start in starts]


@sample_feature
@pytest.mark.parametrize("datatype", ["cf32", "ci16", "cu8"])
def test_read_raw_file(compare, tmp_path, samples, datatype):
    data_path = write_recording(tmp_path, samples, datatype=datatype).with_suffix(".sigmf-data")
    path = data_path.rename(tmp_path / f"band.{datatype}")
    compare(
        library=lambda: load_samples(path, sample_rate_hz=RATE_HZ), baseline=lambda: load_with_numpy(path, datatype)
    )


@sample_feature
def test_read_pipe(compare, tmp_path, data_path):
    content = data_path.read_bytes()
    path = tmp_path / "pipe.ci16"
    os.mkfifo(path)

    def read_while_writing(read):
        writer = threading.Thread(target=path.write_bytes, args=(content,))
        writer.start()
        read()
        writer.join()

    compare(
        library=partial(read_while_writing, lambda: load_samples(path, sample_rate_hz=RATE_HZ)),
        baseline=partial(read_while_writing, lambda: convert_int16(np.frombuffer(path.read_bytes(), np.int16))),
    )


@sample_feature
def test_read_array(compare, data_path):
    values = np.fromfile(data_path, np.int16).reshape(-1, 2)
    compare(library=lambda: read_samples(from_samples(values, RATE_HZ)), baseline=lambda: convert_int16(values))


@sample_feature
def test_read_wav(compare, tmp_path, samples):
    path = tmp_path / "band.wav"
    soundfile.write(path, samples.view(np.float32).reshape(-1, 2), int(RATE_HZ), "PCM_16")
    compare(library=lambda: load_samples(path), baseline=lambda: convert_int16(scipy.io.wavfile.read(path)[1]))


def compare_with_sigmf(compare, path):
    compare(
        library=lambda: load_samples(path), baseline=lambda: sigmf.fromfile(path, skip_checksum=True).read_samples()
    )


def write_tar(meta_path, suffix, mode, **options):
    with tarfile.open(meta_path.with_suffix(suffix), mode, **options) as archive:
        for path in (meta_path.with_suffix(".sigmf-data"), meta_path):
            archive.add(path, f"band/{path.name}")
    return meta_path.with_suffix(suffix)


@sample_feature
def test_read_sigmf_pair(compare, meta_path):
    compare_with_sigmf(compare, meta_path)


@sample_feature
def test_read_sigmf_tar(compare, meta_path):
    compare_with_sigmf(compare, write_tar(meta_path, ".sigmf", "w"))


@feature("samples", SMALL_SAMPLE_COUNT, 500_000)
def test_read_sigmf_gzip(compare, meta_path):
    compare_with_sigmf(compare, write_tar(meta_path, ".sigmf.gz", "w:gz", compresslevel=1))


@feature("samples", SMALL_SAMPLE_COUNT, 200_000)
def test_read_sigmf_xz(compare, meta_path):
    compare_with_sigmf(compare, write_tar(meta_path, ".sigmf.xz", "w:xz", preset=0))


@feature("samples", SMALL_SAMPLE_COUNT, 500_000)
def test_read_sigmf_zip(compare, meta_path, data_path):
    with zipfile.ZipFile(meta_path.with_suffix(".sigmf.zip"), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for path in (data_path, meta_path):
            archive.write(path, f"band/{path.name}")
    compare_with_sigmf(compare, meta_path.with_suffix(".sigmf.zip"))


@feature("annotations", 30, 2000)
def test_read_annotations(compare, tmp_path, seed, annotations):
    path = write_recording(tmp_path, simulate_samples(seed, SMALL_SAMPLE_COUNT), annotations)
    compare(
        library=lambda: open_recording(path).annotations,
        baseline=lambda: sigmf.fromfile(path, skip_checksum=True).get_annotations(),
    )


@feature("annotations", 30, 2000)
def test_write_annotations(compare, tmp_path, seed, annotations):
    recording = open_recording(write_recording(tmp_path, simulate_samples(seed, SMALL_SAMPLE_COUNT)))
    names = ("label", "sample_start", "sample_count", "freq_lower_edge", "freq_upper_edge", "comment")
    keys = [f"core:{name}" for name in names]

    def write_with_sigmf():  # not with add_annotation, which sorts on every call
        fields = [dict(zip(keys, vars(annotation).values(), strict=True)) for annotation in annotations]
        file = sigmf.SigMFFile(recording.origin.metadata | {"annotations": fields})
        file.tofile(tmp_path / "baseline", skip_validate=True, overwrite=True)

    compare(library=lambda: write_annotations(recording, annotations), baseline=write_with_sigmf)


@sample_feature
def test_write_sigmf(compare, tmp_path, samples):
    def write_with_sigmf():
        values = np.rint(samples.view(np.float32) * 32768).clip(-32768, 32767)
        values.astype(np.int16).tofile(tmp_path / "baseline.sigmf-data")
        file = sigmf.SigMFFile(global_info={"core:datatype": "ci16_le", "core:sample_rate": RATE_HZ})
        file.add_capture(0, {"core:frequency": CENTER_HZ})
        file.tofile(tmp_path / "baseline", skip_validate=True, overwrite=True)

    compare(library=lambda: write_recording(tmp_path, samples), baseline=write_with_sigmf)


@feature("samples", 4096, TYPICAL_SAMPLE_COUNT)
def test_stft(compare, samples):
    compare(
        library=lambda: stft(samples, RATE_HZ),
        baseline=lambda: scipy.signal.stft(samples, RATE_HZ, return_onesided=False, boundary=None, padded=False),
    )


@feature("samples", 1024, 10_000)
def test_cwt(compare, samples):
    compare(
        library=lambda: cwt(samples, RATE_HZ, CENTER_HZ, rows=64, hop_samples=1),
        baseline=lambda: pywt.cwt(samples, 128 / np.arange(1, 65), "cmor2-1", method="fft"),
    )


@feature("samples", 128, 400, max_growth=150)  # the output is quadratic in the sample count
def test_wigner_ville(compare, samples):
    compare(library=lambda: wigner_ville(samples, RATE_HZ))


@feature("samples", 512, 8192)
@pytest.mark.parametrize("kernel", COHEN_KERNELS)
def test_cohen_class(compare, samples, kernel):
    compare(library=lambda: cohen(samples, RATE_HZ, kernel=kernel))


def compare_transform_plots(compare, path, method, sample_count, baseline=None):
    output_path = path.with_suffix(".png")
    duration_s = sample_count / RATE_HZ

    def plot_transform():
        save_figure(draw_transform(open_recording(path), method, duration_s=duration_s)[0].figure, output_path)

    command = ["transform", path, "--method", method, "--duration", duration_s, "--output", output_path]
    compare(library=plot_transform, command=command, baseline=baseline)


@sample_feature
def test_plot_stft(compare, meta_path, data_path, size):
    def plot_with_specgram():
        figure = Figure((12, 6), DOTS_PER_INCH, layout="constrained")
        axes = figure.add_subplot(title=meta_path.name, xlabel="Time (s)", ylabel="Frequency (Hz)")
        image = axes.specgram(load_with_numpy(data_path, "ci16"), Fs=RATE_HZ, Fc=CENTER_HZ)[-1]
        figure.colorbar(image, label="Power (dB)")
        figure.savefig(meta_path.with_suffix(".png"))

    compare_transform_plots(compare, meta_path, "stft", size, plot_with_specgram)


@sample_feature
def test_plot_cwt(compare, meta_path, size):
    compare_transform_plots(compare, meta_path, "cwt", size)


@feature("samples", 2048, 16_384)
def test_plot_choi_williams(compare, meta_path, size):
    compare_transform_plots(compare, meta_path, "choi-williams", size)


@sample_feature
def test_plot_bursts(compare, meta_path):
    recording = open_recording(meta_path)
    output_path = meta_path.with_suffix(".png")
    result = classify(recording, [load_bundled_model()])
    compare(library=lambda: save_figure(draw_bursts(recording, result, 0, result.duration_s).figure, output_path))


@feature("ms", 1, 20)
def test_simulate_band(compare, tmp_path, seed, size):
    compare(
        library=lambda: write_simulation(tmp_path / "band", Band(duration_s=size / 1e3, seed=seed)),
        command=["simulate", tmp_path / "band", "--duration", size / 1e3, "--seed", seed],
    )


@feature("ms", 1, 10)
def test_simulate_interferers_with_faults(compare, tmp_path, seed, size):
    band = Band(tuple(GENERATORS), size / 1e3, has_faults=True, seed=seed)
    compare(library=lambda: write_simulation(tmp_path / "band", band))


@feature("scenes", 2, 6)
def test_train_on_simulated_scenes(compare, tmp_path, seed, size):
    compare(
        library=lambda: train(Plan("lab", None, scenes=size, epochs=1, seed=seed), []),
        command=["train", "--scenes", size, "--epochs", 1, "--seed", seed, "--output", tmp_path / "lab.onnx"],
    )


@feature("recordings", 2, 5)
def test_train_on_recordings(compare, tmp_path, seed, size):
    paths = [write_simulation(tmp_path / f"band-{i}", Band(sample_rate_hz=RATE_HZ, seed=seed + i)) for i in range(size)]
    plan = Plan("lab", load_bundled_model(), scenes=0, epochs=1, seed=0)
    compare(library=lambda: train(plan, [with_labels(open_recording(path)) for path in paths]))
