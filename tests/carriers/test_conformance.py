"""The same call stories on every line, over real sockets."""

from pkgutil import resolve_name

import pytest

from bridge import carriers
from bridge.call.events import BargedIn, CallEnded, LineAttached, Paused, TransferFinished
from bridge.call.media import playhead
from bridge.carriers.base import direct, rest
from bridge.carriers.base import transfer as pending_transfer
from bridge.legs.facts import EndReason
from tests.fakes.carrier import CALLER, DIALLED
from tests.records.support import get
from tests.support import bytes_per_ms, speech, tone, tone_ms, until

FAKES = {
    "twilio": "tests.fakes.twilio:FakeTwilio",
    "signalwire": "tests.fakes.signalwire:FakeSignalWire",
    "telnyx": "tests.fakes.telnyx:FakeTelnyx",
    "plivo": "tests.fakes.plivo:FakePlivo",
    "vonage": "tests.fakes.vonage:FakeVonage",
    "exotel": "tests.fakes.exotel:FakeExotel",
    "asterisk": "tests.fakes.asterisk:FakeAsterisk",
    "audiosocket": "tests.fakes.asterisk:FakeAudioSocket",
}


def lines_with(ability=None):
    fakes = {name: resolve_name(path) for name, path in FAKES.items()}
    able = {name: fake for name, fake in fakes.items() if not ability or getattr(fake, ability)}
    return pytest.mark.parametrize("carrier", able.values(), ids=able)


every_line = lines_with()
VARIANTS = [
    pytest.param(fake, *variant, id=f"{fake.name}-{at}")
    for fake in map(resolve_name, FAKES.values())
    for at, variant in enumerate(fake.variants)
]


def test_every_carrier_has_a_fake():
    assert set(carriers.CARRIERS) <= set(FAKES)


async def sound_crosses(phone, model):
    phone.say(tone(700, 120, phone.inbound))
    await model.speak(130)
    pure = 0.98  # A-law that is taken for mu-law keeps its pitch, and is only distorted
    await until(lambda: tone_ms(model.heard, 700, model.input_format, pure) >= 100)
    await until(lambda: tone_ms(phone.played, 500, phone.outbound, pure) >= 120)


@every_line
@pytest.mark.parametrize("audio", ["auto", "pcm16"])
async def test_sound_crosses_both_ways_to_its_end(harness, carrier, audio):
    bridge = await harness.bridge(carrier=carrier, model={"audio": audio})
    phone, model = await bridge.call()
    await sound_crosses(phone, model)
    assert (model.input_format[1] == 8000) == (audio == "auto" and phone.inbound[1] == 8000)
    await phone.hang_up()
    assert await bridge.ending() == "caller_hung_up"
    await until(lambda: model.closed)
    assert bridge.skipped("line") == 0


@pytest.mark.parametrize(("carrier", "table", "options", "inbound", "outbound"), VARIANTS)
async def test_each_direction_has_the_streams_codec(
    harness, carrier, table, options, inbound, outbound
):
    bridge = await harness.bridge(carrier=carrier, carriers={carrier.name: table})
    phone, model = await bridge.call(**options)
    assert (phone.inbound, phone.outbound) == (inbound, outbound)
    await until(lambda: model.heard_ms > 20)  # by now it has been told of any change of its own
    await sound_crosses(phone, model)


@lines_with("flushes_promptly")
async def test_a_caller_who_speaks_silences_the_agent_before_the_model_knows(harness, carrier):
    bridge = await harness.bridge(carrier=carrier)
    phone, model = await bridge.call()
    reply_id = await model.speak(12_000)
    await until(lambda: phone.played_ms > 300)
    phone.say(speech(phone.inbound))
    await bridge.event(Paused)
    await model.hear_speech()
    heard_ms = (await bridge.event(BargedIn)).heard_ms
    assert await until(lambda: model.truncations) == [(reply_id, heard_ms)]
    await until(lambda: phone.flushes or not carrier.has_flush)
    assert heard_ms == pytest.approx(phone.played_ms, abs=250)


