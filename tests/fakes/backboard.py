"""Backboard Realtime. The vendor's SDK is run against it in tests/models/test_backboard_sdk.py."""

import base64
import itertools

from aiohttp import web
from backboard import Assistant, RealtimeEvent, RealtimeToolOutput
from openai.types.realtime import RealtimeClientEvent, RealtimeSessionCreateRequest

from tests.fakes.openai import validate
from tests.fakes.provider import KEY, FakeProvider, FakeSession
from tests.support import bytes_per_ms

ASSISTANT_ID = "00000000-0000-4000-8000-000000000001"
_SETUP_KEYS = {"provider", "model", "provider_options", "thread_id", "assistant_id", "tools"}
_SETUP_KEYS |= {"system_prompt", "memory", "memory_pro", "web_search"}
_SETUP_KEYS |= {
    f"{medium}_{key}"
    for medium in ("image", "video")
    for key in ("generation", "model_provider", "model_name", "config")
}
_NOT_IN_THE_SDK = {"provider", "model", "encoding", "sample_rate", "channels", "code", "status"}
RETIRING = "gpt-4o-mini-transcribe"  # the default, which OpenAI shuts down on 2027-02-26


def stated(audio_format):
    return {"encoding": "pcm16", "sample_rate": audio_format[1], "channels": 1}


class BackboardSession(FakeSession):
    """With OpenAI behind it."""

    usage = {"output_tokens": 35, "output_token_details": {"text_tokens": 5, "audio_tokens": 30}}

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.setup = self.thread_id = self.item_id = None
        self.received = []  # every message but the setup and audio
        self.open_calls = {}
        self.busy = self.stopped = False
        self.tool_choice = "auto"
        self.tool_choices = []  # in force for each response that the bridge has caused
        self.last_words = []  # the events that follow `stop`
        self._numbers = itertools.count(1)
        self._uncommitted_ms = 0

    def count(self, kind):
        return sum(message["type"] == kind for message in self.received)

    async def emit(self, kind, **fields):
        assert fields.keys() <= RealtimeEvent.__annotations__.keys() | _NOT_IN_THE_SDK
        await self.send({"type": kind, **fields})

    async def on_binary(self, data):
        assert self.ready and not self.stopped and data and len(data) % 2 == 0
        self.heard += data
        self._uncommitted_ms += len(data) / bytes_per_ms(self.input_format)

    async def on_json(self, message):
        if self.setup is None:
            await self.on_setup(message)
            return
        assert self.ready and not self.stopped
        self.received.append(message)
        fields = {key: value for key, value in message.items() if key != "type"}
        await getattr(self, "on_" + message["type"].replace(".", "_"))(**fields)

    async def on_setup(self, setup):
        provider, self.setup = self.provider, setup
        assert setup.keys() <= _SETUP_KEYS and not {"memory", "memory_pro"} <= setup.keys()
        assert setup.get("memory", setup.get("memory_pro", "off")) in ("off", "Readonly", "Auto")
        assert f"{setup['provider']}/{setup['model']}" == provider.name
        assert all(tool.keys() == {"type", "function"} for tool in setup.get("tools", ()))
        self.instructions = setup.get("system_prompt", "")
        saved = provider.saved_tools if {"assistant_id", "thread_id"} & setup.keys() else []
        self.tool_names = [tool["function"]["name"] for tool in setup.get("tools", saved)]
        self.read_options(setup["provider_options"])
        await provider.may_get_ready.wait()
        thread_id = setup.get("thread_id") or f"thread-{len(provider.sessions)}"
        taken = any(s.thread_id == thread_id and not s.closed for s in provider.sessions)
        if error := {"message": "The thread is in use."} if taken else provider.setup_error:
            await self.emit("error", **error)
            return
        self.thread_id, self.thread = thread_id, provider.threads.setdefault(thread_id, [])
        self.texts += self.thread
        self.input_format, self.output_format = provider.formats
        await self.emit("provider.event", event={"type": "session.created"})
        self.ready = True
        begin = {"session_id": "s", "thread_id": thread_id}
        begin["assistant_id"] = setup.get("assistant_id", f"assistant-of-{thread_id}")
        begin["input_format"], begin["output_format"] = map(stated, provider.formats)
        await self.emit("session.begin", **begin | provider.begin_changes)

    def read_options(self, options):
        validate(RealtimeSessionCreateRequest, {"type": "realtime"} | options)
        heard = options.get("audio", {}).get("input", {})
        self.manual_turns = heard.get("turn_detection", {}) is None
        transcription = heard.get("transcription", {})
        self.transcriber = transcription is not None and transcription.get("model", RETIRING)

    def respond(self):
        assert not self.busy, "a request while a response is running or due"
        self.busy = True
        self.responses_due += 1
        self.tool_choices.append(self.tool_choice)

    async def on_text(self, text):
        self.texts.append(("user", text))
        self.thread.append(("user", text))
        self.respond()

    async def on_commit(self):
        assert self.manual_turns and self._uncommitted_ms >= 100
        self.committed_ms.append(self._uncommitted_ms)
        self._uncommitted_ms = 0
        self.respond()

    async def on_cancel(self):
        if not self.busy:
            await self.emit("error", message="There is no active response.")

    async def on_tool_outputs(self, outputs):
        assert outputs
        for each in outputs:
            assert each.keys() == RealtimeToolOutput.__annotations__.keys()
            assert self.open_calls.pop(each["tool_call_id"]) == each["name"]
            self.tool_results.append((each["tool_call_id"], each["output"]))
        if not self.open_calls:
            self.responses_due += 1
            self.tool_choices.append(self.tool_choice)

    async def on_provider_event(self, event):
        validate(RealtimeClientEvent, event)
        if event["type"] == "conversation.item.create":
            self.texts.append((event["item"]["role"], event["item"]["content"][0]["text"]))
        elif event["type"] == "conversation.item.truncate":
            self.truncations.append((event["item_id"], event["audio_end_ms"]))
        elif event["type"] == "session.update":
            self.tool_choice = event["session"]["tool_choice"]
        else:
            assert event["type"] == "input_audio_buffer.clear"
            self._uncommitted_ms = 0

    async def on_stop(self):
        self.stopped = True
        for kind, fields in self.last_words:
            await self.emit(kind, **fields)
        if self.provider.answers_stop:
            await self.emit("session.ended")

    async def begin_reply(self):
        self.busy, self.item_id = True, f"item_{next(self._numbers)}"
        return self.item_id

    async def send_audio(self, audio):
        fields = {"data": base64.b64encode(audio).decode(), **stated(self.output_format)}
        ids = {"item_id": self.item_id} if self.provider.names_items else {}
        await self.emit("audio.delta", **fields, **ids)

    async def transcribe(self, role, item_id, text):
        for piece in (text[:4], text[4:]):
            await self.emit("transcript.delta", role=role, item_id=item_id, text=piece)
        await self.emit("transcript.final", role=role, item_id=item_id, text=text)
        self.thread.append((role, text))

    async def end_response(self, **fields):
        self.busy = False
        await self.emit("response.done", usage=self.usage, **fields)

    async def end_reply(self, text, cancelled=False):
        await self.transcribe("assistant", self.item_id, text)
        await self.end_response()

    async def hear_speech(self):
        await self.emit("provider.event", event={"type": "input_audio_buffer.speech_started"})

    async def end_turn(self, text):
        await self.transcribe("user", f"item_{next(self._numbers)}", text)

    async def announce_calls(self, *calls, hosted=False):
        self.busy = False
        for call_id, name, arguments in calls:
            self.open_calls |= {} if hosted else {call_id: name}
            call = {"tool_call_id": call_id, "name": name, "arguments": arguments}
            await self.emit("tool.call", **call, hosted=hosted)

    async def call_tools(self, *calls):
        await self.announce_calls(*calls)
        await self.end_response()

    async def cancel_tools(self, *call_ids):
        for call_id in call_ids:
            del self.open_calls[call_id]
        await self.emit("tool.cancelled", tool_call_ids=call_ids)


