import socket
import struct
import time

import av
import pytest

from bridge.sip.network import udp_socket
from bridge.sip.ports import MediaPorts
from tests.support import ALAW, tone, tone_ms, until


def keys_told(session):
    return "".join(text for _, text in session.texts).replace(" ", "")


def press(phone, event, kind=96):
    for end, duration in [(0, 160), (0, 320), (128, 480), (128, 480), (128, 480)]:
        phone.rtp(kind, struct.pack("!BBH", event, end, duration))
    phone.timestamp += 1600


async def test_hold_is_mirrored_and_stops_the_timeouts(rig):
    await rig.start({"media_timeout_s": 2}, agent={"silence": {"prompt_after_s": 2, "prompts": 0}})
    phone = rig.peer()
    await phone.invite()
    assert "a=recvonly" in (await phone.invite(phone.sdp(direction="sendonly"))).body
    session = await rig.session()
    sent = len(phone.packets)
    phone.say(tone(900, 200))  # music on hold
    await until(lambda: session.heard_ms > 2500)
    assert set(session.heard) == {0xFF} and not session.texts
    assert rig.calls and len(phone.packets) == sent
    assert "a=sendrecv" in (await phone.invite()).body
    phone.say(tone(900, 200))
    await until(lambda: tone(900, 200) in session.heard and len(phone.packets) > sent)


async def test_a_held_call_ends_once_the_peer_has_forgotten_it(rig):
    bridge, phone = await rig.start({"media_timeout_s": 0.2}), rig.peer()
    await phone.invite(phone.sdp(direction="inactive"))
    for status in (200, 405, 481):
        phone.reply(await phone.expect("OPTIONS"), status)
    phone.reply(await phone.expect("BYE"), 200)
    assert await bridge.ending() == "line_lost"
    await rig.cleared()


async def test_speech_and_keys_wait_for_the_end_of_a_hold(rig):
    await rig.start(agent={"keypad": {"send": True}})
    phone = rig.peer()
    await phone.invite(phone.sdp(direction="inactive"))
    session = await rig.session()
    await session.call_tools(("c1", "send_digits", {"digits": "1"}))
    await until(lambda: session.tool_results)
    await session.speak(300)
    since_ms = session.heard_ms
    await until(lambda: session.heard_ms > since_ms + 600)
    assert not phone.packets
    await phone.invite()
    await until(lambda: tone(500, 300) in phone.heard() and len(phone.heard(96)) == 7 * 4)


@pytest.mark.parametrize("packet_ms", [10, 30, 60])
async def test_any_packet_length_is_heard_across_wraparound_noise_and_a_new_stream(rig, packet_ms):
    await rig.start()
    phone, session = await rig.call()
    starts = [(7, 2**16 - 3, 2**32 - 500), (8, 100, 0), (8, 30_000, 99_999), (8, 5, 7)]
    for number, (phone.ssrc, phone.sequence, phone.timestamp) in enumerate(starts):
        phone.say(audio := tone(710 + 110 * number, 180), size=8 * packet_ms)
        phone.rtp(13, b"\x40")
        await until(lambda audio=audio: audio in session.heard)
    assert not rig.bridge.skipped("line")


async def test_the_stream_is_followed_when_a_nat_gives_it_a_new_port(rig):
    bridge = await rig.start()
    phone, neighbour, stranger = rig.peer(), rig.peer(), rig.peer("127.0.0.2")
    await phone.invite(phone.sdp(port=rig.peer().media.getsockname()[1]))
    session = await rig.session()
    phone.say(tone(900, 100))
    await until(lambda: tone(900, 100) in session.heard)
    since_ms, neighbour.ssrc = session.heard_ms, 8
    await until(lambda: session.heard_ms > since_ms + 1000)
    for other in (neighbour, stranger):
        other.bridge_media = phone.bridge_media
        other.say(tone(500, 20))
    await until(lambda: bridge.skipped("line") == 2)
    phone.loop.remove_reader(phone.media.fileno())
    phone.packets.clear()
    phone.say(tone(700, 100), media=phone.new_media())
    await until(lambda: tone(700, 100) in session.heard and phone.packets)
    assert not neighbour.packets and not stranger.packets


