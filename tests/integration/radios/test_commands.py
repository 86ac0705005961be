import json
import sys
import time

import numpy as np
import pytest

from radioscape.perception.sensor import Sensor
from radioscape.scheduling.hopping import Hopper, Plan
from radioscape.spectrum.classifier import classify
from radioscape.spectrum.radios import discovery
from radioscape.spectrum.radios.radio import RadioSettings
from radioscape.spectrum.simulator.band import Band, simulate


def test_radios_lists_capabilities(cli):
    assert "soapy:driver=simulated,serial=1  Simulated radio  (simulated)" in cli("radios", "driver=simulated").out
    capabilities = json.loads(cli("radios", "--json", "soapy:driver=simulated").out)["abilities"]
    assert (capabilities["tuning_hz"], capabilities["full_scale"]) == ([[70e6, 6e9]], 2048)


def test_missing_binding_error_has_install_command(cli, monkeypatch):
    discovery.import_soapy.cache_clear()
    monkeypatch.setitem(sys.modules, "SoapySDR", None)
    assert "apt install python3-soapysdr" in cli("radios", "driver=simulated", status=1).err


def test_classify_hops_to_emitters_and_reports_sightings_to_plan(cli, radio, monkeypatch):
    radio.add_zigbee(2425e6)
    radio.add_zigbee(2450e6)
    sightings = []
    start_time_s = time.monotonic()
    monkeypatch.setattr(Hopper, "record_sighting", lambda _, *sighting: sightings.append(sighting))
    options = ["--rate", "4M", "--band", "2423M", "2452M", "--dwell", "30ms", "--revisit", "1", "--duration", "2"]
    result = json.loads(cli("classify", "--json", radio.make_address(), *options).out)
    assert result["simulated"]
    assert not any("never in view" in warning for warning in result["notices"])
    assert {row["channel"] for row in result["occupancy"] if row["technology"] == "zigbee"} == {15, 20}
    assert {round((low_hz + high_hz) / 2 / 5e6) * 5 for _, low_hz, high_hz in sightings} == {2425, 2450}
    assert all(start_time_s < time_s < time.monotonic() for time_s, _, _ in sightings)


def test_classify_reports_unobserved_bandwidth(cli, radio):
    options = ["--rate", "4M", "--band", "400M", "800M", "--plan", "sweep", "--duration", "0.2"]
    assert "MHz of the band was never in view" in cli("classify", radio.make_address(), *options).err


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--center 7G", "no centre frequency of 7000 MHz; it has 70 to 6000 MHz"),
        ("--center 3.05G", "cannot tune to 3050 MHz"),
        ("--band 5.9G 6.2G", "no centre frequency of 60"),
        ("--center 2.4G --rate 40M", "no sample rate of 40 MS/s; it has 1 to 20 MS/s"),
        ("--center 2.4G --rate 1M", "outside the 2 to"),
        ("--center 2.4G --gain 41", "no gain of 41 dB; it has 0 to 40 dB"),
        ("--center 2.4G --gain nan", "no gain of nan dB"),
        ("--center 2.4G --gain inf", "no gain of inf dB"),
        ("--center 2.4G --antenna LNAW", "no antenna 'LNAW'; it has RX, TX/RX"),
        ("--center 2.4G --settle 5", "settling time"),
        ("--center 2.4G --annotate", "--annotate cannot be used"),
        ("--center 2.4G --band 1G 2G", "either --center or --band"),
        ("--center 2.4G --plan sweep", "needs --band"),
        ("--band 1G 2G --plan random", "unknown plan mode 'random'"),
        ("--center 2.4G file.cf32", "the only source"),
        ("", "--center or --band"),
    ],
)
def test_error_names_invalid_setting(cli, radio, options, expected):
    assert expected in cli("classify", radio.make_address(), *options.split(), status=2).err


def test_missing_radio_and_invalid_address_are_rejected(cli, radio):
    radio.unplug()
    assert "no such radio" in cli("classify", radio.make_address(), "--center", "2.4G", status=2).err
    assert "KEY=VALUE" in cli("classify", "soapy:simulated", "--center", "2.4G", status=2).err
    assert "--gain is for a live radio" in cli("stream", "file.cf32", "--gain", "3", status=2).err


def test_swap_iq_mirrors_spectrum_of_live_radio(cli, radio):
    band = Band(("zigbee",), 0.04, 10e6, 2423e6, snr_db=30)
    samples = np.concatenate([2 * chunk for chunk, _ in simulate(band)])
    (1j * samples.conj()).astype(np.complex64).tofile(radio.directory / "2423000000.cf32")
    options = ["--rate", "10M", "--center", "2423M", "--duration", "0.1", "--swap-iq"]
    result = json.loads(cli("classify", "--json", radio.make_address(), *options).out)
    offsets_hz = [(row["center_hz"] + 2.5e6) % 5e6 - 2.5e6 for row in result["occupancy"]]
    assert offsets_hz
    assert np.abs(offsets_hz).max() < 0.3e6  # from ZigBee's 5 MHz grid; mirrored, it would be 1 MHz


def test_classification_has_filter_bandwidth_of_live_radio(radio):
    with Sensor(RadioSettings(radio.make_address("hackrf"), 3.3e6)) as sensor:
        sensor.follow(Plan(2425e6, 2425e6, "fixed"))
        assert classify(sensor.recording(0.05)).bandwidth_hz == 2.5e6
