"""The forwarding number, the STIR/SHAKEN verdict and chosen headers."""

import pytest

from bridge.carriers.base.origin import with_origin
from bridge.legs.facts import CallFacts
from tests.fakes.asterisk import FakeAsterisk
from tests.fakes.carrier import DIALLED
from tests.fakes.plivo import FakePlivo
from tests.fakes.signalwire import FakeSignalWire
from tests.fakes.telnyx import FakeTelnyx
from tests.fakes.twilio import FakeTwilio
from tests.fakes.vonage import FakeVonage

BRANCH = "+12025550177"
FACTS = CallFacts("twilio", "CA1", "+12025550101", "+12025550102")


def test_only_chosen_headers_are_kept_as_the_config_spells_them():
    carried = [("x-site", "north"), ("X-Secret", "1"), ("X-SITE", "south")]
    facts = with_origin(FACTS, ["X-Site", "X-Absent"], carried, "", "")
    assert facts.headers == {"X-Site": "north"}
    assert facts.forwarded_from is facts.verification is None


def test_each_value_is_bounded():
    long = "1" * 9000
    facts = with_origin(FACTS, ["X-Site"], [("X-Site", long)], long, long)
    values = facts.headers["X-Site"], facts.forwarded_from, facts.verification
    assert [len(value) for value in values] == [256, 128, 64]


async def facts_of(harness, carrier, fields, **table):
    bridge = await harness.bridge(carrier=carrier, carriers={carrier.name: table})
    bridge.carrier.extra_fields = fields
    await bridge.call(**{"params": fields} if carrier is FakeAsterisk else {})
    facts = bridge.seen[0][0].facts
    assert facts.params == {}
    return facts


@pytest.mark.parametrize(
    ("carrier", "field", "name"),
    [
        (FakeTwilio, "SipHeader_X-Site", "X-Site"),
        (FakeSignalWire, "SipHeader_X-Site", "X-Site"),
        (FakeTelnyx, "SipHeader_X-Site", "X-Site"),
        (FakeVonage, "SipHeader_X-site", "X-Site"),
        (FakePlivo, "X-PH-Site", "X-PH-Site"),
        (FakeAsterisk, "X-site", "X-Site"),
    ],
)
async def test_a_chosen_header_reaches_the_call(harness, carrier, field, name):
    facts = await facts_of(harness, carrier, {field: "north"}, headers=[name])
    assert facts.headers == {name: "north"}


@pytest.mark.parametrize(
    ("carrier", "fields", "number"),
    [
        (FakeTwilio, {"ForwardedFrom": BRANCH}, BRANCH),
        (FakeTwilio, {"ForwardedFrom": DIALLED}, None),
        (FakePlivo, {"ForwardedFrom": "12025550177;rn=12025550000;npdi"}, BRANCH),
        (FakePlivo, {"ForwardedFrom": "2025550177"}, "2025550177"),  # not Egypt's +20
        (FakeAsterisk, {"forwarded_from": " 12025550177"}, BRANCH),
    ],
)
async def test_the_forwarding_number_reaches_the_call(harness, carrier, fields, number):
    assert (await facts_of(harness, carrier, fields)).forwarded_from == number


@pytest.mark.parametrize(
    ("carrier", "fields", "verstat"),
    [
        (FakeTwilio, {"StirVerstat": "TN-Validation-Passed-B"}, "TN-Validation-Passed-B"),
        (FakePlivo, {"STIRVerification": "Verified"}, "TN-Validation-Passed-A"),
        (FakePlivo, {"STIRVerification": "Not Verified"}, "No-TN-Validation"),
        (FakePlivo, {"STIRVerification": "Not Applicable"}, None),
        (
            FakeTelnyx,
            {"ShakenStirValidated": "true", "ShakenStirAttestation": "C"},
            "TN-Validation-Passed-C",
        ),
        (
            FakeTelnyx,
            {"ShakenStirValidated": "false", "ShakenStirAttestation": "A"},
            "TN-Validation-Failed-A",
        ),
        (FakeTelnyx, {"ShakenStirValidated": "false"}, "No-TN-Validation"),
        (FakeTelnyx, {}, None),
        (FakeAsterisk, {"verification": "TN-Validation-Failed"}, "TN-Validation-Failed"),
    ],
)
async def test_the_verdict_is_a_verstat_value(harness, carrier, fields, verstat):
    assert (await facts_of(harness, carrier, fields)).verification == verstat
