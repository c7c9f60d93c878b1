"""Starts our own models, echo and local, for the agents that use them."""

from contextlib import AsyncExitStack

import structlog
from pydantic import SecretStr

from bridge.config import Config, ConfigError
from bridge.echo.responder import Echo, ResponderError
from bridge.echo.server import serving
from bridge.local.options import Models
from bridge.local.process import LocalProcess
from bridge.models.base.settings import ModelSettings
from bridge.models.echo import EchoSettings
from bridge.models.local import LocalSettings

log = structlog.get_logger()


class EmbeddedModels:
    """Runs them until the stack closes. A supervisor leaves echo to its workers, as it is cheap."""

    def __init__(self, stack: AsyncExitStack, *, starts_echo: bool = True) -> None:
        self._stack, self._starts_echo = stack, starts_echo
        self._echo_url: str | None = None
        self._processes: dict[tuple[Models, str], LocalProcess] = {}
        self._is_reload = False

    async def wire_up(self, config: Config) -> Config:
        """The same config, with each embedded model's address filled in."""
        agents = {}
        for name, agent in config.agents.items():
            model, *fallbacks = [await self._with_url(settings) for settings in agent.models]
            agents[name] = agent.model_copy(update={"model": model, "fallbacks": fallbacks})
        self._is_reload = True
        return config.model_copy(update={"agents": agents})

    async def _with_url(self, settings: ModelSettings) -> ModelSettings:
        if isinstance(settings, LocalSettings) and not settings.is_set("url"):
            process = await self._process_for(settings)
            return settings.model_copy(
                update={"url": process.url, "api_key": SecretStr(process.key)}
            )
        if not (isinstance(settings, EchoSettings) and self._starts_echo):
            return settings
        if settings.set_aside:
            log.warning("echo has no use for these keys", keys=", ".join(settings.set_aside))
        self._echo_url = self._echo_url or await self._stack.enter_async_context(serving(Echo()))
        return settings.model_copy(update={"url": self._echo_url})

    async def _process_for(self, settings: LocalSettings) -> LocalProcess:
        """Agents with the same models share one."""
        chat_key = settings.chat_key_text
        if (wanted := (settings.models, chat_key)) not in self._processes:
            if self._is_reload:  # calls may still use the old models, and both may not fit
                raise ConfigError("changing what the local model loads takes a restart")
            process = LocalProcess(settings.models.arguments(), chat_key)
            try:
                self._processes[wanted] = await self._stack.enter_async_context(process)
            except ResponderError as error:
                raise ConfigError(f"the local model did not start: {error}") from None
        return self._processes[wanted]
