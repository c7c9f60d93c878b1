"""The agents that one call may meet, as they were configured when it began."""

import asyncio
from collections.abc import Callable, Mapping

from bridge.call.role import Role
from bridge.config.agent import Agent
from bridge.legs.tools import Toolbox
from bridge.switchboard.models import ModelChoices, ModelPool


class Roles:
    def __init__(
        self, agents: Mapping[str, Agent], toolboxes: Mapping[str, Toolbox], pool: ModelPool
    ) -> None:
        self._agents, self._toolboxes, self._pool = agents, toolboxes, pool
        self._latest: ModelChoices | None = None

    def find(self, name: str) -> Role | None:
        """None if all its models are full, but for the place that this call is about to leave."""
        models = self._models_of(name)
        return self._role(name, models) if models.has_room_after(self._latest) else None

    def has_room_to_dial(self, name: str, places_of: Callable[[int], int]) -> bool:
        return self._models_of(name).place_for_dial(places_of) is not None

    def hold(self, name: str, places_of: Callable[[int], int]) -> Role | None:
        """For a call that is about to be placed: its role, with a place held at a model."""
        models = self._models_of(name)
        if (choice := models.place_for_dial(places_of)) is None:
            return None
        models.hold(choice)
        return self._role(name, models)

    def _models_of(self, name: str) -> ModelChoices:
        agent, now = self._agents[name], asyncio.get_running_loop().time
        return ModelChoices(self._pool, name, agent.models, agent.recovery.retry_s, now)

    def _role(self, name: str, models: ModelChoices) -> Role:
        self._latest = models
        return Role(name, self._agents[name], models, self._toolboxes[name])
