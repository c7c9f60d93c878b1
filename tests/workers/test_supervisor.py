"""A real supervisor and its workers. Each story is long, since a start takes seconds."""

import asyncio
import os
import signal
import socket
import sys
from pathlib import Path

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.fakes.carrier import DIALLED
from tests.fakes.openai import FakeOpenAI
from tests.fakes.twilio import FakeTwilio, TwilioPhone
from tests.harness import ADMIN_TOKEN, PUBLIC_URL, merged
from tests.processes import Node, run, write_config
from tests.support import ROOT, until

AS_ADMIN = {"Authorization": f"Bearer {ADMIN_TOKEN}"}
FAILS_IN_WORKER_1 = """
import sys
if sys.argv[2:4] == ["--worker", "1"]:
    raise OSError("not here")
def find():
    "Finds it."
"""


class Rig:
    def __init__(self, harness, provider, carrier):
        self.harness, self.provider, self.carrier = harness, provider, carrier

    def configure(self, agent=(), outbound=(), **server):
        base = {"port": 0, "public_url": PUBLIC_URL, "workers": 2, "max_lag_ms": 60_000}
        default = merged({"speak_first": False, "model": self.provider.table()}, dict(agent))
        tables = {"server": base | {"admin_token": ADMIN_TOKEN} | server}
        tables |= self.carrier.tables() | {"agents": {"default": default}}
        tables["outbound"] = dict(outbound)
        return write_config(self.harness.folder / "callbridge.toml", tables)

    async def start(self, path, *arguments, **options):
        serving = Node.serving(path, *arguments, **options)
        self.node = await self.harness.stack.enter_async_context(serving)
        self.carrier.point_at(self.node, PUBLIC_URL)
        return self.node

    def lines(self, start):
        return [line for line in self.node.log if line["event"].startswith(start)]

    async def get(self, path):
        """On a new connection, which any worker may take."""
        async with aiohttp.request("GET", self.node.local_url + path, headers=AS_ADMIN) as response:
            await response.read()
            return response

    async def dial(self, to):
        url = f"{self.node.local_url}/api/calls"
        async with aiohttp.request("POST", url, headers=AS_ADMIN, json={"to": to}) as response:
            assert response.status == 201

    async def health(self, **expected):
        async with asyncio.timeout(30):
            while True:
                report = await (await self.get("/health")).json()
                if expected.items() <= report.items():
                    return report
                await asyncio.sleep(0.05)

    async def metric(self, name):
        families = text_string_to_metric_families(await (await self.get("/metrics")).text())
        samples = (sample for family in families for sample in family.samples)
        return sum(sample.value for sample in samples if sample.name == f"callbridge_{name}")

    async def ring(self, count):
        phones = await asyncio.gather(*(self.carrier.ring() for _ in range(count)))
        return [phone for phone in phones if phone]

    async def instructions(self, count):
        """Of the open sessions, once there are that many."""

        def found():
            return [x.instructions for x in self.provider.sessions if x.ready and not x.closed]

        await until(lambda: len(found()) == count)
        return sorted(found())

    async def ring_each_worker(self):
        """A phone on each, by its number."""
        phones = {}
        async with asyncio.timeout(30):
            while len(phones) < 2:
                phone = await self.carrier.ring()
                if phones.setdefault(worker_of(phone), phone) is not phone:
                    await phone.hang_up()
        return phones


def worker_of(phone):
    return int(phone.twiml.find("Connect/Stream").get("url").rpartition("/")[2].partition("-")[0])


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def is_free(port):
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True


def folder_of(worker_pid):
    return Path(Path(f"/proc/{worker_pid}/cmdline").read_text().split("\0")[-2])


@pytest.fixture
async def rig(harness):
    return Rig(harness, await harness.fake(FakeOpenAI), await harness.fake(FakeTwilio))


async def test_limits_reload_and_drain_mean_the_whole_node(rig):
    node = await rig.start(rig.configure({"instructions": "Old."}, max_calls=5))
    assert [line["event"] for line in node.log[:3]] == ["worker is ready"] * 2 + ["listening"]

    phones = [*(await rig.ring_each_worker()).values()]
    await rig.health(calls=2)
    hung_up = len(rig.lines("call started")) - 2
    phones += await rig.ring(14)
    assert len(phones) == 5 and {*map(worker_of, phones)} == {0, 1}
    await rig.health(calls=5, max_calls=5, status="ok", workers="ok")
    assert await (await rig.get("/ready")).json() == {"ready": False, "why": "full"}
    for phone in phones:
        await phone.hang_up()
    await until(lambda: len(rig.lines("call ended")) >= 5 + hung_up)
    assert {line["worker"] for line in rig.lines("call ended")} == {0, 1}

    # One worker cannot load this, so neither takes it. Nor does any take a change of their number.
    (rig.harness.folder / "shop.py").write_text(FAILS_IN_WORKER_1)
    rig.configure({"instructions": "Bad.", "tools": [{"name": "find", "function": "shop:find"}]})
    node.process.send_signal(signal.SIGHUP)
    assert "not here" in (await node.logged("reload failed"))["detail"]
    rig.configure(workers=3)
    node.process.send_signal(signal.SIGHUP)
    await until(lambda: "server.workers takes a restart" in str(rig.lines("reload failed")))
    phones = [*(await rig.ring_each_worker()).values()]
    assert await rig.instructions(2) == ["Old."] * 2

    rig.configure({"instructions": "New.", "model": {"max_sessions": 6}}, max_calls=50)
    for pid in (node.process.pid, *node.workers.values()):
        os.kill(pid, signal.SIGHUP)
    await node.logged("config reloaded")
    await rig.health(calls=2, max_calls=50)
    phones += (later := await rig.ring(12))
    assert len(later) == 4 and rig.lines("call refused")[-1]["why"] == "models_full"
    assert await rig.instructions(6) == ["New."] * 4 + ["Old."] * 2

    # As systemd does by default. It must count as one signal, and not as the second.
    for pid in (node.process.pid, *node.workers.values()):
        os.kill(pid, signal.SIGTERM)
    assert (await node.logged("draining"))["calls"] == 6
    await rig.health(status="draining", calls=6)
    assert (await rig.get("/ready")).status == 503 and await rig.ring(4) == []
    assert all(phone.streaming for phone in phones)
    for phone in phones:
        await phone.hang_up()
    assert await asyncio.wait_for(node.process.wait(), 30) == 0
    assert {line["reason"] for line in rig.lines("call ended")} == {"caller_hung_up"}
    assert not rig.lines("worker stopped") and not any(map(is_running, node.workers.values()))
    assert [len(rig.lines(each)) for each in ("listening", "config reloaded", "stopped")] == [1] * 3


