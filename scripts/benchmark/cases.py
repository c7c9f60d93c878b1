"""`callbridge test`, with a model that answers after 50 ms, with 200 ms of speech."""

import asyncio

import tomli_w

from .bridge import OURS, Bridge
from .command import Command
from .compare import start
from .crowd import Greeter


class Answerer(Greeter):
    def on_response_create(self):
        asyncio.get_running_loop().call_later(0.05, super().on_response_create)

    def start_reply(self, turn):
        super().start_reply(self.events)


async def measure(count, options):
    """The bridge only gives the command its config."""
    async with Bridge.surroundings(lambda _: Answerer(lambda _: None)) as bridge:
        await start(bridge, OURS, "twilio", "openai")
        case = {"turns": ["I'd like a check-up.", "Yes."], "expect": {"says": "la"}}
        cases = [case | {"name": f"case {number}"} for number in range(count)]
        (path := bridge.folder / "cases.toml").write_text(tomli_w.dumps({"cases": cases}))
        command = await Command.start(bridge, "test", path, "--jobs", options.jobs)
        figures = await command.until(f"^{count} of {count} cases passed")
        return {f"test {count}": {k: x for k, x in figures.items() if not k.startswith("bridge")}}
