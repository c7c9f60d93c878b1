"""Listening in, taking over, telling the agent something, and transferring."""

from playwright.async_api import expect

from tests.console.support import (
    MICROPHONES,
    UNPLUG,
    WATCH_AUDIO,
    address_of,
    button,
    come_back,
    in_the_browser,
    is_the_microphone,
    later,
    press,
    ready,
)
from tests.records.support import eventually, get
from tests.support import tone, until

pytestmark = in_the_browser


async def watching(harness, browse, **agent):
    bridge = await harness.bridge(agent={"barge_in": {"mode": "model"}, **agent})
    phone, model = await bridge.call()
    page = await browse(bridge, address_of(bridge.seen[0][0]))
    await page.evaluate(WATCH_AUDIO)
    return bridge, phone, model, page


async def recorded(bridge, kind):
    """Wait for an event of this type in the call's record."""
    path = f"/api/calls/{bridge.seen[0][0].facts.id}"
    await eventually(lambda: get(bridge, path), lambda x: kind in [e["type"] for e in x["events"]])


async def hears(page, pitch_hz):
    await eventually(lambda: page.evaluate("pitch()"), lambda hz: abs(hz - pitch_hz) < 30)


async def test_listening_in_taking_over_and_handing_back(harness, browse):
    bridge, phone, _, page = await watching(harness, browse)
    status = page.locator("p.listening")
    await press(page, "Listen")
    await expect(status).to_contain_text("Nobody can hear you")
    phone.say(tone(700, 60_000))
    await hears(page, 700)
    assert await page.evaluate(MICROPHONES) == []

    await (await ready(button(page, "Take over"))).dblclick()
    await expect(status).to_contain_text("You have the call")
    await until(lambda: is_the_microphone(phone.played), 40)
    await page.get_by_label("Tell the agent").fill("I have booked Friday.")
    await press(page, "Hand back")
    model = await bridge.provider.session(1)
    await until(lambda: any("I have booked Friday." in text for _, text in model.texts))
    assert await page.evaluate(MICROPHONES) == ["ended"]
    await recorded(bridge, "handed_back")
    await come_back(page)
    await expect(page.locator(".transcript .operator")).to_contain_text(
        ["listened in", "took over", "handed back"]
    )
    await expect(page.locator(".plot .speech.operator")).to_have_count(1)
    await press(page, "Stop listening")
    await expect(status).to_be_empty()


async def test_a_caller_is_never_left_with_nobody(harness, browse):
    bridge, _, _, page = await watching(harness, browse)
    status = page.locator("p.listening")
    await press(page, "Take over")
    await expect(status).to_contain_text("You have the call")
    await page.evaluate(UNPLUG)
    await recorded(bridge, "handed_back")
    await expect(status).to_contain_text("The microphone was lost")

    page.network.flowing.clear()
    await later(page, 5)
    await expect(status).to_contain_text("stopped answering")
    page.network.flowing.set()
    await press(page, "Take over")
    await expect(status).to_contain_text("You have the call")

    second = await browse(bridge, address_of(bridge.seen[0][0]))
    await press(second, "Take over")
    await expect(second.locator("p.listening.bad")).to_contain_text("Somebody else")
    await page.get_by_role("link", name="Back").click()  # leaving hands back
    await expect(page.locator("article")).to_be_visible()
    await until(lambda: not bridge.seen[0][0].state.is_taken_over)
    assert await page.evaluate(MICROPHONES) == ["ended", "ended"]
    await press(second, "Take over")
    await expect(second.locator("p.listening")).to_contain_text("You have the call")


async def test_telling_the_agent_and_transferring(harness, browse):
    transfers = {"desk": {"to": "+12025550150"}}
    bridge, phone, model, page = await watching(harness, browse, transfers=transfers)
    box = page.get_by_label("Tell the agent")
    await box.fill("Offer Friday.")
    page.network.cut()
    await box.press("Enter")
    await expect(page.get_by_text("Send failed.")).to_be_visible()
    await expect(box).to_have_value("Offer Friday.")
    page.network.mend()
    await ready(button(page, "Send"))
    await box.press("Enter")
    await expect(box).to_be_empty()
    await expect(page.locator(".transcript .operator")).to_contain_text(["Offer Friday."])
    await until(lambda: any("Offer Friday." in text for _, text in model.texts))
    await model.speak(100, "Friday?")

    await page.get_by_label("Transfer to").select_option("desk")
    await press(page, "Transfer")
    await expect(page.get_by_text("Transferring to desk")).to_be_visible()
    await until(lambda: model.responses_due)
    await model.speak(100, "One moment.")
    assert await phone.transfer_target() == "+12025550150"
    await phone.pick_up_transfer()
    assert await bridge.ending() == "transferred"
    await come_back(page)
    await expect(page.locator("h1 .pill")).to_have_text("Transferred")
    await expect(box).to_be_hidden()
