"""Fixtures for `make cluster-test`. Each test starts from a default installation and restores it."""

import os
import time
from pathlib import Path

import pytest

from tests.cluster.release import Release


@pytest.fixture(scope="session")
def release():
    kubeconfig = os.environ.get("KUBECONFIG_FILE", "")
    if not Path(kubeconfig).is_file():
        pytest.exit(f"KUBECONFIG_FILE={kubeconfig!r} is not a file: run make cluster-test KUBECONFIG_FILE=PATH", 2)
    release = Release(kubeconfig, os.environ.get("VALUES_FILE"))
    release.run_kubectl("create", "namespace", release.namespace)
    try:
        release.run_kubectl("label", "namespace", release.namespace, "pod-security.kubernetes.io/enforce=restricted")
        start_s = time.monotonic()
        release.deploy()
        release.install_duration_s = time.monotonic() - start_s
        release.add_client()
        release.run_local("radioscape simulate band --duration 100ms --seed 1")
        yield release
    finally:
        release.run_kubectl("delete", "namespace", release.namespace, "--wait=false")


@pytest.fixture
def upgradable_release(release):
    """Yield the release, and restore its default values after the test."""
    yield release
    release.deploy()


@pytest.fixture(scope="session")
def sites(release):
    """Create a map of an office and a tracker of a room, both locally and through the services."""
    release.run_local("radioscape map simulate office.csv --scans scans.csv; radioscape track simulate room")
    for run_command, directory in ((release.run_local, "local"), (release.run_remote, "remote")):
        run_command(
            f"mkdir {directory}; radioscape map build office.csv --output {directory}/office.map;"
            "radioscape track calibrate --nodes room/nodes.csv --empty room/empty.csv --walk room/walk.csv"
            f" --positions room/walk_positions.csv --output {directory}/room.tracker"
        )
