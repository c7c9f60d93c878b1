"""Exotel's Voicebot applet, followed by a Passthru and a Connect applet."""

import base64
import json
import uuid

from tests.fakes.carrier import CALLER, DIALLED, PCM_8K, PCM_16K
from tests.fakes.direct import DirectCarrier, DirectPhone
from tests.support import MULAW


class ExotelPhone(DirectPhone):
    frame_ms = 100

    async def open(self):
        if not await self.open_socket(f"?sample-rate={self.inbound[1]}"):
            return False
        self.stream_sid = uuid.uuid4().hex
        await self.socket.send_json({"event": "connected"})
        encoding = "audio/x-mulaw" if self.inbound == MULAW else "raw"
        audio = {"encoding": encoding, "sample_rate": str(self.inbound[1]), "bit_rate": "128"}
        ids = {"stream_sid": self.stream_sid, "call_sid": self.id}
        await self.send("start", ids | {"media_format": audio} | self.facts)
        self.begin_stream()
        return True

    async def send(self, event, body):
        head = {"event": event, "sequence_number": 1, "stream_sid": self.stream_sid}
        await self.socket.send_json(head | {event: body})

    async def send_audio(self, frame):
        payload = base64.b64encode(frame).decode()
        await self.send("media", {"chunk": 1, "timestamp": "100", "payload": payload})

    async def send_mark(self, name):
        await self.send("mark", {"name": name})

    async def press(self, keys):
        for key in keys:
            await self.send("dtmf", {"digit": key, "duration": "100"})

    async def hang_up(self):
        await self.send("stop", {"call_sid": self.id, "reason": "callended"})
        await super().hang_up()

    async def on_text(self, text):
        event = json.loads(text)
        assert event.pop("stream_sid") == self.stream_sid
        match event:
            case {"event": "media", "media": {"payload": payload}}:
                audio = base64.b64decode(payload, validate=True)
                assert 3200 <= len(audio) <= 100_000 and len(audio) % 320 == 0
                self.chunk_bytes = len(audio)
                self.play(audio)
            case {"event": "mark", "mark": {"name": name}}:
                self.mark(name)
            case {"event": "clear"}:
                queued = bytes(self.played)
                self.flush()
                at = len(self.played)  # the chunk that has begun plays to its end
                self.played += queued[at : at + -at % self.chunk_bytes]
            case _:
                raise AssertionError(event)

    async def ask(self):
        status, text = await self.get(f"transfer?CallSid={self.id}&Stream[Status]=completed")
        if status != 200:
            return status, None
        connect = json.loads(text)
        self.caller_id = connect.get("outgoing_phone_number", self.facts["to"])
        self.conversation_s = connect.get("max_conversation_duration", 900)
        assert connect.get("max_ringing_duration", 30) <= 60 and self.conversation_s <= 4500
        return status, connect["destination"]["numbers"][0]

    async def pick_up_transfer(self):
        """Exotel says nothing of it."""

    async def refuse_transfer(self):
        await self.open()


class FakeExotel(DirectCarrier):
    name, flushes_promptly = "exotel", False
    variants = (
        ({}, {"audio_format": PCM_16K}, PCM_16K, PCM_16K),
        ({}, {"audio_format": MULAW}, MULAW, MULAW),
    )

    async def ring(self, to=DIALLED, caller=CALLER, audio_format=PCM_8K, params=None):
        phone = ExotelPhone(self)
        phone.inbound = phone.outbound = audio_format
        phone.facts = {"from": caller, "to": to, "custom_parameters": params or {}}
        return phone if await phone.open() and await phone.was_taken() else None
