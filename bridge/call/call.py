"""One call: its parts, the way in for all that happens to it, and its end."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import cast, get_args

import structlog

from bridge.audio.clips import Clip
from bridge.audio.formats import AudioFormat
from bridge.call import events
from bridge.call.actions import Say, StartTransfer
from bridge.call.bookkeeper import Bookkeeper
from bridge.call.dispatch import Dispatcher, on
from bridge.call.events import AudioTap, CallEvent
from bridge.call.inputs import Input, KeyPressed, ReplyAudio, WhoAnswered, WrapUpWanted
from bridge.call.media.agent_audio import AgentAudio
from bridge.call.past import Checkpoint, Past
from bridge.call.performer import Performer
from bridge.call.role import Role
from bridge.call.rules.in_force import rules_for
from bridge.call.rules.response_gate import ResponseGate
from bridge.call.rules.rule import Rule
from bridge.call.settings import Conversation
from bridge.call.state import Callee, Ending, State
from bridge.call.tools.runner import Secure, ToolRunner
from bridge.call.transcript import Transcript
from bridge.legs import prompts
from bridge.legs.call import CallControl
from bridge.legs.facts import AnsweredBy, CallFacts, EndReason
from bridge.legs.line import ControlError, Line, LineQuality, Transfer, TransferOutcome
from bridge.legs.model import ModelEvent, ModelSource, Notice, Transcribed, Usage
from bridge.legs.schedule import Schedule, timeout
from bridge.legs.ticket import Ticket
from bridge.legs.tools import Toolbox
from bridge.prices import Bill

_KEYS = frozenset("0123456789*#ABCD")
_CLEAN_UP_DEADLINE_S = 10

Observer = Callable[["Call", CallEvent], None]


class Call:
    """Joins a line to a model from `start` until `end`, and outlives the sockets of both.

    Carriers see it as `legs.call.Call`, which explains their methods, and a session sees it as its
    `ModelListener`. Each plain method returns at once, with the state settled. Observers get
    `CallStarted` first and `CallClosed` last.
    """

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
        find_role: Callable[[str], Role | None] = lambda agent: None,
        ticket: Ticket | None = None,
        past: Past | None = None,
    ) -> None:
        """`find_role` gives the agent that a hand-over names, or None if it has no room."""
        self.facts, self.control, self.bill, self.find_role = facts, control, bill, find_role
        self.ticket, self.past = ticket or Ticket(0, facts.id), past
        self.epoch = past.epoch if past else 0
        self.log = structlog.get_logger().bind(call=facts.id)
        self.line: Line | None = None
        self.end_reason: EndReason | None = None
        self.line_quality: LineQuality | None = None
        self._observers = observers
        self._stream: Line | None = None  # the line, or the socket that is about to become it
        self._closed = asyncio.Event()

        self._dispatcher = dispatcher = Dispatcher()
        self.post = post = dispatcher.post
        self.schedule = schedule = Schedule(loop, self.on_crash)
        self.began_at = schedule.now() - (past.elapsed_s if past else 0)
        self.transcript = Transcript(
            lambda entry: dispatcher.deliver(events.Said(entry)), self.began_at
        )
        self._agent = agent = AgentAudio(schedule, self.transcript, post)
        role = Role(facts.agent, settings, models, toolbox)
        self.state = state = State(facts, role, bill, schedule.now, agent, self.transcript)
        self._books = Bookkeeper(state)
        self.skipped = self._books.skipped
        self._tools = ToolRunner(state, role, self.ticket, Schedule(loop, self.on_crash), post)
        self._performer = Performer(self, control, models, self._tools, expected_format)
        self._rules: dict[type[Rule], Rule] = {}
        self._agent_schedule = Schedule(loop, self.on_crash)
        if past:
            self._restore(past)
        self._install_rules()

    def _restore(self, past: Past) -> None:
        checkpoint, notes = past.checkpoint, list(past.checkpoint.notes or ())
        for effect in checkpoint.side_effects:
            if effect.is_in_doubt or (effect.successes and past.lines is None):
                tell = prompts.tool_in_doubt if effect.is_in_doubt else prompts.tool_done
                if all(text != tell(effect.tool) for _, text in checkpoint.notes or ()):
                    notes.append((past.elapsed_s, tell(effect.tool)))
        self.transcript.restore(past.epoch, past.lines or (), notes)
        self.state.restore(checkpoint, has_talk_begun=past.lines != [] or bool(notes))
        self._tools.repeats.restore(checkpoint.side_effects)
        self._books.usage = past.usage
        self.bill.carry_over(past.cost_usd, past.unpriced)

    def checkpoint(self, *, with_content: bool) -> Checkpoint:
        state, transfer = self.state, self.transfer
        return Checkpoint(
            replace(self.facts),
            list(self.transcript.notes) if with_content else None,
            self._tools.repeats.checkpoint(with_content=with_content),
            state.hand_overs,
            state.time_limit_s,
            state.had_line,
            transfer if with_content or not transfer else replace(transfer, summary=""),
            state.goodbye,
            list(state.messages),
            self.ticket.stream,
        )

    def secure_with(self, secure: Secure) -> None:
        """From now on each side effect is stored before it begins, so that none is done twice."""
        self._tools.secure = secure

    @on(Role)
    def _install_rules(self) -> None:
        """Each agent has rules of its own, whose timers stop when it hands the call over."""
        if self.ended:
            return
        self._agent_schedule.close()
        self._agent_schedule = Schedule(self.schedule.loop, self.on_crash)
        earlier, self._rules = self._rules, {}
        for kind in rules_for(self.state):
            if kind.outlasts_hand_over:
                self._rules[kind] = earlier.get(kind) or kind(self.state, self.schedule, self.post)
            else:
                self._rules[kind] = kind(self.state, self._agent_schedule, self.post)
        self._gate = cast(ResponseGate, self._rules[ResponseGate])
        parts = [self._books, self.state, *self._rules.values(), self._tools, self._performer, self]
        self._dispatcher.connect(parts, self.on_crash)

    @property
    def settings(self) -> Conversation:
        return self.state.settings

    @property
    def tap(self) -> AudioTap | None:
        """The recording. An observer may set it on `CallStarted`."""
        return self.state.recording

    @tap.setter
    def tap(self, tap: AudioTap) -> None:
        self.state.recording = tap
        self.state.taps.append(tap)

    @property
    def elapsed_s(self) -> float:
        return self.state.elapsed_s

    @property
    def usage(self) -> Usage:
        return self._books.usage

    @property
    def is_answered(self) -> bool:
        return self.state.is_answered

    @property
    def is_transferring(self) -> bool:
        return self.state.ending is Ending.TRANSFERRING

    @property
    def transfer(self) -> Transfer | None:
        return self.state.transfer if self.is_transferring else None

    @property
    def is_line_broken(self) -> bool:
        return self.state.is_line_broken

    @property
    def last_resort(self) -> str | None:
        name = self.settings.recovery.transfer_to
        to = name and not self.state.why_unreachable(name) and self.settings.transfers[name].to
        return to.removeprefix("tel:") if to else None

    @property
    def ended(self) -> bool:
        return self.end_reason is not None

    @property
    def awaits_line(self) -> bool:
        return self.is_answered and self._stream is None and not self.ended

    # Beginning and end.

    def start(self) -> None:
        self.post(events.CallStarted())
        if self.past:  # its carrier's request says whether the caller is still there
            self.post(events.TakenBack(has_history=self.past.lines is not None))
        elif not self.facts.outbound:
            self.answered()

    def answered(self) -> None:
        if not self.is_answered:
            self.post(Input.ANSWERED)

    @property
    def leaves_voicemail(self) -> bool:
        return self.settings.on_machine == "message"

    def on_answered_by(self, who: AnsweredBy) -> None:
        self.post(WhoAnswered(who))

    def end_politely(self, reason: EndReason) -> None:
        """Have the agent say that the call must end, then end it."""
        self.post(WrapUpWanted(reason))

    def end(self, reason: EndReason, detail: str = "") -> None:
        """The one way out. Later calls do nothing."""
        if self.ended:
            return
        if reason is EndReason.CALLER_HUNG_UP and self.state.callee is Callee.MACHINE:
            reason, detail = EndReason.MACHINE, "it hung up before the message was over"
        self.end_reason, self._books.has_call_ended = reason, True
        self._dispatcher.connect([self._books, self], self.on_crash)
        self.schedule.close()
        self._agent_schedule.close()
        line, self._stream, self.line = self._stream, None, None
        self._clean_up_task = self.schedule.loop.create_task(self._clean_up(reason, line))
        try:
            self._agent.detach()
            self.post(*self._tools.withdraw_all())
        finally:
            self._performer.close()
            if line:
                line.close()
            self.post(events.CallEnded(reason, detail, round(self.elapsed_s, 2)))

    async def wait_closed(self) -> None:
        await self._closed.wait()

    async def _clean_up(self, reason: EndReason, line: Line | None) -> None:
        work = [self._performer.wait_closed(), self.schedule.wait_closed(_CLEAN_UP_DEADLINE_S)]
        work += [line.wait_closed()] if line else []
        work += [self.control.hang_up(self)] if reason.leaves_phone_leg_up else []
        await asyncio.gather(*map(self._finish, work))
        await self._tools.wait_closed()
        del self._tools.secure
        self.post(events.CallClosed())
        self._dispatcher.connect((), None)  # the last circle of references
        self._closed.set()

    async def _finish(self, work: Awaitable[None]) -> None:
        try:
            async with timeout(_CLEAN_UP_DEADLINE_S):
                await work
        except (ControlError, TimeoutError) as error:
            self.log.warning("clean-up failed", detail=str(error) or "it took too long")
        except Exception:
            self.log.exception("clean-up crashed")

    def on_crash(self, error: BaseException) -> None:
        self.log.error("call crashed", exc_info=error)
        self.end(EndReason.INTERNAL_ERROR, type(error).__name__)

    # From the carrier.

    def claim_line(self, line: Line) -> None:
        self._stream = line

    def attach_line(self, line: Line) -> Callable[[bytes], None]:
        if self.ended:
            line.close()
            return self.on_caller_audio
        self.line = self._stream = line
        caller = self._performer.attach(line)
        self.post(caller, events.LineAttached(line.traits.inbound, line.traits.outbound))
        return caller.on_audio

    def on_caller_audio(self, audio: bytes) -> None:
        if self.line and self.state.caller:
            self.state.caller.on_audio(audio)

    def on_mark(self, name: str) -> None:
        if self._agent.playout:
            self._agent.playout.on_mark(name)

    def on_digit(self, key: str) -> None:
        if key not in _KEYS:
            self.note_skipped("line", "malformed")
        elif self.line and not (self.state.is_caller_leaving or self.state.is_taken_over):
            is_talk_key = self.state.has_talk_key and key == self.settings.turns.key
            self.post(Input.TALK_KEY_PRESSED if is_talk_key else KeyPressed(key))

    def on_line_held(self, held: bool) -> None:
        self.post(Input.LINE_HELD if held else Input.LINE_RETRIEVED)

    def on_line_closed(self, reason: EndReason, detail: str = "") -> None:
        if self.is_transferring:  # the carrier has taken the caller, and may bring them back
            self.drop_line()
        else:
            self.end(reason, detail)

    def on_line_broken(self, reason: EndReason, detail: str = "") -> None:
        if self.facts.asks_again and not self.is_transferring:
            if self._stream is None:  # it never opened; else dropping it does this
                self.ticket.stream += 1
            self.drop_line(events.StreamLost(reason, detail))
        else:
            self.on_line_closed(reason, detail)

    def on_carrier_back(self) -> None:
        self.post(Input.CALLER_BACK)

    def drop_line(self, *news: CallEvent) -> None:
        stream, line, self._stream, self.line = self._stream, self.line, None, None
        if stream:
            self.ticket.stream += 1
        self.post(*([Input.LINE_LOST] if line else []), *news)
        if stream:
            stream.close()

    def on_transfer_begun_late(
        self, transfer: Transfer, outcome: Awaitable[TransferOutcome]
    ) -> None:
        self.post(StartTransfer(transfer, outcome))

    async def recite(self, text: str) -> Clip | None:
        return await self._performer.recite(text, self.post)

    def clip(self, name: str) -> Clip:
        return self.settings.clip(name)

    def on_line_quality(self, quality: LineQuality) -> None:
        self.line_quality = quality

    def on_digits_failed(self, detail: str) -> None:
        self.post(Notice("send_digits_error", detail), Say(prompts.DIGITS_FAILED, is_news=True))

    def on_underrun(self, gap_ms: int) -> None:
        self.post(events.Underrun(gap_ms))

    def notice(self, kind: str, detail: str) -> None:
        self.post(Notice(kind, detail))

    def note_skipped(self, leg: str, why: str) -> None:
        self.skipped[leg, why] += 1

    # From an operator, who may also post `OperatorMessage`, `TakenOver` and `HandedBack`.

    def add_listener(self, tap: AudioTap) -> None:
        self.state.taps.append(tap)
        self.post(events.ListenedIn())

    def remove_listener(self, tap: AudioTap) -> None:
        self.state.taps.remove(tap)
        self.post()

    def on_operator_audio(self, audio: bytes) -> None:
        """In µ-law."""
        if self.line and self.state.is_taken_over:
            self._performer.play_operator(self.line, audio)

    # From the session. A reply under way takes a short cut, since no rule is waiting for it.

    def on_reply_audio(self, reply_id: str, audio: bytes) -> None:
        if self._is_live(reply_id):
            self._agent.extend_reply(audio)
        else:
            self.post(*self._gate.admit(ReplyAudio(reply_id, audio)))

    def on_model_event(self, event: ModelEvent) -> None:
        if self.ended:
            self.post(event)
        elif (
            isinstance(event, Transcribed) and event.speaker == "agent" and self._is_live(event.id)
        ):
            self._dispatcher.deliver(event)
        else:
            self.post(*self._gate.admit(event))

    def _is_live(self, reply_id: str) -> bool:
        return reply_id == self._agent.reply_id and self._gate.is_open

    @on(*get_args(CallEvent))
    def _tell_observers(self, event: CallEvent) -> None:
        for observer in self._observers:
            try:
                observer(self, event)
            except Exception:
                self.log.exception("observer crashed")
