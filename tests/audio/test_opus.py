import contextlib
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bridge.audio.opus import DECODED, BadPacket, OpusDecoder, OpusEncoder
from tests.fakes.xai import OPUS_PCM, Libopus
from tests.support import speech, tone, tone_ms

OUT = ("pcm", DECODED.rate_hz)


def encoded(*pieces):
    encoder = OpusEncoder()
    return [packet for piece in pieces for packet in encoder.feed(piece)] + encoder.flush()


def test_a_24_khz_decoder_gets_20_ms_of_the_right_pitch_from_each_packet():
    peer = Libopus()
    frames = [peer.decode(each) for each in encoded(tone(700, 400, OPUS_PCM))]
    assert {len(frame) for frame in frames} == {960}
    assert tone_ms(b"".join(frames), 700, OPUS_PCM) >= 380


@given(st.lists(st.integers(0, 3000), max_size=8))
def test_packets_do_not_depend_on_how_the_input_is_cut(cuts):
    pcm = speech(OPUS_PCM)[:3000]
    edges = [0, *sorted(cuts), len(pcm)]
    pieces = [pcm[start:end] for start, end in itertools.pairwise(edges)]
    assert encoded(*pieces) == encoded(pcm)


@pytest.mark.parametrize("length_ms", [100, 105, 114, 119])
def test_a_flush_brings_out_the_last_milliseconds(length_ms):
    pcm = bytes(48 * (length_ms - 5)) + tone(1000, 5, OPUS_PCM)
    peer = Libopus()
    samples = np.frombuffer(b"".join(map(peer.decode, encoded(pcm))), "<i2")
    assert np.abs(samples).max() > 4000
    assert length_ms + 6.5 <= len(samples) / 24 < length_ms + 26.5


def test_it_goes_on_after_a_flush_and_an_idle_flush_sends_nothing():
    encoder = OpusEncoder()
    assert encoder.flush() == []
    for _ in range(2):
        assert len(encoder.feed(bytes(990))) == 1
        assert len(encoder.flush()) == 1
        assert encoder.flush() == []


@pytest.mark.parametrize("packet_ms", [10, 20, 40, 60])
def test_it_decodes_packets_of_any_length(packet_ms):
    packets = Libopus().encode(tone(500, 360, OPUS_PCM), packet_ms)
    pcm = b"".join(map(OpusDecoder().decode, packets))
    assert DECODED.duration_ms(len(pcm)) == 360
    assert tone_ms(pcm, 500, OUT) >= 340


@pytest.mark.parametrize("bad", [b"", b"\x03", b"\xff\xff\xff", b"\x01a"])
def test_a_bad_packet_costs_only_itself(bad):
    packets = encoded(tone(500, 200, OPUS_PCM))
    decoder, pcm = OpusDecoder(), b""
    for packet in packets:
        with pytest.raises(BadPacket):
            decoder.decode(bad)
        pcm += decoder.decode(packet)
    assert pcm == b"".join(map(OpusDecoder().decode, packets))


@given(st.binary(max_size=400))
def test_any_bytes_decode_or_are_refused(junk):
    decoder = OpusDecoder()
    with contextlib.suppress(BadPacket):
        assert DECODED.duration_ms(len(decoder.decode(junk))) <= 120
    assert DECODED.duration_ms(len(decoder.decode(encoded(bytes(960))[0]))) == 20
