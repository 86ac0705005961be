"""The scheduler's leader and its worker thread. Orders and the state behind them are stored in one fenced write."""

import json
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import redis

from radioscape.errors import InputError
from radioscape.rpc.scheduling import apply_override, encode_order, encode_time_s
from radioscape.scheduling.fleet import parse_fleet
from radioscape.scheduling.orders import Ledger
from radioscape.scheduling.policy import Order, Policy
from radioscape.v1 import scheduler_pb2 as api
from radioscape.v1.spectrum_pb2 import Sightings
from radioscape_services.runtime.interceptors import StatusError
from radioscape_services.runtime.leases import Lease, LeaseManager
from radioscape_services.runtime.result_streams import ResultStream
from radioscape_services.runtime.store import Command, Redis, get_redis_time_ms, parse_entry_id, update_idempotently
from radioscape_services.runtime.telemetry import log
from radioscape_services.scheduler import store as keys
from radioscape_services.scheduler.metrics import FAILURES, LATENCY, ORDERS_ISSUED
from radioscape_services.scheduler.perception import ObservationBuilder
from radioscape_services.scheduler.store import NOTIFICATIONS, ReceiverHealthMonitor, ScheduleStore, format_health_label

_SAVE_INTERVAL_S = 1.0
_HEALTH_CHECK_INTERVAL_S = 0.2
_SIMULATED_LABEL_TTL_S = 60.0  # orders are labeled as simulated for this long after a simulated observation
_RECONNECT_GRACE_S = 3.0  # the time that agents may need to reconnect to a server
_MIN_OUTAGE_S = 15.0  # after this long without a leader, agents have woken their receivers, or everything was off

_PAGE_ENTRIES = 256
_BLOCK_MS = 50
_MIN_ITERATION_S = 0.01  # batches the sightings of many sensors
_MAX_SIGHTING_AGE_MS = 30_000
_BACKLOG_TIMEOUT_S = 1.0
_IDLE_POLL_INTERVAL_S = 0.05
_RETRY_DELAY_S = 0.5


