"""The requests that we send within one call or one registration (RFC 3261, 12)."""

import asyncio
import contextlib
import copy
import itertools
import re
from collections.abc import Callable
from typing import Self

import msgspec
from aiosipua import SipDigestAuth, SipRequest, build_credentials, parse_auth, stringify_auth

from bridge.legs.schedule import timeout
from bridge.sip.locator import locate
from bridge.sip.message import (
    CAPABILITIES,
    Headers,
    Message,
    Peer,
    build_request,
    host_of,
    number_in,
    split_address,
    transport_of,
    uri_for,
)
from bridge.sip.settings import DEFAULT_PORTS
from bridge.sip.transactions import ClientTransaction, ServerTransaction, Transactions, new_tag

_BRANCH = "z9hG4bK"
_MAX_CHALLENGES = 2  # a proxy's and a server's, or one stale nonce
_MAX_FORKS = 8
_METHODS_WITH_CONTACT = ("INVITE", "UPDATE", "REFER", "REGISTER")
_NEXT_HOP_DEADLINE_S = 2
_CHALLENGES = {
    401: ("www-authenticate", "Authorization"),
    407: ("proxy-authenticate", "Proxy-Authorization"),
}


class DialogState(msgspec.Struct, array_like=True):
    """What another process needs to end a dialog."""

    call_id: str
    local_tag: str
    local: str
    remote: str
    target: str
    routes: list[str]
    cseq: int
    peer: Peer
    listener: Peer
    hop_uri: str
    hop: Peer | None
    is_hop_found: bool
    has_login: bool
    ringing: tuple[bytes, Peer] | None  # our first INVITE, until it is accepted
    confirmed: bool


