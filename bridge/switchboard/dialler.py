"""Takes dials from the shared queue when this node has room for them, and places their calls."""

import asyncio
import contextlib
import json
import secrets
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from math import inf
from typing import Any

import sqlalchemy as sa
import structlog

from bridge.audio.formats import MULAW
from bridge.call.call import Call
from bridge.call.events import CallEnded, CallEvent, LineAttached, OptedOut, TakenBack
from bridge.carriers.base.rest import Unconfirmed
from bridge.legs.call import CallControl, Refused
from bridge.legs.facts import CallFacts, EndReason
from bridge.legs.line import ControlError
from bridge.legs.schedule import sleep, timeout
from bridge.records import deleting, dial_queue, do_not_call
from bridge.records.backend import StoreError
from bridge.records.dial_queue import DialEnd, Lane, Owner
from bridge.records.schema import now_us
from bridge.records.service import RecordService
from bridge.switchboard.dial_intake import DialRefused, check_route
from bridge.switchboard.switchboard import Switchboard

POLL_EVERY_S = 1.0  # for dials that other nodes have queued, and for room
REPORT_EVERY_S = 5.0
FAILURES_UNTIL_DEGRADED = 3
ANSWER_SLACK_S = 45  # carriers queue calls, and machine detection takes its time
_GREETING_S = 60  # a carrier that waits for the beep reports the answer only after it
_PLACING_DEADLINE_S = 20
_MAX_BACK_OFF_S = 60
_FAILURES_SHOWN_S = 600  # long enough for any monitor of `/health` to see them
_TRUNCATE_LOG_EVERY_S = 3600
_CATCH_UP_S = 2
_LAST_REPORT_S = 5

log = structlog.get_logger()


