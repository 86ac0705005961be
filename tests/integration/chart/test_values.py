"""Rendering of the values for images, scaling, protocols and the console."""

import json

import pytest
import yaml

from radioscape_services.runtime.settings import ConsoleSettings, load_settings
from tests.integration.chart.rendering import (
    CHART,
    COMBINATIONS,
    NO_TLS_SETTINGS,
    REGISTRY,
    get_environment,
    get_pod_specs,
    render_chart,
    select_by_kind,
)


@pytest.mark.parametrize(
    ("settings", "prefix"),
    [
        ((), REGISTRY),
        (("image.registry=localhost:5000/",), "localhost:5000"),
        (("image.registry=", "image.repository=team/radioscape"), "team"),
        (("image.registry=", f"image.repository={REGISTRY}/radioscape"), REGISTRY),
    ],
)
def test_registry_prefixes_every_project_image(settings, prefix):
    overrides = "services.mapper.image.repository=radioscape-learn,services.tracker.image.repository=other.example/own"
    pods = get_pod_specs(
        render_chart(*NO_TLS_SETTINGS, "torchserve.enabled=true", "image.tag=v1", overrides, *settings)
    )
    images = {container["image"] for pod in pods for container in pod["containers"] + pod.get("initContainers", [])}
    expected = {f"{prefix}/radioscape{suffix}:v1" for suffix in ("", "-learn", "-torchserve")}
    assert {image for image in images if not image.startswith("redis:")} == {*expected, "other.example/own:v1"}


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("defaults.replicas=1", (1, 3)),
        ("defaults.replicas=2", (2, 3)),
        ("defaults.replicas=5", (5, 5)),
        ("services.classifier.replicas=0", (1, 3)),
        ("defaults.replicas=2,services.classifier.autoscaling.minReplicas=1", (1, 3)),
        ("defaults.replicas=5,defaults.autoscaling.maxReplicas=4", (4, 4)),
    ],
)
def test_autoscaler_bounds_follow_replicas(setting, expected):
    spec = select_by_kind(render_chart(*NO_TLS_SETTINGS, setting), "HorizontalPodAutoscaler")["classifier"]["spec"]
    assert (spec["minReplicas"], spec["maxReplicas"]) == expected


def test_gpu_pool_runs_classifiers_beside_unchanged_cpu_pool():
    objects = render_chart(*COMBINATIONS["gpu"])
    deployments = select_by_kind(objects, "Deployment")
    pool = deployments.pop("classifier-gpu")
    pod = pool["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert container["args"] == ["serve", "classifier"]
    assert container["image"].startswith(f"{REGISTRY}/radioscape-cuda:")
    assert container["resources"]["limits"]["nvidia.com/gpu"] == 1
    assert (pod["runtimeClassName"], pod["tolerations"][0]["key"]) == ("nvidia", "nvidia.com/gpu")
    assert pool["spec"]["strategy"]["rollingUpdate"] == {"maxUnavailable": 1, "maxSurge": 0}
    assert get_environment(pool) == get_environment(deployments["classifier"]) | {"DEVICE": "cuda"}
    assert get_pod_specs(deployments.values()) == get_pod_specs(
        select_by_kind(render_chart(*NO_TLS_SETTINGS), "Deployment").values()
    )
    assert "classifier-gpu" in select_by_kind(objects, "NetworkPolicy")


def test_keda_trigger_references_its_authentication():
    (trigger,) = select_by_kind(render_chart(*COMBINATIONS["full"]), "ScaledObject")["classifier"]["spec"]["triggers"]
    assert trigger["authenticationRef"] == {"name": "prometheus"}
    assert trigger["metadata"]["authModes"] == "tls,bearer"


def test_app_protocol_follows_tls_unless_set():
    def get_protocol(*settings):
        return select_by_kind(render_chart(*settings), "Service")["ingest"]["spec"]["ports"][0]["appProtocol"]

    assert get_protocol() == "https"
    assert get_protocol(*NO_TLS_SETTINGS) == "kubernetes.io/h2c"
    assert get_protocol(*NO_TLS_SETTINGS, "defaults.appProtocol=grpc") == "grpc"


def test_readiness_probes_use_the_routing_check():
    for deployment in select_by_kind(render_chart(), "Deployment").values():
        probe = deployment["spec"]["template"]["spec"]["containers"][0]["readinessProbe"]
        assert probe["grpc"]["service"] == "routing"


def test_console_pod_has_no_secret_and_no_access_to_redis():
    objects = render_chart("defaults.settings.TORCHSERVE_TOKEN=confidential")
    template = select_by_kind(objects, "Deployment")["console"]["spec"]["template"]
    assert "secretKeyRef" not in json.dumps(template)
    assert "confidential" not in json.dumps(template)
    secret_volumes = [volume["secret"] for volume in template["spec"]["volumes"] if "secret" in volume]
    assert secret_volumes == [{"secretName": "radioscape-tls", "items": [{"key": "ca.crt", "path": "ca.crt"}]}]
    (redis_peer,) = select_by_kind(objects, "NetworkPolicy")["redis"]["spec"]["ingress"][0]["from"]
    assert not redis_peer["podSelector"]["matchLabels"].items() <= template["metadata"]["labels"].items()


@pytest.mark.parametrize("web_port", [80, 7651, 8000])
def test_console_service_reaches_the_console_and_not_the_metrics(web_port):
    objects = render_chart(*NO_TLS_SETTINGS, f"services.console.webPort={web_port}")
    deployment = select_by_kind(objects, "Deployment")["console"]
    container = deployment["spec"]["template"]["spec"]["containers"][0]
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    (service_port,) = select_by_kind(objects, "Service")["console-web"]["spec"]["ports"]
    settings = load_console_settings(get_environment(deployment))
    assert service_port["port"] == web_port
    assert 1024 <= ports[service_port["targetPort"]] == settings.console_port != ports["metrics"] == settings.http_port
    policy = select_by_kind(objects, "NetworkPolicy")["console"]
    assert policy["spec"]["ingress"][0]["ports"] == [{"port": settings.console_port}]


def test_compose_console_has_no_secret_and_publishes_no_metrics():
    services = yaml.safe_load((CHART.parents[1] / "docker" / "compose.yaml").read_text())["services"]
    (console,) = (service for service in services.values() if "console" in service.get("command", ()))
    assert console["command"] == ["serve", "console"]
    assert "store" not in console.get("networks", ())
    assert "${" not in json.dumps(console["environment"])
    settings = load_console_settings(console["environment"])
    assert console["ports"] == [f"127.0.0.1:7651:{settings.console_port}"]


def load_console_settings(environment):
    values = {name.removeprefix("RADIOSCAPE_").lower(): value for name, value in environment.items()}
    fields = values.keys() & ConsoleSettings.model_fields.keys()
    return load_settings(ConsoleSettings, **{name: values[name] for name in fields})
