"""The radio map calls: `client.maps`."""

import uuid
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import grpc

from radioscape.client.connection import ServerError
from radioscape.client.invoker import BidirectionalCall, RpcInvoker, encode_version
from radioscape.errors import InputError, InputWarning, MissingExtraError, make_type_error
from radioscape.rpc.common import split_file
from radioscape.v1 import mapper_pb2 as api
from radioscape.v1 import radiomap_pb2 as messages
from radioscape.v1.ingest_pb2 import AddSurveyRequest, AddSurveyResponse, SendScansRequest
from radioscape.v1.ingest_pb2_grpc import IngestServiceStub
from radioscape.v1.mapper_pb2_grpc import MapperServiceStub

if TYPE_CHECKING:  # NumPy and SciPy are imported only by the calls that need them
    from radioscape.radiomap.maps import RadioMap
    from radioscape.radiomap.results import Fixes, Levels
    from radioscape.radiomap.sensing.sensors import Sensors
    from radioscape.radiomap.survey import Origin, Points, Scans, Survey, Zone


@dataclass(frozen=True)
class MapDetails:
    """The metadata and layout of a stored map.

    Attributes
    ----------
    map
        The version, method, size and accuracy.
    transmitters
        The transmitter names, in column order.
    zones
        The buildings, floors and rooms that the map covers.
    origin
        The latitude and longitude of x = y = 0, or None if the survey is not georeferenced.
    frequency_hz
        The frequency of each transmitter in Hz, or NaN if unknown.
    missing_dbm
        The RSSI value that denotes "not detected", if the map has one.
    """

    map: messages.MapVersion
    transmitters: tuple[str, ...]
    zones: "tuple[Zone, ...]"
    origin: "Origin | None"
    frequency_hz: tuple[float, ...]
    missing_dbm: float | None


