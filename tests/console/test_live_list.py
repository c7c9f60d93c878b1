"""The list of live calls, in which only the chosen one can be ended."""

import pytest
from playwright.async_api import expect

from tests.console.support import (
    begin,
    button,
    come_back,
    in_the_browser,
    later,
    point_at,
    ready,
    rows,
    stop_clock,
    store,
)
from tests.records.support import finish
from tests.support import until

pytestmark = in_the_browser

CALLERS = [f"+1202555011{n}" for n in range(4)]


async def three_calls(harness, browse):
    bridge = await harness.bridge()
    phones = [(await bridge.call(caller=caller))[0] for caller in CALLERS[:3]]
    page = await browse(bridge)
    hang_up = await ready(button(page.locator("article", has_text=CALLERS[1]), "Hang up"))
    return bridge, phones, page, hang_up


def still_live(bridge):
    calls = bridge.service.switchboard.calls.values()
    return [call.facts.from_number for call in calls if not call.ended]


@pytest.mark.parametrize("by", ["pointer", "keyboard"])
async def test_hang_up_stays_put_while_calls_come_and_go(harness, browse, by):
    bridge, phones, page, hang_up = await three_calls(harness, browse)
    if by == "pointer":
        spot = await point_at(hang_up)
    else:
        await page.get_by_role("link", name=CALLERS[1]).press("Tab")
    box = await hang_up.bounding_box()
    await finish(bridge, phones[0])
    await bridge.call(caller=CALLERS[3])
    await later(page)
    await expect(page.locator("article .pill")).to_have_text(["Ended", "Live", "Live", "Live"])
    assert await hang_up.bounding_box() == box
    await (page.mouse.dblclick(*spot) if by == "pointer" else page.keyboard.press("Enter"))
    await until(lambda: CALLERS[1] not in still_live(bridge))
    await expect(page.locator("article .pill.live")).to_have_count(2)
    assert still_live(bridge) == CALLERS[2:]
    await expect(page.locator("#problems")).to_be_empty()


async def test_when_the_chosen_call_ends_no_other_takes_its_place(harness, browse):
    bridge, phones, page, hang_up = await three_calls(harness, browse)
    spot = await point_at(hang_up)
    await finish(bridge, phones[1])
    await later(page)
    await expect(page.locator("article .pill")).to_have_text(["Live", "Ended", "Live"])
    await later(page)
    await page.mouse.click(*spot)
    await page.mouse.move(0, 0)
    await later(page)
    await expect(page.locator("article h3 a")).to_have_text([CALLERS[0], CALLERS[2]])
    assert still_live(bridge) == [CALLERS[0], CALLERS[2]]


async def test_a_tap_on_a_row_that_has_just_moved_does_nothing(harness, browse):
    bridge, phones, page, hang_up = await three_calls(harness, browse)
    box = await hang_up.bounding_box()
    await stop_clock(page)
    await finish(bridge, phones[0])
    await come_back(page)
    await expect(page.locator("article")).to_have_count(2)
    await page.mouse.click(box["x"] + 10, box["y"] + 10)  # no pointer was there before
    async with page.expect_response("**/health"):
        await come_back(page)
    assert still_live(bridge) == CALLERS[1:3]


async def test_a_call_that_is_pushed_out_of_a_long_list_is_not_said_to_have_ended(harness, browse):
    bridge = await harness.bridge()
    for _ in range(500):
        begin(bridge)
    page = await browse(bridge)
    await expect(page.locator(".count")).to_have_text("500")
    await point_at(page.locator("article").first)
    begin(bridge)
    await come_back(page)
    await expect(page.locator(".count")).to_have_text("the newest 500 of 501")
    await expect(page.locator("article .pill").first).to_have_text("Not listed")


async def test_a_hang_up_that_fails_says_so(harness, browse):
    bridge, _, page, hang_up = await three_calls(harness, browse)
    page.network.cut()
    await hang_up.click()
    await expect(page.get_by_text("Hang up failed. The bridge does not answer.")).to_be_visible()
    page.network.mend()
    await (await ready(hang_up)).click()
    await until(lambda: still_live(bridge) == [CALLERS[0], CALLERS[2]])
    await later(page)
    await expect(page.locator("#problems")).to_be_empty()


async def test_a_past_call_stays_under_the_pointer(harness, browse):
    bridge = await harness.bridge()
    store(bridge, caller=CALLERS[0])
    page = await browse(bridge)
    await expect(rows(page)).to_have_count(1)
    await stop_clock(page)
    spot = await point_at(rows(page))
    store(bridge, caller=CALLERS[1])
    for caller in CALLERS[2:]:
        begin(bridge, caller)
    await come_back(page)
    await expect(page.locator(".total")).to_have_text("2 calls")
    await expect(page.locator("article")).to_have_count(2)
    await page.mouse.click(*spot)
    await expect(page.locator("h1 bdi")).to_have_text(CALLERS[0])
