"""ElevenLabs Agents: the stored agent, the workspace's tools, and the conversation.

The orders and fields follow recordings of the service. The SDK's types check what is sent to it.
"""

import base64
import json
import re
import secrets

from aiohttp import web
from elevenlabs import types
from elevenlabs.types import ConversationInitiationClientDataRequestInput as Initiation
from elevenlabs.types import ToolRequestModel

from tests.fakes.deepgram import unknown_fields
from tests.fakes.provider import KEY, FakeProvider, FakeSession

AGENT_ID = "agent_made_up"
ROOT = "/v1/convai/"
SCHEMA_KEYS = {"type", "description", "enum", "items", "properties", "required"}
CLIENT_FIELDS = {
    "pong": {"event_id"},
    "user_activity": set(),
    "user_message": {"text"},
    "contextual_update": {"text"},
    "client_tool_result": {"tool_call_id", "result", "is_error"},
    "mcp_tool_approval_result": {"tool_call_id", "is_approved"},
}
# Named here, since the SDK loads each type at its first use, which would stall a call.
AGENT_TYPES = {
    "conversation_config": types.ConversationalConfig,
    "platform_settings": types.AgentPlatformSettingsRequestModel,
}
SERVER_TYPES = {
    "agent_response_event": types.AgentResponseClientEventData,
    "agent_tool_request": types.AgentToolRequestClientEventData,
    "agent_tool_response": types.AgentToolResponseClientEventData,
    "client_tool_call": types.ClientToolCallClientEventData,
    "context_usage_event": types.ContextUsageClientEventData,
}


def new_agent():
    """As the dashboard makes one."""
    end_call = {"type": "system", "name": "end_call", "params": {"system_tool_type": "end_call"}}
    prompt = {"prompt": "Be helpful.", "tool_ids": [], "built_in_tools": {"end_call": end_call}}
    events = ["audio", "interruption", "agent_response", "user_transcript"]
    overrides = {
        "tts": dict.fromkeys(["model_id", "voice_id", "stability", "speed"], False),
        "conversation": {"text_only": False, "max_duration_seconds": False},
        "agent": {
            "first_message": False,
            "language": False,
            "prompt": dict.fromkeys(["prompt", "llm", "tool_ids"], False),
        },
    }
    return {
        "agent_id": AGENT_ID,
        "name": "Reception",
        "metadata": {"created_at_unix_secs": 1, "updated_at_unix_secs": 1},
        "conversation_config": {
            "asr": {"user_input_audio_format": "pcm_16000"},
            "turn": {"turn_timeout": 7.0, "silence_end_call_timeout": -1.0},
            "tts": {"agent_output_audio_format": "pcm_16000"},
            "conversation": {
                "text_only": False,
                "max_duration_seconds": 600,
                "client_events": [*events, "agent_response_correction"],
            },
            "agent": {"first_message": "Hello! How can I help?", "prompt": prompt},
        },
        "platform_settings": {
            "overrides": {"conversation_config_override": overrides, "custom_llm_extra_body": False}
        },
    }


def patch(table, changes):
    for key, value in changes.items():
        if isinstance(value, dict) and isinstance(table.get(key), dict):
            patch(table[key], value)
        else:
            table[key] = value


def forbidden_fields(overrides, allowed):
    for key, value in overrides.items():
        if isinstance(value, dict):
            yield from forbidden_fields(value, allowed.get(key, {}))
        elif not allowed.get(key):
            yield key


def stored_schema(schema, is_root=False):
    """Refuses what the service refuses, and adds the fields that it adds."""
    assert schema.keys() <= SCHEMA_KEYS and isinstance(schema["type"], str)
    assert is_root or schema.get("description"), "every parameter needs a description"
    stored = {"description": "", "dynamic_variable": "", "is_omitted": False} | schema
    if schema["type"] == "object":
        properties = schema.get("properties", {})
        return stored | {"properties": {k: stored_schema(v) for k, v in properties.items()}}
    if schema["type"] == "array":
        return stored | {"items": stored_schema(schema["items"])}
    return {"enum": None, "constant_value": ""} | stored


def audio_format(name):
    encoding, rate_hz = name.split("_")
    return {"ulaw": "mulaw"}.get(encoding, encoding), int(rate_hz)


