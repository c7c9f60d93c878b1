"""Delivers a call's messages one at a time, so that no handler is entered while another runs."""

import inspect
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

# An input, an action, an event of the model's or for observers, or a new value of the state.
Message = object
Messages = Iterable[Message]
_Handler = Callable[..., Messages | None]

_MAX_ROUNDS = 20_000  # of settling; only rules that undo each other's work get there
_kinds: dict[_Handler, tuple[object, ...]] = {}


def on[H: _Handler](*kinds: object) -> Callable[[H], H]:
    """Makes a method handle those kinds: classes, or members of `Input` and `Action`.

    It is passed the message if it has a parameter for it, and may yield further messages.
    """

    def register(handler: H) -> H:
        _kinds[handler] = kinds
        return handler

    return register


@cache
def _table(*classes: type) -> dict[object, list[tuple[int, _Handler, bool]]]:
    """For each kind, its handlers: which receiver has it, and whether it takes the message."""
    table: dict[object, list[tuple[int, _Handler, bool]]] = {}
    for index, owner in enumerate(classes):
        for _, method in inspect.getmembers(owner, inspect.isfunction):
            for kind in _kinds.get(method, ()):
                table.setdefault(kind, []).append((index, method, method.__code__.co_argcount > 1))
    return table


class Dispatcher:
    """The queue of one call.

    A message goes to each receiver in turn. What they yield is delivered next, ahead of older
    messages. When the queue is empty, each receiver that has a `settle` method looks at the state.
    """

    __slots__ = ("_arising", "_is_running", "_on_crash", "_receivers", "_settlers", "_table")

    def __init__(self) -> None:
        self._arising: list[Message] = []
        self._is_running = False
        self.connect((), None)

    def connect(
        self, receivers: Sequence[Any], on_crash: Callable[[BaseException], None] | None
    ) -> None:
        """These take the place of any earlier ones, even in the middle of a message."""
        self._receivers, self._on_crash = receivers, on_crash
        self._table = _table(*map(type, receivers))
        self._settlers = [each for each in receivers if hasattr(each, "settle")]

    def post(self, *messages: Message) -> None:
        """Deliver them and all that follows from them, and settle. From a handler, queue them."""
        arising = self._arising
        arising += messages
        if self._is_running:
            return
        self._is_running, rounds = True, 0
        queue: deque[Message] = deque()
        while True:
            try:
                queue.extendleft(reversed(arising))
                arising.clear()
                if queue:
                    self.deliver(queue.popleft())
                elif not self._settle():
                    break
                elif (rounds := rounds + 1) == _MAX_ROUNDS:
                    raise RuntimeError(f"the rules do not settle: {arising}")
            except Exception as error:
                if self._on_crash:
                    self._on_crash(error)
        self._is_running = False

    def deliver(self, message: Message) -> None:
        """Use it in place of `post` for a frequent message that concerns no rule."""
        receivers = self._receivers
        kind = message if isinstance(message, str) else type(message)
        for index, handler, takes_message in self._table.get(kind, ()):
            if receivers is not self._receivers:
                return
            receiver = receivers[index]
            for each in (handler(receiver, message) if takes_message else handler(receiver)) or ():
                self._arising.append(each)

    def _settle(self) -> bool:
        """Stops at the first receiver that has something to do, and says whether one had."""
        for receiver in self._settlers:
            self._arising += receiver.settle() or ()
            if self._arising:
                return True
        return False
