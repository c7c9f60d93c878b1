"""Holds the calls of cases, several at once."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from operator import itemgetter

import aiohttp
import msgspec

from bridge.call import events
from bridge.call.call import Call
from bridge.config import Agent, Config
from bridge.legs.facts import CallFacts, EndReason
from bridge.legs.line import TransferOutcome
from bridge.legs.tools import Toolbox
from bridge.records import reading
from bridge.records.journal import Journal
from bridge.records.review import ReviewError, review_call
from bridge.records.schema import Row
from bridge.records.settings import RecordSettings
from bridge.testing.cases.loading import agents_of
from bridge.testing.cases.matching import fits
from bridge.testing.cases.stubs import StubbedTools, Stubs
from bridge.testing.cases.tables import CallerTurn, Case
from bridge.testing.cases.times import start_of
from bridge.testing.cases.verdict import Verdict, as_text, lacks_stub
from bridge.testing.script import CallReport, ScriptedAgent, Turn, run_script, without_hosted_tools


@dataclass
class Run:
    """One call. With an `error`, a service failed, and so the agent could not be judged."""

    record: Row
    started_at: datetime  # in the agent's zone
    misses: list[str] = field(default_factory=list)
    error: str = ""

    @property
    def has_passed(self) -> bool:
        return not (self.misses or self.error)


@dataclass
class Result:
    case: Case
    runs: list[Run]

    @property
    def passes(self) -> int:
        return sum(run.has_passed for run in self.runs)


class CaseRunner:
    """Each agent keeps its settings and its first model, and gets stubs in place of its tools."""

    def __init__(
        self, config: Config, toolboxes: Mapping[str, Toolbox], http: aiohttp.ClientSession
    ) -> None:
        self._config, self._toolboxes, self._http = config, toolboxes, http

    async def run_all(
        self, cases: Sequence[Case], repeat: int, jobs: int, on_result: Callable[[Result], None]
    ) -> list[Result]:
        """`on_result` hears of each case as it ends. The list is in the order of the cases."""
        agents = [agent for case in cases for agent in agents_of(case, self._config).values()]
        places = asyncio.Semaphore(min(jobs, *(x.model.max_sessions or jobs for x in agents)))

        async def run_once(case: Case) -> Run:
            async with places:
                return await self.run(case)

        async def run_case(case: Case) -> Result:
            result = Result(case, await asyncio.gather(*(run_once(case) for _ in range(repeat))))
            on_result(result)
            return result

        return await asyncio.gather(*map(run_case, cases))

    async def run(self, case: Case) -> Run:
        agents, stubs, watcher = agents_of(case, self._config), Stubs(case.stubs), _Watcher()
        first = agents[str(case.agent)]
        scripted = {
            name: ScriptedAgent(
                agent, without_hosted_tools(agent.model), StubbedTools(self._toolboxes[name], stubs)
            )
            for name, agent in agents.items()
        }

        def turn_of(number: int, turn: CallerTurn) -> Turn:
            return Turn(
                turn.text or turn.file,
                turn.keys or "",
                awaits=lambda so_far: Verdict(case, agents, so_far).has_answered(number),
            )

        facts = _facts(case, first)
        report = await run_script(
            [turn_of(number, turn) for number, turn in enumerate(case.turns, 1)],
            scripted,
            facts,
            transfer_outcome=TransferOutcome(case.transfer_result),
            observers=[watcher.observe],
        )
        run = Run(watcher.record, facts.started_at.astimezone(first.time_zone))
        run.error = _error_in(report)
        if not run.error:
            run.misses = Verdict(case, agents, report).misses()
            if case.expect.outcome and not any(map(lacks_stub, report.events(object))):
                await self._review(run, first, case.expect.outcome)
        return run

    async def _review(self, run: Run, agent: Agent, expected: Row) -> None:
        assert agent.review
        try:
            review = await review_call(self._http, agent.review, run.record, agent.time_zone)
        except ReviewError as error:
            run.error = f"the review failed: {error.detail}"
            return
        if review is None:
            run.misses.append("the call has no outcome, since the caller said nothing")
            return
        run.record |= {"summary": review.summary, "outcome": review.outcome}
        for name, value in expected.items():
            if not fits(found := review.outcome.get(name), value):
                run.misses.append(f"the outcome's {name} is {as_text(found)}, not {as_text(value)}")


class _Watcher:
    """Makes the call's record in memory, and ends a call that can no longer pass."""

    record: Row  # once the call is closed

    def observe(self, call: Call, event: events.CallEvent) -> None:
        if isinstance(event, events.CallStarted):
            self._journal = Journal(call, "test", RecordSettings(mask_digits=False))
        self._journal.note(event)
        if isinstance(event, events.ModelFailed):  # a second session or a clip would hide that
            call.end(EndReason.MODEL_FAILED)
        elif lacks_stub(event):
            call.end(EndReason.CALLER_HUNG_UP)
        elif isinstance(event, events.CallClosed):
            change, rows = self._journal.take_change(), {"line": list[Row](), "event": list[Row]()}
            for row in change.entries:
                rows[row["kind"]].append(msgspec.json.decode(row["data"]))
            self.record = reading.overview(change.call) | {
                "transcript": sorted(rows["line"], key=itemgetter("starts_s")),
                "events": rows["event"],
            }


def _facts(case: Case, agent: Agent) -> CallFacts:
    dialled = case.dialled or [*agent.numbers, "+12025550199"][0]
    facts = CallFacts("test", "", case.caller, dialled, agent=str(case.agent), params=case.params)
    if case.at is not None:
        facts.started_at = start_of(case.at, agent.time_zone, datetime.now(UTC)).astimezone(UTC)
    return facts


def _error_in(report: CallReport) -> str:
    for failed in report.events(events.ModelFailed):
        return f"{failed.model} failed ({failed.fault}: {failed.detail})"
    ended = report.events(events.CallEnded)[0]
    is_broken = ended.reason in (EndReason.MODEL_FAILED, EndReason.INTERNAL_ERROR)
    return f"the call broke down ({ended.reason}: {ended.detail})" if is_broken else ""
