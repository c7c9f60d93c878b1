"""The webhook at a call's end. What is owed is in the database, so any node can send it."""

import asyncio

import aiohttp
import sqlalchemy as sa
import structlog

from bridge.records import reading
from bridge.records.database import Database
from bridge.records.schema import Row, calls, now_us
from bridge.records.settings import CallEndHook
from bridge.wire.webhooks import WebhookError

MAX_ATTEMPTS = 80  # about three days
_LONGEST_WAIT_S = 3600
_AT_ONCE = 32
_LEASE_SLACK_S = 10

log = structlog.get_logger()


class EndHookSender:
    def __init__(self, database: Database, http: aiohttp.ClientSession) -> None:
        self._database, self._http = database, http
        self._sending = asyncio.Lock()
        self.problem = ""

    async def send_due(self, hook: CallEndHook) -> None:
        async with self._sending:
            await self._send_until_none_is_due(hook)

    async def _send_until_none_is_due(self, hook: CallEndHook) -> None:
        while due := await self._database.write(_lease, hook.timeout_s + _LEASE_SLACK_S):
            sends = (self._send(hook, call_id, attempt) for call_id, attempt in due.items())
            for error in await asyncio.gather(*sends, return_exceptions=True):
                if error:
                    raise error

    async def _send(self, hook: CallEndHook, call_id: str, attempt: int) -> None:
        if (record := await self._database.read(reading.one, call_id)) is None:
            return
        del record["webhook"]
        payload = {"type": "call.end", "call": record}
        outcome: Row = {"hook_state": "delivered", "hook_due_us": None}
        try:
            async with asyncio.timeout(hook.timeout_s):
                await hook.post(self._http, hook.url, f"end-{call_id}", payload)
            self.problem = ""
        except (WebhookError, TimeoutError) as error:
            detail = str(error) or f"no answer within {hook.timeout_s:g} s"
            self.problem = f"the call_end hook fails: {detail}"
            log.warning("end hook failed", call=call_id, detail=detail, attempt=attempt)
            wait_s = min(hook.first_retry_s * 3 ** (attempt - 1), _LONGEST_WAIT_S)
            outcome = {"hook_due_us": now_us() + int(wait_s * 1e6)}
            if attempt >= MAX_ATTEMPTS:
                outcome = {"hook_state": "failed", "hook_due_us": None}
        note = calls.update().filter_by(id=call_id, hook_attempts=attempt).values(outcome)
        await self._database.write(lambda db: db.execute(note).close())


def _lease(db: sa.Connection, lease_s: float) -> dict[str, int]:
    """Put off the webhooks that are due, so that no other node sends them meanwhile."""
    now, leased = now_us(), {}
    is_due = calls.c.hook_due_us <= now
    due = sa.select(calls.c.id, calls.c.hook_attempts).where(is_due).order_by(calls.c.hook_due_us)
    for call_id, attempts in db.execute(
        due.limit(_AT_ONCE).with_for_update(skip_locked=True)
    ).all():
        lease = {"hook_due_us": now + int(lease_s * 1e6), "hook_attempts": attempts + 1}
        if db.execute(calls.update().where(calls.c.id == call_id, is_due).values(lease)).rowcount:
            leased[call_id] = attempts + 1
    return leased
