"""Recognises the agent's own voice as it comes back from a line."""

import math

import numpy as np

from bridge.audio.spectra import Floats, outline_of, power_of

MAX_ECHO_GAIN = 0.35  # 9 dB down
FORECAST_FRAMES = 5

_PHONE_BINS = slice(19, None)  # from 300 Hz: an echo may have lost what lies below
_PLAIN_LIKENESS = 0.7
_LIKELY_LIKENESS = 0.6
_POSSIBLE_LIKENESS = 0.3
_MIN_SHARE_BEYOND_ECHO = 0.18
_MEMORY = 0.9  # the weight left to earlier echoes by each new one


class EchoPath:
    """What one line returns of the audio played on it, learnt from each plain echo."""

    def __init__(self) -> None:
        self.coming_level = 0.0  # the most that a plain echo reaches in the next `FORECAST_FRAMES`
        self.is_unlikely = False  # the line has just been quiet while the agent was loud
        self._powers: Floats | None = None  # by frequency: what came back, and what was played

    def remove(self, heard: Floats, clear: Floats, played: Floats) -> tuple[Floats, Floats] | None:
        """The last two rows of `heard` and `clear` less the echo, or None if they may be all echo.

        `heard` is the sound above the noise, and `clear` the part that is well above it.
        """
        last, likeness = _align(clear, played)
        if likeness > _PLAIN_LIKENESS:
            source = played[last + 1 - len(heard) : last + 1]
            powers = np.array([outline_of(power_of(each.T)) for each in (heard, source)])
            self._powers = powers if self._powers is None else self._powers * _MEMORY + powers
            coming = played[last : last + FORECAST_FRAMES + 1] * _gains(self._powers)
            self.coming_level = 1.5 * math.sqrt(power_of(coming).max())
            return None
        heard, clear = heard[-2:], clear[-2:]
        if self._powers is None:
            # Had anything louder played before, a line that echoes would have shown it.
            is_loudest_yet = power_of(played[: last + 2]).argmax() > last - 4
            limit = _POSSIBLE_LIKENESS if is_loudest_yet else _LIKELY_LIKENESS
            return None if likeness > limit and not self.is_unlikely else (heard, clear)
        # The true delay lies between rows, so each takes in its neighbours.
        near = played[last - 2 : last + 2] * _gains(self._powers)
        echo = np.array([near[:3].max(axis=0), near[1:].max(axis=0)])
        beyond = np.maximum(clear - 2 * echo, 0)
        if (power_of(beyond) < _MIN_SHARE_BEYOND_ECHO * power_of(clear)).any():
            return None
        return np.maximum(heard - echo, 0), beyond


def _gains(powers: Floats) -> Floats:
    returned, played = powers
    gains: Floats = np.minimum(np.sqrt(returned / (played + 1)), MAX_ECHO_GAIN)
    return gains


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
    matches = diagonals.sum(axis=1) / np.maximum(norms, heard_norm / math.sqrt(MAX_ECHO_GAIN))
    first = int(matches.argmax())
    return first + rows - 1, float(matches[first]) / heard_norm


def _ripple(spectra: Floats) -> Floats:
    roots = np.sqrt(spectra[:, _PHONE_BINS])
    return roots[:, 4:] - roots[:, :-4]
