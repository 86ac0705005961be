"""Leases that give each resource one owner, for ordered processing, and balance resources evenly over replicas.

Redis checks the lease atomically with each write (fencing), so an owner that was paused and then replaced cannot write.
Expiry depends only on the Redis clock.
"""

import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

import redis
from prometheus_client import Counter, Gauge

from radioscape_services.runtime.store import Command, Redis, flatten_commands, get_redis_time_ms, load_script

_RENEWALS_PER_LEASE = 10

OWNED_LEASES = Gauge("radioscape_leases_held", "Resources that this replica owns.", ["subjects"])
TAKEOVERS = Counter("radioscape_takeovers", "Resources taken over after their owner's lease expired.", ["subjects"])


class Lease(NamedTuple):
    resource: str
    epoch: int  # fencing token: it increases with each grant, so that readers can reject a previous owner's output


class LeaseTable:
    """The leases of one resource type. `prefix` is the hash tag of all the keys that their owners write."""

    def __init__(self, store: Redis, prefix: str, name: str) -> None:
        self.name = name
        self._store = store
        self._script = load_script(store, "leases.lua")
        self._owners_key = f"{prefix}{name}:owners"
        self._replicas_key = f"{prefix}{name}:holders"
        self._epochs_key = f"{prefix}{name}:epochs"

    def add(self, transaction: Redis, resource: str) -> None:
        """Register `resource`, so that a replica acquires it. `transaction` may also be the Redis client."""
        transaction.hsetnx(self._owners_key, resource, "")

    def remove(self, transaction: Redis, resource: str) -> None:
        """Unregister `resource`. Its owner's lease stays invalid even if it is registered again."""
        transaction.hdel(self._owners_key, resource)

    def clear(self, transaction: Redis) -> None:
        """Unregister all resources."""
        transaction.unlink(self._owners_key)

    def get_owners(self) -> dict[str, str]:
        """Return the owner's replica name for each resource whose lease has not expired."""
        pipeline = self._store.pipeline().hgetall(self._owners_key)
        grants, live_replicas = pipeline.zrangebyscore(
            self._replicas_key, get_redis_time_ms(self._store), "+inf"
        ).execute()
        owners = {resource: grant.partition(b" ")[2] for resource, grant in grants.items()}
        return {resource.decode(): owner.decode() for resource, owner in owners.items() if owner in live_replicas}

    def _run_script(self, *arguments: object) -> Any:
        return self._script([self._owners_key, self._replicas_key, self._epochs_key], arguments)


class LeaseManager:
    """One replica's leases. One thread runs `renew_until`, and a worker calls `poll_leases` several times a second.

    If the worker stalls for `stall_timeout_s`, its leases expire `lease_s` later.
    """

    def __init__(self, leases: LeaseTable, name: str, lease_s: float, stall_timeout_s: float) -> None:
        self._leases = leases
        self._name = name
        self._lease_s = lease_s
        self._stall_timeout_s = stall_timeout_s
        self._owned: list[Lease] = []  # oldest first
        self._indeterminate: set[Lease] = set()  # leases with a write that got no response
        self._quota = 0
        self._last_poll_s = time.monotonic()
        self._is_closed = False
        self._lock = threading.Lock()  # prevents a concurrent renewal from restoring a dropped lease
        self._owned_gauge = OWNED_LEASES.labels(leases.name)
        self._takeovers = TAKEOVERS.labels(leases.name)

    def poll_leases(self) -> tuple[list[Lease], list[Lease]]:
        """Return the leases within this replica's quota, and the excess ones, which the caller must `release`."""
        self._last_poll_s = time.monotonic()
        with self._lock:
            return self._owned[: self._quota], self._owned[self._quota :]

    def write(self, lease: Lease, commands: Iterable[Command]) -> bool:
        """Execute `commands` atomically if `lease` is still owned, and return whether it was.

        After a connection error or timeout the result is indeterminate: the write may reach Redis after the owner has
        reloaded its state. The lease is therefore dropped, and the next grant fences the write out.
        """
        try:
            is_owned = bool(self._leases._run_script("write", *self._format_grant(lease), *flatten_commands(commands)))
        except (redis.ConnectionError, redis.TimeoutError):
            self._drop_lease(lease, is_indeterminate=True)
            raise
        if not is_owned:
            self._drop_lease(lease)
        return is_owned

    def release(self, lease: Lease) -> None:
        self.write(lease, [("HSET", self._leases._owners_key, lease.resource, "")])
        self._drop_lease(lease)

    def release_all(self) -> None:
        """Release all leases immediately, and acquire no more."""
        with self._lock:
            self._is_closed = True
        for lease in self._owned:
            self.release(lease)
        self._leases._store.zrem(self._leases._replicas_key, self._name)

    def describe_stall(self) -> str:
        idle_s = time.monotonic() - self._last_poll_s
        if idle_s > self._stall_timeout_s:
            return f"the owner of {self._leases.name} has been stalled for {idle_s:.0f} s"
        return ""

    def renew_until(self, stop_event: threading.Event) -> None:
        while not stop_event.is_set():
            if not self.describe_stall():
                with suppress(redis.RedisError):  # the replica's health check reports it
                    self.renew()
            stop_event.wait(self._lease_s / _RENEWALS_PER_LEASE)

    def renew(self) -> None:
        """Extend the owned leases, and acquire free resources up to this replica's quota."""
        with self._lock:
            if self._is_closed:
                return
            lease_ms = round(1000 * self._lease_s)
            dropped_grants = chain.from_iterable(map(self._format_grant, self._indeterminate))
            grants, self._quota, takeover_count = self._leases._run_script(
                "renew", self._name, lease_ms, *dropped_grants
            )
            self._indeterminate.clear()
            owned_leases = (Lease(resource.decode(), int(grant.split()[0])) for resource, grant in grants)
            self._owned = sorted(owned_leases, key=lambda lease: lease.epoch)
            self._owned_gauge.set(len(self._owned))
            self._takeovers.inc(takeover_count)

    def _format_grant(self, lease: Lease) -> tuple[str, str]:
        return lease.resource, f"{lease.epoch} {self._name}"

    def _drop_lease(self, lease: Lease, is_indeterminate: bool = False) -> None:
        with self._lock:
            if is_indeterminate:
                self._indeterminate.add(lease)
            self._owned = [owned_lease for owned_lease in self._owned if owned_lease != lease]
