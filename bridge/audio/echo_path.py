"""Recognises the agent's own voice as it comes back from a line."""

import math
from collections.abc import Callable

import numpy as np

from bridge.audio.played import PlayedAudio
from bridge.audio.spectra import BIN_HZ, FRAME_MS, LOWEST_HZ, Floats, power_of, spectra_of

MAX_DELAY_MS = 700
_MAX_GAIN = 0.7  # 3 dB down
_ROWS = 12  # of the line, that are compared with what played
_MARGIN_ROWS = 4  # beyond the longest delay, for the tail of earlier sound
_RINGS_FOR_S = 0.2
_TRIAL_S = 1.5  # a line that has long played this much, with no echo, is taken to have none
_MAX_BACKLOG_MS = 300

_PHONE_BINS = slice((300 - LOWEST_HZ) // BIN_HZ, None)  # an echo may have lost what lies below
_SMOOTHING = (np.bartlett(15) / 7).astype(np.float32)
_FIRST_LIKENESS = 0.78  # to show that a line echoes; another voice all but never gets there
_PLAIN_LIKENESS = 0.7
_POSSIBLE_LIKENESS = 0.4
_PLAIN_ROWS = 7  # a shorter sound can be like the agent's by chance
_MIN_SHARE_BEYOND_ECHO = 0.12
_MEMORY = 0.9  # the weight left to earlier echoes by each new one
_MISSING_ECHO = 100  # 20 dB less came back than was due
_UNLEARNT: Floats = np.zeros((2, 1), np.float32)


class EchoPath:
    """What one line returns of the audio played on it, learnt from each plain echo."""

    def __init__(self, played: PlayedAudio, now: Callable[[], float]) -> None:
        self._played, self._now = played, now
        self.is_known = False  # this line echoes
        self._delay_rows = 0
        self._powers = _UNLEARNT  # by frequency: returned, and played
        self._trial_until_s = _TRIAL_S

    @property
    def is_due(self) -> bool:
        """Whether the line echoes, and some of what it played has yet to come back."""
        lasts_s = self._delay_rows * FRAME_MS / 1000 + _RINGS_FOR_S
        return self.is_known and self._now() < self._played.until + lasts_s

    def suspect(self) -> None:
        """A false alarm may have been a new echo, so the line is on trial again."""
        self._trial_until_s = self._played.total_s + _TRIAL_S

    def explains(self, spectra: Floats, noise_level: int, age_ms: float, *, in_full: bool) -> bool:
        """Whether the last rows of the line's spectra may be all echo.

        A line that has shown no echo is looked at only `in_full`, and then only a plain one counts.
        """
        on_trial = self._played.total_s < self._trial_until_s
        if not (self.is_known or on_trial or in_full):
            return False
        ends_at = self._now() - min(age_ms, _MAX_BACKLOG_MS) / 1000
        pcm = self._played.window(ends_at, MAX_DELAY_MS + (_ROWS + _MARGIN_ROWS) * FRAME_MS)
        if not pcm:
            return False
        played, heard = spectra_of(pcm, 8000), spectra[-_ROWS:]
        last, likeness = _align(heard, played)
        powers = power_of(heard)
        loud_rows = np.count_nonzero(powers > max(float(powers.max()) / 100, noise_level**2))
        if self.is_known and likeness < _POSSIBLE_LIKENESS and self._has_stopped(powers, played):
            self.is_known, self._powers = False, _UNLEARNT
            self.suspect()
        if self.is_known and self._has_more_than_echo(heard, played[: last + 2], noise_level):
            return False
        loudest_echo = _MAX_GAIN**2 * power_of(played[max(0, last - _ROWS) : last + 2]).sum()
        if not self.is_known and powers.sum() > loudest_echo:
            return False
        is_plain = likeness > (_PLAIN_LIKENESS if self.is_known else _FIRST_LIKENESS)
        if is_plain and loud_rows >= _PLAIN_ROWS:
            self._learn(heard, played[last + 1 - _ROWS : last + 1])
            self._delay_rows = len(played) - 1 - last
        return self.is_known or likeness > (_POSSIBLE_LIKENESS if on_trial else _PLAIN_LIKENESS)

    def _has_stopped(self, powers: Floats, played: Floats) -> bool:
        """Whether an echo failed to come, as when the caller has left the loudspeaker."""
        returned, sent = self._powers.sum(axis=1)
        end = len(played) - self._delay_rows
        half = _ROWS // 2
        # The least that can have been due in the first half, wherever jitter has put it.
        due = np.convolve(
            power_of(played[max(0, end - _ROWS - 3) : end - half + 3]), np.ones(half), "valid"
        )
        return bool(due.min() * returned / sent > _MISSING_ECHO * powers[:half].sum())

    def _learn(self, heard: Floats, source: Floats) -> None:
        powers = [np.correlate(power_of(each.T), _SMOOTHING, "same") for each in (heard, source)]
        self._powers = self._powers * _MEMORY + np.array(powers)
        self.is_known = True

    def _has_more_than_echo(self, heard: Floats, played: Floats, noise_level: int) -> bool:
        """`played` ends one row after the one that the last of `heard` echoes."""
        returned, sent = self._powers
        doubt = sent.mean() / 1000 + 1  # where little has played, the gain could be anything
        gains = np.sqrt((returned + doubt * _MAX_GAIN**2) / (sent + doubt))
        # The true delay lies between rows, and a room rings on, so each takes in its neighbours.
        echo = np.array(
            [played[end - 5 : end].max(axis=0) for end in range(len(played) - 2, len(played) + 1)]
        )
        beyond = power_of(np.maximum(heard[-3:] - 2 * gains * echo, 0))
        least = np.maximum(_MIN_SHARE_BEYOND_ECHO * power_of(heard[-3:]), noise_level**2)
        return bool((beyond > least).all())


def _align(heard: Floats, played: Floats) -> tuple[int, float]:
    """The row of `played` that the last row of `heard` most likely echoes, and their likeness.

    It goes by where the harmonics lie, which no path that an echo takes can change.
    """
    rows = len(heard)
    heard, played = _ripple(heard), _ripple(played)
    products = played @ heard.T
    down, across = products.strides
    shape = (len(played) - rows + 1, rows)
    diagonals: Floats = np.ndarray(shape, products.dtype, products, 0, (down, down + across))
    norms = np.sqrt(np.correlate(power_of(played), np.ones(rows, np.float32)))
    heard_norm = math.sqrt(power_of(heard.ravel()) + 1e-3)
    # Playback too soft to have caused this sound cannot win by a chance likeness.
    matches = diagonals.sum(axis=1) / np.maximum(norms, heard_norm / math.sqrt(_MAX_GAIN))
    first = int(matches.argmax())
    return first + rows - 1, float(matches[first]) / heard_norm


def _ripple(spectra: Floats) -> Floats:
    roots = np.sqrt(spectra[:, _PHONE_BINS])
    return roots[:, 3:] - roots[:, :-3]
