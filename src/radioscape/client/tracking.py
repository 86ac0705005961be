"""The device-free tracking calls: `client.tracking`."""

import uuid
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import grpc

from radioscape.client.invoker import RpcInvoker, encode_version
from radioscape.client.resend import PendingMessage, ResendBuffer
from radioscape.errors import make_type_error
from radioscape.rpc.common import split_file
from radioscape.rpc.tracking import decode_moment, encode_frame_batches, encode_links, encode_nodes
from radioscape.tracking.conversion import convert_to_frames, convert_to_nodes, convert_to_positions
from radioscape.tracking.links import Frames, Nodes
from radioscape.tracking.results import Moment
from radioscape.v1 import tracker_pb2 as api
from radioscape.v1.ingest_pb2 import StreamLinksRequest, StreamLinksResponse
from radioscape.v1.tracker_pb2 import RunTrackerRequest, RunTrackerResponse
from radioscape.v1.tracker_pb2_grpc import TrackerServiceStub
from radioscape.v1.tracking_pb2 import LinkSource, TrackedSiteDetails, TrackerVersion

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from radioscape.tables import TableInput
    from radioscape.tracking.links import Positions
    from radioscape.tracking.tracker import Tracker

_MAX_FRAMES_PER_MESSAGE = 256


class Stand(NamedTuple):
    """A calibration interval in which one person is stationary at a known position.

    Attributes
    ----------
    start_s, end_s
        The interval, in seconds on the sensor network's clock.
    x_m, y_m
        The position, in meters.
    """

    start_s: float
    end_s: float
    x_m: float
    y_m: float


