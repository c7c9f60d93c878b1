"""The contract of HTTP tools and Python tools."""

import asyncio
import json
import subprocess
import sys
import threading

import pytest
from aiohttp import web
from standardwebhooks import Webhook

from bridge.legs.facts import CallFacts
from bridge.legs.tools import ToolError, ToolRequest
from bridge.tools.settings import ToolSettings
from bridge.tools.toolbox import DeclaredTools
from bridge.wire.outgoing import new_http_client
from tests.support import ROOT, http_server, until

SECRET = "whsec_bWFkZS11cC1zaWduaW5nLWtleS0wMDAx"
FACTS = CallFacts("twilio", "CA1", "+12025550101", "+12025550102", agent="clinic")
DAY = {"day": "2027-01-04"}
SCHEMA = {
    "properties": {"day": {"type": "string", "format": "date"}, "guests": {"type": "integer"}},
    "required": ["day"],
}
FUNCTIONS = """
import asyncio, datetime, pathlib, pydantic, threading
from bridge.tools import ToolError

def plain(day, call, guests=1, admin=False):
    thread = threading.current_thread().name
    return {"thread": thread, "call": call, "on": datetime.date(2027, 1, 4)}

async def awaited(day, guests=1):
    await asyncio.sleep(0)

def refuses(day, guests=1):
    raise ToolError("That day is full.")

async def loses_a_task(day, guests=1):
    task = asyncio.create_task(asyncio.sleep(9))
    task.cancel()
    await task

def returns(day, guests=1):
    class Booking(pydantic.BaseModel):
        day: datetime.date

    circle = []
    circle.append(circle)
    return [[Booking(day=day)], {"ref": pathlib.Path("a")}, circle, "é" * 70_000][guests]

def exits(day, guests=1):
    raise [SystemExit, KeyboardInterrupt, GeneratorExit, StopIteration][guests]("password=hunter2")

async def interrupts(day, guests=1):
    raise KeyboardInterrupt

gate, entered = threading.Event(), []

def waits(day, guests=1):
    entered.append(day)
    gate.wait()
"""


async def run(table, folder=".", arguments=(("day", "2027-01-04"),)):
    table = {"name": "book", "parameters": SCHEMA} | table
    async with new_http_client() as http:
        tools = DeclaredTools(
            [ToolSettings.model_validate(table, context={"folder": folder})], http
        )
        tools.check("book", dict(arguments))
        return await tools.run(ToolRequest("book", dict(arguments), "key-1", FACTS))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "my_tools.py").write_text(FUNCTIONS)
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield tmp_path
    if module := sys.modules.pop("my_tools", None):
        module.gate.set()


async def test_a_request_is_signed_as_the_standard_webhooks_library_expects():
    async def backend(request):
        payload = Webhook(SECRET).verify(await request.read(), dict(request.headers))
        headers = [request.headers[name] for name in ("Idempotency-Key", "X-Tenant")]
        return web.json_response([payload, headers, request.path_qs])

    async with http_server(backend) as address:
        table = {
            "url": f"http://{address}/book?v=1",
            "secret": SECRET,
            "headers": {"X-Tenant": "t"},
        }
        payload, headers, path = await run(table)
    assert (headers, path) == (["key-1", "t"], "/book?v=1")
    assert payload["arguments"] == {"day": "2027-01-04"} and payload["tool"] == "book"
    assert (
        payload["call"].items()
        >= {"id": FACTS.id, "from": "+12025550101", "agent": "clinic"}.items()
    )


@pytest.mark.parametrize(
    ("response", "told"),
    [
        ({"status": 409, "text": "That day is full."}, "HTTP 409. That day is full."),
        ({"status": 500, "text": "Traceback: hunter2"}, "HTTP 500."),
        ({"status": 307, "headers": {"Location": "/elsewhere"}}, "HTTP 307."),
    ],
)
async def test_what_the_model_is_told_of_a_failure(response, told):
    async with http_server(lambda _: asyncio.sleep(0, web.Response(**response))) as address:
        with pytest.raises(ToolError) as error:
            await run({"url": f"http://{address}"})
    assert str(error.value).endswith(told)
    with pytest.raises(ToolError, match="could not be reached") as error:
        await run({"url": f"http://{address}"})
    assert address not in str(error.value)


