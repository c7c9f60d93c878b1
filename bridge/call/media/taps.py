"""All who hear a call besides its model: the recording, and operators who listen in."""

from bridge.audio.formats import AudioFormat
from bridge.call.events import AudioTap


class Taps(list[AudioTap]):
    """An `AudioTap` that passes everything on. It is false while nobody listens."""

    __slots__ = ()

    def on_caller_audio(self, arrived_at: float, audio: bytes, audio_format: AudioFormat) -> None:
        for tap in self:
            tap.on_caller_audio(arrived_at, audio, audio_format)

    def on_agent_audio(self, starts_at: float, audio: bytes, audio_format: AudioFormat) -> None:
        for tap in self:
            tap.on_agent_audio(starts_at, audio, audio_format)

    def on_agent_cut(self, at: float) -> None:
        for tap in self:
            tap.on_agent_cut(at)
