"""Tools on MCP servers, against servers made with the SDK."""

import asyncio
import itertools
import json
import os
import subprocess
import sys
import threading
import weakref

import pytest
from aiohttp.test_utils import unused_port

from bridge.call.events import ToolFinished
from bridge.config import ConfigError, parse_config
from bridge.tools.mcp.offers import Listed, offer_of
from bridge.tools.mcp.settings import McpToolSettings
from tests.fakes.openai import FakeOpenAI
from tests.fakes.proxy import FakeProxy
from tests.harness import merged
from tests.mcp_server import COMMAND, HttpCalendar
from tests.models.test_conformance import providers
from tests.processes import run, write_config
from tests.support import ROOT, until

DAY, SLOTS = {"day": "2027-01-04"}, {"result": ["Monday 09:00"]}
BOOKING = {"patient": {"name": "A", "guardian": {"name": "B"}}, "span": [9, 10]}
UNAVAILABLE = {"error": "The tool is unavailable just now, and was not run."}
UNCERTAIN = {"error": "The tool failed. It may or may not have taken effect."}
CONNECTION = "bridge.tools.mcp.connection"
both_protocols = pytest.mark.parametrize("has_sessions", [False, True])
call_ids = map(str, itertools.count())


@pytest.fixture(autouse=True)
def patient_start(monkeypatch, caplog):
    """However loaded the machine is, a server that works has its tools before the first call."""
    monkeypatch.setattr("bridge.tools.mcp.servers.START_WAIT_S", 50)
    monkeypatch.setattr(f"{CONNECTION}.MAX_PAUSE_S", 0.25)
    yield
    for thread in threading.enumerate():
        if thread.name.startswith("mcp "):
            thread.join(5)
            assert not thread.is_alive()
    assert not [line for line in caplog.get_records("call") if line.name == "asyncio"]


def calendar(harness, **options):
    return harness.stack.enter_async_context(HttpCalendar(**options).running())


def table(server, *tools, **keys):
    way = {"command": server} if isinstance(server, list) else {"url": server.url}
    return {"name": "calendar", "tools": list(tools)} | way | keys


def bridge_with(harness, *servers, **options):
    return harness.bridge(agent={"mcp_servers": list(servers)}, **options)


async def ask(model, name, arguments=()):
    """Returns a function that waits for the result."""
    call_id = next(call_ids)
    await model.call_tools((call_id, name, dict(arguments)))

    async def result():
        await until(lambda: call_id in dict(model.tool_results))
        return dict(model.tool_results)[call_id]

    return result


async def use(model, name, arguments=()):
    return await (await ask(model, name, arguments))()


async def health_becomes(bridge, words):
    await until(lambda: bridge.service.status.checks["mcp_servers"]() == words, 40)
    async with bridge.request("GET", "/health") as response:
        report = await response.json()
    assert report["mcp_servers"] == words
    assert report["status"] == ("ok" if words == "ok" else "degraded")


def is_alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


@providers("takes_tools")
async def test_every_provider_takes_them(harness, provider):
    server = await calendar(harness)
    bridge = await bridge_with(harness, table(server, "calendar.book"), provider=provider)
    _, model = await bridge.call()
    assert model.tool_names == ["calendar_book", "end_call"]
    assert await use(model, "calendar_book", BOOKING) == {"booked": "A"}


@both_protocols
async def test_they_follow_the_rules_of_any_tool(harness, has_sessions):
    server = await calendar(harness, has_sessions=has_sessions, token="Bearer made-up")
    tools = ["free_slots", {"name": "calendar.book", "alias": "book"}]
    headers = {"Authorization": "Bearer made-up"}
    bridge = await bridge_with(harness, table(server, *tools, headers=headers))
    _, model = await bridge.call()
    assert [await use(model, "free_slots", DAY) for _ in range(2)] == [SLOTS, SLOTS]
    assert "'name' is a required" in (await use(model, "book", BOOKING | {"patient": {}}))["error"]
    assert await use(model, "book", BOOKING) == {"booked": "A"}
    assert (await use(model, "book", BOOKING))["earlier_result"] == {"booked": "A"}
    assert await use(model, "book", BOOKING | {"do_again": True}) == {"booked": "A"}
    assert await use(model, "crash") == {"error": "There is no such tool."}
    first, second = server.booked
    assert first["callbridge/idempotency_key"] != second["callbridge/idempotency_key"]
    assert "callbridge/call" not in first
    outcomes = [event.outcome for event in bridge.events(ToolFinished)]
    assert outcomes == ["ok", "ok", "error", "ok", "repeated", "ok", "error"]


