"""When to ask a Realtime server for a response: it takes one at a time."""

from collections.abc import Callable

from bridge.models.base.tool_rounds import ToolRounds


class ResponseQueue:
    """The one sender of `response.create`.

    Prompts, turns and answered rounds of tools each want a response. All that wait become a
    single request, made when no response is running or requested and the caller is silent.
    """

    def __init__(
        self, create: Callable[[], None], on_too_many_calls: Callable[[], None] = lambda: None
    ) -> None:
        self._create = create
        self._rounds = ToolRounds(on_too_many_calls)
        self._wanted = False  # for a prompt or a round of tools
        self._turn_waits = False  # a turn has ended, and the server will not answer it by itself
        self._requested = False  # a response has been asked for, and has yet to begin
        self._server_will_respond = False  # to the turn that it has just ended
        self._may_retry = False  # the last request was for more than a turn, and no turn followed
        self._speech_demanded = False  # of the next request
        self.forbids_tools = False  # whether the latest request forbids tool calls
        self.active: str | None = None  # the id of the running response
        self.caller_speaking = False

    @property
    def busy(self) -> bool:
        """Whether a response is running or requested."""
        return self._requested or self.active is not None

    @property
    def expects_response(self) -> bool:
        return self.busy or self._server_will_respond

    def want(self) -> None:
        self._wanted = True
        self._send_if_free()

    def want_for_turn(self) -> None:
        self._turn_waits = True
        self._may_retry = self._speech_demanded = False
        self._send_if_free()

    def demand_speech(self) -> None:
        """Lapses when the caller ends a turn, whose answer may need a tool."""
        self._speech_demanded = True

    def on_turn_declined(self) -> None:
        self._turn_waits = False

    def on_created(self, response_id: str) -> None:
        if not self._requested:  # the server has answered the turn by itself
            self._turn_waits = False
        self.active = response_id
        self._requested = self._server_will_respond = False
        if self._rounds.close_answered(running=response_id):  # this response sees their results
            self._speech_demanded = False

    def on_implied(self) -> None:
        """We did something that starts a response by itself, and it will see all that we sent."""
        self._drop_wishes()
        self._requested = True

    def on_done(self) -> None:
        self.active, self._server_will_respond = None, False
        self._wanted |= self._rounds.close_answered()
        self._send_if_free()

    def on_refused(self, *, try_again: bool) -> None:
        """A request for a turn alone is not repeated: the response in its way answers that turn."""
        self._requested = False
        if try_again and self._may_retry:
            self._speech_demanded |= self.forbids_tools
            self.want()

    def on_speech_stopped(self, *, server_responds: bool) -> None:
        self.caller_speaking = False
        if not server_responds:
            self.want_for_turn()
            return
        # The server's response will see all that we have sent, tool results included.
        self._server_will_respond = True
        self._drop_wishes()
        self._rounds.close_answered()

    def on_turn_abandoned(self) -> None:
        self.caller_speaking = False
        self._send_if_free()

    def on_tool_called(self, call_id: str) -> bool:
        """Returns whether it is a new call that there is room for."""
        return self._rounds.add(call_id, self.active or "")

    def on_tool_answered(self, call_id: str, *, reply: bool) -> None:
        was_open = self._rounds.answer(call_id, reply=reply)
        if self._rounds.close_answered(running=self.active) or (reply and not was_open):
            self.want()

    def _drop_wishes(self) -> None:
        self._wanted = self._turn_waits = self._speech_demanded = False

    def _send_if_free(self) -> None:
        if (self._wanted or self._turn_waits) and not (self.busy or self.caller_speaking):
            self._may_retry = self._wanted
            self.forbids_tools = self._speech_demanded
            self._drop_wishes()
            self._requested = True
            self._create()
