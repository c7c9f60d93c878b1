"""Who gets a call, a stream and a model session."""

import asyncio
import time

import aiohttp
import pytest
from aiohttp import web

from bridge.call.events import CallStarted
from bridge.call.rules import limits
from tests.fakes.twilio import TwilioPhone
from tests.harness import PUBLIC_URL
from tests.support import http_server, until


async def assert_stream_refused(phone):
    with pytest.raises(aiohttp.WSServerHandshakeError) as refusal:
        await phone.open()
    assert refusal.value.status == 403


async def status_of(bridge, path):
    async with bridge.request("GET", path, token=None) as response:
        return response.status


@pytest.mark.parametrize("signature", [None, "", "bm90IGl0", "é"])
async def test_an_unsigned_webhook_opens_nothing_and_the_log_names_the_url(
    harness, logs, signature
):
    bridge = await harness.bridge()
    headers = {"Host": "evil.example"} | (
        {} if signature is None else {"X-Twilio-Signature": signature}
    )
    async with bridge.request(
        "POST", "/twilio/voice", data={"CallSid": "CA1"}, headers=headers
    ) as r:
        assert r.status == 403
    assert logs[-1]["checked_url"] == f"{PUBLIC_URL}/twilio/voice"
    assert not bridge.seen and not bridge.provider.sessions


async def test_a_token_admits_one_stream(harness):
    bridge = await harness.bridge()
    phone = TwilioPhone(bridge.carrier)
    stream = (await phone.webhook()).find("Connect/Stream")
    url = stream.get("url")
    assert url.startswith("wss://bridge.example.com/twilio/stream/a/")
    stream.set("url", url[:-4] + "AAAA")
    await assert_stream_refused(phone)
    stream.set("url", url)
    await phone.open()
    await assert_stream_refused(phone)


async def test_an_unused_token_and_its_session_expire(harness, monkeypatch):
    monkeypatch.setattr(limits, "STREAM_DEADLINE_S", 0.3)
    bridge = await harness.bridge()
    phone = TwilioPhone(bridge.carrier)
    await phone.webhook()
    assert await bridge.ending() == "no_stream"
    await assert_stream_refused(phone)
    await until(lambda: all(session.closed for session in bridge.provider.sessions))


async def test_a_repeated_webhook_finds_its_call_and_a_replayed_one_gains_nothing(harness):
    bridge = await harness.bridge()
    phone = TwilioPhone(bridge.carrier)
    first, second = await asyncio.gather(phone.webhook(), phone.webhook())
    assert first.find("Connect/Stream").attrib == second.find("Connect/Stream").attrib
    await phone.follow(first)
    assert await phone.webhook() == 409
    await phone.hang_up()
    await bridge.ending()
    assert (await phone.webhook()).find("Connect") is None
    assert len(bridge.events(CallStarted)) == 1


async def test_calls_are_routed_by_the_dialled_number(harness):
    bridge = await harness.bridge(agent={"instructions": "Default."})
    sales = bridge.tables["agents"]["default"] | {"instructions": "Sales."}
    agents = {"sales": sales | {"numbers": ["+1 (202) 555-0177"]}}
    await bridge.service.reload(bridge.config(agents=agents))
    for dialled, instructions in (("+12025550177", "Sales."), ("+12025550178", "Default.")):
        assert (await bridge.call(to=dialled))[1].instructions == instructions
    await bridge.service.reload(bridge.config(agents=agents | {"default": None}))
    assert await bridge.carrier.ring(to="+12025550178") is None


async def test_warm_sessions_count_towards_the_limit_and_the_overflow_number_gets_the_rest(harness):
    bridge = await harness.bridge(server={"max_calls": 1, "overflow_to": "+12025550109"})
    first = TwilioPhone(bridge.carrier)
    await first.webhook()
    assert (await TwilioPhone(bridge.carrier).webhook()).findtext("Dial/Number") == "+12025550109"
    assert (await status_of(bridge, "/ready"), await status_of(bridge, "/health")) == (503, 200)
    await first.follow(first.twiml)
    await first.hang_up()
    await bridge.ending()
    assert await status_of(bridge, "/ready") == 200


async def test_a_drain_leaves_a_live_call_alone_and_is_over_when_that_is(harness):
    bridge = await harness.bridge()
    phone, model = await bridge.call()
    drain = asyncio.create_task(bridge.service.switchboard.drain(600))
    await model.speak(200)
    await until(lambda: phone.played_ms >= 200)
    assert not model.texts and not drain.done()
    await phone.hang_up()
    await until(lambda: drain.done())
    assert await bridge.ending() == "caller_hung_up"


async def test_new_callers_get_a_busy_signal_while_the_loop_lags(harness):
    bridge = await harness.bridge(server={"max_lag_ms": 20})
    loop = asyncio.get_running_loop()

    def hog():
        time.sleep(0.15)
        hogs.append(loop.call_soon(hog))

    hogs = [loop.call_soon(hog)]
    await until(lambda: bridge.service.switchboard.refusal_reason == "overloaded")
    hogs[-1].cancel()
    assert (await TwilioPhone(bridge.carrier).webhook()).find("Reject").get("reason") == "busy"


async def with_hook(harness, handler, **settings):
    address = await harness.stack.enter_async_context(http_server(handler))
    hooks = {"call_start": {"url": f"http://{address}/start"} | settings}
    return await harness.bridge(agent={"instructions": "For {{params.name}}."}, hooks=hooks)


async def test_the_start_hook_can_choose_the_agent_add_context_and_reject(harness):
    async def hook(request):
        call = (await request.json())["call"]
        if call["from"] == "+12025550166":
            return web.json_response({"reject": True})
        return web.json_response({"agent": "vip", "params": {"name": call["params"]["tenant"]}})

    bridge = await with_hook(harness, hook)
    vip = bridge.tables["agents"]["default"] | {"instructions": "VIP {{params.name}}."}
    await bridge.service.reload(bridge.config(agents={"vip": vip}))
    assert await bridge.carrier.ring(caller="+12025550166") is None
    assert (await bridge.call(query="?tenant=a%20b"))[1].instructions.startswith('VIP "a b".')


@pytest.mark.parametrize("on_failure", ["accept", "reject"])
@pytest.mark.parametrize("answer", [None, 500, "<html>", '{"agent": "nobody"}', '{"reject": "no"}'])
async def test_a_hook_that_fails_gives_the_stated_default(harness, on_failure, answer):
    async def hook(request):
        if answer is None:
            await until(lambda: bridge.seen or bridge.service.switchboard.refusals)
        return web.Response(status=500) if answer == 500 else web.Response(text=answer)

    bridge = await with_hook(harness, hook, timeout_s=0.2, on_failure=on_failure)
    assert (await bridge.carrier.ring() is not None) == (on_failure == "accept")
