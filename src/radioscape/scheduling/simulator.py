"""Simulated sighting logs of intermittent emitters."""

import numpy as np

from radioscape._core.csv_output import OutputColumn, OutputTable
from radioscape.scheduling.fleet import Fleet, Receiver
from radioscape.scheduling.orders import Signal
from radioscape.scheduling.replay import SightingLog, SignalIntervals

REFERENCE_FLEET = Fleet(0.7, tuple(Receiver(f"usrp{number}", 34.7, 16.2, 0.5) for number in range(1, 7)))


def format_reference_fleet() -> str:
    """Return `REFERENCE_FLEET` as the text of a fleet file."""
    receiver_tables = (
        f'\n[[receiver]]\nname = "{receiver.name}"\n'
        f"active_w = {receiver.active_w}\nstandby_w = {receiver.standby_w}\nwake_s = {receiver.wake_s}\n"
        for receiver in REFERENCE_FLEET.receivers
    )
    return f"[perception]\npower_w = {REFERENCE_FLEET.perception_w}\n{''.join(receiver_tables)}"


def simulate_day(
    rng: np.random.Generator, signal_count: int = 6, duration_s: float = 86_400
) -> tuple[SightingLog, SignalIntervals]:
    """Return a sighting log and the true activity intervals.

    Active and inactive intervals last 2 to 60 minutes. An active interval has periodic or Poisson traffic with equal
    probability, and a log-uniform mean gap of 0.1 to 10 s. 10% of the transmissions are missed.
    """
    times_s = {}
    activity_intervals = {}
    for number in range(1, signal_count + 1):
        edges_s = rng.uniform(120, 3600, 2 * round(duration_s / 240 + 1)).cumsum().reshape(-1, 2)
        intervals_s = edges_s[edges_s[:, 0] < duration_s - 120].clip(max=duration_s)
        sightings_s = [np.empty(0)]
        for start_s, end_s in intervals_s:
            gap_s = 10 ** rng.uniform(-1, 1)
            if rng.random() < 0.5:
                transmissions_s = np.arange(start_s + gap_s * rng.random(), end_s, gap_s)
            else:
                transmissions_s = np.sort(rng.uniform(start_s, end_s, rng.poisson((end_s - start_s) / gap_s)))
            sightings_s.append(transmissions_s[rng.random(len(transmissions_s)) >= 0.1])
        if len(time_s := np.concatenate(sightings_s)):
            signal = Signal(f"emitter{number}")
            times_s[signal] = time_s
            activity_intervals[signal] = intervals_s
    return SightingLog(times_s, simulated=True), activity_intervals


def build_sightings_table(log: SightingLog) -> OutputTable:
    """Return `log` as a table sorted by time and labeled as simulated."""
    time_s = np.concatenate(list(log.times_s.values()))
    names = np.array([signal.name for signal in log.times_s], object).repeat([*map(len, log.times_s.values())])
    order = time_s.argsort(kind="stable")
    return [
        OutputColumn("time_s", time_s[order], 3),
        OutputColumn("signal", names[order]),
        OutputColumn("simulated", np.ones(len(order)), 0),
    ]
