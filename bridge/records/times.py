"""Reads a time as a person would type it."""

import contextlib
import re
from datetime import UTC, datetime, timedelta

_FORMS = "2027-01-31, 2027-01-31 14:30, 2027-01-31T14:30+01:00, yesterday or 3 days ago"
_EARLIEST_YEAR = 1970  # the digits of a Unix time can pass for a date before this
_DAYS_FROM_TODAY = {"yesterday": -1, "today": 0, "tomorrow": 1}
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_AGO = re.compile(
    r"(\d+(?:\.\d+)?|an? ) ?(s|m|h|d|w|(?:sec|second|min|minute|hr|hour|day|week)s?)(?: ago)?"
)
_DATE_AND_TIME = re.compile(r"(.+?)(?: (?:at )?(\d{1,2}(?::\d\d){0,2} ?[ap]m|\d{1,2}(?::\d\d)+))?")
# None has day and month as leading numbers: 1/2/2027 means different days in different countries.
_DATES = (
    *("%Y", "%Y-%m", "%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d"),
    *("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%b %Y", "%B %Y"),
)
_TIMES = ("%H:%M", "%H:%M:%S", "%I%p", "%I:%M%p", "%I:%M:%S%p")


def parse_time(text: str, now: datetime) -> datetime:
    """Raises `ValueError`, with the forms that work. Without a zone it is in that of `now`."""
    words = " ".join(text.lower().replace(",", " ").split())
    with contextlib.suppress(ValueError, OverflowError):
        moment = _iso(text.strip()) or _relative(words, now) or _date_and_time(words, now)
        if moment.year >= _EARLIEST_YEAR:
            return moment.replace(tzinfo=moment.tzinfo or now.tzinfo)
    raise ValueError(f'"{text[:60]}" is not a time; write it like {_FORMS}')


def _iso(text: str) -> datetime | None:
    text = re.sub(r"(:\d\d(?:\.\d+)?) \+?(\d\d:?\d\d)$", r"\1+\2", text)  # in a URL, + is a space
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        return None


def _relative(words: str, now: datetime) -> datetime | None:
    if ago := _AGO.fullmatch(words):
        count = 1 if ago[1].startswith("a") else float(ago[1])
        return now.astimezone(UTC) - timedelta(**{_UNITS[ago[2][0]]: count})
    return now if words == "now" else None


def _date_and_time(words: str, now: datetime) -> datetime:
    now = now.astimezone(UTC) if words.endswith((" utc", " gmt")) else now
    words = re.sub(r"(?<=\d)(st|nd|rd|th)\b| (utc|gmt)$", "", words)
    if not (parts := _DATE_AND_TIME.fullmatch(words)):
        raise ValueError(words)
    if parts[1] in _DAYS_FROM_TODAY:
        day = now + timedelta(days=_DAYS_FROM_TODAY[parts[1]])
    else:
        day = _in_any_form(parts[1], _DATES)
    clock = _in_any_form((parts[2] or "0:00").replace(" ", ""), _TIMES)
    return datetime.combine(day.date(), clock.time(), now.tzinfo)


def _in_any_form(text: str, forms: tuple[str, ...]) -> datetime:
    for form in forms:
        with contextlib.suppress(ValueError):
            return datetime.strptime(text, form).replace(tzinfo=UTC)
    raise ValueError(text)
