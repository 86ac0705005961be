"""A sensor's channel occupancy over time, binned into a fixed number of steps."""

import math
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from radioscape._core.channels import WIDTH_HZ, format_channel, get_channel_centers_hz, is_channel_observed
from radioscape.client import Client
from radioscape.errors import InputError
from radioscape.perception.tuner import get_usable_width_hz
from radioscape.v1.classifier_pb2 import OccupancyMinute

_STEP_COUNT = 30
_MAX_SPAN_MINUTES = 1440
# Bluetooth alone has 79 channels, so only the busiest channels of a technology get separate rows.
_MAX_ROWS_PER_TECHNOLOGY = 3
_MIN_BUSY_FRACTION = 0.02  # of the technology's total busy time
_TOLERANCE_S = 1e-7  # below the stored resolution of 1 microsecond
_ChannelKey = tuple[str, int | None, str]  # technology, channel number and band
_RowKey = tuple[str, float, str]  # technology, sort key and label
_Tuning = tuple[float, float, float]  # center frequency, sample rate and filter bandwidth, in Hz
_Float64Array = NDArray[np.float64]


def compute_occupancy_history(client: Client, sensor: str, span_minutes: int) -> dict[str, Any]:
    """Return each row's busy time divided by its observed time, in total and per step (None if unobserved)."""
    if not 0 < span_minutes <= _MAX_SPAN_MINUTES or span_minutes % _STEP_COUNT:
        raise InputError(f"minutes must be a multiple of {_STEP_COUNT}, up to {_MAX_SPAN_MINUTES}")
    step_s = span_minutes * 60 // _STEP_COUNT
    end_s = (int(time.time()) // 60 + 1) * 60
    start_s = end_s - _STEP_COUNT * step_s
    minutes = client.occupancy(sensor, datetime.fromtimestamp(start_s, UTC), datetime.fromtimestamp(end_s, UTC))
    rows = [
        {
            "technology": technology,
            "channel": name,
            "share": _clip_fraction(fraction) or 0,
            "shares": [*map(_clip_fraction, step_fractions)],
        }
        for (technology, _, name), (fraction, *step_fractions) in sorted(
            _compute_row_fractions(minutes, start_s, step_s).items()
        )
    ]
    observed_s = sum(minute.observed_s for minute in minutes)
    simulated = any(minute.simulated for minute in minutes)
    return {"start_s": start_s, "step_s": step_s, "observed_s": observed_s, "simulated": simulated, "rows": rows}


def _compute_row_fractions(minutes: Sequence[OccupancyMinute], start_s: int, step_s: int) -> dict[_RowKey, list[float]]:
    """Return each row's summed channel occupancy for the entire span and then per step; NaN where unobserved."""
    create_step_array = partial(np.zeros, _STEP_COUNT)
    observed_s = create_step_array()
    tuned_s = defaultdict[_Tuning, _Float64Array](create_step_array)
    busy_s = defaultdict[_ChannelKey, _Float64Array](create_step_array)
    edge_s = defaultdict[_ChannelKey, _Float64Array](create_step_array)
    for minute in minutes:
        step = (minute.start_time.seconds - start_s) // step_s
        observed_s[step] += minute.observed_s
        for tuning in minute.tunings:
            tuned_s[tuning.center_hz, tuning.sample_rate_hz, tuning.bandwidth_hz][step] += tuning.observed_s
        for row in minute.channels:
            busy_s[_get_channel_key(row)][step] += row.busy_s
            edge_s[_get_channel_key(row)][step] += row.edge_busy_s

    fractions_by_row = defaultdict[_RowKey, list[_Float64Array]](list)
    for (technology, channel, band), name in _assign_rows(minutes).items():
        occupied_s = busy_s[technology, channel, band]
        in_band_s = observed_s.copy()
        if channel is not None:
            central_s = occupied_s - edge_s[technology, channel, band]
            is_central = central_s.sum() > _TOLERANCE_S
            occupied_s = central_s if is_central else occupied_s
            for (center_hz, rate_hz, bandwidth_hz), dwell_s in tuned_s.items():
                # A channel detected only at the band edge counts as observed by every tuning that overlaps it.
                edge_band_hz = (bandwidth_hz or rate_hz) + WIDTH_HZ.get(technology, 0)
                observed_band_hz = get_usable_width_hz(rate_hz, bandwidth_hz) if is_central else edge_band_hz
                if not is_channel_observed(technology, channel, band, center_hz, observed_band_hz):
                    in_band_s -= dwell_s
        occupied_s = np.append(occupied_s.sum(), occupied_s)
        in_band_s = np.append(in_band_s.sum(), in_band_s)
        fractions_by_row[name].append(occupied_s / np.where(in_band_s > _TOLERANCE_S, in_band_s, np.nan))
    return {
        name: np.where(np.isnan(fractions).all(0), np.nan, np.nansum(fractions, 0)).tolist()
        for name, fractions in fractions_by_row.items()
    }


def _clip_fraction(fraction: float) -> float | None:
    return None if math.isnan(fraction) else min(fraction, 1)


def _get_channel_key(row: OccupancyMinute.Channel) -> _ChannelKey:
    return row.technology, row.channel if row.HasField("channel") else None, row.band


def _assign_rows(minutes: Sequence[OccupancyMinute]) -> dict[_ChannelKey, _RowKey]:
    """Map each channel to the key of the table row that includes it."""
    busy_s = defaultdict[str, dict[_ChannelKey, float]](lambda: defaultdict(float))
    for minute in minutes:
        for row in minute.channels:
            busy_s[row.technology][_get_channel_key(row)] += row.busy_s
    rows: dict[_ChannelKey, _RowKey] = {}
    for technology, channels in busy_s.items():
        ranked_channels = sorted(channels, key=channels.__getitem__, reverse=True)
        min_busy_s = _MIN_BUSY_FRACTION * sum(channels.values())
        selected_channels = [key for key in ranked_channels[:_MAX_ROWS_PER_TECHNOLOGY] if channels[key] >= min_busy_s]
        remaining_count = len(ranked_channels) - len(selected_channels)
        for key in ranked_channels:
            if key not in selected_channels and remaining_count > 1:
                rows[key] = technology, math.inf, f"{remaining_count} {'others' if selected_channels else 'channels'}"
            else:
                rows[key] = _describe_channel(*key)
    return rows


def _describe_channel(technology: str, channel: int | None, band: str) -> _RowKey:
    """Return the row of a single channel. Rows sort by frequency, and those without one come last."""
    if channel is None:
        return technology, sys.float_info.max, "unknown"
    centers_hz = get_channel_centers_hz(technology, channel)
    if band not in centers_hz and len(centers_hz) > 1:
        return technology, sys.float_info.max, f"{channel} (band unknown)"
    return technology, centers_hz.get(band, channel), format_channel(technology, channel, band)
