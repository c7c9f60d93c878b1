"""Measures barge-in: whole calls through a running bridge, made of labelled recordings.

Prints the table in docs/barge-in-detection.md, which gives the method and the folder's layout.
"""

import argparse
import asyncio
import itertools
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import uvloop

from bridge.audio.clips import ClipError
from scripts.detection import signals
from scripts.detection.provider import Habits
from scripts.detection.rig import Echo, Recording, Rig, Speech
from scripts.detection.scenes import CALLER_DBFS, ECHO_TRIAL_S, Outcome, Scenes, shipped

FOLDERS = ("lines", "backchannels", "interruptions", "noises")
SOUND_FILES = (".wav", ".flac", ".ogg", ".mp3")
DEADLINE_S = 0.2
ECHO_GAINS_DB, ECHO_DELAYS_S = (-8, -11, -14), (0.1, 0.25, 0.4, 0.6)

Recordings = Sequence[Recording]
Rows = dict[str, str]


def read_folder(root: Path) -> dict[str, list[Recording]]:
    labels = json.loads((root / "labels.json").read_bytes())
    recordings = {name: [] for name in FOLDERS}
    for name in FOLDERS:
        for path in sorted((root / name).glob("*")):
            key = f"{name}/{path.name}"
            if path.suffix.lower() not in SOUND_FILES:
                continue
            if name != "noises" and not labels.get(key):
                raise ValueError(f"labels.json says nothing of {key}")
            speech = [
                Speech(each["start_s"], each["end_s"], each["text"], each.get("onset_s"))
                for each in labels.get(key, ())
            ]
            recordings[name].append(Recording(key, signals.read_samples(path), speech))
    if not any(recordings.values()):
        raise ValueError(f"there are no recordings in {', '.join(FOLDERS)}")
    return recordings


def share(flags: Sequence[bool]) -> str:
    return f"{sum(flags)} of {len(flags)} ({np.mean(flags):.0%})" if flags else "none tried"


def talk_over(times_s: Sequence[float | None]) -> str:
    known_s = [each for each in times_s if each is not None]
    median = f", median {np.median(known_s) * 1000:.0f} ms" if known_s else ""
    return share([each <= DEADLINE_S for each in known_s]) + median


def got_through(outcomes: Sequence[Outcome]) -> str:
    return share([each.is_ended and each.is_answered for each in outcomes])


class Measurement:
    def __init__(self, scenes: Scenes, recordings: dict[str, list[Recording]]) -> None:
        self._scenes, self._recordings = scenes, recordings
        self.details: list[object] = []

    async def lines(self, lines: Recordings) -> Rows:
        calls = await self._all(map(self._scenes.converse, lines))
        pauses, minutes = sum(c.false_pauses for c in calls), sum(c.listening_s for c in calls) / 60
        answered, turns = sum(c.turns_answered for c in calls), sum(c.turns for c in calls)
        return {
            "Real calls: false pauses per 10 min": (
                f"{pauses * 10 / minutes:.1f} ({pauses} in {minutes:.1f} min)"
            ),
            "Real calls: silent within 200 ms": talk_over(
                [each for call in calls for each in call.talk_overs_s]
            ),
            "Real calls: the agent speaks again after a turn": f"{answered} of {turns}",
        }

    async def noises(self, noises: Recordings) -> Rows:
        outcomes = await self._all(self._scenes.overlap(n, again_in_silence=True) for n in noises)
        return {
            "Noises that pause the reply": share([each.is_paused for each in outcomes]),
            "Noises that end it or get an answer": share(
                [each.is_ended or each.is_answered for each in outcomes]
            ),
        }

    async def backchannels(self, backchannels: Recordings) -> Rows:
        outcomes = await self._all(map(self._scenes.overlap, backchannels))
        spared = [not (each.is_ended or each.is_answered) for each in outcomes]
        return {"Backchannels that leave the reply whole, with no answer": share(spared)}

    async def interruptions(self, interruptions: Recordings) -> Rows:
        outcomes = await self._all(map(self._scenes.overlap, interruptions))
        return {
            "Interruptions that end the reply and are answered": got_through(outcomes),
            "Interruptions: silent within 200 ms": talk_over([o.talk_over_s for o in outcomes]),
        }

    async def room(self, interruptions: Recordings) -> Rows:
        voices = np.concatenate([each.samples for each in interruptions[::-1]])
        room = signals.at_level(voices, signals.dbfs(CALLER_DBFS - 30))
        room += np.resize(self._scenes.hiss, len(room))
        outcomes = await self._all(
            self._scenes.overlap(each, after_s=10, background=room) for each in interruptions[:12]
        )
        return {
            "Faint voice in the room: replies with no pause": share(
                [not each.false_pauses for each in outcomes]
            ),
            "Faint voice in the room: silent within 200 ms": talk_over(
                [each.talk_over_s for each in outcomes]
            ),
        }

    async def echo(self, interruptions: Recordings) -> Rows:
        rng = np.random.default_rng(0)
        paths = [
            Echo(signals.echo_response(rng, self._scenes.voice) * signals.gain(db), delay_s)
            for db, delay_s in itertools.product(ECHO_GAINS_DB, ECHO_DELAYS_S * 2)
        ]
        outcomes = await self._all(
            self._scenes.overlap(recording, after_s=ECHO_TRIAL_S + rng.random(), echo=path)
            for path, recording in zip(paths, itertools.cycle(interruptions))
        )
        counts = [each.false_pauses for each in outcomes]
        return {
            f"Echo: times that the agent cuts itself off in {ECHO_TRIAL_S} s": (
                f"{sum(counts)} in {len(counts)} calls, at most {max(counts)} in one"
            ),
            "Echo: a caller who speaks over it gets through": got_through(outcomes),
            "Echo: silent within 200 ms": talk_over([each.talk_over_s for each in outcomes]),
        }

    async def _all(self, calls) -> list:
        results = await asyncio.gather(*calls)
        self.details += results
        return results


