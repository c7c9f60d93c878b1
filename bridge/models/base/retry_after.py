"""How long a provider asks us to wait. Each function returns 0 if it does not say."""

import re
import time
from datetime import UTC
from email.utils import parsedate_to_datetime

MAX_WAIT_S = 24 * 3600
_MAX_MESSAGE_CHARS = 2000
_LEAD_IN = re.compile(r"(?:try again|retry)[ _-]?(?:in|after|delay)\W{1,6}", re.IGNORECASE)
_AMOUNT = re.compile(
    r" ?([0-9]{1,9}(?:\.[0-9]+)?) ?(ms|milli|s|sec|m|min|h|hour)(?:second|ond|ute)?s?(?![a-z])",
    re.IGNORECASE | re.ASCII,
)
_UNIT_S = {"ms": 0.001, "milli": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60}
_UNIT_S |= {"h": 3600, "hour": 3600}


def from_header(value: str) -> float:
    """Reads `Retry-After`, which is seconds or a date (RFC 9110, section 10.2.3)."""
    value = value.strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value):
        return _bounded(float(value))
    try:
        date = parsedate_to_datetime(value)
        return _bounded(date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time())
    except ValueError, OverflowError:
        return 0


def from_message(message: str) -> float:
    """Reads such words as "try again in 1m30s", "retry after 6 seconds" or `retryDelay: "6s"`."""
    message = message[:_MAX_MESSAGE_CHARS]
    for lead_in in _LEAD_IN.finditer(message):
        wait_s, at = 0.0, lead_in.end()
        while amount := _AMOUNT.match(message, at):
            wait_s += float(amount[1]) * _UNIT_S[amount[2].lower()]
            at = amount.end()
        if wait_s:
            return _bounded(wait_s)
    return 0


def _bounded(wait_s: float) -> float:
    return min(max(0, wait_s), MAX_WAIT_S)
