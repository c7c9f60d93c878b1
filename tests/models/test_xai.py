"""xAI's own habits. Whole calls where the call matters; a bare session where the order does."""

import asyncio
import copy
import sys
import tomllib

import pytest

from bridge.audio import formats
from bridge.call.events import BargedIn, ModelFailed, ModelReady, Resumed
from bridge.config import ConfigError, parse_config
from bridge.legs import model as said
from bridge.legs import prompts
from bridge.legs.model import Fault
from bridge.legs.tools import ToolSpec
from bridge.models.xai import manual_turns as xai_turns
from bridge.models.xai import session as xai_session
from tests.fakes.xai import FakeXai, Libopus, XaiSession
from tests.harness import merged
from tests.models.probe import Probe
from tests.support import ALAW, MULAW, ROOT, speech, tone, tone_ms, until

FIND = ToolSpec("find", "Find a table.", {"type": "object"})
COMMIT, CLEAR = "input_audio_buffer.commit", "input_audio_buffer.clear"
CREATE, CANCEL = "response.create", "response.cancel"
ITEM, DELETE = "conversation.item.create", "conversation.item.delete"


class XaiProbe(Probe):
    def __init__(self, settings, spec):
        super().__init__(settings, spec)
        self._deleted = asyncio.Event()
        self.model.handlers["conversation.item.deleted"] = lambda _: self._deleted.set()

    async def sent(self):
        """What the adapter has sent since the last look, once all in flight has arrived."""
        for _ in range(3):  # enough for an error, and the answer to it
            self.model.send({"type": DELETE, "item_id": "none"})
            await asyncio.wait_for(self._deleted.wait(), 15)
            self._deleted.clear()
        kinds, self.server.received = self.server.kinds(), []
        return [kind for kind in kinds if kind not in ("session.update", DELETE)]

    def say(self, pitch_hz, duration_ms=200):
        self.model.start_turn()
        self.model.send_audio(tone(pitch_hz, duration_ms))


@pytest.fixture
def probe(harness):
    async def start(provider=FakeXai, spec=(), **table):
        return await XaiProbe.open(harness, await harness.fake(provider), dict(spec), **table)

    return start


@pytest.fixture
def manual(probe, monkeypatch):
    monkeypatch.setattr(xai_turns, "REPLY_WAIT_S", 60)
    return lambda **table: probe(spec={"manual_turns": True}, **table)


def confirming(**audio):
    """A server that settles on other audio settings than it was asked for."""

    class Stubborn(FakeXai):
        def confirmed(self, session, asked):
            stated = copy.deepcopy(asked)
            for side, changes in audio.items():
                stated["audio"][side] |= changes
            return stated

    return Stubborn


# Settings.


def load(**model):
    tables = tomllib.loads((ROOT / "configs/xai.toml").read_text())
    tables = merged(tables, {"agents": {"default": {"model": {"url": "ws://127.0.0.1:1"} | model}}})
    environment = {"XAI_API_KEY": "made-up", "TWILIO_AUTH_TOKEN": "made-up"}
    return parse_config(tables, ROOT / "callbridge.toml", environment).agents["default"].model


@pytest.mark.parametrize(
    ("table", "complaint"),
    [
        ({"transport": "base64"}, 'transport.*"binary", "json"'),
        ({"transport": {"input": "text"}}, "transport.input"),
        ({"transcriber": True}, "transcriber.*a model's name, or false"),
        ({"audio": "pcm16/12000"}, "audio.*pcm16/16000"),
        ({"turn_detection": {"type": "semantic_vad"}}, "turn_detection.type"),
        ({"turn_detection": {"create_response": False}}, "create_response"),
        ({"turn_detection": {"threshold": 0.95}}, "threshold"),
        ({"options": {"audio": {"output": {"transport": "json"}}}}, "set transport instead"),
        ({"options": {"resumption": {"enabled": True}}}, "options.resumption"),
        ({"url": "ws://127.0.0.1:1/?conversation_id=7"}, "all callers in one conversation"),
        ({"hosted_tools": [{"type": "function", "name": "x"}]}, r"hosted_tools\[0\]"),
    ],
)
def test_what_it_cannot_honour_is_refused_by_name(table, complaint):
    with pytest.raises(ConfigError, match=complaint):
        load(**table)


def test_opus_without_the_extra_is_refused_with_a_way_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    monkeypatch.delitem(sys.modules, "bridge.audio.opus", raising=False)
    assert load().key == "made-up"
    with pytest.raises(ConfigError) as refusal:
        load(audio={"output": "opus"})
    assert f"-m pip install -e '{ROOT}[opus]'" in str(refusal.value)


