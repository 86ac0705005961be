"""Association of bursts across sensors, and localization of their emitters."""

import numpy as np
import pytest

from radioscape.errors import InputError, InputWarning
from radioscape.radiomap.sensing.association import (
    BURST_DTYPE,
    ObservationWindow,
    estimate_clock_offset_s,
    match_bursts,
)
from radioscape.radiomap.sensing.emitters import MAX_EMITTERS, PathLossLocator, SensorSite
from radioscape.radiomap.sensing.sensors import Sensors, read_sensors

SENSOR_POSITIONS_M = np.array([(0, 0), (30, 0), (30, 30), (0, 30), (15, 10)], float)
SENSORS = Sensors(tuple("abcde"), SENSOR_POSITIONS_M, np.array([-30.0, -20, -25, -35, -28]))
CLOCK_OFFSETS_S = np.array([0, 0.043, -0.031, 0.004, -0.012])


def compute_powers_dbfs(xy_m, power_dbm=-30):
    distance_m = np.linalg.norm(np.asarray(xy_m)[:, None] - SENSOR_POSITIONS_M, axis=2)
    return power_dbm - 30 * np.log10(np.hypot(distance_m, 1.5)) - SENSORS.gain_offset_db


def make_bursts(start_s, power_dbfs=-40, duration_s=400e-6, technology="zigbee", center_hz=2425e6):
    bursts = np.zeros(len(start_s), BURST_DTYPE)
    for name, value in zip(
        BURST_DTYPE.names, (technology, start_s, duration_s, center_hz, 2e6, power_dbfs), strict=True
    ):
        bursts[name] = value
    return bursts


def test_match_bursts_recovers_clock_offsets_without_mismatches():
    rng = np.random.default_rng(0)
    start_s = np.cumsum(500e-6 + rng.exponential(5e-3, 1000))
    bursts_by_sensor = []
    for (
        clock_offset_s
    ) in CLOCK_OFFSETS_S:  # the bursts are identical, except that the power encodes the transmission's index
        detected_indices = np.flatnonzero(rng.random(1000) < 0.8)
        bursts_by_sensor.append(
            make_bursts(
                start_s[detected_indices] + clock_offset_s + rng.normal(0, 20e-6, len(detected_indices)),
                detected_indices,
            )
        )
    [matches] = match_bursts(bursts_by_sensor)
    assert matches.offset_s - matches.offset_s[0] == pytest.approx(CLOCK_OFFSETS_S, abs=30e-6)
    transmission_indices = np.array(
        [np.append(bursts_by_sensor[sensor]["power_dbfs"], np.nan)[rows] for sensor, rows in enumerate(matches.rows.T)]
    )
    assert (np.nanmin(transmission_indices, 0) == np.nanmax(transmission_indices, 0)).all()
    assert 990 < len(matches.rows) <= 1000


def test_unrelated_traffic_gives_no_offset():
    rng = np.random.default_rng(0)
    for count in (20, 200, 4000):
        for _ in range(30):
            assert estimate_clock_offset_s(*(make_bursts(np.sort(rng.uniform(0, 10, count))) for _ in range(2))) is None


@pytest.mark.parametrize("overrides", [{"technology": "bluetooth"}, {"center_hz": 2430e6}, {"duration_s": 600e-6}])
def test_dissimilar_bursts_do_not_match(overrides):
    assert estimate_clock_offset_s(make_bursts(np.arange(9.0)), make_bursts(np.arange(9.0), **overrides)) is None


def test_periodic_beacon_gives_smallest_offset():
    start_s = np.arange(50) * 0.1024
    assert estimate_clock_offset_s(make_bursts(start_s + 0.03), make_bursts(start_s)) == pytest.approx(0.03)


def test_radius_is_calibrated_and_fix_is_independent_of_power():
    rng = np.random.default_rng(0)
    locator = PathLossLocator(SENSORS)
    true_xy_m = rng.uniform(-6, 36, (300, 2))
    power_dbfs = compute_powers_dbfs(true_xy_m) + rng.normal(0, 6, (300, 5))
    fixes = locator.locate(power_dbfs)
    assert 0.85 < np.mean(np.linalg.norm(fixes.points.xy_m - true_xy_m, axis=1) <= fixes.radius_m) < 0.97
    assert locator.locate(power_dbfs[:5] + 17).points.xy_m == pytest.approx(fixes.points.xy_m[:5])


