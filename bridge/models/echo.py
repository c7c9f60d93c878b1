"""The settings of the model that says back what it hears. It runs in bridge/echo."""

from typing import Any, Self

from pydantic import ModelWrapValidatorHandler, PrivateAttr, model_validator

from bridge import models
from bridge.echo.requests import Detection
from bridge.legs.model import Model, ModelListener, ModelTraits, SessionSpec
from bridge.models.base.settings import ModelSettings
from bridge.models.openai.dialect import Dialect, TurnDetection
from bridge.models.openai.session import OpenAISession
from bridge.settings import SocketUrl

EMBEDDED_URL = "ws://127.0.0.1/v1/realtime"  # until the server has started the model
TURN_KEYS = frozenset(Detection.__struct_fields__)  # of `turn_detection`: what our server reads
_OWN_KEYS = {"provider", "audio", "turn_detection", "max_sessions", "connect_timeout_s"}


class EchoSettings(ModelSettings):
    """Stands in for any provider, so that changing `provider` alone tests the phone line.

    What only a real model could use is set aside, above all its address and its key.
    """

    uses_proxy = False

    url: SocketUrl = EMBEDDED_URL
    name: str = "echo"
    turn_detection: TurnDetection = TurnDetection()
    _set_aside: list[str] = PrivateAttr([])

    @property
    def traits(self) -> ModelTraits:
        return self._dialect.traits

    def open(self, spec: SessionSpec, listener: ModelListener) -> Model:
        return OpenAISession(self, self._dialect, spec, listener)

    @property
    def _dialect(self) -> Dialect:
        return Dialect(self.turn_detection, transcriber="echo")

    @property
    def set_aside(self) -> list[str]:
        return self._set_aside

    @model_validator(mode="wrap")
    @classmethod
    def _set_other_keys_aside(cls, table: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(table, dict):
            return validate(table)
        aside = [key for key in table if key not in _OWN_KEYS and _is_key_of_a_provider(key)]
        kept = {key: value for key, value in table.items() if key not in aside}
        if isinstance(turns := kept.get("turn_detection"), dict):
            unread = [
                key for key in turns if key not in TURN_KEYS and _is_turn_key_of_a_provider(key)
            ]
            kept["turn_detection"] = {key: turns[key] for key in turns if key not in unread}
            aside += [f"turn_detection.{key}" for key in unread]
        settings = validate(kept)
        settings._set_aside = aside
        return settings


def _is_key_of_a_provider(key: str) -> bool:
    return any(key in models.settings_class(name).model_fields for name in models.PROVIDERS)


def _is_turn_key_of_a_provider(key: str) -> bool:
    tables = (models.settings_class(name).model_fields for name in models.PROVIDERS)
    turns = (table["turn_detection"].default for table in tables if "turn_detection" in table)
    return any(key in type(each).model_fields for each in turns)