async def test_a_reinvite_with_no_offer_may_lead_to_the_other_codec(rig):
    await rig.start()
    phone = rig.peer()
    await phone.invite(phone.sdp("8"))
    assert " RTP/AVP 8 0 9 101\r\n" in (await phone.invite("", answer=phone.sdp("0"))).body
    session = await rig.session()
    await until(phone.heard)
    await session.speak(200)
    await until(lambda: tone_ms(phone.heard(), 500) >= 180)


async def test_a_call_whose_media_stops_is_ended(rig):
    bridge, phone = await rig.start({"media_timeout_s": 0.3}), rig.peer()
    await phone.invite()
    phone.reply(await phone.expect("BYE"), 200)
    assert await bridge.ending() == "line_lost"
    await rig.cleared()


async def test_media_latches_to_one_source_behind_nat(rig):
    bridge = await rig.start()
    phone, stranger = rig.peer(), rig.peer("127.0.0.2")
    await phone.invite(phone.sdp(port=rig.peer().media.getsockname()[1]))
    session, stranger.bridge_media = await rig.session(), phone.bridge_media
    stranger.say(tone(700, 100))
    phone.say(tone(900, 100))
    phone.say(tone(700, 100), media=phone.new_media())
    await until(lambda: bridge.skipped("line") == 10 and phone.packets)
    await until(lambda: tone(900, 100) in session.heard)
    assert not tone_ms(session.heard, 700) and not stranger.packets


async def test_a_reinvite_moves_the_stream_and_changes_its_codec(rig):
    await rig.start()
    phone, session = await rig.call()
    phone.say(tone(900, 100))
    phone.media = phone.new_media()
    assert (await phone.invite(phone.sdp("18"))).kind == 488
    assert (await phone.invite(phone.sdp("8"))).kind == 200
    await session.speak(200)
    await until(lambda: tone_ms(phone.heard(8), 500, ALAW) >= 180)
    phone.say(tone(700, 200, ALAW), 8)
    await until(lambda: tone_ms(session.heard, 700) >= 180)


async def test_each_key_counts_once_with_no_marker_and_by_info(rig):
    await rig.start(agent={"keypad": {"gather_s": 5}})
    phone, session = await rig.call()
    for event in (4, 4, 2):
        press(phone, event)
    phone.say(marker := tone(900, 20))
    await until(lambda: marker in session.heard)
    for key in "227#":  # some phones send each key both ways, as this one does its first 2
        relay = {"Content-Type": "application/dtmf-relay"}
        assert (await phone.ask("INFO", f"Signal={key}\r\nDuration=160\r\n", relay)).kind == 200
    await until(lambda: session.texts)
    assert "44227" in keys_told(session)


async def test_the_agents_keys_go_out_as_paced_events(rig):
    await rig.start(agent={"keypad": {"send": True}})
    phone, session = await rig.call()
    await session.call_tools(("c1", "send_digits", {"digits": "1#"}))
    await until(lambda: len(phone.heard(96)) == 14 * 4)
    events = [packet for packet in phone.packets if packet[0] & 127 == 96]
    for event, packets in ((1, events[:7]), (11, events[7:])):
        assert [kind >> 7 for kind, *_ in packets] == [1, 0, 0, 0, 0, 0, 0]
        assert len({timestamp for _, _, timestamp, _ in packets}) == 1
        expected = [(event, 10, 160 * n) for n in (1, 2, 3, 4)] + [(event, 138, 800)] * 3
        assert [struct.unpack("!BBH", packet[3]) for packet in packets] == expected
    assert events[7][2] - events[0][2] == 12 * 160


