"""xAI. It has no SDK for this socket: the events that it shares are checked against OpenAI's
types, and the session object against a schema written from its reference."""

import base64
import ctypes
import ctypes.util
import json
import os

import audioop
import jsonschema
import pytest
from openai.types import realtime as ga

from tests.fakes.openai import RealtimeSession, validate
from tests.fakes.provider import KEY, FakeProvider
from tests.support import ALAW, MULAW, bytes_per_ms, decode, tone

OPUS_PCM = ("pcm", 24000)


def _only(required=(), **properties):
    table = {"type": "object", "properties": properties, "required": list(required)}
    return table | {"additionalProperties": False}


def _between(least, most):
    return {"type": "number", "minimum": least, "maximum": most}


_TEXT = {"type": "string"}
_RATE = {"enum": [8000, 11025, 16000, 22050, 24000, 32000, 44100, 48000]}
_BARE_FORMAT = _only(["type"], type={"enum": ["audio/pcmu", "audio/pcma", "audio/opus"]})
_SIDE = {
    "format": {"oneOf": [_BARE_FORMAT, _only(["type"], type={"const": "audio/pcm"}, rate=_RATE)]},
    "transport": {"enum": ["json", "binary"]},
}
_VAD = _only(
    ["type"],
    type={"const": "server_vad"},
    threshold=_between(0.1, 0.9),
    silence_duration_ms=_between(0, 10_000),
    prefix_padding_ms=_between(0, 10_000),
    idle_timeout_ms={"type": "integer"},
)
_TOOL_TYPE = {"enum": ["function", "web_search", "x_search", "file_search", "mcp"]}
_SESSION = jsonschema.Draft202012Validator(
    _only(
        instructions=_TEXT,
        voice=_TEXT,
        turn_detection={"oneOf": [{"type": "null"}, _VAD]},
        reasoning=_only(effort={"enum": ["high", "none"]}),
        replace={"type": "object"},
        tools={"type": "array", "items": {"properties": {"type": _TOOL_TYPE}}},
        audio=_only(
            input=_only(
                **_SIDE,
                transcription=_only(model=_TEXT, language_hint=_TEXT, keyterms={"maxItems": 100}),
            ),
            output=_only(**_SIDE, speed=_between(0.7, 1.5)),
        ),
    )
)


