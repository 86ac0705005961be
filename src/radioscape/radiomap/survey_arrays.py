"""Serialization of a survey as JSON metadata and arrays, for map files and the platform's store."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from radioscape._core.archive import NamedArrays
from radioscape.errors import InputError
from radioscape.radiomap.survey import Origin, Points, Scans, Survey, Zone

_MAX_COORDINATE_M = 1e8
_MAX_ABS_RSSI_DBM = 1000


def encode_survey(survey: Survey) -> tuple[dict[str, Any], NamedArrays]:
    """Return the JSON metadata and the arrays of `survey`."""
    scans = survey.scans
    points = survey.points
    frequency_hz = survey.frequency_hz
    origin = survey.origin
    metadata = {
        "transmitters": scans.transmitters,
        "zones": [zone.to_dict() for zone in points.zones],
        "origin": origin and {"latitude_deg": origin.latitude_deg, "longitude_deg": origin.longitude_deg},
        "simulated": bool(survey.simulated),
    }
    arrays: dict[str, Any] = {
        "xy_m": points.xy_m,
        "zone": points.zone.astype(np.int32),
        "starts": scans.rssi_matrix.indptr,
        "transmitter": scans.rssi_matrix.indices,
        "rssi_dbm": scans.rssi_matrix.data,
        "frequency_hz": None if frequency_hz is None or np.isnan(frequency_hz).all() else frequency_hz,
        "time_s": scans.time_s,
        "device": scans.device,
    }
    return metadata, {name: array for name, array in arrays.items() if array is not None}


def decode_survey(metadata: dict[str, Any], arrays: NamedArrays) -> Survey:
    """Decode and validate untrusted data. Call it within `unpack_archive`, which reports other exceptions as damage."""

    def get_array(name: str, dtype_kinds: str, *shape: int) -> NDArray[Any]:
        array = arrays[name]
        if array.dtype.kind not in dtype_kinds or array.shape != (shape or (array.size,)):
            raise ValueError(f"survey/{name} has an invalid dtype {array.dtype} or shape {array.shape}")
        return array

    def get_optional_array(name: str, dtype_kinds: str, length: int) -> NDArray[Any] | None:
        return get_array(name, dtype_kinds, length) if name in arrays else None

    names = tuple(map(str, metadata["transmitters"]))
    zones = tuple(Zone(building=zone["building"], floor=zone["floor"], room=zone["room"]) for zone in metadata["zones"])
    zone_names = [name for zone in zones for name in zone.to_dict().values()]
    if not all(isinstance(name, str) for name in zone_names):
        raise ValueError("each zone's building, floor and room must be strings")
    "".join([*names, *zone_names]).encode()  # JSON allows lone surrogates
    rssi_dbm = get_array("rssi_dbm", "f")
    if rssi_dbm.dtype == np.float16:  # SciPy's sparse arrays do not support it
        raise ValueError("survey/rssi_dbm must be float32 or float64, got float16")
    rssi_matrix = build_validated_rssi_matrix(
        rssi_dbm, get_array("transmitter", "i"), get_array("starts", "i"), len(names)
    )
    if not (scan_count := rssi_matrix.shape[0]):
        raise InputError("the survey has no points")
    points = Points(
        get_array("xy_m", "fi", scan_count, 2).astype(float), get_array("zone", "iu", scan_count).astype(int), zones
    )
    if not 0 <= points.zone.min() <= points.zone.max() < len(zones):
        raise ValueError(f"survey/zone must hold indices from 0 to {len(zones) - 1}")
    is_room = np.array([bool(zone.room) for zone in zones])[points.zone]
    if not ((np.abs(points.xy_m) <= _MAX_COORDINATE_M).all(1) | (np.isnan(points.xy_m).all(1) & is_room)).all():
        raise InputError("each point of a survey needs finite coordinates, or a room")
    origin = None
    if degrees := metadata["origin"]:
        origin = Origin(latitude_deg=degrees["latitude_deg"], longitude_deg=degrees["longitude_deg"])
    if origin and not (abs(origin.latitude_deg) < 90 and abs(origin.longitude_deg) <= 360):
        raise InputError("the survey's origin is not a latitude and longitude")
    scans = Scans(
        names,
        rssi_matrix,
        get_optional_array("time_s", "fi", scan_count),
        get_optional_array("device", "U", scan_count),
    )
    return Survey(
        points, scans, get_optional_array("frequency_hz", "f", len(names)), origin, bool(metadata["simulated"])
    )


def encode_missing_dbm(missing_dbm: float | None) -> dict[str, float]:
    """Return the metadata entry for the "not detected" sentinel, or no entry if `missing_dbm` is None."""
    return {} if missing_dbm is None else {"missing_dbm": float(missing_dbm)}


def decode_missing_dbm(metadata: dict[str, Any]) -> float | None:
    """Return the sentinel that `encode_missing_dbm` stored, or None."""
    return float(metadata["missing_dbm"]) if "missing_dbm" in metadata else None


def build_validated_rssi_matrix(
    rssi_dbm: NDArray[Any], columns: NDArray[Any], row_offsets: NDArray[Any], column_count: int
) -> csr_array:
    """Validate untrusted CSR arrays and return the matrix. Compiled code does not check a sparse array's indices."""
    is_ordered = len(row_offsets) and row_offsets[0] == 0 and (row_offsets[1:] >= row_offsets[:-1]).all()
    if not (is_ordered and row_offsets[-1] == len(columns) == len(rssi_dbm)):
        raise InputError("the scans' counts do not match their readings")
    if len(columns) and not 0 <= columns.min() <= columns.max() < column_count:
        raise InputError("a reading is of a transmitter that is not named")
    if not (np.abs(rssi_dbm) < _MAX_ABS_RSSI_DBM).all():
        raise InputError("rssi_dbm must be a finite number of dBm; omit transmitters that were not detected")
    rssi_matrix = csr_array((rssi_dbm, columns, row_offsets), (len(row_offsets) - 1, column_count))
    if not rssi_matrix.has_canonical_format and not rssi_matrix.sorted_indices().has_canonical_format:
        raise InputError("a scan has two readings of one transmitter")
    return rssi_matrix
