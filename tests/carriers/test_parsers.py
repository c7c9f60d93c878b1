"""Whatever a stream sends, its line raises nothing and hands its call only what it promised."""

import base64
import json
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bridge.audio.formats import MULAW
from bridge.carriers.asterisk.audiosocket.line import Connection
from bridge.carriers.asterisk.chan_websocket import AsteriskLine
from bridge.carriers.exotel import ExotelLine
from bridge.carriers.plivo.line import PlivoLine
from bridge.carriers.telnyx.line import TelnyxLine
from bridge.carriers.twiml.line import TwimlLine
from bridge.carriers.vonage.line import VonageLine

L16 = {"encoding": "audio/x-l16", "sampleRate": 16000}
LINES = {
    "twiml": (TwimlLine, {"start": {"streamSid": '"%b', "callSid": "1", "mediaFormat": L16}}),
    "telnyx": (
        lambda call: TelnyxLine(call, MULAW, True, None),
        {"start": {"media_format": {"encoding": "L16", "sample_rate": 16000}}},
    ),
    "plivo": (PlivoLine, {"start": {"streamId": "1", "mediaFormat": L16}}),
    "vonage": (
        lambda call: VonageLine(call, None),
        {"event": "websocket:connected", "content-type": "audio/l16;rate=8000"},
    ),
    "asterisk": (
        AsteriskLine,
        {"event": "MEDIA_START", "format": "slin", "optimal_frame_size": 320},
    ),
    "exotel": (
        lambda call: ExotelLine(Mock(admission=Mock(spawn=lambda work: work.close())), Mock()),
        {"start": {"stream_sid": "1", "call_sid": "1"}},
    ),
}
EVENTS = "media mark dtmf start error playedStream websocket:dtmf websocket:notify DTMF_END"
MEMBERS = "media payload chunk track mark name dtmf digit start code mediaFormat media_format"

members = st.sampled_from(MEMBERS.split())
payloads = st.binary(max_size=9).map(lambda audio: base64.b64encode(audio).decode())
leaves = st.none() | st.integers() | st.floats() | st.text(max_size=3) | payloads
values = leaves | st.lists(leaves, max_size=1) | st.dictionaries(members, leaves, max_size=3)
events = st.builds(
    lambda name, rest: {"event": name} | rest,
    st.sampled_from(EVENTS.split()),
    st.dictionaries(members, values, max_size=2),
)
audio = payloads.map(lambda payload: {"event": "media", "media": {"payload": payload}})
messages = (events | audio).map(lambda event: json.dumps(event).encode()) | st.binary(max_size=9)


def new_call():
    call = Mock(facts=SimpleNamespace(carrier_call_id="1"))
    call.attach_line.return_value = call.on_caller_audio
    return call


def given_to(method):
    return [each.args[0] for each in method.call_args_list]


@pytest.mark.parametrize(("new_line", "start"), LINES.values(), ids=LINES)
async def test_any_messages_before_and_after_the_start(new_line, start):
    @given(st.lists(messages, max_size=3), st.lists(messages, max_size=6))
    def check(before, after):
        line = new_line(call := new_call())
        for message in [*before, json.dumps({"event": "start"} | start).encode(), *after]:
            line.on_text(message)
            line.on_binary(message)
        line.close()
        assert call.attach_line.call_count == (not isinstance(line, ExotelLine))
        assert all(len(heard) % 2 == 0 for heard in given_to(call.on_caller_audio))
        assert all(type(text) is str for text in given_to(call.on_digit) + given_to(call.on_mark))

    check()


async def test_telnyx_restores_any_order_in_which_no_frame_is_far_from_its_place():
    @given(st.lists(st.permutations(range(4)), min_size=1, max_size=5))
    def check(groups):
        line = TelnyxLine(call := new_call(), MULAW, True, None)
        line.on_start({"media_format": {"encoding": "PCMU"}})
        chunks = [1, *(2 + 4 * at + each for at, group in enumerate(groups) for each in group)]
        for chunk in chunks:
            media = {"chunk": str(chunk), "payload": base64.b64encode(bytes([chunk])).decode()}
            line.on_text(json.dumps({"event": "media", "media": media}).encode())
        line.close()
        assert list(b"".join(given_to(call.on_caller_audio))) == sorted(chunks)

    check()


async def test_audiosocket_reads_the_same_wherever_the_bytes_are_cut():
    packets = st.tuples(st.sampled_from([0x01, 0x03, 0x10, 0x10, 0x42]), st.binary(max_size=6))

    @given(st.lists(packets, max_size=8), st.integers(1, 12))
    def check(sent, cut):
        call, admissions = new_call(), []

        async def admit(uuid, audio):
            return call

        connection = Connection(Mock(admit=admit, admission=Mock(spawn=admissions.append)))
        connection.connection_made(Mock(get_extra_info=lambda name: ("127.0.0.1", 1)))
        sent = [(0x01, bytes(16)), (0x10, b"ab"), *sent]
        data = b"".join(bytes([kind, 0, len(payload)]) + payload for kind, payload in sent)
        for at in range(0, len(data), cut):
            connection.data_received(data[at : at + cut])
            if admissions:
                with pytest.raises(StopIteration):
                    admissions.pop().send(None)
        connection.connection_lost(None)
        whole = [payload for kind, payload in sent if kind == 0x10 and len(payload) % 2 == 0]
        assert given_to(call.on_caller_audio) == whole

    check()
