import re
import threading
from itertools import count

import numpy as np
import pytest
from playwright.sync_api import expect

from radioscape.tracking.simulator import simulate_site

SITE = simulate_site(np.random.default_rng(0), (6, 4), nodes=10)


@pytest.fixture
def person_position_m(console):
    """Stream a simulated site at eight times real time, and yield the mutable position of its one person."""
    position_m = np.full((1, 1, 2), np.nan)
    stop_event = threading.Event()
    rng = np.random.default_rng(0)

    def generate_frames():
        for frame_index in count():
            if stop_event.wait(0.06):
                return
            yield SITE.record(position_m, np.array([0.5 * frame_index]), rng)

    sender = threading.Thread(
        target=console.client.tracking.send_links, args=("hall", SITE.nodes, generate_frames(), True)
    )
    sender.start()
    yield position_m
    stop_event.set()
    sender.join()


def test_empty_page_displays_stream_command(console, page):
    page.goto(console.url + "#people")
    expect(page.locator("main code").first).to_contain_text("radioscape stream --nodes")


def test_calibration_wizard_starts_tracking(console, page, person_position_m, capture_screenshots):
    page.goto(console.url + "#people")
    expect(page.get_by_text("This site is not calibrated")).to_be_visible()
    expect(page.get_by_text("Simulated")).to_be_visible()
    page.get_by_role("button", name="Record the empty room").click()
    page.get_by_role("button", name="Done recording").click()
    page.wait_for_timeout(1100)
    person_position_m[:] = 3, 2
    page.wait_for_timeout(1100)
    floor_view = page.get_by_role("img", name="Plan of the room")
    floor_view.click(
        position={"x": floor_view.bounding_box()["width"] / 2 + 15, "y": floor_view.bounding_box()["height"] / 2 - 11}
    )
    expect(page.get_by_text("1 places so far")).to_be_visible()
    person_position_m[:] = 1.5, 1
    page.wait_for_timeout(1100)
    page.get_by_label("x, m").fill("1.5")
    page.get_by_label("y, m").fill("1")
    page.keyboard.press("Enter")
    expect(page.get_by_text("2 places so far")).to_be_visible()
    page.get_by_role("button", name="Calibrate").click()
    expect(page.get_by_text("Tracker 1 is in use")).to_be_visible()
    calibration_points_m = console.client.tracking.download("hall").model.corrections.calibration_points_m
    np.testing.assert_allclose(calibration_points_m, [(1.5, 1), (3, 2)], atol=0.15)

    for position_m in np.linspace((1.5, 1), (4, 3), 12):
        person_position_m[:] = position_m
        page.wait_for_timeout(70)
    cells = page.get_by_role("row", name="Person").first.get_by_role("cell")
    expect(cells.nth(1)).to_have_text(re.compile(r"3\.[7-9]|4\.[0-3]"))
    expect(page.locator("dt:text-is('People') + dd")).to_have_text("1")
    capture_screenshots(page, "people")
