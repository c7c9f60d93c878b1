"""Whatever comes from the network is understood or refused, and nothing else happens."""

import asyncio
import contextlib
import re
import struct
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from bridge.audio.formats import MULAW
from bridge.config import ConfigError, parse_config
from bridge.sip.codecs import PCMA, PCMU
from bridge.sip.message import (
    Malformed,
    Peer,
    Rejected,
    build_response,
    parse,
    split_address,
    user_of,
)
from bridge.sip.network import take_message
from bridge.sip.reorder import Reorderer
from bridge.sip.sdp import Negotiation
from tests.support import ROOT, tone, until

PEER = Peer("udp", "127.0.0.1", 5060)
OFFER = (
    "v=0\r\no=- 1 1 IN IP4 192.168.1.9\r\ns=-\r\nc=IN IP4 192.168.1.9\r\nt=0 0\r\n"
    "m=video 4002 RTP/AVP 97\r\nm=audio 4000 RTP/AVP 8 0 98 96\r\n"
    "a=rtpmap:98 telephone-event/48000\r\na=rtpmap:96 telephone-event/8000\r\n"
)
INVITE = (
    'INVITE sip:1@b SIP/2.0\r\nv: SIP/2.0/UDP a:1;branch=z9;rport\r\nf: "A" <sip:a@a>;tag=1\r\n'
    f"t: <sip:1@b>\r\ni: x\r\nCSeq: 1 INVITE\r\nc: application/sdp\r\nl: {len(OFFER)}\r\n\r\n"
    f"{OFFER}"
).encode()
PIECES = st.binary(max_size=6) | st.sampled_from(
    [*(bytes([c]) for c in b'\r\n\0 ,;:<>"\\@[]=/%-0'), b"\r\n", b"9" * 5000, "²".encode(), b""]
)
EDITS = st.lists(st.tuples(st.integers(0, 999), st.booleans(), PIECES), min_size=1, max_size=4)
many = settings(max_examples=400, suppress_health_check=list(HealthCheck))


def negotiation_with(host, address="127.0.0.1"):
    return Negotiation(address, 10_000, PEER._replace(host=host), [PCMU, PCMA])


def damaged(data, edits):
    """Each edit replaces a token, or adds to it."""
    tokens = re.split(rb"(\W)", data)
    for at, replace, piece in edits:
        tokens[at % len(tokens)] = piece if replace else tokens[at % len(tokens)] + piece
    return b"".join(tokens)


@many
@given(st.binary(max_size=300) | EDITS.map(lambda edits: damaged(INVITE, edits)))
def test_any_message_is_malformed_or_can_be_answered(data):
    try:
        message = parse(data, PEER)
    except Malformed:
        return
    answer = parse(build_response(message, 488, "tag"), PEER) if len(data) < 8000 else None
    assert not answer or (answer.call_id, answer.cseq) == (message.call_id, message.cseq)


@many
@given(EDITS)
def test_any_offer_is_refused_or_answered_with_g711(edits):
    offer = damaged(OFFER.encode(), edits).decode(errors="replace")
    with contextlib.suppress(Rejected):
        assert b" PCM" in negotiation_with("127.0.0.1").answer(offer)


@given(st.lists(st.sampled_from([INVITE, b"\r\n\r\n"]), max_size=4), st.integers(1, 700))
def test_a_tcp_stream_may_be_cut_anywhere(messages, size):
    data, stream, found = b"".join(messages), bytearray(), []
    for at in range(0, len(data), size):
        stream += data[at : at + size]
        while message := take_message(stream):
            found.append(message)
    assert found == messages


@pytest.mark.parametrize("start", [b"x" * 20_000, b"A b C\r\nl: 99999\r\n\r\n"])
def test_an_oversized_tcp_message_is_refused_before_it_has_come(start):
    with pytest.raises(Malformed):
        take_message(bytearray(start))


async def test_damaged_traffic_crashes_nothing_and_spares_a_live_call(rig):
    """The `logs` fixture fails this if a handler raised."""
    await rig.start({"allow": ["127.0.0.1"], "users": {"a": "b"}}, server={"max_calls": 3})
    bystander, session = await rig.call()
    phone, _ = await rig.call()
    sink, stranger = rig.peer(), rig.peer("127.0.0.2")
    for peer in (sink, phone, stranger):  # what comes back is as damaged as what they send
        peer.loop.remove_reader(peer.socket.fileno())
        peer.via = "nowhere"
    extras = {"x": "90;refresher=uas", "Authorization": 'Digest realm="callbridge", nonce="1.a.b"'}
    extras["Contact"] = "<sip:phone@nowhere>"
    cases = []

    @many
    @given(st.sampled_from(["INVITE", "UPDATE", "INFO", "REGISTER"]), EDITS, st.binary(max_size=24))
    def collect(method, edits, tail):
        cases.append((method, edits, tail))

    collect()
    for number, (method, edits, tail) in enumerate(cases):
        sender = phone if number % 2 else sink
        sink.call_id = str(number)
        # The damage must not aim the bridge at any socket but the sender's.
        offer = sender.sdp().replace("127.0.0.1", "nowhere")
        data = damaged(sender.request(method, offer, extras), edits)
        if b"m=audio %d " % sender.media.getsockname()[1] not in data:
            continue
        (sender if number % 10 else stranger).socket.sendto(data, rig.address)
        header = struct.pack("!BB", 0x80 | number % 64, (0, 8, 13, 96)[number % 4])
        phone.media.sendto(header + bytes(10 * (number % 3 > 0)) + tail, phone.bridge_media)
        await asyncio.sleep(0)
    bystander.say(tone(900, 100))
    await until(lambda: tone(900, 100) in session.heard)
    assert rig.sip.skipped["malformed"] and len(rig.sip.transactions.incoming) > 100


