"""The bridge as an extension of a real Asterisk. Opt-in: docs/sip.md says how to run it."""

import asyncio
import contextlib
import os
from pathlib import Path

import pytest

from bridge.call.events import CallEnded, LineAttached, TransferFinished
from tests.processes import running
from tests.sip.peer import CALLER
from tests.sip.secure_peer import Authority
from tests.sip.test_calls_out import ask_for_transfer
from tests.sip.test_media import keys_told, press
from tests.support import tone_ms, until

UNPACKED = os.environ.get("ASTERISK_ROOT")
pytestmark = pytest.mark.skipif(not UNPACKED, reason="ASTERISK_ROOT is not set")

MODULES = """
res_pjproject res_sorcery_astdb res_sorcery_config res_sorcery_memory res_timing_timerfd res_srtp
res_rtp_asterisk res_pjsip res_pjsip_session res_pjsip_pubsub res_pjsip_sdp_rtp res_pjsip_refer
res_pjsip_registrar res_pjsip_authenticator_digest res_pjsip_endpoint_identifier_user
res_pjsip_caller_id res_pjsip_diversion res_pjsip_header_funcs res_pjsip_rfc3326 res_pjsip_logger
chan_pjsip pbx_config app_dial app_stack func_callerid bridge_simple codec_ulaw codec_alaw
codec_g722 codec_resample
"""
ASTERISK_CONF = """
[directories]
astetcdir = {folder}
astmoddir = {libraries}/asterisk/modules
astdatadir = {root}/usr/share/asterisk
astvarlibdir = {folder}
astdbdir = {folder}
astkeydir = {folder}
astspooldir = {folder}
astrundir = {folder}
astlogdir = {folder}
"""
PJSIP_CONF = """
[global]
type = global
debug = yes
[udp]
type = transport
bind = 127.0.0.1:{port}
[tls]
type = transport
protocol = tls
method = tlsv1_2
bind = 127.0.0.1:{tls_port}
cert_file = {folder}/cert.pem
priv_key_file = {folder}/key.pem

[phone](!)
type = endpoint
context = office
allow = !all,ulaw
direct_media = no
[100](phone)
auth = 100
aors = 100
trust_id_inbound = yes
{bridge}
[100]
type = auth
username = k7Qw2
password = made-up-password
[100]
type = aor
max_contacts = 1
[{caller}](phone)
[desk](phone)
aors = desk
[desk]
type = aor
contact = sip:desk@127.0.0.1:{desk_port}
"""
EXTENSIONS_CONF = """
[office]
exten = 100,1,Set(REDIRECTING(from-num,i)=+12025550177)
same = n,Set(REDIRECTING(count,i)=1)
same = n,Dial(PJSIP/100,,b(office^site^1))
exten = site,1,Set(PJSIP_HEADER(add,X-Site)=north)
same = n,Return()
exten = 200,1,Dial(PJSIP/desk)
exten = 400,1,Wait(0.1)
same = n,Hangup(21)
"""
SECURE = "allow = !all,g722\nmedia_encryption = sdes\n100rel = required"


class Office:
    """Asterisk, with the bridge as extension 100, and scripted phones as a caller and as 200."""

    def __init__(self, rig, stack):
        self._stack = stack
        self.rig, self.phone, self.desk = rig, rig.peer(), rig.peer()

    def _command(self, endpoint, ports):
        """Writes the config, and returns how to start it."""
        rig, root, folder = self.rig, Path(UNPACKED), self.rig.harness.folder
        libraries = next(root.glob("usr/lib/*/asterisk")).parent
        Authority().table(folder)
        files = {
            "asterisk": ASTERISK_CONF.format(folder=folder, libraries=libraries, root=root),
            "modules": "[modules]\n" + "".join(f"load = {name}.so\n" for name in MODULES.split()),
            "logger": "[logfiles]\nconsole = notice,warning,error,verbose",
            "rtp": "[general]\nicesupport = no\nrtpstart = {}\nrtpend = {}".format(
                *rig.ports.peer_media
            ),
            "stasis": "",
            "extensions": EXTENSIONS_CONF,
            "pjsip": PJSIP_CONF.format(
                folder=folder,
                port=ports["udp"],
                tls_port=ports["tls"],
                bridge=endpoint,
                caller=CALLER,
                desk_port=self.desk.port,
            ),
        }
        for name, text in files.items():
            (folder / f"{name}.conf").write_text(text + "\n")
        loader = (
            next(libraries.glob("ld-linux*")),
            "--library-path",
            f"{libraries}:{root}/usr/lib",
        )
        return (*loader, root / "usr/sbin/asterisk", "-fvvvn", "-C", folder / "asterisk.conf")

    async def open(self, endpoint="", transport="udp", destination=(), **sip):
        rig, stack, folder = self.rig, self._stack, self.rig.harness.folder
        ports = {"udp": rig.ports.peer_sip, "tls": rig.ports.peer_control}
        command = self._command(endpoint, ports)
        log = stack.enter_context((folder / "asterisk.log").open("wb"))
        await stack.enter_async_context(
            running(*command, stdin=asyncio.subprocess.DEVNULL, stdout=log, stderr=log)
        )
        await until(lambda: "Asterisk Ready" in self.log, 60)
        trunk = {"host": "127.0.0.1", "port": ports[transport], "transport": transport}
        trunk |= {"username": "100", "auth_username": "k7Qw2", "password": "made-up-password"}
        sip |= {"ca_certificates": "ca.pem"} if transport == "tls" else {}
        self.bridge = await rig.start(
            {"trunk": trunk | {"register": True}, "headers": ["X-Site"]} | sip,
            agent={"transfers": {"desk": {"to": "200", "ring_s": 5} | dict(destination)}},
            outbound={"allow": ["200", "400"], "from": "+12025550102"},
        )
        self.phone.bridge = self.desk.bridge = ("127.0.0.1", ports["udp"])
        await until(lambda: rig.sip.checks["sip_registration"]() == "ok")

    @property
    def log(self):
        return (self.rig.harness.folder / "asterisk.log").read_text(errors="replace")

    async def call_in(self):
        assert (await self.phone.invite(to="100")).kind == 200
        return await self.rig.session()

    async def dial(self, to):
        async with self.bridge.request("POST", "/api/calls", json={"to": to}) as answer:
            assert answer.status == 201

    async def answer_at_the_desk(self):
        self.desk.reply(
            invite := await self.desk.expect("INVITE"),
            200,
            self.desk.sdp("0 96").replace("96\r", "101\r").replace(":96 ", ":101 "),
        )
        await self.desk.expect("ACK")
        return invite

    async def converse(self):
        for speaker, listener in ((self.phone, self.desk), (self.desk, self.phone)):
            await speaker.say_until(lambda peer=listener: tone_ms(peer.heard(), 900) >= 100)


