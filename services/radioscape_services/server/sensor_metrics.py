"""Metrics of radios and sensor networks: counts by state, and the sensors that are lost."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import product

from prometheus_client import REGISTRY, Gauge
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from radioscape.v1.platform_pb2 import Sensor
from radioscape.v1.tracking_pb2 import SiteActivity
from radioscape_services.runtime.telemetry import get_origin_labels
from radioscape_services.storage.networks import NetworkStore
from radioscape_services.storage.spectrum import SENSOR_TTL_S, SpectrumStore

SENSORS = Gauge("radioscape_sensors", "Senders active in the last day.", ["kind", "state", "source", "data"])
_IDLE_TIMEOUT_S = 30
_ORIGIN_LABELS = [
    get_origin_labels(is_live, is_simulated) for is_live in (True, False) for is_simulated in (True, False)
]


def count_sensors(radios: Iterable[Sensor], networks: Iterable[SiteActivity]) -> None:
    senders = [("radio", radio.silent_s, radio.source.live, radio.source.simulated) for radio in radios]
    senders += [("network", site.silent_s, site.live, site.simulated) for site in networks if site.frame_count]
    counts = Counter(
        (kind, "silent" if idle_s > _IDLE_TIMEOUT_S else "sending", *get_origin_labels(is_live, is_simulated))
        for kind, idle_s, is_live, is_simulated in senders
        if idle_s < SENSOR_TTL_S
    )
    for kind, state, origin_labels in product(("radio", "network"), ("sending", "silent"), _ORIGIN_LABELS):
        labels = kind, state, *origin_labels
        SENSORS.labels(*labels).set(counts[labels])


class LostSensors(Collector):
    """One series for each live sensor that stopped sending without closing its stream.

    `Settings.max_sensors` and `Settings.max_sites` bound the series count.
    """

    def __init__(self) -> None:
        self._label_values: list[tuple[str, str, str]] = []

    def update(
        self, radios: Iterable[Sensor], sites: Iterable[SiteActivity], spectrum: SpectrumStore, networks: NetworkStore
    ) -> None:
        """Replace all series in one assignment, so that a concurrent scrape misses none."""
        idle_sources = [radio.source for radio in radios if radio.source.live and radio.silent_s > _IDLE_TIMEOUT_S]
        idle_sites = [site for site in sites if site.live and _IDLE_TIMEOUT_S < site.silent_s < SENSOR_TTL_S]
        lost_sensors = [
            ("radio", source.sensor, source.simulated)
            for source, has_ended in zip(idle_sources, spectrum.get_ended_flags(idle_sources), strict=True)
            if not has_ended
        ]
        lost_sensors += [
            ("network", site.site, site.simulated)
            for site, has_ended in zip(idle_sites, networks.get_ended_flags(idle_sites), strict=True)
            if not has_ended
        ]
        self._label_values = [
            (kind, name, get_origin_labels(True, is_simulated)[1]) for kind, name, is_simulated in lost_sensors
        ]

    def collect(self) -> Iterator[Metric]:
        description = "1 for a live sensor that stopped sending without closing its stream."
        family = GaugeMetricFamily("radioscape_sensor_lost", description, labels=["kind", "sensor", "data"])
        for values in self._label_values:
            family.add_metric(values, 1)
        yield family


LOST_SENSORS = LostSensors()
REGISTRY.register(LOST_SENSORS)