class TrackingClient:
    """The calls for sensor networks. Each site has nodes, recent frames, zones and numbered tracker versions."""

    def __init__(self, invoker: RpcInvoker) -> None:
        self._invoker = invoker
        self._tracker = TrackerServiceStub(invoker.channel)
        self._calibration_timeout_s = 5 * invoker.long_timeout_s

    def send_links(self, site: str, nodes: "Nodes | None", frames: "Iterable[Frames]", live: bool = False) -> int:
        """Stream frames to the ingest service, and wait until all are stored.

        Parameters
        ----------
        site
            The site name.
        nodes
            The node positions, or None to use the site's stored nodes.
        frames
            Batches of frames, which a separate thread reads and sends as they arrive.
        live
            If tracking lags, drop frames instead of slowing the stream.

        Returns
        -------
        int
            The number of frames.
        """

        return send_links(self._invoker, site, nodes, frames, live)

    def calibrate(
        self,
        site: str,
        nodes: "Nodes | TableInput",
        empty: "Frames | TableInput",
        walk: "Frames | TableInput | None" = None,
        positions: "Positions | TableInput | None" = None,
        method: str = "auto",
    ) -> TrackerVersion:
        """Calibrate a tracker on the server and activate it.

        Parameters
        ----------
        site
            The site name.
        nodes, empty, walk, positions, method
            As for `radioscape.calibrate`.

        Returns
        -------
        TrackerVersion
            The metadata of the new tracker.
        """
        from radioscape.rpc.tracking import CalibrationInput, encode_calibration_input

        nodes = convert_to_nodes(nodes)
        empty = convert_to_frames(empty, nodes, "empty")
        walk = None if walk is None else convert_to_frames(walk, nodes, "walk")
        positions = None if positions is None else convert_to_positions(positions)
        content = encode_calibration_input(CalibrationInput(nodes, empty, walk, positions))
        requests = [api.CalibrateRequest(site=site, method=method, request_id=uuid.uuid4().hex)]
        requests += [api.CalibrateRequest(content=chunk) for chunk in split_file(content)]
        return self._invoker.call_client_stream(self._tracker.Calibrate, requests, self._calibration_timeout_s).tracker

    def calibrate_recorded(
        self,
        site: str,
        empty_s: tuple[float, float],
        positions: "Positions | None" = None,
        stands: Iterable[tuple[float, float, float, float]] = (),
        method: str = "auto",
    ) -> TrackerVersion:
        """Calibrate a tracker from the site's stored frames and activate it.

        All times are in seconds on the sensor network's clock.

        Parameters
        ----------
        site
            The site name.
        empty_s
            (start, end) of an interval in which the site was empty.
        positions
            The known positions during a calibration walk.
        stands
            (start_s, end_s, x_m, y_m) of each interval in which a person was stationary. See `Stand`.
        method
            As for `radioscape.calibrate`.

        Returns
        -------
        TrackerVersion
            The metadata of the new tracker.
        """
        request = api.CalibrateRecordedRequest(site=site, method=method, request_id=uuid.uuid4().hex)
        request.empty.start_s, request.empty.end_s = empty_s
        if positions is not None:
            x_m, y_m = positions.xy_m.T.tolist()
            request.positions.CopyFrom(api.KnownPositions(time_s=positions.time_s.tolist(), x_m=x_m, y_m=y_m))
        for start_s, end_s, x_m, y_m in stands:
            request.stands.add(interval=api.Interval(start_s=start_s, end_s=end_s), x_m=x_m, y_m=y_m)
        return self._invoker.call_unary(self._tracker.CalibrateRecorded, request, self._calibration_timeout_s).tracker

    def upload(self, site: str, tracker: "Tracker") -> TrackerVersion:
        """Store a tracker and activate it.

        Parameters
        ----------
        site
            The site name.
        tracker
            The tracker to store.

        Returns
        -------
        TrackerVersion
            The metadata of the stored tracker.
        """
        requests = [api.UploadTrackerRequest(site=site, request_id=uuid.uuid4().hex)]
        requests += [api.UploadTrackerRequest(content=chunk) for chunk in split_file(tracker.to_bytes())]
        return self._invoker.call_client_stream(self._tracker.UploadTracker, requests).tracker

    def download(self, site: str, version: int | None = None) -> "Tracker":
        """Download and load a stored tracker.

        Parameters
        ----------
        site
            The site name.
        version
            The tracker version. The default is the active one.

        Returns
        -------
        Tracker
        """
        from radioscape.tracking.tracker import Tracker

        request = api.DownloadTrackerRequest(site=site, version=encode_version(version))
        responses = self._invoker.call_server_stream(
            self._tracker.DownloadTracker, request, self._invoker.long_timeout_s
        )
        return Tracker.from_bytes(b"".join(chunk.content for chunk in responses), f"the tracker of {site}")

    def roll_back(self, site: str) -> TrackerVersion:
        """Activate the previously active tracker.

        Parameters
        ----------
        site
            The site name.

        Returns
        -------
        TrackerVersion
            The metadata of the active tracker.
        """
        request = api.RollBackTrackerRequest(site=site, request_id=uuid.uuid4().hex)
        return self._invoker.call_unary(self._tracker.RollBackTracker, request).tracker

    def run(self, site: str, frames: "Frames", version: int | None = None) -> "Generator[Moment, None, None]":
        """Run a stored tracker on frames, without storing them or changing the site's tracks.

        Parameters
        ----------
        site, version
            As for `download`.
        frames
            The link measurements.

        Yields
        ------
        Moment
            The result for one frame.
        """
        if not isinstance(frames, Frames):
            raise make_type_error("frames", "Frames from read_links", frames)
        return run_remotely(self._invoker, site, frames, encode_version(version))

    def set_zones(self, site: str, zones: "Mapping[str, ArrayLike]") -> None:
        """Replace a site's zones.

        Parameters
        ----------
        site
            The site name.
        zones
            The polygon of each zone name: x and y in meters, of shape (n_vertices, 2).
        """
        from radioscape.rpc.tracking import encode_polygons

        request = api.SetZonesRequest(site=site, zones=encode_polygons(zones), request_id=uuid.uuid4().hex)
        self._invoker.call_unary(self._tracker.SetZones, request)

    def sites(self, site: str | None = None) -> list[TrackedSiteDetails]:
        """Return the setup, calibration report, owner and link health of tracked sites.

        Parameters
        ----------
        site
            A site name. The default is all sites.

        Returns
        -------
        list[TrackedSiteDetails]
        """
        request = api.ListTrackedSitesRequest(site=site or "")
        return [
            response.details for response in self._invoker.call_server_stream(self._tracker.ListTrackedSites, request)
        ]

    def versions(self, site: str | None = None) -> list[TrackerVersion]:
        """Return the metadata of the retained trackers.

        Parameters
        ----------
        site
            A site name. The default is all sites.

        Returns
        -------
        list[TrackerVersion]
            Sorted by site, then oldest first.
        """
        return [version for details in self.sites(site) for version in details.site.trackers]

    def delete(self, site: str) -> None:
        """Delete a site's frames, trackers and zones.

        Parameters
        ----------
        site
            The site name.
        """
        request = api.DeleteTrackedSiteRequest(site=site, request_id=uuid.uuid4().hex)
        self._invoker.call_unary(self._tracker.DeleteTrackedSite, request)

    def watch(
        self, sites: Sequence[str] = (), *, maps: bool = False, resume_token: str = "", check_names: bool = True
    ) -> Iterator[api.TrackerServiceWatchResponse]:
        """Stream tracks and zone events until the client is closed, resuming after any outage.

        Parameters
        ----------
        sites
            The site names to include. The default is all.
        maps
            Include the probability map of each frame.
        resume_token
            A response's token, to resume after it, or "0" for the oldest retained result. The default is from now.
        check_names
            Issue an `InputWarning` for each of `sites` that the server does not have yet.

        Returns
        -------
        Iterator[TrackerServiceWatchResponse]
            `radioscape.rpc.tracking.decode_moment(moment, batch.grid)` converts a result to a `Moment`.
        """
        request = api.TrackerServiceWatchRequest(sites=sites, include_maps=maps, resume_token=resume_token)
        responses = self._invoker.watch(self._tracker.Watch, request)

        def list_names(**options: Any) -> list[str]:
            items = self._tracker.ListTrackedSites(api.ListTrackedSitesRequest(), **options)
            return [item.details.site.name for item in items]

        if sites and check_names:
            return self._invoker.warn_of_unknown_names(responses, "site", sites, list_names)
        return responses


