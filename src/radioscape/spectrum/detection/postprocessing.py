"""Post-processing of burst fragments: merging across windows, false-alarm thresholds and channel assignment."""

import math
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from radioscape._core.channels import TOLERANCE_HZ, WIDTH_HZ, get_channel_plan
from radioscape._core.jit import jit_compile
from radioscape.spectrum.detection.segmentation import FRAGMENT_DTYPE, BurstFragments
from radioscape.spectrum.detection.wifi_channels import ChannelVotes, assign_channels_by_vote
from radioscape.spectrum.results import BURST_DTYPE, WIFI, Bursts

_PASSBAND_FRACTION = 0.44  # of the sample rate on each side; receivers' filters roll off from about here
_BAND_EDGE_FRACTION = 0.485  # of the sample rate; a burst that reaches it may continue outside the band
_OFF_CHANNEL_LOGIT_PENALTY = {"zigbee": 3.0}  # about one ZigBee burst in twenty is mistuned or mismeasured

_Table = NDArray[np.float64]


class _AdaptiveThreshold(NamedTuple):
    """A detection threshold that rises with the logarithm of the number of trials."""

    minimum: float
    slope_per_neper: float  # increase of the highest false-alarm score when the trial count grows by a factor of e
    maximum: float

    def compute_rank_thresholds(self, trial_count: float, score_count: int) -> NDArray[np.float64]:
        """Return the threshold for each of `score_count` ranks, starting with the highest score."""
        log_trials_per_detection = np.log(np.maximum(trial_count / np.arange(1, max(score_count, 1) + 1), 1))
        return np.minimum(self.minimum + self.slope_per_neper * log_trials_per_detection, self.maximum)


# Fitted to the tails of the false-alarm scores on simulated noise and traffic.
_NOISE_Z_SCORE_THRESHOLD = _AdaptiveThreshold(5, 0.4, 9)
_NOISE_LOGIT_THRESHOLD = _AdaptiveThreshold(0.5, 0.5, 4)
_CONFUSION_LOGIT_THRESHOLD = _AdaptiveThreshold(-0.7, 1.2, 5.5)


def merge_fragments(window_fragments: Iterable[BurstFragments]) -> BurstFragments:
    """Merge the fragments of consecutive windows into complete bursts, sorted by start time."""
    fragments = np.frombuffer(b"".join(chunk.data for chunk in window_fragments), FRAGMENT_DTYPE)
    return _merge_sorted_fragments(fragments[np.argsort(fragments["start"], kind="stable")])


@jit_compile
def _merge_sorted_fragments(fragments: BurstFragments) -> BurstFragments:
    """Merge sorted fragments that meet at a window boundary. The larger duration-weighted logit sets the label."""
    bursts = np.empty_like(fragments)
    burst_count = 0
    open_indices = [0][:0]
    for fragment in fragments:
        open_indices = [index for index in open_indices if bursts[index]["end"] >= fragment["start"]]
        for index in open_indices:
            if _is_continuation(bursts[index], fragment):
                _extend_burst(bursts[index], fragment)
                break
        else:
            bursts[burst_count] = fragment
            open_indices.append(burst_count)
            burst_count += 1
    return bursts[:burst_count]


@jit_compile
def _is_continuation(burst: np.void, fragment: np.void) -> bool:
    intersection_hz = min(burst["high"], fragment["high"]) - max(burst["low"], fragment["low"])
    union_hz = max(burst["high"], fragment["high"]) - min(burst["low"], fragment["low"])
    is_retuned = abs(burst["tuned_hz"] - fragment["tuned_hz"]) > 0
    return bool(burst["end"] == fragment["start"] and intersection_hz > 0.4 * union_hz and not is_retuned)


