"""What a lone process and a supervisor have in common: parts that start and stop in order."""

from abc import ABC, abstractmethod
from contextlib import AsyncExitStack
from typing import Self


class Lifetime(ABC):
    """An async context manager. What `_start` has put on `_stack` is closed, even if it fails."""

    _stack: AsyncExitStack

    @abstractmethod
    async def _start(self) -> None: ...

    async def __aenter__(self) -> Self:
        try:
            await self._start()
        except BaseException:
            await self._stack.aclose()
            raise
        return self

    async def __aexit__(self, *error: object) -> None:
        await self._stack.aclose()
