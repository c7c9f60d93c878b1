"""The simulated phone rings as every carrier."""

from pkgutil import resolve_name

import pytest

from bridge import carriers
from bridge.audio.clips import Clip
from bridge.audio.formats import PCM_8K
from bridge.call.events import BargedIn
from bridge.testing import CallFailed, Phone
from bridge.testing.link import LINKS
from tests.carriers.test_conformance import FAKES
from tests.fakes.telnyx import FakeTelnyx
from tests.support import tone, tone_ms, until

TEST_CALLS = {"test_call_secret": "made-up-test-call-secret"}
TABLES = {
    "twilio": {"signed_streams": True},
    "signalwire": {"codec": "l16/16000"},
    "telnyx": TEST_CALLS | {"codec": "l16/16000"},
    "plivo": {"signed_streams": True},
    "vonage": {"signed_streams": True},
}


def test_every_carrier_has_a_link():
    assert set(carriers.CARRIERS) <= set(LINKS)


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
        await bridge.event(BargedIn)
        assert await phone.wait_for_silence(0.05, timeout_s=15)
    assert await bridge.ending() == "caller_hung_up"
    assert bridge.skipped("line") == 0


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
