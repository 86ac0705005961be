import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect, sync_playwright

from radioscape_services.launcher import SERVICE_NAMES
from tools.testing.processes import Platform

SCREENSHOT_DIRECTORY = Path(__file__).parents[3] / "build" / "screenshots"
DESKTOP_VIEWPORT = {"width": 1280, "height": 800}
PHONE_VIEWPORT = {"width": 375, "height": 740}
expect.set_options(timeout=60_000)  # only bounds the duration of a failing test


@pytest.fixture(scope="session")
def console(tmp_path_factory):
    with Platform(tmp_path_factory.mktemp("console")) as platform:
        service = platform.serve(*SERVICE_NAMES)
        yield SimpleNamespace(url=f"http://127.0.0.1:{service.http_port}/", client=platform.client(service))


@pytest.fixture(scope="session")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=os.environ.get("CHROMIUM") or shutil.which("chromium"))


@pytest.fixture
def page(browser):
    """Yield a page that fails the test on any script error or any request to a non-loopback address."""
    page = browser.new_page(viewport=DESKTOP_VIEWPORT)
    errors = []

    def record_console_error(message):
        if message.type == "error" and "Failed to load resource" not in message.text:
            errors.append(message.text)

    def record_external_request(request):
        if not request.url.startswith(("http://127.0.0.1:", "blob:", "data:")):
            errors.append(request.url)

    page.set_default_timeout(60_000)
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", record_console_error)
    page.on("request", record_external_request)
    yield page
    page.context.close()
    assert not errors


@pytest.fixture
def capture_screenshots():
    def capture_page(page, name):
        """Save a dark phone screenshot and a light desktop one, and assert that neither scrolls horizontally."""
        for viewport, scheme, label in (
            (PHONE_VIEWPORT, "dark", "phone-dark"),
            (DESKTOP_VIEWPORT, "light", "wide-light"),
        ):
            page.set_viewport_size(viewport)
            page.emulate_media(color_scheme=scheme)
            page.wait_for_timeout(700)  # until the next redraw
            page.screenshot(path=SCREENSHOT_DIRECTORY / f"{name}-{label}.png", full_page=True)
            assert page.evaluate("document.documentElement.scrollWidth") <= viewport["width"]

    return capture_page
