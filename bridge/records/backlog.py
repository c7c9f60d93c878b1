"""The changes that wait to be stored."""

from collections import deque
from collections.abc import Iterator

from bridge.records import writing
from bridge.records.database import Database
from bridge.records.journal import Change

MAX_BYTES = 64 << 20
_ROWS_AT_ONCE = 10_000  # that one transaction touches, so that it stays well within its deadline


class Backlog:
    """A queue of at most `MAX_BYTES`, from which a change goes once it is stored."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._changes: deque[Change] = deque()
        self._size_bytes = 0

    def __len__(self) -> int:
        return len(self._changes)

    def __iter__(self) -> Iterator[Change]:
        return iter(self._changes)

    def add(self, change: Change) -> list[Change]:
        """Returns the oldest changes, if they had to be dropped to make room."""
        self._changes.append(change)
        self._size_bytes += change.size_bytes
        dropped = []
        while self._size_bytes > MAX_BYTES:
            dropped.append(self._pop())
        return dropped

    async def store_some(self, *, with_hook: bool) -> list[Change]:
        """Store the oldest changes in one transaction, and return them. Raises `StoreError`."""
        batch, rows = [], 0
        for change in self._changes:
            batch.append(change)
            rows += 1 + len(change.entries)
            if rows >= _ROWS_AT_ONCE:
                break
        await self._database.write(writing.store, batch, with_hook=with_hook)
        for change in batch:
            if self._changes and self._changes[0] is change:  # else it was dropped meanwhile
                self._pop()
        return batch

    def _pop(self) -> Change:
        change = self._changes.popleft()
        self._size_bytes -= change.size_bytes
        return change
