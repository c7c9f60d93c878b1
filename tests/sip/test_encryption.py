"""SIP over TLS, and SRTP."""

import asyncio
import re
import socket
import ssl

import pytest

from bridge.call.events import CallEnded
from bridge.config import ConfigError
from bridge.sip import network
from tests.sip.secure_peer import SUITES, Authority, SecurePeer
from tests.sip.test_calls_out import LOGIN
from tests.sip.test_parsing import config
from tests.sip.test_trunks import dial_through
from tests.support import tone, until

AUTHORITY = Authority()


async def secure_phone(rig, sip=(), **tables):
    if rig.sip is None:
        await rig.start(AUTHORITY.table(rig.harness.folder) | dict(sip), **tables)
    phone = rig.peer(kind=SecurePeer)
    await phone.connect(rig.sip.network.tls_port, AUTHORITY.client())
    return phone


async def talk(phone, session, pitch_hz=900):
    await session.speak(100, pitch_hz=pitch_hz)
    phone.say(audio := tone(pitch_hz, 100))
    await until(lambda: audio in session.heard and audio in phone.heard())


def key_in(message):
    return re.search(r"inline:(\S+)", message.body)[1]


@pytest.mark.parametrize("suite", SUITES)
async def test_a_call_in_is_encrypted_both_ways(rig, logs, suite):
    phone = await secure_phone(rig)
    phone.new_key(suite)
    unknown = "a=crypto:9 F8_128_HMAC_SHA1_80 inline:" + "A" * 40 + "\r\n"
    ok = await phone.invite(phone.sdp().replace("a=crypto:1", unknown + "a=crypto:4"))
    assert " RTP/SAVP " in ok.body and f"a=crypto:4 {suite} " in ok.body
    assert ok["Contact"].endswith(f":{rig.sip.network.tls_port};transport=tls>")
    await talk(phone, await rig.session())
    assert tone(900, 20) not in b"".join(phone.wire)
    await rig.hang_up()
    phone.reply(bye := await phone.expect("BYE"), 200)
    await rig.cleared()
    assert bye["Via"].startswith("SIP/2.0/TLS")
    assert key_in(ok) not in str(logs) and phone.crypto[-30:-10] not in str(logs)


async def test_forged_repeated_and_plain_packets_are_dropped(rig):
    phone = await secure_phone(rig)
    await phone.invite()
    await talk(phone, session := await rig.session())
    for packet in (phone.sent, phone.sent[:3] + b"\x63" + phone.sent[4:], b"\x80", bytes(1900)):
        phone.media.sendto(packet, phone.bridge_media)
    phone.protect = lambda packet: packet
    phone.say(tone(700, 20))
    (call,) = rig.calls.values()
    await until(lambda: call.skipped["line", "unauthentic"] == 5)
    assert tone(700, 20) not in session.heard


async def test_a_reinvite_may_keep_or_change_the_key_but_not_drop_it(rig):
    phone = await secure_phone(rig)
    first = await phone.invite()
    phone.sequence = 2**16 - 3
    await talk(phone, session := await rig.session())
    assert key_in(await phone.invite()) == key_in(first)
    await talk(phone, session, 700)
    phone.new_key()
    assert key_in(await phone.invite()) == key_in(first)
    await talk(phone, session, 800)
    assert (await phone.invite(phone.plain_sdp())).kind == 488
    for phone.ssrc in range(100, 200):
        phone.rtp(13, b"\x40")
    await talk(phone, session, 600)


@pytest.mark.parametrize("ending", ["|1:4", " UNENCRYPTED_SRTP", "AAAA", "A"])
async def test_a_key_that_cannot_be_used_is_refused(rig, ending):
    phone = await secure_phone(rig)
    assert (await phone.invite(phone.sdp().replace("|2^31", ending))).kind == 488


@pytest.mark.parametrize(("allowed", "status"), [(False, 488), (True, 200)])
async def test_plain_media_over_tls_needs_leave(rig, allowed, status):
    phone = await secure_phone(rig, {"allow_plain_media": allowed})
    assert (await phone.invite(phone.plain_sdp())).kind == status
    optional = await secure_phone(rig)
    assert "a=crypto" in (await optional.invite(optional.sdp(proto="RTP/AVP"))).body


async def test_a_plain_answer_in_the_ack_ends_the_call(rig):
    phone = await secure_phone(rig)
    assert "a=crypto" in (await phone.invite("", answer=phone.plain_sdp())).body
    assert await rig.bridge.ending() == "line_malformed" and not phone.wire


async def test_a_call_over_tls_takes_no_request_in_the_clear(rig):
    phone, plain = await secure_phone(rig), rig.peer()
    await phone.invite()
    plain.call_id, plain.me, plain.them, plain.cseq = phone.call_id, phone.me, phone.them, 5
    assert (await plain.ask("INVITE", "")).kind == 481


