"""Lease balancing and fencing, on a real Redis."""

import time

import pytest
import redis

from radioscape_services.runtime.leases import LeaseManager, LeaseTable
from tools.testing.processes import wait_until


def create_lease_table(platform, resource_count):
    leases = LeaseTable(platform.redis.client, "{test}:", "resources")
    for index in range(resource_count):
        leases.add(platform.redis.client, f"resource {index}")
    return leases


def rebalance_leases(*managers):
    for manager in managers * 3:
        manager.renew()
        for lease in manager.poll_leases()[1]:
            manager.release(lease)
    return [set(manager.poll_leases()[0]) for manager in managers]


def test_leases_balance_evenly_with_minimal_reassignment(platform):
    leases = create_lease_table(platform, 10)
    managers = [LeaseManager(leases, name, 60, 60) for name in "abcd"]
    previous_resources = []
    for manager_count, expected_quotas in enumerate(([10], [5, 5], [3, 3, 4], [2, 2, 3, 3]), 1):
        owned_resources = rebalance_leases(*managers[:manager_count])
        assert sorted(map(len, owned_resources)) == expected_quotas
        assert all(current <= previous for current, previous in zip(owned_resources, previous_resources, strict=False))
        assert leases.get_owners() == {
            lease.resource: name
            for name, manager_leases in zip("abcd", owned_resources, strict=False)
            for lease in manager_leases
        }
        previous_resources = owned_resources
    managers[0].release_all()
    assert [len(manager_leases) for manager_leases in rebalance_leases(*managers)] in (
        [0, 4, 3, 3],
        [0, 3, 4, 3],
        [0, 3, 3, 4],
    )


def test_timed_out_write_is_fenced_by_next_grant(platform, monkeypatch):
    leases = create_lease_table(platform, 1)
    delayed_arguments = []
    manager = LeaseManager(leases, "owner", 60, 60)
    ((old_lease,),) = rebalance_leases(manager)

    def raise_timeout(*arguments):
        delayed_arguments.extend(arguments)
        raise redis.TimeoutError

    monkeypatch.setattr(leases, "_run_script", raise_timeout)
    with pytest.raises(redis.TimeoutError):
        manager.write(old_lease, [("RPUSH", "{test}:key", "track")])
    monkeypatch.undo()
    ((new_lease,),) = rebalance_leases(manager)
    assert manager.write(new_lease, [("RPUSH", "{test}:key", "track")])
    leases._run_script(*delayed_arguments)
    assert platform.redis.client.lrange("{test}:key", 0, -1) == [b"track"]


def test_expired_lease_cannot_write(platform):
    leases = create_lease_table(platform, 1)
    store = platform.redis.client
    paused_manager = LeaseManager(leases, "paused", 0.2, 60)
    other_manager = LeaseManager(leases, "other", 60, 60)
    ((old_lease,),) = rebalance_leases(paused_manager)
    assert paused_manager.write(old_lease, [("SET", "{test}:key", "first")])
    (new_lease,) = wait_until(lambda: rebalance_leases(other_manager)[0])
    assert new_lease.epoch > old_lease.epoch
    assert not paused_manager.write(old_lease, [("SET", "{test}:key", "stale")])
    paused_manager.release(old_lease)
    assert leases.get_owners() == {"resource 0": "other"}

    store.flushall()
    time.sleep(0.002)
    leases.add(store, "resource 0")
    ((newest_lease,),) = rebalance_leases(other_manager)
    assert newest_lease.epoch > new_lease.epoch
    assert not other_manager.write(new_lease, [("SET", "{test}:key", "stale")])
    assert store.get("{test}:key") is None