@pytest.mark.parametrize(
    ("body", "output"), [(b"", "Done."), (b"Ol\xc3\xa9", "Olé"), (b"\xef\xbb\xbf[1]", [1])]
)
async def test_an_answer_need_not_be_json(body, output):
    async with http_server(lambda _: asyncio.sleep(0, web.Response(body=body))) as address:
        assert await run({"url": f"http://{address}"}) == output


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        ({}, "'day' is a required property"),
        ({"day": "tomorrow"}, "is not a 'date'"),
        ({"day": "2027-01-04", "guests": "two"}, r"\$.guests: 'two' is not of type 'integer'"),
        ({"day": "2027-01-04", "admin": True}, "Unknown arguments: admin"),
        ({"day": "2027-01-04", "call": {}}, "Unknown arguments: call"),
    ],
)
async def test_arguments_are_checked_against_the_schema(folder, arguments, told):
    with pytest.raises(ToolError, match=told):
        await run({"function": "my_tools:plain"}, folder, arguments)


async def test_a_plain_function_runs_off_the_loop_and_gets_the_calls_facts(folder):
    output = await run({"function": "my_tools:plain"}, folder)
    assert output["thread"].startswith("tool") and json.dumps(output["on"]) == '"2027-01-04"'
    assert output["call"] == FACTS.as_json() | {"idempotency_key": "key-1"}


async def test_work_that_was_done_is_never_reported_as_failed(folder, logs):
    model, unknown, circle, long = [
        await run({"function": "my_tools:returns"}, folder, {"day": "2027-01-04", "guests": n})
        for n in range(4)
    ]
    assert model == [{"day": "2027-01-04"}] and unknown == {"ref": "a"}
    assert circle.startswith("Done") and logs.pop()["event"] == "tool result unreadable"
    assert long["note"].startswith("Done") and long["result_begins"].count("é") == 32_767


async def test_nor_is_an_answer_that_is_too_long_or_breaks_off():
    async def backend(request):
        if request.path == "/long":
            return web.Response(text="a" * 65_530 + "4111111111111111")
        response = web.StreamResponse(headers={"Content-Length": "100"})
        await response.prepare(request)
        await response.write(b"{")
        request.transport.close()
        return response

    async with http_server(backend) as address:
        assert (await run({"url": f"http://{address}/long"}))["result_begins"] == "a" * 65_530
        assert (await run({"url": f"http://{address}/broken"})).startswith("Done")


def test_a_tool_has_side_effects_unless_it_says_otherwise():
    assert ToolSettings(name="book", url="http://127.0.0.1/").spec.side_effects


async def test_an_async_function(folder):
    assert await run({"function": "my_tools.awaited"}, folder) == "Done."


async def test_only_a_tool_error_is_passed_to_the_model(folder, logs):
    with pytest.raises(ToolError, match="That day is full"):
        await run({"function": "my_tools:refuses"}, folder)
    for name, guests in [("interrupts", 0), *(("exits", number) for number in range(4))]:
        with pytest.raises(ToolError, match=r"^The tool failed\.$"):
            await run({"function": f"my_tools:{name}"}, folder, {**DAY, "guests": guests})
        assert logs.pop()["event"] == "tool crashed"


async def test_a_function_whose_own_task_is_cancelled_has_failed(folder, logs):
    with pytest.raises(ToolError, match="The tool failed"):
        await run({"function": "my_tools:loses_a_task"}, folder)
    assert logs.pop()["event"] == "tool crashed"


@pytest.mark.parametrize(
    "schema",
    [{"day": {"type": "string"}}, {"required": ["day"], "properties": {"dya": {"type": "string"}}}],
)
def test_a_schema_by_which_an_argument_could_never_arrive_is_refused(schema):
    with pytest.raises(ValueError, match=r"parameters\.properties\.day"):
        ToolSettings(name="book", url="http://127.0.0.1:9", parameters=schema)


def test_a_tool_is_ready_before_a_call_uses_it():
    """Importing the schema library at the first use would stall every live call."""
    assert "argument_schema" in vars(ToolSettings(name="book", url="http://127.0.0.1:9"))


async def test_a_request_that_cannot_be_made_fails_the_tool_and_not_the_call():
    with pytest.raises(ToolError, match="could not be reached"):
        await run({"url": "http://me%3Ayou:pw@127.0.0.1:9"})


async def test_a_tool_that_hangs_suffers_alone_and_health_names_it(harness, folder):
    tools = [
        {"name": name, "function": f"my_tools:{name}", "parameters": SCHEMA, "timeout_s": 0.05}
        for name in ("waits", "plain")
    ]
    bridge = await harness.bridge(agent={"tools": tools})
    module = sys.modules["my_tools"]

    def call(name):
        toolbox = DeclaredTools(bridge.config().agents["default"].tools, bridge.http)  # reloaded
        return asyncio.create_task(toolbox.run(ToolRequest(name, DAY, "key-1", FACTS)))

    async def health():
        async with bridge.request("GET", "/health") as response:
            report = await response.json()
        return report["status"], report.get("tools")

    hanging = [call("waits") for _ in range(64)]
    await until(lambda: len(module.entered) == 64)
    for task in hanging:
        task.cancel()
    await asyncio.sleep(0.06)
    assert (await asyncio.wait_for(call("plain"), 5))["on"] == "2027-01-04"
    assert await health() == ("degraded", "hung past timeout_s: waits (64 of 64 threads)")
    with pytest.raises(ToolError, match="not run"):
        await call("waits")

    threads = [thread for thread in threading.enumerate() if thread.name == "tool waits"]
    module.gate.set()
    await until(lambda: not any(thread.is_alive() for thread in threads))
    assert await call("waits") == "Done." and await health() == ("ok", "ok")


