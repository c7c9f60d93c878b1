"""Measures the speech detector on simulated G.711 lines, with recorded voices.

Prints the tables in docs/barge-in-detection.md, which gives the method and the packages needed.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from bridge.audio.clips import read_clip
from bridge.audio.formats import MULAW, PCM_8K, AudioFormat
from bridge.audio.resample import resample_clip
from bridge.audio.speech import SpeechDetector, prepare
from bridge.audio.tones import KEYS, keypad_tone

Samples = NDArray[np.float64]

RATE_HZ = 8000
AGENT_LEVEL = 3000  # every level is an RMS on the 16-bit scale; this one is -21 dBFS
QUIET_LEVEL = 30  # a quiet voice is 10 dB above this, at -51 dBFS
LINE_HISS_LEVEL = 10  # under every condition
JITTER_MS = 40
CALL_S = 20
DEADLINE_MS = 200

SOUNDS = Path("/usr/share/asterisk/sounds")
VOICES = {
    "held-out": [
        SOUNDS / "fr_CA_f_June",
        SOUNDS / "it_IT_m_Carlo",
        SOUNDS / "it_IT_f_Menardi",
    ],
    "tuning": [
        SOUNDS / "en_US_f_Allison",
        SOUNDS / "ru_RU_f_IvrvoiceRU",
        Path("/usr/share/pocketsphinx/test/data"),
    ],
}
NOT_SPEECH = ("beep", "tone", "silence", "monkeys", "confbridge-join", "confbridge-leave")


def rms(samples: Samples) -> float:
    return float(np.sqrt(np.mean(np.square(samples))))


def levels(samples: Samples) -> Samples:
    """The RMS of each 10 ms."""
    return np.sqrt(np.square(samples[: len(samples) // 80 * 80]).reshape(-1, 80).mean(axis=1))


def speech_level(samples: Samples) -> float:
    """The RMS without the pauses, which are whatever lies 16 dB or more below the overall RMS."""
    each = levels(samples)
    return rms(each[each > rms(each) / 6.3])


def filtered(samples: Samples, response: Callable[[Samples], Samples]) -> Samples:
    size = 1 << (len(samples) + 800).bit_length()
    spectrum = np.fft.rfft(samples, size) * response(np.fft.rfftfreq(size, 1 / RATE_HZ) + 1e-6)
    return np.fft.irfft(spectrum)[: len(samples)]


def phone_band(hz: Samples) -> Samples:
    return 1 / np.sqrt((1 + (300 / hz) ** 8) * (1 + (hz / 3400) ** 16))


@cache
def recordings(voice: Path) -> list[Path]:
    paths = sorted(path for path in voice.rglob("*.wav") if path.stat().st_size > 1000)
    if not paths:
        raise SystemExit(f"no recordings in {voice}: see docs/barge-in-detection.md")
    return [path for path in paths if not any(word in str(path) for word in NOT_SPEECH)]


def read_samples(path: Path) -> Samples:
    samples = np.frombuffer(read_clip(path).in_format(PCM_8K), "<i2")
    return samples - samples.mean()


def utterance(rng: Generator, voice: Path) -> Samples:
    """One of its recordings, at a speech level of 1."""
    paths = recordings(voice)
    samples = read_samples(paths[rng.integers(len(paths))])
    return samples / speech_level(samples)


def monologue(rng: Generator, voice: Path, size: int) -> Samples:
    """Recordings end to end, without the silence around each."""
    speech = np.zeros(0)
    while len(speech) < size:
        samples = utterance(rng, voice)
        audible = np.flatnonzero(np.abs(samples) > 0.05)
        speech = np.concatenate([speech, samples[audible[0] : audible[-1]]])
    return speech[:size]


# Each disturbance takes the agent's audio, and gives as many samples at a level of 1.


def hiss(rng: Generator, agent: Samples) -> Samples:
    return rng.normal(size=len(agent))


def loud_noise(rng: Generator, agent: Samples) -> Samples:
    """From white to the rumble of a car."""
    slope = rng.uniform(0, 1)
    noise = filtered(hiss(rng, agent), lambda hz: phone_band(hz) / hz**slope)
    return noise / rms(noise)


def hum(mains_hz: int) -> Callable[[Generator, Samples], Samples]:
    def make(rng: Generator, agent: Samples) -> Samples:
        """All harmonics, the odd ones, or the even ones that a rectifier makes."""
        first, step = ((1, 1), (1, 2), (2, 2))[rng.integers(3)]
        slope, phase = rng.uniform(0.5, 1.5), np.linspace(0, 2 * np.pi, 4096)
        cycle = sum(
            np.sin(n * phase + rng.uniform(0, 2 * np.pi)) * rng.uniform(0.3, 1) / n**slope
            for n in range(first, 40, step)
        )
        cycles = np.arange(len(agent)) * (mains_hz + rng.uniform(-0.1, 0.1)) / RATE_HZ
        return np.interp(cycles % 1 * 2 * np.pi, phase, cycle) / rms(cycle)

    return make


def clicks(rng: Generator, agent: Samples) -> Samples:
    """Three a second at random, each a snap or a ringing knock; the level is that over 20 ms."""
    track, age = np.zeros(len(agent)), np.arange(400)
    for at in rng.integers(len(track) - len(age), size=3 * len(track) // RATE_HZ):
        ring = np.cos(2 * np.pi * rng.uniform(300, 3000) * age / RATE_HZ)
        click = ring if rng.random() < 0.5 else rng.normal(size=len(age))
        click *= np.exp(-age / rng.uniform(2, 50))
        track[at : at + len(age)] += click / rms(click[:160]) * rng.uniform(0.3, 1.5)
    return track


def keypad(rng: Generator, agent: Samples) -> Samples:
    """Keys held for 40 to 300 ms, 50 to 800 ms apart."""
    track = np.zeros(0)
    while len(track) < len(agent):
        pcm = keypad_tone(rng.choice(list(KEYS)), int(rng.integers(40, 300))).audio
        tone = np.frombuffer(pcm, "<i2").astype(np.float64)
        track = np.concatenate([track, np.zeros(rng.integers(400, 6400)), tone / rms(tone)])
    return track[: len(agent)]


def echo(rng: Generator, agent: Samples) -> Samples:
    """100 to 400 ms late, through the phone band and a path that rings for 8 ms."""
    path = rng.normal(size=64) * np.exp(-np.arange(64) / rng.uniform(1, 12))
    returned = filtered(np.convolve(agent, path), phone_band)
    returned = np.concatenate([np.zeros(rng.integers(800, 3201)), returned])[: len(agent)]
    return returned / speech_level(returned)


@dataclass(frozen=True)
class Condition:
    make: Callable[[Generator, Samples], Samples]
    level: float  # a normal voice is 10 dB above this


CONDITIONS = {
    "Line hiss": Condition(hiss, 300),
    "Mains hum, 50 Hz": Condition(hum(50), 600),
    "Mains hum, 60 Hz": Condition(hum(60), 600),
    "Steady loud noise": Condition(loud_noise, 1500),
    "Clicks": Condition(clicks, 1500),
    "Keypad tones": Condition(keypad, 1500),
    "Echo, 20 dB down": Condition(echo, AGENT_LEVEL / 10),
}


def to_pcm(samples: Samples) -> bytes:
    return np.rint(samples).clip(-32768, 32767).astype("<i2").tobytes()


def listen(
    rng: Generator,
    inbound: Samples,
    agent: Samples,
    audio_format: AudioFormat = MULAW,
    chunk_ms: float = 20,
) -> Iterator[tuple[float, SpeechDetector]]:
    """Play a line to a new detector, and yield it with the time after each chunk."""
    lead_ms, now_ms, jitter = 2000, 0.0, rng.spawn(1)[0]
    agent_pcm = PCM_8K.silence(PCM_8K.byte_count(lead_ms)) + to_pcm(agent)

    def played(duration_ms: int) -> bytes:
        end = PCM_8K.byte_count(lead_ms + now_ms + jitter.uniform(-JITTER_MS, JITTER_MS))
        size = PCM_8K.byte_count(duration_ms)
        window = agent_pcm[end - size : end].ljust(size, b"\0")
        return window if window.strip(b"\0") else b""

    detector = SpeechDetector(audio_format, played)
    audio = audio_format.encode(resample_clip(to_pcm(inbound), RATE_HZ, audio_format.rate_hz))
    size = audio_format.byte_count(chunk_ms)
    for at in range(0, len(audio), size):
        now_ms = audio_format.duration_ms(at + size)
        detector.hear(audio[at : at + size])
        yield now_ms, detector


def disturbed_line(
    rng: Generator, condition: Condition, level: float, voice: Path, duration_s: int
) -> tuple[Samples, Samples]:
    """The disturbance at that level, and the agent's audio."""
    agent_level = 10 * level if condition.make is echo else AGENT_LEVEL
    agent = monologue(rng, voice, duration_s * RATE_HZ) * agent_level
    return condition.make(rng, agent) * level, agent


