"""A call as any carrier that streams over a WebSocket."""

import contextlib
from collections.abc import Iterable

import aiohttp

from bridge.legs.schedule import timeout
from bridge.testing.link import TURNED_AWAY, CallFailed, Earpiece, Link, Target
from bridge.testing.sides.base import Request, Side

_WEBHOOK_DEADLINE_S = 15  # Twilio's


class SocketLink(Link):
    """Sends what the carrier's `Side` makes. A call can outlive a stream, and go on in another."""

    def __init__(
        self, side: type[Side], target: Target, http: aiohttp.ClientSession, earpiece: Earpiece
    ) -> None:
        super().__init__(target, http, earpiece)
        self._side = side(target, earpiece)
        self.format = self._side.format
        self._socket: aiohttp.ClientWebSocketResponse | None = None  # between two streams
        self._has_hung_up = False

    async def connect(self) -> None:
        await self._open_stream(self._side.webhook())

    async def listen(self) -> None:
        while socket := self._socket:
            async for message in socket:
                if message.type is aiohttp.WSMsgType.BINARY:
                    self.earpiece.play(message.data)
                elif message.type is aiohttp.WSMsgType.TEXT:
                    await self._send(self._side.obey(message.json()))
            self._socket = None
            if not self._has_hung_up and (webhook := self._side.after_stream()):
                with contextlib.suppress(CallFailed, OSError, aiohttp.ClientError):
                    async with timeout(_WEBHOOK_DEADLINE_S):
                        await self._open_stream(webhook)
                    self.earpiece.flush()  # what the old stream had sent went with it

    async def send_audio(self, frame: bytes) -> None:
        await self._send([self._side.audio(frame)], is_binary=self._side.has_binary_audio)

    async def send_mark(self, name: str) -> None:
        await self._send([self._side.mark(name)])

    async def send_key(self, key: str) -> None:
        await self._send([self._side.key(key)])

    async def hang_up(self) -> None:
        self._has_hung_up = True
        await self._send(self._side.stop())
        if self._socket:
            await self._socket.close()

    async def _send(self, messages: Iterable[bytes], *, is_binary: bool = False) -> None:
        """They are lost if the stream has ended, which `listen` deals with."""
        kind = aiohttp.WSMsgType.BINARY if is_binary else aiohttp.WSMsgType.TEXT
        if socket := self._socket:
            with contextlib.suppress(ConnectionError):
                for message in messages:
                    await socket.send_frame(message, kind)

    async def _open_stream(self, webhook: Request | None) -> None:
        stream = self._side.stream(await self._post(webhook) if webhook else "")
        if stream is None:
            raise CallFailed(TURNED_AWAY)
        try:
            url = self.target.local(stream.url)
            self._socket = await self.http.ws_connect(url, headers=stream.headers)
        except aiohttp.WSServerHandshakeError as error:
            if error.status == 401:
                raise CallFailed("the bridge refused the login; use the config it runs") from None
            if error.status == 503:
                raise CallFailed(TURNED_AWAY) from None
            raise
        await self._send(self._side.start())
        if self._has_hung_up:  # while the stream was opening
            await self.hang_up()

    async def _post(self, webhook: Request) -> str:
        url = self.target.local(webhook.url)
        async with self.http.post(url, data=webhook.body, headers=webhook.headers) as response:
            if response.status == 403:
                raise CallFailed("the bridge refused the signature; use the config that it runs")
            response.raise_for_status()
            return await response.text()
