"""Takes each message to the transaction or call that it belongs to, or lets it start one."""

from collections.abc import Callable

from bridge.sip.auth import Authenticator
from bridge.sip.dialog import Dialog
from bridge.sip.leg import Leg
from bridge.sip.message import (
    CAPABILITIES,
    EXTENSIONS,
    METHODS,
    SDP,
    Headers,
    Message,
    Rejected,
    build_response,
    number_in,
    split_address,
)
from bridge.sip.network import Network
from bridge.sip.settings import SipSettings
from bridge.sip.transactions import ServerTransaction, Transactions, new_tag

_REGISTERED_S = 3600


class Dispatcher:
    """Owns the transactions and legs, and routes each message to one of them.

    No state is kept for a request until it has been authenticated or matched to a dialog.
    """

    def __init__(
        self,
        network: Network,
        settings: Callable[[], SipSettings],
        takes_calls: Callable[[], bool],
        on_invite: Callable[[ServerTransaction], None],
    ) -> None:
        self._network, self._settings, self._takes_calls = network, settings, takes_calls
        self._on_invite, self._authenticator = on_invite, Authenticator()
        self.transactions = Transactions(network)
        self.legs: dict[str, Leg] = {}  # by our own tag, which no peer chooses
        self._legs_by_call_id: dict[str, list[Leg]] = {}

    def add(self, leg: Leg) -> None:
        self.legs[leg.dialog.local_tag] = leg
        self._legs_by_call_id.setdefault(leg.dialog.call_id, []).append(leg)

    def remove(self, leg: Leg) -> None:
        if self.legs.pop(leg.dialog.local_tag, None):
            same_call_id = self._legs_by_call_id[leg.dialog.call_id]
            same_call_id.remove(leg)
            if not same_call_id:
                del self._legs_by_call_id[leg.dialog.call_id]

    def receive(self, message: Message, *, is_admitted: bool = False) -> None:
        """`is_admitted` says that the supervisor has authenticated it."""
        if message.status:
            self.transactions.on_response(message)
        elif message.method == "ACK":
            self._on_ack(message)
        else:
            try:
                self._on_request(message, is_admitted)
            except Rejected as rejection:
                self._reply(message, rejection.status, rejection.headers)

    def _reply(self, request: Message, status: int, headers: Headers = ()) -> None:
        """Answer once and keep no state, so an unknown sender costs no memory and no repeats."""
        self._network.send(build_response(request, status, new_tag(), headers), request.peer)

    def _leg_of(self, request: Message) -> Leg | None:
        leg = self.legs.get(request.to_tag)
        return leg if leg and self._is_from_peer_of(leg.dialog, request) else None

    def _is_from_peer_of(self, dialog: Dialog, request: Message) -> bool:
        is_early = request.to_tag and not dialog.confirmed  # several phones may be ringing
        if request.call_id != dialog.call_id or not (
            is_early or request.from_tag == dialog.remote_tag
        ):
            return False
        if dialog.peer.is_secure and not request.peer.is_secure:
            return False  # our answer might carry keys
        host, allows = request.peer.host, self._settings().allows
        return host in dialog.hosts or (dialog.next_hop_is_name and allows(host))

    def _on_ack(self, ack: Message) -> None:
        find = self.transactions.find
        invite = find(ack, "INVITE") or find(ack, "INVITE", to_tag="")
        if invite and invite.tag == ack.to_tag and invite.status >= 300:
            invite.acknowledge()
        elif leg := self._leg_of(ack):
            leg.on_ack(ack)

    def _on_request(self, request: Message, is_admitted: bool) -> None:
        earlier = self.transactions.find(request)
        if earlier and earlier.request.via.branch == request.via.branch:
            earlier.send()
        elif earlier and earlier.status < 300:
            raise Rejected(482)  # it came by two paths (RFC 3261, 8.2.2.2)
        elif request.method == "CANCEL":
            self._on_cancel(request)
        elif request.to_tag:
            if (leg := self._leg_of(request)) is None:
                self._network.skipped["no_such_call"] += 1
                raise Rejected(481)
            self._serve(request, leg.on_request)
        else:
            if not is_admitted:
                self._authenticate(request)
            self._on_new_request(request)

    def _on_cancel(self, cancel: Message) -> None:
        invite = self.transactions.find(cancel, "INVITE")
        if invite is None or invite.request.via.branch != cancel.via.branch:
            raise Rejected(481)
        self._network.send(build_response(cancel, 200, invite.tag), cancel.peer)
        invite.respond(487)

    def _authenticate(self, request: Message) -> None:
        try:
            if self._settings().tls_only and not request.peer.is_secure:
                raise Rejected(403, "only TLS is accepted")
            self._authenticator.check(request, self._settings())
        except Rejected as rejection:
            if rejection.status == 403:
                self._network.skipped["forbidden"] += 1
            raise
        self._network.mark_authenticated(request.peer)

    def _on_new_request(self, request: Message) -> None:
        if request.method == "OPTIONS":  # trunks probe with it, to choose where calls go
            status = 200 if self._takes_calls() else 503
            self._reply(request, status, [*CAPABILITIES, ("Accept", SDP)])
        elif request.method == "REGISTER":
            self._serve(request, _accept_register)
        elif request.method == "INVITE":
            same_call_id = self._legs_by_call_id.get(request.call_id, ())
            if any(self._is_from_peer_of(leg.dialog, request) for leg in same_call_id):
                raise Rejected(482)  # a repeat of a live call's INVITE, after its transaction
            self._serve(request, self._on_invite)
        else:
            raise Rejected(481) if request.method in METHODS else Rejected(405, "", CAPABILITIES)

    def _serve(self, request: Message, handle: Callable[[ServerTransaction], None]) -> None:
        incoming = self.transactions.open(request)
        self._network.mark_authenticated(request.peer)
        try:
            _check_supported(request)
            handle(incoming)
        except Rejected as rejection:
            incoming.reject(rejection)
        except Exception:
            incoming.respond(500)
            raise


def _check_supported(request: Message) -> None:
    if request.method not in METHODS:
        raise Rejected(405, headers=CAPABILITIES)
    schemes = ("sip", "sips", "tel") if request.peer.is_secure else ("sip", "tel")
    if request.uri.lower().partition(":")[0] not in schemes:
        raise Rejected(416)
    if unknown := [each for each in request.values("require") if each not in (*EXTENSIONS, "")]:
        raise Rejected(420, headers=[("Unsupported", ", ".join(unknown))])
    if request.method in ("INVITE", "UPDATE") and request.raw.body.strip() and not request.sdp:
        raise Rejected(415, headers=[("Accept", SDP)])


def _accept_register(register: ServerTransaction) -> None:
    """Many phones will not dial until they have registered. We keep no bindings."""
    request = register.request
    uri, params = split_address(request.header("contact"))
    asked_s = number_in(params.get("expires") or request.header("expires"))
    expires_s = _REGISTERED_S if asked_s is None else min(asked_s, _REGISTERED_S)
    register.respond(
        200, [("Contact", f"<{uri}>;expires={expires_s}")] if uri and expires_s else []
    )
