"""The requests that we send within one call or one registration (RFC 3261, 12)."""

import asyncio
import copy
import re
from typing import Self

from aiosipua import SipDigestAuth, SipRequest, build_credentials, parse_auth, stringify_auth

from bridge.sip.message import (
    CAPABILITIES,
    Headers,
    Message,
    Peer,
    build_request,
    host_of,
    split_address,
    uri_for,
)
from bridge.sip.transactions import ClientTransaction, ServerTransaction, Transactions, new_tag

# Each value is valid both as an `EndReason` and as a `TransferOutcome`.
UNANSWERED_STATUSES = dict.fromkeys((408, 480, 487), "no_answer") | dict.fromkeys(
    (486, 600, 603), "busy"
)

_BRANCH = "z9hG4bK"
_MAX_CHALLENGES = 2  # a proxy's and a server's, or one stale nonce
_MAX_FORKS = 8
_CHALLENGES = {
    401: ("www-authenticate", "Authorization"),
    407: ("proxy-authenticate", "Proxy-Authorization"),
}


class Dialog:
    """Holds a dialog's identity and route, and sends its requests, answering digest challenges.

    Requests go to the address that the peer's come from, whatever its headers name. That works
    through NAT, and no header can send the bridge to a third party.
    """

    def __init__(
        self,
        transactions: Transactions,
        peer: Peer,
        local_uri: str,
        remote_uri: str,
        login: SipDigestAuth | None,
    ) -> None:
        self._transactions, self._network, self._login = transactions, transactions.network, login
        self.peer = self.listener = peer  # they differ when the peer opened a TCP connection
        self.hosts = {peer.host}  # from which the peer's requests may come
        self.next_hop_is_name = False  # which may stand for any machine of a cluster
        self.call_id, self.local_tag, self.remote_tag = new_tag(), new_tag(), ""
        self._local, self._remote = f"<{local_uri}>;tag={self.local_tag}", f"<{remote_uri}>"
        self.target, self.contact_user = remote_uri, "callbridge"
        self._routes: list[str] = []
        self.cseq = 0
        self.unacknowledged: ServerTransaction | None = None  # an INVITE that we have accepted
        self._invite: ClientTransaction | None = None
        self._invite_cancelled = self.confirmed = False
        self._forks: set[str] = set()

    @classmethod
    def answering(
        cls, transactions: Transactions, invite: ServerTransaction, login: SipDigestAuth | None
    ) -> Self:
        request, peer = invite.request, invite.request.peer
        dialog = cls(transactions, peer, "", f"sip:{peer.uri_host}", login)
        dialog.call_id, dialog.local_tag = request.call_id, invite.tag
        dialog._local = f"{request.header('to')};tag={invite.tag}"
        dialog._confirm(request, "from", request.from_tag, request.values("record-route"))
        if peer.transport == "tcp":
            dialog.listener = peer.listening_at(request.via)
        return dialog

    @property
    def contact_uri(self) -> str:
        transport = ";transport=tcp" if self.peer.transport == "tcp" else ""
        return uri_for(self.contact_user, self._network.name_for(self.peer)) + transport

    @property
    def contact_headers(self) -> Headers:
        return [("Contact", f"<{self.contact_uri}>"), *CAPABILITIES]

    @property
    def is_proceeding(self) -> bool:
        """Whether our INVITE has had a provisional response."""
        return self._invite is not None and self._invite.proceeding

    @property
    def early_answer(self) -> str:
        """The SDP that came while it rang. Some peers leave it out of their 200."""
        return self._invite.early_sdp if self._invite else ""

    def retarget(self, message: Message) -> None:
        self.target = split_address(message.header("contact"))[0] or self.target
        next_hop = host_of(split_address(self._routes[0])[0] if self._routes else self.target)[0]
        self.hosts = {self.listener.host, self.peer.host, next_hop}
        self.next_hop_is_name = bool(re.fullmatch(r"[\w.-]*[a-z]\.?", next_hop))

    async def send_request(
        self, method: str, headers: Headers = (), sdp: bytes = b""
    ) -> Message | None:
        """The final response, after any digest challenge. None if the peer cannot be reached."""
        headers, credentials = list(headers), dict[str, str]()
        for _ in range(1 + _MAX_CHALLENGES):
            if not self._network.reaches(self.peer):
                self.peer = self.listener
            if not await self._network.connect(self.peer):
                return None
            if method == "INVITE" and self._invite_cancelled:
                return None
            outgoing = self._send(method, [*headers, *credentials.items()], sdp)
            if method == "INVITE":
                self._invite = outgoing
                outgoing.on_accepted = lambda ok: self._acknowledge(ok, credentials.items())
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

    def _send(self, method: str, headers: Headers = (), sdp: bytes = b"") -> ClientTransaction:
        self.cseq += 1
        request = self._request(method, self.cseq, _BRANCH + new_tag(), headers, sdp)
        return ClientTransaction(self._transactions, request, self.peer)

    def _request(
        self, method: str, cseq: int, branch: str, headers: Headers, sdp: bytes = b""
    ) -> SipRequest:
        sent_by = f"{self.peer.transport.upper()} {self._network.name_for(self.peer)}"
        identity = [
            ("Via", f"SIP/2.0/{sent_by};branch={branch};rport"),
            *(("Route", route) for route in self._routes),
            ("From", self._local),
            ("To", self._remote),
            ("Call-ID", self.call_id),
            ("CSeq", f"{cseq} {method}"),
        ]
        return build_request(method, self.target, [*identity, *headers], sdp)

    def _confirm(self, message: Message, party: str, tag: str, routes: list[str]) -> None:
        self._remote, self.remote_tag, self._routes = message.header(party), tag, routes
        self.confirmed = True
        self.retarget(message)

    def _acknowledge(self, ok: Message, credentials: Headers) -> None:
        """A proxy may ring several phones. Any that answers after the first is hung up on."""
        is_fork = self.confirmed and ok.to_tag != self.remote_tag
        dialog = copy.copy(self) if is_fork else self
        if is_fork or not self.confirmed:
            dialog._confirm(ok, "to", ok.to_tag, ok.values("record-route")[::-1])
        else:
            self.retarget(ok)
        ack = dialog._request("ACK", ok.cseq, _BRANCH + new_tag(), credentials)
        self._network.send(bytes(ack), self.peer)
        if is_fork and ok.to_tag not in self._forks and len(self._forks) < _MAX_FORKS:
            self._forks.add(ok.to_tag)
            dialog._send("BYE")

    def _answer_challenge(self, response: Message) -> dict[str, str]:
        if self._login and response.status in _CHALLENGES:
            asked_in, answered_in = _CHALLENGES[response.status]
            for challenge in map(parse_auth, response.values(asked_in)):
                if answer := build_credentials(
                    self._login, challenge, response.method, self.target
                ):
                    return {answered_in: stringify_auth(answer)}
        return {}


def ends_dialog(response: Message | None) -> bool:
    """Whether this outcome of a request means that the dialog is gone (RFC 3261, 12.2.1.2)."""
    return response is None or response.status in (408, 481)


def describe_response(response: Message | None) -> str:
    """For a log: the status alone, since a reason phrase may hold a number."""
    return f"the peer answered {response.status}" if response else "the peer did not answer"
