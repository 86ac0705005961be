"""Conversion between radio map types and protobuf messages, and the survey file that is uploaded and stored."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from radioscape._core import archive
from radioscape.errors import InputError
from radioscape.radiomap.results import Accuracy, Fixes, Levels
from radioscape.radiomap.survey import Origin, Points, Scans, Survey, Zone
from radioscape.radiomap.survey_arrays import (
    build_validated_rssi_matrix,
    decode_missing_dbm,
    decode_survey,
    encode_missing_dbm,
    encode_survey,
)
from radioscape.rpc.common import decode_array, encode_array
from radioscape.v1 import radiomap_pb2 as messages
from radioscape.v1.ingest_pb2 import SurveyPoint
from radioscape.v1.mapper_pb2 import PredictRequest, PredictResponse

if TYPE_CHECKING:
    from radioscape.radiomap.maps import RadioMap

MAX_BATCH_SCANS = 20_000
MAX_LIVE_SCANS = 1000
MAX_PREDICT_POINTS = 100_000
# With these counts and name lengths, a map's layout fits in one message.
MAX_SITE_TRANSMITTERS = 20_000
MAX_SITE_ZONES = 5000
MAX_TRANSMITTER_NAME_BYTES = 128
_MAX_ZONE_NAME_BYTES = 256
_MAX_DEVICE_NAME_LENGTH = 64  # characters
_MAX_CHUNK_READINGS = 2**17
_MAX_WIDE_CHUNK_READINGS = MAX_SITE_TRANSMITTERS  # each reading may add a transmitter name to its chunk
_ARCHIVE_KIND = "survey"
_FORMAT_VERSION = 1
_DISPLAY_NAME = "the survey"


def encode_zones(zones: Iterable[Zone]) -> list[messages.Zone]:
    return [messages.Zone(building=zone.building, floor=zone.floor, room=zone.room) for zone in zones]


def decode_zones(zones: Iterable[messages.Zone]) -> tuple[Zone, ...]:
    return tuple(Zone(zone.building, zone.floor, zone.room) for zone in zones)


def merge_zones(zones: Sequence[Zone]) -> tuple[tuple[Zone, ...], NDArray[np.int32]]:
    """Return the unique zones, matched and sorted as by `read_survey`, and the index in them of each of `zones`."""
    from radioscape.radiomap.reading.names import make_zone_key, make_zone_sort_key  # slow to import

    zones_by_key: dict[object, Zone] = {}
    canonical_zones = {zone: zones_by_key.setdefault(make_zone_key(zone), zone) for zone in dict.fromkeys(zones)}
    zone_indices = {zone: index for index, zone in enumerate(sorted(zones_by_key.values(), key=make_zone_sort_key))}
    return tuple(zone_indices), np.array([zone_indices[canonical_zones[zone]] for zone in zones], np.int32)


def decode_origin(layout: messages.MapLayout) -> Origin | None:
    return Origin(layout.origin.latitude_deg, layout.origin.longitude_deg) if layout.HasField("origin") else None


def check_names(transmitters: Sequence[str], zones: Sequence[Zone]) -> None:
    """Raise `InputError` if the count or name length of `transmitters` or `zones` exceeds a server's limit."""
    if len(transmitters) > MAX_SITE_TRANSMITTERS or len(zones) > MAX_SITE_ZONES:
        raise InputError(
            f"a site on a server must have at most {MAX_SITE_TRANSMITTERS:,} transmitters and {MAX_SITE_ZONES:,} zones,"
            f" got {len(transmitters):,} and {len(zones):,}"
        )
    if any(len(name.encode()) > MAX_TRANSMITTER_NAME_BYTES for name in transmitters):
        raise InputError(f"a transmitter name must be at most {MAX_TRANSMITTER_NAME_BYTES} bytes")
    if any(len((zone.building + zone.floor + zone.room).encode()) > _MAX_ZONE_NAME_BYTES for zone in zones):
        raise InputError(f"a zone's building, floor and room names must total at most {_MAX_ZONE_NAME_BYTES} bytes")


