"""Whether a person or a machine has answered a call of ours, and the message for a machine."""

from bridge.audio.speech import HANGOVER_S
from bridge.call import instructions
from bridge.call.actions import End, Recite, Say
from bridge.call.dispatch import Messages, on
from bridge.call.events import LineAttached, StreamLost
from bridge.call.inputs import CallerHeard, Input, Recited, WhoAnswered
from bridge.call.rules.rule import Rule
from bridge.call.state import Callee, Ending
from bridge.legs.facts import AnsweredBy, EndReason

_FIRST_WORD_S = 2.5
_LONGEST_HELLO_S = 3.0
_PAUSE_AFTER_HELLO_S = 0.8
_PAUSE_AFTER_GREETING_S = 4.0  # a network's prompt can follow the owner's, and then the beep
_LONGEST_GREETING_S = 90


class AnsweringMachine(Rule):
    """It lets the talk begin, hangs up, or leaves the message after the greeting.

    On a line that gives no verdict, a short hello and a pause is a person, and a long one is not.
    """

    outlasts_hand_over = True

    def _set_up(self) -> None:
        self._pause = self._timer(self._on_pause)
        self._too_long = self._timer(self._on_too_long)
        self._has_heard = self._is_greeting_over = self._is_playing = False
        self._message: Say | None = None

    @on(Input.ANSWERED, WhoAnswered)
    def _on_verdict(self) -> Messages:
        """A carrier's may come before the answer, with it or after it."""
        state, facts = self._state, self._state.facts
        is_machine = facts.answered_by in ("machine", "fax")
        leaves_message = state.settings.on_machine == "message" and facts.answered_by == "machine"
        if is_machine and state.settings.on_machine != "continue":
            if not leaves_message or state.callee is Callee.TALKING:
                yield End(EndReason.MACHINE, str(facts.answered_by))
            elif state.is_answered and state.callee is Callee.UNKNOWN:
                yield from self._prepare_message()
        elif state.is_answered and state.callee is Callee.UNKNOWN:
            is_decided = facts.answered_by or not facts.listens_for_machine
            yield from (Callee.TALKING, Input.TALK_BEGAN) if is_decided else ()

    def _prepare_message(self) -> Messages:
        state = self._state
        yield Callee.MACHINE
        self._is_greeting_over |= state.facts.is_greeting_over
        self._start_listening()
        if state.settings.voicemail.file:
            self._message = Say(clip="voicemail", is_protected=True)
        else:
            yield Recite(
                instructions.spoken(state.settings.voicemail.text, state.settings, state.facts)
            )

    @on(Recited)
    def _on_recited(self, recited: Recited) -> Messages:
        if recited.clip is None:
            yield End(EndReason.MACHINE, "the model did not say the message")
        self._message = Say(clip=recited.text, sound=recited.clip, is_protected=True)

    # Listening.

    @on(LineAttached)
    def _start_listening(self) -> None:
        state = self._state
        if state.callee is Callee.TALKING or state.caller is None:
            return
        self._pause.stop()
        if self._is_screening:
            self._pause.start(_FIRST_WORD_S)
        else:
            self._too_long.start(_LONGEST_GREETING_S)
            if not state.heard:
                self._pause.start(_PAUSE_AFTER_GREETING_S)

    @property
    def _is_screening(self) -> bool:
        return self._state.callee is Callee.UNKNOWN

    @on(CallerHeard)
    def _on_heard(self, change: CallerHeard) -> None:
        if self._state.callee is Callee.TALKING:
            return
        if not change.heard:
            pause_s = _PAUSE_AFTER_HELLO_S if self._is_screening else _PAUSE_AFTER_GREETING_S
            self._pause.start(pause_s - HANGOVER_S)
            return
        self._pause.stop()
        if self._is_screening and not self._has_heard:
            self._too_long.start(_LONGEST_HELLO_S)
        self._has_heard = True

    @on(Input.BEEP_ENDED)
    def _on_beep(self) -> Messages:
        self._is_greeting_over = True
        return self._decide("machine") if self._is_screening else ()

    def _on_pause(self) -> Messages:
        if self._is_screening:
            return self._decide("human" if self._has_heard else "unknown")
        self._is_greeting_over = True
        return ()

    def _on_too_long(self) -> Messages:
        if not self._is_screening:
            return (End(EndReason.MACHINE, "its greeting did not end"),)
        if self._state.heard:
            return self._decide("machine")
        self._too_long.start(_PAUSE_AFTER_HELLO_S / 4)  # this may be the pause after a hello
        return ()

    def _decide(self, who: AnsweredBy) -> Messages:
        self._pause.stop()
        self._too_long.stop()
        return (WhoAnswered(who),)

    # The message.

    @on(StreamLost)
    def _begin_again(self) -> None:
        self._is_playing = False

    def settle(self) -> Messages:
        state = self._state
        if self._is_playing:
            return () if state.agent.has_unheard_speech else (End(EndReason.LEFT_MESSAGE),)
        if self._message and self._is_greeting_over and state.caller:
            self._is_playing = True
            self._too_long.stop()
            return Ending.FORCED_GOODBYE, self._message
        return ()
