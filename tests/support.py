"""Small things that many tests use. The sound helpers share no code with the bridge."""

import asyncio
import contextlib
import os
import shutil
import wave
from pathlib import Path

import audioop
import numpy as np
import pytest
import soundfile
import soxr
from aiohttp import web

ROOT = Path(__file__).parent.parent
MULAW, ALAW = ("mulaw", 8000), ("alaw", 8000)  # a format is an encoding and a rate


async def until(condition, timeout_s=15):
    """Wait for a condition and return its value. The deadline allows for a loaded machine."""
    deadline = asyncio.get_running_loop().time() + timeout_s
    while not (value := condition()):
        code = condition.__code__
        where = f"{Path(code.co_filename).name}:{code.co_firstlineno}"
        assert asyncio.get_running_loop().time() < deadline, f"never came true: {where}"
        await asyncio.sleep(0.005)
    return value


def program(name):
    """The path of an outside program. Without it a test skips, or in CI fails."""
    if path := shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin"):
        return path
    return cannot_run(f"{name} is not installed")


def cannot_run(why):
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(why)


@contextlib.asynccontextmanager
async def http_server(handler, tls=None):
    """Serves every request on loopback with one handler, and yields its host and port."""
    runner = web.ServerRunner(web.Server(handler), shutdown_timeout=0.2)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
    try:
        yield f"127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


def encode(pcm, audio_format):
    codec = {"mulaw": audioop.lin2ulaw, "alaw": audioop.lin2alaw}.get(audio_format[0])
    return codec(pcm, 2) if codec else pcm


def decode(audio, audio_format):
    codec = {"mulaw": audioop.ulaw2lin, "alaw": audioop.alaw2lin}.get(audio_format[0])
    return codec(bytes(audio), 2) if codec else bytes(audio)


def bytes_per_ms(audio_format):
    return audio_format[1] / 1000 * (2 if audio_format[0] == "pcm" else 1)


def tone(pitch_hz, duration_ms, audio_format=MULAW):
    seconds = np.arange(audio_format[1] * duration_ms // 1000) / audio_format[1]
    pcm = (8000 * np.sin(2 * np.pi * pitch_hz * seconds)).astype("<i2").tobytes()
    return encode(pcm, audio_format)


def tone_ms(audio, pitch_hz, audio_format=MULAW, purity=0.85):
    """For how long, to 10 ms, that pitch has that share of the audio's power."""
    pcm, size = decode(audio, audio_format), audio_format[1] // 100
    frames = np.frombuffer(pcm, "<i2", len(pcm) // 2 // size * size).reshape(-1, size) * 1.0
    probe = np.exp(2j * np.pi * pitch_hz * np.arange(size) / audio_format[1])
    share = np.abs(frames @ probe) ** 2 * 2 / size / (np.square(frames).sum(axis=1) + size * 1e5)
    return 10 * int((share > purity).sum())


def speech(audio_format=MULAW):
    """Two seconds of a synthetic voice, loud from its start."""
    samples, _ = soundfile.read(ROOT / "bridge/audio/sounds/goodbye.wav", dtype="int16")
    pcm = audioop.ratecv(samples.tobytes(), 2, 1, 8000, audio_format[1], None)[0]
    return encode(pcm, audio_format)


def recorded_speech():
    """Nearly three seconds of a man reading, in µ-law at -21 dBFS. The detector never learnt it."""
    paths = list(Path("/usr/share/pocketsphinx/test/data/librivox").glob("*0880.wav"))
    if not paths:
        cannot_run("pocketsphinx-testdata is not installed")
    pcm = soxr.resample(soundfile.read(paths[0], dtype="int16")[0], 16000, 8000)[2000:].tobytes()
    return encode(audioop.mul(pcm, 2, 2900 / audioop.rms(pcm, 2)), MULAW)


def write_wav(path, pcm, rate_hz=8000):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, rate_hz, 0, "NONE", ""))
        file.writeframes(pcm)
    return path
