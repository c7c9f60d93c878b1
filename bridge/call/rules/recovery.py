"""Keeps a call connected to a model: renews a session, replaces one that fails, or gives up."""

from bridge.call.actions import Action, CloseSession, Say
from bridge.call.dispatch import Messages, on
from bridge.call.events import HandedOver, ModelFailed, TakenOver
from bridge.call.inputs import HangUpWanted, Input, RecordedMessageWanted, TransferWanted
from bridge.call.rules.rule import Rule
from bridge.call.sessions import SessionOpened
from bridge.call.state import Ending, LastReply, Session
from bridge.legs import prompts
from bridge.legs.facts import EndReason
from bridge.legs.model import NEVER_READY, Expiring, Failed, Fault

_RENEW_FROM_S = 60  # before the provider's limit: look for a quiet moment
_RENEW_BY_S = 3  # and this long before it, stop looking
_MIN_SESSION_S = 3  # or a server that always warns at once would be renewed without pause


class Recovery(Rule):
    def _set_up(self) -> None:
        self._ready_by = self._timer(self._fail_unless_ready)
        self._renew_from = self._timer()
        self._renew_by = self._timer(self._replace)
        self._opened_at = 0.0
        self._owes_answer = False  # the next session must speak, though nobody has asked it to
        self._last_resort = self._state.settings.recovery.transfer_to  # None once it has failed
        self._last_detail = "no model could be opened"

    @on(Input.TALK_BEGAN, HandedOver)
    def _open_first(self) -> Messages:
        yield Action.OPEN_SESSION

    @on(SessionOpened)
    def _on_opened(self, opened: SessionOpened) -> None:
        self._opened_at = self._now()
        self._ready_by.start(opened.ready_within_s)

    def _fail_unless_ready(self) -> Messages:
        if self._state.session is not Session.READY:
            yield NEVER_READY

    @on(Expiring)
    def _on_expiring(self, expiring: Expiring) -> None:
        earliest_s = self._opened_at + _MIN_SESSION_S - self._now()
        self._renew_from.start(max(earliest_s, expiring.in_s - _RENEW_FROM_S))
        self._renew_by.start(max(earliest_s, expiring.in_s - _RENEW_BY_S))

    @on(CloseSession, TakenOver)
    def _on_closed(self, why: CloseSession | TakenOver) -> None:
        self._ready_by.stop()
        self._renew_from.stop()
        self._renew_by.stop()
        self._owes_answer &= not isinstance(why, TakenOver)

    @on(Failed)
    def _on_failed(self, failure: Failed) -> Messages:
        self._last_detail = f"{failure.fault}: {failure.detail}"
        is_of_response = failure.fault in (Fault.BAD_RESPONSE, Fault.BUSY)
        self._owes_answer |= is_of_response and self._state.session is Session.READY
        yield ModelFailed(self._state.model.name, failure.fault, failure.detail)
        yield from self._replace(failure)

    def _replace(self, failure: Failed | None = None) -> Messages:
        state = self._state
        self._owes_answer |= state.is_response_pending or state.last_reply is not LastReply.WHOLE
        yield CloseSession(failure)
        if self._owes_answer:
            yield Input.ANSWER_CUT_OFF
        if state.ending is not Ending.FORCED_GOODBYE:
            gives_up = failure and not state.settings.recovery.reconnect
            yield Action.GIVE_UP_SESSIONS if gives_up else Action.OPEN_SESSION

    def settle(self) -> Messages:
        state = self._state
        if self._owes_answer and state.session is Session.READY and state.ending is Ending.NONE:
            if state.is_response_pending or state.tools.names:
                self._owes_answer = False
            elif not (state.has_unanswered_speech or state.caller_has_turn):
                self._owes_answer = False
                return (Say(prompts.RECONNECTED, "say-again"),)
        if self._renew_by.running and not self._renew_from.running:
            return self._replace() if state.is_free_to_talk and state.is_quiet else ()
        if state.session is Session.EXHAUSTED and state.ending is Ending.NONE:
            return self._give_up()
        return ()

    def _give_up(self) -> Messages:
        """Hand the caller to a person, take a message, or say sorry and hang up."""
        state, destination = self._state, self._last_resort
        if destination and not state.why_unreachable(destination):
            self._last_resort = None
            self._last_detail = "no model was left, and the transfer failed"
            yield TransferWanted(destination)
        elif state.settings.take_message and state.recording:
            yield RecordedMessageWanted(self._last_detail)
        else:
            yield HangUpWanted(EndReason.MODEL_FAILED, "", "apology", self._last_detail)
