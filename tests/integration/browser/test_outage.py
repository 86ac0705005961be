from playwright.sync_api import expect

from tools.testing.processes import Platform


def test_header_names_redis_outage_until_recovery(tmp_path, page):
    with Platform(tmp_path) as platform:
        service = platform.serve("console")
        page.goto(f"http://127.0.0.1:{service.http_port}/#system")
        expect(page.locator("#connection")).to_have_text("Connected")
        platform.redis.kill()
        expect(page.locator("#connection-error")).to_contain_text("Redis")
        expect(page.locator("#connection")).to_have_text("Disconnected; retrying")
        platform.redis.start()
        expect(page.locator("#connection")).to_have_text("Connected")
        expect(page.locator("#connection-error")).to_be_hidden()
