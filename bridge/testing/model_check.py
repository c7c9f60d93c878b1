"""One short call that shows whether a model does all that calls need of it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import SecretStr

from bridge.audio.clips import read_clip
from bridge.call.events import BargedIn, CallEnded, ModelFailed, ToolFinished
from bridge.call.settings import Conversation, Greeting, Recovery, Silence, Turns
from bridge.legs.facts import CallFacts
from bridge.legs.model import Notice, Usage
from bridge.legs.tools import ToolError, ToolRequest, ToolSpec
from bridge.legs.words import words_of
from bridge.models.base.settings import ModelSettings
from bridge.schema import ArgumentSchema
from bridge.testing.script import CallReport, ScriptedAgent, Turn, run_script, without_hosted_tools
from bridge.testing.wire_log import WireLog
from bridge.wire.websocket import wiretap

_SOUNDS = Path(__file__).with_name("sounds")
_INSTRUCTIONS = (
    "You answer the phone for a cafe. When you are asked about the seasons, answer in four full "
    "sentences. Answer everything else in one short sentence."
)
_TOOL_INSTRUCTIONS = " When you are asked about soup, call get_soup, and say the soup's name."
_GREETING = "Hello, how can I help?"
_QUESTION_WORDS = {"tell", "season", "seasons", "year"}
_TOOL = ToolSpec(
    "get_soup",
    "Gives the soup that the cafe serves on a day of the week.",
    {"type": "object", "properties": {"day": {"type": "string"}}, "required": ["day"]},
)
_SOUP = "artichoke"  # no model would guess it
_INTERRUPT_AFTER_S = 0.5
_OPENING, _QUESTION, _INTERRUPTION, _TOOL_QUESTION = range(4)  # the exchanges
_QUOTED_CHARS = 70

_ERRORS = ("model_error", "response_failed", "transcript_failed")  # kinds of `Notice`
_STORES_THE_AGENT = ("elevenlabs",)  # a made-up tool would have to be added to the user's own
_KNOWS_NO_WORDS = ("echo",)
_REPORTS_NO_USAGE = ("echo", "local", "omnia")

Outcome = Literal["ok", "MISS", "skipped"]
_Verdict = tuple[Outcome, str]


@dataclass(frozen=True)
class Point:
    name: str
    outcome: Outcome
    detail: str


class _SoupTool:
    """The `Toolbox` of the check."""

    specs = (_TOOL,)

    def check(self, name: str, arguments: Mapping[str, Any]) -> None:
        if mistake := ArgumentSchema(_TOOL.parameters).mistake_in(arguments):
            raise ToolError(mistake)

    async def run(self, request: ToolRequest) -> Any:
        return {"soup": _SOUP}


class ModelCheck:
    """Of the agent it takes how turns end, and how long a model may stay mute.

    The prompt and the one tool are its own, so nothing of the user's runs. A session that fails is
    not replaced, since that would hide the failure.
    """

    def __init__(self, model: ModelSettings, agent: Conversation) -> None:
        self._model, self._agent = without_hosted_tools(model), agent
        self._traits = self._model.traits
        self._knows_words = model.provider not in _KNOWS_NO_WORDS
        self._is_stored = model.provider in _STORES_THE_AGENT
        self._uses_tool = self._traits.takes_tools and self._knows_words and not self._is_stored
        self._report = CallReport()
        self.wire = WireLog(
            value.get_secret_value() for _, value in model if isinstance(value, SecretStr)
        )

    async def run(self) -> list[Point]:
        turns = [
            Turn(read_clip(_SOUNDS / "question.wav")),
            Turn(read_clip(_SOUNDS / "interruption.wav"), interrupts_after_s=_INTERRUPT_AFTER_S),
        ]
        if self._uses_tool:
            turns.append(Turn(read_clip(_SOUNDS / "tool-question.wav"), awaits=_names_the_soup))
        agent = ScriptedAgent(
            self._settings(), self._model, _SoupTool() if self._uses_tool else None
        )
        facts = CallFacts("script", "", "+12025550100", "+12025550199")
        with wiretap.set(self.wire):
            self._report = await run_script(
                turns, {facts.agent: agent}, facts, observers=[self.wire.observe]
            )
        verdicts = {
            "greeting": self._greeting(),
            "question": self._question(),
            "barge-in": self._barge_in(),
            "tool": self._tool(),
            "events": self._events(),
            "usage": self._usage(),
        }
        return [Point(name, *verdict) for name, verdict in verdicts.items()]

    def _settings(self) -> Conversation:
        instructions = _INSTRUCTIONS + (_TOOL_INSTRUCTIONS if self._uses_tool else "")
        keeps_own = self._is_stored and not self._agent.instructions  # it may allow no override
        if keeps_own or not self._traits.takes_instructions:
            instructions = ""
        return Conversation(
            instructions=instructions,
            greeting=Greeting(text=_GREETING),
            turns=Turns(ended_by="model" if self._agent.turns.ended_by == "model" else "silence"),
            end_call=False,
            silence=Silence(prompt_after_s=0),
            recovery=Recovery(reconnect=False, mute_s=self._agent.recovery.mute_s),
        )

    def _greeting(self) -> _Verdict:
        if problem := self._problem_in(_OPENING, needs_answer=self._traits.takes_text):
            return "MISS", problem
        if not self._traits.takes_text:
            return "skipped", "it takes no text, so it cannot be asked to speak first"
        return "ok", f"audible {self._delay(_OPENING)} after the call began"

    def _question(self) -> _Verdict:
        if problem := self._problem_in(_QUESTION):
            return "MISS", problem
        answered = f"answered in {self._delay(_QUESTION)}"
        if not self._traits.transcribes_caller:
            return "ok", f"{answered}; transcript skipped, since the model has no transcriber"
        said = [e.text for e in self._report.transcript if e.speaker == "caller" and e.text]
        if not said:
            return "MISS", f"{answered}, but no transcript of the caller came"
        for text in said:
            if _QUESTION_WORDS & {*words_of(text)} or not self._knows_words:
                return "ok", f"transcribed as {self._quoted(text)}, and {answered}"
        return (
            "MISS",
            f"{answered}, but a question about the seasons became {self._quoted(said[0])}",
        )

    def _barge_in(self) -> _Verdict:
        if problem := self._problem_in(_INTERRUPTION):
            return "MISS", problem
        if self._traits.full_duplex:
            return "skipped", "it listens while it speaks, and decides itself when to give way"
        for event in self._report.exchanges[_INTERRUPTION].events:
            if isinstance(event, BargedIn):
                return "ok", f"cut after {event.heard_ms} ms with no error, and it answered again"
        return "MISS", "the caller spoke during the answer, and nothing was cut"

    def _tool(self) -> _Verdict:
        if self._is_stored:
            return "skipped", "it takes only the tools that are stored in your agent"
        if not self._uses_tool:
            return "skipped", "it takes no tools" if self._knows_words else "it knows no words"
        if problem := self._problem_in(_TOOL_QUESTION):
            return "MISS", problem
        calls = self._report.events(ToolFinished)
        if not calls:
            return "MISS", f"{_TOOL.name} was never called"
        if all(each.outcome != "ok" for each in calls):
            return "MISS", f"its call failed: {self._quoted(str(calls[0].output))}"
        if not _names_the_soup(self._report):
            return "MISS", f'{_TOOL.name} was called, but its result, "{_SOUP}", was not spoken'
        return "ok", f"{_TOOL.name} was called, and its result was spoken"

    def _events(self) -> _Verdict:
        if skipped := self._report.skipped:
            counts = ", ".join(f"{n} {why.replace('_', ' ')}" for (_, why), n in skipped.items())
            kinds = ", ".join(self.wire.skipped_kinds())
            return "MISS", f"{counts}: {kinds}"
        if not (count := self.wire.received_count):
            return "MISS", "none came"
        return "ok", f"none of {count} was unknown"

    def _usage(self) -> _Verdict:
        if self._model.provider in _REPORTS_NO_USAGE:
            return "skipped", "this provider reports none"
        usage = sum(self._report.events(Usage), Usage())
        amounts = {kind: amount for kind, amount in vars(usage).items() if amount}
        if all(kind.startswith("transcription") for kind in amounts):
            return "MISS", "only the transcriber's came" if amounts else "none came"
        return "ok", ", ".join(f"{kind} {amount:g}" for kind, amount in amounts.items())

    def _problem_in(self, number: int, *, needs_answer: bool = True) -> str:
        if number >= len(self._report.exchanges):
            return f"the call had ended ({self._report.events(CallEnded)[0].reason})"
        exchange = self._report.exchanges[number]
        for event in exchange.events:
            if isinstance(event, ModelFailed):
                return f"the session failed ({event.fault}: {self.wire.scrub(event.detail)})"
            if isinstance(event, Notice) and event.kind in _ERRORS:
                text = ": ".join(str(part) for part in (event.detail, event.data) if part)
                return f"{event.kind.replace('_', ' ')} {_printable(self.wire.scrub(text))}"
        return "the model made no sound" if needs_answer and exchange.delay_s is None else ""

    def _delay(self, number: int) -> str:
        return f"{(self._report.exchanges[number].delay_s or 0) * 1000:.0f} ms"

    def _quoted(self, text: str) -> str:
        return _printable(self.wire.scrub(text)[:_QUOTED_CHARS])


def _printable(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _names_the_soup(report: CallReport) -> bool:
    return _SOUP in report.words("agent").lower()