@pytest.fixture
async def office(rig):
    async with contextlib.AsyncExitStack() as stack:
        office = Office(rig, stack)
        yield office
        await rig.harness.stack.aclose()  # while Asterisk can still answer the bridge
    print(office.log)


over_both = pytest.mark.parametrize(
    ("endpoint", "transport"), [("", "udp"), (SECURE, "tls")], ids=["plain", "secure"]
)


@over_both
async def test_a_call_in(office, endpoint, transport):
    await office.open(endpoint, transport)
    session, phone = await office.call_in(), office.phone
    (call,) = office.rig.calls.values()
    facts = call.facts
    assert (facts.from_number, facts.to_number) == (CALLER, "100")
    assert (facts.forwarded_from, facts.headers) == ("+12025550177", {"X-Site": "north"})
    assert office.bridge.events(LineAttached)[0].inbound.rate_hz == (16_000 if endpoint else 8000)
    await phone.say_until(lambda: tone_ms(session.heard, 900, session.input_format) >= 100)
    await session.speak(400)
    await until(lambda: tone_ms(phone.heard(), 500) >= 300)
    await phone.ask("BYE")
    assert await office.bridge.ending() == "caller_hung_up"


@pytest.mark.parametrize("mode", ["rfc4733", "inband", "info"])
async def test_keys(office, mode):
    await office.open(f"dtmf_mode = {mode}")
    session, phone = await office.call_in(), office.phone
    for event in (1, 0, 0, 1, 11):
        press(phone, event)
        for _ in range(20):
            phone.say(b"\xff" * 160)
            await asyncio.sleep(0.02)
    await until(lambda: session.texts)
    assert "".join(filter(str.isdigit, keys_told(session))) == "1001"


@over_both
async def test_calls_out(office, endpoint, transport):
    await office.open(endpoint, transport)
    await office.dial("400")
    detail = (await office.bridge.event(CallEnded)).detail
    assert "403 Forbidden" in detail
    assert endpoint or "Q.850;cause=21" in detail  # the secure endpoint is sent no Reason
    await office.dial("200")
    invite = await office.desk.expect("INVITE")
    assert "+12025550102" in invite["From"]
    office.desk.reply(invite, 180)
    await until(lambda: not endpoint or "PRACK sip:" in office.log)
    office.desk.reply(invite, 200, office.desk.sdp("0 96"))
    await (await office.rig.session()).speak(400)
    await until(lambda: tone_ms(office.desk.heard(), 500) >= 200)
    await office.rig.hang_up()
    office.desk.reply(await office.desk.expect("BYE"), 200)
    await office.rig.cleared()


@pytest.mark.parametrize(("status", "outcome"), [(486, "busy"), (180, "no_answer")])
async def test_the_agent_keeps_a_caller_whom_the_desk_does_not_take(office, status, outcome):
    await office.open()
    await ask_for_transfer(session := await office.call_in(), "")
    office.desk.reply(await office.desk.expect("INVITE"), status)
    assert (await office.bridge.event(TransferFinished)).outcome == outcome
    await until(lambda: session.responses_due)
    await session.speak(400, pitch_hz=700)
    await until(lambda: tone_ms(office.phone.heard(), 700) >= 300)


@over_both
async def test_a_transfer_from_which_the_bridge_steps_out(office, endpoint, transport):
    await office.open(endpoint, transport, {"confirm_key": "1"})
    await ask_for_transfer(await office.call_in(), "")
    assert CALLER in (await office.answer_at_the_desk())["From"]
    await until(lambda: len(office.desk.packets) > 50)
    press(office.desk, 1, kind=101)
    assert await office.bridge.ending() == "transferred"
    await office.rig.cleared()
    await office.converse()


async def test_a_transfer_in_which_the_bridge_stays(office):
    await office.open("allow_transfer = no")
    await ask_for_transfer(await office.call_in(), "")
    await office.answer_at_the_desk()
    assert await office.bridge.ending() == "transferred"
    await office.converse()
    assert len(office.rig.sip.legs) == 2
    await office.phone.ask("BYE")
    office.desk.reply(await office.desk.expect("BYE"), 200)
    await office.rig.cleared()


async def test_a_transfer_by_refer(office):
    await office.open(transfer="refer")
    await ask_for_transfer(await office.call_in(), "")
    await office.answer_at_the_desk()
    assert await office.bridge.ending() == "transferred"
    await office.converse()
