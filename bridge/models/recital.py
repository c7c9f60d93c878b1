"""Has a model say a text in a session of its own, which knows nothing of the call."""

import asyncio
import contextlib
from collections.abc import Callable

from bridge.audio.clips import Clip
from bridge.legs import prompts
from bridge.legs.model import (
    Failed,
    FormatsChanged,
    ModelEvent,
    Ready,
    ResponseEnded,
    SessionSpec,
    Usage,
)
from bridge.legs.schedule import timeout
from bridge.models.base.settings import ModelSettings
from bridge.models.base.trial import closing, try_to_open

_DEADLINE_S = 20
_MAX_CLIP_S = 40
_SILENCE_MS = 100  # in each piece that it is sent


class _Listener:
    def __init__(self, on_usage: Callable[[Usage], None]) -> None:
        self._on_usage = on_usage
        self.formats: Ready | FormatsChanged | None = None
        self.audio = bytearray()
        self.is_whole: bool | None = None  # None until it is over

    def on_reply_audio(self, reply_id: str, audio: bytes) -> None:
        if self.formats and self.is_whole is None:
            self.audio += audio
            if len(self.audio) > _MAX_CLIP_S * self.formats.output.bytes_per_s:
                self.is_whole = False

    def on_model_event(self, event: ModelEvent) -> None:
        if isinstance(event, Ready | FormatsChanged):
            self.formats = event
        elif isinstance(event, Usage):
            self._on_usage(event)
        elif isinstance(event, ResponseEnded | Failed) and self.is_whole is None:
            self.is_whole = isinstance(event, ResponseEnded) and event.outcome == "completed"


async def recite(
    settings: ModelSettings, text: str, on_usage: Callable[[Usage], None]
) -> Clip | None:
    """None unless all of it was said."""
    if not settings.traits.takes_text:
        return None
    listener, is_asked = _Listener(on_usage), False
    if isinstance(model := try_to_open(settings, SessionSpec(), listener), Failed):
        return None
    with contextlib.suppress(TimeoutError):
        async with closing(model), timeout(_DEADLINE_S):
            while listener.is_whole is None:
                if listener.formats:
                    if not is_asked:
                        model.prompt(prompts.recite(text))
                    is_asked, heard = True, listener.formats.input
                    # Some models speak only while they are being sent audio.
                    model.send_audio(heard.silence(heard.byte_count(_SILENCE_MS)))
                await asyncio.sleep(_SILENCE_MS / 1000)
    if not (listener.is_whole and listener.formats):
        return None
    clip = Clip(bytes(listener.audio), listener.formats.output)
    return None if clip.is_silent else clip
