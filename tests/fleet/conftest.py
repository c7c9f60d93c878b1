import contextlib
import tempfile
from pathlib import Path

import aiohttp
import pytest

from tests.fleet.rig import Rig
from tests.records.conftest import postgres, receiver, records  # noqa: F401


@pytest.fixture
async def rig(harness):
    with tempfile.TemporaryDirectory() as sockets:  # a socket's path has to be short
        async with contextlib.AsyncExitStack() as stack:
            http = await stack.enter_async_context(aiohttp.ClientSession())
            yield Rig(stack, harness.folder, Path(sockets), http)