async def test_keys_are_tones_for_a_peer_without_events(rig):
    await rig.start(agent={"keypad": {"send": True}})
    phone = rig.peer()
    await phone.invite(phone.sdp("0"))
    await (await rig.session()).call_tools(("c1", "send_digits", {"digits": "1"}))
    await until(lambda: 700 < len(phone.heard().strip(b"\xff")) <= 800)


async def test_packets_out_of_order_or_with_extensions_are_heard_in_order(rig):
    await rig.start()
    phone, session = await rig.call()
    audio = tone(930, 80)
    for number in (0, 2, 1, 1, 3):
        header = (
            struct.pack("!BBHII", 0xB0, 0, number, number * 160, 7) + b"\xbe\xde\0\1" + bytes(4)
        )
        frame = audio[number * 160 :][:160]
        phone.media.sendto(header + frame + b"\0\0\0\4", phone.bridge_media)
    await until(lambda: audio in session.heard)


async def test_a_stall_of_the_bridge_puts_no_silence_into_speech(rig, monkeypatch):
    await rig.start()
    phone, session = await rig.call()
    audio, (call,) = tone(930, 400), rig.calls.values()
    hear = type(call.state.caller).on_audio

    def stall_once(hearing, frame):
        if frame == audio[:160]:
            monkeypatch.setattr(type(hearing), "on_audio", hear)
            time.sleep(0.2)
        hear(hearing, frame)

    monkeypatch.setattr(type(call.state.caller), "on_audio", stall_once)
    phone.say(audio)
    await until(lambda: audio[-160:] in session.heard and tone_ms(session.heard, 930) >= 380)
    assert audio in session.heard


async def test_g722_may_take_over_from_g711_within_a_call(rig):
    await rig.start()
    phone, session = await rig.call()
    assert "a=rtpmap:9 G722/8000" in (await phone.invite(phone.sdp("9"))).body
    await session.speak(300)
    await until(
        lambda: (
            len(phone.heard(9)) >= 8 * 400
            and tone_ms(ffmpeg_g722(phone.heard(9)), 500, ("pcm", 16_000)) >= 250
        )
    )
    phone.say(phone.heard(9), 9)
    await until(lambda: tone_ms(session.heard, 500) >= 250)
    assert {len(packet[3]) for packet in phone.packets} == {160}


def ffmpeg_g722(payload):
    decoder = av.CodecContext.create("g722", "r")
    return b"".join(frame.to_ndarray().tobytes() for frame in decoder.decode(av.Packet(payload)))


async def test_a_codec_that_the_config_leaves_out_is_not_used(rig):
    await rig.start({"codecs": ["PCMA"]})
    phone = rig.peer()
    assert " RTP/AVP 8\r\n" in (await phone.invite(phone.sdp("9 0 8"))).body
    assert (await phone.invite(phone.sdp("9 0"))).kind == 488


async def test_loss_is_reported_with_the_call(rig):
    bridge = await rig.start()
    phone, session = await rig.call()
    for missing in (0, 2, 1, 60):
        phone.sequence, phone.timestamp = phone.sequence + missing, phone.timestamp + 160 * missing
        phone.say(audio := tone(700 + 10 * missing, 100))
        await until(lambda audio=audio: audio in session.heard)
    await phone.ask("BYE")
    await bridge.ending()
    quality = bridge.seen[0][0].line_quality
    assert (quality.packets, quality.lost_packets) == (20, 63)


@pytest.mark.parametrize(
    ("host", "option"),
    [
        ("127.0.0.1", (socket.IPPROTO_IP, socket.IP_TOS)),
        ("::1", (socket.IPPROTO_IPV6, socket.IPV6_TCLASS)),
    ],
)
async def test_media_is_marked_as_voice(rig, host, option):
    try:
        udp_socket(host, 0).close()
    except OSError:
        pytest.skip(f"this machine has no {host}")
    with MediaPorts().open(host, *rig.ports.bridge_media) as port:
        assert port.getsockopt(*option) >> 2 == 46  # expedited forwarding (RFC 3246)
