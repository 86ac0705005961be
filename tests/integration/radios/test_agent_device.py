"""Execution of the agent's orders on the test driver."""

import io
from contextlib import closing

import numpy as np
import pytest

from radioscape.agent.actuators import DeviceActuator
from radioscape.errors import InputError, UnavailableError
from radioscape.spectrum.radios.radio import RadioSettings
from radioscape.v1.scheduler_pb2 import Order
from tools.testing.processes import find_free_port, wait_until


def make_follow_order(center_hz):
    return Order(awake=True, signal={"name": "a", "low_hz": center_hz - 1e6, "high_hz": center_hz + 1e6})


def test_device_streams_only_while_awake_and_reports_failures(radio):
    output = io.BytesIO()
    with closing(
        DeviceActuator(RadioSettings(radio.make_address(format="CF32", encode_state=1), radio.rate_hz), output)
    ) as device:
        for center_mhz in (2425, 2450):
            device(make_follow_order(center_mhz * 1e6))
            wait_until(lambda mhz=center_mhz: np.frombuffer(output.getvalue()[-4:], np.float32) == mhz, 10)
        device(Order(awake=False))
        size_bytes = output.tell()
        with pytest.raises(InputError, match="no centre frequency of 10 MHz"):
            device(make_follow_order(10e6))
        assert output.tell() == size_bytes
        device(Order(awake=True))
        radio.unplug()
        assert wait_until(device.get_error_message, 10)
        with pytest.raises(UnavailableError, match="plugged in"):
            device(make_follow_order(2425e6))
        radio.plug_in()
        device(make_follow_order(2425e6))
        assert not device.get_error_message()


def test_invalid_setting_or_output_is_rejected_without_truncating_output(radio, cli, tmp_path):
    (output := tmp_path / "samples").write_bytes(b"earlier")
    command = [
        "receiver",
        "a",
        "--radio",
        radio.make_address(),
        "--rate",
        "100M",
        "--server",
        f"127.0.0.1:{find_free_port()}",
    ]
    assert "no sample rate of 100 MS/s" in cli(*command, "--output", output, status=2).err
    assert output.read_bytes() == b"earlier"
    assert "No such file" in cli(*command, "--output", tmp_path / "absent" / "samples", status=2).err
