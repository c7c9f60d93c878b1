import asyncio
import socket

import pytest
from aiohttp import web

from bridge.call.events import CallStarted
from bridge.sip import auth, network, session_timer
from tests.sip.peer import CALLER, DIALLED, Sip, auth_params, digest
from tests.support import ALAW, MULAW, http_server, tone, tone_ms, until

USERS = {"allow": [], "users": {"desk": "made-up-password"}}


def login(challenge, password="made-up-password"):
    params = auth_params(challenge["WWW-Authenticate"])
    params |= {"username": "desk", "uri": "sip:bridge", "nc": "00000001", "cnonce": "abc"}
    params["response"] = digest(params, challenge.method, "desk", password)
    return {"Authorization": "Digest " + ", ".join(f'{k}="{v}"' for k, v in params.items())}


@pytest.mark.parametrize(("kind", "law"), [(0, MULAW), (8, ALAW)])
async def test_audio_passes_untouched_both_ways(rig, kind, law):
    bridge = await rig.start()
    phone = rig.peer()
    ok = await phone.invite(phone.sdp(f"18 {kind} 96"))
    assert f" RTP/AVP {kind} 96\r\n" in ok.body
    session, (call,) = await rig.session(), rig.calls.values()
    assert (call.facts.from_number, call.facts.to_number) == (CALLER, DIALLED)
    await session.speak(300)
    await until(lambda: tone(500, 300, law) in phone.heard(kind))
    phone.say(tone(900, 200, law), kind)
    await until(lambda: tone(900, 200, law) in session.heard)
    for before, after in zip(phone.packets, phone.packets[1:], strict=False):
        assert (after[1] - before[1], after[2] - before[2], len(after[3])) == (1, 160, 160)
    assert (await phone.ask("BYE")).kind == 200
    phone.repeat()
    await until(lambda: [m.kind for m in phone.inbox if m.method == "BYE"] == [200, 200])
    assert await bridge.ending() == "caller_hung_up"
    await rig.cleared()


async def test_a_repeated_invite_starts_no_second_call(rig):
    bridge, phone = await rig.start(), rig.peer()
    phone.send("INVITE", phone.sdp())
    phone.repeat()
    ok = await phone.expect(200)
    phone.repeat()
    await until(lambda: len(phone.got(200)) > 1)
    phone.cseq -= 1  # the same request by another path
    assert (await phone.ask("INVITE", phone.sdp())).kind == 482
    assert (await phone.ask("INVITE", phone.sdp())).kind == 482
    assert {each["To"] for each in phone.got(200)} == {ok["To"]}
    assert len(bridge.events(CallStarted)) == 1


async def test_without_an_ack_the_200_and_then_the_bye_are_repeated(rig, quick_timers):
    bridge, phone = await rig.start(), rig.peer()
    phone.send("INVITE", phone.sdp())
    assert await bridge.ending() == "line_lost"
    await until(lambda: len(phone.got(200)) > 2 and len(phone.got("BYE")) > 1)
    phone.reply(phone.got("BYE")[0], 200)
    await rig.cleared()


async def test_an_invite_with_no_offer_is_answered_in_the_ack(rig):
    await rig.start()
    phone = rig.peer()
    assert " RTP/AVP 0 8 9 101" in (await phone.invite("", answer=phone.sdp("8"))).body
    await (await rig.session()).speak(200)
    await until(lambda: tone_ms(phone.heard(8), 500, ALAW) >= 180)


async def test_cancel_while_the_start_hook_runs(rig, harness):
    go = asyncio.Event()

    async def hook(request):
        await go.wait()
        return web.json_response({})

    address = await harness.stack.enter_async_context(http_server(hook))
    start = {"url": f"http://{address}/", "secret": "whsec_" + "A" * 32, "timeout_s": 10}
    bridge, phone = await rig.start(hooks={"call_start": start}), rig.peer()
    phone.send("INVITE", phone.sdp())
    await phone.expect(100)
    assert (await phone.ask("CANCEL", same_branch=True)).kind == 200
    await phone.expect(487)
    go.set()
    assert await bridge.ending() == "caller_hung_up"
    await rig.cleared()


