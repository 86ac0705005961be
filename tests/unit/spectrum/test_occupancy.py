import numpy as np
import pytest

from radioscape.spectrum.occupancy import aggregate_by_channel, aggregate_by_technology, summarize_occupancy
from radioscape.spectrum.results import BURST_DTYPE, Classification


def build_bursts(center_mhz, width_mhz=1.0, **columns):
    bursts = np.zeros(len(center_mhz), BURST_DTYPE)
    defaults = {"duration_s": 1e-3, "tuned_hz": 2440e6, "channel": np.nan, "power_dbfs": -30, "snr_db": 10}
    for name, values in (defaults | columns).items():
        bursts[name] = values
    bursts["low_hz"] = (np.array(center_mhz) - np.array(width_mhz) / 2) * 1e6
    bursts["high_hz"] = (np.array(center_mhz) + np.array(width_mhz) / 2) * 1e6
    return bursts


@pytest.mark.parametrize("aggregate", [aggregate_by_channel, aggregate_by_technology])
def test_empty_bursts_produce_no_rows(aggregate):
    assert len(aggregate(build_bursts([]), 1.0)) == 0


def test_rows_match_direct_computation():
    rng = np.random.default_rng(0)
    channel = rng.choice([1, 6, 11], 600)
    bursts = build_bursts(
        2407 + 5 * channel + rng.normal(0, 0.5, 600),
        rng.choice([17, 36], 600),
        technology=rng.integers(0, 2, 600),
        channel=channel,
        start_s=np.sort(rng.integers(0, 10_000, 600)) / 1e3,
        duration_s=rng.integers(1, 120, 600) / 1e3,
        power_dbfs=rng.normal(-40, 5, 600),
        snr_db=np.where(rng.random(600) < 0.3, np.nan, rng.normal(10, 5, 600)),
    )
    channels = aggregate_by_channel(bursts, 10.0)
    totals = aggregate_by_technology(bursts, 10.0)
    assert channels[["technology", "channel"]].tolist() == [
        (technology, number) for technology in (0, 1) for number in (1, 6, 11)
    ]
    assert totals["technology"].tolist() == [0, 1]
    for row in [*channels, *totals]:
        selected_bursts = bursts[bursts["technology"] == row["technology"]]
        if not np.isnan(row["channel"]):
            selected_bursts = selected_bursts[selected_bursts["channel"] == row["channel"]]
            assert row["center_hz"] == pytest.approx(
                np.median(selected_bursts["low_hz"] + selected_bursts["high_hz"]) / 2, abs=1
            )
        busy_mask = np.zeros(10_000, bool)
        for burst in selected_bursts:
            busy_mask[round(burst["start_s"] * 1e3) : round((burst["start_s"] + burst["duration_s"]) * 1e3)] = True
        assert row["bursts"] == len(selected_bursts)
        assert row["share"] == pytest.approx(busy_mask.mean())
        assert row["power_dbfs"] == pytest.approx(np.median(selected_bursts["power_dbfs"]))
        assert row["snr_db"] == pytest.approx(np.nanmedian(selected_bursts["snr_db"]))


def test_snr_is_nan_only_if_all_bursts_are_nan():
    rows = aggregate_by_channel(build_bursts([2402, 2402, 2426], snr_db=[np.nan, np.nan, 7]), 1.0)
    np.testing.assert_array_equal(rows["snr_db"], [np.nan, 7])


def test_frequency_hopper_without_channels_has_one_row_per_frequency():
    rng = np.random.default_rng(1)
    hops_mhz = rng.integers(-10, 11, 5000)
    bursts = build_bursts(hops_mhz + rng.uniform(-0.14, 0.14, 5000), rng.uniform(0.9, 1.3, 5000), tuned_hz=np.nan)
    rows = aggregate_by_channel(bursts, 1.0)
    np.testing.assert_allclose(rows["center_hz"], np.arange(-10, 11) * 1e6, atol=50e3)
    assert rows["bursts"].tolist() == np.bincount(hops_mhz + 10).tolist()
    assert rows["offset"].all()


def test_tone_is_grouped_separately_from_wideband_signal():
    rows = aggregate_by_channel(build_bursts([2440, 2441, 2439.2, 2440.5], [18, 17, 16, 0.2]), 1.0)
    assert rows["bursts"].tolist() == [3, 1]


def test_same_channel_number_in_two_bands_produces_two_rows():
    rows = aggregate_by_channel(build_bursts([2412, 5955, 2412], 18, channel=1), 1.0)
    assert rows[["center_hz", "bursts"]].tolist() == [(2412e6, 2), (5955e6, 1)]


def test_offsets_are_grouped_separately_from_absolute_frequencies():
    rows = aggregate_by_channel(build_bursts([7, 7], tuned_hz=[np.nan, 8e6]), 1.0)
    assert rows["offset"].tolist() == [False, True]


def test_each_burst_of_wide_sweep_is_counted_once():
    rng = np.random.default_rng(2)
    burst_count = 100_000
    bursts = build_bursts(
        rng.uniform(100, 6000, burst_count), 2 ** rng.uniform(-2, 5, burst_count), start_s=np.arange(burst_count) * 1e-3
    )
    rows = aggregate_by_channel(bursts, 100.0)
    assert rows["bursts"].sum() == burst_count
    assert rows["share"].sum() == pytest.approx(1)


def summarize_bursts(bursts, observed_s):
    return summarize_occupancy(Classification("a", 20e6, 10.0, (), {}, ("wifi",), bursts, (), observed_s=observed_s))


def test_occupancy_is_normalized_by_observation_time():
    """The fourth burst is from a tuning that does not contain its channel's center, and so misses most bursts."""
    bursts = build_bursts(
        [2412, 2412, 2437, 2416, 3],
        [17, 17, 17, 8, 1],
        channel=[1, 1, 6, 1, np.nan],
        tuned_hz=[2410e6, 2415e6, 2437e6, 2423e6, np.nan],
        start_s=np.arange(5),
        duration_s=[0.5, 0.5, 0.1, 0.2, 0.1],
    )
    totals, channels = summarize_bursts(bursts, {2410e6: 1, 2415e6: 1, 2423e6: 1, 2437e6: 4, None: 0.5})
    assert channels["share"] == pytest.approx([0.5, 0.025, 0.2])
    assert channels["bursts"].tolist() == [3, 1, 1]
    assert totals["share"] == pytest.approx([0.5])


@pytest.mark.parametrize(("observed_s", "expected_share"), [({2440e6: 4}, 0.25), ({}, 0.1)])
def test_gaps_are_excluded_from_observation_time(observed_s, expected_share):
    totals, channels = summarize_bursts(build_bursts([2440], duration_s=1), observed_s)
    assert [*totals["share"], *channels["share"]] == pytest.approx([expected_share, expected_share])


@pytest.mark.parametrize(("bandwidth_hz", "expected_share"), [(None, 0.25), (28e6, 0.25), (10e6, 0.5)])
def test_share_excludes_tunings_whose_filter_blocks_channel(bandwidth_hz, expected_share):
    bursts = build_bursts([2425], [2], channel=15, tuned_hz=2423e6, duration_s=0.5)
    observed_s = {2423e6: 1, 2433e6: 1, 2437e6: 1}
    result = Classification(
        "a", 20e6, 3.0, (), {}, ("zigbee",), bursts, (), observed_s=observed_s, bandwidth_hz=bandwidth_hz
    )
    assert summarize_occupancy(result)[1]["share"] == pytest.approx([expected_share])
