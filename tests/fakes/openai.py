"""OpenAI Realtime and Azure. Both directions are checked against the `openai` SDK's types."""

import base64
import itertools
import json
from functools import cache

from openai.types import realtime as ga
from openai.types.beta import realtime as preview
from pydantic import BaseModel, TypeAdapter

from tests.fakes.provider import KEY, FakeProvider, FakeSession
from tests.support import ALAW, MULAW, bytes_per_ms

_FORMATS = {"audio/pcmu": MULAW, "audio/pcma": ALAW, "audio/pcm": ("pcm", 24000)}
_FORMATS |= {"g711_ulaw": MULAW, "g711_alaw": ALAW, "pcm16": ("pcm", 24000)}
_USAGE = {"input_tokens": 25, "output_tokens": 35, "total_tokens": 60}
_USAGE["input_token_details"] = {"text_tokens": 5, "audio_tokens": 20}
_USAGE["output_token_details"] = {"text_tokens": 5, "audio_tokens": 30}

_adapter = cache(TypeAdapter)


def validate(kind, event):
    """The SDK's models let unknown fields through; the service does not."""

    def unknown_fields(value):
        if isinstance(value, BaseModel):
            yield from value.model_extra or ()
            value = list(vars(value).values())
        for each in value if isinstance(value, list) else ():
            yield from unknown_fields(each)

    assert not list(unknown_fields(_adapter(kind).validate_python(event))), event


def check_voice(voice):
    assert not str(voice).startswith("voice_"), "a custom voice is an object with an id"


