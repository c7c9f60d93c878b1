"""GPT-Live's own habits: its messages over real sockets, then its timing in virtual time."""

import asyncio
import base64
import contextlib
import json

import numpy as np
import pytest
from openai import AsyncOpenAI

from bridge.call.actions import Say
from bridge.call.events import BargedIn, ModelFailed, ModelReady, ToolFinished, Underrun
from bridge.config import ConfigError
from bridge.legs import prompts
from bridge.legs.facts import EndReason
from bridge.legs.model import Failed, Fault, Notice, PastTurn, SessionSpec, Usage
from bridge.legs.tools import ToolSpec
from bridge.models.base.trial import try_session
from bridge.models.openai_live.settings import LiveSettings
from bridge.wire.websocket import Closure, Why
from tests.call.conftest import story_of
from tests.call.story import Pipe, Story
from tests.fakes.openai_live import FakeLive
from tests.fakes.provider import KEY
from tests.support import MULAW, decode, encode, speech, tone, tone_ms, until


async def test_the_vendors_client_can_talk_to_the_fake(harness):
    fake, sound = await harness.fake(FakeLive), tone(700, 100)
    session = {"model": "gpt-live-1.2", "audio": {"format": {"type": "audio/pcmu", "rate": 8000}}}
    session["delegation"] = {"type": "responses", "responses": {"model": "backend"}}
    client = AsyncOpenAI(api_key=KEY, base_url=f"http://{fake.address}/v1")
    async with client, client.live.connect() as live:
        await live.session.start(session=session)
        assert (await live.recv()).type == "session.started"
        model = await fake.session()
        await live.session.input_audio.append(audio=base64.b64encode(sound).decode())
        await model.send_audio(sound)
        assert base64.b64decode((await live.recv()).delta) == sound
        await live.session.close()
        assert (await live.recv()).reason == "close_requested"
    assert model.heard == sound


async def test_its_settings_reach_the_session_at_azures_address_too(harness):
    class FakeAzureLive(FakeLive):
        path = "/openai/v1/live/sessions"

    table = {"voice": "cedar", "backend": "mine", "audio": "pcm16"}
    table |= {"turn_detection": {"eagerness": "low"}, "hosted_tools": [{"type": "web_search"}]}
    table["options"] = {"delegation": {"responses": {"reasoning": {"effort": "low"}}}}
    bridge = await harness.bridge(FakeAzureLive, agent={"instructions": "Book."}, model=table)
    phone, model = await bridge.call()
    session, backend = model.settings, model.settings["delegation"]["responses"]
    assert (session["audio"]["output"], session["speech_eagerness"]) == ({"voice": "cedar"}, "low")
    assert (backend["model"], backend["instructions"]) == ("mine", "Book.")
    assert backend["reasoning"] == {"effort": "low"} and backend["tools"][0]["strict"] is False
    note = session["input"][0]["content"][0]["text"]
    assert "end_call" in note and "web_search" in note
    sound = tone(500, 300, ("pcm", 24000))
    for piece in (sound[:4801], sound[4801:]):  # cut inside a sample
        await model.send_audio(piece)
    await until(lambda: tone_ms(phone.played, 500) >= 280)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model": {"audio": {"input": "pcm16"}}}, "both directions"),
        ({"model": {"options": {"delegation": {"type": "client"}}}}, "options.delegation.type"),
        ({"model": {"turn_detection": {"silence_duration_ms": 500}}}, "silence_duration_ms"),
        ({"agent": {"turns": {"ended_by": "key"}}}, "turns.ended_by"),
    ],
)
async def test_what_it_cannot_honour_is_refused_by_name(harness, changes, named):
    with pytest.raises(ConfigError, match=named):
        await harness.bridge(FakeLive, **changes)


@pytest.mark.parametrize(
    ("habit", "fault"),
    [
        ({"setup_error": "unknown_parameter"}, Fault.REJECTED),
        ({"setup_error": "insufficient_quota"}, Fault.NO_QUOTA),
        ({"setup_error": "rate_limit_exceeded"}, Fault.BUSY),
        (
            {"overrides": {"audio": {"format": {"type": "audio/pcm", "rate": 24000}}}},
            Fault.REJECTED,
        ),
    ],
)
async def test_a_refused_start_says_why(harness, habit, fault):
    fake = await harness.fake(FakeLive)
    vars(fake).update(habit)
    assert (await try_session(LiveSettings(**fake.table()), SessionSpec())).fault == fault


