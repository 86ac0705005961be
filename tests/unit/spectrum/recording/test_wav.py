import struct
from datetime import UTC, datetime

import numpy as np
import pytest
import soundfile

from radioscape.spectrum.recording import open_recording, read_samples


def write_wav(path, samples, subtype="PCM_16", container="WAV"):
    soundfile.write(path, samples.view(np.float32).reshape(-1, 2), 2_400_000, subtype, format=container)
    return path


@pytest.mark.parametrize("container", ["WAV", "WAVEX", "RF64"])
@pytest.mark.parametrize(
    ("subtype", "tolerance"),
    [("PCM_U8", 0.012), ("PCM_16", 1e-4), ("PCM_24", 1e-6), ("PCM_32", 1e-6), ("FLOAT", 0), ("DOUBLE", 0)],
)
def test_libsndfile_formats_are_read(tmp_path, samples, container, subtype, tolerance):
    recording = open_recording(write_wav(tmp_path / "take.wav", samples, subtype, container))
    assert recording.sample_rate_hz == 2.4e6
    np.testing.assert_allclose(read_samples(recording), samples, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("name", "center_hz"),
    [
        ("SDRSharp_20240301_101500Z_2437000000Hz_IQ.wav", 2.437e9),
        ("HDSDR_20240301_101500Z_7100kHz_RF.wav", 7.1e6),
        ("take_20MHz.wav", None),
    ],
)
def test_center_frequency_is_parsed_from_file_name(tmp_path, samples, name, center_hz):
    assert open_recording(write_wav(tmp_path / name, samples)).center_hz == center_hz


def test_center_frequency_is_read_from_auxi_chunk(tmp_path, samples):
    path = write_wav(tmp_path / "take.wav", samples)
    auxi = b"auxi" + (36).to_bytes(4, "little") + bytes(32) + (2_440_000_000).to_bytes(4, "little")
    path.write_bytes(path.read_bytes().replace(b"data", auxi + b"data", 1))
    assert open_recording(path).center_hz == 2.44e9


def test_file_with_unfinalized_header_is_read_to_end(tmp_path, samples):
    path = write_wav(tmp_path / "take.wav", samples)
    data = path.read_bytes()
    path.write_bytes(data[:40] + bytes(4) + data[44:-1])
    recording = open_recording(path)
    assert recording.sample_count == len(samples) - 1
    assert "states no length" in recording.notices[0]


@pytest.mark.parametrize(
    ("size_bytes", "expected"), [(0, "empty"), (6, "no WAV"), (30, "truncated"), (999, "truncated")]
)
def test_truncated_file_is_rejected(tmp_path, expect_error, samples, size_bytes, expected):
    path = write_wav(tmp_path / "take.wav", samples)
    path.write_bytes(path.read_bytes()[:size_bytes])
    assert expected in expect_error(path)


@pytest.mark.parametrize(
    ("channel_count", "subtype", "expected"),
    [(1, "PCM_16", "real-valued"), (2, "PCM_16", "Q always equals I"), (4, "PCM_16", "4 channels"), (2, "ULAW", "PCM")],
)
def test_audio_is_rejected(tmp_path, expect_error, samples, channel_count, subtype, expected):
    soundfile.write(tmp_path / "song.wav", np.tile(samples.real[:, None], channel_count), 48_000, subtype)
    assert expected in expect_error(tmp_path / "song.wav")


@pytest.mark.parametrize("container", ["WAV", "RF64"])
def test_samples_after_stale_length_are_read(tmp_path, encode_samples, samples, container):
    path = write_wav(tmp_path / "take.wav", samples[:1000], container=container)
    path.write_bytes(path.read_bytes() + encode_samples(samples[1000:], "ci16_le") + b"\1")
    recording = open_recording(path)
    np.testing.assert_allclose(read_samples(recording), samples, atol=1e-4)
    assert "stale" in recording.notices[0]


@pytest.mark.parametrize("trailer", [b"LIST\4\0\0\0INFO", b"cue \4\0\0\0\0\0\0\0", b"TAG".ljust(128)])
def test_metadata_after_data_chunk_is_not_read_as_samples(tmp_path, samples, trailer):
    path = write_wav(tmp_path / "take.wav", samples)
    path.write_bytes(path.read_bytes() + trailer)
    recording = open_recording(path)
    assert (recording.sample_count, recording.notices) == (len(samples), ())


def test_start_time_is_read_from_auxi_chunk(tmp_path, samples):
    path = write_wav(tmp_path / "take.wav", samples)
    auxi = b"auxi" + struct.pack("<I8H20x", 36, 2026, 5, 5, 1, 12, 30, 15, 250)
    path.write_bytes(path.read_bytes().replace(b"data", auxi + b"data", 1))
    assert open_recording(path).start_time == datetime(2026, 5, 1, 12, 30, 15, 250_000, UTC)


@pytest.mark.parametrize("trailer", [b"", b"LIST\4\0\0\0INFO"])
def test_concatenated_wav_files_give_warning(tmp_path, samples, trailer):
    path = write_wav(tmp_path / "take.wav", samples)
    data = path.read_bytes()
    path.write_bytes(data + trailer + data)
    (warning,) = open_recording(path).notices
    assert f"{len(data):,} bytes after its last chunk are not read" in warning
