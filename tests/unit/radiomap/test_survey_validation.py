"""Surveys and scans that would otherwise be misread: RSSI formats, aliases, damaged logs and unsupported input."""

import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy import nan
from numpy.testing import assert_allclose, assert_array_equal

from radioscape.errors import InputError, InputWarning
from radioscape.radiomap.reading import read_scans, read_survey
from radioscape.radiomap.survey import Points, Scans, Survey, make_transmitter_key
from radioscape.rpc.radiomap import decode_survey_file, encode_survey_file

pytestmark = pytest.mark.filterwarnings("error")

WIGLE_HEADER = (
    b"WigleWifi-1.4,appRelease=2.26,model=a,release=7.0,device=b,display=c,board=d,brand=e\n"
    b"MAC,SSID,AuthMode,FirstSeen,Channel,RSSI,CurrentLatitude,CurrentLongitude,AltitudeMeters,Type\n"
)
WIGLE_ROWS = [b"A,net,[ESS],2020-01-01 09:00:0%d,6,-5%d,48.00%d,11,500,WIFI\n" % (i, i, i) for i in range(4)]
IPIN_LOG = (
    b"% GetSensorData\nPOSI;10.0;1;48.0;11.0;0;100\n"
    + b"".join(b"WIFI;1%d.0;9.0;net;00:00:00:00:00:01;2437;-5%d\n" % (i, i) for i in (2, 4, 6))
    + b"POSI;20.0;2;48.001;11.0;0;100\n"
)


@pytest.mark.parametrize(
    "text",
    [
        "scan,bssid,rssi\n1,A,100\n1,B,50\n2,A,0\n2,B,2\n",
        "scan,bssid,Signal (%)\n1,A,100\n1,B,50\n2,B,2\n",
        "scan,bssid,signal\n1,A,100%\n1,B,50 %\n2,B,2%\n",
        "A,B\n100,50\n,2\n",
    ],
)
@pytest.mark.parametrize(
    ("rssi_format", "expected_dbm"),
    [("percent", [[-50, -75], [nan, -99]]), ("percent-nmcli", [[-40, -70], [nan, -98.8]])],
)
def test_percent_formats_are_converted_to_dbm(write_file, text, rssi_format, expected_dbm):
    path = write_file(text)
    assert_allclose(read_scans(path, rssi_format=rssi_format).to_dense(), expected_dbm, atol=1e-4)


def test_invalid_rssi_format_and_out_of_range_percent_are_rejected(write_file):
    path = write_file("bssid,rssi\nA,120\n")
    with pytest.raises(InputError, match="'120' is above 100"):
        read_scans(path, rssi_format="percent")
    with pytest.raises(InputError, match="rssi_format must be one of dbm, "):
        read_scans(path, rssi_format="asu")


def test_minus_one_is_not_a_reading(write_file):
    with pytest.warns(InputWarning, match="row 3: -1 is read as .*airodump-ng"):
        scans = read_scans(write_file("BSSID, Power\nA, -60\nB,  -1\n"))
    assert_array_equal(scans.to_dense(), [[-60, nan]])


@settings(derandomize=True, max_examples=50)
@given(st.binary(min_size=6, max_size=6), st.sampled_from(":-"), st.sampled_from(["", "@5GHz"]))
def test_transmitter_key_ignores_leading_zeros(address, separator, band):
    unpadded_address = separator.join(f"{octet:X}" for octet in address)
    assert (
        make_transmitter_key(unpadded_address + band)
        == make_transmitter_key(address.hex(":") + band)
        == address.hex() + band.lower()
    )


def test_unpadded_mac_is_one_transmitter(write_file):
    scans = read_scans(write_file("scan,bssid,rssi\n1,9c:53:22:07:a4:05,-50\n2,9c:53:22:7:a4:5,-60\n"))
    assert scans.transmitters == ("9c:53:22:07:a4:05",)


def test_stored_survey_with_two_mac_formats_opens_merged():
    scans = Scans.from_dense(["a:b:c:0:0:1", "x", "0a:0b:0c:00:00:01"], np.array([[-50, -70, nan], [-40, nan, -60]]))
    survey = Survey(Points.from_xy(np.eye(2)), scans, np.array([nan, nan, 2.4e9]))
    merged_survey, _ = decode_survey_file(encode_survey_file(survey))
    assert merged_survey.scans.transmitters == ("a:b:c:0:0:1", "x")
    assert_array_equal(merged_survey.scans.to_dense(), [[-50, -70], [-50, nan]])
    assert_array_equal(merged_survey.frequency_hz, [2.4e9, nan])


@pytest.mark.parametrize(
    "damaged_row",
    [
        WIGLE_ROWS[0].replace(b"net", b"caf\xe9"),
        WIGLE_ROWS[0].replace(b"net", b"Cafe, upstairs"),
        WIGLE_ROWS[0].replace(b"net", b'"open'),
        WIGLE_ROWS[0].replace(b"net", b"a\0b"),
        WIGLE_ROWS[0].replace(b"-50", b"-5?"),
        WIGLE_ROWS[0].replace(b"2020-01-01", b"20"),
        WIGLE_ROWS[0][:45] + b"\n",
    ],
)
def test_damaged_wigle_row_is_skipped_and_counted(write_file, damaged_row):
    content = WIGLE_HEADER + WIGLE_ROWS[0] + damaged_row + b"".join(WIGLE_ROWS[1:]) + WIGLE_ROWS[0][:40]
    with pytest.warns(InputWarning, match="row 4: damaged WiGLE rows are skipped: 2"):
        survey = read_survey(write_file(content))
    assert_array_equal(survey.scans.to_dense().ravel(), [-50, -51, -52, -53])
    assert_array_equal(np.diff(survey.scans.time_s), 1)


