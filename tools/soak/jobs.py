"""The three workloads, run through the public client. Senders and watchers record each item in a `DeliveryLog`."""

import itertools
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import Any

import numpy as np

from radioscape.agent.agent import Agent
from radioscape.radiomap import simulator as radiomap_simulator
from radioscape.spectrum.recording import Block, Recording
from radioscape.tracking import simulator as tracking_simulator
from radioscape.tracking.calibration import calibrate
from radioscape.tracking.links import Frames
from radioscape.v1.scheduler_pb2 import Order
from radioscape.v1.spectrum_pb2 import Gap, Sightings
from radioscape_cli.simulated_site import emitters
from tools.soak.cluster import SERVICES, Cluster
from tools.soak.delivery_log import DeliveryLog
from tools.testing.streams import build_busy_recording

_WATCH_REOPEN_INTERVAL_S = 7.0


class Job:
    """A workload whose `tasks` and `senders` each run in a thread.

    Senders return once `stop_event` is set and all their items are acknowledged. Tasks run until `finished_event`.
    """

    name: str
    delivery_logs: list[DeliveryLog]
    senders: list[Callable[[], object]]
    tasks: list[Callable[[], object]]
    untimed_logs: tuple[DeliveryLog, ...] = ()

    def __init__(self, cluster: Cluster, stop_event: threading.Event, finished_event: threading.Event) -> None:
        self.stop_event = stop_event
        self.finished_event = finished_event
        self.clients = {name: cluster.create_client(name) for name in SERVICES}

    def generate_ticks(self, period_s: float) -> Iterator[tuple[int, float]]:
        """Yield the index and scheduled time of each tick. Late ticks are not skipped."""
        start_time_s = time.monotonic()
        for index in itertools.count():
            due_s = start_time_s + index * period_s
            if self.stop_event.wait(due_s - time.monotonic()):
                return
            yield index, due_s

    def watch_with_resume(self, watch: Callable[..., Any], log: DeliveryLog) -> Iterator[Any]:
        """Yield the responses of `watch`, reopening it periodically so that every replica serves and resumes it."""
        resume_token = "0"
        while True:
            opened_s = time.monotonic()
            with closing(watch(resume_token=resume_token)) as responses:
                for response in responses:
                    if response.missed:
                        log.record_error("watch reported missed items")
                    yield response
                    resume_token = response.resume_token
                    if self.finished_event.is_set():
                        return
                    if time.monotonic() - opened_s > _WATCH_REOPEN_INTERVAL_S:
                        break


