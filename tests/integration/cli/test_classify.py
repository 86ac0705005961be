"""The output and errors of `radioscape classify`, with a stub classifier that returns a fixed result."""

import io
import json
import os
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import sigmf.validate
from click.testing import CliRunner

import radioscape.spectrum.backend  # noqa: F401  (it needs the real models module, which a fixture replaces)
from radioscape.spectrum.recording import Annotation, open_recording, write_sigmf
from radioscape.spectrum.results import BURST_DTYPE, Classification
from radioscape_cli import messages
from radioscape_cli.spectrum.classify import classify_command

BURSTS = [
    (0, 0.001, 0.002, 2428e6, 2446e6, 2440e6, 6, -20.04, 25.06, 0.987654),
    (0, 0.002, 0.002, 2428e6, 2446e6, 2440e6, 6, -30.04, 15.06, 0.9),
    (2, 0.005, 0.001, 2447e6, 2448e6, 2440e6, np.nan, -50, np.nan, 0.7),
]
CLASSIFICATION = Classification(
    "",
    20e6,
    0.01,
    ("wifi", "other"),
    {"wifi": 0.987654, "bluetooth": 0.01},
    ("wifi", "bluetooth", "other"),
    np.array(BURSTS, BURST_DTYPE),
    ("stub",),
)


@pytest.fixture(autouse=True)
def classifier(monkeypatch, tmp_path):
    def classify(recording, models, *, classes, device, progress):
        stub.calls.append((models, classes))
        return replace(stub.result, name=recording.name, simulated=recording.simulated)

    stub = SimpleNamespace(classify=classify, resolve_model_classes=lambda *_: (), result=CLASSIFICATION, calls=[])
    models = SimpleNamespace(load_available_models=lambda: ["bundled"], load_model=str.upper)
    monkeypatch.setitem(sys.modules, "radioscape.spectrum.classifier", stub)
    monkeypatch.setitem(sys.modules, "radioscape.spectrum.models", models)
    monkeypatch.chdir(tmp_path)
    return stub


def write_noise(name="a", annotations=(), **options):
    samples = (0.01 * np.random.default_rng(0).standard_normal(400_000, np.float32)).view(np.complex64)
    return str(write_sigmf(name, [samples], 20e6, 2440e6, annotations, overwrite=True, **options))


def run_classify(*arguments):
    return CliRunner().invoke(classify_command, arguments, catch_exceptions=False)


def split_cells(text):
    return [line.split() for line in text.splitlines()]


def test_table_shows_occupancy_by_channel():
    result = run_classify(write_noise())
    assert (result.exit_code, result.stderr) == (0, "")
    assert "On the air: wifi (99%), other" in result.stdout
    assert ["wifi", "6", "2437.0", "18.0", "2", "30.0%", "-25.0", "20.1"] in split_cells(result.stdout)
    assert ["other", "-", "2447.5", "1.0", "1", "10.0%", "-50.0", "-"] in split_cells(result.stdout)
    assert "simulated" not in result.stdout


def test_table_summarizes_frequency_hopping_signal(classifier):
    hops = [
        (1, channel * 1e-4, 1e-4, 2401.5e6 + channel * 1e6, 2402.5e6 + channel * 1e6, 2440e6, channel, -40, 10, 1)
        for channel in range(79)
    ]
    classifier.result = replace(CLASSIFICATION, bursts=np.array(hops, BURST_DTYPE))
    rows = split_cells(run_classify(write_noise()).stdout)
    assert ["bluetooth", "all", "79", "79.0%", "-40.0", "10.0"] in rows
    assert ["74", "more", "74"] in rows
    assert len(rows) < 15


def test_table_shows_offsets_when_center_is_unknown(classifier):
    classifier.result = replace(
        CLASSIFICATION, bursts=np.array([(0, 0, 1e-3, 1e6, 3e6, np.nan, np.nan, -9, 9, 1)], BURST_DTYPE)
    )
    output = run_classify(write_noise()).stdout
    assert "+2.0" in output
    assert "--center" in output


def test_table_escapes_markup_and_control_codes(classifier):
    classifier.result = replace(CLASSIFICATION, labels=("[/x]",), technologies=("[/x]", "b", ":smile:"))
    output = run_classify(write_noise("[red]:smile:\x1b[2J")).stdout
    assert output.startswith("[red]:smile:\\x1b[2J.sigmf-meta")
    assert (output.count("[/x]"), output.count(":smile:")) == (2, 2)