@jit_compile
def _extend_burst(burst: np.void, fragment: np.void) -> None:
    weight = (fragment["end"] - fragment["start"]) / (fragment["end"] - burst["start"])
    if burst["label"] == fragment["label"]:
        burst["logit"] += weight * (fragment["logit"] - burst["logit"])
    elif weight * fragment["logit"] > (1 - weight) * burst["logit"]:
        burst["label"] = fragment["label"]
        burst["logit"] = fragment["logit"]
    if fragment["fit_margin"] > burst["fit_margin"]:
        burst["best_fit"] = fragment["best_fit"]
        burst["fit_margin"] = fragment["fit_margin"]
    burst["end"] = fragment["end"]
    burst["z_score"] = max(burst["z_score"], fragment["z_score"])
    burst["low"] += weight * (fragment["low"] - burst["low"])
    burst["high"] += weight * (fragment["high"] - burst["high"])
    burst["power"] += weight * (fragment["power"] - burst["power"])
    burst["noise"] += weight * (fragment["noise"] - burst["noise"])


def compute_class_thresholds(
    bursts: BurstFragments, competing_bursts: BurstFragments, window_count: float
) -> tuple[float, float]:
    """Return the minimum z-score and logit for one class's `bursts`.

    Each of the `window_count` windows is a trial for a false alarm, and each of the `competing_bursts` with a similar
    bandwidth is a trial for a misclassification. The thresholds rise with the number of trials per burst of equal or
    higher score, so a rare burst needs a high score and a frequent weak transmitter is accepted. The thresholds are
    capped, so that one strong packet is accepted in a recording of any length.
    """
    z_score_threshold = _select_step_up_threshold(
        bursts["z_score"], _NOISE_Z_SCORE_THRESHOLD.compute_rank_thresholds(window_count, len(bursts))
    )
    significant_bursts = bursts[bursts["z_score"] >= z_score_threshold]
    trial_count = 0.0
    if len(significant_bursts):
        bandwidth_ratios = (competing_bursts["high"] - competing_bursts["low"]) / np.median(
            significant_bursts["high"] - significant_bursts["low"]
        )
        trial_count = float(np.where(abs(np.log(bandwidth_ratios)) < 0.3, 2, 0.1).sum())
    rank_thresholds = np.maximum(
        _NOISE_LOGIT_THRESHOLD.compute_rank_thresholds(window_count, len(significant_bursts)),
        _CONFUSION_LOGIT_THRESHOLD.compute_rank_thresholds(trial_count, len(significant_bursts)),
    )
    return z_score_threshold, _select_step_up_threshold(significant_bursts["logit"], rank_thresholds)


def select_confident_fragments(fragments: BurstFragments) -> BurstFragments:
    """Return the fragments whose z-score and logit both reach the maximum false-alarm thresholds."""
    return fragments[
        (fragments["z_score"] >= _NOISE_Z_SCORE_THRESHOLD.maximum)
        & (fragments["logit"] >= _NOISE_LOGIT_THRESHOLD.maximum)
    ]


def passes_logit_threshold(logits: NDArray[np.floating], window_count: float) -> NDArray[np.bool_]:
    """Return a mask of the accepted `logits`, for a model that outputs one logit per window."""
    return logits >= _select_step_up_threshold(
        logits, _NOISE_LOGIT_THRESHOLD.compute_rank_thresholds(window_count, len(logits))
    )


def _select_step_up_threshold(scores: NDArray[np.floating], rank_thresholds: NDArray[np.float64]) -> float:
    """Return the lowest threshold that the score of its rank reaches, or else the first (Benjamini-Hochberg)."""
    thresholds = rank_thresholds[: len(scores)]
    descending_scores = -np.sort(-scores)
    return float(thresholds[descending_scores >= thresholds].min(initial=rank_thresholds[0]))


def assign_channels(
    fragments: BurstFragments, classes: tuple[str, ...], sample_rate_hz: float, votes: ChannelVotes
) -> None:
    """Set each fragment's channel, and lower the logit of off-channel ZigBee. The network has no tuning input.

    Wi-Fi bursts are added to `votes`, which determine their channels.
    """
    _assign_narrowband_channels(fragments, *_build_channel_tables(classes), sample_rate_hz)
    if WIFI in classes:
        assign_channels_by_vote(fragments, classes.index(WIFI), votes)


