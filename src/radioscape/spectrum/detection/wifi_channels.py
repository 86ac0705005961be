"""Wi-Fi channel estimation by spectral template fitting.

A bounding box does not determine the channel: channels are 5 MHz apart, and multipath, collisions and the band edge
often limit a box to part of the burst. So templates are fitted to the spectrum around the box, on each nearby channel.
"""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from radioscape._core.arrays import Float32Array
from radioscape._core.channels import get_channel_plan
from radioscape._core.jit import fast_log2, jit_compile, jit_vectorize
from radioscape.spectrum.detection.features import BLOCK_COLUMNS, EFFECTIVE_SAMPLES_PER_PIXEL
from radioscape.spectrum.detection.segmentation import BurstFragments, flatten_spectrogram
from radioscape.spectrum.imaging.geometry import Geometry
from radioscape.spectrum.imaging.kernel import Spectrogram

ChannelVotes = NDArray[np.float64]
"""For each channel, the number of bursts that fitted it best, and the number of those with a confident margin."""

_CENTERS_HZ = np.array(list(get_channel_plan("wifi")))
_CHANNEL_NUMBERS = np.array(list(get_channel_plan("wifi").values()), np.float64)

_TEMPLATE_COUNT = 4  # OFDM, DSSS, 40 MHz OFDM, and a packet duplicated on both halves of a 40 MHz channel
_FIRST_WIDE_TEMPLATE = 2
_HALF_BANDWIDTH_HZ = np.array([8.5e6, 8.5e6, 18.4e6, 18.4e6])
_SUBCHANNEL_OFFSET_HZ = 10e6  # from a 40 MHz packet's center to each of its two channels
_CENTER_TOLERANCE_HZ = 3.5e6  # maximum distance of a box's center outside a template
_FIT_RADIUS_HZ = 32e6
_BIN_ROWS = 4

# Tuned on simulated traffic with multipath, collisions and random receivers. Costs are in variances of a bin's power.
_FLOOR_FRACTION = 0.1  # of the burst's power; sidelobes and I/Q images, which differ between radios, are below it
_MULTIPATH_VARIANCE = 0.2  # of a strong burst's log power, in nepers squared
_AMPLITUDE_COST_WEIGHT = 0.3  # relative to the slope cost, which is less sensitive to multipath
_INTERFERENCE_WEIGHT = 0.6  # for power outside both template and box, which may be from another transmitter
_TEMPLATE_PRIOR_COST = np.array([0.0, 2.0, 8.0, 8.0])
_UNCOVERED_COST_PER_HZ = 4e-6  # for the part of the box outside the template
_OUTSIDE_BOX_COST_PER_BIN = 0.1  # for the part of the template outside the box
_MARGIN_COST_OFFSET = 10.0  # added to the denominator of the relative margin
_MIN_CONFIDENT_MARGIN = 0.8
_MIN_CONFIDENT_FRACTION = 0.2


def create_channel_votes() -> ChannelVotes:
    return np.zeros((len(_CENTERS_HZ), 2))


def fit_channels(
    fragments: BurstFragments,
    label: int,
    spectrogram: Spectrogram,
    noise_floor: Float32Array,
    geometry: Geometry,
    tuned_hz: float,
) -> None:
    """Set `best_fit` and `fit_margin` of the `fragments` with this `label`. Their coordinates are in pixels."""
    min_frequency_hz = tuned_hz + geometry.min_offset_hz
    row_hz = geometry.row_hz
    _fit_templates(
        fragments,
        label,
        spectrogram,
        noise_floor,
        min_frequency_hz,
        row_hz,
        *_build_templates(min_frequency_hz, row_hz, geometry.rows),
    )


