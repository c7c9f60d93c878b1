"""The voice agent that needs no key. It runs in bridge/local, and speaks OpenAI's protocol."""

from dataclasses import fields, replace
from typing import Any, Self
from urllib.parse import urlsplit

import aiohttp
from pydantic import Field, ValidationInfo, model_validator

from bridge.legs.model import Model, ModelListener, ModelTraits, SessionSpec
from bridge.local.options import Models, install_hint
from bridge.models.base.settings import Finding, ModelSettings
from bridge.models.base.trial import try_question
from bridge.models.echo import EMBEDDED_URL, TURN_KEYS
from bridge.models.openai.dialect import Dialect, TurnDetection
from bridge.models.openai.session import OpenAISession
from bridge.settings import BaseUrl, Secret, SocketUrl, WrongKey, beside_config, blaming

_PROCESS_KEYS = [*(field.name for field in fields(Models)), "chat_key"]


class LocalSettings(ModelSettings):
    """The server starts the model as a child process, unless `url` names one that is running."""

    uses_proxy = False
    is_english_only = True  # the lines in `local/dialogue.py` are in English

    url: SocketUrl = EMBEDDED_URL
    name: str = Field(Models.name, min_length=1)
    transcriber: str = Field(Models.transcriber, min_length=1)
    voice: str = Field(Models.voice, min_length=1)
    turn_detection: TurnDetection = TurnDetection()
    chat_url: BaseUrl | None = None
    chat_key: Secret | None = None
    threads: int = Field(Models.threads, ge=1, le=64)
    max_sessions: int | None = Field(3, ge=1)  # calls take turns at the models

    @property
    def traits(self) -> ModelTraits:
        return replace(self._dialect.traits, takes_tools=False)

    @property
    def label(self) -> str:
        return self.provider  # `name` may be a path, and /health is open

    @property
    def models(self) -> Models:
        return Models(self.name, self.transcriber, self.voice, self.chat_url or "", self.threads)

    @property
    def chat_key_text(self) -> str:
        return self.chat_key.get_secret_value() if self.chat_key else ""

    async def inspect(self, spec: SessionSpec, http: aiohttp.ClientSession) -> Finding:
        """A session opens whether or not the chat model can answer, so it is asked something."""
        if problem := await try_question(self, spec, "Say hello."):
            return Finding(f"Calls will fail: {problem}.", fails_calls=True)
        return Finding("It answered a question.")

    def open(self, spec: SessionSpec, listener: ModelListener) -> Model:
        return OpenAISession(self, self._dialect, replace(spec, tools=()), listener)

    @property
    def _dialect(self) -> Dialect:
        return Dialect(self.turn_detection, self.transcriber, self.voice)

    @model_validator(mode="before")
    @classmethod
    def _paths_beside_config(cls, table: Any, info: ValidationInfo) -> Any:
        if not isinstance(table, dict):
            return table
        table = dict(table)
        for key in ("transcriber", "voice", *(() if "chat_url" in table else ("name",))):
            if isinstance(source := table.get(key), str) and source:
                with blaming(key):
                    path = beside_config(source, info)
                if path.exists():
                    table[key] = str(path.absolute())
                elif source.startswith((".", "/", "~")) or source.endswith(".onnx"):
                    raise WrongKey(key, f"there is nothing at {path}")
        return table

    @model_validator(mode="after")
    def _can_be_honoured(self) -> Self:
        turns = self.turn_detection
        unread = [f"turn_detection.{key}" for key in turns.model_fields_set - TURN_KEYS - {"type"}]
        if turns.type != "server_vad":
            unread.append("turn_detection.type")
        if self.is_set("options"):
            unread.append("options")
        if unread:
            raise WrongKey(min(unread), "means nothing to the local model; remove it")
        if self.is_set("url"):
            for key in filter(self.is_set, _PROCESS_KEYS):
                raise WrongKey(key, "is chosen where the model at url is started; remove it")
            return self
        if self.api_key:
            raise WrongKey("api_key", "goes with url; a chat server's key is chat_key")
        self._check_chat_server()
        if hint := install_hint():
            raise WrongKey("provider", f'"local" {hint}')
        return self

    def _check_chat_server(self) -> None:
        if self.chat_url is None:
            if self.chat_key:
                raise WrongKey("chat_key", "goes with chat_url; set that too")
        elif not self.is_set("name"):
            raise WrongKey("name", "is missing; give the model's name on the chat server")
        elif urlsplit(self.chat_url).username is not None:
            raise WrongKey("chat_url", "holds a login, which others could read; use chat_key")
        self.require_encryption("chat_url")
