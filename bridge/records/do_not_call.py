"""The numbers that are not to be rung."""

import contextlib
import re
from collections.abc import Collection

import phonenumbers
import sqlalchemy as sa

from bridge.legs.numbers import region_of
from bridge.records import dial_queue
from bridge.records.schema import Row, dials, do_not_call, now_us, timestamp
from bridge.settings import plain_number

_SIP_ADDRESS = re.compile(r"sips?:([^@]+)@([^:;]+).*", re.IGNORECASE)


def normal_form(number: str, caller_id: str | None) -> str:
    """E.164 where that can be told. A national number is read as `caller_id`'s country would.

    An extension stays its digits, and any other SIP address loses its port and its capitals.
    """
    if address := _SIP_ADDRESS.fullmatch(number):
        user = normal_form(address[1], caller_id)
        return user if user.startswith("+") else f"sip:{address[1]}@{address[2]}".lower()
    number = plain_number(number)
    if not re.fullmatch(r"\+?[0-9]+", number):
        return number
    readings: list[tuple[str, str | None]]
    if number.startswith("+"):
        readings = [(number, None)]  # parsing drops a trunk prefix, as in +44 020…
    else:
        readings = [(number, region_of(caller_id)), (f"+{number.removeprefix('00')}", None)]
    for text, region in readings:
        with contextlib.suppress(phonenumbers.NumberParseException):
            if phonenumbers.is_valid_number(parsed := phonenumbers.parse(text, region)):
                return phonenumbers.format_number(parsed, phonenumbers.PhoneNumberFormat.E164)
    return number


def add(db: sa.Connection, numbers: Collection[str], source: str) -> tuple[int, int]:
    """Returns how many numbers are new, and how many queued dials to any of them were ended."""
    dial_queue.lock(db)
    known = db.scalars(sa.select(do_not_call.c.number).where(do_not_call.c.number.in_(numbers)))
    if new := set(numbers) - set(known):
        entry = {"added_us": now_us(), "source": source}
        db.execute(do_not_call.insert(), [entry | {"number": number} for number in new])
    ended, to_them = 0, dials.c.callee.in_(numbers)
    while count := dial_queue.end_queued(db, to_them, dial_queue.DialEnd.DO_NOT_CALL):
        ended += count
    return len(new), ended


def remove(db: sa.Connection, number: str) -> bool:
    return db.execute(do_not_call.delete().filter_by(number=number)).rowcount > 0


def page(db: sa.Connection, number: str | None, after: str, limit: int) -> Row:
    query = sa.select(do_not_call).where(do_not_call.c.number > after).order_by("number")
    rows = db.execute((query.filter_by(number=number) if number else query).limit(limit + 1)).all()
    numbers = [
        {"number": row.number, "added_at": timestamp(row.added_us), "source": row.source}
        for row in rows[:limit]
    ]
    return {"numbers": numbers, "next": numbers[-1]["number"] if rows[limit:] else None}
