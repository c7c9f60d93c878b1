"""The habits of OpenAI Realtime and Azure, beyond the conformance stories."""

import asyncio
import json
import ssl

import pytest
import trustme
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from bridge import models
from bridge.call.events import BargedIn, ModelFailed, ModelReady, Resumed, ToolFinished
from bridge.config import ConfigError
from bridge.legs.model import (
    Failed,
    Fault,
    Notice,
    Ready,
    ResponseEnded,
    SessionSpec,
    Skipped,
    Usage,
)
from bridge.models.base.trial import try_session
from bridge.models.openai.settings import OpenAISettings
from bridge.wire import outgoing
from tests.fakes.openai import FakeAzure, FakeOpenAI, FakePreview
from tests.fakes.openai_live import FakeLive
from tests.fakes.provider import KEY
from tests.fakes.twilio import TwilioPhone
from tests.support import ALAW, MULAW, tone, tone_ms, until

PCM = {"type": "audio/pcm", "rate": 24000}
MCP = {"type": "mcp", "server_label": "notes", "server_url": "http://127.0.0.1:9"}
MCP["require_approval"] = "never"


async def settled(phone, model):
    """Returns once the bridge has dealt with all that the model sent before."""
    heard = len(model.heard)
    await until(lambda: len(model.heard) > heard + 480)


async def test_every_setting_reaches_the_session(harness):
    detection = {"type": "server_vad", "threshold": 0.6, "prefix_padding_ms": 200}
    detection |= {"silence_duration_ms": 650, "idle_timeout_ms": 9000}
    detection |= {"create_response": True, "interrupt_response": False}
    options = {"audio": {"output": {"speed": 1.1}, "input": {"transcription": "@null"}}}
    model = {"voice": "marin", "turn_detection": detection, "options": options, "name": "a b"}
    _, session = await (await harness.bridge(model=model | {"audio": {"input": "pcm16"}})).call()
    assert session.request.query["model"] == "a b"
    assert session.settings["audio"] == {
        "input": {"format": PCM, "turn_detection": detection, "transcription": None},
        "output": {"format": {"type": "audio/pcmu"}, "voice": "marin", "speed": 1.1},
    }


@pytest.mark.parametrize("provider", [FakeOpenAI, FakePreview])
async def test_semantic_turn_detection(harness, provider):
    detection = {"type": "semantic_vad", "eagerness": "low"}
    _, model = await (await harness.bridge(provider, model={"turn_detection": detection})).call()
    assert json.dumps({"interrupt_response": False} | detection) in json.dumps(model.settings)


@pytest.mark.parametrize(("provider", "kind"), [(FakeOpenAI, "function"), (FakePreview, "mcp")])
async def test_a_tool_that_it_cannot_host_is_refused_by_name(harness, provider, kind):
    with pytest.raises(ConfigError, match="hosted_tools"):
        await harness.bridge(provider, model={"hosted_tools": [MCP | {"type": kind}]})


@pytest.mark.parametrize("provider", [FakeOpenAI, FakeLive])
async def test_an_mcp_server_that_would_wait_for_approval_is_refused(harness, provider):
    tool = {key: MCP[key] for key in MCP.keys() - {"require_approval"}}
    with pytest.raises(ConfigError, match=r'hosted_tools\[0\].*require_approval = "never"'):
        await harness.bridge(provider, model={"hosted_tools": [tool]})


async def with_an_mcp_call(harness, **agent):
    bridge = await harness.bridge(model={"hosted_tools": [MCP]}, agent=agent)
    phone, model = await bridge.call()
    await model.begin_response()
    await model.begin_mcp_call("mcp_1")
    return bridge, phone, model


