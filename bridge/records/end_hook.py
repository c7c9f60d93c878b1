"""The webhook at a call's end. Its queue is in the database, so any node can send it."""

import asyncio
import time

import aiohttp
import sqlalchemy as sa
import structlog

from bridge.legs.schedule import timeout
from bridge.records import reading
from bridge.records.database import Database
from bridge.records.leases import Leases
from bridge.records.schema import Row, calls, now_us
from bridge.records.settings import CallEndHook
from bridge.wire.webhooks import WebhookError

MAX_ATTEMPTS = 80  # about three days
_LONGEST_WAIT_S = 3600
_AT_ONCE = 100
_LEASE_SLACK_S = 10

_LEASES = Leases(
    calls.c.hook_due_us,
    calls.c.hook_attempts,
    calls.c.review_due_us.is_(None)
    | (calls.c.hook_attempts > 0)
    | (calls.c.hook_due_us < sa.bindparam("waited_since_us")),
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
        self._started_at = time.monotonic()
        self.problem = ""

    async def send_due(self, hook: CallEndHook, review_wait_s: float) -> None:
        """A webhook waits that long for its call's review, and afresh after a restart."""
        is_fresh = time.monotonic() - self._started_at < review_wait_s
        values = {"waited_since_us": 0 if is_fresh else now_us() - int(review_wait_s * 1e6)}
        lease_s = hook.timeout_s + _LEASE_SLACK_S
        async with self._sending:
            while due := await self._database.write(_LEASES.take, _AT_ONCE, lease_s, values):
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
