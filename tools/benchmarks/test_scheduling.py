"""The receiver policy, hop plans and the scheduler service."""

import math
import time
from functools import partial
from itertools import cycle

import numpy as np
import pytest

from radioscape._core.csv_output import OutputColumn, write_csv
from radioscape._core.plot_style import save_figure
from radioscape.perception.tuner import Tuner
from radioscape.rpc.plans import encode_plan_report
from radioscape.scheduling.fleet import Fleet, Receiver, read_fleet
from radioscape.scheduling.hopping import Hopper, Plan
from radioscape.scheduling.orders import Signal
from radioscape.scheduling.plotting import draw_replay
from radioscape.scheduling.policy import Policy, compute_min_hold_s
from radioscape.scheduling.presence import SIGNAL_TTL_S, compute_hold_times_s
from radioscape.scheduling.replay import (
    DEFAULT_TIMEOUT_S,
    SightingLog,
    compute_timeout_intervals,
    evaluate_schedule,
    merge_sightings,
    read_sightings,
    replay_sightings,
)
from radioscape.scheduling.simulator import REFERENCE_FLEET, build_sightings_table, format_reference_fleet, simulate_day
from radioscape.v1.spectrum_pb2 import Burst
from tools.benchmarks.timing import feature, measure_time_s, target
from tools.testing.processes import Platform, wait_until
from tools.testing.streams import build_fleet_toml, build_sightings, publish_sightings

DAY_S = 86_400
BANDS_HZ = (902e6, 928e6), (2400e6, 2483.5e6), (5150e6, 5895e6)
TUNER = Tuner(((1e6, 6e9),), 2e6)
LOW_HZ, HIGH_HZ = BANDS_HZ[1]
BANDWIDTH_HZ = 20e6
SETTLE_S = 0.002
MAX_DELAY_S = 30.0
# Channel sets in MHz, the bandwidth that must be observed, the packet duration, and common packet intervals.
EMITTERS = {
    "wifi": ([(2412,), (2437,), (2462,)], 8.5e6, 0.001, (0.1024,)),
    "ble": ([(2402, 2426, 2480)], 1e6, 0.0004, (0.02, 0.1, 0.1525, 0.25, 0.5, 1.0)),
    "zigbee": ([(2405,), (2425,), (2450,), (2475,)], 2e6, 0.001, (0.12288, 0.24576, 0.49152, 0.98304)),
}


@pytest.fixture
def hop_plan(size):
    return Plan(2400e6, 2400e6 + 1e6 * size)


@feature("sightings", 10_000, 300_000)
def test_replay_files(compare, tmp_path, rng, size):
    """One simulated day of about 300,000 sightings is repeated up to `size`."""
    fleet_path = tmp_path / "fleet.toml"
    sightings_path = tmp_path / "day.csv"
    fleet_path.write_text(format_reference_fleet())
    time_s, names, _ = (column.values for column in build_sightings_table(simulate_day(rng)[0]))
    days, rows = np.divmod(np.arange(size), len(time_s))
    write_csv(
        [OutputColumn("time_s", time_s[rows] + DAY_S * days, 3), OutputColumn("signal", names[rows])], sightings_path
    )
    compare(
        library=lambda: replay_sightings(read_fleet(fleet_path), read_sightings(sightings_path)),
        command=["schedule", "replay", fleet_path, sightings_path, "--json"],
    )


