"""Transfers in which the bridge rings the destination itself, and keeps the caller meanwhile."""

import asyncio
import re
import weakref
from urllib.parse import unquote

import pytest
import soundfile

from bridge.call.events import TransferFinished
from bridge.config import ConfigError
from bridge.sip import consultation
from tests.carriers.test_memory import assert_freed, call_and_line
from tests.sip.peer import CALLER, DIALLED
from tests.sip.test_calls_out import ask_for_transfer
from tests.sip.test_encryption import secure_phone
from tests.sip.test_keys import dialled
from tests.sip.test_media import press
from tests.support import ALAW, MULAW, ROOT, encode, tone, tone_ms, until

DESK = "+12025550166"


@pytest.fixture(autouse=True)
def quick_pick_up(monkeypatch):
    monkeypatch.setattr(consultation, "PICK_UP_S", 0)


def shipped(name):
    """The first half second of one of the bridge's recordings."""
    samples = soundfile.read(ROOT / f"bridge/audio/sounds/{name}.wav", dtype="int16")[0]
    return encode(samples[:4000].tobytes(), MULAW).replace(b"\x7f", b"\xff")


def has_heard(peer, name):
    return shipped(name) in peer.heard().replace(b"\x7f", b"\xff")


async def ringing(rig, destination=(), sip=(), agent=(), summary="", tables=(), **options):
    """The caller, the model's session, the trunk, and its INVITE."""
    trunk = rig.peer()
    await rig.start(
        {"trunk": {"host": trunk.host, "port": trunk.port}} | dict(sip),
        agent={"transfers": {"desk": {"to": DESK, "ring_s": 5} | dict(destination)}} | dict(agent),
        **dict(tables),
    )
    phone, session = await rig.call(**options)
    await ask_for_transfer(session, summary)
    return phone, session, trunk, await trunk.expect("INVITE")


async def joined(rig, codecs="0 96", answer=(), **options):
    phone, _, desk, invite = await ringing(rig, **options)
    desk.reply(invite, 200, desk.sdp(codecs), answer)
    assert await rig.bridge.ending() == "transferred"
    return phone, desk


async def converse(phone, desk, pitch_hz=900):
    for speaker, listener in ((phone, desk), (desk, phone)):
        speaker.say(audio := tone(pitch_hz, 100))
        await until(lambda audio=audio, listener=listener: audio in listener.heard())


async def assert_back_with_the_agent(rig, phone, session, outcome):
    assert (await rig.bridge.event(TransferFinished)).outcome == outcome
    await until(lambda: session.responses_due)
    await session.speak(100, pitch_hz=700)
    phone.say(tone(900, 100))
    await until(lambda: tone(700, 100) in phone.heard() and tone(900, 100) in session.heard)
    assert not phone.got("REFER") and not phone.got("BYE")


async def test_the_desk_alone_hears_the_summary_and_is_then_joined(rig):
    phone, _, desk, invite = await ringing(rig, summary="Wants a refund")
    assert invite.uri.startswith(f"sip:{DESK}@") and invite["From"].startswith(f"<sip:{CALLER}@")
    assert invite["X-Transfer-Summary"] == "Wants a refund" and DIALLED in invite["Diversion"]
    reciter = await rig.bridge.provider.session(1)
    await until(lambda: reciter.responses_due)
    assert "Wants a refund" in reciter.texts[-1][1]
    await reciter.speak(400, pitch_hz=1100)
    desk.reply(invite, 200, desk.sdp())
    phone.say(tone(700, 100))
    assert await rig.bridge.ending() == "transferred"
    await converse(phone, desk)
    assert tone_ms(desk.heard(), 1100) >= 380
    assert not tone_ms(phone.heard(), 1100) and tone(700, 100) not in desk.heard()
    for before, after in zip(desk.packets, desk.packets[1:], strict=False):
        assert (after[1] - before[1], after[2] - before[2]) == (1, 160)


async def test_a_summary_that_the_model_does_not_say_becomes_an_announcement(rig, monkeypatch):
    monkeypatch.setattr(consultation, "RECITAL_WAIT_S", 0)
    _, desk = await joined(rig, summary="Wants a refund")
    assert has_heard(desk, "caller-waiting")


@pytest.mark.parametrize("leaver", [0, 1])
async def test_when_one_of_them_hangs_up_so_does_the_bridge(rig, leaver):
    pair = await joined(rig)
    await pair[leaver].ask("BYE")
    pair[1 - leaver].reply(await pair[1 - leaver].expect("BYE"), 200)
    await rig.cleared()


