"""The bridge against sipp and baresip, on loopback."""

import asyncio
import errno
import gc
import socket
from pathlib import Path

import numpy as np
import pytest
import soundfile

from bridge.call.events import BargedIn, CallClosed, CallStarted, TransferFinished
from bridge.sip import transactions
from tests.processes import running
from tests.sip.peer import CALLER, DIALLED
from tests.sip.secure_peer import Authority
from tests.sip.test_calls_out import ask_for_transfer
from tests.support import ALAW, cannot_run, decode, program, tone, tone_ms, until, write_wav

SENTENCE = "sense_and_sensibility_01_austen_64kb-0880.wav"
HUMAN_SPEECH = Path("/usr/share/pocketsphinx/test/data/librivox") / SENTENCE
WIDEBAND = ("pcm", 16_000)
CAPTURES = Path("/usr/share/sip-tester")
BARESIP_CONFIG = """
sip_listen 127.0.0.1:{port}
net_interface 127.0.0.1
rtp_ports {media[0]}-{media[1]}
dns_server 127.0.0.1:{port}
audio_source aufile,{folder}/said.wav
audio_player aubridge,nowhere
audio_alert aubridge,nowhere
snd_path {folder}
module_path /usr/lib/baresip/modules
{codec}
module srtp.so
module aufile.so
module aubridge.so
module sndfile.so
module_tmp account.so
module_app menu.so
"""


def is_bound(port):
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect(("127.0.0.1", port))
        try:
            probe.send(b"\r\n\r\n")
            probe.send(b"\r\n\r\n")
        except OSError as error:
            return error.errno != errno.ECONNREFUSED
    return True


def started(folder, name, *arguments):
    """Its output goes to the test's own, which pytest shows on a failure."""
    return running(program(name), *arguments, cwd=folder, stdin=asyncio.subprocess.DEVNULL)


def sipp(rig, folder, scenario, *arguments):
    loopback = ("-i", "127.0.0.1", "-mi", "127.0.0.1", "-ci", "127.0.0.1", "-bind_local")
    ports = (
        "-p",
        rig.ports.peer_sip,
        "-cp",
        rig.ports.peer_control,
        "-mp",
        rig.ports.peer_media[0],
    )
    limits = ("-nostdin", "-timeout", 90, "-timeout_error")
    return started(folder, "sipp", "-sn", scenario, *loopback, *ports, *limits, *arguments)


async def sipp_calls(rig, folder, scenario, *arguments):
    target = ("-s", DIALLED, f"127.0.0.1:{rig.address[1]}")
    async with sipp(rig, folder, scenario, *arguments, *target) as process:
        return await process.wait()


def baresip(rig, folder, account, pcm, command, rate_hz=8000, certificate=None):
    codec = "module g722.so" if rate_hz == 16_000 else "module g711.so"
    ports = {"port": rig.ports.peer_sip, "media": rig.ports.peer_media}
    identity = f"sip_certificate {certificate}\n" if certificate else ""
    (folder / "config").write_text(
        BARESIP_CONFIG.format(folder=folder, codec=codec, **ports) + identity
    )
    (folder / "accounts").write_text(account + "\n")
    write_wav(folder / "said.wav", pcm, rate_hz)
    return started(folder, "baresip", "-4", "-f", folder, *(("-e", command) if command else ()))


def played(folder):
    """What baresip has decoded so far, as PCM16."""
    return b"".join(path.read_bytes()[44:] for path in folder.glob("dump-*-dec.wav"))


def quiet(seconds):
    return bytes(16_000 * seconds)


def open_udp_sockets():
    sockets = (each for each in gc.get_objects() if type(each) is socket.socket)
    return {each for each in sockets if each.type == socket.SOCK_DGRAM and each.fileno() >= 0}


@pytest.mark.parametrize("transport", ["u1", "t1"])
async def test_sipps_stock_caller(rig, tmp_path, transport):
    bridge = await rig.start()
    assert await sipp_calls(rig, tmp_path, "uac", "-t", transport, "-m", 3, "-d", 100) == 0
    assert [await bridge.ending(number) for number in range(3)] == ["caller_hung_up"] * 3


