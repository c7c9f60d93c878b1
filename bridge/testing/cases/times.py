"""When a case's call begins."""

import re
from datetime import UTC, datetime, time, timedelta, tzinfo

from bridge.call.hours import weekday_of
from bridge.records.times import parse_time

_FORMS = '"2027-03-01 14:30", "Monday 14:30" or "14:30"'
_CLOCK = r"\d{1,2}(:\d\d)+( ?[ap]m)?|\d{1,2} ?[ap]m"
_ZONE = r"(z|utc|gmt|:\d\d ?[-+]\d\d(:?\d\d)?)$"


def start_of(at: object, zone: tzinfo, now: datetime) -> datetime:
    """A time with no offset is in that zone. Raises `ValueError`, with the forms that work."""
    if isinstance(at, datetime):
        return at.replace(tzinfo=at.tzinfo or zone)
    typed = at.strftime("%H:%M:%S") if isinstance(at, time) else str(at)
    text, today = " ".join(typed.lower().replace(",", " ").split()), now.astimezone(zone).date()
    if not re.search(_CLOCK, text):
        raise ValueError(f'"{typed}" has no time of day; write it like {_FORMS}')
    if re.search(r"(?<![\d:./-])\d\d?[./-]\d\d?[./-]\d", text):
        raise ValueError(f'"{typed}" could have the day or the month first; write it like {_FORMS}')
    first, _, rest = text.partition(" ")
    weekday = weekday_of(first)
    if re.fullmatch(_CLOCK, text):
        text = f"{today} {text}"
    elif weekday is not None and re.fullmatch(f"(at )?({_CLOCK})", rest):
        text = f"{today + timedelta((weekday - today.weekday()) % 7)} {rest}"
    elif weekday is not None:
        text = rest
    elif first in ("today", "tomorrow", "yesterday"):  # `parse_time` takes the day from `now`
        now = datetime.combine(today, time(), UTC)
    try:
        moment = parse_time(text.upper(), now)
    except ValueError:
        raise ValueError(f'"{typed}" is not a time; write it like {_FORMS}') from None
    if weekday is not None and moment.weekday() != weekday:
        raise ValueError(f'"{typed}" names the wrong day: that date is a {moment:%A}')
    return moment if re.search(_ZONE, text) else moment.replace(tzinfo=zone)
