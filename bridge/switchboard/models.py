"""Which models are up and how full they are."""

import asyncio
from collections.abc import Mapping, Sequence

import structlog

from bridge.legs.machine import Machine
from bridge.legs.model import Failed, Fault, SessionSpec
from bridge.models.base.settings import ModelSettings
from bridge.models.base.trial import try_session
from bridge.switchboard.model_state import ModelState

FAULTS_UNTIL_DOWN = 3
PROBE_EVERY_S = 10.0
_ACCOUNT_PROBE_EVERY_S = 300.0  # a key or a quota is mended by a person, and not soon
ACCOUNT_FAULTS = (Fault.BAD_KEY, Fault.NO_QUOTA)
_OPENING_FAULTS = (Fault.UNREACHABLE, Fault.BAD_KEY, Fault.REJECTED)

log = structlog.get_logger()


class ModelPool:
    """Marks a model down after its faults, and probes it from one worker until it is back."""

    def __init__(self, machine: Machine | None = None) -> None:
        self._machine = machine or Machine("")
        self._states: dict[tuple[str, ...], ModelState] = {}
        self._in_use: list[ModelState] = []

    def configure(self, models_by_agent: Mapping[str, Sequence[ModelSettings]]) -> None:
        states = (
            self.state(settings, scope)
            for agent, models in models_by_agent.items()
            for settings in models
            for scope in ("", agent)
        )
        self._in_use = list(dict.fromkeys(states))
        for state in self._in_use:
            if login := state.settings.login:
                login.start()
            self._probe_if_down(state)
        for key, state in list(self._states.items()):
            if state not in self._in_use:
                self._mark_up(state)
                if not state.sessions.total:
                    del self._states[key]

    def state(self, settings: ModelSettings, agent: str = "") -> ModelState:
        key = (settings.provider, settings.url, settings.name, settings.key, agent)
        if (state := self._states.get(key)) is None:
            state = self._states[key] = ModelState(settings, agent, self._machine)
        state.settings = settings
        self._probe_if_down(state)  # the worker that did so may have died
        return state

    def summary(self) -> dict[str, str]:
        """For each model, "up" or the fault that it is down with."""
        states = sorted(self._in_use, key=lambda state: state.down is not None)
        return {each.label: each.down or "up" for each in states if each.down or not each.agent}

    def on_ready(self, state: ModelState) -> None:
        state.opening_faults = 0
        if state.down in _OPENING_FAULTS:
            self._mark_back(state)

    def on_reply(self, state: ModelState) -> None:
        state.answering_faults = 0
        if state.down and state.down not in _OPENING_FAULTS:
            self._mark_back(state)

    def on_fault(self, state: ModelState, fault: Fault) -> None:
        if fault in (Fault.DROPPED, Fault.BUSY):  # neither says that the next session will fail
            return
        if fault in _OPENING_FAULTS:
            state.opening_faults += 1
        else:
            state.answering_faults += 1
        in_a_row = max(state.opening_faults, state.answering_faults)
        is_serious = fault in ACCOUNT_FAULTS or in_a_row >= FAULTS_UNTIL_DOWN
        if is_serious and state.down is None and state in self._in_use:
            state.down = fault
            self._probe_if_down(state)
            log.error("model is down", model=state.label, fault=fault)

    async def stop(self) -> None:
        probes = [state.probe for state in self._states.values() if state.probe]
        self._in_use = []
        for state in self._states.values():
            self._end_probe(state)
        await asyncio.gather(*probes, return_exceptions=True)

    def _mark_back(self, state: ModelState) -> None:
        log.info("model is back", model=state.label)
        self._mark_up(state)

    def _mark_up(self, state: ModelState) -> None:
        self._end_probe(state)
        state.down = None
        state.opening_faults = state.answering_faults = 0

    def _probe_if_down(self, state: ModelState) -> None:
        if state.down and state in self._in_use and state.probes.take(1):
            state.probe = asyncio.create_task(self._probe(state))

    def _end_probe(self, state: ModelState) -> None:
        if probe := state.probe:
            state.probe = None
            state.probes.add(-1)
            if probe is not asyncio.current_task():
                probe.cancel()

    async def _probe(self, state: ModelState) -> None:
        """It looks at the state often, since a call on another worker may change that."""
        waited_s = 0.0
        while state.down:
            await asyncio.sleep(PROBE_EVERY_S)
            waited_s += PROBE_EVERY_S
            is_of_account = state.down in ACCOUNT_FAULTS
            if not state.down or (is_of_account and waited_s < _ACCOUNT_PROBE_EVERY_S):
                continue
            waited_s = 0
            result = await try_session(state.settings, SessionSpec())
            if not state.down:
                break
            # A rejection counts against an agent's state, and any other fault against the shared.
            if isinstance(result, Failed) and (result.fault is Fault.REJECTED) == bool(state.agent):
                state.down = result.fault
            else:
                self._mark_back(state)
        self._end_probe(state)
