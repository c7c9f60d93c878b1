"""A carrier's own port, when several workers share it."""

import asyncio
import contextlib
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, ClassVar

from bridge.carriers.base.channel import Channel
from bridge.legs.schedule import Schedule, timeout
from bridge.wire.accepting import accept

JOIN_DEADLINE_S = 10
_SLOW_S = 1  # a worker that has left an offer open this long may be stuck, so others come first
_NUMBER_BYTES = 2

Loads = Callable[[], dict[int, int]]  # as `Machine.loads`


class Worker:
    """One worker's process, as a front knows it. Its replacement is another `Worker`."""

    channel: Channel

    def __init__(self, number: int) -> None:
        self.number = number
        self.offered: dict[Hashable, float] = {}  # calls not yet taken or refused, and since when


class Front[SettingsT](ABC):
    """Listens in the supervisor, and shares out the calls among the workers that `join` it.

    It is started before the first worker and stopped after the last. It carries no audio.
    """

    note_kinds: ClassVar[Any]  # the union of the notes that its workers send

    def __init__(self, name: str, settings: SettingsT, loads: Loads, path: Path) -> None:
        self.name = name
        self.settings = settings  # replaced on reload, so read it afresh each time
        self._loads, self._path = loads, path
        self.workers: list[Worker] = []  # the one that has waited longest for a call is first
        self.schedule = Schedule(asyncio.get_running_loop())

    async def start(self) -> None:
        """Raises `OSError`."""
        with contextlib.ExitStack() as on_failure:
            self._listener = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            self._listener.setblocking(False)
            self._listener.bind(str(self._path))
            self._listener.listen(socket.SOMAXCONN)
            await self.open()
            on_failure.pop_all()
        self.schedule.spawn(self._accept_workers())

    async def stop(self) -> None:
        self.schedule.close()
        await self.schedule.wait_closed(JOIN_DEADLINE_S)
        self._listener.close()
        for worker in list(self.workers):
            worker.channel.close()
            self._lose(worker)
        await self.close()

    @property
    def takes_calls(self) -> bool:
        loads = self._loads()
        return any(worker.number in loads for worker in self.workers)

    def least_loaded(self) -> Worker | None:
        """The worker for a new call. If none has room, one is still needed to refuse it."""
        loads, now = self._loads(), self.schedule.now()

        def rank(worker: Worker) -> tuple[bool, bool, int]:
            is_slow = now - next(iter(worker.offered.values()), now) > _SLOW_S
            calls = loads.get(worker.number, 0) + len(worker.offered)
            return worker.number not in loads, is_slow, calls

        if chosen := min(self.workers, key=rank, default=None):
            self.workers.remove(chosen)
            self.workers.append(chosen)
        return chosen

    @abstractmethod
    async def open(self) -> None:
        """Listen on the carrier's port. Raises `OSError`."""

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    def on_note(self, worker: Worker, note: Any) -> None: ...

    def on_joined(self, worker: Worker) -> None:  # noqa: B027
        """It has started."""

    def on_lost(self, worker: Worker) -> None:  # noqa: B027
        """It has stopped or died."""

    async def _accept_workers(self) -> None:
        while True:
            self.schedule.spawn(self._welcome(await accept(self._listener)))

    async def _welcome(self, accepted: socket.socket) -> None:
        with contextlib.suppress(OSError), contextlib.ExitStack() as on_failure:
            on_failure.enter_context(accepted)
            async with timeout(JOIN_DEADLINE_S):
                number = await self.schedule.loop.sock_recv(accepted, _NUMBER_BYTES)
            on_failure.pop_all()
            worker = Worker(int.from_bytes(number))
            worker.channel = Channel(
                accepted,
                self.note_kinds,
                lambda note, _: self.on_note(worker, note),
                lambda: self._lose(worker),
            )
            self.workers.append(worker)
            self.on_joined(worker)

    def _lose(self, worker: Worker) -> None:
        self.workers.remove(worker)
        self.on_lost(worker)


async def join(
    path: Path, worker: int, kinds: Any, on_note: Callable[[Any, socket.socket | None], None]
) -> Channel:
    """A worker's channel to the front at that path. Raises `OSError`."""
    with contextlib.ExitStack() as on_failure:
        connected = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        connected.setblocking(False)
        async with timeout(JOIN_DEADLINE_S):
            await asyncio.get_running_loop().sock_connect(connected, str(path))
        connected.send(worker.to_bytes(_NUMBER_BYTES))
        on_failure.pop_all()
    return Channel(connected, kinds, on_note, lambda: None)  # a worker ends with its supervisor