async def test_the_session_object_has_xais_shape(probe):
    options = {"reasoning": {"effort": "none"}, "audio": {"output": {"speed": 1.1}}}
    turns = {"silence_duration_ms": 600}
    p = await probe(voice="ara", turn_detection=turns, options=options)
    side = {"format": {"type": "audio/pcmu"}, "transport": "binary"}
    assert p.server.settings == {
        "voice": "ara",
        "turn_detection": {"type": "server_vad", "silence_duration_ms": 600},
        "reasoning": {"effort": "none"},
        "audio": {
            "input": side | {"transcription": {"model": "grok-transcribe"}},
            "output": side | {"speed": 1.1},
        },
    }
    assert p.events == [said.Ready(formats.MULAW, formats.MULAW), said.Expiring(7200)]


# Audio.


@pytest.mark.parametrize(
    ("heard", "spoken", "transports"),
    [
        ("pcma", "pcmu", ("json", "json")),
        ("pcm16", "pcma", ("binary", "json")),
        ("pcm16/8000", "pcm16/44100", ("json", "binary")),
        ("pcm16/11025", "pcm16/32000", ("binary", "binary")),
        ("pcm16/22050", "pcm16/16000", ("binary", "binary")),
        ("opus", "opus", ("binary", "binary")),
        ("opus", "opus", ("json", "json")),
        ("pcm16/48000", "opus", ("json", "binary")),
    ],
)
async def test_any_codec_goes_by_any_transport(harness, heard, spoken, transports):
    if "opus" in (heard, spoken):
        Libopus()
    table = {"audio": {"input": heard, "output": spoken}}
    table["transport"] = dict(zip(("input", "output"), transports, strict=True))
    bridge = await harness.bridge(FakeXai, model=table)
    phone, model = await bridge.call()
    phone.say(tone(700, 200))
    await model.speak(200)
    await until(lambda: tone_ms(model.heard, 700, model.input_format) >= 170)
    await until(lambda: tone_ms(phone.played, 500) >= 170)
    for side, choice in (("input", heard), ("output", spoken)):
        name, _, rate = choice.partition("/")
        pcm = {"type": "audio/pcm", "rate": int(rate or 24000)}
        expected = pcm if name == "pcm16" else {"type": f"audio/{name}"}
        assert model.settings["audio"][side]["format"] == expected
    assert (*model.transports_used, model.output_transport) == transports


async def test_output_is_taken_by_either_transport_and_either_name(probe):
    p, expected = await probe(), {}
    looks_like_json = b'{"type":"response.done"}'
    for transport, name in [("binary", ""), ("json", "output_"), ("json", ""), ("binary", "")]:
        p.server.switch_transport(transport)
        p.server.audio_event = f"response.{name}audio"
        expected[await p.server.begin_reply()] = looks_like_json
        await p.server.send_audio(looks_like_json)
        await p.server.end_reply("Hello.")
    await p.sent()
    assert p.audio == expected and p.responses() == ["started", "completed"] * 4


async def test_it_obeys_a_server_that_declines_opus_and_binary(probe):
    plain = {"format": {"type": "audio/pcm", "rate": 16000}, "transport": "json"}
    p = await probe(confirming(input=plain, output=plain), audio="opus")
    assert p.events[0] == said.Ready(formats.PCM_16K, formats.PCM_16K)
    p.model.send_audio(b"\1\2" * 50)
    reply_id = await p.server.speak(100)
    await p.sent()
    assert p.server.heard == b"\1\2" * 50 and p.server.transports_used == {"json"}
    assert p.audio == {reply_id: tone(500, 100, ("pcm", 16000))}
    assert [notice.kind for notice in p.of(said.Notice)] == ["format_refused"]


async def test_a_format_that_was_not_asked_for_is_never_played_as_another(probe):
    Libopus()
    p = await probe(confirming(output={"format": {"type": "audio/opus"}}))
    assert [event.fault for event in p.events] == [Fault.REJECTED]


async def test_one_stated_direction_is_enough(probe):
    p = await probe(confirming(input={"format": None}, output={"format": {"type": "audio/pcma"}}))
    assert p.events[0] == said.Ready(formats.MULAW, formats.ALAW)


