"""The Redis schema of sites with a sensor network, shared by ingest and the trackers.

Each site has a log of its frames, interleaved with the changes of its tracker or zones, so the log alone determines its
tracks. An entry's ID is the log's size in bytes up to the end of that entry, including trimmed entries.

The hash `progress` holds that `size`, the processed offset `done`, the offset that the key `checkpoint` covers, and
frame counters.
"""

import zlib
from collections.abc import Callable, Sequence
from functools import lru_cache

from prometheus_client import Counter

from radioscape.rpc.tracking import decode_frames, decode_links
from radioscape.tracking.links import Frames, Link
from radioscape.v1 import platform_pb2
from radioscape.v1.tracking_pb2 import FrameBatch, Links, LinkSource, SiteActivity, TrackedSite, TrackerVersion
from radioscape_services.runtime.leases import LeaseTable
from radioscape_services.runtime.result_streams import ResultStream
from radioscape_services.runtime.settings import Settings
from radioscape_services.runtime.store import Redis, get_redis_time_ms, load_script
from radioscape_services.storage.records import FileKind, RecordStore

PREFIX = "{radioscape:tracks}:"
TRACKERS = FileKind[TrackedSite, TrackerVersion](
    "tracker", "calibrate", 64 * 2**20, TrackerVersion, lambda network: network.trackers
)
MAX_ENTRY_FRAMES = 32  # bounds the time for which one site can delay the others
_ENDED_TTL_S = 86_400  # as long as an inactive site is reported

FRAMES = Counter("radioscape_frames", "Frames of sensor networks, by processing stage.", ["stage"])
FRAMES.labels("shed")  # exported at zero, since an alert would miss the first increase of a new series

LogFields = dict[bytes, bytes]
LogEntry = tuple[bytes, LogFields]


