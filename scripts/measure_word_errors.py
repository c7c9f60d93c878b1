"""Word errors on recorded human speech: on the G.711 audio itself, and through the bridge.

Each recording is one call from the simulated phone, in real time. The model recognises what
reaches it and says the same audio back, and what the phone then hears is recognised too.
Needs the Debian packages pocketsphinx-testdata, asterisk-core-sounds-en and its -wav.
"""

import argparse
import asyncio
import gzip
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import uvloop

from bridge import logs
from bridge.audio.clips import Clip, read_clip
from bridge.audio.formats import MULAW
from bridge.call.call import Call
from bridge.call.events import CallEvent, Said
from bridge.call.transcript import Entry
from bridge.config import parse_config
from bridge.echo.responder import Echo
from bridge.echo.server import serving
from bridge.local.options import Models
from bridge.server import Service
from bridge.testing import Phone

SPHINX = Path("/usr/share/pocketsphinx/test/data")
PROMPTS = Path("/usr/share/asterisk/sounds/en_US_f_Allison")
PROMPT_TEXTS = Path("/usr/share/doc/asterisk-core-sounds-en/core-sounds-en.txt.gz")
_DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
_SPELLED = {str(value): word for value, word in enumerate(_DIGITS)} | {"mr": "mister"}
_CALLS_AT_ONCE = 12
_END_OF_TURN_MS = 1200  # longer than the pauses within a recording


def as_g711(path: Path) -> Clip:
    return Clip(read_clip(path).in_format(MULAW), MULAW)


def sphinx_recordings() -> list[tuple[str, Clip]]:
    return [
        (text, as_g711(listing.with_name(f"{name}.wav")))
        for listing in (SPHINX / "librivox/transcription", SPHINX / "cards/cards.transcription")
        for text, name in re.findall(r"<s>(.*)</s> \((.*)\)", listing.read_text())
    ]


def prompt_recordings(count: int) -> list[tuple[str, Clip]]:
    """The first prompts of 4 to 20 words that have no figures or notes in their transcript."""
    listing = gzip.decompress(PROMPT_TEXTS.read_bytes()).decode()
    found = [
        (text, path)
        for name, text in re.findall(r"^([\w-]+): ([A-Za-z ,.?']+)$", listing, re.MULTILINE)
        if 4 <= len(words(text)) <= 20 and (path := PROMPTS / f"{name}.wav").exists()
    ]
    return [(text, as_g711(path)) for text, path in found[:count]]


def words(text: str) -> list[str]:
    return [_SPELLED.get(word, word) for word in re.findall(r"[a-z0-9']+", text.lower())]


def word_errors(said: str, recognised: str) -> int:
    """Substitutions, deletions and insertions."""
    heard = words(recognised)
    row = list(range(len(heard) + 1))
    for word in words(said):
        above, row = row, [row[0] + 1]
        for at, other in enumerate(heard):
            row.append(min(above[at] + (word != other), above[at + 1] + 1, row[at] + 1))
    return row[-1]


class _Listener(Echo):
    def __init__(self, recognise: Callable[[Clip], str]) -> None:
        self._recognise, self._worker = recognise, ThreadPoolExecutor(1)

    async def transcribe(self, speech: Clip) -> str:
        return await asyncio.wrap_future(self._worker.submit(self._recognise, speech))


async def through_bridge(
    recognise: Callable[[Clip], str], clips: Sequence[Clip], audio: str
) -> list[tuple[str, Clip]]:
    """For each clip, the bridge's transcript of the caller, and the sound that came back."""
    said: dict[str, set[Entry]] = {}
    room = asyncio.Semaphore(_CALLS_AT_ONCE)

    def keep(call: Call, event: CallEvent) -> None:
        if isinstance(event, Said) and event.entry.speaker == "caller":
            said.setdefault(call.facts.from_number, set()).add(event.entry)

    async def ring(number: str, clip: Clip) -> tuple[str, Clip]:
        async with room, Phone.ring(config, url=service.local_url, from_number=number) as phone:
            await asyncio.sleep(0.5)
            await phone.say(clip)
            await phone.wait_for_agent(60)
            await phone.wait_for_silence(1)
        return " ".join(entry.text for entry in sorted(said.get(number, ()))), phone.heard

    async with serving(_Listener(recognise)) as url:
        model = {"provider": "local", "url": url, "audio": audio, "max_sessions": 100}
        model["turn_detection"] = {"silence_duration_ms": _END_OF_TURN_MS}
        tables = {
            "server": {"port": 0, "max_lag_ms": 60_000},
            "records": {"enabled": False},
            "carriers": {"twilio": {"auth_token": "made-up", "api_url": "http://127.0.0.1"}},
            "agents": {
                "default": {"speak_first": False, "recovery": {"mute_s": 60}, "model": model}
            },
        }
        config = parse_config(tables, Path("callbridge.toml"), {})
        async with Service(config, [keep]) as service:
            return await asyncio.gather(*(ring(f"+1555{at:07}", c) for at, c in enumerate(clips)))


async def main(transcriber: str, prompts: int) -> None:
    from bridge.local.recogniser import Recogniser  # the rest is of use without the local extra

    logs.configure("error")
    recognise = Recogniser(transcriber)
    texts, clips = zip(*sphinx_recordings(), *prompt_recordings(prompts), strict=True)
    total = sum(len(words(text)) for text in texts)
    print(f"{len(clips)} recordings, {total} words")

    def errors_in(recognised: Sequence[str]) -> list[int]:
        return [word_errors(*pair) for pair in zip(texts, recognised, strict=True)]

    def report(path: str, errors: list[int]) -> None:
        changes = [ours - theirs for ours, theirs in zip(errors, direct, strict=True)]
        print(
            f"{path:34}{sum(errors):4} errors ({sum(errors) / total:.1%}); recordings better:"
            f" {sum(each < 0 for each in changes)}, worse: {sum(each > 0 for each in changes)}",
            flush=True,
        )

    report("G.711, directly", direct := errors_in([recognise(clip) for clip in clips]))
    for audio in ("auto", "pcm16"):
        heard, returned = zip(*await through_bridge(recognise, clips, audio), strict=True)
        report(f'audio = "{audio}", at the model', errors_in(heard))
        report(f'audio = "{audio}", there and back', errors_in([recognise(c) for c in returned]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--transcriber", default=Models.transcriber)
    parser.add_argument("--prompts", type=int, default=90, help="how many of Asterisk's to use")
    uvloop.run(main(**vars(parser.parse_args())))
