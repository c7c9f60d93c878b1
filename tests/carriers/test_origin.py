"""The forwarding number, the STIR/SHAKEN verdict and chosen headers."""

from bridge.carriers.base.origin import with_origin
from bridge.legs.facts import CallFacts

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
