"""The schedule's storage in Redis, and receiver health monitoring.

RPC handlers write the fleet, the overrides and the agents' reports. Only the leader writes the other keys.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from google.protobuf.message import Message

from radioscape.rpc.scheduling import decode_time_s, encode_time_s
from radioscape.v1 import scheduler_pb2 as api
from radioscape_services.runtime.interceptors import Code, StatusError, build_precondition_error
from radioscape_services.runtime.leases import LeaseTable
from radioscape_services.runtime.result_streams import ResultStream
from radioscape_services.runtime.settings import Settings
from radioscape_services.runtime.store import Redis, get_redis_time_ms, update_idempotently
from radioscape_services.storage import spectrum

PREFIX = "{radioscape:schedule}:"
FLEET, STATE, SUMMARY = (PREFIX + suffix for suffix in ("fleet", "state", "summary"))
CHANGES = PREFIX + "changes"  # the `count` of changes to fleet and overrides, and `first_s` and `written_s`
NAMES = PREFIX + "names"
ORDERS, OVERRIDES, REPORTS = (PREFIX + suffix for suffix in ("current", "overrides", "reports"))  # hashes, by receiver
# A stream in the same hash slot as the sightings, so that one XREAD can wait for both.
NOTIFICATIONS = spectrum.PREFIX + "schedule-changed"
STALE_S = 3.0
LEASE_RESOURCE = "fleet"
_Message = TypeVar("_Message", bound=Message)


class ScheduleStore:
    def __init__(self, store: Redis, settings: Settings) -> None:
        self.store = store
        self.leases = LeaseTable(store, PREFIX, "schedule")
        # Orders are small, so the entry count alone bounds the stream's size.
        self.order_stream = ResultStream(store, PREFIX, "orders", settings.kept_orders, 0)

    def get_time_s(self) -> float:
        return get_redis_time_ms(self.store) / 1000

    def get_fleet(self) -> api.Fleet:
        if (payload := self.store.get(FLEET)) is None:
            raise build_precondition_error("the server has no fleet yet; set one with `radioscape schedule fleet FILE`")
        return api.Fleet.FromString(payload)

    def set_fleet(self, fleet: api.Fleet, request_id: str) -> None:
        def write_fleet(previous_fleet: bytes | None, transaction: Redis) -> bytes:
            names = {receiver.name for receiver in fleet.receivers}
            if (
                removed_names := {receiver.name for receiver in api.Fleet.FromString(previous_fleet or b"").receivers}
                - names
            ):
                transaction.hdel(OVERRIDES, *removed_names).hdel(REPORTS, *removed_names)
            transaction.set(FLEET, fleet.SerializeToString()).delete(NAMES).sadd(NAMES, *names)
            transaction.hsetnx(CHANGES, "first_s", self.get_time_s()).hincrby(CHANGES, "count")
            self.leases.add(transaction, LEASE_RESOURCE)
            return b""

        self._update_and_notify(request_id, write_fleet)

    def set_override(self, receiver: str, override: api.Override | None, request_id: str) -> None:
        def write_override(_: bytes | None, transaction: Redis) -> bytes:
            self.check_receivers([receiver])
            if override is None:
                transaction.hdel(OVERRIDES, receiver)
            else:
                transaction.hset(OVERRIDES, receiver, override.SerializeToString())
            transaction.hincrby(CHANGES, "count")
            return b""

        self._update_and_notify(request_id, write_override)

    def _update_and_notify(self, request_id: str, apply_update: Callable[[bytes | None, Redis], bytes]) -> None:
        update_idempotently(self.store, FLEET, request_id, apply_update)
        self.store.xadd(NOTIFICATIONS, {"": ""}, maxlen=1, approximate=False)

    def store_report(self, receiver: str, order_id: int, error_message: str) -> None:
        self.check_receivers([receiver])
        report = api.AgentReport(order_id=order_id, problem=error_message, time=encode_time_s(self.get_time_s()))
        self.store.hset(REPORTS, receiver, report.SerializeToString())

    def check_receivers(self, names: Sequence[str]) -> None:
        for name, is_member in zip(names, self.store.smismember(NAMES, names) if names else (), strict=True):
            if not is_member:
                self.get_fleet()  # raises the more specific error if no fleet is set
                raise StatusError(Code.NOT_FOUND, f"the fleet has no receiver {name[:70]!r}")

    def read_receiver_hash(self, key: str, message_type: type[_Message]) -> dict[str, _Message]:
        return {name.decode(): message_type.FromString(payload) for name, payload in self.store.hgetall(key).items()}

    def get_current_orders(self, receivers: Sequence[str]) -> list[api.Order]:
        """Return the current orders of `receivers`, or of all receivers if it is empty, sorted by ID."""
        payloads = self.store.hmget(ORDERS, receivers) if receivers else self.store.hvals(ORDERS)
        return sorted((api.Order.FromString(payload) for payload in payloads if payload), key=lambda order: order.id)

    def get_age_s(self) -> float | None:
        """Return the time since a leader's last write, or else since the first fleet was set, or else None."""
        timestamps_s = [float(value) for value in self.store.hmget(CHANGES, "first_s", "written_s") if value]
        return max(self.get_time_s() - max(timestamps_s), 0) if timestamps_s else None

    def get_schedule(self) -> api.Schedule:
        fleet = self.get_fleet()
        summary = api.Schedule.FromString(self.store.get(SUMMARY) or b"")
        orders = self.read_receiver_hash(ORDERS, api.Order)
        reports = self.read_receiver_hash(REPORTS, api.AgentReport)
        now_s = self.get_time_s()
        age_s = self.get_age_s() or 0
        overrides = {
            name: override
            for name, override in self.read_receiver_hash(OVERRIDES, api.Override).items()
            if not override.HasField("end_time") or decode_time_s(override.end_time) > now_s
        }
        statuses = {receiver.name: receiver for receiver in summary.receivers}
        schedule = api.Schedule(
            ledger=summary.ledger,
            leader=self.leases.get_owners().get(LEASE_RESOURCE, ""),
            age_s=age_s,
            stale=age_s > STALE_S,
            perception_age_s=summary.perception_age_s + age_s if summary.HasField("perception_age_s") else None,
        )
        for name in (receiver.name for receiver in fleet.receivers):
            order = orders.get(name)
            report = reports.get(name)
            status = statuses.get(name, api.ReceiverStatus())
            schedule.receivers.add(
                name=name,
                order=order,
                acknowledged=bool(order and report and report.order_id == order.id and not report.problem),
                health=status.health,
                problem=status.problem,
                report=report,
                override=overrides.get(name),
            )
        return schedule


