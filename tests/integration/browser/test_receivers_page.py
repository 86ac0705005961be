import re
import threading

from playwright.sync_api import expect

from radioscape.agent.agent import Agent

RECEIVER_NAMES = ("roof", "<b>cellar</b>")
FLEET_TOML = "[perception]\npower_w = 0.7\n" + "".join(
    f'[[receiver]]\nname = "{name}"\nactive_w = 34.7\nstandby_w = 16.2\nwake_s = 0.5\n' for name in RECEIVER_NAMES
)


def test_override_updates_receiver_state_and_power(console, page, capture_screenshots):
    page.goto(console.url + "#receivers")
    expect(page.locator("main code")).to_have_text("radioscape schedule fleet FLEET.toml")
    console.client.schedule.set_fleet(FLEET_TOML)
    stop_event = threading.Event()
    executed_orders = []
    agents = [Agent(console.client, name, executed_orders.append) for name in RECEIVER_NAMES]
    for agent in agents:
        threading.Thread(target=agent.run, args=(stop_event,), daemon=True).start()
    try:
        cellar_row = page.get_by_role("row", name="<b>cellar</b>")
        expect(cellar_row).to_contain_text("perception silent")
        page.locator("label:has-text('Receiver') select").select_option(RECEIVER_NAMES[1])
        page.get_by_role("button", name="Hold on standby").press("Enter")
        expect(cellar_row).to_contain_text(re.compile("Standby.override"))
        expect(page.locator("dt:text-is('Power now') + dd")).to_have_text("52 of 69 W")
        capture_screenshots(page, "receivers")
        page.get_by_role("button", name="Release").click()
        expect(cellar_row).to_contain_text("Awake")
    finally:
        stop_event.set()
    assert not page.locator("main b").count()
