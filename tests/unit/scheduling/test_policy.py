import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment

from radioscape.errors import InputError
from radioscape.scheduling.fleet import Fleet, Receiver
from radioscape.scheduling.matching import Matcher, Matching
from radioscape.scheduling.policy import Policy, Signal
from radioscape.scheduling.replay import SightingLog, replay_sightings
from radioscape.scheduling.simulator import REFERENCE_FLEET, simulate_day

WIFI = Signal("wifi/6", 2427e6, 2447e6)
BLE = Signal("ble", 2401e6, 2403e6)
WIFI_5_GHZ = Signal("wifi/36", 5170e6, 5190e6)
BANDS_2_4_GHZ = ((2.4e9, 2.5e9),)
BANDS_5_GHZ = ((5e9, 6e9),)


def run_policy(policy, start_s, end_s, sightings=(), step_s=0.1, get_band_hz=lambda time_s: (0, 1e10)):
    """Step `policy` through `sightings`, which are (time, signal) tuples, and return its orders."""
    orders = []
    pending = sorted(sightings, reverse=True)
    for time_s in np.arange(start_s, end_s, step_s).tolist():
        low_hz, high_hz = get_band_hz(time_s)
        policy.watched(time_s, time_s + step_s, low_hz, high_hz)
        while pending and pending[-1][0] < time_s + step_s:
            sighting_s, signal = pending.pop()
            if not signal.low_hz < low_hz and not signal.high_hz > high_hz:
                policy.saw(sighting_s, signal)
        orders += policy.decide(time_s + step_s)
    return orders


def generate_sightings(period_s, end_s, signal=WIFI):
    return [(time_s, signal) for time_s in np.arange(0.05, end_s, period_s).tolist()]


def get_assignment(policy):
    return {name: order.signal.name for name, order in policy.orders.items() if order.signal}


@pytest.mark.parametrize("standby_count", range(7))
def test_reference_fleet_matches_published_saving(standby_count):
    policy = Policy(REFERENCE_FLEET)
    run_policy(
        policy,
        0,
        20,
        [sighting for n in range(6 - standby_count) for sighting in generate_sightings(0.5, 20, Signal(f"s{n}"))],
    )
    assert policy.ledger.saving == pytest.approx((18.5 * standby_count - 0.7) / 208.2)


@pytest.mark.parametrize("period_s", [0.5, 10])
def test_beacon_wakes_receiver_once_and_expires_within_few_periods(period_s):
    rng = np.random.default_rng(0)
    policy = Policy(REFERENCE_FLEET)
    # Each beacon is a cluster of three packets, and a tenth of them is missed.
    beacons = [
        (time_s + 0.001 * n, WIFI)
        for time_s, _ in generate_sightings(period_s, 300)
        if rng.random() > 0.1
        for n in range(3)
    ]
    wake_order, standby_order = [order for order in run_policy(policy, 0, 400, beacons) if order.receiver == "usrp1"]
    assert (wake_order.signal, standby_order.is_awake) == (WIFI, False)
    assert 2 * period_s < standby_order.time_s - beacons[-1][0] < 7 * period_s + 3


def test_unobserved_time_does_not_count_as_idle():
    policy = Policy(REFERENCE_FLEET)
    orders = run_policy(
        policy,
        0,
        160,
        generate_sightings(0.1, 160),
        get_band_hz=lambda time_s: BANDS_5_GHZ[0] if 60 < time_s < 150 else BANDS_2_4_GHZ[0],
    )
    assert len(orders) == 6  # only the initial order of each receiver


def test_perception_timeout_wakes_all_receivers_until_next_observation():
    policy = Policy(REFERENCE_FLEET)
    run_policy(policy, 0, 2, generate_sightings(0.5, 2))
    assert policy.decide(6) == []
    assert [order.reason for order in policy.decide(7.5)] == ["perception silent"] * 5
    assert all(order.is_awake for order in policy.orders.values())
    assert [order.is_awake for order in run_policy(policy, 8, 9)] == [False] * 5


def test_assignment_depends_on_tuning_range_priority_and_power():
    receivers = Receiver("wide", 12, 10, 0.5), Receiver("hungry", 40, 10, 0.5, BANDS_2_4_GHZ)
    policy = Policy(Fleet(1, receivers, {"ble": 5, "other*": -1}))
    for time_s, signal, expected in (
        (0, Signal("other"), {}),
        (1, WIFI, {"wide": "wifi/6"}),
        (2, WIFI_5_GHZ, {"wide": "wifi/36", "hungry": "wifi/6"}),
        (3, BLE, {"wide": "ble", "hungry": "wifi/6"}),
    ):
        run_policy(policy, time_s, time_s + 1, [(time_s, signal)])
        assert get_assignment(policy) == expected
    assert policy.ledger.missed_s == pytest.approx(0.5 + 0.5 + 0.9)


def test_failed_receiver_is_replaced_and_override_expires():
    policy = Policy(REFERENCE_FLEET)
    run_policy(policy, 0, 1, generate_sightings(0.5, 1))
    policy.set_failed("usrp1", True)
    policy.override("usrp2", False, until_s=3)
    policy.override("usrp6", True, BLE)
    run_policy(policy, 1, 2)
    assert get_assignment(policy) == {"usrp3": "wifi/6", "usrp6": "ble"}
    run_policy(policy, 2, 4)
    assert policy.orders["usrp2"].reason == "idle"
    with pytest.raises(InputError, match="no receiver 'nobody'"):
        policy.override("nobody", True)
    with pytest.raises(InputError, match="cannot tune to 5180 MHz"):
        Policy(Fleet(1, (Receiver("a", 2, 1, 0, BANDS_2_4_GHZ),))).override("a", True, WIFI_5_GHZ)


