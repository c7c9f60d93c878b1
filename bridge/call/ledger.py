"""Runs the model's tool calls, so that each gets exactly one answer."""

from __future__ import annotations

import asyncio
import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from bridge.call import builtin_tools
from bridge.call.events import ToolFinished, ToolOutcome
from bridge.call.repeats import Repeats, Work, with_do_again
from bridge.legs import prompts
from bridge.legs.model import Model, ToolCalled
from bridge.legs.tools import DO_AGAIN, Toolbox, ToolError, ToolRequest, ToolSpec, parse_arguments

if TYPE_CHECKING:
    from bridge.call.call import Call

MAX_RUNNING = 16
_MAX_REMEMBERED_IDS = 512
_CANCEL_WAIT_S = 2
_LOOK_AGAIN_S = 0.5


@dataclass(eq=False)
class _Run:
    request: ToolCalled
    model: Model | None  # the session that asked
    began_at: float
    working_since: float | None = None  # None while the caller is still keying in
    arguments: Any = None
    secret: str = field(default="", repr=False)  # the private entry
    has_begun_side_effect: bool = False
    task: asyncio.Task[None] | None = None


class ToolLedger:
    def __init__(self, call: Call, toolbox: Toolbox | None) -> None:
        self._call, self._toolbox = call, toolbox
        self._declared = {spec.name: spec for spec in toolbox.specs} if toolbox else {}
        self._built_in = {spec.name: spec for spec in builtin_tools.specs(call.settings)}
        self._running: list[_Run] = []
        self._seen_ids: deque[str] = deque(maxlen=_MAX_REMEMBERED_IDS)
        self._repeats = Repeats()
        self._tasks: set[asyncio.Task[None]] = set()  # not the schedule's: some outlive the call
        self._slow_timer = call.schedule.timer(call.review)

    @property
    def specs(self) -> list[ToolSpec]:
        return [*map(with_do_again, self._declared.values()), *self._built_in.values()]

    @property
    def busy(self) -> bool:
        return bool(self._running)

    @property
    def running_names(self) -> list[str]:
        return [run.request.name for run in self._running]

    def keeps_caller_waiting(self) -> bool:
        began = [run.working_since for run in self._running if run.working_since is not None]
        if not began:
            return False
        wait_s = min(began) + self._call.settings.hold_after_s - self._call.schedule.now()
        self._slow_timer.start(wait_s if wait_s > 0 else _LOOK_AGAIN_S)  # a reply may yet stall
        return wait_s <= 0

    def on_session_lost(self) -> None:
        self._seen_ids.clear()

    def on_called(self, request: ToolCalled) -> None:
        if request.call_id in self._seen_ids:
            return
        self._seen_ids.append(request.call_id)
        call = self._call
        run = _Run(request, call.model, call.schedule.now())
        try:
            run.arguments = arguments = parse_arguments(request.arguments)
            if request.name in self._built_in:
                self._running.append(run)  # so that a hang-up waits for the answer to be sent
                output = builtin_tools.run(call, request.name, arguments)
                self._answer(run, "ok", output, reply=False)
                return
            if self._toolbox is None or request.name not in self._declared:
                raise ToolError("There is no such tool.")
            if len(self._running) >= MAX_RUNNING:
                raise ToolError(f"{MAX_RUNNING} tools are running already; wait for them.")
            if self._declared[request.name].side_effects:
                arguments = {name: each for name, each in arguments.items() if name != DO_AGAIN}
            self._toolbox.check(request.name, arguments)
        except ToolError as error:
            self._answer(run, "error", {"error": str(error)})
            return
        self._running.append(run)
        run.task = call.schedule.loop.create_task(self._run(run, self._toolbox, arguments))
        self._tasks.add(run.task)
        run.task.add_done_callback(self._on_task_done)

    def on_cancelled(self, call_ids: Sequence[str]) -> None:
        for run in [run for run in self._running if run.request.call_id in call_ids]:
            if run.model is self._call.model:
                self._withdraw(run)
        self._call.review()

    def on_call_ended(self) -> None:
        for run in list(self._running):
            self._withdraw(run)

    async def wait_closed(self) -> None:
        """Until the side effects that had begun are over, each within its `timeout_s`."""
        if self._tasks:
            longest_s = max(spec.timeout_s for spec in self._declared.values())
            await asyncio.wait(self._tasks, timeout=longest_s + _CANCEL_WAIT_S)

    def _withdraw(self, run: _Run) -> None:
        """Nobody waits for its answer. A side effect is never left half done, all the same."""
        if run.has_begun_side_effect:
            run.model = None
        elif run.task:
            run.task.cancel()
            self._close(run, "cancelled", None)

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._call.on_crash(error)

    async def _run(self, run: _Run, toolbox: Toolbox, arguments: dict[str, Any]) -> None:
        spec = self._declared[run.request.name]
        outcome: ToolOutcome
        try:
            if entry := spec.private_entry:
                run.secret = await self._call.keypad.private_entry(entry)
                arguments = arguments | {entry.argument: run.secret}
            run.working_since = self._call.schedule.now()
            self._call.review()
            outcome, output = await self._run_unless_repeated(run, toolbox, spec, arguments)
        except ToolError as error:
            outcome, output = "error", _without(run.secret, {"error": str(error)})
        except TimeoutError:
            unknown = " It may or may not have taken effect." if spec.side_effects else ""
            outcome, output = "timeout", {"error": f"No answer in {spec.timeout_s:g} s.{unknown}"}
        if run in self._running:
            self._answer(run, outcome, output)

    async def _run_unless_repeated(
        self, run: _Run, toolbox: Toolbox, spec: ToolSpec, arguments: dict[str, Any]
    ) -> tuple[ToolOutcome, Any]:
        work = self._repeats.work_of(spec.name, arguments) if spec.side_effects else Work()
        async with work.lock:
            if work.last_success and run.arguments.get(DO_AGAIN) is not True:
                return "repeated", self._repeats.refusal(work)
            run.has_begun_side_effect = spec.side_effects
            request = ToolRequest(spec.name, arguments, work.idempotency_key, self._call.facts)
            async with asyncio.timeout(spec.timeout_s):
                output = _without(run.secret, await toolbox.run(request))
            if spec.side_effects:
                self._repeats.on_success(work, spec.name, run.arguments, output)
            return "ok", output

    def _answer(self, run: _Run, outcome: ToolOutcome, output: Any, *, reply: bool = True) -> None:
        call, request = self._call, run.request
        told = prompts.tool_returned(request.name[:64], run.arguments, output)
        self._close(run, outcome, output)
        if call.ended:
            return
        if run.model is None or run.model is not call.model:
            call.prompt(told, remember=True)  # the request is void, but the result is news
        else:
            call.transcript.note(told, call.elapsed_s)
            run.model.send_tool_result(request.call_id, request.name, output, reply=reply)
            if reply and not any(other.model is run.model for other in self._running):
                call.watch.deadline.extend()  # its time runs from now
                call.watch.expect()
        call.review()

    def _close(self, run: _Run, outcome: ToolOutcome, output: Any) -> None:
        if run in self._running:
            self._running.remove(run)
        name = run.request.name
        known = name in self._declared or name in self._built_in
        duration_ms = round((self._call.schedule.now() - (run.working_since or run.began_at)) * 1e3)
        self._call.emit(
            ToolFinished(name if known else "unknown", outcome, duration_ms, run.arguments, output)
        )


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
