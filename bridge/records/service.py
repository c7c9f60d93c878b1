"""Keeps the records of a running bridge: gathers what changed, and writes it once a second."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import structlog

from bridge.call.call import Call
from bridge.call.events import CallClosed, CallEnded, CallEvent, CallStarted
from bridge.records import deleting, writing
from bridge.records.database import Database, StoreError
from bridge.records.dial_keys import DialKeys
from bridge.records.end_hook import EndHookSender
from bridge.records.journal import Change, Journal
from bridge.records.recording import Recordings
from bridge.records.schema import Row
from bridge.records.settings import CallEndHook, RecordSettings

WRITE_EVERY_S = 1.0
MAX_BACKLOG_BYTES = 64 << 20
CHECK_EVERY_S = 5
_RETENTION_EVERY_S = 3600
_ROWS_AT_ONCE = 10_000  # that one transaction touches, so that it stays well within its deadline
_GATHERED_AT_ONCE = 15  # between two turns of the event loop: about 0.3 ms of work
_CATCH_UP_S = 1
_LAST_WRITE_S = 8
_LAST_HOOKS_S = 3

log = structlog.get_logger()


@dataclass(frozen=True)
class Policy:
    """What a reload may change. A call keeps the policy that it began with."""

    settings: RecordSettings
    end_hook: CallEndHook | None


class RecordService:
    """Observes every call, and stores its record and recording and sends its webhook.

    Call `open`, `start` and `stop` in that order. No call waits for storage: changes queue in
    bounded memory while it fails, and `health` says why.
    """

    def __init__(
        self, policy: Policy, node: str, data_dir: Path, http: aiohttp.ClientSession
    ) -> None:
        self.policy, self._node = policy, node
        self.database = Database(policy.settings, data_dir)
        self.dial_keys = DialKeys(self.database)
        self._recordings = Recordings(self.database.audio_dir)
        self._end_hook = EndHookSender(self.database, http)
        self._journals: dict[Call, Journal] = {}
        self._changed: dict[Journal, None] = {}
        self._backlog: deque[Change] = deque()
        self._backlog_bytes = self._lost_changes = 0
        self._writing = asyncio.Lock()
        self._has_closed_left_open = False
        self._problem = ""
        self._tasks: list[asyncio.Task[None]] = []
        self._catching_up: asyncio.Future[tuple[None, None]] | None = None

    async def open(self) -> None:
        """Before the first call, as a migration takes a while. A failure is only reported."""
        if self.policy.settings.enabled:
            await self._reporting(self.database.write(writing.ping))

    def start(self) -> None:
        """Start the periodic jobs. Call this once the process has bound its port."""
        if self.policy.settings.enabled:
            jobs = {
                self._write: WRITE_EVERY_S,
                self._recordings.write: WRITE_EVERY_S,
                self.send_hooks: WRITE_EVERY_S,
                self._check: CHECK_EVERY_S,
                self._apply_retention: _RETENTION_EVERY_S,
            }
            self._tasks = [asyncio.create_task(_repeat(*job)) for job in jobs.items()]

    async def stop(self) -> None:
        """After the last call has closed."""
        if self._tasks or self._changed:
            with contextlib.suppress(TimeoutError, StoreError):
                async with asyncio.timeout(_LAST_WRITE_S):
                    await self.flush()
                async with asyncio.timeout(_LAST_HOOKS_S):  # the rest stay due in the database
                    await self.send_hooks()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if self._backlog:
            log.error("records lost at shutdown", changes=len(self._backlog))
        if self._catching_up:
            self._catching_up.cancel()
        self._recordings.stop()
        await self.database.close()

    def observe(self, call: Call, event: CallEvent) -> None:
        kind = type(event)
        if kind is CallStarted and self.policy.settings.enabled:
            self._begin(call)
        if journal := self._journals.get(call):
            journal.note(event)
            self._changed[journal] = None
            if kind is CallEnded:
                self._recordings.end(call)
            elif kind is CallClosed:
                del self._journals[call]

    @property
    def is_current(self) -> bool:
        """Whether the database knows of this node's live calls."""
        return bool(self._tasks) and not self._problem

    def health(self) -> str:
        hook_problem = self._end_hook.problem if self.policy.end_hook else ""
        lost = f"{self._lost_changes} changes were lost" if self._lost_changes else ""
        problems = (self._problem, lost, self._recordings.problem, hook_problem)
        return "; ".join(filter(None, problems)) or "ok"

    def live_row(self, call: Call) -> Row:
        """A live call's row from memory, for when the database is down or records are off."""
        journal = self._journals.get(call) or Journal(call, self._node, self.policy.settings)
        return journal.call_row()

    async def flush(self) -> None:
        await asyncio.gather(self._write(), self._recordings.write())

    async def send_hooks(self) -> None:
        if hook := self.policy.end_hook:
            await self._end_hook.send_due(hook)

    async def catch_up(self) -> None:
        """Write this node's latest changes, so that a read shows them. Waits briefly at most."""
        if self.is_current:
            if self._catching_up and not self._catching_up.done():  # it may have begun too early
                await asyncio.wait([self._catching_up], timeout=_CATCH_UP_S)
            if self._catching_up is None or self._catching_up.done():
                self._catching_up = asyncio.gather(
                    self._write(), self._recordings.write(only_ended=True)
                )
            await asyncio.wait([self._catching_up], timeout=_CATCH_UP_S)

    @property
    def _with_hook(self) -> bool:
        return self.policy.end_hook is not None

    def _begin(self, call: Call) -> None:
        settings = self.policy.settings
        self._journals[call] = journal = Journal(call, self._node, settings)
        if settings.audio:
            journal.recording = self._recordings.begin(call, hides_tones=settings.mask_digits)

    async def _write(self) -> None:
        async with self._writing:
            changed, self._changed = self._changed, {}
            try:
                for count, journal in enumerate(list(changed), 1):
                    del changed[journal]
                    self._queue(journal.take_change())
                    if count % _GATHERED_AT_ONCE == 0:
                        await asyncio.sleep(0)
            finally:
                self._changed |= changed
            if self._backlog or not self._has_closed_left_open:
                await self._reporting(self._store_backlog())

    def _queue(self, change: Change) -> None:
        self._backlog.append(change)
        self._backlog_bytes += change.size_bytes
        while self._backlog_bytes > MAX_BACKLOG_BYTES:
            self._backlog_bytes -= self._backlog.popleft().size_bytes
            self._lost_changes += 1

    async def _store_backlog(self) -> None:
        write, with_hook = self.database.write, self._with_hook
        # First, while every open call of this node in the database is from an earlier run.
        while not self._has_closed_left_open:
            if count := await write(writing.close_left_open, self._node, with_hook=with_hook):
                log.warning("calls were interrupted when this node last ran", calls=count)
            self._has_closed_left_open = not count
        while batch := self._next_batch():
            await write(writing.store, batch, with_hook=with_hook)
            for _ in batch:
                self._backlog_bytes -= self._backlog.popleft().size_bytes

    def _next_batch(self) -> list[Change]:
        batch, rows = [], 0
        for change in self._backlog:
            batch.append(change)
            # A call's last change also reads back all that was said, for the search index.
            rows += 1 + (change.call["entry_count"] if change.is_last else len(change.entries))
            if rows >= _ROWS_AT_ONCE:
                break
        return batch

    async def _check(self) -> None:
        """This is also how `/health` knows of a dead database before the next call does."""
        if not self._backlog and self._has_closed_left_open:
            await self._reporting(
                self.database.write(writing.close_abandoned, with_hook=self._with_hook)
            )
        await self.dial_keys.release_unused()

    async def _apply_retention(self) -> None:
        if days := self.policy.settings.keep_days:
            try:
                result = await deleting.delete_older(self.database, days)
            except StoreError as error:
                log.error("old calls cannot be deleted", detail=error.detail)
            else:
                log.info("old calls deleted", calls=result.deleted)
        else:  # `delete_older` includes this step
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


async def _repeat(job: Callable[[], Awaitable[None]], every_s: float) -> None:
    while True:
        try:
            await job()
        except StoreError:
            pass  # the writer reports it
        except Exception:
            log.exception("records crashed")
        await asyncio.sleep(every_s)
