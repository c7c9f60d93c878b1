"""A cases file as people type it."""

from datetime import UTC, datetime, time
from zoneinfo import ZoneInfo

import pytest

from bridge.cli.arguments import parse
from bridge.config import ConfigError, parse_config
from bridge.testing.cases.loading import check_tools, load_cases
from bridge.testing.cases.matching import fits, has_phrase
from bridge.testing.cases.times import start_of
from tests.cli.test_cases import BOOK, CARRIERS, DESK

MODEL = {"provider": "openai", "url": "ws://127.0.0.1:9", "api_key": "made-up"}
REVIEW = {"url": "http://127.0.0.1:9", "fields": {"properties": {"urgent": {"type": "boolean"}}}}
AGENTS = {
    "default": {"model": MODEL, "tools": [BOOK], "transfers": DESK, "review": REVIEW},
    "plain": {"model": MODEL, "numbers": ["+12025550104"]},
    "mute": {"model": MODEL | {"provider": "omnia", "name": "made-up"}},
}
CASE = '[[cases]]\nname = "one"\n'
SAYS = CASE + 'expect.says = "hi"\n'


def load(folder, text):
    config = parse_config({"carriers": CARRIERS, "agents": AGENTS}, folder / "a.toml", {})
    return checked_cases(folder, text, config)


def checked_cases(folder, text, config):
    path = folder / "cases.toml"
    path.write_text(text)
    cases = load_cases(path, config)
    specs = {name: [tool.spec for tool in agent.tools] for name, agent in config.agents.items()}
    check_tools(path, cases, config, specs)
    return cases


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "begin each case with the line [[cases]]"),
        ('[cases]\nname = "a"', "begin each case with the line [[cases]]"),
        ('[[case]]\nname = "a"', 'did you mean "cases"?'),
        ("[agents.default]", "is a config; name the cases file"),
        (SAYS + '[[cases]]\nexpect.says = "a"', "case 2: name: is missing"),
        (SAYS + SAYS, 'case "one": name: is used twice'),
        (CASE, 'case "one": expect: is missing'),
        (CASE + "expect.says = []", "expect: is missing"),
        (CASE + 'says = "hi"', "says: is not a setting here; write expect.says"),
        (CASE + 'expect.say = "hi"', 'expect.say: is not a setting here; did you mean "says"?'),
        (CASE + 'expect.never_says = "a|"', "needs a word"),
        (CASE + 'expect.never_says = "refund.*"', "no pattern"),
        (CASE + "expect.says = 400", "must be text, in quotes"),
        (CASE + "expect.transfer = true", "must be a name from the agent's transfers"),
        (CASE + 'expect.transfer = "desks"', 'did you mean "desk"?'),
        (CASE + 'expect.never_calls = "boook"', 'is no tool of this agent; did you mean "book"?'),
        (CASE + 'expect.calls = { name = "book", arguments.dey = "a" }', "dey: is not in the sch"),
        (CASE + 'expect.calls = { name = "book", arguments.day = 1 }', "wants text, in quotes"),
        (CASE + 'expect.outcome.urgent = "true"', "wants true or false"),
        (CASE + 'agent = "plain"\nexpect.outcome.a = 1', "needs a table [agents.plain.review]"),
        (SAYS + 'agent = "plane"', 'agent: "plane" is not in the config; did you mean "plain"?'),
        (SAYS + 'agent = "mute"\nturns = "Hi."', "omnia cannot take; use a file"),
        (SAYS + 'turns = ["me.wav"]', 'write { file = "me.wav" }'),
        (SAYS + 'turns = [{ file = "me.wav" }]', "turns[0].file: "),
        (SAYS + 'turns = ["0"]', "could be pressed or spoken"),
        (SAYS + "turns = [0]", "is a number"),
        (SAYS + "turns = [{ keys = 0 }]", "must be text, in quotes"),
        (SAYS + 'turns = [{ keys = "1", text = "a" }]', "exactly one of text, file and keys"),
        (SAYS + 'turns = ["[silence]"]', "has no words"),
        (SAYS + 'turns = [\n"a"\n"b"\n]', "A comma is missing"),
        (SAYS + "stubs.book = { booked = true }", "stubs.book: needs result or error"),
        (SAYS + 'stubs.book = "Done."', "stubs.book: needs result or error"),
        (SAYS + 'stubs.book.result = {"a": 1}', "This is TOML, not JSON"),
        (SAYS + "stubs.end_call.result = 1", "is built in, and needs no stub"),
        (SAYS + "stubs.pay.result = 1", '"pay" is no tool of this agent'),
        ("[defaults]\nstubs.pay.result = 1\n" + SAYS, '"pay" is no tool of any agent'),
        (SAYS + "at = 9am", "Put the time in quotes"),
        (SAYS + "at = 2027-03-01", "has no time of day"),
        (SAYS + 'at = "01/03/2027 10:00"', "could have the day or the month first"),
        (SAYS + 'at = "Moonday 10:00"', "is not a time; write it like"),
        (CASE + 'expect.never_says = "refund, discount"', "has a comma; write a list"),
        (SAYS + 'at = "Friday 2027-03-01 10:00"', "that date is a Monday"),
        (SAYS + "from = 12025550100", "put the number in quotes"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, cause):
    with pytest.raises(ConfigError) as refusal:
        load(tmp_path, text)
    assert cause in str(refusal.value) and "cases.toml" in str(refusal.value)


