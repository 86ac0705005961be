"""Frequency hopping of a narrowband radio: the segments that cover a wide band, and the choice of the next dwell."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from radioscape._core.arrays import Float64Array
from radioscape._core.channels import WIDTH_HZ, get_channel_plan
from radioscape.errors import InputError

MODES = ("fixed", "sweep", "adaptive")
MAX_SEGMENTS = 5000

# The channels on which most new emitters appear.
_COMMON_CHANNELS = {
    "wifi": (1, 6, 11, 36, 40, 44, 48, 149, 153, 157, 161),
    "bluetooth": (0, 24, 78),
    "zigbee": (11, 15, 20, 25),
}
_SIX_GHZ_BAND_START_HZ = 5925e6  # channel numbering restarts here
_NARROWBAND_WIDTH_HZ = 2e6

_DEFAULT_DWELL_S = {"fixed": 0.1, "sweep": 0.1, "adaptive": 0.07}
_MIN_DWELL_S = 0.005
_MAX_DWELL_S = 60.0
_DEFAULT_REVISIT_S = 2.0
_JITTER = 0.4  # relative variation of dwell times, so that no beacon stays out of phase with the plan
_DWELL_TO_SETTLE_RATIO = 12  # with a slow tuner, short dwells would be mostly settling time
_MAX_EXTENDED_DWELL_S = 0.12  # so that a 20 MS/s radio with 30 ms of buffers still covers the 2.4 GHz band in 3 s
_MIN_DWELL_TO_SETTLE_RATIO = 2  # overrides that limit, so that a sweep observes at least two thirds of the time
_IDLE_DWELL_FRACTION = 0.3  # for a segment in which no change is expected

# Rates at which signals appear or disappear, relative to that of one common channel.
_BASE_CHANGE_RATE = 0.001
_OCCUPIED_CHANGE_RATE = 0.3
_MIN_INACTIVE_S = 30.0  # a sighting after this long without one counts as a change
_DECAY_TIME_S = 600.0  # time constant of the change counts
_FREQUENCY_BIN_HZ = 2e6
_MAX_CHANGE_COUNT = 20


@dataclass(frozen=True)
class Segments:
    """The tunings that cover a band. Each array has shape (segments,)."""

    centers_hz: Float64Array  # ascending
    is_essential: NDArray[np.bool_]  # the subset that covers every frequency and every common channel
    common_channel_counts: Float64Array  # the number of common channels that each segment is placed for


def compute_segments(low_hz: float, high_hz: float, usable_hz: float) -> Segments:
    """Return overlapping segments such that each channel narrower than `usable_hz` is contained in one of them."""

    def get_channel_ranges_hz(technology: str, width_hz: float, common_only: bool) -> Float64Array:
        channel_centers_hz = [
            center_hz
            for center_hz, number in get_channel_plan(technology).items()
            if low_hz <= center_hz <= high_hz
            and (not common_only or (number in _COMMON_CHANNELS[technology] and center_hz < _SIX_GHZ_BAND_START_HZ))
        ]
        half_width_hz = min(width_hz, usable_hz) / 2
        return (
            np.array([(center_hz - half_width_hz, center_hz + half_width_hz) for center_hz in channel_centers_hz])
            .reshape(-1, 2)
            .clip(low_hz, high_hz)
        )

    # The central half of a Wi-Fi channel is sufficient for detection.
    common_ranges_hz = np.vstack(
        [get_channel_ranges_hz(name, width / (1 + (name == "wifi")), True) for name, width in WIDTH_HZ.items()]
    )
    slot_width_hz = min(_NARROWBAND_WIDTH_HZ, usable_hz / 4)
    starts_hz = np.arange(low_hz, high_hz - slot_width_hz / 2, slot_width_hz / 4)
    slots_hz = np.column_stack([starts_hz, starts_hz + slot_width_hz]).clip(max=high_hz)
    narrow_channels_hz = [get_channel_ranges_hz(name, WIDTH_HZ[name], False) for name in ("bluetooth", "zigbee")]
    slots_hz = np.vstack([slots_hz, *narrow_channels_hz])
    primary_centers_hz = _cover_ranges(common_ranges_hz, [], usable_hz)
    essential_centers_hz = _cover_ranges(slots_hz, primary_centers_hz, usable_hz)
    centers_hz = np.unique(
        _cover_ranges(get_channel_ranges_hz("wifi", WIDTH_HZ["wifi"], False), essential_centers_hz, usable_hz)
    )
    common_channel_counts = np.isin(centers_hz, primary_centers_hz) * _compute_containment_mask(
        common_ranges_hz, centers_hz, usable_hz
    ).sum(1, float)
    return Segments(centers_hz, np.isin(centers_hz, essential_centers_hz), common_channel_counts)


def _compute_containment_mask(ranges_hz: Float64Array, centers_hz: Float64Array, usable_hz: float) -> NDArray[np.bool_]:
    """Return whether each tuning contains each frequency range, shape (centers, ranges)."""
    half_width_hz = usable_hz / 2 + 1
    return (ranges_hz[:, 0] >= centers_hz[:, None] - half_width_hz) & (
        ranges_hz[:, 1] <= centers_hz[:, None] + half_width_hz
    )


def _cover_ranges(ranges_hz: Float64Array, centers_hz: list[float], usable_hz: float) -> list[float]:
    """Return `centers_hz` and the minimum of additional centers that cover `ranges_hz`, each centered on its ranges."""
    uncovered_hz = ranges_hz[~_compute_containment_mask(ranges_hz, np.array(centers_hz), usable_hz).any(0)]
    centers_hz = list(centers_hz)
    uncovered_hz = uncovered_hz[uncovered_hz[:, 1].argsort()]
    highs_hz = uncovered_hz[:, 1].copy()
    suffix_min_hz = np.minimum.accumulate(uncovered_hz[::-1, 0])[::-1]
    covered_count = 0
    while covered_count < len(uncovered_hz):
        low_hz = suffix_min_hz[covered_count]
        covered_count = int(highs_hz.searchsorted(low_hz + usable_hz + 1, "right"))
        centers_hz.append(float(low_hz + highs_hz[covered_count - 1]) / 2)
    return centers_hz


@dataclass(frozen=True)
class Plan:
    """A hop plan: how a radio covers a frequency band.

    Parameters
    ----------
    low_hz, high_hz
        The band edges.
    mode
        "fixed" stays at the band's center, "sweep" visits the segments in order, and "adaptive" visits segments more
        often where signals are likely to appear or disappear.
    dwell_s
        The mean observation time per hop. The default depends on `mode` and on the tuner's settling time.
    revisit_s
        The maximum time between visits to a frequency in "adaptive" mode. The default depends on the band.

    Raises
    ------
    InputError
        If `mode` is unknown, or a value is out of range.
    """

    low_hz: float
    high_hz: float
    mode: str = "adaptive"
    dwell_s: float | None = None
    revisit_s: float | None = None

    def __post_init__(self) -> None:
        if self.mode not in MODES:
            raise InputError(f"unknown plan mode {self.mode[:40]!r}; choose from {', '.join(MODES)}")
        if not 0 < self.low_hz <= self.high_hz < 1e12:
            raise InputError(
                f"a plan's band must be positive and ascending, got {self.low_hz / 1e6:g} to {self.high_hz / 1e6:g} MHz"
            )
        if self.dwell_s is not None and not _MIN_DWELL_S <= self.dwell_s <= _MAX_DWELL_S:
            raise InputError(f"a dwell must be from {_MIN_DWELL_S:g} to {_MAX_DWELL_S:g} s, got {self.dwell_s:g} s")
        if self.revisit_s is not None and not 0 < self.revisit_s < math.inf:
            raise InputError(f"a revisit time must be above 0 and finite, got {self.revisit_s:g} s")


class Dwell(NamedTuple):
    center_hz: float
    duration_s: float  # after the tuner has settled


class Hopper:
    """Selects the dwells of a `Plan`. `usable_hz` is the radio's usable bandwidth."""

    def __init__(self, plan: Plan, usable_hz: float, rng: np.random.Generator, settle_s: float = 0.0) -> None:
        self.plan = plan
        self._usable_hz = usable_hz
        self._rng = rng
        extended_dwell_s = min(_DWELL_TO_SETTLE_RATIO * settle_s, _MAX_EXTENDED_DWELL_S)
        self._dwell_s = plan.dwell_s or max(
            _DEFAULT_DWELL_S[plan.mode], extended_dwell_s, _MIN_DWELL_TO_SETTLE_RATIO * settle_s
        )
        self.centers_hz = np.array([(plan.low_hz + plan.high_hz) / 2])
        self._segment_index = -1
        if plan.mode == "fixed" or plan.high_hz - plan.low_hz <= usable_hz:
            return
        if plan.high_hz - plan.low_hz > MAX_SEGMENTS * usable_hz:
            raise InputError(f"the band is more than {MAX_SEGMENTS:,} times as wide as the radio")
        segments = compute_segments(plan.low_hz, plan.high_hz, usable_hz)
        self.centers_hz = segments.centers_hz
        self._essential_indices = np.flatnonzero(segments.is_essential)
        self._max_hop_s = (1 + _JITTER) * self._dwell_s + settle_s
        cycle_s = len(self._essential_indices) * self._max_hop_s
        self.revisit_s = plan.revisit_s or max(_DEFAULT_REVISIT_S, 2 * cycle_s)
        if plan.mode == "adaptive" and self.revisit_s < cycle_s + self._max_hop_s:
            min_revisit_s = math.ceil(100 * (cycle_s + self._max_hop_s)) / 100
            raise InputError(f"this band and dwell need a revisit time of at least {min_revisit_s:g} s")
        self._last_visit_s = np.full(len(self.centers_hz), np.nan)
        self._common_channel_counts = segments.common_channel_counts
        self._change_counts = np.zeros(len(self.centers_hz))
        self._last_sighting_s = np.full(len(self.centers_hz), -np.inf)
        self._last_sighting_by_bin_s: dict[int, float] = {}

    def select_next_dwell(self, now_s: float) -> Dwell:
        if len(self.centers_hz) == 1:
            return Dwell(float(self.centers_hz[0]), self._dwell_s)
        dwell_s = self._dwell_s * self._rng.uniform(1 - _JITTER, 1 + _JITTER)
        if self.plan.mode == "sweep":
            self._segment_index = (self._segment_index + 1) % len(self.centers_hz)
        else:
            decay = np.exp(np.minimum(self._last_sighting_s - now_s, 0) / _DECAY_TIME_S)
            change_rates = self._common_channel_counts + _OCCUPIED_CHANGE_RATE * self._change_counts * decay
            self._segment_index = self._select_segment(now_s, change_rates)
            dwell_s *= _IDLE_DWELL_FRACTION + (1 - _IDLE_DWELL_FRACTION) * min(
                change_rates[self._segment_index] / _OCCUPIED_CHANGE_RATE, 1
            )
        return Dwell(float(self.centers_hz[self._segment_index]), dwell_s)

    def record_sighting(self, time_s: float, low_hz: float, high_hz: float) -> None:
        """Raise the change rate of the segment that covers a signal, since it may disappear or be joined by others."""
        signal_center_hz = (low_hz + high_hz) / 2
        if len(self.centers_hz) == 1 or not self.plan.low_hz <= signal_center_hz <= self.plan.high_hz:
            return
        # Select the most frequently visited of the segments that cover the signal's central half.
        distances_hz = np.abs(self.centers_hz - signal_center_hz)
        is_covering = distances_hz <= max(self._usable_hz - (high_hz - low_hz) / 2, 0) / 2
        segment_index = (
            np.lexsort([distances_hz, -self._change_counts, -self._common_channel_counts, ~is_covering])[0]
            if is_covering.any()
            else distances_hz.argmin()
        )
        frequency_bin = round(signal_center_hz / _FREQUENCY_BIN_HZ)
        is_change = time_s - self._last_sighting_by_bin_s.get(frequency_bin, -math.inf) > _MIN_INACTIVE_S
        self._last_sighting_by_bin_s[frequency_bin] = time_s
        if (elapsed_s := time_s - self._last_sighting_s[segment_index]) >= 0:
            decayed_count = self._change_counts[segment_index] * math.exp(-elapsed_s / _DECAY_TIME_S)
            self._change_counts[segment_index] = min(max(decayed_count + is_change, 1), _MAX_CHANGE_COUNT)
            self._last_sighting_s[segment_index] = time_s

    def _select_segment(self, now_s: float, change_rates: Float64Array) -> int:
        """Return the segment that maximizes change rate times squared age, unless an essential one would be overdue.

        Visit frequency is then proportional to the square root of the change rate, which minimizes the mean delay.
        """
        self._last_visit_s[np.isnan(self._last_visit_s)] = now_s - self._max_hop_s
        age_s = now_s - self._last_visit_s
        oldest_first = self._essential_indices[np.argsort(-age_s[self._essential_indices], kind="stable")]
        is_overdue = (
            age_s[oldest_first] + self._max_hop_s * np.arange(1, len(oldest_first) + 1) > self.revisit_s
        ).any()
        segment_index = int(oldest_first[0] if is_overdue else np.argmax((change_rates + _BASE_CHANGE_RATE) * age_s**2))
        self._last_visit_s[segment_index] = now_s
        return segment_index
