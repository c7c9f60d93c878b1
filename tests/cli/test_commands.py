"""The commands, run as a user runs them."""

import asyncio
import os
import re
import socket
import subprocess

import numpy as np
import pytest
import soundfile
from aiohttp.test_utils import unused_port

from bridge import models
from bridge.cli import CommandError, dial, init
from bridge.cli.arguments import parse
from bridge.config import load_config
from bridge.testing import Phone
from tests.fakes.openai import FakeOpenAI
from tests.fakes.provider import KEY
from tests.harness import PUBLIC_URL
from tests.processes import Node, callbridge, run, write_config
from tests.support import speech, tone, until, write_wav


async def test_the_demo_runs_a_call_with_a_barge_in(tmp_path):
    code, output = await run(tmp_path, "demo", "--out", "call.wav")
    assert code == 0 and re.search(r"agent cut off +\d+ ms after the caller started", output)
    sound, rate_hz = soundfile.read(tmp_path / "call.wav")
    assert rate_hz == 8000 and (sound.std(axis=0) > 0.01).tolist() == [True, True]
    assert [path.name for path in tmp_path.iterdir()] == ["call.wav"]


async def test_init_then_check_then_serve_then_call(tmp_path):
    assert (await run(tmp_path, "init", "--public-url", "https://voice.example.com"))[0] == 0
    assert (tmp_path / ".env").stat().st_mode & 0o077 == 0
    code, output = await run(tmp_path, "check")
    assert code == 0 and "https://voice.example.com/twilio/voice" in output and "session" in output
    assert "exists already" in (await run(tmp_path, "init"))[1]

    config = tmp_path / "callbridge.toml"
    config.write_text(config.read_text().replace("8080", str(unused_port())))
    assert "is `callbridge serve` running?" in (await run(tmp_path, "call"))[1]
    voice = np.frombuffer(speech(("pcm", 44100)), "<i2")[:44100] / 32768
    soundfile.write(tmp_path / "me.wav", np.stack([voice, voice], axis=1), 44100, "PCM_24")
    config.write_text(config.read_text().replace("[server]", "[server]\nmax_lag_ms = 60000"))
    async with Node.serving(config):
        assert "change server.host or server.port" in (await run(tmp_path, "serve"))[1]
        code, output = await run(tmp_path, "call", "me.wav", "--interrupt", "--out", "call.wav")
    assert code == 0 and re.search(r"agent starts +\d+ ms after the caller stopped", output)


@pytest.mark.parametrize("provider", sorted(set(models.PROVIDERS) - {"local"}))
async def test_init_writes_a_config_that_works_once_its_blanks_are_filled(tmp_path, provider):
    options = parse(["init", "--config", str(tmp_path / "callbridge.toml"), "--provider", provider])
    await init.run(options)
    env = tmp_path / ".env"
    filled = env.read_text().replace("URL=\n", "URL=wss://127.0.0.1\n").replace("=\n", "=made-up\n")
    if provider == "backboard":
        filled = filled.replace("MODEL_NAME=made-up", "MODEL_NAME=openai/made-up")
    env.write_text(filled)
    assert load_config(options.config).agents["default"].model.provider == provider


async def test_check_opens_a_real_session_unless_offline(harness, tmp_path):
    provider = await harness.fake(FakeOpenAI)
    tables = {"carriers": {"twilio": {"auth_token": "t", "api_url": "http://127.0.0.1"}}}
    tables["agents"] = {"default": {"instructions": "Hi.", "model": provider.table()}}
    write_config(tmp_path / "callbridge.toml", tables)
    assert (await run(tmp_path, "check", "--offline"))[0] == 0 and not provider.sessions
    assert (await run(tmp_path, "check"))[0] == 0 and provider.sessions[0].instructions == "Hi."
    provider.refusal = 401
    code, output = await run(tmp_path, "check")
    assert (
        code == 1 and re.search("agents.default.model.*check api_key", output) and KEY not in output
    )


async def test_call_says_so_when_the_bridge_hangs_up(harness, tmp_path):
    bridge = await harness.bridge(agent={"max_call_s": 1})
    write_config(tmp_path / "callbridge.toml", bridge.tables)
    _, output = await run(tmp_path, "call", "--url", bridge.service.local_url)
    assert "The bridge ended the call" in output


