"""Answers a model's tool calls from a case's stubs."""

from collections.abc import Mapping, Sequence
from typing import Any

from bridge.legs.tools import Toolbox, ToolError, ToolRequest
from bridge.testing.cases.matching import fits
from bridge.testing.cases.tables import Stub

NO_STUB = "The test has no stub for this call."


class Stubs:
    """Of one call. Those that fit a tool's call are used in order, and the last one repeats."""

    def __init__(self, stubs: Mapping[str, Sequence[Stub]]) -> None:
        self._stubs = stubs
        self._used: set[tuple[str, int]] = set()

    def answer(self, request: ToolRequest) -> Any:
        name, stubs = request.name, self._stubs.get(request.name, ())
        fitting = [at for at, stub in enumerate(stubs) if fits(request.arguments, stub.arguments)]
        if not fitting:
            raise ToolError(NO_STUB)
        chosen = next((at for at in fitting if (name, at) not in self._used), fitting[-1])
        self._used.add((name, chosen))
        if error := stubs[chosen].error:
            raise ToolError(error)
        return stubs[chosen].result


class StubbedTools:
    """A `Toolbox` that offers and checks what the real one does, and never runs it."""

    def __init__(self, real: Toolbox, stubs: Stubs) -> None:
        self.specs, self._check, self._stubs = real.specs, real.check, stubs

    def check(self, name: str, arguments: Mapping[str, Any]) -> None:
        self._check(name, arguments)

    async def run(self, request: ToolRequest) -> Any:
        return self._stubs.answer(request)
