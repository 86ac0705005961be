"""Tests on the real binding. With `encode_state=1`, each sample encodes its actual index and center frequency."""

import time
from contextlib import closing
from itertools import groupby, pairwise

import numpy as np
import pytest

from radioscape.errors import InputError
from radioscape.perception import sensor as sensors
from radioscape.perception.sensor import Sensor
from radioscape.scheduling.hopping import Plan
from radioscape.spectrum.radios.radio import Radio, RadioSettings, SampleScaler
from radioscape.spectrum.radios.timeline import Timeline
from radioscape.spectrum.recording import to_complex

RATE_HZ = 4e6
FIXED_PLAN = Plan(2425e6, 2425e6, "fixed")
SWEEP_PLAN = Plan(900e6, 912e6, "sweep", 0.02)


def record_blocks(radio, plan, duration_s, events=(), **arguments):
    """Return the blocks, sensor and warnings. `events` maps recording times in seconds to callbacks on the sensor."""
    blocks = []
    warnings = []
    events = sorted(dict(events).items())
    with Sensor(
        RadioSettings(radio.make_address(encode_state=1, **arguments), RATE_HZ), notify=warnings.append
    ) as sensor:
        sensor.follow(plan)
        for block in sensor.recording(duration_s).blocks():
            blocks.append(block)
            while events and block.start_sample >= events[0][0] * RATE_HZ:
                events.pop(0)[1](sensor)
    return blocks, sensor, warnings


def measure_gaps(blocks):
    """Return the reported and the actual sample count of each gap."""
    reported_counts = [
        after.start_sample - before.start_sample - len(before.pairs) for before, after in pairwise(blocks)
    ]
    actual_counts = [int(after.pairs[0, 0] - before.pairs[-1, 0] - 1) for before, after in pairwise(blocks)]
    return [pair for pair in zip(reported_counts, actual_counts, strict=True) if any(pair)]


@pytest.mark.parametrize(("sample_format", "dtype"), [("CS8", np.int8), ("CS16", np.int16), ("CF32", np.float32)])
def test_samples_retain_native_dtype_and_amplitude(radio, sample_format, dtype):
    with closing(Radio(RadioSettings(radio.make_address(format=sample_format), RATE_HZ, 40, "TX/RX"))) as device:
        iq_samples = [device.read().iq_samples for _ in range(3)][-1]
    assert iq_samples.dtype == dtype
    assert to_complex(iq_samples).real.std() == pytest.approx(0.12, rel=0.05)


def test_scaling_does_not_overflow():
    scaler = SampleScaler("CS16", 2048)
    assert scaler.scale_samples(np.int16([[-2048, 2048]])).tolist() == [[-32768, 32752]]
    assert scaler.scale_samples(np.int16([[9000, 1]])).tolist() == [[9000, 1]]
    assert SampleScaler("CS12", 2048).format == "CF32"


@pytest.mark.parametrize("has_clock", [1, 0])
def test_hops_have_correct_frequency_and_time_without_gaps(radio, has_clock):
    start_ns = time.time_ns()
    blocks, sensor, _ = record_blocks(radio, SWEEP_PLAN, 0.6, clock=has_clock)
    assert all((block.pairs[:, 1] == np.float32(block.center_hz / 1e6)).all() for block in blocks)
    assert len({block.center_hz for block in blocks}) >= 4
    assert {reported_count for reported_count, _ in measure_gaps(blocks)} == {0}
    assert sensor.gap_count == 0
    origins_ns = np.array([block.start_ns - round(float(block.pairs[0, 0]) / RATE_HZ * 1e9) for block in blocks])
    assert np.ptp(origins_ns[len(blocks) // 2 :]) < 5e6
    assert start_ns < origins_ns.min() < blocks[-1].start_ns < time.time_ns()


@pytest.mark.parametrize(("has_clock", "tolerance"), [(1, 0), (0, 0.05 * RATE_HZ)])
def test_overflow_is_reported_as_gap_of_correct_length(radio, has_clock, tolerance):
    blocks, sensor, _ = record_blocks(
        radio, FIXED_PLAN, 0.8, {0.1: lambda _: radio.inject_overflow(1_000_003)}, clock=has_clock
    )
    ((reported_count, actual_count),) = measure_gaps(blocks)
    assert actual_count >= 1_000_003
    assert abs(reported_count - actual_count) <= tolerance
    assert (sensor.gap_count, sensor.lost_samples) == (1, reported_count)


def test_unreported_loss_is_detected_from_host_clock():
    timeline = Timeline(1000)
    starts = [timeline.append_samples(10, None, False, index / 100 + 0.3 * (index > 50)) for index in range(1, 400)]
    assert starts[-1] - 10 * 398 == pytest.approx(300, abs=2)


def test_samples_dropped_for_slow_consumer_are_counted(radio, monkeypatch):
    monkeypatch.setattr(sensors, "_MAX_QUEUED_BYTES", 2**21)
    blocks, sensor, _ = record_blocks(radio, FIXED_PLAN, 0.8, {0: lambda _: time.sleep(0.3)})
    assert sensor.lost_samples > 0
    assert all(reported_count == actual_count for reported_count, actual_count in measure_gaps(blocks))


def test_reconnection_reports_outage_as_gap(radio):
    def disconnect_temporarily(_):
        radio.unplug()
        time.sleep(0.7)
        radio.plug_in()

    blocks, sensor, warnings = record_blocks(radio, FIXED_PLAN, 2, {0.1: disconnect_temporarily})
    ((before, after),) = [pair for pair in pairwise(blocks) if pair[0].segment != pair[1].segment]
    assert sensor.gap_count == 1
    assert sensor.lost_samples / RATE_HZ == pytest.approx((after.start_ns - before.start_ns) / 1e9, abs=0.1)
    assert "retrying" in warnings[0]
    assert warnings[1:] == ["the radio has reconnected"]


def test_recording_ends_at_duration_while_disconnected(radio):
    blocks, sensor, _ = record_blocks(radio, SWEEP_PLAN, 0.5, {0.05: lambda _: radio.unplug()})
    assert blocks
    assert 0.1 < sensor.lost_samples / RATE_HZ < 0.5


def test_plan_changes_while_streaming_and_invalid_plan_is_rejected(radio):
    def follow_out_of_range_plan(sensor):
        with pytest.raises(InputError, match="no centre frequency of 7000 MHz"):
            sensor.follow(Plan(7e9, 7e9, "fixed"))

    events = {
        0.05: follow_out_of_range_plan,
        0.1: lambda sensor: sensor.follow(Plan(915e6, 915e6, "fixed")),
        0.35: lambda sensor: sensor.follow(Plan(3050e6, 3050e6, "fixed")),
    }
    blocks, sensor, _ = record_blocks(radio, FIXED_PLAN, 0.8, events)
    assert [center_hz for center_hz, _ in groupby(block.center_hz for block in blocks)] == [2425e6, 915e6]
    assert all((block.pairs[:, 1] == block.center_hz / 1e6).all() for block in blocks)
    assert "cannot tune to 3050 MHz" in sensor.plan_runner.rejected_plan[1]
