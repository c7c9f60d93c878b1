"""Backboard promises no order, and says little of where a response begins or ends."""

import asyncio

import pytest
from aiohttp import web

from bridge.call.actions import Say
from bridge.call.events import BargedIn, ModelFailed, ToolFinished
from bridge.legs import prompts
from bridge.models.backboard import responses as backboard_responses
from tests.fakes.backboard import FakeBackboard, FakeBackboardGoogle
from tests.models.test_backboard import backboard, problems, the_call
from tests.support import http_server, speech, tone_ms, until


async def with_a_tool(harness, provider=FakeBackboard):
    """The tool answers once the returned event is set."""
    may_answer = asyncio.Event()

    async def backend(request):
        await may_answer.wait()
        return web.json_response({"table": 4})

    address = await harness.stack.enter_async_context(http_server(backend))
    harness.stack.callback(may_answer.set)
    tool = {"name": "find", "description": "Find.", "url": f"http://{address}"}
    return await harness.bridge(
        provider, agent={"tools": [tool | {"side_effects": False}]}
    ), may_answer


@pytest.mark.parametrize("item_id", ["item", None])
@pytest.mark.parametrize("order", ["text audio done", "audio text done", "audio done text"])
async def test_text_finds_its_reply_whenever_it_comes(harness, order, item_id):
    bridge = await harness.bridge(FakeBackboard)
    phone, model = await bridge.call()
    for text in ("First reply.", "Second reply."):
        for step in order.split():
            if step == "text":
                await model.transcribe("assistant", item_id and text, text)
            else:
                await (model.send_tone(40) if step == "audio" else model.end_response())
    await until(
        lambda: bridge.transcript() == [("agent", "First reply."), ("agent", "Second reply.")]
    )
    await until(lambda: [e.status for e in the_call(bridge).transcript] == ["heard"] * 2)
    assert (
        not the_call(bridge).state.is_response_pending and not problems(bridge) and phone.streaming
    )


async def test_half_a_transcript_survives_a_drop(harness):
    bridge = await harness.bridge(FakeBackboard)
    phone, model = await bridge.call()
    await model.emit("transcript.delta", role="assistant", item_id="a", text="For which")
    await model.send_tone(100)
    await until(lambda: phone.played)
    model.drop()
    await until(lambda: bridge.transcript() == [("agent", "For which")])


async def test_prompts_wait_for_the_running_response_and_are_not_the_callers_words(harness):
    bridge = await harness.bridge(FakeBackboard)
    phone, model = await bridge.call()
    await model.begin_reply()
    await model.send_tone(100)
    await until(lambda: phone.played)
    the_call(bridge).post(Say("[One.]"))
    the_call(bridge).post(Say("[Two.]"))
    await model.emit("transcript.final", role="user", item_id="u", text="Hm.")
    await until(lambda: ("caller", "Hm.") in bridge.transcript())
    await model.end_reply("Well.")
    assert await until(lambda: model.texts) == [("user", "[One.]\n[Two.]")]
    await model.emit("transcript.final", role="user", item_id="t", text="[One.]\n[Two.]")
    await model.speak(100, "Both.")
    await until(lambda: ("agent", "Both.") in bridge.transcript())
    assert len(bridge.transcript()) == 3


async def test_with_no_signal_the_bridge_interrupts_and_cancels(harness):
    bridge = await harness.bridge(FakeBackboard)
    phone, model = await bridge.call()
    await model.send_tone(10_000)  # the fake is not busy, so it refuses the cancel
    await until(lambda: phone.played)
    phone.say(speech())
    assert (await bridge.event(BargedIn)).cause == "speech"
    phone.fall_silent()
    await until(lambda: model.count("cancel") == 1 and not the_call(bridge).state.heard)
    await model.end_response()
    await model.speak(200, pitch_hz=1300)
    await until(lambda: tone_ms(phone.played, 1300) >= 180)
    assert not problems(bridge)


async def test_the_next_reply_plays_when_a_cut_one_is_never_done(harness):
    bridge = await harness.bridge(FakeBackboard)
    phone, model = await bridge.call()
    await model.send_tone(5000)
    await until(lambda: phone.played)
    await model.emit("interrupted")
    await model.emit("provider.event", event={"serverContent": {"interrupted": True}})
    await until(lambda: not the_call(bridge).state.is_response_pending)
    await model.speak(200, pitch_hz=1300)
    await until(lambda: tone_ms(phone.played, 1300) >= 180)
    assert len(bridge.events(BargedIn)) == 1 and model.count("cancel") == 0


