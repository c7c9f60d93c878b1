"""The one place that acts on a call's line, model and audio."""

import asyncio
from collections.abc import Callable
from math import inf
from typing import Protocol

from bridge.audio.clips import Clip
from bridge.audio.formats import AudioFormat
from bridge.audio.tones import holding_sound
from bridge.call import actions, events, inputs, instructions
from bridge.call.actions import Action, Say
from bridge.call.dispatch import Messages, on
from bridge.call.evidence import Evidence
from bridge.call.inputs import Input
from bridge.call.media.caller_audio import CallerAudio
from bridge.call.media.operator_voice import OperatorVoice
from bridge.call.media.uplink import Uplink
from bridge.call.role import Role
from bridge.call.sessions import SessionManager
from bridge.call.state import Callee, Keying, Response, Session, State, Turn
from bridge.call.tools.runner import ToolRunner
from bridge.legs import model as said
from bridge.legs import prompts
from bridge.legs.call import Call, CallControl
from bridge.legs.line import ControlError, Line, TransferOutcome
from bridge.legs.model import Model, ModelListener, ModelSource, PastTurn, SessionSpec
from bridge.legs.schedule import timeout

_TRANSFER_SLACK_S = 20
_KEPT_FOR_NEXT_SESSION_MS = 300  # with nothing unanswered, a word may still have just begun
_CLIP_LABELS = {"greeting": "recorded greeting", "still-there": "still there?"}
_BATCH_AFTER_QUIET_MS = 800.0
_BATCH_AFTER_TURN_MS = 300.0  # once the model has ended the turn and is answering it
_TURN_END_MARGIN_S = 0.3  # a model may take a word to have ended this much sooner than we do


class _Owner(Call, ModelListener, Protocol):
    state: State
    post: Callable[..., None]
    find_role: Callable[[str], Role | None]


