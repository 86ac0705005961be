import json
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy import nan
from numpy.testing import assert_allclose, assert_array_equal

from radioscape.errors import InputError, InputWarning
from radioscape.radiomap.reading import read_points, read_scans, read_survey
from radioscape.radiomap.survey import Zone

pytestmark = pytest.mark.filterwarnings("error")
WIDE_CSV = "x_m,y_m,A,B\n0,0,-50,-60\n1,0,-55,\n0,2,,-70\n"
EXPECTED_DBM = [[-50, -60], [-55, nan], [nan, -70]]
EXPECTED_XY_M = [[0, 0], [1, 0], [0, 2]]
FLOORS_CSV = "x,y,floor,building,A\n0,0,1,N,-50\n1,0,1.0,n,-51\n2,0,01,N,-52\n0,0,10,N,-53\n0,0,2,N,-54\n0,0,-1,S,-55\n"
DEGREES_CSV = "lat,lon,A\n48,11,-50\n48.001,11,-60\n48,11.001,-70\n"


def assert_default_survey(survey):
    assert survey.scans.transmitters == ("A", "B")
    assert_array_equal(survey.scans.to_dense(), EXPECTED_DBM)
    assert_allclose(survey.points.xy_m, EXPECTED_XY_M)


@pytest.mark.parametrize(
    "text",
    [
        WIDE_CSV,
        "X (cm);Y (cm);A (dBm);B [dBm]\n0;0;-50 dBm;-60,0\n100;0;-55;\n0;200;;-70\n",
        ",Point,x,y,z,room,A,B,SPACEID,accuracy,mag_x\n0,1,0,0,1,a,-50,-60,9,4,-3\n1,2,1,0,1,b,-55,,9,4,-3\n2,3,0,2,1,c,,-70,9,4,2",
        "x,y,bssid,rssi\n0,0,A,-50\n0,0,B,-60\n1,0,a,-55\n0,2,B,-70\n",
        "x,y,ap,level\n0,0,A,-50\n1,0,A,-55\n0,2,A,\n0,0,B,-60\n1,0,B,\n0,2,B,-70\n",
        "x,y,bssid,rssi\n0,0,A,-50\n0e0,0 m,B,-60\n1,0,A,-55\n0,2,B,-70\n",
        "scan,x,y,mac,rss\n1,0,0,A,-49\n1,0,0,A,-51\n1,0,0,B,-60\n2,1,0,A,-55\n3,0,2,B,-70\n3,0,2,A,100\n",
    ],
)
def test_equivalent_formats_give_same_survey(write_file, text):
    assert_default_survey(read_survey(write_file(text)))


@pytest.mark.parametrize("sentinel", [0, 100, 127, -200, -999, "NaN"])
def test_default_sentinels_are_not_readings(write_file, sentinel):
    assert_default_survey(read_survey(write_file(f"x,y,A,B\n0,0,-50,-60\n1,0,-55,{sentinel}\n0,2,{sentinel},-70\n")))


def test_custom_sentinel_requires_missing_dbm(write_file):
    path = write_file("x,y,A,B\n0,0,-50,-60\n1,0,-55,1\n0,2,1,-70\n")
    with pytest.raises(InputError, match=r"row 3, column 'B': '1' is not a level.*--missing 1"):
        read_survey(path)
    assert_default_survey(read_survey(path, missing_dbm=1))


def test_frequent_minimum_is_inferred_as_sentinel(write_file):
    path = write_file("A,B\n-50,-110\n-110,-110\n")
    with pytest.warns(InputWarning, match="-110 is taken to mean"):
        assert read_scans(path).rssi_matrix.nnz == 1
    assert read_scans(path, missing_dbm=0).rssi_matrix.nnz == 4


def test_unsigned_dbm_format_restores_minus_signs(write_file):
    path = write_file("x,y,A (dBm),B (dBm),Pt\n0,0,50,60,4\n1,0,55,100,5\n0,2,0,70,6\n")
    with pytest.warns(InputWarning, match="not read as.*'Pt'"):
        assert_default_survey(read_survey(path, rssi_format="unsigned-dbm"))


@pytest.mark.parametrize(
    "text",
    [
        "A,B\n50,60\n55,\n",
        "bssid,signal\nA,84\nB,62\n",
        "bssid,rssi\nA,84\nB,62\n",
        "bssid,RSSI (dBm)\nA,84\nB,62\n",
        "bssid,rssi\nA,84%\nB,62%\n",
        "bssid,rssi\nA,12\nB,31\n",
        "ap1,ap2\n-50,60\n-55,70\n",
    ],
)
def test_ambiguous_positive_rssi_is_rejected(write_file, text):
    with pytest.raises(InputError, match=r"row 2, .* --rssi-format percent"):
        read_scans(write_file(text))


