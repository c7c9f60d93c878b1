"""Messages, and open sockets, between two processes of one node."""

import asyncio
import socket
import struct
from collections import deque
from collections.abc import Callable
from typing import Any

import msgspec
import structlog

MAX_UNSENT_BYTES = 2 << 20
MAX_UNSENT_SOCKETS = 100
_HEADER = struct.Struct(">I?")  # the message's size, and whether a socket comes with it
_READ_BYTES = 4096  # a few messages in each turn of the loop, so that a burst delays no audio

log = structlog.get_logger()


class Note(msgspec.Struct, tag=True, array_like=True):
    """A message on a channel."""


class Channel:
    """One end of a Unix socket. Notes arrive in order, and sending never waits.

    `kinds` is the union of the notes that may come. `on_note` gets each one, and owns the socket
    that came with it, if any. `on_lost` is called once the other process has closed its end.
    """

    def __init__(
        self,
        connected: socket.socket,
        kinds: Any,
        on_note: Callable[[Any, socket.socket | None], None],
        on_lost: Callable[[], None],
    ) -> None:
        self._socket, self._decoder = connected, msgspec.msgpack.Decoder(kinds)
        self._on_note, self._on_lost = on_note, on_lost
        self._loop = asyncio.get_running_loop()
        self._unread, self._received = bytearray(), deque[socket.socket]()
        self._unsent = deque[tuple[bytes, socket.socket | None]]()
        self._unsent_bytes = self._unsent_sockets = 0
        self._is_blocked = self.closed = False
        self._loop.add_reader(connected.fileno(), self._read)

    def send(self, note: Note, passed: socket.socket | None = None) -> bool:
        """False if the other end is gone or too far behind. Either way, `passed` gets closed."""
        is_full = self._unsent_bytes > MAX_UNSENT_BYTES or self._unsent_sockets > MAX_UNSENT_SOCKETS
        if self.closed or is_full:
            if passed:
                passed.close()
            return False
        encoded = msgspec.msgpack.encode(note)
        data = _HEADER.pack(len(encoded), passed is not None) + encoded
        self._unsent.append((data, passed))
        self._unsent_bytes += len(data)
        self._unsent_sockets += passed is not None
        if not self._is_blocked:
            self._write()
        return True

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_writer(self._socket.fileno())
            for each in (self._socket, *self._received, *(passed for _, passed in self._unsent)):
                if each:
                    each.close()
            self._unsent.clear()

    def _write(self) -> None:
        while self._unsent:
            data, passed = self._unsent[0]
            try:
                if passed:
                    sent = socket.send_fds(self._socket, [data], [passed.fileno()])
                else:
                    sent = self._socket.send(data)
            except OSError:  # it is full; or it is gone, as reading is about to show
                break
            self._unsent.popleft()
            self._unsent_bytes -= sent
            if passed:
                self._unsent_sockets -= 1
                passed.close()
            if sent < len(data):
                self._unsent.appendleft((data[sent:], None))
        if self._unsent and not self._is_blocked:
            self._loop.add_writer(self._socket.fileno(), self._write)
        elif self._is_blocked and not self._unsent:
            self._loop.remove_writer(self._socket.fileno())
        self._is_blocked = bool(self._unsent)

    def _read(self) -> None:
        try:
            data, descriptors, _, _ = socket.recv_fds(self._socket, _READ_BYTES, 1)
        except BlockingIOError:
            return
        except OSError:
            data, descriptors = b"", []
        for descriptor in descriptors:
            self._received.append(socket.socket(fileno=descriptor))
            self._received[-1].set_inheritable(False)
        if not data:
            self.close()
            self._on_lost()
            return
        self._unread += data
        while len(self._unread) >= _HEADER.size and not self.closed:
            size, has_socket = _HEADER.unpack_from(self._unread)
            if len(self._unread) < (end := _HEADER.size + size):
                break
            encoded = self._unread[_HEADER.size : end]
            del self._unread[:end]
            # The system drops a socket for which this process has no descriptor left.
            passed = self._received.popleft() if has_socket and self._received else None
            try:
                self._on_note(self._decoder.decode(encoded), passed)
            except Exception:
                log.exception("a note between processes crashed")
