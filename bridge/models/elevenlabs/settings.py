"""ElevenLabs Agents: its settings, and the steps from them to a conversation."""

import asyncio
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Annotated, Any, ClassVar, Self

import aiohttp
from pydantic import Field, model_validator
from yarl import URL

from bridge.legs import languages
from bridge.legs.model import Failed, Fault, Model, ModelListener, ModelTraits, SessionSpec
from bridge.models.base.settings import Finding, ModelSettings, value_at
from bridge.models.elevenlabs import wire
from bridge.models.elevenlabs.agent import (
    FIRST_MESSAGE,
    LANGUAGE,
    MAX_DURATION_S,
    Change,
    Needs,
    changes_to,
    nested,
)
from bridge.models.elevenlabs.api import Api, ApiError
from bridge.models.elevenlabs.session import ElevenLabsSession, Opening
from bridge.settings import SocketUrl, WrongKey, shaped
from bridge.wire.outgoing import new_http_client

_OVERRIDE = "conversation_config_override"
_FORMATS = {"auto": "ulaw_8000", "pcm16": "pcm_16000"}
_TURN_PATIENCE_S = 1.5
_MAX_REASON_CHARS = 200


class ElevenLabsSettings(ModelSettings):
    """`name` is the agent's id.

    The agent at ElevenLabs holds the tools and the audio formats, and says what a conversation may
    override. So each session reads it first, and is refused if the agent would not do.
    """

    key_variable: ClassVar[str | None] = "ELEVENLABS_API_KEY"
    owned_options: ClassVar[Mapping[str, str]] = {
        "type": "",
        f"{_OVERRIDE}.agent.prompt.prompt": "the agent's instructions",
        f"{_OVERRIDE}.agent.first_message": "the agent's greeting.text",
        f"{_OVERRIDE}.conversation.text_only": "",
    }

    url: SocketUrl = "wss://api.elevenlabs.io/v1/convai/conversation"
    name: Annotated[str, shaped(r"[\w-]+", 'must be the agent\'s id, such as "agent_4101k2"')]
    voice: str | None = Field(None, min_length=1)
    llm: str | None = Field(None, min_length=1)
    manage_agent: bool = False

    @property
    def traits(self) -> ModelTraits:
        return ModelTraits(
            takes_manual_turns=False,
            reports_turns=False,
            continues_after_tools=True,
            turn_patience_s=_TURN_PATIENCE_S,
        )

    def open(self, spec: SessionSpec, listener: ModelListener) -> Model:
        return ElevenLabsSession(self, listener, spec.history, partial(self._prepare, spec))

    async def inspect(self, spec: SessionSpec, http: aiohttp.ClientSession) -> Finding | None:
        agent, warning = await self._read_agent(Api(self, http))
        if warning:
            return Finding(f"{warning}.")
        if not (changes := changes_to(agent, self._needs(spec, agent))):
            return None
        lines = [f"    {'must' if c.is_required else 'should'}: {c.advice}" for c in changes]
        text = "\n".join([f"{self._how_to_make(changes).capitalize()}:", *lines])
        return Finding(text, fails_calls=changes[0].is_required)

    async def _prepare(self, spec: SessionSpec) -> Opening | Failed:
        async with new_http_client() as http:
            api = Api(self, http)
            reading = asyncio.create_task(self._read_agent(api))
            try:
                url = await api.signed_url()
                agent, warning = await reading
                needs = self._needs(spec, agent)
                changes = changes_to(agent, needs) if agent else []
                if self.manage_agent and any(change.can_be_made for change in changes):
                    agent = await api.adapt_agent(needs)
                    changes = changes_to(agent, needs)
            except ApiError as error:
                return error.failure
            finally:
                reading.cancel()
        if required := [change for change in changes if change.is_required]:
            advice = "; ".join(change.advice for change in required)
            return Failed(Fault.REJECTED, f"{self._how_to_make(required)}: {advice}")
        return Opening(url, needs.initiation, value_at(agent, MAX_DURATION_S), warning)

    async def _read_agent(self, api: Api) -> tuple[dict[str, Any], str]:
        """The agent, or a warning if it cannot be read. Calls go on then, as it may be fine."""
        try:
            return await api.read_agent(), ""
        except ApiError as error:
            why = str(error).replace(self.key, "[key]")[:_MAX_REASON_CHARS]
            return {}, f"The agent could not be read ({why}), so it is used unchecked"

    def _how_to_make(self, changes: Sequence[Change]) -> str:
        if self.manage_agent or not any(change.can_be_made for change in changes):
            return "the agent needs changes"
        return "set manage_agent = true, or make these changes to the agent yourself"

    def _needs(self, spec: SessionSpec, agent: Mapping[str, Any]) -> Needs:
        language = spec.language and languages.base_of(spec.language)
        is_its_own = language == languages.base_of(value_at(agent, LANGUAGE))
        overrides = {
            "agent.prompt.prompt": wire.without_variables(spec.instructions) or None,
            "agent.prompt.llm": self.llm,
            "agent.language": None if is_its_own else language,
            "tts.voice_id": self.voice,
            # The call asks for its greeting. The agent's would come again with every new session.
            "agent.first_message": "" if value_at(agent, FIRST_MESSAGE) else None,
        }
        chosen = {path: value for path, value in overrides.items() if value is not None}
        initiation = {"type": "conversation_initiation_client_data", _OVERRIDE: nested(chosen)}
        formats = (_FORMATS[self.audio.input], _FORMATS[self.audio.output])
        return Needs(self.with_options(initiation), spec.tools, *formats)

    @model_validator(mode="after")
    def _names_one_agent(self) -> Self:
        if URL(self.url).query.get("agent_id", self.name) != self.name:
            raise WrongKey("url", "names another agent than name does; remove its agent_id=")
        return self