class RealtimeSession(FakeSession):
    sdk = ga
    audio_event = "response.output_audio"
    assistant_text = "output_text"

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.received = []  # every event but audio
        self.settings = {}
        self.transcriber = None
        self.response_id = self.item_id = None
        self.lengths_ms, self.open_calls = {}, set()
        self._numbers = itertools.count(1)
        self._uncommitted_ms = 0
        self._requested = False
        self.tool_choices = []  # of each request for a response

    def count(self, kind):
        return sum(event["type"] == kind for event in self.received)

    async def emit(self, kind, **fields):
        event = {"type": kind, "event_id": f"event_{next(self._numbers)}", **fields}
        validate(self.sdk.RealtimeServerEvent, event)
        await self.send(event)

    async def error(self, code, message="It went wrong.", kind="invalid_request_error"):
        await self.emit("error", error={"type": kind, "code": code, "message": message})

    async def on_open(self):
        await self.emit("session.created", session={"type": "realtime"} if self.sdk is ga else {})

    async def add_item(self, item):
        steps = ("added", "done") if self.sdk is ga else ("created",)
        for step in steps:
            await self.emit(f"conversation.item.{step}", item=item)

    async def on_json(self, event):
        validate(self.sdk.RealtimeClientEvent, event)
        kind = event["type"]
        assert self.ready or kind == "session.update", f"{kind} before the session was ready"
        if kind == "input_audio_buffer.append":
            audio = base64.b64decode(event["audio"], validate=True)
            assert audio and (self.input_format[0] != "pcm" or len(audio) % 2 == 0)
            self.heard += audio
            self._uncommitted_ms += len(audio) / bytes_per_ms(self.input_format)
            return
        self.received.append(event)
        await getattr(self, "on_" + kind.replace(".", "_"))(event)

    async def on_session_update(self, event):
        await self.provider.may_get_ready.wait()
        self.settings = session = event["session"]
        self.instructions = session.get("instructions", "")
        self.tool_names = [tool.get("name") for tool in session.get("tools", ())]
        self.read_audio_settings(session)
        self.ready = True
        await self.emit("session.updated", session=self.provider.confirmed(self, session))

    def read_audio_settings(self, session):
        assert session["output_modalities"] == ["audio"]
        heard, spoken = (session["audio"][side]["format"] for side in ("input", "output"))
        assert all(("rate" in each) == (each["type"] == "audio/pcm") for each in (heard, spoken))
        self.input_format, self.output_format = _FORMATS[heard["type"]], _FORMATS[spoken["type"]]
        self.manual_turns = session["audio"]["input"]["turn_detection"] is None
        self.transcriber = (session["audio"]["input"].get("transcription") or {}).get("model")
        check_voice(session["audio"]["output"].get("voice"))

    async def on_conversation_item_create(self, event):
        item = event["item"]
        if item["type"] == "function_call_output":
            self.open_calls.remove(item["call_id"])
            is_json = item["output"].startswith(("{", "["))
            output = json.loads(item["output"]) if is_json else item["output"]
            self.tool_results.append((item["call_id"], output))
        else:
            (part,) = item["content"]
            assert part["type"] == ("input_text" if item["role"] == "user" else self.assistant_text)
            self.texts.append((item["role"], part["text"]))
        await self.add_item(item | {"id": f"item_{next(self._numbers)}"})

    async def on_response_create(self, event):
        assert not self._requested, "a second response.create"
        self.tool_choices.append(event.get("response", {}).get("tool_choice", "auto"))
        if self.response_id:  # the bridge cannot always know of the server's own response yet
            message = f"Conversation already has an active response in progress: {self.response_id}"
            await self.error("conversation_already_has_active_response", message)
        else:
            self._requested = True
            self.responses_due += 1

    async def on_response_cancel(self, event):
        if not self.response_id:
            await self.error("response_cancel_not_active", "no active response found")

    async def on_conversation_item_truncate(self, event):
        item_id, end_ms = event["item_id"], event["audio_end_ms"]
        assert type(end_ms) is int and 0 <= end_ms <= self.lengths_ms[item_id]
        self.truncations.append((item_id, end_ms))
        where = {"item_id": item_id, "content_index": 0, "audio_end_ms": end_ms}
        await self.emit("conversation.item.truncated", **where)

    async def on_input_audio_buffer_commit(self, event):
        assert self.manual_turns and self._uncommitted_ms >= 100
        self.committed_ms.append(self._uncommitted_ms)
        self._uncommitted_ms = 0
        self._turn_id = f"item_{next(self._numbers)}"
        await self.commit("Hello.")

    async def on_input_audio_buffer_clear(self, event):
        self._uncommitted_ms = 0

    async def refuse_request(self, *error):
        """An error comes in place of the response."""
        self._requested = False
        await self.error(*error)

    async def begin_response(self):
        self._requested, self.response_id = False, f"resp_{next(self._numbers)}"
        await self.emit("response.created", response={"id": self.response_id})

    async def end_response(self, status="completed", **fields):
        response, self.response_id = {"id": self.response_id, "status": status}, None
        await self.emit("response.done", response=response | {"usage": _USAGE} | fields)

    async def begin_reply(self):
        if not self.response_id:
            await self.begin_response()
        self.item_id = f"item_{next(self._numbers)}"
        self.lengths_ms[self.item_id] = 0
        self._where = {"response_id": self.response_id, "item_id": self.item_id}
        self._where |= {"output_index": 0, "content_index": 0}
        item = {"id": self.item_id, "type": "message", "role": "assistant", "content": []}
        where = {"response_id": self.response_id, "output_index": 0}
        await self.emit("response.output_item.added", item=item, **where)
        return self.item_id

    async def send_audio(self, audio):
        self.lengths_ms[self.item_id] += len(audio) / bytes_per_ms(self.output_format)
        delta = base64.b64encode(audio).decode()
        await self.emit(f"{self.audio_event}.delta", delta=delta, **self._where)

    async def end_item(self, text):
        await self.emit(f"{self.audio_event}_transcript.delta", delta=text, **self._where)
        await self.emit(f"{self.audio_event}.done", **self._where)
        await self.emit(f"{self.audio_event}_transcript.done", transcript=text, **self._where)

    async def end_reply(self, text, cancelled=False):
        await self.end_item(text)
        await self.end_response("cancelled" if cancelled else "completed")

    async def hear_speech(self):
        self._turn_id = f"item_{next(self._numbers)}"
        await self.emit(
            "input_audio_buffer.speech_started", item_id=self._turn_id, audio_start_ms=0
        )

    async def end_turn(self, text):
        await self.emit("input_audio_buffer.speech_stopped", item_id=self._turn_id, audio_end_ms=0)
        await self.commit(text)

    async def commit(self, text):
        await self.emit("input_audio_buffer.committed", item_id=self._turn_id)
        turn = {"type": "message", "role": "user", "content": [{"type": "input_audio"}]}
        await self.add_item(turn | {"id": self._turn_id})
        kind = "conversation.item.input_audio_transcription"
        where = {"item_id": self._turn_id, "content_index": 0}
        if self.transcriber in self.provider.transcribers:
            usage = {"type": "duration", "seconds": 1.5}
            await self.emit(f"{kind}.delta", delta=text, **where)
            await self.emit(f"{kind}.completed", transcript=text, usage=usage, **where)
        elif self.transcriber:  # only now does it show: the session took the name
            error = {"type": "server_error", "code": "DeploymentNotFound", "message": "It failed."}
            await self.emit(f"{kind}.failed", error=error, **where)

    async def call_tools(self, *calls, status="completed"):
        if not self.response_id:
            await self.begin_response()
        items = []
        for call_id, name, arguments in calls:
            self.open_calls.add(call_id)
            item = {"type": "function_call", "call_id": call_id, "name": name, "status": status}
            items.append(item | {"arguments": json.dumps(arguments)})
            where = {"response_id": self.response_id, "output_index": len(items)}
            await self.emit("response.output_item.done", item=items[-1], **where)
        await self.end_response(output=items)

    async def begin_mcp_call(self, item_id):
        self._mcp_where = {"response_id": self.response_id, "output_index": 0}
        called = {"item_id": item_id, "arguments": "{}"}
        await self.emit("response.mcp_call_arguments.done", **called, **self._mcp_where)
        await self.emit("response.mcp_call.in_progress", item_id=item_id, output_index=0)

    async def end_mcp_call(self, item_id, ending="completed"):
        """No response follows unless the client asks for one."""
        await self.emit(f"response.mcp_call.{ending}", item_id=item_id, output_index=0)
        if ending == "completed":
            item = {"type": "mcp_call", "id": item_id, "name": "search", "server_label": "notes"}
            item |= {"arguments": "{}", "output": "Found."}
            await self.emit("response.output_item.done", item=item, **self._mcp_where)


