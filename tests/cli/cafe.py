"""Plays a model's part in the call of `check --call`, through any provider's fake."""

import asyncio
import contextlib

import audioop

from tests.support import decode, until

QUESTION = "Please tell me about the seasons of the year."
_END_OF_TURN_MS = 500


class Cafe:
    """It answers each turn that it hears. A subclass breaks one step."""

    def __init__(self, provider, session):
        self.provider, self.session = provider, session
        self._read = 0  # of the caller's audio, in bytes

    @classmethod
    @contextlib.asynccontextmanager
    async def serving(cls, provider, number=0):
        async def serve():
            await until(lambda: len(provider.sessions) > number, 120)  # other calls may come first
            with contextlib.suppress(ConnectionError):
                await cls(provider, await provider.session(number)).converse()

        task = asyncio.create_task(serve())
        try:
            yield
        finally:
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task

    async def converse(self):
        if self.provider.takes_text:
            await self.until(lambda: self.session.responses_due)
            await self.greet()
        await self.listen(QUESTION)
        await self.answer()
        await self.listen("Sorry but that is enough for now.")
        await self.give_way()
        if self.provider.takes_tools:
            await self.listen("Which soup do you have on Friday?")
            await self.use_tool()

    async def greet(self):
        await self.session.speak(300, "Hello, how can I help?")

    async def answer(self):
        await self.session.speak(3000, "There are four seasons, and each has its own weather.")

    async def give_way(self):
        await self.session.speak(300, "Very well.")

    async def use_tool(self):
        await self.session.call_tools(("call_1", "get_soup", {"day": "Friday"}))
        await self.until(lambda: self.session.tool_results)
        await asyncio.sleep(0.1)
        await self.speak_result(self.session.tool_results[0][1])

    async def speak_result(self, result):
        await self.session.speak(300, f"We have {result}.")

    async def listen(self, words):
        session = self.session
        if session.manual_turns:
            due = session.responses_due
            await self.until(lambda: session.responses_due > due)
            await self.transcribe_manual_turn(words)
            return
        await self.until(self._hears_sound)
        await session.hear_speech()
        sound_ms = session.heard_ms
        while session.heard_ms < sound_ms + _END_OF_TURN_MS:
            await asyncio.sleep(0.02)
            sound_ms = session.heard_ms if self._hears_sound() else sound_ms
        await self.end_turn(words)

    async def end_turn(self, words):
        await self.session.end_turn(words)

    async def transcribe_manual_turn(self, words):
        """In the Realtime protocol."""
        turn = {"item_id": f"turn_{len(self.session.committed_ms)}"}
        await self.session.emit("input_audio_buffer.committed", **turn)
        turn |= {"content_index": 0, "usage": {"type": "duration", "seconds": 1.5}}
        kind = "conversation.item.input_audio_transcription.completed"
        await self.session.emit(kind, transcript=words, **turn)

    async def until(self, condition):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.02)

    def _hears_sound(self):
        audio, self._read = self.session.heard[self._read :], len(self.session.heard)
        return audioop.max(decode(audio, self.session.input_format), 2) > 1000
