"""G.722 at 64 kbit/s: one byte for two samples of `PCM_16K`. Each stream needs its own coder."""

from array import array

from G722 import G722

from bridge.audio.formats import PCM_16K

_BITS_PER_S = 64_000


class G722Coder:
    """For one direction of one stream."""

    def __init__(self) -> None:
        self._coder = G722(PCM_16K.rate_hz, _BITS_PER_S, use_numpy=False)

    def encode(self, pcm: bytes) -> bytes:
        """Takes an even number of samples."""
        return bytes(self._coder.encode(array("h", pcm)))

    def decode(self, payload: bytes) -> bytes:
        return bytes(self._coder.decode(payload))
