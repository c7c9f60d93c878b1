"""The console in Chromium."""

import audioop
import numpy as np
import pytest
from aiohttp import web
from playwright.async_api import expect

from bridge.call.events import BargedIn, CallEnded
from tests.fakes.carrier import CALLER
from tests.fakes.chat import FakeChat
from tests.harness import ADMIN_TOKEN
from tests.records.support import caller_says, eventually, finish, get, listed, short_call
from tests.support import MULAW, decode, http_server, speech, until

MARKUP = '<img src=x onerror="document.title=1"><b id="said">'
PCM = ("pcm", 8000)

# Lets a test ask for the pitch of what the page is playing, or 0 for silence.
LISTEN = """
const connect = AudioWorkletNode.prototype.connect;
AudioWorkletNode.prototype.connect = function (speaker) {
  window.speaker = new AnalyserNode(this.context, {fftSize: 2048, smoothingTimeConstant: 0});
  connect.call(this, window.speaker);
  return connect.call(this, speaker);
};
window.pitch = () => {
  const levels = new Float32Array(1024);
  speaker.getFloatFrequencyData(levels);
  const top = Math.max(...levels);
  return top < -60 ? 0 : levels.indexOf(top) * speaker.context.sampleRate / 2048;
};
"""


def likeness(heard, said):
    """The best correlation of the two sounds' loudness over time."""

    heard, said = (
        np.array([audioop.rms(pcm[at : at + 160], 2) for at in range(0, len(pcm) - 160, 160)])
        for pcm in (heard, said)
    )
    places = range(len(heard) - len(said))
    windows = (heard[at : at + len(said)] for at in places)
    return max((np.corrcoef(each, said)[0, 1] for each in windows if each.std()), default=0)


async def test_a_call_from_the_page(harness, browse):
    agents = {"sales": {"model": {"provider": "echo"}}}
    bridge = await harness.bridge(agents=agents, agent={"barge_in": {"mode": "model"}})
    page = await browse(bridge, speech(PCM))
    await page.evaluate(f"() => {{ {LISTEN} }}")
    await page.get_by_label("Agent to call").select_option("default")
    await page.get_by_role("button", name="Call", exact=True).click()
    model = await bridge.provider.session()
    await until(lambda: likeness(decode(model.heard, MULAW), speech(PCM)[:16_000]) > 0.8, 40)

    await page.get_by_role("button", name="Mute").click()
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
    await page.get_by_role("button", name="End call").click()
    assert await bridge.ending() == "caller_hung_up"
    await expect(page.locator("h1 .pill")).to_have_text("Caller hung up")
    assert (call.facts.carrier, call.facts.agent, bridge.skipped("line")) == (
        "browser",
        "default",
        0,
    )

    await page.get_by_role("button", name="Call", exact=True).click()
    await page.get_by_role("button", name="Hang up").click()
    await expect(page.get_by_role("status")).to_have_text("The call ended: Operator hung up.")
    bridge.service.switchboard.draining = True
    await page.get_by_role("button", name="Call", exact=True).click()
    await expect(page.get_by_role("status")).to_have_text("The call was refused: Draining.")


async def test_the_handset_plays_marks_and_flushes_to_the_sample(harness, browse):
    page = await browse(await harness.bridge())
    result = await page.evaluate("""async () => {
      const g711 = await import("./console/g711.js");
      const context = new OfflineAudioContext(1, 44100, 44100);
      await context.audioWorklet.addModule("console/handset.js");
      const handset = new AudioWorkletNode(context, "handset", {outputChannelCount: [1]});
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


async def test_live_and_past_calls(harness, browse):
    bridge = await harness.bridge(records={"audio": True})
    first = await short_call(bridge, "About my bicycle.", caller="+442079460001")
    for _ in range(20):
        await finish(bridge, (await bridge.call())[0])
    page = await browse(bridge)
    await expect(page.locator("#health")).to_contain_text("Healthy")
    assert ADMIN_TOKEN not in page.url

    _, model = await bridge.call(caller=MARKUP)
    await caller_says(bridge, model, "First.")
    await expect(page.locator("article")).to_contain_text("First.")
    await caller_says(bridge, model, MARKUP)
    await model.call_tools(("a", "none", {MARKUP: MARKUP}))
    await expect(page.locator("article .line p").last).to_have_text(MARKUP)
    await page.get_by_role("button", name="Hang up").click()
    assert (await bridge.event(CallEnded, 21)).reason == "operator_hung_up"
    await page.locator("tbody tr", has_text=MARKUP).click()
    await expect(page.locator("pre").first).to_contain_text("<img src=x")
    assert await page.locator("main img, #said").count() == 0

    await page.get_by_text("All calls").click()
    await page.get_by_role("button", name="Older").click()
    await expect(page.locator("tbody tr")).to_contain_text([CALLER, "+442079460001"])
    await page.get_by_role("searchbox").fill("bicyc")
    await expect(page.locator("tbody tr")).to_have_count(1)
    async with page.expect_download() as download:
        await page.get_by_text("Export CSV").click()
    assert (await (await download.value).path()).read_text().count("caller: ") == 1

    await page.set_viewport_size({"width": 360, "height": 700})
    assert await page.evaluate("document.documentElement.scrollWidth") == 360
    await page.locator("tbody tr").click()
    await expect(page.locator("audio")).to_have_js_property("readyState", 4)
    length_s = await page.locator("audio").evaluate("player => player.duration")
    assert length_s == pytest.approx(first["duration_s"], abs=0.05)
    assert await page.evaluate("document.documentElement.scrollWidth") == 360
    page.once("dialog", lambda dialog: dialog.accept())
    await page.get_by_role("button", name="Delete").click()
    await expect(page.get_by_text("No call matches.")).to_be_visible()
    assert first["id"] not in await listed(bridge)


async def test_signing_in_and_out_and_a_page_on_another_port(harness, browse):
    async def other_page(request):
        return web.Response(text="<p>Another program", content_type="text/html")

    bridge = await harness.bridge()
    await bridge.call()
    (call_id,) = await listed(bridge)
    page = await browse(bridge, fragment="")
    for token, outcome in (("wrong", "That is not the token."), (ADMIN_TOKEN, CALLER)):
        await page.get_by_label("Admin token").fill(token)
        await page.get_by_role("button", name="Sign in").click()
        await expect(page.get_by_text(outcome)).to_be_visible()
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
        [bridge.service.local_url, call_id],
    )
    assert not opened and (await get(bridge, f"/api/calls/{call_id}"))["state"] == "live"

    await page.get_by_role("button", name="Sign out").click()
    await expect(page.get_by_text(CALLER)).to_have_count(0)
    await page.reload()
    await expect(page.get_by_label("Admin token")).to_be_visible()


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
    await expect(page.get_by_text(MARKUP)).to_be_visible()
    await expect(page.get_by_text("Needs callback").locator("+ dd")).to_have_text("false")