@pytest.mark.parametrize(
    ("text", "count"), [("はい。" * 90, 60), ("Yes.", 200), ("語" * 16_000, 1)]
)
async def test_a_long_history_keeps_the_latest_turns_that_fit(harness, text, count):
    fake = await harness.fake(FakeLive)
    history = [PastTurn("caller", text)] * count + [PastTurn("agent", "The last.")]
    spec = SessionSpec(history=history, tools=[ToolSpec("find", "Find.", {})])
    await try_session(LiveSettings(**fake.table()), spec)
    assert fake.sessions[0].texts[-1] == ("assistant", "The last.")
    assert text.startswith(fake.sessions[0].texts[-2][1])


@pytest.mark.parametrize("speak_first", [True, False])
async def test_a_greeting_is_in_the_first_sessions_input_alone(harness, speak_first):
    bridge = await harness.bridge(FakeLive, agent={"speak_first": speak_first})
    _, first = await bridge.call()
    await first.speak(100)
    await until(bridge.transcript)
    first.drop()
    second = await bridge.provider.session(1)
    has_greeting = [prompts.GREET in str(each.settings["input"]) for each in (first, second)]
    assert has_greeting == [speak_first, False]


async def test_a_long_prompt_arrives_whole(harness):
    text = "Grüße, 語. " * 150
    agent = {"speak_first": True, "greeting": {"text": text}}
    _, model = await (await harness.bridge(FakeLive, agent=agent)).call()
    await until(lambda: model.responses_due == 1)
    assert "".join(model.notes("thinking")) == prompts.greet_with(text)


@pytest.mark.parametrize("greeting", [prompts.GREET, prompts.greet_with("Good day.")])
async def test_a_greeting_is_an_instruction_and_then_commentary(session, greeting):
    p = await session(FakeLive)
    for _ in range(2):
        p.model.prompt(greeting)
    await until(lambda: p.server.responses_due == 2)
    (instruction,) = p.server.notes("instructions")
    assert instruction.startswith(greeting) and "Do not wait" in instruction
    assert p.server.notes("commentary") == [greeting] and not p.server.typed


@pytest.mark.parametrize(
    "text",
    [prompts.keyed("42#"), prompts.keyed_privately(16), prompts.tool_returned("find", {}, "T4")],
)
async def test_keys_and_late_results_run_the_backend_and_the_voice_is_told(session, text):
    p = await session(FakeLive)
    p.model.prompt(text)
    await until(lambda: p.server.responses_due)
    kinds = [event["type"] for event in p.server.received[1:]]
    assert kinds == ["session.thinking.append", "response.item.create", "response.create"]
    assert p.server.texts == [("user", text)] and p.server.notes("thinking") == [text]


@pytest.mark.parametrize("calls", [[], [("a", "find", {})]])
async def test_keys_wait_for_the_backend_and_its_open_calls(session, calls):
    p = await session(FakeLive)
    await p.server.call_tools(*calls, ends=bool(calls))
    await p.caught_up()
    p.model.prompt(prompts.keyed("1"))
    p.model.prompt(prompts.STILL_THERE)
    await until(lambda: p.server.notes("commentary"))
    assert p.server.typed == [("user", prompts.keyed("1"))]
    if calls:
        p.model.send_tool_result("a", "find", "Table four.", reply=False)
    else:
        await p.server.end_backend()
    await until(lambda: not p.server.typed)


async def test_a_backend_that_is_refused_after_the_start_ends_the_session(session):
    p = await session(FakeLive, backend="gpt-live-transcribe")
    failure = await p.event(Failed)
    assert failure.fault is Fault.REJECTED and "gpt-live-transcribe" in failure.detail


@pytest.mark.parametrize(
    ("backend", "ending", "fails", "text"),
    [
        ("gpt-6-sol", {"kind": "completed"}, False, "gpt-6-sol answered"),
        ("gpt-live-transcribe", None, True, "cannot be used"),
        (
            "gpt-6-sol",
            {"kind": "failed", "error": {"code": "invalid_prompt", "message": "No."}},
            True,
            "invalid_prompt",
        ),
    ],
)
async def test_check_tries_the_backend(harness, backend, ending, fails, text):
    fake = await harness.fake(FakeLive)
    fake.backend_ending = ending
    finding = await LiveSettings(**fake.table(), backend=backend).inspect(SessionSpec(), None)
    assert finding.fails_calls == fails and text in finding.text


