"""One call: joins a line to a model, and passes what happens to the rule that it concerns."""

from __future__ import annotations

import asyncio
import secrets
import weakref
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from math import inf

import structlog

from bridge.audio.formats import AudioFormat
from bridge.audio.speech import Heard
from bridge.call import events
from bridge.call.closing import Closing
from bridge.call.events import AudioTap, CallEvent
from bridge.call.floor import Floor
from bridge.call.hearing import HANGOVER_S, Hearing
from bridge.call.interruption import Interruption
from bridge.call.keypad import KEYS, Keypad
from bridge.call.ledger import ToolLedger
from bridge.call.link import ModelLink
from bridge.call.opening import Opening
from bridge.call.settings import Conversation
from bridge.call.silence import SilenceTimer
from bridge.call.transcript import Transcript
from bridge.call.turns import ManualTurns
from bridge.call.uplink import Uplink
from bridge.call.watch import ReplyWatch
from bridge.legs import model as said
from bridge.legs import prompts
from bridge.legs.call import CallControl
from bridge.legs.facts import CallFacts, EndReason
from bridge.legs.line import ControlError, Line, Transfer, TransferOutcome
from bridge.legs.model import Model, ModelEvent, ModelSource, Usage
from bridge.legs.schedule import Schedule
from bridge.legs.tools import Toolbox
from bridge.legs.words import has_words
from bridge.prices import Bill

STREAM_DEADLINE_S = 15
_GOODBYE_BEFORE_LIMIT_S = 10
_CLEAN_UP_DEADLINE_S = 10
_PAUSE_IN_SPEECH_S = 3

Observer = Callable[["Call", CallEvent], None]


