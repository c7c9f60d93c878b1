"""Requests that the bridge starts: calls, transfers and its registration."""

import pytest

from bridge.call.events import TransferFinished
from bridge.sip import leg, referral
from tests.sip.peer import CALLER, DIALLED, auth_params, digest
from tests.support import tone, until

LOGIN = {"username": "account", "password": "made-up-password"}
CHALLENGE = 'Digest realm="trunk", nonce="n1", qop="auth"'


def proves_login(request, header):
    params = auth_params(request[header])
    right = digest(params, request.method, *LOGIN.values())
    return (params["response"], params["uri"]) == (right, request.uri)


async def dial(rig, to=DIALLED, sip=(), **outbound):
    trunk = rig.peer()
    table = {"trunk": {"host": "127.0.0.1", "port": trunk.port} | LOGIN} | dict(sip)
    allow = ["+1", *[to] * to.startswith("sip:")]
    bridge = await rig.start(table, outbound={"allow": allow, "from": CALLER} | outbound)
    async with bridge.request("POST", "/api/calls", json={"to": to}) as answer:
        assert answer.status == 201
    return trunk


async def test_a_call_through_the_trunk_with_loss_a_challenge_and_a_fork(rig):
    trunk = await dial(rig)
    first = await trunk.expect("INVITE")
    assert first.uri == f"sip:{DIALLED}@127.0.0.1:{trunk.port}" and CALLER in first["From"]
    await until(lambda: len(trunk.got("INVITE")) > 1)
    trunk.reply(first, 407, headers={"Proxy-Authenticate": CHALLENGE})
    assert (await trunk.expect("ACK"))["Via"] == first["Via"]
    invite = await trunk.expect("INVITE")
    assert proves_login(invite, "Proxy-Authorization")
    routes = {"Record-Route": "<sip:127.0.0.3;lr>, <sip:127.0.0.1;lr>"}
    for tag in ("callee", "callee", "fork"):
        trunk.reply(invite, 200, trunk.sdp("0"), routes, tag)
    bye = await trunk.expect("BYE")
    assert bye["To"].endswith("tag=fork") and len(trunk.got("ACK")) >= 4
    trunk.reply(bye, 200)
    session = await rig.session()
    trunk.say(tone(900, 100))
    await until(lambda: tone(900, 100) in session.heard and trunk.packets)
    await rig.hang_up()
    bye = await trunk.expect("BYE")
    assert bye["To"].endswith("tag=callee")
    assert bye.all("Route") == ["<sip:127.0.0.1;lr>", "<sip:127.0.0.3;lr>"]
    trunk.reply(bye, 200)
    await rig.cleared()


@pytest.mark.parametrize(
    ("status", "reason"), [(486, "busy"), (480, "no_answer"), (302, "dial_failed")]
)
async def test_a_call_that_is_not_picked_up_says_why(rig, status, reason):
    trunk = await dial(rig)
    trunk.reply(await trunk.expect("INVITE"), status)
    assert await rig.bridge.ending() == reason
    await rig.cleared()


async def test_a_dead_trunk_fails_the_call(rig, quick_timers):
    await dial(rig)
    assert await rig.bridge.ending() == "dial_failed"
    await rig.cleared()


async def test_an_answer_that_crosses_the_cancel_is_hung_up_on(rig):
    trunk = await dial(rig)
    invite = await trunk.expect("INVITE")
    await rig.hang_up()
    await rig.bridge.ending()
    assert not trunk.got("CANCEL")
    trunk.reply(invite, 180)
    trunk.reply(await trunk.expect("CANCEL"), 200)
    trunk.reply(invite, 200, trunk.sdp())
    await trunk.expect("ACK")
    trunk.reply(await trunk.expect("BYE"), 200)
    await rig.cleared()


async def test_an_address_that_is_not_allowed_is_never_called(rig):
    other = rig.peer("127.0.0.2")
    await dial(rig, f"sip:desk@127.0.0.2:{other.port}")
    assert await rig.bridge.ending() == "dial_failed"
    assert not other.inbox


async def test_an_allowed_address_is_called_without_the_trunks_login(rig):
    other = rig.peer("127.0.0.2")
    await dial(rig, f"sip:desk@127.0.0.2:{other.port}", {"allow": ["127.0.0.2"]})
    other.reply(await other.expect("INVITE"), 401, headers={"WWW-Authenticate": CHALLENGE})
    assert await rig.bridge.ending() == "dial_failed"
    assert not any(message["Authorization"] for message in other.inbox)


async def test_registration_logs_in_renews_and_leaves(rig, harness):
    trunk = rig.peer()
    table = {"host": "127.0.0.1", "port": trunk.port, "register": True} | LOGIN
    bridge = await rig.start({"trunk": table})

    async def health():
        async with bridge.request("GET", "/health") as answer:
            return (await answer.json())["status"]

    assert await health() == "degraded"
    trunk.reply(await trunk.expect("REGISTER"), 423, headers={"Min-Expires": "600"})
    trunk.reply(await trunk.expect("REGISTER"), 401, headers={"WWW-Authenticate": CHALLENGE})
    register = await trunk.expect("REGISTER")
    assert proves_login(register, "Authorization") and register["Expires"] == "600"
    trunk.reply(register, 200, headers={"Contact": f"{register['Contact']};expires=1"})
    renewal = await trunk.expect("REGISTER")
    assert renewal["Call-ID"] == register["Call-ID"] and await health() == "ok"
    trunk.reply(renewal, 200)
    stopping = trunk.loop.create_task(harness.stack.aclose())
    trunk.reply(await trunk.take(lambda message: message["Expires"] == "0"), 200)
    await stopping