async def test_calls_of_a_busy_tool_wait_their_turn_unless_given_up_on(folder):
    table = {"name": "book", "function": "my_tools:waits", "parameters": SCHEMA}
    toolbox = DeclaredTools([ToolSettings.model_validate(table, context={"folder": folder})], None)
    requests = [ToolRequest("book", {"day": number}, "key-1", FACTS) for number in range(70)]
    *tasks, withdrawn = [asyncio.create_task(toolbox.run(request)) for request in requests]
    module = sys.modules["my_tools"]
    await until(lambda: len(module.entered) == 64)
    withdrawn.cancel()
    await asyncio.wait([withdrawn])
    module.gate.set()
    assert await asyncio.gather(*tasks) == ["Done."] * 69
    assert sorted(module.entered) == [*range(69)]


def check(schema, value):
    tool = ToolSettings(
        name="a", url="http://127.0.0.1:9", parameters={"properties": {"x": schema}}
    )
    DeclaredTools([tool], None).check("a", {"x": value})


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("date-time", "2027-01-04T15:00:00+01:00", ["2027-02-30T15:00:00Z", "2027-01-04T15:00"]),
        ("date", "2027-01-04", ["04/01/2027"]),
        ("time", "15:00:00Z", ["25:00:00Z", "3pm"]),
        ("duration", "PT30M", ["30", "P", "PT1e9999999999S"]),
        ("uri", "https://a.example/b?c", ["a.example", "https://a b"]),
        ("hostname", "a.example", ["", "a..example"]),
        ("email", "ann@a.example", ["ann at a.example"]),
        ("uuid", "123e4567-e89b-12d3-a456-426614174000", ["123"]),
    ],
)
def test_formats_are_checked_and_the_model_is_shown_an_example(name, good, bad):
    check({"format": name}, good)
    for value in ["next tuesday at 3", *bad]:
        with pytest.raises(ToolError, match=f"is not a '{name}', such as ") as error:
            check({"format": name}, value)
    check({"format": name}, str(error.value).partition(", such as ")[2])


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"maxlength": 5}, 'keyword "maxlength" at properties.x; did you mean "maxLength"'),
        ({"format": "datetime"}, 'format "datetime" at properties.x; did you mean "date-time"'),
        ({"items": {"anyOf": [{"tpye": "string"}]}}, 'items.anyOf.0; did you mean "type"'),
        ({"$defs": {"a": {"format": "phone"}}}, 'format "phone" .*there are: date'),
        ({"type": "object", "city": {"type": "string"}}, 'keyword "city"'),
        ({"dependencies": {"a": ["b"]}}, 'keyword "dependencies"'),
        ({"format": []}, "not a valid JSON Schema"),
        ({"pattern": "("}, "not a valid JSON Schema at properties.x.pattern"),
    ],
)
def test_a_schema_that_would_not_check_what_it_seems_to_is_refused(schema, message):
    with pytest.raises(ValueError, match=message):
        check(schema, "")


def test_names_values_and_notes_in_a_schema_are_not_taken_for_keywords():
    schema = {
        "title": "A",
        "x-order": 1,
        "nullable": False,
        "default": {"anything": {"format": "mine"}},
        "properties": {"format": {"enum": [{"a": 1}]}, "n": {"type": "integer", "format": "int32"}},
    }
    with pytest.raises(ToolError, match="'two' is not of type 'integer'"):
        check(schema, {"format": {"a": 1}, "n": "two"})


def test_using_a_tool_needs_no_file_descriptor():
    code = """
import resource
from bridge.tools.settings import ToolSettings
from bridge.tools.results import result_of
from bridge.tools.toolbox import DeclaredTools
values = {"idn-hostname": "é.example", "duration": "P1D", "time": "15:30:00Z", "uri": "a:b"}
schema = {"properties": {name: {"format": name} for name in values}}
tools = DeclaredTools([ToolSettings(name="a", url="http://127.0.0.1:9", parameters=schema)], None)
resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))
tools.check("a", values)
print(result_of(b"[1]"))
"""
    output = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert (output.stdout, output.stderr) == ("[1]\n", "")