async def test_a_bad_opus_packet_costs_only_itself(probe):
    Libopus()
    p = await probe(audio="opus")
    reply_id = await p.server.begin_reply()
    for junk in (b"", b"\xff\xff\xff"):
        await p.server.send_frame(junk)
        await p.server.send_tone(100)
    await p.server.end_reply("Hello.")
    await p.sent()
    p.model.truncate(reply_id, 150)
    await p.sent()
    assert formats.pcm16(48000).duration_ms(len(p.audio[reply_id])) == 200
    assert p.of(said.Skipped) == [said.Skipped("malformed")] * 2
    assert p.server.truncations == [(reply_id, 150)]


async def test_opus_is_made_at_24_khz_whatever_the_line(probe):
    Libopus()
    p = await probe(audio="opus")
    p.model.match_line(formats.PCM_16K, formats.PCM_16K)
    assert [e.input for e in p.of(said.Ready, said.FormatsChanged)] == [formats.PCM_24K]
    p.model.send_audio(tone(700, 200, ("pcm", 24000)))
    await p.sent()
    assert tone_ms(p.server.heard, 700, p.server.input_format) >= 170


async def test_a_format_change_waits_for_a_requested_response(probe):
    p = await probe()
    p.model.prompt("Greet.")
    p.model.match_line(formats.ALAW, formats.ALAW)
    await p.sent()
    assert p.server.output_format == MULAW
    await p.server.speak(100)
    await until(lambda: p.events[-1] == said.FormatsChanged(formats.ALAW, formats.ALAW))


# Turns that the server ends.


async def test_a_caller_who_resumes_before_the_commit_gets_one_answer(harness):
    bridge = await harness.bridge(FakeXai)
    phone, model = await bridge.call()
    await model.hear_speech()
    await model.transcribe("A table for two")
    await model.stop_speech()
    await model.begin_reply()
    await model.send_tone(3000)
    await until(lambda: phone.played_ms > 50)
    await model.resume_speech()
    await model.send_tone(200, pitch_hz=900)
    await bridge.event(BargedIn)
    await model.stop_speech()
    await model.speak(200, "For three.", pitch_hz=1300)
    await model.transcribe("A table for two, no, three.", "completed")
    await until(lambda: tone_ms(phone.played, 1300) >= 180)
    assert tone_ms(phone.received, 900) == 0
    assert bridge.transcript() == [
        ("caller", "A table for two, no, three."),
        ("agent", "For three."),
    ]
    await phone.press("1#")
    await until(lambda: model.responses_due == 1)


async def test_a_dropped_response_ends_once_and_its_unspoken_text_is_not_reported(probe):
    p = await probe()
    await p.server.hear_speech()
    await p.server.stop_speech()
    item_id = await p.server.begin_reply()
    response_id = p.server.response_id
    await p.server.emit("response.output_audio_transcript.delta", item_id=item_id, delta="Sure")
    await p.server.resume_speech()
    await p.server.send_tone(100)
    await p.sent()
    assert p.responses() == ["started", "cancelled"] and not p.audio
    await p.server.emit("response.done", response={"id": response_id, "status": "cancelled"})
    await p.sent()
    assert p.responses() == ["started", "cancelled"] and not p.of(said.Transcribed)


async def test_a_new_response_ends_the_last_and_shuts_out_its_audio(probe):
    p = await probe(transport="json")
    old_item = await p.server.begin_reply()
    old = {"response_id": p.server.response_id, "item_id": old_item}
    await p.server.begin_response()
    await p.server.emit("response.output_audio.delta", delta="AAAA", **old)
    await p.server.emit("response.done", response={"id": old["response_id"]})
    reply_id = await p.server.speak(100)
    await p.sent()
    assert p.responses() == ["started", "cancelled", "started", "completed"]
    assert list(p.audio) == [reply_id]


async def test_speech_needs_no_cancel_and_the_truncate_waits_and_may_fail(probe):
    p = await probe()
    reply_id = await p.server.begin_reply()
    await p.server.send_tone(500)
    await p.server.hear_speech()
    await p.sent()
    p.model.stop_response()
    p.model.truncate(reply_id, 120)
    assert await p.sent() == []
    await p.server.end_reply("Hello.")
    assert await p.sent() == ["conversation.item.truncate"]
    await p.server.error("invalid_request_error", "Truncation is not supported")
    await p.server.error("invalid_request_error", "No active response found")
    await p.sent()
    assert not p.of(said.Notice, said.Failed)