class Libopus:
    """The system's library at 24 kHz mono, which is not the build that the bridge uses."""

    def __init__(self):
        if not (path := ctypes.util.find_library("opus")):
            (pytest.fail if os.environ.get("CI") else pytest.skip)("libopus is not installed")
        self._lib = lib = ctypes.CDLL(path)
        self._encoder = ctypes.create_string_buffer(lib.opus_encoder_get_size(1))
        self._decoder = ctypes.create_string_buffer(lib.opus_decoder_get_size(1))
        assert lib.opus_encoder_init(self._encoder, 24000, 1, 2048) == 0  # tuned for speech
        assert lib.opus_decoder_init(self._decoder, 24000, 1) == 0

    def encode(self, pcm, packet_ms=20):
        size, out = 48 * packet_ms, ctypes.create_string_buffer(4000)
        pcm += bytes(-len(pcm) % size)
        packets = []
        for at in range(0, len(pcm), size):
            length = self._lib.opus_encode(self._encoder, pcm[at : at + size], size // 2, out, 4000)
            assert length > 0
            packets.append(out.raw[:length])
        return packets

    def decode(self, packet):
        out = ctypes.create_string_buffer(2 * 2880)
        samples = self._lib.opus_decode(self._decoder, packet, len(packet), out, 2880, 0)
        assert samples > 0, "not one raw Opus packet"
        return out.raw[: 2 * samples]


class XaiSession(RealtimeSession):
    assistant_text = "text"

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.opus_in = self.opus_out = None
        self.transports_used = set()  # for input
        self.output_transport = self._next_transport = "json"
        self.billed_s = 0
        self._turn_start = 0
        self._reply_due = self._drops_requests = False

    def kinds(self):
        return [event["type"] for event in self.received]

    async def emit(self, kind, **fields):
        await self.send({"type": kind, "event_id": f"event_{next(self._numbers)}", **fields})

    async def error(self, kind, message):
        await self.emit("error", error={"type": kind, "code": kind, "message": message})

    async def on_open(self):
        await self.emit("session.created", session={"voice": "eve"})
        await self.emit("conversation.created", conversation={"id": "conversation_1"})
        await self.emit("ping", timestamp=1)

    async def add_item(self, item):
        await self.emit("conversation.item.added", item=item)

    async def on_json(self, event):
        kind = event["type"]
        assert self.ready or kind == "session.update", f"{kind} before the session was ready"
        if kind == "session.update":
            _SESSION.validate(event["session"])
        elif event.get("item", {}).get("role") != "assistant":
            validate(ga.RealtimeClientEvent, event)
        if kind == "input_audio_buffer.append":
            self.hear(base64.b64decode(event["audio"], validate=True), "json")
        else:
            self.received.append(event)
            await getattr(self, "on_" + kind.replace(".", "_"))(event)

    async def on_binary(self, data):
        assert self.ready, "binary audio before an input format"
        self.hear(data, "binary")

    def hear(self, audio, transport):
        assert not (self.manual_turns and (self.response_id or self._reply_due)), "stops the reply"
        self.transports_used.add(transport)
        audio = self.opus_in.decode(audio) if self.opus_in else audio
        assert audio and (self.input_format[0] != "pcm" or len(audio) % 2 == 0)
        self.heard += audio

    def read_audio_settings(self, session):
        session = self.provider.confirmed(self, session)
        heard, spoken = session["audio"]["input"], session["audio"]["output"]
        self.input_format, self.opus_in = self._read_format(heard.get("format"))
        self.output_format, self.opus_out = self._read_format(spoken.get("format"))
        self._next_transport = spoken.get("transport", "json")
        self.manual_turns = session["turn_detection"] is None

    @staticmethod
    def _read_format(stated):
        kind = stated["type"] if stated else "audio/pcm"
        if kind == "audio/opus":
            return OPUS_PCM, Libopus()
        pcm = ("pcm", (stated or {}).get("rate", 24000))
        return {"audio/pcmu": MULAW, "audio/pcma": ALAW}.get(kind, pcm), None

    def switch_transport(self, transport):
        self._next_transport = transport

    async def on_conversation_item_create(self, event):
        self._drops_requests = False
        await super().on_conversation_item_create(event)

    async def on_conversation_item_delete(self, event):
        await self.emit("conversation.item.deleted", item_id=event["item_id"])

    async def on_response_create(self, event):
        assert not (self._requested or self._reply_due), "a second response"
        assert event.get("response", {}).keys() <= {"instructions", "metadata", "modalities"}
        if self.response_id:
            await self.error("invalid_request_error", "It Already has an active response.")
        elif not self._drops_requests:
            self._requested = True
            self.responses_due += 1

    async def on_response_cancel(self, event):
        assert self.manual_turns or "response_id" in event, "a cancel could hit the next reply"
        if not self.response_id or event.get("response_id", self.response_id) != self.response_id:
            await self.error("invalid_request_error", "Cancellation failed: no active response")

    async def on_input_audio_buffer_commit(self, event):
        assert self.manual_turns
        turn, self._turn_start = self.heard[self._turn_start :], len(self.heard)
        if self.provider.finds_speech and audioop.max(decode(turn, self.input_format), 2) > 500:
            self.committed_ms.append(len(turn) / bytes_per_ms(self.input_format))
            self._reply_due = True
            self.responses_due += 1

    async def on_input_audio_buffer_clear(self, event):
        assert not (self._reply_due or self.response_id), "a clear cancels the reply"
        self._turn_start, self._drops_requests = len(self.heard), False

    async def begin_response(self):
        self._answers_audio, self._reply_due = self._reply_due, False
        self.output_transport = self._next_transport
        await super().begin_response()

    async def end_response(self, status="completed", **fields):
        self.billed_s += 2
        self._drops_requests = self._answers_audio
        usage = {"input_tokens": 25, "output_tokens": 30, "total_tokens": 55}
        usage["billable_audio_seconds"] = self.billed_s
        response = {"id": self.response_id, "status": status, "status_details": "unimplemented"}
        response |= {"output": [], "usage": {}} | fields
        self.response_id = None
        await self.emit("response.done", response=response, usage=usage)

    async def end_item(self, text):
        await self.emit(f"{self.audio_event}_transcript.delta", delta=text, **self._where)
        await self.emit(f"{self.audio_event}_transcript.done", transcript=text, **self._where)
        await self.emit(f"{self.audio_event}.done", **self._where)

    async def cut_reply(self):
        """Speech stops a reply: it ends as completed but without its closing events, and first."""
        await self.end_response()
        await self.hear_speech()

    async def send_tone(self, duration_ms, pitch_hz=500):
        if not self.opus_out:
            return await super().send_tone(duration_ms, pitch_hz)
        self.lengths_ms[self.item_id] += duration_ms
        for packet in self.opus_out.encode(tone(pitch_hz, duration_ms, OPUS_PCM)):
            await self.send_frame(packet)
        return None

    async def send_audio(self, audio):
        self.lengths_ms[self.item_id] += len(audio) / bytes_per_ms(self.output_format)
        await self.send_frame(audio)

    async def send_frame(self, data):
        if self.output_transport == "binary":
            await self.socket.send_bytes(data)
        else:
            delta = base64.b64encode(data).decode()
            await self.emit(f"{self.audio_event}.delta", delta=delta, **self._where)

    async def transcribe(self, text, kind="updated", **fields):
        kind = f"conversation.item.input_audio_transcription.{kind}"
        await self.emit(kind, item_id=self._turn_id, transcript=text, **fields)

    async def stop_speech(self):
        await self.emit("input_audio_buffer.speech_stopped", item_id=self._turn_id)

    async def resume_speech(self):
        """Before the commit. The running response is dropped, and never ended."""
        self.response_id = None
        await self.emit("input_audio_buffer.speech_started", item_id=self._turn_id)

    async def end_turn(self, text, *, responds_first=False):
        await self.transcribe(text[:3])
        await self.transcribe(text[:3], "completed", status="in_progress")
        if responds_first:
            await self.begin_response()
        await self.stop_speech()
        await self.emit("input_audio_buffer.committed", item_id=self._turn_id)
        await self.transcribe(text, "completed", status="completed")

    async def call_tool(self, call_id, name, arguments="{}"):
        if not self.response_id:
            await self.begin_response()
        self.open_calls.add(call_id)
        item = {"call_id": call_id, "name": name, "arguments": arguments}
        for _ in range(2):
            await self.emit("conversation.item.added", item=item | {"type": "function_call"})
        await self.emit("response.function_call_arguments.done", item_id=f"item_{call_id}", **item)

    async def call_tools(self, *calls):
        for call_id, name, arguments in calls:
            await self.call_tool(call_id, name, json.dumps(arguments))
        await self.end_response()


class FakeXai(FakeProvider):
    session_class = XaiSession
    finds_speech = True

    def table(self):
        return {"provider": "xai", "url": f"ws://{self.address}/v1/realtime", "api_key": KEY}

    def check_request(self, request):
        assert request.headers["Authorization"] == f"Bearer {KEY}"
        assert request.query["model"].startswith("grok-voice")

    def confirmed(self, session, asked):
        return asked
