"""A Vonage call is known only in its own region. No test here leaves loopback."""

import re

import pytest

from bridge.carriers.vonage import dialect as vonage
from bridge.legs.facts import EndReason
from tests.carriers.test_conformance import DESK, dialling, ringing
from tests.fakes.vonage import FakeVonage
from tests.support import until

DEFAULT = "https://api.nexmo.com"


@pytest.fixture
async def region(harness, monkeypatch):
    """A second API, which passes for one of Vonage's hosts."""
    monkeypatch.setattr(vonage, "_VONAGES_API", re.compile(r"http://127\.0\.0\.1:\d+"))
    return await harness.fake(FakeVonage)


def move_to(region, carrier):
    region.phones, carrier.extra_fields = carrier.phones, {"region_url": f"http://{region.address}"}


async def test_keys_a_transfer_and_the_hang_up_go_to_the_calls_region(harness, region):
    agent = {"transfers": {"desk": {"to": DESK}}, "keypad": {"send": True}}
    bridge = await harness.bridge(carrier=FakeVonage, agent=agent)
    move_to(region, bridge.carrier)
    phone, model = await bridge.call()
    await model.call_tools(("a", "send_digits", {"digits": "1"}))
    await until(lambda: phone.digits)
    await model.speak(60, "One moment.")
    await model.call_tools(("b", "transfer_call", {"destination": "desk"}))
    await phone.transfer_target()
    bridge.seen[0][0].end(EndReason.OPERATOR_HUNG_UP)
    await bridge.ending()
    assert len(region.rest_requests) == 3 and not bridge.carrier.rest_requests


async def test_a_call_that_we_placed_names_its_region_when_it_is_answered(harness, region):
    bridge = await dialling(harness, FakeVonage)
    move_to(region, bridge.carrier)
    await (await ringing(bridge)).pick_up()
    bridge.seen[0][0].end(EndReason.OPERATOR_HUNG_UP)
    await bridge.ending()
    assert [body for _, body in region.rest_requests] == [{"action": "hangup"}]


@pytest.mark.parametrize("url", ["https://api-eu-3.vonage.com", "https://api-sg-1.nexmo.com"])
def test_a_region_of_vonages_is_used_unless_the_config_names_another_server(url):
    assert vonage.api_for_region(DEFAULT, url) == vonage.api_for_region(DEFAULT, f"{url}/") == url
    assert vonage.api_for_region("http://127.0.0.1:9", url) == "http://127.0.0.1:9"


@pytest.mark.parametrize(
    "url",
    [
        "",
        "http://api-eu-3.vonage.com",
        "https://api-eu-3.vonage.com.example",
        "https://api-eu-3.vonage.com@a.example",
        "https://a.example/api-eu-3.vonage.com",
        "https://api-eu-3.vonage.com:8443",
        "https://api-eu-3.vonage.com\n",
    ],
)
def test_no_other_host_gets_the_token(url):
    assert vonage.api_for_region(DEFAULT, url) == DEFAULT
