"""Servers that leave out what is optional: ids, announcements, ends and statuses."""

import asyncio

import pytest

from bridge.call.events import BargedIn, ModelFailed, ToolFinished
from bridge.legs.model import Notice
from tests.fakes.backboard import FakeBackboard
from tests.fakes.gemini import FakeGemini
from tests.fakes.openai import FakeOpenAI, FakePreview
from tests.fakes.openai_live import FakeLive
from tests.fakes.xai import FakeXai
from tests.support import MULAW, tone_ms, until

ANNOUNCEMENTS = {"session.created", "response.created", "response.output_item.added"}
OMISSIONS = {  # events, and fields
    "announcements": (ANNOUNCEMENTS, ()),
    "ids": ((), {"response", "response_id", "item_id", "item"}),
    "both": (ANNOUNCEMENTS, {"response", "response_id", "item_id", "session"}),
    "item_added": ({"response.output_item.added"}, ()),
    "speech_stopped": ({"input_audio_buffer.speech_stopped"}, ()),
}


def without(provider, events=(), fields=()):
    class Session(provider.session_class):
        async def send(self, message):
            if message["type"] not in events:
                await super().send({k: v for k, v in message.items() if k not in fields})

    return type("Sparse", (provider,), {"session_class": Session})


def the_call(bridge):
    (call,) = bridge.service.switchboard.calls.values()
    return call


@pytest.mark.parametrize("omitted", OMISSIONS)
@pytest.mark.parametrize("provider", [FakeOpenAI, FakeXai])
async def test_a_realtime_call_is_carried_through_a_barge_in(harness, provider, omitted):
    sparse = without(provider, *OMISSIONS[omitted])
    bridge = await harness.bridge(sparse, agent={"speak_first": True})
    phone, model = await bridge.call()
    await until(lambda: model.responses_due)
    await model.speak(20, "Hello.")
    await until(lambda: bridge.transcript() and not the_call(bridge).state.agent.has_unheard_speech)
    await model.hear_speech()
    await model.end_turn("A table.")
    await model.begin_reply()
    await model.send_tone(5000, pitch_hz=700)
    await until(lambda: tone_ms(phone.played, 700))
    await model.hear_speech()
    await model.send_tone(100, pitch_hz=900)
    await model.end_reply("", cancelled=True)
    await model.end_turn("For two.")
    await model.speak(60, "Certainly.", pitch_hz=1300)
    await until(
        lambda: (
            tone_ms(phone.played, 1300) >= 50
            and not the_call(bridge).state.agent.has_unheard_speech
        )
    )
    assert tone_ms(phone.received, 900) == 0 and len(bridge.events(BargedIn)) == 1
    texts = ["Hello.", "A table.", "For two.", "Certainly."]
    assert [text for _, text in bridge.transcript()] == texts
    await phone.press("1#")
    await until(lambda: model.responses_due == 2)
    assert {notice.kind for notice in bridge.events(Notice)} <= {"format_unconfirmed"}


@pytest.mark.parametrize("omitted", ["announcements", "both"])
@pytest.mark.parametrize("provider", [FakeOpenAI, FakeXai])
async def test_a_cut_response_needs_no_end(harness, provider, omitted):
    bridge = await harness.bridge(without(provider, *OMISSIONS[omitted]))
    phone, model = await bridge.call()
    await model.begin_reply()
    await model.send_tone(5000)
    await model.hear_speech()
    model.response_id = None
    await model.end_turn("Wait.")
    model.on_conversation_item_truncate = lambda _: asyncio.sleep(0)  # it crosses the next reply
    await model.speak(60, pitch_hz=1300)
    await until(lambda: tone_ms(phone.played, 1300) >= 50)


@pytest.mark.parametrize("provider", [FakeOpenAI, FakePreview, FakeXai])
async def test_a_tool_call_is_pieced_together_and_needs_no_status(harness, provider):
    bridge = await harness.bridge(provider)
    _, model = await bridge.call()
    model.open_calls.add("a")
    item = {"type": "function_call", "call_id": "a", "name": "missing"}
    await model.send({"type": "response.output_item.added", "item": item})
    arguments = {"call_id": "a", "arguments": '{"guests": 2}'}
    await model.send({"type": "response.function_call_arguments.done", **arguments})
    await model.send({"type": "response.done"})
    assert (await bridge.event(ToolFinished)).arguments == {"guests": 2}
    await until(lambda: model.tool_results and model.responses_due == 1)


@pytest.mark.parametrize(
    ("provider", "stated"),
    [
        (FakeOpenAI, {"type": "realtime", "audio": {"output": {"format": {"rate": 24000}}}}),
        (FakePreview, {"input_audio_format": None, "output_audio_format": "pcm16"}),
    ],
)
async def test_a_format_that_is_stated_for_one_direction_is_obeyed(harness, provider, stated):
    bridge = await harness.bridge(type("Terse", (provider,), {"confirmed": lambda *_: stated}))
    phone, model = await bridge.call()
    model.output_format = ("pcm", 24000)
    await model.speak(100)
    await until(lambda: tone_ms(phone.played, 500) >= 80)
    assert model.input_format == MULAW and not bridge.events(ModelFailed)


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("transcript.final", {"role": "user", "text": "Wait."}),
        ("transcript.delta", {"role": "assistant", "item_id": "next", "text": "Yes"}),
        ("provider.event", {"event": {"type": "input_audio_buffer.speech_stopped"}}),
        ("provider.event", {"event": {"serverContent": {"turnComplete": True}}}),
        ("audio.delta", {"item_id": "next", "data": "AAAAAA=="}),
    ],
)
async def test_any_sign_of_a_new_reply_ends_backboards_cut_one(harness, kind, fields):
    bridge = await harness.bridge(type("Named", (FakeBackboard,), {"names_items": True}))
    phone, model = await bridge.call()
    await model.begin_reply()
    await model.send_tone(5000)
    await model.emit("interrupted")
    await model.send_tone(100, pitch_hz=900)
    await model.emit(kind, **fields)
    bridge.provider.names_items = False
    await model.send_tone(100, pitch_hz=1300)
    await until(lambda: tone_ms(phone.played, 1300) >= 60)
    assert tone_ms(phone.received, 900) == 0


@pytest.mark.parametrize("provider", [FakeBackboard, FakeGemini])
async def test_with_no_sign_at_all_audio_is_dropped_only_briefly(harness, provider):
    bridge = await harness.bridge(provider)
    phone, model = await bridge.call()
    await model.send_tone(5000)
    await model.hear_speech()
    await bridge.event(BargedIn)
    for _ in range(500):  # never a long quiet, and never an end
        await model.send_tone(40, pitch_hz=1300)
        await asyncio.sleep(0.02)
        if tone_ms(phone.played, 1300):
            return
    pytest.fail("the next reply was never played")


async def test_gpt_lives_backend_needs_no_start_or_end(harness):
    _, model = await (await harness.bridge(FakeLive)).call()
    model.open_calls.add("a")
    item = {"type": "function_call", "call_id": "a", "name": "missing", "arguments": "{}"}
    await model.backend("response.output_item.done", item=item, output_index=0)
    await until(lambda: model.tool_results and model.responses_due == 1)