@feature("signals", 6, 100)
def test_replay_with_bands_and_priorities(compare, rng, size):
    receivers = tuple(
        Receiver(f"r{index}", rng.uniform(20, 40), 10, 0.5, BANDS_HZ[index % 3 : index % 3 + 1 + index % 2])
        for index in range(size // 3)
    )
    times_s = {}
    for signal, time_s in simulate_day(rng, size, 7200)[0].times_s.items():
        frequency_hz = rng.uniform(*BANDS_HZ[rng.integers(3)])
        times_s[Signal(signal.name, frequency_hz, frequency_hz)] = time_s
    compare(library=lambda: replay_sightings(Fleet(0.7, receivers, {"*0": 2, "*1": 1, "*2": -1}), SightingLog(times_s)))


@feature("hours", 2, 24)
def test_plot_replay(compare, tmp_path, rng, size):
    result = replay_sightings(REFERENCE_FLEET, simulate_day(rng, duration_s=3600 * size)[0])
    compare(
        library=lambda: save_figure(
            draw_replay(REFERENCE_FLEET, result, DEFAULT_TIMEOUT_S, "day", True), tmp_path / "day.png"
        )
    )


@feature("hours", 2, 24)
def test_simulate_sightings(compare, size):
    compare(library=lambda: simulate_day(np.random.default_rng(size), duration_s=3600 * size))


@feature("mhz", 10, 170)
def test_plan_and_hop_1000_times(compare, rng, hop_plan):
    def run_hopper():
        hopper = Hopper(hop_plan, 2e6, rng)
        now_s = 0.0
        for _ in range(1000):
            center_hz, dwell_s = hopper.select_next_dwell(now_s)
            now_s += dwell_s
            hopper.record_sighting(now_s, center_hz - 1e5, center_hz + 1e5)

    compare(library=run_hopper)


@feature("mhz", 10, 170, rpcs="PlanService/ReportPlan,SetPlan")
def test_report_and_set_hop_plan(compare, server, hop_plan):
    def report_and_set():
        server.client.plans.report(encode_plan_report("roof", TUNER, hop_plan, None, True))
        server.client.plans.set("roof", hop_plan)

    compare(grpc=report_and_set)


@feature("mhz", 10, 170, rpcs="PlanService/GetPlan")
def test_get_hop_plan(compare, server, hop_plan):
    server.client.plans.report(encode_plan_report("roof", TUNER, hop_plan, None, True))
    command = ["plan", "roof", "--json", "--server", server.service.address]
    compare(grpc=lambda: server.client.plans.get("roof"), command=command)


@feature("receivers", 6, 100, rpcs="SchedulerService/SetFleet")
def test_read_and_set_fleet(compare, server, tmp_path, size):
    path = tmp_path / "fleet.toml"
    text = build_fleet_toml(*(f"r{index}" for index in range(size)))
    path.write_text(text)
    compare(
        library=lambda: read_fleet(path),
        command=["schedule", "fleet", path, "--server", server.service.address],
        grpc=lambda: server.client.schedule.set_fleet(text),
    )


@feature("receivers", 6, 100, rpcs="SchedulerService/SetOverride,Watch,Acknowledge,GetSchedule,GetFleet")
def test_override_and_acknowledge_order(compare, server, size):
    schedule = server.client.schedule
    receiver = f"first-of-{size}"
    signals = cycle(("wifi-1", "wifi-6"))
    schedule.set_fleet(build_fleet_toml(receiver, *(f"r{index}" for index in range(1, size))))
    wait_until(lambda: schedule.acknowledge(receiver, 0) and schedule.status().receivers[0].order.id)
    orders = (order for response in schedule.watch([receiver]) for order in response.orders)

    def override_and_acknowledge():
        signal = next(signals)
        schedule.override(receiver, True, signal)
        schedule.acknowledge(receiver, next(order for order in orders if order.signal.name == signal).id)
        schedule.status()
        schedule.fleet()

    compare(grpc=override_and_acknowledge)


@target
@pytest.mark.parametrize("seed", range(5))
def test_policy_coverage_and_saving(record, dry_run, seed):
    log, intervals = simulate_day(np.random.default_rng(seed), duration_s=7200 if dry_run else DAY_S)
    result = replay_sightings(REFERENCE_FLEET, log, activity_intervals=intervals)
    timeouts_s = np.geomspace(8, 400, 30)
    policy = result.policy
    baselines = [
        evaluate_schedule(REFERENCE_FLEET, compute_timeout_intervals(log, timeout), intervals, result.span_s)
        for timeout in timeouts_s
    ]
    dominating_count = sum(
        fixed_policy.saving >= policy.saving and fixed_policy.coverage >= policy.coverage for fixed_policy in baselines
    )
    record("coverage_percent", 100 * policy.coverage, minimum=99)
    record("percent_of_optimal_saving", 100 * policy.saving / result.optimum.saving, minimum=90)
    record("dominating_fixed_timeout_count", dominating_count, maximum=0)


@target
@pytest.mark.parametrize("period_dwells", [4, 25])
def test_policy_at_low_duty_cycle(record, dry_run, period_dwells):
    """The radio observes one 70 ms dwell in `period_dwells`. The idle timer counts observed or wall-clock time."""
    dwell_s = 0.07
    results = {"observed_time": [], "wall_clock": []}
    dwell_count = round(DAY_S / dwell_s / period_dwells)
    for seed in range(1 if dry_run else 5):
        rng = np.random.default_rng(seed)
        log, intervals = simulate_day(rng)
        starts_s = dwell_s * (period_dwells * np.arange(dwell_count) + rng.uniform(0, period_dwells - 1, dwell_count))
        edges_s = np.add.outer(starts_s, [0, dwell_s]).ravel()
        observed_s = dwell_s * ((np.arange(2 * dwell_count) + 1) // 2)
        detections = {signal: time_s[edges_s.searchsorted(time_s) % 2 == 1] for signal, time_s in log.times_s.items()}
        awake_intervals = {}
        for signal, time_s in detections.items():
            timer_s = np.interp(time_s, edges_s, observed_s)
            expiry_s = np.interp(
                timer_s + compute_hold_times_s(timer_s, compute_min_hold_s(REFERENCE_FLEET)), observed_s, edges_s
            )
            awake_intervals[signal] = merge_sightings(time_s, np.minimum(expiry_s - time_s, SIGNAL_TTL_S), 1)
        wall_clock = replay_sightings(REFERENCE_FLEET, SightingLog(detections), activity_intervals=intervals)
        outcomes = evaluate_schedule(REFERENCE_FLEET, awake_intervals, intervals, wall_clock.span_s), wall_clock.policy
        for rows, result in zip(results.values(), outcomes, strict=True):
            rows.append((result.coverage, result.saving / wall_clock.optimum.saving))
    for name, rows in results.items():
        coverage, relative_saving = np.mean(rows, axis=0)
        record(f"{name}_coverage_percent", 100 * coverage)
        record(f"{name}_percent_of_optimal_saving", 100 * relative_saving)


def simulate_dwells(mode, duration_s=400):
    """Return rows of start, end and center frequency. `round_robin` is the baseline: equal segments of 100 ms."""
    if mode == "round_robin":
        segment_count = math.ceil((HIGH_HZ - LOW_HZ) / BANDWIDTH_HZ)
        index = np.arange(round(duration_s / (0.1 + SETTLE_S)))
        start_s = index * (0.1 + SETTLE_S) + SETTLE_S
        center_hz = LOW_HZ + (index % segment_count + 0.5) * (HIGH_HZ - LOW_HZ) / segment_count
        return np.column_stack([start_s, start_s + 0.1, center_hz])
    hopper = Hopper(Plan(LOW_HZ, HIGH_HZ, mode), BANDWIDTH_HZ, np.random.default_rng(0), SETTLE_S)
    now_s = 0.0
    rows = []
    while now_s < duration_s:
        center_hz, dwell_s = hopper.select_next_dwell(now_s)
        rows.append((now_s + SETTLE_S, now_s + SETTLE_S + dwell_s, center_hz))
        now_s = rows[-1][1]
    return np.array(rows)


def find_detection_times_s(dwells, packet_times_s, channels_mhz, bandwidth_hz, packet_s):
    dwell = dwells[np.searchsorted(dwells[:, 0], packet_times_s, "right") - 1]
    is_tuned = (np.abs(np.array(channels_mhz) * 1e6 - dwell[:, 2:]) + bandwidth_hz / 2 <= BANDWIDTH_HZ / 2).any(1)
    return packet_times_s[is_tuned & (packet_times_s + packet_s <= dwell[:, 1])]


def simulate_mean_delay_s(dwells, technology, traffic, trial_count):
    rng = np.random.default_rng(0)
    delays_s = []
    channel_sets, bandwidth_hz, packet_s, intervals_s = EMITTERS[technology]
    for trial in range(trial_count):
        start_s = rng.uniform(5, 360)
        interval_s = intervals_s[trial % len(intervals_s)]
        packet_count = round(MAX_DELAY_S / interval_s)
        if traffic == "poisson":
            gaps_s = rng.exponential(interval_s, packet_count)
        else:  # the BLE standard adds up to 10 ms to each advertising interval
            gaps_s = interval_s + (technology == "ble") * rng.uniform(0, 0.01, packet_count)
        times_s = start_s + gaps_s.cumsum() - (traffic == "periodic") * interval_s * rng.random()
        channels_mhz = channel_sets[rng.integers(len(channel_sets))]
        detections_s = find_detection_times_s(dwells, times_s, channels_mhz, bandwidth_hz, packet_s)
        delays_s.append(min([*detections_s[:1] - start_s, MAX_DELAY_S]))
    return np.mean(delays_s)


@target
def test_hopping_detection_delay(record, dry_run):
    dwells = {mode: simulate_dwells(mode) for mode in ("adaptive", "round_robin")}
    rows = []
    for traffic in ("periodic", "poisson"):
        for technology in EMITTERS:
            rows.append(
                [simulate_mean_delay_s(dwells[mode], technology, traffic, 6 if dry_run else 1200) for mode in dwells]
            )
            for mode, delay_s in zip(dwells, rows[-1], strict=True):
                record(f"{traffic}_{technology}_{mode}_s", delay_s)
        record(f"{traffic}_ratio_to_round_robin", np.divide(*np.mean(rows[-len(EMITTERS) :], axis=0)))
    record("ratio_to_round_robin", np.divide(*np.mean(rows, axis=0)), maximum=0.7)


@target
@pytest.mark.parametrize(("mode", "max_count"), [("adaptive", 0), ("round_robin", math.inf)])
def test_hopping_phase_lock(record, mode, max_count):
    """Count the periodic beacons, of 2,970, that are not detected within 100 periods."""
    dwells = simulate_dwells(mode)
    undetected_count = sum(
        find_detection_times_s(dwells, start_s + np.arange(0, 100 * period_s, period_s), (2425,), 2e6, 0.001).size == 0
        for period_s in np.arange(0.02, 2, 0.002)
        for start_s in (10, 50.25, 100.13)
    )
    record("undetected_beacon_count", undetected_count, maximum=max_count)


@target
def test_decision_time_for_1000_receivers(record):
    """The three decisions assign idle receivers, handle more signals than receivers, and preempt every receiver."""
    rng = np.random.default_rng(0)
    bands_hz = [(low_hz, low_hz + 2e9) for low_hz in rng.uniform(1e9, 4e9, 1000)]
    receivers = tuple(Receiver(f"r{i}", rng.uniform(20, 40), 10, 0.5, (band,)) for i, band in enumerate(bands_hz))
    policy = Policy(Fleet(0.7, receivers, {"urgent*": 1}))
    policy.saw(-100, Signal("warm-up"))
    policy.watched(-100, 0)
    for now_s, (name, signal_count) in enumerate((("initial", 1000), ("surplus", 500), ("urgent", 1000))):
        for index, frequency_hz in enumerate(rng.uniform(1.5e9, 5.5e9, signal_count).tolist()):
            policy.saw(now_s, Signal(f"{name}{index}", frequency_hz, frequency_hz))
        record(f"{name}_ms", 1e3 * measure_time_s(partial(policy.decide, now_s), time.process_time), maximum=50)


@target
@pytest.mark.parametrize("receiver_count", [6, 1000])
def test_sighting_to_order_latency(record, tmp_path, dry_run, receiver_count):
    """Each sighting is of a new signal with a higher priority, so each causes an order."""
    sighting_count = 3 if dry_run else 300
    window_s = 0.03
    rng = np.random.default_rng(0)
    latencies_ms = []
    names = [f"r{index}" for index in range(receiver_count)]
    priorities = "[priority]\n" + "".join(f"s{index} = {index}\n" for index in range(sighting_count))
    with Platform(tmp_path) as platform:
        schedule = platform.client(platform.serve("scheduler", receiver_timeout_s=3600, max_calls_per_s=5000)).schedule
        schedule.set_fleet(build_fleet_toml(*names, extra=priorities))
        for name in names:
            schedule.acknowledge(name, 0)
        wait_until(lambda: schedule.status().receivers[0].order.awake)
        publish_sightings(platform.redis.client, build_sightings(0, window_s))
        wait_until(lambda: not schedule.status().receivers[0].order.awake)
        responses = schedule.watch()
        next(responses)
        orders = (order for response in responses for order in response.orders)
        for index in range(sighting_count):
            time.sleep(rng.uniform(0, 2 * window_s))
            sightings = build_sightings((index + 1) * window_s, (index + 2) * window_s)
            sightings.bursts.append(Burst(technology=f"s{index}", start_s=(index + 1) * window_s))
            start_time = time.perf_counter()
            publish_sightings(platform.redis.client, sightings)
            next(order for order in orders if order.signal.name == f"s{index}")
            latencies_ms.append(1e3 * (time.perf_counter() - start_time))
    record("p99_ms", np.percentile(latencies_ms, 99), maximum=100)
    record("median_ms", np.median(latencies_ms))
