"""The console's phone: a line like any other, on one WebSocket. docs/api.md has its messages."""

import uuid
from typing import Any, Literal

import msgspec
from aiohttp import web

from bridge.audio.formats import MULAW
from bridge.carriers.base.peers import Peers
from bridge.carriers.base.socket_line import SocketLine
from bridge.legs.call import Call, Refused
from bridge.legs.facts import CallFacts
from bridge.legs.line import ControlError, LineTraits, Transfer, TransferOutcome
from bridge.server.answers import refused_socket
from bridge.switchboard import Switchboard
from bridge.wire.upgrade import is_upgrade

CARRIER = "browser"


class _Message(msgspec.Struct):
    type: Literal["mark", "key", "ping"]
    name: str


class BrowserLine(SocketLine):
    def on_open(self) -> None:
        self._tell(type="call", id=self.call.facts.id)
        self.start(LineTraits(MULAW, MULAW))

    def on_binary(self, message: bytes) -> None:
        self.on_audio(message)

    def on_event(self, event: dict[str, Any]) -> None:
        message = msgspec.convert(event, _Message)
        match message.type:
            case "mark":
                self.on_mark(message.name)
            case "key":
                self.on_digit(message.name)
            case "ping":  # a page cannot send the protocol's own, and an idle line is silent
                self._tell(type="pong", name=message.name)

    def play(self, audio: bytes) -> None:
        self.socket.send_binary(audio)

    def mark(self, name: str) -> None:
        self._tell(type="mark", name=name)

    def flush(self) -> None:
        self._tell(type="flush")

    def close(self) -> None:
        if reason := self.call.end_reason:
            self._tell(type="ended", reason=reason)
        super().close()

    def _tell(self, **message: str) -> None:
        self.socket.send_text(msgspec.json.encode(message))


class _NoPhoneLeg:
    async def hang_up(self, call: Call) -> None:
        """Closing the socket has done it."""

    async def transfer(self, call: Call, transfer: Transfer) -> TransferOutcome:
        raise ControlError("a call from the browser cannot be transferred")

    async def dial(self, call: Call, ring_s: float, detect_machine: bool) -> None:
        raise ControlError("a browser cannot be called")


async def take_call(
    request: web.Request, switchboard: Switchboard, peers: Peers
) -> web.StreamResponse:
    if not is_upgrade(request):
        raise web.HTTPBadRequest(text="This address takes a WebSocket.")
    if (answer := await peers.place(request)) is not None:
        return answer
    name = request.query.get("agent", "")
    agent = switchboard.config.agents.get(name)
    dialled = agent.numbers[0] if agent and agent.numbers else ""
    facts = CallFacts(CARRIER, uuid.uuid4().hex, CARRIER, dialled, agent=name)
    try:
        call = await switchboard.admit(facts, _NoPhoneLeg(), MULAW)
        if not call.awaits_line:
            raise Refused(call.end_reason or "ended")
    except Refused as refusal:
        return await refused_socket(request, refusal.why)
    return await BrowserLine(call).accept(request)
