import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from playwright.sync_api import expect

from tools.testing.processes import Platform

READ_TOKEN = "r" * 20


def test_keyboard_navigation_opens_system_page(console, page, capture_screenshots):
    page.goto(console.url)
    for _ in range(5):
        page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.get_by_role("row", name="Serving")).to_contain_text("console")
    expect(page.get_by_role("row", name="images-live")).to_be_visible()
    expect(page.get_by_role("row", name="wifi")).to_be_visible()
    capture_screenshots(page, "system")


def test_console_prompts_for_token_and_reconnects_automatically(tmp_path, page):
    with Platform(tmp_path) as platform:
        service = platform.serve("console", read_token=READ_TOKEN)
        page.goto(f"http://127.0.0.1:{service.http_port}/#system")
        for token, expected_state in (("wrong", "Wrong token"), (READ_TOKEN, "Connected")):
            page.get_by_label("Token").fill(token)
            page.keyboard.press("Enter")
            expect(page.locator("#connection")).to_have_text(expected_state)
        service.kill()
        expect(page.locator("#connection")).to_have_text("Disconnected; retrying")
        service.start()
        expect(page.locator("#connection")).to_have_text("Connected")


def test_token_in_fragment_signs_in_and_appears_in_no_url(tmp_path, page):
    requests = []
    page.on("request", lambda request: requests.append(request))
    with Platform(tmp_path) as platform:
        url = f"http://127.0.0.1:{platform.serve('console', read_token=READ_TOKEN).http_port}/"
        for token, expected_state in (
            ("expired", "Wrong token"),
            (READ_TOKEN, "Connected"),
        ):  # the second loads no new page
            page.goto(f"{url}#token={token}")
            expect(page.locator("#connection")).to_have_text(expected_state)
            assert page.url == url
        page.reload()
        expect(page.locator("#connection")).to_have_text("Connected")
        expect(page.locator("main")).not_to_be_empty()  # its modules have loaded, so the server may stop
    assert not [request for request in requests if READ_TOKEN in request.url + request.headers.get("referer", "")]


def test_hidden_tab_sends_no_requests(console, page):
    page.goto(console.url + "#system")
    expect(page.locator("#connection")).to_have_text("Connected")
    page.evaluate("Object.defineProperty(document, 'hidden', { value: true })")
    requested_urls = []
    page.wait_for_timeout(300)
    page.on("request", lambda request: requested_urls.append(request.url))
    page.wait_for_timeout(1500)
    assert not requested_urls


def test_cross_origin_page_cannot_read_api(console, browser):
    class NotFoundHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), NotFoundHandler) as other_server, browser.new_page() as page:
        threading.Thread(target=other_server.serve_forever, daemon=True).start()
        fetch_status_script = (
            "url => fetch(url, { headers: { 'X-Radioscape': '1' } }).then(response => response.status, () => 'blocked')"
        )
        for url, expected_result in ((console.url, 200), (f"http://127.0.0.1:{other_server.server_port}/", "blocked")):
            page.goto(url)
            assert page.evaluate(fetch_status_script, console.url + "api/system/status") == expected_result
        other_server.shutdown()
