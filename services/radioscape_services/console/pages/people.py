"""Endpoints of the People page: tracked sites, live tracks, and calibration from recorded frames."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

from flask import Blueprint, abort, request
from pydantic import BaseModel, Field, FiniteFloat

from radioscape.v1.tracker_pb2 import TrackerServiceWatchResponse
from radioscape.v1.tracking_pb2 import SiteTracks, ZoneEvent
from radioscape_services.console.platform import SubscriptionPool, get_client, message_to_dict, read_small_body

_TRAIL_S = 8.0
_MAX_TRAIL_POINTS = 1000
_MAX_EVENTS = 8

blueprint = Blueprint("people", __name__)


@dataclass
class _RecentTracks:
    """A site's latest batch of tracks, its trail of (time_s, track, x_m, y_m), and its latest zone events."""

    latest: SiteTracks = field(default_factory=SiteTracks)  # truncated to its last Moment
    trail: deque[tuple[float, int, float, float]] = field(default_factory=lambda: deque(maxlen=_MAX_TRAIL_POINTS))
    events: deque[ZoneEvent] = field(default_factory=lambda: deque(maxlen=_MAX_EVENTS))

    def update(self, response: TrackerServiceWatchResponse) -> None:
        for batch in response.batches:
            if batch.session != self.latest.session:
                self.trail.clear()
            for moment in batch.moments:
                self.trail.extend((moment.time_s, person.track, person.x_m, person.y_m) for person in moment.people)
            self.events.extendleft(batch.events)
            del batch.moments[:-1]
            self.latest = batch


class _CalibrationRequest(BaseModel):
    site: str
    empty_s: tuple[FiniteFloat, FiniteFloat]
    stands: list[tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]] = Field(max_length=1000)


_subscriptions = SubscriptionPool(
    _RecentTracks,
    lambda client, site: client.tracking.watch([site], maps=True, check_names=False),
    _RecentTracks.update,
)


@blueprint.get("/sites")
def list_sites() -> dict[str, Any]:
    return {"sites": [activity.site for activity in get_client().status().tracked_sites]}


@blueprint.get("/site")
def get_site() -> dict[str, Any]:
    name = request.args["site"]
    if not name:  # an empty name would select all sites, and that list can be empty
        abort(400, "name the site")
    return message_to_dict(get_client().tracking.sites(name)[0])


@blueprint.get("/live")
def get_live_tracks() -> dict[str, Any]:
    with _subscriptions.lock_state(request.args["site"]) as tracks:
        now_s = tracks.latest.moments[0].time_s if tracks.latest.moments else 0
        trail = [point[1:] for point in tracks.trail if 0 <= now_s - point[0] <= _TRAIL_S]
        return message_to_dict(tracks.latest) | {"trail": trail, "events": list(map(message_to_dict, tracks.events))}


@blueprint.post("/calibrate")
def calibrate_site() -> dict[str, Any]:
    calibration = _CalibrationRequest.model_validate_json(read_small_body())
    return message_to_dict(
        get_client().tracking.calibrate_recorded(calibration.site, calibration.empty_s, stands=calibration.stands)
    )
