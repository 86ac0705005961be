"""Time occupancy of each technology and channel."""

import numpy as np
from numpy.typing import NDArray

from radioscape._core.arrays import Float64Array
from radioscape.spectrum.results import Bursts, Classification

OCCUPANCY_DTYPE = np.dtype(
    [
        ("technology", "i4"),  # as in `BURST_DTYPE`
        ("channel", "f4"),  # NaN when unknown, and in a technology's total
        ("center_hz", "f8"),
        ("bandwidth_hz", "f8"),
        ("offset", "?"),  # `center_hz` is relative to the receiver's unknown center frequency
        ("bursts", "i8"),
        ("share", "f8"),  # fraction of time occupied; overlapping bursts count once
        ("power_dbfs", "f4"),
        ("snr_db", "f4"),
    ]
)
Occupancy = NDArray[np.void]
"""An array of `OCCUPANCY_DTYPE` rows. Frequencies, power and SNR are medians over the bursts, ignoring NaN."""

_Indices = NDArray[np.intp]
_CELL_HZ = 100e3  # finer than the accuracy of a burst's frequency
_MIN_BANDWIDTH_HZ = 600e3  # the measured centers of narrower bursts scatter by more than their bandwidth
_WIDTH_STEPS_PER_OCTAVE = 2
_BURST_BATCH_SIZE = 4096


def summarize_occupancy(result: Classification) -> tuple[Occupancy, Occupancy]:
    """Return the occupancy by technology and by channel, as fractions of the time that each was observed.

    No single tuning of a hopping radio covers a whole technology, so its total is at least its maximum over channels.
    """
    bursts = result.bursts
    duration_s = result.duration_s
    totals = aggregate_by_technology(bursts, duration_s)
    if not len(bursts):
        return totals, totals
    group_indices = _group_by_channel(bursts)
    channels = _aggregate_groups(bursts, group_indices, duration_s)
    scale = duration_s / (sum(result.observed_s.values()) or duration_s)
    totals["share"] *= scale
    channels["share"] *= scale
    if len(result.observed_s) > 1:
        _normalize_by_observation_time(channels, group_indices, result)
        np.maximum.at(totals["share"], np.searchsorted(totals["technology"], channels["technology"]), channels["share"])
    return totals, _sort_channels(channels)


def aggregate_by_channel(bursts: Bursts, duration_s: float) -> Occupancy:
    """Return one row per technology and channel, sorted by technology and frequency.

    Bursts without a channel are grouped by approximate frequency and bandwidth.
    """
    if not len(bursts):
        return np.empty(0, OCCUPANCY_DTYPE)
    return _sort_channels(_aggregate_groups(bursts, _group_by_channel(bursts), duration_s))


def aggregate_by_technology(bursts: Bursts, duration_s: float) -> Occupancy:
    """Return one row per technology that has bursts, with NaN for channel and frequency."""
    if not len(bursts):
        return np.empty(0, OCCUPANCY_DTYPE)
    table = _aggregate_groups(bursts, _factorize_keys(bursts["technology"]), duration_s)
    table["channel"] = table["center_hz"] = table["bandwidth_hz"] = np.nan
    table["offset"] = False
    return table


def _sort_channels(channels: Occupancy) -> Occupancy:
    return channels[np.lexsort((channels["center_hz"], channels["offset"], channels["technology"]))]


def _normalize_by_observation_time(channels: Occupancy, group_indices: _Indices, result: Classification) -> None:
    """Recompute occupancy from the tunings that contain each row's center. Other tunings miss many of its bursts."""
    half_bandwidth_hz = min(result.bandwidth_hz or result.sample_rate_hz, result.sample_rate_hz) / 2
    center_hz = channels["center_hz"]
    is_offset = channels["offset"]
    tuned_hz, tuning_durations_s = np.array(
        sorted(tuning for tuning in result.observed_s.items() if tuning[0] is not None)
    ).T
    cumulative_s = np.append(0, np.cumsum(tuning_durations_s))
    start_index = np.searchsorted(tuned_hz, center_hz - half_bandwidth_hz)
    end_index = np.searchsorted(tuned_hz, center_hz + half_bandwidth_hz, "right")
    observed_s = np.where(
        is_offset, result.observed_s.get(None, 0), cumulative_s[end_index] - cumulative_s[start_index]
    )
    is_counted = is_offset[group_indices] | (
        abs(result.bursts["tuned_hz"] - center_hz[group_indices]) <= half_bandwidth_hz
    )
    if is_counted.any():
        rows, dense_indices = np.unique(group_indices[is_counted], return_inverse=True)
        busy_s = (
            _aggregate_groups(result.bursts[is_counted], dense_indices, result.duration_s)["share"] * result.duration_s
        )
        channels["share"][rows] = busy_s / np.maximum(observed_s[rows], busy_s)


def _aggregate_groups(bursts: Bursts, group_indices: _Indices, duration_s: float) -> Occupancy:
    counts = np.bincount(group_indices)
    start_indices = np.cumsum(counts) - counts
    order = np.argsort(bursts["start_s"], kind="stable")  # fast, since the input is usually sorted
    order = order[
        np.argsort(group_indices.astype(np.min_scalar_type(len(counts)))[order], kind="stable")
    ]  # a radix sort
    table = np.empty(len(counts), OCCUPANCY_DTYPE)
    representatives = bursts[order[start_indices]]
    table["technology"] = representatives["technology"]
    table["channel"] = representatives["channel"]
    table["offset"] = np.isnan(representatives["tuned_hz"])
    table["bursts"] = counts
    start_s, end_s, *values = _gather_columns(bursts, order)
    table["share"] = (
        np.add.reduceat(_compute_union_increments_s(start_s, end_s, counts, duration_s), start_indices) / duration_s
    )
    for name, column in zip(("center_hz", "bandwidth_hz", "power_dbfs", "snr_db"), values, strict=True):
        table[name] = _compute_group_medians(column, start_indices, counts)
    return table


