"""Compute the emitter results of docs/evaluation/radio-maps.md: python -m tools.studies.emitters [DIRECTORY].

DIRECTORY contains radios.csv and two surveys of a moving transmitter: sparse.csv.gz for training, and test.csv.gz.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from radioscape._core.arrays import Float64Array
from radioscape.radiomap.building import build_map
from radioscape.radiomap.reading import read_survey
from radioscape.radiomap.results import Fixes
from radioscape.radiomap.sensing.emitters import PathLossLocator
from radioscape.radiomap.sensing.sensors import Sensors, read_sensors
from radioscape.radiomap.survey import Scans, Survey
from radioscape_cli.simulated_site.emitters import SimulatedHall


def evaluate_real_site(directory: Path) -> None:
    sensors = read_sensors(directory / "radios.csv")
    training_survey = read_survey(directory / "sparse.csv.gz")
    test_survey = read_survey(directory / "test.csv.gz")
    power_dbfs = _extract_powers_dbfs(test_survey, sensors)
    truth_m = test_survey.points.xy_m
    calibrated_sensors = replace(sensors, gain_offset_db=_fit_gain_offsets_db(training_survey, sensors))
    _compare_locators("real, no gain offsets", sensors, power_dbfs, truth_m)
    _compare_locators("real, fitted gain offsets", calibrated_sensors, power_dbfs, truth_m)
    radio_map = build_map(training_survey)
    for shift_db in (0, -10, 10):
        fixes = radio_map.locate(Scans.from_dense(sensors.names, power_dbfs + shift_db))
        _print_errors(f"map, emitter {shift_db:+} dB from the survey's", fixes, truth_m)


def evaluate_simulated_halls() -> None:
    """Evaluate the locators on simulated power measurements (not IQ) at 100 positions in each of 20 halls."""
    rng = np.random.default_rng(0)
    halls = [SimulatedHall(seed) for seed in range(20)]
    surveys = [hall.site.simulate_survey(100, rng, scans_per_position=1) for hall in halls]
    sensors = replace(halls[0].sensors, gain_offset_db=np.zeros(len(halls[0].sensors)))
    power_dbfs = np.vstack([survey.scans.to_dense() for survey in surveys]).astype(np.float64)
    _compare_locators("simulated", sensors, power_dbfs, np.vstack([survey.points.xy_m for survey in surveys]))


def _extract_powers_dbfs(survey: Survey, sensors: Sensors) -> Float64Array:
    columns = [survey.scans.transmitters.index(name) for name in sensors.names]
    return survey.scans.to_dense()[:, columns].astype(np.float64)


def _fit_gain_offsets_db(survey: Survey, sensors: Sensors) -> Float64Array:
    """Fit per-sensor gain offsets and one path-loss exponent by least squares. A sensor without readings gets 0 dB."""
    power_dbfs = _extract_powers_dbfs(survey, sensors)
    scan_indices, sensor_indices = np.nonzero(np.isfinite(power_dbfs))
    loss_db = 10 * np.log10(1 + np.linalg.norm(survey.points.xy_m[scan_indices] - sensors.xy_m[sensor_indices], axis=1))
    coefficients = np.linalg.lstsq(
        np.column_stack([np.eye(len(sensors))[sensor_indices], -loss_db]), power_dbfs[scan_indices, sensor_indices]
    )[0]
    has_readings = np.isfinite(power_dbfs).any(0)
    offsets_db = coefficients[:-1][has_readings]
    print(f"fitted exponent {coefficients[-1]:.2f}; {len(offsets_db)} offsets, spanning {np.ptp(offsets_db):.0f} dB")
    return np.where(has_readings, offsets_db.mean() - coefficients[:-1], 0)


def _compare_locators(title: str, sensors: Sensors, power_dbfs: Float64Array, truth_m: Float64Array) -> None:
    is_locatable = np.isfinite(power_dbfs).sum(1) >= 3
    power_dbfs = power_dbfs[is_locatable]
    truth_m = truth_m[is_locatable]
    print(f"{title}: {len(truth_m)} of {len(is_locatable)} positions")
    _print_errors("path loss", PathLossLocator(sensors).locate(power_dbfs), truth_m)
    power_mw = np.nan_to_num(10 ** ((power_dbfs + sensors.gain_offset_db) / 10))
    _print_errors("strongest sensor", sensors.xy_m[power_mw.argmax(1)], truth_m)
    for name, weight in (("power", power_mw), ("amplitude", np.sqrt(power_mw))):
        _print_errors(f"centroid by {name}", weight @ sensors.xy_m / weight.sum(1, keepdims=True), truth_m)


def _print_errors(name: str, estimates: Fixes | Float64Array, truth_m: Float64Array) -> None:
    error_m = np.linalg.norm((estimates.points.xy_m if isinstance(estimates, Fixes) else estimates) - truth_m, axis=1)
    median_m, percentile_90_m = np.nanpercentile(error_m, [50, 90])
    line = (
        f"  {name}: mean {np.nanmean(error_m):.1f} m, median {median_m:.1f} m, 90th percentile {percentile_90_m:.1f} m"
    )
    if isinstance(estimates, Fixes):
        coverage = np.mean(error_m <= estimates.radius_m)
        line += f"; {coverage:.0%} within a median radius of {np.nanmedian(estimates.radius_m):.1f} m"
    print(line, flush=True)


if __name__ == "__main__":
    evaluate_simulated_halls()
    for argument in sys.argv[1:]:
        evaluate_real_site(Path(argument))