@pytest.mark.parametrize("ending", ["completed", "failed"])
@pytest.mark.parametrize("order", ["call response", "response call"])
async def test_the_result_of_an_mcp_call_is_asked_for_once(harness, order, ending):
    bridge, phone, model = await with_an_mcp_call(harness)
    for step in order.split():
        await settled(phone, model)
        assert model.responses_due == 0
        await (model.end_mcp_call("mcp_1", ending) if step == "call" else model.end_response())
    await until(lambda: model.responses_due)
    await model.speak(100)
    await until(lambda: tone_ms(phone.played, 500) >= 80)
    assert model.responses_due == 1 and not model.texts
    assert not bridge.events(Notice) and bridge.skipped("model") == 0


async def test_a_slow_mcp_call_is_not_taken_for_a_mute_model(harness, monkeypatch):
    monkeypatch.setattr("bridge.models.base.hosted.WORKING_EVERY_S", 0.1)
    bridge, _, model = await with_an_mcp_call(harness, recovery={"mute_s": 0.8})
    await model.end_response()
    until_ms = model.heard_ms + 1200
    await until(lambda: model.heard_ms > until_ms)
    await model.end_mcp_call("mcp_1")
    await until(lambda: model.responses_due)
    assert not bridge.events(ModelFailed)


async def test_an_interrupted_mcp_call_brings_no_response_of_its_own(harness):
    _, phone, model = await with_an_mcp_call(harness)
    await model.hear_speech()
    await model.end_response("cancelled")
    await model.end_turn("Never mind.")
    await model.speak(100)
    await model.end_mcp_call("mcp_1")
    await until(lambda: tone_ms(phone.played, 500) >= 80)
    await settled(phone, model)
    assert model.responses_due == 0


async def test_an_mcp_server_that_cannot_be_listed_is_reported(harness):
    bridge = await harness.bridge(model={"hosted_tools": [MCP]})
    _, model = await bridge.call()
    await model.emit("mcp_list_tools.failed", item_id="list_1")
    assert "check hosted_tools" in (await bridge.event(Notice)).detail


async def test_azure_speaks_the_preview_at_a_preview_address(harness):
    class PreviewAzure(FakePreview):
        def table(self):
            url = f"ws://{self.address}/openai/realtime?api-version=2024-10-01-preview"
            return {"provider": "azure", "url": url, "api_key": KEY, "name": "d", "auth": "entra"}

        def check_request(self, request):
            assert request.headers["Authorization"] == f"Bearer {KEY}"
            assert dict(request.query) == {"api-version": "2024-10-01-preview", "deployment": "d"}

    _, model = await (await harness.bridge(PreviewAzure)).call()
    assert model.settings["input_audio_format"] == "g711_ulaw"


@pytest.mark.parametrize("provider", [FakeOpenAI, FakeAzure, FakeLive])
@pytest.mark.parametrize("voice", ["voice_1234", {"id": "voice_1234"}])
async def test_a_custom_voice_is_sent_as_an_object(session, provider, voice):
    p = await session(provider, voice=voice)
    assert p.server.settings["audio"]["output"]["voice"] == {"id": "voice_1234"}


@pytest.mark.parametrize("voice", [7, {}, {"id": ""}, {"id": "a", "name": "b"}])
async def test_a_voice_of_another_shape_is_refused(harness, voice):
    with pytest.raises(ConfigError, match=r"model.voice: must be a voice's name, or \{ id"):
        await harness.bridge(model={"voice": voice})


@pytest.mark.parametrize(("table", "query"), [({}, {}), ({"name": "mine"}, {"model": "mine"})])
async def test_a_preview_server_is_asked_for_no_retired_model(session, table, query):
    p = await session(FakePreview, **table)
    assert dict(p.server.request.query) == query and p.server.transcriber == "gpt-transcribe"


