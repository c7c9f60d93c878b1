"""Makes an exchange of messages reliable: repeats ours, and absorbs the peer's (RFC 3261, 17)."""

import asyncio
import math
import secrets
from collections.abc import Callable
from typing import cast

from aiosipua import SipMessage, SipRequest

from bridge.legs.schedule import Timer
from bridge.sip.message import Headers, Message, Peer, Rejected, build_request, build_response
from bridge.sip.network import Network

T1_S = 0.5  # the assumed round trip; every timer here is a multiple of it
MAX_OPEN_REQUESTS = 10_000
_T2 = 8  # the longest gap between two repeats, in units of T1
_LIFETIME = 64  # of a transaction, in units of T1

_RequestKey = tuple[str, str, str, str, int, str]


def new_tag() -> str:
    """Too long to guess: knowing it is what makes a peer part of a dialog."""
    return secrets.token_hex(12)


class _Timers:
    """Repeats a message at doubling intervals, and bounds the life of its transaction."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._repeat: asyncio.TimerHandle | None = None
        self._expiry: Timer | None = None

    def repeat(self, send: Callable[[], None], longest: float = _T2, interval: float = 1) -> None:
        def again() -> None:
            send()
            self.repeat(send, longest, min(2 * interval, longest))

        self._repeat = self._loop.call_later(interval * T1_S, again)

    def expire(self, then: Callable[[], None]) -> None:
        self._expiry = Timer(self._loop, then)
        self._expiry.start(_LIFETIME * T1_S)

    def stop_repeating(self) -> None:
        if self._repeat:
            self._repeat.cancel()

    def stop(self) -> None:
        self.stop_repeating()
        if self._expiry:
            self._expiry.dispose()


class ServerTransaction:
    """A peer's request, and our answer to it."""

    def __init__(self, network: Network, request: Message, forget: Callable[[], None]) -> None:
        self.request, self.tag = request, request.to_tag or new_tag()
        self.status = 0
        self.on_unacknowledged: Callable[[], None] | None = None
        self.on_answered: Callable[[int], None] | None = None
        self.timers = _Timers(network.loop)
        self._network, self._forget, self._answer = network, forget, b""

    @property
    def answered(self) -> bool:
        return self.status >= 200

    def respond(self, status: int, headers: Headers = (), sdp: bytes = b"") -> None:
        """Only the first final answer counts."""
        if self.answered:
            return
        self._answer = build_response(self.request, status, self.tag, headers, sdp)
        self.status = status
        self.send()
        if self.answered:
            self.settle(status)
            # A 200 goes end to end, and a hop further on may be UDP even if this one is not.
            lossy = status == 200 or self.request.peer.transport == "udp"
            if self.request.method == "INVITE" and lossy:
                self.timers.repeat(self.send)

    def settle(self, status: int) -> None:
        """It has had this final answer, from this process or another."""
        self.status = status
        self.timers.stop()
        self.timers.expire(self._expire)
        if self.on_answered:
            self.on_answered(status)

    def reject(self, rejection: Rejected) -> None:
        self.respond(rejection.status, rejection.headers)

    def send(self) -> None:
        if self._answer:
            self._network.send(self._answer, self.request.peer)

    def acknowledge(self) -> None:
        self.timers.stop_repeating()
        self.on_unacknowledged = None

    def _expire(self) -> None:
        self.timers.stop()
        self._forget()
        if self.on_unacknowledged:
            self.on_unacknowledged()


