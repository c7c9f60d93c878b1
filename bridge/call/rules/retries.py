"""A response that fails, is empty or breaks off is followed by another, and the record says why."""

import random
from dataclasses import dataclass

from bridge.call.actions import Say
from bridge.call.dispatch import Message, Messages, on
from bridge.call.inputs import Input, Interrupted, SessionLost
from bridge.call.rules.rule import Rule
from bridge.call.state import Ending, LastReply, Request, Response, Turn
from bridge.legs import prompts
from bridge.legs.model import Failed, Fault, Notice, ResponseEnded, ResponseStarted, ToolCalled

_MAX_RETRIES = 2
_IGNORED_AFTER_S = 3.5
_UNWANTED_ANSWER_S = 1.0  # a provider that cancels a reply for a sound may yet answer that
_ONLY_ANSWER_S = 4.0  # without text, such an answer is the only way for it to go on


@dataclass
class _FollowUp:
    ended: ResponseEnded
    prompt: str
    not_before: float


class Retries(Rule):
    """Keeps the follow-up until another response takes its place, or nothing is in its way."""

    def _set_up(self) -> None:
        self._due = self._timer(self._ask)
        self._follow_up: _FollowUp | None = None
        self._ask_again = self._timer(self._on_prompt_ignored)
        self._prompt = ""  # the latest, until it has been answered or given twice
        self._has_spoken = self._has_called = self._is_talked_over = False  # the latest response
        self._start_afresh()

    @on(SessionLost, Input.TURN_TAKEN, Input.TURN_DISMISSED)
    def _start_afresh(self) -> None:
        self._retries = 0
        self._limited_since: float | None = None

    @on(ResponseStarted, SessionLost, Input.PROMPTED, Input.TURN_TAKEN)
    def _on_other_cause(self, cause: Message) -> None:
        if cause is not Input.TURN_TAKEN or self._state.has_unanswered_speech:
            self._follow_up = None

    @on(ResponseStarted, SessionLost)
    def _on_new_response(self) -> None:
        self._has_spoken = self._has_called = self._is_talked_over = False
        self._prompt = ""

    @on(Input.REPLY_SOUNDED, ToolCalled, Interrupted)
    def _on_progress(self, step: Message) -> None:
        self._has_spoken |= step is Input.REPLY_SOUNDED
        self._has_called |= isinstance(step, ToolCalled)
        self._is_talked_over |= self._state.response is Response.TALKED_OVER

    @on(ResponseEnded)
    def _on_ended(self, ended: ResponseEnded) -> Messages:
        state, has_spoken = self._state, self._has_spoken
        is_needless = self._is_talked_over or state.is_response_due or bool(state.tools.names)
        has_output = has_spoken or self._has_called
        self._has_spoken = self._has_called = self._is_talked_over = False
        match ended.outcome:
            case "completed" if has_output:
                self._start_afresh()
                return
            case "completed" if is_needless or state.heard or state.turn is Turn.REPORTED:
                return
            case "completed":
                yield Notice("response_empty")
            case "cancelled":
                is_cut = state.last_reply is LastReply.CUT_BY_PROVIDER
                is_needless |= state.traits.full_duplex or not is_cut
            case outcome:
                yield Notice(f"response_{outcome}", ended.detail)
        if not is_needless and state.ending is Ending.NONE:
            yield from self._plan(ended, has_spoken=has_spoken)

    def _plan(self, ended: ResponseEnded, *, has_spoken: bool) -> Messages:
        state, wait_s = self._state, ended.retry_after_s
        if wait_s:
            self._limited_since = self._limited_since or self._now()
            limit_at = self._limited_since + state.settings.recovery.retry_s
            if self._now() + wait_s > limit_at or state.model.has_fallback:
                yield Failed(Fault.BUSY, ended.detail, wait_s)
                return
            wait_s += random.random()  # or all calls would ask at once
        elif ended.outcome == "failed" and not state.traits.takes_text:
            yield Failed(Fault.BAD_RESPONSE, ended.detail)
            return
        if ended.outcome == "incomplete":
            prompt = prompts.broke_off(ended.detail)
        elif has_spoken:
            prompt = prompts.carry_on(state.agent.latest_words)
        else:
            is_interrupted = state.last_reply is LastReply.INTERRUPTED
            prompt = prompts.PICK_UP if is_interrupted else prompts.TRY_AGAIN
        self._follow_up = _FollowUp(ended, prompt, self._now() + wait_s)
        if ended.outcome == "failed":
            yield Input.ANSWER_OVERDUE

    def settle(self) -> Messages:
        state = self._state
        if state.ending is not Ending.NONE:
            self._follow_up = None
        if self._follow_up is None or not self._is_way_clear():
            self._due.stop()
        elif not self._due.running:
            self._due.start(self._wait_s(self._follow_up))
        if self._follow_up:
            return () if state.is_response_due else (Request.RETRY,)
        return (Request.NONE,) if state.request is Request.RETRY else ()

    def _is_way_clear(self) -> bool:
        state, evidence = self._state, self._state.evidence
        is_in_doubt = evidence is not None and evidence.verdict is None and evidence.is_reported
        is_answer_coming = state.request is Request.TURN or state.turn is not Turn.NONE
        return state.is_free_to_talk and not (is_in_doubt or is_answer_coming)

    def _wait_s(self, follow_up: _FollowUp) -> float:
        state = self._state
        if follow_up.ended.outcome != "cancelled":
            return follow_up.not_before - self._now()
        if state.evidence and state.evidence.has_lost_answer:
            return 0
        return _UNWANTED_ANSWER_S if state.traits.takes_text else _ONLY_ANSWER_S

    def _ask(self) -> Messages:
        follow_up, self._follow_up = self._follow_up, None
        assert follow_up is not None
        ended = follow_up.ended
        if ended.outcome == "cancelled":
            yield from (LastReply.WHOLE, Notice("response_cancelled", routine=True))
        self._retries += self._state.traits.takes_text and not ended.retry_after_s
        if self._retries > _MAX_RETRIES:
            kind = "empty" if ended.outcome == "completed" else ended.outcome
            yield Failed(Fault.BAD_RESPONSE, ended.detail or f"its responses were {kind}")
        else:
            yield Say(follow_up.prompt, "say-again")

    # A prompt that gets no response at all.

    @on(Say)
    def _on_prompt(self, say: Say) -> None:
        if not self._state.traits.acknowledges_prompts and say.prompt != self._prompt:
            self._prompt = say.prompt
            self._ask_again.start(_IGNORED_AFTER_S)

    def _on_prompt_ignored(self) -> Messages:
        state = self._state
        is_occupied = state.caller_has_turn or state.tools.names or state.agent.has_unheard_speech
        if self._prompt and state.request is Request.PROMPT and not is_occupied:
            yield Say(self._prompt)