async def test_what_cannot_be_served_gets_its_own_answer(rig):
    bridge = await rig.start(agent={"numbers": [DIALLED]})
    secure = await (phone := rig.peer()).invite(phone.sdp(proto="RTP/SAVP"))
    assert secure.kind == 488 and "SRTP" in secure["Warning"]
    assert (await phone.invite(phone.sdp("3 18"))).kind == 488
    assert (await phone.invite(headers={"Require": "gruu"}))["Unsupported"] == "gruu"
    assert (await phone.invite("hi", headers={"Content-Type": "text/plain"})).kind == 415
    brief = {"Session-Expires": "30", "Supported": "timer"}
    assert (await phone.invite(headers=brief))["Min-SE"] == "90"
    assert (await phone.ask("SUBSCRIBE")).kind == 405
    assert (await phone.ask("BYE")).kind == 481
    assert (await phone.ask("OPTIONS")).kind == 200
    assert not bridge.events(CallStarted)


async def test_the_dialled_number_picks_the_agent(rig):
    sales = {"numbers": ["+12025550177"], "model": {"provider": "echo"}}
    await rig.start(agents={"default": None, "sales": sales})
    assert (await rig.peer().invite()).kind == 404
    assert (await rig.peer().invite(to="%2B1-202-555-0177;npdi")).kind == 200


async def test_overflow_is_redirected_and_draining_is_503(rig):
    await rig.start(server={"max_calls": 1, "overflow_to": "+12025550188"})
    await rig.call()
    moved = await (phone := rig.peer()).invite()
    assert (moved.kind, moved["Contact"]) == (302, f"<sip:+12025550188@127.0.0.1:{phone.port}>")
    await rig.bridge.service.reload(rig.bridge.config(server={"max_calls": 9, "overflow_to": None}))
    rig.board.draining = True
    assert [(await phone.invite()).kind, (await phone.ask("OPTIONS")).kind] == [503, 503]


async def test_no_free_media_port_is_503(rig):
    only = rig.ports.bridge_media[0]
    await rig.start({"media_ports": [only, only + 1]})
    phone, _ = await rig.call()
    assert (await rig.peer().invite()).kind == 503
    await phone.ask("BYE")
    assert (await rig.peer().invite()).kind == 200


@pytest.mark.parametrize("allow", [[], ["127.0.0.2"]])
async def test_an_unlisted_peer_gets_no_call_and_leaves_nothing(rig, allow):
    bridge = await rig.start({"allow": allow})
    assert (await rig.peer().invite()).kind == 403
    assert not bridge.events(CallStarted) and not rig.sip.transactions.incoming


async def test_a_digest_login_works_once_and_from_one_address(rig):
    await rig.start(USERS)
    phone = rig.peer()
    registered = await phone.ask("REGISTER", "", login(await phone.ask("REGISTER")))
    assert registered["Contact"].endswith(";expires=3600")
    proof = login(await phone.invite())
    assert (await rig.peer("127.0.0.2").invite(headers=proof)).kind == 401
    assert (await phone.invite(headers=proof)).kind == 200
    assert (await rig.peer().invite(headers=proof)).kind == 401
    assert (await phone.ask("BYE")).kind == 200


async def test_wrong_passwords_shut_an_address_out(rig):
    await rig.start(USERS)
    phone = rig.peer()
    challenge = await phone.invite()
    for password in ["wrong"] * auth.MAX_WRONG_PASSWORDS + ["made-up-password"]:
        assert (await phone.invite(headers=login(challenge, password))).kind == 403


