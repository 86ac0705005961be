"""Variants of SigMF metadata and file names that editors, operating systems and other tools produce."""

import json
import math
import unicodedata
import zipfile

import pytest

from radioscape.spectrum.recording import Annotation, open_recording, write_annotations

ANNOTATION = {"core:sample_start": 10, "core:sample_count": 20, "core:label": "Gerät"}
EDGES = {"core:freq_lower_edge": 1000.5, "core:freq_upper_edge": 2000}


def rewrite_and_open(path, encoding="utf-8", transform=lambda text: text):
    text = json.dumps(json.loads(path.read_text()), indent=2, ensure_ascii=False)
    path.write_bytes(transform(text).encode(encoding))
    return open_recording(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_metadata_is_read_in_any_unicode_encoding_and_line_ending(write_pair, samples, encoding, line_end):
    recording = rewrite_and_open(
        write_pair(samples, annotations=[ANNOTATION | EDGES]), encoding, lambda text: text.replace("\n", line_end)
    )
    assert (recording.annotations, recording.notices) == ((Annotation("Gerät", 10, 20, 1000.5, 2000),), ())


def test_legacy_code_page_gives_warning(write_pair, samples):
    (warning,) = rewrite_and_open(write_pair(samples, annotations=[ANNOTATION]), "cp1252").notices
    assert warning == "line 16 of the metadata has undecodable characters; save it as UTF-8"


def test_upper_case_metadata_retains_simulated_flag(write_pair, samples):
    simulated_prefix = '"global": {"radioscape:simulated": "true",'
    recording = rewrite_and_open(
        write_pair(samples), transform=lambda text: text.replace('"global": {', simulated_prefix).upper()
    )
    assert (recording.simulated, recording.sample_rate_hz) == (True, 20e6)


def test_decimal_commas_are_parsed(write_pair, samples):
    annotation = ANNOTATION | {"core:freq_lower_edge": "1000,5", "core:freq_upper_edge": "2,0E+03"}
    recording = open_recording(
        write_pair(samples, [{"core:frequency": "0,125"}], [annotation], sample_rate=" 2400000,5 ")
    )
    assert (recording.sample_rate_hz, recording.center_hz) == (2400000.5, 0.125)
    assert recording.annotations == (Annotation("Gerät", 10, 20, 1000.5, 2000),)


@pytest.mark.parametrize("text", ["250,000", "2.400.000", "2,400,000", "2.4 MHz"])
def test_ambiguous_number_is_reported(write_pair, expect_error, samples, text):
    assert f"core:sample_rate is {text!r}" in expect_error(write_pair(samples, sample_rate=text))
    recording = open_recording(write_pair(samples, annotations=[ANNOTATION | {"core:freq_lower_edge": text}]))
    assert "frequency edges are not numeric" in recording.notices[0]


def test_nan_values_are_treated_as_missing(write_pair, samples):
    geolocation = {"type": "Point", "coordinates": [math.nan, math.nan]}
    path = write_pair(
        samples, [{"core:frequency": math.nan}], [ANNOTATION | {"lab:snr": -math.inf}], geolocation=geolocation
    )
    recording = open_recording(path)
    assert (recording.center_hz, len(recording.annotations), recording.notices) == (None, 1, ())
    assert "core:geolocation" not in json.loads(write_annotations(recording, []).read_text())["global"]


def test_nan_label_becomes_empty_string(write_pair, samples):
    annotation = ANNOTATION | {"core:label": math.nan, "core:comment": math.nan}
    recording = open_recording(write_pair(samples, annotations=[annotation]))
    assert recording.annotations == (Annotation("", 10, 20),)


def test_suffixes_are_case_insensitive(write_pair, samples):
    path = write_pair(samples)
    data_path = path.with_suffix(".sigmf-data").rename(path.with_suffix(".SigMF-Data"))
    meta_path = path.rename(path.with_suffix(".SigMF-Meta"))
    assert {open_recording(name).sample_count for name in (meta_path, data_path, path.with_suffix(""))} == {4000}


def test_dataset_name_ignores_case_and_unicode_normalization(write_pair, samples):
    path = write_pair(samples, dataset="GERÄT.bin")
    path.with_suffix(".sigmf-data").rename(path.with_name(unicodedata.normalize("NFD", "Gerät.bin")))
    assert open_recording(path).sample_count == 4000


def test_zip_with_backslash_separators_is_read(write_pair, samples, tmp_path):
    path = write_pair(samples, dataset="TAKE.bin")
    with zipfile.ZipFile(tmp_path / "take.sigmf.zip", "w") as zip_file:
        zip_file.write(path, "lab\\take.sigmf-meta")
        zip_file.writestr("lab\\take.bin", samples.tobytes())
    assert open_recording(tmp_path / "take").sample_count == 4000
