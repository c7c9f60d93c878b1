"""One call's page."""

from datetime import timedelta

import pytest
from playwright.async_api import expect

from bridge.call import events
from bridge.records.schema import calls
from tests.console.support import (
    MARKUP,
    address_of,
    begin,
    button,
    come_back,
    in_the_browser,
    is_uncovered,
    later,
    press,
    ready,
    rows,
    stop_clock,
    store,
)
from tests.fakes.carrier import CALLER
from tests.fakes.chat import FakeChat
from tests.records.scripted import ScriptedCall
from tests.records.support import ask, caller_says, eventually, listed, short_call

pytestmark = in_the_browser


async def recorded_call(bridge, length_s):
    call = ScriptedCall(bridge.service.records.observe)
    for _ in range(length_s):
        call.pass_second()
        await bridge.service.records.flush()
    call.end()
    await bridge.service.records.flush()
    return call


async def test_whatever_was_said_stays_text(harness, browse):
    bridge = await harness.bridge()
    _, model = await bridge.call(caller=MARKUP)
    await caller_says(bridge, model, MARKUP)
    await model.call_tools(("a", "none", {MARKUP: MARKUP}))
    await bridge.event(events.ToolFinished)
    bridge.service.records.observe(bridge.seen[0][0], events.MessageTaken(MARKUP, MARKUP, MARKUP))
    page = await browse(bridge)
    await expect(page.locator("article .line p").last).to_have_text(MARKUP)
    await press(page, "Hang up")
    await rows(page).filter(has_text=f"Message{MARKUP}").click()
    await expect(page.locator("pre").first).to_contain_text("<img src=x")
    await expect(page.locator(".messages bdi")).to_have_text([MARKUP, MARKUP])
    assert await page.locator("main img, #said").count() == 0


async def test_a_call_taken_back_with_no_record_names_no_node(harness, browse):
    bridge = await harness.bridge()
    call = ScriptedCall(bridge.service.records.observe)
    call.emit(events.TakenBack(has_history=False))
    call.end()
    page = await browse(bridge)
    await rows(page).click()
    await expect(page.get_by_text("Taken back after its node crashed")).to_be_visible()


async def test_a_summary_appears_when_it_is_ready_and_stays_text(harness, browse):
    chat = await harness.fake(FakeChat)
    chat.answer = {"summary": MARKUP, "outcome": {"needs_callback": False}}
    chat.may_answer.clear()
    fields = {"properties": {"needs_callback": {"type": "boolean"}}}
    bridge = await harness.bridge(agent={"review": chat.table() | {"fields": fields}})
    await short_call(bridge)
    page = await browse(bridge)
    await page.get_by_text(CALLER).click()
    await expect(page.get_by_text("pending")).to_be_visible()
    await expect(page.get_by_text("Summary")).to_be_hidden()
    chat.may_answer.set()
    await later(page)
    await expect(page.get_by_text(MARKUP)).to_be_visible()
    await expect(page.get_by_text("Needs callback").locator("+ dd")).to_have_text("No")


async def test_hanging_up_twice_is_one_action(harness, browse):
    bridge = await harness.bridge()
    await bridge.call()
    page = await browse(bridge, address_of(bridge.seen[0][0]))
    posts, dialogs = [], []
    page.on("request", lambda request: request.method != "GET" and posts.append(request.url))
    page.on("dialog", lambda dialog: (dialogs.append(dialog), dialog.dismiss())[1])
    await (await ready(button(page, "Hang up"))).dblclick()
    # With a quicker bridge, the second click lands on the button that takes its place.
    await (await ready(button(page, "Delete"))).dispatch_event("click", {"detail": 2})
    await expect(page.locator("h1 .pill")).to_have_text("Operator hung up")
    assert (len(posts), dialogs) == (1, [])
    await expect(page.locator("#problems")).to_be_empty()


@pytest.mark.parametrize("width", [1280, 390])
async def test_a_long_live_call_keeps_what_matters_in_view(harness, browse, width):
    bridge = await harness.bridge()
    call = begin(bridge)
    page = await browse(bridge, address_of(call), viewport={"width": width, "height": 720})

    async def talk(lines):
        for _ in range(lines):
            call.elapsed_s += 3
            call.says("caller", text := f"Second {call.elapsed_s}.")
        await come_back(page)
        last = page.locator(".transcript li", has_text=text)
        await last.wait_for()
        return last

    for lines in (1, 20, 20):
        last = await talk(lines)
        assert await is_uncovered(last)
    page.network.cut()
    await later(page)
    await expect(page.locator("#problems")).to_contain_text("does not answer")
    for each in (button(page, "Hang up"), page.locator("#problems p")):
        assert await is_uncovered(each)

    page.network.mend()
    await page.evaluate("scrollTo(0, 300)")  # to read something earlier
    await talk(5)
    assert await page.evaluate("scrollY") == 300