SCENES = {name: name for name in FOLDERS} | {"room": "interruptions", "echo": "interruptions"}


async def measure(args: argparse.Namespace, recordings: dict[str, list[Recording]]) -> None:
    transcript_after_s = None if args.no_transcripts else args.transcript_after_s
    habits = Habits(transcript_after_s, args.always_cancels, args.fooled)
    voice = np.concatenate([shipped(name) for name in ("echo-greeting", "apology", "goodbye")])
    voice = signals.read_samples(args.agent_voice) if args.agent_voice else voice
    async with Rig(args.calls).running() as rig:
        measurement = Measurement(Scenes(rig, habits, voice), recordings)
        wanted = [name for name in args.only if recordings[SCENES[name]]]
        tables = await asyncio.gather(
            *(getattr(measurement, name)(recordings[SCENES[name]]) for name in wanted)
        )
    if args.verbose:
        print(*measurement.details, sep="\n")
    print("| On the line | Result |\n|---|---|")
    for table in tables:
        print(*(f"| {what} | {result} |" for what, result in table.items()), sep="\n")
    lag_ms = np.quantile(rig.lags_s, 0.99) * 1000
    print(f"\nThe rig itself ran {lag_ms:.0f} ms late at p99. Above 20, use fewer --calls.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help=f"with labels.json and any of {FOLDERS}")
    parser.add_argument("--only", nargs="+", choices=SCENES, default=list(SCENES))
    parser.add_argument("--calls", type=int, default=30, help="at a time")
    parser.add_argument("--agent-voice", type=Path, help="a recording for the agent to speak")
    parser.add_argument("--verbose", action="store_true", help="a line for each call")
    provider = parser.add_argument_group("how the provider behaves")
    provider.add_argument("--transcript-after-s", type=float, default=0.3)
    provider.add_argument("--no-transcripts", action="store_true")
    provider.add_argument("--always-cancels", action="store_true", help="its reply, at any speech")
    provider.add_argument("--fooled", action="store_true", help="it takes all sound for speech")
    args = parser.parse_args()
    try:
        recordings = read_folder(args.folder)
    except (OSError, ClipError, ValueError) as error:
        raise SystemExit(f"{args.folder}: {error}") from None
    except KeyError as error:
        raise SystemExit(f"{args.folder}: an entry in labels.json lacks {error}") from None
    uvloop.run(measure(args, recordings))


if __name__ == "__main__":
    main()