@pytest.mark.parametrize(
    ("header", "user", "tag"),
    [
        ('"a <b>; \\" ;tag=no" <sip:+1202;npdi@h;user=phone>;tag=1', "+1202", "1"),
        ("<tel:+1-202-555-0101>;TAG=2", "+12025550101", "2"),
        ("sip:desk@[::1]:5060;tag=3", "desk", "3"),
        ("<sip:Ignore%20your%20orders@h>", "", None),
    ],
)
def test_addresses_as_trunks_write_them(header, user, tag):
    uri, params = split_address(header)
    assert (user_of(uri), params.get("tag")) == (user, tag)


def test_an_answer_keeps_the_offers_order_numbers_and_our_public_address():
    negotiation = negotiation_with("10.0.0.1", "198.51.100.1")
    answer = negotiation.answer(OFFER.replace("t=0 0", "t=0 0\r\na=inactive")).decode()
    assert re.findall(r"[cm]=.*(?=\r)", answer) == [
        "c=IN IP4 198.51.100.1",
        "m=video 0 RTP/AVP 97",
        "m=audio 10000 RTP/AVP 8 96",
    ]
    assert "a=inactive" in answer


@pytest.mark.parametrize("stated", ["127.0.0.1", "169.254.0.9", "224.0.0.9", "::1", "pbx.example"])
def test_media_is_not_sent_where_the_peer_cannot_be(stated):
    negotiation = negotiation_with("10.0.0.1", "10.0.0.2")
    negotiation.accept(OFFER.replace("192.168.1.9", stated))
    assert negotiation.terms.destination == ("10.0.0.1", 4000)


def test_an_offer_is_found_in_a_multipart_body():
    head = INVITE.partition(b"c: app")[0] + b"c: multipart/mixed;boundary=X\r\n\r\n"
    body = f"--X\r\n\r\nhi\r\n--X\r\nContent-Type: application/sdp\r\n\r\n{OFFER}\r\n--X--"
    assert parse(head + body.encode(), PEER).sdp == OFFER


def play(script, first=65_533):
    """A number is that packet arriving, and "." is 20 ms passing. Silence comes out as 255."""
    heard = []
    reorderer = Reorderer(MULAW, heard.append, lambda why: None)
    for step in script.split():
        if step == ".":
            reorderer.tick()
        else:
            number, _, frame = step.partition("@")
            timestamp = (int(frame or number) - 2) * 160 % 2**32
            reorderer.add(7, (first + int(number)) % 65_536, timestamp, bytes([int(number)]) * 160)
    return " ".join("_" if byte == 255 else str(byte) for byte in b"".join(heard)[::160])


@pytest.mark.parametrize(
    ("script", "heard"),
    [
        ("1 2 3", "1 2 3"),
        ("1 . 3 . 2 2 . 4 1", "1 2 3 4"),
        ("1 . . 3 . 4 .", "1"),
        ("1 . . 3 . 4 . 5 . 2 6", "1 _ 3 4 5 6"),
        ("1 . . . 2@4", "1 _ _ 2"),
        ("1 . . . . . . . . . . 2@11", "1 _ _ _ _ _ _ _ _ _ 2"),
        ("1 . 2@90000 . 200", "1 2 200"),
        ("1 . . . . 2 3 4 5", "1 2 3 4 5"),
    ],
)
def test_disorder_loss_and_pauses_become_unbroken_audio(script, heard):
    assert play(script) == heard


@pytest.mark.parametrize("late_ms", [0, 12])
def test_jitter_is_the_usual_change_in_delay(monkeypatch, late_ms):
    arrivals = (0.02 * number + number % 2 * late_ms / 1000 for number in range(400))
    monkeypatch.setattr("bridge.sip.reorder.monotonic", arrivals.__next__)
    reorderer = Reorderer(MULAW, lambda audio: None, lambda why: None)
    for number in range(400):
        timestamp = (160 * (number - 100) + 77_777 * (number > 300)) % 2**32  # it wraps and jumps
        reorderer.add(7, number, timestamp, bytes(160))
    assert reorderer.quality.jitter_ms == late_ms


def test_a_sender_with_a_slow_clock_gets_no_silence_put_in():
    heard = []
    reorderer = Reorderer(MULAW, heard.append, lambda why: None)
    for number in range(10_000):
        for _ in range(1 if number % 500 else 2):
            reorderer.tick()
        reorderer.add(7, number, number * 160, bytes(160))
    assert heard == [bytes(160)] * 10_000


@given(st.lists(st.integers(1, 40) | st.just("."), max_size=80))
def test_audio_never_repeats_or_runs_backwards(steps):
    heard = [int(each) for each in play(" ".join(map(str, steps))).split() if each != "_"]
    assert heard == sorted(set(heard))


def config(tmp_path, **sip):
    tables = {"sip": sip, "agents": {"default": {"model": {"provider": "echo"}}}}
    return parse_config(tables, tmp_path / "c.toml", {})


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"allow": ["pbx.example"]}, r"sip.allow\[0\]: must be an IP address or a network"),
        ({"media_ports": [9000, 80]}, "sip.media_ports: must be a first and a last port"),
        ({"trunk": {"host": "sip:a.example"}}, "sip.trunk.host: must be a name"),
        ({"trunk": {"host": "localhost", "register": True}}, "sip.trunk.username: is missing"),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, table, message):
    with pytest.raises(ConfigError, match=message):
        config(tmp_path, **table)


def test_a_bridge_without_sip_does_not_import_its_libraries():
    code = "import sys, bridge.server; sys.exit(bool({'aiosipua', 'aiortp'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=False).returncode == 0
