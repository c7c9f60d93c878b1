import os
from pathlib import Path

import numpy as np
import pytest
import soundfile

from bridge.audio.clips import ClipError, read_clip
from bridge.audio.formats import MULAW
from bridge.audio.tones import KEYS, has_keypad_tone, keypad_tone
from tests.support import decode, speech, tone, tone_ms, write_wav


@pytest.mark.parametrize("rate_hz", [8000, 11025, 44100, 96000])
@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize(
    "subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "ULAW", "ALAW"]
)
def test_any_ordinary_wav_gives_the_same_sound(tmp_path, rate_hz, channels, subtype):
    wave = 0.25 * np.sin(2 * np.pi * 500 * np.arange(rate_hz // 5) / rate_hz)
    soundfile.write(tmp_path / "a.wav", np.tile(wave[:, None], channels), rate_hz, subtype)
    audio = read_clip(tmp_path / "a.wav").in_format(MULAW)
    assert len(audio) == 1600 and tone_ms(audio, 500) == 200
    peak = np.frombuffer(decode(audio, ("mulaw", 8000)), "<i2")[200:-200].max()
    assert peak == pytest.approx(8192, rel=0.05)


def test_a_mulaw_file_is_played_exactly(tmp_path):
    pcm = np.frombuffer(decode(tone(500, 100), ("mulaw", 8000)), "<i2")
    soundfile.write(tmp_path / "a.wav", pcm, 8000, "ULAW")
    assert (
        (tmp_path / "a.wav").read_bytes().endswith(read_clip(tmp_path / "a.wav").in_format(MULAW))
    )


def test_a_wav_from_a_pipe_whose_header_has_no_length(tmp_path):
    content = bytearray(write_wav(tmp_path / "a.wav", tone(500, 100, ("pcm", 8000))).read_bytes())
    content[4:8] = content[40:44] = b"\xff\xff\xff\x7f"
    (tmp_path / "a.wav").write_bytes(content)
    assert read_clip(tmp_path / "a.wav").duration_ms == 100


@pytest.mark.parametrize(
    ("container", "subtype"),
    [("WAVEX", "PCM_24"), ("WAV", "GSM610"), ("FLAC", None), ("OGG", None), ("MP3", None)],
)
def test_other_kinds_of_file_are_read_whatever_their_name(tmp_path, container, subtype):
    pcm = np.frombuffer(tone(500, 2400, ("pcm", 8000)), "<i2")
    soundfile.write(tmp_path / "a.wav", pcm, 8000, subtype, format=container)
    assert tone_ms(read_clip(tmp_path / "a.wav").in_format(MULAW), 500) >= 2380


def test_a_wav_is_read_straight_from_a_pipe(tmp_path):
    reader, writer = os.pipe()
    os.write(writer, write_wav(tmp_path / "a.wav", tone(500, 100, ("pcm", 8000))).read_bytes())
    os.close(writer)
    assert read_clip(Path(f"/dev/fd/{reader}")).duration_ms == 100
    os.close(reader)


def wav_of_length_zero(path):
    content = write_wav(path, bytes(8000)).read_bytes()
    path.write_bytes(content[:40] + bytes(4) + content[44:])


def mp3_without_its_length(path):
    """Loud and then silent, so the size of its first frames misleads."""
    pcm = np.frombuffer(speech(("pcm", 44100)) + bytes(2 * 44100 * 5), "<i2")
    soundfile.write(path, pcm, 44100, format="MP3", bitrate_mode="VARIABLE", compression_level=0)
    path.write_bytes(path.read_bytes().replace(b"Xing", bytes(4), 1))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.write_text("<html>"), "not a whole WAV.*ffmpeg"),
        (lambda path: path.touch(), "not a whole WAV"),
        (lambda path: path.mkdir(), "Is a directory"),
        (wav_of_length_zero, "true length"),
        (mp3_without_its_length, "true length"),
        (lambda path: write_wav(path, b""), "no sound"),
        (lambda path: write_wav(path, bytes(2 * 8000 * 601)), "limit of 600 s"),
    ],
)
def test_a_file_that_will_not_do_is_named_with_the_reason(tmp_path, make, message):
    make(tmp_path / "a.wav")
    with pytest.raises(ClipError, match=f"a.wav.*{message}"):
        read_clip(tmp_path / "a.wav")


def test_keypad_tones_are_told_from_speech():
    assert all(has_keypad_tone(keypad_tone(key, 20).audio, 8000) for key in KEYS)
    voice = speech(("pcm", 8000))
    frames = [voice[at : at + 320] for at in range(0, len(voice), 320)]
    assert not any(has_keypad_tone(frame, 8000) for frame in frames)