async def test_the_config_has_the_last_word(harness):
    server = await calendar(harness)
    tools = [
        {"name": "free_slots", "side_effects": True},
        {"name": "calendar.book", "side_effects": False, "description": "Mine.", "timeout_s": 30},
    ]
    bridge = await bridge_with(harness, table(server, *tools, share_call=True, timeout_s=20))
    _, model = await bridge.call()
    specs = bridge.service.switchboard._toolboxes["default"].specs
    assert [(spec.description, spec.side_effects, spec.timeout_s) for spec in specs] == [
        ("The free times of a day.", True, 20),
        ("Mine.", False, 30),
    ]
    assert "$" not in json.dumps(specs[1].parameters)
    await use(model, "calendar_book", BOOKING)
    assert server.booked[0]["callbridge/call"]["agent"] == "default"


async def test_a_private_entry_reaches_the_server_and_not_the_model(harness):
    tool = {"name": "unlock", "private_entry": {"argument": "pin"}}
    bridge = await bridge_with(harness, table(await calendar(harness), tool))
    phone, model = await bridge.call()
    [spec] = bridge.service.switchboard._toolboxes["default"].specs
    assert spec.parameters == {"type": "object", "properties": {}}
    result = await ask(model, "unlock")
    await until(lambda: bridge.seen[0][0].state.tools.names)
    for key in "4821#":
        await phone.press(key)
    assert (await result())["error"].endswith("[private] is wrong.")


@both_protocols
async def test_a_slow_tool_meets_its_deadline_alone(harness, has_sessions):
    server = await calendar(harness, has_sessions=has_sessions)
    tools = ["free_slots", "wait", {"name": "wait", "alias": "hurry", "timeout_s": 1}]
    bridge = await bridge_with(harness, table(server, *tools, timeout_s=60))
    _, model = await bridge.call()
    waited = await ask(model, "wait")
    assert "may or may not" in (await use(model, "hurry"))["error"]
    await until(lambda: "cancelled" in server.waits)
    assert await use(model, "free_slots", DAY) == SLOTS
    server.gate.set()
    assert await waited() == {"result": "waited"}


@both_protocols
async def test_a_server_that_goes_harms_no_other_and_is_reconnected(harness, has_sessions):
    server, other = await calendar(harness, has_sessions=has_sessions), await calendar(harness)
    servers = table(server, "free_slots", "wait"), table(other, "calendar.book", name="other")
    bridge = await bridge_with(harness, *servers)
    _, model = await bridge.call()
    waited = await ask(model, "wait")
    await until(lambda: server.waits)
    await server.stop()
    assert await waited() == UNCERTAIN
    await health_becomes(bridge, "calendar: it could not be reached (ClientConnectorError)")
    _, model = await bridge.call()
    assert await use(model, "free_slots", DAY) == UNAVAILABLE
    assert await use(model, "calendar_book", BOOKING) == {"booked": "A"}
    await calendar(harness, port=server.port, has_sessions=has_sessions)
    await health_becomes(bridge, "ok")
    assert await use(model, "free_slots", DAY) == SLOTS


@both_protocols
async def test_a_restart_that_nobody_noticed_costs_no_tool_call(harness, has_sessions, monkeypatch):
    monkeypatch.setattr(f"{CONNECTION}.LIST_EVERY_S", 600)
    server = await calendar(harness, has_sessions=has_sessions)
    bridge = await bridge_with(harness, table(server, "calendar.book"))
    _, model = await bridge.call()
    await server.stop()
    server = await calendar(harness, port=server.port, has_sessions=has_sessions)
    assert await use(model, "calendar_book", BOOKING) == {"booked": "A"}
    assert len(server.booked) == 1


