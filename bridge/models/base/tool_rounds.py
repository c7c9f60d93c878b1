"""The model's tool calls, from the call to the reply that follows their results."""

from collections.abc import Callable, Iterable, Set

MAX_OPEN_CALLS = 256


class ToolRounds:
    """Knows which calls are unanswered, and when a reply to their results is due.

    A *round* is the calls of one response. Its reply is due once, when all of them are answered
    and at least one result asked for it. Without round ids, all open calls are one round.
    """

    def __init__(self, on_overflow: Callable[[], None]) -> None:
        self._on_overflow = on_overflow
        self._round_of: dict[str, str] = {}  # by the id of each unanswered call
        self._wants_reply: dict[str, bool] = {}  # by the id of each round that has a result

    @property
    def open_call_ids(self) -> Set[str]:
        return self._round_of.keys()

    @property
    def has_open_calls(self) -> bool:
        return bool(self._round_of)

    @property
    def is_answered(self) -> bool:
        """Whether there are results, and no call waits for one."""
        return bool(self._wants_reply) and not self._round_of

    def add(self, call_id: str, round_id: str = "") -> bool:
        """Returns False for a call that is open already, and for one too many."""
        if call_id in self._round_of:
            return False
        if len(self._round_of) >= MAX_OPEN_CALLS:
            self._on_overflow()
            return False
        self._round_of[call_id] = round_id
        return True

    def answer(self, call_id: str, *, reply: bool) -> bool:
        """Returns False if that call is unknown, cancelled or answered already."""
        round_id = self._round_of.pop(call_id, None)
        if round_id is None:
            return False
        self._wants_reply[round_id] = reply or self._wants_reply.get(round_id, False)
        return True

    def cancel(self, call_ids: Iterable[str]) -> None:
        for call_id in call_ids:
            self._round_of.pop(call_id, None)

    def close_answered(self, *, running: str | None = None) -> bool:
        """Forget the rounds that have all their results. Returns whether one wants a reply.

        The round of the `running` response stays open, since it may get more calls.
        """
        answered = self._wants_reply.keys() - {running, *self._round_of.values()}
        wants_reply = [self._wants_reply.pop(round_id) for round_id in answered]
        return any(wants_reply)
