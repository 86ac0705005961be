"""Execution of a hop plan on a radio: dwell selection, retuning, gap accounting and reconnection."""

import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from radioscape.errors import InputError, UnavailableError
from radioscape.perception.tuner import MAX_SETTLE_S, SETTLE_S, Tuner, get_usable_width_hz
from radioscape.scheduling.hopping import Dwell, Hopper, Plan
from radioscape.spectrum.imaging.geometry import select_geometry
from radioscape.spectrum.radios.radio import Radio, RadioSettings
from radioscape.spectrum.recording.types import Block

_DETECTION_BIN_HZ = 1e6  # simultaneous detections with center frequencies in one bin count once
_RECONNECT_DELAY_S = 0.5


class PlanRunner:
    """Select dwells from the active plan. Other threads may change the plan or record detections concurrently."""

    def __init__(self, tuner: Tuner, rng: np.random.Generator) -> None:
        self.tuner = tuner
        self._rng = rng
        self._lock = threading.Lock()
        self._hopper: Hopper | None = None
        self._previous_hopper: Hopper | None = None
        self._visited_hz: set[float] = set()
        self.rejected_plan: tuple[Plan, str] | None = None  # the last reverted plan and its error message

    @property
    def plan(self) -> Plan | None:
        """The active plan, or None before the first `set_plan`."""
        return None if self._hopper is None else self._hopper.plan

    @property
    def unobserved_hz(self) -> float:
        """The width of the part of the plan's band that no dwell has covered yet."""
        with self._lock:
            if (plan := self.plan) is None:
                return 0.0
            centers_hz = np.sort(list(self._visited_hz))
        half_width_hz = self.tuner.usable_hz / 2
        starts_hz = np.append(plan.low_hz, centers_hz + half_width_hz).clip(plan.low_hz, plan.high_hz)
        ends_hz = np.append(centers_hz - half_width_hz, plan.high_hz).clip(plan.low_hz, plan.high_hz)
        return float(np.maximum(ends_hz - starts_hz, 0).sum())

    def set_plan(self, plan: Plan) -> None:
        """Activate `plan`. If it is outside the tuning ranges, raise InputError and leave the active plan unchanged."""
        hopper = self.tuner.create_hopper(plan, self._rng)
        with self._lock:
            self._previous_hopper = self._hopper
            self._hopper = hopper
            self.rejected_plan = None
            self._visited_hz.clear()

    def next_dwell(self, now_s: float) -> tuple[Plan, Dwell]:
        """Return the active plan and its dwell that starts at `now_s`."""
        with self._lock:
            if self._hopper is None:
                raise InputError("the radio has no plan")
            dwell = self._hopper.select_next_dwell(now_s)
            self._visited_hz.add(dwell.center_hz)
            return self._hopper.plan, dwell

    def revert_plan(self, plan: Plan, error: InputError) -> None:
        """Restore the previous plan after `plan` failed to tune. Raise `error` if there is no previous plan."""
        with self._lock:
            if plan is not self.plan:
                return
            if self._previous_hopper is None:
                raise error
            self._hopper = self._previous_hopper
            self._previous_hopper = None
            self.rejected_plan = (plan, str(error))

    def record_detections(self, time_s: float, bands_hz: Iterable[tuple[float, float]]) -> None:
        """Pass the (low_hz, high_hz) bands that were detected at `time_s` to the active plan."""
        bands_by_bin = {
            round((low_hz + high_hz) / 2 / _DETECTION_BIN_HZ): (low_hz, high_hz) for low_hz, high_hz in bands_hz
        }
        with self._lock:
            if self._hopper is not None:
                for low_hz, high_hz in bands_by_bin.values():
                    self._hopper.record_sighting(time_s, low_hz, high_hz)