class MapsClient:
    """The calls for radio maps. Each site has a survey and numbered map versions, one of which is active."""

    def __init__(self, invoker: RpcInvoker) -> None:
        self._invoker = invoker
        self._mapper = MapperServiceStub(invoker.channel)
        self._ingest = IngestServiceStub(invoker.channel)

    def add_survey(
        self, site: str, survey: "Survey", replace: bool = False, missing_dbm: float | None = None
    ) -> messages.StoredSurvey:
        """Add scans to a site's survey atomically.

        Parameters
        ----------
        site
            The site name. A site that does not exist is created.
        survey
            The scans and their positions.
        replace
            Replace the site's survey instead of appending to it.
        missing_dbm
            As for `radioscape.build_map`.

        Returns
        -------
        StoredSurvey
            The totals of the site's survey. A duplicate survey of several scans is skipped, and sets `was_repeated`.
        """
        return self._send_survey(AddSurveyRequest(site=site, replace=replace), survey, missing_dbm).survey

    def submit_survey(
        self,
        site: str,
        survey: "Survey",
        method: str = "auto",
        *,
        replace: bool = False,
        protect_additions: bool = False,
        missing_dbm: float | None = None,
    ) -> AddSurveyResponse:
        """Queue a build with a new survey, which the site keeps only if that build succeeds.

        Parameters
        ----------
        site, survey, replace, missing_dbm
            As for `add_survey`.
        method
            As for `build`.
        protect_additions
            With `replace`, raise `InputError` if the site's survey has additions, or scans that are in no map.

        Returns
        -------
        AddSurveyResponse
            `survey` is the site's survey if the build succeeds, and `build` is for `wait_for_build`.
        """
        request = AddSurveyRequest(
            site=site, replace=replace, build_method=method or "auto", protect_additions=protect_additions
        )
        response = self._send_survey(request, survey, missing_dbm)
        if not response.HasField("build"):
            reason = "it stored the survey but queued no build; upgrade it, or build the site's stored survey"
            raise ServerError(grpc.StatusCode.UNIMPLEMENTED, f"{self._invoker.server} is an older release: {reason}")
        return response

    def build(
        self, site: str, method: str = "auto", on_progress: Callable[[float, str], None] | None = None
    ) -> messages.MapVersion:
        """Build a map from the site's survey, activate it, and wait for completion.

        Errors and warnings are those of `radioscape.build_map`.

        Parameters
        ----------
        site
            The site name.
        method
            As for `radioscape.build_map`.
        on_progress
            Called with the completed fraction and the name of the current stage.

        Returns
        -------
        MapVersion
            The metadata of the new map.
        """
        return self._await_build(api.BuildMapRequest(site=site, method=method), on_progress)

    def start_build(self, site: str, method: str = "auto") -> messages.Build:
        """Queue a build and return without waiting for it.

        Parameters
        ----------
        site, method
            As for `build`.

        Returns
        -------
        Build
            The queued build, for `wait_for_build`. `sites` reports its progress.
        """
        request = api.BuildMapRequest(site=site, method=method, request_id=uuid.uuid4().hex)
        with closing(self._invoker.subscribe(self._mapper.BuildMap, request)) as responses:
            for response in responses:
                return response.build
        raise ServerError(grpc.StatusCode.CANCELLED, "the client was closed")

    def wait_for_build(
        self, build: messages.Build, on_progress: Callable[[float, str], None] | None = None
    ) -> messages.MapVersion:
        """Wait for a queued build, and raise its errors as `build` does.

        Parameters
        ----------
        build
            A build from `submit_survey` or `start_build`.
        on_progress
            Called with the completed fraction and the name of the current stage.

        Returns
        -------
        MapVersion
            The metadata of the new map.
        """
        request = api.BuildMapRequest(site=build.site, build_id=build.id)
        return self._await_build(request, on_progress)

    def upload(self, site: str, radio_map: "RadioMap", *, discard_pending: bool = False) -> messages.MapVersion:
        """Store a map and activate it.

        Parameters
        ----------
        site
            The site name. A site that does not exist is created.
        radio_map
            The map to store.
        discard_pending
            As for `activate`.

        Returns
        -------
        MapVersion
            The metadata of the stored map.
        """
        requests = [api.UploadMapRequest(site=site, request_id=uuid.uuid4().hex, discard_pending=discard_pending)]
        requests += [api.UploadMapRequest(content=chunk) for chunk in split_file(radio_map.to_bytes())]
        return _warn_of_pending_scans(self._invoker.call_client_stream(self._mapper.UploadMap, requests))

    def download(self, site: str, version: int | None = None) -> "RadioMap":
        """Download and load a stored map.

        Parameters
        ----------
        site
            The site name.
        version
            The map version. The default is the active one.

        Returns
        -------
        RadioMap
            The map, including its survey.
        """
        from radioscape.radiomap.maps import RadioMap

        return RadioMap.from_bytes(self.download_bytes(site, version), f"the map of {site}")

    def download_bytes(self, site: str, version: int | None = None) -> bytes:
        """Download the file of a stored map.

        Parameters
        ----------
        site, version
            As for `download`.

        Returns
        -------
        bytes
            The file, exactly as stored.
        """
        request = api.DownloadMapRequest(site=site, version=encode_version(version))
        responses = self._invoker.call_server_stream(self._mapper.DownloadMap, request, self._invoker.long_timeout_s)
        return b"".join(chunk.content for chunk in responses)

    def sites(self, site: str | None = None) -> list[messages.Site]:
        """Return site records, with their survey totals, maps and latest builds.

        Parameters
        ----------
        site
            A site name. The default is all sites.

        Returns
        -------
        list[Site]
        """
        request = api.ListSitesRequest(site=site or "")
        return [response.site for response in self._invoker.call_server_stream(self._mapper.ListSites, request)]

    def versions(self, site: str | None = None) -> list[messages.MapVersion]:
        """Return the metadata of the retained maps.

        Parameters
        ----------
        site
            A site name. The default is all sites.

        Returns
        -------
        list[MapVersion]
            Sorted by site, then oldest first.
        """
        return [version for site_record in self.sites(site) for version in site_record.maps]

    def describe(self, site: str, version: int | None = None) -> MapDetails:
        """Return a map's metadata, transmitters and zones without downloading it.

        Parameters
        ----------
        site, version
            As for `download`.

        Returns
        -------
        MapDetails
        """
        from radioscape.rpc.radiomap import decode_origin, decode_zones

        response = self._invoker.call_unary(
            self._mapper.GetMap, api.GetMapRequest(site=site, version=encode_version(version))
        )
        layout = response.layout
        missing_dbm = layout.missing_dbm if layout.HasField("missing_dbm") else None
        names = tuple(layout.transmitters)
        zones = decode_zones(layout.zones)
        return MapDetails(response.map, names, zones, decode_origin(layout), tuple(layout.frequency_hz), missing_dbm)

    def activate(self, site: str, version: int, *, discard_pending: bool = False) -> messages.MapVersion:
        """Activate a stored map, and make its survey the site's survey.

        Parameters
        ----------
        site
            The site name.
        version
            The map version.
        discard_pending
            Delete the pending scans, which no map includes yet. By default they are retained for the next build, with
            an `InputWarning`.

        Returns
        -------
        MapVersion
            The metadata of the active map.

        Raises
        ------
        InputError
            If retained pending scans cannot be appended to that map's survey. The site is unchanged.
        """
        request = api.ActivateMapRequest(
            site=site, version=encode_version(version), request_id=uuid.uuid4().hex, discard_pending=discard_pending
        )
        return _warn_of_pending_scans(
            self._invoker.call_unary(self._mapper.ActivateMap, request, self._invoker.long_timeout_s)
        )

    def roll_back(self, site: str, *, discard_pending: bool = False) -> messages.MapVersion:
        """Activate the previously active map.

        Parameters
        ----------
        site, discard_pending
            As for `activate`.

        Returns
        -------
        MapVersion
            The metadata of the active map.
        """
        request = api.RollBackMapRequest(site=site, request_id=uuid.uuid4().hex, discard_pending=discard_pending)
        return _warn_of_pending_scans(
            self._invoker.call_unary(self._mapper.RollBackMap, request, self._invoker.long_timeout_s)
        )

    def delete(self, site: str) -> None:
        """Delete a site's survey, sensor positions and maps.

        Parameters
        ----------
        site
            The site name.
        """
        self._invoker.call_unary(self._mapper.DeleteSite, api.DeleteSiteRequest(site=site, request_id=uuid.uuid4().hex))

    def locate(self, site: str, scans: "Scans", version: int | None = None) -> "Fixes":
        """Locate scans on the server, as `RadioMap.locate` does.

        Parameters
        ----------
        site, version
            As for `download`.
        scans
            Any number of scans. One map version locates all of them.

        Returns
        -------
        Fixes
            One fix per scan.
        """
        from radioscape.client.map_batches import locate_remotely

        send_request = partial(
            self._invoker.call_unary, self._mapper.LocateBatch, timeout_s=self._invoker.long_timeout_s
        )
        return locate_remotely(send_request, site, scans, encode_version(version))

    def locate_stream(self, site: str, scans: "Iterable[Scans]") -> "Generator[Fixes, None, None]":
        """Locate a sequence of scan batches over one streaming call.

        Parameters
        ----------
        site
            The site name.
        scans
            The batches. Each is read only after the result of the previous one is yielded.

        Yields
        ------
        Fixes
            The fixes of one batch, from the map that is active at that time.
        """
        from radioscape.client.map_batches import locate_remotely

        with closing(BidirectionalCall(self._invoker, self._mapper.StreamLocate)) as call:
            for scan_batch in scans:
                yield locate_remotely(
                    lambda batch: call.send_request(api.StreamLocateRequest(batch=batch)).batch, site, scan_batch, 0
                )

    def predict(
        self, site: str, points: "Points", transmitters: Sequence[str] | None = None, version: int | None = None
    ) -> "Levels":
        """Predict RSSI on the server, as `RadioMap.predict` does.

        Parameters
        ----------
        site, version
            As for `download`.
        points
            Any number of positions. `describe` returns the map's zones.
        transmitters
            Transmitter names. The default is all, in the order that `describe` returns.

        Returns
        -------
        Levels
            Arrays of shape (n_points, n_transmitters).
        """
        from radioscape.client.map_batches import predict_remotely

        send_request = partial(
            self._invoker.call_server_stream, self._mapper.Predict, timeout_s=5 * self._invoker.long_timeout_s
        )
        return predict_remotely(send_request, site, points, transmitters or (), encode_version(version))

    def send_scans(self, site: str, scans: "Scans") -> None:
        """Queue live scans to be located. `watch` streams their fixes.

        Parameters
        ----------
        site
            The site name.
        scans
            The scans, each with a device name.
        """
        from radioscape.client.map_batches import check_scans_type
        from radioscape.rpc.radiomap import MAX_LIVE_SCANS, check_devices, encode_scan_chunks

        check_scans_type(scans)
        check_devices(scans)
        for packed_scans in encode_scan_chunks(scans, MAX_LIVE_SCANS) if len(scans) else ():
            request = SendScansRequest(site=site, request_id=uuid.uuid4().hex, packed=packed_scans)
            self._invoker.call_unary(self._ingest.SendScans, request)

    def set_sensors(self, site: str, sensors: "Sensors | None") -> None:
        """Replace the positions of a site's spectrum sensors. `watch` then streams the fixes of emitters.

        Parameters
        ----------
        site
            The site name.
        sensors
            The sensors, or None to remove them and stop locating emitters.
        """
        from radioscape.rpc.sensors import encode_sensors

        sensor_messages = encode_sensors(sensors) if sensors else []
        request = api.SetSensorsRequest(site=site, sensors=sensor_messages, request_id=uuid.uuid4().hex)
        self._invoker.call_unary(self._mapper.SetSensors, request)

    def watch(
        self,
        sites: Sequence[str] = (),
        devices: Sequence[str] = (),
        *,
        resume_token: str = "",
        check_names: bool = True,
    ) -> Iterator[api.MapperServiceWatchResponse]:
        """Stream fixes until the client is closed, resuming after any outage.

        Parameters
        ----------
        sites, devices
            The site and device names to include. The default is all.
        resume_token
            A response's token, to resume after it, or "0" for the oldest retained result. The default is from now.
        check_names
            Issue an `InputWarning` for each of `sites` that the server does not have yet.

        Returns
        -------
        Iterator[MapperServiceWatchResponse]
        """
        request = api.MapperServiceWatchRequest(sites=sites, devices=devices, resume_token=resume_token)
        responses = self._invoker.watch(self._mapper.Watch, request)

        def list_names(**options: Any) -> list[str]:
            return [response.site.name for response in self._mapper.ListSites(api.ListSitesRequest(), **options)]

        if sites and check_names:
            return self._invoker.warn_of_unknown_names(responses, "site", sites, list_names)
        return responses

    def _send_survey(
        self, first_request: AddSurveyRequest, survey: "Survey", missing_dbm: float | None
    ) -> AddSurveyResponse:
        from radioscape.radiomap.survey import Survey
        from radioscape.rpc.radiomap import encode_survey_file

        if not isinstance(survey, Survey):
            raise make_type_error("survey", "a Survey from read_survey", survey)
        first_request.request_id = uuid.uuid4().hex
        chunks = [AddSurveyRequest(content=chunk) for chunk in split_file(encode_survey_file(survey, missing_dbm))]
        return self._invoker.call_client_stream(self._ingest.AddSurvey, [first_request, *chunks])

    def _await_build(
        self, request: api.BuildMapRequest, on_progress: Callable[[float, str], None] | None
    ) -> messages.MapVersion:
        request.request_id = uuid.uuid4().hex
        with closing(self._invoker.subscribe(self._mapper.BuildMap, request)) as responses:
            for response in responses:
                if response.build.state > messages.BUILD_STATE_RUNNING:
                    return self._get_built_map(response.build)
                if on_progress:
                    on_progress(response.build.share_done, response.build.stage)
        raise ServerError(grpc.StatusCode.CANCELLED, "the client was closed; the build continues on the server")

    def _get_built_map(self, build: messages.Build) -> messages.MapVersion:
        if build.state == messages.BUILD_STATE_SUCCEEDED:
            for message in build.warnings:
                warnings.warn(message, InputWarning, stacklevel=4)
            return build.map
        if build.state == messages.BUILD_STATE_BAD_INPUT:
            raise InputError(build.error)
        if build.state == messages.BUILD_STATE_MISSING_EXTRA:
            raise MissingExtraError(f"on {self._invoker.server}: {build.error}")
        raise ServerError(grpc.StatusCode.INTERNAL, f"{self._invoker.server}: the build failed: {build.error}")


def _warn_of_pending_scans(
    response: api.UploadMapResponse | api.ActivateMapResponse | api.RollBackMapResponse,
) -> messages.MapVersion:
    """Return the response's map, with a warning if the next build will use more than that map's survey."""
    if scan_count := response.survey.pending_scan_count:
        message = (
            f"the site {response.map.site} has pending scans ({scan_count:,}), which its next build adds to this map"
        )
        warnings.warn(message, InputWarning, stacklevel=3)
    return response.map
