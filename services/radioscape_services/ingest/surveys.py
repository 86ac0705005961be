"""Idempotent ingestion of surveys and live scans. Each call's survey is stored as one file, which a build merges."""

import time
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

import numpy as np
from prometheus_client import Counter

from radioscape.errors import InputError
from radioscape.radiomap.rssi import validate_scans
from radioscape.rpc.common import check_name
from radioscape.rpc.radiomap import (
    MAX_LIVE_SCANS,
    MAX_SITE_TRANSMITTERS,
    MAX_SITE_ZONES,
    check_devices,
    decode_packed_scans,
    decode_scans,
    decode_survey_file,
    decode_survey_points,
    encode_packed_scans,
    encode_survey_file,
)
from radioscape.v1 import radiomap_pb2 as messages
from radioscape.v1.ingest_pb2 import AddSurveyRequest, AddSurveyResponse, SendScansRequest, SurveyPoint
from radioscape.v1.radiomap_pb2 import MapLayout, QueuedScans, SiteFixes
from radioscape_services.runtime.interceptors import Code, StatusError, build_precondition_error, concatenate_chunks
from radioscape_services.runtime.store import Redis, format_request_key
from radioscape_services.storage.records import VersionStore
from radioscape_services.storage.sites import MAPS, SiteStore, find_map, format_site_key, list_unfinished_builds
from radioscape_services.storage.survey_files import PendingSurvey, SurveyManifest, compute_digest, reduce_to_map_survey
from radioscape_services.storage.surveys import (
    SiteSurveys,
    append_pending,
    check_coordinates,
    contains_file,
    queue_build,
    update_site,
)

MAX_SURVEY_BYTES = 128 * 2**20
MAX_SURVEY_SCANS = 1_000_000
MAX_POINTS_PER_CALL = 100_000
_MAX_POINT_BYTES = 16 * 2**20
_REQUEST_ID_TTL_S = 600  # a `SendScans` retry within this time is not queued twice
_SURVEY_LIMITS = {
    "scan_count": (MAX_SURVEY_SCANS, "scans"),
    "reading_count": (100_000_000, "readings"),
    "transmitter_count": (MAX_SITE_TRANSMITTERS, "transmitters"),
    "zone_count": (MAX_SITE_ZONES, "zones"),
    "part_count": (20_000, "additions"),
    "size_bytes": (MAX_SURVEY_BYTES, "bytes"),
}

STORED_SCANS = Counter("radioscape_survey_scans", "Scans added to surveys.")
QUEUED_SCANS = Counter("radioscape_queued_scans", "Live scans queued.")


def add_survey(
    sites: SiteStore, first_request: AddSurveyRequest, other_requests: Iterator[AddSurveyRequest]
) -> AddSurveyResponse:
    """Store one call's survey as a pending entry, and queue the build that it requests, in one transaction."""
    site_name = check_name("site", first_request.site)
    content, is_file = _read_survey_upload(chain([first_request], other_requests))
    survey, missing_dbm = decode_survey_file(content)
    validate_scans(survey.scans, missing_dbm)  # invalid readings would fail every later build of the site
    entry = PendingSurvey(SurveyManifest.from_file(content, survey), first_request.replace, is_file and len(survey) > 1)
    digests = entry.manifest.digests
    if entry.skip_if_repeated and not entry.replaces:  # an uploaded map holds only a reduced form of its survey
        digests.append(compute_digest(encode_survey_file(reduce_to_map_survey(survey, missing_dbm), missing_dbm)))
    is_new = False

    def store_survey(site: messages.Site, transaction: Redis) -> bytes:
        nonlocal is_new
        # While a queued build may change the survey, whether this file repeats one is decided when it is built.
        queued_surveys = [build.survey for build in list_unfinished_builds(site) if build.HasField("survey")]
        is_repeated = entry.skip_if_repeated and not queued_surveys and contains_file(sites.store, site_name, digests)
        is_new = entry.replaces or not is_repeated
        if is_new and not entry.replaces:
            (coordinates,) = entry.manifest.coordinates
            for totals in (site.survey, *queued_surveys):
                check_coordinates(site_name, totals.coordinates, coordinates)
        if is_new and (first_request.replace or first_request.build_method or queued_surveys):
            response = _stage_survey(sites, site, transaction, first_request, entry, content)
        else:
            if is_new:
                append_pending(sites.store, site, transaction, entry, content)
            build = (
                queue_build(sites, site, transaction, first_request.build_method)
                if first_request.build_method
                else None
            )
            response = AddSurveyResponse(survey=site.survey, build=build)
            response.survey.was_repeated = not is_new
        for field, (maximum, unit) in _SURVEY_LIMITS.items():
            if is_new and getattr(response.survey, field) > maximum:
                raise StatusError(Code.RESOURCE_EXHAUSTED, f"a site's survey must have at most {maximum:,} {unit}")
        return (response if first_request.build_method else response.survey).SerializeToString()

    result = update_site(sites, site_name, first_request.request_id, store_survey, may_create=True)
    STORED_SCANS.inc(is_new * len(survey))
    if first_request.build_method:
        return AddSurveyResponse.FromString(result)
    return AddSurveyResponse(survey=messages.StoredSurvey.FromString(result))  # as format 1 recorded it, for retries


