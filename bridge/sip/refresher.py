"""Keeps to a leg's session timer: refreshes the session, or ends it if the peer does not."""

import random

from bridge.legs.facts import EndReason
from bridge.sip.dialog import Dialog
from bridge.sip.media import Media
from bridge.sip.message import Message
from bridge.sip.responses import describe_response, ends_dialog
from bridge.sip.session_timer import SessionTimer

_GLARE_WAIT_S = (0.5, 4)


class Refresher:
    """Call `on_refreshed` for each accepted INVITE or UPDATE. It does the rest on timers."""

    def __init__(self, dialog: Dialog, media: Media) -> None:
        self._dialog, self._media = dialog, media
        self._takes_update = False
        self._session: SessionTimer | None = None
        self._due = media.schedule.timer(self._on_due)
        self._expiry = media.schedule.timer(self._on_expired)

    def on_refreshed(self, message: Message, session: SessionTimer | None) -> None:
        self._takes_update |= "UPDATE" in message.values("allow")
        self._session = session
        self._expiry.stop()
        if session:
            self._due.start(session.due_s)
        else:
            self._due.stop()

    def _on_due(self) -> None:
        if self._session and self._session.we_refresh:
            self._media.schedule.spawn(self._refresh(self._session))
        else:
            self._on_expired()

    def _on_expired(self) -> None:
        self._media.end(EndReason.LINE_LOST, "the session was not refreshed in time")

    async def _refresh(self, session: SessionTimer) -> None:
        dialog, media = self._dialog, self._media
        headers = session.in_refresh()
        self._expiry.start(session.interval_s)
        if self._takes_update:
            response = await dialog.send_request("UPDATE", headers)
        elif media.offering or dialog.unacknowledged:
            self._due.start(random.uniform(*_GLARE_WAIT_S))
            return
        else:
            media.offering = True
            response = await dialog.send_request(
                "INVITE", headers, media.negotiation.unchanged_offer()
            )
            media.offering = False
        self._expiry.stop()
        if response is None or ends_dialog(response):
            self._media.end(
                EndReason.LINE_LOST, f"a session refresh failed: {describe_response(response)}"
            )
        elif response.accepted:
            # A peer without timers grants none, but the proxy that asked still counts on us.
            self.on_refreshed(response, SessionTimer.granted_by(response) or session)
            if response.method == "INVITE":
                media.apply_answer(response.sdp)
        elif longer := session.lengthened_by(response):
            self.on_refreshed(response, longer)
            self._due.start(0)
        else:
            self._takes_update &= response.status not in (405, 501)
            glare = response.status == 491
            self._due.start(random.uniform(*_GLARE_WAIT_S) if glare else session.due_s / 2)
