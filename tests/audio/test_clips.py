import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import audioop
import numpy as np
import pytest
import soundfile

from bridge.audio.clips import Clip, ClipError, read_clip, shipped_clip
from bridge.audio.formats import ALAW, MULAW, pcm16
from bridge.audio.tones import KEYS, has_keypad_tone, keypad_tone
from tests.support import ROOT, decode, speech, tone, tone_ms, write_wav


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


def test_a_long_clip_takes_little_more_memory_than_is_kept(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.ones((60 * 48000, 2), np.int16), 48000)
    tracemalloc.start()
    try:
        assert len(read_clip(tmp_path / "a.wav").in_format(MULAW)) == 60 * 8000
        assert tracemalloc.get_traced_memory()[1] < 2.5 * 60 * 24000 * 2
    finally:
        tracemalloc.stop()


def test_an_mp3_read_in_blocks_sounds_as_if_read_whole(tmp_path):
    pcm = np.frombuffer(speech(("pcm", 24000)) * 2, "<i2")
    soundfile.write(tmp_path / "a.mp3", np.stack([pcm, pcm // 2], axis=1), 24000)
    whole = soundfile.read(tmp_path / "a.mp3")[0].mean(axis=1) * 32768
    assert np.abs(np.frombuffer(read_clip(tmp_path / "a.mp3").audio, "<i2") - whole).max() <= 1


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


def test_a_faint_tone_that_fills_only_the_end_of_a_frame_is_found():
    faint = audioop.mul(keypad_tone("5", 10).audio, 2, 0.016)
    assert has_keypad_tone(bytes(160) + faint, 8000)
    assert has_keypad_tone(bytes(1440) + faint, 8000)


@pytest.mark.parametrize(
    ("container", "subtype"),
    [
        *(("WAV", subtype) for subtype in ("PCM_16", "ULAW", "GSM610")),
        *((container, None) for container in ("WAVEX", "RF64", "W64", "AIFF", "AU", "OGG", "MP3")),
    ],
)
def test_a_file_that_was_cut_short_is_refused(tmp_path, container, subtype):
    path, pcm = tmp_path / "a.wav", np.frombuffer(speech(("pcm", 16000)) * 3, "<i2")
    soundfile.write(path, pcm, 16000, subtype, format=container)
    assert read_clip(path).duration_ms == pytest.approx(len(pcm) / 16, abs=50)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with pytest.raises(ClipError, match=r"a\.wav is cut short"):
        read_clip(path)


def test_many_tags_do_not_hide_that_a_wav_was_cut_short(tmp_path):
    whole = write_wav(tmp_path / "a.wav", tone(500, 1000, ("pcm", 8000))).read_bytes()
    tags = b"ICMT\xf0\0\0\0" + b"a" * 240
    content = whole[8:36] + b"LIST" + (4 + 99 * len(tags)).to_bytes(4, "little")
    content += b"INFO" + 99 * tags + whole[36:]
    content = b"RIFF" + len(content).to_bytes(4, "little") + content
    (tmp_path / "a.wav").write_bytes(content)
    assert read_clip(tmp_path / "a.wav").duration_ms == 1000
    (tmp_path / "a.wav").write_bytes(content[:-4000])
    with pytest.raises(ClipError, match="cut short"):
        read_clip(tmp_path / "a.wav")


@pytest.mark.parametrize("stated_bytes", [1600 + 44, 0x7FFFF000, 0xFFFFFFFF])
def test_a_length_that_a_writer_only_guessed_is_no_cut(tmp_path, stated_bytes):
    content = bytearray(write_wav(tmp_path / "a.wav", tone(500, 100, ("pcm", 8000))).read_bytes())
    content[4:8] = content[40:44] = stated_bytes.to_bytes(4, "little")
    (tmp_path / "a.wav").write_bytes(content)
    assert read_clip(tmp_path / "a.wav").duration_ms == 100


def test_a_shipped_clip_needs_no_file_descriptor():
    names = [path.stem for path in ROOT.glob("bridge/audio/sounds/*.wav")]
    code = f"""
import resource
from bridge.audio.clips import shipped_clip
from bridge.audio.formats import pcm16
resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))
print(sum(bool(shipped_clip(name).in_format(pcm16(24000))) for name in {names}))
"""
    output = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert (output.stdout, output.stderr) == (f"{len(names)}\n", "")


@pytest.mark.parametrize("line_format", [MULAW, ALAW, pcm16(16000), pcm16(24000)])
def test_a_recording_is_recognised_in_a_call_and_the_same_voice_is_not(line_format):
    names = ["echo-greeting", "goodbye", "still-there", "transferring"]
    before = b"".join(shipped_clip(name).in_format(line_format) for name in names)
    before += line_format.silence(line_format.sample_bytes * 801)
    apology = shipped_clip("apology")
    assert Clip(before + apology.in_format(line_format), line_format).contains(apology)
    assert not Clip(before, line_format).contains(apology)
    assert not Clip(before[:2000], line_format).contains(apology)
