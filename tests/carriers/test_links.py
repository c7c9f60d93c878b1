"""The simulated phone rings as every carrier."""

import asyncio
from argparse import Namespace
from pkgutil import resolve_name

import pytest

from bridge import carriers
from bridge.audio.clips import Clip, write_stereo_wav
from bridge.audio.formats import PCM_8K
from bridge.call.events import BargedIn, StreamLost
from bridge.cli import CommandError, call
from bridge.testing import CallFailed, Phone
from tests.carriers.test_conformance import FAKES
from tests.fakes.telnyx import FakeTelnyx
from tests.harness import is_up
from tests.support import tone, tone_ms, until

TEST_CALLS = {"test_call_secret": "made-up-test-call-secret"}
TABLES = {
    "twilio": {"signed_streams": True},
    "signalwire": {"codec": "l16/16000"},
    "telnyx": TEST_CALLS | {"codec": "l16/16000"},
    "plivo": {"signed_streams": True},
    "vonage": {"signed_streams": True},
}


@pytest.mark.parametrize("name", carriers.CARRIERS)
async def test_a_call_with_sound_keys_and_barge_in(harness, name):
    table = {name: TABLES.get(name, {})}
    bridge = await harness.bridge(carrier=resolve_name(FAKES[name]), carriers=table)
    port = {"port": bridge.carrier.port} if name == "audiosocket" else {}
    config = bridge.config(carriers={name: port})
    async with Phone.ring(config, url=bridge.service.local_url, carrier=name) as phone:
        model = await bridge.provider.session()
        await phone.say(Clip(tone(700, 120, ("pcm", 8000)), PCM_8K))
        await until(lambda: tone_ms(model.heard, 700, model.input_format) >= 90)
        await phone.press("#")
        await until(lambda: model.texts)
        await model.speak(12_000)
        await until(lambda: tone_ms(phone.heard.in_format(PCM_8K), 500, ("pcm", 8000)) >= 60)
        await model.hear_speech()
        await model.end_turn("Wait.")
        await bridge.event(BargedIn)
        assert await phone.wait_for_silence(0.05, timeout_s=15)
    assert await bridge.ending() == "caller_hung_up"
    assert bridge.skipped("line") == 0


@pytest.mark.parametrize("name", ["twilio", "signalwire", "telnyx", "plivo"])
async def test_the_phone_follows_the_redirect_to_a_new_stream(harness, name):
    bridge = await harness.bridge(carrier=resolve_name(FAKES[name]), carriers={name: TABLES[name]})
    async with Phone.ring(bridge.config(), url=bridge.service.local_url) as phone:
        model = await bridge.provider.session()
        await until(lambda: model.heard)
        phone._link._socket._conn.transport.abort()
        await bridge.event(StreamLost)
        await until(lambda: is_up(bridge.seen[0][0]) and phone._link._socket)
        await phone.say(Clip(tone(700, 120, ("pcm", 8000)), PCM_8K))
        await until(lambda: tone_ms(model.heard, 700, model.input_format) >= 90)
    assert await bridge.ending() == "caller_hung_up"


async def test_a_drain_gets_the_request_that_it_waits_for(harness, monkeypatch):
    monkeypatch.setattr("bridge.carriers.webhook.flow._LAST_REQUEST_S", 3600)
    bridge = await harness.bridge(carriers={"twilio": {"account_sid": None}})
    async with Phone.ring(bridge.config(), url=bridge.service.local_url) as phone:
        await bridge.provider.session()
        draining = asyncio.create_task(bridge.service.drain(3600))
        await until(lambda: bridge.service.switchboard.draining)
        await bridge.request("POST", f"/api/calls/{bridge.seen[0][0].facts.id}/hangup")
        assert await phone.wait_for_hang_up()
        await asyncio.wait_for(draining, 30)


@pytest.mark.parametrize(
    ("table", "why"), [({}, "set .*test_call_secret"), (TEST_CALLS, "refused")]
)
async def test_telnyx_takes_no_test_call_unless_the_bridge_has_the_secret(harness, table, why):
    bridge = await harness.bridge(carrier=FakeTelnyx)
    with pytest.raises(CallFailed, match=why):
        async with Phone.ring(
            bridge.config(carriers={"telnyx": table}), url=bridge.service.local_url
        ):
            pass


@pytest.mark.parametrize(
    ("carrier", "url", "why"),
    [
        ("Twilio", "http://{}", 'did you mean "twilio"'),
        ("twilio", "{}", "must start with http://"),
        ("twilio", "https://{}", "does not speak TLS"),
        ("twilio", "http://{}/twilio/voice", "HTTP 404; .* no route after it"),
    ],
)
async def test_a_mistake_in_ringing_is_named(harness, carrier, url, why):
    bridge = await harness.bridge()
    url = url.format(bridge.service.local_url.removeprefix("http://"))
    with pytest.raises(CallFailed, match=why):
        async with Phone.ring(bridge.config(), url=url, carrier=carrier):
            pass


async def test_typed_numbers_arrive_as_a_carrier_would_send_them(harness):
    bridge = await harness.bridge()
    numbers = {"from_number": "+1 (202) 555-0101", "to_number": "+1 202.555.0102"}
    async with Phone.ring(bridge.config(), url=bridge.service.local_url, **numbers):
        facts = bridge.seen[0][0].facts
    assert (facts.from_number, facts.to_number) == ("+12025550101", "+12025550102")


async def test_the_call_command_does_not_write_over_its_own_recording(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_stereo_wav(path := tmp_path / "me.wav", bytes(160), b"", 8000)
    with pytest.raises(CommandError, match="would overwrite"):
        await call.run(Namespace(config=None, speech=[path], keys="", out=path))
