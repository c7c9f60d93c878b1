"""The part of Asterisk's AudioSocket in a call."""

import asyncio
import contextlib

from bridge.audio.formats import PCM_8K
from bridge.carriers.asterisk.audiosocket.line import AUDIO_8K, CALL_ID, DIGIT, HANG_UP, HEADER
from bridge.testing.link import Link


class AudioSocketLink(Link):
    format = PCM_8K

    async def connect(self) -> None:
        host, port = self.target.host_of_own_port, self.target.settings.port
        self._reader, self._writer = await asyncio.open_connection(host, port)
        await self._send(CALL_ID, self.target.call_id.bytes)

    async def listen(self) -> None:
        with contextlib.closing(self._writer), contextlib.suppress(asyncio.IncompleteReadError):
            while True:
                kind, size = HEADER.unpack(await self._reader.readexactly(HEADER.size))
                if kind == HANG_UP:
                    return
                if any(audio := await self._reader.readexactly(size)):  # else it is a keep-alive
                    self.earpiece.play(audio)

    async def send_audio(self, frame: bytes) -> None:
        await self._send(AUDIO_8K, frame)

    async def send_mark(self, name: str) -> None:
        """It has none."""

    async def send_key(self, key: str) -> None:
        await self._send(DIGIT, key.encode())

    async def hang_up(self) -> None:
        self._writer.close()

    async def _send(self, kind: int, payload: bytes) -> None:
        if self._writer.is_closing():
            raise ConnectionResetError
        self._writer.write(HEADER.pack(kind, len(payload)) + payload)
        await self._writer.drain()
