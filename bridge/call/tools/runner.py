"""Runs the model's tool calls, so that each gets exactly one answer."""

import asyncio
import re
import uuid
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from bridge.call.actions import Action, Note, Say, SendResult
from bridge.call.dispatch import Messages, on
from bridge.call.events import TakenOver, ToolFinished, ToolOutcome
from bridge.call.inputs import (
    EntryKeyed,
    EntryWanted,
    Input,
    SessionLost,
    ToolRefused,
    ToolsRunning,
)
from bridge.call.role import Role
from bridge.call.state import Ending, Response, State
from bridge.call.tools import builtin
from bridge.call.tools.repeats import Repeats, with_do_again
from bridge.legs import prompts
from bridge.legs.model import (
    Failed,
    Fault,
    ResponseEnded,
    ResponseStarted,
    ToolCalled,
    ToolsCancelled,
)
from bridge.legs.schedule import Schedule, timeout
from bridge.legs.ticket import Ticket
from bridge.legs.tools import (
    BUILT_IN_NAMES,
    DO_AGAIN,
    ToolError,
    ToolRequest,
    ToolSpec,
    parse_arguments,
)

MAX_RUNNING = 16
MAX_ROUNDS = 10  # in one turn; a round is the calls of one response
_MAX_REFUSED_ROUNDS = 3
_MAX_REMEMBERED_IDS = 512
_CANCEL_WAIT_S = 8  # past its `timeout_s`, for a timer's grace and for the tool to stop
_UNHEARD = {"error": "Not run, since the caller did not hear this response out."}


# Stores a call's checkpoint, within a deadline. False if another process has taken the call.
Secure = Callable[[], Awaitable[bool | None]]


async def _unstored() -> None:
    pass


@dataclass(eq=False)
class _Run:
    called: ToolCalled
    began_at: float
    arguments: Any = None  # as the model gave them
    secret: str = field(default="", repr=False)  # the private entry
    task: asyncio.Task[None] | None = None  # None while the caller is keying that in
    has_begun_side_effect: bool = False
    is_awaited: bool = True  # by the present session


