"""`MapperService`, the gRPC interface for building, managing and querying radio maps."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import TypeVar

import grpc

from radioscape.rpc.common import check_name, split_file
from radioscape.rpc.radiomap import (
    MAX_BATCH_SCANS,
    decode_packed_scans,
    decode_scans,
    encode_fixes,
    encode_packed_fixes,
    encode_survey_file,
)
from radioscape.v1 import mapper_pb2 as api
from radioscape.v1.mapper_pb2_grpc import add_MapperServiceServicer_to_server
from radioscape.v1.radiomap_pb2 import BUILD_STATE_RUNNING, Build, MapLayout, Scan, Site
from radioscape_services.mapper import emitters, queries
from radioscape_services.mapper.builds import BuildStore, BuildWorker
from radioscape_services.mapper.emitters import EmitterWorker
from radioscape_services.mapper.map_files import MapCache, describe_map, load_map
from radioscape_services.runtime.interceptors import (
    ConcurrencyLimiter,
    Role,
    StatusError,
    concatenate_chunks,
    raise_if_draining,
)
from radioscape_services.runtime.result_streams import HEARTBEAT_S, generate_watch_responses
from radioscape_services.runtime.store import Redis
from radioscape_services.server.replica import Replica
from radioscape_services.storage.records import VersionStore
from radioscape_services.storage.sites import MAPS, MapVersionStore, find_map
from radioscape_services.storage.surveys import SiteSurveys, update_site

_Context = grpc.ServicerContext
_MapChange = TypeVar("_MapChange", api.UploadMapResponse, api.ActivateMapResponse, api.RollBackMapResponse)
_MAX_TRANSFERS = 4
_MAX_PREDICT_CALLS = 4
_POLL_INTERVAL_S = 0.1
_READ_METHODS = ("Locate", "LocateBatch", "StreamLocate", "Predict", "Watch", "ListSites", "GetMap", "DownloadMap")


def add_to(replica: Replica) -> None:
    sites = replica.sites
    settings = replica.settings
    versions = VersionStore(sites, MAPS, settings.kept_maps)
    map_cache = MapCache(sites, versions, round(settings.loaded_maps_mb * 1e6))
    builds = BuildStore(sites, versions)
    worker = BuildWorker(builds, map_cache, settings.build_stall_s, replica.stop_event)
    replica.add_workers([sites.scans], partial(queries.locate_queued_scans, map_cache, sites.fixes))
    replica.add_workers([sites.builds], worker.handle_message, 1, worker.handle_dead_letter)
    replica.add_task(partial(map_cache.preload_active_maps, replica.stop_event))
    lease_manager = replica.create_lease_manager(sites.leases)
    replica.add_task(EmitterWorker(sites, replica.spectrum.sightings, map_cache, lease_manager, replica.stop_event).run)
    roles = dict.fromkeys(_READ_METHODS, Role.READ) | dict.fromkeys(("BuildMap", "SetSensors"), Role.WRITE)
    replica.add_api(MapperService(replica, versions, map_cache, builds), add_MapperServiceServicer_to_server, roles)


class MapperService:
    def __init__(self, replica: Replica, versions: MapVersionStore, map_cache: MapCache, builds: BuildStore) -> None:
        self._sites = replica.sites
        self._stop_event = replica.stop_event
        self._versions = versions
        self._map_cache = map_cache
        self._builds = builds
        self._transfer_limiter = ConcurrencyLimiter(_MAX_TRANSFERS, "too many concurrent map transfers")
        self._predict_limiter = ConcurrencyLimiter(_MAX_PREDICT_CALLS, "too many concurrent Predict calls")

    def Locate(self, request: api.LocateRequest, context: _Context) -> api.LocateResponse:
        scans = decode_scans([Scan(rssi_dbm=request.rssi_dbm)])
        loaded_map = self._map_cache.get(request.site, request.version)
        fixes = loaded_map.radio_map.locate(scans)
        queries.record_fix_metrics("call", fixes)
        [fix] = encode_fixes(scans, fixes, loaded_map.radio_map.survey.origin)
        return api.LocateResponse(version=loaded_map.version, fix=fix)

    def LocateBatch(self, request: api.LocateBatchRequest, context: _Context) -> api.LocateBatchResponse:
        scans = decode_packed_scans(request.scans, MAX_BATCH_SCANS)
        loaded_map = self._map_cache.get(request.site, request.version)
        fixes = loaded_map.radio_map.locate(scans)
        queries.record_fix_metrics("call", fixes)
        return api.LocateBatchResponse(version=loaded_map.version, fixes=encode_packed_fixes(fixes))

    def StreamLocate(
        self, request_iterator: Iterator[api.StreamLocateRequest], context: _Context
    ) -> Iterator[api.StreamLocateResponse]:
        for request in request_iterator:
            raise_if_draining(self._stop_event)
            yield api.StreamLocateResponse(batch=self.LocateBatch(request.batch, context))

    def Predict(self, request: api.PredictRequest, context: _Context) -> Iterator[api.PredictResponse]:
        with self._predict_limiter:
            yield from queries.generate_predictions(self._map_cache.get(request.site, request.version), request)

    def Watch(
        self, request: api.MapperServiceWatchRequest, context: _Context
    ) -> Iterator[api.MapperServiceWatchResponse]:
        select_batch = partial(queries.filter_fixes, set(request.sites), set(request.devices))
        pages = self._sites.fixes.tail(request.resume_token)
        for batches, token, has_missed in generate_watch_responses(pages, select_batch, self._stop_event, context):
            yield api.MapperServiceWatchResponse(batches=batches, resume_token=token, missed=has_missed)

    def BuildMap(self, request: api.BuildMapRequest, context: _Context) -> Iterator[api.BuildMapResponse]:
        if request.build_id:
            queued_build = Build(site=request.site, id=request.build_id)
        else:
            queued_build = self._builds.enqueue(request.site, request.method or "auto", request.request_id)
        last_sent_build = None
        last_sent_s = 0.0
        while context.is_active():
            build = self._builds.read_build(queued_build)
            if build != last_sent_build or time.monotonic() - last_sent_s >= HEARTBEAT_S:
                last_sent_build = build
                last_sent_s = time.monotonic()
                yield api.BuildMapResponse(build=build)
            if build.state > BUILD_STATE_RUNNING:
                return
            self._stop_event.wait(_POLL_INTERVAL_S)
            raise_if_draining(self._stop_event)

    def ListSites(self, request: api.ListSitesRequest, context: _Context) -> Iterator[api.ListSitesResponse]:
        if request.site:
            yield api.ListSitesResponse(site=self._builds.read_site(request.site))
            return
        for name in self._sites.list_names():
            with suppress(StatusError):  # the site was deleted concurrently
                yield api.ListSitesResponse(site=self._builds.read_site(name))

    def GetMap(self, request: api.GetMapRequest, context: _Context) -> api.GetMapResponse:
        metadata = find_map(self._sites.read(request.site), request.version)
        return api.GetMapResponse(map=metadata, layout=MapLayout.FromString(self._versions.read_layout(metadata)))

    def DownloadMap(self, request: api.DownloadMapRequest, context: _Context) -> Iterator[api.DownloadMapResponse]:
        with self._transfer_limiter:
            metadata = find_map(self._sites.read(request.site), request.version)
            for chunk in split_file(self._versions.read_content(metadata)):
                yield api.DownloadMapResponse(content=chunk)

    def UploadMap(self, request_iterator: Iterator[api.UploadMapRequest], context: _Context) -> api.UploadMapResponse:
        first_request = next(request_iterator, api.UploadMapRequest())
        check_name("site", first_request.site)
        with self._transfer_limiter:
            chunks = (request.content for request in chain([first_request], request_iterator))
            content = concatenate_chunks(chunks, MAPS.max_bytes, "a map")
            radio_map = load_map(content)
            map_file = describe_map(content, radio_map)
            self._map_cache.put(map_file.metadata, radio_map)
            survey_content = encode_survey_file(radio_map.survey, radio_map.missing_dbm)

            def store_map(site: Site, surveys: SiteSurveys, transaction: Redis) -> None:
                surveys.register_upload(map_file.metadata.sha256, survey_content, radio_map.survey)
                self._versions.add(site, transaction, map_file)

            return self._change_active_map(first_request, store_map, api.UploadMapResponse)

    def ActivateMap(self, request: api.ActivateMapRequest, context: _Context) -> api.ActivateMapResponse:
        self._map_cache.get(request.site, request.version)  # so that only a map that loads is activated
        return self._change_active_map(
            request, lambda site, *_: self._versions.select_version(site, request.version), api.ActivateMapResponse
        )

    def RollBackMap(self, request: api.RollBackMapRequest, context: _Context) -> api.RollBackMapResponse:
        return self._change_active_map(
            request, lambda site, *_: self._versions.select_previous(site), api.RollBackMapResponse
        )

    def SetSensors(self, request: api.SetSensorsRequest, context: _Context) -> api.SetSensorsResponse:
        emitters.store_sensors(self._sites, request)
        return api.SetSensorsResponse()

    def DeleteSite(self, request: api.DeleteSiteRequest, context: _Context) -> api.DeleteSiteResponse:
        self._versions.delete_site(request.site, request.request_id)
        return api.DeleteSiteResponse()

    def _change_active_map(
        self,
        request: api.UploadMapRequest | api.ActivateMapRequest | api.RollBackMapRequest,
        select_map: Callable[[Site, SiteSurveys, Redis], None],
        response_type: type[_MapChange],
    ) -> _MapChange:
        """Run `select_map` and update the site's survey in the same transaction."""

        def apply_change(site: Site, transaction: Redis) -> bytes:
            surveys = SiteSurveys.load(self._sites.store, site)
            has_previous_map = bool(site.maps)
            select_map(site, surveys, transaction)
            if request.discard_pending:
                surveys.discard_pending()
            surveys.check_pending_applies(has_previous_map)
            surveys.save(transaction)
            return response_type(map=find_map(site), survey=site.survey).SerializeToString()

        may_create = isinstance(request, api.UploadMapRequest)
        return response_type.FromString(
            update_site(self._sites, request.site, request.request_id, apply_change, may_create)
        )
