import numpy as np
import pytest
import sigmf
from scipy import signal

from radioscape.errors import InputError
from radioscape.spectrum.recording import open_recording, write_sigmf
from radioscape.spectrum.recording.metadata import MAX_METADATA_BYTES
from radioscape.spectrum.simulator.band import MAX_BURSTS, MAX_DURATION_S, SIGNAL_NAMES, Band, write_simulation
from radioscape.spectrum.simulator.impairments import Emission, RadioLink, Receiver, generate_carrier
from radioscape.spectrum.simulator.scenes import generate_random_scene, render_scene
from radioscape.spectrum.simulator.traffic import generate_packet, get_duration_s


def test_write_simulation_writes_valid_deterministic_sigmf(tmp_path):
    paths = [write_simulation(tmp_path / f"{name}", Band(seed=seed)) for name, seed in enumerate((1, 1, 2))]
    first_data, same_seed_data, other_seed_data = (path.with_suffix(".sigmf-data").read_bytes() for path in paths)
    assert first_data == same_seed_data != other_seed_data
    sigmf.fromfile(str(paths[0])).validate()
    recording = open_recording(paths[0])
    assert recording.simulated
    assert {annotation.label for annotation in recording.annotations} == {"wifi", "bluetooth", "zigbee"}


@pytest.mark.parametrize("name", SIGNAL_NAMES)
def test_write_simulation_supports_every_signal_with_impairments(tmp_path, name):
    band = Band([name], 5e-3, 20e6, 2437e6, has_faults=True, seed=SIGNAL_NAMES.index(name))
    recording = open_recording(write_simulation(tmp_path / name, band))
    assert recording.sample_count == 100_000
    assert recording.annotations


@pytest.mark.parametrize(("technology", "rate_hz"), [("wifi", 100e6), ("bluetooth", 7.31e6), ("zigbee", 50e6)])
def test_render_scene_preserves_packet_time_frequency_and_snr(technology, rate_hz):
    rng = np.random.default_rng(0)
    packet = generate_packet(rng, technology)
    scene = render_scene(
        rng, [Emission(packet, 1e-3, RadioLink(rate_hz / 5, 40))], Receiver(rate_hz), 2e-3 + get_duration_s(packet)
    )
    (box,) = scene.boxes
    burst_samples = scene.samples[round(box.start_s * rate_hz) : round(box.end_s * rate_hz)]
    assert np.mean(abs(burst_samples) ** 2) == pytest.approx(1e4 * packet.bandwidth_hz / rate_hz, rel=0.1)
    assert np.mean(abs(scene.samples[: round(0.98e-3 * rate_hz)]) ** 2) == pytest.approx(1, rel=0.1)
    offset_hz, power = signal.welch(burst_samples, rate_hz, return_onesided=False)
    assert np.average(offset_hz, weights=power) == pytest.approx(rate_hz / 5, abs=0.1 * packet.bandwidth_hz)


def test_random_scenes_have_finite_samples_and_in_range_boxes():
    for seed in range(60):
        scene = generate_random_scene(np.random.default_rng(seed))
        assert np.isfinite(scene.samples).all()
        for box in scene.boxes:
            assert 0 <= box.start_s < box.end_s <= len(scene.samples) / scene.sample_rate_hz
            assert -scene.sample_rate_hz / 2 <= box.low_hz < box.high_hz <= scene.sample_rate_hz / 2


def test_generate_carrier_matches_complex_exponential():
    np.testing.assert_allclose(
        generate_carrier(0.123, 1000, 77, 2), 2 * np.exp(0.246j * np.pi * np.arange(77, 1077)), atol=1e-5
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"signals": ["wify"]}, "wify"),
        ({"sample_rate_hz": 1e5}, "sample rate"),
        ({"duration_s": 0}, "duration"),
        ({"center_hz": 900e6}, "no wifi channel"),
    ],
)
def test_invalid_band_settings_raise_and_write_no_file(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        write_simulation(tmp_path / "band", Band(**settings))
    assert not list(tmp_path.iterdir())


def test_write_simulation_requires_overwrite_for_real_recording(tmp_path):
    write_simulation(write_simulation(tmp_path / "band", Band(duration_s=1e-3)), Band(duration_s=2e-3))
    assert open_recording(tmp_path / "band").sample_count == 100_000
    real_path = write_sigmf(tmp_path / "real", [generate_carrier(0.1, 500, amplitude=0.1)], 20e6, None, [])
    with pytest.raises(InputError, match=r"exists.*--overwrite"):
        write_simulation(real_path, Band())
    assert open_recording(real_path).sample_count == 500
    assert open_recording(write_simulation(real_path, Band(duration_s=1e-3), overwrite=True)).simulated


def test_max_bursts_allows_max_duration_and_fits_metadata_limit(tmp_path):
    path = write_simulation(tmp_path / "band", Band(duration_s=0.2, seed=2))
    burst_count = len(open_recording(path).annotations)
    assert burst_count / 0.2 * MAX_DURATION_S < MAX_BURSTS < MAX_METADATA_BYTES / (path.stat().st_size / burst_count)


@pytest.mark.parametrize("directory", [".", ".."])
def test_write_simulation_rejects_directory_path(tmp_path, monkeypatch, directory):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="it is a directory"):
        write_simulation(directory, Band())


def test_write_simulation_rejects_excessive_burst_count_early(tmp_path):
    with pytest.raises(InputError, match="give a shorter --duration"):
        write_simulation(tmp_path / "band", Band(["bluetooth"] * 20, 600, 4e6))
    assert not list(tmp_path.iterdir())
