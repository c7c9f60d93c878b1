"""Sample-rate conversion: a short filter for live audio, soxr for whole clips."""

import io
import math
from collections.abc import Iterable
from functools import cache

import numpy as np
import soxr
from numpy.typing import NDArray

# soxr's streaming mode holds back 25 ms or more, which a caller would hear. This Kaiser-windowed
# sinc looks 4 ms ahead, and falls by 76 dB over the 600 Hz below the lower Nyquist frequency.
LOOKAHEAD_MS = 4
_TRANSITION_HZ = 600
_KAISER_BETA = 7.4
_BLOCK_MS = 2
_SLICE_MS = 400  # bounds the temporary arrays
BLOCK_FRAMES = 1 << 15  # of a recording, at a time
# Made once, as numpy would otherwise convert such arguments for each frame.
_PCM = np.dtype("<i2")
_LOWEST, _HIGHEST = np.array(-32768, np.float32), np.array(32767, np.float32)


def resample_clip(pcm: bytes, from_hz: int, to_hz: int) -> bytes:
    """Convert a whole PCM16 recording at once."""
    if from_hz == to_hz:
        return pcm
    samples = np.frombuffer(pcm, _PCM)
    blocks = (samples[at : at + BLOCK_FRAMES] for at in range(0, len(samples), BLOCK_FRAMES))
    return resample_blocks((block.astype(np.float64) for block in blocks), from_hz, to_hz)


def resample_blocks(blocks: Iterable[NDArray[np.float64]], from_hz: int, to_hz: int) -> bytes:
    """A recording as PCM16. Only the result is ever held whole."""
    pcm = io.BytesIO()
    if from_hz == to_hz:
        pcm.writelines(map(_to_pcm, blocks))
    else:
        stream = soxr.ResampleStream(from_hz, to_hz, 1, "float64")
        pcm.writelines(_to_pcm(stream.resample_chunk(block)) for block in blocks)
        pcm.write(_to_pcm(stream.resample_chunk(np.empty(0), last=True)))
    return pcm.getvalue()


def _to_pcm(samples: NDArray[np.floating]) -> bytes:
    np.rint(samples, samples)
    return samples.clip(_LOWEST, _HIGHEST, samples).astype(_PCM).tobytes()


@cache
def _filter_matrix(from_hz: int, to_hz: int) -> tuple[NDArray[np.float32], int, int]:
    """The filter as one matrix, with its block size and reach in input samples.

    A block of input with `reach` samples on either side, times the matrix, is a block of output.
    """
    period = from_hz // math.gcd(from_hz, to_hz)
    block = period * math.ceil(from_hz * _BLOCK_MS / 1000 / period)
    reach = from_hz * LOOKAHEAD_MS // 1000
    inputs = np.arange(-reach, block + reach)
    outputs = np.arange(block * to_hz // from_hz) * from_hz / to_hz
    distance = inputs[:, None] - outputs
    cutoff_hz = (min(from_hz, to_hz) - _TRANSITION_HZ) / 2
    window = np.i0(_KAISER_BETA * np.sqrt(np.maximum(0, 1 - (distance / reach) ** 2)))
    taps = np.sinc(2 * cutoff_hz / from_hz * distance) * window * (np.abs(distance) < reach - 1e-6)
    taps /= taps.sum(axis=0)
    return taps.astype(np.float32), block, reach


class Resampler:
    """Converts a live PCM16 stream, with no shift in time and no change in length."""

    __slots__ = (
        "_block", "_from_hz", "_given", "_matrix", "_pending", "_reach", "_slice_bytes", "_to_hz",
    )  # fmt: skip

    def __init__(self, from_hz: int, to_hz: int) -> None:
        self._from_hz, self._to_hz = from_hz, to_hz
        self._matrix, self._block, self._reach = _filter_matrix(from_hz, to_hz)
        self._slice_bytes = from_hz * _SLICE_MS // 1000 * 2
        self.reset()

    def reset(self) -> None:
        self._pending = bytes(2 * self._reach)
        self._given = 0  # outputs of the first pending block that have been returned already

    def feed(self, pcm: bytes) -> bytes:
        size = self._slice_bytes
        if len(pcm) <= size:
            return self._filter(pcm)
        return b"".join(self._filter(pcm[at : at + size]) for at in range(0, len(pcm), size))

    def flush(self) -> bytes:
        """Return the tail that was held back, and start afresh."""
        tail = self._filter(bytes(2 * self._reach))
        self.reset()
        return tail

    def _filter(self, pcm: bytes) -> bytes:
        pending, block = self._pending + pcm, self._block
        usable = len(pending) // 2 - 2 * self._reach
        if usable <= 0:
            self._pending = pending
            return b""
        whole_blocks, rest = divmod(usable, block)
        padded = pending + bytes(2 * (block - rest)) if rest else pending
        width, block_out = self._matrix.shape
        shape = (whole_blocks + bool(rest), width)
        windows: NDArray[np.int16] = np.ndarray(shape, _PCM, padded, 0, (2 * block, 2))
        ready = -(-usable * self._to_hz // self._from_hz)
        samples = windows.astype(np.float32, "C").dot(self._matrix)
        resampled = _to_pcm(samples)[2 * self._given : 2 * ready]
        self._pending = pending[2 * whole_blocks * block :]
        self._given = ready - whole_blocks * block_out
        return resampled
