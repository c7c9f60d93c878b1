"""Records of the callers who were turned away, so that someone can ring them back."""

import contextlib
import hashlib
from collections import Counter
from itertools import islice

import msgspec
import sqlalchemy as sa

from bridge.legs.facts import CallFacts, EndReason
from bridge.records import deleting
from bridge.records.backend import StoreError
from bridge.records.content import storable
from bridge.records.database import Database
from bridge.records.reading import NOTHING_SAID
from bridge.records.schema import Row, calls, metadata, microseconds, party_of
from bridge.records.writing import insert_into

MAX_KEPT = 10_000
MAX_WAITING = 1000
_WRITTEN_AT_ONCE = 100  # which also bounds the work that a flood can cause in a second
_MAX_FIELD_CHARS = 255
_QUARTER_HOUR_US = 900_000_000  # every time zone's hours begin on one
_CLOCK_SLACK_US = 1_000_000

dropped_refusals = sa.Table(
    "dropped_refusals",
    metadata,
    sa.Column("started_us", sa.BigInteger, primary_key=True),  # of a quarter of an hour
    sa.Column("calls", sa.BigInteger),
)

_IS_REFUSED = calls.c.end_reason == EndReason.REFUSED.value
_COUNT = sa.select(sa.func.count()).where(_IS_REFUSED)
_SURPLUS = sa.select(calls.c.serial).where(_IS_REFUSED).order_by(calls.c.started_us.desc())


class RefusedCalls:
    """Stores one record for each refused call, however often and wherever its carrier asks.

    Call `write` and `tidy` about once a second. The newest `MAX_KEPT` records stay, and callers
    who lose theirs or get none are counted. They have a queue of their own, so a flood cannot
    crowd out the changes of real calls.
    """

    def __init__(self, database: Database, node: str) -> None:
        self._database, self._node = database, node
        self._waiting: dict[str, Row] = {}  # by id
        self._dropped: Counter[int] = Counter()  # by quarter of an hour
        self._taken_us: dict[str, int] = {}  # by the id that a refusal of the call would have
        self._may_have_surplus = False

    def add(self, facts: CallFacts, why: str) -> None:
        if (call_id := _id_of(facts)) in self._waiting:
            return
        if len(self._waiting) < MAX_WAITING:
            self._waiting[call_id] = _row(call_id, facts, why) | {"node": self._node}
        else:
            self._dropped[_quarter_hour(microseconds(facts.started_at))] += 1

    def withdraw(self, facts: CallFacts) -> None:
        """This call was taken, so an earlier refusal of it, by any process, turned nobody away."""
        if not facts.outbound and len(self._taken_us) < MAX_WAITING:
            self._taken_us[_id_of(facts)] = microseconds(facts.started_at)

    async def write(self) -> None:
        """What cannot be written stays for the next time."""
        rows = list(islice(self._waiting.values(), _WRITTEN_AT_ONCE))
        if rows or self._dropped:
            dropped = self._dropped.copy()
            with contextlib.suppress(StoreError):
                await self._database.write(_store, rows, dropped)
                self._dropped -= dropped
                self._may_have_surplus = True
                for row in rows:
                    del self._waiting[row["id"]]

    async def tidy(self) -> None:
        if taken_us := {key: us for key, us in self._taken_us.items() if key not in self._waiting}:
            for call_id in await self._database.write(_withdrawn, taken_us):
                await self._database.maintain(deleting.delete_some, calls.c.id == call_id)
            for call_id in taken_us:
                del self._taken_us[call_id]
        if self._may_have_surplus:
            self._may_have_surplus = False
            while await self._database.maintain(_delete_surplus):
                pass


def count_dropped(db: sa.Connection, period_us: range) -> int:
    """In the quarters of an hour that the period touches."""
    started_us = dropped_refusals.c.started_us
    is_within = started_us.between(_quarter_hour(period_us.start), period_us.stop - 1)
    return int(db.scalar(sa.select(sa.func.sum(dropped_refusals.c.calls)).where(is_within)) or 0)


def _id_of(facts: CallFacts) -> str:
    leg = f"{facts.carrier} {facts.retry_id or facts.carrier_call_id or facts.id}"
    return hashlib.sha256(leg.encode(errors="replace")).hexdigest()[:20]


def _quarter_hour(us: int) -> int:
    return us - us % _QUARTER_HOUR_US


def _row(call_id: str, facts: CallFacts, why: str) -> Row:
    known = {
        key: storable(value[:_MAX_FIELD_CHARS]) if isinstance(value, str) else value
        for key, value in (facts.as_json() | {"id": call_id, "params": {}, "headers": {}}).items()
    }
    summary = NOTHING_SAID | {"end_detail": why, "carrier_call_id": known["carrier_call_id"]}
    return {
        "id": call_id,
        "started_us": microseconds(facts.started_at),
        "agent": "".join(filter(str.isprintable, known["agent"])),
        "party": party_of(facts.from_number),
        "state": "ended",
        "end_reason": EndReason.REFUSED.value,
        "entry_count": 0,
        "facts": msgspec.json.encode(known).decode(),
        "summary": msgspec.json.encode(summary).decode(),
    }


def _store(db: sa.Connection, rows: list[Row], dropped: Counter[int]) -> None:
    room = max(MAX_KEPT + MAX_WAITING - (db.scalar(_COUNT) or 0), 0)  # none, if `tidy` lags
    if kept := sorted(rows[:room], key=lambda row: row["id"]):  # one order, against deadlocks
        db.execute(insert_into(db.dialect.name, calls).on_conflict_do_nothing(), kept)
    _count(db, dropped + Counter(_quarter_hour(row["started_us"]) for row in rows[room:]))


def _count(db: sa.Connection, dropped: Counter[int]) -> None:
    for started_us, count in sorted(dropped.items()):
        insert = insert_into(db.dialect.name, dropped_refusals).values((started_us, count))
        more = {"calls": dropped_refusals.c.calls + count}
        db.execute(insert.on_conflict_do_update(index_elements=["started_us"], set_=more))


def _withdrawn(db: sa.Connection, taken_us: dict[str, int]) -> list[str]:
    """A refusal after the call began stays: its caller was transferred, and routed back to us."""
    found = db.execute(sa.select(calls.c.id, calls.c.started_us).where(calls.c.id.in_(taken_us)))
    return [call_id for call_id, us in found if us < taken_us[call_id] + _CLOCK_SLACK_US]


def _delete_surplus(db: sa.Connection) -> bool:
    serials = db.scalars(_SURPLUS.offset(MAX_KEPT).limit(deleting.CALLS_AT_ONCE)).all()
    deleted = deleting.delete_some(db, calls.c.serial.in_(serials))
    _count(db, Counter(_quarter_hour(row.started_us) for row in deleted))
    return bool(deleted)
