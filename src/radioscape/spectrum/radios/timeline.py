"""Timing of a radio's sample stream: acquisition times, lost samples, and stale samples after a retune."""

import math

_MAX_CLOCK_DRIFT = 2e-4  # the fraction by which a radio's clock may be slower than this computer's
_MAX_CLOCK_JUMP_S = 1.0
_DEFAULT_MAX_BACKLOG_S = 1.0  # for a driver of unknown capacity; SoapyRTLSDR's 0.82 s is the largest known
_MIN_PERSISTENT_LAG_S = 0.05  # above scheduling jitter
_LAG_WINDOW_S = 1.0  # a reader that is only behind catches up within this time


class Timeline:
    """Map stream positions, which are sample indices that include lost samples, to host times in seconds.

    No sample arrives before it is taken, so the read with the lowest latency so far maps positions to times. Those
    times are late by the transport's minimum latency, which `transport_sample_count` bounds. The driver drops
    samples once `max_backlog_count` are unread.
    """

    def __init__(
        self, sample_rate_hz: float, transport_sample_count: int = 0, max_backlog_count: int | None = None
    ) -> None:
        self._rate_hz = sample_rate_hz
        self._transport_sample_count = transport_sample_count
        self.transport_delay_s = transport_sample_count / sample_rate_hz
        self._max_backlog_s = (
            max_backlog_count / sample_rate_hz if max_backlog_count else _DEFAULT_MAX_BACKLOG_S + self.transport_delay_s
        )
        self.unreported_loss_count = 0  # samples that the driver dropped with no overflow or timestamp to show it
        self._end_position = 0
        self._origin_s = math.inf  # the time of position 0
        self._next_ns: int | None = None
        self._settled_s: float | None = None  # set from a retune until the first valid sample
        self._stale_sample_count = 0
        self._lag_start_s: float | None = None
        self._min_lag_s = math.inf

    def get_time_s(self, position: int) -> float:
        """Return the host time of the sample at `position`."""
        return self._origin_s + position / self._rate_hz

    def get_position(self, time_s: float) -> int:
        """Return the position of the first sample at or after `time_s`, or 0 before the first read."""
        return math.ceil((time_s - self._origin_s) * self._rate_hz) if self._end_position else 0

    def reset_hardware_clock(self) -> None:
        """Discard the expected hardware timestamp, since reopening the radio restarts its clock."""
        self._next_ns = None

    def append_samples(self, sample_count: int, hardware_ns: int | None, follows_loss: bool, now_s: float) -> int:
        """Register `sample_count` samples that arrived at `now_s`, and return the position of the first."""
        start = self._end_position + (
            self._count_missing(sample_count, hardware_ns, follows_loss, now_s) if self._end_position else 0
        )
        self._end_position = start + sample_count
        self._next_ns = None if hardware_ns is None else hardware_ns + round(sample_count / self._rate_hz * 1e9)
        drift_s = _MAX_CLOCK_DRIFT * sample_count / self._rate_hz
        self._origin_s = min(self._origin_s + drift_s, now_s - self._end_position / self._rate_hz)
        return start

    def mark_retune(self, settled_s: float) -> None:
        """Invalidate the samples with a time before `settled_s`, and at least those in the transport's buffers."""
        self._settled_s = settled_s
        self._stale_sample_count = self._transport_sample_count

    def skip_stale_samples(self, start: int) -> int:
        """Return the first valid position of the latest read, which began at `start`; 0 if no retune is pending."""
        if self._settled_s is None:
            return 0
        # The time covers a reader that is behind. The count covers a transport that is slower than the rate.
        stale_count = min(self._stale_sample_count, self._end_position - start)
        self._stale_sample_count -= stale_count
        first_valid = max(self.get_position(self._settled_s), start + stale_count if stale_count else 0)
        if first_valid < self._end_position:
            self._settled_s = None
        return min(first_valid, self._end_position)

    def _count_missing(self, sample_count: int, hardware_ns: int | None, follows_loss: bool, now_s: float) -> int:
        lag_s = max(now_s - self.get_time_s(self._end_position + sample_count), 0)
        if hardware_ns is not None and self._next_ns is not None:
            jump_s = (hardware_ns - self._next_ns) / 1e9
            if -_MAX_CLOCK_JUMP_S < jump_s < lag_s + _MAX_CLOCK_JUMP_S:  # otherwise the radio's clock was set
                missing_count = round(jump_s * self._rate_hz)
                return missing_count if missing_count > 1 else int(follows_loss)
        if follows_loss:
            self._reset_lag_window()
            return max(round(lag_s * self._rate_hz), 1)
        missing_count = round(self._estimate_unreported_loss_s(lag_s, now_s) * self._rate_hz)
        self.unreported_loss_count += missing_count
        return missing_count

    def _estimate_unreported_loss_s(self, lag_s: float, now_s: float) -> float:
        """Return the lag that exceeds the driver's capacity, plus any lag that persisted for a whole window."""
        loss_s = max(lag_s - self._max_backlog_s, 0)
        self._min_lag_s = min(self._min_lag_s, lag_s - loss_s)
        if lag_s < _MIN_PERSISTENT_LAG_S:
            self._reset_lag_window()
        elif self._lag_start_s is None:
            self._lag_start_s = now_s
        elif now_s - self._lag_start_s > _LAG_WINDOW_S:
            loss_s += self._min_lag_s
            self._reset_lag_window()
        return loss_s

    def _reset_lag_window(self) -> None:
        self._lag_start_s = None
        self._min_lag_s = math.inf