async def test_usage_comes_as_increments_up_to_the_close_handshake(harness):
    bridge = await harness.bridge(FakeLive)
    phone, model = await bridge.call()
    await model.speak(100)
    await model.speak(100)
    await model.call_tools()
    await bridge.event(Usage, 2)
    await phone.hang_up()
    await bridge.ending()
    assert model.received[-1] == {"type": "session.close"}
    assert sum(bridge.events(Usage), Usage()) == Usage(25, 0, 10, 0, 7, billed_seconds=7)


async def test_the_backend_is_continued_only_once_its_response_has_ended(harness):
    _, model = await (await harness.bridge(FakeLive)).call()
    await model.call_tools(("a", "missing", {}), ends=False)
    await until(lambda: model.tool_results)
    heard_ms = model.heard_ms
    await until(lambda: model.heard_ms > heard_ms + 100)
    await model.end_backend()
    await until(lambda: model.responses_due == 1)


async def test_an_error_is_reported_without_its_words_and_a_missing_backend_is_a_fault(harness):
    bridge = await harness.bridge(FakeLive)
    _, model = await bridge.call()
    await model.error("invalid_value", "Could not use 'my card is 4111'.")
    assert (await bridge.event(Notice)).detail == "invalid_value"
    await model.error("invalid_value", "The model `gpt-6-sol` does not exist.")
    assert (await bridge.event(ModelFailed)).fault == Fault.REJECTED


@pytest.mark.parametrize(("reason", "fault"), [("expired", "dropped"), ("content", "rejected")])
async def test_a_session_that_it_closes_is_billed_to_the_end(harness, reason, fault):
    bridge = await harness.bridge(FakeLive)
    _, model = await bridge.call()
    await model.end_session(reason)
    assert (await bridge.event(ModelFailed)).fault == fault
    assert bridge.events(Usage) == [Usage(billed_seconds=1)]


async def test_it_is_renewed_before_it_expires(harness, monkeypatch):
    monkeypatch.setattr("bridge.call.rules.recovery._MIN_SESSION_S", 0.5)
    bridge = await harness.bridge(FakeLive)
    bridge.provider.lasts_s = 30
    await bridge.carrier.ring()
    assert not (await bridge.event(ModelReady, 1)).recovered


async def test_transcripts_are_cut_into_turns(harness):
    bridge = await harness.bridge(FakeLive)
    _, model = await bridge.call()
    await model.transcribe("input", "Hello.")
    await model.transcribe("input", "A table", gap_ms=800)
    await model.transcribe("output", "For", gap_ms=0)
    await model.speak(100, " which")
    await model.transcribe("input", ".", gap_ms=0)
    await model.transcribe("output", " day?", gap_ms=0)
    await model.transcribe("input", "Friday.", gap_ms=400)
    texts = ["Hello. A table.", "For which day?", "Friday."]
    await until(lambda: [text for _, text in bridge.transcript()] == texts)


class Voice:
    """Stands in for the adapter's socket. It trades 100 ms of input for output, in real time."""

    def __init__(self, receiver, limits):
        self._receiver, self._loop = receiver, asyncio.get_running_loop()
        self.down = Pipe(self._loop, 0, 0, 0)
        self.received, self.to_say, self.unheard = [], bytearray(), bytearray()
        self.heard = bytearray()
        self.closed = False
        self._dither = encode(b"\x14\0\xec\xff" * 400, MULAW)

    async def connect(self, url, headers, use_proxy):
        self.emit("session.started", session={})
        self._tick()

    def send_text(self, message):
        event = json.loads(message)
        if "audio" in event:
            self.unheard += base64.b64decode(event["audio"])
        else:
            self.received.append(event)

    def close(self):
        self.closed = True
        self._receiver.on_closed(Closure(Why.CLOSED))

    async def wait_closed(self):
        pass

    @property
    def prompts(self):
        kinds = ("session.commentary.append", "session.thinking.append")
        return [e["content"] for e in self.received if e["type"] in kinds]

    def emit(self, kind, **fields):
        self.down.send(self._receiver.on_text, json.dumps({"type": kind, **fields}).encode())

    def says(self, *parts):
        """Each part is audio, or a pause in milliseconds."""
        for part in parts:
            self.to_say += b"\xff" * 8 * part if isinstance(part, int) else part

    def backend(self, kind, **fields):
        self.emit("response.event", event={"type": f"response.{kind}", **fields})

    def calls(self, name):
        self.backend("created")
        item = {"type": "function_call", "call_id": "a", "name": name, "arguments": "{}"}
        self.backend("output_item.done", item=item)

    def _tick(self):
        if self.closed:
            return
        self._loop.call_later(0.1, self._tick)
        if len(self.unheard) >= 800:
            chunk = bytes(self.to_say[:800])
            self.heard += self.unheard[:800]
            del self.unheard[:800], self.to_say[:800]
            delta = base64.b64encode(chunk + self._dither[len(chunk) :]).decode()
            self.emit("session.output_audio.delta", delta=delta)