class Leader:
    """The scheduler's state for one lease. Discard it after a lost lease or a RedisError: it may be ahead of Redis."""

    def __init__(self, schedules: ScheduleStore, lease_manager: LeaseManager, lease: Lease, timeout_s: float) -> None:
        self._schedules = schedules
        self._lease_manager = lease_manager
        self.lease = lease
        self._timeout_s = timeout_s
        now_s = schedules.get_time_s()
        saved_state = json.loads(schedules.store.get(keys.STATE) or "{}")
        self.position: str = saved_state.get("position", f"{1000 * now_s:.0f}-0")  # entry ID in the sightings stream
        self._start_s: float = saved_state.get("start_s", now_s)
        self._order_id: int = saved_state.get("order_id", 0)
        self._last_observation_s: float | None = saved_state.get("looked_s")
        self._last_simulated_s: float | None = saved_state.get("simulated_s")
        self._observation_builder = ObservationBuilder()
        self._orders = schedules.read_receiver_hash(keys.ORDERS, api.Order)
        self._health_monitors: dict[str, ReceiverHealthMonitor] = {}
        self._arrivals_s: dict[str, float] = {}  # of each signal's first sighting since the last decision
        self._now_s = saved_state.get("now_s", now_s)
        self._last_save_s = -math.inf
        self._last_health_check_s = -math.inf if saved_state else now_s
        self._change_count = schedules.store.hget(keys.CHANGES, "count")
        summary = api.Schedule.FromString(schedules.store.get(keys.SUMMARY) or b"")
        self._load_fleet(schedules.get_fleet(), saved_state.get("policy"), now_s)
        for receiver in summary.receivers:
            if receiver.name in self._health_monitors:
                monitor = self._health_monitors[receiver.name]
                monitor.health = receiver.health
                monitor.error_message = receiver.problem
        self._sync_policy()

    def process_sightings(self, entry_id: str, sightings: Sightings) -> None:
        self.position = entry_id
        arrival_s = parse_entry_id(entry_id) / 1000
        if observation := self._observation_builder.build_observation(sightings, arrival_s):
            self._policy.watched(observation.start_s, observation.end_s, *observation.band_hz)
            for time_s, signal in observation.sightings:
                self._policy.saw(time_s, signal)
                self._arrivals_s.setdefault(signal.name, arrival_s)
            self._last_observation_s = arrival_s
            self._last_simulated_s = arrival_s if observation.is_simulated else self._last_simulated_s

    def update_schedule(self, must_save: bool = False) -> bool:
        """Run the policy, and store its orders and state. Return False if the lease was lost."""
        previous_s = self._now_s
        now_s = max(self._schedules.get_time_s(), self._now_s)
        self._now_s = now_s
        self._reload_if_changed(now_s)
        if now_s - self._last_health_check_s >= _HEALTH_CHECK_INTERVAL_S:
            must_save |= self._update_health(now_s)
        if now_s - previous_s > _MIN_OUTAGE_S:
            self._policy.skip_to(now_s)
        changed_orders = self._policy.decide(now_s)
        changed_orders += [
            Order(now_s, name, True, None, "left the fleet") for name in self._orders.keys() - self._health_monitors
        ]
        orders = [*map(self._build_order_message, changed_orders)]
        arrivals_s = self._arrivals_s
        self._arrivals_s = {}
        if not (orders or must_save or now_s - self._last_save_s >= _SAVE_INTERVAL_S):
            return True
        if not self._lease_manager.write(
            self.lease, [*self._build_order_commands(orders), *self._build_state_commands(now_s)]
        ):
            return False
        self._last_save_s = now_s
        stored_s = self._schedules.get_time_s() if orders else now_s
        for order in orders:
            ORDERS_ISSUED.labels("wake" if order.awake else "sleep").inc()
            if order.signal.name in arrivals_s:
                LATENCY.observe(max(stored_s - arrivals_s[order.signal.name], 0))
        return True

    def _load_fleet(self, fleet: api.Fleet, state: dict[str, object] | None, now_s: float) -> None:
        self._fleet = fleet
        self._policy = Policy(parse_fleet(fleet.toml, "the stored fleet"), state)
        previous_monitors = self._health_monitors
        self._health_monitors = {}
        for receiver in fleet.receivers:
            self._health_monitors[receiver.name] = previous_monitors.get(receiver.name) or ReceiverHealthMonitor(
                now_s, receiver.wake_s, self._timeout_s
            )
            self._health_monitors[receiver.name].wake_s = receiver.wake_s

    def _reload_if_changed(self, now_s: float) -> None:
        if (change_count := self._schedules.store.hget(keys.CHANGES, "count")) != self._change_count:
            self._change_count = change_count
            self._last_save_s = -math.inf
            if (fleet := self._schedules.get_fleet()) != self._fleet:
                self._load_fleet(fleet, self._policy.state(), now_s)
            self._sync_policy()

    def _sync_policy(self) -> None:
        overrides = self._schedules.read_receiver_hash(keys.OVERRIDES, api.Override)
        for name, monitor in self._health_monitors.items():
            self._policy.set_failed(name, monitor.health != api.RECEIVER_HEALTH_OK)
            apply_override(self._policy, name, None)
            with suppress(InputError):  # the receiver cannot tune to the override's signal after a fleet change
                apply_override(self._policy, name, overrides.get(name))

    def _update_health(self, now_s: float) -> bool:
        """Update each receiver's health from its agent's report. Return whether any failed or recovered."""
        reports = self._schedules.read_receiver_hash(keys.REPORTS, api.AgentReport)
        empty_report = api.AgentReport()
        # If the leader was stalled, the agents' reports may have been delayed too.
        was_stalled = now_s - self._last_health_check_s > self._timeout_s / 2 + _HEALTH_CHECK_INTERVAL_S
        self._last_health_check_s = now_s
        has_changed = False
        for name, monitor in self._health_monitors.items():
            monitor.grace_end_s = now_s + _RECONNECT_GRACE_S if was_stalled else monitor.grace_end_s
            if monitor.update_health(self._orders.get(name), reports.get(name, empty_report), now_s):
                has_changed = True
                is_failed = monitor.health != api.RECEIVER_HEALTH_OK
                self._policy.set_failed(name, is_failed)
                if is_failed:
                    FAILURES.labels(format_health_label(monitor.health)).inc()
                    log.warning(
                        "receiver failed",
                        receiver=name,
                        cause=monitor.error_message or format_health_label(monitor.health),
                    )
        return has_changed

    def _build_order_message(self, order: Order) -> api.Order:
        # Bounded below by the clock, so that IDs increase even after Redis has lost its data.
        self._order_id = max(self._order_id + 1, round(self._now_s * 1e6))
        simulated = self._last_simulated_s is not None and self._now_s - self._last_simulated_s < _SIMULATED_LABEL_TTL_S
        return encode_order(order, self._order_id, self._now_s, simulated)

    def _build_order_commands(self, orders: list[api.Order]) -> list[Command]:
        commands: list[Command] = []
        for order in orders:
            payload = order.SerializeToString()
            commands.append(self._schedules.order_stream.build_append_command(payload))
            if order.receiver in self._health_monitors:
                self._orders[order.receiver] = order
                commands.append(("HSET", keys.ORDERS, order.receiver, payload))
            else:
                del self._orders[order.receiver]
                commands.append(("HDEL", keys.ORDERS, order.receiver))
        return commands

    def _build_state_commands(self, now_s: float) -> list[Command]:
        state = {
            "policy": self._policy.state(),
            "position": self.position,
            "now_s": now_s,
            "start_s": self._start_s,
            "order_id": self._order_id,
            "looked_s": self._last_observation_s,
            "simulated_s": self._last_simulated_s,
        }
        summary = api.Schedule(
            receivers=[
                api.ReceiverStatus(name=name, health=monitor.health, problem=monitor.error_message)
                for name, monitor in self._health_monitors.items()
            ],
            ledger=self._build_ledger_message(now_s),
            perception_age_s=None if self._last_observation_s is None else max(now_s - self._last_observation_s, 0),
        )
        return [
            ("SET", keys.STATE, json.dumps(state)),
            ("SET", keys.SUMMARY, summary.SerializeToString()),
            ("HSET", keys.CHANGES, "written_s", now_s),
        ]

    def _build_ledger_message(self, now_s: float) -> api.Ledger:
        ledger = self._policy.ledger
        receivers = self._fleet.receivers
        standby_names = {name for name, order in self._orders.items() if not order.awake and order.reason != "failed"}
        receiver_power_w = sum(
            receiver.standby_w if receiver.name in standby_names else receiver.active_w for receiver in receivers
        )
        return api.Ledger(
            joules=ledger.joules,
            always_on_joules=ledger.always_on_joules,
            saving=ledger.saving,
            signal_s=ledger.signal_s,
            missed_s=ledger.missed_s,
            simulated=self._last_simulated_s is not None,
            start_time=encode_time_s(self._start_s),
            end_time=encode_time_s(now_s),
            power_w=self._fleet.perception_w + receiver_power_w,
            always_on_w=sum(receiver.active_w for receiver in receivers),
        )


