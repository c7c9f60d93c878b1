"""Takes back a call whose process has gone, when its carrier asks what to do with it."""

import asyncio
import contextlib
from dataclasses import replace

from bridge.audio.formats import AudioFormat
from bridge.call.call import Call
from bridge.call.past import Checkpoint, Past
from bridge.legs.call import RETURN_DEADLINE_S, CallControl, Refused, Whereabouts
from bridge.legs.call import Call as CarriedCall
from bridge.legs.facts import CallFacts, EndReason
from bridge.legs.schedule import sleep
from bridge.legs.ticket import Ticket
from bridge.records.backend import StoreError
from bridge.records.service import RecordService
from bridge.switchboard.switchboard import Switchboard


class TakeBacks:
    """The `legs.call.TakeBacks` of a process. The record decides which process gets a call."""

    def __init__(self, switchboard: Switchboard, records: RecordService) -> None:
        self._switchboard, self._records = switchboard, records
        self._under_way: dict[str, asyncio.Task[Call | None]] = {}  # a request may come twice

    async def is_still_ours(self, call: CarriedCall) -> bool | None:
        assert isinstance(call, Call)
        return await self._records.secure(call)

    async def locate(self, ticket: Ticket) -> Whereabouts | None:
        return await self._records.locate(ticket)

    async def end_unless_taken(
        self, ticket: Ticket, seen: Whereabouts, control: CallControl, expected: AudioFormat
    ) -> None:
        await sleep(RETURN_DEADLINE_S)
        if await self.locate(ticket) == seen:
            with contextlib.suppress(Refused):
                call = await self.take(ticket, seen, None, control, expected)
                if call and not call.is_answered:
                    call.end(EndReason.CALLER_HUNG_UP, "as its process died")

    async def take(
        self,
        ticket: Ticket,
        seen: Whereabouts | None,
        facts: CallFacts | None,
        control: CallControl,
        expected: AudioFormat,
    ) -> Call | None:
        if (task := self._under_way.get(ticket.call_id)) is None:
            task = self._switchboard.track(self._take(ticket, seen, facts, control, expected))
            self._under_way[ticket.call_id] = task
            task.add_done_callback(lambda _: self._under_way.pop(ticket.call_id))
        call = await asyncio.shield(task)
        return call if call and call.ticket.has_secret_of(ticket) else None

    async def _take(
        self,
        old: Ticket,
        seen: Whereabouts | None,
        facts: CallFacts | None,
        control: CallControl,
        expected: AudioFormat,
    ) -> Call | None:
        board = self._switchboard
        if old.call_id in board.calls:
            return board.calls[old.call_id]
        if board.has_ended(old) and seen and seen.process == board.machine.name:
            return None  # its end is yet to be stored
        epoch = max(old.stream, seen.epoch if seen else 0) + 1
        ticket = replace(old, worker=board.machine.worker, stream=epoch)
        if seen:
            with contextlib.suppress(StoreError):
                past = await self._records.claim(ticket, seen, epoch)
                return await board.readmit(ticket, past, control, expected) if past else None
        if facts is None:
            return None
        facts.id = ticket.call_id
        past = Past(Checkpoint(facts, had_line=True), epoch)
        return await board.readmit(ticket, past, control, expected)