async def test_a_peer_that_reuses_anothers_names_cannot_touch_that_call(rig):
    await rig.start({"allow": ["127.0.0.0/8"]})
    phone, _ = await rig.call()
    (first,) = rig.calls.values()
    other, neighbour = rig.peer("127.0.0.2"), rig.peer()
    for peer in (other, neighbour):
        peer.call_id, peer.me, peer.cseq = phone.call_id, phone.me, 5
    assert (await other.ask("BYE", "", {"To": phone.them})).kind == 481
    assert (await other.ask("INVITE", other.sdp(), {"To": phone.them})).kind == 481
    assert (await neighbour.ask("BYE", "", {"To": f"{neighbour.them};tag=guess"})).kind == 481
    assert (await other.invite()).kind == 200
    assert len(rig.calls) == 2
    await other.ask("BYE")
    assert list(rig.calls.values()) == [first]


async def test_malformed_datagrams_are_dropped_and_counted(rig):
    bridge = await rig.start()
    phone, _ = await rig.call()
    for data in (b"\xff\x00", b"INVITE sip:a SIP/2.0\r\n\r\n", phone.request("INFO", "abc")[:-1]):
        phone.socket.sendto(data, rig.address)
    phone.media.sendto(b"\x01", phone.bridge_media)
    await until(lambda: (bridge.skipped("sip"), bridge.skipped("line")) == (3, 1))
    async with (
        bridge.request("GET", "/metrics") as page,
        bridge.request("GET", "/health") as health,
    ):
        assert 'skipped_messages_total{leg="sip",why="malformed"} 3.0' in await page.text()
        assert (await health.json())["skipped_messages"] == 4
    assert rig.calls


async def test_tcp_answers_on_its_connection_and_reconnects_for_the_bye(rig):
    await rig.start()
    phone, arrived = rig.peer(), asyncio.Queue()
    listener = await asyncio.start_server(lambda *both: arrived.put_nowait(both), "127.0.0.1")
    phone.port = listener.sockets[0].getsockname()[1]
    reader, writer = await asyncio.open_connection(*rig.address)
    writer.write(b"\r\n\r\n" + phone.request("INVITE", phone.sdp()))
    assert await reader.readuntil(b"100 Trying") == b"\r\nSIP/2.0 100 Trying"
    await reader.readuntil(b"SIP/2.0 200")
    ok = Sip(b"SIP/2.0 200" + await reader.readuntil(b"0-15\r\n"), None)
    assert ";transport=tcp" in ok["Contact"]
    writer.write(phone.request("ACK", "", {"To": ok["To"]}))
    await rig.session()
    writer.close()
    await until(lambda: not rig.sip.network.connections)
    await rig.hang_up()
    reader, writer = await arrived.get()
    bye = Sip(await reader.readuntil(b"\r\n\r\n"), None)
    names = ("Via", "From", "To", "Call-ID", "CSeq")
    writer.write(phone.text("SIP/2.0 200 OK", {name: bye[name] for name in names}, ""))
    await rig.cleared()
    writer.close()
    listener.close()


async def test_idle_connections_make_way_for_new_ones(rig, monkeypatch):
    monkeypatch.setattr(network, "MAX_UNAUTHENTICATED", 2)
    await rig.start()
    for _ in range(5):
        rig.stack.enter_context(socket.create_connection(rig.address))
    await until(lambda: rig.sip.skipped["too_many_connections"] == 3)
    assert len(rig.sip.network.connections) == 2


async def test_a_session_that_the_peer_does_not_refresh_ends(rig, monkeypatch):
    monkeypatch.setattr(session_timer, "MIN_INTERVAL_S", 1)
    bridge = await rig.start()
    phone = rig.peer()
    ok = await phone.invite(headers={"x": "1", "Supported": "timer"})
    assert (ok["Session-Expires"], ok["Require"]) == ("1;refresher=uac", "timer")
    phone.reply(await phone.expect("BYE"), 200)
    assert await bridge.ending() == "line_lost"


