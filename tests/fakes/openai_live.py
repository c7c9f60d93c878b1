"""GPT-Live. Both directions are checked against the `openai` SDK's types."""

import base64
import itertools
import json
import re
import time

from openai.types import live
from openai.types.responses import ResponseStreamEvent

from tests.fakes.openai import check_voice, validate
from tests.fakes.provider import KEY, FakeProvider, FakeSession
from tests.support import ALAW, MULAW, encode

_FORMATS = {("audio/pcmu", 8000): MULAW, ("audio/pcma", 8000): ALAW}
_FORMATS |= {("audio/pcm", rate): ("pcm", rate) for rate in (16000, 24000)}
_BACKEND_USAGE = {"input_tokens": 25, "output_tokens": 7, "total_tokens": 32}
_BACKEND_USAGE["input_tokens_details"] = {"cached_tokens": 10, "cache_write_tokens": 0}
_BACKEND_USAGE["output_tokens_details"] = {"reasoning_tokens": 2}


class LiveSession(FakeSession):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.settings = None
        self.received = []  # every event but audio
        self.open_calls = set()
        self.billed_s = 0
        self.typed = []  # messages that wait for the backend to be run
        self.tool_choice = "auto"
        self.tool_choices = []  # in force at each continuation of the backend
        self._backend_running = False
        self._timeline_ms = 0
        self._numbers = itertools.count(1)

    def notes(self, kind):
        return [e["content"] for e in self.received if e["type"] == f"session.{kind}.append"]

    def silence(self, duration_ms):
        return encode(bytes(self.output_format[1] * duration_ms // 500), self.output_format)

    async def emit(self, kind, **fields):
        event = {"type": kind, **fields}
        if kind != "session.output_audio.delta":
            event["event_id"] = f"event_{next(self._numbers)}"
        validate(live.ServerEvent, event)
        await self.send(event)

    async def error(self, code, message="It went wrong."):
        error = {"type": "invalid_request_error", "code": code, "message": message}
        await self.emit("error", error=error)

    async def on_json(self, event):
        validate(live.ClientEvent, event)
        kind = event["type"]
        assert self.ready != (kind == "session.start"), f"{kind} out of turn"
        if kind != "session.input_audio.append":
            self.received.append(event)
        if kind.endswith(".append") and "content" in event:
            await self.on_note(kind.split(".")[1], event)
        else:
            await getattr(self, "on_" + kind.replace(".", "_"))(event)

    async def on_session_start(self, event):
        self.settings = session = event["session"]
        stated = session["audio"]["format"]
        self.input_format = self.output_format = _FORMATS[stated["type"], stated["rate"]]
        check_voice(session["audio"].get("output", {}).get("voice"))
        self.instructions = session.get("instructions", "")
        tools = session["delegation"]["responses"].get("tools", ())
        self.tool_names = [tool.get("name") for tool in tools]
        said = [(item["role"], item["content"][0]["text"]) for item in session.get("input", ())]
        assert len(said) <= 128 and sum(len(text.encode()) for _, text in said) <= 2 * 8192
        self.texts += [each for each in said if each[0] != "developer"]
        await self.provider.may_get_ready.wait()
        if self.provider.setup_error:
            await self.error(self.provider.setup_error)
            return
        self.ready = True
        await self.emit("session.started", session=self.snapshot())
        if session["delegation"]["responses"]["model"] in self.provider.refused_backends:
            await self.error("responses_validation_failed", "The backend cannot be used.")

    async def on_session_update(self, event):
        self.tool_choice = event["session"]["delegation"]["responses"]["tool_choice"]
        await self.emit("session.updated", session=self.snapshot())

    def snapshot(self):
        expires_at = int(time.time() + self.provider.lasts_s)
        known = {"id": "live_1", "status": "active", "expires_at": expires_at}
        return self.settings | known | self.provider.overrides

    async def on_session_input_audio_append(self, event):
        audio = base64.b64decode(event["audio"], validate=True)
        assert audio and (self.input_format[0] != "pcm" or len(audio) % 2 == 0)
        self.heard += audio

    async def on_note(self, kind, event):
        assert event["delegation_id"] is None
        assert 0 < len(event["content"].encode()) <= 500  # the most that is surely 500 tokens
        await self.emit(f"session.{kind}.appended", start_ms=0, end_ms=0)
        asks_for_speech = kind == "instructions" and re.search("Greet|Respond", event["content"])
        if kind == "commentary" or asks_for_speech:
            self.texts.append(("user", event["content"]))
            self.responses_due += 1

    async def on_response_item_create(self, event):
        item = event["item"]
        if item["type"] == "function_call_output":
            self.open_calls.remove(item["call_id"])
            is_json = item["output"].startswith(("{", "["))
            output = json.loads(item["output"]) if is_json else item["output"]
            self.tool_results.append((item["call_id"], output))
        else:
            self.typed.append((item["role"], item["content"][0]["text"]))

    async def on_response_create(self, event):
        assert not self.open_calls, "function_call_outputs_required"
        assert self.typed or not self._backend_running, "nothing to run it on"
        typed, self.typed = self.typed, []
        self.texts += typed
        self.tool_choices.append(self.tool_choice)
        self.responses_due += 1
        if typed and self.provider.backend_ending:
            await self.begin_backend()
            await self.end_backend(**self.provider.backend_ending)

    async def on_session_close(self, event):
        await self.end_session("close_requested")

    async def end_session(self, reason):
        self.billed_s += 1
        usage = {"seconds": self.billed_s}
        await self.emit("session.closed", reason=reason, usage=usage, session=self.snapshot())

    async def transcribe(self, side, text, gap_ms=2000):
        self._timeline_ms += gap_ms
        for fragment in re.findall(r" ?\S+", text):
            span = {"start_ms": self._timeline_ms, "end_ms": self._timeline_ms + 200}
            self._timeline_ms += 200
            await self.emit(f"session.{side}_transcript.delta", delta=fragment, **span)

    async def begin_reply(self):
        pass

    async def send_audio(self, audio):
        await self.emit("session.output_audio.delta", delta=base64.b64encode(audio).decode())

    async def send_silence(self, duration_ms):
        for _ in range(duration_ms // 100):
            await self.send_audio(self.silence(100))

    async def end_reply(self, text, cancelled=False):
        await self.transcribe("output", text, gap_ms=0)
        await self.send_silence(1000)
        self.billed_s += 3
        await self.emit("session.usage.updated", usage={"seconds": self.billed_s})

    async def hear_speech(self):
        pass

    async def end_turn(self, text):
        await self.transcribe("input", text)

    async def backend(self, kind, **fields):
        event = {"type": kind, "sequence_number": next(self._numbers), **fields}
        validate(ResponseStreamEvent, event)
        await self.emit("response.event", event=event, delegation_id="delegation_1")

    async def _backend_response(self, kind, **fields):
        response = {"id": "resp_1", "object": "response", "created_at": 0, "model": "backend"}
        response |= {"output": [], "tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
        await self.backend(f"response.{kind}", response=response | fields)

    async def begin_backend(self):
        self._backend_running = True
        await self._backend_response("created")
        await self._backend_response("in_progress")

    async def end_backend(self, kind="completed", **fields):
        self._backend_running = False
        if kind == "failed":
            self.open_calls.clear()
        await self._backend_response(kind, usage=_BACKEND_USAGE, **fields)

    async def call_tools(self, *calls, ends=True):
        delegation = {"id": "delegation_1", "type": "delegation", "target": "responses"}
        await self.emit("session.delegation.created", delegation=delegation, offset_ms=0)
        await self.begin_backend()
        items = [{"type": "reasoning", "id": "rs_1", "summary": []}]
        for call_id, name, arguments in calls:
            self.open_calls.add(call_id)
            item = {"type": "function_call", "call_id": call_id, "name": name}
            items.append(item | {"arguments": json.dumps(arguments), "status": "completed"})
        for index, item in enumerate(items):
            await self.backend("response.output_item.done", item=item, output_index=index)
        if ends:
            await self.end_backend()


class FakeLive(FakeProvider):
    session_class = LiveSession
    takes_manual_turns = truncates = signals_barge_in = sends_late_audio = False
    path = "/v1/live/sessions"

    def __init__(self):
        super().__init__()
        self.setup_error = None  # a code
        self.overrides = {}  # of the session object that it reports
        self.lasts_s = 7200
        self.refused_backends = ("gpt-live-transcribe",)
        self.backend_ending = None  # how it answers a typed message, if it does so by itself

    def table(self):
        return {"provider": "openai-live", "url": f"ws://{self.address}{self.path}", "api_key": KEY}

    def check_request(self, request):
        assert request.headers["Authorization"] == f"Bearer {KEY}"
        assert request.path == self.path and not request.query
