"""The agents that one call may meet, as they were configured when it began."""

import asyncio
from collections.abc import Callable, Mapping

from bridge.call.role import Role
from bridge.config.agent import Agent
from bridge.legs.tools import Toolbox
from bridge.switchboard.model_choices import ModelChoices
from bridge.switchboard.models import ModelPool


class Roles:
    def __init__(
        self, agents: Mapping[str, Agent], toolboxes: Mapping[str, Toolbox], pool: ModelPool
    ) -> None:
        self._agents, self._toolboxes, self._pool = agents, toolboxes, pool
        self._latest: ModelChoices | None = None

    def find(self, name: str) -> Role | None:
        """None if all its models are full, not counting the place that this call will leave.

        The call's first role comes with a place reserved, which its `models` must open or release.
        """
        models = self._models_of(name)
        has_room = models.has_room_after(self._latest) if self._latest else models.reserve()
        return self._role(name, models) if has_room else None

    def force(self, name: str) -> Role:
        """For a caller who is on the line already. With full models, the last resort follows."""
        return self._role(name, self._models_of(name))

    def has_room_to_dial(self, name: str, places_of: Callable[[int], int]) -> bool:
        return self._models_of(name).has_room_to_dial(places_of)

    def reserve_for_dial(self, name: str, places_of: Callable[[int], int]) -> Role | None:
        """For a call that is about to be placed: its role, with a place reserved at a model."""
        models = self._models_of(name)
        return self._role(name, models) if models.reserve_for_dial(places_of) else None

    def _models_of(self, name: str) -> ModelChoices:
        agent, now = self._agents[name], asyncio.get_running_loop().time
        return ModelChoices(self._pool, name, agent.models, agent.recovery.retry_s, now)

    def _role(self, name: str, models: ModelChoices) -> Role:
        self._latest = models
        return Role(name, self._agents[name], models, self._toolboxes[name])
