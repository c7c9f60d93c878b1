"""The same call stories on every line, over real sockets."""

from pkgutil import resolve_name

import pytest

from bridge import carriers
from bridge.call.events import BargedIn, Paused
from tests.support import speech, tone, tone_ms, until

FAKES = {
    "twilio": "tests.fakes.twilio:FakeTwilio",
}

every_line = pytest.mark.parametrize("carrier", [*map(resolve_name, FAKES.values())], ids=[*FAKES])


def test_every_carrier_has_a_fake():
    assert set(carriers.CARRIERS) <= set(FAKES)


@every_line
@pytest.mark.parametrize("audio", ["auto", "pcm16"])
async def test_sound_crosses_both_ways_to_its_end(harness, carrier, audio):
    bridge = await harness.bridge(carrier=carrier, model={"audio": audio})
    phone, model = await bridge.call()
    phone.say(tone(700, 300, phone.inbound))
    await model.speak(330)
    await until(lambda: tone_ms(model.heard, 700, model.input_format) >= 280)
    await until(lambda: tone_ms(phone.played, 500, phone.outbound) >= 320)
    await phone.hang_up()
    assert await bridge.ending() == "caller_hung_up"
    await until(lambda: model.closed)


@every_line
async def test_a_caller_who_speaks_silences_the_agent_before_the_model_knows(harness, carrier):
    bridge = await harness.bridge(carrier=carrier)
    phone, model = await bridge.call()
    reply_id = await model.speak(60_000)
    await until(lambda: phone.played_ms > 300)
    phone.say(speech(phone.inbound))
    await bridge.event(Paused)
    await model.hear_speech()
    heard_ms = (await bridge.event(BargedIn)).heard_ms
    assert await until(lambda: model.truncations) == [(reply_id, heard_ms)]
    await until(lambda: phone.flushes)
    assert heard_ms == pytest.approx(phone.played_ms, abs=250)


@every_line
async def test_keys_reach_the_model(harness, carrier):
    phone, model = await (await harness.bridge(carrier=carrier)).call()
    await phone.press("1*9#")
    assert "1*9#" in (await until(lambda: model.texts))[0][1]


@every_line
async def test_the_agent_hangs_up_after_its_goodbye(harness, carrier):
    bridge = await harness.bridge(carrier=carrier)
    phone, model = await bridge.call()
    await model.speak(400, "Goodbye.")
    await model.call_tools(("a", "end_call", {}))
    assert await bridge.ending() == "agent_hung_up"
    await until(lambda: phone.hung_up_by_bridge and not phone.streaming)
    assert phone.played_ms >= 380 and not phone.flushes


@every_line
async def test_a_call_past_the_limit_is_turned_away(harness, carrier):
    bridge = await harness.bridge(carrier=carrier, server={"max_calls": 1})
    await bridge.call()
    assert await bridge.carrier.ring() is None
    assert len(bridge.provider.sessions) == 1
