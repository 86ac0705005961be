"""Batching of `locate` and `predict` requests, with all batches of a call pinned to one map version."""

from collections.abc import Callable, Sequence

from radioscape.errors import make_type_error
from radioscape.radiomap.results import Fixes, Levels
from radioscape.radiomap.survey import Points, Scans
from radioscape.rpc.radiomap import (
    MAX_BATCH_SCANS,
    MAX_PREDICT_POINTS,
    decode_levels,
    decode_packed_fixes,
    encode_scan_chunks,
    encode_zones,
)
from radioscape.v1.mapper_pb2 import LocateBatchRequest, LocateBatchResponse, PredictRequest, PredictResponse


def check_scans_type(scans: object) -> None:
    """Raise TypeError for a table, which only the map's own survey could interpret."""
    if not isinstance(scans, Scans):
        raise make_type_error("scans", "Scans from read_scans", scans)


def locate_remotely(
    send_request: Callable[[LocateBatchRequest], LocateBatchResponse], site: str, scans: Scans, version: int
) -> Fixes:
    """Locate `scans` in batches. If `version` is 0, the first response determines it for the later batches."""
    check_scans_type(scans)
    chunks = []
    for packed_scans in encode_scan_chunks(Scans(scans.transmitters, scans.rssi_matrix), MAX_BATCH_SCANS):
        response = send_request(LocateBatchRequest(site=site, version=version, scans=packed_scans))
        version = response.version
        chunks.append(response.fixes)
    return decode_packed_fixes(chunks)


def predict_remotely(
    send_request: Callable[[PredictRequest], list[PredictResponse]],
    site: str,
    points: Points,
    transmitters: Sequence[str],
    version: int,
) -> Levels:
    """Predict RSSI at `points` in batches. If `version` is 0, the first response determines it for the later ones."""
    if not isinstance(points, Points):
        raise make_type_error("points", "Points from read_points", points)
    responses: list[PredictResponse] = []
    for start in range(0, max(len(points), 1), MAX_PREDICT_POINTS):
        batch = points[start : start + MAX_PREDICT_POINTS]
        x_m, y_m = batch.xy_m.T.tolist()
        request = PredictRequest(site=site, version=version, x_m=x_m, y_m=y_m, transmitters=transmitters)
        request.zone.extend(batch.zone.tolist())
        request.zones.extend(encode_zones(points.zones))
        responses += send_request(request)
        version = responses[0].version
    return decode_levels(responses, points, transmitters)
