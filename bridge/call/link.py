"""Keeps a call connected to a model: opens a session, renews it, and replaces one that fails."""

from __future__ import annotations

import asyncio
import weakref
from typing import TYPE_CHECKING

from bridge.call import instructions
from bridge.call.events import ModelFailed, ModelReady
from bridge.call.floor import MuteReply
from bridge.call.playout import MAX_UNHEARD_S, PlayoutFull
from bridge.call.response_gate import ResponseGate
from bridge.legs import prompts
from bridge.legs.model import (
    Expiring,
    Failed,
    Fault,
    Model,
    ModelEvent,
    ModelSource,
    ModelTraits,
    Notice,
    PastTurn,
    Ready,
    ResponseStarted,
    Resumable,
    SessionSpec,
    Transcribed,
    Usage,
)

if TYPE_CHECKING:
    from bridge.call.call import Call

_HOLD_AFTER_S = 1.5  # for a session that is merely slow to open
_RENEW_FROM_S = 60  # before the provider's limit: look for a quiet moment
_RENEW_BY_S = 3  # and this long before it, stop looking
_MIN_SESSION_S = 3  # or a server that always warns at once would be renewed without pause
_MAX_WAITING_CUES = 8


class _Session:
    """Listens to one session, and falls deaf once that has been replaced."""

    def __init__(self, call: Call, gate: ResponseGate) -> None:
        self._call, self._gate = call, gate
        self.model: Model | None = None
        self.current = self.transcribes = True
        self.opened_at = call.schedule.now()

    def on_reply_audio(self, reply_id: str, audio: bytes) -> None:
        try:
            if self.current and audio:
                self._gate.on_reply_audio(reply_id, audio)
        except Exception as error:
            self._call.on_crash(error)

    def on_model_event(self, event: ModelEvent) -> None:
        call = self._call
        try:
            if self.current:
                self._gate.on_model_event(event)
                if self.current and isinstance(event, ResponseStarted):
                    call.interruption.on_response_announced()
            elif isinstance(event, Usage | Notice) or (
                self.transcribes and isinstance(event, Transcribed)
            ):
                call.on_model_event(event)
        except Exception as error:
            call.on_crash(error)


