"""Work on calls that is queued in their rows, so that any node can do it, and one at a time."""

import sqlalchemy as sa

from bridge.records.schema import Row, calls, now_us

_AMONG = calls.c.id.in_(sa.bindparam("ids", expanding=True))


class Leases:
    """A node reserves due work by postponing it, so the work falls due again if the node dies.

    `due_us` is null where there is none. Only calls that meet `condition` are taken.
    """

    def __init__(
        self, due_us: sa.Column[int], attempts: sa.Column[int], condition: sa.ColumnElement[bool]
    ) -> None:
        is_due = due_us <= sa.bindparam("now_us")
        until_us = sa.bindparam("until_us", type_=due_us.type)
        due = sa.select(calls.c.id).where(is_due, condition).order_by(due_us)
        self._due = due.limit(sa.bindparam("count")).with_for_update(skip_locked=True)
        lease = calls.update().where(_AMONG, is_due)
        self._lease = lease.values({due_us: until_us, attempts: attempts + 1})
        self._leased = sa.select(calls.c.id, attempts).where(_AMONG, due_us == until_us)

    def take(self, db: sa.Connection, count: int, lease_s: float, values: Row) -> dict[str, int]:
        """Returns each call's attempt number, by id. `values` are the condition's parameters."""
        now = now_us()
        times: Row = {"now_us": now, "until_us": now + int(lease_s * 1e6)}
        if not (ids := db.scalars(self._due, values | times | {"count": count}).all()):
            return {}
        chosen = times | {"ids": ids}
        db.execute(self._lease, chosen)  # SQLite locked none, so another node may have some
        return dict(db.execute(self._leased, chosen).all())