class ElevenLabsSession(FakeSession):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.initiation, self.open_calls, self.received = None, {}, []
        self.turn_id = self.reply_id = 1  # each is an `event_id`
        self.is_playing = self.is_generating = False  # as far as the server can tell

    def sent(self, kind):
        return [message for message in self.received if message["type"] == kind]

    async def event(self, kind, key=None, **fields):
        key = key or f"{kind}_event"
        if key in SERVER_TYPES:
            assert not unknown_fields(SERVER_TYPES[key].model_validate(fields))
        await self.send({key: fields, "type": kind})

    async def optional_event(self, kind, key=None, **fields):
        if kind in self.provider.config["conversation"]["client_events"]:
            await self.event(kind, key, **fields)

    async def on_json(self, message):
        if message.keys() == {"user_audio_chunk"}:
            assert self.initiation
            self.heard += base64.b64decode(message["user_audio_chunk"], validate=True)
            return
        self.received.append(message)
        kind, fields = message["type"], {k: v for k, v in message.items() if k != "type"}
        if self.initiation is None:
            assert kind == "conversation_initiation_client_data"
            await self.on_initiation(fields)
            return
        assert fields.keys() == CLIENT_FIELDS[kind]
        if kind == "user_message":
            await self.on_text_turn(fields["text"])
        elif kind == "client_tool_result":
            await self.on_result(**fields)

    async def on_initiation(self, data):
        parsed = Initiation.model_validate(data)
        assert not unknown_fields(parsed)
        self.initiation, config = data, self.provider.config
        overrides = data.get("conversation_config_override", {})
        agent = overrides.get("agent", {})
        self.instructions = agent.get("prompt", config["agent"]["prompt"]).get("prompt", "")
        self.tool_names = [tool["name"] for tool in self.provider.attached_tools()]
        await self.provider.may_get_ready.wait()
        allowed = self.provider.agent["platform_settings"]["overrides"]
        for field in forbidden_fields(overrides, allowed["conversation_config_override"]):
            await self.close(1008, f"Override for field '{field}' is not allowed by config.")
            return
        for name in re.findall(r"\{\{(\w+)\}\}", self.instructions):
            assert name in data.get("dynamic_variables", {}), "a dynamic variable has no value"
        heard = config["asr"]["user_input_audio_format"]
        spoken = config["tts"]["agent_output_audio_format"]
        self.input_format, self.output_format = audio_format(heard), audio_format(spoken)
        await self.event(
            "conversation_initiation_metadata",
            conversation_id="conv_1",
            agent_output_audio_format=spoken,
            user_input_audio_format=heard,
            persistent_session_token=None,
        )
        await self.event("ping", event_id=1, ping_ms=None)
        self.ready = True
        if first_message := agent.get("first_message", config["agent"]["first_message"]):
            await self.send_tone(200, pitch_hz=300)
            await self.write(first_message)  # with no `context_usage`, since no model ran

    async def on_text_turn(self, text):
        """The interruption has the id of the answer that follows, unlike one by speech."""
        self.turn_id += 1
        if self.is_playing:
            await self.interrupt()
        self.texts.append(("user", text))
        self.responses_due += 1

    async def on_result(self, tool_call_id, result, is_error):
        name = self.open_calls.pop(tool_call_id)
        self.tool_results.append((tool_call_id, "hidden" if is_error else json.loads(result)))
        self.responses_due += not self.open_calls
        await self.report_tool(tool_call_id, name, "client", is_error)

    async def report_tool(self, call_id, name, kind, is_error=False):
        await self.optional_event(
            "agent_tool_response",
            "agent_tool_response",
            tool_name=name,
            tool_call_id=call_id,
            tool_type=kind,
            is_error=is_error,
            is_blocked=False,
            event_id=self.turn_id,
            is_called=True,
            status="error" if is_error else "success",
        )

    async def close(self, code, reason=""):
        await self.socket.close(code=code, message=reason.encode())

    async def begin_reply(self):
        self.reply_id, self.is_generating = self.turn_id, True
        return str(self.reply_id)

    async def send_audio(self, audio, text=None):
        self.is_playing = self.reply_id == self.turn_id
        times = {"char_start_times_ms": [0] * len(text or ""), "char_durations_ms": []}
        await self.event(
            "audio",
            audio_base_64=base64.b64encode(audio).decode(),
            event_id=self.reply_id,
            alignment=text and {"chars": list(text)} | times,
            is_final=False,
        )

    async def write(self, text):
        """The text model is done; the voice need not be."""
        self.is_generating = False
        await self.event(
            "agent_response",
            agent_response=text,
            event_id=self.reply_id,
            response_id=secrets.token_hex(8),
            in_response_to_ids=[],
        )

    async def end_reply(self, text, cancelled=False):
        await self.write(f"{text}..." if cancelled else text)
        if not cancelled:
            await self.optional_event(
                "context_usage",
                event_id=self.reply_id,
                model="gemini-2.5-flash",
                context_tokens=400,
                context_limit_tokens=1048576,
            )

    async def interrupt(self):
        self.is_playing = False
        await self.event("interruption", event_id=self.turn_id)
        if not self.is_generating:
            await self.optional_event(
                "agent_response_correction",
                original_agent_response="Hello there.",
                corrected_agent_response="Hello...",
                event_id=self.reply_id,
            )

    async def hear_speech(self):
        """Speech into a silence is not reported."""
        self.turn_id += 10
        if self.is_playing:
            await self.interrupt()

    async def end_turn(self, text):
        self.turn_id += 10
        self.open_calls = {}
        await self.event(
            "user_transcript",
            "user_transcription_event",
            user_transcript=text,
            event_id=self.turn_id,
        )

    async def call_tools(self, *calls):
        self.open_calls |= {call_id: name for call_id, name, _ in calls}
        for call_id, name, arguments in calls:
            await self.event(
                "client_tool_call",
                "client_tool_call",
                tool_name=name,
                tool_call_id=call_id,
                parameters=arguments,
                event_id=self.turn_id,
                expects_response=True,
            )


