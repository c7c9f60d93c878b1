"""SIP as one more carrier: takes calls, places them, and is their `CallControl`."""

from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import structlog
from aiohttp import web

from bridge.audio.formats import MULAW
from bridge.carriers.base.carrier import Carrier, CarrierContext
from bridge.legs.call import Call, Refused
from bridge.legs.facts import EndReason
from bridge.legs.line import ControlError, Transfer, TransferOutcome
from bridge.sip import origin
from bridge.sip.codecs import CODECS, Codec
from bridge.sip.consultation import consult
from bridge.sip.dialog import Dialog
from bridge.sip.dispatch import Dispatcher
from bridge.sip.leg import Leg
from bridge.sip.media import Media
from bridge.sip.message import Rejected, header_text, uri_for
from bridge.sip.network import SocketNetwork
from bridge.sip.outgoing import NoRoute, NotAnswered, Ringer, Route, find_route
from bridge.sip.pair import Pair
from bridge.sip.party import Party
from bridge.sip.ports import MediaPorts
from bridge.sip.sdp import Negotiation
from bridge.sip.session_timer import SessionTimer
from bridge.sip.settings import SipSettings
from bridge.sip.transactions import ServerTransaction
from bridge.sip.trunk import TrunkClient, is_trusted
from bridge.sip.workers.link import FrontLink

_MAX_SUMMARY_BYTES = 400  # the request has to fit in one datagram
# Any other refusal means no capacity. It gets 503, on which a trunk tries its next address.
_REFUSALS = {"no_agent": 404, "rejected": 603, "hook_failed": 500}

log = structlog.get_logger()


@dataclass(frozen=True)
class _Caller:
    leg: Leg
    number_domain: str | None  # where its peer takes phone numbers; None for `tel:`


