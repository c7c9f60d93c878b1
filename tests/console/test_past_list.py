"""The list of past calls: search, filters, paging and export."""

import asyncio
from datetime import timedelta

from playwright.async_api import expect

from bridge.call import events
from bridge.legs.facts import EndReason
from tests.console.support import (
    begin,
    button,
    in_the_browser,
    later,
    press,
    ready,
    rows,
    stop_clock,
    store,
)
from tests.records.support import ask, get

pytestmark = in_the_browser


async def bicycle_and_boat(harness, browse):
    bridge = await harness.bridge()
    calls = [store(bridge, f"About my {thing}.") for thing in ("bicycle", "boat")]
    page = await browse(bridge)
    await expect(rows(page)).to_have_count(2)
    return bridge, calls, page


async def search(page, text):
    await page.get_by_role("searchbox").fill(text)
    await page.keyboard.press("Enter")
    await expect(page.locator(".stack[aria-busy]:visible")).to_have_count(0)


async def export(page):
    async with page.expect_download() as download:
        await press(page, "Export CSV")
    text = await asyncio.to_thread((await (await download.value).path()).read_text)
    return [thing for thing in ("bicycle", "boat") if thing in text]


async def test_an_export_has_what_is_in_the_box(harness, browse):
    _, _, page = await bicycle_and_boat(harness, browse)
    await stop_clock(page)
    await page.get_by_role("searchbox").fill("bicyc")
    assert await export(page) == ["bicycle"]

    page.network.cut()
    await search(page, "boat")
    await press(page, "Export CSV")
    await expect(page.get_by_text("Export CSV failed.")).to_be_visible()
    page.network.mend()
    assert await export(page) == ["boat"]


async def test_a_search_that_fails_says_so_and_is_tried_again(harness, browse):
    _, _, page = await bicycle_and_boat(harness, browse)
    page.network.cut()
    await search(page, "boat")
    await expect(page.locator("#problems")).to_have_text(
        "The bridge does not answer. Trying again."
    )
    await expect(page.get_by_text("This cannot be shown.")).to_be_visible()
    await expect(rows(page).first).to_be_hidden()
    page.network.mend()
    await later(page)
    await expect(rows(page).locator("mark")).to_have_text(["boat"])
    await expect(page.locator("#problems")).to_be_empty()


async def test_a_late_answer_does_not_replace_a_newer_one(harness, browse):
    _, _, page = await bicycle_and_boat(harness, browse)
    held = asyncio.Queue()
    await page.route(lambda url: "q=bicycle" in url, lambda route: held.put_nowait(route))
    await stop_clock(page)
    await page.get_by_role("searchbox").fill("bicycle")
    await later(page, 0.2)
    route = await asyncio.wait_for(held.get(), 20)
    await search(page, "boat")
    async with page.expect_request_finished(lambda request: "q=bicycle" in request.url):
        await route.continue_()
    await page.evaluate("fetch('health').then(() => {})")
    assert await rows(page).locator("mark").all_inner_texts() == ["boat"]


async def test_an_open_search_follows_the_calls(harness, browse):
    bridge, calls, page = await bicycle_and_boat(harness, browse)
    live = begin(bridge, "+12025550199")
    live.says("caller", "My boat has sunk.")
    await search(page, "boat")
    await expect(page.locator(".total")).to_have_text("1 call")
    live.end()
    await later(page)
    await expect(rows(page)).to_contain_text(["has sunk", "About my boat"])
    await ask(bridge, "DELETE", f"/api/calls/{calls[1].facts.id}", 204)
    await later(page)
    await expect(rows(page)).to_have_count(1)


async def test_a_search_finds_what_is_seen_and_shows_where(harness, browse):
    bridge = await harness.bridge()
    store(bridge, caller="+442079460001")
    store(bridge, "Send an e-mail to O'Brien about the $1,250.50.")
    store(bridge, "京都の東", events.ToolFinished("book", "ok", 5, {"town": "Ipswich"}, None))
    store(bridge, "कब तक बात होगी")
    prefix = store(bridge).facts.id[:3]
    page = await browse(bridge)
    for text, marked in {
        "020 7946 0001": "79460001",
        "email": "e-mail",
        "OBrien": "O'Brien",
        "1250": "1,250",
        "ipswich": "Ipswich",
        "京都": "京都",
    }.items():
        await search(page, text)
        await expect(rows(page)).to_have_count(1)
        await expect(rows(page).locator("mark")).to_contain_text(marked)
    for text in ("東京", "किताब", *[prefix] * (not prefix.isdigit())):
        await search(page, text)
        await expect(page.get_by_text("No call matches.")).to_be_visible()


