"""A leg's media: its port, the terms agreed for it, and the stream and line that follow them."""

import asyncio
import socket

import structlog

from bridge.legs.facts import EndReason
from bridge.legs.pacer import Pacer
from bridge.legs.schedule import Schedule
from bridge.sip.dialog import Dialog
from bridge.sip.dtmf import key_in_info
from bridge.sip.line import RtpLine
from bridge.sip.message import Message, Rejected
from bridge.sip.owner import Owner
from bridge.sip.responses import describe_response, ends_dialog
from bridge.sip.sdp import Negotiation
from bridge.sip.stream import RtpStream

log = structlog.get_logger()


class Media:
    """Holds the port, the leg's timers and its owner until `close`.

    The owner gets a line once terms have been agreed.
    """

    def __init__(
        self,
        dialog: Dialog,
        port: socket.socket,
        negotiation: Negotiation,
        pacer: Pacer,
        timeout_s: float,
    ) -> None:
        self.negotiation = negotiation
        self.schedule = Schedule(asyncio.get_running_loop(), self._on_crash)
        self.offering = False  # an offer of ours awaits its answer
        self.may_stop = False  # RTP may stop, as while the peer acts on a REFER
        self.owner: Owner | None = None
        self.line: RtpLine | None = None
        self._dialog, self._port, self._pacer, self._timeout_s = dialog, port, pacer, timeout_s
        self._stream: RtpStream | None = None
        self._probing = False

    def give_to(self, owner: Owner) -> None:
        """The last owner's line is closed, and it is told nothing more."""
        if self.schedule.closed:
            owner.end(EndReason.CALLER_HUNG_UP)
            return
        if self.line:
            self.line.close()
        if self._stream:
            self._stream.give_to(owner)
        self.owner, self.line = owner, None
        self.update_line()

    def pass_everything(self) -> None:
        if self._stream:
            self._stream.pass_everything()

    def end(self, reason: EndReason, detail: str = "") -> None:
        if self.owner:
            self.owner.end(reason, detail)

    def apply_answer(self, sdp: str) -> None:
        self.offering = False
        try:
            self.negotiation.accept(sdp)
        except Rejected as rejection:
            self.end(EndReason.LINE_MALFORMED, f"the peer's answer is of no use: {rejection}")
        else:
            self.update_line()

    def update_line(self) -> None:
        owner, terms, schedule = self.owner, self.negotiation.terms, self.schedule
        if owner is None or owner.ended or terms is None:
            return
        if self._stream:
            self._stream.apply_terms(terms)
        else:
            self._stream = RtpStream(
                schedule, owner, self._port, terms, self._timeout_s, self._on_no_media
            )
            if self._dialog.is_proceeding:  # the model must not take a ringing tone for the callee
                self._stream.discard_early_media()
        if self.line is None:
            owner.answered()
            self.line = RtpLine(self._pacer, schedule, owner, self._stream)
            owner.attach_line(self.line)
        owner.on_line_held(not terms.peer_listens)

    def on_info(self, info: Message) -> None:
        if self._stream and (key := key_in_info(info)):
            self._stream.on_info_key(key)

    def close(self) -> None:
        self.schedule.close()
        if self.line:
            self.line.close()
        if self._stream:
            self._stream.close()
        self._port.close()
        self.owner = self.line = self._stream = None

    @property
    def on_hold(self) -> bool:
        terms = self.negotiation.terms
        return terms is not None and not (terms.peer_sends and terms.peer_listens)

    def _on_crash(self, error: BaseException) -> None:
        log.error("sip leg crashed", exc_info=error)
        self.end(EndReason.INTERNAL_ERROR, type(error).__name__)

    def _on_no_media(self) -> None:
        if self.may_stop:
            return
        if not self.on_hold:
            self.end(EndReason.LINE_LOST, "no RTP came within sip.media_timeout_s")
        elif not self._probing:
            self._probing = True
            self.schedule.spawn(self._probe())

    async def _probe(self) -> None:
        """On hold no RTP is due, so only a request can show that the peer's BYE was lost."""
        response = await self._dialog.send_request("OPTIONS")
        self._probing = False
        if self.on_hold and ends_dialog(response):
            detail = f"the call was lost on hold: {describe_response(response)}"
            self.end(EndReason.LINE_LOST, detail)
