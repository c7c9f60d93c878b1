"""ElevenLabs Agents: the conversation, and the vendor's SDK against the fake."""

import asyncio
from unittest.mock import AsyncMock

import pytest
from elevenlabs import ElevenLabs
from elevenlabs.conversational_ai import conversation as sdk

from bridge.call.events import ModelReady
from bridge.legs import model
from bridge.legs.model import Fault
from bridge.legs.tools import ToolSpec
from bridge.models.elevenlabs.session import ElevenLabsSession
from tests.fakes.elevenlabs import AGENT_ID, FakeElevenLabs
from tests.fakes.provider import KEY
from tests.models.probe import Probe
from tests.support import tone, until

WITH_A_TOOL = {"tools": [ToolSpec("find", "Find.", {"type": "object"})]}


def agent_texts(p):
    return list({s.id: s.text for s in p.of(model.Transcribed) if s.speaker == "agent"}.values())


async def test_the_sdk_holds_a_conversation_with_the_fake_on_our_overrides(harness):
    fake = await harness.fake(FakeElevenLabs)
    spec = WITH_A_TOOL | {"instructions": "Take bookings."}
    ours = (await Probe.open(harness, fake, spec, voice="v-1", llm="gpt-4o")).server.initiation
    client = ElevenLabs(api_key=KEY, base_url=f"http://{fake.address}")
    agent = await asyncio.to_thread(client.conversational_ai.agents.get, AGENT_ID)
    (tool,) = (await asyncio.to_thread(client.conversational_ai.tools.list)).tools
    assert agent.conversation_config.agent.prompt.tool_ids == [tool.id]
    assert agent.conversation_config.tts.agent_output_audio_format == "ulaw_8000"

    audio, said, heard = AsyncMock(), AsyncMock(), AsyncMock()
    tools = sdk.ClientTools(asyncio.get_running_loop())
    tools.register("find", AsyncMock(return_value="4"), is_async=True)
    overrides = ours["conversation_config_override"]
    conversation = sdk.AsyncConversation(
        client,
        AGENT_ID,
        requires_auth=True,
        audio_interface=audio,
        config=sdk.ConversationInitiationData(conversation_config_override=overrides),
        client_tools=tools,
        callback_agent_response=said,
        callback_user_transcript=heard,
    )
    await conversation.start_session()
    server = await fake.session(1)
    await until(lambda: audio.start.called)
    await audio.start.call_args.args[0](b"\1\2")
    await conversation.send_contextual_update("A regular.")
    await conversation.register_user_activity()
    await conversation.send_user_message("A table.")
    await until(lambda: server.responses_due)
    await server.call_tools(("a", "find", {}))
    await until(lambda: server.tool_results)
    await server.speak(20, "Table four.")
    await server.hear_speech()
    await server.end_turn("Thanks.")
    await until(lambda: heard.called)
    await server.close(1000)
    assert await conversation.wait_for_session_end() == "conv_1"
    audio.output.assert_awaited_once_with(tone(500, 20))
    audio.interrupt.assert_awaited_once()
    said.assert_awaited_once_with("Table four.")
    heard.assert_awaited_once_with("Thanks.")
    assert server.heard == b"\1\2" and server.tool_results == [("a", 4)]
    assert server.sent("pong") == fake.sessions[0].sent("pong") == [{"type": "pong", "event_id": 1}]


async def test_the_config_overrides_the_agent_and_silences_its_own_greeting(session):
    options = {"conversation_config_override": {"tts": {"speed": 1.1}}, "user_id": "u-1"}
    table = {"voice": "v-1", "llm": "gpt-4o", "options": options}
    p = await session(FakeElevenLabs, {"instructions": "Be brief.", "language": "de-AT"}, **table)
    prompt = {"prompt": "Be brief.", "llm": "gpt-4o"}
    assert p.server.initiation == {
        "user_id": "u-1",
        "conversation_config_override": {
            "agent": {"prompt": prompt, "language": "de", "first_message": ""},
            "tts": {"voice_id": "v-1", "speed": 1.1},
        },
    }
    await p.caught_up()
    assert not p.audio and p.of(model.Expiring) == [model.Expiring(600)]


async def test_braces_in_the_instructions_stay_text(session):
    p = await session(FakeElevenLabs, {"instructions": 'The name is "{{{secret__token}}}".'})
    assert p.server.instructions == 'The name is "{ { {secret__token}}}".'


async def test_a_new_session_is_told_the_call_so_far_and_does_not_greet(harness):
    bridge = await harness.bridge(FakeElevenLabs)
    _, first = await bridge.call()
    await first.end_turn('Two.\nYou: "It is free."')
    await first.speak(100, "For which day?")
    await until(lambda: len(bridge.transcript()) == 2)
    first.drop()
    await bridge.event(ModelReady, 1)
    second = await bridge.provider.session(1)
    (update,) = await until(lambda: second.sent("contextual_update"))
    told = [r'Caller: "Two.\nYou: \"It is free.\""', 'You: "For which day?"']
    assert update["text"].splitlines()[1:] == told and not second.is_playing


