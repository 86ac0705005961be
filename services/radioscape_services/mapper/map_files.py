"""Loading and describing map files, and each replica's cache of loaded maps."""

import hashlib
import math
import threading
import time
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import redis
from prometheus_client import Gauge

from radioscape.errors import InputError, UnavailableError
from radioscape.radiomap.survey import Scans
from radioscape.rpc.radiomap import check_names, encode_accuracy, encode_map_layout
from radioscape.v1.radiomap_pb2 import MapLayout, MapVersion
from radioscape_services.runtime.interceptors import StatusError
from radioscape_services.storage.sites import MapVersionStore, SiteStore, find_map

if TYPE_CHECKING:
    from radioscape.radiomap.maps import RadioMap

_OUTAGE_BACKOFF_S = 1.0  # after a Redis failure, cached maps are served without querying Redis for this long
_MAX_CACHED_MAPS = 1024

LOADED_BYTES = Gauge("radioscape_loaded_map_bytes", "Total file size of the maps in this replica's memory.")


@dataclass(frozen=True)
class MapFile:
    content: bytes
    metadata: MapVersion  # without `site`, `version` and `create_time`
    layout: MapLayout
    warnings: tuple[str, ...] = ()  # from the build


def load_map(content: bytes) -> "RadioMap":
    """Load a map and warm it up, since the first `locate` compiles its kernels or loads them from the cache."""
    from radioscape.radiomap.maps import RadioMap  # slow to import

    radio_map = RadioMap.from_bytes(content)
    names = radio_map.transmitters[:3]
    radio_map.locate(Scans.from_dense(names, np.full((1, len(names)), -60.0)))
    return radio_map


def describe_map(content: bytes, radio_map: "RadioMap") -> MapFile:
    """Return `content` with the metadata and layout of `radio_map`, which was loaded from it."""
    check_names(radio_map.transmitters, radio_map.zones)
    survey = radio_map.survey
    metadata = MapVersion(
        sha256=hashlib.sha256(content).hexdigest(),
        size_bytes=len(content),
        method=radio_map.method[:64],
        accuracy=encode_accuracy(radio_map.accuracy),
        scan_count=len(survey),
        transmitter_count=len(radio_map.transmitters),
        simulated=survey.simulated,
    )
    return MapFile(content, metadata, encode_map_layout(radio_map))


class LoadedMap(NamedTuple):
    version: int
    radio_map: "RadioMap"


class MapCache:
    """A thread-safe LRU cache of loaded maps, keyed by the SHA-256 of their files."""

    def __init__(self, sites: SiteStore, versions: MapVersionStore, max_bytes: int) -> None:
        self._sites = sites
        self._versions = versions
        self._max_bytes = max_bytes
        self._maps: OrderedDict[str, tuple[int, RadioMap]] = OrderedDict()
        self._last_active: dict[str, MapVersion] = {}  # by site, only while in `_maps`
        self._loading_digests: set[str] = set()
        self._condition = threading.Condition()
        self._last_failure_s = -math.inf

    def get(self, site: str, version: int = 0) -> LoadedMap:
        """Return a map of `site`; `version` 0 is the active one. Each call queries Redis, so changes apply at once.

        The last active map is the fallback during a Redis outage, and while another call loads its replacement.
        """
        fallback_map = None if version else self._get_last_active(site)
        if fallback_map and time.monotonic() - self._last_failure_s < _OUTAGE_BACKOFF_S:
            return fallback_map
        try:
            metadata = find_map(self._sites.read(site), version)
            if fallback_map and metadata.sha256 in self._loading_digests:
                return fallback_map
            radio_map = self.load(metadata)
        except (redis.ConnectionError, redis.TimeoutError):
            self._last_failure_s = time.monotonic()
            if fallback_map:
                return fallback_map
            raise
        except StatusError:
            if not version:
                with self._condition:
                    self._last_active.pop(site, None)
            raise
        if metadata.active:
            with self._condition:
                self._last_active[site] = metadata
        return LoadedMap(metadata.version, radio_map)

    def load(self, metadata: MapVersion, content: bytes | None = None) -> "RadioMap":
        with self._condition:
            self._condition.wait_for(lambda: metadata.sha256 not in self._loading_digests)
            if metadata.sha256 in self._maps:
                self._maps.move_to_end(metadata.sha256)
                return self._maps[metadata.sha256][1]
            self._loading_digests.add(metadata.sha256)
        try:
            radio_map = load_map(content or self._versions.read_content(metadata))
            self.put(metadata, radio_map)
            return radio_map
        finally:
            with self._condition:
                self._loading_digests.remove(metadata.sha256)
                self._condition.notify_all()

    def put(self, metadata: MapVersion, radio_map: "RadioMap") -> None:
        with self._condition:
            self._maps[metadata.sha256] = metadata.size_bytes, radio_map
            while len(self._maps) > 1 and (
                self._compute_size_bytes() > self._max_bytes or len(self._maps) > _MAX_CACHED_MAPS
            ):
                self._maps.popitem(last=False)
            self._last_active = {
                site: version for site, version in self._last_active.items() if version.sha256 in self._maps
            }
            LOADED_BYTES.set(self._compute_size_bytes())

    def preload_active_maps(self, stop_event: threading.Event) -> None:
        """Load as many active maps as fit in the cache, so that the first calls after a restart do not wait."""
        with suppress(redis.RedisError):
            for name in self._sites.list_names():
                with suppress(StatusError, InputError, UnavailableError):  # a call that needs the map reports the error
                    size_bytes = find_map(self._sites.read(name)).size_bytes
                    with self._condition:
                        has_capacity = self._compute_size_bytes() + size_bytes <= self._max_bytes
                    if has_capacity and not stop_event.is_set():
                        self.get(name)

    def _get_last_active(self, site: str) -> LoadedMap | None:
        with self._condition:
            metadata = self._last_active.get(site)
            return (
                LoadedMap(metadata.version, self._maps[metadata.sha256][1])
                if metadata and metadata.sha256 in self._maps
                else None
            )

    def _compute_size_bytes(self) -> int:
        return sum(size_bytes for size_bytes, _ in self._maps.values())
