"""Stale scans, carried transmitters, invalid RSSI and column order, on simulated surveys."""

from dataclasses import astuple, replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from radioscape.errors import InputError, InputWarning
from radioscape.radiomap.building import build_map
from radioscape.radiomap.maps import RadioMap
from radioscape.radiomap.reference import fit_reference
from radioscape.radiomap.screening import find_carried_transmitters, find_stale_scans
from radioscape.radiomap.simulator import simulate_site
from radioscape.radiomap.survey import Points, Scans, Survey

pytestmark = pytest.mark.filterwarnings("error::radioscape.errors.InputWarning")

SITE = simulate_site(np.random.default_rng(0), (40, 25), transmitter_count=8)
SURVEY = SITE.simulate_survey(40, np.random.default_rng(1), scans_per_position=1)
SCANS = SITE.simulate_survey(10, np.random.default_rng(2), scans_per_position=1).scans


@pytest.fixture(scope="module")
def radio_map():
    return build_map(SURVEY)


def add_transmitter(scans, name, rssi_dbm):
    column = np.broadcast_to(rssi_dbm, len(scans))
    return Scans.from_dense((*scans.transmitters, name), np.column_stack([scans.to_dense(), column]))


def assert_equal_fixes(actual, expected):
    assert_allclose(actual.points.xy_m, expected.points.xy_m, atol=0.01)
    assert_allclose(actual.radius_m, expected.radius_m, atol=0.01)


def test_carried_transmitter_is_excluded_from_fixes_after_round_trip(radio_map):
    hotspot_dbm = np.random.default_rng(3).normal(-38, 2, len(SURVEY)).round()
    with pytest.warns(InputWarning, match="'hotspot' is equally strong everywhere"):
        built_map = build_map(replace(SURVEY, scans=add_transmitter(SURVEY.scans, "hotspot", hotspot_dbm)))
    for actual in (built_map, RadioMap.from_bytes(built_map.to_bytes())):
        assert actual.survey.fixed_transmitters == SURVEY.scans.transmitters
        assert_equal_fixes(actual.locate(add_transmitter(SCANS, "hotspot", -70)), radio_map.locate(SCANS))
        assert actual.locate(Scans.from_dense(["hotspot"], np.array([[-38]]))).points.zone.tolist() == [-1]
        assert_allclose(actual.predict(SURVEY.points, ["hotspot"]).rssi_dbm, -38, atol=4)


def test_weak_or_broadcast_uniform_transmitter_is_not_carried():
    assert find_carried_transmitters(replace(SURVEY, scans=add_transmitter(SURVEY.scans, "distant", -80))) == ()
    survey = replace(SURVEY, scans=add_transmitter(SURVEY.scans, "fm", -35))
    assert find_carried_transmitters(survey) == ("fm",)
    assert find_carried_transmitters(replace(survey, frequency_hz=np.array([2.4e9] * 8 + [98.5e6]))) == ()


@pytest.mark.parametrize("size_m", [(4, 3), (17, 11), (100, 60)])
@pytest.mark.parametrize("transmitter_count", [1, 3, 12])
def test_valid_surveys_are_not_screened(size_m, transmitter_count):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        survey = simulate_site(rng, size_m, transmitter_count).simulate_survey(
            10 + 10 * seed, rng, scans_per_position=1 + seed % 3
        )
        assert find_carried_transmitters(survey) == ()
        assert not find_stale_scans(survey).any()


def test_throttled_scans_keep_only_the_first_of_each_run():
    throttled_survey = replace(SURVEY, scans=SURVEY.scans[np.arange(len(SURVEY)) // 4 * 4])
    with pytest.warns(InputWarning, match="30 of 40 scans repeat the previous scan"):
        built_map = build_map(throttled_survey, "knn")
    assert_array_equal(built_map.survey.points.xy_m, SURVEY.points.xy_m[::4])


def test_stale_scans_are_found_per_device_in_time_order():
    scans = replace(
        SURVEY.scans[np.array([0, 1, 0, 1])], device=np.array(list("abab")), time_s=np.array([9.0, 1, 2, 3])
    )
    assert find_stale_scans(replace(SURVEY[:4], scans=scans)).tolist() == [True, False, False, True]


def test_repeats_near_the_original_position_are_not_stale():
    points = Points.from_xy(np.array([[0, 0], [0, 0], [0.6, 0], [1.2, 0]]))
    assert find_stale_scans(Survey(points, SURVEY.scans[np.zeros(4, int)])).tolist() == [False, False, False, True]


def test_column_order_does_not_change_the_map(radio_map):
    order = np.random.default_rng(4).permutation(8)
    scans = Scans.from_dense([SITE.names[index] for index in order], SURVEY.scans.to_dense()[:, order])
    reordered_map = build_map(replace(SURVEY, scans=scans))
    assert reordered_map.transmitters == scans.transmitters
    assert_allclose(astuple(reordered_map.accuracy), astuple(radio_map.accuracy), rtol=1e-3)
    assert_equal_fixes(reordered_map.locate(SCANS), radio_map.locate(SCANS))


def test_column_order_does_not_change_the_perceptron():
    order = np.random.default_rng(4).permutation(8)
    scans = Scans.from_dense([SITE.names[index] for index in order], SURVEY.scans.to_dense()[:, order])
    expected, actual = (
        fit_reference(survey, "raw-mlp", np.random.default_rng(0)).locate(survey.scans.rssi_matrix).xy_m
        for survey in (SURVEY, replace(SURVEY, scans=scans))
    )
    assert_allclose(actual, expected, atol=0.01)


def test_positive_rssi_is_rejected_by_locate_and_build(radio_map):
    with pytest.raises(InputError, match=r"rssi_dbm of transmitter 'ap1' is \+78"):
        radio_map.locate(Scans.from_dense(["ap1"], np.array([[78]])))
    with pytest.raises(InputError, match="not a received power in dBm"):
        build_map(replace(SURVEY, scans=Scans.from_dense(SITE.names, -SURVEY.scans.to_dense())))


def test_minus_one_is_ignored_by_locate(radio_map):
    rssi_dbm = SCANS.to_dense()
    rssi_dbm[:, 0] = np.nan
    expected = radio_map.locate(Scans.from_dense(SITE.names, rssi_dbm))
    rssi_dbm[:, 0] = -1
    assert_equal_fixes(radio_map.locate(Scans.from_dense(SITE.names, rssi_dbm)), expected)


@pytest.mark.parametrize(("stored_format", "scan_format"), [("x", "02x"), ("02x", "x")])
def test_stored_map_matches_mac_in_either_format(radio_map, stored_format, scan_format):
    def rename_transmitters(scans, octet_format):
        names = tuple(":".join(format(octet, octet_format) for octet in (10, 0, 0, 0, 1, i)) for i in range(8))
        return replace(scans, transmitters=names)

    survey = replace(radio_map.survey, scans=rename_transmitters(radio_map.survey.scans, stored_format))
    stored_map = RadioMap.from_bytes(replace(radio_map, survey=survey).to_bytes())
    assert_equal_fixes(stored_map.locate(rename_transmitters(SCANS, scan_format)), radio_map.locate(SCANS))