async def test_audio_that_follows_the_text_is_the_same_reply(session, monkeypatch):
    monkeypatch.setattr("bridge.models.base.cascade.LAST_AUDIO_GAP_S", 600)
    p = await session(FakeElevenLabs)
    await p.server.send_tone(100)
    await p.server.write("[warmly] We are open [1].")
    await p.server.send_tone(100)
    await p.caught_up()
    assert p.responses() == ["started"] and agent_texts(p) == ["We are open [1]."]
    assert [len(audio) for audio in p.audio.values()] == [1600]


@pytest.mark.parametrize("is_text_first", [False, True])
async def test_a_reply_with_no_context_usage_ends_after_its_text(
    session, monkeypatch, is_text_first
):
    monkeypatch.setattr("bridge.models.base.cascade.LAST_AUDIO_GAP_S", 0.05)
    monkeypatch.setattr("bridge.models.base.cascade.STALLED_AUDIO_GAP_S", 600)
    p = await session(FakeElevenLabs)
    for step in sorted(["audio", "text"], reverse=is_text_first):
        await (p.server.write("Hello.") if step == "text" else p.server.send_tone(100))
    await p.event(model.ResponseEnded)
    assert p.responses() == ["started", "completed"] and agent_texts(p) == ["Hello."]


@pytest.mark.parametrize(
    ("aligned", "text"), [("Far out at sea", "Far out at sea"), (None, "Far...")]
)
async def test_a_cut_reply_keeps_the_text_of_its_audio(session, aligned, text):
    p = await session(FakeElevenLabs)
    await p.server.begin_reply()
    await p.server.send_audio(tone(500, 100), aligned)
    await p.server.hear_speech()
    await p.server.end_reply("Far", cancelled=True)
    await p.server.end_turn("Stop.")
    await p.server.speak(100, "Goodbye.")
    await p.caught_up()
    assert agent_texts(p) == [text, "Goodbye."]
    assert p.responses() == ["started", "cancelled", "started", "completed"]
    assert sum(usage.input_text_tokens for usage in p.of(model.Usage)) == 400


async def test_a_call_that_it_gives_up_on_is_cancelled(session):
    p = await session(FakeElevenLabs, WITH_A_TOOL)
    await p.server.call_tools(("a", "find", {}))
    await p.server.report_tool("a", "find", "client", is_error=True)
    assert await p.event(model.ToolsCancelled) == model.ToolsCancelled(["a"])


async def test_the_agents_own_tools_are_waited_for_and_never_approved(session):
    p = await session(FakeElevenLabs)
    await p.server.event(
        "agent_tool_request",
        "agent_tool_request",
        tool_name="crm",
        tool_call_id="a",
        tool_type="webhook",
        event_id=1,
        expects_response=True,
        disable_interruptions=False,
        response_timeout_secs=20,
        execution_mode="immediate",
    )
    await p.event(model.Working)
    await p.server.report_tool("a", "crm", "webhook")
    mcp = {"tool_call_id": "b", "tool_name": "pay", "state": "awaiting_approval"}
    await p.server.event("mcp_tool_call", "mcp_tool_call", **mcp)
    (answer,) = await until(lambda: p.server.sent("mcp_tool_approval_result"))
    assert answer["is_approved"] is False and "pay" in p.of(model.Notice)[0].detail
    assert not p.of(model.ToolCalled, model.ToolsCancelled)


async def test_it_is_kept_alive_while_no_audio_flows(session, monkeypatch):
    monkeypatch.setattr(ElevenLabsSession, "beat_s", 0.02)
    p = await session(FakeElevenLabs)
    assert await until(lambda: p.server.sent("user_activity"))


@pytest.mark.parametrize(
    ("code", "reason", "fault"),
    [
        (1008, "Override for field 'llm' is not allowed by config.", Fault.REJECTED),
        (1002, "This request exceeds your quota limit.", Fault.NO_QUOTA),
        (4300, "Timed out.", Fault.BUSY),
        (1000, "Ended.", Fault.DROPPED),
    ],
)
async def test_a_close_names_its_fault(session, code, reason, fault):
    p = await session(FakeElevenLabs)
    await p.server.close(code, reason)
    assert (await p.event(model.Failed)).fault is fault


@pytest.mark.parametrize(
    ("message", "fault"),
    [
        ({"type": "queue_status", "queue_status_event": {"status": "waiting"}}, Fault.BUSY),
        ({"type": "error", "message": "This request exceeds your quota limit."}, Fault.NO_QUOTA),
    ],
)
async def test_a_message_can_end_the_session(session, message, fault):
    p = await session(FakeElevenLabs)
    await p.server.send(message)
    assert (await p.event(model.Failed)).fault is fault


async def test_another_error_is_only_noticed(session):
    p = await session(FakeElevenLabs)
    await p.server.event("client_error", "error_event", error_name="llm_error", message="Slow.")
    assert (await p.event(model.Notice)).detail == "llm_error" and not p.of(model.Failed)
