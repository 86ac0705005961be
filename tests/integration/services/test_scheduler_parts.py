"""Tests of the scheduler's observations and health monitoring, and of the agent's commands."""

import sys

import pytest

from radioscape.agent.actuators import CommandActuator
from radioscape.errors import InputError
from radioscape.rpc.scheduling import get_burst_signal, get_named_signals
from radioscape.scheduling.fleet import parse_fleet
from radioscape.scheduling.policy import Policy
from radioscape.v1.scheduler_pb2 import RECEIVER_HEALTH_SILENT, AgentReport, Order
from radioscape.v1.spectrum_pb2 import GAP_SHED, Burst
from radioscape_services.scheduler.perception import ObservationBuilder
from radioscape_services.scheduler.store import ReceiverHealthMonitor
from tools.testing.streams import build_fleet_toml, build_sightings


@pytest.mark.parametrize(
    ("technology", "channel", "high_hz", "name"),
    [
        ("wifi", 1, 2420e6, "wifi-1"),
        ("wifi", 1, 5963e6, "wifi-6g-1"),
        ("wifi", None, 2420e6, None),
        ("zigbee", 15, 2426e6, "zigbee-15"),
        ("bluetooth", 24, 2426e6, "bluetooth"),
        ("other", None, 2450e6, None),
        ("lora", None, 915e6, "lora"),
    ],
)
def test_burst_maps_to_signal_name(technology, channel, high_hz, name):
    signal = get_burst_signal(Burst(technology=technology, channel=channel, high_hz=high_hz))
    assert (signal and signal.name) == name


@pytest.mark.parametrize(("center_hz", "expected_signals"), [(2412e6, ["wifi-7"]), (915e6, ["bluetooth", "wifi-7"])])
def test_observing_any_part_of_bluetooth_band_expires_signal(center_hz, expected_signals):
    policy = Policy(parse_fleet(build_fleet_toml("a")))
    for name in ("bluetooth", "wifi-7"):
        policy.saw(0, get_named_signals()[name])
    policy.watched(0, 600, center_hz - 10e6, center_hz + 10e6)
    assert [signal.name for signal in policy.get_present_signals(600)] == expected_signals


def test_band_edge_fragments_of_wifi_channel_are_filtered():
    def observe_signals(center_mhz, *bursts, time_s=0, rate_hz=20e6):
        sightings = build_sightings(0, 0.1, center_hz=center_mhz * 1e6)
        sightings.source.sample_rate_hz = rate_hz
        for technology, channel, low_mhz, high_mhz in bursts:
            sightings.bursts.add(technology=technology, channel=channel, low_hz=low_mhz * 1e6, high_hz=high_mhz * 1e6)
        return {signal.name for _, signal in builder.build_observation(sightings, time_s).sightings}

    builder = ObservationBuilder()
    edge_burst = ("wifi", 5, 2433, 2440.5)
    assert observe_signals(2432.6, ("wifi", 7, 2433.5, 2442), *[("wifi", 6, 2428.5, 2442)] * 9) == {"wifi-6"}
    assert observe_signals(2442, edge_burst, ("zigbee", 18, 2439, 2441)) == {"zigbee-18"}
    assert observe_signals(2421, ("zigbee", 16, 2428.5, 2431), ("wifi", 1, 2411, 2420.5)) == {"wifi-1"}
    assert observe_signals(2437, ("wifi", 7, 2433.5, 2447)) == set()
    assert observe_signals(2437, ("wifi", 7, 2433.5, 2450.5), rate_hz=50e6) == {"wifi-7"}
    assert observe_signals(2442, edge_burst, time_s=100) == {"wifi-5"}
    assert observe_signals(2437, *[("wifi", 6, 2428.5, 2445.5)] * 50, edge_burst, time_s=400, rate_hz=50e6) == {
        "wifi-5",
        "wifi-6",
    }


def test_agent_failure_followed_by_timeout_counts_once():
    monitor = ReceiverHealthMonitor(0, 1, 5)
    report = AgentReport(problem="its agent has stopped", time={"seconds": 10})
    assert [monitor.update_health(None, report, now_s) for now_s in (11, 12, 16, 17)] == [True, False, False, False]
    assert monitor.health == RECEIVER_HEALTH_SILENT
    assert monitor.update_health(None, AgentReport(time={"seconds": 20}), 20)


def test_recordings_gaps_and_unknown_tunings_produce_no_observation():
    for sightings in (
        build_sightings(0, 1, live=False),
        build_sightings(0, 1, gap=GAP_SHED),
        build_sightings(0, 1, center_hz=None),
    ):
        assert ObservationBuilder().build_observation(sightings, 100) is None


def test_observations_are_contiguous_under_arrival_jitter():
    builder = ObservationBuilder()
    observations = [
        builder.build_observation(build_sightings(step, step + 1, [6], start_time={"seconds": 5}), 101 + step + delay_s)
        for step, delay_s in enumerate([0, 0.3, 0.1])
    ]
    assert [(observation.start_s, observation.end_s, observation.sightings[0][0]) for observation in observations] == [
        (time_s, time_s + 1, time_s) for time_s in (100, 101, 102)
    ]


def test_observation_time_is_bounded_by_elapsed_time():
    builder = ObservationBuilder()
    observations = [builder.build_observation(build_sightings(step, step + 1), 100 + step / 100) for step in range(101)]
    assert sum(observation.end_s - observation.start_s for observation in observations[1:]) == pytest.approx(1)


@pytest.mark.parametrize(
    ("wake", "message"),
    [("", "program"), ("no-such-program", "program"), ("true '", "quotation"), ("true {freq}", "choose from"),
     ("sh -c 'echo {signal}'", "whole argument")],
)  # fmt: skip
def test_invalid_command_is_rejected(wake, message):
    with pytest.raises(InputError, match=message):
        CommandActuator(wake, "true")


def test_command_failure_or_timeout_raises_os_error():
    actuator = CommandActuator("false", f"{sys.executable} -c 'import time; time.sleep(30)'", timeout_s=0.2)
    with pytest.raises(OSError, match="status 1"):
        actuator(Order(awake=True))
    with pytest.raises(OSError, match="took over"):
        actuator(Order(awake=False))