@pytest.mark.parametrize(
    ("table", "fails", "text"),
    [
        ({}, True, "DeploymentNotFound); set transcriber to a deployment"),
        ({"transcriber": "mine"}, False, "mine transcribed"),
        ({"transcriber": False}, False, "lack the caller's words"),
        ({"options": {"audio": {"input": {"transcription": "@null"}}}}, True, "no answer within"),
    ],
)
async def test_check_tries_azures_transcriber(harness, monkeypatch, table, fails, text):
    if "options" in table:
        monkeypatch.setattr("bridge.models.base.trial.ANSWER_WAIT_S", 0.2)
    fake = await harness.fake(FakeAzure)
    fake.transcribers = ("mine",)
    azure = models.settings_class("azure").model_validate(fake.table() | table)
    finding = await azure.inspect(SessionSpec(), None)
    assert finding.fails_calls == fails and text in finding.text
    assert not any(session.responses_due for session in fake.sessions)


async def test_the_end_of_a_text_is_no_unknown_event(session):
    p = await session(FakeOpenAI)
    for kind in ("response.output_text.done", "response.text.done"):
        await p.server.send({"type": kind, "text": "Hello."})
    await p.server.speak(100)
    await p.event(ResponseEnded)
    assert not p.of(Skipped)


async def test_the_session_opens_during_the_webhook(harness):
    bridge = await harness.bridge(agent={"speak_first": True})
    phone = TwilioPhone(bridge.carrier)
    await phone.webhook()
    model = await bridge.provider.session()
    await until(lambda: model.responses_due)
    await model.speak(200)
    await phone.follow(phone.twiml)
    await until(lambda: tone_ms(phone.played, 500) == 200)


@pytest.mark.parametrize("provider", [FakeOpenAI, FakePreview])
async def test_an_alaw_line_is_passed_through_too(harness, provider):
    bridge = await harness.bridge(provider)
    phone, model = await bridge.call(audio_format=ALAW)
    await until(lambda: model.output_format == ALAW)
    phone.say(every_code := bytes(range(256)) * 5)
    await model.begin_reply()
    await model.send_audio(every_code)
    await until(lambda: every_code in model.heard and every_code in phone.received)


async def test_a_server_that_keeps_to_pcm_is_obeyed(harness):
    class OnlyPcm(FakeOpenAI):
        def confirmed(self, session, asked):
            session.input_format = session.output_format = ("pcm", 24000)
            return {
                "type": "realtime",
                "audio": {"input": {"format": PCM}, "output": {"format": PCM}},
            }

    bridge = await harness.bridge(OnlyPcm)
    phone, model = await bridge.call()
    phone.say(tone(700, 200))
    await model.speak(200)
    await until(lambda: tone_ms(phone.played, 500, MULAW) == 200)
    await until(lambda: tone_ms(model.heard, 700, ("pcm", 24000)) >= 180)
    assert bridge.events(Notice)[0].kind == "format_refused"


@pytest.mark.parametrize(
    ("answer", "detail"),
    [
        ({"type": "session.updated", "session": {"input_audio_format": "pcm16"}}, "openai-preview"),
        (
            {"type": "error", "error": {"code": "unknown_parameter", "message": f"No {KEY}"}},
            "No [key]",
        ),
    ],
)
async def test_a_session_that_did_not_take_the_settings_is_never_used(harness, answer, detail):
    bridge = await harness.bridge()
    bridge.provider.may_get_ready.clear()
    await bridge.carrier.ring()
    (model,) = await until(lambda: bridge.provider.sessions)
    await model.send(answer)
    failure = await bridge.event(ModelFailed)
    assert failure.fault is Fault.REJECTED and detail in failure.detail
    bridge.provider.may_get_ready.set()
    await until(lambda: model.closed)
    assert not model.heard


@pytest.mark.parametrize(("detection", "cancels"), [({}, 1), ({"interrupt_response": True}, 0)])
async def test_a_truncate_waits_for_response_done(harness, detection, cancels):
    bridge = await harness.bridge(model={"turn_detection": detection})
    phone, model = await bridge.call()
    first = await model.begin_reply()
    await model.send_tone(9000)
    await model.end_item("One.")
    second = await model.begin_reply()
    await model.send_tone(1000)
    await model.hear_speech()
    heard_ms = (await bridge.event(BargedIn)).heard_ms
    await settled(phone, model)
    assert model.truncations == []
    await model.end_response("cancelled")
    await until(lambda: model.truncations == [(first, heard_ms), (second, 0)])
    assert model.count("response.cancel") == cancels


