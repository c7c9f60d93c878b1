"""SIP as one more carrier: takes calls, places them, and is their `CallControl`."""

import socket
from collections.abc import Sequence

import structlog
from aiohttp import web
from aiosipua import SipDigestAuth

from bridge.audio.formats import MULAW
from bridge.carriers.base.carrier import Carrier, CarrierContext
from bridge.legs.call import Call, Refused
from bridge.legs.facts import CallFacts, EndReason
from bridge.legs.line import ControlError, Transfer, TransferOutcome
from bridge.settings import plain_number
from bridge.sip.dialog import UNANSWERED_STATUSES, Dialog, describe_response
from bridge.sip.dispatch import Dispatcher
from bridge.sip.leg import Leg
from bridge.sip.media import Media
from bridge.sip.message import Message, Peer, Rejected, host_of, uri_for, user_of
from bridge.sip.ports import MediaPorts
from bridge.sip.sdp import Negotiation
from bridge.sip.session_timer import SessionTimer
from bridge.sip.settings import SIP_PORT, SipSettings
from bridge.sip.transactions import ServerTransaction
from bridge.sip.trunk import TrunkClient

# Any other refusal means no capacity. It gets 503, on which a trunk tries its next address.
_REFUSALS = {"no_agent": 404, "rejected": 603, "hook_failed": 500}

log = structlog.get_logger()