def false_pauses(rng: Generator, condition: Condition, voices: list[Path], calls: int) -> int:
    count = 0
    for call in range(calls):
        level = np.exp(rng.uniform(np.log(QUIET_LEVEL), np.log(3 * condition.level)))
        noise, agent = disturbed_line(rng, condition, level, voices[call % len(voices)], CALL_S)
        if rng.random() < 0.5 and condition.make is not echo:
            noise[: rng.integers(RATE_HZ, 3 * RATE_HZ)] = 0
        inbound = noise + hiss(rng, agent) * LINE_HISS_LEVEL * 10 ** rng.uniform(0, 1)
        speaking = [detector.speaking for _, detector in listen(rng, inbound, agent)]
        count += np.count_nonzero(np.diff(np.array([False, *speaking], int)) == 1)
    return count


def onset_delay_ms(rng: Generator, condition: Condition, level: float, voices: list[Path]) -> float:
    """How long after a caller's onset the detector rose; infinite if it did not."""
    caller_voice, agent_voice = (voices[n] for n in rng.permutation(len(voices))[:2])
    speech = utterance(rng, caller_voice)[: 2 * RATE_HZ]
    if rng.random() < 0.5:
        speech = filtered(speech, phone_band)
    speech /= speech_level(speech)
    start = rng.integers(2 * RATE_HZ, 3 * RATE_HZ)
    onset_ms = start / 8 + 10 * np.argmax(levels(speech) > 10**-0.5)
    noise, agent = disturbed_line(rng, condition, level, agent_voice, 5)
    inbound = noise + hiss(rng, agent) * LINE_HISS_LEVEL
    inbound[start : start + len(speech)] += speech * np.hypot(level, LINE_HISS_LEVEL) * 10**0.5
    was_speaking = False
    for now_ms, detector in listen(rng, inbound, agent):
        if detector.speaking and not was_speaking and now_ms > start / 8:
            return float(now_ms - onset_ms)
        was_speaking = detector.speaking
    return np.inf


