"""Backboard's settings, the setup message that they become, and its catalogue of models."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

import aiohttp
import msgspec
from pydantic import Field, field_validator, model_validator
from yarl import URL

from bridge.legs.model import Model, ModelListener, ModelTraits, SessionSpec
from bridge.models.backboard.session import BackboardSession
from bridge.models.backboard.wire import GOOGLE, OPENAI, XAI
from bridge.models.base.settings import Finding, ModelSettings, Transcriber, merged
from bridge.models.gemini.wire import speech_config
from bridge.models.openai.dialect import TurnDetection
from bridge.models.realtime.wire import function_object
from bridge.settings import SocketUrl, WrongKey, suggestion
from bridge.wire.messages import BAD_JSON
from bridge.wire.webhooks import WebhookError, read_bounded

_CATALOGUE_BYTES = 4 << 20
_CATALOGUE_PAGE = 100  # as the vendor's SDK asks
_INSTRUCTIONS = "the agent's instructions"
_TOOLS = "the agent's tools"
_MODES = {mode.lower(): mode for mode in ("off", "Readonly", "Auto")}

Memory = Literal["off", "Readonly", "Auto"]


class _Listed(msgspec.Struct):
    provider: str
    name: str


class _Catalogue(msgspec.Struct):
    models: list[_Listed]
    total: int = 0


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
    name: str = "openai/gpt-realtime-2.1-mini"
    voice: str | None = None
    transcriber: Transcriber | None = None
    turn_detection: TurnDetection = TurnDetection()
    assistant_id: str | None = Field(None, min_length=1)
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
        """Memory and tools are always stated, or else the assistant's saved ones would apply."""
        provider, _, model = self.name.partition("/")
        setup: dict[str, Any] = {
            "provider": provider,
            "model": model,
            "provider_options": self._provider_options(spec),
            "tools": [{"type": "function", "function": function_object(t)} for t in spec.tools],
        }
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
        if self.transcriber is not None:
            heard["transcription"] = {"model": self.transcriber} if self.transcriber else None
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
        try:
            catalogue = await self._catalogue(http)
        except (WebhookError, aiohttp.ClientError, TimeoutError, *BAD_JSON) as error:
            why = error if isinstance(error, WebhookError) else type(error).__name__
            return Finding(f"Backboard's catalogue could not be read ({why}).")
        names = sorted(f"{model.provider}/{model.name}" for model in catalogue.models)
        if self.name.lower() in map(str.lower, names):
            return Finding(f"Backboard's catalogue has it, among {', '.join(names)}.")
        is_partial = catalogue.total > len(names)
        part = f" (the first {len(names)} of {catalogue.total})" if is_partial else ""
        advice = suggestion(self.name, names) if names else "it lists no realtime models"
        return Finding(f"{self.name} is not in Backboard's catalogue{part}; {advice}")

    async def _catalogue(self, http: aiohttp.ClientSession) -> _Catalogue:
        url = URL(self.url.replace("ws", "http", 1))
        root = url.path.rstrip("/").removesuffix("/threads/realtime")
        async with http.get(
            url.with_path(f"{root}/models"),
            params={"model_type": "realtime", "limit": _CATALOGUE_PAGE},
            headers={"X-API-Key": self.key},
            allow_redirects=False,  # a redirect would carry the key to another host
            timeout=aiohttp.ClientTimeout(total=self.connect_timeout_s),
        ) as answer:
            if answer.status != 200:
                raise WebhookError(f"HTTP {answer.status}")
            body = await read_bounded(answer, _CATALOGUE_BYTES)
        return msgspec.json.decode(body, type=_Catalogue)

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