@every_line
async def test_after_the_models_barge_in_the_next_reply_is_heard_whole(harness, carrier):
    """Whether the flushed marks come back or not. The fakes also check the lead's frame sizes."""
    bridge = await harness.bridge(carrier=carrier)
    phone, model = await bridge.call()
    await model.begin_reply()
    await model.send_audio(tone(500, 12_000, model.output_format))  # in one burst
    await model.end_reply("A long story.")
    await until(lambda: phone.played_ms > 50)
    assert len(phone.received) / bytes_per_ms(phone.outbound) < phone.played_ms + 5000
    await model.hear_speech()
    heard_ms = (await bridge.event(BargedIn)).heard_ms
    await model.end_turn("Wait.")
    await model.speak(130, "Yes?", pitch_hz=900)
    await until(lambda: ("agent", "Yes?") in bridge.transcript())
    await until(lambda: tone_ms(phone.played, 900, phone.outbound) >= 110)
    assert heard_ms == pytest.approx(tone_ms(phone.played, 500, phone.outbound), abs=250)


@lines_with("has_marks")
async def test_a_mark_that_never_returns_does_not_stick(harness, carrier, monkeypatch):
    monkeypatch.setattr(playhead, "_MARK_PATIENCE_S", 0.1)
    monkeypatch.setattr(playhead, "_FIRST_MARK_PATIENCE_S", 0.1)
    bridge = await harness.bridge(carrier=carrier)
    phone, model = await bridge.call()
    phone.returns_marks = False
    await model.speak(50, "Goodbye.")
    await model.call_tools(("a", "end_call", {}))
    assert await bridge.ending() == "agent_hung_up"


@every_line
async def test_keys_reach_the_model(harness, carrier):
    phone, model = await (await harness.bridge(carrier=carrier)).call()
    await phone.press("1*9#")
    assert "1*9#" in (await until(lambda: model.texts))[0][1]


@every_line
async def test_the_agent_hangs_up_after_its_goodbye(harness, carrier):
    bridge = await harness.bridge(carrier=carrier)
    phone, model = await bridge.call()
    await model.speak(600, "Goodbye.")
    await model.call_tools(("a", "end_call", {}))
    assert await bridge.ending() == "agent_hung_up"
    await until(lambda: phone.hung_up_by_bridge and not phone.streaming)
    assert tone_ms(phone.received, 500, phone.outbound) >= 570
    assert phone.played_ms >= 300 and not phone.flushes  # after a stall, the fake plays late


@every_line
async def test_a_call_past_the_limit_is_turned_away(harness, carrier):
    bridge = await harness.bridge(carrier=carrier, server={"max_calls": 1})
    await bridge.call()
    assert await bridge.carrier.ring() is None
    assert len(bridge.provider.sessions) == 1
    assert (await get(bridge, "/api/stats"))["refusals"] == {"full": 1}


@every_line
async def test_a_stranger_opens_no_call_and_no_model(harness, carrier):
    bridge = await harness.bridge(carrier=carrier)
    bridge.carrier.forges = True
    assert await bridge.carrier.ring() is None
    assert not bridge.seen and not bridge.provider.sessions
    assert (await get(bridge, "/api/stats"))["calls"] == 0


@lines_with("names_the_caller")
async def test_the_numbers_have_one_form_and_choose_the_agent(harness, carrier):
    bridge = await harness.bridge(carrier=carrier)
    table = bridge.tables["agents"]["default"] | {"numbers": [DIALLED]}
    await bridge.service.reload(bridge.config(agents={"listed": table}))
    await bridge.call()
    facts = bridge.seen[0][0].facts
    assert (facts.from_number, facts.to_number, facts.agent) == (CALLER, DIALLED, "listed")


@every_line
async def test_junk_costs_only_itself(harness, carrier):
    bridge = await harness.bridge(carrier=carrier)
    phone, model = await bridge.call()
    count = await phone.send_junk()
    await phone.press("5#")
    assert "5#" in (await until(lambda: model.texts))[0][1]
    await phone.hang_up()
    assert await bridge.ending() == "caller_hung_up"
    assert bridge.skipped("line") == count


