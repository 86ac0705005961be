"""Localization of emitters from the sightings of a site's spectrum sensors, by the replica that owns the site."""

import threading
from contextlib import suppress

import numpy as np
import redis
from prometheus_client import Counter, Gauge, Histogram

from radioscape.errors import InputError, UnavailableError
from radioscape.radiomap.sensing.association import RETENTION_S
from radioscape.radiomap.sensing.emitters import SensorSite
from radioscape.rpc.common import check_name
from radioscape.rpc.radiomap import encode_fixes
from radioscape.rpc.sensors import decode_observation_window, decode_sensors, encode_sensors
from radioscape.v1.mapper_pb2 import SetSensorsRequest
from radioscape.v1.radiomap_pb2 import Emitter, Site, SiteFixes
from radioscape.v1.spectrum_pb2 import Sightings
from radioscape_services.mapper.map_files import LoadedMap, MapCache
from radioscape_services.runtime.interceptors import StatusError
from radioscape_services.runtime.leases import Lease, LeaseManager
from radioscape_services.runtime.result_streams import ResultStream
from radioscape_services.runtime.store import Redis, get_redis_time_ms, parse_entry_id
from radioscape_services.runtime.telemetry import SECONDS_BUCKETS, log
from radioscape_services.storage.sites import SiteStore

_FIX_INTERVAL_S = 1.0  # each emitter gets at most one fix per interval
_LEASE_POLL_INTERVAL_S = 0.2
_BATCH_DELAY_S = 0.05  # applied after a page of fewer than `_MIN_BATCH_ENTRIES`
_MIN_BATCH_ENTRIES = 32

EMITTER_BURSTS = Counter("radioscape_emitter_bursts", "Bursts of positioned sensors, received and matched.", ["stage"])
EMITTER_FIXES = Counter("radioscape_emitter_fixes", "Emitter fixes published.", ["method"])
TRACKED_EMITTERS = Gauge("radioscape_emitters", "Emitters tracked at this replica's sites.")
BACKLOG_SKIPS = Counter("radioscape_emitter_skips", "Times that the mapper skipped a backlog of sightings.")
LOCATE_SECONDS = Histogram("radioscape_emitter_seconds", "Time to locate one site's emitters.", buckets=SECONDS_BUCKETS)


class SiteEmitters:
    """The conversion of one site's sightings to emitter fixes."""

    def __init__(self, site: Site, map_cache: MapCache) -> None:
        self.sensor_messages = list(site.sensors)
        self._site_name = site.name
        self._map_cache = map_cache
        self.localizer = SensorSite(decode_sensors(site.sensors))
        self._sensor_indices = {name: index for index, name in enumerate(self.localizer.sensors.names)}

    def add_sightings(self, sightings: Sightings, arrival_s: float) -> None:
        """Buffer the bursts of `sightings`. Without `center_hz` they cannot be matched, so they are ignored."""
        sensor_index = self._sensor_indices.get(sightings.source.sensor)
        if sensor_index is not None and sightings.center_hz and not sightings.gap:
            self.localizer.buffer.add(decode_observation_window(sensor_index, sightings), arrival_s)
            EMITTER_BURSTS.labels("heard").inc(len(sightings.bursts))

    def compute_fixes(self, now_s: float) -> SiteFixes | None:
        if not (emitters := self.localizer.poll_emitters(now_s)):
            return None
        loaded_map = self._find_usable_map()
        scans = self.localizer.build_scans(emitters)
        try:
            estimates = loaded_map.radio_map.locate(scans) if loaded_map else self.localizer.locate(emitters)
        except InputError as error:
            return SiteFixes(site=self._site_name, problem=f"check the sensors' gain_offset_db: {error}")
        fixes = encode_fixes(scans, estimates, loaded_map.radio_map.survey.origin if loaded_map else None)
        for fix, emitter in zip(fixes, emitters, strict=True):
            fix.emitter.CopyFrom(Emitter(technology=emitter.technology, center_hz=emitter.center_hz))
            fix.emitter.burst_count = emitter.burst_count
            fix.emitter.sensor_count = np.isfinite(emitter.power_dbfs).sum()
            EMITTER_BURSTS.labels("matched").inc(emitter.burst_count)
        is_simulated = self.localizer.buffer.simulated or bool(loaded_map and loaded_map.radio_map.survey.simulated)
        return SiteFixes(
            site=self._site_name, version=loaded_map.version if loaded_map else 0, fixes=fixes, simulated=is_simulated
        )

    def _find_usable_map(self) -> LoadedMap | None:
        with suppress(StatusError, InputError, UnavailableError):  # the site has no map, or it cannot be loaded
            loaded_map = self._map_cache.get(self._site_name)
            if self.localizer.is_mapped_by(loaded_map.radio_map):
                return loaded_map
        return None


