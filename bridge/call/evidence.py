"""Weighs whether a sound on the line was a person taking the turn.

Sound that merely lasts is no evidence. Words in a transcript are, and so is a second of what our
own detector is sure is speech.
"""

from dataclasses import dataclass, field
from enum import Enum, auto
from math import inf

from bridge.audio.speech import MIN_VOICE_OVER_ECHO_MS, Heard, Sound
from bridge.call.settings import Conversation
from bridge.legs.model import ModelTraits, Transcribed
from bridge.legs.words import is_backchannel, words_of

SUSPECT_FOR_S = 0.8  # a voice that has shown no words by then, and that no model reports, is noise
_LONG_SPEECH_MS = 1000
_WORDS_BESIDE_REPORT_MS = 400  # of long speech, that we must be sure of if the model hears it too
_UNTRANSCRIBED_SPEECH_MS = 600  # few backchannels are longer
_LATE_REPORT_S = 2.0
_TRANSCRIPT_WAIT_S = 1.0
_LEAST_PATIENCE_S = 0.5
_RESUME_AFTER_QUIET_S = 0.2


class Verdict(Enum):
    TURN = auto()
    BACKCHANNEL = auto()
    NOISE = auto()


@dataclass(eq=False, slots=True)
class Evidence:
    """All that is known of one possible turn, from our detector and from the model."""

    settings: Conversation
    traits: ModelTraits
    began_at: float
    sound: Sound = field(default_factory=Sound)  # the detector's running tally takes its place
    overlaps: bool = False  # the agent had more to say
    may_be_answer: bool = False  # it came at the end of a reply, or after a question
    holds_answers: bool = False  # a response to it waits for the verdict
    needs_answer: bool = False  # whatever it was, since an earlier answer is still owed
    echoed_words: frozenset[str] | None = None  # the agent's, if its echo was coming back
    heard: Heard = Heard.NOTHING
    voice_began_at: float = -inf
    voice_ended_at: float = -inf
    reported_at: float | None = None  # when the model noticed it
    is_open: bool = False  # the model, or a manual turn, has yet to end it
    closed_at: float | None = None
    texts: dict[str, str] = field(default_factory=dict)  # by the id of each turn that it spans
    text_starts: dict[str, int] = field(default_factory=dict)  # where an id had earlier text
    unfinished_ids: set[str] = field(default_factory=set)  # those whose text may still grow
    verdict: Verdict | None = None
    dismissed_at: float = -inf
    has_false_pause: bool = False
    has_lost_answer: bool = False  # dropped, after it was dismissed

    @property
    def is_dismissed(self) -> bool:
        return self.verdict in (Verdict.NOISE, Verdict.BACKCHANNEL)

    @property
    def lacks_transcript(self) -> bool:
        """Whether it is a finished turn of which no text has come."""
        is_over = self.verdict is Verdict.TURN and self.is_reported and not self.is_open
        return is_over and not (self.texts or self.sound.is_noise)

    @property
    def is_reported(self) -> bool:
        return self.reported_at is not None

    @property
    def is_echo(self) -> bool:
        return self.echoed_words is not None and self.sound.voice_ms < MIN_VOICE_OVER_ECHO_MS

    @property
    def _patience_s(self) -> float:
        return max(self.traits.turn_patience_s, _LEAST_PATIENCE_S)

    def on_heard(self, heard: Heard, now: float) -> None:
        if heard and not self.heard:
            self.voice_began_at = now
        elif self.heard and not heard:
            self.voice_ended_at = now
        self.heard = heard

    def on_transcribed(self, said: Transcribed, known_chars: int) -> None:
        """`known_chars` is how much text that id had before."""
        self.texts[said.id] = said.text[self.text_starts.setdefault(said.id, known_chars) :]
        if said.is_whole:
            self.unfinished_ids.discard(said.id)
        else:
            self.unfinished_ids.add(said.id)

    def forget_reports(self) -> None:
        self.is_open = self.holds_answers = False
        self.reported_at = self.closed_at = None
        self.texts.clear()
        self.unfinished_ids.clear()

    def may_be_ongoing(self, now: float) -> bool:
        """Whether it is too new to tell, or is a turn that our detector cannot hear."""
        is_unheard = self.is_open and self.sound.best_odds == -inf
        return not self.is_dismissed and (now < self.began_at + SUSPECT_FOR_S or is_unheard)

    def calls_for_silence(self, now: float) -> bool:
        """Whether a pause should go on while there is no verdict."""
        if self.is_echo and self.sound.voice_ms == 0:
            return False
        if now < self._voice_until(now) + _RESUME_AFTER_QUIET_S:
            return True
        if self.sound.is_noise or self.is_echo or not (self.is_reported or self.is_open):
            return False
        # A verdict is about to come, unless the model never ends the turn.
        last_sign_at = max(self._voice_until(now), self.reported_at or self.began_at)
        return now < last_sign_at + self._patience_s + _LATE_REPORT_S

    def weigh(self, now: float) -> Verdict | None:
        """None while it is too early to say."""
        if self.shows_words() or self._has_lasted(now):
            return Verdict.TURN
        if self.is_open or self._voice_until(now) >= now:
            return None
        ended_at = max(self._voice_until(now), self.began_at)
        if self.reported_at is None:
            return Verdict.NOISE if now > ended_at + _LATE_REPORT_S else None
        if self.is_echo:
            return Verdict.NOISE
        if not (self.overlaps or self.sound.is_noise):
            return Verdict.TURN
        if self.texts and not self.unfinished_ids:
            return self._by_transcript()
        closed_at = self.closed_at or max(ended_at, self.reported_at) + self._patience_s
        if now < closed_at + _TRANSCRIPT_WAIT_S * self.traits.transcribes_caller:
            return None
        return self._by_transcript() if self._words() else self._by_length()

    def shows_words(self) -> bool:
        """Whether the transcript so far settles that the caller has taken the turn."""
        if self.is_echo or self._is_too_short() or not (words := self._words()):
            return False
        if self.may_be_answer or not self.overlaps:
            return True
        # What the model heard of a caller who spoke over an echo has the agent's words in it.
        own_words = [word for word in words if word not in (self.echoed_words or ())]
        backchannels, is_whole = self.settings.backchannels, not self.unfinished_ids
        return not is_backchannel(own_words or words, backchannels, is_whole=is_whole)

    def _words(self) -> list[str]:
        return words_of(" ".join(self.texts.values())) if self.texts else []

    def _voice_until(self, now: float) -> float:
        if self.heard is Heard.VOICE:
            return min(now, self.voice_began_at + SUSPECT_FOR_S - _RESUME_AFTER_QUIET_S)
        return now if self.heard else self.voice_ended_at

    def _is_too_short(self) -> bool:
        return self.overlaps and 0 < self.sound.voice_ms < self.settings.barge_in.min_speech_ms

    def _has_lasted(self, now: float) -> bool:
        sound = self.sound
        if self.is_echo or self._is_too_short():
            return False
        if self.reported_at is None:
            return sound.words_ms >= _LONG_SPEECH_MS and self.settings.barge_in.mode == "instant"
        if not self.overlaps:
            return sound.words_ms > 0 or sound.best_odds == -inf
        if sound.voice_ms > _LONG_SPEECH_MS and sound.words_ms >= _WORDS_BESIDE_REPORT_MS:
            return True
        # The model has heard speech for that long, and we have heard nothing against it.
        long_s = max(_LONG_SPEECH_MS, self.settings.barge_in.min_speech_ms) / 1000
        open_s = now - self.reported_at - self._patience_s
        has_ground = sound.words_ms >= _WORDS_BESIDE_REPORT_MS or sound.best_odds == -inf
        return self.is_open and open_s >= long_s and has_ground

    def _by_transcript(self) -> Verdict:
        self.unfinished_ids.clear()
        if self.shows_words():
            return Verdict.TURN
        return Verdict.BACKCHANNEL if self._words() else Verdict.NOISE

    def _by_length(self) -> Verdict:
        sound = self.sound
        if not self.overlaps or sound.best_odds == -inf:
            return Verdict.TURN  # the model's word is all that there is to go by
        if sound.is_noise:
            return Verdict.NOISE
        is_long = sound.voice_ms >= _UNTRANSCRIBED_SPEECH_MS
        if (is_long or self.may_be_answer) and not self._is_too_short():
            return Verdict.TURN
        return Verdict.BACKCHANNEL
