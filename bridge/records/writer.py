"""Takes the changes from the calls' journals, gives them to the feed, and stores them."""

import asyncio
import time
from collections.abc import Awaitable, Callable

import structlog

from bridge.call.call import Call
from bridge.legs.schedule import Timer
from bridge.records import writing
from bridge.records.backend import StoreError
from bridge.records.backlog import Backlog
from bridge.records.database import Database
from bridge.records.feed import Feed
from bridge.records.journal import Journal
from bridge.records.node_name import NodeName
from bridge.records.orphans import LeftOpen
from bridge.records.policy import Policy
from bridge.records.recording import Recordings
from bridge.records.refusals import RefusedCalls

CATCH_UP_S = 1
URGENT_WITHIN_S = 0.1
_FEED_WITHIN_S = 0.2
_GATHERED_AT_ONCE = 4  # between two turns of the event loop: about 0.3 ms of work
_CALLS_PER_PORTION = 80
_MAX_PORTIONS = 8

log = structlog.get_logger()


class Writer:
    """Call `write_next_portion` again and again. While that fails, `problem` says why.

    `on_closed` is called after calls have been stored as closed.
    """

    def __init__(
        self,
        database: Database,
        name: NodeName,
        recordings: Recordings,
        policy: Callable[[], Policy],
        on_closed: Callable[[], None],
    ) -> None:
        self._database, self._name, self._recordings = database, name, recordings
        self._policy, self._on_closed = policy, on_closed
        self.journals: dict[Call, Journal] = {}  # until each call has closed
        self.changed: dict[Journal, float] = {}  # since when, by `time.monotonic`
        self.feed, self.backlog = Feed(), Backlog(database)
        self.left_open = LeftOpen(database, name.name)
        self.refused = RefusedCalls(database, name.name)
        self.urgent = Timer(asyncio.get_running_loop(), self._write_now)
        self.is_running = False
        self.problem, self.lost_changes = "", 0
        self.replaced_at: float | None = None  # when the SQLite file last was
        self._writing, self._gathering = asyncio.Lock(), asyncio.Lock()
        self._has_news_for_feed = asyncio.Event()
        self._catching_up: asyncio.Task[None] | None = None
        self._ends_a_recording = False

    @property
    def is_current(self) -> bool:
        return self.is_running and not self.problem

    def note_change(self, journal: Journal) -> None:
        self.changed.setdefault(journal, time.monotonic())
        if self.feed.readers or not self._policy().settings.enabled:
            self._has_news_for_feed.set()

    async def write_next_portion(self, within_s: float) -> None:
        """Wait, and write the changes that would otherwise be left for longer than `within_s`.

        On a full core, writing all the calls at once would hold up their audio.
        """
        portions = min(max(1, len(self.journals) // _CALLS_PER_PORTION), _MAX_PORTIONS)
        await asyncio.sleep(pause_s := within_s / portions)
        await self.write(older_than_s=within_s - pause_s)

    async def write(self, older_than_s: float = 0) -> None:
        async with self._writing:
            self._notice_replaced_database()
            await self.gather(older_than_s)
            if self._ends_a_recording:
                self._ends_a_recording = False
                await self._recordings.finish_ended()  # so that the webhook finds the file
            if self.backlog or self._must_close_left_open:
                await self.reporting(self._store())
            if not self.problem:
                await self.refused.write()

    async def catch_up(self) -> None:
        if self.is_current:
            if self._catching_up and not self._catching_up.done():  # it may have begun too early
                await asyncio.wait([self._catching_up], timeout=CATCH_UP_S)
            if self._catching_up is None or self._catching_up.done():
                self._catching_up = asyncio.create_task(self.write())
            await asyncio.wait([self._catching_up], timeout=CATCH_UP_S)

    async def check(self) -> None:
        """Close the overdue calls of dead nodes. It also tells `/health` of a dead database."""
        if self._must_close_left_open:
            await self.write()
        # While a write is failing, a success here must not clear its problem.
        if not (self.backlog or (self._must_close_left_open and self.problem)):
            await self.reporting(self._close_abandoned())

    async def gather_for_feed(self) -> None:
        """Wait for a change first. With records off, this is also what empties the journals."""
        await self._has_news_for_feed.wait()
        await asyncio.sleep(_FEED_WITHIN_S)
        self._has_news_for_feed.clear()
        await self.gather()

    async def gather(self, older_than_s: float = 0) -> None:
        async with self._gathering:
            latest = time.monotonic() - older_than_s
            due = [journal for journal, since in self.changed.items() if since <= latest]
            for count, journal in enumerate(due, 1):
                del self.changed[journal]
                self._take_change(journal)
                if count % _GATHERED_AT_ONCE == 0:
                    await asyncio.sleep(0)

    async def reporting(self, work: Awaitable[object]) -> None:
        """Set or clear `problem` by how the work goes."""
        try:
            await work
        except StoreError as error:
            if str(error) != self.problem:
                log.error("records cannot be written", detail=error.detail)
            self.problem = str(error)
        else:
            if self.problem:
                log.warning("records are written again", lost_changes=self.lost_changes)
            self.problem, self.lost_changes = "", 0

    def stop(self) -> None:
        if self.backlog:
            log.error("records lost at shutdown", changes=len(self.backlog))
        if self._catching_up:
            self._catching_up.cancel()

    @property
    def _must_close_left_open(self) -> bool:
        return self.left_open.is_suspected and self._name.is_held

    def _write_now(self) -> None:
        if self._catching_up and not self._catching_up.done():
            self.urgent.start(URGENT_WITHIN_S)
        elif self.is_current:
            self._catching_up = asyncio.create_task(self.write())

    def _take_change(self, journal: Journal) -> None:
        change = journal.take_change()
        if not journal.has_moved:
            self.feed.publish(change)
        if self._policy().settings.enabled:
            for lost in self.backlog.add(change):
                self.lost_changes += 1
                self.left_open.is_suspected |= lost.is_last
        self._ends_a_recording |= change.is_last and journal.recording is not None

    def _notice_replaced_database(self) -> None:
        """Store the live calls again, since the new file has not heard of them."""
        if (sqlite := self._database.sqlite) and sqlite.replaced_at != self.replaced_at:
            self.replaced_at = sqlite.replaced_at
            self.changed |= dict.fromkeys(self.journals.values(), 0.0)

    async def _store(self) -> None:
        with_hook = self._policy().has_hook
        while self.backlog:
            stored = await self.backlog.store_some(with_hook=with_hook)
            if any(change.is_last for change in stored):
                self._on_closed()
        while self._must_close_left_open:
            live_ids = {each.call_id for each in (*self.journals.values(), *self.changed)}
            live_ids |= {change.call["id"] for change in self.backlog}
            if not await self.left_open.close_some(live_ids, with_hook=with_hook):
                break
            self._on_closed()

    async def _close_abandoned(self) -> None:
        with_hook = self._policy().has_hook
        if await writing.close_abandoned(self._database, self._name.name, with_hook=with_hook):
            self._on_closed()