def test_concatenated_wigle_logs_with_quoted_ssid_are_read_completely(write_file):
    rows = [row.replace(b"net", b'"Cafe, ""up"""') for row in WIGLE_ROWS]
    assert len(read_survey(write_file(WIGLE_HEADER + rows[0] + WIGLE_HEADER + b"".join(rows[1:])))) == 4


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.binary(max_size=12))
def test_arbitrary_ssid_does_not_affect_other_wigle_rows(tmp_path_factory, ssid):
    path = tmp_path_factory.getbasetemp() / "wigle.csv"
    path.write_bytes(WIGLE_HEADER + WIGLE_ROWS[0].replace(b"net", ssid) + b"".join(WIGLE_ROWS[1:]))
    with warnings.catch_warnings(action="ignore", category=InputWarning):
        assert read_survey(path).scans.rssi_matrix.data[-3:].tolist() == [-51, -52, -53]


@pytest.mark.parametrize(
    "damaged_row",
    [
        b"POSI;15.0;2;0.000000;0.000000;0;0\n",
        b"POSI;15.0;2;48.0005;11.0;0;1",
        b"WIFI;15.0;9.0;ne",
        b"WIFI;15.0;9.0;net;00:00:00:00:00:01;2437",
        b"WIFI;15.0;9.0;net;00:00:00:00:00:01;2437;-5",
        b"WIFI;15.0;9.0;net;00:00:00:00:00:01;2437;\xff\n",
    ],
)
def test_damaged_ipin_row_is_skipped_and_counted(write_file, damaged_row):
    with pytest.warns(InputWarning, match="row 7: damaged GetSensorData rows are skipped: 1"):
        survey = read_survey(write_file(IPIN_LOG.replace(b"net", b"caf\xe9", 1) + damaged_row))
    assert_array_equal(survey.scans.to_dense().ravel(), [-52, -54, -56])
    assert_allclose(survey.origin.to_degrees(survey.points.xy_m)[0], [48.0002, 48.0004, 48.0006], rtol=1e-10)


def test_ipin_beacon_without_mac_is_named_by_major_and_minor(write_file):
    with pytest.warns(InputWarning, match="row 7: BLE4 rows with no MAC address"):
        scans = read_survey(write_file(IPIN_LOG + b"BLE4;12.2;2016;7;-80\n")).scans
    assert scans.transmitters[1] == "ibeacon-2016-7"
    assert_array_equal(scans.to_dense()[0], [-52, -80])


@pytest.mark.parametrize("delimiter", ["scan", "time_s", "measurement"])
def test_shared_ssid_keeps_scan_count_and_strongest_rssi(write_file, delimiter):
    rows = "".join(f"{scan},Office,{rssi_dbm - scan}\n" for scan in range(3) for rssi_dbm in (-80, -50, -70))
    with pytest.warns(InputWarning, match="6 readings repeat an SSID"):
        scans = read_scans(write_file(f"{delimiter},ssid,rssi\n{rows}"))
    assert_array_equal(scans.to_dense().ravel(), [-50, -51, -52])


def test_scan_column_overrides_repeats_and_times(write_file):
    rows = "".join(f"{index // 3},{index},Office,{-50 - index}\n" for index in range(6))
    with pytest.warns(InputWarning, match="4 readings repeat a transmitter"):
        scans = read_scans(write_file(f"scan,time_s,ap,rssi\n{rows}"))
    assert_array_equal(scans.to_dense().ravel(), [-51, -54])


def test_repeated_ssid_without_scan_column_warns(write_file):
    with pytest.warns(InputWarning, match="add a bssid or scan column"):
        assert len(read_scans(write_file("ssid,rssi\nOffice,-50\nOffice,-70\n"))) == 2


def test_unknown_header_with_dbm_unit_is_the_rssi_column(write_file):
    scans = read_scans(write_file("SSID;bssid;Kanal;Signalstärke (dBm)\nn;A;1;-50,0\nn;B;6;-60,0\n"))
    assert scans.transmitters == ("A", "B")
    assert_array_equal(scans.to_dense(), [[-50, -60]])


def test_wide_table_may_have_an_ssid_column(write_file):
    assert read_scans(write_file("ssid,A,B\nhome,-50,-60\nwork,-51,-61\n")).transmitters == ("A", "B")


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("bssid,Pegel\nA,-50\nB,-60\n", "no RSSI column was found beside .*'bssid'.*'Pegel'"),
        ("ssid,Pegel\nA,-50\nB,-60\n", "no RSSI column was found beside .*'ssid'.*'Pegel'"),
        ('espresense/devices/a/hall {"id":"a","rssi":-70}\n' * 2, "row 1: MQTT messages .* ESPresense"),
        ('{"id":"a","rssi":-70}\n' * 2, "row 1: this is not a FIND3 scan.*ESPresense"),
        (WIGLE_HEADER + WIGLE_ROWS[0][:30], "row 3: this is not a valid WiGLE row"),
    ],
)
def test_unsupported_input_error_includes_reason(write_file, text, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_scans(write_file(text))


def test_url_is_not_reported_as_missing_file():
    with pytest.raises(InputError, match="mqtt:// URLs are not supported"):
        read_scans("mqtt://localhost/scans")


@pytest.mark.parametrize("text", ["A,B\n", "mac,rssi\n"])
def test_table_without_rows_warns(write_file, text):
    with pytest.warns(InputWarning, match="there are no scans"):
        assert len(read_scans(write_file(text))) == 0
