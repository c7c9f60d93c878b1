"""The settings of OpenAI Realtime, in its GA and preview vocabularies, and of Azure."""

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar, Literal, Self

import aiohttp
from pydantic import Field, ValidationInfo, model_validator
from yarl import URL

from bridge.audio.clips import shipped_clip
from bridge.legs.model import (
    Model,
    ModelEvent,
    ModelListener,
    ModelTraits,
    Notice,
    SessionSpec,
    Transcribed,
)
from bridge.models.base.session import with_query
from bridge.models.base.settings import (
    REALTIME_OWNED_OPTIONS,
    Finding,
    ModelSettings,
    OpenAIHostedTools,
    Transcriber,
)
from bridge.models.base.trial import find_problem
from bridge.models.openai.dialect import Dialect, PreviewDialect, TurnDetection
from bridge.models.openai.session import OpenAISession
from bridge.models.realtime.entra import Entra, with_entra
from bridge.models.realtime.voice import Voice
from bridge.settings import SocketUrl, variable

_AZURE_KEY_VARIABLE = "AZURE_OPENAI_API_KEY"
_OWNED_OPTIONS = REALTIME_OWNED_OPTIONS | {
    "type": "",
    "modalities": "",
    "output_modalities": "",
    "input_audio_format": "audio",
    "output_audio_format": "audio",
}


class OpenAISettings(ModelSettings):
    """OpenAI itself, or a server that speaks its GA vocabulary."""

    key_variable: ClassVar[str | None] = "OPENAI_API_KEY"
    owned_options: ClassVar[Mapping[str, str]] = _OWNED_OPTIONS

    url: SocketUrl = "wss://api.openai.com/v1/realtime"
    name: str = Field("gpt-realtime-2.1", min_length=1)
    voice: Voice | None = None
    transcriber: Transcriber = "gpt-transcribe"
    turn_detection: TurnDetection = TurnDetection()
    hosted_tools: OpenAIHostedTools = []

    @property
    def traits(self) -> ModelTraits:
        return self._dialect.traits

    def open(self, spec: SessionSpec, listener: ModelListener) -> Model:
        return OpenAISession(self, self._dialect, spec, listener)

    @property
    def _dialect(self) -> Dialect:
        return Dialect(self.turn_detection, self.transcriber, self.voice, self.hosted_tools)


class PreviewSettings(ModelSettings):
    """A server that speaks the preview vocabulary. It is never sent `OPENAI_API_KEY` unasked."""

    owned_options: ClassVar[Mapping[str, str]] = _OWNED_OPTIONS

    name: str = Field("openai-preview", min_length=1)  # only a label: the server chooses
    voice: str | None = None
    transcriber: Transcriber = "gpt-transcribe"
    turn_detection: TurnDetection = TurnDetection()
    hosted_tools: OpenAIHostedTools = []

    @property
    def traits(self) -> ModelTraits:
        return self._dialect.traits

    def open(self, spec: SessionSpec, listener: ModelListener) -> Model:
        headers = self.bearer_header | {"OpenAI-Beta": "realtime=v1"}
        url = None if self.is_set("name") else self.url
        return OpenAISession(self, self._dialect, spec, listener, url=url, headers=headers)

    @property
    def _dialect(self) -> Dialect:
        return PreviewDialect(self.turn_detection, self.transcriber, self.voice, self.hosted_tools)

    @model_validator(mode="after")
    def _fits_vocabulary(self) -> Self:
        self._dialect.check()
        return self


class AzureSettings(ModelSettings):
    """`name` is the deployment. A URL with an `api-version` means the preview vocabulary."""

    key_variable: ClassVar[str | None] = _AZURE_KEY_VARIABLE
    owned_options: ClassVar[Mapping[str, str]] = _OWNED_OPTIONS

    name: str = Field("gpt-realtime-2.1", min_length=1)
    voice: Voice | None = None
    transcriber: Transcriber = "gpt-transcribe"
    turn_detection: TurnDetection = TurnDetection()
    hosted_tools: OpenAIHostedTools = []
    auth: Literal["api-key", "entra"] = "api-key"
    entra: Entra | None = None

    @property
    def token_source(self) -> Entra | None:
        return self.entra

    @property
    def traits(self) -> ModelTraits:
        return self._dialect.traits

    def open(self, spec: SessionSpec, listener: ModelListener) -> OpenAISession:
        url = with_query(self.url, deployment=self.name) if self._speaks_preview else None
        headers = self.bearer_header if self.auth == "entra" else {"api-key": self.key}
        return OpenAISession(self, self._dialect, spec, listener, url=url, headers=headers)

    async def inspect(self, spec: SessionSpec, http: aiohttp.ClientSession) -> Finding:
        """Azure takes any transcriber's name, and looks for its deployment only at a turn."""
        if not self.transcriber:
            return Finding(
                "With transcriber = false, records and recovery lack the caller's words."
            )
        open_session = partial(self.open, SessionSpec(manual_turns=True))
        if problem := await find_problem(open_session, _send_a_turn, _judge_transcript):
            fix = "set transcriber to a deployment of a transcription model in that resource"
            text = f"{self.transcriber} did not transcribe a test turn ({problem}); {fix}."
            return Finding(text, fails_calls=True)
        return Finding(f"{self.transcriber} transcribed a test turn.")

    @property
    def _speaks_preview(self) -> bool:
        return "api-version" in URL(self.url).query and "/v1/" not in self.url

    @property
    def _dialect(self) -> Dialect:
        dialect = PreviewDialect if self._speaks_preview else Dialect
        return dialect(self.turn_detection, self.transcriber, self.voice, self.hosted_tools)

    @model_validator(mode="before")
    @classmethod
    def _logs_in(cls, table: Any, info: ValidationInfo) -> Any:
        """With `auth = "entra"`, a key is a token that the user renews."""
        has_key = isinstance(table, dict) and "api_key" in table
        return with_entra(table, has_token=has_key or bool(variable(_AZURE_KEY_VARIABLE, info)))

    @model_validator(mode="after")
    def _fits_vocabulary(self) -> Self:
        self._dialect.check()
        return self


def _send_a_turn(session: OpenAISession) -> None:
    session.send_audio(shipped_clip("still-there").in_format(session.formats[0]))
    session.send({"type": "input_audio_buffer.commit"})  # `commit_turn` would buy a response


def _judge_transcript(event: ModelEvent | bytes) -> str | None:
    if isinstance(event, Notice) and event.kind in ("transcript_failed", "model_error"):
        return event.detail or event.kind
    return "" if isinstance(event, Transcribed) else None