async def test_sipps_stock_caller_with_speech_and_a_key(rig, tmp_path):
    program("sipp")
    try:
        socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_UDP).close()
    except PermissionError:
        cannot_run("sipp needs root to play a capture")
    (tmp_path / "pcap").symlink_to(CAPTURES)
    bridge = await rig.start(agent={"keypad": {"gather_s": 0.1}})
    assert await sipp_calls(rig, tmp_path, "uac_pcap", "-m", 1) == 0
    session, capture = await bridge.provider.session(), (CAPTURES / "g711a.pcap").read_bytes()
    # After the file's header, each record is 70 bytes of headers and 30 ms of audio.
    payloads = [capture[at + 70 : at + 310] for at in range(24, len(capture), 310)]
    assert session.input_format == ALAW and len(payloads) > 200
    at = 0
    for payload in payloads:
        at = session.heard.index(payload, at) + len(payload)
    assert ["1" in text for _, text in session.texts] == [True]


async def test_200_calls_with_a_tenth_of_signalling_lost_leave_nothing(rig, tmp_path, monkeypatch):
    monkeypatch.setattr(transactions, "T1_S", 0.2)  # for any BYE that sipp leaves unanswered
    bridge = await rig.start({"media_timeout_s": 3})
    before = open_udp_sockets()
    await sipp_calls(rig, tmp_path, "uac", "-m", 200, "-r", 50, "-l", 200, "-d", 200, "-lost", 10)
    await until(lambda: len(bridge.events(CallClosed)) == len(bridge.events(CallStarted)), 40)
    call_ids = [call.facts.carrier_call_id for call, e in bridge.seen if isinstance(e, CallStarted)]
    assert len({each.partition(";")[0] for each in call_ids}) == len(call_ids) == 200
    assert open_udp_sockets() <= before
    await until(lambda: not rig.sip.legs and not rig.sip.transactions.outgoing, 70)


async def test_a_call_out_to_sipps_stock_callee(rig, tmp_path):
    trunk = {"host": "127.0.0.1", "port": rig.ports.peer_sip}
    bridge = await rig.start({"trunk": trunk}, outbound={"allow": ["+1"], "from": CALLER})
    async with sipp(rig, tmp_path, "uas", "-m", 1, "-rtp_echo"):
        await until(lambda: is_bound(trunk["port"]))
        async with bridge.request("POST", "/api/calls", json={"to": DIALLED}) as answer:
            assert answer.status == 201
        session = await rig.session()
        await session.speak(400)
        await until(lambda: tone_ms(session.heard, 500) >= 100)
        await rig.hang_up()
        await rig.cleared()


