"""The sounds of a benchmark call. A format is an encoding and a rate."""

import math
import random
import struct
import wave
from functools import cache

import audioop

MULAW = ("mulaw", 8000)
LOUD = 2000
ROOM_LEVEL = 92  # -51 dBFS
TURN_FRAMES = 300  # one turn every 6 s


def bytes_per_ms(audio_format):
    return audio_format[1] / 1000 * (1 if audio_format == MULAW else 2)


def to_pcm(audio, audio_format):
    return audioop.ulaw2lin(audio, 2) if audio_format == MULAW else audio


def from_pcm(pcm, audio_format):
    return audioop.lin2ulaw(pcm, 2) if audio_format == MULAW else pcm


def is_loud(audio, audio_format):
    return audioop.max(to_pcm(audio, audio_format), 2) > LOUD


def first_above(pcm, level):
    return next(
        (at for at in range(0, len(pcm), 16) if audioop.max(pcm[at : at + 16], 2) > level), None
    )


@cache
def tone(audio_format, duration_ms, level=8000):
    rate_hz = audio_format[1]
    count = rate_hz * duration_ms // 1000
    samples = (int(level * math.sin(2 * math.pi * 440 * at / rate_hz)) for at in range(count))
    return from_pcm(struct.pack(f"<{count}h", *samples), audio_format)


@cache
def caller_frames(path, audio_format, has_room=False):
    """One turn in 20 ms frames: up to 1.5 s of speech from its first loud sample, then noise."""
    with wave.open(str(path)) as file:
        if (file.getframerate(), file.getnchannels(), file.getsampwidth()) != (8000, 1, 2):
            raise SystemExit(f"{path}: needs 8 kHz mono 16-bit WAV")
        pcm = file.readframes(file.getnframes())
    onset = first_above(pcm[:-320], 2 * LOUD)
    if onset is None:
        raise SystemExit(f"{path}: too quiet, needs a peak above {2 * LOUD}")
    noise = random.Random(0)
    pcm = pcm[onset : onset + 75 * 320]
    count = TURN_FRAMES * 160 - len(pcm) // 2
    between = struct.pack(f"<{count}h", *(int(noise.gauss(0, 30)) for _ in range(count)))
    if has_room:  # somebody talks far from the phone
        faint = audioop.mul(audioop.reverse(pcm, 2), 2, ROOM_LEVEL / audioop.rms(pcm, 2))
        between = audioop.add(between, (faint * TURN_FRAMES)[: len(between)], 2)
    pcm += between
    audio = from_pcm(
        audioop.ratecv(pcm + bytes(320), 2, 1, 8000, audio_format[1], None)[0], audio_format
    )
    size = int(20 * bytes_per_ms(audio_format))
    return [audio[at * size : (at + 1) * size] for at in range(TURN_FRAMES)]
