"""The webhook at a call's end. Its queue is in the database, so any node can send it."""

import asyncio

import aiohttp
import sqlalchemy as sa
import structlog

from bridge.legs.schedule import timeout
from bridge.records import reading
from bridge.records.database import Database
from bridge.records.schema import Row, calls, now_us
from bridge.records.settings import CallEndHook
from bridge.wire.webhooks import WebhookError

MAX_ATTEMPTS = 80  # about three days
_LONGEST_WAIT_S = 3600
_AT_ONCE = 100
_LEASE_SLACK_S = 10

_IS_DUE = calls.c.hook_due_us <= sa.bindparam("now_us")
_AMONG = calls.c.id.in_(sa.bindparam("ids", expanding=True))
_DUE = sa.select(calls.c.id).where(_IS_DUE).order_by(calls.c.hook_due_us).limit(_AT_ONCE)
_DUE = _DUE.with_for_update(skip_locked=True)
_LEASE = calls.update().where(_AMONG, _IS_DUE)
_LEASE = _LEASE.values(
    hook_due_us=sa.bindparam("until_us"), hook_attempts=calls.c.hook_attempts + 1
)
_LEASED = sa.select(calls.c.id, calls.c.hook_attempts).where(
    _AMONG, calls.c.hook_due_us == sa.bindparam("until_us")
)
_SAVE_OUTCOME = calls.update().filter_by(
    id=sa.bindparam("call_id"),
    hook_attempts=sa.bindparam("attempt"),
    state=sa.bindparam("sent_state"),
)

log = structlog.get_logger()


class EndHookSender:
    """Delivers each queued webhook at least once, retrying with backoff up to `MAX_ATTEMPTS`.

    `problem` says why the latest attempt failed, and is empty after a success.
    """

    def __init__(self, database: Database, http: aiohttp.ClientSession) -> None:
        self._database, self._http = database, http
        self._sending = asyncio.Lock()
        self.problem = ""

    async def send_due(self, hook: CallEndHook) -> None:
        async with self._sending:
            while due := await self._database.write(_lease, hook.timeout_s + _LEASE_SLACK_S):
                await self._send_all(hook, due)

    async def _send_all(self, hook: CallEndHook, attempts: dict[str, int]) -> None:
        """Read the records one at a time, so that the requests do not all start in one burst."""
        sends = []
        try:
            for call_id, attempt in attempts.items():
                record = await reading.one(self._database, call_id)
                if record and record["webhook"] == "pending":  # not deleted or live again
                    sends.append(asyncio.create_task(self._send(hook, record, attempt)))
            if outcomes := await asyncio.gather(*sends):
                await self._database.write(lambda db: db.execute(_SAVE_OUTCOME, outcomes).close())
        finally:
            for send in sends:
                send.cancel()

    async def _send(self, hook: CallEndHook, record: Row, attempt: int) -> Row:
        """Make one attempt, and return the values for `_SAVE_OUTCOME`."""
        call_id, state, due_us = record["id"], "delivered", None
        # A node that was only cut off sends the true ending later, and that is not a repeat.
        webhook_id = f"{'end' if record['state'] == 'ended' else 'interrupted'}-{call_id}"
        del record["webhook"]
        payload = {"type": "call.end", "call": record}
        try:
            async with timeout(hook.timeout_s):
                await hook.post(self._http, hook.url, webhook_id, payload)
            self.problem = ""
        except (WebhookError, TimeoutError) as error:
            detail = str(error) or f"no answer within {hook.timeout_s:g} s"
            self.problem = f"the call_end hook fails: {detail}"
            log.warning("end hook failed", call=call_id, detail=detail, attempt=attempt)
            state = "pending" if attempt < MAX_ATTEMPTS else "failed"
            if state == "pending":
                wait_s = min(hook.first_retry_s * 3 ** (attempt - 1), _LONGEST_WAIT_S)
                due_us = now_us() + int(wait_s * 1e6)
        sent = {"call_id": call_id, "attempt": attempt, "sent_state": record["state"]}
        return sent | {"hook_state": state, "hook_due_us": due_us}


def _lease(db: sa.Connection, lease_s: float) -> dict[str, int]:
    """Reserve due webhooks by postponing them. Returns each call's attempt number, by id."""
    now = now_us()
    values: Row = {"now_us": now, "until_us": now + int(lease_s * 1e6)}
    if not (ids := db.scalars(_DUE, values).all()):
        return {}
    db.execute(_LEASE, values | {"ids": ids})  # SQLite locked none, so another node may have some
    return {row.id: row.hook_attempts for row in db.execute(_LEASED, values | {"ids": ids})}