@pytest.fixture
def live(monkeypatch):
    """A story whose model is the real adapter. Returns it and the voice."""
    settings = LiveSettings(provider="openai-live", url="ws://127.0.0.1:1", api_key=KEY)

    def open_session(story, spec, listener):
        async def opened():
            return settings.open(spec, listener)

        running = story.loop.is_running()
        model = (
            settings.open(spec, listener) if running else story.loop.run_until_complete(opened())
        )
        model.close_wait_s = 0
        story.models.append(model.socket)
        return model

    def start(**options):
        story = stack.enter_context(story_of(**options))
        story.wait(1000)
        return story, story.model

    monkeypatch.setattr("bridge.models.base.session.WebSocket", Voice)
    monkeypatch.setattr(Story, "open", open_session)
    with contextlib.ExitStack() as stack:
        yield start


def seconds_until(story, condition, most_s=60):
    began_at = story.loop.time()
    while not condition():
        assert story.loop.time() - began_at < most_s
        story.wait(10)
    return story.loop.time() - began_at


def test_speech_passes_whole_and_at_once_and_idle_silence_does_not(live):
    story, voice = live()
    assert not story.line.sent
    voice.says(speech())
    assert seconds_until(story, lambda: story.line.sounding) <= 0.11  # the voice's own beat
    story.wait(5000)
    assert speech() in story.line.heard and not story.seen(Underrun)
    assert len(story.line.heard) <= len(speech()) + 8 * 700


def test_a_soft_beginning_is_not_clipped(live):
    story, voice = live()
    fading_in = (
        np.frombuffer(decode(tone(500, 400), MULAW), "<i2") * np.linspace(0.01, 1, 3200) ** 2
    )
    voice.says(sound := encode(fading_in.astype("<i2").tobytes(), MULAW))
    story.wait(2000)
    assert sound in story.line.heard


def test_stalls_in_an_unbroken_monologue_leave_no_lasting_delay(live):
    story, voice = live(line={"delay_ms": 20, "jitter_ms": 15})
    for _ in range(40):
        voice.says(tone(500, 1100), 400)
    for _ in range(5):
        story.wait(5000)
        voice.down.stall(900)
    story.wait(30_000)
    assert story.call.state.agent.playout.unheard_s < 0.45
    story.wait(10_000)
    assert tone_ms(story.line.heard, 500) == 40 * 1100


def test_a_burst_from_the_line_leaves_the_model_no_lasting_delay(live):
    story, voice = live()
    story.caller_says(tone(700, 2000), wait=False)
    story.line.up.stall(3000)
    story.wait(10_000)
    assert len(voice.unheard) < 8 * 450 and tone_ms(voice.heard, 700) >= 1980


def test_it_speaks_smoothly_over_a_line_that_sends_nothing(live):
    story, voice = live()
    story.sends_frames = False
    story.wait(1000)
    voice.says(tone(500, 3000))
    story.wait(4000)
    assert tone_ms(story.line.heard, 500) == 3000 and not story.seen(Underrun)


def test_a_silent_caller_is_asked_and_a_mute_model_is_replaced(live):
    story, voice = live()
    voice.says(tone(500, 1000))
    assert seconds_until(story, lambda: voice.prompts) == pytest.approx(16.6, abs=0.3)
    assert voice.prompts == [prompts.STILL_THERE]
    assert seconds_until(story, lambda: story.seen(ModelFailed)) == pytest.approx(8, abs=0.1)


def test_a_prompt_in_the_middle_of_speech_breaks_no_word_and_is_not_owed_for_ever(live):
    story, voice = live()
    voice.says(tone(500, 3000))
    story.wait(1000)
    story.call.post(Say("[A note.]"))
    story.wait(14_000)
    assert tone(500, 3000) in story.line.heard
    assert voice.prompts == ["[A note.]"] and not story.seen(ModelFailed)


@pytest.mark.parametrize("pause_ms", [0, 200, 900])
def test_after_a_key_the_old_words_are_dropped_and_the_answer_is_heard(live, pause_ms):
    story, voice = live()
    voice.says(tone(500, 1000), tone(900, 700), pause_ms, tone(1300, 1000))
    story.wait(950)
    story.caller_presses("4#")
    story.wait(14_000)
    assert tone_ms(story.line.heard, 900) == 0 and tone(1300, 1000) in story.line.heard
    assert voice.prompts == [prompts.keyed("4#")] and not story.seen(ModelFailed)


