"""`callbridge check --call`. Its calls take real time, so those of one test run side by side."""

import asyncio
import base64
import json
import re
from pkgutil import resolve_name

from bridge.config import parse_config
from bridge.testing.model_check import ModelCheck
from tests.cli.cafe import Cafe
from tests.fakes.gemini import FakeGemini
from tests.fakes.openai import FakeOpenAI
from tests.fakes.provider import KEY
from tests.models.test_conformance import FAKES
from tests.processes import run, write_config
from tests.support import http_server

POINTS = ["greeting", "question", "barge-in", "tool", "events", "usage"]
CARRIERS = {"twilio": {"auth_token": "made-up", "api_url": "http://127.0.0.1:9"}}


async def checked(harness, kind=FakeOpenAI, cafe=Cafe, model=(), **agent):
    """The provider, and each point by its name."""
    provider = await harness.fake(kind)
    agent["model"] = provider.table() | dict(model)
    tables = {"carriers": CARRIERS, "agents": {"default": agent}}
    agent = parse_config(tables, harness.folder / "callbridge.toml", {}).agents["default"]
    async with cafe.serving(provider):
        points = await ModelCheck(agent.model, agent).run()
    assert [point.name for point in points] == POINTS
    return provider, {point.name: point for point in points}


def having(outcome, points):
    return {name: point.detail for name, point in points.items() if point.outcome == outcome}


async def test_every_healthy_provider_passes_and_says_what_it_skips(harness):
    (manual, by_key), (_, untranscribed), *results = await asyncio.gather(
        checked(harness, turns={"ended_by": "key"}),
        checked(harness, cafe=NoTranscript, model={"transcriber": False}),
        *(checked(harness, resolve_name(path)) for path in FAKES.values()),
    )
    assert len(having("ok", by_key)) == 6 and len(manual.sessions[0].committed_ms) == 3
    assert "transcript skipped" in having("ok", untranscribed)["question"]
    assert {name: having("MISS", x) for name, (_, x) in zip(FAKES, results, strict=True)} == {
        name: {} for name in FAKES
    }
    for provider, points in results:
        able = {"greeting": provider.takes_text, "barge-in": provider.signals_barge_in}
        stores_tools = hasattr(provider, "attached_tools")
        able |= {"tool": provider.takes_tools and not stores_tools, "usage": provider.reports_usage}
        assert not (stores_tools and provider.tools), "the user's agent was given a tool"
        assert having("skipped", points).keys() == {name for name in able if not able[name]}
        (session,) = provider.sessions
        assert session.truncations or not provider.truncates


class SilentGreeting(Cafe):
    async def greet(self):
        await self.session.begin_reply()
        await self.session.send_audio(b"\xff" * 8 * 2500)


class NoTranscript(Cafe):
    async def end_turn(self, words):
        await self.session.emit("input_audio_buffer.speech_stopped", item_id="a", audio_end_ms=0)


class Garbled(Cafe):
    async def end_turn(self, words):
        await self.session.end_turn("Thanks for watching.")


class NoAnswer(Cafe):
    async def answer(self):
        await asyncio.Event().wait()


class RefusesTruncation(Cafe):
    async def give_way(self):
        assert self.session.truncations
        await self.session.error("invalid_value", f"The audio is shorter than that, {KEY}.")
        await super().give_way()


class NothingToInterrupt(Cafe):
    async def answer(self):
        await self.session.speak(200, "No.")


class IgnoresTheTool(Cafe):
    async def use_tool(self):
        await self.session.speak(300, "I think it is artichoke.")


class WrongArguments(Cafe):
    async def use_tool(self):
        await self.session.call_tools(("call_1", "get_soup", {"day": 5}))
        await self.until(lambda: self.session.tool_results)
        await asyncio.sleep(0.1)
        await self.speak_result("none")


class DropsTheResult(Cafe):
    async def speak_result(self, result):
        await super().speak_result("tomato")


class NewEvent(Cafe):
    async def greet(self):
        await self.session.send({"type": "response.mood.updated"})
        await super().greet()


class NoUsage(Cafe):
    async def greet(self):
        end_response = self.session.end_response
        self.session.end_response = lambda *how, **more: end_response(*how, **more, usage=None)
        await super().greet()


