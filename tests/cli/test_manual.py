"""The examples of docs/testing.md and docs/recipes.md work as printed."""

import asyncio
import os
import re
import sys
import tomllib
from pkgutil import resolve_name

import pytest

from bridge import carriers
from bridge.config import parse_config
from bridge.testing import CallFailed, Phone
from tests.carriers.test_conformance import FAKES
from tests.carriers.test_links import TABLES
from tests.cli.test_cases_file import checked_cases
from tests.fakes.chat import FakeChat
from tests.harness import merged
from tests.processes import running, write_config
from tests.support import ROOT, speech, until, write_wav
from tests.test_clinic import FOLDER, VARIABLES

TESTING = (ROOT / "docs/testing.md").read_text()
RECIPES = (ROOT / "docs/recipes.md").read_text().split("\n## ")[1:]
TWILIO = {"twilio": {"auth_token": "made-up", "api_url": "http://127.0.0.1:9"}}


def blocks(kind, text):
    return re.findall(f"```{kind}\n(.*?)```", text, re.S)


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda text: text.partition("\n")[0])
def test_a_recipe_loads_with_its_case(tmp_path, recipe):
    (settings,), (case,) = blocks("toml", recipe), blocks("toml cases", recipe)
    plain = {"carriers": TWILIO, "agents": {"default": {"model": {"provider": "openai"}}}}
    variables = {"OPENAI_API_KEY": "made-up", "HOOK_SECRET": "made-up"}
    config = parse_config(merged(plain, tomllib.loads(settings)), tmp_path / "a.toml", variables)
    assert len(checked_cases(tmp_path, case, config)) == 1


def test_the_manuals_cases_fit_the_clinic(tmp_path):
    path = FOLDER / "callbridge.toml"
    config = parse_config(tomllib.loads(path.read_text()), path, VARIABLES)
    assert len(checked_cases(tmp_path, "\n".join(blocks("toml cases", TESTING)), config)) == 3


async def test_the_pytest_example_passes_with_no_plugin(tmp_path):
    tables = {"carriers": TWILIO, "server": {"port": 0, "max_lag_ms": 60_000}}
    tables["agents"] = {"default": {"greeting": {"file": "hi.wav"}, "model": {"provider": "echo"}}}
    write_config(tmp_path / "callbridge.toml", tables)
    write_wav(tmp_path / "hi.wav", speech(("pcm", 8000))[:8000])
    (tmp_path / "test_agent.py").write_text(*blocks("python", TESTING))
    variables = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    options = {"cwd": tmp_path, "env": variables, "stdout": asyncio.subprocess.PIPE}
    async with running(sys.executable, "-m", "pytest", "-q", **options) as process:
        output = (await process.communicate())[0].decode()
    assert process.returncode == 0 and "1 passed" in output, output


@pytest.mark.parametrize("name", carriers.CARRIERS)
async def test_each_phone_finds_its_own_record_with_the_review(harness, name):
    chat = await harness.fake(FakeChat)
    bridge = await harness.bridge(
        carrier=resolve_name(FAKES[name]),
        carriers={name: TABLES.get(name, {})},
        agent={"review": chat.table()},
    )
    port = {"port": bridge.carrier.port} if name == "audiosocket" else {}
    config, where = bridge.config(carriers={name: port}), {"url": bridge.service.local_url}
    async with Phone.ring(config, **where) as first, Phone.ring(config, **where) as second:
        sessions = [await bridge.provider.session(number) for number in range(2)]
        await first.press("1#")
        await until(lambda: any(session.texts for session in sessions))
        keyed, silent = await asyncio.gather(first.record(), second.record())
    assert (keyed["review"], keyed["summary"], keyed["complete"]) == ("done", "Nothing much.", True)
    assert (silent["review"], silent["end_reason"]) == ("skipped", "caller_hung_up")


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"records": {"enabled": False}}, "records.enabled is false"),
        ({"server": {"data_dir": "other"}}, "not in this config's database"),
    ],
)
async def test_a_phone_says_why_it_has_no_record(harness, change, why):
    bridge = await harness.bridge()
    async with Phone.ring(bridge.config(**change), url=bridge.service.local_url) as phone:
        with pytest.raises(CallFailed, match=why):
            await phone.record()
    assert not (harness.folder / "other").exists()
