"""Emitter localization from simulated I/Q samples, through a real classifier and mapper."""

import csv
import signal
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from radioscape.radiomap.building import build_map
from radioscape.radiomap.survey import Points
from radioscape.rpc.sensors import encode_sensors
from radioscape.v1.radiomap_pb2 import Site
from radioscape.v1.spectrum_pb2 import Sightings, Source
from radioscape_cli.simulated_site.emitters import SimulatedHall
from radioscape_services.mapper.emitters import SiteEmitters
from radioscape_services.mapper.map_files import LoadedMap
from tools.testing.processes import RADIOSCAPE, build_environment, wait_until

SENSORS_CSV = "sensor,x_m,y_m,gain_offset_db\na,0,0,-30\nb,10,0,\nc,0,10,-20\n"


def test_simulated_emitters_are_located(platform):
    service = platform.serve("ingest", "classifier", "mapper")
    command = [RADIOSCAPE, "map", "simulate-emitters", "--duration", "90", "--server", service.address]
    with subprocess.Popen(command, env=build_environment(), stdout=subprocess.PIPE, text=True) as process:
        lines = [process.stdout.readline() for _ in range(13)]
        process.send_signal(signal.SIGINT)
        process.communicate(timeout=30)
    assert process.returncode == 0
    rows = list(csv.DictReader(lines))
    error_m, radius_m = (np.array([float(row[name]) for row in rows]) for name in ("error_m", "radius_m"))
    assert {row["simulated_truth"] for row in rows} == {"cart", "thermostat", "beacon"}
    assert len({row["emitter"] for row in rows}) <= 4
    assert np.median(error_m) < 7  # always estimating the hall's center would give 15 m
    assert np.mean(error_m <= radius_m) >= 0.8

    batches = next(
        response.batches for response in platform.client(service).maps.watch(resume_token="0") if response.batches
    )
    assert all(batch.simulated and not batch.version for batch in batches)
    assert all(len({fix.device for fix in batch.fixes}) == len(batch.fixes) for batch in batches)
    assert service.read_metric("radioscape_emitter_fixes_total", method="path_loss") >= len(rows)


def test_sensors_are_set_listed_and_cleared(platform, tmp_path):
    def run_sensors_command(*arguments):
        command = [RADIOSCAPE, "map", "sensors", "lab", *arguments, "--server", service.address]
        return subprocess.run(command, env=build_environment(), capture_output=True, text=True, check=False)

    service = platform.serve("mapper", reclaim_s=1)
    table_path = tmp_path / "sensors.csv"
    table_path.write_text(SENSORS_CSV.replace("b,", "b b,"))
    rejected_result = run_sensors_command(table_path)
    assert rejected_result.returncode == 2
    assert "'b b'" in rejected_result.stderr
    table_path.write_text(SENSORS_CSV)
    assert run_sensors_command(table_path).returncode == 0
    wait_until(lambda: service.read_metric("radioscape_leases_held") == 1)
    assert [float(row["gain_offset_db"]) for row in csv.DictReader(run_sensors_command().stdout.splitlines())] == [
        -30,
        0,
        -20,
    ]
    assert run_sensors_command("--clear").returncode == 0
    wait_until(lambda: service.read_metric("radioscape_leases_held") == 0)


def test_lease_fails_over_and_is_released_on_site_deletion(platform):
    first = platform.serve("mapper", reclaim_s=2)
    platform.client(first).maps.set_sensors("hall", SimulatedHall().sensors)
    wait_until(lambda: first.read_metric("radioscape_leases_held") == 1)
    first.kill()
    second = platform.serve("mapper", reclaim_s=2)
    wait_until(lambda: second.read_metric("radioscape_leases_held") == 1)
    maps = platform.client(second).maps
    assert len(maps.sites("hall")[0].sensors) == 6
    maps.delete("hall")
    wait_until(lambda: second.read_metric("radioscape_leases_held") == 0)


def test_emitters_are_located_with_map_of_sensors():
    hall = SimulatedHall()
    position = Points.from_xy(np.array([[12.0, 9.0]]))
    survey = hall.site.simulate_survey(100, np.random.default_rng(0), scans_per_position=1)
    radio_map = build_map(replace(survey, scans=replace(survey.scans, transmitters=hall.sensors.names)))
    site = Site(name="hall", sensors=encode_sensors(hall.sensors))
    emitters = SiteEmitters(site, SimpleNamespace(get=lambda _: LoadedMap(7, radio_map)))
    powers_dbfs = hall.site.compute_mean_dbm(position)[0] - hall.sensors.gain_offset_db
    for name, power_dbfs in zip(hall.sensors.names, powers_dbfs, strict=True):
        sightings = Sightings(source=Source(sensor=name, sample_rate_hz=4e6), end_sample=4_000_000, center_hz=2425e6)
        for start_s in (0.1, 0.25, 0.5, 0.9):
            burst = sightings.bursts.add(technology="zigbee", start_s=start_s, duration_s=1e-3, power_dbfs=power_dbfs)
            burst.low_hz = 2424e6
            burst.high_hz = 2426e6
        emitters.add_sightings(sightings, 0)
    batch = emitters.compute_fixes(2)
    [fix] = batch.fixes
    assert (batch.version, batch.simulated, fix.emitter.sensor_count) == (7, True, 6)
    assert np.hypot(fix.x_m - 12, fix.y_m - 9) < 5