def check_devices(scans: Scans) -> None:
    if scans.device is None or not all(1 <= len(name) <= _MAX_DEVICE_NAME_LENGTH for name in scans.device.tolist()):
        raise InputError(f"each live scan must have a device name of 1 to {_MAX_DEVICE_NAME_LENGTH} characters")


def encode_packed_scans(scans: Scans) -> messages.PackedScans:
    return messages.PackedScans(
        transmitters=scans.transmitters,
        counts=encode_array(np.diff(scans.rssi_matrix.indptr), "<u4"),
        columns=encode_array(scans.rssi_matrix.indices, "<u4"),
        rssi_dbm=encode_array(scans.rssi_matrix.data, "<f4"),
        time_s=b"" if scans.time_s is None else encode_array(scans.time_s, "<f8"),
        devices=None if scans.device is None else scans.device.tolist(),
    )


def encode_scan_chunks(scans: Scans, max_scans: int) -> Iterator[messages.PackedScans]:
    """Yield at least one chunk. Above `MAX_SITE_TRANSMITTERS` columns, each lists only its detected transmitters."""
    is_wide = len(scans.transmitters) > MAX_SITE_TRANSMITTERS
    row_offsets = scans.rssi_matrix.indptr
    start = 0
    while True:
        max_offset = int(row_offsets[start]) + (_MAX_WIDE_CHUNK_READINGS if is_wide else _MAX_CHUNK_READINGS)
        end = max(int(np.searchsorted(row_offsets, max_offset, "right")) - 1, start + 1)
        end = min(end, start + max_scans, len(scans))
        chunk = scans if end - start == len(scans) else scans[start:end]
        if is_wide:
            detected_columns = np.unique(chunk.rssi_matrix.indices)
            names = tuple(scans.transmitters[index] for index in detected_columns)
            chunk = Scans(names, chunk.rssi_matrix[:, detected_columns], chunk.time_s, chunk.device)
        yield encode_packed_scans(chunk)
        if end == len(scans):
            return
        start = end


def decode_packed_scans(packed: messages.PackedScans, max_scans: int) -> Scans:
    counts = decode_array(packed.counts, "<u4")
    time_s = decode_array(packed.time_s, "<f8")
    if len(counts) > max_scans:
        raise InputError(f"a message must contain at most {max_scans:,} scans, got {len(counts):,}")
    if {len(time_s), len(packed.devices)} - {0, len(counts)}:
        raise InputError(
            f"time_s and devices must each have 0 or {len(counts)} values, got {len(time_s)} and {len(packed.devices)}"
        )
    rssi_dbm = decode_array(packed.rssi_dbm, "<f4")
    row_offsets = np.zeros(len(counts) + 1, np.int32)
    row_offsets[1:] = np.minimum(counts.cumsum(), len(rssi_dbm) + 1)  # so that no offset overflows to a valid value
    rssi_matrix = build_validated_rssi_matrix(
        rssi_dbm, decode_array(packed.columns, "<i4"), row_offsets, len(packed.transmitters)
    )
    return Scans(
        tuple(packed.transmitters), rssi_matrix, time_s if len(time_s) else None, _decode_devices(packed.devices)
    )


def decode_scans(scans: Sequence[messages.Scan]) -> Scans:
    """Return `scans` with transmitters sorted by name, since a protobuf map is unordered."""
    readings = [sorted((name, rssi_dbm) for name, rssi_dbm in scan.rssi_dbm.items() if rssi_dbm) for scan in scans]
    column_indices = {
        name: index
        for index, name in enumerate(sorted({name for scan_readings in readings for name, _ in scan_readings}))
    }
    rssi_matrix = build_validated_rssi_matrix(
        np.array([rssi_dbm for scan_readings in readings for _, rssi_dbm in scan_readings], np.float32),
        np.array([column_indices[name] for scan_readings in readings for name, _ in scan_readings], np.int32),
        np.cumsum([0, *map(len, readings)], dtype=np.int32),
        len(column_indices),
    )
    time_s = np.array([scan.time_s if scan.HasField("time_s") else math.nan for scan in scans])
    devices = _decode_devices([scan.device for scan in scans])
    return Scans(tuple(column_indices), rssi_matrix, None if np.isnan(time_s).all() else time_s, devices)


