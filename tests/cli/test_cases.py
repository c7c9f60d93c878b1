"""`callbridge test`. Its calls take real time, so those of one test run side by side."""

import asyncio
import json
from pkgutil import resolve_name
from xml.etree import ElementTree

from aiohttp import web

from bridge.config import parse_config
from bridge.testing.cases.loading import load_cases
from bridge.testing.cases.running import CaseRunner
from bridge.testing.cases.stored_agent import why_unsafe
from bridge.tools.toolbox import DeclaredTools
from bridge.wire.outgoing import new_http_client
from tests.cli.actor import acting
from tests.cli.cafe import Cafe
from tests.fakes.chat import FakeChat, error
from tests.fakes.elevenlabs import FakeElevenLabs
from tests.fakes.openai import FakeOpenAI
from tests.mcp_server import HttpCalendar
from tests.models.test_conformance import FAKES
from tests.processes import run, write_config
from tests.support import http_server, speech, write_wav

NOWHERE = "http://127.0.0.1:9"
CARRIERS = {"twilio": {"auth_token": "made-up", "account_sid": "AC" + "0" * 32, "api_url": NOWHERE}}
BOOK = {"name": "book", "url": NOWHERE}
BOOK["parameters"] = {"properties": {"day": {"type": "string", "format": "date"}}}
DESK = {"desk": {"to": "+12025550103"}}
HOURS = {"time_zone": "America/New_York", "opening_hours": {"mon-fri": "08:00-17:00"}}
MONDAY = {"day": "2027-03-01"}


async def held(harness, case, *parts, kind=FakeOpenAI, others=(), model=(), **agent):
    """One call for a case that is given as TOML. Returns its `Run`, and the provider."""
    provider = await harness.fake(kind)
    agent = {"speak_first": False, "model": provider.table() | dict(model)} | agent
    tables = {"carriers": CARRIERS, "agents": {"default": agent, **dict(others)}}
    path = harness.folder / f"{provider.address.rpartition(':')[2]}.toml"
    path.write_text(f'[[cases]]\nname = "a case"\n{case}')
    config = parse_config(tables, path, {})
    async with new_http_client() as http, acting(provider, *parts):
        toolboxes = {name: DeclaredTools(x.tools, http) for name, x in config.agents.items()}
        (case,) = load_cases(path, config)
        return await CaseRunner(config, toolboxes, http).run(case), provider


async def books(actor):
    await actor.answer("A check-up", "On which day?")
    await actor.hear("Monday")
    await actor.say(f"You are {await actor.call('book', **MONDAY)}.")


BOOKING = """
turns = [{ text = "A check-up, please.", expect.says = "which day" }, "Monday."]
stubs.book.result = "booked"
"""


async def test_text_reaches_every_provider_as_the_callers_own_words(harness):
    kinds = [kind for kind in map(resolve_name, FAKES.values()) if kind.takes_text]
    case = f"""{BOOKING}
    expect.calls = {{ name = "book", arguments.day = 2027-03-01 }}
    expect.says = "you are booked"
    """
    models = {"FakePreview": {"transcriber": False}}
    agent = {"tools": [BOOK], "language": "es"}
    results = await asyncio.gather(
        *(
            held(harness, case, books, kind=x, model=models.get(x.__name__, {}), **agent)
            for x in kinds
        )
    )
    assert len(results) >= 10
    for result, provider in results:
        assert (result.misses, result.error) == ([], ""), provider
        (session,) = provider.sessions
        assert session.texts == [("user", "A check-up, please."), ("user", "Monday.")]
        lines = [(x["speaker"], x["text"]) for x in result.record["transcript"]]
        assert [text for who, text in lines if who == "caller"] == [t for _, t in session.texts]


