"""Locate and predict queries on a loaded map, the handler of queued scans, and the filter of watched fixes."""

from collections.abc import Collection, Iterator
from functools import partial

import numpy as np
from prometheus_client import Counter

from radioscape.errors import InputError
from radioscape.radiomap.results import Fixes
from radioscape.rpc.radiomap import MAX_LIVE_SCANS, decode_packed_scans, decode_points, encode_fixes, encode_levels
from radioscape.v1.mapper_pb2 import PredictRequest, PredictResponse
from radioscape.v1.radiomap_pb2 import QueuedScans, SiteFixes
from radioscape_services.mapper.map_files import LoadedMap, MapCache
from radioscape_services.runtime.interceptors import StatusError
from radioscape_services.runtime.queues import HandlerResult
from radioscape_services.runtime.result_streams import ResultStream

_VALUES_PER_BATCH = 2**22  # points x transmitters
_VALUES_PER_RESPONSE = 2**18

LOCATED_SCANS = Counter("radioscape_located_scans", "Scans submitted for localization.", ["source", "outcome"])


def record_fix_metrics(source: str, fixes: Fixes) -> None:
    located_count = np.count_nonzero(fixes.points.zone >= 0)
    LOCATED_SCANS.labels(source, "located").inc(int(located_count))
    LOCATED_SCANS.labels(source, "unknown").inc(len(fixes.points) - int(located_count))


def generate_predictions(loaded_map: LoadedMap, request: PredictRequest) -> Iterator[PredictResponse]:
    """Yield at least one response for `request`, predicting in batches so that memory use is bounded."""
    radio_map = loaded_map.radio_map
    transmitters = list(request.transmitters) or None
    points = decode_points(request, radio_map.zones)
    transmitter_count = len(transmitters or radio_map.transmitters)
    if transmitter_count > _VALUES_PER_RESPONSE:
        raise InputError(f"transmitters must have at most {_VALUES_PER_RESPONSE:,} names, got {transmitter_count:,}")
    if not len(points):
        yield PredictResponse(version=loaded_map.version, transmitter_count=transmitter_count)
    for point_slice in _generate_slices(len(points), _VALUES_PER_BATCH // transmitter_count):
        prediction = radio_map.predict(points[point_slice], transmitters)
        for row_slice in _generate_slices(len(prediction.rssi_dbm), _VALUES_PER_RESPONSE // transmitter_count):
            yield encode_levels(prediction, row_slice, loaded_map.version)


def _generate_slices(length: int, step: int) -> Iterator[slice]:
    return (slice(start, start + step) for start in range(0, length, step))


def locate_queued_scans(map_cache: MapCache, result_stream: ResultStream, payload: bytes) -> HandlerResult:
    queued_scans = QueuedScans.FromString(payload)
    scans = decode_packed_scans(queued_scans.scans, MAX_LIVE_SCANS)
    try:
        loaded_map = map_cache.get(queued_scans.site)
        fixes = loaded_map.radio_map.locate(scans)
    except (StatusError, InputError) as error:  # the site was deleted or its map replaced while the scans were queued
        batch = SiteFixes(site=queued_scans.site, problem=str(error))
        return HandlerResult([result_stream.build_append_command(batch.SerializeToString())], lambda: None)
    fix_messages = encode_fixes(scans, fixes, loaded_map.radio_map.survey.origin)
    batch = SiteFixes(site=queued_scans.site, version=loaded_map.version, fixes=fix_messages)
    return HandlerResult(
        [result_stream.build_append_command(batch.SerializeToString())], partial(record_fix_metrics, "live", fixes)
    )


def filter_fixes(sites: Collection[str], devices: Collection[str], fields: dict[bytes, bytes]) -> SiteFixes | None:
    batch = SiteFixes.FromString(fields[b"payload"])
    if sites and batch.site not in sites:
        return None
    fixes = [fix for fix in batch.fixes if not devices or fix.device in devices]
    if not (fixes or batch.problem):
        return None
    return SiteFixes(
        site=batch.site, version=batch.version, fixes=fixes, problem=batch.problem, simulated=batch.simulated
    )
