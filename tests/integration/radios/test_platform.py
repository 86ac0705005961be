import signal
import time
from itertools import pairwise

import pytest

from radioscape.client.sensing import stream_sensor
from radioscape.perception.sensor import Sensor
from radioscape.scheduling.hopping import Hopper, Plan
from radioscape.spectrum.radios.radio import RadioSettings
from radioscape.v1.spectrum_pb2 import GAP_LOST
from tools.testing.processes import RADIOSCAPE, Platform, Process, build_environment, wait_until
from tools.testing.streams import BackgroundCall, assert_covered_once, collect_sightings


@pytest.fixture(scope="module")
def platform(tmp_path_factory):
    with Platform(tmp_path_factory.mktemp("platform")) as running_platform:
        running_platform.service = running_platform.serve("ingest", "classifier")
        yield running_platform


@pytest.mark.parametrize("raw", [False, True])
def test_streamed_windows_have_tuning_and_time_and_update_plan(platform, radio, monkeypatch, raw):
    radio.add_zigbee(2425e6)
    recorded_sightings = []
    name = f"hopping-{raw}"
    client = platform.client(platform.service)
    monkeypatch.setattr(Hopper, "record_sighting", lambda _, *sighting: recorded_sightings.append(sighting))
    with Sensor(RadioSettings(radio.make_address(), radio.rate_hz), settle_s=0.02) as sensor:
        sensor.follow(Plan(2420e6, 2432e6, dwell_s=0.02))
        streaming = BackgroundCall(stream_sensor, sensor, name, client, raw=raw)
        wait_until(lambda: len(recorded_sightings) > 3)
        radio.inject_overflow(800_000)
        wait_until(lambda: sensor.gap_count)
        sensor.stop.set()
        sample_count = streaming.result()
        end_s = time.time()
    windows = collect_sightings(client, name, sample_count)
    assert_covered_once(windows, sample_count)
    assert all(window.source.simulated and window.source.live for window in windows)
    gap_lengths = [window.end_sample - window.start_sample for window in windows if window.gap == GAP_LOST]
    assert sum(gap_lengths) == sensor.lost_samples
    assert {window.center_hz for window in windows if window.bursts} <= {
        window.center_hz for window in windows if abs(window.center_hz - 2425e6) <= 1e6
    }
    retunes = [
        (before, after)
        for before, after in pairwise(windows)
        if before.center_hz != after.center_hz and not (before.gap or after.gap)
    ]
    for before, after in retunes[1:]:
        interval_s = (after.start_time.ToNanoseconds() - before.start_time.ToNanoseconds()) / 1e9
        assert interval_s - (before.end_sample - before.start_sample) / radio.rate_hz > 0.01
    assert 0 < end_s - windows[-1].start_time.ToNanoseconds() / 1e9 < 2
    assert abs(recorded_sightings[-1][0] - time.monotonic()) < 10


def test_plan_is_updated_validated_and_persisted_across_restarts(platform, radio, cli, tmp_path):
    ingest = platform.serve("ingest")
    client = platform.client(platform.service)
    server_options = ["--server", ingest.address]
    command = [RADIOSCAPE, "stream", radio.make_address(), "--sensor", "roof", "--rate", "2M", *server_options]

    def start_sensor(*options):
        sensor = Process([*command, *options], tmp_path / "log", build_environment()).launch()
        platform.callback(sensor.kill)
        return sensor

    def wait_for_center(center_hz):
        for response_index, response in enumerate(client.watch(["roof"], include_quiet=True)):
            assert response_index < 1000, (tmp_path / "log").read_text()
            if any(sighting.center_hz == center_hz for sighting in response.sightings):
                return

    assert "has no plan" in cli("plan", "roof", *server_options, status=2).err
    sensor = start_sensor("--center", "2425M", "--classifier", platform.service.address)
    wait_for_center(2425e6)
    assert "no centre frequency of 7000 MHz" in cli("plan", "roof", "--center", "7G", *server_options, status=2).err
    assert "cannot tune to 3050 MHz" in cli("plan", "roof", "--center", "3.05G", *server_options, status=2).err
    assert "fixed at 2425 MHz (running)" in cli("plan", "roof", *server_options).out
    cli("plan", "roof", "--band", "900M", "910M", "--plan", "sweep", *server_options)
    assert (
        "sweep over 900 to 910 MHz, dwell 20 ms (running)"
        in cli("plan", "roof", "--dwell", "20ms", *server_options).out
    )

    ingest.kill()
    ingest.start()
    cli("plan", "roof", "--center", "2450M", *server_options)
    wait_for_center(2450e6)
    sensor.process.send_signal(signal.SIGINT)
    assert sensor.process.wait(60) == 0
    assert "from the sensor roof" in sensor.log_path.read_text()

    client.plans.set("roof", Plan(2475e6, 2475e6, "fixed"))
    sensor = start_sensor()
    wait_for_center(2475e6)
    sensor.kill()


def test_filter_bandwidth_reaches_occupancy_history(platform, radio):
    client = platform.client(platform.service)
    with Sensor(RadioSettings(radio.make_address("hackrf"), 4e6)) as sensor:
        sensor.follow(Plan(2425e6, 2425e6, "fixed"))
        client.stream(sensor.recording(0.2), "filtered")
    minute, *_ = wait_until(lambda: client.occupancy("filtered"))
    assert [tuning.bandwidth_hz for tuning in minute.tunings] == [3.5e6]


def test_server_classifies_live_radio(platform, radio, cli):
    radio.add_zigbee(2425e6)
    options = ["--rate", "4M", "--center", "2425M", "--duration", "0.2", "--server", platform.service.address]
    stdout = cli("classify", radio.make_address(format="CS8"), *options).out
    assert "(simulated)" in stdout
    assert "On the air: zigbee" in stdout
