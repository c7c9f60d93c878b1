"""One SIP call from its answer to its BYE."""

import asyncio
from collections.abc import Callable

from bridge.legs.call import Admission
from bridge.legs.facts import EndReason
from bridge.legs.line import ControlError, TransferOutcome
from bridge.sip.dialog import Dialog
from bridge.sip.media import Media
from bridge.sip.message import CAPABILITIES, Headers, Message, Rejected
from bridge.sip.referral import Referral, reported_status
from bridge.sip.refresher import Refresher
from bridge.sip.session_timer import SessionTimer
from bridge.sip.transactions import ServerTransaction

LAST_NOTIFY_WAIT_S = 2  # some peers send their BYE just before the transfer's outcome


class Leg:
    """Handles the requests within one call's dialog, and ends it with at most one BYE.

    It reports to its media's owner. It outlives that until the dialog is over, then calls `forget`.
    """

    def __init__(
        self,
        admission: Admission,
        dialog: Dialog,
        media: Media,
        forget: Callable[[Leg], None],
    ) -> None:
        self.dialog, self.media = dialog, media
        self._admission, self._forget = admission, forget
        self._refresher = Refresher(dialog, media)
        self._remote_cseq = -1
        self._established = False  # the first INVITE is complete, so a BYE is allowed
        self._hanging_up = False
        self._peer_left = False
        self._referral: Referral | None = None
        self._updated_tag: str | None = None  # of the early dialog whose UPDATE set the terms

    def accept(self, incoming: ServerTransaction, sdp: bytes, session: SessionTimer | None) -> None:
        """Say 200 to an INVITE or UPDATE. If an INVITE had no offer, `sdp` is ours."""
        request = incoming.request
        granted = session.in_answer_to(request) if session else ()
        incoming.respond(200, [*self.dialog.contact_headers, *granted], sdp)
        self._remote_cseq = request.cseq
        self._refresher.on_refreshed(request, session)
        if request.method == "INVITE":
            self.dialog.unacknowledged, self.media.offering = incoming, not request.sdp
            incoming.on_unacknowledged = self._on_no_ack

    def invite(self, headers: Headers) -> asyncio.Future[Message | None]:
        """Send our first INVITE, for its final response. If that accepts it, `agree` comes next."""
        outcome: asyncio.Future[Message | None] = self.media.schedule.loop.create_future()

        async def run() -> None:  # it outlives the leg: an answer that crosses a CANCEL needs a BYE
            dialog, negotiation = self.dialog, self.media.negotiation
            response = await dialog.send_request("INVITE", headers, negotiation.offer())
            if response and response.status in (488, 606) and negotiation.give_up_srtp():
                response = await dialog.send_request("INVITE", headers, negotiation.offer())
            if response and response.accepted:
                self._on_acknowledged()
            else:
                self.abandon()
            outcome.set_result(response)

        self._admission.spawn(run())
        return outcome

    def agree(self, ok: Message) -> None:
        """Take the terms of the answer to our first INVITE. Raises `Rejected`."""
        self._refresher.on_refreshed(ok, SessionTimer.granted_by(ok))
        if ok.to_tag != self._updated_tag:
            self.media.negotiation.accept(ok.sdp or self.dialog.early_answers.get(ok.to_tag, ""))

    def on_ack(self, ack: Message) -> None:
        if (invite := self.dialog.unacknowledged) and invite.request.cseq == ack.cseq:
            self._on_acknowledged()
            if self.media.offering:
                self.media.apply_answer(ack.sdp)

    def on_request(self, incoming: ServerTransaction) -> None:
        """Raises `Rejected`, which leaves the call as it was."""
        request = incoming.request
        if request.method == "PRACK":  # we answer at once, so no response of ours awaits one
            raise Rejected(481)
        if not self.dialog.confirmed:
            self._on_early_request(incoming)
            return
        if request.cseq <= self._remote_cseq and request.method != "BYE":
            raise Rejected(500, "CSeq is out of order")
        self._remote_cseq = request.cseq
        self.dialog.heard_from(request.peer)
        if request.method in ("INVITE", "UPDATE"):
            self._renegotiate(incoming)
            return
        is_report = request.method == "NOTIFY" and request.with_params("event")[0] == "refer"
        if request.method == "NOTIFY" and not (is_report and self._referral):
            raise Rejected(481)
        incoming.respond(200, CAPABILITIES if request.method == "OPTIONS" else ())
        if request.method == "BYE":
            self._on_bye()
        elif is_report:
            self._on_report(request)
        elif request.method == "INFO":
            self.media.on_info(request)

    async def refer(self, target: str, ring_s: float, headers: Headers = ()) -> TransferOutcome:
        """Have the peer call that URI in our place. Raises `ControlError`."""
        self._referral, self.media.may_stop = Referral(self.dialog), True
        try:
            outcome = await self._referral.run(target, ring_s, headers)
        except ControlError:
            if not self._peer_left:
                raise
            outcome = TransferOutcome.FAILED
        finally:
            self.media.may_stop = False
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
        self.media.close()
        self.dialog.cancel_invite()
        if self._peer_left:
            self._forget(self)
        elif self._established:
            self._send_bye()

    def abandon(self) -> None:
        """Drop the leg without a BYE, for when there is no dialog or no time to end it."""
        self._peer_left = True
        self.hang_up()
        self._on_acknowledged()
        self._forget(self)

    def _end(self, reason: EndReason, detail: str = "") -> None:
        self.media.end(reason, detail)
        self.hang_up()

    def _send_bye(self) -> None:
        async def bye() -> None:
            try:
                await self.dialog.send_request("BYE")
            finally:
                self._forget(self)

        if not self._peer_left:
            self._admission.spawn(bye())

    def _renegotiate(self, incoming: ServerTransaction) -> None:
        request, negotiation = incoming.request, self.media.negotiation
        offer, is_invite = request.sdp, request.method == "INVITE"
        if self._hanging_up or self._peer_left:
            raise Rejected(481)
        if self.media.offering and (offer or is_invite):
            raise Rejected(491)
        session = SessionTimer.asked_by(request)
        sdp = negotiation.answer(offer) if offer else b""
        if is_invite:
            self._on_acknowledged()  # the peer has our last 200, though its ACK may be lost
        self.dialog.retarget(request)
        self.accept(incoming, sdp or (negotiation.offer() if is_invite else b""), session)
        self.media.update_line()
        if self._referral and self.media.on_hold:
            self._referral.on_begun()

    def _on_early_request(self, incoming: ServerTransaction) -> None:
        """A PBX may UPDATE the callee's name while it rings, and would take 481 for a hang-up."""
        request = incoming.request
        if request.method in ("BYE", "NOTIFY"):
            raise Rejected(481)
        dialog, tag = self.dialog, request.from_tag
        # A new offer has to wait until ours has been answered reliably (RFC 3311, 5.1).
        may_offer = (
            request.method == "UPDATE" and tag in dialog.rseqs and tag in dialog.early_answers
        )
        if request.method == "INVITE" or (request.sdp and not may_offer):
            raise Rejected(491)
        sdp = b""
        if request.sdp:
            sdp, self._updated_tag = self.media.negotiation.answer(request.sdp), tag
        incoming.respond(200, dialog.contact_headers, sdp)

    def _on_acknowledged(self) -> None:
        if self.dialog.unacknowledged:
            self.dialog.unacknowledged.acknowledge()
        self.dialog.unacknowledged = None
        if not self._established:  # no BYE may overtake the first 200 (RFC 3261, 15)
            self._established = True
            if self._hanging_up:
                self._send_bye()

    def _on_no_ack(self) -> None:
        self._on_acknowledged()
        self._end(EndReason.LINE_LOST, "no ACK came")

    def _on_bye(self) -> None:
        self._peer_left = True
        self._on_acknowledged()
        if self._referral and self._referral.is_running and self.media.owner:
            self.media.owner.drop_line()
            self.media.schedule.timer(self._on_no_last_report).start(LAST_NOTIFY_WAIT_S)
        else:
            self._end(EndReason.CALLER_HUNG_UP)
            self._forget(self)

    def _on_no_last_report(self) -> None:
        assert self._referral
        if not (self._referral.reported_only_trying and self._referral.on_connected()):
            detail = "the peer left before it reported the transfer's outcome"
            self._end(EndReason.CALLER_HUNG_UP, detail)

    def _on_report(self, notify: Message) -> None:
        assert self._referral
        if not 200 <= reported_status(notify) < 300:
            self._referral.on_notify(notify)
        elif not self._referral.on_connected():
            self._end(EndReason.TRANSFERRED, "it was picked up after ring_s")
