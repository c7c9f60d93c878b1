"""A session with OpenAI Realtime, or with a server that speaks its protocol."""

from collections.abc import Mapping
from typing import Any

from bridge.audio.formats import PCM_24K, AudioFormat
from bridge.legs.model import ModelListener, ResponseEnded, SessionSpec
from bridge.models.base.hosted import HostedCalls
from bridge.models.base.session import with_query
from bridge.models.base.settings import ModelSettings, g711_or
from bridge.models.openai.dialect import Dialect
from bridge.models.realtime.session import RealtimeSession
from bridge.models.realtime.wire import Event, Formats, StatedFormats


class OpenAISession(RealtimeSession):
    """Speaks the given dialect, by default at the settings' URL and with a Bearer key.

    OpenAI runs an MCP call itself, often past the end of its response, but speaks the result only
    if asked. So such a call joins the round of tools, and its end counts as its result.
    """

    def __init__(
        self,
        settings: ModelSettings,
        dialect: Dialect,
        spec: SessionSpec,
        listener: ModelListener,
        *,
        url: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self._settings, self._dialect = settings, dialect
        self.assistant_text_type = dialect.assistant_text_type
        self.server_responds = dialect.turn_detection.create_response is not False
        self.server_interrupts = bool(dialect.turn_detection.interrupt_response)
        url = url or with_query(settings.url, model=settings.name)
        super().__init__(settings, spec, listener, url, headers or settings.bearer_header)
        self._hosted = HostedCalls(self.schedule, self.emit)
        self._new_mcp_calls: list[str] = []  # of the running response
        self.handlers["response.output_item.done"] = self._on_item_done
        self.handlers["response.mcp_call_arguments.done"] = self._on_mcp_called
        for end in ("completed", "failed"):
            self.handlers[f"response.mcp_call.{end}"] = lambda e: self._on_mcp_ended(e.item_id)

    def formats_for(self, inbound: AudioFormat, outbound: AudioFormat) -> Formats:
        audio = self._settings.audio
        return g711_or(PCM_24K, audio.input, inbound), g711_or(PCM_24K, audio.output, outbound)

    def session_object(self, formats: Formats) -> dict[str, Any]:
        return self._settings.with_options(self._dialect.session_object(self.spec, formats))

    def stated_formats(self, session: Mapping[str, Any]) -> StatedFormats:
        return self._dialect.stated_formats(session)

    def continues_after_hosted_calls(self, ended: ResponseEnded) -> bool:
        item_ids, self._new_mcp_calls = self._new_mcp_calls, []
        if ended.outcome == "completed":
            return bool(item_ids)
        for item_id in item_ids:  # these may never end
            self._on_mcp_ended(item_id, reply=False)
        return False

    def _on_mcp_called(self, event: Event) -> None:
        if event.item_id and self.queue.active and self._hosted.begin(event.item_id):
            self._new_mcp_calls.append(event.item_id)
            self.queue.on_tool_called(event.item_id)

    def _on_item_done(self, event: Event) -> None:
        self.reader.on_item_done(event)
        if event.item and event.item.type == "mcp_call":
            self._on_mcp_ended(event.item.id)

    def _on_mcp_ended(self, item_id: str | None, *, reply: bool = True) -> None:
        if item_id and self._hosted.end(item_id):
            self.queue.on_tool_answered(item_id, reply=reply)
