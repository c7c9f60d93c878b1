"""The habits and traps of each carrier that posts a webhook."""

import json

import pytest

from bridge.call.events import CallEnded, LineAttached, TransferFinished
from bridge.config import ConfigError, parse_config
from bridge.legs.facts import EndReason
from tests.carriers.test_conformance import DESK, dialling, lines_with, ringing, transferring
from tests.fakes.plivo import FakePlivo, PlivoPhone
from tests.fakes.signalwire import FakeSignalWire
from tests.fakes.telnyx import FakeTelnyx
from tests.fakes.twilio import FakeTwilio, TwilioPhone
from tests.fakes.vonage import FakeVonage, VonagePhone, private_pem
from tests.support import until

twiml_family = pytest.mark.parametrize("carrier", [FakeTwilio, FakeSignalWire, FakeTelnyx])


@pytest.mark.parametrize("carrier", [FakeTwilio, FakeSignalWire, FakeTelnyx, FakePlivo, FakeVonage])
async def test_a_call_past_the_limit_goes_to_the_overflow_number(harness, carrier):
    bridge = await harness.bridge(carrier=carrier, server={"max_calls": 1, "overflow_to": DESK})
    await bridge.call()
    await bridge.carrier.ring()
    match bridge.carrier.phones[1]:
        case TwilioPhone(twiml=xml) | PlivoPhone(xml=xml):
            assert xml.findtext("Dial/Number") == DESK
        case phone:
            assert phone.dial["endpoint"] == [{"type": "phone", "number": DESK[1:]}]


@twiml_family
async def test_a_stream_that_cannot_open_ends_the_call_at_once(harness, carrier):
    bridge = await harness.bridge(carrier=carrier)
    phone = carrier.phone_class(bridge.carrier)
    url = (await phone.webhook()).find("Connect/Stream").get("statusCallback")
    await phone.post(url, StreamEvent="stream-failed" if carrier is FakeTelnyx else "stream-error")
    assert await bridge.ending() == "no_stream"


@twiml_family
async def test_late_news_does_not_hang_up_a_transferred_call(harness, carrier):
    bridge, phone, _ = await transferring(harness, carrier)
    await phone.transfer_target()
    await phone.pick_up_transfer()
    await bridge.ending()
    url = phone.twiml.find("Connect/Stream").get("statusCallback")
    assert await phone.post(url, StreamEvent="stream-stopped") == 204


async def report_end_to_the_voice_url(bridge, phone):
    url = f"{bridge.carrier.public_url}/{bridge.carrier.name}/voice"
    if isinstance(phone, VonagePhone):
        return await phone.ask(url, status="completed")
    return await phone.post(url, CallStatus="completed")


@lines_with("has_rest")
async def test_a_hang_up_that_is_posted_to_the_voice_url_is_no_new_call(harness, carrier):
    bridge = await harness.bridge(carrier=carrier)
    phone, _ = await bridge.call()
    await phone.hang_up()
    await bridge.ending()
    assert await report_end_to_the_voice_url(bridge, phone) in (200, 204)
    assert not bridge.service.switchboard.calls and len(bridge.provider.sessions) == 1


async def test_it_ends_a_call_whose_stream_has_yet_to_open(harness):
    bridge = await harness.bridge(carrier=FakePlivo)
    await (phone := PlivoPhone(bridge.carrier)).webhook()
    await report_end_to_the_voice_url(bridge, phone)
    assert await bridge.ending() == "caller_hung_up"


async def test_but_leaves_a_transfer_to_its_own_outcome(harness):
    bridge, phone, _ = await transferring(harness, FakePlivo)
    await phone.transfer_target()
    await report_end_to_the_voice_url(bridge, phone)
    await phone.post(phone.dial.get("action"), DialStatus="completed", CallStatus="completed")
    assert await bridge.ending() == "transferred"


async def test_twilios_markup_ends_the_leg_where_the_bridge_cannot(harness):
    bridge = await harness.bridge(carriers={"twilio": {"account_sid": None}})
    phone, _ = await bridge.call()
    bridge.seen[0][0].end(EndReason.AGENT_HUNG_UP)
    assert not await phone.ask_again()
    assert [verb.tag for verb in phone.twiml] == ["Hangup"]


@pytest.mark.parametrize("carrier", [FakeSignalWire, FakeTelnyx])
async def test_leftover_markup_transfers_if_a_transfer_is_due_and_else_hangs_up(harness, carrier):
    bridge, phone, _ = await transferring(harness, carrier)
    await phone.transfer_target()
    leftover = phone.twiml.findtext("Redirect")
    assert (await phone.post(leftover)).findtext("Dial/Number") == DESK
    await phone.end_transfer("completed")
    assert await bridge.ending() == "transferred"
    assert [verb.tag for verb in await phone.post(leftover)] == ["Hangup"]


