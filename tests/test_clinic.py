"""The example in configs/clinic: a whole call, its cases, and `init --example`."""

import asyncio
import json
import runpy
import tomllib

import pytest

from bridge.call.events import TransferFinished
from bridge.cli import CommandError, init
from bridge.cli.arguments import parse
from bridge.config import parse_config
from bridge.testing.cases.loading import load_cases
from bridge.testing.cases.running import CaseRunner
from bridge.tools.toolbox import DeclaredTools
from bridge.wire.outgoing import new_http_client
from tests.cli.actor import acting
from tests.cli.test_cases_file import checked_cases
from tests.fakes.carrier import CALLER
from tests.fakes.chat import FakeChat
from tests.fakes.openai import FakeOpenAI
from tests.harness import merged
from tests.processes import run
from tests.support import ROOT, http_server, speech, until

FOLDER = ROOT / "configs/clinic"
SECRETS = ("BOOKING_SECRET", "CALLBRIDGE_ADMIN_TOKEN", "OPENAI_API_KEY", "TWILIO_AUTH_TOKEN")
VARIABLES = dict.fromkeys(SECRETS, "made-up-secret-value") | {"BOOKING_URL": "http://127.0.0.1:9"}
WHERE = {"site": "harbour", "day": "2027-03-01"}
SLOT = WHERE | {"time": "10:00", "name": "Made Up"}


def clinic():
    return tomllib.loads((FOLDER / "callbridge.toml").read_text())


async def test_a_caller_hears_the_notice_books_and_is_put_through(harness):
    diary = runpy.run_path(FOLDER / "backend.py")["Diary"]("made-up-secret")
    address = await harness.stack.enter_async_context(http_server(diary.handle))
    backend = {"url": f"http://{address}/bridge", "secret": "made-up-secret"}
    agent = clinic()["agents"]["default"]
    for tool in agent["tools"]:
        tool |= backend
    agent["greeting"]["file"] = str(FOLDER / agent["greeting"]["file"])
    agent |= {"opening_hours": {"mon-sun": "00:00-24:00"}, "closed_on": [], "review": None}
    agent |= {"transfers": {"front_desk": agent["transfers"]["front_desk"]}, "keypad": None}
    bridge = await harness.bridge(
        agent=agent | {"speak_first": None}, hooks={"call_start": backend}
    )

    phone, model = await bridge.call()
    phone.say(speech()[:4000])  # over the notice
    await until(lambda: model.responses_due)
    assert "Hello. This is Harbour Dental," in model.texts[0][1] and "{{" not in model.instructions
    await model.speak(100)
    notice = (FOLDER / "notice.wav").read_bytes()[-8001:-1].replace(b"\x7f", b"\xff")
    await until(
        lambda: bridge.transcript()[1:] and not bridge.seen[0][0].state.agent.has_unheard_speech
    )
    assert notice in phone.played and not phone.flushes

    calls = [("book", SLOT), ("book", SLOT), ("free_slots", WHERE)]
    for number, (name, arguments) in enumerate(calls):
        await model.call_tools((f"c{number}", name, arguments))
        await until(lambda due=number + 2: model.responses_due == due)
    booked, free = {"booked": True}, {"free": ["09:00", "11:00", "14:00", "15:00"]}
    first, repeat, slots = (output for _, output in model.tool_results)
    assert (first, repeat["earlier_result"], slots) == (booked, booked, free)
    assert [booking["phone"] for booking in diary.bookings.values()] == [CALLER]

    to_desk = {"destination": "front_desk", "summary": "<Hangup/> & a bill"}
    for number, outcome in enumerate(("no-answer", "completed")):
        await model.speak(100, "I will put you through.")
        await model.call_tools((f"t{number}", "transfer_call", to_desk))
        await until(lambda: phone.socket.closed)
        assert phone.dial.findtext("Number") == "+12025550103"
        if outcome == "completed":
            await phone.pick_up_transfer()
        assert await phone.end_transfer(outcome) == (outcome == "no-answer")
        await bridge.event(TransferFinished, number)
        await until(lambda: "no answer" in model.texts[-1][1])
    assert await bridge.ending() == "transferred"
    assert phone.summaries == ["<Hangup/> & a bill"] and not phone.hung_up_by_bridge

    _, model = await bridge.call()
    await until(lambda: model.texts)
    assert "Hello, Made. This is" in model.texts[0][1]


async def greets(actor):
    await actor.say(json.loads((await actor.hear("Greet")).partition("words: ")[2].split("]")[0]))


