"""Recordings: reading any ordinary sound file, and writing WAV."""

import os
import re
import wave
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import audioop
import numpy as np
import soundfile
from numpy.typing import NDArray

from bridge.audio.formats import ALAW, MULAW, PCM_8K, AudioFormat, pcm16
from bridge.audio.resample import BLOCK_FRAMES, resample_blocks, resample_clip

MAX_CLIP_S = 600
_MAX_RATE_HZ = 24_000  # the most that a model speaks at
_G711_FILES = {"ULAW": MULAW, "ALAW": ALAW}
_MAX_TAG_BYTES = 2048
_SAME_SOUND = 0.7  # a correlation
_SILENT_SWING = 64  # from peak to peak, out of 65,536: -60 dBFS
# How libsndfile's log shows a chunk that is longer than the file. It reads the rest unasked.
_SHORT_CHUNK = re.compile(
    r"(?im)^ *(?:data|SSND|data size|riff|riff size) *: (\d+) \(should be (\d+)"
)
_UNKNOWN_LENGTH = 0x7F00_0000  # a program that writes to a pipe states this many bytes or more
_MAX_HEADER_BYTES = 64  # some programs count the header as sound
_CONVERT = "save it again as WAV, as `ffmpeg -i FILE new.wav` does"


class ClipError(ValueError):
    """A file cannot be used as a clip; the message names it and says why."""


@dataclass(frozen=True)
class Clip:
    audio: bytes = field(repr=False)
    format: AudioFormat
    _converted: dict[AudioFormat, bytes] = field(default_factory=dict, repr=False, compare=False)

    @property
    def duration_ms(self) -> float:
        return self.format.duration_ms(len(self.audio))

    @property
    def is_silent(self) -> bool:
        lowest, highest = audioop.minmax(self.format.decode(self.audio), 2)
        return bool(highest - lowest < _SILENT_SWING)

    def in_format(self, target: AudioFormat) -> bytes:
        if target == self.format:
            return self.audio
        if target not in self._converted:
            pcm = resample_clip(self.format.decode(self.audio), self.format.rate_hz, target.rate_hz)
            self._converted[target] = target.encode(pcm)
        return self._converted[target]

    def contains(self, other: Clip) -> bool:
        """Whether the other's loudest second is in this one, through whatever codec."""
        whole, part = (np.frombuffer(c.in_format(PCM_8K), "<i2") * 1.0 for c in (self, other))
        size = min(len(part), PCM_8K.rate_hz)
        if len(whole) < size:
            return False
        start = int(_energies(part, size).argmax())
        part = part[start : start + size]
        spectrum = np.fft.rfft(whole) * np.fft.rfft(part, len(whole)).conj()
        products = np.fft.irfft(spectrum, len(whole))[: len(whole) - size + 1]
        norms = np.sqrt((_energies(whole, size) + size) * (part @ part + size))
        return bool((products / norms).max() > _SAME_SOUND)


def _energies(samples: NDArray[np.float64], size: int) -> NDArray[np.float64]:
    """Of each run of that many samples."""
    sums = np.concatenate(([0.0], np.cumsum(np.square(samples))))
    return sums[size:] - sums[:-size]


def read_clip(path: Path) -> Clip:
    """Read a sound file of any rate, depth and channel count, as mono of 24 kHz at most."""
    try:
        with path.open("rb", 0) as raw, _SoundStream(os.dup(raw.fileno())) as file:
            rate_hz, subtype = min(file.samplerate, _MAX_RATE_HZ), file.subtype
            pcm = resample_blocks(_mono_blocks(file, path), file.samplerate, rate_hz)
            unread_bytes = path.stat().st_size - raw.tell() if raw.seekable() else 0
            # Written to a pipe, a file cannot say how long it is, and libsndfile stops too soon.
            if unread_bytes > _MAX_TAG_BYTES and (file.format == "MP3" or not pcm):
                raise ClipError(f"{path} does not give its true length; {_CONVERT}")
            if raw.seekable() and _is_cut_short(file, len(pcm) / 2 / rate_hz, path):
                raise ClipError(
                    f"{path} is cut short; copy it again, or if it is whole, {_CONVERT}"
                )
    except OSError as error:
        raise ClipError(f"cannot read {path}: {error.strerror}") from None
    except soundfile.LibsndfileError:
        raise ClipError(f"{path} is not a whole WAV, FLAC, Ogg or MP3 file; {_CONVERT}") from None
    if not pcm:
        raise ClipError(f"{path} holds no sound")
    audio_format = _G711_FILES.get(subtype) if rate_hz == 8000 else None
    audio_format = audio_format or pcm16(rate_hz)
    return Clip(audio_format.encode(pcm), audio_format)


class _SoundStream(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        """Or else soundfile seeks after each read, which garbles an MP3."""
        return False


def _mono_blocks(file: _SoundStream, path: Path) -> Iterator[NDArray[np.float64]]:
    weights, count = np.full(file.channels, 32768 / file.channels), 0
    size = BLOCK_FRAMES // file.channels
    # Never past its end, where a whole Ogg file would be logged as cut short.
    while count < file.frames:
        block = file.read(min(size, file.frames - count), "float64", always_2d=True)
        if not len(block):
            return
        if (count := count + len(block)) > MAX_CLIP_S * file.samplerate:
            raise ClipError(f"{path} is longer than the limit of {MAX_CLIP_S} s")
        if file.subtype in ("FLOAT", "DOUBLE"):  # one wild sample would spoil its neighbours
            block = np.nan_to_num(block).clip(-1, 1)
        yield block @ weights


def _is_cut_short(file: soundfile.SoundFile, read_s: float, path: Path) -> bool:
    if file.format == "OGG":
        return "end-of-stream" in file.extra_info.lower()
    if file.format == "MP3":  # without one of these tags, its length is a guess
        is_short = read_s < file.frames / file.samplerate - 0.1
        return is_short and re.search(rb"\0{9}(Xing|Info)", path.read_bytes()) is not None
    return any(
        int(present) + _MAX_HEADER_BYTES < int(stated) < _UNKNOWN_LENGTH
        for stated, present in _SHORT_CHUNK.findall(file.extra_info)
    )


# Read on import: when a call needs the apology, there may be no file descriptor to spare.
_SHIPPED = {path.stem: read_clip(path) for path in Path(__file__).with_name("sounds").glob("*.wav")}


def shipped_clip(name: str) -> Clip:
    """One of the recordings in `sounds/`."""
    return _SHIPPED[name]


def interleave(left_pcm: bytes, right_pcm: bytes) -> bytes:
    """Two PCM16 tracks as stereo, the shorter padded with silence."""
    size = max(len(left_pcm), len(right_pcm))
    left = audioop.tostereo(left_pcm.ljust(size, b"\0"), 2, 1, 0)
    stereo: bytes = audioop.add(left, audioop.tostereo(right_pcm.ljust(size, b"\0"), 2, 0, 1), 2)
    return stereo


def write_stereo_wav(path: Path, left_pcm: bytes, right_pcm: bytes, rate_hz: int) -> None:
    with path.open("wb") as raw, wave.open(raw, "wb") as file:
        file.setparams((2, 2, rate_hz, 0, "NONE", ""))
        file.writeframes(interleave(left_pcm, right_pcm))