class PreviewSession(RealtimeSession):
    sdk = preview
    audio_event = "response.audio"
    assistant_text = "text"

    def read_audio_settings(self, session):
        assert session["modalities"] == ["audio", "text"]
        self.input_format = _FORMATS[session["input_audio_format"]]
        self.output_format = _FORMATS[session["output_audio_format"]]
        self.manual_turns = session["turn_detection"] is None
        self.transcriber = session.get("input_audio_transcription", {}).get("model")


class FakeOpenAI(FakeProvider):
    session_class = RealtimeSession
    transcribers = ("gpt-transcribe", "gpt-live-transcribe")  # on Azure, the deployments

    def table(self):
        return {"provider": "openai", "url": f"ws://{self.address}/v1/realtime", "api_key": KEY}

    def check_request(self, request):
        assert request.headers["Authorization"] == f"Bearer {KEY}"
        assert request.query["model"] and "OpenAI-Beta" not in request.headers

    def confirmed(self, session, asked):
        return asked


class FakePreview(FakeOpenAI):
    session_class = PreviewSession

    def table(self):
        return super().table() | {"provider": "openai-preview"}

    def check_request(self, request):
        assert request.headers["Authorization"] == f"Bearer {KEY}"
        assert request.headers["OpenAI-Beta"] == "realtime=v1"
        assert not request.query.get("model", "").startswith("gpt-4o"), "it is shut down"


class FakeAzure(FakeOpenAI):
    def table(self):
        url = f"ws://{self.address}/openai/v1/realtime"
        return {"provider": "azure", "url": url, "api_key": KEY, "name": "my deployment"}

    def check_request(self, request):
        assert request.headers["api-key"] == KEY and "Authorization" not in request.headers
        assert dict(request.query) == {"model": "my deployment"}