class SpectrumJob(Job):
    """A live radio and a series of recordings, which produce sightings and then receiver orders."""

    name = "spectrum"
    _BLOCK_SAMPLES = round(emitters.BLOCK_S * emitters.SAMPLE_RATE_HZ)
    _RECEIVERS = ("first", "second", "overridden")
    _RECORDING_INTERVAL_S = 2
    _POLL_INTERVAL_S = 0.5

    def prepare(self, rng: np.random.Generator) -> None:
        self._blocks = list(itertools.islice(emitters.SimulatedHall(int(rng.integers(2**31))).generate_blocks(0), 20))
        self._recording = replace(build_busy_recording(), simulated=True)
        self._epoch_s = round(time.time())
        self._radio_log = DeliveryLog("blocks of a live radio", self._BLOCK_SAMPLES)
        self._recording_log = DeliveryLog("recordings", self._recording.sample_count)
        self._schedule_check_log = DeliveryLog("checks of the schedule")
        self._override_log = DeliveryLog("overrides", is_ordered=True)
        self.delivery_logs = [self._radio_log, self._recording_log, self._schedule_check_log, self._override_log]
        self._schedule = self.clients["scheduler"].schedule
        receiver = '[[receiver]]\nname = "{}"\nactive_w = 30\nstandby_w = 15\nwake_s = 0.1\n'
        self._schedule.set_fleet("[perception]\npower_w = 1\n" + "".join(map(receiver.format, self._RECEIVERS)))
        agents = [Agent(self.clients["scheduler"], name, lambda _: None) for name in self._RECEIVERS]
        self.senders = [self._send_radio, self._send_recordings, self._check_schedule, self._send_overrides]
        self.tasks = [
            self._watch_sightings,
            self._watch_orders,
            *(partial(agent.run, self.finished_event) for agent in agents),
        ]

    def _send_radio(self) -> None:
        def generate_blocks() -> Iterator[Block]:
            for index, due_s in self.generate_ticks(emitters.BLOCK_S):
                self._radio_log.record_creation(index, due_s)
                yield replace(self._blocks[index % len(self._blocks)], start_sample=index * self._BLOCK_SAMPLES)

        radio = Recording("radio", emitters.SAMPLE_RATE_HZ, None, generate_blocks, simulated=True)
        stored_count = self.clients["ingest"].stream(radio, "radio", live=True)
        self._radio_log.record_acknowledgments(range(stored_count // self._BLOCK_SAMPLES))

    def _send_recordings(self) -> None:
        """Send recordings alternately as spectrograms and as IQ. The start time identifies each recording."""
        for index, due_s in self.generate_ticks(self._RECORDING_INTERVAL_S):
            self._recording_log.record_creation(index, due_s)
            start_time = datetime.fromtimestamp(self._epoch_s + index * self._RECORDING_INTERVAL_S, UTC)
            stored_count = self.clients["ingest"].stream(
                self._recording, "files", raw=index % 2 == 1, start_time=start_time
            )
            self._recording_log.record_acknowledgments([index] if stored_count == self._recording.sample_count else [])

    def _watch_sightings(self) -> None:
        for response in self.watch_with_resume(
            partial(self.clients["classifier"].watch, include_quiet=True), self._radio_log
        ):
            for sightings in response.sightings:
                self._record_sightings(sightings)

    def _record_sightings(self, sightings: Sightings) -> None:
        start, end = sightings.start_sample, sightings.end_sample
        block_size = self._BLOCK_SAMPLES
        if sightings.gap:
            (self._radio_log if sightings.source.live else self._recording_log).record_error(Gap.Name(sightings.gap))
        if sightings.source.live:
            for index in range(start // block_size, (end - 1) // block_size + 1):
                self._radio_log.record_delivery(
                    index, max(start - index * block_size, 0), min(end - index * block_size, block_size)
                )
        else:
            self._recording_log.record_delivery(
                (sightings.start_time.seconds - self._epoch_s) // self._RECORDING_INTERVAL_S, start, end
            )

    def _check_schedule(self) -> None:
        """Check repeatedly that the leader has read newer sightings and a receiver has acknowledged a signal order."""
        while not self.stop_event.wait(self._POLL_INTERVAL_S):
            created_s = time.monotonic()
            self._schedule_check_log.record_creation(created_s, created_s)
            self._schedule_check_log.record_acknowledgments([created_s])
            while not self.stop_event.wait(self._POLL_INTERVAL_S):
                if self._is_schedule_current(created_s):
                    self._schedule_check_log.record_delivery(created_s)
                    break
            else:
                self._schedule_check_log.remove_item(created_s)  # the radio has stopped

    def _is_schedule_current(self, since_s: float) -> bool:
        request_time_s = time.monotonic()
        schedule = self._schedule.status()
        is_fresh = schedule.HasField("perception_age_s") and request_time_s - schedule.perception_age_s > since_s
        return is_fresh and any(
            receiver.order.reason == "signal" and receiver.acknowledged for receiver in schedule.receivers
        )

    def _send_overrides(self) -> None:
        """Send overrides one at a time, waiting for each order, because the leader applies only the latest."""
        for index in itertools.count():
            signal = f"marker{index}"
            self._override_log.record_creation(signal, time.monotonic())
            self._schedule.override("overridden", True, signal)
            self._override_log.record_acknowledgments([signal])
            while not self.stop_event.wait(self._POLL_INTERVAL_S) and self._override_log.is_pending(signal):
                pass
            if self.stop_event.is_set():
                return

    def _watch_orders(self) -> None:
        last_id = 0
        previous_order = Order()
        for response in self.watch_with_resume(self._schedule.watch, self._override_log):
            for order in response.orders:
                if order.id <= last_id:
                    self._override_log.record_error("out of order")
                last_id = order.id
                if order.receiver == "overridden":
                    # Reissuing the order of a receiver that was marked as failed is not a duplicate.
                    is_reissued = previous_order.reason == "failed" and not self._override_log.is_pending(
                        order.signal.name
                    )
                    if order.reason == "override" and not is_reissued:
                        self._override_log.record_delivery(order.signal.name)
                    previous_order = order


class MapsJob(Job):
    """Live scans that produce fixes, while the survey grows and its map is rebuilt."""

    name = "maps"
    _SITE = "office"
    _SCAN_INTERVAL_S = 0.2
    _SCANS_PER_BATCH = 5
    _SURVEY_INTERVAL_S = 30.0
    _SURVEYS_PER_REPLACEMENT = 4

    def prepare(self, rng: np.random.Generator) -> None:
        self._rng = rng
        self._office = radiomap_simulator.simulate_site(rng, (40, 24), 12)
        self._ingest = self.clients["ingest"].maps
        self._mapper = self.clients["mapper"].maps
        self._scans = self._office.simulate_survey(self._SCANS_PER_BATCH, rng, 1).scans
        self._stored_scan_count = self._ingest.add_survey(
            self._SITE, self._office.simulate_survey(40, rng, 3)
        ).scan_count
        self._version = self._mapper.build(self._SITE).version
        self._fix_log = DeliveryLog("scans")
        self._rebuild_log = DeliveryLog("surveys and their maps")
        self.delivery_logs = [self._fix_log]
        self.untimed_logs = (self._rebuild_log,)
        self.senders = [self._send_scans, self._rebuild_maps]
        self.tasks = [self._watch_results]

    def _send_scans(self) -> None:
        for index, due_s in self.generate_ticks(self._SCAN_INTERVAL_S):
            devices = [f"{index}-{scan_index}" for scan_index in range(self._SCANS_PER_BATCH)]
            for device in devices:
                self._fix_log.record_creation(device, due_s)
            self._ingest.send_scans(self._SITE, replace(self._scans, device=np.array(devices)))
            self._fix_log.record_acknowledgments(devices)

    def _rebuild_maps(self) -> None:
        for index, due_s in self.generate_ticks(self._SURVEY_INTERVAL_S):
            survey = self._office.simulate_survey(40, self._rng, 3)
            should_replace = index % self._SURVEYS_PER_REPLACEMENT == 0
            self._rebuild_log.record_creation(index, due_s)
            expected = len(survey.scans) + (0 if should_replace else self._stored_scan_count)
            self._stored_scan_count = self._ingest.add_survey(self._SITE, survey, should_replace).scan_count
            self._rebuild_log.record_acknowledgments([index])
            previous_version = self._version
            self._version = self._mapper.build(self._SITE).version
            for difference in (self._stored_scan_count - expected, self._version - previous_version - 1):
                if difference:
                    self._rebuild_log.record_error("duplicated" if difference > 0 else "lost")
            self._rebuild_log.record_delivery(index)

    def _watch_results(self) -> None:
        for response in self.watch_with_resume(self._mapper.watch, self._fix_log):
            for fix in (fix for batch in response.batches for fix in batch.fixes):
                self._fix_log.record_delivery(fix.device)


class TrackingJob(Job):
    """Live frames that produce tracks. There are two sites, so that each replica owns one."""

    name = "tracking"
    _SITES = ("lab", "hall")
    _EMPTY_S = 60.0

    def prepare(self, rng: np.random.Generator) -> None:
        room = tracking_simulator.simulate_site(rng, (7, 5), 12)
        tracker = calibrate(room.nodes, room.record(*room.empty(self._EMPTY_S, -self._EMPTY_S), rng))
        self._nodes = room.nodes
        self._frames = room.record(*next(room.wander(rng, 2, 600)), rng)
        for site in self._SITES:
            self.clients["tracker"].tracking.upload(site, tracker)
        self._logs_by_site = {site: DeliveryLog(f"frames of the {site}", is_ordered=True) for site in self._SITES}
        self.delivery_logs = list(self._logs_by_site.values())
        self.senders = [partial(self._send_frames, site) for site in self._SITES]
        self.tasks = [self._watch_results]

    def _send_frames(self, site: str) -> None:
        log = self._logs_by_site[site]
        frame_s = tracking_simulator.FRAME_S

        def generate_frames() -> Iterator[Frames]:
            for index, due_s in self.generate_ticks(frame_s):
                log.record_creation(index * frame_s, due_s)
                yield replace(self._frames[[index % len(self._frames)]], time_s=np.array([index * frame_s]))

        stored_count = self.clients["ingest"].tracking.send_links(site, self._nodes, generate_frames(), live=True)
        log.record_acknowledgments(index * frame_s for index in range(stored_count))

    def _watch_results(self) -> None:
        for response in self.watch_with_resume(self.clients["tracker"].tracking.watch, self.delivery_logs[0]):
            for batch in response.batches:
                for moment in batch.moments:
                    self._logs_by_site[batch.site].record_delivery(moment.time_s)


JOBS = (SpectrumJob, MapsJob, TrackingJob)
