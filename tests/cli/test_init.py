"""What `callbridge init` leaves behind is private, and fits the shipped deployments."""

import re
import subprocess
from pathlib import Path

import pytest

from bridge import carriers
from bridge.cli import CommandError, init
from bridge.cli.arguments import parse
from bridge.config import load_config
from bridge.server import Service
from bridge.testing import Phone
from tests.support import ROOT, program


async def run_init(folder, name="callbridge.toml", *more):
    where = ["--config", str(folder / name), "--public-url", "https://a.example"]
    await init.run(parse(["init", *where, *more]))
    return folder / name


def git(folder, *arguments):
    command = [program("git"), "-c", "core.excludesFile=", "-C", folder, *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()


@pytest.mark.parametrize("before", [None, "*.log", "\ufeff.env\r\n", "# caf\udce9\n"])
async def test_git_would_add_no_secret_and_no_record(tmp_path, before):
    ignore, kept = tmp_path / ".gitignore", (before or "").encode(errors="surrogateescape")
    if before:
        ignore.write_bytes(kept)
    await run_init(tmp_path)
    once = ignore.read_bytes()
    await run_init(tmp_path, "other.toml")
    assert once.startswith(kept) and ignore.read_bytes() == once
    (tmp_path / "data").mkdir()
    (tmp_path / "data/calls.db").touch()
    git(tmp_path, "init")
    added = git(tmp_path, "ls-files", "--others", "--exclude-standard")
    assert added == [".gitignore", "callbridge.toml", "other.toml"]


async def test_no_secret_goes_into_an_env_file_that_git_tracks(tmp_path):
    (tmp_path / ".env").write_text("A=1\n")
    git(tmp_path, "init")
    git(tmp_path, "add", ".env")
    with pytest.raises(CommandError, match="git rm --cached"):
        await run_init(tmp_path)
    assert (tmp_path / ".env").read_text() == "A=1\n"


@pytest.mark.parametrize(("before", "after"), [(0o644, 0o600), (0o666, 0o600), (0o640, 0o640)])
async def test_an_env_file_that_anyone_can_read_is_made_private(tmp_path, before, after):
    env = tmp_path / ".env"
    env.write_text("A=1\n")
    env.chmod(before)
    await run_init(tmp_path)
    assert env.stat().st_mode & 0o777 == after and "CALLBRIDGE_ADMIN_TOKEN=" in env.read_text()


async def test_a_misnamed_env_file_is_not_hidden_by_a_new_one(tmp_path):
    (tmp_path / ".env.txt").write_text("TWILIO_AUTH_TOKEN=mine\n")
    with pytest.raises(CommandError, match=r"\.env\.txt is not read; rename it to \.env"):
        await run_init(tmp_path)


async def test_the_config_follows_the_deployment_files_and_limits_what_is_kept(
    tmp_path, monkeypatch
):
    path = await run_init(tmp_path)
    config = load_config(path)
    assert config.records.keep_days == 30
    assert config.server.local_url() == "http://127.0.0.1:8080"
    assert config.server.data_dir == tmp_path / "data"

    values = {"host": "0.0.0.0", "port": 8081, "node": "b", "data_dir": Path("/var/lib/calls")}
    values |= {"workers": 3, "peer_url": "http://10.0.0.5:8081"}
    shipped = "".join(file.read_text() for file in ROOT.glob("configs/deploy/*"))
    assert {*re.findall(r"CALLBRIDGE_(\w+)", shipped)} == {*map(str.upper, values)}
    for key, value in values.items():
        monkeypatch.setenv(f"CALLBRIDGE_{key.upper()}", str(value))
    assert load_config(path).server.model_dump(include=set(values)) == values
    example = (ROOT / "configs/call-centre.toml").read_text()
    assert [key for key in values if f'{key} = "${{CALLBRIDGE_{key.upper()}' not in example] == []


@pytest.mark.parametrize("line", [*carriers.CARRIERS, "sip"])
async def test_the_config_for_each_line_takes_a_call_as_written(tmp_path, line):
    path = await run_init(tmp_path, "callbridge.toml", "--carrier", line)
    text = re.sub(r"(?m)^port = .*", "port = 0", path.read_text())
    path.write_text(text.replace("[server]", "[server]\nmax_lag_ms = 60000"))
    config = load_config(path)
    assert list(config.lines) == [line]
    async with Service(config) as bridge:
        if line in ("sip", "audiosocket"):
            listener = bridge.carriers[line]
            port = getattr(listener, "network", listener).port
            path.write_text(text.replace("port = 0", f"port = {port}"))
        async with Phone.ring(load_config(path), url=bridge.local_url) as phone:
            assert await phone.wait_for_agent(30)


@pytest.mark.parametrize("example", sorted(path.stem for path in ROOT.glob("configs/*.toml")))
async def test_each_example_loads_once_its_blanks_are_filled(tmp_path, monkeypatch, example):
    monkeypatch.setattr("bridge.models.local.install_hint", lambda: None)  # the extra is optional
    path, env = await run_init(tmp_path, "callbridge.toml", "--example", example), tmp_path / ".env"
    env.write_text(env.read_text().replace("=\n", "=made-up\n"))
    config = load_config(path)
    assert config.server.public_url == "https://a.example"


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        (["--carrier", "Telnix"], 'did you mean "telnyx"'),
        (["--example", "clinik"], 'did you mean "clinic"'),
        (["--example", "clinic", "--carrier", "sip"], "leave out --carrier"),
        (["--provider", "no_such_module:Model"], "importing no_such_module"),
    ],
)
async def test_a_mistake_is_named_and_nothing_is_written(tmp_path, arguments, why):
    with pytest.raises(CommandError, match=why):
        await run_init(tmp_path, "callbridge.toml", *arguments)
    assert not list(tmp_path.iterdir())
