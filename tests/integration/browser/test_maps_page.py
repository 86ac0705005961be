from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageDraw
from playwright.sync_api import expect

from radioscape._core.csv_output import write_csv
from radioscape.errors import InputError
from radioscape.radiomap.building import build_map
from radioscape.radiomap.export import build_point_columns, build_rssi_columns, build_simulated_columns
from radioscape.radiomap.reading import read_survey
from radioscape.radiomap.sensing.sensors import Sensors
from radioscape.radiomap.simulator import simulate_site
from radioscape.radiomap.survey import Points, Survey, Zone

RNG = np.random.default_rng(0)
SITE = simulate_site(RNG, transmitter_count=4, floor_count=2)
SURVEY = SITE.simulate_survey(60, RNG, 3)
MARKUP = "<img src=x>"


@pytest.fixture
def maps(console):
    yield console.client.maps
    for site in console.client.maps.sites():
        console.client.maps.delete(site.name)


@pytest.fixture
def survey_file(tmp_path):
    rssi_columns = build_rssi_columns((MARKUP, *SITE.names[1:]), SURVEY.scans.to_dense(), 0)
    write_csv(
        build_point_columns(SURVEY.points) + rssi_columns + build_simulated_columns(SURVEY, len(SURVEY)),
        tmp_path / "office.csv",
    )
    return tmp_path / "office.csv"


def upload_survey(page, path):
    page.locator(".drop input").set_input_files(path)
    page.keyboard.press("Enter")


def send_scans_until_displayed(page, maps, site, scans, devices):
    """Send `scans` until a fix is displayed. The page receives only the fixes computed after it subscribed."""
    for _ in range(100):
        maps.send_scans(site, replace(scans, device=np.array(devices)))
        page.wait_for_timeout(300)
        if page.get_by_role("cell", name=devices[0]).count():
            return
    raise AssertionError("no fix was shown")


def test_uploaded_survey_builds_map_and_displays_live_fixes(
    console, maps, page, capture_screenshots, survey_file, tmp_path
):
    page.goto(f"{console.url}#maps")
    expect(page.get_by_text("radioscape map build survey.csv --site office")).to_be_visible()
    with survey_file.open("a") as file:
        file.write(",,,-50,-60,-70,-80,true\n")
    upload_survey(page, survey_file)
    expect(page.locator(".notice")).to_contain_text("office.csv, row 182: scans with no position are left out")
    expect(page.get_by_role("progressbar")).to_be_visible()

    page.reload()  # the build continues
    expect(page.get_by_role("img", name="Strongest level (dBm)")).to_be_visible()
    expect(page.get_by_text("Simulated survey")).to_be_visible()
    expect(page.locator(".figures")).to_contain_text(f"{maps.versions('office')[0].accuracy.mean_m:.2f} m")
    expect(page.locator(".card", has_text="Order").locator("tbody tr")).to_have_count(5)
    page.get_by_role("combobox", name="Show").select_option("uncertainty")
    expect(page.get_by_role("img", name="Uncertainty of the levels (dB)")).to_be_visible()
    page.get_by_role("combobox", name="Floor").select_option(label="Floor 1")
    page.get_by_role("combobox", name="Show").select_option("level")
    page.get_by_role("combobox", name="Transmitter").select_option(MARKUP)
    expect(page.locator(".scale")).to_contain_text(f"Level of {MARKUP} (dBm)")

    floor_plan = Image.new("L", (870, 540), 255)
    for room in ((0, 0, 869, 539), (0, 0, 300, 220), (300, 0, 600, 220), (450, 330, 869, 539)):
        ImageDraw.Draw(floor_plan).rectangle(room, outline=0, width=4)
    floor_plan.save(tmp_path / "plan.png")
    page.locator(".plan input[type=file]").set_input_files(survey_file)
    expect(page.locator(".plan .error")).to_contain_text("office.csv: it is not an image")
    page.locator(".plan input[type=file]").set_input_files(tmp_path / "plan.png")
    for edge, value_m in (("Left", "0"), ("Bottom", "0"), ("Right", "17.4"), ("Top", "10.75")):
        page.get_by_label(f"{edge} (m)").fill(value_m)

    scans = SURVEY.scans[np.flatnonzero(SURVEY.points.zone == 1)[[0, 30]]]
    send_scans_until_displayed(page, maps, "office", scans, ["<b>phone</b>", "trolley"])
    assert not page.locator("main img, main b").count()
    capture_screenshots(page, "maps")

    page.reload()
    page.get_by_role("combobox", name="Floor").select_option(label="Floor 1")
    expect(page.get_by_label("Right (m)")).to_have_value("17.4")


