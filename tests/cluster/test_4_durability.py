import time
from contextlib import contextmanager

import pytest

from tests.cluster.release import COMPONENTS, RELEASE_NAME, wait_for_output, wait_until

pytestmark = pytest.mark.usefixtures("sites")


@contextmanager
def assert_no_data_loss(release):
    verifier = release.start_shell("python3 verify_delivery.py")
    try:
        verifier.stdout.readline()
        time.sleep(2)
        yield
        time.sleep(2)
    finally:
        print(wait_for_output(verifier, timeout_s=120))


def test_sequential_pod_deletion_loses_no_data(release):
    with assert_no_data_loss(release):
        for component in COMPONENTS:
            release.run_kubectl("delete", "pod", *release.list_ready_pods(component))
            wait_until(lambda: all(release.list_ready_pods(name) for name in COMPONENTS), 120)


def test_clients_and_console_report_redis_outage(release):
    release.run_kubectl("scale", f"statefulset/{RELEASE_NAME}-redis", "--replicas=0")
    try:
        wait_until(lambda: not release.list_ready_pods("redis"), 120)
        time.sleep(25)  # longer than a readiness probe takes to fail
        assert all(release.list_ready_pods(component) for component in COMPONENTS if component != "redis")
        assert "Redis" in release.run_remote("radioscape status 2>&1 || true")
        response = release.request_console("/api/system/status")
        assert response.startswith("503")
        assert "Redis" in response
        waiting_client = release.start_shell("radioscape models list")
    finally:
        release.run_kubectl("scale", f"statefulset/{RELEASE_NAME}-redis", "--replicas=1")
    assert wait_for_output(waiting_client)


def test_upgrade_and_rollback_preserve_data_and_secrets(release):
    def get_secret_hashes():
        secrets = release.get_resource("secrets", "--selector", "app.kubernetes.io/name=radioscape")["items"]
        return {secret["metadata"]["name"]: hash(str(secret["data"])) for secret in secrets}

    def list_service_pods():
        return {name for component in COMPONENTS if component != "redis" for name in release.list_ready_pods(component)}

    initial_hashes = get_secret_hashes()
    with assert_no_data_loss(release):
        for apply_change in (
            lambda: release.deploy("defaults.settings.LOG_LEVEL=warning"),  # restarts the console too
            lambda: release.run_helm("rollback", RELEASE_NAME, "--wait"),
        ):
            old_pods = list_service_pods()
            apply_change()
            wait_until(lambda old_pods=old_pods: not old_pods & list_service_pods(), 120)
            assert get_secret_hashes() == initial_hashes


def test_new_hostname_preserves_certificate_authority(upgradable_release):
    def get_certificates():
        return upgradable_release.get_resource("secret", f"{RELEASE_NAME}-tls")["data"]

    old_certificates = get_certificates()
    upgradable_release.deploy("tls.extraHosts[0]=radio.example.com")
    assert get_certificates()["ca.crt"] == old_certificates["ca.crt"]
    assert get_certificates()["tls.crt"] != old_certificates["tls.crt"]
    upgradable_release.run_remote("python3 call_all_apis.py")
