"""Recognises, chats and speaks, voicing each clause while the next is being written."""

import asyncio
import re
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

from bridge.audio.clips import Clip
from bridge.echo.responder import Turn
from bridge.local.dialogue import Chat, next_step

_MAX_CLAUSE_CHARS = 150
_MAX_REPLY_CHARS = 2000
_NOT_A_TITLE = r"(?<!\bMr)(?<!\bMs)(?<!\bDr)(?<!\bSt)(?<!\bMrs)(?<!\b[A-Za-z])"
_CLAUSE_END = re.compile(rf"(?:{_NOT_A_TITLE}\.|[!?])[\"')]*\s|(?<=.{{12}})[,;:]\s|\n")
_MARKUP = re.compile(r"[*`\[\]]|^\s*(?:#+|-)\s")  # Piper would read it out, or take it for phonemes


class LocalResponder:
    """A `Responder` made of a recogniser, a chat model and a voice. It never blocks the loop."""

    def __init__(
        self, recognise: Callable[[Clip], str], chat: Chat, voice: Callable[[str], Clip]
    ) -> None:
        self._recognise, self._chat, self._voice = recognise, chat, voice
        # One job at a time: a cancelled one that has not begun then costs nothing.
        self._worker = ThreadPoolExecutor(1)

    async def transcribe(self, speech: Clip) -> str:
        return await asyncio.wrap_future(self._worker.submit(self._recognise, speech))

    async def respond(
        self, instructions: str, turns: Sequence[Turn]
    ) -> AsyncGenerator[tuple[str, Clip]]:
        step = next_step(instructions, turns, self._chat)
        pieces, space = _whole(step) if isinstance(step, str) else self._chat.reply(step), ""
        async with aclosing(pieces), aclosing(_clauses(pieces)) as clauses:
            async for clause in clauses:
                words = " ".join(_MARKUP.sub("", clause).split())
                if any(map(str.isalnum, words)):
                    sound = await asyncio.wrap_future(self._worker.submit(self._voice, words))
                    yield space + words, sound
                    space = " "


async def _whole(text: str) -> AsyncGenerator[str]:
    yield text


async def _clauses(pieces: AsyncGenerator[str]) -> AsyncGenerator[str]:
    text, spoken_chars = "", 0
    async for piece in pieces:
        text += piece
        while length := _clause_length(text):
            yield text[:length]
            text, spoken_chars = text[length:], spoken_chars + length
            if spoken_chars >= _MAX_REPLY_CHARS:
                return
    yield text


def _clause_length(text: str) -> int:
    """Zero while the first clause is incomplete."""
    if end := _CLAUSE_END.search(text, 0, _MAX_CLAUSE_CHARS):
        return end.end()
    if len(text) <= _MAX_CLAUSE_CHARS:
        return 0
    return text.rfind(" ", 0, _MAX_CLAUSE_CHARS) + 1 or _MAX_CLAUSE_CHARS