class ModelLink:
    def __init__(self, call: Call, source: ModelSource) -> None:
        self._call, self._source = call, source
        self._session: _Session | None = None
        self.gate = ResponseGate(weakref.proxy(self), call.schedule.now)
        self._closing: set[asyncio.Task[None]] = set()
        self._handle: str | None = None
        self._waiting_cues: list[str] = []
        self._slow = call.schedule.timer(self._on_slow)
        self._renew_from = call.schedule.timer(self._on_renewal_due)
        self._renew_by = call.schedule.timer(self._replace)
        self._renewal_due = self._after_fault = self._was_owed = False
        self._last_detail = "no model could be opened"
        self.traits = ModelTraits()
        self.keeps_caller_waiting = False
        self.exhausted = False

    def open(self) -> None:
        call = self._call
        session = _Session(call, self.gate)
        history = call.transcript.history()
        history += [
            PastTurn("caller", prompts.tool_running(name)) for name in call.ledger.running_names
        ]
        spec = SessionSpec(
            instructions.render(call.settings, call.facts),
            call.ledger.specs,
            *call.line_formats,
            manual_turns=call.manual_turns is not None,
            history=history if call.has_had_model else (),
            resume_handle=self._handle,
            thread_id=call.facts.thread_id,
        )
        session.model = self._source.open(spec, session)
        if session.model is None:
            self._give_up()
            return
        self._session, self.traits = session, session.model.traits
        self.gate.model = session.model
        self._slow.start(_HOLD_AFTER_S)

    def hold_cue(self, cue: str) -> None:
        """Keep a prompt for the session that is about to open."""
        self._waiting_cues = [*self._waiting_cues, cue][-_MAX_WAITING_CUES:]

    def on_reply_audio(self, reply_id: str, audio: bytes) -> None:
        floor = self._call.floor
        try:
            floor.on_reply_audio(reply_id, audio)
        except MuteReply:
            self.fail(Failed(Fault.MUTE, "its reply had no sound"))
        except PlayoutFull:
            floor.interrupt()
            self.fail(Failed(Fault.BAD_RESPONSE, f"over {MAX_UNHEARD_S} s of unheard audio"))

    def on_model_event(self, event: ModelEvent) -> None:
        match event:
            case Ready():
                self._on_ready(event)
            case Failed():
                self.fail(event)
            case Resumable(handle):
                self._handle = handle
            case Expiring(in_s):
                self._on_expiring(in_s)
            case _:
                self._call.on_model_event(event)

    def on_reply(self) -> None:
        self._source.succeeded()

    def review(self, quiet: bool) -> None:
        if quiet and self._renewal_due:
            self._replace()

    def fail(self, failure: Failed) -> None:
        call = self._call
        if self._session is None:
            return
        call.emit(ModelFailed(self._source.name, failure.fault, failure.detail))
        self._last_detail = f"{failure.fault}: {failure.detail}"
        self._after_fault = self.keeps_caller_waiting = True
        self._replace(failure.fault)

    def close(self) -> None:
        self._close_session()
        self._source.release()

    async def wait_closed(self) -> None:
        await asyncio.gather(*self._closing)

    def _on_ready(self, ready: Ready) -> None:
        call, session = self._call, self._session
        assert session is not None and session.model is not None
        self._slow.stop()
        setup_ms = round((call.schedule.now() - session.opened_at) * 1000)
        recovered, was_owed = self._after_fault, self._was_owed
        self._after_fault = self._was_owed = False
        call.bill.use_model(self._source.name)
        call.emit(ModelReady(self._source.name, ready.input, ready.output, setup_ms, recovered))
        waiting, self._waiting_cues = self._waiting_cues, []
        call.attach_model(session.model, ready, waiting, was_owed=was_owed)
        # Only now, so that the holding sound goes on if an answer is due.
        self.keeps_caller_waiting = False
        call.review()

    def _on_slow(self) -> None:
        call = self._call
        self.keeps_caller_waiting = self._after_fault or not call.has_had_model or call.caller_waits
        if not self.keeps_caller_waiting:
            self._slow.start(_HOLD_AFTER_S)
        call.review()

    def _on_expiring(self, in_s: float) -> None:
        assert self._session is not None
        earliest_s = self._session.opened_at + _MIN_SESSION_S - self._call.schedule.now()
        self._renew_from.start(max(earliest_s, in_s - _RENEW_FROM_S))
        self._renew_by.start(max(earliest_s, in_s - _RENEW_BY_S))

    def _on_renewal_due(self) -> None:
        self._renewal_due = True
        self._call.review()

    def _replace(self, fault: Fault | None = None) -> None:
        call = self._call
        self._was_owed = self._was_owed or call.watch.owed or call.watch.interrupted
        self._close_session()
        pause_s = self._source.failed(fault) if fault else 0
        call.detach_model()
        if call.ended or call.closing.final:
            self.keeps_caller_waiting = False
        elif fault and not call.settings.recovery.reconnect:
            self._give_up()
        elif pause_s or self._handle:
            call.schedule.spawn(self._open_after(pause_s))
        else:
            self.open()
        call.review()

    async def _open_after(self, pause_s: float) -> None:
        await asyncio.sleep(pause_s)
        if self._handle and self._closing:  # a provider resumes only what has been closed
            await asyncio.wait(self._closing)
        self.open()
        self._call.review()

    def _give_up(self) -> None:
        self._source.release()
        self.exhausted, self.keeps_caller_waiting = True, False
        self._call.closing.apologise(self._last_detail)

    def _close_session(self) -> None:
        session, self._session = self._session, None
        self._renewal_due = False
        for timer in (self._slow, self._renew_from, self._renew_by):
            timer.stop()
        if session is None or session.model is None:
            return
        session.current = False
        self.gate.close()
        self.gate = ResponseGate(weakref.proxy(self), self._call.schedule.now)
        self._call.uplink.shut()
        model, session.model = session.model, None
        model.close()  # it reports its half-finished transcripts
        session.transcribes = self._call.ended  # else its ids would be taken for the next session's
        closed = self._call.schedule.loop.create_task(model.wait_closed())
        self._closing.add(closed)
        closed.add_done_callback(self._closing.discard)