@pytest.mark.parametrize("server_confirms", [True, False])
async def test_a_key_cancels_the_running_response_by_its_id(harness, monkeypatch, server_confirms):
    monkeypatch.setattr(xai_session, "CANCEL_WAIT_S", 60 if server_confirms else 0.05)
    phone, model = await (await harness.bridge(FakeXai)).call()
    await model.begin_reply()
    await model.send_tone(5000)
    await until(lambda: phone.played)
    await phone.press("1#")
    await until(lambda: model.texts)
    assert {"type": CANCEL, "response_id": model.response_id} in model.received
    if server_confirms:
        await model.end_reply("Never finished.", cancelled=True)
    model.response_id = None
    await until(lambda: model.responses_due == 1)


async def test_a_reply_that_speech_stopped_is_cancelled_though_it_says_completed(
    probe, monkeypatch
):
    monkeypatch.setattr(xai_session, "SPEECH_FOLLOWS_S", 60)
    p = await probe()
    await p.server.begin_reply()
    await p.server.send_tone(100)
    await p.server.cut_reply()
    await p.sent()
    speech_started, ended = p.of(said.SpeechStarted, said.ResponseEnded)
    assert (type(speech_started), ended) == (said.SpeechStarted, said.ResponseEnded("cancelled"))


@pytest.mark.parametrize("next_response", [False, True])
async def test_a_reply_without_closing_events_is_completed_if_no_speech_follows(
    probe, next_response
):
    p = await probe()
    await p.server.begin_reply()
    await p.server.send_tone(100)
    await p.server.end_response()
    if next_response:
        await p.server.begin_response()
    assert await p.event(said.ResponseEnded) == said.ResponseEnded("completed")


async def test_a_reply_that_it_stopped_for_a_backchannel_is_carried_on(harness):
    bridge = await harness.bridge(FakeXai)
    phone, model = await bridge.call()
    await model.begin_reply()
    await model.send_tone(2000)
    await until(lambda: phone.played_ms > 100)
    phone.say(speech(MULAW)[:3200])
    await until(lambda: phone.flushes and phone.has_said_it)
    await model.cut_reply()
    await model.end_turn("Okay.", responds_first=True)
    await model.speak(200, "Pardon?", pitch_hz=1300)
    await bridge.event(Resumed)
    await until(lambda: model.responses_due == 1)
    assert "Go on from where it stopped" in model.texts[-1][1]
    assert tone_ms(phone.received, 1300) == 0


@pytest.mark.parametrize("is_barge_in", [False, True])
async def test_an_answer_that_begins_before_the_turn_has_ended_is_heard(harness, is_barge_in):
    bridge = await harness.bridge(FakeXai)
    phone, model = await bridge.call()
    if is_barge_in:
        await model.speak(9000)
        await until(lambda: phone.played_ms > 100)
    await model.hear_speech()
    await model.end_turn("No, on Friday.", responds_first=True)
    await model.speak(200, "Friday, then.", pitch_hz=1300)
    await until(lambda: tone_ms(phone.played, 1300) >= 180)
    assert model.count(CANCEL) == model.count(CREATE) == 0


async def test_a_late_partial_transcript_leaves_the_final_one(probe):
    p = await probe()
    await p.server.hear_speech()
    await p.server.end_turn("A table for two.")
    await p.server.transcribe("A table")
    await p.server.transcribe("A table", "completed", status="in_progress")
    await p.sent()
    last = p.of(said.Transcribed)[-1]
    assert (last.text, last.is_whole) == ("A table for two.", True)


async def test_a_request_that_crosses_the_servers_own_response_is_repeated(probe):
    p = await probe()
    p.server.response_id = "not yet announced"
    p.model.prompt("Keys.")
    await p.server.begin_response()
    assert await p.sent() == [ITEM, CREATE] and p.server.responses_due == 0
    await p.server.end_response()
    assert await p.sent() == [CREATE]


async def test_caller_text_is_replaced_never_appended(harness):
    bridge = await harness.bridge(FakeXai)
    _, model = await bridge.call()
    await model.hear_speech()
    await model.transcribe("Hello?")
    await until(lambda: bridge.transcript() == [("caller", "Hello?")])
    await model.transcribe("Hello, my", "completed", status="in_progress")
    await model.transcribe("Hello, my name is Sam.", "completed")
    await until(lambda: bridge.transcript() == [("caller", "Hello, my name is Sam.")])