async def test_no_cancel_is_sent_for_a_reply_that_is_only_still_playing(harness):
    phone, model = await (await harness.bridge()).call()
    await model.speak(9000)
    await until(lambda: phone.played)
    await phone.press("1#")
    await until(lambda: model.responses_due)
    assert len(model.truncations) == 1 and model.count("response.cancel") == 0


@pytest.mark.parametrize("audio", ["auto", "pcm16"])
async def test_a_truncate_is_sent_only_inside_its_item(harness, audio):
    bridge = await harness.bridge(model={"audio": audio})
    _, model = await bridge.call()
    reply_id = await model.speak(3700)
    await until(bridge.transcript)
    for heard_ms in (3760, 3690):
        bridge.seen[0][0]._performer._model.truncate(reply_id, heard_ms)
    assert (await until(lambda: model.truncations))[0] == (reply_id, 3690)


async def test_the_bridge_does_what_the_server_was_told_not_to(harness):
    detection = {"create_response": False, "interrupt_response": False}
    _, model = await (await harness.bridge(model={"turn_detection": detection})).call()
    await model.begin_reply()
    await model.hear_speech()
    await until(lambda: model.count("response.cancel") == 1)
    await model.end_response("cancelled")
    await model.end_turn("Wait.")
    await until(lambda: model.responses_due == 1)


@pytest.mark.parametrize(("text", "due"), [("No.", 1), ("Mm-hmm.", 0)])
async def test_a_turn_that_ends_during_a_response_is_answered_if_it_needs_to_be(harness, text, due):
    bridge = await harness.bridge()
    phone, model = await bridge.call()
    await model.begin_reply()
    await model.send_tone(9000)
    await model.hear_speech()
    await model.end_turn(text)
    await model.error("conversation_already_has_active_response")  # of the server's own answer
    await bridge.event((BargedIn, Resumed))
    await model.end_reply("Well.", cancelled=bool(due))
    await settled(phone, model)
    assert (model.count("response.cancel"), model.responses_due) == (due, due)


async def test_a_turn_that_the_server_answers_after_all_is_not_answered_twice(harness):
    bridge = await harness.bridge()
    phone, model = await bridge.call()
    await model.begin_reply()
    await model.send_tone(9000)
    await model.hear_speech()
    await model.end_turn("No.")
    await model.end_response("cancelled")
    await model.begin_reply()
    await until(lambda: model.count("response.create"))  # which it refuses
    await model.send_tone(100)
    await model.end_reply("Sorry.")
    await settled(phone, model)
    assert model.count("response.create") == 1


async def test_a_question_is_known_before_its_reply_is_finished(harness):
    bridge = await harness.bridge()
    _, model = await bridge.call()
    await model.begin_reply()
    await model.send_tone(9000)
    await model.emit(f"{model.audio_event}_transcript.delta", delta="Tuesday?", **model._where)
    await until(lambda: bridge.transcript() == [("agent", "Tuesday?")])


async def test_a_response_is_asked_for_only_after_the_running_one(harness):
    bridge = await harness.bridge()
    phone, model = await bridge.call()
    await model.begin_reply()
    await settled(phone, model)
    await phone.press("1#2#")
    await until(lambda: len(model.texts) == 2)
    assert (model.count("response.create"), model.count("response.cancel")) == (0, 1)
    await model.end_response("cancelled")
    await until(lambda: model.responses_due)
    await settled(phone, model)
    assert model.count("response.create") == 1


