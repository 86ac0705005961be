"""Common Helm chart defects. Secret persistence and load balancing to new replicas are tested in tests/cluster."""

import shutil

import yaml

from tests.integration.chart.rendering import (
    CHART,
    COMBINATIONS,
    EXISTING_SECRET_SETTINGS,
    get_pod_specs,
    render_chart,
    select_by_kind,
)


def test_keda_scales_on_unread_backlog():
    objects = render_chart(*COMBINATIONS["full"])
    query = select_by_kind(objects, "ScaledObject")["classifier"]["spec"]["triggers"][0]["metadata"]["query"]
    assert "max by (queue) (radioscape_backlog_messages{" in query
    assert not select_by_kind(objects, "HorizontalPodAutoscaler")


def test_autoscaled_deployment_omits_replica_count():
    assert list(select_by_kind(render_chart(), "HorizontalPodAutoscaler")) == ["classifier"]
    for settings in ((), COMBINATIONS["full"]):
        deployments = select_by_kind(render_chart(*settings), "Deployment")
        assert [name for name, deployment in deployments.items() if "replicas" not in deployment["spec"]] == [
            "classifier"
        ]


def test_services_are_headless():
    services = select_by_kind(render_chart(), "Service")
    assert all(services[name]["spec"]["clusterIP"] == "None" for name in select_by_kind(render_chart(), "Deployment"))


def test_version_upgrade_preserves_selectors_and_redis_spec(tmp_path):
    new_chart = shutil.copytree(CHART, tmp_path / "radioscape")
    metadata = yaml.safe_load((CHART / "Chart.yaml").read_text())
    (new_chart / "Chart.yaml").write_text(yaml.safe_dump(metadata | {"version": "9.0.0", "appVersion": "9.0.0"}))
    old_objects = render_chart()
    new_objects = render_chart(chart=new_chart)
    for old_object, new_object in zip(old_objects, new_objects, strict=True):
        assert old_object.get("spec", {}).get("selector") == new_object.get("spec", {}).get("selector")
    assert (
        select_by_kind(old_objects, "StatefulSet")["redis"]["spec"]
        == select_by_kind(new_objects, "StatefulSet")["redis"]["spec"]
    )


def test_existing_secrets_replace_all_generated_secrets():
    objects = render_chart(*EXISTING_SECRET_SETTINGS)
    assert not select_by_kind(objects, "Secret")
    pods = get_pod_specs(objects)
    mounted_secrets = {
        volume["secret"]["secretName"] for pod in pods for volume in pod["volumes"] if "secret" in volume
    }
    sources = [variable.get("valueFrom") for pod in pods for variable in pod["containers"][0]["env"]]
    referenced_secrets = {source["secretKeyRef"]["name"] for source in sources if source}
    assert (mounted_secrets, referenced_secrets) == (
        {"custom-tls", "custom-redis.tls"},
        {"custom-auth", "custom-redis"},
    )


def test_redis_uses_official_image_with_password_tls_and_aof():
    assert "dependencies" not in yaml.safe_load((CHART / "Chart.yaml").read_text())
    container = select_by_kind(render_chart(), "StatefulSet")["redis"]["spec"]["template"]["spec"]["containers"][0]
    options = dict(zip(container["args"][::2], container["args"][1::2], strict=True))
    assert container["image"].startswith("redis:")
    assert options["--requirepass"]
    assert [options[name] for name in ("--port", "--appendonly", "--maxmemory-policy")] == ["0", "yes", "noeviction"]
