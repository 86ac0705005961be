"""Defaults and loss accounting on the test driver's models of real SoapySDR modules. All data is simulated."""

import io
import json
import os
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from radioscape.agent.actuators import DeviceActuator
from radioscape.errors import InputError, UnavailableError
from radioscape.perception.sensor import Sensor
from radioscape.scheduling.hopping import Plan
from radioscape.spectrum.radios.profiles import DRIVER_PROFILES, get_driver_profile
from radioscape.spectrum.radios.radio import Radio, RadioSettings
from radioscape.spectrum.radios.timeline import Timeline
from radioscape.v1.scheduler_pb2 import Order
from tools.testing.processes import RADIOSCAPE

FIXED_PLAN = Plan(915e6, 915e6, "fixed")
SWEEP_PLAN = Plan(900e6, 960e6, "sweep", 0.02)


def open_radio(radio, driver, **overrides):
    return closing(Radio(RadioSettings(radio.make_address(driver), **overrides)))


def record_blocks(radio, driver, plan, sample_rate_hz=None, min_segment_count=1):
    """Return at least 20 blocks whose I is the true sample number and whose Q is the true tuning in MHz."""
    blocks = []
    warnings = []
    with Sensor(
        RadioSettings(radio.make_address(driver, encode_state=1), sample_rate_hz), notify=warnings.append
    ) as sensor:
        sensor.follow(plan)
        for block in sensor.recording(30).blocks():
            blocks.append(block)
            if len(blocks) >= 20 and block.segment >= min_segment_count:
                sensor.stop.set()
    return blocks, sensor, warnings


@pytest.mark.parametrize(
    ("driver", "expected_hz"), [("uhd", 20e6), ("plutosdr", 4e6), ("hackrf", 20e6), ("lime", 20e6), ("rtlsdr", 2.4e6)]
)
def test_default_sample_rate_depends_on_driver(radio, driver, expected_hz):
    with open_radio(radio, driver) as device:
        assert device.sample_rate_hz == expected_hz


@pytest.mark.parametrize(("driver", "rate_hz"), [("uhd", 10e6), ("uhd", 20e6), ("uhd", 56e6), ("hackrf", 12.5e6)])
def test_unlisted_sample_rate_is_accepted_when_read_back(radio, driver, rate_hz):
    with open_radio(radio, driver, sample_rate_hz=rate_hz) as device:
        assert device.sample_rate_hz == rate_hz


@pytest.mark.parametrize(("driver", "rate_mhz"), [("uhd", 100), ("hackrf", 40), ("rtlsdr", 4), ("uhd", -1)])
def test_unsupported_sample_rate_is_rejected(radio, driver, rate_mhz):
    with pytest.raises(InputError, match=f"no sample rate of {rate_mhz} MS/s"):
        open_radio(radio, driver, sample_rate_hz=rate_mhz * 1e6)


@pytest.mark.parametrize(
    ("driver", "rate_hz", "bandwidth_hz"),
    [("hackrf", 19e6, 15e6), ("hackrf", 8e6, 8e6), ("hackrf", 3.3e6, 2.5e6), ("plutosdr", 20e6, 20e6)],
)
def test_filter_is_widest_that_does_not_exceed_sample_rate(radio, driver, rate_hz, bandwidth_hz):
    with open_radio(radio, driver, sample_rate_hz=rate_hz) as device:
        assert device.bandwidth_hz == bandwidth_hz


def test_plan_uses_bandwidth_read_back_from_device(radio):
    with Sensor(RadioSettings(radio.make_address("plutosdr", max_bandwidth=10e6), 20e6)) as sensor:
        assert sensor.plan_runner.tuner.usable_hz == 10e6


@pytest.mark.parametrize(
    ("driver", "rate_hz"), [("plutosdr", 4e6), ("plutosdr", 20e6), ("hackrf", 4e6), ("rtlsdr", 2.4e6), ("uhd", 4e6)]
)
def test_no_sample_is_attributed_to_another_frequency(radio, driver, rate_hz):
    blocks, _, _ = record_blocks(radio, driver, SWEEP_PLAN, rate_hz, min_segment_count=4)
    assert len({block.center_hz for block in blocks}) >= 3
    assert all((block.pairs[:, 1] == np.float32(block.center_hz / 1e6)).all() for block in blocks)


