"""What PBXs, proxies and providers ask of the bridge beyond a plain call."""

import asyncio
import socket

import pytest

from bridge.call.events import CallEnded
from bridge.sip import leg, outgoing
from bridge.sip.message import Peer
from tests.sip.peer import CALLER, DIALLED, auth_params, digest
from tests.sip.test_calls_out import CHALLENGE, LOGIN, dial, proves_login, refer
from tests.support import tone, until

OUTBOUND = {"allow": ["+1"], "from": CALLER}


async def dial_through(rig, trunk, **sip):
    bridge = await rig.start({"trunk": trunk} | sip, outbound=OUTBOUND)
    await dial_again(bridge)


async def dial_again(bridge):
    async with bridge.request("POST", "/api/calls", json={"to": DIALLED}) as answer:
        assert answer.status == 201


def at(peer):
    return {"host": peer.host, "port": peer.port}


async def test_the_login_name_may_differ_from_the_extension(rig):
    pbx = rig.peer()
    login = {"username": "100", "auth_username": "k7Qw2", "password": "p", "register": True}
    await rig.start({"trunk": at(pbx) | login})
    pbx.reply(await pbx.expect("REGISTER"), 407, headers={"Proxy-Authenticate": CHALLENGE})
    register = await pbx.expect("REGISTER")
    params = auth_params(register["Proxy-Authorization"])
    assert register["To"].startswith("<sip:100@") and params["username"] == "k7Qw2"
    assert params["response"] == digest(params, "REGISTER", "k7Qw2", "p")


@pytest.mark.parametrize(
    ("table", "sender", "header"),
    [
        ({"register": True}, "account", "P-Asserted-Identity"),
        ({"from_user": "100"}, "100", "P-Asserted-Identity"),
        ({"register": True, "caller_id_in": "From"}, CALLER, "From"),
        ({"caller_id_in": "P-Preferred-Identity"}, "account", "P-Preferred-Identity"),
    ],
)
async def test_a_call_out_names_the_account_and_the_number(rig, table, sender, header):
    pbx = rig.peer()
    await dial_through(rig, at(pbx) | LOGIN | table | {"headers": {"X-Tenant": "north"}})
    invite = await pbx.expect("INVITE")
    assert invite["From"].startswith(f"<sip:{sender}@") and invite["X-Tenant"] == "north"
    assert invite["Contact"].startswith(f"<sip:{table.get('from_user', 'account')}@")
    assert invite[header].startswith(f"<sip:{CALLER}@")


@pytest.mark.parametrize("status", [503, None])
async def test_a_trunks_next_address_is_tried(rig, monkeypatch, status):
    monkeypatch.setattr(outgoing, "NEXT_ADDRESS_AFTER_S", 30 if status else 0.2)
    first = rig.peer("127.0.0.2", rig.ports.peer_sip)
    second = rig.peer("127.0.0.3", rig.ports.peer_sip)
    rig.names.addresses["trunk.test"] = [first.host, second.host]
    await dial_through(rig, {"host": "trunk.test", "port": first.port})
    unanswered = await first.expect("INVITE")
    if status:
        first.reply(unanswered, status)
    second.reply(await second.expect("INVITE"), 200, second.sdp())
    await rig.session()
    if not status:
        first.reply(unanswered, 200, first.sdp())
        await first.expect("BYE")
    (call,) = rig.calls.values()
    assert call.facts.carrier_call_id.startswith(second.call_id)


async def test_a_busy_callee_is_not_rung_again_through_the_next_address(rig):
    first = rig.peer("127.0.0.2", rig.ports.peer_sip)
    second = rig.peer("127.0.0.3", rig.ports.peer_sip)
    rig.names.addresses["trunk.test"] = [first.host, second.host]
    await dial_through(rig, {"host": "trunk.test", "port": first.port})
    first.reply(await first.expect("INVITE"), 486)
    assert await rig.bridge.ending() == "busy" and not second.inbox