def test_output_distinguishes_idle_band_from_unsupported_band(classifier):
    classifier.result = replace(CLASSIFICATION, labels=(), bursts=CLASSIFICATION.bursts[:0])
    assert "nothing found" in run_classify(write_noise()).stdout
    classifier.result = replace(classifier.result, models=(), probabilities={}, notices=("no model covers 433 MHz",))
    assert "Not classified" in run_classify(write_noise()).stdout
    result = run_classify("--json", write_noise())
    assert (result.exit_code, result.stderr) == (0, "radioscape: a.sigmf-meta: no model covers 433 MHz\n")
    line = json.loads(result.stdout)
    assert line["notices"] == ["no model covers 433 MHz"]
    assert line["labels"] == line["bursts"] == line["occupancy"] == []


def test_table_and_json_flag_simulated_recording():
    name = write_noise(simulated=True)
    assert "(simulated)" in run_classify(name).stdout
    assert json.loads(run_classify("--json", name).stdout)["simulated"] is True


def test_json_rounds_numbers_and_encodes_nan_as_null():
    line = json.loads(run_classify("--json", write_noise()).stdout)
    assert (line["file"], line["labels"], line["models"]) == ("a.sigmf-meta", ["wifi", "other"], ["stub"])
    assert (line["duration_s"], line["sample_rate_hz"], line["probabilities"]["wifi"]) == (0.01, 20e6, 0.9877)
    assert line["bursts"][0] == {
        "technology": "wifi",
        "start_s": 0.001,
        "duration_s": 0.002,
        "low_hz": 2428e6,
        "high_hz": 2446e6,
        "tuned_hz": 2440e6,
        "channel": 6,
        "power_dbfs": -20.0,
        "snr_db": 25.1,
        "probability": 0.9877,
    }
    assert line["bursts"][2]["channel"] is line["bursts"][2]["snr_db"] is None
    assert [(row["channel"], row["share"]) for row in line["occupancy"]] == [(6, 0.3), (None, 0.1)]
    assert [(row["technology"], row["bursts"]) for row in line["totals"]] == [("wifi", 2), ("other", 1)]


def test_json_writes_multiple_burst_batches_on_one_line(classifier):
    classifier.result = replace(CLASSIFICATION, bursts=CLASSIFICATION.bursts.repeat(2000))
    lines = run_classify("--json", write_noise("a"), write_noise("b")).stdout.splitlines()
    assert [len(json.loads(line)["bursts"]) for line in lines] == [6000, 6000]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject such names")
def test_json_accepts_non_utf8_file_name():
    assert (
        json.loads(run_classify("--json", write_noise(os.fsdecode(b"caf\xe9"))).stdout)["file"]
        == "caf\ufffd.sigmf-meta"
    )


def test_model_and_class_options_are_passed_to_classifier(classifier):
    run_classify(write_noise())
    run_classify("--model", "x", "--model", "y", "--classes", "wifi, zigbee,", write_noise())
    assert classifier.calls == [(["bundled"], None), (["X", "Y"], ("wifi", "zigbee"))]


def test_invalid_files_are_reported_and_valid_files_classified():
    Path(write_noise("broken")).write_text("{")
    os.truncate(Path(write_noise("cut")).with_suffix(".sigmf-data"), 100_001)
    Path("empty.wav").touch()
    invalid_paths = ["broken.sigmf-meta", "cut.sigmf-meta", "empty.wav", "absent\n.wav"]
    result = run_classify("--json", *invalid_paths[:2], write_noise("good"), *invalid_paths[2:])
    assert result.exit_code == 2
    assert json.loads(result.stdout)["file"] == "good.sigmf-meta"
    assert [line.split(": ")[1] for line in result.stderr.splitlines()] == [*invalid_paths[:3], "absent\\n.wav"]


@pytest.mark.parametrize(
    "options",
    [["--start", "1ms"], ["--picture", "a.png", "--duration", "0"], ["--picture=a.png", "--start=-1"], ["--classes=,"]],
)
def test_invalid_options_are_rejected_before_classification(classifier, options):
    assert run_classify(*options, write_noise()).exit_code == 2
    assert not classifier.calls


