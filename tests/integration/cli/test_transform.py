import io
import json
import sys

import numpy as np
import pytest
from matplotlib.image import imread

from radioscape.spectrum.plotting.transform import METHODS, draw_transform
from radioscape.spectrum.recording import from_samples, open_recording, write_sigmf
from radioscape_cli.main import main
from radioscape_cli.spectrum.signals import transform_command

RATE_HZ = 10e6


@pytest.fixture(scope="module")
def samples():
    """2 ms of noise, with a burst 3 MHz above the centre at 1.05 ms."""
    sample_indices = np.arange(20_000)
    burst = 0.5 * np.exp(-(((sample_indices - 10_500) / 100) ** 2) + 2j * np.pi * 0.3 * sample_indices)
    return (burst + np.random.default_rng(0).normal(0, 0.003, (sample_indices.size, 2)) @ [1, 1j]).astype(np.complex64)


@pytest.fixture
def recording(tmp_path, samples):
    return write_sigmf(tmp_path / r"$\nocommand{$ 電波", [samples], RATE_HZ, 2.44e9, [], simulated=True)


@pytest.fixture
def run_transform(monkeypatch, capsys, tmp_path):
    """Return a function that runs `radioscape transform` and returns its exit status and standard error."""

    def run_transform(source, *options):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # else `main` sets it for the tests that follow
        monkeypatch.setattr(sys, "argv", ["radioscape", "transform", str(source), "--output", "out.png", *options])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, capsys.readouterr().err

    return run_transform


def find_peak(canvas):
    """Return the time in seconds and the frequency in hertz of the pixel with the highest power."""
    (image,) = canvas.axes.images
    power_db, (start_s, end_s, low_hz, high_hz) = image.get_array(), image.get_extent()
    frequency_fraction, time_fraction = (
        np.array(np.unravel_index(power_db.argmax(), power_db.shape)) + 0.5
    ) / power_db.shape
    return start_s + time_fraction * (end_s - start_s), low_hz + frequency_fraction * (high_hz - low_hz)


@pytest.mark.filterwarnings("error")
def test_plot_accepts_special_characters_in_file_name(run_transform, recording, tmp_path):
    assert run_transform(
        recording, "--method", "cwt", "--wavelet", "cgau4", "--start", "1ms", "--duration", "100us"
    ) == (
        0,
        "radioscape: wrote out.png\n",
    )
    assert imread(tmp_path / "out.png").shape[:2] == (750, 1500)
    assert not list(tmp_path.glob(".*"))


def test_stdin_plot_warns_of_truncation(run_transform, samples, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(samples.tobytes())))
    status, stderr = run_transform(
        "-", "--datatype", "cf32", "--rate", "10M", "--method", "wigner-ville", "--start", "1ms"
    )
    assert status == 0
    assert "standard input: only 204.8 µs is drawn" in stderr


def test_method_choices_match_library():
    assert next(option for option in transform_command.params if option.name == "method").type.choices == tuple(METHODS)


@pytest.mark.parametrize("method", METHODS)
def test_plot_peak_matches_burst_time_and_frequency(recording, method):
    canvas, warnings = draw_transform(open_recording(recording), method, start_s=0.98e-3, duration_s=0.13e-3)
    time_s, frequency_hz = find_peak(canvas)
    assert time_s == pytest.approx(1.05e-3, abs=2e-6)
    assert frequency_hz == pytest.approx(2.443e9, abs=30e3)
    assert canvas.axes.get_title("left").endswith("(simulated)")
    assert (canvas.axes.get_xlabel(), canvas.axes.get_ylabel(), warnings) == ("Time (µs)", "Frequency (MHz)", ())


def test_recording_without_center_frequency_has_offset_axis(samples):
    canvas, warnings = draw_transform(from_samples(np.tile(samples, 2), RATE_HZ, name="air.cf32"), duration_s=1.0)
    assert canvas.axes.get_title("left") == "air.cf32"
    assert (canvas.axes.get_xlabel(), canvas.axes.get_ylabel().split()[0]) == ("Time (ms)", "Offset")
    assert warnings == ("only 4 ms is drawn; the recording ends there",)


def test_plot_uses_initial_tuning_and_ends_at_retune(recording):
    metadata = json.loads(recording.read_text(encoding="utf-8"))
    metadata["captures"] += [
        {"core:sample_start": 8000, "core:frequency": 915e6},
        {"core:sample_start": 12_000, "core:frequency": 868e6},
    ]
    recording.write_text(json.dumps(metadata))
    canvas, warnings = draw_transform(open_recording(recording), start_s=0.9e-3)
    assert find_peak(canvas) == pytest.approx((1.05e-3, 918e6), rel=2e-3)
    assert warnings == ("only 300 µs is drawn; a retune or a gap follows",)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--start", "1"], "past its end, at 2 ms"),
        (["--start", "-1"], "not negative"),
        (["--duration", "0"], "at least one sample"),
        (["--duration", "1e999"], "finite"),
        (["--method", "wigner-ville", "--duration", "2ms"], "at most 16,384 samples, which is 1.638 ms"),
        (["--method", "cwt", "--wavelet", "haar"], "not a complex wavelet"),
        (["--output", "missing/out.png"], "directory does not exist"),
        (["--output", "out.sigmf-data"], "must end in"),
    ],
)
def test_invalid_input_prints_one_line_and_preserves_existing_plot(
    run_transform, recording, tmp_path, options, expected_message
):
    (tmp_path / "out.png").write_text("older")
    status, stderr = run_transform(recording, *options)
    assert (status, stderr.count("\n")) == (2, 1)
    assert expected_message in stderr
    assert (tmp_path / "out.png").read_text() == "older"


def test_inapplicable_option_is_rejected(run_transform, recording):
    status, stderr = run_transform(recording, "--wavelet", "shan")
    assert status == 2
    assert "--wavelet does not apply to --method stft" in stderr


@pytest.mark.parametrize("tuning", [("--rate", "1e-320"), ("--center", "1e308")])
def test_out_of_range_tuning_is_rejected(run_transform, recording, tuning):
    status, stderr = run_transform(recording, *tuning)
    assert status == 2
    assert "set --rate or --center" in stderr
