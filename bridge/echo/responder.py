"""What answers behind the Realtime server."""

import re
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from bridge.audio.clips import Clip, shipped_clip
from bridge.audio.formats import PCM_8K
from bridge.audio.tones import keypad_tone

_MAX_KEYS = 64


@dataclass
class Turn:
    """One item of the conversation."""

    id: str
    role: Literal["user", "assistant"]
    text: str = ""
    speech: Clip | None = None  # a user's, until it has been answered
    length_ms: float = 0  # of an assistant's speech
    is_cut: bool = False  # an assistant's, if it was not finished or not heard to its end


class ResponderError(Exception):
    """The text says what is wrong. It quotes no speech, so it is logged and sent to the client."""


class Responder(Protocol):
    """The model behind the server. All sessions share one, so it keeps no conversation state.

    Either method may be cancelled, and raises `ResponderError` for a failure that it can explain.
    """

    async def transcribe(self, speech: Clip) -> str: ...

    def respond(self, instructions: str, turns: Sequence[Turn]) -> AsyncGenerator[tuple[str, Clip]]:
        """The next reply, piece by piece: its words and their sound."""


class Echo:
    """Says back what it hears. It knows no words, only a few recordings."""

    async def transcribe(self, speech: Clip) -> str:
        return f"{speech.duration_ms / 1000:.1f} s of speech"

    async def respond(
        self, instructions: str, turns: Sequence[Turn]
    ) -> AsyncGenerator[tuple[str, Clip]]:
        last = turns[-1] if turns else Turn("", "user")
        if last.speech:
            yield last.text, last.speech
        elif keys := re.search(r"keys: ([0-9*#A-D]+)", last.text):
            tones = b"".join(keypad_tone(key).audio + bytes(1600) for key in keys[1][:_MAX_KEYS])
            yield "(keypad tones)", Clip(tones, PCM_8K)  # the digits stay out of the transcript
        elif not turns or "Greet the caller" in last.text:
            yield GREETING, shipped_clip("echo-greeting")
        elif re.search(r"goodbye|has to end", last.text):
            yield "Goodbye.", shipped_clip("goodbye")
        else:
            yield "Are you still there?", shipped_clip("still-there")


GREETING = (
    "Hello, this is the echo agent. Say something, and I will say it back. "
    "You can interrupt me at any time."
)