async def test_tls_only_refuses_the_rest(rig):
    phone = await secure_phone(rig, {"tls_only": True})
    assert [(await each.invite()).kind for each in (rig.peer(), phone)] == [403, 200]


async def test_a_reload_renews_the_certificate_and_keeps_calls(rig, tmp_path):
    phone = await secure_phone(rig)
    await phone.invite()
    (other := Authority()).table(tmp_path)
    await rig.bridge.service.reload(rig.bridge.config())
    await rig.peer(kind=SecurePeer).connect(rig.sip.network.tls_port, other.client())
    with pytest.raises(ssl.SSLCertVerificationError):
        await secure_phone(rig)
    await talk(phone, await rig.session())
    assert (await phone.ask("BYE")).kind == 200


async def test_handshakes_that_never_finish_make_way(rig, monkeypatch):
    monkeypatch.setattr(network, "MAX_UNAUTHENTICATED", 2)
    await rig.start(AUTHORITY.table(rig.harness.folder))
    address = ("127.0.0.1", rig.sip.network.tls_port)
    first, *_ = (rig.stack.enter_context(socket.create_connection(address)) for _ in range(5))
    first.setblocking(False)
    assert await asyncio.get_running_loop().sock_recv(first, 1) == b""
    assert (await (await secure_phone(rig)).invite()).kind == 200


async def dial_over_tls(rig, name="trunk.test", authority=AUTHORITY, **sip):
    trunk = rig.peer(kind=SecurePeer)
    await trunk.serve(authority.server(name))
    rig.names.addresses["node.test"] = ["127.0.0.1"]
    rig.names.records["_sips._tcp.trunk.test", "SRV"] = [f"0 0 {trunk.port} node.test."]
    AUTHORITY.table(rig.harness.folder)
    table = {"host": "trunk.test", "transport": "tls"} | LOGIN
    await dial_through(rig, table, ca_certificates="ca.pem", **sip)
    return trunk


async def test_a_call_out_is_encrypted_though_the_sequence_wraps_while_it_rings(rig):
    trunk = await dial_over_tls(rig)
    invite = await trunk.expect("INVITE")
    assert " RTP/SAVP " in invite.body
    assert invite["Contact"].endswith(
        f":{trunk.transport.get_extra_info('peername')[1]};transport=tls>"
    )
    trunk.reply(invite, 183, trunk.sdp())
    trunk.sequence = 2**16 - 3
    trunk.say(tone(425, 200))
    trunk.reply(invite, 200, trunk.sdp())
    await trunk.expect("ACK")
    await talk(trunk, await rig.session())


@pytest.mark.parametrize("wrong", [{"name": "node.test"}, {"authority": Authority()}])
async def test_a_trunk_with_the_wrong_certificate_is_told_nothing(rig, wrong):
    trunk = await dial_over_tls(rig, **wrong)
    ended = await rig.bridge.event(CallEnded)
    assert ended.reason == "dial_failed" and "certificate" in ended.detail and not trunk.inbox


@pytest.mark.parametrize("status", [200, 488])
@pytest.mark.parametrize("allowed", [False, True])
async def test_a_trunk_without_srtp_needs_leave(rig, status, allowed):
    trunk = await dial_over_tls(rig, allow_plain_media=allowed)
    invite, trunk._inbound = await trunk.expect("INVITE"), None
    trunk.reply(invite, status, trunk.plain_sdp() if status == 200 else "")
    if not allowed:
        assert await rig.bridge.ending() == "dial_failed" and not trunk.wire
        return
    if status == 488:
        invite = await trunk.expect("INVITE")
        assert "crypto" not in invite.body
        trunk.reply(invite, 200, trunk.plain_sdp())
    await until(lambda: b"\xff" * 160 in b"".join(trunk.wire))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"private_key": None}, "sip.private_key: is missing"),
        ({"certificate": "none.pem"}, "sip.certificate: cannot read"),
        ({"certificate": "key.pem"}, "sip.certificate: .* holds no certificate"),
        ({"certificate": "ca.pem"}, "sip.private_key: cannot be used with that certificate"),
        ({"tls_port": None}, "sip.tls_port: is missing"),
        ({"tls_only": True, "trunk": {"host": "127.0.0.1"}}, "sip.trunk.transport: must be"),
        ({"trunk": {"host": "127.0.0.1", "headers": {"Via": "x"}}}, "does not write itself"),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, changes, message):
    table = {k: v for k, v in (AUTHORITY.table(tmp_path) | changes).items() if v is not None}
    with pytest.raises(ConfigError, match=message):
        config(tmp_path, **table)
