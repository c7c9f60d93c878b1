"""Calls' figures in blocks, the queue that keeps them and the words current, and lost refusals."""

import numpy as np
from alembic import op
from sqlalchemy import BigInteger, Column, Integer, LargeBinary, text

from bridge.records import blocks
from bridge.records.figures import HEAD, SHORT, SUMS, Block, coded
from bridge.records.stored_calls import Kind

revision = "6"
down_revision = "5"

_ARRAYS = "kinds", "heads", "sums", "labels", "delays_ms"
_WATCHED = (
    "started_us, agent, state, end_reason, open_until_us, entry_count, facts, summary, review"
)
_CHANGES = {"insert": "INSERT", "update": f"UPDATE OF {_WATCHED}", "delete": "DELETE"}
_QUEUE = (
    "INSERT INTO unindexed_calls (serial, mark) VALUES ({}, {}) "
    "ON CONFLICT (serial) DO UPDATE SET mark = excluded.mark"
)
_NEXT_CALLS = text(
    "SELECT serial, started_us, agent, state, end_reason FROM calls "
    "WHERE serial > :last ORDER BY serial LIMIT :count"
)


def upgrade() -> None:
    key = BigInteger().with_variant(Integer, "sqlite")
    op.create_table(
        "figure_blocks",
        Column("first_serial", key, primary_key=True, autoincrement=False),
        *(Column(x, BigInteger, nullable=False) for x in ("last_serial", "first_us", "last_us")),
        *(Column(name, LargeBinary, nullable=False) for name in _ARRAYS),
    )
    op.create_table(
        "unindexed_calls",
        Column("serial", key, primary_key=True, autoincrement=False),
        Column("mark", BigInteger, nullable=False),
    )
    op.create_table(
        "dropped_refusals",
        Column("started_us", key, primary_key=True, autoincrement=False),
        Column("calls", BigInteger, nullable=False),
    )
    if op.get_bind().dialect.name == "sqlite":
        _create_triggers("BEGIN {queue}; END")
    else:
        for name in _ARRAYS:  # compressing them would cost more time than it saves
            op.execute(f"ALTER TABLE figure_blocks ALTER {name} SET STORAGE EXTERNAL")
        queue = _QUEUE.format("coalesce(NEW.serial, OLD.serial)", "1 + random() * 1e15")
        op.execute(
            "CREATE FUNCTION queue_call() RETURNS trigger LANGUAGE plpgsql "
            f"AS $$ BEGIN {queue}; RETURN NULL; END $$"
        )
        _create_triggers("EXECUTE FUNCTION queue_call()")
    _outline_calls()
    for column in ("agent", "state"):
        op.drop_index(f"calls_by_{column}")


def _create_triggers(action: str) -> None:
    for name, change in _CHANGES.items():
        row = "OLD" if name == "delete" else "NEW"
        queue = _QUEUE.format(f"{row}.serial", "random() | 1")
        op.execute(
            f"CREATE TRIGGER queue_call_on_{name} AFTER {change} ON calls FOR EACH ROW "
            f"WHEN ({row}.open_until_us IS NULL) {action.format(queue=queue)}"
        )


def _outline_calls() -> None:
    """Only what a list needs, as nothing can be written meanwhile. The rest is queued."""
    db, last = op.get_bind(), -1
    op.execute(
        "INSERT INTO unindexed_calls SELECT serial, 0 FROM calls WHERE open_until_us IS NULL"
    )
    while rows := db.execute(_NEXT_CALLS, {"last": last, "count": blocks.CALLS_IN_A_BLOCK}).all():
        serials, times_us, *columns = zip(*rows, strict=True)
        kinds, codes = coded(list(zip(*columns, strict=True)))
        heads, sums = np.zeros(len(rows), HEAD), np.zeros(len(rows), SUMS)
        heads["serial"], heads["started_us"], heads["kind"] = serials, times_us, codes
        sums["cost_usd"] = np.nan
        block = Block([Kind.of(*kind) for kind in kinds], heads, sums, np.empty(0, SHORT), {})
        blocks.insert(db, serials[0], block)
        last = serials[-1]
