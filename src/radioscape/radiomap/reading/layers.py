"""Grouping of signals into the layers of a survey, one per transmitter and frequency band."""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from radioscape._core.arrays import Float64Array, IndexArray
from radioscape.radiomap.reading.columns import ColumnLayout
from radioscape.radiomap.reading.names import read_names
from radioscape.radiomap.survey import Survey, make_transmitter_key
from radioscape.tables import HERTZ, Table, parse_numbers
from radioscape.tables.table import group_keys

# A transmitter that changes channel within one of these bands remains one layer.
_BANDS_MHZ = {
    "433MHz": (433, 435),
    "868MHz": (863, 870),
    "915MHz": (902, 928),
    "2.4GHz": (2400, 2500),
    "5GHz": (5000, 5924),
    "6GHz": (5925, 7125),
}
_FREQUENCY_IN_NAME = re.compile(r"(?<![\d.,])(\d{1,12}(?:[.,]\d{1,12})?)[ _]?([kmg]?hz)", re.IGNORECASE | re.ASCII)


class SignalId(NamedTuple):
    """A transmitter's name and carrier frequency."""

    name: str  # empty in a spectrum survey
    frequency_hz: float = math.nan


def read_frequencies_hz(table: Table, layout: ColumnLayout) -> Float64Array | None:
    """Return each row's frequency, with NaN for unknown, or None if there is no frequency or channel column."""
    channel = table.find_column("channel") if layout.transmitter and table.find_column("bssid", "ssid") else None
    if layout.frequency:
        frequency_hz = parse_numbers(table, layout.frequency, HERTZ)
        if not layout.frequency.unit:  # infer GHz, MHz, kHz or Hz from the magnitude, assuming at most 70 GHz
            frequency_hz *= np.take([1e9, 1e6, 1e3, 1], np.searchsorted([70, 7e4, 3e6], frequency_hz, "right"))
    elif channel:
        channel_number = parse_numbers(table, channel, {}, strict=False)
        in_band = [
            (channel_number >= 1) & (channel_number <= 13),
            channel_number == 14,
            (channel_number >= 32) & (channel_number <= 177),
        ]
        frequency_hz = 1e6 * np.select(in_band, [2407 + 5 * channel_number, 2484, 5000 + 5 * channel_number], np.nan)
    else:
        return None
    if table.find_column("authmode"):  # WiGLE stores other values in these columns for Bluetooth and cellular rows
        radio_types, radio_type_index = read_names(table, table.find_column("type"))
        frequency_hz[
            np.array([name.upper() not in ("WIFI", "") for name in radio_types], np.bool_)[radio_type_index]
        ] = np.nan
    return np.where((frequency_hz >= 1) & (frequency_hz < np.inf), frequency_hz.round(), np.nan)


def merge_signals(
    signals: Sequence[SignalId], existing_names: Collection[str] = ()
) -> tuple[tuple[str, ...], Float64Array, IndexArray]:
    """Return the layers' names and frequencies, and each signal's layer index.

    A name gets a band suffix, as in `lobby@5GHz`, if it occurs in several bands or has it in `existing_names`.
    """
    keys = [(make_transmitter_key(signal.name), _get_band_name(signal)) for signal in signals]
    if not existing_names and len({name for name, _ in keys if name}) == len(keys):  # fast path: nothing to merge
        frequencies_hz = np.array([*map(_get_frequency_hz, signals)], np.float64)
        return tuple(signal.name for signal in signals), frequencies_hz, np.arange(len(keys), dtype=np.int32)
    # A reading with no frequency belongs to the transmitter's first band.
    first_band = dict(key for key in reversed(keys) if key[1])
    keys = [(name, band or first_band.get(name, "")) for name, band in keys]
    first_indices, layer = group_keys(keys)
    band_counts = Counter(keys[index][0] for index in first_indices)
    name_by_key = {key[0]: signal.name for key, signal in zip(reversed(keys), reversed(signals), strict=True)}
    existing_by_key = {
        (make_transmitter_key(name), band): full_name
        for full_name in existing_names
        for name, _, band in [full_name.rpartition("@")]
    }

    names = []
    frequency_hz = [math.nan] * len(first_indices)
    for name, band in (keys[index] for index in first_indices):
        default_name = name_by_key[name] + (f"@{band}" if band_counts[name] > 1 else "") if name else band
        names.append(existing_by_key.get((name, band), default_name) if name and band else default_name)
    for index, signal in reversed(list(zip(layer.tolist(), signals, strict=True))):
        if signal.frequency_hz > 0 or math.isnan(frequency_hz[index]):
            frequency_hz[index] = _get_frequency_hz(signal)
    return tuple(names), np.array(frequency_hz), layer


def match_survey_names(names: Sequence[str], survey: Survey) -> tuple[str, ...]:
    """Return `names`, removing a band suffix if `survey` has the transmitter in only that band."""
    if survey.frequency_hz is None:
        return tuple(names)
    signals = map(SignalId, survey.scans.transmitters, survey.frequency_hz.tolist())
    survey_name_by_key = {
        (make_transmitter_key(signal.name), _get_band_name(signal)): signal.name for signal in signals
    }
    return tuple(
        survey_name_by_key.get((make_transmitter_key(name), band), full_name)
        for full_name in names
        for name, _, band in [full_name.rpartition("@")]
    )


def _get_frequency_hz(signal: SignalId) -> float:
    """Return the measured frequency, or else the one in the signal's name, or else NaN."""
    if (
        math.isnan(signal.frequency_hz)
        and "hz" in signal.name.lower()
        and (match := _FREQUENCY_IN_NAME.search(signal.name))
    ):
        return float(match[1].replace(",", ".")) * HERTZ[match[2].lower()]
    return signal.frequency_hz


def _get_band_name(signal: SignalId) -> str:
    if math.isnan(frequency_mhz := signal.frequency_hz / 1e6):
        return ""
    for name, (low, high) in _BANDS_MHZ.items():
        if low <= frequency_mhz <= high and signal.name:
            return name
    return f"{frequency_mhz:.12g}MHz"
