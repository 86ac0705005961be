"""Tests of channel occupancy, from sightings through the stored hashes to the console's rows."""

import time
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from prometheus_client import REGISTRY

from radioscape.rpc.common import MAX_MESSAGE_BYTES, encode_timestamp
from radioscape.v1.classifier_pb2 import GetOccupancyRequest
from radioscape.v1.spectrum_pb2 import Burst, Sightings, Source
from radioscape_services.classifier import occupancy
from radioscape_services.console.pages.spectrum_occupancy import compute_occupancy_history


def build_minute_hash(*dwells, bandwidth_hz=0):
    """Return one minute's hash. Each dwell is one second: a center in MHz, and each Wi-Fi channel's busy time."""
    totals = Counter()
    for center_mhz, busy_s in dwells:
        edges_hz = {"low_hz": (center_mhz - 8) * 1e6, "high_hz": (center_mhz + 8) * 1e6}
        bursts = [
            Burst(technology="wifi", channel=channel, duration_s=duration_s, **edges_hz)
            for channel, duration_s in busy_s.items()
        ]
        source = Source(sample_rate_hz=20e6, bandwidth_hz=bandwidth_hz)
        totals.update(
            occupancy.compute_increments(
                Sightings(source=source, end_sample=20_000_000, center_hz=center_mhz * 1e6, bursts=bursts)
            )
        )
    return {name.encode(): b"%d" % round(amount) for name, amount in totals.items()}


def read_history(hashes):
    pipeline = SimpleNamespace(hgetall=lambda key: None, execute=lambda: hashes)
    end_ns = (int(time.time()) // 60) * 60 * 10**9
    start_time = encode_timestamp(end_ns - len(hashes) * 60 * 10**9)
    end_time = encode_timestamp(end_ns)
    request = GetOccupancyRequest(sensor="roof", start_time=start_time, end_time=end_time)
    return occupancy.read_history(SimpleNamespace(pipeline=lambda _: pipeline), request)


def get_console_rows(*hashes):
    client = SimpleNamespace(occupancy=lambda *_: read_history(hashes).minutes)
    return {row["channel"]: row for row in compute_occupancy_history(client, "roof", 30)["rows"]}


def test_channel_occupancy_is_normalized_by_observation_time():
    hopping = build_minute_hash((2412, {1: 0.6}), (2424, {1: 0.1, 6: 0.2}), (2462, {None: 0.3}))
    rows_by_channel = get_console_rows(hopping, build_minute_hash((2412, {})), build_minute_hash((2462, {})))
    assert {name: row["share"] for name, row in rows_by_channel.items()} == pytest.approx(
        {"1": 0.3, "6": 0.2, "unknown": 0.06}
    )
    assert [fraction for fraction in rows_by_channel["1"]["shares"] if fraction is not None] == pytest.approx([0.6, 0])


@pytest.mark.parametrize(("bandwidth_hz", "expected"), [(10e6, 0.6), (20e6, 0.3), (0, 0.3), (float("nan"), 0.3)])
def test_channel_outside_filter_bandwidth_is_not_observed(bandwidth_hz, expected):
    minute = build_minute_hash((2412, {1: 0.6}), (2420, {}), bandwidth_hz=bandwidth_hz)
    assert get_console_rows(minute)["1"]["share"] == pytest.approx(expected)


def test_metrics_count_busy_and_observed_time():
    def get_observed_s(channel):
        labels = {"technology": "wifi", "channel": channel, "source": "recorded", "data": "real"}
        label_sets = (labels | {"part": part} for part in ("busy", "all"))
        return np.array(
            [
                REGISTRY.get_sample_value("radioscape_in_view_seconds_total", sample_labels) or 0
                for sample_labels in label_sets
            ]
        )

    initial_s = get_observed_s("1"), get_observed_s("6")
    for dwell in ((2412, {1: 0.6}), (2424, {1: 0.1}), (2412, {}), (2437, {6: 0.2})):
        occupancy.update_metrics(
            Sightings(), {name.decode(): int(amount) for name, amount in build_minute_hash(dwell).items()}
        )
    np.testing.assert_allclose(
        [get_observed_s("1") - initial_s[0], get_observed_s("6") - initial_s[1]], [[0.6, 2], [0.2, 1]]
    )


def test_minute_without_tunings_uses_total_observed_time():
    assert get_console_rows({b"observed": b"4000000", b"busy:6:wifi": b"1000000"})["6"]["share"] == pytest.approx(0.25)


def test_wide_sweep_history_is_paginated_below_message_limit():
    sweep = {b"tuning %d 20000000" % center_mhz: b"1000" for center_mhz in range(1000, 2000)}
    response = read_history([sweep] * 240)
    assert response.ByteSize() < MAX_MESSAGE_BYTES
    assert response.next_start_time.seconds == response.minutes[-1].start_time.seconds + 60


@pytest.mark.parametrize(("channel", "lower_mhz", "upper_mhz"), [(1, 2412, 5955), (149, 5745, 6695)])
def test_channels_with_one_number_in_two_bands_stay_separate(channel, lower_mhz, upper_mhz):
    def get_in_view_s(channel_id, part):
        labels = {"technology": "wifi", "channel": channel_id, "part": part, "source": "recorded", "data": "real"}
        return REGISTRY.get_sample_value("radioscape_in_view_seconds_total", labels) or 0

    dwells = (lower_mhz, {channel: 0.6}), (upper_mhz, {channel: 0.1})
    fractions = {name: row["share"] for name, row in get_console_rows(build_minute_hash(*dwells)).items()}
    assert fractions == pytest.approx({f"{channel}": 0.6, f"{channel} (6 GHz)": 0.1})

    series = [(channel_id, part) for channel_id in (f"{channel}", f"6g-{channel}") for part in ("busy", "all")]
    initial_s = np.array([get_in_view_s(*labels) for labels in series])
    for dwell in dwells:
        occupancy.update_metrics(
            Sightings(), {name.decode(): int(amount) for name, amount in build_minute_hash(dwell).items()}
        )
    np.testing.assert_allclose([get_in_view_s(*labels) for labels in series] - initial_s, [0.6, 1, 0.1, 1])


@pytest.mark.parametrize(
    ("tunings_mhz", "expected_band", "expected_name"),
    [([2412], "2.4GHz", "1"), ([5955], "6GHz", "1 (6 GHz)"), ([2412, 5955], "", "1 (band unknown)")],
)
def test_band_of_fields_stored_without_one_is_inferred_from_tunings(tunings_mhz, expected_band, expected_name):
    fields = {b"observed": b"4000000", b"busy:1:wifi": b"1000000", b"bursts:1:wifi": b"7"}
    fields |= {b"tuning %d 20000000" % mhz: b"%d" % (4_000_000 // len(tunings_mhz)) for mhz in tunings_mhz}
    (row,) = read_history([fields]).minutes[0].channels
    assert (row.technology, row.channel, row.band, row.bursts, row.busy_s) == ("wifi", 1, expected_band, 7, 1)
    assert get_console_rows(fields)[expected_name]["share"] == pytest.approx(0.25)


def test_fields_with_and_without_band_are_summed_in_one_minute():
    (row,) = read_history([build_minute_hash((2412, {1: 0.5})) | {b"busy:1:wifi": b"250000"}]).minutes[0].channels
    assert (row.band, row.busy_s) == ("2.4GHz", 0.75)