async def ask_for_transfer(session, summary="Wants a refund"):
    await session.call_tools(("c1", "transfer_call", {"destination": "desk", "summary": summary}))
    await until(lambda: session.tool_results and session.responses_due)
    await session.speak(200)


async def refer(rig, summary="Wants a refund", sip=(), **options):
    await rig.start(sip, agent={"transfers": {"desk": {"to": "+12025550166", "ring_s": 5}}})
    phone, session = await rig.call(**options)
    await ask_for_transfer(session, summary)
    request = await phone.expect("REFER")
    await until(lambda: tone(500, 200) in phone.heard())
    return phone, session, request


async def test_a_transfer_ends_the_call_only_once_it_is_picked_up(rig):
    phone, _, request = await refer(rig, "Zoë\r\nRefer-To: <sip:x@y>\0!")
    assert request.all("Refer-To") == [f"<sip:+12025550166@127.0.0.1:{phone.port}>"]
    assert request["X-Transfer-Summary"] == "Zoë Refer-To: <sip:x@y> !"
    phone.reply(request, 202)
    await phone.notify(180)
    assert rig.calls
    await phone.notify(200)
    phone.reply(await phone.expect("BYE"), 200)
    assert await rig.bridge.ending() == "transferred"
    await rig.cleared()


@pytest.mark.parametrize(
    ("answer", "report", "outcome"),
    [(202, 486, "busy"), (202, 500, "failed"), (603, 0, "failed"), (202, 180, "no_answer")],
)
async def test_after_a_failed_transfer_the_caller_is_with_the_agent(
    rig, monkeypatch, answer, report, outcome
):
    monkeypatch.setattr(referral, "SLACK_S", -3.5 if report == 180 else 5)
    phone, session, request = await refer(rig)
    told = len(session.texts)
    phone.reply(request, answer)
    if report:
        await phone.notify(report)
    assert (await rig.bridge.event(TransferFinished)).outcome == outcome
    await until(lambda: len(session.texts) > told)
    await session.speak(100, pitch_hz=700)
    await until(lambda: tone(700, 100) in phone.heard())


async def test_a_refer_that_shows_no_life_is_given_up_but_may_still_connect(rig, monkeypatch):
    monkeypatch.setattr(referral, "BEGIN_WITHIN_S", 0.5)
    monkeypatch.setattr(referral, "SLACK_S", 60)
    phone, _, request = await refer(rig)
    phone.reply(request, 202)
    assert (await rig.bridge.event(TransferFinished)).outcome == "failed"
    await phone.notify(200)
    assert await rig.bridge.ending() == "transferred"


@pytest.mark.parametrize(("report", "reason"), [(200, "transferred"), (0, "caller_hung_up")])
async def test_a_bye_during_a_transfer_is_not_taken_for_its_outcome(
    rig, monkeypatch, report, reason
):
    monkeypatch.setattr(leg, "LAST_NOTIFY_WAIT_S", 10 if report else 0.1)
    phone, _, request = await refer(rig)
    phone.reply(request, 202)
    await phone.ask("BYE")
    if report:
        await phone.notify(report)
    assert await rig.bridge.ending() == reason
    await rig.cleared()


async def test_a_call_that_rings_too_long_is_cancelled(rig):
    trunk = await dial(rig, ring_s=5)
    invite = await trunk.expect("INVITE")
    trunk.reply(invite, 180)
    trunk.reply(await trunk.expect("CANCEL"), 200)
    trunk.reply(invite, 487)
    await trunk.expect("ACK")
    assert await rig.bridge.ending() == "no_answer"
    await rig.cleared()


async def test_the_model_does_not_hear_the_ringing_tone(rig):
    trunk = await dial(rig)
    invite = await trunk.expect("INVITE")
    trunk.reply(invite, 183, trunk.sdp())
    trunk.say(tone(425, 200))
    trunk.reply(invite, 200, trunk.sdp())
    session = await rig.session()
    trunk.say(tone(900, 100))
    await until(lambda: tone(900, 100) in session.heard)
    assert set(session.heard.replace(tone(900, 100), b"")) <= {0xFF}


async def test_stopping_the_bridge_says_bye(rig, harness):
    await rig.start()
    phone, _ = await rig.call()
    stopping = phone.loop.create_task(harness.stack.aclose())
    phone.reply(await phone.expect("BYE"), 200)
    await stopping
    assert await rig.bridge.ending() == "shutdown"


async def test_an_answer_that_came_while_ringing_need_not_be_repeated(rig):
    trunk = await dial(rig)
    invite = await trunk.expect("INVITE")
    trunk.reply(invite, 183, trunk.sdp())
    trunk.reply(invite, 180)
    trunk.reply(invite, 200)
    await (await rig.session()).speak(100)
    await until(lambda: tone(500, 100) in trunk.heard())


async def test_an_update_while_ringing_neither_fails_the_call_nor_answers_it(rig):
    trunk = await dial(rig)
    invite = await trunk.expect("INVITE")
    trunk.reply(invite, 180)
    assert (await trunk.ask("UPDATE")).kind == 200
    assert (await trunk.ask("UPDATE", trunk.sdp())).kind == 491
    assert [call.is_answered for call in rig.calls.values()] == [False]
    trunk.reply(invite, 200, trunk.sdp())
    await rig.session()