def test_a_key_that_cuts_a_reply_gets_the_backends_tool_and_answer(live):
    story, voice = live(tools=slow_tool(0.1))
    voice.says(tone(500, 1500))
    story.wait(950)
    story.caller_presses("4#")
    seconds_until(story, lambda: {"type": "response.create"} in voice.received)
    voice.backend("created")
    story.wait(1500)
    voice.calls("find")
    voice.backend("completed")
    story.wait(500)
    voice.backend("created")
    voice.backend("completed")
    voice.says(800, tone(1300, 1000))
    story.wait(10_000)
    assert [event.outcome for event in story.seen(ToolFinished)] == ["ok"]
    assert tone_ms(story.line.heard, 1300) >= 990 and voice.prompts == [prompts.keyed("4#")]


def test_a_forced_goodbye_is_heard(live):
    story, voice = live()
    voice.says(tone(500, 1500), 200, tone(1300, 1000), 900, tone(1300, 1000))
    story.wait(1000)
    story.call.end_politely(EndReason.TIME_LIMIT)
    assert seconds_until(story, lambda: story.call.ended) < 7
    assert story.line.heard.count(tone(1300, 1000)) == 2


def ends_the_call(story, voice):
    voice.calls("end_call")
    voice.backend("completed")
    story.wait(200)
    assert voice.received[-1] == {"type": "response.create"}
    voice.backend("created")
    story.wait(3000)
    voice.backend("completed")


def test_a_goodbye_with_a_pause_in_it_is_heard_to_the_end(live):
    story, voice = live()
    ends_the_call(story, voice)
    voice.says(800, tone(500, 1000), 1200, tone(1300, 1000))
    assert seconds_until(story, lambda: story.call.ended) < 7
    assert tone_ms(story.line.heard, 1300) == 1000 and voice.prompts == []


def test_a_caller_who_talks_over_the_goodbye_keeps_the_call_and_cuts_nothing(live):
    story, voice = live()
    ends_the_call(story, voice)
    voice.says(tone(500, 2000))
    story.wait(1000)
    voice.emit("session.input_transcript.delta", delta="Wait!", start_ms=5000, end_ms=5300)
    story.wait(10_000)
    assert not story.call.ended and not story.seen(BargedIn)


def slow_tool(duration_s):
    return [(ToolSpec("find", "Find.", {}), lambda: asyncio.sleep(duration_s, "Table four."))]


def test_the_holding_sound_fills_a_slow_tool_until_the_answer(live):
    story, voice = live(tools=slow_tool(9))
    voice.says(tone(500, 500))
    voice.calls("find")
    voice.backend("completed")
    story.wait(3000)
    assert story.call.state.agent.is_holding
    seconds_until(story, lambda: voice.received)
    voice.backend("created")
    voice.backend("completed")
    voice.says(1000, tone(1300, 500))
    story.wait(800)
    assert story.call.state.agent.is_holding
    story.wait(10_000)
    assert tone_ms(story.line.heard, 1300) >= 490 and not story.call.state.agent.is_holding
    assert voice.prompts == [] and not story.seen(ModelFailed)


def test_a_backend_that_is_slow_is_not_mute_but_a_result_left_unsaid_is_asked_for(live):
    story, voice = live()
    voice.backend("created")
    for _ in range(4):
        story.wait(5000)
        voice.backend("web_search_call.searching")
    voice.backend("output_item.done", item={"type": "tool_search_call", "arguments": {}})
    voice.backend("completed")
    assert seconds_until(story, lambda: voice.prompts) == pytest.approx(3, abs=0.1)
    assert voice.prompts == [prompts.TRY_AGAIN] and not story.seen(ModelFailed)
    assert not story.call.skipped


@pytest.mark.parametrize("only_as_an_error", [False, True])
def test_the_calls_of_a_failed_backend_response_are_cancelled(live, only_as_an_error):
    story, voice = live(tools=slow_tool(2))
    voice.calls("find")
    story.wait(100)
    if only_as_an_error:
        voice.emit("error", error={"code": None, "message": "Responses handoff incomplete."})
    else:
        voice.backend("failed")
    story.wait(4000)
    assert [event.outcome for event in story.seen(ToolFinished)] == ["cancelled"]
    assert voice.prompts == [prompts.TRY_AGAIN]
