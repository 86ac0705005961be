"""The worker thread that tracks this replica's leased sites in round-robin order.

Tracks and the log position are committed in one fenced write. Checkpoints are infrequent: the next owner replays the
log from the checkpoint to that position without writing output. Any step that a replay could not reproduce, such as
load shedding, is committed together with a checkpoint.
"""

import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import redis
from prometheus_client import Gauge, Histogram

from radioscape.errors import InputError, UnavailableError
from radioscape.v1.tracking_pb2 import Moment as MomentMessage
from radioscape.v1.tracking_pb2 import SiteTracks, TrackedSite
from radioscape_services.runtime.interceptors import StatusError
from radioscape_services.runtime.leases import Lease, LeaseManager
from radioscape_services.runtime.store import Command, get_redis_time_ms, parse_entry_id
from radioscape_services.runtime.telemetry import SECONDS_BUCKETS, log
from radioscape_services.storage.networks import (
    FRAMES,
    TRACKERS,
    LogEntry,
    LogFields,
    NetworkStore,
    decode_logged_frames,
    extract_setup,
)
from radioscape_services.tracker.state import SiteState
from radioscape_services.tracker.tracker_files import TrackerCache, warm_up_tracker

_CHECKPOINT_INTERVAL_S = 30.0
# A busy site checkpoints sooner, but spends at most a tenth of its CPU time on checkpoints.
_MIN_REPLAY_CPU_S = 0.02
_REPLAY_TO_CHECKPOINT_CPU_RATIO = 10
_SHEDDING_STOP_FRACTION = 0.1  # load shedding continues until the lag is below this fraction of `max_lag_s`
_PAGE_ENTRIES = 4
_BLOCK_MS = 100
_MIN_POLL_INTERVAL_S = 0.025  # each XREAD lists every site, so frames are batched over this interval
_TAKEOVER_BUDGET_S = 0.1  # per iteration, so that a takeover does not delay the other sites
_REDIS_RETRY_DELAY_S = 0.5
_SITE_RETRY_DELAY_S = 10.0
_WARM_UP_POLL_INTERVAL_S = 2.0

LAG = Histogram("radioscape_tracking_lag_seconds", "How long live frames waited for tracking.", buckets=SECONDS_BUCKETS)
PEOPLE = Gauge("radioscape_people", "People in the last frames of this replica's sites.")
DEAD_NODES = Gauge("radioscape_dead_nodes", "Dead nodes in the last frames of this replica's sites.")


