"""Backboard's settings, and the setup message that they become."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

import aiohttp
from pydantic import Field, field_validator, model_validator

from bridge.legs.model import Model, ModelListener, ModelTraits, SessionSpec
from bridge.models.backboard.inspection import Inspector
from bridge.models.backboard.session import BackboardSession
from bridge.models.backboard.wire import GOOGLE, OPENAI, XAI
from bridge.models.base.settings import Finding, ModelSettings, Transcriber, merged
from bridge.models.gemini.wire import speech_config
from bridge.models.openai.dialect import TurnDetection
from bridge.models.realtime.wire import function_object, transcription_object
from bridge.settings import SocketUrl, WrongKey

_INSTRUCTIONS = "the agent's instructions"
_TOOLS = "the agent's tools"
_MODES = {mode.lower(): mode for mode in ("off", "Readonly", "Auto")}

Memory = Literal["off", "Readonly", "Auto"]


class BackboardSettings(ModelSettings):
    key_variable: ClassVar[str | None] = "BACKBOARD_API_KEY"
    owned_options: ClassVar[Mapping[str, str]] = {
        "type": "",
        "provider": "name",
        "model": "name",
        "thread_id": "it for one call, in the answer of the call-start hook,",
        "assistant_id": "assistant_id",
        "memory": "memory",
        "memory_pro": "memory_pro",
        "web_search": "web_search",
        "system_prompt": _INSTRUCTIONS,
        "tools": _TOOLS,
        "provider_options.instructions": _INSTRUCTIONS,
        "provider_options.systemInstruction": _INSTRUCTIONS,
        "provider_options.tools": _TOOLS,
        "provider_options.output_modalities": "",
        "provider_options.audio.input.format": "",
        "provider_options.audio.output.format": "",
        "provider_options.audio.input.turn_detection": "turn_detection, or the agent's turns,",
        "provider_options.realtimeInputConfig.automaticActivityDetection.disabled": "",
    }

    url: SocketUrl = "wss://app.backboard.io/api/threads/realtime"
    name: str  # no default, as its guide names only a model that is being shut down
    voice: str | None = None
    connect_timeout_s: float = Field(15, gt=0, le=60)  # as its SDK waits
    transcriber: Transcriber = "gpt-transcribe"  # Backboard's own default ends on 2027-02-26
    turn_detection: TurnDetection = TurnDetection()
    assistant_id: str | None = Field(None, min_length=1)
    saved_tools: bool = False
    memory: Memory = "off"
    memory_pro: Memory = "off"
    web_search: Literal["off", "Auto"] = "off"

    @property
    def upstream(self) -> str:
        """The provider behind the relay."""
        provider = self.name.partition("/")[0].lower()
        return {"x-ai": XAI, "gemini": GOOGLE}.get(provider, provider)

    @property
    def traits(self) -> ModelTraits:
        return ModelTraits(
            takes_manual_turns=self.upstream == OPENAI,
            reports_turns=False,
            continues_after_tools=True,
            turn_patience_s=self.turn_detection.patience_s if self.is_set("turn_detection") else 0,
        )

    def open(self, spec: SessionSpec, listener: ModelListener) -> Model:
        can_resume = self.transcriber != ""  # without one, the thread lacks the caller's turns
        return BackboardSession(
            self, spec, listener, self._setup(spec), self.upstream, can_resume=can_resume
        )

    def _setup(self, spec: SessionSpec) -> dict[str, Any]:
        """Where memory or tools are not stated, the assistant's saved ones apply."""
        provider, _, model = self.name.partition("/")
        setup: dict[str, Any] = {
            "provider": provider,
            "model": model,
            "provider_options": self._provider_options(spec),
        }
        if not self.saved_tools:
            functions = map(function_object, spec.tools)
            setup["tools"] = [{"type": "function", "function": each} for each in functions]
        if thread_id := spec.resume_handle or spec.thread_id:
            setup["thread_id"] = thread_id  # a thread brings its own assistant
        elif self.assistant_id:
            setup["assistant_id"] = self.assistant_id
        if spec.instructions:
            setup["system_prompt"] = spec.instructions
        if self.memory_pro == "off":
            setup["memory"] = self.memory
        else:
            setup["memory_pro"] = self.memory_pro
        if self.web_search != "off":
            setup["web_search"] = self.web_search
        return self.with_options(setup)

    def _provider_options(self, spec: SessionSpec) -> dict[str, Any]:
        heard: dict[str, Any] = {}
        if spec.manual_turns:
            heard["turn_detection"] = None
        elif self.is_set("turn_detection"):
            heard["turn_detection"] = self.turn_detection.model_dump(exclude_none=True)
        if self.upstream == OPENAI:
            transcription = transcription_object(self.transcriber, spec.language)
            heard["transcription"] = transcription if self.transcriber else None
        return merged(self._voice_options(), {"audio": {"input": heard}} if heard else {})

    def _voice_options(self) -> dict[str, Any]:
        if not self.voice:
            return {}
        by_upstream: dict[str, dict[str, Any]] = {
            OPENAI: {"audio": {"output": {"voice": self.voice}}},
            XAI: {"voice": self.voice},
            GOOGLE: {"generationConfig": speech_config(self.voice)},
        }
        return by_upstream.get(self.upstream, {})

    async def inspect(self, spec: SessionSpec, http: aiohttp.ClientSession) -> Finding:
        inspector = Inspector(http, self.url, self.key, self.connect_timeout_s)
        of_model = await inspector.look_up_model(self.name)
        if not (self.saved_tools and self.assistant_id):
            return of_model
        of_tools = await inspector.compare_tools(self.assistant_id, (t.name for t in spec.tools))
        return Finding(f"{of_tools.text} {of_model.text}", of_tools.fails_calls)

    @field_validator("name")
    @classmethod
    def _provider_and_model(cls, name: str) -> str:
        provider, _, model = (part.strip() for part in name.partition("/"))
        if not (provider and model):
            raise ValueError('must be a provider and a model, as in "openai/gpt-realtime-2.1-mini"')
        return f"{provider}/{model}"

    @field_validator("memory", "memory_pro", "web_search", mode="before")
    @classmethod
    def _in_any_case(cls, mode: object) -> object:
        return _MODES.get(str(mode).lower(), mode)

    @model_validator(mode="after")
    def _upstream_can_honour_it(self) -> Self:
        if self.is_set("memory") and self.memory_pro != "off":
            raise WrongKey("memory_pro", "takes the place of memory; remove one of them")
        if self.saved_tools and not self.assistant_id:
            raise WrongKey("saved_tools", "needs assistant_id, whose tools they are")
        elsewhere = f"cannot be set for {self.upstream} models; use options.provider_options"
        if self.voice and not self._voice_options():
            raise WrongKey("voice", elsewhere)
        for key in ("transcriber", "turn_detection"):
            if self.is_set(key) and self.upstream != OPENAI:
                raise WrongKey(key, elsewhere)
        for key in ("create_response", "interrupt_response"):
            if getattr(self.turn_detection, key) is False:
                raise WrongKey(f"turn_detection.{key}", "cannot be false on Backboard; remove it")
        return self
