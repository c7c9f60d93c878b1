"""Files of deleted calls that a node has yet to remove from its own disk."""

from collections.abc import Sequence

import sqlalchemy as sa

from bridge.legs.machine import split_name
from bridge.records.database import MAINTENANCE_DEADLINE_S, Database
from bridge.records.nodes import nodes
from bridge.records.schema import calls, metadata, now_us
from bridge.records.writing import upsert

KEEP_US = 30 * 86_400_000_000  # for a node that is switched off, or gone for good
_AT_ONCE = 100

left_recordings = sa.Table(
    "left_recordings",
    metadata,
    sa.Column("node", sa.Text, primary_key=True),
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("deleted_us", sa.BigInteger),
)


def note(db: sa.Connection, serials: Sequence[int]) -> None:
    """Before these calls are deleted. One that was taken back has a part on each node it was on."""
    query = sa.select(calls.c.node, calls.c.recording, calls.c.epoch)
    query = query.where(calls.c.serial.in_(serials), calls.c.recording.is_not(None))
    if rows := db.execute(query).all():
        every_node = db.scalars(sa.select(nodes.c.name)).all()
        left = [
            {"node": node, "name": row.recording, "deleted_us": now_us()}
            for row in rows
            for node in {split_name(row.node)[0], *(every_node if row.epoch else ())}
        ]
        db.execute(upsert(db.dialect.name, left_recordings, ("node", "name"), "deleted_us"), left)


def nodes_with_any(db: sa.Connection) -> Sequence[str]:
    has_any = sa.exists().where(left_recordings.c.node == nodes.c.name)
    return db.scalars(sa.select(nodes.c.name).where(has_any)).all()


async def erase(database: Database, node: str) -> None:
    """Those that cannot be removed stay noted. Raises `StoreError` or `TimeoutError`."""
    after = ""
    while names := await database.maintain(_names, node, after):
        errors = await database.audio.remove(names, MAINTENANCE_DEADLINE_S)
        await database.maintain(_forget, node, [name for name in names if name not in errors])
        after = names[-1]


def _names(db: sa.Connection, node: str, after: str) -> Sequence[str]:
    name = left_recordings.c.name
    query = sa.select(name).filter_by(node=node).where(name > after)
    return db.scalars(query.order_by(name).limit(_AT_ONCE)).all()


def _forget(db: sa.Connection, node: str, names: Sequence[str]) -> None:
    is_erased = (left_recordings.c.node == node) & left_recordings.c.name.in_(names)
    is_old = left_recordings.c.deleted_us < now_us() - KEEP_US
    db.execute(left_recordings.delete().where(is_erased | is_old))