class ClientTransaction:
    """A request of ours. `final` gets its final response, or None if none came in time."""

    def __init__(self, table: Transactions, request: SipRequest | bytes, peer: Peer) -> None:
        self.data = data = bytes(request)
        if isinstance(request, bytes):  # as another process has sent it
            request = cast(SipRequest, SipMessage.parse(request))
        self._table, self._request, self.peer = table, request, peer
        self._key = (request.via[0].branch, request.method)
        self.proceeding = self._cancelled = False
        self.final: asyncio.Future[Message | None] = table.network.loop.create_future()
        self.on_accepted: Callable[[Message], None] | None = None  # each 2xx, repeated or forked
        self.on_provisional: Callable[[Message], None] | None = None
        self.timers = _Timers(table.network.loop)
        table.outgoing[self._key] = self
        table.network.send(data, peer)
        self.timers.expire(self._expire)
        if peer.transport == "udp":
            longest = math.inf if request.method == "INVITE" else _T2
            self.timers.repeat(lambda: table.network.send(data, peer), longest)

    def cancel(self) -> None:
        """Withdraw an INVITE. The CANCEL has to wait for a provisional response."""
        if not self._cancelled and not self.final.done():
            self._cancelled = True
            self._send_cancel()

    def on_response(self, response: Message) -> None:
        if response.method != "INVITE":
            if response.status >= 200:
                self._expire(response)
        elif response.status >= 200:
            if not self.final.done():
                self.final.set_result(response)
                self.timers.stop()
                self.timers.expire(self._expire)
            if not response.accepted:
                ack = self._request_in_transaction("ACK", response.header("to"))
                self._table.network.send(bytes(ack), self.peer)
            elif self.on_accepted:
                self.on_accepted(response)
        elif not self.final.done():
            if self.on_provisional:
                self.on_provisional(response)
            if not self.proceeding:
                self.proceeding = True
                self.timers.stop()  # ringing has no deadline here; the call cancels it
                self._send_cancel()

    def _send_cancel(self) -> None:
        if self._cancelled and self.proceeding:
            cancel = self._request_in_transaction("CANCEL", self._request.get_header("to") or "")
            ClientTransaction(self._table, cancel, self.peer)
            self.timers.expire(self._expire)

    def _request_in_transaction(self, method: str, to: str) -> SipRequest:
        invite = self._request
        names = ("Via", "Route", "From", "Call-ID")
        copied = [(name, value) for name in names for value in invite.get_header_values(name)]
        cseq = (invite.get_header("cseq") or "").replace("INVITE", method)
        return build_request(method, invite.uri, [*copied, ("To", to), ("CSeq", cseq)])

    def _expire(self, response: Message | None = None) -> None:
        self.timers.stop()
        del self._table.outgoing[self._key]
        # They refer to the dialog, which refers to us.
        self.on_accepted = self.on_provisional = None
        if not self.final.done():
            self.final.set_result(response)


class Transactions:
    """The open transactions of both sides, by what identifies their messages."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self.incoming: dict[_RequestKey, ServerTransaction] = {}
        self.outgoing: dict[tuple[str | None, str], ClientTransaction] = {}

    def find(
        self, request: Message, method: str = "", to_tag: str | None = None
    ) -> ServerTransaction | None:
        """The earlier request from the same host that this one repeats or refers to."""
        return self.incoming.get(_key(request, method, to_tag))

    def open(self, request: Message) -> ServerTransaction:
        """Only for a peer that has been admitted, since this keeps state. Raises `Rejected`."""
        if len(self.incoming) >= MAX_OPEN_REQUESTS:
            raise Rejected(503, "too many requests")
        key = _key(request)
        if replaced := self.incoming.get(key):
            replaced.timers.stop()

        def forget() -> None:
            del self.incoming[key]

        self.incoming[key] = ServerTransaction(self.network, request, forget)
        return self.incoming[key]

    def on_response(self, response: Message) -> None:
        if outgoing := self.outgoing.get((response.via.branch, response.method)):
            outgoing.on_response(response)

    def close(self) -> None:
        for incoming in self.incoming.values():
            incoming.timers.stop()
        for outgoing in self.outgoing.values():
            outgoing.timers.stop()


def _key(request: Message, method: str = "", to_tag: str | None = None) -> _RequestKey:
    """Without the branch, so that a request that came by two paths is found too."""
    to_tag = request.to_tag if to_tag is None else to_tag
    dialog = (request.peer.host, request.call_id, request.from_tag, to_tag)
    return (*dialog, request.cseq, method or request.method)