@dataclass
class ReceiverHealthMonitor:
    """Derives a receiver's health from its agent's reports.

    Timeouts start no earlier than `grace_end_s`, so that a scheduler outage does not mark receivers as failed.
    """

    grace_end_s: float
    wake_s: float
    timeout_s: float
    health: api.ReceiverHealth.ValueType = api.RECEIVER_HEALTH_OK
    error_message: str = ""  # retained during the cool-down, even if a later standby order succeeded
    _pending_order: api.Order | None = None  # the oldest unacknowledged one, so that new orders do not reset the timer
    _last_failure_s: float = -math.inf

    def update_health(self, order: api.Order | None, report: api.AgentReport, now_s: float) -> bool:
        """Update `health`. Return whether it changed to or from OK; a change between fault states returns False."""
        if self._pending_order is None or report.order_id >= self._pending_order.id:
            self._pending_order = order if order is not None and order.id > report.order_id else None
        is_healthy = self.health == api.RECEIVER_HEALTH_OK
        since_s = self.grace_end_s if is_healthy else -math.inf
        pending_s = now_s - max(decode_time_s(self._pending_order.time), since_s) if self._pending_order else 0
        if now_s - max(decode_time_s(report.time), since_s) > self.timeout_s:
            health = api.RECEIVER_HEALTH_SILENT
        elif report.problem and decode_time_s(report.time) > now_s - self.timeout_s:
            health = api.RECEIVER_HEALTH_FAILED
            self._last_failure_s = now_s
        elif pending_s > self.timeout_s + self.wake_s:
            health = api.RECEIVER_HEALTH_UNACKNOWLEDGED
        elif now_s - self._last_failure_s < self.timeout_s or (self._pending_order and not is_healthy):
            # Cool-down: otherwise a receiver that can enter standby but cannot wake would be reassigned immediately.
            health = self.health
        else:
            health = api.RECEIVER_HEALTH_OK
        self.error_message = (report.problem or self.error_message) if health == api.RECEIVER_HEALTH_FAILED else ""
        self.health = health
        return is_healthy != (health == api.RECEIVER_HEALTH_OK)


def format_health_label(health: api.ReceiverHealth.ValueType) -> str:
    return api.ReceiverHealth.Name(health).removeprefix("RECEIVER_HEALTH_").lower()