class ToolRunner:
    """A rule with tasks of its own. A side effect that has begun outlives its session and call."""

    def __init__(
        self, state: State, role: Role, ticket: Ticket, tasks: Schedule, post: Callable[..., None]
    ) -> None:
        self._state, self._tasks, self._post = state, tasks, post
        self._longest_s = 0.0  # of any tool that has run
        self._running: list[_Run] = []
        self._seen_ids: deque[str] = deque(maxlen=_MAX_REMEMBERED_IDS)
        self.repeats = Repeats(ticket)
        self.secure: Secure = _unstored
        self._rounds = 0
        self._is_round_open = False
        self._take_role(role)

    @on(Role)
    def _take_role(self, role: Role) -> Messages:
        """Of the earlier agent's tools, only side effects go on."""
        withdrawn = self.withdraw_all()
        self._toolbox, self._rounds = role.toolbox, 0
        self._declared = {spec.name: spec for spec in role.toolbox.specs} if role.toolbox else {}
        built_in = builtin.specs(role.settings, is_outbound=self._state.facts.outbound)
        self._built_in = {spec.name: spec for spec in built_in if spec.name not in self._declared}
        self.specs = [*map(with_do_again, self._declared.values()), *self._built_in.values()]
        return withdrawn

    @on(TakenOver)
    def withdraw_all(self) -> Messages:
        return [message for run in list(self._running) for message in self._withdraw(run)]

    async def wait_closed(self) -> None:
        """Until the side effects that had begun are over, each within its `timeout_s`."""
        await self._tasks.wait_closed(self._longest_s + _CANCEL_WAIT_S)
        self._tasks.close()

    # Rounds.

    @on(ResponseStarted, Input.PROMPTED)
    def _close_round(self, step: object) -> None:
        self._is_round_open &= step is Input.PROMPTED and self._state.response is not Response.NONE

    @on(Input.TURN_TAKEN)
    def _on_turn(self) -> None:
        self._rounds = 0

    @on(ResponseEnded)
    def _on_response_ended(self) -> None:
        state = self._state
        if state.agent_spoke_last and not (self._is_round_open or state.is_response_due):
            self._rounds = 0  # it has spoken, and called nothing

    @on(SessionLost)
    def _on_session_lost(self) -> None:
        self._seen_ids.clear()
        self._rounds = min(self._rounds, MAX_ROUNDS)
        for run in self._running:
            run.is_awaited = False

    # One call.

    @on(ToolCalled, ToolRefused)
    def _on_called(self, step: ToolCalled | ToolRefused) -> Messages:
        called = step.called if isinstance(step, ToolRefused) else step
        if called.call_id in self._seen_ids:
            return
        self._seen_ids.append(called.call_id)
        run = _Run(called, self._state.now(), called.arguments)
        try:
            run.arguments = parse_arguments(called.arguments)
            problem = None
        except ToolError as error:
            problem = str(error)
        if isinstance(step, ToolRefused):
            yield from self._finish(run, "cancelled", None)
            yield SendResult(called, _UNHEARD, wants_reply=False)
            return
        self._rounds += not self._is_round_open
        self._is_round_open = True
        if self._rounds > MAX_ROUNDS + _MAX_REFUSED_ROUNDS:
            yield from self._finish(run, "cancelled", None)
            yield Failed(Fault.BAD_RESPONSE, "it calls tools without end")
            return
        try:
            yield from (
                self._answer(run, "error", {"error": problem}) if problem else self._begin(run)
            )
        except ToolError as error:
            yield from self._answer(run, "error", {"error": str(error)})

    def _begin(self, run: _Run) -> Messages:
        name = run.called.name
        if name in self._built_in:
            message, told = builtin.run(self._state, name, run.arguments)
            yield from self._answer(run, "ok", told, wants_reply=name not in BUILT_IN_NAMES)
            yield message
            return
        if self._toolbox is None or name not in self._declared:
            raise ToolError("There is no such tool.")
        if self._rounds > MAX_ROUNDS:
            raise ToolError("Not run: too many tools in a row. Speak to the caller now.")
        if len(self._running) >= MAX_RUNNING:
            raise ToolError(f"{MAX_RUNNING} tools are running already; wait for them.")
        self._toolbox.check(name, self._own_arguments(run))
        if entry := self._declared[name].private_entry:
            if self._keying_run:
                raise ToolError("The caller is already keying in something else.")
            self._running.append(run)
            yield from (self._progress(), EntryWanted(entry))
        else:
            self._running.append(run)
            yield self._start(run)

    @property
    def _keying_run(self) -> _Run | None:
        return next((run for run in self._running if run.task is None), None)

    @on(EntryKeyed)
    def _on_keyed(self, keyed: EntryKeyed) -> Messages:
        run, digits = self._keying_run, keyed.digits
        entry = self._declared[run.called.name].private_entry if run else None
        assert run and entry
        if digits.isdigit() and entry.min_digits <= len(digits) <= entry.max_digits:
            run.secret, run.began_at = digits, self._state.now()
            yield self._start(run)
        else:
            error = prompts.wrong_entry(len(digits), entry.min_digits, entry.max_digits)
            yield from self._answer(run, "error", {"error": error})

    @on(Ending)
    def _stop_waiting_for_keys(self, ending: Ending) -> Messages:
        if (run := self._keying_run) and ending not in (Ending.NONE, Ending.CANCELLABLE_GOODBYE):
            if run.is_awaited:
                yield SendResult(run.called, _UNHEARD, wants_reply=False)
            yield from self._withdraw(run)

    @on(ToolsCancelled)
    def _on_cancelled(self, cancelled: ToolsCancelled) -> Messages:
        for run in list(self._running):
            if run.is_awaited and run.called.call_id in cancelled.call_ids:
                yield from self._withdraw(run)

    def _withdraw(self, run: _Run) -> Messages:
        """Nobody waits for its answer. A side effect is never left half done, all the same."""
        run.is_awaited = False
        if run.task is None:
            yield EntryWanted(None)
        elif run.has_begun_side_effect:
            return
        else:
            run.task.cancel()
        yield from self._finish(run, "cancelled", None)

    def _own_arguments(self, run: _Run) -> dict[str, Any]:
        """What the tool gets: without what the bridge declared, and with the private entry."""
        spec, arguments = self._declared[run.called.name], dict(run.arguments)
        if spec.side_effects:
            arguments.pop(DO_AGAIN, None)
        if spec.private_entry and run.secret:
            arguments[spec.private_entry.argument] = run.secret
        return arguments

    def _start(self, run: _Run) -> ToolsRunning:
        spec = self._declared[run.called.name]
        self._longest_s = max(self._longest_s, spec.timeout_s)
        run.task = self._tasks.spawn(self._run(run, spec))
        return self._progress()

    async def _run(self, run: _Run, spec: ToolSpec) -> None:
        outcome: ToolOutcome
        try:
            outcome, output = await self._run_unless_repeated(run, spec)
        except ToolError as error:
            outcome, output = "error", _without(run.secret, {"error": str(error)})
        except TimeoutError:
            unknown = " It may or may not have taken effect." if spec.side_effects else ""
            outcome, output = "timeout", {"error": f"No answer in {spec.timeout_s:g} s.{unknown}"}
        if run in self._running:
            self._post(*self._answer(run, outcome, output))

    async def _run_unless_repeated(self, run: _Run, spec: ToolSpec) -> tuple[ToolOutcome, Any]:
        if not spec.side_effects:
            return "ok", await self._run_tool(run, spec, uuid.uuid4().hex)
        repeats = self.repeats
        effect = repeats.effect_of(spec.name, self._own_arguments(run))
        async with repeats.locks[effect.digest]:
            if (effect.successes or effect.is_in_doubt) and run.arguments.get(DO_AGAIN) is not True:
                return "repeated", repeats.refusal(effect)
            run.has_begun_side_effect = effect.is_in_doubt = True
            try:
                output = await self._run_tool(run, spec, repeats.idempotency_key(effect))
            finally:
                effect.is_in_doubt = False
            repeats.on_success(effect, run.arguments, output)
            return "ok", output

    async def _run_tool(self, run: _Run, spec: ToolSpec, idempotency_key: str) -> Any:
        toolbox = self._toolbox
        assert toolbox is not None
        request = ToolRequest(
            spec.name, self._own_arguments(run), idempotency_key, self._state.facts
        )
        if spec.side_effects and await self.secure() is False:
            raise ToolError("Not run: the call has moved to another process.")
        async with timeout(spec.timeout_s):
            return _without(run.secret, await toolbox.run(request))

    def _answer(
        self, run: _Run, outcome: ToolOutcome, output: Any, *, wants_reply: bool = True
    ) -> Messages:
        told = prompts.tool_returned(run.called.name[:64], run.arguments, output)
        yield from self._finish(run, outcome, output)
        if not run.is_awaited:
            yield Say(told, is_news=True)
            return
        is_last = wants_reply and not any(other.is_awaited for other in self._running)
        if is_last and self._rounds >= MAX_ROUNDS:
            yield Action.DEMAND_SPEECH
        yield from (Note(told), SendResult(run.called, output, wants_reply))
        if is_last:
            yield Input.PROMPTED

    def _finish(self, run: _Run, outcome: ToolOutcome, output: Any) -> Messages:
        if run in self._running:
            self._running.remove(run)
            yield self._progress()
        name = run.called.name
        if not (run.task or name in self._declared or name in self._built_in):
            name = "unknown"
        run.task = None  # once cancelled, it refers back to the run
        duration_ms = round((self._state.now() - run.began_at) * 1000)
        yield ToolFinished(name, outcome, duration_ms, run.arguments, output)

    def _progress(self) -> ToolsRunning:
        names = tuple(run.called.name for run in self._running)
        return ToolsRunning(names, is_working=any(run.task for run in self._running))


def _without(digits: str, value: Any) -> Any:
    """A tool's answer with the private digits blanked, in case it repeats them."""
    if not digits:
        return value
    if isinstance(value, dict):
        return {_without(digits, key): _without(digits, each) for key, each in value.items()}
    if isinstance(value, list):
        return [_without(digits, each) for each in value]
    text = str(value)
    if isinstance(value, int | float) and digits.lstrip("0") == text.removesuffix(".0"):
        return "[private]"
    blanked = re.sub(r"[ .-]?".join(digits), "[private]", text)
    return value if blanked == text else blanked
