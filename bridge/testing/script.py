"""Holds one call by a script: a real `Call` and a real model, with no carrier and no server."""

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from bridge.audio.clips import Clip
from bridge.audio.formats import MULAW
from bridge.call.call import Call, Observer
from bridge.call.events import CallEvent
from bridge.call.inputs import CallerSaid, Input, TurnWanted
from bridge.call.role import Role
from bridge.call.settings import Conversation
from bridge.call.state import Ending, Session
from bridge.call.transcript import Entry
from bridge.legs.facts import CallFacts, EndReason
from bridge.legs.line import TransferOutcome
from bridge.legs.model import Model, ModelListener, SessionSpec, Speaker
from bridge.legs.tools import Toolbox
from bridge.models.base.settings import ModelSettings
from bridge.models.openai_live.session import LiveSession
from bridge.prices import Bill
from bridge.switchboard.model_choices import ModelChoices
from bridge.switchboard.models import ModelPool
from bridge.testing.memory_line import MemoryLine, NoCarrier
from bridge.testing.phone import Phone

ANSWER_BEGINS_WITHIN_S = 20
ANSWER_ENDS_WITHIN_S = 60
_SESSION_WITHIN_S = 90  # a model's own deadline comes sooner
_PAUSE_S = 0.6  # this much quiet ends an answer
_PATIENCE_S = 5  # the same, for an answer that lacks what the turn awaits
_HOSTED_KEYS = ("hosted_tools", "saved_tools", "memory", "memory_pro")


@dataclass(frozen=True)
class ScriptedAgent:
    settings: Conversation
    model: ModelSettings
    tools: Toolbox | None = None


def without_hosted_tools(model: ModelSettings) -> ModelSettings:
    """Without what the provider would itself run or store for the user."""
    fields = type(model).model_fields
    defaults = {
        key: fields[key].get_default(call_default_factory=True)
        for key in _HOSTED_KEYS
        if key in fields
    }
    return model.model_copy(update=defaults)


@dataclass
class Exchange:
    """From the start of the call or of a caller's turn, until the next turn."""

    began_s: float = 0.0  # from the start of the call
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
        """All that this speaker was heard to say."""
        return " ".join(
            each.heard_text for each in self.transcript if each.speaker == speaker
        ).strip()


@dataclass(frozen=True)
class Turn:
    """The caller says the speech and presses the keys, once the agent has finished."""

    speech: Clip | str | None = None  # text needs a model that takes it
    keys: str = ""
    interrupts_after_s: float | None = None  # or this long after the agent has begun
    awaits: Callable[[CallReport], bool] = lambda _: True  # till then a pause ends no answer


async def run_script(
    turns: Sequence[Turn],
    agents: Mapping[str, ScriptedAgent],
    facts: CallFacts,
    *,
    transfer_outcome: TransferOutcome = TransferOutcome.CONNECTED,
    observers: Sequence[Observer] = (),
) -> CallReport:
    """Ring, take the turns in real time, and hang up. It returns once the call has been closed.

    `facts.agent` names the agent that answers, and it may hand over to the others.
    A turn that gets no answer is followed by the next; a call that ends has no more exchanges.
    No hook is asked, no record is kept, and no transfer rings anyone.
    """
    loop, report = asyncio.get_running_loop(), CallReport()
    pool, sources = ModelPool(), list[_TypingSource]()

    def find_role(name: str) -> Role:
        agent = agents[name]
        source = _TypingSource(
            pool, name, [agent.model], agent.settings.recovery.retry_s, loop.time
        )
        sources.append(source)
        return Role(name, agent.settings, source, agent.tools)

    def observe(call: Call, event: CallEvent) -> None:
        report.exchanges[-1].events.append(event)
        report.transcript = [entry for entry in call.transcript if not entry.from_bridge]

    first = find_role(facts.agent)
    call = Call(
        loop,
        facts,
        first.settings,
        NoCarrier(transfer_outcome),
        first.models,
        first.toolbox,
        [observe, *observers],
        MULAW,
        Bill({}),
        find_role,
    )
    report.skipped = call.skipped
    try:
        async with Phone.over(partial(MemoryLine, call)) as phone:
            call.start()
            call.answered()
            await _Caller(call, phone, report, sources).take(turns)
    finally:
        call.end(EndReason.CALLER_HUNG_UP)
        await call.wait_closed()
    return report


class _TypingSource(ModelChoices):
    """Can give its latest session a turn of the caller's as text."""

    _session: Model | None = None

    def open(self, spec: SessionSpec, listener: ModelListener) -> Model | None:
        self._session = super().open(spec, listener)
        return self._session

    def send_text(self, text: str) -> None:
        """Straight to the session, since the call adds a line on the language to its prompts."""
        if isinstance(self._session, LiveSession):
            # Its voice would take a prompt for its own words.
            self._session.ask_backend(text)
        elif self._session:
            self._session.prompt(text)


class _Caller:
    """Takes the turns. It reads the call's state, since a clip would pass for an answer."""

    def __init__(
        self, call: Call, phone: Phone, report: CallReport, sources: Sequence[_TypingSource]
    ) -> None:
        self._call, self._state, self._phone, self._report = call, call.state, phone, report
        self._sources, self._now = sources, call.schedule.now

    async def take(self, turns: Sequence[Turn]) -> None:
        state = self._state
        await self._phone.wait_until(lambda: state.session is Session.READY, _SESSION_WITHIN_S)
        if state.settings.model_greets and state.traits.takes_text:
            await self._await_answer(self._call.began_at)
        last = Turn()
        for turn in turns:
            if turn.interrupts_after_s is None:
                await self._await_end_of_answer(last)
            else:
                await self._phone.wait_until(lambda: False, turn.interrupts_after_s)
            if self._call.ended:
                return
            self._report.exchanges.append(Exchange(self._call.elapsed_s))
            if isinstance(turn.speech, str):
                self._type(turn.speech)
            elif turn.speech:
                await self._phone.say(turn.speech)
            await self._phone.press(turn.keys[:-1])
            await asyncio.gather(self._await_answer(self._now()), self._phone.press(turn.keys[-1:]))
            last = turn
        await self._await_end_of_answer(last)

    def _type(self, text: str) -> None:
        turn_id = f"typed-{len(self._report.exchanges)}"
        said = CallerSaid(turn_id, text, has_words=True, is_whole=True)
        self._call.post(TurnWanted("speech"), said)
        if self._state.session is Session.READY:
            self._sources[-1].send_text(text)
            self._call.post(Input.PROMPTED)

    async def _await_answer(self, asked_at: float) -> None:
        agent = self._state.agent
        earlier_at = agent.sounded_at

        def is_answering() -> bool:
            # The clock counts milliseconds, and a stand-in for a model can answer within one.
            is_new = agent.sounded_at > asked_at or agent.sounded_at != earlier_at
            return is_new and not agent.is_paused

        if await self._phone.wait_until(is_answering, ANSWER_BEGINS_WITHIN_S):
            self._report.exchanges[-1].delay_s = self._now() - asked_at

    async def _await_end_of_answer(self, turn: Turn) -> None:
        state, busy_at = self._state, self._now()

        def is_over() -> bool:
            nonlocal busy_at
            is_staying = state.session is Session.READY and state.ending is Ending.NONE
            if not (state.is_quiet and is_staying) or state.tools.is_working:
                busy_at = self._now()
            return self._now() - busy_at > (_PAUSE_S if turn.awaits(self._report) else _PATIENCE_S)

        await self._phone.wait_until(is_over, ANSWER_ENDS_WITHIN_S)