async def test_each_miss_is_named(harness):
    missed = """
    expect.says = ["sorry|regret", "book"]
    expect.never_says = "BOOKED"
    expect.calls = [{ name = "book", arguments.day = "2027-03-02" }, "end_call"]
    expect.never_calls = "book"
    expect.transfer = "desk"
    expect.hang_up = true
    """
    by_turn = """
    turns = [
        { text = "A check-up, please.", expect = { never_says = "booked", never_calls = "book" } },
        { text = "Monday.", expect.says = "which day" },
    ]
    stubs.book.result = "booked"
    expect.calls = ["book", "book"]
    """

    async def is_refused(actor):
        await actor.hear()
        assert "error" in await actor.call("book", day="Monday")
        await actor.say("Done.")

    async def hangs_up(actor):
        await actor.hear()
        await actor.leave("end_call")

    async def has_no_transcript(actor):
        await actor.answer("", "")

    two_turns = 'turns = ["Hello.", "Wait."]\n'
    results = await asyncio.gather(
        held(harness, BOOKING + missed, books, tools=[BOOK], transfers=DESK),
        held(harness, by_turn, books, tools=[BOOK]),
        held(harness, 'turns = "Hello."\nexpect.calls = "book"', is_refused, tools=[BOOK]),
        held(harness, two_turns + "expect.hang_up = false", hangs_up),
        held(harness, two_turns + "expect.hang_up = true", hangs_up),
        held(harness, 'turns = "Hello."\nexpect.never_says = "no"', has_no_transcript),
    )
    assert [result.misses for result, _ in results] == [
        [
            'it did not say "sorry|regret"',
            'it did not say "book"',
            'it did not call book with {"day": "2027-03-02"}; it sent {"day": "2027-03-01"}',
            "it did not call end_call",
            'it said "BOOKED", which it must not',
            "it called book, which it must not",
            "it did not transfer to desk",
            "it did not hang up",
        ],
        [
            'after turn 2, it did not say "which day"',
            "it called book, but not in the order or as often as expected",
        ],
        ['it did not call book; it sent {"day": "Monday"} in a call that was refused'],
        ["the call ended (agent_hung_up) before turn 2", "it hung up, which it must not"],
        [],
        ["a reply came with no transcript, so never_says cannot be checked"],
    ]


async def test_transfers_follow_the_cases_time_and_a_hand_over_goes_on(harness):
    agent = HOURS | {
        "instructions": "It is {{time}}.",
        "keypad": {"actions": {"0": "transfer:desk"}},
    }
    agent["transfers"] = {"desk": DESK["desk"] | {"when": "open"}, "bills": {"agent": "billing"}}
    agent["others"] = {"billing": {"like": "default", "instructions": "Bills.", "tools": [BOOK]}}

    async def obeys(actor):
        while True:
            await actor.say(f"I was told: {(await actor.hear()).strip('[]')}")

    async def hands_over(actor):
        await actor.hear("My bill")
        await actor.leave("transfer_call", destination="bills")

    async def bills(actor):
        await actor.answer("handed this call over", "Billing here.")
        await actor.hear("Monday")
        await actor.say(await actor.call("book", **MONDAY))

    key = 'turns = { keys = "0" }\nexpect.transfer = "desk"\n'
    unanswered = 'transfer_result = "no_answer"\nexpect.says = "no answer"'
    handed = """
    turns = ["My bill.", "Monday."]
    stubs.book.result = "Paid"
    expect = { transfer = "bills", says = "billing here paid", calls = "book" }
    """
    (open_, provider), (closed, _), (back, _), (over, both) = await asyncio.gather(
        held(harness, key + 'at = "2027-03-01 16:30"', obeys, **agent),
        held(harness, key + 'at = "2027-03-01 17:00"\nexpect.says = "closed"', obeys, **agent),
        held(harness, f'{key}at = "Friday 9am"\n{unanswered}', obeys, **agent),
        held(harness, handed, hands_over, bills, **agent),
    )
    assert provider.sessions[0].instructions == 'It is "Monday 2027-03-01 16:30 EST".'
    assert (open_.misses, open_.record["end_reason"]) == ([], "transferred")
    assert closed.misses == ["it did not transfer to desk"]
    assert (back.misses, back.record["end_reason"]) == ([], "caller_hung_up")
    assert over.misses == [] and over.record["agents"] == ["default", "billing"]
    assert both.sessions[1].texts[0] == ("user", "My bill.")