async def test_no_call_waits_for_a_server_that_is_mute_from_the_start(harness, monkeypatch):
    monkeypatch.setattr("bridge.tools.mcp.servers.START_WAIT_S", 0.05)
    server = await calendar(harness)
    server.is_mute = True
    bridge = await bridge_with(harness, table(server, "free_slots"))
    assert (await bridge.call())[1].tool_names == ["end_call"]
    await health_becomes(bridge, "calendar: it is still connecting")
    server.is_mute = False
    await health_becomes(bridge, "ok")
    assert (await bridge.call())[1].tool_names == ["free_slots", "end_call"]


@both_protocols
async def test_one_that_falls_mute_may_finish_its_work(harness, has_sessions, monkeypatch):
    monkeypatch.setattr(f"{CONNECTION}.LIST_EVERY_S", 0.05)
    server = await calendar(harness, has_sessions=has_sessions)
    bridge = await bridge_with(harness, table(server, "free_slots", "wait", timeout_s=60))
    _, model = await bridge.call()
    waited = await ask(model, "wait")
    await until(lambda: server.waits)
    with monkeypatch.context() as patch:
        patch.setattr(f"{CONNECTION}.LIST_DEADLINE_S", 0.2)
        await asyncio.sleep(0.1)
        server.is_mute = True
        await health_becomes(bridge, "calendar: it does not answer")
    assert await use(model, "free_slots", DAY) == UNAVAILABLE
    server.gate.set()
    assert await waited() == {"result": "waited"}
    server.is_mute = False
    await health_becomes(bridge, "ok")


async def test_a_missing_tool_is_reported_and_taken_up_when_it_comes(harness, monkeypatch):
    monkeypatch.setattr(f"{CONNECTION}.LIST_EVERY_S", 0.05)
    server = await calendar(harness)
    bridge = await bridge_with(harness, table(server, "free_slots", "cancel"))
    await health_becomes(bridge, 'calendar: it has no tool "cancel"')
    _, earlier = await bridge.call()
    assert earlier.tool_names == ["free_slots", "end_call"]
    server.mcp.add_tool(lambda: "Cancelled.", name="cancel")
    server.mcp.remove_tool("free_slots")
    await health_becomes(bridge, 'calendar: it has no tool "free_slots"')
    assert await use(earlier, "free_slots", DAY) == UNAVAILABLE
    _, later = await bridge.call()
    assert later.tool_names == ["cancel", "end_call"] and await use(later, "cancel") == "Cancelled."


async def test_health_and_the_log_say_why_and_quote_no_secret(harness, logs):
    server = await calendar(harness, token="Bearer right")
    bridge = await bridge_with(
        harness,
        table(server, "wait", url=f"{server.url}?key=hunter2", headers={"X-Key": "hunter2"}),
        table(["./nowhere", "hunter2"], "crash", name="lost"),
        table([sys.executable, "-c", "exit('hunter2')"], "report", name="quits"),
    )
    await health_becomes(
        bridge,
        "calendar: it answered HTTP 401; lost: its command did not start (No such file or"
        " directory); quits: its process has ended (code 1)",
    )
    assert "hunter2" not in repr(logs)


async def test_a_broken_sdk_costs_only_those_tools(harness, logs, monkeypatch):
    monkeypatch.setitem(sys.modules, "bridge.tools.mcp.client", None)
    monkeypatch.setattr("bridge.tools.mcp.servers.START_WAIT_S", 0.1)
    bridge = await bridge_with(harness, table(COMMAND, "wait"))
    await health_becomes(bridge, "calendar: its client crashed (ModuleNotFoundError)")
    logs.clear()
    assert (await bridge.call())[1].tool_names == ["end_call"]


async def test_a_refusal_with_no_reason_is_no_success(harness):
    bridge = await bridge_with(harness, table(await calendar(harness), "refuse"))
    _, model = await bridge.call()
    assert await use(model, "refuse", {"why": "No such day."}) == {"error": "No such day."}
    assert await use(model, "refuse", {"why": ""}) == {"error": "The tool failed."}


