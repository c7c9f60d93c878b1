"""Reviews finished calls. The queue is in the database, so a review outlives its node."""

import asyncio
from collections.abc import Collection, Mapping
from datetime import tzinfo
from typing import NamedTuple

import aiohttp
import msgspec
import sqlalchemy as sa
import structlog

from bridge.records import reading
from bridge.records.backend import StoreError
from bridge.records.database import Database
from bridge.records.leases import Leases
from bridge.records.review import ReviewError, review_call
from bridge.records.schema import Row, calls, now_us
from bridge.records.settings import ReviewSettings

RETRY_WAITS_S = (1, 4, 16)
LEASE_S = 10  # renewed while a request runs, so a dead node's reviews soon fall due again
_LONGEST_WAIT_S = 60  # that a server may ask for
_AT_ONCE = 20
_UNCLAIMED_S = 3600

_IS_QUEUED = calls.c.review_due_us.is_not(None)
_IS_OUR_AGENTS = calls.c.agent.in_(sa.bindparam("agents", expanding=True))
_LEASES = Leases(calls.c.review_due_us, calls.c.review_attempts, _IS_OUR_AGENTS)
# It matches no row if the call was deleted, was taken over by another node, or was live after all.
_UPDATE_OURS = calls.update().where(
    calls.c.id == sa.bindparam("call_id"),
    calls.c.review_attempts == sa.bindparam("attempt"),
    _IS_QUEUED,
)
_SAVE = _UPDATE_OURS.where(calls.c.state == sa.bindparam("reviewed_state"))
_GIVE_UP = calls.update().where(calls.c.review_due_us < sa.bindparam("before_us"), ~_IS_OUR_AGENTS)

log = structlog.get_logger()


class AgentReview(NamedTuple):
    settings: ReviewSettings
    time_zone: tzinfo


class _Attempt(NamedTuple):
    number: int
    task: asyncio.Task[Row | None]  # gives the values to save


class Reviewer:
    """Reviews each queued call on one node, with a few retries, and stores the result.

    Call `advance` about once a second. `problems` says, by agent, why the latest attempt failed.
    """

    def __init__(self, database: Database, http: aiohttp.ClientSession) -> None:
        self._database, self._http = database, http
        self._attempts: dict[str, _Attempt] = {}  # by call id, until their results are stored
        self._advancing = asyncio.Lock()
        self.problems: dict[str, str] = {}

    async def advance(self, agents: Mapping[str, AgentReview], *, starts_more: bool = True) -> None:
        """Store the results that have come, renew the other leases, and start what is due."""
        async with self._advancing:
            if not (agents or self._attempts):
                return
            done = {key: each for key, each in self._attempts.items() if each.task.done()}
            results = [each.task.result() for each in done.values()]
            running = {key: x.number for key, x in self._attempts.items() if key not in done}
            room = _AT_ONCE - len(running) if starts_more else 0
            leased = await self._database.write(_exchange, results, running, list(agents), room)
            for call_id in done:
                del self._attempts[call_id]
            for call_id, number in leased.items():
                if stale := self._attempts.get(call_id):  # the call had been taken for dead
                    stale.task.cancel()
                task = asyncio.create_task(self._attempt(call_id, number, agents))
                self._attempts[call_id] = _Attempt(number, task)

    async def finish(self, agents: Mapping[str, AgentReview], wait_s: float) -> None:
        """Before a stop. What takes longer stays queued."""
        await self.advance(agents)
        if tasks := [each.task for each in self._attempts.values()]:
            await asyncio.wait(tasks, timeout=wait_s)
            await self.advance(agents, starts_more=False)

    async def cancel(self) -> None:
        tasks = [each.task for each in self._attempts.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def give_up_unclaimed(self, agents: Collection[str]) -> None:
        """Fail the reviews that no node takes, as their agent has lost its `review` table."""
        values = _stored("failed", error="no running bridge has a review for this agent")
        values |= {"before_us": now_us() - _UNCLAIMED_S * 10**6, "agents": list(agents)}
        await self._database.write(lambda db: db.execute(_GIVE_UP, values).close())

    async def _attempt(
        self, call_id: str, number: int, agents: Mapping[str, AgentReview]
    ) -> Row | None:
        """None leaves the review to fall due again when its lease ends."""
        try:
            record = await reading.one(self._database, call_id)
        except StoreError:
            return None
        except Exception:
            log.exception("a record cannot be read", call=call_id)
            return None
        if record is None:
            return None
        agent = record["agent"]
        try:
            values = await self._review(record, number, agents[agent])
        except ReviewError as error:
            self.problems[agent] = str(error)
            log.warning("review failed", call=call_id, detail=str(error), attempt=number)
            values = _after_failure(error, number, record["summary"])
        return values | {"call_id": call_id, "attempt": number, "reviewed_state": record["state"]}

    async def _review(self, record: Row, number: int, agent: AgentReview) -> Row:
        if number > len(RETRY_WAITS_S) + 1:
            raise ReviewError("its last attempt was cut short")
        try:
            review = await review_call(self._http, agent.settings, record, agent.time_zone)
        except ReviewError:
            raise
        except Exception as error:  # one odd record must not stop the queue
            log.exception("review crashed", call=record["id"])
            raise ReviewError(f"it crashed ({type(error).__name__})", is_lasting=True) from None
        if review is None:
            return _stored("skipped")
        self.problems.pop(record["agent"], None)
        return _stored("done", review.summary, review.outcome)


def _after_failure(error: ReviewError, number: int, earlier_summary: str | None) -> Row:
    values = _stored("failed", error.summary or earlier_summary, error=error.detail)
    if error.is_lasting or number > len(RETRY_WAITS_S):
        return values
    wait_s = max(RETRY_WAITS_S[number - 1], min(error.retry_after_s, _LONGEST_WAIT_S))
    return values | {"review_state": "pending", "review_due_us": now_us() + int(wait_s * 1e6)}


def _stored(
    state: str, summary: str | None = None, outcome: Row | None = None, error: str | None = None
) -> Row:
    review = msgspec.json.encode({"summary": summary, "outcome": outcome, "review_error": error})
    return {"review_state": state, "review_due_us": None, "review": review.decode()}


def _exchange(
    db: sa.Connection,
    results: list[Row | None],
    running: dict[str, int],
    agents: list[str],
    room: int,
) -> dict[str, int]:
    for values in filter(None, results):
        db.execute(_SAVE, values)
    until_us = now_us() + int(LEASE_S * 1e6)
    for call_id, number in running.items():
        db.execute(_UPDATE_OURS, {"call_id": call_id, "attempt": number, "review_due_us": until_us})
    return _LEASES.take(db, room, LEASE_S, {"agents": agents})
