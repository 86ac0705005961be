"""A live radio as a recording. A dedicated reader thread keeps slow consumers from delaying its hops."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from queue import SimpleQueue
from typing import Self

from radioscape.errors import InputError, UnavailableError
from radioscape.perception.controller import Controller
from radioscape.perception.tuner import SETTLE_S
from radioscape.scheduling.hopping import Plan
from radioscape.spectrum.radios.radio import RadioSettings
from radioscape.spectrum.recording.types import Block, Recording
from radioscape.spectrum.results import Bursts

_MAX_QUEUED_BYTES = 256 * 2**20
_MAX_SEGMENT_ORIGINS = 1000


class Sensor:
    """A live radio that follows a hop plan. Call `follow`, then read `recording`, which can be read only once.

    Parameters
    ----------
    settings
        The radio's address and settings. The radio is opened immediately.
    settle_s
        The time in seconds for which samples are discarded after each retune, in addition to the transport's delay.
    notify
        Receives warnings, such as of a disconnection.

    Attributes
    ----------
    sample_rate_hz
        The sample rate that the driver reports.
    stop
        A `threading.Event` that ends the recording when it is set.
    gap_count, lost_samples
        The number of gaps and of lost samples so far, from driver overflows, disconnections and a full queue.

    Raises
    ------
    InputError
        If the radio is not connected or does not support a setting.

    Examples
    --------
    >>> with Sensor(RadioSettings("soapy:driver=hackrf")) as sensor:
    ...     sensor.follow(Plan(2400e6, 2483.5e6))
    ...     result = classify(sensor.recording(duration_s=3), seen=sensor.saw_bursts)
    """

    def __init__(
        self, settings: RadioSettings, settle_s: float = SETTLE_S, notify: Callable[[str], None] = lambda _: None
    ) -> None:
        self.name = settings.address
        self.notify = notify
        try:
            self._controller = Controller(settings, settle_s, notify)
        except (InputError, UnavailableError) as error:
            raise InputError(f"{self.name}: {error}") from None
        self.plan_runner = self._controller.plan_runner
        self.stop = self._controller.stop_event
        self.sample_rate_hz = self._controller.sample_rate_hz
        self.gap_count = 0
        self.lost_samples = 0
        self._queue: SimpleQueue[Block | Exception | None] = SimpleQueue()
        self._enqueued_bytes = self._dequeued_bytes = 0
        # For each segment: its start in recording time, and the monotonic time that corresponds to sample 0.
        self._segment_origins: deque[tuple[float, float]] = deque(maxlen=_MAX_SEGMENT_ORIGINS)
        self._reader: threading.Thread | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop.set()
        if self._reader:
            self._reader.join()
        self._controller.close()

    def follow(self, plan: Plan) -> None:
        """Activate a plan. This may be called while the recording is being read.

        Parameters
        ----------
        plan
            The band and the hopping mode.

        Raises
        ------
        InputError
            If the radio cannot tune to the plan's band. The previous plan then remains active.
        """
        try:
            self.plan_runner.set_plan(plan)
        except InputError as error:
            raise InputError(f"{self.name}: {error}") from None

    def recording(self, duration_s: float = math.inf) -> Recording:
        """Return the radio's samples as a recording.

        Parameters
        ----------
        duration_s
            The duration in seconds, including retunes and gaps. Setting `stop` ends the recording earlier.

        Returns
        -------
        Recording
            A recording of unknown length that can be read once.
        """
        return Recording(
            self.name,
            self.sample_rate_hz,
            None,
            lambda: self._iter_blocks(duration_s),
            simulated=self._controller.simulated,
            bandwidth_hz=self._controller.bandwidth_hz,
        )

    def saw(self, start_s: float, bands_hz: Iterable[tuple[float, float]]) -> None:
        """Report detected signals to an adaptive plan.

        Parameters
        ----------
        start_s
            The time of the detections in seconds, as for a burst: the sample index divided by the sample rate.
        bands_hz
            The lower and upper frequency of each signal, in Hz.
        """
        origins = reversed(self._segment_origins.copy())
        origin_s = next((origin_s for segment_start_s, origin_s in origins if segment_start_s <= start_s), 0)
        if origin_s:
            self.plan_runner.record_detections(origin_s + start_s, bands_hz)

    def saw_bursts(self, bursts: Bursts) -> None:
        """Report detected bursts to an adaptive plan. Pass this method to `classify` as `seen`.

        Parameters
        ----------
        bursts
            A structured array with the fields `start_s`, `low_hz` and `high_hz`.
        """
        if len(bursts):
            self.saw(float(bursts["start_s"].max()), bursts[["low_hz", "high_hz"]].tolist())

    def _iter_blocks(self, duration_s: float) -> Iterator[Block]:
        if self._reader:
            raise InputError(f"{self.name}: a radio can be read only once")
        self._reader = threading.Thread(target=self._run_reader, args=(duration_s,), daemon=True)
        self._reader.start()
        end_sample = 0
        segment = None
        while isinstance(block := self._queue.get(), Block):
            self._dequeued_bytes += block.pairs.nbytes
            self._record_gap(block.start_sample - end_sample)
            if block.segment != segment:
                start_s = block.start_sample / self.sample_rate_hz
                age_s = (time.time_ns() - (block.start_ns or 0)) / 1e9
                self._segment_origins.append((start_s, time.monotonic() - age_s - start_s))
            end_sample = block.start_sample + len(block.pairs)
            segment = block.segment
            yield block
        if isinstance(block, InputError | UnavailableError):
            raise InputError(f"{self.name}: {block}")
        if block is not None:
            raise block
        self._record_gap(self._controller.end_sample - end_sample)

    def _record_gap(self, sample_count: int) -> None:
        self.gap_count += sample_count > 0
        self.lost_samples += sample_count

    def _run_reader(self, duration_s: float) -> None:
        is_full = False
        try:
            for block in self._controller.iter_blocks(duration_s):
                # A full queue drops blocks until it is half empty: a few long gaps cost less than many short ones.
                is_full = self._enqueued_bytes - self._dequeued_bytes > _MAX_QUEUED_BYTES / (1 + is_full)
                if not is_full:
                    self._enqueued_bytes += block.pairs.nbytes
                    self._queue.put(block)
        except Exception as error:
            self._queue.put(error)
        else:
            self._queue.put(None)
