"""The phone in the page."""

import audioop
import pytest
from playwright.async_api import expect

from bridge.call.events import BargedIn, CallStarted
from tests.console.support import (
    IS_FIREFOX,
    MICROPHONES,
    UNPLUG,
    WATCH_AUDIO,
    button,
    come_back,
    in_the_browser,
    is_the_microphone,
    later,
    press,
    ready,
    stop_clock,
)
from tests.records.support import caller_says, eventually
from tests.support import MULAW, decode, until

pytestmark = in_the_browser


async def calling(harness, browse, **tables):
    bridge = await harness.bridge(agent={"barge_in": {"mode": "model"}}, **tables)
    page = await browse(bridge)
    await page.evaluate(WATCH_AUDIO)
    await page.get_by_label("Agent to call").select_option("default")
    await press(page, "Call")
    status = page.locator("#phone-status")
    await expect(status).to_contain_text("Connected")
    return bridge, page, status


async def test_a_call_from_the_page(harness, browse):
    agents = {"sales": {"model": {"provider": "echo"}}}
    bridge, page, status = await calling(harness, browse, agents=agents)
    model = await bridge.provider.session()
    await until(lambda: is_the_microphone(model.heard), 40)

    await press(page, "Mute")
    await expect(button(page, "Unmute")).to_be_visible()
    await expect(status).to_contain_text("Muted")
    call = bridge.seen[0][0]
    await until(lambda: call.state.caller.rest_s > 0.5)
    await model.speak(30_000, "One two three four five six. " * 15, pitch_hz=1000)
    await eventually(lambda: page.evaluate("pitch()"), lambda hz: abs(hz - 1000) < 30)
    await until(lambda: call.state.agent.playout.unheard_s < 29)
    await caller_says(bridge, model, "Stop.")
    await eventually(lambda: page.evaluate("pitch()"), lambda hz: hz == 0)
    barge_in = await bridge.event(BargedIn)
    assert barge_in.heard_ms >= 900 and model.truncations[0][1] == barge_in.heard_ms
    await expect(page.locator(".transcript .mark.cut")).to_have_text("cut off")
    await expect(page.locator(".plot .barge")).to_have_count(1)

    await page.get_by_role("button", name="4", exact=True).click()
    await page.keyboard.type("2#")
    await until(lambda: any("42#" in text for _, text in model.texts))
    await press(page, "End call")
    assert await bridge.ending() == "caller_hung_up"
    await expect(page.locator("h1 .pill")).to_have_text("Caller hung up")
    assert (call.facts.carrier, call.facts.agent) == ("browser", "default")
    assert bridge.skipped("line") == 0

    await press(page, "Call")
    await press(page, "Hang up")
    await expect(status).to_have_text("The call ended: Operator hung up.")
    assert await page.evaluate(MICROPHONES) == ["ended", "ended"]


async def test_ending_a_call_twice_does_not_begin_another(harness, browse):
    bridge, page, status = await calling(harness, browse)
    await stop_clock(page)
    await (await ready(button(page, "End call"))).dblclick()
    assert await bridge.ending() == "caller_hung_up"
    await expect(status).to_have_text("You hung up.")

    await (await ready(button(page, "Call"))).dblclick()
    await expect(status).to_contain_text("Connected")
    await (await ready(button(page, "End call"))).focus()
    await page.keyboard.down("Enter")
    await ready(button(page, "Call"))
    await expect(button(page, "Call")).to_be_focused()
    await page.keyboard.down("Enter")  # it is still held down, so this is a repeat
    await bridge.ending(1)
    await expect(status).to_have_text("You hung up.")
    assert await page.evaluate(MICROPHONES) == ["ended", "ended"]
    assert len(bridge.events(CallStarted)) == 2


async def test_a_lost_microphone_ends_the_call_and_says_so(harness, browse):
    bridge, page, status = await calling(harness, browse)
    await page.evaluate(UNPLUG)
    await expect(status).to_contain_text("The microphone was lost")
    assert await bridge.ending() == "caller_hung_up"


async def test_a_frozen_bridge_is_not_called_connected(harness, browse):
    _, page, status = await calling(harness, browse)
    page.network.flowing.clear()
    await later(page, 5)
    await expect(status).to_contain_text("stopped answering")
    page.network.flowing.set()
    await expect(status).to_contain_text("Connected")  # by a pong: the agent has said nothing

    page.network.flowing.clear()
    await later(page, 5)
    await expect(status).to_contain_text("stopped answering")
    await later(page, 26)
    await expect(status).to_contain_text("The bridge does not answer. See that it is running")
    await expect(page.locator("#health")).to_have_text("Unreachable")
    assert await page.evaluate(MICROPHONES) == ["ended"]