async def test_results_are_bounded_and_only_text(harness):
    bridge = await bridge_with(harness, table(await calendar(harness), "report"))
    _, model = await bridge.call()
    assert await use(model, "report", {"size": 2}) == "aa\n[image left out]"
    assert (await use(model, "report", {"size": 70_000}))["note"].startswith("Done")
    assert await use(model, "report", {"size": 2 << 20}) == UNCERTAIN
    assert await use(model, "report", {"size": 1}) == "a\n[image left out]"


async def test_the_proxy_is_used_and_a_login_in_the_url_is_sent(harness, monkeypatch):
    proxy = await harness.fake(FakeProxy)
    server = await calendar(harness, token="Basic bWU6cHc=")
    monkeypatch.setenv("http_proxy", proxy.address)
    url = server.url.replace("//", "//me:pw@")
    await health_becomes(await bridge_with(harness, table(server, "wait", url=url)), "ok")
    assert proxy.ports("POST") == {server.port}


async def test_a_command_gets_no_secret_is_restarted_and_ends_with_the_bridge(harness, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "hunter2")
    tools = ["process", "crash", {"name": "report", "timeout_s": 1}]
    bridge = await bridge_with(harness, table(COMMAND, *tools, env={"CALENDAR_KEY": "given"}))
    _, model = await bridge.call()
    first = await use(model, "process")
    assert first["env"]["CALENDAR_KEY"] == "given" and "hunter2" not in repr(first)
    assert first["folder"] == str(harness.folder)
    assert "may or may not" in (await use(model, "report", {"size": 2 << 20}))["error"]
    assert await use(model, "process") == first
    assert await use(model, "crash") == UNCERTAIN
    await health_becomes(bridge, "calendar: its process has ended (code 3)")
    await health_becomes(bridge, "ok")
    second = await use(model, "process")
    assert is_alive(second["pid"]) and not is_alive(first["pid"])
    await harness.stack.aclose()
    assert not is_alive(second["pid"])


async def test_a_command_that_ignores_all_is_ended_too(harness, monkeypatch):
    monkeypatch.setattr("bridge.tools.mcp.servers.START_WAIT_S", 0)
    monkeypatch.setattr("bridge.tools.mcp.transports._GOODBYE_S", 0.2)
    command = ["sh", "-c", "trap '' TERM; echo $$ > new; mv new pid; exec sleep 60"]
    await bridge_with(harness, table(command, "wait"))
    await until((harness.folder / "pid").exists)
    await harness.stack.aclose()
    await until(lambda: not is_alive(int((harness.folder / "pid").read_text())))


async def test_a_reload_leaves_live_calls_their_servers(harness):
    def config(*servers):
        agents = {"default": {"mcp_servers": list(servers)}, "twin": {"like": "default"}}
        return bridge.config(agents=agents)

    bridge = await harness.bridge()
    await bridge.service.reload(config(table(COMMAND, "process")))
    first_phone, first = await bridge.call()
    pid = (await use(first, "process"))["pid"]

    await bridge.service.reload(config(table(COMMAND, "process", "free_slots")))
    second_phone, second = await bridge.call()
    assert await use(second, "free_slots", DAY) == SLOTS
    assert (await use(second, "process"))["pid"] == pid
    assert [thread.name for thread in threading.enumerate()].count("mcp calendar") == 1

    await bridge.service.reload(config(table(await calendar(harness), "calendar.book")))
    assert (await bridge.call())[1].tool_names == ["calendar_book", "end_call"]
    await second_phone.hang_up()
    await bridge.ending()
    assert (await use(first, "process"))["pid"] == pid
    await first_phone.hang_up()
    await until(lambda: not is_alive(pid))


async def test_a_call_that_used_them_is_freed_without_a_collection(harness, no_collector):
    server = await calendar(harness)
    tools = ["free_slots", "unlock", {"name": "wait", "timeout_s": 0.1}]
    bridge = await bridge_with(harness, table(server, *tools))
    phone, model = await bridge.call()
    call = weakref.ref(bridge.seen[0][0])
    for name, arguments in [("free_slots", DAY), ("unlock", {"pin": "1"}), ("wait", {})]:
        await use(model, name, arguments)
    await phone.hang_up()
    await bridge.ending()
    bridge.seen.clear()
    await until(lambda: call() is None)