class Dialog:
    """Holds a dialog's identity and route, and sends its requests, answering digest challenges.

    Requests go to the next hop that Route or Contact names, if `trusts` passes its address. Else
    they go to where the peer was heard from. That works through NAT, and no header can send the
    bridge to a third party.
    """

    def __init__(
        self,
        transactions: Transactions,
        peer: Peer,
        local_uri: str,
        remote_uri: str,
        login: SipDigestAuth | None,
        trusts: Callable[[str], bool] = lambda host: False,
    ) -> None:
        self._transactions, self._network, self._login = transactions, transactions.network, login
        self.peer = self.listener = peer  # they differ when the peer opened a TCP connection
        self.hosts = {peer.host}  # from which the peer's requests may come
        self.next_hop_is_name = False  # then any machine of a cluster may send requests
        self.call_id, self.local_tag, self.remote_tag = new_tag(), new_tag(), ""
        self._local, self._remote = f"<{local_uri}>;tag={self.local_tag}", f"<{remote_uri}>"
        self.target, self.contact_user = remote_uri, "callbridge"
        self._routes: list[str] = []
        self._trusts, self._contact_scheme = trusts, remote_uri.partition(":")[0].lower()
        self._hop_uri = ""
        self._hop: Peer | None = None  # None if requests go to the peer itself
        self._is_hop_found = True
        self._finding_hop = asyncio.Lock()  # it also keeps a BYE from overtaking the ACK
        self.cseq, self._cseqs = 0, itertools.count(1)
        self.allowed: list[str] = []  # the peer's methods
        self.supported: list[str] = []  # the peer's extensions
        self.early_answers: dict[str, str] = {}  # by tag. Some peers leave it out of their 200
        self.rseqs: dict[str, int] = {}  # by tag, of the last reliable provisional response
        self.unacknowledged: ServerTransaction | None = None  # an INVITE that we have accepted
        self._invite: ClientTransaction | None = None
        self._invite_cancelled = self.confirmed = False
        self._forks: set[str] = set()
        self.on_change: Callable[[DialogState], None] | None = None

    @classmethod
    def answering(
        cls,
        transactions: Transactions,
        invite: ServerTransaction,
        login: SipDigestAuth | None,
        trusts: Callable[[str], bool],
    ) -> Self:
        request, peer = invite.request, invite.request.peer
        scheme = "sips" if request.uri.lower().startswith("sips:") else "sip"
        dialog = cls(transactions, peer, "", f"{scheme}:{peer.uri_host}", login, trusts)
        dialog.call_id, dialog.local_tag = request.call_id, invite.tag
        dialog._local = f"{request.header('to')};tag={invite.tag}"
        dialog._confirm(request)
        if peer.transport != "udp":
            dialog.listener = peer.listening_at(request.via)
        return dialog

    @classmethod
    async def end_orphan(
        cls,
        transactions: Transactions,
        state: DialogState,
        login: SipDigestAuth | None,
        trusts: Callable[[str], bool],
    ) -> None:
        """Cancel or hang up the dialog of a process that has died."""
        login = login if state.has_login else None
        dialog = cls(transactions, state.peer, "", state.target, login, trusts)
        dialog.call_id, dialog.listener = state.call_id, state.listener
        dialog._local, dialog._remote, dialog._routes = state.local, state.remote, state.routes
        dialog._hop_uri, dialog._hop = state.hop_uri, state.hop
        dialog._is_hop_found, dialog._cseqs = state.is_hop_found, itertools.count(state.cseq + 1)
        if state.ringing:
            # The peer takes it for a repeat, and gives its last response again.
            invite = ClientTransaction(transactions, *state.ringing)
            invite.on_accepted = lambda ok: dialog._acknowledge(ok, ())
            invite.cancel()
            await asyncio.shield(invite.final)
        if state.confirmed or dialog.confirmed:
            await dialog.send_request("BYE")

    @property
    def state(self) -> DialogState:
        invite = None if self.confirmed else self._invite
        return DialogState(
            call_id=self.call_id,
            local_tag=self.local_tag,
            local=self._local,
            remote=self._remote,
            target=self.target,
            routes=self._routes,
            cseq=self.cseq,
            peer=self.peer,
            listener=self.listener,
            hop_uri=self._hop_uri,
            hop=self._hop,
            is_hop_found=self._is_hop_found,
            has_login=self._login is not None,
            ringing=(invite.data, invite.peer) if invite else None,
            confirmed=self.confirmed,
        )

    @property
    def contact_uri(self) -> str:
        uri = uri_for(self.contact_user, self._network.name_for(self.peer))
        if self._contact_scheme == "sips":
            return uri.replace("sip", "sips", 1)
        return uri if self.peer.transport == "udp" else f"{uri};transport={self.peer.transport}"

    @property
    def contact_headers(self) -> Headers:
        return [("Contact", f"<{self.contact_uri}>"), *CAPABILITIES]

    @property
    def is_proceeding(self) -> bool:
        """Whether our INVITE has had a provisional response."""
        return self._invite is not None and self._invite.proceeding

    def retarget(self, message: Message) -> None:
        self.target = split_address(message.header("contact"))[0] or self.target
        uri = split_address(self._routes[0])[0] if self._routes else self.target
        next_hop = host_of(uri)[0]
        self.next_hop_is_name = bool(re.fullmatch(r"[\w.-]*[a-z]\.?", next_hop))
        if uri != self._hop_uri:
            self._hop_uri, self._hop = uri, None
            self._is_hop_found = _names_sender(uri, message) or not self._trusts(self.peer.host)
        self.hosts = {self.listener.host, self.peer.host, next_hop, (self._hop or self.peer).host}
        self._report_change()

    def heard_from(self, peer: Peer) -> None:
        if peer != self.peer:
            self.peer = peer
            self._report_change()

    async def send_request(
        self, method: str, headers: Headers = (), sdp: bytes = b""
    ) -> Message | None:
        """The final response, after any digest challenge. None if the peer cannot be reached."""
        headers, credentials = list(headers), dict[str, str]()
        for _ in range(1 + _MAX_CHALLENGES):
            if (peer := await self._connect()) is None:
                return None
            if method == "INVITE" and self._invite_cancelled:
                return None
            contact = self.contact_headers if method in _METHODS_WITH_CONTACT else ()
            outgoing = self._send(peer, method, [*contact, *headers, *credentials.items()], sdp)
            if method == "INVITE":
                self._invite = outgoing
                outgoing.on_accepted = lambda ok: self._acknowledge(ok, credentials.items())
                outgoing.on_provisional = self._on_provisional
                self.rseqs.clear()
            self._report_change()
            response = await asyncio.shield(outgoing.final)
            if response is None or not (answer := self._answer_challenge(response)):
                break
            credentials.update(answer)
        return response

    def cancel_invite(self) -> None:
        """Cancel our INVITE, and send no other."""
        self._invite_cancelled = True
        if self._invite:
            self._invite.cancel()

    def _report_change(self) -> None:
        if self.on_change:
            self.on_change(self.state)

    async def _connect(self) -> Peer | None:
        """Where the next request goes, or None if that cannot be reached."""
        async with self._finding_hop:
            if not self._is_hop_found:
                self._hop, self._is_hop_found = await self._find_hop(), True
            if self._hop and await self._network.connect(self._hop):
                self.hosts.add(self._hop.host)
                return self._hop
            self._hop = None
            if not await self._network.reaches(self.peer):
                self.peer = self.listener
            return self.peer if await self._network.connect(self.peer) else None

    async def _find_hop(self) -> Peer | None:
        peer, (host, port), found = self.peer, host_of(self._hop_uri), list[Peer]()
        transport = "tls" if peer.is_secure else transport_of(self._hop_uri)
        with contextlib.suppress(OSError):
            async with timeout(_NEXT_HOP_DEADLINE_S):
                found = await locate(self._network.host, host, port, transport)
        # Over TLS the connection is kept, as a certificate seldom covers what these headers name.
        is_peers_port = peer.is_secure or port in (None, self.listener.port)
        if is_peers_port and any(hop.host == peer.host for hop in found):
            return None
        return next((hop for hop in found if self._trusts(hop.host)), None)

    def _send(self, peer: Peer, method: str, headers: Headers, sdp: bytes) -> ClientTransaction:
        self.cseq = next(self._cseqs)
        request = self._request(peer, method, self.cseq, headers, sdp)
        return ClientTransaction(self._transactions, request, peer)

    def _request(
        self, peer: Peer, method: str, cseq: int, headers: Headers, sdp: bytes = b""
    ) -> SipRequest:
        sent_by = f"{peer.transport.upper()} {self._network.name_for(peer)}"
        identity = [
            ("Via", f"SIP/2.0/{sent_by};branch={_BRANCH}{new_tag()};rport"),
            *(("Route", route) for route in self._routes),
            ("From", self._local),
            ("To", self._remote),
            ("Call-ID", self.call_id),
            ("CSeq", f"{cseq} {method}"),
        ]
        return build_request(method, self.target, [*identity, *headers], sdp)

    def _confirm(self, message: Message) -> None:
        """Take the peer's half of the dialog from its INVITE, or from its response to ours."""
        self._routes = message.values("record-route")
        if message.status:
            self._remote, self.remote_tag = message.header("to"), message.to_tag
            self._routes = self._routes[::-1]
        else:
            self._remote, self.remote_tag = message.header("from"), message.from_tag
        self.allowed, self.supported = message.values("allow"), message.values("supported")
        self.confirmed = True
        self.retarget(message)

    def _forked_by(self, response: Message) -> Self:
        fork = copy.copy(self)
        fork.on_change = None
        fork._confirm(response)
        return fork

    def _on_provisional(self, response: Message) -> None:
        """A reliable one gets a PRACK, once and in order (RFC 3262)."""
        tag, rseq = response.to_tag, number_in(response.header("rseq"))
        if response.sdp and len(self.early_answers) < _MAX_FORKS:
            self.early_answers[tag] = response.sdp
        if not (tag and rseq and "100rel" in response.values("require")):
            return
        is_new_fork = tag not in self.rseqs and len(self.rseqs) < _MAX_FORKS
        if is_new_fork or self.rseqs.get(tag) == rseq - 1:
            self.rseqs[tag] = rseq
            dialog = self if self.confirmed else self._forked_by(response)
            rack = [("RAck", f"{rseq} {response.cseq} INVITE")]
            self._network.schedule.spawn(dialog.send_request("PRACK", rack))

    def _acknowledge(self, ok: Message, credentials: Headers) -> None:
        """A proxy may ring several phones. Any that answers after the first is hung up on."""
        is_fork = self.confirmed and ok.to_tag != self.remote_tag
        dialog = self._forked_by(ok) if is_fork else self
        if not self.confirmed:
            self._confirm(ok)
        elif not is_fork:
            self.retarget(ok)
        self._network.schedule.spawn(dialog._send_ack(ok.cseq, credentials))
        if is_fork and ok.to_tag not in self._forks and len(self._forks) < _MAX_FORKS:
            self._forks.add(ok.to_tag)
            self._network.schedule.spawn(dialog.send_request("BYE"))

    async def _send_ack(self, cseq: int, credentials: Headers) -> None:
        if peer := await self._connect():
            self._network.send(bytes(self._request(peer, "ACK", cseq, credentials)), peer)

    def _answer_challenge(self, response: Message) -> dict[str, str]:
        if self._login and response.status in _CHALLENGES:
            asked_in, answered_in = _CHALLENGES[response.status]
            for challenge in map(parse_auth, response.values(asked_in)):
                if answer := build_credentials(
                    self._login, challenge, response.method, self.target
                ):
                    return {answered_in: stringify_auth(answer)}
        return {}


def _names_sender(uri: str, message: Message) -> bool:
    """Whether a request's next hop is just its sender, who may know itself by another address."""
    if message.status:
        return False
    (host, port), via, usual_port = host_of(uri), message.via, DEFAULT_PORTS[message.peer.transport]
    if host == message.peer.host and len(message.values("via")) == 1:
        return True
    return (host, port or usual_port) == (via.host.strip("[]").lower(), via.port or usual_port)
