"""The Realtime server and the echo responder, driven by the `openai` SDK's own client."""

import asyncio
import base64
import contextlib
import json

import pytest
from openai import AsyncOpenAI
from openai.types.realtime import RealtimeServerEvent

from bridge.audio.clips import Clip
from bridge.audio.formats import PCM_8K
from bridge.echo.responder import GREETING, Echo, ResponderError
from bridge.echo.server import serving
from bridge.legs import prompts
from tests.fakes.openai import validate
from tests.support import ALAW, MULAW, bytes_per_ms, encode, speech, tone, tone_ms, until

PCM = ("pcm", 24000)
TYPES = {MULAW: "audio/pcmu", ALAW: "audio/pcma", PCM: "audio/pcm"}
TRANSCRIBED = "conversation.item.input_audio_transcription.completed"


def silence(duration_ms, audio_format=MULAW):
    return encode(bytes(audio_format[1] * duration_ms // 500), audio_format)


class Client:
    def __init__(self, connection):
        self.sdk, self.events = connection, []

    async def next(self, kind):
        """Reads on to the next event of that kind. No error may come that was not expected."""
        async with asyncio.timeout(15):
            while True:
                self.events.append(event := json.loads(await self.sdk.recv_bytes()))
                validate(RealtimeServerEvent, event)
                if event["type"] == kind:
                    return event
                assert event["type"] != "error", event

    async def update(self, heard=MULAW, spoken=MULAW, detection=None):
        audio = {"input": {"format": {"type": TYPES[heard]}, "turn_detection": detection}}
        audio["output"] = {"format": {"type": TYPES[spoken]}}
        await self.sdk.session.update(session={"type": "realtime", "audio": audio})
        await self.next("session.updated")

    async def say(self, audio):
        await self.sdk.input_audio_buffer.append(audio=base64.b64encode(audio).decode())

    async def write(self, text, **fields):
        content = [{"type": "input_text", "text": text}]
        item = {"type": "message", "role": "user", "content": content, **fields}
        await self.sdk.conversation.item.create(item=item)

    async def ask(self):
        await self.sdk.response.create()
        return await self.outcome()

    async def outcome(self):
        return (await self.next("response.done"))["response"]["status"]

    def all(self, kind):
        return [event for event in self.events if event["type"] == kind]

    @property
    def audio(self):
        deltas = self.all("response.output_audio.delta")
        return b"".join(base64.b64decode(event["delta"]) for event in deltas)


@contextlib.asynccontextmanager
async def connected(responder=None, key="made-up", **settings):
    async with serving(responder or Echo(), key="made-up") as url:
        base = url.removesuffix("/realtime")
        urls = {"websocket_base_url": base, "base_url": base.replace("ws:", "http:")}
        async with (
            AsyncOpenAI(api_key=key, **urls) as sdk,
            sdk.realtime.connect(model="echo", websocket_connection_options={"proxy": None}) as it,
        ):
            client = Client(it)
            await client.next("session.created")
            await client.update(**settings)
            yield client


class Slow(Echo):
    """Says one second, then waits to be let go on. It keeps the conversations that it is shown."""

    def __init__(self):
        self.go_on, self.shown, self.stopped = asyncio.Event(), [], 0

    async def respond(self, instructions, turns):
        self.shown.append([(turn.role, turn.text, turn.is_cut) for turn in turns])
        try:
            yield "one two three four", Clip(bytes(16000), PCM_8K)
            await self.go_on.wait()
        finally:
            self.stopped += 1


@pytest.mark.parametrize("audio_format", TYPES)
async def test_it_finds_a_turn_and_says_all_of_it_back(audio_format):
    async with connected(
        heard=audio_format, spoken=audio_format, detection={"type": "server_vad"}
    ) as client:
        said = speech(audio_format)
        await client.say(silence(2000, audio_format) + said + silence(1000, audio_format))
        assert await client.outcome() == "completed"
    per_ms = bytes_per_ms(audio_format)
    assert said[: -int(300 * per_ms)] in client.audio  # the recording ends in a pause
    assert len(client.audio) < len(said) + 1000 * per_ms
    (started,) = client.all("input_audio_buffer.speech_started")
    assert 1400 <= started["audio_start_ms"] <= 2000
    assert [event["item_id"] for event in client.all(TRANSCRIBED)] == [started["item_id"]]


async def test_a_manual_turn_comes_back_in_the_output_format():
    async with connected(heard=PCM, spoken=ALAW) as client:
        await client.say(tone(900, 300, PCM))
        await client.sdk.input_audio_buffer.clear()
        await client.say(tone(500, 400, PCM))
        await client.sdk.input_audio_buffer.commit()
        assert (await client.next(TRANSCRIBED))["transcript"] == "0.4 s of speech"
        assert await client.ask() == "completed"
    assert tone_ms(client.audio, 500, ALAW) >= 380 and len(client.audio) == 3200


async def test_a_long_turn_loses_nothing():
    async with connected() as client:
        await client.say(tone(500, 70_000))
        await client.sdk.input_audio_buffer.commit()
        assert [(await client.next(TRANSCRIBED))["usage"]["seconds"] for _ in "123"] == [30, 30, 10]


@pytest.mark.parametrize(
    ("cue", "words"),
    [
        (prompts.greet_with("Never say goodbye"), GREETING),
        (prompts.STILL_THERE, "Are you still there?"),
        (prompts.GOODBYE_FORCED, "Goodbye."),
        (prompts.keyed("4711"), "(keypad tones)"),
    ],
)
async def test_cues(cue, words):
    async with connected() as client:
        await client.write(cue)
        assert await client.ask() == "completed"
    assert client.all("response.output_audio_transcript.done")[0]["transcript"] == words
    assert client.audio


async def test_speech_stops_the_mind_and_a_truncate_cuts_its_memory():
    detection = {"type": "server_vad", "create_response": False}
    async with connected(responder := Slow(), detection=detection) as client:
        await client.sdk.response.create()
        deltas = [await client.next("response.output_audio.delta") for _ in range(10)]
        await client.say(speech() + silence(1000))
        assert await client.outcome() == "cancelled" and responder.stopped == 1
        where = {"item_id": deltas[0]["item_id"], "content_index": 0}
        await client.sdk.conversation.item.truncate(audio_end_ms=1001, **where)
        assert (await client.next("error"))["error"]["code"] == "invalid_value"
        await client.sdk.conversation.item.truncate(audio_end_ms=550, **where)
        responder.go_on.set()
        assert await client.ask() == "completed"
    assert (
        responder.shown[1][0] == ("assistant", "one two", True)
        and responder.shown[1][1][0] == "user"
    )


async def test_text_that_arrives_during_a_reply_comes_after_it():
    async with connected(responder := Slow()) as client:
        await client.sdk.response.create()
        await client.write("later", id="mine")
        assert (await client.next("conversation.item.added"))["item"]["id"] == "mine"
        await client.sdk.response.create()
        assert "already_has_active" in (await client.next("error"))["error"]["code"]
        responder.go_on.set()
        assert [await client.outcome(), await client.ask()] == ["completed"] * 2
    assert responder.shown[1] == [
        ("assistant", "one two three four", False),
        ("user", "later", False),
    ]


async def test_a_cancelled_response_still_gets_the_caller_transcribed_once():
    class Deaf(Slow):
        async def transcribe(self, speech):
            await self.go_on.wait()
            return ""

    async with connected(responder := Deaf()) as client:
        await client.say(tone(500, 200))
        await client.sdk.input_audio_buffer.commit()
        await client.sdk.response.create()
        await client.sdk.response.cancel()
        assert await client.outcome() == "cancelled"
        responder.go_on.set()
        await client.next(TRANSCRIBED)
        await client.ask()
    assert len(client.all(TRANSCRIBED)) == 1


async def test_history_is_bounded_and_a_hang_up_stops_the_mind():
    async with connected(responder := Slow()) as client:
        for number in range(100):
            await client.write(str(number))
        await client.sdk.response.create()
        await client.next("response.output_audio.delta")
        await client.sdk.close()
        await until(lambda: responder.stopped)
    assert [text for _, text, _ in responder.shown[0]] == [str(number) for number in range(60, 100)]


async def test_a_failing_mind_fails_only_that_step():
    class Broken(Echo):
        async def transcribe(self, speech):
            raise ResponderError("no ears")

        async def respond(self, instructions, turns):
            raise ResponderError("no voice")
            yield

    async with connected(Broken()) as client:
        await client.say(tone(500, 200))
        await client.sdk.input_audio_buffer.commit()
        assert [await client.ask(), await client.ask()] == ["failed"] * 2
    (failed,) = client.all("conversation.item.input_audio_transcription.failed")
    assert failed["error"]["code"] == "no ears"
    assert client.events[-1]["response"]["status_details"]["error"]["code"] == "no voice"


def update_of_input(**heard):
    return {"type": "session.update", "session": {"audio": {"input": heard}}}


async def test_each_bad_event_is_refused_and_changes_nothing():
    bad = [
        {"type": "no.such.event"},
        {"type": "response.cancel"},
        {"type": "input_audio_buffer.commit"},
        {"type": "input_audio_buffer.append", "audio": "AAAA"},
        {"type": "conversation.item.truncate", "item_id": "none", "audio_end_ms": 0},
        {"type": "conversation.item.create", "item": {"type": "function_call_output"}},
        {"type": "session.update", "session": {"instructions": 7}},
        {"type": "session.update", "session": {"audio": []}},
        update_of_input(format={"type": "audio/opus"}),
        update_of_input(format={"type": "audio/pcm", "rate": 16000}),
        update_of_input(turn_detection={"silence_duration_ms": "long"}),
    ]
    async with connected(heard=PCM, spoken=PCM) as client:
        for event in bad:
            await client.sdk.send_raw(json.dumps(event | {"event_id": "mine"}))
            assert (await client.next("error"))["error"]["event_id"] == "mine", event
        for text in ("{", "[]", "[" * 100_000, b"\0", '{"type":"x","audio":"%"}'):
            await client.sdk.send_raw(text)
            await client.next("error")
        await client.say(said := tone(500, 200, PCM))
        await client.sdk.input_audio_buffer.commit()
        await client.ask()
    assert client.audio == said


async def test_a_wrong_key_is_refused():
    with pytest.raises(Exception, match="401"):
        async with connected(key="another"):
            pass
