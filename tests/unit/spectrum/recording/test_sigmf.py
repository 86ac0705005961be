import hashlib
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from radioscape.errors import InputError
from radioscape.spectrum.recording import (
    Annotation,
    from_samples,
    open_recording,
    read_samples,
    to_complex,
    write_annotations,
)

WIDE_TYPES = [f"c{kind}_{order}" for kind in ("f64", "f32", "i32", "u32", "i16", "u16") for order in ("le", "be")]
SEEDED_SETTINGS = settings(derandomize=True, database=None, deadline=None, max_examples=60)


@pytest.mark.parametrize("datatype", [*WIDE_TYPES, "ci8", "cu8"])
def test_all_complex_types_decode_to_same_samples(write_pair, encode_samples, samples, datatype):
    recording = open_recording(write_pair(encode_samples(samples, datatype), datatype=datatype))
    quantization_step = 2**-7 if "8" in datatype else 2**-15 if "16" in datatype else 2**-23
    np.testing.assert_allclose(read_samples(recording), samples, atol=quantization_step, rtol=0)
    iq_samples = next(recording.blocks()).pairs
    assert iq_samples.dtype.name in ("int8", "uint8", "int16", "float32")
    assert iq_samples.dtype.isnative
    assert iq_samples.flags.c_contiguous


@pytest.mark.parametrize("name", ["take.sigmf-meta", "take.sigmf-data", "take", "take.sigmf-"])
def test_pair_opens_by_either_file_or_stem(write_pair, samples, name):
    path = write_pair(samples, [{"core:sample_start": 0, "core:frequency": 2.44e9}])
    recording = open_recording(path.with_name(name))
    assert (recording.sample_rate_hz, recording.center_hz, recording.sample_count) == (20e6, 2.44e9, 4000)


@SEEDED_SETTINGS
@given(
    capture_specs=st.lists(
        st.tuples(st.integers(1, 50), st.integers(0, 21), st.sampled_from([2.41e9, 2.46e9])), min_size=1
    ),
    trailing_bytes=st.integers(0, 9),
    start_sample=st.integers(0, 100),
    sample_count=st.integers(0, 100),
)
def test_headers_are_skipped_and_retunes_start_segments(
    write_pair, capture_specs, trailing_bytes, start_sample, sample_count
):
    lengths, _, centers_hz = zip(*capture_specs, strict=True)
    expected = np.exp(0.3j * np.arange(sum(lengths))).astype(np.complex64)
    data = b""
    captures = []
    capture_start = 0
    for length, header_bytes, center_hz in capture_specs:
        captures.append(
            {"core:sample_start": capture_start, "core:header_bytes": header_bytes, "core:frequency": center_hz}
        )
        data += b"\xff" * header_bytes + expected[capture_start : capture_start + length].tobytes()
        capture_start += length
    recording = open_recording(write_pair(data + b"\xff" * trailing_bytes, captures, trailing_bytes=trailing_bytes))

    np.testing.assert_array_equal(read_samples(recording), expected)
    np.testing.assert_array_equal(
        read_samples(recording, start_sample, sample_count), expected[start_sample : start_sample + sample_count]
    )
    tunings = np.array([(block.center_hz, block.segment) for block in recording.blocks() for _ in block.pairs])
    np.testing.assert_array_equal(tunings[:, 0], np.repeat(centers_hz, lengths))
    np.testing.assert_array_equal(np.diff(tunings[:, 1]) != 0, np.diff(tunings[:, 0]) != 0)


def test_lost_samples_start_new_segment(write_pair, samples):
    indices = ((0, 0), (1000, 1000), (2000, 2500))
    captures = [{"core:sample_start": start, "core:global_index": index} for start, index in indices]
    blocks = open_recording(write_pair(samples, captures)).blocks()
    assert [(block.start_sample, block.segment) for block in blocks] == [(0, 0), (2000, 1)]


