"""Helpers that render the chart with `helm template`, without a cluster."""

import os
import subprocess
from functools import cache
from pathlib import Path

import yaml

CHART = Path(__file__).parents[3] / "charts" / "radioscape"
REGISTRY = "registry.example.com/team"
GATEWAY_SETTINGS = ("gateway.enabled=true", "gateway.parentRefs[0].name=edge", "gateway.hostnames[0]=radio.example.com")
KEDA_SETTINGS = ("services.classifier.autoscaling.mode=keda", "keda.prometheusUrl=http://prometheus:9090")
EXISTING_SECRET_SETTINGS = tuple(f"{key}.existingSecret=custom-{key}" for key in ("auth", "tls", "redis", "redis.tls"))
NO_TLS_SETTINGS = (
    "tls.enabled=false",
    "redis.tls.enabled=false",
)  # fastest to render_chart, because no keys are generated
COMBINATIONS = {
    "default": (),
    "minimal": (
        *NO_TLS_SETTINGS,
        "redis.persistence.enabled=false",
        "networkPolicy.enabled=false",
        "disruptionBudgets.enabled=false",
        "services.tracker.enabled=false",
    ),
    "external": (*EXISTING_SECRET_SETTINGS, *GATEWAY_SETTINGS, "redis.externalUrl=rediss://redis.example.com:6380"),
    "gpu": (
        *NO_TLS_SETTINGS,
        "services.classifier-gpu.enabled=true",
        "services.classifier-gpu.runtimeClassName=nvidia",
    ),
    "full": (
        *GATEWAY_SETTINGS,
        *KEDA_SETTINGS,
        "keda.authenticationRef.name=prometheus,keda.authModes={tls,bearer}",
        "torchserve.enabled=true",
        "loadBalancer.enabled=true",
        "loadBalancer.annotations.hostname=radio-{service}.example.com",
        "tls.extraHosts[0]=radio-{service}.example.com",
        "services.console.enabled=true,services.console.webPort=8000",
        "networkPolicy.clients[0].ipBlock.cidr=192.0.2.0/24",
        "imagePullSecrets[0].name=pull",
        "defaults.nodeSelector.pool=radio",
        "defaults.extraEnv[0].name=TZ,defaults.extraEnv[0].value=UTC",
    ),
}


def run_helm(*arguments, settings=()):
    settings = (f"image.registry={REGISTRY}", *settings)
    command = ["helm", *arguments, "--kube-version=1.30.0", *(f"--set={setting}" for setting in settings)]
    environment = os.environ | {"KUBECONFIG": os.devnull}
    return subprocess.run(command, capture_output=True, text=True, timeout=60, env=environment)


@cache
def render_chart(*settings, chart=CHART):
    result = run_helm("template", "radioscape", chart, "--namespace=radio", settings=settings)
    assert result.returncode == 0, result.stderr
    return [resource for resource in yaml.load_all(result.stdout, yaml.CSafeLoader) if resource]


def select_by_kind(objects, kind):
    """Return the objects of `kind`, keyed by name without the release prefix."""
    return {
        resource["metadata"]["name"].removeprefix("radioscape-"): resource
        for resource in objects
        if resource["kind"] == kind
    }


def get_pod_specs(objects):
    templates = (
        resource if resource["kind"] == "Pod" else resource.get("spec", {}).get("template") for resource in objects
    )
    return [template["spec"] for template in templates if template]


def get_environment(deployment):
    container = deployment["spec"]["template"]["spec"]["containers"][0]
    return {variable["name"].removeprefix("RADIOSCAPE_"): variable.get("value") for variable in container["env"]}