async def test_the_tool_command(harness):
    servers = [
        table(await calendar(harness), "free_slots", "free_slot"),
        {"name": "gone", "url": f"http://127.0.0.1:{unused_port()}", "tools": ["wait"]},
    ]
    tables = {"agents": {"default": {"mcp_servers": servers}}}
    write_config(harness.folder / "callbridge.toml", tables)
    code, output = await run(harness.folder, "tool", "free_slots", json.dumps(DAY))
    assert (code, json.loads(output)) == (0, SLOTS)
    code, output = await run(harness.folder, "tool", "free_slot")
    assert code == 1 and 'it has no tool "free_slot"; did you mean "free_slots"?' in output


async def test_check_tries_each_server_and_shows_its_tools_to_the_model(harness):
    provider = await harness.fake(FakeOpenAI)
    server = table(await calendar(harness), "free_slots", "calendar.bok")
    agents = {"default": {"model": provider.table(), "mcp_servers": [server]}}
    write_config(harness.folder / "callbridge.toml", PLAIN | {"agents": agents})
    code, output = await run(harness.folder, "check")
    assert code == 1 and output.endswith("An MCP server does not work.\n")
    assert 'failed: it has no tool "calendar.bok"; did you mean "calendar.book"?' in output
    assert "agents.default.mcp_servers[0]: calendar has free_slots (read-only)." in output
    assert provider.sessions[0].tool_names == ["free_slots", "end_call"]


PLAIN = {
    "carriers": {"twilio": {"auth_token": "made-up", "api_url": "http://127.0.0.1:9"}},
    "agents": {"default": {"model": {"provider": "echo"}, "take_message": True}},
}
URL, PIN = {"url": "http://127.0.0.1:9"}, {"name": "a", "private_entry": {"argument": "pin"}}


def parse(folder, keys):
    agents = {"default": {"mcp_servers": [{"name": "calendar", "tools": ["a"]} | keys]}}
    return parse_config(merged(PLAIN, {"agents": agents}), folder / "callbridge.toml", {})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "needs either url or command"),
        (URL | {"command": ["a"]}, "needs either url or command"),
        ({"command": "npx server"}, "command: must be a list"),
        ({"url": "http://calendar.example.com"}, "url: is not encrypted"),
        (
            {"url": "http://calendar.example.com", "allow_plaintext": True, "tools": [PIN]},
            "url: would carry private digits",
        ),
        (URL | {"env": {"A": "b"}}, "env: is only for a server with a command"),
        ({"command": ["a"], "headers": {"A": "b"}}, "headers: is only for a server with a url"),
        (URL | {"secret": "a"}, "secret: is not part of MCP"),
        (URL | {"tools": []}, "tools: is empty"),
        (URL | {"tools": ["a.b", "a_b"]}, r'tools\[1\]: "a_b" is used twice; give it an alias'),
        (URL | {"tools": ["end_call"]}, r"tools\[0\]: has the name of a built-in"),
        (URL | {"tools": ["take_message"]}, r"tools\[0\]: is taken by take_message"),
    ],
)
def test_mistakes_in_the_config(tmp_path, keys, message):
    with pytest.raises(ConfigError, match=rf"agents\.default\.mcp_servers\[0\].*{message}"):
        parse(tmp_path, keys)


def test_a_private_entry_may_be_all_that_an_older_schema_requires():
    schema = {"$schema": "http://json-schema.org/draft-04/schema#", "type": "object"}
    schema |= {"properties": {"pin": {"type": "string"}}, "required": ["pin"]}
    choice = McpToolSettings(name="unlock", timeout_s=1, private_entry={"argument": "pin"})
    offer = offer_of(choice, {"unlock": Listed("", schema, is_read_only=False)})
    assert offer.spec.parameters == {"type": "object", "properties": {}}


def test_without_the_extra_the_config_says_how_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(ConfigError, match=r"needs its extra; run: .*\[mcp\]"):
        parse(tmp_path, URL)


def test_the_sdk_is_not_imported_by_those_who_use_none():
    code = "import sys, bridge.server; print({'mcp', 'httpx2', 'jsonschema'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "set()\n"
