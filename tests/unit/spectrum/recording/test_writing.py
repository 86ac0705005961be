import json

import numpy as np
import pytest
import sigmf
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from radioscape.errors import InputError
from radioscape.spectrum.recording import (
    Annotation,
    from_samples,
    open_recording,
    read_samples,
    write_annotations,
    write_sigmf,
)

BURST = Annotation("wifi", 100, 200, 2.428e9, 2.446e9, "a beacon")
USER_ANNOTATION = {"core:sample_start": 500, "core:sample_count": 10, "core:label": "mine", "core:comment": "keep this"}


def validate_and_open(path):
    """Validate the metadata at `path` before the `sigmf` package can repair it, then open it with that package."""
    sigmf.validate.validate(json.loads(path.read_bytes()))
    return sigmf.fromfile(str(path))


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize("datatype", ["cf64_le", "cf32_le", "cf32_be", "ci32_le", "ci16_le", "cu16_be", "ci8", "cu8"])
def test_sigmf_package_validates_and_reads_output(tmp_path, samples, datatype):
    path = write_sigmf(tmp_path / "take", np.split(samples, 4), 20e6, 2.437e9, [BURST], datatype=datatype)
    np.testing.assert_allclose(validate_and_open(path).read_samples(), samples, atol=0.012)
    recording = open_recording(path)
    assert (recording.sample_rate_hz, recording.center_hz, recording.annotations) == (20e6, 2.437e9, (BURST,))
    np.testing.assert_allclose(read_samples(recording), samples, atol=2**-7 if "8" in datatype else 2**-15)


@settings(derandomize=True, database=None, deadline=None, max_examples=25)
@given(st.lists(st.builds(Annotation, st.text(), st.integers(-50, 150), st.integers(0, 150)), max_size=5))
def test_annotations_are_valid_and_clipped_to_recording(tmp_path_factory, annotations):
    chunk = np.exp(0.3j * np.arange(100)) / 2
    path = write_sigmf(tmp_path_factory.mktemp("boxes") / "take", [chunk], 2e6, None, annotations, simulated=True)
    assert len(validate_and_open(path).get_annotations()) == len(annotations)
    recording = open_recording(path)
    assert recording.simulated
    assert all(0 <= annotation.start_sample <= 100 - annotation.sample_count for annotation in recording.annotations)


def test_integer_samples_saturate(tmp_path):
    write_sigmf(tmp_path / "take", [np.array([3 - 3j])], 2e6, None, [])
    assert np.fromfile(tmp_path / "take.sigmf-data", "<i2").tolist() == [32767, -32768]


def test_failed_write_preserves_existing_recording(tmp_path, samples):
    write_sigmf(tmp_path / "take", [samples], 2e6, None, [])
    original_files = read_directory(tmp_path)
    with pytest.raises(InputError, match="NaN"):
        write_sigmf(tmp_path / "take", [samples, samples * np.nan], 2e6, None, [], overwrite=True)
    assert read_directory(tmp_path) == original_files


def test_annotation_file_includes_user_annotations(write_pair, samples):
    path = write_pair(samples, annotations=[USER_ANNOTATION])
    original_files = read_directory(path.parent)
    output_path = write_annotations(open_recording(path), [BURST])
    assert output_path.name == "take.radioscape.sigmf-meta"
    assert read_directory(path.parent) == original_files | {output_path.name: output_path.read_bytes()}
    generated_annotation, user_annotation = validate_and_open(output_path).get_annotations()
    assert (generated_annotation["core:label"], generated_annotation["core:generator"], user_annotation) == (
        "wifi",
        "radioscape",
        USER_ANNOTATION,
    )


