"""How long to wait before a child process that has ended is started again."""

_MAX_PAUSE_S = 30


class RestartPauses:
    """None at first, then 1, 3, 7 s and so on. A run of over `steady_s` begins the series anew."""

    def __init__(self, steady_s: float) -> None:
        self._steady_s, self._next_s = steady_s, 0

    def after(self, ran_s: float) -> int:
        pause_s = 0 if ran_s > self._steady_s else self._next_s
        self._next_s = min(2 * pause_s + 1, _MAX_PAUSE_S)
        return pause_s
