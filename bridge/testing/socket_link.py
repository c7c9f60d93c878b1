"""What the links that stream over a WebSocket share."""

import base64
import itertools
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from typing import Any
from xml.etree import ElementTree

import aiohttp

from bridge.testing.link import CallFailed, Earpiece, Link, Target

TURNED_AWAY = "the bridge turned the call away; its log says why"
FORM = {"Content-Type": "application/x-www-form-urlencoded"}


class CarrierClient:
    """A carrier's webhook and WebSocket. It takes public URLs, and reaches the local address."""

    def __init__(self, target: Target, http: aiohttp.ClientSession) -> None:
        self.target, self.http = target, http

    def voice_url(self, carrier: str) -> str:
        return f"{self.target.public_url}/{carrier}/voice"

    async def post(self, url: str, body: bytes, headers: Mapping[str, str]) -> str:
        async with self.http.post(self.target.local(url), data=body, headers=headers) as response:
            if response.status == 403:
                raise CallFailed("the bridge refused the signature; use the config that it runs")
            response.raise_for_status()
            return await response.text()

    async def open(self, url: str, headers: Mapping[str, str] | None = None) -> None:
        try:
            self.socket = await self.http.ws_connect(self.target.local(url), headers=headers)
        except aiohttp.WSServerHandshakeError as error:
            if error.status == 401:
                raise CallFailed("the bridge refused the login; use the config it runs") from None
            if error.status == 503:
                raise CallFailed(TURNED_AWAY) from None
            raise

    def login(self) -> dict[str, str]:
        username, password = self.target.settings.username, self.target.settings.password
        return {"Authorization": aiohttp.encode_basic_auth(username, password.get_secret_value())}

    async def listen(
        self, earpiece: Earpiece, on_command: Callable[[dict[str, Any]], Awaitable[None]]
    ) -> None:
        async for message in self.socket:
            if message.type is aiohttp.WSMsgType.BINARY:
                earpiece.play(message.data)
            elif message.type is aiohttp.WSMsgType.TEXT:
                await on_command(message.json())


class BinaryLink(Link):
    """Audio in binary messages, and the carrier's own JSON for the rest."""

    def __init__(self, target: Target, http: aiohttp.ClientSession, earpiece: Earpiece) -> None:
        super().__init__(target, http, earpiece)
        self.client = CarrierClient(target, http)

    @abstractmethod
    async def on_command(self, command: dict[str, Any]) -> None: ...

    async def listen(self) -> None:
        await self.client.listen(self.earpiece, self.on_command)

    async def send_audio(self, frame: bytes) -> None:
        await self.client.socket.send_bytes(frame)

    async def hang_up(self) -> None:
        await self.client.socket.close()


class JsonLink(Link):
    """Twilio's events, which other carriers vary."""

    sends_stop = False  # before it closes the socket

    def __init__(self, target: Target, http: aiohttp.ClientSession, earpiece: Earpiece) -> None:
        super().__init__(target, http, earpiece)
        self.client = CarrierClient(target, http)

    async def listen(self) -> None:
        await self.client.listen(self.earpiece, self.on_command)

    async def hang_up(self) -> None:
        if self.sends_stop:
            await self.send("stop", {})
        await self.client.socket.close()

    async def start(self, address: dict[str, str], start: dict[str, Any]) -> None:
        self._address, self._chunks = address, itertools.count(1)
        await self.send("start", start)

    async def send(self, event: str, body: dict[str, Any]) -> None:
        await self.client.socket.send_json({"event": event, **self._address, event: body})

    async def on_command(self, command: dict[str, Any]) -> None:
        match command:
            case {"event": "media" | "playAudio", "media": {"payload": payload}}:
                self.earpiece.play(base64.b64decode(payload))
            case {"event": "mark", "mark": {"name": name}}:
                self.earpiece.mark(name)
            case {"event": "clear"}:
                for name in self.earpiece.flush():
                    await self.send_mark(name)

    async def send_audio(self, frame: bytes) -> None:
        chunk = next(self._chunks)
        media = {"track": "inbound", "chunk": str(chunk), "timestamp": str(chunk * 20)}
        await self.send("media", media | {"payload": base64.b64encode(frame).decode()})

    async def send_mark(self, name: str) -> None:
        await self.send("mark", {"name": name})

    async def send_key(self, key: str) -> None:
        await self.send("dtmf", {"digit": key})


def stream_element(document: str) -> ElementTree.Element:
    stream = ElementTree.fromstring(document).find(".//Stream")
    if stream is None:
        raise CallFailed(TURNED_AWAY)
    return stream
