"""What ElevenLabs and Deepgram share: responses found by time, and text that interrupts."""

import pytest

from bridge.call.events import BargedIn, ModelFailed, ToolFinished
from bridge.legs import model
from bridge.legs.tools import ToolSpec
from tests.fakes.deepgram import FakeDeepgram
from tests.fakes.elevenlabs import FakeElevenLabs
from tests.support import tone_ms, until

pytestmark = pytest.mark.parametrize("provider", [FakeElevenLabs, FakeDeepgram])
CASCADE = "bridge.models.base.cascade"
WITH_A_TOOL = {"tools": [ToolSpec("find", "Find.", {"type": "object"})]}


async def test_our_text_is_not_taken_for_the_caller(session, provider):
    p = await session(provider)
    await p.server.speak(100)
    await p.event(model.ResponseEnded)
    p.model.prompt("[The caller pressed these keys: 4]")
    await until(lambda: p.server.responses_due)
    await p.server.speak(100, "Four.")
    await p.caught_up()
    assert p.responses() == ["started", "completed"] * 2 and len(p.audio) == 2
    assert not p.of(model.SpeechStarted)
    assert [said.text for said in p.of(model.Transcribed)] == ["Hello there.", "Four."]


async def test_a_prompt_waits_for_the_running_reply(session, provider):
    p = await session(provider)
    await p.server.begin_reply()
    await p.server.send_tone(100)
    await p.caught_up()
    p.model.prompt("One.")
    p.model.prompt("Two.")
    await p.server.end_reply("Well.")
    assert await until(lambda: p.server.texts) == [("user", "One.\nTwo.")]
    assert p.responses() == ["started", "completed"]


async def test_a_key_cuts_a_reply_that_is_still_coming_and_is_answered(harness, provider):
    bridge = await harness.bridge(provider)
    phone, server = await bridge.call()
    await server.begin_reply()
    await server.send_tone(5000)
    await until(lambda: phone.played_ms > 100)
    await phone.press("4#")
    await until(lambda: server.responses_due == 1)
    await server.speak(200, pitch_hz=1300)
    await until(lambda: tone_ms(phone.played, 1300) >= 180)
    assert [event.cause for event in bridge.events(BargedIn)] == ["key"]


async def test_a_prompt_waits_for_a_tool_and_shows_that_work_goes_on(session, provider):
    p = await session(provider, WITH_A_TOOL)
    await p.server.call_tools(("a", "find", {}))
    await p.event(model.ResponseEnded)
    p.model.prompt("News.")
    assert p.of(model.Working)
    p.model.send_tool_result("a", "find", {"error": "It is full."}, reply=True)
    await until(lambda: p.server.texts)
    assert p.server.tool_results == [("a", {"error": "It is full."})]


async def test_the_answer_to_a_quick_tool_is_a_response_of_its_own(session, provider):
    p = await session(provider, WITH_A_TOOL)
    await p.server.begin_reply()
    await p.server.send_tone(100)
    await p.server.call_tools(("a", "find", {}))
    await p.event(model.ToolCalled)
    p.model.send_tool_result("a", "find", 4, reply=True)
    await p.server.speak(100, "Four.")
    await p.caught_up()
    assert p.responses() == ["started", "completed"] * 2


@pytest.mark.parametrize("gap", ["LAST_AUDIO_GAP_S", "STALLED_AUDIO_GAP_S"])
async def test_a_reply_ends_though_nothing_says_so(session, provider, monkeypatch, gap):
    monkeypatch.setattr(f"{CASCADE}.STALLED_AUDIO_GAP_S", 600)
    monkeypatch.setattr(f"{CASCADE}.{gap}", 0.05)
    p = await session(provider, WITH_A_TOOL)
    await p.server.send_tone(100)
    if gap == "LAST_AUDIO_GAP_S":
        await p.server.call_tools(("a", "find", {}))
    assert await p.event(model.ResponseEnded) == model.ResponseEnded("completed")


async def test_a_call_that_the_caller_talks_past_is_cancelled(session, provider):
    p = await session(provider, WITH_A_TOOL)
    await p.server.call_tools(("a", "find", {}))
    await p.server.hear_speech()
    await p.server.end_turn("Never mind.")
    assert await p.event(model.ToolsCancelled) == model.ToolsCancelled(["a"])
    p.model.send_tool_result("a", "find", 4, reply=True)
    p.model.prompt("Go on.")
    await until(lambda: p.server.texts)
    assert not p.server.tool_results


async def test_the_goodbye_that_follows_end_call_is_heard(harness, provider):
    bridge = await harness.bridge(provider)
    phone, server = await bridge.call()
    await server.end_turn("That is all.")
    await server.call_tools(("a", "end_call", {}))
    await bridge.event(ToolFinished)
    await until(lambda: server.responses_due)
    await server.speak(300, "Goodbye.")
    assert await bridge.ending() == "agent_hung_up" and tone_ms(phone.played, 500) >= 280
    assert not server.texts and not bridge.events(ModelFailed)


async def test_it_takes_every_built_in_tool_and_its_greeting_is_heard(harness, provider):
    book = {"name": "book", "description": "Book.", "url": "http://127.0.0.1/never-called"}
    agent = {
        "speak_first": True,
        "greeting": {"text": "Good evening."},
        "tools": [book | {"side_effects": True}],
        "transfers": {"desk": {"to": "+12025550123", "description": "The desk."}},
        "take_message": True,
        "keypad": {"send": True},
    }
    phone, server = await (await harness.bridge(provider, agent=agent)).call()
    built_in = {"end_call", "transfer_call", "take_message", "send_digits"}
    assert set(server.tool_names) == {"book", *built_in}
    assert "Good evening." in (await until(lambda: server.texts))[0][1]
    await server.speak(200, "Good evening.")
    await until(lambda: tone_ms(phone.played, 500) >= 180)


async def test_time_is_billed_up_to_the_close(session, provider):
    p = await session(provider)
    p.model.close()
    assert (await p.event(model.Usage)).billed_seconds >= 0 and p.of(model.Expiring)


async def test_manual_turns_are_refused(harness, provider):
    with pytest.raises(Exception, match=r"turns\.ended_by.*has no manual turns"):
        await harness.bridge(provider, agent={"turns": {"ended_by": "silence"}})
