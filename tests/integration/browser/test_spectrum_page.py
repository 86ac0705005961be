"""Tests of the Spectrum page and the spectrograms that it displays."""

import json
import threading
from contextlib import contextmanager
from itertools import count, takewhile

import numpy as np
import pytest
from click.testing import CliRunner
from playwright.sync_api import expect

from radioscape.rpc.spectrograms import decode_picture
from radioscape.spectrum.recording import Block, Recording
from radioscape_cli.main import radioscape as cli
from tools.testing.streams import CENTER_HZ, RATE_HZ, BackgroundCall, simulate_iq_samples

DETAIL_VIEW_JS = "document.querySelector('.spectrum-plots canvas').view"
OVERVIEW_VIEW_JS = "document.querySelectorAll('.spectrum-plots canvas')[1].view"


@contextmanager
def stream_in_background(console, sensor, create_block):
    stop_event = threading.Event()
    blocks = map(create_block, takewhile(lambda _: not stop_event.is_set(), count()))
    recording = Recording(sensor, RATE_HZ, None, lambda: blocks, simulated=True)
    sender = BackgroundCall(console.client.stream, recording, sensor, paced=True, live=True)
    try:
        yield
    finally:
        stop_event.set()
        sender.result()


def create_contiguous_block(index):
    return Block(simulate_iq_samples(), index * len(simulate_iq_samples()), CENTER_HZ)


def create_lossy_block(index):
    """Return block `index` without the last 4 ms of its 100 ms."""
    return Block(simulate_iq_samples()[:-80_000], index * len(simulate_iq_samples()), CENTER_HZ)


def create_hopping_block(index):
    sample_count = 400_000
    start = index % 5 * sample_count
    return Block(
        simulate_iq_samples()[start : start + sample_count],
        index * sample_count,
        CENTER_HZ + 20e6 * (index % 3 - 1),
        segment=index,
    )


def select_sensor(page, console, sensor):
    page.goto(console.url + "#spectrum")
    page.get_by_label("Sensor").select_option(sensor)


def wait_until(page, condition):
    """Poll the JavaScript `condition`. The Content Security Policy forbids the eval that `wait_for_function` uses."""
    for _ in range(1200):
        if page.evaluate(condition):
            return
        page.wait_for_timeout(50)
    pytest.fail(f"timed out waiting for {condition}")


def test_empty_page_displays_stream_command(page, console):
    page.route("**/api/spectrum/sensors", lambda route: route.fulfill(json={"sensors": []}))
    page.goto(console.url + "#spectrum")
    expect(page.get_by_text("radioscape stream")).to_be_visible()


def test_burst_boxes_cover_high_power_spectrogram_pixels(console):
    with stream_in_background(console, "aligned", create_contiguous_block):
        picture = next(
            picture for picture in console.client.watch_pictures("aligned") if len(picture.stretch.bursts) > 3
        )
    quantized_power = decode_picture(picture)
    times_s = (picture.start_sample + (np.arange(len(quantized_power)) + 0.5) * picture.line_samples) / RATE_HZ
    frequencies_hz = (
        picture.low_hz + (np.arange(picture.width) + 0.5) * (picture.high_hz - picture.low_hz) / picture.width
    )
    burst_mask = np.zeros(quantized_power.shape, bool)
    for burst in picture.stretch.bursts:
        time_mask = abs(times_s - burst.start_s - burst.duration_s / 2) < burst.duration_s / 2 + 5e-5
        burst_mask |= np.outer(time_mask, (burst.low_hz < frequencies_hz) & (frequencies_hz < burst.high_hz))
    assert burst_mask[quantized_power > np.percentile(quantized_power, 10) + 14].mean() > 0.9
    assert burst_mask.mean() < 0.7


def test_waterfall_displays_bursts_and_gaps_and_pauses(page, console, capture_screenshots):
    with stream_in_background(console, "roof", create_lossy_block):
        select_sensor(page, console, "roof")
        expect(page.locator(".spectrum-legend")).to_contain_text("wifi")
        expect(page.locator(".card").get_by_text("Simulated").first).to_be_visible()
        wait_until(page, f"{OVERVIEW_VIEW_JS}.gaps.some(([reason]) => reason === 'GAP_LOST')")
        page.get_by_role("button", name="Pause").press("Enter")
        paused_version = page.evaluate(f"{DETAIL_VIEW_JS}.version")
        expect(page.locator(".spectrum-occupancy")).to_contain_text("wifi")
        capture_screenshots(page, "spectrum")
        assert page.evaluate(f"{DETAIL_VIEW_JS}.version") == paused_version
        page.get_by_role("button", name="Resume").press("Enter")
        wait_until(page, f"{DETAIL_VIEW_JS}.version !== '{paused_version}'")


def test_waterfall_spans_all_tunings_of_hopping_sensor(page, console):
    with stream_in_background(console, "hopper", create_hopping_block):
        select_sensor(page, console, "hopper")
        expect(page.locator(".spectrum-legend")).to_contain_text("3 tunings over 60 MHz")


def test_uploaded_recording_is_classified_and_annotated(page, console, tmp_path, capture_screenshots):
    assert CliRunner().invoke(cli, ["simulate", str(tmp_path / "<b>lab")]).exit_code == 0
    page.goto(console.url + "#spectrum")
    page.locator("input[type=file]").set_input_files(sorted(tmp_path.iterdir()))
    expect(page.get_by_text("On the air:")).to_contain_text("wifi")
    expect(page.get_by_text("<b>lab.sigmf-meta")).to_be_visible()
    with page.expect_download() as download:
        page.get_by_role("button", name="Download annotations").click()
    metadata = json.loads(download.value.path().read_text())
    assert metadata["global"]["core:dataset"] == "<b>lab.sigmf-data"
    assert any(annotation.get("core:generator") == "radioscape" for annotation in metadata["annotations"])
    capture_screenshots(page, "spectrum-recording")


def test_raw_samples_display_cli_error_until_format_is_specified(page, console, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    simulate_iq_samples()[:400_000].tofile("samples.bin")
    page.goto(console.url + "#spectrum")
    page.locator("input[type=file]").set_input_files(tmp_path / "samples.bin")
    message = page.get_by_role("alert").filter(has_text="samples.bin").inner_text()
    assert message in CliRunner().invoke(cli, ["classify", "samples.bin"]).output
    for label, value in (("Type", "sc16"), ("Rate, MS/s", "20"), ("Centre, MHz", "2437")):
        page.get_by_label(label).fill(value)
    page.keyboard.press("Enter")
    expect(page.get_by_text("On the air:")).to_contain_text("wifi")


def test_portapack_pair_opens_and_swap_iq_applies_to_one_recording(page, console, tmp_path):
    simulate_iq_samples()[:400_000, ::-1].tofile(tmp_path / "BBD_0001.C16")
    (tmp_path / "BBD_0001.TXT").write_text(f"sample_rate={RATE_HZ:.0f}\ncenter_frequency={CENTER_HZ:.0f}\n")
    page.goto(console.url + "#spectrum")
    page.get_by_text("Settings for raw samples").click()
    page.get_by_label("Swap I and Q").check()
    page.locator("input[type=file]").set_input_files(sorted(tmp_path.glob("BBD_*")))
    with page.expect_download() as download:
        page.get_by_role("button", name="Download annotations").click()
    assert json.loads(download.value.path().read_text())["global"]["radioscape:swap_iq"] is True
    page.locator("input[type=file]").set_input_files(tmp_path / "BBD_0001.C16")
    expect(page.get_by_label("Swap I and Q")).not_to_be_checked()