async def test_a_person_on_baresip_logs_in_is_heard_and_interrupts(rig, tmp_path):
    program("baresip")
    speech = soundfile.read(HUMAN_SPEECH, dtype="int16")[0][::2]
    bridge = await rig.start({"allow": [], "users": {"desk": "made-up-password"}})
    host = f"127.0.0.1:{rig.address[1]}"
    account = f"<sip:desk@{host}>;auth_pass=made-up-password;regint=0"
    pcm = quiet(2) + speech.tobytes() + quiet(1)  # baresip hangs up at the end of it
    async with baresip(rig, tmp_path, account, pcm, f"/dial sip:{DIALLED}@{host}"):
        session = await rig.session()
        reply_id = await session.speak(20_000)
        await until(lambda: rig.calls and next(iter(rig.calls.values())).state.heard)
        await session.hear_speech()
        await bridge.event(BargedIn)
        assert await bridge.ending() == "caller_hung_up"
    ((truncated_id, heard_ms),) = session.truncations
    dumped = soundfile.read(next(tmp_path.glob("dump-*-dec.wav")), dtype="int16")[0]
    assert truncated_id == reply_id and 0 < heard_ms < 5000
    assert abs(tone_ms(dumped.tobytes(), 500, ("pcm", 8000)) - heard_ms) < 500
    heard = np.frombuffer(decode(session.heard, session.input_format), "<i2") * 1.0
    loudness = np.sqrt(np.convolve(heard**2, np.ones(800), "valid") + 1)
    pieces = speech[: len(speech) // 800 * 800].reshape(-1, 800) * 1.0
    matches = [(np.correlate(heard, p) / loudness).max() / np.linalg.norm(p) for p in pieces]
    assert np.mean(np.array(matches) > 0.98) > 0.8  # of the sentence, in pieces of 100 ms


@pytest.mark.parametrize(("status", "outcome"), [(200, "connected"), (486, "busy")])
async def test_baresip_is_transferred_and_reports_the_outcome(rig, tmp_path, status, outcome):
    desk = rig.peer()
    bridge = await rig.start(
        {"transfer": "refer"},
        agent={"transfers": {"desk": {"to": f"sip:desk@127.0.0.1:{desk.port}"}}},
    )
    host = f"127.0.0.1:{rig.address[1]}"
    account = f"<sip:me@{host}>;regint=0"
    async with baresip(rig, tmp_path, account, quiet(30), f"/dial sip:1@{host}"):
        session = await rig.session()
        await session.call_tools(("c1", "transfer_call", {"destination": "desk"}))
        await until(lambda: session.tool_results and session.responses_due)
        await session.speak(100)
        desk.reply(await desk.expect("INVITE"), status, desk.sdp("0") if status == 200 else "")
        assert (await bridge.event(TransferFinished)).outcome == outcome
        assert bool(rig.calls) == (outcome == "busy")


async def test_baresip_calls_over_tls_with_srtp_in_wideband(rig, tmp_path):
    bridge = await rig.start(Authority().table(tmp_path) | {"tls_only": True})
    host = f"127.0.0.1:{rig.sip.network.tls_port};transport=tls"
    account = f"<sip:me@{host}>;regint=0;mediaenc=srtp-mand;audio_codecs=G722/16000/1"
    said = tone(6000, 30_000, WIDEBAND)  # above all that G.711 can carry
    async with baresip(rig, tmp_path, account, said, f"/dial sip:1@{host}", 16_000):
        session = await rig.session()
        await until(lambda: tone_ms(session.heard, 6000, session.input_format) >= 300)
        await session.speak(2000, pitch_hz=5000)
        await until(lambda: tone_ms(played(tmp_path), 5000, WIDEBAND) >= 300)
        await rig.hang_up()
        await rig.cleared()
    assert bridge.seen[0][0].line_quality.packets >= 15


async def test_a_caller_is_joined_to_baresip_over_tls_after_the_summary(rig, tmp_path):
    authority, port = Authority(), rig.ports.peer_sip
    issued = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
    issued.write_to_path(certificate := tmp_path / "desk.pem")
    desk = {"to": f"sip:desk@127.0.0.1:{port + 1};transport=tls"}
    table = authority.table(tmp_path) | {"codecs": ["PCMU", "G722"]}
    bridge = await rig.start(table, agent={"transfers": {"desk": desk}})
    account = "<sip:desk@127.0.0.1;transport=tls>;regint=0;mediaenc=srtp-mand;answermode=auto"
    account += ";audio_codecs=G722/16000/1"
    said = tone(700, 60_000, WIDEBAND)
    async with baresip(rig, tmp_path, account, said, None, 16_000, certificate):
        await until(lambda: is_bound(port))
        phone, session = await rig.call()
        await ask_for_transfer(session)
        reciter = await bridge.provider.session(1)
        await until(lambda: reciter.responses_due)
        await reciter.speak(500, pitch_hz=1100)
        assert await bridge.ending() == "transferred"
        await phone.say_until(lambda: tone_ms(played(tmp_path), 900, WIDEBAND) >= 200)
        assert tone_ms(played(tmp_path), 1100, WIDEBAND) >= 200
        assert tone_ms(phone.heard(), 700) >= 200 and not tone_ms(phone.heard(), 1100)
        await phone.ask("BYE")
        await rig.cleared()
