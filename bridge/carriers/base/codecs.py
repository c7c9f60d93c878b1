"""Audio formats, by the names that the config and the streams give them."""

from bridge.audio.formats import ALAW, MULAW, PCM_8K, PCM_16K, PCM_24K, RATES_HZ, AudioFormat, pcm16

_CODECS = {
    "pcmu": MULAW,
    "pcma": ALAW,
    "l16/8000": PCM_8K,
    "l16/16000": PCM_16K,
    "l16/24000": PCM_24K,
}

_G711 = {"mulaw": MULAW, "ulaw": MULAW, "pcmu": MULAW, "alaw": ALAW, "pcma": ALAW}
_LINEAR = ("l16", "raw", "slin", "base64")  # Exotel has named its PCM after the transport


def configured_format(settings: object) -> AudioFormat:
    """The format that a carrier's `codec` setting names, or µ-law if it has no such setting."""
    return _CODECS[getattr(settings, "codec", "pcmu")]


def stated_format(encoding: str, rate_hz: int) -> AudioFormat | None:
    """None for a format that we cannot carry."""
    name = encoding.lower().partition(";")[0].removeprefix("audio/").removeprefix("x-")
    if name in _LINEAR and rate_hz in RATES_HZ:
        return pcm16(rate_hz)
    return _G711.get(name) if rate_hz == 8000 else None