@pytest.mark.parametrize(
    ("target", "expected_message"),
    [("a.png", "a directory"), ("a.sigmf-meta", "must end in"), ("no/a.png", "does not exist")],
)
def test_invalid_plot_path_is_rejected_before_classification(classifier, target, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        run_classify("--picture", target, write_noise("a"), write_noise("b"))
    assert not classifier.calls


def test_plot_directory_gets_unique_file_per_recording():
    Path("more").mkdir()
    assert run_classify("--picture", "out", write_noise("a"), write_noise("more/a")).exit_code == 0
    assert {path.name: path.read_bytes()[1:4] for path in Path("out").iterdir()} == {"a.png": b"PNG", "a-2.png": b"PNG"}


def test_out_of_range_plot_start_still_prints_classification():
    result = run_classify("--picture", "a.png", "--start", "1s", write_noise())
    assert (result.exit_code, Path("a.png").exists()) == (2, False)
    assert "On the air" in result.stdout
    assert "a.sigmf-meta: the picture's start" in result.stderr


@pytest.mark.parametrize("option", ["--picture=a.png", "--annotate"])
def test_pipe_is_rejected_when_option_requires_seekable_file(classifier, option):
    samples = Path(write_noise()).with_suffix(".sigmf-data").read_bytes()
    result = CliRunner().invoke(classify_command, [option, "--datatype", "sc16", "--rate", "20M", "-"], samples)
    assert (result.exit_code, classifier.calls) == (2, [])
    assert "standard input: a pipe cannot be read twice" in result.stderr


def test_annotate_writes_valid_sigmf_and_preserves_original():
    original = Path(write_noise(annotations=[Annotation("mine", 0, 10)]))
    original_bytes = original.read_bytes()
    for _ in range(2):
        assert run_classify("--annotate", str(original)).exit_code == 0
    output_path = Path("a.radioscape.sigmf-meta")
    sigmf.validate.validate(json.loads(output_path.read_text()))
    annotations = open_recording(output_path).annotations
    assert original.read_bytes() == original_bytes
    assert [annotation.label for annotation in annotations] == ["mine", "wifi", "wifi", "other"]
    assert annotations[3] == Annotation("other", 100_000, 20_000, 2447e6, 2448e6, "-50.0 dBFS, probability 0.70")


@pytest.mark.parametrize(
    ("is_terminal", "elapsed_s", "sample_count", "expected"),
    [
        (True, 3, 100, "[######------------------]  25%  2.5 s done, 9 s to go"),
        (True, 3, None, "2.5 s done"),
        (True, 0.5, 100, ""),
        (False, 3, 100, ""),
    ],
)
def test_progress_bar_requires_terminal_and_minimum_duration(
    monkeypatch, is_terminal, elapsed_s, sample_count, expected
):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(messages, "time", SimpleNamespace(monotonic=iter([0, elapsed_s]).__next__))
    with messages.show_progress(sample_count, 10.0) as update_progress:
        if update_progress:
            update_progress(25)
    assert stream.getvalue().strip() == expected


def test_json_includes_recording_date_and_position():
    path = Path(write_noise())
    assert json.loads(run_classify("--json", str(path)).stdout)["start_time"] is None
    metadata = json.loads(path.read_text())
    metadata["global"]["core:geolocation"] = {"type": "Point", "coordinates": [-0.12, 51.5, 20]}
    metadata["captures"][0]["core:datetime"] = "2026-05-01T12:00:00.25Z"
    path.write_text(json.dumps(metadata))
    line = json.loads(run_classify("--json", str(path)).stdout)
    assert line["start_time"] == "2026-05-01T12:00:00.250000Z"
    assert (line["latitude_deg"], line["longitude_deg"], line["altitude_m"]) == (51.5, -0.12, 20)


def test_table_shows_le_channel_and_separates_wifi_bands(classifier):
    channels = [(0, 1, 2412e6), (0, 1, 5955e6), (1, 24, 2426e6)]
    bursts = [
        (label, 0, 1e-3, center_hz - 5e5, center_hz + 5e5, center_hz, channel, -40, 10, 1)
        for label, channel, center_hz in channels
    ]
    classifier.result = replace(CLASSIFICATION, bursts=np.array(bursts, BURST_DTYPE))
    text = " ".join(run_classify(write_noise()).stdout.split())
    assert " 1 2412.0 " in text
    assert " 1 (6 GHz) 5955.0 " in text
    assert "bluetooth 24 (LE 38) 2426.0 " in text


def test_swap_iq_option_is_recorded_in_annotations():
    assert run_classify("--swap-iq", "--annotate", write_noise()).exit_code == 0
    assert json.loads(Path("a.radioscape.sigmf-meta").read_text())["global"]["radioscape:swap_iq"] is True
