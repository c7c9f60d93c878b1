import itertools

import numpy as np
import pytest
import soxr
from hypothesis import given
from hypothesis import strategies as st

from bridge.audio.convert import Converter
from bridge.audio.formats import ALAW, MULAW, PCM_8K, PCM_24K, RATES_HZ
from bridge.audio.resample import Resampler
from tests import support

OTHER_RATES = [rate for rate in RATES_HZ if rate != 8000]
PAIRS = [pair for rate in OTHER_RATES for pair in ((8000, rate), (rate, 8000))] + [(24000, 16000)]
every_pair = pytest.mark.parametrize(("from_hz", "to_hz"), PAIRS)


def sine(pitch_hz, rate_hz):
    return (30_000 * np.sin(2 * np.pi * pitch_hz * np.arange(rate_hz // 5) / rate_hz)).round()


def resampled(samples, from_hz, to_hz):
    resampler = Resampler(from_hz, to_hz)
    pcm = resampler.feed(samples.astype("<i2").tobytes()) + resampler.flush()
    return np.frombuffer(pcm, "<i2") * 1.0


def level_db(samples):
    return 20 * np.log10(max(1e-9, np.sqrt(2 * np.mean(samples**2)) / 30_000))


def middle(samples):
    return samples[len(samples) // 4 : len(samples) // 4 + len(samples) // 2]


@every_pair
def test_the_telephone_band_is_flat_and_has_no_images(from_hz, to_hz):
    for pitch_hz in range(100, 3401, 100):
        output = resampled(sine(pitch_hz, from_hz), from_hz, to_hz)
        assert abs(level_db(middle(output))) < 0.2
        assert level_db(middle(output - sine(pitch_hz, to_hz))) < -70


@pytest.mark.parametrize("from_hz", OTHER_RATES)
def test_aliases_are_70_db_down(from_hz):
    for pitch_hz in [*range(4005, 4400, 15), *range(4400, from_hz // 2, 170)]:
        assert level_db(middle(resampled(sine(pitch_hz, from_hz), from_hz, 8000))) < -70


@every_pair
def test_at_most_5_ms_is_held_back_and_no_tail_is_lost(from_hz, to_hz):
    resampler, fed, given_back = Resampler(from_hz, to_hz), 0, 0
    for size in (1, 7, 160, 441, 1000, 3):
        fed += size
        given_back += len(resampler.feed(bytes(2 * size))) // 2
        assert fed / from_hz - given_back / to_hz <= 0.005
    assert given_back + len(resampler.flush()) // 2 == -(-fed * to_hz // from_hz)


def test_speech_comes_out_as_from_soxr():
    voice = np.frombuffer(support.speech(("pcm", 8000)), "<i2") * 1.0
    voice = soxr.resample(soxr.resample(voice, 8000, 6800), 6800, 8000).round()  # below 3.4 kHz
    ours, reference = resampled(voice, 8000, 24000), soxr.resample(voice, 8000, 24000, "VHQ")
    assert level_db(ours - reference) - level_db(reference) < -60


@given(st.sampled_from(PAIRS), st.integers(0, 99), st.lists(st.integers(0, 24_000), max_size=20))
def test_the_output_does_not_depend_on_chunk_sizes(rates, seed, cuts):
    pcm = np.random.default_rng(seed).bytes(24_000)  # at full scale, so that clipping is covered
    source, target = (type(PCM_8K)(PCM_8K.encoding, rate) for rate in rates)
    whole, in_pieces = Converter(source, target), Converter(source, target)
    edges = itertools.pairwise([0, *sorted(cuts), len(pcm)])  # some fall inside a sample
    pieces = b"".join(in_pieces.feed(pcm[start:end]) for start, end in edges)
    cut = np.frombuffer(pieces + in_pieces.flush(), "<i2").astype(int)
    uncut = np.frombuffer(whole.feed(pcm) + whole.flush(), "<i2")
    assert len(cut) == len(uncut) and np.abs(cut - uncut).max() <= 1  # a sum may round either way


def test_full_scale_clips_and_does_not_wrap():
    step = np.concatenate([np.full(400, -32768), np.full(400, 32767)])
    assert resampled(step, 8000, 24000)[1210:2300].min() > 25_000


@pytest.mark.parametrize("audio_format", [MULAW, ALAW, PCM_24K])
def test_equal_formats_pass_untouched(audio_format):
    assert Converter(audio_format, audio_format).feed(bytes(range(256))) == bytes(range(256))


@pytest.mark.parametrize(
    ("source", "target", "audio", "expected"),
    [  # the extremes and the zeros of ITU-T G.711
        (MULAW, PCM_8K, b"\x00\x80\xff", np.array([-32124, 32124, 0], "<i2").tobytes()),
        (ALAW, PCM_8K, b"\x2a\xaa\xd5", np.array([-32256, 32256, 8], "<i2").tobytes()),
        (MULAW, ALAW, b"\x00\x80\xff", b"\x2a\xaa\xd5"),
    ],
)
def test_g711(source, target, audio, expected):
    assert Converter(source, target).feed(audio) == expected
