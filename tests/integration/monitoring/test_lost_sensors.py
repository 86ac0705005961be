"""The metric behind the RadioscapeSensorSilent alert, computed from real streams."""

import threading
from dataclasses import replace

import numpy as np
import pytest

from radioscape.errors import InputError
from radioscape.tracking import simulator
from radioscape_services.storage import networks, spectrum
from tools.testing.processes import Platform, wait_until
from tools.testing.streams import BackgroundCall, build_busy_recording


def test_only_live_sensors_with_unfinished_streams_are_lost(tmp_path):
    rng = np.random.default_rng(0)
    site = simulator.simulate_site(rng)
    frames = site.record(*site.empty(), rng)[:5]
    test_finished = threading.Event()

    def raise_device_error():
        raise InputError("the device was unplugged")

    def stream_radio(name, on_finish, is_live=True):
        def generate_blocks():
            yield from build_busy_recording().blocks()
            on_finish()

        client.stream(replace(build_busy_recording(), blocks=generate_blocks, sample_count=None), name, live=is_live)

    def stream_network(name, on_finish, is_live=True):
        def generate_frames():
            yield frames
            on_finish()

        client.tracking.send_links(name, site.nodes, generate_frames(), live=is_live)

    def count_lost(**labels):
        """Backdate all activity by a minute, and count the series as last updated."""
        store = platform.redis.client
        for name in store.zrange(spectrum.PREFIX + "sensors:heard", 0, -1):
            store.zincrby(spectrum.PREFIX + "sensors:heard", -60, name)
        for key in store.scan_iter(networks.PREFIX + "site:*:progress"):
            store.hincrby(key, "heard_ms", -60_000)
        return ingest.read_metric("radioscape_sensor_lost", **labels)

    with Platform(tmp_path) as platform:
        ingest = platform.serve("ingest")
        platform.callback(test_finished.set)
        client = platform.client(ingest)
        for stream in (stream_radio, stream_network):
            stream("stopped", lambda: None)
            for name, is_live in (("unplugged", True), ("recorded", False)):
                with pytest.raises(InputError, match="unplugged"):
                    stream(name, raise_device_error, is_live)
            BackgroundCall(stream, "stalled", test_finished.wait)

        wait_until(lambda: count_lost(sensor="stalled") == count_lost(sensor="unplugged") == 2)
        assert count_lost() == 4
        assert count_lost(kind="network") == 2
        stream_radio("unplugged", lambda: None)
        wait_until(lambda: not count_lost(kind="radio", sensor="unplugged"))
