"""A session with OpenAI Realtime, in its GA or its preview vocabulary."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from bridge.audio.formats import ALAW, MULAW, PCM_24K, AudioFormat
from bridge.legs.model import ModelListener, SessionSpec
from bridge.models.base.hosted import HostedCalls
from bridge.models.base.implicit import Outcome
from bridge.models.base.settings import g711_or
from bridge.models.realtime.session import Formats, RealtimeSession, StatedFormats
from bridge.models.realtime.wire import Event, UnknownFormat, field_at, format_object, read_format

if TYPE_CHECKING:
    from bridge.models.openai.settings import OpenAISettings

_PREVIEW_FORMATS = {"g711_ulaw": MULAW, "g711_alaw": ALAW, "pcm16": PCM_24K}


class OpenAISession(RealtimeSession):
    def __init__(
        self, settings: OpenAISettings, spec: SessionSpec, listener: ModelListener
    ) -> None:
        self._settings = settings
        self.server_responds = settings.turn_detection.create_response is not False
        self.server_interrupts = bool(settings.turn_detection.interrupt_response)
        super().__init__(settings, spec, listener, *settings.address())
        self._hosted = HostedCalls(self.schedule, self.emit)
        self._new_mcp_calls: list[str] = []  # of the running response
        self.handlers["response.mcp_call_arguments.done"] = self._on_mcp_called
        for end in ("completed", "failed"):
            self.handlers[f"response.mcp_call.{end}"] = lambda e: self._on_mcp_ended(e.item_id)

    def formats_for(self, inbound: AudioFormat, outbound: AudioFormat) -> Formats:
        audio = self._settings.audio
        return g711_or(PCM_24K, audio.input, inbound), g711_or(PCM_24K, audio.output, outbound)

    def session_object(self, formats: Formats) -> dict[str, Any]:
        settings = self._settings
        heard = {"format": format_object(formats[0]), "turn_detection": self._turn_detection()}
        if settings.transcriber:
            heard["transcription"] = {"model": settings.transcriber}
        spoken = {"format": format_object(formats[1])} | self._voice()
        session: dict[str, Any] = {"type": "realtime", "output_modalities": ["audio"]}
        session |= self.persona(settings.hosted_tools)
        return settings.with_options(session | {"audio": {"input": heard, "output": spoken}})

    def stated_formats(self, session: Mapping[str, Any]) -> StatedFormats:
        if session.get("input_audio_format") and not session.get("audio"):
            raise UnknownFormat('it speaks the preview; set provider = "openai-preview"')
        heard, spoken = (field_at(session, "audio", side, "format") for side in ("input", "output"))
        return read_format(heard), read_format(spoken)

    def _voice(self) -> dict[str, Any]:
        return {"voice": self._settings.voice} if self._settings.voice else {}

    def _turn_detection(self) -> dict[str, Any] | None:
        if self.spec.manual_turns:
            return None
        # Unless the config says otherwise, the bridge decides whether a sound ends a reply.
        chosen = self._settings.turn_detection.model_dump(exclude_none=True)
        return {"interrupt_response": False} | chosen

    # OpenAI runs an MCP call, often past its response's end, but speaks the result only if asked.

    def _on_mcp_called(self, event: Event) -> None:
        if event.item_id and self.responses.active and self._hosted.begin(event.item_id):
            self._new_mcp_calls.append(event.item_id)
            self.responses.on_tool_called(event.item_id)

    def on_item_done(self, event: Event) -> None:
        super().on_item_done(event)
        if event.item and event.item.type == "mcp_call":
            self._on_mcp_ended(event.item.id)

    def _on_mcp_ended(self, item_id: str | None, *, reply: bool = True) -> None:
        if item_id and self._hosted.end(item_id):
            self.responses.on_tool_answered(item_id, reply=reply)

    def awaits_hosted_calls(self, outcome: Outcome) -> bool:
        item_ids, self._new_mcp_calls = self._new_mcp_calls, []
        if outcome == "completed":
            return bool(item_ids)
        for item_id in item_ids:  # these may never end
            self._on_mcp_ended(item_id, reply=False)
        return False


class PreviewSession(OpenAISession):
    assistant_text_type = "text"

    def session_object(self, formats: Formats) -> dict[str, Any]:
        names = {audio_format: name for name, audio_format in _PREVIEW_FORMATS.items()}
        session = self.persona(self._settings.hosted_tools) | self._voice()
        session |= {"modalities": ["audio", "text"], "turn_detection": self._turn_detection()}
        session |= {
            "input_audio_format": names[formats[0]],
            "output_audio_format": names[formats[1]],
        }
        if self._settings.transcriber:
            session["input_audio_transcription"] = {"model": self._settings.transcriber}
        return self._settings.with_options(session)

    def stated_formats(self, session: Mapping[str, Any]) -> StatedFormats:
        heard, spoken = session.get("input_audio_format"), session.get("output_audio_format")
        if session.get("audio") and not (heard or spoken):
            raise UnknownFormat('it speaks the GA vocabulary; set provider = "openai"')
        if any(name and str(name) not in _PREVIEW_FORMATS for name in (heard, spoken)):
            raise UnknownFormat(f"it chose {heard} and {spoken}")
        return _PREVIEW_FORMATS.get(str(heard)), _PREVIEW_FORMATS.get(str(spoken))
