"""A call over SIP and RTP, both on UDP."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

from bridge.audio.formats import MULAW
from bridge.testing.link import TURNED_AWAY, CallFailed, Link
from bridge.testing.sides.sip import PCMU, RTP_HEADER, SipMessage, SipSide

_REPEAT_S, _TRIES = 0.5, 20
_SILENCE = b"\xff\x7f"  # which the bridge sends between replies
_REFUSALS = {
    403: "the bridge refused this machine; add {host} to sip.allow, or use the config that it runs",
    488: "the simulated phone needs PCMU in sip.codecs, without encryption",
}


class _Receiver(asyncio.DatagramProtocol):
    def __init__(self, on_datagram: Callable[[bytes], None], on_error: Callable[[], None]) -> None:
        self._on_datagram, self._on_error = on_datagram, on_error

    def datagram_received(self, data: bytes, addr: Any) -> None:
        self._on_datagram(data)

    def error_received(self, exc: Exception) -> None:
        self._on_error()


class SipLink(Link):
    format = MULAW

    async def connect(self) -> None:
        if self.target.settings.tls_only:
            raise CallFailed("the simulated phone does not speak TLS, and sip.tls_only is set")
        self._is_over, self._sockets = asyncio.Event(), contextlib.ExitStack()
        self._ack = b""
        try:
            await self._invite()
        except BaseException:
            self._sockets.close()
            raise

    async def listen(self) -> None:
        with self._sockets:
            await self._is_over.wait()

    async def send_audio(self, frame: bytes) -> None:
        self._send_media(self._side.audio(frame))

    async def send_mark(self, name: str) -> None:
        """It has none."""

    async def send_key(self, key: str) -> None:
        self._send_media(*self._side.key(key))

    async def hang_up(self) -> None:
        with self._sockets, contextlib.suppress(CallFailed):
            await self._ask(self._side.bye())

    async def _invite(self) -> None:
        self._there = self.target.host_of_own_port, self.target.settings.port
        self._signalling = await self._open(self._on_signal, remote_addr=self._there)
        here = self._signalling.get_extra_info("sockname")[:2]
        self._media = await self._open(self._on_media, local_addr=(here[0], 0))
        media_port = self._media.get_extra_info("sockname")[1]
        self._side = side = SipSide(self.target, here, self._there, media_port)
        answer = await self._ask(side.invite())
        if answer.status == 401:
            self._signalling.sendto(side.ack(answer))
            answer = await self._ask(side.invite(challenge=answer))
        self._ack = side.ack(answer)
        self._signalling.sendto(self._ack)
        if answer.status != 200:
            raise CallFailed(_REFUSALS.get(answer.status, TURNED_AWAY).format(host=here[0]))
        self._media_address = self._signalling.get_extra_info("peername")[0], answer.media_port

    async def _open(
        self, on_datagram: Callable[[bytes], None], **addresses: Any
    ) -> asyncio.DatagramTransport:
        receiver, loop = _Receiver(on_datagram, self._is_over.set), asyncio.get_running_loop()
        transport, _ = await loop.create_datagram_endpoint(lambda: receiver, **addresses)
        self._sockets.callback(transport.close)
        return transport

    async def _ask(self, request: bytes) -> SipMessage:
        """Repeats the request until its final response has come."""
        self._response: asyncio.Future[SipMessage] = asyncio.get_running_loop().create_future()
        for _ in range(_TRIES):
            if self._is_over.is_set():
                break
            self._signalling.sendto(request)
            if (await asyncio.wait([self._response], timeout=_REPEAT_S))[0]:
                return self._response.result()
        host, port = self._there
        raise CallFailed(f"nothing answers SIP at {host}:{port}; is `callbridge serve` running?")

    def _send_media(self, *packets: bytes) -> None:
        if not self._media.is_closing():
            for packet in packets:
                self._media.sendto(packet, self._media_address)

    def _on_signal(self, datagram: bytes) -> None:
        message = SipMessage(datagram)
        number, _, method = message.headers.get("CSeq", "").partition(" ")
        if not message.status and method != "ACK":
            self._signalling.sendto(self._side.response_to(message))
            if method == "BYE":
                self._is_over.set()
        elif message.status >= 200 and number == str(self._side.sequence):
            if not self._response.done():
                self._response.set_result(message)
            elif method == "INVITE" and self._ack:  # the first was lost
                self._signalling.sendto(self._ack)

    def _on_media(self, packet: bytes) -> None:
        audio = packet[RTP_HEADER.size :]
        if audio.strip(_SILENCE) and packet[1] & 0x7F == PCMU:
            self.earpiece.play(audio)
