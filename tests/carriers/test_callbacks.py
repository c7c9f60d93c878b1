"""Callbacks that are repeated, late or lost. None may cost a caller their call."""

import pytest

from bridge.call import performer
from bridge.call.events import CallEnded, LineAttached, TransferFinished
from bridge.call.rules import limits
from bridge.carriers.base import rest
from bridge.carriers.base import transfer as pending_transfer
from bridge.carriers.vonage import dialect as vonage
from bridge.carriers.webhook import flow
from bridge.legs.facts import EndReason
from tests.carriers.test_conformance import DESK, dialling, lines_with, ringing, transferring
from tests.fakes.plivo import FakePlivo
from tests.fakes.signalwire import FakeSignalWire
from tests.fakes.telnyx import FakeTelnyx
from tests.fakes.twilio import FakeTwilio
from tests.fakes.vonage import FakeVonage
from tests.support import tone_ms, until

SUMMARY = "They would like to move their appointment to another day. " * 4

# Plivo's stream is closed by the bridge, as its transfer begins only then.
keeps_the_stream = pytest.mark.parametrize(
    "carrier", [FakeTwilio, FakeSignalWire, FakeTelnyx, FakeVonage]
)


@lines_with("has_rest")
async def test_a_webhook_whose_stream_went_to_another_node_hangs_nothing_up(
    harness, carrier, monkeypatch
):
    monkeypatch.setattr(limits, "STREAM_DEADLINE_S", 0.05)
    bridge = await harness.bridge(carrier=carrier)
    await carrier.phone_class(bridge.carrier).webhook()
    assert await bridge.ending() == "no_stream"
    assert not bridge.carrier.rest_requests


@pytest.mark.parametrize("carrier", [FakeTwilio, FakeSignalWire, FakeTelnyx, FakePlivo])
async def test_a_transfer_whose_callbacks_are_lost_is_not_hung_up(harness, carrier, monkeypatch):
    monkeypatch.setattr(performer, "_TRANSFER_SLACK_S", -24)  # of the 25 s of ringing
    bridge, phone, _ = await transferring(harness, carrier)
    monkeypatch.setattr(limits, "STREAM_DEADLINE_S", 0)
    await phone.transfer_target()
    assert await bridge.ending() == "no_stream"
    assert not phone.hung_up_by_bridge


@lines_with("has_rest")
@pytest.mark.parametrize("reason", [EndReason.SHUTDOWN, EndReason.OPERATOR_HUNG_UP])
async def test_a_ringing_transfer_outlives_the_bridge_but_not_an_order(harness, carrier, reason):
    bridge, phone, _ = await transferring(harness, carrier)
    await phone.transfer_target()
    bridge.seen[0][0].end(reason)
    await bridge.ending()
    assert phone.hung_up_by_bridge == (reason is EndReason.OPERATOR_HUNG_UP)


@lines_with("has_rest")
async def test_a_caller_whose_transfer_was_refused_is_still_hung_up(harness, carrier):
    bridge, phone, _ = await transferring(harness, carrier, [(400, 1)])
    await bridge.event(TransferFinished)
    bridge.seen[0][0].end(EndReason.SILENCE)
    await until(lambda: phone.hung_up_by_bridge)


async def test_a_transfer_that_took_the_caller_goes_on_though_its_request_failed(
    harness, monkeypatch
):
    change = rest.RestApi.change

    async def loses_the_answer(*args, **options):
        await change(*args, **options)
        await until(lambda: bridge.seen[0][0].line is None)
        raise rest.ControlError("no answer from the carrier")

    monkeypatch.setattr(rest.RestApi, "change", loses_the_answer)
    bridge, phone, _ = await transferring(harness, FakeTwilio)
    assert await phone.transfer_target() == DESK
    await until(lambda: "transfer_error" in str(bridge.seen))
    await phone.pick_up_transfer()
    assert await bridge.ending() == "transferred"


@lines_with("has_rest")
async def test_a_caller_who_left_just_before_a_refused_transfer_has_hung_up(
    harness, carrier, monkeypatch
):
    change = rest.RestApi.change

    async def comes_too_late(*args, **options):
        await until(lambda: bridge.seen[0][0].is_transferring)
        await phone.hang_up()
        await until(lambda: bridge.seen[0][0].line is None)
        return await change(*args, **options)

    monkeypatch.setattr(rest.RestApi, "change", comes_too_late)
    bridge, phone, _ = await transferring(harness, carrier, [(404, 20404)])
    assert await bridge.ending() == "caller_hung_up"


async def stalled_transfer(harness, carrier, monkeypatch):
    monkeypatch.setattr(flow, "BEGIN_WITHIN_S", 0.1)
    bridge, phone, model = await transferring(harness, carrier, stalls=True)
    await until(lambda: any("did not go through: failed" in text for _, text in model.texts))
    return bridge, phone, model


@keeps_the_stream
async def test_a_transfer_that_never_begins_leaves_the_caller_with_the_agent(
    harness, carrier, monkeypatch
):
    bridge, phone, model = await stalled_transfer(harness, carrier, monkeypatch)
    await model.speak(100, pitch_hz=900)
    await until(lambda: tone_ms(phone.played, 900, phone.outbound) >= 80)
    bridge.seen[0][0].end(EndReason.SILENCE)
    await until(lambda: phone.hung_up_by_bridge)


@keeps_the_stream
@pytest.mark.parametrize("picked_up", [True, False])
async def test_a_transfer_that_begins_late_goes_on(harness, carrier, monkeypatch, picked_up):
    bridge, phone, _ = await stalled_transfer(harness, carrier, monkeypatch)
    await bridge.carrier.stalled.pop()()
    assert await phone.transfer_target() == DESK
    if picked_up:
        await phone.pick_up_transfer()
        assert await bridge.ending() == "transferred" and not phone.hung_up_by_bridge
    else:
        await phone.refuse_transfer()
        await bridge.event(LineAttached, 1)