async def test_a_reply_that_is_taken_for_the_tail_of_a_cut_one_is_asked_for_again(
    harness, monkeypatch
):
    """After a stall of the network, the two can arrive together with nothing between them."""
    monkeypatch.setattr("bridge.call.rules.answer_watchdog._NUDGE_AFTER_S", 0.1)
    monkeypatch.setattr(backboard_responses, "TAIL_S", 60)
    bridge = await harness.bridge(FakeBackboard)
    phone, model = await bridge.call()
    await model.send_tone(5000)
    await until(lambda: phone.played)
    await model.emit("interrupted")
    await model.speak(200, pitch_hz=1300)
    assert await until(lambda: model.texts) == [("user", prompts.PICK_UP)]


async def test_a_reply_is_truncated_where_its_item_is_named(harness):
    bridge = await harness.bridge(backboard(names_items=True))
    phone, model = await bridge.call()
    item_id = await model.speak(10_000)
    await until(lambda: phone.played_ms > 100)
    await model.hear_speech()
    heard_ms = (await bridge.event(BargedIn)).heard_ms
    assert await until(lambda: model.truncations) == [(item_id, heard_ms)]


async def test_an_empty_response_is_asked_for_again(harness, monkeypatch):
    monkeypatch.setattr(backboard_responses, "SETTLE_S", 0.05)
    bridge = await harness.bridge(FakeBackboard, agent={"speak_first": True})
    _, model = await bridge.call()
    await until(lambda: model.responses_due)
    await model.end_response()
    await until(lambda: model.responses_due == 2)
    assert problems(bridge) == [("response_empty", "")]


async def test_a_request_that_is_refused_is_made_again(harness, monkeypatch):
    monkeypatch.setattr("bridge.models.base.error_watch.STALL_S", 0.05)
    bridge = await harness.bridge(FakeBackboard, agent={"speak_first": True})
    _, model = await bridge.call()
    await until(lambda: model.responses_due)
    model.busy = False
    await model.emit("error", message="Not now.")
    await until(lambda: model.responses_due == 2)


async def test_an_abandoned_turn_is_cleared(harness):
    bridge = await harness.bridge(FakeBackboard, agent={"turns": {"ended_by": "key"}})
    phone, model = await bridge.call()
    await phone.press("**")
    await until(lambda: model.received)
    cleared = {"type": "provider.event", "event": {"type": "input_audio_buffer.clear"}}
    assert model.received == [cleared]


@pytest.mark.parametrize("order", ["call done", "done call", "call"])
async def test_a_tool_round_leaves_nothing_owed(harness, order):
    bridge, may_answer = await with_a_tool(harness)
    may_answer.set()
    phone, model = await bridge.call()
    await phone.press("1#")
    await until(lambda: model.responses_due)
    for step in order.split():
        await (
            model.announce_calls(("a", "find", "{}")) if step == "call" else model.end_response()
        )
    assert await until(lambda: model.tool_results) == [("a", {"table": 4})]
    await model.speak(100)
    await until(
        lambda: tone_ms(phone.played, 500) >= 80 and not the_call(bridge).state.is_response_pending
    )
    assert model.responses_due == 2 and not problems(bridge)


async def test_a_result_waits_for_a_reply_and_is_withheld_once_cancelled(harness):
    bridge, may_answer = await with_a_tool(harness)
    phone, model = await bridge.call()
    await model.call_tools(("a", "find", {}), ("b", "find", {}))
    await model.begin_reply()
    await model.send_tone(100)
    await until(lambda: tone_ms(phone.played, 500))
    may_answer.set()
    await bridge.event(ToolFinished, 1)
    await model.cancel_tools("a")
    await model.end_reply("One moment.")
    assert await until(lambda: model.tool_results) == [("b", {"table": 4})]


async def test_a_cancelled_tool_is_stopped(harness):
    bridge, _ = await with_a_tool(harness, FakeBackboardGoogle)
    _, model = await bridge.call()
    await model.call_tools(("a", "find", {}))
    await model.hear_speech()
    await model.cancel_tools("a")
    assert (await bridge.event(ToolFinished)).outcome == "cancelled"
    await until(lambda: not the_call(bridge).state.is_response_pending)
    assert model.received == []


async def test_a_slow_hosted_tool_is_left_alone(harness, monkeypatch):
    monkeypatch.setattr("bridge.models.base.hosted.WORKING_EVERY_S", 0.1)
    agent = {"speak_first": True, "recovery": {"mute_s": 0.8}}
    bridge = await harness.bridge(FakeBackboard, agent=agent)
    phone, model = await bridge.call()
    await until(lambda: model.responses_due)
    await model.announce_calls(("a", "search_web", {}), hosted=True)
    await model.end_response()
    await until(lambda: model.heard_ms > 1200)
    await model.emit("tool.completed", tool_call_id="a")
    await model.speak(100)
    await until(lambda: tone_ms(phone.played, 500) >= 80)
    assert len(model.received) == 1 and not bridge.events((ToolFinished, ModelFailed))