@jit_compile
def assign_channels_by_vote(fragments: BurstFragments, label: int, votes: ChannelVotes) -> None:
    """Add the fragments to `votes`, and assign each channel for which enough votes are confident.

    A channel adjacent to a busy one collects ambiguous fits and almost no confident ones, so it is not assigned.
    """
    for fragment in fragments:
        if fragment["label"] == label and fragment["best_fit"] >= 0:
            votes[fragment["best_fit"], 0] += 1
            votes[fragment["best_fit"], 1] += fragment["fit_margin"] > _MIN_CONFIDENT_MARGIN
    for fragment in fragments:
        if fragment["label"] == label:
            index = fragment["best_fit"]
            is_confirmed = index >= 0 and votes[index, 1] >= _MIN_CONFIDENT_FRACTION * votes[index, 0]
            fragment["channel"] = _CHANNEL_NUMBERS[index] if is_confirmed else np.nan


@lru_cache(256)
def _build_templates(min_frequency_hz: float, row_hz: float, row_count: int) -> tuple[int, Float32Array]:
    """Return the first nearby channel index, and the power templates, shape (channels, templates, bins)."""

    def compute_ofdm_mask(offset_hz: NDArray[np.float64], half_bandwidth_hz: float) -> NDArray[np.float64]:
        return -2.5 * np.clip((offset_hz - half_bandwidth_hz + 0.3e6) / 1.8e6, 0, 2)

    bins_hz = (
        min_frequency_hz + (row_count % _BIN_ROWS // 2 + _BIN_ROWS * (np.arange(row_count // _BIN_ROWS) + 0.5)) * row_hz
    )
    first_channel, end_channel = np.searchsorted(_CENTERS_HZ, [bins_hz[0] - 25e6, bins_hz[-1] + 25e6])
    offset_hz = abs(bins_hz - _CENTERS_HZ[first_channel:end_channel, np.newaxis])
    dsss_mask = -np.minimum((offset_hz / 7.6e6) ** 2.8, 5)
    duplicate_mask = compute_ofdm_mask(abs(offset_hz - _SUBCHANNEL_OFFSET_HZ), _HALF_BANDWIDTH_HZ[0])
    masks_bel = np.stack(
        [
            compute_ofdm_mask(offset_hz, _HALF_BANDWIDTH_HZ[0]),
            dsss_mask,
            compute_ofdm_mask(offset_hz, _HALF_BANDWIDTH_HZ[2]),
            duplicate_mask,
        ],
        1,
    )
    return int(first_channel), (10**masks_bel).astype(np.float32)


@jit_compile
def _fit_templates(
    fragments: BurstFragments,
    label: int,
    spectrogram: Spectrogram,
    noise_floor: Float32Array,
    min_frequency_hz: float,
    row_hz: float,
    first_channel: int,
    templates: Float32Array,
) -> None:
    row_count, column_count = spectrogram.shape
    pixels, stride = flatten_spectrogram(spectrogram)
    total_bin_count = templates.shape[2]
    top = row_count % _BIN_ROWS // 2
    costs = np.empty((len(templates), _TEMPLATE_COUNT))
    noise = _remove_narrow_peaks(_compute_bin_means(noise_floor, 1, top, total_bin_count, 0, 1))
    for fragment in fragments:
        if fragment["label"] != label or total_bin_count < 3:
            continue
        center_row = (fragment["low"] + fragment["high"]) / 2
        length = math.ceil(fragment["end"]) - int(fragment["start"])
        start_bin = max(int((center_row - _FIT_RADIUS_HZ / row_hz) / _BIN_ROWS), 0)
        bin_count = min(int((center_row + _FIT_RADIUS_HZ / row_hz) / _BIN_ROWS), total_bin_count) - start_bin
        power = _compute_bin_means(
            pixels, stride, top + _BIN_ROWS * start_bin, bin_count, int(fragment["start"]), length
        )
        low = max(int((fragment["low"] - top) / _BIN_ROWS) - start_bin, 0)
        high = min(math.ceil((fragment["high"] - top) / _BIN_ROWS) - start_bin, bin_count)
        if low >= high:
            continue
        is_weak = _compute_mean(_remove_narrow_peaks(power)[low:high]) < 4 * _compute_mean(
            noise[start_bin + low : start_bin + high]
        )
        is_floor_biased = is_weak and _is_continuous(fragments, center_row, column_count)
        min_power = power.min()
        epsilon = 1e-9 * power.max() + 1e-37
        for bin_index in range(bin_count):
            power[bin_index] /= (min_power if is_floor_biased else noise[start_bin + bin_index]) + epsilon
        power_ratios = _remove_narrow_peaks(power)
        box_hz = min_frequency_hz + fragment["low"] * row_hz, min_frequency_hz + fragment["high"] * row_hz
        _fill_costs(
            costs,
            templates,
            first_channel,
            start_bin,
            power_ratios,
            (low, high),
            box_hz,
            length * _BIN_ROWS * EFFECTIVE_SAMPLES_PER_PIXEL,
        )
        fragment["best_fit"], fragment["fit_margin"] = _select_best_channel(first_channel, costs)


@jit_vectorize
def _compute_bin_means(
    pixels: Float32Array, stride: int, top: int, bin_count: int, left: int, length: int
) -> Float32Array:
    means = np.empty(bin_count, np.float32)
    for index in range(bin_count):
        total = np.float32(0)
        for column in range(length):
            for row in range(_BIN_ROWS):
                total += pixels[np.uint64((top + _BIN_ROWS * index + row) * stride + left + column)]
        means[index] = total / np.float32(length)
    return means


@jit_vectorize
def _compute_mean(values: Float32Array) -> float:
    total = 0.0
    for index in range(len(values)):
        total += values[index]
    return total / len(values)


@jit_compile
def _remove_narrow_peaks(bins: Float32Array) -> Float32Array:
    """Return the grayscale morphological opening of `bins`, which removes Bluetooth and carriers but keeps edges."""
    opened = np.empty_like(bins)
    previous_minimum = np.float32(0)
    second_previous_minimum = np.float32(0)
    for bin_index in range(len(bins)):
        local_minimum = (
            min(bins[bin_index], bins[bin_index + 1], bins[bin_index + 2])
            if bin_index + 2 < len(bins)
            else np.float32(0)
        )
        opened[bin_index] = max(local_minimum, previous_minimum, second_previous_minimum)
        second_previous_minimum = previous_minimum
        previous_minimum = local_minimum
    return opened


@jit_compile
def _is_continuous(fragments: BurstFragments, row: float, column_count: int) -> bool:
    is_busy = np.zeros(column_count, np.bool_)
    idle_columns = 0
    for fragment in fragments:
        if fragment["low"] <= row <= fragment["high"]:
            is_busy[int(fragment["start"]) : int(np.ceil(fragment["end"]))] = True
    for column in range(column_count):
        idle_columns = 0 if is_busy[column] else idle_columns + 1
        if idle_columns == BLOCK_COLUMNS:
            return False
    return True


@jit_vectorize
def _fill_costs(
    costs: NDArray[np.float64],
    templates: Float32Array,
    first_channel: int,
    start_bin: int,
    power_ratios: Float32Array,
    box: tuple[int, int],
    box_hz: tuple[float, float],
    effective_sample_count: float,
) -> None:
    """Write the cost of each channel and template to `costs`.

    `power_ratios` are relative to the noise and begin at `start_bin`. `box` is a range of indices into them.
    """
    low_hz, high_hz = box_hz
    bin_count = len(power_ratios)
    zero = np.float32(0)
    one = np.float32(1)
    mean_snr = max(_compute_mean(power_ratios[box[0] : box[1]]) - 1, 0.05)
    variance = (1.5 / effective_sample_count + _MULTIPATH_VARIANCE * (mean_snr / (1 + mean_snr)) ** 2) / math.log(
        2
    ) ** 2
    floor_power = np.float32(1 + _FLOOR_FRACTION * mean_snr)
    excess = np.empty_like(power_ratios)
    box_mask = np.empty_like(power_ratios)
    log_power = np.empty_like(power_ratios)
    residuals = np.empty_like(power_ratios)
    for bin_index in range(bin_count):
        excess[bin_index] = max(power_ratios[bin_index] - one, zero)
        box_mask[bin_index] = box[0] <= bin_index < box[1]
        log_power[bin_index] = fast_log2(floor_power + excess[bin_index])
    for channel in range(len(costs)):
        center_hz = _CENTERS_HZ[first_channel + channel]
        for template_index in range(_TEMPLATE_COUNT):
            costs[channel, template_index] = np.inf
            if abs(center_hz - (low_hz + high_hz) / 2) > _HALF_BANDWIDTH_HZ[template_index] + _CENTER_TOLERANCE_HZ:
                continue
            template = templates[channel, template_index, start_bin : start_bin + bin_count]
            correlation = zero
            template_energy = np.float32(0.3)  # regularizes the gain of a template that barely overlaps the box
            outside_bin_count = zero
            for bin_index in range(bin_count):
                correlation = correlation + box_mask[bin_index] * template[bin_index] * excess[bin_index]
                template_energy = template_energy + box_mask[bin_index] * template[bin_index] * template[bin_index]
                outside_bin_count += one - box_mask[bin_index] if template[bin_index] > np.float32(0.3) else zero
            gain = correlation / template_energy
            amplitude_cost = zero
            slope_cost = zero
            for bin_index in range(bin_count):
                log_residual = log_power[bin_index] - fast_log2(floor_power + gain * template[bin_index])
                is_interference = (
                    (log_residual > zero) & (template[bin_index] < np.float32(0.1)) & (box_mask[bin_index] == zero)
                )
                residuals[bin_index] = log_residual * (np.float32(_INTERFERENCE_WEIGHT) if is_interference else one)
                amplitude_cost += residuals[bin_index] * residuals[bin_index]
            for bin_index in range(bin_count - 2):
                slope_cost += (residuals[bin_index + 2] - residuals[bin_index]) * (
                    residuals[bin_index + 2] - residuals[bin_index]
                )
            max_offset_hz = _HALF_BANDWIDTH_HZ[template_index] + 1e6
            uncovered_hz = max(high_hz - center_hz - max_offset_hz, 0) + max(center_hz - max_offset_hz - low_hz, 0)
            prior = (
                _TEMPLATE_PRIOR_COST[template_index]
                + _UNCOVERED_COST_PER_HZ * uncovered_hz
                + _OUTSIDE_BOX_COST_PER_BIN * outside_bin_count
            )
            costs[channel, template_index] = (_AMPLITUDE_COST_WEIGHT * amplitude_cost + slope_cost) / variance + prior


@jit_compile
def _select_best_channel(first_channel: int, costs: NDArray[np.float64]) -> tuple[int, float]:
    """Return the best channel and its relative cost margin. A 40 MHz template does not compete with its halves."""
    best_channel = -1
    best_template = 0
    min_cost = np.inf
    second_cost = np.inf
    for channel in range(len(costs)):
        for template_index in range(_TEMPLATE_COUNT):
            if costs[channel, template_index] < min_cost:
                best_channel = channel
                best_template = template_index
                min_cost = costs[channel, template_index]
    if best_channel < 0:
        return -1, 0.0
    for channel in range(len(costs)):
        is_bonded_center = (
            abs(_CENTERS_HZ[first_channel + channel] - _CENTERS_HZ[first_channel + best_channel])
            == _SUBCHANNEL_OFFSET_HZ
        )
        for template_index in range(_TEMPLATE_COUNT):
            if channel != best_channel and not (
                is_bonded_center and best_template < _FIRST_WIDE_TEMPLATE <= template_index
            ):
                second_cost = min(second_cost, costs[channel, template_index])
    return first_channel + best_channel, (second_cost - min_cost) / (min_cost + _MARGIN_COST_OFFSET)
