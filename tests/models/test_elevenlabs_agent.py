"""The agent that is stored at ElevenLabs: what is asked of it, and how it is changed."""

import asyncio
from argparse import Namespace

import aiohttp
import pytest
from pydantic import ValidationError

from bridge.audio.formats import MULAW, PCM_16K
from bridge.cli import check
from bridge.legs.model import Failed, Fault, Notice, Ready, SessionSpec
from bridge.legs.tools import PrivateEntry, ToolSpec
from bridge.models.elevenlabs.settings import ElevenLabsSettings
from bridge.models.elevenlabs.tools import client_tool
from bridge.tools.mcp.servers import McpServers
from tests.fakes.elevenlabs import FakeElevenLabs
from tests.fakes.provider import KEY
from tests.models.probe import Probe

GUESTS = {"type": "object", "properties": {"guests": {"type": "integer"}}, "required": ["guests"]}
FIND, END_CALL = ToolSpec("find", "Find.", GUESTS), ToolSpec("end_call", "Hang up.", {})
SPEC = {"instructions": "Take bookings.", "tools": [FIND, END_CALL]}


@pytest.fixture
async def fake(harness):
    return await harness.fake(FakeElevenLabs)


async def finding(fake, spec=SPEC, **table):
    settings = ElevenLabsSettings.model_validate(fake.table() | table)
    async with aiohttp.ClientSession() as http:
        return await settings.inspect(SessionSpec(**spec), http)


def without_its_own_habits(fake):
    fake.config["agent"]["first_message"] = ""
    fake.config["agent"]["prompt"]["built_in_tools"] = {}


async def test_an_agent_that_would_not_do_is_refused_and_left_alone(harness, fake):
    (failure,) = (await Probe.open(harness, fake, SPEC, manage_agent=False)).events
    assert failure.fault is Fault.REJECTED and "set manage_agent = true" in failure.detail
    found = await finding(fake, manage_agent=False, voice="v-1")
    assert found.fails_calls and not fake.writes and not fake.sessions
    assert [line.strip() for line in found.text.splitlines()[1:7]] == [
        "must: allow the override agent.prompt.prompt (Security tab)",
        "must: allow the override agent.first_message (Security tab)",
        "must: allow the override tts.voice_id (Security tab)",
        "must: switch off the system tool end_call",
        "must: add the client tool find",
        "should: add the client tool end_call",
    ]


async def test_an_agent_that_is_only_not_ideal_is_used_as_it_is(harness, fake):
    without_its_own_habits(fake)
    spec = {"tools": [END_CALL]}
    p = await Probe.open(harness, fake, spec, manage_agent=False)
    assert p.of(Ready) == [Ready(PCM_16K, PCM_16K)] and not fake.writes
    found = await finding(fake, spec, manage_agent=False)
    assert not found.fails_calls and "agent_output_audio_format to ulaw_8000" in found.text


async def test_calls_that_begin_together_change_a_managed_agent_once(harness, fake):
    probes = await asyncio.gather(*(Probe.open(harness, fake, SPEC) for _ in range(3)))
    probes += [await Probe.open(harness, fake), await Probe.open(harness, fake, SPEC)]
    assert [p.of(Ready) for p in probes] == [[Ready(MULAW, MULAW)]] * 5
    assert fake.writes == ["POST", "POST", "PATCH"] and await finding(fake) is None
    assert fake.config["agent"]["prompt"]["prompt"] == "Be helpful."


async def test_a_call_finds_the_agent_as_the_check_left_it(harness):
    book = {"name": "book", "description": "Book.", "url": "http://127.0.0.1/never-called"}
    agent = {"language": "de", "tools": [book | {"side_effects": True}]}
    bridge = await harness.bridge(FakeElevenLabs, agent=agent)
    options = Namespace(call=False, save_wire=None)
    assert await check._try_models(bridge.config(), McpServers(), options)
    bridge.provider.writes.clear()
    await bridge.call()
    assert not bridge.provider.writes


async def test_a_changed_tool_is_replaced_and_the_agents_own_are_kept(harness, fake):
    own = fake.add_tool({"type": "webhook", "name": "crm", "description": "Look up."})
    fake.config["agent"]["prompt"]["tool_ids"] = [own]
    for description in ("Find.", "Find a table.", "Find."):
        await Probe.open(harness, fake, {"tools": [ToolSpec("find", description, GUESTS)]})
        assert [tool["description"] for tool in fake.attached_tools()] == ["Look up.", description]
    assert len(fake.tools) == 3
    p = await Probe.open(harness, fake, {"tools": [ToolSpec("crm", "Ours.", {})]})
    assert "rename its own tool crm" in p.of(Failed)[0].detail


