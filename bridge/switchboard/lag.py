"""How late the event loop runs, which is what callers hear when a core is full."""

import asyncio
import statistics
from collections import deque

_INTERVAL_S = 0.1


class LagMonitor:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._lags_s = deque([0.0] * 9, maxlen=9)
        self._schedule()

    @property
    def lag_s(self) -> float:
        """The median of the last second, so that one stall turns nobody away."""
        return statistics.median(self._lags_s)

    def is_over(self, limit_ms: float) -> bool:
        return self.lag_s * 1000 > limit_ms

    def stop(self) -> None:
        self._timer.cancel()

    def _schedule(self) -> None:
        due_at = self._loop.time() + _INTERVAL_S
        self._timer = self._loop.call_later(_INTERVAL_S, self._sample, due_at)

    def _sample(self, due_at: float) -> None:
        self._lags_s.append(max(0.0, self._loop.time() - due_at))
        self._schedule()