async def test_dial_goes_through_the_running_bridge(harness, tmp_path):
    outbound = {"allow": ["+1 202"], "from": "+12025550102"}
    bridge = await harness.bridge(outbound=outbound)
    write_config(tmp_path / "callbridge.toml", bridge.tables)
    command = (
        "dial",
        "--url",
        bridge.service.local_url,
        "--idempotency-key",
        "k",
        "--param",
        "a=b=c",
    )
    code, output = await run(tmp_path, *command, "+1 900 555 0100")
    assert code == 1 and "outbound.allow" in output
    assert "country code" in (await run(tmp_path, *command, "202 555 0123"))[1]
    _, call_id = await run(tmp_path, *command, "+1", "(202)", "555-0123")
    assert (await run(tmp_path, *command, "+12025550123"))[
        1
    ] == f"{call_id.strip()} (dialled before)\n"
    (phone,) = await until(lambda: bridge.carrier.phones)
    assert phone.order["To"] == "+12025550123" and phone.order["Url"].startswith(PUBLIC_URL)
    await phone.answer()
    assert '{"a": "b=c"}' in (await bridge.provider.session()).instructions


async def test_a_tool_is_rehearsed_with_no_model_and_no_key(tmp_path):
    (tmp_path / "shop.py").write_text("def price(item):\n    return {item: 5}\n")
    tool = {"name": "price", "function": "shop:price"}
    tool["parameters"] = {"properties": {"item": {"type": "string"}}}
    agent = {"model": {"provider": "openai", "api_key": "${NOT_SET}"}, "tools": [tool]}
    write_config(tmp_path / "callbridge.toml", {"agents": {"default": agent}})
    assert await run(tmp_path, "tool", "price", '{"item": "bell"}') == (0, '{\n  "bell": 5\n}\n')
    assert "no agent is named" in (await run(tmp_path, "tool", "price", "--agent", "x"))[1]
    assert "is not of type 'string'" in (await run(tmp_path, "tool", "price", '{"item": 1}'))[1]


async def test_a_tool_that_hangs_does_not_keep_the_process_alive(tmp_path):
    (tmp_path / "shop.py").write_text("import time\ndef price():\n    time.sleep(3600)\n")
    tool = {"name": "price", "function": "shop:price", "timeout_s": 0.1}
    agent = {"model": {"provider": "echo"}, "tools": [tool]}
    write_config(tmp_path / "callbridge.toml", {"agents": {"default": agent}})
    code, output = await run(tmp_path, "tool", "price")
    assert (code, output) == (1, "No answer within its timeout_s of 0.1.\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["serve", "--config", "no.toml"], "cannot read no.toml: No such file"),
        (["init", "--public-url", "voice.example.com"], "--public-url must be a URL"),
        (["call", "no.wav"], "cannot read no.wav"),
        (["demo", "--out", "no/such.wav"], "cannot write no/such.wav"),
    ],
)
async def test_a_mistake_gets_a_plain_message(tmp_path, arguments, message):
    code, output = await run(tmp_path, *arguments)
    assert code == 1 and output.startswith(message) and not [*tmp_path.iterdir()]


@pytest.mark.parametrize(
    ("arguments", "expected_code", "message"),
    [
        ([], 0, "run one whole call"),
        (["serve", "my.toml"], 2, "usage: callbridge serve [-h] [-c FILE]"),
        (["dial", "+12025550123", "--url", "localhost:1"], 2, "must start with http://"),
    ],
)
async def test_usage_shows_what_is_taken(tmp_path, arguments, expected_code, message):
    code, output = await run(tmp_path, *arguments)
    assert code == expected_code and message in output


async def test_init_keeps_an_env_file_and_writes_nothing_if_it_is_unreadable(tmp_path):
    env = tmp_path / ".env"
    env.write_text("TWILIO_AUTH_TOKEN=mine", "utf-16")
    code, output = await run(tmp_path, "init")
    assert code == 1 and "UTF-8" in output and [*tmp_path.iterdir()] == [env]
    env.write_text("TWILIO_AUTH_TOKEN=mine\nOPENAI_API_KEY=")
    assert "Fill in OPENAI_API_KEY" in (await run(tmp_path, "init", "--provider", "openai"))[1]
    assert re.fullmatch(r"TWILIO_AUTH_TOKEN=mine\nOPENAI_API_KEY=\nCALL\w+=\w+\n", env.read_text())


async def test_check_finds_what_would_only_show_on_the_first_call(tmp_path):
    agents = {name: {"model": {"provider": "echo"}} for name in "ab"}
    tables = {"server": {"data_dir": "callbridge.toml/data"}, "agents": agents}
    tables["carriers"] = {"twilio": {"auth_token": "t", "api_url": "http://127.0.0.1"}}
    write_config(tmp_path / "callbridge.toml", tables)
    code, output = await run(tmp_path, "check")
    assert code == 1 and "No agent would answer" in output and "server.data_dir: " in output


