"""Merging of a site's surveys into one."""

from collections.abc import Sequence
from functools import cache
from itertools import chain

import numpy as np
from scipy.sparse import csr_array, vstack

from radioscape._core.arrays import Float64Array
from radioscape.radiomap.reading.layers import SignalId, merge_signals
from radioscape.radiomap.survey import Points, Scans, Survey, make_transmitter_key
from radioscape.rpc.radiomap import merge_zones

_DECIMALS = 4  # 0.1 mm, so that a position converted from different origins compares equal


def merge_surveys(surveys: Sequence[Survey]) -> Survey:
    """Merge `surveys`, using the first origin and the first spelling of each name. All or none must have an origin."""
    if len(surveys) == 1:
        return surveys[0]
    names = _resolve_transmitter_names(surveys)
    names_by_key: dict[str, str] = {}
    for name in chain.from_iterable(names):
        names_by_key.setdefault(make_transmitter_key(name), name)
    column_indices = {key: index for index, key in enumerate(names_by_key)}
    frequency_hz = np.full(len(column_indices), np.nan)
    blocks = []
    for survey, survey_names in zip(surveys, names, strict=True):
        rssi_matrix = survey.scans.rssi_matrix
        columns = np.array(
            [column_indices[make_transmitter_key(name)] for name in survey_names], rssi_matrix.indices.dtype
        )
        blocks.append(
            csr_array(
                (rssi_matrix.data, columns[rssi_matrix.indices], rssi_matrix.indptr), (len(survey), len(column_indices))
            )
        )
        if survey.frequency_hz is not None:
            frequency_hz[columns] = np.where(
                np.isnan(frequency_hz[columns]), survey.frequency_hz, frequency_hz[columns]
            )
    time_arrays = [survey.scans.time_s for survey in surveys if survey.scans.time_s is not None]
    device_arrays = [
        np.full(len(survey), "") if survey.scans.device is None else survey.scans.device for survey in surveys
    ]
    scans = Scans(
        tuple(names_by_key.values()),
        vstack(blocks, format="csr").sorted_indices(),
        np.concatenate(time_arrays) if len(time_arrays) == len(surveys) else None,
        np.concatenate(device_arrays) if any(survey.scans.device is not None for survey in surveys) else None,
    )
    has_frequencies = any(survey.frequency_hz is not None for survey in surveys)
    is_simulated = any(survey.simulated for survey in surveys)
    return Survey(
        _merge_points(surveys), scans, frequency_hz if has_frequencies else None, surveys[0].origin, is_simulated
    )


def _resolve_transmitter_names(surveys: Sequence[Survey]) -> list[Sequence[str]]:
    """Return each survey's transmitter names, with a band suffix on those in several bands, as `read_survey` adds."""
    existing_names = dict.fromkeys(name for survey in surveys for name in survey.scans.transmitters)
    signals = [
        [
            _parse_signal_id(name, frequency_hz)
            for name, frequency_hz in zip(survey.scans.transmitters, _list_frequencies_hz(survey), strict=True)
        ]
        for survey in surveys
    ]
    unique_signals = list(dict.fromkeys(chain.from_iterable(signals)))
    layer_names, _, layer_indices = merge_signals(unique_signals, existing_names)
    names_by_signal = {signal: layer_names[index] for signal, index in zip(unique_signals, layer_indices, strict=True)}
    resolved_names = [[names_by_signal[signal] for signal in survey_signals] for survey_signals in signals]
    return [
        names if len(set(map(make_transmitter_key, names))) == len(names) else survey.scans.transmitters
        for names, survey in zip(resolved_names, surveys, strict=True)
    ]


def _list_frequencies_hz(survey: Survey) -> list[float | None]:
    if survey.frequency_hz is None:
        return [None] * len(survey.scans.transmitters)
    return [frequency_hz if 0 < frequency_hz < np.inf else None for frequency_hz in survey.frequency_hz.tolist()]


@cache
def _parse_signal_id(name: str, frequency_hz: float | None) -> SignalId:
    """Return the signal of `name`, without its band suffix if `merge_signals` would have added that suffix."""
    base_signal = SignalId(name.rpartition("@")[0], frequency_hz or np.nan)
    return (
        base_signal
        if base_signal.name and merge_signals([base_signal], [name])[0] == (name,)
        else SignalId(name, base_signal.frequency_hz)
    )


def _merge_points(surveys: Sequence[Survey]) -> Points:
    first = surveys[0]
    zones, zone_indices = merge_zones([zone for survey in surveys for zone in survey.points.zones])
    zone_lookups = np.split(zone_indices, np.cumsum([len(survey.points.zones) for survey in surveys[:-1]]))
    zone = np.concatenate([lookup[survey.points.zone] for lookup, survey in zip(zone_lookups, surveys, strict=True)])

    def to_common_frame(survey: Survey) -> Float64Array:
        if first.origin and survey.origin and survey.origin != first.origin:
            return first.origin.to_meters(*survey.origin.to_degrees(survey.points.xy_m))
        return survey.points.xy_m

    xy_m = np.concatenate([to_common_frame(survey) for survey in surveys])
    return Points(xy_m.round(_DECIMALS) if len({survey.origin for survey in surveys}) > 1 else xy_m, zone, zones)