async def test_a_response_that_has_been_asked_for_is_not_asked_for_again(harness):
    phone, model = await (await harness.bridge()).call()
    await phone.press("1#2#")
    await until(lambda: len(model.texts) == 2)
    await settled(phone, model)
    assert model.count("response.create") == 1


async def test_a_request_that_crosses_the_servers_own_response_is_repeated(harness):
    phone, model = await (await harness.bridge()).call()
    model.response_id = "resp_own"
    model.error = lambda *_: model.emit("response.created", response={"id": "resp_own"})
    await phone.press("#")
    await until(lambda: model.count("response.create"))
    await type(model).error(model, "conversation_already_has_active_response")
    await model.speak(100)  # an empty response would be asked for again in any case
    await until(lambda: model.responses_due == 1)


async def test_a_tool_result_during_the_callers_turn_leaves_the_response_to_the_server(harness):
    phone, model = await (await harness.bridge()).call()
    await model.hear_speech()
    await model.call_tools(("a", "no_such_tool", {}))
    await until(lambda: model.tool_results)
    await model.end_turn("And?")
    await settled(phone, model)
    assert model.count("response.create") == 0


async def test_an_interrupted_tool_call_is_not_run(harness):
    bridge = await harness.bridge()
    phone, model = await bridge.call()
    await model.begin_response()
    await model.send(
        {"type": "response.function_call_arguments.done", "call_id": "a", "name": "end_call"}
    )
    await model.call_tools(("a", "end_call", {}), status="incomplete")
    await settled(phone, model)
    assert not bridge.events(ToolFinished)


async def test_harmless_errors_do_not_end_the_session(harness, logs):
    bridge = await harness.bridge()
    phone, model = await bridge.call()
    for code in ("response_cancel_not_active", "invalid_value", "input_audio_buffer_commit_empty"):
        await model.error(code, "It quotes the caller: born 1 May.")
    await model.speak(100)
    await until(lambda: phone.played)
    assert not bridge.events(ModelFailed) and "May" not in str(logs)


@pytest.mark.parametrize(
    ("code", "fault"), [("invalid_api_key", Fault.BAD_KEY), ("insufficient_quota", Fault.NO_QUOTA)]
)
async def test_an_error_about_the_account_ends_the_session(harness, code, fault):
    bridge = await harness.bridge()
    _, model = await bridge.call()
    await model.error(code)
    assert (await bridge.event(ModelFailed)).fault is fault


async def test_a_failed_response_is_logged_with_its_reason_and_asked_for_again(harness, logs):
    _, model = await (await harness.bridge()).call()
    await model.begin_response()
    await model.end_response("failed", status_details={"error": {"code": "server_error"}})
    await until(lambda: model.responses_due == 1)
    (line,) = [line for line in logs if line.get("kind") == "response_failed"]
    assert (line["detail"], line["log_level"]) == ("server_error", "warning")


async def test_spent_quota_in_a_failed_response_is_not_retried(harness):
    bridge = await harness.bridge()
    _, model = await bridge.call()
    await model.begin_response()
    await model.end_response("failed", status_details={"error": {"code": "insufficient_quota"}})
    assert (await bridge.event(ModelFailed)).fault is Fault.NO_QUOTA
    assert model.count("response.create") == 0 and len(bridge.provider.sessions) == 1


async def test_usage_is_reported_by_kind(harness):
    bridge = await harness.bridge()
    _, model = await bridge.call()
    await model.hear_speech()
    await model.end_turn("Hi.")
    await model.speak(100)
    await model.begin_response()
    read = {"text_tokens": 4, "audio_tokens": 9}
    cached = {"cached_tokens_details": {"text_tokens": 3, "audio_tokens": 7}}
    await model.end_response(usage={"input_token_details": read | cached})
    await bridge.event(Usage, 2)
    assert sum(bridge.events(Usage), Usage()) == Usage(9, 29, 3, 7, 5, 30, 0, 1.5)


