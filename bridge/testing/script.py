"""Holds one call by a script: a real `Call` and a real model, with no carrier and no server."""

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from bridge.audio.clips import Clip
from bridge.audio.formats import MULAW
from bridge.call.call import Call, Observer
from bridge.call.events import CallEvent
from bridge.call.settings import Conversation
from bridge.call.state import Session
from bridge.call.transcript import Entry
from bridge.legs.facts import CallFacts, EndReason
from bridge.legs.model import Speaker
from bridge.legs.tools import ToolError, ToolRequest, ToolSpec
from bridge.models.base.settings import ModelSettings
from bridge.prices import Bill
from bridge.schema import ArgumentSchema
from bridge.switchboard.models import ModelChoices, ModelPool
from bridge.testing.memory_line import MemoryLine, NoCarrier
from bridge.testing.phone import Phone

ANSWER_BEGINS_WITHIN_S = 20
ANSWER_ENDS_WITHIN_S = 30
_SESSION_WITHIN_S = 90  # a model's own deadline comes sooner
_PAUSE_S = 0.6  # this much quiet ends an answer
_PATIENCE_S = 5  # and this much, one that lacks what the turn awaits


class StubbedTools:
    """A `Toolbox` that checks arguments as the real one does, and runs nothing."""

    def __init__(self, specs: Sequence[ToolSpec], results: Mapping[str, Any]) -> None:
        self.specs, self._results = specs, results
        self._schemas = {spec.name: ArgumentSchema(spec.parameters) for spec in specs}

    def check(self, name: str, arguments: Mapping[str, Any]) -> None:
        if mistake := self._schemas[name].mistake_in(arguments):
            raise ToolError(mistake)

    async def run(self, request: ToolRequest) -> Any:
        if request.name not in self._results:
            raise ToolError("The tool failed.")
        return self._results[request.name]


@dataclass
class Exchange:
    """From the start of the call or of a caller's turn, until the next turn."""

    events: list[CallEvent] = field(default_factory=list)
    delay_s: float | None = None  # from the turn's end to the model's first sound, if it made one


@dataclass
class CallReport:
    """What has happened so far. The first exchange is the opening, and then each turn has one."""

    exchanges: list[Exchange] = field(default_factory=lambda: [Exchange()])
    transcript: list[Entry] = field(default_factory=list)  # what was spoken, in order
    skipped: Counter[tuple[str, str]] = field(default_factory=Counter)

    def events[T](self, kind: type[T]) -> list[T]:
        return [e for each in self.exchanges for e in each.events if isinstance(e, kind)]

    def words(self, speaker: Speaker) -> str:
        """Only what was heard of them."""
        return " ".join(
            each.heard_text for each in self.transcript if each.speaker == speaker
        ).strip()


@dataclass(frozen=True)
class Turn:
    """The caller says the speech and presses the keys, once the agent has finished."""

    speech: Clip | None = None
    keys: str = ""
    interrupts_after_s: float | None = None  # or this long after the agent has begun
    awaits: Callable[[CallReport], bool] = lambda _: True  # till then a pause ends no answer


async def run_script(
    turns: Sequence[Turn],
    settings: Conversation,
    models: Sequence[ModelSettings],
    tools: StubbedTools | None = None,
    *,
    facts: CallFacts | None = None,
    observers: Sequence[Observer] = (),
) -> CallReport:
    """Ring, take the turns in real time, and hang up. It returns once the call has been closed.

    A turn that gets no answer is followed by the next; a call that ends has no more exchanges.
    No hook is asked, no record is kept, and no transfer rings anyone.
    """
    loop, report = asyncio.get_running_loop(), CallReport()
    facts = facts or CallFacts("script", "", "+12025550100", "+12025550199")
    source = ModelChoices(ModelPool(), facts.agent, models, settings.recovery.retry_s, loop.time)

    def observe(call: Call, event: CallEvent) -> None:
        report.exchanges[-1].events.append(event)
        report.transcript = [entry for entry in call.transcript if not entry.from_bridge]

    observers = [observe, *observers]
    call = Call(loop, facts, settings, NoCarrier(), source, tools, observers, MULAW, Bill({}))
    report.skipped = call.skipped
    try:
        async with Phone.over(partial(MemoryLine, call)) as phone:
            call.start()
            call.answered()
            await _Caller(call, phone, report).take(turns)
    finally:
        call.end(EndReason.CALLER_HUNG_UP)
        await call.wait_closed()
    return report


class _Caller:
    """It asks the call when an answer has begun, since a clip or the holding sound is none."""

    def __init__(self, call: Call, phone: Phone, report: CallReport) -> None:
        self._call, self._state, self._phone, self._report = call, call.state, phone, report
        self._now = call.schedule.now

    async def take(self, turns: Sequence[Turn]) -> None:
        state = self._state
        await self._phone.wait_until(lambda: state.session is Session.READY, _SESSION_WITHIN_S)
        if state.settings.model_greets and state.traits.takes_text:
            await self._await_answer(self._call.began_at)
        last = Turn()
        for turn in turns:
            if turn.interrupts_after_s is None:
                await self._hear_out(last)
            else:
                await self._phone.wait_until(lambda: False, turn.interrupts_after_s)
            if self._call.ended:
                return
            self._report.exchanges.append(Exchange())
            if turn.speech:
                await self._phone.say(turn.speech)
            await self._phone.press(turn.keys[:-1])
            await asyncio.gather(self._await_answer(self._now()), self._phone.press(turn.keys[-1:]))
            last = turn
        await self._hear_out(last)

    async def _await_answer(self, asked_at: float) -> None:
        agent = self._state.agent

        def is_answering() -> bool:
            return agent.sounded_at > asked_at and not agent.is_paused

        if await self._phone.wait_until(is_answering, ANSWER_BEGINS_WITHIN_S):
            self._report.exchanges[-1].delay_s = self._now() - asked_at

    async def _hear_out(self, turn: Turn) -> None:
        state, busy_at = self._state, self._now()

        def is_over() -> bool:
            nonlocal busy_at
            if not state.is_quiet or state.tools.names or state.session is not Session.READY:
                busy_at = self._now()
            return self._now() - busy_at > (_PAUSE_S if turn.awaits(self._report) else _PATIENCE_S)

        await self._phone.wait_until(is_over, ANSWER_ENDS_WITHIN_S)
