"""What a transfer's destination sees and must do, and what the caller hears meanwhile."""

import io
import wave

import pytest

from bridge.call.events import CallEnded, LineAttached, TransferFinished
from bridge.carriers.base import transfer as pending_transfer
from bridge.carriers.webhook.briefing import summary_language
from bridge.config import ConfigError
from bridge.legs import line
from tests.carriers.test_conformance import (
    DESK,
    dialling,
    every_line,
    lines_with,
    ringing,
    transferring,
)
from tests.fakes.asterisk import FakeAsterisk, FakeAudioSocket
from tests.fakes.carrier import CALLER, DIALLED
from tests.fakes.exotel import FakeExotel
from tests.fakes.plivo import FakePlivo
from tests.fakes.signalwire import FakeSignalWire
from tests.fakes.twilio import WITHHELD, FakeTwilio
from tests.fakes.vonage import FakeVonage
from tests.support import until

OURS, IN_INDIA = "+12025550199", "+918055550102"
KEYED = {"confirm_key": "7"}


async def overflowing(harness, carrier, table=(), **ring):
    server, tables = {"max_calls": 1, "overflow_to": DESK}, {carrier.name: dict(table)}
    server["data_dir"] = "overflow"  # a test may have another bridge
    bridge = await harness.bridge(carrier=carrier, server=server, carriers=tables)
    await bridge.call()
    await bridge.carrier.ring(**ring)
    return bridge.carrier.phones[1]


# Caller ID.


@lines_with("has_rest")
@pytest.mark.parametrize("caller", [CALLER, "client:app", "sip:7@pbx.example.com"])
async def test_a_caller_id_that_cannot_be_used_gives_way_to_the_dialled_number(
    harness, carrier, caller
):
    expected = CALLER if caller == CALLER and carrier is not FakeVonage else DIALLED
    _, phone, _ = await transferring(harness, carrier, caller=caller)
    await phone.transfer_target()
    assert phone.caller_id == expected
    assert (await overflowing(harness, carrier, caller=caller)).caller_id == expected


@pytest.mark.parametrize(
    ("carrier", "ring", "expected"),
    [
        (FakeTwilio, {"caller": WITHHELD}, DIALLED),
        (FakeTwilio, {"caller": "Anonymous"}, DIALLED),
        (FakeTwilio, {"caller": "sip:7@a.example", "to": f"sip:{DIALLED}@b.example"}, DIALLED),
        (FakePlivo, {"caller": "+919855550101", "to": IN_INDIA}, IN_INDIA),
    ],
)
async def test_so_do_these(harness, carrier, ring, expected):
    assert (await overflowing(harness, carrier, **ring)).caller_id == expected


async def test_a_sip_destination_sees_a_sip_caller(harness):
    desk, caller = {"to": "sip:desk@pbx.example.com"}, "sip:7@pbx.example.com"
    _, phone, _ = await transferring(harness, FakeTwilio, desk=desk, caller=caller)
    assert await phone.transfer_target() and phone.caller_id == caller


@lines_with("has_rest")
async def test_the_carriers_caller_id_serves_where_no_number_was_dialled(harness, carrier):
    phone = await overflowing(harness, carrier, {"caller_id": OURS}, caller="client:app", to="")
    assert phone.caller_id == OURS


@every_line
async def test_a_destinations_own_caller_id_comes_first(harness, carrier):
    _, phone, _ = await transferring(harness, carrier, desk={"caller_id": OURS})
    assert await phone.transfer_target() == DESK and phone.caller_id == OURS


@lines_with("has_rest")
async def test_a_call_that_we_placed_is_transferred_from_our_number(harness, carrier):
    bridge = await dialling(harness, carrier, agent={"transfers": {"desk": {"to": DESK}}})
    await (phone := await ringing(bridge)).pick_up()
    model = await bridge.provider.session()
    await model.speak(60, "One moment.")
    await model.call_tools(("a", "transfer_call", {"destination": "desk"}))
    assert await phone.transfer_target() == DESK and phone.caller_id == DIALLED


# Ringback.


async def test_a_plivo_caller_hears_the_ringing(harness):
    _, phone, _ = await transferring(harness, FakePlivo)
    await phone.transfer_target()
    for each in (phone, await overflowing(harness, FakePlivo)):
        assert each.dial.get("dialMusic") == "real"


async def test_so_does_a_vonage_caller(harness):
    bridge, phone, _ = await transferring(harness, FakeVonage, summary="A")
    await phone.transfer_target()
    url = phone.dial["endpoint"][0]["onAnswer"]["ringbackTone"]
    async with bridge.http.get(bridge.carrier.local(url)) as response:
        with wave.open(io.BytesIO(await response.read())) as sound:
            second = sound.getframerate()
            assert any(sound.readframes(2 * second)) and not any(sound.readframes(4 * second))


