"""`radioscape up` serves everything in a data directory that a released version wrote."""

import numpy as np
import pytest

from radioscape.radiomap.reading import read_scans
from radioscape.tracking.links import Frames

CHECKPOINT_FRAME_COUNT = 60


@pytest.fixture
def client(local_platform):
    return local_platform.client


def test_map_versions_keep_their_surveys(client):
    radio_maps = [client.maps.download("office", version) for version in (1, 2)]
    assert [(radio_map.method, len(radio_map.survey)) for radio_map in radio_maps] == [("auto", 32), ("knn", 44)]


def test_scans_that_were_not_built_into_a_map_are_preserved(client):
    for site, scan_count in {"office": 52, "unbuilt": 32}.items():
        client.maps.build(site, "knn")
        assert len(client.maps.download(site).survey) == scan_count


def test_uploaded_map_locates(client, fixture_directory, expected):
    scans = read_scans(fixture_directory / "scans.csv", like=client.maps.download("uploaded").survey)
    fixes = client.maps.locate("uploaded", scans)
    np.testing.assert_allclose(fixes.points.xy_m, expected["maps"]["degrees"]["xy_m"], atol=0.2)


def test_sensor_positions_are_preserved(client):
    assert {sensor.name for sensor in client.maps.sites("office")[0].sensors} == {"roof", "hall", "door"}


def test_fixes_are_preserved(client):
    response = next(response for response in client.maps.watch(["office"], resume_token="0") if response.batches)
    assert {fix.device for fix in response.batches[0].fixes} == {"phone"}


def test_model_is_preserved_and_active(client, expected):
    response = client.list_models()
    assert expected["model_version"] in [model.version for model in response.models]
    assert expected["model_version"] in [activation.version for activation in response.activations]


def test_sightings_are_preserved(client):
    response = next(response for response in client.watch(["roof"], resume_token="0") if response.sightings)
    assert len(response.sightings[0].bursts) > 0


def test_fleet_and_override_are_preserved(client, expected):
    assert [receiver.name for receiver in client.schedule.fleet().receivers] == expected["receivers"]
    for _ in client.schedule.watch():
        if (schedule := client.schedule.status()).leader:
            break
    overridden = [receiver.name for receiver in schedule.receivers if receiver.HasField("override")]
    assert overridden == expected["receivers"][:1]


@pytest.mark.parametrize("site", ["auto", "reference"])
def test_tracking_resumes_from_checkpoint_and_resume_token(client, fixture_directory, expected, site):
    record = expected["trackers"][site]
    tracker = client.tracking.download(site)
    assert len(client.tracking.versions(site)) == 2
    assert [zone.name for zone in client.tracking.sites(site)[0].site.zones] == ["west"]
    with np.load(fixture_directory / "trackers" / "frames.npz") as arrays:
        frames = Frames(tracker.links, arrays["time_s"], arrays["rssi_dbm"])[CHECKPOINT_FRAME_COUNT:]
    client.tracking.send_links(site, tracker.nodes, [frames])
    moments = []
    for response in client.tracking.watch([site], resume_token=record["resume_token"]):
        moments += [moment for batch in response.batches for moment in batch.moments]
        if len(moments) >= len(frames):
            break
    for moment, people in zip(moments, record["people"], strict=True):
        np.testing.assert_allclose([(p.track, p.x_m, p.y_m) for p in moment.people], people, atol=0.2)
