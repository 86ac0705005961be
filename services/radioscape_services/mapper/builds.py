"""The stored state of map builds, and the worker that runs each queued build in a child process."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection

import redis
from google.protobuf.message import DecodeError
from prometheus_client import Counter, Gauge, Histogram

from radioscape.errors import UnavailableError
from radioscape.v1.radiomap_pb2 import (
    BUILD_STATE_BAD_INPUT,
    BUILD_STATE_FAILED,
    BUILD_STATE_QUEUED,
    BUILD_STATE_RUNNING,
    BUILD_STATE_SUCCEEDED,
    Build,
    BuildState,
    MapLayout,
    Site,
)
from radioscape_services.mapper.map_files import MapCache, MapFile
from radioscape_services.runtime.children import start_child_process
from radioscape_services.runtime.interceptors import Code, StatusError, build_precondition_error
from radioscape_services.runtime.queues import HandlerResult, send_heartbeat
from radioscape_services.runtime.store import Redis
from radioscape_services.runtime.telemetry import log
from radioscape_services.storage.sites import MapVersionStore, SiteStore, format_site_key, list_unfinished_builds
from radioscape_services.storage.surveys import (
    BuildInput,
    SiteSurveys,
    migrate_site,
    queue_build,
    read_files,
    update_site,
)

_PROGRESS_TTL_S = 5  # if its mapper reports no progress for this long, a build appears as queued again
_POLL_INTERVAL_S = 0.2
_MAX_ERROR_LENGTH = 1000
_BuildResult = Build | MapFile  # a failed build, or the built map

FINISHED_BUILDS = Counter("radioscape_builds", "Finished builds.", ["state"])
RUNNING_BUILDS = Gauge("radioscape_running_builds", "Builds in progress on this replica.")
BUILD_SECONDS = Histogram("radioscape_build_seconds", "Build duration.", buckets=(1, 3, 10, 30, 60, 180, 600, 1800))


class StaleInputError(Exception):
    """The site's active map changed during a build, so the build must run again on that map's survey."""


class BuildStore:
    """The builds of all sites. A record says QUEUED until the end; progress has a separate key, to avoid conflicts."""

    def __init__(self, sites: SiteStore, versions: MapVersionStore) -> None:
        self._sites = sites
        self._versions = versions

    def enqueue(self, site_name: str, method: str, request_id: str) -> Build:
        def add_build(site: Site, transaction: Redis) -> bytes:
            if not (site.survey.scan_count or list_unfinished_builds(site)):
                raise build_precondition_error(f"the site {site_name} has no survey")
            return queue_build(self._sites, site, transaction, method).SerializeToString()

        return Build.FromString(update_site(self._sites, site_name, request_id, add_build))

    def is_next(self, build: Build) -> bool:
        """Return whether `build` is its site's oldest unfinished build."""
        return [oldest_build.id for oldest_build in list_unfinished_builds(self._sites.read(build.site))[:1]] == [
            build.id
        ]

    def read_input(self, build: Build) -> tuple[BuildInput, list[bytes]]:
        """Return the input of `build` and its files. Raise `SiteChangedError` if the site changes concurrently."""
        migrate_site(self._sites, build.site)
        build_input = SiteSurveys.load(self._sites.store, self._sites.read(build.site)).select_build_input(build.id)
        return build_input, read_files(self._sites.store, build.site, build_input.manifest)

    def read_site(self, site_name: str) -> Site:
        """Return the site's record, with the current progress merged into its builds."""
        site = self._sites.read(site_name)
        for build in site.builds:
            if build.state == BUILD_STATE_QUEUED and (progress := self._sites.store.get(_format_progress_key(build))):
                build.MergeFromString(progress)
        return site

    def read_build(self, build: Build) -> Build:
        """Return the current state of `build`. Raise NOT_FOUND if its site has been deleted."""
        return _find_build(self.read_site(build.site), build)

    def report_progress(self, build: Build, progress: Build) -> None:
        self._sites.store.set(_format_progress_key(build), progress.SerializeToString(), ex=_PROGRESS_TTL_S)

    def record_success(self, build: Build, build_input: BuildInput, map_file: MapFile) -> None:
        """Store and activate the map together with its survey, or raise `StaleInputError`."""

        def store_map(site: Site, stored_build: Build, surveys: SiteSurveys, transaction: Redis) -> None:
            if not surveys.is_current(build_input):
                raise StaleInputError
            surveys.commit_build(build_input, map_file.metadata.sha256)
            stored_build.map.CopyFrom(self._versions.add(site, transaction, map_file))
            stored_build.state = BUILD_STATE_SUCCEEDED
            stored_build.share_done = 1
            stored_build.warnings.extend(map_file.warnings)

        self._finish(build, store_map)

    def record_failure(
        self, build: Build, state: BuildState.ValueType, error_message: str, unusable_input: BuildInput | None = None
    ) -> None:
        """Fail `build` and undo its survey change. `unusable_input` is an input that no method can build from."""

        def mark_failed(site: Site, stored_build: Build, surveys: SiteSurveys, transaction: Redis) -> None:
            stored_build.state = state
            stored_build.error = error_message[:_MAX_ERROR_LENGTH]
            if scan_count := surveys.abort_build(build.id, unusable_input):
                stored_build.survey_discarded = True
                stored_build.error += (
                    f"; the new survey (scan count {scan_count:,}) was not kept, and the site is unchanged"
                )

        self._finish(build, mark_failed)

    def _finish(self, build: Build, apply_result: Callable[[Site, Build, SiteSurveys, Redis], None]) -> None:
        """Finish `build` and queue the site's next build. If two mappers ran it, only the first call takes effect."""

        def finish_build(site: Site, transaction: Redis) -> bytes:
            stored_build = _find_build(site, build)
            if stored_build.state != BUILD_STATE_QUEUED:
                return b""
            surveys = SiteSurveys.load(self._sites.store, site)
            stored_build.stage = ""
            apply_result(site, stored_build, surveys, transaction)
            surveys.save(transaction)
            for next_build in list_unfinished_builds(site)[:1]:
                self._sites.builds.put_in_transaction(transaction, next_build.SerializeToString())
            return stored_build.SerializeToString()

        if serialized_build := update_site(self._sites, build.site, "", finish_build):
            finished_build = Build.FromString(serialized_build)
            state = BuildState.Name(finished_build.state).removeprefix("BUILD_STATE_").lower()
            FINISHED_BUILDS.labels(state).inc()
            log.info("build ended", site=build.site, build=build.id, state=state, error=finished_build.error)