def _decode_devices(names: Sequence[str]) -> NDArray[np.str_] | None:
    if any(len(name) > _MAX_DEVICE_NAME_LENGTH for name in names):  # NumPy pads every string to the maximum length
        raise InputError(f"a device name must be at most {_MAX_DEVICE_NAME_LENGTH} characters")
    return np.array(list(names)) if any(names) else None


def encode_packed_fixes(fixes: Fixes) -> messages.PackedFixes:
    return messages.PackedFixes(
        xy_m=encode_array(fixes.points.xy_m, "<f8"),
        zone=encode_array(fixes.points.zone, "<i4"),
        radius_m=encode_array(fixes.radius_m, "<f8"),
        zone_probability=encode_array(fixes.zone_probability, "<f8"),
        zones=encode_zones(fixes.points.zones),
    )


def decode_packed_fixes(chunks: Sequence[messages.PackedFixes]) -> Fixes:
    def decode_field(buffers: Iterable[bytes], dtype: str) -> NDArray[Any]:
        return decode_array(b"".join(buffers), dtype)

    points = Points(
        decode_field((chunk.xy_m for chunk in chunks), "<f8").reshape(-1, 2),
        decode_field((chunk.zone for chunk in chunks), "<i4"),
        decode_zones(chunks[0].zones),
    )
    return Fixes(
        points,
        decode_field((chunk.radius_m for chunk in chunks), "<f8"),
        decode_field((chunk.zone_probability for chunk in chunks), "<f8"),
    )


def encode_fixes(scans: Scans, fixes: Fixes, origin: Origin | None) -> list[messages.Fix]:
    """Return one message per fix, with latitude and longitude if there is an `origin`."""
    points = fixes.points
    fix_messages = []
    degrees = np.column_stack(origin.to_degrees(points.xy_m)).tolist() if origin else None
    values = np.column_stack([points.xy_m, fixes.radius_m, fixes.zone_probability]).tolist()
    for row, zone in enumerate(points.zone.tolist()):
        x_m, y_m, radius_m, probability = (None if math.isnan(value) else value for value in values[row])
        fix = messages.Fix(x_m=x_m, y_m=y_m, radius_m=radius_m, zone_probability=probability)
        if zone >= 0:
            fix.zone.CopyFrom(*encode_zones([points.zones[zone]]))
        if degrees and x_m is not None:
            fix.degrees.latitude_deg, fix.degrees.longitude_deg = degrees[row]
        if scans.device is not None and scans.time_s is not None:
            fix.device = str(scans.device[row])
            fix.time_s = float(scans.time_s[row])
        fix_messages.append(fix)
    return fix_messages


def decode_points(request: PredictRequest, zones: tuple[Zone, ...]) -> Points:
    """Return the points of `request`, with its zone indices converted to indices into the map's `zones`."""
    point_count = len(request.x_m)
    request_zones = decode_zones(request.zones) or zones
    if point_count > MAX_PREDICT_POINTS or len(request.y_m) != point_count or len(request.zone) not in (0, point_count):
        raise InputError(
            f"x_m, y_m and any zone must have equal lengths of at most {MAX_PREDICT_POINTS:,},"
            f" got {point_count:,}, {len(request.y_m):,} and {len(request.zone):,}"
        )
    xy_m = np.column_stack([np.array(request.x_m, np.float64), np.array(request.y_m, np.float64)])
    request_indices = np.array(request.zone, np.int32) if request.zone else np.zeros(point_count, np.int32)
    if not ((request_indices >= 0) & (request_indices < len(request_zones))).all():
        raise InputError(f"each value of zone must be an index from 0 to {len(request_zones) - 1}")
    indices_by_zone = {zone: index for index, zone in enumerate(zones)}
    zone_indices = np.array([indices_by_zone.get(zone, -1) for zone in request_zones], np.int32)[request_indices]
    if (zone_indices < 0).any():
        raise InputError(f"the map has no {request_zones[request_indices[zone_indices.argmin()]]}")
    is_room = np.array([bool(zone.room) for zone in zones])[zone_indices]
    if not (np.isfinite(xy_m).all(1) | (np.isnan(xy_m).all(1) & is_room)).all():
        raise InputError("each point must have finite x_m and y_m, or a room")
    return Points(xy_m, zone_indices, zones)


