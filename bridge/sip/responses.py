"""What the final response to a request of ours means. None stands for no response."""

import re

from bridge.logs import masked
from bridge.sip.message import Message, header_text

# Each value is valid both as an `EndReason` and as a `TransferOutcome`.
UNANSWERED_STATUSES = {
    **dict.fromkeys((408, 480, 487), "no_answer"),
    **dict.fromkeys((486, 600, 603), "busy"),
}
_REASON_HEADERS = ("Reason", "X-Twilio-Error")
_MAX_REASON_BYTES = 200


def ends_dialog(response: Message | None) -> bool:
    """Whether this outcome of a request means that the dialog is gone (RFC 3261, 12.2.1.2)."""
    return response is None or response.status in (408, 481)


def describe_response(response: Message | None, unreachable: str = "") -> str:
    """For a log, with any number in the peer's reason masked."""
    if response is None and unreachable:
        return f"the peer cannot be reached: {unreachable}"
    if response is None:
        return "the peer did not answer"
    reasons = [f"{name}: {each}" for name in _REASON_HEADERS for each in response.values(name)]
    reason = ", ".join([getattr(response.raw, "reason_phrase", ""), *reasons])
    reason = re.sub(r"\+?[0-9](?:[ ().-]{0,2}[0-9]){6,}", lambda found: masked(found[0]), reason)
    return f"the peer answered {response.status} {header_text(reason, _MAX_REASON_BYTES)}".strip()
