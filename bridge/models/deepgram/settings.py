"""Deepgram's Voice Agent: its settings, and the `Settings` message that they become."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

import aiohttp
from pydantic import AfterValidator, Field, field_validator, model_validator

from bridge.audio.formats import PCM_16K, PCM_24K, AudioFormat, Encoding
from bridge.legs import languages
from bridge.legs.model import Model, ModelListener, ModelTraits, SessionSpec
from bridge.models.base.settings import Finding, ModelSettings, g711_or
from bridge.models.deepgram.session import DeepgramSession
from bridge.settings import SocketUrl, Table, WrongKey

_MAX_MANAGED_PROMPT_CHARS = 25_000
_USUAL_TURN_TIMEOUT_MS = 5000
_FLUX_MULTILINGUAL = "flux-general-multi"
_ENCODINGS = {Encoding.MULAW: "mulaw", Encoding.ALAW: "alaw", Encoding.PCM16: "linear16"}
_MAKERS = {"gpt": "open_ai", "claude": "anthropic", "gemini": "google"}  # by how a name starts
_ROLES = {"caller": "user", "agent": "assistant"}


def _has_endpoint(tool: dict[str, Any]) -> dict[str, Any]:
    if not (tool.get("name") and tool.get("endpoint")):
        raise ValueError("needs a name and an endpoint; or put it in the agent's tools")
    return tool


def _maker_and_model(name: str) -> tuple[str, str]:
    maker, slash, model = name.partition("/")
    if slash:
        return "open_ai" if maker == "openai" else maker, model
    return _MAKERS.get(name.partition("-")[0], ""), name


def _deepgram_model(name: str) -> dict[str, Any]:
    """Flux models, of either kind, are served only by the second version of the API."""
    return {"type": "deepgram", "version": "v2" if _is_flux(name) else "v1", "model": name}


def _is_flux(name: str) -> bool:
    return name.startswith("flux")


def _on_the_wire(audio: AudioFormat) -> dict[str, Any]:
    return {"encoding": _ENCODINGS[audio.encoding], "sample_rate": audio.rate_hz}


class TurnDetection(Table):
    eot_threshold: float | None = Field(None, ge=0.5, le=1)
    eager_eot_threshold: float | None = Field(None, ge=0.3, le=0.9)
    eot_timeout_ms: int | None = Field(None, gt=0)


class DeepgramSettings(ModelSettings):
    """`name` is the text model."""

    key_variable: ClassVar[str | None] = "DEEPGRAM_API_KEY"
    owned_options: ClassVar[Mapping[str, str]] = {
        "type": "",
        "audio": "audio",
        "agent.greeting": "the agent's greeting.text",
        "agent.context": "",
        "agent.listen.provider.model": "transcriber",
        "agent.listen.provider.version": "transcriber",
        "agent.think.provider.type": "name",
        "agent.think.provider.model": "name",
        "agent.think.prompt": "the agent's instructions",
        "agent.think.functions": "the agent's tools, or hosted_tools",
    }

    url: SocketUrl = "wss://agent.deepgram.com/v1/agent/converse"
    name: str = "gpt-4o-mini"
    voice: str | None = Field(None, min_length=1)
    transcriber: str = Field("flux-general-en", min_length=1)
    turn_detection: TurnDetection = TurnDetection()
    hosted_tools: list[Annotated[dict[str, Any], AfterValidator(_has_endpoint)]] = []

    @property
    def traits(self) -> ModelTraits:
        is_flux = _is_flux(self.transcriber)
        timeout_ms = self.turn_detection.eot_timeout_ms or _USUAL_TURN_TIMEOUT_MS
        return ModelTraits(
            takes_manual_turns=False,
            reports_turns=is_flux,  # Nova also reports noises, and then no end
            continues_after_tools=True,
            turn_patience_s=timeout_ms / 1000 if is_flux else 0,
        )

    def open(self, spec: SessionSpec, listener: ModelListener) -> Model:
        heard = g711_or(PCM_16K, self.audio.input, spec.line_inbound)
        spoken = g711_or(PCM_24K, self.audio.output, spec.line_outbound)
        return DeepgramSession(self, listener, self._setup(spec, heard, spoken), (heard, spoken))

    async def inspect(self, spec: SessionSpec, http: aiohttp.ClientSession) -> Finding | None:
        is_managed = "endpoint" not in self._agent_options.get("think", {})
        if is_managed and len(spec.instructions) > _MAX_MANAGED_PROMPT_CHARS:
            return Finding(
                f"Deepgram drops all but {_MAX_MANAGED_PROMPT_CHARS:,} characters of the "
                "instructions; shorten them, or set options.agent.think.endpoint.",
                fails_calls=True,
            )
        has_voice = self.voice or "speak" in self._agent_options
        if languages.base_of(spec.language) != "en" and not has_voice:
            return Finding(
                "Deepgram's default voice speaks only English; set voice to one of the agent's "
                'language, such as "aura-2-sirio-es".',
                fails_calls=True,
            )
        return None

    @property
    def _agent_options(self) -> dict[str, Any]:
        options: dict[str, Any] = self.options.get("agent", {})
        return options

    def _setup(self, spec: SessionSpec, heard: AudioFormat, spoken: AudioFormat) -> dict[str, Any]:
        agent: dict[str, Any] = {
            "listen": {"provider": self._listen(spec.language)},
            "think": self._think(spec),
        }
        if self.voice:
            agent["speak"] = {"provider": _deepgram_model(self.voice)}
        if spec.history:
            messages = [
                {"type": "History", "role": _ROLES[turn.speaker], "content": turn.text}
                for turn in spec.history
            ]
            agent["context"] = {"messages": messages}
        output = _on_the_wire(spoken) | {"container": "none"}
        return self.with_options(
            {
                "type": "Settings",
                "mip_opt_out": True,  # or Deepgram may keep callers' audio for training
                "audio": {"input": _on_the_wire(heard), "output": output},
                "agent": agent,
            }
        )

    def _listen(self, language: str | None) -> dict[str, Any]:
        base, name = languages.base_of(language), self.transcriber
        if base != "en" and not self.is_set("transcriber"):
            name = _FLUX_MULTILINGUAL
        provider = _deepgram_model(name) | self.turn_detection.model_dump(exclude_none=True)
        if language and name.startswith(_FLUX_MULTILINGUAL):
            provider["language_hints"] = [base]
        elif language and not _is_flux(name):
            provider["language"] = base
        return provider

    def _think(self, spec: SessionSpec) -> dict[str, Any]:
        maker, model = _maker_and_model(self.name)
        think: dict[str, Any] = {"provider": {"type": maker, "model": model}}
        if spec.instructions:
            think["prompt"] = spec.instructions
        functions = [
            {
                "name": tool.name,
                "description": tool.description,
                "parameters": tool.parameters,
                "defer_until_eot": True,  # or it is called on a guess that the turn is over
            }
            for tool in spec.tools
        ]
        if functions or self.hosted_tools:
            think["functions"] = functions + self.hosted_tools
        return think

    @field_validator("name")
    @classmethod
    def _names_its_maker(cls, name: str) -> str:
        if not all(_maker_and_model(name)):
            raise ValueError(
                'must be a text model, such as "claude-haiku-4-5" or, with its provider, '
                '"groq/openai/gpt-oss-20b"'
            )
        return name

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if self.is_set("turn_detection") and not _is_flux(self.transcriber):
            raise WrongKey("turn_detection", "needs a Flux transcriber; remove one of them")
        if self.voice and not self.voice.startswith(("flux-", "aura-")):
            raise WrongKey(
                "voice",
                'must be a Deepgram voice, such as "flux-kit-en" or "aura-2-thalia-en"; '
                "set another maker's in options.agent.speak",
            )
        match self._agent_options.get("speak"):
            case list() | {"provider": {"type": _} | {"model": _}} if self.voice:
                raise WrongKey("voice", "is also chosen by options.agent.speak; remove one")
        return self
