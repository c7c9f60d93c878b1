"""The overview, in which each figure leads to its calls."""

from datetime import timedelta

from playwright.async_api import expect

from bridge.call import events
from tests.console.support import MARKUP, in_the_browser, rows, store
from tests.fakes.chat import FakeChat
from tests.records.support import eventually, get, short_call

pytestmark = in_the_browser


def card(page, title):
    return page.locator("section.card", has=page.get_by_role("heading", name=title, exact=True))


async def calls_behind(page, link):
    """The last digit of each caller's number."""
    await link.click()
    await expect(page.locator(".total")).not_to_be_empty()
    callers = await rows(page).locator("a bdi").all_inner_texts()
    await page.go_back()
    return "".join(sorted(caller[-1] for caller in callers))


def some_days(bridge):
    failure = events.ToolFinished(MARKUP, "timeout", 9000, {}, None)
    quick = [events.Answered(500)] * 6
    store(bridge, "One.", *quick, events.BargedIn("speech", 500, 60), caller="+12025550101")
    store(bridge, "Two.", events.Answered(3000), failure, caller="+12025550102", agent="sales")
    store(bridge, "Three.", events.Resumed(), caller="+12025550103", reason="model_failed")
    message = events.MessageTaken(message="Ring me.")
    store(bridge, "Four.", *quick, message, caller="+12025550104", ago=timedelta(days=2))
    store(bridge, "Five.", caller="+12025550105", ago=timedelta(days=20))


async def test_each_figure_leads_to_its_calls(harness, browse):
    bridge = await harness.bridge()
    some_days(bridge)
    page = await browse(bridge, "#/overview")
    for name, value, callers in [
        ("Calls", "4", "1234"),
        ("Messages", "1", "4"),
        ("Delay, p95", "3.0 s", "2"),
        ("Barge-ins", "1", "1"),
        ("False pauses", "1", "3"),
        ("Tool failures", "1", "2"),
    ]:
        tile = page.locator(".tile", has=page.get_by_text(name, exact=True))
        await expect(page.locator("main h1")).to_have_text("Overview")
        await expect(tile.locator("b")).to_have_text(value)
        assert await calls_behind(page, tile) == callers
    for title, name, callers in [
        ("How they ended", "Model failed", "3"),
        ("Tools that failed", "<img", "2"),
    ]:
        link = card(page, title).get_by_role("link", name=name)
        assert await calls_behind(page, link) == callers

    sales = card(page, "By agent").get_by_role("row", name="sales").get_by_role("link")
    assert await calls_behind(page, sales.nth(1)) == "2"
    await sales.first.click()
    await expect(page.locator(".tile b").first).to_have_text("1")
    await page.get_by_label("Agent", exact=True).select_option("default")
    await page.get_by_label("Period").select_option("30d")
    await expect(page.locator(".tile b").first).to_have_text("4")


async def test_a_plot_is_to_scale_and_read_by_keyboard_and_as_text(harness, browse):
    bridge = await harness.bridge()
    some_days(bridge)
    page = await browse(bridge, "#/overview?period=30d", timezone_id="Asia/Kolkata")
    calls, delay = card(page, "Calls"), card(page, "Reply delay")
    marks = calls.locator("rect.mark")
    await expect(marks).to_have_count(4)
    heights = [float(await mark.get_attribute("height")) for mark in await marks.all()]
    assert [round(height / heights[0], 2) for height in heights] == [1, 1, 2, 1]
    await expect(delay.locator("circle")).to_have_count(4)
    await expect(delay.locator(".trace")).to_have_count(0)  # nothing is known of the day between
    await expect(card(page, "Cost")).to_contain_text("No call has a cost")

    await calls.get_by_text("Numbers").click()
    await expect(calls.locator("tbody tr")).to_have_count(30)
    await expect(calls.locator("tbody tr").last.locator("td + td")).to_have_text(["2", "0", "1"])
    for key in ("Shift+Tab", "ArrowLeft", "ArrowLeft"):
        await page.keyboard.press(key)
    await expect(calls.locator(".readout")).to_contain_text("Ended normally 1")
    await page.keyboard.press("Enter")
    await expect(page.locator(".total")).to_have_text("1 call")
    await expect(rows(page)).to_contain_text(["+12025550104"])
    assert (await page.get_by_label("From").input_value()).endswith("T00:00")  # in the page's zone


async def test_an_outcome_leads_to_its_calls(harness, browse):
    chat = await harness.fake(FakeChat)
    fields = {"properties": {"needs_callback": {"type": "boolean"}}}
    bridge = await harness.bridge(agent={"review": chat.table() | {"fields": fields}})
    chat.answer = {"summary": "Wants a call back.", "outcome": {"needs_callback": True}}
    store(bridge, caller="+12025550102", agent="sales")
    await short_call(bridge, caller="+12025550101")
    await eventually(lambda: get(bridge, "/api/stats"), lambda stats: stats["outcomes"])
    page = await browse(bridge, "#/overview")
    await card(page, "Outcome: needs callback").get_by_role("link", name="Yes").click()
    await expect(rows(page)).to_contain_text(["+12025550101Wants a call back."])
    await page.get_by_role("button", name="Remove the filter").click()
    await expect(rows(page)).to_have_count(2)


async def test_with_no_calls_nothing_is_plotted(harness, browse):
    page = await browse(await harness.bridge(), "#/overview")
    await expect(page.get_by_text("No calls here.")).to_be_visible()
    none = "\u2013"
    await expect(page.locator(".tile b")).to_have_text([*"000", none, none, *"000", none])
    await expect(page.locator("main svg")).to_have_count(0)
    await page.evaluate("location.hash = '#/overview?since=never'")
    await expect(page.get_by_text("This cannot be shown. since")).to_be_visible()
    await expect(page.locator(".tile").first).to_be_hidden()