def _gather_columns(bursts: Bursts, order: _Indices) -> Float64Array:
    """Return start, end, center, bandwidth, power and SNR in `order`. Batching reads each burst from memory once."""
    columns = np.empty((6, len(order)))
    for start_index in range(0, len(order), _BURST_BATCH_SIZE):
        batch = bursts.take(order[start_index : start_index + _BURST_BATCH_SIZE])
        start_s = batch["start_s"]
        low_hz = batch["low_hz"]
        high_hz = batch["high_hz"]
        extent = start_s, start_s + batch["duration_s"], (low_hz + high_hz) / 2, high_hz - low_hz
        columns[:, start_index : start_index + _BURST_BATCH_SIZE] = *extent, batch["power_dbfs"], batch["snr_db"]
    return columns


def _group_by_channel(bursts: Bursts) -> _Indices:
    """Return each burst's group index. Frequency is always part of the key, since bands reuse channel numbers."""
    low_hz = bursts["low_hz"]
    high_hz = bursts["high_hz"]
    channel = bursts["channel"].astype(np.float32)
    has_channel = ~np.isnan(channel)
    width_hz = (high_hz - low_hz).astype(np.float32).clip(_MIN_BANDWIDTH_HZ)
    channel[~has_channel] = -1
    width_step = np.rint(np.log2(width_hz) * _WIDTH_STEPS_PER_OCTAVE) * ~has_channel
    category = _combine_keys(bursts["technology"], np.isnan(bursts["tuned_hz"]), channel)

    # Near-identical bursts form a cell, so that the length of the loop below is independent of the burst count.
    frequency_bin = np.rint((low_hz + high_hz) / (2 * _CELL_HZ))
    cell = _factorize_keys(_combine_keys(_factorize_keys(category), frequency_bin, width_step))
    counts = np.bincount(cell)
    representatives = _select_representatives(cell)
    radius = np.bincount(cell, width_hz) / counts * np.where(has_channel[representatives], 2, 0.5) / _CELL_HZ
    category_stride = np.ptp(frequency_bin) + 2 * radius.max()  # separates categories by more than any radius
    position = category[representatives] * category_stride + frequency_bin[representatives]
    start_indices = np.searchsorted(position, position - radius, "right").tolist()
    end_indices = np.searchsorted(position, position + radius, "left").tolist()
    steps = width_step[representatives].tolist()

    # Greedy clustering from the most populated cell. Single linkage would merge all channels of a frequency hopper.
    cluster_seeds = [-1] * len(counts)
    for seed in np.argsort(-counts, kind="stable").tolist():
        if cluster_seeds[seed] < 0:
            for neighbor in range(start_indices[seed], end_indices[seed]):
                if cluster_seeds[neighbor] < 0 and abs(steps[neighbor] - steps[seed]) <= _WIDTH_STEPS_PER_OCTAVE:
                    cluster_seeds[neighbor] = seed
    return _factorize_keys(np.array(cluster_seeds))[cell]


def _combine_keys(*keys: NDArray[np.generic]) -> _Indices:
    """Return one integer key whose order is the lexicographic order of `keys`."""
    combined_keys = np.zeros(len(keys[0]), np.intp)
    for key in keys:
        integer_key = key.astype(np.intp)
        integer_key -= integer_key.min()
        combined_keys *= integer_key.max() + 1
        combined_keys += integer_key
    return combined_keys


def _factorize_keys(keys: NDArray[np.integer]) -> _Indices:
    """Map non-negative `keys` to consecutive indices from 0, preserving their order."""
    if keys.max() > 16 * len(keys):
        return np.unique(keys, return_inverse=True)[1]
    is_used = np.zeros(keys.max() + 1, np.bool_)  # for a small key range, a lookup table is faster than sorting
    is_used[keys] = True
    used_keys = np.flatnonzero(is_used)
    dense_indices = np.empty(len(is_used), np.intp)
    dense_indices[used_keys] = np.arange(len(used_keys))
    return dense_indices.take(keys)


def _select_representatives(group_indices: _Indices) -> _Indices:
    representatives = np.empty(group_indices.max() + 1, np.intp)
    representatives[group_indices] = np.arange(len(group_indices))
    return representatives


def _compute_group_medians(values: Float64Array, start_indices: _Indices, counts: _Indices) -> Float64Array:
    """Return the median of each contiguous group of `values`, ignoring NaN. Each group is sorted in place."""
    for start_index, count in zip(start_indices.tolist(), counts.tolist(), strict=True):
        values[start_index : start_index + count].sort()
    last_valid_index = np.maximum(counts - np.add.reduceat(np.isnan(values), start_indices, dtype=np.intp) - 1, 0)
    medians: Float64Array = (
        values[start_indices + last_valid_index // 2] + values[start_indices + (last_valid_index + 1) // 2]
    ) / 2
    return medians


def _compute_union_increments_s(
    start_s: Float64Array, end_s: Float64Array, counts: _Indices, duration_s: float
) -> Float64Array:
    """Return the duration that each burst adds to its group's union. The input is sorted by group, then start."""
    # Shifting each group to a disjoint time range lets one running maximum serve all groups.
    shift_s = np.repeat(np.arange(len(counts)) * duration_s, counts)
    for edge_s in (start_s, end_s):
        edge_s.clip(0, duration_s, out=edge_s)
        edge_s += shift_s
    running_end_s = np.maximum.accumulate(end_s, out=end_s)
    np.maximum(start_s[1:], running_end_s[:-1], out=start_s[1:])
    return np.subtract(running_end_s, start_s, out=shift_s)