class Call:
    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        facts: CallFacts,
        settings: Conversation,
        control: CallControl,
        models: ModelSource,
        toolbox: Toolbox | None,
        observers: Sequence[Observer],
        expected_format: AudioFormat,
        bill: Bill,
    ) -> None:
        self.bill = bill
        self.facts, self.settings, self.control = facts, settings, control
        self.callback_token = secrets.token_urlsafe(16)
        self.log = structlog.get_logger().bind(call=facts.id)
        self.line: Line | None = None
        self.model: Model | None = None  # set while a session is ready
        self.line_formats = (expected_format, expected_format)
        self.tap: AudioTap | None = None  # an observer may set it on `CallStarted`
        self.usage = Usage()
        self.skipped: Counter[tuple[str, str]] = Counter()  # messages, by leg and reason
        self.end_reason: EndReason | None = None
        self.has_had_model = False
        self._observers = observers
        self.is_answered = self._held = False
        self._stream: Line | None = None  # the line, or the socket that is about to become it
        self._closed = asyncio.Event()

        # The parts refer back weakly, so that an ended call is freed without a garbage collection.
        call = weakref.proxy(self)
        self.schedule = Schedule(loop, self.on_crash)
        self.began_at = self.schedule.now()
        self.transcript = Transcript(lambda entry: call.emit(events.Said(entry)))
        self.uplink = Uplink(self.schedule)
        self.floor = Floor(call)
        self.hearing: Hearing | None = None
        self.interruption = Interruption(call)
        self.manual_turns = None if settings.turns.ended_by == "model" else ManualTurns(call)
        self.watch = ReplyWatch(call)
        self.ledger = ToolLedger(call, toolbox)
        private = any(spec.private_entry for spec in self.ledger.specs)
        self.keypad = Keypad(call, takes_private_entries=private)
        self.link = ModelLink(call, models)
        self.opening = Opening(call)
        self.closing = Closing(call)
        self.silence = SilenceTimer(call)
        self._line_deadline = self.schedule.timer(lambda: self.end(EndReason.NO_STREAM))

    @property
    def elapsed_s(self) -> float:
        return self.schedule.now() - self.began_at

    @property
    def ended(self) -> bool:
        return self.end_reason is not None

    @property
    def caller_speaking(self) -> bool:
        return self.hearing is not None and self.hearing.heard is not Heard.NOTHING

    @property
    def caller_may_be_talking(self) -> bool:
        """Unlike `caller_speaking`, it spans their pauses, and is false for a noise that lasts."""
        if self.settings.turns.ended_by == "key":
            return self.caller_has_turn
        pause_s = _PAUSE_IN_SPEECH_S + self.link.traits.turn_patience_s
        spoke_lately = self.hearing is not None and self.hearing.since_words_s < pause_s
        return spoke_lately or self.interruption.caller_may_be_talking

    @property
    def caller_has_turn(self) -> bool:
        """Whether they are saying something that is meant for the model."""
        if self.manual_turns and self.manual_turns.open:
            return True
        return self.caller_speaking and self.settings.turns.ended_by != "key"

    @property
    def caller_waits(self) -> bool:
        return self.watch.unanswered_speech and not self.caller_speaking

    @property
    def awaits_line(self) -> bool:
        """Whether a stream may open now."""
        return self.is_answered and self._stream is None and not self.ended

    # Beginning and end.

    def start(self) -> None:
        self.emit(events.CallStarted())
        if not self.facts.outbound:
            self.answered()

    def answered(self) -> None:
        """The phone leg is up: open the model while the carrier opens its stream."""
        self.hang_up_on_machine()
        if self.is_answered or self.ended:
            return
        self.is_answered = True
        limit_s = self.settings.max_call_s
        self.schedule.timer(lambda: self.end(EndReason.TIME_LIMIT)).start(limit_s)
        last_words = self.schedule.timer(lambda: self.end_politely(EndReason.TIME_LIMIT))
        last_words.start(max(limit_s - _GOODBYE_BEFORE_LIMIT_S, limit_s * 0.8))
        self.await_line()
        self.opening.on_answered()
        self.link.open()

    def hang_up_on_machine(self) -> None:
        """A carrier's verdict may come before the answer, with it or after it."""
        if self.facts.answered_by in ("machine", "fax") and self.settings.on_machine == "hang_up":
            self.end(EndReason.MACHINE, self.facts.answered_by)

    def end_politely(self, reason: EndReason) -> None:
        """Have the agent say that the call must end, then end it."""
        if not self.is_answered:
            self.end(reason)
        elif not self.ended and not self.closing.certain:
            self.floor.interrupt()
            self.closing.hang_up(reason, prompts.GOODBYE_FORCED, cancellable=False)

    def end(self, reason: EndReason, detail: str = "") -> None:
        """The one way out. Later calls do nothing."""
        if self.ended:
            return
        self.end_reason = reason
        line, self._stream, self.line = self._stream, None, None
        self.model = self.hearing = None
        self.schedule.close()
        self._clean_up_task = self.schedule.loop.create_task(self._clean_up(reason, line))
        try:
            self.floor.detach()
            self.ledger.on_call_ended()
        finally:
            self.link.close()
            if line:
                line.close()
            self.emit(events.CallEnded(reason, detail, round(self.elapsed_s, 2)))

    async def wait_closed(self) -> None:
        await self._closed.wait()

    async def _clean_up(self, reason: EndReason, line: Line | None) -> None:
        work = [self.link.wait_closed(), self.schedule.wait_closed(_CLEAN_UP_DEADLINE_S)]
        work += [line.wait_closed()] if line else []
        work += [self.control.hang_up(self)] if reason.leaves_phone_leg_up else []
        limited = (asyncio.wait_for(each, _CLEAN_UP_DEADLINE_S) for each in work)
        for error in await asyncio.gather(*limited, return_exceptions=True):
            if isinstance(error, ControlError | TimeoutError):
                self.log.warning("clean-up failed", detail=str(error) or "it took too long")
            elif error:
                self.log.error("clean-up crashed", exc_info=error)
        await self.ledger.wait_closed()
        self.emit(events.CallClosed())
        self._closed.set()

    def on_crash(self, error: BaseException) -> None:
        self.log.error("call crashed", exc_info=error)
        self.end(EndReason.INTERNAL_ERROR, type(error).__name__)

    # From the line.

    def await_line(self) -> None:
        if self.line is None:
            self._line_deadline.start(STREAM_DEADLINE_S)

    def claim_line(self, line: Line) -> None:
        """A socket is open but has not started. It is closed with the call."""
        self._stream = line

    def attach_line(self, line: Line) -> Callable[[bytes], None]:
        self._line_deadline.stop()
        traits = line.traits
        self.line = self._stream = line
        self.line_formats = (traits.inbound, traits.outbound)
        self.emit(events.LineAttached(*self.line_formats))
        self.uplink.set_line_format(traits.inbound)
        if self.model:
            self.model.match_line(*self.line_formats)
        self.hearing = hearing = Hearing(self, traits.inbound, self.floor.attach(line).played)
        self.opening.on_line()
        self.review()
        return hearing.on_audio

    @property
    def is_transferring(self) -> bool:
        return self.closing.transferring

    def on_transfer_begun_late(
        self, transfer: Transfer, outcome: Awaitable[TransferOutcome]
    ) -> None:
        self.closing.start_transfer(transfer, outcome)

    def on_digits_failed(self, detail: str) -> None:
        self.notice("send_digits_error", detail)
        self.prompt(prompts.DIGITS_FAILED)

    def notice(self, kind: str, detail: str) -> None:
        self.emit(said.Notice(kind, detail))

    def on_underrun(self, gap_ms: int) -> None:
        self.emit(events.Underrun(gap_ms))

    def on_caller_audio(self, audio: bytes) -> None:
        """Whole samples, in the line's inbound format."""
        if self.hearing:
            self.hearing.on_audio(audio)

    def on_mark(self, name: str) -> None:
        if self.floor.playout:
            self.floor.playout.on_mark(name)

    def on_digit(self, key: str) -> None:
        if key not in KEYS:
            self.note_skipped("line", "malformed")
        elif self.line and not self.closing.final and not self.closing.transferring:
            self.silence.on_caller_active()
            if not (self.manual_turns and self.manual_turns.on_key(key)):
                self.keypad.on_key(key)
            self.review()

    def on_line_held(self, held: bool) -> None:
        """A caller who has put the agent on hold has not fallen silent, and hears nothing."""
        self._held = held
        if self.floor.playout:
            self.floor.playout.on_line_held(held)
        self.review()

    def on_line_closed(self, reason: EndReason, detail: str = "") -> None:
        if self.closing.transferring:  # the carrier has taken the caller, and may bring them back
            self.drop_line()
        else:
            self.end(reason, detail)

    def drop_line(self) -> None:
        line, self._stream, self.line, self.hearing = self._stream, None, None, None
        self.floor.detach()
        self.interruption.on_line_lost()
        if line:
            line.close()

    def note_skipped(self, leg: str, why: str) -> None:
        self.skipped[leg, why] += 1

    def on_caller_sound(self, before: Heard, heard: Heard) -> None:
        """Our own detector has changed its mind."""
        self.watch.on_caller_sound(before, heard)
        self.interruption.on_caller_sound(heard)
        if before and heard:
            return  # a voice has proved to be words
        speaking = bool(heard)
        self.transcript.on_caller_speech(speaking, self.elapsed_s - (0 if speaking else HANGOVER_S))
        if self.manual_turns:
            self.manual_turns.on_caller_speech(speaking)
        self.review()

    # From the model.

    def attach_model(
        self, model: Model, ready: said.Ready, waiting_cues: Sequence[str], *, was_owed: bool
    ) -> None:
        self.model, self.has_had_model = model, True
        self.on_model_event(said.FormatsChanged(ready.input, ready.output))
        model.match_line(*self.line_formats)
        resend = self.watch.unanswered_speech
        if self.manual_turns:
            self.manual_turns.on_model_ready(resend=resend)
        else:
            self.uplink.open(model)
            if self.caller_waits:
                self.watch.await_reaction()
        greeted = self.opening.greet()
        if waiting_cues:
            self.prompt("\n".join(waiting_cues))
        elif was_owed and not (greeted or resend or self.ledger.busy):
            self.prompt(prompts.RECONNECTED)

    def detach_model(self) -> None:
        had_model, self.model = self.model is not None, None
        if had_model:
            resend = self.watch.unanswered_speech
            self.transcript.on_session_lost(
                self.uplink.kept_since - self.began_at if resend else inf
            )
            if not resend:
                self.uplink.forget(keep_ms=300)
        self.floor.on_session_lost()
        self.watch.on_session_lost()
        self.ledger.on_session_lost()
        self.interruption.on_session_lost()

    def on_model_event(self, event: ModelEvent) -> None:
        match event:
            case said.Transcribed("agent", reply_id, text):
                self.transcript.set_text(
                    self.transcript.entry("agent", reply_id, self.elapsed_s), text
                )
                return
            case said.Transcribed():
                self._on_caller_transcribed(event)
            case said.SpeechStarted(turn_id):
                if turn_id:
                    self.transcript.entry("caller", turn_id, self.elapsed_s)
                self.watch.on_turn_started(turn_id)
                self.interruption.on_model_heard_speech(turn_id)
            case said.SpeechStopped():
                self.watch.on_turn_ended()
                self.interruption.on_turn_ended()
            case said.ResponseStarted():
                self.floor.on_response_started()
                self.watch.on_response_started()
                self.closing.on_response_started()
            case said.ReplyEnded(reply_id):
                self.floor.end_reply(reply_id)
            case said.ResponseEnded():
                self.closing.on_response_ended()
                self.floor.on_response_ended()
                self.watch.on_response_ended(event)
            case said.ToolCalled():
                self.watch.on_output(spoken=False)
                self.ledger.on_called(event)
            case said.ToolsCancelled(call_ids):
                self.ledger.on_cancelled(call_ids)
            case said.FormatsChanged(input_format, output_format):
                self.uplink.set_model_format(input_format)
                self.floor.reply_format = output_format
            case said.Usage():
                self.usage += event
                self.bill.add(event)
                self.emit(event)
                if self.bill.is_over_limit:
                    self.schedule.timer(lambda: self.end_politely(EndReason.COST_LIMIT)).start(0)
            case said.Notice():
                self.emit(event)
            case said.Working():
                self.watch.deadline.on_working()
            case said.Skipped(why):
                self.note_skipped("model", why)
        self.review()

    def _on_caller_transcribed(self, event: said.Transcribed) -> None:
        entry = self.transcript.entry("caller", event.id, self.elapsed_s)
        is_caller = self.ended or self.interruption.on_transcribed(event, entry.text)
        self.transcript.set_text(entry, event.text if is_caller else "")
        if is_caller and has_words(event.text):
            self.watch.on_caller_transcribed()
            self.silence.on_caller_active()
        elif event.is_whole and not self.ended:
            self.watch.on_wordless_turn(event.id)
            self.silence.on_wordless_turn()

    def on_reply_begun(self) -> None:
        if self.hearing and self.hearing.heard:
            self.interruption.on_caller_sound(self.hearing.heard)

    def on_reply_sounded(self) -> None:
        self.link.on_reply()
        self.opening.on_reply()
        self.silence.on_reply()
        self.watch.on_output(spoken=True)
        if self.hearing:
            self.hearing.review()

    # For the rules.

    def prompt(self, cue: str, *, remember: bool = False) -> None:
        """Tell the model something and have it respond. A later session gets what is remembered."""
        if self.model is None:
            self.link.hold_cue(cue)
        elif self.link.traits.takes_text:
            if remember:
                self.transcript.note(cue, self.elapsed_s)
            self.model.prompt(cue)
            self.watch.expect()

    async def transfer_leg(self, transfer: Transfer) -> TransferOutcome:
        return await self.control.transfer(self, transfer)

    def review(self) -> None:
        """Something has changed: let each rule that waits for a state look again."""
        self.closing.review()
        if self.ended:
            return
        watch, link = self.watch, self.link
        still_waiting = self.floor.holding and watch.expecting and not self.caller_speaking
        waiting = self.ledger.keeps_caller_waiting() or link.keeps_caller_waiting or still_waiting
        self.floor.hold(self.closing.keeps_caller_waiting if self.is_transferring else waiting)
        if self.hearing:
            self.hearing.review()
        is_occupied = self.ledger.busy or self.keypad.busy or self.closing.under_way
        is_free = bool(self.line and self.model) and not is_occupied
        if self._held or not is_free:
            self.silence.restart()
        else:
            is_answering = watch.responding or (watch.asked and not watch.turn_open)
            self.silence.review(is_idle=not (is_answering or self.floor.busy))
        link.review(is_free and not (self.caller_has_turn or watch.expecting or self.floor.busy))

    def emit(self, event: CallEvent) -> None:
        for observer in self._observers:
            try:
                observer(self, event)
            except Exception:
                self.log.exception("observer crashed")
