"""Which of its models a call tries next, and when."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import inf

from bridge.audio.clips import Clip
from bridge.legs.model import Failed, Fault, Model, ModelListener, SessionSpec, Usage
from bridge.models.base.settings import ModelSettings
from bridge.models.base.trial import try_to_open
from bridge.models.recital import recite
from bridge.switchboard.model_state import ModelState
from bridge.switchboard.models import ACCOUNT_FAULTS, ModelPool

_LASTING_FAULTS = (*ACCOUNT_FAULTS, Fault.REJECTED)  # a call does not try that model again
_MAX_BACK_OFF_S = 3.0
_STEADY_SESSION_S = 10  # the failure of one that has lasted this long is a new outage
_DOWN_PENALTY_S = 5  # rather than wait longer than this for another model, try one that is down
_MAX_OUTAGES_PER_CALL = 20


@dataclass(eq=False)
class _Choice:
    settings: ModelSettings
    shared: ModelState
    own: ModelState  # this agent's
    faults: int = 0  # since it last spoke on this call
    is_doubted: bool = False  # any other model comes first
    not_before: float = -inf

    @property
    def is_down(self) -> bool:
        return bool(self.shared.down or self.own.down)

    @property
    def has_room(self) -> bool:
        return self.is_below(self.settings.max_sessions)

    def rank(self, now: float) -> tuple[float, bool]:
        """The lowest is tried first."""
        penalty_s = _DOWN_PENALTY_S if self.is_down else 0
        return max(self.not_before, now) + penalty_s, self.is_doubted

    def is_below(self, limit: int | None) -> bool:
        return limit is None or self.shared.sessions.total < limit


class ModelChoices:
    """The `ModelSource` of one call: its agent's model, then the fallbacks in order.

    An *outage* lasts from a failure until some session speaks. For `retry_s` of it, models that
    have failed are tried again, each after the wait that it stated or after a growing pause.
    """

    def __init__(
        self,
        pool: ModelPool,
        agent: str,
        models: Sequence[ModelSettings],
        retry_s: float,
        now: Callable[[], float],
    ) -> None:
        self._pool, self._retry_s, self._now = pool, retry_s, now
        self._choices = [_Choice(m, pool.state(m), pool.state(m, agent)) for m in models]
        self._current = self._choices[0]
        self._handle_owner: _Choice | None = None
        self._handle: str | None = None
        self._outages = 0
        self._retry_until = inf  # finite during an outage
        self._ready_at = inf  # finite once the latest session is ready
        self._has_place = False

    @property
    def name(self) -> str:
        return self._current.settings.label

    @property
    def ready_within_s(self) -> float:
        return self._current.settings.ready_within_s

    def has_room_after(self, earlier: ModelChoices) -> bool:
        """Whether a model will have room once `earlier` has released its place."""
        freed = earlier._current.shared if earlier._has_place else None
        return any(choice.has_room or choice.shared is freed for choice in self._choices)

    def has_room_to_dial(self, places_of: Callable[[int], int]) -> bool:
        return any(choice.is_below(limit) for choice, limit in self._for_dials(places_of))

    def reserve_for_dial(self, places_of: Callable[[int], int]) -> bool:
        """Reserve a session while the phone rings, until `open` or `release`."""
        return any(self._take_place(*each) for each in self._for_dials(places_of))

    def reserve(self) -> bool:
        """Reserve a session at the best model with room, so that no other worker takes it."""
        choices = self._candidates()
        return any(self._take_place(each, each.settings.max_sessions) for each in choices)

    @property
    def has_fallback(self) -> bool:
        return any(choice is not self._current for choice in self._candidates())

    def open(self, spec: SessionSpec, listener: ModelListener) -> Model | None:
        if spec.resume_handle != self._handle:  # a new one, so it came from the last session
            self._handle, self._handle_owner = spec.resume_handle, self._current
        if not self.reserve():
            self.release()
            return None
        if self._current is not self._handle_owner:
            spec = replace(spec, resume_handle=None, since_handle=())
        self._ready_at = inf
        session = try_to_open(self._current.settings, spec, listener)
        if isinstance(session, Failed):
            self.failed(session)
            return self.open(spec, listener)
        return session

    async def recite(self, text: str, on_usage: Callable[[Usage], None]) -> Clip | None:
        return await recite(self._current.settings, text, on_usage)

    def opened(self) -> None:
        self._ready_at = self._now()
        self._pool.on_ready(self._current.shared)
        self._pool.on_ready(self._current.own)

    def succeeded(self) -> None:
        self._end_outage()
        self._pool.on_reply(self._current.shared)

    def release(self) -> None:
        if self._has_place:
            self._current.shared.sessions.add(-1)
            self._has_place = False

    def failed(self, failure: Failed) -> float:
        choice, fault, now = self._current, failure.fault, self._now()
        self._pool.on_fault(choice.own if fault is Fault.REJECTED else choice.shared, fault)
        # A session that does not answer may have been failing since it opened, so its age
        # counts as steady only well after that.
        steady_s = _STEADY_SESSION_S + (0 if fault is Fault.DROPPED else self._retry_s)
        if now > self._ready_at + steady_s:
            self._end_outage()
        if self._retry_until == inf:
            self._outages += 1
            self._retry_until = now + self._retry_s
        choice.faults += 1
        is_handle_suspect = choice.faults > 1 and fault not in (Fault.DROPPED, Fault.BUSY)
        if choice is self._handle_owner and is_handle_suspect:
            self._handle_owner = None  # the handle may be what it refuses: try the history
            choice.not_before = now + failure.retry_after_s
        else:
            choice.not_before = now + self._pause_s(choice, failure)
        choice.is_doubted = choice.faults > 1 or fault in (Fault.UNREACHABLE, Fault.BUSY)
        candidates = self._candidates()
        return max(0, candidates[0].not_before - now) if candidates else 0

    def _for_dials(self, places_of: Callable[[int], int]) -> Iterator[tuple[_Choice, int | None]]:
        """Each model that is up, and how full dials may make it."""
        for choice in self._choices:
            if not choice.is_down:
                limit = choice.settings.max_sessions
                yield choice, limit and places_of(limit)

    def _has_place_at(self, choice: _Choice) -> bool:
        return self._has_place and choice.shared is self._current.shared

    def _take_place(self, choice: _Choice, limit: int | None) -> bool:
        if not self._has_place_at(choice):
            if not choice.shared.sessions.take(limit):
                return False
            self.release()
        self._current, self._has_place = choice, True
        return True

    def _pause_s(self, choice: _Choice, failure: Failed) -> float:
        """It is partly random, so that calls that failed together do not return together."""
        if failure.fault in _LASTING_FAULTS:
            return inf
        back_off_s = min(2.0 ** (choice.faults - 2), _MAX_BACK_OFF_S)
        if failure.retry_after_s:
            return failure.retry_after_s + random.random()
        if choice.faults == 1 and failure.fault is not Fault.BUSY:
            return 0
        return back_off_s * random.uniform(0.5, 1)

    def _end_outage(self) -> None:
        self._current.faults, self._current.is_doubted, self._retry_until = 0, False, inf

    def _candidates(self) -> list[_Choice]:
        """Best first. A model that is down is still better than an apology."""
        if self._outages > _MAX_OUTAGES_PER_CALL:
            return []
        now = self._now()
        candidates = [
            choice
            for choice in self._choices
            if choice.not_before < inf and choice.not_before <= self._retry_until
            if choice.has_room or self._has_place_at(choice)
        ]
        return sorted(candidates, key=lambda choice: choice.rank(now))