@pytest.mark.parametrize("mode", ["sweep", "adaptive"])
def test_hackrf_covers_ism_band_within_default_duration(radio, mode):
    with Sensor(RadioSettings(radio.make_address("hackrf"))) as sensor:
        sensor.follow(Plan(2400e6, 2483.5e6, mode))
        time_s = 0.0
        while time_s < 3:
            time_s += sensor.plan_runner.next_dwell(time_s)[1].duration_s + sensor.plan_runner.tuner.settle_s
        assert sensor.plan_runner.unobserved_hz < 1e3


@pytest.mark.parametrize(("plan", "segment_count"), [(FIXED_PLAN, 1), (SWEEP_PLAN, 6)])
def test_slow_transport_gives_gaps_and_one_warning(radio, plan, segment_count):
    _, sensor, warnings = record_blocks(radio, "plutosdr", plan, 20e6, segment_count)
    assert sensor.gap_count > 0
    (warning,) = warnings
    assert "slower than the sample rate of 20 MS/s" in warning


def test_classify_reports_slow_transport(cli, radio):
    result = cli(
        "classify", "--json", radio.make_address("plutosdr"), "--rate", "20M", "--center", "915M", "--duration", 0.5
    )
    assert "lower --rate" in result.err
    assert any(warning.startswith("lost ") for warning in json.loads(result.out)["notices"])


def test_rtlsdr_byte_timestamps_do_not_create_gaps(radio):
    blocks, sensor, _ = record_blocks(radio, "rtlsdr", FIXED_PLAN)
    assert sensor.gap_count == 0
    assert len({int(block.pairs[0, 0]) - block.start_sample for block in blocks}) == 1


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.floats(0.1, 1), st.integers(5, 50), st.booleans())
def test_timeline_accounts_for_elapsed_time_at_any_throughput(throughput, read_count, is_capacity_known):
    rate_hz = 1000
    timeline = Timeline(rate_hz, max_backlog_count=5 * read_count if is_capacity_known else None)
    arrivals_s = np.arange(1, 20 * rate_hz // read_count) * read_count / (rate_hz * throughput)
    starts = [timeline.append_samples(read_count, None, False, arrival_s) for arrival_s in arrivals_s]
    expected_loss_count = (1 - throughput) * (arrivals_s[-1] - arrivals_s[0]) * rate_hz
    tolerance_count = (5 * read_count if is_capacity_known else rate_hz) + 1e-3 * starts[-1] + 50
    assert expected_loss_count - tolerance_count <= timeline.unreported_loss_count <= expected_loss_count + 1
    assert starts[-1] == (len(starts) - 1) * read_count + timeline.unreported_loss_count


@pytest.mark.parametrize(
    ("options", "expected_db"),
    [([], [16, 16, 0]), (["--gain", "lna=32, AMP=14"], [32, 16, 14])],
    ids=["default", "set"],
)
def test_hackrf_gain_stages_start_from_manufacturer_values(cli, radio, options, expected_db):
    cli("classify", radio.make_address("hackrf"), "--rate", "4M", "--center", "915M", "--duration", "0.05", *options)
    assert [radio.get_setting(stage) for stage in ("LNA", "VGA", "AMP")] == expected_db


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--gain IF=16", "no gain stage 'IF'; it has AMP, LNA, VGA"),
        ("--gain LNA=41", "no LNA gain of 41 dB; it has 0 to 40 dB"),
        ("--gain LNA=high", "stages such as LNA=16,VGA=16"),
        ("--gain LNA=1,5", "stages such as LNA=16,VGA=16"),
        ("--stream-args bufflen", "KEY=VALUE pairs"),
    ],
)
def test_invalid_gain_or_stream_arguments_are_rejected(cli, radio, options, message):
    assert message in cli("classify", radio.make_address("hackrf"), "--center", "915M", *options.split(), status=2).err


def test_radios_lists_gain_stages(cli):
    assert "AMP 0 to 14, LNA 0 to 40, VGA 0 to 62" in cli("radios", "driver=hackrf").out


