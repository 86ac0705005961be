"""The demo's simulated site, which streams three sources to a platform in real time.

- A spectrum sensor on a band with intermittent emitters. Simulation is far slower than real time, so a few packets are
  generated once and replayed at random times.
- An office of two floors, with a survey, a map and moving devices.
- A room with a sensor network. One person is always present, and a second enters and leaves.
"""

import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import cycle, islice

import numpy as np
from numpy.typing import NDArray

from radioscape._core.arrays import Float64Array
from radioscape.agent.agent import Agent
from radioscape.client import Client
from radioscape.radiomap.building import build_map
from radioscape.radiomap.simulator import simulate_site as simulate_office
from radioscape.radiomap.survey import Points
from radioscape.scheduling.simulator import REFERENCE_FLEET, format_reference_fleet
from radioscape.spectrum.recording.types import Block, Recording
from radioscape.spectrum.simulator.impairments import Emission, RadioLink, Receiver, add_emission, generate_white_noise
from radioscape.spectrum.simulator.modulation import Samples
from radioscape.spectrum.simulator.traffic import generate_packet, get_duration_s
from radioscape.tracking.calibration import calibrate
from radioscape.tracking.links import Frames
from radioscape.tracking.simulator import FRAME_S, Site
from radioscape.tracking.simulator import simulate_site as simulate_room
from radioscape_cli.simulated_site.pacing import generate_ticks

# The spectrum sensor.
SENSOR = "roof"
SAMPLE_RATE_HZ = 40e6
CENTER_HZ = 2437e6
_BLOCK_S = 0.05
_BLOCK_SAMPLES = round(_BLOCK_S * SAMPLE_RATE_HZ)
_MIN_GAP_S = 100e-6
_PACKET_POOL_SIZE = 12  # pregenerated packets per emitter
_NOISE_AMPLITUDE_COUNTS = 100  # the 16-bit value of unit amplitude
_MIN_PACKET_DURATION_S = 200e-6  # shorter packets are hard to see in a waterfall

# The office.
OFFICE_SITE = "office"
OFFICE_SIZE_M = (40.0, 24.0)
DEVICES = ("phone", "cart", "laptop")
_DEVICE_FLOORS = (0, 0, 1)
_MOTION_PERIODS_S = np.array([(110, 70), (170, 130), (130, 90)])  # each device's oscillation period along x and y
_TRANSMITTER_COUNT = 12
_SURVEY_POSITION_COUNT = 160
_SCANS_PER_POSITION = 5
_SCAN_INTERVAL_S = 1.0

# The room.
SITE = "lab"
SIZE_M = (7.0, 5.0)
NODE_COUNT = 12
ZONES: dict[str, list[tuple[float, float]]] = {
    "desks": [(0, 2.75), (3, 2.75), (3, 5), (0, 5)],
    "bench": [(4.25, 0), (7, 0), (7, 2), (4.25, 2)],
    "sofa": [(4.5, 3), (7, 3), (7, 5), (4.5, 5)],
}
_EMPTY_RECORDING_S = 60.0
_PATH_FRAME_COUNT = 2400

_SHUTDOWN_TIMEOUT_S = 3.0
_Job = Callable[[Client, threading.Event], None]


@dataclass(frozen=True)
class IntermittentEmitter:
    technology: str
    channels_mhz: tuple[int, ...]
    snr_db: float
    mean_gap_s: float
    active_s: float
    inactive_s: float
    first_active_s: float  # a negative value is the time at which it became inactive, before the start

    def is_present(self, time_s: float) -> bool:
        return (time_s - self.first_active_s) % (self.active_s + self.inactive_s) >= self.inactive_s


INTERMITTENT_EMITTERS = (
    IntermittentEmitter("wifi", (2437,), 20, 3e-3, active_s=70, inactive_s=25, first_active_s=65),
    IntermittentEmitter("bluetooth", (2420, 2422, 2428, 2434, 2440, 2446, 2452, 2454), 24, 4e-3, 45, 30, 45),
    IntermittentEmitter("zigbee", (2425,), 22, 12e-3, active_s=35, inactive_s=45, first_active_s=30),
    IntermittentEmitter("zigbee", (2450,), 18, 20e-3, active_s=20, inactive_s=50, first_active_s=-38),
)


class SimulatedBand:
    def __init__(self, seed: int = 0) -> None:
        self._rng = np.random.default_rng(seed)
        self._noise = _quantize_iq(generate_white_noise(self._rng, 2 * _BLOCK_SAMPLES))
        self._packets = [list(_generate_packets(self._rng, emitter)) for emitter in INTERMITTENT_EMITTERS]

    def generate_block(self, block_index: int) -> Block:
        rng = self._rng
        iq_samples = self._noise[rng.integers(_BLOCK_SAMPLES) :][:_BLOCK_SAMPLES].copy()
        for emitter, packets in zip(INTERMITTENT_EMITTERS, self._packets, strict=True):
            end = 0
            while emitter.is_present(block_index * _BLOCK_S):
                packet = packets[rng.integers(len(packets))]
                start = end + round((_MIN_GAP_S + rng.exponential(emitter.mean_gap_s)) * SAMPLE_RATE_HZ)
                if (end := start + len(packet)) > _BLOCK_SAMPLES:
                    break
                iq_samples[start:end] += packet
        return Block(iq_samples, block_index * _BLOCK_SAMPLES, CENTER_HZ)


