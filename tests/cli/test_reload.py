"""Nothing that a user's code does at a reload or an exit takes the process with it."""

import asyncio
import signal
import sys
import threading

import pytest

from bridge.config import ConfigError, load_config, loading
from bridge.server import Service, process
from bridge.tools import importing
from tests.fakes.openai import FakeOpenAI
from tests.fakes.twilio import FakeTwilio
from tests.harness import PUBLIC_URL
from tests.processes import Node, write_config
from tests.support import until


def configure(folder, function, model=None, **tables):
    tools = [{"name": "find", "function": function, "timeout_s": 0.1}] if function else []
    agent = {"speak_first": False, "model": model or {"provider": "echo"}, "tools": tools}
    base = {
        "server": {"port": 0, "public_url": PUBLIC_URL, "max_lag_ms": 60_000},
        "carriers": {"twilio": {"auth_token": "t", "api_url": "http://127.0.0.1"}},
        "agents": {"default": agent},
    }
    return write_config(folder / "callbridge.toml", base | tables)


@pytest.fixture(autouse=True)
def own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield
    sys.modules.pop("shop", None)


async def test_a_call_outlives_every_bad_reload_and_a_hung_tool_delays_no_exit(harness, tmp_path):
    provider, carrier = await harness.fake(FakeOpenAI), await harness.fake(FakeTwilio)
    (tmp_path / "shop.py").write_text("import time\ndef find():\n    time.sleep(3600)\n")
    (tmp_path / "exits.py").write_text("import os\nos._exit(0)\n")
    (tmp_path / "interrupts.py").write_text("raise KeyboardInterrupt\n")
    path = configure(tmp_path, "shop:find", provider.table(), **carrier.tables())
    async with Node.serving(path) as node:
        carrier.point_at(node, PUBLIC_URL)
        phone, model = await carrier.ring(), await provider.session()

        def failures():
            return [line["detail"] for line in node.log if line["event"].startswith("reload fail")]

        for number, function in enumerate(["time:now", "exits:find", "interrupts:find"]):
            configure(tmp_path, function, provider.table(), **carrier.tables())
            node.process.send_signal(signal.SIGHUP)
            await until(lambda number=number: len(failures()) > number)
        causes = ["has no function now", "ends the process", "KeyboardInterrupt"]
        assert all(cause in detail for cause, detail in zip(causes, failures(), strict=True))

        await model.call_tools(("a", "find", {}))
        await until(lambda: model.tool_results)
        assert phone.streaming
        await phone.hang_up()
        node.process.terminate()
        assert await asyncio.wait_for(node.process.wait(), 30) == 0


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("import sys; sys.exit(3)", "failed: SystemExit: 3"),
        ("import asyncio; raise asyncio.CancelledError", "failed: CancelledError"),
        ("def find(:", "failed: SyntaxError"),
        ("def __getattr__(name): raise OSError(name)", "failed: OSError"),
        ("find = 1", "shop.py has no function find"),
        ("from builtins import max as find", "does not state its parameters"),
    ],
)
def test_a_module_that_will_not_do_is_a_mistake_in_the_config(tmp_path, code, message):
    (tmp_path / "shop.py").write_text(code)
    with pytest.raises(ConfigError, match=rf"tools\[0\].function: .*{message}"):
        load_config(configure(tmp_path, "shop:find"))


def test_a_module_with_the_name_of_one_of_pythons_is_said_to_be_hidden(tmp_path):
    (tmp_path / "calendar.py").write_text("def find(): pass")
    with pytest.raises(ConfigError, match=r"calendar\.py has the name of another module; rename"):
        load_config(configure(tmp_path, "calendar:find"))


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("import os; os.kill(os.getpid(), 9)", "ends the process"),
        ("import time; time.sleep(3600)", "takes over 1 s"),
        ("import re; re.match('(a+)+b', 'a' * 99)", "takes over 1 s"),  # no other thread can run
    ],
)
def test_a_reload_imports_no_module_that_crashes_or_hangs(tmp_path, monkeypatch, code, message):
    if message.startswith("takes"):
        monkeypatch.setattr(importing, "IMPORT_DEADLINE_S", 1)
    (tmp_path / "shop.py").write_text(code)
    path = configure(tmp_path, "shop:find")
    with pytest.raises(ConfigError, match=f"importing shop .*{message}"):
        loading.reload_config(path)
    (tmp_path / "shop.py").write_text("def find(): return 'mended'")
    monkeypatch.setattr(importing, "IMPORT_DEADLINE_S", 20)
    assert loading.reload_config(path).agents["default"].tools[0].function.call() == "mended"


def test_a_reload_does_not_run_a_loaded_module_again(tmp_path):
    (tmp_path / "shop.py").write_text("open(__file__ + '.log', 'a').write('x')\ndef find(): pass")
    path = configure(tmp_path, "shop:find")
    assert load_config(path) == loading.reload_config(path)
    assert (tmp_path / "shop.py.log").read_text() == "x"


def test_a_reload_that_never_ends_is_given_up_on(tmp_path, monkeypatch):
    disk = threading.Event()
    monkeypatch.setattr(loading, "RELOAD_DEADLINE_S", 0.05)
    monkeypatch.setattr(loading, "read_text", lambda path: disk.wait() and "")
    with pytest.raises(ConfigError, match=r"not read within 0\.05 s"):
        loading.reload_config(tmp_path / "callbridge.toml")
    disk.set()


async def test_a_reload_neither_ends_the_process_nor_delays_its_stop(tmp_path, monkeypatch, logs):
    config, disk, reads = load_config(configure(tmp_path, None)), threading.Event(), []

    def reread():
        reads.append(config)
        if len(reads) > 1:
            disk.wait()
        return config

    async def reload(service, config):
        raise OSError(24, "Too many open files")

    monkeypatch.setattr(Service, "reload", reload)
    monkeypatch.setattr(process.GarbageTimer, "__init__", lambda timer: None)
    listening = []
    serving = asyncio.create_task(process.run(Service(config), reread, listening.append))
    try:
        await until(lambda: listening)
        signal.raise_signal(signal.SIGHUP)
        await until(lambda: [line for line in logs if line["event"].startswith("reload failed")])
        signal.raise_signal(signal.SIGHUP)
        await until(lambda: len(reads) == 2)
        signal.raise_signal(signal.SIGTERM)
        await asyncio.wait_for(serving, 15)
    finally:
        disk.set()
