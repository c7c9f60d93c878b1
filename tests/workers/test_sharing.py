"""What workers share, tried without a supervisor."""

import asyncio
import itertools
import os
import re
import sys

import pytest
import trustme
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from bridge.carriers import CARRIERS
from bridge.config import ConfigError, builtin_config, load_config
from bridge.config.cores import usable_cores
from bridge.legs.model import Fault
from bridge.models import PROVIDERS
from bridge.models.echo import EchoSettings
from bridge.switchboard.models import ModelPool
from bridge.workers import shared, totals
from bridge.workers.packing import pack, unpack
from bridge.workers.shared import SharedMachine
from tests.processes import running, write_config
from tests.support import ROOT

PIPES = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE, "cwd": ROOT}
RACER = """
import sys
from pathlib import Path
from bridge.legs.machine import Count
from bridge.workers.shared import SharedMachine
cells = SharedMachine("a", Path(sys.argv[1]), 2).cells("race", 200_000)
counts = [Count(cells[at : at + 2], int(sys.argv[2])) for at in range(0, len(cells), 2)]
print(flush=True)
input()
for count in counts:  # a refusal is quicker, so whoever is behind catches up
    count.take(1)
"""
LOUD = """
import sys
from pathlib import Path
from bridge import output
output.make_non_blocking()
output.take_turns(Path(sys.argv[1]))
for _ in range(4):
    sys.stderr.write(sys.argv[2] * 200_000 + "\\n")
output._DRAIN_DEADLINE_S = 60
"""


def machines(folder):
    return [SharedMachine("a", folder, 2, worker) for worker in (0, 1)]


async def test_racing_workers_take_each_place_exactly_once(tmp_path):
    async with (
        running(sys.executable, "-c", RACER, tmp_path, 0, **PIPES) as first,
        running(sys.executable, "-c", RACER, tmp_path, 1, **PIPES) as second,
    ):
        for racer in (first, second):
            await racer.stdout.readline()
        await asyncio.gather(first.communicate(b"\n"), second.communicate(b"\n"))
    assert (first.returncode, second.returncode) == (0, 0)
    cells = machines(tmp_path)[0].cells("race", 200_000)
    assert {*map(sum, itertools.batched(cells, 2, strict=True))} == {1}


