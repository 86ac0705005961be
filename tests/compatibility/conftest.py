"""Fixtures that use released names only, so that these tests need no change when internals do."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from radioscape.client import Client

RADIOSCAPE = Path(sys.executable).with_name("radioscape")
FIXTURE_DIRECTORIES = sorted(Path(__file__).parent.glob("format-*"))
TOKEN = "compatibility-test-token"
START_TIMEOUT_S = 120


@dataclass
class LocalPlatform:
    client: Client
    address: str
    metrics_url: str


@pytest.fixture(scope="module", params=FIXTURE_DIRECTORIES, ids=lambda directory: directory.name)
def fixture_directory(request):
    """Files that a released version wrote from simulated sites. Never regenerate them."""
    return request.param


@pytest.fixture(scope="module")
def expected(fixture_directory):
    """What the released version computed from those files."""
    return json.loads((fixture_directory / "expected.json").read_text())


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RADIOSCAPE_")}
    home = str(tmp_path_factory.mktemp("home"))
    return inherited | {"RADIOSCAPE_HOME": home, "RADIOSCAPE_ADMIN_TOKEN": TOKEN, "RADIOSCAPE_TOKEN": TOKEN}


@pytest.fixture(scope="module")
def run_command(environment):
    def run_radioscape(*arguments, cwd=None):
        command = [RADIOSCAPE, *map(str, arguments)]
        process = subprocess.run(command, env=environment, cwd=cwd, capture_output=True, text=True, check=False)
        assert process.returncode == 0, process.stderr
        return process.stdout

    return run_radioscape


@pytest.fixture(scope="module")
def local_platform(fixture_directory, environment, tmp_path_factory):
    """`radioscape up` on a copy of the released data directory."""
    directory = tmp_path_factory.mktemp("up")
    shutil.unpack_archive(fixture_directory / "data-directory.zip", directory / "data")
    log_path = directory / "log"
    command = [RADIOSCAPE, "up", "--port", "0", "--http-port", "0", "--data-dir", directory / "data"]
    with log_path.open("w") as log, subprocess.Popen(command, env=environment, stdout=log, stderr=log) as process:
        try:
            deadline_s = time.monotonic() + START_TIMEOUT_S
            while "Ready" not in log_path.read_text():
                assert process.poll() is None, log_path.read_text()
                assert time.monotonic() < deadline_s, log_path.read_text()
                time.sleep(0.05)
            addresses = dict(re.findall(r"^(\w+)  +(.*)$", log_path.read_text(), re.MULTILINE))
            with Client(addresses["gRPC"], token=TOKEN) as client:
                yield LocalPlatform(client, addresses["gRPC"], addresses["Metrics"])
        finally:
            process.terminate()