class SipEndpoint(Carrier[SipSettings]):
    """Makes a `Leg` for each call in or out, and passes the call's commands to it."""

    def __init__(self, name: str, settings: SipSettings, context: CarrierContext) -> None:
        super().__init__(name, settings, context)
        front_path, skipped = self.machine.front_path(name), self.skipped
        self._link = FrontLink(settings, skipped, front_path, self.machine) if front_path else None
        self.network = self._link or SocketNetwork(lambda: self.settings, skipped)
        self._dispatcher = dispatcher = Dispatcher(
            self.network,
            lambda: self.settings,
            lambda: not self.admission.refusal_reason,
            self._on_invite,
        )
        self.network.on_message = dispatcher.receive
        self.transactions, self.legs = dispatcher.transactions, dispatcher.legs
        self._callers: WeakKeyDictionary[Call, _Caller] = WeakKeyDictionary()
        self._ports = MediaPorts()
        trunk = TrunkClient(settings.trunk, self.transactions) if settings.trunk else None
        self._trunk = trunk
        if trunk and trunk.settings.registers:
            self.checks[f"{name}_registration"] = lambda: trunk.state

    def routes(self) -> Sequence[web.RouteDef]:
        return []

    async def start(self) -> None:
        if self._link:
            self._link.attach(self._dispatcher, self._trunk)
        await self.network.open()
        if self._trunk and not self._link:  # else the supervisor registers
            self._trunk.start()

    async def stop(self) -> None:
        if self._trunk:
            await self._trunk.stop()
        for leg in list(self.legs.values()):
            leg.abandon()
        self.transactions.close()
        await self.network.close()

    async def hang_up(self, call: Call) -> None:
        if caller := self._callers.get(call):
            caller.leg.hang_up()

    async def transfer(self, call: Call, transfer: Transfer) -> TransferOutcome:
        caller = self._callers.get(call)
        if caller is None or caller.leg.media.owner is None:
            raise ControlError("the call is over")
        summary = header_text(transfer.summary, _MAX_SUMMARY_BYTES)
        headers = [("X-Transfer-Summary", summary)] if summary else []
        try:
            route = await self._route_for(caller.leg, transfer)
        except NoRoute as lack:
            if transfer.confirm_key:
                raise ControlError(f"confirm_key needs a call from the bridge: {lack}") from None
            target = uri_for(transfer.to, None if transfer.is_tel else caller.number_domain)
            return await caller.leg.refer(target, transfer.ring_s, headers)
        terms = caller.leg.media.negotiation.terms

        def open_leg(dialog: Dialog) -> Leg:
            return self._add_leg(dialog, self._open_media(dialog, terms.codec if terms else None))

        ringer = Ringer(self.transactions, route, self._trusts, open_leg)
        try:
            desk = await consult(call, transfer, ringer, headers)
        except NotAnswered as failure:
            if failure.reason is EndReason.DIAL_FAILED:
                raise ControlError(str(failure)) from None
            return TransferOutcome(failure.reason)
        del self._callers[call]
        self.admission.keep(Pair(call.facts.id, Party(caller.leg), desk).run())
        return TransferOutcome.CONNECTED

    async def _route_for(self, caller: Leg, transfer: Transfer) -> Route:
        """Raises `NoRoute` if the transfer is left to the caller's peer."""
        settings = self.settings
        if settings.transfer == "refer":
            raise NoRoute('sip.transfer is "refer"')
        route = await find_route(transfer.to, settings, self._trunk, self.network)
        if caller.dialog.peer.is_secure and not (route.is_secure or settings.allow_plain_media):
            raise NoRoute("the call is encrypted, and the way to the destination is not")
        return route

    # Calls in.

    def _on_invite(self, invite: ServerTransaction) -> None:
        session = SessionTimer.asked_by(invite.request)
        invite.respond(100)
        self.admission.spawn(self._take_call(invite, session))

    async def _take_call(self, invite: ServerTransaction, session: SessionTimer | None) -> None:
        request, trunk = invite.request, self._trunk
        # A provider may send calls, and their challenges, from other hosts than the trunk's.
        login = trunk.login if trunk and self.settings.allows(request.peer.host) else None
        dialog = Dialog.answering(self.transactions, invite, login, self._trusts)
        domain = origin.number_domain(request, self.settings)
        facts = origin.facts_of(request, self.settings, self.name, _carrier_call_id(dialog))
        facts.retry_id = dialog.call_id
        try:
            media = self._open_media(dialog)
        except ControlError as error:
            self.admission.refusal(facts, "no_media_port")
            self._reject(invite, Rejected(503, str(error)))
            return
        try:
            offer, negotiation = request.sdp, media.negotiation
            sdp = negotiation.answer(offer) if offer else negotiation.offer()
            expected = negotiation.terms.codec.format if negotiation.terms else MULAW
            call = await self.admission.admit(facts, self, expected)
            if invite.answered:
                call.end(EndReason.CALLER_HUNG_UP, "cancelled before the answer")
            elif not call.ended:
                leg = self._add_leg(dialog, media)
                self._callers[call] = _Caller(leg, domain)
                leg.accept(invite, sdp, session)
                media.give_to(call)  # without waiting for the ACK, which may be lost
        except Rejected as rejection:
            self.admission.refusal(facts, "unusable_audio")
            self._reject(invite, rejection)
        except Refused as refusal:
            if refusal.overflow_to:
                elsewhere = uri_for(refusal.overflow_to, domain)
                invite.respond(302, [("Contact", f"<{elsewhere}>")])
            else:
                invite.respond(_REFUSALS.get(refusal.why, 503))
        except Exception:
            log.exception("sip call crashed")
        finally:
            if invite.status != 200:
                invite.respond(503)
                media.close()

    def _reject(self, invite: ServerTransaction, rejection: Rejected) -> None:
        log.warning("sip call refused", address=invite.request.peer.host, why=str(rejection))
        invite.reject(rejection)

    # Calls out.

    async def dial(self, call: Call, ring_s: float, detect_machine: bool) -> None:
        route = await find_route(call.facts.to_number, self.settings, self._trunk, self.network)
        call.facts.listens_for_machine = detect_machine  # SIP does not say
        call.schedule.spawn(self._ring(call, route, ring_s))

    async def _ring(self, call: Call, route: Route, ring_s: float) -> None:
        def open_leg(dialog: Dialog) -> Leg:
            call.facts.carrier_call_id = _carrier_call_id(dialog)
            return self._add_leg(dialog, self._open_media(dialog))

        ringer = Ringer(self.transactions, route, self._trusts, open_leg)
        try:
            leg = await ringer.ring(call.facts.from_number, ring_s)
        except NotAnswered as failure:
            call.end(failure.reason, str(failure))
        except ControlError as error:
            call.end(EndReason.DIAL_FAILED, str(error))
        else:
            self._callers[call] = _Caller(leg, (self.settings.trunk or leg.dialog.peer).uri_host)
            leg.media.give_to(call)

    # Either way.

    def _open_media(self, dialog: Dialog, preferred: Codec | None = None) -> Media:
        settings, peer = self.settings, dialog.peer
        try:
            port = self._ports.open(self.network.host, *settings.media_ports)
        except OSError as error:
            raise ControlError(f"no media port: {error.strerror}") from None
        negotiation = Negotiation(
            self.network.address_for(peer),
            port.getsockname()[1],
            peer,
            sorted((CODECS[name] for name in settings.codecs), key=lambda each: each != preferred),
            allows_plain_media=settings.allow_plain_media,
        )
        return Media(dialog, port, negotiation, self.pacer, settings.media_timeout_s)

    def _add_leg(self, dialog: Dialog, media: Media) -> Leg:
        leg = Leg(self.admission, dialog, media, self._remove_leg)
        self._dispatcher.add(leg)
        if self._link:
            self._link.share(dialog)
        return leg

    def _remove_leg(self, leg: Leg) -> None:
        self._dispatcher.remove(leg)
        if self._link:
            self._link.forget(leg.dialog)

    def _trusts(self, host: str) -> bool:
        return is_trusted(host, self.settings, self._trunk)


def _carrier_call_id(dialog: Dialog) -> str:
    """The switchboard joins calls that share an id, so a peer must not be able to choose it."""
    return f"{dialog.call_id};{dialog.local_tag}"