def test_simulated_column_must_be_boolean(write_file):
    assert not read_survey(write_file("room,A,simulated\na,-50,FALSCH\nb,-60,0.0\n")).simulated
    with pytest.raises(InputError, match="row 3, column 'simulated': 'maybe' is neither"):
        read_survey(write_file("room,A,simulated\na,-50,no\nb,-60,maybe\n"))


def test_non_rssi_columns_are_ignored_with_warning(write_file):
    with pytest.warns(InputWarning, match="not read as transmitters: 'Surveyor', 'Lux'"):
        assert_default_survey(
            read_survey(write_file("x,y,A,B,Surveyor,Lux\n0,0,-50,-60,Al,80\n1,0,-55,,Al,90\n0,2,,-70,Jo,70\n"))
        )


def test_transmitter_names_resembling_units_are_preserved(write_file):
    names = ("AP E", "RSSI G", "RSSI W", "Beacon (hall)", "Beacon (lab)", "tx_id", "17")
    assert read_scans(write_file(",".join(names) + "\n" + ",".join(["-50"] * 7))).transmitters == names


def test_mac_formats_are_merged(write_file):
    first_path = write_file("x,y,AA:BB:CC:00:11:22,aabb.cc00.1122,never\n0,0,-50,,\n1,0,-50,-60,\n", "a.csv")
    scans = read_survey(first_path, write_file("x,y,mac,rssi\n2,0,aa-bb-cc-00-11-22,-70\n")).scans
    assert scans.transmitters == ("AA:BB:CC:00:11:22", "never")
    assert_array_equal(scans.to_dense(), [[-50, nan], [-55, nan], [-70, nan]])


def test_empty_scans_and_repeated_positions_are_retained(write_file):
    survey = read_survey(write_file("x,y,A\n0,0,-50\n0,0,-50\n1,0,\n2,0,100\n"))
    assert_array_equal(survey.scans.to_dense().ravel(), [-50, -50, nan, nan])
    assert len(read_survey(write_file("x,y,tx,rssi\n0,0,A,-50\n1,0,,\n2,0,A,-60\n"))) == 3


@pytest.mark.parametrize(("text", "scan_count"), [("A,B\n,\n\n,\n-50,\n", 3), ('A\n""\n-50\n\n-60\n\n', 4)])
def test_row_without_readings_is_scan(write_file, text, scan_count):
    assert len(read_scans(write_file(text))) == scan_count


def test_trailing_empty_rows_warn(write_file):
    with pytest.warns(InputWarning, match="row 3: the rows from here on are empty"):
        assert len(read_scans(write_file("A,B\n-50,\n,\n,\n"))) == 3


def test_scans_retain_time_and_device(write_file):
    scans = read_scans(write_file("date,time,phone,A\n1970-01-02,00:00:01,p,-50\n,,,\n1970-01-03,00:00:02,q,\n"))
    assert (scans.time_s.tolist(), scans.device.tolist()) == ([86_401, 172_802], ["p", "q"])
    with pytest.raises(InputError, match=r"row 2, column 'time'.*--time-format"):
        read_scans(write_file("time,A\n01/02/2024,-50\n"))
    with pytest.warns(InputWarning, match="column 'day': it holds no times"):
        assert read_scans(write_file("day,A\nMonday,-50\n")).time_s is None


@pytest.mark.parametrize(
    "text",
    [
        "mac,rssi\nA,-50\nB,-60\nA,-51\nB,-61\nC,-70\n",
        "time,mac,rssi\n0.1,A,-50\n0.2,A,-51\n0.10,B,-60\n0.2,B,-61\n0.2,C,-70\n",
        "time,mac,rssi\n0.1,A,-50\n0.2,B,-60\n3.1,C,-70\n3.2,B,-61\n3.3,A,-51\n",
        "id,mac,rssi\n1,A,-50\n2,B,-60\n3,A,-51\n4,B,-61\n5,C,-70\n",
    ],
)
def test_long_rows_are_grouped_into_scans(write_file, text):
    assert_array_equal(read_scans(write_file(text)).to_dense(), [[-50, -60, nan], [-51, -61, -70]])


