"""A simulated hall with six spectrum sensors and three emitters, which streams IQ samples to a platform in real time.

Packets and noise are generated once and reused, so a sample costs little more than a copy.
"""

import math
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from itertools import count

import numpy as np

from radioscape._core.arrays import Float64Array
from radioscape.client import Client
from radioscape.radiomap.sensing.sensors import Sensors
from radioscape.radiomap.simulator import simulate_site
from radioscape.radiomap.survey import Points
from radioscape.rpc.spectrograms import warm_up_spectrogram_kernels
from radioscape.spectrum.imaging.geometry import select_geometry
from radioscape.spectrum.recording.types import Block, Recording
from radioscape.spectrum.simulator.bluetooth import generate_le_packet
from radioscape.spectrum.simulator.impairments import Emission, RadioLink, Receiver, add_emission, generate_white_noise
from radioscape.spectrum.simulator.modulation import Samples
from radioscape.spectrum.simulator.traffic import get_duration_s
from radioscape.spectrum.simulator.zigbee import generate_zigbee_packet
from radioscape.v1.radiomap_pb2 import Fix

SIZE_M = (40.0, 30.0)
SAMPLE_RATE_HZ = 4e6
CENTER_HZ = 2425e6
BLOCK_S = 0.1
_BLOCK_SAMPLES = round(BLOCK_S * SAMPLE_RATE_HZ)
_SENSOR_XY_M = np.array([(1, 1), (20, 3), (39, 1), (39, 29), (20, 27), (1, 29)], float)
_NOISE_DBM = -94.0
_FADING_STD_DB = 1.0
_MAX_CLOCK_ERROR_S = 0.02
_PACKET_POOL_SIZE = 16  # pregenerated packets per emitter
_PACKET_GENERATORS = {"zigbee": generate_zigbee_packet, "bluetooth": generate_le_packet}


@dataclass(frozen=True)
class SimulatedEmitter:
    name: str
    technology: str
    center_hz: float
    power_dbm: float
    orbit_center_m: tuple[float, float]
    orbit_semi_axes_m: tuple[float, float] = (0, 0)  # of its elliptical path; zero for a stationary emitter
    orbit_period_s: float = 60.0

    def compute_position_m(self, time_s: float) -> Float64Array:
        angle = 2 * np.pi * time_s / self.orbit_period_s
        return np.asarray(self.orbit_center_m + np.array([np.cos(angle), np.sin(angle)]) * self.orbit_semi_axes_m)


EMITTERS = (
    SimulatedEmitter("cart", "zigbee", 2425e6, 0, (22, 15), (11, 8)),
    SimulatedEmitter("thermostat", "zigbee", 2425e6, -5, (5, 7)),
    SimulatedEmitter("beacon", "bluetooth", 2426e6, -8, (33, 24)),
)


class SimulatedHall:
    """Generates each sensor's samples. Each emitter sends one packet at a random time in every block.

    Times are relative to the first sample.
    """

    def __init__(self, seed: int = 0, name: str = "hall") -> None:
        rng = np.random.default_rng(seed)
        sensor_count = len(_SENSOR_XY_M)
        names = tuple(f"{name[:60]}-{index + 1}" for index in range(sensor_count))
        self.sensors = Sensors(names, _SENSOR_XY_M, rng.uniform(-35, -20, sensor_count).round(1))
        self.clock_error_s = rng.uniform(-_MAX_CLOCK_ERROR_S, _MAX_CLOCK_ERROR_S, sensor_count)
        # Path loss is reciprocal, so the sensors take the role of the simulated site's transmitters.
        self.site = replace(simulate_site(rng, SIZE_M, sensor_count), transmitters=Points.from_xy(_SENSOR_XY_M))
        self._seed = seed
        self._noise = generate_white_noise(rng, 2 * _BLOCK_SAMPLES)
        self._packets = [[_generate_packet(rng, emitter) for _ in range(_PACKET_POOL_SIZE)] for emitter in EMITTERS]

    def generate_blocks(self, sensor: int) -> Iterator[Block]:
        sensor_rng = np.random.default_rng([self._seed, 1, sensor])
        offset_db = self.sensors.gain_offset_db[sensor]
        traffic_rng = np.random.default_rng([self._seed, 2])  # every sensor draws the same traffic
        for index in count():
            samples = self._noise[sensor_rng.integers(_BLOCK_SAMPLES) :][:_BLOCK_SAMPLES] * _convert_to_amplitude(
                _NOISE_DBM - offset_db
            )
            for emitter, packets in zip(EMITTERS, self._packets, strict=True):
                packet = packets[traffic_rng.integers(len(packets))]
                start = traffic_rng.integers(_BLOCK_SAMPLES - len(packet))
                position = Points.from_xy(emitter.compute_position_m(index * BLOCK_S + start / SAMPLE_RATE_HZ)[None])
                rssi_dbm = (
                    emitter.power_dbm
                    + self.site.compute_mean_dbm(position)[0, sensor]
                    + sensor_rng.normal(0, _FADING_STD_DB)
                )
                samples[start : start + len(packet)] += packet * _convert_to_amplitude(rssi_dbm - offset_db)
            yield Block(samples.view(np.float32).reshape(-1, 2), index * _BLOCK_SAMPLES, CENTER_HZ)