class SipEndpoint(Carrier[SipSettings]):
    """Makes a `Leg` for each call in or out, and passes the call's commands to it."""

    def __init__(self, name: str, settings: SipSettings, context: CarrierContext) -> None:
        super().__init__(name, settings, context)
        self._dispatcher = dispatcher = Dispatcher(self, self._on_invite)
        self.network, self.transactions = dispatcher.network, dispatcher.transactions
        self.legs = dispatcher.legs
        self._legs_by_call: dict[Call, Leg] = {}
        self._ports = MediaPorts()
        self._trunk = trunk = settings.trunk and TrunkClient(settings.trunk, self.transactions)
        if trunk and trunk.settings.registers:
            self.checks[f"{name}_registration"] = lambda: trunk.state

    def routes(self) -> Sequence[web.RouteDef]:
        return []

    async def start(self) -> None:
        await self.network.open(self.settings.port)
        if self._trunk:
            self._trunk.start()

    async def stop(self) -> None:
        if self._trunk:
            await self._trunk.stop()
        for leg in list(self.legs.values()):
            leg.abandon()
        self.transactions.close()
        self.network.close()

    async def hang_up(self, call: Call) -> None:
        if leg := self._legs_by_call.get(call):
            leg.hang_up()

    async def transfer(self, call: Call, transfer: Transfer) -> TransferOutcome:
        if (leg := self._legs_by_call.get(call)) is None:
            raise ControlError("the call is over")
        return await leg.transfer(transfer, self._number_host(leg.dialog))

    # Calls in.

    def _on_invite(self, invite: ServerTransaction) -> None:
        session = SessionTimer.asked_by(invite.request)
        invite.respond(100)
        self.admission.spawn(self._take_call(invite, session))

    async def _take_call(self, invite: ServerTransaction, session: SessionTimer | None) -> None:
        request = invite.request
        dialog = Dialog.answering(self.transactions, invite, self._login_for(request.peer))
        try:
            port, negotiation = self._open_port(request.peer)
        except ControlError as error:
            self._reject(invite, Rejected(503, str(error)))
            return
        try:
            offer = request.sdp
            sdp = negotiation.answer(offer) if offer else negotiation.offer()
            expected = negotiation.terms.format if negotiation.terms else MULAW
            call = await self.admission.admit(self._facts(request, dialog), self, expected)
            if invite.answered:
                call.end(EndReason.CALLER_HUNG_UP, "cancelled before the answer")
            elif not call.ended:
                self._add_leg(call, dialog, port, negotiation).accept(invite, sdp, session)
        except Rejected as rejection:
            self._reject(invite, rejection)
        except Refused as refusal:
            if refusal.overflow_to:
                elsewhere = uri_for(refusal.overflow_to, self._number_host(dialog))
                invite.respond(302, [("Contact", f"<{elsewhere}>")])
            else:
                invite.respond(_REFUSALS.get(refusal.why, 503))
        except Exception:
            log.exception("sip call crashed")
        finally:
            if invite.status != 200:
                invite.respond(503)
                port.close()

    def _reject(self, invite: ServerTransaction, rejection: Rejected) -> None:
        log.warning("sip call refused", address=invite.request.peer.host, why=str(rejection))
        invite.reject(rejection)

    def _facts(self, invite: Message, dialog: Dialog) -> CallFacts:
        dialled, trunk = user_of(invite.uri), self.settings.trunk
        registered_as = trunk and trunk.username and plain_number(trunk.username)
        if dialled in ("", registered_as):
            dialled = invite.user("to")
        return CallFacts(self.name, _carrier_call_id(dialog), self._caller(invite), dialled)

    def _caller(self, invite: Message) -> str:
        """A PBX may put its account in From, and the number in an assertion (RFC 3325)."""
        sender, privacy = invite.user("from"), invite.header("privacy").lower()
        believed = self.settings.allows(invite.peer.host) and privacy in ("", "none")
        if believed and not sender.removeprefix("+").isdigit():
            return invite.user("p-asserted-identity") or sender
        return sender

    # Calls out.

    async def dial(self, call: Call, ring_s: float, detect_machine: bool) -> None:
        facts = call.facts
        peer, host = await self._route(facts.to_number)
        caller, callee = uri_for(facts.from_number, host), uri_for(facts.to_number, host)
        dialog = Dialog(self.transactions, peer, caller, callee, self._login_for(peer))
        port, negotiation = self._open_port(peer)
        facts.carrier_call_id = _carrier_call_id(dialog)
        facts.answered_by = "unknown" if detect_machine else None  # SIP does not say
        leg = self._add_leg(call, dialog, port, negotiation)
        self.admission.spawn(self._ring(leg, negotiation.offer(), ring_s))

    async def _route(self, to: str) -> tuple[Peer, str]:
        """Where the INVITE goes, and the host for numbers: the trunk or an allowed address."""
        trunk, is_number = self._trunk, not to.startswith("sip:")
        try:
            if trunk and (is_number or trunk.serves(to)):
                return await trunk.locate(), trunk.settings.uri_host
            if is_number:
                raise ControlError("calling a number needs [sip.trunk]")
            host, port = host_of(to)
            peer = await self.network.resolve("udp", host, port or SIP_PORT)
        except OSError:
            raise ControlError("the host's name cannot be resolved") from None
        if not self.settings.allows(peer.host):
            raise ControlError("the host is neither the trunk nor in sip.allow")
        return peer, self.network.name_for(peer)

    async def _ring(self, leg: Leg, offer: bytes, ring_s: float) -> None:
        """Outlives the call, since an answer that crosses our CANCEL still needs its BYE."""
        call, dialog = leg.call, leg.dialog

        def give_up() -> None:
            if dialog.is_proceeding:
                call.end(EndReason.NO_ANSWER)
            else:
                call.end(EndReason.DIAL_FAILED, describe_response(None))

        ringing = call.schedule.timer(give_up)
        ringing.start(ring_s)
        response = await dialog.send_request("INVITE", dialog.contact_headers, offer)
        ringing.stop()
        if response and response.accepted:
            leg.on_answered(response)
        else:
            leg.abandon()
            status = response.status if response else 0
            reason = EndReason(UNANSWERED_STATUSES.get(status, EndReason.DIAL_FAILED))
            call.end(reason, describe_response(response))

    # Either way.

    def _open_port(self, peer: Peer) -> tuple[socket.socket, Negotiation]:
        try:
            port = self._ports.open(self.network.host, *self.settings.media_ports)
        except OSError as error:
            raise ControlError(f"no media port: {error.strerror}") from None
        return port, Negotiation(self.network.address_for(peer), port.getsockname()[1], peer.host)

    def _add_leg(
        self, call: Call, dialog: Dialog, port: socket.socket, negotiation: Negotiation
    ) -> Leg:
        media = Media(call, dialog, port, negotiation, self.pacer, self.settings.media_timeout_s)
        leg = self._legs_by_call[call] = Leg(self.admission, call, dialog, media, self._forget)
        self._dispatcher.add(leg)
        return leg

    def _forget(self, leg: Leg) -> None:
        self._dispatcher.remove(leg)
        self._legs_by_call.pop(leg.call, None)

    def _login_for(self, peer: Peer) -> SipDigestAuth | None:
        return self._trunk.login_for(peer) if self._trunk else None

    def _number_host(self, dialog: Dialog) -> str:
        """The host for a URI made from a bare number: the trunk, or else this peer."""
        return (self.settings.trunk or dialog.listener).uri_host


def _carrier_call_id(dialog: Dialog) -> str:
    """The switchboard joins calls that share an id, so a peer must not be able to choose it."""
    return f"{dialog.call_id};{dialog.local_tag}"
