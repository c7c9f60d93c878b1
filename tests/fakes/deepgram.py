"""Deepgram's Voice Agent, from its docs. The SDK's types check every message, both ways."""

import json
import typing

from deepgram.agent.v1 import types
from deepgram.agent.v1.socket_client import V1SocketClientResponse
from pydantic import BaseModel

from tests.fakes.provider import KEY, FakeProvider, FakeSession

FROM_CLIENT = {
    "Settings": types.AgentV1Settings,
    "KeepAlive": types.AgentV1KeepAlive,
    "InjectUserMessage": types.AgentV1InjectUserMessage,
    "FunctionCallResponse": types.AgentV1SendFunctionCallResponse,
}
FROM_SERVER = {
    kind.model_fields["type"].default: kind
    for kind in typing.get_args(V1SocketClientResponse)
    if isinstance(kind, type) and issubclass(kind, BaseModel)
} | {"History": types.ConversationHistoryMessage}
ENCODINGS = {"mulaw": "mulaw", "alaw": "alaw", "linear16": "pcm"}
# Documented, but missing from the SDK's types.
UNTYPED_FIELDS, UNTYPED_EVENTS = {"thought_signature"}, {"EndOfTurn"}


def unknown_fields(parsed):
    """The SDKs' types let any field through, and keep those that they do not know apart."""
    if isinstance(parsed, list | dict):
        parts = parsed.values() if isinstance(parsed, dict) else parsed
        return {name for part in parts for name in unknown_fields(part)}
    if not isinstance(parsed, BaseModel):
        return set()
    return {*(parsed.model_extra or ()), *unknown_fields(vars(parsed))}


class DeepgramSession(FakeSession):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.settings, self.open_calls, self.results = None, set(), []
        self.keep_alives = self.replies = 0
        self.is_speaking = self.has_flux = False

    async def send(self, message):
        if message["type"] not in UNTYPED_EVENTS:
            assert not unknown_fields(FROM_SERVER[message["type"]].model_validate(message))
        await super().send(message)

    async def error(self, code, description):
        await self.send({"type": "Error", "code": code, "description": description})
        await self.socket.close()

    async def on_open(self):
        await self.send({"type": "Welcome", "request_id": "request-1"})

    async def on_json(self, message):
        kind = message["type"]
        assert unknown_fields(FROM_CLIENT[kind].model_validate(message)) <= UNTYPED_FIELDS
        assert self.ready != (kind == "Settings"), "Settings must come first, and once"
        if kind == "Settings":
            await self.on_settings(message)
        elif kind == "KeepAlive":
            self.keep_alives += 1
        elif kind == "InjectUserMessage":
            await self.on_text_turn(message["content"])
        else:
            self.open_calls.remove(message["id"])
            self.results.append(message)
            self.tool_results.append((message["id"], json.loads(message["content"])))
            self.responses_due += not self.open_calls

    async def on_settings(self, settings):
        self.settings, agent = settings, settings["agent"]
        heard, spoken = settings["audio"]["input"], settings["audio"]["output"]
        assert spoken["container"] == "none"
        self.input_format = (ENCODINGS[heard["encoding"]], heard["sample_rate"])
        self.output_format = (ENCODINGS[spoken["encoding"]], spoken["sample_rate"])
        for stage in agent.keys() & {"listen", "speak"}:
            provider = agent[stage]["provider"]
            is_flux = provider.get("model", "").startswith("flux")
            assert is_flux == (provider.get("version") == "v2"), "Flux is the second version"
        self.has_flux = agent["listen"]["provider"].get("version") == "v2"
        self.instructions = agent["think"].get("prompt", "")
        self.tool_names = [each["name"] for each in agent["think"].get("functions", ())]
        history = agent.get("context", {}).get("messages", ())
        self.texts += [(each["role"], each["content"]) for each in history]
        await self.provider.may_get_ready.wait()
        if self.provider.setup_error:
            await self.error(*self.provider.setup_error)
            return
        if len(self.instructions) > 25_000:
            await self.send({"type": "Warning", "code": "PROMPT_TOO_LONG", "description": "Cut."})
        await self.send({"type": "SettingsApplied"})
        self.ready = True

    async def on_text_turn(self, text):
        """It is taken for speech in every way."""
        await self.hear_speech()
        await self.say("user", text)
        self.texts.append(("user", text))
        self.responses_due += 1

    async def on_binary(self, data):
        assert self.ready and data
        self.heard += data

    async def say(self, role, text):
        await self.send({"type": "ConversationText", "role": role, "content": text})
        await self.send({"type": "History", "role": role, "content": text})

    async def begin_reply(self):
        self.replies += 1
        self.is_speaking = True
        return f"reply-{self.replies}"

    async def send_audio(self, audio):
        await self.socket.send_bytes(audio)

    async def end_reply(self, text, cancelled=False):
        if not cancelled:
            await self.say("assistant", text)
            await self.send({"type": "LatencyReport", "total_latency": 0.7})
            await self.send({"type": "AgentAudioDone"})
        self.is_speaking = False

    async def hear_speech(self):
        await self.send({"type": "UserStartedSpeaking"})
        if self.is_speaking:
            self.is_speaking = False
            await self.send({"type": "AgentAudioDone"})
        if self.open_calls:
            functions = [{"id": each, "name": "find"} for each in sorted(self.open_calls)]
            self.open_calls = set()
            await self.send({"type": "FunctionCallCancelled", "functions": functions})

    async def end_turn(self, text):
        await self.say("user", text)
        if self.has_flux:
            await self.send({"type": "EndOfTurn", "trigger": "model"})

    async def call_tools(self, *calls, **fields):
        functions = [
            {"id": call_id, "name": name, "arguments": json.dumps(arguments), "client_side": True}
            | fields
            for call_id, name, arguments in calls
        ]
        self.open_calls |= {each["id"] for each in functions if each["client_side"]}
        await self.send({"type": "FunctionCallRequest", "functions": functions})


class FakeDeepgram(FakeProvider):
    session_class = DeepgramSession
    takes_manual_turns = truncates = False
    setup_error = None  # a code and a description

    def table(self):
        url = f"ws://{self.address}/v1/agent/converse"
        return {"provider": "deepgram", "url": url, "api_key": KEY}

    def check_request(self, request):
        assert request.path == "/v1/agent/converse" and not request.query
        assert request.headers["Authorization"] == f"Token {KEY}"
