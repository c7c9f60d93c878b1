"""OpenAI Realtime in its GA and preview vocabularies, Azure, and the embedded echo model."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator
from yarl import URL

from bridge.audio.formats import ALAW, MULAW, PCM_24K, AudioFormat
from bridge.call.model import Model, ModelListener, ModelTraits, SessionSpec
from bridge.models.realtime import Formats, RealtimeSession, StatedFormats
from bridge.models.realtime_wire import UnknownFormat, field_at, format_object, read_format
from bridge.models.session import with_query
from bridge.models.settings import HostedTools, ModelSettings, g711_or
from bridge.settings import SocketUrl, Table, WrongKey

_PREVIEW_FORMATS = {"g711_ulaw": MULAW, "g711_alaw": ALAW, "pcm16": PCM_24K}
_SEMANTIC_PATIENCE_S = {"low": 8, "high": 2}


def _name_or_off(value: object) -> object:
    if value is not False and not isinstance(value, str):
        raise ValueError("must be a model's name, or false for no transcript of the caller")
    return value or ""


Transcriber = Annotated[str, BeforeValidator(_name_or_off)]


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
    owned_options: ClassVar[Mapping[str, str]] = {
        "type": "",
        "model": "name",
        "instructions": "the agent's instructions",
        "modalities": "",
        "output_modalities": "",
        "audio.input.format": "audio",
        "audio.output.format": "audio",
        "input_audio_format": "audio",
        "output_audio_format": "audio",
        "audio.input.turn_detection": "turn_detection",
        "turn_detection": "turn_detection",
        "tools": "the agent's tools, or hosted_tools",
    }

    url: SocketUrl = "wss://api.openai.com/v1/realtime"
    name: str = Field("gpt-realtime-2.1", min_length=1)
    voice: str | None = None
    transcriber: Transcriber = "gpt-transcribe"
    turn_detection: TurnDetection = TurnDetection()
    hosted_tools: HostedTools = []

    @property
    def traits(self) -> ModelTraits:
        return ModelTraits(turn_patience_s=self.turn_detection.patience_s)

    @property
    def speaks_preview(self) -> bool:
        return False

    def address(self) -> tuple[str, dict[str, str]]:
        return with_query(self.url, model=self.name), self.bearer_header

    def open(self, spec: SessionSpec, listener: ModelListener) -> Model:
        return (_PreviewSession if self.speaks_preview else _Session)(self, spec, listener)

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


class EchoSettings(OpenAISettings):
    """Unless `url` is set, the server starts the model and puts its address here."""

    key_variable: ClassVar[str | None] = None

    url: SocketUrl = "ws://127.0.0.1/v1/realtime"
    name: str = "echo"


class _Session(RealtimeSession):
    def __init__(
        self, settings: OpenAISettings, spec: SessionSpec, listener: ModelListener
    ) -> None:
        self._settings = settings
        self.server_responds = settings.turn_detection.create_response is not False
        self.server_interrupts = settings.turn_detection.interrupt_response is not False
        super().__init__(settings, spec, listener, *settings.address())

    def formats_for(self, inbound: AudioFormat, outbound: AudioFormat) -> Formats:
        audio = self._settings.audio
        return g711_or(PCM_24K, audio.input, inbound), g711_or(PCM_24K, audio.output, outbound)

    def session_object(self, formats: Formats) -> dict[str, Any]:
        settings = self._settings
        heard = {"format": format_object(formats[0]), "turn_detection": self._turn_detection()}
        if settings.transcriber:
            heard["transcription"] = {"model": settings.transcriber}
        spoken = {"format": format_object(formats[1])} | self._voice()
        session: dict[str, Any] = {"type": "realtime", "output_modalities": ["audio"]}
        session |= self.persona(settings.hosted_tools)
        return settings.with_options(session | {"audio": {"input": heard, "output": spoken}})

    def stated_formats(self, session: Mapping[str, Any]) -> StatedFormats:
        if session.get("input_audio_format") and not session.get("audio"):
            raise UnknownFormat('it speaks the preview; set provider = "openai-preview"')
        heard, spoken = (field_at(session, "audio", side, "format") for side in ("input", "output"))
        return read_format(heard), read_format(spoken)

    def _voice(self) -> dict[str, Any]:
        return {"voice": self._settings.voice} if self._settings.voice else {}

    def _turn_detection(self) -> dict[str, Any] | None:
        if self.spec.manual_turns:
            return None
        return self._settings.turn_detection.model_dump(exclude_none=True)


class _PreviewSession(_Session):
    assistant_text_type = "text"

    def session_object(self, formats: Formats) -> dict[str, Any]:
        names = {audio_format: name for name, audio_format in _PREVIEW_FORMATS.items()}
        session = self.persona(self._settings.hosted_tools) | self._voice()
        session |= {"modalities": ["audio", "text"], "turn_detection": self._turn_detection()}
        session |= {
            "input_audio_format": names[formats[0]],
            "output_audio_format": names[formats[1]],
        }
        if self._settings.transcriber:
            session["input_audio_transcription"] = {"model": self._settings.transcriber}
        return self._settings.with_options(session)

    def stated_formats(self, session: Mapping[str, Any]) -> StatedFormats:
        heard, spoken = session.get("input_audio_format"), session.get("output_audio_format")
        if session.get("audio") and not (heard or spoken):
            raise UnknownFormat('it speaks the GA vocabulary; set provider = "openai"')
        if any(name and str(name) not in _PREVIEW_FORMATS for name in (heard, spoken)):
            raise UnknownFormat(f"it chose {heard} and {spoken}")
        return _PREVIEW_FORMATS.get(str(heard)), _PREVIEW_FORMATS.get(str(spoken))
