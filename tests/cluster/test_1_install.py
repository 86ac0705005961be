import json
import re
import time

from tests.cluster.release import COMPONENTS, RELEASE_NAME, wait_until

UNIT_BYTES = {"": 1, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30}


def test_default_install_is_ready_in_two_minutes(release):
    print(f"ready in {release.install_duration_s:.0f} s")
    assert release.install_duration_s < 120


def test_idle_install_uses_under_1500_mb(release):
    def get_memory_usage():
        path = f"/apis/metrics.k8s.io/v1beta1/namespaces/{release.namespace}/pods"
        pods = json.loads(release.run_kubectl("get", "--raw", path))["items"]
        return {pod["metadata"]["name"]: pod["containers"][0]["usage"]["memory"] for pod in pods}

    time.sleep(20)  # so that the metrics are sampled after startup
    pod_names = [name for component in COMPONENTS for name in release.list_ready_pods(component)]
    wait_until(lambda: get_memory_usage().keys() >= set(pod_names), 120)
    matches = [re.fullmatch(r"(\d+)(\w*)", usage) for name, usage in get_memory_usage().items() if name in pod_names]
    total_mb = sum(int(match[1]) * UNIT_BYTES[match[2]] for match in matches) / 1e6
    print(f"{len(pod_names)} idle pods use {total_mb:.0f} MB")
    assert total_mb < 1500


def test_slim_image_is_under_900_mb(release):
    """The size is the sum of file sizes, as in `docker images`."""
    size_mb = int(release.run_local("du -sxb / 2>/dev/null | cut -f1")) / 1e6
    print(f"image size: {size_mb:.0f} MB")
    assert size_mb < 900


def test_helm_test_passes(release):
    output = release.run_helm("test", RELEASE_NAME, "--logs")
    assert "found simulated Wi-Fi" in output
    assert "console: reaches the platform" in output


def test_call_without_token_is_rejected(release):
    output = release.run_remote("RADIOSCAPE_TOKEN= radioscape status 2>&1 || echo status $?")
    assert "token" in output
    assert "status 1" in output


def test_console_forwards_browser_token_to_services(release):
    command = f"""python -c "
import os, urllib3
for token in ('', os.environ['RADIOSCAPE_TOKEN']):
    headers = {{'Host': 'localhost', 'X-Radioscape': '1', 'Authorization': 'Bearer ' + token}}
    for path in ('system/status', 'system/models', 'maps/sites'):
        print(urllib3.request('GET', 'http://{RELEASE_NAME}-console-web:7651/api/' + path, headers=headers).status)
" """
    assert release.run_remote(command).split() == ["401"] * 3 + ["200"] * 3


def test_console_pod_has_no_secret_and_its_port_no_metrics(release):
    (pod,) = release.list_ready_pods("console")
    listing = release.run_kubectl("exec", pod, "--", "sh", "-c", "env | cut -d= -f1; ls /etc/radioscape/*")
    assert "ca.crt" in listing
    assert not re.search(r"TOKEN|PASSWORD|tls\.key", listing)
    assert release.request_console("/metrics").startswith("404")
    assert release.read_metric(pod, "radioscape_serving") == 1
