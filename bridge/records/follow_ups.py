"""What follows a call's end: its review, and then its webhook."""

import time
from collections.abc import Callable, Iterator
from math import inf

import aiohttp
import sqlalchemy as sa

from bridge.legs.schedule import timeout
from bridge.records.database import Database
from bridge.records.end_hook import EndHookSender
from bridge.records.policy import Policy
from bridge.records.reviewer import Reviewer
from bridge.records.schema import calls, now_us
from bridge.records.settings import REVIEW_TIMEOUT_S

LOOK_EVERY_S = 5  # for work that another process has queued and left
REVIEW_GRACE_S = 30  # that a webhook waits for its review, beyond one request's timeout
_LAST_REVIEWS_S = 5
_LAST_HOOKS_S = 3


class _Queue:
    """Says whether a queue in the calls' rows has work, mostly without asking the database.

    Work counts from `early_s` before it is due.
    """

    def __init__(self, database: Database, due_us: sa.Column[int], early_s: float = 0) -> None:
        self._database, self._early_s = database, early_s
        self._first_due = sa.select(sa.func.min(due_us)).where(due_us.is_not(None))
        self._next_look_at = -inf
        self.was_added_to = False

    async def has_work(self) -> bool:
        if self.was_added_to:
            self.was_added_to, self._next_look_at = False, -inf
            return True
        if time.monotonic() < self._next_look_at:
            return False
        due_us = await self._database.write(lambda db: db.scalar(self._first_due))
        wait_s = inf if due_us is None else (due_us - now_us()) / 1e6 - self._early_s
        self._next_look_at = time.monotonic() + min(wait_s, LOOK_EVERY_S)
        return wait_s <= 0


class FollowUps:
    """Call `advance_reviews` and `advance_hooks` about once a second. They raise `StoreError`."""

    def __init__(
        self, database: Database, http: aiohttp.ClientSession, policy: Callable[[], Policy]
    ) -> None:
        self._policy = policy
        self._reviewer, self._sender = Reviewer(database, http), EndHookSender(database, http)
        # A running review is due only when its lease ends, but needs attention all along.
        self._reviews = _Queue(database, calls.c.review_due_us, early_s=inf)
        self._hooks = _Queue(database, calls.c.hook_due_us)

    def note_closed_calls(self) -> None:
        """After this process has stored a call as closed, which queues its follow-ups."""
        self._reviews.was_added_to = self._hooks.was_added_to = True

    async def advance_reviews(self) -> None:
        # With no review in the config, the reviewer only finishes those from before a reload.
        if not self._policy().reviews or await self._reviews.has_work():
            await self._reviewer.advance(self._policy().reviews)

    async def give_up_reviews(self) -> None:
        await self._reviewer.give_up_unclaimed(self._policy().reviews)

    async def advance_hooks(self) -> None:
        if self._policy().end_hook and await self._hooks.has_work():
            await self.send_hooks()

    async def send_hooks(self) -> None:
        policy = self._policy()
        if policy.end_hook:
            timeouts_s = (each.settings.timeout_s for each in policy.reviews.values())
            wait_s = max(timeouts_s, default=REVIEW_TIMEOUT_S) + REVIEW_GRACE_S
            await self._sender.send_due(policy.end_hook, wait_s)

    async def finish(self) -> None:
        """Before a stop. What takes longer stays queued. May raise `TimeoutError`."""
        await self._reviewer.finish(self._policy().reviews, _LAST_REVIEWS_S)
        async with timeout(_LAST_HOOKS_S):
            await self.send_hooks()

    async def cancel(self) -> None:
        await self._reviewer.cancel()

    def problems(self) -> Iterator[str]:
        policy = self._policy()
        if policy.end_hook:
            yield self._sender.problem
        for agent, problem in self._reviewer.problems.items():
            if agent in policy.reviews:
                yield f"agents.{agent}.review fails: {problem}"
