"""An end-to-end test of a hopping radio, the classifier, the scheduler and its agents."""

import json
import time

import numpy as np

from radioscape.client.sensing import stream_sensor
from radioscape.perception.sensor import Sensor
from radioscape.rpc.scheduling import get_named_signals
from radioscape.scheduling.fleet import parse_fleet
from radioscape.scheduling.hopping import Plan
from radioscape.scheduling.policy import Policy
from radioscape.spectrum.radios.radio import RadioSettings
from radioscape_services.scheduler.store import STATE
from tools.testing.processes import Platform, wait_until
from tools.testing.streams import BackgroundCall, build_fleet_toml, run_agent


def build_leader_state(signal_name):
    """Return a leader state in which the signal was recently active, which avoids the hold time of a new signal."""
    policy = Policy(parse_fleet(build_fleet_toml("a")))
    start_s = time.time() - 100
    for time_s in start_s + np.arange(0, 60, 0.05):
        policy.watched(time_s - 0.05, time_s)
        policy.saw(time_s, get_named_signals()[signal_name])
    policy.watched(start_s + 60, start_s + 63)
    return json.dumps({"policy": policy.state()})


def test_receiver_wakes_once_for_signal_and_sleeps_when_it_stops(radio, tmp_path):
    radio.add_zigbee(2425e6)
    (mute_path := radio.directory / "muted").touch()
    with Platform(tmp_path) as platform, Sensor(RadioSettings(radio.make_address(), radio.rate_hz)) as sensor:
        platform.redis.client.set(STATE, build_leader_state("zigbee-15"))
        client = platform.client(platform.serve("ingest", "classifier", "scheduler"))
        executed_orders = []
        client.schedule.set_fleet(build_fleet_toml("a"))
        sensor.follow(Plan(2420e6, 2432e6))
        streaming = BackgroundCall(stream_sensor, sensor, "roof", client)
        with run_agent(client, "a", executed_orders.append):
            wait_until(lambda: executed_orders and executed_orders[-1].reason == "idle")
            executed_orders.clear()
            mute_path.unlink()
            wait_until(lambda: executed_orders)
            time.sleep(4)  # longer than the signal's hold time
            assert len(executed_orders) == 1
            mute_path.touch()
            wait_until(lambda: len(executed_orders) > 1)
            assert [(order.awake, order.signal.name) for order in executed_orders] == [(True, "zigbee-15"), (False, "")]
        sensor.stop.set()
        streaming.result()
