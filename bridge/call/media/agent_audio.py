"""What the caller hears: a reply, a clip or the holding sound."""

from collections import deque
from collections.abc import Callable
from math import inf

from bridge.audio.clips import Clip
from bridge.audio.formats import MULAW
from bridge.call.actions import Interrupt, Truncate
from bridge.call.events import AudioTap, Underrun
from bridge.call.inputs import Input
from bridge.call.media.playout import MAX_UNHEARD_S, Playout, PlayoutFull, Utterance
from bridge.call.transcript import Transcript
from bridge.legs.line import Line
from bridge.legs.model import Failed, Fault
from bridge.legs.schedule import Schedule
from bridge.legs.words import asks

_UNSENT_TAIL_S = 0.1  # part of a frame stays unplayed until its reply ends
_STALLED_S = 1.0
_MAX_SILENT_START_MS = 2000
_MAX_SILENT_GAP_MS = 5000
_LAST_MOMENT_S = 1.0  # of a reply, in which even "yeah" is an answer
_AROUND_QUESTION_MS = (-2000, 700)  # where a question's end may lie; its place is an estimate
_QUOTED_CHARS = 300


class AgentAudio:
    """Feeds the playout of the present line, and keeps the transcript true to what was heard.

    It outlives lines: what is said while there is none waits for the next. It posts a message when
    a reply first sounds, goes mute or is cut, and has the rules settle when something has played.
    """

    def __init__(
        self, schedule: Schedule, transcript: Transcript, post: Callable[..., None]
    ) -> None:
        self._schedule, self._transcript, self._post = schedule, transcript, post
        self._now = schedule.now
        self._began_at = transcript.began_at
        self.playout: Playout | None = None
        self.reply_format = MULAW
        self.reply_id: str | None = None  # of the reply that is arriving
        self.reply_began_at = self.sounded_at = -inf
        self.protects_response = False  # from now until the next response has been heard
        self._reply = Utterance("reply")  # that reply, or the one before
        self._has_replied = self._has_sounded = False  # the latest response, and the latest reply
        self._reply_ms = self._silent_ms = 0.0  # all of it so far, and since its last sound
        self._stalled_id: str | None = None
        self._is_dropping = False  # the rest of a response that was interrupted
        self._cut_ids: deque[str] = deque(maxlen=64)
        self._for_line: list[Callable[[Playout], None]] = []  # until there is a line
        self._for_line_s = 0.0
        self._utterances: deque[Utterance] = deque()

    @property
    def has_unheard_speech(self) -> bool:
        playing = self._utterances
        return playing[-1].kind != "hold" if playing else bool(self._for_line)

    @property
    def unheard_s(self) -> float:
        return self.playout.unheard_s if self.playout else 0

    @property
    def is_audible(self) -> bool:
        """Whether there is unheard speech, and it is not a reply that has run dry."""
        return self.has_unheard_speech and self.unheard_s > _UNSENT_TAIL_S

    @property
    def has_run_dry(self) -> bool:
        """Whether the line has nothing to play, or only a reply that has stalled."""
        if self.playout is None or not self._utterances:
            return self.playout is not None
        is_stalled = self._now() > self.playout.played.until + _STALLED_S and not self.is_audible
        return self.reply_id is not None and is_stalled and not self.is_paused

    @property
    def is_playing_reply(self) -> bool:
        return any(each.kind == "reply" for each in self._utterances)

    @property
    def is_holding(self) -> bool:
        return bool(self._utterances) and self._utterances[0].kind == "hold"

    @property
    def is_paused(self) -> bool:
        return self.playout is not None and self.playout.paused

    @property
    def is_protected(self) -> bool:
        for utterance in self._utterances:
            if utterance.protected:
                return True
        return self.protects_response

    @property
    def is_finishing(self) -> bool:
        playing = self._utterances
        return bool(playing) and playing[-1].finished and self.unheard_s <= _LAST_MOMENT_S

    @property
    def latest_words(self) -> str:
        """The end of the latest reply's text."""
        return self._reply.entry.text[-_QUOTED_CHARS:] if self._reply.entry else ""

    def has_just_asked(self) -> bool:
        if not (self.playout and self._utterances and (entry := self._utterances[0].entry)):
            return False
        heard_ms, length_ms = self.playout.progress_ms(self._utterances[0])
        chars_per_ms = len(entry.text) / max(1, length_ms)
        start, end = (int((heard_ms + ms) * chars_per_ms) for ms in _AROUND_QUESTION_MS)
        return asks(entry.text[max(0, start) : end])

    # The line and the session.

    def attach(self, line: Line, tap: AudioTap | None) -> Playout:
        post = self._post
        self.playout = playout = Playout(
            self._schedule, line, self._on_heard, lambda gap_ms: post(Underrun(gap_ms)), tap
        )
        self._utterances = playout.utterances
        steps, self._for_line, self._for_line_s = self._for_line, [], 0
        for step in steps:
            step(playout)
        return playout

    def detach(self) -> None:
        self._cut()
        self.playout = None

    def on_response_started(self) -> None:
        self._is_dropping, self._stalled_id, self._has_replied = False, None, False
        self.end_reply()

    def on_response_ended(self, *, is_whole: bool) -> None:
        self.protects_response &= not self._has_replied  # else it is yet to come, in a retry
        if self.reply_id is not None and not is_whole:  # its text may run ahead of its audio
            self._reply.sound_ms = round(self._reply_ms)
        self.end_reply()

    def on_session_lost(self) -> None:
        self.on_response_ended(is_whole=True)
        self._is_dropping = self.protects_response = self._has_replied = False
        self._cut_ids.clear()
        for utterance in self._utterances:
            utterance.reply_id = ""  # the next session may use that id for something else

    # What plays.

    def begin_reply(self, reply_id: str, *, is_protected: bool) -> bool:
        """Returns false for a reply that the caller is not to hear."""
        if reply_id in self._cut_ids:
            return False
        entry = self._transcript.entry("agent", reply_id, self._elapsed_s)
        utterance = Utterance("reply", reply_id, is_protected or self.protects_response, entry)
        if reply_id == self._stalled_id:
            utterance.earlier_ms = entry.heard_ms
        if self._is_dropping:
            self._forget_unheard(utterance)
            return False
        self.stop_holding()
        self.end_reply()
        self.reply_id, self._reply, self.reply_began_at = reply_id, utterance, self._now()
        self._reply_ms, self._silent_ms = utterance.earlier_ms, 0
        self._has_replied, self._has_sounded = True, utterance.earlier_ms > 0
        self._on_line(lambda playout: playout.begin(self._timed(utterance)))
        return True

    def extend_reply(self, audio: bytes) -> None:
        audio_format = self.reply_format
        duration_ms = audio_format.duration_ms(len(audio))
        self._reply_ms += duration_ms
        try:
            if self.playout is not None:
                self.playout.extend(audio, audio_format)
            elif self._for_line_s < MAX_UNHEARD_S:
                self._for_line_s += duration_ms / 1000
                self._for_line.append(lambda playout: playout.extend(audio, audio_format))
            else:
                raise PlayoutFull
        except PlayoutFull:
            flood = Failed(Fault.BAD_RESPONSE, f"over {MAX_UNHEARD_S} s of unheard audio")
            self._post(Interrupt("bridge"), flood)
            return
        if audio_format.has_sound(audio):  # only sound shows that the model is speaking
            self._silent_ms, self.sounded_at = 0, self._now()
            if not self._has_sounded:
                self._has_sounded = True
                if entry := self._reply.entry:
                    self._transcript.on_sounded(entry)
                self._post(Input.REPLY_SOUNDED)
            return
        self._silent_ms += duration_ms
        if self._silent_ms > (_MAX_SILENT_GAP_MS if self._has_sounded else _MAX_SILENT_START_MS):
            self._reply.sound_ms = round(self._reply_ms - self._silent_ms)
            self._post(Failed(Fault.MUTE, "its reply had no sound"))

    def end_reply(self) -> None:
        if self.reply_id is not None:
            self.reply_id = None
            if not self._has_sounded:
                self._reply.sound_ms = 0
            self._on_line(Playout.finish)

    def play(self, clip: Clip, label: str, *, is_protected: bool) -> None:
        self.stop_holding()
        self.end_reply()
        entry = self._transcript.add("agent", self._elapsed_s)
        entry.text = f"[{label}]"
        utterance = Utterance("clip", protected=is_protected, entry=entry)
        self._on_line(lambda playout: playout.play(self._timed(utterance), clip))

    def start_holding(self, sound: Clip) -> None:
        """A stalled reply is set aside first, and goes on if more of it comes."""
        if self.reply_id is not None:
            self._stalled_id = self.reply_id
            self.end_reply()
        elif self.playout:
            self.playout.play(Utterance("hold"), sound)

    def stop_holding(self) -> None:
        if self.playout and self.is_holding:
            self.playout.cut()

    def interrupt(self) -> int | None:
        """Silence the agent for good. Returns how much was heard of what was cut, if any was."""
        self._is_dropping = True
        return self._cut() if self.has_unheard_speech else None

    @property
    def _elapsed_s(self) -> float:
        return self._now() - self._began_at

    def _on_line(self, step: Callable[[Playout], None]) -> None:
        if self.playout is not None:
            step(self.playout)
        else:
            self._for_line.append(step)

    def _timed(self, utterance: Utterance) -> Utterance:
        if utterance.entry and utterance.entry.status == "open":
            utterance.entry.starts_s = self._elapsed_s + self.unheard_s
        return utterance

    def _cut(self) -> int:
        self.reply_id, self._for_line, self._for_line_s = None, [], 0
        dropped = self.playout.cut() if self.playout else []
        for utterance in dropped:
            self._forget_unheard(utterance)
        return next((each.heard_ms for each in dropped if each.heard_ms < each.length_ms), 0)

    def _forget_unheard(self, utterance: Utterance) -> None:
        is_whole = utterance.finished and utterance.heard_ms >= utterance.length_ms
        self._record(utterance, is_whole=is_whole)
        if utterance.reply_id and not is_whole:
            self._cut_ids.append(utterance.reply_id)
            self._post(Truncate(utterance.reply_id, utterance.heard_ms))

    def _on_heard(self, utterance: Utterance) -> None:
        self._record(utterance, is_whole=True)
        self._post()

    def _record(self, utterance: Utterance, *, is_whole: bool) -> None:
        if entry := utterance.entry:
            entry.starts_s = min(entry.starts_s, self._elapsed_s)  # it may never have begun
            heard_ms = utterance.heard_ms
            if utterance.sound_ms is not None:
                heard_ms, is_whole = min(heard_ms, utterance.sound_ms), False
            self._transcript.settle(entry, heard_ms, utterance.length_ms, whole=is_whole)