@pytest.mark.parametrize(
    ("sink", "expected"),
    [("pipe", (141, b"")), ("/dev/full", (1, b"callbridge: No space left on device\n"))],
)
async def test_output_that_cannot_be_written_gives_no_traceback(tmp_path, sink, expected):
    reader, writer = os.pipe() if sink == "pipe" else [os.open(sink, os.O_WRONLY) for _ in "rw"]
    os.close(reader)
    async with callbridge(tmp_path, "init", stdout=writer, stderr=subprocess.PIPE) as process:
        errors = (await process.communicate())[1]
    os.close(writer)
    assert (process.returncode, errors) == expected


async def test_a_bridge_whose_log_cannot_be_written_takes_calls(tmp_path):
    tables = {"server": {"port": unused_port(), "max_lag_ms": 60_000}}
    tables["carriers"] = {"twilio": {"auth_token": "t", "api_url": "http://127.0.0.1"}}
    tables["agents"] = {"default": {"model": {"provider": "echo"}}}
    config = load_config(write_config(tmp_path / "callbridge.toml", tables))

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", config.server.port)) == 0

    full = os.open("/dev/full", os.O_WRONLY)
    async with callbridge(tmp_path, "serve", stderr=full):
        os.close(full)
        await until(listens, 60)
        async with Phone.ring(config) as phone:
            assert await phone.wait_for_agent(30)


@pytest.mark.parametrize(
    ("arguments", "unused"),
    [("--help", {"asyncio", "pydantic"}), ("check --offline", {"sqlalchemy", "aiosipua", "jwt"})],
)
async def test_a_command_does_not_import_what_it_has_no_use_for(
    tmp_path, monkeypatch, arguments, unused
):
    await init.run(parse(["init", "--config", str(tmp_path / "callbridge.toml")]))
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    code, output = await run(tmp_path, *arguments.split())
    imported = set(re.findall(r"\| +(\w+)$", output, re.MULTILINE))
    assert code == 0 and "argparse" in imported and not unused & imported


async def test_a_thread_that_a_tool_started_does_not_keep_the_process_alive(tmp_path):
    code = "import asyncio, time\nasync def price():\n    await asyncio.to_thread(time.sleep, 3600)"
    (tmp_path / "shop.py").write_text(code)
    tool = {"name": "price", "function": "shop:price", "timeout_s": 0.1}
    write_config(tmp_path / "callbridge.toml", {"agents": {"default": {"tools": [tool]}}})
    code, output = await run(tmp_path, "tool", "price")
    assert code == 1 and "still running after 10 s" in output


@pytest.mark.parametrize(
    "words",
    [
        "+12025550123 +12025550124",
        "+12025550123 2025550124",
        "+12025550123 100",
        "+1 202 555 0123 +1 202 555 0124",
        "+1 202 555 0123 100",
        "+44 20 7946 0000 020 7946 0001",
        "100 200",
        "+12025550123 sales",
        "sip:a@a.example sip:b@a.example",
    ],
)
async def test_dial_does_not_join_two_numbers(harness, tmp_path, words):
    bridge = await harness.bridge(outbound={"allow": ["+1", "+44", "1"], "from": "+12025550102"})
    path = write_config(tmp_path / "callbridge.toml", bridge.tables)
    options = parse(["dial", "-c", str(path), "--url", bridge.service.local_url, *words.split()])
    with pytest.raises(CommandError, match="takes one number"):
        await dial.run(options)
    assert not bridge.seen


@pytest.mark.parametrize(
    "agent", [{}, {"recovery": {"apology": "own.wav"}, "greeting": {"file": "hello.wav"}}]
)
async def test_call_fails_when_it_hears_the_apology(harness, tmp_path, agent):
    write_wav(tmp_path / "own.wav", speech(("pcm", 44100))[:66_000], 44100)
    write_wav(tmp_path / "hello.wav", tone(500, 300, ("pcm", 8000)))
    bridge = await harness.bridge(agent=agent)
    bridge.provider.refusal = 401
    write_config(tmp_path / "callbridge.toml", bridge.tables)
    code, output = await run(tmp_path, "call", "--url", bridge.service.local_url)
    assert code == 1 and "The model failed" in output and "callbridge check" in output


@pytest.mark.parametrize(
    ("saved", "arguments"),
    [
        ("callbridge.toml.txt", ["serve"]),
        ("Me.WAV", ["call", "me.wav", "--url", "http://127.0.0.1:9"]),
    ],
)
async def test_a_file_under_nearly_that_name_is_pointed_out(tmp_path, saved, arguments):
    (tmp_path / saved).touch()
    code, output = await asyncio.wait_for(run(tmp_path, *arguments), 20)
    assert code == 1 and f"but there is {saved}" in output
