"""The agent that holds a call, which a hand-over replaces."""

from dataclasses import dataclass

from bridge.call.settings import Conversation
from bridge.legs.model import ModelSource
from bridge.legs.tools import Toolbox


@dataclass(frozen=True)
class Role:
    """As a message, it puts that agent in the place of the present one."""

    agent: str
    settings: Conversation
    models: ModelSource
    toolbox: Toolbox | None
