"""Which model a call gets when one is down or full, and what the operator sees."""

from prometheus_client.parser import text_string_to_metric_families

from bridge.call.events import ModelFailed, ModelReady
from bridge.switchboard import models
from tests.fakes.openai import FakePreview
from tests.support import speech, until


async def with_fallback(harness, **options):
    spare = await harness.fake(FakePreview)
    return await harness.bridge(agent={"fallbacks": [spare.table()]}, **options), spare


async def health(bridge):
    async with bridge.request("GET", "/health", token=None) as response:
        return await response.json()


async def metrics(bridge):
    async with bridge.request("GET", "/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


async def test_a_model_that_is_down_is_skipped_until_it_is_back(harness, monkeypatch):
    monkeypatch.setattr(models, "PROBE_EVERY_S", 0.1)
    bridge, spare = await with_fallback(harness)
    bridge.provider.refusal = 503
    for number in range(3):
        await bridge.carrier.ring()
        await spare.session(number)
    assert len(bridge.events(ModelFailed)) == 3
    report = await health(bridge)
    assert (report["status"], report["models"]["openai/gpt-realtime-2.1"]) == (
        "degraded",
        "unreachable",
    )
    bridge.provider.refusal = None
    await until(lambda: set(bridge.service.switchboard.models.summary().values()) == {"up"})
    await bridge.call()
    assert bridge.events(ModelReady)[-1].model.startswith("openai/")
    assert (await health(bridge))["status"] == "ok"


async def test_a_bad_key_takes_the_model_out_at_once_and_a_new_key_brings_it_back(harness):
    bridge, spare = await with_fallback(harness, model={"api_key": "old"})
    bridge.provider.refusal = 401
    for number in range(2):
        await bridge.carrier.ring()
        await spare.session(number)
    assert len(bridge.events(ModelFailed)) == 1
    bridge.provider.refusal = None
    await bridge.service.reload(
        bridge.config(agents={"default": {"model": bridge.provider.table()}})
    )
    await bridge.call()


async def test_a_brief_outage_of_the_only_model_is_ridden_out(harness):
    bridge = await harness.bridge()
    phone, first = await bridge.call()
    bridge.provider.refusal = 503
    first.drop()
    await bridge.event(ModelFailed, 1)
    bridge.provider.refusal = None
    assert (await bridge.event(ModelReady, 1)).recovered
    assert phone.played  # the holding sound


async def test_a_full_model_spills_to_the_fallback_and_takes_calls_again_later(harness):
    bridge, spare = await with_fallback(harness, model={"max_sessions": 1})
    phone, _ = await bridge.call()
    await bridge.carrier.ring()
    await spare.session()
    await phone.hang_up()
    await bridge.ending()
    await bridge.call()
    assert len(spare.sessions) == 1


async def test_with_every_model_full_the_caller_gets_a_busy_signal(harness):
    bridge = await harness.bridge(model={"max_sessions": 1})
    await bridge.call()
    assert await bridge.carrier.ring() is None


async def test_a_call_that_waits_to_try_again_keeps_its_place_at_the_model(harness):
    bridge = await harness.bridge(model={"max_sessions": 1})
    _, first = await bridge.call()
    bridge.provider.refusal = 503
    first.drop()
    await bridge.event(ModelFailed, 1)
    bridge.provider.refusal = None
    assert await bridge.carrier.ring() is None
    assert (await bridge.event(ModelReady, 1)).recovered


async def test_metrics_follow_a_call(harness):
    bridge = await harness.bridge()
    phone, model = await bridge.call()
    await model.speak(30_000)
    phone.say(speech()[:4000])
    await until(lambda: phone.flushes)
    await model.hear_speech()
    await until(lambda: phone.has_said_it and not bridge.seen[0][0].state.heard)
    await model.end_turn("Wait.")
    await model.speak(100)
    await model.call_tools(("a", "made up by the model", {}))
    await until(lambda: model.tool_results)
    model.drop()
    await bridge.event(ModelReady, 1)
    await phone.hang_up()
    await bridge.ending()
    figures = await metrics(bridge)
    assert figures["callbridge_calls_total", "default", "twilio", "caller_hung_up"] == 1
    assert figures["callbridge_reply_delay_seconds_count",] == 1
    assert figures["callbridge_barge_in_delay_seconds_count",] == 1
    assert figures["callbridge_recoveries_total", "openai/gpt-realtime-2.1"] == 1
    assert figures["callbridge_tool_seconds_count", "error", "unknown"] == 1
    assert figures["callbridge_usage_total", "default", "output_audio_tokens"] == 90
    assert figures["callbridge_live_calls",] == 0


async def test_underruns_are_counted(harness):
    bridge = await harness.bridge()
    await bridge.call()
    bridge.seen[0][0].on_underrun(60)
    assert (await metrics(bridge))["callbridge_underruns_total",] == 1


async def test_metrics_need_a_token_and_without_one_set_are_absent(harness):
    async def status(bridge, token, path="/metrics"):
        async with bridge.request("GET", path, token) as response:
            return response.status

    scraper = "only-for-the-scraper"
    bridge = await harness.bridge(server={"metrics_token": scraper})
    assert [await status(bridge, token) for token in (None, "é", scraper)] == [401, 401, 200]
    assert await status(bridge, scraper, "/api/calls") == 401
    closed = await harness.bridge(server={"admin_token": None, "node": "b"})
    assert await status(closed, "any") == 404
