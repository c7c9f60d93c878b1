"""Asterisk's chan_websocket and AudioSocket."""

import asyncio
import contextlib
import json
import struct
import uuid
from urllib.parse import urlencode

from tests.fakes.carrier import CALLER, DIALLED, PCM_8K, PCM_16K
from tests.fakes.direct import DirectCarrier, DirectPhone
from tests.support import ALAW, MULAW, bytes_per_ms

CODECS = {MULAW: "ulaw", ALAW: "alaw", PCM_8K: "slin", PCM_16K: "slin16"}
AUDIO_KINDS = {PCM_8K: 0x10, PCM_16K: 0x12}


class AsteriskPhone(DirectPhone):
    plain, early_audio, queue_is_full = False, b"", False

    async def open(self):
        query = urlencode(self.variables | {"call": self.id})
        if not await self.open_socket(f"?{query}", protocols=["media"], max_msg_size=8192):
            return False
        if self.early_audio:
            await self.send_audio(self.early_audio)
        self.frame_bytes = int(20 * bytes_per_ms(self.inbound))
        codec = CODECS[self.inbound]
        await self.send("MEDIA_START", format=codec, optimal_frame_size=self.frame_bytes, ptime=20)
        self.begin_stream()
        return True

    async def send(self, event, **fields):
        fields = {"channel_id": "1700000000.1"} | fields
        plain = " ".join([event, *(f"{name}:{value}" for name, value in fields.items())])
        await self.socket.send_str(plain if self.plain else json.dumps({"event": event} | fields))

    async def send_mark(self, name):
        await self.send("MEDIA_MARK_PROCESSED", correlation_id=name)

    async def press(self, keys):
        for key in keys:
            await self.send("DTMF_END", digit=key)

    def on_binary(self, data):
        assert len(data) % self.frame_bytes == 0 and not self.queue_is_full  # or it is dropped
        self.play(data)

    async def on_text(self, text):
        assert len(text) <= 128
        command = {"command": text} if self.plain else json.loads(text)
        if command == {"command": "FLUSH_MEDIA"}:
            self.flush()  # and its marks with it
        else:
            assert command["command"] == "MARK_MEDIA"  # which the plain-text versions lack
            self.mark(command["correlation_id"])


class FakeAsterisk(DirectCarrier):
    name = "asterisk"
    variants = (
        ({}, {"inbound": ALAW, "plain": True}, ALAW, ALAW),
        ({}, {"inbound": PCM_16K}, PCM_16K, PCM_16K),
    )

    async def ring(self, to=DIALLED, caller=CALLER, params=(), **traits):
        phone = AsteriskPhone(self)
        vars(phone).update(traits, variables={"from": caller, "to": to} | dict(params))
        phone.outbound = phone.inbound
        return phone if await phone.open() else None


class AudioSocketPhone(DirectPhone):
    inbound = PCM_8K

    async def open(self):
        source = ("127.0.0.2" if self.carrier.forges else "127.0.0.1", 0)
        reader, self.socket = await asyncio.open_connection(
            "127.0.0.1", self.carrier.port, local_addr=source
        )
        self.send(0x01, uuid.UUID(self.id).bytes)
        self.begin_stream(listen=False)
        self.carrier.spawn(self._read(reader, self.socket))

    def send(self, kind, payload):
        if not self.socket.is_closing():
            self.socket.write(struct.pack("!BH", kind, len(payload)) + payload)

    async def send_audio(self, frame):
        self.send(AUDIO_KINDS[self.inbound], frame)

    async def press(self, keys):
        for key in keys:
            self.send(0x03, key.encode())

    async def send_junk(self):
        junk = [(0x02, b""), (0x77, bytes(65535)), (0x10, b"odd"), (0x03, b"\xff"), (0x01, b"")]
        for packet in junk:
            self.send(*packet)
        return len(junk)

    async def hang_up(self):
        self.streaming = False
        self.socket.close()

    async def _read(self, reader, writer):
        ended = (asyncio.IncompleteReadError, ConnectionError)
        with contextlib.closing(writer), contextlib.suppress(*ended):
            while (header := await reader.readexactly(3)) != bytes(3):
                kind, size = struct.unpack("!BH", header)
                assert (kind, size) == (
                    AUDIO_KINDS[self.outbound],
                    20 * bytes_per_ms(self.outbound),
                )
                self.play(await reader.readexactly(size))
        self.streaming = False
        await self.on_stream_closed()


class FakeAudioSocket(DirectCarrier):
    name = "audiosocket"
    has_flush = has_marks = names_the_caller = False
    variants = (({}, {"inbound": PCM_16K}, PCM_16K, PCM_16K),)

    def tables(self):
        tables = super().tables()
        tables["carriers"][self.name] |= {"port": 0, "allow": ["127.0.0.1"]}
        return tables

    def point_at(self, service, public_url):
        super().point_at(service, public_url)
        self.port = service.carriers[self.name].port

    async def ring(self, to=DIALLED, caller=CALLER, **traits):
        phone = AudioSocketPhone(self)
        vars(phone).update(traits)
        phone.outbound = phone.inbound
        await phone.open()
        return phone if await phone.was_taken() else None
