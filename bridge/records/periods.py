"""Divides a span of time into the periods of a plot, by a reader's own clock and calendar."""

from datetime import UTC, date, datetime, time, timedelta, tzinfo

from bridge.records.schema import microseconds

_DAY = timedelta(days=1)
_LONGEST_SPANS = {
    "5 minutes": timedelta(hours=6),
    "hour": 4 * _DAY,
    "day": 100 * _DAY,
    "week": 700 * _DAY,
    "month": 3000 * _DAY,
}
_STEPS = {"5 minutes": timedelta(minutes=5), "hour": timedelta(hours=1)}


def divide(span_us: range, zone: tzinfo) -> tuple[str, list[int]]:
    """The name of a period, and their edges: from at or before the span to at or after it."""
    length = timedelta(microseconds=len(span_us))
    bucket = next((name for name, most in _LONGEST_SPANS.items() if length <= most), "year")
    start = datetime.fromtimestamp(span_us.start // 10**6, zone)
    if step := _STEPS.get(bucket):
        # Counted in UTC, as a clock that is put back shows an hour twice.
        first = start.astimezone(UTC) - timedelta(minutes=start.minute, seconds=start.second) % step
        count = -((microseconds(first) - span_us.stop) * timedelta(microseconds=1) // step)
        return bucket, [microseconds(first + step * number) for number in range(count + 1)]
    day, edges_us = _first_day(start.date(), bucket), list[int]()
    while not edges_us or edges_us[-1] < span_us.stop:
        edges_us.append(microseconds(datetime.combine(day, time(), zone)))
        day = _first_day(
            day + _DAY * {"day": 1, "week": 7, "month": 31, "year": 366}[bucket], bucket
        )
    return bucket, edges_us


def _first_day(day: date, bucket: str) -> date:
    match bucket:
        case "week":
            return day - _DAY * day.weekday()
        case "month":
            return day.replace(day=1)
        case "year":
            return day.replace(month=1, day=1)
    return day