async def test_the_running_total_of_seconds_becomes_increments(probe):
    p = await probe()
    for total_s in (2, 5, 4, 6):
        await p.server.begin_response()
        await p.server.end_response(usage={"output_tokens": 10, "billable_audio_seconds": total_s})
    await p.server.begin_response()
    top_level = {"output_tokens": 7, "billable_audio_seconds": 10}
    await p.server.emit("response.done", response={"usage": {}}, usage=top_level)
    await p.sent()
    assert [usage.billed_seconds for usage in p.of(said.Usage)] == [2, 3, 0, 1, 4]
    assert [usage.output_audio_tokens for usage in p.of(said.Usage)] == [10, 10, 10, 10, 7]


# Tools.


async def test_hosted_calls_are_left_alone(probe):
    p = await probe(spec={"tools": [FIND]}, hosted_tools=[{"type": "x_search"}])
    assert p.server.settings["tools"][-1] == {"type": "x_search"}
    await p.server.emit("mcp_list_tools.completed")
    await p.server.call_tools(("a", "x_keyword_search", {}), ("b", "find", {}))
    await p.sent()
    assert p.of(said.Working, said.ToolCalled, said.Skipped) == [
        said.Working(),
        said.ToolCalled("b", "find", "{}"),
    ]
    p.model.send_tool_result("b", "find", "Table 4.", reply=True)
    assert await p.sent() == [ITEM, CREATE]


async def test_with_no_hosted_tools_an_invented_name_gets_an_error(harness):
    _, model = await (await harness.bridge(FakeXai)).call()
    await model.call_tools(("a", "x_keyword_search", {}))
    assert await until(lambda: model.tool_results) == [("a", {"error": "There is no such tool."})]


async def test_a_fast_tool_does_not_leave_its_round_behind(probe):
    p = await probe(spec={"tools": [FIND]})
    await p.server.call_tool("a", "find")
    await until(lambda: p.of(said.ToolCalled))
    p.model.send_tool_result("a", "find", "Table 4.", reply=True)
    await p.server.call_tools(("b", "find", {}))
    assert await p.sent() == [ITEM]
    p.model.send_tool_result("b", "find", "Table 5.", reply=True)
    assert await p.sent() == [ITEM, CREATE]


async def test_a_call_in_an_interrupted_response_still_runs_once(probe):
    p = await probe(spec={"tools": [FIND]})
    await p.server.call_tool("a", "find")
    item = {"type": "function_call", "call_id": "a", "name": "find"}
    await p.server.end_response("cancelled", output=[item])
    await p.sent()
    assert p.of(said.ToolCalled) == [said.ToolCalled("a", "find", "{}")]


# Manual turns.


async def test_a_commit_is_the_request_and_no_opus_tail_is_lost(manual):
    Libopus()
    p = await manual(audio="opus")
    p.model.start_turn()
    p.model.send_audio(tone(700, 219, ("pcm", 24000)))
    p.model.prompt("Keys.")
    p.model.commit_turn()
    assert await p.sent() == [ITEM, COMMIT]
    assert p.server.committed_ms == [240]
    await p.server.speak(100)
    assert await p.sent() == []


async def test_a_cough_during_a_reply_never_reaches_the_server(manual):
    p = await manual()
    p.say(700)
    p.model.commit_turn()
    p.say(900)
    p.model.clear_turn()
    assert await p.sent() == [COMMIT]
    await p.server.begin_reply()
    await p.sent()
    p.say(900)
    p.model.clear_turn()
    await p.server.end_reply("Hello.")
    assert await p.sent() == [] and p.server.heard == tone(700, 200)


async def test_an_abandoned_turn_is_cleared_and_frees_a_waiting_prompt(manual):
    p = await manual()
    p.say(900)
    p.model.prompt("Keys.")
    assert await p.sent() == [ITEM]
    p.model.clear_turn()
    assert await p.sent() == [CLEAR, CREATE]


@pytest.mark.parametrize("server_confirms", [True, False])
async def test_a_barge_in_cancels_and_then_sends_the_whole_turn(
    manual, monkeypatch, server_confirms
):
    monkeypatch.setattr(xai_session, "CANCEL_WAIT_S", 60 if server_confirms else 0.05)
    p = await manual()
    await p.server.begin_reply()
    await p.sent()
    p.say(700)
    p.model.stop_response()
    p.model.commit_turn()
    p.say(900)  # the turn after that
    if server_confirms:
        assert await p.sent() == [CANCEL]
        await p.server.end_response("cancelled")
    p.server.response_id = None
    await until(lambda: p.server.committed_ms)
    assert p.server.heard == tone(700, 200) and p.responses() == ["started", "cancelled"]
    await p.server.speak(100)
    await until(lambda: p.server.heard == tone(700, 200) + tone(900, 200))