@pytest.mark.parametrize(
    ("captures", "fields"),
    [
        ([], {"version": None}),
        (None, {"sample_rate": "2e7", "datatype": " CF32 "}),
        ({"core:sample_start": 0.0}, {}),
        ([{"core:length": 4000, "sdrangel:sample_rate": 20e6}], {"sample_rate": None}),
        ([{"core:sample_start": 4000, "core:frequency": 0, "core:datetime": 1234}], {}),
        ([{"core:sample_start": 100}], {"offset": 100}),
    ],
    ids=["no captures", "strings", "MATLAB", "SDRangel", "IQEngine", "offset"],
)
def test_metadata_dialects_decode_to_same_samples(write_pair, samples, captures, fields):
    recording = open_recording(write_pair(samples, captures, None, **fields))
    assert (recording.sample_rate_hz, recording.center_hz) == (20e6, None)
    np.testing.assert_array_equal(read_samples(recording), samples)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_metadata_with_bom_and_crlf_is_read(write_pair, samples, encoding):
    path = write_pair(samples, annotations=[{"core:sample_start": 0, "core:label": "télécommande"}])
    text = json.dumps(json.loads(path.read_text()), indent=2, ensure_ascii=False)
    path.write_text(text, encoding, newline="\r\n")
    assert open_recording(path).annotations[0].label == "télécommande"


def test_options_override_metadata(write_pair, samples):
    path = write_pair(samples, [{"core:frequency": 1e9}], datatype="cf64_le")
    recording = open_recording(path, datatype="cf32", sample_rate_hz=4e6, center_hz=2.4e9)
    assert (recording.sample_rate_hz, next(recording.blocks()).center_hz) == (4e6, 2.4e9)
    np.testing.assert_array_equal(read_samples(recording), samples)


def test_annotation_indices_are_relative_to_first_sample(write_pair, samples):
    edges = {"core:freq_lower_edge": 2e6, "core:freq_upper_edge": 1e6}
    annotations = [
        {"core:sample_start": 110, "core:sample_count": 19.9, "core:label": "wifi"} | edges,
        {"core:sample_start": 600, "core:description": "to the end"},
        {"core:sample_start": "soon"},
    ]
    recording = open_recording(write_pair(samples, [{"core:sample_start": 100}], annotations, offset=100))
    assert recording.annotations == (Annotation("wifi", 10, 20, 1e6, 2e6), Annotation("to the end", 500, 3500))
    assert recording.notices == ("annotations with no usable position are ignored: 1",)


def test_first_of_several_channels_is_read_with_warning(write_pair, samples):
    recording = open_recording(write_pair(np.stack([samples, -samples], axis=1), num_channels=2))
    np.testing.assert_array_equal(read_samples(recording), samples)
    assert "first of its 2 channels" in recording.notices[0]


@pytest.mark.parametrize(
    ("size_bytes", "fields", "expected"),
    [
        (0, {}, "empty"),
        (5, {}, "truncated"),
        (31_997, {}, "truncated"),
        (800, {"captures": [{"core:sample_start": 0}, {"core:sample_start": 2000}]}, "truncated"),
        (800, {"annotations": [{"core:sample_start": 50, "core:sample_count": 500}]}, "truncated"),
        (800, {"datatype": "rf32_le"}, "real-valued"),
        (800, {"datatype": "cq7"}, "unknown sample type"),
        (800, {"datatype": None}, "--datatype"),
        (800, {"sample_rate": None}, "--rate"),
        (800, {"sample_rate": -1}, "--rate"),
        (800, {"sample_rate": "fast"}, "core:sample_rate is 'fast'"),
        (800, {"captures": [{"core:sample_start": -1}]}, "core:sample_start is -1"),
        (800, {"captures": "none"}, '"captures" is not a list'),
        (800, {"dataset": "../other.sigmf-data"}, "outside the metadata's directory"),
    ],
)
def test_invalid_pair_is_rejected(write_pair, expect_error, samples, size_bytes, fields, expected):
    assert expected in expect_error(write_pair(samples.tobytes()[:size_bytes], **fields))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (b"", "metadata is empty"),
        (b'{"global": {\n"core:datatype": ', "line 2"),
        (b"[1, 2]", 'no "global"'),
        (b'{"global": {"core:author": "Andr\xe9"}}', "--datatype"),
        (b'{"global": {"core:sample_rate": 2400000,5}}', "line 1 column 41"),
        (b'{"global": {"x": ' + b"[" * 300 + b"]" * 300 + b"}}", "nested"),
    ],
    ids=["empty", "truncated", "other JSON", "Latin-1", "unquoted decimal comma", "deeply nested"],
)
def test_malformed_metadata_is_rejected(write_pair, expect_error, samples, text, expected):
    path = write_pair(samples)
    path.write_bytes(text)
    assert expected in expect_error(path)