def send_links(invoker: RpcInvoker, site: str, nodes: Nodes | None, frames: Iterable[Frames], is_live: bool) -> int:
    node_messages = encode_nodes(nodes) if nodes else None
    first_request = StreamLinksRequest(
        source=LinkSource(site=site, stream_id=uuid.uuid4().hex, nodes=node_messages, live=is_live)
    )
    call = invoker.create_raw_call("IngestService/StreamLinks", StreamLinksResponse)
    resend_buffer = ResendBuffer(
        _generate_frame_messages(frames), is_live, lambda response: (response.stored_frame, response.stored_frame)
    )
    return resend_buffer.send(call, first_request.SerializeToString(), invoker.create_retrier(), lambda _: None)


def _generate_frame_messages(stream: Iterable[Frames]) -> Iterator[PendingMessage]:
    links = None
    header = b""
    end_frame = 0
    for frames in stream:
        if frames.links != links:
            links = frames.links
            header = StreamLinksRequest(links=encode_links(links)).SerializeToString()
        for batch in encode_frame_batches(frames, _MAX_FRAMES_PER_MESSAGE, end_frame):
            end_frame += len(batch.time_s)
            yield PendingMessage(StreamLinksRequest(frames=batch).SerializeToString(), end_frame, header)


def run_remotely(invoker: RpcInvoker, site: str, frames: Frames, version: int) -> Generator[Moment, None, None]:
    """Yield a result for each frame. After an outage, rerun the same tracker version and skip the repeated results."""
    call = invoker.create_raw_call("TrackerService/RunTracker", RunTrackerResponse)
    retrier = invoker.create_retrier()
    yielded_count = 0
    while True:
        first_request = RunTrackerRequest(site=site, version=version, links=encode_links(frames.links))
        received_count = 0
        frame_requests = (
            RunTrackerRequest(frames=batch) for batch in encode_frame_batches(frames, _MAX_FRAMES_PER_MESSAGE)
        )
        responses = call(request.SerializeToString() for request in chain([first_request], frame_requests))
        try:
            for response in responses:
                version = response.version
                for moment in response.moments:
                    received_count += 1
                    if received_count > yielded_count:
                        yielded_count = received_count
                        retrier.record_success()
                        yield decode_moment(moment, response.grid)
            return
        except grpc.RpcError as error:
            retrier.handle_failure(error, is_resumable=False)
        finally:
            responses.cancel()