@pytest.mark.parametrize("service", ["_sip._udp.trunk.test", "_sip._udp.elsewhere.test"])
async def test_a_trunk_with_only_srv_records_is_found_in_order(rig, service):
    first, second = rig.peer(), rig.peer()
    rig.names.addresses["node.test"] = ["127.0.0.1"]
    rig.names.records[service, "SRV"] = [
        f"20 0 {second.port} node.test.",
        "5 0 5060 gone.test.",
        f"10 0 {first.port} node.test.",
    ]
    if "elsewhere" in service:
        rig.names.records["trunk.test", "NAPTR"] = [f'10 10 "s" "SIP+D2U" "" {service}.']
    await dial_through(rig, {"host": "trunk.test", "register": True} | LOGIN)
    for method in ("REGISTER", "INVITE"):
        first.reply(await first.expect(method), 503)
        request = await second.expect(method)
        second.reply(request, 200 if method == "REGISTER" else 486)
    assert request.uri == f"sip:{DIALLED}@trunk.test"
    assert await rig.bridge.ending() == "busy"
    rig.names.is_down = True
    await dial_again(rig.bridge)
    await first.expect("INVITE")
    rig.sip._trunk.state = "left"  # or the bridge would wait to unregister


@pytest.mark.parametrize(
    ("host", "named", "is_followed"),
    [
        ("127.0.0.1", "127.0.0.1", True),
        ("127.0.0.2", "127.0.0.2", True),
        ("127.0.0.2", "phone.test", True),
        ("127.0.0.3", "127.0.0.3", False),
        ("127.0.0.3", "phone.test", False),
    ],
)
async def test_past_a_proxy_without_record_route(rig, host, named, is_followed):
    proxy, phone = await dial(rig, sip={"allow": ["127.0.0.2"]}), rig.peer(host)
    rig.names.addresses["phone.test"] = [host]
    contact = {"Contact": f"<sip:phone@{named}:{phone.port}>"}
    proxy.reply(await proxy.expect("INVITE"), 200, phone.sdp(), contact)
    reached, passed = (phone, proxy) if is_followed else (proxy, phone)
    await reached.expect("ACK")
    await rig.session()
    await rig.hang_up()
    reached.reply(await reached.expect("BYE"), 200)
    await rig.cleared()
    assert not passed.got("ACK") and not passed.got("BYE")


@pytest.mark.parametrize("header", ["Contact", "Record-Route"])
async def test_the_bye_of_a_call_in_goes_to_the_hop_that_it_named(rig, header):
    await rig.start({"allow": ["127.0.0.0/30"]})
    hop = rig.peer("127.0.0.2")
    await rig.call(headers={header: f"<sip:127.0.0.2:{hop.port};lr>"})
    await rig.hang_up()
    hop.reply(await hop.expect("BYE"), 200)
    await rig.cleared()


async def test_challenges_within_a_call_in_are_answered(rig):
    trunk = {"host": "127.0.0.2", "port": rig.peer("127.0.0.2").port} | LOGIN
    phone, _, request = await refer(rig, sip={"trunk": trunk, "transfer": "refer"})
    phone.reply(request, 407, headers={"Proxy-Authenticate": CHALLENGE})
    request = await phone.expect("REFER")
    assert proves_login(request, "Proxy-Authorization")
    phone.reply(request, 202)
    await phone.notify(200)
    phone.reply(await phone.expect("BYE"), 407, headers={"Proxy-Authenticate": CHALLENGE})
    assert proves_login(await phone.expect("BYE"), "Proxy-Authorization")


