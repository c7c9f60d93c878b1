"""A whole call through the example in configs/clinic."""

import runpy
import tomllib

from bridge.call.events import TransferFinished
from tests.fakes.carrier import CALLER
from tests.support import ROOT, http_server, speech, until

FOLDER = ROOT / "configs/clinic"
SLOT = {"day": "2027-03-01", "time": "10:00", "name": "Made Up"}


async def test_a_caller_hears_the_notice_books_and_is_put_through(harness):
    diary = runpy.run_path(FOLDER / "backend.py")["Diary"]("made-up-secret")
    address = await harness.stack.enter_async_context(http_server(diary.handle))
    agent = tomllib.loads((FOLDER / "callbridge.toml").read_text())["agents"]["default"]
    for tool in agent["tools"]:
        tool |= {"url": f"http://{address}/tools", "secret": "made-up-secret"}
    agent["greeting"]["file"] = str(FOLDER / agent["greeting"]["file"])
    bridge = await harness.bridge(agent=agent | {"speak_first": None})

    phone, model = await bridge.call()
    phone.say(speech()[:4000])  # over the notice
    await until(lambda: model.responses_due)
    assert "Harbour Dental, how can I help?" in model.texts[0][1] and "{{" not in model.instructions
    await model.speak(100)
    notice = (FOLDER / "notice.wav").read_bytes()[-8001:-1].replace(b"\x7f", b"\xff")
    await until(
        lambda: bridge.transcript()[1:] and not bridge.seen[0][0].state.agent.has_unheard_speech
    )
    assert notice in phone.played and not phone.flushes

    calls = [("book", SLOT), ("book", SLOT), ("free_slots", {"day": SLOT["day"]})]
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
