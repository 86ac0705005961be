"""A site's checkpointable tracking state, independent of the source of its frames."""

from typing import TYPE_CHECKING, Self

from google.protobuf.message import DecodeError

from radioscape._core import archive
from radioscape.errors import InputError, UnavailableError
from radioscape.rpc.tracking import decode_polygons, encode_grid, encode_moment
from radioscape.tracking.links import Frames
from radioscape.tracking.zones import ZoneEvent, ZoneWatcher
from radioscape.v1 import tracking_pb2 as messages
from radioscape_services.runtime.telemetry import log
from radioscape_services.tracker.tracker_files import TrackerCache

if TYPE_CHECKING:
    from radioscape.tracking.tracker import Session, Tracker

_ARCHIVE_KIND = "checkpoint"
_FORMAT_VERSION = 1


class SiteState:
    """A site's setup, session and zones. A `position` is a log offset, and a session's number is its first position."""

    def __init__(self, name: str, trackers: TrackerCache) -> None:
        self._setup = messages.TrackedSite(name=name)
        self._trackers = trackers
        self._zones = ZoneWatcher({})
        self._tracker: Tracker | None = None
        self._session: Session | None = None  # created on the first frame
        self._session_number = 0
        self._load_error = ""

    @property
    def has_tracker(self) -> bool:
        return bool(self._setup.trackers)

    def apply_setup(self, setup: messages.TrackedSite, position: int) -> messages.SiteTracks:
        """Apply the tracker and zones of `setup`, and return the exit events. A new tracker restarts the session."""
        has_tracker_changed = [version.sha256 for version in setup.trackers] != [
            version.sha256 for version in self._setup.trackers
        ]
        batch = self._create_batch()
        events = self._restart_session(position) if has_tracker_changed else []
        self._setup = setup
        _add_events(batch, events + self._zones.set_zones(decode_polygons(setup.zones)))
        if has_tracker_changed:
            self._load_tracker()
        return batch

    def track_frames(self, frames: Frames, position: int) -> messages.SiteTracks:
        """Return the tracks and zone events of `frames`. A failure ends the session, as its state is not replayable."""
        batch = self._create_batch()
        if self._tracker is None:
            batch.problem = self._load_error
            return batch
        try:
            self._session = self._session or self._tracker.start()
            moments = list(self._session.feed(frames))
        except Exception as error:
            if not isinstance(error, InputError):
                log.exception("tracking failed", site=batch.site)
            batch.problem = str(error)[:1000] if isinstance(error, InputError) else "see the tracker's log"
            _add_events(batch, self._restart_session(position))
            return batch
        batch.grid.CopyFrom(encode_grid(self._tracker.grid))
        batch.simulated = frames.simulated or self._tracker.simulated
        for moment in moments:
            batch.moments.append(encode_moment(moment, is_exact=False))
            _add_events(batch, self._zones.feed(moment))
        return batch

    def to_bytes(self) -> bytes:
        metadata = {
            "setup": self._setup.SerializeToString().hex(),
            "session": self._session_number,
            "is_started": self._session is not None,
            "zones": self._zones.state(),
        }
        return archive.pack_archive(
            _ARCHIVE_KIND, _FORMAT_VERSION, metadata, self._session.to_arrays() if self._session else {}
        )

    @classmethod
    def from_bytes(cls, data: bytes, name: str, trackers: TrackerCache) -> Self:
        state = cls(name, trackers)
        with archive.unpack_archive(data, _ARCHIVE_KIND, _FORMAT_VERSION, name) as (metadata, arrays):
            try:
                state.apply_setup(
                    messages.TrackedSite.FromString(bytes.fromhex(metadata["setup"])), metadata["session"]
                )
            except DecodeError:
                raise InputError(f"{name}: its checkpoint is damaged") from None
            state._create_batch()  # rejects a session number outside the message field's range
            state._zones.restore(metadata["zones"])
            if metadata["is_started"] and state._tracker:
                state._session = state._tracker.start(arrays)
        return state

    def _create_batch(self) -> messages.SiteTracks:
        version = self._setup.trackers[0].version if self.has_tracker else 0
        return messages.SiteTracks(site=self._setup.name, version=version, session=self._session_number)

    def _restart_session(self, position: int) -> list[ZoneEvent]:
        self._session = None
        self._session_number = position
        return self._zones.set_zones({}) + self._zones.set_zones(decode_polygons(self._setup.zones))

    def _load_tracker(self) -> None:
        try:
            self._tracker = self._trackers.get(self._setup.trackers[0])
        except (InputError, UnavailableError) as error:  # the tracker is from a newer release, or has been replaced
            self._tracker = None
            self._load_error = str(error)


def _add_events(batch: messages.SiteTracks, events: list[ZoneEvent]) -> None:
    for event in events:
        batch.events.add(time_s=event.time_s, zone=event.zone, track=event.track, entered=event.entered)