def test_misses_reduce_error_and_two_sensors_give_no_fix():
    rng = np.random.default_rng(0)
    locator = PathLossLocator(SENSORS)
    true_xy_m = rng.uniform(0, 30, (200, 2))
    power_dbfs = compute_powers_dbfs(true_xy_m) + rng.normal(0, 4, (200, 5))
    is_missed = power_dbfs < np.median(power_dbfs, 1, keepdims=True)
    power_dbfs[is_missed] = np.nan
    error_without_misses_m, error_with_misses_m = (
        locator.locate(power_dbfs, miss_mask).points.xy_m - true_xy_m for miss_mask in (None, is_missed)
    )
    assert np.linalg.norm(error_with_misses_m, axis=1).mean() < np.linalg.norm(error_without_misses_m, axis=1).mean()
    assert np.isnan(locator.locate(np.array([[-40, -50, np.nan, np.nan, np.nan]])).radius_m).all()


def simulate_polls(site, power_dbfs, rng, duration_s):
    """Transmit each row of `power_dbfs` every 0.1 s, and yield a poll per second. The last sensor detects nothing."""
    for tick in range(10 * duration_s):
        start_s = 1e9 + tick / 10 + (np.arange(len(power_dbfs)) + rng.random() / 2) / len(power_dbfs) / 10
        for sensor, clock_offset_s in enumerate(CLOCK_OFFSETS_S):
            bursts = make_bursts(start_s + clock_offset_s, power_dbfs[:, sensor] + rng.normal(0, 1, len(start_s)))
            window_start_s = 1e9 + tick / 10 + clock_offset_s
            window = ObservationWindow(
                sensor, window_start_s, window_start_s + 0.1, 2423e6, 2427e6, bursts[: 0 if sensor == 4 else None]
            )
            site.buffer.add(window, tick / 10 + sensor / 10)
        if tick % 10 == 9:
            yield site.poll_emitters(tick / 10)


def test_two_emitters_on_one_channel_are_distinguished():
    site = SensorSite(SENSORS)
    true_xy_m = np.array([(4.0, 26.0), (26.0, 25.0)])
    polls = list(simulate_polls(site, compute_powers_dbfs(true_xy_m), np.random.default_rng(0), 15))
    assert len({emitter.name for emitters in polls for emitter in emitters}) == 2
    assert [emitter.burst_count for emitter in polls[-1]] == [10, 10]
    assert all(emitter.is_missed.tolist() == [False] * 4 + [True] for emitter in polls[-1])
    assert np.linalg.norm(site.locate(polls[-1]).points.xy_m - true_xy_m, axis=1).max() < 5
    site.poll_emitters(20)
    assert not site.poll_emitters(100)
    assert not len(site.registry)


def test_emitter_count_is_bounded():
    site = SensorSite(SENSORS)
    rng = np.random.default_rng(0)
    list(simulate_polls(site, rng.uniform(-120, 0, (150, 5)), rng, 4))
    assert len(site.registry) == MAX_EMITTERS


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a,0,0\nb,1,0", "3 to 64 sensors, not 2"),
        ("a,0,0\nb,1,0\na,0,1", "'a' is listed more than once"),
        ("a,0,0\nb,1,0\nc,1,0", "3 different positions"),
        ("a,0,0\nb,1,0\nc,,1", "row 4, column 'x_m'"),
        ("a,0,0\n,1,0\nc,0,1", "a name is needed"),
    ],
)
def test_invalid_sensor_table_is_rejected(tmp_path, rows, message):
    (path := tmp_path / "sensors.csv").write_text(f"sensor,x_m,y_m\n{rows}\n")
    with pytest.raises(InputError, match=message):
        read_sensors(path)


def test_unknown_column_warns(tmp_path):
    (path := tmp_path / "sensors.csv").write_text("sensor,x_m,y_m,gain_db\na,0,0,1\nb,1,0,1\nc,0,1,1\n")
    with pytest.warns(InputWarning, match="gain_db"):
        read_sensors(path)
