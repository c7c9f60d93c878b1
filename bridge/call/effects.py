"""Tells a tool call that only repeats an earlier one from one that is meant again."""

import asyncio
import json
import uuid
from dataclasses import dataclass, field
from typing import Any

_MAX_REMEMBERED = 32


@dataclass
class Effect:
    """A tool's work. A repeat shares its key too, in case a lost attempt did get through."""

    idempotency_key: str = field(default_factory=lambda: uuid.uuid4().hex)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    succeeded: bool = False
    output: Any = None


@dataclass
class _Memory:
    effect: Effect
    batch: tuple[str, int]  # the tool, and the response that called it
    first_turn: int
    last_turn: int


class Effects:
    """A later side effect may have undone an earlier one: book, cancel, book makes two bookings.

    So a call is a repeat only of the latest batch, or of what the model did before the caller
    spoke again, since after a barge-in a model often does its whole turn over.
    """

    def __init__(self) -> None:
        self._memories: dict[str, _Memory] = {}  # by call, oldest first
        self._latest_batch = ("", 0)
        self._turn = self._response = 0

    def on_caller_active(self) -> None:
        self._turn += 1

    def on_response_started(self) -> None:
        self._response += 1

    def of(self, name: str, arguments: dict[str, Any]) -> Effect:
        call, turn = json.dumps([name, arguments], sort_keys=True), self._turn
        earlier = self._memories.get(call)
        if earlier and (earlier.batch == self._latest_batch or earlier.first_turn < turn):
            earlier.last_turn = turn
            return earlier.effect
        this_turn = [item for item in self._memories.items() if item[1].last_turn == turn]
        self._memories = dict(this_turn[-_MAX_REMEMBERED:])
        self._latest_batch = (name, self._response)
        self._memories[call] = _Memory(Effect(), self._latest_batch, turn, turn)
        return self._memories[call].effect
