"""Files that released versions wrote from simulated sites. Never regenerate them; add a directory for a new format."""

import json
import subprocess

import numpy as np
import pytest

from radioscape._core import archive
from radioscape.errors import InputError
from radioscape.radiomap.maps import open_map
from radioscape.radiomap.survey import Scans
from radioscape.spectrum.classifier import classify
from radioscape.spectrum.models import load_model
from radioscape.spectrum.recording import from_samples
from radioscape.spectrum.simulator.band import Band, simulate
from radioscape.tracking.links import Frames
from radioscape.tracking.tracker import open_tracker
from tools.testing.processes import RADIOSCAPE, Platform, build_environment, wait_until


@pytest.fixture
def expected_arrays(fixture_directory):
    return {
        name: np.array(value, float)
        for name, value in json.loads((fixture_directory / "answers.json").read_text()).items()
    }


def assert_map_matches(radio_map, expected_arrays):
    """Compare with tolerances, since a later release may estimate positions slightly differently."""
    fixes = radio_map.locate(Scans.from_dense(radio_map.transmitters, expected_arrays["scans_dbm"]))
    np.testing.assert_allclose(fixes.points.xy_m, expected_arrays["fixes_m"], atol=0.2)
    np.testing.assert_allclose(fixes.radius_m, expected_arrays["radius_m"], rtol=0.1)
    np.testing.assert_allclose(
        radio_map.predict(fixes.points).rssi_dbm, expected_arrays["levels_at_fixes_dbm"], atol=0.5
    )
    assert (fixes.points.zone == expected_arrays["zones"]).all()
    assert (len(radio_map.survey), radio_map.survey.simulated) == (48, True)


def assert_tracker_matches(tracker, expected_arrays):
    tracks = tracker.run(
        Frames(tracker.links, expected_arrays["frames_s"], expected_arrays["frames_dbm"].astype(np.float32))
    )
    np.testing.assert_allclose(tracks.xy_m[-1], expected_arrays["last_position_m"], atol=0.1)


def test_released_map_opens(fixture_directory, expected_arrays):
    assert_map_matches(open_map(fixture_directory / "office.map"), expected_arrays)


def test_released_tracker_opens(fixture_directory, expected_arrays):
    assert_tracker_matches(open_tracker(fixture_directory / "room.tracker"), expected_arrays)


@pytest.mark.parametrize(("kind", "open_file"), [("map", open_map), ("tracker", open_tracker)])
def test_newer_format_error_names_file_and_version(tmp_path, kind, open_file):
    path = tmp_path / "later"
    path.write_bytes(archive.pack_archive(kind, 99, {}, {}))
    with pytest.raises(InputError, match=f"later: it is a {kind} of format 99, which needs a newer Radioscape"):
        open_file(path)


def test_released_model_opens(fixture_directory):
    band = Band(seed=1)
    ((samples, _),) = simulate(band)
    recording = from_samples(samples, band.sample_rate_hz, band.center_hz)
    assert set(classify(recording, [load_model(fixture_directory / "model.onnx")]).labels) >= set(band.signals)


def test_released_backup_is_restored_and_served(fixture_directory, expected_arrays, tmp_path):
    with Platform(tmp_path) as platform:
        command = [RADIOSCAPE, "restore", fixture_directory / "backup.zip"]
        subprocess.run(command, env=build_environment(redis_url=platform.redis.url), check=True)
        client = platform.client(platform.serve("mapper", "tracker", "scheduler"))
        assert_map_matches(client.maps.download("office"), expected_arrays)
        assert_tracker_matches(client.tracking.download("room"), expected_arrays)
        assert client.maps.build("office", "knn").accuracy.positions == 24  # the survey was restored completely
        assert [zone.name for zone in client.tracking.sites("room")[0].site.zones] == ["desk"]
        schedule = wait_until(lambda: (status := client.schedule.status()).leader and status)
        assert [receiver.name for receiver in schedule.receivers if receiver.HasField("override")] == ["usrp2"]
        assert schedule.ledger.joules > 100