class OwnedSite:
    """A leased site. After a lost lease or a RedisError, its state may be ahead of Redis and must be discarded."""

    def __init__(
        self,
        networks: NetworkStore,
        trackers: TrackerCache,
        lease_manager: LeaseManager,
        lease: Lease,
        max_lag_s: float,
    ) -> None:
        self._networks = networks
        self._lease_manager = lease_manager
        self._lease = lease
        self._max_lag_s = max_lag_s
        self.log_key = networks.format_key(lease.resource, "log")
        self._progress_key = networks.format_key(lease.resource, "progress")
        self._checkpoint_key = networks.format_key(lease.resource, "checkpoint")
        self._last_checkpoint_s = time.monotonic()
        self._checkpoint_cpu_s = 0.0
        self._replay_cpu_s = 0.0
        self._is_dirty = False
        self._needs_checkpoint = False
        self._is_shedding = False
        pipeline = (
            networks.store.pipeline()
            .hmget(self._progress_key, "done", "checkpoint", "latest")
            .get(self._checkpoint_key)
        )
        (committed_position, checkpoint_position, latest_payload), checkpoint = pipeline.execute()
        self.position = int(committed_position or 0)
        self.latest_batch = SiteTracks.FromString(latest_payload or b"")
        self._state = SiteState(lease.resource, trackers)
        try:
            self._state = SiteState.from_bytes(checkpoint, lease.resource, trackers) if checkpoint else self._state
        except InputError as error:
            log.warning("tracking starts afresh", site=lease.resource, cause=str(error))
            self._state.apply_setup(extract_setup(networks.read(lease.resource)), self.position)
            self._is_dirty = True
            self._needs_checkpoint = True
            return
        for entry_id, fields in networks.store.xrange(self.log_key, int(checkpoint_position or 0) + 1, self.position):
            self._track_entry(fields, parse_entry_id(entry_id), Counter())

    def process_entries(self, entries: Sequence[LogEntry], now_ms: int) -> bool:
        """Process log `entries` and commit the results. Return False if the lease was lost."""
        batches: list[SiteTracks] = []
        counts: Counter[str] = Counter()
        commands: list[Command] = []
        for entry_id, fields in entries:
            self.position = parse_entry_id(entry_id)
            if b"setup" in fields:
                batches.append(self._state.apply_setup(TrackedSite.FromString(fields[b"setup"]), self.position))
                self._is_dirty = True
                self._needs_checkpoint = True
                continue
            if fields[b"live"] == b"1":
                lag_s = max(now_ms - int(fields[b"added_ms"]), 0) / 1000
                LAG.observe(lag_s)
                self._is_shedding = lag_s > self._max_lag_s * (_SHEDDING_STOP_FRACTION if self._is_shedding else 1)
            previous_count = counts.total()
            batches += self._track_entry(fields, self.position, counts, self._is_shedding and fields[b"live"] == b"1")
            commands = [
                ("HSET", self._progress_key, "done_frames", int(fields[b"start"]) + counts.total() - previous_count)
            ]
        if counts["shed"]:
            commands.append(("HINCRBY", self._progress_key, "shed", counts["shed"]))
        if not self._commit_progress(commands + self._build_output_commands(batches)):
            return False
        for stage, count in counts.items():
            FRAMES.labels(stage).inc(count)
        return True

    def save_checkpoint(self) -> None:
        """Write a checkpoint, so that the next owner has nothing to replay."""
        self._needs_checkpoint = True
        self._commit_progress([])

    def _track_entry(
        self, fields: LogFields, position: int, counts: Counter[str], should_shed: bool = False
    ) -> list[SiteTracks]:
        frames = decode_logged_frames(fields[b"links"], fields[b"batch"])
        start_s = time.thread_time()
        if should_shed or not self._state.has_tracker:
            counts["shed" if self._state.has_tracker else "uncalibrated"] += len(frames)
            self._needs_checkpoint = True
            return []
        batch = self._state.track_frames(frames, position)
        batch.start_frame = int(fields[b"start"])
        counts["failed" if batch.problem else "tracked"] += len(frames)
        self._is_dirty = True
        self._needs_checkpoint |= bool(batch.problem)
        self._replay_cpu_s += time.thread_time() - start_s
        return [batch]

    def _build_output_commands(self, batches: list[SiteTracks]) -> list[Command]:
        nonempty_batches = [batch for batch in batches if batch.moments or batch.events or batch.problem]
        commands = [self._networks.tracks.build_append_command(batch.SerializeToString()) for batch in nonempty_batches]
        latest_batch = next((batch for batch in reversed(nonempty_batches) if batch.moments or batch.problem), None)
        if latest_batch is not None:
            latest_batch.start_frame += max(len(latest_batch.moments) - 1, 0)
            del latest_batch.moments[:-1], latest_batch.events[:]
            for moment in latest_batch.moments:
                moment.ClearField("probability")
            self.latest_batch = latest_batch
            commands.append(("HSET", self._progress_key, "latest", latest_batch.SerializeToString()))
        return commands

    def _commit_progress(self, commands: list[Command]) -> bool:
        """Write `commands`, the log position and, if due, a checkpoint. Return False if the lease was lost."""
        progress: Command = "HSET", self._progress_key, "done", self.position
        if (
            self._needs_checkpoint
            or time.monotonic() - self._last_checkpoint_s > _CHECKPOINT_INTERVAL_S
            or self._replay_cpu_s > max(_MIN_REPLAY_CPU_S, _REPLAY_TO_CHECKPOINT_CPU_RATIO * self._checkpoint_cpu_s)
        ):
            progress += "checkpoint", self.position
            if self._is_dirty:
                start_s = time.thread_time()
                commands.append(("SET", self._checkpoint_key, self._state.to_bytes()))
                self._checkpoint_cpu_s = time.thread_time() - start_s
            self._last_checkpoint_s = time.monotonic()
            self._replay_cpu_s = 0.0
            self._is_dirty = False
            self._needs_checkpoint = False
        return self._lease_manager.write(self._lease, [*commands, progress])


