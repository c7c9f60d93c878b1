"""Decides what the caller hears: a reply, a clip or the holding sound."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from math import inf
from typing import TYPE_CHECKING

from bridge.audio.clips import Clip
from bridge.audio.formats import MULAW
from bridge.audio.tones import holding_sound
from bridge.call.events import Underrun
from bridge.call.playout import MAX_UNHEARD_S, Playout, PlayoutFull, Utterance
from bridge.legs.line import Line
from bridge.legs.words import asks

if TYPE_CHECKING:
    from bridge.call.call import Call

_UNSENT_TAIL_S = 0.1  # part of a frame stays unplayed until its reply ends
_STALLED_S = 1.0
_MAX_SILENT_START_MS = 2000
_MAX_SILENT_GAP_MS = 5000
_LAST_MOMENT_S = 1.0  # of a reply, in which even "yeah" is an answer
_AROUND_QUESTION_MS = (-2000, 700)  # where a question's end may lie; its place is an estimate
_QUOTED_CHARS = 300


class MuteReply(Exception):
    """A reply brings audio, but no sound."""


class Floor:
    def __init__(self, call: Call) -> None:
        self._call = call
        self.playout: Playout | None = None
        self.reply_format = MULAW
        self.shielded = False  # the caller is not heard, and cannot interrupt
        self.holding = False
        self.spoke_last = False  # the agent has spoken since the caller did
        self._protects_response = False
        self._always_shielded = False
        self._reply_id: str | None = None  # the reply that is arriving
        self._reply = Utterance("reply")  # that one, or the one before
        self._has_sounded = False
        self._reply_ms = self._silent_ms = 0.0  # all of it so far, and since its last sound
        self._reply_began_at = -inf
        self._stalled_id: str | None = None
        self._dropping = False
        self._cut_ids: deque[str] = deque(maxlen=64)
        self._for_line: list[Callable[[Playout], None]] = []  # until there is a line
        self._for_line_s = 0.0

    @property
    def busy(self) -> bool:
        """Whether there is speech that the caller has yet to hear."""
        if self.playout is None:
            return bool(self._for_line)
        return any(each.kind != "hold" for each in self.playout.utterances)

    @property
    def sounding(self) -> bool:
        """Whether it is busy, and not with a reply that has run dry."""
        return self.busy and self.playout is not None and self.playout.unheard_s > _UNSENT_TAIL_S

    @property
    def playing_reply(self) -> bool:
        playing = self.playout.utterances if self.playout else ()
        return any(each.kind == "reply" for each in playing)

    def invites_answer(self) -> bool:
        """Whether the agent is about to finish, or has just asked something."""
        playout = self.playout
        if playout is None or not playout.utterances:
            return False
        if playout.utterances[-1].finished and playout.unheard_s <= _LAST_MOMENT_S:
            return not self._call.watch.was_cut_short
        playing = playout.utterances[0]
        heard_ms, length_ms = playout.progress_ms(playing)
        text = playing.entry.text if playing.entry else ""
        start, end = (
            len(text) * (heard_ms + ms) // max(1, length_ms) for ms in _AROUND_QUESTION_MS
        )
        return asks(text[max(0, start) : end])

    def latest_words(self) -> str:
        """The end of the latest reply's text."""
        return self._reply.entry.text[-_QUOTED_CHARS:] if self._reply.entry else ""

    def has_begun_reply_since(self, at: float) -> bool:
        return self._reply_began_at > at

    def attach(self, line: Line) -> Playout:
        call = self._call
        self.playout = playout = Playout(
            call.schedule, line, self._on_heard, lambda ms: call.emit(Underrun(ms)), call.tap
        )
        steps, self._for_line, self._for_line_s = self._for_line, [], 0
        for step in steps:
            step(playout)
        self._update_shield()
        return playout

    def detach(self) -> None:
        self._cut()
        self.playout, self.holding = None, False

    def protect_response(self) -> None:
        """The caller cannot interrupt from now until the next response has been heard."""
        self._protects_response = True
        self._update_shield()

    def shield(self, always: bool) -> None:
        self._always_shielded = always
        self._update_shield()

    def play(self, clip: Clip, *, protected: bool, label: str) -> None:
        self.hold(False)
        self._reply_id = None
        entry = self._call.transcript.add("agent", self._call.elapsed_s)
        entry.text = f"[{label}]"
        utterance = Utterance("clip", protected=protected, entry=entry)
        self._on_line(lambda playout: playout.play(self._timed(utterance, playout), clip))
        self._update_shield()

    def hold(self, wanted: bool) -> None:
        """The holding sound fills the line whenever it is wanted and nothing else plays."""
        playout = self.playout
        if playout is None:
            return
        has_run_dry = self._call.schedule.now() > playout.played.until + _STALLED_S
        if wanted and has_run_dry and not playout.paused:
            self._set_stalled_reply_aside()
        if wanted and not playout.utterances:
            self.holding = True
            playout.play(Utterance("hold"), self._call.settings.hold_sound or holding_sound())
        elif self.holding and not wanted:
            self.holding = False
            if playout.utterances and playout.utterances[0].kind == "hold":
                playout.cut()

    def fill_silence(self) -> None:
        """Hold from now until an answer comes, even in the middle of a reply that has stalled."""
        self._set_stalled_reply_aside()
        self.holding = True
        self.hold(True)

    def _set_stalled_reply_aside(self) -> None:
        if self.playout and self._reply_id is not None and not self.sounding:
            self._stalled_id = self._reply_id
            self.end_reply()

    def on_response_started(self) -> None:
        self._dropping, self._stalled_id = False, None
        self.end_reply()

    def on_response_ended(self) -> None:
        self._protects_response = False
        self.end_reply()
        self._update_shield()

    def on_session_lost(self) -> None:
        self.on_response_ended()
        self._dropping = False
        self._cut_ids.clear()
        for utterance in self.playout.utterances if self.playout else ():
            utterance.reply_id = ""  # the next session may use that id for something else

    def on_reply_audio(self, reply_id: str, audio: bytes) -> None:
        """Raises `PlayoutFull` or `MuteReply`."""
        if reply_id != self._reply_id and not self._begin_reply(reply_id):
            return
        audio_format = self.reply_format
        self._listen_to(audio)
        if reply_id != self._reply_id:  # the caller has cut it at its first sound
            return
        if self.playout is not None:
            self.playout.extend(audio, audio_format)
            return
        self._for_line_s += audio_format.duration_ms(len(audio)) / 1000
        if self._for_line_s >= MAX_UNHEARD_S:
            raise PlayoutFull
        self._for_line.append(lambda playout: playout.extend(audio, audio_format))

    def end_reply(self, reply_id: str | None = None) -> None:
        if self._reply_id is not None and reply_id in (None, self._reply_id):
            self._reply_id = None
            if not self._has_sounded:
                self._reply.sound_ms = 0
            self._on_line(Playout.finish)

    def interrupt(self, *, stops_model: bool = True) -> int | None:
        """Silence the agent for good. Returns how much was heard of what was cut, if any was."""
        self._dropping = True
        if stops_model and (model := self._call.model):
            model.stop_response()
        return self._cut() if self.busy else None

    def _begin_reply(self, reply_id: str) -> bool:
        call = self._call
        if reply_id in self._cut_ids:
            return False
        entry = call.transcript.entry("agent", reply_id, call.elapsed_s)
        protected = self._protects_response or call.settings.barge_in.mode == "off"
        utterance = Utterance("reply", reply_id, protected, entry)
        if reply_id == self._stalled_id:
            utterance.earlier_ms = entry.heard_ms
        if self._dropping:
            self._forget_unheard(utterance)
            return False
        self.hold(False)
        self.end_reply()
        self._reply_id, self._reply, self._reply_began_at = reply_id, utterance, call.schedule.now()
        self._reply_ms, self._silent_ms = utterance.earlier_ms, 0
        self._has_sounded = reply_id == self._stalled_id and utterance.earlier_ms > 0
        self._on_line(lambda playout: playout.begin(self._timed(utterance, playout)))
        self._update_shield()
        call.on_reply_begun()
        return reply_id == self._reply_id

    def _listen_to(self, audio: bytes) -> None:
        """Only sound shows that the model is speaking."""
        duration_ms = self.reply_format.duration_ms(len(audio))
        self._reply_ms += duration_ms
        if self.reply_format.has_sound(audio):
            self._silent_ms = 0
            self._call.watch.deadline.extend()
            if not self._has_sounded:
                self._has_sounded = self.spoke_last = True
                self._call.on_reply_sounded()
            return
        self._silent_ms += duration_ms
        if self._silent_ms > (_MAX_SILENT_GAP_MS if self._has_sounded else _MAX_SILENT_START_MS):
            self._reply.sound_ms = round(self._reply_ms - self._silent_ms)
            raise MuteReply

    def _on_line(self, step: Callable[[Playout], None]) -> None:
        if self.playout is not None:
            step(self.playout)
        else:
            self._for_line.append(step)

    def _timed(self, utterance: Utterance, playout: Playout) -> Utterance:
        if utterance.entry and utterance.entry.status == "open":
            utterance.entry.starts_s = self._call.elapsed_s + playout.unheard_s
        return utterance

    def _cut(self) -> int:
        self._reply_id, self._for_line, self._for_line_s = None, [], 0
        dropped = self.playout.cut() if self.playout else []
        for utterance in dropped:
            self._forget_unheard(utterance)
        self._update_shield()
        return next((each.heard_ms for each in dropped if each.heard_ms < each.length_ms), 0)

    def _forget_unheard(self, utterance: Utterance) -> None:
        whole = utterance.finished and utterance.heard_ms >= utterance.length_ms
        self._settle(utterance, whole=whole)
        if utterance.reply_id and not whole:
            self._cut_ids.append(utterance.reply_id)
            if model := self._call.model:
                model.truncate(utterance.reply_id, utterance.heard_ms)

    def _on_heard(self, utterance: Utterance) -> None:
        self._settle(utterance, whole=True)
        self._update_shield()
        self._call.review()

    def _settle(self, utterance: Utterance, *, whole: bool) -> None:
        if entry := utterance.entry:
            entry.starts_s = min(entry.starts_s, self._call.elapsed_s)  # it may never have begun
            heard_ms = utterance.heard_ms
            if utterance.sound_ms is not None:
                heard_ms, whole = min(heard_ms, utterance.sound_ms), False
            self._call.transcript.settle(entry, heard_ms, utterance.length_ms, whole=whole)

    def _update_shield(self) -> None:
        playing = self.playout.utterances if self.playout else ()
        protected = any(each.protected for each in playing)
        self.shielded = protected or self._protects_response or self._always_shielded
        if hearing := self._call.hearing:
            hearing.review()