def reset_ledger(schedules: ScheduleStore, request_id: str) -> None:
    """Zero the stored ledger, and reissue the lease in the same transaction so that the leader reloads the state."""

    def reset_state(stored_state: bytes | None, transaction: Redis) -> bytes:
        if stored_state is not None:
            state = json.loads(stored_state)
            state["policy"]["ledger"] = Ledger().to_dict()
            transaction.set(keys.STATE, json.dumps(state | {"start_s": state["now_s"], "simulated_s": None}))
            schedules.leases.remove(transaction, keys.LEASE_RESOURCE)
            schedules.leases.add(transaction, keys.LEASE_RESOURCE)
        return b""

    update_idempotently(schedules.store, keys.STATE, request_id, reset_state)


class SchedulerWorker:
    """Runs a `Leader` whenever this replica holds the scheduler's lease."""

    def __init__(
        self,
        sightings: ResultStream,
        lease_manager: LeaseManager,
        create_leader: Callable[[Lease], Leader],
        stop_event: threading.Event,
    ) -> None:
        self._sightings = sightings
        self._lease_manager = lease_manager
        self._create_leader = create_leader
        self._stop_event = stop_event
        self._leader: Leader | None = None
        self._error_message = ""
        self._last_notification_id = b"0"

    def get_error_message(self) -> str:
        return self._error_message

    def run(self) -> None:
        while not self._stop_event.is_set():
            try:
                self._run_iteration()
                self._error_message = ""
            except (redis.RedisError, StatusError):  # Redis is unavailable (the health check reports it) or empty
                self._leader = None
                self._stop_event.wait(_RETRY_DELAY_S)
            except Exception as error:
                if not self._error_message:
                    log.exception("scheduling failed")
                self._leader = None
                self._error_message = f"scheduling failed: {error}"
                self._stop_event.wait(_RETRY_DELAY_S)
        with suppress(redis.RedisError, StatusError):
            if self._leader:
                self._leader.update_schedule(must_save=True)
            self._lease_manager.release_all()

    def _run_iteration(self) -> None:
        start_time_s = time.monotonic()
        owned_leases, surplus_leases = self._lease_manager.poll_leases()
        for lease in surplus_leases:
            self._lease_manager.release(lease)
        if not owned_leases:
            self._leader = None
            self._stop_event.wait(_IDLE_POLL_INTERVAL_S)
            return
        if self._leader is None or self._leader.lease != owned_leases[0]:
            self._leader = self._create_leader(owned_leases[0])
        self._read_backlog(self._leader)
        if not self._leader.update_schedule():
            self._leader = None
        self._stop_event.wait(start_time_s + _MIN_ITERATION_S - time.monotonic())

    def _read_backlog(self, leader: Leader) -> None:
        """Process queued sightings, so that a failover is not mistaken for idle sensors. Expired ones are skipped."""
        store = self._sightings.store
        key = self._sightings.key
        deadline_s = time.monotonic() + _BACKLOG_TIMEOUT_S
        if parse_entry_id(leader.position) < (oldest_ms := get_redis_time_ms(store) - _MAX_SIGHTING_AGE_MS):
            leader.position = f"{oldest_ms}-0"
        while entries_by_stream := dict(
            store.xread({key: leader.position, NOTIFICATIONS: self._last_notification_id}, _PAGE_ENTRIES, _BLOCK_MS)
        ):
            for entry_id, _ in entries_by_stream.get(NOTIFICATIONS.encode(), ()):
                self._last_notification_id = entry_id
            for entry_id, fields in (entries := entries_by_stream.get(key.encode(), ())):
                leader.process_sightings(entry_id.decode(), Sightings.FromString(fields[b"payload"]))
            if len(entries) < _PAGE_ENTRIES:
                return
            if time.monotonic() > deadline_s:
                log.warning("sightings come faster than they are read; skipping to the newest")
                leader.position = f"{get_redis_time_ms(store)}-0"
                return