def test_floors_and_buildings_become_zones(write_file):
    survey = read_survey(write_file(FLOORS_CSV))
    assert survey.points.zones == (Zone("N", "1"), Zone("N", "2"), Zone("N", "10"), Zone("S", "-1"))
    assert survey.points.zone.tolist() == [0, 0, 0, 2, 1, 3]
    assert read_points(write_file("x,y,Level\n0,0,-1\n0,0,02\n"), survey).zone.tolist() == [3, 1]
    with pytest.raises(InputError, match="row 3, column 'floor': the survey has no floor '7'"):
        read_points(write_file("x,y,floor\n0,0,1\n0,0,7\n"), survey)
    with pytest.raises(InputError, match="a floor column is needed"):
        read_points(write_file("x,y,building\n0,0,N\n"), survey)


def test_degrees_are_projected_to_meters(write_file):
    with pytest.warns(InputWarning, match="row 5: scans with no position are left out: 2"):
        survey = read_survey(write_file(DEGREES_CSV + "0,0,-80\n,,-80\n"))
    assert_allclose(survey.points.xy_m, [[0, 0], [0, 111.19], [74.63, 0]], atol=0.01)
    assert_allclose(
        read_points(write_file("Longitude,Latitude\n11°E,48.001 N\n"), survey).xy_m, [[0, 111.19]], atol=0.01
    )
    with pytest.raises(InputError, match="the survey has no latitude"):
        read_points(write_file(DEGREES_CSV, "p.csv"), read_survey(write_file(WIDE_CSV)))


def test_out_of_range_degrees_are_read_as_meters(write_file):
    with pytest.warns(InputWarning, match="read as meters"):
        survey = read_survey(
            write_file("A,LONGITUDE,LATITUDE\n-50,-7500,4864000\n-60,-7501,4864000\n-70,-7502,4864001\n")
        )
    assert (survey.origin, survey.points.xy_m[0].tolist()) == (None, [-7500, 4864000])


@pytest.mark.parametrize(
    "text",
    [
        "x,y,ap,freq,rssi\n0,0,A,2412,-50\n0,0,A,5180,-60\n1,0,A,2462,-55\n0,2,A,5200,-70\n",
        "x,y,frequency (GHz),A\n0,0,2.412,-50\n0,0,5.18,-60\n1,0,2.412,-55\n0,2,5.18,-70\n",
    ],
)
def test_each_band_becomes_layer(write_file, text):
    survey = read_survey(write_file(text))
    assert survey.scans.transmitters == ("A@2.4GHz", "A@5GHz")
    assert survey.frequency_hz.tolist() == [2412e6, 5180e6]
    assert_array_equal(survey.scans.to_dense(), EXPECTED_DBM)
    assert read_scans(write_file("ap,freq,rssi\na,5500,-60\n"), like=survey).transmitters == ("A@5GHz",)


@pytest.mark.parametrize(
    "text",
    [
        "x,y,frequency_hz,power_dbm\n0,0,98.5e6,-50\n0,0,2.41e9,-60\n1,0,98.5e6,-55\n0,2,2.41e9,-70\n",
        WIDE_CSV.replace("A,B", "98.5MHz,2410MHz"),
    ],
)
def test_spectrum_survey_is_keyed_by_frequency(write_file, text):
    survey = read_survey(write_file(text))
    assert (survey.scans.transmitters, survey.frequency_hz.tolist()) == (("98.5MHz", "2410MHz"), [98.5e6, 2410e6])
    assert_array_equal(survey.scans.to_dense(), EXPECTED_DBM)


def test_room_survey_has_no_coordinates(write_file):
    survey = read_survey(write_file("room,A,simulated\nLab 10,-50,true\nLab 2,-60,true\nlab 10,-51,true\n"))
    assert survey.points.zones == (Zone(room="Lab 2"), Zone(room="Lab 10"))
    assert (survey.points.zone.tolist(), survey.has_coordinates, survey.simulated) == ([1, 0, 1], False, True)


def test_wigle_log_is_read(write_file):
    survey = read_survey(
        write_file(
            "WigleWifi-1.4,appRelease=2.26,model=a,release=7.0,device=b,display=c,board=d,brand=e\n"
            "MAC,SSID,AuthMode,FirstSeen,Channel,RSSI,CurrentLatitude,CurrentLongitude,AltitudeMeters,Type\n"
            "A,,[ESS],2020-01-01 09:00:00,6,-50,48,11,500,WIFI\n"
            "B,net,LTE,2020-01-01 09:00:00,3,-60,48,11,500,GSM\n"
            "A,,[ESS],2020-01-01 09:00:05,6,-55,48.001,11,500,WIFI\n"
            "B,net,LTE,2020-01-01 09:00:09,3,-70,48,11.001,500,GSM\n"
        )
    )
    assert_array_equal(survey.scans.to_dense(), EXPECTED_DBM)
    assert_array_equal(survey.frequency_hz, [2437e6, nan])