class NetworkStore(RecordStore[TrackedSite]):
    prefix = PREFIX
    message_type = TrackedSite
    key_suffixes = ("log", "progress", "checkpoint", "sender")
    content_description = "trackers"

    def __init__(self, store: Redis, settings: Settings) -> None:
        super().__init__(store, settings)
        self.tracks = ResultStream(store, PREFIX, "tracks", settings.kept_tracks, round(settings.kept_tracks_mb * 1e6))
        self.leases = LeaseTable(store, PREFIX, "sites")
        self._script = load_script(store, "networks.lua", __package__)

    def get_size_bytes(self, site: TrackedSite) -> int:
        return sum(tracker.size_bytes for tracker in site.trackers)

    def update(
        self, name: str, request_id: str, edit: Callable[[TrackedSite, Redis], bytes], may_create: bool = False
    ) -> bytes:
        def edit_and_log(site: TrackedSite, transaction: Redis) -> bytes:
            previous_setup = extract_setup(site)
            result = edit(site, transaction)
            (self.leases.add if site.name else self.leases.remove)(transaction, name)
            if site.name and extract_setup(site) != previous_setup:
                self.log_setup(transaction, site)
            return result

        return super().update(name, request_id, edit_and_log, may_create)

    def log_setup(self, transaction: Redis, site: TrackedSite) -> None:
        self._script(self._list_script_keys(site.name), ["setup", extract_setup(site).SerializeToString()], transaction)

    def get_stored_frame(self, source: LinkSource) -> int:
        return int(self.store.get(self.format_key(source.site, "stream", source.stream_id)) or 0)

    def append(self, source: LinkSource, stored_frame: int, links: bytes, batch: FrameBatch, lost_count: int) -> bytes:
        """Append `batch` to the log if the stream is still at `stored_frame`. Return a status from networks.lua."""
        fields = {
            "stream": source.stream_id,
            "expected": stored_frame,
            "position": batch.start_frame + len(batch.time_s),
            "count": len(batch.time_s),
            "lost": lost_count,
            "time_s": batch.time_s[-1],
            "live": int(source.live),
            "simulated": int(batch.simulated),
            "links": links,
            "batch": batch.SerializeToString(),
            "backlog_bytes": self._settings.links_backlog_mb * 1e6,
            "history_bytes": self._settings.history_mb * 1e6,
        }
        keys = [*self._list_script_keys(source.site), self.format_key(source.site, "stream", source.stream_id)]
        arguments = ["frames", *(argument for pair in fields.items() for argument in pair)]
        return bytes(self._script([*keys, self.format_key(source.site, "sender")], arguments))

    def get_active_stream(self, name: str) -> str:
        """Return the ID of the stream that has exclusive use of the site `name` by sending recently, or ""."""
        return bytes(self.store.get(self.format_key(name, "sender")) or b"").decode()

    def end_stream(self, source: LinkSource) -> None:
        """Release the exclusive use of the site by `source`, so that another stream can start immediately."""
        if self.get_active_stream(source.site) == source.stream_id:
            self.store.delete(self.format_key(source.site, "sender"))

    def set_ended(self, source: LinkSource, has_ended: bool) -> None:
        """Record whether the sender of a live stream has closed it."""
        if source.live:
            self.store.set(
                self.format_key(source.site, "stream", source.stream_id, "ended"), int(has_ended), ex=_ENDED_TTL_S
            )

    def get_ended_flags(self, sites: Sequence[SiteActivity]) -> list[bool]:
        """Return, for each site, whether the sender of its latest frames has closed its stream."""
        if not sites:
            return []
        pipeline = self.store.pipeline(False)
        for activity in sites:
            pipeline.hget(self.format_key(activity.site, "progress"), "stream")
        keys = [
            self.format_key(activity.site, "stream", (stream_id or b"").decode(), "ended")
            for activity, stream_id in zip(sites, pipeline.execute(), strict=True)
        ]
        return [flag == b"1" for flag in self.store.mget(keys)]

    def list_activities(self, names: list[str] | None = None) -> list[SiteActivity]:
        return [activity for activity, _ in self._read_progress(self.list_names() if names is None else names)]

    def get_status(self) -> platform_pb2.Queue:
        """Return the backlogs of all sites as one queue, counted in frames."""
        progress = self._read_progress(self.list_names())
        return platform_pb2.Queue(
            name="links",
            unread=sum(activity.backlog_frames for activity, _ in progress),
            size_bytes=sum(size_bytes for _, size_bytes in progress),
            oldest_s=max((activity.lag_s for activity, _ in progress), default=0),
            shed=sum(activity.shed_frames for activity, _ in progress),
        )

    def _read_progress(self, names: list[str]) -> list[tuple[SiteActivity, int]]:
        """Return the activity and the backlog in bytes of each site in `names`."""
        if not names:
            return []
        pipeline = self.store.pipeline(False)
        progress = []
        owners = self.leases.get_owners()
        for name in names:
            pipeline.hgetall(self.format_key(name, "progress"))
        states = pipeline.execute()
        now_ms = get_redis_time_ms(self.store)
        for name, state in zip(names, states, strict=True):
            log_bytes, processed_bytes, frame_count, processed_frame_count, shed_count, lost_count = (
                int(state.get(field, 0)) for field in (b"size", b"done", b"frames", b"done_frames", b"shed", b"lost")
            )
            activity = SiteActivity(
                site=name,
                owner=owners.get(name, ""),
                frame_count=frame_count,
                shed_frames=shed_count,
                lost_frames=lost_count,
            )
            if frame_count:
                activity.last_frame_time_s = float(state[b"time_s"])
                activity.silent_s = max(now_ms - int(state[b"heard_ms"]), 0) / 1000
                activity.live = state[b"live"] == b"1"
                activity.simulated = state[b"simulated"] == b"1"
            if b"latest" in state:
                activity.latest.MergeFromString(state[b"latest"])
            for _, fields in (
                self.store.xrange(self.format_key(name, "log"), processed_bytes + 1, count=1)
                if log_bytes > processed_bytes
                else ()
            ):
                activity.backlog_frames = frame_count - processed_frame_count
                activity.lag_s = max(now_ms - int(fields[b"added_ms"]), 0) / 1000
            progress.append((activity, log_bytes - processed_bytes))
        return progress

    def _list_script_keys(self, name: str) -> list[str]:
        return [self.format_key(name, "log"), self.format_key(name, "progress"), self.format_key(name), self.index_key]


def extract_setup(site: TrackedSite) -> TrackedSite:
    """Return the fields of `site` that tracking depends on: its name, active tracker and zones."""
    active_trackers = [tracker for tracker in site.trackers if tracker.active]
    return TrackedSite(name=site.name, trackers=active_trackers, zones=site.zones)


def compress_links(links: Links) -> bytes:
    """Return `links` compressed. Every log entry includes them, so that it is readable after any trimming."""
    return zlib.compress(links.SerializeToString())


def decode_logged_frames(links: bytes, batch: bytes) -> Frames:
    return decode_frames(FrameBatch.FromString(batch), _decompress_links(links))


@lru_cache(512)
def _decompress_links(compressed: bytes) -> tuple[Link, ...]:
    return decode_links(Links.FromString(zlib.decompress(compressed)))