async def test_a_late_transfer_may_stop_the_stream_before_it_calls_back(harness, monkeypatch):
    monkeypatch.setattr(pending_transfer, "_CALLBACK_WAIT_S", 60)
    bridge, phone, _ = await stalled_transfer(harness, FakeSignalWire, monkeypatch)
    await phone.hang_up()
    await until(lambda: bridge.seen[0][0].line is None)
    assert (await phone.post(phone.twiml.findtext("Redirect"))).findtext("Dial/Number") == DESK


async def test_a_caller_may_hang_up_after_a_transfer_that_never_began(harness, monkeypatch):
    monkeypatch.setattr(pending_transfer, "_CALLBACK_WAIT_S", 0.1)
    bridge, phone, _ = await stalled_transfer(harness, FakeTwilio, monkeypatch)
    await phone.hang_up()
    assert await bridge.ending() == "caller_hung_up"


async def test_a_replayed_webhook_wins_no_stream_during_a_transfer(harness):
    _, phone, _ = await transferring(harness, FakeTwilio)
    await phone.transfer_target()
    assert await phone.webhook() == 409


@lines_with("has_rest")
async def test_whoever_hangs_up_during_the_summary_sends_the_caller_back(harness, carrier):
    bridge, phone, _ = await transferring(harness, carrier, summary=SUMMARY)
    await phone.transfer_target()
    await phone.pick_up_transfer()
    await phone.put_down_transfer()
    await bridge.event(LineAttached, 1)
    assert (await bridge.event(TransferFinished)).outcome == "no_answer"


async def test_vonage_may_report_a_transfers_end_before_its_answer(harness):
    bridge, phone, _ = await transferring(harness, FakeVonage, summary=SUMMARY)
    await phone.transfer_target()
    assert await phone.transfer_event("completed") == await phone.transfer_event("answered") == 204
    assert await phone.after_transfer()
    await bridge.event(LineAttached, 1)


@pytest.mark.parametrize("heard", [["completed"], []])
async def test_vonage_brings_the_caller_back_though_events_were_lost(harness, heard):
    bridge, phone, _ = await transferring(harness, FakeVonage, summary=SUMMARY)
    await phone.transfer_target()
    for status in heard:
        await phone.transfer_event(status)
    assert await phone.after_transfer()
    assert (await bridge.event(TransferFinished)).outcome == "no_answer"


async def test_a_vonage_transfer_whose_answer_was_lost_is_connected(harness, monkeypatch):
    monkeypatch.setattr(vonage, "_ASKS_WITHIN_S", -24)  # of the 25 s of ringing
    bridge, phone, _ = await transferring(harness, FakeVonage)
    await phone.transfer_target()
    assert await bridge.ending() == "transferred"
    assert not phone.hung_up_by_bridge


async def test_a_vonage_caller_who_leaves_during_the_summary_has_hung_up(harness, monkeypatch):
    monkeypatch.setattr(vonage, "_ASKS_WITHIN_S", 0)
    bridge, phone, _ = await transferring(harness, FakeVonage, summary=SUMMARY)
    await phone.transfer_target()
    await phone.pick_up_transfer()
    await phone.transfer_event("completed")
    assert await bridge.ending() == "caller_hung_up"


async def test_vonage_is_given_nothing_new_to_do_while_a_transfer_is_up(harness):
    bridge, phone, _ = await transferring(harness, FakeVonage, summary=SUMMARY)
    await phone.transfer_target()
    await phone.pick_up_transfer()
    await phone.after_transfer()
    assert phone.ncco == 204 and not bridge.events(TransferFinished)


@pytest.mark.parametrize("carrier", [FakeTwilio, FakeSignalWire, FakeTelnyx])
async def test_a_repeated_answer_does_not_hang_up(harness, carrier):
    bridge = await dialling(harness, carrier)
    phone = await ringing(bridge)
    await phone.pick_up()
    assert await phone.post(phone.order["Url"]) == 409


@pytest.mark.parametrize("carrier", [FakeTwilio, FakeSignalWire, FakeTelnyx])
async def test_a_repeated_outcome_does_not_hang_up(harness, carrier):
    bridge, phone, _ = await transferring(harness, carrier)
    await phone.transfer_target()
    await phone.refuse_transfer()
    assert await phone.post(phone.dial.get("action"), DialCallStatus="busy") == 409
    assert not bridge.events(CallEnded)


async def test_vonages_late_news_does_not_replace_or_end_a_live_stream(harness):
    bridge = await dialling(harness, FakeVonage, detect_machine=True)
    phone = await ringing(bridge)
    await phone.pick_up("human")
    assert await phone.ask(phone.order["answer_url"][0], "GET") == 204


async def test_nor_do_its_late_outcomes_of_a_transfer(harness):
    bridge, phone, _ = await transferring(harness, FakeVonage)
    await phone.transfer_target()
    await phone.refuse_transfer()
    assert await phone.transfer_event("busy") == await phone.transfer_event("cancelled") == 204
    assert not bridge.events(CallEnded)


async def test_an_error_of_the_old_stream_does_not_end_a_returning_call(harness):
    bridge, phone, _ = await transferring(harness, FakeTwilio)
    await phone.transfer_target()
    twiml = await phone.post(phone.dial.get("action"), DialCallStatus="busy")
    await bridge.event(TransferFinished)
    url = phone.twiml.find("Connect/Stream").get("statusCallback")
    await phone.post(url, StreamEvent="stream-error")
    assert not bridge.events(CallEnded) and await phone.follow(twiml)
