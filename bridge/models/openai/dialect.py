"""OpenAI's session object, in the GA and the preview vocabulary."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from bridge.audio.formats import ALAW, MULAW, PCM_24K
from bridge.legs.languages import base_of
from bridge.legs.model import ModelTraits, SessionSpec
from bridge.models.base.settings import value_at
from bridge.models.realtime import wire
from bridge.models.realtime.voice import Voice
from bridge.models.realtime.wire import Formats, StatedFormats, UnknownFormat
from bridge.settings import Table, WrongKey

_PREVIEW_FORMATS = {"g711_ulaw": MULAW, "g711_alaw": ALAW, "pcm16": PCM_24K}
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


@dataclass(frozen=True)
class Dialect:
    """Writes and reads the session object in the GA vocabulary.

    Every provider that speaks it makes one from its own keys, and hands it to `OpenAISession`.
    """

    assistant_text_type: ClassVar[str] = "output_text"

    turn_detection: TurnDetection
    transcriber: str
    voice: Voice | None = None
    hosted_tools: Sequence[Mapping[str, Any]] = ()

    @property
    def traits(self) -> ModelTraits:
        turns = self.turn_detection
        return ModelTraits(
            transcribes_caller=bool(self.transcriber),
            turn_patience_s=turns.patience_s,
            least_silence_s=turns.patience_s if turns.type == "server_vad" else 0,
        )

    def check(self) -> None:
        """Raises `WrongKey` for a setting that the vocabulary lacks."""

    def session_object(self, spec: SessionSpec, formats: Formats) -> dict[str, Any]:
        heard = {"format": wire.format_object(formats[0]), "turn_detection": self._turns(spec)}
        if self.transcriber:
            heard["transcription"] = wire.transcription_object(self.transcriber, spec.language)
        spoken = {"format": wire.format_object(formats[1])} | self._voice()
        session: dict[str, Any] = {"type": "realtime", "output_modalities": ["audio"]}
        session |= wire.instructions_and_tools(spec, self.hosted_tools)
        return session | {"audio": {"input": heard, "output": spoken}}

    def stated_formats(self, session: Mapping[str, Any]) -> StatedFormats:
        if session.get("input_audio_format") and not session.get("audio"):
            raise UnknownFormat('it speaks the preview; set provider = "openai-preview"')
        return (
            wire.read_format(value_at(session, "audio.input.format")),
            wire.read_format(value_at(session, "audio.output.format")),
        )

    def _voice(self) -> dict[str, Any]:
        return {"voice": self.voice} if self.voice else {}

    def _turns(self, spec: SessionSpec) -> dict[str, Any] | None:
        if spec.manual_turns:
            return None
        # Unless the config says otherwise, the bridge decides whether a sound ends a reply.
        return {"interrupt_response": False} | self.turn_detection.model_dump(exclude_none=True)


class PreviewDialect(Dialect):
    """The same in the preview vocabulary, which OpenAI has retired."""

    assistant_text_type = "text"

    def check(self) -> None:
        if self.turn_detection.idle_timeout_ms:
            raise WrongKey("turn_detection.idle_timeout_ms", "is not in the preview; remove it")
        if isinstance(self.voice, dict):
            raise WrongKey("voice", "is a custom one, which the preview lacks; use a built-in one")
        if any(tool.get("type") == "mcp" for tool in self.hosted_tools):
            raise WrongKey(
                "hosted_tools", "holds an MCP server, which the preview lacks; remove it"
            )

    def session_object(self, spec: SessionSpec, formats: Formats) -> dict[str, Any]:
        names = {audio_format: name for name, audio_format in _PREVIEW_FORMATS.items()}
        session = wire.instructions_and_tools(spec, self.hosted_tools) | self._voice()
        session |= {
            "modalities": ["audio", "text"],
            "turn_detection": self._turns(spec),
            "input_audio_format": names[formats[0]],
            "output_audio_format": names[formats[1]],
        }
        if self.transcriber:
            hint = {"language": base_of(spec.language)} if spec.language else {}
            session["input_audio_transcription"] = {"model": self.transcriber, **hint}
        return session

    def stated_formats(self, session: Mapping[str, Any]) -> StatedFormats:
        heard, spoken = session.get("input_audio_format"), session.get("output_audio_format")
        if session.get("audio") and not (heard or spoken):
            raise UnknownFormat('it speaks the GA vocabulary; set provider = "openai"')
        if any(name and str(name) not in _PREVIEW_FORMATS for name in (heard, spoken)):
            raise UnknownFormat(f"it chose {heard} and {spoken}")
        return _PREVIEW_FORMATS.get(str(heard)), _PREVIEW_FORMATS.get(str(spoken))