async def test_a_dead_worker_is_replaced_with_the_config_in_force(rig):
    (words := rig.harness.folder / "words.txt").write_text("In force.")
    path = rig.configure({"instructions_file": "words.txt"}, max_calls=3, port=1)
    node = await rig.start(path, "--port", "0")
    for phone in (await rig.ring_each_worker()).values():
        await phone.hang_up()
    await rig.health(calls=0)
    waiting = [TwilioPhone(rig.carrier) for _ in range(3)]
    for phone in waiting:
        await phone.webhook()
    await rig.health(calls=3, workers="ok")
    ended = await rig.metric("calls_total")

    words.unlink()
    path.write_text("broken")
    node.process.send_signal(signal.SIGHUP)
    await node.logged("reload failed")
    for pid in node.workers.values():
        os.kill(pid, signal.SIGKILL)
    await until(lambda: len(rig.lines("worker stopped")) == 2)
    await rig.health(calls=0, status="ok")  # its first request waits in the port's queue
    assert await rig.metric("calls_total") == ended >= 2
    assert await rig.metric("worker_restarts_total") == 2
    assert {line["detail"] for line in rig.lines("worker stopped")} == {"signal 9 ended it"}
    phones = await rig.ring(8)
    assert len(phones) == 3 and await rig.instructions(3) == ["In force."] * 3

    node.process.send_signal(signal.SIGINT)
    await node.logged("draining")
    node.process.send_signal(signal.SIGINT)
    assert await asyncio.wait_for(node.process.wait(), 30) == 0
    assert [line["reason"] for line in rig.lines("call ended")[-3:]] == ["shutdown"] * 3
    await until(lambda: not any(phone.streaming for phone in phones))


async def test_a_hung_worker_is_replaced_and_nothing_outlives_the_supervisor(rig):
    prelude = f"""
from bridge.local import options, process
from bridge.workers import child
options._EXTRA, process.COMMAND = "json", {[sys.executable, str(ROOT / "tests/local/stand_in.py")]}
child.HUNG_S, child._PING_EVERY_S = 5, 0.1
"""
    outbound = {"allow": ["+1"], "from": DIALLED, "calls_per_s": 1000, "max_load": 0.5}
    path = rig.configure({"fallbacks": [{"provider": "local"}]}, outbound, max_calls=10)
    node = await rig.start(path, prelude=prelude)
    (local_model,) = rig.lines("local model is ready")
    await rig.health(workers="ok")
    os.kill(hung := node.workers[1], signal.SIGSTOP)
    await rig.health(status="degraded", workers="worker 1 does not answer")
    assert (await rig.get("/metrics")).status == (await rig.get("/ready")).status == 200
    assert {*map(worker_of, await rig.ring(2))} == {0}
    assert "did not answer" in (await node.logged("worker stopped"))["detail"]
    await rig.health(status="ok", calls=2)
    assert not is_running(hung) and rig.lines("local model is ready") == [local_model]

    await asyncio.gather(*(rig.dial(f"+1202555011{last}") for last in range(10)))
    await rig.health(calls=5)  # dials fill half of the node, and not half of each worker
    assert len(await rig.ring(8)) == 5 and len(rig.carrier.rest_requests) <= 3

    folder = folder_of(node.workers[0])
    assert folder.stat().st_mode & 0o777 == 0o700
    node.process.send_signal(signal.SIGSTOP)
    await rig.health(status="degraded", workers="the supervisor does not answer")
    node.process.kill()
    await until(lambda: not any(map(is_running, [*node.workers.values(), local_model["pid"]])))
    await until(lambda: is_free(int(node.local_url.rpartition(":")[2])))
    assert not folder.exists()


async def test_a_start_error_is_reported_once(rig, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "socks5://127.0.0.1:9")  # which every worker refuses
    status, output = await run(rig.harness.folder, "serve", "-c", rig.configure())
    assert status == 1 and len(output.splitlines()) == 1 and "proxy" in output.lower()
