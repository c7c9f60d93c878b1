"""Gemini Live. Both directions are checked against the `google-genai` SDK's types.

The order of its messages, and what each model refuses, are as the live service has shown them.
"""

import base64
import copy
import json
import re
import warnings

from google.genai import types

from tests.fakes.provider import KEY, FakeProvider, FakeSession
from tests.support import bytes_per_ms

PATH = "/ws/google.ai.generativelanguage.v1beta.GenerativeService.BidiGenerateContent"
USAGE = {
    "promptTokenCount": 25,
    "promptTokensDetails": [
        {"modality": "TEXT", "tokenCount": 5},
        {"modality": "AUDIO", "tokenCount": 20},
    ],
    "responseTokenCount": 30,
    "responseTokensDetails": [{"modality": "AUDIO", "tokenCount": 30}],
    "totalTokenCount": 55,
}


def validate(kind, message):
    """The SDK refuses unknown fields, but of an unknown enum value it only warns."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        return kind.model_validate_json(json.dumps(message))


def check_schema(schema):
    """The SDK's type also has fields that the Gemini API lacks."""
    assert not {"additionalProperties", "$ref", "ref", "defs"} & schema.keys()
    assert ("items" in schema) == (schema.get("type") == "ARRAY")
    assert "enum" not in schema or schema["type"] == "STRING"
    assert schema.get("properties") != {}
    assert set(schema.get("required", ())) <= set(schema.get("properties", ()))
    items = [schema["items"]] if "items" in schema else []
    for inner in (*schema.get("properties", {}).values(), *schema.get("anyOf", ()), *items):
        check_schema(inner)


def audio_part(audio, mime_type="audio/pcm;rate=24000"):
    return {"inlineData": {"mimeType": mime_type, "data": base64.b64encode(audio).decode()}}


