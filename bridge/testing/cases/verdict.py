"""Holds what happened on a call against what its case expects."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from bridge.call import events
from bridge.config import Agent
from bridge.legs.facts import EndReason
from bridge.testing.cases.matching import fits, has_phrase
from bridge.testing.cases.stubs import NO_STUB
from bridge.testing.cases.tables import Case, Expected, ExpectedCall
from bridge.testing.script import CallReport


def as_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def lacks_stub(event: object) -> bool:
    return isinstance(event, events.ToolFinished) and event.output == {"error": NO_STUB}


class Verdict:
    """Reads a report, even of a call that is still going on. Each miss is one sentence."""

    def __init__(self, case: Case, agents: Mapping[str, Agent], report: CallReport) -> None:
        self._case, self._agents, self._report = case, agents, report

    def misses(self) -> list[str]:
        case = self._case
        if unstubbed := list(filter(lacks_stub, self._report.events(events.ToolFinished))):
            return [self._no_stub(unstubbed[0])]  # the call was ended there
        misses = list(self._untaken_turns())
        for number, turn in enumerate(case.turns[: len(self._report.exchanges) - 1], 1):
            found = [*self._lacking(turn.expect, number), *self._unwanted(turn.expect, number)]
            misses += [f"after turn {number}, {miss}" for miss in found]
        misses += [*self._lacking(case.expect), *self._unwanted(case.expect)]
        return [*misses, *self._wrong_transfer(), *self._wrong_hang_up()]

    def has_answered(self, number: int) -> bool:
        """Whether nothing that is expected by the end of that turn is still to come."""
        case = self._case
        lacking = list(self._lacking(case.turns[number - 1].expect, number))
        if number == len(case.turns):
            lacking += self._lacking(case.expect)
            lacking += self._wrong_transfer() if case.expect.transfer else ()
            lacking += self._wrong_hang_up() if case.expect.hang_up else ()
        return not lacking

    def _no_stub(self, call: events.ToolFinished) -> str:
        called = f"it called {call.name} with {as_text(call.arguments)}"
        if call.name in self._case.stubs:
            return f"{called}, and no stub of that tool has those arguments"
        return f"{called}, which has no stub; add stubs.{call.name}.result to the case"

    def _untaken_turns(self) -> Iterator[str]:
        """Spare turns are fine if the call was meant to end: a model may need fewer."""
        expect, taken = self._case.expect, len(self._report.exchanges) - 1
        left = self._case.turns[taken:]
        was_to_end = expect.hang_up or (expect.transfer and self._reason is EndReason.TRANSFERRED)
        if left and not (was_to_end and all(turn.expect.is_empty for turn in left)):
            yield f"the call ended ({self._reason}) before turn {taken + 1}"

    def _lacking(self, expected: Expected, number: int | None = None) -> Iterator[str]:
        words = " ".join(self._replies(number))
        for phrase in expected.says:
            if not has_phrase(words, phrase):
                yield f"it did not say {as_text(phrase)}"
        made = self._events(events.ToolFinished, number)
        ran = list(filter(self._has_run, made))
        later = iter(ran)
        for call in expected.calls:
            if any(_is_call(each, call) for each in later):
                continue
            later = iter(ran)
            if any(_is_call(each, call) for each in ran):
                yield f"it called {_call_text(call)}, but not in the order or as often as expected"
            elif others := [each for each in made if each.name == call.name]:
                refused = "" if self._has_run(others[-1]) else " in a call that was refused"
                sent = as_text(others[-1].arguments)
                yield f"it did not call {_call_text(call)}; it sent {sent}{refused}"
            else:
                yield f"it did not call {_call_text(call)}"

    def _unwanted(self, expected: Expected, number: int | None = None) -> Iterator[str]:
        replies = self._replies(number)
        if expected.never_says and not all(replies):
            yield "a reply came with no transcript, so never_says cannot be checked"
        for phrase in expected.never_says:
            if has_phrase(" ".join(replies), phrase):
                yield f"it said {as_text(phrase)}, which it must not"
        made = self._events(events.ToolFinished, number)
        for call in expected.never_calls:
            if any(_is_call(each, call) for each in made):
                yield f"it called {_call_text(call)}, which it must not"

    def _wrong_transfer(self) -> Iterator[str]:
        wanted, tried = self._case.expect.transfer, list(self._destinations())
        names = list(dict.fromkeys(name for each in tried for name in each))
        if wanted is False and tried:
            yield f"it transferred to {', '.join(names)}, which it must not"
        elif wanted and wanted not in names:
            instead = f", but to {', '.join(names)}" if names else ""
            yield f"it did not transfer to {wanted}{instead}"

    def _destinations(self) -> Iterator[Sequence[str]]:
        """Each transfer's name. A hand-over has the names of all that lead to its agent."""
        agent = self._agents[str(self._case.agent)]
        for event in self._report.events(object):
            if isinstance(event, events.TransferFinished):
                yield [event.destination]
            elif isinstance(event, events.HandedOver):
                yield [name for name, to in agent.transfers.items() if to.agent == event.agent]
                agent = self._agents[event.agent]

    def _wrong_hang_up(self) -> Iterator[str]:
        wanted, has_hung_up = self._case.expect.hang_up, self._reason is EndReason.AGENT_HUNG_UP
        if wanted is not None and wanted != has_hung_up:
            yield "it did not hang up" if wanted else "it hung up, which it must not"

    @property
    def _reason(self) -> EndReason | None:
        return next((each.reason for each in self._report.events(events.CallEnded)), None)

    def _has_run(self, call: events.ToolFinished) -> bool:
        """A stub's error is an answer, unlike the bridge's refusal of bad arguments."""
        stubs = self._case.stubs.get(call.name, ())
        return call.outcome == "ok" or any(call.output == {"error": x.error} for x in stubs)

    def _events[T](self, kind: type[T], number: int | None) -> list[T]:
        if number is None:
            return self._report.events(kind)
        return [each for each in self._report.exchanges[number].events if isinstance(each, kind)]

    def _replies(self, number: int | None) -> list[str]:
        """What was heard of the model's replies that began in that exchange, without the clips.

        An empty one had no transcript.
        """
        exchanges = self._report.exchanges
        from_s = exchanges[number].began_s if number else 0
        following = exchanges[number + 1 : number + 2] if number else []
        return [
            entry.heard_text
            for entry in self._report.transcript
            if entry.speaker == "agent" and entry.status != "unplayed"
            if from_s <= entry.starts_s and all(entry.starts_s < x.began_s for x in following)
            if not _is_clip(entry.text) and (entry.heard_text or not entry.text)
        ]


def _is_clip(text: str) -> bool:
    return text.startswith("[") and text.find("]") == len(text) - 1


def _is_call(made: events.ToolFinished, expected: ExpectedCall) -> bool:
    is_enough = not expected.arguments or fits(made.arguments, expected.arguments)
    return made.name == expected.name and is_enough


def _call_text(call: ExpectedCall) -> str:
    return f"{call.name} with {as_text(call.arguments)}" if call.arguments else call.name
