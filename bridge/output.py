"""Standard output and error for a process that carries calls: writing to them never blocks."""

import atexit
import contextlib
import fcntl
import io
import os
import select
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

import structlog

_MAX_QUEUED_BYTES = 1 << 20
_PAUSE_S = 0.01  # lets lines gather, since each waking takes the interpreter from the audio loop
_DRAIN_DEADLINE_S = 2

log = structlog.get_logger()


class _QueuedWriter(io.RawIOBase):
    """Queues each write for a thread, which alone waits for the file.

    What the queue has no room for, or the file refuses, is dropped and counted. The count is
    logged once the file takes data again.
    """

    def __init__(self, name: str, descriptor: int) -> None:
        self.name, self._descriptor = name, descriptor
        self.dropped_lines = 0
        self.lock_fd: int | None = None  # of a file that all who write to this stream lock
        self._reported_lines = 0
        self._queue: deque[bytes] = deque()
        self._unwritten_bytes = 0  # in the queue, or being written
        self._changed = threading.Condition()
        threading.Thread(target=self._run, name=name, daemon=True).start()

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def writable(self) -> bool:
        return True

    def write(self, data: Any, /) -> int:
        chunk = bytes(data)
        with self._changed:
            if self._unwritten_bytes + len(chunk) > _MAX_QUEUED_BYTES:
                self.dropped_lines += chunk.count(b"\n")
            elif chunk:
                self._queue.append(chunk)
                self._unwritten_bytes += len(chunk)
                self._changed.notify_all()
        return len(chunk)

    def drain(self, timeout_s: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._unwritten_bytes, timeout_s)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue)
            refused = b""
            while batch := self._take_batch():
                with self._locked():
                    refused = self._write_out(batch)
                with self._changed:
                    self.dropped_lines += refused.count(b"\n")
                    self._unwritten_bytes -= len(batch)
                    self._changed.notify_all()
            if not refused and (count := self.dropped_lines - self._reported_lines):
                self._reported_lines += count
                log.warning("log lines dropped", stream=self.name, count=count)
            time.sleep(_PAUSE_S)

    def _take_batch(self) -> bytes:
        """No more than a pipe takes in one piece, so that another writer cannot split a line."""
        with self._changed:
            batch = self._queue.popleft() if self._queue else b""
            while self._queue and len(batch) + len(self._queue[0]) <= select.PIPE_BUF:
                batch += self._queue.popleft()
        return batch

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """A longer line goes into a pipe in pieces, and no other worker's may come between them."""
        lock_fd = self.lock_fd
        if lock_fd is not None:
            fcntl.lockf(lock_fd, fcntl.LOCK_EX)
        yield
        if lock_fd is not None:
            fcntl.lockf(lock_fd, fcntl.LOCK_UN)

    def _write_out(self, data: bytes) -> bytes:
        """Returns what the file refused, as when the disk is full or the reader has gone."""
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
            except BlockingIOError:  # another process that shares the file made it non-blocking
                select.select([], [self._descriptor], [])
            except OSError:
                break
        return data


_writers: list[_QueuedWriter] = []


def make_non_blocking() -> None:
    """Replace `sys.stdout` and `sys.stderr`. Call it once, before any tool is imported."""
    sys.stdout = _queued("stdout", sys.stdout)
    sys.stderr = _queued("stderr", sys.stderr)
    atexit.register(_drain)
    os.register_at_fork(after_in_child=_restore)  # a forked child has none of our threads


def take_turns(lock_path: Path) -> None:
    """Write standard error only while holding that file's lock, which ends with its process."""
    for writer in _writers:
        if writer.name == "stderr":
            writer.lock_fd = os.open(lock_path, os.O_RDWR | os.O_CREAT, 0o600)


def dropped_lines() -> int:
    return sum(writer.dropped_lines for writer in _writers)


def _drain() -> None:
    """Before the process exits: wait, for a short while, until what is queued has been written."""
    deadline = time.monotonic() + _DRAIN_DEADLINE_S
    for writer in _writers:
        writer.drain(deadline - time.monotonic())


def _queued(name: str, stream: TextIO) -> TextIO:
    stream.flush()
    writer: Any = _QueuedWriter(name, stream.fileno())
    _writers.append(writer)
    return io.TextIOWrapper(writer, stream.encoding, "backslashreplace", line_buffering=True)


def _restore() -> None:
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    _writers.clear()
