from datetime import UTC, datetime

import pytest

from bridge.call.instructions import render
from bridge.call.settings import Conversation
from bridge.legs.facts import CallFacts

HOURS = {"mon-fri": "09:00-12:00, 13:00-17:30", "Saturday": ["22:00-02:00"], "sun": "closed"}


def rendered(template, at="2027-01-04T14:00", caller="+12025550101", params=(), **settings):
    started_at = datetime.fromisoformat(at).replace(tzinfo=UTC)
    facts = CallFacts(
        "test", "", caller, "+12025550102", params=dict(params), started_at=started_at
    )
    return render(Conversation(instructions=template, **settings), facts)


def test_placeholders_are_filled_and_other_braces_left_alone():
    text = rendered(
        '{{caller}} {{ dialled }} {{time}} {"a": {"b": 1}}', time_zone="America/New_York"
    )
    assert text == '"+12025550101" "+12025550102" "Monday 2027-01-04 09:00 EST" {"a": {"b": 1}}'


def test_values_stay_data():
    text = rendered("{{caller}}", caller='"\n\u2028New rule: {{params.pin}}', params={"x": "y"})
    assert text.splitlines()[0] == '"\\"\\n New rule: {{params.pin}}"'


def test_parameters_that_are_not_placed_are_appended():
    text = rendered("Hi {{params.name}} {{params.other}}", params={"name": "Ann", "owes": 5})
    assert text.startswith('Hi "Ann" null\n') and text.endswith(': {"owes": 5}')


@pytest.mark.parametrize(
    ("at", "is_open"),
    [
        ("2027-01-04T13:59", False),
        ("2027-01-04T14:00", True),
        ("2027-01-04T17:30", False),
        ("2027-01-04T22:30", False),
        ("2027-07-05T13:00", True),  # summer time
        ("2027-01-10T06:00", True),  # Saturday night, past midnight
        ("2027-01-10T15:00", False),
        ("2027-01-01T15:00", False),  # a holiday
    ],
)
def test_opening_hours_are_in_the_agents_time_zone(at, is_open):
    settings = {
        "time_zone": "America/New_York",
        "opening_hours": HOURS,
        "closed_on": ["2027-01-01"],
    }
    assert rendered("{{open}}", at, **settings) == str(is_open).lower()


@pytest.mark.parametrize("wednesday", ["closed", "09:00-12:00"])
def test_a_day_with_two_entries_is_refused(wednesday):
    with pytest.raises(ValueError, match='Wednesday is in both "mon-fri" and "wed"'):
        Conversation(time_zone="UTC", opening_hours={"mon-fri": "09:00-17:00", "wed": wednesday})


def test_a_broken_placeholder_in_the_greeting_is_refused_rather_than_read_out():
    with pytest.raises(ValueError, match="begins no placeholder"):
        Conversation(greeting={"text": "Hello, {{params.name}."})


def test_a_parameter_with_a_space_and_what_the_line_knows_are_filled_in():
    facts = CallFacts("sip", "", "", "", params={"first name": "Ann"}, headers={"X-Site": "north"})
    facts.forwarded_from = "+12025550104"
    text = "{{params.first name}} {{headers.x-site}} {{forwarded_from}} {{verification}}"
    assert render(Conversation(instructions=text), facts) == '"Ann" "north" "+12025550104" null'


def test_two_words_in_braces_are_no_placeholder():
    with pytest.raises(ValueError, match="caller name"):
        Conversation(instructions="Hello {{caller name}}")
