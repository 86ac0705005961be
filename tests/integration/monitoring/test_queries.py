"""Every panel query and alert input, on a real Prometheus that scrapes real services under all workloads."""

import json
import math
import re
import time
from dataclasses import replace

import numpy as np
import pytest
import urllib3

from radioscape.radiomap import simulator as radiomap_simulator
from radioscape.tracking import simulator as tracking_simulator
from radioscape.tracking.calibration import calibrate
from radioscape_cli.simulated_site.emitters import HallStreams
from tools.dashboards import OUTPUT_DIRECTORY
from tools.testing.processes import Platform, Process, find_free_port, wait_until
from tools.testing.streams import build_fleet_toml, run_agent

RULES_PATH = OUTPUT_DIRECTORY.with_name("rules") / "alerts.yaml"
PANEL_QUERIES = {
    f"{path.stem}: {query_panel['title']}: {target['refId']}": target["expr"]
    for path in OUTPUT_DIRECTORY.glob("*.json")
    for query_panel in json.loads(path.read_text())["panels"]
    for target in query_panel["targets"]
}
ALERT_INPUTS = {selector: selector for selector in re.findall(r"radioscape_\w+\{.*?\}", RULES_PATH.read_text())}
del ALERT_INPUTS['radioscape_sensor_lost{namespace=~".*"}']  # absent unless a sensor is lost; see test_lost_sensors.py


class Prometheus(Process):
    """Scrapes one service as three targets: two replicas in a namespace, and one without a namespace, as in Compose."""

    def __init__(self, directory, service):
        self.address = f"127.0.0.1:{find_free_port()}"
        config_path = directory / "prometheus.json"
        labels = [{"namespace": "lab", "pod": "a"}, {"namespace": "lab", "pod": "b"}, {}]
        targets = [{"targets": [f"127.0.0.1:{service.http_port}"], "labels": target_labels} for target_labels in labels]
        settings = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(RULES_PATH)],
            "scrape_configs": [{"job_name": "radioscape", "static_configs": targets}],
        }
        config_path.write_text(json.dumps(settings))
        options = (
            f"--config.file={config_path}",
            f"--storage.tsdb.path={directory}/tsdb",
            f"--web.listen-address={self.address}",
        )
        super().__init__(["prometheus", *options], directory / "prometheus.log")

    def get(self, path, **fields):
        response = urllib3.request("GET", f"http://{self.address}/api/v1/{path}", fields=fields, timeout=10).json()
        assert response["status"] == "success", (fields, response)
        return response["data"]

    def query_series(self, query, namespace="lab"):
        """Return the labels and finite values of `query`, after substituting Grafana's variables."""
        query = query.replace("$namespace", namespace).replace("$__rate_interval", "1m")
        series = [(sample["metric"], float(sample["value"][1])) for sample in self.get("query", query=query)["result"]]
        return [(labels, value) for labels, value in series if math.isfinite(value)]

    def find_empty_queries(self, queries, namespace="lab"):
        return [name for name, query in queries.items() if not self.query_series(query, namespace)]


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    directory = tmp_path_factory.mktemp("monitoring")
    with Platform(directory) as platform:
        service = platform.launch("ingest", "classifier", "mapper", "tracker", "scheduler")
        server = Prometheus(directory, service).launch()
        platform.callback(server.kill)
        rng = np.random.default_rng(0)
        room = tracking_simulator.simulate_site(rng)
        survey = radiomap_simulator.simulate_site(rng, transmitter_count=6).simulate_survey(30, rng)
        empty_frames = room.record(*room.empty(), rng)
        tracker = calibrate(room.nodes, empty_frames)
        scans = replace(survey.scans[:2], device=np.array(["cart", "phone"]))

        client = platform.client(service.wait_until_ready())
        client.tracking.upload("room", tracker)
        client.maps.add_survey("office", survey)
        client.maps.build("office", "knn")
        wait_until(lambda: "Server is ready" in server.log_path.read_text())
        # rate() needs a scrape of each counter before its first increment.
        wait_until(lambda: server.query_series("count(radioscape_serving) == 15"))
        client.schedule.set_fleet(build_fleet_toml("a"))
        with run_agent(client, "a"), HallStreams(client):
            deadline_s = time.monotonic() + 60
            for frame_index in range(len(empty_frames)):
                client.maps.send_scans("office", scans)
                client.tracking.send_links("room", room.nodes, [empty_frames[frame_index : frame_index + 1]], live=True)
                time.sleep(0.5)
                if (
                    not any(server.find_empty_queries(PANEL_QUERIES, namespace) for namespace in ("lab", ""))
                    or time.monotonic() > deadline_s
                ):
                    break
        yield server


def test_every_panel_has_data_only_in_selected_namespace(prometheus):
    assert not prometheus.find_empty_queries(PANEL_QUERIES)
    assert not prometheus.find_empty_queries(PANEL_QUERIES, namespace="")
    assert prometheus.find_empty_queries(PANEL_QUERIES, namespace="elsewhere") == list(PANEL_QUERIES)


def test_every_alert_input_has_data(prometheus):
    assert ALERT_INPUTS
    assert not prometheus.find_empty_queries(ALERT_INPUTS)
    rules = prometheus.get("rules")["groups"][0]["rules"]
    assert {rule["health"] for rule in rules} == {"ok"}


def test_panels_label_simulated_data_and_do_not_sum_replicated_gauges(prometheus):
    def query_panel(name):
        return prometheus.query_series(PANEL_QUERIES[f"radioscape-{name}: A"])

    for name in ("occupancy: Radio data", "positioning: Link data", "energy: Sightings"):
        assert query_panel(name) == [({}, 1)]
    occupancies = query_panel("occupancy: Channel occupancy")
    assert {labels["data"] for labels, _ in occupancies} == {"simulated"}
    assert 0 < max(occupancy for _, occupancy in occupancies) < 1
    # Immediately after a state change, the latest scrapes of the two replicas differ.
    assert wait_until(lambda: sum(count for _, count in query_panel("energy: Receivers")) == 1, 20)