class Controller:
    """Read blocks from a radio while retuning it according to a plan.

    Sample indices include lost samples but exclude those discarded during a retune, so each block has a timestamp.
    The radio must be connected initially. `notify` receives a message when it disconnects and reconnects. Times in
    seconds are from `time.monotonic`.
    """

    def __init__(
        self, settings: RadioSettings, settle_s: float = SETTLE_S, notify: Callable[[str], None] = lambda _: None
    ) -> None:
        self._settings = settings
        self._notify = notify
        self._radio = Radio(settings)
        self.sample_rate_hz = self._radio.sample_rate_hz
        self.simulated = self._radio.capabilities.simulated
        self.bandwidth_hz = self._radio.bandwidth_hz
        try:
            select_geometry(self.sample_rate_hz)
            usable_hz = get_usable_width_hz(self.sample_rate_hz, self.bandwidth_hz)
            tuner = Tuner(self._radio.capabilities.tuning_hz, usable_hz, settle_s)
        except InputError:
            self.close()
            raise
        self._timeline = self._radio.create_timeline()
        tuner = replace(tuner, settle_s=min(settle_s + self._timeline.transport_delay_s, MAX_SETTLE_S))
        self.plan_runner = PlanRunner(tuner, np.random.default_rng())
        self.stop_event = threading.Event()
        self.end_sample = 0  # the index after the last delivered or lost sample
        self._position = self._segment = 0
        self._requested_hz = self._tuned_hz = math.nan
        self._duration_s = self._end_s = math.inf
        self._is_disconnected = False

    def close(self) -> None:
        """Close the radio."""
        self._radio.close()

    def iter_blocks(self, duration_s: float = math.inf) -> Iterator[Block]:
        """Yield blocks until `stop_event` is set or `duration_s` after the first sample. Consume them in real time."""
        self._duration_s = duration_s
        while not self._is_finished():
            try:
                yield from self._read_dwell()
            except UnavailableError as error:
                if not self.end_sample:
                    raise  # no sample was ever received, so reconnecting is unlikely to succeed
                self._reconnect(error)

    def _is_finished(self) -> bool:
        return self.stop_event.is_set() or (
            self._position > 0 and self._timeline.get_time_s(self._position) >= self._end_s
        )

    def _read_dwell(self) -> Iterator[Block]:
        plan, dwell = self.plan_runner.next_dwell(time.monotonic())
        if dwell.center_hz != self._requested_hz:
            self._requested_hz = math.nan
            self._segment += 1
            try:
                self._tuned_hz = self._radio.tune(dwell.center_hz)
            except InputError as error:
                self.plan_runner.revert_plan(plan, error)
                self._notify(f"{error}, so the previous plan remains active")
                return
            self._requested_hz = dwell.center_hz
            self._timeline.mark_retune(time.monotonic() + self.plan_runner.tuner.settle_s)
        end_sample = math.inf  # counted from the first block, so that a gap cannot consume the whole dwell
        while self.end_sample < end_sample and plan is self.plan_runner.plan and not self._is_finished():
            if block := self._read_block():
                end_sample = min(end_sample, block.start_sample + dwell.duration_s * self.sample_rate_hz)
                yield block

    def _read_block(self) -> Block | None:
        iq_samples, hardware_ns, follows_loss = self._radio.read()
        timeline = self._timeline
        previous_loss_count = timeline.unreported_loss_count
        start = timeline.append_samples(
            len(iq_samples), hardware_ns, follows_loss or self._is_disconnected, time.monotonic()
        )
        end = start + len(iq_samples)
        if self._is_disconnected:
            self._notify("the radio has reconnected")
            self._is_disconnected = False
        if (loss_count := timeline.unreported_loss_count - previous_loss_count) and not previous_loss_count:
            self._notify(
                f"samples arrive slower than the sample rate of {self.sample_rate_hz / 1e6:g} MS/s, and the driver "
                "reports no overflow; the shortfall is counted as gaps. If it continues, lower --rate"
            )
        if not self._position:  # a new stream needs the same settling time as a retune
            settled_s = timeline.get_time_s(start) + self.plan_runner.tuner.settle_s
            timeline.mark_retune(settled_s)
            self._end_s = settled_s + self._duration_s
        if (skipped_count := timeline.skip_stale_samples(start) - self._position) > 0:
            self._position += skipped_count
            if self.end_sample:  # a retune must not hide that the transport is too slow
                self.end_sample += min(loss_count, skipped_count)
        if (start := max(start, self._position)) >= end:
            return None
        start_sample = self.end_sample + start - self._position
        self.end_sample = start_sample + end - start
        self._position = end
        start_ns = time.time_ns() + round((self._timeline.get_time_s(start) - time.monotonic()) * 1e9)
        return Block(iq_samples[start - end :], start_sample, self._tuned_hz, self._segment, start_ns)

    def _reconnect(self, error: UnavailableError) -> None:
        if not self._is_disconnected:
            self._notify(f"{error}; retrying until the radio reconnects")
        self._is_disconnected = True
        self._requested_hz = math.nan
        self._radio.close()
        self._timeline.reset_hardware_clock()
        while not self.stop_event.wait(_RECONNECT_DELAY_S) and time.monotonic() < self._end_s:
            try:
                self._radio = Radio(self._settings)
                break
            except UnavailableError:
                continue
        position = max(self._timeline.get_position(min(time.monotonic(), self._end_s)) + 1, self._position)
        self.end_sample += position - self._position
        self._position = position
        if self._radio.sample_rate_hz != self.sample_rate_hz:
            raise InputError(
                f"the radio reconnected with another sample rate: {self._radio.sample_rate_hz / 1e6:g} MS/s"
                f" instead of {self.sample_rate_hz / 1e6:g} MS/s"
            )
