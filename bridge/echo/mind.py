"""What answers behind the Realtime server."""

import re
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from bridge.audio.clips import Clip, shipped_clip
from bridge.audio.formats import PCM_8K
from bridge.audio.tones import keypad_tone


@dataclass
class Turn:
    id: str
    role: Literal["user", "assistant"]
    text: str = ""
    speech: Clip | None = None  # a user's, until it has been answered
    length_ms: float = 0  # of an assistant's speech


class Mind(Protocol):
    async def transcribe(self, speech: Clip) -> str: ...

    def respond(self, instructions: str, turns: Sequence[Turn]) -> AsyncIterator[tuple[str, Clip]]:
        """The next reply, piece by piece: its words and their sound."""


class Echo:
    """Says back what it hears. It knows no words, only a few recordings."""

    async def transcribe(self, speech: Clip) -> str:
        return f"({speech.duration_ms / 1000:.1f} s of speech)"

    async def respond(
        self, instructions: str, turns: Sequence[Turn]
    ) -> AsyncIterator[tuple[str, Clip]]:
        last = turns[-1] if turns else Turn("", "user")
        if last.speech:
            yield await self.transcribe(last.speech), last.speech
        elif keys := re.search(r"keys: ([0-9*#A-D]+)", last.text):
            for key in keys[1]:
                yield key, Clip(keypad_tone(key).audio + bytes(1600), PCM_8K)
        elif re.search(r"goodbye|has to end", last.text):
            yield "Goodbye.", shipped_clip("goodbye")
        elif any(turn.role == "assistant" for turn in turns):
            yield "Are you still there?", shipped_clip("still-there")
        else:
            yield GREETING, shipped_clip("echo-greeting")


GREETING = (
    "Hello, this is the echo agent. Say something, and I will say it back. "
    "You can interrupt me at any time."
)
