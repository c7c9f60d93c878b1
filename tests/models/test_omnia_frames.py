"""The OMNI frame, against vectors worked out from the layout and against random damage."""

from contextlib import suppress
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bridge.models.omnia import frames
from bridge.models.omnia.frames import MalformedFrame, Reassembly, WholeSamples
from tests.fakes.omnia import pieces_of, read_frame, write_frame
from tests.support import speech

GOOD = write_frame(b"\1\2\3\4", mime_type="audio/pcm")
PCM = speech(("pcm", 24000))[:24000]
fuzz = settings(max_examples=400)


def parse(data):
    return frames.parse(data)


def test_headers_are_laid_out_as_the_server_reads_them():
    first = "4f4d4e49 01000001 00000030 00000280 00000000 00000000 00000000 00000000"
    closing = "4f4d4e49 01040001 00000000 00000000 00000102 00000000 00000000 00000000"
    assert frames.pack(0, bytes(640), b" " * 48)[:32] == bytes.fromhex(first)
    assert frames.pack(258, b"", flags=frames.LAST) == bytes.fromhex(closing)
    assert write_frame(b"", 4, 258) == bytes.fromhex(closing)


@given(st.binary(), st.integers(0, 2**32 - 1), st.text(), st.binary())
def test_each_side_reads_what_the_other_writes(payload, sequence, mime_type, surplus):
    assert read_frame(frames.pack(sequence, payload)) == (0, sequence, None, payload)
    frame = parse(write_frame(payload, 0, sequence, mime_type=mime_type) + surplus)
    assert frame == (0, sequence, frames.Metadata(mime_type), payload)


@pytest.mark.parametrize(
    ("offset", "value"),
    [(0, 0), (4, 2), (5, 1), (7, 2), (8, 255), (11, 25), (11, 27), (12, 255), (15, 5), (32, 255)],
)
def test_a_wrong_byte_in_the_magic_version_type_or_lengths_is_refused(offset, value):
    with pytest.raises(MalformedFrame):
        parse(GOOD[:offset] + bytes([value]) + GOOD[offset + 1 :])


@fuzz
@given(
    st.binary(max_size=80)
    | st.binary(max_size=60).map(
        lambda text: GOOD[:8] + len(text).to_bytes(4, "big") + bytes(20) + text
    )
    | st.builds(
        lambda changes, size: bytes(changes.get(at, byte) for at, byte in enumerate(GOOD))[:size],
        st.dictionaries(st.integers(0, len(GOOD)), st.integers(0, 255), max_size=3),
        st.integers(len(GOOD) - 34, len(GOOD) + 60),
    )
)
def test_any_message_is_refused_or_gives_the_bytes_that_its_header_names(data):
    with suppress(MalformedFrame):
        payload = parse(data).payload
        described, size = int.from_bytes(data[8:12]), int.from_bytes(data[12:16])
        assert data[:5] == b"OMNI\1" and len(payload) == size
        assert data[32 + described :].startswith(payload)


@fuzz
@given(st.lists(st.integers(0, 3), max_size=12))
def test_lost_repeated_or_shuffled_pieces_give_the_whole_payload_or_nothing(order):
    pieces, reassembly, joined = pieces_of(b"abcdefg", size=2), Reassembly(), []
    for index in [*order, 0, 1, 2, 3]:
        with suppress(MalformedFrame):
            joined.append(reassembly.add(parse(pieces[index])))
    assert set(joined) == {b"", b"abcdefg"} and joined[-1] == b"abcdefg"


def test_reassembly_is_bounded():
    reassembly = Reassembly()
    pieces = [parse(write_frame(bytes(1 << 20), 2, n, total_chunks=2**31)) for n in range(17)]
    assert not any(reassembly.add(piece) for piece in pieces[:16])
    with pytest.raises(MalformedFrame):
        reassembly.add(pieces[16])


@fuzz
@given(st.sets(st.integers(1, len(PCM) - 1), max_size=12))
def test_speech_that_is_cut_inside_samples_comes_out_whole(cuts):
    samples, edges = WholeSamples(), [0, *sorted(cuts), len(PCM)]
    parts = (samples.feed(PCM[start:end]) for start, end in pairwise(edges))
    assert b"".join(parts) == PCM


@fuzz
@given(st.sets(st.integers(0, len(PCM) // 960 - 1)))
def test_a_lost_byte_costs_one_sample(short_frames):
    samples = WholeSamples()
    for index in range(len(PCM) // 960):
        audio, lost = PCM[index * 960 : (index + 1) * 960], index in short_frames
        played, wanted = samples.feed(audio[: 960 - lost]), audio[: 960 - 2 * lost]
        assert played == wanted or not any(audio)  # silence is the same either way