class FakeElevenLabs(FakeProvider):
    session_class = ElevenLabsSession
    takes_manual_turns = truncates = False
    takes_history = False  # only as one piece of context

    def __init__(self):
        super().__init__()
        self.agent, self.tools, self.signatures = new_agent(), {}, set()
        self.config = self.agent["conversation_config"]
        self.writes = []  # the method of each request that changed something
        self.refused_paths = {}  # a status and a `detail`, by how the method and path begin

    def table(self):
        url = f"ws://{self.address}{ROOT}conversation"
        table = {"provider": "elevenlabs", "url": url, "api_key": KEY, "name": AGENT_ID}
        return table | {"manage_agent": True}

    def check_request(self, request):
        assert request.query["agent_id"] == AGENT_ID
        self.signatures.remove(request.query["conversation_signature"])

    def attached_tools(self):
        prompt = self.config["agent"]["prompt"]
        tools = [self.tools[each] for each in prompt["tool_ids"]]
        return tools + [tool for tool in prompt["built_in_tools"].values() if tool]

    def add_tool(self, config):
        tool_id = f"tool_{len(self.tools)}"
        parameters = stored_schema(config.get("parameters", {"type": "object"}), is_root=True)
        self.tools[tool_id] = {"response_timeout_secs": 20} | config | {"parameters": parameters}
        return tool_id

    async def handle(self, request):
        path = request.path.removeprefix(ROOT)
        if self.refusal or path == "conversation":
            return await super().handle(request)
        for start, (status, detail) in self.refused_paths.items():
            if f"{request.method} {path}".startswith(start):
                return web.json_response({"detail": detail}, status=status)
        try:
            assert request.headers["xi-api-key"] == KEY
            body = await request.json() if request.can_read_body else None
            return web.json_response(self.answer(request.method, path.split("/"), request, body))
        except Exception as error:
            self.complaints.append(repr(error))
            return web.json_response({"detail": [{"loc": [], "msg": repr(error)}]}, status=422)

    def answer(self, method, path, request, body):
        self.writes += [method] if method != "GET" else []
        match method, path:
            case "GET", ["conversation", "get-signed-url"]:
                self.signatures.add(signature := secrets.token_hex(8))
                query = f"agent_id={request.query['agent_id']}&conversation_signature={signature}"
                return {"signed_url": f"ws://{self.address}{ROOT}conversation?{query}"}
            case "GET" | "PATCH", ["agents", agent_id] if agent_id == AGENT_ID:
                return self.update_agent(body or {})
            case "GET", ["tools"]:
                start = request.query.get("search", "")
                found = [key for key, tool in self.tools.items() if tool["name"].startswith(start)]
                return {"tools": [self.tool_answer(each) for each in found], "has_more": False}
            case "GET", ["tools", tool_id]:
                return self.tool_answer(tool_id)
            case "POST", ["tools"]:
                assert not unknown_fields(ToolRequestModel.model_validate(body))
                timeout_s = body["tool_config"].get("response_timeout_secs", 20)
                assert timeout_s == -1 or 1 <= timeout_s <= 120
                return self.tool_answer(self.add_tool(body["tool_config"]))
        raise AssertionError(f"no such request: {method} {path}")

    def update_agent(self, changes):
        for key, table in changes.items():
            assert not unknown_fields(AGENT_TYPES[key].model_validate(table))
        patch(self.agent, changes)
        tools = self.config["agent"]["prompt"]["tools"] = self.attached_tools()
        assert len({tool["name"] for tool in tools}) == len(tools), "two tools have one name"
        return self.agent

    def tool_answer(self, tool_id):
        access = {"is_creator": True, "creator_name": "", "creator_email": "", "role": "admin"}
        return {
            "id": tool_id,
            "tool_config": self.tools[tool_id],
            "access_info": access,
            "usage_stats": {"avg_latency_secs": 0.0},
        }
