"""The built wheel can classify without the source checkout or PyTorch."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
BUNDLED_MODEL_GLOB = "radioscape/spectrum/shipped/*.onnx"
LAUNCHER_SOURCE = f"""
import sys
from importlib.metadata import distribution

site = sys.argv.pop(1)
sys.path = [site, *(path for path in sys.path if path != {str(CHECKOUT / "src")!r})]
sys.modules.update(torch=None, onnx=None, onnxscript=None)  # importing them now fails
import radioscape, radioscape_cli

assert radioscape.__file__.startswith(site) and radioscape_cli.__file__.startswith(site)
distribution("radioscape").entry_points["radioscape"].load()()
"""


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", directory, CHECKOUT], check=True)
    [wheel] = directory.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(directory / "site")
    return directory / "site"


def test_wheel_contains_bundled_models(site_directory):
    wheel_models = {path.name: path.read_bytes() for path in site_directory.glob(BUNDLED_MODEL_GLOB)}
    assert wheel_models
    assert wheel_models == {path.name: path.read_bytes() for path in (CHECKOUT / "src").glob(BUNDLED_MODEL_GLOB)}


def test_wheel_classifies_without_checkout_or_torch(site_directory, tmp_path):
    def run_radioscape(*arguments):
        command = [sys.executable, "-I", "-c", LAUNCHER_SOURCE, site_directory, *arguments]
        return subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, check=True, timeout=300).stdout

    run_radioscape("simulate", "busy", "--duration", "20ms", "--seed", "1")
    result = json.loads(run_radioscape("classify", "--json", "--picture", "busy.png", "busy.sigmf-meta"))
    assert "wifi" in result["labels"]
    assert (tmp_path / "busy.png").stat().st_size > 0
