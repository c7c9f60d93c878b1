"""Omnia's settings."""

from typing import Self

from pydantic import field_validator, model_validator
from yarl import URL

from bridge.audio.formats import RATES_HZ, pcm16
from bridge.legs.model import Model, ModelListener, ModelTraits, SessionSpec
from bridge.models.base.settings import ModelSettings
from bridge.models.omnia.session import OmniaSession
from bridge.settings import WrongKey


class OmniaSettings(ModelSettings):
    """`name` is the agent."""

    input_rate_hz: int = 16000  # a proposal, which the agent may overrule
    output_rate_hz: int = 24000  # for audio that does not state its rate

    @property
    def traits(self) -> ModelTraits:
        return ModelTraits(
            takes_instructions=False,
            takes_tools=False,
            takes_text=False,
            takes_manual_turns=False,
            reports_turns=False,
        )

    def open(self, spec: SessionSpec, listener: ModelListener) -> Model:
        return OmniaSession(self, listener, pcm16(self.input_rate_hz), pcm16(self.output_rate_hz))

    @field_validator("input_rate_hz", "output_rate_hz")
    @classmethod
    def _known_rate(cls, rate_hz: int) -> int:
        if rate_hz not in RATES_HZ:
            raise ValueError(f"must be one of {', '.join(map(str, RATES_HZ))}")
        return rate_hz

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        query = URL(self.url).query
        if self.options:
            raise WrongKey("options", "cannot be honoured: the Omnia agent has its own; remove it")
        if query.get("agent", self.name) != self.name:
            raise WrongKey("url", "names another agent than name does; remove its agent=")
        if "resume" in query:
            raise WrongKey("url", "would put every caller in one session; remove its resume=")
        return self
