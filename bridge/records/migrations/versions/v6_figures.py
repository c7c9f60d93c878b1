"""Calls' figures in blocks, the queue that keeps them and the words current, and lost refusals."""

from alembic import op
from sqlalchemy import BigInteger, Column, Integer, LargeBinary, select

from bridge.records import blocks, stored_calls
from bridge.records.figures import Block
from bridge.records.schema import calls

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
    """Count each call by its own row. Its events and words take far longer, so they are queued."""
    db, serial, last = op.get_bind(), calls.c.serial, -1
    op.execute(
        "INSERT INTO unindexed_calls SELECT serial, 0 FROM calls WHERE open_until_us IS NULL"
    )
    some = select(serial).order_by(serial).limit(blocks.CALLS_IN_A_BLOCK)
    while serials := db.scalars(some.where(serial > last)).all():
        found = stored_calls.read(db, serial.between(serials[0], last := serials[-1]))
        blocks.insert(db, serials[0], Block.of(found))
