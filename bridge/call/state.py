"""Where a call stands. Only this file changes it, and only here are questions about it answered."""

from collections.abc import Callable
from datetime import timedelta
from enum import Enum, auto
from math import inf

from bridge.audio.speech import Heard
from bridge.call.actions import Action, CloseSession, StartTransfer, StartTurn
from bridge.call.dispatch import Messages, on
from bridge.call.events import AudioTap, HandedBack, MessageTaken, ModelReady, StreamLost, TakenOver
from bridge.call.evidence import Evidence
from bridge.call.inputs import (
    CallerHeard,
    HangUpWanted,
    Input,
    InstantPausesOff,
    Interrupted,
    ResponseAnnounced,
    ToolsRunning,
    TurnClosed,
    WhoAnswered,
)
from bridge.call.media.agent_audio import AgentAudio
from bridge.call.media.caller_audio import CallerAudio
from bridge.call.media.taps import Taps
from bridge.call.past import Checkpoint
from bridge.call.role import Role
from bridge.call.sessions import SessionOpened
from bridge.call.transcript import Transcript
from bridge.legs import prompts
from bridge.legs.facts import CallFacts, EndReason
from bridge.legs.line import Transfer
from bridge.legs.model import (
    ModelTraits,
    ResponseEnded,
    ResponseStarted,
    SpeechStarted,
    SpeechStopped,
    ToolCalled,
)
from bridge.prices import Bill

_PAUSE_IN_TALK_S = 3
_MAX_HAND_OVERS = 5


class Callee(Enum):
    """Whoever is at the other end. On a call that we did not place, they are talking at once."""

    UNKNOWN = auto()
    MACHINE = auto()  # and it is to be left a message
    TALKING = auto()


class Session(Enum):
    NONE = auto()  # none is wanted: before the talk, in a forced goodbye, or while taken over
    OPENING = auto()  # the call's first
    READY = auto()
    RENEWING = auto()
    HANDING_OVER = auto()  # the first of another agent
    RECOVERING = auto()
    EXHAUSTED = auto()  # no model is left


class Turn(Enum):
    """The caller's."""

    NONE = auto()
    REPORTED = auto()  # the model hears them speak
    MANUAL = auto()  # the bridge has begun it, and will end it


class Request(Enum):
    """Why a response that has not begun is expected."""

    NONE = auto()
    REACTION = auto()  # the caller has spoken, and the model may not have noticed
    TURN = auto()
    PROMPT = auto()
    RETRY = auto()  # the last one ended badly, and another will be asked for


class Response(Enum):
    NONE = auto()
    RUNNING = auto()
    TALKED_OVER = auto()  # it runs on, but nothing more of it counts


class LastReply(Enum):
    WHOLE = auto()  # so far
    INTERRUPTED = auto()
    CUT_BY_PROVIDER = auto()  # and the caller has not taken the turn


class Keying(Enum):
    NONE = auto()
    OPENLY = auto()
    PRIVATELY = auto()


class Ending(Enum):
    NONE = auto()
    CANCELLABLE_GOODBYE = auto()
    FORCED_GOODBYE = auto()
    TAKING_MESSAGE = auto()
    ANNOUNCING_TRANSFER = auto()
    TRANSFERRING = auto()