def test_defaults_fill_in_what_a_case_leaves_out(tmp_path):
    defaults = '[defaults]\nat = "9am"\nparams.a = 1\nstubs.book.result = 1\nagent = "default"\n'
    other = '[[cases]]\nname = "two"\nto = "+1 202 555 0104"\nat = "10am"\nexpect.hang_up = false'
    one, two = load(tmp_path, f"{defaults}{SAYS}params.b = 2\n{other}")
    assert (one.agent, one.at, one.params, [*one.stubs]) == (
        "default",
        "9am",
        {"a": 1, "b": 2},
        ["book"],
    )
    assert (two.agent, two.at, two.stubs) == ("plain", "10am", {})


@pytest.mark.parametrize(
    ("at", "expected"),
    [
        ("14:30", "2027-01-08T14:30-05:00"),
        (time(14, 30), "2027-01-08T14:30-05:00"),
        ("2:30 PM", "2027-01-08T14:30-05:00"),
        ("tomorrow 9am", "2027-01-09T09:00-05:00"),
        ("Fri 9am", "2027-01-08T09:00-05:00"),
        ("Monday, at 09:00", "2027-01-11T09:00-05:00"),
        ("Thursday, 1 July 2027 9am", "2027-07-01T09:00-04:00"),
        ("2027-07-01T09:00", "2027-07-01T09:00-04:00"),
        (datetime(2027, 7, 1, 9), "2027-07-01T09:00-04:00"),
        ("2027-07-01T09:00Z", "2027-07-01T09:00+00:00"),
        ("2027-07-01 09:00+02:00", "2027-07-01T09:00+02:00"),
    ],
)
def test_a_time_is_in_the_agents_zone(at, expected):
    friday_evening = datetime(2027, 1, 9, 2, tzinfo=UTC)
    start = start_of(at, ZoneInfo("America/New_York"), friday_evening)
    assert start.isoformat(timespec="minutes") == expected


@pytest.mark.parametrize(
    ("text", "phrase", "is_in"),
    [
        ("We\u2019re CLOSED, sorry.", "we're closed sorry", True),
        ("It is enclosed.", "closed", False),
        ("That is $100.", "10", False),
        ("That is $100.", "ten|100", True),
        ("That is $100.", "$", True),
        ("El sa\u0301bado.", "sábado", True),
        ("我们周六营业。", "周六", True),
    ],
)
def test_a_phrase_is_found_as_whole_words(text, phrase, is_in):
    assert has_phrase(text, phrase) is is_in


def test_what_an_argument_fits():
    assert fits({"a": {"b": "Made  Up", "c": 1}, "d": [2.0]}, {"a": {"b": "made *"}, "d": [2]})
    unfit = [(1, True), ("2", 2), ([1, 2], [1]), ({}, {"a": 1}), ("ab", "a"), ("ab", "a.")]
    assert not [pair for pair in unfit if fits(*pair)]


@pytest.mark.parametrize("option", ["--pass-rate=0.8", "--pass-rate=101%", "--repeat=0", "-jx"])
def test_a_doubtful_option_is_refused(option, capsys):
    with pytest.raises(SystemExit):
        parse(["test", option])
    assert "must be a" in capsys.readouterr().err