def run_band(client: Client, stop_event: threading.Event) -> None:
    band = SimulatedBand()

    def generate_blocks() -> Iterator[Block]:
        return map(band.generate_block, generate_ticks(_BLOCK_S, stop_event))

    recording = Recording(SENSOR, SAMPLE_RATE_HZ, None, generate_blocks, simulated=True, center_hz=CENTER_HZ)
    client.stream(recording, SENSOR, live=True)


def _generate_packets(rng: np.random.Generator, emitter: IntermittentEmitter) -> Iterator[NDArray[np.int16]]:
    for channel_mhz in islice(cycle(emitter.channels_mhz), _PACKET_POOL_SIZE):
        while get_duration_s(waveform := generate_packet(rng, emitter.technology)) < _MIN_PACKET_DURATION_S:
            pass
        samples = np.zeros(round(get_duration_s(waveform) * SAMPLE_RATE_HZ), np.complex64)
        link = RadioLink(1e6 * channel_mhz - CENTER_HZ, emitter.snr_db)
        add_emission(rng, samples, Emission(waveform, 0, link), Receiver(SAMPLE_RATE_HZ))
        yield _quantize_iq(samples)


def _quantize_iq(samples: Samples) -> NDArray[np.int16]:
    return (_NOISE_AMPLITUDE_COUNTS * samples.view(np.float32)).round().astype(np.int16).reshape(-1, 2)


def run_office(client: Client, stop_event: threading.Event) -> None:
    rng = np.random.default_rng(0)
    office = simulate_office(rng, OFFICE_SIZE_M, _TRANSMITTER_COUNT, floor_count=2)
    survey = office.simulate_survey(_SURVEY_POSITION_COUNT, rng, _SCANS_PER_POSITION)
    client.maps.add_survey(OFFICE_SITE, survey)
    client.maps.upload(OFFICE_SITE, build_map(survey))  # the mapper's own build waits for an idle core
    phase = rng.uniform(0, 2 * np.pi, _MOTION_PERIODS_S.shape)
    for tick_index in generate_ticks(_SCAN_INTERVAL_S, stop_event):
        xy_m = (
            0.5 + 0.42 * np.sin(2 * np.pi * tick_index * _SCAN_INTERVAL_S / _MOTION_PERIODS_S + phase)
        ) * OFFICE_SIZE_M
        scans = office.simulate_scans(Points(xy_m, np.array(_DEVICE_FLOORS), office.transmitters.zones), rng).scans
        client.maps.send_scans(OFFICE_SITE, replace(scans, device=np.array(DEVICES)))


def run_room(client: Client, stop_event: threading.Event) -> None:
    rng = np.random.default_rng(0)
    room = simulate_room(rng, SIZE_M, NODE_COUNT)
    empty = room.record(*room.empty(_EMPTY_RECORDING_S, time.time() - _EMPTY_RECORDING_S), rng)
    client.tracking.upload(SITE, calibrate(room.nodes, empty))
    client.tracking.set_zones(SITE, ZONES)

    def generate_frames() -> Iterator[Frames]:
        start_s = time.time()
        for tick_index, xy_m in zip(generate_ticks(FRAME_S, stop_event), cycle(generate_paths_m(room, rng))):
            yield room.record(xy_m[None], np.array([start_s + (tick_index + 1) * FRAME_S]), rng)

    client.tracking.send_links(SITE, room.nodes, generate_frames(), live=True)


def generate_paths_m(room: Site, rng: np.random.Generator) -> Float64Array:
    """Return two people's paths, shape (frames, 2, 2). The second half is time-reversed, so they loop continuously."""
    paths_m = next(room.wander(rng, 2, _PATH_FRAME_COUNT))[0]
    present_indices = np.flatnonzero(np.isfinite(paths_m[:, 0, 0]))
    frame_indices = present_indices[0] + np.arange(_PATH_FRAME_COUNT)
    for axis in range(2):  # interpolate across the first person's absences, so that this person never leaves
        paths_m[:, 0, axis] = np.interp(frame_indices, present_indices, paths_m[present_indices, 0, axis])
    return np.concatenate([paths_m, paths_m[::-1]])


class LiveSite:
    """Runs each source in a thread. A failing thread calls `on_failure`, and `close` re-raises its exception."""

    def __init__(self, client: Client, on_failure: Callable[[], None]) -> None:
        self._client = client
        self._on_failure = on_failure
        self._stop_event = threading.Event()
        self._threads: list[threading.Thread] = []
        self._failures: list[Exception] = []

    def start(self) -> None:
        for job in (run_room, run_band, run_office):  # in order of increasing start-up cost
            self._start_job(job)
        self._client.schedule.set_fleet(format_reference_fleet())
        for receiver in REFERENCE_FLEET.receivers:
            self._start_job(_build_agent_job(receiver.name))

    def close(self) -> None:
        self._stop_event.set()
        self._client.close()
        deadline_s = time.monotonic() + _SHUTDOWN_TIMEOUT_S
        for thread in self._threads:
            thread.join(max(deadline_s - time.monotonic(), 0))
        if self._failures:
            raise self._failures[0]

    def _start_job(self, job: _Job) -> None:
        self._threads.append(threading.Thread(target=self._run_job, args=[job], daemon=True))
        self._threads[-1].start()

    def _run_job(self, job: _Job) -> None:
        try:
            job(self._client, self._stop_event)
        except Exception as error:
            if not self._stop_event.is_set():
                self._failures.append(error)
                self._stop_event.set()
                self._on_failure()


def _build_agent_job(receiver: str) -> _Job:
    return lambda client, stop_event: Agent(client, receiver, lambda _: None).run(stop_event)