async def test_after_a_stall_a_call_is_followed_as_closely_as_before(harness, browse):
    bridge = await harness.bridge()
    call = begin(bridge)
    page = await browse(bridge, address_of(call))
    await expect(page.locator("h1 .pill")).to_have_text("Live")
    await stop_clock(page)
    for text, stall_s in (("Before.", 0), ("During.", 10)):
        page.network.flowing.clear()
        call.says("caller", text)
        await come_back(page)
        await later(page, stall_s)
        page.network.flowing.set()
        await expect(page.locator(".line").last).to_contain_text(text)
    call.end()
    await later(page)
    await expect(page.locator("h1 .pill")).to_have_text("Caller hung up")


async def test_playing_from_a_late_line_marks_it_with_the_player_in_view(harness, browse):
    bridge = await harness.bridge(records={"audio": True})
    call = await recorded_call(bridge, 120)
    page = await browse(bridge, address_of(call))
    audio, lines = page.locator("audio"), page.locator(".line")
    await expect(audio).to_have_js_property("readyState", 4)
    assert await audio.evaluate("player => player.duration") == pytest.approx(120, abs=0.05)
    await lines.last.get_by_title("Play from here").click()
    await expect(lines.last).to_have_attribute("aria-current", "true")
    assert await audio.evaluate("player => player.currentTime") >= 114
    assert await is_uncovered(audio) and await is_uncovered(lines.last)
    await lines.nth(-3).get_by_title("Play from here").click()
    await eventually(lambda: lines.nth(-3).get_attribute("aria-current"), bool)
    await expect(page.locator(".line[aria-current]")).to_have_count(1)


async def test_a_missing_recording_says_so_and_can_be_tried_again(harness, browse):
    bridge = await harness.bridge(records={"audio": True})
    call = await recorded_call(bridge, 6)
    page = await browse(bridge)
    await page.route("**/recording", lambda route: route.fulfill(status=404))
    await rows(page).click()
    await expect(page.get_by_text("The recording cannot be loaded")).to_be_visible()
    await expect(page.locator("audio")).to_be_hidden()
    await page.unroute("**/recording")
    await press(page, "Try again")
    await expect(page.locator("audio")).to_have_js_property("readyState", 4)

    page.once("dialog", lambda dialog: dialog.accept())
    await press(page, "Delete")
    await expect(page.get_by_text("No calls yet.")).to_be_visible()
    assert call.facts.id not in await listed(bridge)


async def test_with_records_off_a_call_that_ends_is_shown_as_ended(harness, browse):
    bridge = await harness.bridge(records={"enabled": False})
    phone, _ = await bridge.call()
    page = await browse(bridge)
    await expect(page.get_by_text("Records are off")).to_be_visible()
    await page.locator("article a").click()
    await expect(page.locator("h1 .pill")).to_have_text("Live")
    await phone.hang_up()
    await bridge.ending()
    await later(page)
    await expect(page.locator("h1 .pill")).to_have_text("Ended")
    await expect(page.locator("main").get_by_role("button")).to_have_count(0)
    await expect(page.locator("#problems")).to_be_empty()


async def test_a_call_that_is_deleted_elsewhere_leaves_the_page(harness, browse):
    bridge = await harness.bridge()
    call = store(bridge, "Something private.", ago=timedelta(hours=1))
    page = await browse(bridge, address_of(call))
    await expect(page.locator(".line")).to_be_visible()
    await ask(bridge, "DELETE", f"/api/calls/{call.facts.id}", 204)
    await come_back(page)
    await expect(page.get_by_text("This call has been deleted.")).to_be_visible()
    await expect(page.locator(".line")).to_be_hidden()
    await page.reload()
    await expect(page.locator("main h1")).to_be_visible()
    await later(page, 2)
    await expect(page.locator("main h1")).to_have_text("There is no such call")


async def test_the_timeline_shows_failure_as_failure_and_text_from_its_start(harness, browse):
    bridge = await harness.bridge()
    transfers = [events.TransferFinished("desk", each) for each in ("no_answer", "connected")]
    call = store(bridge, "مرحبا " + "أريد حجز موعد " * 40, *transfers)
    page = await browse(bridge, address_of(call))
    await expect(page.locator(".transcript .fault")).to_contain_text(["desk: no answer"])
    await expect(page.locator(".transcript .tool")).to_contain_text(["desk: connected"])
    assert await page.locator(".speech span").evaluate("""(span) => {
      const first = new Range();
      first.setStart(span.firstChild, 0);
      first.setEnd(span.firstChild, 5);
      const [word, bar] = [first, span].map((each) => each.getBoundingClientRect());
      return span.scrollWidth > bar.width && word.left >= bar.left && word.right <= bar.right;
    }""")


async def test_a_crash_is_not_worded_like_a_barge_in(harness, browse):
    bridge = await harness.bridge()
    call = begin(bridge)
    records = bridge.service.records
    await records.flush()
    crashed = calls.update().values(state="interrupted")
    await records.database.write(lambda db: db.execute(crashed).rowcount)
    page = await browse(bridge)
    await expect(rows(page).locator(".pill.bad")).to_have_text("Bridge crashed")
    await page.evaluate(f"location.hash = '{address_of(call)}'")
    await expect(page.locator(".notice:visible")).to_contain_text("stopped without warning")
