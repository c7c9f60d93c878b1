"""The runner of scripted calls, in what `check --call` does not use of it."""

import asyncio

from bridge.call.events import CallEnded, ToolFinished, TransferFinished
from bridge.config import parse_config
from bridge.testing.script import StubbedTools, Turn, run_script
from tests.cli.test_check_call import CARRIERS
from tests.fakes.openai import FakeOpenAI
from tests.support import speech, until, write_wav


async def test_keys_a_stubbed_tool_and_a_transfer_that_ends_the_script(harness, tmp_path):
    provider = await harness.fake(FakeOpenAI)
    write_wav(tmp_path / "hello.wav", speech(("pcm", 8000))[:8000])
    agent = {"model": provider.table(), "greeting": {"file": "hello.wav"}}
    agent["tools"] = [{"name": name, "url": "http://127.0.0.1:9"} for name in ("balance", "pay")]
    agent["transfers"] = {"desk": {"to": "+12025550103"}}
    carriers = {"twilio": CARRIERS["twilio"] | {"account_sid": "AC" + "0" * 32}}
    tables = {"carriers": carriers, "agents": {"default": agent}}
    agent = parse_config(tables, tmp_path / "callbridge.toml", {}).agents["default"]

    async def model():
        session = await provider.session()
        await until(lambda: session.responses_due == 1)
        assert "42" in session.texts[-1][1]
        await session.call_tools(("a", "balance", {}), ("b", "pay", {}))
        await until(lambda: session.responses_due == 2)
        await session.speak(100, "Seven.")
        await until(lambda: session.responses_due == 3)
        await session.begin_reply()
        await session.send_tone(100)
        await session.end_item("One moment.")
        await session.call_tools(("c", "transfer_call", {"destination": "desk"}))

    tools = StubbedTools([tool.spec for tool in agent.tools], {"balance": 7})
    turns = [Turn(keys="42#"), Turn(keys="1#"), Turn(keys="9")]
    report, _ = await asyncio.gather(run_script(turns, agent, agent.models, tools), model())
    assert report.words("agent") == "[recorded greeting] Seven. One moment."
    outcomes = {each.name: each.outcome for each in report.events(ToolFinished)}
    assert outcomes == {"balance": "ok", "pay": "error", "transfer_call": "ok"}
    assert report.events(TransferFinished)[0].destination == "desk"
    assert report.events(CallEnded)[0].reason == "transferred" and len(report.exchanges) == 3