class Dialler:
    """Observes every call. Call `start`, and `stop` once the last call has ended.

    A dial is marked in the database before its call is placed, so none is placed twice. Endings
    and opt-outs wait in memory while the database fails, and meanwhile nobody is rung.
    """

    def __init__(
        self, switchboard: Switchboard, carriers: Mapping[str, CallControl], records: RecordService
    ) -> None:
        self._switchboard, self._carriers, self._records = switchboard, carriers, records
        self._database = records.database
        self._owner = Owner(secrets.token_hex(8), switchboard.machine.name)
        self._callees: dict[str, str] = {}  # the normal form of each live call's number, by its id
        self._taken_back: set[str] = set()  # calls whose dials still name another process
        self._endings: dict[str, str] = {}
        self._opt_outs: set[str] = set()
        self._must_report = False
        self._claims = asyncio.Lock()  # or a report would give back a dial that is being claimed
        self._may_place, self._report_wanted = asyncio.Event(), asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []
        self._failures, self._failed_at = 0, -inf
        self._problems: dict[str, str] = {}  # by job
        self.open_dials = self.expired_dials = 0

    def start(self) -> None:
        jobs = (
            (self._place_next, self._may_place, POLL_EVERY_S),
            (self._report_and_renew, self._report_wanted, REPORT_EVERY_S),
            (self._sweep, asyncio.Event(), POLL_EVERY_S),
            (self._truncate_log, asyncio.Event(), _TRUNCATE_LOG_EVERY_S),
        )
        self._tasks = [asyncio.create_task(self._repeat(*job)) for job in jobs]

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self.catch_up(_LAST_REPORT_S)
        if self._opt_outs:
            log.error("opt-outs lost at shutdown", numbers=len(self._opt_outs))

    def wake(self) -> None:
        self._may_place.set()

    async def catch_up(self, deadline_s: float = _CATCH_UP_S) -> None:
        """Store what this node knows of its dials, so that a read shows it."""
        with contextlib.suppress(StoreError, TimeoutError):
            async with timeout(deadline_s), self._claims:
                await self._report()

    @property
    def failures_in_a_row(self) -> int:
        return self._failures if time.monotonic() - self._failed_at < _FAILURES_SHOWN_S else 0

    def health(self) -> str:
        """All that is wrong, in words that are safe to publish; or "ok"."""
        problems = [f"the queue is out of reach: {why}" for why in set(self._problems.values())]
        if self.failures_in_a_row >= FAILURES_UNTIL_DEGRADED:
            problems.append(f"the last {self._failures} dials have failed")
        return "; ".join(sorted(problems)) or "ok"

    def observe(self, call: Call, event: CallEvent) -> None:
        if isinstance(event, CallEnded):
            self.wake()
        facts = call.facts
        if isinstance(event, TakenBack) and facts.outbound:
            caller_id = self._switchboard.config.outbound.from_number or facts.from_number
            self._callees[facts.id] = do_not_call.normal_form(facts.to_number, caller_id)
            self._taken_back.add(facts.id)
            self._request_report()
        if (call_id := facts.id) not in self._callees:
            return
        match event:
            case LineAttached():
                self._failures = 0
            case OptedOut():
                self._opt_outs.add(self._callees[call_id])
                self._request_report()
            case CallEnded(reason):
                del self._callees[call_id]
                self._endings[call_id] = reason.value
                self._request_report()
                if reason is EndReason.DIAL_FAILED:
                    self._failures, self._failed_at = self.failures_in_a_row + 1, time.monotonic()
                elif reason in (EndReason.BUSY, EndReason.NO_ANSWER, EndReason.MACHINE):
                    self._failures = 0

    def _request_report(self) -> None:
        self._must_report = True
        self._report_wanted.set()

    async def _repeat(
        self, job: Callable[[], Awaitable[float | None]], wake: asyncio.Event, every_s: float
    ) -> None:
        """A job may ask to run again sooner. None runs on a bridge that does not call out."""
        while True:
            wake.clear()
            wait_s = None
            try:
                if self._switchboard.config.outbound.allow or self._callees or self._must_report:
                    wait_s = await job()
                self._problems.pop(job.__name__, None)
            except StoreError as error:
                if str(error) not in self._problems.values():
                    log.error("the dial queue is out of reach", detail=error.detail)
                self._problems[job.__name__] = str(error)
            except Exception:
                log.exception("dialler crashed")
            with contextlib.suppress(TimeoutError):
                async with timeout(every_s if wait_s is None else min(wait_s, every_s)):
                    await wake.wait()

    async def _report_and_renew(self) -> None:
        async with self._claims:
            self._must_report |= bool(self._callees)
            await self._report()

    async def _report(self) -> None:
        if not self._must_report:
            return
        while self._taken_back:
            taken = min(self._taken_back)
            await self._database.queue(dial_queue.adopt, self._owner, taken)
            self._taken_back.remove(taken)
        opt_outs, endings, live = set(self._opt_outs), dict(self._endings), set(self._callees)
        if opt_outs:
            await self._database.queue(do_not_call.add, opt_outs, "call")
            self._opt_outs -= opt_outs
        if endings:
            await self._records.catch_up()  # whoever sees a dial done may read its call
        await self._database.queue(dial_queue.report, self._owner, live, endings)
        for call_id in endings:
            del self._endings[call_id]
        self._must_report = bool(self._opt_outs or self._endings or self._taken_back)

    async def _sweep(self) -> float | None:
        queue, holds_name = self._database.queue, self._records.holds_name
        if count := await queue(dial_queue.interrupt_abandoned, self._owner, holds_name=holds_name):
            log.warning("dials of a dead process are interrupted", dials=count)
        if expired := await self._database.queue_in_bulk(dial_queue.expire):
            log.warning("dials expired", dials=expired)
            self.expired_dials += expired
            self.wake()
        self.open_dials = await queue(dial_queue.open_dials)
        return 0 if expired == dial_queue.AT_ONCE else None

    async def _truncate_log(self) -> None:
        """SQLite's log still holds the params of dials that are done."""
        if self._database.sqlite:
            with contextlib.suppress(StoreError):  # the other jobs report it
                await self._database.maintain(deleting.truncate_wal)

    async def _place_next(self) -> float | None:
        board, outbound = self._switchboard, self._switchboard.config.outbound
        if (pause_s := self._back_off_s()) > 0:
            return pause_s
        agents = {name for name in board.config.agents if board.has_room_to_dial(name)}
        if not (agents and outbound.allow):
            return None
        gap_s = 1 / outbound.calls_per_s

        def may_place(lane: Lane) -> bool:
            now = now_us()
            return lane.agent in agents and outbound.opening_us(now, lane.time_zone) == now

        async with self._claims:
            await self._report()
            try:
                dial = await self._database.queue(dial_queue.claim, self._owner, gap_s, may_place)
                if isinstance(dial, float):
                    return dial
                self._begin(dial)
            except BaseException:
                self._request_report()  # to give back a dial that was claimed all the same
                raise
        await sleep(gap_s)  # with a timer's grace, so that a stall brings no burst
        return 0

    def _back_off_s(self) -> float:
        """So that a carrier that refuses everything does not use up a whole list at once."""
        if (excess := self._failures - FAILURES_UNTIL_DEGRADED) < 0:
            return 0
        pause_s = min(2.0 ** min(excess, 10), _MAX_BACK_OFF_S)
        return self._failed_at + pause_s - time.monotonic()

    def _begin(self, dial: sa.Row[Any]) -> None:
        board, agent = self._switchboard, Lane.parse(dial.lane).agent
        call_id, outbound = dial_queue.call_id(dial.id, dial.attempts + 1), board.config.outbound
        try:
            check_route(board.config, dial.to_number, dial.carrier)
        except DialRefused as refusal:
            log.warning("dial is no longer allowed", call=call_id, detail=str(refusal))
            self._endings[call_id] = DialEnd.NOT_ALLOWED
        is_overtaken = dial.callee in self._opt_outs or not board.has_room_to_dial(agent)
        if is_overtaken or call_id in self._endings:
            self._request_report()  # the report gives the claim back
            return
        request = json.loads(dial.request)
        facts = CallFacts(dial.carrier, "", dial.from_number, dial.to_number, True, agent)
        facts.id, facts.params, facts.thread_id = call_id, request["params"], request["thread_id"]
        try:
            call = board.open_dial(facts, self._carriers[dial.carrier], MULAW)
        except Refused:
            self._request_report()
            return
        self._callees[call_id] = dial.callee
        wishes = request["detect_machine"], outbound.detect_machine, call.settings.asks_who_answered
        detect = next(wish for wish in wishes if wish is not None)
        call.schedule.spawn(self._place(call, outbound.ring_s, detect))

    async def _place(self, call: Call, ring_s: float, detect_machine: bool) -> None:
        reason, detail = EndReason.NO_ANSWER, "the carrier reported no outcome"
        try:
            async with timeout(_PLACING_DEADLINE_S):
                await call.control.dial(call, ring_s, detect_machine)
        except (Unconfirmed, TimeoutError) as error:  # it may be ringing; a callback will tell
            reason = EndReason.DIAL_FAILED
            detail = f"{str(error) or 'no answer from the carrier'}; it may have rung"
        except ControlError as error:
            _end_unless_answered(call, EndReason.DIAL_FAILED, str(error))
        give_up = call.schedule.timer(partial(_end_unless_answered, call, reason, detail))
        greeting_s = _GREETING_S if detect_machine and call.leaves_voicemail else 0
        give_up.start(ring_s + ANSWER_SLACK_S + greeting_s)
        # Store the carrier's id for the call, in case this process dies. The task is not the
        # call's own, since cancelling it when the call ends would keep the call from being freed.
        self._switchboard.spawn(self._records.store_now(call))


def _end_unless_answered(call: Call, reason: EndReason, detail: str) -> None:
    if not call.is_answered:
        call.end(reason, detail)
