"""The examples of docs/python.md work as printed."""

import json
import os
import re
import signal
import sys
import tomllib

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from bridge.call.events import ModelFailed, ModelReady
from bridge.config import ConfigError, load_config, parse_config
from bridge.testing import Phone
from bridge.workers.packing import pack
from tests.cli.test_manual import TWILIO, blocks
from tests.fakes.openai import FakeOpenAI
from tests.harness import merged
from tests.processes import Node, run, running, write_config
from tests.support import ROOT, tone, until

PAGE = (ROOT / "docs/python.md").read_text()
PROGRAM, ACME = blocks("python", PAGE)
BASE = {"carriers": TWILIO, "server": {"port": 0, "max_lag_ms": 60_000}}


class AcmeServer:
    def __init__(self):
        self.setups, self.heard = [], bytearray()

    async def talk(self, request):
        if request.path != "/talk" or request.headers["Authorization"] != "Bearer made-up":
            raise web.HTTPUnauthorized
        await (socket := web.WebSocketResponse()).prepare(request)
        async for message in socket:
            if message.type is web.WSMsgType.BINARY:
                self.heard += message.data
            elif (event := json.loads(message.data))["type"] == "setup":
                self.setups.append(event)
                if event["voice"] == "garbled":
                    await socket.send_str("not JSON")
            elif event["type"] == "prompt":
                await socket.send_json({"type": "reply_started", "id": "r1"})
                await socket.send_bytes(tone(500, 300))
                await socket.send_json({"type": "reply_ended", "text": "Hello.", "seconds": 30})
        return socket


@pytest.fixture
async def acme(tmp_path, monkeypatch):
    """The server, with the page's module and tables in `tmp_path`."""
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "acme.py").write_text(ACME)
    (tmp_path / ".env").write_text("ACME_API_KEY=made-up\n")
    acme = AcmeServer()
    async with RawTestServer(acme.talk, host="127.0.0.1") as server:
        (table,) = blocks("toml acme", PAGE)
        table = table.replace("wss://voice.acme.example", f"ws://127.0.0.1:{server.port}")
        acme.tables = merged(BASE, tomllib.loads(table))
        acme.model = acme.tables["agents"]["default"]["model"]
        yield acme
    sys.modules.pop("acme", None)


async def greeted_call(path, url):
    async with Phone.ring(load_config(path), url=url) as phone:
        assert await phone.wait_for_agent(30) and await phone.wait_for_silence()
        return await phone.record()


@pytest.mark.parametrize("workers", [1, 2])
async def test_the_program_takes_a_call_with_the_provider(acme, tmp_path, workers):
    tables = merged(acme.tables, {"server": {"workers": workers}})
    path = write_config(tmp_path / "callbridge.toml", tables)
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/main.py").write_text(PROGRAM)
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(ROOT)}}
    async with running(sys.executable, "elsewhere/main.py", stdout=-1, **options) as program:
        url = (await program.stdout.readline()).decode().split()[-1]
        record = await greeted_call(path, url)
        program.terminate()
        assert await program.wait() == 0
    assert [line["text"] for line in record["transcript"]] == ["Hello."]
    assert record["cost_usd"] == 0.03
    assert [setup["voice"] for setup in acme.setups] == ["grace"] and acme.heard


async def test_a_reload_brings_it_to_the_workers_and_a_fault_in_it_to_the_fallback(acme, tmp_path):
    base = merged(BASE, {"server": {"workers": 2}})
    echo = {"agents": {"default": {"model": {"provider": "echo"}}}}
    path = write_config(tmp_path / "callbridge.toml", base | echo)
    agent = {"model": acme.model | {"voice": "garbled", "name": "b"}, "fallbacks": [acme.model]}
    async with Node.serving(path) as node:
        write_config(path, base | {"agents": {"default": agent}})
        node.process.send_signal(signal.SIGHUP)
        await node.logged("config reloaded")
        async with Phone.ring(load_config(path), url=node.local_url):
            await until(lambda: "grace" in [setup["voice"] for setup in acme.setups], 30)
        node.process.terminate()
        await node.process.wait()
    assert acme.setups[0]["voice"] == "garbled"


async def test_a_provider_that_cannot_open_leaves_the_call_to_the_fallback(
    acme, harness, tmp_path, logs
):
    (tmp_path / "acme.py").write_text(ACME.replace("return AcmeSession(", "return Misspelt("))
    fallback = await harness.fake(FakeOpenAI)
    agent = {"fallbacks": [fallback.table()], "model": acme.model | {"api_key": "made-up"}}
    bridge = await harness.bridge(agent=agent)
    await bridge.carrier.ring()
    await fallback.session()
    (crash,) = [line for line in logs if line["event"] == "model session crashed"]
    assert "NameError" in crash["exception"]
    logs.remove(crash)