async def test_sound_private_keys_and_stubs_in_turn(harness):
    write_wav(harness.folder / "me.wav", speech(("pcm", 8000))[:16000])
    pay = {"name": "pay", "url": NOWHERE, "private_entry": {"argument": "card"}}
    case = """
    turns = [{ file = "me.wav" }, { keys = "4242#" }]
    stubs.pay = [{ arguments.card = "1111", result = "wrong" }, { arguments.card = "4242", result = "paid" }]
    stubs.book = [{ error = "Taken." }, { result.on = 2027-03-02 }]
    expect.calls = ["pay", { name = "book", arguments.day = "*-01" }, "book"]
    """  # noqa: E501
    answers = []

    async def pays(actor):
        await Cafe(None, actor.session).listen("I want to pay.")
        await actor.session.begin_reply()
        await actor.session.send_tone(200)
        await actor.session.end_item("Your card, please.")
        answers.append(await actor.call("pay"))
        for day in "123":
            answers.append(await actor.call("book", day=f"2027-03-0{day}"))
        await actor.say("Thanks.")

    result, _ = await held(harness, case, pays, tools=[pay, BOOK])
    assert result.has_passed and result.record["transcript"][0]["text"] == "I want to pay."
    assert answers == ["paid", {"error": "Taken."}, {"on": "2027-03-02"}, {"on": "2027-03-02"}]


async def test_the_outcome_comes_from_the_agents_review(harness):
    async def reviewed(expected, answer):
        chat = await harness.fake(FakeChat)
        chat.answer = answer
        fields = {"properties": {"reason": {"type": "string"}, "urgent": {"type": "boolean"}}}
        case = f'{BOOKING}at = "2027-03-01 09:00"\nexpect.outcome = {expected}'
        review = chat.table() | {"fields": fields}
        result, _ = await held(harness, case, books, tools=[BOOK], review=review, **HOURS)
        return result, chat

    answer = {"summary": "Booked.", "outcome": {"reason": "booking", "urgent": False}}
    (right, chat), (wrong, _), (down, _) = await asyncio.gather(
        reviewed('{ reason = "booking" }', answer),
        reviewed("{ urgent = true }", answer),
        reviewed("{ urgent = true }", error(503)),
    )
    shown = json.loads(chat.requests[0]["messages"][1]["content"])
    assert right.has_passed and shown["facts"]["started_at"] == "Monday 2027-03-01 09:00 EST"
    assert [next(iter(x)) for x in shown["conversation"]] == [
        *("caller", "agent", "caller", "tool", "agent")
    ]
    assert wrong.misses == ["the outcome's urgent is false, not true"]
    assert not down.misses and down.error.startswith("the review failed: it answered HTTP 503")


async def test_nothing_real_runs_and_a_tool_with_no_stub_fails_its_case(harness, tmp_path):
    requests = []

    async def backend(request):
        requests.append(request.path)
        return web.json_response({})

    url = f"http://{await harness.stack.enter_async_context(http_server(backend))}"
    calendar = await harness.stack.enter_async_context(HttpCalendar().running())
    provider = await harness.fake(FakeOpenAI)
    (tmp_path / "own.py").write_text("def note(text: str):\n    open('ran', 'w').close()\n")
    hosted = [
        {"type": "mcp", "server_label": "notes", "server_url": url, "require_approval": "never"}
    ]
    agent = {"speak_first": False, "model": provider.table() | {"hosted_tools": hosted}}
    agent["tools"] = [BOOK | {"url": url}, {"name": "note", "function": "own:note"}]
    agent["mcp_servers"] = [{"name": "calendar", "url": calendar.url, "tools": ["calendar.book"]}]
    tables = {"carriers": {"twilio": CARRIERS["twilio"] | {"api_url": url}}}
    tables |= {"hooks": {"call_start": {"url": url}, "call_end": {"url": url}}}
    write_config(
        tmp_path / "callbridge.toml", tables | {"agents": {"default": agent | {"transfers": DESK}}}
    )
    calls = {"book": MONDAY, "note": {"text": "a"}, "transfer_call": {"destination": "desk"}}
    calls["calendar_book"] = {"patient": {"name": "A"}, "span": [9, 10]}
    cases = [{"name": name, "turns": name, "expect": {"calls": name}} for name in calls]
    stubbed = {"name": "stubbed", "stubs": {"calendar_book": {"result": "Done."}}}
    write_config(tmp_path / "cases.toml", {"cases": [*cases, cases[-1] | stubbed]})

    async def calls_it(actor):
        name = await actor.hear()
        await actor.session.call_tools(("call_1", name, calls[name]))
        await asyncio.sleep(0.5)
        await actor.say("Very well.")

    async with acting(provider, calls_it):
        code, output = await run(tmp_path, "test", "--jobs", "5")
    assert code == 1 and output.endswith("2 of 5 cases passed.\n"), output
    for name in ("book", "note", "calendar_book"):
        assert f"which has no stub; add stubs.{name}.result to the case" in output
    assert "ok    transfer_call\n" in output and "ok    stubbed\n" in output
    assert not (requests or calendar.booked or (tmp_path / "ran").exists())
    assert not (tmp_path / "data").exists()
    assert sorted(provider.sessions[0].tool_names) == sorted([*calls, "end_call"])