async def test_filters_live_in_the_address(harness, browse):
    bridge = await harness.bridge()
    store(bridge, agent="sales", reason="model_failed", caller="+12025550111")
    store(bridge, agent="sales", reason="model_failed", ago=timedelta(days=20))
    store(bridge, "Goodbye.", agent="sales", reason="model_failed")
    store(bridge, agent="sales")
    store(bridge, reason="model_failed")
    page = await browse(bridge)
    total, chosen = page.locator(".total"), {}
    for label, value, left in [
        ("Agent", "sales", 4),
        ("Ending", "model_failed", 3),
        ("Period", "7d", 2),
    ]:
        chosen[value] = page.get_by_label(label, exact=True)
        await chosen[value].select_option(value)
        await expect(total).to_have_text(f"{left} calls")
    await search(page, "hello")
    assert page.url.endswith("#/?agent=sales&end_reason=model_failed&period=7d&q=hello")

    await page.reload()
    await expect(rows(page)).to_contain_text(["+12025550111"])
    for value, select in chosen.items():
        await expect(select).to_have_value(value)
    await rows(page).click()
    await page.get_by_role("link", name="Back").click()
    await expect(page.get_by_role("searchbox")).to_have_value("hello")
    await page.evaluate("history.go(-3)")
    await expect(total).to_have_text("2 calls")
    await expect(page.get_by_role("searchbox")).to_have_value("")

    await chosen["7d"].select_option("custom")
    await page.get_by_label("From").fill("2020-01-01T00:00")
    await expect(total).to_have_text("3 calls")
    endings = await chosen["model_failed"].evaluate("s => [...s.options].map((o) => o.value)")
    assert set(endings) == {"", "interrupted", "refused", *EndReason}


async def test_paging_keeps_the_focus_and_an_emptied_page_gives_way(harness, browse):
    bridge = await harness.bridge()
    for _ in range(41):
        store(bridge)
    page = await browse(bridge)
    total, older = page.locator(".total"), button(page, "Older")
    await (await ready(older)).focus()
    for text in ("21\u201340 of 41 calls", "41\u201341 of 41 calls"):
        await page.keyboard.press("Enter")
        await expect(total).to_have_text(text)
        await expect(older).to_be_focused()
    await expect(older).to_be_disabled()
    await page.reload()
    await expect(rows(page)).to_have_count(1)

    await rows(page).click()
    page.once("dialog", lambda dialog: dialog.accept())
    await press(page, "Delete")
    await expect(total).to_have_text("21\u201340 of 40 calls")
    await press(page, "Newer")
    await expect(total).to_have_text("1\u201320 of 40 calls")


async def test_ctrl_click_opens_a_call_in_another_tab_only(harness, browse):
    _, calls, page = await bicycle_and_boat(harness, browse)
    async with page.context.expect_page() as opened:
        await rows(page).first.click(modifiers=["Control"])
    await (await opened.value).wait_for_url(f"**/calls/{calls[1].facts.id}")
    assert page.url.endswith("#/")


async def test_a_refused_caller_is_listed_with_the_reason(harness, browse):
    bridge = await harness.bridge(server={"max_calls": 1})
    await bridge.call()
    await bridge.carrier.ring(caller="+12025550177")
    assert (await get(bridge, "/api/calls", end_reason="refused"))["total"] == 1
    page = await browse(bridge)
    await page.locator(".tile", has_text="Turned away").click()
    await expect(rows(page)).to_contain_text(["+12025550177The bridge was full"])
    await rows(page).click()
    await expect(page.locator(".notice:visible")).to_have_text(
        "This caller was turned away. The bridge was full."
    )
