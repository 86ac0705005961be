"""The gRPC servicer of `TrackerService`, and its registration with a replica."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain

import grpc

from radioscape.errors import InputError
from radioscape.rpc.common import check_name, split_file
from radioscape.rpc.tracking import decode_polygons
from radioscape.v1 import tracker_pb2 as api
from radioscape.v1.tracker_pb2_grpc import add_TrackerServiceServicer_to_server
from radioscape.v1.tracking_pb2 import TrackedSite, TrackerVersion
from radioscape_services.runtime.interceptors import (
    ConcurrencyLimiter,
    Role,
    StatusError,
    concatenate_chunks,
    raise_if_cancelled,
)
from radioscape_services.runtime.result_streams import generate_watch_responses
from radioscape_services.runtime.store import Redis
from radioscape_services.server.replica import Replica
from radioscape_services.storage.networks import TRACKERS
from radioscape_services.storage.records import VersionStore
from radioscape_services.tracker import queries
from radioscape_services.tracker.calibration import calibrate_in_subprocess, check_request, read_recorded_files
from radioscape_services.tracker.tracker_files import TrackerCache, TrackerFile, TrackerVersions, describe_tracker
from radioscape_services.tracker.worker import TrackerWorker

_Context = grpc.ServicerContext
_MAX_CONCURRENT_CALIBRATIONS = 2
_MAX_CONCURRENT_TRANSFERS = 4
_MAX_CONCURRENT_RUNS = 4
MAX_RECORDING_BYTES = 128 * 2**20
_ROLES = dict.fromkeys(("RunTracker", "Watch", "ListTrackedSites", "DownloadTracker"), Role.READ)
_ROLES |= dict.fromkeys(("Calibrate", "CalibrateRecorded", "SetZones"), Role.WRITE)


def add_to(replica: Replica) -> None:
    """Register the tracker's API and background tasks with `replica`."""
    networks = replica.networks
    settings = replica.settings
    versions = VersionStore(networks, TRACKERS, settings.kept_trackers)
    trackers = TrackerCache(versions)
    worker = TrackerWorker(
        networks, trackers, replica.create_lease_manager(networks.leases), settings.max_lag_s, replica.stop_event
    )
    replica.add_task(worker.run)
    replica.add_task(worker.warm_up)
    replica.add_api(TrackerService(replica, versions, trackers), add_TrackerServiceServicer_to_server, _ROLES)