@every_line
async def test_the_agent_presses_keys_or_is_told_that_it_cannot(harness, carrier):
    bridge = await harness.bridge(carrier=carrier, agent={"keypad": {"send": True}})
    phone, model = await bridge.call()
    await model.call_tools(("a", "send_digits", {"digits": "12*#"}))
    (result,) = await until(lambda: model.tool_results)
    assert ("cannot" in str(result)) != carrier.sends_digits
    await until(lambda: phone.digits == "12*#" * carrier.sends_digits)


# Transfers.

DESK = "+12025550103"


async def transferring(harness, carrier, rest_errors=(), summary="", stalls=False, desk=(), **ring):
    agent = {"transfers": {"desk": {"to": DESK} | dict(desk)}}
    bridge = await harness.bridge(carrier=carrier, agent=agent)
    phone, model = await bridge.call(**ring)
    bridge.carrier.rest_errors += rest_errors
    bridge.carrier.stalls = stalls
    await model.speak(60, "One moment.")
    await model.call_tools(("a", "transfer_call", {"destination": "desk", "summary": summary}))
    return bridge, phone, model


@every_line
async def test_a_transfer_connects_and_is_left_alone(harness, carrier, monkeypatch):
    monkeypatch.setattr(direct, "RETURN_WITHIN_S", -24.8)  # the 25 s of ringing, shortened
    monkeypatch.setattr(pending_transfer, "_SUMMARY_MARGIN_S", 0.5)
    bridge, phone, _ = await transferring(harness, carrier, summary="A&B")
    assert await phone.transfer_target() == DESK
    assert tone_ms(phone.played, 500, phone.outbound) >= 50
    await phone.pick_up_transfer()
    assert await bridge.ending() == "transferred"
    assert not phone.hung_up_by_bridge
    assert phone.summaries == ["A&B"] * carrier.has_rest


@every_line
async def test_a_failed_transfer_returns_to_the_same_agent(harness, carrier):
    bridge, phone, model = await transferring(harness, carrier)
    await phone.transfer_target()
    await phone.refuse_transfer()
    why = "no answer" if carrier.name == "exotel" else "busy"  # Exotel gives no reason
    await until(lambda: any(f"did not go through: {why}" in text for _, text in model.texts))
    await bridge.event(LineAttached, 1)
    await model.speak(100, pitch_hz=900)
    await until(lambda: tone_ms(phone.played, 900, phone.outbound) >= 80)
    await phone.press("5#")
    await until(lambda: "5#" in model.texts[-1][1])
    assert len(bridge.provider.sessions) == 1 and not bridge.events(CallEnded)


@lines_with("has_rest")
async def test_a_refused_transfer_keeps_the_stream_and_is_not_repeated(harness, carrier, logs):
    bridge, phone, model = await transferring(harness, carrier, [(500, 1)])
    await until(lambda: any("did not go through: failed" in text for _, text in model.texts))
    assert phone.streaming and len(bridge.carrier.rest_requests) == 1
    assert "HTTP 500" in str(logs) and CALLER[1:] not in str(logs)


@lines_with("has_rest")
async def test_a_transfer_waits_out_a_429(harness, carrier, monkeypatch):
    monkeypatch.setattr(rest, "_RETRY_WAITS_S", (0, 0))
    _, phone, _ = await transferring(harness, carrier, [(429, 1), (429, 1)])
    assert await phone.transfer_target() == DESK


@lines_with("has_rest")
async def test_transferring_a_call_that_is_gone_ends_it(harness, carrier):
    bridge, phone, _ = await transferring(harness, carrier, [carrier.call_is_gone])
    if carrier.call_is_gone[0] == 404:  # which proves nothing, so the stream decides
        await bridge.event(TransferFinished)
        await phone.hang_up()
    assert await bridge.ending() == "caller_hung_up"
    assert len(bridge.events(TransferFinished)) <= 1