@pytest.mark.parametrize(
    ("existing_suffix", "missing_suffix"), [(".sigmf-meta", ".sigmf-data"), (".sigmf-data", ".sigmf-meta")]
)
def test_error_names_missing_file_of_pair(write_pair, expect_error, samples, existing_suffix, missing_suffix):
    path = write_pair(samples)
    path.with_suffix(missing_suffix).unlink()
    assert f"'take{missing_suffix}' is missing" in expect_error(path.with_suffix(existing_suffix))


KEYS = "datatype sample_rate num_channels offset trailing_bytes dataset sample_start sample_count header_bytes length"
SCALARS = st.none() | st.booleans() | st.integers(-3, 200) | st.integers() | st.floats() | st.text(max_size=5)
FIELDS = st.dictionaries(st.sampled_from([*KEYS.split(), "frequency"]), SCALARS | st.lists(SCALARS), max_size=2)


@settings(SEEDED_SETTINGS, max_examples=200)
@given(global_fields=FIELDS, captures=st.lists(FIELDS, max_size=2), annotations=st.lists(FIELDS, max_size=2))
def test_arbitrary_metadata_opens_or_raises_one_line_error(write_pair, global_fields, captures, annotations):
    sections = ([{f"core:{key}": item[key] for key in item} for item in items] for items in (captures, annotations))
    path = write_pair(np.exp(0.3j * np.arange(100)).astype(np.complex64), *sections, **global_fields)
    try:
        recording = open_recording(path)
    except InputError as error:
        lines = str(error).splitlines()
        assert len(lines) == 1
        assert lines[0].startswith(f"{path}: ")
    else:
        assert sum(len(block.pairs) for block in recording.blocks()) == recording.sample_count > 0


def test_data_that_does_not_match_sha512_gives_warning(write_pair, samples):
    checksum = hashlib.sha512(samples).hexdigest()
    assert open_recording(write_pair(samples, sha512=checksum.upper())).notices == ()
    (warning,) = open_recording(write_pair(samples[:3000], sha512=checksum)).notices
    assert "does not match core:sha512" in warning


def test_swap_iq_exchanges_components_and_persists_in_annotations(write_pair, samples):
    swapped_samples = (1j * samples.conj()).astype(np.complex64)
    recording = open_recording(write_pair(swapped_samples), swap_iq=True)
    annotated_path = write_annotations(recording, [])
    reopened_recordings = [open_recording(annotated_path, swap_iq=swap_iq) for swap_iq in (False, True)]
    for corrected_recording in (recording, *reopened_recordings, from_samples(swapped_samples, 20e6, swap_iq=True)):
        np.testing.assert_array_equal(read_samples(corrected_recording, 10), samples[10:])
        np.testing.assert_array_equal(to_complex(next(corrected_recording.blocks()).pairs), samples)


@pytest.mark.parametrize("point", ["51.5, 0", {"coordinates": [0, 91]}, {"coordinates": [None, 1]}, {}])
def test_invalid_date_and_geolocation_are_unknown(write_pair, samples, point):
    recording = open_recording(write_pair(samples, [{"core:datetime": "yesterday"}], geolocation=point))
    assert (recording.start_time, recording.geolocation) == (None, None)