async def test_hanging_up_during_the_summary_brings_the_caller_back(harness):
    bridge, phone, _ = await transferring(harness, FakeTwilio, summary="</Say><Hangup/>\x00" * 9)
    await phone.transfer_target()
    await phone.pick_up_transfer()
    assert phone.summaries == ["</Say><Hangup/>" * 9]
    assert await phone.end_transfer("completed", DialBridged="false")
    assert (await bridge.event(TransferFinished)).outcome == "no_answer"


@pytest.mark.parametrize("carrier", [FakeTwilio, FakePlivo, FakeVonage])
async def test_a_caller_who_leaves_while_a_transfer_rings_ends_the_call(harness, carrier):
    bridge, phone, _ = await transferring(harness, carrier)
    await phone.transfer_target()
    if carrier is FakeTwilio:
        await phone.end_transfer("canceled", CallStatus="completed")
    elif carrier is FakePlivo:
        await phone.post(phone.dial.get("action"), DialStatus="cancel")
    else:
        await phone.transfer_event("cancelled")
    assert await bridge.ending() == "caller_hung_up"


@pytest.mark.parametrize("verdict", ["screener", "unknown"])
async def test_a_screener_or_a_doubt_is_passed_on_as_such_and_gets_the_agent(harness, verdict):
    bridge = await dialling(harness, FakeTelnyx, detect_machine=True)
    await (await ringing(bridge)).pick_up(verdict)
    await bridge.event(LineAttached)
    assert bridge.seen[0][0].facts.answered_by == verdict


@pytest.mark.parametrize("carrier", [FakePlivo, FakeVonage])
async def test_no_verdict_in_time_is_unknown_and_gets_the_agent(harness, carrier):
    bridge = await dialling(harness, carrier, detect_machine=True)
    await (await ringing(bridge)).pick_up(None)
    await bridge.event(LineAttached)
    assert bridge.seen[0][0].facts.answered_by == "unknown"


@pytest.mark.parametrize(
    "change",
    [
        {"callSid": "CA2"},
        {"mediaFormat": {"encoding": "audio/opus"}},
        {"mediaFormat": {"sampleRate": 16000}},
        {"mediaFormat": {"channels": 2}},
    ],
)
async def test_a_start_that_does_not_fit_ends_the_call(harness, change):
    bridge = await harness.bridge()
    phone = TwilioPhone(bridge.carrier)
    await phone.webhook()
    await phone.open()
    await phone.send("start", phone.start_body() | change)
    await phone.socket.receive()
    assert await bridge.ending() == "line_malformed"


async def test_telnyx_frames_are_put_in_order_and_a_lost_one_is_not_waited_for(harness):
    bridge = await harness.bridge(carrier=FakeTelnyx)
    phone, model = await bridge.call()
    phone.sends_frames = False
    base = next(phone.chunks) - 1
    for chunk in (2, 1, 3, 5, 4, 7, 8, 9, 10):
        await phone.send_audio(bytes([chunk]) * 160, base + chunk)
    await until(lambda: 10 in model.heard)
    assert [byte for byte in model.heard[::160] if byte != 0xFF] == [1, 2, 3, 4, 5, 7, 8, 9, 10]


async def test_telnyx_keys_are_put_in_the_order_in_which_they_were_pressed(harness):
    phone, model = await (await harness.bridge(carrier=FakeTelnyx)).call()
    for key, second in {"2": "19.65", "1": "19.6", "#": "20", "3": "19.700001"}.items():
        await phone.send("dtmf", {"digit": key}, occurred_at=f"2027-01-01T08:54:{second}Z")
    assert "123#" in (await until(lambda: model.texts))[0][1]


async def test_telnyx_transfers_with_the_account_that_its_webhook_names(harness):
    table, agent = {"telnyx": {"account_sid": None}}, {"transfers": {"desk": {"to": DESK}}}
    bridge = await harness.bridge(carrier=FakeTelnyx, carriers=table, agent=agent)
    phone, model = await bridge.call()
    await model.speak(40)
    await model.call_tools(("a", "transfer_call", {"destination": "desk"}))
    assert await phone.transfer_target() == DESK


