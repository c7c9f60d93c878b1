"""Starts the models that live in this process, for the agents that use them."""

from contextlib import AsyncExitStack

from bridge.config import Config
from bridge.echo.mind import Echo
from bridge.echo.server import serving
from bridge.models.settings import ModelSettings


class EmbeddedModels:
    def __init__(self, stack: AsyncExitStack) -> None:
        self._stack = stack
        self._echo_url: str | None = None

    async def wire_up(self, config: Config) -> Config:
        """The same config, with each embedded model's address filled in."""
        agents = {}
        for name, agent in config.agents.items():
            model, *fallbacks = [await self._with_url(settings) for settings in agent.models]
            agents[name] = agent.model_copy(update={"model": model, "fallbacks": fallbacks})
        return config.model_copy(update={"agents": agents})

    async def _with_url(self, settings: ModelSettings) -> ModelSettings:
        if settings.provider != "echo" or settings.is_set("url"):
            return settings
        self._echo_url = self._echo_url or await self._stack.enter_async_context(serving(Echo()))
        return settings.model_copy(update={"url": self._echo_url})