@given(st.integers(0, 10**6))
def test_policy_assignment_has_maximum_weight(seed):
    rng = np.random.default_rng(seed)
    lows_hz = rng.uniform(1e9, 3e9, 6)
    centers_hz = rng.uniform(1e9, 4e9, 9)
    priorities = rng.integers(3, size=9)
    receivers = tuple(
        Receiver(f"r{i}", 20 + i, 10, 0.5, ((frequency_hz, frequency_hz + 1e9),))
        for i, frequency_hz in enumerate(lows_hz)
    )
    policy = Policy(Fleet(1, receivers, {f"{i}": int(priority) for i, priority in enumerate(priorities)}))
    for index, frequency_hz in enumerate(centers_hz):
        policy.saw(index / 10, Signal(f"{index}", frequency_hz, frequency_hz))
        policy.decide(index / 10)
    weights = 10.0**priorities * ((lows_hz[:, None] <= centers_hz) & (centers_hz <= lows_hz[:, None] + 1e9))
    assignment = get_assignment(policy)
    assert len(set(assignment.values())) == len(assignment)
    assert (
        sum(weights[int(receiver[1:]), int(signal)] for receiver, signal in assignment.items())
        == weights[linear_sum_assignment(-weights)].sum()
    )


@given(st.integers(0, 10**6))
def test_matching_keeps_maximum_weight_under_additions_and_removals(seed):
    rng = np.random.default_rng(seed)
    lows_hz = rng.uniform(1e9, 3e9, 5)
    centers_hz = rng.uniform(1e9, 4e9, 12)
    priorities = rng.integers(3, size=12)
    receivers = tuple(
        Receiver(f"r{i}", 20 + i, 10, 0.5, ((frequency_hz, frequency_hz + 1e9),))
        for i, frequency_hz in enumerate(lows_hz)
    )
    matching = Matching(
        Matcher(Fleet(1, receivers, {f"{i}": int(priority) for i, priority in enumerate(priorities)})), 0b11111
    )
    is_eligible = (lows_hz[:, None] <= centers_hz) & (centers_hz <= lows_hz[:, None] + 1e9)
    is_present = np.zeros(12, bool)
    signal_by_receiver = {}
    for _ in range(15):
        for index in rng.integers(12, size=3):
            is_present[index] ^= True
            (matching.add if is_present[index] else matching.remove)(Signal(f"{index}", *[centers_hz[index]] * 2))
        signal_by_receiver |= matching.update_assignment()
        assignment = {receiver: int(signal.name) for receiver, signal in signal_by_receiver.items() if signal}
        weights = 10.0**priorities * is_eligible * is_present
        assert len(set(assignment.values())) == len(assignment)
        assert all(weights[pair] for pair in assignment.items())
        assert sum(weights[pair] for pair in assignment.items()) == weights[linear_sum_assignment(-weights)].sum()


@given(st.integers(1, 59))
def test_restored_policy_matches_original(checkpoint_s):
    sightings = generate_sightings(0.7, 10) + generate_sightings(3, 50, Signal("nameless"))
    original = Policy(REFERENCE_FLEET)
    run_policy(original, 0, checkpoint_s, [sighting for sighting in sightings if sighting[0] < checkpoint_s], 1)
    original.override("usrp5", True, BLE)
    restored_policy = Policy(REFERENCE_FLEET, json.loads(json.dumps(original.state(), allow_nan=False)))
    remaining_sightings = [sighting for sighting in sightings if sighting[0] >= checkpoint_s]
    assert repr(run_policy(original, checkpoint_s, 90, remaining_sightings, 1)) == repr(
        run_policy(restored_policy, checkpoint_s, 90, remaining_sightings, 1)
    )
    assert original.ledger == restored_policy.ledger


def test_replay_matches_live_policy():
    sightings = (
        generate_sightings(0.5, 100)
        + [(time_s + 200, BLE) for time_s, _ in generate_sightings(4, 100)]
        + [(500, WIFI_5_GHZ)]
    )
    log = SightingLog(
        {
            signal: np.array([time_s for time_s, sighted_signal in sightings if sighted_signal == signal], float)
            for signal in (WIFI, BLE, WIFI_5_GHZ)
        }
    )
    policy = Policy(REFERENCE_FLEET)
    run_policy(policy, 0, 500, sightings)
    assert replay_sightings(REFERENCE_FLEET, log).policy.saving == pytest.approx(policy.ledger.saving, abs=1e-3)


def test_policy_is_near_optimal_on_simulated_log():
    log, activity_intervals = simulate_day(np.random.default_rng(7), duration_s=6 * 3600)
    result = replay_sightings(REFERENCE_FLEET, log, activity_intervals=activity_intervals)
    assert 0.99 < result.policy.coverage < result.optimum.coverage == pytest.approx(1)
    assert 0.9 < result.policy.saving / result.optimum.saving < 1


@pytest.mark.parametrize("last_s", [1.7e9, 1e308])
def test_outlier_time_is_rejected(last_s):
    with pytest.raises(InputError, match="at most 10 years"):
        replay_sightings(REFERENCE_FLEET, SightingLog({WIFI: np.array([0, last_s - 1, last_s])}))
