"""Whole calls, each of which tries one recording, and what the caller got."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

import numpy as np

from bridge.audio.clips import shipped_clip
from bridge.audio.formats import MULAW, PCM_8K
from scripts.detection.provider import Habits, Provider
from scripts.detection.rig import Echo, Line, Recording, Rig, Speech
from scripts.detection.signals import RATE_HZ, Samples, at_level, dbfs, hiss, to_pcm

CALLER_DBFS = -26
AGENT_DBFS = -20
ECHO_TRIAL_S = 30
_BEFORE_SPEECH_S, _AFTER_SPEECH_S = 0.3, 1.0  # a pause within this of labelled speech is no fault
_NUDGE_WITHIN_S = 4.5  # twice this and a noise must end before the agent asks who is there


def shipped(name: str) -> Samples:
    return np.frombuffer(shipped_clip(name).in_format(PCM_8K), "<i2").astype(np.float64)


@dataclass
class Conversation:
    false_pauses: int = 0
    listening_s: float = 0  # outside the caller's speech
    talk_overs_s: list[float] = field(default_factory=list)
    turns: int = 0
    turns_answered: int = 0


@dataclass
class Outcome:
    name: str
    is_paused: bool
    is_ended: bool  # the caller never got the rest
    is_answered: bool
    talk_over_s: float | None = None
    false_pauses: int = 0  # before the recording was played


class Scenes:
    def __init__(self, rig: Rig, habits: Habits, agent_voice: Samples) -> None:
        self._rig, self._habits, self.voice = rig, habits, agent_voice
        self._voice = MULAW.encode(to_pcm(at_level(agent_voice, dbfs(AGENT_DBFS))))
        self._answer = MULAW.encode(to_pcm(shipped("transferring")))
        self.hiss = hiss(np.random.default_rng(0), 5 * RATE_HZ) * dbfs(-65)
        question = at_level(shipped("demo-question"), dbfs(CALLER_DBFS))
        words = Speech(0.05, len(question) / RATE_HZ - 0.1, "When are you open?")
        self._question = Recording("question", question, [words])

    async def converse(self, recording: Recording) -> Conversation:
        """One side of a real call. The agent talks whenever that caller does not."""
        provider = self._provider(reply_s=60)
        async with self._rig.call(provider, np.zeros(RATE_HZ)) as line:
            await provider.greet()
            await line.until_agent_starts()
            speech = line.say(recording)
            await asyncio.sleep(recording.duration_s + 3)
        spans = [(s.start_s - _BEFORE_SPEECH_S, s.end_s + _AFTER_SPEECH_S) for s in speech]

        def is_outside(at_s: float) -> bool:
            return not any(start <= at_s <= end for start, end in spans)

        result = Conversation(sum(map(is_outside, line.flushes_s)))
        result.listening_s = (
            sum(map(is_outside, np.arange(1, recording.duration_s + 1, 0.01))) / 100
        )
        for each, following in zip(speech, [*speech[1:], None], strict=True):
            if each.onset_s and (silent_s := line.sounded_until_s(each.onset_s)):
                result.talk_overs_s.append(silent_s - each.onset_s)
            if following is None or following.start_s > each.end_s + 3:
                result.turns += 1
                result.turns_answered += line.sounded_until_s(each.end_s + 2.7) is not None
        return result

    async def overlap(
        self,
        recording: Recording,
        *,
        after_s: float = 1.5,
        background: Samples | None = None,
        echo: Echo | None = None,
        again_in_silence: bool = False,
    ) -> Outcome:
        """The caller asks something, and the recording comes that far into the agent's reply."""
        reply_s = after_s + recording.duration_s + 10
        async with self._replying(reply_s, background, echo) as line:
            await asyncio.sleep(after_s)
            false_pauses, began_s = len(line.flushes_s), line.now_s
            line.provider.answers_briefly = True
            speech = line.say(recording)
            await asyncio.sleep(recording.duration_s)
            await line.until_quiet(_NUDGE_WITHIN_S)
            outcome = Outcome(
                recording.name,
                is_paused=len(line.flushes_s) > false_pauses,
                is_ended=any(
                    (each.truncated_s or 0) > began_s and each.began_s < began_s
                    for each in line.provider.responses
                )
                or line.heard_s < reply_s - 0.1,
                is_answered=line.answer_heard_s is not None,
                false_pauses=false_pauses,
            )
            if again_in_silence:
                line.say(recording)
                await asyncio.sleep(recording.duration_s + _NUDGE_WITHIN_S)
                outcome.is_answered = line.answer_heard_s is not None
        if speech and (silent_s := line.sounded_until_s(speech[0].start_s)):
            outcome.talk_over_s = silent_s - (speech[0].onset_s or speech[0].start_s)
        return outcome

    @contextlib.asynccontextmanager
    async def _replying(
        self, reply_s: float, background: Samples | None, echo: Echo | None
    ) -> AsyncIterator[Line]:
        background = self.hiss if background is None else background
        async with self._rig.call(self._provider(reply_s), background, echo) as line:
            line.say(self._question)
            await line.until_agent_starts()
            yield line

    def _provider(self, reply_s: float) -> Provider:
        size = round(reply_s * RATE_HZ)
        reply = (self._voice * (1 + size // len(self._voice)))[:size]
        return Provider(self._habits, reply, self._answer)
