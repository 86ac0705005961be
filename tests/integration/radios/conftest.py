import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from radioscape.spectrum.radios.discovery import import_soapy
from radioscape.spectrum.simulator.band import Band, simulate
from tests.integration.cli.conftest import cli  # noqa: F401


class SimulatedRadio:
    """Controls the test driver through files in a directory."""

    rate_hz = 4e6

    def __init__(self, directory):
        directory.mkdir()
        self.directory = directory

    def make_address(self, driver="simulated", **arguments):
        options = [f"{key}={value}" for key, value in arguments.items()]
        return ",".join([f"soapy:driver={driver},directory={self.directory}", *options])

    def get_history(self, key):
        """Return each value that the driver was given for a setting, oldest first."""
        pairs = (line.split("=") for line in (self.directory / "settings").read_text().splitlines())
        return [value for name, value in pairs if name == key]

    def get_setting(self, key):
        return float(self.get_history(key)[-1])

    def add_zigbee(self, center_hz):
        band = Band(("zigbee",), 0.04, self.rate_hz, center_hz, snr_db=30)
        np.concatenate([2 * chunk for chunk, _ in simulate(band)]).tofile(self.directory / f"{center_hz:.0f}.cf32")

    def inject_overflow(self, sample_count):
        (self.directory / "temporary").write_text(str(sample_count))
        (self.directory / "temporary").rename(self.directory / "overflow")

    def unplug(self):
        (self.directory / "unplugged").touch()

    def plug_in(self):
        (self.directory / "unplugged").unlink()


@pytest.fixture(scope="session", autouse=True)
def load_test_driver(tmp_path_factory):
    """Build and load the test driver. Tests always name a driver, so no other driver searches for hardware."""
    directory = tmp_path_factory.mktemp("driver")
    source_path = Path(__file__).with_name("driver.cpp")
    subprocess.run(
        ["g++", "-std=c++17", "-O2", "-shared", "-fPIC", source_path, "-o", directory / "simulated.so", "-lSoapySDR"],
        check=True,
    )
    os.environ.update(SOAPY_SDR_PLUGIN_PATH=str(directory), SOAPY_SDR_ROOT=str(directory))
    assert not import_soapy().loadModule(str(directory / "simulated.so"))


@pytest.fixture
def radio(tmp_path):
    return SimulatedRadio(tmp_path / "radio")
