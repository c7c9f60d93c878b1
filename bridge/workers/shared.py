"""What the processes of a node share: a private folder, and memory that is mapped from it."""

import mmap
import os
import tempfile
import time
from pathlib import Path

from bridge.legs.machine import COUNT_SUFFIX, Machine

_IN_MEMORY = Path("/dev/shm")
_OFFER_MS = 500  # a worker that has been silent for this long is given no calls
_CELL_BYTES = 8


def private_folder() -> tempfile.TemporaryDirectory[str]:
    """In RAM where possible: writing to a file that is mapped from a disk can block."""
    parent = _IN_MEMORY if os.access(_IN_MEMORY, os.W_OK) else None
    return tempfile.TemporaryDirectory(prefix="callbridge-", dir=parent, ignore_cleanup_errors=True)


def _mapped(path: Path, size: int) -> memoryview:
    with path.open("a+b") as file:
        file.truncate(size * _CELL_BYTES)
        return memoryview(mmap.mmap(file.fileno(), 0, trackfd=False)).cast("q")


def _now_ms() -> int:
    return time.monotonic_ns() // 10**6  # the same clock in every process


class SharedMachine(Machine):
    """A node of several workers, as one of them sees it. The supervisor has one too."""

    def __init__(self, node: str, folder: Path, worker_count: int, worker: int = 0) -> None:
        self.folder, self.worker_count, self.worker = folder, worker_count, worker
        super().__init__(node)
        self._offers_until_ms = self.cells("offers", worker_count)
        self._max_calls = self.cells("max_calls", 1)

    @property
    def log_lock_path(self) -> Path:
        return self.folder / "log.lock"

    def socket_path(self, worker: int) -> Path:
        return self.folder / f"{worker}.sock"

    def front_path(self, carrier: str) -> Path:
        return self.folder / f"{carrier}.front"

    def loads(self) -> dict[int, int]:
        calls, now_ms = self.calls.cells.tolist(), _now_ms()
        if sum(calls) >= self._max_calls[0]:
            return {}
        offers = enumerate(self._offers_until_ms)
        return {worker: calls[worker] for worker, until_ms in offers if until_ms > now_ms}

    def cells(self, name: str, size: int) -> memoryview:
        return _mapped(self.folder / name, size)

    def offer(self, takes_calls: bool) -> None:
        """An offer lapses unless it is repeated, so a hung worker drops out of `loads`."""
        self._offers_until_ms[self.worker] = _now_ms() + _OFFER_MS if takes_calls else 0

    def limit_calls(self, max_calls: int) -> None:
        self._max_calls[0] = max_calls

    def free(self, worker: int) -> None:
        """Give back all that a dead worker held."""
        self._offers_until_ms[worker] = 0
        for path in self.folder.glob(f"*{COUNT_SUFFIX}"):
            _mapped(path, self.worker_count)[worker] = 0
