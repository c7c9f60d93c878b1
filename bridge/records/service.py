"""The records of a running bridge, as the rest of it sees them."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from pathlib import Path

import aiohttp

from bridge.call import events
from bridge.call.call import Call
from bridge.call.events import CallClosed, CallEnded, CallEvent, CallStarted
from bridge.call.past import Past
from bridge.legs.call import Whereabouts
from bridge.legs.facts import CallFacts
from bridge.legs.machine import split_name
from bridge.legs.schedule import timeout
from bridge.legs.ticket import Ticket
from bridge.records import deleting, indexing, orphans, reading, taking_back, writing
from bridge.records.backend import StoreError
from bridge.records.database import Database
from bridge.records.folders import Folder
from bridge.records.follow_ups import FollowUps
from bridge.records.journal import Journal
from bridge.records.node_name import NodeName, NodeNameTaken
from bridge.records.periodic import repeat
from bridge.records.policy import Policy
from bridge.records.recording import Recordings
from bridge.records.schema import Row
from bridge.records.writer import CATCH_UP_S, URGENT_WITHIN_S, Writer

WRITE_EVERY_S = 1.0
CHECK_EVERY_S = 5
_RETENTION_EVERY_S = 3600
_URGENT = {
    CallStarted,
    events.LineAttached,
    events.ToolFinished,
    events.HandedOver,
    events.TransferFinished,
    CallEnded,
}
_LAST_WRITE_S = 8
_REMOVAL_SHOWN_S = 600  # long enough for any monitor of `/health` to see it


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
        self._follow_ups = FollowUps(self.database, http, lambda: self.policy)
        self._writer = Writer(
            self.database,
            self._name,
            self._recordings,
            lambda: self.policy,
            self._follow_ups.note_closed_calls,
        )
        self._journals, self.feed = self._writer.journals, self._writer.feed
        self._tasks: list[asyncio.Task[None]] = []
        self._orphans = orphans.Orphans(self.database, node)
        self.others = orphans.OtherProcesses()

    async def open(self) -> None:
        """Before the first call, as a migration takes a while. A failure is only reported."""
        if self.policy.settings.enabled:
            ping = self._writer.reporting(self.database.write(writing.ping))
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
        self._tasks = [asyncio.create_task(repeat(self._writer.gather_for_feed, 0))]
        if not self.policy.settings.enabled:
            return
        self._writer.is_running = True
        self._writer.left_open.start()
        jobs: dict[Callable[[], Awaitable[object]], float] = {
            partial(self._writer.write_next_portion, WRITE_EVERY_S): 0,
            self._recordings.write: WRITE_EVERY_S,
            self._follow_ups.advance_reviews: WRITE_EVERY_S,
            self._follow_ups.advance_hooks: WRITE_EVERY_S,
            self._writer.refused.tidy: WRITE_EVERY_S,
            self._writer.check: CHECK_EVERY_S,
            self._name.renew: CHECK_EVERY_S,
            self._check_folders: CHECK_EVERY_S,
            self._apply_retention: _RETENTION_EVERY_S,
            self._follow_ups.give_up_reviews: _RETENTION_EVERY_S,
        }
        if split_name(self._node)[1] == 0:  # the node's other workers would only repeat the work
            jobs[partial(indexing.catch_up, self.database)] = CHECK_EVERY_S
            jobs[self._close_orphans] = orphans.LOOK_EVERY_S
        self._tasks += [asyncio.create_task(repeat(*job)) for job in jobs.items()]

    async def stop(self) -> None:
        """After the last call has closed."""
        writer = self._writer
        writer.urgent.dispose()
        has_changes = writer.changed and self.policy.settings.enabled
        if writer.is_running or (has_changes and not self._name.is_taken):
            with contextlib.suppress(TimeoutError, StoreError):
                async with timeout(_LAST_WRITE_S):
                    await self.flush()
                await self._follow_ups.finish()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._follow_ups.cancel()
        writer.stop()
        self._recordings.stop()
        self._data_folder.close()
        await self.database.close()

    def observe(self, call: Call, event: CallEvent) -> None:
        kind = type(event)
        if kind is CallStarted and (self.policy.settings.enabled or self.feed.readers):
            self._begin(call)
        if journal := self._journals.get(call):
            journal.note(event)
            self._writer.note_change(journal)
            if call.facts.asks_again:
                self._write_soon_if_urgent(event)
            if kind is CallEnded:
                self._recordings.end(call)
            elif kind is CallClosed:
                del self._journals[call]
            if kind is CallStarted or kind is CallClosed:  # another node may store its refusal late
                self._writer.refused.withdraw(call.facts)

    def note_refusal(self, facts: CallFacts, why: str) -> None:
        if self.policy.settings.enabled:
            self._writer.refused.add(facts, why)

    @property
    def is_current(self) -> bool:
        """Whether the database knows of this node's live calls."""
        return self._writer.is_current

    @property
    def holds_name(self) -> bool:
        return self._name.is_held

    def health(self) -> str:
        """All that is wrong, in words that are safe to publish; or "ok"."""
        writer = self._writer
        problems = [writer.problem, *self._folder_problems, self._recordings.problem]
        if writer.lost_changes:
            problems.append(f"{writer.lost_changes} changes were lost")
        if writer.replaced_at and time.monotonic() - writer.replaced_at < _REMOVAL_SHOWN_S:
            problems.append("calls.db was removed or replaced, and the earlier records with it")
        if self._name.is_taken:
            problems.append("another process has this node's name")
        problems += self._follow_ups.problems()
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
        await asyncio.gather(self._writer.write(), self._recordings.write())

    async def send_hooks(self) -> None:
        await self._follow_ups.send_hooks()

    async def store_now(self, call: Call) -> None:
        """For a change to its facts, of which no event tells."""
        if journal := self._journals.get(call):
            self._writer.note_change(journal)
            await self.catch_up()

    async def catch_up(self) -> None:
        """Write this node's latest changes, so that a read shows them. Waits briefly at most."""
        await self._writer.catch_up()

    async def end_feed(self) -> None:
        """Give its readers the last events, and let them go."""
        await self._writer.gather()
        self.feed.close()

    async def secure(self, call: Call) -> bool | None:
        """Store the call as it is now, if that is quick.

        False if another process has taken it, and None if that cannot be known.
        """
        if call.facts.asks_again and self.is_current:
            with contextlib.suppress(TimeoutError):
                async with timeout(CATCH_UP_S):
                    await self.store_now(call)
                    if seen := await self.locate(call.ticket):
                        if journal := self._journals.get(call):
                            journal.has_moved = seen.epoch > call.epoch
                        return seen.epoch <= call.epoch
        return None

    async def locate(self, ticket: Ticket) -> Whereabouts | None:
        enabled = self.policy.settings.enabled
        return await taking_back.locate(self.database, ticket) if enabled else None

    async def claim(self, ticket: Ticket, seen: Whereabouts, epoch: int) -> Past | None:
        """Start the call before the next `await`, or it is closed as one that was left open."""
        with self._writer.left_open.claiming(ticket.call_id):
            return await taking_back.claim(self.database, ticket, seen, self._node, epoch)

    def _write_soon_if_urgent(self, event: CallEvent) -> None:
        """Urgent is whatever a process must know that takes the call back."""
        if type(event) is events.Said:  # the caller's last words, and any greeting
            matters = event.entry.speaker == "caller" or event.entry.number == 1
            is_urgent = matters and self.others.any_is_running()
        else:
            is_urgent = type(event) in _URGENT
        if type(event) is CallEnded and self.others.any_is_running():
            self._writer.urgent.start(0)  # the carrier is about to ask one of them what comes next
        elif is_urgent and not self._writer.urgent.running:
            self._writer.urgent.start(URGENT_WITHIN_S)

    def _begin(self, call: Call) -> None:
        settings = self.policy.settings
        self._journals[call] = journal = Journal(call, self._node, settings)
        journal.wants_review = journal.agent in self.policy.reviews
        call.secure_with(partial(self.secure, call))
        if settings.audio:
            journal.recording = self._recordings.begin(call, hides_tones=settings.mask_digits)

    async def _close_orphans(self) -> None:
        if await self._orphans.close(self.others, with_hook=self.policy.has_hook):
            self._follow_ups.note_closed_calls()

    async def _check_folders(self) -> None:
        """So that `/health` knows of a full disk before the next call does."""
        folders = [self._data_folder] if self.database.sqlite else []
        if self.policy.settings.audio:
            folders.append(self.database.audio)
        self._folder_problems = await asyncio.gather(*(each.find_problem() for each in folders))

    async def _apply_retention(self) -> None:
        await deleting.apply_retention(self.database, self.policy.settings.keep_days)
