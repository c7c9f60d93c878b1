"""One SIP call from its answer to its BYE."""

import random
import socket
from collections.abc import Callable

from bridge.call.call import Call
from bridge.call.facts import EndReason
from bridge.call.line import Transfer, TransferOutcome
from bridge.carriers.carrier import Carrier
from bridge.sip.dialog import Dialog, outcome_of
from bridge.sip.keys import key_in
from bridge.sip.line import RtpLine
from bridge.sip.message import ABILITIES, Message, Rejected
from bridge.sip.referral import Referral, reported_status
from bridge.sip.sdp import Negotiation
from bridge.sip.session_timer import SessionTimer
from bridge.sip.settings import SipSettings
from bridge.sip.transactions import Incoming

LAST_NOTIFY_WAIT_S = 2  # some peers send their BYE just before the transfer's outcome
_GLARE_WAIT_S = (0.5, 4)
_GONE = (408, 481)  # the answers that end a dialog (RFC 3261, 12.2.1.2)


class Leg:
    def __init__(
        self,
        carrier: Carrier[SipSettings],
        call: Call,
        dialog: Dialog,
        media: socket.socket,
        negotiation: Negotiation,
        forget: Callable[["Leg"], None],
    ) -> None:
        self.call, self.dialog = call, dialog
        self._carrier, self._media, self._negotiation = carrier, media, negotiation
        self._forget = forget
        self._line: RtpLine | None = None
        self._remote_cseq = -1
        self._unacknowledged: Incoming | None = None  # an INVITE that we have accepted
        self._offering = False  # an offer of ours awaits its answer
        self._established = self._hanging_up = self._bye_due = self._peer_left = False
        self._takes_update = self._probing = False
        self._session: SessionTimer | None = None
        self._session_due = call.schedule.timer(self._on_session_due)
        self._session_expiry = call.schedule.timer(self._on_session_expired)
        self._referral: Referral | None = None

    def accept(self, incoming: Incoming, sdp: bytes, session: SessionTimer | None) -> None:
        """Say 200 to an INVITE or UPDATE. If an INVITE had no offer, `sdp` is ours."""
        request = incoming.request
        granted = session.in_answer_to(request) if session else ()
        incoming.respond(200, [*self.dialog.introduction, *granted], sdp)
        self._remote_cseq = request.cseq
        self._on_refreshed(request, session)
        if request.method == "INVITE":
            self._unacknowledged, self._offering = incoming, not request.sdp
            incoming.on_unacknowledged = self._on_no_ack

    def on_answered(self, ok: Message) -> None:
        """The peer has accepted our first INVITE."""
        self._established = self._bye_due = True
        self._on_refreshed(ok, SessionTimer.granted_by(ok))
        if self._hanging_up:  # the answer crossed our CANCEL
            self._say_bye()
        else:
            self._take_answer(ok.sdp or self.dialog.early_answer, EndReason.DIAL_FAILED)

    def on_ack(self, ack: Message) -> None:
        if self._unacknowledged and self._unacknowledged.request.cseq == ack.cseq:
            self._on_acknowledged()
            if self._offering:
                self._offering = False
                self._take_answer(ack.sdp, EndReason.LINE_MALFORMED)
            else:
                self._update_line()

    def on_request(self, incoming: Incoming) -> None:
        """Raises `Rejected`, which leaves the call as it was."""
        request = incoming.request
        if not self.dialog.confirmed:
            self._on_early_request(incoming)
            return
        if request.cseq <= self._remote_cseq and request.method != "BYE":
            raise Rejected(500, "CSeq is out of order")
        self._remote_cseq, self.dialog.peer = request.cseq, request.peer
        if request.method in ("INVITE", "UPDATE"):
            self._renegotiate(incoming)
            return
        is_report = request.method == "NOTIFY" and request.with_params("event")[0] == "refer"
        if request.method == "NOTIFY" and not (is_report and self._referral):
            raise Rejected(481)
        incoming.respond(200, ABILITIES if request.method == "OPTIONS" else ())
        if request.method == "BYE":
            self._on_bye()
        elif is_report:
            self._on_report(request)
        elif request.method == "INFO" and self._line:
            key = key_in(request)
            if key and not self._line.keys.is_second_copy(key):
                self.call.on_digit(key)

    async def transfer(self, transfer: Transfer, number_host: str) -> TransferOutcome:
        self._referral = Referral(self.dialog)
        outcome = await self._referral.run(transfer, number_host)
        if outcome is TransferOutcome.CONNECTED:
            self.hang_up()
        elif self._peer_left:
            self._end(EndReason.CALLER_HUNG_UP)
        return outcome

    def hang_up(self) -> None:
        """Free the media port now, and end the dialog as soon as SIP allows."""
        if self._hanging_up:
            return
        self._hanging_up = True
        (self._line or self._media).close()
        self.dialog.withdraw()
        if self._peer_left:
            self._forget(self)
        elif self._established:
            self._say_bye()

    def abandon(self) -> None:
        """There is no dialog, so there is nobody to tell."""
        self._peer_left = True
        self.hang_up()
        self._forget(self)

    def _end(self, reason: EndReason, detail: str = "") -> None:
        self.call.end(reason, detail)
        self.hang_up()

    def _say_bye(self) -> None:
        async def bye() -> None:
            try:
                await self.dialog.ask("BYE")
            finally:
                self._forget(self)

        if self._bye_due and not self._peer_left:
            self._bye_due = False
            self._carrier.exchange.spawn(bye())

    def _on_early_request(self, incoming: Incoming) -> None:
        """A PBX may UPDATE the callee's name while it rings, and would take 481 for a hang-up."""
        request = incoming.request
        if request.method in ("BYE", "NOTIFY"):
            raise Rejected(481)
        if request.method == "INVITE" or request.sdp:
            raise Rejected(491)
        incoming.respond(200, self.dialog.introduction)

    def _on_acknowledged(self) -> None:
        if self._unacknowledged:
            self._unacknowledged.acknowledge()
        self._unacknowledged = None
        if not self._established:  # no BYE may overtake the first 200 (RFC 3261, 15)
            self._established = self._bye_due = True
            if self._hanging_up:
                self._say_bye()

    def _on_no_ack(self) -> None:
        self._on_acknowledged()
        self._end(EndReason.LINE_LOST, "no ACK came")

    def _on_bye(self) -> None:
        self._peer_left = True
        self._on_acknowledged()
        if self.call.closing.transferring and not self._hanging_up:
            self.call.drop_line()
            detail = "the peer left before it reported the transfer's outcome"
            leave = self.call.schedule.timer(lambda: self._end(EndReason.CALLER_HUNG_UP, detail))
            leave.start(LAST_NOTIFY_WAIT_S)
        else:
            self._end(EndReason.CALLER_HUNG_UP)
            self._forget(self)

    def _on_report(self, notify: Message) -> None:
        assert self._referral
        if not 200 <= reported_status(notify) < 300:
            self._referral.on_notify(notify)
        elif not (self.call.closing.transferring and self._referral.connected()):
            self._end(EndReason.TRANSFERRED, "it was picked up after ring_s")

    @property
    def _on_hold(self) -> bool:
        terms = self._negotiation.terms
        return terms is not None and not (terms.peer_sends and terms.peer_listens)

    def _on_no_media(self) -> None:
        if self.call.closing.transferring:
            return
        if not self._on_hold:
            self._end(EndReason.LINE_LOST, "no RTP came within sip.media_timeout_s")
        elif not self._probing:
            self._probing = True
            self.call.schedule.spawn(self._probe())

    async def _probe(self) -> None:
        """On hold no RTP is due, so only a request can show that the peer's BYE was lost."""
        response = await self.dialog.ask("OPTIONS")
        self._probing = False
        if self._on_hold and (response is None or response.status in _GONE):
            self._end(EndReason.LINE_LOST, f"the call was lost on hold: {outcome_of(response)}")

    # Offers, answers and refreshes.

    def _renegotiate(self, incoming: Incoming) -> None:
        request = incoming.request
        offer, is_invite = request.sdp, request.method == "INVITE"
        if self._hanging_up or self._peer_left:
            raise Rejected(481)
        if self._offering and (offer or is_invite):
            raise Rejected(491)
        session = SessionTimer.asked_by(request)
        sdp = self._negotiation.answer(offer) if offer else b""
        if is_invite:
            self._on_acknowledged()  # the peer has our last 200, though its ACK may be lost
        self.dialog.retarget(request)
        self.accept(incoming, sdp or (self._negotiation.offer() if is_invite else b""), session)
        self._update_line()

    def _take_answer(self, sdp: str, failure: EndReason) -> None:
        try:
            self._negotiation.accept(sdp)
        except Rejected as rejection:
            self._end(failure, f"the peer's answer is of no use: {rejection}")
        else:
            self._update_line()

    def _update_line(self) -> None:
        call, terms, carrier = self.call, self._negotiation.terms, self._carrier
        call.answered()
        if terms is None or call.ended or self._hanging_up:
            return
        if self._line:
            self._line.agree(terms)
        else:
            timeout_s = carrier.settings.media_timeout_s
            self._line = RtpLine(
                carrier.pacer, call, self._media, terms, timeout_s, self._on_no_media
            )
            call.attach_line(self._line)
        call.on_line_held(not terms.peer_listens)

    def _on_refreshed(self, message: Message, session: SessionTimer | None) -> None:
        self._takes_update |= "UPDATE" in message.values("allow")
        self._session = session
        self._session_expiry.stop()
        if session:
            self._session_due.start(session.due_s)
        else:
            self._session_due.stop()

    def _on_session_due(self) -> None:
        if self._session and self._session.we_refresh:
            self.call.schedule.spawn(self._refresh(self._session))
        else:
            self._on_session_expired()

    def _on_session_expired(self) -> None:
        self._end(EndReason.LINE_LOST, "the session was not refreshed in time")

    async def _refresh(self, session: SessionTimer) -> None:
        headers = [*self.dialog.introduction, *session.in_refresh()]
        self._session_expiry.start(session.interval_s)
        if self._takes_update:
            response = await self.dialog.ask("UPDATE", headers)
        elif self._offering or self._unacknowledged:
            self._session_due.start(random.uniform(*_GLARE_WAIT_S))
            return
        else:
            self._offering = True
            response = await self.dialog.ask("INVITE", headers, self._negotiation.unchanged_offer())
            self._offering = False
        self._session_expiry.stop()
        if response is None or response.status in _GONE:
            self._end(EndReason.LINE_LOST, f"a session refresh failed: {outcome_of(response)}")
        elif response.accepted:
            # A peer without timers grants none, but the proxy that asked still counts on us.
            self._on_refreshed(response, SessionTimer.granted_by(response) or session)
            if response.method == "INVITE":
                self._take_answer(response.sdp, EndReason.LINE_MALFORMED)
        elif longer := session.lengthened_by(response):
            self._on_refreshed(response, longer)
            self._session_due.start(0)
        else:
            self._takes_update &= response.status not in (405, 501)
            glare = response.status == 491
            self._session_due.start(random.uniform(*_GLARE_WAIT_S) if glare else session.due_s / 2)