def test_find3_log_is_read(write_file):
    sensor_data = [{"wifi": {"A": -50}, "bluetooth": {"B": -60}}, {"wifi": {"A": -55}, "temperature": {"in": 21}}, {}]
    lines = [
        json.dumps({"t": 1.6e12, "d": "p", "l": f"room {index}", "s": sensors, "gps": {}})
        for index, sensors in enumerate(sensor_data)
    ]
    survey = read_survey(write_file("\n".join(lines)))
    assert_array_equal(survey.scans.to_dense(), [*EXPECTED_DBM[:2], [nan, nan]])
    assert (survey.points.zones[2].room, survey.scans.time_s[0]) == ("room 2", 1.6e9)
    for text in ("\n".join(["// Monday", *lines]), json.dumps([*map(json.loads, lines)], indent=2)):
        assert_array_equal(read_scans(write_file(text)).to_dense(), survey.scans.to_dense())
    with pytest.warns(InputWarning, match="row 2: damaged FIND3 rows are skipped: 1"):
        assert len(read_scans(write_file(lines[0] + "\n" + lines[1][:-5]))) == 1


def test_ipin_log_is_read(write_file):
    wifi = "".join(f"WIFI;{time_s}.0;9.0;a;b;00:00:00:00:00:01;2437;-{50 + time_s}\n" for time_s in (1, 12, 15, 20))
    path = write_file(
        f"% LogFile created by the 'GetSensorData' App\nACCE;0.1;9.0;1;2;3;3\n{wifi}"
        "BLE4;12.4;iBeacon;00:00:00:00:00:02;-80;0;1;6;uuid\nPOSI;10.0;1;48.0;11.0;-2;7\nPOSI;20.0;2;48.001;11.0;-2;7\n"
    )
    with pytest.warns(InputWarning, match="row 3: scans with no position are left out: 1"):
        survey = read_survey(path)
    assert_array_equal(survey.scans.to_dense(), [[-62, -80], [-65, nan], [-70, nan]])
    assert_allclose(survey.origin.to_degrees(survey.points.xy_m)[0], [48.0002, 48.0005, 48.001], rtol=1e-10)
    assert (survey.points.zones, len(read_scans(path))) == ((Zone("7", "-2"),), 4)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,y,A\n0,0,-50\n0,0,-51\n1,0,-52\n", "s.csv: a survey needs at least 3 different positions, and this has 2"),
        ("room,A\nlab,-50\n", "at least 2 different rooms"),
        ("x,y,note\n0,0,a\n", "s.csv: no column holds a transmitter's RSSI"),
        ("x,y,A\n0,0,\n1,0,100\n2,0,\n", "no transmitter was detected"),
        ("x,y,A\n", "no measurements"),
        ("A,B\n-50,-60\n", "there are no positions"),
        ("x,A\n0,-60\n", "no y_m column"),
        (WIDE_CSV.replace("-55", "-5S5"), "s.csv, row 3, column 'A': '-5S5' is not a number"),
        (WIDE_CSV.replace("1,0", "1,"), "row 3, column 'y_m': a coordinate is needed"),
        (WIDE_CSV.replace("A,", "A (%),"), "the unit is '%'"),
        (FLOORS_CSV.replace("1.0", ""), "row 3, column 'floor': a floor is needed"),
        (DEGREES_CSV.replace("48.001", "148.001"), "row 3, column 'lat': '148.001' is out of range"),
        (DEGREES_CSV.replace("48.001", "-48.001"), "row 3, column 'lat': '-48.001' is too far"),
        ("% GetSensorData\nWIFI;", "row 2: this is not a valid GetSensorData row"),
        ("% GetSensorData\nWIFI;nan;1;a;00:00:00:00:00:01;-50", "row 2: this is not a valid GetSensorData row"),
        ("x,y,mac,rssi\n0,0,,-50\n", "row 2, column 'mac': a value is required"),
    ],
)
def test_invalid_survey_is_rejected(write_file, text, message):
    with pytest.raises(InputError, match=message):
        read_survey(write_file(text))