# The summary's language.


@lines_with("has_rest")
async def test_the_summary_is_in_the_agents_language_and_the_prompt_in_english(harness, carrier):
    agent = {"language": "es-MX", "transfers": {"desk": {"to": DESK} | KEYED}}
    phone, model = await (await harness.bridge(carrier=carrier, agent=agent)).call()
    await model.speak(60, "Un momento.")
    await model.call_tools(("a", "transfer_call", {"destination": "desk", "summary": "Una cita."}))
    await phone.transfer_target()
    await phone.pick_up_transfer("7")
    assert phone.languages == ["es-ES", None]


@pytest.mark.parametrize(
    ("tag", "spoken"),
    [(None, None), ("en-IN", None), ("fr", "fr-FR"), ("fr-CA", "fr-CA"), ("sw", None)],
)
def test_a_carrier_is_asked_only_for_a_language_that_it_has(tag, spoken):
    assert summary_language(line.Transfer("desk", DESK, 25, language=tag)) == spoken


# A key to take the call.


@lines_with("has_rest")
@pytest.mark.parametrize("summary", ["", "A&B."])
async def test_the_right_key_takes_the_call(harness, carrier, summary):
    bridge, phone, _ = await transferring(harness, carrier, summary=summary, desk=KEYED)
    await phone.transfer_target()
    await phone.pick_up_transfer("7")
    assert await bridge.ending() == "transferred"
    assert phone.summaries == [summary] * bool(summary) + ["Press 7 to take the call."]
    assert phone.put_through and not phone.hung_up_by_bridge


@lines_with("has_rest")
@pytest.mark.parametrize("key", [None, "1"])
async def test_no_key_or_a_wrong_one_sends_the_caller_back(harness, carrier, key, monkeypatch):
    # However long it takes, time alone never makes it a connection.
    monkeypatch.setattr(line, "CONFIRM_S", 0)
    monkeypatch.setattr(pending_transfer, "_SUMMARY_MARGIN_S", 0)
    bridge, phone, model = await transferring(harness, carrier, desk=KEYED)
    await phone.transfer_target()
    await phone.pick_up_transfer(key)
    await bridge.event(LineAttached, 1)
    await until(lambda: any("did not go through: no answer" in text for _, text in model.texts))
    assert not (phone.put_through or phone.hung_up_by_bridge or bridge.events(CallEnded))


async def test_a_destination_that_hangs_up_at_the_prompt_did_not_answer(harness):
    bridge, phone, _ = await transferring(harness, FakeSignalWire, desk=KEYED)
    await phone.transfer_target()
    action = (await phone.post(phone.dial[0].get("url"))).find("Gather").get("action")
    await phone.post(action, CallSid="the-other-leg", CallStatus="completed", Digits="")
    assert await phone.end_transfer("failed")  # carriers differ on the word for it
    assert (await bridge.event(TransferFinished)).outcome == "no_answer"


async def test_a_key_that_is_reported_twice_does_not_hang_up(harness):
    bridge, phone, _ = await transferring(harness, FakeTwilio, desk=KEYED)
    await phone.transfer_target()
    action = (await phone.post(phone.dial[0].get("url"))).find("Gather").get("action")
    assert await phone.screen(action, None, Digits="7")
    await bridge.ending()
    assert await phone.screen(action, None, Digits="7")


async def test_a_vonage_destination_that_cannot_be_hung_up_is_reported(harness, logs):
    bridge, phone, _ = await transferring(harness, FakeVonage, desk=KEYED)
    await phone.transfer_target()
    bridge.carrier.rest_errors.append((403, 1))
    bridge.carrier.spawn(phone.pick_up_transfer("1"))
    await until(lambda: "HTTP 403" in str(logs))


@pytest.mark.parametrize(
    ("carrier", "to", "why"),
    [
        (FakeVonage, "sip:desk@pbx.example.com", "SIP destination"),
        (FakeExotel, DESK, "Connect applet"),
        (FakeAsterisk, DESK, "dialplan"),
        (FakeAudioSocket, DESK, "dialplan"),
    ],
)
async def test_a_key_that_a_carrier_cannot_ask_for_is_refused(harness, carrier, to, why):
    message = f"transfers.desk.confirm_key: cannot be used with {carrier.name}: .*{why}"
    with pytest.raises(ConfigError, match=message):
        await harness.bridge(carrier=carrier, agent={"transfers": {"desk": {"to": to} | KEYED}})
