"""Output that nobody reads costs lines, and no calls."""

import asyncio
import contextlib
import json
import os
import re

import pytest
from aiohttp.test_utils import unused_port

from tests.fakes.openai import FakeOpenAI
from tests.fakes.twilio import FakeTwilio
from tests.harness import ADMIN_TOKEN, PUBLIC_URL
from tests.processes import callbridge, write_config
from tests.support import tone_ms, until

LINES = 3000  # of 1 kB, in each of four ways
NOISY = f"""
import logging, sys, warnings

own_log = logging.getLogger("own")
own_log.addHandler(logging.StreamHandler())
own_log.propagate = False

async def shout():
    for number in range({LINES}):
        print("a" * 1000, flush=True)
        logging.getLogger("a.library").error("b" * 1000)
        own_log.error("c" * 1000)
        warnings.warn(f"{{number}}" + "d" * 1000)
"""


@pytest.fixture
async def node(harness):
    """A bridge whose output goes to a pipe, after a call that has written far more than fits."""
    provider, carrier = await harness.fake(FakeOpenAI), await harness.fake(FakeTwilio)
    (harness.folder / "noisy.py").write_text(NOISY)
    tools = [{"name": "shout", "description": "Shouts.", "function": "noisy:shout"}]
    agent = {"speak_first": False, "model": provider.table(), "tools": tools}
    server = {"port": unused_port(), "public_url": PUBLIC_URL, "admin_token": ADMIN_TOKEN}
    server["max_lag_ms"] = 60_000
    tables = carrier.tables() | {"server": server, "agents": {"default": agent}}
    path = write_config(harness.folder / "callbridge.toml", tables)
    unread, output = os.pipe()
    harness.pipe = harness.stack.enter_context(os.fdopen(unread, "rb"))
    serve = callbridge(harness.folder, "serve", "--config", path, stdout=output, stderr=output)
    harness.process = await harness.stack.enter_async_context(serve)
    os.close(output)
    os.set_blocking(unread, False)
    received = bytearray()

    def read():
        with contextlib.suppress(BlockingIOError):
            received.extend(os.read(unread, 1 << 20))
        return received

    await until(lambda: b"taking calls" in read(), 60)
    harness.local_url, harness.read = f"http://127.0.0.1:{server['port']}", read
    carrier.point_at(harness, PUBLIC_URL)
    harness.http, harness.phone = carrier.http, await carrier.ring()
    harness.model = await provider.session()
    await harness.model.call_tools(("a", "shout", {}))
    await until(lambda: harness.model.tool_results)
    return harness


async def dropped_lines(node):
    login = {"Authorization": f"Bearer {ADMIN_TOKEN}"}
    metrics = await (await node.http.get(f"{node.local_url}/metrics", headers=login)).text()
    return float(re.search(r"^callbridge_dropped_log_lines_total (\S+)", metrics, re.M)[1])


async def test_calls_go_on_the_loss_is_counted_and_sigterm_works(node):
    await node.model.speak(100)
    await until(lambda: tone_ms(node.phone.played, 500) == 100)
    assert await dropped_lines(node) > 3 * LINES
    await node.phone.hang_up()
    node.process.terminate()
    assert await asyncio.wait_for(node.process.wait(), 30) == 0


async def test_a_reader_that_returns_gets_whole_lines_and_is_told_of_the_gap(node):
    await until(lambda: node.read().count(b"log lines dropped") == 2)
    await node.phone.hang_up()
    node.process.terminate()
    await until(lambda: re.search(rb'"stopped".*\n', node.read()[-1000:]), 30)
    logged = [json.loads(line) for line in node.read().splitlines() if b'"event"' in line]
    (gap,) = [line for line in logged if line.get("stream") == "stdout"]
    assert gap["count"] + node.read().splitlines().count(b"a" * 1000) == LINES


async def test_a_reader_that_has_gone_costs_only_lines(node):
    before = await dropped_lines(node)
    node.pipe.close()
    for _ in range(500):
        if (after := await dropped_lines(node)) > before:
            break
        await asyncio.sleep(0.02)
    assert after > before
    await node.phone.hang_up()
    node.process.terminate()
    assert await asyncio.wait_for(node.process.wait(), 30) == 0
