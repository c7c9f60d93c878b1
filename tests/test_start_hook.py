"""What a start hook's answer may hold."""

import asyncio

import pytest
from aiohttp import web

from bridge.config.tables import CallStartHook
from bridge.legs.call import Refused
from bridge.legs.facts import CallFacts
from bridge.switchboard.hook import consult
from tests.support import http_server


@pytest.fixture
async def answer(harness, logs):
    http = (await harness.bridge()).http
    logs.clear()

    async def answer(text, **settings):
        facts = CallFacts("twilio", "CA1", "+12025550101", "+12025550102", agent="default")
        async with http_server(lambda _: asyncio.sleep(0, web.Response(text=text))) as address:
            hook = CallStartHook(url=f"http://{address}", **settings)
            await consult(hook, http, facts, ["default", "vip"])
        return facts

    return answer


async def test_unknown_keys_are_logged_and_the_rest_is_obeyed(answer, logs):
    facts = await answer('{"agent": "vip", "rejected": true, "tier": "gold", "+12025550101": 1}')
    assert facts.agent == "vip"
    (line,) = [line for line in logs if line["event"] == "start hook keys ignored"]
    assert line["keys"] == ["rejected", "tier", "…"] and line["call"] == facts.id
    assert line["hint"] == 'did you mean "reject"?'


async def test_known_keys_are_not(answer, logs):
    facts = await answer('{"params": {"tier": "gold"}, "thread_id": "t", "reject": false}')
    assert (facts.params, facts.thread_id, logs) == ({"tier": "gold"}, "t", [])


@pytest.mark.parametrize("text", ["[]", '{"params": {"a": ' + "[" * 20_000], ids=["list", "deep"])
async def test_an_answer_that_is_no_decision_is_a_failure(answer, text):
    with pytest.raises(Refused, match="hook_failed"):
        await answer(text, on_failure="reject")
