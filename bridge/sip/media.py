"""A SIP call's media: its port, the terms agreed for it, and the line that follows them."""

import socket

from bridge.legs.call import Call
from bridge.legs.facts import EndReason
from bridge.legs.pacer import Pacer
from bridge.sip.dialog import Dialog, describe_response, ends_dialog
from bridge.sip.dtmf import key_in_info
from bridge.sip.line import RtpLine
from bridge.sip.message import Message, Rejected
from bridge.sip.sdp import Negotiation


class Media:
    """Owns the port until `close`. The line is attached when terms are first agreed."""

    def __init__(
        self,
        call: Call,
        dialog: Dialog,
        port: socket.socket,
        negotiation: Negotiation,
        pacer: Pacer,
        timeout_s: float,
    ) -> None:
        self.negotiation = negotiation
        self.offering = False  # an offer of ours awaits its answer
        self._call, self._dialog, self._port = call, dialog, port
        self._pacer, self._timeout_s = pacer, timeout_s
        self._line: RtpLine | None = None
        self._probing = self._closed = False

    def apply_answer(self, sdp: str, failure: EndReason = EndReason.LINE_MALFORMED) -> None:
        self.offering = False
        try:
            self.negotiation.accept(sdp)
        except Rejected as rejection:
            self._call.end(failure, f"the peer's answer is of no use: {rejection}")
        else:
            self.update_line()

    def update_line(self) -> None:
        call, terms = self._call, self.negotiation.terms
        call.answered()
        if terms is None or call.ended or self._closed:
            return
        if self._line:
            self._line.apply_terms(terms)
        else:
            self._line = RtpLine(
                self._pacer, call, self._port, terms, self._timeout_s, self._on_no_media
            )
            call.attach_line(self._line)
        call.on_line_held(not terms.peer_listens)

    def on_info(self, info: Message) -> None:
        if self._line and (key := key_in_info(info)) and not self._line.keys.is_duplicate_info(key):
            self._call.on_digit(key)

    def close(self) -> None:
        (self._line or self._port).close()
        self._line, self._closed = None, True

    @property
    def on_hold(self) -> bool:
        terms = self.negotiation.terms
        return terms is not None and not (terms.peer_sends and terms.peer_listens)

    def _on_no_media(self) -> None:
        if self._call.is_transferring:
            return
        if not self.on_hold:
            self._call.end(EndReason.LINE_LOST, "no RTP came within sip.media_timeout_s")
        elif not self._probing:
            self._probing = True
            self._call.schedule.spawn(self._probe())

    async def _probe(self) -> None:
        """On hold no RTP is due, so only a request can show that the peer's BYE was lost."""
        response = await self._dialog.send_request("OPTIONS")
        self._probing = False
        if self.on_hold and ends_dialog(response):
            detail = f"the call was lost on hold: {describe_response(response)}"
            self._call.end(EndReason.LINE_LOST, detail)