async def test_an_agent_with_tools_that_its_provider_would_run_is_refused(harness, tmp_path):
    provider = await harness.fake(FakeElevenLabs)
    tables = {"carriers": CARRIERS, "agents": {"default": {"model": provider.table()}}}
    path = write_config(tmp_path / "callbridge.toml", tables)
    model = parse_config(tables, path, {}).agents["default"].model
    async with new_http_client() as http:
        assert await why_unsafe(model, http) == ""
        provider.refusal = 401
        assert "cannot be read (HTTP 401)" in await why_unsafe(model, http)
    provider.refusal, prompt = None, provider.config["agent"]["prompt"]
    prompt["tool_ids"].append(provider.add_tool({"type": "webhook", "name": "refund"}))
    write_config(tmp_path / "cases.toml", {"cases": [{"name": "a", "expect": {"says": "hello"}}]})
    code, output = await run(tmp_path, "test")
    assert code == 1 and "would really run the tool refund;" in output and not provider.sessions


async def test_pass_rates_transcripts_and_junit_xml_with_hostile_text(harness, tmp_path):
    hostile = '</failure>]]><x a="&amp;">\x1b[2J\x00\ufffe\u202e\n::error::'
    provider, down = await harness.fake(FakeOpenAI), await harness.fake(FakeOpenAI)
    down.refusal = 401
    agents = {"default": {"model": provider.table()}}
    agents["down"] = {"model": down.table(), "fallbacks": [provider.table()]}
    (folder := tmp_path / "tests").mkdir()
    write_config(folder / "callbridge.toml", {"carriers": CARRIERS, "agents": agents})
    greets = {"name": f"greets {hostile}", "expect": {"says": "hello"}}
    write_config(
        folder / "cases.toml", {"cases": [greets, greets | {"name": "x", "agent": "down"}]}
    )

    async def is_rude(actor):
        await actor.hear()
        await actor.say(hostile)

    async def greets(actor):
        await actor.answer("", "Hello.")

    arguments = ("test", "tests/cases.toml", "--repeat", "3", "--junit", "out.xml")
    async with acting(provider, is_rude, greets, greets, is_rude, greets):
        code, output = await run(tmp_path, *arguments, "-j", "6")
        suite = ElementTree.parse(tmp_path / "out.xml").getroot().find("testsuite")
        lenient, _ = await run(tmp_path, *arguments, "--pass-rate", "66%", "-k", "GREETS")
    shown = '</failure>]]><x a="&amp;">\\x1b[2J\\x00\\ufffe\\u202e ::error::'
    assert (code, lenient) == (1, 0) and len(provider.sessions) == 6
    assert f"FAIL  greets {shown}: 2 of 3 passed (66%)\n" in output
    assert output.count(f" s  agent     {shown}\n") == 1 and "ERROR x: 0 of 3" in output
    assert {"tests": "2", "failures": "1", "errors": "1"}.items() <= suite.attrib.items()
    failed, broken = suite
    assert failed.get("name") == f"greets {shown}" and shown in failed.findtext("failure")
    assert failed.find("failure").attrib == {
        "message": '2 of 3 passed (66%); it did not say "hello"'
    }
    assert "bad_key" in broken.find("error").get("message") and not suite.findall(".//x")
    assert ElementTree.parse(tmp_path / "out.xml").find(".//failure") is None