class EmitterWorker:
    """The task that locates emitters at all owned sites. It has no checkpoint: a new owner starts at new sightings."""

    def __init__(
        self,
        sites: SiteStore,
        sightings: ResultStream,
        map_cache: MapCache,
        lease_manager: LeaseManager,
        stop_event: threading.Event,
    ) -> None:
        self._sites = sites
        self._sightings = sightings
        self._map_cache = map_cache
        self._lease_manager = lease_manager
        self._stop_event = stop_event
        self._owned_sites: dict[Lease, SiteEmitters] = {}
        TRACKED_EMITTERS.set_function(
            lambda: sum(len(site.localizer.registry) for site in self._owned_sites.copy().values())
        )

    def run(self) -> None:
        while not self._stop_event.wait(_LEASE_POLL_INTERVAL_S):
            with suppress(redis.RedisError):  # the replica's health check reports the outage
                if self._refresh_owned_sites():
                    self._consume_sightings()
        with suppress(redis.RedisError):
            self._lease_manager.release_all()

    def _refresh_owned_sites(self) -> bool:
        """Update the owned sites, resetting any whose sensors changed. Return whether any site is owned."""
        retained_leases, surplus_leases = self._lease_manager.poll_leases()
        owned_sites = {}
        for lease in surplus_leases:
            self._lease_manager.release(lease)
        for lease in retained_leases:
            with suppress(StatusError):  # the site was deleted concurrently
                site = self._sites.read(lease.resource)
                if site.sensors:
                    previous = self._owned_sites.get(lease)
                    has_same_sensors = previous is not None and previous.sensor_messages == list(site.sensors)
                    owned_sites[lease] = (
                        previous if previous and has_same_sensors else SiteEmitters(site, self._map_cache)
                    )
        self._owned_sites = owned_sites
        return bool(owned_sites)

    def _consume_sightings(self) -> None:
        """Process new sightings in stream time, so that a lagging mapper still waits for every sensor."""
        last_fix_s = 0.0
        for page in self._sightings.tail(""):
            redis_time_s = get_redis_time_ms(self._sites.store) / 1000
            stream_time_s = redis_time_s
            for token, fields in page.entries:
                sightings = Sightings.FromString(fields[b"payload"])
                stream_time_s = parse_entry_id(token) / 1000
                for site in self._owned_sites.values():
                    site.add_sightings(sightings, stream_time_s)
            if redis_time_s - stream_time_s > RETENTION_S:
                return BACKLOG_SKIPS.inc()
            if abs(stream_time_s - last_fix_s) >= _FIX_INTERVAL_S:  # absolute, since Redis's clock may step backward
                last_fix_s = stream_time_s
                if not self._refresh_owned_sites():
                    break
                for lease in list(self._owned_sites):
                    self._publish_fixes(lease, stream_time_s)
            if self._stop_event.wait(_BATCH_DELAY_S if len(page.entries) < _MIN_BATCH_ENTRIES else 0):
                break
        return None

    def _publish_fixes(self, lease: Lease, now_s: float) -> None:
        self._lease_manager.poll_leases()
        try:
            with LOCATE_SECONDS.time():
                batch = self._owned_sites[lease].compute_fixes(now_s)
        except redis.RedisError:
            raise
        except Exception:  # an error at one site must not stop the others
            log.exception("site failed", site=lease.resource)
            del self._owned_sites[lease]
            return
        if batch and self._lease_manager.write(
            lease, [self._sites.fixes.build_append_command(batch.SerializeToString())]
        ):
            EMITTER_FIXES.labels("map" if batch.version else "path_loss").inc(len(batch.fixes))


def store_sensors(sites: SiteStore, request: SetSensorsRequest) -> None:
    """Validate the sensor positions of `request`, and replace those of its site."""
    for sensor in request.sensors:
        check_name("a sensor's name", sensor.name)
    sensor_messages = encode_sensors(decode_sensors(request.sensors)) if request.sensors else []

    def replace_sensors(site: Site, transaction: Redis) -> bytes:
        del site.sensors[:]
        site.sensors.extend(sensor_messages)
        return b""

    sites.update(request.site, request.request_id, replace_sensors, may_create=bool(sensor_messages))