ENDED = "the call had ended"
BROKEN = {
    SilentGreeting: {"greeting": "no sound", "usage": "none came"}
    | dict.fromkeys(POINTS[1:4], ENDED),
    NoTranscript: {"question": "no transcript"},
    Garbled: {"question": "Thanks for watching"},
    NoAnswer: {"question": "mute"} | dict.fromkeys(POINTS[2:4], ENDED),
    RefusesTruncation: {"barge-in": "shorter than that, <hidden>"},
    NothingToInterrupt: {"barge-in": "nothing was cut"},
    IgnoresTheTool: {"tool": "never called"},
    WrongArguments: {"tool": "its call failed"},
    DropsTheResult: {"tool": "was not spoken"},
    NewEvent: {"events": "1 unknown: response.mood.updated"},
    NoUsage: {"usage": "only the transcriber's"},
}


async def test_each_fault_misses_its_own_point(harness):
    results = await asyncio.gather(*(checked(harness, cafe=cafe) for cafe in BROKEN))
    for (cafe, expected), (_, points) in zip(BROKEN.items(), results, strict=True):
        missed = having("MISS", points)
        assert missed.keys() == expected.keys(), (cafe, missed)
        assert all(words in missed[name] for name, words in expected.items()), (cafe, missed)


class HandsOutAHandle(Cafe):
    async def greet(self):
        await self.session.give_handle("made-up-handle")
        await super().greet()


async def test_the_command_calls_each_model_once_and_runs_nothing_of_the_users(harness, tmp_path):
    first, fallback = await harness.fake(FakeOpenAI), await harness.fake(FakeGemini)
    requests = []
    user = "http://" + await harness.stack.enter_async_context(http_server(requests.append))
    hosted = {"type": "mcp", "server_label": "a", "server_url": user, "require_approval": "never"}
    agent = {"model": first.table() | {"hosted_tools": [hosted]}}
    agent["tools"] = [{"name": "get_soup", "url": user}]
    agents = {"default": agent | {"fallbacks": [fallback.table()]}, "other": agent}
    hooks = {"call_start": {"url": user}, "call_end": {"url": user}}
    tables = {"carriers": CARRIERS, "agents": agents, "hooks": hooks}
    write_config(tmp_path / "callbridge.toml", tables)
    echo = {"carriers": CARRIERS, "agents": {"default": {"model": {"provider": "echo"}}}}
    write_config(tmp_path / "echo.toml", echo)
    async with NewEvent.serving(first, 2), HandsOutAHandle.serving(fallback, 1):
        (code, output), (echo_code, of_echo) = await asyncio.gather(
            run(tmp_path, "check", "--call", "--save-wire", "wire.jsonl"),
            run(tmp_path, "check", "--call", "-c", "echo.toml"),
        )
    assert echo_code == 0 and re.findall(r"skipped (\S+)", of_echo) == ["tool", "usage"], of_echo
    assert code == 1 and re.findall(r"MISS +(\S+)", output) == ["events"], output
    assert re.findall(r"(\S+): calling", output) == [
        "agents.default.model",
        "agents.default.fallbacks[0]",
    ]
    assert len(re.findall(r"^  ok ", output, re.M)) == 11
    assert len(first.sessions) == 3 and first.sessions[2].tool_names == ["get_soup"]
    assert not requests
    assert {path.name for path in tmp_path.iterdir()} == {
        "callbridge.toml",
        "echo.toml",
        "wire.jsonl",
    }

    saved = (tmp_path / "wire.jsonl").read_text()
    lines = [json.loads(line) for line in saved.splitlines()]
    assert [x["message"] for x in lines if "skipped" in x] == [{"type": "response.mood.updated"}]
    assert "conversation.item.truncate" in saved and "sessionResumptionUpdate" in saved
    assert KEY not in saved and "made-up-handle" not in saved
    assert not re.search(r'": "[A-Za-z0-9+/=]{16}', saved)
    assert base64.b64encode(first.sessions[2].heard[:12]).decode() not in saved


async def test_options_that_cannot_work_are_refused_before_any_call(tmp_path):
    for arguments, words in [
        (["--call", "--offline"], "not allowed with"),
        (["--save-wire", "wire.jsonl"], "goes with --call"),
        (["--call", "--save-wire", "missing/wire.jsonl"], "cannot write"),
    ]:
        code, output = await run(tmp_path, "check", *arguments)
        assert code and words in output
