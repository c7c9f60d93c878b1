"""Which models are up and how full they are, and which one a call tries next."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace

import structlog

from bridge.legs.model import Failed, Fault, Model, ModelListener, Ready, SessionSpec
from bridge.models.base.settings import ModelSettings
from bridge.models.base.trial import try_session

FAULTS_UNTIL_DOWN = 3
PROBE_EVERY_S = 10.0
_ACCOUNT_PROBE_EVERY_S = 300.0  # a key or a quota is mended by a person, and not soon
_ACCOUNT_FAULTS = (Fault.BAD_KEY, Fault.NO_QUOTA)
_PAUSES_S = (0.0, 1.0, 2.0)  # before each new try of the last model that is left
_MAX_FAULTS_PER_CALL = 20

log = structlog.get_logger()


@dataclass(eq=False)
class ModelState:
    settings: ModelSettings
    sessions: int = 0
    faults_in_a_row: int = 0
    down: Fault | None = None
    probe: asyncio.Task[None] | None = None


class ModelPool:
    def __init__(self) -> None:
        self._states: dict[tuple[str, ...], ModelState] = {}
        self.in_use: list[ModelState] = []

    def configure(self, models: Sequence[ModelSettings]) -> None:
        self.in_use = list(dict.fromkeys(self.state(settings) for settings in models))
        for key, state in list(self._states.items()):
            if state not in self.in_use:
                self._mark_up(state)
                if not state.sessions:
                    del self._states[key]

    def state(self, settings: ModelSettings) -> ModelState:
        """Agents that use one model with one key share its state."""
        key = (settings.provider, settings.url, settings.name, settings.key)
        state = self._states.setdefault(key, ModelState(settings))
        state.settings = settings
        return state

    def summary(self) -> dict[str, str]:
        """For each model, "up" or the fault that it is down with."""
        states = sorted(self.in_use, key=lambda state: state.down is not None)
        return {state.settings.label: state.down or "up" for state in states}

    def on_success(self, state: ModelState) -> None:
        if state.down:
            log.info("model is back", model=state.settings.label)
        self._mark_up(state)

    def on_fault(self, state: ModelState, fault: Fault) -> None:
        if fault in (Fault.DROPPED, Fault.BUSY):  # neither says that the next session will fail
            return
        state.faults_in_a_row += 1
        serious = fault in _ACCOUNT_FAULTS or state.faults_in_a_row >= FAULTS_UNTIL_DOWN
        if serious and state.down is None and state in self.in_use:
            state.down = fault
            state.probe = asyncio.create_task(self._probe(state))
            log.error("model is down", model=state.settings.label, fault=fault)

    async def stop(self) -> None:
        probes = [state.probe for state in self._states.values() if state.probe]
        self.configure([])
        await asyncio.gather(*probes, return_exceptions=True)

    def _mark_up(self, state: ModelState) -> None:
        if state.probe and state.probe is not asyncio.current_task():
            state.probe.cancel()
        state.down, state.probe, state.faults_in_a_row = None, None, 0

    async def _probe(self, state: ModelState) -> None:
        while state.down:
            account = state.down in _ACCOUNT_FAULTS
            await asyncio.sleep(_ACCOUNT_PROBE_EVERY_S if account else PROBE_EVERY_S)
            result = await try_session(state.settings, SessionSpec())
            if isinstance(result, Ready):
                self.on_success(state)
            else:
                state.down = result.fault


@dataclass(eq=False)
class _Choice:
    settings: ModelSettings
    state: ModelState
    faults: int = 0
    spent: bool = False

    @property
    def has_room(self) -> bool:
        limit = self.settings.max_sessions
        return limit is None or self.state.sessions < limit


class ModelChoices:
    """The `ModelSource` of one call: its agent's model, then the fallbacks in order."""

    def __init__(self, pool: ModelPool, models: Sequence[ModelSettings]) -> None:
        self._pool = pool
        self._choices = [_Choice(settings, pool.state(settings)) for settings in models]
        self._current = self._choices[0]
        self._handle_owner: _Choice | None = None
        self._handle: str | None = None
        self._faults = 0
        self._has_place = False

    @property
    def name(self) -> str:
        return self._current.settings.label

    @property
    def has_room(self) -> bool:
        return any(choice.has_room for choice in self._choices)

    @property
    def has_fallback(self) -> bool:
        return any(choice is not self._current for choice in self._left())

    def open(self, spec: SessionSpec, listener: ModelListener) -> Model | None:
        self.release()
        if not (left := self._left()) or self._faults >= _MAX_FAULTS_PER_CALL:
            return None
        if spec.resume_handle != self._handle:  # a new one, so it came from the last session
            self._handle, self._handle_owner = spec.resume_handle, self._current
        self._current = choice = left[0]
        if choice is not self._handle_owner:
            spec = replace(spec, resume_handle=None)
        choice.state.sessions += 1
        self._has_place = True
        return choice.settings.open(spec, listener)

    def succeeded(self) -> None:
        self._current.faults = 0
        self._pool.on_success(self._current.state)

    def release(self) -> None:
        self._current.state.sessions -= self._has_place
        self._has_place = False

    def failed(self, failure: Failed) -> float:
        choice, fault = self._current, failure.fault
        self._faults += 1
        choice.faults += 1
        self._pool.on_fault(choice.state, fault)
        if choice is self._handle_owner and fault is not Fault.DROPPED and choice.faults > 1:
            self._handle_owner = None  # the handle may be what it refuses: try the history
            return 0
        alone = all(other is choice for other in self._left())
        retries = len(_PAUSES_S) if alone and fault in (Fault.DROPPED, Fault.UNREACHABLE) else 1
        choice.spent = not fault.worth_retrying or choice.faults > retries
        return 0 if choice.spent else _PAUSES_S[choice.faults - 1]

    def _left(self) -> list[_Choice]:
        """A model that is down is the last resort: it is still better than an apology."""
        left = [choice for choice in self._choices if not choice.spent and choice.has_room]
        return sorted(left, key=lambda choice: choice.state.down is not None)
