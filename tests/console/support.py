import asyncio
import contextlib
import os
from datetime import UTC, datetime, timedelta
from urllib.parse import urlsplit

import audioop
import numpy as np
import pytest
from playwright.async_api import expect

from bridge.call import events
from bridge.legs.facts import EndReason
from tests.records.scripted import ScriptedCall
from tests.records.support import ask
from tests.support import MULAW, decode, speech, tone_ms

IS_FIREFOX = os.environ.get("CONSOLE_BROWSER") == "firefox"
PCM = ("pcm", 8000)
MARKUP = '<img src=x onerror="document.title=1"><b id="said">'

in_the_browser = pytest.mark.asyncio(loop_scope="package")

# Keeps the page's microphones, and lets a test ask for the pitch that it plays, or 0 for silence.
WATCH_AUDIO = """() => {
  window.microphones = [];
  const open = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
  navigator.mediaDevices.getUserMedia = async (wanted) => {
    const stream = await open(wanted);
    microphones.push(stream.getAudioTracks()[0]);
    return stream;
  };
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
}"""
MICROPHONES = "microphones.map((track) => track.readyState)"
UNPLUG = "microphones.at(-1).stop(), microphones.at(-1).onended()"


class Network:
    """What lies between the browser and a bridge. It can be cut, or hold everything back."""

    def __init__(self, bridge):
        self._service, self._writers, self._is_cut = bridge.service, set(), False
        self.flowing = asyncio.Event()
        self.flowing.set()

    @contextlib.asynccontextmanager
    async def running(self):
        server = await asyncio.start_server(self._join, "127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        try:
            yield self
        finally:
            server.close()
            self.cut()
            self.flowing.set()

    def cut(self):
        self._is_cut = True
        for writer in self._writers:
            writer.transport.abort()

    def mend(self):
        self._is_cut = False

    def lead_to(self, service):
        self._service = service
        self.cut()
        self.mend()

    async def _join(self, client_in, client_out):
        port = urlsplit(self._service.local_url).port
        with contextlib.closing(client_out), contextlib.suppress(ConnectionError):
            server_in, server_out = await asyncio.open_connection("127.0.0.1", port)
            with contextlib.closing(server_out):
                if not self._is_cut:
                    self._writers |= {client_out, server_out}
                    ways = self._pass(client_in, server_out), self._pass(server_in, client_out)
                    await asyncio.gather(*ways)

    async def _pass(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                await self.flowing.wait()
                if not writer.is_closing():
                    writer.write(data)


def likeness(heard, said):
    """The best correlation of the two sounds' loudness over time."""

    heard, said = (
        np.array([audioop.rms(pcm[at : at + 160], 2) for at in range(0, len(pcm) - 160, 160)])
        for pcm in (heard, said)
    )
    places = range(len(heard) - len(said))
    windows = (heard[at : at + len(said)] for at in places)
    return max((np.corrcoef(each, said)[0, 1] for each in windows if each.std()), default=0)


def is_the_microphone(heard):
    if IS_FIREFOX:
        return tone_ms(heard, 1000) > 500
    return likeness(decode(heard, MULAW), speech(PCM)[:16_000]) > 0.8


def begin(bridge, caller="+12025550101", agent="default", ago=timedelta()):
    """A live call that only the records know of."""

    def observe(call, event):
        if isinstance(event, events.CallStarted):
            call.facts.agent, call.facts.started_at = agent, datetime.now(UTC) - ago
        bridge.service.records.observe(call, event)

    call = ScriptedCall(observe, caller=caller)
    call.elapsed_s = 3
    return call


def store(bridge, said="Hello.", *happened, reason="caller_hung_up", **facts):
    """A call that is over."""
    call = begin(bridge, **facts)
    call.says("caller", said)
    for event in happened:
        call.emit(event)
    call.ended, call.end_reason = True, EndReason(reason)
    call.emit(events.CallEnded(call.end_reason, "", call.elapsed_s))
    call.emit(events.CallClosed())
    return call


async def queue_dials(bridge, name, count):
    """Dials that are due tomorrow. Returns their ids."""
    due = (datetime.now(UTC) + timedelta(days=1)).isoformat()
    dials = [
        {"to": f"+120255501{n:02}", "agent": "default", "not_before": due} for n in range(count)
    ]
    answer = await ask(bridge, "POST", "/api/dials", 201, json={"list": name, "dials": dials})
    return [dial["id"] for dial in answer["dials"]]


def address_of(call):
    return f"#/calls/{call.facts.id}"


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def rows(page):
    return page.locator(".rows tbody tr")


async def later(page, seconds=1):
    await page.clock.run_for(round(seconds * 1000))


async def stop_clock(page):
    """From now on, only `later` lets the page's time pass."""
    await page.clock.pause_at(await page.evaluate("Date.now() / 1000 + 60"))


async def come_back(page):
    """As when the tab is shown again, which makes the page ask for everything at once."""
    await page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


async def ready(target):
    """A button rests for a moment after it has moved or acted. Skip that moment."""
    await expect(target).to_be_visible()
    await expect(target).not_to_have_attribute("aria-busy", "true")
    if await target.get_attribute("aria-disabled"):
        await later(target.page, 0.6)
    await expect(target).to_be_enabled()
    return target


async def press(within, name):
    await (await ready(button(within, name))).click()


async def point_at(target):
    """Move the pointer there, and return the spot."""
    await target.hover()
    box = await target.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


async def is_uncovered(target):
    """Whether a click at its middle would reach it, without scrolling."""
    return await target.evaluate("""(node) => {
      const {x, y, width, height} = node.getBoundingClientRect();
      return node.contains(document.elementFromPoint(x + width / 2, y + height / 2));
    }""")
