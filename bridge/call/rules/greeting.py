"""An agent's first words."""

from bridge.call import instructions
from bridge.call.actions import Say
from bridge.call.dispatch import Messages, on
from bridge.call.events import HandedOver, LineAttached, ModelReady, TakenOver
from bridge.call.inputs import Input
from bridge.call.rules.rule import Rule
from bridge.call.state import Callee, Ending, Keying, Session
from bridge.legs import prompts

_LOOK_AGAIN_S = 0.2


class Greeting(Rule):
    def _set_up(self) -> None:
        self._settings = self._state.settings.greeting
        self._wait = self._timer(self._begin)
        self._has_begun = self._state.is_resumed
        # Until some session has spoken.
        self._is_owed = self._state.settings.model_greets and not self._has_begun
        self._introduction: Say | None = None  # in place of the greeting, after a hand-over

    @on(Input.TALK_BEGAN)
    def _on_answered(self) -> Messages:
        """An inbound greeting is asked for at once, so that it is ready when the stream opens."""
        return () if self._state.facts.outbound or self._has_begun else self._begin()

    @on(HandedOver)
    def _on_handed_over(self, handed: HandedOver) -> None:
        clip = "greeting" if self._settings.file else "say-again"
        self._introduction = Say(prompts.handed_over(handed.summary), clip, is_news=True)
        self._has_begun, self._is_owed = True, False

    @on(LineAttached, Input.TALK_BEGAN)
    def _on_line(self) -> None:
        """Whoever answers a call of ours speaks first, so they are given a moment to."""
        state = self._state
        if (
            not self._has_begun
            and state.facts.outbound
            and state.caller
            and state.callee is Callee.TALKING
        ):
            self._wait.start(0 if self._settings.file else self._settings.outbound_wait_s)

    @on(Input.TURN_TAKEN)
    def _on_caller_spoke(self) -> None:
        has_spoken = self._state.has_unanswered_speech and self._state.keying is Keying.NONE
        if self._wait.running and has_spoken and not self._settings.file:
            self._wait.stop()
            self._has_begun, self._is_owed = True, False

    @on(TakenOver)
    def _on_taken_over(self) -> None:
        self._wait.stop()
        self._has_begun, self._is_owed, self._introduction = True, False, None

    @on(Input.REPLY_SOUNDED)
    def _on_reply(self) -> None:
        self._is_owed = False

    def _begin(self) -> Messages:
        if self._settings.file:
            yield Say(clip="greeting", is_protected=self._settings.is_protected)
        elif self._state.caller_may_be_talking:
            self._wait.start(_LOOK_AGAIN_S)
            return
        self._has_begun = True
        yield from self._ask_model()

    @on(ModelReady)
    def _ask_model(self) -> Messages:
        settings, state = self._settings, self._state
        if introduction := self._introduction:
            self._introduction = None
            yield introduction
        elif self._has_begun and self._is_owed and state.session is Session.READY:
            if state.ending is not Ending.NONE:
                return
            prompt = instructions.greeting_prompt(state.settings, state.facts)
            yield Say(prompt, is_protected=settings.is_protected and not settings.file)
