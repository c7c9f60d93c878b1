"""Omnia's facade. Frames are read and written by their offsets, as its source lays them out."""

import base64
import json

from tests.fakes.provider import KEY, FakeProvider, FakeSession

CHUNKED, LAST = 2, 4


def read_frame(data):
    """Returns the flags, the sequence, the metadata and the payload."""

    def number(start, end):
        return int.from_bytes(data[start:end], "big")

    assert len(data) >= 32 and data[:4] == b"OMNI" and data[4] == 1 and number(6, 8) == 1
    start = 32 + number(8, 12)
    assert len(data) == start + number(12, 16), "the lengths must be filled in"
    return data[5], number(16, 20), json.loads(data[32:start] or "null"), data[start:]


def write_frame(payload, flags=0, sequence=0, **metadata):
    described = json.dumps(metadata).encode() if metadata else b""
    numbers = b"".join(n.to_bytes(4, "big") for n in (len(described), len(payload), sequence))
    return b"OMNI\x01" + bytes([flags, 0, 1]) + numbers + bytes(12) + described + payload


def pieces_of(payload, size=65536, **metadata):
    starts = range(0, len(payload), size)
    return [
        write_frame(payload[at : at + size], CHUNKED, index, total_chunks=len(starts), **metadata)
        for index, at in enumerate(starts)
    ]


class OmniaSession(FakeSession):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.id = f"s-{len(self.provider.sessions)}"
        self.binary = self.provider.has_binary and self.request.query.get("binary") == "true"
        self.output_format = ("pcm", self.provider.output_rate_hz)
        self.proposal, self.sequence = None, 0
        self.resumed = self.audio_ended = self.hung_up = False

    async def emit(self, kind, **fields):
        stamp = {"session_id": self.id, "timestamp": "2027-01-02T09:00:00Z"}
        await self.send({"type": kind, **stamp, **fields})

    async def error(self, code, message="it went wrong"):
        await self.emit("error", error={"code": code, "message": message})

    async def on_open(self):
        await self.provider.may_get_ready.wait()
        connected = {"capabilities": {"binary_frames": self.binary, "protocol_version": 1}}
        wanted = self.request.query.get("resume")
        for old in self.provider.sessions[:-1]:
            if old.id == wanted and not old.hung_up:
                self.id = old.id
                self.resumed = self.ready = connected["resumed"] = True
        await self.emit("connected", connected=connected)

    async def on_json(self, message):
        assert message == {"type": "hangup"}, "any other message would be a text turn"
        assert self.audio_ended or self.resumed or not self.ready
        self.hung_up = True

    async def on_binary(self, data):
        flags, sequence, metadata, payload = read_frame(data)
        if self.resumed:  # the stream to the runtime ended with the socket that had opened it
            await self.error("INVALID_MESSAGE", "audio forward failed: EOF")
            return
        assert flags in (0, LAST) and not self.audio_ended and sequence == self.sequence
        assert len(payload) % 2 == 0 and (metadata is None) == self.ready
        self.sequence, self.audio_ended = sequence + 1, flags == LAST
        self.heard += payload
        if not self.ready:
            await self.open_audio(metadata)

    async def open_audio(self, proposal):
        assert proposal["codec"] == "pcm" and proposal["channels"] == 1
        self.proposal, self.ready = proposal, True
        self.input_format = ("pcm", proposal["sample_rate"])
        if self.provider.start_error:
            await self.error(*self.provider.start_error)
        elif self.provider.sends_config:
            await self.configure(self.provider.input_rate_hz or proposal["sample_rate"])

    async def configure(self, rate_hz, codec="pcm", channels=1):
        self.input_format = ("pcm", rate_hz)
        config = {"codec": codec, "sample_rate": rate_hz, "channels": channels}
        await self.emit("session_config", session_config=config)

    async def begin_reply(self):
        pass

    async def send_audio(self, audio):
        mime_type = self.provider.mime_type
        if not self.binary:
            chunk = {"data": base64.b64encode(audio).decode(), "mime_type": mime_type}
            await self.emit("media_chunk", media_chunk=chunk)
            return
        described = {"session_id": self.id, "mime_type": mime_type}
        whole = len(audio) <= 1 << 20
        for frame in [write_frame(audio, **described)] if whole else pieces_of(audio, **described):
            await self.socket.send_bytes(frame)

    async def end_reply(self, text, cancelled=False):
        for piece in (text[:4], text[4:]):
            await self.emit("chunk", content=piece)
        if self.provider.sends_done:
            await self.emit("done")

    async def hear_speech(self):
        if self.provider.sends_interrupt:
            await self.emit("interrupt")

    async def end_turn(self, text):
        await self.emit("chunk", role="user", content=text)


class FakeOmnia(FakeProvider):
    session_class = OmniaSession
    takes_g711 = takes_text = takes_tools = takes_manual_turns = takes_history = False
    truncates = reports_usage = sends_late_audio = False

    # The deployment.
    key = KEY
    has_binary = sends_config = True
    sends_done = sends_interrupt = True  # from PromptKit 1.5.6 and 2.15 on
    input_rate_hz = start_error = None
    output_rate_hz, mime_type = 24000, "audio/pcm"

    def table(self):
        url = f"ws://{self.address}/ws"
        return {"provider": "omnia", "url": url, "name": "front desk", "api_key": self.key}

    def check_request(self, request):
        assert request.headers.get("Authorization") == (self.key and f"Bearer {self.key}")
        assert request.query["agent"] == "front desk" and "Origin" not in request.headers
