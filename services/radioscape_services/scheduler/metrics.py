"""The scheduler's metrics. No label names a receiver or a signal."""

import collections
from collections.abc import Iterator

import redis
from prometheus_client import Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from radioscape.v1 import scheduler_pb2 as api
from radioscape_services.runtime.interceptors import StatusError
from radioscape_services.runtime.telemetry import SECONDS_BUCKETS
from radioscape_services.scheduler.store import ScheduleStore, format_health_label

ORDERS_ISSUED = Counter("radioscape_orders", "Orders issued by this replica.", ["action"])
FAILURES = Counter("radioscape_receiver_failures", "Times that a receiver was taken out of service.", ["cause"])
LATENCY = Histogram(
    "radioscape_order_latency_seconds", "Time from a stored sighting to its stored order.", buckets=SECONDS_BUCKETS
)
_FAULT_STATES = (api.RECEIVER_HEALTH_FAILED, api.RECEIVER_HEALTH_UNACKNOWLEDGED, api.RECEIVER_HEALTH_SILENT)


class ScheduleCollector(Collector):
    """Reads the schedule from Redis at each scrape, so that replicas agree and a stalled leader appears as stale."""

    def __init__(self, schedules: ScheduleStore) -> None:
        self._schedules = schedules
        for action in ("wake", "sleep"):
            ORDERS_ISSUED.labels(action)
        for fault in _FAULT_STATES:
            FAILURES.labels(format_health_label(fault))

    def describe(self) -> list[Metric]:
        return []  # otherwise registration would call `collect` and block on Redis

    def collect(self) -> Iterator[Metric]:
        try:
            schedule = self._schedules.get_schedule()
        except (redis.RedisError, StatusError):  # the health check reports the former; the latter means no fleet is set
            return
        ledger = schedule.ledger
        for metric_type, name, description, value in (
            (GaugeMetricFamily, "schedule_age_seconds", "Time since a leader's last write.", schedule.age_s),
            (GaugeMetricFamily, "energy_saving_ratio", "Cumulative fraction of energy saved.", ledger.saving),
            (GaugeMetricFamily, "energy_simulated", "1 if the ledger includes simulated sightings.", ledger.simulated),
            (CounterMetricFamily, "signal_seconds", "Time for which signals were present.", ledger.signal_s),
            (CounterMetricFamily, "signal_missed_seconds", "Signal time with no receiver ready.", ledger.missed_s),
        ):
            yield metric_type(f"radioscape_{name}", description, value)
        if schedule.HasField("perception_age_s"):
            description = "Time since the last observation by a live sensor."
            yield GaugeMetricFamily("radioscape_perception_age_seconds", description, schedule.perception_age_s)
        energy = CounterMetricFamily("radioscape_energy_joules", "Energy from the fleet's ratings.", labels=["plan"])
        power = GaugeMetricFamily("radioscape_power_watts", "Power from the fleet's ratings.", labels=["plan"])
        for plan, joules, power_w in (
            ("scheduled", ledger.joules, ledger.power_w),
            ("always_on", ledger.always_on_joules, ledger.always_on_w),
        ):
            energy.add_metric([plan], joules)
            power.add_metric([plan], power_w)
        receivers = GaugeMetricFamily("radioscape_receivers", "Receivers in each state.", labels=["state"])
        counts = collections.Counter(map(_get_state_label, schedule.receivers))
        for state in ("awake", "standby", *map(format_health_label, _FAULT_STATES)):
            receivers.add_metric([state], counts[state])
        yield from (energy, power, receivers)


def _get_state_label(receiver: api.ReceiverStatus) -> str:
    if receiver.health in _FAULT_STATES:
        return format_health_label(receiver.health)
    return "awake" if receiver.order.awake else "standby"