class TrackerWorker:
    """Reads the log of each site that this replica leases, and commits the resulting tracks."""

    def __init__(
        self,
        networks: NetworkStore,
        trackers: TrackerCache,
        lease_manager: LeaseManager,
        max_lag_s: float,
        stop_event: threading.Event,
    ) -> None:
        self._networks = networks
        self._trackers = trackers
        self._lease_manager = lease_manager
        self._max_lag_s = max_lag_s
        self._stop_event = stop_event
        self._sites: dict[Lease, OwnedSite] = {}
        self._retry_times_s: dict[Lease, float] = {}  # monotonic retry time of each failed site
        PEOPLE.set_function(lambda: sum(len(moment.people) for moment in self._get_latest_moments()))
        DEAD_NODES.set_function(lambda: sum(len(moment.dead_nodes) for moment in self._get_latest_moments()))

    def run(self) -> None:
        """Track until `stop_event` is set. Then checkpoint every site, and release the leases."""
        while not self._stop_event.is_set():
            try:
                start_s = time.monotonic()
                is_reconciled = self._reconcile_leases()
                if self._poll_sites(may_block=is_reconciled) and is_reconciled:
                    self._stop_event.wait(start_s + _MIN_POLL_INTERVAL_S - time.monotonic())
            except redis.RedisError:  # reported by the replica's health check
                self._sites = {}
                self._stop_event.wait(_REDIS_RETRY_DELAY_S)
        with suppress(redis.RedisError):
            for site in self._sites.values():
                site.save_checkpoint()
            self._lease_manager.release_all()

    def warm_up(self) -> None:
        """Import and compile the tracking code once any site has a tracker, so that a later takeover is fast."""
        while not self._stop_event.wait(_WARM_UP_POLL_INTERVAL_S):
            with suppress(redis.RedisError):
                for name in self._networks.list_names():
                    with suppress(StatusError, InputError, UnavailableError):
                        return warm_up_tracker(self._trackers.get(TRACKERS.find_version(self._networks.read(name))))
        return None

    def _reconcile_leases(self) -> bool:
        """Release surplus leases and restore newly leased sites. Return False if some remain for the next iteration."""
        owned_leases, surplus_leases = self._lease_manager.poll_leases()
        for lease in surplus_leases:
            if lease in self._sites:
                self._sites[lease].save_checkpoint()
            self._lease_manager.release(lease)
        self._sites = {lease: self._sites[lease] for lease in owned_leases if lease in self._sites}
        now_s = time.monotonic()
        self._retry_times_s = {
            lease: retry_time_s for lease, retry_time_s in self._retry_times_s.items() if retry_time_s > now_s
        }
        for lease in owned_leases:
            if lease not in self._sites and lease not in self._retry_times_s:
                if time.monotonic() - now_s > _TAKEOVER_BUDGET_S:
                    return False
                with self._isolate_failures(lease):
                    self._sites[lease] = OwnedSite(
                        self._networks, self._trackers, self._lease_manager, lease, self._max_lag_s
                    )
        return True

    def _poll_sites(self, may_block: bool) -> bool:
        """Process one page of each site's log. Return whether no site has a backlog."""
        if not self._sites:
            self._stop_event.wait(_BLOCK_MS / 1000)
            return True
        store = self._networks.store
        lease_by_key = {site.log_key: lease for lease, site in self._sites.items()}
        positions = {site.log_key: site.position for site in self._sites.values()}
        streams = store.xread(positions, _PAGE_ENTRIES, _BLOCK_MS if may_block else None)
        now_ms = get_redis_time_ms(store) if streams else 0
        for key, entries in streams:
            self._lease_manager.poll_leases()
            lease = lease_by_key[key.decode()]
            with self._isolate_failures(lease):
                if not self._sites[lease].process_entries(entries, now_ms):
                    del self._sites[lease]
        return all(len(entries) < _PAGE_ENTRIES for _, entries in streams)

    @contextmanager
    def _isolate_failures(self, lease: Lease) -> Iterator[None]:
        """Log a site's exception and schedule a retry, so that the other sites continue. RedisError propagates."""
        try:
            yield
        except redis.RedisError:
            raise
        except Exception:
            log.exception("site failed", site=lease.resource)
            self._sites.pop(lease, None)
            self._retry_times_s[lease] = time.monotonic() + _SITE_RETRY_DELAY_S

    def _get_latest_moments(self) -> list[MomentMessage]:
        return [moment for site in self._sites.copy().values() for moment in site.latest_batch.moments]