async def test_a_pair_ends_when_its_media_does(rig):
    desk = rig.peer()
    bridge = await rig.start(agent={"transfers": {"desk": {"to": f"sip:1@127.0.0.1:{desk.port}"}}})
    phone, session = await rig.call()
    await bridge.service.reload(bridge.config(sip={"media_timeout_s": 0.5}))
    await ask_for_transfer(session, "")
    desk.reply(await desk.expect("INVITE"), 200, desk.sdp())
    assert await bridge.ending() == "transferred"
    for peer in (phone, desk):
        peer.reply(await peer.expect("BYE"), 200)
    await rig.cleared()


async def test_keys_music_on_hold_and_another_codec_pass_between_them(rig):
    phone, desk = await joined(rig, "8 96")
    await desk.invite(desk.sdp("8 96", "sendonly"))
    desk.say(tone(900, 200, ALAW), 8)
    await until(lambda: tone_ms(phone.heard(), 900) >= 180)
    await desk.invite(desk.sdp("8 96"))
    press(phone, 4)
    await until(lambda: desk.heard(96)[::4] == b"\4" * 7)
    sent = len(desk.heard(8))
    await until(lambda: len(desk.heard(8)) > sent + 1600)
    phone.say(tone(700, 200))
    await until(lambda: tone_ms(desk.heard(8), 700, ALAW) >= 180)


@pytest.mark.parametrize(
    ("status", "outcome"), [(486, "busy"), (404, "failed"), (180, "no_answer")]
)
async def test_the_caller_stays_if_nobody_picks_up(rig, status, outcome):
    phone, session, desk, invite = await ringing(rig)
    desk.reply(invite, status)
    if status == 180:
        desk.reply(await desk.expect("CANCEL"), 200)
        desk.reply(invite, 487)
        assert len(phone.heard().replace(b"\xff", b"")) > 8000  # the holding sound
    await assert_back_with_the_agent(rig, phone, session, outcome)


async def test_only_the_right_key_takes_the_call_and_the_caller_does_not_hear_it(rig):
    phone, _, desk, invite = await ringing(rig, {"confirm_key": "7"})
    desk.reply(invite, 200, desk.sdp())
    await until(lambda: desk.packets)
    press(desk, 1)
    await until(lambda: has_heard(desk, "press-7"))
    assert rig.calls
    press(desk, 7)
    assert await rig.bridge.ending() == "transferred"
    await converse(phone, desk)
    assert not phone.heard(96)


async def test_the_key_may_come_as_a_tone(rig):
    _, _, desk, invite = await ringing(rig, {"confirm_key": "7"})
    desk.reply(invite, 200, desk.sdp("0"))
    await until(lambda: desk.packets)
    desk.say(encode(dialled("7"), MULAW))
    assert await rig.bridge.ending() == "transferred"


@pytest.mark.parametrize("hangs_up", [False, True])
async def test_voicemail_does_not_get_the_caller(rig, monkeypatch, hangs_up):
    monkeypatch.setattr(consultation, "CONFIRM_S", 60 if hangs_up else 0.2)
    phone, session, desk, invite = await ringing(rig, {"confirm_key": "1"})
    desk.reply(invite, 200, desk.sdp())
    await desk.expect("ACK")
    if hangs_up:
        await desk.ask("BYE")
    else:
        desk.reply(await desk.expect("BYE"), 200)
    await assert_back_with_the_agent(rig, phone, session, "no_answer")


@pytest.mark.parametrize(("status", "withdrawal"), [(180, "CANCEL"), (200, "BYE")])
async def test_a_caller_who_hangs_up_takes_the_desks_call_with_them(rig, status, withdrawal):
    phone, _, desk, invite = await ringing(rig, {"confirm_key": "1"})
    desk.reply(invite, status, desk.sdp())
    await phone.ask("BYE")
    desk.reply(await desk.expect(withdrawal), 200)
    if status == 180:
        desk.reply(invite, 487)
    assert await rig.bridge.ending() == "caller_hung_up"
    await rig.cleared()


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        ({"sender": "anonymous@anonymous.invalid"}, DIALLED),
        ({"destination": {"caller_id": "+12025550199"}}, "+12025550199"),
    ],
)
async def test_the_caller_id_is_a_number(rig, options, shown):
    *_, desk, invite = await ringing(rig, **options)
    desk.reply(invite, 486)
    assert invite["From"].startswith(f"<sip:{shown}@")


