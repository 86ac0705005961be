"""Format a classification as one line of JSON. It is separate from the table so that --json does not import rich."""

from collections.abc import Iterator
from itertools import repeat
from typing import Any

import click
import numpy as np
import orjson
from numpy.typing import NDArray

from radioscape.spectrum.occupancy import summarize_occupancy
from radioscape.spectrum.recording import Recording
from radioscape.spectrum.results import Classification

_BURST_BATCH_SIZE = 2000  # as Python objects, a burst takes twenty times the memory of its row
_PROBABILITY_DECIMALS = 4
_DECIMALS_BY_FIELD = {
    **dict.fromkeys(("start_s", "duration_s", "share"), 7),
    **dict.fromkeys(("channel", "low_hz", "high_hz", "tuned_hz", "center_hz", "bandwidth_hz"), 0),
    **dict.fromkeys(("power_dbfs", "snr_db"), 1),
    "probability": _PROBABILITY_DECIMALS,
}


def iter_json_chunks(result: Classification, recording: Recording | None = None) -> Iterator[bytes]:
    """Yield `result` as one line of JSON, in chunks, so that memory stays bounded for millions of bursts."""
    totals, channels = summarize_occupancy(result)
    geolocation = recording.geolocation if recording else None
    summary = {
        "file": click.format_filename(result.name),
        "labels": result.labels,
        "probabilities": {
            name: round(float(probability), _PROBABILITY_DECIMALS) for name, probability in result.probabilities.items()
        },
        "duration_s": float(result.duration_s),
        "sample_rate_hz": float(result.sample_rate_hz),
        "start_time": recording.start_time if recording else None,
        "latitude_deg": geolocation.latitude_deg if geolocation else None,
        "longitude_deg": geolocation.longitude_deg if geolocation else None,
        "altitude_m": geolocation.altitude_m if geolocation else None,
        "simulated": result.simulated,
        "models": result.models,
        "notices": [click.format_filename(warning) for warning in result.notices],
        "totals": _encode_rows(totals[["technology", "bursts", "share", "power_dbfs", "snr_db"]], result.technologies),
        "occupancy": _encode_rows(channels, result.technologies),
    }
    yield orjson.dumps(summary, option=orjson.OPT_UTC_Z)[:-1] + b',"bursts":['
    for start_index in range(0, len(result.bursts), _BURST_BATCH_SIZE):
        chunk = orjson.dumps(
            _encode_rows(result.bursts[start_index : start_index + _BURST_BATCH_SIZE], result.technologies)
        )
        yield (b"," if start_index else b"") + chunk[1:-1]
    yield b"]}\n"


def _encode_rows(table: NDArray[np.void], technologies: tuple[str, ...]) -> list[dict[str, Any]]:
    fields = table.dtype.names or ()
    columns = [_encode_column(field, table[field], technologies) for field in fields]
    return list(map(dict, map(zip, repeat(fields), zip(*columns, strict=True))))


def _encode_column(field: str, column: NDArray[Any], technologies: tuple[str, ...]) -> Any:
    if field == "technology":
        return [technologies[index] for index in column.tolist()]
    if field not in _DECIMALS_BY_FIELD:
        return column.tolist()
    rounded_column = column.astype(np.float64).round(_DECIMALS_BY_FIELD[field])
    if _DECIMALS_BY_FIELD[field]:
        return rounded_column.tolist()  # orjson writes NaN as null
    finite_mask = np.isfinite(rounded_column)
    integers = np.where(finite_mask, rounded_column, 0).astype(np.int64).astype(object)
    integers[~finite_mask] = None
    return integers.tolist()
