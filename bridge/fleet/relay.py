"""Joins a client's connection to one with another node, and copies bytes without parsing them."""

import asyncio
import contextlib
import socket
import struct

from bridge.legs.schedule import Timer

STALL_DEADLINE_S = 30  # beyond what the call's own process allows, so that it gives the reason
_PIECE_BYTES = 64 << 10
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class Relay:
    """Owns both sockets. Each way holds one piece at most, and reads no more until that is sent.

    When one side closes or is reset, so is the other. `ended` is done from then on.
    """

    __slots__ = ("_loop", "_sockets", "_stalls", "ended")

    def __init__(self, client: socket.socket, peer: socket.socket, for_client: bytes) -> None:
        self._loop = loop = asyncio.get_running_loop()
        self._sockets = client, peer
        self._stalls = {each: Timer(loop, self.reset) for each in self._sockets}
        self.ended: asyncio.Future[None] = loop.create_future()
        self._read_from(client, peer)
        self._send_rest(peer, client, for_client)

    def reset(self) -> None:
        for each in self._sockets:
            with contextlib.suppress(OSError):
                each.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        self._close()

    def _read_from(self, source: socket.socket, sink: socket.socket) -> None:
        self._loop.add_reader(source.fileno(), self._copy, source, sink)

    def _copy(self, source: socket.socket, sink: socket.socket) -> None:
        piece, sent = b"", 0
        try:
            if piece := source.recv(_PIECE_BYTES):
                sent = sink.send(piece)
            else:
                self._close()
        except BlockingIOError:
            pass
        except OSError:
            self._flush_and_reset(sink if piece else source)
            return
        if sent < len(piece):
            self._send_rest(source, sink, piece[sent:])

    def _send_rest(self, source: socket.socket, sink: socket.socket, rest: bytes) -> None:
        try:
            rest = rest[sink.send(rest) :]
        except BlockingIOError:
            pass
        except OSError:
            self._flush_and_reset(sink)
            return
        if rest:
            self._loop.remove_reader(source.fileno())
            self._loop.add_writer(sink.fileno(), self._send_rest, source, sink, rest)
            self._stalls[sink].start(STALL_DEADLINE_S)
        else:
            self._loop.remove_writer(sink.fileno())
            self._read_from(source, sink)
            self._stalls[sink].stop()

    def _flush_and_reset(self, broken: socket.socket) -> None:
        """Pass on its last bytes: a carrier may send `stop`, then reset as our audio is unread."""
        (other,) = (each for each in self._sockets if each is not broken)
        if not self._stalls[other].running:  # else earlier bytes have yet to go there
            with contextlib.suppress(OSError):
                other.send(broken.recv(_PIECE_BYTES))
        self.reset()

    def _close(self) -> None:
        if not self.ended.done():
            self.ended.set_result(None)
            for each, stall in self._stalls.items():
                stall.dispose()
                self._loop.remove_reader(each.fileno())
                self._loop.remove_writer(each.fileno())
                each.close()
