"""The agent's audio from the moment it is made until it has been heard.

A model speaks far faster than a phone plays. The playout keeps all that is unheard, sends the
line a bounded lead, and can say at any moment how much of each utterance the caller has heard.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from bridge.audio.clips import Clip
from bridge.audio.convert import Converter
from bridge.audio.formats import AudioFormat
from bridge.audio.played import KEPT_S, PlayedAudio
from bridge.call.events import AudioTap
from bridge.call.media.playhead import Playhead
from bridge.call.transcript import Entry
from bridge.legs.line import Line
from bridge.legs.schedule import Schedule

MAX_UNHEARD_S = 600
REWIND_MS = 200  # a paused reply resumes this much earlier, so that no word is broken
_MARK_EVERY_S = 0.9
_UNDERRUN_S = 0.02
_ASSUMED_DELAY_S = 0.25  # of a line without marks, so that a hang-up does not clip the goodbye


class PlayoutFull(Exception):
    pass


@dataclass(eq=False)
class Utterance:
    kind: Literal["reply", "clip", "hold"]
    reply_id: str = ""
    protected: bool = False
    entry: Entry | None = None
    earlier_ms: int = 0  # of the same reply, heard before the holding sound came between
    sound_ms: int | None = None  # where the sound stopped, if the model went mute
    start: int = 0  # positions in the line's stream of bytes
    end: int = 0
    finished: bool = False  # no more of it will come
    length_ms: int = 0  # these two are set when it leaves the playout
    heard_ms: int = 0


class Playout:
    def __init__(
        self,
        schedule: Schedule,
        line: Line,
        on_heard: Callable[[Utterance], None],
        on_underrun: Callable[[int], None],
        tap: AudioTap | None = None,
    ) -> None:
        self._now, self._line, self._tap = schedule.now, line, tap
        self._on_heard, self._on_underrun = on_heard, on_underrun
        self._traits, self._format = line.traits, line.traits.outbound
        self._frame_bytes = max(self._traits.frame_bytes, self._format.sample_bytes)
        self._timer = schedule.timer(self._tend, allows_grace=False)
        self._head = Playhead(self._format.bytes_per_s)
        self._half_lead_s = self._traits.lead_ms / 2000
        self._unsent = bytearray()
        self._sent: deque[bytes] = deque()  # what a pause would need again; `played` shares it
        self._end = 0  # of all the audio so far
        self._converter = Converter(self._format, self._format)
        self._heard = self._marked = 0
        self.utterances: deque[Utterance] = deque()
        self.played = PlayedAudio()
        self.paused = self._line_held = False
        self._halted = False  # for either reason
        if self._traits.has_marks:  # on an idle line it returns at once, and times the round trip
            line.mark(self._head.new_mark(self._now()))

    @property
    def unheard_s(self) -> float:
        return (self._end - self._position()) / self._format.bytes_per_s

    def progress_ms(self, utterance: Utterance) -> tuple[int, int]:
        """How much of it has been heard, and how much of it there is so far."""
        return self._progress_ms(utterance, self._position())

    def begin(self, utterance: Utterance) -> None:
        self.finish()
        utterance.start = utterance.end = self._end
        self.utterances.append(utterance)

    def extend(self, audio: bytes, audio_format: AudioFormat) -> None:
        """Add to the utterance that was begun last."""
        if self._end - self._heard > MAX_UNHEARD_S * self._format.bytes_per_s:
            raise PlayoutFull
        if audio_format is not self._converter.source:
            self._add(self._converter.flush())
            self._converter = Converter(audio_format, self._format)
        self._add(self._converter.feed(audio))
        self.utterances[-1].end = self._end
        if self._feed_line():
            has_lead = self._head.due_until - self._now() > self._half_lead_s
            if has_lead or not self._timer.running:
                self._set_timer()

    def finish(self) -> None:
        if not self.utterances or (utterance := self.utterances[-1]).finished:
            return
        self._add(self._converter.flush())
        utterance.end, utterance.finished = self._end, True
        self._add(self._format.silence(-self._end % self._frame_bytes))
        if self._head.sent == self._end and not self._halted:
            self._mark()
        self._feed_line()
        self._set_timer()

    def play(self, utterance: Utterance, clip: Clip) -> None:
        self.begin(utterance)
        self.extend(clip.in_format(self._format), self._format)
        self.finish()

    def on_mark(self, name: str) -> None:
        self._head.on_mark(self._now(), name)
        if self.utterances and self._head.sent >= self.utterances[0].end:
            self._tend()  # else it cannot end anything, and the timer sees to the rest

    def pause(self) -> None:
        """Silence the line and keep what is unheard."""
        self.paused = True
        self._halt_or_go_on()

    def resume(self) -> None:
        self.paused = False
        self._halt_or_go_on()

    def on_line_held(self, held: bool) -> None:
        """Nobody is listening, so all that is unheard or yet to come waits."""
        self._line_held = held
        self._halt_or_go_on()

    def cut(self) -> list[Utterance]:
        """Silence the line and drop everything. Returns what was dropped, with its `heard_ms`."""
        if self.utterances:
            self.pause()
        dropped = [self._measured(utterance) for utterance in self.utterances]
        self.utterances.clear()
        self._converter.flush()
        self._unsent.clear()
        self._sent.clear()
        self._end += -self._end % self._frame_bytes
        self._heard = self._marked = self._end
        self._head.restart(self._end)
        self.paused, self._halted = False, self._line_held
        self._set_timer()
        return dropped

    def _add(self, audio: bytes) -> None:
        self._unsent += audio
        self._end += len(audio)

    def _position(self) -> int:
        return self._heard if self._halted else max(self._heard, self._head.position(self._now()))

    def _measured(self, utterance: Utterance) -> Utterance:
        utterance.heard_ms, utterance.length_ms = self._progress_ms(utterance, self._heard)
        return utterance

    def _progress_ms(self, utterance: Utterance, position: int) -> tuple[int, int]:
        heard = max(0, min(position, utterance.end) - utterance.start)
        return (
            utterance.earlier_ms + int(self._format.duration_ms(heard)),
            utterance.earlier_ms + int(self._format.duration_ms(utterance.end - utterance.start)),
        )

    def _halt_or_go_on(self) -> None:
        wanted = self.paused or self._line_held
        if wanted and not self._halted:
            self._silence_line()
            self._halted = True
        elif self._halted and not wanted:
            self._halted = False
            earliest = self.utterances[0].start if self.utterances else self._end
            position = max(earliest, self._heard - self._format.byte_count(REWIND_MS))
            self._marked = position - position % self._frame_bytes
            self._head.restart(self._marked)
            self._unsent[:0] = b"".join(self._sent)
            self._sent.clear()
            del self._unsent[: len(self._unsent) - (self._end - self._marked)]
            self._tend()

    def _silence_line(self) -> None:
        now = self._now()
        self._heard = self._position()
        if not self._traits.flushes_promptly:
            self._heard += -self._heard % self._frame_bytes
        self._line.flush()
        self._timer.stop()
        self._head.restart(self._heard)
        self.played.cut(now)
        if self._tap:
            self._tap.on_agent_cut(now)

    def _feed_line(self) -> bool:
        """Top the line up when half of its lead is used: fewer, larger messages cost less.

        Returns whether it sent anything. The caller sets the timer.
        """
        head, now, frame_bytes = self._head, self._now(), self._frame_bytes
        waiting_s = head.due_until - now
        if self._halted or waiting_s > self._half_lead_s:
            return False
        room_s = 2 * self._half_lead_s - max(0, waiting_s)
        until = min(self._end, head.sent + max(frame_bytes, int(room_s * head.bytes_per_s)))
        until -= until % frame_bytes
        if until <= head.sent:
            return False
        if head.due_until and (gap_s := now - head.plays_until) > _UNDERRUN_S:
            self._check_underrun(gap_s)
        if waiting_s < -_MARK_EVERY_S and self._traits.has_marks:
            self._line.mark(head.new_mark(now))  # tells when this audio really begins to play
        most = max(frame_bytes, self._traits.max_send_bytes // frame_bytes * frame_bytes)
        while head.sent < until:
            self._send(now, min(most, until - head.sent))
        all_sent = until == self._end and self.utterances and self.utterances[-1].finished
        if all_sent or until - self._marked >= _MARK_EVERY_S * head.bytes_per_s:
            self._mark()
        return True

    def _send(self, now: float, byte_count: int) -> None:
        audio = bytes(self._unsent[:byte_count])
        del self._unsent[:byte_count]
        self._sent.append(audio)
        self._line.play(audio)
        starts_at = max(now, self._head.plays_until)
        self._head.advance(now, len(audio))
        self.played.add(starts_at, audio, self._format)
        if self._tap:
            self._tap.on_agent_audio(starts_at, audio, self._format)

    def _check_underrun(self, gap_s: float) -> None:
        if any(each.start < self._head.sent < each.end for each in self.utterances):
            self._on_underrun(round(gap_s * 1000))

    def _mark(self) -> None:
        if self._traits.has_marks and self._head.sent > self._marked:
            self._marked = self._head.sent
            self._line.mark(self._head.new_mark(self._now()))

    def _tend(self) -> None:
        if self._halted:
            return
        self._feed_line()
        self.played.forget_old(self._now())
        self._heard = self._position()
        unneeded = self._heard - self._format.byte_count(REWIND_MS) - self._frame_bytes
        surplus = unneeded - (self._head.sent - sum(map(len, self._sent)))
        while self._sent and len(self._sent[0]) <= surplus:
            surplus -= len(self._sent.popleft())
        while self.utterances and not self._halted and self._wait_for_first_s() <= 0:
            self._heard = max(self._heard, self.utterances[0].end)
            self._on_heard(self._measured(self.utterances.popleft()))
        self._set_timer()

    def _wait_for_first_s(self) -> float:
        first = self.utterances[0]
        if not first.finished or self._head.sent < first.end:
            return MAX_UNHEARD_S
        unknown_delay_s = 0 if self._traits.has_marks else _ASSUMED_DELAY_S
        return self._head.wait_s(self._now() - unknown_delay_s, first.end)

    def _set_timer(self) -> None:
        if self._halted or not (self.utterances or self.played):
            self._timer.stop()
            return
        if not self.utterances:
            self._timer.start(KEPT_S)  # to let go of the last of it
            return
        top_up_s = self._head.due_until - self._now() - self._half_lead_s
        if top_up_s <= 0 and self._end - self._head.sent < self._frame_bytes:
            top_up_s = self._half_lead_s  # nothing is waiting, and new audio will go out at once
        self._timer.start(min(top_up_s, self._wait_for_first_s()))