@pytest.mark.parametrize("method", ["UPDATE", "INVITE"])
async def test_the_bridge_refreshes_a_session_until_the_peer_forgets_it(rig, monkeypatch, method):
    monkeypatch.setattr(session_timer, "MIN_INTERVAL_S", 1)
    bridge = await rig.start()
    phone = rig.peer()
    ok = await phone.invite(headers={"Session-Expires": "2", "Allow": f"BYE, {method}"})
    refresh = await phone.expect(method)
    assert refresh.body == (ok.body if method == "INVITE" else "")
    phone.reply(refresh, 200, phone.sdp() if refresh.body else "")
    phone.reply(await phone.expect(method), 481)
    assert await bridge.ending() == "line_lost"


async def test_the_public_address_is_given_for_signalling_and_media(rig):
    await rig.start({"public_address": "127.0.0.9"})
    ok = await rig.peer().invite()
    assert f"@127.0.0.9:{rig.address[1]}>" in ok["Contact"] and "c=IN IP4 127.0.0.9" in ok.body


async def test_a_gateway_that_sends_from_another_port_is_answered_where_it_listens(rig):
    await rig.start()
    gateway, sender = rig.peer(), rig.peer()
    gateway.socket = sender.socket
    await gateway.invite()
    await rig.session()
    await rig.hang_up()
    gateway.reply(await gateway.expect("BYE"), 200)
    await rig.cleared()
    assert not sender.inbox


@pytest.mark.parametrize("via", ["127.0.0.1:{port};rport", "127.0.0.2:{port}"])
async def test_a_phone_behind_nat_is_answered_where_it_was_heard(rig, via):
    await rig.start()
    phone, named = rig.peer(), rig.peer(via.partition(":")[0])
    phone.via = via.format(port=named.port)
    assert (await phone.invite()).kind == 200 and not named.inbox


async def test_any_allowed_host_may_stand_for_a_next_hop_that_is_a_name(rig):
    bridge = await rig.start({"allow": ["127.0.0.1", "127.0.0.2"]})
    phone, _ = await rig.call(headers={"Record-Route": "<sip:edge.invalid;lr>"})
    for host, status in (("127.0.0.3", 481), ("127.0.0.2", 200)):
        node = rig.peer(host)
        node.call_id, node.me, node.them, node.cseq = phone.call_id, phone.me, phone.them, 5
        assert (await node.ask("BYE")).kind == status
    assert await bridge.ending() == "caller_hung_up"


@pytest.mark.parametrize(
    ("sender", "privacy", "allowed", "number"),
    [
        ("pbx", "none", True, "+12025550199"),
        (CALLER, "none", True, CALLER),
        ("anonymous", "id", True, "anonymous"),
        ("desk", "none", False, "desk"),
    ],
)
async def test_an_asserted_number_stands_in_for_a_name(rig, sender, privacy, allowed, number):
    await rig.start({} if allowed else USERS)
    phone = rig.peer()
    phone.me = f"<sip:{sender}@127.0.0.1>;tag=1"
    headers = {"P-Asserted-Identity": '"A, B" <tel:+12025550199>', "Privacy": privacy}
    await phone.invite(headers=headers | ({} if allowed else login(await phone.invite())))
    assert [call.facts.from_number for call in rig.calls.values()] == [number]


async def test_a_call_to_our_login_name_is_routed_by_its_to_header(rig):
    trunk = {"host": "127.0.0.1", "port": rig.peer().port, "username": "12-34", "password": "p"}
    await rig.start({"trunk": trunk})
    await rig.call(to="12-34")
    assert [call.facts.to_number for call in rig.calls.values()] == [DIALLED]


async def test_a_refresh_that_is_too_brief_is_repeated_with_the_peers_minimum(rig, monkeypatch):
    monkeypatch.setattr(session_timer, "MIN_INTERVAL_S", 1)
    await rig.start()
    phone = rig.peer()
    await phone.invite(headers={"Session-Expires": "2", "Allow": "UPDATE"})
    phone.reply(await phone.expect("UPDATE"), 422, headers={"Min-SE": "600"})
    again = await phone.expect("UPDATE")
    assert (again["Session-Expires"], again["Min-SE"]) == ("600;refresher=uac", "600")
