import json

import pytest

from tests.cluster.release import wait_until

CLASSIFY_COMMAND = "radioscape classify --json band.sigmf-meta"


def parse_detections(output):
    return {key: json.loads(output)[key] for key in ("labels", "bursts")}


def test_remote_classification_matches_local(release):
    expected = parse_detections(release.run_local(CLASSIFY_COMMAND))
    assert expected["labels"]
    assert parse_detections(release.run_remote(CLASSIFY_COMMAND)) == expected


@pytest.mark.usefixtures("sites")
@pytest.mark.parametrize(
    "command",
    ["radioscape locate {}/office.map scans.csv", "radioscape track run {}/room.tracker room/test.csv"],
    ids=["survey", "links"],
)
def test_remote_localization_and_tracking_match_local(release, command):
    expected = release.run_local(command.format("local"))
    assert expected.count("\n") > 10
    assert release.run_remote(command.format("remote")) == expected


def test_one_address_reaches_every_api(release):
    release.run_remote("python3 call_all_apis.py")


def test_torchserve_classification_matches_local(upgradable_release):
    upgradable_release.deploy("torchserve.enabled=true")

    def is_rollout_complete():
        pods = upgradable_release.get_resource("pods", "--selector", "app.kubernetes.io/component=classifier")["items"]
        return all("initContainers" in pod["spec"] for pod in pods)

    wait_until(is_rollout_complete, 60)
    assert parse_detections(upgradable_release.run_remote(CLASSIFY_COMMAND)) == parse_detections(
        upgradable_release.run_local(CLASSIFY_COMMAND)
    )
