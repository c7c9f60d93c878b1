"""Session timers (RFC 4028): who refreshes a call, and how often."""

from dataclasses import dataclass, replace
from typing import Self

from bridge.sip.message import Headers, Message, Rejected, number_in

MIN_INTERVAL_S = 90


@dataclass(frozen=True)
class SessionTimer:
    interval_s: int
    we_refresh: bool
    is_peers_minimum: bool = False

    @classmethod
    def asked_by(cls, request: Message) -> Self | None:
        """Raises `Rejected` if the interval is too short."""
        interval_s, refresher = _session_expires(request)
        if interval_s is None:
            return None
        if not _has_timers(request):  # a proxy asked, on behalf of a peer that cannot refresh
            return cls(max(interval_s, MIN_INTERVAL_S), we_refresh=True)
        if interval_s < MIN_INTERVAL_S:
            raise Rejected(422, headers=[("Min-SE", str(MIN_INTERVAL_S))])
        return cls(interval_s, refresher == "uas")

    @classmethod
    def granted_by(cls, response: Message) -> Self | None:
        interval_s, refresher = _session_expires(response)
        return cls(max(interval_s, MIN_INTERVAL_S), refresher != "uas") if interval_s else None

    def lengthened_by(self, refusal: Message) -> Self | None:
        least_s = number_in(refusal.with_params("min-se")[0]) or 0
        if refusal.status == 422 and least_s > self.interval_s:
            return replace(self, interval_s=least_s, is_peers_minimum=True)
        return None

    @property
    def due_s(self) -> float:
        """When to refresh, or else when to give up on the peer's refresh."""
        if self.we_refresh:
            return self.interval_s / 2
        return self.interval_s - min(32, self.interval_s / 3)

    def in_answer_to(self, request: Message) -> Headers:
        granted = f"{self.interval_s};refresher={'uas' if self.we_refresh else 'uac'}"
        headers = [("Session-Expires", granted)]
        if _has_timers(request):
            headers.append(("Require", "timer"))
        return headers

    def in_refresh(self) -> Headers:
        headers = [("Session-Expires", f"{self.interval_s};refresher=uac")]
        if self.is_peers_minimum:
            headers.append(("Min-SE", str(self.interval_s)))
        return headers


def _session_expires(message: Message) -> tuple[int | None, str | None]:
    value, params = message.with_params("session-expires")
    return number_in(value), params.get("refresher")


def _has_timers(request: Message) -> bool:
    return "timer" in (*request.values("supported"), *request.values("require"))
