"""OpenAI's full-duplex GPT-Live: its settings, and the session object that they become."""

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar, Literal, Self

import aiohttp
from pydantic import Field, model_validator

from bridge.audio.formats import PCM_16K, PCM_24K, AudioFormat
from bridge.legs.model import (
    ModelEvent,
    ModelListener,
    ModelTraits,
    Notice,
    ResponseEnded,
    SessionSpec,
    Usage,
)
from bridge.models.base.settings import Finding, ModelSettings, OpenAIHostedTools, g711_or
from bridge.models.base.trial import find_problem
from bridge.models.openai_live.session import LiveSession
from bridge.models.realtime.entra import Entra, with_entra
from bridge.models.realtime.voice import Voice
from bridge.models.realtime.wire import ROLES, format_object, function_object, message_item
from bridge.settings import SocketUrl, Table, WrongKey

_MAX_INPUT_ITEMS = 128
_MAX_INPUT_BYTES = 16_000  # the limit is 8,192 tokens, and a token is seldom under two bytes
_ITEM_BYTES = 16
_MAX_NOTE_CHARS = 3000
_TEST_QUESTION = "This is a test of the connection. Call no tool, and answer with one word."


class TurnDetection(Table):
    eagerness: Literal["low", "medium", "high"] | None = None


class LiveSettings(ModelSettings):
    key_variable: ClassVar[str | None] = "OPENAI_API_KEY"
    owned_options: ClassVar[Mapping[str, str]] = {
        "model": "name",
        "instructions": "the agent's instructions",
        "input": "",
        "audio.format": "audio",
        "speech_eagerness": "turn_detection.eagerness",
        "delegation.type": "",
        "delegation.responses.model": "backend",
        "delegation.responses.tools": "the agent's tools, or hosted_tools",
    }

    url: SocketUrl = "wss://api.openai.com/v1/live/sessions"
    name: str = Field("gpt-live-1.2", min_length=1)
    backend: str = Field("gpt-6-sol", min_length=1)
    voice: Voice | None = None
    turn_detection: TurnDetection = TurnDetection()
    hosted_tools: OpenAIHostedTools = []
    auth: Literal["api-key", "entra"] = "api-key"
    entra: Entra | None = None

    @property
    def token_source(self) -> Entra | None:
        return self.entra

    @property
    def traits(self) -> ModelTraits:
        return ModelTraits(
            acknowledges_prompts=False,
            takes_manual_turns=False,
            reports_turns=False,
            continues_after_tools=True,
            full_duplex=True,
        )

    def open(self, spec: SessionSpec, listener: ModelListener) -> LiveSession:
        line = spec.line_inbound
        pcm = PCM_16K if line == PCM_16K else PCM_24K
        audio_format = g711_or(pcm, self.audio.input, line)
        return LiveSession(self, listener, self._session(spec, audio_format), audio_format)

    async def inspect(self, spec: SessionSpec, http: aiohttp.ClientSession) -> Finding:
        """A session starts before its backend has been validated, so that is asked something."""
        problem = await find_problem(
            partial(self.open, spec), lambda live: live.ask_backend(_TEST_QUESTION), _judge_backend
        )
        if problem:
            fix = "check backend, hosted_tools and options"
            return Finding(f"Its backend did not answer ({problem}); {fix}.", fails_calls=True)
        return Finding(f"Its backend {self.backend} answered a question.")

    def _session(self, spec: SessionSpec, audio_format: AudioFormat) -> dict[str, Any]:
        audio = {"format": format_object(audio_format) | {"rate": audio_format.rate_hz}}
        if self.voice:
            audio["output"] = {"voice": self.voice}
        # Unless told otherwise, the backend makes a tool's optional arguments required.
        functions = [{"type": "function", "strict": False} | function_object(t) for t in spec.tools]
        tools = functions + self.hosted_tools
        backend = {"model": self.backend, "instructions": spec.instructions, "tools": tools}
        session = {
            "model": self.name,
            "instructions": spec.instructions,
            "audio": audio,
            "speech_eagerness": self.turn_detection.eagerness,
            "input": _first_items(spec, tools),
            # Even with no tools: by default it would hand its work to us, and wait for ever.
            "delegation": {"type": "responses", "responses": _without_empty(backend)},
        }
        return self.with_options(_without_empty(session))

    @model_validator(mode="before")
    @classmethod
    def _logs_in(cls, table: Any) -> Any:
        return with_entra(table)

    @model_validator(mode="after")
    def _token_goes_to_azure(self) -> Self:
        if self.entra and not self.is_set("url"):
            raise WrongKey("url", 'must be your Azure resource\'s, since auth is "entra"')
        return self

    @model_validator(mode="after")
    def _one_format(self) -> Self:
        if self.audio.input != self.audio.output:
            raise WrongKey("audio", f"must be the same in both directions for {self.provider}")
        return self


def _judge_backend(event: ModelEvent | bytes) -> str | None:
    match event:
        case Notice(kind="model_error"):
            return event.detail or event.kind
        case ResponseEnded(outcome="failed"):
            return event.detail or event.outcome
        case Usage(output_text_tokens=tokens) if tokens:  # only the backend makes these
            return ""
    return None


def _without_empty(table: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if value}


def _first_items(spec: SessionSpec, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Notes on the tools, which the voice cannot see, and the greeting; then the latest turns."""
    abilities = "\n".join(
        f"- {tool.get('name') or tool.get('type')} {tool.get('description', '')[:200]}".rstrip()
        for tool in tools
    )
    note = f"Delegate to your backend whenever one of its tools is needed:\n{abilities}"
    notes = [note[:_MAX_NOTE_CHARS]] if tools else []
    if spec.greeting_prompt:
        notes.append(f"You speak first, and greet once. {spec.greeting_prompt}"[:_MAX_NOTE_CHARS])
    turns: list[dict[str, Any]] = []
    room = _MAX_INPUT_BYTES - len("".join(notes).encode())
    for turn in reversed(spec.history[len(notes) - _MAX_INPUT_ITEMS :]):
        room -= _ITEM_BYTES
        if not (text := turn.text.encode()[: max(0, room)].decode(errors="ignore")):
            break
        room -= len(turn.text.encode())
        turns.insert(0, message_item(ROLES[turn.speaker], text))
    return [message_item("developer", each) for each in notes] + turns