async def test_a_trunk_that_forbids_the_callers_number_is_shown_ours(rig):
    *_, desk, invite = await ringing(rig)
    desk.reply(invite, 403)
    desk.reply(invite := await desk.expect("INVITE"), 486)
    assert invite["From"].startswith(f"<sip:{DIALLED}@")


@pytest.mark.parametrize(("answer", "report"), [(202, 200), (202, 481), (403, 0)])
async def test_the_bridge_steps_out_if_the_peer_takes_replaces(rig, answer, report):
    phone, desk = await joined(rig, answer={"Supported": "replaces"}, headers={"Allow": "REFER"})
    request = await phone.expect("REFER")
    our_tag = re.search("tag=(.*)", desk.them)[1]
    assert unquote(request["Refer-To"]) == (
        f"<sip:phone@127.0.0.1:{desk.port}?Replaces={desk.call_id};to-tag=callee;from-tag={our_tag}>"
    )
    phone.reply(request, answer)
    if report:
        await phone.notify(report)
    if report == 200:
        for peer in (phone, desk):
            peer.reply(await peer.expect("BYE"), 200)
        await rig.cleared()
    else:
        await converse(phone, desk)
        assert not phone.got("BYE") and not desk.got("BYE")


async def test_an_encrypted_call_is_not_carried_on_in_the_clear(rig):
    desk = rig.peer()
    transfers = {"desk": {"to": f"sip:desk@127.0.0.1:{desk.port}"}}
    phone = await secure_phone(rig, agent={"transfers": transfers})
    await phone.invite()
    await ask_for_transfer(await rig.session())
    phone.reply(await phone.expect("REFER"), 603)
    assert not desk.inbox


async def test_a_key_cannot_be_demanded_by_refer(rig):
    desk = {"to": f"sip:desk@127.0.0.2:{rig.peer('127.0.0.2').port}", "confirm_key": "1"}
    await rig.start(agent={"transfers": {"desk": desk}})
    phone, session = await rig.call()
    await ask_for_transfer(session)
    await assert_back_with_the_agent(rig, phone, session, "failed")
    with pytest.raises(ConfigError, match=r"confirm_key.*sip\.trunk"):
        rig.bridge.config(agents={"default": {"transfers": {"desk": {"to": DESK}}}})


async def test_the_call_is_freed_at_the_join_and_the_legs_at_their_end(rig, no_collector):
    phone, _, desk, invite = await ringing(rig)
    references = call_and_line(rig.bridge)
    desk.reply(invite, 200, desk.sdp())
    await assert_freed(rig.bridge, references)
    parts = [weakref.ref(each) for leg in rig.sip.legs.values() for each in (leg, leg.media)]
    await desk.ask("BYE")
    phone.reply(await phone.expect("BYE"), 200)
    await until(lambda: len(parts) == 4 and not any(part() for part in parts))


async def test_a_pair_takes_a_calls_place_and_draining_waits_for_it(rig):
    phone, desk = await joined(rig, tables={"server": {"max_calls": 1}})
    assert (await rig.peer().invite()).kind == 503
    draining = asyncio.create_task(rig.board.drain(60))
    await converse(phone, desk)
    assert not draining.done()
    await phone.ask("BYE")
    desk.reply(await desk.expect("BYE"), 200)
    await draining
    assert rig.board.call_count == 0


async def test_a_pair_counts_towards_the_share_of_dials(rig):
    phone, desk = await joined(
        rig, tables={"server": {"max_calls": 2}, "outbound": {"max_load": 0.5}}
    )
    assert not rig.calls and rig.board.refusal_reason is None
    assert not rig.board.has_room_to_dial("default")
    await phone.ask("BYE")
    desk.reply(await desk.expect("BYE"), 200)
    await until(lambda: rig.board.has_room_to_dial("default"))


async def test_stopping_the_bridge_says_bye_to_both(rig, harness):
    pair = await joined(rig)
    stopping = asyncio.create_task(harness.stack.aclose())
    for peer in pair:
        peer.reply(await peer.expect("BYE"), 200)
    await stopping


async def test_a_tel_destination_is_rung_as_a_number(rig):
    *_, desk, invite = await ringing(rig, {"to": f"tel:{DESK}"})
    desk.reply(invite, 486)
    assert invite.uri.startswith(f"sip:{DESK}@")


async def test_a_tel_destination_is_referred_as_written(rig):
    await rig.start(agent={"transfers": {"desk": {"to": f"tel:{DESK}"}}})
    phone, session = await rig.call()
    await ask_for_transfer(session)
    phone.reply(request := await phone.expect("REFER"), 603)
    assert request["Refer-To"] == f"<tel:{DESK}>"