def decode_survey_points(points: Sequence[SurveyPoint]) -> Survey:
    field_presence = {(point.HasField("x_m"), point.HasField("y_m"), point.HasField("degrees")) for point in points}
    origin = None
    xy_m = np.full((len(points), 2), np.nan)
    if field_presence == {(True, True, False)}:
        xy_m = np.array([(point.x_m, point.y_m) for point in points])
    elif field_presence == {(False, False, True)}:
        degrees = np.array([(point.degrees.latitude_deg, point.degrees.longitude_deg) for point in points])
        if not (np.abs(degrees) <= (90, 360)).all():
            raise InputError("latitude_deg must be in [-90, 90] and longitude_deg in [-360, 360]")
        origin = Origin(*degrees[0].tolist())
        xy_m = origin.to_meters(*degrees.T)
    elif field_presence != {(False, False, False)}:
        raise InputError("all points must have the same kind of position: x_m and y_m, degrees, or only a room")
    zones, zone_indices = merge_zones(decode_zones(point.zone for point in points))
    return Survey(Points(xy_m, zone_indices, zones), decode_scans([point.scan for point in points]), origin=origin)


def encode_levels(levels: Levels, row_slice: slice, version: int) -> PredictResponse:
    return PredictResponse(
        version=version,
        transmitter_count=levels.rssi_dbm.shape[1],
        rssi_dbm=encode_array(levels.rssi_dbm[row_slice], "<f4"),
        sigma_db=encode_array(levels.sigma_db[row_slice], "<f4"),
        heard_probability=encode_array(levels.heard_probability[row_slice], "<f4"),
    )


def decode_levels(responses: Sequence[PredictResponse], points: Points, transmitters: Sequence[str]) -> Levels:
    def decode_matrix(buffers: Iterable[bytes]) -> NDArray[Any]:
        return decode_array(b"".join(buffers), "<f4").reshape(len(points), responses[0].transmitter_count)

    return Levels(
        rssi_dbm=decode_matrix(response.rssi_dbm for response in responses),
        sigma_db=decode_matrix(response.sigma_db for response in responses),
        heard_probability=decode_matrix(response.heard_probability for response in responses),
        transmitters=tuple(transmitters),
        points=points,
    )


def encode_accuracy(accuracy: Accuracy) -> messages.Accuracy:
    return messages.Accuracy(
        mean_m=accuracy.mean_m,
        median_m=accuracy.median_m,
        percentile_90_m=accuracy.percentile_90_m,
        zone_hit=accuracy.zone_hit,
        positions=accuracy.positions,
    )


def encode_map_layout(radio_map: "RadioMap") -> messages.MapLayout:
    survey = radio_map.survey
    origin = None
    if survey.origin:
        origin = messages.Degrees(latitude_deg=survey.origin.latitude_deg, longitude_deg=survey.origin.longitude_deg)
    unknown_hz = np.full(len(radio_map.transmitters), np.nan)
    return messages.MapLayout(
        transmitters=radio_map.transmitters,
        zones=encode_zones(radio_map.zones),
        origin=origin,
        frequency_hz=(unknown_hz if survey.frequency_hz is None else survey.frequency_hz).tolist(),
        missing_dbm=radio_map.missing_dbm,
    )


def encode_survey_file(survey: Survey, missing_dbm: float | None = None) -> bytes:
    """Serialize `survey`, preserving dtypes and order so that the decoded survey builds the same map."""
    metadata, arrays = encode_survey(survey)
    return archive.pack_archive(_ARCHIVE_KIND, _FORMAT_VERSION, metadata | encode_missing_dbm(missing_dbm), arrays)


def decode_survey_file(data: bytes) -> tuple[Survey, float | None]:
    """Validate the untrusted `data`, and return its survey and its "not detected" RSSI value, if any."""
    with archive.unpack_archive(data, _ARCHIVE_KIND, _FORMAT_VERSION, _DISPLAY_NAME) as (metadata, arrays):
        survey = decode_survey(metadata, arrays)
        missing_dbm = decode_missing_dbm(metadata)
        check_names(survey.scans.transmitters, survey.points.zones)
    return survey.merge_transmitter_aliases(), missing_dbm
