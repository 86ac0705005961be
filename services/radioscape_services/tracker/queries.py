"""Responses to the tracker service's read-only RPCs."""

from collections.abc import Collection, Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from radioscape.rpc.common import CHUNK_BYTES
from radioscape.rpc.tracking import decode_frames, decode_links, encode_grid, encode_links, encode_moment
from radioscape.v1 import tracking_pb2 as messages
from radioscape.v1.tracker_pb2 import RunTrackerRequest, RunTrackerResponse
from radioscape_services.storage.networks import FRAMES, LogFields, NetworkStore, decode_logged_frames, extract_setup
from radioscape_services.tracker.tracker_files import TrackerVersions

if TYPE_CHECKING:
    from radioscape.tracking.tracker import Tracker

_HEALTH_WINDOW_FRAMES = 20
_MAX_MOMENTS_PER_RESPONSE = 256


def run_tracker(
    tracker: "Tracker", version: int, requests: Iterable[RunTrackerRequest]
) -> Iterator[RunTrackerResponse]:
    """Track the frames of `requests` in a new session, and yield the moments in responses of bounded size."""
    session = tracker.start()
    links = None
    grid = encode_grid(tracker.grid)
    batch_size = min(CHUNK_BYTES // (4 * grid.rows * grid.columns), _MAX_MOMENTS_PER_RESPONSE)
    for request in requests:
        links = decode_links(request.links) if request.HasField("links") else links
        if request.HasField("frames"):
            frames = decode_frames(request.frames, links)
            for start in range(0, len(frames), batch_size):
                moments = [
                    encode_moment(moment, is_exact=True) for moment in session.feed(frames[start : start + batch_size])
                ]
                FRAMES.labels("called").inc(len(moments))
                yield RunTrackerResponse(version=version, grid=grid, moments=moments)


def filter_batch(sites: Collection[str], includes_maps: bool, fields: LogFields) -> messages.SiteTracks | None:
    """Decode a result stream entry. Return None if `sites` excludes it, and clear its maps unless `includes_maps`."""
    batch = messages.SiteTracks.FromString(fields[b"payload"])
    if sites and batch.site not in sites:
        return None
    for moment in () if includes_maps else batch.moments:
        moment.ClearField("probability")
    return batch


def get_site_details(
    networks: NetworkStore, versions: TrackerVersions, activity: messages.SiteActivity
) -> messages.TrackedSiteDetails:
    """Return a site's record, activity, link health, and active tracker with its layout."""
    site = networks.read(activity.site)
    details = messages.TrackedSiteDetails(site=site, activity=activity, links=_compute_link_health(networks, site.name))
    for metadata in extract_setup(site).trackers:
        details.tracker.CopyFrom(metadata)
        details.layout.MergeFromString(versions.read_layout(metadata))
    return details


def _compute_link_health(networks: NetworkStore, name: str) -> list[messages.LinkHealth]:
    """Return each link's received fraction, mean RSSI and standard deviation over the most recent frames."""
    entries = networks.store.xrevrange(networks.format_key(name, "log"), count=_HEALTH_WINDOW_FRAMES)
    recent_batches = (
        decode_logged_frames(fields[b"links"], fields[b"batch"]) for _, fields in entries if b"batch" in fields
    )
    if (latest_batch := next(recent_batches, None)) is None:
        return []
    rssi_matrices = [
        latest_batch.rssi_dbm,
        *(batch.select_links(latest_batch.links).rssi_dbm for batch in recent_batches),
    ]
    rssi_dbm = np.ma.masked_invalid(np.concatenate(rssi_matrices[::-1], dtype=np.float64)[-_HEALTH_WINDOW_FRAMES:])
    columns = (rssi_dbm.count(0) / len(rssi_dbm)).tolist(), rssi_dbm.mean(0).tolist(), rssi_dbm.std(0).tolist()
    return [
        messages.LinkHealth(link=link, heard_share=received_fraction, rssi_dbm=mean_dbm, sigma_db=sigma_db)
        for link, received_fraction, mean_dbm, sigma_db in zip(
            encode_links(latest_batch.links).links, *columns, strict=True
        )
    ]