def _stage_survey(
    sites: SiteStore,
    site: messages.Site,
    transaction: Redis,
    request: AddSurveyRequest,
    entry: PendingSurvey,
    content: bytes,
) -> AddSurveyResponse:
    """Stage `entry` if it replaces the survey or depends on a build. `append_pending` handles other entries."""
    surveys = SiteSurveys.load(sites.store, site)
    if request.replace and request.protect_additions:
        _check_no_additions(site.name, surveys, entry)
    build = queue_build(sites, site, transaction, request.build_method) if request.build_method else None
    surveys.add(replace(entry, build_id=build.id) if build else entry, content)
    surveys.save(transaction)
    if build is None:
        return AddSurveyResponse(survey=site.survey)
    build.survey.CopyFrom(surveys.describe(surveys.pending))
    return AddSurveyResponse(survey=build.survey, build=build)


def _check_no_additions(site_name: str, surveys: SiteSurveys, replacement: PendingSurvey) -> None:
    """Raise if `replacement` would delete additions, which may come from other users and have no other copy."""
    totals = surveys.describe(surveys.pending)
    unbuilt_count = sum(
        entry.manifest.scan_count for entry in surveys.acknowledged if entry.manifest != replacement.manifest
    )
    if totals.part_count > 1:
        reason = f"its survey has {totals.scan_count:,} scans from {totals.part_count:,} additions"
    elif unbuilt_count:
        reason = f"it has {unbuilt_count:,} pending scans that are in no map"
    else:
        return
    raise build_precondition_error(f"the site {site_name}: {reason}, which would be lost; give --append, or --replace")


def _read_survey_upload(requests: Iterable[AddSurveyRequest]) -> tuple[bytes, bool]:
    """Return the survey file of `requests`, and whether it was uploaded as a file instead of as points."""
    points: list[SurveyPoint] = []

    def generate_chunks() -> Iterator[bytes]:
        point_bytes = 0
        for request in requests:
            point_bytes += request.ByteSize() if request.points else 0
            if point_bytes > _MAX_POINT_BYTES or len(points) + len(request.points) > MAX_POINTS_PER_CALL:
                message = f"a call must contain at most {MAX_POINTS_PER_CALL:,} points and {_MAX_POINT_BYTES >> 20} MB"
                raise StatusError(Code.RESOURCE_EXHAUSTED, message)
            points.extend(request.points)
            yield request.content

    content = concatenate_chunks(generate_chunks(), MAX_SURVEY_BYTES, "a survey")
    if bool(content) == bool(points):
        raise InputError("a call must contain either points or content")
    return content or encode_survey_file(decode_survey_points(points)), not points


def queue_scans(sites: SiteStore, request: SendScansRequest) -> None:
    if bool(request.scans) == bool(request.packed.counts) or len(request.scans) > MAX_LIVE_SCANS:
        raise InputError(f"a message must contain 1 to {MAX_LIVE_SCANS:,} scans, in either scans or packed")
    scans = decode_scans(request.scans) if request.scans else decode_packed_scans(request.packed, MAX_LIVE_SCANS)
    check_devices(scans)
    time_s = np.full(len(scans), np.nan) if scans.time_s is None else scans.time_s
    scans = replace(scans, time_s=np.where(np.isfinite(time_s), time_s, time.time()))
    request_key = format_request_key(format_site_key(request.site, "scans"), request.request_id or uuid.uuid4().hex)
    active_map = find_map(sites.read(request.site))
    if (scans.rssi_matrix.data > 0).any():  # a positive value is valid only if it is the map's `missing_dbm`
        layout = MapLayout.FromString(VersionStore(sites, MAPS, max_versions=1).read_layout(active_map))
        validate_scans(scans, layout.missing_dbm if layout.HasField("missing_dbm") else None)
    if sites.scans.get_size_bytes() >= sites.scans.max_bytes:
        raise StatusError(Code.RESOURCE_EXHAUSTED, "the scan queue is full; check that a mapper is running", 0.1)
    payload = QueuedScans(site=request.site, scans=encode_packed_scans(scans)).SerializeToString()
    gap_payload = SiteFixes(site=request.site, problem=f"{len(scans)} scans were dead-lettered").SerializeToString()
    if (
        sites.scans.put(payload, gap_payload, (request_key, b""), [("SET", request_key, 1, "EX", _REQUEST_ID_TTL_S)])
        is not None
    ):
        QUEUED_SCANS.inc(len(scans))
