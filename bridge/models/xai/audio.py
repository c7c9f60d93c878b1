"""What xAI's audio is on the wire, and what the call is told that it is."""

from typing import Any

from bridge.audio.formats import ALAW, MULAW, PCM_24K, AudioFormat, pcm16
from bridge.models.realtime.wire import format_object

OPUS = {"type": "audio/opus"}

_PCM_RATES_HZ = (8000, 11025, 16000, 22050, 24000, 32000, 44100, 48000)
_RAW = {"pcmu": MULAW, "pcma": ALAW, "pcm16": PCM_24K}
_RAW |= {f"pcm16/{rate_hz}": pcm16(rate_hz) for rate_hz in _PCM_RATES_HZ}
AUDIO_CHOICES = ("auto", "opus", *_RAW)


def call_format(choice: str, line_format: AudioFormat, *, is_input: bool) -> AudioFormat:
    """Opus never leaves the adapter: the call sees the PCM that it is made from or decoded to."""
    if choice == "auto":
        return line_format if line_format in _RAW.values() else PCM_24K
    if choice != "opus":
        return _RAW[choice]
    from bridge.audio import opus

    return opus.ENCODED if is_input else opus.DECODED


def wire_format(choice: str, audio_format: AudioFormat) -> dict[str, Any]:
    return OPUS if choice == "opus" else format_object(audio_format)
