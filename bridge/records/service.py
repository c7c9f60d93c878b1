"""Keeps the records of a running bridge: gathers what changed, and writes it once a second."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Awaitable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from math import inf
from pathlib import Path

import aiohttp
import structlog

from bridge.call import events
from bridge.call.call import Call
from bridge.call.events import CallClosed, CallEnded, CallEvent, CallStarted
from bridge.call.past import Past
from bridge.legs.call import Whereabouts
from bridge.legs.facts import CallFacts
from bridge.legs.machine import split_name
from bridge.legs.schedule import Timer, timeout
from bridge.legs.ticket import Ticket
from bridge.records import deleting, indexing, orphans, reading, taking_back, writing
from bridge.records.backend import StoreError
from bridge.records.database import Database
from bridge.records.end_hook import EndHookSender
from bridge.records.feed import Feed
from bridge.records.folders import Folder
from bridge.records.journal import Change, Journal
from bridge.records.node_name import NodeName, NodeNameTaken
from bridge.records.periodic import repeat
from bridge.records.recording import Recordings
from bridge.records.refusals import RefusedCalls
from bridge.records.reviewer import AgentReview, Reviewer
from bridge.records.schema import Row
from bridge.records.settings import REVIEW_TIMEOUT_S, CallEndHook, RecordSettings

WRITE_EVERY_S = 1.0
MAX_BACKLOG_BYTES = 64 << 20
CHECK_EVERY_S = 5
REVIEW_GRACE_S = 30  # that a webhook waits for its review, beyond one request's timeout
_RETENTION_EVERY_S = 3600
_ROWS_AT_ONCE = 10_000  # that one transaction touches, so that it stays well within its deadline
_GATHERED_AT_ONCE = 15  # between two turns of the event loop: about 0.3 ms of work
_CATCH_UP_S = 1
_FEED_EVERY_S = 0.2
_TAKE_BACK_DEADLINE_S = 2  # after that the caller is better served by an agent with no memory
_RETURN_WITHIN_S = 3  # after a start: by then the carriers of the last run's calls have asked again
# After one of these, a process that takes the call back would do wrong by an outdated record.
_URGENT = {
    *(CallStarted, events.LineAttached, events.ToolFinished, events.HandedOver),
    *(events.TransferFinished, CallEnded),
}
_URGENT_WITHIN_S = 0.1
_LAST_WRITE_S = 8
_LAST_REVIEWS_S = 5
_LAST_HOOKS_S = 3
_REMOVAL_SHOWN_S = 600  # long enough for any monitor of `/health` to see it

log = structlog.get_logger()


@dataclass(frozen=True)
class Policy:
    """What a reload may change. A call keeps the policy that it began with."""

    settings: RecordSettings
    end_hook: CallEndHook | None
    reviews: Mapping[str, AgentReview]  # by agent


class RecordService:
    """Observes every call, and stores its record, recording and review and sends its webhook.

    Call `open`, `start` and `stop` in that order. No call waits for storage: changes queue in
    bounded memory while it fails, and `health` says why.
    """

    def __init__(
        self, policy: Policy, node: str, data_dir: Path, http: aiohttp.ClientSession
    ) -> None:
        self.policy, self._node = policy, node
        self.database = Database(policy.settings, data_dir)
        self._recordings = Recordings(self.database.audio.path)
        self._name = NodeName(self.database, node)
        self._data_folder = Folder(data_dir, "data folder")
        self._folder_problems: list[str] = []
        self._replaced_at: float | None = None
        self._end_hook = EndHookSender(self.database, http)
        self._reviewer = Reviewer(self.database, http)
        self._refused = RefusedCalls(self.database, node)
        self._journals: dict[Call, Journal] = {}
        self._changed: dict[Journal, None] = {}
        self._backlog: deque[Change] = deque()
        self._backlog_bytes = self._lost_changes = 0
        self._writing = asyncio.Lock()
        self._may_have_left_open = True  # calls of this node that are over, yet stored as open
        self._problem = ""
        self._tasks: list[asyncio.Task[None]] = []
        self._catching_up: asyncio.Task[None] | None = None
        self._gathering = asyncio.Lock()
        self._ends_a_recording = False
        self._urgent = Timer(asyncio.get_running_loop(), self._write_now)
        self._feeding: asyncio.Task[None] | None = None
        self._spared_until = inf
        self._claiming: set[str] = set()
        self._orphans = orphans.Orphans(self.database, node)
        self.others = orphans.OtherProcesses()
        self.feed = Feed()

    async def open(self) -> None:
        """Before the first call, as a migration takes a while. A failure is only reported."""
        if self.policy.settings.enabled:
            ping = self._reporting(self.database.write(writing.ping))
            await asyncio.gather(ping, self._name.acquire())

    def start(self) -> None:
        """Start the periodic jobs once the process has bound its port, or raise `NodeNameTaken`."""
        if self._name.is_taken:
            sqlite = self.database.sqlite
            raise NodeNameTaken(
                f'another running bridge is already node "{self._node}" of the records in '
                f"{sqlite.file.parent if sqlite else 'PostgreSQL'}; "
                "stop it, or give this one its own server.node"
            )
        self._feeding = asyncio.create_task(repeat(self._gather_for_feed, _FEED_EVERY_S))
        self._spared_until = time.monotonic() + _RETURN_WITHIN_S
        if self.policy.settings.enabled:
            jobs = {
                self._write: WRITE_EVERY_S,
                self._recordings.write: WRITE_EVERY_S,
                self._advance_reviews: WRITE_EVERY_S,
                self.send_hooks: WRITE_EVERY_S,
                self._refused.tidy: WRITE_EVERY_S,
                self._index: CHECK_EVERY_S,
                self._check: CHECK_EVERY_S,
                self._close_orphans: orphans.LOOK_EVERY_S,
                self._name.renew: CHECK_EVERY_S,
                self._check_folders: CHECK_EVERY_S,
                self._apply_retention: _RETENTION_EVERY_S,
                self._give_up_reviews: _RETENTION_EVERY_S,
            }
            self._tasks = [asyncio.create_task(repeat(*job)) for job in jobs.items()]

    async def stop(self) -> None:
        """After the last call has closed."""
        self._urgent.dispose()
        if self._feeding:
            self._feeding.cancel()
        has_changes = self._changed and self.policy.settings.enabled
        if self._tasks or (has_changes and not self._name.is_taken):
            with contextlib.suppress(TimeoutError, StoreError):
                async with timeout(_LAST_WRITE_S):
                    await self.flush()
                await self._reviewer.finish(self.policy.reviews, _LAST_REVIEWS_S)
                async with timeout(_LAST_HOOKS_S):  # the rest stay due in the database
                    await self.send_hooks()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._reviewer.cancel()
        if self._backlog:
            log.error("records lost at shutdown", changes=len(self._backlog))
        if self._catching_up:
            self._catching_up.cancel()
        self._recordings.stop()
        self._data_folder.close()
        await self.database.close()

    def observe(self, call: Call, event: CallEvent) -> None:
        kind = type(event)
        if kind is CallStarted and (self.policy.settings.enabled or self.feed.readers):
            self._begin(call)
        if journal := self._journals.get(call):
            journal.note(event)
            self._changed[journal] = None
            if call.facts.asks_again and not self._urgent.running and self._is_urgent(event):
                self._urgent.start(_URGENT_WITHIN_S)
            if kind is CallEnded:
                if call.facts.asks_again and self.others.any_is_running():
                    self._urgent.start(0)
                self._recordings.end(call)
            elif kind is CallClosed:
                del self._journals[call]
            if kind is CallStarted or kind is CallClosed:  # another node may store its refusal late
                self._refused.withdraw(call.facts)

    def note_refusal(self, facts: CallFacts, why: str) -> None:
        if self.policy.settings.enabled:
            self._refused.add(facts, why)

    @property
    def is_current(self) -> bool:
        """Whether the database knows of this node's live calls."""
        return bool(self._tasks) and not self._problem

    @property
    def holds_name(self) -> bool:
        return self._name.is_held

    def health(self) -> str:
        """All that is wrong, in words that are safe to publish; or "ok"."""
        problems = [self._problem, *self._folder_problems, self._recordings.problem]
        if self._lost_changes:
            problems.append(f"{self._lost_changes} changes were lost")
        if self._replaced_at and time.monotonic() - self._replaced_at < _REMOVAL_SHOWN_S:
            problems.append("calls.db was removed or replaced, and the earlier records with it")
        if self._name.is_taken:
            problems.append("another process has this node's name")
        if self.policy.end_hook:
            problems.append(self._end_hook.problem)
        for agent, problem in self._reviewer.problems.items():
            if agent in self.policy.reviews:
                problems.append(f"agents.{agent}.review fails: {problem}")
        return "; ".join(filter(None, problems)) or "ok"

    async def live_overviews(self, calls: Iterable[Call]) -> list[Row]:
        """Live calls from memory, for when the database is down or records are off."""
        settings = self.policy.settings
        journals = (self._journals.get(x) or Journal(x, self._node, settings) for x in calls)
        rows = [journal.call_row() for journal in journals]
        overviews = [reading.overview(row) for row in rows]
        await reading.confirm_recordings(self.database, rows, overviews)
        return overviews

    async def flush(self) -> None:
        await asyncio.gather(self._write(), self._recordings.write())

    async def send_hooks(self) -> None:
        if hook := self.policy.end_hook:
            timeouts_s = (each.settings.timeout_s for each in self.policy.reviews.values())
            wait_s = max(timeouts_s, default=REVIEW_TIMEOUT_S) + REVIEW_GRACE_S
            await self._end_hook.send_due(hook, wait_s)

    async def store_now(self, call: Call) -> None:
        """For a change to its facts, of which no event tells."""
        if journal := self._journals.get(call):
            self._changed[journal] = None
            await self.catch_up()

    async def catch_up(self) -> None:
        """Write this node's latest changes, so that a read shows them. Waits briefly at most."""
        if self.is_current:
            if self._catching_up and not self._catching_up.done():  # it may have begun too early
                await asyncio.wait([self._catching_up], timeout=_CATCH_UP_S)
            if self._catching_up is None or self._catching_up.done():
                self._catching_up = asyncio.create_task(self._write())
            await asyncio.wait([self._catching_up], timeout=_CATCH_UP_S)

    async def secure(self, call: Call) -> bool | None:
        """Store the call as it is now, if that is quick.

        False if another process has taken it, and None if that cannot be known.
        """
        if call.facts.asks_again and self.is_current:
            with contextlib.suppress(TimeoutError):
                async with timeout(_CATCH_UP_S):
                    await self.store_now(call)
                    if seen := await self.locate(call.ticket):
                        if journal := self._journals.get(call):
                            journal.has_moved = seen.epoch > call.epoch
                        return seen.epoch <= call.epoch
        return None

    async def locate(self, ticket: Ticket) -> Whereabouts | None:
        with contextlib.suppress(StoreError, TimeoutError):
            async with timeout(_TAKE_BACK_DEADLINE_S):
                if self.policy.settings.enabled:
                    return await self.database.locate(taking_back.locate, ticket)
        return None

    async def claim(self, ticket: Ticket, seen: Whereabouts, epoch: int) -> Past | None:
        """Start its call before the next wait, or its record is closed. Raises `StoreError`."""
        self._claiming.add(ticket.call_id)
        try:
            async with timeout(_TAKE_BACK_DEADLINE_S):
                return await self.database.write(taking_back.claim, ticket, seen, self._node, epoch)
        except TimeoutError:
            raise StoreError("the database does not answer") from None
        finally:
            self._claiming.discard(ticket.call_id)
            self._may_have_left_open = True

    def _is_urgent(self, event: CallEvent) -> bool:
        """An agent that takes a call back needs the caller's last words, and any greeting."""
        if type(event) is events.Said:
            matters = event.entry.speaker == "caller" or event.entry.number == 1
            return matters and self.others.any_is_running()
        return type(event) in _URGENT

    def _write_now(self) -> None:
        if self._catching_up and not self._catching_up.done():
            self._urgent.start(_URGENT_WITHIN_S)
        elif self.is_current:
            self._catching_up = asyncio.create_task(self._write())

    @property
    def _must_close_left_open(self) -> bool:
        return self._may_have_left_open and self._name.is_held

    @property
    def _with_hook(self) -> bool:
        return self.policy.end_hook is not None

    def _begin(self, call: Call) -> None:
        settings = self.policy.settings
        self._journals[call] = journal = Journal(call, self._node, settings)
        journal.wants_review = journal.agent in self.policy.reviews
        call.secure_with(partial(self.secure, call))
        if settings.audio:
            journal.recording = self._recordings.begin(call, hides_tones=settings.mask_digits)

    async def _write(self) -> None:
        async with self._writing:
            self._notice_replaced_database()
            await self._gather()
            if self._ends_a_recording:
                self._ends_a_recording = False
                await self._recordings.finish_ended()  # so that the webhook finds the file
            if self._backlog or self._must_close_left_open:
                await self._reporting(self._store_backlog())
            if not self._problem:
                await self._refused.write()

    async def end_feed(self) -> None:
        """Give its readers the last events, and let them go."""
        await self._gather()
        self.feed.close()

    async def _gather_for_feed(self) -> None:
        if self.feed.readers or not self.policy.settings.enabled:
            await self._gather()

    async def _gather(self) -> None:
        async with self._gathering:
            changed, self._changed = self._changed, {}
            try:
                for count, journal in enumerate(list(changed), 1):
                    del changed[journal]
                    change = journal.take_change()
                    if not journal.has_moved:
                        self.feed.publish(change)
                    if self.policy.settings.enabled:
                        self._queue(change)
                    self._ends_a_recording |= change.is_last and journal.recording is not None
                    if count % _GATHERED_AT_ONCE == 0:
                        await asyncio.sleep(0)
            finally:
                self._changed |= changed

    def _queue(self, change: Change) -> None:
        self._backlog.append(change)
        self._backlog_bytes += change.size_bytes
        while self._backlog_bytes > MAX_BACKLOG_BYTES:
            lost = self._backlog.popleft()
            self._backlog_bytes -= lost.size_bytes
            self._lost_changes += 1
            self._may_have_left_open |= lost.is_last

    def _notice_replaced_database(self) -> None:
        """Store the live calls again, since the new file has not heard of them."""
        if (sqlite := self.database.sqlite) and sqlite.replaced_at != self._replaced_at:
            self._replaced_at = sqlite.replaced_at
            self._changed |= dict.fromkeys(self._journals.values())

    async def _store_backlog(self) -> None:
        write, with_hook = self.database.write, self._with_hook
        while batch := self._next_batch():
            await write(writing.store, batch, with_hook=with_hook)
            for change in batch:
                if self._backlog and self._backlog[0] is change:  # else it was dropped meanwhile
                    self._backlog_bytes -= self._backlog.popleft().size_bytes
        while self._must_close_left_open:
            live_ids = {each.call_id for each in (*self._journals.values(), *self._changed)}
            live_ids |= {change.call["id"] for change in self._backlog} | self._claiming
            is_fresh = time.monotonic() < self._spared_until
            count, is_any_spared = await write(
                writing.close_left_open,
                self._node,
                live_ids,
                with_hook=with_hook,
                is_fresh=is_fresh,
            )
            if count:
                log.warning("calls of this node were left open, and are interrupted", calls=count)
            else:
                self._may_have_left_open = is_any_spared
                break

    def _next_batch(self) -> list[Change]:
        batch, rows = [], 0
        for change in self._backlog:
            batch.append(change)
            rows += 1 + len(change.entries)
            if rows >= _ROWS_AT_ONCE:
                break
        return batch

    async def _advance_reviews(self) -> None:
        await self._reviewer.advance(self.policy.reviews)

    async def _give_up_reviews(self) -> None:
        await self._reviewer.give_up_unclaimed(self.policy.reviews)

    async def _index(self) -> None:
        if split_name(self._node)[1] == 0:  # its siblings would only repeat the work
            await indexing.catch_up(self.database)

    async def _close_orphans(self) -> None:
        if split_name(self._node)[1] == 0:
            await self._orphans.close(self.others, with_hook=self._with_hook)

    async def _check(self) -> None:
        """This is also how `/health` knows of a dead database before the next call does."""
        if self._must_close_left_open:
            await self._write()
        if not (self._backlog or (self._must_close_left_open and self._problem)):
            await self._reporting(
                writing.close_abandoned(self.database, self._node, with_hook=self._with_hook)
            )

    async def _check_folders(self) -> None:
        """So that `/health` knows of a full disk before the next call does."""
        folders = [self._data_folder] if self.database.sqlite else []
        if self.policy.settings.audio:
            folders.append(self.database.audio)
        self._folder_problems = await asyncio.gather(*(each.find_problem() for each in folders))

    async def _apply_retention(self) -> None:
        if days := self.policy.settings.keep_days:
            try:
                result = await deleting.delete_older(self.database, days)
            except StoreError as error:
                log.error("old calls cannot be deleted", detail=error.detail)
            else:
                log.info("old calls deleted", calls=result.deleted)
        await deleting.finish_erasures(self.database)

    async def _reporting(self, work: Awaitable[object]) -> None:
        try:
            await work
        except StoreError as error:
            if str(error) != self._problem:
                log.error("records cannot be written", detail=error.detail)
            self._problem = str(error)
        else:
            if self._problem:
                log.warning("records are written again", lost_changes=self._lost_changes)
            self._problem, self._lost_changes = "", 0
