"""A transfer by REFER (RFC 3515). Accepting one promises nothing: the outcome comes by NOTIFY."""

import asyncio
import re

from bridge.carriers.base.transfer import BEGIN_WITHIN_S
from bridge.legs.line import ControlError, TransferOutcome
from bridge.legs.schedule import timeout
from bridge.sip.dialog import Dialog
from bridge.sip.message import Headers, Message, number_in
from bridge.sip.responses import UNANSWERED_STATUSES, describe_response

SLACK_S = 5  # lets the peer's own ring limit, if it is the same as ours, be reported


def reported_status(notify: Message) -> int:
    """What the transfer's target has answered so far, or 0."""
    found = re.match(rb"\s*SIP/2\.0 +([1-6][0-9][0-9])", notify.raw.body)
    return int(found[1]) if found else 0


class Referral:
    """One attempt. `run` returns its outcome or raises `ControlError`; the leg feeds it NOTIFYs."""

    def __init__(self, dialog: Dialog) -> None:
        self._dialog, self._first_cseq = dialog, dialog.cseq + 1
        self._outcome: asyncio.Future[TransferOutcome] = asyncio.get_running_loop().create_future()
        self.is_running = False
        self._rang = self._is_reported = False
        self._begun = asyncio.Event()

    async def run(self, target: str, ring_s: float, extra: Headers) -> TransferOutcome:
        dialog, self.is_running = self._dialog, True
        headers = [
            ("Refer-To", f"<{target}>"),
            ("Referred-By", f"<{dialog.contact_uri}>"),
            *extra,
        ]
        try:
            async with timeout(BEGIN_WITHIN_S):  # a first NOTIFY is due at once
                response = await dialog.send_request("REFER", headers)
                if not (response and response.accepted) and not self._outcome.done():
                    raise ControlError(f"REFER failed: {describe_response(response)}")
                await self._begun.wait()
            async with timeout(ring_s + SLACK_S):
                return await self._outcome
        except TimeoutError:
            if self._outcome.done() and not self._outcome.cancelled():
                return self._outcome.result()
            if self._rang:
                return TransferOutcome.NO_ANSWER
            raise ControlError("the peer reported no outcome of the REFER") from None
        finally:
            self.is_running = False

    @property
    def reported_only_trying(self) -> bool:
        """If so, the peer's BYE means that it has completed a blind transfer."""
        return self._is_reported and not self._rang

    def on_begun(self) -> None:
        self._begun.set()

    def on_notify(self, notify: Message) -> None:
        """Take a report of progress or failure. Success goes to `on_connected`."""
        refer_cseq = number_in(notify.with_params("event")[1].get("id"))
        if self._outcome.done() or (refer_cseq is not None and refer_cseq < self._first_cseq):
            return
        self.on_begun()
        self._is_reported = True
        status = reported_status(notify)
        self._rang |= 100 < status < 200
        if status >= 300:
            self._outcome.set_result(TransferOutcome(UNANSWERED_STATUSES.get(status, "failed")))
        elif notify.with_params("subscription-state")[0] == "terminated":
            self._outcome.set_result(
                TransferOutcome.NO_ANSWER if self._rang else TransferOutcome.FAILED
            )

    def on_connected(self) -> bool:
        """Report success. Returns False if the attempt had already been settled."""
        waiting = self.is_running and not self._outcome.done()
        if waiting:
            self.on_begun()
            self._outcome.set_result(TransferOutcome.CONNECTED)
        return waiting
