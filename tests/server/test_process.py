"""The real process: signals, logs, and a fleet behind HAProxy."""

import asyncio
import signal

import pytest
from aiohttp.test_utils import unused_port
from yarl import URL

from tests.deploy.support import haproxy
from tests.fakes.carrier import CALLER, DIALLED
from tests.fakes.openai import FakeOpenAI
from tests.fakes.provider import KEY
from tests.fakes.twilio import TOKEN, FakeTwilio, TwilioPhone
from tests.harness import PUBLIC_URL, merged
from tests.processes import Node, write_config
from tests.support import tone_ms, until


@pytest.fixture
async def fleet(harness):
    harness.provider, harness.carrier = (
        await harness.fake(FakeOpenAI),
        await harness.fake(FakeTwilio),
    )

    def configure(name="a", agent=(), **server):
        server = {"port": 0, "public_url": PUBLIC_URL, "node": name, "max_lag_ms": 60_000} | server
        default = merged({"speak_first": False, "model": harness.provider.table()}, dict(agent))
        tables = harness.carrier.tables() | {"server": server, "agents": {"default": default}}
        return write_config(harness.folder / f"{name}.toml", tables)

    async def start(name="a", **options):
        node = await harness.stack.enter_async_context(Node.serving(configure(name, **options)))
        harness.carrier.point_at(node, PUBLIC_URL)
        return node

    harness.configure, harness.start = configure, start
    return harness


async def test_logs_are_json_with_the_call_id_and_nothing_private(fleet):
    node = await fleet.start(log_level="debug")
    phone = await fleet.carrier.ring()
    model = await fleet.provider.session()
    await model.hear_speech()
    await model.end_turn("I was born on Walpurgis night.")
    await model.speak(100, "Thank you, Rumpelstiltskin.")
    await phone.press("90817263#")
    await until(lambda: model.texts)
    await model.call_tools(("a", "Rapunzel", {"name": "Rapunzel"}))
    await until(lambda: model.tool_results)
    stream = phone.twiml.find("Connect/Stream")
    await fleet.carrier.http.post(
        fleet.carrier.local(stream.get("statusCallback")) + f"?From={CALLER}"
    )
    await phone.hang_up()
    ended = await node.logged("call ended")

    tokens = [stream.get("url").split("/")[-1], stream.get("statusCallback").split("/")[-2]]
    private = ["Walpurgis", "Rumpelstiltskin", "Rapunzel", "90817263", CALLER[2:], DIALLED[2:]]
    assert [each for each in (*private, *tokens, KEY, TOKEN) if each in str(node.log)] == []
    assert "said" not in {line["event"] for line in node.log}
    without_id = {line["event"] for line in node.log if line.get("call") != ended["call"]}
    assert without_id == {"listening", "taking calls", "signature refused"}
    assert (ended["reason"], ended["output_audio_tokens"]) == ("caller_hung_up", 60)


async def test_sigterm_lets_calls_finish_and_ends_stragglers_politely(fleet):
    node = await fleet.start(drain_s=2)
    between = TwilioPhone(fleet.carrier)
    await between.webhook()
    model = await fleet.provider.session()
    node.process.terminate()
    await node.logged("draining")
    await between.follow(between.twiml)
    assert await fleet.carrier.ring() is None
    assert (await fleet.carrier.http.get(f"{node.local_url}/ready")).status == 503
    assert "has to end" in (await until(lambda: model.texts))[0][1]
    await model.speak(300)
    assert await asyncio.wait_for(node.process.wait(), 30) == 0
    assert tone_ms(between.played, 500) == 300 and between.hung_up_by_bridge
    assert (await node.logged("call ended"))["reason"] == "shutdown"


async def test_sighup_reloads_for_new_calls_and_a_bad_file_changes_nothing(fleet):
    node = await fleet.start(agent={"instructions": "Old."})
    phone = await fleet.carrier.ring()
    path = fleet.configure(agent={"instructions": "New."})
    node.process.send_signal(signal.SIGHUP)
    await node.logged("config reloaded")
    path.write_text(path.read_text().replace("instructions", "instrctions"))
    node.process.send_signal(signal.SIGHUP)
    assert "instrctions" in (await node.logged("reload failed"))["detail"]
    await fleet.carrier.ring()
    assert [(await fleet.provider.session(n)).instructions for n in (0, 1)] == ["Old.", "New."]
    assert phone.streaming

    node.process.send_signal(signal.SIGINT)
    await node.logged("draining")
    node.process.send_signal(signal.SIGINT)  # the second one does not wait
    assert await asyncio.wait_for(node.process.wait(), 30) == 0


async def test_a_rolling_restart_behind_haproxy_drops_no_call(fleet):
    carrier, addresses = fleet.carrier, {name: f"127.0.0.1:{unused_port()}" for name in "ab"}

    def start(name):
        url = f"http://{addresses[name]}"
        return fleet.start(name, port=URL(url).port, peer_url=url)

    nodes = {name: await start(name) for name in "ab"}
    front, carrier.http = await haproxy(fleet, *addresses.values())
    served_by = []

    async def one_call():
        phone = TwilioPhone(carrier)
        await phone.webhook()
        await asyncio.sleep(0.3)  # so that each stop finds calls between webhook and stream
        assert await phone.follow(phone.twiml)
        await asyncio.sleep(0.4)
        assert phone.streaming
        await phone.hang_up()
        served_by.append(phone.twiml.find("Connect/Stream").get("url").split("/")[-2])

    async def load(group):
        for _ in range(2000):
            group.create_task(one_call())
            await asyncio.sleep(0.05)

    carrier.local_url, logs = front, []
    carrier.point_at = lambda *_: None
    async with asyncio.TaskGroup() as group:
        ringing = group.create_task(load(group))
        for name in "ab":
            await until(lambda: {"a", "b"} <= set(served_by[-6:]), 30)
            nodes[name].process.terminate()
            assert await nodes[name].process.wait() == 0
            logs += nodes[name].log
            nodes[name] = await start(name)
        await until(lambda: {"a", "b"} <= set(served_by[-6:]), 30)
        ringing.cancel()
    await until(lambda: all(session.closed for session in fleet.provider.sessions))
    for node in nodes.values():
        node.process.terminate()
        assert await node.process.wait() == 0
        logs += node.log
    reasons = [line["reason"] for line in logs if line["event"] == "call ended"]
    assert reasons == ["caller_hung_up"] * len(served_by)
