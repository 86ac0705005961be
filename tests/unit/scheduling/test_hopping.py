import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from radioscape._core.channels import get_channel_plan
from radioscape.errors import InputError
from radioscape.scheduling.hopping import Hopper, Plan, compute_segments

ISM_BAND_HZ = 2400e6, 2483.5e6
SETTLE_S = 0.002


def simulate_dwells(plan, duration_s, usable_hz=20e6, signal_hz=None):
    """Return the start times, end times and center frequencies of the plan's dwells."""
    hopper = Hopper(plan, usable_hz, np.random.default_rng(0), SETTLE_S)
    now_s = 0
    rows = []
    while now_s < duration_s:
        center_hz, dwell_s = hopper.select_next_dwell(now_s)
        start_s = now_s + SETTLE_S
        now_s = start_s + dwell_s
        rows.append((start_s, now_s, center_hz))
        if signal_hz and abs(center_hz - signal_hz) < usable_hz / 2:
            hopper.record_sighting(now_s, signal_hz - 1e5, signal_hz + 1e5)
    return np.array(rows).T


@settings(max_examples=30, deadline=None)
@given(st.floats(100e6, 5900e6), st.floats(1e6, 300e6), st.floats(4e6, 56e6))
def test_all_frequencies_are_revisited_within_revisit_time(low_hz, width_hz, usable_hz):
    plan = Plan(low_hz, low_hz + width_hz, revisit_s=1 + 0.25 * width_hz / usable_hz)
    start_s, _, center_hz = simulate_dwells(plan, 3 * plan.revisit_s, usable_hz)
    for frequency_hz in np.linspace(plan.low_hz, plan.high_hz, 50):
        visit_times_s = start_s[np.abs(center_hz - frequency_hz) <= usable_hz / 2 + 1]
        assert np.diff([0, *visit_times_s, start_s[-1]]).max() <= plan.revisit_s


@pytest.mark.parametrize("mode", ["sweep", "adaptive"])
def test_each_wifi_channel_is_contained_in_some_dwell(mode):
    center_hz = simulate_dwells(Plan(*ISM_BAND_HZ, mode), 40)[2]
    assert all(np.abs(center_hz - (2407e6 + 5e6 * channel)).min() <= 1.5e6 for channel in range(1, 14))


@pytest.mark.parametrize("usable_hz", [2.25e6, 3.6e6, 7.2e6, 18e6])
@pytest.mark.parametrize("low_hz", [2400e6, 2400.3e6])
def test_each_zigbee_channel_is_contained_in_essential_segment(low_hz, usable_hz):
    segments = compute_segments(low_hz, ISM_BAND_HZ[1], usable_hz)
    centers_hz = segments.centers_hz[segments.is_essential]
    assert all(
        np.abs(centers_hz - frequency_hz).min() + 1e6 <= usable_hz / 2 + 1
        for frequency_hz in get_channel_plan("zigbee")
    )


@pytest.mark.parametrize("mode", ["sweep", "adaptive"])
def test_beacon_of_any_period_is_observed(mode):
    start_s, end_s, center_hz = simulate_dwells(Plan(*ISM_BAND_HZ, mode), 200)
    for period_s in np.arange(0.05, 2, 0.01):
        beacon_times_s = 1 + period_s * np.arange(99)
        dwell_indices = np.searchsorted(start_s, beacon_times_s, "right") - 1
        assert ((beacon_times_s < end_s[dwell_indices]) & (np.abs(center_hz[dwell_indices] - 2425e6) < 9e6)).any()


def test_adaptive_plan_favors_common_channels_and_past_sightings():
    def measure_observed_fraction(plan, frequency_hz, **options):
        start_s, end_s, center_hz = simulate_dwells(plan, 30, **options)
        return (end_s - start_s)[np.abs(center_hz - frequency_hz) < 9.5e6].sum() / 30

    assert (
        min(
            measure_observed_fraction(Plan(*ISM_BAND_HZ), frequency_hz)
            for frequency_hz in (2405e6, 2425e6, 2450e6, 2475e6)
        )
        > 0.18
    )
    assert measure_observed_fraction(Plan(800e6, 1000e6), 868e6, signal_hz=868e6) > 3 * measure_observed_fraction(
        Plan(800e6, 1000e6), 868e6
    )


def test_narrow_band_and_fixed_plan_use_one_tuning():
    assert (
        set(simulate_dwells(Plan(2430e6, 2444e6), 1)[2])
        == set(simulate_dwells(Plan(2400e6, 2474e6, "fixed"), 1)[2])
        == {2437e6}
    )


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ((2e9, 1e9), "positive and ascending"),
        ((*ISM_BAND_HZ, "random"), "unknown plan mode 'random'"),
        ((*ISM_BAND_HZ, "adaptive", 0.1, 0.5), "at least 1.1"),
    ],
)
def test_invalid_plan_is_rejected(arguments, expected_message):
    with pytest.raises(InputError, match=expected_message):
        simulate_dwells(Plan(*arguments), 1)
