"""A message for a machine, through each carrier that places calls."""

import asyncio

import pytest
import soundfile

from bridge.call.events import LineAttached
from bridge.switchboard import dialler
from tests.carriers.test_conformance import dialling, lines_with, ringing
from tests.fakes.plivo import FakePlivo
from tests.fakes.twilio import FakeTwilio
from tests.fakes.vonage import FakeVonage
from tests.support import tone, tone_ms, until


async def rung(harness, carrier):
    path = harness.folder / "message.wav"
    with soundfile.SoundFile(path, "w", 8000, 1) as file:
        file.buffer_write(tone(500, 300, ("pcm", 8000)), "int16")
    agent = {"on_machine": "message", "voicemail": {"file": path.name}}
    bridge = await dialling(harness, carrier, agent=agent)
    return bridge, await ringing(bridge)


@lines_with("has_rest")
@pytest.mark.parametrize("greeting_s", [40, 70])
async def test_the_whole_message_follows_the_beep(harness, carrier, greeting_s):
    bridge, phone = await rung(harness, carrier)
    phone.greeting_s = greeting_s
    await phone.pick_up("machine")
    assert phone.heard_the_beep == (greeting_s == 40 and carrier is not FakePlivo)
    if not phone.heard_the_beep:
        phone.say(tone(300, 200, phone.inbound) + tone(200, 200, phone.inbound))
        await until(lambda: phone.has_said_it)
        assert not phone.played
        phone.say(tone(1000, 400, phone.inbound))
    assert await bridge.ending() == "left_message"
    assert tone_ms(phone.played, 500, phone.outbound) >= 280
    assert phone.hung_up_by_bridge and not bridge.provider.sessions


@lines_with("has_rest")
async def test_a_person_gets_the_agent_at_the_first_verdict(harness, carrier):
    bridge, phone = await rung(harness, carrier)
    await phone.pick_up("human")
    await bridge.event(LineAttached)
    await (await bridge.provider.session()).speak(60, "Hello.")
    await until(lambda: phone.played)
    assert bridge.seen[0][0].facts.answered_by == "human"


@pytest.mark.parametrize("carrier", [FakeTwilio, FakeVonage])
async def test_a_full_mailbox_that_hangs_up_is_a_machine(harness, carrier):
    bridge, phone = await rung(harness, carrier)
    if carrier is FakeVonage:
        await phone.report("machine")
        await phone.report("completed")
    else:
        fields = {"CallStatus": "completed", "AnsweredBy": "machine_end_other"}
        await phone.post(phone.order["StatusCallback"], **fields)
    assert await bridge.ending() == "machine"


async def test_vonage_running_its_ncco_before_the_beep_is_still_a_machine(harness):
    bridge, phone = await rung(harness, FakeVonage)
    ncco = await phone.ask(phone.order["answer_url"][0], "GET")
    await phone.report("machine")
    assert await phone.follow(await phone.ask(ncco[1]["eventUrl"][0]))
    phone.say(tone(1000, 400, phone.inbound))
    assert await bridge.ending() == "left_message"


async def test_a_greeting_may_outlast_the_wait_for_an_answer(harness, monkeypatch):
    monkeypatch.setattr(dialler, "ANSWER_SLACK_S", -30)  # with `ring_s`, that wait is none
    bridge, phone = await rung(harness, FakeTwilio)
    await asyncio.sleep(0.2)
    await phone.pick_up("machine")
    assert await bridge.ending() == "left_message"