def test_loads_leave_out_whoever_is_silent_or_dead_and_all_once_the_node_is_full(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(shared, "_now_ms", lambda: 1000)
    first, second = machines(tmp_path)
    first.limit_calls(3)
    second.calls.set_own(2)
    second.offer(True)
    monkeypatch.setattr(shared, "_now_ms", lambda: 1400)
    first.offer(True)
    assert first.loads() == {0: 0, 1: 2}
    monkeypatch.setattr(shared, "_now_ms", lambda: 1600)
    assert second.loads() == {0: 0}
    second.offer(True)
    assert first.calls.take(3) and not second.calls.take(3) and first.loads() == {}
    first.free(1)
    assert first.loads() == {0: 1}


async def test_a_model_is_down_for_all_and_one_probes_it_until_it_dies(tmp_path):
    pools, states = [ModelPool(machine) for machine in machines(tmp_path)], []
    for port, pool in enumerate(pools, 1):
        model = EchoSettings(provider="echo").model_copy(update={"url": f"ws://127.0.0.1:{port}"})
        pool.configure({"default": [model]})
        states.append(pool.state(model))
    for worker in (0, 1, 0):
        assert pools[worker].summary() == {"echo": "up"}
        pools[worker].on_fault(states[worker], Fault.UNREACHABLE)
    assert pools[1].summary() == {"echo": "unreachable"}
    assert states[0].probe and not pools[1].state(model).probe
    machines(tmp_path)[0].free(0)
    assert pools[1].state(model).probe
    pools[1].on_ready(states[1])
    assert pools[0].summary() == {"echo": "up"}
    for pool in pools:
        await pool.stop()


async def test_long_lines_of_two_workers_do_not_mix(tmp_path):
    reading, writing = os.pipe()
    options = {"stderr": writing, "cwd": ROOT}
    async with (
        running(sys.executable, "-c", LOUD, tmp_path / "lock", "a", **options),
        running(sys.executable, "-c", LOUD, tmp_path / "lock", "b", **options),
    ):
        os.close(writing)
        await asyncio.sleep(0.5)  # so that both find the pipe full
        with os.fdopen(reading) as pipe:
            lines = (await asyncio.to_thread(pipe.read)).split()
    assert sorted("".join(set(line)) for line in lines) == [*"aaaabbbb"]


def test_every_example_reaches_a_worker_unchanged(monkeypatch):
    monkeypatch.setattr("bridge.models.local.install_hint", lambda: None)
    monkeypatch.setattr(sys, "path", [*sys.path])
    paths = [path for path in ROOT.glob("configs/**/*.toml") if path.stem != "cases"]
    keys = [f"{key}_API_KEY" for key in ("OPENAI", "AZURE_OPENAI", "XAI", "GEMINI", "BACKBOARD")]
    seen = set()
    for path in paths:
        for name in re.findall(r"\$\{(\w+)\}", path.read_text()) + keys:
            monkeypatch.setenv(name, f"made-up-{name}")
        config = load_config(path)
        copy = unpack(pack(config))
        assert copy == config and copy.server.model_fields_set == config.server.model_fields_set
        seen |= {*config.lines, *(m.provider for a in config.agents.values() for m in a.models)}
    assert seen >= {*CARRIERS, *PROVIDERS, "sip"}


def test_so_do_keys_and_certificates(tmp_path):
    key = rsa.generate_private_key(65537, 2048)
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    (tmp_path / "key").write_bytes(key.private_bytes(*form, serialization.NoEncryption()))
    trustme.CA().issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(
        tmp_path / "tls.pem"
    )
    vonage = {"signature_secret": "s" * 32, "application_id": "app", "private_key": "key"}
    tables = {
        "carriers": {"vonage": vonage | {"api_url": "http://127.0.0.1:9"}},
        "sip": {"tls_port": 5061, "certificate": "tls.pem", "private_key": "tls.pem"},
        "agents": {"default": {"model": {"provider": "echo"}}},
    }
    packed = pack(load_config(write_config(tmp_path / "callbridge.toml", tables)))
    (tmp_path / "key").unlink()
    assert unpack(packed).carriers["vonage"].private_key.public_key() == key.public_key()
    (tmp_path / "tls.pem").unlink()
    with pytest.raises(ConfigError, match=r"tls\.pem"):
        unpack(packed)


def test_metrics_add_up_but_for_those_that_would_then_lie():
    def of_worker(value):
        names = ("callbridge_live_calls", "callbridge_max_calls", "callbridge_model_up")
        gauges = [GaugeMetricFamily(name, "", value) for name in names]
        return [*gauges, CounterMetricFamily("callbridge_calls", "", value, created=value)]

    merged = totals.merged_metrics(
        [*of_worker(1), *of_worker(2), *totals.without_gauges(of_worker(4))]
    )
    assert {s.name.removeprefix("callbridge_"): s.value for x in merged for s in x.samples} == {
        "live_calls": 3,
        "max_calls": 2,
        "model_up": 1,
        "calls_total": 7,
        "calls_created": 1,
    }


def test_health_shows_what_is_wrong_in_any_worker():
    well = {"status": "ok", "node": "a", "calls": 1, "loop_lag_ms": 9, "records": "ok"}
    well["models"] = {"x": "up"}
    ill = well | {"records": "full; slow", "models": {"x": "bad_key"}, "loop_lag_ms": 3}
    report = totals.merged_health([well, ill, well | {"records": "slow", "status": "draining"}])
    assert report == ill | {"status": "degraded", "calls": 3, "loop_lag_ms": 9, "workers": "ok"}


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        (None, {}, 8),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "3200000 100000"}, 8),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "300000 100000"}, 3),
        ("4:cpu,cpuacct:/x", {"cpu/cpu.cfs_quota_us": "400", "cpu/cpu.cfs_period_us": "100"}, 4),
        ("4:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 8),
    ],
)
def test_auto_respects_affinity_and_quota(tmp_path, monkeypatch, membership, files, cores):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 8)
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert usable_cores(tmp_path) == cores


def test_an_unset_max_calls_grows_with_the_workers():
    assert builtin_config().server.max_calls == 300
    assert builtin_config(workers="4").server.max_calls == 1200
    assert builtin_config(workers=4, max_calls=10).server.max_calls == 10
    assert builtin_config(workers="auto").server.workers == usable_cores()
    assert builtin_config(peer_url="").server.peer_url is None


@pytest.mark.parametrize(
    ("server", "complaint"),
    [
        *(({"workers": each}, 'workers: must be "auto" or') for each in (0, 257, 1.5, "all", [])),
        ({"workers": True}, "workers: must be a number"),
        *(({"peer_url": x}, "peer_url: must lead") for x in ("https://a", "http://a/b")),
        ({"viewer_token": "short"}, "viewer_token: needs at least 16"),
        ({"viewer_token": "x" * 16, "metrics_token": "x" * 16}, "same as metrics_token"),
        ({"viewer_token": "x" * 16, "admin_token": "x" * 16}, "same as admin_token"),
    ],
)
def test_a_wrong_server_key_gets_one_line(server, complaint):
    with pytest.raises(ConfigError, match=complaint) as caught:
        builtin_config(**server)
    assert "\n" not in str(caught.value)