async def test_held_audio_goes_out_before_a_format_change(manual):
    p = await manual()
    await p.server.begin_reply()
    await p.sent()
    p.model.match_line(formats.ALAW, formats.ALAW)
    p.say(700)
    p.model.commit_turn()
    await p.server.end_reply("Hello.")
    await until(lambda: p.server.committed_ms)
    assert p.server.input_format == MULAW
    await p.server.speak(100)
    await until(lambda: p.server.input_format == ALAW)


async def test_held_audio_is_bounded_and_not_lost(manual):
    p = await manual()
    await p.server.begin_response()
    await p.sent()
    p.server.response_id = None
    p.say(700, 31_000)
    await until(lambda: p.server.heard_ms == 31_000)
    assert p.responses() == ["started", "cancelled"]


async def test_a_prompt_during_a_reply_to_audio_is_not_dropped(manual):
    p = await manual()
    p.say(700)
    p.model.commit_turn()
    p.model.prompt("Keys.")
    assert await p.sent() == [COMMIT, ITEM]
    await p.server.speak(100)
    assert await p.sent() == [CLEAR, CREATE] and p.server.responses_due == 2


async def test_a_commit_in_which_it_finds_no_speech_still_gets_a_response(manual, monkeypatch):
    monkeypatch.setattr(xai_turns, "REPLY_WAIT_S", 0.05)
    p = await manual()
    p.server.provider.finds_speech = False
    p.say(700)
    p.model.commit_turn()
    await until(lambda: p.server.responses_due == 1)
    assert p.server.texts == [("user", prompts.UNANSWERED)]


async def test_the_servers_own_speech_events_do_not_open_a_manual_turn(manual):
    p = await manual()
    await p.server.hear_speech()
    p.model.prompt("Keys.")
    assert await p.sent() == [ITEM, CREATE] and not p.of(said.SpeechStarted)


async def test_push_to_talk_interrupts_a_reply(harness, monkeypatch):
    monkeypatch.setattr(xai_session, "CANCEL_WAIT_S", 60)
    bridge = await harness.bridge(FakeXai, agent={"turns": {"ended_by": "key"}})
    phone, model = await bridge.call()
    reply_id = await model.begin_reply()
    await model.send_tone(5000)
    await until(lambda: phone.played_ms > 100)
    await phone.press("*")
    await until(lambda: model.count(CANCEL))
    await model.end_reply("Never finished.", cancelled=True)
    phone.say(speech()[:4800])
    await until(lambda: phone.has_said_it)
    await phone.press("*")
    await until(lambda: model.committed_ms)
    assert model.committed_ms[0] >= 600 and model.count(CREATE) == 0
    assert model.truncations == [(reply_id, (await bridge.event(BargedIn)).heard_ms)]


# Errors and new sessions.


@pytest.mark.parametrize("kind", ["timeout", "max_duration"])
async def test_a_session_that_runs_out_is_replaced(harness, kind):
    bridge = await harness.bridge(FakeXai)
    _, first = await bridge.call()
    await first.speak(100, "For which day?")
    await until(bridge.transcript)
    await first.emit("error", error={"type": kind, "code": "other", "message": "It is over."})
    assert (await bridge.event(ModelReady, 1)).recovered
    assert [event.fault for event in bridge.events(ModelFailed)] == [Fault.DROPPED]
    second = await bridge.provider.session(1)
    await until(lambda: second.texts[:1] == [("assistant", "For which day?")])
    assert "conversation_id" not in second.request.query
    await second.speak(100)
    assert (await bridge.event(said.Usage, 1)).billed_seconds == 2


@pytest.mark.parametrize("kind", ["invalid_request_error", "invalid_event", "internal_error"])
async def test_other_errors_leave_the_session_open(probe, kind):
    p = await probe()
    await p.server.error(kind, "It quotes the caller.")
    await p.sent()
    assert [(e.kind, e.detail) for e in p.of(said.Notice, said.Failed)] == [("model_error", kind)]


@pytest.mark.parametrize(
    ("kind", "fault"),
    [("invalid_request_error", Fault.REJECTED), ("internal_error", Fault.UNREACHABLE)],
)
async def test_an_error_during_setup_is_fatal(probe, kind, fault):
    class Refusing(XaiSession):
        async def on_session_update(self, event):
            await self.error(kind, "No.")

    p = await probe(type("Fake", (FakeXai,), {"session_class": Refusing}))
    assert [event.fault for event in p.events] == [fault]
