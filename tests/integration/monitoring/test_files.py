"""Static checks of the alert rules and dashboards."""

import re
import subprocess
from pathlib import Path

import yaml

from radioscape.v1.platform_pb2 import Sensor
from radioscape.v1.tracking_pb2 import SiteActivity
from radioscape_services.server.sensor_metrics import SENSORS, count_sensors
from tools import dashboards

ALERT_TESTS_PATH = Path(__file__).with_name("alerts.test.yaml")
RULES_PATH = dashboards.OUTPUT_DIRECTORY.with_name("rules") / "alerts.yaml"


def test_alert_rules_pass_promtool_tests():
    result = subprocess.run(["promtool", "test", "rules", ALERT_TESTS_PATH], capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stdout + result.stderr


def test_every_alert_is_tested_documented_and_has_namespace_selector():
    manual = (ALERT_TESTS_PATH.parents[3] / "docs" / "guides" / "monitoring.md").read_text()
    for rule in yaml.safe_load(RULES_PATH.read_text())["groups"][0]["rules"]:
        assert rule["alert"] in ALERT_TESTS_PATH.read_text()
        assert rule["alert"] in manual
        assert rule["annotations"]["action"] in manual
        assert not re.search(r'radioscape_\w+\b(?!\{namespace=~"\.\*")', rule["expr"])


def test_dashboards_are_current():
    stored_texts = {path: path.read_text() for path in dashboards.OUTPUT_DIRECTORY.iterdir()}
    assert stored_texts == dashboards.render_dashboards(), "run: python -m tools.dashboards"


def test_sensor_gauge_counts_silent_sensors_and_drops_expired_ones():
    def get_counts():
        return {tuple(sample.labels.values()): sample.value for sample in SENSORS.collect()[0].samples if sample.value}

    radios = [Sensor(source={"live": True}, silent_s=silent_s) for silent_s in (1, 40, 4000)]
    radios.append(Sensor(source={"simulated": True}, silent_s=40))
    networks = [SiteActivity(frame_count=9, live=True, silent_s=silent_s) for silent_s in (40, 90_000)]
    count_sensors(radios, [*networks, SiteActivity()])
    assert get_counts() == {
        ("radio", "sending", "live", "real"): 1,
        ("radio", "silent", "live", "real"): 2,
        ("radio", "silent", "recorded", "simulated"): 1,
        ("network", "silent", "live", "real"): 1,
    }
    count_sensors([], [])
    assert not get_counts()