async def test_a_call_that_cannot_be_placed_says_why_and_what_to_do(harness, browse):
    bridge = await harness.bridge()
    page = await browse(bridge)
    status = page.locator("#phone-status")
    page.network.cut()
    await press(page, "Call")
    await expect(status).to_have_text(
        "The bridge does not answer. See that it is running, then try again."
    )
    page.network.mend()

    bridge.service.switchboard.draining = True
    await press(page, "Call")
    await expect(status).to_have_text(
        "The call was refused. The bridge was shutting down. Call again when it is back."
    )

    await page.evaluate("""() => {
      navigator.mediaDevices.getUserMedia = async () => {
        throw new DOMException("", "NotAllowedError");
      };
    }""")
    await press(page, "Call")
    await expect(status).to_have_text("Allow this page to use the microphone, then try again.")
    await press(page, "Dismiss")
    await expect(status).to_be_hidden()


async def test_the_agents_follow_the_bridge_and_the_choice_stays(harness, browse):
    echo = {"model": {"provider": "echo"}}
    bridge = await harness.bridge(agents={"old": echo, "sales": echo})
    page = await browse(bridge)
    choice = page.get_by_label("Agent to call")
    await choice.select_option("sales")
    await bridge.service.reload(bridge.config(agents={"old": None, "new": echo}))
    await come_back(page)
    await expect(choice.locator("option")).to_contain_text(["default", "sales", "new"])
    await expect(choice.locator("option")).to_have_count(3)
    await expect(choice).to_have_value("sales")


@pytest.mark.skipif(IS_FIREFOX, reason="it cannot suspend an OfflineAudioContext")
async def test_the_handset_plays_marks_and_flushes_to_the_sample(harness, browse):
    page = await browse(await harness.bridge(), token=None)
    result = await page.evaluate("""async () => {
      const g711 = await import("./console/g711.js");
      const context = new OfflineAudioContext(1, 44100, 44100);
      await context.audioWorklet.addModule("console/handset.js");
      const handset = new AudioWorkletNode(context, "handset", {
        outputChannelCount: [1], processorOptions: {mostQueuedS: Infinity},
      });
      handset.connect(context.destination);
      const heard = [];
      handset.port.onmessage = ({data}) => heard.push(data.mark ?? "frame");
      const audio = (ms) => ({type: "audio", audio: new Uint8Array(8 * ms).fill(0xa0).buffer});
      const at = (s, ...messages) => context.suspend(s).then(async () => {
        messages.forEach((message) => handset.port.postMessage(message));
        await new Promise((done) => setTimeout(done, 500));
        context.resume();
      });
      at(0, audio(210), {type: "mark", name: "a"}, audio(700), {type: "mark", name: "b"});
      at(0.5, {type: "flush"});
      const samples = (await context.startRendering()).getChannelData(0);
      await new Promise((done) => setTimeout(done, 200));
      const gain = (hz) => {
        const out = [], down = new g711.Resampler(44100, 8000, (x) => out.push(x));
        for (let n = 0; n < 8820; n++) down.take(Math.sin(2 * Math.PI * hz * n / 44100));
        return Math.max(...out.slice(400));
      };
      return {
        heard, playedMs: samples.filter((x) => x > 0.12).length / 44.1,
        gains: [310, 3010, 4600].map(gain),
        decoded: Array.from({length: 256}, (_, code) => g711.decode(code) * 32768),
        encoded: Array.from({length: 32768}, (_, n) => g711.encode(n / 32768)),
      };
    }""")
    assert result["playedMs"] == pytest.approx(500, abs=6)
    assert result["heard"].index("a") == 10 and "b" not in result["heard"]  # 20 ms frames before it
    assert result["gains"] == pytest.approx([1, 1, 0], abs=0.02)
    assert result["decoded"] == list(memoryview(decode(bytes(range(256)), MULAW)).cast("h"))
    ramp = b"".join(n.to_bytes(2, "little") for n in range(32768))
    assert bytes(result["encoded"]) == audioop.lin2ulaw(ramp, 2)