class TrackerService:
    def __init__(self, replica: Replica, versions: TrackerVersions, trackers: TrackerCache) -> None:
        self._networks = replica.networks
        self._stop_event = replica.stop_event
        self._versions = versions
        self._trackers = trackers
        self._calibration_slots = ConcurrencyLimiter(
            _MAX_CONCURRENT_CALIBRATIONS, "too many sites are being calibrated"
        )
        self._transfer_slots = ConcurrencyLimiter(_MAX_CONCURRENT_TRANSFERS, "too many trackers are being sent")
        self._run_slots = ConcurrencyLimiter(_MAX_CONCURRENT_RUNS, "too many trackers are being run")

    def Calibrate(self, request_iterator: Iterator[api.CalibrateRequest], context: _Context) -> api.CalibrateResponse:
        first_request = next(request_iterator, api.CalibrateRequest())
        check_name("site", first_request.site)
        with self._calibration_slots:
            chunks = (request.content for request in chain([first_request], request_iterator))
            if not (content := concatenate_chunks(chunks, MAX_RECORDING_BYTES, "a calibration's recordings")):
                raise InputError("the request contains no recordings")
            file = self._run_calibration([content], first_request.method, context)
        return api.CalibrateResponse(tracker=self._store_tracker(first_request.site, file, first_request.request_id))

    def CalibrateRecorded(
        self, request: api.CalibrateRecordedRequest, context: _Context
    ) -> api.CalibrateRecordedResponse:
        check_request(request)
        with self._calibration_slots:
            files = list(read_recorded_files(self._networks, self._networks.read(request.site), request))
            file = self._run_calibration(files, request.method, context)
        return api.CalibrateRecordedResponse(tracker=self._store_tracker(request.site, file, request.request_id, False))

    def RunTracker(
        self, request_iterator: Iterator[api.RunTrackerRequest], context: _Context
    ) -> Iterator[api.RunTrackerResponse]:
        first_request = next(request_iterator, api.RunTrackerRequest())
        metadata = TRACKERS.find_version(self._networks.read(first_request.site), first_request.version)
        with self._run_slots:
            for response in queries.run_tracker(
                self._trackers.get(metadata), metadata.version, chain([first_request], request_iterator)
            ):
                yield response
                raise_if_cancelled(self._stop_event, context)

    def Watch(
        self, request: api.TrackerServiceWatchRequest, context: _Context
    ) -> Iterator[api.TrackerServiceWatchResponse]:
        filter_batch = partial(queries.filter_batch, set(request.sites), request.include_maps)
        pages = self._networks.tracks.tail(request.resume_token)
        for batches, token, has_gap in generate_watch_responses(pages, filter_batch, self._stop_event, context):
            yield api.TrackerServiceWatchResponse(batches=batches, resume_token=token, missed=has_gap)

    def SetZones(self, request: api.SetZonesRequest, context: _Context) -> api.SetZonesResponse:
        def replace_zones(site: TrackedSite, _: Redis) -> bytes:
            del site.zones[:]
            site.zones.extend(request.zones)
            return b""

        request.DiscardUnknownFields()
        decode_polygons(request.zones)
        self._networks.update(request.site, request.request_id, replace_zones)
        return api.SetZonesResponse()

    def ListTrackedSites(
        self, request: api.ListTrackedSitesRequest, context: _Context
    ) -> Iterator[api.ListTrackedSitesResponse]:
        for activity in self._networks.list_activities(
            [self._networks.read(request.site).name] if request.site else None
        ):
            with suppress(StatusError):  # the site was deleted concurrently
                yield api.ListTrackedSitesResponse(
                    details=queries.get_site_details(self._networks, self._versions, activity)
                )

    def DownloadTracker(
        self, request: api.DownloadTrackerRequest, context: _Context
    ) -> Iterator[api.DownloadTrackerResponse]:
        metadata = TRACKERS.find_version(self._networks.read(request.site), request.version)
        with self._transfer_slots:
            for chunk in split_file(self._versions.read_content(metadata)):
                yield api.DownloadTrackerResponse(content=chunk)

    def UploadTracker(
        self, request_iterator: Iterator[api.UploadTrackerRequest], context: _Context
    ) -> api.UploadTrackerResponse:
        first_request = next(request_iterator, api.UploadTrackerRequest())
        check_name("site", first_request.site)
        with self._transfer_slots:
            chunks = (request.content for request in chain([first_request], request_iterator))
            file = describe_tracker(concatenate_chunks(chunks, TRACKERS.max_bytes, "a tracker"))
            return api.UploadTrackerResponse(
                tracker=self._store_tracker(first_request.site, file, first_request.request_id)
            )

    def RollBackTracker(self, request: api.RollBackTrackerRequest, context: _Context) -> api.RollBackTrackerResponse:
        return api.RollBackTrackerResponse(tracker=self._versions.roll_back(request.site, request.request_id))

    def DeleteTrackedSite(
        self, request: api.DeleteTrackedSiteRequest, context: _Context
    ) -> api.DeleteTrackedSiteResponse:
        self._versions.delete_site(request.site, request.request_id)
        return api.DeleteTrackedSiteResponse()

    def _run_calibration(self, files: Iterable[bytes], method: str, context: _Context) -> TrackerFile:
        return calibrate_in_subprocess(files, method, partial(raise_if_cancelled, self._stop_event, context))

    def _store_tracker(
        self, name: str, file: TrackerFile, request_id: str, allow_create: bool = True
    ) -> TrackerVersion:
        def add_version(site: TrackedSite, transaction: Redis) -> None:
            site.nodes.extend(() if site.nodes else file.layout.nodes)
            self._versions.add(site, transaction, file)

        return self._versions.update(name, request_id, add_version, allow_create)
