"""A response that fails, is empty or breaks off is followed by another, and the record says why."""

import random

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


class Retries(Rule):
    def _set_up(self) -> None:
        self._carry_on = self._timer(self._ask_for_the_rest)
        self._rate_limit = self._timer(self._on_rate_limit_lifted)
        self._ask_again = self._timer(self._on_prompt_ignored)
        self._prompt = ""  # the latest, until it has been answered or given twice
        self._has_spoken = self._has_called = False  # the latest response
        self._is_talked_over = False
        self._start_afresh()

    @on(Interrupted, ResponseStarted, SessionLost)
    def _note_talk_over(self) -> None:
        self._is_talked_over = self._state.response is Response.TALKED_OVER

    @on(SessionLost, Input.TURN_TAKEN, Input.TURN_DISMISSED)
    def _start_afresh(self) -> None:
        self._retries = 0
        self._limited_since: float | None = None

    @on(ResponseStarted, Input.REPLY_SOUNDED, ToolCalled)
    def _on_progress(self, step: Message) -> None:
        if isinstance(step, ResponseStarted):
            self._has_spoken = self._has_called = False
        self._has_spoken |= step is Input.REPLY_SOUNDED
        self._has_called |= isinstance(step, ToolCalled)

    @on(ResponseEnded)
    def _on_ended(self, ended: ResponseEnded) -> Messages:
        state, is_empty = self._state, ended.outcome == "completed"
        if ended.outcome == "cancelled":
            return
        has_spoken, has_called = self._has_spoken, self._has_called
        self._has_spoken = self._has_called = False  # the next may end without beginning
        was_talked_over, self._is_talked_over = self._is_talked_over, False
        is_followed = was_talked_over or state.is_response_due or state.turn is Turn.REPORTED
        if is_empty and (has_spoken or has_called):
            self._start_afresh()
        elif not (is_empty and (is_followed or state.heard)):
            yield Notice(f"response_{'empty' if is_empty else ended.outcome}", ended.detail)
            if not (is_followed or state.tools.names or state.ending is not Ending.NONE):
                yield from self._follow(ended, has_spoken=has_spoken)

    def _follow(self, ended: ResponseEnded, *, has_spoken: bool) -> Messages:
        state = self._state
        if ended.retry_after_s:
            yield from self._wait_out(ended)
        elif ended.outcome == "incomplete":
            yield from self._retry(Say(prompts.broke_off(ended.detail), "say-again"), ended.detail)
        elif ended.outcome == "completed":
            yield from self._retry(self._again(), "its responses were empty")
        elif state.traits.takes_text:
            say = Say(prompts.carry_on(state.agent.latest_words)) if has_spoken else self._again()
            yield from self._retry(say, ended.detail)
            yield Input.ANSWER_OVERDUE
        else:
            yield Failed(Fault.BAD_RESPONSE, ended.detail)

    def _again(self) -> Say:
        is_interrupted = self._state.last_reply is LastReply.INTERRUPTED
        return Say(prompts.PICK_UP if is_interrupted else prompts.TRY_AGAIN)

    def _retry(self, say: Say, detail: str) -> Messages:
        self._retries += self._state.traits.takes_text
        yield Failed(Fault.BAD_RESPONSE, detail) if self._retries > _MAX_RETRIES else say

    # A prompt that gets no response at all.

    @on(Say)
    def _on_prompt(self, say: Say) -> None:
        if not self._state.traits.acknowledges_prompts and say.prompt != self._prompt:
            self._prompt = say.prompt
            self._ask_again.start(_IGNORED_AFTER_S)

    @on(ResponseStarted, SessionLost)
    def _forget_prompt(self) -> None:
        self._prompt = ""

    def _on_prompt_ignored(self) -> Messages:
        state = self._state
        is_occupied = state.caller_has_turn or state.tools.names or state.agent.has_unheard_speech
        if self._prompt and state.request is Request.PROMPT and not is_occupied:
            yield Say(self._prompt)

    # A rate limit.

    def _wait_out(self, ended: ResponseEnded) -> Messages:
        state, wait_s = self._state, ended.retry_after_s
        self._limited_since = self._limited_since or self._now()
        is_too_long = self._now() + wait_s > self._limited_since + state.settings.recovery.retry_s
        if is_too_long or state.model.has_fallback:
            yield Failed(Fault.BUSY, ended.detail, wait_s)
        else:
            self._rate_limit.start(wait_s + random.random())  # or all calls would ask at once
            yield from (Request.RETRY, Input.ANSWER_OVERDUE)

    def _on_rate_limit_lifted(self) -> Messages:
        if self._state.request is Request.RETRY:
            yield from (Request.NONE, Say(self._again().prompt, "say-again"))

    # A reply that the provider cancelled, for a noise or for no reason at all.

    def settle(self) -> None:
        state = self._state
        if state.last_reply is not LastReply.CUT_BY_PROVIDER or not self._is_left_hanging():
            self._carry_on.stop()
        elif not self._carry_on.running:
            wait_s = _UNWANTED_ANSWER_S if state.traits.takes_text else _ONLY_ANSWER_S
            self._carry_on.start(0 if state.evidence and state.evidence.has_lost_answer else wait_s)

    def _is_left_hanging(self) -> bool:
        state, sound = self._state, self._state.evidence
        is_in_doubt = sound is not None and sound.verdict is None and sound.is_reported
        is_followed = state.is_response_pending or state.turn is not Turn.NONE
        return state.is_free_to_talk and not (
            is_in_doubt or is_followed or state.traits.full_duplex
        )

    def _ask_for_the_rest(self) -> Messages:
        state = self._state
        rest = prompts.carry_on(state.agent.latest_words) if self._has_spoken else prompts.TRY_AGAIN
        yield from (LastReply.WHOLE, Notice("response_cancelled", routine=True))
        yield from self._retry(Say(rest, "say-again"), "it cancelled its responses")