def cut_in_delays_ms(rng: Generator, voice: Path) -> Iterator[float]:
    """For each recording, cut in at its first loud sample over a tone: first frame to rise."""
    tone = 8000 * np.sin(2 * np.pi * 440 * np.arange(3 * RATE_HZ) / RATE_HZ)
    for path in recordings(voice):
        speech = read_samples(path)
        if len(loud := np.flatnonzero(np.abs(speech) > 4000)):
            inbound = np.concatenate([rng.normal(0, 30, RATE_HZ), speech[loud[0] :][:RATE_HZ]])
            rises = (now_ms for now_ms, heard in listen(rng, inbound, tone) if heard.speaking)
            yield next(rises, np.inf) - 1020


def cost_us(inbound: Samples, agent: Samples) -> float:
    """CPU time for each 20 ms frame, at the best of five runs."""
    audio, agent_pcm, times_s = MULAW.encode(to_pcm(inbound)), bytes(32000) + to_pcm(agent), []
    frames = [(32320 + 2 * at, audio[at : at + 160]) for at in range(0, len(audio), 160)]
    end = 0
    for _ in range(5):
        hear = SpeechDetector(MULAW, lambda ms: agent_pcm[end - 16 * ms : end]).hear  # noqa: B023
        started = time.process_time()
        for end, frame in frames:  # noqa: B007
            hear(frame)
        times_s.append(time.process_time() - started)
    return min(times_s) / len(frames) * 1e6


def print_costs(rng: Generator, voices: list[Path]) -> None:
    agent, caller = (monologue(rng, voice, 60 * RATE_HZ) * AGENT_LEVEL for voice in voices[:2])
    noise, silence = hiss(rng, agent) * 30, np.zeros(len(agent))
    print("\n| The line carries | CPU per frame |\n|---|---|")
    for name, inbound, played in (
        ("Noise", noise, agent),
        ("The caller", noise + caller, silence),
        ("The agent's echo", noise + echo(rng, agent) * AGENT_LEVEL / 10, agent),
    ):
        print(f"| {name} | {cost_us(inbound, played):.1f} µs |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--voices", choices=VOICES, default="held-out")
    parser.add_argument("--minutes", type=int, default=120, help="of agent speech per condition")
    parser.add_argument("--onsets", type=int, default=1000, help="per condition and loudness")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    voices = VOICES[args.voices]
    prepare()

    print("| Condition | False pauses per 10 min | Normal voice | Quiet voice |\n|---|---|---|---|")
    for name, condition in CONDITIONS.items():
        rng = np.random.default_rng(args.seed)
        count = false_pauses(rng, condition, voices, args.minutes * 60 // CALL_S)
        cells = [name, f"{count * 10 / args.minutes:.1f}"]
        for level in (condition.level, QUIET_LEVEL):
            delays = [onset_delay_ms(rng, condition, level, voices) for _ in range(args.onsets)]
            caught = np.mean(np.array(delays) <= DEADLINE_MS)
            cells.append(f"{caught:.1%}, {np.median(delays):.0f} ms")
        print(f"| {' | '.join(cells)} |", flush=True)

    print(
        "\n| Voice | Recordings | Median | Within 100 ms | Within 150 ms |\n|---|---|---|---|---|"
    )
    for voice in voices:
        delays = np.array(list(cut_in_delays_ms(rng, voice)))
        shares = f"{np.mean(delays <= 100):.1%} | {np.mean(delays <= 150):.1%}"
        print(f"| {voice.name} | {len(delays)} | {np.median(delays):.0f} ms | {shares} |")
    print_costs(rng, voices)


if __name__ == "__main__":
    main()