@pytest.mark.parametrize("other_text", [FLOORS_CSV, DEGREES_CSV, "room,A\nlab,-50\n"])
def test_files_in_different_coordinate_frames_are_rejected(write_file, other_text):
    with pytest.raises(InputError, match="cannot be joined"):
        read_survey(write_file(WIDE_CSV), write_file(other_text, "other.csv"))


def test_long_table_memory_is_proportional_to_readings(write_file):
    path = write_file("x,y,mac,rssi\n" + "".join(f"{index},0,ap{index},-50\n" for index in range(5000)))
    tracemalloc.start()
    survey = read_survey(path)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert survey.scans.rssi_matrix.shape == (5000, 5000)
    assert peak_bytes < 5000 * 2000


@given(
    quarter_dbm=st.lists(st.lists(st.none() | st.integers(-396, -40), min_size=3, max_size=3), min_size=2, max_size=8),
    separator=st.sampled_from(",;\t|"),
    is_long=st.booleans(),
    quote=st.sampled_from(["", '"']),
    sentinel=st.sampled_from(["", "100", "NA", "-200"]),
    title=st.sampled_from(["", "\ufeff", "Site survey, day 1\n\n"]),
)
def test_generated_csv_round_trips(tmp_path_factory, quarter_dbm, separator, is_long, quote, sentinel, title):
    rssi_dbm = np.array([[-200, None, -240], *quarter_dbm], float) / 4
    cells = [[sentinel if np.isnan(value) else str(value) for value in row] for row in rssi_dbm]
    positions = [[str(index / 2), str(-index % 3), str(index % 2)] for index in range(len(cells))]
    position_cell_pairs = list(zip(positions, cells, strict=True))
    if is_long:
        rows = [["x_m", "y_m", "floor", "transmitter", "rssi_dbm"]]
        rows += [
            [*position, *reading] for position, row in position_cell_pairs for reading in zip("ABC", row, strict=True)
        ]
    else:
        rows = [["x_m", "y_m", "floor", *"ABC"], *(position + row for position, row in position_cell_pairs)]
    text = "".join(separator.join(quote + cell + quote for cell in row) + "\r\n" for row in rows)
    path = tmp_path_factory.getbasetemp() / "round-trip.csv"
    path.write_bytes((title + (text.replace(".", ",") if separator == ";" else text)).encode())

    survey = read_survey(path)
    rssi_matrix = survey.scans.rssi_matrix
    assert survey.scans.transmitters == tuple("ABC")
    assert_array_equal(survey.scans.to_dense(), rssi_dbm)
    assert_array_equal(np.column_stack([survey.points.xy_m, survey.points.zone]), np.array(positions, float))
    assert (rssi_matrix.dtype, rssi_matrix.indices.dtype, rssi_matrix.indptr.dtype) == (np.float32, np.int32, np.int32)
    assert rssi_matrix.has_canonical_format
    assert rssi_matrix.data.all()


def make_walk_csv(header, format_position, *extra_rows):
    return "\n".join([f"{header},A", *(f"{format_position(step)},{-50 - step}" for step in range(20)), *extra_rows])


@pytest.mark.parametrize(
    "text",
    [
        make_walk_csv("x,y", lambda step: f"{step},0", "5000,0,-55"),
        make_walk_csv("lat,lon", lambda step: f"48.000{step:02},11", "48.9,11,-55"),
        make_walk_csv("lat,lon", lambda step: f"48.000{step:02},11", "57,11,-55"),
    ],
)
def test_position_outlier_is_removed(write_file, text):
    with pytest.warns(InputWarning, match="s.csv, row 22: "):
        assert np.ptp(read_survey(write_file(text)).points.xy_m) < 25


@pytest.mark.parametrize("distant_row", ["N,5000,0,-110", "N,5000,0,", "S,5000,0,-55"])
def test_distant_position_with_weak_rssi_or_other_building_is_retained(write_file, distant_row):
    assert len(read_survey(write_file(make_walk_csv("building,x,y", lambda step: f"N,{step},0", distant_row)))) == 21


@pytest.mark.parametrize("floors", ["B2 B1 LG G 1 L2 10 roof", "Basement Ground First Second Third Fourth"])
def test_floors_are_sorted_bottom_up(write_file, floors):
    text = "x,y,floor,A\n" + "".join(f"0,0,{floor},-50\n" for floor in sorted(floors.split()))
    assert [zone.floor for zone in read_survey(write_file(text)).points.zones] == floors.split()