def find_nearest_emitter(technology: str, xy_m: Float64Array, time_s: float) -> SimulatedEmitter | None:
    """Return the emitter of `technology` that is nearest to `xy_m` at `time_s`, or None if there is none."""
    candidates = (emitter for emitter in EMITTERS if emitter.technology == technology)
    return min(
        candidates, key=lambda emitter: float(np.linalg.norm(emitter.compute_position_m(time_s) - xy_m)), default=None
    )


def _convert_to_amplitude(power_dbfs: float) -> np.float32:
    return np.float32(10 ** (power_dbfs / 20))


def _generate_packet(rng: np.random.Generator, emitter: SimulatedEmitter) -> Samples:
    """Return a random packet of `emitter` at unit power."""
    while (waveform := _PACKET_GENERATORS[emitter.technology](rng)).detail.startswith(
        "BLE 2M"
    ):  # too wide for the band
        pass
    samples = np.zeros(round(get_duration_s(waveform) * SAMPLE_RATE_HZ), np.complex64)
    link = RadioLink(emitter.center_hz - CENTER_HZ, 10 * np.log10(SAMPLE_RATE_HZ / waveform.bandwidth_hz))
    add_emission(rng, samples, Emission(waveform, 0, link), Receiver(SAMPLE_RATE_HZ))
    return samples


@dataclass(frozen=True)
class EvaluatedFix:
    """A fix and its ground truth, which is the nearest emitter of the same technology."""

    fix: Fix
    time_s: float  # relative to the start of streaming
    emitter_name: str  # empty if no emitter matches; `true_xy_m` and `error_m` are then NaN
    true_xy_m: Float64Array
    error_m: float


class HallStreams:
    """A context manager that registers the hall's sensors with a site and streams them until exit."""

    def __init__(self, client: Client, site: str = "hall", seed: int = 0) -> None:
        self._client = client
        self._site = site
        self.hall = SimulatedHall(seed, site)
        # The barrier synchronizes the streams, so that under CPU overload they all lag equally.
        self._barrier = threading.Barrier(len(self.hall.sensors))
        self._executor = ThreadPoolExecutor(len(self.hall.sensors))

    def __enter__(self) -> "HallStreams":
        self._client.maps.set_sensors(self._site, self.hall.sensors)
        warm_up_spectrogram_kernels(select_geometry(SAMPLE_RATE_HZ))
        self.start_s = time.time()
        self._streams = [self._executor.submit(self._stream_sensor, sensor) for sensor in range(len(self.hall.sensors))]
        return self

    def __exit__(self, *_: object) -> None:
        self._barrier.abort()
        self._executor.shutdown()

    def watch_fixes(self, duration_s: float = math.inf) -> Iterator[list[EvaluatedFix]]:
        """Yield the site's new fixes, possibly none, at least every few seconds. Re-raise any stream's exception."""
        for response in self._client.maps.watch([self._site]):
            for stream in self._streams:
                if stream.done():
                    stream.result()
            emitter_fixes = (fix for batch in response.batches for fix in batch.fixes if fix.HasField("emitter"))
            yield [self._evaluate_fix(fix) for fix in emitter_fixes if fix.time_s >= self.start_s]
            if time.time() - self.start_s >= duration_s:
                return

    def _evaluate_fix(self, fix: Fix) -> EvaluatedFix:
        xy_m = np.array([fix.x_m, fix.y_m])
        time_s = fix.time_s - self.start_s
        true_emitter = find_nearest_emitter(fix.emitter.technology, xy_m, time_s)
        true_xy_m = true_emitter.compute_position_m(time_s) if true_emitter else np.full(2, np.nan)
        return EvaluatedFix(
            fix, time_s, true_emitter.name if true_emitter else "", true_xy_m, float(np.linalg.norm(xy_m - true_xy_m))
        )

    def _stream_sensor(self, sensor: int) -> None:
        name = self.hall.sensors.names[sensor]
        blocks = partial(self._generate_blocks, sensor)
        recording = Recording(name, SAMPLE_RATE_HZ, None, blocks, simulated=True, center_hz=CENTER_HZ)
        start_time = datetime.fromtimestamp(self.start_s + self.hall.clock_error_s[sensor], UTC)
        self._client.stream(recording, name, paced=True, live=True, start_time=start_time)

    def _generate_blocks(self, sensor: int) -> Iterator[Block]:
        with suppress(threading.BrokenBarrierError):
            for block in self.hall.generate_blocks(sensor):
                self._barrier.wait()
                yield block
