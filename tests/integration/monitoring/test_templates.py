"""Rendering of the chart's `monitoring` values."""

import json
import subprocess

import pytest
import yaml

from tools.dashboards import OUTPUT_DIRECTORY, render_dashboards


def run_helm_template(*values):
    command = [
        "helm",
        "template",
        "radioscape",
        OUTPUT_DIRECTORY.parent,
        "--namespace",
        "lab",
        "--kube-version",
        "1.33.0",
    ]
    values = ("image.registry=registry.example.com", *values)
    return subprocess.run(
        [*command, *(f"--set={value}" for value in values)], capture_output=True, text=True, timeout=60
    )


def render_chart(*values):
    result = run_helm_template(*values)
    assert result.returncode == 0, result.stderr
    objects = filter(None, yaml.safe_load_all(result.stdout))
    return {
        (resource["kind"], resource["metadata"]["name"].removeprefix("radioscape-")): resource for resource in objects
    }


def get_pod_template(objects, name):
    return objects["Deployment", name]["spec"]["template"]


def run_promtool_check(*arguments):
    result = subprocess.run(["promtool", "check", *arguments], capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture(scope="module")
def monitoring_objects():
    return render_chart(
        *(f"monitoring.{component}.enabled=true" for component in ("stack", "operator", "dashboards")),
        "monitoring.operator.labels.release=theirs",
        "monitoring.stack.prometheus.alertmanagers={127.0.0.1:9093}",
        "networkPolicy.scrapers[0].podSelector.matchLabels.app=theirs",
    )


def test_scrape_annotations_use_metrics_port_and_can_be_disabled(monitoring_objects):
    ingest = get_pod_template(monitoring_objects, "ingest")
    ports = {port["name"]: port["containerPort"] for port in ingest["spec"]["containers"][0]["ports"]}
    assert ingest["metadata"]["annotations"]["prometheus.io/port"] == str(ports["metrics"])
    assert "prometheus" not in json.dumps(list(render_chart("monitoring.annotations=false").values()))


def test_operator_resources_select_release_namespace_and_service_port(monitoring_objects, tmp_path):
    rule, monitor = monitoring_objects["PrometheusRule", "alerts"], monitoring_objects["ServiceMonitor", "services"]
    assert rule["metadata"]["labels"]["release"] == monitor["metadata"]["labels"]["release"] == "theirs"
    for alert in rule["spec"]["groups"][0]["rules"]:
        assert alert["expr"].count("radioscape_") == alert["expr"].count('namespace="lab"')
    (tmp_path / "rules.json").write_text(json.dumps(rule["spec"]))
    run_promtool_check("rules", tmp_path / "rules.json")
    service = monitoring_objects["Service", "ingest"]
    assert monitor["spec"]["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert monitor["spec"]["endpoints"][0]["port"] in {port["name"] for port in service["spec"]["ports"]}


def test_prometheus_accepts_its_configuration(monitoring_objects, tmp_path):
    data = monitoring_objects["ConfigMap", "prometheus"]["data"]
    config = yaml.safe_load(data["prometheus.yaml"])
    (discovery,) = config["scrape_configs"][0].pop("kubernetes_sd_configs")  # Debian's promtool is built without it
    assert discovery["namespaces"]["names"] == ["lab"]
    for name, text in (data | {"prometheus.yaml": json.dumps(config)}).items():
        (tmp_path / name).write_text(text)
    run_promtool_check("config", tmp_path / "prometheus.yaml")


def test_grafana_mounts_dashboard_config_maps_with_sidecar_label(monitoring_objects):
    volumes = {volume["name"]: volume for volume in get_pod_template(monitoring_objects, "grafana")["spec"]["volumes"]}
    mounted = {}
    for source in volumes["dashboards"]["projected"]["sources"]:
        config_map = monitoring_objects["ConfigMap", source["configMap"]["name"].removeprefix("radioscape-")]
        assert config_map["metadata"]["labels"]["grafana_dashboard"] == "1"
        mounted |= {name: json.loads(text) for name, text in config_map["data"].items()}
    assert mounted == {path.name: json.loads(text) for path, text in render_dashboards().items()}
    assert monitoring_objects["Secret", "grafana"]["data"]["admin-password"]


@pytest.mark.parametrize(
    ("caller", "callee", "port"), [("prometheus", "ingest", 7651), ("grafana", "prometheus", 9090)]
)
def test_restricted_network_policies_allow_monitoring_stack(monitoring_objects, caller, callee, port):
    (rule,) = (
        ingress_rule
        for ingress_rule in monitoring_objects["NetworkPolicy", callee]["spec"]["ingress"]
        if {"port": port} in ingress_rule["ports"]
    )
    labels = get_pod_template(monitoring_objects, caller)["metadata"]["labels"]
    assert any(peer["podSelector"]["matchLabels"].items() <= labels.items() for peer in rule["from"])


def test_misspelled_value_error_names_the_key():
    assert "retension" in run_helm_template("monitoring.stack.prometheus.retension=1d").stderr
