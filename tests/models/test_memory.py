"""What a session keeps during a long call, and after it."""

import asyncio
import gc
import sys
import types
import weakref
from collections import Counter

import pytest

from bridge import models
from bridge.legs.model import Failed, Ready, SessionSpec, ToolCalled
from bridge.legs.tools import ToolSpec
from tests.models.test_conformance import providers
from tests.support import until

FIND = ToolSpec("find", "Find.", {"type": "object"})


class Listener:
    """Counts events, answers tool calls and cuts every reply, as a call might."""

    def __init__(self):
        self.seen, self.model = Counter(), None

    def on_reply_audio(self, reply_id, audio):
        self.seen["audio"] += 1
        self.model.truncate(reply_id, 5)

    def on_model_event(self, event):
        self.seen[type(event)] += 1
        if isinstance(event, ToolCalled):
            self.model.send_tool_result(event.call_id, event.name, {"table": 4}, reply=True)


async def opened(harness, provider, refusal=None):
    fake, listener = await harness.fake(provider), Listener()
    fake.refusal, table = refusal, fake.table()
    settings = models.settings_class(table["provider"]).model_validate(table)
    listener.model = settings.open(SessionSpec(tools=[FIND]), listener)
    return fake, listener


async def at_once(condition):
    """Like `until`, whose pauses would add up over hundreds of turns."""
    async with asyncio.timeout(15):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0)


async def take_a_turn(server, listener):
    heard, results = listener.seen["audio"], len(server.tool_results)
    await server.hear_speech()
    await server.end_turn("A table for two.")
    if server.provider.takes_tools:
        await server.call_tools((f"call_{results}", "find", {}))
        await at_once(lambda: server.responses_due > results)
    await server.speak(20, "For which day?")
    await at_once(lambda: listener.seen["audio"] > heard)


def parts_of(model):
    """The session's own objects, without the socket, the loop and all that is shared."""
    shared = (type, types.ModuleType, types.FunctionType, asyncio.AbstractEventLoop)
    found, left = {}, [model]
    while left:
        part = left.pop()
        outside = part is model.socket or part is model.listener or isinstance(part, shared)
        if not outside and id(part) not in found:
            found[id(part)] = part
            left += gc.get_referents(part)
    return list(found.values())


@providers()
@pytest.mark.parametrize("ending", ["closed", "dropped", "refused", "closed at once"])
async def test_an_ended_session_is_freed_without_the_collector(
    harness, provider, ending, no_collector
):
    fake, listener = await opened(harness, provider, 401 if ending == "refused" else None)
    if ending in ("closed", "dropped"):
        server = await fake.session()
        await until(lambda: listener.seen[Ready])
        await take_a_turn(server, listener)
        await server.begin_reply()
        await server.send_tone(100)
    if ending == "dropped":
        server.drop()
    if ending in ("dropped", "refused"):
        await until(lambda: listener.seen[Failed])
    ours = [
        weakref.ref(part)
        for part in parts_of(listener.model)
        if type(part).__module__.startswith("bridge.models") and hasattr(part, "__weakref__")
        if not hasattr(part, "model_fields_set")
    ]
    listener.model.close()
    await listener.model.wait_closed()
    listener.model = None
    await until(lambda: not [part() for part in ours if part()])


@providers()
async def test_a_long_call_does_not_make_a_session_grow(harness, provider):
    fake, listener = await opened(harness, provider)
    server, sizes = await fake.session(), []
    await until(lambda: listener.seen[Ready])
    for _ in range(2):
        for _ in range(300):  # enough to fill every bounded memory
            await take_a_turn(server, listener)
        sizes.append(sum(map(sys.getsizeof, parts_of(listener.model))))
    listener.model.close()
    await listener.model.wait_closed()
    assert sizes[1] < sizes[0] + 2000
