import asyncio
import contextlib
import functools
import gc

import pytest
import structlog
from hypothesis import settings

from bridge.carriers.vonage import tokens
from bridge.wire.loop import Loop
from tests.harness import Harness

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The vendors' SDKs are a million objects, which every garbage collection would go through."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_asyncio_loop_factories(config, item):
    return {"uvloop": Loop}


@pytest.fixture(autouse=True)
def logs():
    """Every log line of the test. A crash that the bridge caught fails the test all the same."""
    structlog.reset_defaults()
    with structlog.testing.capture_logs(processors=[structlog.processors.format_exc_info]) as lines:
        yield lines
    assert not [line for line in lines if line["event"].endswith("crashed")]


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    """Tests stay on loopback, whatever proxy the machine has."""
    for name in ("http_proxy", "https_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


@pytest.fixture(autouse=True, scope="session")
def checked_keys():
    """Checking an RSA key takes longer than most tests, and they all use the same one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tokens, "load_pem_private_key", functools.cache(tokens.load_pem_private_key))
        yield


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@contextlib.asynccontextmanager
async def checked_harness(folder):
    """Starts bridges and fakes. Afterwards, no fake has a complaint and no task is left."""
    before = asyncio.all_tasks()
    async with contextlib.AsyncExitStack() as stack:
        harness = Harness(stack, folder)
        yield harness
    assert [complaint for fake in harness.fakes for complaint in fake.complaints] == []
    if left := asyncio.all_tasks() - before - {asyncio.current_task()}:
        assert not (await asyncio.wait(left, timeout=5))[1]


@pytest.fixture
async def harness(tmp_path):
    async with checked_harness(tmp_path) as harness:
        yield harness
