"""Keeps a response from acting on the call unless the caller has heard it, or will.

A provider answers whatever it took for a turn, a bark or an "mm-hm" too, and a reply that is paused
may go on to call a tool. Both wait here for the verdict on the sound.
"""

from collections import deque
from dataclasses import dataclass
from math import inf

from bridge.call.actions import Action, CloseSession, Truncate
from bridge.call.dispatch import Message, Messages, on
from bridge.call.inputs import Input, ReplyAudio, ResponseAnnounced, ToolRefused
from bridge.call.rules.rule import Rule
from bridge.call.state import Response
from bridge.legs import model
from bridge.legs.model import ResponseEnded, ToolCalled, Transcribed
from bridge.legs.tools import DO_NOT_CALL

_MAX_HELD_BYTES = 8 << 20  # only a flood gets there; it is passed on to the playout's own bound
_LEAST_STEP_BYTES = 1000
_ANSWER_COMES_WITHIN_S = 5
_NEVER_DROPPED = (model.FormatsChanged, model.ToolsCancelled)
_IN_ORDER = (ReplyAudio, model.ReplyEnded, ResponseEnded, ToolCalled, Transcribed, *_NEVER_DROPPED)


@dataclass(slots=True)
class _Start:
    is_asked_for: bool  # by the bridge, so it is more than an answer to the sound in question
    is_unwanted: bool


class ResponseGate(Rule):
    """All that a session sends enters through `admit`. While it is open, a reply may pass by."""

    def _set_up(self) -> None:
        self._start_afresh()

    @on(CloseSession)
    def _start_afresh(self) -> None:
        self._held: deque[Message] = deque()
        self._held_bytes = 0
        self._is_asked = self._is_responding = self._is_dropping = False
        self._drops_until = -inf  # an answer that begins before then is not wanted
        self._dropped_ids: list[str] = []

    @property
    def is_open(self) -> bool:
        return not (self._held or self._is_dropping)

    def admit(self, step: Message) -> Messages:
        if isinstance(step, model.ResponseStarted):
            is_asked_for = self._is_asked or self._is_responding
            start = _Start(is_asked_for, not is_asked_for and self._now() < self._drops_until)
            self._is_asked, self._is_responding, self._drops_until = False, True, -inf
            yield from self._pass_or_hold(start)
            yield ResponseAnnounced(is_held=bool(self._held))
        elif isinstance(step, _IN_ORDER) and getattr(step, "speaker", "") != "caller":
            self._is_responding &= not isinstance(step, ResponseEnded)
            yield from self._pass_or_hold(step)
            if self._held and isinstance(step, ResponseEnded):
                yield Input.END_HELD
        else:
            yield step

    @on(Input.PROMPTED)
    def _on_prompted(self) -> None:
        self._is_asked = True

    @on(model.Working)
    def _on_working(self) -> None:
        """The response to the result of the provider's own tool is to follow."""
        self._is_asked |= not (self._holds_answers or self._now() < self._drops_until)

    @on(Action.DROP_ANSWER, Input.SPEECH_RENEWED)
    def _drop_answers(self, why: Message) -> None:
        starts = [step for step in self._held if isinstance(step, _Start)]
        for start in starts:
            start.is_unwanted = not start.is_asked_for
        is_to_come = why is Action.DROP_ANSWER and not starts
        self._drops_until = self._now() + _ANSWER_COMES_WITHIN_S if is_to_come else -inf

    @on(Input.TURN_TAKEN)
    def _expect_answer(self) -> None:
        self._drops_until = -inf

    def settle(self) -> Messages:
        """One step at a time, since each may change what becomes of the next."""
        held = self._held
        while held and (self._held_bytes > _MAX_HELD_BYTES or not self._must_wait(held[0])):
            if messages := list(self._pass(held.popleft())):
                return messages
        return ()

    @property
    def _holds_answers(self) -> bool:
        evidence = self._state.evidence
        return evidence is not None and evidence.holds_answers and evidence.verdict is None

    def _must_wait(self, step: Message) -> bool:
        is_paused = self._state.agent.is_paused
        if isinstance(step, _Start):
            is_in_doubt = is_paused or (self._holds_answers and not step.is_asked_for)
            return is_in_doubt and not step.is_unwanted
        return is_paused and isinstance(step, ToolCalled) and not self._is_dropping

    def _pass_or_hold(self, step: Message) -> Messages:
        if not (self._held or self._must_wait(step)):
            return self._pass(step)
        size = max(len(step.audio) if isinstance(step, ReplyAudio) else 0, _LEAST_STEP_BYTES)
        self._held_bytes = self._held_bytes + size if self._held else size
        self._held.append(step)
        return ()

    def _pass(self, step: Message) -> Messages:
        if isinstance(step, _Start):
            self._is_dropping = step.is_unwanted
            yield Input.ANSWER_DROPPED if step.is_unwanted else model.ResponseStarted()
            is_over = any(isinstance(each, _Start | ResponseEnded) for each in self._held)
            if step.is_unwanted and not is_over:
                yield Action.STOP_RESPONSE
        elif isinstance(step, ToolCalled):
            yield ToolRefused(step) if self._is_dropping or self._is_unheard(step) else step
        elif isinstance(step, ReplyAudio) and step.reply_id in self._dropped_ids:
            pass
        elif isinstance(step, ReplyAudio) and self._is_dropping:
            self._dropped_ids = [*self._dropped_ids[-15:], step.reply_id]
            yield Truncate(step.reply_id, 0)
        elif self._is_dropping and not isinstance(step, _NEVER_DROPPED):
            self._is_dropping = not isinstance(step, ResponseEnded)
        elif not (isinstance(step, Transcribed) and step.id in self._dropped_ids):
            yield step

    def _is_unheard(self, called: ToolCalled) -> bool:
        """Callers type ahead of the tool that takes their keys, and full duplex is all overlap."""
        state = self._state
        if called.name == DO_NOT_CALL:  # whoever asks for that seldom waits for the answer
            return False
        is_exempt = called.name in state.private_tools or state.traits.full_duplex
        return state.is_caller_leaving or (state.response is Response.TALKED_OVER and not is_exempt)
