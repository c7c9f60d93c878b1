"""When to ask a Realtime server for a response: it takes one at a time."""

from collections.abc import Callable


class ResponseQueue:
    """The one sender of `response.create`. Any number of wishes become a single request."""

    def __init__(self, create: Callable[[], None]) -> None:
        self._create = create
        self._wanted = self._requested = False
        self._turn_waits = False  # a turn has ended, and the server will not answer it by itself
        self._may_retry = False  # the last request was for more than a turn, and none has followed
        self._open_calls: dict[str, str] = {}  # tool call id to the response that made it
        self._rounds_to_answer: set[str] = set()
        self.active: str | None = None  # the id of the running response
        self.caller_speaking = False

    @property
    def busy(self) -> bool:
        """Whether a response is running, or about to."""
        return self._requested or self.active is not None

    def want(self) -> None:
        self._wanted = True
        self._send_if_free()

    def want_for_turn(self) -> None:
        self._turn_waits, self._may_retry = True, False
        self._send_if_free()

    def on_turn_declined(self) -> None:
        self._turn_waits = False

    def on_created(self, response_id: str) -> None:
        self._turn_waits &= self._requested  # else this is the server's own answer after all
        self.active, self._requested = response_id, False
        self._take_answered_rounds()  # this response has their results already

    def on_implied(self) -> None:
        """We did something that starts a response by itself, and it will see all that we sent."""
        self._wanted = self._turn_waits = False
        self._requested = True

    def on_done(self) -> None:
        self.active = None
        self._wanted |= self._take_answered_rounds()
        self._send_if_free()

    def on_refused(self, *, try_again: bool) -> None:
        try_again &= self._may_retry  # we and the server may both try to answer a turn
        if self._requested or try_again:
            self._requested = False
            self._wanted |= try_again
            if try_again and self.active is None:
                self._send_if_free()

    def on_speech_stopped(self, *, server_responds: bool) -> None:
        self.caller_speaking = False
        if not server_responds:
            self.want_for_turn()
            return
        self._wanted = self._turn_waits = False  # the server's response will see all that we sent
        if self.active not in self._open_calls.values():
            self._rounds_to_answer.discard(self.active or "")

    def on_turn_abandoned(self) -> None:
        self.caller_speaking = False
        self._send_if_free()

    def on_tool_called(self, call_id: str) -> None:
        self._open_calls[call_id] = self.active or ""

    def on_tool_answered(self, call_id: str, *, reply: bool) -> None:
        round_id = self._open_calls.pop(call_id, "")
        if reply:
            self._rounds_to_answer.add(round_id)
        if self._take_answered_rounds():
            self.want()

    def _take_answered_rounds(self) -> bool:
        """A round whose response still runs may get more calls, however fast the first was."""
        answered = self._rounds_to_answer - {self.active, *self._open_calls.values()}
        self._rounds_to_answer -= answered
        return bool(answered)

    def _send_if_free(self) -> None:
        if (self._wanted or self._turn_waits) and not (self.busy or self.caller_speaking):
            self._may_retry = self._wanted
            self._wanted = self._turn_waits = False
            self._requested = True
            self._create()