@pytest.mark.parametrize(
    ("changes", "works"),
    [({}, True), ({"expects_response": False}, False), ({"parameters": {"type": "object"}}, False)],
)
async def test_a_tool_made_in_the_dashboard_does_if_it_can_serve(harness, fake, changes, works):
    without_its_own_habits(fake)
    guests = {"type": "number", "description": "How many."}
    tool = {"type": "client", "name": "find", "description": "Mine.", "expects_response": True}
    tool["parameters"] = {"type": "object", "properties": {"guests": guests}}
    fake.config["agent"]["prompt"]["tool_ids"] = [fake.add_tool(tool | changes)]
    p = await Probe.open(harness, fake, {"tools": [FIND]}, manage_agent=False)
    assert bool(p.of(Ready)) == works


async def test_a_schema_is_put_into_the_words_that_it_has(session):
    properties = {
        "day": {"type": ["string", "null"], "format": "date", "description": "When."},
        "size": {"enum": [2, 4]},
        "area": {"anyOf": [{"$ref": "#/$defs/Area"}, {"type": "null"}], "title": "Area"},
        "names": {"type": "array", "items": {"type": "string"}},
    }
    schema = {"properties": properties, "additionalProperties": False, "required": ["day"]}
    schema["$defs"] = {"Area": {"type": "string", "enum": ["in", "out"]}}
    tool = ToolSpec("book", "Book.", schema, private_entry=PrivateEntry("card"))
    p = await session(FakeElevenLabs, {"tools": [tool]})
    assert p.server.tool_names == ["book"] and client_tool(tool)["response_timeout_secs"] == -1
    item = {"type": "string", "description": "item"}
    assert client_tool(tool)["parameters"] == {
        "type": "object",
        "required": ["day"],
        "properties": {
            "day": {"type": "string", "description": 'When. {"format": "date"}'},
            "size": {"type": "integer", "description": 'size {"enum": [2, 4]}'},
            "area": {"type": "string", "description": "Area", "enum": ["in", "out"]},
            "names": {"type": "array", "description": "names", "items": item},
        },
    }


@pytest.mark.parametrize(
    "parameter", [True, {"type": ["string", "integer"]}, {"$ref": "#"}, {"enum": [1, "one"]}]
)
async def test_a_parameter_that_it_cannot_express_is_named(session, parameter):
    tool = ToolSpec("book", "Book.", {"type": "object", "properties": {"who": parameter}})
    (failure,) = (await session(FakeElevenLabs, {"tools": [tool]})).events
    assert failure.fault is Fault.REJECTED and "the parameter who" in failure.detail


@pytest.mark.parametrize("status", [401, 500])
async def test_an_agent_that_cannot_be_read_is_used_unchecked(harness, fake, status):
    fake.refused_paths["GET agents"] = (status, {"message": f"{KEY} lacks convai_read."})
    p = await Probe.open(harness, fake)
    assert f"HTTP {status}: [key] lacks convai_read." in (await p.event(Notice)).detail
    assert not (await finding(fake)).fails_calls
    (failure,) = (await Probe.open(harness, fake, SPEC)).events
    assert failure.fault is Fault.REJECTED and "Override for field 'prompt'" in failure.detail


@pytest.mark.parametrize(
    ("path", "status", "detail", "failure"),
    [
        ("GET conv", 401, {"status": "quota_exceeded", "message": "Spent."}, Fault.NO_QUOTA),
        ("PATCH", 401, {"status": "missing_permissions", "message": "Spent."}, Fault.BAD_KEY),
        ("POST", 422, [{"loc": ["name"], "msg": "Spent."}], Fault.REJECTED),
    ],
)
async def test_a_refused_request_gives_its_reason(harness, fake, path, status, detail, failure):
    fake.refused_paths[path] = (status, detail)
    (failed,) = (await Probe.open(harness, fake, SPEC)).events
    assert failed.fault is failure and failed.detail.endswith("Spent.")


@pytest.mark.parametrize(
    ("table", "advice"),
    [
        ({"name": "My agent"}, "the agent's id"),
        ({"url": "ws://127.0.0.1/conversation?agent_id=other"}, "another agent"),
        ({"options": {"conversation_config_override": {"agent": "x"}}}, "belongs to the bridge"),
    ],
)
async def test_a_mistake_in_the_config_is_refused(fake, table, advice):
    with pytest.raises(ValidationError, match=advice):
        ElevenLabsSettings.model_validate(fake.table() | table)
