"""Plays a model's part in the calls of `callbridge test`, through any provider's fake."""

import asyncio
import contextlib
import itertools

from tests.support import until


class Actor:
    """One session. A part is an async function that takes this."""

    def __init__(self, session):
        self.session, self._read, self._ids = session, 0, itertools.count()

    async def hear(self, words=""):
        """Wait for a text with those words, and return it."""

        def find():
            texts = enumerate(self.session.texts[self._read :], self._read + 1)
            return next(((at, text) for at, (_, text) in texts if words in text), None)

        self._read, text = await until(find, 100)
        await asyncio.sleep(0.1)  # the request for a response follows the text
        return text

    async def say(self, text):
        await self.session.speak(200, text)

    async def answer(self, words, text):
        await self.hear(words)
        await self.say(text)

    async def call(self, tool, /, **arguments):
        """Returns the result."""
        call_id = f"call_{next(self._ids)}"
        await self.session.call_tools((call_id, tool, arguments))
        await until(lambda: call_id in dict(self.session.tool_results), 100)
        await asyncio.sleep(0.1)
        return dict(self.session.tool_results)[call_id]

    async def leave(self, tool, /, **arguments):
        await self.call(tool, **arguments)
        await self.answer("[", "One moment.")


@contextlib.asynccontextmanager
async def acting(provider, *parts):
    """Each session gets the next part, and the last part goes to all that are left."""

    async def play(number):
        with contextlib.suppress(ConnectionError):
            await parts[min(number, len(parts) - 1)](Actor(await provider.session(number)))

    async def cast():
        for number in itertools.count():
            await until(lambda n=number: len(provider.sessions) > n, 120)
            tasks.append(asyncio.create_task(play(number)))

    tasks = [asyncio.create_task(cast())]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
    assert not [each for each in outcomes if isinstance(each, Exception)]
