"""The queue of outbound calls: jobs for `Database.queue`, which all nodes share.

A dial is `queued`, `calling` or `done`. Every change begins by locking the one row of
`queue_state`, so changes happen one at a time, in both kinds of database.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

import sqlalchemy as sa

from bridge.legs.facts import EndReason
from bridge.records.schema import Row, dial_keys, dials, do_not_call, now_us, queue_state
from bridge.records.worker import throttled

MAX_DIALS = 1_000_000  # that are queued or calling
LEASE_S = 60  # a process that has not reported for this long is taken for dead
AT_ONCE = 500  # rows that one job changes, so that the lock is soon free again
_INSERTED_AT_ONCE = 50
_RETRIED = (EndReason.BUSY, EndReason.NO_ANSWER)

# Both are true of exactly the queued dials. Each matches only one partial index, which forces the
# planner's choice: with statistics from before a long list came, PostgreSQL would scan the other.
_IS_IN_A_LANE = sa.text("due_us IS NOT NULL AND lane <> ''")
_CAN_EXPIRE = sa.text("due_us IS NOT NULL AND expires_us <> 0")
_IS_CALLING = dials.c.lease_us.is_not(None)
# Built once: building a statement costs more than running it, and leaves cyclic garbage.
_VALUES: sa.BindParameter[str] = sa.bindparam("values", expanding=True)
_DATABASE_CLOCK = sa.text("SELECT CAST(extract(epoch FROM clock_timestamp()) * 1e6 AS bigint)")
_STATE = sa.select(queue_state)
_SET_STATE = queue_state.update()
_COUNT = _SET_STATE.values(open_dials=queue_state.c.open_dials + sa.bindparam("more"))
_KEYS = sa.select(dial_keys).where(dial_keys.c.key_hash.in_(_VALUES))
_BARRED = sa.select(do_not_call.c.number).where(do_not_call.c.number.in_(_VALUES))
_ADD, _ADD_KEY = dials.insert().inline(), dial_keys.insert()
_SET = dials.update().where(dials.c.serial == sa.bindparam("of_serial"))
_SET_ALL = dials.update().where(dials.c.serial.in_(_VALUES))
_NEXT_HEAD = sa.select(dials).where(_IS_IN_A_LANE, dials.c.lane > sa.bindparam("after"))
_NEXT_HEAD = _NEXT_HEAD.order_by(dials.c.lane, dials.c.due_us, dials.c.serial).limit(1)
_BY_ID = sa.select(dials).where(dials.c.id == sa.bindparam("id"))
_OWNED = sa.select(dials).where(dials.c.owner == sa.bindparam("owner"))
_SOME = sa.select(dials.c.serial, dials.c.keeps_number).limit(AT_ONCE)
_EXPIRED = _SOME.where(_CAN_EXPIRE, dials.c.expires_us <= sa.bindparam("now_us"))
_EXPIRED = _EXPIRED.order_by(dials.c.expires_us)
_ABANDONED = _SOME.where(
    _IS_CALLING,
    dials.c.owner != sa.bindparam("owner"),
    (dials.c.lease_us < sa.bindparam("now_us")) | (dials.c.node == sa.bindparam("node")),
).order_by(dials.c.lease_us)  # or PostgreSQL scans the table until it has statistics
_CLOSE = _SET_ALL.values(state="done", due_us=None, lease_us=None, request=None)
_EXPIRE = _CLOSE.values(end_reason=sa.func.coalesce(dials.c.end_reason, "expired"))
_FORGET_NUMBER = _SET_ALL.values(to_number=None, party=None, callee=None)


class DialEnd(StrEnum):
    """How a dial can end, beside the endings of its calls."""

    CANCELLED = "cancelled"
    EXPIRED = "expired"
    DO_NOT_CALL = "do_not_call"
    NOT_ALLOWED = "not_allowed"
    INTERRUPTED = "interrupted"


class QueueFull(Exception):
    pass


class Lane(NamedTuple):
    """Dials that wait for the same things, so that only the first of them need be looked at."""

    is_listed: bool
    agent: str
    time_zone: str  # empty for that of the config

    def __str__(self) -> str:
        return f"{self.is_listed:d} {self.agent} {self.time_zone}"

    @classmethod
    def parse(cls, text: str) -> Lane:
        is_listed, agent, time_zone = text.split(" ", 2)
        return cls(is_listed == "1", agent, time_zone)


@dataclass(frozen=True)
class NewDial:
    key_hash: str | None
    request_hash: str
    row: Row | None  # None if it is faulty, which does not matter to a repeat


@dataclass(frozen=True)
class Added:
    id: str | None  # None if it is faulty
    is_repeat: bool = False
    is_barred: bool = False
    is_conflict: bool = False  # its key belongs to another request


@dataclass(frozen=True)
class Owner:
    """One run of one node."""

    token: str
    node: str


def call_id(dial_id: str, attempt: int) -> str:
    return dial_id if attempt == 1 else f"{dial_id}r{attempt}"


def lock(db: sa.Connection) -> None:
    count_open(db, 0)


def count_open(db: sa.Connection, more: int) -> None:
    db.execute(_COUNT, {"more": more})


def open_dials(db: sa.Connection) -> int:
    count: int = db.execute(_STATE).one().open_dials
    return count


def add(db: sa.Connection, wanted: Sequence[NewDial], *, dry_run: bool) -> list[Added]:
    """Queue all the new dials; or none, if any is faulty. May raise `QueueFull`."""
    if not dry_run:
        lock(db)
    hashes = [each.key_hash for each in wanted if each.key_hash]
    holders = {key.key_hash: key for key in db.execute(_KEYS, {"values": hashes})}
    barred = _barred(db, [each.row["callee"] for each in wanted if each.row])
    now, results, rows, keys = _now_us(db), [], [], []
    for each in throttled(wanted):
        if holder := holders.get(each.key_hash):
            if holder.request_hash == each.request_hash:
                results.append(Added(holder.call_id, is_repeat=True))
            else:
                results.append(Added(None, is_conflict=True))
        elif row := each.row:
            results.append(Added(row["id"], is_barred=row["callee"] in barred))
            rows.append(row | {"queued_us": now, "due_us": max(now, row["due_us"])})
            if each.key_hash:
                key = {"key_hash": each.key_hash, "request_hash": each.request_hash}
                keys.append(key | {"call_id": row["id"]})
        else:
            results.append(Added(None))
    if not (rows and all(result.id for result in results)):
        return results
    if open_dials(db) + len(rows) > MAX_DIALS:
        raise QueueFull
    if not dry_run:
        for statement, values in ((_ADD, rows), (_ADD_KEY, keys)):
            for at in throttled(range(0, len(values), _INSERTED_AT_ONCE)):
                db.execute(statement, values[at : at + _INSERTED_AT_ONCE])
        count_open(db, len(rows))
        if barred:
            end_queued(db, dials.c.callee.in_(barred), DialEnd.DO_NOT_CALL)
    return results


def claim(
    db: sa.Connection, owner: Owner, gap_s: float, may_place: Callable[[Lane], bool]
) -> sa.Row[Any] | float:
    """Take the next dial, as it was before; or else say how many seconds there is none for.

    `gap_s` lies between any two claims of the fleet. The owner must `report` from then on.
    """
    if isinstance(found := _next(db, gap_s, may_place), float):  # an idle node writes nothing
        return found
    lock(db)
    if isinstance(dial := _next(db, gap_s, may_place), float):
        return dial
    now = _now_us(db)
    if _barred(db, [dial.callee]):
        _close(db, [dial], DialEnd.DO_NOT_CALL)
        return 0.0
    calling = {"state": "calling", "due_us": None, "attempts": dial.attempts + 1}
    held = {"owner": owner.token, "node": owner.node, "lease_us": now + LEASE_S * 10**6}
    _set(db, dial, calling | held)
    db.execute(_SET_STATE, {"last_claim_us": now})
    return dial


def _next(
    db: sa.Connection, gap_s: float, may_place: Callable[[Lane], bool]
) -> sa.Row[Any] | float:
    """A dial that is in no list goes first: somebody may be waiting for that call."""
    now = _now_us(db)
    heads = [
        head
        for head in throttled(_heads(db))
        if head.expires_us > now and may_place(Lane.parse(head.lane))
    ]
    if not (due := [head for head in heads if head.due_us <= now]):
        return min(((head.due_us - now) / 1e6 for head in heads), default=float("inf"))
    since_s: float = (now - db.execute(_STATE).one().last_claim_us) / 1e6
    if abs(since_s) < gap_s:  # it is negative if the clock was set back
        return gap_s - since_s
    return min(due, key=lambda head: (head.list_name is not None, head.due_us, head.serial))


def _heads(db: sa.Connection) -> Iterator[sa.Row[Any]]:
    """The first dial of each lane, by one step through the index for each."""
    after = ""
    while head := db.execute(_NEXT_HEAD, {"after": after}).first():
        yield head
        after = head.lane


def report(
    db: sa.Connection, owner: Owner, live: Collection[str], endings: Mapping[str, str]
) -> None:
    """Say what has become of the owner's claims, by call id. Reporting twice does no harm.

    One that is neither live nor ended was never placed, and goes back to the queue.
    """
    lock(db)
    now, renewed = _now_us(db), []
    for dial in throttled(db.execute(_OWNED, {"owner": owner.token}).all()):
        its_call = call_id(dial.id, dial.attempts)
        if its_call not in live:
            _settle(db, dial, endings.get(its_call), now)
        elif dial.state == "calling":
            renewed.append(dial.serial)
    if renewed:
        db.execute(_SET_ALL, {"values": renewed, "lease_us": now + LEASE_S * 10**6})


def adopt(db: sa.Connection, owner: Owner, its_call: str) -> None:
    """For a call that the owner has taken back. It must `report` that call from then on."""
    lock(db)
    dial = db.execute(_BY_ID, {"id": its_call.partition("r")[0]}).first()
    if dial and dial.state != "queued" and call_id(dial.id, dial.attempts) == its_call:
        _set(db, dial, {"owner": owner.token, "node": owner.node})


def _settle(db: sa.Connection, dial: sa.Row[Any], reason: str | None, now: int) -> None:
    was_placed = reason not in (None, DialEnd.NOT_ALLOWED)
    _set(db, dial, {"owner": None, "attempts": dial.attempts - (not was_placed)})
    queued = {"state": "queued", "lease_us": None}
    retry_us = now + dial.retry_after_us
    if dial.state == "done":  # another node took this one for dead
        _set(db, dial, {"end_reason": reason or dial.end_reason})
    elif reason is None and not dial.is_cancelled:
        _set(db, dial, queued | {"due_us": dial.queued_us})
    elif reason in _RETRIED and dial.attempts <= dial.retries and retry_us < dial.expires_us:
        _set(db, dial, queued | {"due_us": retry_us, "end_reason": reason})
    else:
        _close(db, [dial], reason or DialEnd.CANCELLED)


def expire(db: sa.Connection) -> int:
    """End some dials whose time has passed, and count them. One that was tried keeps its ending."""
    return _close_found(db, _EXPIRED, {"now_us": _now_us(db)}, DialEnd.EXPIRED)


def interrupt_abandoned(db: sa.Connection, owner: Owner, *, holds_name: bool) -> int:
    """End the dials of dead processes. Their people may have been rung, so none is placed again.

    Whoever holds a node's name knows that its earlier runs are dead.
    """
    values = {"owner": owner.token, "now_us": _now_us(db), "node": owner.node if holds_name else ""}
    return _close_found(db, _ABANDONED, values, DialEnd.INTERRUPTED)


def end_queued(db: sa.Connection, which: sa.ColumnElement[bool], reason: DialEnd) -> int:
    """End up to `AT_ONCE` of those dials that are queued, and count them."""
    return _close_found(db, _SOME.where(which, dials.c.state == "queued"), {}, reason)


def cancel_calling(db: sa.Connection, which: sa.ColumnElement[bool]) -> int:
    """Their calls go on, but there will be no other. Returns how many there are."""
    lock(db)
    calling = dials.update().where(which, dials.c.state == "calling")
    return db.execute(calling.values(is_cancelled=True, retries=0)).rowcount


def _close_found(db: sa.Connection, query: sa.Select[Any], values: Row, reason: DialEnd) -> int:
    if not db.execute(query, values).first():
        return 0
    lock(db)
    if found := db.execute(query, values).all():
        _close(db, found, reason)
    return len(found)


def _close(db: sa.Connection, found: Sequence[sa.Row[Any]], reason: str) -> None:
    """The params go here. Only a call's record keeps them, as the settings allow."""
    chosen = {"values": [dial.serial for dial in found]}
    if reason == DialEnd.EXPIRED:
        db.execute(_EXPIRE, chosen)
    else:
        db.execute(_CLOSE, chosen | {"end_reason": str(reason)})
    if unrecorded := [dial.serial for dial in found if not dial.keeps_number]:
        db.execute(_FORGET_NUMBER, {"values": unrecorded})
    count_open(db, -len(found))


def _set(db: sa.Connection, dial: sa.Row[Any], values: Mapping[str, Any]) -> None:
    db.execute(_SET, {"of_serial": dial.serial, **values})


def _barred(db: sa.Connection, numbers: Sequence[str]) -> set[str]:
    return set(db.scalars(_BARRED, {"values": numbers}))


def _now_us(db: sa.Connection) -> int:
    """One clock for the fleet, so that no node's own can break the pace or a lease."""
    return now_us() if db.dialect.name == "sqlite" else int(db.scalar(_DATABASE_CLOCK))