@cache
def _build_channel_tables(classes: tuple[str, ...]) -> tuple[_Table, _Table]:
    """Return rows of (label, center in Hz, number) by channel, and (bandwidth, tolerance, logit penalty) by class."""
    narrowband_classes = [(label, name) for label, name in enumerate(classes) if name in TOLERANCE_HZ]
    channels = [(label, *channel) for label, name in narrowband_classes for channel in get_channel_plan(name).items()]
    class_parameters = [
        [table.get(name, 0) for table in (WIDTH_HZ, TOLERANCE_HZ, _OFF_CHANNEL_LOGIT_PENALTY)] for name in classes
    ]
    return np.array(channels, np.float64).reshape(-1, 3), np.array(class_parameters, np.float64)


@jit_compile
def _assign_narrowband_channels(
    fragments: BurstFragments, channels: _Table, class_parameters: _Table, rate_hz: float
) -> None:
    edge_hz = _PASSBAND_FRACTION * rate_hz
    for fragment in fragments:
        fragment["channel"] = np.nan
        if fragment["label"] < 0 or np.isnan(fragment["tuned_hz"]):
            continue
        width_hz, min_distance_hz, logit_penalty = class_parameters[fragment["label"]]
        center_hz = fragment["tuned_hz"] + _estimate_carrier_offset_hz(
            fragment["low"], fragment["high"], width_hz, edge_hz
        )
        for index in range(len(channels)):
            if channels[index, 0] == fragment["label"] and abs(channels[index, 1] - center_hz) <= min_distance_hz:
                fragment["channel"] = channels[index, 2]
                min_distance_hz = abs(channels[index, 1] - center_hz)
        if np.isnan(fragment["channel"]):
            fragment["logit"] -= logit_penalty
        elif logit_penalty and (fragment["low"] < -_BAND_EDGE_FRACTION * rate_hz) != (
            fragment["high"] > _BAND_EDGE_FRACTION * rate_hz
        ):
            fragment["channel"] = np.nan  # indistinguishable from the edge of a Wi-Fi channel outside the band


@jit_compile
def _estimate_carrier_offset_hz(low_hz: float, high_hz: float, width_hz: float, edge_hz: float) -> float:
    """Return the carrier offset. A burst truncated on one side is located from its other edge; on both, it is NaN."""
    if high_hz - low_hz < 0.9 * width_hz and low_hz < -edge_hz:
        return math.nan if high_hz > edge_hz else high_hz - width_hz / 2
    if high_hz - low_hz < 0.9 * width_hz and high_hz > edge_hz:
        return low_hz + width_hz / 2
    return (low_hz + high_hz) / 2


@jit_compile
def convert_to_bursts(fragments: BurstFragments, sample_rate_hz: float) -> Bursts:
    """Convert `fragments` to `BURST_DTYPE` rows. `assign_channels` must have been applied to them."""
    bursts = np.empty(len(fragments), BURST_DTYPE)
    for index in range(len(fragments)):
        fragment = fragments[index]
        burst = bursts[index]
        origin_hz = 0.0 if np.isnan(fragment["tuned_hz"]) else fragment["tuned_hz"]
        burst["technology"] = fragment["label"]
        burst["tuned_hz"] = fragment["tuned_hz"]
        burst["channel"] = fragment["channel"]
        burst["start_s"] = fragment["start"]
        burst["duration_s"] = fragment["end"] - fragment["start"]
        burst["low_hz"] = origin_hz + max(fragment["low"], -sample_rate_hz / 2)
        burst["high_hz"] = origin_hz + min(fragment["high"], sample_rate_hz / 2)
        burst["power_dbfs"] = 10 * np.log10(fragment["power"] + 1e-37)
        burst["snr_db"] = burst["power_dbfs"] - 10 * np.log10(fragment["noise"])
        burst["probability"] = logit_to_probability(fragment["logit"])
    return bursts


@jit_compile
def logit_to_probability(logit: float) -> float:
    return 1 / (1 + math.exp(-logit))
