"""The providers that do not speak the Realtime protocol."""

import struct
from binascii import a2b_base64

import orjson

from .realtime import DELTA_MS, WORDS, XAI, Model, OpenAI
from .sockets import base64
from .sound import MULAW, tone


class Unannounced(Model):
    """It does not say when a reply starts."""

    def start_reply(self, turn):
        pass


class Backboard(Unannounced):
    path = "/api/threads/realtime"
    name = "openai/gpt-realtime"

    def on_json(self, message):
        if "type" not in message:
            pcm = {"encoding": "pcm16", "sample_rate": 24000, "channels": 1}
            ids = {"session_id": "s", "thread_id": "t", "assistant_id": "a"}
            self.send({"type": "session.begin", "input_format": pcm, "output_format": pcm, **ids})

    def on_binary(self, audio):
        self.on_audio(audio)

    def speech_started(self, turn, at_ms):
        self.send({"type": "interrupted"})

    def turn_ended(self, turn, at_ms):
        self.said = {"role": "assistant", "item_id": f"item_{turn}"}
        self.send(
            {"type": "transcript.final", "role": "user", "item_id": f"u{turn}", "text": WORDS}
        )

    def continue_reply(self):
        pcm = {"encoding": "pcm16", "sample_rate": 24000, "channels": 1}
        self.send({"type": "audio.delta", "data": self.delta(), **pcm})
        self.send({"type": "transcript.delta", "text": "la ", **self.said})

    def end_reply(self, text):
        self.send({"type": "transcript.final", "text": text, **self.said})
        self.send({"type": "response.done"})


class Omnia(Unannounced):
    path, name = "/ws", "bench"
    header = struct.Struct(">4sBBHIII12s")
    metadata = orjson.dumps({"session_id": "s", "mime_type": "audio/pcm"})

    def on_open(self):
        self.send({"type": "connected", "connected": {"capabilities": {"binary_frames": True}}})

    def on_json(self, message):
        pass

    def on_binary(self, frame):
        if metadata_bytes := self.header.unpack_from(frame)[4]:
            config = {"codec": "pcm", "sample_rate": 24000, "channels": 1}
            self.send({"type": "session_config", "session_config": config})
        if audio := frame[32 + metadata_bytes :]:
            self.on_audio(audio)

    def speech_started(self, turn, at_ms):
        self.send({"type": "interrupt"})

    def turn_ended(self, turn, at_ms):
        self.send({"type": "chunk", "role": "user", "content": WORDS})

    def continue_reply(self):
        audio = tone(self.spoken, DELTA_MS)
        header = self.header.pack(b"OMNI", 1, 0, 1, len(self.metadata), len(audio), 0, b"")
        self.send_binary(header + self.metadata + audio)
        self.send({"type": "chunk", "content": "la "})

    def end_reply(self, text):
        self.send({"type": "done"})


class Gemini(Unannounced):
    heard = ("pcm", 16000)

    def on_json(self, message):
        if "setup" in message:
            self.send({"setupComplete": {}})
        elif audio := message.get("realtimeInput", {}).get("audio"):
            self.on_audio(a2b_base64(audio["data"]))

    def content(self, **fields):
        self.send_binary(orjson.dumps({"serverContent": fields}))

    def speech_started(self, turn, at_ms):
        self.content(interrupted=True)
        self.content(turnComplete=True)

    def turn_ended(self, turn, at_ms):
        self.content(inputTranscription={"text": WORDS})

    def continue_reply(self):
        audio = {"mimeType": "audio/pcm;rate=24000", "data": self.delta()}
        self.content(modelTurn={"parts": [{"inlineData": audio}]})
        self.content(outputTranscription={"text": "la "})

    def end_reply(self, text):
        self.content(generationComplete=True)
        self.send({"usageMetadata": {"promptTokenCount": 50, "responseTokenCount": 50}})


class Live(Unannounced):
    """Sends 100 ms every 100 ms, sound or silence, and falls silent when it hears the caller."""

    path, full_duplex = "/v1/live/sessions", True
    heard = spoken = MULAW

    def on_json(self, event):
        if event["type"] == "session.input_audio.append":
            self.on_audio(a2b_base64(event["audio"]))
        elif event["type"] == "session.start":
            self.send({"type": "session.started", "session": event["session"] | {"id": "s"}})

    def speech_started(self, turn, at_ms):
        pass

    def turn_ended(self, turn, at_ms):
        self._transcript("input", WORDS, at_ms)

    def stream(self, speaking, at_ms):
        audio = base64(tone(MULAW, 100, 8000 if speaking else 0))
        self.send_text(b'{"type":"session.output_audio.delta","delta":"%b"}' % audio)
        if speaking and at_ms // 100 % 2:
            self._transcript("output", "la ", at_ms)

    def _transcript(self, side, text, at_ms):
        times = {"start_ms": at_ms, "end_ms": at_ms + 200}
        self.send({"type": f"session.{side}_transcript.delta", "delta": text, **times})


MODELS = {
    "openai": OpenAI,
    "xai": XAI,
    "backboard": Backboard,
    "omnia": Omnia,
    "gemini": Gemini,
    "openai-live": Live,
}
