"""The settings of `provider = "local"`, and the life of its process."""

import asyncio
import contextlib
import os
import signal
import sys
from argparse import Namespace
from asyncio.subprocess import PIPE
from pathlib import Path

import pytest

from bridge.cli import CommandError, check
from bridge.config import ConfigError, parse_config
from bridge.legs.model import Fault, Ready, SessionSpec
from bridge.local import options, process
from bridge.models.base.trial import try_session
from bridge.server import Service
from bridge.testing import Phone
from tests.local.test_responder import KEY, ChatServer
from tests.support import ROOT, http_server, until

STAND_IN = [sys.executable, str(Path(__file__).with_name("stand_in.py"))]
URL, CHAT_URL = "ws://127.0.0.1:9/v1/realtime", "http://127.0.0.1:9/v1"


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    monkeypatch.setattr(process, "COMMAND", STAND_IN)
    monkeypatch.setattr(options, "_EXTRA", "json")


def config(folder=ROOT, agent=(), **model):
    agent = {"model": {"provider": "local", "connect_timeout_s": 30, **model}, **dict(agent)}
    tables = {
        "server": {"port": 0, "max_lag_ms": 60_000},
        "carriers": {"twilio": {"auth_token": "made-up", "api_url": "http://127.0.0.1:9"}},
        "agents": {"default": agent, "second": agent | {"numbers": ["+12025550111"]}},
    }
    return parse_config(tables, folder / "callbridge.toml", {})


def pids(logs):
    return [line["pid"] for line in logs if line["event"] == "local model is ready"]


@contextlib.asynccontextmanager
async def running(*command, **environment):
    child = await asyncio.create_subprocess_exec(
        *command, stdout=PIPE, stderr=PIPE, env=os.environ | environment
    )
    try:
        yield child
    finally:
        with contextlib.suppress(ProcessLookupError):
            child.kill()
        await child.wait()


@pytest.mark.parametrize(
    ("model", "problem"),
    [
        ({"options": {"speed": 2}}, "options: means nothing"),
        ({"turn_detection": {"threshold": 0.5}}, "threshold: means nothing"),
        ({"turn_detection": {"type": "semantic_vad"}}, "type: means nothing"),
        ({"url": URL, "voice": "en_GB-cori-high"}, "voice: is chosen where"),
        ({"api_key": "k"}, "api_key: goes with url"),
        ({"chat_key": "k"}, "chat_key: goes with chat_url"),
        ({"chat_url": CHAT_URL}, "name: is missing"),
        ({"chat_url": "http://chat.invalid/v1", "name": "m"}, "chat_url: is not encrypted"),
        ({"chat_url": "http://me:pw@127.0.0.1/v1", "name": "m"}, "chat_url: holds a login"),
        ({"name": "./nowhere"}, "name: there is nothing at"),
        ({"voice": "voices\\mine.onnx"}, "voice: has a backslash"),
        ({"agent": {"end_call": True}}, "local takes no tools"),
    ],
)
def test_what_it_cannot_honour_is_refused(model, problem):
    with pytest.raises(ConfigError, match=problem):
        config(**model)


def test_without_the_extra_the_hint_names_the_checkout(monkeypatch):
    monkeypatch.setattr(options, "_EXTRA", "json not_installed")
    with pytest.raises(ConfigError) as refusal:
        config()
    assert f"-m pip install -e '{ROOT}[local]'" in str(refusal.value)
    assert config(url=URL).agents["default"].model.url == URL


def test_a_folder_is_found_beside_the_config(tmp_path):
    (tmp_path / "mine").mkdir()
    model = config(tmp_path, name="mine", transcriber="some/name").agents["default"].model
    assert (model.name, model.transcriber) == (str(tmp_path / "mine"), "some/name")
    assert config(tmp_path, name="mine", chat_url=CHAT_URL).agents["default"].model.name == "mine"


@pytest.mark.parametrize(
    ("key", "pieces", "verdict"),
    [(KEY, ["Hello"], "It answered"), ("wrong", [], "HTTP 401"), (KEY, [], "it said nothing")],
)
async def test_check_fails_unless_the_chat_server_answers(
    key, pieces, verdict, monkeypatch, capsys
):
    monkeypatch.setattr(check.logs, "configure", lambda *_, **__: None)
    async with http_server(ChatServer(pieces).handle) as at:
        loaded = config(chat_url=f"http://{at}/v1/", chat_key=key, name="big")
        monkeypatch.setattr(check, "load_config", lambda _: loaded)
        with contextlib.nullcontext() if pieces else pytest.raises(CommandError):
            await check.run(
                Namespace(
                    config=ROOT / "configs/local.toml", offline=False, call=False, save_wire=None
                )
            )
    assert verdict in capsys.readouterr().out


async def test_one_process_serves_all_agents_comes_back_and_ends_with_the_server(logs, tmp_path):
    async with Service(config(tmp_path)) as service:
        (first,) = pids(logs)
        await service.reload(config(tmp_path, turn_detection={"silence_duration_ms": 900}))
        with pytest.raises(ConfigError, match="takes a restart"):
            await service.reload(config(tmp_path, threads=2))
        os.kill(first, signal.SIGKILL)
        await until(lambda: len(pids(logs)) == 2, 60)
        os.kill(pids(logs)[1], signal.SIGTERM)  # as a service manager does, before the drain
        async with Phone.ring(service.config, url=service.local_url) as phone:
            assert await phone.wait_for_agent(30)
        assert not [line for line in logs if "fault" in line]
    (_, second) = pids(logs)
    with pytest.raises(ProcessLookupError):
        os.kill(second, 0)


async def test_a_process_that_cannot_load_stops_the_start(tmp_path):
    with pytest.raises(ConfigError, match="did not start: there is no such voice"):
        async with Service(config(tmp_path, voice="missing")):
            pass


async def test_it_does_not_outlive_a_killed_server():
    server = f"""
import asyncio
from bridge.local import process
process.COMMAND = {STAND_IN!r}
async def main():
    async with process.LocalProcess([]):
        print("up", flush=True)
        await asyncio.sleep(60)
asyncio.run(main())
"""
    async with running(sys.executable, "-c", server) as parent:
        await parent.stdout.readuntil(b"up\n")
        parent.kill()
        await asyncio.wait_for(parent.stdout.read(), 20)  # the child holds it open while it lives
        assert parent.stdout.at_eof()


async def test_by_hand_it_takes_only_its_key():
    async with running(*STAND_IN, "--port=0", CALLBRIDGE_LOCAL_KEY="made-up") as child:
        url = (await child.stdout.readline()).split()[-1].decode()
        right, wrong = [
            await try_session(config(url=url, api_key=key).agents["default"].model, SessionSpec())
            for key in ("made-up", "another")
        ]
    assert isinstance(right, Ready) and wrong.fault is Fault.BAD_KEY


def test_beyond_loopback_it_needs_a_key():
    from bridge.local.__main__ import ResponderError, _listen

    with pytest.raises(ResponderError, match="set CALLBRIDGE_LOCAL_KEY"):
        _listen("0.0.0.0", -1, "")  # no such port, so it could not listen even without the check