async def books(actor):
    await actor.hear("check-up tomorrow")
    where = {"site": "north", "day": "2027-03-02"}
    await actor.say(f"We have {await actor.call('free_slots', **where)}.")
    await actor.answer("Two", "Tomorrow at two?")
    await actor.hear("Yes")
    await actor.say(str(await actor.call("book", **SLOT | where | {"time": "14:00"})))


async def finds_it_taken(actor):
    await actor.answer("at nine", "Tomorrow at nine?")
    await actor.hear("Yes")
    await actor.say(str(await actor.call("book", **SLOT | {"time": "09:00"})))


async def announces(actor):
    await actor.answer("transferring them", "One moment.")


async def takes_a_message(actor):
    await actor.answer("we are closed", "We are closed.")
    await actor.answer("X-rays", "Is that 0142?")
    await actor.hear("Yes")
    await actor.call("take_message", name="Made Up", number="2025550142", message="X-rays")
    await actor.say("I have that.")


async def rings_the_dentist(actor):
    await actor.hear("pain")
    await actor.leave("transfer_call", destination="on_call")


async def hands_over(actor):
    await actor.hear("payment plan")
    await actor.leave("transfer_call", destination="billing")


async def quotes(actor):
    await actor.answer("handed this call over", "Billing here.")
    await actor.hear("crown")
    plan = await actor.call("payment_plan", treatment="crown", first_day="2027-03-01")
    await actor.say(f"${plan['each_usd']} each.")


async def speaks_spanish(actor):
    assert "Speak Spanish" in actor.session.instructions
    await actor.answer("sábados", "Los sábados abrimos a las nueve.")
    await actor.hear("Gracias")
    await actor.call("end_call")
    await actor.answer("goodbye", "Adiós.")


async def test_an_agent_that_does_its_job_passes_every_case(harness):
    async def hold(number, part=None, *later, outcome=()):
        async def answers(actor):
            await greets(actor)
            if part:
                await part(actor)

        provider, chat = await harness.fake(FakeOpenAI), await harness.fake(FakeChat)
        chat.answer = {"summary": "A call.", "outcome": dict(outcome)}
        fakes = {"agents": {"default": {"model": provider.table(), "review": chat.table()}}}
        config = parse_config(merged(clinic(), fakes), FOLDER / "callbridge.toml", VARIABLES)
        cases = load_cases(FOLDER / "cases.toml", config)
        async with new_http_client() as http, acting(provider, answers, *later):
            toolboxes = {name: DeclaredTools(x.tools, http) for name, x in config.agents.items()}
            result = await CaseRunner(config, toolboxes, http).run(cases[number])
        return len(cases), result.misses, result.error

    assert (
        await asyncio.gather(
            hold(0),
            hold(1, books, outcome={"reason": "booking", "needs_callback": False}),
            hold(2, finds_it_taken),
            hold(3, announces),
            hold(4, takes_a_message, outcome={"reason": "other", "needs_callback": True}),
            hold(5, rings_the_dentist),
            hold(6, hands_over, quotes),
            hold(7, speaks_spanish),
        )
        == [(8, [], "")] * 8
    )


async def test_init_writes_the_whole_example(tmp_path):
    code, output = await run(
        tmp_path, "init", "--example", "clinic", "--public-url", "https://a.example"
    )
    assert code == 0 and "Fill in OPENAI_API_KEY there" in output
    shipped = {path.name for path in FOLDER.glob("[a-z]*.*")}
    assert {path.name for path in tmp_path.iterdir()} == shipped | {".env", ".gitignore"}
    plan = '{"treatment": "crown", "first_day": "2027-03-01", "payments": 2}'
    code, output = await run(tmp_path, "tool", "payment_plan", plan)
    assert (code, json.loads(output)["due"]) == (0, ["2027-03-01", "2027-03-29"])
    with (tmp_path / ".env").open("a") as env:
        env.write("OPENAI_API_KEY=made-up\n")
    code, output = await run(tmp_path, "check", "--offline")
    assert code == 0 and "https://a.example/twilio/voice" in output


def test_the_cases_name_only_what_the_config_has(tmp_path):
    config = parse_config(clinic(), FOLDER / "callbridge.toml", VARIABLES)
    assert checked_cases(tmp_path, (FOLDER / "cases.toml").read_text(), config)


async def test_init_overwrites_no_file_of_the_users(tmp_path):
    (tmp_path / "backend.py").write_text("mine")
    with pytest.raises(CommandError, match=r"backend\.py would be overwritten"):
        await init.run(parse(["init", "--example", "clinic", "-c", str(tmp_path / "a.toml")]))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