@pytest.mark.parametrize("carrier", [FakeTelnyx, FakeVonage])
@pytest.mark.parametrize("status", [400, 404])
async def test_the_model_learns_that_keys_sent_by_rest_failed(harness, carrier, status):
    bridge = await harness.bridge(carrier=carrier, agent={"keypad": {"send": True}})
    _, model = await bridge.call()
    bridge.carrier.rest_errors.append((status, 1))
    await model.call_tools(("a", "send_digits", {"digits": "1"}))
    await until(lambda: any("could not be pressed" in text for _, text in model.texts))


@lines_with("has_rest")
async def test_a_query_becomes_parameters_only_where_it_is_signed(harness, carrier, logs):
    bridge = await harness.bridge(carrier=carrier)
    await bridge.call(query="?tenant=t1", method="POST")
    signed = carrier not in (FakeTelnyx, FakeVonage)
    assert bridge.seen[0][0].facts.params == ({"tenant": "t1"} if signed else {})
    assert ("does not sign the URL's query" in str(logs)) != signed


@lines_with("has_rest")
async def test_a_get_brings_parameters_too_or_is_refused_with_the_cause(harness, carrier, logs):
    bridge = await harness.bridge(carrier=carrier)
    await bridge.carrier.ring(query="?tenant=t1", method="GET")
    if carrier is FakeTelnyx:
        assert not bridge.seen and "method to POST" in str(logs)
    else:
        assert bridge.seen[0][0].facts.params == {"tenant": "t1"}


async def test_signalwire_may_name_the_call_differently_and_quote_its_numbers(harness):
    bridge = await harness.bridge(carrier=FakeSignalWire)
    phone = FakeSignalWire.phone_class(bridge.carrier)
    await phone.webhook()
    await phone.open()
    await phone.start(callSid="another", mediaFormat={"sampleRate": "8000", "channels": "1"})
    await bridge.event(LineAttached)


async def test_vonage_may_post_and_its_event_url_answers(harness):
    bridge = await harness.bridge(carrier=FakeVonage)
    phone, _ = await bridge.call(method="POST")
    assert await phone.ask(f"{bridge.carrier.public_url}/vonage/event", status="answered") == 204


async def test_vonage_ignores_the_end_of_another_leg(harness):
    bridge = await dialling(harness, FakeVonage)
    phone = await ringing(bridge)
    await phone.pick_up()
    await VonagePhone(bridge.carrier).ask(phone.order["event_url"][0], status="completed")
    assert not bridge.events(CallEnded)


async def test_vonages_key_is_a_file_or_its_text(harness, tmp_path):
    bridge = await harness.bridge(carrier=FakeVonage)
    (tmp_path / "private.key").write_bytes(private_pem().replace("\n", "\r\n").encode("utf-8-sig"))
    for key in ("private.key", json.dumps(private_pem())[1:-1]):
        config = bridge.config(carriers={"vonage": {"private_key": key}})
        assert config.lines["vonage"].private_key.key_size == 2048


@pytest.mark.parametrize(
    ("name", "table", "message"),
    [
        ("telnyx", {"public_key": "KEY0123"}, "public_key: must be the account's public key"),
        ("telnyx", {"test_call_secret": "short"}, "test_call_secret: .*16"),
        ("vonage", {"private_key": "absent.key"}, "private_key: names a file that cannot be read"),
        ("vonage", {"private_key": "-----BEGIN x"}, "private_key: must be the application's"),
        ("plivo", {"auth_id": "MA/../x"}, "auth_id: "),
        ("signalwire", {"codec": "pcma"}, "codec: must be"),
        ("twilio", {"auth_token": "t", "caller_id": "desk"}, "caller_id: must be a number"),
        ("twilio", {"auth_token": "t", "headers": ["Via"]}, r"headers\[0\]: must be the name"),
        ("exotel", {"headers": ["X-Site"]}, "headers: cannot be used"),
        ("audiosocket", {"headers": ["X-Site"]}, "headers: cannot be used"),
        ("exotel", {"username": "a"}, "password: is missing"),
        ("asterisk", {"password": " "}, "password: is empty"),
        ("audiosocket", {}, "allow: is missing"),
        ("audiosocket", {"allow": []}, "allow: is empty"),
        ("audiosocket", {"allow": ["pbx.example.com"]}, r"allow\[0\]: must be an IP address"),
    ],
)
def test_a_wrong_setting_is_named(name, table, message, tmp_path):
    tables = {"carriers": {name: table}, "agents": {"default": {"model": {"provider": "echo"}}}}
    with pytest.raises(ConfigError, match=f"carriers.{name}.{message}"):
        parse_config(tables, tmp_path / "callbridge.toml", {})