MUTE = """
class Mute:
    traits = ModelTraits()

    def __init__(self, *_): ...
    def close(self): ...
    async def wait_closed(self): ...

AcmeSession = Mute
"""


async def test_a_session_that_never_reports_is_given_up(acme, harness, tmp_path):
    (tmp_path / "acme.py").write_text(ACME + MUTE)
    acme.model["connect_timeout_s"] = 0.1
    fallback = await harness.fake(FakeOpenAI)
    agent = {"fallbacks": [fallback.table()], "model": acme.model | {"api_key": "made-up"}}
    bridge = await harness.bridge(agent=agent)
    await bridge.carrier.ring()
    await fallback.session()
    assert (await bridge.event(ModelFailed)).fault == "unreachable"
    write_config(tmp_path / "callbridge.toml", acme.tables)
    code, output = await run(tmp_path, "check")
    assert code == 1 and "neither Ready nor Failed" in output


INSTANT = """
from bridge.provider import Ready

class Instant(Mute):
    def __init__(self, settings, spec, listener):
        self.listener = listener
        listener.on_model_event(Ready(MULAW, MULAW))

    def match_line(self, *_): ...
    def send_audio(self, audio): ...

    def prompt(self, text):
        self.listener.on_model_event(ResponseStarted())
        self.listener.on_reply_audio("r1", bytes(range(256)) * 50)
        self.listener.on_model_event(ResponseEnded())

AcmeSession = Instant
"""


async def test_a_session_may_report_before_its_methods_return(acme, harness, tmp_path):
    (tmp_path / "acme.py").write_text(ACME + MUTE + INSTANT)
    model = acme.model | {"api_key": "made-up", "connect_timeout_s": 0.1}
    bridge = await harness.bridge(agent={"model": model, "speak_first": True})
    phone = await bridge.carrier.ring()
    await until(lambda: phone.played_ms >= 1500 or bridge.events(ModelFailed))
    assert not bridge.events(ModelFailed) and phone.played.startswith(bytes(range(256)) * 40)
    assert [ready.model for ready in bridge.events(ModelReady)] == ["acme:Acme/acme-1"]


async def test_check_opens_a_session_with_it(acme, tmp_path):
    write_config(tmp_path / "callbridge.toml", acme.tables)
    code, output = await run(tmp_path, "check")
    assert code == 0 and "acme:Acme/acme-1 opened and closed a session" in output
    (tmp_path / "acme.py").write_text(ACME.replace("return AcmeSession(", "return Misspelt("))
    code, output = await run(tmp_path, "check")
    assert code == 1 and re.search(r"acme\.py.*, line \d+", output) and "NameError" in output


@pytest.mark.parametrize(
    ("provider", "change", "why"),
    [
        ("acme.Acme", {}, 'unknown; write one of your own as "module:Class"'),
        ("acne:Acme", {}, "importing acne from .* failed: ModuleNotFoundError"),
        ("acme:Acne", {}, r"acme\.py has no class Acne"),
        ("acme:AcmeSession", {}, "must be a subclass of bridge.provider.ModelSettings"),
        ("acme:Acme", {"def open": "def opens"}, "acme:Acme must define open"),
        ("acme:Acme", {"    @property\n": ""}, "traits must be a property"),
        ("acme:Acme", {"takes_tools": "has_tools"}, "acme:Acme raised TypeError: .*has_tools"),
        ("acme:Acme", {"import json": "raise SystemExit"}, "failed: SystemExit"),
        ("acme:Acme", {"voice: str": "voice: int"}, "model.voice: must be a whole number"),
    ],
)
def test_a_mistake_in_it_is_named(acme, tmp_path, provider, change, why):
    for old, new in change.items():
        (tmp_path / "acme.py").write_text(ACME.replace(old, new))
    acme.model["provider"] = provider
    with pytest.raises(ConfigError, match=f"agents.default.*{why}"):
        load_config(write_config(tmp_path / "callbridge.toml", acme.tables))


def test_a_misspelt_price_is_named(acme, tmp_path):
    acme.tables["prices"] = {"acme:Acne": {}}
    with pytest.raises(ConfigError, match='did you mean "acme:Acme"'):
        parse_config(acme.tables, tmp_path / "callbridge.toml", {"ACME_API_KEY": "made-up"})


def test_settings_that_workers_cannot_be_sent_are_named(acme, tmp_path):
    (tmp_path / "acme.py").write_text(re.sub("    name: ", r"    _hook = [lambda: 0]\n\g<0>", ACME))
    with pytest.raises(ConfigError, match="cannot be sent to workers"):
        pack(load_config(write_config(tmp_path / "callbridge.toml", acme.tables)))
