"""Each press counts once, as an event or as a tone."""

import struct

import numpy as np
import pytest
from aiortp import RtpPacket

from bridge.audio.formats import pcm16
from bridge.audio.keypad import KeyDetector
from bridge.sip.dtmf import DtmfReader
from tests.sip.test_media import keys_told
from tests.support import MULAW, decode, encode, recorded_speech, speech, until

PRESS = [(0, 160), (0, 320), (0, 480), (0, 640), *[(128, 800)] * 3]


def packets_of(keys, press=PRESS):
    """Each is a dict of an RTP packet's fields, as a phone sends them."""
    each = [(n, int(key), at, *step) for n, key in enumerate(keys) for at, step in enumerate(press)]
    return [
        {"marker": at == 0, "sequence": i, "timestamp": 2000 * n, "ssrc": 7, "at": at}
        | {"event": event, "end": end, "duration": duration}
        for i, (n, event, at, end, duration) in enumerate(each)
    ]


def changed(**fields):
    return lambda sent: [p | {name: new(p) for name, new in fields.items()} for p in sent]


def without(*places):
    return lambda sent: [p for p in sent if p["at"] not in places]


def swapped(at):
    return lambda sent: sorted(sent, key=lambda p: p["sequence"] + 1.5 * (p["at"] == at))


def renumbered(sent):
    return [p | {"sequence": number} for number, p in enumerate(sent)]


one_timestamp, no_marker = changed(timestamp=lambda p: 5), changed(marker=lambda p: False)
running_timestamp = changed(timestamp=lambda p: p["timestamp"] + 160 * p["at"])
RELAYS = {
    "none": [],
    "one timestamp": [one_timestamp],
    "one timestamp, no marker": [one_timestamp, no_marker],
    "one timestamp, every marker": [one_timestamp, changed(marker=lambda p: True)],
    "one timestamp, starts lost": [one_timestamp, without(0)],
    "one timestamp, ends lost": [one_timestamp, no_marker, without(4, 5, 6)],
    "one timestamp, out of order": [one_timestamp, swapped(3)],
    "one timestamp, doubled": [one_timestamp, lambda sent: [p for p in sent for _ in "12"]],
    "a timestamp for each packet": [running_timestamp],
    "a timestamp for each packet, no marker": [running_timestamp, no_marker, without(2, 5)],
    "a timestamp that jumps": [changed(timestamp=lambda p: p["timestamp"] + 9999 * (p["at"] > 1))],
    "a new stream within a press": [changed(ssrc=lambda p: 7 + (p["sequence"] + 5) // 7)],
    "one number for the ends": [changed(sequence=lambda p: p["sequence"] - max(p["at"] - 4, 0))],
    "only the ends arrive": [without(0, 1, 2, 3)],
    "a start out of order, renumbered": [swapped(0), renumbered],
    "an end out of order, renumbered": [swapped(3), renumbered],
    "an end after the next start": [swapped(6), renumbered],
}


@pytest.mark.parametrize("relay", RELAYS)
async def test_each_press_counts_once_however_a_relay_rewrites_it(rig, relay):
    await rig.start(agent={"keypad": {"gather_s": 5}})
    phone, session = await rig.call()
    sent = packets_of("1001")
    for rewrite in RELAYS[relay]:
        sent = rewrite(sent)
    for p in [*sent, packets_of([11])[0] | {"sequence": 40, "timestamp": 50_000}]:
        header = (0x80, 96 | p["marker"] << 7, p["sequence"], p["timestamp"], p["ssrc"])
        packet = struct.pack("!BBHIIBBH", *header, p["event"], p["end"], p["duration"])
        phone.media.sendto(packet, phone.bridge_media)
    await until(lambda: session.texts)
    assert "".join(filter(str.isdigit, keys_told(session))) == "1001"


@pytest.mark.parametrize(
    ("packets", "keys"),
    [  # each is its time in frames, its timestamp, its end and its duration
        ([(0, 5, 128, 800), (20, 5, 128, 800)], "55"),
        ([(0, 5, 0, 160), (1, 5, 0, 320), (20, 5, 0, 160)], "55"),
        ([(0, 5, 0, 160), (9, 5, 0, 1600), (18, 5, 128, 3000)], "5"),
        ([(0, 5, 0, 65_535), (1, 65_540, 0, 160), (2, 65_540, 128, 320)], "5"),
    ],
    ids=["lone ends", "no ends", "mostly lost", "held for long"],
)
def test_time_and_sequence_tell_sparse_presses_apart(packets, keys):
    reader, read = DtmfReader(), ""
    for frame, timestamp, end, duration in packets:
        data = struct.pack("!BBHIIBBH", 0x80, 96, frame, timestamp, 7, 5, end, duration)
        read += reader.read(RtpPacket.parse(data), frame * 0.02) or ""
    assert read == keys


def dialled(keys, on_ms=60, off_ms=60, detune=1, twist_db=0, level=5000, rate_hz=8000):
    """PCM16, by ITU-T Q.23."""
    seconds, pieces = np.arange(on_ms * rate_hz // 1000) / rate_hz, [np.zeros(37)]
    for key in keys:
        row, column = divmod("123A456B789C*0#D".index(key), 4)
        pair = (697, 770, 852, 941)[row], (1209, 1336, 1477, 1633)[column]
        low, high = (np.sin(2 * np.pi * hz * detune * seconds) for hz in pair)
        pieces += [low + high * 10 ** (twist_db / 20), np.zeros(off_ms * rate_hz // 1000)]
    return (level * np.concatenate(pieces)).astype("<i2").tobytes()


@pytest.mark.parametrize(("codecs", "told"), [("0", "1001"), ("0 96", "")])
async def test_tones_are_keys_where_no_events_were_agreed(rig, codecs, told):
    await rig.start(agent={"keypad": {"gather_s": 5}})
    phone = rig.peer()
    await phone.invite(phone.sdp(codecs))
    session = await rig.session()
    phone.say(audio := encode(dialled("1001"), MULAW))
    await until(lambda: session.heard_ms > len(audio) / 8 + 200)
    relay = {"Content-Type": "application/dtmf-relay"}
    await phone.ask("INFO", "Signal=#\r\n", relay)
    await until(lambda: session.texts)
    assert "".join(filter(str.isdigit, keys_told(session))) == told


def detected(pcm, rate_hz=8000, size=320):
    detector = KeyDetector(pcm16(rate_hz))
    return "".join(detector.feed(pcm[at : at + size]) for at in range(0, len(pcm), size))


@pytest.mark.parametrize(
    "how",
    [
        {"on_ms": 40, "off_ms": 43},
        {"on_ms": 900},
        {"detune": 0.985},
        {"detune": 1.015},
        {"twist_db": -8},
        {"twist_db": 4},
        {"level": 300},
        {"rate_hz": 16_000},
    ],
    ids=str,
)
def test_any_proper_tone_is_one_key(how):
    keys = "1123A456B789C*00#D"
    assert detected(dialled(keys, **how), how.get("rate_hz", 8000), size=222) == keys


@pytest.mark.parametrize("how", [{"on_ms": 20}, {"detune": 1.035}, {"twist_db": -20}], ids=str)
def test_a_sound_that_is_nearly_a_tone_is_no_key(how):
    assert detected(dialled("123A456B789C*0#D", **how)) == ""


def test_a_lost_packet_does_not_split_a_press():
    pcm = dialled("5", on_ms=200)
    assert detected(pcm[:1600] + bytes(320) + pcm[1920:]) == "5"


def test_speech_presses_no_key():
    assert detected(decode(recorded_speech() + speech(), MULAW)) == ""
