"""The agents that one call may meet, as they were configured when it began."""

import asyncio
from collections.abc import Mapping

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
        agent, now = self._agents[name], asyncio.get_running_loop().time
        models = ModelChoices(self._pool, name, agent.models, agent.recovery.retry_s, now)
        if not models.has_room_after(self._latest):
            return None
        self._latest = models
        return Role(name, agent, models, self._toolboxes[name])