@lines_with("has_rest")
async def test_a_404_is_a_failed_transfer_and_the_caller_stays(harness, carrier, logs):
    bridge, phone, model = await transferring(harness, carrier, [(404, 20404)])
    await until(lambda: any("did not go through: failed" in text for _, text in model.texts))
    await sound_crosses(phone, model)
    assert not bridge.events(CallEnded) and "check the account" in str(logs)


@lines_with("has_rest")
async def test_hanging_up_is_retried_and_a_call_that_is_gone_is_no_error(
    harness, carrier, logs, monkeypatch
):
    monkeypatch.setattr(rest, "_RETRY_WAITS_S", (0, 0))
    bridge = await harness.bridge(carrier=carrier)
    await bridge.call()
    bridge.carrier.rest_errors += [(503, 1), carrier.call_is_gone]
    bridge.seen[0][0].end(EndReason.OPERATOR_HUNG_UP)
    await bridge.ending()
    assert len(bridge.carrier.rest_requests) == 2 and "clean-up failed" not in str(logs)


# Calling out.


async def dialling(harness, carrier, rest_errors=(), agent=(), **request):
    outbound = {"allow": ["+1"], "from": DIALLED}
    bridge = await harness.bridge(carrier=carrier, agent=agent, outbound=outbound)
    bridge.carrier.rest_errors += rest_errors
    async with bridge.request("POST", "/api/calls", json={"to": CALLER} | request) as response:
        bridge.dial_status = response.status
    return bridge


async def ringing(bridge):
    await until(lambda: bridge.seen and bridge.seen[0][0].facts.carrier_call_id)
    return bridge.carrier.phones[0]


@every_line
async def test_a_line_calls_out_or_says_that_it_cannot(harness, carrier):
    bridge = await dialling(harness, carrier)
    assert bridge.dial_status == (201 if carrier.has_rest else 400)
    if carrier.has_rest:
        phone = await ringing(bridge)
        assert not bridge.provider.sessions
        await phone.pick_up()
        model = await bridge.provider.session()
        await model.speak(60, "Goodbye.")
        await model.call_tools(("a", "end_call", {}))
        assert await bridge.ending() == "agent_hung_up"
        assert phone.hung_up_by_bridge and tone_ms(phone.played, 500, phone.outbound) >= 50


@lines_with("has_rest")
@pytest.mark.parametrize("verdict", ["human", "machine"])
async def test_only_a_person_gets_the_agent(harness, carrier, verdict):
    bridge = await dialling(harness, carrier, detect_machine=True)
    phone = await ringing(bridge)
    await phone.pick_up(verdict)
    assert bridge.seen[0][0].facts.answered_by == verdict
    if verdict == "human":
        await bridge.event(LineAttached)
    else:
        assert await bridge.ending() == "machine"
        assert phone.hung_up_by_bridge and not bridge.provider.sessions


@lines_with("has_rest")
@pytest.mark.parametrize("status", ["busy", "no-answer"])
async def test_a_call_that_nobody_takes_says_why(harness, carrier, status):
    bridge = await dialling(harness, carrier)
    await (await ringing(bridge)).report(status)
    assert await bridge.ending() == status.replace("-", "_")


@lines_with("has_rest")
async def test_a_ringing_call_can_be_withdrawn(harness, carrier):
    bridge = await dialling(harness, carrier)
    phone = await ringing(bridge)
    bridge.seen[0][0].end(EndReason.OPERATOR_HUNG_UP)
    await until(lambda: phone.hung_up_by_bridge)


@lines_with("has_rest")
async def test_dialling_is_repeated_after_a_429_and_never_after_an_error(
    harness, carrier, monkeypatch
):
    monkeypatch.setattr(rest, "_RETRY_WAITS_S", (0, 0))
    bridge = await dialling(harness, carrier, [(429, 1), (500, 1)])
    assert await bridge.ending() == "dial_failed"
    assert len(bridge.carrier.rest_requests) == 2 and not bridge.carrier.phones
