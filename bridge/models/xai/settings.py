"""xAI's settings, and the session object that they become."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator
from yarl import URL

from bridge.legs.model import Model, ModelListener, ModelTraits, SessionSpec
from bridge.models.base.settings import (
    REALTIME_OWNED_OPTIONS,
    HostedTools,
    ModelSettings,
    Transcriber,
)
from bridge.models.realtime.wire import instructions_and_tools
from bridge.models.xai.audio import AUDIO_CHOICES
from bridge.models.xai.session import XaiSession
from bridge.settings import SocketUrl, Table, WrongKey, blaming, import_extra


class Transports(Table):
    input: Literal["binary", "json"] = "binary"
    output: Literal["binary", "json"] = "binary"


class TurnDetection(Table):
    type: Literal["server_vad"] = "server_vad"
    threshold: float | None = Field(None, ge=0.1, le=0.9)
    prefix_padding_ms: int | None = Field(None, ge=0, le=10_000)
    silence_duration_ms: int | None = Field(None, ge=0, le=10_000)
    idle_timeout_ms: int | None = Field(None, gt=0)


class XaiSettings(ModelSettings):
    key_variable: ClassVar[str | None] = "XAI_API_KEY"
    audio_choices: ClassVar[tuple[str, ...]] = AUDIO_CHOICES
    owned_options: ClassVar[Mapping[str, str]] = REALTIME_OWNED_OPTIONS | {
        "audio.input.transport": "transport",
        "audio.output.transport": "transport",
        "resumption": "",
    }

    url: SocketUrl = "wss://api.x.ai/v1/realtime"
    name: str = Field("grok-voice-latest", min_length=1)
    voice: str | None = None
    transport: Transports = Transports()
    transcriber: Transcriber = "grok-transcribe"
    turn_detection: TurnDetection = TurnDetection()
    hosted_tools: HostedTools = []

    @property
    def traits(self) -> ModelTraits:
        patience_s = (self.turn_detection.silence_duration_ms or 500) / 1000
        return ModelTraits(transcribes_caller=bool(self.transcriber), turn_patience_s=patience_s)

    def open(self, spec: SessionSpec, listener: ModelListener) -> Model:
        session = self._session_object(spec)
        return XaiSession(self, spec, listener, session, has_hosted_tools=bool(self.hosted_tools))

    def _session_object(self, spec: SessionSpec) -> dict[str, Any]:
        """Without the audio formats, which the session adds because they follow the line."""
        heard: dict[str, Any] = {"transport": self.transport.input}
        if self.transcriber:
            hint = {"language_hint": spec.language} if spec.language else {}
            heard["transcription"] = {"model": self.transcriber, **hint}
        session = instructions_and_tools(spec, self.hosted_tools)
        session["audio"] = {"input": heard, "output": {"transport": self.transport.output}}
        if self.voice:
            session["voice"] = self.voice
        turns = self.turn_detection.model_dump(exclude_none=True)
        session["turn_detection"] = None if spec.manual_turns else turns
        return self.with_options(session)

    @field_validator("transport", mode="before")
    @classmethod
    def _one_transport(cls, transport: Any) -> Any:
        if isinstance(transport, dict):
            return transport
        if transport not in ("binary", "json"):
            raise ValueError('must be "binary", "json", or a table with input and output')
        return {"input": transport, "output": transport}

    @model_validator(mode="after")
    def _fits_xai(self) -> Self:
        if "conversation_id" in URL(self.url).query:
            raise WrongKey("url", "would put all callers in one conversation; drop conversation_id")
        if "opus" in (self.audio.input, self.audio.output):
            with blaming("audio", '"opus" '):
                import_extra("bridge.audio.opus", "opus")
        return self
