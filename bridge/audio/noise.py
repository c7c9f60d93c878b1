"""The level of a line at rest, learnt as the call goes on."""

BLOCK_FRAMES = 8
_NEW_NOISE_BLOCKS = 3


class NoiseFloor:
    """Levels are RMS on the 16-bit scale. A frame above `gate` is more than the line's noise."""

    __slots__ = ("_last_median", "_level", "_raised_blocks", "_spread", "gate", "is_steady")

    def __init__(self) -> None:
        self.gate = 10  # above the silence of A-law, which has no zero
        self.is_steady = False  # the latest two blocks, as a voice seldom is
        self._level = self._spread = 0.0
        self._last_median = 0
        self._raised_blocks = _NEW_NOISE_BLOCKS - 1  # noise from the start is learnt at once

    def learn(self, levels: list[int], *, is_explained: bool) -> None:
        """Follow a block of frames: gently if it was quiet, at once if a new noise has settled.

        Sound that `is_explained`, as a voice or an echo, is not the line's noise. Sorts `levels`.
        """
        levels.sort()
        low, median, high = levels[1], levels[BLOCK_FRAMES // 2], levels[-1]
        last_median, self._last_median = self._last_median, median
        self.is_steady = high < 1.4 * low and high < 1.4 * last_median < 2 * low
        if is_explained:
            self._raised_blocks = 0
            return
        if median <= self.gate and high <= 1.4 * self.gate:
            is_new = not self._level or high < self._level / 2
            weight = 1 if is_new else 0.2
        else:
            self._raised_blocks = self._raised_blocks + 1 if low > self._level else 0
            has_lasted = self._raised_blocks >= _NEW_NOISE_BLOCKS and high <= 2.5 * low
            if not (self.is_steady or has_lasted):
                return
            weight = 1
        self._raised_blocks = 0
        self._level += (median - self._level) * weight
        self._spread += (min(high - median, median - levels[0]) - self._spread) * weight
        self.gate = int(self._level + max(self._level / 4, 3.5 * self._spread)) + 2