class GeminiSession(FakeSession):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.input_format = ("pcm", 16000)
        self.setup = None
        self.results = []  # each function response, as the SDK reads it
        self.open_calls = {}
        self.activities = 0
        self.turn_open = False
        self.name = ""  # of the model
        self.parameters = {}  # by tool, as the model sees them
        self._blocking = True
        self._thinks_aside = False  # then it neither blocks on a tool nor takes `scheduling`
        self._awaits_history = False
        self._activity_began_ms = None

    async def emit(self, **message):
        for_sdk = copy.deepcopy(message)
        if activity := for_sdk.get("voiceActivity"):  # the SDK renames this field on its way in
            activity["voiceActivityType"] = activity.pop("type")
        validate(types.LiveServerMessage, for_sdk)
        await self.socket.send_bytes(json.dumps(message, indent=2).encode())

    async def content(self, **content):
        await self.emit(serverContent=content)

    @property
    def is_2_5(self):
        return "-2.5-" in self.name

    @property
    def is_half_cascade(self):
        return self.name == "gemini-live-2.5-flash"

    async def close(self, code, reason):
        await self.socket.close(code=code, message=reason.encode())

    async def on_json(self, message):
        ((kind, body),) = message.items()
        assert (kind == "setup") == (self.setup is None), "setup comes first, and once"
        if kind == "setup":
            await self.on_setup(body)
            return
        assert self.ready, f"{kind} before setupComplete"
        said = validate(types.LiveClientMessage, message)
        assert said.client_content or not self._awaits_history
        if said.client_content:
            assert said.client_content.turn_complete or not self._awaits_history
            self.responses_due += said.client_content.turn_complete and not self._awaits_history
            self._awaits_history = False
            roles = {"user": "user", "model": "assistant"}
            self.texts += [(roles[t.role], t.parts[0].text) for t in said.client_content.turns]
        elif said.tool_response:
            for result in said.tool_response.function_responses:
                await self.on_tool_result(result)
        else:
            assert len(body) == 1
            await self.on_input(said.realtime_input)

    async def on_setup(self, setup):
        self.setup, rest = setup, dict(setup)
        # The SDK sends this key, but its type for the message lacks it.
        turns = validate(types.RealtimeInputConfig, rest.pop("realtimeInputConfig", {}))
        read = validate(types.LiveClientSetup, rest)
        assert read.model.startswith(self.provider.model_prefix)
        self.name = read.model.rpartition("/")[2]
        assert read.generation_config.response_modalities == ["AUDIO"]
        detection = turns.automatic_activity_detection
        self.manual_turns = bool(detection and detection.disabled)
        self.instructions = read.system_instruction.parts[0].text if read.system_instruction else ""
        functions = [f for tool in read.tools or () for f in tool.function_declarations or ()]
        self.tool_names = [function.name for function in functions]
        for tool in setup.get("tools", ()):
            for function in tool.get("functionDeclarations", ()):  # it ignores a JSON Schema
                self.parameters[function["name"]] = function.get("parameters", {})
                check_schema(self.parameters[function["name"]])
        by_default = "BLOCKING" if self.is_2_5 or "-3.1-" in self.name else "NON_BLOCKING"
        self._blocking = all((f.behavior or by_default) == "BLOCKING" for f in functions)
        self._awaits_history = bool(read.history_config) and not self.is_2_5
        refusal = self._refusal(read.generation_config.thinking_config, functions)
        await self.provider.may_get_ready.wait()
        if self.provider.close_at_setup:
            await self.close(*self.provider.close_at_setup)
        elif refusal:
            await self.close(1007, refusal)
        elif self.handle and self.handle not in self.provider.handles:
            await self.close(1007, "Invalid session handle.")
        else:
            earlier = self.provider.sessions[:-1]
            assert not self.handle or all(each.closed for each in earlier), "resumed while open"
            self.ready = True
            await self.emit(setupComplete=self.provider.setup_complete)

    def _refusal(self, thinking, functions):
        level = thinking and thinking.thinking_level
        is_extended = "extended-thinking" in self.name
        is_4 = self.name == "gemini-4-live"
        self._thinks_aside = is_extended or (is_4 and level not in (None, "MINIMAL"))
        if is_extended and not level:
            return "Thinking level must be specified for this model"
        if level and (self.name == "gemini-3.8-live" or (is_extended and level == "MINIMAL")):
            return "Thinking level is not supported for this model"
        if self._thinks_aside and any(function.behavior == "BLOCKING" for function in functions):
            return "BLOCKING function calls are not supported for this model"
        return None

    @property
    def handle(self):
        return self.setup.get("sessionResumption", {}).get("handle")

    async def on_input(self, given):
        if given.audio:
            rate = re.fullmatch(r"audio/pcm;rate=(\d+)", given.audio.mime_type)[1]
            assert given.audio.data and len(given.audio.data) % 2 == 0
            assert not self.manual_turns or self._activity_began_ms is not None
            self.input_format = ("pcm", int(rate))
            self.heard += given.audio.data
        elif given.text:
            self.texts.append(("user", given.text))
            await self.interrupt()
            self.responses_due += 1
        elif given.activity_start:
            assert self.manual_turns and self._activity_began_ms is None
            self._activity_began_ms = self.heard_ms
            self.activities += 1
            await self.interrupt()
        else:
            assert given.activity_end and self._activity_began_ms is not None
            self.committed_ms.append(self.heard_ms - self._activity_began_ms)
            self._activity_began_ms = None
            self.responses_due += 1

    async def on_tool_result(self, result):
        if self._thinks_aside and result.scheduling:
            await self.close(1007, "Function response scheduling is not supported for this model")
            return
        assert self.open_calls.pop(result.id) == result.name
        self.results.append(result)
        self.tool_results.append((result.id, result.response.get("output", result.response)))
        if self.is_half_cascade and not self.open_calls:  # the answer is a turn of its own
            await self.content(generationComplete=True)
            await self.complete_turn(groundingMetadata={})
        if not self.open_calls if self._blocking else result.scheduling != "SILENT":
            self.responses_due += 1

    async def interrupt(self):
        """What new input of the client's does to a turn that is not complete."""
        if self.turn_open:
            if self._blocking and self.open_calls:
                await self.cancel_tools(*self.open_calls)
            await self.content(interrupted=True)
            await self.complete_turn()

    async def cancel_tools(self, *call_ids):
        self.open_calls = {k: v for k, v in self.open_calls.items() if k not in call_ids}
        await self.emit(toolCallCancellation={"ids": list(call_ids)})

    async def complete_turn(self, **details):
        self.turn_open = False
        await self.emit(serverContent={"turnComplete": True, **details}, usageMetadata=USAGE)

    async def give_handle(self, handle):
        self.provider.handles.add(handle)
        await self.emit(sessionResumptionUpdate={"newHandle": handle, "resumable": True})

    async def begin_reply(self):
        self.turn_open = True
        await self.content(**({"outputTranscription": {}} if self.is_half_cascade else {}))

    async def send_audio(self, audio):
        assert len(audio) % bytes_per_ms(self.output_format) == 0
        if self.name.startswith(("gemini-3.8-", "gemini-4-")):
            await self.emit()
        part = audio_part(audio, "audio/pcm") if self.is_half_cascade else audio_part(audio)
        await self.content(modelTurn={"role": "model", "parts": [part]})

    async def end_reply(self, text, cancelled=False):
        await self.content(outputTranscription={"text": text})
        if not cancelled:
            await self.content(generationComplete=True)
        if cancelled or not self.provider.holds_turn_complete:
            await self.complete_turn()

    async def hear_speech(self):
        if not self.is_2_5:
            await self.emit(voiceActivity={"type": "ACTIVITY_START", "audioOffset": "1.200s"})
        await self.content(interrupted=True)

    async def end_turn(self, text):
        for fragment in re.findall(r" ?\S+", text):
            await self.content(inputTranscription={"text": fragment})

    async def call_tools(self, *calls):
        self.turn_open = True
        self.open_calls |= {call_id: name for call_id, name, _ in calls}
        listed = [{"id": call_id, "name": name, "args": args} for call_id, name, args in calls]
        await self.emit(toolCall={"functionCalls": listed})
        if not self._blocking:
            await self.content(generationComplete=True)
            await self.complete_turn()


class FakeGemini(FakeProvider):
    session_class = GeminiSession
    takes_g711 = truncates = False
    model_prefix, setup_complete = "models/", {}

    def __init__(self):
        super().__init__()
        self.handles = set()
        self.close_at_setup = None  # a code and a reason
        self.holds_turn_complete = False  # as the service does, while it thinks that audio plays

    def table(self):
        return {"provider": "gemini", "url": f"ws://{self.address}{PATH}", "api_key": KEY}

    def check_request(self, request):
        assert request.headers["x-goog-api-key"] == KEY
        assert request.path.endswith(PATH) and not request.query
