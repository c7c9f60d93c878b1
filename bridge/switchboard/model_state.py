"""What all the workers of a node know of one model."""

import asyncio
import hashlib
from functools import cached_property

from bridge.legs.machine import Count, Machine
from bridge.legs.model import Fault
from bridge.models.base.settings import ModelSettings
from bridge.models.echo import EchoSettings

_DOWN_VALUES = (None, *Fault)


class ModelState:
    """The health of one model with one key: for all agents, or for the settings of `agent`.

    All but `probe` is in the machine's memory. Faults at the very same moment may count as one.
    """

    def __init__(self, settings: ModelSettings, agent: str, machine: Machine) -> None:
        self.settings, self.agent, self._machine = settings, agent, machine
        self._name = _shared_name(settings, agent)
        self._cells = machine.cells(self._name, 3)
        self.probe: asyncio.Task[None] | None = None

    @property
    def label(self) -> str:
        return f"{self.settings.label} for {self.agent}" if self.agent else self.settings.label

    @cached_property
    def sessions(self) -> Count:
        return self._machine.count(f"{self._name}-sessions")

    @cached_property
    def probes(self) -> Count:
        return self._machine.count(f"{self._name}-probes")

    @property
    def down(self) -> Fault | None:
        return _DOWN_VALUES[self._cells[0]]

    @down.setter
    def down(self, fault: Fault | None) -> None:
        self._cells[0] = _DOWN_VALUES.index(fault)

    @property
    def opening_faults(self) -> int:
        """Failures to open in a row. A reply on a session that is open does not reset them."""
        return self._cells[1]

    @opening_faults.setter
    def opening_faults(self, count: int) -> None:
        self._cells[1] = count

    @property
    def answering_faults(self) -> int:
        return self._cells[2]

    @answering_faults.setter
    def answering_faults(self, count: int) -> None:
        self._cells[2] = count


def _shared_name(settings: ModelSettings, agent: str) -> str:
    """The same in every worker, though each has its own echo server and its own id for a login."""
    url = "" if isinstance(settings, EchoSettings) else settings.url
    account = settings.token_source if settings.login else settings.key
    identity = (settings.provider, url, settings.name, account, agent)
    return hashlib.sha256(repr(identity).encode()).hexdigest()