@pytest.mark.parametrize(
    ("sender", "extra", "target"),
    [
        (f"{CALLER}@north.pstn.twilio.test", {}, "sip:+12025550166@north.pstn.twilio.test"),
        ("anonymous@anonymous.invalid", {"X-Twilio-CallSid": "CA1"}, "tel:+12025550166"),
        ("alice@elsewhere.test", {}, "sip:+12025550166@127.0.0.1:{port}"),
    ],
)
async def test_a_number_is_referred_as_the_provider_wants_it(rig, sender, extra, target):
    phone, _, request = await refer(rig, sender=sender, headers=extra)
    assert request["Refer-To"] == f"<{target.format(port=phone.port)}>"


async def test_a_caller_may_require_reliable_responses(rig):
    await rig.start()
    phone = rig.peer()
    ok = await phone.invite(headers={"Require": "100rel"})
    assert ok.kind == 200 and "PRACK" in ok["Allow"]
    assert (await phone.ask("PRACK", "", {"RAck": "1 1 INVITE"})).kind == 481


async def test_reliable_ringing_is_acknowledged_once_and_may_be_updated(rig):
    trunk = await dial(rig)
    invite = await trunk.expect("INVITE")
    assert "100rel" in invite["Supported"]
    for number in (7, 7, 9, 8):
        trunk.reply(invite, 183, trunk.sdp("0"), {"Require": "100rel", "RSeq": number})
    for number in (7, 8):
        prack = await trunk.expect("PRACK")
        assert prack["RAck"] == f"{number} {invite['CSeq']}" and prack["To"].endswith("tag=callee")
        trunk.reply(prack, 200)
    assert " RTP/AVP 8\r\n" in (await trunk.ask("UPDATE", trunk.sdp("8"))).body
    trunk.reply(invite, 200)
    assert (await trunk.expect("ACK"))["CSeq"] == "1 ACK"
    await until(lambda: trunk.heard(8))
    await rig.hang_up()
    assert (await trunk.expect("BYE"))["CSeq"] == "4 BYE"


async def test_audio_flows_though_the_ack_is_lost(rig):
    await rig.start()
    phone = rig.peer()
    await phone.ask("INVITE", phone.sdp())
    session = await rig.session()
    phone.say(tone(900, 100))
    await session.speak(100)
    await until(lambda: tone(900, 100) in session.heard and tone(500, 100) in phone.heard())


@pytest.mark.parametrize(("status", "reason"), [(100, "transferred"), (180, "caller_hung_up")])
async def test_a_peer_may_take_the_caller_and_report_no_more(rig, monkeypatch, status, reason):
    monkeypatch.setattr(leg, "LAST_NOTIFY_WAIT_S", 0.1)
    phone, _, request = await refer(rig)
    phone.reply(request, 202)
    await phone.notify(status)
    await phone.ask("BYE")
    assert await rig.bridge.ending() == reason
    await rig.cleared()


@pytest.mark.parametrize(
    ("header", "value", "told"),
    [
        ("Reason", 'Q.850;cause=21;text="No credit"', 'Q.850;cause=21;text="No credit"'),
        ("X-Twilio-Error", f"32204 {CALLER} is\x1b unverified", "32204 "),
    ],
)
async def test_a_refusal_gives_the_peers_reason_without_numbers(rig, header, value, told):
    trunk = await dial(rig)
    trunk.reply(await trunk.expect("INVITE"), 403, headers={header: value})
    detail = (await rig.bridge.event(CallEnded)).detail
    assert "403" in detail and told in detail and CALLER not in detail and detail.isprintable()


async def test_requests_at_the_same_moment_share_one_new_connection(rig):
    await rig.start()
    listener = rig.stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    listener.setblocking(False)
    trunk = Peer("tcp", *listener.getsockname())
    given_up, *others = (asyncio.create_task(rig.sip.network.connect(trunk)) for _ in range(4))
    await asyncio.sleep(0)
    given_up.cancel()
    assert await asyncio.gather(*others) == [True] * 3
    rig.stack.enter_context(listener.accept()[0])
    with pytest.raises(BlockingIOError):
        rig.stack.enter_context(listener.accept()[0])
