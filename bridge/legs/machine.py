"""This process's place among the workers of its node."""

import threading
from array import array
from pathlib import Path

COUNT_SUFFIX = ".count"

_FENCE = threading.Lock()  # releasing it makes a store visible to other cores before the next load


def process_name(node: str, worker: int) -> str:
    """How records and peers know a process. The first worker has its node's name."""
    return f"{node}.{worker}" if worker else node


def split_name(process: str) -> tuple[str, int]:
    """The node and the worker."""
    node, _, worker = process.partition(".")
    return node, int(worker or 0)


class Count:
    """How many of something all workers have together, such as calls.

    Each worker writes only its own cell and takes no lock, so one that is stopped or killed holds
    nobody up. A dead worker's cell is cleared for it.
    """

    def __init__(self, cells: memoryview, worker: int) -> None:
        self.cells, self._worker = cells, worker

    @property
    def total(self) -> int:
        return sum(self.cells)

    def set_own(self, count: int) -> None:
        with _FENCE:
            self.cells[self._worker] = count

    def add(self, change: int) -> None:
        self.set_own(self.cells[self._worker] + change)

    def take(self, limit: int | None) -> bool:
        """Add one, unless the total would then be over the limit.

        It writes before it reads, so of two workers that want the last place at least one sees the
        other, and steps back. The last to step back sees that the place is free, and tries again.
        """
        while limit is None or self.total < limit:
            self.add(1)
            if limit is None or self.total <= limit:
                return True
            self.add(-1)
        return False


class Machine:
    """A lone process, which has no siblings. A worker has a subclass.

    No method waits, so each may be asked while a call is being admitted.
    """

    worker = 0
    worker_count = 1

    def __init__(self, node: str) -> None:
        self.node = node
        self.calls = self.count("calls")  # with those that are being admitted

    @property
    def name(self) -> str:
        return process_name(self.node, self.worker)

    def socket_path(self, worker: int) -> Path:
        """Where that worker listens for its siblings. Only this user can reach it."""
        raise LookupError("a lone process has no siblings")

    def front_path(self, carrier: str) -> Path | None:
        """Where that carrier's `Front` listens. A lone process opens the carrier's port itself."""
        return None

    def loads(self) -> dict[int, int]:
        """The calls of each worker that would take another, this one included."""
        return {}

    def cells(self, name: str, size: int) -> memoryview:
        """Integers, zero at first, that every worker finds under that name. Keep the result."""
        return memoryview(array("q", [0] * size))

    def count(self, name: str) -> Count:
        return Count(self.cells(name + COUNT_SUFFIX, self.worker_count), self.worker)