def test_invalid_survey_displays_reader_error(console, maps, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bad.csv").write_text("a,b\n1,2\n")
    with pytest.raises(InputError) as error_info:
        read_survey("bad.csv")
    page.goto(f"{console.url}#maps")
    upload_survey(page, tmp_path / "bad.csv")
    expect(page.get_by_role("alert")).to_have_text(str(error_info.value))
    assert not maps.sites()


def test_existing_survey_changes_only_after_confirmation(console, maps, page, survey_file):
    maps.add_survey("office", SURVEY[:30])
    page.goto(f"{console.url}#maps")
    upload_survey(page, survey_file)
    expect(page.get_by_text("office already has a survey of 30 scans")).to_be_visible()
    expect(page.get_by_role("button", name="Cancel")).to_be_focused()
    assert maps.sites("office")[0].survey.scan_count == 30
    page.get_by_role("button", name="Add to it").click()
    expect(page.get_by_text("now has 210")).to_be_visible()
    upload_survey(page, survey_file)
    page.get_by_role("button", name="Replace it").click()
    expect(page.get_by_text("now has 180")).to_be_visible()


def test_room_map_displays_table_and_sensor_site_displays_floor_without_heat_map(
    console, maps, page, capture_screenshots
):
    room_points = Points(
        np.full((len(SURVEY), 2), np.nan), SURVEY.points.zone, (Zone(room="hall"), Zone(room="kitchen"))
    )
    maps.upload("home", build_map(Survey(room_points, SURVEY.scans)))
    maps.set_sensors("yard", Sensors(("a", "b", "c"), np.array([[0.0, 0], [20, 0], [10, 12]]), np.zeros(3)))
    page.goto(f"{console.url}#maps")
    send_scans_until_displayed(page, maps, "home", SURVEY.scans[room_points.zone == 1][:1], ["phone"])
    expect(page.get_by_role("cell", name="kitchen")).to_be_visible()
    expect(page.get_by_text("Right room")).to_be_visible()
    expect(page.locator("canvas")).to_be_hidden()
    capture_screenshots(page, "maps-rooms")
    page.get_by_role("combobox", name="Site").select_option("yard")
    expect(page.get_by_role("img", name="The sensors")).to_be_visible()
    expect(page.get_by_role("cell", name="kitchen")).to_be_hidden()

    def request_cached_layout():
        return page.request.get(f"{console.url}api/maps/layout?site=home&version=1", headers={"X-Radioscape": "1"})

    assert request_cached_layout().ok
    maps.delete("home")
    assert not request_cached_layout().ok  # the console queries the platform even for a cached map


def test_reader_controls_resolve_ambiguous_survey(page, console, maps, tmp_path):
    rows = "".join(f"0{day}/02/2024;1.{day}00;{day % 3};-5{day};-60\n" for day in range(1, 9))
    path = tmp_path / "office.csv"
    path.write_text(f"time;x_m;y_m;ap1;ap2\n{rows}")
    page.goto(f"{console.url}#maps")
    upload_survey(page, path)
    expect(page.get_by_text('set "Decimal separator" to . or ,')).to_be_visible()
    page.get_by_label("Decimal separator").select_option(".")
    page.get_by_role("button", name="Build").click()
    expect(page.get_by_text('set "Time format" to %d/%m/%Y or %m/%d/%Y')).to_be_visible()
    page.get_by_label("Time format").fill("%d/%m/%Y")
    page.get_by_role("button", name="Build").click()
    expect(page.get_by_text("Read 8 scans.")).to_be_visible()
