import json

import kubernetes_validate
import pytest
import yaml

from radioscape_services.launcher import SERVICE_NAMES
from radioscape_services.runtime.settings import Settings
from tests.integration.chart.rendering import (
    CHART,
    COMBINATIONS,
    KEDA_SETTINGS,
    NO_TLS_SETTINGS,
    get_environment,
    get_pod_specs,
    render_chart,
    run_helm,
    select_by_kind,
)

CUSTOM_KINDS = {"GRPCRoute", "BackendTLSPolicy", "ScaledObject", "ServiceMonitor", "PrometheusRule"}
parametrize_combinations = pytest.mark.parametrize("settings", COMBINATIONS.values(), ids=COMBINATIONS)


@parametrize_combinations
def test_lint_passes(settings):
    result = run_helm("lint", "--strict", CHART, settings=settings)
    assert result.returncode == 0, result.stdout


@parametrize_combinations
def test_objects_match_strict_schemas_of_minimum_kubernetes_version(settings):
    for resource in render_chart(*settings):
        if resource["kind"] not in CUSTOM_KINDS:
            kubernetes_validate.validate(resource, "1.30", strict=True)


@parametrize_combinations
def test_pods_have_restricted_security_context_and_resource_limits(settings):
    for pod in get_pod_specs(render_chart(*settings)):
        assert pod["securityContext"]["runAsNonRoot"]
        assert pod["securityContext"]["seccompProfile"] == {"type": "RuntimeDefault"}
        for container in pod["containers"] + pod.get("initContainers", []):
            security = container["securityContext"]
            assert (security["allowPrivilegeEscalation"], security["readOnlyRootFilesystem"]) == (False, True)
            assert security["capabilities"] == {"drop": ["ALL"]}
            assert container["resources"]["requests"]["cpu"]
            assert container["resources"]["limits"]["memory"]


@pytest.mark.parametrize(
    ("setting", "expected_message"),
    [
        ("torchserv.enabled=true", "torchserv"),
        ("services.clasifier.replicas=2", "clasifier"),
        ("services.mapper.replica=2", "replica"),
        ("services.mapper.resources.limits.memroy=1Gi", "memroy"),
        ("defaults.settings.LOG_LEVL=debug", "LOG_LEVL"),
        ("services.classifier-gpu.settings.DEVICE=gpu", "DEVICE"),
        ("redis.persistence.sise=1Gi", "sise"),
        ("services.classifier.autoscaling.minReplicas=9", "minReplicas"),
        (KEDA_SETTINGS[0], "keda.prometheusUrl"),
        (",".join((*KEDA_SETTINGS, "keda.authModes={bearer}")), "keda.authenticationRef.name"),
        ("image.registry=", "image.registry is required"),
        ("image.registry=https://registry.example.com", "registry"),
        ("gateway.enabled=true", "gateway.parentRefs"),
    ],
)
def test_invalid_value_error_names_the_key(setting, expected_message):
    result = run_helm("template", CHART, settings=[*NO_TLS_SETTINGS, setting])
    assert result.returncode
    assert expected_message in result.stderr


def test_chart_covers_every_service_and_setting():
    deployments = select_by_kind(render_chart(), "Deployment")
    assert set(yaml.safe_load((CHART / "values.yaml").read_text())["services"]) == {*SERVICE_NAMES, "classifier-gpu"}
    schema_settings = json.loads((CHART / "values.schema.json").read_text())["definitions"]["settings"][
        "properties"
    ].keys()
    # REDIS_LOG_DIR applies only to a Redis on the same filesystem.
    settings = {name.upper() for name in Settings.model_fields} - {"REDIS_LOG_DIR"}
    assert (
        settings - get_environment(deployments["ingest"]).keys() - get_environment(deployments["console"]).keys()
        == schema_settings
    )


def test_service_values_override_defaults():
    overrides = (
        "services.mapper.settings.KEPT_FIXES=2000000",
        "services.mapper.replicas=0",
        "services.ingest.enabled=false",
    )
    deployments = select_by_kind(
        render_chart(*NO_TLS_SETTINGS, "defaults.settings.KEPT_FIXES=5", *overrides), "Deployment"
    )
    assert [get_environment(deployments[name])["KEPT_FIXES"] for name in ("tracker", "mapper")] == ["5", "2000000"]
    assert deployments["mapper"]["spec"]["replicas"] == 0
    assert "ingest" not in deployments
