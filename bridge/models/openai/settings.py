"""The settings of OpenAI Realtime, in its GA and preview vocabularies, and of Azure."""

from collections.abc import Mapping
from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator
from yarl import URL

from bridge.legs.model import Model, ModelListener, ModelTraits, SessionSpec
from bridge.models.base.session import with_query
from bridge.models.base.settings import (
    REALTIME_OWNED_OPTIONS,
    ModelSettings,
    OpenAIHostedTools,
    Transcriber,
)
from bridge.models.openai.session import OpenAISession, PreviewSession
from bridge.settings import SocketUrl, Table, WrongKey

_SEMANTIC_PATIENCE_S = {"low": 8, "high": 2}


class TurnDetection(Table):
    type: Literal["server_vad", "semantic_vad"] = "server_vad"
    threshold: float | None = Field(None, ge=0, le=1)
    prefix_padding_ms: int | None = Field(None, ge=0)
    silence_duration_ms: int | None = Field(None, ge=0)
    idle_timeout_ms: int | None = Field(None, gt=0)
    eagerness: Literal["low", "medium", "high", "auto"] | None = None
    create_response: bool | None = None
    interrupt_response: bool | None = None

    @property
    def patience_s(self) -> float:
        if self.type == "semantic_vad":
            return _SEMANTIC_PATIENCE_S.get(self.eagerness or "", 4)
        return (self.silence_duration_ms or 500) / 1000

    @model_validator(mode="after")
    def _fits_type(self) -> Self:
        by_silence = ("threshold", "prefix_padding_ms", "silence_duration_ms", "idle_timeout_ms")
        for key in by_silence if self.type == "semantic_vad" else ("eagerness",):
            if self.is_set(key):
                raise WrongKey(key, f'does not go with type = "{self.type}"; remove one of them')
        return self


class OpenAISettings(ModelSettings):
    key_variable: ClassVar[str | None] = "OPENAI_API_KEY"
    owned_options: ClassVar[Mapping[str, str]] = REALTIME_OWNED_OPTIONS | {
        "type": "",
        "modalities": "",
        "output_modalities": "",
        "input_audio_format": "audio",
        "output_audio_format": "audio",
    }

    url: SocketUrl = "wss://api.openai.com/v1/realtime"
    name: str = Field("gpt-realtime-2.1", min_length=1)
    voice: str | None = None
    transcriber: Transcriber = "gpt-transcribe"
    turn_detection: TurnDetection = TurnDetection()
    hosted_tools: OpenAIHostedTools = []

    @property
    def traits(self) -> ModelTraits:
        turns = self.turn_detection
        return ModelTraits(
            transcribes_caller=bool(self.transcriber),
            turn_patience_s=turns.patience_s,
            least_silence_s=turns.patience_s if turns.type == "server_vad" else 0,
        )

    @property
    def speaks_preview(self) -> bool:
        return False

    def address(self) -> tuple[str, dict[str, str]]:
        return with_query(self.url, model=self.name), self.bearer_header

    def open(self, spec: SessionSpec, listener: ModelListener) -> Model:
        return (PreviewSession if self.speaks_preview else OpenAISession)(self, spec, listener)

    @model_validator(mode="after")
    def _fits_vocabulary(self) -> Self:
        if self.speaks_preview and self.turn_detection.idle_timeout_ms:
            raise WrongKey("turn_detection.idle_timeout_ms", "is not in the preview; remove it")
        if self.speaks_preview and any(tool.get("type") == "mcp" for tool in self.hosted_tools):
            raise WrongKey(
                "hosted_tools", "holds an MCP server, which the preview lacks; remove it"
            )
        return self


class PreviewSettings(OpenAISettings):
    """For compatible servers, which must not be sent a key that was meant for OpenAI."""

    key_variable: ClassVar[str | None] = None

    url: SocketUrl = Field()
    name: str = Field("gpt-4o-realtime-preview", min_length=1)
    transcriber: Transcriber = "whisper-1"

    @property
    def speaks_preview(self) -> bool:
        return True

    def address(self) -> tuple[str, dict[str, str]]:
        url, headers = super().address()
        return url, headers | {"OpenAI-Beta": "realtime=v1"}


class AzureSettings(OpenAISettings):
    """`name` is the deployment. A URL with an `api-version` means the preview vocabulary."""

    key_variable: ClassVar[str | None] = "AZURE_OPENAI_API_KEY"

    url: SocketUrl = Field()
    auth: Literal["api-key", "entra"] = "api-key"

    @property
    def speaks_preview(self) -> bool:
        return "api-version" in URL(self.url).query and "/v1/" not in self.url

    def address(self) -> tuple[str, dict[str, str]]:
        url, headers = super().address()
        if self.speaks_preview:
            url = with_query(self.url, deployment=self.name)
        return url, headers if self.auth == "entra" else {"api-key": self.key}