@pytest.mark.parametrize("source_name", ["take.sigmf-meta", "take.radioscape.sigmf-meta"])
def test_second_write_replaces_only_generated_annotations(write_pair, samples, source_name):
    path = write_pair(samples, annotations=[USER_ANNOTATION])
    write_annotations(open_recording(path), [BURST])
    output_path = write_annotations(open_recording(path.with_name(source_name)), [Annotation("zigbee", 0, 5)])
    assert [annotation.label for annotation in open_recording(output_path).annotations] == ["zigbee", "mine"]


@pytest.mark.parametrize(
    ("output_name", "expected"),
    [("take.sigmf-meta", "not a file of Radioscape's"), ("take.radioscape.sigmf-meta", "edited")],
)
def test_user_metadata_is_not_overwritten(write_pair, samples, output_name, expected):
    path = write_pair(samples, annotations=[USER_ANNOTATION])
    recording = open_recording(path)
    output_path = write_annotations(recording, [BURST])
    output_path.write_text(output_path.read_text().replace("wifi", "corrected"))
    original_files = read_directory(path.parent)
    with pytest.raises(InputError, match=expected):
        write_annotations(recording, [BURST], path.with_name(output_name))
    assert read_directory(path.parent) == original_files


def test_dialect_is_repaired_without_losing_fields(write_pair, samples):
    path = write_pair(samples, [{"core:length": 4000, "core:datetime": 1234}], None, version=None, datatype="CF32")
    (capture,) = validate_and_open(write_annotations(open_recording(path), [BURST])).get_captures()
    assert capture == {"core:sample_start": 0, "core:length": 4000, "radioscape:original_datetime": 1234}


@pytest.mark.parametrize("name", ["take.cf32", "take.wav", "take.sigmf"])
def test_annotations_in_another_directory_reference_same_samples(tmp_path, write_pair, samples, name):
    samples.tofile(tmp_path / "take.cf32")
    soundfile.write(tmp_path / "take.wav", samples.view(np.float32).reshape(-1, 2), 2_000_000, "FLOAT")
    sigmf.fromfile(str(write_pair(samples))).archive(str(tmp_path / "take.sigmf"))
    (tmp_path / "out").mkdir()
    output_path = write_annotations(
        open_recording(tmp_path / name, sample_rate_hz=2e6), [BURST], tmp_path / "out/found"
    )
    assert validate_and_open(output_path).get_global_field("core:dataset") == name
    np.testing.assert_array_equal(read_samples(open_recording(output_path)), samples)


def test_annotations_require_data_file(samples):
    with pytest.raises(InputError, match="need a file"):
        write_annotations(from_samples(samples, 2e6), [BURST])


@pytest.mark.parametrize("existing_name", ["take.sigmf-meta", "take.sigmf-data"])
def test_write_sigmf_replaces_existing_file_only_with_overwrite(tmp_path, samples, existing_name):
    (tmp_path / existing_name).write_bytes(b"measurement")
    with pytest.raises(InputError, match=f"{existing_name}' exists.*--overwrite"):
        write_sigmf(tmp_path / "take", [samples], 2e6, None, [])
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {existing_name: b"measurement"}
    assert open_recording(write_sigmf(tmp_path / "take", [samples], 2e6, None, [], overwrite=True)).sample_count == 4000


def test_write_sigmf_preserves_file_created_while_it_writes(tmp_path, samples):
    def generate_chunks():
        yield samples
        (tmp_path / "take.sigmf-data").write_bytes(b"measurement")

    with pytest.raises(InputError, match="exists"):
        write_sigmf(tmp_path / "take", generate_chunks(), 2e6, None, [])
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"measurement"]


def test_write_annotations_replaces_edited_file_only_with_overwrite(write_pair, samples):
    recording = open_recording(write_pair(samples))
    path = write_annotations(recording, [BURST])
    path.write_text(path.read_text().replace(BURST.label, "edited"))
    with pytest.raises(InputError, match="--overwrite"):
        write_annotations(recording, [BURST])
    write_annotations(recording, [BURST], overwrite=True)
    assert [annotation.label for annotation in open_recording(path).annotations] == [BURST.label]