async def test_an_oversized_message_costs_that_session_only(harness):
    bridge = await harness.bridge()
    (_, first), (phone, second) = await bridge.call(), await bridge.call()
    first.request.transport.write(b"\x81\x7f" + (17 << 20).to_bytes(8))  # only the frame's head
    assert "oversized" in (await bridge.event(ModelFailed)).detail
    await second.speak(100)
    await until(lambda: phone.played)
    assert (await bridge.event(ModelReady, 2)).recovered


async def test_a_server_that_never_gets_ready_is_given_up_on(harness):
    bridge = await harness.bridge(model={"connect_timeout_s": 0.2})
    bridge.provider.may_get_ready.clear()
    await bridge.carrier.ring()
    assert (await bridge.event(ModelFailed)).detail == "not ready within 0.2 s"
    bridge.provider.may_get_ready.set()


@pytest.mark.parametrize("trusted", [True, False])
async def test_the_servers_certificate_is_checked(monkeypatch, trusted):
    authority, ours = trustme.CA(), ssl.create_default_context()
    theirs = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(theirs)
    if trusted:
        authority.configure_trust(ours)
        monkeypatch.setattr(outgoing, "tls_context", lambda: ours)
    async with FakeOpenAI().running(theirs) as fake:
        table = fake.table() | {"url": f"wss://{fake.address}/v1/realtime"}
        result = await try_session(OpenAISettings(**table), SessionSpec())
    assert isinstance(result, Ready) if trusted else "certificate" in result.detail


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(
                ["id", "type", "status", "audio", "error", "usage", "expires_at", "code"]
            ),
            inner,
        )
    ),
    max_leaves=6,
)
FIELDS = ["item_id", "delta", "transcript", "item", "response", "session", "usage", "error"]


async def test_any_event_is_used_or_skipped(harness):
    bridge = await harness.bridge(agent={"recovery": {"reconnect": False}})
    await bridge.call()
    (call,) = bridge.service.switchboard.calls.values()
    session = call._performer._model
    session.fail = lambda *_: None  # so that one session lasts for all the examples
    admit = call._gate.admit
    call._gate.admit = lambda step: () if isinstance(step, ResponseEnded) else admit(step)

    @settings(max_examples=600, suppress_health_check=list(HealthCheck))
    @given(
        st.sampled_from(sorted(session.handlers)),
        st.dictionaries(st.sampled_from(FIELDS), JSON, max_size=2),
    )
    def feed(kind, fields):
        session.on_text(json.dumps({"type": kind} | fields).encode())

    bridge.provider.sessions[0].on_json = lambda event: asyncio.sleep(0)
    feed()
    assert not call.ended and bridge.skipped("model") > 0


async def test_a_session_that_goes_mute_in_a_reply_leaves_its_words_in_the_history(harness):
    bridge = await harness.bridge(agent={"recovery": {"mute_s": 0.4}})
    _, model = await bridge.call()
    item_id = await model.begin_reply()
    await model.send({"type": "response.audio_transcript.delta", "item_id": item_id, "delta": "So"})
    await model.send_tone(100)
    second = await bridge.provider.session(1)
    assert (await until(lambda: second.texts))[0] == ("assistant", "So")


async def test_a_line_that_is_alaw_before_the_session_is_ready_raises_no_warning(harness):
    bridge = await harness.bridge()
    bridge.provider.may_get_ready.clear()
    await bridge.carrier.ring(audio_format=ALAW)
    await until(lambda: bridge.seen[0][0].line)
    bridge.provider.may_get_ready.set()
    model = await bridge.provider.session()
    await until(lambda: model.input_format == ALAW and model.heard)
    assert bridge.events(Notice) == []


async def test_a_close_that_gives_no_reason_is_reported_as_a_drop(session):
    p = await session(FakeOpenAI)
    await p.server.socket.close(code=1011)
    assert await p.event(Failed) == Failed(Fault.DROPPED, "socket closed with code 1011")
