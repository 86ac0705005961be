"""Test helpers for streaming: simulated recordings, coverage checks, synthetic sightings and in-process agents."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from itertools import pairwise

import numpy as np

from radioscape.agent.agent import Agent
from radioscape.spectrum.recording import Block, Recording, from_samples
from radioscape.spectrum.simulator.band import Band, simulate
from radioscape.v1.spectrum_pb2 import Burst, Sightings
from radioscape_services.storage.spectrum import PREFIX

RATE_HZ = 20e6
CENTER_HZ = 2437e6  # Wi-Fi channel 6


@cache
def simulate_iq_samples():
    """Return 0.1 s of simulated IQ samples as int16, with shape (sample_count, 2)."""
    samples = np.concatenate([chunk for chunk, _ in simulate(Band(duration_s=0.1, sample_rate_hz=RATE_HZ, seed=2))])
    return (samples.view(np.float32) * 32767).astype(np.int16).reshape(-1, 2)


def build_busy_recording(center_hz=CENTER_HZ):
    return from_samples(simulate_iq_samples(), RATE_HZ, center_hz, "busy")


def build_repeated_recording(block_count, before_block=lambda index: None):
    iq_samples = simulate_iq_samples()

    def generate_blocks():
        for index in range(block_count):
            before_block(index)
            yield Block(iq_samples, index * len(iq_samples), CENTER_HZ)

    return Recording("repeated", RATE_HZ, block_count * len(iq_samples), generate_blocks)


def collect_sightings(client, sensor, sample_count):
    """Return the observation windows of `sensor` in sample order, once they cover `sample_count` samples."""
    windows = []
    for response_index, response in enumerate(client.watch([sensor], include_quiet=True, resume_token="0")):
        windows += response.sightings
        if sum(window.end_sample - window.start_sample for window in windows) >= sample_count:
            break
        assert response_index < 45 + len(windows), f"only heartbeats were received for sensor {sensor!r}"
    return sorted(windows, key=lambda window: window.start_sample)


def assert_covered_once(windows, sample_count):
    assert (windows[0].start_sample, windows[-1].end_sample) == (0, sample_count)
    assert all(previous.end_sample == next_item.start_sample for previous, next_item in pairwise(windows))


class BackgroundCall(threading.Thread):
    def __init__(self, function, *arguments, **options):
        super().__init__(daemon=True)
        self._call = lambda: function(*arguments, **options)
        self._result = None
        self.start()

    def run(self):
        try:
            self._result = self._call()
        except Exception as error:
            self._result = error

    def result(self):
        self.join(120)
        assert not self.is_alive()
        if isinstance(self._result, Exception):
            raise self._result
        return self._result


def build_fleet_toml(*names, extra=""):
    receivers = (f'[[receiver]]\nname = "{name}"\nactive_w = 34.7\nstandby_w = 16.2\nwake_s = 0.1\n' for name in names)
    return "[perception]\npower_w = 0.7\n" + "".join(receivers) + extra


def build_sightings(start_s, end_s, channels=(), live=True, center_hz=2437e6, **fields):
    """Return a `Sightings` message with one Wi-Fi burst on each of `channels`."""
    return Sightings(
        source={
            "sensor": "roof",
            "stream_id": "one",
            "sample_rate_hz": RATE_HZ,
            "live": live,
            "simulated": True,
        },
        start_sample=round(start_s * RATE_HZ),
        end_sample=round(end_s * RATE_HZ),
        center_hz=center_hz,
        bursts=[Burst(technology="wifi", channel=channel, start_s=start_s) for channel in channels],
        **fields,
    )


def publish_sightings(store, sightings):
    store.xadd(PREFIX + "sightings", {"payload": sightings.SerializeToString()})


@contextmanager
def run_in_background(task):
    """Run `task(stop_event)` in a thread. The event is set when the context exits."""
    with ThreadPoolExecutor(1) as pool:
        stop_event = threading.Event()
        future = pool.submit(task, stop_event)
        try:
            yield
        finally:
            stop_event.set()
        future.result()


def run_live_sensor(store, channels):
    """Return a context that publishes live sightings on `channels`, a list that the caller may mutate."""

    def publish_until_stopped(stop_event):
        origin_s = time.monotonic()
        start_s = 0
        while not stop_event.wait(0.03):
            end_s = time.monotonic() - origin_s
            publish_sightings(store, build_sightings(start_s, end_s, channels))
            start_s = end_s

    return run_in_background(publish_until_stopped)


def run_agent(client, name, execute_order=lambda order: None, **options):
    return run_in_background(Agent(client, name, execute_order, **options).run)
