"""`radioscape classify` with the bundled model, in a subprocess."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest

MAIN_SCRIPT = "from radioscape_cli.main import main; main()"
TECHNOLOGIES = {"wifi", "bluetooth", "zigbee"}


def run_radioscape(*arguments, python_options=(), **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "timeout": 300} | options
    return subprocess.run([sys.executable, *python_options, "-c", MAIN_SCRIPT, *arguments], **options)


@pytest.fixture(scope="module")
def recording_path(tmp_path_factory):
    stem = tmp_path_factory.mktemp("recordings") / "busy"
    run_radioscape("simulate", stem, "--duration", "20ms", "--seed", "1", check=True)
    return stem.with_suffix(".sigmf-meta")


def test_labels_match_the_simulator_without_slow_imports(recording_path):
    result = run_radioscape("classify", "--json", recording_path, python_options=["-X", "importtime"], check=True)
    line = json.loads(result.stdout)
    true_labels = {annotation["core:label"] for annotation in json.loads(recording_path.read_text())["annotations"]}
    assert set(line["labels"]) & TECHNOLOGIES == true_labels & TECHNOLOGIES != set()
    assert line["simulated"] is True
    assert sum(row["bursts"] for row in line["occupancy"]) == len(line["bursts"]) > 0
    imported_modules = {row.split("|")[-1].strip() for row in result.stderr.splitlines()}
    assert "orjson" in imported_modules
    assert not imported_modules & {"rich", "matplotlib", "torch"}


def test_classify_writes_table_plot_and_annotations(recording_path, tmp_path):
    result = run_radioscape("classify", recording_path, "--picture", tmp_path / "busy.png", "--annotate", check=True)
    assert "(simulated)" in result.stdout
    assert "Technology" in result.stdout
    assert (tmp_path / "busy.png").read_bytes()[1:4] == b"PNG"
    output_metadata = json.loads(recording_path.with_name("busy.radioscape.sigmf-meta").read_text())
    assert len(output_metadata["annotations"]) > len(json.loads(recording_path.read_text())["annotations"])


def test_stdin_and_file_produce_same_labels(recording_path):
    metadata = json.loads(recording_path.read_text())
    options = [f"--datatype={metadata['global']['core:datatype']}", f"--rate={metadata['global']['core:sample_rate']}"]
    options += [f"--center={metadata['captures'][0]['core:frequency']}"]
    samples = recording_path.with_suffix(".sigmf-data").read_bytes()
    result = run_radioscape("classify", "--json", *options, "-", recording_path, input=samples, text=False, check=True)
    pipe_result, file_result = map(json.loads, result.stdout.splitlines())
    assert (pipe_result["file"], pipe_result["labels"]) == ("standard input", file_result["labels"])


def test_nan_sample_is_reported_and_next_file_is_classified(tmp_path):
    values = 0.01 * np.random.default_rng(0).standard_normal(2_000_000, np.float32)
    values.tofile(tmp_path / "good.iq")
    values[1_234_567] = np.nan
    values.tofile(tmp_path / "bad.iq")
    options = ["--json", "--datatype=cf32", "--rate=20M", "--center=2.44G"]
    result = run_radioscape("classify", *options, "bad.iq", "good.iq", cwd=tmp_path)
    [message] = result.stderr.splitlines()
    assert result.returncode == 2
    assert message.startswith("radioscape: bad.iq: ")
    assert "NaN" in message
    assert json.loads(result.stdout)["file"] == "good.iq"


def test_unsupported_band_warns_and_exits_with_zero(recording_path):
    result = run_radioscape("classify", "--json", "--center", "100M", recording_path, check=True)
    line = json.loads(result.stdout)
    assert line["labels"] == line["models"] == []
    assert line["notices"][-1] in result.stderr


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_closed_stdout_exits_without_error_message(recording_path, options):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as output:
        result = run_radioscape("classify", *options, recording_path, stdout=output)
    assert (result.returncode, result.stderr) == (1, "")


def test_sigint_on_unbounded_pipe_prints_partial_result(recording_path):
    samples = recording_path.with_suffix(".sigmf-data").read_bytes()
    command = [sys.executable, "-c", MAIN_SCRIPT, "classify", "--json", "--datatype", "sc16", "--rate", "50M", "-"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        for _ in range(10):  # exceeds the pipe's buffer, so classification has started
            process.stdin.write(samples)
        process.send_signal(signal.SIGINT)
        with suppress(BrokenPipeError):
            for _ in range(1000):
                process.stdin.write(samples)
        assert "wifi" in json.loads(process.stdout.read())["labels"]
    assert process.returncode == 0


def test_models_are_listed_as_json():
    assert [json.loads(line)["name"] for line in run_radioscape("models", "list", "--json").stdout.splitlines()] == [
        "ism"
    ]