class GoogleSession(BackboardSession):
    """With Google behind it, whose tools block: no `response.done` comes before their results."""

    usage = {"promptTokenCount": 20, "responseTokenCount": 30}

    def read_options(self, options):
        assert options.keys() <= {"generationConfig", "realtimeInputConfig"}

    async def on_provider_event(self, event):
        assert event["clientContent"]["turnComplete"] is False
        for turn in event["clientContent"]["turns"]:
            role = {"user": "user", "model": "assistant"}[turn["role"]]
            self.texts.append((role, turn["parts"][0]["text"]))

    async def hear_speech(self):
        await self.emit("interrupted")

    async def call_tools(self, *calls):
        await self.announce_calls(*calls)


class FakeBackboard(FakeProvider):
    session_class = BackboardSession
    takes_g711 = truncates = False

    name = "openai/gpt-realtime-2.1-mini"
    formats = (("pcm", 24000), ("pcm", 24000))
    catalogue = ["openai/gpt-realtime-2.1-mini", "google/gemini-3.8-live"]
    capabilities, saved_tools = None, []
    setup_error, begin_changes = None, {}
    names_items, answers_stop = False, True

    def __init__(self):
        super().__init__()
        self.threads = {}

    def table(self):
        url = f"ws://{self.address}/api/threads/realtime"
        return {"provider": "backboard", "url": url, "api_key": KEY, "name": self.name}

    def check_request(self, request):
        assert request.headers["X-API-Key"] == KEY and request.path_qs == "/api/threads/realtime"

    async def handle(self, request):
        if self.refusal or request.path == "/api/threads/realtime":
            return await super().handle(request)
        assert request.headers["X-API-Key"] == KEY
        if request.path == f"/api/assistants/{ASSISTANT_ID}":
            assistant = {"assistant_id": ASSISTANT_ID, "name": "Shop", "tools": self.saved_tools}
            assistant["created_at"] = "2027-01-02T09:00:00Z"
            Assistant.model_validate(assistant)
            return web.json_response(assistant)
        if request.path != "/api/models":
            return web.Response(status=404)
        assert request.query["model_type"] == "realtime"
        models = [
            {"provider": provider, "name": name, "model_type": "realtime", "context_limit": 32000}
            | {"realtime_capabilities": self.capabilities}
            for provider, name in (each.split("/") for each in self.catalogue)
        ]
        return web.json_response({"models": models, "total": len(models)})


class FakeBackboardGoogle(FakeBackboard):
    session_class = GoogleSession
    takes_manual_turns = False

    name = "google/gemini-3.8-live"
    formats = (("pcm", 16000), ("pcm", 24000))