def _find_build(site: Site, build: Build) -> Build:
    for stored_build in site.builds:
        if stored_build.id == build.id:
            return stored_build
    raise StatusError(Code.NOT_FOUND, f"the site {site.name} no longer has the build {build.id}")


def _format_progress_key(build: Build) -> str:
    return format_site_key(build.site, "build", build.id)


class BuildWorker:
    """The handler of the build queue. It is not thread-safe."""

    def __init__(
        self, builds: BuildStore, map_cache: MapCache, stall_timeout_s: float, stop_event: threading.Event
    ) -> None:
        self._builds = builds
        self._map_cache = map_cache
        self._stall_timeout_s = stall_timeout_s
        self._stop_event = stop_event
        # Retained through an outage of Redis, so that the map is not built again.
        self._unstored_results: dict[str, tuple[BuildInput, _BuildResult]] = {}

    def handle_message(self, payload: bytes) -> HandlerResult:
        build = Build.FromString(payload)
        with suppress(StatusError):  # its site has been deleted
            while self._builds.is_next(build):
                with suppress(StaleInputError):
                    if output := self._unstored_results.get(build.id) or self._run_build(build):
                        self._unstored_results = {build.id: output}
                        self._store_result(build, *output)
                self._unstored_results = {}
                send_heartbeat()
        self._unstored_results = {}
        return HandlerResult([], lambda: None)

    def handle_dead_letter(self, payload: bytes, reason: str) -> None:
        with suppress(StatusError, DecodeError):
            self._builds.record_failure(Build.FromString(payload), BUILD_STATE_FAILED, reason)

    def _store_result(self, build: Build, build_input: BuildInput, result: _BuildResult) -> None:
        if isinstance(result, Build):
            return self._builds.record_failure(
                build, result.state, result.error, build_input if result.survey_discarded else None
            )
        self._map_cache.load(result.metadata, result.content)  # before activation, so that no call waits for it
        try:
            self._builds.record_success(build, build_input, result)
        except StatusError as error:  # the map exceeds a storage quota
            self._builds.record_failure(build, BUILD_STATE_FAILED, str(error))

    def _run_build(self, build: Build) -> tuple[BuildInput, _BuildResult] | None:
        build_input, files = self._builds.read_input(build)
        if len(build_input.manifest.coordinates) != 1:  # an earlier build failed, or another map was activated
            reason = "mixes kinds of coordinates" if files else "is empty"
            return build_input, Build(state=BUILD_STATE_BAD_INPUT, error=f"the survey of {build.site} {reason}")
        child = start_child_process(f"{__package__}.build_process", files, build.method)
        with RUNNING_BUILDS.track_inprogress(), BUILD_SECONDS.time(), child as pipe:
            files.clear()
            result = self._monitor_build(build, pipe)
        return (build_input, result) if result else None

    def _monitor_build(self, build: Build, pipe: Connection) -> _BuildResult | None:
        """Report the child's progress until it ends. Return its result, or None if `build` is no longer current."""
        status = Build(state=BUILD_STATE_RUNNING, stage="starting")
        last_message_s = time.monotonic()
        next_report_s = 0.0
        while status.state == BUILD_STATE_RUNNING:
            if self._stop_event.is_set():
                raise UnavailableError("this replica is shutting down")
            if time.monotonic() - last_message_s > self._stall_timeout_s:
                return Build(state=BUILD_STATE_FAILED, error=f"no progress for {self._stall_timeout_s:g} s")
            if time.monotonic() >= next_report_s:
                with suppress(redis.RedisError):  # a build continues through a Redis outage
                    if not self._builds.is_next(build):
                        return None
                    self._builds.report_progress(build, status)
                send_heartbeat()
                next_report_s = time.monotonic() + _POLL_INTERVAL_S
            if pipe.poll(_POLL_INTERVAL_S):
                status = Build.FromString(pipe.recv_bytes())
                last_message_s = time.monotonic()
        if status.state != BUILD_STATE_SUCCEEDED:
            return status
        return MapFile(pipe.recv_bytes(), status.map, MapLayout.FromString(pipe.recv_bytes()), tuple(status.warnings))