class State:
    """Sees each message before the rules do. A rule sets a named value by yielding it.

    Rules may also read `agent`, `caller` and `transcript`, but act on them only through actions.
    """

    def __init__(
        self,
        facts: CallFacts,
        role: Role,
        bill: Bill,
        now: Callable[[], float],
        agent: AgentAudio,
        transcript: Transcript,
    ) -> None:
        self.facts, self.bill, self.now = facts, bill, now
        self.agent, self.transcript = agent, transcript
        self.began_at = transcript.began_at
        self.taps = Taps()
        self.recording: AudioTap | None = None  # which is among the taps too
        self._take_role(role)
        self.caller: CallerAudio | None = None  # None while there is no line
        self.model = SessionOpened("", ModelTraits(), has_fallback=False)  # the latest
        self.traits = self.model.traits

        self.session = Session.NONE
        self.callee = Callee.UNKNOWN
        self.turn = Turn.NONE
        self.request = Request.NONE
        self.response = Response.NONE
        self.last_reply = LastReply.WHOLE
        self.keying = Keying.NONE
        self.ending = Ending.NONE
        self.tools = ToolsRunning()
        self.evidence: Evidence | None = None  # on the latest sound that may be a turn
        self.hand_overs = 0
        self.messages: list[MessageTaken] = []
        self.is_answered = False
        self.time_limit_s: float | None = None  # from the start; the first agent's holds
        self.had_line = self.is_resumed = False  # resumed: the talk began in another process
        self.is_line_held = self.is_line_broken = self.is_taken_over = False
        self.transfer: Transfer | None = None  # the latest
        self._goodbye: EndReason | None = None
        self.has_unanswered_speech = False
        self.has_held_response = self.has_held_end = False
        self.agent_spoke_last = False
        self._instant_pauses_from = -inf

    def restore(self, checkpoint: Checkpoint, *, has_talk_begun: bool) -> None:
        self.hand_overs, self.time_limit_s = checkpoint.hand_overs, checkpoint.time_limit_s
        owes_greeting = not has_talk_begun and (
            self.settings.model_greets or self.settings.greeting.file is not None
        )
        self.had_line = self.is_resumed = checkpoint.had_line and not owes_greeting
        self.messages = list(checkpoint.messages)
        self.transfer, self.is_line_broken = checkpoint.transfer, True
        if checkpoint.goodbye:
            self._goodbye, self.ending = checkpoint.goodbye, Ending.FORCED_GOODBYE
        elif checkpoint.transfer:
            self.ending = Ending.TRANSFERRING

    # Questions.

    @property
    def elapsed_s(self) -> float:
        return self.now() - self.began_at

    @property
    def goodbye(self) -> EndReason | None:
        """Why the call is to end once its last words have been heard."""
        is_goodbye = self.ending in (Ending.CANCELLABLE_GOODBYE, Ending.FORCED_GOODBYE)
        return self._goodbye if is_goodbye else None

    @property
    def heard(self) -> Heard:
        """What the bridge's own detector hears now."""
        return self.caller.heard if self.caller else Heard.NOTHING

    @property
    def caller_has_turn(self) -> bool:
        """Whether they are saying something that is meant for the model."""
        return self.turn is Turn.MANUAL or (bool(self.heard) and not self.has_talk_key)

    @property
    def caller_may_be_talking(self) -> bool:
        """Unlike `heard`, it spans their pauses, and is false for a noise that lasts."""
        if self.has_talk_key:
            return self.caller_has_turn
        pause_s = _PAUSE_IN_TALK_S + self.traits.turn_patience_s
        if self.caller and self.caller.since_words_s < pause_s:
            return True
        return self.evidence is not None and self.evidence.may_be_ongoing(self.now())

    @property
    def caller_waits(self) -> bool:
        return self.has_unanswered_speech and not self.heard

    @property
    def is_barge_in_blocked(self) -> bool:
        return self.agent.is_protected or self.is_caller_leaving or self.is_taken_over

    @property
    def is_caller_leaving(self) -> bool:
        """Whether nothing that they say or press counts any more."""
        return self.ending is Ending.FORCED_GOODBYE or self.ending is Ending.TRANSFERRING

    @property
    def pauses_instantly(self) -> bool:
        """Whether the bridge pauses at a voice by itself, with no wait for the model."""
        is_able = self.caller is not None and self.caller.line.flushes_promptly
        is_wanted = self.settings.barge_in.mode == "instant" and not self.traits.full_duplex
        return is_able and is_wanted and self.now() >= self._instant_pauses_from

    @property
    def is_response_due(self) -> bool:
        """Whether one is certain to be needed, and has not begun."""
        return self.request is not Request.NONE and self.request is not Request.REACTION

    @property
    def is_response_pending(self) -> bool:
        return self.response is not Response.NONE or self.is_response_due

    @property
    def is_exchange_in_progress(self) -> bool:
        """From the first sign of a turn until the end of its response."""
        is_expected = self.request is not Request.NONE or self.turn is Turn.REPORTED
        return is_expected or self.response is not Response.NONE

    @property
    def is_free_to_talk(self) -> bool:
        """Whether both legs are up, and nothing but the conversation is going on."""
        is_up = self.session is Session.READY and self.caller is not None
        is_occupied = bool(self.tools.names) or self.keying is not Keying.NONE
        return is_up and not is_occupied and self.ending is Ending.NONE

    @property
    def is_quiet(self) -> bool:
        """Whether nobody speaks, or is about to."""
        speaks = self.caller_has_turn or self.agent.has_unheard_speech
        return not (speaks or self.is_exchange_in_progress)

    @property
    def why_busy(self) -> str:
        """Why an operator cannot take over or transfer now, for that operator; or ""."""
        if self.ending in (Ending.ANNOUNCING_TRANSFER, Ending.TRANSFERRING):
            return "The caller is being transferred."
        if self.ending is Ending.FORCED_GOODBYE or self.ending is Ending.TAKING_MESSAGE:
            return "The call is ending."
        is_talking = self.caller is not None and self.callee is Callee.TALKING
        return "" if is_talking else "Nobody is on the line yet."

    def why_unreachable(self, name: str) -> str:
        """Why the caller cannot be put through to that destination now, for the model; or ""."""
        destination = self.settings.transfers[name]
        if destination.agent and self.hand_overs >= _MAX_HAND_OVERS:
            return prompts.TOO_MANY_HAND_OVERS
        at = self.facts.started_at + timedelta(seconds=self.elapsed_s)
        if destination.when in ("always", "open" if self.settings.is_open(at) else "closed"):
            return ""
        return prompts.out_of_hours(destination.when, self.settings.opening_hours)

    # Values that a rule sets.

    @on(Request)
    def _set_request(self, request: Request) -> None:
        self.request = request

    @on(LastReply)
    def _set_last_reply(self, last_reply: LastReply) -> None:
        self.last_reply = last_reply

    @on(Keying)
    def _set_keying(self, keying: Keying) -> None:
        self.keying = keying

    @on(Ending)
    def _set_ending(self, ending: Ending) -> None:
        self.ending = ending

    @on(HangUpWanted)
    def _on_goodbye_wanted(self, wanted: HangUpWanted) -> None:
        if not self.is_caller_leaving:
            self._goodbye = wanted.reason

    @on(ToolsRunning)
    def _set_tools(self, tools: ToolsRunning) -> None:
        self.tools = tools

    @on(Evidence)
    def _set_evidence(self, evidence: Evidence) -> None:
        self.evidence = evidence

    @on(InstantPausesOff)
    def _set_instant_pauses(self, off: InstantPausesOff) -> None:
        self._instant_pauses_from = off.until

    # The agent.

    @on(Role)
    def _on_hand_over(self, role: Role) -> None:
        self._take_role(role)
        self.facts.agent, self.facts.thread_id = role.agent, None
        self.hand_overs += 1
        self.session, self.ending, self.keying = Session.HANDING_OVER, Ending.NONE, Keying.NONE
        self.last_reply, self.evidence = LastReply.WHOLE, None

    @on(MessageTaken)
    def _on_message(self, message: MessageTaken) -> None:
        self.messages.append(message)

    @on(TakenOver)
    def _on_taken_over(self) -> None:
        self.is_taken_over, self.keying, self.evidence = True, Keying.NONE, None

    @on(HandedBack)
    def _on_handed_back(self) -> None:
        self.is_taken_over = self.has_unanswered_speech = False
        self.last_reply = LastReply.WHOLE
        if self.ending is not Ending.FORCED_GOODBYE:
            self.session = Session.RENEWING

    def _take_role(self, role: Role) -> None:
        self.settings = role.settings
        tools = role.toolbox.specs if role.toolbox else ()
        self.private_tools = [tool.name for tool in tools if tool.private_entry]
        self.has_manual_turns = role.settings.turns.ended_by != "model"
        self.has_talk_key = role.settings.turns.ended_by == "key"

    # The line.

    @on(Input.ANSWERED)
    def _on_answered(self) -> None:
        self.is_answered = True
        if self.time_limit_s is None:
            self.time_limit_s = self.elapsed_s + self.settings.max_call_s

    @on(WhoAnswered)
    def _on_verdict(self, answered: WhoAnswered) -> None:
        self.facts.answered_by = answered.who

    @on(Callee)
    def _set_callee(self, callee: Callee) -> None:
        self.callee = callee

    @on(Input.TALK_BEGAN)
    def _on_talk(self) -> None:
        self.session = Session.OPENING

    @on(CallerAudio)
    def _on_line(self, caller: CallerAudio) -> None:
        self.caller, self.is_line_held = caller, False
        self.had_line, self.is_line_broken = True, False

    @on(StreamLost, Input.CALLER_BACK)
    def _on_line_broken(self, step: object) -> None:
        self.is_line_broken = step is not Input.CALLER_BACK

    @on(Input.LINE_LOST)
    def _on_line_lost(self) -> None:
        self.caller = self.evidence = None

    @on(Input.LINE_HELD, Input.LINE_RETRIEVED)
    def _on_line_held(self, change: Input) -> None:
        self.is_line_held = change is Input.LINE_HELD

    @on(StartTransfer)
    def _on_transfer(self, start: StartTransfer) -> None:
        self.ending, self.transfer = Ending.TRANSFERRING, start.transfer

    # The session.

    @on(SessionOpened)
    def _on_session_opened(self, opened: SessionOpened) -> None:
        self.model, self.traits = opened, opened.traits

    @on(ModelReady)
    def _on_session_ready(self) -> None:
        self.session = Session.READY

    @on(CloseSession)
    def _on_session_closed(self, close: CloseSession) -> None:
        if self.ending is Ending.FORCED_GOODBYE or self.is_taken_over:
            self.session = Session.NONE
        else:
            self.session = Session.RECOVERING if close.failure else Session.RENEWING
        self.request, self.response, self.has_held_response = Request.NONE, Response.NONE, False
        if self.turn is Turn.REPORTED:
            self.turn = Turn.NONE
        self._forget_cut_by_provider()

    @on(Action.GIVE_UP_SESSIONS)
    def _on_exhausted(self) -> None:
        self.session = Session.EXHAUSTED

    # The caller's turn.

    @on(CallerHeard)
    def _on_heard(self, change: CallerHeard) -> None:
        """Only words are owed an answer, unless the sound is part of a turn anyway."""
        is_speech = Heard.WORDS in (change.before, change.heard) or self.has_manual_turns
        if change.heard and is_speech and self.caller_has_turn:
            self.has_unanswered_speech = True

    @on(SpeechStarted)
    def _on_speech_started(self) -> None:
        self.has_unanswered_speech = True
        if self.traits.reports_turns and self.turn is Turn.NONE:
            self.turn = Turn.REPORTED

    @on(SpeechStopped)
    def _on_speech_stopped(self) -> Messages:
        yield TurnClosed(was_answer_due=self.is_response_due)
        if self.turn is Turn.REPORTED:
            self.turn = Turn.NONE
        self._expect_answer()

    @on(StartTurn)
    def _on_manual_turn_started(self) -> None:
        self.turn = Turn.MANUAL

    @on(Input.MANUAL_TURN_ENDED, Action.COMMIT_TURN, Action.CLEAR_TURN)
    def _on_manual_turn_ended(self, step: Input | Action) -> None:
        self.turn, self.has_unanswered_speech = Turn.NONE, step is not Action.CLEAR_TURN
        if step is Action.COMMIT_TURN:
            self._expect_answer()

    @on(Input.TURN_TAKEN)
    def _on_turn_taken(self) -> None:
        self.agent_spoke_last = False
        self._forget_cut_by_provider()

    @on(Input.SPEECH_ANSWERED, Input.FALSE_ALARM, Input.TURN_DISMISSED)
    def _on_speech_settled(self, how: Input) -> None:
        self.has_unanswered_speech = False
        if how is Input.TURN_DISMISSED and self.request is Request.TURN:
            self.request = Request.NONE

    # The response.

    @on(Input.PROMPTED)
    def _on_prompted(self) -> None:
        self.request = Request.PROMPT
        self._forget_cut_by_provider()

    @on(ResponseAnnounced)
    def _on_response_announced(self, announced: ResponseAnnounced) -> None:
        self.has_held_response = announced.is_held

    @on(Input.END_HELD, ResponseEnded, ResponseAnnounced, CloseSession)
    def _note_held_end(self, step: object) -> None:
        self.has_held_end = step is Input.END_HELD

    @on(Input.ANSWER_DROPPED)
    def _on_answer_dropped(self) -> None:
        self.has_held_response = False
        if self.request is Request.TURN:
            self.request = Request.NONE

    @on(ResponseStarted)
    def _on_response_started(self) -> None:
        self.request, self.response, self.has_held_response = Request.NONE, Response.RUNNING, False

    @on(Input.REPLY_SOUNDED, ToolCalled)
    def _on_output(self, output: object) -> None:
        self.last_reply = LastReply.WHOLE
        self.agent_spoke_last |= output is Input.REPLY_SOUNDED

    @on(Interrupted)
    def _on_interrupted(self) -> None:
        self.last_reply = LastReply.INTERRUPTED
        if self.response is Response.RUNNING:
            self.response = Response.TALKED_OVER

    @on(ResponseEnded)
    def _on_response_ended(self, ended: ResponseEnded) -> None:
        if ended.outcome != "cancelled":
            if self.response is Response.NONE:  # it ended without beginning
                self.request = Request.NONE
        elif self.response is Response.RUNNING:
            self.last_reply = LastReply.CUT_BY_PROVIDER
        self.response = Response.NONE

    def _expect_answer(self) -> None:
        if self.request is not Request.PROMPT:
            self.request = Request.TURN

    def _forget_cut_by_provider(self) -> None:
        if self.last_reply is LastReply.CUT_BY_PROVIDER:
            self.last_reply = LastReply.WHOLE