@pytest.mark.parametrize(
    ("arguments", "antenna", "expected"),
    [({}, None, ["LNAL", "LNAH", "LNAL"]), ({}, "LNAW", ["LNAL", "LNAW"]), ({"mini": 1}, None, ["Auto"])],
)
def test_lime_port_follows_frequency_unless_set(radio, arguments, antenna, expected):
    with closing(Radio(RadioSettings(radio.make_address("lime", **arguments), antenna=antenna))) as device:
        for center_hz in (2412e6, 2437e6, 868e6):
            device.tune(center_hz)
    assert radio.get_history("antenna") == expected


def test_b210_queue_outlasts_thread_switches_unless_overridden(radio):
    with open_radio(radio, "uhd"):
        assert radio.get_setting("queue_s") > 10 * sys.getswitchinterval()
    with closing(Radio(RadioSettings(radio.make_address("uhd", num_recv_frames=16)))):
        assert radio.get_setting("queue_s") == pytest.approx(0.0016, abs=1e-4)


def test_stream_arguments_override_driver_defaults(cli, radio):
    cli(
        "classify",
        radio.make_address("rtlsdr"),
        "--center",
        "915M",
        "--duration",
        "0.05",
        "--stream-args",
        "buffers=150",
    )
    assert radio.get_setting("queue_s") == pytest.approx(150 * 32768 / 2.4e6)


def test_remote_device_has_profile_of_remote_driver():
    assert get_driver_profile({"driver": "remote", "remote:driver": "hackrf"}) is DRIVER_PROFILES["hackrf"]


def test_serial_suffix_selects_one_radio(radio):
    Radio(RadioSettings(radio.make_address("hackrf", serial="234B5D1F"))).close()
    assert radio.get_history("opened") == ["0000000000000000a06063c8234b5d1f"]
    with pytest.raises(InputError, match="serial=d1f matches several radios"):
        Radio(RadioSettings(radio.make_address("hackrf", serial="d1f")))
    with pytest.raises(UnavailableError, match="no such radio"):
        Radio(RadioSettings(radio.make_address("hackrf", serial="a06063c8")))


def test_missing_module_is_named(cli):
    expected = "no module for driver=bladerf (installed: hackrf, lime, plutosdr, rtlsdr, simulated, uhd); Debian's"
    assert expected in cli("classify", "soapy:driver=bladerf", "--center", "915M", status=2).err
    assert expected in cli("radios", "driver=bladerf").err


def test_missing_pluto_module_names_its_source(tmp_path):
    environment = os.environ | {"SOAPY_SDR_PLUGIN_PATH": str(tmp_path), "SOAPY_SDR_ROOT": str(tmp_path)}
    command = [RADIOSCAPE, "radios", "driver=plutosdr"]
    stderr = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stderr
    assert "Debian 12 has no package for it" in stderr


@pytest.mark.parametrize("driver", ["plutosdr", "hackrf"])
def test_agent_retunes_without_reopening_or_forwarding_stale_samples(radio, driver):
    output = io.BytesIO()
    with closing(DeviceActuator(RadioSettings(radio.make_address(driver, encode_state=1), 4e6), output)) as device:
        open_count = len(radio.get_history("opened"))
        for center_mhz in (2425, 2450, 2475):
            device(Order(awake=True, signal={"low_hz": (center_mhz - 1) * 1e6, "high_hz": (center_mhz + 1) * 1e6}))
            assert np.frombuffer(output.getvalue()[-4:], np.float32) == center_mhz
    assert len(radio.get_history("opened")) == open_count + 1
    assert set(np.unique(np.frombuffer(output.getvalue(), np.float32)[1::2])) == {2425, 2450, 2475}


@pytest.mark.parametrize("value", ["abc", "1e999"])
def test_device_argument_that_driver_cannot_parse_is_input_error(radio, value):
    with pytest.raises(InputError, match="device argument"):
        Radio(RadioSettings(radio.make_address("plutosdr", max_bandwidth=value)))


@pytest.mark.parametrize("value", ["abc", "9" * 30])
def test_stream_argument_that_driver_cannot_parse_is_input_error(radio, value):
    with pytest.raises(InputError, match="stream argument"):
        open_radio(radio, "plutosdr", stream_arguments={"bufflen": value})
