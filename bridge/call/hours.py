"""Opening hours, as written in the config."""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta, tzinfo
from functools import lru_cache

_DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_DAY_MIN = 24 * 60
_WEEK_MIN = 7 * _DAY_MIN
_DASH = r"\s*[-\u2013]\s*"
_TIME = r"([01]?\d|2[0-3]|24(?=:00)):([0-5]\d)"

Hours = Mapping[str, str | Sequence[str]]
Spans = tuple[tuple[int, int], ...]  # each one's start from Monday midnight and length, in minutes


def week_spans(hours: Hours) -> Spans:
    spans = []
    entries: dict[int, str] = {}
    for days, times in hours.items():
        for day in _days(days):
            if (other := entries.setdefault(day, days)) != days:
                name = _DAYS[day].title()
                raise ValueError(f'{name} is in both "{other}" and "{days}"; give it one entry')
        for text in times.split(",") if isinstance(times, str) else times:
            if text.strip().lower() == "closed":
                continue
            if not (found := re.fullmatch(_TIME + _DASH + _TIME, text.strip())):
                raise ValueError(f'write the times for {days} on a 24-hour clock: "09:00-17:30"')
            opens_h, opens_min, closes_h, closes_min = map(int, found.groups())
            opens = opens_h * 60 + opens_min
            if closes_h < opens_h and len(found[3]) == 1:
                raise ValueError(f'"{text}" is ambiguous: write 17:00 for 5 pm, 05:00 for 5 am')
            length = (closes_h * 60 + closes_min - opens) % _DAY_MIN or _DAY_MIN
            spans += [(day * _DAY_MIN + opens, length) for day in _days(days)]
    return tuple(spans)


def _days(text: str) -> list[int]:
    ends = []
    for name in re.split(_DASH, text.strip().lower(), maxsplit=1):
        if (day := weekday_of(name)) is None:
            raise ValueError(f'"{text}" is not a day or a range of days, such as sat or mon-fri')
        ends.append(day)
    return [(ends[0] + step) % 7 for step in range((ends[-1] - ends[0]) % 7 + 1)]


def weekday_of(name: str) -> int | None:
    """0 for "monday" or its first three letters or more. None for what is no day."""
    days = (at for at, day in enumerate(_DAYS) if len(name) >= 3 and day.startswith(name))
    return next(days, None)


def is_open(spans: Spans, local_time: datetime) -> bool:
    minute = local_time.weekday() * _DAY_MIN + local_time.hour * 60 + local_time.minute
    return any((minute - opens) % _WEEK_MIN < length for opens, length in spans)


@lru_cache(256)  # the dials of a list all ask the same
def next_opening_s(spans: Spans, since_s: int, zone: tzinfo) -> int:
    """That Unix time if the hours are open then, or else when they next open."""
    since = datetime.fromtimestamp(since_s, zone)
    if is_open(spans, since):
        return since_s
    monday = since.replace(hour=0, minute=0, second=0) - timedelta(since.weekday())
    openings = sorted(
        (monday + timedelta(weeks=week, minutes=opens_min)).replace(fold=fold).timestamp()
        for opens_min, _ in spans
        for week in range(3)  # summer time can skip a whole opening
        for fold in (0, 1)
    )
    later = (at for at in openings if at > since_s)
    return int(next(at for at in later if is_open(spans, datetime.fromtimestamp(at, zone))))
