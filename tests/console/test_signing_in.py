"""Signing in and out, viewers, and what the header says of the bridge."""

from aiohttp import web
from playwright.async_api import expect

from tests.console.support import (
    address_of,
    button,
    come_back,
    in_the_browser,
    later,
    press,
    rows,
    store,
)
from tests.fakes.carrier import CALLER
from tests.harness import ADMIN_TOKEN
from tests.records.support import get, listed, other_node
from tests.support import http_server

pytestmark = in_the_browser

OTHER_TOKEN = "another-made-up-token"


async def sign_in(page, token):
    await page.get_by_label("Admin token").fill(token)
    await press(page, "Sign in")


async def test_signing_in_and_out_and_a_page_on_another_port(harness, browse):
    async def other_page(request):
        return web.Response(text="<p>Another program", content_type="text/html")

    bridge = await harness.bridge()
    await bridge.call()
    (call_id,) = await listed(bridge)
    page = await browse(bridge, token=None)
    await sign_in(page, "wrong")
    await expect(page.locator("#sign-in-error")).to_have_text("That is not the token.")
    await sign_in(page, f"\u201c{ADMIN_TOKEN}\u201d")
    await expect(page.locator("#sign-in-error")).to_contain_text("It has the character \u201c")
    await sign_in(page, ADMIN_TOKEN)
    await expect(page.get_by_text(CALLER)).to_be_visible()
    assert await page.evaluate("document.cookie") == ""

    other = await page.context.new_page()
    await other.goto(f"http://{await harness.stack.enter_async_context(http_server(other_page))}")
    opened = await other.evaluate(
        """async ([url, id]) => {
          const options = {method: "POST", mode: "no-cors", credentials: "include"};
          await fetch(`${url}/api/calls/${id}/hangup`, options).catch(() => {});
          const socket = new WebSocket(`${url.replace("http", "ws")}/api/phone?agent=default`);
          return new Promise((done) => {
            socket.onopen = () => done(true);
            socket.onerror = () => done(false);
          });
        }""",
        [page.network.url, call_id],
    )
    assert not opened and (await get(bridge, f"/api/calls/{call_id}"))["state"] == "live"

    await other.close()
    await press(page, "Sign out")
    await expect(page.get_by_text(CALLER)).to_have_count(0)
    await expect(page.locator("#sign-in-error")).to_be_empty()
    await page.reload()
    await expect(page.get_by_label("Admin token")).to_be_visible()


async def test_being_signed_out_elsewhere_is_explained_and_the_view_comes_back(harness, browse):
    bridge = await harness.bridge()
    store(bridge, "About my bicycle.")
    store(bridge)
    page = await browse(bridge, "#/?q=bicycle", token=None)
    await sign_in(page, ADMIN_TOKEN)
    await expect(rows(page)).to_have_count(1)
    await page.context.clear_cookies()
    await later(page)
    await expect(page.locator("#sign-in-error")).to_contain_text("You were signed out")
    await expect(page.locator("#problems")).to_be_empty()
    await sign_in(page, ADMIN_TOKEN)
    await expect(rows(page)).to_contain_text(["bicycle"])


async def test_after_a_restart_with_no_config_it_asks_for_the_new_link(harness, browse):
    bridge = await harness.bridge()
    page = await browse(bridge)
    assert ADMIN_TOKEN not in page.url
    await bridge.service.reload(bridge.config(server={"admin_token": OTHER_TOKEN}))
    await later(page)
    await expect(page.get_by_text("Open the new link")).to_be_visible()
    await page.reload()
    await expect(page.get_by_text("Open the new link")).to_be_visible()
    await expect(page.get_by_text("server.admin_token")).to_be_hidden()
    await page.evaluate(f"location.hash = '#token={OTHER_TOKEN}'")
    await expect(page.get_by_text("No call is live.")).to_be_visible()


async def test_two_bridges_on_one_host(harness, browse):
    first = await harness.bridge()
    second = await harness.bridge(server={"admin_token": OTHER_TOKEN, "data_dir": "second"})
    page = await browse(first)
    await press(page, "Call")
    await expect(page.locator("#phone-status")).to_contain_text("Connected")
    await browse(second, token=OTHER_TOKEN, context=page.context)
    async with page.expect_response("**/api/session") as answer:
        await come_back(page)
    assert (await answer.value).status == 200
    await expect(page.locator("#phone-status")).to_contain_text("Connected")
    assert first.service.switchboard.call_count == 1


async def test_a_viewer_reads_and_is_offered_nothing_else(harness, browse):
    bridge = await harness.bridge(server={"viewer_token": OTHER_TOKEN})
    past = store(bridge, "About my bicycle.", agent="sales")
    await bridge.call()
    page = await browse(bridge, token=OTHER_TOKEN)
    buttons = page.get_by_role("button")
    await expect(page.get_by_text("Read-only")).to_be_visible()
    await expect(page.locator("article")).to_contain_text(CALLER)
    await expect(buttons).to_have_text(["Sign out", "Export CSV", "Newer", "Older"])
    await expect(page.get_by_role("link", name="Dials")).to_have_count(0)
    await page.get_by_label("Agent", exact=True).select_option("sales")

    await page.locator("article a").click()
    await expect(page.locator("h1 .pill")).to_have_text("Live")
    await expect(buttons).to_have_text(["Sign out"])
    await page.evaluate(f"location.hash = '{address_of(past)}'")
    await expect(page.locator(".line")).to_contain_text("About my bicycle.")
    await expect(button(page, "Delete")).to_have_count(0)
    await expect(page.locator("#problems")).to_be_empty()


async def test_one_node_s_health_does_not_hide_another_s(harness, browse):
    bridge = await harness.bridge(server={"node": "a"})
    bridge.service.status.checks["mcp_servers"] = lambda: "calendar is down"
    page = await browse(bridge)
    await expect(page.locator("#problems")).to_contain_text("calendar is down")
    async with other_node(bridge, "b") as other:
        page.network.lead_to(other)
        await come_back(page)
        await expect(page.locator("#health")).to_contain_text("nodes a, b")
        await expect(page.locator("#health .pill")).to_have_text("Degraded")
        await expect(page.locator("#problems")).to_have_text(
            "Node a, Mcp servers: calendar is down"
        )
        await page.clock.fast_forward(31_000)
        await come_back(page)
        await expect(page.locator("#health .pill")).to_have_text("Healthy")
