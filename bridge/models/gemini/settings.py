"""Gemini Live: its settings, and the setup message that they become."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator
from pydantic.alias_generators import to_camel

from bridge.legs.model import Model, ModelListener, ModelTraits, SessionSpec
from bridge.legs.tools import ToolSpec
from bridge.models.base.settings import HostedTools, ModelSettings, value_at
from bridge.models.gemini.habits import Habits
from bridge.models.gemini.schema import gemini_schema
from bridge.models.gemini.session import GeminiSession
from bridge.models.gemini.vertex import DEFAULT_MODEL, Vertex
from bridge.models.gemini.wire import speech_config, turns_to_load
from bridge.settings import SocketUrl, Table, WrongKey


class TurnDetection(Table):
    prefix_padding_ms: int | None = Field(None, ge=0)
    silence_duration_ms: int | None = Field(None, ge=0)
    start_sensitivity: Literal["low", "high"] | None = None
    end_sensitivity: Literal["low", "high"] | None = None

    def on_the_wire(self) -> dict[str, Any]:
        start, end = self.start_sensitivity, self.end_sensitivity
        detection = {
            "prefixPaddingMs": self.prefix_padding_ms,
            "silenceDurationMs": self.silence_duration_ms,
            "startOfSpeechSensitivity": start and f"START_SENSITIVITY_{start.upper()}",
            "endOfSpeechSensitivity": end and f"END_SENSITIVITY_{end.upper()}",
        }
        return {key: value for key, value in detection.items() if value is not None}


class GeminiSettings(ModelSettings):
    key_variable: ClassVar[str | None] = "GEMINI_API_KEY"
    owned_options: ClassVar[Mapping[str, str]] = {
        "model": "name",
        "systemInstruction": "the agent's instructions",
        "tools": "the agent's tools, or hosted_tools",
        "generationConfig.responseModalities": "",
        "realtimeInputConfig.automaticActivityDetection": "turn_detection",
        "realtimeInputConfig.activityHandling": "the agent's barge_in.mode",
        "sessionResumption": "resume",
        "historyConfig": "",
    }

    url: SocketUrl = (
        "wss://generativelanguage.googleapis.com/ws/"
        "google.ai.generativelanguage.v1beta.GenerativeService.BidiGenerateContent"
    )
    name: str = Field("gemini-3.8-live", min_length=1)
    voice: str | None = None
    turn_detection: TurnDetection = TurnDetection()
    hosted_tools: HostedTools = []
    blocking_tools: bool | None = None
    resume: bool = True
    vertex: Vertex | None = None

    @property
    def token_source(self) -> Vertex | None:
        return self.vertex

    @property
    def traits(self) -> ModelTraits:
        patience_s = (self.turn_detection.silence_duration_ms or 0) / 1000
        return ModelTraits(
            acknowledges_prompts=False,
            reports_turns=False,
            continues_after_tools=True,
            turn_patience_s=patience_s,
        )

    def open(self, spec: SessionSpec, listener: ModelListener) -> Model:
        setup, habits = self._setup(spec), self._habits
        return GeminiSession(self, spec, listener, setup, habits, tools_block=self._tools_block)

    @property
    def _habits(self) -> Habits:
        level = value_at(self.options, "generationConfig.thinkingConfig.thinkingLevel")
        return Habits.of(self.name, str(level))

    @property
    def _model_path(self) -> str:
        if self.vertex:
            return self.vertex.model_path(self.name)
        return self.name if "/" in self.name else f"models/{self.name}"

    @property
    def _tools_block(self) -> bool:
        chosen = self.blocking_tools
        return self._habits.can_block_on_tools if chosen is None else chosen

    def _setup(self, spec: SessionSpec) -> dict[str, Any]:
        generation: dict[str, Any] = {"responseModalities": ["AUDIO"]}
        if self.voice:
            generation |= speech_config(self.voice)
        if self._habits.needs_thinking_level:
            generation["thinkingConfig"] = {"thinkingLevel": "LOW"}  # the quickest that it takes
        detection = {"disabled": True} if spec.manual_turns else self.turn_detection.on_the_wire()
        setup: dict[str, Any] = {
            "model": self._model_path,
            "generationConfig": generation,
            "realtimeInputConfig": {"automaticActivityDetection": detection},
            "inputAudioTranscription": {"languageCodes": [spec.language]} if spec.language else {},
            "outputAudioTranscription": {},
            "contextWindowCompression": {"slidingWindow": {}},  # or it ends after 15 minutes
        }
        if spec.instructions:
            setup["systemInstruction"] = {"parts": [{"text": spec.instructions}]}
        if tools := self._functions(spec) + self.hosted_tools:
            setup["tools"] = tools
        if self.resume:
            handle = spec.resume_handle
            setup["sessionResumption"] = {"handle": handle} if handle else {}
        if turns_to_load(spec) and self._habits.takes_history_config:
            setup["historyConfig"] = {"initialHistoryInClientContent": True}
        return self.with_options(setup)

    def _functions(self, spec: SessionSpec) -> list[dict[str, Any]]:
        declarations = [self._declaration(tool) for tool in spec.tools]
        return [{"functionDeclarations": declarations}] if declarations else []

    def _declaration(self, tool: ToolSpec) -> dict[str, Any]:
        declaration: dict[str, Any] = {"name": tool.name, "description": tool.description}
        if (parameters := gemini_schema(tool.parameters)).keys() - {"type"}:
            declaration["parameters"] = parameters
        if not (self._tools_block and self._habits.blocks_by_default):
            declaration["behavior"] = "BLOCKING" if self._tools_block else "NON_BLOCKING"
        return declaration

    @model_validator(mode="before")
    @classmethod
    def _vertex_defaults(cls, table: Any) -> Any:
        if not isinstance(table, dict) or "vertex" not in table:
            return table
        if "api_key" in table:
            raise WrongKey("api_key", "is not used with vertex, which logs in; remove it")
        return {"name": DEFAULT_MODEL} | table

    @model_validator(mode="after")
    def _vertex_url(self) -> Self:
        if self.vertex and not self.is_set("url"):
            object.__setattr__(self, "url", self.vertex.url)  # frozen only once it is checked
        return self

    @model_validator(mode="after")
    def _has_such_tools(self) -> Self:
        habits = self._habits
        if not (habits.can_block_on_tools if self._tools_block else habits.can_talk_during_tools):
            why = " while it thinks" if self._tools_block else ""
            raise WrongKey("blocking_tools", f"cannot be chosen for {self.name}{why}; remove it")
        return self

    @model_validator(mode="after")
    def _one_spelling(self) -> Self:
        """Gemini reads snake_case too, but the merge would keep such a key beside ours."""
        for path in _paths(self.options):
            if "_" in path[-1]:
                raise WrongKey(".".join(("options", *path)), f"must be spelt {to_camel(path[-1])}")
        return self


def _paths(table: Any) -> Iterator[tuple[str, ...]]:
    for key, value in table.items() if isinstance(table, dict) else ():
        yield (key,)
        yield from ((key, *path) for path in _paths(value))
