"""Opus as raw mono packets, with no container. Needs the `opus` extra."""

import av

from bridge.audio.formats import pcm16

ENCODED = pcm16(24000)  # the one rate that xAI documents
DECODED = pcm16(48000)  # a packet names no rate, and FFmpeg decodes at this one alone

_PACKET_MS = 20
_LOOKAHEAD_MS = 6.5
_BITS_PER_S = 24_000
_CUTOFF_HZ = 8000  # a phone line carries nothing above it, and it saves a quarter of the time
_COMPLEXITY = 1  # of 10: under half the time, and its errors still lie 26 dB below the speech


class BadPacket(ValueError):
    pass


class OpusEncoder:
    """Takes `ENCODED` in pieces of any size."""

    def __init__(self) -> None:
        self._packet_bytes = ENCODED.byte_count(_PACKET_MS)
        self._pending = b""
        self._has_tail = False
        self._codec = codec = av.CodecContext.create("libopus", "w")
        assert isinstance(codec, av.AudioCodecContext)
        codec.sample_rate, codec.layout, codec.format = ENCODED.rate_hz, "mono", "s16"
        codec.bit_rate = _BITS_PER_S
        codec.options = {
            "application": "voip",
            "cutoff": str(_CUTOFF_HZ),
            "frame_duration": str(_PACKET_MS),
            "compression_level": str(_COMPLEXITY),
        }

    def feed(self, pcm: bytes) -> list[bytes]:
        self._has_tail |= bool(pcm)
        pcm, size = self._pending + pcm, self._packet_bytes
        whole = len(pcm) - len(pcm) % size
        self._pending = pcm[whole:]
        return [each for at in range(0, whole, size) for each in self._encode(pcm[at : at + size])]

    def flush(self) -> list[bytes]:
        """Push out all that was fed, with silence behind it. The stream can go on afterwards."""
        if not self._has_tail:
            return []
        padding = ENCODED.byte_count(_LOOKAHEAD_MS)
        padding += -(len(self._pending) + padding) % self._packet_bytes
        packets = self.feed(bytes(padding))
        self._has_tail = False
        return packets

    def _encode(self, pcm: bytes) -> list[bytes]:
        frame = av.AudioFrame(format="s16", layout="mono", samples=len(pcm) // 2)
        frame.sample_rate = ENCODED.rate_hz
        frame.planes[0].update(pcm)
        return [bytes(packet) for packet in self._codec.encode(frame)]


class OpusDecoder:
    def __init__(self) -> None:
        self._codec = codec = av.CodecContext.create("libopus", "r")
        assert isinstance(codec, av.AudioCodecContext)
        codec.layout = "mono"

    def decode(self, packet: bytes) -> bytes:
        """To `DECODED`. Raises `BadPacket`, and the next packet is none the worse for it."""
        if not packet:  # FFmpeg would take it for the end of the stream
            raise BadPacket
        try:
            frames = self._codec.decode(av.Packet(packet))
        except av.FFmpegError:
            raise BadPacket from None
        return b"".join(memoryview(frame.planes[0])[: 2 * frame.samples] for frame in frames)