class Performer:
    """Carries out each action with the means that the call has now, and yields what came of it."""

    def __init__(
        self,
        call: _Owner,
        control: CallControl,
        models: ModelSource,
        tools: ToolRunner,
        expected_format: AudioFormat,
    ) -> None:
        self._call, self._control, self._tools = call, control, tools
        self._state, self._agent, self._transcript = (
            call.state,
            call.state.agent,
            call.state.transcript,
        )
        self._uplink = Uplink(call.schedule)
        self._sessions = SessionManager(models, call.schedule)
        self._model: Model | None = None  # set while a session is ready
        self._line_formats = (expected_format, expected_format)
        self._handle_s = 0.0  # what happened before then is in the resume handle
        self._has_session_spoken = False
        self._operator: OperatorVoice | None = None
        self._reopening: asyncio.Task[None] | None = None

    def close(self) -> None:
        self._uplink.shut()
        self._sessions.close()
        self._sessions.source.release()
        self._model = self._reopening = self._operator = None
        del self._call

    async def wait_closed(self) -> None:
        await self._sessions.wait_closed()

    def settle(self) -> None:
        """Set the frame path to the state. Frames share a message unless a model waits for one."""
        state, caller = self._state, self._state.caller
        is_for_model = not state.has_talk_key or state.turn is Turn.MANUAL
        self._uplink.keeps = is_for_model and not state.is_taken_over
        if caller is None:
            return
        caller.listen_for_beep(is_wanted=state.callee is not Callee.TALKING)
        is_private = state.keying is Keying.PRIVATELY
        caller.set_filters(
            state.taps or None,
            is_muted=state.is_barge_in_blocked,
            hides_tones=bool(state.private_tools),
            is_private=is_private,
        )
        is_reported = state.turn is Turn.REPORTED
        if state.session is not Session.READY and state.turn is Turn.NONE:
            after_quiet_ms = _BATCH_AFTER_QUIET_MS
        elif is_reported or state.has_manual_turns or state.traits.full_duplex:
            after_quiet_ms = inf
        elif state.response is not Response.NONE and not state.has_unanswered_speech:
            after_quiet_ms = _BATCH_AFTER_TURN_MS
        else:
            after_quiet_ms = inf if state.is_exchange_in_progress else _BATCH_AFTER_QUIET_MS
        gap_s = max(0, state.traits.least_silence_s - _TURN_END_MARGIN_S)
        # Where the bridge pauses by itself, nothing waits for the model to notice speech.
        caller.set_batching(
            after_quiet_ms, gap_s if is_reported or state.pauses_instantly else None
        )

    # The phone leg and the line.

    def attach(self, line: Line) -> CallerAudio:
        call, state, traits = self._call, self._state, line.traits
        self._line_formats = (traits.inbound, traits.outbound)
        self._uplink.set_line_format(traits.inbound)
        if self._model:
            self._model.match_line(*self._line_formats)
        return CallerAudio(
            traits,
            self._uplink,
            self._agent.attach(line, state.taps).played,
            state.now,
            call.post,
            has_manual_turns=state.has_manual_turns,
        )

    @on(Input.LINE_LOST)
    def _detach(self) -> None:
        self._agent.detach()

    @on(actions.SendDigits)
    def _send_digits(self, send: actions.SendDigits) -> None:
        if line := self._call.line:
            line.send_digits(send.digits)

    @on(actions.StartTransfer)
    def _start_transfer(self, start: actions.StartTransfer) -> None:
        self._call.schedule.spawn(self._transfer(self._call, start))

    async def _transfer(self, call: _Owner, start: actions.StartTransfer) -> None:
        transfer = start.transfer
        try:
            async with timeout(transfer.ring_s + transfer.summary_s + _TRANSFER_SLACK_S):
                outcome = await (start.pending or self._control.transfer(call, transfer))
        except (ControlError, TimeoutError) as error:
            call.notice("transfer_error", str(error) or "the carrier reported no outcome")
            outcome = TransferOutcome.FAILED
        call.post(events.TransferFinished(transfer.name, outcome))

    @on(actions.End)
    def _end(self, end: actions.End) -> None:
        self._call.end(end.reason, end.detail)

    # What the caller hears.

    @on(Say)
    def _say(self, say: Say) -> Messages:
        state = self._state
        if say.is_news:
            self._transcript.note(
                say.prompt, self._state.elapsed_s, is_told=self._model is not None
            )
        if say.prompt and self._model and state.traits.takes_text:
            self._agent.protects_response |= say.is_protected
            self._model.prompt(prompts.in_language(say.prompt, state.settings.language))
            yield Input.PROMPTED
        elif name := say.clip:
            label = name if say.sound else _CLIP_LABELS.get(name) or name.replace("-", " ")
            self._agent.play(
                say.sound or state.settings.clip(name), label, is_protected=say.is_protected
            )

    def play_operator(self, line: Line, audio: bytes) -> None:
        if self._operator is None or self._operator.line is not line:
            self._operator = OperatorVoice(line, self._state.taps, self._state.now)
        self._operator.play(audio)

    @on(events.HandedBack)
    def _forget_operator(self) -> None:
        self._operator = None
        self._uplink.forget()

    @on(inputs.ReplyAudio)
    def _play_reply(self, step: inputs.ReplyAudio) -> Messages:
        is_protected = self._state.settings.barge_in.mode == "off"
        if step.reply_id == self._agent.reply_id:
            self._agent.extend_reply(step.audio)
        elif self._agent.begin_reply(step.reply_id, is_protected=is_protected):
            yield from (Input.REPLY_BEGAN, step)  # so that a rule can pause it before it sounds

    @on(said.ResponseStarted, said.ReplyEnded, said.ResponseEnded)
    def _follow_response(self, step: said.ModelEvent) -> None:
        if isinstance(step, said.ResponseStarted):
            self._agent.on_response_started()
        elif isinstance(step, said.ResponseEnded):
            self._agent.on_response_ended(is_whole=step.outcome not in ("incomplete", "failed"))
        elif isinstance(step, said.ReplyEnded) and step.reply_id == self._agent.reply_id:
            self._agent.end_reply()

    @on(Action.PAUSE, Action.RESUME, Input.LINE_HELD, Input.LINE_RETRIEVED)
    def _halt_or_go_on(self, step: Action | Input) -> None:
        if playout := self._agent.playout:
            if isinstance(step, Input):
                playout.on_line_held(step is Input.LINE_HELD)
            elif step is Action.PAUSE:
                playout.pause()
            else:
                playout.resume()

    @on(Action.START_HOLDING_SOUND)
    def _start_holding(self) -> None:
        self._agent.start_holding(self._state.settings.hold_sound or holding_sound())

    @on(Action.STOP_HOLDING_SOUND)
    def _stop_holding(self) -> None:
        self._agent.stop_holding()

    @on(actions.Interrupt)
    def _interrupt(self, interrupt: actions.Interrupt) -> Messages:
        state, cause = self._state, interrupt.cause
        is_over = state.has_held_response or state.has_held_end  # a cancel would hit the next one
        if self._model and not is_over:
            self._model.stop_response()
        heard_ms = self._agent.interrupt()
        if heard_ms is not None or state.response is not Response.NONE:
            yield inputs.Interrupted(cause)
        if heard_ms is not None and cause != "bridge":
            yield events.BargedIn(cause, heard_ms, interrupt.delay_ms)

    # What the model hears.

    @on(Evidence)
    def _tally(self, evidence: Evidence) -> None:
        if caller := self._state.caller:
            evidence.sound = caller.detector.new_sound()

    @on(actions.Calibrate)
    def _calibrate(self, step: actions.Calibrate) -> None:
        if caller := self._state.caller:
            caller.calibrate(step)

    @on(Input.SPEECH_ANSWERED)
    def _forget_speech(self) -> None:
        self._uplink.forget(_KEPT_FOR_NEXT_SESSION_MS if self._state.heard else 0)

    @on(actions.StartTurn)
    def _start_turn(self, start: actions.StartTurn) -> None:
        if start.pre_roll_ms is not None:
            self._uplink.forget(start.pre_roll_ms)
        if self._model:
            self._model.start_turn()
            self._uplink.open(self._model)

    @on(Action.COMMIT_TURN, Action.CLEAR_TURN)
    def _end_turn(self, step: Action) -> None:
        self._uplink.shut()
        if model := self._model:
            (model.commit_turn if step is Action.COMMIT_TURN else model.clear_turn)()

    @on(
        Action.STOP_RESPONSE,
        Action.DROP_ANSWER,
        Action.DEMAND_SPEECH,
        actions.Truncate,
        actions.SendResult,
    )
    def _tell_model(self, step: object) -> None:
        if (model := self._model) is None:
            return
        match step:
            case Action.STOP_RESPONSE:
                model.stop_response()
            case Action.DROP_ANSWER:
                model.decline_turn()
            case Action.DEMAND_SPEECH:
                model.demand_speech()
            case actions.Truncate(reply_id, heard_ms):
                model.truncate(reply_id, heard_ms)
            case actions.SendResult(called, output, wants_reply):
                model.send_tool_result(called.call_id, called.name, output, reply=wants_reply)

    @on(actions.Note)
    def _note(self, note: actions.Note) -> None:
        self._transcript.note(note.text, self._state.elapsed_s, is_told=True)

    # The session.

    @on(Action.OPEN_SESSION)
    def _open_session(self) -> Messages:
        state, sessions = self._state, self._sessions
        if sessions.must_wait:
            self._reopening = self._call.schedule.spawn(self._open_later(self._call.post))
            return
        running = [PastTurn("caller", prompts.tool_running(name)) for name in state.tools.names]
        is_first = state.session is Session.OPENING and not state.is_resumed
        greets = is_first and state.settings.model_greets and not state.facts.outbound
        spec = SessionSpec(
            instructions.render(state.settings, state.facts),
            self._tools.specs,
            *self._line_formats,
            manual_turns=state.has_manual_turns,
            history=() if is_first else self._transcript.history() + running,
            resume_handle=sessions.handle,
            since_handle=self._transcript.history(self._handle_s) + running
            if sessions.handle
            else (),
            thread_id=state.facts.thread_id,
            greeting_prompt=instructions.greeting_prompt(state.settings, state.facts)
            if greets
            else "",
            language=state.settings.language,
        )
        self._has_session_spoken = False
        news: Messages = sessions.open(spec, self._call)
        yield from news or [Action.GIVE_UP_SESSIONS]

    async def _open_later(self, post: Callable[..., None]) -> None:
        await self._sessions.wait()
        self._reopening = None
        post(Action.OPEN_SESSION)

    @on(said.Ready)
    def _on_ready(self, ready: said.Ready) -> Messages:
        state, self._model = self._state, self._sessions.model
        assert self._model is not None
        self._sessions.source.opened()
        yield said.FormatsChanged(ready.input, ready.output)
        self._model.match_line(*self._line_formats)
        setup_ms = round((state.now() - self._sessions.opened_at) * 1000)
        is_recovery = state.session is Session.RECOVERING
        yield events.ModelReady(state.model.name, ready.input, ready.output, setup_ms, is_recovery)

    @on(events.ModelReady)
    def _catch_up(self) -> Messages:
        if self._model and not self._state.has_manual_turns:
            self._uplink.open(self._model)
        if news := self._transcript.take_untold_notes():
            yield Say("\n".join(news))

    @on(said.FormatsChanged)
    def _set_formats(self, formats: said.FormatsChanged) -> None:
        self._uplink.set_model_format(formats.input)
        self._agent.reply_format = formats.output

    @on(Input.REPLY_SOUNDED)
    def _on_spoken(self) -> None:
        self._has_session_spoken = True
        self._sessions.source.succeeded()

    @on(said.Resumable)
    def _keep_handle(self, resumable: said.Resumable) -> None:
        self._sessions.handle = resumable.handle
        if self._has_session_spoken:  # its first handles may predate what it was told at its start
            self._handle_s = self._state.elapsed_s

    @on(actions.CloseSession)
    def _close_session(self, close: actions.CloseSession) -> Messages:
        if self._reopening:
            self._reopening.cancel()
        was_ready, self._model = self._model is not None, None
        self._uplink.shut()
        self._sessions.close(close.failure)
        yield inputs.SessionLost(was_ready)

    @on(inputs.SessionLost)
    def _on_session_lost(self, lost: inputs.SessionLost) -> None:
        self._agent.on_session_lost()
        if lost.was_ready and self._state.has_unanswered_speech:
            self._transcript.on_session_lost(self._uplink.kept_since - self._state.began_at)
        elif lost.was_ready:
            self._transcript.on_session_lost(inf)
            self._uplink.forget(_KEPT_FOR_NEXT_SESSION_MS)

    @on(actions.HandOver)
    def _hand_over(self, step: actions.HandOver) -> Messages:
        if (role := self._call.find_role(step.agent)) is None:
            yield events.TransferFinished(step.destination, TransferOutcome.BUSY)
            return
        yield from (Input.CALLER_BACK, actions.Interrupt("bridge"), actions.CloseSession())
        yield from (role, events.HandedOver(step.agent, step.summary))

    @on(Role)
    def _switch_models(self, role: Role) -> None:
        self._sessions.switch_to(role.models)
        self._handle_s = 0

    @on(actions.Recite)
    def _start_reciting(self, step: actions.Recite) -> None:
        self._call.schedule.spawn(self._recite_for(self._call.post, step.text))

    async def _recite_for(self, post: Callable[..., None], text: str) -> None:
        post(inputs.Recited(text, await self.recite(text, post)))

    async def recite(self, text: str, on_usage: Callable[[said.Usage], None]) -> Clip | None:
        return await self._sessions.source.recite(text, on_usage)

    @on(Action.GIVE_UP_SESSIONS)
    def _release(self) -> None:
        self._sessions.source.release()
